"""Per-class sampling, and the selection of new identities."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch

from support import TINY_GENERATOR, create_noise_faceset
from synthfaces.alignment.locator import FaceLocator
from synthfaces.core.faceset import FaceSet, write_faceset
from synthfaces.core.resampling import to_pil_images
from synthfaces.evaluation.embeddings import compute_centroids, compute_mean_genuine_scores
from synthfaces.io.models.embedder import embed_faceset
from synthfaces.methods.samplers import rendering
from synthfaces.methods.samplers.direct import PerClass
from synthfaces.methods.samplers.new_identities import NewIdentities, selection
from synthfaces.methods.samplers.new_identities.candidates import Candidate, CandidateEvaluator
from synthfaces.methods.samplers.new_identities.selection import IdentitySelector, sample_new_identities
from synthfaces.methods.samplers.rendering import IdentitySpec, Renderer, draw_identity, find_heaviest_parents
from synthfaces.networks.shapes import StyleGanShape
from synthfaces.networks.stylegan import StyleGan2
from synthfaces.privacy.audit import measure_parent_similarity
from synthfaces.privacy.calibration import fit_calibration


@pytest.fixture
def untrained_generator(tmp_path):
    generator = StyleGan2(StyleGanShape(**TINY_GENERATOR), ["a", "b", "c"])
    for name, parameter in generator.named_parameters():
        if name.endswith("noise_strength"):
            torch.nn.init.ones_(parameter)
    generator.save(tmp_path / "generator")
    return tmp_path / "generator"


def sample_per_class(weights, runtime, directory, seed=0, **settings):
    settings = PerClass(generator="g", **settings)
    renderer = Renderer.from_weights(weights, settings, seed, FaceLocator(runtime))
    summary = settings.sample(renderer, directory, directory.with_suffix(".csv"))
    faceset = FaceSet(directory)
    return summary, dict(
        zip(faceset.table["name"], (crop.astype(int) for batch in faceset.crops(1) for crop in batch), strict=True)
    )


def test_image_depends_only_on_seed_identity_and_index(untrained_generator, runtime, monkeypatch, tmp_path):
    _, large_set = sample_per_class(
        untrained_generator, runtime, tmp_path / "many", images_per_identity=9, realign=False
    )
    _, reseeded_set = sample_per_class(
        untrained_generator, runtime, tmp_path / "other", seed=1, images_per_identity=1, realign=False
    )
    monkeypatch.setitem(rendering.MAX_BATCH_PIXELS, "cpu", 1)
    _, small_set = sample_per_class(
        untrained_generator, runtime, tmp_path / "few", images_per_identity=2, realign=False
    )
    assert len(small_set) == 6
    assert all(np.abs(small_set[name] - large_set[name]).max() <= 2 for name in small_set)
    assert np.abs(large_set["a/0000.png"] - large_set["a/0001.png"]).mean() > 10
    assert np.abs(large_set["a/0000.png"] - reseeded_set["a/0000.png"]).mean() > 10


def test_redraws_are_bounded_and_failures_are_listed(untrained_generator, runtime, monkeypatch, tmp_path):
    rendered_images = []

    def align_every_third_image(self, pixels):
        crops = list(map(rendering.AlignedCrop, to_pil_images(pixels), pixels))
        rendered_images.extend(crop.image.tobytes() for crop in crops)
        return [crop if position % 3 == 0 else None for position, crop in enumerate(crops)]

    monkeypatch.setattr(Renderer, "_align", align_every_third_image)
    summary, _ = sample_per_class(untrained_generator, runtime, tmp_path / "set", images_per_identity=3, redraws=1)
    assert (summary["images"], summary["rejected"], summary["first_faces"]) == (5, 4, 3)
    assert len(set(rendered_images)) == len(rendered_images) == 9 + 6
    assert set(pd.read_csv(tmp_path / "set.csv")["reason"]) == {"no face found in 2 draws"}


@pytest.mark.parametrize(("mix", "max_squared_weight"), [("gaussian", 0.5), ("skewed", 0.02)])
def test_new_identity_weights_are_spread_over_many_classes(mix, max_squared_weight):
    settings = NewIdentities(generator="g", method="new_identities", identities=1, mix=mix)
    for index in range(200):
        identity = draw_identity(str(index), 1000, settings, seed=0)
        assert len(set(identity.classes)) == 32
        assert (identity.weights.sum(), np.square(identity.weights).sum()) == pytest.approx((1, 1))
        assert identity.weights.max() ** 2 < max_squared_weight


@pytest.mark.parametrize(
    ("overrides", "class_count", "expected_mix"),
    [
        ({}, 30, "skewed"),
        ({}, 99, "skewed"),
        ({}, 128, "gaussian"),
        ({"parents": 32}, 1000, "skewed"),
        ({"parents": 32, "mix": "gaussian"}, 1000, "gaussian"),
    ],
)
def test_small_recipe_uses_gaussian_mix_only_with_enough_parents(overrides, class_count, expected_mix):
    settings = NewIdentities(generator="g", method="new_identities", recipe="small", **overrides)
    weights = draw_identity("a", class_count, settings, seed=0).weights
    assert len(set(weights)) == {"skewed": 2, "gaussian": len(weights)}[expected_mix]


@pytest.mark.parametrize(("stored_mix", "is_counted"), [("skewed", True), ("gaussian", False)])
def test_parent_score_max_covers_all_parents_of_equal_weight(tmp_path, stored_mix, is_counted):
    """With `gaussian`, the stored set predates the fallback to `skewed`, and has a single heaviest parent."""
    settings = NewIdentities(generator="g", method="new_identities", recipe="small")
    classes = create_noise_faceset(tmp_path / "classes", [f"c{index:02d}" for index in range(32)])
    skewed = draw_identity("new", 32, settings, seed=0)
    stored = draw_identity("new", 32, settings.model_copy(update={"parents": 32, "mix": stored_mix}), seed=0)
    row = {"image": b"", "identity": "new", "name": "new/0"} | selection.get_parent_columns(stored, classes.identities)
    write_faceset(tmp_path / "set", [row], 16, selection.PARENT_FIELDS)
    heaviest_parents = skewed.classes[skewed.weights == skewed.weights.max()]
    leaked_index = next(index for index in heaviest_parents if classes.identities[index] != row["parent"])
    find_parents = partial(find_heaviest_parents, classes=classes.identities, settings=settings, seed=0)
    basis = np.eye(32, dtype=np.float32)
    summary = measure_parent_similarity(FaceSet(tmp_path / "set"), basis[[leaked_index]], classes, basis, find_parents)
    assert (summary["parent_score"], summary["parent_score_max"]) == pytest.approx((0, float(is_counted)))


@pytest.fixture(scope="module")
def identity_search(small_generator, orl_faces, dlib, locator, tmp_path_factory):
    directory = tmp_path_factory.mktemp("search")
    real_embeddings = embed_faceset(orl_faces, dlib)
    calibration = fit_calibration(real_embeddings, orl_faces.labels)

    def run_search(name, **overrides):
        settings = NewIdentities(generator="g", method="new_identities", realign=False, **overrides)
        renderer = Renderer.from_weights(small_generator, settings, 0, locator)
        evaluator, selector = (
            CandidateEvaluator(renderer, dlib, real_embeddings, calibration, settings),
            IdentitySelector(settings, calibration),
        )
        summary = sample_new_identities(evaluator, selector, 99, directory / name, directory / "rejected.csv")
        return FaceSet(directory / name), summary

    return run_search, real_embeddings, calibration


def test_selected_identities_satisfy_all_thresholds(identity_search, dlib):
    run_search, real_embeddings, calibration = identity_search
    faceset, summary = run_search(
        "kept",
        identities=3,
        images_per_identity=6,
        leakage_percentile=80,
        tries_per_identity=40,
        spread=2,
        mix="gaussian",
        separation=0.97,
    )
    embeddings = embed_faceset(faceset, dlib)
    centroids = compute_centroids(embeddings, faceset.labels)
    assert (summary["identities"], summary["selection"]["shortfall"]) == (3, "")
    assert summary["selection"]["candidates"] > 3
    assert (embeddings @ real_embeddings.T).max() < calibration.get_image_threshold(80)
    assert np.triu(centroids @ centroids.T, 1).max() < 0.97
    assert compute_mean_genuine_scores(embeddings, faceset.labels).min() >= calibration.get_drift_limit(1)


def test_outlier_removal_repeats_until_convergence():
    candidate, angles = Candidate(IdentitySpec("new")), np.radians([0, 0, 0, 0, 45, 68])
    candidate.crops = dict.fromkeys(range(6))
    candidate.embeddings = dict(enumerate(np.column_stack([np.cos(angles), np.sin(angles)])))
    candidate.drop_outliers(0.73)
    assert [name for name, _ in candidate.record.dropped] == ["new/0005.png", "new/0004.png"]


def test_leakage_cosine_overrides_leakage_percentile(identity_search):
    run_search, _, _ = identity_search
    overrides = {"identities": 1, "images_per_identity": 2, "tries_per_identity": 3, "drift_percentile": 0}
    assert run_search("strict", leakage=0.1, leakage_percentile=100, **overrides)[1]["selection"]["near_real"] == 3
    assert run_search("lax", leakage=0.9999, leakage_percentile=0, **overrides)[1]["selection"]["near_real"] == 0


def test_shortfall_is_reported_with_main_cause(identity_search):
    run_search, _, _ = identity_search
    _, summary = run_search(
        "short", identities=12, images_per_identity=2, separation_percentile=0, tries_per_identity=2
    )
    assert summary["selection"]["candidates"] == 24
    assert summary["identities"] < 12
    assert "in 24 tries; the main cause was 'near an identity already kept'" in summary["selection"]["shortfall"]


def test_drifted_images_are_rejected(identity_search):
    run_search, _, _ = identity_search
    _, summary = run_search("drift", identities=3, images_per_identity=10, drift_percentile=60, min_images=2)
    assert summary["reasons"]["drifted from its identity"] == 10 * summary["identities"] - summary["images"] > 0
