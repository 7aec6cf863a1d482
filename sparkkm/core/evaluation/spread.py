"""Each cluster's root mean square (RMS) distance, by which the anomaly score divides.

The cost of untrimmed Euclidean k-means is the sum of squared distances, so its statistics give the
RMS distance. Every other fit stores it in the model, from its last Lloyd pass or from one more.
"""

from dataclasses import replace

import numpy as np

from sparkkm.core.cluster_stats import ClusterStats, ClusterStatsBuffer, get_trim_threshold
from sparkkm.core.distances.measures import EUCLIDEAN
from sparkkm.core.engine.aggregator import Aggregator
from sparkkm.core.engine.coroutines import Coroutine, run_aggregator
from sparkkm.core.kernels.arrays import Floats, compute_squared_norms
from sparkkm.core.kernels.block import Block
from sparkkm.core.model_state import ModelState
from sparkkm.core.tolerances import ROUNDING_TOLERANCE
from sparkkm.errors import InputError

# A cost is corrected by subtraction when a center moves. An RMS distance below this fraction of
# that of all clusters can be the square root of the rounding error.
_MIN_RELATIVE_RMS_DISTANCE = 1e-7


def measure_rms_distances(state: ModelState, cost_is_distance: bool) -> Coroutine[Floats | None]:
    """Return `node_rms_distances` for `state`, which may still lack its medoid ids.

    It takes at most one pass. The result is None if the costs of `state` give those distances.
    """
    if not cost_is_distance and _has_squared_distance_costs(state):
        return None
    stats = state.node_stats
    if stats.squared_distances is None or state.outliers or state.constraints:
        stats = yield from run_aggregator(_SquaredDistanceAggregator(state))
    else:
        stats = replace(stats, costs=stats.squared_distances)
    return np.sqrt(_compute_mean_costs(stats))


def update_rms_distances(updated: ModelState, previous: ModelState) -> ModelState:
    """Return `updated` with the RMS distances of `previous`, scaled as the mean costs changed.

    Under the cosine and haversine distances, no sum over the earlier rows gives their squared
    distances to a center that has moved.
    """
    if previous.node_rms_distances is None:
        return updated
    previous_radii = _convert_mean_costs_to_distances(previous)
    ratios = np.divide(
        previous.node_rms_distances[previous.cluster_nodes],
        previous_radii,
        out=np.ones(len(previous_radii)),
        where=previous_radii > _compute_rounding_distances(previous),
    )
    rms_distances = np.zeros(len(updated.node_centers))
    rms_distances[updated.cluster_nodes] = ratios * _convert_mean_costs_to_distances(updated)
    return replace(updated, node_rms_distances=rms_distances)


def compute_anomaly_scales(state: ModelState) -> Floats:
    """Return the positive divisor of each cluster's anomaly scores, which is its RMS distance.

    A cluster without spread gets the RMS distance of all clusters, or 1 if none has any.

    Raises:
        InputError: If the model was saved without its RMS distances.
    """
    weights = state.stats.weights
    if state.node_rms_distances is not None:
        rms_distances = state.node_rms_distances[state.cluster_nodes]
    elif _has_squared_distance_costs(state) and weights.any():
        rms_distances = np.sqrt(_compute_mean_costs(state.stats))
    else:
        raise InputError(
            "anomalyScoreCol needs each cluster's root mean square distance at the fit, and this "
            "model was imported or saved without it. Refit the model, or unset anomalyScoreCol."
        )
    pooled = float(np.sqrt(np.average(rms_distances**2, weights=weights)))
    floors = np.maximum(_compute_rounding_distances(state), _MIN_RELATIVE_RMS_DISTANCE * pooled)
    has_spread = rms_distances > floors
    return np.where(has_spread, rms_distances, pooled if has_spread.any() else 1.0)


def _has_squared_distance_costs(state: ModelState) -> bool:
    """Return whether every row of a cluster adds its squared distance to the cluster's cost."""
    is_trimmed = get_trim_threshold(state.outliers) < np.inf
    return state.pipeline.measure == EUCLIDEAN and not (state.has_medoids or is_trimmed)


def _compute_mean_costs(stats: ClusterStats) -> Floats:
    """Return each cluster's cost for a unit of weight, which is 0 if it has no weight."""
    return np.asarray(np.maximum(stats.costs, 0) / np.where(stats.weights > 0, stats.weights, 1))


def _convert_mean_costs_to_distances(state: ModelState) -> Floats:
    """Return the distance at which a row has the mean cost of each k-means cluster."""
    measure = state.pipeline.measure
    return measure.to_distances(_compute_mean_costs(state.stats) / measure.cost_factor)


def _compute_rounding_distances(state: ModelState) -> Floats:
    """Return how far rounding can put each center from equal rows. A median or mode is exact."""
    measure = state.pipeline.measure
    if not measure.is_squared_euclidean:
        return np.zeros(len(state.cluster_nodes))
    return measure.to_distances(ROUNDING_TOLERANCE**2 * compute_squared_norms(state.centers))


class _SquaredDistanceAggregator(Aggregator[ClusterStatsBuffer, ClusterStats]):
    """Computes statistics by node of the untrimmed rows, with squared distances as their costs."""

    def __init__(self, state: ModelState) -> None:
        self._objective = state.objective
        self._tree = state.tree
        self._cluster_nodes = state.cluster_nodes
        self._node_count = len(state.node_centers)

    def create_buffer(self) -> ClusterStatsBuffer:
        """Return zeroed statistics for each node."""
        return ClusterStatsBuffer.zeros(self._node_count)

    def add_block(self, buffer: ClusterStatsBuffer, block: Block) -> None:
        """Add each row to its cluster and, since a tree can be cut, to the nodes above it."""
        assigner = self._objective.assigner
        if self._tree is None:
            labels, reduced_distances = assigner.assign_block(block)
            has_distance = assigner.measure.to_reported_distances(reduced_distances) < np.inf
            indices = np.flatnonzero(has_distance & self._objective.is_inlier(reduced_distances))
            levels = [(indices, self._cluster_nodes[labels[indices]], reduced_distances[indices])]
        else:
            levels = list(self._tree.iterate_levels(block.values))
        for indices, nodes, reduced_distances in levels:
            squares = assigner.measure.to_distances(reduced_distances) ** 2
            buffer.add_rows(
                nodes, block.row_weights[indices], block.sampling_weights[indices], squares
            )

    def finish_result(self, buffer: ClusterStatsBuffer) -> ClusterStats:
        """Return each node's size, weight and weighted sum of squared distances."""
        return buffer.to_stats()
