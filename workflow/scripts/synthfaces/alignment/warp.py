"""The five-point ArcFace similarity warp. Pixel centers have integer coordinates."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from synthfaces.core.resampling import reduce_batch, transform_batch, transform_image
from synthfaces.core.runtime import copy_to_device

# The eyes, nose and mouth corners in a 112 px crop, from left to right in the image.
TEMPLATE = np.array(
    [[38.2946, 51.6963], [73.5318, 51.5014], [56.0252, 71.7366], [41.5493, 92.3655], [70.7299, 92.2041]]
)


def get_template(size: int) -> np.ndarray:
    """Return the (5, 2) template scaled to `size`, so that a resized crop equals the crop of that size."""
    return (TEMPLATE + 0.5) * size / 112 - 0.5


def fit_similarity(source: np.ndarray, target: np.ndarray) -> tuple[complex, complex]:
    """Fit target = a * source + b by least squares, with (N, 2) points as complex numbers. Return (a, b)."""
    s, t = source @ [1, 1j], target @ [1, 1j]
    centered = s - s.mean()
    a = np.vdot(centered, t - t.mean()) / np.vdot(centered, centered)
    return complex(a), complex(t.mean() - a * s.mean())


def _compute_inverse_warp(landmarks: np.ndarray, target: np.ndarray) -> tuple[int, np.ndarray]:
    """Return an integer reduction factor, and the (2, 3) matrix from the crop to the reduced image."""
    # Pillow's pixel centers have half-integer coordinates.
    a, b = fit_similarity(landmarks + 0.5, target + 0.5)
    # Bilinear sampling alone would alias on a face much larger than the crop.
    reduction = max(1, int(1 / abs(a)))
    a, b = 1 / a / reduction, -b / a / reduction
    return reduction, np.array([[a.real, -a.imag, b.real], [a.imag, a.real, b.imag]])


def warp_face(image: Image.Image, landmarks: np.ndarray, size: int, target: np.ndarray | None = None) -> Image.Image:
    """Return the square crop of side `size` that maps `landmarks` (5, 2) to `target`, by default the template."""
    reduction, matrix = _compute_inverse_warp(landmarks, get_template(size) if target is None else target)
    return transform_image(image.reduce(reduction) if reduction > 1 else image, matrix, size)


def warp_batch(pixels: Tensor, landmarks: Mapping[int, np.ndarray], size: int, threads: int) -> Tensor:
    """Align a batch of images on its device.

    Args:
        pixels: The images, uint8 (N, H, W, 3).
        landmarks: The (5, 2) landmarks by row. A row without landmarks gives a black crop.
        size: The side of the crops in pixels.
        threads: The thread count on a CPU.

    Returns:
        The crops, uint8 (N, size, size, 3).
    """
    crops, target = pixels.new_zeros(len(pixels), size, size, 3), get_template(size)
    matrices: dict[int, dict[int, np.ndarray]] = defaultdict(dict)
    for row, points in landmarks.items():
        reduction, matrix = _compute_inverse_warp(points, target)
        matrices[reduction][row] = matrix
    for reduction, row_matrices in matrices.items():
        rows = copy_to_device(torch.tensor(list(row_matrices)), pixels.device)
        reduced = reduce_batch(pixels[rows], reduction, threads)
        crops[rows] = transform_batch(reduced, np.stack(list(row_matrices.values())), size, threads)
    return crops
