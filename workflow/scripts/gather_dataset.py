from job import Job
from synthfaces.data.gather import gather_facesets
from synthfaces.data.intake import require_pictures
from synthfaces.data.tables import read_summary

with Job() as job:
    summaries = [read_summary(file) for file in job.inputs("summaries")]
    joined = gather_facesets(job.inputs("parts"), summaries, job.inputs("listings"), *job.dataset())
    job.summarise(require_pictures(job.params.source, joined) if job.params.source else joined)
