"""Renders candidate identities, and evaluates each against the real images. These checks can run in any shard."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import batched, compress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from synthfaces.core.faceset import NO_FACE
from synthfaces.evaluation.embeddings import compute_mean_genuine_scores, l2_normalize
from synthfaces.evaluation.neighbours import Gallery
from synthfaces.io.models.embedder import Embedder
from synthfaces.methods.samplers.new_identities import NewIdentities
from synthfaces.methods.samplers.rendering import IdentitySpec, Renderer, SampleRequest
from synthfaces.privacy.calibration import Calibration

NEAR_REAL, NEAR_KEPT, UNSTABLE = "near a real person", "near an identity already kept", "too few usable images"
# Most candidates fail on their first images, so only those that pass get the remaining ones.
SCREENING_IMAGES = 2
MIN_SCREENING_BATCH = 32

# The reason why a candidate was rejected, or else its unit centroid (D,).
CandidateResult = str | np.ndarray


@dataclass
class CandidateRecord:
    """The evaluation of a candidate. The field names are columns of a stored table.

    Attributes:
        key: The identity's name.
        first_scores: The highest cosine with a real image, for each screening image.
        screened: The result on the screening images.
        finished: The result on all images.
        dropped: (name, reason) for each image that was dropped.
    """

    key: str
    first_scores: list[float] = field(default_factory=list)
    screened: CandidateResult = UNSTABLE
    finished: CandidateResult = UNSTABLE
    dropped: list[tuple[str, str]] = field(default_factory=list)


def write_records(path: Path, records: Sequence[CandidateRecord]) -> None:
    """Write `records` as a Parquet table."""

    def serialize(result: CandidateResult) -> dict[str, Any]:
        return {"refusal": result} if isinstance(result, str) else {"centre": result.astype(np.float32).tobytes()}

    rows = [
        vars(record) | {"screened": serialize(record.screened), "finished": serialize(record.finished)}
        for record in records
    ]
    pq.write_table(pa.Table.from_pylist(rows), path)


def read_records(path: Path) -> list[CandidateRecord]:
    """Read the table of `write_records`."""

    def deserialize(stored: dict[str, Any]) -> CandidateResult:
        return stored.get("refusal") or np.frombuffer(stored["centre"], np.float32)

    return [
        CandidateRecord(**row | {stage: deserialize(row[stage]) for stage in ("screened", "finished")})
        for row in pq.read_table(path).to_pylist()
    ]


class Candidate:
    """An identity with the crops and embeddings rendered so far, by image index."""

    def __init__(self, identity: IdentitySpec) -> None:
        self.identity, self.record = identity, CandidateRecord(identity.key)
        self.crops: dict[int, Image.Image] = {}
        self.embeddings: dict[int, np.ndarray] = {}
        self.max_real_scores: list[float] = []
        self.is_complete = False

    def get_image_name(self, index: int) -> str:
        return SampleRequest(self.identity, index).name

    def stack_embeddings(self) -> np.ndarray:
        """Return the embeddings (N, D) of the crops that were not dropped."""
        return np.stack([self.embeddings[index] for index in self.crops])

    def drop_outliers(self, threshold: float) -> None:
        """Drop the images whose mean mated score is below `threshold`, repeatedly, since that changes the scores."""
        while self.crops:
            scores = compute_mean_genuine_scores(self.stack_embeddings(), np.zeros(len(self.crops), np.int64))
            if not (outliers := np.array(list(self.crops))[scores < threshold].tolist()):
                return
            for index in outliers:
                del self.crops[index]
                self.record.dropped.append((self.get_image_name(index), "drifted from its identity"))


class CandidateEvaluator:
    """Applies the checks that involve no other candidate.

    Args:
        renderer: Renders the candidates.
        guide: The recognizer that embeds them.
        real_embeddings: The guide's unit embeddings (N, D) of the real images.
        calibration: The guide's calibration on the real images.
        settings: Gives the thresholds and the number of images.
    """

    def __init__(
        self,
        renderer: Renderer,
        guide: Embedder,
        real_embeddings: np.ndarray,
        calibration: Calibration,
        settings: NewIdentities,
    ) -> None:
        renderer.require_identities()
        self.renderer, self.guide, self.settings = renderer, guide, settings
        self.gallery = Gallery(real_embeddings, device=renderer.runtime.device)
        self.image_threshold = calibration.get_image_threshold(settings.leakage_percentile)
        self.centroid_threshold = calibration.get_centroid_threshold(settings.leakage_percentile)
        if settings.leakage is not None:
            self.image_threshold = self.centroid_threshold = settings.leakage
        self.drift_threshold = calibration.get_drift_limit(settings.drift_percentile)
        self.screening_count = min(SCREENING_IMAGES, settings.images_per_identity)
        remaining_count = max(1, settings.images_per_identity - self.screening_count)
        self.completion_batch_size = max(1, renderer.batch_size // remaining_count)

    def screen_candidates(self, indices: range) -> Iterator[list[Candidate]]:
        """Yield the candidates with `indices` in batches, evaluated on their screening images."""
        for batch in batched(indices, max(MIN_SCREENING_BATCH, self.renderer.batch_size // self.screening_count)):
            candidates = [Candidate(self.renderer.create_identity(f"new{index:07d}", self.settings)) for index in batch]
            self._render_images(candidates, range(self.screening_count))
            for candidate in candidates:
                candidate.record.first_scores = list(candidate.max_real_scores)
                candidate.record.screened = self._evaluate(candidate, min_images=1)
            yield candidates

    def complete_candidates(self, candidates: Sequence[Candidate]) -> None:
        """Render the remaining images of `candidates`, and set `record.finished` of each."""
        image_count = self.settings.images_per_identity
        self._render_images(candidates, range(self.screening_count, image_count))
        for candidate in candidates:
            candidate.drop_outliers(self.drift_threshold)
            candidate.record.finished = self._evaluate(candidate, self.settings.min_images or -(-image_count // 2))
            candidate.is_complete = True
        if records := [candidate.record for candidate in candidates if not isinstance(candidate.record.finished, str)]:
            scores, _ = self.gallery.find_nearest(np.stack([record.finished for record in records]))
            for record in compress(records, scores >= self.centroid_threshold):
                record.finished = NEAR_REAL

    def _evaluate(self, candidate: Candidate, min_images: int) -> CandidateResult:
        # An image that matches a real one rejects the whole identity, even if that image was dropped.
        if max(candidate.max_real_scores, default=-1) >= self.image_threshold:
            return NEAR_REAL
        return (
            UNSTABLE if len(candidate.crops) < min_images else l2_normalize(candidate.stack_embeddings().mean(axis=0))
        )

    def _render_images(self, candidates: Sequence[Candidate], indices: range) -> None:
        requested = [(candidate, index) for candidate in candidates for index in indices]
        samples = self.renderer.sample([SampleRequest(candidate.identity, index) for candidate, index in requested])
        rendered = []
        for (candidate, index), sample in zip(requested, samples, strict=True):
            if sample is None:
                candidate.record.dropped.append((candidate.get_image_name(index), NO_FACE))
            else:
                candidate.crops[index] = sample.crop.image
                rendered.append((candidate, index))
        embeddings = self.guide.embed_pixels([sample.crop.pixels for sample in samples if sample])
        scores, _ = self.gallery.find_nearest(embeddings)
        for (candidate, index), embedding, score in zip(rendered, embeddings, scores, strict=True):
            candidate.embeddings[index] = embedding
            candidate.max_real_scores.append(float(score))
