"""Runs a training step as a CUDA graph, which removes the host's launch overhead.

A graph is used only after it has matched the eager step on this machine and on this training's data.
"""

import gc
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from synthfaces.core.fusion import set_fusion_enabled
from synthfaces.core.progress import log
from synthfaces.core.runtime import Runtime
from synthfaces.training.checkpoints import Checkpointable
from synthfaces.training.distributed import SINGLE_PROCESS, RankInfo
from synthfaces.training.optimizers import ScheduledValue

# A step's losses and statistics by name, each a 0-d tensor.
StepMetrics = dict[str, Tensor]

# The smallest denominator of a loss's relative error. A loss near zero is a difference of terms of order 1 or more,
# so its fp32 rounding error (about 1e-6 for a logit of 10) does not shrink with it. At 2% this floor allows 2e-5.
LOSS_FLOOR = 1e-3


class ExecutionMode(NamedTuple):
    """An alternative to the eager step, with the relative errors that rounding explains."""

    name: str
    is_compiled: bool
    loss_tolerance: float
    state_tolerance: float


GRAPH = ExecutionMode("a CUDA graph", False, 0.02, 0.1)
COMPILED_GRAPH = ExecutionMode("a CUDA graph of compiled blocks", True, 0.05, 0.2)


class NumericalMismatchError(Exception):
    """A graph's results differ from the eager step's by more than the tolerance."""


def select_execution_modes(runtime: Runtime, ranks: RankInfo) -> list[ExecutionMode]:
    """Return the modes to try, fastest first. They are validated only on a single GPU."""
    if runtime.device.type != "cuda" or ranks.world_size > 1 or not runtime.graphs:
        return []
    return [COMPILED_GRAPH, GRAPH] if runtime.compiled else [GRAPH]


def _get_max_error(errors: Mapping[str, float]) -> tuple[float, str]:
    """Return the maximum error and its name. NaN counts as infinite."""
    return max((error if error == error else torch.inf, name) for name, error in errors.items())


def compute_loss_error(actual: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> tuple[float, str]:
    """Return the maximum of `|actual - expected| / max(|expected|, LOSS_FLOOR)`, and the name of that loss."""
    errors = {
        name: (actual[name] - value).abs() / value.abs().clamp(min=LOSS_FLOOR) for name, value in expected.items()
    }
    return _get_max_error({name: error.item() for name, error in errors.items()})


def _group_state(trainer: Checkpointable) -> dict[str, list[Tensor]]:
    """Group all tensors that a step may change: by optimizer and state key, then the remaining ones by dtype."""
    groups: dict[str, list[Tensor]] = defaultdict(list)
    for name, optimizer in trainer.optimizers.items():
        for parameter in optimizer.param_groups[0]["params"]:
            for key, value in {"weights": parameter, **optimizer.state.get(parameter, {})}.items():
                groups[f"{name} {key}"].append(value.detach())
    optimized_pointers = {tensor.data_ptr() for tensors in groups.values() for tensor in tensors}
    for tensor in trainer.state_dict().values():
        if tensor.data_ptr() not in optimized_pointers:
            groups["averages" if tensor.is_floating_point() else "counters"].append(tensor)
    return groups


def _compute_distance(first: list[Tensor], second: list[Tensor]) -> float:
    return torch.stack([(a - b).float().norm() for a, b in zip(first, second, strict=True)]).norm().item()


class StateSnapshot:
    """A copy of a trainer's model, optimizer and random generator state."""

    def __init__(self, trainer: Checkpointable, device: torch.device) -> None:
        self.trainer, self.live_tensors = trainer, _group_state(trainer)
        self.copies = {name: [tensor.clone() for tensor in tensors] for name, tensors in self.live_tensors.items()}
        self.initialized = {parameter for optimizer in trainer.optimizers.values() for parameter in optimizer.state}
        generators = [torch.default_generator]
        if device.type == "cuda":
            generators.append(torch.cuda.default_generators[device.index])
        self.rng_states = {generator: generator.get_state() for generator in generators}

    def restore(self) -> None:
        """Restore the state in place, because a captured graph refers to these tensors by address."""
        for name, tensors in self.live_tensors.items():
            torch._foreach_copy_(tensors, self.copies[name])
        for optimizer in self.trainer.optimizers.values():
            optimizer.zero_grad()
            for parameter in set(optimizer.state) - self.initialized:
                del optimizer.state[parameter]
        for generator, state in self.rng_states.items():
            generator.set_state(state)

    def compute_error(self, trainer: Checkpointable, before: "StateSnapshot") -> tuple[float, str]:
        """Return the maximum of `|trainer - self| / |self - before|` over tensor groups, and that group's name."""
        actual, errors = _group_state(trainer), {}
        for name, expected in self.copies.items():
            update_norm = _compute_distance(expected, before.copies[name])
            errors[name] = _compute_distance(actual[name], expected) / max(update_norm, 1e-30)
        return _get_max_error(errors)


class CudaGraph:
    """The kernels of one call, captured for replay on inputs of the same shapes.

    Capturing executes nothing, and freezes every value that `function` computes on the host.

    Args:
        function: Takes tensors and returns 0-d tensors by name.
        example_inputs: The inputs during capture.
        pool_owner: A graph whose memory pool is shared. The two must never run concurrently.
    """

    def __init__(
        self, function: Callable[..., StepMetrics], example_inputs: Sequence[Tensor], pool_owner: "CudaGraph | None"
    ) -> None:
        self.inputs, self.graph = [tensor.clone() for tensor in example_inputs], torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph, pool_owner.graph.pool() if pool_owner else None):
            metrics = function(*self.inputs)
            self.names, self.values = list(metrics), torch.stack([value.float() for value in metrics.values()])

    def __call__(self, *inputs: Tensor) -> StepMetrics:
        for buffer, tensor in zip(self.inputs, inputs, strict=True):
            if buffer.shape != tensor.shape:
                raise ValueError(f"the graph was captured for shape {list(buffer.shape)}; got {list(tensor.shape)}")
            buffer.copy_(tensor)
        self.graph.replay()
        return dict(zip(self.names, self.values.clone(), strict=True))


class StaticStep:
    """Runs a step function eagerly or as a CUDA graph, with one graph for each variant of the step.

    Each variant first runs eagerly twice. The second time it is also captured on the first call's inputs and
    replayed on the second call's, so a value that the capture froze causes a mismatch.

    Args:
        trainer: The owner of all state that the step changes.
        step: Called as `step(variant, *inputs)`. For equal variants it must launch the same operations.
        runtime: The device, and whether graphs and compilation are enabled.
        ranks: This process's rank.
        discrete_metrics: Names of the metrics that are not validated, because rounding changes them in jumps.
    """

    def __init__(
        self,
        trainer: Checkpointable,
        step: Callable[..., StepMetrics],
        runtime: Runtime,
        ranks: RankInfo = SINGLE_PROCESS,
        discrete_metrics: Collection[str] = (),
    ) -> None:
        self.trainer, self.step, self.device, self.discrete_metrics = trainer, step, runtime.device, discrete_metrics
        self.modes = select_execution_modes(runtime, ranks)
        self.example_inputs: dict[Hashable, Sequence[Tensor]] = {}
        self.graphs: dict[Hashable, CudaGraph] = {}

    def __call__(self, variant: Hashable, *inputs: ScheduledValue) -> StepMetrics:
        """Run one step. `variant` selects the graph and names it in the log."""
        if not self.modes and variant not in self.graphs:
            return self._run_eagerly(variant, *inputs)
        tensors = [value if isinstance(value, Tensor) else self._create_scalar(value) for value in inputs]
        if variant in self.graphs:
            return self.graphs[variant](*tensors)
        before = None
        try:
            before = StateSnapshot(self.trainer, self.device)
            return self._capture_and_validate_graph(variant, tensors, before)
        except torch.OutOfMemoryError:
            log.warning("out of GPU memory for a CUDA graph; every step runs eagerly")
        self.modes, self.graphs = [], {}
        if before:
            before.restore()
        del before
        gc.collect()
        return self._run_eagerly(variant, *inputs)

    def _create_scalar(self, value: float) -> Tensor:
        return torch.full([], value, dtype=torch.float32, device=self.device)

    def _run_eagerly(self, variant: Hashable, *inputs: ScheduledValue) -> StepMetrics:
        # A loss that keeps its autograd graph ties later gradients to this stream, which prevents capture.
        return {name: value.detach() for name, value in self.step(variant, *inputs).items()}

    def _capture_and_validate_graph(
        self, variant: Hashable, inputs: list[Tensor], before: StateSnapshot
    ) -> StepMetrics:
        """Run the eager step and keep the first mode that matches it. Training continues from the eager result."""
        metrics = self._run_eagerly(variant, *inputs)
        if variant not in self.example_inputs:
            self.example_inputs[variant] = inputs
            return metrics
        after = StateSnapshot(self.trainer, self.device)
        losses = {name: value for name, value in metrics.items() if name not in self.discrete_metrics}
        while self.modes and variant not in self.graphs:
            mode = self.modes[0]
            try:
                graph = self._warm_up_and_capture(mode, variant, before)
                before.restore()
                loss_error, loss_name = compute_loss_error(graph(*inputs), losses)
                state_error, group_name = after.compute_error(self.trainer, before)
                errors = f"relative error {loss_error:.2g} in '{loss_name}' and {state_error:.2g} in '{group_name}'"
                if loss_error > mode.loss_tolerance or state_error > mode.state_tolerance:
                    raise NumericalMismatchError(errors)
                self.graphs[variant] = graph
                log.info("%s: running as %s, which matches the eager step with %s", variant, mode.name, errors)
            except torch.OutOfMemoryError:
                raise
            # A compiler or a driver can raise any exception, and the eager step needs neither.
            except Exception as error:
                log.warning("%s: not running as %s: %s", variant, mode.name, " ".join(str(error).split())[:300])
                self.modes.remove(mode)
        after.restore()
        return metrics

    def _warm_up_and_capture(self, mode: ExecutionMode, variant: Hashable, before: StateSnapshot) -> CudaGraph:
        def run_step(*inputs: Tensor) -> StepMetrics:
            with set_fusion_enabled(mode.is_compiled):
                return self._run_eagerly(variant, *inputs)

        before.restore()
        # This call compiles the blocks, which is not possible during capture.
        run_step(*self.example_inputs[variant])
        return self._capture_graph(run_step, self.example_inputs[variant])

    def _capture_graph(self, step: Callable[..., StepMetrics], example_inputs: Sequence[Tensor]) -> CudaGraph:
        # A failed capture leaves CUDA's random generator unusable, so first test for the usual cause.
        with _forbid_synchronization():
            step(*example_inputs)
        with _set_optimizers_capturable(self.trainer):
            return CudaGraph(step, example_inputs, next(iter(self.graphs.values()), None))


@contextmanager
def _forbid_synchronization() -> Iterator[None]:
    # Torch warns that this mode does not detect every synchronization.
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@contextmanager
def _set_optimizers_capturable(trainer: Checkpointable) -> Iterator[None]:
    """Set the `capturable` flag, which fused Adam requires during capture and warns about at other times."""
    groups = [group for optimizer in trainer.optimizers.values() for group in optimizer.param_groups]
    groups = [group for group in groups if group.get("fused") and "capturable" in group]
    for group in groups:
        group["capturable"] = True
    try:
        yield
    finally:
        for group in groups:
            group["capturable"] = False
