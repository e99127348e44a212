"""The choice between a GPU, the CPU and an error, with a mock `nvidia-smi` and a mock torch build."""

import os
from unittest.mock import Mock

import pytest
import torch

from synthfaces.core.errors import StudyError
from synthfaces.core.runtime import Runtime, _acquire_gpus

GPU_VARIABLES = "CUDA_VISIBLE_DEVICES", "SLURM_JOB_ID", "SLURM_JOB_GPUS", "SLURM_STEP_GPUS"
ARCHITECTURES = {
    "12.6": ["sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90"],
    "13.2": ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"],
}
A100_WITH_OLD_DRIVER = "NVIDIA A100-SXM4-40GB, 535.104.05"


@pytest.fixture
def mock_machine(tmp_path, monkeypatch):
    """Return a function that mocks a machine on which torch fails to use a GPU."""
    for variable in GPU_VARIABLES:
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    _acquire_gpus.cache_clear()

    def install_mocks(smi_output, cuda_version="13.2", capability=None, smi_status=0):
        """With `capability`, CUDA initializes and the first kernel fails. Without it, the initialization fails."""
        if smi_output is not None:
            (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{smi_output}'\nexit {smi_status}\n")
            (tmp_path / "nvidia-smi").chmod(0o755)
        monkeypatch.setattr(torch.version, "cuda", cuda_version)
        error = RuntimeError("original\nerror") if cuda_version else AssertionError("not compiled with CUDA")
        mocks = {
            "is_available": lambda: bool(capability),
            "init": Mock(side_effect=None if capability else error),
            "device_count": lambda: 1,
            "get_arch_list": lambda: ARCHITECTURES[cuda_version] if capability else [],
            "get_device_capability": lambda _: capability,
            "get_device_name": lambda _: smi_output.partition(",")[0],
            "get_device_properties": lambda _: Mock(uuid="mock", total_memory=1),
            "set_device": Mock(),
        }
        for name, mock in mocks.items():
            monkeypatch.setattr(torch.cuda, name, mock)
        monkeypatch.setattr("synthfaces.core.runtime.lock_gpus", lambda *_: [0])
        monkeypatch.setattr(torch, "ones", Mock(side_effect=error))

    return install_mocks


@pytest.mark.parametrize("device", ["auto", "cuda"])
@pytest.mark.parametrize(
    ("machine", "expected_message"),
    [
        ([A100_WITH_OLD_DRIVER], "CUDA 13.2 needs driver 580 or newer, but it is 535.104.05. Install the cuda12 build"),
        (["Tesla T4, 470.82.01", "12.6"], "needs driver 525 or newer, but it is 470.82.01. Upgrade the driver"),
        ([A100_WITH_OLD_DRIVER, None], r"without CUDA.*A100-SXM4-40GB\). Install the cuda12 build"),
        (["NVIDIA H100, 580.65.06", None], "without CUDA.*Install the cuda13 or cuda12 build"),
        (["Tesla V100, 580.65.06", "13.2", (7, 0)], "no kernels for Tesla V100.* is 7.0. Install the cuda12 build"),
        (["NVIDIA B200, 580.65.06", "12.6", (10, 0)], "no kernels for NVIDIA B200.* is 10.0. Install the cuda13 build"),
        (["Failed to initialize NVML: Driver/library version mismatch", "13.2", None, 18], "kernel module. Reboot"),
        (["NVIDIA L4, 580.65.06", "13.2", (8, 9)], r"\(original error\)"),
        (["NVIDIA L4, 580.65.06"], r"\(original error\)"),
    ],
)
def test_unusable_gpu_raises_with_cause_and_remedy(mock_machine, device, machine, expected_message):
    mock_machine(*machine)
    with pytest.raises(StudyError, match=f"{expected_message}.*set device: cpu"):
        Runtime.create(device, "fp32")
    assert Runtime.create("cpu", "fp32").device.type == "cpu"


@pytest.mark.parametrize(
    ("environment", "is_hidden"),
    [
        ({"CUDA_VISIBLE_DEVICES": ""}, True),
        ({"CUDA_VISIBLE_DEVICES": "-1"}, True),
        ({"CUDA_VISIBLE_DEVICES": "NoDevFiles"}, True),
        ({"SLURM_JOB_ID": "7"}, True),
        ({"CUDA_VISIBLE_DEVICES": "1,0"}, False),
        ({"CUDA_VISIBLE_DEVICES": "GPU-8932f937"}, False),
        ({"SLURM_JOB_ID": "7", "SLURM_STEP_GPUS": "0"}, False),
    ],
    ids=str,
)
def test_auto_selects_cpu_only_if_gpu_is_hidden(mock_machine, monkeypatch, environment, is_hidden):
    mock_machine(A100_WITH_OLD_DRIVER)
    monkeypatch.setattr(os, "environ", os.environ | environment)
    if is_hidden:
        assert Runtime.create("auto", "fp32").device.type == "cpu"
    else:
        with pytest.raises(StudyError, match="needs driver 580"):
            Runtime.create("auto", "fp32")


@pytest.mark.parametrize(
    ("smi_output", "smi_status"),
    [(None, 0), ("No devices were found", 6), ("NVIDIA-SMI has failed because it could not communicate", 9)],
)
def test_auto_selects_cpu_on_machine_without_gpu(mock_machine, smi_output, smi_status):
    mock_machine(smi_output, smi_status=smi_status)
    assert Runtime.create("auto", "fp32").device.type == "cpu"
    with pytest.raises(StudyError, match="original error"):
        Runtime.create("cuda", "fp32")
