"""Reads labels from image lists, StyleGAN's `dataset.json` and sidecar files."""

import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from synthfaces.core.errors import StudyError, UnusableImageError
from synthfaces.io.sources.archives import open_tree
from synthfaces.io.sources.files import FileTree, LabelColumn, Source, SourceFile, raise_missing, read_file
from synthfaces.io.sources.labels import build_directory_columns, is_identity_column_name, rank_identity_columns
from synthfaces.io.sources.text_tables import (
    PROBE_LINE_COUNT,
    PathIndex,
    PathPredicate,
    TextTable,
    build_image_table,
    is_image_name,
    read_lines,
    require_single_match,
    to_posix_path,
)

SidecarFields = Mapping[str, Any]
SIDECAR_EXTENSIONS = ("cls", "json", "txt")
MAX_SIDECAR_KEYS = 100


def read_image_table(data: bytes, location: str, exists: PathPredicate | None = None) -> tuple[list[str], TextTable]:
    """Parse a table with an image column. Return each row's image path in POSIX form, and the table."""
    table = build_image_table(read_lines(data, location, exists))
    if not table.rows:
        raise StudyError(f"{location} lists no images: no line has a name with an image extension such as .jpg or .png")
    names = table.get_values(table.image_columns[0])
    if None in names:
        raise StudyError(f"{location}, line {table.rows[names.index(None)].number}: expected an image path")
    return [to_posix_path(name or "") for name in names], table


def get_label_columns(table: TextTable, is_declared: bool = True) -> list[LabelColumn]:
    """Return the non-image columns. If the header names an identity column, only such columns are declared."""
    image_columns = table.image_columns
    titles = {column: table.get_title(column) for column in range(table.width) if column not in image_columns}
    is_declared = is_declared and not any(map(is_identity_column_name, titles.values()))
    return [
        LabelColumn(
            title, table.get_values(column), is_declared or is_identity_column_name(title), f"column {column + 1}"
        )
        for column, title in titles.items()
    ]


class ImageList:
    """An image list file. Under a `root`, which may be an archive, images are also resolved by path suffix."""

    def __init__(self, path: Path, root: str | None) -> None:
        self.location, self.root = str(path), root and Path(root).expanduser()
        self.base = self.root or path.parent
        self.names, self.table = read_image_table(path.read_bytes(), self.location, self._exists)
        self.searches_root = bool(root) and not any(map(self._is_file, self.names[:PROBE_LINE_COUNT]))

    @cached_property
    def _tree(self) -> FileTree:
        return open_tree(self.base)

    @cached_property
    def _path_index(self) -> PathIndex:
        return PathIndex(self._tree)

    def _is_file(self, name: str) -> bool:
        return os.path.isfile(self.base / name)

    def _exists(self, name: str) -> bool:
        return self._is_file(name) or (bool(self.root) and self._path_index.exists(name))

    def _resolve_file(self, name: str) -> SourceFile:
        if not self.searches_root:
            return SourceFile(name, None, partial(read_file, self.base / name))
        matches = self._path_index.find_matches(name)
        read = self._tree[require_single_match(matches, f"{self.location}: {name}")].read if matches else raise_missing
        return SourceFile(name, None, read)

    def _iter_unique_rows(self, identity: LabelColumn | None) -> Iterator[int]:
        """Yield the first row of each image. Raise StudyError if an image has two identities, or none."""
        labels: dict[str, str | None] = {}
        for row, (name, line) in enumerate(zip(self.names, self.table.rows, strict=True)):
            line_location, label = f"{self.location}, line {line.number}", identity.values[row] if identity else ""
            if label is None:
                raise StudyError(f"{line_location}: expected an image path and its identity")
            if name not in labels:
                yield row
            if labels.setdefault(name, label) != label:
                raise StudyError(f"{line_location}: {name} is listed as both '{labels[name]}' and '{label}'")

    def to_source(self) -> Source:
        """Return the distinct listed images, with the table's columns and the directory levels."""
        files, columns = list(map(self._resolve_file, self.names)), get_label_columns(self.table)
        declared = Source(files, [column for column in columns if column.is_declared])
        candidates = rank_identity_columns(declared) or rank_identity_columns(declared, max_missing_fraction=1)
        rows = list(self._iter_unique_rows(next(iter(candidates), None)))
        columns = [column._replace(values=[column.values[row] for row in rows]) for column in columns]
        directory_columns = build_directory_columns([self.names[row] for row in rows], is_declared=False)
        return Source([files[row] for row in rows], [*columns, *directory_columns])


def read_dataset_json(tree: FileTree, name: str, location: str) -> Source:
    """Read a StyleGAN dataset. Its directories are only shards, and `labels` is null if it is unconditional."""
    try:
        pairs = [(to_posix_path(path), label) for path, label in json.loads(tree[name].read())["labels"] or []]
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise StudyError(
            f"{location} is not StyleGAN's dataset.json, with 'labels' as a list of [path, class]"
        ) from error
    labels: dict[str, str] = {}
    for path, label in pairs:
        if not isinstance(label, int | str):
            raise StudyError(f"{location}: the label of {path} is not a class, but {label!r}")
        if labels.setdefault(path, str(label)) != str(label):
            raise StudyError(f"{location}: {path} is listed as both '{labels[path]}' and '{label}'")
    prefix = name.removesuffix(name.rpartition("/")[2])
    readers = {path.removeprefix(prefix): entry.read for path, entry in tree.items() if path != name}
    readers |= {path: raise_missing for path in labels if path not in readers}
    files = [SourceFile(path, None, read) for path, read in readers.items()]
    return Source(files, [LabelColumn("label", list(map(labels.get, readers)))])


def format_label(value: Any) -> str | None:
    """Convert a cell to a label, or None if it is empty. Tables with missing values store integers as floats."""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(value).strip() or None if isinstance(value, str | int | float) and value == value else None


def _parse_json_fields(data: bytes, location: str) -> SidecarFields:
    try:
        fields = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise StudyError(f"{location} is not valid JSON ({error})") from error
    return fields if isinstance(fields, dict) else {"json": fields}


def _parse_sidecar(extension: str, data: bytes, location: str) -> SidecarFields:
    if extension == "json":
        return _parse_json_fields(data, location)
    return {extension: data.decode("utf-8-sig", "replace")[:200]}


def _read_image_sidecars(tree: FileTree, location: str) -> Iterator[tuple[str, str, SidecarFields]]:
    """Yield (sidecar name, image name, fields). The names share a stem, up to the first or the last dot."""
    for name in filter(is_image_name, tree):
        directory, slash, base_name = name.rpartition("/")
        for stem in dict.fromkeys([name.rpartition(".")[0], directory + slash + base_name.partition(".")[0]]):
            for extension in SIDECAR_EXTENSIONS:
                if (sidecar := f"{stem}.{extension}") in tree:
                    yield sidecar, name, _parse_sidecar(extension, tree[sidecar].read(), f"{location}/{sidecar}")


def _read_directory_sidecars(tree: FileTree, location: str) -> Iterator[tuple[str, str, SidecarFields]]:
    """Yield (sidecar name, image name, fields) from Hugging Face's `metadata.jsonl` and `metadata.csv`."""
    for sidecar in tree:
        directory, slash, base_name = sidecar.rpartition("/")
        if base_name == "metadata.jsonl":
            for number, line in enumerate(tree[sidecar].read().splitlines(), start=1):
                fields = dict(_parse_json_fields(line, f"{location}/{sidecar}, line {number}")) if line.strip() else {}
                yield sidecar, directory + slash + to_posix_path(str(fields.pop("file_name", ""))), fields
        elif base_name == "metadata.csv" and b"file_name" in (data := tree[sidecar].read())[:4096]:
            names, table = read_image_table(data, f"{location}/{sidecar}")
            columns = get_label_columns(table)
            for row, name in enumerate(names):
                yield sidecar, directory + slash + name, {column.name: column.values[row] for column in columns}


def read_with_sidecar_files(tree: FileTree, location: str) -> Source:
    """Read a file tree, with label columns from its sidecars and directories. Sidecars are not listed as files."""
    sidecars, values = set(), dict[str, dict[str, str | None]]()
    for reader in _read_image_sidecars, _read_directory_sidecars:
        try:
            for sidecar, image, fields in reader(tree, location):
                sidecars.add(sidecar)
                for key, value in fields.items():
                    if (label := format_label(value)) and (key.lower() in values or len(values) < MAX_SIDECAR_KEYS):
                        values.setdefault(key.lower(), {})[image] = label
        except UnusableImageError as error:
            raise StudyError(f"{location}: a label file is unusable: {error}") from error
    names = [name for name in tree if name not in sidecars]
    columns = [
        LabelColumn(key, list(map(labels.get, names)), is_identity_column_name(key)) for key, labels in values.items()
    ]
    files = [SourceFile(name, None, tree[name].read) for name in names]
    return Source(files, [*columns, *build_directory_columns(names)], is_packed="cls" in values or "label" in values)


def apply_record_list(pack: Source, data: bytes, location: str) -> Source:
    """Name and label the records of `pack` from a list whose lines have a record key and the original image path."""
    names, table = read_image_table(data, location)
    rows = {key: row for row, key in enumerate(table.get_values(0))}
    if unlisted := [file.name for file in pack.files if file.name not in rows]:
        raise StudyError(
            f"{location} is cut short, or belongs to another pack: it lacks {len(unlisted):,} of the records"
        )
    order = [rows[file.name] for file in pack.files]
    paths = [names[row] for row in order]
    if len(set(paths)) < len(paths):
        paths = [f"{path}.{file.name}.jpg" for path, file in zip(paths, pack.files, strict=True)]
    columns = [column._replace(values=[column.values[row] for row in order]) for column in get_label_columns(table)[1:]]
    files = [replace(file, name=path) for file, path in zip(pack.files, paths, strict=True)]
    return Source(files, [*build_directory_columns(paths), *columns, *pack.columns], is_packed=True)
