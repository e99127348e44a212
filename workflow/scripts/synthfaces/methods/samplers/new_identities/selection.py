"""Selects new identities that do not match each other, one block of candidates at a time, in one job or in several.

The result is what one job would select by taking the candidates in order. Shards only evaluate blocks ahead of that
selection, and the job that gathers them evaluates any further blocks that it needs.
"""

import math
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import batched
from pathlib import Path

import numpy as np
import pyarrow as pa

from synthfaces.core import chunks as chunking
from synthfaces.core.chunks import TEMPORARY_CHUNK_STORE, ChunkStore, join_facesets, link_or_copy, write_chunk
from synthfaces.core.faceset import FaceSet, Rejections, Row, write_faceset
from synthfaces.core.images import encode_png
from synthfaces.core.progress import Progress, log
from synthfaces.core.shards import Shard, map_with_prefetch
from synthfaces.core.tables import Summary
from synthfaces.evaluation.distributions import compute_scaled_overlap
from synthfaces.methods.samplers.new_identities import NewIdentities
from synthfaces.methods.samplers.new_identities.candidates import (
    MIN_SCREENING_BATCH,
    NEAR_KEPT,
    NEAR_REAL,
    UNSTABLE,
    Candidate,
    CandidateEvaluator,
    CandidateRecord,
    CandidateResult,
    read_records,
    write_records,
)
from synthfaces.methods.samplers.rendering import IdentitySpec, Renderer
from synthfaces.privacy.calibration import Calibration

PARENT_FIELDS = [pa.field("parent", pa.string()), pa.field("parent_share", pa.float32())]
FACES_DIRECTORY, RECORDS_FILE = "faces", "records.parquet"
# A shard selects this multiple of its quota, since some of its identities will match those of another shard.
OVERSAMPLING = 1.1
MIN_BLOCKS_PER_SHARD = 4
# Exceeds the number of cache entries that one batch of candidates needs.
MAX_CACHE_SIZE = 10_000

# Each candidate of a block, and whether to store its images.
EvaluatedBlock = Iterable[tuple[Candidate, bool]]


class IdentitySelector:
    """Greedily keeps candidates whose centroids do not match. They must be added in the order of their indices."""

    def __init__(self, settings: NewIdentities, calibration: Calibration) -> None:
        self.settings, self.calibration = settings, calibration
        calibrated_threshold = calibration.get_separation_limit(settings.separation_percentile)
        self.threshold = calibrated_threshold if settings.separation is None else settings.separation
        self.centroids = np.empty((0, 0), np.float32)
        self.kept_keys: set[str] = set()
        # By centroid: the number of kept centroids that it was compared with, and its highest cosine with them.
        self.score_cache: dict[bytes, tuple[int, float]] = {}
        self.rejection_counts: Counter[str] = Counter()
        self.image_rejections = Rejections()
        # The screening scores of all candidates, which represent the dataset without selection.
        self.unselected_scores: list[float] = []

    @property
    def is_full(self) -> bool:
        return len(self.kept_keys) == self.settings.identities

    def cache_scores(self, results: Iterable[CandidateResult]) -> None:
        """Compare many centroids with the kept ones in one product, so that each later needs only the newer ones."""
        if len(self.score_cache) > MAX_CACHE_SIZE:
            self.score_cache.clear()
        kept_count = len(self.kept_keys)
        if kept_count and (centroids := [result for result in results if not isinstance(result, str)]):
            scores = (np.stack(centroids) @ self.centroids[:kept_count].T).max(axis=1)
            for centroid, score in zip(centroids, scores, strict=True):
                self.score_cache[centroid.tobytes()] = kept_count, score

    def check_separation(self, result: CandidateResult) -> CandidateResult:
        """Return `NEAR_KEPT` if `result` is a centroid that matches a kept one, and `result` otherwise."""
        if isinstance(result, str) or not self.kept_keys:
            return result
        compared_count, cached_score = self.score_cache.get(result.tobytes(), (0, -np.inf))
        score = (self.centroids[compared_count : len(self.kept_keys)] @ result).max(initial=cached_score)
        return NEAR_KEPT if score >= self.threshold else result

    def predict_kept(self, screened: Sequence[CandidateResult], max_count: int) -> list[int]:
        """Return the indices of up to `max_count` candidates that could all be kept, judging by their screening."""
        predicted: dict[int, np.ndarray] = {}
        for index, result in enumerate(map(self.check_separation, screened)):
            if not isinstance(result, str) and all(result @ other < self.threshold for other in predicted.values()):
                predicted[index] = result
            if len(predicted) == min(max_count, self.settings.identities - len(self.kept_keys)):
                break
        return list(predicted)

    def add_candidates(self, records: Sequence[CandidateRecord]) -> None:
        """Add `records` in order, until the selection is full."""
        for batch in batched(records, 256):
            self.cache_scores(result for record in batch for result in (record.screened, record.finished))
            for record in batch:
                if not self.is_full:
                    self.add_candidate(record)

    def add_candidate(self, record: CandidateRecord) -> bool:
        """Keep or reject the candidate, and return whether it was kept."""
        self.unselected_scores += record.first_scores
        result = self.check_separation(record.screened)
        if not isinstance(result, str):
            result = self.check_separation(record.finished)
        if isinstance(result, str):
            self.rejection_counts[result] += 1
            return False
        if not self.kept_keys:
            self.centroids = np.empty((self.settings.identities, len(result)), np.float32)
        self.centroids[len(self.kept_keys)] = result
        self.kept_keys.add(record.key)
        self.image_rejections.entries += [(name, reason) for name, reason in record.dropped]
        return True

    def summarize(self, gate_percentile: float) -> Summary:
        """Return the counts of the selection, and the leakage of all candidates at `gate_percentile`."""
        scores, kept_count = np.array(self.unselected_scores, np.float32), len(self.kept_keys)
        candidate_count, shortfall = kept_count + self.rejection_counts.total(), ""
        if not self.is_full:
            cause, count = self.rejection_counts.most_common(1)[0]
            shortfall = (
                f"only {kept_count} of {self.settings.identities} identities were found in {candidate_count} tries; "
                f"the main cause was '{cause}' ({count} candidates)"
            )
            log.warning(shortfall)
        is_flagged = scores >= self.calibration.get_image_threshold(gate_percentile)
        return {
            "requested": self.settings.identities,
            "kept": kept_count,
            "candidates": candidate_count,
            "near_real": self.rejection_counts[NEAR_REAL],
            "near_kept": self.rejection_counts[NEAR_KEPT],
            "too_few_images": self.rejection_counts[UNSTABLE],
            "shortfall": shortfall,
            "unselected_flagged_images": is_flagged.mean() if len(scores) else None,
            "unselected_scaled_overlap": compute_scaled_overlap(scores, self.calibration.max_nonmated_scores),
        }


def _split_blocks(settings: NewIdentities, shard_count: int) -> list[tuple[str, range]]:
    """Return the directory name and the candidate indices of each block."""
    size = chunking.CHUNK_IMAGES // settings.images_per_identity
    if shard_count > 1:
        size = min(size, settings.identities // (MIN_BLOCKS_PER_SHARD * shard_count))
    size = max(1, size // MIN_SCREENING_BATCH) * MIN_SCREENING_BATCH
    total = settings.identities * settings.tries_per_identity
    blocks = (range(start, min(start + size, total)) for start in range(0, total, size))
    return [(f"{block.start}-{block.stop}", block) for block in blocks]


def get_parent_columns(identity: IdentitySpec, classes: Sequence[str]) -> Row:
    """Return the class with the largest weight in `identity`, and its share of the squared weights."""
    if not classes:
        return {}
    index, squares = identity.weights.argmax(), np.square(identity.weights)
    return {"parent": classes[identity.classes[index]], "parent_share": squares[index] / squares.sum()}


def _write_block(block: EvaluatedBlock, renderer: Renderer, directory: Path) -> None:
    records: list[CandidateRecord] = []

    def generate_rows() -> Iterator[Row]:
        for candidate, is_stored in block:
            records.append(candidate.record)
            if is_stored:
                shared = {"identity": candidate.identity.key} | get_parent_columns(candidate.identity, renderer.classes)
                for index, crop in candidate.crops.items():
                    yield shared | {"image": crop, "name": candidate.get_image_name(index)}

    def encode_row(row: Row) -> Row:
        return row | {"image": encode_png(row["image"])}

    with ThreadPoolExecutor(renderer.runtime.threads) as pool:
        batches = map_with_prefetch(pool, encode_row, batched(generate_rows(), renderer.chunk_size))
        rows, fields = (row for batch in batches for row in batch), PARENT_FIELDS if renderer.classes else []
        write_faceset(directory / FACES_DIRECTORY, rows, renderer.settings.size, fields)
    write_records(directory / RECORDS_FILE, records)


def _evaluate_lazily(evaluator: CandidateEvaluator, indices: range, selector: IdentitySelector) -> EvaluatedBlock:
    """Complete only the candidates that `selector` may still keep, and add all to it."""
    for candidates in evaluator.screen_candidates(indices):
        selector.cache_scores(candidate.record.screened for candidate in candidates)
        for position, candidate in enumerate(candidates):
            if not (candidate.is_complete or isinstance(selector.check_separation(candidate.record.screened), str)):
                pending = [other for other in candidates[position:] if not other.is_complete]
                screened = [other.record.screened for other in pending]
                batch = [pending[index] for index in selector.predict_kept(screened, evaluator.completion_batch_size)]
                evaluator.complete_candidates(batch)
                selector.cache_scores(other.record.finished for other in batch)
            yield candidate, selector.add_candidate(candidate.record)
            if selector.is_full:
                return


def _evaluate_eagerly(evaluator: CandidateEvaluator, indices: range) -> EvaluatedBlock:
    """Complete every candidate that passes screening, since a shard does not know what the other shards keep."""
    for candidates in evaluator.screen_candidates(indices):
        passed = [candidate for candidate in candidates if not isinstance(candidate.record.screened, str)]
        for batch in batched(passed, evaluator.completion_batch_size):
            evaluator.complete_candidates(batch)
        yield from ((candidate, not isinstance(candidate.record.finished, str)) for candidate in candidates)


def evaluate_shard(
    evaluator: CandidateEvaluator,
    selector: IdentitySelector,
    output_directory: Path,
    shard: Shard,
    chunks: ChunkStore = TEMPORARY_CHUNK_STORE,
) -> None:
    """Write the blocks of `shard` to `output_directory`, until they contain its quota of identities."""
    settings = evaluator.settings
    quota = min(settings.identities, math.ceil(OVERSAMPLING * settings.identities / shard.shard_count))
    progress = Progress("new identities", quota, "identities")
    output_directory.mkdir(parents=True, exist_ok=True)
    with chunks.open_directory(output_directory) as directory:
        for name, indices in _split_blocks(settings, shard.shard_count)[shard.shard_index :: shard.shard_count]:
            write = partial(_write_block, _evaluate_eagerly(evaluator, indices), evaluator.renderer)
            block_directory = write_chunk(directory / name, write)
            shutil.copytree(block_directory, output_directory / name, copy_function=link_or_copy)
            selector.add_candidates(read_records(block_directory / RECORDS_FILE))
            progress.advance(min(quota, len(selector.kept_keys)) - progress.done)
            if len(selector.kept_keys) >= quota:
                break


def sample_new_identities(
    evaluator: CandidateEvaluator,
    selector: IdentitySelector,
    gate_percentile: float,
    output_directory: Path,
    rejections_path: Path,
    shard_directories: Sequence[Path] = (),
    chunks: ChunkStore = TEMPORARY_CHUNK_STORE,
) -> Summary:
    """Select the identities, write them as a face set, and return its summary.

    Args:
        evaluator: Renders and evaluates the blocks that no shard has.
        selector: An empty selector.
        gate_percentile: `privacy.percentile`, for the summary.
        output_directory: Receives the face set.
        rejections_path: Receives the list of the dropped images.
        shard_directories: The outputs of `evaluate_shard`, if any.
        chunks: Stores completed blocks, for resuming.
    """
    progress, parts = Progress("new identities", evaluator.settings.identities, "identities"), []
    evaluated_blocks = {block.name: block for shard in shard_directories for block in shard.iterdir()}
    with chunks.open_directory(output_directory) as directory:
        for name, indices in _split_blocks(evaluator.settings, len(shard_directories)):
            if (block_directory := evaluated_blocks.get(name, directory / name)).exists():
                selector.add_candidates(read_records(block_directory / RECORDS_FILE))
            else:
                block = _evaluate_lazily(evaluator, indices, selector)
                write_chunk(block_directory, partial(_write_block, block, evaluator.renderer))
            faces = FaceSet(block_directory / FACES_DIRECTORY)
            row_mask = np.array([key in selector.kept_keys for key in faces.table["identity"]], bool)
            if row_mask.all():
                parts.append(faces.directory)
            else:
                parts.append(write_chunk(directory / f"{name}-kept", partial(faces.write_subset, row_mask)))
            status = f"{selector.rejection_counts.total()} candidates refused"
            progress.advance(len(selector.kept_keys) - progress.done, status)
            if selector.is_full:
                break
        join_facesets(parts, output_directory)
        summary = selector.image_rejections.write_report(output_directory, rejections_path)
        return summary | {"selection": selector.summarize(gate_percentile)}
