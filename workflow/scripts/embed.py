import numpy as np

from job import RuleJob
from synthfaces.io.models.embedder import embed_faceset

with RuleJob() as job:
    np.save(job.output(), embed_faceset(job.faces("faceset"), job.load_recognizer("judge"), shard=job.shard))
