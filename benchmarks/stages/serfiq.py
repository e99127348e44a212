"""Scoring a face set with SER-FIQ."""

import numpy as np
import torch

from fixtures import Fixtures
from stages import embedding_r50
from synthfaces.core.runtime import Runtime
from synthfaces.io.models.iresnets import load_iresnet
from synthfaces.io.models.preprocessing import Preprocessing
from synthfaces.methods.quality.scoring import SerFiqScorer, compute_robustness, score_crops
from timing import StageBenchmark, Workload, WorkloadFactory, compute_min_cosine

TARGET_RATIO = 50
INPUT_SIZES = embedding_r50.INPUT_SIZES
DROPOUT_PASSES = 100


def create_benchmark(fixtures: Fixtures, count: int) -> StageBenchmark:
    """Compare the scoring of `count` images with full forward passes, and with embedding them once."""
    faceset, weights_path = fixtures.create_faceset(count), fixtures.get_recognizer_weights()

    def create_scorer(runtime: Runtime) -> SerFiqScorer:
        return SerFiqScorer(weights_path, Preprocessing(), DROPOUT_PASSES, 0, runtime)

    def prepare_library(runtime: Runtime) -> Workload:
        scorer = create_scorer(runtime)
        return Workload(count, lambda: score_crops(faceset, scorer))

    def prepare_plain(runtime: Runtime) -> Workload:
        """Score only one image, since each takes the same time."""
        network = load_iresnet(weights_path).to(runtime.device).requires_grad_(False)
        network.dropout.train()
        copies = fixtures.create_batch(1).repeat(DROPOUT_PASSES, 1, 1, 1).contiguous().to(runtime.device)
        batches = copies.split(embedding_r50.BASELINE_BATCH_SIZES[runtime.device.type])
        return Workload(1, lambda: compute_robustness(torch.cat([network(batch) for batch in batches])[None]).item())

    def compute_scores(runtime: Runtime) -> np.ndarray:
        return create_scorer(runtime).score(torch.from_numpy(fixtures.create_crops(4))).cpu().numpy()[None]

    baselines: dict[str, WorkloadFactory] = {"plain 100 passes": prepare_plain}
    # On a GPU every baseline must be slower, and this one is a lower bound on the time.
    if fixtures.runtime.device.type == "cpu":
        baselines["our own embedding"] = embedding_r50.create_benchmark(fixtures, count).prepare
    return StageBenchmark(f"{count} images", prepare_library, baselines, compute_min_cosine, 0.9999, compute_scores)
