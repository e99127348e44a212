"""Times each stage against its baselines, and writes results/bench.csv. docs/results.md describes the method."""

import argparse
import os
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from fixtures import Fixtures
from synthfaces.core.runtime import Runtime
from timing import STAGES, StageBenchmark, Workload, WorkloadFactory, import_stage, measure_peak_flops, time_workloads

LIBRARY = "ours"
LIBRARY_FP32 = "ours in fp32"
MIN_ROUNDS = 4


def _prepare_baselines(baselines: Mapping[str, WorkloadFactory], runtime: Runtime) -> Iterator[tuple[str, Workload]]:
    for name, prepare in baselines.items():
        try:
            yield name, prepare(runtime)
        except ModuleNotFoundError as error:
            print(f"skipping {name}: {error}", file=sys.stderr)


def run_benchmark(benchmark: StageBenchmark, runtime: Runtime, min_seconds: float) -> Iterator[dict[str, Any]]:
    """Yield a result row for each installed baseline. The baselines run in fp32, as published."""
    fp32_runtime, baselines = runtime.with_fp32(), dict(_prepare_baselines(benchmark.baselines, runtime))
    workloads = {LIBRARY: benchmark.prepare(runtime), LIBRARY_FP32: benchmark.prepare(fp32_runtime), **baselines}
    timings = time_workloads(workloads, min_seconds, MIN_ROUNDS)
    for name in baselines or [LIBRARY_FP32]:
        library, baseline, flops = timings[LIBRARY], timings[name], benchmark.flops_per_item
        probe = benchmark.probe
        results = (probe(runtime), probe(fp32_runtime)) if probe else (library.result, baseline.result)
        yield {
            "input": benchmark.description,
            "device": runtime.describe(),
            "baseline": name,
            "ratio": library.rate / baseline.rate,
            "ratio_fp32": timings[LIBRARY_FP32].rate / baseline.rate,
            # The ratio that a direct implementation would reach at the device's peak FLOP/s.
            "limit": flops and measure_peak_flops(runtime) / flops / baseline.rate,
            "per_second": library.rate,
            "baseline_per_second": baseline.rate,
            "agreement": benchmark.compute_agreement(*results),
            "rounds": len(library.rates),
        }


def print_rows(rows: list[dict[str, Any]]) -> None:
    """Print result rows as a table."""
    print(pd.DataFrame(rows).drop(columns="device").to_string(index=False, float_format="{:.4g}".format), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"by default all: {', '.join(STAGES)}")
    parser.add_argument("--photos", type=Path, help="a directory of .jpg files to align instead of generated scenes")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--seconds", type=float, default=12, help="repeat the rounds until this time has elapsed")
    parser.add_argument("--out", type=Path, default=Path("results/bench.csv"), help="the output file")
    args = parser.parse_args()
    if unknown_stages := set(args.stages) - set(STAGES):
        parser.error(f"unknown stage: {', '.join(unknown_stages)}")
    if args.photos and not any(args.photos.rglob("*.jpg")):
        parser.error(f"--photos: {args.photos} contains no .jpg file")

    args.out.parent.mkdir(parents=True, exist_ok=True)
    runtime, rows = Runtime.create(threads=args.threads), []
    print(f"{runtime.describe()}; peak of {measure_peak_flops(runtime) / 1e9:.0f} GFLOP/s")
    with tempfile.TemporaryDirectory() as directory:
        fixtures = Fixtures(Path(directory), runtime, image_directory=args.photos)
        for name in args.stages or STAGES:
            stage = import_stage(name)
            for count in stage.INPUT_SIZES.small, stage.INPUT_SIZES.large:
                results = run_benchmark(stage.create_benchmark(fixtures, count), runtime, args.seconds)
                print_rows(new_rows := [{"stage": name, **row, "target": stage.TARGET_RATIO} for row in results])
                rows += new_rows
                pd.DataFrame(rows).to_csv(args.out, index=False, float_format="%.5g")


if __name__ == "__main__":
    main()
