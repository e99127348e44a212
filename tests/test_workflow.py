"""End-to-end tests of the workflow, run through Snakemake."""

import hashlib
import json
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import yaml

from browser import DESKTOP_WIDTH, PHONE_WIDTH, open_in_browser
from support import ROOT, run_snakemake
from synthfaces.core.faceset import FaceSet
from synthfaces.report import face_samples, figures
from synthfaces.report.results import StudyResults
from synthfaces.study.paths import TABLE_NAMES
from synthfaces.study.validation import load_study

TINY_CONFIG = yaml.safe_load((ROOT / "tests/tiny.yaml").read_text())
REAL_IDENTITY_NAME = "Jane Realperson"


@pytest.fixture(scope="module")
def finished_study(orl_directory, tmp_path_factory):
    """A finished study. `theirs` shares no identity with the source dataset, and `leaky` shares two."""
    directory = tmp_path_factory.mktemp("a study")
    identities = sorted((orl_directory / "train").iterdir())
    dataset_identities = {
        "photos": identities[:12],
        "strangers": identities[12:15],
        "theirs": identities[15:18] + identities[19:23],
        "leaky": identities[10:18],
    }
    for name, selected_identities in dataset_identities.items():
        for identity in selected_identities:
            target = directory / name / f"{REAL_IDENTITY_NAME} <b>{identity.name}"
            target.mkdir(parents=True)
            for image_path in sorted(identity.iterdir())[slice(4, 8) if name == "leaky" else slice(4)]:
                shutil.copy(image_path, target)
    next((directory / "photos").iterdir()).joinpath(f"{REAL_IDENTITY_NAME}.txt").write_text("not a picture")
    names = [
        f"photos/{REAL_IDENTITY_NAME} <b>{identity.name}/{identity.name}_000{n}.pgm"
        for identity in identities[:11]
        for n in (1, 2)
    ]
    pairs = [f"{names[row]},{names[row + 1]},{1 - row % 2}\n" for row in range(20)]
    (directory / "learned.csv").write_text("".join(pairs).replace("photos/", ""))
    # The study runs from a copy of the workflow, which a test can then edit.
    for subdirectory in "workflow", "config":
        shutil.copytree(ROOT / subdirectory, directory / "checkout" / subdirectory)
    run_snakemake(directory, config=TINY_CONFIG, root=directory / "checkout")
    return directory


def list_planned_rules(directory, *flags):
    output = run_snakemake(directory, "--dry-run", *flags, root=directory / "checkout")
    return {line.split()[1].rstrip(":") for line in output.splitlines() if line.startswith(("rule ", "localrule "))}


def test_tables_have_documented_columns(finished_study):
    for name, columns in {
        "datasets": "dataset identities images rejected",
        "separability": "dataset judge eer fmr100 fmr1000 icv",
        "verification": "recognizer benchmark accuracy std",
        "leakage": "dataset judge flagged_images flagged_identities scaled_overlap",
    }.items():
        assert (
            list(pd.read_csv(finished_study / f"results/tables/{name}.csv"))[: len(columns.split())] == columns.split()
        )
    assert {file.stem for file in (finished_study / "results/tables").glob("*.csv")} == set(TABLE_NAMES)
    datasets = pd.read_csv(finished_study / "results/tables/datasets.csv", index_col=0)
    assert datasets.loc["real", ["identities", "images", "rejected"]].tolist() == [12, 48, 1]
    embeddings = np.load(finished_study / "results/embeddings/real/dlib.npy")
    assert np.linalg.norm(embeddings, axis=1) == pytest.approx(np.ones(48), abs=1e-5)
    assert {file.suffix for file in (finished_study / "results/figures").glob("scores-dlib.*")} == {".png", ".pdf"}


def test_real_identities_are_withheld_and_unknown_source_is_unchecked(finished_study):
    leakage = pd.read_csv(finished_study / "results/tables/leakage.csv", index_col=0)
    assert leakage.loc[["theirs", "leaky", "mystery"], "status"].tolist() == ["cleared", "leaks", "not checked"]
    assert leakage.loc[["leaky", "mystery"], "passed_identities"].tolist() == [0, 0]
    assert not leakage.loc["fresh", "independent"]
    passed_identities = FaceSet(finished_study / "results/datasets/clean").identities
    assert len(list((finished_study / "results/release/theirs/images").iterdir())) == len(passed_identities) >= 4
    assert not list((finished_study / "results/release/leaky/images").iterdir())
    assert "**LEAKS.**" in (finished_study / "results/release/leaky/README.md").read_text()


def test_report_warns_of_untrained_recognizer_and_benchmark_overlap(finished_study):
    page = (finished_study / "results/report.html").read_text()
    assert "starved_r18 was not trained" in page
    assert "People of the benchmark learned are in real" in page
    assert "People of the benchmark pairs" not in page


def test_card_and_checksums_match_release(finished_study):
    directory = finished_study / "results/release/theirs"
    card = json.loads((directory / "card.json").read_text())
    checksums = dict(line.split("  ")[::-1] for line in (directory / "SHA256SUMS").read_text().splitlines())
    assert all(
        hashlib.sha256((directory / name).read_bytes()).hexdigest() == digest for name, digest in checksums.items()
    )
    assert card["release"]["images"] == sum(name.startswith("images/") for name in checksums)
    assert (card["sources"], card["audits"][0]["judge"], card["gate"]["status"]) == (["real"], "dlib", "cleared")
    assert f"{card['audits'][0]['threshold']:.4f}" in (directory / "README.md").read_text()


def test_public_outputs_contain_no_name_or_path(finished_study):
    results = finished_study / "results"
    public_files = [
        results / "report.html",
        *(file for subdirectory in ("tables", "figures", "release") for file in (results / subdirectory).rglob("*.*")),
    ]
    assert not [
        file
        for file in public_files
        if REAL_IDENTITY_NAME.encode() in file.read_bytes() or str(finished_study).encode() in file.read_bytes()
    ]
    assert REAL_IDENTITY_NAME in (results / "private/rejected/datasets/real.csv").read_text()


def test_public_figures_show_only_faces_that_passed(finished_study, monkeypatch, tmp_path):
    monkeypatch.chdir(finished_study)
    patterns = {"facesets": "datasets/*", "embeddings": "embeddings/*/dlib.npy", "passed": "work/gate/*.npy"}
    results = StudyResults(
        load_study(TINY_CONFIG), lambda kind: list((finished_study / "results").glob(patterns.get(kind, "none")))
    )
    drawn_images = set()
    monkeypatch.setattr(
        face_samples, "draw_contact_sheet", lambda rows: drawn_images.update(*(row.images for row in rows))
    )
    list(figures.generate_public_figures(results))
    passed_images = {
        image for name, mask in results.passed_masks.items() for image in results.facesets[name].iter_encoded(mask)
    }
    assert drawn_images
    assert drawn_images <= passed_images
    assert not (finished_study / "results/figures/samples-mystery.png").exists()
    assert 'id="pairs-theirs"' in (finished_study / "results/private/report.html").read_text()


@pytest.mark.parametrize("width", [DESKTOP_WIDTH, PHONE_WIDTH])
def test_report_renders_in_browser(finished_study, tmp_path, width):
    with open_in_browser(tmp_path / shutil.copy(finished_study / "results/report.html", tmp_path), width) as browser:
        accuracy = pd.read_csv(finished_study / "results/tables/verification.csv", index_col=0)["accuracy"][
            "dlib"
        ].iloc[0]
        assert "mystery was not checked" in browser.find_element("id", "summary").text
        assert f"{accuracy:.2%}" in browser.find_element("id", "table-verification").text
        assert "too few impostors" in browser.find_element("id", "table-separability").text
        assert "not from this run" in browser.find_element("id", "published").text
        widths = browser.execute_script("return [...document.images].map(image => image.naturalWidth)")
        assert len(widths) >= 8
        assert min(widths) > 100
        assert browser.execute_script(
            "return [...document.links].every(a => a.download || document.querySelector(a.hash))"
        )
        assert browser.execute_script("return document.documentElement.scrollWidth <= innerWidth")
        assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0
        assert browser.get_log("browser") == []
        assert not {"nan", "None", "nan%"} & set(browser.find_element("tag name", "body").text.split())


def test_second_run_plans_no_jobs(finished_study):
    assert list_planned_rules(finished_study) == set()


def test_deleted_table_is_rebuilt_as_a_target(finished_study):
    (table := finished_study / "results/tables/verification.csv").unlink()
    assert list_planned_rules(finished_study, "results/tables/verification.csv") == {"tables"}
    run_snakemake(finished_study, root=finished_study / "checkout")
    assert "accuracy" in table.read_text()


def list_outputs_after_edit(finished_study, module, old, new):
    file = finished_study / "checkout/workflow/scripts/synthfaces" / module
    original = file.read_text()
    assert old in original
    file.write_text(original.replace(old, new, 1))
    try:
        output = run_snakemake(finished_study, "--dry-run", root=finished_study / "checkout")
    finally:
        file.write_text(original)
    return " ".join(line for line in output.splitlines() if line.startswith("    output:"))


def test_code_change_reruns_gate_and_report_but_no_training(finished_study):
    outputs = list_outputs_after_edit(
        finished_study,
        "methods/generators/stylegan/discriminator.py",
        "import torch\n",
        "import torch\n\nCHANGED = 1\n",
    )
    assert all(path in outputs for path in ("work/gate/idnet", "release/theirs", "results/report.html"))
    assert not [
        path for path in ("generators/", "real_r18.safetensors", "datasets/fresh", "embeddings/real") if path in outputs
    ]


def test_method_version_change_reruns_its_jobs(finished_study):
    line = "    resources = Resources(6000, 50"
    outputs = list_outputs_after_edit(
        finished_study, "methods/generators/stylegan/__init__.py", line, f"    version = 99\n{line}"
    )
    assert all(path in outputs for path in ("generators/idnet.safetensors", "datasets/fresh"))
    assert not [path for path in ("warm_starts/", "real_r18.safetensors", "datasets/real,") if path in outputs]


def test_invalid_config_fails_before_any_job(tmp_path):
    output = run_snakemake(tmp_path, config={"datasets": {"mine": {"path": "missing"}}}, check=False)
    assert f"datasets.mine.path: {tmp_path}/missing does not exist" in output
    assert "Traceback" not in output
    assert not (tmp_path / "results").exists()


def test_invalid_data_fails_without_traceback(tmp_path):
    (tmp_path / "empty").mkdir()
    output = run_snakemake(tmp_path, config={"datasets": {"mine": {"path": "empty"}}}, check=False)
    assert "empty has no usable image" in (tmp_path / "results/logs/datasets/mine.log").read_text()
    assert "empty has no usable image" in output
    assert "Traceback" not in output
    assert "nanobind" not in output


@pytest.mark.parametrize("imports", ["job", "job, torch._dynamo"])
def test_error_at_exit_is_the_only_output_on_stderr(imports):
    """`torch._dynamo` loads Triton if it is installed. Exit handlers run in reverse order, so this one runs last."""
    program = f"import atexit; atexit.register(int, 'late error'); import {imports}"
    process = subprocess.run(
        [sys.executable, "-c", program], cwd=ROOT / "workflow/scripts", capture_output=True, text=True
    )
    assert process.stderr.splitlines()[-1] == "ValueError: invalid literal for int() with base 10: 'late error'"
    assert "nanobind" not in process.stderr


def test_demo_config_is_default_and_accepts_overrides(tmp_path):
    assert "rule train:" in run_snakemake(tmp_path, "--dry-run", "--config", "seed=1")
    assert "seed: Input should be" in run_snakemake(tmp_path, "--dry-run", "--config", "seed=x", check=False)
    assert "rule train:" not in run_snakemake(tmp_path, config={"seed": 1})
    assert "names no dataset" in (tmp_path / "results/report.html").read_text()
