"""The presets in config/, with small substitutes for the user's data and for downloads."""

import hashlib
import json
import pickle
import shutil
import zipfile

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from PIL import Image

from checkpoints import save_blueness_model, save_reference_network
from server import serve_files
from support import ROOT, TINY_RECOGNIZER, assert_close, run_snakemake
from synthfaces.core.faceset import FaceSet
from synthfaces.core.images import decode_image
from synthfaces.evaluation.embeddings import l2_normalize
from synthfaces.io.sources.packs import write_recordio
from synthfaces.methods.samplers.rendering import Renderer
from synthfaces.methods.samplers.settings import SampledDataset
from synthfaces.networks.iresnet import IResNet
from synthfaces.networks.shapes import IResNetShape

PRESETS = ["idnet-paper", "symface-paper", "audit", "lfw-study", "recommended"]
TINY_GAN_SETTINGS = {"resolution": 16, "latent_size": 8, "style_size": 8, "channel_max": 8, "epochs": 1}


def load_preset(name):
    return yaml.safe_load((ROOT / f"config/{name}.yaml").read_text())


def load_released_preset(name):
    return zipfile.Path(ROOT / "tests/released-0.2.0.zip", f"config/{name}.yaml").read_text()


@pytest.fixture
def study_directory(orl_faces, orl_directory, tmp_path):
    images = list(orl_faces.iter_encoded())
    recordio_directory = tmp_path / "data/faces_webface_112x112"
    write_recordio(recordio_directory, [images[start : start + 10] for start in range(0, 100, 10)], 112)
    pairs = [images[row] for first in range(0, 90, 9) for row in (first, first // 10 * 10 + 1, first, first + 10)]
    for file in (
        *(recordio_directory / f"{name}.bin" for name in load_preset("idnet-paper")["benchmarks"]),
        tmp_path / "data/lfw.bin",
    ):
        file.write_bytes(pickle.dumps((pairs, [True, False] * 10)))
    for name, pattern in ("frgc", "s3[1-4]"), ("source", "s3[1-6]"), ("synthetic", "s3[6-9]"):
        for identity_directory in (orl_directory / "test").glob(pattern):
            shutil.copytree(identity_directory, tmp_path / "data" / name / identity_directory.name)
    for name, source in (
        ("photos", "data/source"),
        ("test", orl_directory / "test"),
        ("pairs.txt", orl_directory / "pairs.txt"),
    ):
        (tmp_path / "data" / name).symlink_to(tmp_path / source)
    (tmp_path / "models").mkdir()
    (tmp_path / "models/img2pose_v1.pth").touch()
    for name in "295672backbone.pth", "CurricularFace_Backbone.pth":
        torch.save(IResNet(IResNetShape(**TINY_RECOGNIZER)).state_dict(), tmp_path / "models" / name)
    return tmp_path


@pytest.mark.parametrize("name", [*PRESETS, "recommended-casia"])
def test_preset_passes_dry_run(study_directory, name):
    shutil.copy(ROOT / f"config/{name}.yaml", study_directory / "study.yaml")
    output = run_snakemake(study_directory, "--dry-run")
    assert "rule report:" in output
    assert ("rule train:" in output) == (name not in ("symface-paper", "audit"))


@pytest.mark.slow
@pytest.mark.parametrize("name", PRESETS)
def test_version_0_2_preset_passes_dry_run(study_directory, name):
    (study_directory / "study.yaml").write_text(load_released_preset(name))
    assert "rule report:" in run_snakemake(study_directory, "--dry-run")


def test_scaled_down_recommended_preset_runs_with_two_seeds(study_directory):
    config = load_preset("recommended") | {"repeats": 2, "benchmarks": {"test": {"path": "data/lfw.bin"}}}
    # Six identities are too few to hold any out.
    config["datasets"]["photos"]["hold_out"] = 0
    config["datasets"]["candidates"] |= {
        "identities": 4,
        "images_per_identity": 6,
        "min_images": 1,
        "separation": 0.9999,
        # A recognizer this small matches any blurred image to one of its six training identities.
        "leakage": 0.9999,
    }
    config["recognizers"]["judge"]["weights"] = "dlib"
    config["generators"]["deformer"] |= {"resolution": 16, "width": 8, "steps": 30}
    config["recognizers"]["authentic"] |= TINY_RECOGNIZER | {"steps": 30, "batch_size": 16}
    # After so few training steps, the gate may pass no image.
    short_training = {"train_on": "candidates", "steps": 3, "batch_size": 4}
    config["recognizers"]["fresh"] = config["recognizers"]["authentic"] | short_training
    config["evaluation"]["bootstrap"] = 20
    run_snakemake(study_directory, config=config)

    def read_table(name):
        return pd.read_csv(study_directory / f"results/tables/{name}.csv", index_col=0)

    accuracies, comparison = read_table("verification")["accuracy"], read_table("comparison")
    assert comparison["seeds"].to_dict() == {"authentic": 2, "fresh": 2, "judge": 1}
    assert comparison["accuracy"]["fresh"] == pytest.approx(accuracies[["fresh", "fresh.seed1"]].mean())
    assert comparison["difference"]["judge"] == pytest.approx(accuracies["judge"] - comparison["accuracy"]["authentic"])
    assert read_table("side_by_side")["seeds"].to_dict() == {"photos": 1, "candidates": 2, "fresh": 2}
    assert read_table("realism")["kid"]["candidates"] > read_table("realism")["kid"]["photos"]
    first_weights, second_weights = (
        study_directory / f"results/models/generators/deformer{suffix}.safetensors" for suffix in ("", ".seed1")
    )
    assert first_weights.read_bytes() != second_weights.read_bytes()
    card = json.loads((study_directory / "results/release/candidates/card.json").read_text())
    assert (card["guide"], card["gate"]["independent_judges"]) == ("authentic", ["judge"])
    assert card["release"]["images"] == card["gate"]["passed_images"]
    assert "as the mean of 2 seeds" in (study_directory / "results/report.html").read_text()


@pytest.mark.slow
def test_scaled_down_idnet_preset_runs(study_directory):
    config = load_preset("idnet-paper")
    for dataset in config["datasets"].values():
        dataset |= {"realign": False, "size": 32} if "generator" in dataset else {}
    for generator in config["generators"].values():
        generator |= TINY_GAN_SETTINGS
    for recognizer in config["recognizers"].values():
        recognizer |= TINY_RECOGNIZER | {"epochs": 1, "batch_size": 32} if "train_on" in recognizer else {}
    run_snakemake(study_directory, config=config)
    assert len(pd.read_csv(study_directory / "results/tables/verification.csv")) == 14 * 5
    assert len(pd.read_csv(study_directory / "results/tables/separability.csv")) == 12 * 2
    assert "one BNS weight only" not in (study_directory / "results/report.html").read_text()


@pytest.mark.slow
def test_scaled_down_symface_preset_runs(study_directory, small_generator, shared, reference, monkeypatch):
    monkeypatch.setenv("SYNTHFACES_CACHE", str(study_directory / "cache"))
    config, models = load_preset("symface-paper"), study_directory / "models"
    save_reference_network(reference, "facexlib_hopenet", models / "hopenet")
    save_reference_network(reference, "facenet_inception_resnet_v1", models / "vggface2")
    save_blueness_model(models / "faceqnet")
    for name in "frgc", "base":
        config["datasets"][name]["filter"] = {"preset": "none", "luminance": [0.01, 0.9], "age": [1, 99]}
    config["datasets"]["base"]["count"] = 16
    config["datasets"]["symface"] |= {"max_steps": 2, "max_false_matches": 1}
    config["generators"]["ffhq"]["weights"] = str(small_generator)
    config["recognizers"]["arcface"] = {"weights": "models/295672backbone.pth", "dropout": 0.6}
    config["recognizers"]["vggface2"] |= {"weights": "models/vggface2", "check": False}
    config["quality"]["pose"] = "models/hopenet"
    config["quality"]["algorithms"]["faceqnet"]["weights"] = "models/faceqnet"
    with serve_files({"/c3ae.h5": (shared / "models/c3ae_imdb_v89.h5").read_bytes()}) as (base_url, _):
        config["quality"]["age"] = f"{base_url}/c3ae.h5"
        run_snakemake(study_directory, config=config)
    tables = study_directory / "results/tables"
    assert set(pd.read_csv(tables / "edc.csv")["dataset"]) == {"frgc", "symface", "yaw", "illumination", "smile"}
    assert np.isfinite(pd.read_csv(tables / "kl.csv")["kl"]).all()
    assert set(pd.read_csv(tables / "filtering.csv")["status"].dropna()) == {"checked"}
    assert set(pd.read_csv(tables / "leakage.csv")["status"]) == {"not checked"}
    assert not list((study_directory / "results/figures").glob("samples-*"))


@pytest.mark.slow
def test_scaled_down_audit_preset_flags_shared_identities(study_directory):
    config = load_preset("audit")
    config["recognizers"]["judge"]["weights"] = "dlib"
    run_snakemake(study_directory, config=config)
    assert pd.read_csv(study_directory / "results/tables/leakage.csv")["flagged_images"][0] >= 0.25


@pytest.mark.slow
def test_reference_networks_and_files_load_from_config(reference, locator, tmp_path):
    config, files, expected = (
        {"datasets": {}, "recognizers": {}, "generators": {}, "benchmarks": {}},
        reference / "files",
        {},
    )
    recognizers = [
        "iresnet50",
        "iresnet100",
        "adaface_ir50",
        "curricularface_ir101",
        "facexlib_arcface_ir_se50",
        "facenet_inception_resnet_v1",
    ]
    for name in [*recognizers, "onnx"]:
        reference_data = np.load(files / "onnx/expected.npz" if name == "onnx" else reference / f"networks/{name}.npz")
        (tmp_path / name).mkdir()
        for index, image in enumerate(reference_data["image"][..., :: -1 if name.startswith("facexlib") else 1]):
            Image.fromarray(image).save(tmp_path / name / f"{index}.png")
        weights = files / "onnx/recogniser.onnx" if name == "onnx" else tmp_path / f"{name}.weights"
        if name != "onnx":
            save_reference_network(reference, name, weights)
        config["datasets"][name], config["recognizers"][name] = (
            {"path": name, "aligned": True},
            {"weights": str(weights), "check": False},
        )
        expected[f"results/embeddings/{name}/{name}.npy"] = l2_normalize(reference_data["embedding"])

    generators = {file.name.split("-")[0]: file for file in (files / "snapshots").glob("*.pkl")}
    for name in (
        "stylegan2_ada_g128_conditional",
        "stylegan2_ada_g256",
        "rosinality_g256",
        "interfacegan_stylegan1_1024",
    ):
        save_reference_network(reference, name, generators.setdefault(name, tmp_path / f"{name}.weights"))
    for name, weights in generators.items():
        config["generators"][name] = {"weights": str(weights)}
        config["datasets"][name] = {"generator": name, "method": "base", "count": 1, "realign": False}
    config["datasets"] |= {layout.name: {"path": str(layout)} for layout in (files / "recordio").iterdir()}
    config["benchmarks"] |= {file.stem: {"path": str(file)} for file in (files / "verification").glob("*.bin")}
    config["precision"], config["recognizers"]["dlib"] = "fp32", {"weights": "dlib"}
    score_files = [f"results/scores/benchmarks/{name}/dlib.csv" for name in config["benchmarks"]]
    run_snakemake(
        tmp_path, *expected, *score_files, *(f"results/datasets/{name}" for name in config["datasets"]), config=config
    )

    for file, embeddings in expected.items():
        assert_close(np.load(tmp_path / file), embeddings)
    for name, weights in generators.items():
        (row,) = FaceSet(tmp_path / "results/datasets" / name).iter_rows()
        renderer = Renderer.from_weights(weights, SampledDataset(generator=name, realign=False), 0, locator)
        ((image, _),) = renderer.render(torch.tensor([row["w"]]), renderer.editable.sample_inputs([row["stream"]])[1])
        assert np.abs(np.asarray(image, int) - decode_image(row["full"])).max() <= 1
    for layout in (files / "recordio").iterdir():
        actual_digests = [
            hashlib.sha256(image).hexdigest()
            for image in FaceSet(tmp_path / "results/datasets" / layout.name).iter_encoded()
        ]
        assert actual_digests == pd.read_csv(layout / "expected.csv")["sha256"].tolist()
    for file in score_files:
        pairs = pd.read_csv(tmp_path / file)
        assert pairs["same"].tolist() == pd.read_csv(files / "verification/expected.csv")["same"].tolist()
        assert pairs["score"][pairs["same"]].min() > pairs["score"][~pairs["same"]].max()
