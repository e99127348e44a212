"""Checks the library on a GPU, without Snakemake, an installation or network access.

Runs a small study from raw images to an audit, and trains and resumes the generator and the recognizer. Each stage must
agree with its CPU result, and be faster than its baselines. A baseline whose package is missing is skipped.
"""

import argparse
import gc
import logging
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "workflow/scripts"))

import torch

from checks.gate import check_gate
from checks.report import CheckResult, render_markdown
from checks.stage import TRAINING_STAGES, check_stage
from checks.study import check_study
from checks.training import TRAINERS, check_resume, check_training
from fixtures import Fixtures
from synthfaces.core import fusion, resampling
from synthfaces.core.progress import log
from synthfaces.core.runtime import Runtime
from synthfaces.evaluation import tensor_search
from synthfaces.training import static_step
from timing import STAGES

CHECKS: dict[str, Callable[[Fixtures], CheckResult | None]] = {
    "study": check_study,
    "gate": check_gate,
    **{f"train_{name}": partial(check_training, name) for name in TRAINERS},
    **{f"resume_{name}": partial(check_resume, name) for name in TRAINERS},
    **{name: partial(check_stage, name) for name in STAGES},
}
# Parts for an allocation of 8 minutes each.
PARTS = {
    "pipeline": [name for name in CHECKS if name not in STAGES],
    "training": list(TRAINING_STAGES),
    "inference": [name for name in STAGES if name not in TRAINING_STAGES],
}
# The modules that validate an optimization at run time, and log a warning if they fall back to a slower path.
SELF_VALIDATING_MODULES = [
    module.__name__.rpartition(".")[2] for module in (static_step, resampling, fusion, tensor_search)
]


class FallbackDetector(logging.Handler):
    """Prints the log records of `SELF_VALIDATING_MODULES`, and sets `has_fallback` on a warning."""

    has_fallback = False

    def emit(self, record: logging.LogRecord) -> None:
        if record.module in SELF_VALIDATING_MODULES:
            print(record.getMessage())
            self.has_fallback |= record.levelno >= logging.WARNING


def list_faster_baselines(measurements: CheckResult) -> list[str]:
    """Return the baselines of a check against which the library's ratio is under 1."""
    return [name for name, rate in measurements.get("baselines", {}).items() if rate > measurements["default"]]


def run_check(name: str, fixtures: Fixtures, with_profile: bool = False) -> CheckResult:
    """Run a check of `CHECKS`. Return its measurements with its `outcome`, `seconds` and GPU memory in `gigabytes`."""
    # A training leaves cuDNN's autotuner enabled. In a study, no other job would share its process.
    torch.backends.cudnn.benchmark = False
    if is_cuda := fixtures.runtime.device.type == "cuda":
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    start_time, detector, measurements = time.monotonic(), FallbackDetector(), {}
    log.addHandler(detector)
    try:
        measurements = (check_stage(name, fixtures, with_profile) if name in STAGES else CHECKS[name](fixtures)) or {}
        outcome = "FAILED to use a speed-up" if detector.has_fallback else "passed"
        # The rates of tiny networks are mostly overhead.
        if not fixtures.tiny and (faster_baselines := list_faster_baselines(measurements)):
            outcome = f"FAILED: slower than {' and '.join(faster_baselines)}"
    except ModuleNotFoundError as error:
        outcome = f"left out: {error}"
    except Exception:
        traceback.print_exc()
        outcome = "FAILED"
    log.removeHandler(detector)
    gigabytes = torch.cuda.max_memory_reserved() / 1e9 if is_cuda else 0
    return {"outcome": outcome, "seconds": time.monotonic() - start_time, "gigabytes": gigabytes, **measurements}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checks", nargs="*", metavar="CHECK", help=f"by default all: {', '.join(PARTS | CHECKS)}")
    parser.add_argument("--profile", action="store_true", help="add each stage's slowest kernels and functions")
    parser.add_argument("--tiny", action="store_true", help="use tiny networks, and the CPU if there is no GPU")
    parser.add_argument("--out", type=Path, default=Path("results/gpu_check.md"), help="the output file")
    args = parser.parse_args()
    if unknown_checks := set(args.checks) - set(PARTS | CHECKS):
        parser.error(f"unknown check: {', '.join(unknown_checks)}")
    if not args.tiny and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device; --tiny runs on the CPU")

    args.out.parent.mkdir(parents=True, exist_ok=True)
    log.setLevel(logging.INFO)
    core_count = 1 if args.tiny else min(16, len(os.sched_getaffinity(0)))
    runtime, results = Runtime.create(threads=core_count, share=True), dict[str, CheckResult]()
    print(machine := f"{runtime.describe()}; {core_count} CPU core(s); torch {torch.__version__}")
    with tempfile.TemporaryDirectory() as directory:
        fixtures = Fixtures(Path(directory), runtime, args.tiny)
        for name in [name for selected in args.checks or PARTS for name in PARTS.get(selected, [selected])]:
            print(f"\n{name}", flush=True)
            results[name] = run_check(name, fixtures, args.profile)
            args.out.write_text(render_markdown(machine, results), "utf-8")
    print(f"\n{render_markdown(machine, results)}\nWrote this report to {args.out}.")
    sys.exit(any(result["outcome"].startswith("FAILED") for result in results.values()))


if __name__ == "__main__":
    main()
