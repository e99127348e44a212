"""Loads generator networks, and implements the generator protocols for them.

It reads our own weights, the `.pkl` of StyleGAN2-ADA and IDnet, rosinality's `.pt`, and InterFaceGAN's StyleGAN 1.
"""

import io
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from synthfaces.core.errors import StudyError
from synthfaces.core.fusion import ValidatedFusion
from synthfaces.core.runtime import Runtime, copy_to_device
from synthfaces.core.weights import read_weights_kind
from synthfaces.io.models.checkpoints import (
    TENSOR_GLOBALS,
    StateDict,
    detect_checkpoint_format,
    extract_state_dict,
    load_state_dict,
    read_checkpoint,
    read_legacy_torch,
)
from synthfaces.io.models.pickles import UnpicklingStub, read_pickle
from synthfaces.methods.generators.decoder import network as decoder
from synthfaces.methods.generators.decoder.network import Decoder
from synthfaces.methods.generators.deformer import network as deformer
from synthfaces.methods.generators.deformer.network import Deformer
from synthfaces.methods.generators.protocols import ClassConditional, Editable
from synthfaces.networks.shapes import StyleGanShape
from synthfaces.networks.stylegan import StyleGan1, StyleGan2

GeneratorNetwork = StyleGan2 | Decoder | Deformer | StyleGan1
NETWORK_CLASSES: dict[str | None, type[Decoder | Deformer]] = {decoder.KIND: Decoder, deformer.KIND: Deformer}


class _EasyDict(dict[str, Any]):
    """Replaces dnnlib's EasyDict."""


SNAPSHOT_GLOBALS: dict[str, Any] = {
    # The original function would execute the source code that is pickled with each module.
    "torch_utils.persistence._reconstruct_persistent_obj": lambda module: module,
    "torch.storage._load_from_bytes": lambda data: read_legacy_torch(io.BytesIO(data)),
    **TENSOR_GLOBALS,
    "dnnlib.util.EasyDict": _EasyDict,
    "IDNet.loss.CosFace": UnpicklingStub,
}
# A GPU compiles StyleGAN2 after this many pixels, when a job is likely to be long enough to gain from it.
PIXELS_BEFORE_COMPILING = 20_000 * 128**2
ROSINALITY_NAMES = {
    "conv.weight": "weight",
    "conv.modulation.weight": "affine.weight",
    "conv.modulation.bias": "affine.bias",
    "noise.weight": "noise_strength",
    "activate.bias": "bias",
    "bias": "bias",
}


def _flatten_state(module: dict[str, Any], prefix: str = "") -> StateDict:
    state = module["state"]
    direct = {**state["_parameters"], **state["_buffers"]}
    tensors = {prefix + key: value for key, value in direct.items() if value is not None and key != "resample_filter"}
    for name, child in state["_modules"].items():
        tensors |= _flatten_state(child, f"{prefix}{name}.") if child is not None else {}
    return tensors


def _build_stylegan2(state: StateDict, path: Path, mapping_rate: float, clamp: float | None) -> StyleGan2:
    """Build a StyleGAN2 from `state`, inferring the architecture from the tensor shapes."""
    widths = {
        int(match[1]): len(v) for k, v in state.items() if (match := re.fullmatch(r"synthesis\.b(\d+)\.conv1\.bias", k))
    }
    style_size, inputs = state["mapping.fc0.weight"].shape
    classes = state["mapping.embed.weight"].shape[1] if "mapping.embed.weight" in state else 0
    shape = StyleGanShape.model_validate(
        {
            "resolution": max(widths),
            "latent_size": inputs - (style_size if classes else 0),
            "style_size": style_size,
            "mapping_layers": sum(bool(re.fullmatch(r"mapping\.fc\d+\.bias", key)) for key in state),
            "mapping_rate": mapping_rate,
            "channel_base": max(resolution * width for resolution, width in widths.items()),
            "channel_max": widths[4],
            "activation_clamp": clamp,
        }
    )
    generator = StyleGan2(shape, [str(label) for label in range(classes)])
    expected = generator.state_dict()
    state = {
        k: v.reshape(expected[k].shape) if k in expected and v.numel() == expected[k].numel() else v
        for k, v in state.items()
    }
    load_state_dict(generator, state, path, "a StyleGAN2 generator")
    return generator


def _load_snapshot(path: Path) -> StyleGan2:
    module = read_pickle(path, SNAPSHOT_GLOBALS)["G_ema"]
    modules = module["state"]["_modules"]
    first_layer = modules["mapping"]["state"]["_modules"]["fc0"]["state"]
    first_conv = modules["synthesis"]["state"]["_modules"]["b4"]["state"]["_modules"]["conv1"]["state"]
    return _build_stylegan2(_flatten_state(module), path, first_layer["bias_gain"], first_conv["conv_clamp"])


def load_snapshot_discriminator(path: Path) -> StateDict:
    """Return the discriminator's state dict, which is empty unless `path` is a snapshot that has one."""
    module = read_pickle(path, SNAPSHOT_GLOBALS).get("D") if detect_checkpoint_format(path) == "pickle" else None
    return _flatten_state(module) if module else {}


def _convert_rosinality(checkpoint: dict[str, Any], tensors: StateDict, path: Path) -> StyleGan2:
    def get_conv_name(index: int) -> str:
        return f"synthesis.b{4 << (index + 1) // 2}.conv{(index + 1) % 2}"

    state = {"synthesis.b4.const": tensors["input.input"]}
    for key, value in tensors.items():
        if match := re.fullmatch(r"style\.(\d+)\.(\w+)", key):
            state[f"mapping.fc{int(match[1]) - 1}.{match[2]}"] = value
        elif match := re.fullmatch(r"noises\.noise_(\d+)", key):
            state[f"{get_conv_name(int(match[1]))}.noise_const"] = value
        elif (match := re.fullmatch(r"(conv|to_rgb)(?:1|s\.(\d+))\.(.*)", key)) and match[3] in ROSINALITY_NAMES:
            index = int(match[2]) + 1 if match[2] else 0
            layer = get_conv_name(index) if match[1] == "conv" else f"synthesis.b{4 << index}.torgb"
            state[f"{layer}.{ROSINALITY_NAMES[match[3]]}"] = value
    # The released 550000.pt has no noise buffers.
    rng = torch.Generator().manual_seed(0)
    for index in range(sum(key.endswith("noise_strength") for key in state)):
        side = 4 << (index + 1) // 2
        state.setdefault(f"{get_conv_name(index)}.noise_const", torch.randn(side, side, generator=rng))
    state["mapping.w_avg"] = checkpoint.get("latent_avg", state["mapping.fc0.bias"])
    generator = _build_stylegan2(state, path, mapping_rate=0.01, clamp=None)
    if "latent_avg" not in checkpoint:
        z = torch.randn(20_000, generator.shape.latent_size, generator=torch.Generator().manual_seed(0))
        with torch.no_grad():
            generator.mapping.w_avg.copy_(generator.mapping(z, None).mean(dim=0))
    return generator


def load_generator(path: Path) -> GeneratorNetwork:
    """Load the network at `path` on the CPU. Raise StudyError if the format is unknown."""
    if read_weights_kind(path):
        return NETWORK_CLASSES.get(read_weights_kind(path), StyleGan2).load(path)
    try:
        if detect_checkpoint_format(path) == "pickle":
            return _load_snapshot(path)
        checkpoint = read_checkpoint(path)
        tensors = extract_state_dict(checkpoint)
        if "synthesis.layer0.first_layer" in tensors:
            return StyleGan1(tensors)
        return _convert_rosinality(checkpoint, tensors, path)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise StudyError(
            f"{path} is not a generator as StyleGAN2-ADA (PyTorch), IDnet, rosinality or InterFaceGAN save it"
        ) from error


class NetworkGenerator(ClassConditional, Editable):
    """The generator in a weights file. A mixture of classes is the weighted sum of their latents for the same z."""

    def __init__(self, path: Path, runtime: Runtime) -> None:
        network = load_generator(path)
        runtime.move_to_device(network).eval()
        self.network, self.runtime, self.classes = network, runtime, network.classes
        self.boundary_family = "stylegan" if isinstance(network, StyleGan1) else None
        if isinstance(network, Deformer):
            self.resolution, self.z_size = network.sizes.resolution, network.code_size
            noise_maps = network.synthesis.create_zero_noise()
        else:
            self.resolution, self.z_size = network.shape.resolution, network.shape.latent_size
            noise_maps = network.synthesis.get_constant_noise()
        self.noise_shapes = [noise_map.shape for noise_map in noise_maps]
        self.run_synthesis: Callable[[Tensor, Tensor], Tensor] = self._run_synthesis
        if runtime.device.type == "cuda" and isinstance(network, StyleGan2):
            eager_count = 0 if runtime.compiled else PIXELS_BEFORE_COMPILING / self.resolution**2
            self.run_synthesis = ValidatedFusion(self._run_synthesis, "synthesis", eager_count)

    def identities(self, seeds: Sequence[int]) -> Tensor:
        return super().identities(seeds) if self.classes else torch.empty(len(seeds), 0)

    def mix_classes(self, indices: np.ndarray, weights: np.ndarray) -> Tensor:
        """Return float64 (N, 2, K) indices and weights. The mixing needs z, so `map_latents` does it."""
        return copy_to_device(torch.from_numpy(np.stack([indices, weights], axis=1)), self.runtime.device)

    def sample_inputs(self, seeds: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Return z (N, Z), and the flattened noise maps of all layers (N, M), both standard normal float32."""
        sizes = [self.z_size, sum(shape.numel() for shape in self.noise_shapes)]
        values = np.empty((len(seeds), sum(sizes)), np.float32)

        def fill_rows(rows: np.ndarray) -> None:
            # Unlike torch, numpy gives the same values on every device and uses more than 32 bits of a seed.
            for row in rows:
                np.random.default_rng(seeds[row]).standard_normal(dtype=np.float32, out=values[row])

        with ThreadPoolExecutor(self.runtime.threads) as pool:
            list(pool.map(fill_rows, np.array_split(np.arange(len(seeds)), self.runtime.threads)))
        z, noise = copy_to_device(torch.from_numpy(values), self.runtime.device).split(sizes, dim=1)
        return z.clone(), noise

    def map_latents(self, identities: Tensor, z: Tensor) -> Tensor:
        if not self.classes:
            return self.network.mapping(z, None)
        indices, weights = identities[:, 0].long(), identities[:, 1].float()
        w = self.network.mapping(z.repeat_interleave(indices.shape[1], dim=0), indices.flatten())
        return (w.unflatten(0, indices.shape) * weights[:, :, None]).sum(dim=1)

    def truncate(self, w: Tensor, psi: float) -> Tensor:
        if isinstance(self.network, Deformer):
            return self.network.mapping.classes.mean(dim=0).lerp(w, psi)
        return self.network.mapping.truncate(w, psi)

    def split_noise(self, noise: Tensor) -> list[Tensor]:
        """Split flattened `noise` (N, M) into one map (N, 1, S, S) per layer."""
        layers = noise.split([shape.numel() for shape in self.noise_shapes], dim=1)
        return [layer.view(-1, 1, *shape) for layer, shape in zip(layers, self.noise_shapes, strict=True)]

    # Winograd convolutions cache their transformed filters only in inference mode.
    @torch.inference_mode()
    def synthesize(self, w: Tensor, noise: Tensor) -> Tensor:
        return self.run_synthesis(w, noise)

    def _run_synthesis(self, w: Tensor, noise: Tensor) -> Tensor:
        return self.network.synthesis(w, self.split_noise(noise))
