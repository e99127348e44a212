from functools import partial

import numpy as np

from job import RuleJob
from synthfaces.core.faceset import FaceSet
from synthfaces.core.tables import Summary
from synthfaces.evaluation.embeddings import load_labelled_embeddings
from synthfaces.methods.samplers.rendering import find_heaviest_parents
from synthfaces.privacy.audit import compare_training_with_unseen, measure_parent_similarity
from synthfaces.study.repeats import get_seed

with RuleJob() as job:
    embeddings = np.load(job.input("embeddings"), mmap_mode="r")
    summary: Summary = {}
    if job.get_optional_input("unseen"):
        training, unseen = (
            load_labelled_embeddings(job.inputs(role), job.inputs(f"{role}_embeddings")) for role in ("real", "unseen")
        )
        summary |= compare_training_with_unseen(embeddings, job.load_array("passed"), training, unseen, job.params.seed)
    if classes := job.get_optional_input("classes"):
        class_embeddings = np.load(job.input("classes_embeddings"), mmap_mode="r")
        name, class_set = job.study.get_ungated_name(job.wildcards.dataset), FaceSet(classes)
        settings, seed = job.study.get_dataset(name), get_seed(job.study, name)
        find_parents = partial(find_heaviest_parents, classes=class_set.identities, settings=settings, seed=seed)
        summary |= measure_parent_similarity(
            job.faces("faceset"), embeddings, class_set, class_embeddings, find_parents
        )
    job.write_summary(summary)
