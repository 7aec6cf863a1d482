"""Simulated annealing for a small capacitated p-median problem.

Each trial replaces one or two medoids, and then alternates breakout search with medoid updates.
Both start at the clusters that the replacement changed, and spread only as far as rows move.
"""

# In a kernel, np.random is Numba's own generator, of which each thread has one.
# ruff: noqa: NPY002

from typing import NamedTuple

import numpy as np

from sparkkm.core.constraints.solvers.breakout import (
    MIN_PENALTY_WEIGHT,
    AssignmentProblem,
    PenaltySchedule,
    run_breakout_search,
)
from sparkkm.core.kernels.arrays import Bools, Floats, Ints
from sparkkm.core.kernels.compiled import kernel
from sparkkm.core.tolerances import COMPARISON_TOLERANCE, MIN_DIVISOR, ROUNDING_TOLERANCE

# The fixed cost of one breakout search, in the unit of its steps.
_OVERHEAD_STEPS = 1000


class AnnealingTuning(NamedTuple):
    """Parameters of `run_annealing`. It is a tuple so that kernels can take it."""

    # The number of trials.
    trial_count: int = 300
    # The initial temperature, as a fraction of a cluster's mean unconstrained cost.
    initial_temperature: float = 0.2
    # The probability that a trial replaces two medoids.
    two_move_probability: float = 0.3
    # The probability that a candidate replaces a nearby medoid instead of a random one.
    nearby_move_probability: float = 0.5
    # The initial penalty weight is the mean unit cost times exp(u), for a uniform |u| up to this.
    log_penalty_range: float = 1.5
    # The limit on the breakout searches of a trial.
    max_searches: int = 6
    # The rounds of each search but the first, which has one, and the growth of the penalty weights.
    penalty_rounds: int = 12
    penalty_growth_factor: float = 1.6


class MedoidProblem(NamedTuple):
    """Choose medoids among candidates and assign each row to one, within the load bounds.

    Attributes:
        costs: The weighted cost of each row at each candidate, shape (rows, candidates).
        demands: Shape (rows,).
        min_load: The lower bound on every load.
        max_loads: The upper bound on the load of each candidate.
        fixed_count: The first this many medoids never change.
        tolerance: The violation of a bound that is attributed to rounding.
    """

    costs: Floats
    demands: Floats
    min_load: float
    max_loads: Floats
    fixed_count: int
    tolerance: float


class _Trial(NamedTuple):
    """A perturbed solution, which kernels update in place."""

    medoids: Ints
    labels: Ints
    # The clusters that have changed since they were last optimized. Only those are searched.
    is_changed: Bools


@kernel
def run_annealing(
    problem: MedoidProblem,
    best_medoids: Ints,
    best_labels: Ints,
    tuning: AnnealingTuning,
    seed: int,
) -> tuple[bool, int]:
    """Improve `best_medoids`, which are candidate indices, and `best_labels` in place.

    Returns whether it found a cheaper feasible solution, and the number of steps.
    """
    np.random.seed(seed)
    row_count = len(best_labels)
    k = len(best_medoids)
    assignment = _allocate_assignment_problem(problem, k)
    _set_medoids(problem, assignment, best_medoids)
    total_demand = problem.demands.sum() + MIN_DIVISOR
    unconstrained_cost = 0.0
    for row in range(row_count):
        unconstrained_cost += assignment.costs[row].min()
    mean_unit_cost = unconstrained_cost / total_demand + MIN_PENALTY_WEIGHT
    initial_temperature = tuning.initial_temperature * mean_unit_cost * total_demand / k
    initial_cost = best_cost = cost = _compute_cost_if_feasible(assignment, best_labels)
    medoids = best_medoids.copy()
    labels = best_labels.copy()
    step_count = row_count * k
    for trial_index in range(tuning.trial_count):
        trial = _Trial(medoids.copy(), labels.copy(), np.zeros(k, np.bool_))
        for _ in range(1 + (np.random.random() < tuning.two_move_probability)):
            _replace_medoid(problem, trial, tuning.nearby_move_probability)
        temperature = initial_temperature * (1 - trial_index / tuning.trial_count)
        # The Metropolis criterion, drawn in advance so that a trial can stop early.
        max_cost = cost - temperature * np.log(np.random.random())
        exponent = np.random.uniform(-tuning.log_penalty_range, tuning.log_penalty_range)
        penalty_weights = np.full(k, mean_unit_cost * np.exp(exponent))
        is_feasible, trial_cost, trial_steps = _run_descent(
            problem, assignment, trial, penalty_weights, max_cost, tuning
        )
        step_count += trial_steps
        if is_feasible and trial_cost <= max_cost:
            medoids = trial.medoids
            labels = trial.labels
            cost = trial_cost
            if cost < best_cost * (1 - COMPARISON_TOLERANCE):
                best_medoids[:] = medoids
                best_labels[:] = labels
                best_cost = cost
    return best_cost < initial_cost, step_count


@kernel
def _run_descent(
    problem: MedoidProblem,
    assignment: AssignmentProblem,
    trial: _Trial,
    penalty_weights: Floats,
    max_cost: float,
    tuning: AnnealingTuning,
) -> tuple[bool, float, int]:
    """Alternate breakout search and medoid updates on `trial`, in place.

    Returns whether the result is feasible, its cost with penalties, and the number of steps.
    """
    medoids, labels, is_changed = trial
    row_count, candidate_count = problem.costs.shape
    is_feasible = False
    cost = np.inf
    step_count = 0
    for search in range(tuning.max_searches):
        _set_medoids(problem, assignment, medoids)
        # One round is enough to reject most trials.
        rounds = 1 if search == 0 else tuning.penalty_rounds
        schedule = PenaltySchedule(rounds, tuning.penalty_growth_factor, max_cost)
        is_feasible, cost, steps = run_breakout_search(
            assignment, labels, penalty_weights, is_changed, schedule
        )
        step_count += steps + _OVERHEAD_STEPS + row_count * (candidate_count // 4 + len(medoids))
        if search == tuning.max_searches - 1:
            break
        _update_medoids(problem, trial)
        needs_repair = search == 0 and not is_feasible and cost <= max_cost
        if not (is_changed.any() or needs_repair):
            break
    return is_feasible, cost, step_count


@kernel
def _allocate_assignment_problem(problem: MedoidProblem, k: int) -> AssignmentProblem:
    """Return a problem in which arc i of each row leads to cluster i. `_set_medoids` fills it."""
    row_count = len(problem.costs)
    clusters = np.arange(k).repeat(row_count).reshape(k, row_count).T.copy()
    return AssignmentProblem(
        clusters,
        np.empty((row_count, k)),
        problem.demands,
        np.full(k, problem.min_load),
        np.empty(k),
        problem.tolerance,
    )


@kernel
def _set_medoids(problem: MedoidProblem, assignment: AssignmentProblem, medoids: Ints) -> None:
    """Write the costs and the capacities of `medoids` to `assignment`."""
    for cluster, candidate in enumerate(medoids):
        assignment.upper_bounds[cluster] = problem.max_loads[candidate]
        for row in range(len(problem.costs)):
            assignment.costs[row, cluster] = problem.costs[row, candidate]


@kernel
def _compute_cost_if_feasible(assignment: AssignmentProblem, labels: Ints) -> float:
    """Return the total cost of `labels`, or infinity if they violate a bound."""
    loads = np.zeros(len(assignment.upper_bounds))
    cost = 0.0
    for row, cluster in enumerate(labels):
        loads[cluster] += assignment.demands[row]
        cost += assignment.costs[row, cluster]
    violations = np.maximum(loads - assignment.upper_bounds, assignment.lower_bounds - loads)
    return cost if violations.max() <= assignment.tolerance else np.inf


@kernel
def _replace_medoid(problem: MedoidProblem, trial: _Trial, nearby_probability: float) -> None:
    """Try to replace one medoid of `trial` by a random candidate.

    The rows of its cluster, and the rows that are nearer to the new medoid than to their own, move
    to their nearest medoid. The medoid stays if it is fixed or the candidate is in use.
    """
    medoids, labels, is_changed = trial
    costs = problem.costs
    k = len(medoids)
    candidate = np.random.randint(costs.shape[1])
    cluster = np.random.randint(k)
    if np.random.random() < nearby_probability:
        # The division cancels the row weights, so this finds a row close to the candidate.
        cost_ratios = costs[:, candidate] / (costs[:, medoids[cluster]] + MIN_DIVISOR)
        cluster = labels[cost_ratios.argmin()]
    if cluster >= problem.fixed_count and candidate not in medoids:
        medoids[cluster] = candidate
    is_changed[cluster] = True
    for row in range(len(labels)):
        is_closer = costs[row, medoids[cluster]] < costs[row, medoids[labels[row]]]
        if labels[row] != cluster and not is_closer:
            continue
        is_changed[labels[row]] = True
        for other in range(k):
            if costs[row, medoids[other]] < costs[row, medoids[labels[row]]]:
                labels[row] = other
        is_changed[labels[row]] = True


@kernel
def _update_medoids(problem: MedoidProblem, trial: _Trial) -> None:
    """Move each changed cluster's medoid to the best unused candidate that can hold its rows.

    Afterwards, only the clusters whose medoids moved are marked as changed.
    """
    medoids, labels, is_changed = trial
    candidate_count = problem.costs.shape[1]
    cluster_costs = np.zeros((len(medoids), candidate_count))
    loads = np.zeros(len(medoids))
    for row, cluster in enumerate(labels):
        if not is_changed[cluster]:
            continue
        loads[cluster] += problem.demands[row]
        for candidate in range(candidate_count):
            cluster_costs[cluster, candidate] += problem.costs[row, candidate]
    is_changed[: problem.fixed_count] = False
    for cluster in range(problem.fixed_count, len(medoids)):
        if not is_changed[cluster]:
            continue
        is_changed[cluster] = False
        required_capacity = min(loads[cluster], problem.max_loads[medoids[cluster]])
        for candidate in range(candidate_count):
            max_cost = cluster_costs[cluster, medoids[cluster]] * (1 - ROUNDING_TOLERANCE)
            if (
                cluster_costs[cluster, candidate] < max_cost
                and problem.max_loads[candidate] >= required_capacity
                and candidate not in medoids
            ):
                medoids[cluster] = candidate
                is_changed[cluster] = True
