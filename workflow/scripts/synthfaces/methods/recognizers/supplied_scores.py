"""Builds the pair list for an external matcher, and reads its embeddings or scores."""

import zipfile
from pathlib import Path

import numpy as np
import pandas as pd

from synthfaces.core.errors import StudyError
from synthfaces.core.progress import log
from synthfaces.core.tables import write_csv
from synthfaces.evaluation.embeddings import compute_intra_class_variances, l2_normalize
from synthfaces.evaluation.separability import Comparisons, create_separability_rng, encode_pairs, score_pairs
from synthfaces.evaluation.settings import ScoringSettings
from synthfaces.io.supplied import FAILED, MISSING, REPEATED, UNKNOWN, ExportedImages, ResultTable, SampleIndex
from synthfaces.methods.recognizers import ScoresMatcher

PAIR_BATCH_SIZE = 1024
NPZ_HINT = "save it with numpy.savez(FILE, names=LIST_OF_TEXT, embeddings=MATRIX)"


def build_pair_list(images: ExportedImages, scoring: ScoringSettings, seed: int) -> Comparisons:
    """Return the pairs that separability samples, as indices into `images.names`, with zero scores.

    The pairs are unique and sorted, so the mated and non-mated ones are interleaved.
    """
    empty_embeddings = np.empty((len(images.names), 0), np.float32)
    sampled = score_pairs(empty_embeddings, images.labels, scoring, create_separability_rng(seed))
    keys = np.unique(np.concatenate([encode_pairs(pairs.first, pairs.second) for pairs in sampled]))
    return Comparisons((keys >> 32).astype(np.int32), keys.astype(np.int32), np.zeros(len(keys), np.float32))


def export_pair_list(images: ExportedImages, scoring: ScoringSettings, seed: int, output_path: Path) -> None:
    """Write the pair list as a CSV file of image names, with the columns `first` and `second`."""
    pairs, names = build_pair_list(images, scoring, seed), np.array(images.names, object)
    if not len(pairs):
        log.warning("dataset %s has no pairs to list: it is empty, or the gate withheld it", output_path.stem)
    write_csv(output_path, pd.DataFrame({"first": names[pairs.first], "second": names[pairs.second]}))


def save_scores(path: Path, images: ExportedImages, pairs: Comparisons, variances: np.ndarray | None = None) -> None:
    """Write `pairs` to an `.npz` file, with their indices into `images` converted to face set rows.

    Args:
        variances: The intra-class variance of each identity, if the matcher supplied embeddings.
    """
    first, second = images.rows[pairs.first], images.rows[pairs.second]
    np.savez(path, first=first, second=second, score=pairs.score, variances=[] if variances is None else variances)


def load_scores(path: Path) -> tuple[Comparisons, np.ndarray]:
    """Return the pairs and the intra-class variances (possibly empty) that `save_scores` wrote."""
    with np.load(path) as arrays:
        first, second = (arrays[key].astype(np.int32) for key in ("first", "second"))
        return Comparisons(first, second, arrays["score"].astype(np.float32)), arrays["variances"]


def _read_npz_embeddings(path: Path) -> tuple[list[str], np.ndarray]:
    try:
        with np.load(path) as arrays:
            names, embeddings = arrays["names"].astype(str), arrays["embeddings"].astype(np.float32)
    except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise StudyError(f"{path} cannot be read ({error}); {NPZ_HINT}") from error
    if names.ndim != 1 or embeddings.ndim != 2 or not 0 < len(names) == len(embeddings):
        raise StudyError(
            f"{path}: names and embeddings must have the shapes (N,) and (N, D) with N > 0; "
            f"got {names.shape} and {embeddings.shape}; {NPZ_HINT}"
        )
    return names.tolist(), embeddings


def read_embeddings(path: Path) -> tuple[list[str], np.ndarray]:
    """Read N image names and their float32 embeddings of shape (N, D) from an `.npz` file or a text table.

    Raises:
        StudyError: If the file is malformed or has no image names.
    """
    if path.suffix.lower() == ".npy":
        raise StudyError(f"{path} has no image names, so its rows cannot be matched to images; {NPZ_HINT}")
    if path.suffix.lower() == ".npz":
        return _read_npz_embeddings(path)
    table = ResultTable(path, names_per_row=1)
    if len(columns := table.other_columns) < 2:
        raise StudyError(f"{path} needs one column per embedding dimension, and at least 2; got {len(columns)}")
    return table.names[0], np.stack([table.parse_numbers(column) for column in columns], 1, dtype=np.float32)


def compare_embeddings(
    path: Path, sample_index: SampleIndex, scoring: ScoringSettings, seed: int, output_directory: Path
) -> None:
    """Score each dataset's pair list by the cosine of the embeddings in `path`, and write `DATASET.npz`.

    A pair with a zero or non-finite embedding scores -1, like a failure to enrol in a deployed system.
    A pair with an image that the file does not list is omitted.
    """
    names, embeddings = read_embeddings(path)
    is_valid = np.isfinite(embeddings).all(axis=1) & embeddings.any(axis=1)
    embeddings[~is_valid] = 0
    embeddings = l2_normalize(embeddings)
    for dataset, entries in sample_index.match_entries(names, ~is_valid).items():
        images, is_listed = sample_index.images[dataset], entries >= 0
        pairs = build_pair_list(images, scoring, seed)
        pairs = pairs[is_listed.take(pairs.first) & is_listed.take(pairs.second)]
        for start in range(0, len(pairs), PAIR_BATCH_SIZE):
            batch = pairs[start : start + PAIR_BATCH_SIZE]
            first, second = entries[batch.first], entries[batch.second]
            cosines = np.vecdot(embeddings[first], embeddings[second])
            batch.score[:] = np.where(is_valid[first] & is_valid[second], cosines, -1)
        image_mask = is_listed & is_valid.take(entries)
        labels = np.unique(images.labels[image_mask], return_inverse=True)[1]
        variances = compute_intra_class_variances(embeddings[entries[image_mask]], labels)
        save_scores(output_directory / f"{dataset}.npz", images, pairs, variances)


def to_similarities(scores: np.ndarray, lower_is_better: bool) -> np.ndarray:
    """Map `scores` into [-1, 1], the range that the figures expect, and failures (NaN) to -1.

    The mapping is monotonic, so it changes no error rate.
    """
    scores = -scores if lower_is_better else scores
    valid_scores = scores[~np.isnan(scores)]
    if len(valid_scores) and np.abs(valid_scores).max() > 1:
        scores = (scores - valid_scores.min()) / (np.ptp(valid_scores) or 1)
    return np.nan_to_num(scores, nan=-1)


def _group_entries_by_dataset(table: ResultTable, sample_index: SampleIndex) -> dict[str, np.ndarray]:
    """Return, per dataset, int64 of shape (P, 3): the index of the entry in `table`, and those of its two images."""
    groups: dict[str, list[tuple[int, int, int]]] = {dataset: [] for dataset in sample_index.images}
    for entry, names in enumerate(zip(*table.names, strict=True)):
        first, second = map(sample_index.find_image, names)
        if first and second and first[0] == second[0]:
            groups[first[0]].append((entry, first[1], second[1]))
        else:
            sample_index.record_problem(UNKNOWN, " ".join(names))
    return {dataset: np.array(rows, np.int64).reshape(-1, 3) for dataset, rows in groups.items()}


def import_pair_scores(
    path: Path,
    settings: ScoresMatcher,
    sample_index: SampleIndex,
    scoring: ScoringSettings,
    seed: int,
    output_directory: Path,
) -> None:
    """Match the scores in `path` to each dataset's pair list, and write `DATASET.npz`.

    Unknown, repeated, failed and missing pairs are recorded in `sample_index`. A repeated pair uses its first entry.

    Raises:
        StudyError: If the scores contradict `settings.lower_is_better`.
    """
    table = ResultTable(path, names_per_row=2)
    raw_scores = table.parse_scores(settings.column)
    scores = to_similarities(raw_scores, settings.lower_is_better)
    for dataset, rows in _group_entries_by_dataset(table, sample_index).items():
        images, (entries, first, second) = sample_index.images[dataset], rows.T
        pairs, keys = build_pair_list(images, scoring, seed), encode_pairs(first, second)
        expected_keys = encode_pairs(pairs.first, pairs.second)
        _, pair_indices, key_indices = np.intersect1d(expected_keys, keys, return_indices=True)
        used_entries = entries[key_indices]
        is_expected, failed = np.isin(keys, expected_keys), np.isnan(raw_scores[used_entries])
        problems = {
            UNKNOWN: entries[~is_expected],
            REPEATED: np.setdiff1d(entries[is_expected], used_entries),
            FAILED: used_entries[failed],
        }
        for problem, problem_entries in problems.items():
            for entry in problem_entries:
                sample_index.record_problem(problem, " ".join(names[entry] for names in table.names), dataset)
        missing = pairs[np.setdiff1d(np.arange(len(pairs)), pair_indices, assume_unique=True)]
        for i, j in zip(missing.first, missing.second, strict=True):
            sample_index.record_problem(MISSING, f"{images.names[i]} {images.names[j]}", dataset)
        sample_index.used_counts[dataset], pairs = int((~failed).sum()), pairs[pair_indices]
        pairs.score[:] = scores[used_entries]
        is_mated = images.labels[pairs.first] == images.labels[pairs.second]
        _check_direction(path, settings, pairs[is_mated & ~failed].score, pairs[~is_mated & ~failed].score)
        save_scores(output_directory / f"{dataset}.npz", images, pairs)


def _check_direction(path: Path, settings: ScoresMatcher, mated: np.ndarray, nonmated: np.ndarray) -> None:
    if len(mated) and len(nonmated) and np.median(mated) < np.quantile(nonmated, 0.25):
        raise StudyError(
            f"{path}: mated pairs score worse than non-mated pairs; "
            f"set lower_is_better: {str(not settings.lower_is_better).lower()}"
        )
