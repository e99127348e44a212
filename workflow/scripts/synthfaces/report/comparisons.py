"""Sentences that give the winner of each comparison, or say that the data cannot determine one."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

import numpy as np

from synthfaces.core.tables import Summary
from synthfaces.evaluation.intervals import Estimate, estimate_crossed_mean
from synthfaces.methods.datasets import GatedDataset
from synthfaces.methods.samplers.settings import MatedDataset
from synthfaces.privacy.outcomes import PARTLY, YES
from synthfaces.report.formatting import (
    MISSING_VALUE,
    format_number,
    format_one_in,
    format_percent,
    join_names,
    quote_name,
)
from synthfaces.report.results import (
    Ranking,
    StudyResults,
    average_over_seeds,
    estimate_proportion,
    get_estimate,
    get_training_sets,
    list_group_results,
    pool_benchmark_outcomes,
    rank_by_intervals,
    rank_by_paired_difference,
)
from synthfaces.report.tables import get_bns_weights

CANNOT_TELL = "cannot tell"
MAX_NAMES = 5
# Recognizer settings whose differences are not reported as confounders.
IGNORED_SETTINGS = {"train_on", "onnx", "equal_shares"}
ValueFormatter = Callable[[float], str]


class TrainingSetComparison:
    """Compares training sets by the accuracy of their best recognizer on the averaged benchmarks.

    Attributes:
        correct: Each recognizer's weighted correctness per pair, of shape (seeds, pairs).
        synthetic: The best recognizer of each purely synthetic training set, in descending order of accuracy.
        mixed: The same for the training sets that combine real and synthetic data.
    """

    def __init__(self, results: StudyResults) -> None:
        self.results, self.study = results, results.study
        self.correct = pool_benchmark_outcomes(results)
        best_recognizers: dict[frozenset[str], str] = {}
        for name in sorted(self.correct, key=lambda name: -self.correct[name].mean()):
            best_recognizers.setdefault(frozenset(get_training_sets(self.study, name)), name)
        real = set(self.study.authentic_datasets)
        self.synthetic = [name for datasets, name in best_recognizers.items() if datasets and not datasets & real]
        self.mixed = [name for datasets, name in best_recognizers.items() if datasets & real and datasets - real]

    def _format_training_set(self, recognizer: str) -> str:
        return " + ".join(map(quote_name, get_training_sets(self.study, recognizer)))

    def _format_accuracy(self, recognizer: str, with_protocol: bool = True) -> str:
        accuracy, seed_count = format_percent(float(self.correct[recognizer].mean())), len(self.correct[recognizer])
        scope = "averaged over" if len(self.study.averaged_benchmarks) > 1 else "on the benchmark"
        seeds = f", as the mean of {seed_count} seeds" if seed_count > 1 else ""
        benchmarks = join_names(map(quote_name, self.study.averaged_benchmarks))
        return f"{accuracy} accuracy {scope} {benchmarks}{seeds}" if with_protocol else accuracy

    def format_difference(self, recognizer: str, other: str, other_label: str) -> str:
        """Format the paired accuracy difference of `recognizer` from `other` in points, with its 95% interval."""
        mean, low, high = 100 * np.array(estimate_crossed_mean(self.correct[recognizer] - self.correct[other]))
        direction, (lower, upper) = ("above", (low, high)) if mean >= 0 else ("below", (-high, -low))
        caveat = ", so the data cannot tell them apart" if low <= 0 <= high else ""
        return f"{abs(mean):.1f} points {direction} {other_label} (95% interval {lower:z.1f} to {upper:z.1f}{caveat})"

    def _format_baseline_difference(self, recognizer: str) -> list[str]:
        """Return the difference from the baseline as a list of one phrase, or of none if there is no other baseline."""
        baseline = self.study.baseline
        if not baseline or baseline not in self.correct or baseline == recognizer:
            return []
        datasets = get_training_sets(self.study, baseline)
        is_real = datasets and set(datasets) <= set(self.study.authentic_datasets)
        label = f"the real images in {join_names(map(quote_name, datasets))}" if is_real else quote_name(baseline)
        return [self.format_difference(recognizer, baseline, label)]

    def _format_result(self, recognizer: str, with_protocol: bool = False) -> str:
        accuracy = self._format_accuracy(recognizer, with_protocol)
        return ", ".join([accuracy, *self._format_baseline_difference(recognizer)])

    def _is_training_set_shareable(self, recognizer: str) -> bool:
        """Return True if every training image of `recognizer` may be shared."""
        gates = {
            name: self.results.find_summary("gates", dataset=self.study.get_ungated_name(name))
            for name in get_training_sets(self.study, recognizer)
        }
        return all(
            gate.get("may_be_shared") in (YES, PARTLY)
            and (name != gate["dataset"] or gate["passed_images"] == gate["images"])
            for name, gate in gates.items()
        )

    def _describe_best_synthetic_set(self) -> Iterator[str]:
        leader, *others = self.synthetic
        training_set, accuracy = self._format_training_set(leader), self._format_accuracy(leader)
        if not (ranking := rank_by_paired_difference({name: self.correct[name] for name in self.synthetic})):
            yield f"Training on {training_set} gives {accuracy}."
        elif ranking.tied:
            tied = join_names(map(self._format_training_set, [leader, *ranking.tied]), 4)
            yield f"The data cannot tell which of {tied} trains best."
            yield f"{training_set} leads with {accuracy}."
        else:
            yield f"Of the synthetic sets, {training_set} trains best, with {accuracy}."
        differences = self._format_baseline_difference(leader)
        if others and others[0] != self.study.baseline:
            differences.insert(0, self.format_difference(leader, others[0], self._format_training_set(others[0])))
        if differences:
            yield f"That is {', and '.join(differences)}."
        if not self._is_training_set_shareable(leader):
            yield f"{training_set} may not be shared as it is."
            if best := next(filter(self._is_training_set_shareable, others), None):
                yield f"The best set that may is {self._format_training_set(best)}, with {self._format_result(best)}."

    def _describe_confounders(self) -> Iterator[str]:
        names = [name for name in (*self.synthetic, *self.mixed[:1], self.study.baseline) if name in self.correct]
        first, *others = (
            self.study.recognizers[name].model_dump(exclude=IGNORED_SETTINGS)
            for name in names
            if name and get_training_sets(self.study, name)
        )
        if keys := [key for key in first if any(settings[key] != first[key] for settings in others)]:
            yield f"These recognizers also differ in {join_names(keys, 3)}, which may explain a gap."

    def describe_results(self) -> Iterator[str]:
        """Yield the sentences of "Which set trains best". The first is the headline."""
        if self.synthetic:
            yield from self._describe_best_synthetic_set()
        else:
            yield "The data cannot tell: no recognizer was trained on synthetic faces alone and then tested."
        for name in self.mixed[:1]:
            result = self._format_result(name, with_protocol=not self.synthetic)
            yield f"Real and synthetic faces together ({self._format_training_set(name)}) give {result}."
        if self.synthetic or self.mixed:
            yield from self._describe_confounders()


def _describe_ranking(ranking: Ranking | None, title: str, formatter: ValueFormatter = format_percent) -> Iterator[str]:
    """Yield one sentence that starts with `title` and a colon, or nothing if `ranking` is None."""
    if ranking:
        leader, beaten = f"{ranking.leader} ({formatter(ranking.value)})", join_names(ranking.beaten, MAX_NAMES)
        if ranking.tied:
            sentence = f"{title}: the data cannot tell between {join_names([leader, *ranking.tied], MAX_NAMES)}."
            yield f"{sentence} {ranking.leader} is ahead of {beaten}." if beaten else sentence
        else:
            yield f"{title}: {leader}, clearly ahead of {beaten}."


def _compare_interval(estimate: Estimate | None, reference: float, if_below: str, if_above: str) -> str:
    if not estimate:
        return MISSING_VALUE
    return if_above if estimate.low > reference else if_below if estimate.high < reference else CANNOT_TELL


class ComparisonWriter:
    """Writes the outcomes in the report: `describe_*` yields a section's sentences, `compare_*` returns a cell."""

    def __init__(self, results: StudyResults) -> None:
        self.results, self.study = results, results.study

    def _rank_estimates(
        self, estimates: Iterable[tuple[str, Estimate | None]], title: str, formatter: ValueFormatter = format_percent
    ) -> Iterator[str]:
        """Describe the ranking of the means over seeds, which is ascending if `title` starts with "Lowest"."""
        ranking = rank_by_intervals(average_over_seeds(self.study, estimates), highest=not title.startswith("Lowest"))
        return _describe_ranking(ranking, title, formatter)

    def _rank_datasets(
        self, rows: Iterable[Summary], key: str, title: str, formatter: ValueFormatter = format_percent
    ) -> Iterator[str]:
        return self._rank_estimates(((row["dataset"], get_estimate(row, key)) for row in rows), title, formatter)

    def _select_rankable(self, rows: Iterable[Summary]) -> list[Summary]:
        return [row for row in rows if not isinstance(self.study.datasets[row["dataset"]], GatedDataset | MatedDataset)]

    def _select_synthetic(self, rows: Iterable[Summary], key: str) -> list[Summary]:
        """Return the rankable synthetic rows that have `key`, and the real ones too unless several sets remain."""
        rankable = [row for row in self._select_rankable(rows) if get_estimate(row, key)]
        synthetic = [row for row in rankable if row["dataset"] in self.study.synthetic_datasets]
        dataset_count = len(
            average_over_seeds(self.study, ((row["dataset"], get_estimate(row, key)) for row in synthetic))
        )
        return synthetic if dataset_count > 1 else rankable

    def _get_identity_count(self, row: Summary) -> int:
        return self.results.find_summary("datasets", dataset=row["dataset"]).get("identities") or 0

    @property
    def exclusion_note(self) -> str:
        """A sentence on the kinds of dataset that the rankings exclude. Empty if the study has none."""
        kinds = {
            "a set after the gate, which is part of another": GatedDataset,
            "mates, which are made to be alike": MatedDataset,
        }
        datasets = self.study.datasets.values()
        excluded = [text for text, kind in kinds.items() if any(isinstance(dataset, kind) for dataset in datasets)]
        return f" The ranking leaves out {', and '.join(excluded)}." if excluded else ""

    def compare_to_baseline(self, row: Summary) -> str:
        """Return whether the recognizer in a row of `comparison.csv` wins or loses against the baseline."""
        if row["recognizer"] == self.study.baseline:
            return "the baseline"
        return _compare_interval(get_estimate(row, "difference"), 0, "loses", "wins")

    def compare_to_random(self, row: Summary) -> str:
        """Return whether the quality algorithm in a row of `edc.csv` wins or loses against random discarding."""
        return _compare_interval(get_estimate(row, "pauc"), row["pauc_random"], "wins", "loses")

    def compare_to_best_group(self, spread: Summary) -> str:
        """Return whether the best group is significantly ahead of the worst, for a row of `group_spread.csv`."""
        accuracies = {
            row["group"]: estimate
            for row in list_group_results(self.results)
            if (row["recognizer"], row["benchmark"]) == (spread["recognizer"], spread["benchmark"])
            and (estimate := estimate_proportion(row["accuracy"], row["pairs"]))
        }
        ranking = rank_by_intervals(accuracies, highest=True)
        return f"{ranking.leader} does better" if ranking and spread["worst_group"] in ranking.beaten else CANNOT_TELL

    def describe_benchmarks(self) -> Iterator[str]:
        """Rank the recognizers by accuracy on each benchmark."""
        for benchmark, correct in self.results.pair_outcomes.items():
            yield from _describe_ranking(rank_by_paired_difference(correct), f"Highest accuracy on {benchmark}")

    def describe_average_accuracy(self) -> Iterator[str]:
        """Rank the recognizers by accuracy over the benchmarks in `study.averaged`."""
        title = "Highest average" if len(self.study.averaged_benchmarks) > 1 else "Highest accuracy"
        return _describe_ranking(rank_by_paired_difference(pool_benchmark_outcomes(self.results)), title)

    def describe_datasets(self) -> Iterator[str]:
        """Rank the synthetic datasets by EER under the first judge, and by KID, precision and recall."""
        for judge in self.study.judges[:1]:
            rows = self._select_synthetic(self.results.find_summaries("separability", judge=judge), "eer")
            yield from self._rank_datasets(rows, "eer", f"Lowest EER under {judge}")
        rows = self._select_synthetic(self.results.realism, "kid")
        yield from self._rank_datasets(rows, "kid", "Lowest KID", partial(format_number, format_spec="z.3f"))
        for key in "precision", "recall":
            rows = self._select_synthetic(self.results.realism, key)
            if len({row["coverage_sample"] for row in rows}) > 1:
                yield f"Highest {key}: the data cannot tell, since the sets' samples are not equally large."
            else:
                yield from self._rank_datasets(rows, key, f"Highest {key}")

    def describe_separability(self) -> Iterator[str]:
        """Rank the datasets by EER and by ICV under each judge."""
        format_icv = partial(format_number, format_spec=".2f", scale=1e4)
        for judge in self.study.scorers:
            rows = self._select_rankable(self.results.find_summaries("separability", judge=judge))
            yield from self._rank_datasets(rows, "eer", f"Lowest EER under {judge}")
            yield from self._rank_datasets(rows, "icv", f"Highest ICV under {judge}", format_icv)

    def describe_true_accept_rates(self) -> Iterator[str]:
        """Rank the recognizers by true accept rate at the lowest false accept rate of each benchmark."""
        for benchmark in self.study.benchmarks:
            summaries = self.results.find_summaries("acceptance", benchmark=benchmark)
            rates = [(result["name"], row) for result in summaries for row in result["tar"]]
            far = min((row["far"] for _, row in rates), default=1)
            tars = ((name, get_estimate(row, "tar")) for name, row in rates if row["far"] == far)
            yield from self._rank_estimates(tars, f"Highest true accept rate on {benchmark} at {format_one_in(far)}")

    def describe_ablation(self) -> Iterator[str]:
        """Compare the best recognizers whose generators were trained with and without the BNS loss."""
        comparison = TrainingSetComparison(self.results)
        bns_weights = {name: get_bns_weights(self.results, name) for name in comparison.synthetic}
        with_bns = next((name for name, weights in bns_weights.items() if weights and all(weights)), None)
        without_bns = next((name for name, weights in bns_weights.items() if weights and not any(weights)), None)
        if with_bns and without_bns:
            difference = comparison.format_difference(with_bns, without_bns, f"{without_bns}, the best without it")
            yield f"With the BNS loss: {with_bns}, the best with it, is {difference}."

    def describe_groups(self) -> Iterator[str]:
        """Rank the groups of each dataset by rejection rate, and by FNMR under each judge."""
        for summary in self.results.find_summaries("groups"):
            name, rows = summary["dataset"], summary["rows"]
            titles = {("rejected", rows[0].get("judge")): f"Most often rejected in {name}"} if rows else {}
            titles |= {
                ("fnmr", row["judge"]): f"Highest FNMR in {name} under {row['judge']}" for row in rows if "judge" in row
            }
            for (key, judge), title in titles.items():
                rates = {
                    row["group"]: rate
                    for row in rows
                    if row.get("judge") == judge and (rate := estimate_proportion(row[key], row["identities"]))
                }
                if any(rate.mean for rate in rates.values()):
                    yield from _describe_ranking(rank_by_intervals(rates, highest=True), title)

    def describe_mates(self) -> Iterator[str]:
        """Rank the mated sets by the fraction of mates that match their base image under each judge."""
        for judge in self.study.scorers:
            rows = self.results.find_symface_rows("mates", judge=judge)
            rates = (
                (row["dataset"], estimate_proportion(row["matching"], self._get_identity_count(row))) for row in rows
            )
            yield from self._rank_estimates(rates, f"Most mates that match under {judge}")

    def describe_mean_quality(self) -> Iterator[str]:
        """Rank the datasets by mean quality score under each algorithm."""
        format_score = partial(format_number, format_spec=".2f")
        for algorithm in self.study.quality.algorithms:
            means = []
            for row in self.results.find_symface_rows("quality", algorithm=algorithm):
                # The sample size is the identity count, because the images of one identity are correlated.
                half_width = 1.96 * row["std"] / count**0.5 if (count := self._get_identity_count(row)) > 1 else 1
                means.append(
                    (row["dataset"], Estimate(row["mean"], row["mean"] - half_width, row["mean"] + half_width))
                )
            yield from self._rank_estimates(means, f"Highest mean quality under {algorithm}", format_score)

    def describe_quality_algorithms(self) -> Iterator[str]:
        """Rank the quality algorithms by pAUC on each dataset. The undecided datasets share one sentence per judge."""
        format_area = partial(format_number, format_spec=".2f", scale=1000)
        for judge in self.study.scorers:
            undecided = []
            for name in self.study.compared_datasets:
                rows = self.results.find_symface_rows("edc", judge=judge, dataset=name)
                areas = {row["algorithm"]: area for row in rows if (area := get_estimate(row, "pauc"))}
                if (ranking := rank_by_intervals(areas, highest=False)) and not ranking.beaten:
                    undecided.append(name)
                else:
                    yield from _describe_ranking(ranking, f"Lowest pAUC on {name} under {judge}", format_area)
            if undecided:
                yield f"Lowest pAUC on {join_names(undecided, MAX_NAMES)} under {judge}: the data cannot tell."
