"""The workflow runs with only Snakemake and conda installed."""

import os
import shutil
import subprocess
import venv

import pandas as pd
import pytest
import yaml

from support import ROOT

CONFIG = {
    "datasets": {"orl": {"path": "orl:test"}},
    "recognizers": {"dlib": {"weights": "dlib"}},
    "evaluation": {"judges": ["dlib"]},
}
IMPORT_ALL_PROGRAM = """
import importlib, pkgutil, synthfaces
for module in pkgutil.walk_packages(synthfaces.__path__, "synthfaces."):
    # The CLI requires Snakemake, and no job imports it.
    if not module.name.startswith("synthfaces.cli."):
        importlib.import_module(module.name)
import huggingface_hub, onnxruntime, onnxscript
"""


@pytest.mark.conda
def test_conda_environment_runs_study_and_imports_all_modules(tmp_path, monkeypatch):
    """SYNTHFACES_TORCH_BUILD and PIP_EXTRA_INDEX_URL select the build under test, as they do for users."""
    if not shutil.which("conda"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("conda is not installed")
    venv.create(tmp_path / "bare", with_pip=True)
    subprocess.run(
        [tmp_path / "bare/bin/pip", "install", "-q", "-c", ROOT / "constraints.txt", "snakemake"], check=True
    )
    (tmp_path / "study.yaml").write_text(yaml.safe_dump(CONFIG))
    flags = ["--cores", "all", "--use-conda", "--configfile", tmp_path / "study.yaml", "--directory", tmp_path]
    try:
        subprocess.run([tmp_path / "bare/bin/snakemake", *flags], cwd=ROOT, check=True)
        assert pd.read_csv(tmp_path / "results/tables/separability.csv")["eer"][0] < 0.02
        # Snakemake adds its site-packages to a job's path, which could mask a missing dependency.
        (python,) = tmp_path.glob(".snakemake/conda/*/bin/python")
        subprocess.run([python, "-c", IMPORT_ALL_PROGRAM], cwd=ROOT / "workflow/scripts", check=True)
        build = os.environ.get("SYNTHFACES_TORCH_BUILD")
        (torch_metadata,) = python.parents[1].glob("lib/python3.??/site-packages/torch-*.dist-info")
        assert torch_metadata.stem.partition("+")[2] == {"cuda12": "cu126", "cpu": "cpu"}.get(build, "")
        monkeypatch.setenv("SYNTHFACES_TORCH_BUILD", "cuda13" if build == "cpu" else "cpu")
        plan = subprocess.check_output(
            [tmp_path / "bare/bin/snakemake", *flags, "--dry-run"], cwd=ROOT, stderr=subprocess.STDOUT, text=True
        )
        assert "Nothing to be done" in plan
    finally:
        shutil.rmtree(tmp_path / ".snakemake", ignore_errors=True)
