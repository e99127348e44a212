"""Converts and resamples batches of images on their device, with the same results as Pillow.

`pixels` are uint8 of shape (N, H, W, 3), and `images` are floats in [-1, 1] of shape (N, 3, H, W). On a CPU, Pillow
resamples. On a GPU, torch does the same arithmetic, after its first result has been validated against Pillow's.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from synthfaces.core.images import resize_image
from synthfaces.core.progress import log
from synthfaces.core.runtime import copy_to_device

# The limit on the mean absolute difference from Pillow, in grey levels. Rounding moves a few pixels by one level.
MAX_MEAN_ERROR = 0.25
VALIDATION_IMAGE_COUNT = 4

# Whether the torch implementation matched Pillow, by operation and device.
_validation_results: dict[tuple[str, torch.device], bool] = {}


def normalize_pixels(pixels: Tensor) -> Tensor:
    """Convert uint8 (N, H, W, 3) to float32 (N, 3, H, W) in [-1, 1]."""
    return pixels.permute(0, 3, 1, 2) / 127.5 - 1


def quantize_images(images: Tensor) -> Tensor:
    """Convert floats (N, 3, H, W) in [-1, 1] to uint8 (N, H, W, 3)."""
    levels = ((images.float() + 1) * 127.5).round().clamp(0, 255)
    return levels.to(torch.uint8).permute(0, 2, 3, 1).contiguous()


def interpolate_images(images: Tensor, size: int) -> Tensor:
    """Resize (N, C, H, W) bilinearly, as IDnet does for ID-3, with antialiasing above a reduction of 1.5."""
    if images.shape[-1] == size:
        return images
    return F.interpolate(images, size=(size, size), mode="bilinear", antialias=images.shape[-1] > 1.5 * size)


def to_pil_images(pixels: Tensor) -> list[Image.Image]:
    """Copy uint8 (N, H, W, 3) to the host as N images."""
    return [Image.fromarray(array) for array in pixels.cpu().numpy()]


def _uses_torch(device: torch.device) -> bool:
    return device.type != "cpu"


def _resample(
    operation: str,
    pixels: Tensor,
    threads: int,
    pillow_function: Callable[[Image.Image, int], Image.Image],
    torch_function: Callable[[Tensor], Tensor],
) -> Tensor:
    """Apply one of two equivalent implementations of `operation` to `pixels`.

    Args:
        pillow_function: Takes one image and its index in the batch.
        torch_function: Takes and returns float32 (N, 3, H, W) in [0, 255].
    """

    def run_pillow(batch: Tensor) -> Tensor:
        with ThreadPoolExecutor(threads) as pool:
            results = list(pool.map(pillow_function, to_pil_images(batch), range(len(batch))))
        return copy_to_device(torch.from_numpy(np.stack(results)), batch.device)

    key = operation, pixels.device
    if _uses_torch(pixels.device) and _validation_results.get(key, True):
        with torch.autocast(pixels.device.type, enabled=False):
            result = torch_function(pixels.permute(0, 3, 1, 2).float()).to(torch.uint8).permute(0, 2, 3, 1)
        if key not in _validation_results:
            expected = run_pillow(pixels[:VALIDATION_IMAGE_COUNT])
            error = (result[:VALIDATION_IMAGE_COUNT].float() - expected).abs().mean().item()
            _validation_results[key] = error <= MAX_MEAN_ERROR
            report, device_name = (log.info, "GPU") if error <= MAX_MEAN_ERROR else (log.warning, "CPU")
            report("%s runs on the %s: the GPU's mean error against Pillow is %.2g", operation, device_name, error)
        if _validation_results[key]:
            return result
    return run_pillow(pixels)


def _round_levels(levels: Tensor) -> Tensor:
    return (levels + 0.5).floor().clamp(0, 255)


@cache
def _get_lanczos_matrix(input_size: int, output_size: int, device: torch.device) -> Tensor:
    """Return Pillow's filter weights for one axis, of shape (input_size, output_size)."""
    identity = Image.fromarray(np.eye(input_size, dtype=np.float32))
    return torch.tensor(np.asarray(identity.resize((output_size, input_size), Image.Resampling.LANCZOS))).to(device)


def resize_batch(pixels: Tensor, size: int, threads: int = 1) -> Tensor:
    """Resize uint8 (N, H, W, 3) to (N, size, size, 3) as `resize_image` does."""

    def resize_planes(planes: Tensor) -> Tensor:
        vertical, horizontal = (_get_lanczos_matrix(side, size, planes.device) for side in planes.shape[2:])
        return _round_levels(vertical.T @ _round_levels(planes @ horizontal))

    if pixels.shape[1:3] == (size, size):
        return pixels
    return _resample("resizing", pixels, threads, lambda image, _: resize_image(image, size), resize_planes)


def reduce_batch(pixels: Tensor, factor: int, threads: int = 1) -> Tensor:
    """Downscale uint8 (N, H, W, 3) by averaging each square of `factor` x `factor` pixels."""

    def reduce_planes(planes: Tensor) -> Tensor:
        return _round_levels(F.avg_pool2d(planes, factor, ceil_mode=True))

    if factor == 1:
        return pixels
    return _resample("downscaling", pixels, threads, lambda image, _: image.reduce(factor), reduce_planes)


def transform_image(image: Image.Image, matrix: np.ndarray, size: int) -> Image.Image:
    """Warp to `size` x `size`. `matrix` (2, 3) maps output to input coordinates, with pixel centres at 0.5."""
    return image.transform((size, size), Image.Transform.AFFINE, matrix.ravel().tolist(), Image.Resampling.BILINEAR)


def transform_batch(pixels: Tensor, matrices: np.ndarray, size: int, threads: int = 1) -> Tensor:
    """Warp uint8 (N, H, W, 3) to (N, size, size, 3) as `transform_image` does, with `matrices` of shape (N, 2, 3)."""

    def warp_planes(planes: Tensor) -> Tensor:
        # In grid_sample's coordinates an image spans [-1, 1].
        normalized = 2 * matrices / np.array([planes.shape[3], planes.shape[2]])[:, None] - [0, 0, 1]
        affine = copy_to_device(torch.from_numpy(normalized).float(), planes.device)
        x_step, y_step, offset = affine[:, None, None].unbind(dim=-1)
        coordinates = torch.arange(size, device=planes.device)[:, None] + 0.5
        grid = x_step * coordinates + y_step * coordinates[:, None] + offset
        levels = F.grid_sample(planes, grid, padding_mode="border", align_corners=False)
        # Pillow rounds down. The offset keeps a flat area from losing a level to floating-point error.
        return (levels + 1e-3).floor() * ((grid >= -1) & (grid < 1)).all(dim=3)[:, None]

    return _resample(
        "warping", pixels, threads, lambda image, i: transform_image(image, matrices[i], size), warp_planes
    )
