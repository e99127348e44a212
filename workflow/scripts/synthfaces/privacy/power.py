"""Estimates the probability that a judge detects a real identity in an image of a given quality.

Source images are degraded at random and scored against their mated images. A regression from detail features to that
score assigns any image to a quality bin. The power of a bin is the fraction of its probes that reach the threshold.
"""

import io
from collections.abc import Callable
from dataclasses import dataclass
from itertools import batched
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageFilter
from scipy.special import betaincinv

from synthfaces.core.crops import iter_host_crops
from synthfaces.core.faceset import ROW_GROUP_SIZE
from synthfaces.core.images import decode_image, resize_image
from synthfaces.evaluation.embeddings import group_rows_by_label

# The crop size in pixels for which the degradation strengths are chosen.
CROP_SIZE = 112
UPSAMPLING_FILTERS = (
    Image.Resampling.LANCZOS,
    Image.Resampling.BICUBIC,
    Image.Resampling.BILINEAR,
    Image.Resampling.NEAREST,
)
MAX_PROBES, PROBES_PER_IDENTITY = 2500, 50
QUALITY_BIN_COUNT = 10
# The L2 penalty of the regression from detail features to mated scores.
RIDGE_ALPHA = 30
PREDICTION_BATCH_SIZE = 4096
# The confidence level of the one-sided lower bound on power.
POWER_CONFIDENCE = 0.95


def degrade_image(crop: Image.Image, rng: np.random.Generator) -> Image.Image:
    """Apply a random subset of blur, downscaling, darkening, noise and JPEG compression. 1 in 4 gets none."""

    def draw_log_uniform(low: float, high: float) -> float:
        return float(np.exp(rng.uniform(np.log(low), np.log(high))))

    blur, shrink, darken, noise, compress = rng.random(5) < (0.35, 0.3, 0.1, 0.2, 0.3)
    if blur:
        crop = crop.filter(ImageFilter.GaussianBlur(draw_log_uniform(0.6, 6)))
    # Alignment rescales an image, and with it the noise and the JPEG blocks.
    size = draw_log_uniform(14, 90) if shrink else draw_log_uniform(100, 140) if noise or compress else CROP_SIZE
    crop = resize_image(crop, round(size))
    pixels = np.asarray(crop) / (draw_log_uniform(2, 12) if darken else 1)
    if noise:
        pixels += rng.normal(0, draw_log_uniform(2, 40), (*crop.size, 1))
    crop = Image.fromarray(pixels.round().clip(0, 255).astype(np.uint8))
    if compress:
        crop.save(buffer := io.BytesIO(), "JPEG", quality=round(draw_log_uniform(2, 40)))
        crop = decode_image(buffer.getvalue())
    return crop.resize(
        (CROP_SIZE, CROP_SIZE), UPSAMPLING_FILTERS[rng.integers(len(UPSAMPLING_FILTERS) if shrink else 3)]
    )


def measure_detail(crops: np.ndarray) -> np.ndarray:
    """Compute detail features: at four scales, the log of the Laplacian's mean root, mean magnitude and mean square.

    Blur reduces the fine scales and noise raises them. Compression leaves flat patches between sharp edges, which
    moves the three means apart.

    Args:
        crops: Aligned RGB crops, uint8 (N, 112, 112, 3).

    Returns:
        The features, float32 (N, 12).
    """
    # The face without its background, in the green channel, which carries most of the luminance.
    grey = torch.from_numpy(crops[:, None, 24:104, 16:96, 1].astype(np.float32))
    features = []
    for _ in range(4):
        neighbour_sum = grey[..., 2:, 1:-1] + grey[..., :-2, 1:-1] + grey[..., 1:-1, 2:] + grey[..., 1:-1, :-2]
        laplacian = (neighbour_sum - 4 * grey[..., 1:-1, 1:-1]).flatten(1).abs()
        features += [laplacian.sqrt().mean(dim=1), laplacian.mean(dim=1), laplacian.square().mean(dim=1)]
        grey = F.avg_pool2d(grey, 2)
    return (torch.stack(features, dim=1) + 0.5).log().numpy()


@dataclass
class PowerProbes:
    """Randomly degraded source images, with one judge's mated scores for them."""

    # The result of `measure_detail` for each probe, (P, 12).
    details: np.ndarray
    # Each probe's maximum mated score, (P,).
    scores: np.ndarray
    # The number of identities with at least two distinct images.
    identity_count: int

    def save(self, path: Path) -> None:
        """Write the probes to an npz file."""
        np.savez(path, details=self.details, scores=self.scores, people=self.identity_count)

    @classmethod
    def load(cls, path: Path) -> "PowerProbes":
        """Read a file that `save` wrote."""
        with np.load(path) as stored:
            return cls(stored["details"], stored["scores"], int(stored["people"]))

    def estimate_power(self, details: np.ndarray, threshold: float) -> np.ndarray:
        """Return a lower confidence bound on the probability that a real identity's image reaches `threshold`.

        Args:
            details: The result of `measure_detail` for the images, (N, 12).
            threshold: The cosine from which an image matches.

        Returns:
            The bound for each image's quality bin, (N,). All are NaN if there are no probes.
        """
        if not self.identity_count or not len(details):
            return np.full(len(details), np.nan)
        probe_predictions, predictions = self._predict_scores(details)
        edges = np.quantile(probe_predictions, np.arange(1, QUALITY_BIN_COUNT) / QUALITY_BIN_COUNT)
        probe_bins = np.digitize(probe_predictions, edges)
        counts = np.bincount(probe_bins, minlength=QUALITY_BIN_COUNT)
        rates = np.bincount(probe_bins, self.scores >= threshold, QUALITY_BIN_COUNT) / counts.clip(1)
        # The Clopper-Pearson bound. Probes of one identity are dependent, so trials are capped at `identity_count`.
        trial_counts = counts.clip(1, self.identity_count)
        bounds = np.nan_to_num(betaincinv(rates * trial_counts, (1 - rates) * trial_counts + 1, 1 - POWER_CONFIDENCE))
        return bounds[np.digitize(predictions, edges)]

    def _predict_scores(self, details: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Fit a quadratic ridge regression of the centred scores on the whitened features.

        Returns:
            The leave-one-out prediction for each probe, and the prediction for each row of `details`.
        """
        # Most jobs that import this module never fit, and the import takes most of a second.
        from sklearn.linear_model import RidgeCV
        from sklearn.preprocessing import PolynomialFeatures

        mean, (variances, axes) = self.details.mean(axis=0), np.linalg.eigh(np.cov(self.details.T))

        def expand_features(rows: np.ndarray) -> np.ndarray:
            return PolynomialFeatures(2).fit_transform((rows - mean) @ axes / np.sqrt(variances + 1e-8))

        # With `scoring` set, `cv_results_` holds the leave-one-out predictions instead of their squared errors.
        ridge = RidgeCV([RIDGE_ALPHA], fit_intercept=False, scoring="neg_mean_squared_error", store_cv_results=True)
        ridge.fit(expand_features(self.details), self.scores - self.scores.mean())
        batches = np.array_split(details, len(details) // PREDICTION_BATCH_SIZE + 1)
        return ridge.cv_results_[:, 0], np.concatenate([ridge.predict(expand_features(batch)) for batch in batches])


def draw_probes(
    read_image: Callable[[int], bytes],
    embed: Callable[[list[Image.Image]], np.ndarray],
    embeddings: np.ndarray,
    labels: np.ndarray,
    distinct: np.ndarray,
    threads: int = 1,
) -> PowerProbes:
    """Degrade random source images, and score each against its mated images. All identities have equal weight.

    Only `labels` defines the mated pairs, since pairs that the judge selected would overestimate its power.

    Args:
        read_image: Returns the encoded crop of a source row.
        embed: Returns the judge's embeddings of a list of crops.
        embeddings: The source's unit embeddings, float32 (N, D).
        labels: Their identity labels, int (N,).
        distinct: A mask that selects one copy of each repeated image, bool (N,).
        threads: The number of processes that decode.
    """
    rng, rows = np.random.default_rng(0), np.flatnonzero(distinct)
    all_groups = [rows[group] for group in group_rows_by_label(labels[rows]) if len(group)]
    mated_groups = [group for group in all_groups if len(group) > 1]
    if not mated_groups or len(all_groups) < 2:
        return PowerProbes(np.empty((0, 0)), np.empty(0), 0)
    trials = []
    probe_count = min(MAX_PROBES, PROBES_PER_IDENTITY * len(mated_groups))
    for index in np.resize(rng.permutation(len(mated_groups)), probe_count):
        probe, *mates = rng.permutation(mated_groups[index])
        # An identity with a single image is harder to detect, so a proportional number of trials use one mate.
        trials.append((probe, mates if rng.random() < len(mated_groups) / len(all_groups) else mates[:1]))
    details, scores = [], []
    trials.sort()
    decoded = iter_host_crops(read_image, [int(probe) for probe, _ in trials], CROP_SIZE, threads)
    for batch, pixels in zip(batched(trials, ROW_GROUP_SIZE), decoded, strict=True):
        crops = [degrade_image(Image.fromarray(crop), rng) for crop in pixels]
        details.append(measure_detail(np.array(crops)))
        scores += [(embeddings[mates] @ query).max() for query, (_, mates) in zip(embed(crops), batch, strict=True)]
    return PowerProbes(np.concatenate(details), np.array(scores), len(mated_groups))
