"""The sentences at the top of the report, which interpret its main measurements."""

import numpy as np

from sparkkm.core.evaluation.baseline import Baseline
from sparkkm.core.kernels.arrays import Floats, Ints
from sparkkm.core.model import FittedModel
from sparkkm.core.model_state import ModelState
from sparkkm.core.tolerances import MIN_DIVISOR
from sparkkm.report.formatting import format_number, format_percentage
from sparkkm.report.metrics import MAX_SILHOUETTE_CLUSTERS, ReportMetrics
from sparkkm.report.plot_data import has_depots, has_map

# The minimum silhouette for each interpretation, after Kaufman and Rousseeuw (1990).
_MIN_DISTINCT_SILHOUETTE = 0.5
_SILHOUETTE_INTERPRETATIONS = (
    (0.7, "The clusters are sharply distinct"),
    (_MIN_DISTINCT_SILHOUETTE, "The clusters are distinct, with few rows between them"),
    (0.25, "The clusters overlap: many rows lie between two of them"),
    (-np.inf, "The clusters overlap heavily: most rows lie between two of them"),
)
# Distinct clusters also exceed the baseline by this fraction of its distance from 1. Uniform rows
# in a rotated box, whose corners the null distribution cannot reproduce, exceed it by less.
_MIN_DISTINCT_EXCESS = 0.2
# Thresholds of the mean Jaccard similarity under resampling, after Hennig.
MIN_STABLE_JACCARD = 0.75
MIN_FAIR_JACCARD = 0.6
# A cluster whose load is at least this fraction of its capacity is reported as full.
_FULL_UTILIZATION = 0.99
_MAX_LISTED_IDS = 5


def build_summary_sentences(model: FittedModel, metrics: ReportMetrics) -> list[str]:
    """Return sentences about separation (or distances, on a map), stability and outliers."""
    state = model.state
    if has_map(state):
        sentences = _describe_distances(model, metrics) + _describe_loads(state, metrics)
    elif len(state.cluster_ids) > MAX_SILHOUETTE_CLUSTERS and not metrics.is_update:
        sentences = [
            f"With more than {MAX_SILHOUETTE_CLUSTERS} clusters, this report does not measure how "
            "distinct they are."
        ]
    else:
        sentences = _describe_silhouette(metrics.silhouette, metrics.baseline)
    sentences += _describe_stability(state.cluster_ids, metrics.stability)
    return sentences + _describe_diverted_rows(state, metrics) + _describe_outliers(model, metrics)


def get_distance_unit(state: ModelState) -> str:
    """Return "km" for the haversine distance, and "" for one whose unit is unknown."""
    return "km" if state.pipeline.measure.input_spec.is_geographic else ""


def _format_distance(state: ModelState, distance: float) -> str:
    return f"{format_number(distance, 3)} {get_distance_unit(state)}".rstrip()


def _describe_silhouette(silhouette: float | None, baseline: Baseline | None) -> list[str]:
    """Return a sentence that interprets `silhouette` against `baseline`, if it was measured."""
    if silhouette is None:
        return []
    text = next(text for minimum, text in _SILHOUETTE_INTERPRETATIONS if silhouette >= minimum)
    if baseline is None:
        return [f"{text} (silhouette {silhouette:.2f}, not compared with random rows)."]
    scores = f"(silhouette {silhouette:.2f}, against {baseline.silhouette:.2f} for random rows)"
    if baseline.is_exceeded_by(silhouette):
        min_excess = _MIN_DISTINCT_EXCESS * (1 - baseline.silhouette)
        if _MIN_DISTINCT_SILHOUETTE <= silhouette < baseline.silhouette + min_excess:
            text = "The clusters are only slightly better separated than by chance"
        return [f"{text} {scores}."]
    if baseline.has_few_rows:
        return [f"There are too few rows to tell the clusters from chance {scores}."]
    return [
        f"The clusters show no structure beyond chance {scores}, so read them as segments of one "
        "population."
    ]


def _describe_distances(model: FittedModel, metrics: ReportMetrics) -> list[str]:
    """Return a sentence with the mean and the maximum distance to a center."""
    distances = metrics.summarize_distances(model.state)
    if not distances.weights.any():
        return []
    mean_distance = _format_distance(model.state, distances.costs.sum() / distances.weights.sum())
    max_distance = _format_distance(model.state, np.nanmax(distances.max_distances))
    weight_column = model.config.input.weight_col
    scope = " of the served rows" if distances.excludes_outliers else ""
    scope += f", weighted by {weight_column}," if weight_column else ""
    return [f"The mean distance{scope} is {mean_distance}, and the maximum {max_distance}."]


def _describe_loads(state: ModelState, metrics: ReportMetrics) -> list[str]:
    """Return a sentence about capacity utilization, if all loads and capacities are finite."""
    if state.constraints is None or metrics.row_counts is None:
        return []
    capacities = state.constraints.capacities[state.cluster_nodes]
    loads = metrics.row_counts.loads
    if not np.isfinite(capacities + loads).all():
        return []
    utilizations = loads / np.maximum(capacities, MIN_DIVISOR)
    full_count = np.count_nonzero(utilizations >= _FULL_UTILIZATION)
    return [
        f"Loads range from {utilizations.min():.0%} to {utilizations.max():.0%} of capacity, and "
        f"{full_count or 'none'} of the {len(loads)} {'is' if full_count <= 1 else 'are'} full."
    ]


def _describe_stability(cluster_ids: Ints, stability: Floats) -> list[str]:
    """Return a sentence about which clusters are stable, if that was measured and k > 1."""
    k = len(stability)
    if np.isnan(stability).all() or k == 1:
        return []
    if unmeasured_count := np.count_nonzero(np.isnan(stability)):
        stable_count = np.count_nonzero(stability >= MIN_STABLE_JACCARD)
        return [
            f"{stable_count} of the {k} {'is' if stable_count == 1 else 'are'} stable, and there "
            f"are too few rows to measure {unmeasured_count}."
        ]
    unstable_ids = cluster_ids[stability < MIN_STABLE_JACCARD].tolist()
    if not unstable_ids:
        return ["They are stable: each one is found again when the rows are resampled."]
    if len(unstable_ids) == k and stability.min() >= MIN_FAIR_JACCARD:
        return ["They are only fairly stable: their boundaries move when the rows are resampled."]
    if len(unstable_ids) == k:
        return ["They are not stable: another sample of such rows would be clustered differently."]
    id_list = ""
    if len(unstable_ids) <= _MAX_LISTED_IDS:
        id_list = f" ({', '.join(map(str, unstable_ids))})"
    return [
        f"{k - len(unstable_ids)} of the {k} are stable. The rest{id_list} change when the rows "
        "are resampled."
    ]


def _describe_diverted_rows(state: ModelState, metrics: ReportMetrics) -> list[str]:
    """Return a sentence about the rows that a constraint keeps from their nearest center."""
    if state.constraints is None or metrics.row_counts is None:
        return []
    row_count = round(metrics.row_counts.diverted_sizes.sum())
    center = "depot" if has_depots(state) else "center"
    if not row_count:
        return [f"No constraint keeps a row from its nearest {center}."]
    subject = "1 row is" if row_count == 1 else f"{row_count:,} rows are"
    return [f"{subject} not sent to the nearest {center}."]


def _describe_outliers(model: FittedModel, metrics: ReportMetrics) -> list[str]:
    """Return a sentence about the rows beyond the outlier threshold, if the model has one."""
    state = model.state
    if state.outliers is None or metrics.row_counts is None:
        return []
    threshold = _format_distance(state, state.outliers.threshold)
    center = "depot" if has_depots(state) else "center"
    row_count = round(metrics.row_counts.outlier_sizes.sum())
    if not row_count:
        return [f"No row is farther than {threshold} from its {center}."]
    total_weight = metrics.description.cluster_stats.weights.sum() or np.nan
    share = format_percentage(metrics.row_counts.outlier_weights.sum() / total_weight)
    total = model.config.input.weight_col or "all"
    effect = "trimmed" if state.outliers.are_trimmed else "unserved"
    subject, pronoun = ("1 row", "its") if row_count == 1 else (f"{row_count:,} rows", "their")
    return [
        f"{subject} ({share} of {total}) {'is' if row_count == 1 else 'are'} {effect}, being "
        f"farther than {threshold} from {pronoun} {center}."
    ]
