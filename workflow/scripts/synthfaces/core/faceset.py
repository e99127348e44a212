"""A face set: aligned images with one table row each, stored as Parquet shards, and its list of rejected images."""

import json
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from synthfaces.core.errors import StudyError
from synthfaces.core.formats import METADATA_KEY, check_format, make_format_header
from synthfaces.core.shards import SINGLE_SHARD, Shard
from synthfaces.core.tables import Summary, write_csv

FORMAT_VERSION = 1
KIND = "face set"
NO_FACE = "no face found"

# A reader holds one row group in memory.
ROW_GROUP_SIZE = 256
ROW_GROUP_BYTES = 32 << 20
ROW_GROUPS_PER_SHARD = 64

# The column type and the metadata by which Hugging Face's `datasets` recognises a column of images.
IMAGE_TYPE = pa.struct([("bytes", pa.binary()), ("path", pa.string())])
HUGGING_FACE_METADATA = json.dumps({"info": {"features": {"image": {"_type": "Image"}}}})
# Base images and mates also store the generator's uncropped output and its latents.
FULL_IMAGE_FIELD = pa.field("full", pa.binary())
LATENT_FIELDS = [pa.field(space, pa.list_(pa.float32())) for space in ("z", "w")]
GROUP_FIELD = pa.field("group", pa.string())
LARGE_COLUMNS = ("image", "full", "z", "w")

Row = dict[str, Any]


def _split_into_row_groups(rows: Iterable[Row]) -> Iterator[list[Row]]:
    row_group, byte_count = [], 0
    for row in rows:
        row_group.append(row | {"image": {"bytes": row["image"]}})
        byte_count += len(row["image"]) + len(row.get("full", b""))
        if len(row_group) == ROW_GROUP_SIZE or byte_count > ROW_GROUP_BYTES:
            yield row_group
            row_group, byte_count = [], 0
    if row_group:
        yield row_group


def write_faceset(
    directory: Path,
    rows: Iterable[Row],
    size: int,
    extra_fields: Sequence[pa.Field] = (),
    labelled: bool = True,
    identity_from: str | None = None,
) -> int:
    """Write a face set, and return its row count.

    Args:
        directory: The output directory. It is created if necessary.
        rows: Dicts with `image` (encoded bytes), `identity`, `name` and a value for each of `extra_fields`.
        size: The side of the crops in pixels.
        labelled: False if each image is its own identity only because the source has no labels.
        identity_from: The source column that the identities come from, for an imported set.
    """
    header = make_format_header(KIND, FORMAT_VERSION) | {"size": size, "labelled": labelled}
    header |= {"identity_from": identity_from} if identity_from else {}
    schema = pa.schema(
        [("image", IMAGE_TYPE), ("identity", pa.string()), ("name", pa.string()), *extra_fields],
        {METADATA_KEY: json.dumps(header), "huggingface": HUGGING_FACE_METADATA},
    )
    directory.mkdir(parents=True, exist_ok=True)

    def open_shard(index: int) -> pq.ParquetWriter:
        path = directory / f"part-{index:05d}.parquet"
        return pq.ParquetWriter(path, schema, use_dictionary=["identity"], write_statistics=["identity"])

    row_count, writer = 0, open_shard(0)
    try:
        for index, row_group in enumerate(_split_into_row_groups(rows)):
            if index and index % ROW_GROUPS_PER_SHARD == 0:
                writer.close()
                writer = open_shard(index // ROW_GROUPS_PER_SHARD)
            writer.write_table(pa.Table.from_pylist(row_group, schema))
            row_count += len(row_group)
    finally:
        writer.close()
    return row_count


class RowGroup(NamedTuple):
    """A Parquet row group that holds the rows `start` to `end` (exclusive) of a face set."""

    shard: Path
    row_group_index: int
    start: int
    end: int

    def read(self, columns: list[str] | None) -> pa.Table:
        with pq.ParquetFile(self.shard) as file:
            return file.read_row_group(self.row_group_index, columns, use_threads=False)


class FaceSet:
    """Reads a stored face set lazily.

    Args:
        directory: The directory of Parquet shards, or a single shard.

    Attributes:
        size: The side of the crops in pixels.
        is_labelled: If False, each image is its own identity, although two may show the same person.
        identity_from: The source column that the identities come from, for an imported set.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.shards = [directory] if directory.is_file() else sorted(directory.glob("[!.]*.parquet"))
        if not self.shards:
            raise StudyError(f"{directory} is not a face set: it has no Parquet file")
        self.row_groups: list[RowGroup] = []
        for shard in self.shards:
            try:
                footer = pq.read_metadata(shard)
            except (pa.ArrowException, OSError) as error:
                raise StudyError(f"{shard} is a damaged or incomplete Parquet file") from error
            header = check_format(shard, (footer.metadata or {}).get(METADATA_KEY.encode()), KIND, FORMAT_VERSION)
            for index in range(footer.num_row_groups):
                self.row_groups.append(RowGroup(shard, index, len(self), len(self) + footer.row_group(index).num_rows))
        self.schema = pq.read_schema(self.shards[0])
        self.size: int = header["size"]
        self.is_labelled: bool = header["labelled"]
        self.identity_from: str | None = header.get("identity_from")
        self._cached_images: tuple[RowGroup, pa.Array] | None = None

    def __len__(self) -> int:
        return self.row_groups[-1].end if self.row_groups else 0

    @cached_property
    def table(self) -> pd.DataFrame:
        """Every column except the images and the latents."""
        return self.read_columns([name for name in self.schema.names if name not in LARGE_COLUMNS]).to_pandas()

    @cached_property
    def identities(self) -> list[str]:
        """The distinct identities, sorted."""
        return sorted(self.table["identity"].unique())

    @cached_property
    def labels(self) -> np.ndarray:
        """Each row's index in `identities`: int64 of shape (N,)."""
        return pd.Index(self.identities).get_indexer(pd.Index(self.table["identity"])).astype(np.int64)

    def read_columns(self, names: list[str]) -> pa.Table:
        """Read the columns `names` of all rows."""
        return pa.concat_tables(pq.read_table(shard, columns=names) for shard in self.shards)

    def read_latents(self, space: str) -> np.ndarray:
        """Read the latents of `space` ("z" or "w") as float32 of shape (N, D)."""
        return self.read_columns([space])[space].combine_chunks().flatten().to_numpy().reshape(len(self), -1)

    def read_image(self, row: int) -> bytes:
        """Read the encoded crop at index `row`. The last row group is cached, so ascending order is fastest."""
        row_group = self.row_groups[bisect_right(self.row_groups, row, key=lambda row_group: row_group.end)]
        if self._cached_images is None or self._cached_images[0] != row_group:
            self._cached_images = row_group, row_group.read(["image"])["image"].combine_chunks().field("bytes")
        return self._cached_images[1][row - row_group.start].as_py()

    def iter_rows(self, row_mask: np.ndarray | None = None, columns: list[str] | None = None) -> Iterator[Row]:
        """Yield rows in order, in the form that `write_faceset` takes.

        Args:
            row_mask: bool of shape (N,). None selects all rows.
            columns: The columns to read. None reads all.
        """
        for group in self.row_groups:
            mask = np.ones(group.end - group.start, bool) if row_mask is None else row_mask[group.start : group.end]
            for row in group.read(columns).filter(mask).to_pylist() if mask.any() else ():
                yield row | {"image": row["image"]["bytes"]} if "image" in row else row

    def iter_encoded(self, row_mask: np.ndarray | None = None, column: str = "image") -> Iterator[bytes]:
        """Yield the encoded images in `column` ("image" or "full") of the rows in `row_mask`."""
        return (row[column] for row in self.iter_rows(row_mask, [column]))

    def crops(self, threads: int, size: int | None = None, shard: Shard = SINGLE_SHARD) -> Iterator[np.ndarray]:
        """Yield the decoded crops of `shard` in row order, as uint8 batches of shape (B, size, size, 3)."""
        # Many jobs read face sets without torch.
        from synthfaces.core.crops import iter_host_crops

        return iter_host_crops(self.read_image, shard.get_rows(len(self)), size or self.size, threads)

    def get_shard_mask(self, shard: Shard) -> np.ndarray:
        """Return the rows of `shard` as bool of shape (N,)."""
        rows, indices = shard.get_rows(len(self)), np.arange(len(self))
        return (rows.start <= indices) & (indices < rows.stop)

    def write_subset(self, row_mask: np.ndarray, output_directory: Path) -> None:
        """Write the rows in `row_mask` (bool of shape (N,)) as a new face set with the same columns."""
        rows, extra_fields = self.iter_rows(row_mask), list(self.schema)[3:]
        write_faceset(output_directory, rows, self.size, extra_fields, self.is_labelled, self.identity_from)


class Rejections:
    """Collects the name and the reason of each image that is left out of a face set."""

    def __init__(self) -> None:
        self.entries: list[tuple[str, str]] = []

    def add(self, name: str, reason: str) -> None:
        self.entries.append((name, reason))

    @property
    def reasons(self) -> dict[str, int]:
        """The image count per reason, in descending order."""
        return dict(Counter(reason for _, reason in self.entries).most_common())

    def write_report(self, faceset_directory: Path, rejections_path: Path) -> Summary:
        """Write the rejections as CSV, and return `count_faceset` of the finished face set."""
        write_csv(rejections_path, pd.DataFrame(sorted(self.entries), columns=["name", "reason"]))
        return count_faceset(faceset_directory, self.reasons)


def count_faceset(directory: Path, reasons: dict[str, int]) -> Summary:
    """Return the counts of `identities` (None if unlabelled), `images` and `rejected` images, with `reasons`."""
    faceset = FaceSet(directory)
    identity_count = len(faceset.identities) if faceset.is_labelled else None
    return {"identities": identity_count, "images": len(faceset), "rejected": sum(reasons.values()), "reasons": reasons}


def require_images(source: str | Path, counts: Summary) -> Summary:
    """Return `counts`, or raise a StudyError with the rejection reasons if `source` gave no image."""
    if not counts["images"]:
        causes = "; ".join(f"{reason}: {count}" for reason, count in counts["reasons"].items())
        raise StudyError(f"{source} has no usable image ({causes or 'it has no files'})")
    return counts
