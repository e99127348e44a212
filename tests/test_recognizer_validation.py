"""The validation of a pretrained recognizer on the packaged faces."""

import pytest
import torch

from checkpoints import save_patch_model
from support import TINY_RECOGNIZER, run_snakemake
from synthfaces.core.errors import StudyError
from synthfaces.io.models.embedder import Embedder
from synthfaces.io.models.preprocessing import Preprocessing
from synthfaces.methods.recognizers.validation import validate_recognizer
from synthfaces.networks.iresnet import IResNet
from synthfaces.networks.shapes import IResNetShape


def test_wrong_pixel_range_error_suggests_correct_range(shared, runtime):
    validate_recognizer(Embedder(shared / "models/edgeface_xs.safetensors", runtime, Preprocessing()))
    with pytest.raises(StudyError, match=r"edgeface_xs\.safetensors has an equal error rate .* With pixels: -1\.\.1"):
        validate_recognizer(
            Embedder(shared / "models/edgeface_xs.safetensors", runtime, Preprocessing(pixels="0..255"))
        )


def test_untrained_known_architecture_is_rejected(runtime, tmp_path):
    torch.save(IResNet(IResNetShape(depth=18)).state_dict(), tmp_path / "backbone.pth")
    with pytest.raises(StudyError, match="far too high for a trained IResNet-18"):
        validate_recognizer(Embedder(tmp_path / "backbone.pth", runtime, Preprocessing()))


def test_weak_unknown_model_passes_and_synthfaces_model_is_skipped(runtime, tmp_path, caplog):
    save_patch_model(tmp_path / "pixels.onnx")
    IResNet(IResNetShape(**TINY_RECOGNIZER)).save(tmp_path / "native.safetensors")
    with caplog.at_level("INFO"):
        for name in "pixels.onnx", "native.safetensors":
            validate_recognizer(Embedder(tmp_path / name, runtime, Preprocessing()))
    assert ("pixels.onnx has an EER" in caplog.text, "native.safetensors" in caplog.text) == (True, False)


def test_chance_level_judge_fails_study_unless_check_is_false(tmp_path):
    save_patch_model(tmp_path / "constant.onnx", factor=0)
    target, config = "results/embeddings/orl/constant.npy", {"datasets": {"orl": {"path": "orl:test"}}}
    output = run_snakemake(
        tmp_path, target, config=config | {"recognizers": {"constant": {"weights": "constant.onnx"}}}, check=False
    )
    assert "constant.onnx has an equal error rate of 50.0%" in output
    assert "no better than chance" in output
    run_snakemake(
        tmp_path, target, config=config | {"recognizers": {"constant": {"weights": "constant.onnx", "check": False}}}
    )
    assert (tmp_path / target).exists()
