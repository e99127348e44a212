"""Trains an IResNet recognizer with a margin loss, with its augmentation on the device."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.transforms.v2 import functional as TF

from synthfaces.core.errors import StudyError
from synthfaces.core.faceset import FaceSet
from synthfaces.core.hashing import derive_seed
from synthfaces.core.resampling import normalize_pixels
from synthfaces.core.runtime import Runtime, copy_to_device
from synthfaces.core.tables import Summary
from synthfaces.methods.recognizers.iresnet import TrainedRecognizer
from synthfaces.networks.iresnet import IResNet
from synthfaces.networks.margins import HEADS
from synthfaces.training.batches import Batch, TrainingData, flip_randomly
from synthfaces.training.checkpoints import CheckpointKey
from synthfaces.training.distributed import RankInfo
from synthfaces.training.loop import Trainer, TrainingDirectories, TrainingPlan, run_training
from synthfaces.training.optimizers import ScheduledValue, create_muon_and_adamw, step_optimizers
from synthfaces.training.static_step import StaticStep, StepMetrics

MAX_MAGNITUDE = 30
# torchvision's defaults for random erasing. Areas are fractions of the image.
MIN_ERASED_AREA, MAX_ERASED_AREA = 0.02, 0.33
MAX_ERASED_ASPECT_RATIO = 3.3

# Takes uint8 images (N, 3, H, W) and signed float magnitude bins (N,), and returns uint8 images (N, 3, H, W).
Operation = Callable[[Tensor, Tensor], Tensor]


def _expand_per_image(values: Tensor) -> Tensor:
    return values[:, None, None, None]


def _apply_affine(images: Tensor, linear: list[Tensor], shift_x: Tensor) -> Tensor:
    """Apply an affine transform. `linear` and `shift_x` map output to input pixels, relative to the center."""
    a, b, c, d = linear
    theta = torch.stack([a, b, shift_x * 2 / images.shape[3], c, d, torch.zeros_like(a)], dim=1)
    grid = F.affine_grid(theta.view(-1, 2, 3), list(images.shape), align_corners=False)
    return F.grid_sample(images.float(), grid, mode="nearest", align_corners=False).to(torch.uint8)


def shear_x(images: Tensor, bins: Tensor) -> Tensor:
    """Shear horizontally by up to 0.3."""
    shear, one = 0.3 * bins / MAX_MAGNITUDE, torch.ones_like(bins)
    # The top edge is fixed.
    return _apply_affine(images, [one, shear, 0 * one, one], shear * images.shape[2] / 2)


def translate_x(images: Tensor, bins: Tensor) -> Tensor:
    """Translate horizontally by up to 150/331 of the width."""
    pixels, one = (images.shape[3] * 150 / 331 * bins / MAX_MAGNITUDE).trunc(), torch.ones_like(bins)
    return _apply_affine(images, [one, 0 * one, 0 * one, one], -pixels)


def rotate(images: Tensor, bins: Tensor) -> Tensor:
    """Rotate by `bins` degrees."""
    angle = bins.deg2rad()
    return _apply_affine(images, [angle.cos(), -angle.sin(), angle.sin(), angle.cos()], 0 * angle)


def _blend_images(images: Tensor, degenerate: Tensor, bins: Tensor) -> Tensor:
    factor = _expand_per_image(1 + 0.9 * bins / MAX_MAGNITUDE)
    return (factor * images + (1 - factor) * degenerate).clamp_(0, 255).to(torch.uint8)


def adjust_brightness(images: Tensor, bins: Tensor) -> Tensor:
    """Blend with a black image."""
    return _blend_images(images, images.new_zeros([]), bins)


def adjust_saturation(images: Tensor, bins: Tensor) -> Tensor:
    """Blend with the grayscale image."""
    return _blend_images(images, TF.rgb_to_grayscale(images), bins)


def adjust_contrast(images: Tensor, bins: Tensor) -> Tensor:
    """Blend with the mean gray level."""
    return _blend_images(images, TF.rgb_to_grayscale(images).float().mean(dim=(1, 2, 3), keepdim=True), bins)


def adjust_sharpness(images: Tensor, bins: Tensor) -> Tensor:
    """Blend with a smoothed image."""
    blurred = images.float()
    # Pillow's smoothing kernel: 5 at the center and 1 elsewhere. It skips the border.
    blurred[:, :, 1:-1, 1:-1] = ((9 * F.avg_pool2d(blurred, 3, 1) + 4 * blurred[:, :, 1:-1, 1:-1]) / 13).round()
    return _blend_images(images, blurred, bins)


def posterize(images: Tensor, bins: Tensor) -> Tensor:
    """Clear up to 4 low bits."""
    dropped_bits = _expand_per_image((bins.abs() * 4 / MAX_MAGNITUDE).round().to(torch.uint8))
    return images >> dropped_bits << dropped_bits


def solarize(images: Tensor, bins: Tensor) -> Tensor:
    """Invert the values above a threshold that falls with the magnitude."""
    return torch.where(images >= _expand_per_image(255 - 255 / MAX_MAGNITUDE * bins.abs()), 255 - images, images)


OPERATIONS: list[Operation] = [
    lambda images, _: images,
    lambda images, _: TF.autocontrast(images),
    lambda images, _: TF.equalize(images),
    lambda images, _: TF.rgb_to_grayscale(images, 3),
    shear_x, translate_x, rotate, adjust_brightness, adjust_saturation, adjust_contrast,
    adjust_sharpness, posterize, solarize,
]  # fmt: skip


def rand_augment(images: Tensor, operation_count: int, magnitude: int) -> Tensor:
    """Apply IDnet's variant of RandAugment, with independent operations and magnitudes for each image.

    They are sampled on the host, so that grouping the images by operation never synchronizes with the device.

    Args:
        images: uint8 images (N, H, W, 3).
        operation_count: Number of operations per image.
        magnitude: Each operation's magnitude bin is uniform from 1 to this value, with a random sign.

    Returns:
        uint8 images (N, H, W, 3).
    """
    count, device = len(images), images.device
    images = images.permute(0, 3, 1, 2).contiguous()
    for _ in range(operation_count):
        operation_indices = torch.randint(len(OPERATIONS), [count])
        bins = torch.randint(1, magnitude + 1, [count]) * (2.0 * torch.randint(2, [count]) - 1)
        sizes = operation_indices.bincount(minlength=len(OPERATIONS)).tolist()
        groups = zip(
            OPERATIONS,
            copy_to_device(operation_indices.argsort(), device).split(sizes),
            copy_to_device(bins, device).split(sizes),
            strict=True,
        )
        for operation, rows, group_bins in groups:
            if len(rows):
                images.index_copy_(0, rows, operation(images.index_select(0, rows), group_bins))
    return images.permute(0, 2, 3, 1).contiguous()


def erase_randomly(images: Tensor, probability: float) -> Tensor:
    """With `probability`, fill a rectangle of each uint8 image (N, S, S, 3) with noise (Zhong et al., 2020)."""
    size = images.shape[1]
    selector, area, ratio, *offsets = torch.rand(5, len(images), 1, device=images.device)
    area = MIN_ERASED_AREA + (MAX_ERASED_AREA - MIN_ERASED_AREA) * area
    ratio = ((2 * ratio - 1) * math.log(MAX_ERASED_ASPECT_RATIO)).exp()
    positions = (torch.arange(size, device=images.device) + 0.5) / size

    def get_interval_mask(length: Tensor, offset: Tensor) -> Tensor:
        start = offset * (1 - length)
        return (start <= positions) & (positions < start + length)

    rows = get_interval_mask((area * ratio).sqrt(), offsets[0])
    columns = get_interval_mask((area / ratio).sqrt(), offsets[1])
    mask = (rows & (selector < probability))[:, :, None, None] & columns[:, None, :, None]
    return torch.where(mask, torch.randint_like(images, 256), images)


def get_learning_rate(settings: TrainedRecognizer, step: int, steps_per_epoch: int) -> float:
    """Return the learning rate at `step`: step decay by epoch, or linear warm-up and decay if `steps` is set."""
    if not settings.steps:
        decay_count = sum(step // steps_per_epoch >= epoch for epoch in settings.learning_rate_steps)
        return settings.learning_rate * 0.1**decay_count
    progress = step / settings.steps
    return settings.learning_rate * min(10 * progress + 0.01, (1 - progress) / 0.9)


class RecognizerTrainer(Trainer):
    """Trains an IResNet backbone with a margin-softmax head."""

    task = "recognizer"

    def __init__(
        self,
        settings: TrainedRecognizer,
        class_count: int,
        steps_per_epoch: int,
        seed: int,
        ranks: RankInfo,
        runtime: Runtime,
    ) -> None:
        super().__init__()
        runtime.set_seed(derive_seed(seed, "recognizer"))
        self.settings, self.steps_per_epoch, self.runtime = settings, steps_per_epoch, runtime
        self.backbone = IResNet(settings)
        self.head = HEADS[settings.loss](settings.embedding_size, class_count, settings.scale)
        runtime.move_to_device(self)
        # In a dict, so that DDP's wrapper is not registered as a submodule and stays output_path of the state dict.
        self.gradient_syncs = {"all": ranks.create_gradient_sync(nn.ModuleList([self.backbone, self.head]))}
        self.optimizers = self._create_optimizers()
        self.static_step = StaticStep(self, self._update_model, runtime, ranks)

    def _create_optimizers(self) -> dict[str, torch.optim.Optimizer]:
        settings, parameters = self.settings, self.parameters()
        lr, momentum, decay = settings.learning_rate, settings.momentum, settings.weight_decay
        if settings.optimiser == "muon":
            muon, adamw = create_muon_and_adamw(self.backbone.parameters(), self, momentum, decay)
            return {"muon": muon, "adamw": adamw}
        if settings.optimiser == "adamw":
            return {"adamw": torch.optim.AdamW(parameters, lr, (momentum, 0.999), weight_decay=decay, fused=True)}
        return {"sgd": torch.optim.SGD(parameters, lr, momentum, weight_decay=decay, fused=True)}

    def train_step(self, batch: Batch) -> tuple[StepMetrics, dict[str, float]]:
        settings = self.settings
        images = flip_randomly(batch.images) if settings.mirror else batch.images
        images = rand_augment(images, settings.augment_operations, settings.augment_magnitude)
        images = erase_randomly(images, settings.erasing) if settings.erasing else images
        learning_rate = get_learning_rate(settings, batch.step, self.steps_per_epoch)
        return self.static_step("the step", images, batch.labels, learning_rate), {"learning_rate": learning_rate}

    def _update_model(self, _: str, images: Tensor, labels: Tensor, learning_rate: ScheduledValue) -> StepMetrics:
        settings, count, losses = self.settings, self.settings.micro_batches, []
        for micro_images, micro_labels in zip(images.chunk(count), labels.chunk(count), strict=True):
            with self.runtime.autocast():
                embeddings = self.backbone(normalize_pixels(micro_images))
            losses.append(self.head(embeddings, micro_labels, settings.margin, settings.partial_fc) / count)
            self.gradient_syncs["all"](losses[-1]).backward()
        gradient_norm = nn.utils.clip_grad_norm_(self.backbone.parameters(), settings.gradient_clip)
        step_optimizers(self.optimizers.values(), learning_rate)
        return {settings.loss: torch.stack(losses).sum(), "gradient_norm": gradient_norm}

    def get_schedule(self, step: int) -> list[int]:
        """Return the epochs at which the learning rate decayed before `step`."""
        return sorted(epoch for epoch in self.settings.learning_rate_steps if epoch * self.steps_per_epoch < step)

    def save_model(self, path: Path) -> None:
        self.backbone.save(path)


def has_enough_data(facesets: Sequence[FaceSet], settings: TrainedRecognizer) -> bool:
    """Return whether no set is empty, and together they have a full batch and at least two identities."""
    sizes, identity_count = list(map(len, facesets)), sum(len(faceset.identities) for faceset in facesets)
    return all(sizes) and sum(sizes) >= settings.batch_size and identity_count > 1


def train_recognizer(
    facesets: Sequence[FaceSet],
    settings: TrainedRecognizer,
    seed: int,
    runtime: Runtime,
    directories: TrainingDirectories,
    output_path: Path,
) -> Summary:
    """Train a recognizer on the union of `facesets`. See `run_training` for the result and errors."""
    data = TrainingData(facesets, settings.input_size, runtime.threads, settings.equal_shares, directories.decoded)
    if len(data.classes) < 2:
        raise StudyError(f"{facesets[0].directory} has one identity; training a recognizer requires at least two")
    steps_per_epoch = data.get_steps_per_epoch(settings.batch_size)
    create_trainer = partial(RecognizerTrainer, settings, len(data.classes), steps_per_epoch, seed)
    total_steps = settings.steps or settings.epochs * steps_per_epoch
    key = CheckpointKey(settings, {"epochs", "learning_rate_steps", "onnx"}, [])
    plan = TrainingPlan(create_trainer, data, total_steps, settings.batch_size, seed, key, settings.gpus)
    return run_training(plan, runtime, directories, output_path)
