"""Job logging and progress reporting.

Progress is logged as whole lines, which stay readable in a file and beside other jobs. In a log file, each progress
line ends with a JSON `ProgressEvent`. The command reads it from there, which also works for jobs on other nodes.
"""

import json
import logging
import re
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

log = logging.getLogger("synthfaces")

LOG_INTERVAL_SECONDS = 20.0
BAR_DELAY_SECONDS = 2.0
LEVEL_PREFIXES = {logging.WARNING: "Warning: ", logging.ERROR: "Error: "}
RECORD_HEADER = re.compile(r"^\d\d:\d\d:\d\d \[[^\]\n]*\] ", re.MULTILINE)

# Closes the bars of the enclosing `show_progress_bars`.
_progress_bars: ContextVar[ExitStack | None] = ContextVar("progress_bars", default=None)


class ProgressEvent(NamedTuple):
    """The state of a `Progress`. `elapsed` and `remaining` are in seconds."""

    task: str
    fraction: float
    elapsed: int
    remaining: int


class _JobLogFormatter(logging.Formatter):
    def __init__(self, title: str, include_events: bool) -> None:
        super().__init__(f"%(asctime)s [{title}] %(prefix)s%(message)s", "%H:%M:%S")
        self.include_events = include_events

    def formatMessage(self, record: logging.LogRecord) -> str:
        record.prefix = LEVEL_PREFIXES.get(record.levelno, "")
        line, event = super().formatMessage(record), getattr(record, "progress", None)
        return f"{line}\t{json.dumps(event._asdict())}" if event and self.include_events else line


def log_to(file: str, title: str) -> None:
    """Send `log` to stderr and to `file`, tagged with `title`. Appends, since a training's ranks share the file."""
    for handler in logging.FileHandler(file, encoding="utf-8"), logging.StreamHandler():
        handler.name = title
        handler.setFormatter(_JobLogFormatter(title, include_events=isinstance(handler, logging.FileHandler)))
        log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False


@contextmanager
def show_progress_bars() -> Iterator[None]:
    """Give each `Progress` in the block a bar on stderr, for callers that have no log."""
    with ExitStack() as stack:
        stack.callback(_progress_bars.reset, _progress_bars.set(stack))
        yield


class Progress:
    """A counter that logs its state every `LOG_INTERVAL_SECONDS`, and on completion.

    Args:
        task: Description of the work. It is displayed, so it must not name a real identity.
        total: Number of units to process.
        unit: Name of the units, in the plural.
        done: Units completed before a resume. They are excluded from the rate.
    """

    def __init__(self, task: str, total: int, unit: str = "images", done: int = 0) -> None:
        self.task, self.total, self.unit = task, total, unit
        self.done = self.initial_count = done
        self.start_time = self.last_log_time = time.monotonic()
        self.bar = None
        if (stack := _progress_bars.get()) is not None:
            from tqdm.auto import tqdm

            bar = tqdm(desc=task, total=total, initial=done, unit=f" {unit}", delay=BAR_DELAY_SECONDS)
            self.bar = stack.enter_context(bar)

    @property
    def elapsed(self) -> float:
        """Seconds since construction."""
        return time.monotonic() - self.start_time

    def advance(self, count: int, status: str = "") -> None:
        """Add `count` completed units. `status` is appended to the log line."""
        self.done += count
        if self.bar is not None:
            self.bar.update(count)
            if self.done >= self.total:
                self.bar.close()
        if self.done < self.total and time.monotonic() - self.last_log_time < LOG_INTERVAL_SECONDS:
            return
        self.last_log_time, elapsed, event = time.monotonic(), self.elapsed, None
        message = f"{self.task}: {self.done}/{self.total} {self.unit}, {timedelta(seconds=int(elapsed))} elapsed"
        if self.done > self.initial_count:
            remaining = int(max(0, self.total - self.done) * elapsed / (self.done - self.initial_count))
            event = ProgressEvent(self.task, round(float(self.done / max(1, self.total)), 6), int(elapsed), remaining)
            message += f", {timedelta(seconds=remaining)} remaining"
        log.info(f"{message}, {status}" if status else message, extra={"progress": event})


def _read_log(file: Path, tail_bytes: int | None = None) -> str:
    with suppress(OSError), file.open("rb") as stream:
        stream.seek(max(0, file.stat().st_size - tail_bytes) if tail_bytes else 0)
        return stream.read().decode(errors="replace")
    return ""


def read_progress_events(file: Path, tail_bytes: int | None = None) -> list[ProgressEvent]:
    """Return the events in the log `file`, or in its last `tail_bytes`. A missing file has none."""
    events = []
    for line in _read_log(file, tail_bytes).splitlines():
        # Other lines have no event, and the last one may be partly written.
        with suppress(ValueError, TypeError):
            events.append(ProgressEvent(**json.loads(line.rpartition("\t")[2])))
    return events


def read_log_messages(file: Path, level: int) -> list[str]:
    """Return the messages of `level`, which is WARNING or ERROR, in the log `file`. A missing file has none."""
    prefix, records = LEVEL_PREFIXES[level], RECORD_HEADER.split(_read_log(file))[1:]
    return [record.removeprefix(prefix).rstrip() for record in records if record.startswith(prefix)]
