"""Adapts the polling and the retries of Snakemake's SLURM plugin, which has no setting or hook for either.

The plugin is imported inside the functions, because it need not be installed.
"""

import logging
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from synthfaces.study.retries import Interruption, RetryPolicy, find_interruption, read_root_error

MAX_OUTPUT_BYTES = 200_000


def cap_slurm_poll_interval() -> None:
    """Cap the plugin's polling interval, which grows to 180 seconds, at half of SLURM's `MinJobAge`.

    SLURM purges a job `MinJobAge` seconds after its end, and the plugin waits indefinitely for a purged job.
    """
    from snakemake_executor_plugin_slurm import Executor, job_status_query

    interval, get_min_job_age = Executor.next_seconds_between_status_checks, cache(job_status_query.get_min_job_age)

    def get_interval(executor: Any) -> int:
        # 0 means that jobs are never purged.
        age = get_min_job_age()
        return min(interval.fget(executor), max(1, age // 2)) if age else interval.fget(executor)

    Executor.next_seconds_between_status_checks = interval.getter(get_interval)


def _record_job_states() -> dict[str, str]:
    """Return a dict that receives the state of each SLURM job ID whenever the plugin polls."""
    import snakemake_executor_plugin_slurm as plugin

    states: dict[str, str] = {}
    query_job_status = plugin.query_job_status

    async def query_and_record(command: str, logger: logging.Logger) -> tuple[dict[str, str] | None, float | None]:
        polled_states, duration = await query_job_status(command, logger)
        states.update(polled_states or {})
        # The plugin waits for SLURM to requeue a preempted job. squeue shows PREEMPTED only if SLURM does not.
        if polled_states and command.startswith("squeue"):
            polled_states = {key: "FAILED" if state == "PREEMPTED" else state for key, state in polled_states.items()}
        return polled_states, duration

    plugin.query_job_status = query_and_record
    return states


def _read_job_output(job_info: Any) -> str:
    """Return the end of a SLURM job's stdout and stderr. A job that never started has none."""
    if not (file := (job_info.aux or {}).get("slurm_logfile")) or not file.exists():
        return ""
    with file.open("rb") as stream:
        stream.seek(max(0, file.stat().st_size - MAX_OUTPUT_BYTES))
        return stream.read().decode(errors="replace")


def _describe_cluster_error(job_info: Any, state: str | None, interruption: Interruption | None, message: str) -> str:
    """Return why SLURM rejected or stopped a job, or "" if the job failed by itself. `message` is the plugin's."""
    if interruption:
        return f"SLURM job {job_info.external_jobid} {interruption.value} in attempt {job_info.job.attempt}."
    if state is None:
        return message.partition("\n    sbatch call:")[0]
    return "" if state == "FAILED" else f"SLURM job {job_info.external_jobid} ended as {state}."


def restrict_slurm_retries(is_own_rule: Callable[[Any], bool]) -> None:
    """Retry a SLURM job only as `RetryPolicy` permits, and log the cause of each failure.

    Args:
        is_own_rule: Selects the rules to which this applies, since the workflow may be a module of another.
    """
    from snakemake.jobs import Job
    from snakemake_executor_plugin_slurm import Executor

    states, policy, final_jobs = _record_job_states(), RetryPolicy(), set()
    report_job_error, restart_times = Executor.report_job_error, Job.restart_times

    def classify_and_report(executor: Any, job_info: Any, msg: str = "", **kwargs: Any) -> None:
        job, state = job_info.job, states.get(job_info.external_jobid)
        if not job.is_group() and is_own_rule(job.rule):
            interruption = find_interruption(state, _read_job_output(job_info))
            if not policy.record_failure(job, interruption):
                final_jobs.add(job)
            will_retry = job.attempt <= job.restart_times
            cluster_error = _describe_cluster_error(job_info, state, interruption, msg)
            error = cluster_error or "\n".join(read_root_error(Path(str(job.log[0]))))
            # The command's `RunTracker` reads `extra`.
            executor.logger.warning(
                f"Job {job.jobid} of rule {job.name} failed, and is {'' if will_retry else 'not '}retried. {error}",
                extra={"jobid": job.jobid, "cluster_error": cluster_error, "will_retry": will_retry},
            )
            # The plugin resets its growing interval only after a success, which would delay a retry's error.
            settings = executor.workflow.executor_settings
            executor.next_seconds_between_status_checks = settings.init_seconds_before_status_checks
        report_job_error(executor, job_info, msg, **kwargs)

    Executor.report_job_error = classify_and_report
    Job.restart_times = property(lambda job: 0 if job in final_jobs else restart_times.fget(job))
