"""The report's comparison sentences, and the grouping of datasets into release entries."""

import numpy as np
import pandas as pd
import pytest

from synthfaces.core.tables import write_summary
from synthfaces.report.comparisons import ComparisonWriter, TrainingSetComparison
from synthfaces.report.release_summary import build_release_entries, describe_test_sets, get_study_title
from synthfaces.report.results import (
    StudyResults,
    average_over_seeds,
    get_estimate,
    is_trained_on_dataset,
    pool_benchmark_outcomes,
    rank_by_intervals,
)
from synthfaces.report.symface import SymFaceAnalysis
from synthfaces.study.settings import Study

CONFIG = {
    "datasets": {
        "real": {"path": "-"},
        "with": {"generator": "with"},
        "without": {"generator": "without"},
        "passed": {"gated": "with"},
        "base": {"generator": "with", "count": 9},
        "yaw": {"base": "base", "attribute": "yaw", "distances": [1]},
        "smile": {"base": "base", "attribute": "smile", "distances": [1]},
    },
    "generators": {
        "with": {"train_on": "real", "id3": "a"},
        "without": {"train_on": "real", "id3": "a", "identity": {"bns_weight": 0}},
    },
    "recognizers": {
        name: {"train_on": sets}
        for name, sets in {"a": "real", "b": "with", "c": "without", "d": ["real", "passed"], "e": "passed"}.items()
    },
    "benchmarks": {"small": {"path": "-"}, "large": {"path": "-"}},
    "quality": {"algorithms": {"q": {"method": "serfiq", "recognizer": "e"}}},
}
STUDY = Study.model_validate(CONFIG)


def create_findings(directory, **error_counts):
    """Return findings in which each recognizer fails on the first `error_counts[name]` pairs of each benchmark."""
    for benchmark, pair_count in ("small", 100), ("large", 400):
        (directory / benchmark).mkdir(exist_ok=True)
        for name, count in error_counts.items():
            pd.DataFrame({"correct": np.arange(pair_count) >= count}).to_csv(directory / benchmark / f"{name}.csv")
    return StudyResults(STUDY, lambda kind: list(directory.glob("*/*.csv")) if kind == "pair_scores" else [])


def test_average_weights_benchmarks_equally(tmp_path):
    assert pool_benchmark_outcomes(create_findings(tmp_path, a=20))["a"].mean() == pytest.approx((0.8 + 0.95) / 2)


@pytest.mark.parametrize(
    ("error_counts", "expected"),
    [
        ({"b": 20, "c": 21}, "The data cannot tell which of 'with' and 'without' trains best. 'with' leads with 87.5%"),
        ({"b": 40, "c": 20}, "Of the synthetic sets, 'without' trains best, with 87.5% accuracy"),
        ({"a": 20, "b": 40}, "That is 12.5 points below the real images in 'real'"),
        (
            {"a": 40, "d": 20},
            "together ('real' + 'passed') give 87.5% accuracy averaged over 'small' and 'large', 12.5 points",
        ),
        ({"a": 20}, "The data cannot tell: no recognizer was trained on synthetic faces alone"),
    ],
)
def test_training_set_comparison_sentences(tmp_path, error_counts, expected):
    assert expected in " ".join(TrainingSetComparison(create_findings(tmp_path, **error_counts)).describe_results())


def test_ablation_compares_best_recognizers_with_and_without_bns(tmp_path):
    (sentence,) = ComparisonWriter(create_findings(tmp_path, b=40, c=20)).describe_ablation()
    assert "b, the best with it, is 12.5 points below c, the best without it" in sentence


def test_ranking_requires_disjoint_intervals_across_seeds():
    study = Study(repeats=2)
    rows = {"a": (1, 0.1), "a.seed1": (3, 0.1), "b": (3.5, 0.5), "c": (9, 1), "d": (20, np.nan), "e": ("no labels", 0)}
    estimates = {
        name: get_estimate({"x": x} | ({"x_low": x - half_width, "x_high": x + half_width} if half_width else {}), "x")
        for name, (x, half_width) in rows.items()
    }
    assert rank_by_intervals(average_over_seeds(study, estimates.items()), highest=False) == ("a", 2, ["c"], ["b", "d"])


def test_only_informative_quality_scores_beat_random_discarding(tmp_path):
    rng, first = np.random.default_rng(0), np.arange(0, 4000, 2)
    scores = rng.random(2000)
    for name, count in ("real", 2000), ("yaw", 100):
        (tmp_path / name).mkdir()
        pairs = pd.DataFrame({"first": first, "second": first + 1, "score": scores, "genuine": True})
        pairs[:count].to_parquet(tmp_path / name / "a.parquet")
    analysis, writer = (
        SymFaceAnalysis(STUDY, lambda _: list(tmp_path.glob("*/*"))),
        ComparisonWriter(StudyResults(STUDY, lambda _: [])),
    )
    qualities = {"oracle": scores.repeat(2), "random": rng.random(4000)}
    assert list(map(writer.compare_to_random, analysis.compute_edc_rows("real", "a", qualities))) == [
        "wins",
        "cannot tell",
    ]
    assert list(map(writer.compare_to_random, analysis.compute_edc_rows("yaw", "a", qualities))) == ["cannot tell"] * 2


def test_quality_algorithm_inherits_training_sets_of_its_recognizer():
    assert [name for name in STUDY.datasets if is_trained_on_dataset(STUDY, "q", name)] == ["with", "passed"]


def test_mated_match_rates_are_reported_as_range(tmp_path):
    mates = [{"judge": "a", "matching": rate, "strangers_matching": 0.02} for rate in (0.9, 1.0, None)]
    write_summary(tmp_path / "symface", {"mates": mates})
    study = Study.model_validate(CONFIG | {"evaluation": {"judges": "a"}})
    (sentence,) = describe_test_sets(StudyResults(study, lambda kind: list(tmp_path.glob(kind))))
    assert sentence.startswith(
        "Under 'a', 90% to 100% of a set's mates match their base image, and 2.0% of its non-mated pairs"
    )


def test_withheld_mated_sets_share_release_entry_with_base_set(tmp_path):
    for name, passed in ("base", 0), ("yaw", 0), ("smile", 4):
        verdict = {"status": "not checked", "may_be_shared": "unchecked" if passed else "no"}
        write_summary(tmp_path / name, verdict | {"dataset": name, "images": 9, "passed_images": passed})
    findings = StudyResults(STUDY, lambda kind: sorted(tmp_path.iterdir()) if kind == "gates" else [])
    rows = [
        ([verdict["dataset"] for verdict in entry.verdicts], entry.verdict["may_be_shared"])
        for entry in build_release_entries(findings)
    ]
    assert rows == [(["smile"], "unchecked"), (["base", "yaw"], "no")]
    assert get_study_title(STUDY) == "Synthetic faces compared with real"
