"""The schema of a study's config. Docstrings of classes and fields are the text of docs/settings.md."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SerializeAsAny,
    model_validator,
)

from synthfaces.alignment.settings import ColumnName, ImageSourceSettings
from synthfaces.core.settings import File, Model, Name, Names, NullAsEmpty, Settings, Weights, suggest_choice
from synthfaces.evaluation.settings import FilterLimits, ScoringSettings
from synthfaces.methods import DatasetMethod, GeneratorMethod, Metric, QualityAlgorithm, RecognizerMethod, Ref
from synthfaces.methods.base import SuppliedMatcher, SuppliedMethod
from synthfaces.methods.datasets import GatedDataset, ImportedDataset
from synthfaces.methods.registry import load_plugin_file, make_method_validator
from synthfaces.methods.samplers.settings import MatedDataset
from synthfaces.privacy.settings import PrivacySettings, ReleaseSettings
from synthfaces.study.paths import UNFILTERED
from synthfaces.study.sbatch import validate_sbatch_option

# The method that each key implies if the config omits `method`.
DATASET_KEYS = {
    "path": "imported", "attribute": "interfacegan", "base": "pca_fr", "identities": "new_identities", "count": "base",
    "generator": "per_class", "gated": "gated",
}  # fmt: skip
GENERATOR_KEYS = {"conditioned_on": "decoder", "weights": "pretrained"}

Dataset = Annotated[SerializeAsAny[DatasetMethod], make_method_validator(DatasetMethod, DATASET_KEYS, "imported")]
Generator = Annotated[
    SerializeAsAny[GeneratorMethod], make_method_validator(GeneratorMethod, GENERATOR_KEYS, "stylegan")
]
Recognizer = Annotated[
    SerializeAsAny[RecognizerMethod], make_method_validator(RecognizerMethod, {"weights": "pretrained"}, "iresnet")
]
Algorithm = Annotated[SerializeAsAny[QualityAlgorithm], make_method_validator(QualityAlgorithm)]
Releases = dict[Name, Annotated[ReleaseSettings, NullAsEmpty]]


class BenchmarkSettings(ImageSourceSettings):
    """Verification pairs: over a dataset's images, in a `.bin`, of IJB's templates, or among held-out identities."""

    pairs: Annotated[str | None, File(folder=True)] = None
    """The benchmark's own file of pairs, or CFP's directory of them; see inputs.md. A `.bin` needs none."""
    protocol: Literal["pairs", "ijb"] = "pairs"
    """`ijb` is the 1:1 protocol of IJB-B and IJB-C. `path` is then insightface's directory `IJBB` or `IJBC`."""
    held_out_of: Name | None = None
    """Instead of `path` and `pairs`: a dataset with `hold_out`. Pairs are drawn from its held-out identities."""
    part_of: Name | None = None
    """Benchmarks with the same name here are the groups of one, as RFW's four are."""
    group_from: ColumnName | None = None
    """For groups within one list of pairs, as in BFW: the source of each image's group, as for a dataset."""


class LfwFiles(Settings):
    """Your own copy of Labeled Faces in the Wild, for `lfw:train`, `lfw:more`, `lfw:test` and `lfw:pairs`."""

    archive: Annotated[str | None, File(folder=True)] = None
    """Its `lfw.tgz`, or another archive or a directory with those images. None downloads it."""
    pairs: Annotated[str | None, File()] = None
    """Its official `pairs.txt`. None downloads it."""


class EvaluationSettings(ScoringSettings):
    """How the datasets are scored."""

    judges: Names = []
    """The recognizers that score every dataset."""
    reference: Name | None = None
    """The authentic dataset that the others are compared with. By default the first."""
    baseline: Name | None = None
    """The recognizer that the others are compared with. By default the first that learns from the reference alone."""
    features: Model | None = None
    """An ImageNet ResNet for KID, precision and recall, such as `timm/resnet50.a1_in1k`. None takes the first judge."""
    realism_images: int = Field(5000, ge=10, le=50_000)
    """The most images of each set that those three are measured on."""
    metrics: Annotated[dict[Name, Annotated[SerializeAsAny[Metric], make_method_validator(Metric)]], NullAsEmpty] = {}
    """Metrics from plug-ins, by name. Each scores every dataset under every judge."""


class QualitySettings(Settings):
    """The filter's models, and SymFace's analyses."""

    pose: Model | None = None
    """img2pose's weights, or Hopenet's such as `facexlib-hopenet`. None estimates the pose from the five landmarks."""
    age: Model | None = None
    """C3AE's weights, such as `c3ae`. None leaves age not checked."""
    algorithms: Annotated[dict[Name, Algorithm], NullAsEmpty] = {}
    """Face image quality algorithms, by name."""
    datasets: Names | None = None
    """The datasets that the analyses compare. By default all."""
    benchmark: Name | None = None
    """Sets the threshold at FMR 0.1%. By default the first; if it is too small, the reference set does."""
    starting_error: float = Field(0.05, gt=0, lt=1)
    """The false non-match rate at which each EDC curve starts."""
    discard_limit: float = Field(0.2, gt=0, le=1)
    """The pAUC is the area up to this share of discarded pairs."""


def _validate_gpu_model(model: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_.]*", model):
        raise ValueError(
            f"Snakemake's SLURM plugin accepts only letters, digits, '_' and '.'; got '{model}'. "
            "Select those GPUs with gpu_partition instead"
        )
    return model


class ClusterSettings(Settings):
    """Where and in how many pieces the jobs run."""

    account: str | None = None
    """SLURM's account. None takes your default."""
    partition: str | None = None
    """SLURM's partition. None takes the cluster's default."""
    gpu_partition: str | None = None
    """Another partition for the jobs that ask for a GPU."""
    gpu_model: Annotated[str, AfterValidator(_validate_gpu_model)] | None = None
    """The kind of GPU to ask for, such as `a100`."""
    # `exclude` keeps a setting out of the params of the report's rules, so that changing it reruns nothing.
    gpu_request: Literal["gpus", "gres"] = Field("gpus", exclude=True)
    """Whether GPUs are requested with sbatch's `--gpus=N` or `--gres=gpu:N`."""
    qos: str | None = Field(None, min_length=1, exclude=True)
    """SLURM's quality of service. None takes your default."""
    gpu_qos: str | None = Field(None, min_length=1, exclude=True)
    """Replaces `qos` for the jobs that request a GPU."""
    constraint: str | None = Field(None, min_length=1, exclude=True)
    """The node features that every job requires, in the syntax of sbatch's `--constraint`."""
    gpu_constraint: str | None = Field(None, min_length=1, exclude=True)
    """Replaces `constraint` for the jobs that request a GPU."""
    sbatch_options: list[Annotated[str, AfterValidator(validate_sbatch_option)]] = Field([], exclude=True)
    """Other options of sbatch for every job, each as `--name` or `--name=value`."""
    gpus_per_node: PositiveInt | None = None
    """A training with more `gpus` than this is spread over several nodes. None keeps each on one."""
    max_minutes: PositiveInt = 1440
    """No job asks for more time. A training that needs more goes on from its checkpoint in a new job."""
    max_memory_mb: PositiveInt | None = None
    """No job asks for more memory. A training asks for enough to cache its data, but runs with less."""
    checkpoint_minutes: PositiveFloat = 10
    """Time between a training's checkpoints."""
    shards: PositiveInt | Literal["auto"] = "auto"
    """Jobs per dataset for aligning, sampling, measuring and embedding. `auto` is one per 50,000 images."""

    def count_nodes(self, gpus: int) -> int:
        """Return the smallest number of nodes over which `gpus` can be divided evenly."""
        max_per_node = self.gpus_per_node or gpus
        return next(nodes for nodes in range(1, gpus + 1) if gpus % nodes == 0 and gpus // nodes <= max_per_node)


def _parse_release_names(value: Any) -> Any:
    names = [value] if isinstance(value, str) else value or []
    is_name_list = isinstance(names, list) and all(isinstance(name, str | int) for name in names)
    return {name: {} for name in names} if is_name_list else value


class Study(Settings):
    """Every section is optional."""

    name: str | None = Field(None, min_length=1, max_length=200)
    """The report's title, which its readers see. By default the study is named after its datasets."""
    seed: NonNegativeInt = 0
    """Decides every random draw."""
    repeats: int = Field(1, ge=1, le=20)
    """Train and sample everything under this many seeds, counted from `seed`, and report the means."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """`auto` is bf16 on devices with instructions for it. Other CPUs get fp32 with Winograd's faster convolutions."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` is CUDA where torch finds it."""
    detector: Model = Weights(weights="mtcnn")
    """The face detector: `mtcnn`, or RetinaFace's weights, such as `facexlib-retinaface`."""
    plugins: list[str] = []
    """Python files that declare methods of your own; see plugins.md. They are run."""
    datasets: Annotated[dict[Name, Dataset], NullAsEmpty] = {}
    """Face sets, by name."""
    generators: Annotated[dict[Name, Generator], NullAsEmpty] = {}
    """Generators, by name."""
    recognizers: Annotated[dict[Name, Recognizer], NullAsEmpty] = {}
    """Recognizers, by name. Each that the study can run is scored on every benchmark."""
    benchmarks: Annotated[dict[Name, BenchmarkSettings], NullAsEmpty] = {}
    """Verification benchmarks, by name."""
    lfw: Annotated[LfwFiles, NullAsEmpty] = LfwFiles()
    """Where the `lfw:` split comes from."""
    evaluation: Annotated[EvaluationSettings, NullAsEmpty] = EvaluationSettings()
    """How the datasets are scored."""
    quality: Annotated[QualitySettings, NullAsEmpty] = QualitySettings()
    """The filter's models, and SymFace's analyses."""
    privacy: Annotated[PrivacySettings, NullAsEmpty] = PrivacySettings()
    """The audit and the gate."""
    cluster: Annotated[ClusterSettings, NullAsEmpty] = ClusterSettings()
    """Where and in how many pieces the jobs run."""
    release: Annotated[Releases, BeforeValidator(_parse_release_names, json_schema_input_type=Names | Releases)] = {}
    """The synthetic sets to release: a list of names, or names with settings."""

    @model_validator(mode="before")
    @classmethod
    def _load_plugins(cls, value: Any) -> Any:
        files = value.get("plugins") or [] if isinstance(value, dict) else None
        if files is None:
            return value
        files = files if isinstance(files, list) else [files]
        for file in files:
            load_plugin_file(Path(str(file)).expanduser())
        return value | {"plugins": files}

    @model_validator(mode="before")
    @classmethod
    def _fill_held_out_paths(cls, value: Any) -> Any:
        """Give each benchmark with `held_out_of` the `path` of that dataset."""
        if not (isinstance(value, dict) and isinstance(value.get("benchmarks"), dict)):
            return value
        datasets, benchmarks = value.get("datasets"), dict(value["benchmarks"])
        paths = {
            str(name): data["path"]
            for name, data in (datasets.items() if isinstance(datasets, dict) else ())
            if isinstance(data, dict) and "path" in data
        }
        for name, entry in benchmarks.items():
            if isinstance(entry, dict) and entry.get("held_out_of") is not None:
                if (dataset := str(entry["held_out_of"])) not in paths:
                    raise ValueError(
                        f"benchmarks.{name}.held_out_of: '{dataset}' is not imported; {suggest_choice(dataset, paths)}"
                    )
                benchmarks[name] = {"path": paths[dataset]} | entry
        return value | {"benchmarks": benchmarks}

    @property
    def pair_benchmarks(self) -> list[str]:
        """The names of the benchmarks that have folds, and therefore an accuracy."""
        return [name for name, benchmark in self.benchmarks.items() if benchmark.protocol == "pairs"]

    @property
    def averaged_benchmarks(self) -> list[str]:
        """The benchmarks in the mean accuracy. As in the literature, those of demographic groups are excluded."""
        ungrouped = [
            name
            for name in self.pair_benchmarks
            if not (self.benchmarks[name].part_of or self.benchmarks[name].group_from)
        ]
        return ungrouped or self.pair_benchmarks

    @property
    def judges(self) -> list[str]:
        return [name for name in dict.fromkeys(self.evaluation.judges) if name not in self.matchers]

    @property
    def matchers(self) -> list[str]:
        """The recognizers whose scores or embeddings an external program supplies."""
        return [name for name, recognizer in self.recognizers.items() if isinstance(recognizer, SuppliedMatcher)]

    @property
    def runnable_recognizers(self) -> list[str]:
        return [name for name in self.recognizers if name not in self.matchers]

    @property
    def scorers(self) -> list[str]:
        """The recognizers for which error rates are computed on the datasets."""
        return self.judges + self.matchers

    @property
    def runnable_algorithms(self) -> list[str]:
        """The quality algorithms that the study runs itself."""
        return [
            name for name, algorithm in self.quality.algorithms.items() if not isinstance(algorithm, SuppliedMethod)
        ]

    @property
    def gate_judges(self) -> list[str]:
        return self.judges if self.privacy.judges is None else list(dict.fromkeys(self.privacy.judges))

    @property
    def synthetic_datasets(self) -> list[str]:
        return [name for name in self.datasets if name not in self.authentic_datasets]

    @property
    def authentic_datasets(self) -> list[str]:
        return [
            name
            for name, dataset in self.datasets.items()
            if isinstance(dataset, ImportedDataset) and not (dataset.synthetic or dataset.derived_from)
        ]

    @property
    def reference(self) -> str | None:
        return self.evaluation.reference or next(iter(self.authentic_datasets), None)

    @property
    def baseline(self) -> str | None:
        authentic = (name for name, r in self.recognizers.items() if getattr(r, "train_on", None) == [self.reference])
        return self.evaluation.baseline or next(authentic, None)

    @property
    def compared_datasets(self) -> list[str]:
        """The datasets of SymFace's analyses, which a study has if it has mates or quality algorithms."""
        if not self.quality.algorithms and not any(isinstance(d, MatedDataset) for d in self.datasets.values()):
            return []
        chosen = self.quality.datasets
        return [name for name in self.datasets if name in (chosen or [name]) or name == self.reference]

    def get_dataset(self, name: str) -> Any:
        """Return the method of the dataset `name`, which may have the suffix `UNFILTERED`."""
        return self.datasets[name.removesuffix(UNFILTERED)]

    def get_limits(self, dataset: str) -> FilterLimits | None:
        """Return the filter of `dataset`, or None. A mated set inherits that of its base images."""
        settings = self.get_dataset(dataset)
        limits = getattr(settings, "filter", None)
        if limits is None and isinstance(settings, MatedDataset):
            inherited, lifted = self.get_limits(settings.base), dict.fromkeys(getattr(settings, "unlimited", ()))
            return inherited and inherited.model_copy(update=lifted)
        return limits if limits != FilterLimits(preset="none") else None

    def get_unfiltered_name(self, dataset: str) -> str:
        """Return the name of the unfiltered version of `dataset`, which is its own if it has no filter."""
        return dataset.removesuffix(UNFILTERED) + (UNFILTERED if self.get_limits(dataset) else "")

    def get_guide(self, dataset: str) -> str | None:
        """Return the recognizer that rejects candidates of `dataset` near real identities, if there is one."""
        settings = self.get_dataset(dataset)
        keys = [key for key, ref in settings.get_marked_fields(Ref).items() if "gallery" in ref.extras]
        return getattr(settings, keys[0]) or next(iter(self.gate_judges), None) if keys else None

    def get_section(self, name: str) -> dict[str, Any]:
        """Return the methods of the section `name`, one of `lineage.SECTIONS`."""
        nested: dict[str, Any] = {"quality": self.quality.algorithms, "metrics": self.evaluation.metrics}
        return nested[name] if name in nested else getattr(self, name)

    def get_ungated_name(self, dataset: str) -> str:
        """Return the dataset of which `dataset` is the gated subset, or `dataset` itself if it is not gated."""
        settings = self.get_dataset(dataset)
        return self.get_ungated_name(settings.gated) if isinstance(settings, GatedDataset) else dataset

    def allows_unchecked(self, dataset: str) -> bool:
        """Return whether `privacy.allow_unchecked` applies to `dataset`."""
        return bool(
            {dataset.removesuffix(UNFILTERED), self.get_ungated_name(dataset)} & set(self.privacy.allow_unchecked)
        )
