"""The update step of Lloyd's algorithm: from one pass over all rows to the next centers."""

from typing import NamedTuple

import numpy as np

from sparkkm.core.assigners import NearestCenterAssigner
from sparkkm.core.assignment import AssignmentResult
from sparkkm.core.cluster_stats import ClusterStats
from sparkkm.core.distances.measures import CentroidMeasure
from sparkkm.core.kernels.arrays import Floats
from sparkkm.core.kernels.center_updaters import CenterUpdater
from sparkkm.core.kernels.pairwise import ReferencePoints
from sparkkm.core.kmeans.aggregator import BoundaryRequest


class CenterUpdate(NamedTuple):
    """New centers, with shape (k, features).

    Attributes:
        gain: A lower bound on the decrease in the total reduced distance; infinite if unknown.
        step_count: The number of Lloyd iterations that the update counts for.
        final_stats: The exact statistics of `centers`, if they are known and end the fit.
    """

    centers: Floats
    gain: float
    step_count: int = 1
    final_stats: ClusterStats | None = None


class LloydPass(NamedTuple):
    """The arguments of a `LloydAggregator`, and the result of its pass."""

    assigner: NearestCenterAssigner
    updater: CenterUpdater
    boundary_request: BoundaryRequest | None
    assignment: AssignmentResult

    @property
    def total_reduced_distance(self) -> float:
        """The weighted sum of the reduced distances from all rows to their centers."""
        return self.assignment.stats.total_cost

    @property
    def cost(self) -> float:
        """The total cost that a model with these centers would report."""
        return self.total_reduced_distance * self.assigner.measure.cost_factor

    @property
    def has_empty_clusters(self) -> bool:
        """Whether some cluster has no weight."""
        return not self.assignment.stats.weights.all()

    def compute_update(self) -> CenterUpdate:
        """Return the centers after one standard Lloyd step. An empty cluster keeps its center."""
        assignment = self.assignment
        centers, gain = self.updater.compute_centers(assignment.sums, assignment.stats.weights)
        return CenterUpdate(centers, gain)


def compute_center_shifts(
    measure: CentroidMeasure, old_centers: Floats, new_centers: Floats
) -> Floats:
    """Return the reduced distance by which each center moved, with shape (k,)."""
    return measure.compute_paired_reduced_distances(
        new_centers, ReferencePoints(old_centers), np.arange(len(old_centers))
    )
