"""Estimates the GPU time, CPU time, memory and disk of jobs, without any timing of this machine."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from synthfaces.cli.estimates import count_source_images
from synthfaces.cli.jobs import JobAllocation, TrackedJob
from synthfaces.cli.rates import estimate_measured_seconds
from synthfaces.methods.datasets import ImportedDataset
from synthfaces.methods.samplers.direct import BaseImages
from synthfaces.methods.samplers.settings import MatedDataset
from synthfaces.study import lineage
from synthfaces.study.jobs import JobSpec
from synthfaces.study.resources import estimate_dataset_size
from synthfaces.study.settings import Study

# These four are allowances, not measurements.
STARTUP_SECONDS = 30
BYTES_PER_TRAINING = 10**9
PNG_BYTES_PER_PIXEL = 1.6
# For a generator whose resolution only its weights tell.
DEFAULT_RESOLUTION = 1024


class Allocation(NamedTuple):
    """The totals of several jobs, except for `memory_bytes`, which is the largest request."""

    gpu_hours: float
    measured_gpu_hours: float
    core_hours: float
    memory_bytes: float
    disk_bytes: float
    # Whether most of the time has no measured rate.
    is_rough: bool


def _count_gpus(resources: Mapping[str, Any]) -> int:
    if (gres := resources.get("gres", "")).startswith("gpu"):
        per_node = gres.rpartition(":")[2]
        return resources.get("nodes", 1) * (int(per_node) if per_node.isdecimal() else 1)
    return resources.get("gpu", 0)


def _estimate_image_bytes(study: Study, dataset: str) -> float:
    """Estimate the size of one row of a generated dataset. Base images and mates also store the uncropped image."""
    method = sampler = study.get_dataset(study.get_ungated_name(dataset))
    while isinstance(sampler, MatedDataset):
        sampler = study.get_dataset(sampler.base)
    pixel_count = getattr(sampler, "size", 112) ** 2
    if isinstance(method, BaseImages | MatedDataset):
        pixel_count += getattr(study.generators[sampler.generator], "resolution", DEFAULT_RESOLUTION) ** 2
    return PNG_BYTES_PER_PIXEL * pixel_count


def _estimate_output_bytes(study: Study, job: TrackedJob, wildcards: Mapping[str, str], spec: JobSpec | None) -> float:
    if job.rule == "train":
        return BYTES_PER_TRAINING
    # The shards of a face set are gathered as links, unless the job selects among them.
    if job.rule == "gather_dataset" and spec and not spec.method.gathering.gpu:
        return 0
    writes_faceset = job.rule in ("make_dataset", "make_edits", "gather_dataset", "apply_filter")
    if writes_faceset and not (spec and isinstance(spec.method, ImportedDataset)):
        return job.image_count * _estimate_image_bytes(study, wildcards["dataset"])
    return job.image_count * job.stage.bytes_per_image


def _estimate_decoded_bytes(study: Study, method: Any) -> dict[tuple[str, int], float]:
    """Return the size of each raw file that the training of `method` reads, by dataset and side length."""
    shape = getattr(method, "shape", method)
    if not (side := getattr(shape, "input_size", None) or getattr(shape, "resolution", None)):
        return {}
    names = [target.name for _, target, _ in lineage.list_references(study, method) if target.section == "datasets"]
    return {(name, side): 3 * side**2 * estimate_dataset_size(study, name, count_source_images) for name in names}


def estimate_job_allocation(
    study: Study, job: TrackedJob, wildcards: Mapping[str, str], spec: JobSpec | None, resources: Mapping[str, Any]
) -> JobAllocation:
    """Estimate `job` from a measured rate if one applies, and otherwise from the rate behind its time request.

    Args:
        spec: None for a job that runs no method.
        resources: The job's resources, as rules/resources.smk sets them.
    """
    gpu_count = _count_gpus(resources)
    gallery = lineage.list_gallery_datasets(study, wildcards["dataset"]) if job.rule == "search" else []
    gallery_size = sum(estimate_dataset_size(study, name, count_source_images) for name in gallery)
    seconds = (
        estimate_measured_seconds(study, job.rule, wildcards, spec, job.image_count, gallery_size)
        if gpu_count
        else None
    )
    return JobAllocation(
        seconds=STARTUP_SECONDS + (resources.get("work_seconds", 0) if seconds is None else seconds),
        is_measured=seconds is not None,
        gpu_count=gpu_count,
        core_count=job.threads * resources.get("nodes", 1),
        memory_bytes=resources.get("mem_mb", 0) * 10**6,
        output_bytes=_estimate_output_bytes(study, job, wildcards, spec),
        decoded_bytes=_estimate_decoded_bytes(study, spec.method) if spec and job.rule == "train" else {},
    )


def sum_allocations(jobs: Sequence[TrackedJob]) -> Allocation:
    """Return the allocation of `jobs`. A decoded dataset that several trainings share is counted once."""
    parts = [job.allocation for job in jobs]
    decoded_bytes = {key: size for part in parts for key, size in part.decoded_bytes.items()}
    return Allocation(
        gpu_hours=sum(part.seconds * part.gpu_count for part in parts) / 3600,
        measured_gpu_hours=sum(part.seconds * part.gpu_count for part in parts if part.is_measured) / 3600,
        core_hours=sum(part.seconds * part.core_count for part in parts) / 3600,
        memory_bytes=max(part.memory_bytes for part in parts),
        disk_bytes=sum(part.output_bytes for part in parts) + sum(decoded_bytes.values()),
        is_rough=sum(part.seconds * (-1 if part.is_measured else 1) for part in parts) > 0,
    )
