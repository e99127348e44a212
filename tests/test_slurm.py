"""`snakemake --profile slurm` on a single-machine SLURM cluster with two virtual nodes of two fake GPUs each."""

import os
import re
import shutil
import subprocess
import sys
import tempfile

import pytest
import torch
import yaml

from support import ROOT, TINY_RECOGNIZER, run_snakemake

pytestmark = pytest.mark.slurm
ORL_CONFIG = {"datasets": {"orl": {"path": "orl:test"}}, "device": "cpu"}
MODEL_PATH = "results/models/recognizers/small.safetensors"
# A virtual node declares more cores than the machine has.
SLURM_FLAGS = ["--max-threads", "1", "--profile", "slurm", "--slurm-init-seconds-before-status-checks", "2"]


@pytest.fixture(scope="module", autouse=True)
def cluster():
    if not shutil.which("slurmctld") or os.geteuid():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs root, slurm-wlm and munge")
    script = ROOT / "tests/slurm-up.sh"
    with tempfile.TemporaryDirectory() as state_directory, pytest.MonkeyPatch.context() as patch:
        # munge requires a socket directory that all users can traverse.
        os.chmod(state_directory, 0o755)
        patch.setenv("SLURM_STATE", state_directory)
        subprocess.run([script, "start"], check=True, stdout=subprocess.DEVNULL)
        patch.setenv("SLURM_CONF", f"{state_directory}/slurm.conf")
        patch.setenv("PATH", f"{state_directory}/bin:{os.environ['PATH']}")
        yield
        subprocess.run([script, "stop"], check=True)


def list_slurm_jobs(directory):
    """Return the rule name and the `scontrol` record of each job of the study in `directory`."""
    records = subprocess.check_output(["scontrol", "--oneliner", "show", "job"], text=True).splitlines()
    return [
        (re.search(r"Comment=rule_([a-z_]+?)(_wildcards| )", line)[1], line)
        for line in records
        if str(directory) in line
    ]


def build_recognizer_config(**changes):
    return {"recognizers": {"small": {"train_on": "orl", "batch_size": 20, "epochs": 1} | TINY_RECOGNIZER | changes}}


def run_failing_study(directory, config, target):
    """Run `synthfaces run` on the cluster, assert that it fails, and return its output and that of Snakemake."""
    (directory / "config.yaml").write_text(yaml.safe_dump(config))
    program = "import sys; from synthfaces.cli import main; sys.exit(main())"
    command = [sys.executable, "-c", program, "run", target, "--directory", directory, *SLURM_FLAGS]
    process = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert process.returncode == 1, process.stdout
    return process.stdout, max(directory.glob("results/logs/snakemake/*")).read_text()


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_gres_and_options_reach_slurm_and_error_is_not_retried(tmp_path):
    text = f'Ann-Jones\'s $(touch {tmp_path}/executed) "{{x}}"; --mem=1'
    cluster = {"partition": "main", "gpu_model": "fake", "gpu_request": "gres", "qos": "long"}
    cluster |= {"constraint": "volta|ampere", "gpu_constraint": "ampere"}
    cluster |= {"sbatch_options": [f"--mail-user={text}", "--mail-type=FAIL", "--no-requeue"]}
    config = ORL_CONFIG | {"device": "auto", "cluster": cluster}
    output = run_snakemake(tmp_path, "results/datasets/orl", *SLURM_FLAGS, "--verbose", config=config, check=False)
    (_, cpu_job), (_, gpu_job) = list_slurm_jobs(tmp_path)
    assert re.search("failed, and is not retried. .* cannot use one", output)
    assert "gres:gpu" not in cpu_job
    assert "Features=volta|ampere " in cpu_job
    assert "TresPerJob" not in gpu_job
    for expected in "TresPerNode=gres:gpu:fake:1", "Features=ampere ", " NodeList=node2 ":
        assert expected in gpu_job
    assert all(f"MailUser={text} " in job and "Requeue=0" in job for job in (cpu_job, gpu_job))
    assert not (tmp_path / "executed").exists()
    # Without accounting, SLURM accepts a QOS but does not store it.
    assert ["--qos=long " in call for call in re.findall("sbatch call: .*", output)] == [True, True]


def test_training_is_retried_after_interruptions_until_its_first_error(tmp_path):
    config = {"plugins": [str(ROOT / "tests/interrupted_plugin.py")], "generators": {"gan": {"method": "interrupted"}}}
    output, snakemake_output = run_failing_study(
        tmp_path, config | {"cluster": {"gpu_model": "fake"}}, "results/models/generators/gan.safetensors"
    )
    attempts = sorted((line for _, line in list_slurm_jobs(tmp_path)), key=lambda line: int(line.split()[0][6:]))
    assert [re.search(r"JobState=(\w+)", line)[1] for line in attempts] == ["TIMEOUT", "PREEMPTED", "FAILED", "FAILED"]
    assert re.findall(r"is retried. SLURM job \d+ (.*) in attempt", snakemake_output) == [
        "reached its time limit",
        "was preempted",
        "was killed or ran out of host memory",
    ]
    assert all("TresPerJob=gres:gpu:fake:1" in line for line in attempts)
    assert [re.search(r"MinMemoryNode=(\d+)", line)[1] for line in attempts] == ["4000", "6000", "8000", "8000"]
    assert ["TimeLimit=00:30:00" in attempts[1], "TimeLimit=00:45:00" in attempts[2]] == [True, True]
    assert "Failed: train gan\n  the loss is not finite\n" in output
    assert "SLURM job" not in output


def test_rejected_submission_shows_sbatch_error_and_is_not_retried(tmp_path):
    config = ORL_CONFIG | {"cluster": {"constraint": "hopper"}}
    output, snakemake_output = run_failing_study(tmp_path, config, "results/datasets/orl")
    assert "Invalid feature specification" in output.split("Failed: prepare orl")[1]
    assert snakemake_output.count("SLURM sbatch failed") == snakemake_output.count("Error in rule") + 1 == 2


def test_cluster_jobs_do_not_divide_local_cores(tmp_path):
    plan = run_snakemake(tmp_path, "--dry-run", "--profile", "slurm", "--cores", "64")
    assert set(re.findall(r"threads: (\d+)", plan)) == {"8"}


def test_study_with_two_node_training_writes_report(tmp_path):
    run_snakemake(
        tmp_path, *SLURM_FLAGS, config=ORL_CONFIG | build_recognizer_config(gpus=2) | {"cluster": {"gpus_per_node": 1}}
    )
    assert "recognizer" in (tmp_path / "results/report.html").read_text()
    assert ["NumNodes=2 " in line for rule, line in list_slurm_jobs(tmp_path) if rule == "train"] == [True]
    assert all("JobState=COMPLETED" in line for _, line in list_slurm_jobs(tmp_path))


@pytest.mark.slow
def test_two_node_weights_match_single_node(tmp_path):
    config = ORL_CONFIG | build_recognizer_config(gpus=2, epochs=2) | {"cluster": {"gpus_per_node": 1}}
    for run_name in "cluster", "local":
        (tmp_path / run_name).mkdir()
    run_snakemake(tmp_path / "cluster", MODEL_PATH, *SLURM_FLAGS, config=config)
    run_snakemake(tmp_path / "local", MODEL_PATH, "--max-threads", "1", config=config)
    assert ["NumNodes=2 " in line for rule, line in list_slurm_jobs(tmp_path) if rule == "train"] == [True]
    assert (tmp_path / "cluster" / MODEL_PATH).read_bytes() == (tmp_path / "local" / MODEL_PATH).read_bytes()


def test_multinode_training_requests_gpus_per_node(tmp_path):
    def get_training_resources(gpus, *flags, **cluster):
        config = (
            ORL_CONFIG
            | build_recognizer_config(gpus=gpus)
            | {"device": "auto", "cluster": {"gpus_per_node": 4, "gpu_model": "fake", **cluster}}
        )
        plan = run_snakemake(tmp_path, MODEL_PATH, "--dry-run", *flags, config=config).split("rule train:")[1]
        return dict(re.findall(r"\b(gpu|gres|nodes|mpi|qos)=([\w:]+)", plan.split("resources:")[1].splitlines()[0]))

    assert get_training_resources(6, *SLURM_FLAGS) == {"nodes": "2", "gres": "gpu:fake:3", "mpi": "srun"}
    default_qos = "--default-resources", "qos=long"
    assert get_training_resources(4, *default_qos, *SLURM_FLAGS) == {"nodes": "1", "gpu": "4", "qos": "long"}
    assert get_training_resources(6, gpu_request="gres") == {"nodes": "1", "gpu": "6"}


@pytest.mark.slow
def test_resume_after_timeout_is_bit_identical(tmp_path):
    config = ORL_CONFIG | build_recognizer_config(epochs=600)
    for run_name in "cluster", "local":
        (tmp_path / run_name).mkdir()
    run_snakemake(
        tmp_path / "cluster", MODEL_PATH, *SLURM_FLAGS, config=config | {"cluster": {"max_minutes": 1, "shards": 2}}
    )
    # Check before the local run, because SLURM purges finished jobs after MinJobAge.
    assert any("JobState=TIMEOUT" in line for rule, line in list_slurm_jobs(tmp_path) if rule == "train")
    run_snakemake(tmp_path / "local", MODEL_PATH, "--max-threads", "1", config=config | {"cluster": {"shards": 2}})
    assert "resuming from step" in (tmp_path / "cluster/results/logs/recognizers/small.log").read_text()
    assert (tmp_path / "cluster" / MODEL_PATH).read_bytes() == (tmp_path / "local" / MODEL_PATH).read_bytes()
