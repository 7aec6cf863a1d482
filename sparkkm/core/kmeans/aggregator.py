"""The assignment step of Lloyd's algorithm, as one pass over all rows."""

from typing import NamedTuple

from sparkkm.core.assigners import NearestCenterAssigner
from sparkkm.core.assignment import AssignmentBuffer, AssignmentResult
from sparkkm.core.cluster_stats import ClusterStatsBuffer
from sparkkm.core.distances.measures import EUCLIDEAN
from sparkkm.core.engine.aggregator import Aggregator
from sparkkm.core.kernels.block import Block
from sparkkm.core.kernels.center_updaters import CenterUpdater
from sparkkm.core.kernels.top_rows import TopKRows


class BoundaryRequest(NamedTuple):
    """Requests the `max_rows` rows with the smallest margins, among those within `max_margin`.

    A row's margin is its metric distance to the second-nearest center minus that to the nearest.
    """

    max_rows: int
    max_margin: float


class LloydAggregator(Aggregator[AssignmentBuffer, AssignmentResult]):
    """Assigns each row to its nearest center, and accumulates the sums that `updater` needs."""

    def __init__(
        self,
        assigner: NearestCenterAssigner,
        updater: CenterUpdater,
        boundary_request: BoundaryRequest | None,
    ) -> None:
        self._assigner = assigner
        self._updater = updater
        self._boundary_request = boundary_request

    def create_buffer(self) -> AssignmentBuffer:
        """Return zeroed cluster statistics and center sums, and any buffer for boundary rows.

        Boundary rows are those almost equally near to two centers.
        """
        stats = ClusterStatsBuffer.zeros(self._assigner.k)
        request = self._boundary_request
        # Rows are scored by their negated margin, so that the smallest margins rank highest.
        boundary_rows = TopKRows(request.max_rows, -request.max_margin) if request else None
        buffer = AssignmentBuffer(stats, self._updater.create_sums(), boundary_rows)
        if self._assigner.measure != EUCLIDEAN:  # the model's RMS distances then need no pass
            buffer.squared_distances = ClusterStatsBuffer.zeros(self._assigner.k)
        return buffer

    def add_block(self, buffer: AssignmentBuffer, block: Block) -> None:
        """Add the rows of `block` to the statistics and center sums of their nearest centers.

        This also keeps the rows farthest from their centers and, if requested, the boundary rows,
        which are almost equally near to two centers.
        """
        if buffer.boundary_rows is None:
            labels, reduced_distances = self._assigner.assign_rows(block.values)
        else:
            labels, reduced_distances, _, second = self._assigner.find_nearest_two(block.values)
            measure = self._assigner.measure
            distances = measure.to_metric_distances(reduced_distances)
            buffer.boundary_rows.push_rows(block, distances - measure.to_metric_distances(second))
        buffer.stats.add_block(block, labels, reduced_distances)
        if buffer.squared_distances:
            squares = self._assigner.measure.to_distances(reduced_distances) ** 2
            buffer.squared_distances.add_block(block, labels, squares)
        self._updater.add_rows(buffer.sums, labels, block.values, block.weights)
        buffer.push_farthest_rows(block, reduced_distances, self._assigner.k)

    def finish_result(self, buffer: AssignmentBuffer) -> AssignmentResult:
        """Return the cluster statistics, center sums, and farthest and boundary rows."""
        return buffer.to_result()
