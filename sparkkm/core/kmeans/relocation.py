"""Relocating the centers of empty clusters to the farthest rows of a pass."""

from dataclasses import dataclass, replace

import numpy as np

from sparkkm.core.assigners import NearestCenterAssigner
from sparkkm.core.assignment import AssignmentResult
from sparkkm.core.cluster_stats import ClusterStats, ClusterStatsBuffer
from sparkkm.core.engine.aggregator import Aggregator
from sparkkm.core.engine.coroutines import Coroutine, run_aggregator
from sparkkm.core.kernels.arrays import compute_squared_norms, sum_by_label, to_dense
from sparkkm.core.kernels.block import Block
from sparkkm.core.kmeans.update import CenterUpdate, LloydPass
from sparkkm.core.local_search.relocation import relocate_centers
from sparkkm.core.tolerances import COMPARISON_TOLERANCE

# Rounding a mean leaves a squared distance of up to this fraction of the squared norm.
_SQUARED_ROUNDING_ERROR = 1e-30
# The final relocation chooses among this many rows for each empty cluster, and this many more.
_CANDIDATES_PER_CLUSTER = 8
_EXTRA_CANDIDATES = 16


@dataclass(frozen=True)
class FinalRelocationTuning:
    """When Lloyd's algorithm may end with `try_final_relocation`."""

    # With fewer centers, a further step is cheap and seldom leaves another cluster empty.
    min_k: int = 1024


def relocate_empty_clusters(last_pass: LloydPass) -> CenterUpdate:
    """Return a Lloyd update in which each empty cluster takes one of the farthest rows.

    As in scikit-learn, those rows no longer count toward the centers of their previous clusters.
    """
    assigner, updater, _, assignment = last_pass
    weights = assignment.stats.weights
    empty_clusters = np.flatnonzero(weights == 0)
    rows = _select_farthest_rows(assignment, len(empty_clusters))
    source_clusters = assigner.predict_labels(rows.values)
    sums = assignment.sums.copy()
    updater.add_rows(sums, source_clusters, rows.values, -rows.weights)
    remaining_weights = weights - sum_by_label(source_clusters, rows.weights, len(weights))
    has_weight = remaining_weights > COMPARISON_TOLERANCE * weights
    centers, _ = updater.compute_centers(sums, np.where(has_weight, remaining_weights, 0))
    return CenterUpdate(relocate_centers(centers, empty_clusters, rows.values), gain=np.inf)


def try_final_relocation(last_pass: LloydPass) -> Coroutine[CenterUpdate | None]:
    """Relocate the empty clusters, keep all other centers, and compute the exact statistics.

    With thousands of centers, a few clusters are empty after almost any step. If the others do not
    move, only rows near the relocated centers can change cluster, so this pass is much cheaper than
    a full assignment. Returns None if it cannot be used, or if a cluster is still empty.
    """
    assigner = last_pass.assigner
    assignment = last_pass.assignment
    stats = assignment.stats
    empty_clusters = np.flatnonzero(stats.weights == 0)
    candidate_count = _CANDIDATES_PER_CLUSTER * len(empty_clusters) + _EXTRA_CANDIDATES
    candidates = _select_farthest_rows(assignment, candidate_count)
    # Rows without weight are not among the farthest rows, so their distances have no known bound.
    if len(candidates) < len(empty_clusters) or assignment.has_zero_weight_rows:
        return None

    # Rows of small clusters come last: such a cluster might lose all its rows, and become empty.
    source_sizes = stats.sizes[assigner.predict_labels(candidates.values)]
    ranking = np.argsort(source_sizes < np.median(stats.sizes), kind="stable")
    points = to_dense(candidates.values[ranking[: len(empty_clusters)]])
    centers = relocate_centers(assigner.centers, empty_clusters, points)
    aggregator = _StatsDeltaAggregator(
        old_assigner=assigner,
        new_assigner=replace(assigner, centers=centers),
        relocated_assigner=replace(assigner, centers=points),
        max_reduced_distance=assignment.farthest_reduced_distances[0],
    )
    new_stats = stats + (yield from run_aggregator(aggregator))
    if not new_stats.sizes.all():
        return None
    return CenterUpdate(centers, gain=np.inf, final_stats=new_stats)


def _select_farthest_rows(assignment: AssignmentResult, max_count: int) -> Block:
    """Return up to `max_count` distinct rows, by descending distance to their centers."""
    rows = assignment.farthest_rows
    # A row that differs from its center only by the rounding of a mean needs no center of its own.
    rounding_errors = _SQUARED_ROUNDING_ERROR * compute_squared_norms(rows.values)
    rows = rows.take(assignment.farthest_reduced_distances > rounding_errors)
    _, first_indices = np.unique(rows.value_hashes, return_index=True)
    return rows.take(np.sort(first_indices)[:max_count])


@dataclass(frozen=True)
class _StatsDeltaAggregator(Aggregator[ClusterStatsBuffer, ClusterStats]):
    """Computes the statistics under `new_assigner` minus those under `old_assigner`.

    Attributes:
        relocated_assigner: Has only the centers that differ between the two.
        max_reduced_distance: Bounds the distance from any row to its old center. A row that is
            farther than this from every relocated center keeps its cluster, and is skipped.
    """

    old_assigner: NearestCenterAssigner
    new_assigner: NearestCenterAssigner
    relocated_assigner: NearestCenterAssigner
    max_reduced_distance: float

    def create_buffer(self) -> ClusterStatsBuffer:
        """Return zeroed changes in each cluster's size, weight and cost."""
        return ClusterStatsBuffer.zeros(self.new_assigner.k)

    def add_block(self, buffer: ClusterStatsBuffer, block: Block) -> None:
        """Add to `buffer` the change in cluster statistics from relocating some centers.

        Each row within `max_reduced_distance` of a relocated center is subtracted from its old
        cluster and added to its new one. No other row can change cluster.
        """
        _, to_relocated = self.relocated_assigner.assign_rows(block.values)
        rows = block.take(to_relocated <= self.max_reduced_distance * (1 + COMPARISON_TOLERANCE))
        for assigner, sign in ((self.old_assigner, -1), (self.new_assigner, 1)):
            labels, costs = assigner.assign_rows(rows.values)
            buffer.add_rows(labels, rows.row_weights, sign * rows.sampling_weights, costs)

    def finish_result(self, buffer: ClusterStatsBuffer) -> ClusterStats:
        """Return the change in each cluster's size, weight and cost."""
        return buffer.to_stats()
