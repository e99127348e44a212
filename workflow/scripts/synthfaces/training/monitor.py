"""Monitoring of a running training: progress, curves, non-finite losses, and the CPU load of other processes."""

import math
import os
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING

import pandas as pd
import torch
from torch import Tensor

from synthfaces.core.errors import StudyError
from synthfaces.core.progress import Progress, log

if TYPE_CHECKING:
    from synthfaces.training.events import EventLog

CURVE_POINT_COUNT = 100
MAX_STEPS_BETWEEN_CHECKS = 200
PREVIEW_INTERVAL_SECONDS = 60
# Long enough to ignore a short burst of load, because the thread count affects floating-point rounding.
LOAD_INTERVAL_SECONDS = 5
# A busy process takes at least half a core from our threads. A load below this many cores is ignored.
LOAD_TOLERANCE = 0.35


@dataclass(frozen=True)
class LiveView:
    """The directory for a running training's curves and previews, and the function that plots the curves.

    Attributes:
        writes_events: Whether the directory also gets them as TensorBoard events.
    """

    directory: Path
    plot_curves: Callable[[pd.DataFrame, Path], None]
    writes_events: bool = False


class TrainingMonitor:
    """Averages the metrics of each step into curves, and writes curves and previews at intervals.

    Args:
        task: Name of the training in progress messages.
        total_steps: The training's length.
        batch_size: Images per step, over all ranks.
        view: Where curves and previews are written.
        save_preview: Writes a preview image to a path.
        start_step: Number of steps that a resumed checkpoint has completed.
        curves: The curve points of those steps.
    """

    def __init__(
        self,
        task: str,
        total_steps: int,
        batch_size: int,
        view: LiveView,
        save_preview: Callable[[Path], None],
        start_step: int = 0,
        curves: Sequence[dict[str, float]] = (),
    ) -> None:
        self.task, self.total_steps, self.batch_size = task, total_steps, batch_size
        self.view, self.save_preview, self.curves = view, save_preview, list(curves)
        self.interval = min(math.ceil(total_steps / CURVE_POINT_COUNT), MAX_STEPS_BETWEEN_CHECKS)
        self.progress = Progress(task, total_steps * batch_size, done=start_step * batch_size)
        self.previous_seconds = curves[-1]["seconds"] if curves else 0.0
        self.pending_metrics: list[tuple[int, str, Tensor]] = []
        self.checked_metrics: dict[str, list[float]] = defaultdict(list)
        self.last_preview_time = time.monotonic()
        view.directory.mkdir(parents=True, exist_ok=True)
        for stale_path in () if start_step else view.directory.glob("samples-[0-9][0-9][0-9]-percent.jpg"):
            stale_path.unlink()
        self.event_log: EventLog | None = None
        self.last_event_percent: int | None = None
        if self.curves:
            self._update_events()

    def close(self) -> None:
        """Close the event file."""
        if self.event_log:
            self.event_log.close()

    def _update_events(self) -> None:
        """Write the last curve point. The first call writes all points, and replaces the events of earlier attempts."""
        if self.event_log:
            self.event_log.write_point(self.curves[-1])
        elif self.view.writes_events:
            from synthfaces.training.events import EventLog

            self.event_log = EventLog(self.view.directory, self.curves)

    def record_step(self, step: int, metrics: Mapping[str, Tensor], **schedule: float) -> None:
        """Record a step's 0-d `metrics`. They stay on the device until the next curve point."""
        self.pending_metrics += [(step, name, value.detach()) for name, value in metrics.items()]
        is_last_step = step + 1 == self.total_steps
        if not is_last_step and (step + 1) % self.interval:
            return
        self.check_finite()
        means = {name: fmean(values) for name, values in self.checked_metrics.items()}
        self.checked_metrics.clear()
        image_count, seconds = (step + 1) * self.batch_size, self.previous_seconds + self.progress.elapsed
        self.curves.append({"images": image_count, "seconds": seconds, **means, **schedule})
        self._update_events()
        self.progress.advance(image_count - self.progress.done, ", ".join(f"{k} {v:.3g}" for k, v in means.items()))
        if is_last_step or time.monotonic() - self.last_preview_time > PREVIEW_INTERVAL_SECONDS:
            self._update_view(image_count)

    def check_finite(self) -> None:
        """Copy the pending metrics to the host in one transfer. Raise StudyError for the first non-finite one."""
        pending, self.pending_metrics = self.pending_metrics, []
        values = torch.stack([value.float() for _, _, value in pending]).tolist() if pending else []
        for (step, name, _), value in zip(pending, values, strict=True):
            if not math.isfinite(value):
                raise StudyError(
                    f"{self.task}: the term '{name}' became {value} at step {step + 1} of {self.total_steps}. "
                    "Try a lower learning_rate, or precision: fp32."
                )
            self.checked_metrics[name].append(value)

    def _update_view(self, image_count: int) -> None:
        curves = pd.DataFrame(self.curves)
        curves.to_csv(self.view.directory / "curves.csv", index=False)
        self.view.plot_curves(curves, self.view.directory / "curves.png")
        # Rounding to 2% bounds the number of preview files.
        percent = 2 * (50 * image_count // self.progress.total)
        self.save_preview(preview_path := self.view.directory / f"samples-{percent:03d}-percent.jpg")
        if self.event_log and percent != self.last_event_percent and preview_path.exists():
            self.event_log.write_preview(preview_path, self.curves[-1])
            self.last_event_percent = percent
        self.last_preview_time = time.monotonic()


def get_external_cpu_seconds(cores: set[int]) -> float:
    """Return the CPU time that other processes have used on `cores`, from an arbitrary origin."""
    names, ticks = {f"cpu{core}" for core in cores}, 0
    for name, *columns in map(str.split, Path("/proc/stat").read_text().splitlines()):
        # User, nice and system time.
        ticks += sum(map(int, columns[:3])) if name in names else 0
    return ticks / os.sysconf("SC_CLK_TCK") - time.process_time()


class ThreadLimiter:
    """Limits torch's CPU threads to the cores that other processes leave idle.

    The threads synchronize after every operation, so one that shares its core delays all the others.
    """

    def __init__(self, max_threads: int) -> None:
        self.max_threads, self.cores = max_threads, os.sched_getaffinity(0)
        self.last_time, self.last_external_seconds = time.monotonic(), get_external_cpu_seconds(self.cores)

    def update_thread_count(self) -> None:
        """Measure the external load, at most once per interval, and set the thread count. Call between steps."""
        if (now := time.monotonic()) - self.last_time < LOAD_INTERVAL_SECONDS:
            return
        external_seconds = get_external_cpu_seconds(self.cores)
        load = (external_seconds - self.last_external_seconds) / (now - self.last_time)
        self.last_time, self.last_external_seconds = now, external_seconds
        busy_count, core_count = math.ceil(load - LOAD_TOLERANCE), len(self.cores)
        threads = max(1, min(self.max_threads, core_count - busy_count)) if busy_count > 0 else self.max_threads
        if threads != torch.get_num_threads():
            log.info("other processes use %d of %d cores; using %d thread(s)", busy_count, core_count, threads)
            torch.set_num_threads(threads)
