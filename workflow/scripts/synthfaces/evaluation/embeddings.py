"""Loads embeddings, and computes their statistics per identity.

`embeddings` are float32 of shape (N, D) with unit length. `labels` are integers of shape (N,) that run from 0 to
K - 1 without gaps.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy.sparse import csr_array

from synthfaces.core.faceset import FaceSet

# (embeddings, labels)
LabelledEmbeddings = tuple[np.ndarray, np.ndarray]


def stack_embeddings(paths: Sequence[Path]) -> np.ndarray:
    """Load `.npy` files, and concatenate their rows."""
    arrays = [np.load(path) for path in paths]
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


def load_labelled_embeddings(directories: Sequence[Path], embedding_paths: Sequence[Path]) -> LabelledEmbeddings:
    """Load the face sets in `directories` as one. Identities of different sets get different labels."""
    labels, identity_count = [], 0
    for faceset in map(FaceSet, directories):
        labels.append(faceset.labels + identity_count)
        identity_count += len(faceset.identities)
    return stack_embeddings(embedding_paths), np.concatenate(labels)


def group_rows_by_label(labels: np.ndarray) -> list[np.ndarray]:
    """Return K arrays with the ascending row indices of each label."""
    return np.split(labels.argsort(kind="stable"), np.bincount(labels).cumsum())[:-1]


def l2_normalize(vectors: np.ndarray) -> np.ndarray:
    """Scale the last axis to unit length. Zero vectors stay zero."""
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(1e-12)


def compute_class_means(embeddings: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the unnormalized means (K, D). A dot product with one is the mean score against its identity."""
    counts = np.bincount(labels)
    weights = (1 / counts[labels]).astype(embeddings.dtype)
    return csr_array((weights, (labels, np.arange(len(labels)))), (len(counts), len(labels))) @ embeddings


def compute_centroids(embeddings: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the normalized mean embedding of each identity, of shape (K, D)."""
    return l2_normalize(compute_class_means(embeddings, labels))


def compute_mean_genuine_scores(embeddings: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return each image's mean score with the other images of its identity: shape (N,), NaN if there is none."""
    scores = np.full(len(labels), np.nan)
    for rows in group_rows_by_label(labels):
        if len(rows) > 1:
            vectors = embeddings[rows].astype(np.float64)
            scores[rows] = (vectors * (vectors.sum(axis=0) - vectors)).sum(axis=1) / (len(rows) - 1)
    return scores


def compute_intra_class_variances(embeddings: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return each identity's unbiased variance, averaged over dimensions: shape (K,), NaN for a single image.

    The IDnet paper's ICV is the mean of these, since its half sum of squared differences equals this variance.
    """
    return np.array(
        [
            embeddings[rows].var(axis=0, ddof=1, dtype=np.float64).mean() if len(rows) > 1 else np.nan
            for rows in group_rows_by_label(labels)
        ]
    )
