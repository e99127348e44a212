"""The `synthfaces forget` command, which deletes everything that a study derived from one identity."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

from snakemake.common.configfile import load_configfile

from synthfaces.cli.paths import CONFIG_FILE, SNAKEMAKE_LOCKS
from synthfaces.core.errors import StudyError
from synthfaces.core.ownership import list_files
from synthfaces.io.sources.forgotten import FORGOTTEN_LIST, KEY_FILE
from synthfaces.study.forgetting import add_forgotten, check_identity_exists, delete_traces, plan_deletion
from synthfaces.study.ownership import load_record
from synthfaces.study.user_files import check_config_file
from synthfaces.study.validation import load_study


def forget_identity(
    dataset: str, identity: str, study_directory: Path, config_file: Path | None, dry_run: bool, absent: bool
) -> int:
    """Delete the results derived from `identity`, and exclude it from later runs. Return the exit status.

    Args:
        dataset: Name of an imported dataset in the config.
        identity: Label of the identity in that dataset.
        study_directory: The study to modify. It becomes the working directory.
        config_file: The study's config. None selects `CONFIG_FILE` in `study_directory`.
        dry_run: Only list the files.
        absent: Accept a label that the dataset no longer contains.
    """
    # There is no fallback to the demo: under the wrong config, every result would appear to be affected.
    config_file = (config_file or study_directory / CONFIG_FILE).absolute()
    if not config_file.is_file():
        raise StudyError(f"{config_file} does not exist; pass the study's config with --configfile")
    check_config_file(config_file)
    os.chdir(study_directory)
    if any(SNAKEMAKE_LOCKS.glob("*")):
        raise StudyError("the study is running. Stop it first, or if it was killed, run: synthfaces run --unlock")
    study = load_study(load_configfile(str(config_file)))
    check_identity_exists(study, dataset, identity, absent)
    record = load_record(study=study)
    plan = plan_deletion(record, study, dataset, identity)
    foreign_files = list_files(plan.foreign_files)
    sections: dict[str, Sequence[str | Path]] = {
        f"To delete, as written by synthfaces and derived from {dataset} or cheap to recompute:": plan.displayed_paths,
        f"Kept, since the config no longer names them. Delete those trained on {dataset}:": plan.unlisted_models,
        "Kept, as your own files or inputs. Delete those derived from this identity:": foreign_files,
    }
    for heading, paths in sections.items():
        if paths:
            print(heading, *paths, sep="\n  ")
    if dry_run or (sys.stdin.isatty() and input("Delete these permanently? [y/N] ").strip().lower() != "y"):
        print("Nothing was deleted.")
        return 0
    add_forgotten(study, dataset, identity)
    delete_traces(record, plan)
    print(
        f"Deleted. {FORGOTTEN_LIST} excludes this identity from later runs; rerun the study to rebuild the results.\n"
        f"Back up {KEY_FILE}, without which that list cannot be read, and do not publish it.\n"
        f"Your own files in {study.get_dataset(dataset).path}, and releases that you have distributed, are unchanged."
    )
    return 0
