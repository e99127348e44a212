"""Adapts Snakemake's job object to `methods.Job`, with logging, error handling and the ownership record."""

import atexit
import gc
import os
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self

# The library beside this file takes precedence over any installed version.
sys.path.insert(0, str(Path(__file__).parent))

from synthfaces.core.errors import StudyError
from synthfaces.core.progress import log, log_to
from synthfaces.methods import Job
from synthfaces.methods.registry import has_plugins
from synthfaces.study import paths
from synthfaces.study.jobs import build_job_spec
from synthfaces.study.onnx_jobs import runs_onnx_model
from synthfaces.study.ownership import claim_log, open_record, record_outputs
from synthfaces.study.repeats import expand_repeats
from synthfaces.study.settings import Study
from synthfaces.study.user_files import unescape_input

if TYPE_CHECKING:
    from synthfaces.core.chunks import ChunkStore
    from synthfaces.core.runtime import Runtime
    from synthfaces.io.supplied import ExportedImages
    from synthfaces.privacy.gallery import SurveyedFaces
    from synthfaces.report.results import StudyResults
    from synthfaces.training.loop import TrainingDirectories


# Garbage collection over torch's objects, during its import and at exit, takes a quarter of a short job's time.
gc.set_threshold(100_000)


@atexit.register
def _skip_final_collection() -> None:
    # Frozen objects are never freed, and Triton's nanobind bindings would report theirs as leaks on stderr.
    if "triton" not in sys.modules:
        gc.freeze()


class RuleJob(Job):
    """The job that Snakemake passes to the running script.

    As a context manager it opens the log and records the outputs. On an exception it logs the error, with a traceback
    unless it is a StudyError or an OSError, and exits with status 1.
    """

    def __init__(self) -> None:
        self.snakemake = rule = sys.modules["__main__"].snakemake
        self.params, self.wildcards = rule.params, rule.wildcards
        self.study = study = expand_repeats(Study.model_validate(dict(rule.config)))
        # The key "" has all inputs, including the unnamed ones.
        inputs = {"": list(rule.input), **dict(rule.input.items())}
        files = {
            key: list(map(unescape_input, value if isinstance(value, list) else [value]))
            for key, value in inputs.items()
        }
        outputs = {key: Path(file) for key, file in [*enumerate(rule.output), *rule.output.items()]}
        judge = study.recognizers.get(self.wildcards.get("judge") or self.wildcards.get("name"))
        super().__init__(files, outputs, {"judge": judge}, dict(self.params.items()), study.seed)
        self.shard, self.threads = paths.parse_shard(self.wildcards), rule.threads
        self.device, self.precision = study.device, study.precision
        # The GPU memory that a training or a plug-in needs is unknown.
        self.shares_gpu = rule.rule != "train" and not has_plugins()
        self._exit_stack = ExitStack()

    def __enter__(self) -> Self:
        title = " ".join([self.snakemake.rule, *(Path(value).name for value in self.wildcards if value)])
        try:
            claim_log(Path(self.snakemake.log[0]))
            log_to(self.snakemake.log[0], title)
            locations = self._exit_stack.enter_context(record_outputs(list(map(Path, self.snakemake.output))))
        except (StudyError, OSError) as error:
            log.error("%s", error)
            sys.exit(1)
        self.outputs = {key: locations[output] for key, output in self.outputs.items() if output in locations}
        return self

    def __exit__(
        self, error_type: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            self._exit_stack.__exit__(error_type, error, traceback)
        except (StudyError, OSError) as recording_error:
            error = error or recording_error
        if error is None:
            log.info("done")
        elif isinstance(error, Exception):
            log.error("%s", error, exc_info=None if isinstance(error, StudyError | OSError) else error)
            sys.exit(1)

    @cached_property
    def runtime(self) -> "Runtime":
        """As `Job.runtime`, but on the CPU if the job has an ONNX model and has requested no GPU."""
        from synthfaces.core.cuda_support import is_gpu_expected

        has_gpu_request = any(map(self.snakemake.resources.get, ["gpu", "gres"]))
        if self.device != "cpu" and not has_gpu_request and runs_onnx_model(self.study, dict(self.wildcards.items())):
            if self.device == "cuda" or "SLURM_JOB_ID" in os.environ or is_gpu_expected():
                log.warning("the ONNX model runs on the CPU; a GPU requires onnxruntime-gpu (see docs/install.md)")
            self.device = "cpu"
        return super().runtime

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        """Write `summary` and the job's wildcards to the output "summary"."""
        from synthfaces.core.tables import write_summary

        names = {key: value for key, value in self.wildcards.items() if key != "shard"}
        write_summary(self.output("summary"), {**summary, **names})

    def load_source_faces(self) -> "SurveyedFaces":
        """Return the real faces in the inputs "real" and "surveys"."""
        from synthfaces.privacy.gallery import SurveyedFaces

        return SurveyedFaces(self.inputs("real"), self.inputs("surveys"))

    def load_external_images(self) -> dict[str, "ExportedImages"]:
        """Return the images of each dataset in the input "facesets", named as an external program sees them."""
        import numpy as np

        from synthfaces.core.faceset import FaceSet
        from synthfaces.study.exchange import list_exported_images

        passed = {file.stem: np.load(file) for file in self.inputs("passed")}
        return {
            path.name: list_exported_images(self.study, path.name, FaceSet(path), passed.get(path.name))
            for path in self.inputs("facesets")
        }

    def load_results(self) -> "StudyResults":
        from synthfaces.report.results import StudyResults

        return StudyResults(self.study, self.inputs)


class MethodJob(RuleJob):
    """A job of a rule in `rules/methods.smk`, which runs `self.method`."""

    def __init__(self) -> None:
        super().__init__()
        spec = build_job_spec(self.study, dict(self.wildcards.items()))
        self.method, self.seed, self.methods, self.facts = spec.method, spec.seed, spec.methods, spec.facts
        gpus = getattr(self.method, "gpus", 1)
        # Only a job that was submitted for several nodes has this resource.
        if self.snakemake.resources.get("mpi"):
            self.nodes = self.study.cluster.count_nodes(gpus)
            # Snakemake hides the allocated GPUs from such a job, so `auto` would select the CPU.
            self.device = "cpu" if self.device == "cpu" else "cuda"
        self.gpus = gpus // self.nodes

    def chunks(self) -> "ChunkStore":
        """Return the store of finished chunks, keyed by the cache key and the size and mtime of each input."""
        from synthfaces.core.chunks import ChunkStore
        from synthfaces.core.hashing import hash_file_stats, hash_value

        inputs = {key: hash_file_stats(files) for key, files in self.files.items() if key}
        directory = paths.get_chunk_directory(self.wildcards)
        open_record().claim_path(directory, paths.CHUNK_FILES)
        return ChunkStore(directory, hash_value([self.params.cache_key, inputs]))

    def get_training_directories(self) -> "TrainingDirectories":
        """Claim the directories that a training writes. They are not outputs, so that they survive a failed job."""
        from synthfaces.report.plotting import save_curves
        from synthfaces.training.loop import TrainingDirectories
        from synthfaces.training.monitor import LiveView

        view = LiveView(Path(paths.TRAINING_VIEW.format_map(self.wildcards)), save_curves, writes_events=True)
        checkpoints, record = Path(paths.CHECKPOINTS.format_map(self.wildcards)), open_record()
        record.claim_path(view.directory, paths.TRAINING_VIEW_FILES)
        record.claim_path(checkpoints, paths.CHECKPOINT_FILES)
        record.claim_path(paths.DECODED_DIRECTORY, paths.DECODED_CACHE_FILES)
        return TrainingDirectories(
            view, checkpoints, 60 * self.study.cluster.checkpoint_minutes, paths.DECODED_DIRECTORY
        )
