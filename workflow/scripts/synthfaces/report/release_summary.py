"""The report's first screen: each dataset's release verdict, the test-set results and the warnings."""

from collections.abc import Iterator
from dataclasses import dataclass

from synthfaces.core.tables import Summary
from synthfaces.io.supplied import PROBLEMS
from synthfaces.methods.datasets import GatedDataset
from synthfaces.methods.generators.stylegan import TrainedGenerator
from synthfaces.methods.samplers.settings import MatedDataset
from synthfaces.privacy.outcomes import ANSWERS, NO
from synthfaces.report.formatting import format_percent, is_number, join_names, quote_name
from synthfaces.report.results import StudyResults, is_trained_on_dataset, list_sharing_verdicts
from synthfaces.study.lineage import has_seen, is_made_externally, trace_dataset_origin
from synthfaces.study.paths import UNFILTERED
from synthfaces.study.provenance import describe_provenance
from synthfaces.study.repeats import get_original_name
from synthfaces.study.settings import Study

# The fraction of collapsed identities from which the report warns.
COLLAPSE_WARNING_THRESHOLD = 0.2


@dataclass
class ReleaseEntry:
    """One row of the report's first table.

    Attributes:
        results: The study's results.
        verdicts: The rows of `sharing.csv` that the entry covers: one dataset, or a base set and its mated sets if
            they have the same status and none may be shared.
    """

    results: StudyResults
    verdicts: list[Summary]

    @property
    def verdict(self) -> Summary:
        """The verdict of the entry's first dataset."""
        return self.verdicts[0]

    @property
    def match_counts(self) -> Summary:
        """The counts of copies and matches, with each base image counted once. Empty if no judge searched the set."""
        if not (self.verdict["images"] and self.results.find_summaries("audits", dataset=self.verdict["dataset"])):
            return {}
        return self.verdict["family_matches"] if len(self.verdicts) > 1 else self.verdict

    @property
    def is_external(self) -> bool:
        """Whether the dataset, or a model behind it, was made outside the study."""
        return is_made_externally(self.results.study, self.verdict["dataset"])

    @property
    def gated_datasets(self) -> list[str]:
        """The datasets that are defined as the passed part of the entry's datasets."""
        study, names = self.results.study, [verdict["dataset"] for verdict in self.verdicts]
        return [
            name for name in study.synthetic_datasets if name not in names and study.get_ungated_name(name) in names
        ]

    @property
    def sources(self) -> list[str]:
        """The authentic datasets from which the dataset derives."""
        return trace_dataset_origin(self.results.study, self.verdict["dataset"]).authentic

    @property
    def unsearched_guides(self) -> list[str]:
        """The guides whose training identities the gate did not search for."""
        return list(describe_provenance(self.results.study, self.verdict["dataset"])["unsearched_guides"])

    @property
    def other_seed_statuses(self) -> list[str]:
        """The gate's status for each repeat of the dataset under another seed."""
        study, name, gates = self.results.study, self.verdict["dataset"], self.results.find_summaries("gates")
        return [
            gate["status"] for gate in gates if gate["dataset"] != name == get_original_name(study, gate["dataset"])
        ]

    @property
    def significant_resemblances(self) -> list[Summary]:
        """The checks in which the passed images are nearer to training than to unseen identities, beyond chance."""
        checks = self.results.find_summaries("resemblance", dataset=self.verdict["dataset"])
        return [check for check in checks if check.get("nearer_training", 0) > check.get("chance_high", 1)]


def build_release_entries(results: StudyResults) -> list[ReleaseEntry]:
    """Return the entries of the first seed, which alone can be released, with the shareable ones first."""
    study, groups = results.study, dict[tuple[str, ...], list[Summary]]()
    for verdict in list_sharing_verdicts(results):
        if get_original_name(study, name := verdict["dataset"]) == name:
            settings, is_withheld = study.datasets[name], verdict["may_be_shared"] == NO and verdict["images"]
            base_name = settings.base if isinstance(settings, MatedDataset) else name
            groups.setdefault((base_name, verdict["status"]) if is_withheld else (name,), []).append(verdict)
    entries = (ReleaseEntry(results, verdicts) for verdicts in groups.values())
    return sorted(entries, key=lambda entry: ANSWERS.index(entry.verdict["may_be_shared"]))


def get_study_title(study: Study) -> str:
    """Return `study.name`, or a title from the dataset names. Paths are never used, since they may name a person."""
    if study.name:
        return study.name
    if study.reference and study.synthetic_datasets:
        return f"Synthetic faces compared with {study.reference}"
    subject = study.reference or next(iter(study.synthetic_datasets), None)
    return f"A study of {subject}" if subject else "A study without datasets"


def _format_percent_range(fractions: list[float], digits: int) -> str:
    return " to ".join(dict.fromkeys(format_percent(bound, digits) for bound in (min(fractions), max(fractions))))


def describe_test_sets(results: StudyResults) -> Iterator[str]:
    """Yield sentences on how many images each filter kept, and on the match rates of the mated sets."""
    for summary in results.find_summaries("datasets"):
        name = summary["dataset"]
        if "funnel" in summary and not isinstance(results.study.datasets[name], MatedDataset):
            skipped = [step["criterion"] for step in summary["funnel"] if step["failed"] is None]
            caveat = f" ({join_names(skipped)} not checked)" if skipped else ""
            counts = f"{summary['images']:,} of {summary['unfiltered']:,}"
            yield f"The filter kept {counts} images of {quote_name(name)}{caveat}."
    for judge in results.study.judges[:1]:
        if rows := [row for row in results.find_symface_rows("mates", judge=judge) if is_number(row["matching"])]:
            mated = _format_percent_range([row["matching"] for row in rows], 0)
            nonmated = _format_percent_range([row["strangers_matching"] for row in rows], 1)
            yield (
                f"Under {quote_name(judge)}, {mated} of a set's mates match their base image, "
                f"and {nonmated} of its non-mated pairs match."
            )


def _get_generator_warnings(results: StudyResults) -> Iterator[str]:
    study = results.study
    for summary in results.find_summaries("datasets"):
        if shortfall := summary.get("selection", {}).get("shortfall"):
            yield f"For {summary['dataset']}, {shortfall}."
    for row in results.realism:
        name, fraction = row["dataset"], row.get("collapsed_identities", 0)
        # Mates are similar by design, and a gated set would repeat the warning of its input.
        is_sampled = name in study.synthetic_datasets and not isinstance(
            study.get_dataset(name), GatedDataset | MatedDataset
        )
        if is_sampled and fraction >= COLLAPSE_WARNING_THRESHOLD:
            yield (
                f"The generator of {name} has collapsed within classes: in {fraction:.0%} of its identities, "
                "the images hardly differ."
            )
    for name, generator in study.generators.items():
        if isinstance(generator, TrainedGenerator) and generator.ada.max_p:
            points = [point for run in results.find_summaries("trainings", name=name) for point in run["curves"]]
            if any(point.get("ada_p", 0) > 0.99 * generator.ada.max_p for point in points):
                yield f"ADA's p reached its cap in {name}: the discriminator overfits, and samples may be rotated."


def get_accuracy_warnings(results: StudyResults) -> Iterator[str]:
    """Yield a sentence for each untrained recognizer, and for each benchmark that overlaps a training set."""
    study = results.study
    for name in results.untrained_recognizers:
        yield f"{name} was not trained, because too few of its training images passed the gate."
    for overlap in results.find_summaries("overlaps"):
        if overlap["overlaps"]:
            source = overlap["dataset"].removesuffix(UNFILTERED)
            recognizers = [
                name
                for name in study.recognizers
                if get_original_name(study, name) == name and has_seen(study, name, [source])
            ]
            yield (
                f"People of the benchmark {overlap['benchmark']} are in {source}: "
                f"{format_percent(overlap['matching'])} of its images match one there, where chance gives "
                f"{format_percent(overlap['by_chance'])}. That inflates the accuracy of {join_names(recognizers)}."
            )


def get_quality_warnings(results: StudyResults) -> Iterator[str]:
    """Yield a sentence for each quality algorithm that is evaluated on its own training images."""
    for algorithm in results.study.quality.algorithms:
        datasets = [row["dataset"] for row in results.find_symface_rows("quality", algorithm=algorithm)]
        if training_sets := [name for name in datasets if is_trained_on_dataset(results.study, algorithm, name)]:
            yield (
                f"On {join_names(training_sets)}, {algorithm} is scored on its own training images. "
                "Its results there, and the divergences from them, do not hold for other images."
            )


def get_summary_warnings(results: StudyResults) -> Iterator[str]:
    """Yield the first screen's warnings on generators, on accuracy, and on supplied results with unmatched names."""
    yield from _get_generator_warnings(results)
    yield from get_accuracy_warnings(results)
    for summary in results.find_summaries("names"):
        counts = {problem: sum(row[problem] for row in summary["rows"]) for problem in PROBLEMS}
        if problems := [f"{count:,} {problem}" for problem, count in counts.items() if count]:
            yield f"Not every entry in the results of {summary['name']} fits: {join_names(problems)}."
