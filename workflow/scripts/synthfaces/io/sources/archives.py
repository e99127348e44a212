"""Reads zip and tar archives. No member is extracted under its own name, which prevents path traversal."""

import io
import lzma
import shutil
import tarfile
import tempfile
import zipfile
import zlib
from functools import partial
from pathlib import Path
from typing import IO, NoReturn

from synthfaces.core.errors import StudyError, UnusableImageError
from synthfaces.io.sources.files import (
    ARCHIVE_EXTENSIONS,
    FileEntry,
    FileRange,
    FileTree,
    check_size,
    detect_file_format,
    escape_invalid_utf8,
    is_system_file,
    is_tool_directory,
    open_directory_tree,
)

# Raw images compress by a small factor at most, and a decompression bomb by about 1000.
MAX_EXPANSION = 100
ALWAYS_ALLOWED_BYTES = 1 << 28
MAX_MEMBERS = 50_000_000
ARCHIVE_ERRORS = (
    zipfile.BadZipFile,
    tarfile.TarError,
    zlib.error,
    lzma.LZMAError,
    EOFError,
    RuntimeError,
    UnicodeError,
)


def _check_expansion(path: Path, expanded_bytes: int, member_count: int) -> None:
    if expanded_bytes > max(ALWAYS_ALLOWED_BYTES, MAX_EXPANSION * path.stat().st_size) or member_count > MAX_MEMBERS:
        raise StudyError(
            f"{path} expands to more than {MAX_EXPANSION} times its size; extract it manually if you trust it"
        )


def _raise_unusable(reason: str) -> NoReturn:
    raise UnusableImageError(reason)


def _add_member(tree: FileTree, name: str, entry: FileEntry | None, complete: bool) -> None:
    parts = [part for part in escape_invalid_utf8(name).replace("\\", "/").split("/") if part not in ("", ".")]
    if ".." in parts or entry is None:
        reject = partial(_raise_unusable, "points outside its archive" if entry else "a link, not a file")
        entry = FileEntry(reject, reject)
    is_excluded = is_tool_directory if complete else is_system_file
    if parts and not any(is_excluded(part) and part != ".." for part in parts):
        if complete and (overwritten := tree.get("/".join(parts))):
            tree[f"{'/'.join(parts)} (overwritten member {len(tree)})"] = overwritten
        tree["/".join(parts)] = entry


def _sort_tree(tree: FileTree) -> FileTree:
    return dict(sorted(tree.items(), key=lambda item: item[0].split("/")))


def _spool_member(member: IO[bytes], spool: IO[bytes]) -> FileRange:
    start = spool.tell()
    shutil.copyfileobj(member, spool)
    spool.flush()
    return FileRange(spool, start, spool.tell() - start)


def _decode_zip_name(member: zipfile.ZipInfo) -> str:
    """Decode a member's name. macOS and Linux write UTF-8 names without setting the UTF-8 flag."""
    utf8_flag, unix = 0x800, 3
    if member.flag_bits & utf8_flag or member.create_system != unix:
        return member.filename
    return member.filename.encode("cp437").decode(errors="surrogateescape")


def open_zip_tree(path: Path, complete: bool = False) -> FileTree:
    """List the members of a zip archive, which are read on demand. `complete` is as in `open_tree`."""
    try:
        archive = zipfile.ZipFile(path)
    except ARCHIVE_ERRORS as error:
        raise StudyError(f"{path} is a damaged or incomplete zip archive") from error
    if not complete and {"xl/workbook.xml", "META-INF/manifest.xml"} & set(archive.namelist()):
        raise StudyError(f"{path} is a workbook; save the table as CSV UTF-8")
    members = [member for member in archive.infolist() if not member.is_dir()]
    _check_expansion(path, sum(member.file_size for member in members), len(members))

    def read_member(member: zipfile.ZipInfo) -> bytes:
        check_size(member.file_size)
        try:
            with archive.open(member) as file:
                return file.read(member.file_size)
        except (*ARCHIVE_ERRORS, OSError, ValueError) as error:
            raise UnusableImageError("damaged or encrypted in its archive") from error

    def open_member_range(member: zipfile.ZipInfo) -> FileRange:
        try:
            return _spool_member(archive.open(member), tempfile.TemporaryFile())
        except ARCHIVE_ERRORS as error:
            raise StudyError(f"{path}: {member.filename} is damaged or encrypted") from error

    tree: FileTree = {}
    for member in members:
        entry = FileEntry(partial(read_member, member), partial(open_member_range, member))
        _add_member(tree, _decode_zip_name(member), entry, complete)
    return _sort_tree(tree)


def _read_range(path: Path, start: int, size: int) -> bytes:
    with path.open("rb") as file:
        return FileRange(file, start, size).read()


def _open_range(path: Path, start: int, size: int) -> FileRange:
    return FileRange(path.open("rb"), start, size)


def _make_tar_entry(path: Path, archive: tarfile.TarFile, member: tarfile.TarInfo, spool: IO[bytes]) -> FileEntry:
    """Create a member's entry. A compressed tar has no random access, so its members are copied to `spool`."""
    if isinstance(archive.fileobj, io.BufferedReader) and not member.issparse():
        byte_range = path, member.offset_data, member.size
        return FileEntry(partial(_read_range, *byte_range), partial(_open_range, *byte_range))
    file_range = _spool_member(archive.extractfile(member) or io.BytesIO(), spool)
    return FileEntry(file_range.read, lambda: file_range)


def open_tar_tree(path: Path, spool: IO[bytes] | None = None, complete: bool = False) -> FileTree:
    """List the members of a tar archive. `spool` and `complete` are as in `open_tree`."""
    spool, size = spool or tempfile.TemporaryFile(), 0  # noqa: SIM115
    tree: FileTree = {}
    entries_by_name: FileTree = {}
    try:
        with tarfile.open(path) as archive:
            for count, member in enumerate(archive):
                size += member.size + tarfile.BLOCKSIZE
                _check_expansion(path, size, count)
                if member.isfile():
                    entries_by_name[member.name] = _make_tar_entry(path, archive, member, spool)
                if not member.isdir():
                    entry = entries_by_name.get(member.linkname if member.islnk() else member.name)
                    _add_member(tree, member.name, entry, complete)
            # tarfile does not detect truncation between two members, so check for the end-of-archive block.
            archive.fileobj.seek(archive.offset)
            if archive.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise EOFError
    except (*ARCHIVE_ERRORS, OSError) as error:
        raise StudyError(f"{path} is a damaged or incomplete tar archive ({str(error) or 'truncated'})") from error
    return _sort_tree(tree)


def open_tree(path: Path, spool: IO[bytes] | None = None, complete: bool = False) -> FileTree:
    """List a directory or an archive.

    Args:
        path: A directory, or a zip or tar archive.
        spool: The temporary file for the members of a compressed tar, by default a new one.
        complete: Include hidden files and overwritten archive members.

    Raises:
        StudyError: If the archive is corrupt, or exceeds the expansion limit.
    """
    if path.is_dir():
        return open_directory_tree(path, is_tool_directory if complete else is_system_file)
    return open_zip_tree(path, complete) if detect_file_format(path) == "zip" else open_tar_tree(path, spool, complete)


def expand_archives(directory: Path, tree: FileTree) -> FileTree:
    """Replace each archive in `tree` by a subdirectory of the same name. All archives share one spool file."""
    spool = tempfile.TemporaryFile()  # noqa: SIM115
    expanded: FileTree = {}
    for name, entry in tree.items():
        if name.lower().endswith(ARCHIVE_EXTENSIONS):
            members = open_tree(directory / name, spool)
            expanded |= {f"{name}/{member_name}": member for member_name, member in members.items()}
        else:
            expanded[name] = entry
    return expanded
