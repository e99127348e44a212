import numpy as np

from job import RuleJob
from synthfaces.io.models.embedder import embed_faceset
from synthfaces.privacy.calibration import Calibration
from synthfaces.privacy.matching import SourceIndex, measure_benchmark_overlap
from synthfaces.privacy.null_model import NullModel

with RuleJob() as job:
    faceset, training = job.faces("faceset"), job.load_array("training")
    calibration, null_model = Calibration.load(job.input("calibration")), NullModel.load(job.input("null_model"))
    index = SourceIndex(training, np.ones(len(training), bool), calibration, null_model, job.runtime.device)
    job.write_summary(
        measure_benchmark_overlap(embed_faceset(faceset, job.load_recognizer("judge")), faceset.labels, index)
    )
