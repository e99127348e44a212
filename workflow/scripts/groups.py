import pandas as pd

from job import RuleJob
from synthfaces.evaluation.filtering import compute_group_rates, drop_directory_groups

with RuleJob() as job:
    verdicts = (
        pd.read_csv(job.input("verdicts"), usecols=["kept", "reasons"]) if job.get_optional_input("verdicts") else None
    )
    scores = {file.stem: file for file in job.inputs("scores")}
    group_from = getattr(job.study.get_dataset(job.wildcards.dataset), "group_from", None)
    table = drop_directory_groups(job.faces("faceset"), group_from)
    job.write_summary({"rows": compute_group_rates(job.get_optional_input("table"), table, verdicts, scores)})
