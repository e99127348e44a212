"""Adversarial training of SFace (generator and discriminator) and IDnet (with ID-3 as a third player)."""

import copy
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from synthfaces.core.errors import StudyError
from synthfaces.core.faceset import FaceSet
from synthfaces.core.fusion import set_fusion_enabled
from synthfaces.core.hashing import derive_seed, hash_file
from synthfaces.core.resampling import normalize_pixels
from synthfaces.core.runtime import Runtime
from synthfaces.core.tables import Summary
from synthfaces.io.models.checkpoints import StateDict
from synthfaces.io.models.iresnets import load_iresnet
from synthfaces.io.models.preprocessing import Preprocessing
from synthfaces.methods.generators.loading import load_generator, load_snapshot_discriminator
from synthfaces.methods.generators.outputs import convert_to_grayscale, save_preview
from synthfaces.methods.generators.stylegan import TrainedGenerator, losses
from synthfaces.methods.generators.stylegan.discriminator import AdaptiveAugmentation, StyleGanDiscriminator
from synthfaces.methods.generators.stylegan.losses import ThirdPlayer
from synthfaces.networks.stylegan import StyleGan2
from synthfaces.training.batches import Batch, TrainingData
from synthfaces.training.checkpoints import CheckpointKey
from synthfaces.training.distributed import SINGLE_PROCESS, RankInfo
from synthfaces.training.loop import Trainer, TrainingDirectories, TrainingPlan, run_training
from synthfaces.training.optimizers import ScheduledValue
from synthfaces.training.static_step import StaticStep, StepMetrics


class InitialWeights(NamedTuple):
    """The generator to initialize from, and ID-3's recognizer with its preprocessing."""

    start: Path | None = None
    id3: Path | None = None
    preprocessing: Preprocessing = Preprocessing()


class StepPhases(NamedTuple):
    """The phases that a step runs in addition to the discriminator's update."""

    r1: bool
    generator: bool
    path_length: bool

    def __str__(self) -> str:
        name = "the step" if self.generator else "the discriminator's step"
        penalties = ["R1"] * self.r1 + ["path length"] * self.path_length
        return f"{name} with {' and '.join(penalties)}" if penalties else name


def _create_lazy_adam(network: nn.Module, learning_rate: float, interval: int, has_penalty: bool) -> torch.optim.Adam:
    """Return Adam, corrected for the extra step that lazy regularization takes every `interval` steps."""
    ratio = interval / (interval + 1) if has_penalty else 1.0
    return torch.optim.Adam(network.parameters(), learning_rate * ratio, (0.0, 0.99**ratio), eps=1e-8, fused=True)


class GanTrainingStep(nn.Module):
    """The networks, optimizers and updates of a GAN. One generated batch serves all players (IDnet's Algorithm 1).

    Attributes:
        average: Exponential moving average (EMA) of the generator, which is the trained model.
    """

    path_length_mean: Tensor

    def __init__(
        self,
        generator: StyleGan2,
        third_player: ThirdPlayer | None,
        settings: TrainedGenerator,
        runtime: Runtime,
        ranks: RankInfo = SINGLE_PROCESS,
    ) -> None:
        super().__init__()
        self.settings, self.runtime, self.ranks = settings, runtime, ranks
        self.generator, self.third_player = generator, third_player
        self.average = copy.deepcopy(generator).requires_grad_(False)
        self.discriminator = StyleGanDiscriminator(settings.shape, len(generator.classes), settings.minibatch_std_group)
        self.augment = AdaptiveAugmentation(settings.ada, settings.resolution)
        self.register_buffer("path_length_mean", torch.zeros([]))
        runtime.move_to_device(self)

        default_gamma = 0.0002 * settings.resolution**2 / settings.batch_size
        self.r1_gamma = default_gamma if settings.r1_gamma is None else settings.r1_gamma
        self.optimizers: dict[str, torch.optim.Optimizer] = {
            "generator": _create_lazy_adam(
                generator, settings.learning_rate, settings.path_length_interval, settings.path_length_weight > 0
            ),
            "discriminator": _create_lazy_adam(
                self.discriminator, settings.discriminator_rate, settings.r1_interval, self.r1_gamma > 0
            ),
        }
        networks: dict[str, nn.Module] = {"generator": generator, "discriminator": self.discriminator}
        if third_player is not None:
            networks["head"] = third_player.head
            self.optimizers["head"] = torch.optim.SGD(
                third_player.head.parameters(), settings.identity.learning_rate, settings.identity.momentum
            )
        self.gradient_syncs = {name: ranks.create_gradient_sync(network) for name, network in networks.items()}
        self.static_step = StaticStep(self, self._run_phases, runtime, ranks, discrete_metrics={"real_sign", "ada_p"})

    def run_step(
        self, step: int, real_images: Tensor, real_labels: Tensor, fake_labels: Tensor, margin: float
    ) -> StepMetrics:
        """Update all players, and return the metrics in the order of computation.

        Args:
            step: Index of the step.
            real_images: Float images (N, 3, H, W) in [-1, 1].
            real_labels: Their classes, int64 (N,).
            fake_labels: The classes to generate, int64 (N,).
            margin: CosFace margin of the third player.
        """
        settings, generator_step = self.settings, step - self.settings.discriminator_lead
        has_path_length = settings.path_length_weight > 0 and step % settings.path_length_interval == 0
        phases = StepPhases(
            r1=self.r1_gamma > 0 and step % settings.r1_interval == 0,
            generator=generator_step >= 0,
            path_length=generator_step >= 0 and has_path_length,
        )
        ada_step_size = self.augment.get_step_size(step, settings.batch_size)
        ema_rate = self._get_ema_rate(max(0, generator_step) * settings.batch_size)
        return self.static_step(phases, real_images, real_labels, fake_labels, margin, ada_step_size, ema_rate)

    def _run_phases(
        self,
        phases: StepPhases,
        real_images: Tensor,
        real_labels: Tensor,
        fake_labels: Tensor,
        margin: ScheduledValue,
        ada_step_size: ScheduledValue,
        ema_rate: ScheduledValue,
    ) -> StepMetrics:
        with torch.set_grad_enabled(phases.generator), self.runtime.autocast():
            fake_images = self.generator.synthesis(self._sample_styles(fake_labels))

        images, labels = torch.cat([fake_images.detach(), real_images]), torch.cat([fake_labels, real_labels])
        metrics = self._update_discriminator(images, labels)
        self.ranks.all_reduce_mean(metrics["real_sign"])
        self.augment.update_probability(metrics["real_sign"], ada_step_size)
        if phases.r1:
            metrics["r1"] = self._regularize_discriminator(real_images, real_labels)
        if phases.generator:
            metrics |= self._update_generator(fake_images, fake_labels, margin)
            if phases.path_length:
                metrics["path_length"] = self._regularize_generator(fake_labels[: len(fake_labels) // 2])
            self._update_ema(ema_rate)
        return metrics | {"ada_p": self.augment.p.clone()}

    def _backward_and_step(self, name: str, loss: Tensor) -> None:
        optimizer = self.optimizers[name]
        # `inputs` skips the weight gradients of the other networks.
        self.gradient_syncs[name](loss).backward(inputs=optimizer.param_groups[0]["params"])
        optimizer.step()
        optimizer.zero_grad()

    def _sample_styles(self, labels: Tensor) -> Tensor:
        """Return styles (N, layers, style_size). With style mixing, a second latent applies from a random layer."""
        count, layer_count, device = len(labels), self.generator.synthesis.style_count, labels.device
        z = torch.randn(2 * count, self.settings.latent_size, device=device)
        first_w, second_w = self.generator.mapping(z, labels.repeat(2)).split(count)
        self.generator.mapping.track_average(first_w)
        is_mixed = torch.rand([], device=device) < self.settings.style_mixing
        layer_mask = torch.arange(layer_count, device=device) >= torch.randint(1, layer_count, [], device=device)
        return torch.where((is_mixed & layer_mask)[:, None], second_w[:, None], first_w[:, None])

    def _compute_logits(self, images: Tensor, labels: Tensor, parts: int = 1) -> Tensor:
        with self.runtime.autocast():
            return self.discriminator(self.augment(images), labels, parts)

    def _update_discriminator(self, images: Tensor, labels: Tensor) -> StepMetrics:
        """Update on a batch whose first half is generated and whose second half is real."""
        fake_logits, real_logits = self._compute_logits(images, labels, parts=2).chunk(2)
        loss = losses.compute_discriminator_loss(fake_logits, real_logits).mean()
        self._backward_and_step("discriminator", loss)
        return {"discriminator": loss, "real_sign": real_logits.detach().sign().mean()}

    @set_fusion_enabled(False)
    def _regularize_discriminator(self, real_images: Tensor, labels: Tensor) -> Tensor:
        penalty = losses.compute_r1_penalty(partial(self._compute_logits, labels=labels), real_images).mean()
        self._backward_and_step("discriminator", penalty * (self.r1_gamma / 2 * self.settings.r1_interval))
        return penalty

    def _update_generator(self, fake_images: Tensor, labels: Tensor, margin: ScheduledValue) -> StepMetrics:
        # A compiled block computes the gradients of all weights that require them, regardless of `inputs`.
        self.discriminator.requires_grad_(False)
        try:
            loss = losses.compute_generator_loss(self._compute_logits(fake_images, labels)).mean()
        finally:
            self.discriminator.requires_grad_(True)
        metrics = {"adversarial": loss}
        if self.third_player is None:
            self._backward_and_step("generator", loss)
            return metrics

        identity, bns_loss = self.settings.identity, None
        with self.runtime.autocast():
            if identity.bns_weight > 0:
                embeddings, layer_losses = self.third_player.embed_with_bns(fake_images)
                bns_loss = layer_losses.mean()
            else:
                embeddings = self.third_player.embed(fake_images)
        metrics["identity"] = self.third_player.head(embeddings, labels, margin)
        loss = loss + identity.weight * metrics["identity"]
        if bns_loss is not None:
            metrics["bns"] = bns_loss
            loss = loss + identity.bns_weight * bns_loss
        self._backward_and_step("generator", loss)
        self._backward_and_step("head", self.third_player.head(embeddings.detach(), labels, margin))
        return metrics

    @set_fusion_enabled(False)
    def _regularize_generator(self, labels: Tensor) -> Tensor:
        with self.runtime.autocast():
            styles = self._sample_styles(labels)
            images = self.generator.synthesis(styles)
        lengths = losses.compute_path_lengths(images, styles, torch.randn_like(images))
        penalty = losses.compute_path_length_penalty(lengths, self.path_length_mean).mean()
        self.ranks.all_reduce_mean(self.path_length_mean)
        weight = self.settings.path_length_weight * self.settings.path_length_interval
        self._backward_and_step("generator", penalty * weight)
        return penalty

    def _get_ema_rate(self, images_seen: int) -> float:
        """Return the weight of the current generator in the EMA update."""
        settings = self.settings
        half_life = 1000 * (settings.ema_kimg or settings.batch_size * 10 / 32)
        half_life = min(half_life, settings.ema_rampup * images_seen)
        return 1 - 0.5 ** (settings.batch_size / half_life) if half_life else 1.0

    @torch.no_grad()
    def _update_ema(self, ema_rate: ScheduledValue) -> None:
        for average, current in zip(self.average.parameters(), self.generator.parameters(), strict=True):
            average.lerp_(current, ema_rate)
        self.average.mapping.w_avg.copy_(self.generator.mapping.w_avg)


def _load_stylegan2(path: Path) -> StyleGan2:
    generator = load_generator(path)
    if not isinstance(generator, StyleGan2):
        raise StudyError(f"start_from must be a StyleGAN2; {path} is a StyleGAN 1, a decoder or a deformer")
    return generator


def _load_matching_tensors(network: nn.Module, state: StateDict) -> None:
    shapes = {key: value.shape for key, value in network.state_dict().items()}
    network.load_state_dict(
        {key: value for key, value in state.items() if value.shape == shapes.get(key)}, strict=False
    )


def _replace_classes(source: StyleGan2, classes: list[str]) -> StyleGan2:
    """Return `source` if it has these `classes`, and otherwise a copy with new class embeddings."""
    if source.classes == classes:
        return source
    generator = StyleGan2(source.shape, classes)
    _load_matching_tensors(
        generator, {key: value for key, value in source.state_dict().items() if ".embed." not in key}
    )
    if not source.classes:
        # The first layer gains inputs for the class embedding, whose weights start at zero.
        old, new = source.mapping.layers[0], generator.mapping.layers[0]
        new.weight.data.zero_()[:, : source.shape.latent_size] = old.weight.data * old.scale / new.scale
    return generator


class GeneratorTrainer(Trainer):
    """Initializes a `GanTrainingStep` from `weights`, and supplies its labels and margin schedule."""

    def __init__(
        self,
        data: TrainingData,
        settings: TrainedGenerator,
        seed: int,
        weights: InitialWeights,
        ranks: RankInfo,
        runtime: Runtime,
    ) -> None:
        super().__init__()
        self.data, self.settings, self.steps_per_epoch = data, settings, data.get_steps_per_epoch(settings.batch_size)
        self.task, third_player = "three-player game" if weights.id3 else "two-player game", None
        source = _load_stylegan2(weights.start) if weights.start else None
        if weights.id3:
            runtime.set_seed(derive_seed(seed, "third player"))
            backbone = load_iresnet(weights.id3, weights.preprocessing)
            third_player = ThirdPlayer(backbone, len(data.classes), settings.identity.scale)
        # Seeded after the third player, so that SFace and IDnet have the same initialization.
        runtime.set_seed(derive_seed(seed, "game"))
        generator = _replace_classes(source, data.classes) if source else StyleGan2(settings.shape, data.classes)
        self.game = GanTrainingStep(generator, third_player, settings, runtime, ranks)
        self.optimizers = self.game.optimizers
        if weights.start and source and source.classes in ([], data.classes):
            _load_matching_tensors(self.game.discriminator, load_snapshot_discriminator(weights.start))

    def train_step(self, batch: Batch) -> tuple[StepMetrics, dict[str, float]]:
        margin = self.settings.identity.get_margin(batch.step / self.steps_per_epoch)
        fake_labels = self.data.sample_labels(len(batch.labels), batch.labels.device)
        metrics = self.game.run_step(batch.step, normalize_pixels(batch.images), batch.labels, fake_labels, margin)
        return metrics, {"margin": margin} if self.game.third_player else {}

    def _export_model(self) -> StyleGan2:
        return convert_to_grayscale(self.game.average) if self.data.is_grayscale else self.game.average

    def save_preview(self, path: Path) -> None:
        save_preview(self._export_model(), path)

    def save_model(self, path: Path) -> None:
        self._export_model().save(path)


def train_generator(
    faceset: FaceSet,
    settings: TrainedGenerator,
    weights: InitialWeights,
    seed: int,
    runtime: Runtime,
    directories: TrainingDirectories,
    output_path: Path,
) -> Summary:
    """Train SFace on `faceset`, or IDnet if `weights.id3` is set. See `run_training` for the result and errors."""
    # Open both weight files before the slow decoding, so that an invalid one fails immediately.
    if weights.id3:
        load_iresnet(weights.id3, weights.preprocessing)
    if weights.start:
        settings = settings.model_copy(update=_load_stylegan2(weights.start).shape.model_dump())
    data = TrainingData([faceset], settings.resolution, runtime.threads, cache=directories.decoded)
    digests = [path and hash_file(path) for path in (weights.start, weights.id3)]
    excluded = {"epochs", "id3", "start_from", "warm_start"}
    key = CheckpointKey(settings, excluded, [digests, weights.preprocessing.cache_key, data.classes])
    create_trainer = partial(GeneratorTrainer, data, settings, seed, weights)
    total_steps = settings.epochs * data.get_steps_per_epoch(settings.batch_size)
    plan = TrainingPlan(create_trainer, data, total_steps, settings.batch_size, seed, key, settings.gpus)
    return run_training(plan, runtime, directories, output_path)
