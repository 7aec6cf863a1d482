"""`method="alternate"` on all rows: each medoid moves to the best candidate in its own cluster.

This is the update step of Park and Jun (2009), restricted to a set of candidates.
"""

from dataclasses import dataclass

import numpy as np

from sparkkm.core.assigners import NearestCenterAssigner
from sparkkm.core.engine.aggregator import Aggregator
from sparkkm.core.engine.coroutines import Coroutine, run_aggregator
from sparkkm.core.kernels.arrays import Floats, generate_slices, group_by_label
from sparkkm.core.kernels.block import Block
from sparkkm.core.kernels.pairwise import ReferencePoints
from sparkkm.core.kernels.sums import CompensatedSum

# The distances from rows to candidates that are held at one time (2 MB).
_MAX_CHUNK_ELEMENTS = 2**18


def propose_best_members(
    assigner: NearestCenterAssigner, candidates: Floats, fixed_count: int, min_gain: float
) -> Coroutine[list[Floats]]:
    """Return one new set of medoids, or none if it would lower the cost by at most `min_gain`.

    In one pass, each medoid of `assigner` but the first `fixed_count` is replaced by the row of
    `candidates` in its cluster that has the least total distance to the cluster's rows.
    """
    medoids = assigner.centers
    labels = assigner.measure.proximity_measure.find_nearest_labels(
        candidates, assigner.reference_points
    )
    # The medoid comes first among its cluster's options, so that it wins ties.
    options = [
        np.concatenate([medoids[[cluster]], candidates[labels == cluster]])
        for cluster in range(assigner.k)
    ]
    aggregator = MemberCostAggregator(assigner, [ReferencePoints(points) for points in options])
    costs = yield from run_aggregator(aggregator)
    proposal = np.array([points[costs[cluster].argmin()] for cluster, points in enumerate(options)])
    proposal[:fixed_count] = medoids[:fixed_count]
    gain = sum(option_costs[0] - option_costs.min() for option_costs in costs[fixed_count:])
    return [proposal] if gain > min_gain else []


@dataclass(frozen=True)
class MemberCostAggregator(Aggregator[dict[int, CompensatedSum], list[Floats]]):
    """Sums the weighted distances of each cluster's rows to each of that cluster's `options`."""

    assigner: NearestCenterAssigner
    options: list[ReferencePoints]

    def create_buffer(self) -> dict[int, CompensatedSum]:
        """Return, by cluster, a zeroed total distance for each point that may become its medoid."""
        return {
            cluster: CompensatedSum.zeros(1, len(points))
            for cluster, points in enumerate(self.options)
        }

    def add_block(self, buffer: dict[int, CompensatedSum], block: Block) -> None:
        """Add each row's weighted distance to every point that may become its cluster's medoid."""
        measure = self.assigner.measure
        for cluster, members in group_by_label(self.assigner.predict_labels(block.values)):
            points = self.options[cluster]
            for chunk in generate_slices(0, len(members), _MAX_CHUNK_ELEMENTS // len(points)):
                indices = members[chunk]
                reduced_distances = measure.compute_reduced_distances(block.values[indices], points)
                distances = measure.to_distances(reduced_distances)
                buffer[cluster].add_rows(np.zeros_like(indices), distances, block.weights[indices])

    def finish_result(self, buffer: dict[int, CompensatedSum]) -> list[Floats]:
        """Return, by cluster, its rows' total weighted distance to each possible medoid."""
        return [buffer[cluster].to_array()[0] for cluster in range(len(self.options))]
