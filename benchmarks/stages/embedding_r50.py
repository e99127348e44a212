"""Embedding a face set with IResNet-50."""

from functools import partial

import numpy as np
import torch

from fixtures import Fixtures
from synthfaces.core.runtime import Runtime
from synthfaces.io.models.embedder import Embedder, embed_faceset
from synthfaces.io.models.iresnets import load_iresnet
from synthfaces.io.models.runtimes import OnnxModel, export_onnx
from timing import InputSizes, StageBenchmark, Workload, WorkloadFactory, compute_min_cosine, count_forward_flops

TARGET_RATIO = 2.5
INPUT_SIZES = InputSizes(4, 16, 96, 65_536)
# The baselines get decoded images that are already on the device, in the batch size at which they are fastest.
BASELINE_BATCH_SIZES = {"cpu": 8, "cuda": 512}
MAX_BASELINE_IMAGES = 8192


def create_benchmark(fixtures: Fixtures, count: int, depth: int = 50) -> StageBenchmark:
    """Compare the embedding of `count` images with the unoptimized network and, on a CPU, with onnxruntime."""
    # The tiny network does not depend on `depth`, so both stages share its weights and its ONNX export.
    weights_path = fixtures.get_recognizer_weights(50 if fixtures.tiny else depth)
    faceset = fixtures.create_faceset(count)
    images = fixtures.create_batch(min(count, MAX_BASELINE_IMAGES)).contiguous()
    batches = images.split(BASELINE_BATCH_SIZES[fixtures.runtime.device.type])

    def prepare_library(runtime: Runtime) -> Workload:
        embedder = Embedder(weights_path, runtime)
        return Workload(count, lambda: embed_faceset(faceset, embedder))

    def prepare_plain(runtime: Runtime, layout: torch.memory_format = torch.contiguous_format) -> Workload:
        network = load_iresnet(weights_path).to(runtime.device, memory_format=layout)  # type: ignore[call-overload]
        resident_batches = [batch.to(runtime.device, memory_format=layout) for batch in batches]

        # insightface's models run in fp16 on a GPU.
        @torch.no_grad()
        @torch.autocast("cuda", torch.float16, enabled=runtime.device.type == "cuda")
        def embed_batches() -> np.ndarray:
            return torch.cat(list(map(network, resident_batches))).cpu().numpy()

        return Workload(len(images), embed_batches)

    def prepare_onnx(runtime: Runtime) -> Workload:
        if not (onnx_path := weights_path.with_suffix(".onnx")).exists():
            export_onnx(weights_path, onnx_path)
        model = OnnxModel(onnx_path, runtime.threads)
        return Workload(len(images), lambda: np.concatenate([model(batch) for batch in batches]))

    baselines: dict[str, WorkloadFactory] = {"plain insightface model": prepare_plain}
    # The onnxruntime build among our dependencies has no CUDA provider.
    if fixtures.runtime.device.type == "cpu":
        baselines["onnxruntime"] = prepare_onnx
    else:
        baselines["the same in channels-last"] = partial(prepare_plain, layout=torch.channels_last)
    flops = count_forward_flops(load_iresnet(weights_path))
    return StageBenchmark(f"{count} images", prepare_library, baselines, compute_min_cosine, 0.999, None, flops)
