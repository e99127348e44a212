"""The files of a source, with one interface for directories, archives and packs."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

from synthfaces.core.errors import UnusableImageError

MAX_FILE_BYTES = 1 << 30
UNLABELLED = "none"
ARCHIVE_EXTENSIONS = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")
# The tables beside a RecordIO pack that may give each record's path. `{}` is the stem of the pack's name.
RECORD_LISTS = ("list.txt", "{}.lst", "{}.tsv")
# Metadata that file managers and archivers create. Names that start with a dot also count as system files.
SYSTEM_FILES = {"__macosx", "thumbs.db", "desktop.ini"}
# The only directories that the audit's inventory does not enter.
TOOL_DIRECTORIES = {".git", ".hg", ".svn", "__pycache__"}

# Whether to exclude a file or directory, given the last component of its path.
NameFilter = Callable[[str], bool]


@dataclass(frozen=True, slots=True)
class SourceFile:
    """A file or record of a source, which is read on demand."""

    name: str
    identity: str | None
    # Returns the encoded image, or raises UnusableImageError.
    read: Callable[[], bytes] = field(compare=False)
    group: str | None = None


class LabelColumn(NamedTuple):
    """One value per file of a source, from a table column, a directory level or a key of sidecar files."""

    name: str
    values: Sequence[str | None]
    # Whether the layout declares it as the identity. Any other column must pass the label check on the faces.
    is_declared: bool = True
    # An alternative name, such as `column 3`.
    alias: str = ""
    # The full paths, for directory names that occur under several parents.
    paths: Sequence[str | None] | None = None


@dataclass(frozen=True)
class Source:
    """The files and label columns of a dataset. `labels.apply_labels` selects one column as the identity."""

    files: list[SourceFile]
    columns: Sequence[LabelColumn] = ()
    # Whether the format is commonly used to distribute aligned crops.
    is_packed: bool = False
    # Whether it is a face set or a release, whose labels need no check.
    is_native: bool = False
    identity_from: str = UNLABELLED
    # The file or directory that it was read from. `open_source` sets it.
    path: Path | None = None

    @property
    def is_labelled(self) -> bool:
        """Whether a column has been selected as the identity."""
        return self.identity_from != UNLABELLED


@dataclass(frozen=True, slots=True)
class FileRange:
    """A byte range of an open file. Reads are thread-safe."""

    file: IO[bytes]
    start: int
    size: int

    @classmethod
    def from_path(cls, path: Path) -> "FileRange":
        """Open the whole file at `path`."""
        return cls(path.open("rb"), 0, path.stat().st_size)

    def read(self, offset: int = 0, count: int | None = None) -> bytes:
        """Read at most `count` bytes, by default all, from `offset` within the range."""
        available = max(0, self.size - offset)
        check_size(count := available if count is None else min(count, available))
        return os.pread(self.file.fileno(), count, self.start + offset)


@dataclass(frozen=True, slots=True)
class FileEntry:
    """A file in a directory or an archive. `open_range` is for packs, which are too large to read at once."""

    read: Callable[[], bytes]
    open_range: Callable[[], FileRange]


FileTree = dict[str, FileEntry]


def check_size(size: int) -> None:
    """Raise UnusableImageError if `size` exceeds `MAX_FILE_BYTES`."""
    if size > MAX_FILE_BYTES:
        raise UnusableImageError("larger than 1 GiB")


def read_file(path: str | Path) -> bytes:
    """Return a file's content. Raise UnusableImageError if it is unreadable or too large."""
    try:
        check_size(os.path.getsize(path))
        return Path(path).read_bytes()
    except OSError as error:
        raise UnusableImageError(f"cannot be read ({error.strerror})") from error


def raise_missing() -> bytes:
    """Raise UnusableImageError. This is the `read` callback of a listed file that does not exist."""
    raise UnusableImageError("listed, but missing")


def is_system_file(name: str) -> bool:
    """Return whether `name` is hidden, or one of `SYSTEM_FILES`."""
    return name.startswith(".") or name.lower() in SYSTEM_FILES


def escape_invalid_utf8(name: str) -> str:
    """Backslash-escape the bytes of a file name that are not valid UTF-8, so that it can be stored."""
    return os.fsencode(name).decode(errors="backslashreplace")


def is_tool_directory(name: str) -> bool:
    """Return whether `name` is a version control or cache directory."""
    return name in TOOL_DIRECTORIES


def walk_directory(
    directory: str | Path, prefix: str = "", ancestors: tuple[str, ...] = (), is_excluded: NameFilter = is_system_file
) -> Iterator[tuple[str, str]]:
    """Yield (relative name, path) for each file, in sorted order. Symbolic links are followed, except in cycles."""
    if (real_path := os.path.realpath(directory)) in ancestors:
        return
    with os.scandir(directory) as iterator:
        entries = sorted(iterator, key=lambda entry: entry.name)
    for entry in entries:
        if is_excluded(entry.name):
            continue
        if entry.is_dir():
            yield from walk_directory(entry.path, f"{prefix}{entry.name}/", (*ancestors, real_path), is_excluded)
        else:
            yield escape_invalid_utf8(prefix + entry.name), entry.path


def _open_file_range(path: str) -> FileRange:
    return FileRange.from_path(Path(path))


def get_file_entry(path: str) -> FileEntry:
    """Return an entry that reads the file at `path` on demand."""
    return FileEntry(partial(read_file, path), partial(_open_file_range, path))


def open_directory_tree(directory: Path, is_excluded: NameFilter = is_system_file) -> FileTree:
    """Map the relative name of each file under `directory` to its entry."""
    return {name: get_file_entry(path) for name, path in walk_directory(directory, is_excluded=is_excluded)}


def detect_file_format(path: Path) -> str:
    """Apply `detect_format` to the file at `path`."""
    with path.open("rb") as file:
        return detect_format(file.read(512))


def detect_format(header: bytes) -> str:
    """Return a file's format from its first 512 bytes, or `list` if it has no known signature."""
    signatures = {
        "recordio": (b"\x0a\x23\xd7\xce",),
        "zip": (b"PK\x03\x04", b"PK\x05\x06"),
        "tar": (b"\x1f\x8b", b"BZh", b"\xfd7zXZ"),
        "parquet": (b"PAR1",),
        "pickle": (b"\x80",),
        "matlab": (b"MATLAB ",),
    }
    if header[257:262] == b"ustar":
        return "tar"
    if header.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"{"):
        return "json"
    return next((kind for kind, prefixes in signatures.items() if header.startswith(prefixes)), "list")
