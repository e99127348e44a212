"""The selection of a torch build, and the jobs' command line under `--sdm apptainer`."""

import json
import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import yaml

from support import ROOT, create_noise_faceset, run_snakemake, write_files
from synthfaces.core.errors import StudyError
from synthfaces.study import deployment
from synthfaces.study.settings import Study

CONFIG = {"datasets": {"orl": {"path": "orl:test"}}}
TARGET = "results/private/orl/pairs.txt"
# Records the arguments of `exec`, and fails.
MOCK_APPTAINER = f"""#!{sys.executable}
import json, sys
if "--version" in sys.argv:
    print("apptainer version 1.4.5")
else:
    json.dump(sys.argv[1:], open("arguments.json", "w"))
    sys.exit(1)
"""


@pytest.fixture(autouse=True)
def _clear_environment(monkeypatch):
    for variable in deployment.BUILD_VARIABLE, *deployment.CACHE_VARIABLES:
        monkeypatch.delenv(variable, raising=False)


@pytest.mark.parametrize(("build", "local_version"), [("", ""), ("cuda13", ""), ("cuda12", "cu126"), ("cpu", "cpu")])
def test_build_selects_environment_with_its_torch(monkeypatch, build, local_version):
    monkeypatch.setenv(deployment.BUILD_VARIABLE, build)
    environment = yaml.safe_load((ROOT / "workflow/envs" / deployment.get_conda_environment()).read_text())
    versions = dict(package.split("==") for package in environment["dependencies"][-1]["pip"])
    assert {versions[name].partition("+")[2] for name in ("torch", "torchvision")} == {local_version}


def test_unknown_build_is_refused(monkeypatch):
    monkeypatch.setenv(deployment.BUILD_VARIABLE, "cuda-12")
    with pytest.raises(StudyError, match="did you mean 'cuda12'"):
        deployment.get_conda_environment()


def test_every_rule_uses_the_selected_environment():
    rules = "".join(path.read_text() for path in ROOT.glob("workflow/rules/*.smk"))
    assert set(re.findall(r"conda:\s+(\S+)", rules)) == {"CONDA_ENVIRONMENT"}


def test_mounts_cover_inputs_links_and_caches(tmp_path, monkeypatch):
    write_files(tmp_path, dict.fromkeys(["study/.keep", "home/photos/a.png", "disk/set/a.png", "lists/all.txt"], b""))
    (tmp_path / "study/link").symlink_to(tmp_path / "disk/set")
    (tmp_path / "cache").mkdir()
    monkeypatch.chdir(tmp_path / "study")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("SYNTHFACES_CACHE", str(tmp_path / "cache"))
    datasets = {"a": {"path": "~/photos"}, "b": {"path": "link"}, "c": {"path": "../lists/all.txt", "root": "/"}}
    mounts = deployment.list_mounts(Study.model_validate({"datasets": datasets}))
    assert mounts == [tmp_path / name for name in ("cache", "disk/set", "home", "lists", "study")]
    assert "--nv" not in shlex.split(deployment.build_apptainer_arguments(Study.model_validate({"device": "cpu"})))


def test_container_is_refused_without_image_with_conda_or_on_several_nodes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv(deployment.IMAGE_VARIABLE, raising=False)
    config = CONFIG | {"recognizers": {"net": {"train_on": "orl", "gpus": 4}}, "cluster": {"gpus_per_node": 2}}
    study = Study.model_validate(config)
    with pytest.raises(StudyError, match=f"apptainer build {tmp_path}/synthfaces.sif recipe.def"):
        deployment.check_container(study, "recipe.def", uses_conda=False, is_submitting=False)
    Path("synthfaces.sif").touch()
    deployment.check_container(study, "recipe.def", uses_conda=False, is_submitting=False)
    with pytest.raises(StudyError, match="cannot be combined with conda"):
        deployment.check_container(study, "recipe.def", uses_conda=True, is_submitting=False)
    with pytest.raises(StudyError, match="'net' has gpus=4"):
        deployment.check_container(study, "recipe.def", uses_conda=False, is_submitting=True)


def test_job_runs_in_image_with_gpus_and_user_arguments(tmp_path, monkeypatch):
    write_files(tmp_path, {"bin/apptainer": MOCK_APPTAINER.encode(), "other.sif": b""})
    (tmp_path / "bin/apptainer").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    monkeypatch.setenv(deployment.IMAGE_VARIABLE, "other.sif")
    run_snakemake(tmp_path, TARGET, "--sdm", "apptainer", "--apptainer-args=--no-eval", config=CONFIG, check=False)
    arguments = json.loads((tmp_path / "arguments.json").read_text())
    assert {"--nv", "--no-eval", "--mount"} <= set(arguments[: arguments.index("other.sif")])


@pytest.mark.container
def test_study_trains_in_image_and_stays_up_to_date_without_it(tmp_path):
    if not (shutil.which("apptainer") and os.environ.get(deployment.IMAGE_VARIABLE)):
        pytest.skip(f"needs apptainer, and {deployment.IMAGE_VARIABLE} set to the absolute path of an image")
    create_noise_faceset(faces := tmp_path / "a, b: c", "abcd" * 4, size=112)
    config = {
        "datasets": {"noise": {"path": str(faces), "aligned": True, "check_labels": False}},
        "recognizers": {"net": {"train_on": "noise", "depth": 18, "width": 2, "epochs": 1, "batch_size": 8}},
    }
    (study := tmp_path / "study").mkdir()
    target = "results/models/recognizers/net.safetensors"
    assert "Activating singularity image" in run_snakemake(study, target, "--sdm", "apptainer", config=config)
    assert list(study.glob("results/private/training/recognizers/net/events.out.tfevents.*"))
    assert "Nothing to be done" in run_snakemake(study, target)
