"""A CPU training limits its threads to the cores that other processes leave idle."""

import os
import subprocess
import sys

import pytest
import torch

from synthfaces.training import monitor
from synthfaces.training.monitor import LOAD_INTERVAL_SECONDS, ThreadLimiter, get_external_cpu_seconds


@pytest.mark.parametrize(
    ("threads", "loads", "expected"),
    [
        (8, [0.2, 0.5, 1.1, 3, 20, 0], [8, 7, 7, 5, 1, 8]),
        # Load on cores beyond this job's thread count has no effect.
        (3, [5, 6], [3, 2]),
        (12, [0, 1, 0], [12, 7, 12]),
    ],
)
def test_thread_count_follows_external_load(threads, loads, expected, monkeypatch):
    machine = {"now": 0, "external_seconds": 0, "threads": threads}
    monkeypatch.setattr(monitor.os, "sched_getaffinity", lambda _: set(range(8)))
    monkeypatch.setattr(monitor.time, "monotonic", lambda: machine["now"])
    monkeypatch.setattr(monitor, "get_external_cpu_seconds", lambda _: machine["external_seconds"])
    monkeypatch.setattr(torch, "get_num_threads", lambda: machine["threads"])
    monkeypatch.setattr(torch, "set_num_threads", lambda count: machine.update(threads=count))
    limiter, actual = ThreadLimiter(threads), []
    for load in loads:
        machine["now"] += LOAD_INTERVAL_SECONDS
        machine["external_seconds"] += LOAD_INTERVAL_SECONDS * load
        limiter.update_thread_count()
        actual.append(machine["threads"])
    assert actual == expected


def test_external_cpu_time_includes_subprocess():
    cores = os.sched_getaffinity(0)
    before = get_external_cpu_seconds(cores)
    subprocess.run([sys.executable, "-c", "import time\nwhile time.process_time() < 0.5: pass"], check=True)
    assert get_external_cpu_seconds(cores) - before > 0.3
