"""Writes a face set in resumable chunks, and merges the outputs of chunks and shards."""

import csv
import os
import re
import shutil
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

from synthfaces.core.errors import StudyError
from synthfaces.core.faceset import FaceSet, count_faceset
from synthfaces.core.progress import Progress, log
from synthfaces.core.shards import Shard
from synthfaces.core.tables import Summary, read_summary, write_summary

CHUNK_IMAGES = 8192
# The directory name of a finished or partial chunk, or of a block of candidate identities.
CHUNK_NAME = re.compile(r"\.?\d+(of|-)\d+(-kept)?")
# Summary entries that are added up across shards.
ADDITIVE_COUNTS = {"first_draws", "first_faces", "walks_at_step_limit"}


def link_or_copy(source: str | Path, target: str | Path) -> None:
    """Create `target` as a hard link to `source`, or as a copy on a file system without hard links."""
    try:
        Path(target).hardlink_to(source)
    except OSError:
        shutil.copyfile(source, target)


def join_facesets(directories: Sequence[Path], output_directory: Path) -> None:
    """Concatenate face sets by linking their Parquet files into `output_directory`."""
    output_directory.mkdir(parents=True, exist_ok=True)
    facesets = list(map(FaceSet, directories))
    files = [file for faceset in list(filter(len, facesets)) or facesets[:1] for file in faceset.shards]
    for index, file in enumerate(files):
        link_or_copy(file, output_directory / f"part-{index:05d}.parquet")


def join_rejection_lists(paths: Sequence[Path], output_path: Path) -> None:
    """Concatenate CSV files that share a header, and sort their rows."""
    rows = []
    for path in paths:
        with path.open(newline="", encoding="utf-8") as file:
            header, *entries = csv.reader(file)
        rows += entries
    pd.DataFrame(sorted(rows), columns=header).to_csv(output_path, index=False)


def gather_facesets(
    directories: Sequence[Path],
    summaries: Sequence[Summary],
    rejection_paths: Sequence[Path],
    output_directory: Path,
    rejections_path: Path,
) -> Summary:
    """Merge the face sets, summaries and rejection lists of all shards. Return the merged summary."""
    if len(columns := {summary.get("identity_from") for summary in summaries}) > 1:
        raise StudyError(f"the shards of {output_directory} disagree on its identities, {columns}; set identity_from")
    join_facesets(directories, output_directory)
    join_rejection_lists(rejection_paths, rejections_path)

    reasons = sum((Counter(summary["reasons"]) for summary in summaries), Counter[str]())
    merged = summaries[0] | count_faceset(output_directory, dict(reasons.most_common()))
    for key in ADDITIVE_COUNTS & merged.keys():
        merged[key] = sum(summary[key] for summary in summaries)
    if "missed_targets" in merged:
        merged["missed_targets"] = [miss for summary in summaries for miss in summary["missed_targets"]]
    return merged


def gather_rows(paths: Sequence[Path], output_path: Path) -> None:
    """Concatenate Parquet tables, or `.npy` arrays along their first axis with one shard in memory at a time."""
    if output_path.suffix == ".parquet":
        pd.concat(map(pd.read_parquet, paths), ignore_index=True).to_parquet(output_path)
        return
    arrays = [np.load(path, mmap_mode="r") for path in paths]
    shape = (sum(map(len, arrays)), *arrays[0].shape[1:])
    header = np.lib.format.header_data_from_array_1_0(arrays[0]) | {"shape": shape}
    with output_path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        for path in paths:
            file.write(np.load(path).tobytes())


def write_chunk(directory: Path, write_files: Callable[[Path], None]) -> Path:
    """Create `directory` atomically with `write_files`, unless it exists. Return `directory`."""
    if not directory.exists():
        shutil.rmtree(staging := directory.with_name(f".{directory.name}"), ignore_errors=True)
        staging.mkdir()
        write_files(staging)
        for path in filter(Path.is_file, staging.rglob("*")):
            with path.open("rb") as file:
                os.fsync(file.fileno())
        staging.rename(directory)
    return directory


def _remove_chunks(directory: Path) -> None:
    """Delete the chunks in `directory`, and then `directory` itself unless it holds anything else."""
    for chunk in directory.glob("*/"):
        if CHUNK_NAME.fullmatch(chunk.name):
            shutil.rmtree(chunk)
    with suppress(OSError):
        directory.rmdir()


@dataclass(frozen=True)
class ChunkStore:
    """Keeps the finished chunks of one job, so that a killed job loses only the chunk in progress.

    Attributes:
        directory: The job's scratch directory, outside its outputs. If None, no chunk outlives the job.
        key: A hash of all settings and inputs that determine the images. Chunks under another key are deleted.
    """

    directory: Path | None = None
    key: str = ""

    @contextmanager
    def open_directory(self, output_directory: Path) -> Iterator[Path]:
        """Yield the directory for the chunks of `output_directory`, and delete them if the block succeeds."""
        if self.directory is None:
            output_directory.parent.mkdir(parents=True, exist_ok=True)
            with TemporaryDirectory(dir=output_directory.parent) as temporary_directory:
                yield Path(temporary_directory)
            return
        (current := self.directory / self.key).mkdir(parents=True, exist_ok=True)
        for outdated in set(self.directory.glob("*/")) - {current}:
            _remove_chunks(outdated)
        if finished := list(current.glob("[!.]*")):
            log.info("resuming after %d finished chunks in %s", len(finished), current)
        yield current
        _remove_chunks(current)
        with suppress(OSError):
            self.directory.rmdir()

    def write_in_chunks(
        self,
        write_shard: Callable[[Path, Path, Shard], Summary],
        image_count: int,
        output_directory: Path,
        rejections_path: Path,
        shard: Shard,
    ) -> Summary:
        """Write `shard` of a face set as smaller shards of about CHUNK_IMAGES images, and merge them.

        Args:
            write_shard: Takes an output directory, a rejection list's path and any shard, and writes that shard.
            image_count: The approximate number of images across all shards.
        """
        chunk_count = -(-image_count // (shard.shard_count * CHUNK_IMAGES))
        if chunk_count <= 1:
            return write_shard(output_directory, rejections_path, shard)
        progress, chunks = Progress("sampling", chunk_count, "chunks"), []
        with self.open_directory(output_directory) as directory:
            for index in range(chunk_count):
                part = Shard(shard.shard_index * chunk_count + index, shard.shard_count * chunk_count)

                def write_files(chunk: Path, part: Shard = part) -> None:
                    write_summary(chunk / "summary.json", write_shard(chunk / "faces", chunk / "rejected.csv", part))

                chunks.append(write_chunk(directory / f"{part.shard_index + 1}of{part.shard_count}", write_files))
                progress.advance(1)
            summaries = [read_summary(chunk / "summary.json") for chunk in chunks]
            facesets, rejection_paths = ([chunk / name for chunk in chunks] for name in ("faces", "rejected.csv"))
            return gather_facesets(facesets, summaries, rejection_paths, output_directory, rejections_path)


TEMPORARY_CHUNK_STORE = ChunkStore()
