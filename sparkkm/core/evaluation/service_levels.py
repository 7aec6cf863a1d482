"""How well a set of medoids serves the rows, for comparing numbers of facilities."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sparkkm.core.assigners import Assigner
from sparkkm.core.engine.accumulators import CompositeBuffer, Maximum
from sparkkm.core.engine.aggregator import Aggregator
from sparkkm.core.kernels.block import Block
from sparkkm.core.kernels.sums import CompensatedSum


class ServiceLevel(NamedTuple):
    """Distances of the rows with weight from their medoids. Users see the field names as keys.

    Attributes:
        mean_distance: The weighted mean, without the pairs that a distance table lacks.
        max_distance: The maximum, without those pairs.
        served_share: The fraction of the total weight that is within the outlier threshold.
    """

    mean_distance: float
    max_distance: float
    served_share: float


@dataclass
class _ServiceBuffer(CompositeBuffer):
    """The partial results of `ServiceLevelAggregator`."""

    # Shape (1, 4): the weight of all rows, of those with a distance and of the served ones, and
    # the weighted distance.
    sums: CompensatedSum
    max_distance: Maximum[float]


@dataclass(frozen=True)
class ServiceLevelAggregator(Aggregator[_ServiceBuffer, ServiceLevel]):
    """Computes the `ServiceLevel` of `assigner`. `outlier_threshold` is a distance, or infinite."""

    assigner: Assigner
    outlier_threshold: float

    def create_buffer(self) -> _ServiceBuffer:
        """Return zeroed sums and a maximum of 0."""
        return _ServiceBuffer(CompensatedSum.zeros(1, 4), Maximum(0.0))

    def add_block(self, buffer: _ServiceBuffer, block: Block) -> None:
        """Assign the rows of `block`, and add their weights and distances."""
        _, reduced_distances = self.assigner.assign_block(block)
        distances = self.assigner.measure.to_reported_distances(reduced_distances)
        has_distance = (distances < np.inf) & (block.row_weights > 0)
        distances = np.where(has_distance, distances, 0)
        is_served = has_distance & (distances <= self.outlier_threshold)
        terms = np.column_stack([np.ones(len(block)), has_distance, is_served, distances])
        terms *= block.row_weights[:, None]
        buffer.sums.add_rows(np.zeros(len(block), np.int64), terms, block.sampling_weights)
        buffer.max_distance.add(float(distances.max(initial=0)))

    def finish_result(self, buffer: _ServiceBuffer) -> ServiceLevel:
        """Return the mean and maximum distance, and the served fraction of the weight."""
        [[total_weight, measured_weight, served_weight, distance_sum]] = buffer.sums.to_array()
        return ServiceLevel(
            mean_distance=float(distance_sum / (measured_weight or 1)),
            max_distance=float(buffer.max_distance.value),
            served_share=float(served_weight / total_weight),
        )
