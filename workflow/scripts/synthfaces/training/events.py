"""A training's curves and previews as a TensorBoard event file. Only a job that trains imports this module.

Each attempt replaces the event file with one that ends at its checkpoint. So the directory always describes one
training, with no step twice and none that a kill has undone.
"""

import re
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from PIL import Image
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from torch.utils.tensorboard import SummaryWriter

from synthfaces.core.formats import EVENT_FILES, EVENT_SUFFIX
from synthfaces.core.hashing import hash_value

PREVIEW_TAG = "samples"
# The keys of a curve point that are its coordinates, and not scalars.
AXES = "images", "seconds"


def _read_previews(path: Path) -> Iterator[Event]:
    """Yield the image events in the file at `path`. The loader stops at a record that a kill has truncated."""
    for event in LegacyEventFileLoader(str(path)).Load():
        if any(value.tag == PREVIEW_TAG for value in event.summary.value):
            yield event


class EventLog:
    """Writes the curve points and previews of a training. TensorBoard's step is the number of images seen.

    Args:
        directory: The directory of the event file, which is one TensorBoard run.
        curves: The curve points so far, at least one. Earlier previews of this training are kept up to the last point.
    """

    def __init__(self, directory: Path, curves: Sequence[Mapping[str, float]]) -> None:
        old_paths = [path for path in sorted(directory.iterdir()) if re.fullmatch(EVENT_FILES, path.name)]
        # The first point has a measured duration, so it identifies a training in all of its attempts.
        suffix = EVENT_SUFFIX + hash_value(curves[0])
        previews = {
            event.step: event
            for path in old_paths
            if path.name.endswith(suffix)
            for event in _read_previews(path)
            if event.step <= curves[-1]["images"]
        }
        # `purge_step` makes a running TensorBoard discard what it has loaded from the old files.
        self.writer = SummaryWriter(str(directory), purge_step=0, filename_suffix=suffix)
        # Wall times are shifted, so that TensorBoard's relative time excludes the time between attempts.
        self.start_time = time.time() - curves[-1]["seconds"]
        for point in curves:
            self.write_point(point)
            if preview := previews.get(point["images"]):
                self._write_summary(preview.summary, point)
        for path in old_paths:
            path.unlink()

    def _write_summary(self, summary: Summary, point: Mapping[str, float]) -> None:
        assert self.writer.file_writer is not None
        self.writer.file_writer.add_summary(summary, int(point["images"]), self.start_time + point["seconds"])
        self.writer.flush()

    def write_point(self, point: Mapping[str, float]) -> None:
        """Write each metric and scheduled value of the curve point as a scalar."""
        values = [Summary.Value(tag=name, simple_value=value) for name, value in point.items() if name not in AXES]
        self._write_summary(Summary(value=values), point)

    def write_preview(self, path: Path, point: Mapping[str, float]) -> None:
        """Write the JPEG file at `path` as the preview at the curve point. `add_image` would inflate it to a PNG."""
        with Image.open(path) as image:
            preview = Summary.Image(width=image.width, height=image.height, encoded_image_string=path.read_bytes())
        self._write_summary(Summary(value=[Summary.Value(tag=PREVIEW_TAG, image=preview)]), point)

    def close(self) -> None:
        """Close the event file, and stop its writer thread."""
        self.writer.close()
