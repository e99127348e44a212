"""Loads the results of a study, and compares and ranks its recognizers and datasets over its seeds."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from math import isfinite
from pathlib import Path
from statistics import fmean, stdev
from typing import NamedTuple

import numpy as np
import pandas as pd

from synthfaces.core.faceset import FaceSet
from synthfaces.core.tables import UNTRAINED, Summary, read_summary
from synthfaces.evaluation.intervals import Estimate, compute_wilson_interval, estimate_crossed_mean
from synthfaces.methods.recognizers.iresnet import TrainedRecognizer
from synthfaces.privacy.gallery import SurveyedFaces
from synthfaces.privacy.outcomes import NOT_CHECKED
from synthfaces.study.lineage import (
    ConfigNode,
    get_method,
    list_gallery_datasets,
    list_references,
    list_training_inputs,
)
from synthfaces.study.repeats import get_original_name, get_seed
from synthfaces.study.settings import Study

COVERAGE_KEY_PREFIXES = ("precision", "recall", "coverage_sample")
# Two samples of the same distribution have a precision and a recall well above this.
MIN_REAL_COVERAGE = 0.4

DATASET_METRICS = (
    "identities", "images", "eer", "kid", "precision", "recall", "variation", "collapsed_identities", "withheld",
    "chance_withheld",
)  # fmt: skip


class StudyResults:
    """Lazy, cached access to the result files of a study.

    Args:
        study: The study's settings.
        files: Returns the paths of the results of a kind, such as "gates" or "facesets".
    """

    def __init__(self, study: Study, files: Callable[[str], list[Path]]) -> None:
        self.study, self.list_files = study, files
        self._summaries: dict[str, list[Summary]] = {}

    def find_summaries(self, kind: str, **filters: str) -> list[Summary]:
        """Return the summaries of `kind` whose values equal `filters`, except those of untrained recognizers."""
        if kind not in self._summaries:
            self._summaries[kind] = [row for row in map(read_summary, self.list_files(kind)) if UNTRAINED not in row]
        return [row for row in self._summaries[kind] if filters.items() <= row.items()]

    def find_summary(self, kind: str, **filters: str) -> Summary:
        """Return the first result of `find_summaries`, or an empty dict."""
        return next(iter(self.find_summaries(kind, **filters)), {})

    @cached_property
    def facesets(self) -> dict[str, FaceSet]:
        """The face set of each dataset."""
        return {directory.name: FaceSet(directory) for directory in self.list_files("facesets")}

    def load_embeddings(self, dataset: str) -> np.ndarray | None:
        """Return the memory-mapped embeddings (N, D) of `dataset` under the first judge, or None."""
        return next(
            (np.load(f, mmap_mode="r") for f in self.list_files("embeddings") if f.parent.name == dataset), None
        )

    @cached_property
    def passed_masks(self) -> dict[str, np.ndarray]:
        """For each synthetic dataset, a bool mask of the rows that passed the gate."""
        return {path.stem: np.load(path) for path in self.list_files("passed")}

    def get_displayable_mask(self, dataset: str, private: bool) -> np.ndarray:
        """Return a bool mask of the rows that a page may show: all if `private`, else those that passed the gate."""
        row_count = len(self.facesets[dataset])
        return np.ones(row_count, bool) if private else self.passed_masks.get(dataset, np.zeros(row_count, bool))

    def open_source_faces(self, dataset: str) -> SurveyedFaces:
        """Return the gallery of real faces that `dataset` was audited against."""
        names = list_gallery_datasets(self.study, dataset)
        surveys = {path.name: path for path in self.list_files("surveys")}
        return SurveyedFaces([self.facesets[name].directory for name in names], [surveys[name] for name in names])

    @cached_property
    def untrained_recognizers(self) -> list[str]:
        """The recognizers that were not trained because too little of their data passed the gate."""
        return [run["name"] for run in map(read_summary, self.list_files("trainings")) if UNTRAINED in run]

    @cached_property
    def pair_outcomes(self) -> dict[str, dict[str, np.ndarray]]:
        """By benchmark and recognizer, float64 of shape (seeds, pairs): 1 for a correct decision, otherwise 0."""
        study = self.study
        outcomes: dict[str, dict[str, list[np.ndarray]]] = {benchmark: {} for benchmark in study.pair_benchmarks}
        # A mean over only the seeds whose data passed the gate would be biased in favour of the method.
        incomplete = {get_original_name(study, name) for name in self.untrained_recognizers}
        for path in sorted(self.list_files("pair_scores"), key=lambda path: get_seed(study, path.stem)):
            if (name := get_original_name(study, path.stem)) not in incomplete:
                outcomes[path.parent.name].setdefault(name, []).append(pd.read_csv(path)["correct"].to_numpy(float))
        return {key: {name: np.array(rows) for name, rows in runs.items()} for key, runs in outcomes.items()}

    @cached_property
    def realism(self) -> list[Summary]:
        """The realism rows. Precision and recall are omitted if the reference set is below `MIN_REAL_COVERAGE`."""
        rows: list[Summary] = self.find_summary("realism").get("rows", [])
        reference = next((row for row in rows if row["dataset"] == self.study.reference), {})
        if min(reference.get("precision", 0), reference.get("recall", 0)) >= MIN_REAL_COVERAGE:
            return rows
        return [{key: value for key, value in row.items() if not key.startswith(COVERAGE_KEY_PREFIXES)} for row in rows]

    def find_symface_rows(self, kind: str, **filters: str) -> list[Summary]:
        """Return the rows of the SymFace analysis `kind`, such as "edc", whose values equal `filters`."""
        return [row for row in self.find_summary("symface").get(kind, []) if filters.items() <= row.items()]


def list_sharing_verdicts(results: StudyResults) -> Iterator[Summary]:
    """Yield each gate summary, with the names and directories of the dataset's non-empty releases."""
    study = results.study
    for gate in results.find_summaries("gates"):
        releases = [
            name for name in study.release if study.get_ungated_name(name) == gate["dataset"] and gate["passed_images"]
        ]
        yield gate | {"releases": releases, "files": " ".join(f"release/{name}/" for name in releases)}


def is_trained_on_dataset(study: Study, algorithm: str, dataset: str) -> bool:
    """Return whether the quality `algorithm`, or a recognizer that it uses, was trained on `dataset`, gated or not."""
    node = ConfigNode("quality", algorithm)
    targets = [reference.target for reference in list_references(study, get_method(study, node))]
    models = [node, *(target for target in targets if target.section == "recognizers")]
    sources = [source for model in models for source in list_training_inputs(study, model)]
    return study.get_ungated_name(dataset) in {
        study.get_ungated_name(name) for section, name in sources if section == "datasets"
    }


def average_benchmarks(results: StudyResults) -> Iterator[Summary]:
    """Yield each recognizer's mean accuracy over the benchmarks in `study.averaged`."""
    benchmarks = results.study.averaged_benchmarks
    for recognizer in results.study.runnable_recognizers:
        rows = results.find_summaries("verification", name=recognizer)
        if accuracies := [row["accuracy"] for row in rows if row["benchmark"] in benchmarks]:
            yield {"recognizer": recognizer, "benchmarks": " + ".join(benchmarks), "accuracy": fmean(accuracies)}


def list_group_results(results: StudyResults) -> Iterator[Summary]:
    """Yield a row per recognizer, benchmark and group.

    A group is either a sub-benchmark (`part_of`) with its own thresholds, or a subset of a benchmark's pairs.
    """
    for summary in results.find_summaries("verification"):
        keys = {"recognizer": summary["name"], "benchmark": summary["benchmark"]}
        if parent := results.study.benchmarks[summary["benchmark"]].part_of:
            metrics = {key: summary[key] for key in ("pairs", "accuracy", "fnmr", "fmr")}
            yield keys | {"benchmark": parent, "group": summary["benchmark"]} | metrics
        yield from (keys | row for row in summary["groups"])


def compute_group_spreads(results: StudyResults) -> Iterator[Summary]:
    """Yield the spread of accuracy across groups, for each recognizer and each benchmark with at least two groups."""
    accuracies: dict[tuple[str, str], dict[str, float]] = defaultdict(dict)
    for row in list_group_results(results):
        accuracies[row["recognizer"], row["benchmark"]][row["group"]] = row["accuracy"]
    for (recognizer, benchmark), by_group in accuracies.items():
        if len(values := list(by_group.values())) > 1:
            yield {
                "recognizer": recognizer,
                "benchmark": benchmark,
                "groups": len(values),
                "mean": fmean(values),
                "std": stdev(values),
                "mean_less_std": fmean(values) - stdev(values),
                "worst_group": min(by_group, key=by_group.__getitem__),
                "worst": min(values),
                "error_ratio": (1 - min(values)) / (1 - max(values)) if max(values) < 1 else None,
            }


class Ranking(NamedTuple):
    """The best of several candidates.

    Attributes:
        leader: The name of the best candidate.
        value: Its mean.
        beaten: The candidates that are significantly worse, best first.
        tied: The remaining candidates, best first.
    """

    leader: str
    value: float
    beaten: list[str]
    tied: list[str]


def _rank_values(values: Mapping[str, float], highest: bool, outperforms: Callable[[str, str], bool]) -> Ranking | None:
    if len(values) < 2:
        return None
    leader, *others = sorted(values, key=values.__getitem__, reverse=highest)
    beaten = [name for name in others if outperforms(leader, name)]
    return Ranking(leader, values[leader], beaten, [name for name in others if name not in beaten])


def rank_by_intervals(estimates: Mapping[str, Estimate], highest: bool) -> Ranking | None:
    """Rank by mean, with the highest first if `highest`. Return None for fewer than two estimates.

    A difference is significant if the confidence intervals are disjoint, which is a conservative test.
    """

    def are_disjoint(first: str, second: str) -> bool:
        return estimates[first].low > estimates[second].high or estimates[first].high < estimates[second].low

    return _rank_values({name: estimate.mean for name, estimate in estimates.items()}, highest, are_disjoint)


def rank_by_paired_difference(outcomes: Mapping[str, np.ndarray]) -> Ranking | None:
    """Rank recognizers by accuracy. A difference is significant if its confidence interval lies above 0.

    Args:
        outcomes: By recognizer, the correctness of its decisions on the same pairs, of shape (seeds, pairs).
    """
    accuracies = {name: float(correct.mean()) for name, correct in outcomes.items()}
    return _rank_values(
        accuracies, True, lambda first, second: estimate_crossed_mean(outcomes[first] - outcomes[second]).low > 0
    )


def get_estimate(row: Summary, key: str) -> Estimate | None:
    """Return `row[key]` with its interval, which is infinite if `row` has none. Return None if it is not finite."""
    value, low, high = (row.get(key + suffix) for suffix in ("", "_low", "_high"))
    if not isinstance(value, int | float) or not isfinite(value):
        return None
    if isinstance(low, int | float) and isinstance(high, int | float) and isfinite(high - low):
        return Estimate(value, low, high)
    return Estimate(value, -np.inf, np.inf)


def estimate_proportion(rate: object, trials: int | None) -> Estimate | None:
    """Return `rate` with its Wilson interval, or None if it is not a number or there are no `trials`."""
    return Estimate(rate, *compute_wilson_interval(rate, trials)) if isinstance(rate, int | float) and trials else None


def average_over_seeds(study: Study, estimates: Iterable[tuple[str, Estimate | None]]) -> dict[str, Estimate]:
    """Average named `estimates` over the repeats of each name. The resulting interval contains all of theirs."""
    runs_by_name = defaultdict(list)
    for name, estimate in estimates:
        if estimate:
            runs_by_name[get_original_name(study, name)].append(estimate)
    return {
        name: Estimate(fmean(run.mean for run in runs), min(run.low for run in runs), max(run.high for run in runs))
        for name, runs in runs_by_name.items()
    }


def get_training_sets(study: Study, recognizer: str) -> list[str]:
    """Return the datasets that the study trains `recognizer` on; none for a pretrained one."""
    settings = study.recognizers[recognizer]
    return settings.train_on if isinstance(settings, TrainedRecognizer) else []


def compare_recognizers(results: StudyResults) -> Iterator[Summary]:
    """Yield each recognizer's accuracy on each benchmark, and its difference from the baseline.

    The difference is paired: it is taken on the same pairs and under the same seeds.
    """
    study = results.study
    for benchmark, outcomes in results.pair_outcomes.items():
        for name, correct in outcomes.items():
            row = {
                "recognizer": name,
                "benchmark": benchmark,
                "trained_on": " + ".join(get_training_sets(study, name)) or "pretrained",
                "seeds": len(correct),
                "per_seed": correct.mean(axis=1).tolist(),
            }
            accuracy = np.clip(estimate_crossed_mean(correct), 0, 1)
            row |= zip(["accuracy", "accuracy_low", "accuracy_high"], accuracy, strict=True)
            if study.baseline and study.baseline in outcomes and name != study.baseline:
                difference = estimate_crossed_mean(correct - outcomes[study.baseline])
                row |= zip(["difference", "difference_low", "difference_high"], difference, strict=True)
                row["baseline"] = study.baseline
            yield row


def pool_benchmark_outcomes(results: StudyResults) -> dict[str, np.ndarray]:
    """Concatenate each recognizer's outcomes on the averaged benchmarks, with equal weight per benchmark.

    Returns:
        By recognizer, float64 of shape (seeds, total pairs).
    """
    benchmarks, pooled = [results.pair_outcomes[name] for name in results.study.averaged_benchmarks], {}
    for name in next(iter(benchmarks), ()):
        arrays = [outcomes[name] for outcomes in benchmarks]
        mean_pair_count = fmean(correct.shape[1] for correct in arrays)
        pooled[name] = np.hstack([correct * mean_pair_count / correct.shape[1] for correct in arrays])
    return pooled


def _collect_dataset_metrics(results: StudyResults, name: str) -> Summary:
    judge, gate = next(iter(results.study.judges), ""), results.find_summary("gates", dataset=name)
    separability = results.find_summary("separability", dataset=name, judge=judge)
    metrics = results.find_summary("datasets", dataset=name) | separability
    if gate.get("identities") and gate["status"] != NOT_CHECKED:
        metrics["withheld"] = 1 - gate["passed_identities"] / gate["identities"]
        metrics["chance_withheld"] = gate["chance_withheld"]
    return metrics | next((row for row in results.realism if row["dataset"] == name), {})


def compare_datasets(results: StudyResults) -> Iterator[Summary]:
    """Yield each dataset's `DATASET_METRICS`, per seed and averaged over the seeds."""
    runs_by_name = defaultdict(list)
    for name in results.study.datasets:
        runs_by_name[get_original_name(results.study, name)].append(_collect_dataset_metrics(results, name))
    for name, runs in runs_by_name.items():
        values = {key: [run[key] for run in runs if get_estimate(run, key)] for key in DATASET_METRICS}
        estimates = {
            key: average_over_seeds(results.study, ((name, get_estimate(run, key)) for run in runs))[name]
            for key in values
            if values[key]
        }
        means = {key: estimate.mean for key, estimate in estimates.items()}
        yield {"dataset": name, "seeds": len(runs), "per_seed": values, "estimates": estimates} | means
