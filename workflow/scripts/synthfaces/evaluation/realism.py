"""Realism and diversity: KID (Binkowski et al., 2018), precision and recall (Kynkäänniemi et al., 2019), and the
pixel variation within identities. Features are floats of shape (N, D), and labels integers of shape (N,)."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np

from synthfaces.core.faceset import FaceSet
from synthfaces.core.hashing import derive_seed
from synthfaces.core.images import decode_image, resize_image
from synthfaces.core.tables import Summary
from synthfaces.evaluation.embeddings import group_rows_by_label
from synthfaces.evaluation.intervals import (
    JACKKNIFE_GROUPS,
    Estimate,
    compute_jackknife_interval,
    compute_wilson_interval,
)

NEIGHBOUR_COUNT = 3
BLOCK_SIZE = 1024
# Under a judge, precision and recall need this many identities on each side.
MIN_IDENTITY_COUNT = 30

# Pixel variation is measured on thumbnails of a sample of each set.
VARIATION_IDENTITY_COUNT = 200
VARIATION_IMAGES_PER_IDENTITY = 10
VARIATION_IMAGE_SIZE = 16
# An identity has collapsed if its variation is below this fraction of the real median.
COLLAPSE_THRESHOLD = 0.1

# Takes a dataset's name and a row mask, and returns the features of those rows.
FeatureLoader = Callable[[str, np.ndarray], np.ndarray]


def standardize_features(real: np.ndarray, synthetic: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Shift and scale both so that `real` has mean 0 and mean variance 1, which suits KID's kernel to any network."""
    mean, scale = real.mean(axis=0), np.sqrt(real.var(axis=0).mean()) or 1
    return (real - mean) / scale, (synthetic - mean) / scale


def _split_blocks(x: np.ndarray) -> list[np.ndarray]:
    return np.array_split(x, -(-len(x) // BLOCK_SIZE))


def _sum_kernel(x: np.ndarray, y: np.ndarray, x_labels: np.ndarray, y_labels: np.ndarray, groups: int) -> np.ndarray:
    """Return the kernel's sum and its term count for each pair of groups (label % groups): (2, groups, groups)."""
    order, sums = (y_labels % groups).argsort(), np.zeros((2, groups, groups))
    y, y_labels = y[order], y_labels[order]
    starts = (y_labels % groups).searchsorted(np.arange(groups))
    for block, block_labels in zip(_split_blocks(x), _split_blocks(x_labels), strict=True):
        # Mated pairs are not independent draws, and would inflate the KID of any set with few identities.
        is_nonmated = block_labels[:, None] != y_labels
        for total, terms in zip(sums, [(block @ y.T / x.shape[1] + 1) ** 3 * is_nonmated, is_nonmated], strict=True):
            np.add.at(total, block_labels % groups, np.add.reduceat(terms, starts, axis=1, dtype=np.float64))
    return sums


def compute_kid(
    real: np.ndarray, synthetic: np.ndarray, real_labels: np.ndarray, synthetic_labels: np.ndarray
) -> Estimate:
    """Return the unbiased squared MMD under a cubic kernel, which is about 0 for two samples of one distribution.

    The jackknife interval is NaN if a sample has only two identities.
    """
    x_labels, y_labels = (np.unique(labels, return_inverse=True)[1] for labels in (real_labels, synthetic_labels))
    group_count = min(JACKKNIFE_GROUPS, int(x_labels.max()) + 1, int(y_labels.max()) + 1)
    x, y = (real, x_labels), (synthetic, y_labels + x_labels.max() + 1)
    sums = np.array([_sum_kernel(a[0], b[0], a[1], b[1], group_count) for a, b in ((x, x), (y, y), (x, y))])

    def compute_mmd(group_mask: np.ndarray) -> float:
        totals, term_counts = (sums @ group_mask @ group_mask).T
        return float(totals / term_counts @ [1, 1, -2])

    kid = compute_mmd(np.ones(group_count, bool))
    if group_count < 3:
        return Estimate(kid, np.nan, np.nan)
    return Estimate(kid, *compute_jackknife_interval(kid, list(map(compute_mmd, ~np.eye(group_count, dtype=bool)))))


def _iter_squared_distances(x: np.ndarray, y: np.ndarray) -> Iterator[np.ndarray]:
    y_norms = np.square(y).sum(axis=1)
    return (np.square(block).sum(axis=1)[:, None] + y_norms - 2 * block @ y.T for block in _split_blocks(x))


def compute_manifold_coverage(points: np.ndarray, manifold: np.ndarray) -> float:
    """Return the fraction of `points` inside the k-nearest-neighbour ball of any point of `manifold`.

    Synthetic points on the real manifold give precision, and real points on the synthetic one give recall.
    """
    k = NEIGHBOUR_COUNT
    radii = np.concatenate([np.partition(block, k)[:, k] for block in _iter_squared_distances(manifold, manifold)])
    is_covered = [(block <= radii).any(axis=1) for block in _iter_squared_distances(points, manifold)]
    return float(np.concatenate(is_covered).mean())


def _sample_across_identities(labels: np.ndarray, eligible: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Select `count` eligible rows from as many identities as possible, since mates are nearest neighbours."""
    rng, priorities = np.random.default_rng(seed), np.full(len(labels), np.inf)
    for rows in group_rows_by_label(labels):
        priorities[rows] = rng.permutation(len(rows)) + rng.random()
    return np.isin(np.arange(len(labels)), np.where(eligible, priorities, np.inf).argsort()[:count])


def _compute_pixel_variances(faceset: FaceSet, rng: np.random.Generator) -> np.ndarray:
    """Return the variance within each sampled identity. Embeddings are trained to ignore it, so pixels are used."""
    groups = [rows[:VARIATION_IMAGES_PER_IDENTITY] for rows in group_rows_by_label(faceset.labels) if len(rows) > 1]
    rows = [row for index in rng.permutation(len(groups))[:VARIATION_IDENTITY_COUNT] for row in groups[index]]
    row_mask = np.isin(np.arange(len(faceset)), rows)
    images = map(decode_image, faceset.iter_encoded(row_mask))
    pixels = np.array([np.asarray(resize_image(image, VARIATION_IMAGE_SIZE)) for image in images])
    labels = faceset.labels[row_mask]
    return np.array([pixels[labels == label].var(axis=0, ddof=1).mean() for label in np.unique(labels)])


def _flatten_estimate(key: str, value: float, low: float, high: float) -> Summary:
    return {key: value, f"{key}_low": low, f"{key}_high": high}


def _measure_coverage(real: np.ndarray, synthetic: np.ndarray, identity_count: int) -> Summary:
    summary: Summary = {}
    for key, points, manifold in ("precision", synthetic, real), ("recall", real, synthetic):
        value = compute_manifold_coverage(points, manifold)
        summary |= _flatten_estimate(key, value, *compute_wilson_interval(value, identity_count))
    return summary | {"coverage_sample": len(synthetic)}


def _measure_identity_coverage(
    real: np.ndarray, synthetic: np.ndarray, labels: tuple[np.ndarray, np.ndarray], max_identity_count: int
) -> Summary:
    """Use one image per identity. A judge clusters mates so tightly that real images would otherwise score 0."""
    first_rows = [np.unique(array, return_index=True)[1] for array in labels]
    if (identity_count := min(max_identity_count, *map(len, first_rows))) < MIN_IDENTITY_COUNT:
        return {}
    real_rows, synthetic_rows = (np.random.default_rng(0).permutation(rows)[:identity_count] for rows in first_rows)
    return _measure_coverage(real[real_rows], synthetic[synthetic_rows], identity_count)


def measure_realism(
    facesets: Mapping[str, FaceSet],
    reference: str,
    load_features: FeatureLoader | None,
    max_sample_size: int,
    seed: int,
    by_judge: bool = False,
) -> list[Summary]:
    """Compare each set with half of the identities of `reference`, whose other half gives the real baseline.

    Args:
        load_features: If None, only the pixel variation is measured.
        by_judge: Whether the features are a recognizer's embeddings.

    Returns:
        One row per non-empty set, with `kid`, `precision`, `recall` and `variation` where they can be measured.
    """
    real, rng = facesets[reference], np.random.default_rng(derive_seed(seed, "realism"))
    in_first_half = (rng.permutation(len(real.identities)) % 2 == 0)[real.labels]
    real_variances = _compute_pixel_variances(real, rng)
    real_features: dict[int, np.ndarray] = {}

    def compare_features(name: str) -> Summary:
        eligible = ~in_first_half if name == reference else np.ones(len(facesets[name]), bool)
        # Precision and recall depend on the sample sizes, so both samples have the same.
        count = int(min(max_sample_size, in_first_half.sum(), (~in_first_half).sum(), eligible.sum()))
        if load_features is None or count <= NEIGHBOUR_COUNT:
            return {}
        real_mask = _sample_across_identities(real.labels, in_first_half, count, seed)
        row_mask = _sample_across_identities(facesets[name].labels, eligible, count, seed)
        labels = real.labels[real_mask], facesets[name].labels[row_mask]
        if (identity_count := min(len(set(array)) for array in labels)) < 2:
            return {}
        if count not in real_features:
            real_features[count] = load_features(reference, real_mask)
        x, y = standardize_features(real_features[count], load_features(name, row_mask))
        if by_judge:
            # With an odd identity count, the reference's own row would otherwise have one fewer than the others.
            coverage = _measure_identity_coverage(x, y, labels, len(real.identities) // 2)
        else:
            coverage = _measure_coverage(x, y, identity_count)
        return _flatten_estimate("kid", *compute_kid(x, y, *labels)) | coverage | {"sample": count}

    def compare_variation(name: str) -> Summary:
        variances = real_variances
        if name != reference:
            variances = _compute_pixel_variances(facesets[name], np.random.default_rng(seed))
        if not len(variances) or not len(real_variances) or not np.median(real_variances):
            return {}
        ratios = variances / np.median(real_variances)
        return {"variation": np.median(ratios), "collapsed_identities": (ratios < COLLAPSE_THRESHOLD).mean()}

    names = [name for name, faceset in facesets.items() if len(faceset)]
    return [{"dataset": name} | compare_features(name) | compare_variation(name) for name in names]
