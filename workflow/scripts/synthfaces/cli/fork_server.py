"""Forks the local jobs of a run from one process that has imported the libraries, which saves seconds per job."""

import multiprocessing
import os
import runpy
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import wait
from subprocess import CalledProcessError
from typing import Any

PRELOADED_MODULES = ["__main__", "synthfaces.cli.preloaded"]
# The variables that Snakemake sets for each job.
THREAD_VARIABLES = "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"

# Starting a process also polls the others, and only one thread may read a process's exit status.
_status_lock = threading.Lock()


def _run_script(path: str, threads: int, temporary_directory: str | None) -> None:
    import pyarrow
    import torch
    from threadpoolctl import threadpool_limits

    # The libraries are loaded already, so only this job's subprocesses read the variables.
    os.environ.update(dict.fromkeys(THREAD_VARIABLES, str(threads)))
    threadpool_limits(threads)
    torch.set_num_threads(threads)
    pyarrow.set_cpu_count(threads)
    if temporary_directory:
        os.environ["TMPDIR"], tempfile.tempdir = temporary_directory, None
    sys.argv = [path]
    runpy.run_path(path, run_name="__main__")


def run_forked_script(path: str, threads: int, temporary_directory: str | None = None) -> None:
    """Run a Python script in a child of the fork server, which starts on the first call.

    Raises:
        CalledProcessError: If the script's exit status is not 0.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED_MODULES)
    process = context.Process(target=_run_script, args=(path, threads, temporary_directory))
    with _status_lock:
        process.start()
    wait([process.sentinel])
    with _status_lock:
        process.join()
    if process.exitcode:
        raise CalledProcessError(process.exitcode, f"{sys.executable} {path}")


@contextmanager
def fork_local_jobs() -> Iterator[None]:
    """Fork the script jobs that Snakemake would run with this interpreter, unless SYNTHFACES_FORK_SERVER is 0."""
    from snakemake.script import PythonScript

    start_interpreter = PythonScript.execute_script

    def execute_script(script: Any, path: str, edit: bool = False) -> None:
        if script.conda_env or script.container_img or script.env_modules:
            start_interpreter(script, path, edit)
        else:
            run_forked_script(path, script.threads, script.resources.get("tmpdir"))

    if os.environ.get("SYNTHFACES_FORK_SERVER") != "0":
        PythonScript.execute_script = execute_script
    try:
        yield
    finally:
        PythonScript.execute_script = start_interpreter
