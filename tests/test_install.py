"""Installation of the workflow as a wheel, and its use as a Snakemake module."""

import os
import signal
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import pytest
import yaml

from server import serve_files
from support import ROOT, run_snakemake
from synthfaces.core.faceset import FaceSet

CONFIG = {"datasets": {"orl": {"path": "orl:test"}}}
UNPACK_TARGET = "results/private/orl/pairs.txt"
BIN_DIRECTORY = Path(sys.executable).parent


def test_wheel_includes_command_and_workflow(tmp_path):
    subprocess.run([BIN_DIRECTORY / "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    (study_directory := tmp_path / "empty").mkdir()

    def run_command(*arguments):
        environment = os.environ | {"PYTHONPATH": str(tmp_path / "site"), "SYNTHFACES_CACHE": str(tmp_path / "cache")}
        return subprocess.run(
            [BIN_DIRECTORY / "synthfaces", *arguments],
            cwd=study_directory,
            env=environment,
            capture_output=True,
            text=True,
        )

    plan = run_command("run", "--dry-run").stdout
    assert "rule train:" in plan
    assert str(tmp_path / "site") in plan
    assert run_command("init", "audit").returncode == 0
    assert "exists already" in run_command("init").stderr
    assert "data/source does not exist" in "".join(map(str, vars(run_command("run")).values()))
    (study_directory / "config.yaml").write_text(yaml.safe_dump(CONFIG))
    assert run_command("plan").stdout.count("not made yet") == 4
    process = run_command("run", UNPACK_TARGET)
    assert (process.returncode, process.stdout[:10]) == (0, "Ran 1 job ")
    assert "rule unpack" not in process.stdout + process.stderr
    assert "rule unpack" in max(study_directory.glob("results/logs/snakemake/*")).read_text()
    assert (study_directory / UNPACK_TARGET).exists()
    assert (study_directory / "slurm/config.yaml").exists()


@pytest.mark.parametrize("remote", [False, True])
def test_workflow_runs_as_snakemake_module(tmp_path, monkeypatch, remote):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    files = {
        f"/{file.relative_to(ROOT)}": file.read_bytes() for file in (ROOT / "workflow").rglob("*") if file.is_file()
    }
    with serve_files(files) as (base_url, requested_paths):
        source = base_url if remote else ROOT
        (tmp_path / "Snakefile").write_text(
            f'module faces:\n    snakefile: "{source}/workflow/Snakefile"\n    config: {CONFIG}\n\n'
            "use rule * from faces as faces_*\n"
        )
        plan = run_snakemake(tmp_path, "--dry-run", root=tmp_path)
        run_snakemake(tmp_path, UNPACK_TARGET, root=tmp_path)
    assert "rule faces_report" in plan
    assert "faces_train" not in plan
    assert (tmp_path / UNPACK_TARGET).exists()
    assert ("/workflow/scripts/synthfaces/io/builtin_data.py" in requested_paths) == remote


def test_incomplete_outputs_of_killed_run_are_rebuilt(tmp_path):
    (tmp_path / "study.yaml").write_text(yaml.safe_dump(CONFIG))
    command = [BIN_DIRECTORY / "synthfaces", "run", "results/datasets/orl", "--configfile", "study.yaml"]
    with subprocess.Popen(command, cwd=tmp_path, start_new_session=True, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not list(tmp_path.glob("results/datasets/.orl.partial/orl/*.parquet")):
            time.sleep(0.02)
        os.killpg(process.pid, signal.SIGKILL)
    assert not (tmp_path / "results/work/datasets/orl.json").exists()
    run_snakemake(tmp_path, "--unlock")
    run_snakemake(tmp_path, "results/datasets/orl")
    assert len(FaceSet(tmp_path / "results/datasets/orl")) == 100
