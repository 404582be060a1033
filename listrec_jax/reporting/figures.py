"""The figures of the reports."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from matplotlib import RcParams
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from listrec_jax.evaluation.metric_registry import format_metric_name
from listrec_jax.training.loop import RoundMetrics

STYLE = RcParams(
    {
        "text.parse_math": False,  # A label may contain dollar signs.
        "font.size": 10,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "legend.frameon": False,
        "legend.fontsize": 8,
        "pdf.fonttype": 42,  # Publishers reject Type 3 fonts.
    }
)
_LABEL_SPACING = 0.042  # As a fraction of the height of the axes.
_COLOR_COUNT = 10
_LINE_STYLES = ("-", "--", ":")
_SIMILARITY_BIN_COUNT = _CALIBRATION_BIN_COUNT = 10


def plot_learning_curves(
    curves: Mapping[str, Sequence[RoundMetrics]], metric_name: str, *, label_prefix: str = "validation "
) -> Figure | None:
    """Plots `metric_name` by round for each label. Returns None if no curve has it for two rounds."""
    curves = {label: curve for label, curve in curves.items() if len(curve) > 1 and metric_name in curve[0]}
    if not curves:
        return None
    has_legend = len(curves) > 1
    figure, axes = _make_figure("round", label_prefix + metric_name.replace("_", " "), has_legend=has_legend)
    for index, (label, curve) in enumerate(curves.items()):
        rounds = [metrics["round"] for metrics in curve]
        values = [metrics[metric_name] for metrics in curve]
        line_style = _LINE_STYLES[index // _COLOR_COUNT % len(_LINE_STYLES)]
        axes.plot(rounds, values, marker=".", label=label, linestyle=line_style)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    if has_legend:
        _add_side_legend(axes)
    return figure


def plot_accuracy_by_time(table: pd.DataFrame, metric_name: str) -> Figure | None:
    """Plots each model of `Comparison.table` by its seconds, or returns None if fewer than two have them."""
    table = table.dropna(subset=["seconds", metric_name]).sort_values(metric_name)
    if len(table) < 2:
        return None
    figure, axes = _make_figure(
        "seconds of training and validation", f"test {format_metric_name(metric_name)}"
    )
    figure.set_size_inches(6.4, 4.2)
    axes.set_position((0.11, 0.12, 0.7, 0.85))
    exponents, values = np.log10(table["seconds"].clip(lower=0.01)), table[metric_name].to_numpy()
    axes.plot(exponents, values, "o", markersize=5)
    _format_exponent_axis(axes.xaxis)
    # The labels are in one column at the right, in order, and far enough apart not to overlap.
    low, high = axes.get_ylim()
    spacing = min(_LABEL_SPACING, 1 / len(table)) * np.arange(len(table))
    heights = np.maximum.accumulate((values - low) / (high - low) - spacing) + spacing
    heights = np.minimum(heights, 1 - spacing[::-1])
    line = {"arrowstyle": "-", "color": "0.75", "linewidth": 0.6, "relpos": (0, 0.5)}
    for label, point, height in zip(
        table["model"], zip(exponents, values, strict=True), heights, strict=True
    ):
        axes.annotate(
            label, point, (1.04, height), textcoords="axes fraction", va="center", size=9, arrowprops=line
        )
    return figure


def _format_exponent_axis(axis: Axis) -> None:
    """Labels an axis of base-10 logarithms. A logarithmic scale takes several times as long to draw."""
    axis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    axis.set_major_formatter(lambda exponent, _: f"{10**exponent:,.10g}")


def plot_size_distributions(distributions: Mapping[str, np.ndarray]) -> Figure:
    """Plots the frequency of each size on logarithmic axes, where a power law is a straight line."""
    figure, axes = _make_figure("size", "frequency")
    for name, sizes in distributions.items():
        axes.plot(*np.log10(np.unique(sizes, return_counts=True)), ".", markersize=3, label=name)
    for axis in (axes.xaxis, axes.yaxis):
        _format_exponent_axis(axis)
    axes.legend(loc="upper right", markerscale=3)
    return figure


def plot_log_histogram(values: np.ndarray, title: str) -> Figure | None:
    """Plots the positive `values` in bins that double in width. Returns None if there are none."""
    values = values[values > 0]
    if not values.size:
        return None
    figure, axes = _make_figure(f"{title.lower()}, upper bound of the bin", "count")
    exponents, counts = np.unique(np.ceil(np.log2(values / values.min())), return_counts=True)
    axes.bar(exponents, counts)
    ticks = exponents[:: 1 + len(exponents) // 8]
    axes.set_xticks(ticks, [f"{values.min() * 2**exponent:,g}" for exponent in ticks])
    return figure


def plot_calibration(predictions: np.ndarray, values: np.ndarray, name: str) -> Figure:
    """Plots the mean of the observed `values` against that of `predictions`, in bins of equal size."""
    figure, axes = _make_figure(f"mean predicted {name}", "mean observed")
    bins = np.array_split(np.argsort(predictions, kind="stable"), min(_CALIBRATION_BIN_COUNT, len(values)))
    predicted, observed = ([column[rows].mean() for rows in bins] for column in (predictions, values))
    axes.plot(predicted, predicted, color="0.75", linewidth=0.8, label="calibrated")
    axes.plot(predicted, observed, "o-", markersize=4, label="test split")
    axes.legend(loc="upper left")
    return figure


def plot_similarity_histogram(per_user: pd.DataFrame, metric_name: str, k: int) -> Figure:
    """Plots each model's users by their mean over seeds, as in the thesis's figures 3.2 to 3.6."""
    models = per_user.groupby("model", sort=False)
    has_legend = len(models) > 1
    figure, axes = _make_figure(f"{metric_name.replace('_', ' ')} at {k}", "users", has_legend=has_legend)
    bin_starts = np.arange(_SIMILARITY_BIN_COUNT) / _SIMILARITY_BIN_COUNT
    bar_width = 0.9 / _SIMILARITY_BIN_COUNT / len(models)
    for index, (label, rows) in enumerate(models):
        values = rows.groupby("user_id")[f"{metric_name}@{k}"].mean()
        bins = np.clip(values * _SIMILARITY_BIN_COUNT + 1e-9, 0, _SIMILARITY_BIN_COUNT - 1).astype(int)
        counts = np.bincount(bins, minlength=_SIMILARITY_BIN_COUNT)
        axes.bar(bin_starts + index * bar_width, counts, bar_width, align="edge", label=label)
    if has_legend:
        _add_side_legend(axes)
    return figure


def _make_figure(x_label: str, y_label: str, *, has_legend: bool = False) -> tuple[Figure, Axes]:
    """Returns a figure with fixed margins. Automatic layout takes longer than the drawing."""
    figure = Figure(figsize=(4.4, 3.2))
    axes_width = 0.58 if has_legend else 0.79
    return figure, figure.add_axes((0.17, 0.16, axes_width, 0.8), xlabel=x_label, ylabel=y_label)


def _add_side_legend(axes: Axes) -> None:
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), borderaxespad=0, handlelength=1, handletextpad=0.4)
