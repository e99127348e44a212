from job import RuleJob
from synthfaces.io import builtin_data

with RuleJob() as job:
    builtin_data.unpack_lfw_more(job.input("archive"), job.input("pairs"), job.output())
