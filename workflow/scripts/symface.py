from job import RuleJob
from synthfaces.report.symface import SymFaceAnalysis

with RuleJob() as job:
    job.write_summary(SymFaceAnalysis(job.study, job.inputs).run(job.output("scores")))
