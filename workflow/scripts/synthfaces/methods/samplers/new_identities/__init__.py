"""Identities that are far from every real identity and from each other."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field, PositiveInt, model_validator

from synthfaces.core.settings import Percentile
from synthfaces.methods import GUIDED_BY, Job, Name, Ref, Resources, Summary, ValidationContext, register
from synthfaces.methods.samplers.settings import MIN_GAUSSIAN_PARENTS, ClassMixSampler

if TYPE_CHECKING:
    from synthfaces.methods.samplers.new_identities.candidates import CandidateEvaluator
    from synthfaces.methods.samplers.new_identities.selection import IdentitySelector

# A guide that was trained on the source identities has very strict percentiles, so the recipe uses the loosest.
SMALL_RECIPE = {
    "identities": 1200, "images_per_identity": 9, "parents": 128, "mix": "gaussian", "spread": 1.1, "realign": False,
    "size": 64, "leakage_percentile": 100, "separation_percentile": 100, "drift_percentile": 0,
}  # fmt: skip


@register("new_identities")
class NewIdentities(ClassMixSampler):
    """Identities that are no training class, far from every real person and from each other."""

    version = 2
    resources = Resources(4000, 4, 300)
    gathering = Resources(4000, 4, 3000)
    recipes = {"small": SMALL_RECIPE}

    identities: PositiveInt
    """How many identities to make. There may be more than the generator has classes."""
    images_per_identity: PositiveInt = 50
    """Images to make of each identity."""
    min_images: PositiveInt | None = None
    """An identity with fewer usable images is refused. None gives half of `images_per_identity`."""
    guide: Annotated[Name | None, Ref("recognizers", GUIDED_BY, ("gallery",))] = None
    """The recognizer that selects candidates. By default the gate's first judge."""
    tries_per_identity: PositiveInt = 20
    """The search stops after this many candidates per identity asked for."""
    leakage_percentile: Percentile = 95
    """As `privacy.percentile`, for selection. Being stricter than the gate leaves a margin."""
    leakage: Annotated[float, Field(gt=-1, lt=1)] | None = None
    """Instead of that percentile: the highest cosine between an image, or a centre, and a real photo."""
    separation_percentile: Percentile = 99
    """Two kept identities are less alike than this percentile of real people and their nearest neighbours."""
    separation: Annotated[float, Field(gt=-1, lt=1)] | None = None
    """Instead of that percentile: the highest cosine between two kept identities' centres, under the guide."""
    drift_percentile: Percentile = 1
    """An image fits its identity at least as well as this percentile of real photos fit theirs."""

    @model_validator(mode="before")
    @classmethod
    def _override_recipe_mix(cls, values: Any) -> Any:
        """The recipe's Gaussian mix relies on its number of parents, so it does not apply with too few."""
        parents = str(values.get("parents")) if isinstance(values, dict) and values.get("recipe") else ""
        return {"mix": "skewed"} | values if parents.isdecimal() and int(parents) < MIN_GAUSSIAN_PARENTS else values

    def find_problems(self, context: ValidationContext) -> Iterator[tuple[str, str]]:
        yield from super().find_problems(context)
        if (self.min_images or 0) > self.images_per_identity:
            yield "min_images", "this is more than images_per_identity"

    def _prepare_search(self, job: Job) -> tuple["CandidateEvaluator", "IdentitySelector"]:
        from synthfaces.evaluation.embeddings import stack_embeddings
        from synthfaces.methods.samplers.new_identities.candidates import CandidateEvaluator
        from synthfaces.methods.samplers.new_identities.selection import IdentitySelector
        from synthfaces.methods.samplers.rendering import Renderer
        from synthfaces.privacy.calibration import Calibration

        real_embeddings = stack_embeddings(job.inputs("real_embeddings"))
        renderer, calibration = Renderer.from_job(job, self), Calibration.load(job.input("calibration"))
        evaluator = CandidateEvaluator(renderer, job.load_recognizer("guide"), real_embeddings, calibration, self)
        return evaluator, IdentitySelector(self, calibration)

    def make(self, job: Job) -> Summary:
        from synthfaces.methods.samplers.new_identities.selection import evaluate_shard

        if job.shard.shard_count == 1:
            return self.gather(job)
        evaluate_shard(*self._prepare_search(job), job.output("faceset"), job.shard, job.chunks())
        job.output("rejected").touch()
        return {}

    def gather(self, job: Job) -> Summary:
        from synthfaces.methods.samplers.new_identities.selection import sample_new_identities

        percentile, shards = job.facts["percentile"], job.inputs("parts")
        return sample_new_identities(*self._prepare_search(job), percentile, *job.dataset(), shards, job.chunks())

    def images(self, get_image_count: Callable[[str], int]) -> int:
        return self.identities * self.images_per_identity
