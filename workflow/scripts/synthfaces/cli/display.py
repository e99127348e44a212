"""Formats text, tables and quantities for the terminal, and displays the progress and the outcome of a run."""

import os
import re
import signal
import textwrap
import threading
import time
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

from synthfaces.cli.estimates import TimingHistory
from synthfaces.cli.jobs import JobStatus, RunState, TrackedJob, WorkflowStage, group_by_stage
from synthfaces.cli.paths import RESULTS_DIRECTORY
from synthfaces.core.errors import format_count
from synthfaces.core.tables import Summary
from synthfaces.privacy.outcomes import FOUND, INCONCLUSIVE, NO, NO_SIGN, PARTLY, UNCHECKED, YES

LINE_WIDTH = 100

REFRESH_SECONDS = 1
# Bounds on the interval between lines in a pipe.
MIN_INTERVAL_SECONDS = 60
MAX_INTERVAL_SECONDS = 1800
MAX_FAILED_JOBS = 3
MAX_ERROR_LINES = 10
MAX_WARNINGS = 8
EXIT_INTERRUPTED = 128 + signal.SIGINT


def escape_control_characters(text: str) -> str:
    """Escape unprintable characters, which a terminal would interpret if a file name contained them."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def print_lines(lines: Iterable[str], stream: TextIO | None = None) -> None:
    """Print escaped `lines` to `stream`, by default stdout."""
    for line in lines:
        print(escape_control_characters(line), file=stream, flush=True)


def wrap_text(text: str, indent: str = "", max_lines: int | None = None) -> list[str]:
    """Wrap `text` to `LINE_WIDTH`. Words are never split, so that paths can be copied."""
    return textwrap.wrap(
        text, LINE_WIDTH, initial_indent=indent, subsequent_indent=indent,
        break_long_words=False, break_on_hyphens=False, max_lines=max_lines, placeholder=" ...",
    )  # fmt: skip


def truncate_lines(lines: Sequence[str], max_lines: int, indent: str = "") -> list[str]:
    """Return at most `max_lines` lines. If any are omitted, the last line gives their count."""
    if len(lines) <= max_lines:
        return list(lines)
    return [*lines[: max_lines - 1], f"{indent}and {len(lines) - max_lines + 1:,} more"]


def format_table(rows: Sequence[Sequence[str]], right_aligned: Container[int] = ()) -> list[str]:
    """Return one line per row, with aligned columns. `right_aligned` holds column indices."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    specs = [f"{'>' if index in right_aligned else '<'}{width}" for index, width in enumerate(widths)]
    return ["  ".join(map(format, row, specs)).rstrip() for row in rows]


def format_names(names: Iterable[str], max_count: int = 3) -> str:
    """Join the first `max_count` distinct, non-empty names, and count the rest."""
    distinct = list(dict.fromkeys(filter(None, names)))
    omitted_count = len(distinct) - max_count
    return ", ".join(distinct[:max_count]) + (f" and {omitted_count:,} more" if omitted_count > 0 else "")


def format_duration(seconds: float) -> str:
    """Format `seconds` in seconds, minutes, hours or days."""
    for unit, unit_seconds, limit in ("s", 1, 90), ("min", 60, 90), ("h", 3600, 72):
        if seconds < unit_seconds * limit:
            return f"{seconds / unit_seconds:.{1 if unit == 'h' else 0}f} {unit}"
    return f"{seconds / 86400:.0f} days"


def format_bytes(byte_count: float) -> str:
    """Format `byte_count` in MB or GB."""
    if byte_count < 1e9:
        return f"{byte_count / 1e6:.0f} MB" if byte_count >= 1e6 else "<1 MB"
    return f"{byte_count / 1e9:,.1f} GB"


def format_path(path: Path) -> str:
    """Return `path` relative to the working directory if it is inside it, and otherwise unchanged."""
    return os.fspath(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def _format_running_job(job: TrackedJob) -> str:
    name, event = job.subject or job.rule, job.read_progress()
    return f"{name} ({event.task}: {event.fraction:.0%}, {format_duration(event.remaining)} left)" if event else name


def format_running_stages(state: RunState) -> dict[WorkflowStage, str]:
    """Return one line for each stage that has a running job."""
    lines = {}
    for stage, jobs in group_by_stage(state.scheduled_jobs).items():
        if running := [_format_running_job(job) for job in jobs if job.status is JobStatus.RUNNING]:
            done_count = sum(job.status is JobStatus.DONE for job in jobs)
            lines[stage] = f"{stage.name:<8} {done_count}/{len(jobs)}  {format_names(running)}"
    return lines


class ProgressDisplay:
    """Shows a run's progress on `stream`. Failures appear at once, since other jobs may run for hours.

    A terminal is redrawn in place. Any other stream gets a line when a stage starts or a job fails, and otherwise at
    doubling intervals, up to `max_lines` in total.
    """

    def __init__(self, stream: TextIO, state: RunState, history: TimingHistory, max_lines: int | None = None) -> None:
        self.stream, self.state, self.history, self.max_lines = stream, state, history, max_lines
        self.is_terminal = stream.isatty() and os.environ.get("TERM") != "dumb"
        self.reported: set[WorkflowStage | TrackedJob] = set()
        self.line_count, self.last_report_time = 0, 0.0

    def _format_total(self, elapsed: float) -> str:
        if not self.state.jobs:
            return "Building the job graph"
        done_count = len(self.state.get_jobs(JobStatus.DONE))
        line = f"{done_count} of {len(self.state.scheduled_jobs)} jobs done, {format_duration(elapsed)} gone"
        if not self.state.cores:
            return line
        cost = self.history.estimate_remaining(self.state.jobs, self.state.cores)
        return f"{line}, {cost.qualifier} {format_duration(cost.seconds)} left{cost.omission_note}"

    def redraw(self, lines: list[str]) -> None:
        """Replace the previous lines on a terminal. Lines are clipped, since a wrapped one would not be erased."""
        if self.is_terminal:
            width = (os.get_terminal_size(self.stream.fileno()).columns or 80) - 1
            erase = f"\x1b[{self.line_count}F\x1b[J" if self.line_count else ""
            self.stream.write(erase + "".join(f"{escape_control_characters(line)[:width]}\n" for line in lines))
            self.stream.flush()
            self.line_count = len(lines)

    def update(self, elapsed: float) -> None:
        """Show the state at `elapsed` seconds after the start of the run."""
        stages = format_running_stages(self.state)
        failed_jobs = [job for job in self.state.get_jobs(JobStatus.FAILED) if job not in self.reported]
        lines = [": ".join([f"{job.title} failed", *job.read_error()[:1]]) for job in failed_jobs]
        if self.is_terminal:
            self.redraw([*lines[:MAX_FAILED_JOBS], *stages.values(), self._format_total(elapsed)])
            return
        # With `max_lines`, the interval is unbounded, so that the lines last for days.
        interval = max(MIN_INTERVAL_SECONDS, self.last_report_time)
        interval = interval if self.max_lines else min(interval, MAX_INTERVAL_SECONDS)
        if stages.keys() - self.reported or (stages and elapsed - self.last_report_time >= interval):
            lines.append(" | ".join([self._format_total(elapsed), *stages.values()]))
            self.last_report_time = elapsed
        self.reported |= {*stages, *failed_jobs}
        print_lines(lines := lines[: self.max_lines and self.max_lines - self.line_count], self.stream)
        self.line_count += len(lines)


@contextmanager
def display_progress(stream: TextIO, state: RunState, history: TimingHistory, max_lines: int | None) -> Iterator[None]:
    """Update a `ProgressDisplay` from a background thread while the context is active."""
    display = ProgressDisplay(stream, state, history, max_lines)
    start_time, stop_event = time.monotonic(), threading.Event()

    def refresh_until_stopped() -> None:
        # The run continues if its terminal or pipe is closed.
        with suppress(OSError):
            while not stop_event.wait(REFRESH_SECONDS):
                display.update(time.monotonic() - start_time)
            display.redraw([])

    (thread := threading.Thread(target=refresh_until_stopped, daemon=True)).start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()


def format_warnings(state: RunState) -> list[str]:
    """Return the distinct warnings of the finished jobs, up to `MAX_WARNINGS` lines."""
    return truncate_lines([f"Warning: {warning}" for warning in dict.fromkeys(state.job_warnings)], MAX_WARNINGS)


def format_failure(state: RunState, run_log: Path | None = None, max_jobs: int = MAX_FAILED_JOBS) -> list[str]:
    """Explain why a run did not finish, for up to `max_jobs` failed jobs. `run_log` holds Snakemake's output."""
    if state.interrupted:
        return ["Interrupted. Run the same command to resume."]
    if state.snakemake_errors and not state.jobs:
        return state.snakemake_errors
    default_cause = "The job logged no error. See Snakemake's output."
    if state.job_killed:
        default_cause = "The job was killed, probably out of memory. Lower --cores to run fewer jobs at once."
    failed_jobs = state.get_jobs(JobStatus.FAILED)
    lines = [] if failed_jobs else list(state.snakemake_errors)
    for job in failed_jobs[:max_jobs]:
        cause = truncate_lines(job.read_error(), MAX_ERROR_LINES) or [default_cause]
        lines += [f"Failed: {job.title}", *(f"  {line}" for line in cause)]
        lines += [f"  Log: {format_path(job.log)}"] if job.log.exists() else []
    if omitted_jobs := failed_jobs[max_jobs:]:
        lines.append(f"Also failed: {format_names(job.title for job in omitted_jobs)}")
    return lines + ([f"Snakemake's output: {format_path(run_log)}"] if run_log else [])


def format_headline(outcome: str, dataset: str) -> str:
    """Return the first line of a verdict on `dataset`."""
    preposition = {NO_SIGN: " in", FOUND: " in", INCONCLUSIVE: ""}[outcome]
    return f"{outcome.upper()}{preposition} {dataset}"


def format_status(verdict: Summary) -> str:
    """Return the status in the gate's `verdict`, and how many identities may be shared."""
    passed = f"{verdict['passed_identities']:,} of {format_count(verdict['identities'], 'identity', 'identities')}"
    sharing = {
        YES: f"{passed} may be shared",
        PARTLY: f"only {passed} may be shared",
        UNCHECKED: f"{passed} let through by privacy.allow_unchecked",
        NO: "nothing may be shared",
    }[verdict["may_be_shared"]]
    chance = f" (chance withholds about {verdict['chance_withheld']:.0%})"
    return f"{verdict['status'].upper()}, {sharing}{chance if verdict['passed_images'] and verdict['power'] else ''}"


def format_reason(verdict: Summary, results_directory: Path, indent: str = "") -> list[str]:
    """Return the reason and remedy in `verdict`, with their paths rewritten to `results_directory`."""
    text = f"Because {verdict['reason']}. {verdict['remedy']}"
    return wrap_text(re.sub(rf"\b{RESULTS_DIRECTORY}/", lambda _: f"{format_path(results_directory)}/", text), indent)
