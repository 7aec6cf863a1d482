"""The transportation problem and its solution.

Each row has a demand and a few *arcs*. An arc leads to one cluster and has a cost per unit of
demand. The *load* of a cluster is the demand that it receives. Its *price* is the dual variable of
its load bounds, named as in the auction algorithm: at optimal prices, each row uses only the arcs
that minimize unit cost plus price.
"""

from typing import NamedTuple

import numpy as np

from sparkkm.core.kernels.arrays import Bools, Floats, Ints, sum_by_label
from sparkkm.core.tolerances import COMPARISON_TOLERANCE

# The rounding error of a load, relative to the total demand.
_LOAD_ROUNDING_ERROR = 2.0**-43


def compute_load_tolerance(demands: Floats, k: int) -> float:
    """Return the largest difference between two of `k` loads that rounding can explain."""
    return float(_LOAD_ROUNDING_ERROR * demands.sum() / k**0.5)


class ClusterBounds(NamedTuple):
    """The minimum and maximum load of each cluster, shape (k,). An absent bound is infinite."""

    lower: Floats
    upper: Floats

    def subtract_loads(self, loads: Floats) -> "ClusterBounds":
        """Return the bounds that remain for other rows if the clusters already hold `loads`."""
        return ClusterBounds(self.lower - loads, self.upper - loads)

    def compute_target_loads(self, prices: Floats, loads: Floats) -> Floats:
        """Return the loads nearest to `loads` that are complementary to `prices`.

        By complementary slackness, a cluster with a positive price is at its upper bound, one with
        a negative price is at its lower bound, and any other lies between the two.
        """
        clipped_loads = np.clip(loads, self.lower, self.upper)
        return np.where(prices > 0, self.upper, np.where(prices < 0, self.lower, clipped_loads))


class TransportationProblem(NamedTuple):
    """Distribute the demand of each row over its arcs, at minimum cost and within `bounds`.

    Attributes:
        clusters: The cluster of each arc, shape (rows, arcs).
        unit_costs: The cost of each arc per unit of demand, shape (rows, arcs). An infinite cost
            marks padding.
        demands: Shape (rows,).
        bounds: The bounds on the load that these rows give each cluster.
        cost_scale: No relevant unit cost is far above this, including those of omitted arcs.
    """

    clusters: Ints
    unit_costs: Floats
    demands: Floats
    bounds: ClusterBounds
    cost_scale: float

    @property
    def k(self) -> int:
        """The number of clusters."""
        return len(self.bounds.lower)

    @property
    def tolerance(self) -> float:
        """The violation of a bound that is attributed to rounding."""
        return compute_load_tolerance(self.demands, self.k)

    def compute_scores(self, prices: Floats) -> Floats:
        """Return the unit cost plus the cluster's price for each arc, shape (rows, arcs)."""
        return self.unit_costs + prices[self.clusters]

    def get_labels(self, arc_indices: Ints) -> Ints:
        """Return the cluster of each row, given the index of its chosen arc."""
        return self.clusters[np.arange(len(arc_indices)), arc_indices]

    def get_unit_costs(self, arc_indices: Ints) -> Floats:
        """Return the unit cost of each row, given the index of its chosen arc."""
        return self.unit_costs[np.arange(len(arc_indices)), arc_indices]

    def find_arc_indices(self, labels: Ints) -> Ints:
        """Return the index of each row's arc to its cluster in `labels`."""
        is_match = (self.clusters == labels[:, None]) & (self.unit_costs < np.inf)
        return np.asarray(is_match.argmax(axis=1))

    def compute_loads(self, arc_indices: Ints) -> Floats:
        """Return the load of each cluster if each row sends all its demand along its chosen arc."""
        return sum_by_label(self.get_labels(arc_indices), self.demands, self.k)

    def compute_violation(self, loads: Floats) -> float:
        """Return the total amount by which `loads` lie outside the bounds, ignoring rounding."""
        violations = np.maximum(loads - self.bounds.upper, self.bounds.lower - loads)
        return float(violations[violations > self.tolerance].sum())

    def is_feasible(self, arc_indices: Ints) -> bool:
        """Return whether the bounds hold if each row sends all its demand along its chosen arc."""
        return not self.compute_violation(self.compute_loads(arc_indices))

    def select_rows(self, is_selected: Bools, arc_indices: Ints) -> "TransportationProblem":
        """Return the subproblem of the selected rows, with the others fixed at `arc_indices`."""
        fixed_labels = self.get_labels(arc_indices)[~is_selected]
        fixed_loads = sum_by_label(fixed_labels, self.demands[~is_selected], self.k)
        return TransportationProblem(
            self.clusters[is_selected],
            self.unit_costs[is_selected],
            self.demands[is_selected],
            self.bounds.subtract_loads(fixed_loads),
            self.cost_scale,
        )


class TransportPlan(NamedTuple):
    """A primal and dual solution of a `TransportationProblem`.

    Attributes:
        prices: The dual variable of each cluster, shape (k,).
        fractions: The fraction of each row's demand on each arc, shape (rows, arcs).
        arc_indices: The arc with the largest fraction of each row, shape (rows,).
        violation: The total load outside the bounds. If it is positive, the problem is infeasible
            and `prices` are unreliable.
        estimated_ns: The estimated CPU time of the solver.
    """

    prices: Floats
    fractions: Floats
    arc_indices: Ints
    violation: float
    estimated_ns: float

    @property
    def is_split(self) -> Bools:
        """Whether each row's demand is divided among several clusters."""
        largest_fractions = self.fractions[np.arange(len(self.arc_indices)), self.arc_indices]
        return np.asarray(largest_fractions < 1 - COMPARISON_TOLERANCE)
