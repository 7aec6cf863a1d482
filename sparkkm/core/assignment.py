"""The buffer and the result of the assignment step of k-means and bisecting k-means."""

from dataclasses import dataclass, field, replace

import numpy as np

from sparkkm.core.cluster_stats import ClusterStats, ClusterStatsBuffer
from sparkkm.core.engine.accumulators import CompositeBuffer, Sum
from sparkkm.core.kernels.arrays import Floats
from sparkkm.core.kernels.block import Block
from sparkkm.core.kernels.sums import CompensatedSum
from sparkkm.core.kernels.top_rows import TopKRows

# A pass keeps this many of the farthest rows, besides one for each cluster that may be empty.
_EXTRA_FARTHEST_ROWS = 256
# High-dimensional rows get fewer (32 MB), but not fewer than the minimum.
_MAX_FARTHEST_ELEMENTS = 2**22
_MIN_FARTHEST_ROWS = 8
_SMALLEST_POSITIVE_FLOAT = 5e-324


@dataclass(frozen=True)
class AssignmentResult:
    """What one pass learns by assigning every row to a cluster.

    Attributes:
        stats: The statistics of each cluster. Its costs are sums of reduced distances.
        sums: The table from which a `CenterUpdater` computes new centers.
        farthest: The rows with weight that are farthest from their centers, by reduced distance.
        boundary_rows: The rows with the smallest margin to a second center, if requested.
        has_zero_weight_rows: Whether any row has the weight 0.
    """

    stats: ClusterStats
    sums: CompensatedSum
    farthest: TopKRows
    boundary_rows: TopKRows | None
    has_zero_weight_rows: bool

    @property
    def farthest_rows(self) -> Block:
        """The rows of `farthest`, the farthest first. Most passes never need them sorted."""
        return self.farthest.get_sorted_rows()[0]

    @property
    def farthest_reduced_distances(self) -> Floats:
        """The reduced distances from `farthest_rows` to their centers."""
        return self.farthest.get_sorted_rows()[1]


@dataclass
class AssignmentBuffer(CompositeBuffer):
    """Accumulates an `AssignmentResult`, whose fields have the same meanings."""

    stats: ClusterStatsBuffer
    sums: CompensatedSum
    boundary_rows: TopKRows | None = None
    farthest_rows: TopKRows | None = None
    squared_distances: ClusterStatsBuffer | None = None
    zero_weight_row_count: Sum[int] = field(default_factory=lambda: Sum(0))

    def push_farthest_rows(self, block: Block, reduced_distances: Floats, k: int) -> None:
        """Keep the rows of `block` that have weight and are among the farthest from their centers.

        If memory allows, enough rows are kept to relocate `k` empty clusters.
        """
        if self.farthest_rows is None:
            affordable_rows = _MAX_FARTHEST_ELEMENTS // block.values.shape[1]
            max_rows = max(min(_EXTRA_FARTHEST_ROWS + k, affordable_rows), _MIN_FARTHEST_ROWS)
            self.farthest_rows = TopKRows(max_rows, threshold=_SMALLEST_POSITIVE_FLOAT)
        has_weight = block.row_weights > 0
        self.zero_weight_row_count.add(len(block) - int(np.count_nonzero(has_weight)))
        self.farthest_rows.push_rows(block, np.where(has_weight, reduced_distances, 0))

    def to_result(self) -> AssignmentResult:
        """Return the cluster statistics, center sums, and farthest and boundary rows so far.

        At least one row must have been added.
        """
        assert self.farthest_rows is not None
        stats = self.stats.to_stats()
        if self.squared_distances:
            stats = replace(stats, squared_distances=self.squared_distances.to_stats().costs)
        return AssignmentResult(
            stats,
            self.sums,
            self.farthest_rows,
            self.boundary_rows,
            self.zero_weight_row_count.value > 0,
        )
