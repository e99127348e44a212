"""Times `synthfaces audit` as a whole command, on two sets of aligned crops of any size.

Each identity is a composite of the eyes, nose and mouth of three source identities, and the two sets share none of
those. The sets are JPEGs in Parquet files.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import chain
from multiprocessing import get_context
from pathlib import Path

import numpy as np
from PIL import Image

from fixtures import encode_jpeg, load_orl_image
from synthfaces.core.faceset import Row, write_faceset

IMAGES_PER_IDENTITY = 25
# The weight of the eyes' and the mouth's source in each pixel row. The nose's source has the remainder.
EYE_WEIGHTS = np.interp(np.arange(112), [56, 68], [1, 0]).astype(np.float32)[:, None, None]
MOUTH_WEIGHTS = np.interp(np.arange(112), [76, 88], [0, 1]).astype(np.float32)[:, None, None]

# The crops of each source identity, uint8 (N, 112, 112, 3). Forked workers inherit them.
_source_crops: list[np.ndarray] = []


def load_source_crops(directory: Path | None) -> list[np.ndarray]:
    """Return the crops in each subdirectory of `directory`, or else those of each ORL identity."""
    if directory:
        groups = (sorted(identity.iterdir()) for identity in sorted(directory.iterdir()))
        return [np.stack([np.asarray(Image.open(path).convert("RGB")) for path in paths]) for paths in groups]

    from synthfaces.alignment.locator import FaceLocator
    from synthfaces.alignment.warp import warp_face
    from synthfaces.core.runtime import Runtime

    locator, crops = FaceLocator(Runtime.create("cpu")), []
    for subject in range(1, 41):
        images = [load_orl_image(subject, number) for number in range(1, 11)]
        faces = zip(images, locator(images), strict=True)
        crops.append(np.stack([np.asarray(warp_face(image, face.landmarks, 112)) for image, face in faces if face]))
    return crops


def compose_identity(sources: Sequence[int], identity: int) -> list[Row]:
    """Return the rows of one composite of three identities in `sources`, each under its own illumination."""
    rng, rows = np.random.default_rng([sources[0], identity]), []
    parents = [_source_crops[source] for source in rng.choice(sources, 3, replace=False)]
    for index in range(IMAGES_PER_IDENTITY):
        eyes, nose, mouth = (crops[rng.integers(len(crops))] for crops in parents)
        pixels = EYE_WEIGHTS * eyes + MOUTH_WEIGHTS * mouth + (1 - EYE_WEIGHTS - MOUTH_WEIGHTS) * nose
        gain = Image.fromarray(rng.uniform(0.7, 1.2, (7, 7)).astype(np.float32)).resize((112, 112))
        image = Image.fromarray((pixels * np.asarray(gain)[:, :, None]).clip(0, 255).astype(np.uint8))
        name = f"{sources[0]}-{identity}"
        rows.append({"image": encode_jpeg(image), "identity": name, "name": f"{name}/{index}.jpg"})
    return rows


def write_sets(directory: Path, image_count: int, faces: Path | None) -> None:
    """Write the face sets `real` and `synthetic` to `directory`, with `image_count` images each."""
    _source_crops[:] = load_source_crops(faces)
    with ProcessPoolExecutor(mp_context=get_context("fork")) as pool:
        for offset, name in enumerate(["real", "synthetic"]):
            compose = partial(compose_identity, range(offset, len(_source_crops), 2))
            identities = pool.map(compose, range(image_count // IMAGES_PER_IDENTITY), chunksize=8)
            write_faceset(directory / name, chain.from_iterable(identities), 112)


def print_job_times(log_directory: Path, start_time: float) -> None:
    """Print when the logs of each kind of job were last written, in seconds after `start_time`."""
    end_times = defaultdict(list)
    for log in log_directory.rglob("*.log"):
        end_times[log.relative_to(log_directory).parts[0]].append(log.stat().st_mtime - start_time)
    for name, seconds in sorted(end_times.items(), key=lambda item: max(item[1])):
        print(f"{name}: {len(seconds)} job(s), ended from {min(seconds):.0f} to {max(seconds):.0f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image_count", type=int, help="the number of images in each set")
    parser.add_argument("--faces", type=Path, help="112 px crops in one directory per identity; by default ORL")
    parser.add_argument("--judge", default="dlib", help="as for `synthfaces audit`")
    parser.add_argument("--directory", type=Path, help="keeps the sets for further runs, and each run's results")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = args.directory or Path(temporary_directory)
        if not (directory / "synthetic").exists():
            write_sets(directory, args.image_count, args.faces)
        output_directory = Path(tempfile.mkdtemp(prefix="audit-", dir=directory))
        command = [sys.executable, "-c", "import sys; from synthfaces.cli import main; sys.exit(main())", "audit"]
        arguments = [directory / "real", directory / "synthetic", "--judge", args.judge, "--out", output_directory]
        start_time = time.time()
        status = subprocess.run([*command, *map(str, arguments)]).returncode
        seconds = time.time() - start_time
        print_job_times(output_directory / "logs", start_time)
    print(f"{seconds:.0f} s on {len(os.sched_getaffinity(0))} cores, with exit status {status}")


if __name__ == "__main__":
    main()
