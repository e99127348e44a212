"""The paths that the command uses: in the installation, in a study directory and in its results."""

from pathlib import Path

from synthfaces.study import paths


def _strip_results(path: str | Path) -> str:
    return Path(path).relative_to(paths.RESULTS).as_posix()


# Relative to a study directory.
CONFIG_FILE = Path("config.yaml")
SLURM_PROFILE = Path("slurm/config.yaml")
SNAKEMAKE_LOCKS = Path(".snakemake/locks")
RESULTS_DIRECTORY = paths.RESULTS

# Relative to a results directory, which for an audit can have any name.
TABLES = _strip_results(paths.TABLES)
ARCHIVED_TABLES = _strip_results(paths.EARLIER_TABLES_DIRECTORY)
COMPARISON_FILE = _strip_results(paths.RUN_COMPARISON)
RUN_LOG_TEMPLATE = _strip_results(paths.RUN_LOGS_DIRECTORY / "%Y-%m-%d_%H%M%S.log")
RELEASES = _strip_results(paths.RELEASES_DIRECTORY)
WORK = _strip_results(paths.WORK)
AUDIT_STUDY = ".audit"
AUDIT_LOCK = f"{AUDIT_STUDY}/lock"
AUDIT_RESULTS_LINK = f"{AUDIT_STUDY}/{RESULTS_DIRECTORY}"
# Written even by `plan`, or by a run whose config is rejected.
BOOKKEEPING_DIRECTORIES = {
    WORK,
    *map(_strip_results, [paths.LOGS_DIRECTORY, paths.FINGERPRINTS_DIRECTORY, paths.LINKS_DIRECTORY]),
    _strip_results(paths.OWNERSHIP_DIRECTORY),
}

# Relative to the tables, and to a release.
DATASETS_TABLE = "datasets.csv"
RELEASE_CARD = "card.json"
RELEASE_README = "README.md"


def get_workflow_root() -> Path:
    """Return the directory with workflow/, config/ and slurm/: a checkout, or the copy that a wheel installs."""
    package = Path(__file__).resolve().parents[1]
    return package.parents[2] if (package.parents[1] / "Snakefile").exists() else package.parent / "synthfaces_workflow"


def find_presets() -> dict[str, Path]:
    """Return the installed config files by preset name."""
    directory = get_workflow_root() / "config"
    presets = {file.stem: file for file in sorted(directory.glob("*.yaml")) if file.name != CONFIG_FILE.name}
    return {"demo": directory / CONFIG_FILE} | presets


def is_audit_directory(results_directory: Path) -> bool:
    """Return whether `synthfaces audit` has written to `results_directory`."""
    return (results_directory / AUDIT_LOCK).is_file()
