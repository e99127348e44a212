"""Parses hand-written and spreadsheet-exported text tables, and resolves the paths in them."""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from synthfaces.core.errors import StudyError

# The formats on the second line cannot be decoded, but still count as images.
IMAGE_EXTENSION = (
    r"\.(?:jp[eg]|jpeg|jf?if|png|webp|bmp|p[gpbn]m|tiff?|gif|avif"
    r"|hei[cf]|jp2|j2k|jxl|dng|cr[23]|nef|arw)"
)
IMAGE_NAME = re.compile(f"{IMAGE_EXTENSION}$", re.IGNORECASE)
FILE_NAME = re.compile(r"\.[a-z]\w{1,4}$", re.IGNORECASE)
# In a space-separated line, a path extends to its extension, so that it may contain spaces.
SPACED_FIELD = re.compile(rf'"[^"]*"|\S.*?{IMAGE_EXTENSION}(?=\s|$)|\S+', re.IGNORECASE)
LEADING_NUMBERS = re.compile(r"(?:\d+(?:\.0+)?\s+)+(?=[^\s/\\]*[/\\])")
WHOLE_FLOAT = re.compile(r"^(-?\d+)\.0+$")
# The number of lines from which the column layout is inferred.
PROBE_LINE_COUNT = 50

PathPredicate = Callable[[str], bool]


class Line(NamedTuple):
    """The fields of a line, with its one-based line number."""

    number: int
    fields: list[str]


class TextTable(NamedTuple):
    """A parsed table, whose rows may differ in length."""

    # Lowercase column titles. It is empty if the table has no header.
    header: list[str]
    rows: list[Line]

    @property
    def width(self) -> int:
        """The maximum number of fields in a row."""
        return max((len(row.fields) for row in self.rows), default=0)

    @property
    def image_columns(self) -> list[int]:
        """The indices of the columns that contain image names."""
        return _find_image_columns(self.rows)

    def get_title(self, column: int) -> str:
        """Return the title of `column`, or `column N` (one-based) if it has none."""
        return self.header[column] if any(self.header[column : column + 1]) else f"column {column + 1}"

    def get_values(self, column: int) -> list[str | None]:
        """Return the cells of `column`, with None for empty or absent ones."""
        return [fields[column] or None if column < len(fields) else None for _, fields in self.rows]


def is_image_name(field: str) -> bool:
    """Return whether `field` ends in an image extension."""
    return bool(IMAGE_NAME.search(field))


def to_posix_path(path: str) -> str:
    """Convert backslashes to slashes, and remove a leading `./`."""
    return path.replace("\\", "/").removeprefix("./")


def _find_image_columns(lines: list[Line]) -> list[int]:
    sample = islice((fields for _, fields in lines if any(map(is_image_name, fields))), PROBE_LINE_COUNT)
    candidates = [[column for column, field in enumerate(fields) if is_image_name(field)] for fields in sample]
    return max(candidates, key=candidates.count, default=[])


def _split_line(line: str, separator: str | None, leading_count: int | None) -> list[str]:
    if separator and separator in line:
        if line.count('"') % 2:
            raise csv.Error("a quotation mark is not closed on this line")
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    if leading_count is None:
        leading_count = len(numbers[0].split()) if (numbers := LEADING_NUMBERS.match(line.strip())) else 0
    *words, rest = line.split(maxsplit=leading_count)
    return [field.strip('"') for field in (*words, *SPACED_FIELD.findall(rest))]


def _count_leading_fields(lines: list[str], exists: PathPredicate) -> int | None:
    """Count the fields before the path. In `7 a.jpg`, only `exists` can distinguish a label from part of a name."""
    sample = list(islice((line for line in lines if re.search(IMAGE_EXTENSION, line, re.IGNORECASE)), PROBE_LINE_COUNT))
    rows = ((count, _split_line(line, None, count)) for count in range(4) for line in sample)
    matching_counts = {count for count, row in rows if len(row) > count and exists(to_posix_path(row[count]))}
    return matching_counts.pop() if len(matching_counts) == 1 else None


def _normalize_field(field: str) -> str:
    """Undo spreadsheet artifacts that would split an identity: no-break spaces, and 12 written as 12.0."""
    field = field.strip()
    return field if is_image_name(field) else WHOLE_FLOAT.sub(r"\1", field.replace("\N{NO-BREAK SPACE}", " "))


def _decode_text(data: bytes, location: str) -> str:
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise StudyError(f"{location} is a workbook or an archive; save the table as CSV UTF-8")
    try:
        text = io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise StudyError(f"{location} is not UTF-8 text, nor a supported format; save a table as UTF-8")
    return text


def read_lines(data: bytes, location: str, exists: PathPredicate | None = None) -> list[Line]:
    """Split a text table into fields. Blank lines, comments and trailing empty fields are dropped.

    Args:
        data: The file's content, in UTF-8.
        location: The name of the file in error messages.
        exists: Tests whether a path exists, to disambiguate space-separated lines.

    Raises:
        StudyError: If `data` is not UTF-8 text, or has an unclosed quotation mark.
    """
    numbered = [
        (number, line)
        for number, line in enumerate(_decode_text(data, location).split("\n"), start=1)
        if line.strip() and (not line.startswith("#") or re.search(IMAGE_EXTENSION, line, re.IGNORECASE))
    ]
    texts = [line for _, line in numbered]
    # The separator is the first candidate that most lines contain. Tab comes first, so names may contain the others.
    separator = next((char for char in "\t;|," if 2 * sum(char in line for line in texts) > len(texts)), None)
    leading_count = _count_leading_fields(texts, exists) if exists and not separator else None
    lines = []
    for number, line in numbered:
        try:
            fields = [_normalize_field(field) for field in _split_line(line, separator, leading_count)]
        except csv.Error as error:
            raise StudyError(f"{location}, line {number}: {error}") from error
        while fields and not fields[-1]:
            fields.pop()
        if fields:
            lines.append(Line(number, fields))
    return lines


def build_table(lines: list[Line], is_row: Callable[[list[str]], bool]) -> TextTable:
    """Build a table from the first line that satisfies `is_row`. Its predecessor is the header; the rest is skipped."""
    first = next((position for position, line in enumerate(lines) if is_row(line.fields)), len(lines))
    header = [name.lower() for name in lines[first - 1].fields] if first else []
    return TextTable(header, [line for line in lines[first:] if [field.lower() for field in line.fields] != header])


def build_image_table(lines: list[Line]) -> TextTable:
    """Build a table of images. A full-width line with any file name in the image columns also counts as a row."""
    columns = _find_image_columns(lines)
    widths = islice((len(fields) for _, fields in lines if any(map(is_image_name, fields))), PROBE_LINE_COUNT)
    width = min(widths, default=0)

    def is_row(fields: list[str]) -> bool:
        has_file_columns = columns and len(fields) >= max(width, columns[-1] + 1)
        return any(map(is_image_name, fields)) or bool(
            has_file_columns and all(FILE_NAME.search(fields[c]) for c in columns)
        )

    return build_table(lines, is_row)


class PathIndex:
    """Resolves paths against a set of file names, by their longest common suffix."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names = set(names)

    @cached_property
    def _names_by_suffix(self) -> dict[str, list[str]]:
        names_by_suffix = defaultdict(list)
        for name in self.names:
            parts = name.split("/")
            for start in range(len(parts)):
                names_by_suffix["/".join(parts[start:])].append(name)
            if is_image_name(name):
                names_by_suffix[parts[-1].rpartition(".")[0]].append(name)
        return names_by_suffix

    def find_matches(self, path: str) -> list[str]:
        """Return the names that share the longest suffix with `path`.

        A match on the base name alone counts only if either side has no directory.
        """
        if path in self.names:
            return [path]
        parts = [part for part in to_posix_path(path).split("/") if part not in ("", ".", "..")]
        for start in range(len(parts)):
            if (suffix := "/".join(parts[start:])) in self.names:
                return [suffix]
            if (start == 0 or start < len(parts) - 1) and suffix in self._names_by_suffix:
                return sorted(self._names_by_suffix[suffix])
        return []

    def exists(self, path: str) -> bool:
        """Return whether any name matches `path`."""
        return bool(self.find_matches(path))


def require_single_match(matches: list[str], description: str) -> str:
    """Return the only match, or raise a StudyError that starts with `description`."""
    if len(matches) != 1:
        raise StudyError(f"{description} " + (f"could be {' or '.join(matches[:3])}" if matches else "is missing"))
    return matches[0]
