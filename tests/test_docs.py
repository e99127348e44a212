"""Check the manual's relative links, the references to it from code and configs, and the config schema."""

import re

import jsonschema
import pytest
import yaml

from support import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "config/README.md", *sorted(ROOT.glob("docs/*.md"))]
SOURCE_PATTERNS = ["workflow/**/*.py", "workflow/**/*.smk", "benchmarks/**/*.py", "config/*.yaml", "slurm/*.yaml"]
PRESETS = sorted(ROOT.glob("config/*.yaml"))


def read_prose(page):
    """Return the text of `page` without its code blocks."""
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def find_links(page):
    """Yield the target path and the anchor of each relative link in `page`."""
    for target in re.findall(r"\]\(((?!https?:)[^)]+)\)", read_prose(page)):
        relative_path, _, anchor = target.partition("#")
        yield (page.parent / relative_path).resolve() if relative_path else page, anchor


def find_anchors(page):
    """Return the anchors that GitHub generates for the headings of `page`."""
    headings = re.findall(r"^#+ (.*)", read_prose(page), flags=re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_link_targets_and_anchors_exist(page):
    broken_links = [
        (path, anchor)
        for path, anchor in find_links(page)
        if not path.exists() or (anchor and anchor not in find_anchors(path))
    ]
    assert broken_links == []


def test_readme_links_to_every_page():
    assert set(ROOT.glob("docs/*.md")) <= {path for path, _ in find_links(ROOT / "README.md")}


def test_pages_referenced_from_source_files_exist():
    references = [
        (path, page)
        for pattern in SOURCE_PATTERNS
        for path in ROOT.glob(pattern)
        for page in re.findall(r"docs/[\w-]+\.md", path.read_text())
    ]
    assert references
    assert [(path, page) for path, page in references if not (ROOT / page).exists()] == []


@pytest.fixture(scope="module")
def schema_validator():
    schema = yaml.safe_load((ROOT / "workflow/schemas/config.schema.yaml").read_text())
    jsonschema.Draft202012Validator.check_schema(schema)
    return jsonschema.Draft202012Validator(schema)


@pytest.mark.parametrize("preset", PRESETS, ids=lambda path: path.stem)
def test_schema_accepts_preset_and_rejects_unknown_key_or_wrong_type(preset, schema_validator):
    config = yaml.safe_load(preset.read_text())
    schema_validator.validate(config)
    assert not schema_validator.is_valid(config | {"unknown": 1})
    assert not schema_validator.is_valid(config | {"seed": "zero"})
    for section in "datasets", "generators", "recognizers", "benchmarks":
        assert not schema_validator.is_valid(config | {section: 1})
        for name, entry in (config.get(section) or {}).items():
            assert not schema_validator.is_valid({section: {name: entry | {"unknown": 1}}})
            for key in entry:
                assert not schema_validator.is_valid({section: {name: entry | {key: [[{}]]}}}), (name, key)


@pytest.mark.parametrize(
    "config",
    [
        {"benchmarks": {"test": {}}},
        {"benchmarks": {"test": {"held_out_of": None}}},
        {"datasets": {"new": {"method": "new_identities", "generator": "g"}}},
        {"datasets": {"new": {"method": "new_identities", "generator": "g", "recipe": "unknown"}}},
        {"datasets": {"new": {"method": "new_identities", "recipe": "small"}}},
    ],
)
def test_schema_rejects_missing_key_that_no_other_key_supplies(config, schema_validator):
    assert not schema_validator.is_valid(config)
