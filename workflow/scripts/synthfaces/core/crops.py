"""The input pipeline from a face set to a network: worker processes decode batches while the device computes."""

from collections.abc import Callable, Iterator, Sequence
from itertools import batched

import numpy as np
import torch
from torch import Tensor

from synthfaces.core.faceset import ROW_GROUP_SIZE, FaceSet
from synthfaces.core.images import decode_image, read_dimensions, resize_image
from synthfaces.core.progress import Progress
from synthfaces.core.resampling import resize_batch
from synthfaces.core.runtime import Runtime, copy_to_device
from synthfaces.core.shards import SINGLE_SHARD, Shard
from synthfaces.core.workers import SLOT_BYTES, map_in_workers

# Larger crops are resized by the workers, because transferring them would take longer.
MAX_TRANSFER_SIZE = 256
# Copying results to the host makes it wait for a GPU, so it is done once per this many batches.
BATCHES_PER_SYNCHRONIZATION = 64


def decode_crops(encoded_images: Sequence[bytes], size: int, defer_resize: bool = False) -> np.ndarray:
    """Decode to uint8 (N, size, size, 3). With `defer_resize`, small images of one common size keep that size."""
    width, height = read_dimensions(encoded_images[0]) if defer_resize else (size, size)
    if max(width, height) > max(size, MAX_TRANSFER_SIZE):
        return decode_crops(encoded_images, size)
    pixels = np.empty((len(encoded_images), height, width, 3), np.uint8)
    for row, image in enumerate(map(decode_image, encoded_images)):
        if defer_resize and image.size != (width, height):
            return decode_crops(encoded_images, size)
        pixels[row].data.cast("B")[:] = (image if defer_resize else resize_image(image, size)).tobytes()
    return pixels


def iter_host_crops(
    read_image: Callable[[int], bytes], rows: Sequence[int], size: int, threads: int, defer_resize: bool = False
) -> Iterator[np.ndarray]:
    """Yield `decode_crops` of consecutive batches of `rows`. The workers call `read_image` for a row's encoded crop."""

    def decode_rows(batch: Sequence[int]) -> np.ndarray:
        return decode_crops(list(map(read_image, batch)), size, defer_resize)

    batch_size = max(1, min(ROW_GROUP_SIZE, SLOT_BYTES // (3 * size**2)))
    batches = (rows[start : start + batch_size] for start in range(0, len(rows), batch_size))
    return map_in_workers(decode_rows, batches, threads)


def iter_crops(faceset: FaceSet, rows: Sequence[int], size: int, runtime: Runtime) -> Iterator[Tensor]:
    """Yield the crops of `rows` in order, as uint8 batches (B, size, size, 3) on the runtime's device."""
    is_cuda = runtime.device.type == "cuda"
    batches = map(torch.from_numpy, iter_host_crops(faceset.read_image, rows, size, runtime.threads, is_cuda))
    if not is_cuda:
        yield from batches
        return
    copy_stream, compute_stream = torch.cuda.Stream(runtime.device), torch.cuda.current_stream(runtime.device)
    for batch in batches:
        with torch.cuda.stream(copy_stream):
            pixels = copy_to_device(batch, runtime.device)
        compute_stream.wait_stream(copy_stream)
        pixels.record_stream(compute_stream)
        yield resize_batch(pixels, size, runtime.threads)


def map_crops(
    function: Callable[[Tensor], Tensor],
    faceset: FaceSet,
    size: int,
    runtime: Runtime,
    task: str,
    shard: Shard = SINGLE_SHARD,
) -> np.ndarray:
    """Apply `function` to the crops of `shard`, and return its outputs with one row per crop.

    Args:
        function: Takes uint8 (B, size, size, 3) on the device. It should not synchronize with the host.
        task: The description for the progress display.
    """
    rows, outputs = shard.get_rows(len(faceset)), np.empty(0)
    progress, group_size = Progress(task, len(rows)), BATCHES_PER_SYNCHRONIZATION if runtime.device.type != "cpu" else 1
    for group in batched(map(function, iter_crops(faceset, rows, size, runtime)), group_size):
        values = torch.cat(group).cpu().numpy()
        if not progress.done:
            outputs = np.empty((len(rows), *values.shape[1:]), values.dtype)
        outputs[progress.done : progress.done + len(values)] = values
        progress.advance(len(values))
    return outputs
