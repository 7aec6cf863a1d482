"""The scatter plot of the rows, which becomes a map if they have coordinates."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from sparkkm.core.kernels.arrays import Floats
from sparkkm.report.chart import (
    MAX_LABEL_LENGTH,
    MAX_LABELED_CLUSTERS,
    create_subplots,
    get_or_create_axes,
    get_root_figure,
    set_title,
)
from sparkkm.report.colors import DARK, OUTLIER_GRAY
from sparkkm.report.formatting import format_number, format_timestamp, truncate_text
from sparkkm.report.maps import (
    MAP_WIDTH_INCHES,
    compute_map_height,
    draw_center_names,
    format_map_axes,
    round_down_to_step,
)
from sparkkm.report.plot_data import PlotData
from sparkkm.report.projection import Projection2D

# With more clusters than this, the legend omits their names.
_MAX_LEGEND_CLUSTERS = 20
# Areas of dots, in square points: the limits for one, and the total for dots sized by demand.
_MIN_DOT_AREA = 3.0
_MAX_DOT_AREA = 700.0
_TOTAL_DOT_AREA = 30_000.0
# Up to this many diverted rows get a line to their center. More lines would hide the map.
_MAX_DIVERSION_LINES = 300

_LegendEntry = tuple[Line2D, str]


def plot_scatter(data: PlotData, axes: Axes | None = None) -> Figure:
    """Plot the sampled rows in two dimensions, colored by cluster, with the centers marked."""
    projection = data.projection
    assert projection is not None
    if axes is None and projection.is_map:
        [axes] = create_subplots(compute_map_height(projection), 1, MAP_WIDTH_INCHES)
    axes = get_or_create_axes(axes, 3.0 if projection.kind == "strip" else 5.4)
    colors = data.choose_colors()
    row_colors = np.where(data.is_outlier, OUTLIER_GRAY, np.array(colors)[projection.labels])
    areas, demand_entries = _compute_dot_areas(data)
    x, y = projection.rows.T
    axes.scatter(x, y, areas, row_colors, alpha=0.7, linewidths=0)
    entries = _mark_exceptional_rows(axes, data, projection, areas)
    center_radius = _draw_centers(axes, data, projection.centers, colors)
    _format_axes(axes, projection)
    if projection.is_map:
        format_map_axes(axes, projection)
        draw_center_names(axes, data, projection.centers, center_radius)
    elif any(data.names) and len(colors) <= _MAX_LEGEND_CLUSTERS:
        entries += [
            (_create_marker("o", color), truncate_text(title, MAX_LABEL_LENGTH))
            for title, color in zip(data.titles, colors, strict=True)
        ]
    _draw_legend(axes, entries + demand_entries)
    set_title(axes, _build_title(data, projection))
    return get_root_figure(axes)


def _compute_dot_areas(data: PlotData) -> tuple[Floats, list[_LegendEntry]]:
    """Return the area of each row's dot, and a legend if the areas are proportional to demand."""
    row_count = len(data.is_outlier)
    demands = data.demands
    if demands is None or demands.min() == demands.max():
        area = 20 if row_count < 1000 else 7 if row_count <= 4000 else _MIN_DOT_AREA
        return np.full(row_count, area, float), []
    area_per_demand = min(_MAX_DOT_AREA / demands.max(), _TOTAL_DOT_AREA / demands.sum())
    largest_example = round_down_to_step(demands.max())
    column = truncate_text(data.demand_column or "", MAX_LABEL_LENGTH)
    entries = [
        (
            _create_marker("o", OUTLIER_GRAY, np.sqrt(demand * area_per_demand)),
            f"{column} {format_number(demand)}",
        )
        for demand in largest_example / np.array([1, 10, 100])
        if demand == largest_example or demand * area_per_demand >= _MIN_DOT_AREA
    ]
    return np.maximum(demands * area_per_demand, _MIN_DOT_AREA), entries


def _mark_exceptional_rows(
    axes: Axes, data: PlotData, projection: Projection2D, areas: Floats
) -> list[_LegendEntry]:
    """Cross out the unserved rows, circle the diverted ones, and return the legend of both."""
    entries = []
    if data.is_diverted.any():
        points = projection.rows[data.is_diverted]
        ring_areas = areas[data.is_diverted]
        axes.scatter(
            points[:, 0], points[:, 1], ring_areas, c="none", edgecolors=DARK, linewidths=0.6
        )
        marker = _create_marker("o", DARK)
        marker.set(markerfacecolor="none", linewidth=0.5, markeredgewidth=0.8)
        if projection.is_map and len(points) <= _MAX_DIVERSION_LINES:
            centers = projection.centers[projection.labels[data.is_diverted]]
            segments = list(np.stack([points, centers], axis=1))
            axes.add_collection(LineCollection(segments, colors=DARK, linewidths=0.4, alpha=0.5))
            marker.set_linestyle("-")
        noun = "depot" if data.has_depots else "center"
        entries.append((marker, f"not sent to the\nnearest {noun}"))
    if data.is_outlier.any():
        points = projection.rows[data.is_outlier]
        cross_areas = np.clip(areas[data.is_outlier], 10, 40)
        axes.scatter(points[:, 0], points[:, 1], cross_areas, c=DARK, marker="x", linewidths=0.9)
        entries.append((_create_marker("x", DARK), "unserved" if data.has_depots else "outlier"))
    return entries


def _draw_centers(axes: Axes, data: PlotData, centers: Floats, colors: Sequence[str]) -> float:
    """Mark each center with its id in a ring, or with a cross if there are many.

    Returns the radius of a marker, in points.
    """
    k = len(centers)
    if k > MAX_LABELED_CLUSTERS:
        marker_area = max(2000 / k, 10)
        axes.scatter(centers[:, 0], centers[:, 1], marker_area, DARK, marker="+", linewidths=0.9)
        return float(np.sqrt(marker_area)) / 2
    font_size = 9 if k <= _MAX_LEGEND_CLUSTERS else 7
    style = {"ha": "center", "va": "center", "size": font_size, "weight": "bold", "color": DARK}
    for cluster_id, (x, y), color in zip(data.cluster_ids, centers, colors, strict=True):
        ring = {"boxstyle": "circle,pad=0.25", "fc": "white", "ec": color, "linewidth": 2}
        if np.isfinite(x + y):
            axes.text(x, y, str(cluster_id), style, bbox=ring, zorder=4)
    axes.update_datalim(centers)
    return font_size + 1


def _format_axes(axes: Axes, projection: Projection2D) -> None:
    """Set the axis labels, and the ticks that suit the kind of projection."""
    for axis, name, is_time in zip(
        (axes.xaxis, axes.yaxis), projection.axis_names, projection.is_time_axis, strict=True
    ):
        axis.set_label_text(truncate_text(name, 60), parse_math=False)
        if is_time:
            axis.set_major_locator(MaxNLocator(4))
            axis.set_major_formatter(lambda seconds, _: format_timestamp(seconds)[:16])
    if projection.kind == "strip":
        axes.set_yticks([])


def _create_marker(shape: str, color: str, diameter: float = 6) -> Line2D:
    """Return the symbol of a legend entry. `diameter` is in points."""
    return Line2D([], [], color=color, marker=shape, markersize=diameter, linestyle="")


def _draw_legend(axes: Axes, entries: Sequence[_LegendEntry]) -> None:
    """Draw `entries`, if there are any, to the right of `axes`."""
    if not entries:
        return
    markers, labels = zip(*entries, strict=True)
    max_diameter = max(marker.get_markersize() for marker in markers)
    # The labels are set afterwards, since matplotlib omits one that starts with an underscore.
    legend = axes.legend(
        markers,
        ["label"] * len(labels),
        loc="upper left",
        bbox_to_anchor=(1, 1),
        frameon=False,
        fontsize=9,
        labelspacing=max(max_diameter / 14, 0.5),
        handletextpad=1.0,
    )
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=label, parse_math=False)


def _build_title(data: PlotData, projection: Projection2D) -> str:
    """Return a title that says which rows the scatter plot shows, and what its markers mean."""
    title = "Rows" if data.shows_every_row else f"A sample of {len(projection.rows):,} rows"
    if projection.kind == "pca":
        title += f", projected from {projection.feature_count:,} features (PCA)"
    markers = "crosses" if len(data.cluster_ids) > MAX_LABELED_CLUSTERS else "rings"
    title += f"; {markers} mark the {'depots' if data.has_depots else 'centers'}"
    return title + "".join(f"; {omission}" for omission in data.omissions)
