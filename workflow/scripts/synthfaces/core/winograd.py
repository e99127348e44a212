"""3x3 convolutions by Winograd's minimal filtering (Lavin and Gray, 2016), which torch lacks on CPUs.

A tile of m x m outputs takes (m + 2)^2 products per pair of channels, where a direct convolution takes 9 m^2.
The arithmetic is fp32, but rounding errors grow to about 5e-5 of the output.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

# The finite interpolation points by tile size m, in order of preference. They were chosen for a low rounding error.
INTERPOLATION_POINTS = {
    8: (0, 1, -1, 5 / 3, -5 / 3, 3 / 5, -3 / 5, 3.5, -2 / 7),
    7: (0, 1, -1, 2, -2, 1 / 2, -1 / 2, -1 / 4),
    4: (0, 3 / 2, -3 / 2, 2 / 3, -2 / 3),
}
# Below these sizes the transforms cost more than they save. In inference the filter transform is cached.
MIN_CHANNELS = 64
MIN_TILES = 48
MIN_TILES_IN_INFERENCE = 8
MIN_PRODUCTS = 500_000_000
# Tiles are processed in chunks that fit the CPU cache, but are large enough for an efficient matrix product.
MAX_CHUNK_VALUES = 1 << 19
MIN_CHUNK_TILES = 128

_filter_cache = WeakIdKeyDictionary()


class WinogradTransforms(NamedTuple):
    """The Toom-Cook matrices for tile size m.

    Attributes:
        inputs: (m + 2, m + 2), for one axis of an input tile.
        filters: ((m + 2)^2, 9), for a whole filter.
        outputs: (m, m + 2), for one axis of an output tile.
    """

    inputs: Tensor
    filters: Tensor
    outputs: Tensor


@cache
def _get_transforms(tile_size: int) -> WinogradTransforms:
    def build_vandermonde(term_count: int) -> np.ndarray:
        finite_rows = np.vander(INTERPOLATION_POINTS[tile_size], term_count, increasing=True)
        return np.vstack([finite_rows, np.eye(term_count)[-1]])

    inputs, filters, outputs = map(build_vandermonde, (tile_size + 2, 3, tile_size))
    matrices = np.linalg.inv(inputs).T, np.kron(filters, filters), outputs.T
    return WinogradTransforms(*(torch.from_numpy(np.ascontiguousarray(matrix, np.float32)) for matrix in matrices))


def _transform_tiles(matrix: Tensor, tiles: Tensor) -> Tensor:
    """Apply `matrix` (R, S) to both tile axes of `tiles` (S, S, ..., C). Return (R * R, tile count, C)."""
    row_count, side = matrix.shape
    intermediate = torch.bmm(matrix.expand(side, -1, -1), tiles.reshape(side, side, -1))
    result = torch.empty(row_count, row_count, intermediate.shape[2])
    for column in range(row_count):
        torch.mm(matrix, intermediate[:, column], out=result[:, column])
    return result.view(row_count * row_count, -1, tiles.shape[-1])


def _view_as_tiles(x: Tensor, tile_size: int, padding: int = 0) -> Tensor:
    """Unfold (N, C, H, W) to (S, S, N, H / tile_size, W / tile_size, C), where S = tile_size + 2 * padding."""
    pixels, side = x.permute(0, 2, 3, 1), tile_size + 2 * padding
    pixels = F.pad(pixels, [0, 0, *[padding] * 4]) if padding else pixels
    return pixels.unfold(1, side, tile_size).unfold(2, side, tile_size).permute(4, 5, 0, 1, 2, 3)


def _split_batch(x: Tensor, tile_size: int) -> list[slice]:
    tile_count = max(MIN_CHUNK_TILES, MAX_CHUNK_VALUES // ((tile_size + 2) ** 2 * x.shape[1]))
    image_count = max(1, tile_count * tile_size**2 // (x.shape[2] * x.shape[3]))
    return [slice(start, start + image_count) for start in range(0, len(x), image_count)]


def _transform_filters(weight: Tensor, tile_size: int) -> Tensor:
    taps = weight.detach().permute(2, 3, 1, 0)
    return (_get_transforms(tile_size).filters @ taps.reshape(9, -1)).view(-1, *taps.shape[2:])


def _apply_filters(x: Tensor, filters: Tensor, tile_size: int) -> Tensor:
    transforms = _get_transforms(tile_size)
    y = torch.empty(len(x), filters.shape[2], *x.shape[2:], memory_format=torch.channels_last)
    for chunk in _split_batch(x, tile_size):
        products = torch.bmm(_transform_tiles(transforms.inputs, _view_as_tiles(x[chunk], tile_size, 1)), filters)
        outputs = _view_as_tiles(y[chunk], tile_size)
        outputs.copy_(_transform_tiles(transforms.outputs, products).view(outputs.shape))
    return y


class _WeightGradient(torch.autograd.Function):
    """A separate autograd node for the weight gradient, so that it is skipped when that gradient is not requested."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, x: Tensor, tile_size: int) -> Tensor:
        ctx.save_for_backward(x)
        ctx.tile_size = tile_size
        return x.new_zeros([]).expand(len(x), len(weight), *x.shape[2:])

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (x,), tile_size, transforms = ctx.saved_tensors, ctx.tile_size, _get_transforms(ctx.tile_size)
        total = torch.empty((tile_size + 2) ** 2, grad.shape[1], x.shape[1])
        for chunk in _split_batch(x, tile_size):
            inputs = _transform_tiles(transforms.inputs, _view_as_tiles(x[chunk], tile_size, 1))
            outputs = _transform_tiles(transforms.outputs.T.contiguous(), _view_as_tiles(grad[chunk], tile_size))
            total.baddbmm_(outputs.mT, inputs, beta=1 if chunk.start else 0)
        return (transforms.filters.T @ total.flatten(1)).view(3, 3, *total.shape[1:]).permute(2, 3, 0, 1), None, None


class _Convolution(torch.autograd.Function):
    """The input gradient is a Winograd convolution too, which gives R1 and path length their second derivatives."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight_node: Tensor, untracked: tuple[Tensor, int]) -> Tensor:
        ctx.weight, ctx.tile_size = untracked
        return _apply_filters(x, _transform_filters(ctx.weight, ctx.tile_size), ctx.tile_size)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        return _convolve_with_autograd(grad, ctx.weight.flip(2, 3).transpose(0, 1), ctx.tile_size), grad, None


def _convolve_with_autograd(x: Tensor, weight: Tensor, tile_size: int) -> Tensor:
    return _Convolution.apply(x, _WeightGradient.apply(weight, x.detach(), tile_size), (weight, tile_size))


def convolve_3x3(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `F.conv2d(x, weight, bias, padding=1)`, by Winograd's method for the shapes at which it is faster.

    Args:
        x: float32 of shape (N, C_in, H, W), on the CPU.
        weight: float32 of shape (C_out, C_in, 3, 3).
    """
    (batch_size, _, height, width), is_inference = x.shape, torch.is_inference_mode_enabled()
    min_tiles, min_products = (MIN_TILES_IN_INFERENCE, 0) if is_inference else (MIN_TILES, MIN_PRODUCTS)
    pixel_count = batch_size * height * width
    is_large = min(weight.shape[:2]) >= MIN_CHANNELS and pixel_count * weight.numel() > min_products
    tile_sizes = [m for m in INTERPOLATION_POINTS if height % m == width % m == 0 and pixel_count >= min_tiles * m * m]
    if not (tile_sizes and is_large):
        return F.conv2d(x, weight, bias, padding=1)
    tile_size = tile_sizes[0]
    if is_inference:
        # The weights of a network in inference mode do not change.
        filters = _filter_cache.setdefault(weight, {})
        if tile_size not in filters:
            filters[tile_size] = _transform_filters(weight, tile_size)
        y = _apply_filters(x, filters[tile_size], tile_size)
    else:
        y = _convolve_with_autograd(x, weight, tile_size)
    return y if bias is None else y.add_(bias[:, None, None])


def _match_3x3_call(
    x: Tensor, weight: Tensor, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1
) -> tuple[Tensor, Tensor, Any] | None:
    """Return the arguments of `convolve_3x3` if it is equivalent to this call of `torch.conv2d`."""
    is_plain = all(setting in (1, (1, 1)) for setting in (stride, padding, dilation, groups))
    return (x, weight, bias) if is_plain and weight.shape[2:] == (3, 3) else None


class WinogradMode(TorchFunctionMode):
    """A context in which the plain 3x3 convolutions of any network go through `convolve_3x3`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.conv2d and (arguments := _match_3x3_call(*args, **kwargs or {})):
            return convolve_3x3(*arguments)
        return func(*args, **kwargs or {})
