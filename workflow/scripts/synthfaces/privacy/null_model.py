"""The distribution of non-mated scores, extrapolated to the number of comparisons that an audit makes.

Scores are modelled after the Fisher transformation, arctanh. There the bulk is close to normal, and the tail beyond
the 99th percentile is close to exponential, with a slope that varies little between judges and between images and
centroids. The model therefore has a location, a scale and that slope. It is fitted without label cleaning, which
would remove similar but distinct identities together with the duplicates.

The model does not hold for crops without a recognisable face. A recognizer maps all of those to one region of its
embedding space, where they match each other regardless of identity. `embed_non_faces` locates that region.
"""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.special import ndtri

from synthfaces.core.images import decode_image, resize_image
from synthfaces.evaluation.embeddings import compute_mean_genuine_scores, l2_normalize
from synthfaces.evaluation.neighbours import CPU, Gallery
from synthfaces.privacy.power import CROP_SIZE

# The tail starts at this pair-level false match rate, this many scale units above the location.
TAIL_START_RATE, TAIL_START = 0.01, 2.5
# Scale units per natural logarithm of the rate: the highest of three judges on the tuning half of LFW.
# The prior weighs as much as PRIOR_IDENTITY_COUNT identities of the source.
PRIOR_SLOPE, PRIOR_IDENTITY_COUNT = 0.43, 100
# The slope is fitted to the score that this fraction of the nearest-neighbour scores exceeds.
ANCHOR_FRACTION = 0.02
# On the tuning half, that fit falls short of the slope of the far tail by about 0.02.
SLOPE_MARGIN = 0.03
BULK_SAMPLE_SIZE, NEIGHBOUR_SAMPLE_SIZE, MIN_PAIR_COUNT = 1500, 4000, 20
# A pair of labels is certainly two identities if it scores below all but this fraction of the mated scores.
LOW_MATED_QUANTILE = 0.025
FIT_ITERATIONS = 3
# If more than this fraction of the neighbours are duplicate labels, the labels are merged and the model is refitted.
MAX_DUPLICATE_FRACTION = 0.25
# The number of source crops from which non-face images are derived.
NON_FACE_SAMPLE_SIZE = 24
# A crop is unrecognisable from this many standard deviations of the source's scores with the non-face centroid.
MAX_NON_FACE_DEVIATION = 3.5


def to_fisher(scores: np.ndarray | float) -> np.ndarray:
    """Apply the Fisher transformation to cosines, clipped so that the result is finite."""
    return np.arctanh(np.clip(scores, -0.999999, 0.999999))


class BulkDistribution(NamedTuple):
    """The median and the robust standard deviation of Fisher-transformed non-mated scores."""

    location: float
    scale: float

    def to_score(self, deviation: float) -> float:
        """Return the cosine that lies `deviation` scale units above the location."""
        return float(np.tanh(self.location + self.scale * deviation))

    def to_deviation(self, score: float) -> float:
        """Return the number of scale units by which the cosine `score` lies above the location."""
        return float((to_fisher(score) - self.location) / self.scale)


def sample_rows(row_count: int, sample_size: int) -> np.ndarray:
    """Return at most `sample_size` sorted row indices, drawn with a fixed seed."""
    return np.sort(np.random.default_rng(0).permutation(row_count)[:sample_size])


def fit_bulk(scores: np.ndarray) -> BulkDistribution | None:
    """Fit to the quartiles, which a minority of mated scores hardly moves. Return None for too few scores."""
    if scores.size < MIN_PAIR_COUNT:
        return None
    lower, median, upper = to_fisher(np.percentile(scores, [25, 50, 75]))
    return BulkDistribution(float(median), float((upper - lower) / (2 * ndtri(0.75)))) if upper > lower else None


def fit_cross_bulk(queries: np.ndarray, gallery: np.ndarray) -> BulkDistribution | None:
    """Fit to the scores of all pairs between a sample of `queries` and one of `gallery`."""
    query_rows, gallery_rows = (sample_rows(len(vectors), BULK_SAMPLE_SIZE) for vectors in (queries, gallery))
    return fit_bulk(queries[query_rows] @ gallery[gallery_rows].T)


@dataclass(frozen=True)
class NullModel:
    """One judge's non-mated scores within one source. `bulk` is None if the source has too few pairs."""

    bulk: BulkDistribution | None
    slope: float
    identity_count: int
    image_count: int
    # The median mated score on the scale from the median non-mated score (0) to identical embeddings (1).
    mated_correlation: float
    # Sampled images' maximum non-mated scores. Similar identities are included, and duplicate labels excluded.
    neighbour_scores: list[float]
    # The same, without any pair of labels that scores within the mated range. Empty if that range is unknown.
    certain_neighbour_scores: list[float]
    # From `embed_non_faces`. The model does not hold for two crops near it. Empty if it was not measured.
    non_face_centroid: list[float] = field(default_factory=list)

    def get_deviation(self, false_match_rate: float) -> float:
        """Return the deviation, in scale units, that a non-mated pair exceeds at `false_match_rate`."""
        return TAIL_START + self.slope * float(np.log(TAIL_START_RATE / false_match_rate))

    def get_threshold(self, false_match_rate: float, query_bulk: BulkDistribution | None = None) -> float:
        """Return the cosine that a non-mated pair exceeds at `false_match_rate`, or infinity without a model.

        `query_bulk` describes the audited set's own scores against the source. It covers a difference in domain, and
        the sampling error of a small source's bulk.
        """
        if self.bulk is None:
            return np.inf
        deviation = self.get_deviation(false_match_rate)
        return max(bulk.to_score(deviation) for bulk in (self.bulk, query_bulk) if bulk)

    def extrapolate_score(self, score: float, rate_ratio: np.ndarray | float) -> np.ndarray:
        """Return the cosine that non-mated pairs exceed `rate_ratio` times less often than `score`."""
        step = self.slope * self.bulk.scale if self.bulk else 0
        return np.tanh(to_fisher(score) + step * np.log(rate_ratio))

    def get_exceedance_rate(self, threshold: float) -> float:
        """Return the fraction of `neighbour_scores` that reach `threshold`."""
        return float(np.mean(np.array(self.neighbour_scores) >= threshold)) if self.neighbour_scores else 0.0

    def to_single_image_threshold(
        self, centroid_threshold: float, centroid_bulk: BulkDistribution, image_count: float
    ) -> float:
        """Return the score that one image needs for a centroid of `image_count` such images to reach a threshold.

        Averaging shortens the part of an embedding that varies within an identity, so the mated score rises.
        """
        assert self.bulk is not None
        norm = np.sqrt(self.mated_correlation + (1 - self.mated_correlation) / image_count)
        margin = centroid_threshold - centroid_bulk.to_score(0)
        return float(self.bulk.to_score(0) + margin * norm)

    def save(self, path: Path) -> None:
        """Write the model as JSON."""
        path.write_text(json.dumps(asdict(self)))

    @classmethod
    def load(cls, path: Path) -> "NullModel":
        """Read a file that `save` wrote."""
        fields = json.loads(path.read_text())
        return cls(**fields | {"bulk": fields["bulk"] and BulkDistribution(*fields["bulk"])})


def _get_duplicate_cutoff(model: NullModel, query_count: int) -> float:
    return model.get_threshold(1 / (query_count * model.image_count))


def _exclude_label_pairs(scores: np.ndarray, label_pairs: np.ndarray, cutoff: float) -> np.ndarray:
    """Return the scores of the label pairs that never reach `cutoff`."""
    return scores[~np.isin(label_pairs, label_pairs[scores >= cutoff])]


def fit_tail(model: NullModel, neighbour_scores: np.ndarray, label_pairs: np.ndarray) -> NullModel:
    """Return `model` with its slope fitted to sampled images' best scores against other labels.

    `label_pairs` numbers the pair of labels behind each score. A pair counts as one identity, and is excluded, only if
    one of its scores lies beyond what the model expects once in the whole sample.
    """
    assert model.bulk is not None
    weight = model.identity_count / (model.identity_count + PRIOR_IDENTITY_COUNT)
    log_rate_ratio = np.log(TAIL_START_RATE * model.image_count / ANCHOR_FRACTION)
    for _ in range(FIT_ITERATIONS):
        cutoff = _get_duplicate_cutoff(model, len(neighbour_scores))
        retained = _exclude_label_pairs(neighbour_scores, label_pairs, cutoff)
        if not len(retained):
            break
        assert model.bulk is not None
        anchor = model.bulk.to_deviation(np.quantile(retained, 1 - ANCHOR_FRACTION))
        slope = (anchor - TAIL_START) / max(1, log_rate_ratio) + SLOPE_MARGIN
        model = replace(model, slope=weight * slope + (1 - weight) * PRIOR_SLOPE, neighbour_scores=retained.tolist())
    return model


def fit_null_model(embeddings: np.ndarray, labels: np.ndarray, device: torch.device = CPU) -> NullModel:
    """Fit the model to a source's unit `embeddings`, float32 (N, D), and their identity `labels`, int (N,)."""
    rows = sample_rows(len(labels), BULK_SAMPLE_SIZE)
    bulk = fit_bulk((embeddings[rows] @ embeddings[rows].T)[labels[rows, None] < labels[rows]])
    mated_scores, correlation, low_mated_score = compute_mean_genuine_scores(embeddings, labels), 1.0, -np.inf
    if bulk and not np.isnan(mated_scores).all():
        low_mated_score, median = np.nanquantile(mated_scores, [LOW_MATED_QUANTILE, 0.5])
        correlation = float(np.clip((median - bulk.to_score(0)) / (1 - bulk.to_score(0)), 0, 1))
    model = NullModel(bulk, PRIOR_SLOPE, len(np.unique(labels)), len(labels), correlation, [], [])
    if bulk is None:
        return model
    rows = sample_rows(len(labels), NEIGHBOUR_SAMPLE_SIZE)
    scores, nearest = Gallery(embeddings, labels, device).find_nearest(embeddings[rows], labels[rows])
    lower, upper = np.sort([labels[rows], labels[nearest]], axis=0)
    cutoff, label_count = _get_duplicate_cutoff(model, len(scores)), labels.max() + 1
    is_duplicate = scores >= cutoff
    if is_duplicate.mean() > MAX_DUPLICATE_FRACTION:
        # A duplicate hides an image's nearest non-mated neighbour, so with this many the search is repeated.
        adjacency = coo_array((scores[is_duplicate], (lower[is_duplicate], upper[is_duplicate])), (label_count,) * 2)
        merged = connected_components(adjacency, directed=False)[1][labels]
        # Scrambled labels would chain most identities into one.
        if np.bincount(merged).max() <= MAX_DUPLICATE_FRACTION * len(labels):
            return fit_null_model(embeddings, merged, device)
    label_pairs = lower.astype(np.int64) * label_count + upper
    certain = _exclude_label_pairs(scores, label_pairs, min(cutoff, low_mated_score))
    return fit_tail(replace(model, certain_neighbour_scores=certain.tolist()), scores, label_pairs)


def embed_non_faces(
    read_image: Callable[[int], bytes], row_count: int, embed: Callable[[list[Image.Image]], np.ndarray]
) -> np.ndarray:
    """Return the unit centroid, (D,), of the embeddings of rotated source crops and of their quadrants.

    Args:
        read_image: Returns the encoded crop of a source row.
        row_count: The number of source rows.
        embed: Returns the judge's embeddings of a list of crops.
    """
    half, images = CROP_SIZE // 2, []
    for index, row in enumerate(sample_rows(row_count, NON_FACE_SAMPLE_SIZE)):
        crop = resize_image(decode_image(read_image(int(row))), CROP_SIZE)
        left, top = half * (index % 2), half * (index // 2 % 2)
        images += [
            crop.rotate(90 * (1 + index % 3)),
            resize_image(crop.crop((left, top, left + half, top + half)), CROP_SIZE),
        ]
    return l2_normalize(embed(images).mean(axis=0))


def fit_non_face_threshold(centroid: np.ndarray, source_embeddings: np.ndarray) -> float | None:
    """Return the cosine with the non-face `centroid` from which a crop is unrecognisable, or None if it is unknown."""
    rows = sample_rows(len(source_embeddings), BULK_SAMPLE_SIZE)
    bulk = fit_bulk(source_embeddings[rows] @ centroid) if len(centroid) else None
    return bulk.to_score(MAX_NON_FACE_DEVIATION) if bulk else None
