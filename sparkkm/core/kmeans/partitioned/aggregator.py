"""One round of the partitioned search: shuffle sampled rows to partitions, and search each."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from sparkkm.core.assigners import NearestCenterAssigner
from sparkkm.core.cluster_stats import ClusterStats
from sparkkm.core.cost_model import estimate_assignment_ns
from sparkkm.core.data.sampling import Sample, estimate_duplicate_counts
from sparkkm.core.engine.aggregator import ShuffleSize
from sparkkm.core.engine.shuffle import ShuffleAggregator
from sparkkm.core.fit_context import LocalDataset
from sparkkm.core.kernels.arrays import Floats, Ints, group_by_label, sum_by_label, to_dense
from sparkkm.core.kernels.block import Block
from sparkkm.core.kernels.hashing import hash_to_uniforms
from sparkkm.core.kmeans.hartigan.search import HartiganSearch, is_high_dimensional
from sparkkm.core.kmeans.partitioned.tuning import PartitionedSearchTuning
from sparkkm.core.kmeans.search_plan import SearchPlan
from sparkkm.core.local_search.descent import derive_seed
from sparkkm.core.tolerances import MIN_SCALE


class Partition(NamedTuple):
    """The number of centers that a partition should end with, and any that it starts from."""

    k: int
    centers: Floats | None


@dataclass(frozen=True)
class Partitioning:
    """Routes each row to a cluster by `assigner`, and from there to that cluster's partition.

    Attributes:
        assigner: The coarse clustering in the first round, and the last round's centers later.
        stats: The estimated statistics of its clusters.
        center_counts: For each of its clusters, the number of centers that its rows are to get.
        partition_indices: For each of its clusters, the index in `partitions`.
        value_bytes: The size of one feature value of a row.
    """

    assigner: NearestCenterAssigner
    stats: ClusterStats
    center_counts: Ints
    partition_indices: Ints
    partitions: list[Partition]
    value_bytes: int
    tuning: PartitionedSearchTuning

    @cached_property
    def sample_sizes(self) -> Floats:
        """The number of rows to sample from each cluster, so that its partition fits in a task."""
        tuning = self.tuning
        centers_per_partition = np.bincount(self.partition_indices, self.center_counts)
        center_elements = centers_per_partition * self.assigner.centers.shape[1]
        rows_per_center = np.clip(
            tuning.max_partition_bytes / (self.value_bytes * center_elements),
            tuning.min_rows_per_center,
            tuning.max_rows_per_center,
        )
        return np.asarray(rows_per_center[self.partition_indices] * self.center_counts)

    @cached_property
    def takes_all_rows(self) -> bool:
        """Whether each partition's sample size covers all its rows, so that none are dropped."""
        row_counts = np.bincount(self.partition_indices, self.stats.sizes)
        max_counts = np.bincount(self.partition_indices, self.sample_sizes)
        return bool((row_counts <= max_counts).all())

    def compute_inclusion_probabilities(
        self, labels: Ints, reduced_distances: Floats, weights: Floats, mean_duplicate_count: float
    ) -> Floats:
        """Return the probability of each row to be sampled for its partition's search.

        It is proportional to the mean of the row's fractions of its cluster's weight and cost.
        Duplicates are sent only once, so `mean_duplicate_count` times as many rows may be drawn.
        """
        stats = self.stats
        tuning = self.tuning
        cluster_weights = np.maximum(stats.weights, MIN_SCALE)
        min_total_cost = tuning.min_relative_cost * stats.total_cost
        min_costs = min_total_cost * cluster_weights / cluster_weights.sum() + MIN_SCALE
        costs = np.maximum(stats.costs, min_costs)
        fractions = weights * (1 / cluster_weights[labels] + reduced_distances / costs[labels]) / 2
        sizes = self.sample_sizes
        fits_in_full = stats.sizes <= sizes * mean_duplicate_count
        sizes = np.where(fits_in_full, tuning.small_cluster_oversampling * sizes, sizes)
        return np.asarray(np.minimum(sizes[labels] * mean_duplicate_count * fractions, 1))


class PartitionResult(NamedTuple):
    """The clusters that were found in one or more partitions.

    Attributes:
        centers: Shape (k, features).
        stats: Their statistics, as estimated from the sampled rows.
        split_gains: The estimated decrease in cost from splitting each cluster.
        overlaps: Shape (2, pairs): a coarse cluster, and a cluster that shares rows with it.
    """

    centers: Floats
    stats: ClusterStats
    split_gains: Floats
    overlaps: Ints


class PartitionSearchAggregator(ShuffleAggregator[PartitionResult, PartitionResult]):
    """Samples rows for each partition, and runs a short split-and-merge search in its reducer."""

    def __init__(
        self,
        dataset: LocalDataset,
        partitioning: Partitioning,
        coarse_assigner: NearestCenterAssigner | None,
        sample: Sample,
        merge_rule: str,
        seed: int,
    ) -> None:
        # Tasks need the measure and the tuning of `dataset`, but not its rows.
        self._empty_dataset = replace(dataset, rows=dataset.rows.take(slice(0)))
        self._partitioning = partitioning
        self._coarse_assigner = coarse_assigner
        self._bucket_duplicate_counts = sample.bucket_duplicate_counts
        self._mean_duplicate_count = sample.mean_duplicate_count
        self._merge_rule = merge_rule
        self._seed = seed
        self.takes_all_rows = partitioning.takes_all_rows
        row_count = float(np.minimum(partitioning.sample_sizes, partitioning.stats.sizes).sum())
        element_count = row_count * partitioning.assigner.centers.shape[1]
        self.shuffle = ShuffleSize(len(partitioning.partitions), element_count)

    def group_rows(self, block: Block) -> Iterator[tuple[int, Block]]:
        """Sample rows of `block` by their hashes, and yield each partition's index and rows."""
        partitioning = self._partitioning
        if partitioning.takes_all_rows:
            yield from self._route_all_rows(block)
            return
        labels, reduced_distances = partitioning.assigner.assign_rows(block.values)
        # Duplicates of a row are drawn together, so its probability depends on their total weight.
        duplicate_counts = estimate_duplicate_counts(block, self._bucket_duplicate_counts)
        weights = block.row_weights * duplicate_counts
        probabilities = partitioning.compute_inclusion_probabilities(
            labels, reduced_distances, weights, self._mean_duplicate_count
        )
        drawn = np.flatnonzero(hash_to_uniforms(block.row_hashes, self._seed) <= probabilities)
        for partition, members in group_by_label(partitioning.partition_indices[labels[drawn]]):
            indices = drawn[members]
            # Rounded to 24 bits, these weights have the same sum in any order.
            sampling_weights = (1 / probabilities[indices]).astype(np.float32).astype(float)
            yield partition, replace(block.take(indices), sampling_weights=sampling_weights)

    def reduce_rows(self, key: int, rows: Block) -> PartitionResult:
        """Cluster the sampled `rows` of the partition with the index `key`."""
        rows = rows.merge_equal_values()
        partition = self._partitioning.partitions[key]
        k = min(partition.k, len(rows))
        plan = self._create_plan(key, rows, k)
        centers = partition.centers
        if centers is None:
            centers = to_dense(rows.values[:1])
        search = HartiganSearch(plan)
        result = search.refine_centers(centers[:k])

        k = len(result.centers)
        rows = result.rows
        sizes = np.rint(sum_by_label(result.labels, rows.sampling_weights, k)).astype(np.int64)
        weights = sum_by_label(result.labels, rows.weights, k)
        overlaps = np.empty((2, 0), np.int64)
        if self._coarse_assigner:
            coarse_labels = self._coarse_assigner.predict_labels(rows.values)
            overlaps = np.array(np.divmod(np.unique(coarse_labels * k + result.labels), k))
        stats = ClusterStats(sizes, weights, result.costs)
        return PartitionResult(result.centers, stats, search.compute_split_gains(), overlaps)

    def combine_results(self, key_results: list[PartitionResult]) -> PartitionResult:
        """Concatenate the clusters of all partitions, and renumber them in `overlaps`."""
        overlaps = []
        first_cluster = 0
        for result in key_results:
            overlaps.append(result.overlaps + np.array([[0], [first_cluster]]))
            first_cluster += len(result.centers)
        return PartitionResult(
            np.concatenate([result.centers for result in key_results]),
            ClusterStats.concatenate([result.stats for result in key_results]),
            np.concatenate([result.split_gains for result in key_results]),
            np.hstack(overlaps),
        )

    def _route_all_rows(self, block: Block) -> Iterator[tuple[int, Block]]:
        """Yield each partition's index, and its rows of `block`."""
        partitioning = self._partitioning
        if not block.row_weights.all():  # the partitions' sizes do not count these rows
            block = block.take(block.row_weights > 0)
        if len(block) == 0:
            return
        if len(partitioning.partitions) == 1:
            yield 0, block.take(slice(None))  # a view without the raw batch
            return
        labels = partitioning.assigner.predict_labels(block.values)
        for partition, indices in group_by_label(partitioning.partition_indices[labels]):
            yield partition, block.take(indices)

    def _create_plan(self, partition_index: int, rows: Block, k: int) -> SearchPlan:
        """Plan a short search for `k` clusters of `rows`."""
        tuning = self._partitioning.tuning
        effort = self._empty_dataset.tuning.effort
        assignment_ns = estimate_assignment_ns(
            len(rows), rows.values.shape[1], k, uses_products=True
        )
        budget_ns = tuning.trial_assignments * assignment_ns + tuning.trial_ns_per_row * len(rows)
        dataset = replace(self._empty_dataset, rows=rows)
        trial_count = math.ceil(effort)
        if len(self._partitioning.partitions) > 1 and is_high_dimensional(dataset):
            trial_count -= 1  # the next round gains more than a trial, in about the same time
        return SearchPlan(
            dataset,
            k,
            derive_seed(self._seed, partition_index),
            self._merge_rule,
            budget_ns=effort * budget_ns,
            tolerance=tuning.step_tolerance,
            max_no_improvement=trial_count,
            final_tolerance=tuning.step_tolerance,
            final_steps=0,
        )
