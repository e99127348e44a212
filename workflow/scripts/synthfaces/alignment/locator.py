"""Locates the central face of an image, which is the one that its label refers to, or all of its faces."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import batched
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from synthfaces.alignment.detectors import Mtcnn, RetinaFace
from synthfaces.core.resampling import reduce_batch
from synthfaces.core.runtime import Runtime, copy_to_device

MIN_DETECTABLE_FACE_SIZE = 20
# Larger images are reduced to about this size for detection.
MAX_SEARCH_SIDE = 1024
# Small faces dominate the cost, so they are searched for only if no large face covers the center.
LARGE_FACE_FRACTION = 0.25
# A portrait is first searched as a thumbnail, which loses no accuracy if its face still fills O-Net's input.
THUMBNAIL_SIDE = 120
MIN_THUMBNAIL_FACE_SIZE = 48
MAX_BATCH_PIXELS = 4_000_000

# Width and height.
Size = tuple[int, int]


class Face(NamedTuple):
    """A face in image coordinates: `landmarks` (5, 2), and `box` as left, top, right and bottom edges."""

    landmarks: np.ndarray
    box: np.ndarray
    score: float


class SearchPass(NamedTuple):
    """The parameters of one detector pass. `min_face` is in pixels of the image after `reduction`."""

    reduction: int
    min_face: float
    thumbnail: bool = False
    prune: bool = False


class FaceLocator:
    """Locates faces with MTCNN, or with RetinaFace if `retinaface` is the path of its weights."""

    def __init__(self, runtime: Runtime, retinaface: Path | None = None) -> None:
        self.runtime = runtime
        self.detector = RetinaFace(retinaface, runtime) if retinaface else Mtcnn(runtime)

    def __call__(self, images: Sequence[Image.Image]) -> list[Face | None]:
        """Return the face nearest to the center of each RGB image, or None if it has no face."""

        def get_reduced(rows: Sequence[int], reduction: int) -> Tensor:
            reduced = (images[row].reduce(reduction) if reduction > 1 else images[row] for row in rows)
            return torch.from_numpy(np.stack(list(map(np.asarray, reduced))))

        return self._locate_central_faces([image.size for image in images], get_reduced)

    def locate_in_batch(self, pixels: Tensor) -> list[Face | None]:
        """Like `__call__`, for uint8 images (N, H, W, 3), which stay on their device."""

        def get_reduced(rows: Sequence[int], reduction: int) -> Tensor:
            indices = copy_to_device(torch.tensor(rows), pixels.device)
            return reduce_batch(pixels[indices], reduction, self.runtime.threads)

        return self._locate_central_faces([(pixels.shape[2], pixels.shape[1])] * len(pixels), get_reduced)

    def find_all(self, images: Sequence[Image.Image], min_face: int, max_side: int) -> list[list[Face]]:
        """Return each image's faces of at least `min_face` pixels, after reducing it to at most `max_side`."""
        faces: list[list[Face]] = [[] for _ in images]
        indices_by_size = defaultdict(list)
        for index, image in enumerate(images):
            indices_by_size[image.size].append(index)
        for (width, height), indices in indices_by_size.items():
            reduction = -(-max(width, height) // max_side)
            if min(width, height) // reduction <= min_face:
                continue
            for batch in batched(indices, max(1, MAX_BATCH_PIXELS * reduction**2 // (width * height))):
                pixels = torch.from_numpy(np.stack([np.asarray(images[index].reduce(reduction)) for index in batch]))
                for position, face, _ in self._run_pass(pixels, SearchPass(reduction, min_face, prune=True)):
                    faces[batch[position]].append(face)
        return faces

    def _locate_central_faces(
        self, sizes: list[Size], get_reduced: Callable[[Sequence[int], int], Tensor]
    ) -> list[Face | None]:
        faces: list[Face | None] = [None] * len(sizes)
        pending = {index: self._plan_passes(size) for index, size in enumerate(sizes)}
        while pending := {index: searches for index, searches in pending.items() if searches}:
            indices_by_pass = defaultdict(list)
            for index, searches in pending.items():
                indices_by_pass[sizes[index], searches.pop(0)].append(index)
            for ((width, height), search), indices in indices_by_pass.items():
                for batch in batched(indices, MAX_BATCH_PIXELS * search.reduction**2 // (height * width)):
                    for position, face, is_final in self._run_pass(get_reduced(batch, search.reduction), search):
                        faces[batch[position]] = face
                        if is_final:
                            pending[batch[position]].clear()
        return faces

    def _plan_passes(self, size: Size) -> list[SearchPass]:
        """Return the passes for an image size, from the cheapest to the most thorough."""
        reduction = -(-max(size) // MAX_SEARCH_SIDE)
        if (side := -(-min(size) // reduction)) <= MIN_DETECTABLE_FACE_SIZE:
            return []
        searches = [SearchPass(reduction, MIN_DETECTABLE_FACE_SIZE)]
        if self.detector.has_pyramid and LARGE_FACE_FRACTION * side > MIN_DETECTABLE_FACE_SIZE:
            searches.insert(0, SearchPass(reduction, LARGE_FACE_FRACTION * side))
            if (thumbnail_reduction := min(size) // THUMBNAIL_SIDE) > reduction:
                searches.insert(0, SearchPass(thumbnail_reduction, 0.75 * MIN_THUMBNAIL_FACE_SIZE, thumbnail=True))
        return searches

    def _run_pass(self, pixels: Tensor, search: SearchPass) -> Iterator[tuple[int, Face, bool]]:
        """Yield (batch index, face, whether it ends the search), with the face nearest to the center last."""
        reduction, faces = search.reduction, self.detector(pixels, search.min_face, search.prune)
        center = torch.tensor([pixels.shape[2] / 2, pixels.shape[1] / 2])
        starts, ends = faces.box[:, :2], faces.box[:, 2:]
        is_final_mask = ((starts <= center) & (center <= ends)).all(dim=1)
        if search.thumbnail:
            is_final_mask &= (ends - starts).amax(dim=1) >= MIN_THUMBNAIL_FACE_SIZE
        landmarks = (faces.landmarks.double().numpy() + 0.5) * reduction - 0.5
        boxes = faces.box.double().numpy() * reduction
        positions, scores, is_final = faces.image_index.tolist(), faces.score.tolist(), is_final_mask.tolist()
        for face in ((starts + ends) / 2 - center).norm(dim=1).argsort(descending=True).tolist():
            if is_final[face] or not search.thumbnail:
                yield positions[face], Face(landmarks[face], boxes[face], scores[face]), is_final[face]
