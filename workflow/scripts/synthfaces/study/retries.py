"""Finds the cause of a job's failure, and decides from it whether SLURM gets another attempt."""

import logging
import re
from collections import Counter
from collections.abc import Hashable
from enum import Enum
from pathlib import Path

from synthfaces.core.progress import read_log_messages

# `scale_memory` in rules/resources.smk raises the request this many times.
MAX_MEMORY_RETRIES = 2
# When one rank of a training stops, the others may log this before its error reaches the log.
LOST_PEER_PATTERN = r"(?s)rank \d+ failed.*(Connection (closed|reset) by peer|ncclRemoteError)"


class Interruption(Enum):
    """A cause of failure that is not an error of the job. Each value completes the sentence "The job ..."."""

    TIME_LIMIT = "reached its time limit"
    PREEMPTION = "was preempted"
    NODE_FAILURE = "lost its node"
    OUT_OF_MEMORY = "was killed or ran out of host memory"
    SIGTERM = "received SIGTERM"


STATE_INTERRUPTIONS = {
    "TIMEOUT": Interruption.TIME_LIMIT,
    "PREEMPTED": Interruption.PREEMPTION,
    "NODE_FAIL": Interruption.NODE_FAILURE,
    "BOOT_FAIL": Interruption.NODE_FAILURE,
    "OUT_OF_MEMORY": Interruption.OUT_OF_MEMORY,
}
# The script runs in a job step. If only that step is stopped, the job's state is FAILED and its output has the cause.
OUTPUT_PATTERNS = {
    Interruption.TIME_LIMIT: r"CANCELLED AT \S+ DUE TO TIME LIMIT",
    Interruption.PREEMPTION: r"CANCELLED AT \S+ DUE TO PREEMPTION",
    Interruption.NODE_FAILURE: r"CANCELLED AT \S+ DUE TO NODE FAILURE|srun: error: Node failure on",
    # torch.OutOfMemoryError does not match: the next attempt would put the same batch on a GPU of the same kind.
    Interruption.OUT_OF_MEMORY: "|".join(
        [
            r"Detected \d+ oom[-_]kill event|task \d+: Out Of Memory|Exceeded (job|step) memory limit",
            # SIGKILL, as Python, a shell and torchrun report it.
            r"died with <Signals\.SIGKILL|non-zero exit status 137|failed \(exitcode: -9\)",
            r"\b(_Array|Arrow)?MemoryError\b|\[Errno 12\]|DefaultCPUAllocator: can't allocate memory|std::bad_alloc",
        ]
    ),
    # SLURM sends it at the start of a preemption's grace time, and with --signal before the time limit.
    Interruption.SIGTERM: r"received SIGTERM at step|died with <Signals\.SIGTERM",
}


def read_root_error(log: Path) -> list[str]:
    """Return the lines of the error in `log` that caused any others, without its traceback."""
    errors = read_log_messages(log, logging.ERROR)
    lines = min(errors, key=lambda error: bool(re.match(LOST_PEER_PATTERN, error)), default="").splitlines()
    return lines[-1:] if any("Traceback (most recent call last):" in line for line in lines) else lines


def find_interruption(state: str | None, output: str) -> Interruption | None:
    """Return what interrupted a job, or None if it failed by itself or was canceled.

    Args:
        state: SLURM's final state of the job, or None if sbatch rejected it.
        output: The job's stdout and stderr.
    """
    if state != "FAILED":
        return STATE_INTERRUPTIONS.get(state or "")
    return next((cause for cause, pattern in OUTPUT_PATTERNS.items() if re.search(pattern, output)), None)


class RetryPolicy:
    """Permits a retry after any interruption, but only `MAX_MEMORY_RETRIES` per job for lack of memory."""

    def __init__(self) -> None:
        self._memory_failure_counts: Counter[Hashable] = Counter()

    def record_failure(self, job: Hashable, interruption: Interruption | None) -> bool:
        """Count a failed attempt of `job`, and return whether it may be retried."""
        if interruption is Interruption.OUT_OF_MEMORY:
            self._memory_failure_counts[job] += 1
            return self._memory_failure_counts[job] <= MAX_MEMORY_RETRIES
        return interruption is not None
