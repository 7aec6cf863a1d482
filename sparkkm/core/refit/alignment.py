"""Matching a model's clusters to those of the previous model, so that cluster ids stay stable."""

from dataclasses import dataclass, replace

import numpy as np
import scipy

from sparkkm.core.description.names import inherit_phrases
from sparkkm.core.distances.measures import CentroidMeasure, DistanceMeasure
from sparkkm.core.distances.scales import CosineScale
from sparkkm.core.kernels.arrays import Floats, Ints
from sparkkm.core.kernels.pairwise import ReferencePoints
from sparkkm.core.model_state import ModelState
from sparkkm.core.preprocessing.pipeline import FeaturePipeline
from sparkkm.core.refit.projection import include_previous_features, project_previous_centers
from sparkkm.core.tolerances import COMPARISON_TOLERANCE

# A center that has moved this fraction of the way to a neighbor is no longer the same cluster.
MAX_MATCH_DRIFT = 2 / 3
# Drifts are rounded, so that they do not show floating-point noise.
_DRIFT_DECIMALS = 9
# Among matchings of equal drift, shorter distances are preferred, and then equal indices.
_DISTANCE_TIE_BREAK = 1e-9
_INDEX_TIE_BREAK = 1e-12


@dataclass(frozen=True)
class ClusterMatch:
    """The relation of one cluster to the previous model. summary.json stores these field names.

    Attributes:
        id: The id of the cluster.
        is_new: Whether it has no counterpart in the previous model.
        previous_id: The id of its counterpart, or for a new cluster, of the nearest previous one.
        distance: The distance between the two centers.
        drift: That distance as a fraction of the previous center's distance to its neighbor.
    """

    id: int
    is_new: bool
    previous_id: int
    distance: float
    drift: float


def align_clusters(
    state: ModelState, previous: ModelState
) -> tuple[ModelState, list[ClusterMatch]]:
    """Return `state` with the ids and names of its counterparts in `previous`, and the matches.

    The matches are in order of id.
    """
    matches = match_clusters(state, previous)
    cluster_ids: Ints = np.array([match.id for match in matches])
    next_cluster_id = max(previous.next_cluster_id, int(cluster_ids.max()) + 1)
    aligned = state.reassign_ids(cluster_ids, next_cluster_id)
    inherited_names = {
        match.id: previous.custom_names[match.id]
        for match in matches
        if not match.is_new and match.id in previous.custom_names
    }
    aligned = replace(aligned, custom_names={**inherited_names, **aligned.custom_names})
    return inherit_phrases(aligned, previous), sorted(matches, key=lambda match: match.id)


def match_clusters(state: ModelState, previous: ModelState) -> list[ClusterMatch]:
    """Match each cluster of `state` to at most one of `previous`, minimizing the total drift.

    A cluster without a counterpart within `MAX_MATCH_DRIFT` gets an id that was never used.
    """
    pipeline = include_previous_features(state.pipeline, previous.pipeline.schema)
    measure = pipeline.measure.proximity_measure
    previous_centers = _project_cluster_centers(previous, pipeline)
    centers = _project_cluster_centers(state, pipeline)
    # Previous centers that coincide, as they can under constraints, must all be candidates.
    max_multiplicity = int(np.unique(previous_centers, axis=0, return_counts=True)[1].max())
    neighbor_count = min(len(previous_centers), 2 * max_multiplicity)
    nearest = measure.find_nearest_n(centers, ReferencePoints(previous_centers), neighbor_count)
    neighbors = nearest.labels.T
    reduced_distances = nearest.reduced_distances.T
    shifts = measure.to_metric_distances(reduced_distances)
    drift_units = _compute_drift_units(measure, previous_centers, previous, state, shifts[0].max())
    with np.errstate(invalid="ignore"):
        drifts = shifts / drift_units[neighbors]
    counterparts = _solve_matching(neighbors, drifts, reduced_distances, len(previous_centers))

    matches = []
    unused_ids = iter(range(previous.next_cluster_id, previous.next_cluster_id + len(centers)))
    for cluster, counterpart in enumerate(counterparts):
        is_new = bool(counterpart >= len(previous_centers))
        rank = 0 if is_new else int((neighbors[:, cluster] == counterpart).argmax())
        previous_id = int(previous.cluster_ids[neighbors[rank, cluster]])
        match = ClusterMatch(
            id=next(unused_ids) if is_new else previous_id,
            is_new=is_new,
            previous_id=previous_id,
            distance=float(measure.to_distances(reduced_distances[rank, [cluster]])[0]),
            drift=round(float(drifts[rank, cluster]), _DRIFT_DECIMALS),
        )
        matches.append(match)
    return matches


def match_updated_clusters(state: ModelState, previous: ModelState) -> list[ClusterMatch]:
    """Return how far each center moved in an incremental update, which keeps every cluster id."""
    measure = state.pipeline.measure
    assert isinstance(measure, CentroidMeasure)
    previous_centers = _project_cluster_centers(previous, state.pipeline)
    centers = _project_cluster_centers(state, state.pipeline)
    reduced_distances = measure.compute_paired_reduced_distances(
        centers, ReferencePoints(previous_centers), np.arange(len(previous_centers))
    )
    shifts = measure.to_metric_distances(reduced_distances)
    drift_units = _compute_drift_units(measure, previous_centers, previous, state, shifts.max())
    drifts = (shifts / drift_units).round(_DRIFT_DECIMALS).tolist()
    distances = measure.to_distances(reduced_distances).tolist()
    cluster_ids = state.cluster_ids.tolist()
    return [
        ClusterMatch(cluster_id, False, cluster_id, distance, drift)
        for cluster_id, distance, drift in zip(cluster_ids, distances, drifts, strict=True)
    ]


def _project_cluster_centers(state: ModelState, pipeline: FeaturePipeline) -> Floats:
    """Return the cluster centers of `state`, without inner nodes, transformed by `pipeline`."""
    return project_previous_centers(state, pipeline)[state.cluster_nodes]


def _solve_matching(
    neighbors: Ints, drifts: Floats, reduced_distances: Floats, previous_k: int
) -> Ints:
    """Return each cluster's counterpart in a minimum-cost bipartite matching.

    The arrays have the shape (neighbors, k), and describe each cluster's nearest previous
    clusters. A result of `previous_k` or more means that the cluster is new, at a drift of 1.
    """
    from scipy.sparse.csgraph import min_weight_full_bipartite_matching  # slow to import

    k = neighbors.shape[1]
    is_allowed = drifts < MAX_MATCH_DRIFT
    clusters = np.concatenate([np.nonzero(is_allowed)[1], np.arange(k)])
    counterparts = np.concatenate([neighbors[is_allowed], previous_k + np.arange(k)])
    tie_breaks = _DISTANCE_TIE_BREAK * np.log1p(reduced_distances[is_allowed])
    # The offset keeps the costs nonzero, since a sparse graph has no edges of weight 0.
    costs = 1 + np.concatenate([drifts[is_allowed] + tie_breaks, np.full(k, 1.0)])
    costs += _INDEX_TIE_BREAK * (clusters != counterparts)
    edges = (clusters.astype(np.int32), counterparts.astype(np.int32))
    graph = scipy.sparse.csr_array((costs, edges), (k, previous_k + k))
    return np.asarray(min_weight_full_bipartite_matching(graph)[1])


def _compute_drift_units(
    measure: DistanceMeasure,
    previous_centers: Floats,
    previous: ModelState,
    state: ModelState,
    max_shift: float,
) -> Floats:
    """Return the unit of drift of each previous center: the metric distance to its neighbor.

    A center with no neighbor, or with one at the same position, gets the mean cluster diameter.
    """
    nearest = measure.find_nearest_two(previous_centers, ReferencePoints(previous_centers))
    spacings = measure.to_metric_distances(nearest.second_reduced_distances)
    diameter = _estimate_diameter(previous) or _estimate_diameter(state) or max_shift or 1
    has_neighbor = (spacings > COMPARISON_TOLERANCE * diameter) & (spacings < np.inf)
    return np.where(has_neighbor, spacings, diameter)


def _estimate_diameter(state: ModelState) -> float:
    """Return twice the typical metric distance of a training row from its center."""
    measure = state.pipeline.measure
    mean_cost = state.stats.total_cost / (state.stats.weights.sum() or 1)
    # The cost of k-medoids is a distance, which is metric already unless it is the cosine's.
    if state.has_medoids and not isinstance(measure.scale, CosineScale):
        return float(2 * mean_cost)
    return 2 * float(measure.to_metric_distances(np.array(mean_cost / measure.cost_factor)))
