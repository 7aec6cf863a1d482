"""Weighted mean and variance, from values in memory or from sums that a pass has accumulated."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from sparkkm.core.kernels.arrays import Floats, Ints, Matrix, is_sparse
from sparkkm.core.kernels.compiled import kernel
from sparkkm.core.kernels.sums import CompensatedSum, add_dense_rows

# Veltkamp's factor, which splits a float64 into two halves whose products are exact.
_SPLIT_FACTOR = 2**27 + 1
# The last bits of a sum can depend on the row order. This many bits of a deviation do not.
_DEVIATION_BITS = 32
# Every float64 is a multiple of 2 to the negative of this power.
_SUBNORMAL_BITS = 1074
# The number of sums that `ClusterMoments` keeps for each cluster and feature.
_TERM_COUNT = 5
# The terms of this many values stay in cache until they are added.
_CHUNK_VALUES = 512


def compute_mean_and_variance(values: Matrix, weight_fractions: Floats) -> tuple[Any, Any]:
    """Return the weighted mean and population variance of `values` along their first axis.

    Args:
        values: Shape (n,) or (n, features); dense or CSR, and without NaN.
        weight_fractions: Shape (n,); weights that sum to 1.
    """
    mean = weight_fractions @ values
    if is_sparse(values):  # subtracting the mean would make the matrix dense
        return compute_moments_from_sums(1, mean, weight_fractions @ (values * values))
    return mean, weight_fractions @ (values - mean) ** 2


def fill_label_moments(
    values: Floats, weights: Floats, sorted_labels: Ints, means: Floats, variances: Floats
) -> None:
    """Write the weighted mean and variance of each label's rows of `values`, ignoring NaN.

    `means` and `variances` have shape (labels, features). A label without rows keeps its entries,
    and a feature without any value gets NaN. The mean of equal values is exact.
    """
    values = np.ascontiguousarray(values, np.float64)
    _fill_run_moments(values, weights, sorted_labels, means, variances)


@kernel
def _fill_run_moments(
    values: Floats, weights: Floats, labels: Ints, means: Floats, variances: Floats
) -> None:
    """Do what `fill_label_moments` describes, by the weighted updates of West (1979)."""
    feature_count = values.shape[1]
    total_weights = np.empty(feature_count)
    for row, label in enumerate(labels):
        is_first = row == 0 or labels[row - 1] != label
        for feature in range(feature_count):
            if is_first:
                total_weights[feature] = 0
                means[label, feature] = variances[label, feature] = np.nan
            value = values[row, feature]
            if np.isnan(value) or weights[row] == 0:
                continue
            if total_weights[feature] == 0:
                means[label, feature] = value
                variances[label, feature] = 0
            previous_weight = total_weights[feature]
            total_weights[feature] += weights[row]
            deviation = value - means[label, feature]
            shift = deviation * (weights[row] / total_weights[feature])
            means[label, feature] += shift
            variance = variances[label, feature] + deviation * shift
            variances[label, feature] = variance * (previous_weight / total_weights[feature])


@dataclass(frozen=True)
class ClusterMoments:
    """Accumulates weighted means by cluster, and the mean and standard deviation of all rows.

    Products and sums keep about 106 bits, so a large mean cannot cancel a small variance.

    Attributes:
        sums: Shape (k, 5 * features). For weights w and each feature's values x, the sums of w, of
            w * x and its rounding error, and of w * x**2 and its rounding error.
    """

    sums: CompensatedSum

    @staticmethod
    def zeros(k: int, feature_count: int) -> "ClusterMoments":
        """Return the moments of `k` clusters without rows."""
        return ClusterMoments(CompensatedSum.zeros(k, _TERM_COUNT * feature_count))

    def add_rows(self, labels: Ints, values: Floats, weights: Floats) -> None:
        """Add `values`, of shape (n, features), to the clusters in `labels`. NaN is ignored."""
        values = np.ascontiguousarray(values, np.float64)
        _add_moment_terms(self.sums.high, self.sums.low, labels, values, weights)

    def merge(self, other: "ClusterMoments") -> "ClusterMoments":
        """Return the moments of the rows of both operands."""
        return ClusterMoments(self.sums.merge(other.sums))

    def compute_cluster_weights(self) -> Floats:
        """Return the total weight of the values that are not NaN, of shape (k, features)."""
        return self.sums.to_array()[:, ::_TERM_COUNT]

    def compute_cluster_means(self) -> Floats:
        """Return the weighted means, of shape (k, features). The mean of no values is NaN."""
        totals = self.sums.to_array()[:, 1::_TERM_COUNT]
        with np.errstate(invalid="ignore"):
            return totals / self.compute_cluster_weights()

    def compute_overall_moments(self) -> tuple[Floats, Floats]:
        """Return each feature's mean and standard deviation over all clusters.

        Both are NaN for a feature without values. If squares overflow, only the mean is computed.
        """
        parts = np.concatenate([self.sums.high, self.sums.low])
        totals = CompensatedSum.zeros(1, parts.shape[1])
        totals.add_rows(np.zeros(len(parts), np.int64), parts, np.ones(len(parts)))
        highs = totals.high.reshape(-1, _TERM_COUNT).tolist()
        lows = totals.low.reshape(-1, _TERM_COUNT).tolist()
        moments = [_compute_mean_and_std(high, low) for high, low in zip(highs, lows, strict=True)]
        means, stds = np.reshape(moments, (-1, 2)).T.copy()
        return means, stds


def _add_exactly(values: list[float]) -> int:
    """Return the sum of finite `values` as a multiple of the smallest positive float."""
    total = 0
    for value in values:
        numerator, denominator = value.as_integer_ratio()
        total += numerator << (_SUBNORMAL_BITS + 1 - denominator.bit_length())
    return total


def _compute_mean_and_std(high: list[float], low: list[float]) -> tuple[float, float]:
    """Return the mean and population standard deviation from one feature's compensated sums.

    The arithmetic is exact. The deviation is then rounded to `_DEVIATION_BITS` bits, so that the
    row order cannot change it.
    """
    if not high[0] > 0:
        return math.nan, math.nan
    if not all(map(math.isfinite, low)):
        return high[1] / high[0], math.nan
    weight = _add_exactly([high[0], low[0]])
    total = _add_exactly(high[1:3] + low[1:3])
    square_total = _add_exactly(high[3:] + low[3:])
    variance = max(square_total * weight - total**2, 0) / weight**2
    mantissa, exponent = math.frexp(math.sqrt(variance))
    rounded_mantissa = round(mantissa * 2**_DEVIATION_BITS)
    return total / weight, math.ldexp(rounded_mantissa, exponent - _DEVIATION_BITS)


def compute_moments_from_sums(weight: Any, total: Any, square_total: Any) -> tuple[Any, Any]:
    """Return the mean and population variance, given the sums of w, w * x and w * x**2.

    The arguments are NumPy arrays or scalars, for which a `weight` of 0 gives NaN.
    """
    with np.errstate(invalid="ignore"):
        mean = total / weight
        return mean, np.maximum(square_total / weight - mean**2, 0)


@kernel
def find_feature_minimums(rows: Floats) -> Floats:
    """Return `np.fmin.reduce(rows)`, for which NumPy is several times slower with few features."""
    minimums = np.full(rows.shape[1], np.nan)
    for row in range(len(rows)):
        for feature in range(rows.shape[1]):
            value = rows[row, feature]
            minimum = minimums[feature]
            minimums[feature] = value if (value < minimum) | math.isnan(minimum) else minimum
    return minimums


@kernel
def _add_moment_terms(
    high: Floats, low: Floats, labels: Ints, values: Floats, weights: Floats
) -> None:
    """Add the terms of each of `values` to the compensated totals `high + low` of its label."""
    feature_count = values.shape[1]
    chunk_rows = max(_CHUNK_VALUES // max(feature_count, 1), 1)
    value_weights = np.empty((chunk_rows, feature_count))
    terms = np.empty((chunk_rows, _TERM_COUNT * feature_count))
    ones = np.ones(chunk_rows)
    for start in range(0, len(labels), chunk_rows):
        chunk = values[start : start + chunk_rows]
        for row in range(len(chunk)):
            for feature in range(feature_count):
                value_weights[row, feature] = weights[start + row]
        _fill_moment_terms(chunk.ravel(), value_weights.ravel(), terms.ravel())
        add_dense_rows(high, low, labels[start : start + chunk_rows], terms, ones)


@kernel
def _fill_moment_terms(values: Floats, weights: Floats, terms: Floats) -> None:
    """Write the terms of `ClusterMoments` for each value. With flat arrays, it compiles to SIMD."""
    for index in range(len(values)):
        is_missing = math.isnan(values[index])
        value = 0.0 if is_missing else values[index]
        weight = 0.0 if is_missing else weights[index]
        product, product_error = _multiply_with_error(weight, value)
        square, square_error = _multiply_with_error(product, value)
        first = _TERM_COUNT * index
        terms[first] = weight
        terms[first + 1] = product
        terms[first + 2] = product_error
        terms[first + 3] = square
        terms[first + 4] = square_error + product_error * value


@kernel
def _multiply_with_error(first: float, second: float) -> tuple[float, float]:
    """Return the rounded product of two floats, and its exact error (Dekker's TwoProduct)."""
    product = first * second
    first_high, first_low = _split_halves(first)
    second_high, second_low = _split_halves(second)
    error = first_high * second_high - product + first_high * second_low + first_low * second_high
    return product, error + first_low * second_low


@kernel
def _split_halves(value: float) -> tuple[float, float]:
    """Split `value` into two terms of 26 bits each, so that products of such terms are exact."""
    stretched = value * _SPLIT_FACTOR
    high = stretched - (stretched - value)
    return high, value - high
