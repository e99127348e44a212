"""Synthesis, from a generator to stored, aligned crops."""

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from fixtures import Fixtures
from plain_mtcnn import load_mtcnn
from plain_stylegan import run_mapping, run_synthesis
from synthfaces.alignment.locator import FaceLocator
from synthfaces.alignment.warp import warp_face
from synthfaces.core.resampling import quantize_images
from synthfaces.core.runtime import Runtime
from synthfaces.methods.samplers.direct import PerClass
from synthfaces.methods.samplers.rendering import IdentitySpec, Renderer, SampleRequest
from synthfaces.networks.stylegan import StyleGan2
from timing import InputSizes, StageBenchmark, Workload, compute_min_cosine, count_flops

TARGET_RATIO = 3
INPUT_SIZES = InputSizes(10, 10, 80, 5120)
GPU_BASELINE_BATCH_SIZE, GPU_BASELINE_BATCH_COUNT = 64, 10


class PlainSampler:
    """Generates, detects and warps one image at a time, as the papers' scripts do."""

    def __init__(self, fixtures: Fixtures, runtime: Runtime) -> None:
        self.generator = StyleGan2.load(fixtures.generator_weights).to(runtime.device)
        self.mtcnn = load_mtcnn(runtime.device)

    @torch.no_grad()
    def generate_image(self, w: Tensor, noise: list[Tensor] | None = None) -> Image.Image:
        """Return the image of the single latent `w`. `noise` has one tensor per layer, and is random by default."""
        styles = w.expand(1, self.generator.synthesis.style_count, -1)
        return Image.fromarray(quantize_images(run_synthesis(self.generator, styles, noise))[0].cpu().numpy())

    def generate_crop(self, w: Tensor) -> Image.Image | None:
        """Return the aligned 112 px crop of the image of `w`, or None if no face is detected."""
        image = self.generate_image(w)
        _, _, landmarks = self.mtcnn.detect(image, landmarks=True)
        return None if landmarks is None else warp_face(image, landmarks[0].astype(float), 112)


def count_generator_flops(fixtures: Fixtures) -> float:
    """Return the floating-point operations in the synthesis of one image."""
    generator = StyleGan2.load(fixtures.generator_weights)
    return count_flops(lambda: generator.synthesis(generator.mapping.w_avg[None]))


def create_benchmark(fixtures: Fixtures, count: int) -> StageBenchmark:
    """Compare the sampling of `count` images of ten classes with `PlainSampler`, or on a GPU with a generator."""
    # Without redraws, both implementations generate one image per item.
    settings = PerClass(generator="faces", images_per_identity=count // 10, redraws=0)

    def prepare_library(runtime: Runtime) -> Workload:
        renderer = Renderer.from_weights(fixtures.generator_weights, settings, 0, FaceLocator(runtime))
        output_directory = fixtures.create_directory()
        return Workload(count, lambda: settings.sample(renderer, output_directory, output_directory / "rejected.csv"))

    def prepare_plain(runtime: Runtime) -> Workload:
        sampler, output_directory = PlainSampler(fixtures, runtime), fixtures.create_directory()

        def sample_crops() -> None:
            for index in range(count):
                z = torch.randn(1, sampler.generator.shape.latent_size, device=runtime.device)
                labels = torch.tensor([index % 10], device=runtime.device)
                if crop := sampler.generate_crop(run_mapping(sampler.generator.mapping, z, labels)):
                    crop.save(output_directory / f"{index}.jpg", quality=95)

        return Workload(count, sample_crops)

    def prepare_generator(runtime: Runtime) -> Workload:
        generator = StyleGan2.load(fixtures.generator_weights).to(runtime.device).requires_grad_(False)
        styles = generator.mapping.w_avg.expand(GPU_BASELINE_BATCH_SIZE, generator.synthesis.style_count, -1)
        batches = range(GPU_BASELINE_BATCH_COUNT)
        return Workload(len(styles) * len(batches), lambda: [run_synthesis(generator, styles) for _ in batches])

    def render_pixels(runtime: Runtime) -> np.ndarray:
        """Return four unaligned samples as rows of zero-centered pixels."""
        unaligned_settings = settings.model_copy(update={"realign": False})
        renderer = Renderer.from_weights(fixtures.generator_weights, unaligned_settings, 0, FaceLocator(runtime))
        identity = IdentitySpec("a", np.zeros(1, int), np.ones(1))
        samples = renderer.sample([SampleRequest(identity, index) for index in range(4)])
        return np.stack([np.asarray(sample.image).ravel() - 127.5 for sample in samples if sample])

    description, flops = f"{count} images", count_generator_flops(fixtures)
    is_cuda = fixtures.runtime.device.type == "cuda"
    baselines = (
        {"plain generator alone": prepare_generator} if is_cuda else {"plain one-at-a-time script": prepare_plain}
    )
    return StageBenchmark(description, prepare_library, baselines, compute_min_cosine, 0.999, render_pixels, flops)
