"""The sbatch options and the retry policy, without a cluster. test_slurm.py runs them on one."""

import re
import subprocess

import pytest
from snakemake_executor_plugin_slurm.validation import get_forbidden_slurm_options

from synthfaces.core.errors import StudyError
from synthfaces.study.retries import Interruption, RetryPolicy, find_interruption
from synthfaces.study.sbatch import format_sbatch_options
from synthfaces.study.validation import load_study


def load_options(*options):
    return load_study({"cluster": {"sbatch_options": list(options)}}).cluster.sbatch_options


def test_every_option_that_the_plugin_refuses_is_a_config_error():
    names = [re.match(r"--[a-z-]+", pattern)[0] for pattern in get_forbidden_slurm_options()]
    assert "--gres" in names
    for name in names:
        with pytest.raises(StudyError, match=f"cluster.sbatch_options.0: sbatch's {name} is reserved"):
            load_options(f"{name}=1")


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--qos=long", "use cluster.qos instead"),
        ("--part=gpu", "use cluster.partition instead"),
        ("--wrap=true", "remove it"),
        ("-q long", "expected one long option"),
        ("--exclusive --mem=1", "expected one long option"),
        ("--nice 5", "expected one long option"),
        ("--mail-user=a\0b", "expected one long option"),
    ],
)
def test_invalid_option_is_a_config_error(option, message):
    with pytest.raises(StudyError, match=message):
        load_options(option)


def test_options_pass_the_plugin_and_a_shell_unchanged():
    options = ["--exclude=node-c", '--mail-user=Ann-Jones\'s "$HOME" `id`; \\ * --mem=1 -', "--time-min=5", "--nice"]
    text = format_sbatch_options(load_options(*options))
    assert not any(re.search(pattern, text) for pattern in get_forbidden_slurm_options())
    assert subprocess.check_output(f"printf '%s\\n' {text}", shell=True, text=True).splitlines() == options


def test_sbatch_settings_are_not_in_the_params_of_the_report():
    cluster = dict.fromkeys(["qos", "gpu_qos", "constraint", "gpu_constraint"], "a")
    cluster |= {"gpu_request": "gres", "sbatch_options": ["--nice"]}
    assert load_study({"cluster": cluster}).model_dump(mode="json") == load_study({}).model_dump(mode="json")


@pytest.mark.parametrize(
    ("state", "output", "expected"),
    [
        ("TIMEOUT", "", Interruption.TIME_LIMIT),
        ("NODE_FAIL", "", Interruption.NODE_FAILURE),
        ("OUT_OF_MEMORY", "", Interruption.OUT_OF_MEMORY),
        ("FAILED", "slurmstepd: error: Detected 1 oom_kill event in StepId=7.0.", Interruption.OUT_OF_MEMORY),
        ("FAILED", "numpy._core._exceptions._ArrayMemoryError: Unable to allocate 8 GiB", Interruption.OUT_OF_MEMORY),
        ("FAILED", "RuntimeError: DefaultCPUAllocator: can't allocate memory", Interruption.OUT_OF_MEMORY),
        ("FAILED", "failed (exitcode: -9) local_rank: 1", Interruption.OUT_OF_MEMORY),
        ("FAILED", "Error: received SIGTERM at step 5 of 9; the next run resumes there", Interruption.SIGTERM),
        ("FAILED", "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2 GiB", None),
        ("FAILED", "KeyError: 'colour'\nsrun: error: node1: task 0: Exited with exit code 1", None),
        # srun terminates the tasks on the other nodes after an error on one.
        ("FAILED", "Error: rank 1 failed\nKeyError: 'colour'\nsrun: error: node1: task 0: Terminated", None),
        ("FAILED", "Error: rank 1 failed\nKeyError: 'colour'\nsrun: error: node1: task 0: Killed", None),
        ("CANCELLED", "Error: received SIGTERM at step 5 of 9; the next run resumes there", None),
        (None, "", None),
    ],
)
def test_find_interruption(state, output, expected):
    assert find_interruption(state, output) is expected


def test_lack_of_memory_is_retried_twice_per_job():
    policy = RetryPolicy()
    assert all(policy.record_failure("a", Interruption.TIME_LIMIT) for _ in range(5))
    assert [policy.record_failure("a", Interruption.OUT_OF_MEMORY) for _ in range(3)] == [True, True, False]
    assert policy.record_failure("b", Interruption.OUT_OF_MEMORY)
    assert not policy.record_failure("b", None)
