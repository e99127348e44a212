"""Imports datasets and verification benchmarks as face sets."""

from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import batched
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from synthfaces.alignment.cropping import align_images
from synthfaces.alignment.detection import is_prealigned
from synthfaces.alignment.labels import assign_identities
from synthfaces.alignment.locator import FaceLocator
from synthfaces.alignment.settings import ImageSourceSettings, ImportSettings
from synthfaces.alignment.warp import get_template, warp_face
from synthfaces.core.errors import StudyError, UnusableImageError
from synthfaces.core.faceset import (
    GROUP_FIELD,
    NO_FACE,
    ROW_GROUP_SIZE,
    FaceSet,
    Rejections,
    Row,
    require_images,
    write_faceset,
)
from synthfaces.core.images import decode_image, encode_png
from synthfaces.core.progress import Progress
from synthfaces.core.shards import SINGLE_SHARD, Shard, map_with_prefetch
from synthfaces.core.tables import Summary, write_numeric_csv
from synthfaces.io.sources.datasets import open_source, read_source
from synthfaces.io.sources.files import Source, SourceFile, read_file, walk_directory
from synthfaces.io.sources.forgotten import is_file_forgotten
from synthfaces.io.sources.pairs import read_bin, read_pairs
from synthfaces.io.sources.protocols import (
    HELD_OUT_REASON,
    LANDMARK_COLUMNS,
    PairProtocol,
    build_held_out_protocol,
    read_ijb_protocol,
    select_held_out_identities,
)

TEMPLATE_FIELDS = [pa.field("template", pa.int64()), pa.field("media", pa.int64()), pa.field("weight", pa.float64())]


def import_dataset(
    path: Path,
    settings: ImportSettings,
    locator: FaceLocator,
    output_directory: Path,
    rejections_path: Path,
    shard: Shard = SINGLE_SHARD,
    forgotten: Collection[str] = (),
) -> Summary:
    """Align the images of a dataset, and write them as a face set.

    Args:
        path: The dataset, in any format that `read_source` supports.
        settings: The alignment and label settings.
        locator: The face detector.
        output_directory: Receives the face set.
        rejections_path: Receives a CSV table of the rejected files and the reasons.
        shard: The part of the files to import.
        forgotten: The digests of withdrawn identities, whose files are skipped.

    Returns:
        The image and rejection counts, and the name of the identity column.
    """
    source, rejections = assign_identities(read_source(path, settings.root), settings, locator, str(path)), Rejections()
    files = [file for file in shard.select_items(source.files) if not is_file_forgotten(file, forgotten)]
    held_out = select_held_out_identities(source, settings.hold_out, str(path))
    for file in files:
        if file.identity is None or file.identity in held_out:
            rejections.add(file.name, HELD_OUT_REASON if file.identity else "has no identity")
    files = [file for file in files if file.identity is not None and file.identity not in held_out]

    def iter_rows() -> Iterator[Row]:
        for record in align_images(files, is_prealigned(source, settings, locator), settings.size, locator):
            if record.encoded_crop is None:
                rejections.add(record.file.name, record.rejection_reason)
            else:
                file = record.file
                yield {"image": record.encoded_crop, "identity": file.identity, "name": file.name, "group": file.group}

    extra_fields = [GROUP_FIELD] if any(file.group for file in source.files) else []
    write_faceset(output_directory, iter_rows(), settings.size, extra_fields, source.is_labelled, source.identity_from)
    counts = rejections.write_report(output_directory, rejections_path) | {"identity_from": source.identity_from}
    return require_images(path, counts) if shard == SINGLE_SHARD else counts


def import_benchmark(
    path: Path,
    pairs_file: Path | None,
    settings: ImageSourceSettings,
    locator: FaceLocator,
    output_directory: Path,
    output_pairs_path: Path,
    rejections_path: Path,
    group_from: str | None = None,
) -> Summary:
    """Import a verification benchmark as a face set and a CSV table of pairs of its rows.

    `path` is the image source if `pairs_file` is given, and otherwise an insightface `.bin` file.

    Returns:
        The image, rejection, pair and fold counts.
    """
    source = open_source(path, settings.root, group_from=group_from) if pairs_file else Source([], is_packed=True)
    protocol = read_pairs(pairs_file, source.files) if pairs_file else read_bin(path)
    return _write_benchmark(
        path, source, protocol, settings, locator, output_directory, output_pairs_path, rejections_path
    )


def import_held_out(
    path: Path,
    settings: ImportSettings,
    forgotten: Collection[str],
    locator: FaceLocator,
    output_directory: Path,
    output_pairs_path: Path,
    rejections_path: Path,
) -> Summary:
    """Import a benchmark of the identities that `settings.hold_out` excludes from the dataset at `path`."""
    source = assign_identities(read_source(path, settings.root), settings, locator, str(path))
    protocol = build_held_out_protocol(source, settings.hold_out, forgotten, str(path))
    return _write_benchmark(
        path, source, protocol, settings, locator, output_directory, output_pairs_path, rejections_path
    )


def _write_benchmark(
    path: Path,
    source: Source,
    protocol: PairProtocol,
    settings: ImageSourceSettings,
    locator: FaceLocator,
    output_directory: Path,
    output_pairs_path: Path,
    rejections_path: Path,
) -> Summary:
    """Write the images and pairs of `protocol`. An image without a detection is cropped at the median landmarks."""
    pairs, rejections = protocol.pairs, Rejections()
    files = list(dict.fromkeys(file for pair in pairs for file in (pair.first, pair.second)))
    aligned = is_prealigned(Source(files, is_packed=source.is_packed), settings, locator)

    def make_row(file: SourceFile, crop: bytes) -> Row:
        return {"image": crop, "identity": file.identity or file.name, "name": file.name}

    def iter_rows() -> Iterator[Row]:
        relative_landmarks, undetected = [], []
        for record in align_images(files, aligned, settings.size, locator):
            if record.face is not None and record.image_size is not None:
                relative_landmarks.append(record.face.landmarks / record.image_size)
            if record.encoded_crop is not None:
                yield make_row(record.file, record.encoded_crop)
            elif record.rejection_reason == NO_FACE:
                undetected.append(record.file)
            else:
                rejections.add(record.file.name, f"{record.rejection_reason}; its pairs count as non-matches")
        median_landmarks = np.median(relative_landmarks, axis=0) if relative_landmarks else get_template(112) / 112
        for file in undetected:
            rejections.add(file.name, f"{NO_FACE}; cropped where the other photos have theirs")
            image = decode_image(file.read())
            yield make_row(file, encode_png(warp_face(image, median_landmarks * image.size, settings.size)))

    if not write_faceset(output_directory, iter_rows(), settings.size):
        raise StudyError(f"{path} has no usable image ({'; '.join(rejections.reasons)})")
    # A rejected image gets the row index -1.
    get_row_indices = pd.Index(FaceSet(output_directory).table["name"]).get_indexer
    table = {
        "first": get_row_indices(pd.Index([pair.first.name for pair in pairs])),
        "second": get_row_indices(pd.Index([pair.second.name for pair in pairs])),
        "same": [pair.is_mated for pair in pairs],
        "fold": protocol.fold_indices,
    }
    if any(file.group for file in files):
        table["group"] = [pair.first.group if pair.first.group == pair.second.group else None for pair in pairs]
    pd.DataFrame(table).to_csv(output_pairs_path, index=False)
    counts = rejections.write_report(output_directory, rejections_path)
    return counts | {"pairs": len(pairs), "folds": protocol.fold_count}


def import_templates(
    directory: Path, size: int, threads: int, output_directory: Path, output_pairs_path: Path, rejections_path: Path
) -> Summary:
    """Import IJB-B or IJB-C in insightface's layout, aligned by the supplied landmarks.

    Returns:
        The image, rejection and pair counts.
    """
    (faces, pairs), crop_directory, rejections = read_ijb_protocol(directory), directory / "loose_crop", Rejections()
    files = dict(walk_directory(crop_directory)) if crop_directory.is_dir() else {}
    if missing := [name for name in faces["name"] if name not in files]:
        raise StudyError(f"{crop_directory} lacks {len(missing):,} of the listed images, such as {missing[0]}")
    records = faces.drop(columns=LANDMARK_COLUMNS).to_dict("records")
    landmarks = faces[LANDMARK_COLUMNS].to_numpy().reshape(-1, 5, 2)

    def align_row(index: int) -> Row | None:
        face = {str(key): value for key, value in records[index].items()}
        try:
            if not np.ptp(landmarks[index], axis=0).any():
                raise UnusableImageError("its landmarks are all in one place")
            crop = warp_face(decode_image(read_file(files[face["name"]])), landmarks[index], size)
        except UnusableImageError as error:
            rejections.add(face["name"], f"{error}; left out of its template")
            return None
        return face | {"image": encode_png(crop), "identity": str(face["template"])}

    def iter_rows() -> Iterator[Row]:
        progress = Progress("aligning", len(faces))
        with ThreadPoolExecutor(threads) as pool:
            for batch in map_with_prefetch(pool, align_row, batched(range(len(faces)), ROW_GROUP_SIZE)):
                yield from filter(None, batch)
                progress.advance(len(batch))

    write_faceset(output_directory, iter_rows(), size, TEMPLATE_FIELDS)
    write_numeric_csv(output_pairs_path, pairs)
    counts = require_images(directory, rejections.write_report(output_directory, rejections_path))
    return counts | {"pairs": len(pairs), "folds": None}
