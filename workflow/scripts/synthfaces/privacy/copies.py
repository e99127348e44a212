"""Finds copies of source images by their pixels: rotated, mirrored, blurred, downscaled or compressed.

These transformations preserve coarse structure, so thumbnails are compared by their low-frequency DCT coefficients.
"""

from functools import cache
from itertools import batched
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from PIL import Image
from scipy.fft import dct
from scipy.ndimage import gaussian_filter
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from synthfaces.core.progress import Progress
from synthfaces.core.runtime import copy_to_device
from synthfaces.core.shards import SINGLE_SHARD, Shard
from synthfaces.evaluation.neighbours import CPU, Gallery
from synthfaces.privacy.gallery import SurveyedFaces

THUMBNAIL_SIZE = 32
# The highest DCT frequency, in half periods per image, for retrieving a candidate and for confirming it.
COARSE_MAX_FREQUENCY, FINE_MAX_FREQUENCY = 8, 16
# The coarse correlation above which a candidate is compared at the fine frequencies.
COARSE_THRESHOLD = 0.7
# Different identities with the same backdrop, pose and clothing score just below this correlation.
COPY_THRESHOLD = 0.95
# Different images of one identity from one capture session score just below this correlation.
REPEAT_THRESHOLD = 0.97
# From this correlation on, two thumbnails differ by rounding only.
EXACT_THRESHOLD = 0.999
# Between unrelated images, the partial correlation with the nearest one hardly depends on borders or on the source's
# size. At most PARTIAL_TAIL_RATE of them reach PARTIAL_TAIL_START, and after arctanh the tail is exponential.
PARTIAL_TAIL_START, PARTIAL_TAIL_RATE, PARTIAL_TAIL_SCALE = 0.635, 0.01, 0.07
# The probability that a whole set of unrelated images has one that is reported as a copy.
COPY_FALSE_ALARM_RATE = 0.001
# A face that is cropped from a grid and realigned can fall below COPY_THRESHOLD. From WEAK_CANDIDATE_THRESHOLD on it
# still counts as a copy, if its partial correlation is higher by WEAK_CANDIDATE_MARGIN after arctanh.
WEAK_CANDIDATE_THRESHOLD, WEAK_CANDIDATE_MARGIN = 0.9, 0.2
# The number of source neighbours that the partial correlation controls for.
NEIGHBOUR_COUNT = 12
CANDIDATE_BATCH_SIZE, QUERY_BATCH_SIZE, THUMBNAIL_BATCH_SIZE = 64, 1024, 4096


def make_thumbnail(image: Image.Image) -> np.ndarray:
    """Return a greyscale thumbnail of `image`, uint8 (32, 32)."""
    return np.asarray(
        image.convert("L").resize((THUMBNAIL_SIZE, THUMBNAIL_SIZE), Image.Resampling.LANCZOS, reducing_gap=4)
    )


def _build_dct_basis(max_frequency: int) -> np.ndarray:
    """Return one row per 2D DCT basis function, (K, 1024), without the constant one.

    Each is weighted by its frequency, which whitens the spectrum of a natural image. Otherwise all faces correlate.
    """
    basis_1d = dct(np.eye(THUMBNAIL_SIZE), axis=0, norm="ortho")
    frequency = np.linalg.norm(np.indices((THUMBNAIL_SIZE, THUMBNAIL_SIZE)), axis=0)
    vertical, horizontal = np.argwhere((frequency > 0) & (frequency <= max_frequency)).T
    basis = frequency[vertical, horizontal, None, None] * basis_1d[vertical, :, None] * basis_1d[horizontal, None, :]
    return basis.reshape(len(basis), -1)


def _build_tangent_projection() -> np.ndarray:
    """Return the matrix from a thumbnail to six spectra: itself, its blur, and its shift, scale and roll tangents."""
    pixels = np.eye(THUMBNAIL_SIZE**2).reshape(-1, THUMBNAIL_SIZE, THUMBNAIL_SIZE)
    y, x = np.indices((THUMBNAIL_SIZE, THUMBNAIL_SIZE)) - (THUMBNAIL_SIZE - 1) / 2
    dy, dx = (np.gradient(pixels, axis=axis) for axis in (1, 2))
    tangents = np.stack([pixels, gaussian_filter(pixels, (0, 1.2, 1.2)), dx, dy, x * dx + y * dy, y * dx - x * dy], 1)
    spectra = tangents.reshape(-1, THUMBNAIL_SIZE**2) @ _build_dct_basis(FINE_MAX_FREQUENCY).T
    return spectra.reshape(THUMBNAIL_SIZE**2, -1).astype(np.float32)


@cache
def _get_projection(name: Literal["coarse", "fine", "tangent"], device: torch.device) -> torch.Tensor:
    frequency = COARSE_MAX_FREQUENCY if name == "coarse" else FINE_MAX_FREQUENCY
    matrix = _build_tangent_projection() if name == "tangent" else _build_dct_basis(frequency).T
    return torch.from_numpy(matrix).float().to(device)


def _project_thumbnails(thumbnails: np.ndarray, matrix: torch.Tensor) -> torch.Tensor:
    pixels = copy_to_device(torch.from_numpy(np.array(thumbnails)), matrix.device).flatten(1).float()
    # After subtracting its mean, a constant image is exactly zero and correlates with nothing.
    return (pixels - pixels.mean(dim=1, keepdim=True)) @ matrix


def _compute_coarse_spectra(thumbnails: np.ndarray, device: torch.device) -> np.ndarray:
    basis = _get_projection("coarse", device)
    batches = np.split(thumbnails, range(THUMBNAIL_BATCH_SIZE, len(thumbnails), THUMBNAIL_BATCH_SIZE))
    return torch.cat([F.normalize(_project_thumbnails(batch, basis)) for batch in batches]).cpu().numpy()


def _compute_fine_spectra(thumbnails: np.ndarray, device: torch.device) -> torch.Tensor:
    return F.normalize(_project_thumbnails(thumbnails, _get_projection("fine", device)))


def _compute_tangent_spectra(thumbnails: np.ndarray, device: torch.device) -> torch.Tensor:
    return F.normalize(_project_thumbnails(thumbnails, _get_projection("tangent", device)).unflatten(1, (6, -1)), dim=2)


def _compute_explained_variance(targets: torch.Tensor, regressors: torch.Tensor) -> torch.Tensor:
    """Return R squared of each unit vector in `targets` (N, D) under its `regressors` (N, K, D)."""
    overlap, ridge = regressors @ targets[:, :, None], 1e-4 * torch.eye(regressors.shape[1], device=targets.device)
    weights = torch.linalg.solve(regressors @ regressors.mT + ridge, overlap)
    return (overlap * weights).sum(dim=(1, 2)).clamp(0, 1)


def compute_correlation(queries: np.ndarray, originals: np.ndarray, device: torch.device = CPU) -> np.ndarray:
    """Correlate each query with its original, after the small blur, shift, scaling and rotation that fit best.

    Args:
        queries: Thumbnails, (N, 32, 32).
        originals: The thumbnail to compare each query with, (N, 32, 32).

    Returns:
        Correlations in [0, 1], float32 (N,).
    """
    targets, regressors = _compute_fine_spectra(queries, device), _compute_tangent_spectra(originals, device)
    return _compute_explained_variance(targets, regressors).sqrt().cpu().numpy()


def is_copy(correlation: np.ndarray, partial_correlation: np.ndarray, query_count: int) -> np.ndarray:
    """Return a mask of the scores that none of `query_count` unrelated thumbnails is expected to reach."""
    log_rate_ratio = np.log(PARTIAL_TAIL_RATE * max(1, query_count) / COPY_FALSE_ALARM_RATE)
    threshold = np.arctanh(PARTIAL_TAIL_START) + PARTIAL_TAIL_SCALE * log_rate_ratio
    return partial_correlation >= np.tanh(threshold + WEAK_CANDIDATE_MARGIN * (correlation < COPY_THRESHOLD))


class CopyScores(NamedTuple):
    """The scores of each query thumbnail in its best orientation, and the owner of its nearest source thumbnail."""

    correlation: np.ndarray
    # Controlled for the query's other source neighbours. It is 0 below WEAK_CANDIDATE_THRESHOLD.
    partial_correlation: np.ndarray
    owner: np.ndarray


class CopySearch:
    """A nearest-neighbour index over thumbnails.

    Args:
        thumbnails: The indexed thumbnails, uint8 (T, 32, 32).
        owners: The face index of each, int (T,). A face can have two thumbnails: its crop and its whole image.
        device: The device of the search.
    """

    def __init__(self, thumbnails: np.ndarray, owners: np.ndarray, device: torch.device = CPU) -> None:
        self.thumbnails, self.owners, self.device = thumbnails, owners, device
        self.gallery = Gallery(_compute_coarse_spectra(thumbnails, device), owners, device)

    def find_copies(self, thumbnails: np.ndarray, identities: np.ndarray) -> CopyScores:
        """Search for `thumbnails` in all eight orientations. `identities` has the identity label of each owner."""
        rotated = [np.rot90(thumbnails, rotation_count, (1, 2)) for rotation_count in range(4)]
        mirrored = [view[:, :, ::-1] for view in rotated]
        oriented, correlation, nearest = self._find_best_orientation(rotated + mirrored, None)
        partial = (correlation >= EXACT_THRESHOLD).astype(np.float32)
        is_candidate = (correlation >= WEAK_CANDIDATE_THRESHOLD) & (correlation < EXACT_THRESHOLD)
        thumbnail_identities = torch.from_numpy(identities[self.owners]).to(self.device)
        for rows in batched(np.flatnonzero(is_candidate), CANDIDATE_BATCH_SIZE):
            batch = list(rows)
            partial[batch] = self._compute_partial_correlation(
                oriented[batch], correlation[batch], nearest[batch], thumbnail_identities
            )
        return CopyScores(correlation, partial, self.owners[nearest])

    def _compute_partial_correlation(
        self, queries: np.ndarray, correlation: np.ndarray, nearest: np.ndarray, thumbnail_identities: torch.Tensor
    ) -> np.ndarray:
        """Correlate each query with its original after regressing out its next neighbours in the source.

        A shared border, backdrop or pose is in those neighbours too. Repeats of the original and other images of its
        identity are excluded, since regressing them out would hide a true copy.
        """
        vectors, device = self.gallery.vectors, self.device
        coarse_scores = torch.from_numpy(_compute_coarse_spectra(queries, device)).to(device) @ vectors.T
        coarse_scores.masked_fill_(thumbnail_identities[nearest, None] == thumbnail_identities, -torch.inf)
        top = coarse_scores.topk(min(NEIGHBOUR_COUNT, len(vectors)))
        neighbour_rows = top.indices.flatten().cpu().numpy()
        neighbours = _compute_fine_spectra(self.thumbnails[neighbour_rows], device).unflatten(0, top.indices.shape)
        targets = _compute_fine_spectra(queries, device)
        originals = _compute_tangent_spectra(self.thumbnails[nearest], device)
        is_repeat = (neighbours @ originals[:, 0, :, None])[..., 0] >= torch.from_numpy(correlation).to(device)[:, None]
        neighbours *= (top.values.isfinite() & ~is_repeat)[..., None]
        background = _compute_explained_variance(targets.double(), neighbours.double())
        total = _compute_explained_variance(targets.double(), torch.cat([neighbours, originals], dim=1).double())
        return ((total - background) / (1 - background)).nan_to_num(1).clamp(0, 1).sqrt().cpu().numpy()

    def find_other_owners(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For the indexed thumbnails `rows`, plain or mirrored, return the best correlation and its other owner."""
        queries = self.thumbnails[rows]
        _, correlation, nearest = self._find_best_orientation([queries, queries[:, :, ::-1]], self.owners[rows])
        return correlation, self.owners[nearest]

    def _find_best_orientation(
        self, orientations: list[np.ndarray], owners: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each query in its best orientation, its correlation, and the index of its nearest thumbnail."""
        orientation_count, queries = len(orientations), np.concatenate(orientations)
        groups = None if owners is None else np.tile(owners, orientation_count)
        coarse_scores, nearest = self.gallery.find_nearest(_compute_coarse_spectra(queries, self.device), groups)
        scores = np.zeros(len(queries), np.float32)
        if (is_candidate := coarse_scores > COARSE_THRESHOLD).any():
            originals = self.thumbnails[nearest[is_candidate]]
            scores[is_candidate] = compute_correlation(queries[is_candidate], originals, self.device)
        query_count = len(orientations[0])
        best = scores.reshape(orientation_count, -1).argmax(axis=0) * query_count + np.arange(query_count)
        return queries[best], scores[best], nearest[best]


def find_repeats(thumbnails: np.ndarray, owners: np.ndarray, device: torch.device = CPU) -> np.ndarray:
    """Return a mask of the owners whose image duplicates that of an earlier owner, bool (max(owners) + 1,)."""
    owner_count = owners.max() + 1
    repeated, is_pending = np.zeros(owner_count, bool), np.ones(owner_count, bool)
    # A search returns one neighbour, so four copies may first form two pairs. Iterate until nothing merges.
    while is_pending.any():
        is_retained = ~repeated[owners]
        search = CopySearch(thumbnails if is_retained.all() else thumbnails[is_retained], owners[is_retained], device)
        query_rows = np.flatnonzero(is_pending[search.owners])
        results = [
            search.find_other_owners(query_rows[start : start + THUMBNAIL_BATCH_SIZE])
            for start in range(0, len(query_rows), THUMBNAIL_BATCH_SIZE)
        ]
        scores, nearest_owners = map(np.concatenate, zip(*results, strict=True))
        pairs = search.owners[query_rows][scores >= REPEAT_THRESHOLD], nearest_owners[scores >= REPEAT_THRESHOLD]
        adjacency = coo_array((np.ones(len(pairs[0])), pairs), (owner_count, owner_count))
        components = connected_components(adjacency, directed=False)[1]
        is_first = np.unique(components, return_index=True)[1][components] == np.arange(owner_count)
        repeated |= ~is_first
        is_pending = is_first & (np.bincount(components)[components] > 1)
    return repeated


def find_copies(
    synthetic: SurveyedFaces, source: SurveyedFaces, device: torch.device, shard: Shard = SINGLE_SHARD
) -> pd.DataFrame:
    """Search `source` for pixel copies of the faces of `synthetic`.

    Returns:
        One row per face of `shard`. `original` is the best source face and `likeness` the correlation with it.
        A `possible_copy` is withheld. Only a `copy`, which chance cannot explain at this set's size, is evidence
        that the set contains real identities.
    """
    faces = shard.get_rows(len(synthetic))
    table = pd.DataFrame({"copy": False, "possible_copy": False, "likeness": 0.0, "original": 0}, index=faces)
    if not len(source) or not len(faces):
        return table.reset_index(drop=True)
    thumbnails, owners = synthetic.load_thumbnails(THUMBNAIL_SIZE)
    search = CopySearch(*source.load_thumbnails(THUMBNAIL_SIZE), device)
    identities = pd.factorize(source.get_identities())[0]
    selected = np.flatnonzero((faces.start <= owners) & (owners < faces.stop))
    progress, batches = Progress("searching for copies", len(selected)), []
    for start in range(0, len(selected), QUERY_BATCH_SIZE):
        batches.append(search.find_copies(thumbnails[selected[start : start + QUERY_BATCH_SIZE]], identities))
        progress.advance(len(batches[-1].owner))
    correlation, partial, original = map(np.concatenate, zip(*batches, strict=True))
    is_crop = np.diff(owners, prepend=-1)[selected] != 0
    views = pd.DataFrame(
        {
            "copy": is_copy(correlation, partial, len(owners)),
            # An aligned crop has no border, so its correlation counts whatever the partial correlation is.
            "possible_copy": (correlation >= COPY_THRESHOLD) & (is_crop | (partial >= PARTIAL_TAIL_START)),
            "likeness": correlation,
            "original": original,
            "face": owners[selected],
        }
    )
    best = views.sort_values(["face", "copy", "possible_copy", "likeness"]).drop_duplicates("face", keep="last")
    return best[table.columns].reset_index(drop=True)
