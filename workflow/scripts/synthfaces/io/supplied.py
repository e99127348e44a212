"""Reads the results of external algorithms, and matches their image names to the rows of face sets."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from synthfaces.core.errors import StudyError
from synthfaces.core.hashing import hash_file
from synthfaces.core.progress import log
from synthfaces.core.settings import suggest_choice
from synthfaces.core.tables import Summary, write_csv
from synthfaces.io.sources.text_tables import PathIndex, TextTable, build_image_table, read_lines

MISSING_VALUES = {"", "-", "na", "n/a", "#n/a", "nan", "none", "null"}
THOUSANDS_PATTERN = re.compile(r"-?[1-9]\d{0,2}(,\d{3})+")
DEFAULT_SCORE_TITLES = ("score", "quality", "similarity", "distance")
# OFIQ reports each measure in its native unit, and again on a scale of 0 to 100 under this suffix.
OFIQ_SCALAR_SUFFIX = ".scalar"
OFIQ_UNIFIED_TITLE = "unifiedqualityscore"

PROBLEMS = MISSING, REPEATED, UNKNOWN, FAILED = "missing", "repeated", "unknown", "failed"

# A dataset name, and an index into the `names` of its `ExportedImages`.
ImageLocation = tuple[str, int]


class ResultTable:
    """A text table of external results. Each row has `names_per_row` image names and numeric columns."""

    def __init__(self, path: Path, names_per_row: int) -> None:
        self.path, self.table = path, build_image_table(read_lines(path.read_bytes(), str(path)))
        if len(columns := self.table.image_columns) != names_per_row:
            raise StudyError(
                f"{path} should have {['one column', 'two columns'][names_per_row - 1]} of picture names, "
                f"with extensions such as .png; found {len(columns)}"
            )
        self.names = [[name or "" for name in self.table.get_values(column)] for column in columns]
        width = max(self.table.width, len(self.table.header))
        # pandas writes its index as an untitled first column.
        index_columns = [0] if self.table.header[:1] == [""] else []
        self.other_columns = [column for column in range(width) if column not in [*columns, *index_columns]]

    def find_score_column(self, title: str | None) -> int:
        """Return the index of the column named `title`, or by default of the only or a conventionally named one."""
        titles = {self.table.get_title(column): column for column in self.other_columns}
        if len(titles) < len(self.other_columns):
            raise StudyError(f"{self.path} has two columns with the same title")
        if title:
            candidates = [title.lower() + OFIQ_SCALAR_SUFFIX, title.lower()]
        elif len(titles) == 1:
            candidates = list(titles)
        else:
            candidates = [OFIQ_UNIFIED_TITLE + OFIQ_SCALAR_SUFFIX, *DEFAULT_SCORE_TITLES]
        if matches := [titles[candidate] for candidate in candidates if candidate in titles]:
            return matches[0]
        cause = f"has no column '{title}'" if title else "has no recognizable score column, so set 'column'"
        raise StudyError(f"{self.path} {cause}; {suggest_choice((title or '').lower(), titles)}")

    def parse_numbers(self, column: int) -> np.ndarray:
        """Parse a column as float64 (rows,), with NaN where the algorithm gave no result."""
        cells = [(cell or "").replace("\N{MINUS SIGN}", "-") for cell in self.table.get_values(column)]
        comma_cells = [(row, cell) for row, cell in enumerate(cells) if "," in cell]
        if comma_cells and all(THOUSANDS_PATTERN.fullmatch(cell) for _, cell in comma_cells):
            raise self._make_cell_error(
                *comma_cells[0], "could have a decimal comma or a thousands mark; use a decimal point"
            )
        values = np.array([self._parse_number(row, cell) for row, cell in enumerate(cells)])
        failed = (values < 0) & self.table.get_title(column).endswith(OFIQ_SCALAR_SUFFIX)
        return np.where(failed, np.nan, values)

    def _parse_number(self, row: int, cell: str) -> float:
        if cell.lower() in MISSING_VALUES:
            return math.nan
        try:
            value = float(cell.replace(",", "."))
        except ValueError:
            raise self._make_cell_error(row, cell, "is not a number") from None
        if not math.isfinite(value):
            raise self._make_cell_error(row, cell, "is not finite")
        return value

    def _make_cell_error(self, row: int, cell: str, cause: str) -> StudyError:
        return StudyError(f"{self.path}, line {self.table.rows[row].number}: '{cell}' {cause}")

    def parse_scores(self, title: str | None) -> np.ndarray:
        """Parse the score column that `find_score_column` selects for `title`."""
        # Otherwise 0,53 in a comma-separated file would be parsed as 0.
        if self.table.header and (line_number := _find_overlong_line(self.table)):
            raise StudyError(f"{self.path}, line {line_number}: it has more fields than the header")
        return self.parse_numbers(self.find_score_column(title))


def _find_overlong_line(table: TextTable) -> int | None:
    return next((number for number, fields in table.rows if len(fields) > len(table.header)), None)


class ExportedImages(NamedTuple):
    """The images of a face set that exist as files, and so are available to external programs."""

    rows: np.ndarray
    names: list[str]
    # Zero-based identity labels, in the order of `names`.
    labels: np.ndarray
    # The parent directories of `names`. They distinguish two sets with the same image names.
    directories: Sequence[str]
    # The number of rows in the whole face set.
    row_count: int
    # The hash of a release's images. It is empty for an imported set, whose names are stable.
    content_hash: str = ""


class SampleIndex:
    """Maps the image names in the result file `file` to exported images, and records those that do not match."""

    def __init__(self, images: Mapping[str, ExportedImages], file: Path) -> None:
        self.images, self.file = images, file
        self.problems: list[tuple[str, str, str]] = []
        self.used_counts = Counter[str]()
        self._locations: dict[str, list[ImageLocation]] = {}
        for dataset, exported in images.items():
            for directory in exported.directories:
                for position, name in enumerate(exported.names):
                    self._locations.setdefault(f"{directory}/{name}", []).append((dataset, position))
        self._path_index, self._lookup_cache = PathIndex(self._locations), dict[str, ImageLocation | None]()

    def find_image(self, name: str) -> ImageLocation | None:
        """Return the image that `name` refers to, or None. Raise StudyError if it is ambiguous."""
        if name not in self._lookup_cache:
            # Exported lists escape a name that looks like a spreadsheet formula with an apostrophe.
            matches = self._path_index.find_matches(name) or self._path_index.find_matches(name.removeprefix("'"))
            locations = {location: match for match in matches for location in self._locations[match]}
            if len(locations) > 1:
                choices = " or ".join(f"{match} of {dataset}" for (dataset, _), match in list(locations.items())[:3])
                raise StudyError(
                    f"{self.file}: '{name}' could be {choices}. Include the directories in the names, "
                    "or set 'datasets' to the set that the file refers to."
                )
            self._lookup_cache[name] = next(iter(locations), None)
        return self._lookup_cache[name]

    def record_problem(self, problem: str, name: str, dataset: str = "") -> None:
        """Add `name` to the report. `problem` is one of `PROBLEMS`."""
        self.problems.append((dataset, problem, name))

    def match_entries(self, names: Iterable[str], failed: np.ndarray) -> dict[str, np.ndarray]:
        """Match the entries of the result file to images, and record the problems.

        Args:
            names: The image name of each entry.
            failed: A boolean mask (entries,) of those that have no result.

        Returns:
            Per dataset, an integer array with the index of each image's first entry, or -1.
        """
        entry_indices = {dataset: np.full(len(exported.names), -1) for dataset, exported in self.images.items()}
        for entry, name in enumerate(names):
            if not (location := self.find_image(name)):
                self.record_problem(UNKNOWN, name)
            elif entry_indices[location[0]][location[1]] >= 0:
                self.record_problem(REPEATED, name, location[0])
            else:
                entry_indices[location[0]][location[1]] = entry
                if failed[entry]:
                    self.record_problem(FAILED, name, location[0])
                else:
                    self.used_counts[location[0]] += 1
        for dataset, indices in entry_indices.items():
            for position in np.flatnonzero(indices < 0):
                self.record_problem(MISSING, self.images[dataset].names[position], dataset)
        return entry_indices

    def write_report(self, report_path: Path) -> Summary:
        """Write the problems to `report_path`, and return their counts, which contain no image names."""
        if not self.used_counts.total():
            unknown = [f" It has such as '{name}'." for _, kind, name in self.problems if kind == UNKNOWN][:1]
            expected = [f" Expected names such as '{s.names[0]}'." for s in self.images.values() if s.names][:1]
            examples = "".join(unknown + expected)
            raise StudyError(f"{self.file}: nothing in it belongs to {' or '.join(self.images)}.{examples}")
        write_csv(report_path, pd.DataFrame(self.problems, columns=["dataset", "problem", "name"]))
        counts = Counter((dataset, problem) for dataset, problem, _ in self.problems)
        for (dataset, problem), count in counts.items():
            log.warning("%s: %d %s%s; see %s", self.file, count, problem, dataset and f" in {dataset}", report_path)
        datasets = dict.fromkeys([*self.images, *(dataset for dataset, _ in counts)])
        return {
            "rows": [
                {"dataset": dataset or None, "used": self.used_counts[dataset]}
                | {problem: counts[dataset, problem] for problem in PROBLEMS}
                for dataset in datasets
            ]
        }


def check_results_current(file: Path, images: Mapping[str, ExportedImages], history_path: Path) -> None:
    """Raise StudyError if a release has changed since the result file `file` was first read.

    `history_path` stores, by the hash of each result file, the content hashes that it was first read with.
    """
    history = json.loads(history_path.read_bytes()) if history_path.exists() else {}
    content_hashes = history.setdefault(hash_file(file), {})
    for dataset, exported in images.items():
        if content_hashes.setdefault(dataset, exported.content_hash) != exported.content_hash:
            raise StudyError(
                f"{file} was made for other pictures: the release of {dataset} has changed since, and its names now "
                "refer to other faces. Run your program on the release again, or remove that set from 'datasets'."
            )
    history_path.parent.mkdir(parents=True, exist_ok=True)
    history_path.write_text(json.dumps(history))
