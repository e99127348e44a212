"""Time and disk estimates for jobs, from the timings of earlier jobs on this machine."""

import json
import math
import platform
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from synthfaces.cli.jobs import STAGES, JobStatus, TrackedJob
from synthfaces.core.hashing import hash_value
from synthfaces.core.progress import read_progress_events
from synthfaces.core.tables import read_summary
from synthfaces.io.downloads import get_cache_directory
from synthfaces.io.sources.files import walk_directory
from synthfaces.io.sources.text_tables import is_image_name
from synthfaces.methods import Method, ModelMethod
from synthfaces.study import resources
from synthfaces.study.jobs import JobSpec
from synthfaces.study.settings import Study
from synthfaces.study.user_files import BUILTIN_PATHS, resolve_config_path

# Settings that change the number of images that a job processes, but not the cost per image.
COUNT_SETTINGS = {"epochs", "steps", "identities", "images_per_identity", "count"}
# The time to start Python and import the libraries.
DEFAULT_STARTUP_SECONDS = 4
MAX_STARTUP_SECONDS = 10
# An estimate is rough if its image count differs from the record's by this factor or more.
MAX_RELIABLE_SCALE = 5


@cache
def _count_directory_images(directory: Path) -> int:
    return sum(is_image_name(name) for name, _ in walk_directory(directory))


def count_source_images(path: str) -> int:
    """Count a directory exactly, since the rules' estimate from its subdirectories can be 50 times too high."""
    source = Path(resolve_config_path(path)).absolute()
    return (
        _count_directory_images(source) if path not in BUILTIN_PATHS and source.is_dir() else 0
    ) or resources.estimate_source_size(path)


def _get_cost_settings(method: Method) -> list[object]:
    """Select integer settings, such as depths and resolutions. Learning rates and loss weights do not affect cost."""
    integers = {key: value for key, value in method if isinstance(value, int) and key not in COUNT_SETTINGS}
    return [method.method, getattr(method, "weights", None), integers]


def get_workload(study: Study, rule: str, wildcards: Mapping[str, str], spec: JobSpec | None) -> tuple[str, float]:
    """Return a job's workload key and image count. `spec` is None for a job that runs no method."""
    judge = study.recognizers.get(wildcards.get("judge") or wildcards.get("name", ""))
    methods = [spec.method, *(used for used in spec.methods.values() if isinstance(used, ModelMethod))] if spec else []
    settings = [_get_cost_settings(method) for method in [*methods, judge] if method is not None]
    key = hash_value([rule, settings, wildcards.get("download"), study.device, study.precision])
    if spec and "section" in wildcards:
        return key, max(
            1, spec.method.count_images_seen(resources.estimate_training_size(study, spec.method, count_source_images))
        )
    return key, max(1, resources.estimate_job_size(study, wildcards, count_source_images))


class TimingRecord(NamedTuple):
    """One line of the history file, whose keys are these fields. `kind` is the workload key, and `size` in bytes."""

    kind: str
    images: float
    threads: int
    start_seconds: float
    work_seconds: float
    size: int


class CostEstimate(NamedTuple):
    """The expected cost of one or more jobs."""

    seconds: float
    output_bytes: float
    # Whether most of the time comes from defaults, or from records of a very different size.
    is_rough: bool
    # False if a training was omitted because it has no record.
    is_complete: bool = True

    @property
    def qualifier(self) -> str:
        return "roughly" if self.is_rough else "about"

    @property
    def omission_note(self) -> str:
        return "" if self.is_complete else ", plus training"


class TimingHistory:
    """The timings of finished jobs. Each host has its own file, which contains no names or paths."""

    def __init__(self) -> None:
        self.file = get_cache_directory().absolute() / f"rates-{platform.node()}.jsonl"
        self.records: dict[str, dict[float, TimingRecord]] = {}
        with suppress(OSError):
            for line in self.file.read_bytes().splitlines():
                # A full disk may have truncated a line.
                with suppress(ValueError, TypeError):
                    self._add_record(TimingRecord(**json.loads(line)))

    def _add_record(self, record: TimingRecord) -> None:
        # The inner dict is replaced, since the display thread may be iterating over it.
        self.records[record.kind] = self.records.get(record.kind, {}) | {record.images: record}

    def record_job(self, job: TrackedJob, seconds: float) -> None:
        """Store that `job` took `seconds`. I/O errors are ignored, so a read-only cache cannot fail a run."""
        with suppress(OSError):
            task_seconds = sum(event.elapsed for event in read_progress_events(job.log) if event.fraction >= 1)
            work_seconds = min(seconds, max(task_seconds, seconds - MAX_STARTUP_SECONDS))
            startup_seconds = round(seconds - work_seconds, 1)
            if job.stage == STAGES["train"]:
                # Only the summary includes the time before a resume.
                work_seconds = max(work_seconds, read_summary(job.outputs["summary"]).get("seconds") or 0)
            paths = [path for output in job.outputs.values() for path in [output, *output.rglob("*")]]
            size = sum(path.stat().st_size for path in paths if path.is_file())
            record = TimingRecord(
                job.workload_key, job.image_count, job.threads, startup_seconds, round(work_seconds, 1), size
            )
            self._add_record(record)
            self.file.parent.mkdir(parents=True, exist_ok=True)
            with self.file.open("a") as stream:
                stream.write(json.dumps(record._asdict()) + "\n")

    def estimate_job(self, job: TrackedJob) -> CostEstimate:
        """Scale the record that is nearest in image count, or else the defaults of the job's stage."""
        stage = job.stage
        if records := self.records.get(job.workload_key):
            record = min(records.values(), key=lambda record: abs(math.log(job.image_count / record.images)))
            scale = job.image_count / record.images if stage.scales_with_images else 1
            seconds = record.start_seconds + record.work_seconds * scale * record.threads / job.threads
            # The size of a model does not depend on the length of its training.
            output_bytes = record.size * (1 if stage == STAGES["train"] else scale)
            return CostEstimate(seconds, output_bytes, not 1 / MAX_RELIABLE_SCALE < scale < MAX_RELIABLE_SCALE)
        if stage.seconds_per_image is None:
            return CostEstimate(0, 0, is_rough=True, is_complete=False)
        seconds = DEFAULT_STARTUP_SECONDS + stage.seconds_per_image * job.image_count / job.threads
        return CostEstimate(seconds, stage.bytes_per_image * job.image_count, is_rough=True)

    def estimate_remaining(self, jobs: Sequence[TrackedJob], cores: int) -> CostEstimate:
        """Estimate the unfinished `jobs`, given in topological order.

        The time is the larger of two lower bounds: the total work divided by `cores`, and the critical path.
        """
        end_times: dict[TrackedJob, float] = {}
        core_seconds, rough_core_seconds, output_bytes, is_complete = 0.0, 0.0, 0.0, True
        for job in (job for job in jobs if job.status in (JobStatus.PENDING, JobStatus.RUNNING)):
            cost, is_running = self.estimate_job(job), job.status is JobStatus.RUNNING
            if is_running and (event := job.read_progress()):
                cost = CostEstimate(event.remaining, cost.output_bytes, is_rough=False)
            elif cost.is_complete:
                cost = cost._replace(seconds=max(1, cost.seconds - is_running * (time.monotonic() - job.start_time)))
            end_times[job] = cost.seconds + max((end_times.get(other, 0) for other in job.dependencies), default=0)
            core_seconds += cost.seconds * job.threads
            rough_core_seconds += cost.seconds * job.threads * cost.is_rough
            output_bytes += cost.output_bytes
            is_complete &= cost.is_complete
        seconds = max([core_seconds / cores, *end_times.values()])
        return CostEstimate(seconds, output_bytes, 2 * rough_core_seconds > core_seconds, is_complete)
