"""A model that synthfaces trained is detected in every format, and cannot clear a set."""

import onnx
import pytest

from support import TINY_RECOGNIZER, write_files
from synthfaces.cli.audit import build_audit_config
from synthfaces.core.formats import is_own_model
from synthfaces.io.models.runtimes import export_onnx
from synthfaces.networks.iresnet import IResNet
from synthfaces.networks.shapes import IResNetShape
from synthfaces.study.lineage import list_independent_judges
from synthfaces.study.validation import load_study


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    directory = write_files(
        tmp_path_factory.mktemp("models"), {f"{name}/1.png": b"" for name in ("real", "fake", "other")}
    )
    IResNet(IResNetShape(**TINY_RECOGNIZER)).save(directory / "ours.safetensors")
    export_onnx(directory / "ours.safetensors", directory / "ours.onnx")
    for name, has_marker, has_node_metadata in ("stripped", 1, 0), ("legacy", 0, 1), ("foreign", 0, 0):
        model = onnx.load(directory / "ours.onnx")
        for proto in [model] * (not has_marker) + [model.graph, *model.graph.node] * (not has_node_metadata):
            proto.ClearField("metadata_props")
        onnx.save(model, directory / f"{name}.onnx")
    return directory


@pytest.mark.parametrize("name", ["ours.safetensors", "ours.onnx", "stripped.onnx", "legacy.onnx", "foreign.onnx"])
def test_native_model_is_not_an_independent_judge(models, name):
    is_foreign = name == "foreign.onnx"
    assert is_own_model(models / name) != is_foreign
    config = build_audit_config(*(str(models / file_name) for file_name in ("real", "fake", name)), models / "results")
    assert bool(list_independent_judges(load_study(config), "synthetic")) == is_foreign
    config["recognizers"]["judge"] = {"weights": str(models / name)}
    assert bool(list_independent_judges(load_study(config), "synthetic")) == is_foreign
    config["datasets"]["other"] = {"path": str(models / "other")}
    config["recognizers"]["judge"]["trained_on"] = "other"
    assert list_independent_judges(load_study(config), "synthetic") == ["judge"]
