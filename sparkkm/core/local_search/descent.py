"""Descent to a local minimum of k-means on rows in memory, by Lloyd's algorithm."""

from dataclasses import dataclass

import numpy as np

from sparkkm.core import cost_model
from sparkkm.core.distances.measures import CentroidMeasure
from sparkkm.core.fit_context import LocalDataset
from sparkkm.core.kernels.arrays import (
    Floats,
    Ints,
    compute_nnz_per_row,
    is_sparse,
    sum_by_label,
    to_dense,
)
from sparkkm.core.kernels.hashing import to_unsigned_seed
from sparkkm.core.local_search.relocation import find_costliest_rows, relocate_centers
from sparkkm.core.local_search.stopping import has_stalled
from sparkkm.core.tolerances import LOOKAHEAD_STEPS

# A prime that separates the seeds which are derived from consecutive parent seeds.
_SEED_MULTIPLIER = 1009


@dataclass(frozen=True)
class SearchState:
    """Centers, and the assignment of a search's rows to them.

    Attributes:
        centers: Shape (k, features).
        labels: Each row's cluster.
        reduced_distances: From each row to the center of that cluster.
        cost: The weighted sum of `reduced_distances`.
    """

    centers: Floats
    labels: Ints
    reduced_distances: Floats
    cost: float

    @property
    def k(self) -> int:
        """The number of centers."""
        return len(self.centers)


def derive_seed(seed: int, index: int) -> int:
    """Return the seed of the `index`-th of several searches that stem from `seed`."""
    return seed * _SEED_MULTIPLIER + index


class LocalSearch:
    """The rows, random generator and time budget of one k-means search, and its basic steps.

    Attributes:
        remaining_budget_ns: The budget, initially infinite. Each step subtracts its estimated time,
            and it is up to the caller to stop.
    """

    def __init__(self, dataset: LocalDataset, seed: int) -> None:
        assert isinstance(dataset.measure, CentroidMeasure)
        self.dataset = dataset
        self.rows = dataset.rows
        self.measure = dataset.measure
        self.rng = np.random.default_rng(to_unsigned_seed(seed))
        self.remaining_budget_ns = np.inf
        self._is_sparse = is_sparse(self.rows.values)
        self._uses_products = self.measure.is_squared_euclidean and not self._is_sparse

    def estimate_assignment_ns(self, k: int) -> float:
        """Estimate the time to assign all rows of this search to `k` centers."""
        nnz_per_row = compute_nnz_per_row(self.rows.values)
        return cost_model.estimate_assignment_ns(
            len(self.rows), nnz_per_row, k, self._uses_products
        )

    def get_points(self, row_indices: Ints) -> Floats:
        """Return the rows at `row_indices` as a dense matrix, for use as centers."""
        return to_dense(self.rows.values[row_indices])

    def assign_rows(self, centers: Floats) -> SearchState:
        """Assign each row to the nearest of `centers`, and charge the budget for a Lloyd step."""
        update_ns = cost_model.estimate_center_update_ns(centers.size, self._is_sparse)
        self.remaining_budget_ns -= self.estimate_assignment_ns(len(centers)) + update_ns
        labels, reduced_distances = self.dataset.create_assigner(centers).assign_rows(
            self.rows.values
        )
        cost = float(reduced_distances @ self.rows.weights)
        return SearchState(centers, labels, reduced_distances, cost)

    def run_descent(
        self, state: SearchState, max_steps: int, tolerance: float, goal_cost: float = np.inf
    ) -> SearchState:
        """Lower the cost of `state` by up to `max_steps` center updates, and return the result.

        The descent ends early once a step gains at most the fraction `tolerance` of the cost, or
        too little for the cost to get below `goal_cost`.
        """
        for _ in range(max_steps):
            previous_cost = state.cost
            state = self.assign_rows(self._update_centers(state))
            if has_stalled(previous_cost, state.cost, tolerance, goal_cost, LOOKAHEAD_STEPS):
                break
        return state

    def _update_centers(self, state: SearchState) -> Floats:
        """Return Lloyd's new centers, after relocating empty clusters."""
        centers = self.measure.compute_centers(self.rows, state.labels, state.centers)
        cluster_weights = sum_by_label(state.labels, self.rows.weights, state.k)
        empty_clusters = np.flatnonzero(cluster_weights == 0)
        if len(empty_clusters):
            row_costs = state.reduced_distances * self.rows.weights
            costliest = find_costliest_rows(row_costs, len(empty_clusters))
            return relocate_centers(centers, empty_clusters, self.rows.values[costliest])
        return centers
