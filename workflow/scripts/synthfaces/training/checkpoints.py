"""Training checkpoints, named after the settings and inputs that produced them.

They are stored outside the rules' outputs, which Snakemake deletes when a job fails or reruns. A checkpoint is the
safetensors file `KEY-VARIANT-STEP.safetensors`, with the tensors `model/STATE_DICT_KEY` and
`OPTIMIZER_NAME/PARAMETER_INDEX/STATE_KEY`.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import torch
from pydantic import BaseModel
from torch import Tensor

from synthfaces.core.errors import StudyError
from synthfaces.core.hashing import hash_value
from synthfaces.core.progress import log
from synthfaces.core.weights import read_metadata, read_weights, write_weights
from synthfaces.training.optimizers import load_optimizer_state

KIND = "checkpoint"
MODEL_PREFIX = "model/"
# Names of methods and datasets. The key has digests of their contents instead.
UNHASHED_SETTINGS = {"method", "recipe", "train_on"}
# Settings that the keys of versions 0.1.0 and 0.2.0 omit at their defaults. Add every new trainer setting here.
SETTINGS_SINCE_0_2 = {"steps", "optimiser", "equal_shares", "micro_batches", "partial_fc", "loss", "erasing"}

Curves = list[dict[str, float]]


class Checkpointable(Protocol):
    """An object whose mutable state is its state dict and its optimizers.

    The state-dict keys and the keys of `optimizers` are stored in checkpoints, so they must not change.
    """

    optimizers: dict[str, torch.optim.Optimizer]

    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state_dict: Mapping[str, Any]) -> Any: ...


def _list_changes(stored: Mapping[str, Any], current: Mapping[str, Any], prefix: str = "") -> list[str]:
    """Describe each nested setting that both mappings have, with different values."""
    changes = []
    for name in sorted(stored.keys() & current.keys()):
        if isinstance(stored[name], dict) and isinstance(current[name], dict):
            changes += _list_changes(stored[name], current[name], f"{prefix}{name}.")
        elif stored[name] != current[name]:
            changes.append(f"{prefix}{name} changed from {stored[name]} to {current[name]}")
    return changes


def _load_state(trainer: Checkpointable, tensors: Mapping[str, Tensor], metadata: Mapping[str, Any]) -> None:
    model_state = {}
    optimizer_states: dict[str, dict[int, dict[str, Tensor]]] = {name: defaultdict(dict) for name in trainer.optimizers}
    for key, value in tensors.items():
        if key.startswith(MODEL_PREFIX):
            model_state[key.removeprefix(MODEL_PREFIX)] = value
            continue
        name, index, state_key = key.split("/")
        if name not in optimizer_states:
            raise ValueError(f"it has state for optimizer '{name}'; expected one of {list(optimizer_states)}")
        optimizer_states[name][int(index)][state_key] = value
    # An optimizer has no state before its first step, so only the recorded counts reveal missing state.
    counts = {name: len(state) for name, state in optimizer_states.items()}
    if counts != (expected_counts := metadata.get("optimizer_state_counts", counts)):
        raise ValueError(f"the number of parameters with optimizer state is {counts}; expected {expected_counts}")
    trainer.load_state_dict(model_state)
    for name, optimizer in trainer.optimizers.items():
        load_optimizer_state(optimizer, optimizer_states[name])


@dataclass
class CheckpointManager:
    """Finds, loads and saves the checkpoints of one training. It never overwrites those of another.

    Attributes:
        directory: The checkpoint directory, which other trainings of the same model share.
        key: Digest of the non-default settings, the seed and the inputs. It excludes the training's length.
        version: The method's version.
        total_steps: The training's length.
        get_schedule: Returns the schedule before a step. A longer training resumes only from an equal schedule.
        settings: The values of the settings behind `key`, including the defaults.
    """

    directory: Path
    key: str
    version: int
    total_steps: int
    get_schedule: Callable[[int], Any] = lambda _: None
    settings: dict[str, Any] = field(default_factory=dict)
    _latest_path: Path | None = None
    _is_latest_finished: bool = False

    def _list_conflicts(self, metadata: Mapping[str, Any]) -> list[str]:
        """Return the reasons why a checkpoint with this training's key cannot be resumed."""
        conflicts = _list_changes(metadata.get("settings", {}), self.settings)
        if (version := metadata.get("version", 1)) != self.version:
            conflicts.append(f"the method's version changed from {version} to {self.version}")
        if (step := metadata["step"]) > self.total_steps:
            conflicts.append(f"its step {step} exceeds the {self.total_steps} steps of this training")
        elif metadata["history"] != self.get_schedule(step):
            conflicts.append(f"the learning-rate schedule before step {step} changed")
        return conflicts

    def find_latest(self) -> tuple[Path | None, list[str]]:
        """Return the compatible checkpoint with the highest step, or None, and descriptions of incompatible files."""
        compatible, incompatible = {}, []
        for path in sorted(self.directory.glob("[!.]*.safetensors")):
            if not re.fullmatch(rf"{self.key}-\w+-\d+\.safetensors", path.name):
                incompatible.append(str(path))
            elif conflicts := self._list_conflicts(metadata := read_metadata(path, KIND)):
                incompatible.append(f"{path} ({'; '.join(conflicts)})")
            else:
                compatible[metadata["step"]] = path
        return compatible[max(compatible)] if compatible else None, incompatible

    def resume(self, trainer: Checkpointable) -> tuple[int, Curves]:
        """Load the latest compatible checkpoint into `trainer`.

        Returns:
            The number of completed steps and their curves. `(0, [])` if no checkpoint is compatible.

        Raises:
            StudyError: If the checkpoint's model or optimizer state does not match `trainer`.
        """
        path, incompatible = self.find_latest()
        if path is None:
            if incompatible:
                log.warning(
                    "no checkpoint matches the settings, inputs and method version, so training starts from step 0. "
                    "Kept: %s",
                    ", ".join(incompatible),
                )
            return 0, []
        tensors, metadata = read_weights(path, KIND)
        try:
            _load_state(trainer, tensors, metadata)
        except (ValueError, RuntimeError) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            raise StudyError(f"cannot resume from {path}: {error}. Move that file to train from step 0.") from error
        self._latest_path, self._is_latest_finished = path, metadata["finished"]
        log.info("resuming from step %d of %d, in %s", metadata["step"], self.total_steps, path)
        return metadata["step"], metadata["curves"]

    def save(self, trainer: Checkpointable, step: int, curves: Curves) -> None:
        """Save the state after `step` steps, and delete the previous checkpoint unless it is a finished one."""
        tensors = {MODEL_PREFIX + key: value for key, value in trainer.state_dict().items()}
        states = {name: optimizer.state_dict()["state"] for name, optimizer in trainer.optimizers.items()}
        for name, state in states.items():
            tensors |= {f"{name}/{index}/{key}": value for index in state for key, value in state[index].items()}
        metadata = {
            "step": step,
            "finished": step == self.total_steps,
            "version": self.version,
            "settings": self.settings,
            "history": self.get_schedule(step),
            "optimizer_state_counts": {name: sum(map(bool, state.values())) for name, state in states.items()},
            "curves": curves,
        }
        variant = hash_value([self.version, metadata["history"], self.settings])[:6]
        path = self.directory / f"{self.key}-{variant}-{step}.safetensors"
        self.directory.mkdir(parents=True, exist_ok=True)
        write_weights(path, KIND, tensors, metadata)
        if self._latest_path and self._latest_path != path and not self._is_latest_finished:
            self._latest_path.unlink()
        self._latest_path, self._is_latest_finished = path, step == self.total_steps

    def get_model_path(self) -> Path:
        """Return the path of the exported model beside the last checkpoint. It outlives changes to the settings."""
        assert self._latest_path is not None, "no checkpoint was loaded or saved"
        return self._latest_path.with_suffix(".model.safetensors")


def _get_version_0_2_key_data(settings: BaseModel, excluded: set[str], inputs: list[Any]) -> Any:
    """Return what versions 0.1.0 and 0.2.0 hashed: every setting of that time, including the defaults."""
    omitted = SETTINGS_SINCE_0_2 - set(settings.model_dump(exclude_defaults=True))
    values = settings.model_dump(exclude=excluded | omitted)
    if set(values) == {"shape", "warm_start"}:
        return [values["shape"], values["warm_start"], *inputs]
    return [values, *inputs] if inputs else values


@dataclass(frozen=True)
class CheckpointKey:
    """Everything that determines a training's weights, apart from its seed, data, length and runtime.

    Attributes:
        settings: The method, with its `version`.
        excluded: Names of the settings that do not affect the completed steps.
        inputs: JSON values that identify the other inputs, such as digests of weight files.
    """

    settings: Any
    excluded: set[str]
    inputs: list[Any]

    def open_checkpoints(
        self,
        directory: Path,
        context: Sequence[Any],
        total_steps: int,
        get_schedule: Callable[[int], Any] = lambda _: None,
    ) -> CheckpointManager:
        """Return the training's checkpoint manager, after renaming its checkpoints of versions 0.1.0 and 0.2.0.

        Args:
            directory: The checkpoint directory.
            context: The seed, the data's digest, the world size and the precision.
            total_steps: The training's length.
            get_schedule: See `CheckpointManager`.
        """
        settings, excluded = self.settings, self.excluded | UNHASHED_SETTINGS
        # The key omits defaults, so that adding a setting changes no key. The metadata records them instead.
        key = hash_value([settings.model_dump(exclude=excluded, exclude_defaults=True), self.inputs, *context])
        old_key = hash_value([_get_version_0_2_key_data(settings, excluded, self.inputs), *context])
        for path in list(directory.glob(f"{old_key}-*")):
            # Another rank may have renamed it already.
            with suppress(FileNotFoundError):
                path.rename(directory / path.name.replace(old_key, key, 1))
        values = settings.model_dump(mode="json", exclude=excluded)
        return CheckpointManager(directory, key, settings.version, total_steps, get_schedule, values)
