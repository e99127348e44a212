"""Sampling and auditing stored decoders. test_released_files.py tests their export from checkpoints."""

import zipfile

import pytest
import torch

from sampling_checks import assert_sample_is_independent_of_batch
from support import ROOT
from synthfaces.core.errors import StudyError
from synthfaces.methods.generators.loading import load_generator
from synthfaces.methods.generators.outputs import convert_to_grayscale
from synthfaces.study.lineage import trace_dataset_origin
from synthfaces.study.validation import load_study


@pytest.fixture
def model_directory(tmp_path):
    with zipfile.ZipFile(ROOT / "tests/released-ecc635a.zip") as archive:
        (tmp_path / "decoder").write_bytes(archive.read("decoder.safetensors"))
    return tmp_path


@torch.no_grad()
def test_grayscale_conversion_includes_grain(model_directory):
    def get_channel_range(decoder):
        images = decoder(torch.randn(8, 2), torch.zeros(8, dtype=torch.long))
        return (images.amax(dim=1) - images.amin(dim=1)).max()

    decoder = load_generator(model_directory / "decoder")
    assert get_channel_range(convert_to_grayscale(decoder)) < 1e-5
    assert get_channel_range(decoder) > 0.1


def test_sample_is_independent_of_batch(model_directory, locator):
    assert_sample_is_independent_of_batch(model_directory / "decoder", 3, locator)


def test_lineage_includes_training_set_of_recognizer():
    config = {
        "datasets": {"a": {"path": "orl:train"}, "b": {"path": "orl:test"}, "made": {"generator": "decoder"}},
        "generators": {"decoder": {"train_on": "a", "conditioned_on": "own"}},
        "recognizers": {"own": {"train_on": "b"}},
    }
    assert trace_dataset_origin(load_study(config), "made").authentic == ["a", "b"]
    with pytest.raises(StudyError, match="conditioned_on: must name an IResNet"):
        load_study(config | {"recognizers": {"own": {"weights": "dlib"}}})
