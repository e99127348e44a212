"""Streams image files, and detects and aligns their central face, or all faces, in any orientation."""

import math
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import compress
from typing import NamedTuple

import numpy as np
from PIL import Image

from synthfaces.alignment.detectors import UprightClassifier
from synthfaces.alignment.locator import MIN_DETECTABLE_FACE_SIZE, Face, FaceLocator
from synthfaces.alignment.settings import ImageSourceSettings
from synthfaces.alignment.warp import TEMPLATE, warp_face
from synthfaces.core.errors import StudyError, UnusableImageError
from synthfaces.core.faceset import NO_FACE
from synthfaces.core.images import decode_image, read_dimensions
from synthfaces.core.shards import map_with_prefetch
from synthfaces.io.sources.files import Source, SourceFile
from synthfaces.io.sources.labels import get_image_rows

ROTATION_ANGLES = 0, 180, 90, 270
# The detector accepts some rotated faces, but with a lower score or a larger roll angle.
CONCLUSIVE_SCORE = 0.99
MAX_ROLL_DEGREES = 30

CROP_SIZE = 112
# Every image is searched for faces of MIN_FACE_SIZE pixels at a longer side of at most MAX_SIDE.
MIN_FACE_SIZE = 40
MAX_SIDE = 2048
# An image with no such face, or with this many, may be a contact sheet, and is searched again for smaller ones.
CROWD_FACE_COUNT = 3
CROWD_MAX_SIDE = 4096
# The detector's confidence from which a face that does not fit the template counts as a profile.
PROFILE_SCORE = 0.95

# The limits of one batch of decoded image files.
MAX_BATCH_IMAGES = 128
MAX_DECODED_PIXELS = 40_000_000
MAX_ENCODED_BYTES = 4 << 20
# The images sampled to test whether a set is aligned, and the tolerated landmark error in image widths.
ALIGNMENT_SAMPLE_SIZE = 16
MAX_TEMPLATE_ERROR = 0.07


def _has_level_eyes(face: Face) -> bool:
    dx, dy = face.landmarks[1] - face.landmarks[0]
    return abs(math.degrees(math.atan2(dy, dx))) < MAX_ROLL_DEGREES


def is_conclusive(face: Face, is_upright: bool) -> bool:
    """Return whether a detection makes further rotations unnecessary. `is_upright` refers to its aligned crop."""
    return is_upright and _has_level_eyes(face) and face.score > CONCLUSIVE_SCORE


class FaceDetection(NamedTuple):
    """A face with its aligned crop. `image` is the rotation of the input in which it was detected."""

    image: Image.Image
    face: Face
    crop: Image.Image
    is_upright: bool

    @property
    def is_conclusive(self) -> bool:
        return is_conclusive(self.face, self.is_upright)


class OrientationCorrector:
    """Detects the central face of images that may be rotated by multiples of 90 degrees, and aligns it at `size`."""

    def __init__(self, locator: FaceLocator, size: int = 112) -> None:
        self.locator, self.size, self.check_upright = locator, size, UprightClassifier(locator.runtime)

    def detect_in_rotations(self, images: Sequence[Image.Image], pool: ThreadPoolExecutor) -> list[list[FaceDetection]]:
        """Return each image's detections in the order of `ROTATION_ANGLES`, up to the first conclusive one."""
        detections: list[list[FaceDetection]] = [[] for _ in images]
        for angle in ROTATION_ANGLES:
            pending = [index for index, tried in enumerate(detections) if not (tried and tried[-1].is_conclusive)]
            rotated = [images[p].rotate(angle, expand=True) if angle else images[p] for p in pending]
            faces = zip(pending, rotated, self.locator(rotated), strict=True)
            if located := [(index, image, face) for index, image, face in faces if face]:
                crops = list(pool.map(lambda item: warp_face(item[1], item[2].landmarks, self.size), located))
                upright = self.check_upright(np.array(crops))
                for (index, image, face), crop, is_upright in zip(located, crops, upright, strict=True):
                    detections[index].append(FaceDetection(image, face, crop, is_upright))
        return detections

    def __call__(self, images: Sequence[Image.Image], pool: ThreadPoolExecutor) -> list[FaceDetection | None]:
        """Return each image's best detection, or None.

        A profile is upright in no rotation. It is kept unrotated, provided that no rotation scores higher.
        """
        detections = self.detect_in_rotations(images, pool)
        best = [
            max(candidates, key=lambda detection: (detection.is_upright, detection.face.score), default=None)
            for candidates in detections
        ]
        return [
            detection if detection and (detection.is_upright or detection.image is image) else None
            for detection, image in zip(best, images, strict=True)
        ]


class AllFacesDetector:
    """Detects and aligns every face in an image, in any orientation."""

    def __init__(self, locator: FaceLocator, pool: ThreadPoolExecutor) -> None:
        self.locator, self.pool, self.check_upright = locator, pool, UprightClassifier(locator.runtime)

    def _locate_faces(self, images: Sequence[Image.Image], search_crowds: bool) -> list[list[Face]]:
        faces = self.locator.find_all(images, MIN_FACE_SIZE, MAX_SIDE)
        if not search_crowds:
            return faces
        indices = [index for index, image_faces in enumerate(faces) if not 0 < len(image_faces) < CROWD_FACE_COUNT]
        small_faces = self.locator.find_all([images[i] for i in indices], MIN_DETECTABLE_FACE_SIZE, CROWD_MAX_SIDE)
        for index, image_faces in zip(indices, small_faces, strict=True):
            faces[index] = max(faces[index], image_faces, key=len)
        return faces

    def _align_faces(self, images: Sequence[Image.Image], faces: list[list[Face]]) -> list[list[FaceDetection]]:
        pairs = [(index, face) for index, image_faces in enumerate(faces) for face in image_faces]
        crops = list(self.pool.map(lambda pair: warp_face(images[pair[0]], pair[1].landmarks, CROP_SIZE), pairs))
        upright = self.check_upright(np.array(crops)) if crops else np.empty(0, bool)
        detections: list[list[FaceDetection]] = [[] for _ in images]
        for (index, face), crop, is_upright in zip(pairs, crops, upright, strict=True):
            detections[index].append(FaceDetection(images[index], face, crop, bool(is_upright)))
        return detections

    def detect(self, images: Sequence[Image.Image]) -> list[list[FaceDetection]]:
        """Return each image's faces. An image is rotated in steps of 90 degrees until a detection is conclusive.

        A detection that is neither an upright face nor a profile is kept only if the image has no other.
        """
        accepted: list[list[FaceDetection]] = [[] for _ in images]
        uncertain: list[list[FaceDetection]] = [[] for _ in images]
        pending = list(range(len(images)))
        for angle in ROTATION_ANGLES:
            rotated = [images[index].rotate(angle, expand=True) if angle else images[index] for index in pending]
            detections = self._align_faces(rotated, self._locate_faces(rotated, search_crowds=not angle))
            for index, image_detections in zip(pending, detections, strict=True):
                for detection in image_detections:
                    is_profile = not angle and _has_level_eyes(detection.face) and detection.face.score > PROFILE_SCORE
                    (accepted if detection.is_upright or is_profile else uncertain)[index].append(detection)
            is_pending = [not any(detection.is_conclusive for detection in group) for group in detections]
            pending = list(compress(pending, is_pending))
        return [image_detections or fallback for image_detections, fallback in zip(accepted, uncertain, strict=True)]


@dataclass
class ImageRecord:
    """An image in the import pipeline. After `align_images` it has an encoded `crop` or a `rejection_reason`."""

    file: SourceFile
    data: bytes = b""
    image: Image.Image | None = None
    face: Face | None = None
    # The width and height of the rotation that `aligned_image` was cropped from.
    image_size: tuple[int, int] | None = None
    aligned_image: Image.Image | None = None
    encoded_crop: bytes | None = None
    rejection_reason: str = ""


def read_batches(files: Iterable[SourceFile], check_dimensions: bool = True) -> Iterator[list[ImageRecord]]:
    """Yield batches that are bounded in image count, and in decoded pixels or else in encoded bytes."""
    batch: list[ImageRecord] = []
    batch_size, max_size = 0, MAX_DECODED_PIXELS if check_dimensions else MAX_ENCODED_BYTES
    for file in files:
        batch.append(record := ImageRecord(file))
        try:
            record.data = file.read()
            batch_size += math.prod(read_dimensions(record.data)) if check_dimensions else len(record.data)
        except UnusableImageError as error:
            record.data, record.rejection_reason = b"", str(error)
        if len(batch) == MAX_BATCH_IMAGES or batch_size > max_size:
            yield batch
            batch, batch_size = [], 0
    if batch:
        yield batch


def _decode_record(record: ImageRecord) -> ImageRecord:
    try:
        record.image = None if record.rejection_reason else decode_image(record.data)
    except UnusableImageError as error:
        record.rejection_reason = str(error)
    return record


def read_images(
    files: Iterable[SourceFile], pool: ThreadPoolExecutor, detector: FaceLocator | OrientationCorrector | None
) -> Iterator[list[ImageRecord]]:
    """Decode `files` in `pool`, locate their faces with `detector` unless it is None, and yield batches in order."""
    for batch in map_with_prefetch(pool, _decode_record, read_batches(files)):
        decoded = [record for record in batch if record.image is not None]
        images = [record.image for record in decoded if record.image is not None]
        if isinstance(detector, OrientationCorrector):
            for record, detection in zip(decoded, detector(images, pool), strict=True):
                if detection:
                    record.image, record.face, record.aligned_image = detection.image, detection.face, detection.crop
                    record.image_size = detection.image.size
        elif detector is not None:
            for record, face in zip(decoded, detector(images), strict=True):
                record.face = face
        for record in decoded if detector else ():
            record.rejection_reason = "" if record.face else NO_FACE
        yield batch


def is_prealigned(source: Source, settings: ImageSourceSettings, locator: FaceLocator) -> bool:
    """Return whether the images of `source` are already aligned crops.

    If `settings.aligned` is None, a packed source is aligned if a sample has the crop size and fits the template.

    Raises:
        StudyError: If `settings.aligned` is True but the sampled faces do not fit the template.
    """
    if not (settings.aligned or (settings.aligned is None and source.is_packed)):
        return False
    with ThreadPoolExecutor(1) as pool:
        rows = get_image_rows(source)
        sample = [source.files[row] for row in rows[:: max(1, len(rows) // ALIGNMENT_SAMPLE_SIZE)]]
        records = [record for batch in read_images(sample, pool, locator) for record in batch]
    sizes = {record.image.size for record in records if record.image}
    errors = [
        np.linalg.norm(record.face.landmarks / record.image.size - TEMPLATE / 112, axis=1).mean()
        for record in records
        if record.face and record.image
    ]
    off_template = 2 * len(errors) > len(records) and np.median(errors) > MAX_TEMPLATE_ERROR
    if settings.aligned and off_template:
        raise StudyError(
            f"{settings.path} is marked as aligned, but its faces are not at the ArcFace template's position, "
            "so every score would be wrong. Remove 'aligned'."
        )
    return bool(settings.aligned) or (sizes <= {(112, 112), (settings.size, settings.size)} and not off_template)
