from job import RuleJob
from synthfaces.privacy.survey import run_survey

with RuleJob() as job:
    run_survey(job.open_source(), job.faces("faceset"), set(job.params.forgotten), job.create_locator(), job.output())
