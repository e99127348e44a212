"""Checks the results of `make demo` against its documented properties."""

import shutil

import pandas as pd
import pytest

from browser import find_undefined_abbreviations, get_texts, open_in_browser
from support import ROOT, run_snakemake
from synthfaces.networks.stylegan import StyleGan2

pytestmark = pytest.mark.demo
RESULTS = ROOT / "results"


def read_table(name):
    return pd.read_csv(RESULTS / f"tables/{name}.csv", index_col=0, na_values=["no genuine pairs", "too few impostors"])


def test_second_run_has_no_jobs():
    assert "Nothing to be done" in run_snakemake(ROOT, "--dry-run")


def test_idnet_samples_are_separable_faces_with_intra_class_variation():
    separability, trained_images = read_table("separability"), read_table("training").groupby("task")["images"].sum()
    assert StyleGan2.load(RESULTS / "models/generators/idnet.safetensors").shape.resolution >= 64
    assert read_table("datasets")["face_rate"]["idnet"] >= 0.95
    assert separability["eer"]["idnet"] <= 0.05
    assert separability["icv"]["idnet"] >= separability["icv"]["orl"] / 2
    assert trained_images["three-player game"] >= 5000


def test_class_samples_leak_and_independent_judge_clears_new_identities():
    leakage = read_table("leakage")
    assert leakage["flagged_identities"]["idnet"] > 0.5
    assert leakage["status"][["sface", "idnet", "fresh"]].tolist() == ["leaks", "leaks", "cleared"]
    assert leakage["excess"][["sface", "idnet"]].all()
    # Whether these leak or are only not checked depends on the generator's weights, and so on rounding.
    mated = leakage.loc[["base", "symface", "yaw", "light", "smile"]]
    assert mated["status"].isin(["leaks", "not checked"]).all()
    assert not mated["passed_identities"].any()
    assert leakage["independent"]["fresh"]
    assert [path.stem for path in (RESULTS / "figures").glob("samples-*.png")] == ["samples-fresh"]
    assert {"orl_r18", "released_r18"} <= set(read_table("verification").index)


def test_held_out_judge_finds_no_excess_matches_in_release(shared, tmp_path):
    shutil.copytree(RESULTS / "release/fresh/images", tmp_path / "images")
    datasets = {"orl": {"path": "orl:train"}, "again": {"path": "images", "aligned": True, "derived_from": "orl"}}
    recognizers = {"dlib": {"weights": "dlib"}, "edgeface": {"weights": str(shared / "models/edgeface_xs.safetensors")}}
    judges = {"evaluation": {"judges": ["dlib"]}, "privacy": {"judges": ["edgeface"]}}
    run_snakemake(tmp_path, "results/tables", config={"datasets": datasets, "recognizers": recognizers} | judges)
    audit = pd.read_csv(tmp_path / "results/tables/leakage.csv").iloc[0]
    print(audit)
    assert audit["identities"] >= 20
    # The target of 3% is for the mean of three seeds, which benchmarks/demo_release.py measures.
    assert not audit["excess"]
    assert (audit["copies"], audit["not_upright"]) == (0, 0)
    assert pd.read_csv(tmp_path / "results/tables/separability.csv", index_col=0)["eer"]["again"] <= 0.05


@pytest.mark.parametrize("name", ["yaw", "light", "smile"])
def test_edit_shifts_attribute_and_preserves_identity(name):
    assert read_table("edits")["right_way"][name] >= 0.9
    assert read_table("edits")["shift_in_std"][name] >= 0.5
    assert read_table("mates")["matching"][name] >= 0.9


def test_report_contains_tables_and_figures_of_both_papers():
    with open_in_browser(RESULTS / "report.html") as browser:
        element_ids = {
            element.get_attribute("id") for element in browser.find_elements("css selector", "table, figure")
        }
        assert {
            f"table-{name}"
            for name in ["separability", "ablation", "verification", "unseen", "filtering", "kl-quality", "kl-scores"]
        } <= element_ids
        assert {f"figure-{name}-dlib" for name in ("scores", "det", "link", "leakage", "edc", "mated")} <= element_ids
        assert {"figure-identities", "figure-quality", "table-verdicts"} <= element_ids
        assert "idnet leaks" in browser.find_element("id", "summary").text
        assert "release/fresh/" in browser.find_element("id", "set-fresh").text
        # The verdicts are visible without scrolling.
        assert browser.find_element("id", "finding").location["y"] < 900
        assert "Recall" not in get_texts(browser, "#table-side_by_side th")
        assert "On orl, regressor is scored on its own training images" in browser.find_element("tag name", "main").text
        # The training table names the hardware, whose abbreviations need no definition.
        browser.execute_script("document.getElementById('table-training').tBodies[0].remove()")
        assert not find_undefined_abbreviations(browser)
    with open_in_browser(RESULTS / "private/report.html") as browser:
        element_ids = {element.get_attribute("id") for element in browser.find_elements("css selector", "figure")}
        assert {"figure-quality_examples", "figure-rejected-base"} <= element_ids
