"""PCA-FR, from base images to their mates, on latent walks of about 30 steps."""

import math

import numpy as np
import torch
from PIL import Image

from fixtures import Fixtures
from stages.synthesis import PlainSampler, count_generator_flops
from synthfaces.alignment.locator import FaceLocator
from synthfaces.core.faceset import FaceSet, Row
from synthfaces.core.images import decode_image, resize_image
from synthfaces.core.resampling import normalize_pixels
from synthfaces.core.runtime import Runtime
from synthfaces.io.models.embedder import Embedder
from synthfaces.io.models.iresnets import load_iresnet
from synthfaces.methods.generators.loading import NetworkGenerator
from synthfaces.methods.samplers.direct import BaseImages
from synthfaces.methods.samplers.pca_fr import PcaFr
from synthfaces.methods.samplers.pca_fr.walks import LatentWalker, fit_principal_components
from synthfaces.methods.samplers.rendering import Renderer
from timing import InputSizes, StageBenchmark, Workload, compute_equal_fraction, count_forward_flops

TARGET_RATIO = 8
INPUT_SIZES = InputSizes(2, 1, 6, 32)
MEDIAN_WALK_STEPS = 30


def create_benchmark(fixtures: Fixtures, count: int) -> StageBenchmark:
    """Compare `count` walks with the paper's Algorithm 1. A result lists the label of each walk's last step."""
    # Without realignment, both implementations score the same crops, and must reach the same mates.
    sampling = BaseImages(generator="faces", method="base", count=max(8, count), realign=False)
    settings = PcaFr(base="base", method="pca_fr", guide="r50", components=[1], step=0.1, unit="std")
    generator, directory = NetworkGenerator(fixtures.generator_weights, fixtures.runtime), fixtures.create_directory()
    renderer = Renderer(generator, sampling, 0, FaceLocator(fixtures.runtime))
    sampling.sample(renderer, directory, directory / "rejected.csv")
    latents, base_rows = FaceSet(directory).read_latents("w"), list(FaceSet(directory).iter_rows())[:count]
    (direction,), (std,) = fit_principal_components(latents, [1])
    stride = (direction * std * settings.step).astype(np.float32)

    # Choose the threshold at which the median walk ends after MEDIAN_WALK_STEPS.
    noise = renderer.editable.sample_inputs([row["stream"] for row in base_rows])[1]
    guide = Embedder(guide_path := fixtures.get_recognizer_weights(), fixtures.runtime)
    end_latents = torch.from_numpy(latents[:count] + (MEDIAN_WALK_STEPS + 0.5) * stride).to(noise.device)
    end_embeddings = guide.embed_images([crop.image for _, crop in renderer.render(end_latents, noise) if crop])
    base_embeddings = guide.embed_images([decode_image(row["image"]) for row in base_rows])
    threshold = float(np.median((end_embeddings * base_embeddings).sum(axis=1)))

    def prepare_library(runtime: Runtime) -> Workload:
        renderer = Renderer.from_weights(fixtures.generator_weights, sampling, 0, FaceLocator(runtime))
        walker = LatentWalker(renderer, Embedder(guide_path, runtime), latents, settings, threshold)
        return Workload(
            count, lambda: [walk.mates[0].label if walk.mates else "pc1+0" for walk in walker.create_mates(base_rows)]
        )

    def prepare_plain(runtime: Runtime) -> Workload:
        sampler, recognizer = PlainSampler(fixtures, runtime), load_iresnet(guide_path).to(runtime.device)

        @torch.no_grad()
        def embed_crop(crop: Image.Image) -> torch.Tensor:
            image = normalize_pixels(torch.from_numpy(np.array(crop))[None]).contiguous()
            return torch.nn.functional.normalize(recognizer(image.to(runtime.device)))[0]

        def run_walk(row: Row, noise: torch.Tensor) -> str:
            layer_noise = generator.split_noise(noise[None].to(runtime.device))
            base_embedding = embed_crop(decode_image(row["image"]))
            for step in range(1, settings.max_steps + 1):
                w = torch.from_numpy(np.float32(row["w"]) + step * stride).to(runtime.device)
                if embed_crop(resize_image(sampler.generate_image(w, layer_noise), 112)) @ base_embedding < threshold:
                    return f"pc1+{step - 1}"
            return f"pc1+{settings.max_steps}"

        return Workload(count, lambda: list(map(run_walk, base_rows, noise)))

    # This counts a bisection, which scores fewer steps than the library but ends on other mates.
    step_flops = count_generator_flops(fixtures) + count_forward_flops(load_iresnet(guide_path))
    flops, baselines = math.ceil(math.log2(MEDIAN_WALK_STEPS)) * step_flops, {"plain Algorithm 1": prepare_plain}
    return StageBenchmark(f"{count} walks", prepare_library, baselines, compute_equal_fraction, 0.5, None, flops)
