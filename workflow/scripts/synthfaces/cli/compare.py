"""The `synthfaces compare` command, which compares the tables of two runs cell by cell."""

import math
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from synthfaces.cli.display import format_names, format_path, format_table, print_lines
from synthfaces.cli.paths import ARCHIVED_TABLES, COMPARISON_FILE, DATASETS_TABLE, RESULTS_DIRECTORY, TABLES
from synthfaces.core.errors import StudyError, format_count
from synthfaces.core.ownership import refuse_foreign_files
from synthfaces.core.tables import write_csv
from synthfaces.study.ownership import load_record

# The columns that identify a row. Rows with equal keys are paired in order.
KEY_COLUMNS = (
    "dataset", "recognizer", "name", "source", "kind", "section", "algorithm", "judge", "benchmark", "group",
    "criterion", "attribute", "target", "far", "against", "scores", "model",
)  # fmt: skip
EXTRA_KEY_COLUMNS = {"rejected": ["reason"]}
# Changes in these columns are printed in preference to others.
PRIORITY_COLUMNS = (
    "status", "accuracy", "passed_identities", "copies", "flagged_images", "eer", "kid", "pauc", "images",
)  # fmt: skip
MAX_ROWS = 24
MAX_CELL_WIDTH = 32
# The order of summation changes the last digit.
RELATIVE_TOLERANCE = 1e-12

type CellKey = tuple[str, str, str]
type CellValue = str | float | None


class CellComparison(NamedTuple):
    """One row of the comparison file. `change` is "same", "changed", "only earlier" or "only present"."""

    table: str
    row: str
    column: str
    earlier: CellValue
    present: CellValue
    difference: float | None
    change: str


def _find_tables_directory(path: Path) -> Path:
    for directory in path / RESULTS_DIRECTORY / TABLES, path / TABLES, path:
        if (directory / DATASETS_TABLE).is_file():
            return directory.resolve()
    raise StudyError(f"{path} contains no tables of a finished run; expected a study, results or tables directory")


def _read_table(file: Path) -> pd.DataFrame:
    try:
        return pd.read_csv(file, dtype=str, keep_default_na=False)
    except ValueError as error:
        raise StudyError(f"{file} is not a valid CSV table: {str(error).strip()}") from error


def _parse_cell(text: str) -> CellValue:
    try:
        return float(text) if math.isfinite(float(text)) else text
    except ValueError:
        return text


def _index_cells(table_name: str, table: pd.DataFrame, key_columns: list[str]) -> dict[CellKey, CellValue]:
    """Return the non-empty cells of `table` by table name, row label and column."""
    cells: dict[CellKey, CellValue] = {}
    label_counts = Counter[str]()
    for row in table.to_dict("records"):
        label = ", ".join(filter(None, (row.pop(column) for column in key_columns)))
        label_counts[label] += 1
        label += f" ({label_counts[label]})" if label_counts[label] > 1 else ""
        cells |= {(table_name, label, column): _parse_cell(text) for column, text in row.items() if text}
    return cells


def _compare_cell(key: CellKey, earlier: CellValue, present: CellValue) -> CellComparison:
    if earlier is None or present is None:
        return CellComparison(*key, earlier, present, None, "only present" if earlier is None else "only earlier")
    difference, is_same = None, earlier == present
    if isinstance(earlier, float) and isinstance(present, float):
        difference, is_same = present - earlier, math.isclose(earlier, present, rel_tol=RELATIVE_TOLERANCE)
    return CellComparison(*key, earlier, present, difference, "same" if is_same else "changed")


def _compare_tables(*directories: Path) -> Iterator[CellComparison]:
    """Yield every cell of the earlier and the present tables directory."""
    for name in sorted({file.stem for directory in directories for file in directory.glob("[!.]*.csv")}):
        files = [directory / f"{name}.csv" for directory in directories]
        tables = [_read_table(file) if file.exists() else None for file in files]
        candidates = *KEY_COLUMNS, *EXTRA_KEY_COLUMNS.get(name, ())
        key_columns = [column for column in candidates if all(table is None or column in table for table in tables)]
        earlier, present = ({} if table is None else _index_cells(name, table, key_columns) for table in tables)
        yield from (_compare_cell(key, earlier.get(key), present.get(key)) for key in present | earlier)


def _format_cell(value: CellValue, sign: str = "") -> str:
    if isinstance(value, float):
        return f"{value:{sign},.0f}" if abs(value) >= 1000 else f"{value:{sign}.4g}"
    text = value or ""
    return text if len(text) <= MAX_CELL_WIDTH else f"{text[: MAX_CELL_WIDTH - 3]}..."


def _format_comparison(cells: list[CellComparison]) -> list[str]:
    changed, counts = [cell for cell in cells if cell.change == "changed"], Counter(cell.change for cell in cells)
    lines = [f"{len(changed):,} of the {format_count(len(changed) + counts['same'], 'figure')} that both have differ."]
    changed.sort(key=lambda cell: (*PRIORITY_COLUMNS, cell.column).index(cell.column))
    rows = [
        [*map(_format_cell, cell[:5]), _format_cell(cell.difference, "+")]
        for cell in sorted(changed[:MAX_ROWS], key=lambda cell: (cell.table, cell.row))
    ]
    if rows:
        lines += ["", *format_table([CellComparison._fields[:6], *rows], right_aligned=[3, 4, 5])]
        lines += [f"and {len(changed) - MAX_ROWS:,} more", ""] if len(changed) > MAX_ROWS else [""]
    for change in "only earlier", "only present":
        if unpaired := format_names(f"{cell.table} ({cell.row})" for cell in cells if cell.change == change):
            lines.append(f"{change.capitalize()}: {format_count(counts[change], 'figure')}, in {unpaired}.")
    return lines


def compare_runs(earlier: Path | None, study_directory: Path) -> int:
    """Print the changed cells, and write all cells to `COMPARISON_FILE`. Return the exit status.

    Args:
        earlier: A study, results or tables directory. None selects the most recently archived tables.
        study_directory: The study with the present tables.
    """
    present = _find_tables_directory(study_directory)
    archives = present.parent.glob(f"{ARCHIVED_TABLES}/*/")
    if not (earlier := earlier or max(archives, key=lambda archive: archive.stat().st_mtime, default=None)):
        raise StudyError(f"no run has replaced {format_path(present)} yet; pass the results to compare with as EARLIER")
    earlier, output_file = _find_tables_directory(earlier), present.with_name(COMPARISON_FILE)
    cells = list(_compare_tables(earlier, present))
    record = load_record(output_file.parent)
    refuse_foreign_files(record.find_foreign_files([output_file]))
    record.save_pending()
    record.claim_path(output_file)
    write_csv(output_file, pd.DataFrame(cells, columns=CellComparison._fields))
    record.record_files(output_file)
    heading = [f"Earlier: {format_path(earlier)}", f"Present: {format_path(present)}"]
    print_lines([*heading, *_format_comparison(cells), f"Every figure, side by side: {format_path(output_file)}"])
    return 0
