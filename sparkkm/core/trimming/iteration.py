"""Concentration steps on all rows: each pass trims the farthest rows and sums the others."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from sparkkm.core.algorithm import FitResult
from sparkkm.core.cluster_stats import Objective
from sparkkm.core.engine.coroutines import Coroutine, run_aggregator
from sparkkm.core.kernels.arrays import Floats
from sparkkm.core.kernels.center_updaters import CenterUpdater
from sparkkm.core.local_search.center_domains import CenterDomain, CenterSet
from sparkkm.core.local_search.full_data import FullDataOptimizer, IterationProgress
from sparkkm.core.tolerances import ROUNDING_TOLERANCE
from sparkkm.core.trimming.sample_objective import SampleObjective
from sparkkm.core.trimming.threshold import TrimAggregator, TrimStats, find_exact_threshold
from sparkkm.core.trimming.tuning import TrimmingTuning


class _TrimmedState(NamedTuple):
    """Centers, and the result of one pass at a threshold that was estimated on the sample."""

    centers: Floats
    objective: Objective
    updater: CenterUpdater
    stats: TrimStats
    # At the exact threshold, if the pass determined that.
    cost: float
    # The fraction of the sample to trim for the next pass's threshold.
    sample_trim_fraction: float

    @property
    def k(self) -> int:
        """The number of centers."""
        return len(self.centers)


@dataclass(frozen=True)
class TrimmedOptimizer(FullDataOptimizer[_TrimmedState, CenterSet]):
    """Updates centers from the untrimmed rows until the relative gain is at most `tolerance`.

    Attributes:
        sample_objective: The rows, the trim fraction and the cost.
        domain: The positions that centers may take.
        tolerance: A fraction of the cost.
    """

    sample_objective: SampleObjective
    domain: CenterDomain
    tolerance: float

    @property
    def _max_near_threshold_entries(self) -> int:
        return self.sample_objective.context.tuning.get(TrimmingTuning).max_near_threshold_entries

    def optimize_centers(self, centers: Floats, max_iter: int) -> Coroutine[FitResult]:
        """Iterate from `centers`, and return the result at the exact trim threshold."""
        trim_fraction = self.sample_objective.trim_fraction
        state = yield from self._trim_rows(self.domain.project_points(centers), trim_fraction)
        state, progress = yield from self.run_iterations(state, max_iter)
        stats = yield from find_exact_threshold(
            state.objective, trim_fraction, state.stats, self._max_near_threshold_entries
        )
        return FitResult(
            state.centers,
            stats.cluster_stats,
            [*progress.cost_history[:-1], stats.cluster_stats.total_cost],
            progress.iteration_count,
            progress.converged,
            outliers=stats.outliers,
        )

    def propose_update(
        self, state: _TrimmedState, progress: IterationProgress
    ) -> Coroutine[CenterSet | None]:
        """Return the centers of the kept rows, or None if they gain too little. No pass is run."""
        yield from ()
        stats = state.stats
        assert stats.center_sums is not None
        center_set, gain = self.domain.compute_centers_from_sums(
            state.updater, stats.center_sums, stats.kept.weights
        )
        if not self.sample_objective.cost_is_distance:
            gain *= self.sample_objective.context.measure.cost_factor
        # The centers from the sample get one update from all rows, however little it gains.
        is_update_required = gain and progress.iteration_count == 0 and progress.remaining_count > 0
        has_converged = gain <= max(self.tolerance, ROUNDING_TOLERANCE) * state.cost
        return None if has_converged and not is_update_required else center_set

    def apply_update(
        self, state: _TrimmedState, update: CenterSet, progress: IterationProgress
    ) -> Coroutine[_TrimmedState]:
        """Run a pass with the centers of `update`."""
        return self._trim_rows(update, state.sample_trim_fraction)

    def _trim_rows(
        self, center_set: CenterSet, sample_trim_fraction: float
    ) -> Coroutine[_TrimmedState]:
        """Run a pass at the threshold that trims `sample_trim_fraction` of the sample."""
        on_sample = self.sample_objective
        centers = center_set.centers
        objective = on_sample.create_objective(centers, sample_trim_fraction)
        updater = self.domain.create_updater(center_set, on_sample.select_inliers(centers))
        radius = on_sample.estimate_threshold_error(centers, objective.trim_threshold)
        aggregator = TrimAggregator(objective, self._max_near_threshold_entries, radius, updater)
        stats = yield from run_aggregator(aggregator)
        exact_stats = stats.correct_threshold(on_sample.trim_fraction)
        if exact_stats and not on_sample.context.sample.is_complete:
            # By chance the sample has too many or too few outliers. Correct the next threshold.
            rows = on_sample.context.distinct_rows
            exact_objective = replace(objective, trim_threshold=exact_stats.threshold)
            is_trimmed = ~exact_objective.find_inliers(rows)
            sample_trim_fraction = float(np.average(is_trimmed, weights=rows.weights))
        cost = (exact_stats or stats).kept.total_cost
        return _TrimmedState(centers, objective, updater, stats, cost, sample_trim_fraction)
