"""The libraries that the fork server imports. None may initialize CUDA, which a forked process could then not use."""

import atexit
import gc
import os
from importlib import import_module

LIBRARIES = (
    "torch", "facenet_pytorch", "h5py", "pandas", "pyarrow.parquet", "scipy.stats", "sklearn.linear_model", "seaborn",
    "snakemake.iocontainers", "snakemake.logging",
)  # fmt: skip

# A collection would traverse every imported object, here and again in each job.
gc.disable()
for library in LIBRARIES:
    import_module(library)
gc.freeze()
gc.enable()
# Triton would report frozen objects as leaks when the server exits. Its children do not inherit this handler.
atexit.register(os._exit, 0)
