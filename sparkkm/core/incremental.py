"""Incremental update of a k-means model from new rows, without reading the earlier ones.

Each cluster's earlier rows are summarized as one weighted point, their mean, which stays in that
cluster. Lloyd's algorithm then runs on those points and the new rows.
"""

from dataclasses import dataclass, replace

import numpy as np

from sparkkm.core.assigners import NearestCenterAssigner
from sparkkm.core.clipping import correct_updated_centers
from sparkkm.core.cluster_stats import ClusterStats
from sparkkm.core.config import FitConfig
from sparkkm.core.data.dataset import EncodedDataset
from sparkkm.core.description.moments import update_feature_moments
from sparkkm.core.description.names import inherit_phrases
from sparkkm.core.distances.measures import EUCLIDEAN, CentroidMeasure
from sparkkm.core.engine.coroutines import Coroutine
from sparkkm.core.evaluation.scoring import draw_model_sample
from sparkkm.core.evaluation.spread import update_rms_distances
from sparkkm.core.kernels.arrays import Floats, compute_squared_norms
from sparkkm.core.kernels.center_updaters import MeanUpdater
from sparkkm.core.kmeans.aggregator import LloydAggregator
from sparkkm.core.local_search.full_data import FullDataOptimizer, IterationProgress
from sparkkm.core.model_state import ModelState
from sparkkm.core.tolerances import MIN_DIVISOR
from sparkkm.core.training import TrainingInfo
from sparkkm.errors import InputError


def check_updatable(state: ModelState) -> None:
    """Raise InputError unless the centers of `state` are the plain means of known clusters."""
    measure = state.pipeline.measure
    if state.has_medoids or state.tree is not None:
        reason = "Only k-means supports incremental updates"
    elif not measure.is_squared_euclidean:
        reason = f"Centers under the {measure.name} distance are not means"
    elif state.constraints or state.outliers:
        reason = "Constraints and trimming depend on all rows"
    elif not state.stats.sizes.any():
        reason = "MLlib saves no cluster sizes"
    else:
        return
    raise InputError(f"{reason}, so this model cannot be updated. Use refit, on all rows.")


def update_incrementally(
    state: ModelState, dataset: EncodedDataset, decay: float, config: FitConfig
) -> tuple[ModelState, TrainingInfo]:
    """Return `state` updated with the rows of `dataset`. Its pipeline and ids are kept.

    The weight and the cost of the earlier rows are first multiplied by `decay`.
    """
    state, dataset, sample = draw_model_sample(state, dataset, config.seed)
    optimizer = _IncrementalLloyd(state, decay, config.kmeans.cost_tol)
    iteration, progress = dataset.run_coroutine(optimizer.run_update(config.max_iter))
    updated = replace(
        state,
        node_centers=iteration.centers,
        node_original_centers=state.pipeline.inverse_transform_points(iteration.centers),
        node_stats=iteration.stats.scale_costs(optimizer.measure.cost_factor),
        cluster_nodes=np.arange(iteration.k),
    )
    updated = update_rms_distances(updated, state)
    updated = correct_updated_centers(updated, state, dataset, decay)
    updated = update_feature_moments(updated, state, sample, decay)
    training = TrainingInfo.from_dataset(
        dataset, sample, progress.cost_history, progress.iteration_count, progress.converged
    )
    return inherit_phrases(updated, state), training


@dataclass(frozen=True)
class _Iteration:
    """The result of one assignment of the new rows and the following center update.

    Attributes:
        centers: The updated centers, in transformed features.
        stats: Of the earlier and the new rows. Its costs are squared distances to `centers`.
        cost: The total cost in the units of the distance measure.
        converged: Whether the update lowered the cost by at most costTol of the new rows' cost.
    """

    centers: Floats
    stats: ClusterStats
    cost: float
    converged: bool

    @property
    def k(self) -> int:
        """The number of clusters."""
        return len(self.centers)


class _IncrementalLloyd(FullDataOptimizer[_Iteration, Floats]):
    """Lloyd's algorithm on the new rows and one fixed summary point for each cluster."""

    def __init__(self, state: ModelState, decay: float, cost_tol: float) -> None:
        measure = state.pipeline.measure
        assert isinstance(measure, CentroidMeasure)
        self.measure = measure
        self._cost_tol = cost_tol
        self._old_centers = state.centers
        self._old_stats = ClusterStats(
            sizes=state.stats.sizes,
            weights=decay * state.stats.weights,
            costs=decay * state.stats.costs / measure.cost_factor,
        )
        self._old_means = _recover_means(measure, self._old_centers, self._old_stats)

    def run_update(self, max_iter: int) -> Coroutine[tuple[_Iteration, IterationProgress]]:
        """Iterate from the model's centers, at least once and at most `max_iter` times."""
        first_iteration = yield from self._run_iteration(self._old_centers)
        return (yield from self.run_iterations(first_iteration, max_iter, iteration_count=1))

    def propose_update(
        self, state: _Iteration, progress: IterationProgress
    ) -> Coroutine[Floats | None]:
        """Return the centers that the last iteration computed, or None if it converged."""
        yield from ()
        return None if state.converged else state.centers

    def apply_update(
        self, state: _Iteration, update: Floats, progress: IterationProgress
    ) -> Coroutine[_Iteration | None]:
        """Run one more iteration from the centers `update`."""
        return (yield from self._run_iteration(update))

    def _run_iteration(self, centers: Floats) -> Coroutine[_Iteration]:
        """Assign the new rows to `centers` in one pass, and compute the means of all rows."""
        updater = MeanUpdater(centers, self.measure.project_means)
        assigner = NearestCenterAssigner(self.measure, centers)
        assignment = yield LloydAggregator(assigner, updater, None)
        sums = assignment.sums
        sums.add_rows(np.arange(len(centers)), self._old_means, self._old_stats.weights)
        old_stats = _shift_costs(self._old_stats, self._old_means, self._old_centers, centers)
        stats = assignment.stats + old_stats
        new_centers, cost_decrease = updater.compute_centers(sums, stats.weights)
        means = sums.to_array() / np.maximum(stats.weights, MIN_DIVISOR)[:, None]
        stats = _shift_costs(stats, means, centers, new_centers)
        return _Iteration(
            centers=new_centers,
            stats=stats,
            cost=stats.total_cost * self.measure.cost_factor,
            converged=cost_decrease <= self._cost_tol * assignment.stats.total_cost,
        )


def _recover_means(measure: CentroidMeasure, centers: Floats, stats: ClusterStats) -> Floats:
    """Return each cluster's mean from its center and its sum of squared distances.

    Under the cosine and haversine distances, a center c is the mean projected onto a sphere. The
    mean is c * (1 - cost / (2 * weight * |c|^2)).
    """
    if measure == EUCLIDEAN:
        return centers
    divisors = np.maximum(2 * stats.weights * compute_squared_norms(centers), MIN_DIVISOR)
    shrinkage = stats.costs / divisors
    return np.asarray(centers * (1 - shrinkage)[:, None])


def _shift_costs(
    stats: ClusterStats, means: Floats, old_centers: Floats, new_centers: Floats
) -> ClusterStats:
    """Return `stats` with its squared distances measured from `new_centers`, not `old_centers`.

    By the parallel axis theorem, this needs only the clusters' `means` and weights.
    """
    new_offsets = compute_squared_norms(means - new_centers)
    old_offsets = compute_squared_norms(means - old_centers)
    cost_deltas = stats.weights * (new_offsets - old_offsets)
    return replace(stats, costs=np.maximum(stats.costs + cost_deltas, 0))
