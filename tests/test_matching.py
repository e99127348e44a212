"""The null model and the evidence per identity, on random embeddings."""

from dataclasses import replace

import numpy as np
import pytest

from support import build_source_index, create_clustered_embeddings, match_rows
from synthfaces.evaluation.embeddings import l2_normalize
from synthfaces.privacy.calibration import Calibration, fit_calibration
from synthfaces.privacy.matching import AuditedFaces, find_matches, get_likely_threshold
from synthfaces.privacy.null_model import NullModel, fit_null_model

DIMENSIONS = 256


def draw_identities(identity_count, image_count, seed=0):
    return create_clustered_embeddings(identity_count, image_count, size=DIMENSIONS, seed=seed)


@pytest.mark.parametrize("source_size", [10, 30, 300])
def test_one_source_identity_is_detected_without_false_alarms(source_size):
    embeddings, labels = draw_identities(source_size, 10)
    enrolled = np.arange(len(labels)) % 10 < 5
    source = build_source_index(embeddings[enrolled], labels[enrolled])
    nonmated, nonmated_labels = draw_identities(400, 5, seed=1)
    assert not match_rows(nonmated, nonmated_labels, source).has_real_identities
    planted = match_rows(np.r_[nonmated, embeddings[5:10]], np.r_[nonmated_labels, [400] * 5], source)
    assert np.flatnonzero(planted.table["centre_likely"]).tolist() == list(range(2000, 2005))
    assert planted.has_real_identities


def test_likely_threshold_grows_with_the_number_of_comparisons():
    model = fit_null_model(*draw_identities(100, 4))
    thresholds = [get_likely_threshold(model, count, count, None) for count in (100, 5000, 500_000)]
    assert thresholds[0] + 0.05 < thresholds[1] < thresholds[2] - 0.05


def test_centroid_matches_alone_give_an_excess():
    real, real_labels = draw_identities(200, 4)
    labels = np.repeat(np.arange(200), 40)
    noise = l2_normalize(np.random.default_rng(1).standard_normal((len(labels), DIMENSIONS), np.float32))
    matches = match_rows(l2_normalize(0.05 * real[4 * labels] + noise), labels, build_source_index(real, real_labels))
    assert not matches.table["likely"].any()
    assert matches.table["flagged"].mean() < 0.03
    assert matches.has_excess


@pytest.mark.parametrize("image_count", [3, 15, 50])
def test_chance_rate_per_identity_does_not_grow_with_its_images(image_count):
    embeddings, labels = create_clustered_embeddings(600, image_count, spread=3, size=DIMENSIONS, seed=1)
    table = match_rows(embeddings, labels, build_source_index(*draw_identities(500, 4))).table
    assert 0.005 < table["identity_flagged"].mean() <= 0.05
    assert table["identity_chance"].mean() == pytest.approx(0.02, abs=0.005)


def test_centroid_threshold_allows_for_a_common_direction():
    def add_offset(embeddings, labels):
        return l2_normalize(embeddings + np.float32(0.15)), labels

    source = build_source_index(*add_offset(*draw_identities(1000, 1)))
    matches = match_rows(*add_offset(*draw_identities(400, 15, seed=1)), source)
    assert (matches.table["centre_score"] >= matches.thresholds.image).mean() > 0.95
    assert matches.table["centre_flagged"].mean() < 0.15


@pytest.mark.parametrize("duplicate_fraction", [0.05, 0.5, 1])
def test_duplicate_labels_do_not_raise_the_thresholds(duplicate_fraction):
    embeddings, labels = draw_identities(300, 6)
    split = np.where((labels < 300 * duplicate_fraction) & (np.arange(len(labels)) % 2 == 1), labels + 300, labels)
    clean, noisy = (
        build_source_index(embeddings, np.unique(variant, return_inverse=True)[1]) for variant in (labels, split)
    )
    assert noisy.null_model.get_threshold(1e-9) <= clean.null_model.get_threshold(1e-9) + 0.005
    assert noisy.get_image_threshold(99) <= clean.get_image_threshold(99) + 0.005


def test_similar_identities_removed_by_cleaning_count_towards_chance_rate():
    source = build_source_index(*draw_identities(500, 4))
    scores = source.calibration.max_nonmated_scores
    source.calibration.max_nonmated_scores = scores[scores < np.quantile(scores, 0.9)]
    assert source.get_image_threshold(99) == pytest.approx(np.quantile(scores, 0.99), abs=1e-4)
    # A judge whose mated scores reach as low cannot tell them from duplicates, and keeps the stricter threshold.
    source.null_model = replace(source.null_model, certain_neighbour_scores=[])
    matches = match_rows(*draw_identities(3000, 1, seed=1), source)
    assert matches.image_rate == pytest.approx(matches.table["flagged"].mean(), rel=0.3)
    assert matches.image_rate > 0.08
    assert not matches.has_real_identities


def test_mostly_mislabelled_source_is_marked_and_keeps_its_threshold():
    embeddings, labels = draw_identities(100, 6)
    shuffled = np.where(np.arange(len(labels)) % 6 < 2, labels, np.random.default_rng(0).permutation(labels))
    clean, noisy = (build_source_index(embeddings, variant) for variant in (labels, shuffled))
    assert (clean.calibration.has_unreliable_labels, noisy.calibration.has_unreliable_labels) == (False, True)
    assert (
        noisy.get_image_threshold(99) <= 1.5 * clean.get_image_threshold(99) < noisy.calibration.get_image_threshold(99)
    )


def test_match_between_non_upright_crops_is_flagged_but_not_likely():
    real, labels = draw_identities(50, 4)
    source, faces = build_source_index(real, labels), AuditedFaces(real[:1], np.zeros(1, int), np.zeros(1, bool), 1)
    assert find_matches(faces, source, 99).table["likely"].all()
    source.upright[0] = False
    assert find_matches(faces, source, 99).table.iloc[0][["identity_flagged", "likely"]].tolist() == [True, False]


def test_statistics_load_from_files_with_or_without_newer_fields(tmp_path):
    embeddings, labels = draw_identities(20, 3)
    model, calibration = fit_null_model(embeddings, labels), fit_calibration(embeddings, labels)
    model.save(tmp_path / "null.json")
    assert NullModel.load(tmp_path / "null.json") == model
    fields = {
        "photo_to_others": calibration.max_nonmated_scores,
        "centre_to_others": calibration.centroid_max_nonmated_scores,
        "centre_to_centres": calibration.nearest_centroid_scores,
        "photo_fit": calibration.mean_mated_scores,
    } | dict.fromkeys(["repeated_photos", "duplicate_labels", "mislabelled_photos"], 0)
    np.savez(tmp_path / "released.npz", **fields, photo_to_other_labels=np.zeros(3), typical_match=0.7)
    assert Calibration.load(tmp_path / "released.npz").get_image_threshold(99) == calibration.get_image_threshold(99)
