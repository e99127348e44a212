from job import RuleJob
from synthfaces.privacy.gate import run_gate
from synthfaces.privacy.settings import GatePolicy
from synthfaces.study.paths import VERDICT_HISTORY_DIRECTORY

with RuleJob() as job:
    policy = GatePolicy(**job.params.policy, allow_unchecked=job.params.allow_unchecked)
    # The history is not an output of the rule, because it must survive a rerun.
    verdict = run_gate(
        job.params.family, policy, VERDICT_HISTORY_DIRECTORY, job.output("passed"), job.output("withheld")
    )
    job.write_summary(verdict | {"basis": job.input("fingerprint").read_text()})
