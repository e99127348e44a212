"""Applies the ownership record to a study: which paths jobs write, and when a run is refused."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from synthfaces.core.errors import StudyError
from synthfaces.core.ownership import OwnershipEntry, OwnershipRecord, get_staging_root, refuse_foreign_files
from synthfaces.study import paths
from synthfaces.study.legacy_results import find_foreign_stamps, find_legacy_entries
from synthfaces.study.settings import Study
from synthfaces.study.user_files import list_config_paths, resolve_config_path


class JobPaths(NamedTuple):
    """What `check_jobs` needs to know of a job in the DAG."""

    outputs: Sequence[Path]
    logs: Sequence[Path]
    wildcards: Mapping[str, str]
    will_run: bool


def get_input_paths(study: Study) -> dict[str, Path]:
    """Return each path that the config names, by its key."""
    plugins = {f"plugins.{index}": path for index, path in enumerate(study.plugins)}
    return {
        key: Path(resolve_config_path(path))
        for key, path in ({k: p for k, p, _ in list_config_paths(study)} | plugins).items()
    }


def open_record(results: Path = paths.RESULTS, inputs: Iterable[Path] = ()) -> OwnershipRecord:
    """Return the record of `results` as it is stored. Files at or below `inputs` are never deleted."""
    return OwnershipRecord(results, paths.rebase_path(paths.OWNERSHIP_DIRECTORY, results), inputs)


def load_record(results: Path = paths.RESULTS, study: Study | None = None) -> OwnershipRecord:
    """Load the record without writing to it. A directory that has none gets pending entries for its old results."""
    record = open_record(results, get_input_paths(study).values() if study else ())
    # No job writes these logs, so they are claimed here. Their entry also marks the record as complete.
    run_logs = OwnershipEntry(paths.rebase_path(paths.RUN_LOGS_DIRECTORY, results), paths.RUN_LOG_FILES)
    if not record.get_entry(run_logs.path):
        refuse_foreign_files(find_foreign_stamps(results))
        for entry in find_legacy_entries(results):
            if entry.path.resolve() not in record.inputs or entry.path.is_dir():
                record.pending[entry.path] = record.get_entry(entry.path) or entry
        # It is saved last, so an interrupted migration is repeated.
        record.pending[run_logs.path] = run_logs
    return record


def _find_foreign_logs(record: OwnershipRecord, logs: Iterable[Path]) -> list[str]:
    """Snakemake creates an empty log for a job that died before it opened its own."""
    return record.find_foreign_files(log for log in logs if log.exists() and log.stat().st_size)


def _get_scratch_directories(wildcards: Mapping[str, str]) -> list[Path]:
    """Return the directories that a job with `wildcards` may write beside its outputs."""
    if "section" in wildcards:
        return [Path(template.format_map(wildcards)) for template in (paths.CHECKPOINTS, paths.TRAINING_VIEW)]
    return [paths.get_chunk_directory(wildcards)] if "dataset" in wildcards else []


def _drop_nested_paths(outputs: Sequence[Path]) -> list[Path]:
    """Return `outputs` without the files in a directory output, whose entry in the record covers them."""
    return [output for output in outputs if output.parent not in outputs]


def check_jobs(study: Study, jobs: Iterable[JobPaths]) -> None:
    """Raise StudyError if a job would delete or overwrite an input of the config, or any other foreign file."""
    record, foreign_files = load_record(study=study), []
    keys = {path.resolve(): f"{key}: {path}" for key, path in get_input_paths(study).items()}
    problems = {}
    for job in jobs:
        for path in [*_drop_nested_paths(job.outputs), *job.logs, *_get_scratch_directories(job.wildcards)]:
            for input_path in record.find_inputs(path):
                problems[input_path] = (
                    f"{keys[input_path]} overlaps {path}, which a job writes; move or copy it out of results/"
                )
        # Public outputs must contain no foreign file even while they are up to date.
        outputs = [
            path
            for path in _drop_nested_paths(job.outputs)
            if job.will_run or any(map(path.is_relative_to, paths.PUBLIC_OUTPUTS))
        ]
        foreign_files += record.find_foreign_files(outputs)
        if job.will_run:
            foreign_files += record.find_foreign_files(map(get_staging_root, outputs))
            foreign_files += _find_foreign_logs(record, job.logs)
        if job.will_run and "section" in job.wildcards:
            # Checkpoints, chunks and events are named by digests, so only these files can have the name of a user's.
            view = OwnershipEntry(Path(paths.TRAINING_VIEW.format_map(job.wildcards)), paths.TRAINING_PLOT_FILES)
            foreign_files += filter(view.owns_file, record.find_foreign_files([view.path]))
    if problems:
        raise StudyError("\n  ".join(["The config cannot be used:", *problems.values()]))
    refuse_foreign_files(foreign_files)


def remove_output(output: Path, is_directory: bool) -> None:
    """Replace Snakemake's removal of a job's output or log. A directory output also gets an empty staging root."""
    record, staging_root = open_record(), get_staging_root(output)
    record.remove_files(output)
    record.remove_files(staging_root)
    if is_directory and not staging_root.exists():
        record.claim_path(staging_root, ".*")


def claim_log(log: Path) -> None:
    """Record `log` and delete its previous content. Raises StudyError if it is a foreign file."""
    record = open_record()
    refuse_foreign_files(_find_foreign_logs(record, [log]))
    record.claim_path(log)
    log.unlink(missing_ok=True)


@contextmanager
def record_outputs(outputs: Sequence[Path]) -> Iterator[dict[Path, Path]]:
    """Record what a job writes. Yields the path at which to write each top-level file or directory of `outputs`."""
    record, outputs = open_record(), _drop_nested_paths(outputs)
    refuse_foreign_files(record.find_foreign_files(outputs))
    directories = [output for output in outputs if record.get_entry(get_staging_root(output))]
    files = [output for output in outputs if output not in directories]
    for file in files:
        record.claim_path(file)
    for directory in directories:
        get_staging_root(directory).mkdir(parents=True, exist_ok=True)
    try:
        yield {file: file for file in files} | {path: get_staging_root(path) / path.name for path in directories}
        for directory in directories:
            record.publish_directory(directory)
    except BaseException:
        for directory in directories:
            record.remove_files(get_staging_root(directory))
        for file in files:
            if not file.exists():
                record.delete_entry(file)
        raise
    finally:
        # An output with `touch()` does not exist yet, and stays claimed.
        for file in filter(Path.exists, files):
            record.record_files(file)
