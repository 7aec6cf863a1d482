"""Lloyd's algorithm (Lloyd, 1982): assign all rows in a pass, update the centers, and repeat."""

from dataclasses import dataclass, replace

import numpy as np

from sparkkm.core.algorithm import FitResult
from sparkkm.core.assigners import NearestCenterAssigner
from sparkkm.core.data.sampling import SamplingTuning
from sparkkm.core.engine.coroutines import Coroutine, run_aggregator
from sparkkm.core.fit_context import FitContext
from sparkkm.core.kernels.arrays import Floats
from sparkkm.core.kmeans.aggregator import BoundaryRequest, LloydAggregator
from sparkkm.core.kmeans.boundary import (
    BoundaryTuning,
    compute_step_limit,
    create_boundary_request,
    submit_boundary_steps,
)
from sparkkm.core.kmeans.relocation import (
    FinalRelocationTuning,
    relocate_empty_clusters,
    try_final_relocation,
)
from sparkkm.core.kmeans.update import CenterUpdate, LloydPass, compute_center_shifts
from sparkkm.core.local_search.full_data import FullDataOptimizer, IterationProgress
from sparkkm.core.tolerances import MIN_DIVISOR


@dataclass(frozen=True)
class StoppingCriteria:
    """The Params that end Lloyd's algorithm.

    Attributes:
        max_iter: The maximum number of center updates.
        tol: The fit has converged once no center moves farther than this.
        is_tol_relative: Whether `tol` is a fraction of the rows' typical distance to their centers.
        cost_tol: The fit has converged once an update gains less than this fraction of the cost.
    """

    max_iter: int
    tol: float
    is_tol_relative: bool
    cost_tol: float


@dataclass(frozen=True)
class LloydState:
    """The state of Lloyd's algorithm after a pass.

    Attributes:
        context: Has the latest sample, from which medians and modes are chosen.
        last_pass: The current centers, and the assignment of all rows to them.
        max_shift: The largest reduced distance that a center moved in the update before that pass.
        is_final: Whether only the centers and statistics are current, so that the fit must end.
    """

    context: FitContext
    last_pass: LloydPass
    max_shift: float = np.inf
    is_final: bool = False

    @property
    def k(self) -> int:
        """The number of centers."""
        return self.last_pass.assigner.k

    @property
    def cost(self) -> float:
        """The total cost of all rows."""
        return self.last_pass.cost


@dataclass(frozen=True)
class Lloyd(FullDataOptimizer[LloydState, CenterUpdate]):
    """The standard algorithm, step for step, though some steps read only the boundary rows.

    Attributes:
        concurrent_run_count: The number of fits that share each pass, and the driver's memory.
    """

    context: FitContext
    stopping: StoppingCriteria
    concurrent_run_count: int = 1

    def fit(
        self, centers: Floats, iteration_count: int = 0, is_from_sample: bool = True
    ) -> Coroutine[FitResult]:
        """Iterate from `centers`, which have had `iteration_count` updates already."""
        first_pass = yield from self.run_first_pass(centers, is_from_sample)
        return (yield from self.continue_fit(first_pass, iteration_count))

    def run_first_pass(self, centers: Floats, is_from_sample: bool = True) -> Coroutine[LloydPass]:
        """Assign all rows to the initial `centers`, which a search of all rows may have found."""
        context = self.context
        # Centers that were fitted to a sample are off by about k / rows of the cost.
        default_rows = context.tuning.get(SamplingTuning).default_rows
        sample_rows = min(len(context.distinct_rows), default_rows)
        expected_gain = len(centers) / sample_rows if is_from_sample else 0
        request = self._plan_boundary_request(centers, 0, expected_gain, max_shift=np.inf)
        return _run_pass(context, context.create_assigner(centers), request)

    def continue_fit(self, first_pass: LloydPass, iteration_count: int = 0) -> Coroutine[FitResult]:
        """Iterate from the result of `run_first_pass` until a stopping criterion is met."""
        max_iter = self.stopping.max_iter
        state = LloydState(self.context, first_pass)
        if iteration_count < max_iter:
            state = yield from _resample_if_undersampled(state)
        state, progress = yield from self.run_iterations(state, max_iter, iteration_count)
        return FitResult(
            state.last_pass.assigner.centers,
            state.last_pass.assignment.stats.scale_costs(self.context.measure.cost_factor),
            progress.cost_history,
            progress.iteration_count,
            progress.converged,
        )

    def run_single_step(self, assigner: NearestCenterAssigner) -> Coroutine[Floats]:
        """Return the centers after one step under `assigner`, which may be approximate."""
        last_pass = yield from _run_pass(self.context, assigner, None)
        return last_pass.compute_update().centers

    def propose_update(
        self, state: LloydState, progress: IterationProgress
    ) -> Coroutine[CenterUpdate | None]:
        """Return the next centers, or None if they are unchanged or a tolerance is met."""
        last_pass = state.last_pass
        if last_pass.has_empty_clusters:
            update = relocate_empty_clusters(last_pass)
        elif last_pass.assignment.boundary_rows is not None:
            update = yield from self._run_boundary_steps(last_pass, progress.remaining_count)
        else:
            update = last_pass.compute_update()
        if np.array_equal(update.centers, last_pass.assigner.centers):
            return None
        return None if self._is_within_tolerance(state, progress, update) else update

    def apply_update(
        self, state: LloydState, update: CenterUpdate, progress: IterationProgress
    ) -> Coroutine[LloydState]:
        """Assign all rows to the centers of `update`."""
        iteration_count = progress.iteration_count + update.step_count
        old_centers = state.last_pass.assigner.centers
        shifts = compute_center_shifts(self.context.centroid_measure, old_centers, update.centers)
        max_shift = float(shifts.max())
        gain = max(update.gain, 0) / max(state.last_pass.total_reduced_distance, MIN_DIVISOR)
        request = self._plan_boundary_request(update.centers, iteration_count, gain, max_shift)
        assigner = state.context.create_assigner(update.centers)
        new_pass = yield from _run_pass(state.context, assigner, request)
        state = LloydState(state.context, new_pass, max_shift)
        if iteration_count < self.stopping.max_iter:
            state = yield from _resample_if_undersampled(state)
        return state

    def count_iterations(self, update: CenterUpdate) -> int:
        """Return the number of Lloyd steps in `update`, including those on boundary rows."""
        return update.step_count

    def _is_within_tolerance(
        self, state: LloydState, progress: IterationProgress, update: CenterUpdate
    ) -> bool:
        """Return whether `state` meets `cost_tol` or `tol`. `update` would be its next update."""
        last_pass = state.last_pass
        if progress.iteration_count == 0 or last_pass.has_empty_clusters:
            return False
        stopping = self.stopping
        gain = self._estimate_gain(progress.cost_history, update)
        if stopping.cost_tol > 0 and gain < stopping.cost_tol * state.cost:
            return True
        measure = self.context.measure
        if not stopping.is_tol_relative:
            return bool(measure.to_distances(np.array(state.max_shift)) <= stopping.tol)
        mean_reduced = last_pass.total_reduced_distance / last_pass.assignment.stats.weights.sum()
        shift, spread = measure.to_metric_distances(np.array([state.max_shift, mean_reduced]))
        return bool(shift <= stopping.tol * spread)

    def _plan_boundary_request(
        self, centers: Floats, iteration_count: int, gain: float, max_shift: float
    ) -> BoundaryRequest | None:
        """Return the boundary rows to request with `centers`, or None if they would not be used.

        The update that led to `centers` saved the fraction `gain` of the cost, and moved no center
        farther than the reduced distance `max_shift`.
        """
        # After a gain this small, the next one will probably be within the tolerance.
        if iteration_count >= self.stopping.max_iter or gain < 2 * self.stopping.cost_tol:
            return None
        if self.context.sample.is_complete or len(centers) == 1:
            return None
        return self._create_boundary_request(centers, max_shift)

    def _estimate_gain(self, cost_history: list[float], update: CenterUpdate) -> float:
        """Return the decrease in cost to compare with `cost_tol`: that of the last iteration."""
        return cost_history[-2] - cost_history[-1] if len(cost_history) > 1 else np.inf

    def _create_boundary_request(self, centers: Floats, max_shift: float) -> BoundaryRequest | None:
        """Return a request for the rows near cluster boundaries, or None if it would not help.

        It helps if no tolerance is set, and those rows suffice for several exact steps that move a
        center by the reduced distance `max_shift`.
        """
        # A tolerance is tested after each step, which needs that step's cost.
        if self.stopping.tol > 0 or self.stopping.cost_tol > 0:
            return None
        request = create_boundary_request(self.context, centers, self.concurrent_run_count)
        shift = self.context.measure.to_metric_distances(np.array(max_shift))
        min_margin = self.context.tuning.get(BoundaryTuning).min_margin_per_shift * shift
        return None if min_margin > request.max_margin else request

    def _run_boundary_steps(self, last_pass: LloydPass, max_steps: int) -> Coroutine[CenterUpdate]:
        """Run up to `max_steps` exact steps on the boundary rows of `last_pass`."""
        return submit_boundary_steps(self.context, last_pass, max_steps, is_exact=True)


class AcceleratedLloyd(Lloyd):
    """Lowers the cost as far as possible with each pass, instead of following Lloyd's exact steps.

    It runs after a search, when any descent is acceptable.
    """

    def propose_update(
        self, state: LloydState, progress: IterationProgress
    ) -> Coroutine[CenterUpdate | None]:
        """Return the next centers, or None if `state` has converged.

        If only empty clusters prevent convergence, it tries to move only their centers.
        """
        if state.is_final:
            return None
        if self._should_try_final_relocation(state, progress):
            update = yield from try_final_relocation(state.last_pass)
            if update is not None:
                return update
        return (yield from super().propose_update(state, progress))

    def apply_update(
        self, state: LloydState, update: CenterUpdate, progress: IterationProgress
    ) -> Coroutine[LloydState]:
        """Assign all rows to the centers of `update`, unless it has their statistics already."""
        if update.final_stats is None:
            return (yield from super().apply_update(state, update, progress))
        final_pass = state.last_pass._replace(
            assigner=state.context.create_assigner(update.centers),
            assignment=replace(state.last_pass.assignment, stats=update.final_stats),
        )
        return replace(state, last_pass=final_pass, is_final=True)

    def _should_try_final_relocation(self, state: LloydState, progress: IterationProgress) -> bool:
        """Return whether k is large, and `state` meets `cost_tol` except for its empty clusters."""
        last_pass = state.last_pass
        if not (0 < progress.iteration_count < progress.max_iter and last_pass.has_empty_clusters):
            return False
        if state.k < self.context.tuning.get(FinalRelocationTuning).min_k:
            return False
        min_gain = self.stopping.cost_tol * last_pass.total_reduced_distance
        return last_pass.compute_update().gain < min_gain

    def _estimate_gain(self, cost_history: list[float], update: CenterUpdate) -> float:
        """Return the smaller of the last gain and that of `update`, which needs no further pass."""
        next_gain = update.gain * self.context.measure.cost_factor
        return min(super()._estimate_gain(cost_history, update), next_gain)

    def _create_boundary_request(self, centers: Floats, max_shift: float) -> BoundaryRequest | None:
        """Return a request for the rows near cluster boundaries, or None if too few would fit.

        The driver's memory must hold a minimum number of rows for each of `centers`.
        """
        tuning = self.context.tuning.get(BoundaryTuning)
        min_elements = tuning.min_rows_per_center * len(centers) * self.context.feature_count
        if min_elements > tuning.max_elements:
            return None
        return create_boundary_request(self.context, centers, self.concurrent_run_count)

    def _run_boundary_steps(self, last_pass: LloydPass, max_steps: int) -> Coroutine[CenterUpdate]:
        """Run approximate steps within a time budget. Together they count as one iteration."""
        step_limit = compute_step_limit(self.context, last_pass)
        update = yield from submit_boundary_steps(
            self.context, last_pass, step_limit, is_exact=False
        )
        return update._replace(step_count=1)


def _run_pass(
    context: FitContext, assigner: NearestCenterAssigner, request: BoundaryRequest | None
) -> Coroutine[LloydPass]:
    """Assign all rows by `assigner`, and collect the boundary rows of any `request`."""
    sample = context.distinct_rows
    updater = context.centroid_measure.create_center_updater(
        assigner.centers, lambda: (sample, assigner.predict_labels(sample.values))
    )
    assignment = yield from run_aggregator(LloydAggregator(assigner, updater, request))
    return LloydPass(assigner, updater, request, assignment)


def _resample_if_undersampled(state: LloydState) -> Coroutine[LloydState]:
    """Draw a new sample and repeat the pass, while a median or a mode has too few sampled rows."""
    while True:
        assigner, updater, request, assignment = state.last_pass
        if not state.context.is_undersampled(updater, assigner, assignment.stats):
            return state
        context = yield from state.context.draw_importance_sample(assigner, assignment.stats)
        repeated_pass = yield from _run_pass(context, assigner, request)
        state = replace(state, context=context, last_pass=repeated_pass)
