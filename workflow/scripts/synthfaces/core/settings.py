"""The base class of all settings, and the field types and markers that they share."""

from collections.abc import Iterable
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

# Names become file names, wildcards and table cells.
NAME_PATTERN = r"[A-Za-z0-9][A-Za-z0-9_.-]*"
MAX_NAME_LENGTH = 60


def _wrap_in_list(value: Any) -> Any:
    return [value] if isinstance(value, str | int) else value


Name = Annotated[str, Field(pattern=f"^{NAME_PATTERN}$", max_length=MAX_NAME_LENGTH)]
Names = Annotated[list[Name], BeforeValidator(_wrap_in_list, json_schema_input_type=Name | list[Name])]
Proportion = Annotated[float, Field(ge=0, le=1)]
Percentile = Annotated[float, Field(ge=0, le=100)]
ImageSize = Annotated[int, Field(ge=16, le=1024)]

# YAML reads a section whose entries are all commented out as null.
NullAsEmpty = BeforeValidator(lambda value: {} if value is None else value)


@dataclass(frozen=True)
class File:
    """Marks a setting as the path of a user's file. It must exist, and never appears in a report or a card.

    Attributes:
        folder: Whether the path may be a directory.
        may_be_pretrained: False declares that a plug-in's file was not trained on faces, such as a list of prompts.
    """

    folder: bool = False
    may_be_pretrained: bool = True


class ExcludeFromHash:
    """Marks a setting that its method's job does not use, so that a change does not rerun the job."""


def suggest_choice(word: str, valid_choices: Iterable[str]) -> str:
    """Return the end of an error message about an unknown `word`: the closest valid choice, or all of them."""
    choices = list(valid_choices)
    if matches := get_close_matches(word, choices, n=1):
        return f"did you mean '{matches[0]}'?"
    return f"the choices are {', '.join(choices)}" if choices else "there is none to choose from"


class Settings(BaseModel):
    """An immutable, validated section of the config. The docstring of each field is its documentation."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, use_attribute_docstrings=True, coerce_numbers_to_str=True, allow_inf_nan=False
    )

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, data: Any) -> Any:
        for key in data if isinstance(data, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(f"unknown key '{key}'; {suggest_choice(str(key), cls.model_fields)}")
        return data

    @classmethod
    def get_marked_fields[Marker](cls, marker_type: type[Marker]) -> dict[str, Marker]:
        """Return the marker of each field that is annotated with an instance of `marker_type`."""
        fields = cls.model_fields.items()
        return {key: marker for key, field in fields for marker in field.metadata if isinstance(marker, marker_type)}


class Weights(Settings):
    """A pretrained model. If no other key is needed, the value of `weights` can stand for the whole entry."""

    weights: str = Field(min_length=1)
    """A file, a URL, a hub repository (`owner/name` or `hf://owner/name@revision/file`), or a name from the catalog."""
    sha256: Annotated[Annotated[str, Field(pattern="^[0-9a-fA-F]{64}$")] | None, ExcludeFromHash()] = None
    """A file with another checksum is refused."""
    licence: Annotated[str | None, ExcludeFromHash()] = None
    """The weights' terms of use, for data cards."""


def _expand_weights(value: Any) -> Any:
    return {"weights": value} if isinstance(value, str) else value


Model = Annotated[Weights, BeforeValidator(_expand_weights, json_schema_input_type=str | Weights)]
