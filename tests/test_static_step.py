"""A replayed step must equal the eager step, and a rejected execution mode must not affect the training."""

import logging
from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
import torch

from support import TINY_GENERATOR, TINY_RECOGNIZER, create_noise_faceset
from synthfaces.core import fusion
from synthfaces.core.runtime import Runtime
from synthfaces.methods.generators.deformer import TrainedDeformer
from synthfaces.methods.generators.deformer.training import DeformerTrainer
from synthfaces.methods.generators.stylegan import TrainedGenerator, WarmStartSettings
from synthfaces.methods.generators.stylegan.training import GeneratorTrainer, InitialWeights
from synthfaces.methods.generators.stylegan.warm_start import WarmStartTrainer
from synthfaces.methods.quality import FaceQnetStyle
from synthfaces.methods.quality.regressor import RegressorTrainer
from synthfaces.methods.recognizers.iresnet import TrainedRecognizer
from synthfaces.methods.recognizers.iresnet.training import RecognizerTrainer
from synthfaces.networks.iresnet import IResNet
from synthfaces.networks.shapes import IResNetShape, StyleGanShape
from synthfaces.training import static_step
from synthfaces.training.batches import TrainingData
from synthfaces.training.distributed import SINGLE_PROCESS, RankInfo
from synthfaces.training.loop import Trainer
from synthfaces.training.optimizers import backward_and_step
from synthfaces.training.static_step import (
    COMPILED_GRAPH,
    GRAPH,
    StaticStep,
    compute_loss_error,
    select_execution_modes,
)
from tape import Tape, TapedGraph

STEP_COUNT, BATCH_SIZE = 18, 8
GENERATOR_SHAPE = TINY_GENERATOR | {"resolution": 16, "channel_max": 8}
COMMON_SETTINGS = {"train_on": "x", "epochs": 6, "batch_size": BATCH_SIZE}
# Every schedule changes within these few steps.
GAN_SCHEDULES = {"ada": {"target": 0, "ramp_kimg": 0.2}, "identity": {"margin_epochs": 1}, "discriminator_lead": 3}
TRAINER_FACTORIES = {
    "SGD recognizer": lambda data, _, runtime: RecognizerTrainer(
        TrainedRecognizer(**COMMON_SETTINGS, **TINY_RECOGNIZER | {"input_size": 16}, steps=STEP_COUNT),
        3,
        3,
        0,
        SINGLE_PROCESS,
        runtime,
    ),
    "Muon recognizer": lambda data, _, runtime: RecognizerTrainer(
        TrainedRecognizer(
            **COMMON_SETTINGS, recipe="small", input_size=16, steps=STEP_COUNT, micro_batches=2, partial_fc=0.5
        ),
        20,
        3,
        0,
        SINGLE_PROCESS,
        runtime,
    ),
    "AdaFace recognizer": lambda data, _, runtime: RecognizerTrainer(
        TrainedRecognizer(
            **COMMON_SETTINGS,
            recipe="small",
            input_size=16,
            steps=STEP_COUNT,
            optimiser="adamw",
            loss="adaface",
            erasing=0.5,
        ),
        3,
        3,
        0,
        SINGLE_PROCESS,
        runtime,
    ),
    "GAN": lambda data, id3, runtime: GeneratorTrainer(
        data,
        TrainedGenerator(**COMMON_SETTINGS, **GENERATOR_SHAPE, **GAN_SCHEDULES, r1_interval=4, path_length_interval=2),
        0,
        InitialWeights(id3=id3),
        SINGLE_PROCESS,
        runtime,
    ),
    "warm start": lambda data, _, runtime: WarmStartTrainer(
        data, StyleGanShape(**GENERATOR_SHAPE), WarmStartSettings(epochs=6, batch_size=BATCH_SIZE), 0, runtime
    ),
    "deformer": lambda data, _, runtime: DeformerTrainer(
        data,
        torch.randn(len(data), 96),
        IResNet(IResNetShape(**TINY_RECOGNIZER)),
        TrainedDeformer(
            train_on="x", conditioned_on="x", resolution=16, width=8, steps=STEP_COUNT, batch_size=BATCH_SIZE
        ),
        0,
        SINGLE_PROCESS,
        runtime,
    ),
    "regressor": lambda data, _, runtime: RegressorTrainer(
        FaceQnetStyle(train_on="x", labeller="x", width=2, input_size=16),
        np.linspace(0, 1, len(data)),
        STEP_COUNT,
        0,
        runtime,
    ),
}
# The maximum number of operations that the host dispatches per step. For recognizers, most are RandAugment's.
MAX_HOST_OPERATIONS = {"SGD recognizer": 900, "Muon recognizer": 400, "AdaFace recognizer": 450}


@pytest.fixture
def emulated_graphs(monkeypatch):
    """Emulate CUDA graphs on the CPU by recording and replaying operations."""
    monkeypatch.setattr(static_step, "select_execution_modes", lambda runtime, _: [GRAPH] if runtime.graphs else [])
    monkeypatch.setattr(StaticStep, "_capture_graph", lambda _, step, example: TapedGraph(step, example))


@pytest.fixture
def info_log(caplog):
    caplog.set_level(logging.INFO, "synthfaces")
    return caplog


def run_trainer(name, directory, runtime):
    """Run all steps but the last. Return the trainer, its `StaticStep`, and a function that runs the last step."""
    torch.manual_seed(0)
    data = TrainingData([create_noise_faceset(directory / "set", "abc" * 8)], 16, 1)
    IResNet(IResNetShape(**TINY_RECOGNIZER)).save(directory / "id3")
    trainer = TRAINER_FACTORIES[name](data, directory / "id3", runtime)
    *batches, last_batch = data.iterate_batches(0, range(STEP_COUNT), BATCH_SIZE, runtime.device)
    for batch in batches:
        runtime.set_seed(batch.step)
        trainer.train_step(batch)
    return trainer, getattr(trainer, "game", trainer).static_step, lambda: trainer.train_step(last_batch)


@pytest.mark.parametrize("name", TRAINER_FACTORIES)
def test_replayed_training_equals_eager_without_synchronization(name, tmp_path, runtime, emulated_graphs, monkeypatch):
    replayed, step, run_last_step = run_trainer(name, tmp_path, runtime)
    assert step.modes and len(step.graphs) == (4 if name == "GAN" else 1)
    assert not [synchronization for graph in step.graphs.values() for synchronization in graph.tape.waits]
    weights = deepcopy(replayed.state_dict())
    with Tape() as host_tape:
        run_last_step()
    assert len(host_tape.calls) <= MAX_HOST_OPERATIONS.get(name, 40)

    # Use the same fp32 scalar inputs, but capture no graph.
    monkeypatch.setattr(
        StaticStep, "_capture_and_validate_graph", lambda self, variant, inputs, _: self._run_eagerly(variant, *inputs)
    )
    eager, step, _ = run_trainer(name, tmp_path, runtime)
    assert not step.graphs
    torch.testing.assert_close(weights, eager.state_dict(), rtol=0, atol=0)


def test_fused_blocks_compile_once_without_graph_breaks(tmp_path, runtime, emulated_graphs, monkeypatch):
    """The penalties need second derivatives, which compiled blocks do not support."""
    graphs = []

    def record_and_compile(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    original_compile = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda function, **options: original_compile(function, backend=record_and_compile, **options)
    )
    monkeypatch.setattr(
        static_step,
        "select_execution_modes",
        lambda *_: [COMPILED_GRAPH._replace(loss_tolerance=1e-3, state_tolerance=0.05)],
    )
    monkeypatch.setattr(StaticStep, "_capture_graph", lambda _, step, example: step)
    try:
        _, step, _ = run_trainer("GAN", tmp_path, runtime)
    finally:
        fusion._compile_function.cache_clear()
        torch.compiler.reset()
    assert len(step.graphs) == 4
    # The generator's 5 layers with and without gradients, the discriminator's 2 blocks twice, and ID-3's 9.
    assert 0 < len(graphs) <= 23


class LineTrainer(Trainer):
    """Fits a line, with an injected fault."""

    def __init__(self, runtime, fault):
        super().__init__()
        torch.manual_seed(0)
        self.line, self.fault = torch.nn.Linear(4, 1).to(runtime.device), fault
        self.optimizers = {"adam": torch.optim.Adam(self.parameters(), 0.1, fused=True)}
        self.static_step = StaticStep(self, self._step, runtime)

    def _step(self, variant, x, learning_rate):
        loss = (self.line(x + torch.randn_like(x)) - 1).square().mean()
        backward_and_step(self.optimizers["adam"], loss, learning_rate)
        return {"loss": loss + self.fault(self, variant, x)}


def fit_line(runtime, fault=lambda *_: 0):
    trainer = LineTrainer(runtime, fault)
    for step in range(8):
        runtime.set_seed(step)
        trainer.static_step("odd" if step % 2 else "even", torch.randn(16, 4).to(runtime.device), 0.25 / 2**step)
    return trainer


def sample_on_host(*_):
    return torch.randint(1000, []).item()


def read_from_device(trainer, variant, x):
    return 100 * x.sum().item()


@pytest.mark.parametrize("fault", [sample_on_host, read_from_device])
def test_step_with_frozen_host_value_runs_eagerly(fault, runtime, emulated_graphs, info_log):
    trainer = fit_line(runtime, fault)
    assert not trainer.static_step.graphs and "even: not running as a CUDA graph: relative error" in info_log.text
    torch.testing.assert_close(trainer.state_dict(), fit_line(replace(runtime, graphs=False)).state_dict())


def test_graph_with_wrong_weight_update_is_rejected(runtime, emulated_graphs, info_log, monkeypatch):
    def capture_without_optimizer(_, step, example):
        graph = TapedGraph(step, example)
        graph.tape.calls = [call for call in graph.tape.calls if "adam" not in str(call[0])]
        return graph

    monkeypatch.setattr(StaticStep, "_capture_graph", capture_without_optimizer)
    assert not fit_line(runtime).static_step.graphs and "1 in 'adam" in info_log.text


@pytest.mark.parametrize(
    ("expected", "actual", "is_accepted"),
    [
        (10, 10.1, True),
        (10, 10.3, False),
        (0.1, 0.101, True),
        (0.1, 0.103, False),
        (-0.002, -0.0021, False),
        (0, 1e-5, True),
        (0, 1e-4, False),
        (1, torch.nan, False),
    ],
)
def test_loss_tolerance_is_relative_above_floor(expected, actual, is_accepted):
    error, _ = compute_loss_error({"loss": torch.tensor(actual)}, {"loss": torch.tensor(float(expected))})
    assert (error <= GRAPH.loss_tolerance) == is_accepted


def test_graph_with_ten_percent_error_in_small_loss_is_rejected(runtime, emulated_graphs, info_log, monkeypatch):
    def capture_with_bias(_, step, example):
        graph = TapedGraph(step, example)
        return lambda *inputs: {"loss": 1.1 * graph(*inputs)["loss"]}

    original_step = LineTrainer._step
    monkeypatch.setattr(LineTrainer, "_step", lambda *arguments: {"loss": original_step(*arguments)["loss"] / 100})
    monkeypatch.setattr(StaticStep, "_capture_graph", capture_with_bias)
    assert not fit_line(runtime).static_step.graphs and "relative error 0.1 in 'loss'" in info_log.text


def test_compiler_failure_falls_back_to_plain_graph(runtime, emulated_graphs, info_log, monkeypatch):
    def raise_missing_compiler(*_):
        if fusion._is_fusion_enabled.get():
            raise RuntimeError("no C compiler")
        return 0

    monkeypatch.setattr(static_step, "select_execution_modes", lambda *_: [COMPILED_GRAPH, GRAPH])
    assert len(fit_line(runtime, raise_missing_compiler).static_step.graphs) == 2
    assert "compiled blocks: no C compiler" in info_log.text and "odd: running as a CUDA graph, " in info_log.text


def test_out_of_memory_during_step_falls_back_to_eager(runtime, emulated_graphs, info_log):
    def raise_out_of_memory(trainer, variant, _):
        if variant == "odd" and trainer.static_step.graphs:
            raise torch.OutOfMemoryError
        return 0

    trainer = fit_line(runtime, raise_out_of_memory)
    assert not trainer.static_step.graphs and "out of GPU memory" in info_log.text
    torch.testing.assert_close(trainer.state_dict(), fit_line(replace(runtime, graphs=False)).state_dict())


def test_graphs_require_single_gpu(runtime):
    gpu_runtime = replace(runtime, devices=(torch.device("cuda", 0),), compiled=True)
    assert select_execution_modes(gpu_runtime, SINGLE_PROCESS) == [COMPILED_GRAPH, GRAPH]
    assert (
        select_execution_modes(gpu_runtime, RankInfo(0, 2))
        == select_execution_modes(replace(runtime, compiled=True), SINGLE_PROCESS)
        == []
    )


@pytest.mark.gpu
@pytest.mark.parametrize("name", TRAINER_FACTORIES)
def test_every_trainer_runs_as_cuda_graph(name, tmp_path, info_log):
    _, step, _ = run_trainer(name, tmp_path, Runtime.create("cuda"))
    assert len(step.graphs) == (4 if name == "GAN" else 1), info_log.text


@pytest.mark.gpu
@pytest.mark.parametrize("fault", [sample_on_host, read_from_device])
def test_gpu_continues_eagerly_after_rejected_graph(fault, info_log):
    gpu_runtime = Runtime.create("cuda")
    trainer = fit_line(gpu_runtime, fault)
    assert not trainer.static_step.graphs and "not running as a CUDA graph" in info_log.text
    torch.testing.assert_close(trainer.state_dict(), fit_line(replace(gpu_runtime, graphs=False)).state_dict())
