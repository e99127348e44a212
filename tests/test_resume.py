"""Checkpointing and resumption of trainings, multi-process training, and GPU locks."""

import contextlib
import multiprocessing
import os
import random
import re
import signal
import time
from functools import partial
from itertools import pairwise
from unittest.mock import Mock

import psutil
import pytest
import torch

from support import TINY_GENERATOR, TINY_RECOGNIZER, create_noise_faceset, create_training_directories
from synthfaces.core.errors import StudyError
from synthfaces.core.faceset import FaceSet
from synthfaces.core.runtime import Runtime, lock_gpus
from synthfaces.core.weights import read_metadata, read_weights, write_weights
from synthfaces.io.models.embedder import Embedder
from synthfaces.io.models.iresnets import load_iresnet
from synthfaces.methods.generators.deformer import TrainedDeformer
from synthfaces.methods.generators.deformer.training import FrozenRecognizers, train_deformer
from synthfaces.methods.generators.stylegan import TrainedGenerator, WarmStartSettings
from synthfaces.methods.generators.stylegan.training import InitialWeights, train_generator
from synthfaces.methods.generators.stylegan.warm_start import train_warm_start
from synthfaces.methods.recognizers.iresnet import TrainedRecognizer
from synthfaces.methods.recognizers.iresnet.training import RecognizerTrainer, train_recognizer
from synthfaces.networks.iresnet import IResNet
from synthfaces.networks.shapes import IResNetShape, StyleGanShape
from synthfaces.training import loop

GENERATOR_SHAPE = TINY_GENERATOR | {"resolution": 16, "channel_max": 8}
VERSION_0_2_KEYS = {"recognizer": "f7ef0cc7df47", "warm start": "ae3b91761ee8"}
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(
    [
        "torch._dynamo",
        "synthfaces.methods.generators.stylegan.training",
        "synthfaces.methods.recognizers.iresnet.training",
    ]
)


@pytest.fixture
def work_directory(tmp_path):
    create_noise_faceset(tmp_path / "set", "abc" * 8)
    IResNet(IResNetShape(**TINY_RECOGNIZER)).save(tmp_path / "id3")
    return tmp_path


def run_training(trainer, work_directory, name, checkpoint_seconds=600, method_class=TrainedRecognizer, **changes):
    runtime = Runtime.create("cpu", "fp32", 1, changes.get("gpus", 1))
    faceset, training_arguments = (
        FaceSet(work_directory / "set"),
        (
            0,
            runtime,
            create_training_directories(work_directory / name, checkpoint_seconds),
            work_directory / f"{name}.out",
        ),
    )
    common_settings = {"train_on": "x", "epochs": 12, "batch_size": 8}
    if trainer == "recognizer":
        settings = method_class(**common_settings | TINY_RECOGNIZER | {"learning_rate_steps": [6]} | changes)
        train_recognizer([faceset], settings, *training_arguments)
    elif trainer == "generator":
        # ADA's p and the margin both change within these few steps.
        schedules = {"ada": {"target": 0, "ramp_kimg": 0.2}, "identity": {"margin_epochs": 1}, "r1_interval": 5}
        train_generator(
            faceset,
            TrainedGenerator(**common_settings | GENERATOR_SHAPE | schedules | changes),
            InitialWeights(id3=work_directory / "id3"),
            *training_arguments,
        )
    elif trainer == "deformer":
        settings = TrainedDeformer(train_on="x", conditioned_on="x", resolution=16, width=8, steps=60, batch_size=8)
        recognizers = FrozenRecognizers(
            Embedder(work_directory / "id3", training_arguments[1]), load_iresnet(work_directory / "id3"), "id3"
        )
        train_deformer([faceset], recognizers, settings.model_copy(update=changes), *training_arguments)
    else:
        train_warm_start(
            faceset, StyleGanShape(**GENERATOR_SHAPE), WarmStartSettings(epochs=20, batch_size=8), *training_arguments
        )
    return (work_directory / f"{name}.out").read_bytes()


def get_saved_step(work_directory):
    return max(
        (int(file.stem.split("-")[-1]) for file in work_directory.glob("checkpoints/*[0-9].safetensors")), default=0
    )


def is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE


def interrupt_training(work_directory, trainer, signal_number, delay, checkpoint_seconds, **changes):
    """Start a training, signal it `delay` seconds after it makes progress, and return its last saved step."""
    live_directory, previous_step = work_directory / "interrupted/live", get_saved_step(work_directory / "interrupted")
    process = PROCESSES.Process(
        target=run_training, args=(trainer, work_directory, "interrupted", checkpoint_seconds), kwargs=changes
    )
    process.start()
    while process.is_alive() and not (
        get_saved_step(work_directory / "interrupted") > previous_step
        if checkpoint_seconds == 0
        else live_directory.exists()
    ):
        time.sleep(0.005)
    time.sleep(delay)
    if process.is_alive():
        ranks = psutil.Process(process.pid).children()
        assert len(ranks) == {1: 0, 2: 2}[changes.get("gpus", 1)]
        os.kill(process.pid, signal_number)
        while any(map(is_running, ranks)):
            time.sleep(0.01)
    process.join()
    return get_saved_step(work_directory / "interrupted")


@pytest.mark.parametrize(
    ("trainer", "gpus"),
    [(trainer, 1) for trainer in ("recognizer", "generator", "warm start")]
    + [(trainer, 2) for trainer in ("recognizer", "generator", "deformer")],
)
def test_resume_after_sigkill_is_bit_exact(work_directory, trainer, gpus):
    rng = random.Random(trainer)
    saved_steps = [
        interrupt_training(work_directory, trainer, signal.SIGKILL, rng.uniform(0, 0.1), 0, gpus=gpus)
        for _ in range(4 if gpus == 1 else 1)
    ]
    assert saved_steps[0] > 0
    assert not (work_directory / "interrupted.out").exists()
    assert saved_steps == sorted(set(saved_steps))
    assert run_training(trainer, work_directory, "interrupted", gpus=gpus) == run_training(
        trainer, work_directory, "uninterrupted", gpus=gpus
    )
    assert len(list((work_directory / "interrupted/checkpoints").glob("*[0-9].safetensors"))) <= 2


@pytest.mark.parametrize("gpus", [1, 2])
def test_sigterm_saves_checkpoint(work_directory, gpus):
    assert 0 < interrupt_training(work_directory, "generator", signal.SIGTERM, 0.3, 600, gpus=gpus) < 36
    assert run_training("generator", work_directory, "interrupted", gpus=gpus) == run_training(
        "generator", work_directory, "uninterrupted", gpus=gpus
    )


@pytest.fixture
def executed_steps(monkeypatch):
    steps, record_step = [], loop.TrainingMonitor.record_step
    monkeypatch.setattr(
        loop.TrainingMonitor,
        "record_step",
        lambda self, step, *args, **kwargs: (steps.append(step), record_step(self, step, *args, **kwargs)),
    )
    return steps


@pytest.mark.parametrize("trainer", ["recognizer", "generator"])
def test_more_epochs_resume_from_finished_checkpoint(work_directory, executed_steps, trainer):
    run_training(trainer, work_directory, "extended", epochs=2)
    extended_weights = run_training(trainer, work_directory, "extended", epochs=4)
    assert executed_steps == list(range(12))
    assert extended_weights == run_training(trainer, work_directory, "uninterrupted", epochs=4)


def test_more_epochs_restart_if_past_schedule_differs(work_directory, executed_steps):
    run_training("recognizer", work_directory, "run", epochs=2, learning_rate_steps=[1])
    run_training("recognizer", work_directory, "run", epochs=3, learning_rate_steps=[1, 2])
    run_training("recognizer", work_directory, "run", epochs=4, learning_rate_steps=[3])
    assert executed_steps == [*range(9), *range(12)]


def test_changed_settings_or_data_restart_and_keep_old_model(work_directory, executed_steps, caplog):
    initial_weights = run_training("recognizer", work_directory, "run", epochs=1)
    assert run_training("recognizer", work_directory, "run", epochs=1, margin=0.2) != initial_weights
    assert "starts from step 0. Kept: " in caplog.text
    assert initial_weights in [
        file.read_bytes() for file in (work_directory / "run/checkpoints").glob("*.model.safetensors")
    ]
    assert run_training("recognizer", work_directory, "run", epochs=1) == initial_weights
    create_noise_faceset(work_directory / "set", "abc" * 8, seed=1)
    assert run_training("recognizer", work_directory, "run", epochs=1) != initial_weights
    assert executed_steps == [0, 1, 2] * 3


def create_checkpoint(work_directory, monkeypatch, step, **changes):
    """Train the recognizer for 6 steps or until `step`, and return the path of its checkpoint."""
    train_step = RecognizerTrainer.train_step

    def train_step_or_fail(trainer, batch):
        if batch.step == step:
            raise InterruptedError
        return train_step(trainer, batch)

    with monkeypatch.context() as context, contextlib.suppress(InterruptedError):
        context.setattr(RecognizerTrainer, "train_step", train_step_or_fail)
        run_training("recognizer", work_directory, "run", 0, epochs=2, **changes)
    (path,) = (work_directory / "run/checkpoints").glob(f"*-{step}.safetensors")
    return path


class NewVersion(TrainedRecognizer):
    version = 2


class NewDefault(TrainedRecognizer):
    momentum: float = 0.5


class NewSetting(TrainedRecognizer):
    label_smoothing: float = 0


@pytest.mark.parametrize("step", [4, 6])
@pytest.mark.parametrize(
    ("method", "reason"),
    [(NewVersion, "version changed from 1 to 2"), (NewDefault, "momentum changed from 0.9 to 0.5")],
)
def test_new_version_or_default_restarts_with_warning_and_keeps_files(
    work_directory, executed_steps, monkeypatch, caplog, step, method, reason
):
    path = create_checkpoint(work_directory, monkeypatch, step)
    stored = {file: file.read_bytes() for file in path.parent.iterdir()}
    executed_steps.clear()
    run_training("recognizer", work_directory, "run", epochs=2, method_class=method)
    assert executed_steps == list(range(6))
    assert path.name in caplog.text and reason in caplog.text
    assert {file: file.read_bytes() for file in stored} == stored


def test_added_setting_does_not_prevent_resuming(work_directory, executed_steps, monkeypatch):
    assert (
        "label_smoothing"
        not in read_metadata(create_checkpoint(work_directory, monkeypatch, 4), "checkpoint")["settings"]
    )
    run_training("recognizer", work_directory, "run", epochs=2, method_class=NewSetting)
    assert executed_steps == list(range(6))


@pytest.mark.parametrize(
    ("rename", "message"),
    [
        (lambda key: key.replace("sgd/", "SGD/"), "state for optimizer 'SGD'"),
        (lambda key: key.replace("sgd/0/", "sgd/999/"), "index 999 is out of range"),
        (lambda key: key.replace("momentum_buffer", "velocity"), "has state {'velocity'"),
        (lambda key: re.sub("^sgd/([01])/", lambda match: f"sgd/{1 - int(match[1])}/", key), "parameter . has state"),
        (lambda key: None if key.startswith("sgd/0/") else key, "number of parameters with optimizer state"),
        (lambda key: None if key.startswith("sgd/") else key, "optimizer state is {'sgd': 0}"),
        (lambda key: key.replace("model/head.", "model/classifier."), "classifier"),
    ],
)
def test_unmatched_state_is_an_error(work_directory, monkeypatch, rename, message):
    tensors, metadata = read_weights(path := create_checkpoint(work_directory, monkeypatch, 1), "checkpoint")
    write_weights(path, "checkpoint", {rename(key): value for key, value in tensors.items() if rename(key)}, metadata)
    with pytest.raises(StudyError, match=f"(?s)cannot resume from .*{message}"):
        run_training("recognizer", work_directory, "run", epochs=2)
    assert path.exists()


def average_gradient(ranks, runtime):
    network = torch.nn.Linear(1, 1, bias=False)
    synced_network = ranks.create_gradient_sync(network)
    synced_network(network(torch.tensor([1.0 + 2 * ranks.rank])).sum()).backward(inputs=[network.weight])
    return network.weight.grad.item()


def test_two_ranks_average_gradients():
    assert loop.run_on_ranks(average_gradient, Runtime.create("cpu", "fp32", 1, 2), 2) == 2


def fail_on_last_rank(error, ranks, runtime):
    if ranks.rank:
        raise error
    # Simulate a rank that blocks in a collective operation.
    time.sleep(600)


@pytest.mark.parametrize(
    ("error", "message"), [(StudyError("no such file"), "no such file"), (MemoryError(), "failed or was killed")]
)
def test_failing_rank_terminates_others(error, message):
    with pytest.raises(StudyError, match=message):
        loop.run_on_ranks(partial(fail_on_last_rank, error), Runtime.create("cpu", "fp32", 1, 2), 2)


def test_full_disk_leaves_no_partial_files(work_directory, monkeypatch):
    def raise_disk_full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        run_training("recognizer", work_directory, "run", epochs=1)
    assert not [*(work_directory / "run/checkpoints").iterdir(), *work_directory.glob("*.out")]


def hold_gpu(devices, log):
    (device_index,) = lock_gpus(dict.fromkeys(devices, 0), 1)
    start_time = time.time()
    time.sleep(0.3)
    with log.open("a") as file:
        file.write(f"{device_index} {start_time} {time.time()}\n")


def test_four_jobs_use_two_gpus_exclusively(tmp_path):
    devices = [f"test-{os.getpid()}-{index}" for index in range(2)]
    jobs = [PROCESSES.Process(target=hold_gpu, args=(devices, tmp_path / "log")) for _ in range(4)]
    for job in jobs:
        job.start()
    for job in jobs:
        job.join()
    intervals = sorted(tuple(map(float, line.split())) for line in (tmp_path / "log").read_text().splitlines())
    assert len(intervals) == 4
    assert all(earlier[0] != later[0] or earlier[2] <= later[1] for earlier, later in pairwise(intervals))


def test_small_jobs_share_gpu_by_memory_but_not_with_training(monkeypatch):
    monkeypatch.setattr("synthfaces.core.runtime._claims", lock_files := [])
    monkeypatch.setattr(time, "sleep", Mock(side_effect=TimeoutError))
    memory = {f"shared-{os.getpid()}-{size}": size * 10**9 for size in (40, 8, 24)}
    assert lock_gpus({name: size for name, size in memory.items() if size == 24e9}, 1) == [0]
    assert [lock_gpus(memory, 1, share=True) for _ in range(3)] == [[0], [1], [0]]
    for share in True, False:
        with pytest.raises(TimeoutError):
            lock_gpus(memory, 1, share)
    for file in lock_files:
        file.close()
    assert lock_gpus(memory, 3) == [0, 1, 2]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_job_with_allocated_gpu_does_not_fall_back_to_cpu(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_GPUS", "0")
    with pytest.raises(StudyError, match="cannot use one"):
        Runtime.create("auto")
    assert Runtime.create("cpu", "fp32").device.type == "cpu"


@pytest.mark.parametrize("trainer", VERSION_0_2_KEYS)
def test_checkpoint_with_version_0_2_key_is_migrated(work_directory, executed_steps, trainer):
    """Otherwise an upgrade would retrain the model."""
    initial_weights = run_training(trainer, work_directory, "run", epochs=1)
    for file in list((work_directory / "run/checkpoints").iterdir()):
        file.rename(file.with_name(VERSION_0_2_KEYS[trainer] + file.name[12:]))
    executed_steps.clear()
    assert (run_training(trainer, work_directory, "run", epochs=1), executed_steps) == (initial_weights, [])
