"""Exact nearest-neighbour search on tensor cores.

An fp16 product finds every vector that could be the nearest, given a bound on its rounding error. Only those few are
scored again in fp32.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from synthfaces.core.progress import log

# fp16 has a relative error of at most 2^-11. Both factors and the result are rounded; the sum is in fp32.
FP16_ERROR = 3.5 * 2**-11
# Scores are first reduced to the maximum of each segment of the gallery.
SEGMENT_SIZE = 512
# Tensor cores need the dimension to be a multiple of this.
DIMENSION_MULTIPLE = 8
MAX_SCORES_PER_BATCH, MAX_QUERIES_PER_BATCH = 1 << 29, 1 << 14
# With more near ties per query, as among repeated images, a plain fp32 product is faster.
MAX_CANDIDATES_PER_QUERY = 32
VALIDATION_QUERY_COUNT = 128
# The relative difference that the order of an fp32 sum explains.
FP32_TOLERANCE = 1e-5

# Whether the screened search matched the plain one, by device.
_validation_results: dict[torch.device, bool] = {}


def _convert_to_fp16(vectors: Tensor, norms: Tensor, row_multiple: int = 1) -> Tensor:
    """Divide by `norms`, so that nothing overflows, and pad both axes with zeros."""
    padding = [0, -vectors.shape[1] % DIMENSION_MULTIPLE, 0, -len(vectors) % row_multiple]
    return F.pad((vectors / norms.clamp(min=1e-30)).half(), padding)


class TensorCoreSearch:
    """Searches float32 `vectors` (N, D) on their device. A query never matches a vector of its own group (N,)."""

    def __init__(self, vectors: Tensor, groups: Tensor | None) -> None:
        # cuBLAS could otherwise add partial sums in fp16, which FP16_ERROR does not cover.
        torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
        self.vectors, self.groups, self.max_norm = vectors, groups, vectors.norm(dim=1).max()
        self.rounded = _convert_to_fp16(vectors, self.max_norm, SEGMENT_SIZE)
        self.batch_size = max(1, min(MAX_QUERIES_PER_BATCH, MAX_SCORES_PER_BATCH // len(self.rounded)))

    def __call__(self, queries: Tensor, groups: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the best score and its first row for at most `batch_size` queries, as `Gallery.find_nearest` does."""
        device = queries.device
        with torch.autocast(device.type, enabled=False):
            result = self._search_screened(queries, groups) if _validation_results.get(device, True) else None
            if result is not None and device not in _validation_results:
                _validation_results[device] = self._validate(queries, groups, result[0])
            return result if result is not None and _validation_results[device] else self._search_plain(queries, groups)

    def _validate(self, queries: Tensor, groups: Tensor | None, scores: Tensor) -> bool:
        first = slice(VALIDATION_QUERY_COUNT)
        expected = self._search_plain(queries[first], None if groups is None else groups[first])[0]
        tolerance = FP32_TOLERANCE * float(self.max_norm * queries[first].norm(dim=1).max())
        if not (is_valid := torch.allclose(scores[first], expected, rtol=0, atol=tolerance)):
            log.warning("the search runs in fp32: on this device, screening in fp16 misses the nearest neighbour")
        return is_valid

    def _exclude_own_groups(self, scores: Tensor, groups: Tensor | None) -> Tensor:
        if groups is not None and self.groups is not None:
            scores[:, : len(self.groups)].masked_fill_(groups[:, None] == self.groups, -torch.inf)
        return scores

    def _search_plain(self, queries: Tensor, groups: Tensor | None) -> tuple[Tensor, Tensor]:
        scores, rows = self._exclude_own_groups(queries @ self.vectors.T, groups).max(dim=1)
        return scores, rows

    def _search_screened(self, queries: Tensor, groups: Tensor | None) -> tuple[Tensor, Tensor] | None:
        """Return None if a query has no finite score, or if there are too many candidates."""
        scores = _convert_to_fp16(queries, queries.norm(dim=1, keepdim=True)) @ self.rounded.T
        scores[:, len(self.vectors) :] = -torch.inf
        segments = self._exclude_own_groups(scores, groups).unflatten(1, (-1, SEGMENT_SIZE))
        maxima = segments.amax(dim=2).float()
        lower_bounds = maxima.amax(dim=1, keepdim=True) - 2 * FP16_ERROR
        query_indices, segment_indices = (maxima >= lower_bounds).nonzero().unbind(dim=1)
        max_candidates = MAX_CANDIDATES_PER_QUERY * len(queries)
        if len(query_indices) > max_candidates or not lower_bounds.isfinite().all():
            return None
        is_candidate = segments[query_indices, segment_indices].float() >= lower_bounds[query_indices]
        pair_indices, offsets = is_candidate.nonzero().unbind(dim=1)
        if len(offsets) > max_candidates:
            return None
        query_indices, rows = query_indices[pair_indices], segment_indices[pair_indices] * SEGMENT_SIZE + offsets
        exact = torch.linalg.vecdot(queries[query_indices], self.vectors[rows])
        best = exact.new_empty(len(queries)).scatter_reduce_(0, query_indices, exact, "amax", include_self=False)
        rows = rows.masked_fill(exact < best[query_indices], len(self.vectors))
        return best, rows.new_empty(len(queries)).scatter_reduce_(0, query_indices, rows, "amin", include_self=False)
