"""The GPU requests of jobs with an ONNX model, and the loading of onnxruntime's CUDA provider."""

import os
import re
from unittest.mock import Mock

import onnxruntime
import pytest
import torch

from checkpoints import save_patch_model, save_quality_model
from support import create_noise_faceset, run_snakemake, write_files
from synthfaces.io.models.runtimes import CPU_PROVIDER, CUDA_PROVIDER, OnnxModel
from synthfaces.methods.recognizers import PretrainedRecognizer
from synthfaces.study.onnx_jobs import is_onnx_model

CONFIG = {
    "device": "cuda",
    "datasets": {"orl": {"path": "orl:test"}},
    "recognizers": {"dlib": {"weights": "dlib"}, "patches": {"weights": "patches.bin", "check": False}},
    "benchmarks": {"pairs": {"path": "orl:test", "pairs": "orl:pairs"}},
    "quality": {"algorithms": {"means": {"method": "onnx", "weights": "means.onnx", "output": "quality"}}},
}
TORCH_OUTPUT = "results/embeddings/orl/dlib.npy"
ONNX_OUTPUTS = [
    "results/embeddings/orl/patches.npy",
    "results/work/quality/orl/means.npy",
    "results/scores/benchmarks/pairs/patches.csv",
]


@pytest.fixture
def study(tmp_path):
    save_patch_model(tmp_path / "patches.bin")
    save_quality_model(tmp_path / "means.onnx")
    return tmp_path


@pytest.mark.parametrize(
    ("has_gpu_build", "flags", "expects_gpu"),
    [(False, [], False), (True, [], True), (True, ["--sdm", "apptainer"], False)],
)
def test_onnx_jobs_request_gpu_only_with_cuda_provider(study, monkeypatch, has_gpu_build, flags, expects_gpu):
    write_files(study, {"synthfaces.sif": b"", "bin/apptainer": b"#!/bin/sh\necho apptainer version 1.4.5\n"})
    (study / "bin/apptainer").chmod(0o755)
    monkeypatch.setenv("PATH", str(study / "bin"), prepend=os.pathsep)
    if has_gpu_build:
        write_files(study, {"site/onnxruntime_gpu-1.dist-info/METADATA": b"Name: onnxruntime-gpu\nVersion: 1\n"})
        monkeypatch.setenv("PYTHONPATH", str(study / "site"), prepend=os.pathsep)
    plan = run_snakemake(study, TORCH_OUTPUT, *ONNX_OUTPUTS, "--dry-run", *flags, config=CONFIG)
    resources = dict(re.findall(r"output: ([^,\n]+).*?resources: ([^\n]+)", plan, re.DOTALL))
    assert "gpu=1" in resources[TORCH_OUTPUT]
    assert ["gpu=1" in resources[output] for output in ONNX_OUTPUTS] == [expects_gpu] * 3


def test_onnx_job_without_gpu_request_runs_on_cpu_despite_device_cuda(study):
    create_noise_faceset(study / "noise", "aabb", size=112)
    config = CONFIG | {"datasets": {"orl": {"path": "noise", "aligned": True, "check_labels": False}}}
    run_snakemake(study, "results/datasets/orl", config=config | {"device": "cpu"})
    run_snakemake(study, ONNX_OUTPUTS[0], config=config)
    assert "the ONNX model runs on the CPU" in (study / "results/logs/embed/orl/patches.log").read_text()


def test_onnx_is_detected_by_header_or_by_suffix_of_pending_download(study, monkeypatch):
    monkeypatch.chdir(write_files(study, {"renamed.onnx": b'\x08\x01\0\0\0\0\0\0{"weight"'}))
    expected = {
        "patches.bin": True,
        "renamed.onnx": False,
        "hf://owner/name/model.onnx": True,
        "edgeface-s": False,
        "dlib": False,
    }
    assert {name: is_onnx_model(PretrainedRecognizer(weights=name)) for name in expected} == expected


def test_cuda_libraries_are_preloaded_before_the_session(study, monkeypatch, caplog):
    calls, create_session = Mock(), onnxruntime.InferenceSession
    calls.create_session.side_effect = lambda model, options, _: create_session(model, options, [CPU_PROVIDER])
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CUDA_PROVIDER, CPU_PROVIDER])
    monkeypatch.setattr(onnxruntime, "preload_dlls", calls.preload_dlls)
    monkeypatch.setattr(onnxruntime, "InferenceSession", calls.create_session)
    OnnxModel(study / "patches.bin", 1, torch.device("cpu"))
    OnnxModel(study / "patches.bin", 1, torch.device("cuda", 1))
    assert [name for name, *_ in calls.mock_calls] == ["create_session", "preload_dlls", "create_session"]
    assert calls.create_session.call_args.args[2] == [(CUDA_PROVIDER, {"device_id": 1}), CPU_PROVIDER]
    assert "install its extra [cuda]" in caplog.text
