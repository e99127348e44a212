"""Make synthetic face datasets, and measure how good and how private they are. See docs/python.md."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from synthfaces.api.evaluation import audit, error_rates
    from synthfaces.api.faces import open_faces
    from synthfaces.api.models import load_generator, load_recognizer
    from synthfaces.core.errors import StudyError

__version__ = "0.2.0"
__all__ = ["StudyError", "audit", "error_rates", "load_generator", "load_recognizer", "open_faces"]
_DEFINING_MODULES = "core.errors", "api.evaluation", "api.evaluation", "api.models", "api.models", "api.faces"


def __getattr__(name: str) -> Any:
    """Import a public name on first use, since the Snakefile imports this package and must not load torch."""
    if name not in __all__:
        raise AttributeError(f"module 'synthfaces' has no attribute '{name}'")
    return getattr(import_module(f"synthfaces.{_DEFINING_MODULES[__all__.index(name)]}"), name)
