"""The inputs of every job, and the cache keys that decide whether it reruns.

A job that runs a method gets a `JobSpec`, which follows from the method's declarations. Each other rule has one
function `get_*_inputs`, whose parameters after `study` are wildcards of the rule. Snakemake reruns a job if its list of
inputs changes, even by a duplicate, or if the `repr` of a param does.
"""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import product
from typing import Any

from synthfaces.core.hashing import hash_value
from synthfaces.core.settings import ExcludeFromHash, File, Weights
from synthfaces.evaluation.settings import ScoringSettings
from synthfaces.io import downloads
from synthfaces.methods import LEARNED_ELSEWHERE_FROM, GeneratorMethod, Method, ModelMethod
from synthfaces.methods.datasets import ImportedDataset
from synthfaces.methods.job import GENERATOR_PREFIX
from synthfaces.methods.metrics import IdentityLink, Separability, SuppliedSeparability
from synthfaces.methods.samplers.direct import BaseImages
from synthfaces.methods.samplers.interfacegan import InterFaceGan
from synthfaces.methods.samplers.settings import MatedDataset
from synthfaces.study import lineage, paths, resources, user_files
from synthfaces.study.fingerprints import compute_source_fingerprint
from synthfaces.study.forgetting import get_forgotten_digests
from synthfaces.study.lineage import ConfigNode, Reference
from synthfaces.study.repeats import get_seed
from synthfaces.study.settings import Study

# The equivalent of `Method.version` for the stages that are not methods, but on which a sampler or a training depends.
STAGE_VERSIONS = {"orl": 1, "lfw": 1, "embed": 1, "measure": 1, "filter": 1, "survey": 2, "calibrate": 2}

# A job's input files, by the key under which its script reads them.
InputFiles = dict[str, list[str]]


def _expand(template: str, **wildcards: str | Iterable[str]) -> list[str]:
    """Format `template` with each combination of the values of `wildcards`."""
    choices = [[values] if isinstance(values, str) else values for values in wildcards.values()]
    return [template.format_map(dict(zip(wildcards, values, strict=True))) for values in product(*choices)]


def _expand_nodes(template: str, nodes: Iterable[ConfigNode]) -> list[str]:
    return [template.format(section=section, name=name) for section, name in nodes]


def _expand_audits(study: Study, template: str, datasets: Iterable[str]) -> list[str]:
    """Format `template` for each gate judge and each of `datasets` that has a source to search."""
    searchable = [name for name in datasets if lineage.list_gallery_datasets(study, name)]
    return _expand(template, dataset=searchable, judge=study.gate_judges)


def _expand_scorers(study: Study, template: str, datasets: Iterable[str]) -> list[str]:
    """Format `template` for each of `datasets` and each recognizer that has scores for it."""
    return [
        file
        for name in datasets
        for file in _expand(template, dataset=name, judge=user_files.list_scorers(study, name))
    ]


def list_datasets(study: Study, method_type: type) -> list[str]:
    """Return the names of the datasets whose method is a `method_type`."""
    return [name for name, method in study.datasets.items() if isinstance(method, method_type)]


def _list_audited_datasets(study: Study) -> list[str]:
    """Return the synthetic datasets except the gated ones, which have the verdict of the dataset that they subset."""
    return [name for name in study.synthetic_datasets if study.get_ungated_name(name) == name]


def _is_imported(study: Study, dataset: str) -> bool:
    return isinstance(study.get_dataset(dataset), ImportedDataset)


def get_list_root(study: Study, dataset: str) -> str | None:
    """Return the `root` of the image list from which `dataset` is imported, if there is one."""
    return getattr(study.get_dataset(study.get_ungated_name(dataset)), "root", None)


# Files that several jobs read.


def _get_user_file(path: str | None) -> list[str]:
    return [user_files.escape_input(user_files.resolve_config_path(path))] if path else []


def _get_pretrained_file(model: object) -> list[str]:
    file = user_files.get_weights_file(model) if isinstance(model, Weights) else None
    return [user_files.escape_input(file)] if file else []


def _get_model_file(study: Study, node: ConfigNode) -> list[str]:
    method = lineage.get_method(study, node)
    return _expand_nodes(paths.MODEL, [node]) if method.trained else _get_pretrained_file(method)


def _get_recognizer_file(study: Study, name: str) -> list[str]:
    return _get_model_file(study, ConfigNode("recognizers", name))


def _get_estimator_files(study: Study) -> InputFiles:
    return {"pose": _get_pretrained_file(study.quality.pose), "age": _get_pretrained_file(study.quality.age)}


def _get_embedded_files(key: str, datasets: list[str], judge: str) -> InputFiles:
    return {
        key: _expand(paths.FACESET, dataset=datasets),
        f"{key}_embeddings": _expand(paths.EMBEDDINGS, dataset=datasets, judge=judge),
    }


def _get_own_files(dataset: str, judge: str) -> InputFiles:
    return {
        "faceset": _expand(paths.FACESET, dataset=dataset),
        "embeddings": _expand(paths.EMBEDDINGS, dataset=dataset, judge=judge),
    }


def _get_class_files(study: Study, dataset: str, judge: str) -> InputFiles:
    source = lineage.get_class_source(study, dataset)
    return _get_embedded_files("classes", [source] if source else [], judge)


def _get_source_files(gallery: list[str]) -> InputFiles:
    return {"real": _expand(paths.FACESET, dataset=gallery), "surveys": _expand(paths.SURVEY, dataset=gallery)}


def _get_calibration_files(gallery: list[str], judge: str, *keys: str) -> InputFiles:
    return {key: _expand(paths.CALIBRATION[key], gallery="+".join(gallery), judge=judge) for key in keys}


def _get_unaligned_files(study: Study, dataset: str) -> InputFiles:
    """Return the files needed to read the images of `dataset` as they were before alignment."""
    method = study.get_dataset(study.get_ungated_name(dataset))
    return {
        "faceset": _expand(paths.FACESET, dataset=dataset),
        "source": _get_user_file(method.path if isinstance(method, ImportedDataset) else None),
        "detector": _get_pretrained_file(study.detector),
    }


# Jobs that run a method.


def get_model_cache_key(method: Any) -> list[Any]:
    """Return what determines a model besides its file. That is nothing for a model that the study trains."""
    return [] if method.trained else [method.method, method.version, method.get_hashed_settings()]


@dataclass
class JobSpec:
    """The method that a job runs, and what the job passes to it as a `methods.Job`."""

    method: Any
    seed: int
    files: InputFiles = field(default_factory=lambda: defaultdict(list))
    methods: dict[str, Any] = field(default_factory=dict)
    facts: dict[str, Any] = field(default_factory=dict)

    def get_cache_key(self, study: Study) -> dict[str, Any]:
        """Return everything besides `files` that determines the result. Finished studies store its keys and order."""
        models = {key: method for key, method in self.methods.items() if isinstance(method, ModelMethod)}
        return {
            "method": [self.method.method, self.method.version, self.method.get_hashed_settings()],
            "models": {key: get_model_cache_key(model) for key, model in models.items()},
            "draws": [self.seed, study.precision] if self.method.random else [],
            "facts": self.facts,
        }


def _get_warm_start(study: Study, node: ConfigNode) -> tuple[ConfigNode, ModelMethod] | None:
    """Return the first stage of the model `node`. It is named by its settings, so models with equal ones share it."""
    if not (stage := lineage.get_method(study, node).get_first_stage()):
        return None
    seed, settings = get_seed(study, node.name), stage.model_dump(mode="json", exclude=set(Method.model_fields))
    suffix = "" if seed == study.seed else f".seed{seed}"
    return ConfigNode("warm_starts", f"{stage.train_on}-{hash_value(settings)[:6]}{suffix}"), stage


def get_trained_models(study: Study) -> dict[ConfigNode, ModelMethod]:
    """Return every model that `study` trains, beginning with the warm starts."""
    methods = {node: lineage.get_method(study, node) for node in lineage.list_nodes(study)}
    trained = {node: method for node, method in methods.items() if isinstance(method, ModelMethod) and method.trained}
    return dict(filter(None, (_get_warm_start(study, node) for node in trained))) | trained


def _get_extra_files(study: Study, node: ConfigNode, reference: Reference) -> InputFiles:
    """Return the files that `Ref.extras` requests for a reference of `node`."""
    key, (_, name), ref = reference
    files: InputFiles = {}
    if "unfiltered" in ref.extras:
        files["unfiltered"] = _expand(paths.FACESET, dataset=study.get_unfiltered_name(name))
    if "measures" in ref.extras:
        files["measures"] = _expand(paths.MEASURES, dataset=study.get_unfiltered_name(name))
    if "verdict" in ref.extras:
        templates = {key: paths.FACESET, "passed": paths.PASSED_MASK, "gate": paths.GATE_SUMMARY}
        files |= {role: _expand(template, dataset=study.get_ungated_name(name)) for role, template in templates.items()}
    if "gallery" in ref.extras:
        gallery = lineage.list_gallery_datasets(study, node.name)
        files |= _get_embedded_files("real", gallery, name) | _get_calibration_files(gallery, name, "calibration")
    if "reference" in ref.extras:
        files |= _get_embedded_files(
            "reference", [study.reference or lineage.list_training_inputs(study, node)[0].name], name
        )
    if "strangers" in ref.extras:
        files |= _get_embedded_files("strangers", [study.reference or ""], name)
        files["base_embeddings"] = _expand(paths.EMBEDDINGS, dataset=study.get_dataset(node.name).base, judge=name)
    if "estimators" in ref.extras:
        files |= _get_estimator_files(study)
    return files


def _add_reference(study: Study, node: ConfigNode, reference: Reference, spec: JobSpec) -> None:
    key, target, ref = reference
    spec.methods[key] = method = lineage.get_method(study, target)
    is_dataset = target.section == "datasets"
    spec.files[key] += _expand(paths.FACESET, dataset=target.name) if is_dataset else _get_model_file(study, target)
    spec.files.update(_get_extra_files(study, node, reference))
    if is_dataset and study.get_ungated_name(target.name) != target.name:
        spec.facts["gated"] = True
    if "gallery" in ref.extras:
        spec.facts["percentile"] = study.privacy.percentile
    for indirect in lineage.list_references(study, method) if "generator" in ref.extras else ():
        if indirect.target.section == "generators":
            _add_reference(study, target, indirect, spec)
    if key == "generator" and isinstance(method, GeneratorMethod) and method.loads_from_job:
        _add_generator_inputs(study, target, spec)


def _add_generator_inputs(study: Study, generator: ConfigNode, spec: JobSpec) -> None:
    """Add the inputs of `GeneratorMethod.load_from_job` to a job that samples `generator`."""
    method = lineage.get_method(study, generator)
    for key, path in method.get_file_settings().items():
        spec.files[GENERATOR_PREFIX + key] = _get_user_file(path)
        if os.path.isdir(user_files.resolve_config_path(path)):
            # Snakemake sees only the modification time of the directory itself.
            spec.facts[GENERATOR_PREFIX + key] = compute_source_fingerprint(path)
    for key, model in method.get_model_settings().items():
        spec.files[GENERATOR_PREFIX + key] = _get_pretrained_file(model)
    for reference in lineage.list_references(study, method):
        if "sampling" in reference.ref.extras:
            _add_reference(study, generator, reference._replace(key=GENERATOR_PREFIX + reference.key), spec)


def build_node_spec(study: Study, node: ConfigNode) -> JobSpec:
    """Return the spec of the job that makes the dataset, trains the model or computes the metric `node`."""
    method = get_trained_models(study)[node] if node.section == "warm_starts" else lineage.get_method(study, node)
    spec = JobSpec(method, get_seed(study, node.name))
    for reference in lineage.list_references(study, method):
        if reference.ref.role is not LEARNED_ELSEWHERE_FROM:
            _add_reference(study, node, reference, spec)
    spec.files |= {
        key: _get_user_file(getattr(method, key))
        for key in method.get_marked_fields(File)
        if key not in method.get_marked_fields(ExcludeFromHash)
    }
    spec.files |= {key: _get_pretrained_file(model) for key, model in method.get_model_settings().items()}
    spec.files["weights"] = _get_pretrained_file(method)
    if node.section == "datasets" and method.resources.gpu:
        spec.files["detector"] = _get_pretrained_file(study.detector)
    if isinstance(method, ImportedDataset):
        # The fingerprint covers all files below `root`.
        spec.files["root"] = [paths.get_fingerprint_file("datasets", node.name)]
        spec.facts["forgotten"] = get_forgotten_digests(study, node.name)
    if node.section in ("generators", "recognizers") and (warm_start := _get_warm_start(study, node)):
        spec.files["first_stage"] = _expand_nodes(paths.MODEL, [warm_start[0]])
    return spec


def build_quality_spec(study: Study, algorithm: str, dataset: str) -> JobSpec:
    """Return the spec of the job that scores `dataset` with the quality algorithm `algorithm`."""
    node, method = ConfigNode("quality", algorithm), study.quality.algorithms[algorithm]
    files = {"weights": _get_model_file(study, node)}
    spec = JobSpec(method, study.seed, files) if method.trained else build_node_spec(study, node)
    spec.files["faceset"] = _expand(paths.FACESET, dataset=dataset)
    if method.needs_originals:
        spec.files |= _get_unaligned_files(study, dataset)
        spec.facts["root"] = get_list_root(study, dataset)
    return spec


def build_metric_spec(study: Study, metric: str, dataset: str, judge: str) -> JobSpec:
    """Return the spec of the job that computes `metric`: "separability", "link", or "metrics/NAME" for a plug-in's."""
    scoring = study.evaluation.model_dump(include=set(ScoringSettings.model_fields))
    if judge in study.matchers:
        files = {
            "faceset": _expand(paths.FACESET, dataset=dataset),
            "supplied": _expand(paths.SUPPLIED_RESULTS, section="recognizers", name=judge),
        }
        return JobSpec(SuppliedSeparability(**scoring), study.seed, files)
    if metric == "separability":
        spec = JobSpec(Separability(**scoring), study.seed)
    elif metric == "link":
        spec = JobSpec(IdentityLink(), study.seed, _get_class_files(study, dataset, judge))
    else:
        spec = build_node_spec(study, ConfigNode("metrics", metric.removeprefix("metrics/")))
    spec.files |= _get_own_files(dataset, judge)
    return spec


def build_job_spec(study: Study, wildcards: Mapping[str, str]) -> JobSpec:
    """Return the spec of the job with `wildcards`, for any rule in `rules/methods.smk`."""
    if "section" in wildcards:
        return build_node_spec(study, ConfigNode(wildcards["section"], wildcards["name"]))
    if "judge" in wildcards:
        return build_metric_spec(
            study, wildcards.get("metric", "separability"), wildcards["dataset"], wildcards["judge"]
        )
    if "algorithm" in wildcards:
        return build_quality_spec(study, wildcards["algorithm"], wildcards["dataset"])
    return build_node_spec(study, ConfigNode("datasets", wildcards["dataset"]))


def get_method_inputs(study: Study, **wildcards: str) -> InputFiles:
    return dict(build_job_spec(study, wildcards).files)


def get_gather_dataset_inputs(study: Study, dataset: str) -> InputFiles:
    templates = {"parts": paths.FACESET, "listings": paths.DATASET_REJECTIONS, "summaries": paths.DATASET_SUMMARY}
    shard_count = resources.count_dataset_shards(study, dataset)
    shards = {
        key: paths.list_shard_files(template, shard_count, dataset=dataset) for key, template in templates.items()
    }
    return get_method_inputs(study, dataset=dataset) | shards


# Imports, and jobs on each image of a face set.


def get_unpack_inputs(study: Study, corpus: str) -> InputFiles:
    return {
        key: _get_user_file(getattr(study.lfw, key)) or [user_files.get_download_file(download)]
        for key, download in (downloads.LFW if corpus == "lfw" else {}).items()
    }


def get_import_benchmark_inputs(study: Study, benchmark: str) -> InputFiles:
    return {
        "source": _get_user_file(study.benchmarks[benchmark].path),
        "pairs": _get_user_file(study.benchmarks[benchmark].pairs),
        "fingerprint": [paths.get_fingerprint_file("benchmarks", benchmark)],
        "detector": _get_pretrained_file(study.detector),
    }


def get_embed_inputs(study: Study, dataset: str, judge: str) -> InputFiles:
    return {"faceset": _expand(paths.FACESET, dataset=dataset), "judge": _get_recognizer_file(study, judge)}


def get_select_embeddings_inputs(study: Study, dataset: str, judge: str) -> InputFiles:
    return {
        "embeddings": _expand(paths.EMBEDDINGS, dataset=study.get_ungated_name(dataset), judge=judge),
        "passed": _expand(paths.PASSED_MASK, dataset=study.get_ungated_name(dataset)),
    }


def get_measure_inputs(study: Study, dataset: str) -> InputFiles:
    return _get_unaligned_files(study, dataset) | _get_estimator_files(study)


def get_gather_rows_inputs(study: Study, template: str, **wildcards: str) -> InputFiles:
    """Return the shards of the per-image output `template`."""
    return {
        "shards": paths.list_shard_files(template, resources.count_shards(study, wildcards["dataset"]), **wildcards)
    }


def get_apply_filter_inputs(study: Study, dataset: str) -> InputFiles:
    templates = {"faceset": paths.FACESET, "dataset_summary": paths.DATASET_SUMMARY, "measures": paths.MEASURES}
    return {key: _expand(template, dataset=study.get_unfiltered_name(dataset)) for key, template in templates.items()}


def _get_file_name_inputs(study: Study, datasets: list[str]) -> InputFiles:
    """Return the files that determine the names under which an external program sees the images of `datasets`."""
    released = [name for name in datasets if name in study.release and study.get_ungated_name(name) == name]
    return {
        "facesets": _expand(paths.FACESET, dataset=datasets),
        "passed": _expand(paths.PASSED_MASK, dataset=released),
    }


def get_export_pairs_inputs(study: Study, dataset: str) -> InputFiles:
    return _get_file_name_inputs(study, [dataset])


def get_read_supplied_inputs(study: Study, section: str, name: str) -> InputFiles:
    method = study.get_section(section)[name]
    datasets = user_files.list_covered_datasets(study, method)
    return _get_file_name_inputs(study, datasets) | {"path": _get_user_file(method.path)}


# Evaluation.


def get_realism_inputs(study: Study) -> InputFiles:
    datasets = [name for name in study.datasets if name in [study.reference, *study.synthetic_datasets]]
    weights = _get_pretrained_file(study.evaluation.features)
    return {
        "facesets": _expand(paths.FACESET, dataset=datasets),
        "embeddings": _expand(paths.EMBEDDINGS, dataset=datasets, judge=[] if weights else study.judges[:1]),
        "weights": weights,
    }


def get_verify_inputs(study: Study, benchmark: str, name: str) -> InputFiles:
    return {
        "faceset": _expand(paths.BENCHMARK_FACESET, benchmark=benchmark),
        "pairs": _expand(paths.BENCHMARK_PAIRS, benchmark=benchmark),
        "judge": _get_recognizer_file(study, name),
    }


def get_groups_inputs(study: Study, dataset: str) -> InputFiles:
    is_filtered = dataset in study.datasets and study.get_limits(dataset)
    return {
        "table": _get_user_file(study.get_dataset(dataset).groups),
        "faceset": _expand(paths.FACESET, dataset=study.get_unfiltered_name(dataset)),
        "verdicts": _expand(paths.FILTER_DECISIONS, dataset=[dataset] if is_filtered else []),
        "scores": _expand_scorers(study, paths.PAIR_SCORES, [dataset]),
    }


def get_symface_inputs(study: Study) -> InputFiles:
    mated, edited = list_datasets(study, MatedDataset), list_datasets(study, InterFaceGan)
    measured = {study.get_unfiltered_name(name) for name in edited + [study.get_dataset(name).base for name in edited]}
    supplied = [node for node in user_files.list_supplied_nodes(study) if node.section == "quality"]
    return {
        "scores": _expand_scorers(study, paths.PAIR_SCORES, sorted({*study.compared_datasets, *mated})),
        "qualities": _expand(
            paths.RAW_QUALITY_SCORES, dataset=study.compared_datasets, algorithm=study.runnable_algorithms
        ),
        "supplied": _expand_nodes(paths.SUPPLIED_RESULTS, supplied),
        "facesets": _expand(paths.FACESET, dataset=sorted({*mated, *map(study.get_unfiltered_name, edited)})),
        "measures": _expand(paths.MEASURES, dataset=sorted(measured)),
        "made": _expand(paths.DATASET_SUMMARY, dataset=map(study.get_unfiltered_name, edited)),
        "separability": _expand_scorers(study, paths.SEPARABILITY_SUMMARY, study.compared_datasets),
        "verification": _expand(paths.VERIFICATION_SUMMARY, name=study.judges, benchmark=study.benchmarks),
    }


def get_export_onnx_inputs(study: Study, name: str) -> InputFiles:
    return {"weights": _expand(paths.MODEL, section="recognizers", name=name)}


# The audit, the gate and releases.


def get_survey_inputs(study: Study, dataset: str) -> InputFiles:
    fingerprint = [paths.get_fingerprint_file("inventories", dataset)] if _is_imported(study, dataset) else []
    return _get_unaligned_files(study, dataset) | {"fingerprint": fingerprint}


def get_calibrate_inputs(study: Study, gallery: str, judge: str) -> InputFiles:
    sources = gallery.split("+")
    files = _get_source_files(sources) | _get_embedded_files("real", sources, judge)
    return files | {"judge": _get_recognizer_file(study, judge)}


def get_inspection_inputs(study: Study, dataset: str) -> InputFiles:
    return _get_source_files(lineage.list_gallery_datasets(study, dataset)) | {
        "faceset": _expand(paths.FACESET, dataset=dataset),
        "own_survey": _expand(paths.SURVEY, dataset=dataset),
    }


def get_search_inputs(study: Study, dataset: str, judge: str) -> InputFiles:
    gallery = lineage.list_gallery_datasets(study, dataset)
    return _get_calibration_files(gallery, judge, "extra") | {
        "real_embeddings": _expand(paths.EMBEDDINGS, dataset=gallery, judge=judge),
        "embeddings": _expand(paths.EMBEDDINGS, dataset=dataset, judge=judge),
        "fingerprint": [paths.get_fingerprint_file("verdicts", dataset)],
    }


def list_possible_aliases(study: Study, dataset: str, judge: str) -> list[str]:
    """Return the recognizers that helped to make `dataset`, if the config says that `judge` is none of them."""
    is_independent = judge in lineage.list_independent_judges(study, dataset)
    return lineage.list_involved_recognizers(study, dataset) if is_independent else []


def get_audit_inputs(study: Study, dataset: str, judge: str) -> InputFiles:
    shard_count, aliases = resources.count_shards(study, dataset), list_possible_aliases(study, dataset, judge)
    searched = paths.list_shard_files(paths.NEAREST_NEIGHBORS, shard_count, dataset=dataset, judge=judge)
    return {
        **get_inspection_inputs(study, dataset),
        **get_search_inputs(study, dataset, judge),
        **_get_calibration_files(lineage.list_gallery_datasets(study, dataset), judge, *paths.CALIBRATION),
        **_get_class_files(study, dataset, judge),
        **{f"maker{index}": _get_recognizer_file(study, name) for index, name in enumerate(aliases)},
        "judge": _get_recognizer_file(study, judge),
        "searched": searched if shard_count > 1 else [],
    }


def get_benchmark_overlap_inputs(study: Study, benchmark: str, dataset: str, judge: str) -> InputFiles:
    return _get_calibration_files([dataset], judge, "calibration", "null_model") | {
        "faceset": _expand(paths.BENCHMARK_FACESET, benchmark=benchmark),
        "judge": _get_recognizer_file(study, judge),
        "training": _expand(paths.EMBEDDINGS, dataset=dataset, judge=judge),
    }


def _get_evidence_files(study: Study, dataset: str) -> dict[str, Any]:
    gallery = lineage.list_gallery_datasets(study, dataset)
    inspected = (
        [dataset] if gallery or any(map(study.allows_unchecked, lineage.list_related_datasets(study, dataset))) else []
    )
    return _get_source_files(gallery) | {
        "faceset": paths.FACESET.format(dataset=dataset),
        "own_survey": _expand(paths.SURVEY, dataset=inspected),
        "inspection": _expand(paths.INSPECTION, dataset=inspected),
        "audits": _expand_audits(study, paths.AUDIT_SUMMARY, [dataset]),
        "matches": _expand_audits(study, paths.AUDIT_MATCHES, [dataset]),
    }


def describe_family(study: Study, dataset: str) -> list[dict[str, Any]]:
    """Return the `privacy.gate.AuditInputs` of `dataset`, followed by those of the datasets with its identities."""
    return [
        _get_evidence_files(study, name)
        | {
            "name": name,
            "obstacle": lineage.get_config_blocking_reason(study, name),
            "independent": lineage.list_independent_judges(study, name),
            "made_elsewhere": lineage.is_made_externally(study, name),
            "is_imported": _is_imported(study, name),
            "is_base": isinstance(study.get_dataset(name), BaseImages),
        }
        for name in lineage.list_related_datasets(study, dataset)
    ]


def get_gate_inputs(study: Study, dataset: str) -> InputFiles:
    evidence: list[str] = []
    for name in lineage.list_related_datasets(study, dataset):
        for files in _get_evidence_files(study, name).values():
            evidence += [files] if isinstance(files, str) else files
    return {"evidence": evidence, "fingerprint": [paths.get_fingerprint_file("verdicts", dataset)]}


def get_resemblance_inputs(study: Study, dataset: str, judge: str) -> InputFiles:
    method = study.get_dataset(study.get_ungated_name(dataset))
    generator = study.generators[method.generator] if method.method == "new_identities" else None
    return {
        **_get_embedded_files("real", lineage.list_gallery_datasets(study, dataset), judge),
        **_get_embedded_files("unseen", [study.privacy.unseen] if study.privacy.unseen else [], judge),
        **_get_embedded_files("classes", generator.class_sets if generator else [], judge),
        **_get_own_files(dataset, judge),
        "passed": _expand(paths.PASSED_MASK, dataset=dataset),
    }


def get_release_inputs(study: Study, dataset: str) -> InputFiles:
    ungated = study.get_ungated_name(dataset)
    return {
        "faceset": _expand(paths.FACESET, dataset=ungated),
        "dataset_summary": _expand(paths.DATASET_SUMMARY, dataset=ungated),
        "passed": _expand(paths.PASSED_MASK, dataset=ungated),
        "gate": _expand(paths.GATE_SUMMARY, dataset=ungated),
        "embeddings": _expand(paths.EMBEDDINGS, dataset=ungated, judge=study.judges),
        "audits": _expand_audits(study, paths.AUDIT_SUMMARY, [ungated]),
        "resemblance": _expand_audits(study, paths.RESEMBLANCE_SUMMARY, [ungated]),
        "measures": _expand(paths.MEASURES, dataset=study.get_unfiltered_name(ungated)),
        "qualities": _expand(paths.RAW_QUALITY_SCORES, dataset=ungated, algorithm=study.runnable_algorithms),
        "groups": _get_user_file(getattr(study.get_dataset(ungated), "groups", None)),
        "withdrawn": [paths.WITHDRAWAL_FLAG],
    }


# The report.


def _list_overlap_summaries(study: Study) -> list[str]:
    """Return one summary per benchmark and authentic training set, under the first judge that has not seen that set."""
    origins = (lineage.trace_origin(study, ConfigNode("recognizers", name)) for name in study.recognizers)
    summaries = []
    for name in sorted({name for origin in origins for name in origin.authentic}):
        judges = [judge for judge in study.gate_judges if not lineage.has_seen(study, judge, [name])]
        summaries += _expand(
            paths.OVERLAP_SUMMARY, dataset=study.get_unfiltered_name(name), judge=judges[:1], benchmark=study.benchmarks
        )
    return summaries


def get_tables_inputs(study: Study) -> InputFiles:
    """Return every summary that `report.results.StudyResults` reads."""
    audited = _list_audited_datasets(study)
    linked = [name for name in audited if lineage.get_class_source(study, name)]
    grouped = [
        name
        for name, method in study.datasets.items()
        if isinstance(method, ImportedDataset) or getattr(method, "groups", None)
    ]
    guided_or_released = dict.fromkeys(
        [*filter(study.get_guide, study.datasets), *map(study.get_ungated_name, study.release)]
    )
    metrics = [f"metrics/{name}" for name in study.evaluation.metrics]
    return {
        "datasets": _expand(paths.DATASET_SUMMARY, dataset=study.datasets),
        "benchmarks": _expand(paths.BENCHMARK_SUMMARY, benchmark=study.benchmarks),
        "separability": _expand_scorers(study, paths.SEPARABILITY_SUMMARY, study.datasets),
        "names": _expand_nodes(paths.SUPPLIED_SUMMARY, user_files.list_supplied_nodes(study)),
        "links": _expand(paths.METRIC_SUMMARY, metric="link", dataset=linked, judge=study.judges),
        "metrics": _expand(paths.METRIC_SUMMARY, metric=metrics, dataset=study.datasets, judge=study.judges),
        "verification": _expand(
            paths.VERIFICATION_SUMMARY, name=study.runnable_recognizers, benchmark=study.pair_benchmarks
        ),
        "acceptance": _expand(paths.VERIFICATION_SUMMARY, name=study.runnable_recognizers, benchmark=study.benchmarks),
        "pair_scores": _expand(
            paths.VERIFICATION_SCORES, name=study.runnable_recognizers, benchmark=study.pair_benchmarks
        ),
        "overlaps": _list_overlap_summaries(study),
        "realism": [paths.REALISM_SUMMARY] if study.reference and study.synthetic_datasets else [],
        "audits": _expand_audits(study, paths.AUDIT_SUMMARY, audited),
        "resemblance": _expand_audits(study, paths.RESEMBLANCE_SUMMARY, guided_or_released),
        "gates": _expand(paths.GATE_SUMMARY, dataset=audited),
        "groups": _expand(paths.GROUPS_SUMMARY, dataset=grouped),
        "symface": [paths.SYMFACE_SUMMARY] if study.compared_datasets else [],
        "trainings": _expand_nodes(paths.TRAINING_SUMMARY, get_trained_models(study)),
    }


def get_figures_inputs(study: Study) -> InputFiles:
    filtered = list(filter(study.get_limits, study.datasets))
    # Base images that the filter rejected are shown only if they pass the gate too.
    unfiltered_bases = [
        study.get_unfiltered_name(name) for name in list_datasets(study, BaseImages) if name in filtered
    ]
    return get_tables_inputs(study) | {
        "facesets": _expand(paths.FACESET, dataset=[*study.datasets, *map(study.get_unfiltered_name, filtered)]),
        "embeddings": _expand(paths.EMBEDDINGS, dataset=study.datasets, judge=study.judges[:1]),
        "passed": _expand(paths.PASSED_MASK, dataset=_list_audited_datasets(study) + unfiltered_bases),
        "withdrawn": [paths.WITHDRAWAL_FLAG],
        "verdicts": _expand(paths.FILTER_DECISIONS, dataset=filtered),
        "qualities": [paths.QUALITY_SCORES] if study.compared_datasets else [],
    }


def get_report_inputs(study: Study) -> InputFiles:
    searched = [name for name in _list_audited_datasets(study) if lineage.list_gallery_datasets(study, name)]
    sources = sorted({source for name in searched for source in lineage.list_gallery_datasets(study, name)})
    return get_tables_inputs(study) | {
        "facesets": _expand(paths.FACESET, dataset=searched + sources),
        "surveys": _expand(paths.SURVEY, dataset=searched + sources),
        "matches": _expand_audits(study, paths.AUDIT_MATCHES, searched),
        "inspections": _expand(paths.INSPECTION, dataset=searched if study.gate_judges else []),
        "passed": _expand(paths.PASSED_MASK, dataset=searched),
        "withheld": _expand(paths.WITHHELD_IMAGES, dataset=searched),
        "releases": _expand(paths.RELEASE, dataset=study.release),
        "tables": paths.list_table_files(study),
        "figures": [paths.FIGURES],
        "private_figures": [paths.PRIVATE_FIGURES],
    }


def list_default_targets(study: Study) -> list[str]:
    """Return the inputs of the rule `all`: the report, tables and releases, and the trained and exported models."""
    models = [node for node in get_trained_models(study) if node.section in ("generators", "recognizers")]
    exported = [name for name, method in study.recognizers.items() if getattr(method, "onnx", False)]
    return [
        paths.REPORT,
        *paths.list_table_files(study),
        *_expand(paths.RELEASE, dataset=study.release),
        *_expand_nodes(paths.MODEL, models),
        *_expand(paths.ONNX_MODEL, section="recognizers", name=exported),
    ]
