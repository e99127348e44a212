import numpy as np

from job import RuleJob
from synthfaces.evaluation.embeddings import stack_embeddings
from synthfaces.evaluation.neighbours import Gallery
from synthfaces.privacy.matching import find_nearest

with RuleJob() as job:
    embeddings = np.load(job.input("embeddings"), mmap_mode="r")
    gallery = Gallery(stack_embeddings([*job.inputs("real_embeddings"), job.input("extra")]), device=job.runtime.device)
    find_nearest(embeddings[job.shard.get_rows(len(embeddings))], gallery).to_parquet(job.output())
