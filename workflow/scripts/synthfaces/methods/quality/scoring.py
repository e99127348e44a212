"""Computes quality scores with SER-FIQ (Terhörst et al., 2020), FaceQnet v1 and ONNX models."""

from itertools import batched
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from synthfaces.alignment.locator import FaceLocator
from synthfaces.core.crops import map_crops
from synthfaces.core.errors import StudyError
from synthfaces.core.faceset import FaceSet
from synthfaces.core.hashing import derive_seed
from synthfaces.core.resampling import normalize_pixels
from synthfaces.core.runtime import Runtime
from synthfaces.evaluation.estimators import LocatedFaces, crop_patches
from synthfaces.evaluation.measures import iter_original_faces
from synthfaces.io.models.embedder import adapt_onnx_input
from synthfaces.io.models.iresnets import load_iresnet
from synthfaces.io.models.preprocessing import Preprocessing
from synthfaces.io.models.runtimes import KerasModel, OnnxModel
from synthfaces.io.sources.files import Source
from synthfaces.methods.quality import OnnxQuality
from synthfaces.networks.iresnet import IResNet

ONNX_BATCH_SIZE = 32
# `KerasModel` keeps the output of every layer in memory, so its batches are small.
KERAS_BATCH_SIZE = 8


class CropScorer(Protocol):
    """A quality model that is built on an IResNet."""

    runtime: Runtime
    network: IResNet

    def score(self, crops: Tensor) -> Tensor:
        """Return scores of shape (N,) for uint8 RGB `crops` of shape (N, H, W, 3), both on the device."""


def score_crops(faceset: FaceSet, scorer: CropScorer) -> np.ndarray:
    """Return a float64 score per row of `faceset`, with the crops resized to the network's input size."""
    return map_crops(scorer.score, faceset, scorer.network.shape.input_size, scorer.runtime, "scoring").astype(float)


def compute_robustness(embeddings: Tensor) -> Tensor:
    """Return raw SER-FIQ scores, float64 of shape (N,), for stochastic `embeddings` of shape (N, passes, D)."""
    normalized, passes = F.normalize(embeddings.double(), dim=2), embeddings.shape[1]
    distances = (2 - 2 * normalized @ normalized.mT).clamp(min=0).sqrt().triu(1)
    return 2 * torch.sigmoid(-distances.sum(dim=(1, 2)) / (passes * (passes - 1) / 2))


class SerFiqScorer:
    """SER-FIQ on an IResNet. The backbone runs once per image, and only the head once per dropout mask.

    All images share the same `passes` masks, so a score does not depend on the batch.

    Raises:
        StudyError: If the dropout rate of the network is zero or unknown.
    """

    def __init__(self, weights: Path, preprocessing: Preprocessing, passes: int, seed: int, runtime: Runtime) -> None:
        self.network, self.runtime = load_iresnet(weights, preprocessing), runtime
        if not (dropout := self.network.shape.dropout):
            raise StudyError(
                f"SER-FIQ needs a network that was trained with dropout, but {weights} has a dropout rate of 0 or "
                "does not store one. If it was trained with dropout, set the recognizer's 'dropout'."
            )
        self.network.fold_batch_norms()
        runtime.move_to_device(self.network)
        uniform = np.random.default_rng(derive_seed(seed, "dropout")).random((passes, self.network.fc.in_features))
        self.masks = torch.from_numpy((uniform >= dropout) / (1 - dropout)).float().to(runtime.device)

    def _score_batch(self, batch: Tensor) -> Tensor:
        features = self.network.forward_features(normalize_pixels(batch.to(self.runtime.device)))
        embeddings = self.network.forward_head((features[:, None] * self.masks.to(features.dtype)).flatten(0, 1))
        return compute_robustness(embeddings.unflatten(0, (len(batch), -1)))

    def score(self, crops: Tensor) -> Tensor:
        """Return raw scores of shape (N,) for uint8 RGB `crops` of shape (N, H, W, 3)."""
        batches = crops.split(256 if self.runtime.device.type == "cuda" else 16)
        return torch.cat(self.runtime.run_inference(self._score_batch, batches))


class FaceQnetV1:
    """FaceQnet v1. Its input is the detector's box at 224 px, as BGR in [0, 255]; its scores are in [0, 1]."""

    def __init__(self, path: Path, runtime: Runtime) -> None:
        self.model, self.runtime = KerasModel(path, runtime.device), runtime

    def __call__(self, faces: LocatedFaces) -> list[float]:
        scores = []
        for batch in batched(faces, KERAS_BATCH_SIZE):
            patches = crop_patches(batch, [face.box for _, face in batch], 224, self.runtime)
            scores += self.model(patches.flip(3)).flatten().clamp(0, 1).tolist()
        return scores


def compute_faceqnet_scores(
    faceset: FaceSet, source: Source | None, locator: FaceLocator, model: FaceQnetV1
) -> np.ndarray:
    """Return a score per row of `faceset`, from the unaligned images. An image without a detected face scores 0."""
    scores = np.zeros(len(faceset))
    for rows, faces in iter_original_faces(faceset, source, locator):
        scores[rows] = model(faces)
    return scores


def compute_onnx_scores(faceset: FaceSet, path: Path, settings: OnnxQuality, runtime: Runtime) -> np.ndarray:
    """Return the output of the ONNX model at `path` for each row of `faceset`.

    Raises:
        StudyError: If the selected output is not one scalar per image.
    """
    model = OnnxModel(path, runtime.threads, runtime.device, settings.output)
    if model.embedding_size != 1:
        raise StudyError(
            f"{path}: output '{model.output}' has {model.embedding_size} numbers per picture; expected 1. "
            f"Set 'output' to another output of the model; it has {', '.join(model.outputs)}."
        )
    network = adapt_onnx_input(model, Preprocessing(colour=settings.colour, pixels=settings.pixels))

    def score_batch(crops: Tensor) -> Tensor:
        return torch.cat([network(normalize_pixels(batch)) for batch in crops.split(ONNX_BATCH_SIZE)])[:, 0]

    return map_crops(score_batch, faceset, model.input_size, runtime, "scoring").astype(float)
