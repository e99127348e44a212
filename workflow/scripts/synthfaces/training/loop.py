"""The training loop. A training that is interrupted after any step resumes to the same weights.

A step's batch and random numbers are functions of the seed and the step index, so a checkpoint stores neither a
sampler's nor a random generator's state.
"""

import shutil
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from synthfaces.core.errors import StudyError
from synthfaces.core.hashing import derive_seed
from synthfaces.core.runtime import Runtime
from synthfaces.core.tables import Summary
from synthfaces.training.batches import Batch, TrainingData
from synthfaces.training.checkpoints import CheckpointKey, Curves
from synthfaces.training.distributed import RankInfo, run_on_ranks
from synthfaces.training.monitor import LiveView, ThreadLimiter, TrainingMonitor
from synthfaces.training.static_step import StepMetrics

# Compilation takes one or two minutes, which a training on this many images amortizes.
MIN_IMAGES_TO_COMPILE = 1_000_000


class Trainer(nn.Module):
    """Base class of all trainers. Only the state dict and the optimizers may change during a training.

    Attributes:
        task: Name of the training in logs and summaries.
        optimizers: The optimizers by name. Checkpoints store these names and the state-dict keys, so neither the
            names nor the attributes that hold modules, parameters and buffers may be renamed.
    """

    task: str
    optimizers: dict[str, torch.optim.Optimizer]

    def train_step(self, batch: Batch) -> tuple[StepMetrics, dict[str, float]]:
        """Run one step. Return its metrics in the order of computation, and its scheduled values."""
        raise NotImplementedError

    def get_schedule(self, step: int) -> Any:
        """Return a JSON value of whatever determined the steps before `step` and is not in the checkpoint key."""
        return None

    def save_preview(self, path: Path) -> None:
        """Write an image of current samples, if the model generates any."""

    def save_model(self, path: Path) -> None:
        """Write the trained model."""
        raise NotImplementedError


@dataclass(frozen=True)
class TrainingDirectories:
    """The directories of a training's live view, checkpoints and decoded images, and its checkpoint interval."""

    view: LiveView
    checkpoints: Path
    checkpoint_seconds: float = 600
    decoded: Path | None = None


@dataclass(frozen=True)
class TrainingPlan:
    """The specification of one training. With `world_size` above 1 it must be picklable."""

    create_trainer: Callable[[RankInfo, Runtime], Trainer]
    data: TrainingData
    total_steps: int
    batch_size: int
    seed: int
    key: CheckpointKey
    world_size: int = 1


def run_training(plan: TrainingPlan, runtime: Runtime, directories: TrainingDirectories, output_path: Path) -> Summary:
    """Run or resume `plan`, write the model to `output_path`, and return the training's summary.

    Raises:
        StudyError: If the batch does not divide among the ranks, a checkpoint does not match the trainer, a loss is
            not finite, or SIGTERM interrupts the training.
    """
    if plan.batch_size % plan.world_size or plan.batch_size < 2 * plan.world_size:
        raise StudyError(
            f"batch_size={plan.batch_size} must be divisible by gpus={plan.world_size}, "
            "with at least 2 samples per rank"
        )
    runtime = replace(runtime, compiled=plan.total_steps * plan.batch_size >= MIN_IMAGES_TO_COMPILE)
    train_rank = partial(_train_rank, plan, directories, output_path)
    return run_on_ranks(train_rank, runtime, plan.world_size, directories.checkpoints / ".ranks")


def summarize_training(task: str, curves: Curves, runtime: Runtime) -> Summary:
    """Return the summary of a finished training."""
    totals = {key: curves[-1][key] for key in ("images", "seconds")}
    return {"task": task, **totals, "hardware": runtime.describe(), "curves": curves}


@contextmanager
def _catch_sigterm() -> Iterator[threading.Event]:
    """Yield an event that SIGTERM sets. SLURM sends that signal shortly before it kills a job."""
    received = threading.Event()
    previous_handler = signal.signal(signal.SIGTERM, lambda *_: received.set())
    try:
        yield received
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def _train_rank(
    plan: TrainingPlan, directories: TrainingDirectories, output_path: Path, ranks: RankInfo, runtime: Runtime
) -> Summary:
    trainer, total_steps = plan.create_trainer(ranks, runtime), plan.total_steps
    context = [plan.seed, plan.data.digest, plan.world_size, runtime.precision]
    checkpoints = plan.key.open_checkpoints(directories.checkpoints, context, total_steps, trainer.get_schedule)
    start_step, curves = checkpoints.resume(trainer)

    # Shapes are constant during a training, so cuDNN's kernel search is amortized.
    torch.backends.cudnn.benchmark = True
    data_wait_seconds = 0.0

    def run_steps() -> Iterator[tuple[int, StepMetrics, dict[str, float]]]:
        nonlocal data_wait_seconds
        wait_start = time.monotonic()
        limiter = ThreadLimiter(runtime.threads) if runtime.device.type == "cpu" and runtime.threads > 1 else None
        steps = range(start_step, total_steps)
        for batch in plan.data.iterate_batches(plan.seed, steps, plan.batch_size, runtime.device, ranks):
            data_wait_seconds += time.monotonic() - wait_start
            runtime.set_seed(derive_seed(plan.seed, "step", batch.step, ranks.rank))
            yield batch.step, *trainer.train_step(batch)
            if limiter:
                limiter.update_thread_count()
            wait_start = time.monotonic()
        torch.set_num_threads(runtime.threads)

    if ranks.rank:
        for _ in run_steps():
            pass
        return {}

    monitor = TrainingMonitor(
        trainer.task, total_steps, plan.batch_size, directories.view, trainer.save_preview, start_step, curves
    )
    last_save_time = time.monotonic()
    with closing(monitor), _catch_sigterm() as sigterm:
        for step, metrics, schedule in run_steps():
            monitor.record_step(step, metrics, **schedule)
            should_stop, is_last_step = sigterm.is_set(), step + 1 == total_steps
            if should_stop or is_last_step or time.monotonic() - last_save_time > directories.checkpoint_seconds:
                # Never checkpoint the weights after a non-finite loss.
                monitor.check_finite()
                checkpoints.save(trainer, step + 1, monitor.curves)
                last_save_time = time.monotonic()
            if should_stop and not is_last_step:
                raise StudyError(f"received SIGTERM at step {step + 1} of {total_steps}; the next run resumes there")
    trainer.save_model(model_path := checkpoints.get_model_path())
    shutil.copyfile(model_path, output_path)
    return summarize_training(trainer.task, monitor.curves, runtime) | {"seconds_waiting_for_data": data_wait_seconds}
