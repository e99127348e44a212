# Wildcard constraints, and the adapters through which rules call `study.jobs`.
import re

from synthfaces.core.hashing import hash_library
from synthfaces.core.settings import NAME_PATTERN
from synthfaces.methods.datasets import ImportedDataset
from synthfaces.methods.samplers.interfacegan import InterFaceGan
from synthfaces.study import jobs, lineage, paths, provenance, user_files
from synthfaces.study.fingerprints import compute_source_fingerprint
from synthfaces.study.forgetting import get_forgotten_digests
from synthfaces.study.jobs import STAGE_VERSIONS
from synthfaces.study.paths import UNFILTERED, add_shard_wildcard, get_log_file

LIBRARY_DIGEST = hash_library()
DOWNLOADS = user_files.list_downloads(study)
TRAININGS = jobs.get_trained_models(study)
IMPORTED_DATASETS = [study.get_unfiltered_name(name) for name in jobs.list_datasets(study, ImportedDataset)]
EDITED_DATASETS = [study.get_unfiltered_name(name) for name in jobs.list_datasets(study, InterFaceGan)]
UNFILTERED_DATASETS = [study.get_unfiltered_name(name) for name in study.datasets]
PAIR_SAMPLING = [study.seed, study.evaluation.impostors_per_image]


wildcard_constraints:
    dataset=f"{NAME_PATTERN}(?:{UNFILTERED})?",
    name=NAME_PATTERN,
    judge=NAME_PATTERN,
    benchmark=NAME_PATTERN,
    gallery="[^/]+",
    shard=f"(?:{paths.SHARD_PATTERN})?",


def match_any(names):
    """Return a wildcard constraint that matches exactly `names`, and nothing if there are none."""
    return "|".join(map(re.escape, sorted(names))) or "(?!)"


def bind_inputs(get_inputs, *args):
    """Return a rule's input function, which calls `get_inputs(study, *args, **wildcards)` without `shard`."""

    def get_job_inputs(wildcards):
        return get_inputs(study, *args, **{key: value for key, value in wildcards.items() if key != "shard"})

    return unpack(get_job_inputs)


def get_job_spec(wildcards):
    return jobs.build_job_spec(study, dict(wildcards.items()))


def get_method_cache_key(wildcards):
    return get_job_spec(wildcards).get_cache_key(study)


def get_judge_cache_key(wildcards):
    return jobs.get_model_cache_key(study.recognizers[wildcards.judge])


def get_alias_cache_keys(wildcards):
    aliases = jobs.list_possible_aliases(study, wildcards.dataset, wildcards.judge)
    return {name: jobs.get_model_cache_key(study.recognizers[name]) for name in aliases}


def get_dataset_outputs(transform=str):
    """Return the outputs of a rule that writes a face set. `transform` is applied to each path."""
    return {
        "faceset": directory(transform(paths.FACESET)),
        "rejected": transform(paths.DATASET_REJECTIONS),
        "summary": transform(paths.DATASET_SUMMARY),
    }
