"""The registry of methods by name: built-in ones, those of installed packages, and those in plug-in files."""

import importlib
import sys
from collections.abc import Callable, Mapping
from difflib import get_close_matches
from functools import cache
from importlib.metadata import entry_points
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

from pydantic import BeforeValidator

from synthfaces.core.hashing import hash_value
from synthfaces.core.settings import suggest_choice
from synthfaces.methods.base import DatasetMethod, GeneratorMethod, Method, Metric, QualityAlgorithm, RecognizerMethod

ENTRY_POINTS = "synthfaces.methods"
KINDS = DatasetMethod, GeneratorMethod, RecognizerMethod, QualityAlgorithm, Metric

_registered: dict[type[Method], dict[str, type[Method]]] = {kind: {} for kind in KINDS}


def register[Declared: type[Method]](name: str) -> Callable[[Declared], Declared]:
    """Return a class decorator that registers a method under `name`, which must be unique for its kind."""

    def decorate(method: Declared) -> Declared:
        methods = next((methods for kind, methods in _registered.items() if issubclass(method, kind)), None)
        if methods is None:
            raise TypeError(f"{method.__name__} must inherit from one of {', '.join(kind.__name__ for kind in KINDS)}")
        if methods.setdefault(name, method) is not method:
            raise TypeError(f"a method named '{name}' is already registered")
        return method

    return decorate


@cache
def _import_installed_methods() -> None:
    directory = Path(__file__).parent
    for path in sorted(directory.rglob("*.py")):
        # Only modules that declare a method are imported, since the others may import torch.
        if b"\n@register(" in path.read_bytes():
            name = ".".join(path.relative_to(directory).with_suffix("").parts).removesuffix(".__init__")
            importlib.import_module(f"{__package__}.{name}")
    for entry in entry_points(group=ENTRY_POINTS):
        try:
            entry.load()
        except Exception as error:
            raise ValueError(f"the installed plug-in {entry.value} failed to load: {error!r}") from error


def get_registered_methods(kind: type[Method]) -> Mapping[str, type[Method]]:
    """Return the registered methods of `kind`, by name."""
    _import_installed_methods()
    return _registered[kind]


def has_plugins() -> bool:
    """Return whether any registered method comes from outside synthfaces."""
    return any(
        not cls.__module__.startswith("synthfaces.") for kind in KINDS for cls in get_registered_methods(kind).values()
    )


def load_plugin_file(path: Path) -> None:
    """Import the plug-in file at `path` once. Raise ValueError if it cannot be imported."""
    _import_installed_methods()
    if (name := f"synthfaces_plugin_{hash_value(str(path.resolve()))}") in sys.modules:
        return
    spec = spec_from_file_location(name, path.resolve())
    if not (path.is_file() and spec and spec.loader):
        raise ValueError(f"the plug-in {path.absolute()} is not a Python file")
    sys.modules[name] = module = module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        del sys.modules[name]
        raise ValueError(f"the plug-in {path} failed to load: {error!r}") from error


def make_method_validator(
    kind: type[Method], implied: Mapping[str, str] = {}, otherwise: str | None = None
) -> BeforeValidator:
    """Return a validator that parses a config entry as exactly one method, so that errors concern only that method.

    Args:
        kind: The base class of the methods to choose from.
        implied: Maps a key to the method that it implies if `method` is absent. The first key that the entry has, or
            that it misspells, decides.
        otherwise: The method to use if none is named or implied.
    """

    def parse_entry(entry: Any) -> Method:
        if isinstance(entry, kind):
            return entry
        if not isinstance(entry, dict):
            raise ValueError(f"expected keys with values, but found {entry!r}")
        keys, methods = list(map(str, entry)), get_registered_methods(kind)
        candidates = (name for key, name in implied.items() if key in keys or get_close_matches(key, keys, cutoff=0.75))
        if (name := entry.get("method") or next(candidates, otherwise)) is None:
            raise ValueError(f"the key 'method' is needed; {suggest_choice('', methods)}")
        if str(name) not in methods:
            raise ValueError(f"unknown method '{name}'; {suggest_choice(str(name), methods)}")
        return methods[str(name)].model_validate(entry | {"method": name})

    return BeforeValidator(parse_entry)
