"""The interface of a descent by Hartigan's moves, and the solution that it improves."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sparkkm.core import cost_model
from sparkkm.core.distances.measures import EUCLIDEAN
from sparkkm.core.kernels.arrays import Bools, Floats, Ints, Matrix, compute_nnz_per_row
from sparkkm.core.kernels.block import Block
from sparkkm.core.kernels.pairwise import ReferencePoints
from sparkkm.core.kmeans.hartigan.moves import (
    Clusters,
    compute_cluster_costs,
    compute_split_gains,
    list_bisection_rows,
    recompute_clusters,
    summarize_clusters,
    sweep_siblings,
)
from sparkkm.core.local_search.stopping import has_stalled
from sparkkm.core.tolerances import LOOKAHEAD_STEPS


@dataclass(eq=False)
class Solution:
    """An assignment of the rows of a `Descent` to clusters, which that descent changes in place.

    Attributes:
        squared_distances: From each row to the mean of its cluster. After a trial on sparse rows
            they are approximate.
        cost: The weighted sum of the rows' squared distances to their centers.
    """

    labels: Ints
    clusters: Clusters
    squared_distances: Floats
    cost: float = np.inf

    @property
    def k(self) -> int:
        """The number of clusters, including empty ones."""
        return len(self.clusters.sizes)

    def with_labels(self, labels: Ints) -> "Solution":
        """Return a copy with `labels`. The clusters whose rows differ have to be recomputed."""
        clusters = Clusters._make([array.copy(order="K") for array in self.clusters])
        return Solution(labels, clusters, self.squared_distances.copy())


class DescentLimits(NamedTuple):
    """When a descent ends.

    Attributes:
        max_steps: The number of times that it may search for each row's candidate clusters.
        tolerance: A step that gains at most this fraction of the cost is the last.
        goal_cost: So is a step after which this cost seems out of reach.
        penalty: The initial annealing penalty, if the descent uses one.
    """

    max_steps: int
    tolerance: float
    goal_cost: float = np.inf
    penalty: float = 0.0

    def list_penalties(self, sweeps_per_step: int) -> list[list[float]]:
        """Return the penalty for each sweep of each step. It falls to 0 in the last sweep."""
        fractions = np.linspace(0, 1, self.max_steps * sweeps_per_step)[::-1]
        penalties = self.penalty * fractions**1.5
        return list(penalties.reshape(self.max_steps, sweeps_per_step).tolist())

    def is_last_step(self, cost: float, gain: float) -> bool:
        """Return whether to stop after a step that lowered the cost by `gain`, to `cost`."""
        if self.penalty:
            return False
        return has_stalled(cost + gain, cost, self.tolerance, self.goal_cost, LOOKAHEAD_STEPS)


class Descent(ABC):
    """Holds the rows of a search, and lowers the cost of a `Solution` for them.

    Attributes:
        rows: The rows in the order of a solution's labels.
        values: Their features in the coordinates of a solution's means.
        curvature: 1 / radius² in those coordinates if centers lie on a sphere, and otherwise 0.
        spent_ns: The estimated time of all calls so far.
        is_annealed: Whether its trials have a penalty, which helps with many dense features.
        split_sweeps: The sweeps of the 2-means that splits a cluster.
        min_final_tolerance: The least tolerance of the last descent of a search. It is positive
            where each step reads all rows.
    """

    is_annealed = False
    split_sweeps = 2
    min_final_tolerance = 3e-4

    def __init__(self, rows: Block, values: Matrix, curvature: float) -> None:
        self.rows = rows
        self.values = values
        self.curvature = curvature
        self.spent_ns = 0.0
        self._distance_ns = cost_model.estimate_hartigan_distance_ns(
            compute_nnz_per_row(values), values.dtype.itemsize
        )

    @abstractmethod
    def improve_solution(
        self, solution: Solution, is_changed: Bools, limits: DescentLimits
    ) -> None:
        """Move rows between the clusters of `solution`.

        The clusters where `is_changed` is false may be assumed to exchange no rows at first.
        """

    @abstractmethod
    def create_trial_limits(self, k: int, tolerance: float, goal_cost: float) -> DescentLimits:
        """Return the limits of a descent that is only useful if it gets below `goal_cost`."""

    def assign_rows(self, centers: Floats) -> Ints:
        """Return the index of each row's nearest center. `centers` are in the units of `rows`."""
        self.spent_ns += cost_model.estimate_assignment_ns(
            len(self.rows), compute_nnz_per_row(self.values), len(centers), uses_products=True
        )
        return EUCLIDEAN.find_nearest_labels(self.rows.values, ReferencePoints(centers))

    def create_solution(self, labels: Ints, k: int) -> Solution:
        """Return the solution with `labels` and `k` clusters."""
        solution = Solution(labels, self._allocate_clusters(k), np.empty(len(labels)))
        self.recompute_clusters(solution, np.ones(k, bool))
        return solution

    def recompute_clusters(self, solution: Solution, is_changed: Bools) -> None:
        """Recompute the clusters of `solution` where `is_changed`, and its cost."""
        self._recompute_statistics(solution, is_changed)
        statistics = solution.clusters[1:]
        solution.cost, row_count = summarize_clusters(statistics, is_changed, self.curvature)
        self.spent_ns += cost_model.estimate_hartigan_call_ns(len(self.rows))
        self.spent_ns += 2 * row_count * self._distance_ns

    def compute_costs(self, clusters: Clusters) -> Floats:
        """Return the cost of each of `clusters`."""
        return compute_cluster_costs(clusters.errors, clusters.weights, self.curvature)

    def bisect_clusters(self, solution: Solution, seed_rows: Ints) -> tuple[Ints, Floats]:
        """Split each cluster i in two, by 2-means that starts from its row `seed_rows[i]`.

        Returns each row's half and each cluster's decrease in cost. The half 2i + 1 grew from the
        seed, and the half 2i is the rest. `solution` is unchanged.
        """
        clusters = solution.clusters
        halves = self._allocate_clusters(2 * solution.k)
        for half_array, array in zip(halves, clusters, strict=True):
            half_array[::2] = array
        labels = 2 * solution.labels
        row_indices = list_bisection_rows(seed_rows, clusters.sizes, len(labels), self.split_sweeps)
        self._sweep_siblings(labels, halves, row_indices)
        self.spent_ns += 2 * cost_model.estimate_hartigan_call_ns(len(labels))
        self.spent_ns += 3 * self.split_sweeps * len(labels) * self._distance_ns
        return labels, compute_split_gains(clusters[1:], halves[1:], self.curvature)

    def compute_mean_distances(self, means: Matrix, tile: slice) -> Floats:
        """Return the squared distances from `means[tile]` to all `means`, by a matrix product."""
        self.spent_ns += cost_model.estimate_assignment_ns(
            tile.stop - tile.start, means.shape[1], len(means), uses_products=True
        )
        norms = np.einsum("ij,ij->i", means, means, dtype=np.float64)
        distances: Floats = norms[tile, None] - 2 * (means[tile] @ means.T) + norms
        return np.maximum(distances, 0)

    def restore_means(self, solution: Solution) -> Floats:
        """Return the means of the non-empty clusters, in the units of `rows`."""
        return np.ascontiguousarray(solution.clusters.means[solution.clusters.sizes > 0])

    def restore_costs(self, costs: Floats) -> Floats:
        """Return costs of a solution in the units of `rows`."""
        return costs

    @property
    def rounding_error(self) -> float:
        """The absolute error of a squared distance, if it does not shrink with the distance."""
        return 0.0

    def _allocate_clusters(self, k: int) -> Clusters:
        return Clusters(self._allocate_means(k), np.zeros(k), np.zeros(k), np.zeros(k, np.int64))

    def _allocate_means(self, k: int) -> Matrix:
        return np.zeros((k, self.values.shape[1]), self.values.dtype)

    def _recompute_statistics(self, solution: Solution, is_changed: Bools) -> None:
        recompute_clusters(
            self.values,
            self.rows.weights,
            solution.labels,
            solution.clusters,
            is_changed,
            solution.squared_distances,
        )

    def _sweep_siblings(self, labels: Ints, halves: Clusters, row_indices: Ints) -> None:
        """Let each of `row_indices` in turn move between the clusters 2i and 2i + 1 of `halves`."""
        sweep_siblings(self.values, self.rows.weights, labels, halves, row_indices, self.curvature)
