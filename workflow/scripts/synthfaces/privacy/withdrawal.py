"""Removes releases and reports whose verdict is out of date."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path

from synthfaces.core.ownership import OwnershipRecord, get_staging_root
from synthfaces.core.progress import log


def _read_verdict_basis(release: Path) -> str | None:
    try:
        return json.loads((release / "card.json").read_bytes())["gate"]["basis"]
    except (OSError, ValueError, KeyError):
        return None


def withdraw_releases(
    record: OwnershipRecord, expected_bases: Mapping[str, str], releases_directory: Path, pages: Iterable[Path]
) -> None:
    """Remove `pages`, and each release that is no longer configured or whose verdict has a different basis.

    Args:
        record: The record of the files that the study owns. Only those are removed.
        expected_bases: For each configured release, the current fingerprint of its gate's inputs.
        pages: The other outputs that show faces. The next run regenerates them.
    """
    for release in filter(record.get_entry, sorted(releases_directory.glob("*/"))):
        if release.name in expected_bases and _read_verdict_basis(release) == expected_bases[release.name]:
            continue
        if record.find_inputs(release):
            log.warning("no current verdict backs %s, but the config names it as an input; do not share it", release)
            continue
        log.warning("removing %s, which no current verdict backs", release)
        record.remove_files(release)
    for page in pages:
        record.remove_files(page)
        record.remove_files(get_staging_root(page))
