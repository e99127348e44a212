"""The settings that several samplers share."""

from collections.abc import Iterator
from typing import Annotated, ClassVar, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from synthfaces.core.settings import ImageSize
from synthfaces.methods import (
    GUIDED_BY,
    LEARNS_FROM,
    ClassConditional,
    Editable,
    FilteredDataset,
    Name,
    Ref,
    ValidationContext,
)
from synthfaces.methods.generators.protocols import DEFAULT_PARENT_COUNT

# The protocol without which each of these settings has no effect.
SETTING_PROTOCOLS: dict[str, type] = {
    "truncation": Editable,
    "mix": ClassConditional,
    "parents": ClassConditional,
    "spread": ClassConditional,
}
# With fewer parents, a strong judge finds the heaviest one in a Gaussian mix.
MIN_GAUSSIAN_PARENTS = 100


class SampledDataset(FilteredDataset):
    """A dataset that is rendered by a generator."""

    shards = "auto"
    # The protocol that the generator must implement in addition to `Generator`.
    required_protocol: ClassVar[type | None] = None

    generator: Annotated[Name, Ref("generators", LEARNS_FROM)]
    """The generator to sample."""
    truncation: float = Field(1.0, gt=0, le=2)
    """Scales each style's distance from the mean style; 1 leaves it alone."""
    size: ImageSize = 112
    """Side of the stored crops, in pixels."""
    realign: bool = True
    """Find the face in each sample and align it. Off keeps each sample as it is, face or not."""
    redraws: NonNegativeInt = 5
    """How often a sample without a face is drawn again before it is given up."""

    def find_problems(self, context: ValidationContext) -> Iterator[tuple[str, str]]:
        protocols = getattr(context.referenced["generator"], "protocols", ())
        if self.required_protocol and self.required_protocol not in protocols:
            name = self.required_protocol.__name__
            yield "generator", f"'{self.generator}' is not {name}; use method: random_identities or new_identities"
        for key, protocol in SETTING_PROTOCOLS.items():
            if key in self.model_fields_set and protocol not in protocols:
                yield key, f"'{self.generator}' is not {protocol.__name__}, so {key} has no effect; leave it out"


class ClassMixSampler(SampledDataset):
    """A dataset of new identities, which are mixtures of classes if the generator has any."""

    parents: int = Field(DEFAULT_PARENT_COUNT, ge=3)
    """Training classes that are mixed into each identity (all of them, if there are fewer)."""
    mix: Literal["skewed", "gaussian"] = "skewed"
    """`skewed` lets no parent stand out. It replaces `gaussian` where too few classes cap `parents` below 100."""
    spread: float = Field(1.0, gt=0, le=3)
    """How far identities lie from the mean face. At 1 they spread as the classes do."""

    def get_effective_mix(self, class_count: int) -> str:
        """Return `mix`, or `skewed` if `parents` is enough for a Gaussian mix but `class_count` is not."""
        return "skewed" if class_count < MIN_GAUSSIAN_PARENTS <= self.parents else self.mix


class MatedDataset(FilteredDataset):
    """A dataset of base images and their mates."""

    shards = "auto"

    base: Annotated[Name, Ref("datasets", LEARNS_FROM, ("unfiltered", "generator"))]
    """The base images, a dataset with `method: base`. Its filter applies here too, unless `filter` is set."""
    identities: PositiveInt | None = None
    """Make mates of only the first so many. Directions are still found from all."""
    apart: Annotated[Name | None, Ref("recognizers", GUIDED_BY, ("strangers",))] = None
    """A recognizer. A base image that it matches with an earlier one gets no mates, and stays out of this set."""
    apart_fmr: float = Field(0.01, gt=0, lt=1)
    """The false match rate of its threshold on the reference set. A higher one keeps base images further apart."""

    def find_problems(self, context: ValidationContext) -> Iterator[tuple[str, str]]:
        if context.referenced["base"].method != "base":
            yield "base", f"'{self.base}' has no latents; it must have method: base"
        if self.apart and not context.has_reference:
            yield "apart", "this needs an authentic dataset as the reference, to set the threshold"
        if not self.apart and self.apart_fmr != MatedDataset.model_fields["apart_fmr"].default:
            yield "apart_fmr", "this has no effect without 'apart'"
