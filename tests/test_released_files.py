"""Files that earlier releases stored must open, and their trainings must resume.

released-0.2.0.zip has the configs of commit 1580b28, and its trainings on random images.
tools/make_ecc635a_fixtures.py describes released-ecc635a.zip.
"""

import json
import shutil
import zipfile
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import yaml
from safetensors.torch import load_file

from support import ROOT, create_training_directories
from synthfaces.core.errors import StudyError
from synthfaces.core.faceset import FaceSet
from synthfaces.core.weights import read_weights, write_weights
from synthfaces.io.models.iresnets import load_iresnet
from synthfaces.methods import Job
from synthfaces.methods.generators.loading import load_generator
from synthfaces.methods.generators.stylegan import WarmStartStage
from synthfaces.methods.quality.regressor import QualityRegressor
from synthfaces.methods.registry import KINDS, get_registered_methods
from synthfaces.privacy.calibration import Calibration
from synthfaces.study import jobs
from synthfaces.study.settings import Study
from synthfaces.training.monitor import TrainingMonitor

REGISTERED_METHODS = {name: method for kind in KINDS for name, method in get_registered_methods(kind).items()} | {
    "warm_start": WarmStartStage
}
ECC635A_ARCHIVE = ROOT / "tests/released-ecc635a.zip"
TRAININGS = json.loads(zipfile.Path(ECC635A_ARCHIVE, "trainings.json").read_text())
UNFINISHED_CHECKPOINTS = [
    (name, step) for name in TRAININGS if name != "decoder" for step in TRAININGS[name]["steps"][:-1]
]
# The bound on `resume_training`'s error. Another CPU's rounding is below it, and lost optimizer state above it.
# Adam normalizes the gradient of a bias before a batch norm, which is pure rounding noise, so three bounds are wider.
RESUME_TOLERANCES = dict.fromkeys(TRAININGS, 0.02) | dict.fromkeys(["adamw", "muon", "regressor"], 0.15)
# These are fitted after the last step, and each row is an eigenvector whose sign depends on the CPU.
EIGENVECTOR_KEYS = "synthesis.grain", "mapping.latent_axes", "mapping.axes"
# The method and the input models of each training of version 0.2.0.
TRAININGS_0_2 = {
    "recognizer": ("iresnet", {}),
    "warm_start": ("warm_start", {}),
    "generator": ("stylegan", {"id3": "recognizer", "first_stage": "warm_start"}),
    "decoder": ("decoder", {"conditioned_on": "recognizer"}),
}


@pytest.fixture(scope="module")
def ecc635a(tmp_path_factory):
    shutil.unpack_archive(ECC635A_ARCHIVE, directory := tmp_path_factory.mktemp("ecc635a"))
    return directory


@pytest.fixture
def version_0_2(tmp_path):
    shutil.unpack_archive(ROOT / "tests/released-0.2.0.zip", tmp_path)
    return tmp_path


@pytest.fixture
def executed_steps(monkeypatch):
    steps, record_step = [], TrainingMonitor.record_step
    monkeypatch.setattr(
        TrainingMonitor,
        "record_step",
        lambda self, step, *args, **kwargs: (steps.append(step), record_step(self, step, *args, **kwargs)),
    )
    return steps


def run_job(method, archive, dataset, inputs, work_directory):
    """Run `method`'s training job with the checkpoints in `work_directory`, and return the weights that it writes."""
    files = {key: [archive / f"{model}.safetensors"] for key, model in inputs.items()}
    files |= {"train_on": [archive / dataset], "unfiltered": [archive / dataset]}
    files["measures"] = [archive / "measures.parquet"]
    recognizers = dict.fromkeys(inputs, REGISTERED_METHODS["iresnet"](method="iresnet", train_on="set"))
    job = Job(files, {"weights": work_directory / "weights"}, recognizers, device="cpu", precision="fp32")
    job.get_training_directories = lambda: create_training_directories(work_directory)
    if isinstance(method, REGISTERED_METHODS["faceqnet_style"]):
        labeller = SimpleNamespace(embed_images=lambda images: np.array([np.ravel(image) for image in images], int))
        job.load_recognizer = lambda _: labeller
    method.train(job)
    return load_file(work_directory / "weights")


def copy_checkpoint(archive, name, step, work_directory):
    (path,) = shutil.copytree(archive / name / str(step), work_directory / "checkpoints").iterdir()
    return path


def train_ecc635a(archive, name, work_directory, **changes):
    training = TRAININGS[name]
    method = REGISTERED_METHODS[training["method"]](**training["settings"] | changes)
    return run_job(method, archive, training["settings"]["train_on"], training["inputs"], work_directory)


def train_0_2(archive, name, **changes):
    settings, (method_name, inputs) = yaml.safe_load((archive / "settings.yaml").read_text()), TRAININGS_0_2[name]
    if name == "warm_start":
        method = REGISTERED_METHODS["stylegan"](**settings["generator"]).get_first_stage()
    else:
        method = REGISTERED_METHODS[method_name](**settings[name] | changes)
    return run_job(method, archive, "set", inputs, archive / name)


def assert_same_weights(actual, expected):
    """Compare eigenvector matrices by the covariance that they generate."""
    assert actual.keys() == expected.keys()
    for key, value in expected.items():
        if key in EIGENVECTOR_KEYS:
            covariance = value.T @ value
            assert (actual[key].T @ actual[key] - covariance).norm() <= 1e-3 * covariance.norm(), key
        else:
            torch.testing.assert_close(actual[key], value)


def resume_training(archive, name, step, work_directory, keep_optimizers=True):
    """Return the distance from the uninterrupted training's final parameters, relative to their change since `step`."""
    start, metadata = read_weights(path := copy_checkpoint(archive, name, step, work_directory), "checkpoint")
    if not keep_optimizers:
        write_weights(path, "checkpoint", {k: v for k, v in start.items() if k.startswith("model/")}, metadata)
    train_ecc635a(archive, name, work_directory)
    last_step = TRAININGS[name]["steps"][-1]
    actual, expected = (
        load_file(next(directory.glob(f"*-{last_step}.safetensors")))
        for directory in (path.parent, archive / name / str(last_step))
    )
    assert actual.keys() == expected.keys()
    # Running statistics change faster than parameters and do not depend on the optimizer, so they would mask an error.
    buffers = ("running_mean", "running_var", "num_batches_tracked", "w_avg", "recent", "path_length_mean")
    keys = [key for key in expected if key.startswith("model/") and not key.endswith(buffers)]
    error, update = (torch.cat([(state[key] - expected[key]).flatten() for key in keys]) for state in (actual, start))
    return (error.norm() / update.norm()).item()


def test_ecc635a_face_set_and_calibration_open(ecc635a):
    faceset = FaceSet(ecc635a / "set")
    assert (faceset.identities, next(faceset.crops(1)).shape) == (list("abc"), (12, 16, 16, 3))
    calibration = Calibration.load(ecc635a / "calibration.npz")
    thresholds = {"image": calibration.get_image_threshold(99), "centroid": calibration.get_centroid_threshold(99)}
    assert thresholds == pytest.approx(json.loads((ecc635a / "calibration.json").read_text()))


@pytest.mark.parametrize("name", TRAININGS)
def test_ecc635a_weights_open_and_are_not_retrained(ecc635a, runtime, executed_steps, tmp_path, name):
    loaders = {"iresnet": load_iresnet, "faceqnet_style": lambda path: QualityRegressor.load(path, runtime)}
    stored = load_file(path := ecc635a / f"{name}.safetensors")
    model = loaders.get(TRAININGS[name]["method"], load_generator)(path)
    torch.testing.assert_close(dict(model.state_dict()), stored, rtol=0, atol=0)
    checkpoint = copy_checkpoint(ecc635a, name, TRAININGS[name]["steps"][-1], tmp_path)
    assert_same_weights(train_ecc635a(ecc635a, name, tmp_path), stored)
    assert executed_steps == []
    assert {file.name.split(".")[0] for file in checkpoint.parent.iterdir()} == {checkpoint.stem}


@pytest.mark.parametrize(("name", "step"), UNFINISHED_CHECKPOINTS)
def test_ecc635a_checkpoint_resumes_to_uninterrupted_weights(ecc635a, executed_steps, tmp_path, name, step):
    error = resume_training(ecc635a, name, step, tmp_path / "complete")
    assert executed_steps == list(range(step, TRAININGS[name]["steps"][-1]))
    error_without_state = resume_training(ecc635a, name, step, tmp_path / "stripped", keep_optimizers=False)
    print(f"{name} from step {step}: error {error:.2g}, or {error_without_state:.2g} without optimizer state")
    assert error < RESUME_TOLERANCES[name] < error_without_state


@pytest.mark.parametrize("name", TRAININGS)
def test_defaults_of_ecc635a_change_only_with_version(name):
    """Its checkpoints do not record the defaults, so only the version can invalidate them."""
    training = TRAININGS[name]
    method, expected = REGISTERED_METHODS[training["method"]](**training["settings"]), training["resolved_settings"]
    assert method.version > training["version"] or method.model_dump(mode="json", include=set(expected)) == expected


@pytest.mark.parametrize("source", ["weights", "checkpoint"])
@torch.no_grad()
def test_ecc635a_decoder_generates_same_images(ecc635a, tmp_path, source):
    decoder = stored = load_generator(ecc635a / "decoder.safetensors")
    samples = {key: torch.from_numpy(value) for key, value in np.load(ecc635a / "decoder_samples.npz").items()}
    if source == "checkpoint":
        copy_checkpoint(ecc635a, "decoder", 4, tmp_path)
        train_ecc635a(ecc635a, "decoder", tmp_path)
        decoder = load_generator(tmp_path / "weights")
        for key in EIGENVECTOR_KEYS[:2]:
            rows = decoder.get_buffer(key)
            rows *= (rows * stored.get_buffer(key)).sum(dim=1, keepdim=True).sign()
    images = decoder(samples["z"], samples["labels"], [*decoder.synthesis.get_constant_noise()[:-1], samples["grain"]])
    torch.testing.assert_close(images, samples["images"], rtol=0, atol=1e-3)


def test_decoder_grain_setting_applies_without_training(ecc635a, tmp_path):
    copy_checkpoint(ecc635a, "decoder", 4, tmp_path)
    halved = train_ecc635a(ecc635a, "decoder", tmp_path, grain=0.35)["synthesis.grain"]
    stored = load_file(ecc635a / "decoder.safetensors")["synthesis.grain"]
    assert (halved.norm() / stored.norm()).item() == pytest.approx(0.5, rel=1e-3)


@pytest.mark.parametrize(("step", "changes"), [(2, {}), (2, {"epochs": 1}), (4, {"code_noise": 0.2})])
def test_decoder_without_matching_finished_checkpoint_gives_upgrade_step(ecc635a, tmp_path, step, changes):
    checkpoint = copy_checkpoint(ecc635a, "decoder", step, tmp_path)
    with pytest.raises(StudyError, match=r"can no longer be trained.*method: deformer.*weights: FILE"):
        train_ecc635a(ecc635a, "decoder", tmp_path, **changes)
    assert checkpoint.exists() and not (tmp_path / "weights").exists()


def test_0_2_face_set_opens(version_0_2):
    faceset = FaceSet(version_0_2 / "set")
    assert (faceset.identities, next(faceset.crops(1)).shape) == (list("abc"), (12, 16, 16, 3))


@pytest.mark.parametrize("name", TRAININGS_0_2)
def test_0_2_weights_open_and_are_not_retrained(version_0_2, executed_steps, name):
    stored = load_file(path := version_0_2 / f"{name}.safetensors")
    model = (load_iresnet if name == "recognizer" else load_generator)(path)
    torch.testing.assert_close(dict(model.state_dict()), stored, rtol=0, atol=0)
    assert_same_weights(train_0_2(version_0_2, name), stored)
    assert executed_steps == []


@pytest.mark.parametrize("name", ["recognizer", "generator"])
def test_0_2_checkpoint_resumes(version_0_2, executed_steps, name):
    train_0_2(version_0_2, name, epochs=2)
    assert executed_steps == [3, 4, 5]


def test_0_2_configs_parse_and_keep_warm_start_names(version_0_2):
    paths = (version_0_2 / "config").glob("*.yaml")
    studies = {path.stem: Study(**yaml.safe_load(path.read_text())) for path in paths}
    assert len(studies) == 6
    assert ("warm_starts", "orl-bce8c8") in jobs.get_trained_models(studies["config"])
