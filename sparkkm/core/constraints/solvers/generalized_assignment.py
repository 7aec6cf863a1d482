"""The generalized assignment problem: the transportation problem in which no row may be split.

It is NP-hard. The heuristic rounds an optimal plan of the relaxation by diving, and repairs the
remaining violations by local search. Small problems can also be solved by branch and bound.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import scipy

from sparkkm.core.constraints.solvers.breakout import (
    MIN_PENALTY_WEIGHT,
    AssignmentProblem,
    PenaltySchedule,
    run_breakout_search,
)
from sparkkm.core.constraints.solvers.patterns import (
    PatternTuning,
    is_suited_to_patterns,
    solve_by_patterns,
)
from sparkkm.core.constraints.solvers.problem import TransportationProblem, TransportPlan
from sparkkm.core.constraints.solvers.transportation import solve_transportation
from sparkkm.core.kernels.arrays import Bools, Floats, Ints, find_top_per_label, sum_by_label
from sparkkm.core.tolerances import MIN_DIVISOR
from sparkkm.core.tuning import Tuning


@dataclass(frozen=True)
class GeneralizedAssignmentTuning:
    """Parameters of the repair heuristic and of branch and bound."""

    # The rows per cluster that a repair may move, in successive attempts.
    repair_rows_per_cluster: tuple[int, ...] = (48, 384)
    # The number of times that a repair increases the penalty weights, and the factor.
    repair_rounds: int = 400
    repair_growth_factor: float = 1.25
    # An initial penalty weight is the price's magnitude plus this fraction of the mean unit cost.
    initial_penalty_fraction: float = 0.01
    # Up to this value of rows x k, a problem is always worth branch and bound.
    max_exact_size: int = 400
    # Up to this many arcs, branch and bound is tried if the heuristic fails.
    max_fallback_arcs: int = 4000
    # The limit on branch-and-bound nodes.
    max_nodes: int = 2000
    # The limit on nodes x arcs, because a node takes longer in a larger problem.
    max_node_arcs: int = 100_000


def solve_generalized_assignment(
    problem: TransportationProblem,
    relaxation: TransportPlan,
    tuning: Tuning,
    exact_search: Literal["never", "on_failure", "always"] = "never",
) -> Ints | None:
    """Assign each row of `problem` to exactly one of its arcs, at low cost and within the bounds.

    Args:
        problem: The arcs, demands and bounds.
        relaxation: The result of `solve_transportation` for `problem`.
        tuning: The tuning parameters.
        exact_search: When to run branch and bound, with a node limit, besides the heuristic.
            "on_failure" applies only up to `max_fallback_arcs`.

    Returns:
        The arc index of each row, or None if no feasible assignment was found.
    """
    parameters = tuning.get(GeneralizedAssignmentTuning)
    rounded = _round_relaxation(problem, relaxation, tuning)
    needs_fallback = rounded is None and problem.unit_costs.size <= parameters.max_fallback_arcs
    if exact_search == "always" or (exact_search == "on_failure" and needs_fallback):
        return _select_cheapest(problem, [rounded, _run_exact_search(problem, tuning)])
    return rounded


def _round_relaxation(
    problem: TransportationProblem, relaxation: TransportPlan, tuning: Tuning
) -> Ints | None:
    """Repair the relaxation both after diving and directly, and return the cheaper result."""
    if not relaxation.is_split.any() and not relaxation.violation:
        return relaxation.arc_indices
    is_fixable = np.ones(len(problem.demands), bool)
    dived, _ = round_by_diving(problem, relaxation, is_fixable, np.median(problem.demands))
    plans = [relaxation] if dived is relaxation else [dived, relaxation]
    repaired = [repair_assignment(problem, plan.arc_indices, plan.prices, tuning) for plan in plans]
    return _select_cheapest(problem, repaired)


def _select_cheapest(problem: TransportationProblem, solutions: list[Ints | None]) -> Ints | None:
    """Return the cheapest of the `solutions` that are not None."""
    return min(
        (arc_indices for arc_indices in solutions if arc_indices is not None),
        key=lambda arc_indices: problem.get_unit_costs(arc_indices) @ problem.demands,
        default=None,
    )


def round_by_diving(
    problem: TransportationProblem, plan: TransportPlan, is_fixable: Bools, max_split_demand: float
) -> tuple[TransportPlan, Bools]:
    """Fix rows to single arcs in decreasing order of demand, solving the relaxation each time.

    Only rows with `is_fixable` are fixed. It stops when no such row with a demand above
    `max_split_demand` is split, or when the relaxation becomes infeasible.

    Returns:
        The last feasible plan, or else `plan`, and which rows are fixed in it.
    """
    demands = problem.demands
    arcs = np.arange(problem.unit_costs.shape[1])
    is_fixed = np.zeros(len(demands), bool)
    while (largest_split := demands[plan.is_split & is_fixable].max(initial=0)) > max_split_demand:
        is_large = demands > max(largest_split / 2, max_split_demand)
        is_fixed_next = is_fixed | (is_fixable & is_large)
        arc_indices = _round_split_rows(problem, plan, is_fixed_next)
        is_allowed = ~is_fixed_next[:, None] | (arcs == arc_indices[:, None])
        restricted = problem._replace(unit_costs=np.where(is_allowed, problem.unit_costs, np.inf))
        next_plan = solve_transportation(restricted, plan.prices)
        if next_plan.violation:
            break
        plan = next_plan
        is_fixed = is_fixed_next
    return plan, is_fixed


def _round_split_rows(problem: TransportationProblem, plan: TransportPlan, is_fixed: Bools) -> Ints:
    """Return the arcs of `plan`, with each fixed split row on its largest fraction that fits.

    Only the fixed rows count against the capacities.
    """
    demands = problem.demands
    arc_indices = plan.arc_indices.copy()
    is_assigned = is_fixed & ~plan.is_split
    assigned_labels = problem.get_labels(arc_indices)[is_assigned]
    assigned_loads = sum_by_label(assigned_labels, demands[is_assigned], problem.k)
    residual_capacities = problem.bounds.upper - assigned_loads
    for row in sorted(np.flatnonzero(is_fixed & plan.is_split), key=lambda row: -demands[row]):
        clusters = problem.clusters[row]
        unit_costs = problem.unit_costs[row]
        is_full = residual_capacities[clusters] + problem.tolerance < demands[row]
        is_excluded = is_full | (unit_costs == np.inf)
        scores = unit_costs + plan.prices[clusters]
        arc_indices[row] = np.lexsort((scores, -plan.fractions[row], is_excluded))[0]
        residual_capacities[clusters[arc_indices[row]]] -= demands[row]
    return arc_indices


def repair_assignment(
    problem: TransportationProblem, arc_indices: Ints, prices: Floats, tuning: Tuning
) -> Ints | None:
    """Return a feasible assignment near `arc_indices` from breakout search, or None if it fails.

    The search moves only the rows that are cheapest to move at `prices`, and more after a failure.
    """
    parameters = tuning.get(GeneralizedAssignmentTuning)
    labels = problem.get_labels(arc_indices)
    scores = problem.compute_scores(prices)
    margins = scores - scores[np.arange(len(labels)), arc_indices, None]
    margins[problem.clusters == labels[:, None]] = np.inf
    has_demand = problem.demands > 0
    move_costs = np.full(len(labels), np.inf)
    np.multiply(margins.min(axis=1), problem.demands, out=move_costs, where=has_demand)
    for rows_per_cluster in parameters.repair_rows_per_cluster:
        is_movable = np.zeros(len(labels), bool)
        is_movable[find_top_per_label(labels, -move_costs, rows_per_cluster)] = True
        is_movable &= has_demand  # other rows cost nothing anywhere, so they would drift
        repaired = _repair_rows(problem, arc_indices, is_movable, prices, parameters)
        if repaired is not None or is_movable[has_demand].all():
            return repaired
    return None


def _repair_rows(
    problem: TransportationProblem,
    arc_indices: Ints,
    is_movable: Bools,
    prices: Floats,
    tuning: GeneralizedAssignmentTuning,
) -> Ints | None:
    """Run one breakout search on the movable rows. Return the arcs of all rows, if feasible."""
    clusters, unit_costs, demands, bounds, _ = problem.select_rows(is_movable, arc_indices)
    movable_arcs = arc_indices[is_movable]
    costs = np.full(unit_costs.shape, np.inf)
    np.multiply(unit_costs, demands[:, None], out=costs, where=unit_costs < np.inf)
    total_cost = np.abs(costs[np.arange(len(costs)), movable_arcs]).sum()
    mean_unit_cost = total_cost / max(demands.sum(), MIN_DIVISOR)
    penalty_weights = np.abs(prices) + tuning.initial_penalty_fraction * mean_unit_cost
    is_feasible, _, _ = run_breakout_search(
        AssignmentProblem(clusters, costs, demands, bounds.lower, bounds.upper, problem.tolerance),
        movable_arcs,
        penalty_weights + MIN_PENALTY_WEIGHT,
        np.ones(problem.k, bool),
        PenaltySchedule(tuning.repair_rounds, tuning.repair_growth_factor, max_cost=np.inf),
    )
    if not is_feasible:
        return None
    repaired = arc_indices.copy()
    repaired[is_movable] = movable_arcs
    return repaired


def _run_exact_search(problem: TransportationProblem, tuning: Tuning) -> Ints | None:
    """Solve `problem` by branch and bound, and return each row's arc index, or None.

    It branches on whole row sets of clusters if the bounds are tight, and otherwise, or if that
    fails, on single rows.
    """
    if is_suited_to_patterns(problem, tuning.get(PatternTuning)):
        arc_indices = solve_by_patterns(problem, tuning)
        if arc_indices is not None:
            return arc_indices
    return _solve_by_milp(problem, tuning.get(GeneralizedAssignmentTuning))


def _solve_by_milp(
    problem: TransportationProblem, tuning: GeneralizedAssignmentTuning
) -> Ints | None:
    """Return the best assignment that HiGHS finds within the node limit, if it finds one."""
    from scipy.optimize import milp  # slow to import, and seldom needed

    demands = problem.demands
    rows, arcs = np.nonzero(problem.unit_costs < np.inf)
    variable_count = len(rows)
    variables = np.arange(variable_count)
    demand_scale = demands.mean() or 1
    costs = problem.unit_costs[rows, arcs] * demands[rows]
    row_matrix = scipy.sparse.csr_array(
        (np.ones(variable_count), (rows, variables)), (len(demands), variable_count)
    )
    load_matrix = scipy.sparse.csr_array(
        (demands[rows] / demand_scale, (problem.clusters[rows, arcs], variables)),
        (problem.k, variable_count),
    )
    lower, upper = problem.bounds
    node_limit = min(tuning.max_nodes, tuning.max_node_arcs // variable_count)
    result = milp(
        costs / (np.abs(costs).mean() or 1),
        constraints=[(row_matrix, 1, 1), (load_matrix, lower / demand_scale, upper / demand_scale)],
        integrality=1,
        bounds=(0, 1),
        options={"node_limit": node_limit, "mip_rel_gap": 0},
    )
    if result.x is None:
        return None
    arc_indices: Ints = arcs[result.x > 0.5]
    return arc_indices if problem.is_feasible(arc_indices) else None
