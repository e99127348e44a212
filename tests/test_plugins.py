"""The example of docs/plugins.md, and the other kinds of plug-in."""

import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import yaml

from support import read_code_block, run_snakemake, write_files
from synthfaces.core.errors import StudyError
from synthfaces.study.lineage import get_family_blocking_reason, trace_dataset_origin
from synthfaces.study.provenance import describe_provenance
from synthfaces.study.validation import load_study

OTHER_PLUGINS_SOURCE = """
from typing import Annotated
from synthfaces.methods import *


@register("pixels")
class Pixels(RecognizerMethod):
    def load(self, weights, runtime):
        from torch import nn
        from synthfaces.io.models.embedder import Embedder, Recognizer

        return Embedder(Recognizer(nn.Flatten(), 16, 768, "plain pixels"), runtime)


@register("brightness")
class Brightness(QualityAlgorithm):
    def score(self, job):
        return [crop.mean() / 255 for crops in job.faces("faceset").crops(1) for crop in crops]


@register("every_other")
class EveryOther(DatasetMethod):
    source: Annotated[Name, Ref("datasets", LEARNS_FROM)]

    def make(self, job):
        from synthfaces.core.faceset import Rejections

        job.faces("source").write_subset(job.faces("source").labels % 2 == 0, job.output("faceset"))
        return Rejections().write_report(*job.dataset())


@register("fine_tuned")
class FineTuned(GeneratorMethod, Weights):
    train_on: Annotated[Name, Ref("datasets", LEARNS_FROM)]
    trained_on: Annotated[Names, Ref("datasets", LEARNED_ELSEWHERE_FROM)] = []
    prompts: Annotated[str, File()]


@register("adapted")
class Adapted(GeneratorMethod):
    train_on: Annotated[Name, Ref("datasets", LEARNS_FROM)]
    trained_on: Annotated[Names, Ref("datasets", LEARNED_ELSEWHERE_FROM)] = []
    checkpoint: Annotated[str | None, File()] = None
    prompts: Annotated[str | None, File(may_be_pretrained=False)] = None
    options: dict[str, str] = {}
"""


@pytest.fixture(scope="module")
def study_directory(tmp_path_factory):
    files = {"mine.py": read_code_block("plugins.md", "python").encode(), "others.py": OTHER_PLUGINS_SOURCE.encode()}
    return write_files(tmp_path_factory.mktemp("plugins"), files)


@pytest.fixture
def example_config(study_directory, monkeypatch):
    monkeypatch.chdir(study_directory)
    return yaml.safe_load(read_code_block("plugins.md", "yaml"))


def test_documented_example_runs_through_sampling_audit_and_report(study_directory, example_config):
    run_snakemake(study_directory, config=example_config)

    def read_table(name):
        return pd.read_csv(study_directory / f"results/tables/{name}.csv", index_col=0)

    assert read_table("datasets").loc["mine", ["identities", "images"]].tolist() == [20, 60]
    assert read_table("separability")["eer"]["mine"] < 0.2
    # Some eigenface mixtures match one of the ten training identities.
    audit = read_table("leakage").loc["mine"]
    assert (audit["gallery_images"], audit["flagged_images"] > 0, audit["passed_identities"]) == (100, True, 0)
    embeddings = np.load(study_directory / "results/embeddings/mine/dlib.npy")
    assert read_table("metric-crowding")["mean_cosine"]["mine"] == pytest.approx(
        (embeddings @ embeddings.T).mean(), 1e-4
    )
    assert "Mean cosine of two pictures" in (study_directory / "results/report.html").read_text()


def test_recognizer_quality_and_dataset_plugins_run(study_directory, example_config):
    config = example_config | {
        "plugins": ["mine.py", "others.py"],
        "quality": {"algorithms": {"q": {"method": "brightness"}}},
    }
    config["recognizers"]["plain"] = {"method": "pixels"}
    config["datasets"]["half"] = {"method": "every_other", "source": "real"}
    targets = "results/embeddings/half/plain.npy", "results/work/quality/half/q.npy"
    run_snakemake(study_directory, *targets, config=config)
    assert [np.load(study_directory / target).shape for target in targets] == [(50, 768), (50,)]
    assert trace_dataset_origin(load_study(config), "half").authentic == ["real"]


def test_plugin_with_weights_of_unknown_origin_is_unchecked(example_config):
    example_config["plugins"].append("others.py")
    fine_tuned = {"method": "fine_tuned", "weights": "mine.py", "train_on": "real", "prompts": "others.py"}
    study = load_study(example_config | {"generators": {"eigen": fine_tuned}})
    assert "generators.eigen learned from are not at hand" in get_family_blocking_reason(study, "mine")
    assert ".py" not in str(describe_provenance(study, "mine"))
    assert not get_family_blocking_reason(
        load_study(example_config | {"generators": {"eigen": fine_tuned | {"trained_on": "real"}}}), "mine"
    )


@pytest.mark.parametrize(
    ("settings", "is_checked"),
    [
        ({}, True),
        ({"prompts": "others.py", "options": {"loss": "l1"}}, True),
        ({"checkpoint": "mine.py"}, False),
        ({"options": {"base": "ffhq.pkl"}}, False),
        ({"options": {"base": "owner/repository"}}, False),
        ({"checkpoint": "mine.py", "trained_on": "real"}, True),
    ],
)
def test_plugin_without_weights_base_is_unchecked_if_a_setting_names_a_model(example_config, settings, is_checked):
    example_config["plugins"].append("others.py")
    generators = {"eigen": {"method": "adapted", "train_on": "real"} | settings}
    assert (
        get_family_blocking_reason(load_study(example_config | {"generators": generators}), "mine") is None
    ) == is_checked


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"plugins": ["gone.py"]}, "gone.py is not a Python file"),
        ({"plugins": ["broken.py"]}, "broken.py failed to load: ZeroDivisionError"),
        ({"generators": {"eigen": {"method": "eigenfaces", "train_on": "reel"}}}, "did you mean 'real'"),
        ({"generators": {"eigen": {"method": "eigenfaces", "train_on": "mine"}}}, "circular reference"),
        (
            {"datasets": {"real": {"path": "orl:test"}, "mine": {"generator": "eigen"}}},
            "'eigen' is not ClassConditional",
        ),
    ],
)
def test_invalid_plugin_config_is_rejected(study_directory, example_config, change, message):
    (study_directory / "broken.py").write_text("1 / 0")
    with pytest.raises(StudyError, match=message):
        load_study(example_config | change)


def test_entry_point_registers_methods(tmp_path):
    files = {
        "external.py": read_code_block("plugins.md", "python").encode(),
        "external-1.dist-info/METADATA": b"Name: external\nVersion: 1\n",
        "external-1.dist-info/entry_points.txt": b"[synthfaces.methods]\nmine = external\n",
    }
    program = """
from synthfaces.study.settings import Study
print(Study(generators={"g": {"method": "eigenfaces", "train_on": "x"}}).generators["g"].components)
"""
    path = os.pathsep.join([str(write_files(tmp_path, files)), *sys.path])
    assert int(subprocess.check_output([sys.executable, "-c", program], env=os.environ | {"PYTHONPATH": path})) == 30
