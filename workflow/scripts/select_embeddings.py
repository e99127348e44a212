import numpy as np

from job import RuleJob

with RuleJob() as job:
    np.save(job.output(), np.load(job.input("embeddings"), mmap_mode="r")[job.load_array("passed")])
