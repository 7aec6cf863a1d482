"""Counting the outliers of a k-medoids fit with `maxDistance`."""

from dataclasses import dataclass, replace

import numpy as np

from sparkkm.core.algorithm import Algorithm, FitResult
from sparkkm.core.assigners import Assigner
from sparkkm.core.cluster_stats import ClusterStats, ClusterStatsBuffer, OutlierStats
from sparkkm.core.distances.measures import DistanceMeasure
from sparkkm.core.engine.accumulators import CompositeBuffer
from sparkkm.core.engine.aggregator import Aggregator
from sparkkm.core.engine.coroutines import Coroutine, run_aggregator
from sparkkm.core.kernels.block import Block


def count_outliers(
    algorithm: Algorithm, result: FitResult, outlier_threshold: float
) -> Coroutine[FitResult]:
    """Return `result` with statistics of the rows beyond `outlier_threshold`, from one pass.

    The search added a penalty to the cost of each such row. The returned costs, which users see,
    are plain distances.
    """
    assigner = algorithm.create_objective(result).assigner
    unpenalized_measure = algorithm.context.dataset.pipeline.measure
    aggregator = _OutlierAggregator(assigner, unpenalized_measure, outlier_threshold)
    stats, outliers = yield from run_aggregator(aggregator)
    return replace(result, stats=stats, cost_history=[stats.total_cost], outliers=outliers)


@dataclass
class _OutlierBuffer(CompositeBuffer):
    """Cluster statistics of all rows, and of the outliers among them."""

    all_rows: ClusterStatsBuffer
    outliers: ClusterStatsBuffer


@dataclass(frozen=True)
class _OutlierAggregator(Aggregator[_OutlierBuffer, tuple[ClusterStats, OutlierStats]]):
    """Computes cluster statistics in `measure`, and counts the rows beyond `threshold`."""

    assigner: Assigner
    measure: DistanceMeasure
    threshold: float

    def create_buffer(self) -> _OutlierBuffer:
        """Return zeroed cluster statistics for all rows, and for the outliers among them."""
        k = self.assigner.k
        return _OutlierBuffer(ClusterStatsBuffer.zeros(k), ClusterStatsBuffer.zeros(k))

    def add_block(self, buffer: _OutlierBuffer, block: Block) -> None:
        """Add the rows of `block` to their clusters, and count those beyond `threshold`."""
        labels, reduced_distances = self.assigner.assign_block(block)
        distances = self.measure.to_distances(reduced_distances)
        buffer.all_rows.add_block(block, labels, distances)
        outlier_counts = np.where(distances > self.threshold, block.sampling_weights, 0)
        buffer.outliers.add_rows(labels, block.row_weights, outlier_counts, distances)

    def finish_result(self, buffer: _OutlierBuffer) -> tuple[ClusterStats, OutlierStats]:
        """Return the statistics of all rows, and the number and weight of the outliers."""
        outliers = buffer.outliers.to_stats()
        row_count = int(outliers.sizes.sum())
        weight = float(outliers.weights.sum())
        return buffer.all_rows.to_stats(), OutlierStats(self.threshold, row_count, weight)
