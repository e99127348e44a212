"""Pretrains a generator to reconstruct each training image from a learned latent.

This reaches recognizable faces in far fewer steps than adversarial training, which then adds the detail.
"""

import math
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from synthfaces.core.faceset import FaceSet
from synthfaces.core.hashing import derive_seed
from synthfaces.core.resampling import normalize_pixels
from synthfaces.core.runtime import Runtime
from synthfaces.core.tables import Summary
from synthfaces.methods.generators.outputs import save_preview
from synthfaces.methods.generators.stylegan import WarmStartStage
from synthfaces.methods.generators.stylegan.settings import WarmStartSettings
from synthfaces.networks.shapes import StyleGanShape
from synthfaces.networks.stylegan import StyleGan2
from synthfaces.training.batches import Batch, TrainingData
from synthfaces.training.checkpoints import CheckpointKey
from synthfaces.training.loop import Trainer, TrainingDirectories, TrainingPlan, run_training
from synthfaces.training.optimizers import ScheduledValue, backward_and_step, decay_learning_rate
from synthfaces.training.static_step import StaticStep, StepMetrics


def compute_reconstruction_losses(error: Tensor) -> StepMetrics:
    """Return the L1 losses of the residual `error` (N, C, H, W) and of its finite differences."""
    return {"pixels": error.abs().mean(), "edges": error.diff(dim=2).abs().mean() + error.diff(dim=3).abs().mean()}


class WarmStartTrainer(Trainer):
    """Jointly optimizes a generator and one latent per training image."""

    task = "warm start"

    def __init__(
        self, data: TrainingData, shape: StyleGanShape, settings: WarmStartSettings, seed: int, runtime: Runtime
    ) -> None:
        super().__init__()
        runtime.set_seed(derive_seed(seed, "warm start"))
        self.settings, self.runtime = settings, runtime
        self.total_steps = settings.epochs * data.get_steps_per_epoch(settings.batch_size)
        self.generator = StyleGan2(shape, data.classes)
        self.latents = nn.Parameter(0.1 * torch.randn(len(data), shape.latent_size))
        runtime.move_to_device(self)
        self.optimizers = {"adam": torch.optim.Adam(self.parameters(), settings.learning_rate, (0.9, 0.99), fused=True)}
        self.static_step = StaticStep(self, self._update_model, runtime)

    def train_step(self, batch: Batch) -> tuple[StepMetrics, dict[str, float]]:
        learning_rate = decay_learning_rate(self.settings.learning_rate, batch.step / self.total_steps)
        return self.static_step("the step", batch.rows, batch.images, batch.labels, learning_rate), {}

    def _update_model(
        self, _: str, rows: Tensor, images: Tensor, labels: Tensor, learning_rate: ScheduledValue
    ) -> StepMetrics:
        # Scale to the expected norm of a standard normal sample, so that the latents match the sampling prior.
        z = F.normalize(self.latents[rows]) * math.sqrt(self.latents.shape[1])
        with self.runtime.autocast():
            w = self.generator.mapping(z + self.settings.latent_noise * torch.randn_like(z), labels)
            error = self.generator.synthesis(w) - normalize_pixels(images)
        self.generator.mapping.track_average(w)
        metrics = compute_reconstruction_losses(error)
        backward_and_step(self.optimizers["adam"], metrics["pixels"] + metrics["edges"], learning_rate)
        return metrics

    def save_preview(self, path: Path) -> None:
        save_preview(self.generator, path)

    def save_model(self, path: Path) -> None:
        self.generator.save(path)


def train_warm_start(
    faceset: FaceSet,
    shape: StyleGanShape,
    settings: WarmStartSettings,
    seed: int,
    runtime: Runtime,
    directories: TrainingDirectories,
    output_path: Path,
) -> Summary:
    """Pretrain a StyleGAN2 generator of `shape` on `faceset`. See `run_training` for the result and errors."""
    data = TrainingData([faceset], shape.resolution, runtime.threads, cache=directories.decoded)
    # The learning-rate decay depends on the number of epochs, so the key includes it.
    key = CheckpointKey(WarmStartStage(train_on="any", shape=shape, warm_start=settings), set(), [data.classes])
    total_steps = settings.epochs * data.get_steps_per_epoch(settings.batch_size)
    plan = TrainingPlan(
        lambda _, runtime: WarmStartTrainer(data, shape, settings, seed, runtime),
        data, total_steps, settings.batch_size, seed, key,
    )  # fmt: skip
    return run_training(plan, runtime, directories, output_path)
