"""Loading of EdgeFace's dense, low-rank and quantized checkpoints."""

import pytest
import timm
import torch
from torch import nn

from synthfaces.core.errors import StudyError
from synthfaces.io.models.embedder import load_recognizer
from synthfaces.io.models.preprocessing import Preprocessing


def factorize_linear_layers(model):
    for parent in list(model.modules()):
        for name, layer in parent.named_children():
            if isinstance(layer, nn.Linear):
                factors = {
                    "linear1": nn.Linear(layer.in_features, 9, bias=False),
                    "linear2": nn.Linear(9, layer.out_features),
                }
                setattr(parent, name, factorized := nn.Sequential())
                for key, factor in factors.items():
                    factorized.add_module(key, factor)
    return model


def quantize_linear_layers(model):
    return torch.ao.quantization.quantize_dynamic(model, {nn.Linear}, torch.qint8)


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("size", "convert"),
    [("xx_small", lambda m: m), ("small", factorize_linear_layers), ("x_small", quantize_linear_layers)],
)
def test_loaded_variant_matches_original_embeddings(tmp_path, size, convert):
    model = convert(timm.create_model(f"edgenext_{size}", num_classes=512, ls_init_value=0.5)).eval()
    torch.save(nn.ModuleDict({"model": model}).state_dict(), tmp_path / "weights.pt")
    recognizer = load_recognizer(tmp_path / "weights.pt", Preprocessing(), 1)
    images = torch.rand(3, 3, 112, 112) * 2 - 1
    assert recognizer[1:4] == (112, 512, "EdgeFace")
    assert torch.cosine_similarity(recognizer.network.eval()(images), model(images)).min() > 0.998


def test_unsupported_edgenext_error_names_file(tmp_path):
    torch.save(timm.create_model("edgenext_small", dims=(16, 32, 64, 128)).state_dict(), tmp_path / "other.pt")
    with pytest.raises(StudyError, match=r"other\.pt looks like EdgeFace"):
        load_recognizer(tmp_path / "other.pt", Preprocessing(), 1)
