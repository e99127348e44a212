"""Counts the PCA-FR walks that end on the same step with step skipping as in the paper's Algorithm 1.

Uses the demo's generator, realignment and dlib, so run it after `make demo`.
"""

from itertools import batched
from pathlib import Path

import numpy as np

from synthfaces.alignment.locator import FaceLocator
from synthfaces.core.faceset import FaceSet
from synthfaces.core.runtime import Runtime
from synthfaces.io.models.embedder import Embedder
from synthfaces.methods.samplers.pca_fr import PcaFr
from synthfaces.methods.samplers.pca_fr.walks import LatentWalker
from synthfaces.methods.samplers.rendering import Renderer
from synthfaces.methods.samplers.settings import SampledDataset

BASE_IMAGE_COUNT = 50
THRESHOLD = 0.96


def main() -> None:
    runtime, base = Runtime.create(threads=2), FaceSet(Path("results/datasets/base"))
    weights_path = Path("results/models/generators/idnet.safetensors")
    renderer = Renderer.from_weights(weights_path, SampledDataset(generator="idnet"), 0, FaceLocator(runtime))
    default_settings = PcaFr(base="base", method="pca_fr", guide="dlib", direction="both", step=0.1, unit="std")
    endpoints = []
    # leap_margin=1 scores every step, as Algorithm 1 does.
    for settings in default_settings, default_settings.model_copy(update={"leap_margin": 1}):
        walker = LatentWalker(renderer, Embedder("dlib", runtime), base.read_latents("w"), settings, THRESHOLD)
        batches = batched(base.iter_rows(np.arange(len(base)) < BASE_IMAGE_COUNT), 25)
        results = [result for rows in batches for result in walker.create_mates(rows)]
        endpoints.append({(index, mate.label) for index, result in enumerate(results) for mate in result.mates})
        steps_per_mate = walker.steps_scored / len(endpoints[-1])
        print(f"leap_margin={settings.leap_margin}: {steps_per_mate:.1f} steps scored per mate")
    actual, expected = endpoints
    print(f"{len(actual & expected)} of Algorithm 1's {len(expected)} mates are identical")


if __name__ == "__main__":
    main()
