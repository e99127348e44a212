"""Data-parallel training: collectives, and one worker process per device under torchrun's elastic agent."""

import contextlib
import logging
import os
import pickle
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from synthfaces.core.errors import StudyError
from synthfaces.core.progress import log, log_to
from synthfaces.core.runtime import Runtime

# Terminates a result file, so that readers can detect a partial write.
END_MARKER = b"\nend of the outcome"


class _LossPassthrough(nn.Module):
    """Passes a loss through DDP, which then averages the gradients of `network`.

    A GAN's losses run several networks, some of them twice, so DDP cannot wrap them as one forward pass.
    """

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.synchronized = nn.ParameterList(network.parameters())

    def forward(self, loss: Tensor) -> Tensor:
        return loss.clone()


@dataclass(frozen=True)
class RankInfo:
    """This process's rank in a training, and the collectives over all ranks. Only rank 0 writes files."""

    rank: int = 0
    world_size: int = 1

    def create_gradient_sync(self, network: nn.Module) -> Callable[[Tensor], Tensor]:
        """Return an identity function on losses whose backward pass averages `network`'s gradients over ranks."""
        if self.world_size == 1:
            return lambda loss: loss
        return DistributedDataParallel(_LossPassthrough(network), find_unused_parameters=True)

    def all_reduce_mean(self, value: Tensor) -> None:
        """Replace `value` in place by its mean over ranks."""
        if self.world_size > 1:
            dist.all_reduce(value.div_(self.world_size))

    def all_gather(self, rows: Tensor) -> Tensor:
        """Concatenate every rank's `rows` (N, ...) into (world_size * N, ...)."""
        if self.world_size == 1:
            return rows
        dist.all_gather(shards := [torch.empty_like(rows) for _ in range(self.world_size)], rows)
        return torch.cat(shards)


SINGLE_PROCESS = RankInfo()


def get_descriptor_path(file: IO[bytes]) -> Path:
    """Return a path by which other processes can open an unnamed file of this process."""
    return Path(f"/proc/{os.getpid()}/fd/{file.fileno()}")


def run_on_ranks[Result](
    function: Callable[[RankInfo, Runtime], Result],
    runtime: Runtime,
    world_size: int,
    shared_directory: Path = Path(".ranks"),
) -> Result:
    """Run `function` in `world_size` processes, and return the result of rank 0.

    Args:
        function: Picklable callable that takes a rank's `RankInfo` and `Runtime`.
        runtime: The devices, threads and nodes to divide among the ranks.
        world_size: Number of ranks. With 1, `function` runs in this process.
        shared_directory: Where several nodes exchange the task and its result.

    Raises:
        StudyError: If a worker crashes or is killed. A worker's own StudyError or OSError is re-raised.
    """
    if world_size == 1:
        return function(SINGLE_PROCESS, runtime)
    logs = [(file.baseFilename, file.name) for file in log.handlers if isinstance(file, logging.FileHandler)]
    task = pickle.dumps((function, runtime, logs))
    if runtime.nodes == 1:
        payload = _launch_locally(task, world_size)
    else:
        payload = _launch_with_srun(task, world_size, runtime, shared_directory)
    if not payload.endswith(END_MARKER):
        raise StudyError("a process of this training failed or was killed; the next run resumes from a checkpoint")
    if isinstance(result := pickle.loads(payload), Exception):
        raise result
    return result


def _build_python_arguments(function: Callable[..., None]) -> list[str]:
    """Return interpreter arguments that call `function`. multiprocessing would rerun the rule's script instead."""
    name = function.__name__
    return ["-c", f"import sys; sys.path[:] = {sys.path!r}; from {__name__} import {name}; {name}(*sys.argv[1:])"]


def _run_agent(task_path: str, result_path: str, node_count: str, ranks_per_node: str, endpoint: str) -> None:
    """Start one node's workers and wait for them. The agent terminates all of them when one fails."""
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
    from torch.distributed.launcher import LaunchConfig, elastic_launch

    with tempfile.TemporaryDirectory() as log_directory:
        config = LaunchConfig(
            int(node_count), int(node_count), int(ranks_per_node), DefaultLogsSpecs(log_directory), max_restarts=0,
            run_id="own", rdzv_backend="c10d", rdzv_endpoint=endpoint,
            local_addr="localhost" if node_count == "1" else None,
        )  # fmt: skip
        elastic_launch(config, sys.executable)(*_build_python_arguments(_run_worker), task_path, result_path)


def _launch_locally(task: bytes, world_size: int) -> bytes:
    from torch.distributed.elastic.multiprocessing import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    with tempfile.TemporaryFile() as task_file, tempfile.TemporaryFile() as result_file:
        (task_path := get_descriptor_path(task_file)).write_bytes(task)
        with contextlib.suppress(SignalException, ChildFailedError):
            _run_agent(str(task_path), str(get_descriptor_path(result_file)), "1", str(world_size), "localhost:0")
        return result_file.read()


def _launch_with_srun(task: bytes, world_size: int, runtime: Runtime, shared_directory: Path) -> bytes:
    """Run an agent on each node of this SLURM job, with the rendezvous on a free port of this node."""
    shutil.rmtree(shared_directory, ignore_errors=True)
    shared_directory.mkdir(0o700, parents=True)
    (task_path := shared_directory / "task").write_bytes(task)
    (result_path := shared_directory / "outcome").touch()
    with socket.socket() as probe:
        probe.bind(("localhost", 0))
        endpoint = f"{socket.gethostname()}:{probe.getsockname()[1]}"
    nodes = runtime.nodes
    options = [f"--nodes={nodes}", f"--ntasks={nodes}", f"--cpus-per-task={runtime.threads}", "--kill-on-bad-exit"]
    arguments = map(str, [task_path, result_path, nodes, world_size // nodes, endpoint])
    command = ["srun", *options, sys.executable, *_build_python_arguments(_run_agent), *arguments]
    subprocess.run(command, stdin=subprocess.DEVNULL)
    payload = result_path.read_bytes()
    shutil.rmtree(shared_directory)
    return payload


def _exit_on_result(result_path: Path, poll_seconds: float) -> None:
    """Exit once the result is written or its file is gone.

    Otherwise a rank would block on a peer that has exited, and workers would outlive a killed agent.
    """
    with contextlib.suppress(OSError):
        while not result_path.read_bytes().endswith(END_MARKER):
            time.sleep(poll_seconds)
    os._exit(0)


def _run_worker(task_path: str, result_path: str) -> None:
    ranks = RankInfo(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
    ranks_per_node = int(os.environ["LOCAL_WORLD_SIZE"])
    is_single_node = ranks_per_node == ranks.world_size
    # Poll a cluster's shared file system less often.
    poll_seconds = 0.02 if is_single_node else 1
    watchdog = threading.Thread(target=_exit_on_result, args=(Path(result_path), poll_seconds), daemon=True)
    watchdog.start()
    function, runtime, logs = pickle.loads(Path(task_path).read_bytes())
    for log_path, title in logs:
        log_to(log_path, title)
    if is_single_node:
        # The host name may not resolve.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    runtime = runtime.for_rank(int(os.environ["LOCAL_RANK"]), ranks_per_node).activate()
    dist.init_process_group("nccl" if runtime.device.type == "cuda" else "gloo")
    if ranks.rank:
        # Rank 0 needs the other ranks to finish the step before it saves a checkpoint.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    try:
        result = function(ranks, runtime)
    except (StudyError, OSError) as error:
        result = error
    except Exception:
        log.exception("rank %d failed", ranks.rank)
        os._exit(1)
    if isinstance(result, Exception) or not ranks.rank:
        Path(result_path).write_bytes(pickle.dumps(result) + END_MARKER)
    watchdog.join()
