"""Decides whether a process is expected to use a GPU, and explains why torch cannot use one.

torch reports no device both on a machine without a GPU and on one whose GPU it cannot use. `nvidia-smi` tells the two
apart, because it belongs to the driver and does not depend on torch's build.
"""

import os
import re
import shutil
import subprocess

import torch

from synthfaces.core.errors import StudyError

# The oldest Linux driver for each major version of CUDA.
MIN_DRIVER_VERSIONS = {12: 525, 13: 580}
# CUDA 13 has no kernels for older GPUs, and the cuda12 build has none for newer ones.
MIN_CUDA13_CAPABILITY, MAX_CUDA12_CAPABILITY = (7, 5), (9, 0)
# CUDA ignores all entries of CUDA_VISIBLE_DEVICES from the first invalid one, such as "", "-1" or "NoDevFiles".
VALID_DEVICE_ENTRY = re.compile(r"\s*(\d|GPU-|MIG-)")


def _query_driver() -> tuple[list[str], str] | None:
    """Return the names of the GPUs and the driver's version, or None without an NVIDIA GPU.

    The version is "" if the driver's libraries do not match its kernel module, as after an upgrade without a reboot.
    """
    if not shutil.which("nvidia-smi"):
        return None
    command = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    process = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if "version mismatch" in process.stdout + process.stderr:
        return [], ""
    rows = re.findall(r"^(.+), (\d+\.[\d.]+)$", process.stdout, re.MULTILINE)
    return ([name for name, _ in rows], rows[0][1]) if rows else None


def is_gpu_expected() -> bool:
    """Return whether `device: auto` must use a GPU: one is allocated, or one is present and not hidden."""
    if not VALID_DEVICE_ENTRY.match(os.environ.get("CUDA_VISIBLE_DEVICES", "0")):
        return False
    if os.environ.get("SLURM_STEP_GPUS") or os.environ.get("SLURM_JOB_GPUS") or torch.cuda.is_available():
        return True
    # The GPUs of a node belong to other jobs unless SLURM has allocated them to this one.
    return "SLURM_JOB_ID" not in os.environ and _query_driver() is not None


def _recommend_build(build: str) -> str:
    return f"Install the {build} build of torch (see docs/install.md)"


def _find_unsupported_gpu() -> tuple[str, tuple[int, int]] | None:
    """Return the name and the compute capability of the first GPU for which torch has no kernels, or None."""
    architectures = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    for index in range(torch.cuda.device_count()) if architectures else ():
        capability = torch.cuda.get_device_capability(index)
        # A binary runs within its major version, and PTX ("compute") on every later GPU.
        if not any(
            (int(major), int(minor)) <= capability and (kind == "compute" or int(major) == capability[0])
            for kind, major, minor in architectures
        ):
            return torch.cuda.get_device_name(index), capability
    return None


def _diagnose_failure() -> tuple[str, str] | None:
    """Return the cause of a failure to use the GPU and its remedy, or None if build, driver and GPU are compatible."""
    if not (driver := _query_driver()):
        return None
    names, driver_version = driver
    if not driver_version:
        return "the NVIDIA driver's libraries do not match its kernel module", "Reboot the machine"
    driver_major = int(driver_version.partition(".")[0])
    if driver_major < MIN_DRIVER_VERSIONS[12]:
        cause = f"every supported build needs driver {MIN_DRIVER_VERSIONS[12]} or newer, but it is {driver_version}"
        return cause, "Upgrade the driver"
    if not torch.version.cuda:
        builds = "cuda12" if driver_major < MIN_DRIVER_VERSIONS[13] else "cuda13 or cuda12"
        return f"it is built without CUDA, and this machine has a GPU ({names[0]})", _recommend_build(builds)
    if driver_major < (min_driver := MIN_DRIVER_VERSIONS.get(int(torch.version.cuda.partition(".")[0]), 0)):
        cause = f"CUDA {torch.version.cuda} needs driver {min_driver} or newer, but it is {driver_version}"
        return cause, _recommend_build("cuda12")
    try:
        unsupported_gpu = _find_unsupported_gpu()
    # CUDA cannot be initialized, and torch's own error says why.
    except RuntimeError:
        return None
    if not unsupported_gpu:
        return None
    name, capability = unsupported_gpu
    cause = f"it has no kernels for {name}, whose compute capability is {capability[0]}.{capability[1]}"
    if torch.version.cuda.startswith("12."):
        return cause, _recommend_build("cuda13") if capability > MAX_CUDA12_CAPABILITY else "Use a newer GPU"
    return cause, _recommend_build("cuda12") if capability < MIN_CUDA13_CAPABILITY else "Upgrade torch"


def explain_cuda_error(error: Exception) -> StudyError:
    """Return the error to raise for `error`, which torch raised on its first use of a GPU, with cause and remedy."""
    prefix = f"this job is to run on a GPU, but torch {torch.__version__} cannot use one"
    if diagnosis := _diagnose_failure():
        cause, remedy = diagnosis
        return StudyError(f"{prefix}: {cause}. {remedy}, or set device: cpu.")
    return StudyError(f"{prefix} ({' '.join(str(error).split())}). To run on CPUs, set device: cpu.")
