"""The full-data iterations of k-medoids: propose new medoids, and keep them if the cost falls.

An iteration takes two passes. One evaluates the candidates. The other measures the exact cost of
each resulting proposal, and selects the next candidates.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sparkkm.core.algorithm import FitResult
from sparkkm.core.cluster_stats import ClusterStats, ClusterStatsAggregator, Objective
from sparkkm.core.config import FitConfig
from sparkkm.core.engine.coroutines import Coroutine, run_aggregator, run_concurrently
from sparkkm.core.fit_context import FitContext
from sparkkm.core.kernels.arrays import Floats
from sparkkm.core.kmedoids.alternate import propose_best_members
from sparkkm.core.kmedoids.candidate_selection import (
    compute_centroids,
    has_exhaustive_candidates,
    select_candidates,
)
from sparkkm.core.kmedoids.search import MedoidSearch
from sparkkm.core.kmedoids.swap import propose_swaps
from sparkkm.core.kmedoids.tuning import KMedoidsTuning, scale_tolerance
from sparkkm.core.local_search.full_data import FullDataOptimizer, IterationProgress
from sparkkm.core.local_search.relocation import find_costliest_rows

# In the first this many iterations, any decrease in cost counts as progress. With an `effort` of
# at most 0.5, that holds only for the first.
_UNCONDITIONAL_ITERATIONS = 2


class MedoidState(NamedTuple):
    """Medoids, their exact statistics, and the candidates for the next iteration."""

    medoids: Floats
    stats: ClusterStats
    candidates: Floats
    # Whether the iteration that led here gained too little to justify another.
    has_converged: bool = False

    @property
    def k(self) -> int:
        """The number of medoids."""
        return len(self.medoids)

    @property
    def cost(self) -> float:
        """The cost over all rows."""
        return self.stats.total_cost


@dataclass(frozen=True)
class MedoidOptimizer(FullDataOptimizer[MedoidState, list[Floats]]):
    """Improves medoids on all rows. An update is a list of proposals, each a set of medoids.

    Attributes:
        context: The rows.
        config: Supplies `method`, `maxIter` and `fixedIds`, whose medoids come first.
        k: The requested number of medoids.
        concurrent_run_count: The number of fits that share each pass, and its memory.
    """

    context: FitContext
    config: FitConfig
    k: int
    concurrent_run_count: int

    def measure_proposals(
        self, proposals: list[Floats], round_number: int = 0
    ) -> Coroutine[MedoidState]:
        """Return the cheapest of the medoid sets `proposals`, with its statistics, from one pass.

        The same pass selects the next swap candidates, near the first of `proposals`.
        """
        context = self.context
        objectives = [
            Objective(context.create_assigner(medoids), cost_is_distance=True)
            for medoids in proposals
        ]
        measurements = [
            run_aggregator(ClusterStatsAggregator(objective)) for objective in objectives
        ]
        centroids = compute_centroids(context, proposals[0])
        selection = select_candidates(
            context, proposals[0], centroids, round_number, self.concurrent_run_count
        )
        *results, candidates = yield from run_concurrently([*measurements, selection])
        states = [
            MedoidState(medoids, stats, candidates)
            for medoids, (stats, _) in zip(proposals, results, strict=True)
        ]
        return min(states, key=lambda state: state.cost)

    def optimize_medoids(self, state: MedoidState) -> Coroutine[FitResult]:
        """Iterate from `state` until convergence or `maxIter`, and return the result."""
        state, progress = yield from self.run_iterations(state, self.config.max_iter)
        return FitResult(
            state.medoids,
            state.stats,
            progress.cost_history,
            progress.iteration_count,
            progress.converged,
        )

    def propose_update(
        self, state: MedoidState, progress: IterationProgress
    ) -> Coroutine[list[Floats] | None]:
        """Return new sets of medoids to evaluate, or None if no change promises a gain.

        The list is empty if no iteration remains.
        """
        if state.has_converged:
            return None
        if progress.remaining_count == 0:  # testing for convergence is not worth a pass
            return []
        if state.k < self.k and state.cost > 0:  # the sample had too few distinct rows
            return [self._add_farthest_candidates(state)]
        assigner = self.context.create_assigner(state.medoids)
        fixed_count = len(self.config.kmedoids.fixed_ids)
        is_alternating = self.config.kmedoids.method == "alternate"
        propose = propose_best_members if is_alternating else propose_swaps
        min_gain = self._compute_min_gain(state, progress)
        proposals = yield from propose(assigner, state.candidates, fixed_count, min_gain)
        if proposals and not is_alternating and has_exhaustive_candidates(self.context):
            # All rows are in memory, so one proposal can make every improving swap.
            search = MedoidSearch.from_context(self.context, fixed_count)
            proposals.insert(0, search.run_swap_search(state.medoids, budget_ns=0))
        return proposals or None

    def apply_update(
        self, state: MedoidState, update: list[Floats], progress: IterationProgress
    ) -> Coroutine[MedoidState | None]:
        """Return the state of the cheapest medoid set in `update`, if it beats `state`, or None."""
        best = yield from self.measure_proposals(update, progress.iteration_count + 1)
        gain = state.cost - best.cost
        if gain <= 0:
            return None
        return best._replace(has_converged=gain <= self._compute_min_gain(state, progress))

    def _compute_min_gain(self, state: MedoidState, progress: IterationProgress) -> float:
        """Return the decrease in cost at or below which the iterations have converged."""
        tuning = self.context.tuning
        unconditional_count = max(_UNCONDITIONAL_ITERATIONS * min(tuning.effort, 1), 1)
        is_early = progress.iteration_count < unconditional_count
        if is_early or state.k != self.k or has_exhaustive_candidates(self.context):
            return 0.0
        tolerance = tuning.get(KMedoidsTuning).swap_cost_tolerance
        return scale_tolerance(tolerance, tuning.effort) * state.cost

    def _add_farthest_candidates(self, state: MedoidState) -> Floats:
        """Return the medoids of `state`, extended toward k by the candidates farthest from them."""
        assigner = self.context.create_assigner(state.medoids)
        _, reduced_distances = assigner.assign_rows(state.candidates)
        count = min(self.k - state.k, int(np.count_nonzero(reduced_distances)))
        farthest = find_costliest_rows(reduced_distances, count)
        return np.concatenate([state.medoids, state.candidates[farthest]])
