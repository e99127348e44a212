"""SFace and IDnet. The defaults are the IDnet paper's, or its code's where it is silent."""

from collections.abc import Iterator
from typing import Annotated

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from synthfaces.core.settings import NullAsEmpty, Proportion
from synthfaces.methods import (
    LEARNS_FROM,
    Job,
    ModelMethod,
    Name,
    Ref,
    Resources,
    Summary,
    ValidationContext,
    register,
)
from synthfaces.methods.generators.builtin import BuiltInGenerator
from synthfaces.methods.generators.stylegan.settings import AdaSettings, IdentityLossSettings, WarmStartSettings
from synthfaces.networks.shapes import StyleGanShape


class WarmStartStage(ModelMethod):
    """The warm start as a job of its own, which generators with equal settings share."""

    resources = Resources(6000, 0, 8000)

    train_on: Annotated[Name, Ref("datasets", LEARNS_FROM)]
    shape: StyleGanShape
    warm_start: WarmStartSettings

    def train(self, job: Job) -> Summary:
        from synthfaces.methods.generators.stylegan.warm_start import train_warm_start

        return train_warm_start(job.faces("train_on"), self.shape, self.warm_start, *job.get_training_arguments())

    def count_images_seen(self, image_count: int) -> float:
        return image_count * self.warm_start.epochs


@register("stylegan")
class TrainedGenerator(BuiltInGenerator, StyleGanShape):
    """A class-conditional StyleGAN2-ADA: SFace with two players, IDnet with three."""

    resources = Resources(6000, 50, 2000)

    train_on: Annotated[Name, Ref("datasets", LEARNS_FROM)]
    """The dataset to learn. Its identities are the classes."""
    id3: Annotated[Name | None, Ref("recognizers", LEARNS_FROM)] = None
    """The IResNet recognizer that is the third player. None gives SFace."""
    start_from: Annotated[Name | None, Ref("generators", LEARNS_FROM)] = None
    """A StyleGAN2 among the generators to go on from. It decides the network's shape."""
    epochs: PositiveInt = 50
    """Passes over the data."""
    batch_size: int = Field(32, ge=2)
    """Images per step."""
    gpus: PositiveInt = 1
    """GPUs that share each batch. On a CPU, that many processes."""
    learning_rate: PositiveFloat = 0.0025
    """Adam's rate for the generator."""
    discriminator_rate: PositiveFloat = 0.0025
    """Adam's rate for the discriminator."""
    discriminator_lead: NonNegativeInt = 0
    """Steps that a fresh discriminator learns alone, so that it does not spoil a warm start."""
    r1_gamma: NonNegativeFloat | None = None
    """Weight of the R1 penalty. None gives 0.0002 x resolution x resolution / batch_size."""
    r1_interval: PositiveInt = 16
    """Steps between R1 penalties."""
    path_length_weight: NonNegativeFloat = 2.0
    """Weight of the path-length penalty."""
    path_length_interval: PositiveInt = 4
    """Steps between path-length penalties."""
    style_mixing: Proportion = 0.9
    """Share of the steps that mix two latents of one class."""
    ema_kimg: PositiveFloat | None = None
    """Half-life of the averaged generator in thousands of images. None gives batch_size x 10 / 32."""
    ema_rampup: PositiveFloat = 0.05
    """The half-life is at most this share of the images seen so far."""
    minibatch_std_group: PositiveInt = 4
    """Images that the discriminator's minibatch statistic compares."""
    ada: Annotated[AdaSettings, NullAsEmpty] = AdaSettings()
    """See `ada` below."""
    identity: Annotated[IdentityLossSettings, NullAsEmpty] = IdentityLossSettings()
    """See `identity` below."""
    warm_start: WarmStartSettings | None = None
    """See `warm_start` below. None starts from random weights, as the paper does."""

    @property
    def shape(self) -> StyleGanShape:
        return StyleGanShape(**self.model_dump(include=set(StyleGanShape.model_fields)))

    def find_problems(self, context: ValidationContext) -> Iterator[tuple[str, str]]:
        if self.start_from and context.referenced["start_from"].method not in ("stylegan", "pretrained"):
            yield "start_from", f"'{self.start_from}' is no StyleGAN, and cannot play the game"
        if self.id3 and not context.is_iresnet("id3"):
            yield "id3", f"the third player must be an IResNet, for its batch-norm statistics, and '{self.id3}' is none"
        needless = sorted(self.model_fields_set & {*StyleGanShape.model_fields, "warm_start"})
        if self.start_from and needless:
            yield "", f"start_from decides the network and its start, so leave out {', '.join(needless)}"

    def get_first_stage(self) -> ModelMethod | None:
        if self.warm_start is None:
            return None
        return WarmStartStage(train_on=self.train_on, shape=self.shape, warm_start=self.warm_start)

    def train(self, job: Job) -> Summary:
        from synthfaces.methods.generators.stylegan.training import InitialWeights, train_generator

        start = job.get_optional_input("start_from") or job.get_optional_input("first_stage")
        weights = InitialWeights(start, *job.get_iresnet_weights("id3")) if self.id3 else InitialWeights(start)
        return train_generator(job.faces("train_on"), self, weights, *job.get_training_arguments())
