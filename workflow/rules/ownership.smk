# Makes Snakemake consult the ownership record. It has no hook that runs before it deletes an output, and `onstart` is
# skipped in a dry run, in a module and under --no-hooks. So two of its methods are wrapped, for these rules only.
from snakemake.dag import DAG
from snakemake.io import _IOFile

from synthfaces.study.ownership import JobPaths, check_jobs, remove_output

RULES_DIRECTORY = workflow.current_basedir


def is_own_rule(rule):
    return rule is not None and rule.workflow is workflow and rule.basedir == RULES_DIRECTORY


def get_job_paths(job):
    outputs, logs = ([Path(str(file)) for file in files] for files in (job.output, job.log))
    return JobPaths(outputs, logs, dict(job.wildcards_dict or {}), job.dag.needrun(job))


async def postprocess_and_check(dag, *args, _postprocess=DAG.postprocess, **kwargs):
    await _postprocess(dag, *args, **kwargs)
    # Only the call that precedes the execution has `check_initial`.
    if kwargs.get("check_initial") and dag.workflow is workflow and workflow.is_main_process:
        call_or_exit(check_jobs, study, [get_job_paths(job) for job in dag.jobs if is_own_rule(job.rule)])
        # The command's `RunTracker` reads `dag`, since no event of Snakemake lists pending or up-to-date jobs.
        logger.info("Checked the ownership of all outputs.", extra={"dag": dag})


async def remove_if_owned(file, *args, _remove=_IOFile.remove, **kwargs):
    if is_own_rule(file.rule):
        remove_output(Path(str(file)), file.is_directory)
    else:
        await _remove(file, *args, **kwargs)


DAG.postprocess, _IOFile.remove = postprocess_and_check, remove_if_owned
