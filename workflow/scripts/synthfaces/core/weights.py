"""Reads and writes weight files: safetensors, with their kind and settings in the metadata."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from torch import Tensor

from synthfaces.core.errors import StudyError
from synthfaces.core.formats import METADATA_KEY, check_format, make_format_header

FORMAT_VERSION = 1


def read_weights_kind(path: Path) -> str | None:
    """Return the kind of model in `path`, or None if it is not a safetensors file that synthfaces wrote."""
    try:
        with safe_open(path, "pt") as file:
            return json.loads((file.metadata() or {}).get(METADATA_KEY, "{}")).get("kind")
    except SafetensorError:
        return None


def write_weights(path: Path, kind: str, state: Mapping[str, Tensor], settings: dict[str, Any]) -> None:
    """Write `state` to `path` atomically, with `kind` and the JSON-serializable `settings` as metadata."""
    tensors = {key: value.detach().cpu().contiguous() for key, value in state.items()}
    # Rename after fsync, so that a kill or a full disk leaves no truncated file.
    partial_path = path.with_name(f".{path.name}.part")
    try:
        with partial_path.open("wb") as file:
            file.write(save(tensors, {METADATA_KEY: json.dumps(make_format_header(kind, FORMAT_VERSION) | settings)}))
            file.flush()
            os.fsync(file.fileno())
        partial_path.replace(path)
    finally:
        partial_path.unlink(missing_ok=True)


def read_metadata(path: Path, kind: str) -> dict[str, Any]:
    """Return the metadata of `path`. Raise StudyError if it is corrupt, not of `kind`, or in a newer format."""
    try:
        with safe_open(path, "pt") as file:
            return check_format(path, (file.metadata() or {}).get(METADATA_KEY), kind, FORMAT_VERSION)
    except SafetensorError as error:
        raise StudyError(f"{path} is damaged: {error}") from error


def read_weights(path: Path, kind: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return the CPU tensors and the metadata of `path`, validated as in `read_metadata`."""
    settings = read_metadata(path, kind)
    return load_file(path), settings
