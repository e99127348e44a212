from job import RuleJob
from synthfaces.io import builtin_data

with RuleJob() as job:
    outputs = map(job.output, ["train", "test", "pairs"])
    if job.wildcards.corpus == "lfw":
        builtin_data.unpack_lfw_split(job.input("archive"), job.input("pairs"), *outputs)
    else:
        builtin_data.unpack_orl(*outputs)
