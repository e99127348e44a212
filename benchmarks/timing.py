"""Describes the benchmark of a stage, and times it against its baselines in alternating rounds."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from statistics import median
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from synthfaces.core.runtime import Runtime

STAGES = (
    "align", "idnet_step", "synthesis", "recognizer_training", "embedding_r50", "embedding_r100",
    "dlib_judge", "pca_fr", "serfiq", "error_rates", "audit_search",
)  # fmt: skip
MAX_ROUNDS = 8


class InputSizes(NamedTuple):
    """A stage's item counts: for the comparison with the CPU, for two CPU timings, and for the GPU timing."""

    agreement: int
    small: int
    large: int
    gpu: int


class Workload(NamedTuple):
    """A function to time.

    Attributes:
        item_count: The number of items that one call of `run` processes.
        run: Does the work and returns its result.
        get_excluded_seconds: Returns the time of the last call that is amortized over later steps.
    """

    item_count: int
    run: Callable[[], Any]
    get_excluded_seconds: Callable[[], float] = lambda: 0.0


WorkloadFactory = Callable[[Runtime], Workload]


@dataclass
class StageBenchmark:
    """The library's implementation of a stage and its baselines, on one input.

    Attributes:
        description: The input, for result tables.
        prepare: Sets up the library's workload.
        baselines: The setup function of each baseline, by name. `TARGET_RATIO` refers to the first.
        compute_agreement: Returns the similarity of two results, which is 1 if they are equal.
        min_agreement: The lowest agreement that passes.
        probe: For a workload with a random result, computes a deterministic one to compare precisions and devices.
        flops_per_item: The floating-point operations that a direct implementation needs for one item.
    """

    description: str
    prepare: WorkloadFactory
    baselines: Mapping[str, WorkloadFactory]
    compute_agreement: Callable[[Any, Any], float]
    min_agreement: float
    probe: Callable[[Runtime], Any] | None = None
    flops_per_item: float | None = None


@dataclass
class Timing:
    """A workload's items per second in each round, and its last result."""

    rates: list[float] = field(default_factory=list)
    result: Any = None

    @property
    def rate(self) -> float:
        """The median rate. The first round warms up the caches, and counts only if it is the only one."""
        return median(self.rates[1:] or self.rates)


def import_stage(name: str) -> ModuleType:
    """Import the module of a stage in `STAGES`."""
    return import_module(f"stages.{name}")


def read_clock() -> float:
    """Wait for queued CUDA kernels, and return the time in seconds."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def time_workloads(workloads: Mapping[str, Workload], min_seconds: float, min_rounds: int = 1) -> dict[str, Timing]:
    """Run `workloads` in alternation, so that drift in the machine's speed affects all of them equally.

    Stops once both `min_seconds` and `min_rounds` are reached, or after MAX_ROUNDS.
    """
    timings, start_time = {name: Timing() for name in workloads}, read_clock()
    for round_count in range(1, MAX_ROUNDS + 1):
        for name, workload in workloads.items():
            run_start = read_clock()
            timings[name].result = workload.run()
            seconds = read_clock() - run_start - workload.get_excluded_seconds()
            timings[name].rates.append(workload.item_count / seconds)
        if round_count >= min_rounds and read_clock() - start_time > min_seconds:
            break
    return timings


@cache
def measure_peak_flops(runtime: Runtime) -> float:
    """Return the highest FLOP/s that a matrix product or a convolution reaches in the dtype of `runtime`."""
    dtype = torch.bfloat16 if runtime.bf16 else torch.float32
    # On a GPU, the CPU's sizes would finish too quickly to time.
    matrix_size, batch_size = (8192, 512) if runtime.device.type == "cuda" else (2048, 8)
    matrix = torch.randn(matrix_size, matrix_size, device=runtime.device, dtype=dtype)
    images, weight = (
        matrix.new_empty(shape).normal_().contiguous(memory_format=torch.channels_last)
        for shape in [(batch_size, 256, 32, 32), (256, 256, 3, 3)]
    )
    workloads = {
        "matmul": Workload(2 * matrix_size**3, lambda: matrix @ matrix),
        "conv2d": Workload(2 * batch_size * 32**2 * weight.numel(), lambda: torch.conv2d(images, weight, padding=1)),
    }
    return max(max(timing.rates) for timing in time_workloads(workloads, 2, 3).values())


def count_flops(function: Callable[[], Any]) -> float:
    """Return the floating-point operations in one call of `function`."""
    with FlopCounterMode(display=False) as counter:
        function()
    return counter.get_total_flops()


def count_forward_flops(recognizer: nn.Module) -> float:
    """Return the floating-point operations in the forward pass of one 112 px crop."""
    return count_flops(lambda: recognizer.eval()(torch.zeros(1, 3, 112, 112)))


def compute_min_cosine(actual: np.ndarray, expected: np.ndarray) -> float:
    """Return the lowest cosine between corresponding rows of two (N, D) arrays, truncated to the shorter one."""
    actual, expected = actual[: len(expected)].astype(float), expected[: len(actual)].astype(float)
    products = (actual * expected).sum(axis=1)
    return float((products / np.linalg.norm(actual, axis=1) / np.linalg.norm(expected, axis=1)).min())


def compute_equal_fraction(actual: Any, expected: Any) -> float:
    """Return the fraction of indices at which two sequences are equal."""
    return float(np.mean([first == second for first, second in zip(actual, expected, strict=True)]))
