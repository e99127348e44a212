"""Verification error rates as in ISO/IEC 19795-1. A comparison matches when score >= threshold."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from math import ceil

import numpy as np

from synthfaces.core.tables import Summary
from synthfaces.evaluation.intervals import compute_percentile_interval

FARS = (1e-1, 1e-2, 1e-3, 1e-4, 1e-5, 1e-6)
TAR_RESAMPLE_COUNT = 4000


class SortedScores:
    """Scores in ascending order, of shape (N,), with optional weights of the same shape."""

    def __init__(self, values: np.ndarray, weights: np.ndarray | None = None) -> None:
        self.values = values
        self.cumulative_weights = None if weights is None else np.concatenate([[0], weights.cumsum()])
        self.total = len(values) if self.cumulative_weights is None else self.cumulative_weights[-1]

    def count_below(self, threshold: np.ndarray | float) -> np.ndarray:
        """Return the total weight of the scores that are strictly below each threshold."""
        # Without the cast, numpy would convert all scores to float64 for each search.
        index = np.asarray(self.values.searchsorted(np.asarray(threshold, self.values.dtype)))
        return index if self.cumulative_weights is None else self.cumulative_weights[index]


class ErrorRates:
    """Computes error rates by binary search in the sorted scores, without building the whole curve."""

    def __init__(self, genuine: SortedScores, impostor: SortedScores) -> None:
        self.genuine, self.impostor = genuine, impostor

    @classmethod
    def from_scores(cls, genuine: np.ndarray, impostor: np.ndarray) -> "ErrorRates":
        """Build from two unsorted, unweighted arrays of scores."""
        return cls(SortedScores(np.sort(genuine)), SortedScores(np.sort(impostor)))

    def compute_fnmr(self, threshold: np.ndarray | float) -> np.ndarray:
        """Return the false non-match rate at each threshold."""
        return self.genuine.count_below(threshold) / self.genuine.total

    def compute_fmr(self, threshold: np.ndarray | float) -> np.ndarray:
        """Return the false match rate at each threshold."""
        return (self.impostor.total - self.impostor.count_below(threshold)) / self.impostor.total

    def _bisect_scores(self, predicate: Callable[[float], bool]) -> tuple[float, float]:
        """Return the highest score for which a monotonic `predicate` is False, and the lowest for which it is True."""
        lower, upper = -np.inf, np.inf
        for values in self.genuine.values, self.impostor.values:
            index = bisect_left(values, True, key=predicate)
            lower = max(lower, values[index - 1]) if index else lower
            upper = min(upper, values[index]) if index < len(values) else upper
        return lower, upper

    def compute_eer(self) -> float:
        """Return the equal error rate by FVC2000's rule, as pyeer does: the better side of the curves' crossing."""
        lower, upper = self._bisect_scores(lambda score: bool(self.compute_fmr(score) <= self.compute_fnmr(score)))
        thresholds = [upper] if self.compute_fmr(upper) == self.compute_fnmr(upper) else [lower, upper]
        return min(float(self.compute_fmr(threshold) + self.compute_fnmr(threshold)) / 2 for threshold in thresholds)

    def find_threshold(self, fmr: float) -> float:
        """Return the lowest score whose FMR, as a threshold, is strictly below `fmr`."""
        return float(self._bisect_scores(lambda score: bool(self.compute_fmr(score) < fmr))[1])

    def compute_fnmr_at_fmr(self, fmr: float) -> float:
        """Return the FNMR at `find_threshold(fmr)`."""
        return float(self.compute_fnmr(self.find_threshold(fmr)))

    def compute_det_curve(self, point_count: int = 200) -> tuple[np.ndarray, np.ndarray]:
        """Return (FMR, FNMR) at up to `point_count` log-spaced ranks in each of the two tails."""
        genuine, impostor = self.genuine.values, self.impostor.values
        lowest_genuine = genuine[np.geomspace(1, len(genuine), point_count).astype(int) - 1]
        highest_impostor = impostor[-np.geomspace(1, len(impostor), point_count).astype(int)]
        thresholds = np.unique(np.concatenate([lowest_genuine, highest_impostor]))
        return self.compute_fmr(thresholds), self.compute_fnmr(thresholds)


def has_enough_impostors(impostor_count: int, fmr: float) -> bool:
    """Return whether `impostor_count` comparisons can establish `fmr`, by the rule of three."""
    return impostor_count * fmr >= 3


def compute_tar_interval(rates: ErrorRates, far: float, rng: np.random.Generator) -> tuple[float, float]:
    """Return the bootstrap interval over pairs of the true accept rate at `far`.

    No pair is resampled: the threshold is the k-th highest of n impostor scores, so its rank among the original
    scores follows a beta distribution.
    """
    genuine, impostor = rates.genuine.values, rates.impostor.values
    k = ceil(far * len(impostor))
    ranks = (rng.beta(k, len(impostor) - k + 1, TAR_RESAMPLE_COUNT) * len(impostor)).astype(int)
    accept_rates = 1 - genuine.searchsorted(impostor[-1 - ranks], "right") / len(genuine)
    return compute_percentile_interval((rng.binomial(len(genuine), accept_rates) / len(genuine)).tolist())


def compute_true_accept_rates(rates: ErrorRates) -> Iterator[Summary]:
    """Yield `far`, `tar`, `tar_low` and `tar_high` for each of FARS that has enough impostor pairs."""
    rng = np.random.default_rng(0)
    for far in FARS:
        if has_enough_impostors(rates.impostor.total, far):
            low, high = compute_tar_interval(rates, far, rng)
            yield {"far": far, "tar": 1 - rates.compute_fnmr_at_fmr(far), "tar_low": low, "tar_high": high}
