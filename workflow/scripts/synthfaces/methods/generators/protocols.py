"""The interface between generators and samplers, for built-in generators and plug-ins alike.

A class satisfies a protocol structurally, or inherits from it to get its default methods. An image must depend only on
its own identity and seed, never on the rest of its batch. The Snakefile imports this module, so imports are deferred.
"""

from abc import abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol, runtime_checkable

from synthfaces.core.errors import StudyError

if TYPE_CHECKING:
    from numpy import ndarray
    from torch import Tensor

DEFAULT_PARENT_COUNT = 32


@runtime_checkable
class Generator(Protocol):
    """Generates images of identities.

    Samplers call it under `torch.no_grad()`, so it can compute gradients inside `torch.enable_grad()`. An optional
    attribute `batch_size` sets the maximum number of images per call.
    """

    resolution: int

    @abstractmethod
    def identities(self, seeds: Sequence[int]) -> "Tensor":
        """Return one identity per seed, as a tensor (N, ...). It is (N, 0) if the generator is unconditional."""

    @abstractmethod
    def generate(self, identities: "Tensor", seeds: Sequence[int]) -> "Tensor":
        """Return one RGB image per identity and seed, as floats (N, 3, resolution, resolution) in [-1, 1]."""


@runtime_checkable
class ClassConditional(Generator, Protocol):
    """A generator with training classes. `classes` has their names, and is empty if its weights are unconditional."""

    classes: Sequence[str]

    @abstractmethod
    def mix_classes(self, indices: "ndarray", weights: "ndarray") -> "Tensor":
        """Return identities (N, ...) that are affine combinations of classes.

        Args:
            indices: int64 (N, K) indices into `classes`.
            weights: float64 (N, K). Each row sums to 1, and may have negative entries.
        """

    def identities(self, seeds: Sequence[int]) -> "Tensor":
        """Return one skewed mixture of classes per seed."""
        import numpy as np

        mixtures = [draw_class_mixture(len(self.classes), seed) for seed in seeds]
        return self.mix_classes(*map(np.stack, zip(*mixtures, strict=True)))


@runtime_checkable
class Editable(Generator, Protocol):
    """A generator with a latent space w, in which samplers move an image while its noise stays fixed.

    An optional attribute `boundary_family`, `stylegan` or `pggan`, names the InterFaceGAN boundaries that apply to it.
    """

    @abstractmethod
    def sample_inputs(self, seeds: Sequence[int]) -> tuple["Tensor", "Tensor"]:
        """Return the random inputs of one image per seed: z as float32 (N, Z), and the noise (N, ...), maybe (N, 0)."""

    @abstractmethod
    def map_latents(self, identities: "Tensor", z: "Tensor") -> "Tensor":
        """Return the latents w, as float32 (N, W)."""

    @abstractmethod
    def truncate(self, w: "Tensor", psi: float) -> "Tensor":
        """Return `w` with its distance from the mean latent scaled by `psi`."""

    @abstractmethod
    def synthesize(self, w: "Tensor", noise: "Tensor") -> "Tensor":
        """Return the images of the latents `w`, in the format of `generate`."""

    def generate(self, identities: "Tensor", seeds: Sequence[int]) -> "Tensor":
        """Return the images of the untruncated latents."""
        z, noise = self.sample_inputs(seeds)
        return self.synthesize(self.map_latents(identities, z), noise)


@runtime_checkable
class JointSampling(Generator, Protocol):
    """A generator that chooses the identities of a dataset together, for example to keep them apart."""

    @abstractmethod
    def select_identities(self, seeds: Sequence[int]) -> "Tensor":
        """Return one identity per seed, as `identities` does. Every shard passes the seeds of the whole dataset."""


def draw_class_mixture(
    class_count: int, seed: int, parent_count: int = DEFAULT_PARENT_COUNT, skewed: bool = True, spread: float = 1.0
) -> tuple["ndarray", "ndarray"]:
    """Draw a new identity as the mean of several classes plus a random offset in their span.

    A convex combination would be a morph of its parents. A Gaussian offset always has one large positive weight, and a
    strong recognizer finds that parent. The large weights of a skewed offset are all negative.

    Args:
        class_count: The number of classes of the generator.
        seed: Seeds the choice of the parents and of their weights.
        parent_count: The number K of classes to mix, capped at `class_count`.
        skewed: Whether the offset is skewed or Gaussian.
        spread: The length of the offset, relative to that of a single class.

    Returns:
        The int64 (K,) class indices, and their float64 (K,) weights, which sum to 1.

    Raises:
        StudyError: If `class_count` is below 3.
    """
    import numpy as np

    from synthfaces.evaluation.embeddings import l2_normalize

    if class_count < 3:
        raise StudyError(f"the generator has {class_count} classes, and a new identity mixes at least 3")
    rng, count = np.random.default_rng(seed), min(class_count, parent_count)
    direction = rng.standard_normal(count)
    if skewed:
        direction = np.where(direction.argsort() < max(1, count // 4), -1.0, 1.0)
    offsets = l2_normalize(direction - direction.mean()) * np.sqrt(1 - 1 / count) * spread
    return rng.choice(class_count, count, replace=False), 1 / count + offsets
