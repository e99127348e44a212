"""Exact nearest-neighbour search by inner product, in blocks that fit a CPU's cache, or on a GPU's tensor cores."""

import numpy as np
import torch
from torch import Tensor

from synthfaces.core.runtime import copy_to_device
from synthfaces.evaluation.tensor_search import TensorCoreSearch

CPU = torch.device("cpu")
# A block of scores fits a CPU's cache. bf16 products need more queries to be efficient.
QUERY_BLOCK, BF16_QUERY_BLOCK = 1024, 4096
GALLERY_BLOCK = 512
# bf16 has a relative error of at most 2^-8. Both factors and their product are rounded; the sum is in fp32.
# In fp32, two products of the same vectors differ only by the order of their sums.
SCORE_ERRORS = {torch.bfloat16: 3.1 * 2**-8, torch.float32: 1e-5}


def supports_bf16_screening(device: torch.device) -> bool:
    """Return whether the first pass of a search is faster in bf16 than in fp32 on `device`."""
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def uses_tensor_cores(device: torch.device) -> bool:
    """Return whether a gallery on `device` is searched by `TensorCoreSearch`."""
    return device.type == "cuda"


class Gallery:
    """A set of vectors to search.

    Args:
        vectors: float32 of shape (N, D).
        groups: Integers of shape (N,). A query never matches a vector of its own group.
    """

    def __init__(self, vectors: np.ndarray, groups: np.ndarray | None = None, device: torch.device = CPU) -> None:
        self.device, self.groups = device, groups
        self.vectors = torch.from_numpy(vectors).to(device)
        self.max_norm = self.vectors.norm(dim=1).max() if len(vectors) else 0
        self.tensor_search = None
        if len(vectors) and uses_tensor_cores(device):
            self.tensor_search = TensorCoreSearch(self.vectors, self._move_groups(groups))

    def _move_groups(self, groups: np.ndarray | None) -> Tensor | None:
        return None if groups is None else copy_to_device(torch.tensor(groups), self.device)

    def find_nearest(self, queries: np.ndarray, groups: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Search for `queries` (Q, D), whose `groups` (Q,) are optional.

        Returns:
            The best score (float32, -inf if no vector is eligible) and its row (int64), each of shape (Q,).
        """
        dtype = torch.bfloat16 if supports_bf16_screening(self.device) else torch.float32
        size = BF16_QUERY_BLOCK if dtype == torch.bfloat16 else QUERY_BLOCK
        size = self.tensor_search.batch_size if self.tensor_search else size
        scores = torch.full([len(queries)], -torch.inf, device=self.device)
        rows = torch.zeros(len(queries), dtype=torch.int64, device=self.device)
        for block in (slice(start, start + size) for start in range(0, len(queries) * bool(len(self.vectors)), size)):
            batch = copy_to_device(torch.from_numpy(queries[block]), self.device)
            batch_groups = None if groups is None else groups[block]
            if self.tensor_search:
                scores[block], rows[block] = self.tensor_search(batch, self._move_groups(batch_groups))
            else:
                scores[block], rows[block] = self._search(batch, batch_groups, dtype)
        return scores.cpu().numpy(), rows.cpu().numpy()

    def _screen_queries(
        self, queries: Tensor, groups: np.ndarray | None, blocks: list[slice], dtype: torch.dtype
    ) -> np.ndarray:
        """Return a mask (blocks, queries) of the blocks that may hold a query's nearest neighbour."""
        rounded = queries.to(dtype)
        maxima = torch.stack([self._score_block(rounded, groups, block).amax(dim=1) for block in blocks]).float()
        return (maxima >= maxima.amax(dim=0) - 2 * SCORE_ERRORS[dtype] * self.max_norm * queries.norm(dim=1)).numpy()

    def _search(self, queries: Tensor, groups: np.ndarray | None, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Find the blocks of the best scores in `dtype`, and only then their rows, since argmax is slow."""
        blocks = [slice(start, start + GALLERY_BLOCK) for start in range(0, len(self.vectors), GALLERY_BLOCK)]
        is_candidate = np.ones((len(blocks), len(queries)), bool)
        if len(blocks) > 2:
            is_candidate = self._screen_queries(queries, groups, blocks, dtype)
        best = queries.new_full([len(queries)], -torch.inf)
        rows = torch.zeros(len(queries), dtype=torch.int64)
        for index in np.flatnonzero(is_candidate.any(axis=1)):
            selected, block = torch.from_numpy(is_candidate[index]).nonzero()[:, 0], blocks[index]
            scores = self._score_block(queries[selected], None if groups is None else groups[selected.numpy()], block)
            maxima, offsets = scores.max(dim=1)
            improved = maxima > best[selected]
            best[selected[improved]], rows[selected[improved]] = maxima[improved], offsets[improved] + block.start
        return best, rows

    def _score_block(self, queries: Tensor, groups: np.ndarray | None, block: slice) -> Tensor:
        scores = queries @ self.vectors[block].to(queries.dtype).T
        if groups is not None and self.groups is not None:
            affected = np.flatnonzero(np.isin(groups, self.groups[block]))
            rows, query_groups, block_groups = map(torch.tensor, (affected, groups[affected], self.groups[block]))
            scores[rows] = scores[rows].masked_fill_(query_groups[:, None] == block_groups, -torch.inf)
        return scores
