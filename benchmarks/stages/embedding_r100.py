"""Embedding a face set with IResNet-100."""

from functools import partial

from stages import embedding_r50
from timing import InputSizes

TARGET_RATIO = embedding_r50.TARGET_RATIO
INPUT_SIZES = InputSizes(4, 16, 64, 32_768)

create_benchmark = partial(embedding_r50.create_benchmark, depth=100)
