"""Alignment, from image files to stored crops."""

from itertools import batched, groupby

import numpy as np
from PIL import Image

from fixtures import Fixtures, encode_jpeg
from plain_mtcnn import load_mtcnn
from synthfaces.alignment.importing import import_dataset
from synthfaces.alignment.locator import FaceLocator
from synthfaces.alignment.settings import ImportSettings
from synthfaces.alignment.warp import warp_face
from synthfaces.core.faceset import FaceSet
from synthfaces.core.images import decode_image
from synthfaces.core.runtime import Runtime
from timing import InputSizes, StageBenchmark, Workload

TARGET_RATIO = 3
INPUT_SIZES = InputSizes(4, 32, 512, 8192)


def _compute_crop_agreement(actual: dict[str, bytes], expected: dict[str, bytes]) -> float:
    """Return the fraction of images with matching crops, among those in which either side detects a face."""

    def decode_thumbnail(crop: bytes) -> np.ndarray:
        return np.asarray(decode_image(crop).convert("L").resize((8, 8))).ravel()

    match_count = sum(
        np.corrcoef(decode_thumbnail(actual[name]), decode_thumbnail(expected[name]))[0, 1] > 0.8
        for name in actual.keys() & expected
    )
    return match_count / max(1, len(actual.keys() | expected))


def create_benchmark(fixtures: Fixtures, count: int) -> StageBenchmark:
    """Compare the import of `count` images with facenet-pytorch's batched detection."""
    image_directory, baseline_count = fixtures.create_directory(), min(count, INPUT_SIZES.large)
    for index, encoded in enumerate(fixtures.create_unaligned_images(count)):
        (image_directory / f"{index:05d}.jpg").write_bytes(encoded)

    def prepare_library(runtime: Runtime) -> Workload:
        locator, output_directory = FaceLocator(runtime), fixtures.create_directory()

        def align_images() -> dict[str, bytes]:
            settings = ImportSettings(path=".")
            import_dataset(image_directory, settings, locator, output_directory, output_directory / "rejected.csv")
            return {row["name"]: row["image"] for row in FaceSet(output_directory).iter_rows()}

        return Workload(count, align_images)

    def prepare_facenet(runtime: Runtime) -> Workload:
        mtcnn, output_directory = load_mtcnn(runtime.device), fixtures.create_directory()

        def align_images() -> dict[str, bytes]:
            crops = {}
            images = (
                (path.name, Image.open(path).convert("RGB"))
                for path in sorted(image_directory.iterdir())[:baseline_count]
            )
            for size, group in groupby(images, lambda item: item[1].size):
                for batch in batched(group, 64):
                    batch_boxes, _, batch_landmarks = mtcnn.detect([image for _, image in batch], landmarks=True)
                    for (name, image), boxes, landmarks in zip(batch, batch_boxes, batch_landmarks, strict=True):
                        if boxes is not None:
                            central_index = np.square(boxes[:, :2] + boxes[:, 2:] - size).sum(axis=1).argmin()
                            crops[name] = encode_jpeg(warp_face(image, landmarks[central_index].astype(float), 112))
                            (output_directory / name).write_bytes(crops[name])
            return crops

        return Workload(baseline_count, align_images)

    baselines = {"facenet-pytorch": prepare_facenet}
    return StageBenchmark(f"{count} photos", prepare_library, baselines, _compute_crop_agreement, 0.96)
