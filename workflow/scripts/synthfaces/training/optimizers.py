"""Optimizer steps, schedules and state, and Muon. Every optimizer here has a single parameter group."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, Optimizer

# A scheduled scalar, such as a learning rate. In a CUDA graph it is a 0-d tensor, which each replay reads.
ScheduledValue = float | Tensor

# Linear, cubic and quintic coefficients of the polynomial that each iteration applies to the singular values.
NEWTON_SCHULZ_COEFFICIENTS = 3.4445, -4.775, 2.0315
NEWTON_SCHULZ_ITERATIONS = 4
# For a matrix with a smaller dimension, Muon has no advantage over Adam.
MUON_MIN_DIMENSION = 8
# AdamW's learning rate relative to Muon's.
ADAMW_LR_SCALE = 0.2


def step_optimizers(optimizers: Iterable[Optimizer], learning_rate: ScheduledValue) -> None:
    """Step each optimizer at `learning_rate` times its group's optional `lr_scale`, and clear its gradients."""
    for optimizer in optimizers:
        (group,) = optimizer.param_groups
        group["lr"] = learning_rate * group.get("lr_scale", 1)
        optimizer.step()
        optimizer.zero_grad()


def backward_and_step(optimizer: Optimizer, loss: Tensor, learning_rate: ScheduledValue) -> None:
    """Backpropagate the scalar `loss` and step `optimizer`."""
    loss.backward()
    step_optimizers([optimizer], learning_rate)


def decay_learning_rate(peak: float, progress: float) -> float:
    """Return `peak` while `progress` is at most 0.5, then decay linearly to zero at 1."""
    return peak * min(1, 2 * (1 - progress))


def orthogonalize_matrix(matrix: Tensor) -> Tensor:
    """Move all singular values of `matrix` (M, N) close to 1 by Newton-Schulz iteration."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalize_matrix(matrix.T).T
    linear, cubic, quintic = NEWTON_SCHULZ_COEFFICIENTS
    x = matrix / (matrix.norm() + 1e-7)
    for _ in range(NEWTON_SCHULZ_ITERATIONS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x


class Muon(Optimizer):
    """Muon (Jordan et al., 2024): orthogonalized Nesterov momentum with decoupled weight decay.

    `torch.optim.Muon` rejects convolution filters and computes in bf16, which many CPUs only emulate.
    """

    def __init__(self, matrices: Iterable[Tensor], momentum: float, weight_decay: float) -> None:
        super().__init__([{"params": list(matrices)}], {"lr": 0.0, "momentum": momentum, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        momentum = group["momentum"]
        for weight in group["params"]:
            if not (state := self.state[weight]):
                state["momentum"] = torch.zeros_like(weight)
            lookahead = weight.grad.lerp(state["momentum"].lerp_(weight.grad, 1 - momentum), momentum)
            # With the input channels last, a channels-last filter flattens to a matrix without a copy.
            lookahead = lookahead.movedim(1, -1)
            update = orthogonalize_matrix(lookahead.flatten(1)).reshape(lookahead.shape).movedim(-1, 1)
            gain = max(1, len(weight) ** 2 / weight.numel()) ** 0.5
            weight.sub_(torch.add(gain * update, weight, alpha=group["weight_decay"]).mul_(group["lr"]))


def create_muon_and_adamw(
    hidden_parameters: Iterable[Tensor], network: nn.Module, momentum: float = 0.9, weight_decay: float = 0
) -> tuple[Muon, AdamW]:
    """Return Muon for the matrices and filters in `hidden_parameters`, and AdamW for the rest of `network`."""
    matrices = [p for p in hidden_parameters if p.ndim > 1 and min(len(p), p.numel() // len(p)) >= MUON_MIN_DIMENSION]
    matrix_ids = set(map(id, matrices))
    group = {"params": [p for p in network.parameters() if id(p) not in matrix_ids], "lr_scale": ADAMW_LR_SCALE}
    adamw = AdamW([group], betas=(momentum, 0.99), weight_decay=weight_decay, fused=True)
    return Muon(matrices, momentum, weight_decay), adamw


def _get_state_keys(optimizer: Optimizer) -> set[str]:
    if isinstance(optimizer, Adam | AdamW):
        return {"step", "exp_avg", "exp_avg_sq"}
    return {"momentum_buffer" if isinstance(optimizer, SGD) else "momentum"}


def load_optimizer_state(optimizer: Optimizer, state: Mapping[int, Mapping[str, Tensor]]) -> None:
    """Load per-parameter state into `optimizer`, which keeps its own hyperparameters.

    Args:
        optimizer: An SGD, Adam, AdamW or Muon.
        state: The "state" entry of a state dict: tensors by parameter index and state key.

    Raises:
        ValueError: If an index, a state key or a shape does not match. `Optimizer.load_state_dict` checks none.
    """
    parameters, expected_keys = optimizer.param_groups[0]["params"], _get_state_keys(optimizer)
    converted = {}
    for index, tensors in state.items():
        if index >= len(parameters):
            raise ValueError(f"parameter index {index} is out of range for {len(parameters)} parameters")
        parameter, shapes = parameters[index], {key: list(value.shape) for key, value in tensors.items()}
        expected_shapes = {key: [] if key == "step" else list(parameter.shape) for key in sorted(expected_keys)}
        if shapes != expected_shapes:
            raise ValueError(f"parameter {index} has state {shapes}; expected {expected_shapes}")
        # Fused kernels need the state in the parameter's memory format, which load_state_dict does not restore.
        converted[index] = {
            key: value if key == "step" else torch.empty_like(parameter).copy_(value) for key, value in tensors.items()
        }
    optimizer.load_state_dict(optimizer.state_dict() | {"state": converted})
