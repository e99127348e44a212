"""Times two small trainings on all cores, on an idle machine and with one competing busy process."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from fixtures import Fixtures
from synthfaces.core.runtime import Runtime
from synthfaces.core.tables import Summary
from synthfaces.io.models.embedder import Embedder
from synthfaces.io.models.iresnets import load_iresnet
from synthfaces.methods.generators.deformer import TrainedDeformer
from synthfaces.methods.generators.deformer.training import FrozenRecognizers, train_deformer
from synthfaces.methods.recognizers.iresnet import TrainedRecognizer
from synthfaces.methods.recognizers.iresnet.training import train_recognizer


def compare_timings(name: str, train: Callable[..., Summary], fixtures: Fixtures) -> Path:
    """Time `train(seed, runtime, directories, output_path)` without and with the busy process. Return `output_path`."""
    output_path = fixtures.directory / name

    def time_training() -> float:
        return train(0, fixtures.runtime, fixtures.create_training_directories(), output_path)["seconds"]

    idle_seconds = time_training()
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy_process:
        try:
            busy_seconds = time_training()
        finally:
            busy_process.kill()
    slowdown = busy_seconds / idle_seconds
    print(f"{name}: {idle_seconds:.0f} s idle, {busy_seconds:.0f} s contended, ratio {slowdown:.2f}", flush=True)
    return output_path


def main(fixtures: Fixtures) -> None:
    facesets = [fixtures.create_faceset(256)]
    recognizer = TrainedRecognizer(train_on=["faces"], recipe="small", steps=200)
    weights_path = compare_timings("recognizer", partial(train_recognizer, facesets, recognizer), fixtures)
    deformer = TrainedDeformer(train_on=["faces"], conditioned_on="small", steps=150)
    recognizers = FrozenRecognizers(Embedder(weights_path, fixtures.runtime), load_iresnet(weights_path), "small")
    compare_timings("deformer", partial(train_deformer, facesets, recognizers, deformer), fixtures)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        main(Fixtures(Path(directory), Runtime.create("cpu", threads=len(os.sched_getaffinity(0)))))
