from job import RuleJob
from synthfaces.core.formats import is_own_model
from synthfaces.evaluation.embeddings import load_labelled_embeddings
from synthfaces.privacy.audit import CalibrationPaths, prepare_judge

with RuleJob() as job:
    identities = load_labelled_embeddings(job.inputs("real"), job.inputs("real_embeddings"))
    paths = CalibrationPaths(*map(job.output, CalibrationPaths._fields))
    summary = prepare_judge(job.load_recognizer("judge"), job.load_source_faces(), identities, paths)
    # Validation cannot detect that synthfaces trained a model whose file has not been downloaded yet.
    is_undeclared = getattr(job.methods["judge"], "trained_on", None) == []
    job.write_summary(summary | {"may_know_source": is_undeclared and any(map(is_own_model, job.inputs("judge")))})
