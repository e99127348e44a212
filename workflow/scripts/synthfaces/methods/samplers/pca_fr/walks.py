"""PCA-FR's walks through a latent space, and the search for the step at which a walk loses its identity.

Realignment adds noise to the scores, so they often cross the threshold several times, and a bisection could miss
the first crossing. The search skips steps only between those that are above the threshold by a margin, and scores
the others consecutively. It interpolates angles, which grow about linearly along a walk.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import batched
from pathlib import Path

import numpy as np
import torch
from sklearn.decomposition import PCA

from synthfaces.core.chunks import TEMPORARY_CHUNK_STORE, ChunkStore
from synthfaces.core.errors import StudyError
from synthfaces.core.faceset import FaceSet, Row
from synthfaces.core.hashing import derive_seed
from synthfaces.core.images import decode_image
from synthfaces.core.runtime import copy_to_device
from synthfaces.core.shards import SINGLE_SHARD, Shard
from synthfaces.core.tables import Summary
from synthfaces.evaluation.embeddings import LabelledEmbeddings
from synthfaces.evaluation.separability import sample_impostor_scores, score_genuine_pairs
from synthfaces.io.models.embedder import Embedder
from synthfaces.methods.samplers.mates import Mate, MateResults, write_mated_set
from synthfaces.methods.samplers.pca_fr import PcaFr
from synthfaces.methods.samplers.rendering import Renderer

FIRST_STRIDE = 8
# The maximum ratio of an extrapolated step to the last one, since the first scores estimate the slope poorly.
MAX_GROWTH = 4

SIGNS = {"positive": [1], "negative": [-1], "both": [1, -1]}
# The typical number of steps that a walk renders when it skips steps.
IMAGES_PER_WALK = 6


def _compute_angle(score: float) -> float:
    return math.acos(min(1.0, max(-1.0, score)))


def get_last_accepted_step(scores: Mapping[int, float], target: float, margin: float) -> int:
    """Return the last step that is accepted together with all earlier steps, or 0.

    Args:
        scores: The cosine to the base image for each scored step, or -1 if no face was detected.
        target: The minimum cosine.
        margin: Steps may be skipped up to an angle of `1 - margin` times that of `target`.
    """
    safe_angle, last_step = (1 - margin) * _compute_angle(target), 0
    for step in sorted(scores):
        if scores[step] < target or (step > last_step + 1 and _compute_angle(scores[step]) >= safe_angle):
            break
        last_step = step
    return last_step


def choose_next_step(scores: Mapping[int, float], target: float, margin: float, max_steps: int) -> int | None:
    """Return the step to score next, or None if the walk has ended. See `get_last_accepted_step` for the arguments."""
    last, safe_angle = get_last_accepted_step(scores, target, margin), (1 - margin) * _compute_angle(target)
    if last == max_steps or last + 1 in scores:
        return None
    angle = _compute_angle(scores[last]) if last else 0.0
    if angle >= safe_angle:
        return last + 1
    if later_steps := [step for step in scores if step > last]:
        upper = min(later_steps)
        fraction = (safe_angle - angle) / (_compute_angle(scores[upper]) - angle) if scores[upper] > -1 else 0.5
        estimate = min(last + fraction * (upper - last), upper - 1)
    elif last:
        lower = max((step for step in scores if step <= 0.75 * last), default=0)
        slope = (angle - (_compute_angle(scores[lower]) if lower else 0)) / (last - lower)
        estimate = min(last + (safe_angle - angle) / max(slope, angle / last / 2, 1e-9), MAX_GROWTH * last)
    else:
        estimate = FIRST_STRIDE
    return min(max(int(estimate), last + 1), max_steps)


def fit_principal_components(latents: np.ndarray, components: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """Fit a PCA to `latents` (N, W), and return the `components`, which are counted from 1.

    Returns:
        Unit directions (K, W), each with its largest entry positive, and the standard deviation (K,) along each.
    """
    (count, size), indices = latents.shape, np.array(components) - 1
    if max(components) > min(size, count - 1):
        raise StudyError(f"{count} base latents of length {size} have no component {max(components)}")
    pca = PCA(max(components), svd_solver="covariance_eigh").fit(latents.astype(np.float64))
    directions = pca.components_[indices]
    signs = np.sign(directions[np.arange(len(indices)), np.abs(directions).argmax(axis=1)])
    return directions * signs[:, None], np.sqrt(pca.explained_variance_[indices])


def choose_threshold(settings: PcaFr, reference: LabelledEmbeddings, seed: int) -> float:
    """Return the minimum cosine between a mate and its base image.

    Args:
        settings: Gives the threshold, or a percentile of the mated scores.
        reference: The guide's embeddings and the labels of the reference set, or else of the base images.
        seed: Seeds the sampling of pairs.

    Raises:
        StudyError: If the threshold's false match rate exceeds `settings.max_false_matches`.
    """
    rng, threshold = np.random.default_rng(derive_seed(seed, "guide threshold")), settings.threshold
    if settings.threshold_percentile is not None:
        mated_scores = score_genuine_pairs(*reference, rng).score
        if not len(mated_scores):
            raise StudyError("threshold_percentile needs a reference set with several images of an identity")
        threshold = float(np.percentile(mated_scores, settings.threshold_percentile))
    nonmated_scores = sample_impostor_scores(*reference, rng).score
    if len(nonmated_scores) and (fmr := (nonmated_scores >= threshold).mean()) > settings.max_false_matches:
        raise StudyError(
            f"under guide='{settings.guide}', the threshold {threshold:.3f} accepts {fmr:.1%} of non-mated pairs, "
            f"more than max_false_matches={settings.max_false_matches}. Use a threshold of at least "
            f"{np.quantile(nonmated_scores, 1 - settings.max_false_matches):.3f}, or a high threshold_percentile."
        )
    if settings.highest_target is not None and settings.highest_target < threshold:
        raise StudyError(f"highest_target={settings.highest_target} is below the threshold {threshold:.3f}")
    return threshold


@dataclass
class LatentWalk:
    """A walk from one base image along a line in w, which ends where the guide's score falls below `threshold`."""

    base_index: int
    label: str
    # `step_size` is in `PcaFr.unit`, and `direction` is one such unit long.
    direction: np.ndarray
    step_size: float
    threshold: float
    halvings: int = 0
    # By step: the scores so far, and the mates that may still be kept.
    scores: dict[int, float] = field(default_factory=dict)
    mates: dict[int, Mate] = field(default_factory=dict)


class LatentWalker:
    """Creates mates along the principal components of `latents` (N, W), down to the cosine `threshold`."""

    def __init__(
        self, renderer: Renderer, guide: Embedder, latents: np.ndarray, settings: PcaFr, threshold: float
    ) -> None:
        self.renderer, self.guide, self.settings, self.threshold = renderer, guide, settings, threshold
        self.components = list(dict.fromkeys(settings.components))
        self.directions, self.stds = fit_principal_components(latents, self.components)
        self.walks_per_base = settings.random_mates or len(self.components) * len(SIGNS[settings.direction])
        self.margin = 1.0 if settings.keep == "all" else settings.leap_margin
        self.walks_at_step_limit = self.steps_scored = 0

    def create_mates(self, base_rows: Sequence[Row]) -> list[MateResults]:
        """Run all walks of the base images `base_rows`, and return one result per row."""
        base_latents = np.array([row["w"] for row in base_rows], np.float32)
        base_embeddings = self.guide.embed_images([decode_image(row["image"]) for row in base_rows])
        _, noise = self.renderer.editable.sample_inputs([row["stream"] for row in base_rows])
        walks = [walk for index, row in enumerate(base_rows) for walk in self._create_walks(index, row["identity"])]
        while steps := [(walk, step) for walk in walks if (step := self._choose_next_step(walk))]:
            for chunk in batched(steps, self.renderer.chunk_size):
                self._score_steps(chunk, base_latents, base_embeddings, noise)
        results = [MateResults() for _ in base_rows]
        for walk in walks:
            result = results[walk.base_index]
            last_step = get_last_accepted_step(walk.scores, walk.threshold, self.margin)
            self.walks_at_step_limit += last_step == self.settings.max_steps
            result.mates.extend(mate for step, mate in walk.mates.items() if step <= last_step)
            if not last_step:
                result.failures.append((f"{walk.label}1", "the first step lost the identity or the face"))
        return results

    def _create_walks(self, base_index: int, identity: str) -> list[LatentWalk]:
        settings = self.settings

        def create_walk(label: str, coefficients: np.ndarray, sign: int, threshold: float) -> LatentWalk:
            coefficients = coefficients / np.linalg.norm(coefficients)
            length = np.linalg.norm(coefficients * self.stds) if settings.unit == "std" else 1
            direction = (coefficients @ self.directions * length).astype(np.float32)
            return LatentWalk(base_index, label, direction, sign * settings.step, threshold)

        if not settings.random_mates:
            return [
                create_walk(f"pc{component}{'+' if sign > 0 else '-'}", one_hot, sign, self.threshold)
                for component, one_hot in zip(self.components, np.eye(len(self.components)), strict=True)
                for sign in SIGNS[settings.direction]
            ]
        highest = (1 + self.threshold) / 2 if settings.highest_target is None else settings.highest_target
        limits = self.threshold, highest
        rng = np.random.default_rng(derive_seed(self.renderer.seed, "mixes", identity))
        return [
            create_walk(f"mix{index}-", rng.standard_normal(len(self.stds)) * self.stds, 1, rng.uniform(*limits))
            for index in range(settings.random_mates)
        ]

    def _choose_next_step(self, walk: LatentWalk) -> int | None:
        if walk.scores.get(1, 1) < walk.threshold and walk.halvings < self.settings.halvings:
            walk.halvings, walk.step_size, walk.scores, walk.mates = walk.halvings + 1, walk.step_size / 2, {}, {}
        return choose_next_step(walk.scores, walk.threshold, self.margin, self.settings.max_steps)

    def _score_steps(
        self,
        steps: Sequence[tuple[LatentWalk, int]],
        base_latents: np.ndarray,
        base_embeddings: np.ndarray,
        noise: torch.Tensor,
    ) -> None:
        latents = np.stack(
            [base_latents[walk.base_index] + walk.step_size * step * walk.direction for walk, step in steps]
        )
        base_indices = copy_to_device(torch.tensor([walk.base_index for walk, _ in steps]), noise.device)
        device = self.renderer.runtime.device
        rendered = self.renderer.render(copy_to_device(torch.from_numpy(latents), device), noise[base_indices])
        embeddings = iter(self.guide.embed_pixels([crop.pixels for _, crop in rendered if crop]))
        self.steps_scored += len(steps)
        for (walk, step), w, (image, crop) in zip(steps, latents, rendered, strict=True):
            walk.scores[step] = score = float(next(embeddings) @ base_embeddings[walk.base_index]) if crop else -1.0
            if crop and score >= walk.threshold:
                walk.mates[step] = Mate(f"{walk.label}{step}", w, walk.step_size * step, image, crop.image, score)
            if self.settings.keep == "last":
                last_step = get_last_accepted_step(walk.scores, walk.threshold, self.margin)
                walk.mates = {index: mate for index, mate in walk.mates.items() if index >= last_step}


def sample_pca_fr(
    renderer: Renderer,
    guide: Embedder,
    base: FaceSet,
    unfiltered: FaceSet,
    reference: LabelledEmbeddings,
    settings: PcaFr,
    output_directory: Path,
    rejections_path: Path,
    shard: Shard = SINGLE_SHARD,
    chunks: ChunkStore = TEMPORARY_CHUNK_STORE,
    base_rows: np.ndarray | None = None,
) -> Summary:
    """Write a mated set of PCA-FR, and return its summary.

    Args:
        renderer: Renders with the settings of the base set.
        guide: The recognizer that scores each step.
        base: The base images.
        unfiltered: The base images before their filter. As in the paper, the PCA is fitted to these.
        reference: See `choose_threshold`.
        settings: The settings of the walks.
        output_directory: Receives the face set.
        rejections_path: Receives the list of the walks that gave no mate.
        shard: The part of the base images to process.
        chunks: Stores completed chunks, for resuming.
        base_rows: The indices of the base images that get mates. None selects the first `settings.identities`.
    """
    threshold = choose_threshold(settings, reference, renderer.seed)
    walker = LatentWalker(renderer, guide, unfiltered.read_latents("w"), settings, threshold)
    # With `keep: all`, each walk holds many images in memory.
    batch_size = max(1, renderer.chunk_size // walker.walks_per_base // (8 if settings.keep == "all" else 1))
    rows = np.arange(len(base))[: settings.identities] if base_rows is None else base_rows

    def write_chunk(directory: Path, rejections: Path, chunk: Shard) -> Summary:
        walker.walks_at_step_limit, threads = 0, renderer.runtime.threads
        summary = write_mated_set(base, rows, walker.create_mates, batch_size, threads, directory, rejections, chunk)
        return summary | {"guide_threshold": threshold, "walks_at_step_limit": walker.walks_at_step_limit}

    image_count = len(rows) * walker.walks_per_base * IMAGES_PER_WALK
    return chunks.write_in_chunks(write_chunk, image_count, output_directory, rejections_path, shard)
