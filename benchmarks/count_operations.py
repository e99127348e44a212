"""Counts, on a CPU, the operations that a GPU's host would dispatch per training step, with and without a CUDA graph.

The networks have the papers' layers. Their batches are small, which changes only RandAugment's count.
"""

import tempfile
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

from checks.training import TRAINERS, create_settings, create_trainer
from fixtures import Fixtures
from synthfaces.core.runtime import Runtime
from synthfaces.networks.shapes import IResNetShape, StyleGanShape
from synthfaces.training import static_step
from synthfaces.training.batches import TrainingData
from tape import Tape, TapedGraph

# A step number that selects each variant of each trainer's step.
STEP_VARIANTS = {"generator": {"regular step": 1, "step with both penalties": 0}, "recognizer": {"regular step": 1}}


class NarrowFixtures(Fixtures):
    """Fixtures whose networks have the papers' depth and minimal width."""

    def __init__(self, directory: Path, runtime: Runtime) -> None:
        super().__init__(directory, runtime, tiny=True)
        self.generator_shape = StyleGanShape(channel_max=4)

    def get_recognizer_shape(self, depth: int = 50) -> IResNetShape:
        return IResNetShape(depth=50, width=2)


def main(fixtures: Fixtures) -> None:
    for name in TRAINERS:
        settings = create_settings(name, fixtures, batch_size=4 if name == "generator" else 64)
        data = TrainingData([fixtures.create_faceset(64)], 128 if name == "generator" else 112, 1)
        (batch,) = data.iterate_batches(0, range(1), settings.batch_size, fixtures.runtime.device)
        for modes in [], [static_step.GRAPH]:
            with patch.object(static_step, "select_execution_modes", return_value=modes):
                trainer = create_trainer(settings, data, fixtures)
            for variant, step in STEP_VARIANTS[name].items():
                # A variant is captured on its second call.
                for _ in range(2):
                    trainer.train_step(replace(batch, step=step))
                with Tape() as tape:
                    trainer.train_step(replace(batch, step=step))
                print(f"{name}, {variant}, {'graph' if modes else 'eager'}: {len(tape.calls)} operations")


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as directory,
        patch.object(static_step.StaticStep, "_capture_graph", TapedGraph),
    ):
        main(NarrowFixtures(Path(directory), Runtime.create("cpu", "fp32")))
