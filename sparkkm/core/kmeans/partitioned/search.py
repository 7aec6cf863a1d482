"""When to partition the search, and the rounds of the partitioned search."""

import math
from typing import NamedTuple

import numpy as np

from sparkkm.core.assigners import NearestCenterAssigner
from sparkkm.core.config import KMeansConfig
from sparkkm.core.cost_model import estimate_assignment_ns
from sparkkm.core.data.sampling import SampleSize, SamplingTuning
from sparkkm.core.engine.coroutines import Coroutine, run_aggregator
from sparkkm.core.fit_context import FitContext, log
from sparkkm.core.kernels.arrays import compute_nnz_per_row, is_sparse
from sparkkm.core.kernels.block import Block
from sparkkm.core.kmeans.hartigan.search import is_high_dimensional
from sparkkm.core.kmeans.partitioned.aggregator import PartitionSearchAggregator
from sparkkm.core.kmeans.partitioned.inverted_lists import needs_inverted_lists, select_ivf_assigner
from sparkkm.core.kmeans.partitioned.partitioning import (
    count_coarse_clusters,
    count_partitions,
    create_initial_partitioning,
    repartition_centers,
)
from sparkkm.core.kmeans.partitioned.tuning import InvertedListTuning, PartitionedSearchTuning
from sparkkm.core.local_search.descent import derive_seed
from sparkkm.core.tuning import Tuning


class PartitionedResult(NamedTuple):
    """The centers of a partitioned search.

    Attributes:
        assigner: An `IvfAssigner` if exact passes are slow.
        has_used_all_rows: Whether the last round computed the centers from every row.
    """

    assigner: NearestCenterAssigner
    has_used_all_rows: bool


def run_partitioned_search(
    context: FitContext, k: int, merge_rule: str, restart: int, max_rounds: int, tolerance: float
) -> Coroutine[PartitionedResult]:
    """Search for `k` centers in rounds of one pass each.

    The rounds end after `max_rounds`, or once one changes the cost by at most the fraction
    `tolerance` and moving centers between partitions has a small estimated gain. They continue
    while there are fewer than `k` centers.
    """
    sample = context.local_dataset
    tuning = context.tuning.get(PartitionedSearchTuning)
    restart_seed = derive_seed(context.seed, restart)
    first_seed = derive_seed(restart_seed, 0)
    partition_count = count_partitions(sample, k, context.dataset.row_count)
    partitioning = create_initial_partitioning(sample, k, partition_count, first_seed)
    has_lists = partition_count > 1 and needs_inverted_lists(context, k)
    coarse_assigner = partitioning.assigner if has_lists else None
    previous_cost = np.inf
    # Rounds that only add missing centers may exceed `max_rounds`.
    round_limit = max(max_rounds, tuning.max_rounds)
    for round_number in range(1, round_limit + 1):
        seed = derive_seed(restart_seed, round_number)
        aggregator = PartitionSearchAggregator(
            sample, partitioning, coarse_assigner, context.sample, merge_rule, seed
        )
        result = yield from run_aggregator(aggregator)
        cost = result.stats.total_cost * context.measure.cost_factor
        log.info("search: %d partitions, cost about %.8g", len(partitioning.partitions), cost)
        assigner = sample.create_assigner(result.centers)
        if coarse_assigner:
            assigner = select_ivf_assigner(result, coarse_assigner, sample)

        can_add_centers = assigner.k < k and result.split_gains.any()
        # With one partition, there is no boundary for another round to cross.
        if (round_number >= max_rounds or partition_count == 1) and not can_add_centers:
            break
        # Even the last round needs this: `gain` counts only merges within the new partitions.
        partitioning, gain = repartition_centers(
            sample, result, assigner, k, partition_count, seed + 1
        )
        # A round that raised the cost moved a needed center, which the next one can restore.
        has_converged = abs(previous_cost - cost) <= tolerance * cost
        has_converged &= gain <= tuning.round_tolerance * result.stats.total_cost
        if has_converged and not can_add_centers:
            break
        previous_cost = cost
    return PartitionedResult(assigner, aggregator.takes_all_rows)


def choose_tolerances(context: FitContext, k: int, params: KMeansConfig) -> tuple[float, float]:
    """Return the cost tolerance of the rounds, and that of the exact passes after them.

    Both are larger where a pass is expensive, unless `costTol` is set.
    """
    tuning = context.tuning.get(PartitionedSearchTuning)
    if params.is_cost_tol_explicit:
        return tuning.round_tolerance, params.cost_tol
    if needs_inverted_lists(context, k):
        cost_tolerance = context.tuning.get(InvertedListTuning).cost_tolerance
    elif is_high_dimensional(context.local_dataset):
        cost_tolerance = tuning.expensive_cost_tolerance
    else:
        return tuning.round_tolerance, params.cost_tol
    divisor = max(context.tuning.effort, 1)
    return tuning.expensive_round_tolerance / divisor, cost_tolerance / divisor


def compute_max_rounds(tuning: Tuning, max_iter: int) -> int:
    """Return the round limit of a fit: 1, plus up to `max_iter` more in proportion to `effort`."""
    default_rounds = tuning.get(PartitionedSearchTuning).max_rounds
    return 1 + min(max_iter, math.ceil(tuning.effort * default_rounds))


def needs_partitioned_search(context: FitContext, k: int) -> bool:
    """Return whether a sample that suffices for `k` clusters is too large to search as a whole."""
    rows = context.distinct_rows
    row_count = context.tuning.get(SamplingTuning).rows_per_cluster * k
    if context.sample.is_complete:
        if len(rows) <= k:
            return False
        row_count = min(len(rows), row_count)
    return _is_worth_partitioning(k, rows, row_count, context.tuning.get(PartitionedSearchTuning))


class KMeansSampleSize(SampleSize):
    """A larger sample for low-dimensional rows, and a smaller one for a partitioned search.

    That search needs the sample only for its coarse clustering.
    """

    def __init__(self, k: int, tuning: Tuning, sparse_row_count: int = 0) -> None:
        super().__init__(k, tuning)
        self._tuning = tuning
        self._search_tuning = tuning.get(PartitionedSearchTuning)
        self._sparse_row_count = sparse_row_count

    def enlarge_for_sparse_rows(self, rows: Block) -> SampleSize | None:
        """Return a size that is limited by the values that `rows` store, if it is much larger.

        Means of sparse rows have many features, so a small sample overfits them.
        """
        sampling = self.sampling_tuning
        affordable_rows = sampling.max_sparse_elements / max(compute_nnz_per_row(rows.values), 1)
        row_count = int(min(affordable_rows, sampling.max_enlarged_sparse_rows))
        if row_count < 2 * len(rows) or not self._tuning.effort:
            return None
        return KMeansSampleSize(self.k, self._tuning, row_count)

    def compute_row_count(self, block: Block) -> int:
        """Return the sample size for rows with the feature count and sparsity of `block`."""
        if self._sparse_row_count:
            return self._sparse_row_count
        sampling = self.sampling_tuning
        tuning = self._search_tuning
        feature_count = block.values.shape[1]
        if _is_worth_partitioning(self.k, block, sampling.rows_per_cluster * self.k, tuning):
            row_count = min(sampling.default_rows, tuning.coarse_sample_elements // feature_count)
            min_rows = tuning.min_coarse_rows_per_partition * count_coarse_clusters(self.k, tuning)
        else:
            element_count = sampling.default_rows * sampling.default_feature_count
            row_count = min(element_count // feature_count, sampling.max_rows)
            min_rows = super().compute_row_count(block)
        return int(max(row_count, min_rows))


def _is_worth_partitioning(
    k: int, block: Block, row_count: int, tuning: PartitionedSearchTuning
) -> bool:
    """Return whether `row_count` rows like those of `block` are dense and slow to assign."""
    if is_sparse(block.values) or count_coarse_clusters(k, tuning) <= 1:
        return False
    assignment_ns = estimate_assignment_ns(row_count, block.values.shape[1], k, uses_products=True)
    return assignment_ns > tuning.min_assignment_ns
