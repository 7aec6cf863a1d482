"""Finding and counting the rows that are outliers, diverted from their nearest center or imputed.

Executors import this module, so it needs neither pyspark.ml nor the packages that draw the page.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sparkkm.core.assigners import Assigner, NearestCenterAssigner
from sparkkm.core.distances.table import TableMetric
from sparkkm.core.engine.accumulators import CompositeBuffer, Maximum, Sum
from sparkkm.core.engine.aggregator import Aggregator
from sparkkm.core.engine.coroutines import Coroutine, run_aggregator
from sparkkm.core.kernels.arrays import Bools, Floats, Ints
from sparkkm.core.kernels.block import Block
from sparkkm.core.kernels.sums import CompensatedSum
from sparkkm.core.model_state import ModelState
from sparkkm.core.preprocessing.pipeline import FeaturePipeline
from sparkkm.core.tolerances import COMPARISON_TOLERANCE


class RowClasses(NamedTuple):
    """For each row of a block: its cluster, its distance, and whether it is an outlier or diverted.

    A row is *diverted* if a constraint gives it another cluster than its nearest. Under maxDistance
    an outlier is an unserved row. A distance table's site of weight 0 is neither.
    """

    labels: Ints
    distances: Floats
    is_outlier: Bools
    is_diverted: Bools


@dataclass(frozen=True)
class RowClassifier:
    """Classifies rows as a model does. `nearest_assigner` is None without constraints."""

    assigner: Assigner
    nearest_assigner: NearestCenterAssigner | None
    outlier_threshold: float

    @staticmethod
    def from_state(state: ModelState) -> "RowClassifier":
        """Return the classifier of the model `state`."""
        nearest_assigner = NearestCenterAssigner(state.assigner.measure, state.centers)
        threshold = state.outlier_threshold
        return RowClassifier(
            state.assigner, nearest_assigner if state.constraints else None, threshold
        )

    def classify_rows(self, block: Block) -> RowClasses:
        """Assign the rows of `block`, and find the outliers and the diverted rows among them."""
        labels, reduced_distances = self.assigner.assign_block(block)
        measure = self.assigner.measure
        distances = measure.to_distances(reduced_distances)
        needs_service = np.ones(len(block), bool)
        if isinstance(measure.metric, TableMetric):
            needs_service = measure.metric.find_rows_needing_service(
                block.values, block.row_weights
            )
        is_outlier = needs_service & (distances > self.outlier_threshold)
        if self.nearest_assigner is None:
            return RowClasses(labels, distances, is_outlier, np.zeros(len(block), bool))
        nearest_labels, nearest_distances = self.nearest_assigner.assign_block(block)
        is_farther = reduced_distances > nearest_distances * (1 + COMPARISON_TOLERANCE)
        is_diverted = is_farther & (labels != nearest_labels) & needs_service
        return RowClasses(labels, distances, is_outlier, is_diverted)


class RowCounts(NamedTuple):
    """Statistics by cluster, each of shape (k,). A load is NaN if the rows lack their demand.

    The inliers are the rows that are not outliers. Their costs are weighted distances.
    """

    outlier_sizes: Floats
    outlier_weights: Floats
    diverted_sizes: Floats
    loads: Floats
    inlier_weights: Floats
    inlier_costs: Floats
    max_inlier_distances: Floats


def count_rows(state: ModelState) -> Coroutine[RowCounts | None]:
    """Count the rows in one pass, or return None if `state` has no outliers and no constraints."""
    if not (state.outliers or state.constraints):
        return None
    return (yield from run_aggregator(_RowCountAggregator(RowClassifier.from_state(state))))


@dataclass
class _RowCountBuffer(CompositeBuffer):
    """The fields of `RowCounts`. `sums` has a column for each but the last."""

    sums: CompensatedSum
    max_inlier_distances: Maximum[Floats]


@dataclass(frozen=True)
class _RowCountAggregator(Aggregator[_RowCountBuffer, RowCounts]):
    """The pass of `count_rows`."""

    classifier: RowClassifier

    def create_buffer(self) -> _RowCountBuffer:
        """Return the statistics of clusters without rows."""
        k = self.classifier.assigner.k
        sums = CompensatedSum.zeros(k, len(RowCounts._fields) - 1)
        return _RowCountBuffer(sums, Maximum(np.full(k, np.nan)))

    def add_block(self, buffer: _RowCountBuffer, block: Block) -> None:
        """Classify the rows of `block`, and add them to their clusters."""
        labels, distances, is_outlier, is_diverted = self.classifier.classify_rows(block)
        demands = block.attributes.row_demands if block.attributes else np.full(len(block), np.nan)
        outlier_weights = block.row_weights * is_outlier
        inlier_weights = block.row_weights - outlier_weights
        inlier_costs = inlier_weights * distances
        terms = [is_outlier, outlier_weights, is_diverted, demands, inlier_weights, inlier_costs]
        buffer.sums.add_rows(labels, np.column_stack(terms), block.sampling_weights)
        has_weight = inlier_weights > 0
        np.fmax.at(buffer.max_inlier_distances.value, labels[has_weight], distances[has_weight])

    def finish_result(self, buffer: _RowCountBuffer) -> RowCounts:
        """Return the columns of the sums, and the maxima."""
        return RowCounts._make([*buffer.sums.to_array().T, buffer.max_inlier_distances.value])


def count_imputed_rows(pipeline: FeaturePipeline) -> Coroutine[int]:
    """Count the valid rows in which `pipeline` imputes a value. That takes a pass if it may."""
    if not pipeline.imputer.is_enabled:
        return 0
    return (yield from run_aggregator(_ImputedRowAggregator(pipeline)))


@dataclass(frozen=True)
class _ImputedRowAggregator(Aggregator[Sum[int], int]):
    """Encodes each batch again, since a block does not record its imputed values."""

    pipeline: FeaturePipeline

    needs_raw_batch = True

    def create_buffer(self) -> Sum[int]:
        """Return a count of zero."""
        return Sum(0)

    def add_block(self, buffer: Sum[int], block: Block) -> None:
        """Count the rows of `block` that have an imputed value in any column."""
        flags = self.pipeline.transform_batch(block.raw_batch.batch).imputation_flags
        buffer.add(int(np.any(list(flags.imputed_masks.values()), axis=0).sum()))

    def finish_result(self, buffer: Sum[int]) -> int:
        """Return the count."""
        return buffer.value
