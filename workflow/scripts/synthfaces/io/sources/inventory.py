"""Lists all content under a path, whatever the dataset readers select from it.

Formats are detected from content. Every file, archive member, record and table cell is an image, is known to hold
none, or is reported as unreadable with the cause.
"""

import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from synthfaces.core.errors import StudyError, UnusableImageError
from synthfaces.core.images import read_dimensions
from synthfaces.io.sources.archives import ALWAYS_ALLOWED_BYTES, MAX_EXPANSION, open_tree
from synthfaces.io.sources.files import FileEntry, FileRange, detect_file_format, detect_format, get_file_entry
from synthfaces.io.sources.packs import open_parquet, read_recordio
from synthfaces.io.sources.pairs import read_bin
from synthfaces.io.sources.text_tables import is_image_name

CONTAINER_FORMATS = ("zip", "tar", "recordio", "parquet", "pickle")
MAX_ARCHIVE_DEPTH = 3
# JPEG and PNG. Such a file is not decoded until it is searched.
COMMON_IMAGE_SIGNATURES = b"\xff\xd8\xff", b"\x89PNG"
HEADER_BYTES = 4096
CHUNK_BYTES = 1 << 24
# Metadata that file managers write into the directories that they display.
FILE_MANAGER_FILES = (".ds_store", "thumbs.db")
APPLE_DOUBLE_SIGNATURE = b"\x00\x05\x16\x07"
DOCUMENT_FORMATS = {b"%PDF": "PDF", b"%!PS": "PostScript", b"{\\rtf": "RTF"}
CONTROL_CHARACTER = re.compile(rb"[\x00-\x08\x0e-\x19]")
# The start of a JPEG, PNG, GIF or WebP file in Base64, as in notebooks, HTML, SVG and MS-Celeb-1M's tables.
BASE64_IMAGE = r"/9j/[24][A-Za-z0-9+/]{40}|iVBORw0KGgo|R0lGOD[dl]|UklGR[A-Za-z0-9+/]{6}XRUJQ"
# A table cell with this many numbers could be the pixels of a 32 px image.
MIN_PIXEL_ARRAY_LENGTH = 32 * 32
EMBEDDED_IMAGES_PROBLEM = "holds Base64 images, which are not searched"


class InventoryItem(NamedTuple):
    """An encoded image or, if `problem` is set, content that cannot be searched."""

    name: str
    data: bytes = b""
    problem: str = ""


def _is_text(header: bytes) -> bool:
    return header.startswith((b"\xff\xfe", b"\xfe\xff")) or not CONTROL_CHARACTER.search(header)


def _has_base64_image(file_range: FileRange) -> bool:
    chunks = (file_range.read(start, CHUNK_BYTES + HEADER_BYTES) for start in range(0, file_range.size, CHUNK_BYTES))
    return any(re.search(BASE64_IMAGE.encode(), chunk) for chunk in chunks)


def _get_problem(name: str, header: bytes, decoding_error: str) -> str | None:
    """Return why content that is neither an image nor a container must be reported, or None if it need not be."""
    if header.startswith(APPLE_DOUBLE_SIGNATURE) or PurePosixPath(name).name.lower() in FILE_MANAGER_FILES:
        return None
    for signature, document_format in DOCUMENT_FORMATS.items():
        if header.lstrip().startswith(signature):
            return f"is a {document_format} document, which is not searched"
    return decoding_error if is_image_name(name) or not _is_text(header) else None


def inspect_bytes(name: str, data: bytes) -> Iterator[InventoryItem]:
    """Yield the item for a file or record that is not a container, unless it is known to hold no image."""
    try:
        if not data.startswith(COMMON_IMAGE_SIGNATURES):
            read_dimensions(data)
    except UnusableImageError as error:
        if problem := _get_problem(name, data[:HEADER_BYTES], str(error)):
            yield InventoryItem(name, problem=problem)
        elif re.search(BASE64_IMAGE.encode(), data):
            yield InventoryItem(name, problem=EMBEDDED_IMAGES_PROBLEM)
    else:
        yield InventoryItem(name, data)


def _list_cells(name: str, array: pa.Array, rows: pa.Array) -> Iterator[InventoryItem]:
    """Recurse into one column of a record batch. `rows` has the row index of each element in the file."""
    if isinstance(array, pa.ExtensionArray):
        yield from _list_cells(name, array.storage, rows)
    elif pa.types.is_dictionary(array.type):
        yield from _list_cells(name, array.dictionary_decode(), rows)
    elif pa.types.is_struct(array.type):
        for child in array.flatten():
            yield from _list_cells(name, child, rows)
    elif pa.types.is_map(array.type):
        entry_type = pa.struct([array.type.key_field, array.type.item_field])
        yield from _list_cells(name, array.cast(pa.list_(entry_type)), rows)
    elif pa.types.is_nested(array.type):
        yield from _list_cells(name, array.flatten(), rows.take(pc.list_parent_indices(array)))
    elif "binary" in str(array.type):
        for row, data in zip(rows.to_pylist(), array.to_pylist(), strict=True):
            yield from inspect_bytes(f"{name}:{row}", data or b"")
    elif "string" in str(array.type):
        if pc.any(pc.match_substring_regex(array.cast(pa.large_string()), BASE64_IMAGE)).as_py():
            yield InventoryItem(name, problem=EMBEDDED_IMAGES_PROBLEM)
    elif len(array) >= MIN_PIXEL_ARRAY_LENGTH * max(1, len(rows.unique())):
        yield InventoryItem(name, problem="holds arrays that may be pixels, which are not searched")


def _list_parquet(name: str, file_range: FileRange) -> Iterator[InventoryItem]:
    start = 0
    for batch in open_parquet(file_range).iter_batches(256, use_threads=False):
        rows = pa.array(range(start, start := start + len(batch)), pa.int64())
        for column, array in zip(batch.column_names, batch.columns, strict=True):
            yield from _list_cells(f"{name}:{column}", array, rows)


@contextmanager
def _materialize_range(file_range: FileRange) -> Iterator[Path]:
    """Yield the path of a file with the content of `file_range`, for readers that require a path."""
    name = file_range.file.name
    if isinstance(name, str) and file_range.start == 0 and file_range.size == Path(name).stat().st_size:
        yield Path(name)
        return
    with tempfile.NamedTemporaryFile() as file:
        file.writelines(file_range.read(start, CHUNK_BYTES) for start in range(0, file_range.size, CHUNK_BYTES))
        file.flush()
        yield Path(file.name)


class Inventory:
    """Recurses into containers, and adds the names of those read completely to `opened_containers`."""

    def __init__(self, opened_containers: set[str]) -> None:
        self.opened_containers = opened_containers
        # Each archive limits its own expansion. This limits that of all archives inside one.
        self.remaining_nested_bytes = 0

    def _list_archive(self, name: str, file_range: FileRange, depth: int) -> Iterator[InventoryItem]:
        if depth == 0:
            self.remaining_nested_bytes = max(ALWAYS_ALLOWED_BYTES, MAX_EXPANSION * file_range.size)
        with _materialize_range(file_range) as path:
            for member, entry in open_tree(path, complete=True).items():
                if depth >= MAX_ARCHIVE_DEPTH or self.remaining_nested_bytes < 0:
                    raise UnusableImageError("nests archives too deeply, or they expand too far")
                yield from self.list_entry(f"{name}/{member}".lstrip("/"), entry, depth + 1)

    def _list_container(self, name: str, kind: str, file_range: FileRange, depth: int) -> Iterator[InventoryItem]:
        if kind == "parquet":
            yield from _list_parquet(name, file_range)
        elif kind == "recordio":
            for record in read_recordio(file_range, None, name).files:
                yield from inspect_bytes(f"{name}:{record.name}", record.read())
        elif kind == "pickle":
            with _materialize_range(file_range) as path:
                for file in dict.fromkeys(file for pair in read_bin(path).pairs for file in pair[:2]):
                    yield from inspect_bytes(f"{name}:{file.name}", file.read())
        else:
            yield from self._list_archive(name, file_range, depth)

    def list_entry(self, name: str, entry: FileEntry, depth: int = 0) -> Iterator[InventoryItem]:
        """Yield the items of one file, which is nested in `depth` archives. Read errors become problem items."""
        kind = "file"
        try:
            file_range = entry.open_range()
            header = file_range.read(0, HEADER_BYTES)
            self.remaining_nested_bytes -= file_range.size * (depth > 1)
            if (kind := detect_format(header)) in CONTAINER_FORMATS:
                yield from self._list_container(name, kind, file_range, depth)
                self.opened_containers.add(name)
            elif file_range.size > CHUNK_BYTES and not _get_problem(name, header, "may be an image"):
                yield from [InventoryItem(name, problem=EMBEDDED_IMAGES_PROBLEM)] * _has_base64_image(file_range)
            else:
                yield from inspect_bytes(name, file_range.read())
        except UnusableImageError as error:
            yield InventoryItem(name, problem=str(error))
        except OSError as error:
            yield InventoryItem(name, problem=f"cannot be read ({error.strerror or 'damaged'})")
        except (StudyError, pa.ArrowException):
            yield InventoryItem(name, problem=f"looks like {kind} data, but does not open as a set of images")


def list_contents(path: Path, opened_containers: set[str]) -> Iterator[InventoryItem]:
    """Yield every item under a dataset's `path`, and add the names of the containers read to `opened_containers`.

    A list of images yields nothing, since the files that it names are the whole set.
    """
    kind, inventory = "directory" if path.is_dir() else detect_file_format(path), Inventory(opened_containers)
    if kind in ("directory", "json"):
        for name, entry in open_tree(path if path.is_dir() else path.parent, complete=True).items():
            yield from inventory.list_entry(name, entry)
    elif kind in CONTAINER_FORMATS:
        yield from inventory.list_entry("" if kind in ("zip", "tar") else path.name, get_file_entry(str(path)))
