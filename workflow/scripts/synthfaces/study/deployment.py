"""Selects the software of the jobs: the conda environment of a torch build, or a container image with its mounts.

Environment variables make both choices. They describe the machine and not the study, so a change reruns no job.
"""

import os
import shlex
from pathlib import Path

from synthfaces.core.errors import StudyError
from synthfaces.core.settings import suggest_choice
from synthfaces.study import paths
from synthfaces.study.ownership import get_input_paths
from synthfaces.study.settings import Study

BUILD_VARIABLE, IMAGE_VARIABLE = "SYNTHFACES_TORCH_BUILD", "SYNTHFACES_CONTAINER"
DEFAULT_BUILD = "cuda13"
# The files in workflow/envs/. Each build but the default is an extra in pyproject.toml.
CONDA_ENVIRONMENTS = {
    DEFAULT_BUILD: "synthfaces.yaml",
    "cuda12": "synthfaces-cuda12.yaml",
    "cpu": "synthfaces-cpu.yaml",
}
CONTAINER_RECIPE = "synthfaces.def"
DEFAULT_IMAGE = "synthfaces.sif"
CACHE_VARIABLES = "SYNTHFACES_CACHE", "HF_HOME", "XDG_CACHE_HOME"


def get_conda_environment() -> str:
    """Return the file name of the selected build's environment. Raises StudyError for an unknown build."""
    if (build := os.environ.get(BUILD_VARIABLE) or DEFAULT_BUILD) not in CONDA_ENVIRONMENTS:
        raise StudyError(f"{BUILD_VARIABLE}: unknown build '{build}'; {suggest_choice(build, CONDA_ENVIRONMENTS)}")
    return CONDA_ENVIRONMENTS[build]


def get_container_image() -> str:
    """Return the URL of the image, or its path, which may be relative to the study's directory."""
    return os.environ.get(IMAGE_VARIABLE) or DEFAULT_IMAGE


def check_container(study: Study, recipe: str, uses_conda: bool, is_submitting: bool) -> None:
    """Raise StudyError if the jobs of `study` cannot run in the image. `recipe` is the path of its definition file."""
    if uses_conda:
        raise StudyError("--sdm apptainer cannot be combined with conda, because the image has its own environment")
    if "://" not in (image := get_container_image()) and not Path(image).exists():
        command = shlex.join(["apptainer", "build", str(Path(image).absolute()), recipe])
        raise StudyError(f"the image {image} does not exist. Set {IMAGE_VARIABLE} to another, or build it: {command}")
    for name, method in [*study.generators.items(), *study.recognizers.items()] if is_submitting else ():
        if study.cluster.count_nodes(gpus := getattr(method, "gpus", 1)) > 1:
            raise StudyError(
                f"'{name}' has gpus={gpus}, which exceeds cluster.gpus_per_node. A training on several nodes calls "
                "srun, which the container lacks; use fewer GPUs, or run without --sdm apptainer"
            )


def list_mounts(study: Study) -> list[Path]:
    """Return the existing host paths that the jobs of `study` may use, without those that another one contains."""
    required_paths = [Path(), Path.home(), paths.RESULTS, paths.DECODED_DIRECTORY, *get_input_paths(study).values()]
    required_paths += [Path(os.environ[name]) for name in CACHE_VARIABLES if os.environ.get(name)]
    mounts = set()
    for path in filter(Path.exists, required_paths):
        for location in Path(os.path.abspath(path)), path.resolve():
            # A list, a pack or a model may refer to the files beside it.
            mounts.add(location.parent if location.is_file() and len(location.parts) > 2 else location)
    # The host's root directory would hide the image.
    mounts.discard(Path("/"))
    return sorted(mount for mount in mounts if mounts.isdisjoint(mount.parents))


def _quote_csv_field(field: str) -> str:
    return '"' + field.replace('"', '""') + '"'


def build_apptainer_arguments(study: Study) -> str:
    """Return the options of `apptainer exec` that give a job the GPUs, and the same paths as on the host."""
    # Snakemake makes the study the home directory, which would change the meaning of `~` and hide the caches.
    arguments = ["--home", str(Path.home())] if Path.home().is_dir() else []
    arguments += ["--pwd", str(Path.cwd()), *["--nv"] * (study.device != "cpu")]
    for mount in list_mounts(study):
        # Unlike --bind, this accepts a path with a comma or a colon.
        fields = "type=bind", f"source={mount}", f"destination={mount}"
        arguments += ["--mount", ",".join(map(_quote_csv_field, fields))]
    return shlex.join(arguments)
