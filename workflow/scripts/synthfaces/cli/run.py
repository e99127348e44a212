"""The `synthfaces run` command."""

import sys
import time
from pathlib import Path

from synthfaces.cli.display import (
    EXIT_INTERRUPTED,
    format_duration,
    format_failure,
    format_headline,
    format_path,
    format_reason,
    format_status,
    format_table,
    format_warnings,
    print_lines,
)
from synthfaces.cli.jobs import RunState, TrackedJob
from synthfaces.cli.paths import RELEASE_CARD, RELEASE_README, is_audit_directory
from synthfaces.cli.runner import ACTION_OPTIONS, OUTPUT_OPTIONS, SnakemakeRunner
from synthfaces.core.errors import StudyError, format_count
from synthfaces.core.tables import read_summary


def create_runner(snakemake_args: list[str]) -> SnakemakeRunner:
    """Return the runner of a study. Raises StudyError if its results directory is that of an audit."""
    runner = SnakemakeRunner(snakemake_args)
    if is_audit_directory(runner.results_directory):
        raise StudyError(
            f"{runner.results_directory} contains the results of `synthfaces audit`, which a study must not share. "
            "Move that directory, or pass another --directory."
        )
    return runner


def format_verdicts(state: RunState, results_directory: Path) -> list[str]:
    """Return the current verdicts of the gate, sorted by dataset."""
    verdicts = [read_summary(job.outputs["summary"]) for job in state.get_completed_jobs("gate")]
    lines = []
    for verdict in sorted(verdicts, key=lambda verdict: verdict["dataset"]):
        # An unfiltered dataset has a verdict only so that the report can show what its filter rejected.
        if "@" not in verdict["dataset"]:
            lines += [format_headline(verdict["outcome"], verdict["dataset"]), f"  {format_status(verdict)}"]
            lines += format_reason(verdict, results_directory, "  ")
    return lines


def _describe_release(job: TrackedJob) -> tuple[str, str]:
    if read_summary(job.outputs[0] / RELEASE_CARD)["release"]["images"]:
        return f"Release {job.subject}:", format_path(job.outputs[0])
    return f"Nothing released of {job.subject}:", f"{format_path(job.outputs[0] / RELEASE_README)} says why"


def format_output_paths(state: RunState) -> list[str]:
    """Return a table of the current releases, tables, reports and lists of withheld images."""
    paths = [("Tables:", job.outputs[0].parent) for job in state.get_completed_jobs("tables")]
    for job in state.get_completed_jobs("report"):
        paths += [("Report:", job.outputs["public"]), ("Private report:", job.outputs["private"])]
    paths += {("Withheld pictures:", job.outputs["withheld"].parent) for job in state.get_completed_jobs("gate")}
    releases = map(_describe_release, state.get_completed_jobs("release"))
    return format_table([*releases, *((label, format_path(path)) for label, path in paths)])


def run_study(snakemake_args: list[str], show_snakemake: bool) -> int:
    """Run a study, and print its warnings, verdicts and output paths. Return the exit status."""
    start_time, runner = time.monotonic(), create_runner(snakemake_args)
    if runner.options.quiet is not None or runner.get_enabled_options(ACTION_OPTIONS + OUTPUT_OPTIONS):
        return 0 if runner.run_untracked() else 1
    run_log, state = runner.run_with_progress(show_snakemake), runner.state
    if not state.succeeded:
        print_lines([*format_warnings(state), *format_failure(state, run_log)], sys.stderr)
        return EXIT_INTERRUPTED if state.interrupted else 1
    job_count, duration = len(state.scheduled_jobs), format_duration(time.monotonic() - start_time)
    lines = [f"Ran {format_count(job_count, 'job')} in {duration}." if job_count else "Everything is up to date."]
    for section in format_warnings(state), format_verdicts(state, runner.results_directory), format_output_paths(state):
        lines += ["", *section] if section else []
    print_lines(lines)
    return 0
