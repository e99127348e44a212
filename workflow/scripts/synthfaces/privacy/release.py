"""Exports the images that passed the gate, with names and metadata that do not reveal where an identity came from."""

import hashlib
import pickle
import shutil
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import batched, chain, pairwise
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from synthfaces.core.faceset import ROW_GROUP_SIZE, FaceSet, write_faceset
from synthfaces.core.hashing import derive_seed
from synthfaces.core.images import decode_image, encode_png, read_dimensions, resize_image
from synthfaces.core.progress import Progress
from synthfaces.core.shards import map_with_prefetch
from synthfaces.core.tables import Summary, write_csv
from synthfaces.io.sources.packs import write_recordio
from synthfaces.io.sources.protocols import draw_pairs
from synthfaces.privacy.settings import ReleaseSettings

# Samplers name a mate after its edit size, as in `yaw-15`, or after its walk and step, as in `pc2+7` and `mix0-7`.
MATE_NAME_PATTERN = r"/(?P<edit>[a-z]+(?P<walk>\d*))(?P<sign>[+-])[^/]*$"
# The allowlist of released columns, so that no new column of a face set, such as its parent class, is exported.
ROLE_COLUMNS = ["role", "edit", "size", "target"]
MEASURE_COLUMNS = ["yaw", "pitch", "roll", "eye_distance", "smile", "luminance", "uniformity", "illumination", "age"]
AGE_BAND_EDGES = [0, 18, 30, 45, 60]

# arcface_torch's networks take no other size, and its loader does not resize.
PACKED_SIZE = 112
# The paths of each released identity's images, sorted by image number.
PathGroups = list[list[Path]]


def get_mate_roles(faceset: FaceSet) -> pd.DataFrame:
    """Return each row's `role`, `edit`, `size` and `target`.

    A mated set also gets `image_number`, which starts at 1 and denotes the same edit in every identity.
    """
    table = faceset.table
    if "distance" not in table:
        role = "base" if "stream" in table else "sample"
        return pd.DataFrame({"role": role, "edit": None, "size": np.nan, "target": np.nan}, table.index)
    is_mate, parsed = table["distance"] != 0, table["name"].str.extract(MATE_NAME_PATTERN)
    roles = pd.DataFrame(
        {
            "role": np.where(is_mate, "mate", "base"),
            "edit": parsed["edit"].where(is_mate),
            "size": table["distance"],
            "target": table.get("target", np.nan),
        }
    )
    # Walks differ in length, so their steps are ranked in each direction from the base image.
    step = table["distance"].abs().groupby([table["identity"], parsed["edit"], parsed["sign"]]).rank(method="first")
    amount = (step * np.sign(table["distance"])).where(parsed["walk"] != "", roles["target"].fillna(roles["size"]))
    keys = [is_mate, parsed["walk"].str.len().fillna(0), roles["edit"].fillna(""), amount.fillna(0)]
    return roles.assign(image_number=roles.groupby(keys).ngroup() + 1)


def _number_identities(faceset: FaceSet, passed: np.ndarray) -> dict[int, int]:
    """Number the identities by the digest of their images. A seeded shuffle could be inverted from the card's seed."""
    digests: dict[int, bytes] = {}
    for label, image in zip(faceset.labels[passed].tolist(), faceset.iter_encoded(passed), strict=True):
        digests[label] = hashlib.sha256(digests.get(label, b"") + image).digest()
    return {label: position for position, label in enumerate(sorted(digests, key=digests.__getitem__))}


def assign_release_names(faceset: FaceSet, passed: np.ndarray) -> pd.DataFrame:
    """Return the released `identity`, image `number` and file `name` of each row in `passed`, indexed by row."""
    identity = pd.Series(faceset.labels[passed], np.flatnonzero(passed)).map(_number_identities(faceset, passed))
    roles = get_mate_roles(faceset)
    number = roles["image_number"][passed] if "image_number" in roles else identity.groupby(identity).cumcount() + 1
    names = [f"{label:06d}/{label:06d}_{index:04d}.png" for label, index in zip(identity, number, strict=True)]
    return pd.DataFrame({"identity": identity, "number": number, "name": names}).sort_values(["identity", "number"])


def build_image_metadata(faceset: FaceSet, measures: pd.DataFrame, qualities: Mapping[str, np.ndarray]) -> pd.DataFrame:
    """Build the released metadata columns, with one row per row of `faceset`.

    Args:
        faceset: The face set to release.
        measures: Per-image measures, joined on `name`. They may be those of the set before its filter.
        qualities: One score per row of `faceset`, by the name of the quality algorithm.
    """
    measured = measures.drop_duplicates("name").set_index("name").reindex(faceset.table["name"])[MEASURE_COLUMNS]
    table = get_mate_roles(faceset)[ROLE_COLUMNS].join(measured.reset_index(drop=True))
    table = table.assign(**{f"quality_{name}": scores for name, scores in qualities.items()})
    return table.astype({"size": float, "target": float, "role": "str", "edit": "str"}).round(5)


def summarise_demographics(identities: pd.Series, ages: pd.Series, groups: pd.Series | None) -> list[Summary]:
    """Count the identities and images in each age band and group. An identity has the median age of its images."""
    bands = [f"{low} to {high - 1}" for low, high in pairwise(AGE_BAND_EDGES)]
    medians = ages.groupby(identities).transform("median").round().clip(lower=0)
    age_bands = pd.cut(
        medians, [*AGE_BAND_EDGES, np.inf], right=False, labels=[*bands, f"{AGE_BAND_EDGES[-1]} or more"]
    )
    return [
        {
            "by": attribute,
            "group": "unknown" if pd.isna(name) else name,
            "identities": members.nunique(),
            "images": len(members),
        }
        for attribute, values in (("age", age_bands), ("group", groups))
        if values is not None and values.notna().any()
        for name, members in identities.groupby(values, dropna=False, observed=True)
    ]


def _plan_paths(names: pd.DataFrame, directory: Path) -> tuple[PathGroups, list[Path]]:
    """Return the output paths grouped by identity, and the same paths in the order of the face set's rows."""
    path_groups: PathGroups = [[] for _ in range(names["identity"].nunique())]
    for identity, name in zip(names["identity"], names["name"], strict=True):
        path_groups[identity].append(directory / name)
    return path_groups, [directory / name for name in names["name"].sort_index()]


def _write_images(
    images: Iterable[bytes],
    path_groups: PathGroups,
    row_paths: list[Path],
    directory: Path,
    threads: int,
    size: int | None,
) -> None:
    def get_output_path(path: Path) -> Path:
        return directory / path.parent.name / path.name

    def touch_files() -> None:
        """Touch the files in release order, since their timestamps would reveal the original order."""
        for path in map(get_output_path, chain.from_iterable(path_groups)):
            path.parent.mkdir(exist_ok=True)
            path.touch()

    def write_image(item: tuple[Path, bytes]) -> None:
        path, data = item
        # Re-encoding strips the metadata of an imported file.
        get_output_path(path).write_bytes(encode_png(resize_image(decode_image(data), size)) if size else data)

    directory.mkdir()
    touch_files()
    progress = Progress("releasing", len(row_paths))
    with ThreadPoolExecutor(threads) as pool:
        for written in map_with_prefetch(pool, write_image, batched(zip(row_paths, images, strict=True), 64)):
            progress.advance(len(written))
    touch_files()


def _read_packed_image(path: Path) -> bytes:
    data = path.read_bytes()
    if read_dimensions(data) == (PACKED_SIZE, PACKED_SIZE):
        return data
    return encode_png(resize_image(decode_image(data), PACKED_SIZE))


def _write_verification(path_groups: PathGroups, directory: Path, seed: int) -> bool:
    """Write `pairs.txt` and `verification.bin`. Return False if there are too few images to draw pairs."""
    pairs, fold_count = draw_pairs(list(map(len, path_groups)), np.random.default_rng(derive_seed(seed, "pairs")))
    if not pairs:
        return False
    lines = [f"{fold_count}\t{len(pairs) // fold_count // 2}"]
    for pair in pairs:
        # The image numbers of a mated set have gaps where an edit is missing, so they are parsed from the file names.
        (a, i), (b, j) = (path_groups[identity][image].stem.split("_") for identity, image in pair)
        lines.append(f"{a}\t{int(i)}\t{int(j)}" if a == b else f"{a}\t{int(i)}\t{b}\t{int(j)}")
    (directory / "pairs.txt").write_text("\n".join([*lines, ""]))
    images = [_read_packed_image(path_groups[identity][image]) for pair in pairs for identity, image in pair]
    is_mated = [a == b for (a, _), (b, _) in pairs]
    (directory / "verification.bin").write_bytes(pickle.dumps((images, is_mated), protocol=4))
    return True


def _write_parquet(metadata: pd.DataFrame, size: int, directory: Path) -> None:
    table = pa.Table.from_pandas(metadata, preserve_index=False)
    rows = (
        row | {"image": (directory / "images" / row["name"]).read_bytes()}
        for batch in table.to_batches(ROW_GROUP_SIZE)
        for row in batch.to_pylist()
    )
    write_faceset(directory / "parquet", rows, size, list(table.schema)[2:])


def write_release(
    faceset: FaceSet,
    passed: np.ndarray,
    settings: ReleaseSettings,
    seed: int,
    threads: int,
    directory: Path,
    image_metadata: pd.DataFrame | None = None,
) -> Summary:
    """Replace `directory` with a release of the rows of `faceset` that passed the gate.

    Args:
        faceset: The gated face set, with N rows.
        passed: A mask of the rows to release, bool (N,).
        settings: The additional formats and the licence.
        seed: The seed of the verification pairs.
        threads: The number of threads that encode images.
        directory: The output directory. Its previous content is deleted.
        image_metadata: Additional metadata columns, indexed by face set row.

    Returns:
        The identity and image counts, the image size, the licence, and the formats written and omitted.
    """
    if directory.exists():
        shutil.rmtree(directory)
    directory.mkdir(parents=True)
    names = assign_release_names(faceset, passed)
    path_groups, row_paths = _plan_paths(names, directory / "images")
    _write_images(faceset.iter_encoded(passed), path_groups, row_paths, directory / "images", threads, faceset.size)
    metadata = pd.DataFrame({"identity": names["identity"].map("{:06d}".format), "name": names["name"]}, dtype="str")
    metadata = metadata if image_metadata is None else metadata.join(image_metadata)
    csv_table = metadata.rename(columns={"name": "file_name"}).assign(file_name="images/" + metadata["name"])
    write_csv(directory / "metadata.csv", csv_table)
    formats = []
    if path_groups and "full_size" in settings.formats and "full" in faceset.schema.names:
        _write_images(
            faceset.iter_encoded(passed, "full"), path_groups, row_paths, directory / "full_size", threads, None
        )
        formats.append("full_size")
    if path_groups and "recordio" in settings.formats:
        write_recordio(directory / "recordio", [map(_read_packed_image, paths) for paths in path_groups], PACKED_SIZE)
        formats.append("recordio")
    if "verification" in settings.formats and _write_verification(path_groups, directory, seed):
        formats.append("verification")
    if path_groups and "parquet" in settings.formats:
        _write_parquet(metadata, faceset.size, directory)
        formats.append("parquet")
    return {
        "identities": len(path_groups),
        "images": sum(map(len, path_groups)),
        "size": faceset.size,
        "formats": formats,
        "formats_left_out": [name for name in settings.formats if name not in formats],
        "licence": settings.licence,
    }
