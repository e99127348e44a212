"""The `synthfaces audit` command, which runs the workflow on a generated config."""

import csv
import fcntl
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from synthfaces.cli import paths
from synthfaces.cli.display import (
    EXIT_INTERRUPTED,
    format_failure,
    format_headline,
    format_path,
    format_reason,
    format_status,
    format_table,
    format_warnings,
    print_lines,
    truncate_lines,
    wrap_text,
)
from synthfaces.cli.jobs import STAGES, JobStatus, RunState
from synthfaces.cli.runner import SnakemakeRunner
from synthfaces.core.errors import StudyError, format_count
from synthfaces.core.ownership import list_files, refuse_foreign_files
from synthfaces.core.settings import Weights
from synthfaces.core.tables import Summary, read_summary
from synthfaces.io.downloads import CATALOG
from synthfaces.privacy.gallery import UNSEARCHED_FILE
from synthfaces.privacy.outcomes import FOUND, INCONCLUSIVE, NO_SIGN
from synthfaces.report.formatting import format_expected_count
from synthfaces.study.ownership import load_record
from synthfaces.study.paths import PUBLIC_OUTPUTS, rebase_path
from synthfaces.study.user_files import BUILTIN_PATHS, get_download, resolve_config_path

REAL, SYNTHETIC = "real", "synthetic"
# Shares of the 40 lines that the command may print to a pipe.
MAX_PROGRESS_LINES = 12
MAX_FAILURE_LINES = 6
MAX_UNSEARCHED_LINES = 3
SETTINGS_HINT = "To change a setting, run the audit from a config, in another directory: synthfaces init audit"
EXIT_STATUSES = {NO_SIGN: 0, FOUND: 3, INCONCLUSIVE: 4}


def _resolve_source(source: str, output_directory: Path) -> str:
    if source in BUILTIN_PATHS:
        return source
    path = Path(resolve_config_path(source)).absolute()
    if not source or not path.exists():
        raise StudyError(f"{source or 'An empty path'} does not exist")
    if output_directory.is_relative_to(path.resolve()):
        raise StudyError(f"output directory {output_directory} is inside {source}; pass another --out")
    return str(path)


def _build_judge_config(weights: str) -> dict[str, Any]:
    if weights == "dlib" or get_download(Weights(weights=weights)):
        return {"weights": weights}
    path = Path(resolve_config_path(weights)).absolute()
    if not path.is_file():
        raise StudyError(f"--judge must be a file or a model name such as dlib or edgeface-s; got {weights!r}")
    # This imports torch, which takes seconds.
    from synthfaces.core.formats import is_own_model

    # A recognizer that synthfaces trained may have seen the real identities, so it can withhold but not clear.
    return {"weights": str(path)} | ({"trained_on": [REAL]} if is_own_model(path) else {})


def build_audit_config(real: str, synthetic: str, weights: str, output_directory: Path) -> dict[str, Any]:
    """Return the config of a study that searches `synthetic` for the identities of `real`, with the judge `weights`.

    Raises:
        StudyError: If a path does not exist, the sources overlap, or one of them contains `output_directory`.
    """
    real_path, synthetic_path = (_resolve_source(source, output_directory) for source in (real, synthetic))
    outer, inner = sorted(Path(path).resolve() for path in (real_path, synthetic_path))
    if inner.is_relative_to(outer):
        raise StudyError(f"{real} and {synthetic} overlap; REAL and SYNTHETIC must be disjoint")
    # The public report shows this name, and a file name could identify a person.
    judge = weights if weights in ("dlib", *CATALOG) else "judge"
    return {
        "datasets": {
            REAL: {"path": real_path},
            # The images must be searched even if the generator does not preserve its identity labels.
            SYNTHETIC: {"path": synthetic_path, "derived_from": REAL, "check_labels": False},
        },
        "recognizers": {judge: _build_judge_config(weights)},
        "evaluation": {"judges": [judge]},
    }


def _check_output_directory(directory: Path) -> None:
    """Reject a directory that contains a study's results, or foreign files where the audit would write."""
    if directory.exists() and not directory.is_dir():
        raise StudyError(f"{directory} is a file; --out must be a directory")
    patterns = "[!.]*", f"{paths.WORK}/*", f"{paths.AUDIT_STUDY}/*"
    conflicts = {path.relative_to(directory).as_posix() for pattern in patterns for path in directory.glob(pattern)}
    conflicts -= paths.BOOKKEEPING_DIRECTORIES
    if paths.is_audit_directory(directory):
        has_link = (directory / paths.AUDIT_RESULTS_LINK).is_symlink()
        conflicts &= {paths.RELEASES} if has_link else {paths.RELEASES, paths.AUDIT_RESULTS_LINK}
    if conflicts:
        raise StudyError(
            f"{directory} contains files that no audit wrote, and was left unchanged; pass another --out. "
            f"Found: {', '.join(list_files(conflicts))}"
        )
    refuse_foreign_files(
        load_record(directory).find_foreign_files(rebase_path(path, directory) for path in PUBLIC_OUTPUTS)
    )


@contextmanager
def open_audit_study(output_directory: Path) -> Iterator[Path]:
    """Lock `output_directory`, and yield a hidden study directory whose results are a symlink to it.

    The lock ends with the process, so a killed audit needs no unlocking.

    Raises:
        StudyError: If the directory contains other files, or another audit holds the lock.
    """
    _check_output_directory(output_directory)
    (study_directory := output_directory / paths.AUDIT_STUDY).mkdir(parents=True, exist_ok=True)
    with (output_directory / paths.AUDIT_LOCK).open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StudyError(f"another audit is writing to {output_directory}; wait, or pass another --out") from None
        link = output_directory / paths.AUDIT_RESULTS_LINK
        link.unlink(missing_ok=True)
        link.symlink_to("..")
        try:
            yield study_directory
        finally:
            # The link is a cycle, which would break a recursive copy that follows symlinks.
            link.unlink()


def format_match_counts(verdict: Summary) -> list[str]:
    """Return how many images the gate's `verdict` covers, and a table of its findings and gaps."""
    significance = "too many for chance" if verdict["possible_excess"] else "within chance"
    chance = f"{significance}: strangers would give {format_expected_count(verdict['chance_matches'])}"
    rows = [
        (verdict["copies"], "copies", "pictures that hold a real photo, perhaps turned, blurred or compressed"),
        (verdict["likely_matches"], "likely matches", "identities nearer to a real person than chance explains"),
        (verdict["possible_matches"], "possible matches", f"identities, {chance}"),
    ]
    gaps = [
        (verdict["unsearched_own_files"], "not searched", "files that are unreadable, or show no face"),
        (verdict["too_poor"] + verdict["not_upright"], "too poor to tell", "blurred, dark or without an upright face"),
        (verdict["withheld_earlier"], "earlier matches", "from before the real set lost pictures"),
    ]
    rows += [gap for gap in gaps if gap[0]]
    searched = format_count(verdict["images"], "picture")
    if verdict["additional_faces"]:
        searched += f" and {format_count(verdict['additional_faces'], 'further face')}"
    table = format_table([(f"{count:,}", *labels) for count, *labels in rows], right_aligned=[0])
    heading = f"{searched} searched against {format_count(verdict['source_pictures'], 'real photo')}:"
    return [heading, *(f"  {line}" for line in table)]


def _format_unsearched(csv_files: Iterable[Path]) -> list[str]:
    lines = []
    for path in csv_files:
        with path.open(newline="", encoding="utf-8") as file:
            lines += [f"  {path.parent.name}: {row['name']}: {row['reason']}" for row in csv.DictReader(file)]
    return truncate_lines(lines, MAX_UNSEARCHED_LINES, "  ")


def _format_power(verdict: Summary, judge: str) -> list[str]:
    # The second sentence is the one condition that an audit cannot verify from the images.
    return wrap_text(
        f"The judge withholds at least {int(100 * verdict['power'])}% of the real people in pictures like these. "
        f"This holds only if {judge} had no part in making the set."
    )


def _summarize_audit(state: RunState, dataset: str, weights: str, output_directory: Path) -> tuple[str, list[str]]:
    """Return the gate's outcome, and the lines to print."""
    if not (gates := state.get_completed_jobs("gate")):
        return INCONCLUSIVE, [format_headline(INCONCLUSIVE, dataset)]
    verdict = read_summary(gates[0].outputs["summary"])
    unsearched_counts = {SYNTHETIC: verdict["unsearched_own_files"]}
    unsearched_counts[REAL] = verdict["unsearched_pictures"] + verdict["unsearched_files"]
    surveys = {job.subject: job.outputs[0] for job in state.get_completed_jobs("survey")}
    csv_files = [surveys[name] / UNSEARCHED_FILE for name, count in unsearched_counts.items() if count]
    outputs = [("List of matches:", gates[0].outputs["withheld"]), *(("Not searched:", path) for path in csv_files)]
    for job in state.get_completed_jobs("report"):
        outputs += [("Report:", job.outputs["public"]), ("Closest pairs:", job.outputs["private"])]
    return verdict["outcome"], [
        format_headline(verdict["outcome"], dataset),
        *format_match_counts(verdict),
        *(["Not searched:", *_format_unsearched(csv_files)] if csv_files else []),
        f"{format_status(verdict)}.",
        *format_reason(verdict, output_directory),
        *(_format_power(verdict, Path(weights).name) if verdict["passed_images"] else []),
        *format_table([(label, format_path(path)) for label, path in outputs]),
    ]


def run_audit(
    real: str, synthetic: str, weights: str, output_directory: Path, cores: int | None, show_snakemake: bool
) -> int:
    """Search `synthetic` for the identities of `real` with the judge `weights`, and print the verdict.

    Returns:
        The outcome's entry in `EXIT_STATUSES`. If a job failed, 1 replaces 0. If interrupted, `EXIT_INTERRUPTED`.
    """
    output_directory = output_directory.expanduser().resolve()
    config = build_audit_config(real, synthetic, weights, output_directory)
    with open_audit_study(output_directory) as study_directory:
        (study_directory / paths.CONFIG_FILE).write_text(yaml.safe_dump(config, sort_keys=False))
        runner = SnakemakeRunner(["--directory", str(study_directory), "--cores", str(cores or "all"), "--nolock"])
        run_log, state = runner.run_with_progress(show_snakemake, MAX_PROGRESS_LINES), runner.state
    outcome, summary = _summarize_audit(state, synthetic, weights, output_directory)
    failure = [] if state.succeeded else format_failure(state, run_log, max_jobs=1)
    max_lines = MAX_FAILURE_LINES if state.get_completed_jobs("gate") else 2 * MAX_FAILURE_LINES
    # The last two lines of a failure name the logs, so they are never truncated.
    print_lines([*format_warnings(state)[:1], *truncate_lines(failure[:-2], max_lines - 2), *failure[-2:]], sys.stderr)
    if not state.interrupted and any(job.stage == STAGES["import"] for job in state.get_jobs(JobStatus.FAILED)):
        print_lines([SETTINGS_HINT], sys.stderr)
    print_lines(summary)
    if state.interrupted:
        return EXIT_INTERRUPTED
    return 1 if outcome == NO_SIGN and not state.succeeded else EXIT_STATUSES[outcome]
