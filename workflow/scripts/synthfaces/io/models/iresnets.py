"""Loads the IResNets of arcface_torch, ElasticFace, CurricularFace, MagFace, AdaFace, CVLFace and facexlib."""

import re
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

from synthfaces.core.errors import StudyError
from synthfaces.core.weights import read_weights, read_weights_kind
from synthfaces.io.models.checkpoints import (
    StateDict,
    extract_state_dict,
    load_state_dict,
    read_checkpoint,
    strip_prefix,
)
from synthfaces.io.models.preprocessing import Preprocessing
from synthfaces.networks.iresnet import IResNet, IResNetVariant
from synthfaces.networks.shapes import STAGE_BLOCK_COUNTS, IResNetShape

STEM_AND_HEAD_NAMES = {
    "input_layer.0": "conv1", "input_layer.1": "bn1", "input_layer.2": "prelu",
    "output_layer.0": "bn2", "output_layer.3": "fc", "output_layer.4": "features",
}  # fmt: skip
SUPPORTED_PROJECTS = "arcface_torch, ElasticFace, CurricularFace, MagFace, AdaFace, CVLFace or facexlib"


class TrainingConventions(NamedTuple):
    """The training settings of a project that its state dict does not record."""

    bgr: bool = False
    pixels: str = "-1..1"
    dropout: float = 0.4
    epsilon: float = 1e-5


CURRICULARFACE = CVLFACE = TrainingConventions()
ARCFACE_TORCH = TrainingConventions(dropout=0.0)
ADAFACE = TrainingConventions(bgr=True)
MAGFACE = TrainingConventions(bgr=True, pixels="0..1", epsilon=2e-5)
# TreB1eN's InsightFace_Pytorch, whose weights facexlib redistributes.
TREB1EN = TrainingConventions(bgr=True, dropout=0.6)


def _identify_project(tensors: StateDict) -> tuple[StateDict, IResNetVariant, TrainingConventions]:
    """Convert a state dict, and identify its project. Projects with the same layout differ in their key prefix."""
    if stripped := strip_prefix(tensors, "input_layer.0.weight"):
        state, variant = _convert_body_keys(stripped[1])
        if not variant.middle_norm:
            return state, variant, TREB1EN if variant.squeeze_excite else CURRICULARFACE
        conventions = CVLFACE if stripped[0].endswith("net.") else ADAFACE
        return state, variant, conventions._replace(dropout=TREB1EN.dropout) if variant.squeeze_excite else conventions
    if stripped := strip_prefix(tensors, "layer1.0.prelu.weight"):
        return stripped[1], IResNetVariant(), MAGFACE if "features" in stripped[0].split(".") else ARCFACE_TORCH
    raise KeyError


def load_iresnet(path: Path, preprocessing: Preprocessing | None = None, tensors: StateDict | None = None) -> IResNet:
    """Load an IResNet in eval mode. It takes RGB in [-1, 1], whatever its training input was.

    Args:
        path: A checkpoint of synthfaces or of one of `SUPPORTED_PROJECTS`.
        preprocessing: Overrides of the project's conventions.
        tensors: The state dict of `path`, if the caller has already read it.

    Raises:
        StudyError: If the file is not a supported IResNet.
    """
    preprocessing = preprocessing or Preprocessing()
    if read_weights_kind(path):
        state, settings = read_weights(path, "recognizer")
        shape = IResNetShape(**settings["shape"])
        variant, conventions = IResNetVariant(), TrainingConventions(dropout=shape.dropout)
    else:
        try:
            state, variant, conventions = _identify_project(tensors or extract_state_dict(read_checkpoint(path)))
            shape = _infer_shape(state)
        except (KeyError, IndexError, ValueError) as error:
            raise StudyError(f"{path} is not an IResNet in the format of {SUPPORTED_PROJECTS}") from error
    if preprocessing.is_bgr(conventions.bgr):
        state["conv1.weight"] = state["conv1.weight"].flip(1)
    shape = shape.model_copy(
        update={"dropout": conventions.dropout if preprocessing.dropout is None else preprocessing.dropout}
    )
    network = IResNet(shape, variant._replace(scaling=preprocessing.get_scaling(conventions.pixels)))
    for module in network.modules():
        if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
            module.eps = conventions.epsilon
    size = shape.embedding_size
    load_state_dict(
        network, {"features.weight": torch.ones(size), "features.bias": torch.zeros(size)} | state, path, "an IResNet"
    )
    return network.eval()


def _convert_body_keys(state: StateDict) -> tuple[StateDict, IResNetVariant]:
    """Convert keys from numbered blocks in one `body` module to arcface_torch's names."""
    middle_norm = "body.0.res_layer.2.running_mean" in state
    layer_names = ["bn1", "conv1", *["bn2"] * middle_norm, "prelu", "conv2", "bn3", "se"]
    block_names: list[str] = []
    stage, index = 1, 0
    while f"body.{len(block_names)}.res_layer.0.weight" in state:
        if block_names and f"body.{len(block_names)}.shortcut_layer.0.weight" in state:
            stage, index = stage + 1, 0
        block_names.append(f"layer{stage}.{index}")
        index += 1
    renamed = {}
    for key, value in state.items():
        if match := re.fullmatch(r"body\.(\d+)\.res_layer\.(\d|se_block)\.(.*)", key):
            layer = layer_names[int(match[2])] if match[2].isdigit() else "se"
            renamed[f"{block_names[int(match[1])]}.{layer}.{match[3]}"] = value
        elif match := re.fullmatch(r"body\.(\d+)\.shortcut_layer\.(.*)", key):
            renamed[f"{block_names[int(match[1])]}.downsample.{match[2]}"] = value
        elif (layer := key.rpartition(".")[0]) in STEM_AND_HEAD_NAMES:
            renamed[key.replace(layer, STEM_AND_HEAD_NAMES[layer])] = value
    return renamed, IResNetVariant(middle_norm, "layer1.0.se.fc1.weight" in renamed, first_projection=False)


def _infer_shape(state: StateDict) -> IResNetShape:
    block_counts = tuple(
        len({key.split(".")[1] for key in state if key.startswith(f"layer{stage}.")}) for stage in range(1, 5)
    )
    width = len(state["conv1.weight"])
    embedding_size, input_features = state["fc.weight"].shape
    return IResNetShape.model_validate(
        {
            "depth": {counts: depth for depth, counts in STAGE_BLOCK_COUNTS.items()}[block_counts],
            "width": width,
            "input_size": 16 * round((input_features / (8 * width)) ** 0.5),
            "embedding_size": embedding_size,
        }
    )
