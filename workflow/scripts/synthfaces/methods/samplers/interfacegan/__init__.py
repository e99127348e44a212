"""InterFaceGAN's mates. The defaults are the SymFace paper's."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Annotated, Literal

from pydantic import Field, PositiveFloat, PositiveInt, field_validator

from synthfaces.methods import LEARNS_FROM, File, Job, Name, Ref, Resources, Summary, ValidationContext, register
from synthfaces.methods.samplers.settings import MatedDataset

Attribute = Literal["yaw", "pitch", "illumination", "smile", "age"]
TOLERANCES = {"yaw": 2.0, "pitch": 2.0, "age": 2.0, "smile": 0.02, "illumination": 0.02}


@register("interfacegan")
class InterFaceGan(MatedDataset):
    """InterFaceGAN's edit: move across the linear boundary of one attribute."""

    resources = Resources(5000, 1, 150)

    base: Annotated[Name, Ref("datasets", LEARNS_FROM, ("unfiltered", "generator", "measures", "estimators"))]
    """As for `pca_fr`."""
    attribute: Attribute
    """The measure to change. `illumination` is the side that the light comes from."""
    hold: list[Attribute] = []
    """Measures to keep as they are, by projecting their directions out."""
    space: Literal["w", "z"] | None = None
    """The latent space to edit in. None gives `w`, or that of the `boundary` file."""
    extremes: float = Field(0.02, gt=0, le=0.5)
    """The share of base images at each end of the measure that the SVM separates."""
    boundary: Annotated[str | None, File()] = None
    """Instead of fitting: one of InterFaceGAN's `.npy` files, or a direction that this workflow wrote."""
    distances: list[float] = Field([-1.5, 1.5], min_length=1)
    """One mate at each of these distances from the base image."""
    unit: Literal["raw", "std"] = "std"
    """Distances are in units of the latent, or of the base latents' standard deviation along the direction."""
    targets: Annotated[list[float], Field(min_length=1)] | None = None
    """Instead of `distances`: one mate at each of these values of the measure, such as degrees of yaw."""
    tolerance: PositiveFloat | None = None
    """A mate further from its target is rejected. None gives 2 degrees or years, and 0.02 for smile and light."""
    max_distance: PositiveFloat = 12
    """A walk to a target goes no further, in `unit`."""
    max_steps: PositiveInt = 12
    """The maximum number of images to render for each target."""

    @property
    def mate_count(self) -> int:
        """The number of mates per base image."""
        return len(self.targets or self.distances)

    @property
    def effective_tolerance(self) -> float:
        """`tolerance`, or the default for the attribute."""
        return self.tolerance or TOLERANCES[self.attribute]

    @property
    def unlimited(self) -> list[str]:
        """The limits of the base set's filter to disable, since they would reject the mates at `targets`."""
        lifted = {"illumination": ["illumination", "uniformity"], "smile": []}.get(self.attribute, [self.attribute])
        return lifted if self.targets else []

    @field_validator("distances")
    @classmethod
    def _validate_distances(cls, distances: list[float]) -> list[float]:
        if 0 in distances or len(set(distances)) < len(distances):
            raise ValueError("a distance of 0, or one given twice, would only copy an image")
        return distances

    def find_problems(self, context: ValidationContext) -> Iterator[tuple[str, str]]:
        yield from super().find_problems(context)
        if self.attribute in self.hold:
            yield "hold", f"'{self.attribute}' cannot both change and stay"
        if self.targets and self.distances != InterFaceGan.model_fields["distances"].default:
            yield "", "give distances or targets, not both"
        if self.targets and len(set(self.targets)) < len(self.targets):
            yield "targets", "a target given twice would only copy an image"
        if self.tolerance and not self.targets:
            yield "tolerance", "this has no effect without targets"
        if (
            "age" in self.hold + ([] if self.boundary and not self.targets else [self.attribute])
            and not context.has_age_model
        ):
            yield "", "a direction for age needs the age model, quality.age"

    def make(self, job: Job) -> Summary:
        import pandas as pd

        from synthfaces.evaluation.measures import measure_images
        from synthfaces.methods.samplers.interfacegan.edits import sample_interfacegan
        from synthfaces.methods.samplers.mates import select_base_rows
        from synthfaces.methods.samplers.rendering import Renderer

        renderer, measures = Renderer.from_job(job, job.methods["base"]), pd.read_parquet(job.input("measures"))
        bases, outputs = (job.faces("base"), job.faces("unfiltered")), (job.output("direction"), *job.dataset())
        pose, age = job.load_estimators() if self.targets else (None, None)
        measure = partial(measure_images, locator=renderer.locator, pose=pose, age=age)
        rows = select_base_rows(job, self)
        return sample_interfacegan(renderer, *bases, measures, self, *outputs, job.shard, job.chunks(), rows, measure)

    def images(self, get_image_count: Callable[[str], int]) -> int:
        return (self.identities or get_image_count("base")) * (1 + self.mate_count)
