"""The figures other than the scatter plot. Each draws on the given axes, or on a new `Chart`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from sparkkm.core.kernels.arrays import Floats
from sparkkm.core.refit.alignment import ClusterMatch
from sparkkm.core.tolerances import ROUNDING_TOLERANCE
from sparkkm.report.chart import (
    MAX_LABEL_LENGTH,
    MAX_LABELED_CLUSTERS,
    create_subplots,
    get_or_create_axes,
    get_root_figure,
    set_title,
)
from sparkkm.report.colors import BLUE, ORANGE, OUTLIER_GRAY
from sparkkm.report.formatting import format_number, truncate_text
from sparkkm.report.plot_data import PlotData
from sparkkm.report.profile_data import ProfileData

# With more clusters than this, a figure omits the values of its bars.
_MAX_VALUE_LABELS = 12
_NUMBER_FORMATTER = FuncFormatter(
    lambda value, _: f"{value:,.10g}" if abs(value) > ROUNDING_TOLERANCE else "0"
)


def plot_sizes(data: PlotData, axes: Axes | None = None) -> Figure:
    """Plot the row count of each cluster as a bar chart."""
    axes = get_or_create_axes(axes, 2.6)
    _draw_bars(axes, data.cluster_ids.tolist(), data.sizes, data.choose_colors(), "rows")
    return get_root_figure(axes)


def plot_profile(data: ProfileData, axes: Axes | None = None) -> Figure:
    """Plot each cluster's mean of each feature as a heat map."""
    axes = get_or_create_axes(axes, 1.6 + 0.3 * len(data.titles))
    axes.imshow(data.effect_sizes, cmap="coolwarm", vmin=-3, vmax=3, aspect="auto")
    for row, column in np.ndindex(data.means.shape):
        axes.text(column, row, data.format_mean(row, column), ha="center", va="center", size=8)
    names = [truncate_text(name, MAX_LABEL_LENGTH) for name in data.feature_names]
    axes.set_xticks(range(len(names)), names, rotation=25, ha="right", parse_math=False)
    titles = [truncate_text(title, MAX_LABEL_LENGTH) for title in data.titles]
    axes.set_yticks(range(len(titles)), titles, parse_math=False)
    title = "Cluster means: red is above the mean of all rows, and blue below"
    set_title(axes, "\n".join([title, *data.omissions]))
    axes.set_ylabel("cluster")
    return get_root_figure(axes)


def plot_cost_history(costs: Sequence[float], axes: Axes | None = None) -> Figure:
    """Plot the total cost after each pass over all rows."""
    axes = get_or_create_axes(axes, 2.6)
    _draw_line(axes, range(1, len(costs) + 1), costs, "pass over all rows", "cost")
    return get_root_figure(axes)


def plot_k_sweep(
    scores: Sequence[dict[str, Any]], chosen_k: int, subplots: Sequence[Axes] | None = None
) -> Figure:
    """Plot the silhouette and the cost against k, marking `chosen_k` and the elbow.

    `scores` has one entry for each k, as in `Choice.table`. Where there is no silhouette, the mean
    distance takes its place. A single one of `subplots` gets only that first curve.
    """
    first_axes, *other_axes = subplots or create_subplots(2.9, 2)
    lacks_silhouette = not _get_scores_by_k(scores, "silhouette")
    has_distances = bool(_get_scores_by_k(scores, "mean_distance"))
    score_name = "mean_distance" if lacks_silhouette and has_distances else "silhouette"
    _draw_score_curve(first_axes, scores, score_name, chosen_k, "chosen")
    if baselines := _get_scores_by_k(scores, "baseline_silhouette"):
        first_axes.plot(
            list(baselines),
            list(baselines.values()),
            ".--",
            color=OUTLIER_GRAY,
            label="random rows",
        )
        first_axes.legend(frameon=False, fontsize=9)
    elbow_k = next((entry["k"] for entry in scores if entry["elbow"]), None)
    for axes in other_axes:
        _draw_score_curve(axes, scores, "cost", elbow_k, "elbow")
    return get_root_figure(first_axes)


def _get_scores_by_k(scores: Sequence[dict[str, Any]], score_name: str) -> dict[int, float]:
    """Return the score `score_name` of each k that has one."""
    return {entry["k"]: entry[score_name] for entry in scores if entry.get(score_name) is not None}


def _draw_score_curve(
    axes: Axes,
    scores: Sequence[dict[str, Any]],
    score_name: str,
    marked_k: int | None,
    marker_label: str,
) -> None:
    """Draw the score `score_name` against k, and highlight the point at `marked_k`."""
    by_k = _get_scores_by_k(scores, score_name)
    _draw_line(axes, list(by_k), list(by_k.values()), "k", score_name.replace("_", " "))
    if marked_k is not None and marked_k in by_k:
        axes.plot(marked_k, by_k[marked_k], "o", color=ORANGE, markersize=9)
        set_title(axes, f"{marker_label}: k={marked_k}", ORANGE)


def plot_dendrogram(
    linkage: Floats, cluster_ids: Sequence[int], axes: Axes | None = None
) -> Figure:
    """Plot a SciPy `linkage` matrix whose leaves are `cluster_ids`, collapsing a large tree."""
    from scipy.cluster import hierarchy  # slow to import

    k = len(cluster_ids)

    def format_node(node: int) -> str:
        """Return a leaf's cluster id, or the leaf count of a collapsed branch."""
        return str(cluster_ids[node]) if node < k else f"({linkage[node - k, 3]:.0f})"

    axes = get_or_create_axes(axes, 3.4)
    hierarchy.dendrogram(
        linkage,
        MAX_LABELED_CLUSTERS,
        "lastp",
        ax=axes,
        leaf_label_func=format_node,
        link_color_func=lambda _: BLUE,
        leaf_font_size=9,
    )
    note = "; (n) is a branch of n clusters" if k > MAX_LABELED_CLUSTERS else ""
    axes.set(xlabel="cluster" + note, ylabel="total cost before the split")
    axes.yaxis.set_major_formatter(_NUMBER_FORMATTER)
    return get_root_figure(axes)


def plot_drift(matches: Sequence[ClusterMatch], axes: Axes | None = None) -> Figure:
    """Plot how far each center moved since the previous model. New clusters are orange."""
    cluster_ids = [match.id for match in matches]
    drifts = np.array([match.drift for match in matches])
    colors = [ORANGE if match.is_new else BLUE for match in matches]
    axes = get_or_create_axes(axes, 2.6)
    _draw_bars(axes, cluster_ids, drifts, colors, "drift")
    axes.set_ylim(0, max(axes.get_ylim()[1], 0.1))
    return get_root_figure(axes)


def _draw_line(
    axes: Axes, x: Sequence[int], y: Sequence[float], x_label: str, y_label: str
) -> None:
    """Draw a line with markers, on an x axis of integers."""
    axes.plot(x, y, "o-", color=BLUE, markersize=4)
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.yaxis.set_major_formatter(_NUMBER_FORMATTER)


def _draw_bars(
    axes: Axes, cluster_ids: Sequence[int], heights: Any, colors: Sequence[str], y_label: str
) -> None:
    """Draw one bar for each cluster, or the sorted `heights` as an area if there are many."""
    k = len(cluster_ids)
    if k > MAX_LABELED_CLUSTERS:
        axes.stairs(np.sort(heights)[::-1], fill=True, color=BLUE)
        axes.set(xlabel=f"{k:,} clusters, in descending order of {y_label}", xlim=(0, k))
    else:
        bars = axes.bar(range(k), heights, color=colors)
        axes.set_xticks(range(k), map(str, cluster_ids))
        axes.set_xlabel("cluster")
        if k <= _MAX_VALUE_LABELS:
            axes.bar_label(bars, [format_number(float(height)) for height in heights], size=9)
    axes.set_ylabel(y_label)
    axes.yaxis.set_major_formatter(_NUMBER_FORMATTER)
