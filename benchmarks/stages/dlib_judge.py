"""Embedding a face set with dlib's model."""

import numpy as np
from PIL import Image

from fixtures import Fixtures
from synthfaces.core.runtime import Runtime
from synthfaces.evaluation.embeddings import l2_normalize
from synthfaces.io.builtin_data import get_dlib_weights_path
from synthfaces.io.models.embedder import Embedder, embed_faceset, load_recognizer
from synthfaces.io.models.preprocessing import Preprocessing
from synthfaces.networks.dlib_resnet import CHIP_BOTTOM, CHIP_LEFT, CHIP_RIGHT, CHIP_SIZE, CHIP_TOP
from timing import InputSizes, StageBenchmark, Workload, compute_min_cosine, count_forward_flops

TARGET_RATIO = 5
INPUT_SIZES = InputSizes(20, 32, 512, 65_536)


def _compute_centered_cosine(actual: np.ndarray, expected: np.ndarray) -> float:
    """Subtract the mean first, because even non-mated embeddings of this model have a cosine of 0.84."""
    mean = l2_normalize(expected).mean(axis=0)
    return compute_min_cosine(l2_normalize(actual) - mean, l2_normalize(expected) - mean)


def _extract_chip(crop: np.ndarray) -> np.ndarray:
    """Resample an aligned uint8 crop (112, 112, 3) to dlib's input (CHIP_SIZE, CHIP_SIZE, 3)."""
    scale_x, scale_y = (CHIP_RIGHT - CHIP_LEFT) / (CHIP_SIZE - 1), (CHIP_BOTTOM - CHIP_TOP) / (CHIP_SIZE - 1)
    matrix = (scale_x, 0, CHIP_LEFT + (1 - scale_x) / 2, 0, scale_y, CHIP_TOP + (1 - scale_y) / 2)
    padded = Image.fromarray(np.pad(crop, [(0, 16), (0, 0), (0, 0)], "edge"))
    return np.array(padded.transform((CHIP_SIZE, CHIP_SIZE), Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR))


def create_benchmark(fixtures: Fixtures, count: int) -> StageBenchmark:
    """Compare the embedding of `count` images with the dlib package."""
    faceset = fixtures.create_faceset(count)

    def prepare_library(runtime: Runtime) -> Workload:
        embedder = Embedder("dlib", runtime)
        return Workload(count, lambda: embed_faceset(faceset, embedder))

    def prepare_dlib(_: Runtime) -> Workload:
        import dlib

        model = dlib.face_recognition_model_v1(str(get_dlib_weights_path()))
        chips = list(map(_extract_chip, fixtures.create_crops(count)))
        return Workload(count, lambda: np.array(model.compute_face_descriptor(chips)))

    flops = count_forward_flops(load_recognizer("dlib", Preprocessing(), 1).network)
    return StageBenchmark(
        f"{count} images", prepare_library, {"dlib": prepare_dlib}, _compute_centered_cosine, 0.995, None, flops
    )
