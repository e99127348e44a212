"""The TensorBoard events of a training, read back with TensorBoard's own loader."""

import io
import subprocess
import sys
from contextlib import closing

import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from synthfaces.training import monitor
from synthfaces.training.monitor import LiveView, TrainingMonitor

BATCH_SIZE = 8


@pytest.fixture(autouse=True)
def _preview_every_point(monkeypatch):
    monkeypatch.setattr(monitor, "PREVIEW_INTERVAL_SECONDS", -1)


def run_attempt(directory, attempt, steps, curves=(), total_steps=10, has_previews=True):
    """Record `steps`, and return the curves. The loss and the width of each preview are the number `attempt`."""

    def save_preview(path):
        if has_previews:
            Image.new("RGB", (attempt, 4)).save(path)

    view = LiveView(directory, lambda *_: None, writes_events=True)
    with closing(TrainingMonitor("test", total_steps, BATCH_SIZE, view, save_preview, steps.start, curves)) as recorder:
        for step in steps:
            recorder.record_step(step, {"loss": torch.tensor(float(attempt))}, learning_rate=0.5)
    return recorder.curves


def read_events(directory, tag):
    """Return (training steps completed, scalar or image width) for each event with `tag`, in the order of writing."""
    (path,) = directory.glob("*.synthfaces-*")
    return [
        (
            event.step // BATCH_SIZE,
            value.simple_value or Image.open(io.BytesIO(value.image.encoded_image_string)).width,
        )
        for event in LegacyEventFileLoader(str(path)).Load()
        for value in event.summary.value
        if value.tag == tag
    ]


def test_resumed_training_drops_events_after_its_checkpoint(tmp_path):
    curves = run_attempt(tmp_path, 1, range(7))
    # A kill can truncate the last record.
    (path,) = tmp_path.glob("events.*")
    path.write_bytes(path.read_bytes()[:-20])
    curves = run_attempt(tmp_path, 2, range(4, 9), curves[:4])
    run_attempt(tmp_path, 3, range(6, 10), curves[:6])
    expected = list(enumerate([1, 1, 1, 1, 2, 2, 3, 3, 3, 3], 1))
    assert read_events(tmp_path, "loss") == read_events(tmp_path, "samples") == expected
    assert read_events(tmp_path, "learning_rate") == [(step, 0.5) for step in range(1, 11)]


def test_restarted_or_restored_training_keeps_no_event_of_another(tmp_path):
    (user_file := tmp_path / "events.out.tfevents.1.host.2.0").write_bytes(b"user")
    first_curves = run_attempt(tmp_path, 1, range(10))
    run_attempt(tmp_path, 2, range(3), total_steps=3)
    assert read_events(tmp_path, "loss") == read_events(tmp_path, "samples") == [(1, 2), (2, 2), (3, 2)]
    run_attempt(tmp_path, 3, range(10, 10), first_curves)
    assert read_events(tmp_path, "loss") == [(step, 1) for step in range(1, 11)]
    assert read_events(tmp_path, "samples") == []
    assert user_file.read_bytes() == b"user"


@pytest.mark.parametrize(("has_previews", "expected_count"), [(True, 51), (False, 0)])
def test_preview_count_is_bounded(tmp_path, has_previews, expected_count):
    run_attempt(tmp_path, 1, range(100), total_steps=100, has_previews=has_previews)
    assert (len(read_events(tmp_path, "loss")), len(read_events(tmp_path, "samples"))) == (100, expected_count)


def test_importing_the_training_loop_does_not_import_tensorboard():
    program = "import sys, synthfaces.training.loop; print('tensorboard' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"
