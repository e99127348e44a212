"""Compares a stage with its CPU result, and times it in each execution mode and against its baselines."""

import gc
import re
import sys
from dataclasses import replace

import torch

from checks.profile import profile_workload
from checks.report import CheckResult
from fixtures import Fixtures
from synthfaces.core.runtime import Runtime
from timing import WorkloadFactory, import_stage, time_workloads

TRAINING_STAGES = ("idnet_step", "recognizer_training")
COMPILED_STAGES = (*TRAINING_STAGES, "embedding_r50", "embedding_r100", "synthesis")
MIN_SECONDS = 1.5
MIN_ROUNDS = 3
# Images per second of the authors' own code on an H200, where it is faster than our implementation of it.
# docs/results.md has the method. They apply to the H100 too, which has the same processor.
HOPPER_PEER_RATES = {"idnet_step": ("official code, as recorded", 123), "synthesis": ("NVIDIA's, as recorded", 1774)}


def _measure_rate(prepare: WorkloadFactory, runtime: Runtime, tiny: bool, profile: list[str] | None = None) -> float:
    """Time one workload alone, because three GANs with their CUDA graphs exceed the memory of most GPUs."""
    if not tiny:
        gc.collect()
        torch.cuda.empty_cache()
    workload = prepare(runtime)
    timing = time_workloads({"": workload}, *((0, 1) if tiny else (MIN_SECONDS, MIN_ROUNDS)))[""]
    print(f"first round: {workload.item_count / timing.rates[0]:.1f} s")
    if profile is not None:
        profile += profile_workload(workload)
    return timing.rate


def check_stage(name: str, fixtures: Fixtures, with_profile: bool = False) -> CheckResult:
    """Check that the stage `name` agrees with the CPU in fp32, and return the agreement and the measured rates."""
    stage, runtime = import_stage(name), fixtures.runtime
    benchmark = stage.create_benchmark(fixtures, stage.INPUT_SIZES.agreement)
    # Creating the fixtures may have trained a generator, which enables cuDNN's autotuner.
    torch.backends.cudnn.benchmark = False
    compute_result = benchmark.probe or (lambda runtime: benchmark.prepare(runtime).run())
    agreement = benchmark.compute_agreement(compute_result(runtime), compute_result(fixtures.reference_runtime))
    print(f"agreement with the CPU in fp32: {agreement:.5f}")
    if not agreement >= benchmark.min_agreement:
        raise AssertionError(f"{name}: the agreement must be at least {benchmark.min_agreement}; got {agreement}")

    if not fixtures.tiny:
        benchmark = stage.create_benchmark(fixtures, stage.INPUT_SIZES.gpu)
    torch.backends.cudnn.benchmark = name in TRAINING_STAGES
    modes = {"default": runtime}
    if name in COMPILED_STAGES and runtime.device.type == "cuda":
        modes = {"eager": replace(runtime, graphs=False), "graph": runtime, "default": replace(runtime, compiled=True)}
        if name not in TRAINING_STAGES:
            del modes["graph"]
    result: CheckResult = {"input": benchmark.description, "agreement": agreement, "baselines": {}, "profile": []}
    for mode, mode_runtime in modes.items():
        profile = result["profile"] if with_profile and mode == "default" else None
        result[mode] = _measure_rate(benchmark.prepare, mode_runtime, fixtures.tiny, profile)
        print(f"{mode}: {result[mode]:,.1f} items/s")
    for baseline, prepare in benchmark.baselines.items():
        try:
            result["baselines"][baseline] = rate = _measure_rate(prepare, runtime, fixtures.tiny)
            print(f"{baseline}: {rate:,.1f} items/s, ratio {result['default'] / rate:.2f}")
        except ModuleNotFoundError as error:
            print(f"skipping {baseline}: {error}", file=sys.stderr)
    if name in HOPPER_PEER_RATES and not fixtures.tiny and re.search(r"\bH[12]00\b", runtime.describe()):
        result["baselines"].update([HOPPER_PEER_RATES[name]])
    return result
