"""Score distributions, error curves and comparisons, drawn with seaborn.

The plots read the histograms and intervals in a study's summaries, so their cost is independent of the image count.
Each `plot_*` function returns None if the study has no data for it.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.special import ndtri

from synthfaces.core.tables import Summary
from synthfaces.report.formatting import join_names
from synthfaces.report.plotting import BLUE, GREY, RED, add_legend, create_panels, get_line_style, wrap_label
from synthfaces.report.results import StudyResults, compare_datasets, compare_recognizers, is_trained_on_dataset
from synthfaces.study.lineage import get_class_source

TARGET_BIN_COUNT = 45
DET_TICKS = np.array([0.0001, 0.001, 0.01, 0.05, 0.2, 0.5, 0.8])
EDC_MAX_DISCARD = 0.8
QUALITY_METHOD_TITLES = {"serfiq": "SER-FIQ", "faceqnet": "FaceQnet v1", "faceqnet_style": "FaceQnet-style regressor"}
# The panel title and the scale factor of each metric.
DATASET_PANELS = {
    "eer": ("EER (%)", 100),
    "variation": ("variation within an identity (% of real)", 100),
    "withheld": ("identities withheld by the gate (%)", 100),
    "kid": ("KID (lower is more real)", 1),
    "precision": ("precision (%)", 100),
    "recall": ("recall (%)", 100),
}

# Draws the points in their given order, without aggregating equal x values.
_draw_curve = partial(sns.lineplot, estimator=None, sort=False, legend=False)
_draw_seed_ticks = partial(sns.stripplot, orient="y", jitter=False, marker="|", linewidth=1, color="black")


def _select_bins(summaries: Iterable[Summary]) -> range:
    """Return edge indices for about `TARGET_BIN_COUNT` bins that cover 99.9% of every histogram in `summaries`."""
    cdfs = [
        np.cumsum(counts) / sum(counts) for row in summaries for counts in row["histograms"].values() if any(counts)
    ]
    start = min((int(cdf.searchsorted(0.0005)) for cdf in cdfs), default=0)
    stop = max((int(cdf.searchsorted(0.9995)) + 1 for cdf in cdfs), default=1)
    step = max(1, round((stop - start) / TARGET_BIN_COUNT))
    return range(start, stop + step, step)


def _draw_histogram(
    axes: Axes, counts: Sequence[int], bins: range, label: str, fill: bool = True, **style: Any
) -> None:
    """Draw `counts`, which has equal bins over [-1, 1], as a density that is rebinned to the edge indices `bins`."""
    if any(counts):
        scores, edges = (2 * index / len(counts) - 1 for index in (np.arange(len(counts)) + 0.5, np.array(bins)))
        style |= {"stat": "density", "element": "step", "fill": fill, "alpha": 0.25 if fill else 1, "linewidth": 1.3}
        sns.histplot(x=scores, weights=counts, bins=edges.tolist(), label=label, ax=axes, **style)
        axes.set(xlabel="cosine similarity", ylabel="density", yticks=[])


def plot_score_distributions(results: StudyResults, judge: str) -> Figure | None:
    """Plot the mated and non-mated scores under `judge`, with one panel per dataset."""
    summaries = results.find_summaries("separability", judge=judge)
    rows = [row for row in summaries if row["genuine_scores"] + row["impostor_scores"]]
    if not rows:
        return None
    figure, panels = create_panels(len(rows), height=2.1 if len(rows) > 3 else 2.4)
    bins = _select_bins(rows)
    for row, axes in zip(rows, panels, strict=True):
        _draw_histogram(axes, row["histograms"]["impostor"], bins, "non-mated", color=RED)
        _draw_histogram(axes, row["histograms"]["genuine"], bins, "mated", color=BLUE)
        axes.set_title(wrap_label(row["dataset"]))
    return add_legend(figure, columns_above=2)


def plot_mated_scores(results: StudyResults, judge: str) -> Figure | None:
    """Plot the mated and non-mated scores of the datasets in `study.compared` under `judge`, in one panel."""
    rows = [
        row
        for name in results.study.compared_datasets
        for row in results.find_summaries("separability", dataset=name, judge=judge)
    ]
    if not any(row["impostor_scores"] for row in rows):
        return None
    figure, (axes,) = create_panels(1, height=3.2, width=8)
    bins = _select_bins(rows)
    for row in rows:
        name, color = row["dataset"], get_line_style(row["dataset"], results.study.datasets)["color"]
        _draw_histogram(axes, row["histograms"]["genuine"], bins, f"{name}, mated", False, color=color)
        _draw_histogram(axes, row["histograms"]["impostor"], bins, f"{name}, non-mated", False, color=color, ls=":")
    for row in results.find_symface_rows("thresholds", judge=judge):
        if row["source"]:
            axes.axvline(row["threshold"], color="black", linestyle="--", label=f"FMR 0.1% on {row['source']}")
    return add_legend(figure)


def plot_det_curves(results: StudyResults, judge: str) -> Figure | None:
    """Plot on probit axes the DET curve under `judge` of each dataset with a non-zero EER."""
    if not (
        rows := [row for row in results.find_summaries("separability", judge=judge) if "det" in row and row["eer"]]
    ):
        return None
    figure, (axes,) = create_panels(1, height=3.8, width=5.2)
    for row in rows:
        # The probit of 0 and of 1 is infinite.
        fmr, fnmr = ndtri(np.clip(row["det"], 1e-9, 1 - 1e-9))
        style = get_line_style(row["dataset"], results.study.datasets)
        _draw_curve(x=fmr, y=fnmr, label=row["dataset"], ax=axes, **style)
    limits = ndtri([DET_TICKS[0] / 2, 0.9])
    axes.plot(limits, limits, color=GREY, linewidth=0.6, linestyle=":")
    for axis in axes.xaxis, axes.yaxis:
        axis.set_ticks(ndtri(DET_TICKS), [f"{100 * tick:g}" for tick in DET_TICKS])
    axes.set(xlim=limits, ylim=limits, xlabel="false match rate (%)", ylabel="false non-match rate (%)")
    axes.grid(linewidth=0.3)
    return add_legend(figure)


def plot_identity_link(results: StudyResults, judge: str) -> Figure | None:
    """Plot the scores of real and synthetic probes against the real references with the same label.

    There is one panel per synthetic dataset. If there are several, a last panel overlays their synthetic probes.
    """
    if not (rows := [row for row in results.find_summaries("links", judge=judge) if row["synthetic_mean"] is not None]):
        return None
    figure, panels = create_panels(len(rows) + (len(rows) > 1), height=2.3)
    bins = _select_bins(rows)
    for row, axes in zip(rows, panels, strict=False):
        source = get_class_source(results.study, row["dataset"]) or ""
        for kind, name in ("authentic", source), ("synthetic", row["dataset"]):
            label, color = f"{wrap_label(name)} probes", get_line_style(name, results.study.datasets)["color"]
            _draw_histogram(axes, row["histograms"][kind], bins, label, color=color)
        if len(rows) > 1:
            _draw_histogram(panels[-1], row["histograms"]["synthetic"], bins, label, False, color=color)
    for axes in panels:
        axes.set_ylim(top=1.3 * axes.get_ylim()[1])
        axes.legend(loc="upper left")
    return figure


def plot_leakage(results: StudyResults, judge: str) -> Figure | None:
    """Plot each dataset's maximum scores against its source under `judge`, beside the source's non-mated maxima."""
    if not (
        rows := [row for row in results.find_summaries("audits", judge=judge) if any(row["histograms"]["synthetic"])]
    ):
        return None
    figure, panels = create_panels(len(rows), height=2.5 if len(rows) > 2 else 3)
    bins = _select_bins(rows)
    for row, axes in zip(rows, panels, strict=True):
        _draw_histogram(axes, row["histograms"]["authentic"], bins, "real image to nearest other identity", color=BLUE)
        _draw_histogram(axes, row["histograms"]["synthetic"], bins, "synthetic image to nearest real image", color=RED)
        axes.axvline(row["threshold"], color="black", linewidth=0.9, linestyle="--", label="threshold")
        rates = f"{row['flagged_images']:.1%} flagged; chance gives {row['stranger_rate']:.1%}"
        axes.set_title(f"{wrap_label(row['dataset'])}\n{rates}")
    return add_legend(figure, columns_above=min(3, len(rows)))


def _create_algorithm_panels(results: StudyResults, rows: list[Summary]) -> tuple[Figure, dict[str, Axes]]:
    """Return a figure with one titled panel per quality algorithm in `rows`. The panels share both axes."""
    study, algorithms = results.study, list(dict.fromkeys(row["algorithm"] for row in rows))
    figure, panels = create_panels(len(algorithms), max_columns=2, height=3.1, width=4.2)
    for algorithm, axes in zip(algorithms, panels, strict=True):
        method = study.quality.algorithms[algorithm].method or ""
        datasets = [row["dataset"] for row in rows if row["algorithm"] == algorithm]
        training_sets = [dataset for dataset in datasets if is_trained_on_dataset(study, algorithm, dataset)]
        caveat = f"\nits own training images: {wrap_label(join_names(training_sets, 2))}" if training_sets else ""
        axes.set_title(f"{wrap_label(algorithm)}: {QUALITY_METHOD_TITLES.get(method, method)}{caveat}")
        if axes is not panels[0]:
            axes.sharex(panels[0])
            axes.sharey(panels[0])
    return figure, dict(zip(algorithms, panels, strict=True))


def plot_quality_distributions(results: StudyResults) -> Figure | None:
    """Plot the density of each dataset's quality scores, with one panel per algorithm."""
    if not (rows := results.find_symface_rows("quality")):
        return None
    figure, panels = _create_algorithm_panels(results, rows)
    for row in rows:
        # A binomial kernel that is reflected at 0 and 1, where `sns.kdeplot` would underestimate the density.
        counts = np.convolve(np.pad(row["histogram"], 2, mode="symmetric"), np.array([1, 4, 6, 4, 1]) / 16, "valid")
        scores, density = (np.arange(len(counts)) + 0.5) / len(counts), counts / row["images"] * len(counts)
        axes, style = panels[row["algorithm"]], get_line_style(row["dataset"], results.study.datasets)
        _draw_curve(x=scores, y=density, label=row["dataset"], ax=axes, **style)
        axes.set(xlabel="quality score", ylabel="density", xlim=(0, 1))
    return add_legend(figure)


def plot_edc_curves(results: StudyResults, judge: str) -> Figure | None:
    """Plot the EDC curve under `judge` of each dataset with a non-zero FNMR, with one panel per algorithm."""
    if not (rows := [row for row in results.find_symface_rows("edc", judge=judge) if row["starting_error"]]):
        return None
    figure, panels = _create_algorithm_panels(results, rows)
    for row in rows:
        curve = pd.Series(row["curve"], np.arange(len(row["curve"])) / len(row["curve"]))
        curve = curve.loc[: max(EDC_MAX_DISCARD, row["discard_limit"])]
        style = get_line_style(row["dataset"], results.study.datasets) | {"drawstyle": "steps-post", "lw": 1.1}
        _draw_curve(x=100 * curve.index, y=100 * curve, label=row["dataset"], ax=panels[row["algorithm"]], **style)
    for axes in panels.values():
        axes.axhline(100 * results.study.quality.starting_error, color=GREY, linestyle=":", label="at random")
        axes.set(xlabel="discarded pairs (%)", ylabel="false non-match rate (%)")
    figure.axes[0].set_ylim(bottom=0)
    return add_legend(figure)


def _create_category_panels(
    labels: list[str], panel_count: int, row_height: float, max_columns: int, width: float
) -> tuple[Figure, list[Axes]]:
    """Return panels that are tall enough for one row per label. Only the first column shows the labels."""
    height = 0.7 + row_height * len(labels) * max(1, 0.7 * max(len(label.splitlines()) for label in labels))
    figure, panels = create_panels(panel_count, max_columns, height, width)
    for index, axes in enumerate(panels):
        axes.tick_params(labelleft=index % max_columns == 0)
        axes.grid(axis="x", linewidth=0.3)
    return figure, panels


def plot_accuracies(results: StudyResults, benchmark: str) -> Figure | None:
    """Plot each recognizer's accuracy on `benchmark` and its difference from the baseline, with 95% intervals."""
    table = pd.DataFrame(row for row in compare_recognizers(results) if row["benchmark"] == benchmark)
    if len(table) < 2:
        return None
    table.index = labels = list(map(wrap_label, table["recognizer"]))
    figure, panels = _create_category_panels(labels, 1 + ("baseline" in table), 0.3, max_columns=2, width=4)
    for axes, key in zip(panels, ["accuracy", "difference"], strict=False):
        sns.pointplot(x=100 * table[key], y=labels, errorbar=None, ls="none", markersize=3, color=BLUE, ax=axes)
        # This must follow `pointplot`, which resets the data limits to its own points.
        axes.hlines(range(len(table)), 100 * table[f"{key}_low"], 100 * table[f"{key}_high"], BLUE)
        axes.set_ylim(len(table) - 0.5, -0.5)
    if len(per_seed := table["per_seed"][table["seeds"] > 1].explode()):
        _draw_seed_ticks(x=100 * per_seed.to_numpy(float), y=list(per_seed.index), order=labels, size=8, ax=panels[0])
    panels[0].set_xlabel("accuracy (%)")
    for axes in panels[1:]:
        axes.axvline(0, color="black", linewidth=0.8)
        axes.set_xlabel(f"paired difference from {wrap_label(results.study.baseline or '')} (points)")
    return figure


def plot_dataset_metrics(results: StudyResults) -> Figure | None:
    """Plot a bar chart of each metric in `DATASET_PANELS` that has at least two values, one of them non-zero."""
    rows = list(compare_datasets(results))
    means = {key: [row[key] for row in rows if key in row] for key in DATASET_PANELS}
    if not (keys := [key for key, values in means.items() if len(values) > 1 and any(values)]):
        return None
    labels = [wrap_label(row["dataset"]) for row in rows]
    figure, panels = _create_category_panels(labels, len(keys), 0.22, *((2, 4.2) if len(keys) == 4 else (3, 3.2)))
    for axes, key in zip(panels, keys, strict=True):
        title, scale = DATASET_PANELS[key]
        per_seed = scale * pd.Series([row["per_seed"][key] for row in rows], labels).explode().astype(float)
        sns.barplot(x=per_seed.to_numpy(), y=per_seed.index, errorbar=None, width=0.6, color=BLUE, alpha=0.5, ax=axes)
        if len(repeats := per_seed[per_seed.index.duplicated(keep=False)]):
            _draw_seed_ticks(x=repeats.to_numpy(), y=repeats.index, order=labels, ax=axes)
        for index, row in enumerate(rows):
            if not row.get(key):
                axes.text(0, index, " 0" if key in row else " not measured", va="center", size=7, color=GREY)
            if key in row and np.isfinite((estimate := row["estimates"][key]).low):
                axes.hlines(index, scale * estimate.low, scale * estimate.high, BLUE, linewidth=1.2)
        axes.locator_params(axis="x", nbins=5)
        axes.set(title=title, ylabel="", ylim=(len(rows) - 0.5, -0.5))
    return figure
