from job import RuleJob
from synthfaces.privacy.copies import find_copies
from synthfaces.privacy.gallery import SurveyedFaces

with RuleJob() as job:
    synthetic = SurveyedFaces(job.inputs("faceset"), job.inputs("own_survey"))
    find_copies(synthetic, job.load_source_faces(), job.runtime.device, job.shard).to_parquet(job.output())
