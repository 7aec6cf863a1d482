"""Iterated local search for means: split costly clusters, merge cheap pairs, keep improvements.

Moves come in shrinking batches, as in breathing k-means (Fritzke, 2020). Once the greedy choice of
one split and one merge fails, the choices become random, as in random swap (Fränti, 2018). Most of
those fail, so where a descent reads all rows, the moves stay greedy and only the splits are random.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from sparkkm.core.distances.measures import COSINE, CentroidMeasure
from sparkkm.core.fit_context import LocalDataset
from sparkkm.core.kernels.arrays import Bools, Floats, Ints, is_sparse, to_dense
from sparkkm.core.kernels.block import Block
from sparkkm.core.kmeans.hartigan.descent import Descent, DescentLimits, Solution
from sparkkm.core.kmeans.hartigan.relocation import Relocator
from sparkkm.core.kmeans.hartigan.shortlists import ShortlistDescent
from sparkkm.core.kmeans.hartigan.sparse import SparseDescent
from sparkkm.core.kmeans.hartigan.tiles import TiledDescent
from sparkkm.core.kmeans.search_plan import HARTIGAN_STREAM, SearchPlan
from sparkkm.core.local_search.iterated import run_iterated_local_search
from sparkkm.core.tolerances import COMPARISON_TOLERANCE

# A descent is precise enough if its rounding error is below this fraction of a typical row's cost.
_MAX_RELATIVE_ERROR = 1e-3


@dataclass(frozen=True)
class HartiganTuning:
    """The choice of descent, and the moves of the search."""

    # Dense rows use shortlists from this feature count on, unless rows x features x k is smaller.
    min_shortlist_features: int = 32
    min_shortlist_operations: float = 2e7
    # From this k on, a search by shortlists gets its initial centers from a coarser search.
    min_coarse_start_k: int = 64
    # The row count and the k of that search are divided by this.
    coarse_start_divisor: int = 4
    # Whatever the budget, splits and merges are repeated while they gain this fraction at once.
    major_gain: float = 0.01
    # The first batch of greedy moves, as a fraction of k.
    initial_batch_fraction: float = 1 / 4
    # A greedy merge may cost this many times what its split gains, as the descent recovers part.
    max_cost_ratio: float = 1.5
    # Annealed trials read all rows and have decreasing gains, so these bound the plan's
    # `max_no_improvement` from above and its `tolerance` from below. An `effort` above 1
    # multiplies the first and divides the second.
    annealed_max_no_improvement: int = 3
    annealed_tolerance: float = 5e-4
    # A random trial multiplies merge scores by log-normal noise with this standard deviation.
    noise: float = 1.0
    # It draws this many perturbations, and this fraction of them move two centers.
    screened_swaps: int = 10
    double_swap_probability: float = 0.2


def is_high_dimensional(dataset: LocalDataset) -> bool:
    """Return whether the rows have so many features that each cluster borders on most others."""
    feature_count: int = dataset.rows.values.shape[1]
    return feature_count >= dataset.tuning.get(HartiganTuning).min_shortlist_features


def prefers_shortlists(plan: SearchPlan) -> bool:
    """Return whether `plan` searches for means of dense rows, which `ShortlistDescent` suits.

    The rows must reach `min_shortlist_features`, and with k also `min_shortlist_operations`.
    """
    dataset = plan.dataset
    values = dataset.rows.values
    if is_sparse(values) or not dataset.measure.is_squared_euclidean:
        return False
    min_operations = dataset.tuning.get(HartiganTuning).min_shortlist_operations
    return is_high_dimensional(dataset) and bool(values.size * plan.k >= min_operations)


class HartiganResult(NamedTuple):
    """The non-empty clusters that a search found, in the units of its rows.

    Attributes:
        centers: Shape (clusters, features).
        costs: The sum of weighted reduced distances in each cluster.
        rows: The rows of the search, in the order of `labels`.
        is_precise: False if rounding errors may have decided the moves.
    """

    centers: Floats
    costs: Floats
    rows: Block
    labels: Ints
    is_precise: bool


class HartiganSearch:
    """One search of `plan`, whose measure must be squared Euclidean."""

    def __init__(self, plan: SearchPlan) -> None:
        self._plan = plan
        self._tuning = plan.dataset.tuning.get(HartiganTuning)
        self._rng = plan.create_generator(HARTIGAN_STREAM)
        # On the globe, clusters are too small for the curvature to matter.
        self._curvature = 1.0 if plan.dataset.measure == COSINE else 0.0
        self._descent = self._create_descent()
        self._relocator: Relocator | None = None
        self._solution: Solution | None = None
        self._initial_batch_size = int(plan.k * self._tuning.initial_batch_fraction)

    def refine_centers(self, centers: Floats) -> HartiganResult:
        """Split the clusters of `centers` until there are k, and search from there."""
        plan = self._plan
        is_k_large = plan.k >= self._tuning.min_coarse_start_k
        if len(centers) == 1 and self._descent.is_annealed and is_k_large:
            centers = self._search_coarse_centers(centers)
        solution = self._create_initial_solution(centers)
        if isinstance(self._descent, ShortlistDescent) and not self._is_precise(solution):
            del self._descent  # its copy of the rows is freed first
            self._descent = TiledDescent(plan.dataset.rows, self._curvature)
            solution = self._create_initial_solution(centers)
        descent = self._descent
        descent.spent_ns = 0
        if solution.clusters.sizes.all() and 1 < solution.k < len(descent.rows):
            solution = self._run_trials(solution)
        if plan.final_steps:
            tolerance = max(plan.final_tolerance, descent.min_final_tolerance)
            limits = DescentLimits(plan.final_steps, tolerance)
            descent.improve_solution(solution, np.ones(solution.k, bool), limits)
        self._solution = solution
        return self._create_result(solution)

    def compute_split_gains(self) -> Floats:
        """Return the decrease in cost from splitting each cluster of the last `refine_centers`."""
        assert self._solution is not None
        _, gains = self._create_relocator(self._solution).bisect_clusters()
        return self._descent.restore_costs(gains[self._solution.clusters.sizes > 0])

    def _create_descent(self) -> Descent:
        """Return the descent that is fastest for the shape of the rows."""
        rows = self._plan.dataset.rows
        if is_sparse(rows.values):
            return SparseDescent(rows, self._curvature)
        if prefers_shortlists(self._plan):
            descent = ShortlistDescent(rows, self._curvature, self._plan.k)
            if descent.is_representable:
                return descent
        return TiledDescent(rows, self._curvature)

    def _search_coarse_centers(self, centers: Floats) -> Floats:
        """Return the centers of a search without trials, on 1 / `coarse_start_divisor` of the rows.

        Its k is smaller by the same factor. That is faster than splitting the clusters of all rows,
        and gives better shortlists. The rows of a plan are shuffled, so the first are a sample.
        """
        plan = self._plan
        divisor = self._tuning.coarse_start_divisor
        rows = plan.dataset.rows
        coarse_plan = replace(
            plan,
            dataset=replace(plan.dataset, rows=rows.take(slice(math.ceil(len(rows) / divisor)))),
            k=plan.k // divisor,
            max_no_improvement=0,
            final_steps=0,
        )
        return HartiganSearch(coarse_plan).refine_centers(centers).centers

    def _create_initial_solution(self, centers: Floats) -> Solution:
        """Assign the rows to `centers`, make the profitable splits and merges, and descend."""
        descent = self._descent
        k = self._plan.k
        labels = np.zeros(len(descent.rows), np.int64)
        if len(centers) > 1:
            labels = descent.assign_rows(centers)
        solution, is_changed = self._relocate_while_profitable(descent.create_solution(labels, k))
        if not descent.is_annealed:
            is_changed[:] = True
        while True:
            # Annealing can raise the cost, so progress is also measured from before the descent.
            initial_cost = solution.cost
            descent.improve_solution(solution, is_changed, self._create_limits(np.inf))
            relocated, is_changed = self._relocate_while_profitable(solution)
            if not self._is_major_gain(min(solution.cost, initial_cost), relocated):
                return solution
            solution = relocated

    def _relocate_while_profitable(self, solution: Solution) -> tuple[Solution, Bools]:
        """Fill the empty clusters, and repeat the merges and splits that pay without a descent."""
        k = solution.k
        is_changed = np.zeros(k, bool)
        while k > 1:
            previous = solution
            previous_count = np.count_nonzero(previous.clusters.sizes)
            max_merges = k if 2 * previous_count >= k else 0
            solution, is_relocated = self._create_relocator(previous).relocate_greedily(
                0, max_merges, max_cost_ratio=1
            )
            if solution is previous:
                break
            is_changed |= is_relocated
            is_growing = previous_count < np.count_nonzero(solution.clusters.sizes) < k
            if not (is_growing or self._is_major_gain(previous.cost, solution)):
                break
        return solution, is_changed

    def _is_major_gain(self, previous_cost: float, solution: Solution) -> bool:
        return solution.cost < previous_cost * (1 - self._tuning.major_gain)

    def _run_trials(self, solution: Solution) -> Solution:
        """Return the best solution that trials from `solution` find within the plan's limits."""
        plan = self._plan
        max_no_improvement = plan.max_no_improvement
        tolerance = plan.tolerance
        batch_size = self._initial_batch_size
        if self._descent.is_annealed:
            effort = max(plan.dataset.tuning.effort, 1)
            annealed_limit = math.ceil(effort * self._tuning.annealed_max_no_improvement)
            max_no_improvement = min(max_no_improvement, annealed_limit)
            tolerance = max(tolerance, self._tuning.annealed_tolerance / effort)
            # `_perturb_solution` ignores its batch size. At 1, every failed trial counts.
            batch_size = 1
        return run_iterated_local_search(
            solution,
            self._run_trial,
            lambda: self._descent.spent_ns < plan.budget_ns,
            max_no_improvement=max_no_improvement,
            tolerance=tolerance,
            batch_size=batch_size,
        )

    def _run_trial(self, best: Solution, batch_size: int) -> Solution:
        """Return the result of a descent from a perturbation of `best`, if that is cheaper."""
        if self._relocator is None or self._relocator.solution is not best:
            self._relocator = self._create_relocator(best)
        limits = self._create_limits(best.cost)
        perturbation = self._perturb_solution(self._relocator, batch_size, limits)
        if perturbation is None:
            return best
        trial, is_changed = perturbation
        self._descent.improve_solution(trial, is_changed, limits)
        # A trial that only rounding makes cheaper must not replace `best`.
        return trial if trial.cost < best.cost * (1 - COMPARISON_TOLERANCE) else best

    def _perturb_solution(
        self, relocator: Relocator, batch_size: int, limits: DescentLimits
    ) -> tuple[Solution, Bools] | None:
        """Make a batch of greedy moves. Only `TiledDescent` uses `batch_size`: at 0, a random swap.

        Returns None if no swap of those drawn would reach the goal of `limits`.
        """
        tuning = self._tuning
        descent = self._descent
        if not isinstance(descent, TiledDescent):
            batch_size = max(self._initial_batch_size, 1)
        elif batch_size == 0:
            swaps = relocator.draw_swaps(
                tuning.screened_swaps, tuning.noise, tuning.double_swap_probability
            )
            index = descent.screen_swaps(relocator.solution, swaps, limits)
            return None if index is None else relocator.relocate_by_swaps(swaps[index])
        return relocator.relocate_greedily(1, batch_size, tuning.max_cost_ratio)

    def _create_relocator(self, solution: Solution) -> Relocator:
        return Relocator(self._descent, solution, self._plan.merge_rule, self._rng)

    def _create_limits(self, goal_cost: float) -> DescentLimits:
        return self._descent.create_trial_limits(self._plan.k, self._plan.tolerance, goal_cost)

    def _is_precise(self, solution: Solution) -> bool:
        """Return whether the descent's rounding is small beside the distances in `solution`."""
        error = self._descent.rounding_error
        if not error:
            return True
        distances = solution.squared_distances[solution.clusters.sizes[solution.labels] > 1]
        return len(distances) == 0 or error < _MAX_RELATIVE_ERROR * float(np.median(distances))

    def _create_result(self, solution: Solution) -> HartiganResult:
        """Drop the empty clusters of `solution`, and project its means onto any sphere."""
        descent = self._descent
        measure = self._plan.dataset.measure
        assert isinstance(measure, CentroidMeasure)
        means = descent.restore_means(solution)
        # A mean at the origin has no projection, and is replaced with an arbitrary row.
        fallbacks = to_dense(descent.rows.values[:1])
        is_used = solution.clusters.sizes > 0
        return HartiganResult(
            measure.project_means(means, fallbacks),
            descent.restore_costs(descent.compute_costs(solution.clusters)[is_used]),
            descent.rows,
            (np.cumsum(is_used) - 1)[solution.labels],
            self._is_precise(solution),
        )
