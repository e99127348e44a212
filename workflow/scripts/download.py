from job import RuleJob
from synthfaces.io.downloads import download_file

with RuleJob() as job:
    download_file(job.params.url, job.params.sha256, job.output())
