"""Reads and writes the small files between stages: summaries as JSON, and tables as CSV."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TextIO

import pandas as pd
import pyarrow as pa
from pyarrow import csv

Summary = dict[str, Any]
# Marks the summaries of a recognizer whose training set was empty. It is also the kind of its weights file.
UNTRAINED = "untrained recognizer"


def _escape_formula(cell: Any) -> Any:
    """Prefix an apostrophe to text that a spreadsheet would evaluate, such as a crafted file name."""
    is_formula = isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{cell}" if is_formula else cell


def write_csv(path: Path | TextIO, table: pd.DataFrame) -> None:
    """Write `table` without its index, escaping text cells that start like a formula."""
    text_columns = table.select_dtypes(exclude="number").columns
    table.assign(**{column: table[column].map(_escape_formula) for column in text_columns}).to_csv(path, index=False)


def write_numeric_csv(path: Path, table: pd.DataFrame) -> None:
    """Write a table of numbers, fast enough for millions of rows. Text cells are not escaped."""
    csv.write_csv(pa.Table.from_pandas(table, preserve_index=False), path)


def write_summary(path: Path, summary: Mapping[str, Any]) -> None:
    """Write `summary` as JSON. numpy arrays and scalars become lists and numbers."""
    path.write_text(json.dumps(summary, default=lambda array: array.tolist()))


def read_summary(path: Path) -> Summary:
    """Read a file that `write_summary` wrote."""
    return json.loads(path.read_text())
