"""The data behind the scatter plot and the plot of sizes, from a sample of rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from sparkkm.core.data.sampling import Sample
from sparkkm.core.distances.measures import COSINE, EUCLIDEAN
from sparkkm.core.kernels.arrays import Bools, Floats, Ints, sum_by_label
from sparkkm.core.kernels.block import Block
from sparkkm.core.kernels.random_sampling import sample_indices
from sparkkm.core.model import FittedModel
from sparkkm.core.model_state import ModelState
from sparkkm.report.colors import choose_cluster_colors
from sparkkm.report.projection import Projection2D, project_coordinates, project_to_2d
from sparkkm.report.row_counts import RowClassifier

_MAX_SCATTER_ROWS = 4000
_MAX_MAP_ROWS = 20_000


@dataclass(frozen=True)
class PlotData:
    """What the figures show. Per-cluster arrays are in order of cluster id.

    Attributes:
        cluster_ids: The id of each cluster.
        sizes: The row count of each cluster.
        names: The name that each cluster was given, or "".
        has_depots: Whether the centers are sites that serve the rows.
        projection: The plotted rows, or None if no row has coordinates.
        shows_every_row: Whether those are all rows, and not a sample.
        omissions: Phrases that say which rows are left out of the sample.
        is_outlier: For each plotted row, whether it exceeds the outlier threshold.
        is_diverted: For each plotted row, whether a constraint keeps it from its nearest center.
        demands: On a map, each plotted row's value in `demand_column`, in descending order.
        demand_column: The column of the demand, or else of the weight.
    """

    cluster_ids: Ints
    sizes: Ints
    names: list[str]
    has_depots: bool
    projection: Projection2D | None
    shows_every_row: bool
    omissions: list[str]
    is_outlier: Bools
    is_diverted: Bools
    demands: Floats | None
    demand_column: str | None

    @staticmethod
    def from_sample(model: FittedModel, sample: Sample, sizes: Ints | None = None) -> "PlotData":
        """Choose the rows to plot from `sample`. By default `sizes` are estimated from it too."""
        state = model.state
        rows = sample.rows
        if sizes is None:
            labels = state.assigner.predict_block_labels(rows)
            estimates = sum_by_label(labels, rows.sampling_weights, len(state.cluster_ids))
            sizes = np.rint(estimates).astype(np.int64)
        max_rows = _MAX_MAP_ROWS if has_map(state) else _MAX_SCATTER_ROWS
        indices = sample_indices(np.random.default_rng(0), rows.sampling_weights, max_rows)
        rows = rows.take(indices)
        rows = replace(rows, values=rows.values.astype(float, copy=False))
        labels, _, is_outlier, is_diverted = RowClassifier.from_state(state).classify_rows(rows)
        plotted, omissions = _select_plotted_rows(
            state, rows, sample.duplicate_counts[indices], is_outlier
        )
        demands, demand_column = _get_demands(model, rows) if has_map(state) else (None, None)
        if demands is not None:  # small dots are drawn over large ones
            plotted = plotted[np.argsort(-demands[plotted], kind="stable")]
        return PlotData(
            cluster_ids=state.cluster_ids,
            sizes=sizes,
            names=list_given_names(state),
            has_depots=has_depots(state),
            projection=_project_rows(state, rows.take(plotted), labels[plotted]),
            shows_every_row=sample.is_complete and len(rows) == len(sample.rows),
            omissions=omissions,
            is_outlier=is_outlier[plotted],
            is_diverted=is_diverted[plotted],
            demands=None if demands is None else demands[plotted],
            demand_column=demand_column,
        )

    @property
    def titles(self) -> list[str]:
        """Each cluster's id, followed by its name if it was given one."""
        return format_titles(self.cluster_ids, self.names)

    def choose_colors(self) -> list[str]:
        """Return a hex color for each cluster, which differs from those of its neighbors."""
        if self.projection is None:
            return choose_cluster_colors(np.arange(len(self.cluster_ids))[:, None] * np.ones(2))
        return choose_cluster_colors(np.nan_to_num(self.projection.centers))


def has_map(state: ModelState) -> bool:
    """Return whether the rows are locations: coordinates, or the ids in a distance table."""
    return state.pipeline.measure.input_spec.is_geographic or state.locations is not None


def has_depots(state: ModelState) -> bool:
    """Return whether the centers are sites that were chosen among locations."""
    return state.has_medoids and has_map(state)


def list_given_names(state: ModelState) -> list[str]:
    """Return each cluster's custom name, its medoid's label or its depot's id, or else ""."""
    cluster_ids = state.cluster_ids.tolist()
    depot_labels = state.medoid_labels if has_depots(state) else None
    names = dict(zip(cluster_ids, depot_labels or (), strict=False))
    names |= {**state.medoid_names, **state.custom_names}
    return [names.get(cluster_id, "") for cluster_id in cluster_ids]


def format_titles(cluster_ids: Ints, names: Sequence[str]) -> list[str]:
    """Return each of `cluster_ids`, followed by its name unless that is empty."""
    pairs = zip(cluster_ids.tolist(), names, strict=True)
    return [f"{cluster_id} {name}".rstrip() for cluster_id, name in pairs]


def find_largest_clusters(sizes: Ints, max_count: int) -> Ints:
    """Return the indices of the `max_count` greatest `sizes`, in ascending order."""
    return np.sort(np.argsort(-sizes, kind="stable")[:max_count])


def _select_plotted_rows(
    state: ModelState, rows: Block, duplicate_counts: Floats, is_outlier: Bools
) -> tuple[Ints, list[str]]:
    """Return the indices of the `rows` that can be plotted, and phrases about the others."""
    is_plotted = np.ones(len(rows), bool)
    omissions = []
    if np.median(duplicate_counts) > 1:
        omissions.append("equal rows share a dot")
    if state.locations is not None:
        coordinates = state.locations.get_coordinates(rows.values)
        is_plotted &= np.isfinite(coordinates).all(axis=1) & bool(coordinates.size)
        if not is_plotted.all():
            omissions.append(f"{np.count_nonzero(~is_plotted):,} without coordinates are not shown")
    # Trimmed rows can lie so far away that they would shrink the others to a dot.
    if state.outliers and state.outliers.are_trimmed and 0 < is_outlier.sum() < len(rows):
        is_plotted &= ~is_outlier
        omissions.append("trimmed rows are not shown")
    return np.flatnonzero(is_plotted), omissions


def _get_demands(model: FittedModel, rows: Block) -> tuple[Floats | None, str | None]:
    """Return each row's demand or else its weight, and the name of that column, if there is one."""
    columns = model.weight_and_demand_columns
    if "demand" in columns and rows.attributes is not None:
        return rows.attributes.row_demands, columns["demand"]
    return (rows.row_weights, columns["weight"]) if "weight" in columns else (None, None)


def _project_rows(state: ModelState, rows: Block, labels: Ints) -> Projection2D | None:
    """Return the coordinates of `rows` and of the centers, or None if there are no rows."""
    if not len(rows):
        return None
    centers = state.centers
    if locations := state.locations:
        return project_coordinates(
            locations.get_coordinates(rows.values),
            labels,
            locations.get_coordinates(centers),
            locations.feature_names,
            locations.is_geographic,
        )
    if state.pipeline.measure == COSINE:  # centers of length 1 would lie far outside their rows
        centers = EUCLIDEAN.compute_centers(rows, labels, centers)
    return project_to_2d(state.pipeline, rows.values, labels, centers)
