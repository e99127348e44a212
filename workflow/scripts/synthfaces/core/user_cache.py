"""Locates the cache that all of a user's studies share."""

import os
from pathlib import Path


def get_cache_directory() -> Path:
    """Return `$SYNTHFACES_CACHE`, or by default the platform's user cache directory."""
    # The Snakefile imports this module, and with --use-conda only the jobs have pooch.
    import pooch

    return Path(os.environ.get("SYNTHFACES_CACHE") or pooch.os_cache("synthfaces"))
