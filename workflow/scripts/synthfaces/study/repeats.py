"""Repeats a study over seeds, by copying each node that depends on the seed under the name `NAME.seedN`.

The first seed's nodes keep their names, so that increasing `repeats` reruns nothing.
"""

import re
from collections.abc import Iterator
from typing import Any

from synthfaces.core.settings import MAX_NAME_LENGTH
from synthfaces.methods import ModelMethod
from synthfaces.methods.datasets import ImportedDataset
from synthfaces.study.lineage import ConfigNode, get_method, list_ancestors, list_nodes, list_references
from synthfaces.study.paths import UNFILTERED
from synthfaces.study.settings import Study

SECTIONS = ("datasets", "generators", "recognizers")


def _split_seed_suffix(study: Study, name: str) -> tuple[str, int]:
    match = re.fullmatch(r"(.+)\.seed(\d+)", name.removesuffix(UNFILTERED)) if study.repeats > 1 else None
    return (match[1], int(match[2])) if match else (name, study.seed)


def get_original_name(study: Study, name: str) -> str:
    """Return the name of the node of which `name` is a copy, or `name` itself."""
    return _split_seed_suffix(study, name)[0]


def get_seed(study: Study, name: str) -> int:
    """Return the seed of the node `name`."""
    return _split_seed_suffix(study, name)[1]


def _list_seeded_nodes(study: Study) -> list[ConfigNode]:
    def is_generated(node: ConfigNode) -> bool:
        """Imported images and pretrained weights do not depend on the seed."""
        method = get_method(study, node)
        return method.trained if isinstance(method, ModelMethod) else not isinstance(method, ImportedDataset)

    generated = [node for node in list_nodes(study) if node.section in SECTIONS and is_generated(node)]
    return [
        node
        for node in generated
        if any(ancestor in generated and get_method(study, ancestor).random for ancestor in list_ancestors(study, node))
    ]


def check_repeat_names(study: Study) -> Iterator[str]:
    """Yield a message for each name that conflicts with the suffix of the copies, or leaves no room for it."""
    suffix = f".seed{study.seed + study.repeats - 1}"
    for section in SECTIONS if study.repeats > 1 else ():
        for name in getattr(study, section):
            if get_original_name(study, name) != name:
                yield f"{section}.{name}: with repeats, suffixes such as '{suffix}' are reserved"
            elif len(name + suffix) > MAX_NAME_LENGTH:
                yield f"{section}.{name}: with repeats, a name has at most {MAX_NAME_LENGTH - len(suffix)} characters"


def expand_repeats(study: Study) -> Study:
    """Return `study` with a copy of each seed-dependent node for each further seed."""
    seeded_nodes, sections = _list_seeded_nodes(study), {section: dict(getattr(study, section)) for section in SECTIONS}
    unchecked = list(study.privacy.allow_unchecked)
    for seed in range(study.seed + 1, study.seed + study.repeats):
        names = {node: f"{node.name}.seed{seed}" for node in seeded_nodes}
        for node, name in names.items():
            settings, changes = get_method(study, node), dict[str, Any]()
            for key, source, _ in list_references(study, settings):
                if value := getattr(settings, key):
                    copy = names.get(source, source.name)
                    changes[key] = [*changes.get(key, []), copy] if isinstance(value, list) else copy
            sections[node.section][name] = settings.model_copy(update=changes)
            if node.section == "datasets" and node.name in unchecked:
                unchecked.append(name)
    return study.model_copy(
        update=sections | {"privacy": study.privacy.model_copy(update={"allow_unchecked": unchecked})}
    )
