"""Matches synthetic identities against a source, by their best face and their centroid, and tests the match counts."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from scipy.stats import betabinom

from synthfaces.core.tables import Summary
from synthfaces.evaluation.embeddings import compute_centroids
from synthfaces.evaluation.neighbours import CPU, Gallery
from synthfaces.privacy.calibration import Calibration
from synthfaces.privacy.null_model import BulkDistribution, NullModel, fit_cross_bulk, fit_non_face_threshold

# The p-value below which a set has more matches than chance explains.
EXCESS_SIGNIFICANCE = 0.002
# The factor on the odds of a chance match that this test tolerates. A set whose demographics differ from the source's
# has more false matches without containing a real identity.
ODDS_TOLERANCE = 2
# The lower bound on power minus false positive rate, which is a divisor.
MIN_POWER_MARGIN = 0.05
# The probability that a whole set of non-mated identities has a likely match, for images and for centroids each.
FALSE_ALARM_RATE = 0.002
# An empirical percentile is used only where this many of the source's identities lie beyond it.
MIN_TAIL_IDENTITY_COUNT = 2
# The columns of a match table that mark a likely match: of the face itself, and of its identity's centroid.
LIKELY_COLUMNS = ["likely", "centre_likely"]
OVERLAP_PERCENTILE = 99
# A benchmark overlap only gives a warning, so it needs less evidence than the audit's verdict.
OVERLAP_SIGNIFICANCE = 0.05


def compute_p_value(match_count: int, identity_count: int, false_positive_rate: float, trial_count: float) -> float:
    """Return the probability of `match_count` or more chance matches among `identity_count` identities.

    The distribution is beta-binomial, since a threshold from `trial_count` scores has an uncertain rate.
    """
    alpha, beta = false_positive_rate * trial_count + 1, (1 - false_positive_rate) * trial_count + 1
    return float(betabinom.sf(match_count - 1, identity_count, alpha, beta))


def has_excess(match_count: int, identity_count: int, false_positive_rate: float, source_identity_count: int) -> bool:
    """Return whether `match_count` of `identity_count` identities is significantly more than chance explains."""
    rate = ODDS_TOLERANCE * false_positive_rate / (1 + (ODDS_TOLERANCE - 1) * false_positive_rate)
    # A nearest-neighbour score involves two source identities, so they count half.
    return compute_p_value(match_count, identity_count, rate, source_identity_count / 2) < EXCESS_SIGNIFICANCE


def estimate_missed_identities(
    labels: np.ndarray,
    matched: np.ndarray,
    false_positive_rate: float | np.ndarray,
    power: np.ndarray,
    best_power: np.ndarray,
) -> float:
    """Estimate the number of real identities that the best judge misses, from one judge's matches beyond chance.

    The images of an identity are assumed to be missed together.

    Args:
        labels: The identity label of each image, int (N,).
        matched: A mask of the images that this judge matched, bool (N,).
        false_positive_rate: The probability of a chance match, as a scalar or (N,).
        power: This judge's power on each image, (N,).
        best_power: The best judge's power on each image, (N,).
    """
    if not len(labels):
        return 0.0
    sizes = np.bincount(labels)
    misses_per_match = (1 - best_power) / (power - false_positive_rate).clip(MIN_POWER_MARGIN)
    excess = (matched - false_positive_rate) / sizes[labels]
    # The real identities may have the set's average image quality, or its lowest. Take the larger estimate.
    return float(max(0, excess.sum() * misses_per_match.mean(), excess @ misses_per_match))


@dataclass
class AuditedFaces:
    """The faces of an audited set: the rows of its face set, then the additional faces that its survey found."""

    # Unit vectors, float32 (N, D).
    embeddings: np.ndarray
    # Each face's identity, numbered from 0 with the face set's identities first.
    labels: np.ndarray
    upright: np.ndarray
    # The number of face set rows. Only those show their identity, and so enter its centroid.
    row_count: int

    @classmethod
    def from_rows(cls, embeddings: np.ndarray, labels: np.ndarray) -> "AuditedFaces":
        """Create the faces of a face set that was not surveyed. All count as upright."""
        return cls(embeddings, labels, np.ones(len(labels), bool), len(labels))

    @cached_property
    def face_counts(self) -> np.ndarray:
        """The number of faces of each identity."""
        return np.bincount(self.labels)

    @cached_property
    def row_counts(self) -> np.ndarray:
        """The number of face set rows of each identity."""
        return np.bincount(self.labels[: self.row_count], minlength=len(self.face_counts))

    @cached_property
    def has_centroid(self) -> np.ndarray:
        """A mask of the identities with more than one row."""
        return self.row_counts > 1

    @cached_property
    def centroids(self) -> np.ndarray:
        """The unit centroids of the identities in `has_centroid`."""
        if not self.has_centroid.any():
            return self.embeddings[:0]
        rows = slice(self.row_count)
        all_centroids = compute_centroids(self.embeddings[rows], self.labels[rows])
        return all_centroids[self.has_centroid[: len(all_centroids)]]


@dataclass
class SourceIndex:
    """A source under one judge: all its faces, and the statistics of its labelled rows."""

    embeddings: np.ndarray
    upright: np.ndarray
    calibration: Calibration
    null_model: NullModel
    device: torch.device = CPU

    @cached_property
    def gallery(self) -> Gallery:
        """The nearest-neighbour index over `embeddings`."""
        return Gallery(self.embeddings, device=self.device)

    @cached_property
    def _non_face_boundary(self) -> tuple[np.ndarray, float | None]:
        centroid = np.array(self.null_model.non_face_centroid, np.float32)
        return centroid, fit_non_face_threshold(centroid, self.embeddings)

    def is_recognisable(self, embeddings: np.ndarray) -> np.ndarray:
        """Return a mask of the `embeddings` that lie outside the judge's non-face region."""
        centroid, threshold = self._non_face_boundary
        return np.ones(len(embeddings), bool) if threshold is None else embeddings @ centroid < threshold

    def get_image_threshold(self, percentile: float) -> float:
        """Return the cosine that `100 - percentile` percent of non-mated images reach with their nearest neighbour."""
        threshold = self.calibration.get_image_threshold(percentile)
        tail_rate, model = 1 - percentile / 100, self.null_model
        if not tail_rate or not model.bulk:
            return threshold
        if self.calibration.has_unreliable_labels:
            # The empirical scores still hold mated ones, which must not raise the threshold.
            return min(threshold, model.get_threshold(tail_rate / model.image_count))
        if certain_scores := model.certain_neighbour_scores:
            # Label cleaning also merges similar identities. Include those pairs that are certainly non-mated.
            threshold = max(threshold, float(np.percentile(certain_scores, percentile)))
        if (resolved_rate := min(0.5, MIN_TAIL_IDENTITY_COUNT / model.identity_count)) <= tail_rate:
            return threshold
        anchor = self.calibration.get_image_threshold(100 * (1 - resolved_rate))
        return max(threshold, float(model.extrapolate_score(anchor, resolved_rate / tail_rate)))

    def get_image_rate(self, percentile: float) -> float:
        """Return the fraction of non-mated images that are expected to reach `get_image_threshold`."""
        model, nominal_rate = self.null_model, self.calibration.get_false_positive_rate(percentile)
        # Label cleaning removes similar identities from the calibration, but not from the null model.
        rate = max(nominal_rate, model.get_exceedance_rate(self.get_image_threshold(percentile)))
        # Each additional face of the source adds comparisons.
        growth = max(1, len(self.embeddings) / (model.image_count + self.calibration.repeated_image_count))
        return float(1 - (1 - rate) ** growth)


class Thresholds(NamedTuple):
    """Cosine thresholds under one judge. The first three withhold, and the `likely` ones indicate a real identity."""

    image: float
    # Per identity. It rises with the number of faces, so that the best is flagged as often as a single image.
    best_face: np.ndarray
    centroid: float
    likely_image: float
    likely_centroid: float
    # What one image of a typical identity must score for the identity to become a likely match.
    detection: float


class Matches(NamedTuple):
    """The result of searching one source for one set's faces, under one judge."""

    # One row per face.
    table: pd.DataFrame
    thresholds: Thresholds
    # The fraction of non-mated images that are flagged.
    image_rate: float
    # Whether more identities are flagged than chance explains: in all, and without the likely matches.
    has_excess: bool
    has_possible_excess: bool

    @property
    def is_likely(self) -> pd.Series:
        """A mask of the faces with a likely match, of their own or of their identity's centroid."""
        return self.table[LIKELY_COLUMNS].any(axis=1)

    @property
    def has_real_identities(self) -> bool:
        """Whether there is a likely match, or an excess of matches."""
        return bool(self.has_excess or self.is_likely.any())


def get_likely_threshold(
    null_model: NullModel, query_count: int, gallery_size: int, bulk: BulkDistribution | None
) -> float:
    """Return the cosine that no non-mated pair of `query_count` x `gallery_size` is expected to reach."""
    return null_model.get_threshold(FALSE_ALARM_RATE / max(1, query_count * gallery_size), bulk)


def compute_thresholds(
    faces: AuditedFaces, gallery: np.ndarray, null_model: NullModel, image_threshold: float
) -> Thresholds:
    """Derive all thresholds from `image_threshold`, for a search of `faces` in the embeddings `gallery`, (M, D)."""
    image_bulk, centroid_bulk = (fit_cross_bulk(queries, gallery) for queries in (faces.embeddings, faces.centroids))
    likely_image = get_likely_threshold(null_model, len(faces.labels), len(gallery), image_bulk)
    likely_centroid = get_likely_threshold(null_model, len(faces.centroids), len(gallery), centroid_bulk)
    centroid_threshold, detection = image_threshold, likely_image
    if image_bulk and centroid_bulk and null_model.bulk:
        # Under a judge whose embeddings share a common direction, averaging raises every score.
        centroid_threshold = centroid_bulk.to_score(image_bulk.to_deviation(image_threshold))
        if (size := float(np.median(faces.row_counts[faces.row_counts > 0]))) > 1:
            detection = min(detection, null_model.to_single_image_threshold(likely_centroid, centroid_bulk, size))
    best_face = null_model.extrapolate_score(image_threshold, faces.face_counts.clip(1))
    return Thresholds(image_threshold, best_face, centroid_threshold, likely_image, likely_centroid, detection)


def find_nearest(embeddings: np.ndarray, gallery: Gallery) -> pd.DataFrame:
    """Return each embedding's best `score`, and the row of the gallery that is `nearest`."""
    score, nearest = gallery.find_nearest(embeddings)
    return pd.DataFrame({"score": score, "nearest": nearest})


def _score_centroids(faces: AuditedFaces, gallery: Gallery) -> tuple[np.ndarray, np.ndarray]:
    """Return each identity's best centroid score and its gallery row. Without a centroid the score is -inf."""
    scores, nearest = np.full(len(faces.face_counts), -np.inf, np.float32), np.zeros(len(faces.face_counts), np.int64)
    scores[faces.has_centroid], nearest[faces.has_centroid] = gallery.find_nearest(faces.centroids)
    return scores, nearest


def find_matches(
    faces: AuditedFaces, source: SourceIndex, percentile: float, precomputed: pd.DataFrame | None = None
) -> Matches:
    """Search `source` for each face and each identity's centroid.

    Args:
        faces: The audited set.
        source: The real data, under the same judge.
        percentile: The percentile of the maximum non-mated scores from which an image is flagged.
        precomputed: The result of `find_nearest` for the first faces, if shards have computed it.
    """
    shards, null_model = [] if precomputed is None else [precomputed], source.null_model
    nearest_table = pd.concat([*shards, find_nearest(faces.embeddings[sum(map(len, shards)) :], source.gallery)])
    score, nearest = nearest_table["score"].to_numpy(), nearest_table["nearest"].to_numpy()
    centroid_score, centroid_nearest = _score_centroids(faces, source.gallery)
    labels, identity_count = faces.labels, len(faces.face_counts)
    thresholds = compute_thresholds(faces, source.embeddings, null_model, source.get_image_threshold(percentile))

    def reduce_by_identity(face_mask: np.ndarray) -> np.ndarray:
        return np.bincount(labels, face_mask, identity_count) > 0

    # Two unrecognisable crops score high regardless of identity. Such a pair is withheld, but is no evidence.
    recognisable = source.is_recognisable(faces.embeddings)
    is_face = faces.upright & recognisable
    is_source_face = source.upright & source.is_recognisable(source.embeddings)
    is_face_centroid = reduce_by_identity(faces.upright)
    is_face_centroid[faces.has_centroid] &= source.is_recognisable(faces.centroids)
    reliable, reliable_centroid = is_face | is_source_face[nearest], is_face_centroid | is_source_face[centroid_nearest]
    likely = (score >= thresholds.likely_image) & reliable
    likely_centroid = (centroid_score >= thresholds.likely_centroid) & reliable_centroid
    # Negated, so that a NaN is a match.
    best_face_match = ~(score < thresholds.best_face[labels]) | likely
    centroid_match = (~(centroid_score < thresholds.centroid) & faces.has_centroid) | likely_centroid
    is_row = np.arange(len(labels)) < faces.row_count

    image_rate = source.get_image_rate(percentile)
    chance = 1 - (1 - image_rate) ** (1 + faces.has_centroid)
    matched = reduce_by_identity(best_face_match & reliable) | (centroid_match & reliable_centroid)

    def is_excess(identity_mask: np.ndarray) -> bool:
        testable = null_model.bulk is not None and identity_count > 0
        return testable and has_excess(identity_mask.sum(), identity_count, chance.mean(), null_model.identity_count)

    columns = {
        "score": score,
        "nearest": nearest,
        "centre_score": centroid_score[labels],
        "centre_nearest": centroid_nearest[labels],
        "flagged": best_face_match | (is_row & ~(score < thresholds.image)),
        "centre_flagged": centroid_match[labels] & is_row,
        "identity_flagged": (reduce_by_identity(best_face_match) | centroid_match)[labels],
        "likely": likely,
        "centre_likely": likely_centroid[labels] & is_row,
        "recognisable": recognisable,
        "identity_chance": chance[labels],
    }
    possible = matched & ~reduce_by_identity(likely) & ~likely_centroid
    return Matches(pd.DataFrame(columns), thresholds, image_rate, is_excess(matched), is_excess(possible))


def measure_benchmark_overlap(embeddings: np.ndarray, labels: np.ndarray, training: SourceIndex) -> Summary:
    """Test whether a benchmark's identities occur in a training set.

    Args:
        embeddings: The benchmark's unit embeddings, float32 (N, D).
        labels: Their identity labels, int (N,).
        training: The training set, under the same judge.

    Returns:
        The test result `overlaps`, the fraction of images `matching`, and the fraction expected `by_chance`.
    """
    matches = find_matches(AuditedFaces.from_rows(embeddings, labels), training, OVERLAP_PERCENTILE)
    # An identity counts once, weighted by the fraction of its images that match.
    fractions = matches.table["flagged"].groupby(labels).mean()
    p_value = compute_p_value(
        round(fractions.sum()), len(fractions), matches.image_rate, training.null_model.identity_count
    )
    return {
        "overlaps": bool(p_value < OVERLAP_SIGNIFICANCE or matches.is_likely.any()),
        "matching": matches.table["flagged"].mean(),
        "by_chance": matches.image_rate,
    }
