"""Runs ONNX and Keras 2 models on torch tensors, and exports recognizers to ONNX."""

import json
from collections.abc import Callable
from functools import reduce
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from synthfaces.core.errors import StudyError
from synthfaces.core.formats import METADATA_KEY, make_format_header
from synthfaces.core.progress import log
from synthfaces.core.settings import suggest_choice
from synthfaces.io.models.iresnets import load_iresnet

CPU_PROVIDER = "CPUExecutionProvider"
CUDA_PROVIDER = "CUDAExecutionProvider"
GPU_BUILD_HINT = "for the GPU, replace onnxruntime with onnxruntime-gpu[cuda] (see docs/install.md)"
CUDA_LIBRARIES_HINT = "onnxruntime-gpu cannot load its CUDA libraries; install its extra [cuda] (see docs/install.md)"

ONNX_FORMAT_VERSION = 1

KerasConfig = dict[str, Any]
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "linear": lambda x: x,
    "relu": torch.relu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "softmax": lambda x: x.softmax(dim=-1),
}


class OnnxModel(nn.Module):
    """An onnxruntime session as a torch module, for a model with one image input.

    Args:
        path: The ONNX file.
        threads: The number of intra-op threads.
        device: A CUDA device selects the CUDA provider, if that is installed.
        output: The name of the output to return, by default the first.
    """

    def __init__(self, path: Path, threads: int, device: torch.device | None = None, output: str | None = None) -> None:
        import onnx
        import onnxruntime

        super().__init__()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 4
        gpu = device if device and device.type == "cuda" else None
        has_cuda_provider = CUDA_PROVIDER in onnxruntime.get_available_providers()
        providers: list[Any] = [CPU_PROVIDER]
        if gpu and has_cuda_provider:
            # The provider links to cuRAND, which torch does not load and which is not on the loader's search path.
            onnxruntime.preload_dlls()
            providers.insert(0, (CUDA_PROVIDER, {"device_id": gpu.index}))
        try:
            # onnx.load restricts external data to the model's directory.
            model = onnx.load(path, format="protobuf")
            self.session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers)
        except Exception as error:
            raise StudyError(f"{path} is not a usable ONNX model ({str(error)[:200]})") from error
        if gpu and CUDA_PROVIDER not in self.session.get_providers():
            hint = CUDA_LIBRARIES_HINT if has_cuda_provider else GPU_BUILD_HINT
            log.warning("%s runs on the CPU, which is far slower: %s", path, hint)
        (self.input_spec, *other_inputs), shape = self.session.get_inputs(), self.session.get_inputs()[0].shape
        if other_inputs or len(shape) != 4 or 3 not in (shape[1], shape[3]):
            raise StudyError(
                f"{path} is not a recognizer or quality model: expected one input of 3-channel images, got {shape}"
            )
        self.outputs = [output_spec.name for output_spec in self.session.get_outputs()]
        self.output = output or self.outputs[0]
        if self.output not in self.outputs:
            raise StudyError(f"{path} has no output '{output}'; {suggest_choice(self.output, self.outputs)}")
        self.channels_last = shape[1] != 3
        self.input_size = shape[2] if isinstance(shape[2], int) else 112
        self.batch_size = shape[0] if isinstance(shape[0], int) and shape[0] > 0 else None
        # Models converted from MXNet scale the pixels in their first two nodes.
        self.has_input_scaling = [
            node.op_type for node in model.graph.node if node.op_type not in ("Identity", "Constant")
        ][:2] in (["Sub", "Mul"], ["Sub", "Div"])
        if self.batch_size is None and not self._supports_batching():
            self.batch_size = 1
        try:
            self.embedding_size = self(torch.zeros(1, 3, self.input_size, self.input_size)).shape[1]
        except Exception as error:
            raise StudyError(f"{path} fails on an image of {self.input_size} px ({str(error)[:200]})") from error

    def _supports_batching(self) -> bool:
        """Test a dynamic batch axis. Some exports fix the size internally, and then fail or mix up the images."""
        pair = torch.rand(2, 3, self.input_size, self.input_size, generator=torch.Generator().manual_seed(0))
        pair *= 255 if self.has_input_scaling else 1
        try:
            batched, unbatched = self(pair), torch.cat([self(image) for image in pair.split(1)])
        # onnxruntime's exceptions have no common base class.
        except Exception:
            return False
        return batched.shape == unbatched.shape and bool((batched - unbatched).norm() <= 0.02 * unbatched.norm())

    def forward(self, images: Tensor) -> Tensor:
        """Map images (N, 3, size, size), in the model's own value range, to float32 outputs (N, D)."""
        pixels = (images.permute(0, 2, 3, 1) if self.channels_last else images).cpu().numpy()
        pixels = pixels.astype(np.float16 if "float16" in self.input_spec.type else np.float32)
        batch_size, outputs = self.batch_size or len(pixels), []
        for start in range(0, len(pixels), batch_size):
            padded = np.resize(pixels[start : start + batch_size], (batch_size, *pixels.shape[1:]))
            outputs.append(self.session.run([self.output], {self.input_spec.name: padded})[0].reshape(batch_size, -1))
        return torch.from_numpy(np.concatenate(outputs)[: len(pixels)]).float().to(images.device)


def export_onnx(weights: Path, output_path: Path) -> None:
    """Export an IResNet with a dynamic batch axis, the input `data` and the output `embedding`."""
    network = load_iresnet(weights)
    example = torch.zeros(2, 3, network.shape.input_size, network.shape.input_size)
    program = torch.onnx.export(
        network,
        (example,),
        input_names=["data"],
        output_names=["embedding"],
        dynamic_shapes=({0: "batch"},),
        verbose=False,
    )
    assert program
    # The marker prevents the export from counting as an independent judge; see `core.formats`.
    program.model.metadata_props[METADATA_KEY] = json.dumps(make_format_header("recognizer", ONNX_FORMAT_VERSION))
    program.save(output_path, external_data=False)


def _apply_window_op(
    x: Tensor, config: KerasConfig, window: list[int], operation: Callable[[Tensor], Tensor], fill: float = 0
) -> Tensor:
    """Apply an NCHW `operation` to an NHWC tensor. As in Keras, `same` puts the odd padding pixel at the end."""
    x = x.permute(0, 3, 1, 2)
    if config["padding"] == "same":
        paddings = [max(0, k - (n % s or s)) for n, k, s in zip(x.shape[2:], window, config["strides"], strict=True)]
        x = F.pad(x, [side for total in paddings[::-1] for side in (total // 2, total - total // 2)], value=fill)
    return operation(x).permute(0, 2, 3, 1)


def _run_layer(class_name: str, config: KerasConfig, weights: dict[str, Tensor], inputs: list[Tensor]) -> Tensor:
    x, activate = inputs[0], ACTIVATIONS[config.get("activation", "linear")]
    match class_name:
        case "Conv2D" if set(config.get("dilation_rate", [1])) == {1}:
            kernel, bias = weights["kernel"].permute(3, 2, 0, 1), weights.get("bias")
            window, strides = config["kernel_size"], config["strides"]
            return activate(_apply_window_op(x, config, window, lambda x: F.conv2d(x, kernel, bias, strides)))
        case "Dense":
            return activate(x @ weights["kernel"] + weights.get("bias", 0))
        case "BatchNormalization":
            scale = weights.get("gamma", 1) * torch.rsqrt(weights["moving_variance"] + config["epsilon"])
            return (x - weights["moving_mean"]) * scale + weights.get("beta", 0)
        case "MaxPooling2D":
            window = config["pool_size"]
            return _apply_window_op(x, config, window, lambda x: F.max_pool2d(x, window, config["strides"]), -torch.inf)
        case "AveragePooling2D" if config["padding"] == "valid":
            return _apply_window_op(x, config, [], lambda x: F.avg_pool2d(x, config["pool_size"], config["strides"]))
        case "ZeroPadding2D":
            return F.pad(x, [0, 0, *config["padding"][1], *config["padding"][0]])
        case "GlobalAveragePooling2D":
            return x.mean(dim=(1, 2), keepdim=config.get("keepdims", False))
        case "ReLU" if not config.get("negative_slope") and not config.get("threshold"):
            return x.clamp(0, config.get("max_value"))
        case "Activation" | "Dropout" | "InputLayer":
            return activate(x)
        case "Flatten" | "Reshape":
            return x.reshape(len(x), *config.get("target_shape", [-1]))
        case "Concatenate":
            return torch.cat(inputs, dim=config["axis"])
        case "Add" | "Multiply":
            # Keras broadcasts an input of lower rank by inserting axes after the batch axis.
            rank = max(tensor.ndim for tensor in inputs)
            expanded = [
                tensor.reshape(len(tensor), *[1] * (rank - tensor.ndim), *tensor.shape[1:]) for tensor in inputs
            ]
            return reduce(torch.add if class_name == "Add" else torch.mul, expanded)
    raise NotImplementedError(class_name)


def _decode_name(name: str | bytes) -> str:
    return name.decode() if isinstance(name, bytes) else name


class KerasModel:
    """An inference-only interpreter for a Keras model, with its weights on `device`.

    Keras itself would require an old TensorFlow release, and executes the code stored in Lambda layers.
    """

    def __init__(self, path: Path, device: torch.device) -> None:
        self.path = path
        self.weights: dict[str, dict[str, Tensor]] = {}
        try:
            with h5py.File(path) as file:
                self.model = json.loads(file.attrs["model_config"])
                for group_name in map(_decode_name, file["model_weights"].attrs["layer_names"]):
                    group = file["model_weights"][group_name]
                    for name in map(_decode_name, group.attrs["weight_names"]):
                        layer, _, weight_name = name.split(":")[0].rpartition("/")
                        tensor = torch.from_numpy(group[name][()]).to(device)
                        # A layer's group may have another name, and a nested model's group has many layers.
                        for key in layer, group_name:
                            self.weights.setdefault(key, {})[weight_name] = tensor
        except (OSError, KeyError, ValueError) as error:
            raise StudyError(f"{path} is not a complete Keras model in HDF5, or is damaged") from error

    @torch.inference_mode()
    def __call__(self, *inputs: Tensor) -> Tensor:
        """Return the model's first output. Image inputs are (N, H, W, C), as in Keras."""
        try:
            return self._run_graph(self.model, list(inputs))[0]
        except NotImplementedError as error:
            raise StudyError(f"{self.path} has a {error} layer of a type that synthfaces does not support") from error
        except (KeyError, ValueError, RuntimeError, TypeError, IndexError) as error:
            raise StudyError(f"{self.path} is not the expected Keras model ({error!r})") from error

    def _run_graph(self, layer: KerasConfig, inputs: list[Tensor]) -> list[Tensor]:
        class_name, config = layer["class_name"], layer["config"]
        if class_name == "Sequential":
            for sublayer in config if isinstance(config, list) else config["layers"]:
                inputs = self._run_graph(sublayer, inputs)
            return inputs
        if class_name not in ("Model", "Functional"):
            return [_run_layer(class_name, config, self.weights.get(config["name"], {}), inputs)]

        layers = {sublayer["name"]: sublayer for sublayer in config["layers"]}
        node_outputs = {(name, 0): [tensor] for (name, *_), tensor in zip(config["input_layers"], inputs, strict=True)}

        def evaluate_node(name: str, node_index: int, output: int, *_: Any) -> Tensor:
            if (name, node_index) not in node_outputs:
                # Node 0 of a nested model is its own definition.
                sources = layers[name]["inbound_nodes"][max(0, node_index - ("layers" in layers[name]["config"]))]
                node_inputs = [evaluate_node(*source) for source in sources]
                node_outputs[name, node_index] = self._run_graph(layers[name], node_inputs)
            return node_outputs[name, node_index][output]

        return [evaluate_node(*output) for output in config["output_layers"]]
