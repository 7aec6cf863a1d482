"""Breakout local search (Morris, 1993) for the generalized assignment problem.

The search minimizes the assignment cost plus a penalty on each cluster's violation of its bounds,
so it may pass through infeasible states. At each local minimum, the penalty weights of the violated
clusters grow. A *shift* moves one row to another cluster, and an *ejection* then moves one row of
that cluster on to any of its arcs. Only moves between clusters of which one has changed are
evaluated, and only if a lower bound on their cost allows a gain.
"""

from typing import NamedTuple

import numpy as np

from sparkkm.core.kernels.arrays import Bools, Floats, Ints
from sparkkm.core.kernels.compiled import kernel

# Keeps a penalty weight positive, so that it can grow even if all costs are 0.
MIN_PENALTY_WEIGHT = 1e-30
# A move must gain this fraction of its terms, so that rounding errors cannot cause a cycle.
_MIN_RELATIVE_GAIN = 1e-11
# The cost of computing the lower bound of one ejection, in steps. A step is about one arc's test.
_EJECTION_BOUND_STEPS = 4
# The columns of `_SearchState.links`.
_PREVIOUS, _NEXT = range(2)


class AssignmentProblem(NamedTuple):
    """Choose one arc for each row, at minimum cost and with each cluster's load within bounds.

    Attributes:
        clusters: The cluster of each arc, shape (rows, arcs).
        costs: The cost of the whole row on each arc, shape (rows, arcs).
        demands: Shape (rows,).
        lower_bounds: Shape (k,).
        upper_bounds: Shape (k,).
        tolerance: The violation of a bound that is attributed to rounding.
    """

    clusters: Ints
    costs: Floats
    demands: Floats
    lower_bounds: Floats
    upper_bounds: Floats
    tolerance: float


class PenaltySchedule(NamedTuple):
    """The weights grow by `growth_factor` for `max_rounds`, or until `max_cost` is exceeded."""

    max_rounds: int
    growth_factor: float
    max_cost: float


class _SearchState(NamedTuple):
    """An assignment with its loads and penalties."""

    arc_indices: Ints
    loads: Floats
    penalty_weights: Floats
    penalties: Floats
    # The cost of each row's cheapest arc other than its current one.
    alternative_costs: Floats
    # The rows of a cluster form a circular doubly linked list, with the head at rows + cluster.
    links: Ints
    # Logical times: when each cluster last changed, and when each row was last examined.
    changed_at: Ints
    examined_at: Ints


@kernel
def run_breakout_search(
    problem: AssignmentProblem,
    arc_indices: Ints,
    penalty_weights: Floats,
    is_changed: Bools,
    schedule: PenaltySchedule,
) -> tuple[bool, float, int]:
    """Search for a cheap feasible assignment. It updates the three array arguments in place.

    Args:
        problem: The arcs, demands and bounds.
        arc_indices: The initial arc of each row, which need not be feasible.
        penalty_weights: Each cluster's initial penalty per unit of violation.
        is_changed: The clusters at which the search starts. Those that it changes are added.
        schedule: How the weights grow, and when the search gives up.

    Returns:
        Whether the final assignment is feasible, its cost with penalties, and the number of steps.
    """
    state = _create_state(problem, arc_indices, penalty_weights, is_changed)
    penalties = state.penalties
    time = 1
    step_count = 0
    total_cost = 0.0
    for _ in range(schedule.max_rounds):
        for cluster in range(len(penalties)):
            _update_penalty(problem, state, cluster)
        sweep_time = -1
        while sweep_time != time:
            sweep_time = time
            time, sweep_steps = _sweep_rows(problem, state, time)
            step_count += sweep_steps
        total_cost = penalties.sum()
        for row in range(len(arc_indices)):
            total_cost += problem.costs[row, arc_indices[row]]
        if not penalties.any() or total_cost > schedule.max_cost:
            break
        time += 1
        for cluster in range(len(penalties)):
            if penalties[cluster] > 0:
                penalty_weights[cluster] *= schedule.growth_factor
                state.changed_at[cluster] = time
    for cluster in range(len(penalties)):
        is_changed[cluster] = state.changed_at[cluster] > 0
    return not penalties.any(), total_cost, step_count


@kernel
def _create_state(
    problem: AssignmentProblem, arc_indices: Ints, penalty_weights: Floats, is_changed: Bools
) -> _SearchState:
    """Return the state of `arc_indices`, with all penalties still 0."""
    row_count = len(arc_indices)
    k = len(penalty_weights)
    loads = np.zeros(k)
    alternative_costs = np.empty(row_count)
    links = np.empty((row_count + k, 2), np.int64)
    for entry in range(row_count + k):
        links[entry, _PREVIOUS] = entry
        links[entry, _NEXT] = entry
    for row in range(row_count):
        cluster = problem.clusters[row, arc_indices[row]]
        loads[cluster] += problem.demands[row]
        _move_to_list(links, row, row_count + cluster)
        alternative_costs[row] = _find_alternative_cost(problem.costs, row, arc_indices[row])
    changed_at = is_changed.astype(np.int64)
    examined_at = np.zeros(row_count, np.int64)
    return _SearchState(
        arc_indices,
        loads,
        penalty_weights,
        np.zeros(k),
        alternative_costs,
        links,
        changed_at,
        examined_at,
    )


@kernel
def _sweep_rows(problem: AssignmentProblem, state: _SearchState, time: int) -> tuple[int, int]:
    """Apply the best improving move of each row in turn. Return the new `time` and the steps."""
    clusters, costs, demands, lower, upper, tolerance = problem
    arc_indices, loads, weights, penalties, alternative_costs, _, changed_at, examined_at = state
    row_count, arcs_per_row = clusters.shape
    step_count = row_count
    # Moves can raise these maxima, but another sweep follows any move.
    max_penalty, max_underload_penalty = _find_max_penalties(problem, state)
    for row in range(row_count):
        origin = clusters[row, arc_indices[row]]
        last_examined = examined_at[row]
        min_cost_delta = alternative_costs[row] - costs[row, arc_indices[row]]
        if last_examined == time or min_cost_delta - penalties[origin] - max_penalty >= 0:
            continue
        examined_at[row] = time
        step_count += arcs_per_row
        new_load = loads[origin] - demands[row]
        origin_delta = (
            _compute_penalty(new_load, lower[origin], upper[origin], weights[origin], tolerance)
            - penalties[origin]
        )
        best_delta = 0.0
        best_arc = best_ejected_row = best_ejected_arc = -1
        for arc in range(arcs_per_row):
            destination = clusters[row, arc]
            cost_delta = costs[row, arc] - costs[row, arc_indices[row]]
            if (
                destination == origin
                or cost_delta - penalties[origin] - penalties[destination] >= 0
            ):
                continue
            if changed_at[origin] <= last_examined and changed_at[destination] <= last_examined:
                continue
            delta, ejected_row, ejected_arc, steps = _evaluate_shift(
                problem, state, row, arc, origin_delta, best_delta, max_underload_penalty
            )
            step_count += steps
            if delta < best_delta:
                best_delta = delta
                best_arc = arc
                best_ejected_row = ejected_row
                best_ejected_arc = ejected_arc
        if best_arc >= 0:
            time += 1
            _shift_row(problem, state, row, best_arc, time)
            if best_ejected_row >= 0:
                _shift_row(problem, state, best_ejected_row, best_ejected_arc, time)
    return time, step_count


@kernel
def _evaluate_shift(
    problem: AssignmentProblem,
    state: _SearchState,
    row: int,
    arc: int,
    origin_delta: float,
    best_delta: float,
    max_underload_penalty: float,
) -> tuple[float, int, int, int]:
    """Find the best way to shift `row` to `arc`, with or without an ejection.

    `origin_delta` is the change in the penalty of the row's cluster if the row leaves it.
    `max_underload_penalty` is the largest penalty of a cluster below its lower bound.

    Returns:
        The change in the penalized cost, or `best_delta` if that is lower; the ejected row and its
        new arc, or -1 for no ejection; and the number of steps.
    """
    clusters, costs, demands, lower, upper, tolerance = problem
    arc_indices, loads, weights, penalties, alternative_costs, links, _, _ = state
    row_count, arcs_per_row = clusters.shape

    def compute_penalty(cluster: int, load: float) -> float:
        return _compute_penalty(load, lower[cluster], upper[cluster], weights[cluster], tolerance)

    origin = clusters[row, arc_indices[row]]
    destination = clusters[row, arc]
    demand = demands[row]
    cost_delta = costs[row, arc] - costs[row, arc_indices[row]]
    magnitude = abs(costs[row, arc]) + penalties[origin] + penalties[destination] - cost_delta
    shift_delta = cost_delta - penalties[destination] + abs(_MIN_RELATIVE_GAIN * magnitude)
    new_load = loads[destination] + demand
    delta = shift_delta + origin_delta + compute_penalty(destination, new_load)
    if delta < best_delta:
        best_delta = delta
    ejected_row = ejected_arc = -1
    step_count = 0
    # An ejected row can lower the penalty of its new cluster only if that is underloaded.
    max_penalty_gain = penalties[origin] + max_underload_penalty
    next_member = links[row_count + destination, _NEXT]
    while next_member < row_count:
        member = next_member
        next_member = links[member, _NEXT]
        removal_delta = shift_delta + compute_penalty(destination, new_load - demands[member])
        removal_delta -= costs[member, arc_indices[member]]
        step_count += _EJECTION_BOUND_STEPS
        if removal_delta + alternative_costs[member] - max_penalty_gain >= best_delta:
            continue
        for member_arc in range(arcs_per_row):
            third = clusters[member, member_arc]
            delta = removal_delta + costs[member, member_arc]
            if third == destination or delta - penalties[origin] - penalties[third] >= best_delta:
                continue
            is_swap = third == origin
            third_load = loads[third] + demands[member] - (demand if is_swap else 0)
            delta += compute_penalty(third, third_load) - penalties[third]
            delta += (0 if is_swap else origin_delta) + _MIN_RELATIVE_GAIN * penalties[third]
            delta += _MIN_RELATIVE_GAIN * abs(costs[member, member_arc])
            if delta < best_delta:
                best_delta = delta
                ejected_row = member
                ejected_arc = member_arc
        step_count += arcs_per_row
    return best_delta, ejected_row, ejected_arc, step_count


@kernel
def _shift_row(
    problem: AssignmentProblem, state: _SearchState, row: int, arc: int, time: int
) -> None:
    """Move `row` to `arc`, and mark both clusters as changed at `time`."""
    origin = problem.clusters[row, state.arc_indices[row]]
    destination = problem.clusters[row, arc]
    for cluster, sign in ((origin, -1.0), (destination, 1.0)):
        state.loads[cluster] += sign * problem.demands[row]
        state.changed_at[cluster] = time
        _update_penalty(problem, state, cluster)
    state.arc_indices[row] = arc
    state.alternative_costs[row] = _find_alternative_cost(problem.costs, row, arc)
    _move_to_list(state.links, row, len(state.arc_indices) + destination)


@kernel
def _find_max_penalties(problem: AssignmentProblem, state: _SearchState) -> tuple[float, float]:
    """Return the largest penalty of any cluster, and that of any cluster below its lower bound."""
    max_penalty = max_underload_penalty = 0.0
    for cluster in range(len(state.penalties)):
        penalty = state.penalties[cluster]
        max_penalty = max(max_penalty, penalty)
        if state.loads[cluster] < problem.lower_bounds[cluster]:
            max_underload_penalty = max(max_underload_penalty, penalty)
    return max_penalty, max_underload_penalty


@kernel
def _find_alternative_cost(costs: Floats, row: int, current_arc: int) -> float:
    """Return the lowest cost among the arcs of `row` other than `current_arc`."""
    min_cost = np.inf
    for arc in range(costs.shape[1]):
        min_cost = min(min_cost, np.inf if arc == current_arc else costs[row, arc])
    return min_cost


@kernel
def _update_penalty(problem: AssignmentProblem, state: _SearchState, cluster: int) -> None:
    """Recompute the penalty of `cluster` from its current load and weight."""
    state.penalties[cluster] = _compute_penalty(
        state.loads[cluster],
        problem.lower_bounds[cluster],
        problem.upper_bounds[cluster],
        state.penalty_weights[cluster],
        problem.tolerance,
    )


@kernel
def _compute_penalty(
    load: float, lower: float, upper: float, weight: float, tolerance: float
) -> float:
    """Return `weight` times the distance of `load` from [`lower`, `upper`], ignoring rounding."""
    violation = max(load - upper, lower - load)
    return weight * violation if violation > tolerance else 0.0


@kernel
def _move_to_list(links: Ints, entry: int, head: int) -> None:
    """Unlink `entry` from its circular list, and insert it after `head`."""
    previous = links[entry, _PREVIOUS]
    following = links[entry, _NEXT]
    links[previous, _NEXT] = following
    links[following, _PREVIOUS] = previous
    first = links[head, _NEXT]
    links[entry, _PREVIOUS] = head
    links[entry, _NEXT] = first
    links[first, _PREVIOUS] = entry
    links[head, _NEXT] = entry
