"""Lets `plan` build the job graph of a study whose files do not exist yet.

The dry run then takes place in a temporary directory. In the study's own, it would record the fingerprints of the
placeholders, and so invalidate finished results whose source is only unmounted.
"""

import json
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import chdir, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from snakemake.cli import parse_config
from snakemake.settings.types import ConfigSettings
from snakemake_interface_common.exceptions import WorkflowError

from synthfaces.cli.paths import CONFIG_FILE, find_presets
from synthfaces.core.errors import StudyError
from synthfaces.core.settings import suggest_choice
from synthfaces.methods.datasets import ImportedDataset
from synthfaces.study.resources import CASIA_IMAGES
from synthfaces.study.settings import Study
from synthfaces.study.user_files import PATH_SUBSTITUTES, PathSubstitute, list_config_paths, resolve_config_path
from synthfaces.study.validation import parse_study

# As in LFW's 6,000 pairs.
DEFAULT_BENCHMARK_IMAGES = 12_000


class Assumptions(NamedTuple):
    """What a plan assumes: the number of images by dataset or benchmark, and the paths that will exist."""

    image_counts: dict[str, int]
    missing_paths: list[str]


def _load_config(options: Namespace) -> dict[str, Any]:
    """Return the config that Snakemake would merge from the command line `options`."""
    files = options.configfile or [find_presets()["demo"]]
    try:
        return ConfigSettings(config=parse_config(options.config), configfiles=files).overwrite_config
    except WorkflowError as error:
        raise StudyError(str(error)) from error


def _list_missing_paths(study: Study) -> list[str]:
    """Weights without a directory or a suffix are omitted, so that a misspelled catalog name stays an error."""
    return [
        value
        for key, value, _ in list_config_paths(study)
        if not Path(resolve_config_path(value)).exists() and (not key.endswith(".weights") or {"/", "."} & set(value))
    ]


def _assign_image_counts(
    study: Study, missing_paths: list[str], stated_counts: Mapping[str, int]
) -> dict[str, tuple[str, int]]:
    """Return the name and the number of images of each source that is missing or has a stated count, by path."""
    datasets = {name: data.path for name, data in study.datasets.items() if isinstance(data, ImportedDataset)}
    sources = [(name, data.path, DEFAULT_BENCHMARK_IMAGES) for name, data in study.benchmarks.items()]
    sources += [(name, path, stated_counts.get("", CASIA_IMAGES)) for name, path in datasets.items()]
    names = [name for name, _, _ in sources]
    for name in stated_counts:
        if name and name not in names:
            raise StudyError(f"--images: '{name}' is no imported dataset or benchmark; {suggest_choice(name, names)}")
        if not name and set(missing_paths).isdisjoint(datasets.values()):
            raise StudyError("--images N applies to datasets whose path is missing, and none is; use --images NAME=N")
    counts = {path: (name, default) for name, path, default in sources if path in missing_paths}
    return counts | {path: (name, stated_counts[name]) for name, path, _ in sources if name in stated_counts}


@contextmanager
def use_placeholders(options: Namespace, stated_counts: Mapping[str, int]) -> Iterator[Assumptions | None]:
    """Point Snakemake's `options` to a temporary study, in which empty files stand for the missing paths.

    Args:
        stated_counts: The number of images by dataset or benchmark. The key "" applies to every missing dataset.

    Yields:
        None, with `options` unchanged, if no path is missing and no count is stated.

    Raises:
        StudyError: If the config is invalid, or `stated_counts` names no source.
    """
    config = _load_config(options)
    # Snakemake also creates a missing --directory.
    (study_directory := Path(options.directory or ".")).mkdir(parents=True, exist_ok=True)
    with chdir(study_directory):
        study = parse_study(config)
        missing_paths = list(dict.fromkeys(_list_missing_paths(study)))
        sources = _assign_image_counts(study, missing_paths, stated_counts)
        substitutes = {
            value: PathSubstitute(Path(resolve_config_path(value)).absolute())
            for _, value, _ in list_config_paths(study)
        }
        config["plugins"] = [str(Path(file).expanduser().absolute()) for file in study.plugins]
    if not (missing_paths or sources):
        yield None
        return
    with TemporaryDirectory() as directory:
        for index, value in enumerate(dict.fromkeys([*missing_paths, *sources])):
            (placeholder := Path(directory, f"placeholder{index}")).touch()
            substitutes[value] = PathSubstitute(placeholder, True, sources[value][1] if value in sources else 0)
        (config_file := Path(directory, CONFIG_FILE)).write_text(json.dumps(config, default=str))
        options.directory, options.configfile, options.config = Path(directory), [config_file], None
        PATH_SUBSTITUTES.update(substitutes)
        try:
            yield Assumptions(dict(sources.values()), missing_paths)
        finally:
            PATH_SUBSTITUTES.clear()
