"""Runs Snakemake in this process, and tracks the run through its log events.

In-process execution keeps the signal handling and the locking of plain `snakemake`.
"""

import ast
import io
import logging
import os
import re
import shutil
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stderr, suppress
from graphlib import TopologicalSorter
from pathlib import Path
from subprocess import CalledProcessError
from typing import IO, Any, TextIO

from snakemake.cli import args_to_api, parse_args, parse_cores
from snakemake.exceptions import LockException
from snakemake.logging import logger
from snakemake_interface_logger_plugins.common import LogEvent

from synthfaces.cli.allocation import estimate_job_allocation
from synthfaces.cli.display import display_progress
from synthfaces.cli.estimates import TimingHistory, get_workload
from synthfaces.cli.fork_server import fork_local_jobs
from synthfaces.cli.jobs import JobStatus, RunState, TrackedJob, get_stage
from synthfaces.cli.paths import ARCHIVED_TABLES, CONFIG_FILE, RESULTS_DIRECTORY, RUN_LOG_TEMPLATE, get_workflow_root
from synthfaces.core.errors import StudyError
from synthfaces.core.hashing import hash_library
from synthfaces.core.progress import read_log_messages
from synthfaces.study.jobs import build_job_spec
from synthfaces.study.ownership import load_record
from synthfaces.study.paths import STUDY_FINGERPRINT, UNFILTERED, get_fingerprint_file
from synthfaces.study.settings import Study
from synthfaces.study.user_files import check_config_file

# With any of these options, Snakemake does something other than run the jobs.
ACTION_OPTIONS = (
    "touch", "lint", "list_target_rules", "list_rules", "print_compilation", "containerize", "report", "reporter",
    "generate_unit_tests", "dag", "rulegraph", "filegraph", "d3dag", "unlock", "cleanup_metadata", "conda_cleanup_envs",
    "conda_create_envs_only", "list_conda_envs", "cleanup_shadow", "container_cleanup_images", "list_changes",
    "list_input_changes", "list_params_changes", "list_untracked", "summary", "detailed_summary", "archive",
    "delete_all_output", "delete_temp_output", "immediate_submit",
)  # fmt: skip
# These options request Snakemake's own output.
OUTPUT_OPTIONS = "dryrun", "debug", "debug_dag", "verbose", "printshellcmds", "logger"
SUBJECT_WILDCARDS = "dataset", "name", "gallery", "benchmark", "corpus"
# As reported by Python and by a shell.
SIGKILL_RETURN_CODES = -signal.SIGKILL, 128 + signal.SIGKILL
LOCKED_MESSAGE = "The study is already running. If it was killed instead, first run: synthfaces run --unlock"


def describe_reason(reason: Any) -> str:
    """Summarize Snakemake's `Reason` for a job. Return "" if the job runs only because its dependencies do."""
    if reason.forced:
        return "was interrupted, or is forced"
    if change := reason.params_changed:
        is_upgrade = repr(hash_library()) in change.only_new
        return "synthfaces has changed" if is_upgrade else "settings or method have changed"
    if file := min(map(str, reason.updated_input - reason.updated_input_run), default=None):
        if file == STUDY_FINGERPRINT or file.startswith(get_fingerprint_file("verdicts", "")):
            return "the inputs of a verdict have changed"
        is_stamp = Path(file).is_relative_to(Path(STUDY_FINGERPRINT).parent)
        return "the source's files have changed" if is_stamp else f"{file} has changed"
    if reason.input_changed:
        return "its list of inputs has changed"
    return "not made yet" if reason.missing_output else ""


def _diff_settings(old: Any, new: Any, key_path: str) -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from _diff_settings(old.get(key), new.get(key), f"{key_path}.{key}".lstrip("."))
    elif isinstance(old, dict) or isinstance(new, dict):
        yield f"{key_path}: {'added' if isinstance(new, dict) else 'removed'}"
    elif old != new:
        values = ("null" if value is None else str(value).removesuffix(".0") for value in (old, new))
        yield f"{key_path}: {' -> '.join(values)}"


def find_changed_settings(recorded_params: list[str], settings: dict[str, Any]) -> list[str]:
    """Compare `settings` with the study among `recorded_params`, Snakemake's reprs of the last tables job's params."""
    for param in recorded_params:
        with suppress(ValueError, SyntaxError):
            if isinstance(old_settings := ast.literal_eval(param), dict) and "datasets" in old_settings:
                return list(_diff_settings(old_settings, settings, ""))
    return []


def archive_tables(tables_directory: Path) -> None:
    """Copy the tables for `synthfaces compare`. The copy is named by their mtime, so a retried run adds no other."""
    if files := list(tables_directory.glob("*.csv")):
        modified = time.localtime(max(file.stat().st_mtime for file in files))
        archive = tables_directory.with_name(ARCHIVED_TABLES) / time.strftime("%Y-%m-%d_%H%M%S", modified)
        (record := load_record(tables_directory.parent)).save_pending()
        if record.find_foreign_files([archive]):
            return
        record.claim_path(archive, "|".join(re.escape(file.name) for file in files))
        archive.mkdir(parents=True, exist_ok=True)
        for file in files:
            shutil.copy2(file, archive)
        shutil.copystat(tables_directory, archive)
        record.record_files(archive)


def _convert_job(job: Any, study: Study) -> TrackedJob:
    rule, wildcards = job.rule.name, dict(job.wildcards_dict or {})
    spec = build_job_spec(study, wildcards) if hasattr(job.rule.params, "cache_key") else None
    subject = next((wildcards[key] for key in SUBJECT_WILDCARDS if key in wildcards), "").removesuffix(UNFILTERED)
    # The wildcards of these two kinds of job contain digests.
    if spec and wildcards.get("section") == "warm_starts":
        subject = f"warm start on {spec.method.train_on}"
    elif "download" in wildcards:
        subject = wildcards["download"].partition("-")[2]
    outputs = {key: Path(str(file)).resolve() for key, file in [*enumerate(job.output), *job.output.items()]}
    stage = get_stage(rule, spec.method.method if spec else "")
    tracked = TrackedJob(rule, stage, subject, JobStatus.UP_TO_DATE, outputs)
    if job.dag.needrun(job):
        tracked.status, tracked.reason = JobStatus.PENDING, describe_reason(job.dag.reason(job))
        tracked.threads, tracked.log = job.threads, Path(str(job.log[0])).resolve()
        tracked.workload_key, tracked.image_count = get_workload(study, rule, wildcards, spec)
        if job.dag.workflow.dryrun:
            tracked.allocation = estimate_job_allocation(study, tracked, wildcards, spec, dict(job.resources.items()))
    return tracked


def _is_caused_by_sigkill(error: BaseException | None) -> bool:
    if isinstance(error, CalledProcessError):
        return error.returncode in SIGKILL_RETURN_CODES
    return error is not None and _is_caused_by_sigkill(error.__context__)


class RunTracker(logging.Filter):
    """Updates a `RunState` from the events of Snakemake's logger plug-in interface.

    It is a filter because plug-in handlers run later, on another thread, whereas the tables must be archived before
    a job deletes them. No `LogEvent` lists pending or up-to-date jobs, so the rules log one record with the `dag`.
    """

    def __init__(self, state: RunState, history: TimingHistory) -> None:
        super().__init__()
        self.state, self.history = state, history
        self.jobs_by_id: dict[int, TrackedJob] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        match vars(record):
            case {"dag": dag}:
                self._load_dag(dag)
            case {"event": LogEvent.JOB_INFO, "jobid": job_id} if job := self.jobs_by_id.get(job_id):
                job.start_time, job.status = time.monotonic(), JobStatus.RUNNING
                job.cluster_error, job.will_retry = "", False
            case {"event": LogEvent.JOB_FINISHED, "job_id": job_id} if job := self.jobs_by_id.get(job_id):
                # On a cluster, the duration would include queueing and describe another machine.
                if self.state.cores:
                    self.history.record_job(job, time.monotonic() - job.start_time)
                warnings = read_log_messages(job.log, logging.WARNING)
                self.state.job_warnings += [f"{job.title}: {warning}" for warning in warnings]
                job.status = JobStatus.DONE
            # `restrict_slurm_retries` logs this before the JOB_ERROR of a SLURM job.
            case {"cluster_error": error, "will_retry": retry, "jobid": job_id} if job := self.jobs_by_id.get(job_id):
                job.cluster_error, job.will_retry = error, retry
            case {"event": LogEvent.JOB_ERROR, "jobid": job_id} if job := self.jobs_by_id.get(job_id):
                job.status = JobStatus.PENDING if job.will_retry else JobStatus.FAILED
            case {"event": LogEvent.ERROR, "exception": LockException.__name__}:
                self.state.snakemake_errors.append(LOCKED_MESSAGE)
            case _ if record.levelno >= logging.ERROR:
                self.state.snakemake_errors += str(record.msg).splitlines()
                # Snakemake logs an exception while it handles it.
                self.state.job_killed |= _is_caused_by_sigkill(sys.exception())
        return True

    def _load_dag(self, dag: Any) -> None:
        workflow, study = dag.workflow, dag.workflow.globals["study"]
        jobs = {
            job: _convert_job(job, study) for job in TopologicalSorter(dag.dependencies).static_order() if job.output
        }
        for job, tracked in jobs.items():
            tracked.dependencies = [jobs[dependency] for dependency in dag.dependencies[job] if dag.needrun(dependency)]
            if tracked.rule == "tables" and tracked.status is JobStatus.PENDING:
                recorded_params = workflow.persistence.params(job.output[0]) or []
                self.state.changed_settings = find_changed_settings(recorded_params, study.model_dump(mode="json"))
                if not workflow.dryrun:
                    archive_tables(tracked.outputs[0])
        self.state.cores = workflow.resource_settings.cores if self.state.cores else None
        self.state.jobs = list(jobs.values())
        if not workflow.dryrun:
            self.jobs_by_id = {dag.jobid(job): tracked for job, tracked in jobs.items()}


@contextmanager
def redirect_output(file: IO[bytes]) -> Iterator[TextIO]:
    """Redirect stdout and stderr of this process and its children to `file`. Yields the original stderr."""
    originals = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}

    def replace_descriptors(targets: dict[int, int]) -> None:
        sys.stdout.flush()
        sys.stderr.flush()
        for descriptor, target in targets.items():
            os.dup2(target, descriptor)

    replace_descriptors(dict.fromkeys(originals, file.fileno()))
    try:
        with open(originals[2], "w", errors="backslashreplace", closefd=False) as stderr:
            yield stderr
    finally:
        replace_descriptors(originals)
        for descriptor in originals.values():
            os.close(descriptor)


class SnakemakeRunner:
    """One invocation of the installed workflow with Snakemake's command line `arguments`.

    Raises:
        StudyError: If a config file is missing or is not valid YAML.
    """

    def __init__(self, arguments: list[str]) -> None:
        snakefile = get_workflow_root() / "workflow" / "Snakefile"
        try:
            # The parser announces the workflow profile on stderr.
            with redirect_stderr(io.StringIO()) as stderr:
                self.parser, self.options = parse_args([*arguments, "--snakefile", str(snakefile)])
        except SystemExit:
            print(*stderr.getvalue().splitlines()[-1:], file=sys.stderr)
            raise
        directory = Path(self.options.directory or ".")
        config_files = self.options.configfile or list(filter(Path.exists, [directory / CONFIG_FILE]))
        # Snakemake would reject invalid YAML first, without the line number.
        for file in config_files:
            if not file.is_file():
                raise StudyError(f"config file {file} does not exist")
            check_config_file(file)
        self.options.configfile = [file.absolute() for file in config_files]
        if not (self.options.cores or self.options.jobs):
            self.options.cores = parse_cores("all")
        self.title = " and ".join(map(str, config_files)) or "the demo"
        self.results_directory = (directory / RESULTS_DIRECTORY).resolve()
        self.state = RunState(cores=1 if self.options.executor in (None, "local") else None)
        self.history = TimingHistory()

    def get_enabled_options(self, names: tuple[str, ...]) -> list[str]:
        """Return those of the option `names` that are set."""
        return [name for name in names if getattr(self.options, name)]

    def run_untracked(self) -> bool:
        """Run Snakemake with `self.options`. Return True on success."""
        # Rules call `python`, which must be this installation's interpreter.
        os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
        # A cluster's login node runs only a few small jobs.
        with fork_local_jobs() if self.options.executor in (None, "local") else nullcontext():
            return bool(args_to_api(self.options, self.parser))

    def run_tracked(self) -> None:
        """Run Snakemake, and keep `self.state` up to date."""
        logger.addFilter(tracker := RunTracker(self.state, self.history))
        # Snakemake handles SIGINT and SIGTERM without an event. The wakeup descriptor observes them passively.
        reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        previous_descriptor = signal.set_wakeup_fd(writer)
        try:
            # The Snakefile exits after logging why it rejects a config.
            with suppress(KeyboardInterrupt, SystemExit):
                self.state.succeeded = self.run_untracked()
        finally:
            logger.removeFilter(tracker)
            signal.set_wakeup_fd(previous_descriptor)
            os.close(writer)
            with open(reader, "rb") as signals:
                self.state.interrupted = not {signal.SIGINT, signal.SIGTERM}.isdisjoint(signals.read() or b"")

    def run_with_progress(self, show_snakemake: bool, max_lines: int | None = None) -> Path | None:
        """Run Snakemake with a progress display of at most `max_lines` in a pipe.

        Returns:
            The file with Snakemake's output, or None if `show_snakemake` prints that output instead of the display.
        """
        if show_snakemake:
            self.run_tracked()
            return None
        # It may name real identities, so it is stored with the results, where `forget` finds it.
        run_log = self.results_directory / time.strftime(RUN_LOG_TEMPLATE)
        run_log.parent.mkdir(parents=True, exist_ok=True)
        with (
            run_log.open("ab") as file,
            redirect_output(file) as stderr,
            display_progress(stderr, self.state, self.history, max_lines),
        ):
            self.run_tracked()
        return run_log
