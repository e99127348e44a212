"""Indexes every face under a dataset's path for the audit.

Both sides of an audit are surveyed. A generator may have been trained on images that the import rejects, and a user
publishes a directory, not its aligned crops.
"""

import hashlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import batched, islice, repeat, tee
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple

import numpy as np
from PIL import Image

from synthfaces.alignment.detection import AllFacesDetector, ImageRecord, read_images
from synthfaces.alignment.locator import FaceLocator
from synthfaces.core.errors import StudyError, UnusableImageError
from synthfaces.core.faceset import NO_FACE, ROW_GROUP_SIZE, FaceSet, Row, write_faceset
from synthfaces.core.hashing import hash_to_int
from synthfaces.core.images import decode_image, encode_png, extract_hidden_images, resize_image
from synthfaces.core.progress import Progress
from synthfaces.core.tables import Summary
from synthfaces.core.workers import map_in_workers
from synthfaces.io.sources.files import Source, SourceFile, raise_missing
from synthfaces.io.sources.forgotten import is_file_forgotten
from synthfaces.privacy.copies import compute_correlation, make_thumbnail
from synthfaces.privacy.coverage import SurveyCoverage
from synthfaces.privacy.gallery import (
    EXTRA_FACES_DIRECTORY,
    INDEX_FILE,
    THUMBNAILS_FILE,
)
from synthfaces.privacy.power import CROP_SIZE, measure_detail

# An aligned crop up to this side has no room for a second face that a judge could recognise.
MAX_SINGLE_FACE_SIDE = 200
# From this pixel correlation, a detection is the face that the face set stores.
SAME_CROP_CORRELATION = 0.85
# The number of features that `measure_detail` returns.
DETAIL_LENGTH = 12
HIDDEN_IMAGE_BATCH_SIZE = 8


def get_name_key(name: str) -> int:
    """Hash `name` without its suffix, so that converting an unreadable file to another format keeps its key."""
    return hash_to_int(name.removesuffix(PurePosixPath(name).suffix).encode())


class FaceCrop(NamedTuple):
    """A face crop of `CROP_SIZE` pixels, and whether it passed the upright-face classifier."""

    image: Image.Image
    upright: bool


class StoredCrops(NamedTuple):
    """What the survey needs of N consecutive face set rows."""

    # uint8 (N, CROP_SIZE, CROP_SIZE, 3).
    pixels: np.ndarray
    # uint8 (N, 32, 32).
    thumbnails: np.ndarray
    details: np.ndarray
    # The SHA-256 of each encoded crop.
    digests: list[bytes]
    # Whether each has room for one face only, and holds no hidden image.
    is_plain: list[bool]


class PendingRow(NamedTuple):
    """A face set row whose original `file` may hold more than its crop does."""

    row_index: int
    file: SourceFile
    # The thumbnail of the crop.
    thumbnail: np.ndarray
    # Whether the crop is the original's content, unchanged.
    is_crop: bool
    is_upright: bool


def _get_fallback_crops(image: Image.Image) -> list[FaceCrop]:
    """Return the most likely locations of a face that the detector missed: the whole image, and its centre."""
    width, height = image.size
    centre_crop = image.resize((CROP_SIZE, CROP_SIZE), box=(width / 4, height / 4, 3 * width / 4, 3 * height / 4))
    return [FaceCrop(resize_image(image, CROP_SIZE), False), FaceCrop(centre_crop, False)]


def _may_be_single_face(image: Image.Image) -> bool:
    return image.width == image.height <= MAX_SINGLE_FACE_SIDE


def _list_originals(faceset: FaceSet, source: Source | None) -> Iterator[SourceFile]:
    """Yield each row's image from before alignment."""
    names, identities = faceset.table["name"], faceset.table["identity"]
    if source:
        readers = {file.name: file.read for file in source.files}
        return map(SourceFile, names, identities, map(readers.get, names, repeat(raise_missing)))
    images = faceset.iter_encoded(column="full" if "full" in faceset.schema.names else "image")
    return map(SourceFile, names, identities, (partial(bytes, image) for image in images))


def _has_hidden_images(data: bytes) -> bool:
    try:
        return bool(extract_hidden_images(data))
    except UnusableImageError:
        return True


def _load_stored_crops(faceset: FaceSet, rows: Sequence[int]) -> StoredCrops:
    crops, thumbnails, digests, is_plain = [], [], [], []
    for data in map(faceset.read_image, rows):
        image = decode_image(data)
        crops.append(np.asarray(resize_image(image, CROP_SIZE)))
        thumbnails.append(make_thumbnail(image))
        digests.append(hashlib.sha256(data).digest())
        is_plain.append(_may_be_single_face(image) and not _has_hidden_images(data))
    pixels = np.stack(crops)
    return StoredCrops(pixels, np.stack(thumbnails), measure_detail(pixels), digests, is_plain)


def _drop_stored_face(crops: list[FaceCrop], stored_thumbnail: np.ndarray) -> list[FaceCrop]:
    """Return `crops` without the one that the face set already stores."""
    if not crops:
        return crops
    thumbnails = np.array([make_thumbnail(crop.image) for crop in crops])
    correlations = compute_correlation(thumbnails, np.broadcast_to(stored_thumbnail, thumbnails.shape))
    best = int(correlations.argmax())
    return crops[:best] + crops[best + 1 :] if correlations[best] >= SAME_CROP_CORRELATION else crops


class FaceIndex:
    """Collects each face's thumbnails, upright flag and detail features. Faces are indexed as in `SurveyedFaces`."""

    def __init__(self, row_count: int, thumbnail_file: IO[bytes]) -> None:
        self.thumbnail_file, self.row_count = thumbnail_file, row_count
        self.owners: list[int] = []
        self.upright = [False] * row_count
        self.details = [np.zeros(DETAIL_LENGTH, np.float32)] * row_count
        self.keys = [0] * row_count

    def add_thumbnails(self, face: int, thumbnails: Iterable[np.ndarray]) -> None:
        """Append `thumbnails` to the thumbnail file, with `face` as their owner."""
        for pixels in thumbnails:
            self.thumbnail_file.write(pixels.tobytes())
            self.owners.append(face)

    def set_row_features(self, start: int, upright: np.ndarray, details: np.ndarray) -> None:
        """Store the upright flags and the detail features of consecutive face set rows from `start`."""
        rows = slice(start, start + len(upright))
        self.upright[rows], self.details[rows] = upright.tolist(), details

    def set_row_thumbnails(self, row: int, *thumbnails: np.ndarray) -> None:
        """Store the thumbnail of a row's crop, and then that of its original image if it differs."""
        self.add_thumbnails(row, thumbnails)
        self.keys[row] = hash_to_int(thumbnails[-1].tobytes())

    def append_faces(
        self, file: SourceFile, crops: Sequence[FaceCrop], whole_image: Image.Image | None
    ) -> Iterator[Row]:
        """Index `crops` as additional faces, and yield their rows.

        The first also owns the thumbnail of `whole_image`, which is given for an image that no face set row covers.
        """
        for position, crop in enumerate(crops):
            views = [crop.image, whole_image] if whole_image and not position else [crop.image]
            self.add_thumbnails(len(self.upright), map(make_thumbnail, views))
            self.upright.append(crop.upright)
            self.details.append(measure_detail(np.asarray(crop.image)[None])[0])
            yield {"image": encode_png(crop.image), "identity": file.identity or "", "name": file.name}


class DatasetSurvey:
    """Detects the faces that a face set lacks, and fills `coverage` and `index` while doing so."""

    def __init__(
        self, faceset: FaceSet, coverage: SurveyCoverage, index: FaceIndex, detector: AllFacesDetector
    ) -> None:
        self.faceset, self.coverage, self.index, self.detector = faceset, coverage, index, detector
        self.pool, self.remaining_count = detector.pool, 0

    def _find_crops(self, images: Sequence[Image.Image]) -> list[list[FaceCrop]]:
        """Return each image's faces. An image that is already an upright aligned crop skips detection."""
        resized = {
            index: resize_image(image, CROP_SIZE) for index, image in enumerate(images) if _may_be_single_face(image)
        }
        upright = self.detector.check_upright(np.array(list(resized.values()))) if resized else np.empty(0, bool)
        crops = {
            index: [FaceCrop(resized[index], True)]
            for index, is_upright in zip(resized, upright, strict=True)
            if is_upright
        }
        detection_indices = [index for index in range(len(images)) if index not in crops]
        crops |= zip(detection_indices, self._detect_crops([images[index] for index in detection_indices]), strict=True)
        return [crops[index] for index in range(len(images))]

    def _detect_crops(self, images: Sequence[Image.Image]) -> list[list[FaceCrop]]:
        return [
            [FaceCrop(face.crop, face.is_upright) for face in detections] for detections in self.detector.detect(images)
        ]

    def _list_hidden_images(self, records: Sequence[ImageRecord]) -> Iterator[tuple[SourceFile, Image.Image]]:
        for record in records:
            try:
                yield from zip(repeat(record.file), extract_hidden_images(record.data))
            except UnusableImageError as error:
                self.coverage.unsearched_files[record.file.name] = str(error)

    def _survey_hidden_images(self, records: Sequence[ImageRecord]) -> Iterator[Row]:
        for batch in batched(self._list_hidden_images(records), HIDDEN_IMAGE_BATCH_SIZE):
            for (file, image), crops in zip(batch, self._find_crops([image for _, image in batch]), strict=True):
                yield from self.index.append_faces(file, crops or _get_fallback_crops(image), image)

    def _read_original(self, file: SourceFile) -> bytes:
        """Return the encoded image that a row was aligned from."""
        try:
            return file.read()
        except UnusableImageError:
            raise self._make_missing_error(file) from None

    def _make_missing_error(self, file: SourceFile) -> StudyError:
        return StudyError(
            f"source image {file.name} was removed or corrupted after {self.faceset.directory} was imported; run again"
        )

    def _index_stored_crops(self, progress: Progress) -> Iterator[PendingRow]:
        """Index the face set, and yield the rows whose original has to be decoded too."""
        faceset, threads = self.faceset, self.detector.locator.runtime.threads
        originals, tasks = _list_originals(faceset, self.coverage.source), batched(range(len(faceset)), ROW_GROUP_SIZE)
        for stored in map_in_workers(partial(_load_stored_crops, faceset), tasks, threads):
            start, upright = progress.done, self.detector.check_upright(stored.pixels)
            self.index.set_row_features(start, upright, stored.details)
            for position, file in enumerate(islice(originals, len(upright))):
                data, thumbnail = self._read_original(file), stored.thumbnails[position]
                if is_crop := self.coverage.register_image(file.name, data) == stored.digests[position]:
                    self.index.set_row_thumbnails(start + position, thumbnail)
                if not (is_crop and upright[position] and stored.is_plain[position]):
                    loaded_file = replace(file, read=partial(bytes, data))
                    yield PendingRow(start + position, loaded_file, thumbnail, is_crop, upright[position])
            progress.advance(len(upright))

    def _survey_rows(self) -> Iterator[Row]:
        pending_rows, rows_to_read = tee(self._index_stored_crops(Progress("surveying", len(self.faceset))))
        for records in read_images((row.file for row in rows_to_read), self.pool, None):
            if missing := next((record.file for record in records if record.image is None), None):
                raise self._make_missing_error(missing)
            images, searched = [record.image for record in records if record.image], []
            thumbnails, rows = self.pool.map(make_thumbnail, images), islice(pending_rows, len(images))
            for row, image, thumbnail in zip(rows, images, thumbnails, strict=True):
                if not row.is_crop:
                    self.index.set_row_thumbnails(row.row_index, row.thumbnail, thumbnail)
                if not (row.is_crop and row.is_upright and _may_be_single_face(image)):
                    searched.append((row, image))
            for (row, _), crops in zip(searched, self._detect_crops([image for _, image in searched]), strict=True):
                yield from self.index.append_faces(row.file, _drop_stored_face(crops, row.thumbnail), None)
            yield from self._survey_hidden_images(records)

    def _survey_remaining_images(self) -> Iterator[Row]:
        files = self.coverage.list_remaining_images(set(self.faceset.table["name"]))
        for records in read_images(files, self.pool, None):
            decoded = [(record, record.image) for record in records if record.image]
            for record in records:
                if record.image is None:
                    self.coverage.add_unsearched_image(record.file, record.rejection_reason, is_decoded=False)
            for (record, image), crops in zip(decoded, self._find_crops([image for _, image in decoded]), strict=True):
                self.remaining_count += 1
                self.index.keys.append(hash_to_int(make_thumbnail(image).tobytes()))
                if crops:
                    self.coverage.searched_identities.add(record.file.identity or record.file.name)
                else:
                    self.coverage.add_unsearched_image(record.file, NO_FACE, is_decoded=True)
                yield from self.index.append_faces(record.file, crops or _get_fallback_crops(image), image)
            yield from self._survey_hidden_images([record for record, _ in decoded])

    def list_additional_faces(self) -> Iterator[Row]:
        """Survey the whole dataset, and yield one row per face that the face set lacks."""
        self.coverage.searched_identities.update(self.faceset.identities)
        yield from self._survey_rows()
        yield from self._survey_remaining_images()


def run_survey(
    source: Source | None, faceset: FaceSet, forgotten: Collection[str], locator: FaceLocator, output_directory: Path
) -> Summary:
    """Write the survey of `faceset` to `output_directory`, for `SurveyedFaces` to read.

    Args:
        source: The files that `faceset` was imported from, or None for a sampled set.
        faceset: The imported or sampled face set.
        forgotten: Digests of the names that `synthfaces forget` removed.
        locator: The face detector.
        output_directory: The survey's directory. It is created if necessary.

    Returns:
        The coverage counts.

    Raises:
        StudyError: If an image of `faceset` can no longer be read from `source`.
    """
    output_directory.mkdir(parents=True, exist_ok=True)
    coverage = SurveyCoverage(source, forgotten)
    with (output_directory / THUMBNAILS_FILE).open("wb") as file, ThreadPoolExecutor(locator.runtime.threads) as pool:
        index = FaceIndex(len(faceset), file)
        survey = DatasetSurvey(faceset, coverage, index, AllFacesDetector(locator, pool))
        write_faceset(output_directory / EXTRA_FACES_DIRECTORY, survey.list_additional_faces(), CROP_SIZE)
    names = [file.name for file in source.files if not is_file_forgotten(file, forgotten)] if source else []
    np.savez(
        output_directory / INDEX_FILE,
        owners=np.array(index.owners, np.int64),
        upright=np.array(index.upright, bool),
        details=np.array(index.details, np.float32).reshape(-1, DETAIL_LENGTH),
        keys=np.array([*index.keys, *map(get_name_key, coverage.undecodable_names)], np.int64),
        name_keys=np.array(list(map(get_name_key, [*names, *coverage.undecodable_names])), np.int64),
    )
    return coverage.save(len(faceset), survey.remaining_count, output_directory)
