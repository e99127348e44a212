"""The audit's search for the nearest authentic embedding of each synthetic one."""

import numpy as np
import torch

from fixtures import Fixtures
from synthfaces.core.runtime import Runtime
from synthfaces.evaluation.embeddings import l2_normalize
from synthfaces.evaluation.neighbours import Gallery
from timing import InputSizes, StageBenchmark, Workload, compute_equal_fraction

TARGET_RATIO = 2
INPUT_SIZES = InputSizes(50, 500, 5000, 20_000)
GALLERY_ROWS_PER_QUERY = 20
EMBEDDING_SIZE = 512


def create_benchmark(fixtures: Fixtures, count: int) -> StageBenchmark:
    """Compare the search for `count` random queries with faiss's flat index, or on a GPU with a matrix product."""
    rng = np.random.default_rng(0)
    queries = l2_normalize(rng.standard_normal((count, EMBEDDING_SIZE), np.float32))
    gallery = l2_normalize(rng.standard_normal((count * GALLERY_ROWS_PER_QUERY, EMBEDDING_SIZE), np.float32))

    def prepare_library(runtime: Runtime) -> Workload:
        if runtime.device.type == "cpu":
            return Workload(count, lambda: Gallery(gallery).find_nearest(queries)[1])
        index = Gallery(gallery, device=runtime.device)
        return Workload(count, lambda: index.find_nearest(queries)[1])

    def prepare_faiss(runtime: Runtime) -> Workload:
        import faiss

        faiss.omp_set_num_threads(runtime.threads)

        def find_nearest() -> np.ndarray:
            index = faiss.IndexFlatIP(EMBEDDING_SIZE)
            index.add(gallery)
            return index.search(queries, 1)[1][:, 0]

        return Workload(count, find_nearest)

    def prepare_matmul(runtime: Runtime) -> Workload:
        """Compute the same as faiss's GPU build, which is not on PyPI. Both sides' galleries are on the device."""
        index, batches = torch.from_numpy(gallery).to(runtime.device), torch.from_numpy(queries).split(1024)

        def find_nearest() -> np.ndarray:
            return torch.cat([(batch.to(runtime.device) @ index.T).argmax(dim=1) for batch in batches]).cpu().numpy()

        return Workload(count, find_nearest)

    is_cuda = fixtures.runtime.device.type == "cuda"
    baselines = {"plain product in fp32": prepare_matmul} if is_cuda else {"faiss": prepare_faiss}
    description, flops = f"{count} against {len(gallery)}", 2 * gallery.size
    return StageBenchmark(description, prepare_library, baselines, compute_equal_fraction, 0.999, flops_per_item=flops)
