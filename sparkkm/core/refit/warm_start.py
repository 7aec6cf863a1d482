"""Refitting from a previous model, so that the clusters change only when the data does.

A refit runs a new search and a warm start side by side, and keeps the warm start unless the new
search is clearly better. Refit outliers are assigned to clusters, but influence no center.
"""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from sparkkm.core.algorithm import Algorithm, FitResult
from sparkkm.core.bisecting.fit import BisectingAlgorithm
from sparkkm.core.cluster_stats import ClusterStats, Objective
from sparkkm.core.engine.coroutines import Coroutine, run_aggregator, run_concurrently
from sparkkm.core.fit_context import FitContext, log
from sparkkm.core.kernels.arrays import Bools, Floats, Hashes, sum_by_label
from sparkkm.core.kernels.block import Block
from sparkkm.core.kernels.pairwise import ReferencePoints
from sparkkm.core.model_state import ModelState
from sparkkm.core.refit.projection import project_previous_centers
from sparkkm.core.refit_outliers import FarthestRowsAggregator, compute_max_outliers
from sparkkm.core.tolerances import COMPARISON_TOLERANCE


@dataclass(frozen=True)
class RefitTuning:
    """When a refit abandons the previous centers, and which rows it treats as outliers."""

    # A new search must lower the cost by this fraction to replace the previous model's centers.
    min_relative_improvement: float = 0.02
    # An outlier lies this many times as far from its center as all but a few rows do.
    outlier_distance_factor: float = 1.5
    # Outliers make up at most this fraction of their previous cluster.
    max_outlier_fraction: float = 0.1


class _Outliers(NamedTuple):
    """The refit outliers, and a mask of those that the previous model may have been fitted on."""

    rows: Block
    is_previously_seen: Bools


@dataclass(frozen=True)
class Refit:
    """A fit that continues from a previous model. Create it with `from_previous`.

    Attributes:
        algorithm: Runs on all rows.
        inlier_algorithm: The same algorithm, on all rows but `outliers`.
        previous: The previous model.
        node_centers: The centers of its nodes, in the transformed features of `algorithm`.
        outliers: The rows that are far from all of its centers.
    """

    algorithm: Algorithm
    inlier_algorithm: Algorithm
    previous: ModelState
    node_centers: Floats
    outliers: _Outliers

    @staticmethod
    def from_previous(algorithm: Algorithm, previous: ModelState) -> "Refit":
        """Prepare a refit of `previous` with `algorithm`, by transforming its centers.

        One pass finds the few rows that are far from those centers, to keep them out of the fit.
        """
        node_centers = project_previous_centers(previous, algorithm.context.dataset.pipeline)
        outliers = _find_outliers(algorithm, node_centers[previous.cluster_nodes], previous.stats)
        inlier_algorithm = _exclude_rows(algorithm, outliers.rows)
        return Refit(algorithm, inlier_algorithm, previous, node_centers, outliers)

    @property
    def previous_centers(self) -> Floats:
        """The cluster centers of the previous model, without the inner nodes of a tree."""
        return self.node_centers[self.previous.cluster_nodes]

    @property
    def _max_cost_ratio(self) -> float:
        """A new result replaces the previous centers only below this fraction of their cost."""
        return 1 - self.algorithm.context.tuning.get(RefitTuning).min_relative_improvement

    def fit(self, k: int) -> FitResult:
        """Fit `k` clusters, as close to the previous ones as the cost allows."""
        inliers = self.inlier_algorithm
        fits = run_concurrently([inliers.fit(k), self._start_from_previous(inliers, k)])
        searched, warm_started = inliers.context.run_coroutine(fits)
        min_cost = min(result.cost for result in (searched, warm_started) if result)
        unchanged = self._reuse_previous_result(k)
        if unchanged and min_cost >= unchanged.cost * self._max_cost_ratio:
            return unchanged
        if warm_started is None or self._is_clearly_better(searched, warm_started):
            log.info("previous: a fresh search replaces the previous centers")
            return self._add_outliers_to_stats(searched)
        rows, is_previously_seen = self.outliers
        if is_previously_seen.any():
            # If these rows shaped the previous centers, excluding them is what moves the centers.
            algorithm = _exclude_rows(self.algorithm, rows.take(~is_previously_seen))
            inclusive = algorithm.context.run_coroutine(self._start_from_previous(algorithm, k))
            warm_started = min(inclusive or warm_started, warm_started, key=self._sum_center_shifts)
        return self._add_outliers_to_stats(warm_started)

    def _start_from_previous(self, algorithm: Algorithm, k: int) -> Coroutine[FitResult | None]:
        """Warm-start `algorithm`. Only bisecting k-means continues a tree, from all its nodes."""
        if isinstance(algorithm, BisectingAlgorithm) and self.previous.tree is not None:
            return algorithm.warm_start(self.node_centers, self.previous.tree, k)
        return algorithm.warm_start(self.previous_centers, None, k)

    def _reuse_previous_result(self, k: int) -> FitResult | None:
        """Return the previous assignment, if there are constraints and the rows are unchanged."""
        algorithm = self.algorithm
        if k != len(self.previous_centers):
            return None
        previous = self.previous
        reuse = algorithm.reuse_previous_result(
            previous.constraints, previous.stats, self.previous_centers, previous.cluster_nodes
        )
        return algorithm.context.run_coroutine(reuse)

    def _is_clearly_better(self, searched: FitResult, warm_started: FitResult) -> bool:
        """Return whether `searched` is much cheaper, with and without each fit's farthest rows."""
        if searched.cost >= warm_started.cost * self._max_cost_ratio:
            return False
        max_outliers = _count_allowed_outliers(self.inlier_algorithm, len(self.previous_centers))
        if not max_outliers:
            return True
        results = (searched, warm_started)
        costs = [self._compute_inlier_cost(result, max_outliers) for result in results]
        context = self.inlier_algorithm.context
        searched_cost, warm_started_cost = context.run_coroutine(run_concurrently(costs))
        return bool(searched_cost < warm_started_cost * self._max_cost_ratio)

    def _compute_inlier_cost(self, result: FitResult, max_outliers: int) -> Coroutine[float]:
        """Return the cost of `result` without its `max_outliers` farthest rows, from one pass."""
        objective = self.inlier_algorithm.create_objective(result)
        aggregator = FarthestRowsAggregator(objective.assigner, max_outliers)
        rows, reduced_distances = yield from run_aggregator(aggregator)
        costs = rows.weights * objective.compute_costs(reduced_distances)
        is_excluded = _select_leading_rows(rows, max_outliers, self.inlier_algorithm.context)
        return float(result.cost - costs @ is_excluded)

    def _sum_center_shifts(self, result: FitResult) -> float:
        """Return the total reduced distance from each previous center to its nearest new one."""
        centers = result.centers if result.tree is None else result.centers[result.tree.leaves]
        measure = self.algorithm.context.measure
        nearest = measure.find_nearest_two(self.previous_centers, ReferencePoints(centers))
        return float(nearest.reduced_distances.sum())

    def _add_outliers_to_stats(self, result: FitResult) -> FitResult:
        """Return `result` with the statistics of all rows. This takes a pass if any is excluded."""
        if self.inlier_algorithm is self.algorithm:
            return result
        return self.algorithm.context.run_coroutine(self.algorithm.recompute_stats(result))


def _count_allowed_outliers(algorithm: Algorithm, previous_k: int) -> int:
    """Return how many rows far from the previous centers a refit may exclude.

    It is 0 if `maxDistance` or `trim` handles outliers, and under distanceTable, where an excluded
    row could be left without a distance to any medoid.
    """
    if algorithm.config.kmedoids.distance_table is not None:
        return 0
    if algorithm.context.outlier_threshold or algorithm.config.trim:
        return 0
    return compute_max_outliers(algorithm.context.dataset.row_count, previous_k)


def _find_outliers(
    algorithm: Algorithm, previous_centers: Floats, previous_stats: ClusterStats
) -> _Outliers:
    """Find the few rows that are much farther from `previous_centers` than all others."""
    context = algorithm.context
    tuning = context.tuning.get(RefitTuning)
    k = len(previous_centers)
    max_outliers = _count_allowed_outliers(algorithm, k)
    if not max_outliers:
        return _Outliers(context.distinct_rows.take(slice(0)), np.zeros(0, bool))
    assigner = context.create_assigner(previous_centers)
    aggregator = FarthestRowsAggregator(assigner, max_outliers + 1)
    rows, reduced_distances = context.run_coroutine(run_aggregator(aggregator))
    distances = context.measure.to_metric_distances(reduced_distances)
    inlier_distances = distances[~_select_leading_rows(rows, max_outliers, context)]
    max_inlier_distance = inlier_distances[0] if len(inlier_distances) else distances[-1:]
    is_outlier = distances > tuning.outlier_distance_factor * max_inlier_distance

    # A row that costs more than its whole previous cluster did cannot have been in that cluster.
    labels = assigner.predict_labels(rows.values)
    costs = Objective(assigner, algorithm.cost_is_distance).compute_costs(reduced_distances)
    is_seen = (
        costs * rows.row_weights <= tuning.outlier_distance_factor * previous_stats.costs[labels]
    )
    # If the other far rows make up much of a small cluster, they are its regular members.
    seen_counts = sum_by_label(labels, rows.sampling_weights * (is_outlier & is_seen), k)
    is_small_cluster = seen_counts > tuning.max_outlier_fraction * previous_stats.sizes
    is_outlier &= ~(is_seen & is_small_cluster[labels])
    # Enough distinct rows must remain for k clusters.
    is_outlier &= len(context.distinct_rows) - is_outlier.sum() >= context.k
    if is_outlier.any():
        outlier_count = rows.sampling_weights[is_outlier].sum()
        log.info("previous: %d outlier rows lie far from every center", outlier_count)
    return _Outliers(rows.take(is_outlier), is_seen[is_outlier])


def _exclude_rows(algorithm: Algorithm, rows: Block) -> Algorithm:
    """Return `algorithm` restricted to the rows whose values differ from those of all `rows`."""
    if not len(rows):
        return algorithm
    predicate = partial(_find_other_rows, rows.value_hashes)
    return algorithm.with_context(algorithm.context.filter_rows(predicate))


def _find_other_rows(excluded_hashes: Hashes, block: Block) -> Bools:
    return ~np.isin(block.value_hashes, excluded_hashes)


def _select_leading_rows(rows: Block, max_count: int, context: FitContext) -> Bools:
    """Return a mask of the first `rows` that together weigh at most `max_count` average rows."""
    sampled = context.sample.rows
    mean_weight = sampled.weights.sum() / sampled.sampling_weights.sum()
    max_weight = max_count * mean_weight * (1 + COMPARISON_TOLERANCE)
    return np.asarray(np.cumsum(rows.weights) <= max_weight)
