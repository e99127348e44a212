"""Statistics of score distributions: KL divergence, rank statistics, and error-versus-discard (EDC) curves.

EDC curves follow ISO/IEC 29794-1, with the conventions of Schlett et al., 2023.
"""

import numpy as np


def estimate_kl_divergence(sample: np.ndarray, reference: np.ndarray) -> float:
    """Estimate KL(sample || reference) in nats from two 1-D samples. Return NaN if either is empty.

    The bins lie at quantiles of the pooled samples, and are finer in the tails, so the result is invariant under
    any monotonic rescaling. Half a count is added to each bin, which keeps it finite for disjoint samples.
    """
    if not len(sample) or not len(reference):
        return np.nan
    samples, bins = (sample, reference), max(2, round(2 * min(len(sample), len(reference)) ** (1 / 3)))
    # Both samples have the same weight, whatever their sizes.
    grid = (np.arange(bins**2) + 0.5) / bins**2
    pooled = np.concatenate([np.sort(values)[(grid * len(values)).astype(int)] for values in samples])
    edges = np.unique(np.quantile(pooled, (1 - np.cos(np.pi * np.arange(1, bins) / bins)) / 2, method="inverted_cdf"))
    p, q = (np.bincount(edges.searchsorted(values), minlength=len(edges) + 1) + 0.5 for values in samples)
    p, q = p / p.sum(), q / q.sum()
    return float(p @ np.log(p / q))


def compute_scaled_overlap(synthetic: np.ndarray, authentic: np.ndarray) -> float:
    """Return P(synthetic score > authentic score), with ties as halves (Borsukiewicz et al.). Above 0.5 is leakage.

    Args:
        synthetic: Each synthetic item's best score against the real data.
        authentic: Each real item's best score against other identities.
    """
    if not len(synthetic) or not len(authentic):
        return np.nan
    ordered = np.sort(authentic)
    ranks = ordered.searchsorted(synthetic, "left") + ordered.searchsorted(synthetic, "right")
    return float(ranks.mean() / 2 / len(ordered))


def compute_nearer_fraction(first: np.ndarray, second: np.ndarray) -> float:
    """Return the fraction of probes whose nearest identity is in the first of two groups.

    The result is averaged over all subsets of the larger group that have the size of the smaller.

    Args:
        first, second: Each probe's best score per identity of the group, of shape (probes, identities).
    """
    if first.shape[1] < second.shape[1]:
        return 1 - compute_nearer_fraction(second, first)
    nearer_counts = (first > second.max(axis=1, keepdims=True)).sum(axis=1)
    larger, smaller, counts = first.shape[1], second.shape[1], np.arange(first.shape[1])
    # Entry k is the probability that a subset holds none of k given identities.
    miss_probabilities = np.append(1, ((larger - smaller - counts).clip(0) / (larger - counts)).cumprod())
    return float(1 - miss_probabilities[nearer_counts].mean())


def compute_edc_curve(pair_qualities: np.ndarray, errors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the discarded fractions of pairs, and the error rates among the rest. Ties are discarded together.

    Args:
        pair_qualities: The lower quality of each pair's two images, of shape (P,).
        errors: bool of shape (P,).
    """
    order = pair_qualities.argsort()
    discard_counts = np.unique(pair_qualities[order], return_index=True)[1]
    remaining_errors = errors[order][::-1].cumsum()[::-1][discard_counts]
    return discard_counts / len(order), remaining_errors / (len(order) - discard_counts)


def compute_pauc(discard_fractions: np.ndarray, error_rates: np.ndarray, discard_limit: float) -> float:
    """Return the stepwise area under an EDC curve up to `discard_limit`, not divided by that limit."""
    return float(np.diff(np.append(discard_fractions, 1).clip(max=discard_limit)) @ error_rates)


def compute_best_pauc(starting_error: float, discard_limit: float) -> float:
    """Return the pAUC of an ideal quality algorithm, which discards exactly the failing pairs first."""
    return (starting_error**2 - max(0, starting_error - discard_limit) ** 2) / 2
