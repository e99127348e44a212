from job import MethodJob

with MethodJob() as job:
    job.summarise(job.method.train(job))
