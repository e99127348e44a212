"""Reads torch and safetensors checkpoints without executing code from them."""

import io
import pickle
from collections import OrderedDict
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from synthfaces.core.errors import StudyError
from synthfaces.io.models.pickles import UnpicklingStub

STORAGE_TYPES = {
    "Double": torch.float64,
    "Float": torch.float32,
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "Long": torch.int64,
    "Int": torch.int32,
    "Short": torch.int16,
    "Char": torch.int8,
    "Byte": torch.uint8,
    "Bool": torch.bool,
}

StateDict = dict[str, Tensor]
LEGACY_TORCH_MAGIC = bytes.fromhex("8a0a6cfc9c46f9206aa85019")
# The keys under which training scripts store the network. The EMA generator precedes the raw one.
STATE_DICT_KEYS = ("state_dict_backbone", "state_dict", "params", "g_ema", "model")


def _rebuild_tensor(storage: Tensor, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], *_: Any) -> Tensor:
    # as_strided raises an error if the view exceeds its storage.
    return storage.as_strided(shape, strides, storage.storage_offset() + offset)


TENSOR_GLOBALS: dict[str, Any] = {
    "torch._utils._rebuild_tensor": _rebuild_tensor,
    "torch._utils._rebuild_tensor_v2": _rebuild_tensor,
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
}


class _LegacyUnpickler(pickle.Unpickler):
    """Allocates zeroed storages, which the caller fills. Unknown classes load as `UnpicklingStub`."""

    def __init__(self, file: io.BufferedIOBase, remaining_bytes: int) -> None:
        super().__init__(file, encoding="latin1")
        self.remaining_bytes = remaining_bytes
        self.buffers: dict[str, tuple[bytearray, torch.dtype]] = {}

    def find_class(self, module: str, name: str) -> Any:
        if module in ("torch", "torch.cuda") and name.endswith("Storage"):
            return STORAGE_TYPES[name.removesuffix("Storage")]
        if rebuild := TENSOR_GLOBALS.get(f"{module}.{name}"):
            return partial(rebuild)
        return OrderedDict if (module, name) == ("collections", "OrderedDict") else UnpicklingStub

    def persistent_load(self, persistent_id: Any) -> Any:
        if persistent_id[0] == "module":
            return UnpicklingStub
        _, dtype, key, _, count, view = persistent_id
        if key not in self.buffers:
            self.remaining_bytes -= count * dtype.itemsize
            if self.remaining_bytes < 0:
                raise ValueError("its tensors are larger than the file")
            self.buffers[key] = bytearray(count * dtype.itemsize), dtype
        buffer, dtype = self.buffers[key]
        storage = torch.frombuffer(buffer, dtype=dtype) if buffer else torch.zeros(0, dtype=dtype)
        return storage[view[1] :] if view else storage


def read_legacy_torch(file: io.BufferedIOBase) -> Any:
    """Deserialize a file in the legacy torch format. A bare storage is returned as a 1-D tensor.

    The format (before torch 1.6) has five pickles: a magic number, a protocol version, system information, the
    object, and the keys of its storages. Each storage then follows as a 64-bit element count and the raw data.
    """
    size = file.seek(0, io.SEEK_END)
    file.seek(0)
    for _ in ("magic number", "protocol version", "system information"):
        _LegacyUnpickler(file, 0).load()
    unpickler = _LegacyUnpickler(file, size)
    checkpoint = unpickler.load()
    for key in _LegacyUnpickler(file, 0).load():
        buffer, dtype = unpickler.buffers.pop(key)
        count = int.from_bytes(file.read(8), "little")
        if count * dtype.itemsize != len(buffer) or file.readinto(buffer) != len(buffer):
            raise ValueError("a tensor is truncated")
    if unpickler.buffers:
        raise ValueError("a tensor has no data")
    return checkpoint


def detect_checkpoint_format(path: Path) -> str:
    """Return `safetensors`, `torch`, `pickle`, `keras`, `onnx` or `unknown`, from the file's header.

    Raises:
        StudyError: If the file is a web page or a Git LFS pointer.
    """
    with path.open("rb") as file:
        header = file.read(64)
    if header[8:10] == b'{"':
        return "safetensors"
    if header.startswith(b"PK") or LEGACY_TORCH_MAGIC in header:
        return "torch"
    if header.lstrip().startswith(b"<"):
        raise StudyError(f"{path} is a web page, not weights; its download probably needs a browser")
    if header.startswith(b"version https://git-lfs"):
        raise StudyError(f"{path} is a Git LFS pointer, not weights; run `git lfs pull`")
    signatures = {b"\x80": "pickle", b"\x89HDF": "keras", b"\x08": "onnx"}
    return next((kind for signature, kind in signatures.items() if header.startswith(signature)), "unknown")


def _read_torch(path: Path) -> Any:
    with path.open("rb") as file:
        if file.read(2) != b"PK":
            return read_legacy_torch(file)
    # Training scripts also pickle their options and callbacks, which load as stubs.
    unsafe_globals = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    with torch.serialization.safe_globals([(type("Foreign", (UnpicklingStub,), {}), name) for name in unsafe_globals]):
        return torch.load(path, map_location="cpu", weights_only=True)


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Load a torch or safetensors file on the CPU.

    Raises:
        StudyError: If the file has another format, is corrupt or does not contain a dict.
    """
    file_format = detect_checkpoint_format(path)
    if file_format not in ("safetensors", "torch"):
        detail = "" if file_format == "unknown" else f", but {file_format}"
        raise StudyError(f"{path} is not a torch or safetensors file{detail}")
    try:
        if file_format == "safetensors":
            return load_file(path)
        checkpoint = _read_torch(path)
    # A corrupt file can raise nearly any exception type.
    except Exception as error:
        raise StudyError(f"{path} is damaged, or contains code instead of weights; nothing was executed") from error
    if not isinstance(checkpoint, dict):
        raise StudyError(f"{path} holds a whole pickled model; save its state_dict() instead")
    return checkpoint


def extract_state_dict(checkpoint: Mapping[str, Any]) -> StateDict:
    """Return the tensors of a checkpoint, from under the first of `STATE_DICT_KEYS` if it has one."""
    entries = next((checkpoint[key] for key in STATE_DICT_KEYS if isinstance(checkpoint.get(key), dict)), checkpoint)
    return {key: value for key, value in entries.items() if isinstance(key, str) and isinstance(value, Tensor)}


def strip_prefix(state: StateDict, signature_key: str) -> tuple[str, StateDict] | None:
    """Remove the prefix, such as `module.`, that wrapper modules put before `signature_key`.

    Returns:
        The shortest such prefix and the entries under it, or None if `signature_key` does not occur.
    """
    prefixes = [key.removesuffix(signature_key) for key in state if f".{key}".endswith(f".{signature_key}")]
    if not prefixes:
        return None
    prefix = min(prefixes, key=len)
    return prefix, {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}


def load_state_dict(network: nn.Module, state: StateDict, path: Path, architecture: str) -> None:
    """Load `state` strictly. On a mismatch, raise a StudyError that names `path` and `architecture`."""
    try:
        network.load_state_dict(state)
    except RuntimeError as error:
        detail = " ".join(str(error).split()[5:])[:200]
        raise StudyError(f"{path} looks like {architecture}, but its state dict does not match: {detail}") from error
