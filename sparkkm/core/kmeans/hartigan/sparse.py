"""The descent for sparse rows, which compares each row with all clusters as it moves them.

The clusters' sums are stored by feature, so a row's products with all of them read a few contiguous
ranges. A move changes only the row's own features, and the sums' norms follow from the products.
"""

from functools import cached_property

import numpy as np

from sparkkm.core import cost_model
from sparkkm.core.kernels.arrays import Bools, Floats, Ints, Matrix, compute_squared_norms
from sparkkm.core.kernels.block import Block
from sparkkm.core.kernels.compiled import reordering_kernel
from sparkkm.core.kmeans.hartigan.descent import Descent, DescentLimits, Solution
from sparkkm.core.kmeans.hartigan.moves import (
    Clusters,
    compute_leaving_factor,
    compute_move,
    linearize_cost,
    linearize_costs,
)
from sparkkm.core.tolerances import COMPARISON_TOLERANCE, MIN_DIVISOR, ROUNDING_TOLERANCE

# The data, indices and indptr of a CSR matrix, and each row's squared norm and weight.
_SparseRows = tuple[Floats, Ints, Ints, Floats, Floats]


class SparseDescent(Descent):
    """Its means are a transposed view of an array of shape (features, k)."""

    split_sweeps = 1

    def __init__(self, rows: Block, curvature: float) -> None:
        super().__init__(rows, rows.values, curvature)
        values = rows.values
        self._squared_norms = compute_squared_norms(values)
        # The norms of sums have squared weights, which could overflow or underflow.
        self._weight_unit = float(rows.weights.max())
        self._arrays = (
            values.data,
            values.indices,
            values.indptr,
            self._squared_norms,
            rows.weights / self._weight_unit,
        )

    def improve_solution(
        self, solution: Solution, is_changed: Bools, limits: DescentLimits
    ) -> None:
        """Run steps that each sweep over all rows and clusters."""
        row_indices = np.arange(len(self.rows))
        cost = solution.cost
        means, weights, _, _ = solution.clusters
        # This converts the means to sums in place, until the end.
        sum_norms = _scale_columns(means.T, weights)
        for _ in range(limits.max_steps):
            gain = self._sweep_rows(solution, sum_norms, row_indices, solution.k)
            self.spent_ns += cost_model.estimate_sparse_sweep_ns(
                len(self.rows), self.values.nnz, solution.k
            )
            cost -= gain
            if limits.is_last_step(cost, gain):
                break
        if limits.goal_cost == np.inf:
            self.recompute_clusters(solution, np.ones(solution.k, bool))
        else:  # the running statistics suffice for a trial, since a final descent follows
            _scale_columns(means.T, 1 / np.maximum(weights, MIN_DIVISOR))
            solution.cost = cost

    def create_trial_limits(self, k: int, tolerance: float, goal_cost: float) -> DescentLimits:
        """Return the limits of a single sweep, since each one reads all rows and clusters."""
        return DescentLimits(1, tolerance, goal_cost)

    def restore_costs(self, costs: Floats) -> Floats:
        """Return costs of a solution in the units of `rows`."""
        return costs * self._weight_unit

    @cached_property
    def rounding_error(self) -> float:
        """The error of a squared distance that is computed from norms and a product."""
        return ROUNDING_TOLERANCE * float(self._squared_norms.max())

    def _allocate_means(self, k: int) -> Matrix:
        return np.zeros((self.values.shape[1], k)).T

    def _recompute_statistics(self, solution: Solution, is_changed: Bools) -> None:
        means, weights, errors, sizes = solution.clusters
        _recompute_sparse_clusters(
            self._arrays,
            solution.labels,
            (means.T, weights, errors, sizes),
            is_changed,
            solution.squared_distances,
        )
        self.spent_ns += cost_model.estimate_center_update_ns(means.size, is_sparse=False)

    def _sweep_siblings(self, labels: Ints, halves: Clusters, row_indices: Ints) -> None:
        sum_norms = _scale_columns(halves.means.T, halves.weights)
        self._sweep_rows(Solution(labels, halves, np.empty(len(labels))), sum_norms, row_indices, 2)

    def _sweep_rows(
        self, solution: Solution, sum_norms: Floats, row_indices: Ints, group_size: int
    ) -> float:
        """Call `_run_sparse_sweep` on `solution`, whose means have been converted to sums."""
        sums, weights, errors, sizes = solution.clusters
        return _run_sparse_sweep(
            self._arrays,
            solution.labels,
            solution.squared_distances,
            (sums.T, sum_norms, weights, errors, sizes),
            row_indices,
            group_size,
            self.curvature,
        )


@reordering_kernel
def _scale_columns(matrix: Floats, factors: Floats) -> Floats:
    """Multiply the columns of `matrix` by `factors` in place, and return their squared norms."""
    norms = np.zeros(len(factors))
    for row in range(len(matrix)):
        for column in range(len(factors)):
            matrix[row, column] *= factors[column]
            norms[column] += matrix[row, column] ** 2
    return norms


@reordering_kernel
def _recompute_sparse_clusters(
    rows: _SparseRows,
    labels: Ints,
    clusters: tuple[Floats, Floats, Floats, Ints],
    is_changed: Bools,
    squared_distances: Floats,
) -> None:
    """Recompute from their rows the `clusters` where `is_changed`, and the rows' distances.

    `clusters` are the fields of `Clusters`, but the means have the shape (features, k).
    """
    data, indices, indptr, row_norms, row_weights = rows
    means, weights, errors, sizes = clusters
    factors = np.ones(len(weights))
    for cluster in range(len(weights)):
        if is_changed[cluster]:
            factors[cluster] = weights[cluster] = errors[cluster] = sizes[cluster] = 0
    _scale_columns(means, factors)
    for row, label in enumerate(labels):
        column = np.uint64(label)
        if is_changed[column]:
            row_weight = row_weights[row]
            weights[column] += row_weight
            sizes[column] += 1
            for entry in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
                means[np.uint64(indices[entry]), column] += row_weight * data[entry]
    for cluster in range(len(weights)):
        if is_changed[cluster]:
            factors[cluster] = 1 / max(weights[cluster], MIN_DIVISOR)
    mean_norms = _scale_columns(means, factors)
    for row, label in enumerate(labels):
        column = np.uint64(label)
        if is_changed[column]:
            product = 0.0
            for entry in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
                product += data[entry] * means[np.uint64(indices[entry]), column]
            distance = max(row_norms[row] - 2 * product + mean_norms[column], 0.0)
            squared_distances[row] = distance if sizes[column] > 1 else 0.0
            errors[column] += row_weights[row] * squared_distances[row]


@reordering_kernel
def _run_sparse_sweep(
    rows: _SparseRows,
    labels: Ints,
    squared_distances: Floats,
    statistics: tuple[Floats, Floats, Floats, Floats, Ints],
    row_indices: Ints,
    group_size: int,
    curvature: float,
) -> float:
    """Move each of `row_indices` to its cheapest cluster, and return the decrease in cost.

    `group_size` is k, or 2 if a row stays within its pair of clusters. `statistics` are the
    clusters' sums with shape (features, k), those sums' squared norms, weights, errors and sizes.
    A row's entry in `squared_distances` becomes that to its chosen mean, before any later move.
    """
    data, indices, indptr, row_norms, row_weights = rows
    sums, sum_norms, weights, errors, sizes = statistics
    # The squared norm of each mean, times its cluster's weight.
    mean_terms = sum_norms / np.maximum(weights, MIN_DIVISOR)
    slopes, intercepts = linearize_costs(errors, weights, curvature)
    products = np.empty(group_size)
    costs = np.empty(group_size)
    gain = 0.0
    for row in row_indices:
        source = labels[row]
        row_weight = row_weights[row]
        row_norm = row_norms[row]
        factor = compute_leaving_factor(row_weight, weights[source], sizes[source], 0.0)
        if factor == 0:
            continue
        start = indptr[row]
        stop = indptr[row + 1]
        if group_size == 2:
            first = source - source % 2
            left_product = right_product = 0.0
            for entry in range(np.uint64(start), np.uint64(stop)):
                feature = np.uint64(indices[entry])
                left_product += data[entry] * sums[feature, np.uint64(first)]
                right_product += data[entry] * sums[feature, np.uint64(first + 1)]
            products[0] = left_product
            products[1] = right_product
        else:
            first = 0
            _fill_products(data, indices, start, stop, sums, products)
        for offset in range(group_size):
            index = np.uint64(first + offset)
            weighted_distance = weights[index] * row_norm - 2 * products[offset] + mean_terms[index]
            error = weighted_distance / (weights[index] + row_weight)
            costs[offset] = slopes[index] * error + intercepts[index]
        costs[source - first] = np.inf
        destination = source
        lowest_cost = np.inf
        for offset in range(group_size):
            if costs[offset] < lowest_cost:
                destination = first + offset
                lowest_cost = costs[offset] - COMPARISON_TOLERANCE * abs(costs[offset])
        distance = (mean_terms[source] - 2 * products[source - first]) / weights[source] + row_norm
        squared_distances[row] = max(distance, 0.0)
        if destination == source:
            continue

        source_change, leaving_cost = compute_move(
            max(distance, 0.0), -row_weight, errors[source], weights[source], curvature
        )
        weight = max(weights[destination], MIN_DIVISOR)
        distance = (mean_terms[destination] - 2 * products[destination - first]) / weight + row_norm
        destination_change, joining_cost = compute_move(
            max(distance, 0.0), row_weight, errors[destination], weights[destination], curvature
        )
        if not joining_cost < -leaving_cost * factor:
            continue

        labels[row] = destination
        squared_distances[row] = max(distance, 0.0)
        gain -= leaving_cost + joining_cost
        for cluster, sign, change in (
            (source, -1, source_change),
            (destination, 1, destination_change),
        ):
            weight = sign * row_weight
            for entry in range(np.uint64(start), np.uint64(stop)):
                sums[np.uint64(indices[entry]), np.uint64(cluster)] += weight * data[entry]
            sum_norms[cluster] += weight * (2 * products[cluster - first] + weight * row_norm)
            weights[cluster] += weight
            sizes[cluster] += sign
            errors[cluster] = max(errors[cluster] + change, 0.0)
            mean_terms[cluster] = sum_norms[cluster] / weights[cluster]
            slopes[cluster], intercepts[cluster] = linearize_cost(
                errors[cluster], weights[cluster], curvature
            )
    return gain


@reordering_kernel
def _fill_products(
    data: Floats, indices: Ints, start: int, stop: int, sums: Floats, products: Floats
) -> None:
    """Multiply the entries from `start` to `stop` by each column of `sums`."""
    for column in range(len(products)):
        products[column] = 0
    # Four entries at a time, since storing each sum costs more than the arithmetic.
    for entry in range(start, stop, 4):
        value_0, feature_0 = _read_entry(data, indices, entry, stop)
        value_1, feature_1 = _read_entry(data, indices, entry + 1, stop)
        value_2, feature_2 = _read_entry(data, indices, entry + 2, stop)
        value_3, feature_3 = _read_entry(data, indices, entry + 3, stop)
        for column in range(len(products)):
            first_pair = value_0 * sums[feature_0, column] + value_1 * sums[feature_1, column]
            second_pair = value_2 * sums[feature_2, column] + value_3 * sums[feature_3, column]
            products[column] += first_pair + second_pair


@reordering_kernel
def _read_entry(data: Floats, indices: Ints, entry: int, stop: int) -> tuple[float, np.uint64]:
    """Return the value and the feature of `entry`. From `stop` on, the value is 0."""
    position = np.uint64(min(entry, stop - 1))
    return data[position] * (entry < stop), np.uint64(indices[position])
