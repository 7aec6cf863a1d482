"""Aggregators for the mean, variance and extreme values of each numeric feature."""

from dataclasses import dataclass

import numpy as np

from sparkkm.core.engine.accumulators import CompositeBuffer, merge_optional
from sparkkm.core.engine.aggregator import Aggregator
from sparkkm.core.kernels.arrays import Bools, Floats
from sparkkm.core.kernels.block import Block
from sparkkm.core.kernels.moments import (
    ClusterMoments,
    compute_moments_from_sums,
    find_feature_minimums,
)

# Relative. Values of each precision that are this close differ only by rounding.
FLOAT64_NOISE_TOLERANCE = 2.0**-46
_FLOAT32_NOISE_TOLERANCE = 2.0**-22
# Multiples of this, such as integers, fit in float32 without having been rounded to it.
_EXACT_VALUE_STEP = 0.125


@dataclass(frozen=True)
class Moments:
    """Statistics of each feature, over its non-missing values in rows of positive weight.

    Attributes:
        weights: The total weight of those values. Shape (features,), like the next two.
        means: The weighted means.
        standard_deviations: The weighted population standard deviations.
        smallest_values: Shape (extreme_count, features), ascending.
        largest_values: Shape (extreme_count, features), descending.
    """

    weights: Floats
    means: Floats
    standard_deviations: Floats
    smallest_values: Floats
    largest_values: Floats

    @property
    def minimums(self) -> Floats:
        """The minimum of each feature."""
        return np.asarray(self.smallest_values[0])

    @property
    def maximums(self) -> Floats:
        """The maximum of each feature."""
        return np.asarray(self.largest_values[0])

    @property
    def is_varying(self) -> Bools:
        """Whether each feature's range exceeds the rounding noise of its apparent precision."""
        extremes = np.array([self.minimums, self.maximums])
        with np.errstate(over="ignore"):
            is_float32 = (extremes.astype(np.float32) == extremes).all(axis=0)
        is_float32 &= (extremes % _EXACT_VALUE_STEP != 0).any(axis=0)
        tolerances = np.where(is_float32, _FLOAT32_NOISE_TOLERANCE, FLOAT64_NOISE_TOLERANCE)
        return np.asarray(self.maximums - self.minimums > tolerances * np.abs(extremes).max(axis=0))

    def get_trimmed_range(self, trim_count: int) -> tuple[Floats, Floats]:
        """Return each feature's minimum and maximum without `trim_count` values at each end.

        A feature that has too few values keeps its full range.
        """
        trim_count = min(trim_count, len(self.smallest_values) - 1)
        low = self.smallest_values[trim_count]
        high = self.largest_values[trim_count]
        is_ordered = low <= high
        return np.where(is_ordered, low, self.minimums), np.where(is_ordered, high, self.maximums)


@dataclass(frozen=True)
class _SmallestValues:
    """Accumulates the `max_count` smallest `values` of each feature, in ascending order."""

    max_count: int
    values: Floats

    @staticmethod
    def from_rows(rows: Floats, max_count: int) -> "_SmallestValues":
        """Keep the `max_count` smallest values of each feature of `rows`, shape (n, features).

        They are in ascending order, and NaN sorts last.
        """
        if max_count == 1:
            return _SmallestValues(1, find_feature_minimums(rows)[None])
        if len(rows) > max_count:
            rows = np.partition(rows, max_count, axis=0)[:max_count]
        return _SmallestValues(max_count, np.sort(rows, axis=0))

    def merge(self, other: "_SmallestValues") -> "_SmallestValues":
        """Merge two partitions' results, keeping the `max_count` smallest values per feature."""
        return self.from_rows(np.concatenate([self.values, other.values]), self.max_count)


@dataclass
class _MomentsBuffer(CompositeBuffer):
    """The fields are None until the first block gives the number of features."""

    # All rows form a single cluster.
    power_sums: ClusterMoments | None = None
    smallest: _SmallestValues | None = None
    negated_largest: _SmallestValues | None = None


@dataclass(frozen=True)
class MomentsAggregator(Aggregator[_MomentsBuffer, Moments]):
    """Computes `Moments` that do not depend on the order or the partitioning of the rows.

    Attributes:
        extreme_count: How many of the smallest and of the largest values to keep.
        bounds: The lower and upper bound of each feature, to which values are clipped first.
    """

    extreme_count: int = 1
    bounds: tuple[Floats, Floats] | None = None

    def create_buffer(self) -> _MomentsBuffer:
        """Return a buffer for power sums and extreme values, which the first block allocates."""
        return _MomentsBuffer()

    def add_block(self, buffer: _MomentsBuffer, block: Block) -> None:
        """Add each feature's extreme values and weighted sums of 1, x and x**2 to `buffer`."""
        values = np.ascontiguousarray(block.values, np.float64)
        if not block.weights.all():
            values = np.where(block.weights[:, None] > 0, values, np.nan)
        if self.bounds is not None:
            values = np.clip(values, *self.bounds)
        smallest = _SmallestValues.from_rows(values, self.extreme_count)
        buffer.smallest = merge_optional(buffer.smallest, smallest)
        negated_largest = _SmallestValues.from_rows(-values, self.extreme_count)
        buffer.negated_largest = merge_optional(buffer.negated_largest, negated_largest)

        if buffer.power_sums is None:
            buffer.power_sums = ClusterMoments.zeros(1, values.shape[1])
        buffer.power_sums.add_rows(np.zeros(len(block), np.int64), values, block.weights)

    def finish_result(self, buffer: _MomentsBuffer) -> Moments:
        """Return each feature's total weight, mean, standard deviation and extreme values.

        The mean and the variance are computed from the sums in exact rational arithmetic.
        """
        sums = buffer.power_sums
        assert sums is not None
        assert buffer.smallest is not None
        assert buffer.negated_largest is not None
        [weights] = sums.compute_cluster_weights()
        means, deviations = np.where(weights > 0, sums.compute_overall_moments(), 0)
        largest_values = -buffer.negated_largest.values
        return Moments(weights, means, deviations, buffer.smallest.values, largest_values)


@dataclass(frozen=True)
class _RunningVariance:
    """Accumulates a total weight, and the mean and variance of each feature."""

    weight: float
    means: Floats
    variances: Floats

    def merge(self, other: "_RunningVariance") -> "_RunningVariance":
        """Pool two partitions' weights, means and variances (Chan, Golub and LeVeque, 1983)."""
        weight = self.weight + other.weight
        self_fraction = self.weight / weight
        other_fraction = other.weight / weight
        differences = other.means - self.means
        within = self_fraction * self.variances + other_fraction * other.variances
        between = self_fraction * other_fraction * differences**2
        return _RunningVariance(weight, self.means + other_fraction * differences, within + between)


@dataclass
class _VarianceBuffer(CompositeBuffer):
    """`moments` is None until a block has a positive weight."""

    moments: _RunningVariance | None = None


class VarianceAggregator(Aggregator[_VarianceBuffer, Floats]):
    """Computes the weighted variance of each unscaled feature, cheaply enough to join any pass.

    The last bits depend on the row order, so the result may validate input but not enter a model.
    """

    needs_raw_batch = True

    def create_buffer(self) -> _VarianceBuffer:
        """Return a buffer with no mean and variance yet. The first weighted block sets them."""
        return _VarianceBuffer()

    def add_block(self, buffer: _VarianceBuffer, block: Block) -> None:
        """Merge the mean and variance of `block` into `buffer`."""
        weight = float(block.weights.sum())
        if not weight:
            return
        # Subtracting one row avoids cancellation, and makes a constant's variance exactly 0.
        origin = block.raw_batch.encoded_values[block.weights.argmax()]
        shifted = block.raw_batch.encoded_values - origin
        totals = block.weights @ shifted
        square_totals = block.weights @ np.square(shifted, out=shifted)
        means, variances = compute_moments_from_sums(weight, totals, square_totals)
        block_moments = _RunningVariance(weight, origin + means, variances)
        buffer.moments = merge_optional(buffer.moments, block_moments)

    def finish_result(self, buffer: _VarianceBuffer) -> Floats:
        """Return each unscaled feature's weighted variance, or 0 where it is rounding noise.

        The result is empty if no row has weight.
        """
        moments = buffer.moments
        if moments is None:
            return np.zeros(0)
        is_varying = moments.variances > (FLOAT64_NOISE_TOLERANCE * moments.means) ** 2
        return np.where(is_varying, moments.variances, 0)
