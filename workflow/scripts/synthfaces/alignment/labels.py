"""Selects the identity column of a source, and checks it on a sample of the faces."""

import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from itertools import cycle, islice
from statistics import median
from typing import NamedTuple

import numpy as np

from synthfaces.alignment.detection import OrientationCorrector, read_images
from synthfaces.alignment.locator import FaceLocator
from synthfaces.alignment.settings import ImportSettings
from synthfaces.core.errors import StudyError
from synthfaces.core.progress import log
from synthfaces.io.models.embedder import Embedder
from synthfaces.io.sources.files import LabelColumn, Source
from synthfaces.io.sources.labels import (
    apply_labels,
    describe_column,
    find_column,
    get_distinct_values,
    get_image_rows,
    guess_group_column,
    is_directory_column,
    is_identity_column_name,
    rank_identity_columns,
)

# With dlib, 96% of LFW's genuine pairs have a higher cosine, and at most 3% of similar-looking impostor pairs.
MATED_THRESHOLD = 0.92
# Low-quality images all score high, so a match must also exceed this percentile of the non-mated scores.
NONMATED_PERCENTILE = 95
# The required match rate is higher for few labels, which could be groups that contain some mated pairs.
FEW_LABELS_LIMIT = 16
MIN_MATCH_RATE_FEW_LABELS = 0.5
MIN_MATCH_RATE = 0.2
# The initial pairs decide most columns.
MIN_PAIR_COUNT = 4
INITIAL_PAIR_COUNT = 12
MAX_PAIR_COUNT = 96
# A label with this many times the median image count, such as `unknown`, is checked separately.
OVERSIZED_LABEL_FACTOR = 20
PARTNER_CANDIDATE_COUNT = 8

RowsByLabel = dict[str, list[int]]

# From this match rate, the labels may be correct but the images difficult. A finer column would split identities.
AMBIGUOUS_MATCH_RATE = 0.3
LABEL_ERROR_HINT = (
    "Set identity_from to the right one of these, to a pattern such as '([^/]+)_\\d+\\.jpg' for labels in the file "
    "names, or to none. If the labels are right and the faces are only difficult, set check_labels: false."
)


class LabelConsistency(NamedTuple):
    """The result of comparing faces that have the same label."""

    pair_count: int
    match_count: int
    min_match_rate: float
    # The label that all pairs were drawn from, if it was checked separately.
    label: str | None = None

    @property
    def match_rate(self) -> float:
        """The fraction of the pairs that match."""
        return self.match_count / max(1, self.pair_count)

    @property
    def is_consistent(self) -> bool | None:
        """Whether enough pairs match, or None if there are too few pairs to decide."""
        return self.match_rate >= self.min_match_rate if self.pair_count >= MIN_PAIR_COUNT else None


class LabelChecker:
    """Tests whether the labels of a column are identities.

    It uses dlib, which every installation has, so that the configured judges cannot change an import.
    """

    def __init__(self, source: Source, locator: FaceLocator) -> None:
        self.source, self.locator = source, locator
        self.image_rows = get_image_rows(source)
        self.embeddings: dict[int, np.ndarray | None] = {}

    @cached_property
    def judge(self) -> Embedder:
        """The dlib recognizer in fp32, loaded on first use."""
        return Embedder("dlib", self.locator.runtime.with_fp32())

    def __call__(self, column: LabelColumn) -> LabelConsistency:
        """Compare a deterministic sample of same-label pairs of `column`."""
        rows_by_label: RowsByLabel = defaultdict(list)
        for row in self.image_rows:
            if label := column.values[row]:
                rows_by_label[label].append(row)
        min_match_rate = MIN_MATCH_RATE_FEW_LABELS if len(rows_by_label) <= FEW_LABELS_LIMIT else MIN_MATCH_RATE
        paths = column.paths
        # Only labels under several parent directories show whether train/7 and test/7 are one identity.
        testable = {
            k: rows for k, rows in rows_by_label.items() if len({paths[r] for r in rows} if paths else rows) > 1
        }
        result = self._measure_consistency(column, testable, min_match_rate)
        if result.is_consistent:
            label, rows = max(rows_by_label.items(), key=lambda item: len(item[1]))
            if len(rows) > OVERSIZED_LABEL_FACTOR * median(map(len, rows_by_label.values())):
                largest_result = self._measure_consistency(column, {label: rows}, MIN_MATCH_RATE)._replace(label=label)
                return largest_result if largest_result.is_consistent is False else result
        return result

    def _sample_pairs(self, column: LabelColumn, rows_by_label: RowsByLabel) -> Iterator[tuple[int, int]]:
        """Yield same-label pairs that differ in the most other columns, so that a group's pairs are non-mated."""
        rng = random.Random(0)
        other_columns = [other.values for other in self.source.columns] + [column.paths or column.values]
        labels = rng.sample(list(rows_by_label), min(len(rows_by_label), MAX_PAIR_COUNT))
        for label in islice(cycle(labels), MAX_PAIR_COUNT):
            rows = rows_by_label[label]
            first, *partners = rng.sample(rows, min(len(rows), 1 + PARTNER_CANDIDATE_COUNT))
            second = max(partners, key=lambda row: sum(values[row] != values[first] for values in other_columns))
            yield min(first, second), max(first, second)

    def _measure_consistency(
        self, column: LabelColumn, rows_by_label: RowsByLabel, min_match_rate: float
    ) -> LabelConsistency:
        pairs = list(dict.fromkeys(self._sample_pairs(column, rows_by_label)))
        result = LabelConsistency(*self._count_matches(column, pairs[:INITIAL_PAIR_COUNT]), min_match_rate)
        if result.pair_count >= 0.75 * INITIAL_PAIR_COUNT and not 0 < result.match_rate < 0.75:
            return result
        return LabelConsistency(*self._count_matches(column, pairs), min_match_rate)

    def _count_matches(self, column: LabelColumn, pairs: Sequence[tuple[int, int]]) -> tuple[int, int]:
        """Return the number of pairs with a face in both images, and the number of those that match."""
        rows = sorted({row for pair in pairs for row in pair})
        self._embed_rows([row for row in rows if row not in self.embeddings])
        faces = {row: embedding for row in rows if (embedding := self.embeddings[row]) is not None}
        scores = np.array([faces[first] @ faces[second] for first, second in pairs if {first, second} <= faces.keys()])
        if not len(scores):
            return 0, 0
        embeddings, labels = np.array(list(faces.values())), np.array([column.values[row] for row in faces])
        nonmated_scores = (embeddings @ embeddings.T)[labels[:, None] != labels]
        nonmated_tail = np.percentile(nonmated_scores, NONMATED_PERCENTILE) if len(nonmated_scores) else 0
        return len(scores), int((scores > max(MATED_THRESHOLD, nonmated_tail)).sum())

    def _embed_rows(self, rows: list[int]) -> None:
        with ThreadPoolExecutor(self.locator.runtime.threads) as pool:
            batches = read_images([self.source.files[row] for row in rows], pool, OrientationCorrector(self.locator))
            crops = [record.aligned_image for batch in batches for record in batch]
        crop_by_row = {row: crop for row, crop in zip(rows, crops, strict=True) if crop}
        self.embeddings |= dict.fromkeys(rows)
        if crop_by_row:
            self.embeddings |= zip(crop_by_row, self.judge.embed_images(list(crop_by_row.values())), strict=True)


def _describe_likely_cause(column: LabelColumn, result: LabelConsistency) -> str:
    count = len(get_distinct_values(column))
    if result.label:
        return f"'{result.label}' is far larger than the other labels, and probably contains several identities"
    if count == 1:
        return (
            f"every picture has the label '{min(get_distinct_values(column))}', so a file of labels is probably missing"
        )
    if not is_directory_column(column):
        kind = "an attribute, such as the gender" if count <= 10 else "not identities, or misaligned with the images"
        return f"its {count:,} labels are probably {kind}"
    return f"its {count:,} directories probably contain groups, sessions or batches of files, not identities"


def _make_label_error(
    source: Source, inconsistent: list[tuple[LabelColumn, LabelConsistency]], location: str
) -> StudyError:
    column, result = next((item for item in inconsistent if item[1].label), inconsistent[0])
    message = (
        f"{location}: the images under one label of '{column.name}' do not show one person. "
        f"Only {result.match_count} of {result.pair_count} such pairs match: "
        f"{_describe_likely_cause(column, result)}. The source has:"
    )
    return StudyError("\n  ".join([message, *map(describe_column, source.columns)]) + f"\n{LABEL_ERROR_HINT}")


def _select_by_layout(columns: list[LabelColumn], location: str) -> LabelColumn | None:
    """Return the first of the ranked columns. Raise StudyError if nothing ranks it above the second."""
    candidates = [
        column for column in columns if not is_directory_column(column) and len(get_distinct_values(column)) > 1
    ]
    if len(candidates) > 1 and columns[0] is candidates[0] and not is_identity_column_name(candidates[0].name):
        message = f"{location} has several columns that could be the identity; set identity_from to one of them:"
        raise StudyError("\n  ".join([message, *map(describe_column, candidates)]))
    return next(iter(columns), None)


def _select_by_faces(
    source: Source, columns: list[LabelColumn], checker: LabelChecker, location: str
) -> LabelColumn | None:
    """Return the first consistent column, or fall back on the layout among those that cannot be tested."""
    inconsistent, untested = [], []
    for column in columns:
        if (result := checker(column)).is_consistent:
            log.info("%d of %d pairs under one label of '%s' match", result.match_count, result.pair_count, column.name)
            return column
        if column.is_declared and result.is_consistent is None:
            untested.append(column)
        elif column.is_declared:
            inconsistent.append((column, result))
            if result.match_rate >= AMBIGUOUS_MATCH_RATE and not column.paths:
                raise _make_label_error(source, inconsistent[-1:], location)
    # Under group directories, a single-image directory is an identity. Beside a wrong column, unique values are ids.
    untested = [
        column
        for column in untested
        if not inconsistent or is_directory_column(column) or is_identity_column_name(column.name)
    ]
    if inconsistent and not untested:
        raise _make_label_error(source, inconsistent, location)
    return _select_by_layout(untested, location)


def assign_identities(source: Source, settings: ImportSettings, locator: FaceLocator, location: str) -> Source:
    """Return `source` with identities and groups assigned to its files. `location` names it in error messages.

    Raises:
        StudyError: If the identity column is ambiguous, or the faces contradict its labels.
    """
    columns = rank_identity_columns(source)
    if settings.identity_from:
        configured = find_column(source, settings.identity_from, location)
        columns = [configured._replace(is_declared=True)] if configured else []
    if settings.check_labels and not source.is_native:
        identity = _select_by_faces(source, columns, LabelChecker(source, locator), location)
    else:
        identity = _select_by_layout([column for column in columns if column.is_declared], location)
    group = find_column(source, settings.group_from, location) if settings.group_from else guess_group_column(source)
    for role, column in ("identities", identity), ("groups", group):
        # Labels are not logged, because logs persist after an identity is withdrawn.
        log.info("%s: %s", role, f"{len(get_distinct_values(column)):,}, from {column.name}" if column else "none")
    return apply_labels(source, identity, group, location)
