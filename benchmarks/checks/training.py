"""Checks that both trainers reduce their loss, and resume from a checkpoint like an uninterrupted training."""

import pandas as pd

from fixtures import Fixtures
from synthfaces.methods.generators.stylegan import TrainedGenerator
from synthfaces.methods.generators.stylegan.training import GeneratorTrainer, InitialWeights, train_generator
from synthfaces.methods.recognizers.iresnet import TrainedRecognizer
from synthfaces.methods.recognizers.iresnet.training import RecognizerTrainer, train_recognizer
from synthfaces.training.batches import TrainingData
from synthfaces.training.checkpoints import CheckpointManager
from synthfaces.training.distributed import SINGLE_PROCESS
from synthfaces.training.loop import Trainer
from synthfaces.training.static_step import StateSnapshot, StepMetrics, compute_loss_error

TRAINERS = ("generator", "recognizer")
# The first step after the checkpoint applies both the R1 and the path length penalty.
STEPS_BEFORE_CHECKPOINT = 16
TINY_STEPS_BEFORE_CHECKPOINT = 4
TINY_PENALTY_INTERVALS = {"r1_interval": 4, "path_length_interval": 2}
# Relative to a loss, and to the step's update. Lost optimizer state or another batch far exceeds these.
LOSS_TOLERANCE = 0.02
STATE_TOLERANCE = 0.1

TrainingSettings = TrainedGenerator | TrainedRecognizer


def create_settings(name: str, fixtures: Fixtures, **overrides: object) -> TrainingSettings:
    """Return the settings of the trainer `name`, one of `TRAINERS`."""
    batch_size = 8 if fixtures.tiny else {"generator": 32, "recognizer": 256}[name]
    values = {"train_on": "faces", "batch_size": batch_size, **overrides}
    if name == "generator":
        return TrainedGenerator.model_validate(values | fixtures.generator_shape.model_dump())
    return TrainedRecognizer.model_validate(values | dict(fixtures.get_recognizer_shape()))


def create_trainer(settings: TrainingSettings, data: TrainingData, fixtures: Fixtures) -> Trainer:
    """Return a single-process trainer with seed 0. A generator's includes the identity loss."""
    if isinstance(settings, TrainedGenerator):
        initial_weights = InitialWeights(id3=fixtures.get_recognizer_weights())
        return GeneratorTrainer(data, settings, 0, initial_weights, SINGLE_PROCESS, fixtures.runtime)
    steps_per_epoch = data.get_steps_per_epoch(settings.batch_size)
    return RecognizerTrainer(settings, len(data.classes), steps_per_epoch, 0, SINGLE_PROCESS, fixtures.runtime)


def check_training(name: str, fixtures: Fixtures) -> None:
    """Check that the CosFace loss of the trainer `name` falls, and that one more epoch reuses the checkpoint."""
    directories, output_path = fixtures.create_training_directories(), fixtures.create_directory() / "weights"
    steps_per_epoch, epochs = (2, 4) if fixtures.tiny else (10, 25)
    faceset = fixtures.create_faceset(create_settings(name, fixtures).batch_size * steps_per_epoch)

    def train_for_epochs(epochs: int) -> pd.DataFrame:
        settings = create_settings(name, fixtures, epochs=epochs)
        if isinstance(settings, TrainedGenerator):
            initial_weights = InitialWeights(id3=fixtures.get_recognizer_weights())
            train_generator(faceset, settings, initial_weights, 0, fixtures.runtime, directories, output_path)
        else:
            train_recognizer([faceset], settings, 0, fixtures.runtime, directories, output_path)
        return pd.read_csv(directories.view.directory / "curves.csv")

    curves = train_for_epochs(epochs)
    losses, quarter = curves["identity" if name == "generator" else "cosface"], len(curves) // 4
    initial_loss, final_loss = losses[:quarter].mean(), losses[-quarter:].mean()
    images, seconds = curves["images"].to_numpy(), curves["seconds"].to_numpy()
    mean_rate, warm_rate = images[-1] / seconds[-1], (images[-1] - images[quarter]) / (seconds[-1] - seconds[quarter])
    print(f"{steps_per_epoch * epochs} steps at {mean_rate:.0f} images/s, and {warm_rate:.0f} after the first quarter")
    print(f"the CosFace loss went from {initial_loss:.2f} to {final_loss:.2f}")
    if not final_loss < initial_loss:
        raise AssertionError(f"the {name}'s loss must fall; got {initial_loss}, then {final_loss}")
    if not train_for_epochs(epochs + 1)["seconds"][: len(curves)].equals(curves["seconds"]):
        raise AssertionError(f"epochs={epochs + 1} did not resume from the checkpoint of epochs={epochs}")


def check_resume(name: str, fixtures: Fixtures) -> None:
    """Check that the step after a checkpoint has the same losses and state as in an uninterrupted training."""
    runtime, step_count = fixtures.runtime, TINY_STEPS_BEFORE_CHECKPOINT if fixtures.tiny else STEPS_BEFORE_CHECKPOINT
    # With these schedules, ADA's probability and the margin both change before the checkpoint.
    schedules = {"ada": {"target": 0, "ramp_kimg": 1}, "identity": {"margin_epochs": 1}} if name == "generator" else {}
    intervals = TINY_PENALTY_INTERVALS if fixtures.tiny and name == "generator" else {}
    settings = create_settings(name, fixtures, **schedules, **intervals)
    image_size = settings.resolution if isinstance(settings, TrainedGenerator) else settings.input_size
    data = TrainingData([fixtures.create_faceset(4 * settings.batch_size)], image_size, runtime.threads)
    *batches, last_batch = data.iterate_batches(0, range(step_count + 1), settings.batch_size, runtime.device)

    def run_last_step(trainer: Trainer) -> StepMetrics:
        runtime.set_seed(last_batch.step)
        return trainer.train_step(last_batch)[0]

    uninterrupted, resumed = (create_trainer(settings, data, fixtures) for _ in range(2))
    for batch in batches:
        runtime.set_seed(batch.step)
        uninterrupted.train_step(batch)
    checkpoints = CheckpointManager(fixtures.create_directory(), "key", 1, step_count + 1, uninterrupted.get_schedule)
    checkpoints.save(uninterrupted, step_count, [])
    checkpoints.resume(resumed)
    before = StateSnapshot(uninterrupted, runtime.device)
    loss_error, loss_name = compute_loss_error(run_last_step(resumed), run_last_step(uninterrupted))
    state_error, group_name = StateSnapshot(uninterrupted, runtime.device).compute_error(resumed, before)
    print(errors := f"relative error {loss_error:.2g} in '{loss_name}' and {state_error:.2g} in '{group_name}'")
    if not (loss_error <= LOSS_TOLERANCE and state_error <= STATE_TOLERANCE):
        raise AssertionError(f"{errors}; the tolerances are {LOSS_TOLERANCE} and {STATE_TOLERANCE}")
