"""Runs per-image work in forked processes. In threads, the GIL limits it to about 2,000 images per second."""

import gc
import mmap
import pickle
import warnings
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, cycle, islice
from multiprocessing import current_process

import torch
from torch.utils.data import DataLoader, Dataset

from synthfaces.core.errors import StudyError, UnusableImageError

# Starting a worker takes about as long as one task.
MIN_TASKS_PER_WORKER = 3
PREFETCHED_TASKS_PER_WORKER = 2
# The limit on the arrays of one result. Only the pages that are written take memory.
SLOT_BYTES = 64 << 20


class _TaskRunner[Task, Result](Dataset):
    """A dataset whose keys are tasks, and whose numpy arrays return through reusable slots of shared memory.

    DataLoader's own transport allocates a file in /dev/shm for each tensor. Its page faults cost a quarter as much as
    decoding a JPEG, and containers limit that directory to 64 MB.
    """

    def __init__(self, function: Callable[[Task], Result], slot_count: int) -> None:
        self.function, self.slots = function, [mmap.mmap(-1, SLOT_BYTES) for _ in range(slot_count)]

    def __getitem__(self, key: tuple[int, Task]) -> tuple[int, bytes, list[int]]:
        slot_index, task = key
        try:
            result: Result | Exception = self.function(task)
        # DataLoader would add a traceback to the message.
        except (StudyError, UnusableImageError, OSError) as error:
            result = error
        buffers: list[pickle.PickleBuffer] = []
        payload, slot = pickle.dumps(result, 5, buffer_callback=buffers.append), self.slots[slot_index]
        slot.seek(0)
        return slot_index, payload, [slot.write(buffer.raw()) for buffer in buffers]

    def load_result(self, slot_index: int, payload: bytes, sizes: list[int]) -> Result:
        """Copy a result of `__getitem__` out of its slot, or raise its error."""
        view, buffers = memoryview(self.slots[slot_index]), []
        for size in sizes:
            buffers.append(bytearray(view[:size]))
            view = view[size:]
        if isinstance(result := pickle.loads(payload, buffers=buffers), Exception):
            raise result
        return result


def map_in_workers[Task, Result](
    function: Callable[[Task], Result], tasks: Iterable[Task], max_workers: int
) -> Iterator[Result]:
    """Yield `function(task)` for each task in order, computed ahead of the consumer. Few tasks run in this process.

    Args:
        function: Workers inherit it and its closure. It must not use a GPU or change the caller's state. The numpy
            arrays in one result must fit in `SLOT_BYTES`.
        tasks: They are generated lazily in this process, and pickled.
        max_workers: The limit on the number of processes.
    """
    tasks = iter(tasks)
    first_tasks = list(islice(tasks, MIN_TASKS_PER_WORKER * max_workers if max_workers > 1 else 0))
    worker_count, tasks = len(first_tasks) // MIN_TASKS_PER_WORKER, chain(first_tasks, tasks)
    # A daemonic process, such as a worker of multiprocessing.Pool, cannot have children.
    if worker_count < 2 or current_process().daemon:
        yield from map(function, tasks)
        return
    # The loader submits the next task just before it returns a result, which is then still in its slot.
    runner = _TaskRunner(function, PREFETCHED_TASKS_PER_WORKER * worker_count + 1)
    # Python warns about forking with threads, and torch about more workers than cores.
    with warnings.catch_warnings(action="ignore"):
        loader = DataLoader(
            runner, batch_size=None, sampler=zip(cycle(range(len(runner.slots))), tasks), collate_fn=tuple,
            num_workers=worker_count, prefetch_factor=PREFETCHED_TASKS_PER_WORKER, multiprocessing_context="fork",
            # By default the loader would advance the global random generator.
            generator=torch.Generator(),
            # A collection could free one of the parent's CUDA objects, which fails in a forked process.
            worker_init_fn=lambda _: gc.freeze(),
        )  # fmt: skip
        messages = iter(loader)
    try:
        for message in messages:
            yield runner.load_result(*message)
    finally:
        # This ends the workers. A traceback would otherwise keep them alive.
        del messages
