"""The base class of the built-in generator methods, and the method for existing weights."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from synthfaces.methods import (
    LEARNED_ELSEWHERE_FROM,
    ClassConditional,
    Editable,
    Generator,
    GeneratorMethod,
    Names,
    Ref,
    Weights,
    register,
)

if TYPE_CHECKING:
    from synthfaces.core.runtime import Runtime


class BuiltInGenerator(GeneratorMethod):
    """A generator whose weights are one file in a format that `generators.loading` reads."""

    protocols = (ClassConditional, Editable)

    def load(self, weights: Path | None, runtime: "Runtime") -> Generator:
        from synthfaces.methods.generators.loading import NetworkGenerator

        assert weights is not None
        return NetworkGenerator(weights, runtime)


@register("pretrained")
class PretrainedGenerator(BuiltInGenerator, Weights):
    """A generator that exists already: ours, a StyleGAN2-ADA or IDnet `.pkl`, rosinality's `.pt`, or StyleGAN 1."""

    trained_on: Annotated[Names, Ref("datasets", LEARNED_ELSEWHERE_FROM)] = []
    """Every dataset that it, or its third player, learned from. Without this its sets cannot be checked."""
