"""Times the input pipeline with a network that costs nothing, on JPEG and PNG face sets, on one and all cores.

With several cores, the main process's CPU time per image is an upper bound on the time for which it holds the GIL.
Each worker has a GIL of its own, so that figure limits the rate on any number of cores.
"""

import argparse
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import cycle, islice
from multiprocessing import get_context
from pathlib import Path
from statistics import median

import numpy as np
from PIL import Image

from audit_speed import load_source_crops
from fixtures import encode_jpeg
from synthfaces.core.crops import map_crops
from synthfaces.core.faceset import FaceSet, write_faceset
from synthfaces.core.images import encode_png
from synthfaces.core.runtime import Runtime

ROUND_COUNT = 3


def time_pipeline(directory: str, cores: list[int]) -> tuple[float, float]:
    """Return the images per second on `cores`, and this process's CPU seconds per image."""
    os.sched_setaffinity(0, cores)
    faceset, runtime = FaceSet(Path(directory)), Runtime.create("cpu", threads=len(cores))
    start_time, start_cpu_time = time.perf_counter(), time.process_time()
    map_crops(lambda pixels: pixels[:, 0, 0], faceset, 112, runtime, "decoding")
    return len(faceset) / (time.perf_counter() - start_time), (time.process_time() - start_cpu_time) / len(faceset)


def time_round(directory: str, cores: list[int]) -> tuple[float, float, float, float]:
    """Return the rate on one core, on all `cores`, and of one independent process per core; and the CPU seconds."""
    (single_rate, _), (rate, cpu_seconds) = time_pipeline(directory, cores[:1]), time_pipeline(directory, cores)
    with ProcessPoolExecutor(len(cores), get_context("fork")) as pool:
        timings = list(pool.map(partial(time_pipeline, directory), ([core] for core in cores)))
    return single_rate, rate, sum(process_rate for process_rate, _ in timings), cpu_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=50_000, help="the number of rows of each face set")
    parser.add_argument("--faces", type=Path, help="112 px crops in one directory per identity; by default ORL")
    args = parser.parse_args()
    cores = sorted(os.sched_getaffinity(0))
    images = list(map(Image.fromarray, np.concatenate(load_source_crops(args.faces))[:1000]))
    for name, encode in ("JPEG", encode_jpeg), ("PNG", encode_png):
        rows = cycle({"image": encode(image), "identity": "", "name": ""} for image in images)
        with tempfile.TemporaryDirectory() as directory:
            write_faceset(Path(directory), islice(rows, args.images), 112)
            rounds = [time_round(directory, cores) for _ in range(ROUND_COUNT)]
        single_rate, rate, independent_rate, cpu_seconds = map(median, zip(*rounds, strict=True))
        print(
            f"{name}: {single_rate:,.0f} images/s on one core, and {rate:,.0f} on {len(cores)}: a gain of "
            f"{rate / single_rate:.2f}, where independent processes gain {independent_rate / single_rate:.2f}. "
            f"The main process takes {1e6 * cpu_seconds:.0f} us per image."
        )


if __name__ == "__main__":
    main()
