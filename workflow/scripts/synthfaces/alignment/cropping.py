"""Turns a source's files into encoded crops: by validating them, or by detecting and aligning their faces."""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import batched, chain, tee

import numpy as np
import torch
from torch import Tensor

from synthfaces.alignment.detection import (
    ImageRecord,
    OrientationCorrector,
    is_conclusive,
    read_batches,
    read_images,
)
from synthfaces.alignment.locator import FaceLocator
from synthfaces.alignment.warp import warp_batch
from synthfaces.core.errors import UnusableImageError
from synthfaces.core.images import decode_image, encode_png, read_dimensions
from synthfaces.core.progress import Progress
from synthfaces.core.resampling import to_pil_images
from synthfaces.core.runtime import copy_to_device
from synthfaces.core.workers import map_in_workers
from synthfaces.io.sources.files import SourceFile

# A larger image is decoded in a thread, where it holds the GIL for only a small part of the time.
MAX_WORKER_PIXELS = 256 * 256
# Searching other rotations takes many small kernel launches, so it is done once for this many batches.
BATCHES_PER_RETRY = 8


def _map_file_batches[Result](
    function: Callable[[list[bytes]], Result], files: Sequence[SourceFile], threads: int
) -> Iterator[tuple[Result, list[ImageRecord]]]:
    """Read `files` in batches, and yield a worker's result for each batch's contents, with its records."""
    batches, pending = tee(read_batches(files, check_dimensions=False))
    tasks = ([record.data for record in batch] for batch in batches)
    return zip(map_in_workers(function, tasks, threads), pending, strict=True)


def _find_crop_problem(data: bytes) -> str:
    """Return why `data` cannot be stored as an aligned crop, or ""."""
    try:
        image = decode_image(data)
    except UnusableImageError as error:
        return str(error)
    return "" if image.width == image.height else "not square, so not an aligned crop"


def _validate_crops(files: Sequence[SourceFile], threads: int) -> Iterator[list[ImageRecord]]:
    """Yield batches of records whose crop is the file's own content, if it decodes to a square image."""
    for problems, batch in _map_file_batches(lambda task: list(map(_find_crop_problem, task)), files, threads):
        for record, problem in zip(batch, problems, strict=True):
            record.rejection_reason = record.rejection_reason or problem
            record.encoded_crop = None if record.rejection_reason else record.data
        yield batch


def _are_small_and_uniform(encoded_images: Sequence[bytes]) -> bool:
    with suppress(UnusableImageError):
        sizes = set(map(read_dimensions, encoded_images))
        return len(sizes) == 1 and math.prod(*sizes) <= MAX_WORKER_PIXELS
    return False


def _decode_uniform_batch(encoded_images: Sequence[bytes]) -> np.ndarray | None:
    """Return uint8 (N, H, W, 3), or None unless all images decode, are small, and have one size."""
    if not _are_small_and_uniform(encoded_images):
        return None
    with suppress(UnusableImageError):
        images = list(map(decode_image, encoded_images))
        # An EXIF rotation exchanges the sides.
        if len({image.size for image in images}) == 1:
            return np.stack(list(map(np.asarray, images)))
    return None


def _align_upright_faces(batch: list[ImageRecord], pixels: Tensor, corrector: OrientationCorrector) -> None:
    """Set the face and the crop of each record whose unrotated image, in `pixels`, gives a conclusive detection."""
    runtime = corrector.locator.runtime
    pixels = copy_to_device(pixels, runtime.device)
    faces = {row: face for row, face in enumerate(corrector.locator.locate_in_batch(pixels)) if face}
    crops = warp_batch(pixels, {row: face.landmarks for row, face in faces.items()}, corrector.size, runtime.threads)
    upright, images = corrector.check_upright(crops), to_pil_images(crops)
    for row, face in faces.items():
        if is_conclusive(face, upright[row]):
            record = batch[row]
            record.face, record.aligned_image, record.image_size = face, images[row], (pixels.shape[2], pixels.shape[1])


def _align_on_device(
    files: Sequence[SourceFile], corrector: OrientationCorrector, pool: ThreadPoolExecutor
) -> Iterator[list[ImageRecord]]:
    """Like `read_images`, but workers decode, and the device warps. Other images are left to `read_images`."""
    decoded = _map_file_batches(_decode_uniform_batch, files, corrector.locator.runtime.threads)
    for group in batched(decoded, BATCHES_PER_RETRY):
        for pixels, batch in group:
            if pixels is not None:
                _align_upright_faces(batch, torch.from_numpy(pixels), corrector)
        records = [record for _, batch in group for record in batch]
        unaligned = [record for record in records if record.aligned_image is None]
        retried = chain.from_iterable(read_images([record.file for record in unaligned], pool, corrector))
        for record, result in zip(unaligned, retried, strict=True):
            # The decoded images of a whole group could exceed the memory.
            vars(record).update(vars(result), image=None)
        yield records


def should_align_on_device(files: Sequence[SourceFile], locator: FaceLocator) -> bool:
    """Return whether the device is a GPU, and the first images are small and of one size."""
    if locator.runtime.device.type != "cuda" or not files:
        return False
    return _are_small_and_uniform([record.data for record in next(read_batches(files)) if record.data])


def _align_batches(files: Sequence[SourceFile], size: int, locator: FaceLocator) -> Iterator[list[ImageRecord]]:
    def encode_crop(record: ImageRecord) -> ImageRecord:
        record.encoded_crop = None if record.aligned_image is None else encode_png(record.aligned_image)
        return record

    with ThreadPoolExecutor(locator.runtime.threads) as pool:
        corrector, on_device = OrientationCorrector(locator, size), should_align_on_device(files, locator)
        for batch in _align_on_device(files, corrector, pool) if on_device else read_images(files, pool, corrector):
            yield list(pool.map(encode_crop, batch))


def align_images(files: Sequence[SourceFile], aligned: bool, size: int, locator: FaceLocator) -> Iterator[ImageRecord]:
    """Yield one record per file, with a PNG crop of side `size`, or with its original bytes if `aligned`."""
    progress = Progress("reading" if aligned else "aligning", len(files))
    for batch in _validate_crops(files, locator.runtime.threads) if aligned else _align_batches(files, size, locator):
        yield from batch
        progress.advance(len(batch))
