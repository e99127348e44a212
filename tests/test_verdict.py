"""The gate's decision, on constructed evidence."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest

from synthfaces.privacy.evidence import Evidence, JudgeSearch, count_matches
from synthfaces.privacy.gate import build_withheld_list
from synthfaces.privacy.matching import estimate_missed_identities, has_excess
from synthfaces.privacy.outcomes import CENTROID_MATCH, NOT_UPRIGHT, RELATED_SET, TOO_POOR
from synthfaces.privacy.settings import GatePolicy
from synthfaces.privacy.verdict import PreviousVerdict, decide_verdict

FACE_COUNT = 400


def build_mask(rows, count=FACE_COUNT):
    return np.isin(np.arange(count), rows)


def build_search(power=0.95, flagged=(), independent=True, count=FACE_COUNT, by_centroid=(), **summary):
    masks = {"flagged": flagged, "centre_flagged": by_centroid, "identity_flagged": [*flagged, *by_centroid]}
    matches = pd.DataFrame({column: build_mask(rows, count) for column, rows in masks.items()}).assign(
        likely=False, centre_likely=False, portrait=False, power=power, identity_chance=0.01,
        recognisable=True, score=0.2, nearest=0, centre_score=0.5, centre_nearest=1,
    )  # fmt: skip
    defaults = {
        "judge": "j", "network": "dlib's ResNet", "stranger_rate": 0.01, "excess": False, "possible_excess": False,
        "near_own_class": None, "unreliable_labels": False, "detection_power": 0.9,
    }  # fmt: skip
    return JudgeSearch(defaults | summary, matches, independent)


def build_evidence(*searches, name="set", rotated=(), copies=(), **fields):
    count = len(searches[0].matches)
    names = np.arange(count).astype(str)
    faces = pd.DataFrame({"name": names, "identity": names, "key": np.arange(count)}).assign(
        upright=~build_mask(rotated, count), copy=build_mask(copies, count), possible_copy=False, is_row=True,
        likeness=0.0, original=0,
    )  # fmt: skip
    return Evidence(name, faces, searches, **fields)


@pytest.mark.parametrize(
    ("evidence", "status", "passed", "passed_if_allowed"),
    [
        (build_evidence(build_search(flagged=[0]), build_search(0.1, [1])), "cleared", 398, 398),
        (build_evidence(build_search(flagged=[0]), build_search(flagged=[1], independent=False)), "cleared", 398, 398),
        (build_evidence(build_search(0.2, [0]), build_search(0.1, [1])), "not checked", 0, 398),
        (build_evidence(build_search(independent=False), build_search(0.1)), "not checked", 0, 400),
        (build_evidence(build_search(independent=False)), "not checked", 0, 400),
        (build_evidence(build_search(unreliable_labels=True)), "not checked", 0, 400),
        (build_evidence(build_search(np.nan)), "not checked", 0, 400),
        (build_evidence(build_search(), obstacle="no pictures", rotated=[0]), "not checked", 0, 399),
        (build_evidence(build_search(), source_coverage=Counter(unsearched_files=1)), "not checked", 0, 400),
        (build_evidence(build_search(0.95, range(40), excess=True)), "partly cleared", 360, 360),
        (build_evidence(build_search(0.7, range(40), excess=True)), "leaks", 0, 0),
        (build_evidence(build_search(0.7, range(40))), "not checked", 0, 360),
        (build_evidence(build_search(0.7), build_search(0.9, range(40), False, excess=True)), "leaks", 0, 0),
    ],
)
def test_any_judge_withholds_but_only_strong_independent_judge_clears(evidence, status, passed, passed_if_allowed):
    verdict = decide_verdict(evidence, GatePolicy())
    assert (verdict.status, verdict.passed.sum()) == (status, passed)
    assert decide_verdict(evidence, GatePolicy(allow_unchecked=True)).passed.sum() == passed_if_allowed


@pytest.mark.parametrize(
    ("search", "fields", "outcome", "may_be_shared"),
    [
        ({}, {}, "no sign of real people", "yes"),
        ({}, {"rotated": range(8)}, "no sign of real people", "yes"),
        ({}, {"rotated": range(9), "own_coverage": None}, "no sign of real people", "yes"),
        ({}, {"copies": [0]}, "real people found", "partly"),
        ({"excess": True}, {}, "real people found", "partly"),
        ({}, {"copies": [0], "obstacle": "no judge"}, "real people found", "no"),
        ({"near_own_class": 0.5}, {}, "real people found", "no"),
        ({}, {"obstacle": "no judge"}, "could not check", "no"),
        ({}, {"own_coverage": Counter(unsearched_files=1)}, "could not check", "partly"),
        ({}, {"own_coverage": Counter(unsearched_pictures=1)}, "could not check", "partly"),
        ({}, {"source_coverage": Counter(undecodable_pictures=1)}, "could not check", "partly"),
        ({}, {"rotated": range(9)}, "could not check", "partly"),
        ({"detection_power": 0.4}, {}, "could not check", "partly"),
    ],
)
def test_clean_outcome_requires_complete_check(search, fields, outcome, may_be_shared):
    verdict = decide_verdict(
        build_evidence(build_search(**search), **{"own_coverage": Counter()} | fields), GatePolicy()
    )
    assert (verdict.outcome, verdict.may_be_shared) == (outcome, may_be_shared)
    assert (verdict.status == "cleared") == (may_be_shared == "yes")


def test_previous_match_prevents_clean_outcome():
    verdict = decide_verdict(
        build_evidence(build_search()), GatePolicy(), previous=PreviousVerdict("cleared", build_mask([0]))
    )
    assert (verdict.outcome, verdict.passed.sum()) == ("could not check", FACE_COUNT - 1)


@pytest.mark.parametrize(("network", "suggestion"), [("dlib's ResNet", "edgeface-s"), ("EdgeFace", "cvlface-ir101")])
def test_low_detection_power_suggests_stronger_judge(network, suggestion):
    search = build_search(detection_power=0.2, network=network)
    imported, sampled = (
        decide_verdict(build_evidence(search, own_coverage=coverage), GatePolicy()) for coverage in (Counter(), None)
    )
    assert (imported.status, sampled.status) == ("partly cleared", "cleared")
    for verdict in imported, sampled:
        assert "too weak for this many comparisons" in verdict.reason + verdict.remedy
        assert suggestion in verdict.remedy


@pytest.mark.parametrize(
    ("searches", "suggestion"),
    [
        ([build_search(network="EdgeFace", unreliable_labels=True)], "such as cvlface-ir101"),
        ([build_search(network="IResNet-100", unreliable_labels=True)], "if one exists"),
        ([build_search(0.2), build_search(network="EdgeFace", independent=False)], "such as cvlface-ir101"),
        ([build_search(0.2), build_search(network="IResNet-100", independent=False)], "such as edgeface-s"),
        ([build_search(0.2, network="IResNet-100")], "if one exists"),
    ],
)
def test_suggested_judge_is_not_already_in_use(searches, suggestion):
    assert suggestion in decide_verdict(build_evidence(*searches), GatePolicy()).remedy


@pytest.mark.parametrize("match_count", [200, 400])
def test_centroid_matches_count_towards_missed_identities(match_count):
    evidence = build_evidence(build_search(by_centroid=range(match_count), excess=True))
    verdict = decide_verdict(evidence, GatePolicy())
    assert (verdict.status, verdict.remaining > 0.04) == ("leaks", True)
    no_duplicates = pd.DataFrame(columns=["duplicate", "name"], dtype=str)
    first = build_withheld_list(evidence, verdict, np.array(["a.jpg", "b.jpg"]), no_duplicates).iloc[0]
    assert first[["reason", "score", "real_picture"]].tolist() == [CENTROID_MATCH, 0.5, "b.jpg"]


def test_small_inconclusive_set_suggests_larger_size():
    small = decide_verdict(build_evidence(build_search(0.75, [0, 1], count=30)), GatePolicy())
    assert (small.status, small.remedy.startswith("A larger set would settle it")) == ("not checked", True)
    assert decide_verdict(build_evidence(build_search(0.75, range(5), count=300)), GatePolicy()).status == "cleared"


def test_rotated_and_low_quality_images_are_withheld_from_cleared_set():
    search = build_search(np.where(np.arange(FACE_COUNT) == 1, 0.2, 0.9))
    search.matches.loc[2, "recognisable"] = False
    verdict = decide_verdict(build_evidence(search, rotated=[0]), GatePolicy())
    assert (verdict.status, *verdict.withheld[:4]) == ("cleared", NOT_UPRIGHT, TOO_POOR, TOO_POOR, "")


def test_set_without_upright_faces_is_not_checked():
    verdict = decide_verdict(
        build_evidence(build_search(), rotated=range(FACE_COUNT)), GatePolicy(allow_unchecked=True)
    )
    assert (verdict.status, verdict.passed.any()) == ("not checked", False)


def test_base_image_and_mates_share_one_verdict():
    base = build_evidence(build_search(flagged=[0]), name="base", rotated=[3], is_base=True)
    yaw, light = (build_evidence(build_search(flagged=[row]), name=name) for row, name in [(1, "yaw"), (2, "light")])
    for evidence, *relatives in (base, yaw, light), (yaw, base, light), (light, base, yaw):
        assert np.flatnonzero(~decide_verdict(evidence, GatePolicy(), relatives).passed).tolist() == [0, 1, 2, 3]
    assert decide_verdict(base, GatePolicy(), [yaw]).withheld[1] == RELATED_SET
    guided = decide_verdict(base, GatePolicy(), [build_evidence(build_search(independent=False), name="guided")])
    assert (guided.status, guided.passed.any()) == ("not checked", False)
    assert "shares its identities with guided" in guided.reason


def test_base_image_counts_once_across_mated_sets():
    family = [build_evidence(build_search(flagged=[1, row]), copies=[0]) for row in (2, 3, 4)]
    counts = count_matches(family)
    assert (counts["copies"], counts["possible_matches"]) == (1, 4)
    assert counts["chance_matches"] == pytest.approx(4)


def test_excess_accounts_for_threshold_uncertainty_of_small_source():
    assert has_excess(45, 1000, 0.01, source_identity_count=2000)
    assert not has_excess(45, 1000, 0.01, source_identity_count=30)
    assert not has_excess(14, 1000, 0.01, source_identity_count=2000)


@pytest.mark.parametrize("power", [0.6, 0.9])
def test_missed_identity_estimate_is_close_to_true_count(power):
    rng, labels = np.random.default_rng(0), np.arange(100_000)
    real = labels < 10_000
    matched, powers = rng.random(len(labels)) < np.where(real, power, 0.01), np.full(len(labels), power)
    estimate = estimate_missed_identities(labels, matched, 0.01, powers, powers)
    assert estimate == pytest.approx((real & ~matched).sum(), rel=0.1)
