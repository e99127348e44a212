"""The Matplotlib style and panel layout of all figures, and the training curves.

Every training job imports this module to redraw its curves, so it does not import seaborn.
"""

import math
import textwrap
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import matplotlib
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

# The colour-blind-safe palette of Okabe and Ito, extended to 11 colours.
PALETTE = (
    "#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999", "#882255", "#999933",
    "#332288",
)  # fmt: skip
BLUE, RED = PALETTE[:2]
GREY = "#777777"
LINE_STYLES = ("-", "--", ":", "-.")
METRIC_TITLES = {
    "real_sign": "discriminator's mean sign on real images",
    "ada_p": "ADA's p",
    "r1": "R1 penalty",
    "bns": "BNS loss",
    "identity": "identity loss",
    "adversarial": "generator's adversarial loss",
    "discriminator": "discriminator's loss",
    "path_length": "path-length penalty",
    "cosface": "CosFace loss",
    "arcface": "ArcFace loss",
    "adaface": "AdaFace loss",
    "pixels": "pixel loss",
    "edges": "edge loss",
    "perceptual": "perceptual loss",
    "nats": "KL divergence of the latent (nats)",
}

matplotlib.rcParams.update(
    {
        "font.size": 9,
        "axes.titlesize": 9,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "legend.frameon": False,
        "legend.fontsize": 8,
        "figure.dpi": 130,
        # Embed TrueType fonts, because publishers reject Type 3 fonts.
        "pdf.fonttype": 42,
        # A "$" in a name from the config must not start mathtext.
        "text.parse_math": False,
    }
)


def wrap_label(label: str) -> str:
    """Wrap `label` at 24 characters, so that a long name leaves space for the axes."""
    return textwrap.fill(label, 24)


def get_line_style(name: str, names: Iterable[str]) -> dict[str, Any]:
    """Return `color` and `linestyle` by the index of `name` in `names`, so that they match across figures."""
    cycle, color_index = divmod(list(names).index(name), len(PALETTE))
    return {"color": PALETTE[color_index], "linestyle": LINE_STYLES[cycle % len(LINE_STYLES)]}


def create_panels(
    panel_count: int, max_columns: int = 3, height: float = 2.4, width: float = 3.2
) -> tuple[Figure, list[Axes]]:
    """Return a figure and its `panel_count` axes in row-major order, each `width` by `height` inches."""
    column_count = min(panel_count, max_columns)
    row_count = math.ceil(panel_count / column_count)
    figure = Figure((width * column_count, height * row_count), layout="constrained")
    return figure, [figure.add_subplot(row_count, column_count, index + 1) for index in range(panel_count)]


def add_legend(figure: Figure, columns_above: int = 0) -> Figure:
    """Add one legend with the distinct labels of all panels.

    Args:
        figure: The figure to modify.
        columns_above: The column count of a legend above the panels. With 0, the legend is on their right.

    Returns:
        `figure`.
    """
    handles = {
        label: handle for axes in figure.axes for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    figure.legend(
        handles.values(),
        map(wrap_label, handles),
        loc="outside upper center" if columns_above else "outside right upper",
        ncols=columns_above or 1,
    )
    return figure


def plot_training_curves(runs: Mapping[str, pd.DataFrame]) -> Figure:
    """Plot one panel per metric and one line per training run.

    Args:
        runs: The log of each run, with the columns `images` and `seconds` and one column per metric.

    Returns:
        The figure.
    """
    metrics = dict.fromkeys(column for log in runs.values() for column in log if column not in ("images", "seconds"))
    figure, panels = create_panels(len(metrics), height=1.8)
    for metric, axes in zip(metrics, panels, strict=True):
        for name, log in runs.items():
            if metric in log:
                points = log.dropna(subset=metric)
                axes.plot(points["images"] / 1000, points[metric], label=name, lw=1.1, **get_line_style(name, runs))
        axes.set(title=METRIC_TITLES.get(metric, metric.replace("_", " ")), xlabel="thousand images")
    return add_legend(figure, columns_above=5)


def save_curves(curves: pd.DataFrame, path: Path) -> None:
    """Plot the log of one training run to `path`, labelled with the name of its parent directory."""
    plot_training_curves({path.parent.name: curves}).savefig(path)
