"""The cost of moving one row between clusters, and sweeps of such moves over dense rows.

`curvature` is 1 / radius² if the centers are means projected onto a sphere, and otherwise 0.
Hot loops use unsigned indices, which Numba does not test for negative values.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sparkkm.core.kernels.arrays import Bools, Floats, Ints, Matrix
from sparkkm.core.kernels.compiled import kernel, reordering_kernel
from sparkkm.core.tolerances import COMPARISON_TOLERANCE, MIN_DIVISOR

# Ends a row of candidate clusters that is shorter than the others.
NO_CANDIDATE = -1
# A row stays if the rest of its cluster has less than this fraction of its weight, because their
# mean would be lost to rounding.
_MIN_REMAINING_WEIGHT = 1e-6
# A mean that is nearer to the center of the sphere than this fraction of the radius counts as that.
_MIN_RELATIVE_NORM = 1e-3


class Clusters(NamedTuple):
    """The running statistics of k clusters. An empty cluster has zeros.

    Attributes:
        means: Shape (k, features).
        weights: The total weight of each cluster's rows.
        errors: The weighted sum of their squared distances to the mean.
        sizes: The number of those rows.
    """

    means: Matrix
    weights: Floats
    errors: Floats
    sizes: Ints


# The weights, errors and sizes of `Clusters`.
_Statistics = tuple[Floats, Floats, Ints]


@kernel
def compute_cluster_cost(error: float, weight: float, curvature: float) -> float:
    """Return a cluster's sum of squared distances to its center, given the `error` of its mean."""
    if curvature == 0:
        return error
    return float(2 * error / (1 + _compute_relative_norm(error, weight, curvature)))


@kernel
def compute_cluster_costs(errors: Floats, weights: Floats, curvature: float) -> Floats:
    """Return `compute_cluster_cost` for each cluster."""
    costs = np.empty(len(errors))
    for cluster in range(len(errors)):
        costs[cluster] = compute_cluster_cost(errors[cluster], weights[cluster], curvature)
    return costs


@kernel
def summarize_clusters(
    statistics: _Statistics, is_changed: Bools, curvature: float
) -> tuple[float, int]:
    """Return the cost of all clusters, and the number of rows in those where `is_changed`."""
    weights, errors, sizes = statistics
    cost = 0.0
    row_count = 0
    for cluster in range(len(sizes)):
        cost += compute_cluster_cost(errors[cluster], weights[cluster], curvature)
        row_count += sizes[cluster] * is_changed[cluster]
    return cost, row_count


@kernel
def list_bisection_rows(seed_rows: Ints, sizes: Ints, row_count: int, sweep_count: int) -> Ints:
    """Return the `seed_rows` of the clusters with several rows, then all rows `sweep_count` times.

    Joining an empty cluster costs nothing, so each seed starts the second half of its cluster.
    """
    row_indices = np.empty(len(sizes) + sweep_count * row_count, np.int64)
    count = 0
    for cluster, size in enumerate(sizes):
        row_indices[count] = seed_rows[cluster]
        count += size > 1
    for _ in range(sweep_count):
        for row in range(row_count):
            row_indices[count + row] = row
        count += row_count
    return row_indices[:count]


@kernel
def compute_split_gains(clusters: _Statistics, halves: _Statistics, curvature: float) -> Floats:
    """Return the decrease in cost from replacing each cluster i with the halves 2i and 2i + 1."""
    gains = compute_cluster_costs(clusters[1], clusters[0], curvature)
    half_costs = compute_cluster_costs(halves[1], halves[0], curvature)
    for cluster in range(len(gains)):
        gain = gains[cluster] - (half_costs[2 * cluster] + half_costs[2 * cluster + 1])
        gains[cluster] = gain if gain > 0 and halves[2][2 * cluster + 1] > 0 else 0.0
    return gains


@kernel
def sweep_siblings(
    rows: Matrix,
    row_weights: Floats,
    labels: Ints,
    halves: Clusters,
    row_indices: Ints,
    curvature: float,
) -> None:
    """Let each of `row_indices` in turn move between its even label and the next one."""
    candidates = np.empty((len(row_indices), 2), np.int32)
    for index, row in enumerate(row_indices):
        candidates[index, 0] = labels[row]
        candidates[index, 1] = labels[row] + 1
    gains = np.zeros(len(halves.sizes))
    is_dry_run = len(rows) < 0  # a literal False would compile `run_sweep` a second time
    run_sweep(
        rows,
        row_weights,
        labels,
        halves,
        row_indices,
        candidates,
        curvature,
        0.0,
        gains,
        is_dry_run,
    )


@kernel
def _compute_relative_norm(error: float, weight: float, curvature: float) -> float:
    """Return the norm of the mean of rows on the sphere, as a fraction of the radius."""
    return float(np.sqrt(max(1 - curvature * error / max(weight, MIN_DIVISOR), 0.0)))


@kernel
def linearize_cost(error: float, weight: float, curvature: float) -> tuple[float, float]:
    """Return the derivatives of `compute_cluster_cost` by `error` and by `weight`.

    They rank the clusters that a row could join, with no square root for each pair.
    """
    if curvature == 0:
        return 1.0, 0.0
    norm = max(_compute_relative_norm(error, weight, curvature), _MIN_RELATIVE_NORM)
    return 1 / norm, -((1 - norm) ** 2) / (norm * curvature)


@kernel
def linearize_costs(errors: Floats, weights: Floats, curvature: float) -> tuple[Floats, Floats]:
    """Return `linearize_cost` for each cluster."""
    slopes = np.empty(len(errors))
    intercepts = np.empty(len(errors))
    for index in range(len(errors)):
        slopes[index], intercepts[index] = linearize_cost(errors[index], weights[index], curvature)
    return slopes, intercepts


@kernel
def compute_move(
    squared_distance: float, row_weight: float, error: float, weight: float, curvature: float
) -> tuple[float, float]:
    """Return by how much a cluster's error and its cost grow if a row joins it.

    The cluster has `error` and `weight`. With a negative `row_weight`, the row leaves instead.
    """
    new_weight = weight + row_weight
    error_change = squared_distance * row_weight * (weight / new_weight)
    if curvature == 0:
        return error_change, error_change
    new_cost = compute_cluster_cost(max(error + error_change, 0.0), new_weight, curvature)
    return error_change, new_cost - compute_cluster_cost(error, weight, curvature)


@kernel
def compute_leaving_factor(row_weight: float, weight: float, size: int, penalty: float) -> float:
    """Return the factor on what a row saves by leaving its cluster, or 0 if it must stay.

    A positive `penalty` overstates the row's pull on its own mean, as if that many more copies of
    it left. Rows then make moves that cost a little, which anneals a poor local minimum.
    """
    remaining_weight = weight - row_weight
    if size < 2 or remaining_weight <= _MIN_REMAINING_WEIGHT * row_weight:
        return 0.0
    if penalty == 0:  # this is the hot path, and a division is slow
        return 1 - COMPARISON_TOLERANCE
    return 1 - COMPARISON_TOLERANCE + min(penalty * row_weight / remaining_weight, 1.0)


@reordering_kernel
def compute_squared_distance(
    rows: Matrix, row: np.uint64, means: Matrix, cluster: np.uint64
) -> float:
    """Return the squared distance from `rows[row]` to `means[cluster]`, in the type of `rows`."""
    total = rows.dtype.type(0)
    for feature in range(rows.shape[1]):
        difference = rows[row, feature] - means[cluster, feature]
        total += difference * difference
    return float(total)


@reordering_kernel
def _shift_mean(
    rows: Matrix, row: np.uint64, means: Matrix, cluster: np.uint64, fraction: float
) -> None:
    """Move `means[cluster]` by `fraction` of the way to `rows[row]`."""
    step = rows.dtype.type(fraction)
    for feature in range(rows.shape[1]):
        mean = means[cluster, feature]
        means[cluster, feature] = mean + step * (rows[row, feature] - mean)


@reordering_kernel
def run_sweep(
    rows: Matrix,
    row_weights: Floats,
    labels: Ints,
    clusters: Clusters,
    row_indices: Ints,
    candidates: NDArray[np.int32],
    curvature: float,
    penalty: float,
    cluster_gains: Floats,
    is_dry_run: bool,
) -> None:
    """Move each row `row_indices[i]` to the best cluster of `candidates[i]`, if that is cheaper.

    It updates `labels` and `clusters`, and adds half the decrease in cost of each move to both
    clusters' `cluster_gains`. A dry run only writes each row's destination to `labels`, so several
    threads can run one on different rows.
    """
    means, weights, errors, sizes = clusters
    for index in range(len(row_indices)):
        row = np.uint64(row_indices[index])
        source = np.uint64(labels[row])
        row_weight = row_weights[row]
        factor = compute_leaving_factor(row_weight, weights[source], sizes[source], penalty)
        if factor == 0:
            continue
        distance = compute_squared_distance(rows, row, means, source)
        source_change, leaving_cost = compute_move(
            distance, -row_weight, errors[source], weights[source], curvature
        )
        destination = source
        destination_change = 0.0
        joining_cost = -leaving_cost * factor
        for position in range(candidates.shape[1]):
            if candidates[index, position] == NO_CANDIDATE:
                break
            cluster = np.uint64(candidates[index, position])
            if cluster == source:
                continue
            distance = compute_squared_distance(rows, row, means, cluster)
            error_change, cost = compute_move(
                distance, row_weight, errors[cluster], weights[cluster], curvature
            )
            if cost < joining_cost - COMPARISON_TOLERANCE * abs(cost):
                destination = cluster
                destination_change = error_change
                joining_cost = cost
        labels[row] = destination
        if destination == source or is_dry_run:
            continue

        for cluster, sign, change in (
            (source, -1, source_change),
            (destination, 1, destination_change),
        ):
            weights[cluster] += sign * row_weight
            sizes[cluster] += sign
            errors[cluster] = max(errors[cluster] + change, 0.0)
            cluster_gains[cluster] -= (leaving_cost + joining_cost) / 2
            _shift_mean(rows, row, means, cluster, sign * row_weight / weights[cluster])


@reordering_kernel
def recompute_clusters(
    rows: Matrix,
    row_weights: Floats,
    labels: Ints,
    clusters: Clusters,
    is_changed: Bools,
    squared_distances: Floats,
) -> None:
    """Recompute from their rows the `clusters` where `is_changed`, and the rows' distances."""
    means, weights, errors, sizes = clusters
    for index in range(len(weights)):
        if is_changed[index]:
            means[index] = 0
            weights[index] = 0
            errors[index] = 0
            sizes[index] = 0
    # A running mean, unlike a sum, keeps its digits in float32 and under a large offset.
    for index in range(len(labels)):
        row = np.uint64(index)
        cluster = np.uint64(labels[row])
        if is_changed[cluster]:
            weights[cluster] += row_weights[row]
            sizes[cluster] += 1
            _shift_mean(rows, row, means, cluster, row_weights[row] / weights[cluster])
    for index in range(len(labels)):
        row = np.uint64(index)
        cluster = np.uint64(labels[row])
        if is_changed[cluster]:
            squared_distances[row] = compute_squared_distance(rows, row, means, cluster)
            errors[cluster] += row_weights[row] * squared_distances[row]


@kernel
def apply_swaps(labels: Ints, swaps: Ints, is_changed: Bools) -> None:
    """Change `labels` by each of `swaps` in turn, and mark the clusters concerned in `is_changed`.

    A swap is (cluster, partner, row): the cluster's rows join the partner, and it starts again with
    only that row. One whose cluster is `NO_CANDIDATE` is skipped.
    """
    for index in range(len(swaps)):
        cluster, partner, seed_row = swaps[index]
        if cluster == NO_CANDIDATE:
            continue
        for row in range(len(labels)):
            labels[row] = partner if labels[row] == cluster else labels[row]
        is_changed[cluster] = is_changed[partner] = is_changed[labels[seed_row]] = True
        labels[seed_row] = cluster
