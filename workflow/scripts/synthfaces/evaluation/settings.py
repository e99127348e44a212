"""The settings of score sampling and of the quality filter."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveInt, field_validator, model_validator

from synthfaces.core.settings import Proportion, Settings

ICAO_LIMITS = {"yaw": 5, "pitch": 5, "roll": 8, "luminance": (0.03, 0.7), "uniformity": 0.4, "illumination": 0.15}
FilterPreset = Literal["default", "icao", "none"]


class ScoringSettings(Settings):
    """The number of comparisons behind an error rate and its interval."""

    impostors_per_image: PositiveInt = 100
    """Images of other identities that each image is compared with."""
    bootstrap: int = Field(500, ge=20)
    """Bootstrap resamples of the identities behind each 95% interval."""


class FilterLimits(Settings):
    """A quality filter, in native units. A preset's name can stand for the whole entry, and null disables a limit."""

    preset: FilterPreset = "default"
    """The limits that apply where you set none."""
    eye_distance: NonNegativeFloat | None = 90
    """Minimum inter-eye distance, in pixels of the original image."""
    relative_eye_distance: Proportion | None = None
    """Minimum inter-eye distance as a fraction of the image width, for small images."""
    luminance: tuple[Proportion, Proportion] | None = (0.03, 0.8)
    """Range of the face's mean linear luminance."""
    uniformity: Proportion | None = 0.2
    """Minimum overlap of the two cheeks' luminance histograms."""
    illumination: Proportion | None = 0.2
    """Maximum difference in luminance between one half of the face and the whole, as a fraction of the whole."""
    yaw: NonNegativeFloat | None = 20
    """Maximum absolute yaw, in degrees."""
    pitch: NonNegativeFloat | None = 20
    """Maximum absolute pitch, in degrees."""
    roll: NonNegativeFloat | None = 20
    """Maximum absolute roll, in degrees."""
    age: tuple[NonNegativeFloat, NonNegativeFloat] | None = (18, 70)
    """Range of the estimated age, in years. It needs `quality.age`."""

    @model_validator(mode="before")
    @classmethod
    def _apply_preset(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        presets = {"icao": ICAO_LIMITS, "none": dict.fromkeys(cls.model_fields)}
        return {**presets.get(str(data.get("preset")), {}), **data}

    @field_validator("luminance", "age")
    @classmethod
    def _check_order(cls, limits: tuple[float, float] | None) -> tuple[float, float] | None:
        if limits and limits[0] > limits[1]:
            raise ValueError(f"the lower limit comes first; got {list(limits)}")
        return limits


def _expand_preset(value: Any) -> Any:
    return {"preset": value} if isinstance(value, str) else value


Filter = Annotated[FilterLimits, BeforeValidator(_expand_preset, json_schema_input_type=FilterPreset | FilterLimits)]
