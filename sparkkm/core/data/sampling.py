"""A bounded sample of distinct rows that depends only on the rows and the seed.

This is priority sampling (Duffield, Lund and Thorup, 2007), with a hash of each row's content as
its random number. A row's inclusion probability grows with its importance, which by default is its
weight times its estimated number of duplicates.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from sparkkm.core.assigners import Assigner
from sparkkm.core.engine.accumulators import CompositeBuffer, Sum, merge_optional
from sparkkm.core.engine.aggregator import Aggregator
from sparkkm.core.engine.coroutines import Coroutine, run_aggregator
from sparkkm.core.engine.size_limits import MAX_CENTER_TABLE_ELEMENTS, check_center_table_size
from sparkkm.core.kernels.arrays import (
    Bools,
    Floats,
    Hashes,
    Ints,
    compute_nnz_per_row,
    find_run_starts,
    is_sparse,
)
from sparkkm.core.kernels.block import Block
from sparkkm.core.kernels.hashing import hash_to_uniforms
from sparkkm.core.kernels.top_rows import TopKRows
from sparkkm.core.preprocessing.vectors import select_sparse_features
from sparkkm.core.tolerances import MIN_SAMPLING_WEIGHT, MIN_SCALE
from sparkkm.core.tuning import Tuning

# Rows are counted in hash buckets, which reveals those with many duplicates.
_BUCKET_BITS = 16
_BUCKET_COUNT = 2**_BUCKET_BITS
_FIBONACCI_HASH_MULTIPLIER = 0x9E3779B97F4A7C15
# This quantile of the bucket counts estimates the count of a bucket without duplicates.
_BACKGROUND_QUANTILE = 0.1
# A bucket's excess over that count is noise up to this many Poisson standard deviations.
_BUCKET_NOISE_DEVIATIONS = 4
# An excess is heavy above this multiple of the rows per sampled row, plus this many rows.
_HEAVY_EXCESS_FACTOR = 4
_HEAVY_EXCESS_MARGIN = 20
# A task's quota exceeds its expected part of the sample by this factor, this many Poisson
# standard deviations and this many rows. If that is too few, another pass has a larger one.
_QUOTA_FACTOR = 1.15
_QUOTA_DEVIATIONS = 6
_QUOTA_MARGIN = 16


@dataclass(frozen=True)
class SamplingTuning:
    """The size of the sample that the driver holds."""

    # Enough rows that centers found on them are within about k / rows of their optimal cost.
    default_rows: int = 40_000
    # Low-dimensional rows are cheap, so k-means samples as many values as a default sample with
    # this many features has.
    default_feature_count: int = 12
    # More clusters need more rows.
    rows_per_cluster: int = 200
    # Searching a larger sample would take longer than the passes.
    max_rows: int = 2**17
    # High-dimensional rows get a smaller sample: 128 MB in total.
    max_elements: int = 2**24
    # The number of stored values in sparse rows is not known before they are sampled.
    max_sparse_rows: int = 20_000
    # k-means then draws a larger sample, with up to this many stored values: 64 MB.
    max_sparse_elements: int = 2**22
    # That sample has at most this many rows, which replaces `max_rows`.
    max_enlarged_sparse_rows: int = 2**18
    # Overrides `max_elements` and `max_sparse_rows`, while the centers' table is within its limit.
    min_rows_per_cluster: int = 4
    # The smallest sample of dense rows.
    min_dense_rows: int = 512
    # The tasks may send this many values in total (16 MB), even if the sample is smaller.
    min_transfer_elements: int = 2**21


class SampleSize:
    """The policy for the size of a sample, for a search of `k` clusters."""

    def __init__(self, k: int, tuning: Tuning) -> None:
        self.k = k
        self.sampling_tuning = tuning.get(SamplingTuning)

    def compute_row_count(self, block: Block) -> int:
        """Return the sample size for rows with the feature count and sparsity of `block`."""
        tuning = self.sampling_tuning
        preferred_rows = max(tuning.default_rows, tuning.rows_per_cluster * self.k)
        preferred_rows = min(preferred_rows, tuning.max_rows)
        min_rows = tuning.min_rows_per_cluster * self.k
        if is_sparse(block.values):
            return max(min(preferred_rows, tuning.max_sparse_rows), min_rows)
        feature_count = block.values.shape[1]
        min_rows = min(min_rows, 2 * MAX_CENTER_TABLE_ELEMENTS // feature_count)
        affordable_rows = min(preferred_rows, tuning.max_elements // feature_count)
        return max(affordable_rows, min_rows, tuning.min_dense_rows)

    def enlarge_for_sparse_rows(self, rows: Block) -> "SampleSize | None":
        """Return the size of a second sample, if the sparse `rows` of the first call for one."""
        return None


@dataclass(frozen=True)
class Sample:
    """Distinct rows whose `sampling_weights` scale them up to represent the whole input.

    Attributes:
        rows: The sampled rows.
        duplicate_counts: How often each sampled row occurs in the input.
        is_complete: Whether `rows` is the whole input, so that passes can stay on the driver.
        nonzero_features: For sparse input, the features that are nonzero in any input row.
        size: The policy that set the number of rows.
        bucket_duplicate_counts: The estimated number of duplicates of a row in each hash bucket,
            or None if no row is heavily duplicated. It saves a later `draw_sample` one pass.
    """

    rows: Block
    duplicate_counts: Floats
    is_complete: bool
    nonzero_features: Ints | None
    size: SampleSize
    bucket_duplicate_counts: Floats | None = None

    @property
    def mean_duplicate_count(self) -> float:
        """How often a distinct row occurs on average, beyond `bucket_duplicate_counts`."""
        sampling_weights = self.rows.sampling_weights
        known_duplicates = estimate_duplicate_counts(self.rows, self.bucket_duplicate_counts)
        row_count = (sampling_weights / known_duplicates).sum()
        distinct_row_count = (sampling_weights / self.duplicate_counts).sum()
        return max(float(row_count / distinct_row_count), 1)

    def select_rows(self, mask: Bools) -> "Sample":
        """Return the sample of the rows where `mask` is true."""
        return replace(
            self, rows=self.rows.take(mask), duplicate_counts=self.duplicate_counts[mask]
        )

    def select_features(self, feature_indices: Ints) -> "Sample":
        """Return the sample with only the `feature_indices` columns of its sparse rows."""
        values = select_sparse_features(self.rows.values, feature_indices)
        return replace(self, rows=replace(self.rows, values=values))


@dataclass(frozen=True)
class Sensitivity:
    """An importance function that favors costly rows and small clusters (Bachem et al., 2017).

    Attributes:
        assigner: An approximate clustering.
        cluster_weights: The total weight of each of its clusters.
        total_cost: Its total cost.
        cost_is_distance: Whether a row's cost is its distance, and not its reduced distance.
    """

    assigner: Assigner
    cluster_weights: Floats
    total_cost: float
    cost_is_distance: bool = False

    def __call__(self, block: Block) -> Floats:
        """Assign the rows of `block`, and return their importances."""
        return self.compute_importances(block, *self.assigner.assign_rows(block.values))

    def compute_importances(self, block: Block, labels: Ints, reduced_distances: Floats) -> Floats:
        """Return weight x (cost / `total_cost` + 1 / (k x cluster weight)) for each row."""
        k = len(self.cluster_weights)
        cluster_terms = 1 / (k * np.maximum(self.cluster_weights, MIN_SCALE))
        costs = reduced_distances
        if self.cost_is_distance:
            costs = self.assigner.measure.to_distances(reduced_distances)
        cost_terms = costs / max(self.total_cost, MIN_SCALE)
        importances: Floats = block.row_weights * (cost_terms + cluster_terms[labels])
        return importances


def draw_sample(
    size: SampleSize,
    seed: int,
    min_row_count: int,
    importance_function: Callable[[Block], Floats] | None = None,
    bucket_duplicate_counts: Floats | None = None,
) -> Coroutine[Sample]:
    """Draw a weighted sample of the distinct input rows, independently of their partitioning.

    It normally takes one pass, and more if some rows are heavily duplicated or the partitions
    differ greatly.

    Args:
        size: The policy for the number of rows.
        seed: Seeds the hash that serves as each row's random number.
        min_row_count: A lower bound on the number of input rows. It limits what each task sends.
        importance_function: Returns each row's importance, in place of its weight.
        bucket_duplicate_counts: That of an earlier `Sample` of the same input.
    """
    quota_per_row = _QUOTA_FACTOR / max(min_row_count, 1)
    aggregator = _SampleAggregator(
        size, seed, quota_per_row, importance_function, bucket_duplicate_counts
    )
    while True:
        buffer = yield from run_aggregator(aggregator)
        top_rows = buffer.top_rows
        assert top_rows is not None
        assert buffer.buckets is not None
        rows, _ = top_rows.get_sorted_rows()
        features = buffer.nonzero_features.indices if buffer.nonzero_features else None
        if top_rows.threshold == -np.inf:
            # Sorted by hash, so that the order does not depend on which attempt drew them.
            rows = rows.take(np.argsort(rows.row_hashes))
            return Sample(rows, rows.sampling_weights, True, features, size)

        known_duplicates = aggregator.bucket_duplicate_counts
        new_duplicates = None
        if known_duplicates is None:
            new_duplicates = _detect_heavy_duplicates(buffer.buckets.to_counts(), top_rows.max_rows)
        if new_duplicates is None and len(rows) == top_rows.max_rows:
            probabilities = np.minimum(aggregator.compute_importances(rows) / top_rows.threshold, 1)
            reweighted = replace(rows, sampling_weights=rows.sampling_weights / probabilities)
            return Sample(
                reweighted, rows.sampling_weights, False, features, size, known_duplicates
            )

        quota_per_row = max(aggregator.quota_per_row, 1 / buffer.row_count.value)
        aggregator = replace(
            aggregator,
            quota_per_row=quota_per_row * 2 * top_rows.max_rows / len(rows),
            bucket_duplicate_counts=known_duplicates if new_duplicates is None else new_duplicates,
        )


def estimate_duplicate_counts(
    block: Block, bucket_duplicate_counts: Floats | None
) -> Floats | float:
    """Estimate how often each row of `block` occurs in the input; 1.0 without bucket counts."""
    if bucket_duplicate_counts is None:
        return 1.0
    return bucket_duplicate_counts[_compute_buckets(block.row_hashes)]


def _compute_buckets(row_hashes: Hashes) -> Ints:
    """Return each row's hash bucket, in which duplicate rows are counted."""
    mixed_hashes = row_hashes * np.uint64(_FIBONACCI_HASH_MULTIPLIER)
    return (mixed_hashes >> np.uint64(64 - _BUCKET_BITS)).view(np.int64)


def _detect_heavy_duplicates(bucket_counts: Ints, sample_size: int) -> Floats | None:
    """Estimate the duplicates of a row in each bucket, or return None if none has many."""
    background = np.quantile(bucket_counts, _BACKGROUND_QUANTILE)
    excess = bucket_counts - background - _BUCKET_NOISE_DEVIATIONS * np.sqrt(background)
    min_heavy_excess = _HEAVY_EXCESS_FACTOR * bucket_counts.sum() / min(sample_size, _BUCKET_COUNT)
    is_heavy = excess > min_heavy_excess + _HEAVY_EXCESS_MARGIN
    return np.maximum(excess, 1.0) if is_heavy.any() else None


@dataclass(frozen=True)
class _FeatureSet:
    """An accumulator of sorted, distinct feature indices."""

    indices: Ints

    @staticmethod
    def from_indices(indices: Ints) -> "_FeatureSet":
        """Return the set of `indices`. A sort is several times faster than `np.unique`."""
        sorted_indices = np.sort(indices)
        return _FeatureSet(sorted_indices[find_run_starts(sorted_indices)].astype(np.int64))

    def merge(self, other: "_FeatureSet") -> "_FeatureSet":
        """Return the sorted union of two partitions' feature indices."""
        return self.from_indices(np.concatenate([self.indices, other.indices]))


@dataclass(frozen=True)
class _BucketHistogram:
    """An accumulator of the rows in each hash bucket: `counts`, plus the rows of `pending_hashes`.

    A few rows stay pending, since their hashes are much smaller than the table of counts.
    """

    pending_hashes: Hashes
    counts: Ints | int = 0

    def merge(self, other: "_BucketHistogram") -> "_BucketHistogram":
        """Return the histogram of the rows of both operands."""
        pending_hashes = np.concatenate([self.pending_hashes, other.pending_hashes])
        merged = _BucketHistogram(pending_hashes, self.counts + other.counts)
        if len(pending_hashes) < _BUCKET_COUNT:
            return merged
        return _BucketHistogram(np.empty(0, np.uint64), merged.to_counts())

    def to_counts(self) -> Ints:
        """Return the number of rows in each bucket."""
        buckets = _compute_buckets(self.pending_hashes)
        return self.counts + np.bincount(buckets, minlength=_BUCKET_COUNT)


@dataclass
class _SampleBuffer(CompositeBuffer):
    """The rows of highest priority, and the counts that show whether they are a valid sample."""

    row_count: Sum[int]
    # How many of `top_rows` may be sent to the reducers.
    row_quota: Sum[int]
    buckets: _BucketHistogram | None = None
    top_rows: TopKRows | None = None
    nonzero_features: _FeatureSet | None = None


@dataclass(frozen=True)
class _SampleAggregator(Aggregator[_SampleBuffer, _SampleBuffer]):
    """One attempt at a priority sample. A row's priority is its importance / its random number."""

    size: SampleSize
    seed: int
    # The fraction of the sample that a task may send for each row that it reads. Without this
    # bound every task would send a whole sample.
    quota_per_row: float
    importance_function: Callable[[Block], Floats] | None
    bucket_duplicate_counts: Floats | None

    def compute_importances(self, block: Block) -> Floats:
        """Return the importance of each row of `block`, together with all its duplicates."""
        function = self.importance_function
        importances = block.row_weights if function is None else function(block)
        importances = importances * estimate_duplicate_counts(block, self.bucket_duplicate_counts)
        # Rows without weight are sampled last, but can still be sampled.
        return np.maximum(importances, MIN_SAMPLING_WEIGHT)

    def create_buffer(self) -> _SampleBuffer:
        """Return zeroed row counts. The first block creates `buckets` and `top_rows`."""
        return _SampleBuffer(Sum(0), Sum(0))

    def add_block(self, buffer: _SampleBuffer, block: Block) -> None:
        """Count the rows of `block`, and keep those whose priority is high enough."""
        if is_sparse(block.values):
            features = _FeatureSet.from_indices(block.values.indices)
            buffer.nonzero_features = merge_optional(buffer.nonzero_features, features)
        else:
            check_center_table_size(self.size.k, block.values.shape[1])
        if buffer.top_rows is None:
            buffer.top_rows = TopKRows(self.size.compute_row_count(block))
        priorities = self.compute_importances(block) / hash_to_uniforms(block.row_hashes, self.seed)
        buffer.top_rows.push_rows(block, priorities)
        buffer.row_count.add(len(block))
        buffer.buckets = merge_optional(buffer.buckets, _BucketHistogram(block.row_hashes))
        quota = self._compute_quota(block, buffer.row_count.value, buffer.top_rows.max_rows)
        buffer.row_quota = Sum(quota)
        buffer.top_rows.truncate_if_oversized(quota)

    def finish_partition(self, buffer: _SampleBuffer) -> _SampleBuffer:
        """Return `buffer` with only as many top-priority rows as this partition may send."""
        if buffer.top_rows is not None:
            buffer.top_rows.truncate_rows(buffer.row_quota.value)
        return buffer

    def finish_result(self, buffer: _SampleBuffer) -> _SampleBuffer:
        """Return the sampled rows and the counts, from which `draw_sample` decides on a retry."""
        return buffer

    def _compute_quota(self, block: Block, row_count: int, sample_size: int) -> int:
        """Return how many rows a task may send after reading `row_count` rows like `block`."""
        # A small sample can be sent several times over, which saves a pass if rows are duplicated.
        sample_elements = sample_size * (compute_nnz_per_row(block.values) + 1)
        oversampling = max(self.size.sampling_tuning.min_transfer_elements / sample_elements, 1)
        expected_rows = self.quota_per_row * oversampling * row_count * sample_size
        quota = expected_rows + _QUOTA_DEVIATIONS * expected_rows**0.5 + _QUOTA_MARGIN
        return int(min(sample_size, quota))
