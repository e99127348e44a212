"""Records a function's tensor operations, and replays them on the CPU as a CUDA graph replays its kernels."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

# Operations that synchronize with a GPU, to read a value or a shape, or to copy a new tensor to it.
SYNCHRONIZING_OPERATIONS = {
    "_local_scalar_dense",
    "nonzero",
    "equal",
    "masked_select",
    "_unique2",
    "bincount",
    "lift_fresh",
}


class Tape(TorchDispatchMode):
    """Records each ATen call in its context in `calls`, as (operation, args, kwargs, result)."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Any, Any, dict[str, Any], Any]] = []

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **kwargs or {})
        if operation.namespace == "aten":
            self.calls.append((operation, args, kwargs or {}, result))
        return result

    @property
    def waits(self) -> list[str]:
        """The names of the recorded operations that would synchronize with a GPU."""
        names = (operation.overloadpacket.__name__ for operation, *_ in self.calls)
        return [name for name in names if name in SYNCHRONIZING_OPERATIONS]


class TapedGraph:
    """A CPU substitute for `static_step.CudaGraph`. Python scalars and branches are frozen at capture."""

    def __init__(self, function: Callable[..., dict[str, Tensor]], example_inputs: Sequence[Tensor]) -> None:
        self.inputs = [tensor.clone() for tensor in example_inputs]
        self.tape = Tape()
        with self.tape:
            self.results = function(*self.inputs)

    @torch.no_grad()
    def __call__(self, *inputs: Tensor) -> dict[str, Tensor]:
        for buffer, tensor in zip(self.inputs, inputs, strict=True):
            buffer.copy_(tensor)
        replayed: dict[int, Any] = {}

        def substitute_tensors(tree: Any) -> Any:
            return tree_map_only(Tensor, lambda tensor: replayed.get(id(tensor), tensor), tree)

        with _disable_current_modes():
            for operation, args, kwargs, result in self.tape.calls:
                new_result = operation(*substitute_tensors(args), **substitute_tensors(kwargs))
                replayed.update(zip(map(id, tree_leaves(result)), tree_leaves(new_result), strict=True))
        return {name: value.clone() for name, value in substitute_tensors(self.results).items()}
