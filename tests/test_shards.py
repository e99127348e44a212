"""Results do not depend on the number of shards."""

import shutil
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pytest

from support import run_snakemake
from synthfaces.alignment.importing import import_dataset
from synthfaces.alignment.locator import FaceLocator
from synthfaces.alignment.settings import ImportSettings
from synthfaces.core.chunks import gather_facesets, gather_rows
from synthfaces.core.faceset import FaceSet
from synthfaces.core.shards import Shard
from synthfaces.evaluation.measures import measure_faceset
from synthfaces.io.models.embedder import Embedder, embed_faceset
from synthfaces.methods.samplers.direct import BaseImages, PerClass
from synthfaces.methods.samplers.new_identities import NewIdentities, selection
from synthfaces.methods.samplers.new_identities.candidates import CandidateEvaluator
from synthfaces.methods.samplers.new_identities.selection import IdentitySelector
from synthfaces.methods.samplers.pca_fr import PcaFr
from synthfaces.methods.samplers.pca_fr.walks import sample_pca_fr
from synthfaces.methods.samplers.rendering import Renderer
from synthfaces.privacy.calibration import fit_calibration
from synthfaces.study import resources
from synthfaces.study.validation import load_study


def assert_same_sets(first, second, max_mean_error=0.01):
    first, second = FaceSet(first), FaceSet(second)
    pd.testing.assert_frame_equal(first.table, second.table, atol=1e-3)
    first_images, second_images = (np.concatenate(list(faceset.crops(1))).astype(int) for faceset in (first, second))
    assert np.abs(first_images - second_images).mean() < max_mean_error


def assert_shard_invariant(directory, make, shard_count, gather=gather_facesets, max_mean_error=0.01):
    """Assert that `make(output_directory, rejections_path, shard)` gives the same face set with and without shards.

    Returns:
        The unsharded and the gathered summary.
    """
    directory.mkdir()
    unsharded = make(directory / "unsharded", directory / "unsharded.csv", Shard())
    shard_outputs, rejection_paths = (
        [directory / f"{shard_index}{suffix}" for shard_index in range(shard_count)] for suffix in ("", ".csv")
    )
    summaries = [
        make(shard_outputs[shard_index], rejection_paths[shard_index], Shard(shard_index, shard_count))
        for shard_index in range(shard_count)
    ]
    gathered = gather(shard_outputs, summaries, rejection_paths, directory / "gathered", directory / "gathered.csv")
    assert_same_sets(directory / "unsharded", directory / "gathered", max_mean_error)
    assert (directory / "unsharded.csv").read_text() == (directory / "gathered.csv").read_text()
    return unsharded, gathered


def test_import_embedding_and_measures_with_more_shards_than_images(orl_directory, locator, dlib, tmp_path):
    source = shutil.copytree(orl_directory / "train/s08", tmp_path / "photos/s08").parent
    shutil.copytree(orl_directory / "train/s09", source / "s09")
    unsharded, gathered = assert_shard_invariant(
        tmp_path / "import", lambda *args: import_dataset(source, ImportSettings(path="."), locator, *args), 23
    )
    assert unsharded == gathered
    assert unsharded["rejected"] == 2

    faceset = FaceSet(tmp_path / "import/gathered")
    for shard_index in range(23):
        np.save(tmp_path / f"{shard_index}.npy", embed_faceset(faceset, dlib, shard=Shard(shard_index, 23)))
        measure_faceset(faceset, None, locator, shard=Shard(shard_index, 23)).to_parquet(
            tmp_path / f"{shard_index}.parquet"
        )
    for suffix in "npy", "parquet":
        gather_rows([tmp_path / f"{shard_index}.{suffix}" for shard_index in range(23)], tmp_path / f"all.{suffix}")
    assert np.load(tmp_path / "all.npy") == pytest.approx(embed_faceset(faceset, dlib), abs=1e-5)
    pd.testing.assert_frame_equal(
        pd.read_parquet(tmp_path / "all.parquet"), measure_faceset(faceset, None, locator), atol=1e-2
    )


def test_samplers_are_shard_invariant(small_generator, orl_faces, locator, dlib, tmp_path):
    def create_renderer(settings):
        return Renderer.from_weights(small_generator, settings, 0, locator)

    per_class_settings, base_settings = (
        PerClass(generator="g", images_per_identity=2, redraws=0),
        BaseImages(generator="g", method="base", count=7, realign=False),
    )
    unsharded, gathered = assert_shard_invariant(
        tmp_path / "classes", lambda *args: per_class_settings.sample(create_renderer(per_class_settings), *args), 3
    )
    assert unsharded == gathered
    assert_shard_invariant(
        tmp_path / "base", lambda *args: base_settings.sample(create_renderer(base_settings), *args), 9
    )

    base_faceset, real_embeddings = FaceSet(tmp_path / "base/gathered"), embed_faceset(orl_faces, dlib)
    walk_settings = PcaFr(
        base="b", method="pca_fr", guide="g", threshold=0.97, step=1, unit="std", max_steps=2, random_mates=2
    )
    assert_shard_invariant(
        tmp_path / "mates",
        lambda *args: sample_pca_fr(
            create_renderer(base_settings),
            dlib,
            base_faceset,
            base_faceset,
            (real_embeddings, orl_faces.labels),
            walk_settings,
            *args,
        ),
        3,
    )


@pytest.mark.parametrize(("oversampling", "batch_size"), [(3, 16), (0.3, 1), (0.3, 200)])
def test_new_identities_are_independent_of_shard_oversampling(
    small_generator, orl_faces, locator, dlib, tmp_path, monkeypatch, oversampling, batch_size
):
    real_embeddings = embed_faceset(orl_faces, dlib)
    calibration = fit_calibration(real_embeddings, orl_faces.labels)
    settings = NewIdentities(
        generator="g", identities=6, images_per_identity=3, tries_per_identity=10, realign=False, spread=2
    )

    def create_search(batch_size):
        (renderer := Renderer.from_weights(small_generator, settings, 0, locator)).batch_size = batch_size
        return CandidateEvaluator(renderer, dlib, real_embeddings, calibration, settings), IdentitySelector(
            settings, calibration
        )

    unsharded = selection.sample_new_identities(
        *create_search(1), 99, tmp_path / "unsharded", tmp_path / "unsharded.csv"
    )
    monkeypatch.setattr(selection, "OVERSAMPLING", oversampling)
    monkeypatch.setattr(selection, "MIN_SCREENING_BATCH", 4)
    shard_outputs = [tmp_path / str(shard_index) for shard_index in range(2)]
    for shard_index, shard_directory in enumerate(shard_outputs):
        selection.evaluate_shard(*create_search(batch_size), shard_directory, Shard(shard_index, 2))
    evaluator, selector = create_search(batch_size)
    gathered = selection.sample_new_identities(
        evaluator, selector, 99, tmp_path / "gathered", tmp_path / "gathered.csv", shard_outputs
    )

    assert (evaluator.renderer.first_draws > 0) == (oversampling < 1)
    assert_same_sets(tmp_path / "unsharded", tmp_path / "gathered")
    assert (tmp_path / "unsharded.csv").read_text() == (tmp_path / "gathered.csv").read_text()
    assert unsharded["selection"]["near_kept"] > 0
    assert unsharded["selection"] == pytest.approx(gathered["selection"], abs=1e-3)


@pytest.mark.parametrize("bf16", [True, False])
def test_auto_precision_is_shard_invariant_with_and_without_bf16(small_generator, orl_faces, runtime, bf16, tmp_path):
    auto_runtime, settings = (
        replace(runtime, precision="auto", bf16=bf16),
        BaseImages(generator="g", count=23, realign=False),
    )
    create_renderer, judge = (
        partial(Renderer.from_weights, small_generator, settings, 0, FaceLocator(auto_runtime)),
        Embedder("dlib", auto_runtime),
    )
    # bf16 resolves about one of 255 gray levels, and its rounding depends on the batch size.
    assert_shard_invariant(
        tmp_path / "base", lambda *args: settings.sample(create_renderer(), *args), 5, max_mean_error=0.5
    )
    shard_outputs = [embed_faceset(orl_faces, judge, shard=Shard(shard_index, 7)) for shard_index in range(7)]
    assert (np.concatenate(shard_outputs) * embed_faceset(orl_faces, judge)).sum(axis=1).min() > 0.9999


def test_shard_count_scales_with_dataset_size(tmp_path):
    with (tmp_path / "train.rec").open("wb") as file:
        file.truncate(2_700_000_000)
    datasets = {
        "casia": {"path": str(tmp_path)},
        "orl": {"path": "orl:train"},
        "fake": {"generator": "g", "images_per_identity": 10},
    }
    study = load_study({"datasets": datasets, "generators": {"g": {"train_on": "casia"}}})
    assert [resources.count_shards(study, name) for name in datasets] == [10, 1, 2]


@pytest.mark.slow
def test_workflow_results_are_shard_invariant(small_generator, tmp_path):
    sampler_settings = {"generator": "g", "realign": False}
    config = {
        "datasets": {
            "orl": {"path": "orl:test", "filter": {"eye_distance": None}},
            "new": sampler_settings
            | {"method": "new_identities", "identities": 2, "images_per_identity": 3, "spread": 2},
            "base": sampler_settings | {"count": 30, "realign": True, "method": "base"},
            "smile": {"base": "base", "method": "interfacegan", "attribute": "smile", "identities": 5},
        },
        "generators": {"g": {"weights": str(small_generator), "trained_on": "orl"}},
        "recognizers": {"dlib": {"weights": "dlib"}},
        "evaluation": {"judges": "dlib", "bootstrap": 20},
        "quality": {"datasets": ["base"]},
        # bf16 rounding depends on the batch size.
        "precision": "fp32",
    }
    for shard_count in 1, 2:
        (tmp_path / str(shard_count)).mkdir()
        output = run_snakemake(
            tmp_path / str(shard_count), "results/tables", config=config | {"cluster": {"shards": shard_count}}
        )
        assert ("gather_" in output) == ("rule search:" in output) == (shard_count == 2)
    for name in config["datasets"]:
        assert_same_sets(*(tmp_path / f"{shard_count}/results/datasets/{name}" for shard_count in (1, 2)))
        if name != "orl":
            for table in f"inspection/{name}", f"audit/{name}/dlib":
                frames = (
                    pd.read_parquet(tmp_path / f"{shard_count}/results/work/{table}.parquet") for shard_count in (1, 2)
                )
                pd.testing.assert_frame_equal(
                    *(frame.drop(columns="key", errors="ignore") for frame in frames), atol=1e-2
                )
    assert pd.read_csv(tmp_path / "1/results/tables/mates.csv")["dataset"].tolist() == ["smile"]
    for name in "datasets", "leakage", "selection", "filtering", "edits":
        pd.testing.assert_frame_equal(
            *(pd.read_csv(tmp_path / f"{shard_count}/results/tables/{name}.csv") for shard_count in (1, 2)), atol=1e-3
        )
