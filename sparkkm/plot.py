"""The report's plots, as matplotlib figures for notebooks.

A plot that shows rows uses those of the fit. Pass `dataset` to plot other rows, or if the model was
loaded and so has none. Each function returns a new figure, or draws on `ax` and returns its figure.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from sparkkm.core.evaluation.scoring import draw_model_sample
from sparkkm.errors import InputError
from sparkkm.ml.bisecting import BisectingKMeansModel
from sparkkm.ml.model import ClusteringModel
from sparkkm.ml.params import require_type
from sparkkm.ml.selection import Choice
from sparkkm.ml.tables import AnyDataFrame, create_table_adapter
from sparkkm.report import figures
from sparkkm.report.plot_data import PlotData
from sparkkm.report.profile_data import ProfileData
from sparkkm.report.scatter import plot_scatter

_MISSING_ROWS_MESSAGE = (
    "dataset=None plots the training rows, which a loaded model does not have. "
    "Pass a DataFrame as dataset."
)


def scatter(
    model: ClusteringModel, dataset: "AnyDataFrame | None" = None, *, ax: Axes | None = None
) -> Figure:
    """Plot a sample of rows in two dimensions, colored by cluster, with the centers marked."""
    _check_arguments(model, ax)
    data = _compute_plot_data(model, dataset)
    if data.projection is None:
        raise InputError(
            "The model has a distanceTable, and no coordinates for these rows. Fit it with "
            "featuresCols, which draw the map."
        )
    return plot_scatter(data, ax)


def sizes(
    model: ClusteringModel, dataset: "AnyDataFrame | None" = None, *, ax: Axes | None = None
) -> Figure:
    """Plot the row count of each cluster. For a large `dataset`, the counts are estimates."""
    _check_arguments(model, ax)
    return figures.plot_sizes(_compute_plot_data(model, dataset), ax)


def profile(
    model: ClusteringModel, dataset: "AnyDataFrame | None" = None, *, ax: Axes | None = None
) -> Figure:
    """Plot a heat map of each cluster's exact means, for the features that differ most."""
    _check_arguments(model, ax)
    dataset = model.training_dataset if dataset is None else dataset
    if dataset is None:
        raise InputError(_MISSING_ROWS_MESSAGE)
    data = ProfileData.from_table(model.core, create_table_adapter(dataset))
    return figures.plot_profile(data, ax)


def cost_history(model: ClusteringModel, *, ax: Axes | None = None) -> Figure:
    """Plot the total cost after each pass of the fit."""
    _check_arguments(model, ax)
    return figures.plot_cost_history(model.summary.costHistory, ax)


def sweep(choice: Choice[Any], *, ax: Axes | Sequence[Axes] | None = None) -> Figure:
    """Plot the silhouette and the cost for each k that `choose_k` tried.

    `ax` is a pair of axes for the two, or a single one for the silhouette alone.
    """
    subplots = [] if ax is None else list(np.ravel(np.array(ax, object)))
    if ax is not None and len(subplots) not in (1, 2):
        raise InputError(f"ax must be one Axes or two, but it has {len(subplots)}.")
    for axes in subplots:
        _check_axes(axes)
    return figures.plot_k_sweep(choice.table, choice.k, subplots)


def dendrogram(model: BisectingKMeansModel, *, ax: Axes | None = None) -> Figure:
    """Plot the tree of splits of a bisecting model, at the total cost before each split."""
    _check_arguments(model, ax)
    if not isinstance(model, BisectingKMeansModel):
        raise InputError(
            f"A dendrogram requires a BisectingKMeansModel, but model is a {type(model).__name__}."
        )
    if len(model.clusterIds) < 2:
        raise InputError("A dendrogram requires at least 2 clusters, but the model has k=1.")
    return figures.plot_dendrogram(model.linkage(), model.clusterIds, ax)


def drift(model: ClusteringModel, *, ax: Axes | None = None) -> Figure:
    """Plot how far each center moved since the previous model."""
    _check_arguments(model, ax)
    if model.alignment is None:
        raise InputError(
            "model.alignment is None, and drift is measured from a previous model. "
            "Call alignTo or refit first."
        )
    return figures.plot_drift(model.alignment, ax)


def _check_arguments(model: object, axes: object) -> None:
    """Raise TypeError unless `model` is one clustering model, and InputError for invalid `axes`."""
    require_type(model, ClusteringModel, "A plot takes a sparkkm model, or that of one group")
    _check_axes(axes)


def _check_axes(axes: object) -> None:
    """Raise InputError unless `axes` is None or one matplotlib Axes."""
    if axes is not None and not isinstance(axes, Axes):
        raise InputError(f"ax must be one matplotlib Axes, but it is a {type(axes).__name__}.")


def _compute_plot_data(model: ClusteringModel, dataset: "AnyDataFrame | None") -> PlotData:
    """Return the plot data of a sample of `dataset`, or if that is None of the fit's sample."""
    core = model.core
    if dataset is None:
        if core.training is None:
            raise InputError(_MISSING_ROWS_MESSAGE)
        return PlotData.from_sample(core, core.training.sample, core.state.stats.sizes)
    with core.open_dataset(create_table_adapter(dataset)) as rows:
        sampled = draw_model_sample(core.state, rows, core.config.seed)
    return PlotData.from_sample(replace(core, state=sampled.state), sampled.sample)
