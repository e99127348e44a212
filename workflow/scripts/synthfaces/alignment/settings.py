"""The settings of image sources, and of their import as labelled crops."""

import re
from typing import Annotated

from pydantic import AfterValidator, Field

from synthfaces.core.settings import File, ImageSize, Settings


class ImageSourceSettings(Settings):
    """The location of a set of images, and their alignment."""

    path: Annotated[str, File(folder=True)] = Field(min_length=1)
    """A directory, an archive, an image list, a RecordIO pack, Parquet files or a benchmark's `.bin`; see inputs.md."""
    root: Annotated[str | None, File(folder=True)] = None
    """For a list: the directory or archive that contains its images. By default the list's directory."""
    aligned: bool | None = None
    """The images are ArcFace crops, and are stored unchanged. None assumes this for packs of 112 px images."""
    size: ImageSize = 112
    """Side of the aligned crops, in pixels."""


def _validate_pattern(value: str) -> str:
    try:
        if "(" in value and not re.compile(value).groups:
            raise re.error("it has no capture group in parentheses")
    except re.error as error:
        raise ValueError(f"'{value}' is not a usable pattern: {error}") from error
    return value


ColumnName = Annotated[str, Field(min_length=1), AfterValidator(_validate_pattern)]


class ImportSettings(ImageSourceSettings):
    """An image source, and the selection of its identity and group labels."""

    identity_from: ColumnName | None = None
    """A column name, `column 3`, `folder 2`, a regex on the path, or `none`. By default chosen by comparing faces."""
    group_from: ColumnName | None = None
    """The same for groups. By default a column of groups, races or genders, and never a directory name."""
    check_labels: bool = True
    """Stop if a sample shows that the images with one label are not of one identity."""
    hold_out: float = Field(0, ge=0, lt=1)
    """Approximate fraction of the identities to exclude from training, for a benchmark with `held_out_of`."""
