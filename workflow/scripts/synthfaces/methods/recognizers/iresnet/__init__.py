"""An IResNet recognizer that the study trains. The defaults are the IDnet paper's."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from synthfaces.core.settings import ExcludeFromHash, Proportion
from synthfaces.methods import (
    LEARNS_FROM,
    Job,
    Names,
    RecognizerMethod,
    Ref,
    Resources,
    Summary,
    ValidationContext,
    register,
)
from synthfaces.networks.shapes import IResNetShape

# For a few thousand images on a CPU.
SMALL_RECIPE = {
    "depth": 18, "width": 8, "input_size": 48, "embedding_size": 128, "dropout": 0.2, "steps": 700, "batch_size": 64,
    "optimiser": "muon", "learning_rate": 0.05, "weight_decay": 0.2, "scale": 16, "margin": 0.3,
    "augment_operations": 1, "augment_magnitude": 8,
}  # fmt: skip
DEFAULT_MARGINS = {"arcface": 0.5, "adaface": 0.4}


@register("iresnet")
class TrainedRecognizer(RecognizerMethod, IResNetShape):
    """An IResNet trained with CosFace, ArcFace or AdaFace."""

    resources = Resources(6000, 40, 15_000)
    recipes = {"small": SMALL_RECIPE}

    train_on: Annotated[Names, Ref("datasets", LEARNS_FROM)] = Field(min_length=1)
    """One dataset or several. Identities of different sets are different classes."""
    equal_shares: bool = False
    """Repeat the smaller of several datasets, so that each gives as many of an epoch's images as the largest."""
    epochs: PositiveInt = 40
    """Passes over the data."""
    steps: PositiveInt | None = None
    """Replaces `epochs` and `learning_rate_steps`. The learning rate warms up for 10%, then decays to zero."""
    batch_size: int = Field(512, ge=2)
    """Images per step."""
    gpus: PositiveInt = 1
    """GPUs that share each batch. On a CPU, that many processes."""
    micro_batches: PositiveInt = 1
    """Gradient accumulation: each GPU splits its images into this many parts, which needs less memory."""
    partial_fc: float = Field(1.0, gt=0, le=1)
    """Partial FC: the fraction of classes in each step's softmax, which are the batch's own and random others."""
    optimiser: Literal["sgd", "adamw", "muon"] = "sgd"
    """AdamW needs a `learning_rate` near 0.01 and a `weight_decay` near 0.1. Muon needs 0.05 and 0.2."""
    learning_rate: PositiveFloat = 0.1
    """Peak learning rate."""
    learning_rate_steps: list[PositiveInt] = [22, 30, 40]
    """The learning rate is divided by 10 after each of these numbers of epochs."""
    momentum: Proportion = 0.9
    """SGD's or Muon's momentum, or AdamW's first beta."""
    weight_decay: NonNegativeFloat = 5e-4
    """Applies to every parameter."""
    gradient_clip: PositiveFloat = 5.0
    """Maximum norm of the backbone's gradient."""
    loss: Literal["cosface", "arcface", "adaface"] = "cosface"
    """The kind of margin."""
    scale: PositiveFloat = 64.0
    """The loss's s."""
    margin: Proportion = 0.35
    """The loss's m. Unless you set it, ArcFace has 0.5 and AdaFace 0.4, as in their papers."""
    mirror: bool = True
    """Flip half of the images horizontally."""
    augment_operations: NonNegativeInt = 4
    """RandAugment's N. 0 disables it."""
    augment_magnitude: int = Field(16, ge=1, le=30)
    """RandAugment's M. Each operation samples its magnitude from 1 to M."""
    erasing: Proportion = 0
    """Random erasing: the fraction of images in which a rectangle is filled with noise."""
    onnx: Annotated[bool, ExcludeFromHash()] = False
    """Also export the trained model as ONNX."""

    @model_validator(mode="before")
    @classmethod
    def _set_default_margin(cls, values: Any) -> Any:
        loss = str(values.get("loss")) if isinstance(values, dict) else None
        return {"margin": DEFAULT_MARGINS[loss]} | values if loss in DEFAULT_MARGINS else values

    def find_problems(self, context: ValidationContext) -> Iterator[tuple[str, str]]:
        parts = self.gpus * self.micro_batches
        if self.micro_batches > 1 and (self.batch_size % parts or self.batch_size < 2 * parts):
            yield (
                "micro_batches",
                f"batch_size={self.batch_size} must be divisible by gpus * micro_batches={parts}, "
                "with at least 2 samples per part",
            )

    @property
    def may_be_iresnet(self) -> bool:
        return True

    def count_images_seen(self, images: int) -> float:
        return self.steps * self.batch_size / self.gpus if self.steps else super().count_images_seen(images)

    def train(self, job: Job) -> Summary:
        from synthfaces.core.faceset import FaceSet
        from synthfaces.core.tables import UNTRAINED
        from synthfaces.core.weights import write_weights
        from synthfaces.methods.recognizers.iresnet.training import has_enough_data, train_recognizer

        facesets = [FaceSet(directory) for directory in job.inputs("train_on")]
        # If the gate leaves too few images, that is a result for the report and must not fail the run.
        if job.facts.get("gated") and not has_enough_data(facesets, self):
            write_weights(job.output("weights"), UNTRAINED, {}, {})
            return {UNTRAINED: True}
        return train_recognizer(facesets, self, *job.get_training_arguments())
