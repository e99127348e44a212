"""The dependency graph of a study's config, and the authentic datasets that each node may have learned from."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from synthfaces.core.formats import is_own_model
from synthfaces.core.settings import ExcludeFromHash, File, Settings, Weights
from synthfaces.io.downloads import CATALOG
from synthfaces.methods import GUIDED_BY, LEARNED_ELSEWHERE_FROM, Method, Ref
from synthfaces.methods.datasets import ImportedDataset
from synthfaces.methods.samplers.direct import BaseImages, PerClass
from synthfaces.methods.samplers.settings import MatedDataset
from synthfaces.study.paths import UNFILTERED
from synthfaces.study.settings import Study

SECTIONS = ("datasets", "generators", "recognizers", "quality", "metrics")
MODEL_REFERENCE = re.compile(r"(https?|hf)://.*|.*\.(pth?|pkl|ckpt|onnx|safetensors|h5|bin|np[yz]|tar)", re.IGNORECASE)


class ConfigNode(NamedTuple):
    """A named entry in one of the config's `SECTIONS`. `str` gives its key path."""

    section: str
    name: str

    def __str__(self) -> str:
        prefix = {"quality": "quality.algorithms", "metrics": "evaluation.metrics"}.get(self.section, self.section)
        return f"{prefix}.{self.name}"


class Reference(NamedTuple):
    """An edge of the graph: the setting `key`, which is marked with `ref`, names the node `target`."""

    key: str
    target: ConfigNode
    ref: Ref


def list_nodes(study: Study) -> list[ConfigNode]:
    """Return the nodes of all `SECTIONS`."""
    return [ConfigNode(section, name) for section in SECTIONS for name in study.get_section(section)]


def get_method(study: Study, node: ConfigNode) -> Any:
    """Return the settings of `node`. An unfiltered dataset has those of its filtered version."""
    return study.get_section(node.section)[node.name.removesuffix(UNFILTERED)]


def list_references(study: Study, method: Method) -> list[Reference]:
    """Return the nodes that the settings of `method` name.

    Both the jobs' inputs and the audit's gallery derive from this function alone, so they cannot disagree.
    """
    references = []
    for key, ref in method.get_marked_fields(Ref).items():
        names = getattr(method, key) or (study.gate_judges[:1] if "gallery" in ref.extras else [])
        for name in [names] if isinstance(names, str) else names:
            references.append(Reference(key, ConfigNode(ref.section, name), ref))
    return references


def list_training_inputs(study: Study, node: ConfigNode) -> list[ConfigNode]:
    """Return the nodes that `node` learns from directly, in the study or outside it."""
    return [target for _, target, ref in list_references(study, get_method(study, node)) if ref.role is not GUIDED_BY]


def list_guides(study: Study, node: ConfigNode) -> list[ConfigNode]:
    """Return the recognizers that select or steer the images of `node`, without being a training input."""
    return [target for _, target, ref in list_references(study, get_method(study, node)) if ref.role is GUIDED_BY]


def list_selectors(study: Study, node: ConfigNode) -> list[ConfigNode]:
    """Return the guides of `node` and, if it is a gated dataset, the gate's judges."""
    gated = any("verdict" in ref.extras for _, _, ref in list_references(study, get_method(study, node)))
    return list_guides(study, node) + [ConfigNode("recognizers", judge) for judge in study.gate_judges if gated]


def _is_trained_externally(study: Study, node: ConfigNode) -> bool:
    return any(ref.role is LEARNED_ELSEWHERE_FROM for _, _, ref in list_references(study, get_method(study, node)))


def list_ancestors(study: Study, node: ConfigNode) -> list[ConfigNode]:
    """Return `node` and its transitive training inputs, in breadth-first order."""
    ancestors = [node]
    for ancestor in ancestors:
        parents = list_training_inputs(study, ancestor)
        ancestors += dict.fromkeys(parent for parent in parents if parent not in ancestors)
    return ancestors


def list_influences(study: Study, node: ConfigNode) -> list[ConfigNode]:
    """Return `node` and its transitive training inputs and guides, in breadth-first order."""
    influences = [node]
    for influence in influences:
        parents = list_training_inputs(study, influence) + list_guides(study, influence)
        influences += dict.fromkeys(parent for parent in parents if parent not in influences)
    return influences


def _may_name_model(value: object) -> bool:
    """Return whether a setting's `value` is, or contains, `Weights`, a URL, a name in the catalog or a path."""
    if isinstance(value, Settings):
        return isinstance(value, Weights) or _has_model_setting(value, set())
    if isinstance(value, dict | list | tuple):
        return any(map(_may_name_model, value.values() if isinstance(value, dict) else value))
    if isinstance(value, str):
        path = os.path.expanduser(value)
        return bool(value in CATALOG or MODEL_REFERENCE.fullmatch(value) or "/" in value or os.path.isfile(path))
    return isinstance(value, Path)


def _has_model_setting(settings: Settings, excluded_keys: set[str]) -> bool:
    files = settings.get_marked_fields(File)
    excluded_keys = {*excluded_keys, *settings.get_marked_fields(Ref), *settings.get_marked_fields(ExcludeFromHash)}
    return any(
        bool(value) and files[key].may_be_pretrained if key in files else _may_name_model(value)
        for key, value in settings
        if key not in excluded_keys
    )


def may_load_pretrained(method: Method) -> bool:
    """Return whether `method` may load a model trained before the study. Built-in methods do so only as `Weights`."""
    if isinstance(method, Weights):
        return True
    builtin_class = next(cls for cls in type(method).__mro__ if cls.__module__.startswith("synthfaces."))
    return _has_model_setting(method, set(getattr(builtin_class, "model_fields", ())))


@dataclass(frozen=True)
class Origin:
    """The training data behind a node.

    Attributes:
        authentic: The sorted names of the authentic datasets among its influences.
        unknown: Its ancestors whose training images are not available.
    """

    authentic: list[str]
    unknown: list[ConfigNode]


def trace_origin(study: Study, node: ConfigNode) -> Origin:
    """Return the origin of `node`.

    A guide contributes no face, so its training data is searched if it is available, but is not required.
    """
    authentic = {ConfigNode("datasets", name) for name in study.authentic_datasets}

    def is_root(ancestor: ConfigNode) -> bool:
        """A pretrained model retains its original identities, even if the study fine-tunes it."""
        pretrained = may_load_pretrained(get_method(study, ancestor))
        return not (_is_trained_externally(study, ancestor) if pretrained else list_training_inputs(study, ancestor))

    roots = list(filter(is_root, list_ancestors(study, node)))
    return Origin(
        sorted(ancestor.name for ancestor in list_influences(study, node) if ancestor in authentic),
        [root for root in roots if root not in authentic],
    )


def _get_dataset_node(name: str) -> ConfigNode:
    return ConfigNode("datasets", name.removesuffix(UNFILTERED))


def trace_dataset_origin(study: Study, dataset: str) -> Origin:
    """Return the origin of `dataset`, which may be the name of an unfiltered dataset."""
    return trace_origin(study, _get_dataset_node(dataset))


def list_gallery_datasets(study: Study, dataset: str) -> list[str]:
    """Return the face sets to search for `dataset`. They are unfiltered, as an external model saw all their images."""
    return [study.get_unfiltered_name(name) for name in trace_dataset_origin(study, dataset).authentic]


def has_seen(study: Study, judge: str, datasets: list[str]) -> bool:
    """Return whether `judge` was trained or influenced by any of `datasets`.

    Weights that synthfaces wrote count as trained on every dataset, unless `trained_on` names their training sets.
    """
    node, settings = ConfigNode("recognizers", judge), study.recognizers[judge]
    is_trained_by_workflow = isinstance(settings, Weights) and is_own_model(Path(os.path.expanduser(settings.weights)))
    if is_trained_by_workflow and not _is_trained_externally(study, node):
        return bool(datasets)
    return bool(set(trace_origin(study, node).authentic) & set(datasets))


def list_involved_recognizers(study: Study, dataset: str) -> list[str]:
    """Return the recognizers that selected, guided or conditioned `dataset`, or gave its generator a loss."""
    return [node.name for node in list_influences(study, _get_dataset_node(dataset)) if node.section == "recognizers"]


def list_independent_judges(study: Study, dataset: str) -> list[str]:
    """Return the judges that may clear `dataset`.

    This excludes a judge trained on its sources, and one with the weights of an involved recognizer: the leaks that
    remain in the dataset are exactly those that such a recognizer misses.
    """
    sources, involved = trace_dataset_origin(study, dataset).authentic, list_involved_recognizers(study, dataset)
    involved_weights = {getattr(study.recognizers[name], "weights", name) for name in involved}
    return [
        judge
        for judge in study.gate_judges
        if getattr(study.recognizers[judge], "weights", judge) not in involved_weights
        and not has_seen(study, judge, sources)
    ]


def is_made_externally(study: Study, dataset: str) -> bool:
    """Return whether an ancestor of `dataset` was trained on a source's original files rather than on their import."""
    return any(_is_trained_externally(study, node) for node in list_ancestors(study, _get_dataset_node(dataset)))


def list_related_datasets(study: Study, dataset: str) -> list[str]:
    """Return `dataset`, then those with the same identities: filtered and unfiltered base images, and mated sets."""
    method = study.get_dataset(dataset)
    base = method.base if isinstance(method, MatedDataset) else dataset.removesuffix(UNFILTERED)
    mated = [name for name, other in study.datasets.items() if isinstance(other, MatedDataset) and other.base == base]
    relatives = [base, study.get_unfiltered_name(base), *mated] if isinstance(study.datasets[base], BaseImages) else []
    return list(dict.fromkeys([dataset, *relatives]))


def get_config_blocking_reason(study: Study, dataset: str) -> str | None:
    """Return why the config alone prevents the gate from clearing `dataset`, or None."""
    origin = trace_dataset_origin(study, dataset)
    if origin.unknown:
        return f"the pictures that {', '.join(map(str, origin.unknown))} learned from are not at hand"
    if not study.gate_judges:
        return "the study names no judge"
    if all(has_seen(study, judge, origin.authentic) for judge in study.gate_judges):
        return "every judge was trained on the same people, so its power on them cannot be measured"
    if not list_independent_judges(study, dataset):
        return "every judge helped to make it or knows its people, and such a one can withhold but not clear"
    return None


def get_family_blocking_reason(study: Study, dataset: str) -> str | None:
    """Return the first blocking reason of `dataset` or of a dataset that shares its verdict, or None."""
    ungated, *relatives = list_related_datasets(study, study.get_ungated_name(dataset))
    inherited_reasons = (
        f"it shares its identities with {name}, and there {reason}"
        for name in relatives
        if (reason := get_config_blocking_reason(study, name))
    )
    return get_config_blocking_reason(study, ungated) or next(inherited_reasons, None)


def list_training_sets(study: Study, generator: str) -> list[str]:
    """Return the names of the datasets that `generator` is trained on directly."""
    inputs = list_training_inputs(study, ConfigNode("generators", generator))
    return [node.name for node in inputs if node.section == "datasets"]


def get_class_source(study: Study, dataset: str) -> str | None:
    """Return the dataset whose labels the identities of `dataset` carry, or None unless there is exactly one."""
    settings = study.get_dataset(study.get_ungated_name(dataset))
    sources = settings.derived_from if isinstance(settings, ImportedDataset) else []
    if isinstance(settings, PerClass):
        sources = list_training_sets(study, settings.generator)
    return sources[0] if len(sources) == 1 else None
