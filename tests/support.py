"""Helpers that several test modules share."""

import json
import os
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import torch
import yaml
from PIL import Image

from synthfaces.core.faceset import FaceSet, write_faceset
from synthfaces.core.images import encode_png
from synthfaces.evaluation.embeddings import l2_normalize
from synthfaces.privacy.calibration import fit_calibration
from synthfaces.privacy.matching import AuditedFaces, SourceIndex, find_matches
from synthfaces.privacy.null_model import fit_null_model
from synthfaces.training.loop import TrainingDirectories
from synthfaces.training.monitor import LiveView

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared"
TINY_GENERATOR = {
    "resolution": 32,
    "latent_size": 8,
    "style_size": 32,
    "mapping_layers": 2,
    "mapping_rate": 0.3,
    "channel_base": 256,
    "channel_max": 24,
}
TINY_RECOGNIZER = {"depth": 18, "width": 4, "input_size": 32, "embedding_size": 32}


def create_training_directories(directory, checkpoint_seconds=600):
    return TrainingDirectories(LiveView(directory / "live", _skip_plot), directory / "checkpoints", checkpoint_seconds)


def write_files(directory, files):
    """Write `files`, a mapping from relative paths to bytes, under `directory`, and return `directory`."""
    for name, data in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(data)
    return directory


def _skip_plot(curves, path):
    pass


def generate_reference_weights(spec_path, key="entries"):
    """Generate the deterministic state dict that the JSON file of a reference network specifies."""
    spec, state = json.loads(spec_path.read_text()), {}
    for entry in spec[key]:
        if "values" in entry:
            values = np.reshape(entry["values"], entry["shape"])
        else:
            rng = np.random.RandomState(zlib.crc32(f"{spec['salt']}:{entry['key']}".encode()))
            values = rng.standard_normal(entry["shape"]) * entry["std"] + entry["mean"]
        state[entry["key"]] = torch.from_numpy(np.asarray(values).astype(entry["dtype"]))
    return state


def load_tensors(path):
    """Load an `.npz` file, with its numeric arrays converted to tensors."""
    with np.load(path) as archive:
        return {key: array if array.dtype.kind == "U" else torch.as_tensor(array) for key, array in archive.items()}


def assert_close(actual, expected, tolerance=1e-4):
    """Assert that the maximum absolute error is at most `tolerance` times the largest expected magnitude."""
    actual, expected = torch.as_tensor(actual).detach().cpu().double(), torch.as_tensor(expected).cpu().double()
    assert actual.squeeze().shape == expected.squeeze().shape
    assert (actual.squeeze() - expected.squeeze()).abs().max() <= tolerance * expected.abs().max()


def create_clustered_embeddings(identities, images, spread=0.6, size=64, seed=0):
    """Return float32 unit embeddings (N, size) around a random centroid per identity, and their labels (N,)."""
    rng = np.random.default_rng(seed)
    labels = np.repeat(np.arange(identities), images)
    embeddings = rng.standard_normal((identities, size))[labels] + spread * rng.standard_normal((len(labels), size))
    return l2_normalize(embeddings).astype(np.float32), labels


def build_source_index(embeddings, labels):
    statistics = fit_calibration(embeddings, labels), fit_null_model(embeddings, labels)
    return SourceIndex(embeddings, np.ones(len(labels), bool), *statistics)


def match_rows(embeddings, labels, source, percentile=99):
    return find_matches(AuditedFaces.from_rows(embeddings, labels), source, percentile)


def create_noise_faceset(directory, identities, size=16, seed=0):
    """Write and open a face set of random images, with one row per entry of `identities`."""
    rng = np.random.default_rng(seed)
    rows = (
        {
            "image": encode_png(Image.fromarray(rng.integers(256, size=(size, size, 3), dtype=np.uint8))),
            "identity": str(identity),
            "name": f"{identity}/{row}.png",
        }
        for row, identity in enumerate(identities)
    )
    write_faceset(directory, rows, size)
    return FaceSet(directory)


def run_snakemake(directory, *flags, config=None, root=ROOT, check=True):
    """Run the workflow in `directory`, and return its output. Assert that it succeeds if `check`, else fails."""
    if config is not None:
        (directory / "study.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    command = [sys.executable, "-m", "snakemake", "--cores", "2", "--directory", directory, *flags]
    if (directory / "study.yaml").exists():
        command += ["--configfile", directory / "study.yaml"]
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    process = subprocess.run(
        command, cwd=root, env=os.environ | {"PATH": path}, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    assert (process.returncode == 0) == check, process.stdout[-6000:]
    return process.stdout


def read_code_block(page, language):
    """Return the first code block in `language` on `page` of the manual."""
    return (ROOT / "docs" / page).read_text().split(f"```{language}\n")[1].split("```")[0]
