"""Rendering of the report, a self-contained page about a model and its rows."""

import base64
from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime, timezone
from typing import Any

from matplotlib.figure import Figure

from sparkkm import __version__
from sparkkm.core.bisecting.hierarchy import compute_linkage
from sparkkm.core.model import FittedModel
from sparkkm.core.model_state import ModelState
from sparkkm.ml.model import ClusteringModel
from sparkkm.report import figures
from sparkkm.report.chart import render_png
from sparkkm.report.metrics import ReportMetrics
from sparkkm.report.parameters import ALGORITHM_TITLES, select_listed_params
from sparkkm.report.plot_data import PlotData, find_largest_clusters, has_map, list_given_names
from sparkkm.report.profile_table import ProfileTable
from sparkkm.report.row_labels import ExtremeRows
from sparkkm.report.scatter import plot_scatter
from sparkkm.report.summary_sentences import build_summary_sentences, get_distance_unit
from sparkkm.report.tables import build_cluster_rows, build_move_table
from sparkkm.report.templates import load_template

# The largest clusters that the table of clusters lists, and that the profile compares.
_MAX_LISTED_CLUSTERS = 2000
_MAX_COMPARED_CLUSTERS = 24
_MAX_RANKED_COLUMNS = 2000
# With more clusters than this, a figure shows the distribution of their sizes.
_MAX_CLUSTERS_WITHOUT_SIZES = 100


def render_page(
    model: ClusteringModel,
    metrics: ReportMetrics,
    summary: Mapping[str, Any],
    extreme_rows: ExtremeRows | None,
) -> str:
    """Return the HTML of the report, with its figures embedded.

    Args:
        model: The model, with the names of its clusters.
        metrics: The measurements of `model` on the rows.
        summary: The contents of a job's summary.json. Only `rows`, `invalid_rows` and
            `imputed_rows` are required; the page omits what the other entries would say.
        extreme_rows: The labels of each cluster's extreme rows, if they are to be listed.
    """
    core = model.core
    state = core.state
    sizes = metrics.cluster_stats.sizes
    plot_data = replace(metrics.plot_data, names=list_given_names(state))
    listed_clusters = find_largest_clusters(sizes, _MAX_LISTED_CLUSTERS)
    compared_clusters = find_largest_clusters(sizes, _MAX_COMPARED_CLUSTERS)
    cluster_rows = build_cluster_rows(core, metrics, listed_clusters)
    charts = _plot_charts(core, summary, plot_data)
    moves = summary.get("moves")
    return load_template("page.html").render(
        summary=summary,
        finished_at=summary.get("finished_at") or datetime.now(timezone.utc).isoformat(),
        version=__version__,
        params={param.name: value for param, value in model.extractParamMap().items()},
        explicit_params=select_listed_params(model.get_explicit_params()),
        algorithm=ALGORITHM_TITLES[core.config.algorithm],
        noun="depot" if plot_data.has_depots else "cluster",
        k=len(sizes),
        total_row_count=int(sizes.sum()),
        distance_unit=get_distance_unit(state),
        is_map=has_map(state),
        scalings=state.pipeline.get_scaling_methods() if model.getScaling() == "auto" else {},
        state=state,
        metrics=metrics,
        training=core.training,
        summary_sentences=build_summary_sentences(core, metrics),
        charts={
            name: base64.b64encode(render_png(chart)).decode() for name, chart in charts.items()
        },
        clusters=list(cluster_rows.values()),
        compared_clusters=[cluster_rows[cluster] for cluster in compared_clusters.tolist()],
        profile=ProfileTable.from_profiles(
            metrics.description.profiles,
            metrics.columns.described,
            metrics.columns.profiled_features,
            compared_clusters,
        ),
        rules=[
            (cluster_rows[cluster], rule)
            for cluster, rule in metrics.rules.items()
            if cluster in cluster_rows
        ],
        extreme_rows=extreme_rows,
        moves=None if moves is None else build_move_table(moves, core.cluster_names),
        alignment=core.alignment,
        **_describe_features(state, metrics),
    )


def _describe_features(state: ModelState, metrics: ReportMetrics) -> dict[str, Any]:
    """Return the template's variables on the features: their columns, scalings and ranking."""
    schema = state.pipeline.schema
    importances = metrics.columns.importances
    feature_columns = [column.name for column in schema.columns]
    return {
        "feature_columns": state.locations.feature_names if state.locations else feature_columns,
        "feature_count": schema.used_feature_count,
        "is_vector": schema.is_vector,
        "ranking": list(importances.iloc[:_MAX_RANKED_COLUMNS].items()),
        "unranked_importances": importances.iloc[_MAX_RANKED_COLUMNS:],
    }


def _plot_charts(
    model: FittedModel, summary: Mapping[str, Any], plot_data: PlotData
) -> dict[str, Figure]:
    """Return the figures that apply to this run, by their names in the template."""
    cluster_ids = model.state.cluster_ids.tolist()
    charts = {}
    if plot_data.projection is not None:
        charts["scatter"] = plot_scatter(plot_data)
    if len(cluster_ids) > _MAX_CLUSTERS_WITHOUT_SIZES:
        charts["sizes"] = figures.plot_sizes(plot_data)
    if "k_sweep" in summary:
        charts["sweep"] = figures.plot_k_sweep(summary["k_sweep"], len(cluster_ids))
    if model.state.tree is not None and len(cluster_ids) > 1:
        charts["dendrogram"] = figures.plot_dendrogram(compute_linkage(model.state), cluster_ids)
    if model.alignment:
        charts["drift"] = figures.plot_drift(model.alignment)
    return charts
