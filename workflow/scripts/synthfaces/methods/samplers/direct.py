"""The samplers that need no recognizer: `per_class`, `random_identities` and `base`."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from pydantic import Field, PositiveInt

from synthfaces.core.errors import StudyError
from synthfaces.core.shards import SINGLE_SHARD, Shard
from synthfaces.methods import ClassConditional, Editable, Job, Resources, Summary, register
from synthfaces.methods.samplers.settings import ClassMixSampler, SampledDataset

if TYPE_CHECKING:
    from synthfaces.core.chunks import ChunkStore
    from synthfaces.methods.samplers.rendering import IdentitySpec, Renderer

# The mean of CASIA-WebFace.
IMAGES_PER_CLASS = 47

# The number of identities, the number of images of each, and a function from an index to an identity.
type SamplingPlan = tuple[int, int, Callable[[int], "IdentitySpec"]]


class DirectSampler(SampledDataset):
    """Stores every image in which a face is detected."""

    stores_latents: ClassVar[bool] = False

    def create_plan(self, renderer: "Renderer") -> SamplingPlan:
        """Return the plan of the whole dataset, which is the same in every shard."""
        raise NotImplementedError

    def make(self, job: Job) -> Summary:
        from synthfaces.methods.samplers.rendering import Renderer

        return self.sample(Renderer.from_job(job, self), *job.dataset(), job.shard, job.chunks())

    def sample(
        self,
        renderer: "Renderer",
        output_directory: Path,
        rejections_path: Path,
        shard: Shard = SINGLE_SHARD,
        chunks: "ChunkStore | None" = None,
    ) -> Summary:
        """Write the identities of `shard` as a face set, resuming from `chunks`, and return its summary."""
        from synthfaces.core.chunks import TEMPORARY_CHUNK_STORE
        from synthfaces.methods.samplers.rendering import write_samples

        identity_count, images_per_identity, get_identity = self.create_plan(renderer)

        def write_chunk(directory: Path, rejections: Path, chunk: Shard) -> Summary:
            indices = chunk.get_rows(identity_count)
            counts = images_per_identity, len(indices) * images_per_identity
            identities = map(get_identity, indices)
            return write_samples(renderer, identities, *counts, directory, rejections, self.stores_latents)

        image_count = identity_count * images_per_identity
        return (chunks or TEMPORARY_CHUNK_STORE).write_in_chunks(
            write_chunk, image_count, output_directory, rejections_path, shard
        )


@register("per_class")
class PerClass(DirectSampler):
    """The IDnet paper's synthesis: one identity per training class."""

    resources = Resources(images_per_minute=1500)
    required_protocol = ClassConditional

    images_per_identity: PositiveInt = 50
    """Images to make of each identity."""

    def create_plan(self, renderer: "Renderer") -> SamplingPlan:
        import numpy as np

        from synthfaces.methods.samplers.rendering import IdentitySpec

        if not (classes := renderer.classes):
            raise StudyError(f"generator '{self.generator}' has no classes; use method: base for an unconditional one")
        return (
            len(classes),
            self.images_per_identity,
            lambda index: IdentitySpec(classes[index], np.array([index]), np.ones(1)),
        )

    def images(self, get_image_count: Callable[[str], int]) -> int:
        return -(-get_image_count("generator") // IMAGES_PER_CLASS) * self.images_per_identity


@register("random_identities")
class RandomIdentities(DirectSampler, ClassMixSampler):
    """Identities as the generator draws them, with no selection. Any generator can do this."""

    resources = Resources(images_per_minute=1500)

    identities: PositiveInt
    """How many identities to make."""
    images_per_identity: PositiveInt = 50
    """Images to make of each identity."""

    def create_plan(self, renderer: "Renderer") -> SamplingPlan:
        renderer.require_identities()
        keys = [f"drawn{index:07d}" for index in range(self.identities)]
        return self.identities, self.images_per_identity, renderer.plan_identities(keys, self)

    def images(self, get_image_count: Callable[[str], int]) -> int:
        return self.identities * self.images_per_identity


@register("base")
class BaseImages(DirectSampler, ClassMixSampler):
    """SymFace's base images: one of each identity, with its latents and its full image."""

    resources = Resources(images_per_minute=150)
    required_protocol = Editable
    stores_latents = True

    count: PositiveInt = 50_000
    """Images to make, before the filter."""
    truncation: float = Field(0.75, gt=0, le=2)
    """Scales each style's distance from the mean style; 1 leaves it alone."""

    def create_plan(self, renderer: "Renderer") -> SamplingPlan:
        return self.count, 1, renderer.plan_identities([f"base{index:07d}" for index in range(self.count)], self)

    def images(self, get_image_count: Callable[[str], int]) -> int:
        return self.count
