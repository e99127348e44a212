"""A method whose results change must increment its version, or a study would keep stale results.

After incrementing a version, record the new results: RECORD=1 pytest tests/test_versions.py
"""

import json
import os
import zipfile
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from checkpoints import save_blueness_model, save_quality_model
from support import ROOT, TINY_GENERATOR, TINY_RECOGNIZER, create_training_directories
from synthfaces.core.faceset import FaceSet, write_faceset
from synthfaces.core.images import decode_image, encode_png
from synthfaces.evaluation.filtering import apply_filter
from synthfaces.evaluation.measures import measure_faceset
from synthfaces.evaluation.settings import FilterLimits
from synthfaces.io.models.embedder import embed_faceset
from synthfaces.io.sources.datasets import open_source
from synthfaces.methods import Job
from synthfaces.methods.registry import KINDS, get_registered_methods
from synthfaces.privacy.audit import CalibrationPaths, prepare_judge
from synthfaces.privacy.copies import THUMBNAIL_SIZE
from synthfaces.privacy.gallery import SurveyedFaces
from synthfaces.privacy.survey import run_survey
from synthfaces.study import jobs, paths
from synthfaces.study.lineage import ConfigNode
from synthfaces.study.validation import load_study

RECORD_PATH = ROOT / "tests/fixed_seed.json"
# Few steps, so that rounding differences between CPUs stay small, with schedules that change within them.
SHORT_TRAINING = {"train_on": "real", "epochs": 2, "batch_size": 32}
GAN_SETTINGS = {
    "id3": "r",
    "warm_start": {"epochs": 1, "batch_size": 32},
    "identity": {"margin_epochs": 0.5},
    "r1_interval": 2,
}
SAMPLER_SETTINGS = {"generator": "gan", "realign": False, "size": 32}
SAMPLE_COUNTS = {"identities": 2, "images_per_identity": 3}
CONFIG = {
    "datasets": {
        "real": {"path": "photos"},
        "per_class": SAMPLER_SETTINGS | {"images_per_identity": 1},
        "random_identities": SAMPLER_SETTINGS | SAMPLE_COUNTS | {"method": "random_identities", "generator": "decoder"},
        "new_identities": SAMPLER_SETTINGS
        | SAMPLE_COUNTS
        | {"leakage": 0.999, "separation": 0.99999, "drift_percentile": 0},
        "base": SAMPLER_SETTINGS | {"count": 12},
        "pca_fr": {"base": "base", "guide": "dlib", "threshold": -0.9, "max_false_matches": 1, "max_steps": 2},
        "interfacegan": {"base": "base", "attribute": "yaw", "extremes": 0.5},
    },
    "generators": {
        "gan": SHORT_TRAINING | TINY_GENERATOR | GAN_SETTINGS | {"learning_rate": 2e-4, "discriminator_rate": 2e-4},
        "decoder": {"weights": "decoder.safetensors", "trained_on": "real"},
        "deformer": {"method": "deformer", "train_on": "real", "conditioned_on": "r", "steps": 4, "learning_rate": 1e-3}
        | {"resolution": 16, "width": 8, "identity_size": 4, "latent_size": 4},
    },
    "recognizers": {
        "dlib": {"weights": "dlib"},
        "r": SHORT_TRAINING | TINY_RECOGNIZER | {"learning_rate": 0.0002, "learning_rate_steps": [1]},
    },
    "evaluation": {"judges": "dlib", "bootstrap": 20},
    "quality": {
        "algorithms": {
            "serfiq": {"method": "serfiq", "recognizer": "r"},
            "faceqnet": {"method": "faceqnet", "weights": "faceqnet.h5"},
            "onnx": {"method": "onnx", "weights": "quality.onnx", "output": "quality"},
            "faceqnet_style": {
                "method": "faceqnet_style",
                "train_on": "real",
                "labeller": "dlib",
                "width": 2,
                "input_size": 16,
                "epochs": 1,
                "degraded_copies": 0,
                "learning_rate": 1e-4,
            },
        }
    },
}


def compute_statistics(values):
    """Return the count, the mean magnitude, the standard deviation, and an order-sensitive weighted mean."""
    values = np.nan_to_num(np.asarray(values, float)).ravel()
    return [
        len(values),
        np.abs(values).mean(),
        values.std(),
        np.abs(values) @ np.linspace(0, 2, len(values)) / len(values),
    ]


def compute_image_statistics(directory):
    return compute_statistics(np.concatenate(list(FaceSet(Path(directory)).crops(1, 8))))


def run_job(spec, action, **outputs):
    files = {key: list(map(Path, paths)) for key, paths in spec.files.items()}
    for path in outputs.values():
        Path(path).parent.mkdir(parents=True, exist_ok=True)
    job = Job(
        files,
        {key: Path(path) for key, path in outputs.items()},
        spec.methods,
        spec.facts,
        precision="fp32",
        device="cpu",
    )
    job.get_training_directories = lambda: create_training_directories(Path(outputs["weights"] + ".work"))
    return getattr(spec.method, action)(job)


def make_dataset(study, name):
    directory = paths.FACESET.format(dataset=name)
    summary = run_job(
        jobs.build_node_spec(study, ConfigNode("datasets", name)),
        "make",
        faceset=directory,
        rejected="r.csv",
        direction="d.npz",
    )
    return summary, compute_image_statistics(directory)


def run_stages(study, dlib, locator):
    """Yield the name and the statistics of each stage that is not a method, run on the real images."""
    summary, image_statistics = make_dataset(study, "real")
    yield "imported", image_statistics
    replace_with_fixed_crops(Path("results/datasets/real"))
    real, calibration_directory = FaceSet(Path("results/datasets/real")), Path("results/work/calibration/real")
    for directory in calibration_directory, Path("results/embeddings/real"), Path("results/measures"):
        directory.mkdir(parents=True)
    np.save("results/embeddings/real/dlib.npy", embeddings := embed_faceset(real, dlib))
    yield "embed", compute_statistics(embeddings)
    (measures := measure_faceset(real, None, locator)).to_parquet("results/measures/real.parquet")
    yield "measure", measures.mean(numeric_only=True).dropna().abs().tolist()
    apply_filter(
        real, summary, measures, FilterLimits(preset="none", yaw=15), False, Path("v.csv"), Path("kept"), Path("r.csv")
    )
    yield "filter", compute_image_statistics("kept")
    run_survey(open_source(Path("photos")), real, (), locator, Path("survey"))
    source = SurveyedFaces([real.directory], [Path("survey")])
    yield "survey", compute_statistics(source.load_thumbnails(THUMBNAIL_SIZE)[0])
    calibration_paths = CalibrationPaths.from_directory(Path())._replace(calibration=calibration_directory / "dlib.npz")
    prepare_judge(dlib, source, (embeddings, real.labels), calibration_paths)
    yield (
        "calibrate",
        compute_statistics(
            np.concatenate([np.ravel(array) for array in np.load(calibration_directory / "dlib.npz").values()])
        ),
    )


def replace_with_fixed_crops(directory):
    """Replace the aligned images by fixed crops. Alignment differs between CPUs, which later stages would amplify."""
    rows = list(FaceSet(directory).iter_rows())
    for row in rows:
        row["image"] = encode_png(
            decode_image(Path("photos", row["name"]).read_bytes()).resize((112, 112), box=(0, 14, 92, 106))
        )
    write_faceset(directory, rows, 112)


def run_all_methods(study, dlib, locator):
    for name, values in run_stages(study, dlib, locator):
        yield name, jobs.STAGE_VERSIONS.get(name, study.datasets["real"].version), values
    section_order = ["warm_starts", "recognizers", "generators", "quality"]
    for node, method in sorted(
        jobs.get_trained_models(study).items(), key=lambda item: section_order.index(item[0].section)
    ):
        curves = run_job(
            jobs.build_node_spec(study, node), "train", weights=(weights := paths.MODEL.format(**node._asdict()))
        )["curves"]
        # Use magnitudes, because rounding can flip a sign.
        terms = [abs(point[term]) for point in curves for term in point if term not in ("seconds", "real_sign")]
        parameters = np.concatenate([tensor.ravel() for tensor in load_file(weights).values()])
        yield method.method or "warm start", method.version, terms + compute_statistics(parameters)
    for name in list(study.datasets)[1:]:
        yield name, study.datasets[name].version, make_dataset(study, name)[1]
        if name == "base":
            FaceSet(Path("results/datasets/base")).table.assign(yaw=range(12)).to_parquet(
                "results/measures/base.parquet"
            )
    for name, method in study.quality.algorithms.items():
        yield (
            f"scores of {name}",
            method.version,
            compute_statistics(run_job(jobs.build_quality_spec(study, name, "real"), "score")),
        )
    spec = jobs.build_metric_spec(study, "separability", "real", "dlib")
    summary = run_job(spec, "measure", scores="scores.parquet")
    yield (
        "separability",
        spec.method.version,
        [1000 * summary["icv"], summary["threshold_fmr100"], summary["impostor_scores"]],
    )


def test_results_change_only_with_version(orl_directory, dlib, locator, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("photos").symlink_to(orl_directory / "test")
    zipfile.ZipFile(ROOT / "tests/released-ecc635a.zip").extract("decoder.safetensors")
    save_blueness_model(Path("faceqnet.h5"))
    save_quality_model(Path("quality.onnx"))
    actual = {name: (version, values) for name, version, values in run_all_methods(load_study(CONFIG), dlib, locator)}
    builtin_methods = {
        name
        for kind in KINDS
        for name, method in get_registered_methods(kind).items()
        if "plugin" not in method.__module__
    }
    # Decoders are no longer trained. `scores` and `embeddings` are reread whenever the library changes.
    unversioned = {"decoder", "gated", "pretrained", "scores", "embeddings"}
    assert builtin_methods - {name.removeprefix("scores of ") for name in actual} == unversioned
    recorded = json.loads(RECORD_PATH.read_text())
    for name, (version, values) in actual.items():
        if version == recorded.get(name, [None])[0]:
            assert values == pytest.approx(recorded[name][1], rel=5e-3, abs=1e-3), (
                f"{name} has changed: increment its version"
            )
        elif os.environ.get("RECORD"):
            recorded[name] = version, [float(f"{value:.5g}") for value in values]
            RECORD_PATH.write_text(
                "{\n" + ",\n".join(f'"{key}": {json.dumps(entry)}' for key, entry in recorded.items()) + "\n}\n"
            )
        else:
            pytest.fail(f"{name} has a new version: record its results")
