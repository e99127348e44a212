"""The `synthfaces plan` command."""

import shutil
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from tempfile import TemporaryFile

from synthfaces.cli.allocation import BYTES_PER_TRAINING, sum_allocations
from synthfaces.cli.display import (
    format_bytes,
    format_duration,
    format_failure,
    format_names,
    format_table,
    print_lines,
    truncate_lines,
    wrap_text,
)
from synthfaces.cli.estimates import TimingHistory
from synthfaces.cli.jobs import RunState, TrackedJob, group_by_stage
from synthfaces.cli.placeholders import Assumptions, use_placeholders
from synthfaces.cli.rates import MEASURED_HARDWARE
from synthfaces.cli.run import create_runner
from synthfaces.cli.runner import ACTION_OPTIONS, redirect_output
from synthfaces.core.errors import StudyError, format_count

MAX_CHANGED_SETTINGS = 5
MAX_REASONS_PER_STAGE = 2
# Snakemake's dry run would otherwise limit each job of a cluster to one thread.
CLUSTER_CORES = 1024
# As in slurm/config.yaml.
CLUSTER_JOBS = 100


def _format_stage_reasons(jobs: list[TrackedJob]) -> list[str]:
    """Return why the `jobs` of one stage run: their own reasons first, then the stages that they depend on."""
    subjects_by_reason = defaultdict(list)
    for job in jobs:
        subjects_by_reason[job.reason].append(job.subject)
    upstream = group_by_stage([other for job in jobs for other in job.dependencies if other.stage != job.stage])
    default = f"after {format_names(stage.name for stage in upstream) if 0 < len(upstream) <= 3 else 'other jobs'}"
    return [
        ": ".join(filter(None, [format_names(sorted(subjects_by_reason[reason])), reason or default]))
        for reason in sorted(subjects_by_reason, key=lambda reason: (not reason, reason))[:MAX_REASONS_PER_STAGE]
    ]


def _format_stage_table(
    jobs: list[TrackedJob], headings: list[str], format_cells: Callable[[list[TrackedJob]], list[str]]
) -> list[str]:
    """Return a row for each stage, with the columns `headings` that `format_cells` fills from the stage's jobs."""
    rows = [["stage", "jobs", *headings, "what and why"]]
    for stage, stage_jobs in group_by_stage(jobs).items():
        first_reason, *other_reasons = _format_stage_reasons(stage_jobs)
        rows.append([stage.name, f"{len(stage_jobs):,}", *format_cells(stage_jobs), first_reason])
        rows += [[*[""] * (len(headings) + 2), reason] for reason in other_reasons]
    return ["", *format_table(rows, right_aligned=range(1, len(headings) + 2)), ""]


def _format_hours(hours: float, marker: str = "") -> str:
    if hours < 0.05:
        return "<0.1" if hours else "0"
    return f"{marker}{hours:,.{1 if hours < 10 else 0}f}"


def _format_allocation_cells(jobs: list[TrackedJob]) -> list[str]:
    total = sum_allocations(jobs)
    hours = (_format_hours(value, "~" * total.is_rough) for value in (total.gpu_hours, total.core_hours))
    return [*hours, format_bytes(total.memory_bytes), format_bytes(total.disk_bytes)]


def _format_allocation(jobs: list[TrackedJob]) -> list[str]:
    """Return the allocation of `jobs`, and its basis."""
    total, basis = sum_allocations(jobs), "No measured rate applies to these jobs."
    if total.measured_gpu_hours:
        hours = _format_hours(total.measured_gpu_hours)
        basis = f"{hours} GPU hours follow from rates measured on {MEASURED_HARDWARE}; the rest is unmeasured."
    return [
        f"Allocation: {_format_hours(total.gpu_hours)} GPU hours, {_format_hours(total.core_hours)} core hours, "
        f"{format_bytes(total.memory_bytes)} of memory for the largest job, {format_bytes(total.disk_bytes)} of disk.",
        basis,
    ]


def _format_training_time(job: TrackedJob) -> str:
    return f"{job.subject} {'' if job.allocation.is_measured else '~'}{format_duration(job.allocation.seconds)}"


def _format_local_plan(jobs: list[TrackedJob], cores: int, history: TimingHistory, free_bytes: int) -> list[str]:
    def format_cells(stage_jobs: list[TrackedJob]) -> list[str]:
        if not (cost := history.estimate_remaining(stage_jobs, cores)).seconds:
            return ["?", "?"]
        marker = ">" if not cost.is_complete else "~" if cost.is_rough else ""
        return [marker + format_duration(cost.seconds), format_bytes(cost.output_bytes)]

    lines, total = _format_stage_table(jobs, ["time", "disk"], format_cells), history.estimate_remaining(jobs, cores)
    lines.append(
        f"In all: {total.qualifier} {format_duration(total.seconds)} on {format_count(cores, 'core')}"
        f"{total.omission_note}, and {total.qualifier} {format_bytes(total.output_bytes).lstrip('<')} to write, "
        f"with {format_bytes(free_bytes)} free."
    )
    if total.output_bytes > free_bytes:
        lines.append("Warning: the outputs may not fit on the disk.")
    if any(format_cells(stage_jobs)[0].startswith("~") for stage_jobs in group_by_stage(jobs).values()):
        lines.append("~ is a rough estimate, since this machine has not yet run such jobs at this size.")
    if unknown := [job for job in jobs if not history.estimate_job(job).is_complete]:
        longest_first = sorted(unknown, key=lambda job: (-job.allocation.seconds, job.subject))
        hardware = "GPUs" if any(job.allocation.gpu_count for job in unknown) else "CPUs"
        times = format_names(map(_format_training_time, longest_first))
        lines.append(f"? is a training that this machine has not run. On a cluster's {hardware}: {times}")
    return lines + _format_allocation(jobs)


def _format_cluster_plan(jobs: list[TrackedJob], free_bytes: int) -> list[str]:
    lines = _format_stage_table(jobs, ["GPU h", "core h", "memory", "disk"], _format_allocation_cells)
    lines += [
        *_format_allocation(jobs),
        "~ marks a time that mostly comes from the jobs' time requests. Queueing is not included.",
        f"Disk includes decoded images and {format_bytes(BYTES_PER_TRAINING)} per training, but no sources.",
    ]
    if trainings := sorted((job for job in jobs if job.rule == "train"), key=lambda job: -job.allocation.seconds):
        lines.append(f"Longest trainings: {format_names(map(_format_training_time, trainings))}")
    if sum_allocations(jobs).disk_bytes > free_bytes:
        lines.append(f"Warning: the outputs may not fit on this disk, which has {format_bytes(free_bytes)} free.")
    return lines


def format_plan(state: RunState, history: TimingHistory, free_bytes: int) -> list[str]:
    """Return the plan for the dry run `state`: changed settings, a row for each stage, and the totals."""
    if not (jobs := state.scheduled_jobs):
        return ["Everything is up to date."]
    lines = [f"{len(jobs):,} of {format_count(len(state.jobs), 'job')} would run."]
    if changes := [line for change in state.changed_settings for line in wrap_text(change, "  ", max_lines=1)]:
        lines += ["Changed since the last finished run:", *truncate_lines(changes, MAX_CHANGED_SETTINGS, "  ")]
    if state.cores:
        return lines + _format_local_plan(jobs, state.cores, history, free_bytes)
    return lines + _format_cluster_plan(jobs, free_bytes)


def _format_assumptions(assumptions: Assumptions) -> list[str]:
    lines = wrap_text(f"Missing: {format_names(assumptions.missing_paths)}") if assumptions.missing_paths else []
    if counts := ", ".join(f"{name}={count}" for name, count in assumptions.image_counts.items()):
        lines += wrap_text(f"Assumed image counts, which --images NAME=N sets: {counts}")
    return [*lines, "This sizes the whole study on a cluster, and ignores any existing results."]


def plan_study(snakemake_args: list[str], image_counts: Mapping[str, int]) -> int:
    """Print which jobs would run and why, with their time, disk and allocation. Return the exit status.

    Args:
        image_counts: The sizes to assume, as for `use_placeholders`.
    """
    runner = create_runner(snakemake_args)
    if actions := runner.get_enabled_options(ACTION_OPTIONS):
        raise StudyError(f"--{actions[0].replace('_', '-')} is not supported by plan; pass it to synthfaces run")
    options = runner.options
    options.dryrun = True
    with use_placeholders(options, image_counts) as assumptions:
        if assumptions and runner.state.cores:
            runner.state.cores, options.cores, options.jobs = None, None, CLUSTER_JOBS
        if not runner.state.cores:
            options.cores = options.cores or CLUSTER_CORES
        with TemporaryFile() as file, redirect_output(file):
            runner.run_tracked()
    if not runner.state.succeeded:
        print_lines(format_failure(runner.state), sys.stderr)
        return 1
    results = runner.results_directory
    free_bytes = shutil.disk_usage(next(filter(Path.exists, [results, *results.parents]))).free
    lines = [f"Plan for {runner.title}", *(_format_assumptions(assumptions) if assumptions else [])]
    print_lines([*lines, *format_plan(runner.state, runner.history, free_bytes)])
    return 0
