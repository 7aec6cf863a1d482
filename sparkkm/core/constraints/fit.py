"""Constrained k-means and k-medoids: a search on the sample, then price corrections on all rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from sparkkm.core.algorithm import Algorithm, FitResult
from sparkkm.core.assigners import TreeAssigner
from sparkkm.core.cluster_stats import ClusterStats
from sparkkm.core.constraints.assigner import ConstrainedAssigner
from sparkkm.core.constraints.boundary_solver import PassResult
from sparkkm.core.constraints.capacitated_centers import CapacitatedCenters
from sparkkm.core.constraints.demand_sample import draw_demand_sample
from sparkkm.core.constraints.load_aggregator import LoadAggregator
from sparkkm.core.constraints.price_correction import (
    FeasibleSolution,
    PriceCorrection,
    finalize_complete_search,
)
from sparkkm.core.constraints.problem import ConstrainedProblem, ConstraintSet
from sparkkm.core.constraints.problem_builder import ProblemBuilder
from sparkkm.core.constraints.search_run import SearchResult, SearchRun, SearchRunTuning
from sparkkm.core.constraints.state import ConstraintState
from sparkkm.core.cost_model import SECOND, estimate_constrained_search_ns
from sparkkm.core.data.sampling import Sample
from sparkkm.core.engine.coroutines import Coroutine, run_aggregator, run_concurrently
from sparkkm.core.fit_context import FitContext, log
from sparkkm.core.fitted_constraints import FittedConstraints
from sparkkm.core.kernels.arrays import Floats, Ints, pad_centers, sum_by_label
from sparkkm.core.kernels.block import Block
from sparkkm.core.kernels.hashing import to_unsigned_seed
from sparkkm.core.kmedoids.tuning import get_update_cost_tol
from sparkkm.core.local_search.center_domains import CenterSet
from sparkkm.core.local_search.multistart import count_parallel_initializations, run_multistart
from sparkkm.core.tolerances import COMPARISON_TOLERANCE, ROUNDING_TOLERANCE
from sparkkm.errors import InfeasibleError


@dataclass(frozen=True)
class ConstrainedFitTuning:
    """The budgets of a constrained fit, and how it chooses its initial centers."""

    # The budget of one run in seconds, enough for a few trials of each center: a base, a part for
    # each cluster, a bonus for small inputs, and a limit on their sum.
    base_budget_seconds: float = 0.9
    budget_seconds_per_cluster: float = 0.01
    small_input_bonus_seconds: float = 2.1
    max_budget_seconds: float = 6
    # The budget fraction of the unconstrained search, which only provides initial centers.
    initialization_budget_fraction: float = 0.1
    # The budget fraction of each search of `fit_each_k`, which only has to rank the values of k.
    sweep_budget_fraction: float = 0.3
    # The limit on the descent steps of a search.
    max_steps: int = 100
    # The constraints may be inactive if the initial centers violate them by at most this fraction
    # of the demand, plus the sampling error.
    max_inactive_violation: float = 0.02
    # Above this fraction, the initial centers are misleading, and a bisection replaces them.
    min_bisection_violation: float = 0.1
    # Up to this value of rows x k, only every other run replaces them.
    max_alternating_size: int = 5_000_000
    # A center update takes about two passes, so it must gain this many times the cost tolerance.
    update_tolerance_factor: int = 3
    # Above this k, the budget allows little more than a descent, which a second run would repeat.
    max_multistart_k: int = 1000


class ConstrainedAlgorithm(Algorithm):
    """Adds size or capacity constraints to `unconstrained`, which provides the initial centers."""

    def __init__(self, unconstrained: Algorithm, builder: ProblemBuilder) -> None:
        super().__init__(unconstrained.context, unconstrained.config)
        self.cost_is_distance = unconstrained.cost_is_distance
        self._unconstrained = unconstrained
        self._builder = builder
        self._tuning = self.context.tuning.get(ConstrainedFitTuning)

    @staticmethod
    def from_unconstrained(unconstrained: Algorithm) -> "ConstrainedAlgorithm":
        """Wrap k-means or k-medoids. It takes one pass, to sum demands and sample candidates."""
        return ConstrainedAlgorithm(unconstrained, ProblemBuilder.from_algorithm(unconstrained))

    def with_context(self, context: FitContext) -> Algorithm:
        """Return the same constrained algorithm, bound to `context`.

        Like `from_unconstrained`, this runs one pass, since the bounds depend on the total demand.
        """
        return self.from_unconstrained(self._unconstrained.with_context(context))

    def fit(self, k: int) -> Coroutine[FitResult]:
        """Cluster all rows into `k` clusters within the bounds, or raise InfeasibleError."""
        return self._fit_with_budget(self._builder.create_constraints(k), budget_fraction=1.0)

    def warm_start(
        self, centers: Floats, tree: TreeAssigner | None, k: int
    ) -> Coroutine[FitResult | None]:
        """Descend from previous `centers`. Return None if no feasible assignment is found."""
        constraints = self._builder.create_constraints(k)
        points = yield from self._unconstrained.adapt_previous_centers(centers, k)
        try:
            return (yield from self._fit_from(constraints, points, self.config.max_iter))
        except InfeasibleError:  # other centers may still have one
            return None

    def reuse_previous_result(
        self,
        previous_constraints: FittedConstraints | None,
        previous_stats: ClusterStats,
        centers: Floats,
        cluster_nodes: Ints,
    ) -> Coroutine[FitResult | None]:
        """Return the previous result if its rows were these and it satisfies the bounds.

        Many assignments of whole rows cost about the same, so a new search would move some rows
        for no gain.
        """
        context = self.context
        state = previous_constraints
        if state is None or previous_stats.sizes.sum() != context.dataset.row_count:
            return None
        assert isinstance(state, ConstraintState)
        cost = state.dual_solution.assignment_cost
        if state.reader != self._builder.reader:
            return None
        if cost.outlier_threshold != context.outlier_threshold:
            return None
        constraints = self._builder.create_constraints(len(centers))
        center_set = constraints.domain.project_points(centers)
        measure = context.dataset.pipeline.measure
        assigner = state.create_assigner(measure, center_set.centers, cluster_nodes)
        result = yield from self._evaluate_if_feasible(constraints, center_set, assigner)
        is_same = result and np.allclose(
            result.stats.costs, previous_stats.costs, rtol=COMPARISON_TOLERANCE, atol=0
        )
        return result if is_same else None

    def fit_each_k(self, ks: Sequence[int]) -> Coroutine[list[FitResult]]:
        """Return a result for each feasible value in `ks`, or raise InfeasibleError if none is."""
        outcomes = yield from run_concurrently([self._try_fit(k) for k in ks])
        results = [outcome for outcome in outcomes if isinstance(outcome, FitResult)]
        if not results:
            raise outcomes[-1]
        return results

    def recompute_stats(self, result: FitResult) -> Coroutine[FitResult]:
        """Return `result` with the same centers, and with prices and statistics for these rows."""
        constraints = self._builder.create_constraints(len(result.centers))
        repriced = yield from self._fit_from(constraints, result.centers, max_steps=0)
        return replace(repriced, iteration_count=result.iteration_count, converged=result.converged)

    def finalize_result(self, result: FitResult) -> Coroutine[FitResult]:
        """Return `result` with what the unconstrained algorithm adds, such as medoid ids."""
        return self._unconstrained.finalize_result(result)

    def _try_fit(self, k: int) -> Coroutine[FitResult | InfeasibleError]:
        """Return the fit for one k of a sweep, or the InfeasibleError that it raised."""
        try:
            constraints = self._builder.create_constraints(k)
            return (
                yield from self._fit_with_budget(constraints, self._tuning.sweep_budget_fraction)
            )
        except InfeasibleError as error:
            return error

    def _fit_with_budget(
        self, constraints: ConstraintSet, budget_fraction: float
    ) -> Coroutine[FitResult]:
        """Fit from an unconstrained initialization, with `budget_fraction` of the search budget."""
        k = constraints.bounds.k
        tuning = self._tuning
        points = yield from self._unconstrained.search_centers(
            k, tuning.initialization_budget_fraction
        )
        if not self.config.is_search_enabled:
            return (yield from self._fit_from(constraints, points, self.config.max_iter))
        # With forbidden pairs, only passes over all rows find medoids that every row can reach.
        has_forbidden_pairs = self.context.measure.metric.has_forbidden_pairs
        if has_forbidden_pairs or self._can_be_inactive(constraints, points):
            # Constraints that are inactive must not change the model.
            unconstrained_result = yield from self._unconstrained.fit(k)
            if result := (yield from self._accept_if_feasible(constraints, unconstrained_result)):
                return result
            points = unconstrained_result.centers
        return (yield from self._fit_from(constraints, points, tuning.max_steps, budget_fraction))

    def _can_be_inactive(self, constraints: ConstraintSet, points: Floats) -> bool:
        """Return whether a refined unconstrained fit from `points` might satisfy the bounds."""
        if self.config.constraints.balanced:
            return False
        context = self.context
        sampling_error = 0 if context.sample.is_complete else len(context.distinct_rows) ** -0.5
        max_violation = self._tuning.max_inactive_violation + sampling_error
        return self._estimate_violation(constraints, points) <= max_violation

    def _estimate_violation(self, constraints: ConstraintSet, points: Floats) -> float:
        """Return the fraction of the demand out of bounds if each row takes its nearest point."""
        rows = self.context.sample.rows
        center_set = constraints.domain.project_points(points)
        labels = self.context.create_assigner(center_set.centers).predict_labels(rows.values)
        loads = sum_by_label(labels, rows.demands, len(points))
        lower, upper = constraints.get_cluster_bounds(center_set)
        return float(np.abs(np.clip(loads, lower, upper) - loads).sum() / (loads.sum() or 1))

    def _accept_if_feasible(
        self, constraints: ConstraintSet, unconstrained_result: FitResult
    ) -> Coroutine[FitResult | None]:
        """Return `unconstrained_result` with zero prices if it satisfies the bounds, or None."""
        centers = unconstrained_result.centers
        k = constraints.bounds.k
        if len(centers) < k:
            return None
        center_set = constraints.domain.project_points(centers)
        if not np.array_equal(center_set.centers, centers):
            # Some medoids are not among the sampled candidates, so their capacities are unknown.
            if self.config.input.capacity_col:
                return None
            center_set = CenterSet(centers)
        problem = self._builder.create_problem(constraints, centers)
        assigner = problem.create_assigner(center_set, np.zeros(k))
        result = yield from self._evaluate_if_feasible(constraints, center_set, assigner)
        return result and replace(
            result,
            iteration_count=unconstrained_result.iteration_count,
            converged=unconstrained_result.converged,
        )

    def _evaluate_if_feasible(
        self, constraints: ConstraintSet, center_set: CenterSet, assigner: ConstrainedAssigner
    ) -> Coroutine[FitResult | None]:
        """Return the result of one pass with `assigner`, or None if its loads violate a bound."""
        load_stats = yield from run_aggregator(LoadAggregator(assigner))
        if not constraints.is_satisfied(load_stats.loads, center_set):
            return None
        last_pass = PassResult(center_set, assigner, load_stats)
        return self._create_result(constraints, FeasibleSolution(last_pass, 0, converged=True))

    def _fit_from(
        self, constraints: ConstraintSet, points: Floats, max_steps: int, budget_fraction: float = 0
    ) -> Coroutine[FitResult]:
        """Descend from `points` for at most `max_steps`, and with a budget search further."""
        points = pad_centers(points, constraints.bounds.k)
        problem = self._builder.create_problem(constraints, points)
        sample = self.context.sample
        if not sample.is_complete:
            sample = yield from draw_demand_sample(
                self.context, points, self.config.k, self._builder.totals, self.cost_is_distance
            )
        fit = self._fit_in_memory if sample.is_complete else self._fit_in_passes
        solution = yield from fit(problem, sample, points, max_steps, budget_fraction)
        return self._create_result(constraints, solution)

    def _fit_in_memory(
        self,
        problem: ConstrainedProblem,
        sample: Sample,
        points: Floats,
        max_steps: int,
        budget_fraction: float,
    ) -> Coroutine[FeasibleSolution]:
        """Fit an input whose rows are all in the sample."""
        groups = sample.rows.merge_must_link_groups()
        # The search uses exact costs. Overrides compensate for weights that the model cannot read.
        cost = problem.assignment_cost
        exact_cost = replace(cost, uses_row_weight_per_demand=True)
        ratios = exact_cost.compute_weights_per_demand(groups)
        # If all rows have the mean ratio, their arcs can be listed by a nearest-neighbor search.
        is_uniform = np.allclose(ratios, cost.mean_weight_per_demand, ROUNDING_TOLERANCE, atol=0)
        search_problem = problem if is_uniform else replace(problem, assignment_cost=exact_cost)
        result = yield from self._search_sample(
            search_problem, groups, True, points, max_steps, budget_fraction
        )
        return (yield from finalize_complete_search(problem, search_problem, groups, result))

    def _fit_in_passes(
        self,
        problem: ConstrainedProblem,
        sample: Sample,
        points: Floats,
        max_steps: int,
        budget_fraction: float,
    ) -> Coroutine[FeasibleSolution]:
        """Fit an input that is larger than the sample."""
        context = self.context
        groups = problem.scale_to_total_demand(sample.rows.merge_must_link_groups())
        result = yield from self._search_sample(
            problem, groups, False, points, max_steps, budget_fraction
        )
        correction = PriceCorrection(
            problem=problem,
            sample=sample,
            groups=groups,
            max_updates=min(max_steps, self.config.max_iter),
            cost_tolerance=self._tuning.update_tolerance_factor * get_update_cost_tol(self.config),
            seed=context.seed + 3,
            uses_id=self._builder.reader.uses_id,
        )
        return (yield from correction.run_passes(result.center_set, result.prices))

    def _search_sample(
        self,
        problem: ConstrainedProblem,
        groups: Block,
        is_complete: bool,
        points: Floats,
        max_steps: int,
        budget_fraction: float,
    ) -> Coroutine[SearchResult]:
        """Return the best of several runs on `groups` at the full budget, and otherwise one run."""
        context = self.context
        tuning = self._tuning
        k = len(points)
        budget_ns = budget_fraction * self._compute_budget_ns(len(groups), k)
        effort = context.tuning.effort
        run_count = self.config.restarts if budget_fraction == 1 else 1
        if budget_fraction == 1 and effort >= 1 and k <= tuning.max_multistart_k:
            run_count = count_parallel_initializations(context, run_count)
        # Otherwise the prices must move rows across many clusters, which is slow if k is large.
        needs_bisection = budget_fraction > 0 and (
            self._estimate_violation(problem.constraints, points) > tuning.min_bisection_violation
        )

        def create_task(index: int) -> Callable[[], SearchResult]:
            is_large = len(groups) * k > tuning.max_alternating_size
            bisect = needs_bisection and (is_large or index % 2 == 0)
            bisect &= not problem.measure.metric.has_forbidden_pairs  # it would ignore them
            seed = (to_unsigned_seed(context.seed), index)
            run = SearchRun(problem, groups, is_complete, max_steps, budget_ns, seed)
            return partial(run.run_search, points, bisect)

        estimated_ns = effort * min(budget_ns, estimate_constrained_search_ns(len(groups), k))
        result = yield from run_multistart(context, create_task, run_count, estimated_ns)
        log.info("search: k=%d under constraints, cost %.8g", k, result.cost * problem.cost_factor)
        return result

    def _compute_budget_ns(self, row_count: int, k: int) -> float:
        """Return the full budget of one run on `row_count` rows."""
        tuning = self._tuning
        seconds = tuning.base_budget_seconds + tuning.budget_seconds_per_cluster * k
        if row_count <= self.context.tuning.get(SearchRunTuning).max_small_rows:
            seconds += tuning.small_input_bonus_seconds
        return min(seconds, tuning.max_budget_seconds) * SECOND

    def _create_result(self, constraints: ConstraintSet, solution: FeasibleSolution) -> FitResult:
        """Convert `solution` to a result, with costs in the unit that users see."""
        center_set, assigner, load_stats = solution.last_pass
        cost_factor = 1 if self.cost_is_distance else assigner.measure.cost_factor
        stats = load_stats.stats.scale_costs(cost_factor)
        state = ConstraintState(
            reader=self._builder.reader,
            loads=load_stats.loads,
            capacities=constraints.get_cluster_bounds(center_set).upper,
            overridden_row_count=load_stats.overridden_row_count,
            dual_solution=assigner.dual_solution,
        )
        medoid_keys = None
        if center_set.candidate_indices is not None:
            assert isinstance(constraints.domain, CapacitatedCenters)
            medoid_keys = constraints.domain.candidates.group_keys[center_set.candidate_indices]
        return FitResult(
            centers=center_set.centers,
            stats=stats,
            cost_history=[stats.total_cost],
            iteration_count=solution.iteration_count,
            converged=solution.converged,
            constraints=state,
            medoid_keys=medoid_keys,
        )
