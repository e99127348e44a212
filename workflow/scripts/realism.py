import numpy as np

from job import RuleJob
from synthfaces.core.faceset import FaceSet
from synthfaces.evaluation.realism import FeatureLoader, measure_realism

with RuleJob() as job:
    facesets = {path.name: FaceSet(path) for path in job.inputs("facesets")}
    embeddings = {file.parent.name: file for file in job.inputs("embeddings")}
    features: FeatureLoader | None = None
    if job.get_optional_input("weights"):
        from synthfaces.evaluation.estimators import ResNetFeatureExtractor

        network = ResNetFeatureExtractor(job.input("weights"), job.runtime)
        features = lambda name, rows: network(facesets[name].iter_encoded(rows))  # noqa: E731
    elif embeddings:
        features = lambda name, rows: np.load(embeddings[name], mmap_mode="r")[rows]  # noqa: E731
    reference, limit, seed = job.params.reference, job.params.limit, job.params.seed
    job.write_summary({"rows": measure_realism(facesets, reference, features, limit, seed, by_judge=bool(embeddings))})
