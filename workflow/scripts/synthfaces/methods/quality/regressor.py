"""A FaceQnet-style regressor. It is trained here, and is not FaceQnet v1.

As in FaceQnet, each identity's most frontal and evenly lit image is the reference, and another image's label is a
recognizer's similarity to it. Degraded copies add the low-quality images that a clean set lacks.
"""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import torch
from PIL import Image, ImageEnhance, ImageFilter
from torch import Tensor, nn

from synthfaces.core.errors import StudyError
from synthfaces.core.faceset import FaceSet, write_faceset
from synthfaces.core.hashing import derive_seed
from synthfaces.core.images import decode_image, encode_png, resize_image
from synthfaces.core.progress import Progress
from synthfaces.core.resampling import normalize_pixels
from synthfaces.core.runtime import Runtime
from synthfaces.core.tables import Summary
from synthfaces.core.weights import read_weights, write_weights
from synthfaces.evaluation.embeddings import group_rows_by_label
from synthfaces.io.models.embedder import Embedder
from synthfaces.methods.quality import FaceQnetStyle
from synthfaces.networks.iresnet import IResNet
from synthfaces.networks.shapes import IResNetShape
from synthfaces.training.batches import Batch, TrainingData, flip_randomly
from synthfaces.training.checkpoints import CheckpointKey
from synthfaces.training.loop import Trainer, TrainingDirectories, TrainingPlan, run_training
from synthfaces.training.optimizers import ScheduledValue, backward_and_step
from synthfaces.training.static_step import StaticStep, StepMetrics

KIND = "quality regressor"
MAX_IMAGES_PER_IDENTITY = 20
BATCH_SIZE = 32


class QualityRegressor(nn.Module):
    """An IResNet with a scalar sigmoid output."""

    def __init__(self, shape: IResNetShape, runtime: Runtime) -> None:
        super().__init__()
        self.network, self.out, self.runtime = IResNet(shape), nn.Linear(shape.embedding_size, 1), runtime
        runtime.move_to_device(self)

    def forward(self, images: Tensor) -> Tensor:
        """Return quality scores (N,) in [0, 1] for uint8 `images` (N, H, W, 3)."""
        with self.runtime.autocast():
            features = self.network(normalize_pixels(images.to(self.runtime.device)))
        return self.out(features)[:, 0].sigmoid()

    @torch.inference_mode()
    def score(self, crops: Tensor) -> Tensor:
        """Return float32 quality scores (N,) for uint8 `crops` (N, H, W, 3)."""
        return self(crops)

    @classmethod
    def load(cls, path: Path, runtime: Runtime) -> "QualityRegressor":
        """Load a trained regressor onto the runtime's device, in evaluation mode."""
        state, settings = read_weights(path, KIND)
        regressor = cls(IResNetShape(**settings["shape"]), runtime)
        regressor.load_state_dict(state)
        return regressor.eval()


def degrade_image(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    """Return a square `image` with one random degradation: blur, occlusion, downscaling, darkening or noise."""
    side, severity = image.width, rng.random()
    match rng.choice(["blur", "cover", "shrink", "darken", "noise"], p=[0.25, 0.3, 0.15, 0.15, 0.15]):
        case "blur":
            return image.filter(ImageFilter.GaussianBlur(side * 0.05 * severity))
        case "cover":
            size = (side * (0.2 + 0.5 * rng.random(2))).astype(int)
            corner, occluded = rng.integers(side - size), image.copy()
            occluded.paste(
                tuple(rng.integers(256, size=3).tolist()), tuple(np.concatenate([corner, corner + size]).tolist())
            )
            return occluded
        case "shrink":
            return resize_image(resize_image(image, round(12 + 30 * severity)), side)
        case "darken":
            return ImageEnhance.Brightness(image).enhance(0.08 + 0.5 * severity)
    noisy = np.asarray(image) + rng.normal(0, 50 * severity, (side, side, 1))
    return Image.fromarray(noisy.clip(0, 255).astype(np.uint8))


def create_labelled_examples(
    faceset: FaceSet, measures: pd.DataFrame, labeller: Embedder, settings: FaceQnetStyle, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Create the regressor's training set.

    Args:
        faceset: Labelled face crops.
        measures: One row per crop, with the columns `yaw`, `pitch`, `roll` and `uniformity`.
        labeller: The recognizer whose similarities are the labels.
        settings: The numbers of identities and degraded copies, and the input size.
        rng: Selects the images and their degradations.

    Returns:
        uint8 images (N, input_size, input_size, 3), and float64 labels (N,) scaled to [0, 1].
    """
    total_angles = measures[["yaw", "pitch", "roll"]].abs().sum(axis=1, skipna=False)
    penalties = (total_angles / 20 - measures["uniformity"]).fillna(np.inf).to_numpy()
    identity_rows = [rows for rows in group_rows_by_label(faceset.labels) if len(rows) > 1]
    if not identity_rows:
        raise StudyError(f"{faceset.directory} has no identity with two images, which quality labels require")
    selected = np.sort(rng.permutation(len(identity_rows))[: settings.identities])
    images, scores, progress = [], [], Progress("labelling", len(selected), "identities")
    for rows in (identity_rows[index] for index in selected):
        reference_row = rows[penalties[rows].argmin()]
        probe_rows = np.sort(rng.permutation(rows[rows != reference_row])[:MAX_IMAGES_PER_IDENTITY])
        reference, *probes = (
            resize_image(decode_image(faceset.read_image(row)), faceset.size) for row in [reference_row, *probe_rows]
        )
        probes += [degrade_image(probe, rng) for probe in probes * settings.degraded_copies]
        embeddings = labeller.embed_images([reference, *probes])
        scores.append(embeddings[1:] @ embeddings[0])
        images += [np.asarray(resize_image(probe, settings.input_size)) for probe in probes]
        progress.advance(1)
    all_scores = np.concatenate(scores)
    return np.stack(images), np.interp(all_scores, np.percentile(all_scores, [1, 99]), [0, 1])


class RegressorTrainer(Trainer):
    """Fits a `QualityRegressor` to `labels` (N,) by mean squared error."""

    task = "quality regressor"

    def __init__(
        self, settings: FaceQnetStyle, labels: np.ndarray, total_steps: int, seed: int, runtime: Runtime
    ) -> None:
        super().__init__()
        runtime.set_seed(derive_seed(seed, "quality regressor"))
        shape = IResNetShape(
            depth=18, width=settings.width, input_size=settings.input_size, embedding_size=32, dropout=0.2
        )
        self.regressor = QualityRegressor(shape, runtime)
        self.learning_rate, self.total_steps = settings.learning_rate, total_steps
        self.labels = torch.from_numpy(labels).float().to(runtime.device)
        self.optimizers = {"adamw": torch.optim.AdamW(self.parameters(), self.learning_rate, fused=True)}
        self.static_step = StaticStep(self, self._update_model, runtime)

    def train_step(self, batch: Batch) -> tuple[StepMetrics, dict[str, float]]:
        learning_rate = self.learning_rate * (1 - batch.step / self.total_steps)
        return self.static_step("the step", batch.rows, batch.images, learning_rate), {}

    def _update_model(self, _: str, rows: Tensor, images: Tensor, learning_rate: ScheduledValue) -> StepMetrics:
        loss = (self.regressor(flip_randomly(images)) - self.labels[rows]).square().mean()
        backward_and_step(self.optimizers["adamw"], loss, learning_rate)
        return {"squared_error": loss}

    def save_model(self, path: Path) -> None:
        write_weights(path, KIND, self.regressor.state_dict(), {"shape": self.regressor.network.shape.model_dump()})


def train_regressor(
    faceset: FaceSet,
    measures: pd.DataFrame,
    labeller: Embedder,
    settings: FaceQnetStyle,
    seed: int,
    runtime: Runtime,
    directories: TrainingDirectories,
    output_path: Path,
) -> Summary:
    """Label images of `faceset` and train a regressor on them. See `run_training` for the result and errors."""
    rng = np.random.default_rng(derive_seed(seed, "quality labels"))
    images, labels = create_labelled_examples(faceset, measures, labeller, settings, rng)
    if (batch_size := min(BATCH_SIZE, len(labels))) < 2:
        raise StudyError(f"{faceset.directory} yields one labelled image; training requires at least two")
    with TemporaryDirectory() as directory:
        rows = ({"image": encode_png(Image.fromarray(image)), "identity": "", "name": ""} for image in images)
        write_faceset(Path(directory), rows, settings.input_size)
        data = TrainingData([FaceSet(Path(directory))], settings.input_size, runtime.threads)
    total_steps = settings.epochs * data.get_steps_per_epoch(batch_size)
    plan = TrainingPlan(
        lambda _, runtime: RegressorTrainer(settings, labels, total_steps, seed, runtime),
        data, total_steps, batch_size, seed, CheckpointKey(settings, {"labeller"}, labels.tolist()),
    )  # fmt: skip
    return run_training(plan, runtime, directories, output_path)
