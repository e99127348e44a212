"""Training data: face sets decoded once into raw files, and deterministic batches read from those files."""

import fcntl
import hashlib
import json
import os
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import batched, chain
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from synthfaces.core.errors import StudyError
from synthfaces.core.faceset import ROW_GROUP_SIZE, FaceSet
from synthfaces.core.formats import DECODED_FILES
from synthfaces.core.hashing import derive_seed, hash_file_stats, hash_value
from synthfaces.core.progress import Progress
from synthfaces.core.runtime import copy_to_device
from synthfaces.core.shards import map_with_prefetch
from synthfaces.training.distributed import SINGLE_PROCESS, RankInfo, get_descriptor_path

# Lossy compression can separate the channels of a gray pixel by this many levels.
MAX_GRAY_CHANNEL_RANGE = 3
# One reader is enough for the page cache. A disk is faster with concurrent reads.
MAX_READER_THREADS = 8


@dataclass
class Batch:
    """One rank's samples for one step: int64 `rows` and `labels` (N,), and uint8 `images` (N, H, W, 3)."""

    step: int
    rows: Tensor
    images: Tensor
    labels: Tensor


def flip_randomly(images: Tensor) -> Tensor:
    """Flip each of `images` (N, H, W, C) horizontally with probability 0.5."""
    flip_mask = torch.rand(len(images), 1, 1, 1, device=images.device) < 0.5
    return torch.where(flip_mask, images.flip(2), images)


def _is_grayscale(images: np.ndarray) -> bool:
    # With channels last, numpy reduces each pixel's three values separately, which is slower than decoding.
    return bool(np.ptp(np.moveaxis(images, -1, 0).copy(), axis=0).max() <= MAX_GRAY_CHANNEL_RANGE)


def _decode_to_file(faceset: FaceSet, size: int, threads: int, file: IO[bytes]) -> None:
    progress = Progress("decoding", len(faceset))
    for images in faceset.crops(threads, size):
        file.write(images.data)
        progress.advance(len(images))
    file.flush()


def _decode_to_cache(faceset: FaceSet, size: int, threads: int, directory: Path) -> Path:
    """Return the cached raw file, and create it if needed. Concurrent trainings wait for the first to decode."""
    key = hash_file_stats([faceset.directory])
    path, partial_path = directory / f"{key}-{size}.decoded", directory / f"{key}-{size}.decoded-part"
    directory.mkdir(parents=True, exist_ok=True)
    with (directory / f".{size}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for stale_path in set(directory.glob(DECODED_FILES)) - set(directory.glob(f"{key}-*")):
            stale_path.unlink(missing_ok=True)
        if not (path.exists() and path.stat().st_size == len(faceset) * size * size * 3):
            try:
                with partial_path.open("wb") as file:
                    _decode_to_file(faceset, size, threads, file)
                    os.fsync(file.fileno())
                partial_path.replace(path)
            finally:
                partial_path.unlink(missing_ok=True)
    return path


class DecodedImages:
    """A face set's pixels at one size in a raw file, for random access through the page cache.

    A file under `cache` is reused by later trainings. With `cache=None` it is deleted when the process exits.
    """

    def __init__(self, faceset: FaceSet, size: int, threads: int, cache: Path | None) -> None:
        self.row_count, self.shape = len(faceset), (size, size, 3)
        self.path = cache and _decode_to_cache(faceset, size, threads, cache / faceset.directory.name)
        self.file = self.path.open("rb") if self.path else tempfile.TemporaryFile()  # noqa: SIM115
        if not self.path:
            _decode_to_file(faceset, size, threads, self.file)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"file": self.path or get_descriptor_path(self.file)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, file=state["file"].open("rb"))

    def read_into(self, buffer: np.ndarray, first_row: int) -> None:
        """Fill the uint8 `buffer`, (H, W, 3) or (N, H, W, 3), with consecutive images from `first_row`."""
        if os.preadv(self.file.fileno(), [buffer.data], first_row * 3 * self.shape[0] ** 2) < buffer.nbytes:
            raise StudyError(f"{self.path} was truncated while the training read it; run again")

    def __iter__(self) -> Iterator[np.ndarray]:
        for start in range(0, self.row_count, ROW_GROUP_SIZE):
            images = np.empty((min(ROW_GROUP_SIZE, self.row_count - start), *self.shape), np.uint8)
            self.read_into(images, start)
            yield images


class TrainingData:
    """The concatenation of several face sets. Identities of different sets are different classes.

    Args:
        facesets: The sets to train on.
        size: Side of the decoded images, in pixels.
        threads: Number of threads for decoding and reading.
        equal_shares: Repeat smaller sets, so that each contributes equally to an epoch.
        cache: Directory for the decoded images, or None for temporary files.
        needs_labels: Whether a set without identity labels is an error.

    Attributes:
        classes: Identity name of each class.
        labels: Class index of each row, int64 (N,).
        set_offsets: First row of each set, followed by N.
        digest: SHA-256 of the labels and all pixels.
        is_grayscale: Whether every image is grayscale.
    """

    def __init__(
        self,
        facesets: Sequence[FaceSet],
        size: int,
        threads: int,
        equal_shares: bool = False,
        cache: Path | None = None,
        needs_labels: bool = True,
    ) -> None:
        self.size = size
        self.classes: list[str] = []
        labels = []
        for faceset in facesets:
            if not len(faceset):
                raise StudyError(f"{faceset.directory} has no images to train on")
            if needs_labels and not faceset.is_labelled:
                raise StudyError(f"{faceset.directory} has no identity labels, which training needs")
            labels.append(faceset.labels + len(self.classes))
            self.classes += faceset.identities
        self.labels = np.concatenate(labels)
        self.set_offsets = np.cumsum([0, *map(len, facesets)])
        set_rows = np.split(np.arange(len(self)), self.set_offsets[1:-1])
        if equal_shares:
            set_rows = [np.resize(rows, max(map(len, facesets))) for rows in set_rows]
        self.epoch_rows = np.concatenate(set_rows)

        self.decoded_sets = [DecodedImages(faceset, size, threads, cache) for faceset in facesets]
        self.reader_count = min(MAX_READER_THREADS, threads)
        self.digest, self.is_grayscale = self._scan_images_cached() if cache else self._scan_images()

    def _scan_images(self) -> tuple[str, bool]:
        hasher, is_grayscale = hashlib.sha256(self.labels.tobytes()), True
        for images in chain(*self.decoded_sets):
            hasher.update(images.data)
            is_grayscale = is_grayscale and _is_grayscale(images)
        return hasher.hexdigest(), is_grayscale

    def _scan_images_cached(self) -> tuple[str, bool]:
        paths = [decoded.path for decoded in self.decoded_sets if decoded.path]
        cache_path = paths[0].with_suffix(f".decoded-{hash_value(list(map(str, paths)))}.json")
        with suppress(OSError, ValueError):
            content_digest, is_grayscale = json.loads(cache_path.read_bytes())
            return content_digest, is_grayscale
        cache_path.write_text(json.dumps(result := self._scan_images()))
        return result

    def __len__(self) -> int:
        return len(self.labels)

    def get_steps_per_epoch(self, batch_size: int) -> int:
        """Return the number of full batches in an epoch. Raise StudyError if there is none."""
        if batch_size > len(self):
            raise StudyError(f"batch_size is {batch_size}, but there are only {len(self)} images to train on")
        return len(self.epoch_rows) // batch_size

    def read_images(self, rows: np.ndarray) -> Tensor:
        """Return the images at `rows` (N,) as a uint8 CPU tensor (N, size, size, 3)."""
        images = np.empty((len(rows), self.size, self.size, 3), np.uint8)
        set_indices = self.set_offsets.searchsorted(rows, "right") - 1
        local_rows = rows - self.set_offsets[set_indices]
        for image, set_index, row in zip(images, set_indices.tolist(), local_rows.tolist(), strict=True):
            self.decoded_sets[set_index].read_into(image, row)
        return torch.from_numpy(images)

    def iterate_batches(
        self, seed: int, steps: range, batch_size: int, device: torch.device, ranks: RankInfo = SINGLE_PROCESS
    ) -> Iterator[Batch]:
        """Yield this rank's shard of the batch of each step. The order depends only on `seed` and the epoch."""
        steps_per_epoch = self.get_steps_per_epoch(batch_size)

        @lru_cache(maxsize=1)
        def shuffle_rows(epoch: int) -> np.ndarray:
            return np.random.default_rng(derive_seed(seed, "order", epoch)).permutation(self.epoch_rows)

        def select_rows(step: int) -> np.ndarray:
            epoch, start = step // steps_per_epoch, step % steps_per_epoch * batch_size
            return shuffle_rows(epoch)[start + ranks.rank : start + batch_size : ranks.world_size].copy()

        def load_rows(rows: np.ndarray) -> tuple[Tensor, Tensor, Tensor]:
            return torch.from_numpy(rows), self.read_images(rows), torch.from_numpy(self.labels[rows])

        with ThreadPoolExecutor(self.reader_count) as pool:
            prefetched = map_with_prefetch(pool, load_rows, batched(map(select_rows, steps), self.reader_count))
            for step, tensors in zip(steps, chain.from_iterable(prefetched), strict=True):
                yield Batch(step, *(copy_to_device(tensor, device) for tensor in tensors))

    def sample_labels(self, count: int, device: torch.device) -> Tensor:
        """Sample int64 labels (count,) in proportion to the class sizes."""
        return copy_to_device(torch.from_numpy(self.labels)[torch.randint(len(self), [count])], device)
