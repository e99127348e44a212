import numpy as np
import pandas as pd

from job import RuleJob
from synthfaces.core.tables import read_summary
from synthfaces.evaluation.filtering import drop_directory_groups, get_row_groups
from synthfaces.privacy.card import measure_release, write_card
from synthfaces.privacy.release import build_image_metadata, summarise_demographics, write_release
from synthfaces.privacy.settings import ReleaseSettings

with RuleJob() as job:
    faceset, passed = job.faces("faceset"), job.load_array("passed")
    seed, evaluation = job.params.provenance["seed"], job.study.evaluation
    qualities = {file.stem: np.load(file) for file in job.inputs("qualities")}
    metadata = build_image_metadata(faceset, pd.read_parquet(job.input("measures")), qualities)
    group_from = getattr(job.study.get_dataset(job.study.get_ungated_name(job.wildcards.dataset)), "group_from", None)
    groups = get_row_groups(job.get_optional_input("groups"), drop_directory_groups(faceset, group_from))
    settings = ReleaseSettings(**job.params.settings)
    card = {
        "name": job.wildcards.dataset,
        "release": write_release(faceset, passed, settings, seed, job.threads, job.output(), metadata),
        "make_up": summarise_demographics(faceset.table["identity"][passed], metadata["age"][passed], groups),
        "gate": read_summary(job.input("gate")),
        "percentile": job.params.percentile,
        "audits": [read_summary(file) for file in job.inputs("audits")],
        "resemblance": [read_summary(file) for file in job.inputs("resemblance")],
        "guide": job.params.guide,
        "selection": read_summary(job.input("dataset_summary")).get("selection"),
        "metrics": measure_release(faceset.labels, passed, job.inputs("embeddings"), evaluation, seed),
    }
    write_card(job.output(), card | job.params.provenance)
