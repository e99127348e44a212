"""The Python interface for loading recognizers and generators."""

from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from synthfaces.api.faces import FACES, REJECTED, Faces, ScratchDirectory, get_locator, validate_settings
from synthfaces.core.errors import StudyError
from synthfaces.core.faceset import FaceSet
from synthfaces.core.hashing import hash_file
from synthfaces.core.progress import show_progress_bars
from synthfaces.core.settings import Weights
from synthfaces.io.downloads import fetch_to_cache
from synthfaces.io.models.embedder import Embedder, embed_faceset
from synthfaces.methods.recognizers import PretrainedRecognizer
from synthfaces.methods.recognizers.validation import validate_recognizer
from synthfaces.methods.samplers.direct import RandomIdentities
from synthfaces.methods.samplers.rendering import Renderer
from synthfaces.study.user_files import get_download, get_download_name


def _resolve_weights(model: Weights) -> Path:
    if download := get_download(model):
        return fetch_to_cache(download.url, download.sha256, get_download_name(download))
    if not (path := Path(model.weights).expanduser().absolute()).is_file():
        raise StudyError(f"{path} is not a file")
    if model.sha256 and (actual := hash_file(path)) != model.sha256.lower():
        raise StudyError(f"{path} has the sha256 {actual}, not {model.sha256}")
    return path


class FaceRecognizer(Embedder):
    """A pretrained recognizer that embeds face sets."""

    @show_progress_bars()
    def embed(self, faces: FaceSet) -> np.ndarray:
        """Return the unit embeddings of `faces`, as float32 (N, D)."""
        if not isinstance(faces, FaceSet):
            raise StudyError("a recognizer needs aligned faces; pass your images through open_faces first")
        return embed_faceset(faces, self)


def load_recognizer(
    weights: str | PathLike[str], *, device: str = "auto", precision: str = "auto", **settings: Any
) -> FaceRecognizer:
    """Load a pretrained recognizer.

    Args:
        weights: A file, a URL, a hub repository, a name from the catalog, or `dlib`.
        device: As the config key `device`.
        precision: As the config key `precision`.
        **settings: Other keys of a pretrained recognizer, such as `colour`.
    """
    model = validate_settings(PretrainedRecognizer, weights=str(weights), **settings)
    if weights == "dlib" and settings:
        raise StudyError(f"dlib comes with synthfaces, and takes no {', '.join(settings)}")
    recognizer = FaceRecognizer(
        "dlib" if weights == "dlib" else _resolve_weights(model), get_locator(device, precision).runtime, model
    )
    validate_recognizer(recognizer)
    return recognizer


class LoadedGenerator:
    """A generator in a weights file, as `load_generator` returns it."""

    def __init__(self, weights: Path, device: str, precision: str) -> None:
        self.weights, self.locator = weights, get_locator(device, precision)

    @show_progress_bars()
    def sample(self, identities: int, images_per_identity: int, *, seed: int = 0, **settings: Any) -> Faces:
        """Sample faces as a dataset with `method: random_identities` does. They may show real identities: audit them.

        Args:
            identities: The number of identities.
            images_per_identity: The number of images to request of each.
            seed: Determines the identities and the images.
            **settings: Other keys of `random_identities`.
        """
        sizes = {"identities": identities, "images_per_identity": images_per_identity}
        method = validate_settings(RandomIdentities, generator="loaded", **sizes, **settings)
        scratch = ScratchDirectory()
        renderer = Renderer.from_weights(self.weights, method, seed, self.locator)
        method.sample(renderer, scratch.path / FACES, scratch.path / REJECTED)
        return Faces(scratch)


def load_generator(weights: str | PathLike[str], *, device: str = "auto", precision: str = "auto") -> LoadedGenerator:
    """Return the generator in `weights`: a file, a URL, a hub repository or a name from the catalog."""
    return LoadedGenerator(_resolve_weights(validate_settings(Weights, weights=str(weights))), device, precision)
