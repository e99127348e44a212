"""Datasets that are not sampled: imported images, and the part of a synthetic set that passes the gate."""

from collections.abc import Callable
from typing import Annotated

from synthfaces.alignment.settings import ImportSettings
from synthfaces.core.settings import ExcludeFromHash
from synthfaces.methods import (
    LEARNED_ELSEWHERE_FROM,
    LEARNS_FROM,
    DatasetMethod,
    FilteredDataset,
    Job,
    Name,
    Names,
    Ref,
    Resources,
    Summary,
    register,
)


@register("imported")
class ImportedDataset(FilteredDataset, ImportSettings):
    """Existing images. They count as authentic unless `derived_from` or `synthetic` is set."""

    random = False
    shards = "auto"

    derived_from: Annotated[Names, Ref("datasets", LEARNED_ELSEWHERE_FROM)] = []
    """Marks the set as synthetic, and names every dataset that its generator learned from."""
    synthetic: Annotated[bool, ExcludeFromHash()] = False
    """Marks the set as synthetic when its generator's training data is not available."""
    licence: Annotated[str, ExcludeFromHash()] = "not stated"
    """The terms of use, for the data cards of what is made from this set."""

    def make(self, job: Job) -> Summary:
        from synthfaces.alignment.importing import import_dataset

        forgotten = set(job.facts["forgotten"])
        return import_dataset(job.input("path"), self, job.create_locator(), *job.dataset(), job.shard, forgotten)

    def gather(self, job: Job) -> Summary:
        from synthfaces.core.faceset import require_images

        return require_images(job.input("path"), super().gather(job))

    def images(self, images_of: Callable[[str], int]) -> int:
        return images_of("path")


@register("gated")
class GatedDataset(DatasetMethod):
    """The images of a synthetic dataset that pass the privacy gate, which are those of its release."""

    random = False
    resources = Resources(1500, 1, 2000, gpu=False)

    gated: Annotated[Name, Ref("datasets", LEARNS_FROM, ("verdict",))]
    """The synthetic dataset to take from."""

    def make(self, job: Job) -> Summary:
        from synthfaces.core.tables import read_summary
        from synthfaces.privacy.gate import write_passed_faces

        verdict = read_summary(job.input("gate"))
        return write_passed_faces(job.faces("gated"), job.load_array("passed"), verdict, *job.dataset())

    def images(self, images_of: Callable[[str], int]) -> int:
        return images_of("gated")
