"""Verification protocols: folds of pairs, pairs drawn from held-out identities, and IJB's templates."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from synthfaces.core.errors import StudyError
from synthfaces.core.hashing import derive_seed
from synthfaces.io.sources.files import Source, SourceFile
from synthfaces.io.sources.forgotten import is_file_forgotten
from synthfaces.io.sources.labels import get_image_rows

FOLD_COUNT = 10

# The maximum number of genuine pairs, and of impostor pairs, that `draw_pairs` puts in a fold.
PAIRS_PER_CLASS = 300

# The index of an identity, and the index of one of its images.
ImageKey = tuple[int, int]

HELD_OUT_REASON = "its person is set aside by hold_out"
HOLD_OUT_BUCKET_COUNT = 1_000_000

LANDMARK_COLUMNS = [f"{axis}{point}" for point in range(5) for axis in "xy"]


class Pair(NamedTuple):
    """Two images to compare, and whether they show the same identity."""

    first: SourceFile
    second: SourceFile
    is_mated: bool
    # The fold's name in the protocol file, if it has one.
    fold: str | None = None


class PairProtocol(NamedTuple):
    """Pairs in fold order, and the zero-based fold index of each."""

    pairs: list[Pair]
    fold_indices: list[int]

    @property
    def fold_count(self) -> int:
        """The number of folds."""
        return self.fold_indices[-1] + 1


def _split_into_folds(count: int, fold_count: int) -> list[int]:
    """Return fold indices for `count` items in contiguous blocks, the longer ones first, like scikit-learn's KFold."""
    return [fold for fold in range(fold_count) for _ in range(count // fold_count + (fold < count % fold_count))]


def _group_by_named_folds(pairs: list[Pair], names: list[str]) -> PairProtocol:
    """Group pairs by their named folds. CALFW names only those of genuine pairs; the rest are split in order."""
    default_folds = iter(_split_into_folds(sum(pair.fold is None for pair in pairs), len(names)))
    fold_indices = {name: index for index, name in enumerate(names)}
    assigned = [(next(default_folds) if pair.fold is None else fold_indices[pair.fold], pair) for pair in pairs]
    assigned.sort(key=lambda entry: entry[0])
    return PairProtocol([pair for _, pair in assigned], [fold for fold, _ in assigned])


def assign_folds(path: Path, pairs: list[Pair]) -> PairProtocol:
    """Assign pairs to the folds that the file names, or otherwise to at most ten in file order, as insightface does.

    A list that is sorted by label is interleaved first.

    Raises:
        StudyError: If there are fewer than 2 genuine or 2 impostor pairs.
    """
    classes = [[pair for pair in pairs if pair.is_mated == is_mated] for is_mated in (True, False)]
    fold_count = min(FOLD_COUNT, *map(len, classes))
    if fold_count < 2:
        raise StudyError(
            f"{path} has {len(classes[0])} genuine and {len(classes[1])} impostor pairs; each needs at least 2"
        )
    names = sorted({pair.fold for pair in pairs if pair.fold is not None}, key=lambda name: (len(name), name))
    if len(names) > 1:
        return _group_by_named_folds(pairs, names)
    if pairs in (classes[0] + classes[1], classes[1] + classes[0]):
        positions = [(index / len(members), pair) for members in classes for index, pair in enumerate(members)]
        pairs = [pair for _, pair in sorted(positions, key=lambda entry: entry[0])]
    return PairProtocol(pairs, _split_into_folds(len(pairs), fold_count))


def _draw_distinct_pairs(
    count: int, identities: Sequence[int], sizes: Sequence[int], is_mated: bool, rng: np.random.Generator
) -> list[tuple[ImageKey, ImageKey]]:
    pairs: dict[tuple[ImageKey, ImageKey], None] = {}
    while len(pairs) < count:
        a, b = (int(identity) for identity in rng.choice(identities, 2, replace=is_mated))
        b = a if is_mated else b
        first, second = sorted([(a, int(rng.integers(sizes[a]))), (b, int(rng.integers(sizes[b])))])
        if first != second:
            pairs[first, second] = None
    return list(pairs)


def draw_pairs(sizes: Sequence[int], rng: np.random.Generator) -> tuple[list[tuple[ImageKey, ImageKey]], int]:
    """Draw identity-disjoint folds of genuine and impostor pairs.

    Args:
        sizes: The image count of each identity.
        rng: The random generator.

    Returns:
        The pairs in LFW's order and the fold count, or ([], 0) if fewer than four identities have two images.
    """
    eligible = [identity for identity, size in enumerate(sizes) if size > 1]
    fold_count = min(FOLD_COUNT, len(eligible) // 2)
    if fold_count < 2:
        return [], 0
    groups = [eligible[fold::fold_count] for fold in range(fold_count)]
    pair_count = PAIRS_PER_CLASS
    for group in groups:
        counts = np.array([sizes[identity] for identity in group])
        genuine_count = int((counts * (counts - 1)).sum()) // 2
        pair_count = min(pair_count, genuine_count, int(counts.sum() * (counts.sum() - 1)) // 2 - genuine_count)
    pairs = [
        pair
        for group in groups
        for is_mated in (True, False)
        for pair in _draw_distinct_pairs(pair_count, group, sizes, is_mated, rng)
    ]
    return pairs, fold_count


def select_held_out_identities(source: Source, fraction: float, location: str) -> set[str]:
    """Select about `fraction` of the identities by a hash of the label, so adding or removing others changes none."""
    if fraction and not source.is_labelled:
        raise StudyError(f"{location} has no labels, so hold_out cannot split it by identity")
    identities = {file.identity for file in source.files if file.identity} if fraction else set()
    limit = fraction * HOLD_OUT_BUCKET_COUNT
    return {identity for identity in identities if derive_seed(0, "hold out", identity) % HOLD_OUT_BUCKET_COUNT < limit}


def build_held_out_protocol(source: Source, fraction: float, forgotten: Collection[str], location: str) -> PairProtocol:
    """Draw a deterministic protocol from the held-out identities, without the files in `forgotten`."""
    identities = select_held_out_identities(source, fraction, location)
    files_by_identity = defaultdict[str, list[SourceFile]](list)
    for file in (source.files[row] for row in get_image_rows(source)):
        if file.identity in identities and not is_file_forgotten(file, forgotten):
            files_by_identity[file.identity].append(file)
    files = [files_by_identity[identity] for identity in sorted(files_by_identity)]
    key_pairs, fold_count = draw_pairs(list(map(len, files)), np.random.default_rng(derive_seed(0, "held-out pairs")))
    if not key_pairs:
        raise StudyError(
            f"{location}: hold_out={fraction} selects {len(files)} identities; pairs need four with two images each"
        )
    pairs = [Pair(files[a][i], files[b][j], a == b) for (a, i), (b, j) in key_pairs]
    return PairProtocol(pairs, [number * fold_count // len(pairs) for number in range(len(pairs))])


class IjbProtocol(NamedTuple):
    """The faces and template pairs of IJB-B or IJB-C."""

    # `name`, zero-based `template`, `media`, the detector's score as `weight`, and `LANDMARK_COLUMNS`.
    faces: pd.DataFrame
    # `first`, `second` and `same`.
    pairs: pd.DataFrame


def _read_ijb_table(directory: Path, suffix: str, columns: dict[str, str]) -> tuple[Path, pd.DataFrame]:
    if len(files := sorted(directory.glob(f"meta/[!.]*_{suffix}.txt"))) != 1:
        raise StudyError(f"{directory} should have one meta/*_{suffix}.txt, as insightface's IJBB and IJBC do")
    try:
        table = pd.read_csv(files[0], sep=r"\s+", header=None, dtype=dict(enumerate(columns.values())))
        table = table.set_axis(list(columns), axis=1)
        if table.isna().any(axis=None):
            raise ValueError("a line has too few fields")
    except (ValueError, OverflowError) as error:
        raise StudyError(f"{files[0]}: each line should be '{' '.join(columns)}' ({str(error).strip()})") from error
    return files[0], table


def read_ijb_protocol(directory: Path) -> IjbProtocol:
    """Read the three lists under `directory`/meta. Raise StudyError if they are malformed or inconsistent."""
    members_file, faces = _read_ijb_table(
        directory, "face_tid_mid", {"name": "str", "template": "int64", "media": "int64"}
    )
    numeric_columns = dict.fromkeys([*LANDMARK_COLUMNS, "weight"], "float64")
    points_file, points = _read_ijb_table(directory, "name_5pts_score", {"name": "str"} | numeric_columns)
    pairs_file, pairs = _read_ijb_table(
        directory, "template_pair_label", {"first": "int32", "second": "int32", "same": "int32"}
    )
    if not faces["name"].equals(points["name"]):
        raise StudyError(f"{members_file} and {points_file} do not list the same images in the same order")
    if set(pairs["same"].unique()) != {0, 1}:
        raise StudyError(f"{pairs_file} should have pairs with the label 1, pairs with 0, and no others")
    faces["template"], template_ids = pd.factorize(faces["template"], sort=True)
    for side in "first", "second":
        positions = template_ids.get_indexer(pd.Index(pairs[side]))
        if (positions < 0).any():
            raise StudyError(f"{pairs_file}: template {pairs[side][positions.argmin()]} is not in {members_file}")
        pairs[side] = positions.astype(np.int32)
    return IjbProtocol(faces.join(points[list(numeric_columns)]), pairs.astype({"same": bool}))
