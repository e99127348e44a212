"""Validation of the config, and the lineage, provenance and cache keys that are derived from it."""

import json
import os
import runpy
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions

import jsonschema
import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from support import ROOT
from synthfaces.core.errors import StudyError
from synthfaces.study.fingerprints import compute_source_fingerprint
from synthfaces.study.jobs import build_node_spec
from synthfaces.study.lineage import ConfigNode, get_family_blocking_reason, trace_dataset_origin
from synthfaces.study.provenance import describe_provenance, redact_paths
from synthfaces.study.validation import load_study

BASE_CONFIG = """
datasets:
  real: {path: "orl:train"}
  more: {path: "orl:test"}
  fake: {generator: gan}
generators:
  gan: {train_on: real}
recognizers:
  dlib: {weights: dlib}
evaluation: {judges: [dlib]}
"""
SAMPLER = "generator: gan, method: new_identities, identities: 9"


def build_study(changes=""):
    config = yaml.safe_load(BASE_CONFIG)
    for section, entries in (yaml.safe_load(changes) or {}).items():
        config[section] = config.get(section, {}) | entries if isinstance(entries, dict) else entries
    return load_study(config)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ("dataset: {}", "unknown key 'dataset'; did you mean 'datasets'?"),
        (
            "generators: {gan: {train_on: real, epoch: 3}}",
            "generators.gan: unknown key 'epoch'; did you mean 'epochs'?",
        ),
        ("generators: {gan: {train_on: real, ada: {maxp: 1}}}", "generators.gan.ada: unknown key 'maxp'"),
        ("datasets: {fake: {generater: gan}}", "datasets.fake: unknown key 'generater'; did you mean 'generator'?"),
        ("recognizers: {r: {weight: dlib}}", "recognizers.r: unknown key 'weight'; did you mean 'weights'?"),
        (
            "datasets: {fake: {generator: gan, method: perclass}}",
            "datasets.fake: unknown method 'perclass'; did you mean 'per_class'?",
        ),
        ("datasets: {fake: {generator: gan, method: new_identities}}", "datasets.fake.identities: this key is needed"),
        ("datasets: {x: data/photos}", "datasets.x: expected keys with values, but found 'data/photos'"),
        ("datasets: {a b: {path: .}}", "datasets.a b: a name takes letters"),
        ("generators: {gan: {train_on: real, epochs: -1}}", "generators.gan.epochs: Input should be greater than 0"),
        ("generators: {gan: {train_on: reel}}", "gan.train_on: 'reel' is not among the datasets; did you mean 'real'?"),
        ("evaluation: {judges: arcface}", "evaluation.judges: 'arcface' is not among the recognizers"),
        (
            "generators: {gan: {train_on: fake}}",
            "circular reference: datasets.fake needs generators.gan needs datasets.fake",
        ),
        ("{datasets: {g: {gated: fake}}, recognizers: {dlib: {train_on: g}}}", "circular reference"),
        ("datasets: {real: {path: no/such}}", "no/such does not exist"),
        ("recognizers: {dlib: {weights: .}}", "is not a file"),
        ("generators: {gan: {train_on: real, id3: dlib}}", "must be an IResNet"),
        ("release: [real]", "authentic sets are never released"),
        ("{release: [real], privacy: {allow_unchecked: [real]}}", "authentic sets are never released"),
        ("{release: [g], datasets: {g: {gated: real}}}", "'real' is authentic"),
        ("{release: [fake], evaluation: {judges: []}}", "cannot be checked, because the study names no judge"),
        ("datasets: {m: {base: fake, method: interfacegan, attribute: yaw}}", "'fake' has no latents"),
        ("datasets: {real: {path: 'orl:train', filter: ica0}}", "datasets.real.filter.preset"),
        ("quality: {algorithms: {q: {method: serfiq, recognizer: dlib}}}", "SER-FIQ needs dropout"),
        ("recognizers: {dlib: {weights: facexlib-arcfase}}", "did you mean 'facexlib-arcface'?"),
        ("datasets: {real: {path: .}}", "contains the result directory"),
        ("benchmarks: {b: {path: 'orl:test'}}", "benchmarks.b.pairs: this key is needed"),
        (f"benchmarks: {{b: {{path: {ROOT}/docs}}}}", "benchmarks.b.pairs: this key is needed"),
        (f"datasets: {{real: {{path: {ROOT}/docs, root: {ROOT}/docs}}}}", "datasets.real.root: requires an image list"),
        (f"datasets: {{real: {{path: {ROOT}/LICENSE, root: {ROOT}/LICENSE}}}}", "is not a directory or an archive"),
        ("datasets: {real: {path: 'orl:train', identity_from: '(a'}}", "is not a usable pattern"),
        ("recognizers: {dlib: {weights: dlib, colour: bgr}}", "takes no colour"),
        (f"recognizers: {{r: {{weights: {ROOT}/LICENSE, sha256: {'a' * 64}}}}}", "LICENSE has the sha256"),
        ("cluster: {gpu_model: a100-sxm4}", "cluster.gpu_model: Snakemake's SLURM plugin accepts only"),
        ("lfw: {archive: no/lfw.tgz}", "lfw.archive: "),
        # Gate case 1: the only judge also selects the identities, under the same name or an alias.
        (f"{{release: [new], datasets: {{new: {{{SAMPLER}}}}}}}", "every judge helped to make it"),
        (
            f"{{release: [new], datasets: {{new: {{{SAMPLER}, guide: g}}}}, recognizers: {{g: {{weights: dlib}}}}}}",
            "every judge helped to make it",
        ),
        (
            "{release: [b], datasets: {b: {generator: gan, method: base}, m: {base: b, method: pca_fr, guide: dlib}}}",
            "it shares its identities with m",
        ),
        ("privacy: {unseen: real}", "'real' is not unseen"),
    ],
)
def test_invalid_config_gives_one_error_line(changes, message):
    with pytest.raises(StudyError) as error:
        build_study(changes)
    assert message in str(error.value)
    assert len(str(error.value).splitlines()) == 2


@pytest.mark.parametrize(
    ("text", "lines"),
    [
        ("seed: 1\ndatasets:\n\treal: {}\n", "3"),
        ("seed: 1\nrelease: [a\nrepeats: 2\n", "2 to 3"),
        ("a: 1\nb: c: d\n", "2"),
    ],
)
def test_yaml_error_reports_line_number(tmp_path, text, lines):
    (tmp_path / "config.yaml").write_text(text)
    command = [sys.executable, "-c", "from synthfaces.cli import main; main()", "run"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert process.stderr.splitlines()[-1].startswith(f"config.yaml, line {lines}: this is not valid YAML")


@pytest.mark.parametrize(("min_job_age", "expected_interval"), [(60, 30), (3600, 180), (0, 180)])
def test_slurm_poll_interval_is_below_min_job_age(tmp_path, min_job_age, expected_interval):
    (tmp_path / "scontrol").write_text(f"#!/bin/sh\necho 'MinJobAge = {min_job_age} sec'\n")
    (tmp_path / "scontrol").chmod(0o755)
    program = """
from snakemake_executor_plugin_slurm import Executor
from synthfaces.study.slurm_plugin import cap_slurm_poll_interval
cap_slurm_poll_interval()
executor = object.__new__(Executor)
executor.next_seconds_between_status_checks = 180
print(executor.next_seconds_between_status_checks)
"""
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    assert int(subprocess.check_output([sys.executable, "-c", program], env=environment)) == expected_interval


def test_defaults_match_papers():
    generator = build_study().generators["gan"]
    assert (generator.resolution, generator.mapping_layers, generator.batch_size, generator.epochs) == (128, 8, 32, 50)
    assert (generator.identity.weight, generator.identity.bns_weight, generator.warm_start) == (0.05, 0.1, None)
    assert load_study({"datasets": None, "release": None}).datasets == {}


def test_gallery_includes_training_data_of_generator_and_id3():
    study = build_study("{generators: {gan: {train_on: real, id3: r}}, recognizers: {r: {train_on: more}}}")
    assert trace_dataset_origin(study, "fake").authentic == ["more", "real"]
    chained_study = build_study("{datasets: {again: {generator: next}}, generators: {next: {train_on: fake}}}")
    assert (
        trace_dataset_origin(chained_study, "again").authentic,
        get_family_blocking_reason(chained_study, "again"),
    ) == (
        ["real"],
        None,
    )


def test_gallery_includes_training_data_of_guide():
    study = build_study(f"{{datasets: {{new: {{{SAMPLER}, guide: r}}}}, recognizers: {{r: {{train_on: more}}}}}}")
    assert (trace_dataset_origin(study, "new").authentic, get_family_blocking_reason(study, "new")) == (
        ["more", "real"],
        None,
    )


def test_uncheckable_dataset_has_blocking_reason():
    changes = f"{{generators: {{gan: {{train_on: real, id3: r}}}}, recognizers: {{r: {{weights: {ROOT}/LICENSE%s}}}}}}"
    assert "recognizers.r learned from are not at hand" in get_family_blocking_reason(build_study(changes % ""), "fake")
    assert get_family_blocking_reason(build_study(changes % ", trained_on: more"), "fake") is None
    assert "not at hand" in get_family_blocking_reason(
        build_study("datasets: {theirs: {path: 'orl:test', synthetic: true}}"), "theirs"
    )
    assert "trained on the same people" in get_family_blocking_reason(
        build_study("recognizers: {dlib: {train_on: real}}"), "fake"
    )


def test_provenance_has_licences_but_no_paths(tmp_path):
    provenance = describe_provenance(
        build_study(f"datasets: {{real: {{path: {tmp_path}, licence: research only}}}}"), "fake"
    )
    assert provenance["licences"]["datasets.real"] == "research only"
    assert str(tmp_path) not in json.dumps(provenance)
    assert str(tmp_path) not in json.dumps(redact_paths(build_study(f"lfw: {{archive: {tmp_path}}}")))


def test_nested_image_changes_fingerprint(tmp_path):
    (tmp_path / "ann").mkdir()
    before = compute_source_fingerprint(str(tmp_path))
    (tmp_path / "ann/.DS_Store").write_text("x")
    assert compute_source_fingerprint(str(tmp_path)) == before
    (tmp_path / "ann/1.jpg").write_text("x")
    assert compute_source_fingerprint(str(tmp_path)) != before


def test_config_overrides_recipe():
    recognizer = build_study("recognizers: {r: {train_on: real, recipe: small, width: 4}}").recognizers["r"]
    assert (recognizer.steps, recognizer.width) == (700, 4)
    with pytest.raises(StudyError, match="unknown recipe 'smal'; did you mean 'small'"):
        build_study("recognizers: {r: {train_on: real, recipe: smal}}")


def test_cache_key_ignores_settings_without_effect():
    def get_cache_keys(changes):
        return [
            build_node_spec(study := build_study(changes), node).get_cache_key(study)
            for node in (ConfigNode("datasets", "real"), ConfigNode("generators", "gan"))
        ]

    assert get_cache_keys(
        "datasets: {real: {path: 'orl:train', licence: mine, filter: icao, size: 112}}"
    ) == get_cache_keys("")
    assert [new == old for new, old in zip(get_cache_keys("seed: 1"), get_cache_keys(""), strict=True)] == [True, False]


def test_planning_loads_no_heavy_library():
    program = "import sys; from synthfaces.study import jobs, provenance, validation; print(*sys.modules)"
    assert not {"torch", "numpy", "pandas", "PIL"} & set(
        subprocess.check_output([sys.executable, "-c", program], text=True).split()
    )


def test_rules_import_only_snakemake_dependencies(tmp_path):
    """With --use-conda, the other libraries exist only in the jobs' environment."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    job_packages = {Requirement(line).name for line in project["dependencies"]} - {
        "snakemake",
        "pydantic",
        "jinja2",
        "pyyaml",
    }
    blocked_modules = [
        name
        for name, distributions in packages_distributions().items()
        if job_packages & set(map(canonicalize_name, distributions))
    ]
    assert {"tqdm", "PIL", "torch"} <= set(blocked_modules)
    program = f"import sys; from snakemake.cli import main; sys.modules |= dict.fromkeys({blocked_modules}); main()"
    flags = ["--dry-run", "--cores", "1", "--directory", tmp_path]
    subprocess.run([sys.executable, "-c", program, *flags], cwd=ROOT, check=True)


def test_generated_files_are_up_to_date():
    for path, text in runpy.run_path(str(ROOT / "tools/generate.py"))["generated"]().items():
        assert path.read_text("utf-8") == text, "run `make generated`"


def test_schema_accepts_demo_and_rejects_unknown_key():
    schema = yaml.safe_load((ROOT / "workflow/schemas/config.schema.yaml").read_text())
    demo = yaml.safe_load((ROOT / "config/config.yaml").read_text())
    jsonschema.validate(demo, schema)
    demo["generators"]["idnet"]["epoch"] = 1
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(demo, schema)
