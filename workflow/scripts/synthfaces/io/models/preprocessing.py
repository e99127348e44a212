"""The input conventions of a recognizer, which its weights do not record."""

from typing import Annotated, Literal

from pydantic import Field

from synthfaces.core.settings import ExcludeFromHash, Settings

# The (scale, shift) that maps -1..1 to each range.
PIXEL_RANGES = {"-1..1": (1.0, 0.0), "0..1": (0.5, 0.5), "0..255": (127.5, 127.5)}


class Preprocessing(Settings):
    """Overrides of a recognizer's input conventions."""

    colour: Literal["auto", "rgb", "bgr"] = "auto"
    """Channel order in training. `auto` is BGR for AdaFace, MagFace and facexlib, and otherwise RGB."""
    pixels: Literal["auto", "-1..1", "0..1", "0..255"] = "auto"
    """Input range. `auto` is 0..1 for MagFace, 0..255 if an ONNX model scales its input, and otherwise -1..1."""
    dropout: Annotated[float, Field(ge=0, lt=1)] | None = None
    """Dropout rate of an IResNet in training, for SER-FIQ. None uses its project's rate (0 in arcface_torch)."""
    check: Annotated[bool, ExcludeFromHash()] = True
    """Evaluate the model on the packaged faces, and stop if its error rate is far too high for a recognizer."""

    def is_bgr(self, default: bool = False) -> bool:
        """Return whether the model takes BGR, or `default` if `colour` is `auto`."""
        return default if self.colour == "auto" else self.colour == "bgr"

    def get_scaling(self, default: str = "-1..1") -> tuple[float, float]:
        """Return the (scale, shift) from -1..1 to the input range, which is `default` if `pixels` is `auto`."""
        return PIXEL_RANGES[default if self.pixels == "auto" else self.pixels]

    @property
    def cache_key(self) -> str:
        """The fields that training checkpoints depend on, as a string."""
        return self.colour if self.pixels == "auto" else f"{self.colour} {self.pixels}"
