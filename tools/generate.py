"""Regenerates the conda environments, the container recipe, the schema, the settings page and the library's file list.

A test fails while any of them is out of date.
"""

import json
import re
import tomllib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import yaml
from jinja2 import Template
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from pydantic import BaseModel
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core.core_schema import BeforeValidatorFunctionSchema

from synthfaces.core.settings import NullAsEmpty
from synthfaces.methods import Method
from synthfaces.methods.registry import KINDS, get_registered_methods
from synthfaces.study.deployment import CONDA_ENVIRONMENTS, CONTAINER_RECIPE, DEFAULT_BUILD
from synthfaces.study.settings import BenchmarkSettings, Study

ROOT = Path(__file__).parents[1]
SCRIPTS = ROOT / "workflow/scripts"
ENVIRONMENTS = ROOT / "workflow/envs"
CONTAINER_TEMPLATE = ROOT / "tools/container.def.jinja"
# The packages whose pins in constraints.txt hold only for the default build of torch.
TORCH_PACKAGES = re.compile("torch|torchvision|triton|cuda-.*|nvidia-.*")
GENERATED_NOTICE = "Written by `make generated`; do not edit."


def _read_pins() -> dict[str, str]:
    """Return the version of each package in constraints.txt, by its canonical name."""
    pins = map(Requirement, (ROOT / "constraints.txt").read_text().split())
    return {canonicalize_name(pin.name): next(iter(pin.specifier)).version for pin in pins}


def _read_python_version() -> str:
    return (ROOT / ".python-version").read_text().strip()


def list_job_packages(build: str) -> list[str]:
    """Return the pinned requirements of a job with the torch build `build`."""
    project, packages = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"], []
    versions = _read_pins()
    for pin in map(Requirement, project["optional-dependencies"][build] if build != DEFAULT_BUILD else []):
        version = next(iter(pin.specifier)).version
        if build == "cpu" and version != f"{versions[pin.name]}+cpu":
            raise ValueError(f"constraints.txt pins {pin.name} {versions[pin.name]}, but the extra cpu has {pin}")
        versions[pin.name] = version
    for requirement in map(Requirement, project["dependencies"]):
        version = versions[canonicalize_name(requirement.name)]
        if version not in requirement.specifier:
            raise ValueError(f"{requirement.name} is pinned to {version}, but pyproject.toml requires {requirement}")
        # A job gets Snakemake from the process that starts it.
        if not requirement.name.startswith("snakemake"):
            packages.append(f"{requirement.name}=={version}")
    return packages


def render_conda_environment(build: str) -> str:
    """Return the environment file. It uses pip, whose torch supports CUDA even if installed on a login node."""
    dependencies = [f"python={_read_python_version()}", "pip", {"pip": list_job_packages(build)}]
    return f"# {GENERATED_NOTICE}\n{yaml.safe_dump({'channels': ['conda-forge'], 'dependencies': dependencies})}"


def render_container_recipe() -> str:
    """Return the Apptainer definition file. It reads no other file, so it builds in any directory."""
    packages = {build: list_job_packages(build) for build in CONDA_ENVIRONMENTS}
    common_packages = [package for package in packages[DEFAULT_BUILD] if all(package in p for p in packages.values())]
    pins = {f"{name}=={version}": bool(TORCH_PACKAGES.fullmatch(name)) for name, version in _read_pins().items()}
    # Apptainer's build arguments use Jinja's default delimiters.
    template = Template(CONTAINER_TEMPLATE.read_text(), variable_start_string="<<<", variable_end_string=">>>")
    return template.render(
        notice=GENERATED_NOTICE,
        python=_read_python_version(),
        default_build=DEFAULT_BUILD,
        torch_packages={build: [p for p in own if p not in common_packages] for build, own in packages.items()},
        common_packages=common_packages,
        common_pins=[pin for pin, depends_on_build in pins.items() if not depends_on_build],
        default_build_pins=[pin for pin, depends_on_build in pins.items() if depends_on_build],
    )


def _get_builtin_methods(kind: type[Method]) -> dict[str, type[Method]]:
    methods = sorted(get_registered_methods(kind).items())
    return {name: method for name, method in methods if method.__module__.startswith("synthfaces.")}


class ConfigSchemaGenerator(GenerateJsonSchema):
    """Also allows null for each section that is annotated with `NullAsEmpty`."""

    def function_before_schema(self, schema: BeforeValidatorFunctionSchema) -> JsonSchemaValue:
        json_schema = super().function_before_schema(schema)
        is_nullable = schema["function"]["function"] is NullAsEmpty.func
        return {"anyOf": [json_schema, {"type": "null"}]} if is_nullable else json_schema


def _waive_required_keys(schema: JsonSchemaValue, keys: Collection[str], key: str, value: JsonSchemaValue) -> None:
    """Require `keys` only of entries that lack a `key` that matches `value`, from which a validator fills them in."""
    if waived_keys := [name for name in schema.get("required", []) if name in keys]:
        schema["required"] = [name for name in schema["required"] if name not in keys]
        schema["anyOf"] = [{"required": waived_keys}, {"required": [key], "properties": {key: value}}]


def _build_schema() -> dict[str, Any]:
    """Return the config's JSON schema, in which each kind of method is the union of the built-in ones."""
    schema = Study.model_json_schema(schema_generator=ConfigSchemaGenerator)
    _waive_required_keys(schema["$defs"][BenchmarkSettings.__name__], ["path"], "held_out_of", {"type": "string"})
    for kind in KINDS:
        choices = []
        for name, method in _get_builtin_methods(kind).items():
            choices.append(method_schema := method.model_json_schema(schema_generator=ConfigSchemaGenerator))
            schema["$defs"] |= method_schema.pop("$defs", {})
            method_schema["properties"]["method"] = {"const": name}
            recipe_keys = {key for recipe in method.recipes.values() for key in recipe}
            _waive_required_keys(method_schema, recipe_keys, "recipe", {"enum": list(method.recipes)})
        schema["$defs"][kind.__name__] = {"anyOf": choices} if choices else {"type": "object"}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema"} | schema


def _walk_models(annotation: Any) -> Iterator[type[BaseModel]]:
    """Yield the settings classes in a type annotation. A kind of method expands to its built-in methods."""
    if annotation in KINDS:
        yield from _get_builtin_methods(annotation).values()
    elif isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _walk_models(argument)


def _format_default(field: FieldInfo) -> str:
    if field.is_required():
        return f"`{get_args(field.annotation)[0]}`, needed" if get_origin(field.annotation) is Literal else "needed"
    return "" if isinstance(field.default, BaseModel) or field.default == {} else f"`{json.dumps(field.default)}`"


def _render_sections(model: type[BaseModel], config_key: str, visited: set[type]) -> Iterator[str]:
    """Yield the Markdown lines for `model` at `config_key`, then for each nested class not yet in `visited`."""
    visited.add(model)
    name = next(
        (name for kind in KINDS for name, method in _get_builtin_methods(kind).items() if method is model), None
    )
    heading = f"`{config_key}`" + f" with `method: {name}`" * bool(name) if config_key else "Top level"
    recipes = getattr(model, "recipes", {})
    yield f"\n## {heading}\n\n{' '.join((model.__doc__ or '').split())}\n\n| key | default | meaning |\n|---|---|---|"
    for recipe, settings in recipes.items():
        yield f"| `recipe` | `null` | `{recipe}` stands for `{json.dumps(settings)}`. Your own keys overrule it. |"
    for key, field in model.model_fields.items():
        if name and key in Method.model_fields:
            continue
        choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
        choices_text = f" One of {', '.join(f'`{choice}`' for choice in choices)}." if len(choices) > 1 else ""
        yield f"| `{key}` | {_format_default(field)} | {' '.join((field.description or '').split())}{choices_text} |"
    for key, field in model.model_fields.items():
        nested_key = f"{config_key}.{key}".lstrip(".") + (".NAME" if get_origin(field.annotation) is dict else "")
        for nested_model in _walk_models(field.annotation):
            if nested_model not in visited:
                yield from _render_sections(nested_model, nested_key, visited)


def generated() -> dict[Path, str]:
    """Return the content of each generated file, by path."""
    schema_text = yaml.safe_dump(_build_schema(), sort_keys=False, width=120)
    settings_page = [f"<!-- {GENERATED_NOTICE} -->\n# Every setting", *_render_sections(Study, "", set()), ""]
    library_files = sorted([*SCRIPTS.glob("synthfaces/**/*.py"), *SCRIPTS.glob("synthfaces/*/templates/*")])
    return {
        **{ENVIRONMENTS / name: render_conda_environment(build) for build, name in CONDA_ENVIRONMENTS.items()},
        ENVIRONMENTS / CONTAINER_RECIPE: render_container_recipe(),
        ROOT / "workflow/schemas/config.schema.yaml": f"# {GENERATED_NOTICE}\n{schema_text}",
        SCRIPTS / "library.txt": "".join(f"{path.relative_to(SCRIPTS)}\n" for path in library_files),
        ROOT / "docs/settings.md": "\n".join(settings_page),
    }


if __name__ == "__main__":
    for path, text in generated().items():
        path.write_text(text, "utf-8")
