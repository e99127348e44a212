"""95% confidence intervals: jackknife, Wilson, crossed random effects and bootstrap over identities."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri, stdtrit

# A jackknife leaves out each of this many groups of identities in turn.
JACKKNIFE_GROUPS = 10


class Estimate(NamedTuple):
    """A point estimate with its 95% confidence interval."""

    mean: float
    low: float
    high: float


def compute_jackknife_interval(value: float, leave_one_out_values: Sequence[float]) -> tuple[float, float]:
    """Return the t interval around `value`, from the statistic's value without each group in turn."""
    degrees_of_freedom = len(leave_one_out_values) - 1
    margin = float(stdtrit(degrees_of_freedom, 0.975) * np.sqrt(degrees_of_freedom * np.var(leave_one_out_values)))
    return value - margin, value + margin


def compute_wilson_interval(proportion: float, trial_count: float) -> tuple[float, float]:
    """Return Wilson's score interval, whose width stays positive at a `proportion` of 0 or 1."""
    weight = float(ndtri(0.975)) ** 2 / trial_count
    margin = (weight * proportion * (1 - proportion) + weight**2 / 4) ** 0.5
    return (proportion + weight / 2 - margin) / (1 + weight), (proportion + weight / 2 + margin) / (1 + weight)


def estimate_crossed_mean(values: np.ndarray) -> Estimate:
    """Estimate a mean over seeds and benchmark pairs, as two crossed random effects.

    Args:
        values: Shape (seeds, pairs). For a paired interval, pass the difference between two systems.
    """
    (seed_count, pair_count), mean = values.shape, float(values.mean())
    pair_means, seed_means = values.mean(axis=0), values.mean(axis=1)
    pair_variance, seed_variance = pair_means.var(ddof=1) / pair_count, 0.0
    if seed_count > 1:
        # The seed-by-pair interaction is in both variances, and must count once.
        residuals = values - pair_means - seed_means[:, None] + mean
        interaction = np.square(residuals).sum() / ((seed_count - 1) * (pair_count - 1)) / values.size
        seed_variance = max(0.0, seed_means.var(ddof=1) / seed_count - interaction)
    if not (variance := pair_variance + seed_variance):
        return Estimate(mean, mean, mean)
    # Satterthwaite's approximation, since the variance of a few seeds is itself uncertain.
    degrees_of_freedom = variance**2 / (pair_variance**2 / (pair_count - 1) + seed_variance**2 / max(1, seed_count - 1))
    margin = float(stdtrit(degrees_of_freedom, 0.975) * np.sqrt(variance))
    return Estimate(mean, mean - margin, mean + margin)


def draw_identity_weights(identity_count: int, resample_count: int, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Yield, for each bootstrap resample, how often each identity is drawn: floats of shape (identity_count,)."""
    for _ in range(resample_count):
        yield np.bincount(rng.integers(identity_count, size=identity_count), minlength=identity_count).astype(float)


def compute_percentile_interval(estimates: list[float]) -> tuple[float, float]:
    """Return the percentiles 2.5 and 97.5 of `estimates`, or NaNs if it is empty."""
    low, high = np.percentile(estimates, [2.5, 97.5]) if estimates else (np.nan, np.nan)
    return float(low), float(high)


def bootstrap_mean_interval(values: np.ndarray, resample_count: int, rng: np.random.Generator) -> tuple[float, float]:
    """Return the bootstrap interval of the mean of `values`, which has one entry per identity."""
    resamples = draw_identity_weights(len(values), resample_count, rng)
    return compute_percentile_interval([float(np.average(values, weights=weights)) for weights in resamples])
