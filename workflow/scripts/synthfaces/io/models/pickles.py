"""Reads pickles as plain data. Only allowlisted globals load, and classes that could run code load as stubs."""

import io
import pickle
from collections import OrderedDict
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from synthfaces.core.errors import StudyError


class UnpicklingStub:
    """Replaces an external class, and only records its constructor arguments and state."""

    def __init__(self, *arguments: Any, **_: Any) -> None:
        self.arguments, self.state = arguments, None

    def __setstate__(self, state: Any) -> None:
        self.state = state


class ArrayStub(UnpicklingStub):
    """Replaces a numpy array, because numpy's unpickling can be made to treat raw bytes as object pointers."""

    def to_numpy(self) -> np.ndarray:
        """Return the data as a 1-D array. Raise ValueError unless its dtype is boolean, integer or float."""
        match self.state or self.arguments:
            case (
                (_, _, dtype_stub, _, data)
                | (data, UnpicklingStub() as dtype_stub, _, _)
                | (UnpicklingStub() as dtype_stub, data)
            ):
                type_code = dtype_stub.arguments[0]
                dtype = np.dtype(type_code.decode() if isinstance(type_code, bytes) else type_code)
                if dtype.kind in "biuf":
                    return np.frombuffer(data, dtype)
        raise ValueError("not an array of numbers")


def _encode_latin1(text: str, _encoding: str) -> bytes:
    return text.encode("latin1")


ALLOWED_GLOBALS: dict[str, Callable[..., Any]] = {
    "collections.OrderedDict": OrderedDict,
    "builtins.set": set,
    "_codecs.encode": _encode_latin1,
    "numpy.dtype": UnpicklingStub,
    "numpy.ndarray": UnpicklingStub,
    **{
        f"numpy.{core}.{name}": ArrayStub
        for core in ("core", "_core")
        for name in ("multiarray._reconstruct", "multiarray.scalar", "numeric._frombuffer")
    },
}


def read_pickle(path: Path, extra_globals: Mapping[str, Callable[..., Any]] | None = None) -> Any:
    """Unpickle a file with `ALLOWED_GLOBALS` and `extra_globals`, both keyed by qualified name.

    Raises:
        StudyError: If the file references any other global, or is corrupt.
    """
    allowed = ALLOWED_GLOBALS | dict(extra_globals or {})

    class RestrictedUnpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if (target := allowed.get(f"{module}.{name}")) is None:
                raise StudyError(f"{path} references {module}.{name}, which is not plain data; it was not executed")
            # A pickle can set attributes on the objects that it receives, so functions get a new wrapper.
            return target if isinstance(target, type) else partial(target)

    try:
        return RestrictedUnpickler(io.BytesIO(path.read_bytes()), encoding="bytes").load()
    except StudyError:
        raise
    # A corrupt file can raise nearly any exception type.
    except Exception as error:
        raise StudyError(f"{path} is damaged or incomplete ({type(error).__name__}: {error})") from error
