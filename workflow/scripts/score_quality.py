import numpy as np

from job import MethodJob
from synthfaces.core.errors import StudyError

with MethodJob() as job:
    scores, images = np.asarray(job.method.score(job), float), len(job.faces("faceset"))
    if scores.shape != (images,) or not np.isfinite(scores).all():
        raise StudyError(f"'{job.wildcards.algorithm}' did not give one finite score for each of {images} images")
    np.save(job.output(), scores)
