"""A generator that draws a face from a recognizer's embedding, and then bends and lights it."""

from collections.abc import Iterator
from typing import Annotated

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from synthfaces.core.settings import ImageSize, Settings
from synthfaces.methods import (
    LEARNS_FROM,
    Job,
    Name,
    Names,
    Ref,
    Resources,
    Summary,
    ValidationContext,
    register,
)
from synthfaces.methods.generators.builtin import BuiltInGenerator


class DeformerShape(Settings):
    """The sizes that define a deformer network."""

    resolution: ImageSize = 64
    """Side of the generated images, in pixels."""
    identity_size: PositiveInt = 96
    """Principal components of the embeddings that describe an identity."""
    latent_size: PositiveInt = 64
    """Length of z, which describes pose, light, expression and background."""
    width: int = Field(64, ge=8)
    """Channels of the widest layers. The encoder and the discriminator grow with it."""


@register("deformer")
class TrainedDeformer(BuiltInGenerator, DeformerShape):
    """Decodes a face from a recognizer's embedding, then warps and relights it. The recommended generator."""

    resources = Resources(6000, 10, 4000)

    train_on: Annotated[Names, Ref("datasets", LEARNS_FROM)] = Field(min_length=1)
    """One dataset or several. The first one's identities are the classes; an unlabelled image is one."""
    conditioned_on: Annotated[Name, Ref("recognizers", LEARNS_FROM)]
    """The recognizer whose embeddings stand for the identities."""
    features_from: Annotated[Name | None, Ref("recognizers", LEARNS_FROM)] = None
    """The IResNet whose features give the perceptual loss. None takes `conditioned_on`."""
    latent_nats: PositiveFloat = 80
    """The information budget of z per image, in nats. With more, the identity starts to leak into z."""
    steps: PositiveInt = 3300
    """The number of training steps."""
    batch_size: int = Field(16, ge=2)
    """Training images per step. Each step also samples half as many new identities."""
    gpus: PositiveInt = 1
    """GPUs that share each batch. On a CPU, that many processes."""
    learning_rate: PositiveFloat = 0.01
    """Muon's rate. It falls to zero over the second half. The discriminator's is twice as high."""
    perceptual_weight: NonNegativeFloat = 0.3
    """Weight of the error in the recognizer's features, beside that in pixels and edges."""
    identity_weight: NonNegativeFloat = 0.03
    """Weight of the identity loss between the images of new identities and their codes."""
    adversarial_weight: NonNegativeFloat = 0.5
    """The norm of the adversarial gradient on an image, relative to that of the reconstruction gradient."""
    turn: float = Field(25, ge=0, le=60)
    """In sampling, each image's identity code is rotated from its class's by about this many degrees."""
    variation: float = Field(1, ge=0, le=2)
    """In sampling, how much pose, light, expression and background vary. At 1 they vary as in the training set."""

    def find_problems(self, context: ValidationContext) -> Iterator[tuple[str, str]]:
        if self.features_from and not context.is_iresnet("features_from"):
            yield "features_from", f"this must be an IResNet, and '{self.features_from}' is not"
        if not self.features_from and not context.is_iresnet("conditioned_on"):
            unless = "unless features_from names one"
            yield "conditioned_on", f"this must be an IResNet {unless}, and '{self.conditioned_on}' is not"

    def count_images_seen(self, image_count: int) -> float:
        return self.steps * self.batch_size / self.gpus

    def train(self, job: Job) -> Summary:
        from synthfaces.core.faceset import FaceSet
        from synthfaces.core.hashing import hash_file
        from synthfaces.io.models.iresnets import load_iresnet
        from synthfaces.methods.generators.deformer.training import FrozenRecognizers, train_deformer

        keys = ["conditioned_on", "features_from"] if self.features_from else ["conditioned_on"]
        known_by = [
            [[*map(hash_file, job.inputs(key))], job.methods[key].method, job.methods[key].preprocessing.cache_key]
            for key in keys
        ]
        teachers = FrozenRecognizers(
            job.load_recognizer("conditioned_on"), load_iresnet(*job.get_iresnet_weights(keys[-1])), known_by
        )
        return train_deformer([*map(FaceSet, job.inputs("train_on"))], teachers, self, *job.get_training_arguments())
