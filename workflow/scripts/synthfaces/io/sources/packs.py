"""The packed dataset formats: MXNet's RecordIO in insightface's layout, and Parquet."""

import json
import mmap
import struct
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from synthfaces.core.errors import StudyError, UnusableImageError
from synthfaces.core.faceset import FaceSet
from synthfaces.io.sources.files import FileRange, FileTree, LabelColumn, Source, SourceFile
from synthfaces.io.sources.labels import build_directory_columns, is_identity_column_name
from synthfaces.io.sources.lists import format_label

RECORDIO_MAGIC = struct.pack("<I", 0xCED7230A)
# MXNet's IRHeader: the label count, a scalar label, and two ids.
RECORD_HEADER = struct.Struct("<IfQQ")
# The continuation flag of a record's part, which is stored above its length in one 32-bit word.
WHOLE, FIRST, MIDDLE, LAST = range(4)
LENGTH_BITS = 29

# The Parquet columns that may hold an image, and those that may hold its path.
IMAGE_COLUMN_NAMES = ("image", "img", "jpg", "png", "webp")
PATH_COLUMN_NAMES = ("file_name", "filename", "path", "image_path")


def _locate_record(pack: FileRange, offset: int, location: str) -> tuple[list[tuple[int, int]], int]:
    """Return the (start, length) of each part of the record at `offset`, and the offset of the next record."""
    parts: list[tuple[int, int]] = []
    while True:
        prefix = pack.read(offset, 8)
        flag, length = divmod(int.from_bytes(prefix[4:], "little"), 1 << LENGTH_BITS)
        if len(prefix) == 8 and (
            prefix[:4] != RECORDIO_MAGIC or flag not in ((MIDDLE, LAST) if parts else (WHOLE, FIRST))
        ):
            raise StudyError(f"{location} is damaged: no record starts at byte {offset}")
        if len(prefix) < 8 or offset + 8 + length > pack.size:
            raise StudyError(f"{location} is truncated: it ends inside the record at byte {offset}")
        parts.append((offset + 8, length))
        offset += 8 + length + -length % 4
        if flag in (WHOLE, LAST):
            return parts, offset


def _read_payload(pack: FileRange, offset: int, location: str, header_size: int) -> bytes:
    parts, _ = _locate_record(pack, offset, location)
    return RECORDIO_MAGIC.join(pack.read(start, length) for start, length in parts)[header_size:]


def _parse_index(index: bytes | None, location: str) -> dict[int, int]:
    """Map record offsets to keys."""
    try:
        return {
            int(offset): int(key) for key, offset in map(bytes.split, filter(bytes.strip, (index or b"").splitlines()))
        }
    except ValueError as error:
        raise StudyError(f"the .idx file of {location} should have a key and an offset on each line") from error


def read_recordio(pack: FileRange, index: bytes | None, location: str) -> Source:
    """List the images of a pack, with or without range records: any record with data after its labels is an image.

    Args:
        pack: The `.rec` file.
        index: The content of the `.idx` file, if there is one.
        location: The name of the pack in error messages.

    Raises:
        StudyError: If the pack is corrupt or truncated, or does not match `index`.
    """
    keys, records, offset, declared_count = _parse_index(index, location), [], 0, 0
    while offset < pack.size:
        parts, next_offset = _locate_record(pack, offset, location)
        header = RECORDIO_MAGIC.join(
            pack.read(start, min(length, RECORD_HEADER.size + 8)) for start, length in parts
        ).ljust(32, b"\0")
        label_count, label, key, _ = RECORD_HEADER.unpack_from(header)
        header_size, size = RECORD_HEADER.size + 4 * label_count, sum(length + 4 for _, length in parts) - 4
        label = struct.unpack_from("<f", header, RECORD_HEADER.size)[0] if label_count else label
        if header_size > size or not label.is_integer():
            raise StudyError(f"{location} is not a face dataset: the record at byte {offset} has no integer label")
        key = keys.pop(offset, key)
        if size > header_size:
            records.append((key, offset, header_size, int(label)))
        elif key == 0:
            declared_count = int(label) - 1
        offset = next_offset
    # The declared count is a float32, which is exact only below 2**24.
    if keys or len(records) < declared_count < 1 << 24:
        missing_count = len(keys) or declared_count - len(records)
        raise StudyError(
            f"{location} is truncated, or its index belongs to another file: {missing_count} records are missing"
        )
    records.sort()
    unique_keys = len({key for key, *_ in records}) == len(records)
    files = [
        SourceFile(
            str(key if unique_keys else position), None, partial(_read_payload, pack, offset, location, header_size)
        )
        for position, (key, offset, header_size, _) in enumerate(records)
    ]
    return Source(files, [LabelColumn("label", [str(label) for *_, label in records])], is_packed=True)


def _frame_record(payload: bytes) -> bytes:
    """Frame a record. The payload is split at each word-aligned magic number, which is omitted."""
    words = np.frombuffer(payload, "<u4", len(payload) // 4)
    split_offsets = 4 * np.flatnonzero(words == int.from_bytes(RECORDIO_MAGIC, "little"))
    parts = [payload[start + 4 : end] for start, end in pairwise([-4, *split_offsets, len(payload)])]
    flags = [WHOLE] if len(parts) == 1 else [FIRST, *[MIDDLE] * (len(parts) - 2), LAST]
    return b"".join(
        RECORDIO_MAGIC + struct.pack("<I", flag << LENGTH_BITS | len(part)) + part + bytes(-len(part) % 4)
        for flag, part in zip(flags, parts, strict=True)
    )


def write_recordio(directory: Path, identities: Sequence[Iterable[bytes]], size: int) -> None:
    """Write `train.rec`, `train.idx` and `property` from the encoded images of each identity, of side `size`.

    Images have keys from 1. One record per identity follows with its key range, and key 0 has the range of those.
    """
    directory.mkdir(parents=True)
    with (directory / "train.rec").open("wb") as records, (directory / "train.idx").open("w") as index:

        def write_record(key: int, payload: bytes) -> None:
            index.write(f"{key}\t{records.tell()}\n")
            records.write(_frame_record(payload))

        def write_range(key: int, start: int, end: int) -> None:
            write_record(key, RECORD_HEADER.pack(2, 0, key, 0) + struct.pack("<2f", start, end))

        key, starts = 1, [1]
        for label, images in enumerate(identities):
            for image in images:
                write_record(key, RECORD_HEADER.pack(0, label, key, 0) + image)
                key += 1
            starts.append(key)
        write_range(0, key, key + len(identities))
        for label, (start, end) in enumerate(pairwise(starts)):
            write_range(key + label, start, end)
    (directory / "property").write_text(f"{len(identities)},{size},{size}")


def open_parquet(file_range: FileRange) -> pq.ParquetFile:
    """Memory-map the Parquet file in `file_range`, which may be part of an archive."""
    buffer = pa.py_buffer(mmap.mmap(file_range.file.fileno(), 0, access=mmap.ACCESS_READ))
    return pq.ParquetFile(pa.BufferReader(buffer.slice(file_range.start, file_range.size)))


def read_faceset(faceset: FaceSet) -> Source:
    """Present a face set as a source, with its identity and group columns."""
    table = faceset.table
    files = [SourceFile(name, None, partial(faceset.read_image, row)) for row, name in enumerate(table["name"])]
    column_names = [name for name in ["identity"] * faceset.is_labelled + ["group"] if name in table]
    label_columns = [LabelColumn(name, list(map(format_label, table[name]))) for name in column_names]
    return Source(files, label_columns, is_packed=True, is_native=True)


def _is_image_type(data_type: pa.DataType) -> bool:
    if pa.types.is_struct(data_type):
        return data_type.get_field_index("bytes") >= 0
    return pa.types.is_binary(data_type) or pa.types.is_large_binary(data_type)


def _find_image_field(schema: pa.Schema, location: str) -> pa.Field | None:
    fields = [field for field in schema if _is_image_type(field.type)]
    fields = [field for field in fields if field.name.lower() in IMAGE_COLUMN_NAMES] or fields
    if len(fields) > 1:
        raise StudyError(f"{location} has several image columns ({', '.join(f.name for f in fields)})")
    return next(iter(fields), None)


def _get_class_names(schema: pa.Schema, column: str) -> list[Any] | None:
    """Return the names of a Hugging Face ClassLabel column, whose cells are indices into them, or None."""
    try:
        return list(json.loads(schema.metadata[b"huggingface"])["info"]["features"][column]["names"])
    except (KeyError, TypeError, ValueError):
        return None


def _read_labels(file: pq.ParquetFile, column: str) -> list[str | None]:
    values = file.read([column])[column].to_pylist()
    if names := _get_class_names(file.schema_arrow, column):
        values = list(map(dict(enumerate(names)).get, values))
    return list(map(format_label, values))


class ParquetShardReader:
    """Reads images from Parquet files. It caches one open file and one row group."""

    def __init__(self, tree: FileTree, location: str) -> None:
        self.tree, self.location = tree, location
        self.open_file, self.read_row_group = lru_cache(1)(self._open_file), lru_cache(1)(self._read_row_group)

    @contextmanager
    def open_checked(self, name: str) -> Iterator[pq.ParquetFile]:
        """Open the file `name`, and convert read errors within the block to StudyError."""
        try:
            yield self.open_file(name)
        except (pa.ArrowException, OSError, ValueError) as error:
            raise StudyError(f"{self.location}/{name} is a damaged or incomplete Parquet file") from error

    def _open_file(self, name: str) -> pq.ParquetFile:
        return open_parquet(self.tree[name].open_range())

    def _read_row_group(self, name: str, column: str, group: int) -> pa.ChunkedArray:
        with self.open_checked(name) as file:
            return file.read_row_group(group, [column])[column]

    def read_image(self, name: str, column: str, group: int, row: int) -> bytes:
        """Return the encoded image at index `row` within row group `group` of the file `name`."""
        cell = self.read_row_group(name, column, group)[row].as_py()
        if data := cell["bytes"] if isinstance(cell, dict) else cell:
            return data
        raise UnusableImageError("its row holds no picture")


def _read_shard(reader: ParquetShardReader, name: str) -> tuple[list[SourceFile], dict[str, list[str | None]]]:
    """Return a file's images and scalar columns. The column named "" has the images' paths."""
    with reader.open_checked(name) as file:
        schema = file.schema_arrow
        if (image_field := _find_image_field(schema, f"{reader.location}/{name}")) is None:
            return [], {}
        scalar_columns = [
            field.name for field in schema if not (pa.types.is_nested(field.type) or _is_image_type(field.type))
        ]
        values = {column.lower(): _read_labels(file, column) for column in scalar_columns}
        if pa.types.is_struct(image_field.type) and image_field.type.get_field_index("path") >= 0:
            cells = file.read([f"{image_field.name}.path"])[image_field.name].to_pylist()
            values[""] = [format_label(cell and cell["path"]) for cell in cells]
        sizes = [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]
    indices = ((group, row) for group, size in enumerate(sizes) for row in range(size))
    files = [
        SourceFile(f"{name}:{number}", None, partial(reader.read_image, name, image_field.name, *index))
        for number, index in enumerate(indices)
    ]
    return files, values


def read_parquet(tree: FileTree, location: str) -> Source:
    """Concatenate the Parquet files of `tree`. Images are named by a column of unique paths, if there is one."""
    reader = ParquetShardReader(tree, location)
    shards = [_read_shard(reader, name) for name in tree]
    files = [file for shard_files, _ in shards for file in shard_files]
    if not files:
        raise StudyError(f"{location}: no Parquet file has an image column")
    keys = dict.fromkeys(key for _, values in shards for key in values)
    joined = {
        key: [v for shard_files, values in shards for v in values.get(key, [None] * len(shard_files))] for key in keys
    }
    columns = [LabelColumn(key, values, is_identity_column_name(key)) for key, values in joined.items() if key]
    for paths in (joined[key] for key in ("", *PATH_COLUMN_NAMES) if key in joined):
        if len(set(paths) - {None}) == len(files):
            files = [SourceFile(str(path), None, file.read) for path, file in zip(paths, files, strict=True)]
            columns += build_directory_columns([file.name for file in files], is_declared=False)
            break
    return Source(files, columns, is_packed=True)
