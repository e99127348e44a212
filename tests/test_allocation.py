"""The allocation that `synthfaces plan` sizes from measured rates, with and without the data."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from support import write_files
from synthfaces.cli import rates
from synthfaces.cli.allocation import STARTUP_SECONDS, estimate_job_allocation, sum_allocations
from synthfaces.cli.estimates import get_workload
from synthfaces.cli.jobs import STAGES, TrackedJob
from synthfaces.cli.rates import COMPILE_SECONDS, MEASURED_RATES
from synthfaces.networks.shapes import STAGE_BLOCK_COUNTS
from synthfaces.study.jobs import build_job_spec
from synthfaces.study.validation import load_study
from synthfaces.training.loop import MIN_IMAGES_TO_COMPILE

CONFIG = {
    "datasets": {"real": {"path": "data/real"}},
    "recognizers": {"r50": {"train_on": "real"}, "judge": {"weights": "models/judge.pth", "sha256": "a" * 64}},
    "benchmarks": {"lfw": {"path": "data/lfw.bin"}},
}


@pytest.fixture(autouse=True)
def _isolate_directories(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SYNTHFACES_CACHE", str(tmp_path / "cache"))


def run_plan(*arguments):
    """Run the command in a process of its own, since the rules wrap methods of Snakemake."""
    program = "import sys; from synthfaces.cli import main; sys.exit(main())"
    return subprocess.run([sys.executable, "-c", program, "plan", *arguments], capture_output=True, text=True)


def make_training_job(resources, **settings):
    """Return the job that trains a recognizer on 400 images."""
    config = {"datasets": {"real": {"path": "orl:train"}}, "recognizers": {"r": {"train_on": "real"} | settings}}
    study, wildcards = load_study(config), {"section": "recognizers", "name": "r"}
    spec = build_job_spec(study, wildcards)
    job = TrackedJob("train", STAGES["train"], threads=8, image_count=get_workload(study, "train", wildcards, spec)[1])
    job.allocation = estimate_job_allocation(study, job, wildcards, spec, resources)
    return job


@pytest.mark.parametrize(
    ("settings", "expected_seconds"),
    [
        ({"epochs": 100}, 40_000 / MEASURED_RATES["iresnet_graph"]),
        ({"epochs": 100, "width": 4}, 40_000 / MEASURED_RATES["iresnet_graph"]),
        ({"epochs": 100, "width": 128}, 4 * 40_000 / MEASURED_RATES["iresnet_graph"]),
        ({"epochs": 10_000}, 4e6 / MEASURED_RATES["iresnet_compiled"] + COMPILE_SECONDS),
        ({"epochs": 10_000, "gpus": 4}, 1e6 / MEASURED_RATES["iresnet_eager"]),
    ],
)
def test_training_time_follows_execution_mode_and_network_size(settings, expected_seconds):
    allocation = make_training_job({"gpu": settings.get("gpus", 1)}, **settings).allocation
    assert (allocation.seconds, allocation.is_measured) == (pytest.approx(STARTUP_SECONDS + expected_seconds), True)


def test_totals_count_every_node_and_each_decoded_dataset_once():
    multinode = make_training_job({"gres": "gpu:a100:3", "nodes": 2, "mem_mb": 9000}, gpus=6, epochs=10_000)
    on_cpu = make_training_job({"work_seconds": 3600 - STARTUP_SECONDS, "mem_mb": 4000})
    total, hours = sum_allocations([multinode, on_cpu]), multinode.allocation.seconds / 3600
    assert (total.gpu_hours, total.core_hours) == pytest.approx((6 * hours, 16 * hours + 8))
    assert (total.memory_bytes, total.disk_bytes, total.is_rough) == (9e9, 2e9 + 400 * 112 * 112 * 3, True)


def test_copied_constants_match_their_torch_modules():
    assert rates.MIN_IMAGES_TO_COMPILE == MIN_IMAGES_TO_COMPILE
    assert {depth: sum(counts) for depth, counts in STAGE_BLOCK_COUNTS.items()} == {18: 8, 34: 16, 50: 24, 100: 49}


def test_plan_without_data_uses_stated_count_and_writes_nothing(tmp_path):
    write_files(tmp_path, {"study/config.yaml": yaml.safe_dump(CONFIG).encode()})
    process = run_plan("--directory", "study", "--images", "5000000", "--images", "lfw=700")
    assert process.returncode == 0, process.stderr
    output = process.stdout
    assert "lfw=700, real=5000000" in output
    assert rates.MEASURED_HARDWARE in " ".join(output.split())
    gpu_hours, core_hours = map(float, re.search(r"^train +1 +(\S+) +(\S+)", output, re.MULTILINE).groups())
    expected_hours = 40 * 5e6 / MEASURED_RATES["iresnet_compiled"] / 3600
    assert (gpu_hours, core_hours) == pytest.approx((expected_hours, 8 * expected_hours), rel=0.03)
    assert os.listdir("study") == ["config.yaml"]


@pytest.mark.parametrize(
    ("config", "arguments", "message"),
    [
        (CONFIG, ["--images", "rael=5"], "did you mean 'real'?"),
        ({"datasets": {"real": {"path": "orl:test"}}}, ["--images", "5"], "use --images NAME=N"),
        (CONFIG | {"recognizers": {"judge": {"weights": "edgface-s"}}}, [], "did you mean 'edgeface-s'?"),
    ],
)
def test_plan_rejects_misspelled_names_and_unused_count(config, arguments, message):
    Path("config.yaml").write_text(yaml.safe_dump(config))
    process = run_plan(*arguments)
    assert (process.returncode, message in process.stderr) == (1, True)
