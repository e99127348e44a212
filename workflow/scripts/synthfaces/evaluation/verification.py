"""Evaluates a recognizer on a verification benchmark, by insightface's pair and template protocols."""

from pathlib import Path

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from synthfaces.core.faceset import FaceSet
from synthfaces.core.tables import Summary, write_csv, write_numeric_csv
from synthfaces.evaluation.embeddings import l2_normalize
from synthfaces.evaluation.error_rates import ErrorRates, compute_true_accept_rates, has_enough_impostors
from synthfaces.io.models.embedder import Embedder, embed_faceset

# The candidate thresholds on the squared distance between unit embeddings, which is at most 4.
THRESHOLDS = np.arange(0, 4, 0.01)
# The approximate number of template scores in memory at once.
BLOCK_SCORES = 1 << 24


def cross_validate_decisions(distances: np.ndarray, is_mated: np.ndarray, folds: int | list[int]) -> list[np.ndarray]:
    """Return, for each fold, a mask of its correct decisions at the first threshold that is best on the other folds.

    Args:
        distances: Squared distances of shape (P,). A pair matches below the threshold.
        is_mated: bool of shape (P,).
        folds: The number of contiguous folds, or the start index of each fold but the first.
    """
    correct_by_fold = np.array_split((distances < THRESHOLDS[:, None]) == is_mated, folds, axis=1)
    correct_counts = np.stack([correct.sum(axis=1) for correct in correct_by_fold])
    best_indices = (correct_counts.sum(axis=0) - correct_counts).argmax(axis=1)
    return [correct[index] for correct, index in zip(correct_by_fold, best_indices, strict=True)]


def compute_fold_accuracies(distances: np.ndarray, is_mated: np.ndarray, folds: int | list[int]) -> np.ndarray:
    """Return the accuracy of each fold under `cross_validate_decisions`."""
    return np.array([correct.mean() for correct in cross_validate_decisions(distances, is_mated, folds)])


def pool_templates(
    embeddings: np.ndarray, template: np.ndarray, media: np.ndarray, weight: np.ndarray, template_count: int
) -> np.ndarray:
    """Pool `embeddings` (N, D) into unit vectors (template_count, D). The frames of a video count as one image.

    Args:
        template, media, weight: Each image's template index, media id and weight, of shape (N,).
    """
    _, inverse, frame_counts = np.unique(np.stack([template, media]), axis=1, return_inverse=True, return_counts=True)
    weights = (weight / frame_counts[inverse]).astype(embeddings.dtype)
    pooling = csr_array((weights, (template, np.arange(len(template)))), (template_count, len(template)))
    return l2_normalize(pooling @ embeddings)


def score_templates(templates: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the cosines (P,) of the template pairs `first` and `second`. An empty template scores -1.

    IJB compares nearly every gallery template with every probe, so matrix products are faster than single pairs.
    """
    scores, order = np.empty(len(first), np.float32), first.argsort(kind="stable")
    gallery, offsets = np.unique(first[order], return_index=True)
    block_size, offsets = max(1, BLOCK_SCORES // len(templates)), np.append(offsets, len(first))
    for start in range(0, len(gallery), block_size):
        block = gallery[start : start + block_size]
        pairs = order[offsets[start] : offsets[start + len(block)]]
        scores[pairs] = (templates[block] @ templates.T)[block.searchsorted(first[pairs]), second[pairs]]
    is_empty = ~templates.any(axis=1)
    scores[is_empty.take(first) | is_empty.take(second)] = -1
    return scores


def _evaluate_templates(faceset: FaceSet, pairs_path: Path, embedder: Embedder, scores_path: Path) -> Summary:
    """As in insightface, an image is weighted by its embedding's norm and by the detector's score."""
    pairs = pd.read_csv(pairs_path, engine="pyarrow")
    first, second, is_mated = (pairs[column].to_numpy() for column in ("first", "second", "same"))
    template, media, weight = (faceset.table[column].to_numpy() for column in ("template", "media", "weight"))
    embeddings = embed_faceset(faceset, embedder, mirror=True, unit=False)
    templates = pool_templates(embeddings, template, media, weight, 1 + max(first.max(), second.max(), template.max()))
    scores = score_templates(templates, first, second)
    write_numeric_csv(scores_path, pairs.assign(score=scores))
    rates = ErrorRates.from_scores(scores[is_mated], scores[~is_mated])
    return {"pairs": len(pairs), "tar": list(compute_true_accept_rates(rates))}


def _summarise_decisions(pairs: pd.DataFrame) -> Summary:
    errors, is_mated = ~pairs["correct"], pairs["same"]
    rates = {"accuracy": 1 - errors.mean(), "fnmr": errors[is_mated].mean(), "fmr": errors[~is_mated].mean()}
    return {"pairs": len(pairs)} | rates


def evaluate_verification(faceset: FaceSet, pairs_path: Path, embedder: Embedder, scores_path: Path) -> Summary:
    """Score the pairs of a benchmark, and write them to `scores_path`.

    Returns:
        The true accept rates. A benchmark without templates also has its cross-validated accuracy, in all and by group.
    """
    if "template" in faceset.schema.names:
        return _evaluate_templates(faceset, pairs_path, embedder, scores_path)
    pairs = pd.read_csv(pairs_path, dtype={"group": "str"}, keep_default_na=False, na_values=[""])
    first, second, is_mated = (pairs[column].to_numpy() for column in ("first", "second", "same"))
    embeddings = embed_faceset(faceset, embedder, mirror=True).astype(np.float64)
    distances = np.square(embeddings[first] - embeddings[second]).sum(axis=1)
    # An unreadable image has the row -1, and its pairs are non-matches.
    distances[(first < 0) | (second < 0)] = 4
    scores = 1 - distances / 2
    folds = (np.flatnonzero(np.diff(pairs["fold"])) + 1).tolist()
    pairs = pairs.assign(score=scores, correct=np.concatenate(cross_validate_decisions(distances, is_mated, folds)))
    write_csv(scores_path, pairs)

    accuracies = compute_fold_accuracies(distances, is_mated, folds)
    rates = ErrorRates.from_scores(scores[is_mated], scores[~is_mated])
    groups = pairs.groupby("group") if "group" in pairs else ()
    return _summarise_decisions(pairs) | {
        "accuracy": accuracies.mean(),
        "std": accuracies.std(),
        "tar": list(compute_true_accept_rates(rates)),
        "groups": [{"group": name} | _summarise_decisions(group_pairs) for name, group_pairs in groups],
        "folds": len(accuracies),
        "threshold_fmr1000": rates.find_threshold(0.001) if has_enough_impostors((~is_mated).sum(), 0.001) else None,
    }
