"""Identifies the files of withdrawn identities, which are stored only as keyed digests of their labels."""

import hashlib
import hmac
from collections.abc import Collection
from functools import cache
from pathlib import Path

from synthfaces.core.errors import StudyError
from synthfaces.io.sources.files import SourceFile

FORGOTTEN_LIST = Path("forgotten.txt")
KEY_FILE = Path(".synthfaces/forgotten.key")
KEY_BYTES = 32
DIGEST_LENGTH = 24
KEYED_PREFIX = "hmac:"


def hash_name(text: str) -> str:
    """Return the unkeyed digest. Anyone can test a name against it, so it is never written to `FORGOTTEN_LIST`."""
    return hashlib.sha256(text.encode()).hexdigest()[:DIGEST_LENGTH]


def compute_keyed_digest(key: bytes, digest: str) -> str:
    """Return the HMAC of a `hash_name` digest, so that an unkeyed list can be converted without its names."""
    return KEYED_PREFIX + hmac.digest(key, digest.encode(), "sha256").hex()[:DIGEST_LENGTH]


def get_key_path() -> Path:
    """Return the path of the key. Studies that link to one list share its key."""
    return FORGOTTEN_LIST.resolve().parent / KEY_FILE


def read_key(path: Path) -> bytes:
    """Read a hexadecimal key. Raise StudyError if it is missing or invalid."""
    try:
        return bytes.fromhex(path.read_text())
    except (OSError, ValueError) as error:
        raise StudyError(
            f"{FORGOTTEN_LIST} cannot be applied without its key, and {path} is missing or unreadable. "
            f"Restore the key from the study that wrote the list. If it is lost, delete {FORGOTTEN_LIST} "
            "and run `synthfaces forget --absent` again for each identity."
        ) from error


@cache
def _get_cached_key(working_directory: Path) -> bytes:
    return read_key(get_key_path())


def is_forgotten(identity: str | None, forgotten: Collection[str]) -> bool:
    """Return whether `identity` is in `forgotten`, which holds keyed digests and older unkeyed ones."""
    if not forgotten or identity is None:
        return False
    if (digest := hash_name(identity)) in forgotten:
        return True
    has_keyed = any(entry.startswith(KEYED_PREFIX) for entry in forgotten)
    return has_keyed and compute_keyed_digest(_get_cached_key(Path.cwd()), digest) in forgotten


def is_file_forgotten(file: SourceFile, forgotten: Collection[str]) -> bool:
    """Test a file's identity and its name: an image withdrawn by name stays withdrawn if its source gains labels."""
    return is_forgotten(file.identity, forgotten) or is_forgotten(file.name, forgotten)
