"""Writes a release's checksums and its data card, as Markdown and as JSON."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from synthfaces import __version__
from synthfaces.core.hashing import hash_file
from synthfaces.core.tables import Summary
from synthfaces.evaluation.separability import measure_separability
from synthfaces.evaluation.settings import ScoringSettings

FORMAT_VERSION = 3
EXCLUDED_CARD_KEYS = ("histograms", "det", "dataset")
HUB_LICENCE_PATTERN = re.compile(r"cc-by(-nc)?(-sa|-nd)?-4\.0|cc0-1\.0|mit|apache-2\.0|unknown")
# The characters that Markdown or HTML would interpret. An underscore inside a word is not among them.
MARKUP_PATTERN = re.compile(r"[\\`*\[\]<>|&~$#!]|(?<![^\W_])_|_(?![^\W_])")


def _sanitise_json(value: Any) -> Any:
    """Recursively drop the keys that only plots need, and replace NaN, which strict JSON lacks, with None."""
    if isinstance(value, dict):
        return {key: _sanitise_json(item) for key, item in value.items() if key not in EXCLUDED_CARD_KEYS}
    if isinstance(value, list):
        return [_sanitise_json(item) for item in value]
    return None if value != value else value


def _format_percent(value: float | str | None) -> str:
    return f"{value:.1%}" if isinstance(value, int | float) else value or "not measured"


def _escape_markup(value: Any) -> Any:
    if isinstance(value, Markup) or not isinstance(value, str):
        return value
    return MARKUP_PATTERN.sub(r"\\\g<0>", " ".join(value.split()))


def measure_release(
    labels: np.ndarray, passed: np.ndarray, embeddings: Sequence[Path], settings: ScoringSettings, seed: int
) -> list[Summary]:
    """Measure the separability of the rows in `passed`. `embeddings` has one npy file per judge, named after it."""
    passed_labels = np.unique(labels[passed], return_inverse=True)[1]
    return [
        {"judge": file.stem} | measure_separability(np.load(file, mmap_mode="r")[passed], passed_labels, settings, seed)
        for file in embeddings
    ]


def _format_hub_metadata(name: str, release: Summary) -> str:
    """Format the YAML header. Without `configs`, Hugging Face infers the format from the most frequent file type."""
    licence = "-".join(release["licence"].lower().split()).replace("not-stated", "unknown")
    metadata = {
        "pretty_name": name,
        "license": licence if HUB_LICENCE_PATTERN.fullmatch(licence) else "other",
        "task_categories": ["image-classification"],
        "tags": ["synthetic", "face-recognition", "synthfaces"],
        "configs": [
            {
                "config_name": "default",
                "data_files": [{"split": "train", "path": "images/*/*.png"}],
                "drop_labels": False,
            }
        ],
    }
    return f"---\n{yaml.safe_dump(metadata, sort_keys=False)}---\n\n"


def write_card(directory: Path, card_fields: Summary) -> None:
    """Write `SHA256SUMS`, `card.json` and `README.md` for the release in `directory`."""
    released_files = filter(Path.is_file, sorted(directory.rglob("*")))
    checksums = {path.relative_to(directory).as_posix(): hash_file(path) for path in released_files}
    (directory / "SHA256SUMS").write_text("".join(f"{digest}  {name}\n" for name, digest in checksums.items()))
    non_image_checksums = {name: digest for name, digest in checksums.items() if not name.endswith(".png")}
    card = _sanitise_json(card_fields) | {
        "format_version": FORMAT_VERSION,
        "synthfaces": __version__,
        "checksums": {"SHA256SUMS": hash_file(directory / "SHA256SUMS")} | non_image_checksums,
    }
    (directory / "card.json").write_text(json.dumps(card, indent=2) + "\n")

    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent / "templates"),
        undefined=StrictUndefined,
        finalize=_escape_markup,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["percent"] = _format_percent
    text = _format_hub_metadata(card["name"], card["release"]) + environment.get_template("card.md").render(card)
    (directory / "README.md").write_text(text + "\n", "utf-8")
