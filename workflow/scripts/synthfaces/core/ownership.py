"""The record of the files that the workflow wrote. Nothing else under a result directory is deleted or overwritten.

Each output has one entry, in a file of its own, so jobs on several nodes need no lock. An entry lists digests of
relative paths, sizes and contents. It has no file name, timestamp or inode, so it stays valid in a copy of the study.
"""

import hashlib
import json
import os
import re
import secrets
import shutil
import stat
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from synthfaces.core.errors import StudyError
from synthfaces.core.formats import check_format, make_format_header

KIND, FORMAT_VERSION = "ownership entry", 1
# In a directory with more files, a file is identified by its path and size alone.
MAX_HASHED_FILES = 1000
HASHED_BYTES = 1 << 16
MAX_LISTED_FILES = 20
SNAKEMAKE_TIMESTAMP = ".snakemake_timestamp"
# Caches of file managers. They can hold thumbnails of faces, so they are deleted with the output that contains them.
CACHE_FILES = re.compile(r"\.DS_Store|\._.*|Thumbs\.db|[Dd]esktop\.ini|\.directory")
# At the top level of a directory output, these neither block a job nor are deleted.
IGNORED_FILES = re.compile(r"\.git(keep|ignore|attributes)|\.ipynb_checkpoints/.*|\.~lock\..*|~\$[^/]*|\.nfs\w+")


def walk_files(path: Path) -> Iterator[str]:
    """Yield `path` if it is a file, or else the files below it. A symlink is followed only if it is `path` itself."""
    if not path.is_dir():
        yield from [str(path)] * os.path.lexists(path)
        return
    with os.scandir(path) as children:
        for child in list(children):
            yield from walk_files(Path(child)) if child.is_dir(follow_symlinks=False) else [child.path]


def _compute_fingerprint(file: str, relative_path: str, hash_content: bool) -> str:
    status = os.lstat(file)
    fingerprint = hashlib.blake2b(os.fsencode(f"{relative_path}\0{status.st_size}\0"), digest_size=8)
    if hash_content and stat.S_ISREG(status.st_mode):
        with open(file, "rb") as stream:
            fingerprint.update(stream.read(HASHED_BYTES))
            stream.seek(max(stream.tell(), status.st_size - HASHED_BYTES))
            fingerprint.update(stream.read())
    return fingerprint.hexdigest()


@dataclass(frozen=True)
class OwnershipEntry:
    """The workflow's files at `path`. Paths of files are relative to it, and "" is `path` itself."""

    path: Path
    # A regular expression for files that change after they are recorded, such as logs and checkpoints.
    pattern: str | None = None
    fingerprints: frozenset[str] = frozenset()

    @classmethod
    def from_files(cls, path: Path, files: Sequence[str], location: Path | None = None) -> "OwnershipEntry":
        """Build the entry for `files`, which are below `location` until they are moved to `path`."""
        offset, hash_content = len(str(location or path)) + 1, len(files) <= MAX_HASHED_FILES
        return cls(path, None, frozenset(_compute_fingerprint(file, file[offset:], hash_content) for file in files))

    def owns_file(self, file: str) -> bool:
        """Return whether `file`, at or below `path`, matches the pattern or else a recorded fingerprint."""
        relative_path = file[len(str(self.path)) + 1 :]
        if self.pattern is not None:
            return bool(re.fullmatch(self.pattern, relative_path, re.DOTALL))
        hash_content = len(self.fingerprints) <= MAX_HASHED_FILES
        return _compute_fingerprint(file, relative_path, hash_content) in self.fingerprints


@dataclass
class FileClassification:
    """The files at a path. `foreign` ones block a job that writes there; `ignored` ones do not."""

    owned: list[str] = field(default_factory=list)
    foreign: list[str] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)
    caches: list[str] = field(default_factory=list)


def list_files(files: Iterable[str | Path]) -> list[str]:
    """Return the sorted names of `files` for a message, truncated to `MAX_LISTED_FILES`."""
    names = sorted(set(map(str, files)))
    return names[:MAX_LISTED_FILES] + [f"and {len(names) - MAX_LISTED_FILES:,} more"] * (len(names) > MAX_LISTED_FILES)


def refuse_foreign_files(files: Sequence[str]) -> None:
    """Raise a `StudyError` that lists `files`, unless there are none."""
    if files:
        heading = "These files are where synthfaces writes its results, but it did not write them, or they were edited:"
        remedy = "They were left unchanged. Move or delete them, or use another directory for the results."
        raise StudyError("\n  ".join([heading, *list_files(files)]) + f"\n{remedy}")


class OwnershipRecord:
    """The entries of one result directory. Path arguments include the prefix `results`."""

    def __init__(self, results: Path, directory: Path, inputs: Iterable[Path] = ()) -> None:
        """Keep the entries in `directory`. Files at or below `inputs` are never deleted, whoever wrote them."""
        self.results, self.directory = results, directory
        # The root of a list of images may contain the whole study, which does not make every result an input.
        self.inputs = [path for path in map(Path.resolve, inputs) if not results.resolve().is_relative_to(path)]
        # Entries that `save_pending` has not written yet. A dry run leaves them in memory.
        self.pending: dict[Path, OwnershipEntry] = {}

    def _get_entry_file(self, path: Path) -> Path:
        key = hashlib.blake2b(os.fsencode(path.relative_to(self.results)), digest_size=12).hexdigest()
        return self.directory / f"{key}.json"

    def _read_entry(self, file: Path) -> OwnershipEntry | None:
        try:
            stored = check_format(file, file.read_bytes(), KIND, FORMAT_VERSION)
            entry = OwnershipEntry(self.results / stored["path"], stored["pattern"], frozenset(stored["fingerprints"]))
        # A damaged entry owns nothing.
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return None
        return entry if entry.path.is_relative_to(self.results) and ".." not in Path(stored["path"]).parts else None

    def get_entry(self, path: Path) -> OwnershipEntry | None:
        """Return the pending or stored entry for exactly `path`, or None."""
        return self.pending.get(path) or self._read_entry(self._get_entry_file(path))

    def list_paths(self) -> list[Path]:
        """Return the sorted paths that have an entry."""
        entries = map(self._read_entry, self.directory.glob(f"{'[0-9a-f]' * 24}.json"))
        return sorted({*self.pending, *(entry.path for entry in entries if entry)})

    def save_entry(self, entry: OwnershipEntry) -> None:
        """Write `entry` atomically and durably."""
        header = make_format_header(KIND, FORMAT_VERSION)
        stored = {"path": str(entry.path.relative_to(self.results)), "pattern": entry.pattern}
        file = self._get_entry_file(entry.path)
        self.directory.mkdir(parents=True, exist_ok=True)
        partial = file.with_suffix(f".{secrets.token_hex(8)}.part")
        with partial.open("x") as stream:
            json.dump(header | stored | {"fingerprints": sorted(entry.fingerprints)}, stream)
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(file)
        self.pending.pop(entry.path, None)

    def save_pending(self) -> None:
        """Write the entries in `pending`."""
        for entry in list(self.pending.values()):
            self.save_entry(entry)

    def delete_entry(self, path: Path) -> None:
        """Delete the entry for `path`, but none of its files."""
        self.pending.pop(path, None)
        self._get_entry_file(path).unlink(missing_ok=True)

    def claim_path(self, path: Path, pattern: str = "") -> None:
        """Record the files that match `pattern` before they are written, so that a killed job's files are known."""
        if self.get_entry(path) != (entry := OwnershipEntry(path, pattern)):
            self.save_entry(entry)

    def record_files(self, path: Path) -> None:
        """Record all that is at `path` now. The caller has just written it."""
        self.save_entry(OwnershipEntry.from_files(path, list(walk_files(path))))

    def find_inputs(self, path: Path) -> list[Path]:
        """Return the inputs that contain `path` or that it contains."""
        resolved = path.resolve()
        return [other for other in self.inputs if other.is_relative_to(resolved) or resolved.is_relative_to(other)]

    def classify_files(self, path: Path) -> FileClassification:
        """Classify the files at or below `path` by its entry and those of its parents. Inputs are always foreign."""
        ancestors = [parent for parent in (path, *path.parents) if parent.is_relative_to(self.results)]
        entries, inputs = list(filter(None, map(self.get_entry, ancestors))), self.find_inputs(path)
        classification, offset = FileClassification(), len(str(path)) + 1
        for file in walk_files(path):
            relative_path = file[offset:]
            if inputs and any(Path(file).resolve().is_relative_to(input_path) for input_path in inputs):
                classification.foreign.append(file)
            elif relative_path == SNAKEMAKE_TIMESTAMP or CACHE_FILES.fullmatch(relative_path.rpartition("/")[2]):
                classification.caches.append(file)
            elif any(entry.owns_file(file) for entry in entries):
                classification.owned.append(file)
            elif IGNORED_FILES.fullmatch(relative_path):
                classification.ignored.append(file)
            else:
                classification.foreign.append(file)
        return classification

    def find_foreign_files(self, paths: Iterable[Path]) -> list[str]:
        """Return the files that block a job from writing to `paths`."""
        return [file for path in paths for file in self.classify_files(path).foreign]

    def remove_files(self, path: Path) -> None:
        """Delete the workflow's files at `path` and their entry. Other files stay."""
        classification = self.classify_files(path)
        if not (classification.owned or self.get_entry(path)):
            return
        timestamp = str(path / SNAKEMAKE_TIMESTAMP)
        if timestamp in classification.caches:
            # Snakemake must see a directory that is only partly removed as older than its inputs.
            os.utime(timestamp, (0, 0))
        for file in {*classification.owned, *classification.caches} - {timestamp}:
            os.unlink(file)
        keeps_directory = classification.foreign or classification.ignored or path.is_symlink()
        if timestamp in classification.caches and not keeps_directory:
            os.unlink(timestamp)
        for directory, _, _ in os.walk(path, topdown=False):
            with suppress(OSError):
                os.rmdir(directory)
        if not self.find_inputs(path):
            self.delete_entry(path)

    def publish_directory(self, output: Path) -> None:
        """Record the files in the staging directory of `output`, then move them there."""
        staged = get_staging_root(output) / output.name
        if staged.exists():
            refuse_foreign_files(self.find_foreign_files([output]))
            self.save_entry(OwnershipEntry.from_files(output, list(walk_files(staged)), staged))
            if not output.exists():
                staged.rename(output)
            else:
                for child in staged.iterdir():
                    shutil.move(child, output / child.name)
        self.remove_files(staged.parent)


def get_staging_root(output: Path) -> Path:
    """Return the directory in which a job builds the directory `output`, under the same name.

    A killed job therefore leaves no unrecorded file in `output`, where it could not be told from a user's.
    """
    return output.with_name(f".{output.name}.partial")
