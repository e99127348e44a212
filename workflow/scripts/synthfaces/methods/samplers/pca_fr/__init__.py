"""SymFace's PCA-FR mates. The defaults are the paper's."""

from collections.abc import Callable, Iterator
from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from synthfaces.core.settings import Percentile, Proportion
from synthfaces.methods import GUIDED_BY, Job, Name, Ref, Resources, Summary, ValidationContext, register
from synthfaces.methods.samplers.settings import MatedDataset


@register("pca_fr")
class PcaFr(MatedDataset):
    """SymFace's Algorithm 1: walk along principal components while a recognizer still sees the same person."""

    resources = Resources(5000, 1, 20)

    guide: Annotated[Name, Ref("recognizers", GUIDED_BY, ("reference",))]
    """The recognizer that checks each step."""
    components: list[PositiveInt] = Field([1, 2], min_length=1)
    """The principal components to use, counted from 1. Each points the way that makes its largest entry positive."""
    direction: Literal["positive", "negative", "both"] = "positive"
    """Which way to walk along each."""
    step: PositiveFloat = 0.2
    """Length of a step."""
    unit: Literal["raw", "std"] = "raw"
    """A step is in units of w, or of the base latents' standard deviation along its direction."""
    threshold: Annotated[float, Field(gt=-1, lt=1)] = 0.8
    """The least cosine with the base image. 0.8 suits ArcFace."""
    threshold_percentile: Percentile | None = None
    """Instead of `threshold`: this percentile of the guide's genuine scores on the reference set."""
    max_false_matches: Proportion = 0.01
    """The highest false match rate that the threshold may have."""
    keep: Literal["last", "all"] = "last"
    """The last accepted step of each walk, or all of them."""
    leap_margin: Proportion = 0.02
    """With `keep: last`, a walk skips steps until it is this share of the threshold's angle from it. 1 skips none."""
    max_steps: PositiveInt = 100
    """A walk ends here at the latest."""
    halvings: NonNegativeInt = 0
    """If the first step fails, how often to try again at half the length. After that the walk gives no mate."""
    random_mates: NonNegativeInt = 0
    """Instead of one walk per component: this many per identity, each along a random mix of them."""
    highest_target: Annotated[float, Field(gt=-1, lt=1)] | None = None
    """Each random walk stops at a cosine drawn between the threshold and this. None gives halfway to 1."""

    def find_problems(self, context: ValidationContext) -> Iterator[tuple[str, str]]:
        yield from super().find_problems(context)
        if self.threshold_percentile is not None and "threshold" in self.model_fields_set:
            yield "", "give threshold or threshold_percentile, not both"
        if self.threshold_percentile is not None and not context.has_reference:
            yield "threshold_percentile", "this needs an authentic dataset as the reference"

    def make(self, job: Job) -> Summary:
        from synthfaces.evaluation.embeddings import load_labelled_embeddings
        from synthfaces.methods.samplers.mates import select_base_rows
        from synthfaces.methods.samplers.pca_fr.walks import sample_pca_fr
        from synthfaces.methods.samplers.rendering import Renderer

        models = Renderer.from_job(job, job.methods["base"]), job.load_recognizer("guide")
        bases, rows = (job.faces("base"), job.faces("unfiltered")), select_base_rows(job, self)
        reference = load_labelled_embeddings(job.inputs("reference"), job.inputs("reference_embeddings"))
        return sample_pca_fr(*models, *bases, reference, self, *job.dataset(), job.shard, job.chunks(), rows)

    def images(self, get_image_count: Callable[[str], int]) -> int:
        return (self.identities or get_image_count("base")) * (1 + (self.random_mates or len(self.components)))
