"""Descriptions of a study that are safe to publish: settings without paths, and licences."""

from typing import Any

from pydantic_core import to_jsonable_python

from synthfaces.core.settings import File, Settings, Weights
from synthfaces.io.downloads import CATALOG
from synthfaces.methods.datasets import ImportedDataset
from synthfaces.study.lineage import (
    ConfigNode,
    get_method,
    list_ancestors,
    list_involved_recognizers,
    list_selectors,
    trace_dataset_origin,
)
from synthfaces.study.repeats import get_seed
from synthfaces.study.settings import Study
from synthfaces.study.user_files import BUILTIN_PATHS, PACKAGED_MODELS, get_download, get_licence


def redact_paths(value: Any) -> Any:
    """Convert settings to JSON values, and redact paths, which may contain the name of a user or a subject."""
    if isinstance(value, dict):
        return {key: redact_paths(item) for key, item in value.items()}
    if not isinstance(value, Settings):
        return to_jsonable_python(value)
    public = (None, list[str](), *BUILTIN_PATHS, *PACKAGED_MODELS, *CATALOG)
    paths = {*value.get_marked_fields(File), "weights", "plugins"}
    return {key: "(not shown)" if key in paths and item not in public else redact_paths(item) for key, item in value}


def _get_public_name(model: Weights) -> str:
    """Return the name of `model` if it is public. A local path or a private URL may contain a person's name."""
    download = get_download(model)
    is_public = model.weights in (*PACKAGED_MODELS, *CATALOG) or (download and download.url.startswith("hf://"))
    return model.weights.removeprefix("hf://") if is_public else "a file of the study's"


def get_feature_space_name(study: Study) -> str | None:
    """Return the name of the network in whose feature space realism is measured."""
    return _get_public_name(network) if (network := study.evaluation.features) else next(iter(study.judges), None)


def _describe_judge(study: Study, dataset: str, name: str) -> dict[str, Any]:
    settings = study.recognizers[name]
    description = "trained in this study" if settings.trained else f"the plug-in {settings.method}"
    return {
        "weights": _get_public_name(settings) if isinstance(settings, Weights) else description,
        "helped_to_make_it": name in list_involved_recognizers(study, dataset),
    }


def _get_node_licence(study: Study, node: ConfigNode) -> str | None:
    settings = get_method(study, node)
    if isinstance(settings, Weights):
        return get_licence(settings)
    if isinstance(settings, ImportedDataset):
        return settings.licence
    if node.section == "datasets":
        return None
    return "trained in this study; the terms of its training data apply" if settings.trained else "not stated"


def describe_provenance(study: Study, dataset: str) -> dict[str, Any]:
    """Return the seed, method, sources, judges, licences and settings for the data card of `dataset`."""
    ancestors = list_ancestors(study, ConfigNode("datasets", dataset))
    recognizers = [guide for node in ancestors for guide in list_selectors(study, node)]
    recognizers += [ConfigNode("recognizers", judge) for judge in study.gate_judges]
    licences = {str(node): _get_node_licence(study, node) for node in ancestors + recognizers}
    return {
        "seed": get_seed(study, dataset),
        "method": study.datasets[study.get_ungated_name(dataset)].method,
        "sources": trace_dataset_origin(study, dataset).authentic,
        "judges": {name: _describe_judge(study, dataset, name) for name in study.gate_judges},
        "unsearched_guides": [
            name
            for name in list_involved_recognizers(study, dataset)
            if getattr(study.recognizers[name], "trained_on", None) == []
        ],
        "licences": {node: terms for node, terms in licences.items() if terms}
        | {"detector": get_licence(study.detector)},
        "settings": {str(node): redact_paths(get_method(study, node)) for node in ancestors},
    }
