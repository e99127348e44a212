"""Kernel fusion with torch.compile. Blocks are compiled separately, because a deep network repeats a few of them."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, wraps

import torch
from torch import Tensor

from synthfaces.core.progress import log
from synthfaces.core.user_cache import get_cache_directory

# One block's code is compiled again for each width and resolution.
RECOMPILE_LIMIT = 64
# The lowest cosine between a compiled and an eager output for the same input.
MIN_COSINE = 0.9999

_is_fusion_enabled = ContextVar("is_fusion_enabled", default=False)


@contextmanager
def set_fusion_enabled(enabled: bool) -> Iterator[None]:
    """Set whether `fusable` functions run compiled. Compiled code does not support double backward."""
    token = _is_fusion_enabled.set(enabled)
    try:
        yield
    finally:
        _is_fusion_enabled.reset(token)


def _use_persistent_cache() -> None:
    """Keep compiled code beside the downloads, unless the user chose a directory. A job's $TMPDIR ends with the job."""
    from torch._inductor.runtime.cache_dir_utils import cache_dir, default_cache_dir

    if cache_dir() == default_cache_dir():
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(get_cache_directory() / "compiled")


@cache
def _compile_function[**Parameters, Result](function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    _use_persistent_cache()
    compiled = torch.compile(function, fullgraph=True, dynamic=False)
    return torch._dynamo.config.patch(recompile_limit=RECOMPILE_LIMIT)(compiled)


def fusable[**Parameters, Result](function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Decorate `function` to run compiled while fusion is enabled.

    It must not sample random numbers, because compiled code uses a different random stream.
    """

    @wraps(function)
    def wrapper(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        should_compile = not torch.compiler.is_compiling() and _is_fusion_enabled.get()
        return (_compile_function(function) if should_compile else function)(*args, **kwargs)

    return wrapper


class ValidatedFusion:
    """Calls `function` with fusion enabled, provided that this matches the eager result on the first batch.

    Batches other than the largest so far run eagerly, since they would need another compilation.

    Args:
        function: Maps tensors with a common batch axis to one output row per sample.
        task: Its name in the log.
        eager_sample_count: The number of samples to process before compiling, for a job of unknown length.
    """

    def __init__(self, function: Callable[..., Tensor], task: str, eager_sample_count: float = 0) -> None:
        self.function, self.task, self.remaining_eager_count = function, task, eager_sample_count
        self.batch_size = 0
        self.is_valid: bool | None = None

    def __call__(self, *inputs: Tensor) -> Tensor:
        with set_fusion_enabled(bool(self.is_valid) and len(inputs[0]) == self.batch_size):
            outputs = self.function(*inputs)
        self.remaining_eager_count -= len(outputs)
        if self.is_valid is None and len(outputs) >= self.batch_size:
            self.batch_size = len(outputs)
            self.is_valid = self._validate(inputs, outputs) if self.remaining_eager_count < 0 else None
        return outputs

    def _validate(self, inputs: tuple[Tensor, ...], expected: Tensor) -> bool:
        try:
            with set_fusion_enabled(True):
                actual = self.function(*inputs)
        # A compiler or a driver can raise any exception, and the eager function needs neither.
        except Exception as error:
            log.warning("%s runs without compilation: %s", self.task, " ".join(str(error).split())[:300])
            return False
        cosine = torch.cosine_similarity(actual.flatten(1).double(), expected.flatten(1).double()).min().item()
        report, mode = (log.info, "compiled") if cosine >= MIN_COSINE else (log.warning, "without compilation")
        report("%s runs %s: the lowest cosine between compiled and eager outputs is %.6f", self.task, mode, cosine)
        return cosine >= MIN_COSINE
