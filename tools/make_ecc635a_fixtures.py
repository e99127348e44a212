# mypy: ignore-errors
"""Write tests/released-ecc635a.zip. This script uses the API of commit ecc635a, and runs only against that commit.

    mkdir old && git archive ecc635a workflow/scripts | tar -x -C old
    PYTHONPATH=old/workflow/scripts python tools/make_ecc635a_fixtures.py tests/released-ecc635a.zip

The archive contains:

    set/, gray/             a face set of 12 procedural images with 3 identities, in RGB and in grayscale
    calibration.npz         a calibration on random embeddings; calibration.json has its thresholds
    trainings.json          each training's settings, inputs, method version, defaults and checkpoint steps
    NAME.safetensors        the weights after an uninterrupted training
    NAME/STEP/              that training's checkpoint at STEP; the last one is finished
    decoder_samples.npz     latents, labels, grain coefficients and the decoder's images for them
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pandas as pd
import torch
from PIL import Image
from synthfaces.core.pictures import decode, encode
from synthfaces.core.training.checkpoints import Checkpoints
from synthfaces.core.training.loop import TrainingFolders
from synthfaces.core.training.monitor import LiveView

from synthfaces.core.faceset import write_faceset
from synthfaces.methods import Job
from synthfaces.methods.generators.loading import load_generator
from synthfaces.methods.generators.stylegan import WarmStartStage
from synthfaces.methods.registry import KINDS, methods_of
from synthfaces.privacy.calibration import calibrate

METHODS = {name: method for kind in KINDS for name, method in methods_of(kind).items()} | {"warm_start": WarmStartStage}
COMMON = {"train_on": "set", "epochs": 2, "batch_size": 6}
IRESNET = COMMON | {"depth": 18, "width": 1, "input_size": 16, "embedding_size": 8, "learning_rate": 1e-3, "scale": 8}
SHAPE = {"resolution": 16, "latent_size": 4, "style_size": 4, "mapping_layers": 1, "channel_max": 2}
WARM_START = {"epochs": 2, "batch_size": 6}
# Both penalties run before and after the checkpoint, and ADA's p and the margin change.
GAN = COMMON | SHAPE | {"r1_interval": 2, "path_length_interval": 2, "ada": {"target": 0, "ramp_kimg": 0.2}}
IDNET = GAN | {"id3": "sgd", "warm_start": WARM_START, "identity": {"margin_epochs": 0.5}}
CODES = {"train_on": "set", "conditioned_on": "sgd", "resolution": 16, "identity_size": 2, "latent_size": 2}
REGRESSOR = {"train_on": "set", "labeller": "x", "width": 1, "input_size": 16, "epochs": 4, "degraded_copies": 0}
# Each training's method, settings, input models and checkpoint steps.
TRAININGS = {
    "sgd": ("iresnet", IRESNET, {}, [2, 4]),
    "adamw": ("iresnet", IRESNET | {"optimiser": "adamw"}, {}, [2, 4]),
    "muon": ("iresnet", IRESNET | {"optimiser": "muon"}, {}, [2, 4]),
    "warm_start": ("warm_start", {"train_on": "set", "shape": SHAPE, "warm_start": WARM_START}, {}, [2, 4]),
    "sface": ("stylegan", GAN, {}, [2, 4]),
    "idnet": ("stylegan", IDNET, {"id3": "sgd", "first_stage": "warm_start"}, [2, 4]),
    # Grayscale halves its checkpoints' size.
    # Step 1 is in the ramp-up of the adversarial weight, and step 8 in the decay of the learning rate.
    "deformer": (
        "deformer",
        CODES | {"train_on": "gray", "width": 8, "steps": 11, "batch_size": 6, "learning_rate": 1e-3},
        {"conditioned_on": "sgd"},
        [1, 8, 11],
    ),
    "regressor": ("faceqnet_style", REGRESSOR, {}, [2, 4]),
    "decoder": ("decoder", COMMON | CODES | {"channel_max": 2}, {"conditioned_on": "sgd"}, [2, 4]),
}


def write_inputs(directory):
    rng, rows = np.random.default_rng(0), []
    for identity in "abc":
        pattern = rng.integers(40, 216, (4, 4, 3)).repeat(4, axis=0).repeat(4, axis=1)
        for index in range(4):
            image = Image.fromarray((pattern + rng.integers(-40, 40, pattern.shape)).astype(np.uint8))
            rows.append({"image": encode(image), "identity": identity, "name": f"{identity}/{index}.png"})
    write_faceset(directory / "set", rows, 16)
    write_faceset(directory / "gray", [row | {"image": encode(decode(row["image"]).convert("L"))} for row in rows], 16)
    measures = pd.DataFrame(rng.random((len(rows), 4)), columns=["yaw", "pitch", "roll", "uniformity"])
    measures.to_parquet(directory / "measures.parquet")


def write_calibration(directory):
    rng, labels = np.random.default_rng(0), np.arange(20).repeat(4)
    embeddings = (rng.standard_normal((20, 32))[labels] + 0.6 * rng.standard_normal((80, 32))).astype(np.float32)
    calibration = calibrate(embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True), labels)
    calibration.save(directory / "calibration.npz")
    thresholds = {"image": calibration.image_threshold(99), "centroid": calibration.centre_threshold(99)}
    (directory / "calibration.json").write_text(json.dumps(thresholds))


def run_training(directory, name):
    method_name, settings, inputs, steps = TRAININGS[name]
    method = METHODS[method_name](**settings)
    files = {key: [directory / f"{model}.safetensors"] for key, model in inputs.items()}
    files |= {key: [directory / settings["train_on"]] for key in ("train_on", "unfiltered")}
    files["measures"] = [directory / "measures.parquet"]
    recognizers = dict.fromkeys(inputs, METHODS["iresnet"](method="iresnet", **IRESNET))
    job = Job(files, {"weights": directory / f"{name}.safetensors"}, recognizers, device="cpu", precision="fp32")
    if name == "regressor":
        # The labels are part of the checkpoint key. Integer embeddings make them identical on every CPU.
        labeller = SimpleNamespace(of_pictures=lambda images: np.array([np.ravel(image) for image in images], int))
        job.recognizer = lambda _: labeller
    save = Checkpoints.save

    def save_and_copy(checkpoints, trainer, step, curves):
        save(checkpoints, trainer, step, curves)
        if step in steps:
            shutil.copytree(checkpoints.folder, directory / name / str(step))

    with tempfile.TemporaryDirectory() as scratch, patch.object(Checkpoints, "save", save_and_copy):
        view = LiveView(Path(scratch, "view"), lambda *_: None)
        job.training_folders = lambda: TrainingFolders(view, Path(scratch, "checkpoints"), 0)
        method.train(job)
    record = {"method": method_name, "settings": settings, "inputs": inputs, "steps": steps}
    return record | {"version": method.version, "resolved_settings": method.model_dump(mode="json")}


@torch.no_grad()
def write_decoder_samples(directory):
    torch.manual_seed(0)
    decoder, z, labels = load_generator(directory / "decoder.safetensors"), torch.randn(3, 2), torch.arange(3)
    *noise, grain = decoder.synthesis.stored_noise()
    grain = torch.randn(3, *grain.shape)
    images = decoder(z, labels, [*noise, grain])
    np.savez(directory / "decoder_samples.npz", z=z, labels=labels, grain=grain, images=images)


def main(archive):
    with tempfile.TemporaryDirectory() as temporary:
        directory = Path(temporary)
        write_inputs(directory)
        write_calibration(directory)
        trainings = {name: run_training(directory, name) for name in TRAININGS}
        (directory / "trainings.json").write_text(json.dumps(trainings, indent=1))
        write_decoder_samples(directory)
        (directory / "README").write_text(__doc__)
        shutil.make_archive(archive.with_suffix(""), "zip", directory)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
