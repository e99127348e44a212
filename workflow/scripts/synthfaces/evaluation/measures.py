"""Measures geometry, pose, illumination (ISO/IEC 29794-5) and age in each image before its alignment.

`landmarks` are floats of shape (5, 2): the eyes, the nose tip and the mouth corners, from the image's left.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pandas as pd
from PIL import Image

from synthfaces.alignment.detection import OrientationCorrector, read_images
from synthfaces.alignment.locator import Face, FaceLocator
from synthfaces.alignment.warp import TEMPLATE, warp_face
from synthfaces.core.faceset import FaceSet
from synthfaces.core.progress import Progress
from synthfaces.core.shards import SINGLE_SHARD, Shard
from synthfaces.evaluation.estimators import C3ae, LocatedFaces, PoseModel
from synthfaces.io.sources.files import Source, SourceFile

MEASURES = [
    "eye_distance", "relative_eye_distance", "luminance", "luminance_variance", "uniformity", "illumination",
    "yaw", "pitch", "roll", "smile", "age",
]  # fmt: skip

# In eye distances: the depth of the nose tip in front of the plane of eyes and mouth, and its offset below the eyes
# in a level, frontal face (the median of the detector on the London Set).
NOSE_DEPTH = 0.4
LEVEL_NOSE_DROP = 0.544
COPLANAR_LANDMARKS = [0, 1, 3, 4]
FRONTAL = (TEMPLATE - TEMPLATE[:2].mean(axis=0)) / np.linalg.norm(TEMPLATE[1] - TEMPLATE[0])

# OFIQ's alignment targets, in the central part of its 616 px frame.
OFIQ_CROP_SIZE = 240
OFIQ_TEMPLATE = np.array([[251, 272], [364, 272], [308, 336], [262, 402], [355, 402]]) - [188, 215]
CHEEK_SIZE = int(0.3 * (OFIQ_TEMPLATE[1, 0] - OFIQ_TEMPLATE[0, 0]))
CHEEK_ROWS = slice(_top := (OFIQ_TEMPLATE[0, 1] + OFIQ_TEMPLATE[3, 1]) // 2, _top + CHEEK_SIZE)
LEFT_CHEEK = CHEEK_ROWS, slice(OFIQ_TEMPLATE[0, 0] - CHEEK_SIZE, OFIQ_TEMPLATE[0, 0])
RIGHT_CHEEK = CHEEK_ROWS, slice(OFIQ_TEMPLATE[1, 0], OFIQ_TEMPLATE[1, 0] + CHEEK_SIZE)
# An ellipse from brows to chin approximates the outline that OFIQ takes from 98 landmarks.
_y, _x = np.mgrid[:OFIQ_CROP_SIZE, :OFIQ_CROP_SIZE]
FACE_MASK = ((_x - 119.5) / 100) ** 2 + ((_y - 128) / 111) ** 2 <= 1
LEFT_HALF_MASK = FACE_MASK & (_x < OFIQ_CROP_SIZE // 2)
_levels = np.arange(256) / 255
SRGB_TO_LINEAR = np.where(_levels <= 0.04045, _levels / 12.92, ((_levels + 0.055) / 1.055) ** 2.4).astype(np.float32)


def estimate_landmark_pose(landmarks: np.ndarray) -> tuple[float, float, float]:
    """Return yaw, pitch and roll in degrees: positive with the nose to the image's right, up, and tilted clockwise.

    The eyes and mouth corners are nearly coplanar. With their plane mapped to a frontal view, the nose tip is
    displaced by its depth times the tangent of the angle.
    """
    homogeneous = np.column_stack([landmarks, np.ones(5)])
    nose = homogeneous[2] @ np.linalg.lstsq(homogeneous[COPLANAR_LANDMARKS], FRONTAL[COPLANAR_LANDMARKS])[0]
    x_axis = landmarks[1] - landmarks[0] + landmarks[4] - landmarks[3]
    angles = np.arctan2([nose[0], LEVEL_NOSE_DROP - nose[1], x_axis[1]], [NOSE_DEPTH, NOSE_DEPTH, x_axis[0]])
    yaw, pitch, roll = np.degrees(angles).tolist()
    return yaw, pitch, roll


def measure_geometry(landmarks: np.ndarray, yaw: float, image_width: int) -> dict[str, float]:
    """Return the inter-eye distance, corrected for `yaw` as in OFIQ, and the mouth width in eye distances."""
    eye_distance = float(np.linalg.norm(landmarks[1] - landmarks[0]))
    frontal_distance = eye_distance / np.cos(np.radians(min(abs(yaw), 80)))
    return {
        "eye_distance": frontal_distance,
        "relative_eye_distance": frontal_distance / image_width,
        "smile": float(np.linalg.norm(landmarks[4] - landmarks[3])) / eye_distance,
    }


def measure_illumination(image: Image.Image, landmarks: np.ndarray) -> dict[str, float]:
    """Return OFIQ's luminance and uniformity, and the signed left-right difference `illumination`."""
    pixels = np.asarray(warp_face(image, landmarks, OFIQ_CROP_SIZE, OFIQ_TEMPLATE))
    luminance = SRGB_TO_LINEAR[pixels] @ np.array([0.2126, 0.7152, 0.0722], np.float32)
    left_histogram, right_histogram = (
        np.bincount((255 * luminance[cheek]).round().astype(int).ravel(), minlength=256)
        for cheek in (LEFT_CHEEK, RIGHT_CHEEK)
    )
    mean = float(luminance[FACE_MASK].mean())
    return {
        "luminance": mean,
        "luminance_variance": float(luminance[FACE_MASK].var()),
        "uniformity": np.minimum(left_histogram, right_histogram).sum() / CHEEK_SIZE**2,
        # Uniformity has no sign, so a linear direction in a latent space could not follow it.
        "illumination": 1 - float(luminance[LEFT_HALF_MASK].mean()) / mean if mean else 0.0,
    }


def iter_original_faces(
    faceset: FaceSet, source: Source | None, locator: FaceLocator, shard: Shard = SINGLE_SHARD
) -> Iterator[tuple[list[int], LocatedFaces]]:
    """Yield batches of row indices within `shard`, with their unaligned images and faces.

    The image is the file in `source`, else the full generator output, else the crop. Rows without a face are skipped.
    """
    row_mask = faceset.get_shard_mask(shard)
    if source is not None:
        files_by_name = {file.name: file for file in source.files}
        files = (files_by_name[name] for name in faceset.table["name"][row_mask])
    else:
        encoded_images = faceset.iter_encoded(row_mask, "full" if "full" in faceset.schema.names else "image")
        files = (SourceFile("", None, partial(bytes, data)) for data in encoded_images)
    progress = Progress("measuring", int(row_mask.sum()))
    with ThreadPoolExecutor(locator.runtime.threads) as pool:
        for batch in read_images(files, pool, OrientationCorrector(locator) if source else locator):
            records = enumerate(batch, progress.done)
            faces = {row: (record.image, record.face) for row, record in records if record.image and record.face}
            yield list(faces), list(faces.values())
            progress.advance(len(batch))


def _measure_face(located_face: tuple[Image.Image, Face], angles: tuple[float, ...], age: float) -> list[float]:
    image, face = located_face
    values = dict(zip(["yaw", "pitch", "roll"], angles, strict=True)) | {"age": age}
    values |= measure_geometry(face.landmarks, values["yaw"], image.width) | measure_illumination(image, face.landmarks)
    return [values[name] for name in MEASURES]


def _measure_faces(faces: LocatedFaces, pose: PoseModel | None, age: C3ae | None, threads: int) -> np.ndarray:
    angles = pose(faces) if pose else [estimate_landmark_pose(face.landmarks) for _, face in faces]
    ages = age(faces) if age else [np.nan] * len(faces)
    with ThreadPoolExecutor(threads) as pool:
        return np.reshape(list(pool.map(_measure_face, faces, angles, ages)), (-1, len(MEASURES)))


def measure_images(
    images: Sequence[Image.Image], locator: FaceLocator, pose: PoseModel | None = None, age: C3ae | None = None
) -> pd.DataFrame:
    """Return the MEASURES that `measure_faceset` will find in `images` once they are stored."""
    faces = {row: (images[row], face) for row, face in enumerate(locator(images)) if face}
    values = np.full((len(images), len(MEASURES)), np.nan)
    values[list(faces)] = _measure_faces(list(faces.values()), pose, age, locator.runtime.threads)
    return pd.DataFrame(values, columns=MEASURES)


def measure_faceset(
    faceset: FaceSet,
    source: Source | None,
    locator: FaceLocator,
    pose: PoseModel | None = None,
    age: C3ae | None = None,
    shard: Shard = SINGLE_SHARD,
) -> pd.DataFrame:
    """Return `identity`, `name` and the MEASURES of each row of `shard`. A value that cannot be measured is NaN.

    Args:
        source: The files that `faceset` was imported from, or None for a sampled set.
        pose: If None, the pose is estimated from the landmarks.
    """
    names = faceset.table[["identity", "name"]][faceset.get_shard_mask(shard)].reset_index(drop=True)
    values = np.full((len(names), len(MEASURES)), np.nan)
    for rows, faces in iter_original_faces(faceset, source, locator, shard):
        values[rows] = _measure_faces(faces, pose, age, locator.runtime.threads)
    return names.join(pd.DataFrame(values, columns=MEASURES))
