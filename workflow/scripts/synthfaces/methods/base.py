"""The base class of each kind of method, and what a method declares: settings, references, resources and version.

The Snakefile imports this module, so heavy imports are deferred.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import model_validator

from synthfaces.core.settings import ExcludeFromHash, File, Names, Settings, Weights, suggest_choice
from synthfaces.evaluation.settings import Filter, ScoringSettings
from synthfaces.io.models.preprocessing import Preprocessing
from synthfaces.methods.generators.protocols import ClassConditional, Generator
from synthfaces.methods.job import Job, Summary

if TYPE_CHECKING:
    import numpy as np

    from synthfaces.core.faceset import FaceSet
    from synthfaces.core.runtime import Runtime
    from synthfaces.io.models.embedder import Embedder
    from synthfaces.io.supplied import SampleIndex


class Role(Enum):
    """How a method uses a dataset or model that it references."""

    # The job reads it, so any identity that it contains or was trained on may appear in the result.
    LEARNS_FROM = auto()
    # The method's weights were trained on it outside the study, so no job reads it.
    LEARNED_ELSEWHERE_FROM = auto()
    # A recognizer that selects or guides images, and therefore cannot clear them.
    GUIDED_BY = auto()


LEARNS_FROM, LEARNED_ELSEWHERE_FROM, GUIDED_BY = Role

# Additional job inputs that a reference requests. With `sampling`, a generator's samplers get the reference too.
Extra = Literal[
    "unfiltered", "measures", "generator", "verdict", "gallery", "reference", "strangers", "estimators", "sampling"
]


@dataclass(frozen=True)
class Ref:
    """Marks a setting as the name of another entry of the config.

    Both a job's inputs and the audit's gallery derive from these marks, so all training data is searched.
    """

    section: Literal["datasets", "generators", "recognizers"]
    role: Role
    extras: tuple[Extra, ...] = ()


class Resources(NamedTuple):
    """A job's resource request on a cluster. `images_per_minute` is the throughput of one GPU if `gpu` is set."""

    memory_mb: int = 4000
    kb_per_image: float = 1
    images_per_minute: float = 1000
    gpu: bool = True


class ValidationContext(NamedTuple):
    """The facts about the study that `Method.find_problems` may use. `referenced` maps each `Ref` key to its method."""

    referenced: Mapping[str, "Method"]
    has_reference: bool
    has_age_model: bool

    def is_iresnet(self, key: str) -> bool:
        """Return whether the recognizer that `key` names may be an IResNet, judging by the config alone."""
        return getattr(self.referenced[key], "may_be_iresnet", False)


class Method(Settings):
    """The base of all methods: their settings, and the declarations from which the workflow builds their jobs."""

    # Increment it when the same settings give different results. No other code change reruns a job.
    version: ClassVar[int] = 1
    resources: ClassVar[Resources] = Resources()
    # Names of the distributions that it needs in addition to the dependencies of synthfaces.
    required_packages: ClassVar[tuple[str, ...]] = ()
    # Whether the result depends on the seed and the precision.
    random: ClassVar[bool] = True
    recipes: ClassVar[Mapping[str, Mapping[str, Any]]] = {}

    method: str | None = None
    """Names the method. It can be left out where the other keys tell."""
    recipe: str | None = None
    """A named set of settings. Any key of your own overrules it."""

    @model_validator(mode="before")
    @classmethod
    def _apply_recipe(cls, values: Any) -> Any:
        if not isinstance(values, dict) or values.get("recipe") is None:
            return values
        if (recipe := str(values["recipe"])) not in cls.recipes:
            raise ValueError(f"unknown recipe '{recipe}'; {suggest_choice(recipe, cls.recipes)}")
        return {**cls.recipes[recipe], **values}

    def get_hashed_settings(self) -> dict[str, Any]:
        """Return the settings that determine the result. Defaults are omitted, so adding a setting reruns nothing."""
        external_keys = {key for key, ref in self.get_marked_fields(Ref).items() if ref.role is LEARNED_ELSEWHERE_FROM}
        return self.model_dump(
            mode="json",
            exclude_defaults=True,
            exclude={*Method.model_fields, *self.get_marked_fields(ExcludeFromHash), *external_keys},
        )

    def find_problems(self, context: ValidationContext) -> Iterator[tuple[str, str]]:
        """Yield (key, message) for each invalid setting. The key is empty if the error concerns the whole entry."""
        return iter(())

    def get_file_settings(self) -> dict[str, str]:
        """Return, by key, the path in each `File` setting that is set and that the method's jobs read."""
        files, excluded = self.get_marked_fields(File), self.get_marked_fields(ExcludeFromHash)
        return {key: path for key in files if key not in excluded and (path := getattr(self, key))}

    def get_model_settings(self) -> dict[str, Weights]:
        """Return, by key, each `Model` setting that is set: a file or a download in addition to `weights`."""
        return {key: value for key, value in self if isinstance(value, Weights)}

    def get_resources(self, referenced: Mapping[str, "Method"], stage: str = "resources") -> Resources:
        """Return the resource request in the class attribute `stage`, for a job that uses the `referenced` methods.

        If one of them is a generator with `sampling_resources`, the more demanding value of each field applies.
        """
        own: Resources = getattr(self, stage)
        generator = referenced.get("generator")
        if not (isinstance(generator, GeneratorMethod) and (other := generator.sampling_resources)):
            return own
        return own._replace(
            memory_mb=max(own.memory_mb, other.memory_mb),
            kb_per_image=max(own.kb_per_image, other.kb_per_image),
            images_per_minute=min(own.images_per_minute, other.images_per_minute),
        )


class DatasetMethod(Method):
    """Makes a face set."""

    # `auto` or `never`. With `auto`, `make` writes only the rows of `job.shard`.
    shards: ClassVar[str] = "never"
    gathering: ClassVar[Resources] = Resources(2000, 1, 5000, gpu=False)

    def make(self, job: Job) -> Summary:
        """Write the face set and the list of rejected images to `job.dataset()`, and return a summary."""
        raise NotImplementedError

    def gather(self, job: Job) -> Summary:
        """Concatenate the shards into one face set, and return their merged summary."""
        from synthfaces.core.chunks import gather_facesets
        from synthfaces.core.tables import read_summary

        summaries = [read_summary(file) for file in job.inputs("summaries")]
        return gather_facesets(job.inputs("parts"), summaries, job.inputs("listings"), *job.dataset())

    def images(self, get_image_count: Callable[[str], int]) -> int:
        """Estimate the number of images. `get_image_count` gives that of the entry which a `Ref` key names."""
        return 10_000


class FilteredDataset(DatasetMethod):
    """A dataset method whose images can pass through the quality filter."""

    filter: Annotated[Filter | None, ExcludeFromHash()] = None
    """Keep only the images within these limits: `default`, `icao`, or limits of your own."""
    groups: Annotated[str | None, File(), ExcludeFromHash()] = None
    """A table with the columns `identity` (or `name`) and `group`, for groups that the source itself lacks."""


class ModelMethod(Method):
    """A model. The study trains it if it defines `train`."""

    def train(self, job: Job) -> Summary:
        """Write the weights to `job.output("weights")`, and return a summary."""
        raise NotImplementedError

    @property
    def trained(self) -> bool:
        """Whether the study trains this model."""
        return type(self).train is not ModelMethod.train

    def get_first_stage(self) -> "ModelMethod | None":
        """Return the pretraining stage, if any. Models with equal stages share one job."""
        return None

    def count_images_seen(self, image_count: int) -> float:
        """Return the number of images that each GPU processes in a training on `image_count` images."""
        return image_count * getattr(self, "epochs", 1) / getattr(self, "gpus", 1)


class GeneratorMethod(ModelMethod):
    """A generative model of face images."""

    # Which of `ClassConditional` and `Editable` the loaded generator implements. Configs are validated against this.
    protocols: ClassVar[tuple[type, ...]] = ()
    # The request of the jobs that sample it. `resources` is that of its training.
    sampling_resources: ClassVar[Resources | None] = None

    @property
    def class_sets(self) -> list[str]:
        """The dataset whose identities are the generator's classes, as a list of at most one name."""
        names = getattr(self, "train_on", []) if ClassConditional in self.protocols else []
        return [names] if isinstance(names, str) else names[:1]

    @property
    def loads_from_job(self) -> bool:
        """Whether it overrides `load_from_job`. Its files are then inputs of every job that samples it."""
        return type(self).load_from_job is not GeneratorMethod.load_from_job

    def load(self, weights: Path | None, runtime: "Runtime") -> Generator:
        """Return the generator on `runtime.device`. `weights` is the trained or the pretrained file, if any."""
        raise NotImplementedError

    def load_from_job(self, job: Job) -> Generator:
        """Return the generator. Override this instead of `load` if it needs more than one file, or a recognizer.

        Args:
            job: Has the input `weights`, and one for each `File` setting, `Model` setting and `Ref` with `sampling`.
        """
        return self.load(job.get_optional_input("weights"), job.runtime)


class RecognizerMethod(ModelMethod):
    """A model that maps aligned faces to embeddings."""

    @property
    def preprocessing(self) -> Preprocessing:
        return self if isinstance(self, Preprocessing) else Preprocessing()

    @property
    def may_be_iresnet(self) -> bool:
        return False

    def load(self, weights: Path | None, runtime: "Runtime") -> "Embedder":
        """Return the recognizer on `runtime.device`. `weights` is None for a model that is packaged."""
        from synthfaces.io.models.embedder import Embedder

        return Embedder(weights or "dlib", runtime, self.preprocessing)


class QualityAlgorithm(ModelMethod):
    """A model that assigns a quality score to each face image."""

    scoring: ClassVar[Resources] = Resources(images_per_minute=5000)
    # Whether it reads the unaligned source images.
    needs_originals: ClassVar[bool] = False

    def score(self, job: Job) -> "np.ndarray":
        """Return a score (N,) for each row of `job.faces("faceset")`. Higher is better."""
        raise NotImplementedError

    def scale_scores(self, scores: "np.ndarray", reference_scores: "np.ndarray") -> "np.ndarray":
        """Map raw `scores` to [0, 1], given the raw scores of the reference set."""
        return scores


class Metric(Method):
    """Computes summary statistics of one face set under one judge."""

    resources = Resources(1500, 8, 100_000, gpu=False)
    # Maps each column of `rows` to its heading in the report.
    columns: ClassVar[Mapping[str, str]] = {}

    def rows(self, faces: "FaceSet", embeddings: "np.ndarray") -> list[dict[str, Any]]:
        """Return the table rows for `faces`, whose unit embeddings are float32 (N, D)."""
        raise NotImplementedError

    def measure(self, job: Job) -> Summary:
        """Return the declared columns of `rows`. An empty face set has no rows."""
        rows = self.rows(job.faces("faceset"), job.load_array("embeddings")) if len(job.faces("faceset")) else []
        return {"rows": [{column: row.get(column) for column in self.columns} for row in rows]}


class SuppliedMethod(Method):
    """A method whose results come from an external program."""

    random = False

    path: Annotated[str, File()]
    """The file of results."""
    datasets: Names | None = None
    """The datasets that the results cover. By default all that have image files: the imported and the released."""

    def read(
        self, path: Path, sample_index: "SampleIndex", scoring: ScoringSettings, seed: int, output_directory: Path
    ) -> None:
        """Parse the results at `path`, and write one file per dataset of `sample_index` to `output_directory`."""
        raise NotImplementedError


class SuppliedMatcher(SuppliedMethod, RecognizerMethod):
    """A recognizer of which the study has only results. It can score pairs, but not search or guide."""
