from job import RuleJob
from synthfaces.report.tables import write_tables

with RuleJob() as job:
    write_tables(job.load_results(), job.output())
