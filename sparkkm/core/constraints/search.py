"""Local search for centers and prices, on rows in memory.

A descent alternates a transportation problem with a center update (Bradley, Bennett and Demiriz,
2000). An iterated local search then perturbs the centers, mostly by moving those with the lowest
removal loss to the rows with the highest scores.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from sparkkm.core.constraints.arcs import FlowSupport
from sparkkm.core.constraints.capacitated_centers import CapacitatedCenters
from sparkkm.core.constraints.column_generation import Relaxation
from sparkkm.core.constraints.problem import ConstrainedProblem
from sparkkm.core.cost_model import estimate_candidate_selection_ns, estimate_constrained_update_ns
from sparkkm.core.distances.center_statistics import MeanStatistic
from sparkkm.core.fit_context import ImportanceSamplingTuning
from sparkkm.core.kernels.arrays import Floats, Ints, compute_nnz_per_row, sum_by_label, to_dense
from sparkkm.core.kernels.block import Block
from sparkkm.core.kernels.random_sampling import draw_priority_sample, sample_indices
from sparkkm.core.local_search.center_domains import CenterSet, ContinuousCenters, LabeledRows
from sparkkm.core.local_search.iterated import run_iterated_local_search
from sparkkm.core.local_search.stopping import SearchTuning, has_stalled
from sparkkm.core.tolerances import MIN_DIVISOR


@dataclass(frozen=True)
class ConstrainedSearchTuning:
    """Parameters of `ConstrainedSearch`."""

    # A search starts on a subsample of at least this many rows.
    min_subsample_rows: int = 5000
    # The subsample is used only if all rows are at least this many times as many.
    min_subsample_ratio: float = 2.5
    # The fractions of the budget for the subsample and for all rows.
    subsample_budget_fraction: float = 0.6
    full_budget_fraction: float = 0.4
    # A trial is abandoned if this many more steps like the last would not beat the incumbent.
    # Descents are slow, because all cluster boundaries move at once.
    lookahead_steps: int = 6
    # A descent that has exceeded its budget moves each center this many times as far as to its
    # mean, except in this many final steps. From a factor of 2 on it would diverge.
    relaxation_factor: float = 1.7
    final_exact_steps: int = 2
    # The limit on the descent steps of a trial.
    max_trial_steps: int = 50
    # The first trials relocate one center in this many.
    initial_batch_divisor: int = 8
    # Randomized trials relocate up to about one center in this many.
    random_batch_divisor: int = 16
    # They may relocate this many more, so that a small k also gets several.
    extra_random_relocations: int = 2
    # The standard deviation of the log-normal noise on removal losses, in both kinds of trial.
    batch_noise: float = 0.1
    random_noise: float = 1.0
    # The probability that a randomized trial resamples all centers instead of relocating some.
    resampling_probability: float = 0.3
    # The range of the number of rows per cluster from which resampled centers are computed.
    resampled_rows_per_cluster: tuple[float, float] = (2, 20)


class RelaxedSolution(NamedTuple):
    """Centers with a fractional assignment. `labels` are the clusters of the largest fractions.

    The cost is infinite if the bounds are violated.
    """

    cost: float
    center_set: CenterSet
    prices: Floats
    labels: Ints
    relaxation: Relaxation


class DescentResult(NamedTuple):
    """The best solution of a descent, its number of steps, and whether it stopped improving."""

    solution: RelaxedSolution
    step_count: int
    converged: bool


@dataclass
class ConstrainedSearch:
    """A search that charges the estimated time of each operation to its budget.

    Attributes:
        problem: The objective and the constraints.
        rows: One row for each must-link group.
        rng: The source of randomness.
        remaining_budget_ns: The estimated CPU time that is left.
        tolerance: A relative improvement below this counts as none.
        extra_budget_ns: How far a descent that is not a trial may exceed the budget.
        reserved_step_count: How many more steps such descents may take, whatever the budget.
    """

    problem: ConstrainedProblem
    rows: Block
    rng: np.random.Generator
    remaining_budget_ns: float
    tolerance: float
    extra_budget_ns: float = 0
    reserved_step_count: int = 0

    def __post_init__(self) -> None:
        self._tuning = self.problem.tuning.get(ConstrainedSearchTuning)

    def create_subsample_search(self) -> "ConstrainedSearch | None":
        """Transfer most of the budget to a new search on a subsample, if there are enough rows."""
        tuning = self._tuning
        k = self.problem.bounds.k
        sampling = self.problem.tuning.get(ImportanceSamplingTuning)
        rows_per_cluster = sampling.sufficient_rows_per_cluster
        sample_size = max(tuning.min_subsample_rows, rows_per_cluster * k)
        is_small = len(self.rows) < tuning.min_subsample_ratio * sample_size
        if is_small or self.problem.measure.metric.has_forbidden_pairs:
            return None
        weights = self.rows.weights
        demands = self.rows.demands
        importances = weights / (weights.sum() or 1) + demands / (demands.sum() or 1) + MIN_DIVISOR
        subsample = draw_priority_sample(self.rows, sample_size, self.rng, importances)
        budget_ns = self.remaining_budget_ns * tuning.subsample_budget_fraction
        self.remaining_budget_ns *= tuning.full_budget_fraction
        rows = self.problem.scale_to_total_demand(subsample)
        tolerance = self.problem.tuning.get(SearchTuning).compute_tolerance(k, sample_size)
        return replace(
            self, rows=rows, remaining_budget_ns=budget_ns, tolerance=tolerance, extra_budget_ns=0
        )

    def assign_rows(
        self, center_set: CenterSet, prices: Floats, support: FlowSupport | None = None
    ) -> RelaxedSolution:
        """Return a fractional assignment to `center_set` within the bounds, with its cost.

        The solver starts from `prices` and `support`. With `support` it is faster, but considers
        only a few clusters for each row.
        """
        problem = self.problem
        relaxation = problem.solve_relaxation(
            self.rows, center_set, prices, support, exact=support is None
        )
        self.remaining_budget_ns -= relaxation.estimated_ns
        plan = relaxation.plan
        new_labels = relaxation.problem.get_labels(plan.arc_indices)
        if plan.violation:
            return RelaxedSolution(np.inf, center_set, prices, new_labels, relaxation)
        rows, arcs = np.nonzero(plan.fractions)
        reduced_distances = relaxation.reduced_distances[rows, arcs]
        costs = problem.assignment_cost.compute_costs(problem.measure, reduced_distances)
        cost = float((costs * plan.fractions[rows, arcs]) @ self.rows.weights[rows])
        return RelaxedSolution(cost, center_set, plan.prices, new_labels, relaxation)

    def run_descent(
        self,
        solution: RelaxedSolution,
        max_steps: int,
        tolerance: float,
        goal_cost: float = np.inf,
    ) -> DescentResult:
        """Alternate center updates and assignments, starting from `solution`.

        It stops when a step improves the cost by at most the fraction `tolerance`, or too little
        to reach `goal_cost` soon, or after `max_steps`, or when the budget is exhausted.
        """
        is_trial = goal_cost < np.inf
        lookahead_steps = self._tuning.lookahead_steps
        for step in range(max_steps):
            if not self._acquire_step(is_trial):
                return DescentResult(solution, step, converged=False)
            center_set = self._update_centers(solution, self.rows)
            if np.array_equal(center_set.centers, solution.center_set.centers):
                return DescentResult(solution, step, converged=True)
            if self._is_over_relaxed:
                center_set = self._extrapolate_centers(solution.center_set, center_set)
            previous = solution
            solution = self.assign_rows(center_set, previous.prices, previous.relaxation.support)
            if has_stalled(previous.cost, solution.cost, tolerance, goal_cost, lookahead_steps):
                best = solution if solution.cost < previous.cost else previous
                return DescentResult(best, step + 1, converged=True)
        return DescentResult(solution, max_steps, converged=False)

    def run_iterated_search(
        self, best: RelaxedSolution, max_no_improvement: int
    ) -> RelaxedSolution:
        """Perturb `best` and descend, until `max_no_improvement` trials in a row fail.

        The number of relocated centers halves after each failure. Once it is 0, the perturbations
        are randomized.
        """
        movable_count = len(best.prices) - self.problem.domain.fixed_count
        if not movable_count:
            return best
        return run_iterated_local_search(
            best,
            self._run_trial,
            lambda: self.remaining_budget_ns > 0,
            max_no_improvement=max_no_improvement,
            tolerance=self.tolerance,
            batch_size=max(movable_count // self._tuning.initial_batch_divisor, 1),
        )

    def _acquire_step(self, is_trial: bool) -> bool:
        """Return whether a descent may take another step, and deduct it from the reserved ones."""
        if is_trial:
            return self.remaining_budget_ns >= 0
        self.reserved_step_count -= 1
        return self.reserved_step_count >= 0 or self.remaining_budget_ns >= -self.extra_budget_ns

    @property
    def _is_over_relaxed(self) -> bool:
        """Whether only reserved steps are left, and enough of them to return to the centroids."""
        is_budget_exhausted = self.remaining_budget_ns < -self.extra_budget_ns
        return is_budget_exhausted and self.reserved_step_count >= self._tuning.final_exact_steps

    def _extrapolate_centers(self, previous: CenterSet, updated: CenterSet) -> CenterSet:
        """Move means beyond `updated`, since they drift in the same direction for many steps."""
        domain = self.problem.domain
        if not isinstance(domain, ContinuousCenters):
            return updated
        statistic = domain.measure.center_statistic
        if not isinstance(statistic, MeanStatistic):
            return updated
        shifts = self._tuning.relaxation_factor * (updated.centers - previous.centers)
        return CenterSet(statistic.project_means(previous.centers + shifts, updated.centers))

    def _run_trial(self, incumbent: RelaxedSolution, batch_size: int) -> RelaxedSolution:
        """Perturb `incumbent` and descend. Return `incumbent` if the new centers lack capacity."""
        center_set, prices = self._perturb_solution(incumbent, batch_size)
        if not self.problem.constraints.has_sufficient_capacity(center_set):
            return incumbent
        trial = self.assign_rows(center_set, prices, incumbent.relaxation.support)
        max_steps = self._tuning.max_trial_steps
        return self.run_descent(trial, max_steps, self.tolerance, incumbent.cost).solution

    def _perturb_solution(
        self, solution: RelaxedSolution, batch_size: int
    ) -> tuple[CenterSet, Floats]:
        """Relocate `batch_size` centers, or a random number if it is 0. Also return prices."""
        tuning = self._tuning
        if batch_size:
            return self._relocate_centers(solution, batch_size, tuning.batch_noise)
        if self.rng.random() < tuning.resampling_probability:
            return self._resample_centers(solution), solution.prices
        movable_count = len(solution.prices) - self.problem.domain.fixed_count
        max_count = movable_count // tuning.random_batch_divisor + tuning.extra_random_relocations
        count = int(self.rng.integers(1, max_count + 1))
        return self._relocate_centers(solution, min(count, movable_count), tuning.random_noise)

    def _update_centers(self, solution: RelaxedSolution, rows: Block) -> CenterSet:
        """Return the best centers for `rows` under the labels of `solution`.

        The center of an empty cluster moves to a random row with a high score.
        """
        domain = self.problem.domain
        k = len(solution.prices)
        nnz_per_row = compute_nnz_per_row(rows.values)
        self.remaining_budget_ns -= estimate_constrained_update_ns(len(rows), nnz_per_row)
        if isinstance(domain, CapacitatedCenters):
            self.remaining_budget_ns -= estimate_candidate_selection_ns(
                len(rows), nnz_per_row, k, len(domain.candidates)
            )
        members = LabeledRows(rows, solution.labels, solution.prices)
        center_set = domain.update_centers(solution.center_set, members)
        empty_clusters = np.flatnonzero(np.bincount(solution.labels, minlength=k) == 0)
        empty_clusters = empty_clusters[empty_clusters >= domain.fixed_count]
        if not len(empty_clusters):
            return center_set
        sampled = sample_indices(self.rng, _compute_row_scores(solution), len(empty_clusters))
        points = to_dense(rows.values[sampled])
        relocated = domain.relocate_centers(center_set, empty_clusters[: len(sampled)], points)
        if self.problem.constraints.has_sufficient_capacity(relocated):
            return relocated
        return center_set

    def _resample_centers(self, solution: RelaxedSolution) -> CenterSet:
        """Return the centers of a few randomly weighted rows of each cluster."""
        row_count = len(self.rows)
        rows_per_cluster = self.rng.uniform(*self._tuning.resampled_rows_per_cluster)
        probability = rows_per_cluster * len(solution.prices) / row_count
        factors = self.rng.exponential(size=row_count)
        factors *= self.rng.random(row_count) < probability
        rows = replace(self.rows, row_weights=self.rows.row_weights * factors)
        return self._update_centers(solution, rows)

    def _relocate_centers(
        self, solution: RelaxedSolution, count: int, noise: float
    ) -> tuple[CenterSet, Floats]:
        """Move the `count` centers of lowest removal loss to random rows with high scores.

        `noise` is the standard deviation of a log-normal factor on the losses. Returns the centers,
        and prices in which each moved center has the price of its row's cluster.
        """
        domain = self.problem.domain
        k = len(solution.prices)
        losses = _compute_removal_losses(solution) * np.exp(noise * self.rng.standard_normal(k))
        sampled = sample_indices(self.rng, _compute_row_scores(solution), count)
        ranking = domain.fixed_count + np.argsort(losses[domain.fixed_count :], kind="stable")
        clusters = ranking[: len(sampled)]
        prices = solution.prices.copy()
        prices[clusters] = solution.prices[solution.labels[sampled]]
        points = to_dense(self.rows.values[sampled])
        return domain.relocate_centers(solution.center_set, clusters, points), prices


def _compute_removal_losses(solution: RelaxedSolution) -> Floats:
    """Return how much more each cluster's rows would pay without it, not counting its own price."""
    problem, _, plan, _ = solution.relaxation
    is_current = problem.clusters == solution.labels[:, None]
    scores = problem.compute_scores(solution.prices)
    second_scores = np.where(is_current, np.inf, scores).min(axis=1)
    increases = second_scores - solution.prices.min() - problem.get_unit_costs(plan.arc_indices)
    row_losses = np.where(second_scores < np.inf, increases, 0) * problem.demands
    return sum_by_label(solution.labels, row_losses, len(solution.prices))


def _compute_row_scores(solution: RelaxedSolution) -> Floats:
    """Return what each row pays for its whole demand: its cost, plus its price above the lowest."""
    problem, _, plan, _ = solution.relaxation
    price_offsets = solution.prices - solution.prices.min()
    scores = problem.get_unit_costs(plan.arc_indices) + price_offsets[solution.labels]
    return np.asarray(np.maximum(scores, 0) * problem.demands)
