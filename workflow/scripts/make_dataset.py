from job import MethodJob

with MethodJob() as job:
    job.write_summary(job.method.make(job))
