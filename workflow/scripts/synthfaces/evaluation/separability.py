"""Samples genuine and impostor scores as in the IDnet paper, and measures separability, ICV and the identity link.

`embeddings` are float32 of shape (N, D) with unit length, and `labels` are consecutive integers of shape (N,).
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from synthfaces.core.faceset import FaceSet
from synthfaces.core.hashing import derive_seed
from synthfaces.core.tables import Summary
from synthfaces.evaluation.embeddings import compute_intra_class_variances, group_rows_by_label
from synthfaces.evaluation.error_rates import ErrorRates, SortedScores, has_enough_impostors
from synthfaces.evaluation.intervals import bootstrap_mean_interval, compute_percentile_interval, draw_identity_weights
from synthfaces.evaluation.settings import ScoringSettings

# A larger identity contributes the genuine pairs of a random subset of this size.
MAX_IMAGES_PER_IDENTITY = 2000
# The bootstrap reweights at most this many scores of each kind, which errs towards wider intervals.
MAX_BOOTSTRAP_SCORES = 1_000_000
HISTOGRAM_BINS = 2000
# The identity link compares probes with this many real images of their identity.
LINK_REFERENCE_COUNT = 2

TOO_FEW_IMPOSTORS = "too few impostors"
NO_GENUINE_PAIRS = "no genuine pairs"
# Each rate's function, and the FMR that the impostor pairs must be able to establish for it.
RATES: dict[str, tuple[Callable[[ErrorRates], float], float]] = {
    "eer": (ErrorRates.compute_eer, 0.1),
    "fmr100": (partial(ErrorRates.compute_fnmr_at_fmr, fmr=0.01), 0.01),
    "fmr1000": (partial(ErrorRates.compute_fnmr_at_fmr, fmr=0.001), 0.001),
}


@dataclass
class Comparisons:
    """P comparisons: the int32 row indices `first` and `second`, and the float32 `score`, each of shape (P,)."""

    first: np.ndarray
    second: np.ndarray
    score: np.ndarray

    def __len__(self) -> int:
        return len(self.score)

    def __getitem__(self, index: np.ndarray | slice) -> "Comparisons":
        return Comparisons(self.first[index], self.second[index], self.score[index])

    @classmethod
    def empty(cls, count: int) -> "Comparisons":
        """Allocate `count` uninitialized comparisons."""
        return cls(np.empty(count, np.int32), np.empty(count, np.int32), np.empty(count, np.float32))

    def fill(self, start: int, first: np.ndarray | int, second: np.ndarray, score: np.ndarray) -> int:
        """Write comparisons from index `start` on, and return the index after the last."""
        end = start + len(score)
        self.first[start:end], self.second[start:end], self.score[start:end] = first, second, score
        return end


def score_genuine_pairs(embeddings: np.ndarray, labels: np.ndarray, rng: np.random.Generator) -> Comparisons:
    """Score every pair of images within an identity, once."""
    groups = [
        rows if len(rows) <= MAX_IMAGES_PER_IDENTITY else rng.choice(rows, MAX_IMAGES_PER_IDENTITY, replace=False)
        for rows in group_rows_by_label(labels)
    ]
    comparisons, offset = Comparisons.empty(sum(len(rows) * (len(rows) - 1) // 2 for rows in groups)), 0
    for rows in groups:
        i, j = np.triu_indices(len(rows), 1)
        vectors = embeddings[rows]
        offset = comparisons.fill(offset, rows[i], rows[j], (vectors @ vectors.T)[i, j])
    return comparisons


def score_impostor_pairs(
    embeddings: np.ndarray, labels: np.ndarray, per_image: int, rng: np.random.Generator
) -> Comparisons:
    """Score each image against `per_image` distinct images of other identities, or all if there are fewer."""
    order = labels.argsort(kind="stable")
    nonmated_counts = len(labels) - np.bincount(labels)[labels]
    comparisons, offset, start = Comparisons.empty(np.minimum(nonmated_counts, per_image).sum()), 0, 0
    for rows in group_rows_by_label(labels):
        for row in rows:
            draws = rng.choice(nonmated_counts[row], min(per_image, nonmated_counts[row]), replace=False, shuffle=False)
            # In `order`, this identity's images are one run from `start`, which the draws skip.
            impostors = order[draws + len(rows) * (draws >= start)]
            offset = comparisons.fill(offset, row, impostors, embeddings[impostors] @ embeddings[row])
        start += len(rows)
    return comparisons


def sample_impostor_scores(embeddings: np.ndarray, labels: np.ndarray, rng: np.random.Generator) -> Comparisons:
    """Score enough impostor pairs to set a threshold: up to 100 per image, and about a million in all."""
    return score_impostor_pairs(embeddings, labels, max(1, min(100, 1_000_000 // max(1, len(labels)))), rng)


def create_separability_rng(seed: int) -> np.random.Generator:
    """Return the generator that selects a study's pairs, for its own judges and for external matchers alike."""
    return np.random.default_rng(derive_seed(seed, "separability"))


def score_pairs(
    embeddings: np.ndarray, labels: np.ndarray, settings: ScoringSettings, rng: np.random.Generator
) -> tuple[Comparisons, Comparisons]:
    """Return the genuine and the impostor comparisons."""
    genuine = score_genuine_pairs(embeddings, labels, rng)
    return genuine, score_impostor_pairs(embeddings, labels, settings.impostors_per_image, rng)


def encode_pairs(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return an int64 key for each unordered pair of row indices."""
    return np.minimum(first, second).astype(np.int64) << 32 | np.maximum(first, second)


def count_distinct_pairs(comparisons: Comparisons, limit: int) -> int:
    """Count unordered pairs, up to `limit`. Two images can draw each other, which adds no evidence."""
    head = comparisons[: 2 * limit]
    return min(limit, len(np.unique(encode_pairs(head.first, head.second))))


def compute_score_histogram(scores: np.ndarray) -> np.ndarray:
    """Return HISTOGRAM_BINS counts over [-1, 1], fine enough to plot the score range of any recognizer."""
    return np.histogram(scores.clip(-1, 1), HISTOGRAM_BINS, (-1, 1))[0]


def _subsample_and_sort(comparisons: Comparisons, rng: np.random.Generator) -> Comparisons:
    if len(comparisons) > MAX_BOOTSTRAP_SCORES:
        comparisons = comparisons[rng.integers(len(comparisons), size=MAX_BOOTSTRAP_SCORES)]
    return comparisons[comparisons.score.argsort()]


def bootstrap_rate_intervals(
    genuine: Comparisons,
    impostor: Comparisons,
    labels: np.ndarray,
    rate_functions: dict[str, Callable[[ErrorRates], float]],
    resample_count: int,
    rng: np.random.Generator,
) -> dict[str, tuple[float, float]]:
    """Return the 95% interval of each rate by resampling identities, since scores that share one are correlated.

    An impostor score is weighted by the product of the draw counts of its two identities.
    """
    genuine, impostor = _subsample_and_sort(genuine, rng), _subsample_and_sort(impostor, rng)
    genuine_labels, first, second = labels[genuine.first], labels[impostor.first], labels[impostor.second]
    estimates: dict[str, list[float]] = {name: [] for name in rate_functions}
    for weights in draw_identity_weights(labels.max() + 1, resample_count, rng):
        genuine_scores = SortedScores(genuine.score, weights[genuine_labels])
        impostor_scores = SortedScores(impostor.score, weights[first] * weights[second])
        if genuine_scores.total and impostor_scores.total:
            for name, compute_rate in rate_functions.items():
                estimates[name].append(compute_rate(ErrorRates(genuine_scores, impostor_scores)))
    return {name: compute_percentile_interval(values) for name, values in estimates.items()}


def _write_scores(path: Path, genuine: Comparisons, impostor: Comparisons) -> None:
    schema = pa.schema({"first": pa.int32(), "second": pa.int32(), "score": pa.float32(), "genuine": pa.bool_()})
    with pq.ParquetWriter(path, schema, use_dictionary=False) as writer:
        for pairs, is_mated in (genuine, True), (impostor, False):
            writer.write_table(
                pa.table([pairs.first, pairs.second, pairs.score, np.full(len(pairs), is_mated)], schema=schema)
            )


def _summarise_comparisons(
    genuine: Comparisons,
    impostor: Comparisons,
    labels: np.ndarray,
    variances: np.ndarray,
    settings: ScoringSettings,
    rng: np.random.Generator,
    scores_path: Path | None,
) -> Summary:
    if scores_path:
        _write_scores(scores_path, genuine, impostor)
    kinds = {"genuine": genuine, "impostor": impostor}
    summary: Summary = {f"{kind}_scores": len(pairs) for kind, pairs in kinds.items()}
    summary["histograms"] = {kind: compute_score_histogram(pairs.score) for kind, pairs in kinds.items()}
    if not len(genuine):
        return summary | dict.fromkeys([*RATES, "icv"], NO_GENUINE_PAIRS)

    variances, summary["icv"] = variances[~np.isnan(variances)], "no embeddings"
    if len(variances):
        summary["icv"] = variances.mean()
        summary["icv_low"], summary["icv_high"] = bootstrap_mean_interval(variances, settings.bootstrap, rng)

    impostor_count = count_distinct_pairs(impostor, 10_000)
    measurable = {name: rate for name, (rate, fmr) in RATES.items() if has_enough_impostors(impostor_count, fmr)}
    summary |= dict.fromkeys(RATES, TOO_FEW_IMPOSTORS)
    if measurable:
        rates = ErrorRates.from_scores(genuine.score, impostor.score)
        summary["det"] = rates.compute_det_curve()
        summary |= {f"threshold_{name}": rates.find_threshold(RATES[name][1]) for name in measurable if name != "eer"}
        intervals = bootstrap_rate_intervals(genuine, impostor, labels, measurable, settings.bootstrap, rng)
        for name, (low, high) in intervals.items():
            summary |= {name: measurable[name](rates), f"{name}_low": low, f"{name}_high": high}
    return summary


def measure_separability(
    embeddings: np.ndarray, labels: np.ndarray, settings: ScoringSettings, seed: int, scores_path: Path | None = None
) -> Summary:
    """Measure `eer`, `fmr100`, `fmr1000` and `icv` with their intervals, thresholds, histograms and DET curve.

    A value that cannot be measured is a string that says why.

    Args:
        scores_path: If given, every comparison is written there as Parquet.
    """
    rng, variances = create_separability_rng(seed), compute_intra_class_variances(embeddings, labels)
    genuine, impostor = score_pairs(embeddings, labels, settings, rng)
    return _summarise_comparisons(genuine, impostor, labels, variances, settings, rng, scores_path)


def _summarise_unmeasurable(reason: str, settings: ScoringSettings, seed: int, scores_path: Path) -> Summary:
    empty = measure_separability(np.empty((0, 0), np.float32), np.empty(0, np.int64), settings, seed, scores_path)
    return empty | dict.fromkeys([*RATES, "icv"], reason)


def measure_faceset_separability(
    faceset: FaceSet, embeddings: np.ndarray, settings: ScoringSettings, seed: int, scores_path: Path
) -> Summary:
    """Apply `measure_separability` to a face set. Without labels, no pair is known to be genuine or impostor."""
    if not faceset.is_labelled:
        return _summarise_unmeasurable("no labels", settings, seed, scores_path)
    return measure_separability(embeddings, faceset.labels, settings, seed, scores_path)


def measure_score_separability(
    faceset: FaceSet, pairs: Comparisons, variances: np.ndarray, settings: ScoringSettings, seed: int, scores_path: Path
) -> Summary:
    """Measure separability from an external matcher's `pairs`, and its intra-class `variances`, which may be empty."""
    if not (faceset.is_labelled and len(pairs)):
        reason = "not in its file" if faceset.is_labelled else "no labels"
        return _summarise_unmeasurable(reason, settings, seed, scores_path)
    labels, rng = faceset.labels, create_separability_rng(seed)
    is_mated = labels[pairs.first] == labels[pairs.second]
    return _summarise_comparisons(pairs[is_mated], pairs[~is_mated], labels, variances, settings, rng, scores_path)


def measure_identity_link(
    real: FaceSet, real_embeddings: np.ndarray, synthetic: FaceSet, synthetic_embeddings: np.ndarray
) -> Summary:
    """Score real references against the real and the synthetic probes with the same label, as the IDnet paper does."""
    synthetic_rows = dict(zip(synthetic.identities, group_rows_by_label(synthetic.labels), strict=True))
    parts: dict[str, list[np.ndarray]] = {"authentic": [np.empty(0)], "synthetic": [np.empty(0)]}
    for identity, rows in zip(real.identities, group_rows_by_label(real.labels), strict=True):
        references = real_embeddings[rows[:LINK_REFERENCE_COUNT]].T
        parts["authentic"].append((real_embeddings[rows[LINK_REFERENCE_COUNT:]] @ references).ravel())
        if identity in synthetic_rows:
            parts["synthetic"].append((synthetic_embeddings[synthetic_rows[identity]] @ references).ravel())
    scores = {kind: np.concatenate(arrays) for kind, arrays in parts.items()}
    return {
        **{f"{kind}_mean": values.mean() if len(values) else None for kind, values in scores.items()},
        "histograms": {kind: compute_score_histogram(values) for kind, values in scores.items()},
    }
