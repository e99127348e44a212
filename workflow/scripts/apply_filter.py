import pandas as pd

from job import RuleJob
from synthfaces.core.tables import read_summary
from synthfaces.evaluation.filtering import apply_filter

with RuleJob() as job:
    unfiltered = (
        job.faces("faceset"),
        read_summary(job.input("dataset_summary")),
        pd.read_parquet(job.input("measures")),
    )
    limits = job.study.get_limits(job.wildcards.dataset)
    assert limits
    outputs = job.output("verdicts"), *job.dataset()
    job.write_summary(apply_filter(*unfiltered, limits, job.params.has_age_model, *outputs))
