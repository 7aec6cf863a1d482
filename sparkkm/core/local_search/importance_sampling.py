"""Replacing a uniform sample with an importance sample, if the rows' costs are heavy-tailed.

In real data a few rows often carry much of the cost, and a uniform sample has too few of them to
locate their centers. A quick pilot clustering estimates each row's cost. If those vary widely, a
second sample draws rows in proportion to them, as coresets do.
"""

from dataclasses import dataclass

import numpy as np

from sparkkm.core.assigners import NearestCenterAssigner
from sparkkm.core.cluster_stats import ClusterStats, sum_weights_and_costs
from sparkkm.core.cost_model import SECOND, estimate_seeding_ns_per_center
from sparkkm.core.engine.coroutines import Coroutine
from sparkkm.core.fit_context import FitContext
from sparkkm.core.kernels.arrays import compute_nnz_per_row, to_dense
from sparkkm.core.kernels.hashing import to_unsigned_seed
from sparkkm.core.kernels.random_sampling import draw_priority_sample
from sparkkm.core.local_search.kmeans_plus_plus import select_kmeans_plus_plus
from sparkkm.core.tolerances import MIN_DIVISOR


@dataclass(frozen=True)
class HeavyTailTuning:
    """The test for heavy-tailed costs."""

    # The rows and the time of the pilot clustering.
    pilot_rows: int = 4096
    pilot_budget_ns: float = 0.025 * SECOND
    # A pilot cluster with fewer sampled rows may represent a rare group.
    rare_cluster_rows: int = 20
    # Costs are heavy-tailed if the sample is this many times larger than its effective size.
    max_variance_inflation: float = 4


def resample_if_heavy_tailed(context: FitContext) -> Coroutine[FitContext]:
    """Return `context`, with an importance sample if its own estimates the cost too noisily."""
    sample = context.sample
    if sample.is_complete:
        return context
    tuning = context.tuning.get(HeavyTailTuning)
    assigner = _create_pilot_assigner(context, tuning)
    labels, nearest_costs, _, second_costs = assigner.find_nearest_two(sample.rows.values)
    sizes = np.bincount(labels, minlength=assigner.k)

    # The center of a rare group is far from every other center, which shows what missing it costs.
    is_rare = sizes[labels] < tuning.rare_cluster_rows
    row_costs = sample.rows.weights * np.where(is_rare, second_costs, nearest_costs)
    cost_fractions = row_costs / max(row_costs.sum(), MIN_DIVISOR)
    # The relative variance of the estimated cost. Rows that are certain to be drawn add none.
    inclusion_probabilities = sample.duplicate_counts / sample.rows.sampling_weights
    variance = cost_fractions**2 @ (1 - inclusion_probabilities)
    if not variance * len(sample.rows) > tuning.max_variance_inflation:
        return context

    weights, costs = sum_weights_and_costs(sample.rows, labels, nearest_costs, assigner.k)
    stats = ClusterStats(sizes, weights, costs)
    return (yield from context.draw_importance_sample(assigner, stats))


def _create_pilot_assigner(context: FitContext, tuning: HeavyTailTuning) -> NearestCenterAssigner:
    """Choose up to k centers by k-means++ on a subsample, as many as the pilot's budget allows."""
    rng = np.random.default_rng(to_unsigned_seed(context.seed))
    subsample = draw_priority_sample(context.distinct_rows, tuning.pilot_rows, rng)
    nnz_per_row = compute_nnz_per_row(context.sample.rows.values)
    ns_per_center = estimate_seeding_ns_per_center(len(subsample), nnz_per_row)
    center_count = max(min(context.k, int(tuning.pilot_budget_ns / ns_per_center)), 1)
    indices = select_kmeans_plus_plus(subsample, context.measure, center_count, rng)
    return context.create_assigner(to_dense(subsample.values[indices]))
