"""The solvers on plain arrays, compared with SciPy's linprog and milp."""

from itertools import combinations, product

import numpy as np
import pytest
from hypothesis import given
from scipy import sparse
from scipy.optimize import linprog, milp
from scipy.spatial.distance import cdist

from sparkkm.core.constraints.solvers.breakout import (
    AssignmentProblem,
    PenaltySchedule,
    run_breakout_search,
)
from sparkkm.core.constraints.solvers.generalized_assignment import (
    GeneralizedAssignmentTuning,
    repair_assignment,
    solve_generalized_assignment,
)
from sparkkm.core.constraints.solvers.patterns import solve_by_patterns
from sparkkm.core.constraints.solvers.problem import ClusterBounds, TransportationProblem
from sparkkm.core.constraints.solvers.set_partitioning import (
    SetPartitioningTuning,
    solve_set_partitioning,
)
from sparkkm.core.constraints.solvers.transportation import (
    find_separating_prices,
    solve_transportation,
)
from sparkkm.core.tuning import Tuning
from tests.core.constraints.helpers import SEEDS, compute_optimal_cost, make_exact_fill

TUNING = Tuning()


def make_problem(costs, demands, lower, upper):
    """Return the problem with an arc to each cluster. `costs` are those of whole rows."""
    row_count, k = costs.shape
    demands = np.asarray(demands, float)
    unit_costs = costs / np.where(demands > 0, demands, 1)[:, None]
    bounds = ClusterBounds(np.full(k, lower, float), np.full(k, upper, float))
    clusters = np.tile(np.arange(k), (row_count, 1))
    return TransportationProblem(clusters, unit_costs, demands, bounds, cost_scale=1.0)


def make_random_problem(rng):
    """Return a problem with tied costs, missing arcs, zero demands and absent bounds."""
    row_count = rng.integers(5, 60)
    k = rng.integers(2, 9)
    demands = rng.choice([0, 0.3, 1, 1, 4], row_count)
    demands[0] = 1
    costs = rng.integers(rng.choice([3, 1000]), size=(row_count, k)).astype(float)
    costs[:, 1:][rng.random((row_count, k - 1)) < rng.choice([0, 0.5])] = np.inf
    mean_load = demands.sum() / k
    lower = np.where(rng.random(k) < 0.3, -np.inf, mean_load * rng.uniform(0.3, 1, k))
    upper = np.where(rng.random(k) < 0.2, np.inf, mean_load * rng.uniform(1, 1.5, k))
    return make_problem(costs, demands, lower, upper)


def solve_by_linprog(problem):
    """Return the minimum cost of a transportation problem, or None if it is infeasible."""
    row_count, k = problem.unit_costs.shape
    is_arc = problem.unit_costs.ravel() < np.inf
    row_matrix = sparse.kron(sparse.eye(row_count), np.ones((1, k)), "csr")[:, is_arc]
    load_matrix = sparse.kron(np.ones((1, row_count)), sparse.eye(k), "csr")[:, is_arc]
    signed_bounds = np.concatenate([problem.bounds.upper, -problem.bounds.lower])
    result = linprog(
        problem.unit_costs.ravel()[is_arc],
        A_ub=sparse.vstack([load_matrix, -load_matrix], "csr")[signed_bounds < np.inf],
        b_ub=signed_bounds[signed_bounds < np.inf],
        A_eq=row_matrix,
        b_eq=problem.demands,
    )
    return result.fun


def compute_plan_cost(problem, plan):
    flows = plan.fractions * problem.demands[:, None]
    return flows[flows > 0] @ problem.unit_costs[flows > 0]


def compute_dual_bound(problem, prices):
    """Return the lower bound on the cost that `prices` prove. Optimal prices attain the cost."""
    target_loads = problem.bounds.compute_target_loads(prices, np.zeros(problem.k))
    return problem.compute_scores(prices).min(axis=1) @ problem.demands - prices @ target_loads


def solve_relaxation(problem):
    return solve_transportation(problem, np.zeros(problem.k))


@given(seed=SEEDS)
def test_transportation_any_initial_prices_matches_linprog(seed):
    rng = np.random.default_rng(seed)
    for _ in range(10):
        problem = make_random_problem(rng)
        plan = solve_transportation(problem, rng.normal(0, rng.choice([0, 500]), problem.k))
        expected = solve_by_linprog(problem)
        assert bool(plan.violation) == (expected is None)
        if expected is None:
            continue
        assert plan.fractions.sum(axis=1) == pytest.approx(1)
        assert not problem.compute_violation(problem.demands @ plan.fractions)
        assert compute_plan_cost(problem, plan) == pytest.approx(expected, abs=1e-6)
        # Prices that should be 0 have rounding errors, which an infinite bound would amplify.
        prices = np.where(np.abs(plan.prices) < 1e-4, 0, plan.prices)
        assert compute_dual_bound(problem, prices) == pytest.approx(expected, rel=1e-5, abs=1e-3)


def test_transportation_many_rows_far_from_balance_matches_linprog():
    rows = np.random.default_rng(0).lognormal(size=(2000, 2))
    problem = make_problem(cdist(rows, rows[:4], "sqeuclidean"), np.ones(2000), 500, 500)
    plan = solve_relaxation(problem)
    assert not plan.is_split.any()
    assert compute_plan_cost(problem, plan) == pytest.approx(solve_by_linprog(problem))


def test_transportation_insufficient_capacity_reports_minimum_violation():
    problem = make_problem(np.random.default_rng(0).random((10, 3)), np.ones(10), -np.inf, 3)
    assert solve_relaxation(problem).violation == pytest.approx(1)


@pytest.mark.parametrize(("lower", "upper"), [(10, 10), (4, 13), (0, 12)])
def test_transportation_many_clusters_prices_attain_dual_optimum(lower, upper):
    rows = np.random.default_rng(0).random((400, 3))
    costs = cdist(rows, rows[:40] / 2, "sqeuclidean")
    problem = make_problem(costs, np.ones(400), lower, upper)
    optimum = solve_by_linprog(problem)
    assert costs.min(axis=1).sum() < 0.8 * optimum
    assert compute_dual_bound(problem, solve_relaxation(problem).prices) == pytest.approx(optimum)


def test_find_separating_prices_unique_optimum_gives_each_row_a_margin():
    problem = make_problem(np.random.default_rng(0).random((60, 5)), np.ones(60), 12, 12)
    plan = solve_relaxation(problem)
    prices = find_separating_prices(problem, plan.arc_indices, plan.prices, margin=1e-6)
    scores = problem.compute_scores(prices)
    assert (scores.argmin(axis=1) == plan.arc_indices).all()
    assert np.diff(np.sort(scores, axis=1))[:, 0].min() > 0.99e-6


def test_find_separating_prices_equal_rows_in_two_clusters_returns_none():
    problem = make_problem(np.ones((2, 2)), np.ones(2), 1, 1)
    assert find_separating_prices(problem, np.array([0, 1]), np.zeros(2), margin=1e-6) is None


def make_packing_problem(seed, row_count, k, slack):
    """Return a problem with integer demands and the fraction `slack` of spare capacity."""
    rng = np.random.default_rng(seed)
    rows = rng.normal(size=(row_count, 2))
    demands = rng.integers(1, 20, row_count)
    capacity = np.ceil(demands.sum() / k * (1 + slack))
    return make_problem(cdist(rows, rows[:k], "sqeuclidean"), demands, -np.inf, capacity)


def compute_assignment_cost(problem, arc_indices):
    """Assert that `arc_indices` satisfy the bounds, and return their cost."""
    loads = np.bincount(arc_indices, problem.demands, problem.k)
    assert (problem.bounds.lower <= loads).all()
    assert (loads <= problem.bounds.upper).all()
    return problem.get_unit_costs(arc_indices) @ problem.demands


def solve_by_milp(problem):
    costs = problem.unit_costs * problem.demands[:, None]
    return compute_optimal_cost(costs, problem.demands, *problem.bounds, integral=True)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("slack", [0, 0.1])
def test_generalized_assignment_exact_search_matches_milp(seed, slack):
    problem = make_packing_problem(seed, 20, 4, slack)
    arc_indices = solve_generalized_assignment(problem, solve_relaxation(problem), TUNING, "always")
    assert compute_assignment_cost(problem, arc_indices) == pytest.approx(solve_by_milp(problem))


@pytest.mark.parametrize("seed", range(4))
def test_generalized_assignment_heuristic_is_near_milp(seed):
    problem = make_packing_problem(seed, 60, 4, slack=0.05)
    arc_indices = solve_generalized_assignment(problem, solve_relaxation(problem), TUNING)
    assert compute_assignment_cost(problem, arc_indices) <= 1.02 * solve_by_milp(problem)


def test_generalized_assignment_failed_heuristic_falls_back_to_exact_search():
    problem = make_packing_problem(0, 20, 4, slack=0.1)
    plan = solve_relaxation(problem)
    tuning = Tuning((GeneralizedAssignmentTuning(repair_rows_per_cluster=()),))
    assert solve_generalized_assignment(problem, plan, tuning) is None
    arc_indices = solve_generalized_assignment(problem, plan, tuning, "on_failure")
    assert compute_assignment_cost(problem, arc_indices) == pytest.approx(solve_by_milp(problem))


def test_generalized_assignment_only_relaxation_feasible_returns_none():
    problem = make_problem(np.random.default_rng(0).random((3, 2)), [6, 6, 6], -np.inf, 10)
    plan = solve_relaxation(problem)
    assert not plan.violation
    assert solve_by_milp(problem) is None
    assert solve_generalized_assignment(problem, plan, TUNING, "always") is None


def test_repair_assignment_all_rows_in_one_cluster_becomes_feasible():
    problem = make_packing_problem(0, 40, 4, slack=0.05)
    arc_indices = repair_assignment(problem, np.zeros(40, np.int64), np.zeros(4), TUNING)
    assert compute_assignment_cost(problem, arc_indices) <= 1.1 * solve_by_milp(problem)


def run_breakout_round(costs, demands, lower, upper, labels, penalty_weight, is_changed):
    """Update `labels` and `is_changed` by one round of breakout search, and return the cost."""
    row_count, k = costs.shape
    clusters = np.tile(np.arange(k), (row_count, 1))
    bounds = np.full(k, lower, float), np.full(k, upper, float)
    problem = AssignmentProblem(clusters, costs, demands, *bounds, tolerance=1e-12)
    schedule = PenaltySchedule(max_rounds=1, growth_factor=2.0, max_cost=np.inf)
    penalty_weights = np.full(k, penalty_weight)
    return run_breakout_search(problem, labels, penalty_weights, is_changed, schedule)[1]


@given(seed=SEEDS)
def test_breakout_search_one_round_leaves_no_improving_shift_or_swap(seed):
    rng = np.random.default_rng(seed)
    row_count, k = 20, 5
    costs = rng.random((row_count, k))
    demands = rng.uniform(0.2, 2, row_count)
    lower = rng.choice([-np.inf, 0.95]) * demands.sum() / k
    upper = 1.05 * demands.sum() / k
    penalty_weight = rng.choice([0.1, 1, 10])

    def compute_penalized_cost(labels):
        loads = np.bincount(labels, demands, k)
        violation = np.abs(loads - loads.clip(lower, upper)).sum()
        return costs[np.arange(row_count), labels].sum() + penalty_weight * violation

    labels = rng.integers(k, size=row_count)
    is_changed = np.ones(k, bool)
    cost = run_breakout_round(costs, demands, lower, upper, labels, penalty_weight, is_changed)
    assert cost == pytest.approx(compute_penalized_cost(labels))
    shifts = [([row], [cluster]) for row, cluster in product(range(row_count), range(k))]
    swaps = [([a, b], labels[[b, a]]) for a, b in combinations(range(row_count), 2)]
    for rows, clusters in shifts + swaps:
        neighbor = labels.copy()
        neighbor[rows] = clusters
        assert compute_penalized_cost(neighbor) > cost - 1e-8


def test_breakout_search_spreads_only_from_changed_clusters():
    """Rows 0, 1 and 2 would gain by moving from cluster 0 to 1, from 2 to 1, and from 3 to 4."""
    costs = np.array([[1, 0, 9, 9, 9], [9, 0, 1, 9, 9], [9, 9, 9, 1, 0]], float)
    labels = np.array([0, 2, 3])
    is_changed = np.arange(5) == 0
    run_breakout_round(costs, np.ones(3), -np.inf, np.inf, labels, 1.0, is_changed)
    assert labels.tolist() == [1, 1, 3]
    assert is_changed.tolist() == [True, True, True, False, False]


@pytest.mark.parametrize(("seed", "slack"), [(0, 0), (1, 0), (2, 1)])
def test_solve_by_patterns_tight_capacity_matches_milp(seed, slack):
    rows, demands = make_exact_fill(seed, 5, 3, 40)
    problem = make_problem(cdist(rows, rows[:5], "sqeuclidean"), demands, -np.inf, 40 + slack)
    cost = compute_assignment_cost(problem, solve_by_patterns(problem, TUNING))
    assert cost == pytest.approx(solve_by_milp(problem))


@given(seed=SEEDS)
def test_set_partitioning_random_columns_matches_milp(seed):
    rng = np.random.default_rng(seed)
    for _ in range(5):
        incidence = rng.random((10, rng.integers(15, 80))) < 0.25
        incidence = incidence[:, incidence.any(axis=0)]
        costs = rng.uniform(1, 10, incidence.shape[1])
        constraints = (incidence.astype(float), 1, 1)
        expected = milp(costs, constraints=constraints, integrality=1, options={"mip_rel_gap": 0})
        columns = solve_set_partitioning(incidence, costs, SetPartitioningTuning())
        assert (columns is not None) == expected.success
        if expected.success:
            assert (incidence[:, columns].sum(axis=1) == 1).all()
            assert costs[columns].sum() == pytest.approx(expected.fun)


def test_set_partitioning_odd_cycle_returns_none():
    """The linear relaxation is feasible, with each of the three columns at one half."""
    incidence = ~np.eye(3, dtype=bool)
    assert solve_set_partitioning(incidence, np.ones(3), SetPartitioningTuning()) is None
