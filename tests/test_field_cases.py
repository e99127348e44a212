"""Common real-world input formats, imported through a config from a directory with braces in its name."""

import json
import runpy

import numpy as np
import pandas as pd
import pytest

from support import run_snakemake
from synthfaces.alignment.detectors import UprightClassifier
from synthfaces.core.faceset import FaceSet

DATASETS = ["dcface_pack", "group_folders", "webdataset_shard", "hub_parquet"]
BENCHMARKS = ["rfw_pairs", "calfw_pairs"]


@pytest.fixture(scope="module")
def study(shared, tmp_path_factory):
    """Run the imports. Return the results directory and the expected values of each case."""
    directory, cases = tmp_path_factory.mktemp("field"), runpy.run_path(str(shared / "cases/formats.py"))
    config, expected = {"datasets": {}, "benchmarks": {}}, {}
    for case in *DATASETS, *BENCHMARKS, "onnx_batch_of_one", "turned_photos":
        (case_directory := directory / "{downloads}" / case).mkdir(parents=True)
        fragment, expected[case] = cases[case](case_directory, shared / "faces/lfw/train")
        for section, entries in fragment.items():
            renamed_entries = {case: next(iter(entries.values()))} if section in ("datasets", "benchmarks") else entries
            config[section] = config.get(section, {}) | renamed_entries
    config["datasets"]["group_folders"]["group_from"] = "folder 2"
    targets = [f"results/datasets/{case}" for case in config["datasets"]]
    targets += [f"results/benchmarks/{case}/pairs.csv" for case in BENCHMARKS]
    targets += ["results/embeddings/onnx_batch_of_one/vit.npy", "results/work/groups/group_folders.json"]
    run_snakemake(directory, *targets, config=config)
    return directory / "results", expected


@pytest.mark.parametrize("case", DATASETS)
def test_dataset_summary_matches_expected(study, case):
    results, expected = study
    summary = json.loads((results / f"work/datasets/{case}.json").read_text())
    assert {key: summary[key] for key in expected[case]} == expected[case]


@pytest.mark.parametrize("case", BENCHMARKS)
def test_benchmark_pairs_and_folds_match_expected(study, case):
    results, expected = study
    pairs = pd.read_csv(results / f"benchmarks/{case}/pairs.csv")
    assert {"pairs": len(pairs), "genuine": pairs["same"].sum(), "folds": pairs["fold"].nunique()} == expected[case]
    assert pairs.groupby("fold")["same"].mean().eq(0.5).all()


def test_group_from_directory_level_fills_group_table(study):
    rows = json.loads((study[0] / "work/groups/group_folders.json").read_text())["rows"]
    assert {row["group"]: row["images"] for row in rows} == dict.fromkeys(
        ["African", "Asian", "Caucasian", "Indian"], 12
    )


def test_onnx_model_with_batch_size_one(study):
    results, expected = study
    assert (
        np.load(results / "embeddings/onnx_batch_of_one/vit.npy").shape == expected["onnx_batch_of_one"]["embeddings"]
    )


def test_rotated_images_are_stored_upright(study, runtime, dlib):
    faceset = FaceSet(study[0] / "datasets/turned_photos")
    crops = np.concatenate(list(faceset.crops(1)))
    assert len(crops) == 80
    assert UprightClassifier(runtime)(crops).all()
    # dlib is independent of the orientation correction, and does not match an upside-down face.
    embeddings = dlib(crops)
    assert (embeddings[::2] * embeddings[1::2]).sum(axis=1).min() > 0.97
