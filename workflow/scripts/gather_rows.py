from job import RuleJob
from synthfaces.core.chunks import gather_rows

with RuleJob() as job:
    gather_rows(job.inputs("shards"), job.output())
