"""Gower's distance (Gower, 1971): a weighted mean of terms, over the columns that both rows have.

A number is scaled by its range, a category is a code, and both are multiplied by their column's
weight. Each term is then the absolute difference, capped at the weight.
"""

from typing import NamedTuple

import numpy as np

from sparkkm.core.kernels.arrays import Floats, Ints
from sparkkm.core.kernels.center_updaters import CandidateValueUpdater
from sparkkm.core.kernels.compiled import kernel
from sparkkm.core.kernels.pairwise import ABSOLUTE
from sparkkm.core.kernels.sums import CompensatedSum, add_with_error
from sparkkm.core.tolerances import MIN_SCALE

# The sentinel for a missing value. Unlike NaN, it equals itself and can be sorted.
MISSING_VALUE = -(2.0**80)
# Values are clipped to this magnitude, so that none approaches the sentinel.
MAX_MAGNITUDE = 2.0**40


class GowerTerms(NamedTuple):
    """For each feature, its weight in the mean and the upper bound of its term."""

    weights: Floats
    caps: Floats


class GowerUpdater(CandidateValueUpdater):
    """A `CandidateValueUpdater` whose costs are Gower's terms, and which skips missing values."""

    def __init__(self, centers: Floats, terms: GowerTerms, alternatives: Floats) -> None:
        super().__init__(centers, ABSOLUTE, alternatives)
        self._terms = terms

    def add_rows(self, sums: CompensatedSum, labels: Ints, rows: Floats, weights: Floats) -> None:
        """Add each row's weighted Gower cost under every candidate value of its center."""
        high = sums.high.reshape(self._candidates.shape)
        low = sums.low.reshape(self._candidates.shape)
        weights = compute_term_weights(self._terms, rows, weights)
        _add_candidate_costs(self._terms.caps, self._candidates, labels, rows, weights, high, low)


def compute_term_weights(terms: GowerTerms, rows: Floats, row_weights: Floats) -> Floats:
    """Return `row_weights` divided by the total weight of each row's non-missing features.

    The fewer values a row has, the more each of its terms counts in its distance.
    """
    present_weights = np.where(rows != MISSING_VALUE, terms.weights, 0).sum(axis=1)
    return np.asarray(row_weights / np.maximum(present_weights, MIN_SCALE))


@kernel
def fill_matrix(terms: GowerTerms, rows: Floats, transposed: Floats, matrix: Floats) -> None:
    """Write to `matrix[i, j]` Gower's distance from `rows[i]` to column j of `transposed`.

    A pair with no feature in common has distance 1.
    """
    weights, caps = terms
    feature_count, point_count = transposed.shape
    has_missing = np.array(
        [(transposed[feature] == MISSING_VALUE).any() for feature in range(feature_count)]
    )
    shared_weights = np.empty(point_count)
    for row in range(len(rows)):
        for point in range(point_count):
            matrix[row, point] = 0.0
            shared_weights[point] = 0.0
        complete_weight = 0.0  # of the features that the row and every point have
        for feature in range(feature_count):
            value = rows[row, feature]
            weight = weights[feature]
            cap = caps[feature]
            if value == MISSING_VALUE:
                continue
            if not has_missing[feature]:
                complete_weight += weight
                for point in range(point_count):
                    matrix[row, point] += min(abs(value - transposed[feature, point]), cap)
                continue
            for point in range(point_count):
                is_present = transposed[feature, point] != MISSING_VALUE
                term = min(abs(value - transposed[feature, point]), cap)
                matrix[row, point] += term if is_present else 0.0
                shared_weights[point] += weight if is_present else 0.0
        for point in range(point_count):
            total_weight = shared_weights[point] + complete_weight
            matrix[row, point] = matrix[row, point] / total_weight if total_weight > 0 else 1.0


@kernel
def fill_pairs(
    terms: GowerTerms, rows: Floats, row_indices: Ints, points: Floats, labels: Ints, result: Floats
) -> None:
    """Write Gower's distance from row `row_indices[i]` to point `labels[i]` to `result[i]`."""
    weights, caps = terms
    for pair in range(len(row_indices)):
        total = 0.0
        shared_weight = 0.0
        for feature in range(rows.shape[1]):
            value = rows[row_indices[pair], feature]
            coordinate = points[labels[pair], feature]
            if value != MISSING_VALUE and coordinate != MISSING_VALUE:
                total += min(abs(value - coordinate), caps[feature])
                shared_weight += weights[feature]
        result[pair] = total / shared_weight if shared_weight > 0 else 1.0


@kernel
def _add_candidate_costs(
    caps: Floats,
    candidates: Floats,
    labels: Ints,
    rows: Floats,
    weights: Floats,
    high: Floats,
    low: Floats,
) -> None:
    """Add each row's capped terms under its cluster's `candidates` to the sums `high + low`."""
    for row in range(len(labels)):
        label = np.uint64(labels[row])
        for feature in range(rows.shape[1]):
            value = rows[row, feature]
            if value == MISSING_VALUE:
                continue
            cap = caps[feature]
            for index in range(candidates.shape[2]):
                term = min(abs(value - candidates[label, feature, index]), cap, MAX_MAGNITUDE)
                total, error = add_with_error(high[label, feature, index], weights[row] * term)
                high[label, feature, index] = total
                low[label, feature, index] += error
