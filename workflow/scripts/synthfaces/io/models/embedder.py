"""Loads any supported recognizer as a module from RGB in [-1, 1], and embeds crops and face sets with it."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from synthfaces.core.crops import map_crops
from synthfaces.core.errors import StudyError
from synthfaces.core.faceset import FaceSet
from synthfaces.core.formats import is_own_model
from synthfaces.core.fusion import ValidatedFusion
from synthfaces.core.images import resize_image
from synthfaces.core.resampling import interpolate_images, normalize_pixels, resize_batch
from synthfaces.core.runtime import Runtime, copy_to_device
from synthfaces.core.shards import SINGLE_SHARD, Shard
from synthfaces.io.builtin_data import get_dlib_weights_path
from synthfaces.io.models.checkpoints import (
    StateDict,
    detect_checkpoint_format,
    extract_state_dict,
    load_state_dict,
    read_checkpoint,
    strip_prefix,
)
from synthfaces.io.models.iresnets import load_iresnet
from synthfaces.io.models.preprocessing import Preprocessing
from synthfaces.io.models.runtimes import OnnxModel
from synthfaces.networks.dlib_resnet import DlibResNet
from synthfaces.networks.iresnet import IResNet

# A serialized dlib layer starts with its versioned name, as a length-prefixed string.
DLIB_LAYER_NAME = re.compile(rb"\x01(\x05con_4|\x07affine_|\x04fc_2)")

EDGEFACE_SIGNATURE_KEY = "stages.1.downsample.1.weight"
# timm's model names, by the channel count of the first stage.
EDGEFACE_ARCHITECTURES = {24: "edgenext_xx_small", 32: "edgenext_x_small", 48: "edgenext_small", 80: "edgenext_base"}
QUANTIZED_PARAMS_SUFFIX = "._packed_params._packed_params"

# The image count times an IResNet's block count from which compiling pays off on a GPU.
MIN_BLOCK_CALLS_TO_COMPILE = 10_000_000


def _read_dlib_integers(data: bytes, offset: int, count: int) -> tuple[list[int], int]:
    """Read `count` integers, and return them with the next offset.

    Each is a control byte, whose low 4 bits give a length, and then that many little-endian bytes.
    """
    values = []
    for _ in range(count):
        end = offset + 1 + (data[offset] & 0x0F)
        values.append(int.from_bytes(data[offset + 1 : end], "little"))
        offset = end
    return values, offset


def read_dlib_layers(path: Path) -> Iterator[np.ndarray]:
    """Yield the flat float32 parameters of each convolution, affine and dense layer, in forward order."""
    data, offset = path.read_bytes(), 0
    while match := DLIB_LAYER_NAME.search(data, offset):
        offset = match.end()
        if match[1].endswith(b"fc_2"):
            _outputs_and_inputs, offset = _read_dlib_integers(data, offset, 2)
        (_version, *shape), offset = _read_dlib_integers(data, offset, 5)
        values = np.frombuffer(data, "<f4", math.prod(shape), offset)
        offset += values.nbytes
        yield values


def _convert_linear_layers(checkpoint: Mapping[str, Any]) -> StateDict:
    """Convert quantized and low-rank linear layers to dense float weights, which run on any device and precision."""
    state = {key: value.float() for key, value in extract_state_dict(checkpoint).items()}
    for key in [key for key in checkpoint if key.endswith(QUANTIZED_PARAMS_SUFFIX)]:
        layer = key.removesuffix(QUANTIZED_PARAMS_SUFFIX)
        weight, state[f"{layer}.bias"] = checkpoint[key]
        state[f"{layer}.weight"] = weight.dequantize()
        del state[f"{layer}.scale"], state[f"{layer}.zero_point"]
    for layer in [key.removesuffix(".linear1.weight") for key in state if key.endswith(".linear1.weight")]:
        state[f"{layer}.weight"] = state.pop(f"{layer}.linear2.weight") @ state.pop(f"{layer}.linear1.weight")
        state[f"{layer}.bias"] = state.pop(f"{layer}.linear2.bias")
    return state


def load_edgeface(path: Path, checkpoint: Mapping[str, Any]) -> tuple[nn.Module, int]:
    """Return an EdgeFace network, which takes RGB in [-1, 1] at 112 px, and its embedding size."""
    import timm

    try:
        _, state = strip_prefix(_convert_linear_layers(checkpoint), EDGEFACE_SIGNATURE_KEY) or ("", {})
        architecture, embedding_size = EDGEFACE_ARCHITECTURES[len(state["stem.0.weight"])], len(state["head.fc.weight"])
    except (KeyError, RuntimeError) as error:
        raise StudyError(f"{path} looks like EdgeFace, but matches none of its four official variants") from error
    network = timm.create_model(architecture, num_classes=embedding_size)
    load_state_dict(network, state, path, "EdgeFace")
    return network, embedding_size


class Recognizer(NamedTuple):
    """A network from RGB (N, 3, input_size, input_size) in [-1, 1] to embeddings (N, embedding_size)."""

    network: nn.Module
    input_size: int
    embedding_size: int
    # The name of the architecture, for data cards.
    kind: str
    # Whether published models of this architecture give an expected error rate.
    has_published_baseline: bool = True


class InputAdapter(nn.Module):
    """Converts RGB in [-1, 1] to the channel order and value range that `network` takes."""

    def __init__(self, network: nn.Module, bgr: bool, scale: float = 1.0, shift: float = 0.0) -> None:
        super().__init__()
        self.network, self.bgr, self.scale, self.shift = network, bgr, scale, shift

    def forward(self, images: Tensor) -> Tensor:
        """Embed RGB images (N, 3, H, W) in [-1, 1]."""
        return self.network((images.flip(1) if self.bgr else images) * self.scale + self.shift)


def adapt_onnx_input(model: OnnxModel, preprocessing: Preprocessing) -> InputAdapter:
    """Wrap an ONNX model so that it takes RGB in [-1, 1]."""
    default_range = "0..255" if model.has_input_scaling else "-1..1"
    return InputAdapter(model, preprocessing.is_bgr(), *preprocessing.get_scaling(default_range))


def _load_non_iresnet(
    path: Path, checkpoint: dict[str, Any], preprocessing: Preprocessing, threads: int, device: torch.device | None
) -> Recognizer | None:
    """Load an ONNX, EdgeFace or facenet-pytorch model. Return None for any other checkpoint."""
    bgr, (scale, shift) = preprocessing.is_bgr(), preprocessing.get_scaling()
    if detect_checkpoint_format(path) == "onnx":
        model = OnnxModel(path, threads, device)
        network = adapt_onnx_input(model, preprocessing)
        return Recognizer(network, model.input_size, model.embedding_size, "ONNX model", has_published_baseline=False)
    tensors = extract_state_dict(checkpoint)
    if strip_prefix(tensors, EDGEFACE_SIGNATURE_KEY):
        edgenext, embedding_size = load_edgeface(path, checkpoint)
        return Recognizer(InputAdapter(edgenext, bgr, scale, shift), 112, embedding_size, "EdgeFace")
    if stripped := strip_prefix(tensors, "conv2d_1a.conv.weight"):
        from facenet_pytorch import InceptionResnetV1

        facenet, state = InceptionResnetV1(), {k: v for k, v in stripped[1].items() if not k.startswith("logits.")}
        load_state_dict(facenet, state, path, "facenet-pytorch's model")
        network = InputAdapter(facenet, bgr, scale if shift else 127.5 / 128, shift)
        return Recognizer(network, 160, 512, "Inception-ResNet")
    return None


def load_recognizer(
    weights: str | Path, preprocessing: Preprocessing, threads: int, device: torch.device | None = None
) -> Recognizer:
    """Load a recognizer, and detect its architecture from the file's content.

    Args:
        weights: A file path, or `dlib` for the packaged model.
        preprocessing: Overrides of the architecture's input conventions.
        threads: The thread count of an ONNX session.
        device: The device of an ONNX session. Other networks are returned on the CPU.

    Raises:
        StudyError: If the file is unsupported, or if `dropout` is set for a model that is not an IResNet.
    """
    if weights == "dlib":
        return Recognizer(DlibResNet(read_dlib_layers(get_dlib_weights_path())), 112, 128, "dlib's ResNet")
    path = Path(weights)
    checkpoint = {} if is_own_model(path) or detect_checkpoint_format(path) == "onnx" else read_checkpoint(path)
    if recognizer := _load_non_iresnet(path, checkpoint, preprocessing, threads, device):
        if preprocessing.dropout is not None:
            raise StudyError(
                f"{path} is not an IResNet ({recognizer.kind}), so 'dropout' would have no effect; remove it"
            )
        return recognizer
    network = load_iresnet(path, preprocessing, extract_state_dict(checkpoint))
    network.fold_batch_norms()
    shape = network.shape
    is_published_shape = (shape.width, shape.input_size) == (64, 112)
    return Recognizer(network, shape.input_size, shape.embedding_size, f"IResNet-{shape.depth}", is_published_shape)


class Embedder:
    """Runs a recognizer for inference on aligned crops of any size."""

    def __init__(
        self, weights: str | Path | Recognizer, runtime: Runtime, preprocessing: Preprocessing | None = None
    ) -> None:
        """Load `weights`, which is a file path, `dlib` or a loaded `Recognizer`, onto the runtime's device."""
        self.preprocessing = preprocessing or Preprocessing()
        if isinstance(weights, Recognizer):
            recognizer, weights = weights._replace(has_published_baseline=False), weights.kind
        else:
            recognizer = load_recognizer(weights, self.preprocessing, runtime.threads, runtime.device)
        network, self.input_size, self.embedding_size, self.kind, self.has_published_baseline = recognizer
        self.weights, self.runtime = weights, runtime
        self.network = runtime.move_to_device(network).eval()
        # On a CPU, throughput is highest while the activations of a batch fit in the cache.
        self.batch_size = 256 if runtime.device.type == "cuda" else 16
        if runtime.device.type == "cpu" and isinstance(network, DlibResNet) and runtime.threads <= 4:
            # Its last feature maps are so small that reading the weights dominates a small batch.
            self.batch_size = 64

    def embed_images(self, crops: Sequence[Image.Image]) -> np.ndarray:
        """Return unit embeddings (N, D), equal to those of the same crops read from a face set."""
        return self(np.array([np.asarray(resize_image(crop.convert("RGB"), self.input_size)) for crop in crops]))

    def embed_pixels(self, crops: Sequence[Tensor]) -> np.ndarray:
        """Like `embed_images`, for uint8 crops (H, W, 3) that are already on the device."""
        return self(
            resize_batch(torch.stack(list(crops)), self.input_size, self.runtime.threads) if crops else np.empty(0)
        )

    def __call__(self, crops: np.ndarray | Tensor, mirror: bool = False, unit: bool = True) -> np.ndarray:
        """Embed a batch of aligned crops.

        Args:
            crops: RGB images, uint8 (N, H, W, 3).
            mirror: Add the embedding of each horizontally flipped crop, before normalization.
            unit: L2-normalize the embeddings. Otherwise they keep their norms, which indicate image quality.

        Returns:
            The embeddings, float32 (N, D).

        Raises:
            StudyError: If an embedding is not finite.
        """
        return self.require_finite(self.embed_on_device(crops, mirror, unit).cpu().numpy())

    @torch.inference_mode()
    def embed_on_device(self, crops: np.ndarray | Tensor, mirror: bool = False, unit: bool = True) -> Tensor:
        """Like `__call__`, but return unchecked embeddings on the device, without waiting for it."""

        def embed_batch(batch: np.ndarray | Tensor) -> Tensor:
            images = interpolate_images(
                normalize_pixels(copy_to_device(torch.as_tensor(batch), self.runtime.device)), self.input_size
            )
            return self.network(images) + self.network(images.flip(3)) if mirror else self.network(images)

        batches = [crops[start : start + self.batch_size] for start in range(0, len(crops), self.batch_size)]
        outputs = [
            torch.empty(0, self.embedding_size, device=self.runtime.device),
            *self.runtime.run_inference(embed_batch, batches),
        ]
        return nn.functional.normalize(torch.cat(outputs)) if unit else torch.cat(outputs)

    def require_finite(self, embeddings: np.ndarray) -> np.ndarray:
        """Return `embeddings`, or raise a StudyError. NaN exceeds no threshold, so it would hide a real identity."""
        if not np.isfinite(embeddings).all():
            raise StudyError(f"{self.weights} produced embeddings that are not finite")
        return embeddings

    def should_compile(self, image_count: int) -> bool:
        """Return whether embedding `image_count` images saves more time than compiling the network takes."""
        if self.runtime.device.type != "cuda" or not isinstance(self.network, IResNet):
            return False
        block_count = sum(map(len, self.network.stages))
        return self.runtime.compiled or image_count * block_count >= MIN_BLOCK_CALLS_TO_COMPILE


def embed_faceset(
    faceset: FaceSet, embedder: Embedder, mirror: bool = False, shard: Shard = SINGLE_SHARD, unit: bool = True
) -> np.ndarray:
    """Embed the rows of `shard` as float32 (N, D). `mirror` and `unit` are as in `Embedder.__call__`."""
    embed: Callable[[Tensor], Tensor] = partial(embedder.embed_on_device, mirror=mirror, unit=unit)
    if embedder.should_compile(len(shard.get_rows(len(faceset))) * (1 + mirror)):
        embed = ValidatedFusion(embed, "embedding")
    # Resize with the filter used in training, not with the simpler interpolation in `Embedder.__call__`.
    embeddings = map_crops(embed, faceset, embedder.input_size, embedder.runtime, "embedding", shard)
    return embedder.require_finite(embeddings.astype(np.float32, copy=False).reshape(-1, embedder.embedding_size))
