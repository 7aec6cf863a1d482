"""Which rows and how many centers each partition gets."""

import math
from dataclasses import replace

import numpy as np

from sparkkm.core.assigners import NearestCenterAssigner
from sparkkm.core.cluster_stats import ClusterStats, sum_weights_and_costs
from sparkkm.core.distances.measures import EUCLIDEAN
from sparkkm.core.fit_context import LocalDataset
from sparkkm.core.kernels.arrays import Floats, Ints, group_by_label, sum_by_label
from sparkkm.core.kernels.block import Block
from sparkkm.core.kernels.hashing import to_unsigned_seed
from sparkkm.core.kernels.pairwise import ReferencePoints
from sparkkm.core.kernels.random_sampling import sample_indices
from sparkkm.core.kmeans.hartigan.search import is_high_dimensional
from sparkkm.core.kmeans.partitioned.aggregator import Partition, Partitioning, PartitionResult
from sparkkm.core.kmeans.partitioned.tuning import PartitionedSearchTuning
from sparkkm.core.local_search.descent import LocalSearch, SearchState
from sparkkm.core.tolerances import MIN_DIVISOR, MIN_SCALE

# The steps that turn a random direction toward the principal axis.
_POWER_ITERATIONS = 2
# A merge into any cluster but this many nearest ones is not considered.
_MERGE_NEIGHBORS = 16


def count_coarse_clusters(k: int, tuning: PartitionedSearchTuning) -> int:
    """Return the most partitions for `k` centers: sqrt(k), unless each would get too few."""
    return min(math.isqrt(k), k // tuning.min_centers_per_partition)


def count_partitions(sample: LocalDataset, k: int, row_count: int) -> int:
    """Return the number of partitions for `k` centers and `row_count` rows like `sample`."""
    tuning = sample.tuning.get(PartitionedSearchTuning)
    max_count = count_coarse_clusters(k, tuning)
    if not is_high_dimensional(sample):
        return max_count
    feature_count: int = sample.rows.values.shape[1]
    element_count = min(row_count, tuning.max_rows_per_center * k) * feature_count
    max_elements = tuning.max_partition_bytes / sample.rows.values.itemsize
    memory_count = element_count / (tuning.partition_fill_fraction * max_elements)
    operation_count = math.sqrt(element_count * k / tuning.max_partition_operations)
    return min(math.ceil(max(memory_count, operation_count)), max_count)


def create_initial_partitioning(
    sample: LocalDataset, k: int, partition_count: int, seed: int
) -> Partitioning:
    """Cluster `sample` coarsely, group the clusters into partitions, and divide `k` among them."""
    tuning = sample.tuning.get(PartitionedSearchTuning)
    coarse_count = count_coarse_clusters(k, tuning) if partition_count > 1 else 1
    rows = sample.rows
    coarse = _fit_coarse_clusters(sample, coarse_count, seed)
    sizes = np.ceil(sum_by_label(coarse.labels, rows.sampling_weights, coarse.k)).astype(np.int64)
    weights, costs = sum_weights_and_costs(rows, coarse.labels, coarse.reduced_distances, coarse.k)
    # By Zador's formula, a region's optimal number of centers is proportional to this power.
    feature_count = coarse.centers.shape[1]
    proportions = costs ** (feature_count / (feature_count + 2))
    center_counts = _apportion_counts(k, proportions, max_counts=sizes)
    partition_indices = np.arange(coarse.k)
    if partition_count < coarse_count:
        partition_indices = _group_evenly(coarse.centers, sizes, partition_count, seed)
    centers_per_partition = np.bincount(partition_indices, center_counts)
    return Partitioning(
        assigner=sample.create_assigner(coarse.centers),
        stats=ClusterStats(sizes, weights, costs),
        center_counts=center_counts,
        partition_indices=partition_indices,
        partitions=[Partition(int(count), None) for count in centers_per_partition],
        value_bytes=rows.values.itemsize,
        tuning=tuning,
    )


def repartition_centers(
    sample: LocalDataset,
    result: PartitionResult,
    assigner: NearestCenterAssigner,
    k: int,
    partition_count: int,
    seed: int,
) -> tuple[Partitioning, float]:
    """Group the neighboring centers of `result` into new partitions, and rebalance `k` among them.

    Rows follow their centers by `assigner`. `sample` supplies only the measure and the tuning.
    The second result is the estimated decrease in cost from the rebalancing.
    """
    if is_high_dimensional(sample):
        partition_indices = _group_evenly(result.centers, result.stats.sizes, partition_count, seed)
    else:
        center_dataset = replace(sample, rows=Block.from_values(result.centers))
        coarse = _fit_coarse_clusters(center_dataset, partition_count, seed)
        _, partition_indices = np.unique(coarse.labels, return_inverse=True)
    partition_clusters = [clusters for _, clusters in group_by_label(partition_indices)]
    merge_costs = np.empty(assigner.k)
    for clusters in partition_clusters:
        weights = result.stats.weights[clusters]
        merge_costs[clusters] = _compute_merge_costs(result.centers[clusters], weights)
    to_split, to_merge = _rebalance_centers(result.split_gains, merge_costs, k - assigner.k)
    centers_per_partition = np.bincount(
        np.append(np.delete(partition_indices, to_merge), partition_indices[to_split])
    )
    is_kept = np.ones(assigner.k, bool)
    is_kept[to_merge] = False
    partitions = [
        Partition(int(count), result.centers[clusters[is_kept[clusters]]])
        for clusters, count in zip(partition_clusters, centers_per_partition, strict=True)
    ]
    partitioning = Partitioning(
        assigner=assigner,
        stats=result.stats,
        center_counts=np.ones(assigner.k, np.int64),
        partition_indices=partition_indices,
        partitions=partitions,
        value_bytes=sample.rows.values.itemsize,
        tuning=sample.tuning.get(PartitionedSearchTuning),
    )
    return partitioning, float(result.split_gains[to_split].sum() - merge_costs[to_merge].sum())


def _group_evenly(centers: Floats, sizes: Ints, group_count: int, seed: int) -> Ints:
    """Return a group index for each of `centers`, so that the groups have similar total `sizes`.

    The centers are cut repeatedly across a direction of high variance. It is partly random, so
    that successive rounds have different boundaries.
    """
    rng = np.random.default_rng(to_unsigned_seed(seed))
    groups = np.empty(len(centers), np.int64)
    next_group = 0
    pending = [(np.arange(len(centers)), group_count)]
    while pending:
        members, count = pending.pop()
        if count == 1 or len(members) == 1:
            groups[members] = next_group
            next_group += 1
            continue
        centered = centers[members] - centers[members].mean(axis=0)
        centered /= max(np.abs(centered).max(), MIN_SCALE)
        positions = rng.standard_normal(len(members))
        for _ in range(_POWER_ITERATIONS):
            positions = centered @ (positions @ centered)
        members = members[np.argsort(positions, kind="stable")]
        total_sizes = np.cumsum(sizes[members])
        first_count = count // 2
        cut = 1 + np.abs(total_sizes[:-1] - total_sizes[-1] * first_count / count).argmin()
        pending += [(members[:cut], first_count), (members[cut:], count - first_count)]
    return groups


def _rebalance_centers(
    split_gains: Floats, merge_costs: Floats, unused_count: int
) -> tuple[Ints, Ints]:
    """Return the clusters to split, and those to remove, which moves centers between partitions.

    The `unused_count` centers that are missing from k go to the best splits. Each further split
    must gain more than the next cheapest merge costs.
    """
    split_ranking = np.argsort(-split_gains, kind="stable")
    merge_ranking = np.argsort(merge_costs, kind="stable")
    free_count = min(unused_count, int(np.count_nonzero(split_gains)))
    further_gains = split_gains[split_ranking[free_count:]]
    further_costs = merge_costs[merge_ranking[: len(further_gains)]]
    move_count = int(np.count_nonzero(further_gains > further_costs))
    return split_ranking[: free_count + move_count], merge_ranking[:move_count]


def _compute_merge_costs(centers: Floats, weights: Floats) -> Floats:
    """Return the lowest cost of merging each cluster into a heavier one of its nearest neighbors.

    That of the heaviest is infinite, so that a partition always keeps a center.
    """
    neighbor_count = min(_MERGE_NEIGHBORS, len(centers))
    neighbors, distances = EUCLIDEAN.find_nearest_n(
        centers, ReferencePoints(centers), neighbor_count
    )
    costs = EUCLIDEAN.estimate_merge_costs(distances, weights[:, None], weights[neighbors])
    ranks = np.argsort(np.argsort(weights, kind="stable"))
    return np.asarray(np.where(ranks[:, None] < ranks[neighbors], costs, np.inf).min(axis=1))


def _fit_coarse_clusters(dataset: LocalDataset, count: int, seed: int) -> SearchState:
    """Cluster `dataset` approximately into at most `count` clusters."""
    tuning = dataset.tuning.get(PartitionedSearchTuning)
    search = LocalSearch(dataset, seed)
    step_count = tuning.coarse_steps if count > 1 else 0
    # Random rows as initial centers tend to give clusters of similar weight.
    row_indices = sample_indices(search.rng, dataset.rows.weights, count)
    state = search.assign_rows(search.get_points(row_indices))
    return search.run_descent(state, step_count, tuning.step_tolerance)


def _apportion_counts(total: int, proportions: Floats, max_counts: Ints) -> Ints:
    """Divide `total` into positive integers by `proportions`, within `max_counts` if possible."""
    counts = np.ones(len(proportions), np.int64)
    while (remaining := total - counts.sum()) > 0:
        is_below_max = counts < max_counts
        if not is_below_max.any():
            counts += _round_proportionally(remaining, max_counts.astype(float))
            break
        uncapped_proportions = np.where(is_below_max, proportions + MIN_DIVISOR, 0)
        added = _round_proportionally(remaining, uncapped_proportions)
        counts = np.minimum(counts + added, np.maximum(max_counts, 1))
    return counts


def _round_proportionally(total: int, proportions: Floats) -> Ints:
    """Return integers that sum to `total`, by rounding the cumulative `proportions`."""
    cumulative_counts = np.rint(total * np.cumsum(proportions / proportions.sum()))
    return np.asarray(np.diff(cumulative_counts, prepend=0), np.int64)
