"""Format headers of stored files, and detection of the models that synthfaces wrote.

The Snakefile imports this module, so it inspects model files without torch or onnx.
"""

import json
import mmap
from functools import cache
from pathlib import Path
from typing import Any

from synthfaces.core.errors import StudyError

METADATA_KEY = "synthfaces"
# The glob of the decoded-image cache. Its directory can be on a disk of the user's choice, beside other files.
DECODED_FILES = f"{'[0-9a-f]' * 12}-*.decoded*"
# The suffix of our TensorBoard event files, which a digest follows, and a regular expression for their names.
EVENT_SUFFIX = ".synthfaces-"
EVENT_FILES = rf"events\.out\.tfevents\.[^/]+\{EVENT_SUFFIX}[0-9a-f]{{12}}"
MAX_HEADER_BYTES = 100_000_000

# Every ONNX model starts with the tag of its field `ir_version`.
ONNX_START = b"\x08"
# The serialized METADATA_KEY entry of `metadata_props`, up to the tag of its value.
ONNX_MARKER = b"\x0a" + bytes([len(METADATA_KEY)]) + METADATA_KEY.encode() + b"\x12"
# An export without that entry still has this module name in its node metadata, where torch.onnx puts it.
LEGACY_ONNX_MARKER = b"synthfaces.networks.iresnet"


def make_format_header(kind: str, version: int) -> dict[str, Any]:
    """Return the metadata fields that `check_format` validates."""
    return {"kind": kind, "format_version": version}


def check_format(path: Path, metadata: str | bytes | None, kind: str, max_version: int) -> dict[str, Any]:
    """Parse and return the JSON `metadata` of the file at `path`.

    Raises:
        StudyError: If `metadata` is None, names another `kind`, or has a version above `max_version`.
    """
    if metadata is None:
        raise StudyError(f"{path} is not a {kind} that synthfaces wrote")
    header: dict[str, Any] = json.loads(metadata)
    if header["kind"] != kind:
        article = "an" if header["kind"][0] in "aeiou" else "a"
        raise StudyError(f"{path} holds {article} {header['kind']}, not a {kind}")
    if header["format_version"] > max_version:
        raise StudyError(
            f"{path} has format version {header['format_version']}, and this synthfaces reads "
            f"up to {max_version}; upgrade synthfaces"
        )
    return header


@cache
def _contains_onnx_marker(path: Path, size: int, change_time_ns: int) -> bool:
    """Search an ONNX file for either marker. `size` and `change_time_ns` only invalidate the cache."""
    with path.open("rb") as file:
        if file.read(1) != ONNX_START:
            return False
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return content.rfind(ONNX_MARKER) >= 0 or content.find(LEGACY_ONNX_MARKER) >= 0


def is_own_export(path: Path) -> bool:
    """Return whether `path` is an ONNX model that synthfaces exported."""
    status = path.stat()
    return _contains_onnx_marker(path.absolute(), status.st_size, status.st_ctime_ns)


def _has_safetensors_marker(path: Path) -> bool:
    with path.open("rb") as file:
        size = int.from_bytes(file.read(8), "little")
        try:
            return size <= MAX_HEADER_BYTES and METADATA_KEY in json.loads(file.read(size))["__metadata__"]
        except (ValueError, KeyError, TypeError):
            return False


def is_own_model(path: Path) -> bool:
    """Return whether `path` holds weights that synthfaces trained, as safetensors or as ONNX."""
    return path.is_file() and (_has_safetensors_marker(path) or is_own_export(path))
