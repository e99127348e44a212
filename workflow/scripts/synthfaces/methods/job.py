"""The runtime context of a method: its input and output files, its seed and its device."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from synthfaces.core.errors import StudyError
from synthfaces.core.progress import log
from synthfaces.core.shards import SINGLE_SHARD, Shard
from synthfaces.io.models.preprocessing import Preprocessing
from synthfaces.methods.generators.protocols import ClassConditional, Editable, Generator

if TYPE_CHECKING:
    import numpy as np

    from synthfaces.alignment.locator import FaceLocator
    from synthfaces.core.chunks import ChunkStore
    from synthfaces.core.faceset import FaceSet
    from synthfaces.core.runtime import Runtime
    from synthfaces.evaluation.estimators import C3ae, PoseModel
    from synthfaces.io.models.embedder import Embedder
    from synthfaces.io.sources.files import Source
    from synthfaces.training.loop import TrainingDirectories

Summary = dict[str, Any]
# Prefixes the keys of a generator's own settings among the inputs of a job that samples it.
GENERATOR_PREFIX = "generator__"


def _select_generator_entries[Value](entries: Mapping[str, Value]) -> dict[str, Value]:
    keys = (key for key in entries if key.startswith(GENERATOR_PREFIX))
    return {key.removeprefix(GENERATOR_PREFIX): entries[key] for key in keys}


@dataclass
class Job:
    """The inputs and outputs of one job, by setting key. Imports are deferred, since many jobs do not need torch."""

    files: Mapping[str, list[Path]]
    outputs: Mapping[str | int, Path]
    # The method that each `Ref` key names.
    methods: Mapping[str, Any] = field(default_factory=dict)
    # Other values of the study that the result depends on, such as the gate's percentile.
    facts: Mapping[str, Any] = field(default_factory=dict)
    seed: int = 0
    shard: Shard = SINGLE_SHARD
    threads: int = 1
    # Per node.
    gpus: int = 1
    nodes: int = 1
    device: str = "auto"
    precision: str = "auto"
    # Whether its GPU memory use is known to be low enough for other jobs to use the same device.
    shares_gpu: bool = False

    def inputs(self, key: str = "") -> list[Path]:
        """Return all input paths of `key`, which may be none."""
        return self.files.get(key, [])

    def input(self, key: str = "") -> Path:
        """Return the first input path of `key`, which must exist."""
        return self.files[key][0]

    def get_optional_input(self, key: str) -> Path | None:
        """Return the first input path of `key`, or None."""
        return next(iter(self.inputs(key)), None)

    def output(self, key: str | int = 0) -> Path:
        """Return the output path with the name or index `key`."""
        return self.outputs[key]

    def dataset(self) -> tuple[Path, Path]:
        """Return the output paths of a face set and of its list of rejected images."""
        return self.output("faceset"), self.output("rejected")

    def faces(self, key: str) -> "FaceSet":
        """Open the input `key` as a face set."""
        from synthfaces.core.faceset import FaceSet

        return FaceSet(self.input(key))

    def load_array(self, key: str) -> "np.ndarray":
        """Load the input `key` from a `.npy` file."""
        import numpy as np

        return np.load(self.input(key))

    @cached_property
    def runtime(self) -> "Runtime":
        """The device, precision and thread count. The first access claims the GPUs."""
        from synthfaces.core.runtime import Runtime

        runtime = Runtime.create(self.device, self.precision, self.threads, self.gpus, self.shares_gpu)
        log.info("running on %s", runtime.describe())
        return replace(runtime, nodes=self.nodes)

    def load_recognizer(self, key: str) -> "Embedder":
        """Load the recognizer that `key` names. A pretrained one is also validated on test images."""
        from synthfaces.methods.recognizers.validation import validate_recognizer

        recognizer = self.methods[key].load(self.get_optional_input(key), self.runtime)
        if not self.methods[key].trained:
            validate_recognizer(recognizer)
        return recognizer

    def load_generator(self) -> Generator:
        """Load the generator that the key `generator` names.

        Raises:
            StudyError: If it does not implement exactly the protocols that its method declares.
        """
        method = self.methods["generator"]
        files = _select_generator_entries(self.files) | {"weights": self.inputs("generator")}
        job = Job(files, {}, _select_generator_entries(self.methods), seed=self.seed, threads=self.threads)
        job.runtime = self.runtime
        generator: Generator = method.load_from_job(job)
        for protocol in ClassConditional, Editable:
            if (is_declared := protocol in method.protocols) != isinstance(generator, protocol):
                raise StudyError(
                    f"{type(generator).__name__} {'does not implement' if is_declared else 'implements'} "
                    f"{protocol.__name__}, which does not match {type(method).__name__}.protocols"
                )
        return generator

    def get_generator_files(self) -> list[Path]:
        """Return all files and directories that `load_generator` may read."""
        extra_files = sorted(_select_generator_entries(self.files).items())
        return [*self.inputs("generator"), *(path for _, paths in extra_files for path in paths)]

    def get_iresnet_weights(self, key: str) -> tuple[Path, Preprocessing]:
        """Return the weights file and the preprocessing of the recognizer `key`, for access to its layers."""
        if not self.methods[key].trained:
            self.load_recognizer(key)
        return self.input(key), self.methods[key].preprocessing

    def chunks(self) -> "ChunkStore":
        """Return the store of completed chunks, from which an interrupted sampler resumes."""
        from synthfaces.core.chunks import TEMPORARY_CHUNK_STORE

        return TEMPORARY_CHUNK_STORE

    def get_training_directories(self) -> "TrainingDirectories":
        """Return the directories for checkpoints and for the live view of a training."""
        raise NotImplementedError

    def get_training_arguments(self) -> tuple[int, "Runtime", "TrainingDirectories", Path]:
        """Return the last arguments of every built-in trainer: seed, runtime, directories and weights path."""
        return self.seed, self.runtime, self.get_training_directories(), self.output("weights")

    def create_locator(self) -> "FaceLocator":
        """Load the study's face detector."""
        from synthfaces.alignment.locator import FaceLocator

        return FaceLocator(self.runtime, self.get_optional_input("detector"))

    def load_estimators(self) -> tuple["PoseModel | None", "C3ae | None"]:
        """Load the study's pose model and age model. Each is None if it is not configured."""
        from synthfaces.evaluation.estimators import C3ae, load_pose_model

        pose, age = self.get_optional_input("pose"), self.get_optional_input("age")
        return load_pose_model(pose, self.runtime) if pose else None, C3ae(age, self.runtime) if age else None

    def open_source(self) -> "Source | None":
        """Open the source that the input `faceset` was imported from, or return None for a generated set."""
        from synthfaces.io.sources.datasets import open_source

        path = self.get_optional_input("source")
        return open_source(path, self.facts["root"], self.faces("faceset").identity_from) if path else None
