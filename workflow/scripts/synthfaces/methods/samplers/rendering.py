"""Draws identities from a generator, and renders and aligns their images."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import batched
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import torch
from PIL import Image
from torch import Tensor

from synthfaces.alignment.locator import FaceLocator
from synthfaces.alignment.warp import warp_batch
from synthfaces.core.errors import StudyError
from synthfaces.core.faceset import FULL_IMAGE_FIELD, LATENT_FIELDS, NO_FACE, Rejections, Row, write_faceset
from synthfaces.core.hashing import derive_seed
from synthfaces.core.images import encode_png
from synthfaces.core.progress import Progress, log
from synthfaces.core.resampling import quantize_images, resize_batch, to_pil_images
from synthfaces.core.shards import map_with_prefetch
from synthfaces.methods import ClassConditional, Editable, Generator, Job, JointSampling, Summary
from synthfaces.methods.generators.loading import NetworkGenerator
from synthfaces.methods.generators.protocols import draw_class_mixture
from synthfaces.methods.samplers.settings import MIN_GAUSSIAN_PARENTS, ClassMixSampler, SampledDataset

# Limits of the default batch size. A larger batch would not fit in a CPU's cache.
MAX_BATCH_IMAGES = {"cpu": 16, "cuda": 4096}
MAX_BATCH_PIXELS = {"cpu": 16 * 128 * 128, "cuda": 256 * 128 * 128}
# Limits of the number of full images that a caller holds in memory.
MAX_CHUNK_IMAGES, MAX_CHUNK_PIXELS = 256, 16 * 1024 * 1024
# The columns from which an image can be rendered again. `stream` is its seed.
RERENDER_FIELDS = [FULL_IMAGE_FIELD, *LATENT_FIELDS, pa.field("stream", pa.int64())]


@dataclass(frozen=True, eq=False)
class IdentitySpec:
    """Specifies an identity by `vector`, or else by `classes` and `weights`, or else by a seed derived from `key`.

    Attributes:
        key: The identity's name in the face set.
        classes: int64 (K,) indices of the generator's classes that it mixes.
        weights: float64 (K,) weights of these classes.
        vector: Its row of the result of `JointSampling.select_identities`.
    """

    key: str
    classes: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    weights: np.ndarray = field(default_factory=lambda: np.zeros(0))
    vector: Tensor | None = None


def derive_identity_seed(seed: int, key: str) -> int:
    """Return the seed of the identity `key` in a dataset with `seed`."""
    return derive_seed(seed, "identity", key)


def draw_identity(key: str, class_count: int, settings: ClassMixSampler, seed: int) -> IdentitySpec:
    """Draw the identity `key` as a mixture of the generator's classes; see `draw_class_mixture`."""
    skewed = settings.get_effective_mix(class_count) == "skewed"
    identity_seed = derive_identity_seed(seed, key)
    return IdentitySpec(key, *draw_class_mixture(class_count, identity_seed, settings.parents, skewed, settings.spread))


def find_heaviest_parents(
    key: str, parent: str, parent_share: float, classes: Sequence[str], settings: ClassMixSampler, seed: int
) -> list[str]:
    """Return all classes with the largest weight in the identity `key`, of which a face set stores only `parent`.

    The identity is drawn again. If that draw does not give `parent` and `parent_share`, the set was made with a
    Gaussian mix by an earlier version, and `parent` is the only one.
    """
    identity = draw_identity(key, len(classes), settings, seed)
    weight = identity.weights.max()
    heaviest = [classes[index] for index in identity.classes[identity.weights == weight]]
    is_same_draw = parent in heaviest and np.isclose(weight**2 / np.square(identity.weights).sum(), parent_share)
    return heaviest if is_same_draw else [parent]


@dataclass(frozen=True)
class SampleRequest:
    """Requests image number `index` of `identity`. With the dataset's seed, this determines the image."""

    identity: IdentitySpec
    index: int

    @property
    def name(self) -> str:
        return f"{self.identity.key}/{self.index:04d}.png"


class AlignedCrop(NamedTuple):
    """A face crop as a PIL image for storage, and as uint8 (S, S, 3) on the device for a recognizer."""

    image: Image.Image
    pixels: Tensor


@dataclass
class RenderedSample:
    """A generated image with its crop and its seed. Only an `Editable` generator provides `z` and `w`."""

    image: Image.Image
    crop: AlignedCrop
    seed: int
    z: np.ndarray | None = None
    w: np.ndarray | None = None


# Each full image with its crop, which is None if no face was detected.
RenderedImages = list[tuple[Image.Image, AlignedCrop | None]]


class Renderer:
    """Runs a generator in batches and aligns its images.

    Args:
        generator: The generator, on the device of `locator.runtime`.
        settings: Gives the truncation, the crop size and the alignment.
        seed: The seed of the dataset.
        locator: The face detector.
        files: The files and directories that `generator` was loaded from.
    """

    def __init__(
        self,
        generator: Generator,
        settings: SampledDataset,
        seed: int,
        locator: FaceLocator,
        files: Sequence[Path] = (),
    ) -> None:
        self.generator, self.settings, self.seed, self.files = generator, settings, seed, files
        self.locator, self.runtime = locator, locator.runtime
        self.classes = generator.classes if isinstance(generator, ClassConditional) else ()
        pixel_count, device = generator.resolution**2, self.runtime.device.type
        default_batch_size = min(MAX_BATCH_IMAGES[device], max(1, MAX_BATCH_PIXELS[device] // pixel_count))
        self.batch_size: int = getattr(generator, "batch_size", None) or default_batch_size
        self.chunk_size = max(1, min(MAX_CHUNK_IMAGES, MAX_CHUNK_PIXELS // pixel_count))
        # The number of first attempts, and of those in which a face was detected.
        self.first_draws = self.first_faces = 0
        class_count = len(self.classes)
        if (
            class_count
            and isinstance(settings, ClassMixSampler)
            and settings.get_effective_mix(class_count) != settings.mix
        ):
            log.warning(
                "generator '%s' has %d classes, and mix=gaussian needs %d to hide its top parent; using mix=skewed",
                settings.generator,
                class_count,
                MIN_GAUSSIAN_PARENTS,
            )

    @classmethod
    def from_job(cls, job: Job, settings: SampledDataset) -> Self:
        """Create a renderer for the generator among the inputs of `job`."""
        return cls(job.load_generator(), settings, job.seed, job.create_locator(), job.get_generator_files())

    @classmethod
    def from_weights(cls, path: Path, settings: SampledDataset, seed: int, locator: FaceLocator) -> Self:
        """Create a renderer for a weights file in one of the built-in formats."""
        return cls(NetworkGenerator(path, locator.runtime), settings, seed, locator, [path])

    @property
    def editable(self) -> Editable:
        """The generator, for callers that need its latent space."""
        if not isinstance(self.generator, Editable):
            raise StudyError(f"generator '{self.settings.generator}' does not implement Editable")
        return self.generator

    @torch.no_grad()
    def is_conditional(self) -> bool:
        """Return whether the generator takes an identity in addition to the seed of an image."""
        return bool(self.classes) or self.generator.identities([0]).numel() > 0

    def require_identities(self) -> None:
        """Raise StudyError if the generator is an unconditional `Editable`, which has one image per identity."""
        if isinstance(self.generator, Editable) and not self.is_conditional():
            raise StudyError(
                f"generator '{self.settings.generator}' is unconditional, so it has no identities; use method: base"
            )

    def create_identity(self, key: str, settings: ClassMixSampler) -> IdentitySpec:
        """Return the new identity `key`, which is a mixture if the generator has classes."""
        return draw_identity(key, len(self.classes), settings, self.seed) if self.classes else IdentitySpec(key)

    @torch.no_grad()
    def plan_identities(self, keys: Sequence[str], settings: ClassMixSampler) -> Callable[[int], IdentitySpec]:
        """Return a function from an index into `keys`, which name all identities of a dataset, to that identity."""
        if isinstance(self.generator, JointSampling):
            vectors = self.generator.select_identities([derive_identity_seed(self.seed, key) for key in keys])
            if len(vectors) != len(keys):
                raise StudyError(f"select_identities returned {len(vectors)} identities for {len(keys)} seeds")
            return lambda index: IdentitySpec(keys[index], vector=vectors[index].detach())
        return lambda index: self.create_identity(keys[index], settings)

    def sample(self, requests: Sequence[SampleRequest]) -> list[RenderedSample | None]:
        """Return a sample per request, or None if no face was detected in `settings.redraws` + 1 attempts."""
        samples: list[RenderedSample | None] = [None] * len(requests)
        missing = list(range(len(requests)))
        for attempt in range(self.settings.redraws + 1):
            for indices in batched(missing, self.chunk_size):
                attempted = self._sample_once([requests[index] for index in indices], attempt)
                for index, sample in zip(indices, attempted, strict=True):
                    samples[index] = sample
            missing = [index for index in missing if samples[index] is None]
            if attempt == 0:
                self.first_draws += len(requests)
                self.first_faces += len(requests) - len(missing)
        return samples

    @torch.no_grad()
    def map_latents(self, identities: Sequence[IdentitySpec], z: Tensor) -> Tensor:
        """Return the truncated latents (N, W) of `identities` for `z` (N, Z)."""
        w = self.editable.map_latents(self._encode_identities(identities), z)
        return self.editable.truncate(w, self.settings.truncation).detach()

    def render(self, w: Tensor, noise: Tensor) -> RenderedImages:
        """Synthesize and align the images of the latents `w` (N, W), with `noise` from `Editable.sample_inputs`."""
        batches = map(self.editable.synthesize, w.split(self.batch_size), noise.split(self.batch_size))
        return self._postprocess(batches, len(w))

    def _encode_identities(self, identities: Sequence[IdentitySpec]) -> Tensor:
        if vectors := [identity.vector for identity in identities if identity.vector is not None]:
            return torch.stack(vectors)
        if isinstance(self.generator, ClassConditional) and self.classes:
            indices = np.stack([identity.classes for identity in identities])
            return self.generator.mix_classes(indices, np.stack([identity.weights for identity in identities]))
        return self.generator.identities([derive_identity_seed(self.seed, identity.key) for identity in identities])

    @torch.no_grad()
    def _sample_once(self, requests: Sequence[SampleRequest], attempt: int) -> list[RenderedSample | None]:
        identities = [request.identity for request in requests]
        seeds = [derive_seed(self.seed, "sample", request.identity.key, request.index, attempt) for request in requests]
        if isinstance(self.generator, Editable):
            z, noise = self.generator.sample_inputs(seeds)
            w = self.map_latents(identities, z)
            rendered, latents = self.render(w, noise), list(zip(z.cpu().numpy(), w.cpu().numpy(), strict=True))
        else:
            slices = (slice(start, start + self.batch_size) for start in range(0, len(seeds), self.batch_size))
            batches = (self.generator.generate(self._encode_identities(identities[at]), seeds[at]) for at in slices)
            rendered, latents = self._postprocess(batches, len(seeds)), [(None, None)] * len(seeds)
        return [
            RenderedSample(image, crop, seed, *latent) if crop else None
            for (image, crop), seed, latent in zip(rendered, seeds, latents, strict=True)
        ]

    @torch.no_grad()
    def _postprocess(self, batches: Iterable[Tensor], image_count: int) -> RenderedImages:
        """Validate and align the images. `batches` is lazy, so that the generator runs at the runtime's precision."""
        name, resolution = f"generator '{self.settings.generator}'", self.generator.resolution
        is_finite, converted = [], []
        with self.runtime.autocast():
            for start, images in zip(range(0, image_count, self.batch_size), batches, strict=True):
                expected = [min(self.batch_size, image_count - start), 3, resolution, resolution]
                if list(images.shape) != expected or not images.is_floating_point():
                    raise StudyError(f"{name} returned {images.dtype} {list(images.shape)}; expected floats {expected}")
                is_finite.append(images.isfinite().all())
                converted.append(quantize_images(images.detach()))
        if not torch.stack(is_finite).all():
            raise StudyError(f"{name} returned pixels that are not finite")
        pixels = torch.cat(converted)
        return list(zip(to_pil_images(pixels), self._align(pixels), strict=True))

    @torch.inference_mode()
    def _align(self, pixels: Tensor) -> list[AlignedCrop | None]:
        size, threads = self.settings.size, self.runtime.threads
        if self.settings.realign:
            landmarks = {row: face.landmarks for row, face in enumerate(self.locator.locate_in_batch(pixels)) if face}
            crops, detected = warp_batch(pixels, landmarks, size, threads), set(landmarks)
        else:
            crops, detected = resize_batch(pixels, size, threads), set(range(len(pixels)))
        pairs = enumerate(zip(to_pil_images(crops), crops, strict=True))
        return [AlignedCrop(*pair) if row in detected else None for row, pair in pairs]


def write_samples(
    renderer: Renderer,
    identities: Iterable[IdentitySpec],
    images_per_identity: int,
    image_count: int,
    output_directory: Path,
    rejections_path: Path,
    store_latents: bool = False,
) -> Summary:
    """Render images of `identities`, write them as a face set, and return its summary.

    Args:
        renderer: Renders the images.
        identities: The identities, in the order of the rows.
        images_per_identity: The number of images to request of each.
        image_count: The total number of requests, for the progress display.
        output_directory: Receives the face set.
        rejections_path: Receives the list of the requests that gave no face.
        store_latents: Whether to add the columns `RERENDER_FIELDS`.
    """
    settings, rejections, progress = renderer.settings, Rejections(), Progress("sampling", image_count)
    requests = (SampleRequest(identity, index) for identity in identities for index in range(images_per_identity))
    renderer.first_draws = renderer.first_faces = 0

    def sample_chunks() -> Iterator[list[tuple[SampleRequest, RenderedSample]]]:
        for chunk in batched(requests, renderer.chunk_size):
            results = list(zip(chunk, renderer.sample(chunk), strict=True))
            for request in (request for request, sample in results if sample is None):
                rejections.add(request.name, f"{NO_FACE} in {settings.redraws + 1} draws")
            progress.advance(len(chunk))
            yield [(request, sample) for request, sample in results if sample]

    def encode_row(result: tuple[SampleRequest, RenderedSample]) -> Row:
        request, sample = result
        row: Row = {"image": encode_png(sample.crop.image), "identity": request.identity.key, "name": request.name}
        if store_latents:
            row |= {"full": encode_png(sample.image), "z": sample.z, "w": sample.w, "stream": sample.seed}
        return row

    with ThreadPoolExecutor(renderer.runtime.threads) as pool:
        rows = (row for chunk in map_with_prefetch(pool, encode_row, sample_chunks()) for row in chunk)
        write_faceset(output_directory, rows, settings.size, RERENDER_FIELDS if store_latents else [])
    detections = {"first_draws": renderer.first_draws, "first_faces": renderer.first_faces} if settings.realign else {}
    return rejections.write_report(output_directory, rejections_path) | detections
