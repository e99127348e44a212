"""Hashes of values, files and the library, and the random seeds that are derived by hashing."""

import hashlib
import json
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any


def hash_value(value: Any) -> str:
    """Return 12 hex digits of the SHA-256 of a JSON-serializable `value`."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


def hash_to_int(content: bytes) -> int:
    """Return a one-way hash of `content` that fits an int64 array."""
    return int.from_bytes(hashlib.sha256(content).digest()[:8], signed=True)


def hash_file(path: Path) -> str:
    """Return the SHA-256 of the file's content as hex digits."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hash_file_stats(paths: Sequence[Path]) -> str:
    """Hash the names, sizes and modification times of all files at or below `paths`, without reading them."""
    files = [file for path in paths for file in [path, *sorted(path.rglob("[!.]*"))] if file.is_file()]
    return hash_value([(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files])


@cache
def hash_library() -> str:
    """Hash the library's source and templates. The gate and the report rerun when this changes; no training does."""
    library = Path(__file__).parents[1]
    files = sorted([*library.rglob("*.py"), *library.glob("*/templates/*")])
    return hash_value(list(map(hash_file, files)))


def derive_seed(seed: int, *labels: str | int) -> int:
    """Return the 63-bit seed of the random stream that `labels` name. Changing a label changes the results."""
    digest = hashlib.sha256(json.dumps([seed, *labels]).encode()).digest()
    return int.from_bytes(digest[:8], "little") >> 1
