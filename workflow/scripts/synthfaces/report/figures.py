"""The file names of a study's public and private figures."""

from collections.abc import Iterator
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from synthfaces.report import face_samples, statistical_plots
from synthfaces.report.plotting import plot_training_curves
from synthfaces.report.results import StudyResults

# The suffix of `task` in a training summary, by the name of its figure.
TRAINING_TASKS = {
    "curves-warm_start": "warm start",
    "curves-generators": "game",
    "curves-decoders": "decoder",
    "curves-deformers": "deformer",
    "curves-recognizers": "recognizer",
    "curves-quality": "regressor",
}
NamedFigures = Iterator[tuple[str, Figure | None]]


def generate_contact_sheets(results: StudyResults, private: bool) -> NamedFigures:
    """Yield the name and figure of every contact sheet. Unless `private`, they hold only images that passed."""
    study = results.study
    yield "identities", face_samples.draw_identity_examples(results, private)
    yield "quality_examples", face_samples.draw_quality_examples(results, private)
    for path in results.list_files("verdicts"):
        yield f"rejected-{path.stem}", face_samples.draw_rejected_examples(results, path, private)
    ungated = [dataset for dataset in study.datasets if study.get_ungated_name(dataset) == dataset]
    for dataset in ungated if private else [gate["dataset"] for gate in results.find_summaries("gates")]:
        yield f"samples-{dataset}", face_samples.draw_sample_grid(results, dataset, private)


def generate_public_figures(results: StudyResults) -> NamedFigures:
    """Yield the name and figure of every public plot and contact sheet. The figure is None if there is no data."""
    yield from generate_contact_sheets(results, private=False)
    yield "side_by_side", statistical_plots.plot_dataset_metrics(results)
    yield "quality", statistical_plots.plot_quality_distributions(results)
    for benchmark in results.study.benchmarks:
        yield f"comparison-{benchmark}", statistical_plots.plot_accuracies(results, benchmark)
    for judge in results.study.scorers:
        yield f"scores-{judge}", statistical_plots.plot_score_distributions(results, judge)
        yield f"det-{judge}", statistical_plots.plot_det_curves(results, judge)
        yield f"link-{judge}", statistical_plots.plot_identity_link(results, judge)
        yield f"edc-{judge}", statistical_plots.plot_edc_curves(results, judge)
        yield f"mated-{judge}", statistical_plots.plot_mated_scores(results, judge)
    for judge in results.study.gate_judges:
        yield f"leakage-{judge}", statistical_plots.plot_leakage(results, judge)
    for name, task in TRAINING_TASKS.items():
        runs = {
            run["name"]: pd.DataFrame(run["curves"])
            for run in results.find_summaries("trainings")
            if run.get("task", "").endswith(task) and len(run["curves"]) > 1
        }
        yield name, plot_training_curves(runs) if runs else None


def draw_figures(results: StudyResults, private: bool, output_directory: Path) -> None:
    """Save every figure for which the study has data.

    Args:
        results: The study's results.
        private: If True, save the contact sheets of all faces, real ones included, as PNG. Otherwise save the public
            figures as PNG and PDF.
        output_directory: The directory for the files. It is created if it is missing.
    """
    output_directory.mkdir(parents=True, exist_ok=True)
    for name, figure in generate_contact_sheets(results, True) if private else generate_public_figures(results):
        if figure is not None:
            # Compute the layout once. Otherwise each `savefig` recomputes it in an extra drawing pass.
            if layout_engine := figure.get_layout_engine():
                layout_engine.execute(figure)
                figure.set_layout_engine(None)
            figure.savefig(output_directory / f"{name}.png")
            if not private:
                figure.savefig(output_directory / f"{name}.pdf")
