"""Mated sets: selects the base images, and writes them together with their mates."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import batched
from pathlib import Path

import numpy as np
import pyarrow as pa
from PIL import Image

from synthfaces.core.errors import StudyError
from synthfaces.core.faceset import FULL_IMAGE_FIELD, FaceSet, Rejections, Row, write_faceset
from synthfaces.core.hashing import derive_seed
from synthfaces.core.images import encode_png
from synthfaces.core.progress import Progress, log
from synthfaces.core.shards import Shard
from synthfaces.evaluation.embeddings import LabelledEmbeddings, load_labelled_embeddings
from synthfaces.evaluation.error_rates import has_enough_impostors
from synthfaces.evaluation.separability import count_distinct_pairs, sample_impostor_scores
from synthfaces.methods import Job, Summary
from synthfaces.methods.samplers.settings import MatedDataset

# A base image has the distance 0 and no guide score.
MATE_FIELDS = [
    FULL_IMAGE_FIELD,
    pa.field("w", pa.list_(pa.float32())),
    pa.field("distance", pa.float32()),
    pa.field("guide_score", pa.float32()),
]
# The requested value of the edited attribute.
TARGET_FIELD = pa.field("target", pa.float64())
BLOCK_SIZE = 512


@dataclass
class Mate:
    """An image whose latent `w` is at `distance` from that of its base image. `label` is its file stem."""

    label: str
    w: np.ndarray
    distance: float
    image: Image.Image
    crop: Image.Image
    guide_score: float | None = None
    target: float | None = None


@dataclass
class MateResults:
    """The mates of one base image, and (label, reason) for each mate that failed."""

    mates: list[Mate] = field(default_factory=list)
    failures: list[tuple[str, str]] = field(default_factory=list)


def estimate_nonmated_threshold(reference: LabelledEmbeddings, fmr: float, seed: int) -> float:
    """Return the cosine threshold at which the non-mated pairs of `reference` match at the rate `fmr`."""
    comparisons = sample_impostor_scores(*reference, np.random.default_rng(derive_seed(seed, "apart")))
    if not has_enough_impostors(pair_count := count_distinct_pairs(comparisons, len(comparisons)), fmr):
        raise StudyError(f"the reference set has {pair_count} non-mated pairs, too few to set apart_fmr={fmr}")
    return float(np.quantile(comparisons.score, 1 - fmr))


def select_distinct_rows(embeddings: np.ndarray, threshold: float, max_count: int | None) -> np.ndarray:
    """Greedily select, in order, the rows that score below `threshold` against all rows selected before.

    Args:
        embeddings: Unit embeddings (N, D).
        threshold: The cosine at which two rows match.
        max_count: The maximum number of rows to select, or None for no limit.

    Returns:
        The int64 row indices, in ascending order.
    """
    selected: list[int] = []
    for start in range(0, len(embeddings), BLOCK_SIZE):
        block = embeddings[start : start + BLOCK_SIZE]
        is_distinct, matches = (block @ embeddings[selected].T < threshold).all(axis=1), block @ block.T >= threshold
        for index in range(len(block)):
            if is_distinct[index]:
                selected.append(start + index)
                is_distinct &= ~matches[index]
        if max_count and len(selected) >= max_count:
            break
    return np.array(selected[:max_count], np.int64)


def select_base_rows(job: Job, settings: MatedDataset) -> np.ndarray | None:
    """Return the indices of the base images that do not match each other under `settings.apart`, if that is set."""
    if not settings.apart:
        return None
    reference = load_labelled_embeddings(job.inputs("strangers"), job.inputs("strangers_embeddings"))
    threshold = estimate_nonmated_threshold(reference, settings.apart_fmr, job.seed)
    embeddings = job.load_array("base_embeddings")
    rows = select_distinct_rows(embeddings, threshold, settings.identities)
    if len(rows) < min(len(embeddings), settings.identities or len(embeddings)):
        log.warning("only %d of the %d base images are apart from each other", len(rows), len(embeddings))
    return rows


def write_mated_set(
    base: FaceSet,
    base_rows: np.ndarray,
    create_mates: Callable[[Sequence[Row]], list[MateResults]],
    batch_size: int,
    threads: int,
    output_directory: Path,
    rejections_path: Path,
    shard: Shard,
    extra_fields: Sequence[pa.Field] = (),
) -> Summary:
    """Write base images, each followed by its mates, as a face set, and return its summary.

    Args:
        base: The base images, with their latents.
        base_rows: The indices of the base images that get mates, over all shards.
        create_mates: Returns one result for each row of a batch of base images.
        batch_size: The number of base images per call of `create_mates`.
        threads: The number of threads that encode images.
        output_directory: Receives the face set.
        rejections_path: Receives the list of the mates that failed.
        shard: The part of `base_rows` to write.
        extra_fields: Columns in addition to `MATE_FIELDS`.
    """
    row_mask = np.isin(np.arange(len(base)), base_rows[shard.get_rows(len(base_rows))])
    rejections, progress = Rejections(), Progress("making mates", int(row_mask.sum()), "identities")

    def encode_row(identity: str, mate: Mate) -> Row:
        images = {"image": encode_png(mate.crop), "full": encode_png(mate.image)}
        values = {"w": mate.w, "distance": mate.distance, "guide_score": mate.guide_score, "target": mate.target}
        return {"identity": identity, "name": f"{identity}/{mate.label}.png", **images, **values}

    def generate_rows() -> Iterator[Row]:
        with ThreadPoolExecutor(threads) as pool:
            for batch in batched(base.iter_rows(row_mask), batch_size):
                for base_row, results in zip(batch, create_mates(batch), strict=True):
                    identity = base_row["identity"]
                    yield base_row | {"name": f"{identity}/base.png", "distance": 0.0}
                    yield from pool.map(encode_row, [identity] * len(results.mates), results.mates)
                    for label, reason in results.failures:
                        rejections.add(f"{identity}/{label}.png", reason)
                progress.advance(len(batch))

    write_faceset(output_directory, generate_rows(), base.size, [*MATE_FIELDS, *extra_fields])
    return rejections.write_report(output_directory, rejections_path)
