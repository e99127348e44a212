"""The face images that the pages show: contact sheets, and the nearest synthetic-real pairs.

A contact sheet takes its rows only from `StudyResults.get_displayable_mask`. With `private=False`, it therefore holds
only images that passed the gate. Each `draw_*` function returns None if there is no image to show. The pairs are
always private.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from synthfaces.core.faceset import FaceSet
from synthfaces.core.images import decode_image, encode_png, resize_image
from synthfaces.privacy.gallery import SurveyedFaces
from synthfaces.privacy.outcomes import CENTROID_MATCH, COPY, MATCH, SAME_IDENTITY
from synthfaces.report.formatting import format_number
from synthfaces.report.plotting import wrap_label
from synthfaces.report.results import StudyResults

# In pixels.
TILE_SIZE, CAPTION_HEIGHT, TILE_GAP = 112, 20, 3
PIXELS_PER_INCH = 130
MAX_COLUMNS = 10
MAX_PAIRS = 12


@dataclass
class SheetRow:
    """One row of a contact sheet: encoded images, a label on their left, and optionally one caption per image."""

    images: list[bytes]
    label: str = ""
    captions: Sequence[str] = ()


def _load_sheet_row(faceset: FaceSet, rows: Sequence[int], label: str = "", captions: Sequence[str] = ()) -> SheetRow:
    return SheetRow([faceset.read_image(row) for row in rows], label, captions)


def draw_contact_sheet(sheet_rows: Sequence[SheetRow]) -> Figure | None:
    """Draw the non-empty `sheet_rows` on one canvas, which is much faster than one `Axes` per image."""
    if not (sheet_rows := [row for row in sheet_rows if row.images]):
        return None
    row_height = TILE_SIZE + (CAPTION_HEIGHT if any(row.captions for row in sheet_rows) else TILE_GAP)
    label_length = max(len(line) for row in sheet_rows for line in wrap_label(row.label).split("\n"))
    margin = 9 * label_length + 10 if label_length else 0
    height = row_height * len(sheet_rows)
    width = margin + (TILE_SIZE + TILE_GAP) * max(len(row.images) for row in sheet_rows)
    canvas = np.full((height, width, 3), 255, np.uint8)
    figure = Figure((width * (1 / PIXELS_PER_INCH), height * (1 / PIXELS_PER_INCH)))
    axes = figure.add_axes((0, 0, 1, 1))
    for top, row in zip(range(0, height, row_height), sheet_rows, strict=True):
        axes.text(margin - 6, top + TILE_SIZE / 2, wrap_label(row.label), ha="right", va="center", size=8)
        for column, image in enumerate(row.images):
            left = margin + column * (TILE_SIZE + TILE_GAP)
            canvas[top : top + TILE_SIZE, left : left + TILE_SIZE] = np.asarray(
                resize_image(decode_image(image), TILE_SIZE)
            )
            if row.captions:
                axes.text(
                    left + TILE_SIZE / 2, top + TILE_SIZE + 2, row.captions[column], ha="center", va="top", size=7
                )
    axes.imshow(canvas, interpolation="none")
    axes.set_axis_off()
    return figure


def _select_identity_rows(results: StudyResults, dataset: str, private: bool, identity_count: int) -> list[list[int]]:
    """Return up to `MAX_COLUMNS` row indices for each of the first `identity_count` identities that may be shown."""
    labels, row_mask = results.facesets[dataset].labels, results.get_displayable_mask(dataset, private)
    selected_labels = pd.unique(labels[row_mask])[:identity_count]
    return [np.flatnonzero(row_mask & (labels == label))[:MAX_COLUMNS].tolist() for label in selected_labels]


def _sort_by_edit_distance(faceset: FaceSet, rows: list[int]) -> list[int]:
    """Sort the rows of a mated set by signed edit distance, which puts a base image between its mates."""
    return sorted(rows, key=lambda row: faceset.table["distance"][row]) if "distance" in faceset.table else rows


def draw_sample_grid(results: StudyResults, dataset: str, private: bool) -> Figure | None:
    """Draw the first identities of `dataset`: one per row, or several per row if none has more than three images."""
    faceset, identities = results.facesets[dataset], _select_identity_rows(results, dataset, private, 4 * MAX_COLUMNS)
    if (image_count := max(map(len, identities), default=1)) > 3:
        return draw_contact_sheet([_load_sheet_row(faceset, rows) for rows in identities[:5]])
    rows = [row for group in identities if len(group) == image_count for row in _sort_by_edit_distance(faceset, group)]
    width = MAX_COLUMNS - MAX_COLUMNS % image_count
    starts = [0, width] if image_count > 1 else [0]
    return draw_contact_sheet([_load_sheet_row(faceset, rows[start : start + width]) for start in starts])


def draw_identity_examples(results: StudyResults, private: bool) -> Figure | None:
    """Draw one identity per dataset, with each image's score against the first (Figure 2 of the IDnet paper)."""
    sheet_rows = []
    for dataset in results.study.datasets:
        embeddings = results.load_embeddings(dataset)
        for rows in _select_identity_rows(results, dataset, private, 1):
            if embeddings is not None and len(rows) > 1:
                scores = embeddings[rows[1:]] @ embeddings[rows[0]]
                captions = [f"mean {scores.mean():.3f}", *(f"{score:.3f}" for score in scores)]
                sheet_rows.append(_load_sheet_row(results.facesets[dataset], rows, dataset, captions))
    return draw_contact_sheet(sheet_rows)


def draw_quality_examples(results: StudyResults, private: bool) -> Figure | None:
    """Draw one row per dataset in `study.compared`, with every algorithm's quality score under each image."""
    tables = [
        pd.read_parquet(directory / f"{algorithm}.parquet")
        for directory in results.list_files("qualities")
        for algorithm in results.study.quality.algorithms
    ]
    sheet_rows = []
    for dataset in results.study.compared_datasets if tables else ():
        faceset, identities = results.facesets[dataset], _select_identity_rows(results, dataset, private, MAX_COLUMNS)
        rows = [row for group in identities for row in _sort_by_edit_distance(faceset, group[:3])][: MAX_COLUMNS - 1]
        columns = [table["score"][table["dataset"] == dataset].to_numpy(float) for table in tables]
        captions = [
            " / ".join(format_number(scores[row] if len(scores) else None, ".2f") for scores in columns) for row in rows
        ]
        sheet_rows.append(_load_sheet_row(faceset, rows, dataset, captions))
    return draw_contact_sheet(sheet_rows)


def draw_rejected_examples(results: StudyResults, verdicts_path: Path, private: bool) -> Figure | None:
    """Draw one row per filter criterion in the CSV file `verdicts_path`, with images that failed it."""
    dataset = results.study.get_unfiltered_name(verdicts_path.stem)
    verdicts = pd.read_csv(verdicts_path, dtype={"reasons": str})
    reasons = verdicts["reasons"][results.get_displayable_mask(dataset, private)].dropna().str.split("; ").explode()
    sheet_rows = []
    for criterion, failures in reasons.groupby(reasons):
        rows = failures.index[: MAX_COLUMNS - 2].tolist()
        captions = [f"{value:.3g}" for value in verdicts[criterion][rows]] if criterion in verdicts else []
        sheet_rows.append(_load_sheet_row(results.facesets[dataset], rows, str(criterion), captions))
    return draw_contact_sheet(sheet_rows)


@dataclass
class FaceThumbnail:
    """A face as PNG data, with its identity label and its file name."""

    png: bytes
    identity: str
    name: str


@dataclass
class NearestPair:
    """A synthetic face and its nearest real face. `reason` is why the gate withheld it, or empty if it passed."""

    synthetic: FaceThumbnail
    real: FaceThumbnail
    score: float
    reason: str


def _load_thumbnail(faces: SurveyedFaces, row: int) -> FaceThumbnail:
    identity, name = faces.get_record(row)
    # An additional face may be a bystander, to whom the file's label does not apply.
    label = identity if row < faces.row_count else "an additional face"
    return FaceThumbnail(encode_png(resize_image(decode_image(faces.read_image(row)), TILE_SIZE)), label, name)


@dataclass
class NearestPairSelector:
    """Selects up to `MAX_PAIRS` pairs of each kind from the audited `dataset`, in descending order of score."""

    results: StudyResults
    dataset: str

    def _get_path(self, kind: str) -> Path:
        return next(path for path in self.results.list_files(kind) if path.stem == self.dataset)

    @cached_property
    def _faces(self) -> SurveyedFaces:
        survey = next(directory for directory in self.results.list_files("surveys") if directory.name == self.dataset)
        return SurveyedFaces([self.results.facesets[self.dataset].directory], [survey])

    @cached_property
    def _labels(self) -> np.ndarray:
        return self._faces.get_labels()

    @cached_property
    def _matches_by_judge(self) -> dict[str, pd.DataFrame]:
        paths = self.results.list_files("matches")
        return {path.stem: pd.read_parquet(path) for path in paths if path.parent.name == self.dataset}

    @cached_property
    def _reasons(self) -> np.ndarray:
        """The reason for withholding each face's file, of shape (faces,). It is empty where the gate's mask is True."""
        withheld = pd.read_csv(self._get_path("withheld"), usecols=["name", "reason"], dtype=str, keep_default_na=False)
        # `write_csv` prefixes an apostrophe to a name that a spreadsheet would evaluate as a formula.
        reason_by_name = withheld["reason"].groupby(withheld["name"].str.lstrip("'")).first().to_dict()
        names = pd.Series(self._faces.read_column("name"), dtype=str).str.lstrip("'")
        reasons = np.array([reason_by_name.get(name, "") for name in names], object)
        reasons[np.flatnonzero(self.results.passed_masks[self.dataset])] = ""
        return reasons

    def _describe_reason(self, row: int) -> str:
        if self._reasons[row] == MATCH:
            is_likely = any(matches["likely"][row] for matches in self._matches_by_judge.values())
            return "a likely match" if is_likely else "a possible match"
        identity_reasons = set(self._reasons[self._labels == self._labels[row]])
        if self._reasons[row] in (SAME_IDENTITY, CENTROID_MATCH) and identity_reasons & {COPY, MATCH}:
            return f"another image of its identity {f'is {COPY}' if COPY in identity_reasons else MATCH}"
        return str(self._reasons[row])

    def _load_pairs(self, scores: pd.Series, source_rows: pd.Series) -> list[NearestPair]:
        source, pairs = self.results.open_source_faces(self.dataset), []
        for row, score in scores.nlargest(MAX_PAIRS).items():
            synthetic, real = _load_thumbnail(self._faces, row), _load_thumbnail(source, source_rows[row])
            pairs.append(NearestPair(synthetic, real, score, self._describe_reason(row)))
        return pairs

    def _select_per_identity(self, judge: str, row_mask: np.ndarray) -> list[NearestPair]:
        matches = self._matches_by_judge[judge]
        # The gate withholds an image whose score is NaN, so such an image ranks first.
        scores = matches["score"].fillna(np.inf)[row_mask]
        return self._load_pairs(scores[scores.groupby(self._labels[row_mask]).idxmax()], matches["nearest"])

    def select_copies(self) -> list[NearestPair]:
        """Return the copies with their originals, scored by pixel correlation."""
        inspection = pd.read_parquet(self._get_path("inspections"), columns=["copy", "likeness", "original"])
        return self._load_pairs(inspection["likeness"][inspection["copy"]], inspection["original"])

    def select_withheld(self, judge: str) -> list[NearestPair]:
        """Return each identity's highest-scoring withheld image under `judge`, excluding copies."""
        return self._select_per_identity(judge, (self._reasons != "") & (self._reasons != COPY))

    def select_passed(self, judge: str) -> list[NearestPair]:
        """Return each identity's highest-scoring passed image under `judge`: the most probable false negatives."""
        return self._select_per_identity(judge, self._reasons == "")
