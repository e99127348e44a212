"""Times the stages that each CPU optimization affects, with and without it.

python benchmarks/speedups.py [NAME ...]
"""

import sys
import tempfile
import time
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

from fixtures import Fixtures
from synthfaces.core.runtime import Runtime
from timing import Workload, import_stage

ROUNDS = 5


class Optimization(NamedTuple):
    """An optimization's item count by stage, and the arguments of `mock.patch` that disable it."""

    item_counts: dict[str, int]
    patch_target: str
    replacement: Any


OPTIMIZATIONS = {
    "Winograd": Optimization(
        {"embedding_r50": 16, "recognizer_training": 16}, "synthfaces.core.runtime.WinogradMode", nullcontext
    ),
    "bf16 screening": Optimization(
        {"audit_search": 2000}, "synthfaces.evaluation.neighbours.supports_bf16_screening", lambda _: False
    ),
}


def measure_cpu_seconds(workload: Workload) -> float:
    """Return the CPU time of one run, which other load on the machine hardly affects."""
    start_time = time.process_time()
    workload.run()
    return time.process_time() - start_time


def main(fixtures: Fixtures) -> None:
    for name in sys.argv[1:] or OPTIMIZATIONS:
        optimization = OPTIMIZATIONS[name]
        # Winograd convolutions are used only on CPUs without bf16.
        runtime = replace(fixtures.runtime, bf16=False) if name == "Winograd" else fixtures.runtime
        for stage, count in optimization.item_counts.items():
            workload, rounds = import_stage(stage).create_benchmark(fixtures, count).prepare(runtime), []
            for _ in range(1 + ROUNDS):
                with patch(optimization.patch_target, optimization.replacement):
                    disabled = measure_cpu_seconds(workload)
                rounds.append((disabled, measure_cpu_seconds(workload)))
            disabled, enabled = map(min, zip(*rounds[1:], strict=True))
            print(f"{name}, {stage}: {disabled:.2f} s without, {enabled:.2f} s with, ratio {disabled / enabled:.2f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        main(Fixtures(Path(directory), Runtime.create("cpu")))
