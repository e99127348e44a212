"""Fits InterFaceGAN's edit directions, and moves latents along them by set distances or to measured targets."""

import math
import re
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import batched, pairwise
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from PIL import Image
from sklearn.svm import SVC
from torch import Tensor

from synthfaces.core.chunks import TEMPORARY_CHUNK_STORE, ChunkStore
from synthfaces.core.errors import StudyError
from synthfaces.core.faceset import NO_FACE, FaceSet, Row
from synthfaces.core.hashing import hash_file, hash_value
from synthfaces.core.images import decode_image
from synthfaces.core.shards import SINGLE_SHARD, Shard
from synthfaces.core.tables import Summary
from synthfaces.evaluation.embeddings import l2_normalize
from synthfaces.evaluation.measures import measure_images
from synthfaces.methods.samplers.interfacegan import InterFaceGan
from synthfaces.methods.samplers.mates import TARGET_FIELD, Mate, MateResults, write_mated_set
from synthfaces.methods.samplers.rendering import IdentitySpec, Renderer

FORMAT_VERSION = 1
MIN_SAMPLES_PER_SIDE = 5
BOUNDARY_NAME = re.compile(r"(?P<family>pggan|stylegan)_(?P<data>[a-z]+)_.*?(?P<w>_w)?_boundary")

# Returns one row per image, with a column per attribute.
MeasureImages = Callable[[Sequence[Image.Image]], pd.DataFrame]


def _digest_generator(paths: Sequence[Path]) -> str:
    """Return a digest of the contents of `paths`. That of a single file is its SHA-256."""
    files = [file for path in paths for file in [path, *sorted(path.rglob("[!.]*"))] if file.is_file()]
    digests = list(map(hash_file, files))
    return digests[0] if len(digests) == 1 else hash_value(digests)


@dataclass(frozen=True)
class Direction:
    """A unit vector (D,) in the latent space `space`, which is `z` or `w`."""

    normal: np.ndarray
    space: str

    def save(self, path: Path, generator_files: Sequence[Path]) -> None:
        """Write an `.npz` file, with a digest that ties the direction to `generator_files`."""
        generator = _digest_generator(generator_files)
        np.savez(path, normal=self.normal, space=self.space, generator=generator, format_version=FORMAT_VERSION)


def fit_normal(latents: np.ndarray, values: np.ndarray, extremes: float) -> np.ndarray:
    """Fit a linear SVM that separates the latents with the lowest values from those with the highest.

    Args:
        latents: (N, D).
        values: The attribute (N,), which is NaN where it could not be measured.
        extremes: The fraction of the latents to use at each end.

    Returns:
        The unit normal (D,), which points towards higher values.
    """
    order = values.argsort(kind="stable")[: np.isfinite(values).sum()]
    count = max(MIN_SAMPLES_PER_SIDE, round(extremes * len(order)))
    if len(order) < 2 * count:
        raise StudyError(f"only {len(order)} base images could be measured, and a boundary needs {2 * count}")
    rows = np.concatenate([order[:count], order[-count:]])
    return l2_normalize(SVC(kernel="linear").fit(latents[rows], np.repeat([0, 1], count)).coef_[0])


def orthogonalize(normal: np.ndarray, conditions: np.ndarray) -> np.ndarray:
    """Return the normalized component of `normal` (D,) that is orthogonal to all `conditions` (K, D)."""
    return l2_normalize(normal - conditions.T @ np.linalg.lstsq(conditions.T, normal)[0]) if len(conditions) else normal


def load_direction(
    path: Path, generator_files: Sequence[Path], boundary_family: str | None, expected_space: str | None
) -> Direction:
    """Load a direction that `Direction.save` wrote, or one of InterFaceGAN's `.npy` boundaries.

    Args:
        path: The file.
        generator_files: The files of the generator to edit.
        boundary_family: The family of InterFaceGAN's models that this generator belongs to, if any.
        expected_space: The configured latent space, or None to accept either.

    Raises:
        StudyError: If the file is unreadable, or is for another generator or another latent space.
    """
    try:
        stored = np.load(path)
        is_native = not isinstance(stored, np.ndarray)
        normal = np.asarray(stored["normal"] if is_native else stored, np.float64).ravel()
        space, stored_digest = (str(stored[key]) if is_native else "" for key in ("space", "generator"))
        is_newer = is_native and stored["format_version"] > FORMAT_VERSION
    except (ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
        raise StudyError(f"{path} is neither an InterFaceGAN boundary nor a direction that synthfaces wrote") from error
    generator = ", ".join(map(str, generator_files))
    if is_newer:
        raise StudyError(f"{path} has a newer format version; upgrade synthfaces")
    if is_native and stored_digest != _digest_generator(generator_files):
        raise StudyError(f"{path} was fitted for another generator than {generator}")
    if not is_native:
        if not (match := BOUNDARY_NAME.fullmatch(path.stem)):
            raise StudyError(
                f"{path} does not say which generator and space it is for. "
                "Name it as InterFaceGAN does, such as stylegan_ffhq_pose_w_boundary.npy"
            )
        # InterFaceGAN's checkpoints record their training set only in the file name.
        family, dataset = match["family"], match["data"]
        trained_on = re.search(rf"{family}_([a-z]+)", " ".join(file.name for file in generator_files))
        if family != boundary_family or (trained_on and trained_on[1] != dataset):
            raise StudyError(f"{path} is for InterFaceGAN's {family}_{dataset}, and {generator} is not that model")
        space = "w" if match["w"] else "z"
    if expected_space not in (None, space):
        raise StudyError(f"{path} is a direction in {space}, but the config says space: {expected_space}")
    return Direction(l2_normalize(normal), space)


def find_direction(
    renderer: Renderer, unfiltered: FaceSet, measures: pd.DataFrame, settings: InterFaceGan
) -> Direction:
    """Load or fit the direction of `settings.attribute`, orthogonal to those of `settings.hold`.

    Args:
        renderer: Renders the generator to edit.
        unfiltered: The base images before their filter, which would remove the extremes.
        measures: One row per image of `unfiltered`, with a column per attribute.
        settings: The settings of the edit.
    """
    loaded = None
    if settings.boundary:
        family = getattr(renderer.generator, "boundary_family", None)
        loaded = load_direction(Path(settings.boundary).expanduser(), renderer.files, family, settings.space)
    space = loaded.space if loaded else settings.space or "w"
    if space == "z" and renderer.is_conditional():
        raise StudyError("space=z needs an unconditional generator, since z does not include the identity; use w")
    latents = unfiltered.read_latents(space)
    if loaded and len(loaded.normal) != latents.shape[1]:
        raise StudyError(f"{settings.boundary} has {len(loaded.normal)} numbers, but {space} has {latents.shape[1]}")

    def fit_attribute(attribute: str) -> np.ndarray:
        return fit_normal(latents, measures[attribute].to_numpy(), settings.extremes)

    normal = loaded.normal if loaded else fit_attribute(settings.attribute)
    return Direction(orthogonalize(normal, np.array(list(map(fit_attribute, settings.hold)))), space)


@dataclass
class TargetSearch:
    """A line search for the distance at which an attribute equals `target`. The base image is at distance 0."""

    target: float
    tolerance: float
    # The attribute's mean change per unit of distance.
    slope: float
    max_distance: float
    # The attribute at each distance so far, which is NaN where no face was detected.
    values: dict[float, float] = field(default_factory=dict)

    @property
    def best_distance(self) -> float | None:
        """The nonzero distance with the smallest error, or None if none has a face."""
        valid = (distance for distance, value in self.values.items() if distance and not math.isnan(value))
        return min(valid, key=lambda distance: abs(self.values[distance] - self.target), default=None)

    @property
    def has_converged(self) -> bool:
        return self.best_distance is not None and abs(self.values[self.best_distance] - self.target) <= self.tolerance

    def propose_distance(self) -> float | None:
        """Return the next distance to evaluate, or None if the search has converged or cannot continue."""
        errors = {x: value - self.target for x, value in sorted(self.values.items()) if not math.isnan(value)}
        if self.has_converged or not errors:
            return None
        if brackets := [(low, high) for low, high in pairwise(errors) if errors[low] * errors[high] <= 0]:
            low, high = min(brackets, key=lambda ends: abs(errors[ends[0]] - errors[ends[1]]))
            # Regula falsi, clamped because measurement noise would stall it at one end of the bracket.
            distance = low + (high - low) * min(max(errors[low] / (errors[low] - errors[high]), 0.2), 0.8)
        else:
            distance = self._extrapolate(errors)
        return None if distance in self.values else distance

    def _extrapolate(self, errors: dict[float, float]) -> float:
        """Step beyond the furthest distance, but at most halfway to one at which no face was detected."""
        sign = -math.copysign(1, next(iter(errors.values())) * self.slope)
        furthest = max(errors, key=lambda distance: sign * distance)
        # The step grows with each evaluation that undershoots.
        step = max(abs(errors[furthest]), self.tolerance / 2) / abs(self.slope) * 1.5 ** (len(errors) - 1)
        failed = [sign * distance for distance in self.values if sign * distance > sign * furthest]
        limit = (sign * furthest + min(failed)) / 2 if failed else self.max_distance
        return sign * min(sign * furthest + step, limit)


@dataclass
class LatentEditor:
    """Renders base images at offsets along `unit_step` (D,), which is one unit of distance in `space`."""

    renderer: Renderer
    settings: InterFaceGan
    space: str
    unit_step: Tensor
    # Each target that was not reached, with the closest value, which is None if no face was detected.
    missed_targets: list[tuple[float, float | None]] = field(default_factory=list)

    def edit_by_distances(self, base_rows: Sequence[Row]) -> list[MateResults]:
        """Return, for each base image, one mate per entry of `settings.distances`."""
        results = [MateResults() for _ in base_rows]
        inputs, count = self._load_inputs(base_rows), len(base_rows)
        for distance in self.settings.distances:
            label = self._format_label(distance)
            mates = self._render_mates(*inputs, [distance] * count, [label] * count)
            for result, mate in zip(results, mates, strict=True):
                if mate:
                    result.mates.append(mate)
                else:
                    result.failures.append((label, NO_FACE))
        return results

    def edit_to_targets(self, measure: MeasureImages, slope: float, base_rows: Sequence[Row]) -> list[MateResults]:
        """Return, for each base image, one mate per entry of `settings.targets`. `slope` is as in `TargetSearch`."""
        settings, (latents, noise) = self.settings, self._load_inputs(base_rows)
        tolerance = settings.effective_tolerance
        searches = {
            (index, target): TargetSearch(target, tolerance, slope, settings.max_distance, {0.0: value})
            for index, value in enumerate(measure([decode_image(row["full"]) for row in base_rows])[settings.attribute])
            for target in settings.targets or ()
        }
        converged: dict[tuple[int, float], Mate] = {}
        for _ in range(settings.max_steps):
            proposals = [(key, x) for key, search in searches.items() if (x := search.propose_distance()) is not None]
            for chunk in batched(proposals, self.renderer.chunk_size):
                rows, labels = [key[0] for key, _ in chunk], [self._format_label(key[1]) for key, _ in chunk]
                mates = self._render_mates(latents[rows], noise[rows], [distance for _, distance in chunk], labels)
                values = iter(measure([mate.image for mate in mates if mate])[settings.attribute])
                for (key, distance), mate in zip(chunk, mates, strict=True):
                    searches[key].values[distance] = next(values) if mate else np.nan
                    if mate and searches[key].has_converged:
                        converged[key], mate.target = mate, key[1]
        results = [MateResults() for _ in base_rows]
        for (index, target), search in searches.items():
            if (index, target) in converged:
                results[index].mates.append(converged[index, target])
            else:
                results[index].failures.append((self._format_label(target), "the edit did not reach its target"))
                best = search.best_distance
                self.missed_targets.append((target, None if best is None else search.values[best]))
        return results

    def _load_inputs(self, base_rows: Sequence[Row]) -> tuple[Tensor, Tensor]:
        _, noise = self.renderer.editable.sample_inputs([row["stream"] for row in base_rows])
        return self.unit_step.new_tensor([row[self.space] for row in base_rows]), noise

    def _render_mates(
        self, latents: Tensor, noise: Tensor, distances: list[float], labels: list[str]
    ) -> list[Mate | None]:
        edited = latents + self.unit_step.new_tensor(distances)[:, None] * self.unit_step
        if self.space == "z":
            # Only an unconditional generator is edited in z, so the identities are placeholders.
            edited = self.renderer.map_latents([IdentitySpec("")] * len(edited), edited)
        items = zip(labels, edited.cpu().numpy(), distances, self.renderer.render(edited, noise), strict=True)
        return [
            Mate(label, w, distance, image, crop.image) if crop else None for label, w, distance, (image, crop) in items
        ]

    def _format_label(self, amount: float) -> str:
        return f"{self.settings.attribute}{amount:+g}"


def _fit_slope(positions: np.ndarray, values: np.ndarray, attribute: str) -> float:
    """Return the least-squares slope of the finite `values` against `positions`."""
    is_finite = np.isfinite(values)
    if len(np.unique(values[is_finite])) < 2:
        raise StudyError(f"the base images do not differ in {attribute}, or have no face, so no target can be reached")
    return float(np.polyfit(positions[is_finite], values[is_finite], 1)[0])


def sample_interfacegan(
    renderer: Renderer,
    base: FaceSet,
    unfiltered: FaceSet,
    measures: pd.DataFrame,
    settings: InterFaceGan,
    direction_path: Path,
    output_directory: Path,
    rejections_path: Path,
    shard: Shard = SINGLE_SHARD,
    chunks: ChunkStore = TEMPORARY_CHUNK_STORE,
    base_rows: np.ndarray | None = None,
    measure: MeasureImages | None = None,
) -> Summary:
    """Write a mated set whose mates differ from their base image in one attribute, and return its summary.

    Args:
        renderer: Renders with the settings of the base set.
        base: The base images.
        unfiltered: The base images before their filter.
        measures: One row per image of `unfiltered`, with a column per attribute.
        settings: The settings of the edit.
        direction_path: Receives the direction.
        output_directory: Receives the face set.
        rejections_path: Receives the list of the mates that failed.
        shard: The part of the base images to process.
        chunks: Stores completed chunks, for resuming.
        base_rows: The indices of the base images that get mates. None selects the first `settings.identities`.
        measure: Measures images, for `settings.targets`. None uses the landmarks of the renderer's detector.
    """
    direction = find_direction(renderer, unfiltered, measures, settings)
    direction.save(direction_path, renderer.files)
    projections = unfiltered.read_latents(direction.space) @ direction.normal
    unit_length = projections.std() if settings.unit == "std" else 1
    unit_step = torch.from_numpy(direction.normal * unit_length).float().to(renderer.runtime.device)

    editor = LatentEditor(renderer, settings, direction.space, unit_step)
    create_mates, fields = editor.edit_by_distances, []
    if settings.targets:
        slope = _fit_slope(projections / unit_length, measures[settings.attribute].to_numpy(), settings.attribute)
        measure = measure or partial(measure_images, locator=renderer.locator)
        create_mates, fields = partial(editor.edit_to_targets, measure, slope), [TARGET_FIELD]
    rows = np.arange(len(base))[: settings.identities] if base_rows is None else base_rows
    batch_size, threads = max(1, renderer.chunk_size // settings.mate_count), renderer.runtime.threads

    def write_chunk(directory: Path, rejections: Path, chunk: Shard) -> Summary:
        editor.missed_targets = []
        summary = write_mated_set(base, rows, create_mates, batch_size, threads, directory, rejections, chunk, fields)
        return summary | {"missed_targets": editor.missed_targets}

    return chunks.write_in_chunks(
        write_chunk, len(rows) * settings.mate_count, output_directory, rejections_path, shard
    )
