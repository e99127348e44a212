"""Selects the device, precision and thread count of a process, and locks GPUs between jobs on one machine."""

import ctypes
import fcntl
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import IO

import torch
from torch import Tensor, nn

from synthfaces.core.cuda_support import explain_cuda_error, is_gpu_expected
from synthfaces.core.errors import StudyError
from synthfaces.core.progress import log
from synthfaces.core.winograd import WinogradMode

# The GPU memory that one job other than a training may need.
BYTES_PER_SLOT = 16 * 10**9
# The parameter numbers of glibc's `mallopt`, from malloc.h.
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3

# A lock lasts while its file is open, so it ends with the process, however that ends.
_claims: list[IO[str]] = []


def _try_locks(modes: Mapping[str, int]) -> list[IO[str]]:
    """Acquire the lock of each name in `modes` and return the open files, or acquire none and return []."""
    with ExitStack() as stack:
        paths = (Path(tempfile.gettempdir(), f"synthfaces-{os.getuid()}-{name}.lock") for name in modes)
        files: list[IO[str]] = [stack.enter_context(path.open("w")) for path in paths]
        try:
            for file, mode in zip(files, modes.values(), strict=True):
                fcntl.flock(file, mode | fcntl.LOCK_NB)
        except BlockingIOError:
            return []
        stack.pop_all()
        return files


def _list_slots(memory_by_uuid: Mapping[str, int], share: bool) -> list[tuple[int, dict[str, int]]]:
    """Return (device index, lock modes) for each slot. Every device's first slot precedes any second one."""
    if not share:
        return [(index, {uuid: fcntl.LOCK_EX}) for index, uuid in enumerate(memory_by_uuid)]
    slot_counts = {uuid: max(1, memory // BYTES_PER_SLOT) for uuid, memory in memory_by_uuid.items()}
    return [
        (index, {uuid: fcntl.LOCK_SH, f"{uuid}-{slot}": fcntl.LOCK_EX})
        for slot in range(max(slot_counts.values()))
        for index, uuid in enumerate(memory_by_uuid)
        if slot < slot_counts[uuid]
    ]


def lock_gpus(memory_by_uuid: Mapping[str, int], count: int, share: bool = False) -> list[int]:
    """Wait until `count` GPUs can be locked at once, and return their indices.

    Snakemake counts GPUs but does not assign them, so jobs on one machine coordinate through lock files.

    Args:
        memory_by_uuid: Each device's memory in bytes, in the order of the device indices.
        share: Lock one slot of BYTES_PER_SLOT, and not a whole device.
    """
    has_logged = False
    while True:
        locks: dict[int, list[IO[str]]] = {}
        for index, modes in _list_slots(memory_by_uuid, share):
            if len(locks) < count and (files := _try_locks(modes)):
                locks[index] = files
        open_files = [file for files in locks.values() for file in files]
        if len(locks) == count:
            _claims.extend(open_files)
            return list(locks)
        for file in open_files:
            file.close()
        if not has_logged:
            log.info("waiting for %s", "a free GPU slot" if share else f"{count} free GPU(s)")
        has_logged = True
        time.sleep(0.5 + os.getpid() % 100 / 200)


# Cached, since a second call would wait for this process's own locks.
@cache
def _acquire_gpus(count: int, share: bool) -> tuple[torch.device, ...]:
    try:
        torch.cuda.init()
        properties = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
        memory_by_uuid = {str(gpu.uuid): gpu.total_memory for gpu in properties}
        if len(memory_by_uuid) < count:
            raise StudyError(f"this job needs gpus={count}, but only {len(memory_by_uuid)} are visible")
        # SLURM assigns the devices itself.
        indices = range(count) if "SLURM_JOB_ID" in os.environ else lock_gpus(memory_by_uuid, count, share)
        devices = tuple(torch.device("cuda", index) for index in indices)
        torch.cuda.set_device(devices[0])
        torch.ones(1, device=devices[0]).add(1).item()
    except (RuntimeError, AssertionError) as error:
        raise explain_cuda_error(error) from error
    return devices


def _supports_bf16(use_cuda: bool) -> bool:
    if use_cuda:
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()


def _configure_allocator() -> None:
    """Keep freed memory in the process. Otherwise each step page-faults on the tensors that the last one freed."""
    mallopt = ctypes.CDLL(None).mallopt
    # Larger blocks, such as the embeddings of a whole set, are still returned to the system at once.
    mallopt(M_MMAP_THRESHOLD, 32 << 20)
    mallopt(M_TRIM_THRESHOLD, 512 << 20)


@cache
def _get_inference_pool(worker_count: int) -> ThreadPoolExecutor:
    """Return a pool whose workers each run torch operations on a single thread."""

    def initialize_worker() -> None:
        # The query triggers torch's lazy thread initialization, which would otherwise undo the setting later.
        torch.get_num_threads()
        torch.set_num_threads(1)
        torch.set_flush_denormal(True)

    return ThreadPoolExecutor(worker_count, initializer=initialize_worker)


def copy_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy `tensor` to `device` without synchronizing with the device's queued work."""
    if device.type == "cuda" and tensor.is_cpu:
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


@dataclass(frozen=True)
class Runtime:
    """The devices, precision and threads of a job.

    Attributes:
        devices: This process's device, followed by those of a training's other ranks.
        precision: The setting: "auto", "fp32" or "bf16".
        bf16: Whether `precision` resolved to bf16 on this device.
        graphs: Whether a training on a GPU may replay its steps as CUDA graphs.
        compiled: Whether it compiles the blocks of its networks first.
        nodes: The node count of a training's SLURM job. Each node has the same devices and threads.
    """

    devices: tuple[torch.device, ...]
    precision: str
    bf16: bool
    threads: int
    graphs: bool = True
    compiled: bool = False
    nodes: int = 1

    @classmethod
    def create(
        cls, device: str = "auto", precision: str = "auto", threads: int = 1, gpus: int = 1, share: bool = False
    ) -> "Runtime":
        """Resolve the study's `device` and `precision` on this machine, lock the GPUs, and activate the result.

        Args:
            gpus: The number of ranks on this node.
            share: Let other small jobs use the same GPU.

        Raises:
            StudyError: If `device` is "cuda", or is "auto" on a machine with a visible GPU, and torch cannot use it.
        """
        use_cuda = device == "cuda" or (device == "auto" and is_gpu_expected())
        devices = _acquire_gpus(gpus, share) if use_cuda else (torch.device("cpu"),) * gpus
        bf16 = precision == "bf16" or (precision == "auto" and _supports_bf16(use_cuda))
        return cls(devices, precision, bf16, threads).activate()

    @property
    def device(self) -> torch.device:
        return self.devices[0]

    @property
    def arithmetic(self) -> str:
        """The arithmetic inside `autocast`, for logs and summaries."""
        if self.bf16:
            return "bf16"
        return "fp32 with Winograd" if self.precision == "auto" and self.device.type == "cpu" else "fp32"

    def for_rank(self, rank: int, rank_count: int) -> "Runtime":
        """Return the runtime of one local rank: its device, and an equal share of the threads."""
        return replace(self, devices=(self.devices[rank],), threads=max(1, self.threads // rank_count))

    def with_fp32(self) -> "Runtime":
        """Return a copy whose `autocast` changes nothing."""
        return replace(self, precision="fp32", bf16=False)

    def activate(self) -> "Runtime":
        """Apply the settings to torch's process-wide state, and return `self`."""
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        torch.set_num_threads(self.threads)
        # Late in a training, denormal gradients slow a CPU down many times over.
        torch.set_flush_denormal(True)
        _configure_allocator()
        torch.backends.cudnn.allow_tf32 = self.precision != "fp32"
        return self

    def set_seed(self, seed: int) -> None:
        """Seed torch's generators of the CPU and of this device."""
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    @contextmanager
    def autocast(self) -> Iterator[None]:
        """Run the block in bf16, or with Winograd convolutions, as `arithmetic` says."""
        with (
            torch.autocast(self.device.type, torch.bfloat16, enabled=self.bf16),
            WinogradMode() if self.arithmetic.endswith("Winograd") else nullcontext(),
        ):
            yield

    def run_inference[Input, Output](self, model: Callable[[Input], Output], batches: Sequence[Input]) -> list[Output]:
        """Apply `model` to each batch in inference mode, under `autocast`.

        On a CPU, each thread takes whole batches, which is faster than intra-op parallelism.
        """

        def run_batch(batch: Input) -> Output:
            with torch.inference_mode(), self.autocast():
                return model(batch)

        if self.device.type != "cpu" or not 1 < self.threads <= len(batches):
            return list(map(run_batch, batches))
        outputs = list(_get_inference_pool(self.threads).map(run_batch, batches))
        # torch applies the most recent setting to every thread that starts later.
        torch.set_num_threads(self.threads)
        return outputs

    def move_to_device[Network: nn.Module](self, network: Network) -> Network:
        """Move `network` to this device in channels-last layout, and return it."""
        return network.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def describe(self) -> str:
        """Return the device name and the arithmetic."""
        name = torch.cuda.get_device_name() if self.device.type == "cuda" else f"CPU, {self.threads} thread(s)"
        return f"{name}, {self.arithmetic}"
