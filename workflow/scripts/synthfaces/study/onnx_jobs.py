"""Identifies the jobs whose model runs in onnxruntime. They can use a GPU only with its CUDA provider.

The Snakefile imports this module, so it imports neither onnx nor onnxruntime.
"""

from collections.abc import Mapping
from functools import cache
from importlib.metadata import distributions
from pathlib import Path

from synthfaces.core.formats import ONNX_START
from synthfaces.methods import Method
from synthfaces.methods.quality import OnnxQuality
from synthfaces.methods.recognizers import PretrainedRecognizer
from synthfaces.study.settings import Study
from synthfaces.study.user_files import get_weights_file


@cache
def has_cuda_provider() -> bool:
    """Return whether this interpreter's environment has the GPU build of onnxruntime."""
    return any(distributions(name="onnxruntime-gpu"))


def is_onnx_model(method: Method | None) -> bool:
    """Return whether `method` runs an ONNX file, by its header, or by its suffix until it is downloaded."""
    if not isinstance(method, PretrainedRecognizer):
        return isinstance(method, OnnxQuality)
    if not (weights_file := get_weights_file(method)):
        return False
    if not Path(weights_file).is_file():
        return weights_file.endswith(".onnx")
    with open(weights_file, "rb") as file:
        header = file.read(10)
    # A safetensors file starts with the length of its JSON header, whose first byte can have the same value.
    return header.startswith(ONNX_START) and header[8:] != b'{"'


def runs_onnx_model(study: Study, wildcards: Mapping[str, str]) -> bool:
    """Return whether the quality algorithm or the recognizer that a job's `wildcards` name is an ONNX model."""
    if "algorithm" in wildcards:
        return is_onnx_model(study.quality.algorithms[wildcards["algorithm"]])
    is_training = "section" in wildcards
    return not is_training and is_onnx_model(study.recognizers.get(wildcards.get("judge") or wildcards.get("name", "")))
