"""The state of a run: its jobs, their stages and their status. Independent of Snakemake."""

import time
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import NamedTuple

from synthfaces.core.progress import ProgressEvent, read_progress_events
from synthfaces.study.retries import read_root_error

# The log of a long training has megabytes, and is polled every second.
LOG_TAIL_BYTES = 4000

JobStatus = Enum("JobStatus", "UP_TO_DATE PENDING RUNNING DONE FAILED")


class WorkflowStage(NamedTuple):
    """A group of rules that is displayed as one, with default costs for jobs that have no timing record."""

    name: str
    rules: str = ""
    # For small networks on one CPU core. None where any default would mislead.
    seconds_per_image: float | None = 0.001
    bytes_per_image: float = 100
    scales_with_images: bool = True


STAGES = {
    stage.name: stage
    for stage in [
        WorkflowStage("prepare", "withdraw download unpack unpack_more", 0, 0, scales_with_images=False),
        WorkflowStage("import", "import_benchmark read_supplied", 0.015, 12_000),
        WorkflowStage("train", "train", None),
        WorkflowStage("sample", "make_dataset make_edits gather_dataset", 0.02, 20_000),
        WorkflowStage("measure", "measure gather_measures apply_filter score_quality", 0.02),
        WorkflowStage("embed", "embed gather_embeddings select_embeddings", 0.01, 2048),
        WorkflowStage(
            "audit",
            "survey calibrate inspect_pictures gather_inspections search audit benchmark_overlap resemblance gate",
            0.005,
            800,
        ),
        WorkflowStage("evaluate", "metric separability realism verify groups symface", 0.0005, 1000),
        WorkflowStage("release", "release export_onnx export_pairs", 0.005, 20_000),
        WorkflowStage("report", "tables figures private_figures report", 0, 0, scales_with_images=False),
    ]
}
# One rule makes every dataset, so there the method determines the stage.
METHOD_STAGES = {"imported": STAGES["import"], "gated": STAGES["audit"]}


def get_stage(rule: str, method: str = "") -> WorkflowStage:
    """Return the stage of a job of `rule` that runs `method`. An unlisted rule is a stage of its own."""
    stages = (stage for stage in STAGES.values() if rule in stage.rules.split())
    return METHOD_STAGES.get(method) or next(stages, WorkflowStage(rule))


@dataclass(frozen=True)
class JobAllocation:
    """The expected use of a cluster by one job."""

    seconds: float = 0
    # Whether `seconds` comes from a measured rate.
    is_measured: bool = False
    gpu_count: int = 0
    core_count: int = 1
    memory_bytes: float = 0
    output_bytes: float = 0
    # The decoded images that a training reads, by dataset and side length.
    decoded_bytes: dict[tuple[str, int], float] = field(default_factory=dict)


@dataclass(eq=False)
class TrackedJob:
    """One job of a run. Its paths are absolute, since Snakemake changes the working directory."""

    rule: str
    stage: WorkflowStage
    # The name of the dataset or model that it processes.
    subject: str = ""
    status: JobStatus = JobStatus.PENDING
    outputs: dict[str | int, Path] = field(default_factory=dict)
    log: Path = Path()
    # Why it must run. Empty if the only reason is that its dependencies run.
    reason: str = ""
    dependencies: list["TrackedJob"] = field(default_factory=list)
    # Jobs with equal keys have the same cost per image.
    workload_key: str = ""
    image_count: float = 1
    threads: int = 1
    # Set only in a dry run.
    allocation: JobAllocation = field(default_factory=JobAllocation)
    start_time: float = 0
    # Why the cluster rejected or stopped it. The log may then be that of an earlier run.
    cluster_error: str = ""
    will_retry: bool = False

    @property
    def title(self) -> str:
        return f"{self.stage.name} {self.subject or self.rule}"

    def read_progress(self) -> ProgressEvent | None:
        """Return the latest event of an unfinished task, with `remaining` reduced by the age of the log."""
        with suppress(OSError):
            if (events := read_progress_events(self.log, LOG_TAIL_BYTES)) and events[-1].fraction < 1:
                age = int(time.time() - self.log.stat().st_mtime)
                return events[-1]._replace(remaining=max(1, events[-1].remaining - age))
        return None

    def read_error(self) -> list[str]:
        """Return the lines of the cluster's error, or else of the job's own."""
        return self.cluster_error.splitlines() or read_root_error(self.log)


def group_by_stage(jobs: list[TrackedJob]) -> dict[WorkflowStage, list[TrackedJob]]:
    """Group `jobs` by stage, in the order of `STAGES`. Unlisted stages come last."""
    groups: dict[WorkflowStage, list[TrackedJob]] = {stage: [] for stage in STAGES.values()}
    for job in jobs:
        groups.setdefault(job.stage, []).append(job)
    return {stage: group for stage, group in groups.items() if group}


@dataclass
class RunState:
    """The jobs of a run, in topological order, and its outcome so far."""

    jobs: list[TrackedJob] = field(default_factory=list)
    # None on a cluster.
    cores: int | None = 1
    # Differences from the settings of the last run that wrote its tables.
    changed_settings: list[str] = field(default_factory=list)
    job_warnings: list[str] = field(default_factory=list)
    snakemake_errors: list[str] = field(default_factory=list)
    succeeded: bool = False
    interrupted: bool = False
    # Whether any job's process received SIGKILL.
    job_killed: bool = False

    @property
    def scheduled_jobs(self) -> list[TrackedJob]:
        """The jobs that were out of date when the run started."""
        return [job for job in self.jobs if job.status is not JobStatus.UP_TO_DATE]

    def get_jobs(self, status: JobStatus) -> list[TrackedJob]:
        """Return the jobs with `status`."""
        return [job for job in self.jobs if job.status is status]

    def get_completed_jobs(self, rule: str) -> list[TrackedJob]:
        """Return the jobs of `rule` whose outputs are current, and never one with stale outputs."""
        return [job for job in self.jobs if job.rule == rule and job.status in (JobStatus.UP_TO_DATE, JobStatus.DONE)]
