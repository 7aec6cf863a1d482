"""Small generalized assignment problems, solved as set partitioning.

A *pattern* is a set of rows whose total demand is within one cluster's bounds. With tight bounds
and few rows for each cluster, the linear relaxation over patterns is far stronger than that over
single rows (Savelsbergh, 1997). Lagrangian relaxation (Fisher, Jaikumar and Van Wassenhove, 1986)
gives each row a multiplier, under which the clusters are independent knapsack problems. Only the
cheapest patterns of each knapsack enter the search.
"""

from dataclasses import dataclass

import numpy as np

from sparkkm.core.constraints.solvers.problem import ClusterBounds, TransportationProblem
from sparkkm.core.constraints.solvers.set_partitioning import (
    SetPartitioningTuning,
    solve_set_partitioning,
)
from sparkkm.core.kernels.arrays import Bools, Floats, Ints
from sparkkm.core.tuning import Tuning

# If demands are rounded, the bounds on a load are widened by this many grid units.
_ROUNDING_MARGIN = 2


@dataclass(frozen=True)
class PatternTuning:
    """When patterns are used, and how they are generated."""

    # Up to this many arcs, branching on single rows is fast even if the bounds are tight.
    max_row_branching_arcs: int = 64
    # Bounds are tight if their slack per cluster is below this many mean demands.
    max_slack: float = 0.35
    # The limit on rows x k x grid of the knapsack table in each subgradient step.
    max_subgradient_elements: int = 2**19
    # The same limit for the table from which patterns are listed (64 MB).
    max_listing_elements: int = 2**23
    # The number of patterns that are listed, over all clusters.
    max_patterns: int = 20_000
    # The limit on subgradient steps.
    max_subgradient_steps: int = 300
    # The length of the first step, in mean costs.
    initial_step_size: float = 0.5
    # The step is halved after this many iterations without a better lower bound.
    max_no_improvement: int = 12
    # The weights of the previous direction and of the new subgradient in the next direction.
    momentum: float = 0.7
    subgradient_weight: float = 0.3


@dataclass(frozen=True)
class _Knapsacks:
    """One knapsack problem for each cluster, with demands rounded to an integer grid."""

    # The demands in grid units, shape (rows,).
    sizes: Ints
    # Shape (grid, k): 0 where a cluster may have that total size, and infinity elsewhere.
    final_costs: Floats

    @staticmethod
    def from_bounds(demands: Floats, bounds: ClusterBounds, max_elements: int) -> "_Knapsacks":
        """Create a knapsack for each cluster, with `demands` and `bounds` on an integer grid.

        The grid is the finest at which the dynamic programming table has about `max_elements`.
        """
        max_load = bounds.upper.max()
        max_grid = max_elements // (len(demands) * len(bounds.upper))
        is_exact = max_load <= max_grid and np.array_equal(demands, np.rint(demands))
        unit = 1 if is_exact else max_load / max_grid
        margin = 0 if is_exact else _ROUNDING_MARGIN
        totals = np.arange(int(max_load / unit) + margin + 1)[:, None]
        is_allowed = (bounds.lower / unit - margin <= totals) & (
            totals <= bounds.upper / unit + margin
        )
        sizes = np.minimum(np.rint(demands / unit), len(totals)).astype(np.int64)
        return _Knapsacks(sizes, np.where(is_allowed, 0, np.inf))

    def compute_completion_costs(self, costs: Floats) -> Floats:
        """Return the dynamic programming table of the knapsacks, for `costs` of shape (rows, k).

        Its entry [row, total, cluster] is the minimum cost of completing a pattern of that total
        size with the rows from `row` on. A pattern is a set of rows whose total demand is within
        one cluster's bounds.
        """
        grid_size = len(self.final_costs)
        table = np.empty((len(costs) + 1, *self.final_costs.shape))
        table[-1] = self.final_costs
        for row in reversed(range(len(costs))):
            size = self.sizes[row]
            limit = grid_size - size
            next_costs = table[row + 1]
            table[row, limit:] = next_costs[limit:]
            np.minimum(next_costs[:limit], next_costs[size:] + costs[row], out=table[row, :limit])
        return table

    def count_selections(self, table: Floats) -> Ints:
        """Return, for each row, how many clusters have it in their cheapest feasible row set.

        `table` is the result of `compute_completion_costs`.
        """
        clusters = np.arange(table.shape[2])
        totals = np.zeros(len(clusters), np.int64)
        counts = np.zeros(len(self.sizes), np.int64)
        for row, size in enumerate(self.sizes):
            is_selected = table[row, totals, clusters] < table[row + 1, totals, clusters]
            totals += size * is_selected
            counts[row] = is_selected.sum()
        return counts

    def list_patterns(self, costs: Floats, table: Floats, pattern_count: int) -> Bools:
        """Return the `pattern_count` cheapest row sets that fit one cluster, as boolean masks.

        The result has shape (patterns, rows). `costs` and `table` are that cluster's. The
        completion costs make this beam search exact.
        """
        patterns = np.zeros((1, len(costs)), bool)
        totals = np.zeros(1, np.int64)
        partial_costs = np.zeros(1)
        for row, size in enumerate(self.sizes):
            extended = np.flatnonzero(totals + size < table.shape[1])
            parents = np.append(np.arange(len(totals)), extended)
            totals = np.append(totals, totals[extended] + size)
            partial_costs = np.append(partial_costs, partial_costs[extended] + costs[row])
            min_costs = partial_costs + table[row + 1, totals]
            beam_size = min(pattern_count, (min_costs < np.inf).sum())
            kept = np.argsort(min_costs, kind="stable")[:beam_size]
            is_extended = kept >= len(patterns)
            patterns = patterns[parents[kept]]
            patterns[:, row] = is_extended
            totals = totals[kept]
            partial_costs = partial_costs[kept]
        return patterns


def is_suited_to_patterns(problem: TransportationProblem, tuning: PatternTuning) -> bool:
    """Return whether to solve `problem` by choosing a whole row set (pattern) for each cluster.

    That is so if the bounds are tight, and `problem` is too large to branch on single rows.
    """
    total_demand = problem.demands.sum()
    lower, upper = problem.bounds
    slack = min(upper.sum() - total_demand, total_demand - lower.sum())
    is_tight = slack < tuning.max_slack * problem.k * problem.demands.mean()
    return bool(is_tight and problem.unit_costs.size > tuning.max_row_branching_arcs)


def solve_by_patterns(problem: TransportationProblem, tuning: Tuning) -> Ints | None:
    """Assign the rows by choosing one feasible row set (pattern) for each cluster.

    Returns the arc index of each row, or None if no assignment within the bounds was found.
    """
    has_demand = problem.demands > 0
    rows, arcs = np.nonzero(problem.unit_costs < np.inf)
    unit_costs = np.full((len(has_demand), problem.k), np.inf)
    unit_costs[rows, problem.clusters[rows, arcs]] = problem.unit_costs[rows, arcs]
    demands = problem.demands[has_demand]
    costs = unit_costs[has_demand] * demands[:, None]
    costs /= np.abs(costs[costs < np.inf]).mean() or 1
    bounds = _tighten_bounds(problem, demands.sum())
    patterns = _generate_patterns(costs, demands, bounds, tuning.get(PatternTuning))
    if not all(len(cluster_patterns) for cluster_patterns in patterns):
        return None
    chosen_labels = _choose_patterns(patterns, costs, tuning.get(SetPartitioningTuning))
    if chosen_labels is None:
        return None
    labels = unit_costs.argmin(axis=1)  # final for the rows without demand
    labels[has_demand] = chosen_labels
    arc_indices = problem.find_arc_indices(labels)
    return arc_indices if problem.is_feasible(arc_indices) else None


def _tighten_bounds(problem: TransportationProblem, total_demand: float) -> ClusterBounds:
    """Return the finite bounds that `total_demand` implies, widened by the rounding tolerance."""
    upper = np.minimum(problem.bounds.upper, total_demand)
    # A cluster must take whatever the others have no capacity for.
    lower = np.maximum(problem.bounds.lower, total_demand - (upper.sum() - upper))
    return ClusterBounds(lower - problem.tolerance, upper + problem.tolerance)


def _generate_patterns(
    costs: Floats, demands: Floats, bounds: ClusterBounds, tuning: PatternTuning
) -> list[Bools]:
    """Return for each cluster the row sets (patterns) of lowest reduced cost within its bounds.

    Each array is a boolean mask of shape (patterns, rows).
    """
    k = costs.shape[1]
    coarse_knapsacks = _Knapsacks.from_bounds(demands, bounds, tuning.max_subgradient_elements)
    reduced_costs = costs - _compute_multipliers(coarse_knapsacks, costs, tuning)[:, None]
    knapsacks = _Knapsacks.from_bounds(demands, bounds, tuning.max_listing_elements)
    table = knapsacks.compute_completion_costs(reduced_costs)
    patterns = []
    for cluster in range(k):
        listed = knapsacks.list_patterns(
            reduced_costs[:, cluster], table[:, :, cluster], tuning.max_patterns // k
        )
        loads = (listed * demands).sum(axis=1)
        patterns.append(listed[(bounds.lower[cluster] <= loads) & (loads <= bounds.upper[cluster])])
    return patterns


def _compute_multipliers(knapsacks: _Knapsacks, costs: Floats, tuning: PatternTuning) -> Floats:
    """Return a Lagrange multiplier for each row's constraint to be in exactly one cluster.

    Relaxing those constraints leaves one knapsack problem for each cluster. Subgradient ascent
    maximizes the resulting lower bound on the total of `costs`, which has shape (rows, k).
    """
    multipliers = costs.min(axis=1)
    best_multipliers = multipliers
    best_bound = -np.inf
    failure_count = 0
    step_size = tuning.initial_step_size
    direction = np.zeros(len(costs))
    for _ in range(tuning.max_subgradient_steps):
        table = knapsacks.compute_completion_costs(costs - multipliers[:, None])
        bound = multipliers.sum() + table[0, 0].sum()
        subgradient = 1 - knapsacks.count_selections(table)
        failure_count += 1
        if bound > best_bound:
            best_multipliers = multipliers
            best_bound = bound
            failure_count = 0
        if bound == np.inf or not subgradient.any():
            break
        if failure_count == tuning.max_no_improvement:
            step_size /= 2
            failure_count = 0
        direction = tuning.momentum * direction + tuning.subgradient_weight * subgradient
        multipliers = multipliers + step_size * direction / (np.linalg.norm(direction) or 1)
    return np.asarray(best_multipliers)


def _choose_patterns(
    patterns: list[Bools], costs: Floats, tuning: SetPartitioningTuning
) -> Ints | None:
    """Choose one row set from each cluster's `patterns`, so that each row is in exactly one.

    Returns each row's cluster, or None if no such choice was found.
    """
    k = len(patterns)
    clusters = np.repeat(np.arange(k), [len(cluster_patterns) for cluster_patterns in patterns])
    members = np.concatenate(patterns)
    incidence = np.vstack([members.T, clusters == np.arange(k)[:, None]])
    pattern_costs = np.where(members, costs.T[clusters], 0).sum(axis=1)
    chosen = solve_set_partitioning(incidence, pattern_costs, tuning)
    return None if chosen is None else clusters[chosen][members[chosen].argmax(axis=0)]
