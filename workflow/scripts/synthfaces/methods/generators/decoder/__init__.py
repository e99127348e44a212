"""The decoder: a generator that earlier releases trained, and that can still be sampled."""

from collections.abc import Iterator
from typing import Annotated

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from synthfaces.methods import LEARNS_FROM, Job, Name, Ref, Resources, Summary, ValidationContext, register
from synthfaces.methods.generators.builtin import BuiltInGenerator
from synthfaces.networks.shapes import Resolution, StyleGanShape


@register("decoder")
class TrainedDecoder(BuiltInGenerator):
    """A StyleGAN2 conditioned on a recognizer's embedding. It needs an earlier release's finished checkpoint."""

    resources = Resources(6000, 10, 8000)

    train_on: Annotated[Name, Ref("datasets", LEARNS_FROM)]
    """The dataset that it was trained on."""
    conditioned_on: Annotated[Name, Ref("recognizers", LEARNS_FROM)]
    """The IResNet recognizer that gave the identity codes and the perceptual loss."""
    resolution: Resolution = 64
    """Side of the generated images, in pixels."""
    identity_size: PositiveInt = 96
    """Principal components of the embeddings that describe an identity."""
    latent_size: PositiveInt = 128
    """Length of z, which encodes everything but the identity."""
    channel_base: PositiveInt = 2048
    """A block of r pixels has this many channels, divided by r."""
    channel_max: PositiveInt = 64
    """No block has more channels than this."""
    epochs: PositiveInt = 20
    """Passes over the data."""
    batch_size: int = Field(16, ge=2)
    """Images per step."""
    learning_rate: PositiveFloat = 0.03
    """Adam's peak learning rate."""
    code_noise: NonNegativeFloat = 0.1
    """Training noise on both codes, relative to their standard deviation."""
    perceptual_weight: NonNegativeFloat = 0.3
    """Weight of the perceptual loss, relative to the pixel and edge losses."""
    grain: NonNegativeFloat = 0.7
    """Scale of the noise added to samples. At 1 it has the covariance of the reconstruction errors."""

    @property
    def shape(self) -> StyleGanShape:
        values = self.model_dump(include=set(StyleGanShape.model_fields))
        return StyleGanShape(**values, style_size=self.identity_size + self.latent_size, activation_clamp=None)

    def find_problems(self, context: ValidationContext) -> Iterator[tuple[str, str]]:
        if not context.is_iresnet("conditioned_on"):
            yield "conditioned_on", f"must name an IResNet recognizer; got '{self.conditioned_on}'"

    def train(self, job: Job) -> Summary:
        from synthfaces.methods.generators.decoder.export import export_decoder

        return export_decoder(self, job)
