"""Validates a config before any job starts, and reports all errors of one kind in a single message."""

from collections.abc import Iterator, Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from importlib.metadata import distributions
from typing import Any

from pydantic import ValidationError

from synthfaces.core.errors import StudyError
from synthfaces.core.settings import suggest_choice
from synthfaces.methods import Ref, ValidationContext
from synthfaces.study.lineage import (
    ConfigNode,
    get_family_blocking_reason,
    get_method,
    list_nodes,
    list_references,
    list_selectors,
    list_training_inputs,
    trace_dataset_origin,
    trace_origin,
)
from synthfaces.study.repeats import check_repeat_names, expand_repeats
from synthfaces.study.settings import Study
from synthfaces.study.user_files import (
    check_checksums,
    check_paths_exist,
    check_source_formats,
    check_supplied_results,
    get_pretrained_models,
    is_packaged,
    list_supplied_nodes,
)


def parse_study(config: Mapping[str, Any]) -> Study:
    """Return `config` as a study, without any check of its graph or files. Raises StudyError if a value is invalid."""
    try:
        return Study.model_validate(dict(config))
    except ValidationError as error:
        raise _create_config_error([describe_problem(problem) for problem in error.errors()]) from None


def load_study(config: Mapping[str, Any], checksums: bool = True) -> Study:
    """Validate `config`, and return it as a study with its repeats expanded.

    Args:
        config: The parsed config file.
        checksums: Whether to verify each `sha256`, which reads large files.

    Raises:
        StudyError: With the errors of the first check that fails.
    """
    study = parse_study(config)
    # Each check may rely on those before it.
    graph_checks = _check_references, check_supplied_results, _check_cycles
    file_checks = check_paths_exist, check_source_formats, *[check_checksums] * checksums
    method_checks = _check_packages, _check_packaged_models, _check_methods
    for check in *graph_checks, *file_checks, *method_checks, _check_privacy, check_repeat_names:
        if problems := list(check(study)):
            raise _create_config_error(problems)
    return expand_repeats(study)


def _create_config_error(problems: list[str]) -> StudyError:
    return StudyError("\n  ".join(["The config cannot be used:", *dict.fromkeys(problems)]))


def describe_problem(problem: Mapping[str, Any]) -> str:
    """Format one of pydantic's validation errors as `key path: message`."""
    key_path = ".".join(str(step) for step in problem["loc"] if step != "[key]")
    messages = {
        "missing": "this key is needed",
        "model_type": f"expected keys with values, but found {problem['input']!r}",
        "string_pattern_mismatch": "a name takes letters, digits, '_', '-' and '.', and starts with a letter or digit",
        "value_error": problem["msg"].removeprefix("Value error, "),
    }
    message = messages.get(problem["type"], f"{problem['msg']}, but it is {problem['input']!r}")
    return f"{key_path}: {message}" if key_path else message


def _check_references(study: Study) -> Iterator[str]:
    # An unset guide defaults to a judge, whose name is checked below.
    mentions = [
        (f"{node}.{key}", target)
        for node in list_nodes(study)
        for key, target, _ in list_references(study, get_method(study, node))
        if getattr(get_method(study, node), key)
    ]
    named: list[tuple[str, str, Sequence[str | None]]] = [
        ("evaluation.judges", "recognizers", study.evaluation.judges),
        ("evaluation.reference", "datasets", [study.evaluation.reference]),
        ("evaluation.baseline", "recognizers", [study.evaluation.baseline]),
        ("privacy.judges", "recognizers", study.privacy.judges or []),
        ("privacy.unseen", "datasets", [study.privacy.unseen]),
        ("privacy.allow_unchecked", "datasets", study.privacy.allow_unchecked),
        ("release", "datasets", list(study.release)),
        ("quality.datasets", "datasets", study.quality.datasets or []),
        ("quality.benchmark", "benchmarks", [study.quality.benchmark]),
    ]
    named += [
        (f"{node}.datasets", "datasets", get_method(study, node).datasets or []) for node in list_supplied_nodes(study)
    ]
    for key_path, section, names in named:
        mentions += [(key_path, ConfigNode(section, name)) for name in names if name]
    for key_path, (section, name) in mentions:
        if name not in getattr(study, section):
            yield f"{key_path}: '{name}' is not among the {section}; {suggest_choice(name, getattr(study, section))}"


def _check_cycles(study: Study) -> Iterator[str]:
    dependencies = {node: list_training_inputs(study, node) + list_selectors(study, node) for node in list_nodes(study)}
    try:
        TopologicalSorter(dependencies).prepare()
    except CycleError as error:
        yield "circular reference: " + " needs ".join(map(str, reversed(error.args[1])))


def _check_packages(study: Study) -> Iterator[str]:
    for node in list_nodes(study):
        method = get_method(study, node)
        for package in method.required_packages:
            if not any(distributions(name=package)):
                yield f"{node}: method '{method.method}' requires the package '{package}', which is not installed"


def _check_packaged_models(study: Study) -> Iterator[str]:
    for key_path, model in get_pretrained_models(study).items():
        for key in ("sha256", "colour", "pixels", "dropout") if is_packaged(key_path, model) else ():
            if getattr(model, key, None) not in (None, "auto"):
                yield f"{key_path}.{key}: {model.weights} comes with synthfaces, and takes no {key}; remove it"


def _check_methods(study: Study) -> Iterator[str]:
    for node in list_nodes(study):
        method = get_method(study, node)
        referenced = {key: get_method(study, target) for key, target, _ in list_references(study, method)}
        for key, problem in method.find_problems(
            ValidationContext(referenced, bool(study.reference), bool(study.quality.age))
        ):
            yield f"{node}{'.' * bool(key)}{key}: {problem}"
        for key, ref in method.get_marked_fields(Ref).items():
            if "verdict" in ref.extras and getattr(method, key) in study.authentic_datasets:
                yield f"{node}.{key}: '{getattr(method, key)}' is authentic, and the gate is for synthetic sets"
            if "gallery" in ref.extras and key not in referenced:
                yield f"{node}: selecting new identities requires a recognizer; set {key} or a judge"
            if "gallery" in ref.extras and not trace_origin(study, node).authentic:
                yield f"{node}: selecting new identities requires the generator's authentic training data"
    if study.evaluation.metrics and not study.judges:
        yield "evaluation.metrics: a metric requires a judge; name one in evaluation.judges"


def _check_privacy(study: Study) -> Iterator[str]:
    for key_path, named in (
        ("evaluation.reference", study.evaluation.reference),
        ("privacy.unseen", study.privacy.unseen),
    ):
        if named in study.synthetic_datasets:
            yield f"{key_path}: '{named}' is synthetic, and this must be an authentic set"
    for name in study.synthetic_datasets:
        if study.privacy.unseen in trace_dataset_origin(study, name).authentic:
            yield f"privacy.unseen: '{study.privacy.unseen}' is not unseen, since '{name}' learned from it"
    for name in study.release:
        if name in study.authentic_datasets:
            yield f"release: '{name}' is authentic, and authentic sets are never released"
        elif (reason := get_family_blocking_reason(study, name)) and not study.allows_unchecked(name):
            remedy = "" if trace_dataset_origin(study, name).unknown else "Add a judge of its own, such as edgeface-s. "
            yield (
                f"release: '{name}' cannot be checked, because {reason}. "
                f"{remedy}To release it unchecked, list it in privacy.allow_unchecked"
            )
