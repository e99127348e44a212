"""Error rates, separability, nearest-neighbour search and rank statistics."""

import json
from itertools import combinations

import numpy as np
import pandas as pd
import pytest

from support import create_clustered_embeddings, create_noise_faceset
from synthfaces.evaluation import neighbours, tensor_search
from synthfaces.evaluation.distributions import compute_nearer_fraction, compute_scaled_overlap
from synthfaces.evaluation.embeddings import compute_intra_class_variances, l2_normalize
from synthfaces.evaluation.error_rates import ErrorRates, SortedScores
from synthfaces.evaluation.separability import (
    measure_identity_link,
    measure_separability,
    score_genuine_pairs,
    score_impostor_pairs,
)
from synthfaces.evaluation.verification import compute_fold_accuracies
from synthfaces.study.settings import EvaluationSettings

FAST_EVALUATION = EvaluationSettings(bootstrap=100)


def load_reference_cases(reference, name):
    """Yield the JSON description and the arrays of each case in a reference file."""
    archive = np.load(reference / f"metrics/{name}.npz")
    for case in json.loads((reference / f"metrics/{name}.json").read_text())["cases"]:
        prefix = f"{case['name']}_"
        yield case, {key.removeprefix(prefix): archive[key] for key in archive if key.startswith(prefix)}


def test_error_rates_match_reference(reference):
    for case, scores in load_reference_cases(reference, "scores"):
        rates = ErrorRates.from_scores(scores["genuine"], scores["impostor"])
        # pyeer returns 1 if all scores are equal, but the EER is then at chance level.
        assert rates.compute_eer() == pytest.approx(
            0.5 if case["name"] == "all_equal" else case["pyeer"]["eer"], abs=1e-9
        )
        assert rates.compute_fnmr_at_fmr(0.01) == pytest.approx(case["strictly_below"]["fmr100"], abs=1e-9)
        assert rates.compute_fnmr_at_fmr(0.001) == pytest.approx(case["strictly_below"]["fmr1000"], abs=1e-9)


def test_fold_accuracies_match_reference(reference):
    for case, arrays in load_reference_cases(reference, "verification"):
        embeddings = l2_normalize(arrays["embeddings"].astype(float) + arrays["mirror_embeddings"])
        distances = np.square(embeddings[::2] - embeddings[1::2]).sum(axis=1)
        accuracies = compute_fold_accuracies(distances, arrays["same"], 10)
        assert accuracies == pytest.approx(case["fold_accuracies"], abs=1e-9)
        assert accuracies.std() == pytest.approx(case["std"], abs=1e-9)


def test_weighted_scores_equal_repeated_scores():
    rng = np.random.default_rng(0)
    for _ in range(50):
        scores = [np.sort(rng.normal(mean, 1, 60).round(1)) for mean in (1.5, 0)]
        weights = [rng.integers(0, 4, 60) for _ in scores]
        weighted = ErrorRates(*map(SortedScores, scores, weights))
        repeated = ErrorRates.from_scores(*map(np.repeat, scores, weights))
        assert (weighted.compute_eer(), weighted.compute_fnmr_at_fmr(0.1)) == pytest.approx(
            (repeated.compute_eer(), repeated.compute_fnmr_at_fmr(0.1))
        )


def test_intra_class_variance_matches_pairwise_definition():
    embeddings, labels = create_clustered_embeddings(3, [4, 7, 1])
    class_embeddings = embeddings[labels == 1]
    expected = sum(np.square(a - b).mean() for a, b in combinations(class_embeddings, 2)) / (7 * 6)
    variances = compute_intra_class_variances(embeddings, labels)
    assert variances[1] == pytest.approx(expected, rel=1e-5)
    assert np.isnan(variances[2])


def test_genuine_pairs_are_exhaustive_and_impostors_are_sampled_per_image():
    rng = np.random.default_rng(0)
    embeddings, labels = create_clustered_embeddings(30, 5)
    order = rng.permutation(150)
    embeddings, labels = embeddings[order], labels[order]
    genuine, impostor = score_genuine_pairs(embeddings, labels, rng), score_impostor_pairs(embeddings, labels, 100, rng)
    assert set(zip(genuine.first, genuine.second, strict=True)) == {
        (a, b) for a, b in combinations(range(150), 2) if labels[a] == labels[b]
    }
    assert (labels[impostor.first] != labels[impostor.second]).all()
    assert all(len(set(impostor.second[impostor.first == row])) == 100 for row in range(150))
    assert set(impostor.second) == set(range(150))
    for pairs in genuine, impostor:
        assert pairs.score == pytest.approx((embeddings[pairs.first] * embeddings[pairs.second]).sum(axis=1), abs=1e-6)


def test_rates_are_omitted_with_too_few_pairs(tmp_path):
    # 2,250 distinct impostor pairs, but each can be sampled from both of its images.
    summary = measure_separability(*create_clustered_embeddings(6, 12), FAST_EVALUATION, 0, tmp_path / "scores.parquet")
    assert summary["impostor_scores"] > 3000
    assert summary["fmr1000"] == "too few impostors"
    assert 0 <= summary["fmr100"] <= 1
    assert pd.read_parquet(tmp_path / "scores.parquet")["genuine"].sum() == 6 * 66
    assert measure_separability(*create_clustered_embeddings(1, 5), FAST_EVALUATION, 0)["eer"] == "too few impostors"
    assert measure_separability(*create_clustered_embeddings(9, 1), FAST_EVALUATION, 0)["icv"] == "no genuine pairs"
    assert measure_separability(*create_clustered_embeddings(0, 1), FAST_EVALUATION, 0)["eer"] == "no genuine pairs"


def test_eer_interval_coverage_with_heterogeneous_identities():
    def create_identities(count, seed):
        spread = np.random.default_rng(seed).uniform(0.5, 2, count).repeat(8)[:, None]
        return create_clustered_embeddings(count, 8, spread, size=32, seed=seed + 1000)

    population_settings = EvaluationSettings(bootstrap=20, impostors_per_image=20)
    true_eer = measure_separability(*create_identities(1500, 99), population_settings, 0)["eer"]
    summaries = [measure_separability(*create_identities(25, seed), FAST_EVALUATION, seed) for seed in range(30)]
    assert sum(summary["eer_low"] <= true_eer <= summary["eer_high"] for summary in summaries) >= 26
    mean_width = np.mean([summary["eer_high"] - summary["eer_low"] for summary in summaries])
    assert mean_width < 2 * 3.92 * np.std([summary["eer"] for summary in summaries])


def test_identity_link_uses_first_two_images_as_references(tmp_path):
    real, synthetic = create_noise_faceset(tmp_path / "real", "aaabbb"), create_noise_faceset(tmp_path / "fake", "bz")
    x, y, z = np.eye(3)
    link = measure_identity_link(real, np.array([x, x, x, y, z, y]), synthetic, np.array([z, x]))
    assert (link["authentic_mean"], link["synthetic_mean"]) == (0.75, 0.5)


@pytest.fixture(params=["screened in fp32", "screened in bf16", "screened in fp16"])
def small_blocks(request, monkeypatch):
    monkeypatch.setattr(neighbours, "supports_bf16_screening", lambda _: "bf16" in request.param)
    monkeypatch.setattr(neighbours, "uses_tensor_cores", lambda _: "fp16" in request.param)
    monkeypatch.setattr(tensor_search, "_validation_results", {})
    monkeypatch.setattr(tensor_search, "SEGMENT_SIZE", 23)
    monkeypatch.setattr(tensor_search, "MAX_QUERIES_PER_BATCH", 17)
    for name, size in ("QUERY_BLOCK", 17), ("BF16_QUERY_BLOCK", 17), ("GALLERY_BLOCK", 23):
        monkeypatch.setattr(neighbours, name, size)
    yield
    assert all(tensor_search._validation_results.values())


@pytest.mark.parametrize("norm", [1, 30])
def test_search_is_exact_below_bf16_resolution(small_blocks, norm):
    rng = np.random.default_rng(0)
    vectors = norm * l2_normalize((rng.standard_normal(8) + 0.1 * rng.standard_normal((400, 8))).astype(np.float32))
    queries, gallery = vectors[:100], vectors[100:]
    assert (neighbours.Gallery(gallery).find_nearest(queries)[1] == (queries @ gallery.T).argmax(axis=1)).all()


def test_search_returns_minus_infinity_without_eligible_vectors(small_blocks):
    vectors, groups = create_clustered_embeddings(1, 50)
    assert (neighbours.Gallery(vectors, groups).find_nearest(vectors, groups)[0] == -np.inf).all()


def test_blocked_search_matches_brute_force(small_blocks):
    vectors, groups = create_clustered_embeddings(20, 5)
    scores = vectors @ vectors.T
    scores[groups[:, None] == groups] = -np.inf
    best_scores, rows = neighbours.Gallery(vectors, groups).find_nearest(vectors, groups)
    assert best_scores == pytest.approx(scores.max(axis=1), abs=1e-6)
    assert (rows == scores.argmax(axis=1)).all()
    assert (neighbours.Gallery(vectors, groups).find_nearest(vectors)[1] == np.arange(100)).all()


@pytest.fixture
def tensor_cores(monkeypatch):
    monkeypatch.setattr(neighbours, "uses_tensor_cores", lambda _: True)
    monkeypatch.setattr(tensor_search, "_validation_results", {})


@pytest.mark.parametrize("norm", [1e-6, 1, 1e6])
def test_fp16_screening_resolves_near_ties_without_the_plain_search(tensor_cores, monkeypatch, norm):
    rng = np.random.default_rng(0)
    centres = rng.standard_normal((200, 1, 53))
    gallery = norm * l2_normalize(centres + 0.02 * rng.standard_normal((200, 6, 53))).astype(np.float32)
    queries, gallery = gallery[:, 0], rng.permutation(gallery[:, 1:].reshape(-1, 53))
    expected = (queries.astype(float) @ gallery.T).argmax(axis=1)
    rounded = (queries / norm).astype(np.float16) @ (gallery / norm).astype(np.float16).T
    assert (rounded.argmax(axis=1) != expected).mean() > 0.3
    tensor_search._validation_results[neighbours.CPU] = True
    monkeypatch.delattr(tensor_search.TensorCoreSearch, "_search_plain")
    assert (neighbours.Gallery(gallery).find_nearest(queries)[1] == expected).all()


def test_fp16_screening_returns_the_first_of_equal_vectors(tensor_cores):
    vectors = l2_normalize(np.random.default_rng(0).standard_normal((5, 8), np.float32))
    for copy_count in 3, 500:
        rows = neighbours.Gallery(np.tile(vectors, (copy_count, 1))).find_nearest(vectors)[1]
        assert (rows == np.arange(5)).all()


def test_faulty_fp16_product_falls_back_to_fp32(tensor_cores, caplog):
    vectors, _ = create_clustered_embeddings(20, 5)
    gallery = neighbours.Gallery(vectors)
    gallery.tensor_search.rounded.neg_()
    assert (gallery.find_nearest(vectors)[1] == np.arange(100)).all()
    assert "the search runs in fp32" in caplog.text


def test_nearer_fraction_averages_over_all_subsets():
    scores = np.random.default_rng(0).random((50, 10))
    larger_group, smaller_group = scores[:, :7], scores[:, 7:]
    subsets = map(list, combinations(range(7), 3))
    expected = np.mean([larger_group[:, subset].max(axis=1) > smaller_group.max(axis=1) for subset in subsets])
    assert compute_nearer_fraction(larger_group, smaller_group) == pytest.approx(expected)
    assert compute_nearer_fraction(smaller_group, larger_group) == pytest.approx(1 - expected)


def test_scaled_overlap_counts_ties_as_halves():
    assert compute_scaled_overlap(np.array([1.0, 2, 5]), np.array([2.0, 3])) == pytest.approx((0 + 0.5 + 2) / 6)
