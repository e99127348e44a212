"""Maps embeddings to a generator's identity codes, and fits the Gaussian prior of its other codes."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from synthfaces.evaluation.embeddings import compute_class_means

# The interpolation weight of an image's embedding against the mean embedding of its identity.
IMAGE_CODE_WEIGHT = 0.8


def compute_principal_axes(centered: Tensor, count: int, std: float) -> Tensor:
    """Return the projection (D, count) of `centered` (N, D) onto its principal components.

    The components are half whitened, so that those of low variance are learned too, and then scaled to the overall
    standard deviation `std`. Axes beyond the rank of the data are zero.
    """
    variances, axes = torch.linalg.eigh((centered.T @ centered).double() / len(centered))
    variances, axes = variances.flip(0)[:count], axes.flip(1)[:, :count]
    in_rank = variances > 1e-6 * variances[0].clamp(min=1e-12)
    axes = F.pad((axes[:, in_rank] / variances[in_rank] ** 0.25).float(), [0, count - int(in_rank.sum())])
    return axes * std / (centered @ axes).std().clamp(min=1e-12)


def factorize_covariance(covariance: Tensor) -> Tensor:
    """Return a float32 matrix A (D, D) such that `z @ A` has `covariance` (D, D) for standard normal rows z."""
    variances, axes = torch.linalg.eigh(torch.atleast_2d(covariance).double())
    return (axes * variances.clamp(min=0).sqrt()).T.float()


def compute_identity_codes(embeddings: np.ndarray, labels: np.ndarray, size: int) -> Tensor:
    """Return codes (N, size) for `embeddings` (N, D) and `labels` (N,), with zero mean and a variance near 1."""
    centered = torch.from_numpy(embeddings - embeddings.mean(axis=0))
    codes = centered @ compute_principal_axes(centered, size, 1)
    return compute_class_codes(codes, labels)[labels].lerp(codes, IMAGE_CODE_WEIGHT)


def compute_class_codes(codes: Tensor, labels: np.ndarray) -> Tensor:
    """Return the mean (classes, D) of `codes` (N, D) for each of the integer `labels` (N,), on the CPU."""
    return torch.from_numpy(compute_class_means(codes.cpu().numpy(), labels))


def fit_ridge_regression(inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Return the slope (D, K) and the offset (K,) that predict `targets` (N, K) from `inputs` (N, D).

    The ridge penalty keeps the problem well conditioned for few or near-duplicate images.
    """
    inputs, targets = inputs.double(), targets.double()
    centered = inputs - inputs.mean(dim=0)
    ridge = (0.01 * centered.square().sum(dim=0).mean() + 1e-9) * torch.eye(inputs.shape[1], device=inputs.device)
    slope = torch.linalg.solve(centered.T @ centered + ridge, centered.T @ targets)
    return slope.float(), (targets.mean(dim=0) - inputs.mean(dim=0) @ slope).float()


def compute_rotation_axes(identities: Tensor, labels: np.ndarray, degrees: float) -> Tensor:
    """Return axes (D, D) whose standard normal combinations rotate a class code by about `degrees`.

    They follow the within-class covariance of `identities` (N, D). A small diagonal term takes over if every class
    in `labels` (N,) has one image.
    """
    class_codes = compute_class_codes(identities, labels)
    within, between = identities.cpu() - class_codes[labels], class_codes.square().mean(dim=0)
    covariance = within.T @ within / len(within) + 0.01 * between.diag()
    covariance = covariance * between.sum() / covariance.trace().clamp(min=1e-12)
    return math.tan(math.radians(degrees)) * factorize_covariance(covariance)


def fit_prior(
    class_codes: Tensor, rotation_axes: Tensor, identities: Tensor, latents: Tensor, variation: float
) -> tuple[Tensor, Tensor]:
    """Fit the Gaussian prior of the concatenated identity code and latent.

    A class's mean latent is a linear prediction from its identity code, and never that of its training images.

    Args:
        class_codes: The identity code of each class (C, D).
        rotation_axes: See `compute_rotation_axes` (D, D).
        identities: The identity codes of the training images (N, D).
        latents: Their latents (N, K).
        variation: Scales the standard deviation of the regression's residuals.

    Returns:
        The mean code of each class (C, D + K), and the axes of the variation around it (D + K, D + K).
    """
    slope, offset = fit_ridge_regression(identities, latents)
    residual_axes = variation * factorize_covariance((latents - identities @ slope).T.cov())
    axes = [torch.cat([rotation_axes, rotation_axes @ slope], dim=1), F.pad(residual_axes, [len(rotation_axes), 0])]
    return torch.cat([class_codes, offset + class_codes @ slope], dim=1), torch.cat(axes)
