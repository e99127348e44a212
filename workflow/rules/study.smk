# Puts the library on `sys.path` and loads the study. Rules may import only Snakemake's own dependencies.
import sys
from pathlib import Path

from snakemake.logging import logger

if "://" in workflow.snakefile:
    # For a remote module, Snakemake fetches only the files that are passed to `source_path`.
    for file in Path(workflow.source_path("../scripts/library.txt")).read_text().split():
        workflow.source_path(f"../scripts/{file}")
    SCRIPTS_DIRECTORY = Path(workflow.source_path("../scripts/job.py")).parent
else:
    SCRIPTS_DIRECTORY = Path(workflow.snakefile).parents[1] / "scripts"
sys.path.insert(0, str(SCRIPTS_DIRECTORY))

from synthfaces.core.errors import StudyError
from synthfaces.study.fingerprints import write_fingerprints
from synthfaces.study.forgetting import migrate_forgotten
from synthfaces.study.ownership import load_record
from synthfaces.study.paths import RESULTS
from synthfaces.study.user_files import check_config_file, write_input_links
from synthfaces.study.validation import load_study

DEMO_CONFIG = SCRIPTS_DIRECTORY.parents[1] / "config" / "config.yaml"


def call_or_exit(function, *args):
    """Return `function(*args)`. On a StudyError, log its message without a traceback and exit."""
    try:
        return function(*args)
    except StudyError as error:
        logger.error(str(error))
        sys.exit(1)


for file in {*workflow.configfiles, *([] if workflow.overwrite_configfiles else [DEMO_CONFIG])}:
    if workflow.is_main_process and Path(file).exists():
        call_or_exit(check_config_file, Path(file))

# Snakemake merges config files, so the demo's is loaded only if the user gives none.
if not workflow.overwrite_configfiles:

    configfile: DEMO_CONFIG


study = call_or_exit(load_study, config, workflow.is_main_process)

if workflow.is_main_process:
    call_or_exit(migrate_forgotten)
    call_or_exit(load_record, RESULTS, study).save_pending()
    write_fingerprints(study)
    write_input_links(study)
