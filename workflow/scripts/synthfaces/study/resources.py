"""Size estimates that determine shard counts and resource requests.

The estimates read only the top levels of a directory, because every job on a cluster recomputes them.
"""

import os
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path

from synthfaces.io.sources.files import ARCHIVE_EXTENSIONS, detect_file_format
from synthfaces.io.sources.text_tables import is_image_name
from synthfaces.methods import Method
from synthfaces.study.lineage import ConfigNode, list_references, list_training_sets
from synthfaces.study.paths import parse_shard
from synthfaces.study.settings import Study
from synthfaces.study.user_files import BUILTIN_PATHS, PATH_SUBSTITUTES, is_placeholder, resolve_config_path

IMAGES_PER_SHARD, MAX_SHARDS = 50_000, 64
# As in CASIA-WebFace.
IMAGES_PER_IDENTITY, BYTES_PER_PACKED_IMAGE, BYTES_PER_LINE, CASIA_IMAGES = 47, 5500, 30, 494_414
PACKED_SUFFIXES = (".rec", ".parquet", *ARCHIVE_EXTENSIONS)
MAX_SPLIT_DIRECTORIES, MAX_DEPTH = 8, 4
# Maps the path of a source to its number of images.
ImageCounter = Callable[[str], int]


@cache
def _estimate_path_size(path: Path, depth: int = 0) -> int:
    if not path.is_dir():
        return path.stat().st_size // (
            BYTES_PER_LINE if detect_file_format(path) in ("list", "json") else BYTES_PER_PACKED_IMAGE
        )
    with os.scandir(path) as children:
        entries = [entry for entry in children if not entry.name.startswith(".")]
    directories = [entry for entry in entries if entry.is_dir()]
    packed = (
        sum(entry.stat().st_size for entry in entries if entry.name.endswith(PACKED_SUFFIXES)) // BYTES_PER_PACKED_IMAGE
    )
    # A small number of subdirectories may be splits or groups, each with thousands of identities.
    if len(directories) <= MAX_SPLIT_DIRECTORIES and depth < MAX_DEPTH:
        nested = sum(_estimate_path_size(Path(entry.path), depth + 1) for entry in directories)
    else:
        nested = len(directories) * IMAGES_PER_IDENTITY
    return packed + nested + sum(is_image_name(entry.name) for entry in entries)


def estimate_source_size(path: str) -> int:
    """Estimate the number of images in the source at the config value `path`."""
    if is_placeholder(path):
        return PATH_SUBSTITUTES[path].image_count
    if path in BUILTIN_PATHS:
        return 400 if path.startswith("orl") else 4000 if path == "lfw:more" else 3300
    return _estimate_path_size(Path(resolve_config_path(path)).absolute())


def _estimate_node_size(study: Study, node: ConfigNode, count_images: ImageCounter) -> int:
    if node.section == "datasets":
        return estimate_dataset_size(study, node.name, count_images)
    # Always an estimate: a sampler divides it by IMAGES_PER_IDENTITY to get the generator's number of classes.
    return next((estimate_dataset_size(study, name) for name in list_training_sets(study, node.name)), CASIA_IMAGES)


def estimate_dataset_size(study: Study, dataset: str, count_images: ImageCounter = estimate_source_size) -> int:
    """Estimate the number of images in `dataset`, which need not exist yet."""
    method = study.get_dataset(dataset)
    targets = {key: target for key, target, _ in list_references(study, method)}
    return method.images(
        lambda key: (
            _estimate_node_size(study, targets[key], count_images)
            if key in targets
            else count_images(getattr(method, key))
        )
    )


def estimate_job_size(
    study: Study, wildcards: Mapping[str, str], count_images: ImageCounter = estimate_source_size
) -> float:
    """Estimate the number of images that the job with `wildcards` processes."""
    if "benchmark" in wildcards:
        return count_images(study.benchmarks[wildcards["benchmark"]].path)
    names = (wildcards.get("dataset") or wildcards.get("gallery") or "+".join(study.datasets)).split("+")
    total = sum(estimate_dataset_size(study, name, count_images) for name in names if name)
    return total / parse_shard(wildcards).shard_count


def estimate_training_size(study: Study, method: Method, count_images: ImageCounter = estimate_source_size) -> int:
    """Estimate the number of images in the datasets on which `method` is trained."""
    targets = [reference.target for reference in list_references(study, method)]
    return sum(estimate_dataset_size(study, node.name, count_images) for node in targets if node.section == "datasets")


def count_shards(study: Study, dataset: str) -> int:
    """Return the number of jobs that embed, measure or search `dataset`."""
    if study.cluster.shards != "auto":
        return study.cluster.shards
    return min(MAX_SHARDS, max(1, round(estimate_dataset_size(study, dataset) / IMAGES_PER_SHARD)))


def count_dataset_shards(study: Study, dataset: str) -> int:
    """Return the number of jobs that make `dataset`."""
    return count_shards(study, dataset) if study.get_dataset(dataset).shards == "auto" else 1
