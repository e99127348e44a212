from job import RuleJob
from synthfaces.evaluation.measures import measure_faceset

with RuleJob() as job:
    measure_faceset(
        job.faces("faceset"), job.open_source(), job.create_locator(), *job.load_estimators(), job.shard
    ).to_parquet(job.output())
