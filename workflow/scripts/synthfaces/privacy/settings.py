"""The settings of the gate and of releases."""

from dataclasses import dataclass
from typing import Literal

from synthfaces.core.settings import Name, Names, Percentile, Proportion, Settings


class PrivacySettings(Settings):
    """Settings of the audit of synthetic sets, and of the gate on releases and the report."""

    judges: Names | None = None
    """Recognizers that search synthetic sets for real identities. Defaults to `evaluation.judges`."""
    percentile: Percentile = 99
    """Match threshold, as a percentile of each real image's maximum non-mated score."""
    min_power: Proportion = 0.5
    """Minimum power to clear an image: a lower bound on a judge's detection rate at that image's quality."""
    max_unsearched: Proportion = 0.02
    """Maximum fraction of unreadable or faceless source images with which an external set can still be checked."""
    unseen: Name | None = None
    """Authentic dataset of identities that were never trained on, as a control for the training identities."""
    allow_unchecked: Names = []
    """Synthetic sets that may be released and shown although the gate cannot check them, unless they leak."""


@dataclass(frozen=True)
class GatePolicy:
    """The fields of `PrivacySettings` that determine the verdict on one set."""

    min_power: float = 0.5
    max_unsearched: float = 0.02
    allow_unchecked: bool = False


class ReleaseSettings(Settings):
    """Contents of a release, in addition to its identity directories and its data card."""

    formats: list[Literal["recordio", "verification", "parquet", "full_size"]] = []
    """`recordio` for arcface_torch, `verification` (a `.bin` and `pairs.txt`), `parquet`, `full_size` images."""
    licence: str = "not stated"
    """Licence under which the release is distributed."""
