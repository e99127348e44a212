"""Derives label columns from directory levels, and ranks the candidates for identity and group."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache

from synthfaces.core.errors import StudyError
from synthfaces.io.sources.files import ARCHIVE_EXTENSIONS, UNLABELLED, LabelColumn, Source, SourceFile
from synthfaces.io.sources.text_tables import is_image_name

SPLIT_NAME = re.compile(
    r"(?:.*[_ -])?(?:train(?:ing)?|test(?:ing)?|val(?:id|idation)?|dev|eval)(?:[_ -]?(?:set|data))?"
)
DOCUMENTATION_DIRECTORIES = ("docs", "documentation", "assets", "figures")
FILES_PER_SHARD_DIRECTORY = 1000

# Column names, in descending order of priority.
IDENTITY_WORDS = ("identity", "person", "subject", "label", "class", "cls")
GROUP_WORDS = ("group", "race", "ethnicity", "gender", "sex")
ATTRIBUTE_WORDS = (
    "age", "split", "fold", "partition", "width", "height", "pose", "expression", "score", "quality", "text", "caption",
    "date", "url", "source", "licence", "license",
)  # fmt: skip
GENDERS = {"m", "f", "w", "male", "female", "man", "woman"}
DECIMAL_NUMBER = re.compile(r"-?\d+[.,]\d+")
SCIENTIFIC_NOTATION = re.compile(r"\d(?:[.,]\d+)?E\+\d+")
MAX_GROUPS = 50


def _is_storage_level(level: Sequence[str | None], names: Sequence[str]) -> bool:
    """Return whether a level consists of splits, archives, or FFHQ-style directories of 1,000 numbered files."""
    directories = {directory.lower() for directory in set(level) if directory}
    if all(SPLIT_NAME.fullmatch(directory) or directory.endswith(ARCHIVE_EXTENSIONS) for directory in directories):
        return True

    def is_numbered_shard_directory(directory: str, name: str) -> bool:
        number = re.fullmatch(r"\D*(\d{1,9})\.\w+", name.rpartition("/")[2])
        if not (number and directory.isdecimal()):
            return False
        shard_index = int(number[1]) // FILES_PER_SHARD_DIRECTORY
        return int(directory) in (shard_index, shard_index * FILES_PER_SHARD_DIRECTORY)

    return all(
        is_numbered_shard_directory(directory, name) for directory, name in zip(level, names, strict=True) if directory
    )


def _is_documentation_path(directory: str) -> bool:
    return any(part.lower() in DOCUMENTATION_DIRECTORIES for part in directory.split("/"))


def build_directory_columns(names: Sequence[str], is_declared: bool = True) -> Iterator[LabelColumn]:
    """Yield one label column per directory level of the paths `names`, from the top down.

    A level with a single name is skipped. No column is declared as the identity unless `is_declared` is set.
    """
    directories = [name.rpartition("/")[0] for name in names]
    image_rows = [row for row, name in enumerate(names) if is_image_name(name)] or range(len(names))
    image_directories = {directories[row] for row in image_rows}
    ignored = set(filter(_is_documentation_path, image_directories))
    if 2 * sum(directories[row] in ignored for row in image_rows) >= len(image_rows):
        ignored = set()
    paths = [directory.split("/") for directory in image_directories - ignored if directory]

    def get_labels(make_label: Callable[[list[str]], str], depth: int) -> list[str | None]:
        @cache
        def get_label(directory: str) -> str | None:
            parts = directory.split("/")
            has_label = directory and directory not in ignored and len(parts) >= depth
            return make_label(parts[:depth] if depth else parts) if has_label else None

        return list(map(get_label, directories))

    depths = {len(parts) for parts in paths}
    for depth in range(1, max(depths, default=0) + 1):
        prefixes = {tuple(parts[:depth]) for parts in paths if len(parts) >= depth}
        if (name_count := len({parts[-1] for parts in prefixes})) < 2:
            continue
        level = get_labels(lambda parts: parts[-1], depth)
        is_storage = _is_storage_level([level[row] for row in image_rows], [names[row] for row in image_rows])
        qualified = get_labels("/".join, depth) if len(prefixes) > name_count else None
        yield LabelColumn(f"folder {depth}", level, is_declared and not is_storage, paths=qualified)
        if qualified:
            yield LabelColumn(f"folders 1-{depth}", qualified, is_declared and not is_storage)
    if len(depths) > 1:
        yield LabelColumn("last folder", get_labels(lambda parts: parts[-1], 0), is_declared=False)


def _get_name_rank(name: str, words: Sequence[str]) -> int | None:
    """Return the index of a column name in `words`. `Subject ID` and `personId` count as `subject` and `person`."""
    word = re.sub(r"[ _-]?(?:id|ids|name|no|number|index|idx)$", "", name.lower())
    return words.index(word) if word in words else None


def is_identity_column_name(name: str) -> bool:
    """Return whether `name` is a variant of one of `IDENTITY_WORDS`."""
    return _get_name_rank(name, IDENTITY_WORDS) is not None


def is_directory_column(column: LabelColumn) -> bool:
    """Return whether `column` comes from `build_directory_columns`."""
    return bool(re.fullmatch(r"folders? [\d-]+|last folder", column.name))


def get_image_rows(source: Source) -> Sequence[int]:
    """Return the indices of the files with image extensions, or all if none has one, as in a pack."""
    return [row for row, file in enumerate(source.files) if is_image_name(file.name)] or range(len(source.files))


def get_distinct_values(column: LabelColumn) -> set[str]:
    """Return the distinct non-empty values of `column`."""
    return {value for value in set(column.values) if value}


def _are_genders(values: set[str]) -> bool:
    return bool(values) and {value.lower() for value in values} <= GENDERS


def _is_attribute(column: LabelColumn, values: set[str]) -> bool:
    words = set(re.split(r"[ _-]", column.name))
    if _are_genders(values) or (not is_identity_column_name(column.name) and words & {*GROUP_WORDS, *ATTRIBUTE_WORDS}):
        return True
    is_label = is_identity_column_name(column.name) or is_directory_column(column)
    return not is_label and all(map(DECIMAL_NUMBER.fullmatch, values))


def rank_identity_columns(source: Source, max_missing_fraction: float = 0.5) -> list[LabelColumn]:
    """Return the candidate identity columns, the most likely first. An identity ranks above its sessions."""
    image_rows, ranked = get_image_rows(source), []
    for column in source.columns:
        # A few thumbnails in a subdirectory must not make a flat directory count as labelled.
        if sum(column.values[row] is None for row in image_rows) > max_missing_fraction * len(image_rows):
            continue
        values = get_distinct_values(column)
        if values and not _is_attribute(column, values) and (column.is_declared or 1 < len(values) < len(image_rows)):
            rank = _get_name_rank(column.name, IDENTITY_WORDS)
            size = 0 if is_directory_column(column) else len(values)
            ranked.append(((not column.is_declared, len(values) == 1, rank is None, rank, size), column))
    return [column for _, column in sorted(ranked, key=lambda entry: entry[0])]


def describe_column(column: LabelColumn) -> str:
    """Format a column's name, distinct value count and an example value for an error message."""
    values = get_distinct_values(column)
    return f"{column.name}: " + (f"{len(values):,} different, such as '{min(values)}'" if values else "empty")


def find_column(source: Source, selector: str, location: str) -> LabelColumn | None:
    """Return the column that `selector` specifies, or None for `none`.

    Args:
        source: The dataset.
        selector: A column name, `none`, or a regular expression whose first group extracts a label from each path.
        location: The name of the dataset in error messages.

    Raises:
        StudyError: If there is no such column, or the expression matches no path.
    """
    if selector.lower() == UNLABELLED:
        return None
    for column in source.columns:
        if selector.lower() in (column.name, column.alias):
            return column
    if "(" in selector:
        pattern = re.compile(selector)
        matches = (pattern.search(file.name) for file in source.files)
        column = LabelColumn(selector, [match[1] or None if match else None for match in matches])
        if not get_distinct_values(column):
            example = "".join(f", such as {file.name}" for file in source.files[:1])
            raise StudyError(f"{location}: the pattern '{selector}' matches none of its paths{example}")
        return column
    choices = [*map(describe_column, source.columns), UNLABELLED]
    raise StudyError("\n  ".join([f"{location} has nothing called '{selector}'. The choices are:", *choices]))


def guess_group_column(source: Source) -> LabelColumn | None:
    """Return a column of groups, races or genders. A directory level is never chosen: it may hold personal names."""
    ranks = {
        len(GROUP_WORDS) if (rank := _get_name_rank(column.name, GROUP_WORDS)) is None else rank: column
        for column in source.columns
        if not is_directory_column(column)
        and (_get_name_rank(column.name, GROUP_WORDS) is not None or _are_genders(get_distinct_values(column)))
    }
    return next(
        (ranks[rank] for rank in sorted(ranks) if 1 < len(get_distinct_values(ranks[rank])) <= MAX_GROUPS), None
    )


def apply_labels(source: Source, identity: LabelColumn | None, group: LabelColumn | None, location: str) -> Source:
    """Return `source` with each file's identity and group set. Without `identity`, each file is its own identity."""
    if identity and (rounded := next(filter(SCIENTIFIC_NOTATION.fullmatch, get_distinct_values(identity)), None)):
        raise StudyError(f"{location}: a spreadsheet has rounded the label {rounded}; format that column as text")
    labels = identity.values if identity else [file.name for file in source.files]
    groups = group.values if group else [None] * len(labels)
    files = [
        SourceFile(file.name, label, file.read, group_label)
        for file, label, group_label in zip(source.files, labels, groups, strict=True)
    ]
    return replace(source, files=files, identity_from=identity.name if identity else UNLABELLED)
