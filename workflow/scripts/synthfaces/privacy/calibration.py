"""Calibrates a judge's match thresholds on the real data.

A 1:1 verification threshold flags nearly every query against a large gallery. The thresholds here are percentiles of
each real image's maximum non-mated score in that same gallery.
"""

from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.special import ndtri

from synthfaces.evaluation.embeddings import (
    compute_centroids,
    compute_class_means,
    compute_mean_genuine_scores,
    group_rows_by_label,
)
from synthfaces.evaluation.neighbours import CPU, Gallery

# Two labels are merged if their mean score exceeds this fraction of the interval from the median nearest non-mated
# score to the median mated score. Merging too many labels only lowers the thresholds, which is conservative.
DUPLICATE_LABEL_FRACTION = 0.4
# The number of images from which the spread of non-mated scores is estimated, and the minimum number of their pairs.
SPREAD_SAMPLE_SIZE, MIN_SPREAD_PAIR_COUNT = 2000, 20
# If this fraction of the images appears mislabelled, the labels or the judge are too unreliable to set a threshold.
MAX_MISLABELLED_FRACTION = 0.5
# The key of each field in a stored calibration. These keys are a released format.
STORED_KEYS = {
    "max_nonmated_scores": "photo_to_others",
    "centroid_max_nonmated_scores": "centre_to_others",
    "nearest_centroid_scores": "centre_to_centres",
    "mean_mated_scores": "photo_fit",
    "repeated_image_count": "repeated_photos",
    "duplicate_label_count": "duplicate_labels",
    "mislabelled_image_count": "mislabelled_photos",
    "has_unreliable_labels": "has_unreliable_labels",
}


@dataclass
class Calibration:
    """One judge's score distributions within one source. Each array is one-dimensional and finite."""

    # The maximum score of each image, and of each identity's centroid, with the images of other identities.
    max_nonmated_scores: np.ndarray
    centroid_max_nonmated_scores: np.ndarray
    # The score of each centroid with the nearest other centroid.
    nearest_centroid_scores: np.ndarray
    # The mean score of each image with the other images of its identity.
    mean_mated_scores: np.ndarray
    repeated_image_count: int
    duplicate_label_count: int
    mislabelled_image_count: int
    # Whether too many images appear mislabelled to exclude them. Such a calibration cannot clear a set.
    has_unreliable_labels: bool = False

    def get_image_threshold(self, percentile: float) -> float:
        """Return the cosine from which an image matches a source image. `percentile` is in [0, 100]."""
        return _get_percentile(self.max_nonmated_scores, percentile)

    def get_centroid_threshold(self, percentile: float) -> float:
        """Return the cosine from which a centroid matches a source image."""
        return _get_percentile(self.centroid_max_nonmated_scores, percentile)

    def get_separation_limit(self, percentile: float) -> float:
        """Return `percentile` of the cosines between a real identity's centroid and its nearest neighbour."""
        return _get_percentile(self.nearest_centroid_scores, percentile)

    def get_drift_limit(self, percentile: float) -> float:
        """Return `percentile` of the real images' mean mated scores."""
        return _get_percentile(self.mean_mated_scores, percentile)

    def get_false_positive_rate(self, percentile: float) -> float:
        """Return the expected fraction of non-mated images that match. It exceeds the nominal rate for few scores."""
        count = len(self.max_nonmated_scores)
        return (count * (1 - percentile / 100) + 1) / (count + 1)

    def save(self, path: Path) -> None:
        """Write an npz file with the keys of `STORED_KEYS`."""
        np.savez(path, **{STORED_KEYS[name]: value for name, value in asdict(self).items()})

    @classmethod
    def load(cls, path: Path) -> "Calibration":
        """Read a file that `save` wrote. Unknown keys are ignored, and missing ones take their defaults."""
        with np.load(path) as stored:
            arrays = {name: stored[key] for name, key in STORED_KEYS.items() if key in stored}
        return cls(**{key: array if array.ndim else array.item() for key, array in arrays.items()})


def _get_percentile(scores: np.ndarray, percentile: float) -> float:
    # Without scores, the minimum cosine makes every comparison a match, which fails closed.
    return float(np.percentile(scores, percentile)) if len(scores) else -1.0


def _find_nearest_other(vectors: np.ndarray, device: torch.device = CPU) -> tuple[np.ndarray, np.ndarray]:
    indices = np.arange(len(vectors))
    return Gallery(vectors, indices, device).find_nearest(vectors, indices)


def _estimate_nonmated_tail_score(embeddings: np.ndarray, labels: np.ndarray) -> float:
    """Estimate the score that 1% of the images reach with their nearest non-mated image, assuming a normal tail.

    The normal is fitted to the quartiles of all pair scores, which duplicate labels hardly move.
    """
    rows = np.random.default_rng(0).permutation(len(labels))[:SPREAD_SAMPLE_SIZE]
    scores = (embeddings[rows] @ embeddings[rows].T)[labels[rows, None] != labels[rows]]
    if len(scores) < MIN_SPREAD_PAIR_COUNT:
        return np.inf
    lower, median, upper = np.arctanh(np.percentile(scores, [25, 50, 75]).clip(-0.9999, 0.9999))
    return float(np.tanh(median - (upper - lower) / (2 * ndtri(0.75)) * ndtri(0.01 / len(labels))))


def _merge_duplicate_identities(
    embeddings: np.ndarray, labels: np.ndarray, device: torch.device
) -> tuple[np.ndarray, np.ndarray]:
    """Find duplicate labels and mislabelled images. Both add mated scores to the non-mated ones and raise thresholds.

    Returns:
        Each image's label after merging, int64 (N,), and a mask of the mislabelled images, bool (N,).
    """

    def compute_nonmated_means(identities: np.ndarray) -> np.ndarray:
        class_means = compute_class_means(embeddings, identities)
        return Gallery(class_means, np.arange(len(class_means)), device).find_nearest(embeddings, identities)[0]

    mated_means = compute_mean_genuine_scores(embeddings, labels)
    threshold = _estimate_nonmated_tail_score(embeddings, labels)
    median_mated = median_nonmated = -np.inf
    if labels.any() and not np.isnan(mated_means).all():
        median_mated, median_nonmated = np.nanmedian(mated_means), np.median(compute_nonmated_means(labels))
    if median_mated > median_nonmated:
        threshold = min(threshold, median_nonmated + DUPLICATE_LABEL_FRACTION * (median_mated - median_nonmated))
    else:
        # The labels give no usable mated scores, so a low mated score does not indicate a wrong label.
        median_nonmated = -np.inf

    identities = labels
    while True:
        scores, nearest = _find_nearest_other(compute_class_means(embeddings, identities), device)
        duplicates = np.flatnonzero(scores >= threshold)
        if not len(duplicates):
            break
        adjacency = coo_array((np.ones(len(duplicates)), (duplicates, nearest[duplicates])), (len(scores), len(scores)))
        identities = connected_components(adjacency, directed=False)[1][identities].astype(np.int64)
    nonmated_means = compute_nonmated_means(identities)
    is_outlier = (nonmated_means >= threshold) | (mated_means < median_nonmated)
    return identities, ~(mated_means > nonmated_means) & is_outlier


def _compute_max_mated_scores(embeddings: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return each image's maximum score with another image of its label, or minus infinity if there is none."""
    scores = np.full(len(labels), -np.inf, np.float32)
    for rows in group_rows_by_label(labels):
        if len(rows) > 1:
            scores[rows] = Gallery(embeddings[rows], rows).find_nearest(embeddings[rows], rows)[0]
    return scores


def _renumber_labels(labels: np.ndarray) -> np.ndarray:
    return np.unique(labels, return_inverse=True)[1]


def _select_finite(scores: np.ndarray) -> np.ndarray:
    return scores[np.isfinite(scores)]


def fit_calibration(
    embeddings: np.ndarray, labels: np.ndarray, device: torch.device = CPU, repeated: np.ndarray | None = None
) -> Calibration:
    """Compute a source's score distributions, after merging duplicate labels and excluding mislabelled images.

    Args:
        embeddings: Unit vectors, float32 (N, D).
        labels: Consecutive identity labels from 0, int (N,).
        device: The device of the nearest-neighbour searches.
        repeated: A mask of the images that duplicate an earlier one, bool (N,). They are excluded, since they would
            inflate the mated scores.
    """
    repeated_count = 0 if repeated is None else int(repeated.sum())
    if repeated is not None and repeated_count:
        embeddings, labels = embeddings[~repeated], _renumber_labels(labels[~repeated])
    identities, mislabelled = _merge_duplicate_identities(embeddings, labels, device)
    if identities.max() < labels.max():
        # The duplicate labels inflated the median non-mated score, so repeat the merge without them.
        identities, mislabelled = _merge_duplicate_identities(embeddings, identities, device)
    duplicate_count = int(labels.max() - identities.max())
    has_unreliable_labels = bool(mislabelled.mean() >= MAX_MISLABELLED_FRACTION)
    excluded_count = 0 if has_unreliable_labels else int(mislabelled.sum())
    if excluded_count:
        embeddings = embeddings[~mislabelled]
        labels, identities = _renumber_labels(labels[~mislabelled]), _renumber_labels(identities[~mislabelled])

    gallery, centroids = Gallery(embeddings, identities, device), compute_centroids(embeddings, identities)
    nonmated_scores = gallery.find_nearest(embeddings, identities)[0]
    mated_scores = _select_finite(_compute_max_mated_scores(embeddings, labels))
    median_mated_score = float(np.median(mated_scores)) if len(mated_scores) else np.nan
    # A non-mated score as high as the median mated score indicates one identity under two labels.
    is_mated = nonmated_scores >= median_mated_score
    if is_mated.mean() >= MAX_MISLABELLED_FRACTION:
        has_unreliable_labels, is_mated = True, np.zeros_like(is_mated)
    return Calibration(
        max_nonmated_scores=_select_finite(nonmated_scores[~is_mated]),
        centroid_max_nonmated_scores=_select_finite(gallery.find_nearest(centroids, np.arange(len(centroids)))[0]),
        nearest_centroid_scores=_select_finite(_find_nearest_other(centroids, device)[0]),
        mean_mated_scores=_select_finite(compute_mean_genuine_scores(embeddings, labels)),
        repeated_image_count=repeated_count,
        duplicate_label_count=duplicate_count,
        mislabelled_image_count=excluded_count + int(is_mated.sum()),
        has_unreliable_labels=has_unreliable_labels,
    )
