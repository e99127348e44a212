"""Trains a deformer.

Each step reconstructs real images from their codes and generates images of new identities. A discriminator scores
both, and a frozen recognizer must recover each new identity's code from its image.
"""

from collections.abc import Sequence
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from synthfaces.core.faceset import FaceSet
from synthfaces.core.hashing import derive_seed
from synthfaces.core.resampling import interpolate_images, normalize_pixels
from synthfaces.core.runtime import Runtime
from synthfaces.core.tables import Summary
from synthfaces.io.models.embedder import Embedder, embed_faceset
from synthfaces.methods.generators.codes import (
    compute_class_codes,
    compute_identity_codes,
    compute_rotation_axes,
    fit_prior,
    fit_ridge_regression,
)
from synthfaces.methods.generators.deformer import TrainedDeformer
from synthfaces.methods.generators.deformer.auxiliary import (
    LatentEncoder,
    MultiScaleDiscriminator,
    compute_logistic_loss,
    compute_perceptual_loss,
    extract_features,
)
from synthfaces.methods.generators.deformer.network import Deformer
from synthfaces.methods.generators.outputs import save_preview
from synthfaces.methods.generators.stylegan.warm_start import compute_reconstruction_losses
from synthfaces.networks.iresnet import IResNet
from synthfaces.training.batches import Batch, TrainingData, flip_randomly
from synthfaces.training.checkpoints import CheckpointKey
from synthfaces.training.distributed import RankInfo
from synthfaces.training.loop import Trainer, TrainingDirectories, TrainingPlan, run_training
from synthfaces.training.optimizers import ScheduledValue, create_muon_and_adamw, decay_learning_rate, step_optimizers
from synthfaces.training.static_step import StaticStep, StepMetrics

# Number of images on which the readout and the prior are fitted.
FIT_IMAGE_COUNT = 4096
# Number of recent codes whose Gaussian supplies the new identities during training.
CODE_QUEUE_SIZE = 1024
CODE_NOISE_STD = 0.1
# Fractions of the training: the learning rate's warm-up, the adversarial weight's ramp-up, and the EMA's horizon.
WARMUP_FRACTION = 0.01
ADVERSARIAL_RAMP_FRACTION = 0.1
EMA_FRACTION = 0.03
# The optimizers' names in checkpoints.
OPTIMIZER_NAMES = "generator Muon", "generator AdamW", "discriminator Muon", "discriminator AdamW"


class FrozenRecognizers(NamedTuple):
    """The frozen recognizers for the identity codes and for the losses, and a JSON value that identifies both."""

    condition: Embedder
    features: IResNet
    key: Any


def _compute_mean_norm(gradients: Tensor) -> Tensor:
    return gradients.flatten(1).norm(dim=1).mean()


class DeformerTrainer(Trainer):
    """Trains a deformer's synthesis network with an encoder and a discriminator.

    Attributes:
        average: The deformer whose synthesis network is the exponential moving average (EMA) of `synthesis`.
        identities: Identity code of each training image, (N, identity_size).
        recent: Queue of the latest codes, (CODE_QUEUE_SIZE, identity_size + latent_size).
        readout: Linear map from `recognizer`'s embeddings to identity codes, with the bias `readout_offset`.
    """

    task = "deformer"
    identities: Tensor
    recent: Tensor
    readout: Tensor
    readout_offset: Tensor

    def __init__(
        self,
        data: TrainingData,
        identities: Tensor,
        recognizer: IResNet,
        settings: TrainedDeformer,
        seed: int,
        ranks: RankInfo,
        runtime: Runtime,
    ) -> None:
        super().__init__()
        runtime.set_seed(derive_seed(seed, "deformer"))
        self.data, self.settings, self.seed, self.runtime, self.ranks = data, settings, seed, runtime, ranks
        self.channel_count = 1 if data.is_grayscale else 3
        classes = data.classes[: data.labels[: data.set_offsets[1]].max() + 1]
        self.average = Deformer(settings, classes, self.channel_count).requires_grad_(False)
        self.synthesis = deepcopy(self.average.synthesis).requires_grad_(True)
        self.encoder = LatentEncoder(settings, self.channel_count)
        self.discriminator = MultiScaleDiscriminator(settings, self.channel_count)
        self.recognizer = deepcopy(recognizer).requires_grad_(False)
        self.recognizer.fold_batch_norms()
        self.register_buffer("identities", identities.clone())
        self.register_buffer("recent", torch.randn(CODE_QUEUE_SIZE, self.average.code_size))
        runtime.move_to_device(self)
        self._fit_readout()

        networks = {"generator": nn.ModuleList([self.synthesis, self.encoder]), "discriminator": self.discriminator}
        self.gradient_syncs = {name: ranks.create_gradient_sync(network) for name, network in networks.items()}
        # The first dense layer has most of the weights, and would dominate Muon's run time.
        hidden = [p for p in networks["generator"].parameters() if p is not self.synthesis.painter.start.weight]
        self.generator_optimizers = create_muon_and_adamw(hidden, networks["generator"])
        self.discriminator_optimizers = create_muon_and_adamw(
            self.discriminator.parameters(), self.discriminator, momentum=0.5, weight_decay=0.03
        )
        optimizers = self.generator_optimizers + self.discriminator_optimizers
        self.optimizers = dict(zip(OPTIMIZER_NAMES, optimizers, strict=True))
        self.static_step = StaticStep(self, self._update_models, runtime, ranks)

    def _preprocess_images(self, images: Tensor) -> Tensor:
        return normalize_pixels(flip_randomly(images)[..., : self.channel_count])

    def _extract_features(self, images: Tensor) -> list[Tensor]:
        images = interpolate_images(images, self.recognizer.shape.input_size).expand(-1, 3, -1, -1)
        with self.runtime.autocast():
            return extract_features(images.contiguous(memory_format=torch.channels_last), self.recognizer)

    def _load_fit_batches(self) -> tuple[list[Tensor], list[Tensor]]:
        """Return batches of a fixed random subset of the images, and the batches of their identity codes."""
        self.runtime.set_seed(derive_seed(self.seed, "fitting"))
        row_batches, device = torch.randperm(len(self.data))[:FIT_IMAGE_COUNT].split(64), self.runtime.device
        images = [self._preprocess_images(self.data.read_images(rows.numpy()).to(device)) for rows in row_batches]
        return images, [self.identities[rows] for rows in row_batches]

    @torch.no_grad()
    def _fit_readout(self) -> None:
        images, identities = self._load_fit_batches()
        embeddings = torch.cat([F.normalize(self._extract_features(batch)[-1]) for batch in images])
        weight, bias = fit_ridge_regression(embeddings, torch.cat(identities))
        self.register_buffer("readout", weight)
        self.register_buffer("readout_offset", bias)

    def train_step(self, batch: Batch) -> tuple[StepMetrics, dict[str, float]]:
        settings, progress = self.settings, batch.step / self.settings.steps
        warmup = min(1, (batch.step + 1) / (WARMUP_FRACTION * settings.steps))
        learning_rate = decay_learning_rate(settings.learning_rate, progress) * warmup
        adversarial_weight = settings.adversarial_weight * min(1, progress / ADVERSARIAL_RAMP_FRACTION)
        return self.static_step("the step", batch.rows, batch.images, learning_rate, adversarial_weight), {}

    def _update_models(
        self, _: str, rows: Tensor, images: Tensor, learning_rate: ScheduledValue, adversarial_weight: ScheduledValue
    ) -> StepMetrics:
        real_images, identities, real_count = self._preprocess_images(images), self.identities[rows], len(rows)
        with self.runtime.autocast():
            latents, kl_divergence = self.encoder(real_images, identities)
        new_codes = self._sample_new_codes(torch.cat([identities, latents.detach()], dim=1))
        real_codes = torch.cat([identities + CODE_NOISE_STD * torch.randn_like(identities), latents], dim=1)
        with self.runtime.autocast():
            outputs = self.synthesis.draw(torch.cat([real_codes, new_codes]))

        # The gradients are combined at the pixels, where the adversarial one is scaled to the reconstruction's norm.
        fake_images = outputs.detach().requires_grad_()
        metrics, gradient = self._compute_content_losses(fake_images, real_images, new_codes[:, : identities.shape[1]])
        metrics["discriminator"], adversarial = self._update_discriminator(fake_images, real_images, 2 * learning_rate)
        parts = adversarial.split([real_count, len(new_codes)])
        adversarial = torch.cat([part / (_compute_mean_norm(part) + 1e-20) for part in parts])
        gradient = gradient + adversarial_weight * _compute_mean_norm(gradient[:real_count]) * adversarial
        self.gradient_syncs["generator"]((outputs * gradient).sum() + self.encoder.kl_weight * kl_divergence).backward()
        step_optimizers(self.generator_optimizers, learning_rate)

        self.ranks.all_reduce_mean(kl_divergence := kl_divergence.detach().clone())
        self.encoder.update_kl_weight(kl_divergence, self.settings.latent_nats)
        with torch.no_grad():
            ema_rate = min(1, 1 / (EMA_FRACTION * self.settings.steps))
            torch._foreach_lerp_([*self.average.synthesis.parameters()], [*self.synthesis.parameters()], ema_rate)
        return metrics | {"nats": kl_divergence}

    def _sample_new_codes(self, codes: Tensor) -> Tensor:
        """Enqueue `codes` (N, D), and sample (N // 2, D) from the queue's Gaussian.

        A random linear combination of the queue avoids factorizing its covariance.
        """
        self.recent.copy_(torch.cat([self.recent, self.ranks.all_gather(codes)])[-CODE_QUEUE_SIZE:])
        mean, weights = self.recent.mean(dim=0), torch.randn(len(codes) // 2, CODE_QUEUE_SIZE, device=codes.device)
        return mean + weights @ (self.recent - mean) / CODE_QUEUE_SIZE**0.5

    def _compute_content_losses(
        self, fake_images: Tensor, real_images: Tensor, target_codes: Tensor
    ) -> tuple[StepMetrics, Tensor]:
        """Return the non-adversarial losses, and their gradient with respect to `fake_images`.

        `fake_images` holds the reconstructions of `real_images`, followed by the images for `target_codes`.
        """
        settings, count, features = self.settings, len(real_images), self._extract_features(fake_images)
        losses = compute_reconstruction_losses(fake_images[:count] - real_images)
        losses["perceptual"] = compute_perceptual_loss(
            [x[:count] for x in features], self._extract_features(real_images)
        )
        predicted_codes = F.normalize(features[-1][count:]) @ self.readout + self.readout_offset
        losses["identity"] = 1 - F.cosine_similarity(predicted_codes, target_codes).mean()
        loss = losses["pixels"] + losses["edges"] / 2 + settings.perceptual_weight * losses["perceptual"]
        return losses, torch.autograd.grad(loss + settings.identity_weight * losses["identity"], fake_images)[0]

    def _update_discriminator(
        self, fake_images: Tensor, real_images: Tensor, learning_rate: ScheduledValue
    ) -> tuple[Tensor, Tensor]:
        """Return the discriminator's loss, and the generator's adversarial gradient from the same forward pass."""
        with self.runtime.autocast():
            fake_logits, real_logits = self.discriminator(fake_images), self.discriminator(real_images)
        (gradient,) = torch.autograd.grad(compute_logistic_loss(fake_logits, True), fake_images, retain_graph=True)
        loss = compute_logistic_loss(fake_logits, False) + compute_logistic_loss(real_logits, True)
        self.gradient_syncs["discriminator"](loss).backward(inputs=list(self.discriminator.parameters()))
        step_optimizers(self.discriminator_optimizers, learning_rate)
        return loss, gradient

    @torch.no_grad()
    def _export_model(self) -> Deformer:
        """Return a copy of the EMA model with its sampling prior fitted."""
        images, identities = self._load_fit_batches()
        latents = torch.cat([self.encoder(*batch)[0] for batch in zip(images, identities, strict=True)])
        classes = compute_class_codes(self.identities, self.data.labels)[: len(self.average.classes)]
        axes = compute_rotation_axes(self.identities, self.data.labels, self.settings.turn)
        prior = fit_prior(classes, axes, torch.cat(identities).cpu(), latents.cpu(), self.settings.variation)
        model = deepcopy(self.average)
        model.mapping.load_state_dict(dict(zip(["classes", "axes"], prior, strict=True)))
        return model

    def save_preview(self, path: Path) -> None:
        save_preview(self._export_model(), path)

    def save_model(self, path: Path) -> None:
        self._export_model().save(path, self.data.classes[len(self.average.classes) :])


def train_deformer(
    facesets: Sequence[FaceSet],
    recognizers: FrozenRecognizers,
    settings: TrainedDeformer,
    seed: int,
    runtime: Runtime,
    directories: TrainingDirectories,
    output_path: Path,
) -> Summary:
    """Train a deformer whose classes are the first set's identities. See `run_training` for the result and errors."""
    data = TrainingData(facesets, settings.resolution, runtime.threads, cache=directories.decoded, needs_labels=False)
    # Validate the batch size before the slow embedding.
    data.get_steps_per_epoch(settings.batch_size)
    embeddings = np.concatenate([embed_faceset(faceset, recognizers.condition, mirror=True) for faceset in facesets])
    identities = compute_identity_codes(embeddings, data.labels, settings.identity_size)
    create_trainer = partial(DeformerTrainer, data, identities, recognizers.features, settings, seed)
    # The prior is fitted after the last step, so `turn` and `variation` do not invalidate a checkpoint.
    excluded = {"conditioned_on", "features_from", "turn", "variation"}
    key = CheckpointKey(settings, excluded, [recognizers.key, data.classes])
    plan = TrainingPlan(create_trainer, data, settings.steps, settings.batch_size, seed, key, settings.gpus)
    return run_training(plan, runtime, directories, output_path)
