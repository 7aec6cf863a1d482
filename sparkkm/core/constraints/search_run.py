"""One run of the constrained search, from its initial centers to its result. Each is a task."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy

from sparkkm.core.assigners import NearestCenterAssigner
from sparkkm.core.constraints.arcs import FlowSupport
from sparkkm.core.constraints.bisection import Bisection, compute_quotas
from sparkkm.core.constraints.capacitated_centers import CapacitatedCenters
from sparkkm.core.constraints.column_generation import (
    ColumnGenerationTuning,
    create_transportation_problem,
    round_to_labels,
)
from sparkkm.core.constraints.neighborhood_search import NeighborhoodSearch, NeighborhoodTuning
from sparkkm.core.constraints.problem import ConstrainedProblem
from sparkkm.core.constraints.search import ConstrainedSearch, DescentResult, RelaxedSolution
from sparkkm.core.constraints.solvers.generalized_assignment import repair_assignment
from sparkkm.core.kernels.arrays import Floats, Ints, sum_by_label
from sparkkm.core.kernels.block import Block
from sparkkm.core.kernels.pairwise import ReferencePoints
from sparkkm.core.local_search.center_domains import CenterSet, LabeledRows
from sparkkm.core.local_search.stopping import SearchTuning


@dataclass(frozen=True)
class SearchRunTuning:
    """The phases of a `SearchRun`, and when each stops."""

    # A complete input of at most this many rows is small, and is searched more thoroughly.
    max_small_rows: int = 6144
    # For a small input: the relative improvement that counts as none.
    small_tolerance: float = 1e-5
    # For a small input: the failed trials that end the search, as a base plus some per cluster.
    small_max_no_improvement: int = 30
    small_max_no_improvement_per_cluster: int = 10
    # The fraction of those under size constraints, where most trials return to the same minimum.
    size_constraint_trial_fraction: float = 0.3
    # The failed trials that end the search of a larger input, and the factor for its subsample.
    max_no_improvement: int = 16
    subsample_trial_factor: int = 2
    # The limit on descent steps before the iterated search.
    max_initial_steps: int = 30
    # The final descent uses this fraction of the search's tolerance.
    final_tolerance_fraction: float = 0.25
    # Descents that are not trials may exceed the budget by this fraction of it.
    extra_budget_fraction: float = 0.25
    # They may take this many steps in any case, as a base plus some per unit of effort. With
    # thousands of clusters, the budget would allow only a few.
    min_reserved_steps: int = 4
    reserved_steps_per_effort: int = 16
    # If a neighborhood search follows, the iterated search gets this fraction of the budget.
    budget_fraction_before_neighborhoods: float = 0.25
    # The relative improvement below which centers stop adapting to the rounded assignment of a
    # small input. A larger one uses the tolerance of its search.
    rounding_tolerance: float = 1e-6


class SearchResult(NamedTuple):
    """The outcome of a run. The cost is infinite if it found no feasible assignment."""

    cost: float
    center_set: CenterSet
    prices: Floats
    labels: Ints
    # Of the final descent.
    step_count: int = 0
    converged: bool = False


@dataclass(frozen=True)
class SearchRun:
    """The inputs of one run.

    Attributes:
        problem: The objective and the constraints.
        rows: One row for each must-link group.
        is_complete: Whether `rows` are all rows. Then none may be split in the result.
        max_steps: The limit on the center updates of the final descent.
        budget_ns: The estimated CPU time for the search at an effort of 1. With 0, the run is a
            single descent to convergence.
        seed: The seed of the run's random generator.
    """

    problem: ConstrainedProblem
    rows: Block
    is_complete: bool
    max_steps: int
    budget_ns: float
    seed: tuple[int, ...]

    @property
    def _tuning(self) -> SearchRunTuning:
        return self.problem.tuning.get(SearchRunTuning)

    def run_search(self, points: Floats, bisect: bool) -> SearchResult:
        """Search from centers near `points`, or if `bisect`, from a bisection of the rows."""
        rng = np.random.default_rng(self.seed)
        solution, step_count, converged = self._search_relaxation(points, bisect, rng)
        if not self.is_complete:
            return SearchResult(
                solution.cost, solution.center_set, solution.prices, solution.labels
            )
        result = self._round_solution(solution)
        if self._uses_neighborhood_search:
            result = self._search_neighborhoods(result, rng)
        return result._replace(step_count=step_count, converged=converged)

    def _create_initial_solution(
        self, search: ConstrainedSearch, points: Floats, bisect: bool
    ) -> RelaxedSolution:
        """Assign the rows of `search` to centers near `points`, or to those of a bisection.

        A bisection takes from `points` only the density of the centers, and the fixed ones.
        """
        problem = self.problem
        domain = problem.domain
        rows = search.rows
        center_set = domain.project_points(points)
        prices = np.zeros(len(points))
        if not (bisect and rows.demands.any()):
            return search.assign_rows(center_set, prices)
        labels = NearestCenterAssigner(problem.measure, points).predict_labels(rows.values)
        bounds = problem.constraints.get_cluster_bounds(center_set)
        quotas = compute_quotas(rows.demands, labels, bounds)
        centers, support = Bisection(problem, rows, search.rng).create_clusters(quotas)
        order = self._match_fixed_centers(points[: domain.fixed_count], centers)
        support = support._replace(clusters=np.argsort(order)[support.clusters])
        return search.assign_rows(domain.project_points(centers[order]), prices, support)

    def _match_fixed_centers(self, fixed_centers: Floats, centers: Floats) -> Ints:
        """Return a permutation of `centers` that starts with one near each of `fixed_centers`."""
        clusters = np.arange(len(centers))
        if not len(fixed_centers):
            return clusters
        measure = self.problem.measure.proximity_measure
        table = measure.compute_reduced_distances(fixed_centers, ReferencePoints(centers))
        _, matched = scipy.optimize.linear_sum_assignment(table)
        return np.append(matched, np.delete(clusters, matched))

    def _search_relaxation(
        self, points: Floats, bisect: bool, rng: np.random.Generator
    ) -> DescentResult:
        """Optimize centers and prices from `points`, allowing rows to be split."""
        tuning = self._tuning
        k = len(points)
        if self._is_small:
            tolerance = tuning.small_tolerance
            final_tolerance = 0.0
            max_no_improvement = self._count_small_trials(k)
        else:
            tolerance = self._sample_tolerance
            final_tolerance = tolerance * tuning.final_tolerance_fraction
            max_no_improvement = tuning.max_no_improvement
        search = self._create_search(rng, tolerance)
        max_no_improvement = math.ceil(max_no_improvement * self.problem.tuning.effort)
        if self.budget_ns and (subsample_search := search.create_subsample_search()):
            solution = self._create_initial_solution(subsample_search, points, bisect)
            solution, _, _ = subsample_search.run_descent(
                solution, self.max_steps, subsample_search.tolerance
            )
            _, center_set, prices, _, _ = subsample_search.run_iterated_search(
                solution, tuning.subsample_trial_factor * max_no_improvement
            )
            solution = search.assign_rows(center_set, prices)
        else:
            solution = self._create_initial_solution(search, points, bisect)
        if self.budget_ns:
            solution, _, _ = search.run_descent(solution, tuning.max_initial_steps, tolerance)
            solution = search.run_iterated_search(solution, max_no_improvement)
        return search.run_descent(solution, self.max_steps, final_tolerance)

    def _count_small_trials(self, k: int) -> int:
        """Return the number of failed trials in a row that end the search of a small input."""
        tuning = self._tuning
        count = tuning.small_max_no_improvement + tuning.small_max_no_improvement_per_cluster * k
        if self.problem.bounds.is_row_count:
            return round(count * tuning.size_constraint_trial_fraction)
        return count

    def _create_search(self, rng: np.random.Generator, tolerance: float) -> ConstrainedSearch:
        """Return a constrained search on this run's rows, within this run's time budget.

        `tolerance` is the relative gain in cost below which it stops iterating. With a budget of 0
        it makes no perturbations, and iterates until that tolerance is met.
        """
        tuning = self._tuning
        effort = self.problem.tuning.effort
        budget_ns = effort * self.budget_ns
        extra_budget_ns = max(effort, 1) * self.budget_ns * tuning.extra_budget_fraction or np.inf
        if self._uses_neighborhood_search:
            budget_ns *= tuning.budget_fraction_before_neighborhoods
        step_count = tuning.min_reserved_steps + round(effort * tuning.reserved_steps_per_effort)
        return ConstrainedSearch(
            self.problem, self.rows, rng, budget_ns, tolerance, extra_budget_ns, step_count
        )

    @property
    def _sample_tolerance(self) -> float:
        """The relative improvement that counts as none, unless the input is small."""
        tuning = self.problem.tuning.get(SearchTuning)
        return tuning.compute_tolerance(self.problem.bounds.k, len(self.rows))

    @property
    def _is_small(self) -> bool:
        """Whether the rows are a complete input that is small enough for a thorough search."""
        return self.is_complete and len(self.rows) <= self._tuning.max_small_rows

    @property
    def _uses_neighborhood_search(self) -> bool:
        """Whether to re-optimize groups of nearby clusters after rounding to whole rows.

        That is for medoids with few rows each and unequal demands, if all rows are in memory and
        there is a budget.
        """
        if not (self.is_complete and self.budget_ns * self.problem.tuning.effort > 0):
            return False
        max_rows_per_cluster = self.problem.tuning.get(NeighborhoodTuning).max_rows_per_cluster
        return bool(
            isinstance(self.problem.domain, CapacitatedCenters)
            and len(self.rows) <= max_rows_per_cluster * self.problem.bounds.k
            and np.ptp(self.rows.demands) > 0  # rows with equal demands are never split
        )

    def _search_neighborhoods(self, result: SearchResult, rng: np.random.Generator) -> SearchResult:
        """Improve the medoids and labels of `result` by large neighborhood search."""
        domain = self.problem.domain
        candidate_indices = result.center_set.candidate_indices
        assert isinstance(domain, CapacitatedCenters)
        assert candidate_indices is not None
        tuning = self.problem.tuning.get(NeighborhoodTuning)
        search = NeighborhoodSearch(
            domain, self.rows, candidate_indices, result.labels, rng, tuning
        )
        budget_ns = self.problem.tuning.effort * self.budget_ns
        search.run_search(tuning.scale_budget(budget_ns, len(self.rows)))
        center_set = domain.get_center_set(search.medoids)
        return self._evaluate_labels(center_set, result.prices, search.labels)

    def _round_solution(self, solution: RelaxedSolution) -> SearchResult:
        """Assign each row to a single cluster, and adapt the centers while that lowers the cost."""
        problem = self.problem
        center_set = solution.center_set
        relaxation = problem.solve_relaxation(
            self.rows, center_set, solution.prices, solution.relaxation.support, exact=True
        )
        prices = solution.prices if relaxation.plan.violation else relaxation.plan.prices
        assigner = problem.create_assigner(center_set, prices)
        labels = round_to_labels(assigner, self.rows, relaxation, problem.tuning)
        if labels is None:
            return SearchResult(np.inf, center_set, prices, solution.labels)
        result = self._evaluate_labels(center_set, prices, labels)
        tolerance = self._tuning.rounding_tolerance if self._is_small else self._sample_tolerance
        for _ in range(self.max_steps if relaxation.plan.is_split.any() else 0):
            updated = self._update_and_repair(result)
            if updated is None or updated.cost >= result.cost * (1 - tolerance):
                break
            result = updated
        return result

    def _update_and_repair(self, result: SearchResult) -> SearchResult | None:
        """Update the centers of `result` and repair its labels. Return None if the repair fails."""
        problem = self.problem
        rows = self.rows
        members = LabeledRows(rows, result.labels, result.prices)
        center_set = problem.domain.update_centers(result.center_set, members)
        assigner = problem.create_assigner(center_set, result.prices)
        arcs_per_row = problem.tuning.get(ColumnGenerationTuning).initial_arcs
        arcs = assigner.find_cheapest_arcs(rows, arcs_per_row)
        arcs = assigner.add_support_arcs(rows, arcs, FlowSupport.from_labels(result.labels))
        bounds = problem.constraints.get_cluster_bounds(center_set)
        transportation = create_transportation_problem(assigner, arcs, rows.demands, bounds)
        arc_indices = repair_assignment(
            transportation,
            transportation.find_arc_indices(result.labels),
            result.prices,
            problem.tuning,
        )
        if arc_indices is None:
            return None
        labels = transportation.get_labels(arc_indices)
        return self._evaluate_labels(center_set, result.prices, labels)

    def _evaluate_labels(self, center_set: CenterSet, prices: Floats, labels: Ints) -> SearchResult:
        """Return the solution with `labels` and its cost, which is infinite if a bound fails.

        Each row of demand 0 is first moved to its nearest center.
        """
        problem = self.problem
        rows = self.rows
        if len(unconstrained := np.flatnonzero(rows.demands == 0)):
            nearest = NearestCenterAssigner(problem.measure, center_set.centers)
            labels = labels.copy()
            labels[unconstrained] = nearest.predict_labels(rows.values[unconstrained])
        loads = sum_by_label(labels, rows.demands, len(prices))
        if problem.bounds.is_row_count:
            loads = np.rint(loads)
        if not problem.constraints.is_satisfied(loads, center_set):
            return SearchResult(np.inf, center_set, prices, labels)
        arcs = problem.create_assigner(center_set, prices).compute_arcs(rows, labels)
        costs = problem.assignment_cost.compute_costs(problem.measure, arcs.reduced_distances[:, 0])
        return SearchResult(float(costs @ rows.weights), center_set, prices, labels)
