from functools import partial

import pandas as pd

from job import RuleJob
from synthfaces.core.tables import read_summary
from synthfaces.evaluation.embeddings import stack_embeddings
from synthfaces.privacy.audit import (
    CalibrationPaths,
    audit_survey,
    find_class_portraits,
    find_same_model,
    load_source_index,
)
from synthfaces.privacy.gallery import SurveyedFaces

with RuleJob() as job:
    synthetic, embeddings = SurveyedFaces(job.inputs("faceset"), job.inputs("own_survey")), job.load_array("embeddings")
    class_matches = None
    if job.get_optional_input("classes"):
        classes = job.faces("classes"), job.load_array("classes_embeddings")
        class_matches = find_class_portraits(synthetic.facesets[0], embeddings, *classes)
    source, calibration_paths = job.load_source_faces(), CalibrationPaths(*map(job.input, CalibrationPaths._fields))
    index = load_source_index(
        source, stack_embeddings(job.inputs("real_embeddings")), calibration_paths, job.runtime.device
    )
    load_judge = partial(job.methods["judge"].load, job.get_optional_input("judge"), job.runtime)
    shards = list(map(pd.read_parquet, job.inputs("searched")))
    summary = audit_survey(
        synthetic, embeddings, load_judge, index, calibration_paths.probes, job.params.percentile,
        job.output("matches"), class_matches, pd.concat(shards) if shards else None,
    )  # fmt: skip
    makers = (
        (name, job.study.recognizers[name].load(job.get_optional_input(f"maker{position}"), job.runtime))
        for position, name in enumerate(job.params.makers)
    )
    same_model = find_same_model(makers, source, index.embeddings)
    job.write_summary(summary | read_summary(job.input("summary")) | {"same_model_as": same_model})
