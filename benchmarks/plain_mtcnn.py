"""facenet-pytorch's detector, the baseline for alignment."""

from pathlib import Path
from unittest.mock import patch

import torch
from facenet_pytorch import MTCNN

from synthfaces.io.models.checkpoints import read_checkpoint


def load_mtcnn(device: torch.device) -> MTCNN:
    """Load facenet-pytorch's MTCNN onto `device`."""
    # Its weights are in the legacy format, which torch.load no longer accepts.
    with patch("torch.load", lambda path: read_checkpoint(Path(path))):
        return MTCNN(device=device)
