"""Face sets from files or from images in memory, and the runtime and scratch space behind them."""

import shutil
import tempfile
import weakref
from collections.abc import Iterable, Sequence
from functools import cache
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from PIL import Image
from pydantic import ValidationError

from synthfaces.alignment.importing import import_dataset
from synthfaces.alignment.locator import FaceLocator
from synthfaces.alignment.settings import ImportSettings
from synthfaces.core.errors import StudyError
from synthfaces.core.faceset import FaceSet
from synthfaces.core.images import decode_image
from synthfaces.core.progress import show_progress_bars
from synthfaces.core.runtime import Runtime
from synthfaces.core.settings import Settings
from synthfaces.io import builtin_data
from synthfaces.io.sources.datasets import open_source
from synthfaces.io.sources.files import Source
from synthfaces.study.validation import describe_problem

FACES, REJECTED = "faces", "rejected.csv"


@cache
def get_locator(device: str, precision: str = "auto") -> FaceLocator:
    """Return the face locator of this process for `device` and `precision`. Its `runtime` is active."""
    if device not in ("auto", "cpu", "cuda") or precision not in ("auto", "fp32", "bf16"):
        raise StudyError(
            f"device must be auto, cpu or cuda, and precision auto, fp32 or bf16; got {device!r} and {precision!r}"
        )
    return FaceLocator(Runtime.create(device, precision, torch.get_num_threads(), share=True))


def validate_settings[Validated: Settings](settings_class: type[Validated], **values: Any) -> Validated:
    """Build `settings_class` from keyword arguments, and raise a StudyError for invalid ones."""
    try:
        return settings_class(**values)
    except ValidationError as error:
        raise StudyError("; ".join(map(describe_problem, error.errors()))) from None


class ScratchDirectory:
    """A temporary directory that is deleted with the last reference to it, since it may hold real faces."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="synthfaces-"))
        weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)


class Faces(FaceSet):
    """Aligned faces in a temporary directory. `faces[i]` is a PIL image; see FaceSet for `labels` and `table`."""

    def __init__(self, scratch: ScratchDirectory, import_settings: ImportSettings | None = None) -> None:
        super().__init__(scratch.path / FACES)
        self.scratch, self.import_settings = scratch, import_settings

    def __getitem__(self, row: int) -> Image.Image:
        return decode_image(self.read_image(range(len(self))[row]))

    @property
    def rejected(self) -> pd.DataFrame:
        """The `name` and the `reason` of each image that was left out."""
        return pd.read_csv(self.scratch.path / REJECTED, dtype=str)

    def open_source(self) -> Source | None:
        """Open the files that these faces were imported from. Return None for a sampled set."""
        settings = self.import_settings
        return open_source(Path(settings.path), settings.root, self.identity_from) if settings else None


def _save_images(images: Iterable[Image.Image], directory: Path) -> Path:
    directory.mkdir()
    for index, image in enumerate(images):
        # TIFF stores every mode, so `decode_image` handles bit depth and transparency as it does for files.
        image.save(directory / f"{index:09d}.tif", exif=image.getexif())
    return directory


@show_progress_bars()
def open_faces(photos: str | PathLike[str] | Sequence[Image.Image], *, device: str = "auto", **settings: Any) -> Faces:
    """Detect and align the faces of a dataset.

    Args:
        photos: Anything that a dataset's `path` takes, or PIL images.
        settings: That dataset's other keys, such as `aligned` or `identity_from`.
    """
    scratch = ScratchDirectory()
    if not isinstance(photos, str | PathLike):
        path = _save_images(photos, scratch.path / "photos")
    elif photos in ("orl:train", "orl:test"):
        builtin_data.unpack_orl(*(scratch.path / part for part in ("train", "test", "pairs.txt")))
        path = scratch.path / str(photos).removeprefix("orl:")
    elif not (path := Path(photos).expanduser().absolute()).exists():
        raise StudyError(f"{path} does not exist")
    settings["root"] = settings.get("root") and str(settings["root"])
    import_settings = validate_settings(ImportSettings, path=str(path), **settings)
    import_dataset(path, import_settings, get_locator(device), scratch.path / FACES, scratch.path / REJECTED)
    return Faces(scratch, import_settings)
