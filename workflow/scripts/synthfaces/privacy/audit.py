"""Calibrates a judge on a source, audits one surveyed set, and runs the threshold-free resemblance checks.

They test whether those faces are nearer to the training identities than to unseen ones, and whether they are morphs of
a few training identities.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from scipy.special import bdtrc, ndtri

from synthfaces.core.faceset import FaceSet
from synthfaces.core.hashing import derive_seed, hash_file
from synthfaces.core.images import decode_image
from synthfaces.core.tables import Summary
from synthfaces.evaluation.distributions import compute_nearer_fraction, compute_scaled_overlap
from synthfaces.evaluation.embeddings import LabelledEmbeddings, compute_centroids, group_rows_by_label
from synthfaces.evaluation.intervals import compute_percentile_interval
from synthfaces.evaluation.neighbours import Gallery
from synthfaces.evaluation.separability import compute_score_histogram
from synthfaces.io.models.embedder import Embedder, embed_faceset
from synthfaces.privacy.calibration import Calibration, fit_calibration
from synthfaces.privacy.copies import THUMBNAIL_SIZE, find_repeats
from synthfaces.privacy.gallery import SurveyedFaces
from synthfaces.privacy.matching import AuditedFaces, SourceIndex, find_matches
from synthfaces.privacy.null_model import NullModel, embed_non_faces, fit_null_model
from synthfaces.privacy.power import PowerProbes, draw_probes

# The p-value below which a set's identities count as portraits of the source identities with the same labels.
PORTRAIT_SIGNIFICANCE = 0.001
# Unrelated models embed one image with a cosine near 0. An exported or quantised copy of a model gives nearly 1.
SAME_MODEL_THRESHOLD = 0.7
SAME_MODEL_SAMPLE_SIZE = 16

# Sample sizes of the resemblance checks.
MAX_PROBES, MAX_IDENTITIES, MAX_IDENTITY_IMAGES = 2000, 1000, 10
PERMUTATION_COUNT = 400


def find_class_portraits(
    faceset: FaceSet, embeddings: np.ndarray, classes: FaceSet, class_embeddings: np.ndarray
) -> np.ndarray:
    """Find the identities for which the source identity with the same label is among the nearest 10%.

    A sample of a training class is a portrait of that identity. A blurred one can stay below every threshold and still
    be recognisable to a human.

    Args:
        faceset: The synthetic set.
        embeddings: Its unit embeddings, float32 (N, D).
        classes: The source, whose identity names are compared with those of `faceset`.
        class_embeddings: The unit embeddings of `classes`, float32 (M, D).

    Returns:
        A mask over the identities of `faceset`. It is all False unless their number significantly exceeds chance.
    """
    class_labels = pd.Index(classes.identities).get_indexer(pd.Index(faceset.identities))
    centroids = compute_centroids(embeddings, faceset.labels)
    class_centroids = compute_centroids(class_embeddings, classes.labels)
    max_rank = max(1, len(class_centroids) // 10)
    is_near = np.zeros(len(centroids), bool)
    for identity in np.flatnonzero(class_labels >= 0):
        scores = class_centroids @ centroids[identity]
        is_near[identity] = (scores > scores[class_labels[identity]]).sum() < max_rank
    p_value = bdtrc(int(is_near.sum()) - 1, int((class_labels >= 0).sum()), max_rank / len(class_centroids))
    return is_near & (p_value < PORTRAIT_SIGNIFICANCE)


@dataclass
class PowerModel:
    """A judge's probes, with the detail measures of the faces for which its power is needed."""

    probes: PowerProbes
    details: np.ndarray

    def get_power(self, threshold: float) -> np.ndarray:
        """Return the judge's power at the cosine `threshold`, for each face."""
        return self.probes.estimate_power(self.details, threshold)


def _get_mean(values: np.ndarray | pd.Series) -> float | None:
    return float(np.mean(values)) if len(values) else None


def _get_overlap_limit(identity_count: int, source_identity_count: int) -> float:
    """Return the Scaled Overlap that chance exceeds in 2.5% of sets, from the variance of a Mann-Whitney statistic."""
    variance = (1 / max(1, identity_count) + 2 / source_identity_count) / 12
    return min(1.0, 0.5 + float(ndtri(0.975) * np.sqrt(variance)))


def audit_faces(
    faces: AuditedFaces,
    source: SourceIndex,
    power_model: PowerModel,
    percentile: float,
    matches_path: Path,
    portraits: np.ndarray | None = None,
    precomputed: pd.DataFrame | None = None,
) -> Summary:
    """Match `faces` against `source`, write one row per face to `matches_path`, and summarise the matches.

    Args:
        faces: The audited set.
        source: The real data, under the same judge.
        power_model: The judge's power on `faces`.
        percentile: The percentile of the maximum non-mated scores from which an image is flagged.
        matches_path: The Parquet file to write.
        portraits: The result of `find_class_portraits`, if the set has class labels.
        precomputed: The result of `find_nearest` for the first faces, if shards have computed it.
    """
    matches, calibration = find_matches(faces, source, percentile, precomputed), source.calibration
    table, thresholds, rows = matches.table, matches.thresholds, slice(faces.row_count)
    is_portrait = np.isin(faces.labels, np.flatnonzero([] if portraits is None else portraits))
    power = power_model.get_power(thresholds.image)
    table = table.assign(portrait=is_portrait, identity_flagged=table["identity_flagged"] | is_portrait, power=power)
    table.to_parquet(matches_path)
    identities, scores = table.iloc[rows].groupby(faces.labels[rows]).first(), table["score"].to_numpy()[rows]
    centroid_scores = identities["centre_score"].where(np.isfinite(identities["centre_score"]), identities["score"])
    return {
        "flagged_images": _get_mean(table["flagged"].iloc[rows]),
        "flagged_identities": _get_mean(identities["identity_flagged"]),
        "chance_flagged_identities": _get_mean(identities["identity_chance"]),
        "stranger_rate": matches.image_rate,
        "excess": bool(matches.has_real_identities or is_portrait.any()),
        "possible_excess": matches.has_possible_excess,
        "scaled_overlap": compute_scaled_overlap(scores, calibration.max_nonmated_scores),
        "scaled_overlap_identities": compute_scaled_overlap(
            centroid_scores.to_numpy(), calibration.centroid_max_nonmated_scores
        ),
        "scaled_overlap_limit": _get_overlap_limit(len(identities), source.null_model.identity_count),
        "near_own_class": portraits.mean() if portraits is not None and portraits.any() else None,
        "threshold": thresholds.image,
        "centre_threshold": thresholds.centroid,
        "likely_threshold": min(1, thresholds.likely_image),
        "power": _get_mean(power[rows]),
        "detection_power": _get_mean(power_model.get_power(thresholds.detection)[rows]),
        "gallery_images": len(source.embeddings),
        "source_identities": source.null_model.identity_count,
        "repeated_photos": calibration.repeated_image_count,
        "duplicate_labels": calibration.duplicate_label_count,
        "mislabelled_photos": calibration.mislabelled_image_count,
        "unreliable_labels": calibration.has_unreliable_labels,
        "histograms": {
            "synthetic": compute_score_histogram(scores),
            "authentic": compute_score_histogram(calibration.max_nonmated_scores),
        },
    }


class CalibrationPaths(NamedTuple):
    """The files that `prepare_judge` writes for one judge and one source."""

    calibration: Path
    null_model: Path
    probes: Path
    # The embeddings of the source's additional faces.
    extra: Path

    @classmethod
    def from_directory(cls, directory: Path) -> "CalibrationPaths":
        """Return the paths under their default names in `directory`."""
        return cls(*(directory / name for name in ("calibration.npz", "null.json", "probes.npz", "extra.npy")))


def prepare_judge(
    judge: Embedder, source: SurveyedFaces, labelled_rows: LabelledEmbeddings, paths: CalibrationPaths
) -> Summary:
    """Write a judge's calibration, null model and power probes, and its embeddings of the additional faces.

    Only `labelled_rows`, the embeddings and labels of the source's face set rows, are used for fitting.

    Returns:
        The judge's `network` type, and the `sha256` of its weights if they are a file.
    """
    (embeddings, labels), device = labelled_rows, judge.runtime.device
    thumbnails, owners = source.load_thumbnails(THUMBNAIL_SIZE)
    is_row = owners < len(labels)
    repeated = find_repeats(*((thumbnails, owners) if is_row.all() else (thumbnails[is_row], owners[is_row])), device)
    fit_calibration(embeddings, labels, device, repeated).save(paths.calibration)
    distinct = ~repeated if repeated.any() else slice(None)
    null_model = fit_null_model(embeddings[distinct], labels[distinct], device)
    non_face_centroid = embed_non_faces(source.read_image, len(labels), judge.embed_images)
    replace(null_model, non_face_centroid=non_face_centroid.tolist()).save(paths.null_model)
    probes = draw_probes(source.read_image, judge.embed_images, embeddings, labels, ~repeated, judge.runtime.threads)
    probes.save(paths.probes)
    np.save(paths.extra, np.concatenate([embed_faceset(extra, judge) for extra in source.extras]))
    return {"network": judge.kind, "sha256": hash_file(judge.weights) if isinstance(judge.weights, Path) else None}


def load_source_index(
    source: SurveyedFaces, row_embeddings: np.ndarray, paths: CalibrationPaths, device: torch.device
) -> SourceIndex:
    """Load what `prepare_judge` wrote. `row_embeddings` are those of the source's face set rows, (N, D)."""
    extra = np.load(paths.extra)
    embeddings = np.concatenate([row_embeddings, extra]) if len(extra) else row_embeddings
    calibration, null_model = Calibration.load(paths.calibration), NullModel.load(paths.null_model)
    return SourceIndex(embeddings, source.get_face_array("upright"), calibration, null_model, device)


def find_same_model(
    makers: Iterable[tuple[str, Embedder]], source: SurveyedFaces, embeddings: np.ndarray
) -> str | None:
    """Return the name of the first of `makers` that reproduces the judge's `embeddings` of the source, or None.

    `makers` are the recognizers that were used to generate the set. A judge that equals one is not independent.
    """
    rows = range(min(SAME_MODEL_SAMPLE_SIZE, len(source.facesets[0])))
    for name, maker in makers:
        if maker.embedding_size == embeddings.shape[1]:
            maker_embeddings = maker.embed_images([decode_image(source.read_image(row)) for row in rows])
            if (maker_embeddings * embeddings[rows]).sum(axis=1).mean() > SAME_MODEL_THRESHOLD:
                return name
    return None


def audit_survey(
    synthetic: SurveyedFaces,
    row_embeddings: np.ndarray,
    load_judge: Callable[[], Embedder],
    index: SourceIndex,
    probes_path: Path,
    percentile: float,
    matches_path: Path,
    portraits: np.ndarray | None = None,
    precomputed: pd.DataFrame | None = None,
) -> Summary:
    """Run `audit_faces` on every face of `synthetic`. The judge is loaded only to embed additional faces."""
    extra = synthetic.extras[0]
    embeddings = np.concatenate([row_embeddings, embed_faceset(extra, load_judge())]) if len(extra) else row_embeddings
    faces = AuditedFaces(embeddings, synthetic.get_labels(), synthetic.get_face_array("upright"), synthetic.row_count)
    power_model = PowerModel(PowerProbes.load(probes_path), synthetic.get_face_array("details"))
    return audit_faces(faces, index, power_model, percentile, matches_path, portraits, precomputed)


def _sample_indices(count: int, limit: int, rng: np.random.Generator) -> np.ndarray:
    return rng.choice(count, min(count, limit), replace=False)


def compare_training_with_unseen(
    synthetic: np.ndarray, passed: np.ndarray, training: LabelledEmbeddings, unseen: LabelledEmbeddings, seed: int
) -> Summary:
    """Measure how often a released face is nearer to the training identities than to unseen ones.

    Both galleries get equal numbers of identities and of images per identity, since a larger one wins by chance.

    Args:
        synthetic: The set's unit embeddings, float32 (N, D).
        passed: A mask of the rows that passed the gate, bool (N,).
        training: The embeddings and labels of the training data.
        unseen: The embeddings and labels of identities that were never trained on.
        seed: The seed of the subsamples and permutations.

    Returns:
        The fraction `nearer_training`, its 95% interval under permutation, and the gallery size. Empty if none passed.
    """
    if not passed.any():
        return {}
    rng = np.random.default_rng(derive_seed(seed, "unseen"))
    probes = synthetic[np.flatnonzero(passed)[_sample_indices(passed.sum(), MAX_PROBES, rng)]]
    image_count = int(min(MAX_IDENTITY_IMAGES, *(np.median(np.bincount(labels)) for _, labels in (training, unseen))))

    def score_identities(embeddings: np.ndarray, labels: np.ndarray) -> np.ndarray:
        eligible_rows = [rows for rows in group_rows_by_label(labels) if len(rows) >= image_count]
        identity_rows = [rng.choice(rows, image_count, replace=False) for rows in eligible_rows]
        selected_rows = np.array(identity_rows)[_sample_indices(len(identity_rows), MAX_IDENTITIES, rng)]
        return (probes @ embeddings[selected_rows.ravel()].T).reshape(len(probes), -1, image_count).max(axis=2)

    training_scores, unseen_scores = score_identities(*training), score_identities(*unseen)
    all_scores = np.hstack([training_scores, unseen_scores])
    permutations = (all_scores[:, rng.permutation(all_scores.shape[1])] for _ in range(PERMUTATION_COUNT))
    low, high = compute_percentile_interval(
        [compute_nearer_fraction(*np.hsplit(scores, [training_scores.shape[1]])) for scores in permutations]
    )
    return {
        "nearer_training": compute_nearer_fraction(training_scores, unseen_scores),
        "chance_low": low,
        "chance_high": high,
        "people": min(training_scores.shape[1], unseen_scores.shape[1]),
        "photos_each": image_count,
    }


def measure_parent_similarity(
    faceset: FaceSet,
    embeddings: np.ndarray,
    classes: FaceSet,
    class_embeddings: np.ndarray,
    find_heaviest_parents: Callable[[str, str, float], Sequence[str]],
) -> Summary:
    """Compare each identity's centroid with that of its heaviest parent class.

    Args:
        faceset: The synthetic set, with the columns `parent` and `parent_share`.
        embeddings: Its unit embeddings, float32 (N, D).
        classes: The training set of its generator.
        class_embeddings: The unit embeddings of `classes`, float32 (M, D).
        find_heaviest_parents: Takes an identity with its `parent` and `parent_share`, and returns every class of that
            weight. `parent_score_max` is the maximum over all of them.

    Returns:
        The parent scores and two baselines: the mean score with any class, and that between nearest classes.
    """
    if not len(faceset):
        return {}
    centroids = compute_centroids(embeddings, faceset.labels)
    class_centroids = compute_centroids(class_embeddings, classes.labels)
    first_rows = faceset.table.groupby(faceset.labels).first()
    class_labels = {identity: label for label, identity in enumerate(classes.identities)}
    parent_scores = (centroids * class_centroids[[class_labels[parent] for parent in first_rows["parent"]]]).sum(axis=1)
    parent_lists = map(find_heaviest_parents, first_rows["identity"], first_rows["parent"], first_rows["parent_share"])
    max_scores = [
        (class_centroids[[class_labels[parent] for parent in parents]] @ centroid).max()
        for centroid, parents in zip(centroids, parent_lists, strict=True)
    ]
    indices = np.arange(len(class_centroids))
    return {
        "parent_share": first_rows["parent_share"].mean(),
        "parent_score": parent_scores.mean(),
        "parent_score_max": max(max_scores),
        "any_class_score": (centroids @ class_centroids.mean(axis=0)).mean(),
        "look_alike_score": Gallery(class_centroids, indices).find_nearest(class_centroids, indices)[0].mean(),
    }
