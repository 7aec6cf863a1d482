"""The descent for few features, which compares tiles of neighboring rows with nearby clusters.

A tile's bounding box rules out most clusters, as in the filtering algorithm (Kanungo et al., 2002).
A step also ignores the pairs of clusters of which neither has changed, so that the descent after a
local perturbation reads few rows.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sparkkm.core import cost_model
from sparkkm.core.kernels.arrays import Bools, Floats, Ints, Matrix
from sparkkm.core.kernels.block import Block
from sparkkm.core.kernels.compiled import kernel, reordering_kernel
from sparkkm.core.kernels.pairwise import SQUARED, add_reduced_distances
from sparkkm.core.kmeans.hartigan.descent import Descent, DescentLimits, Solution
from sparkkm.core.kmeans.hartigan.moves import (
    Clusters,
    apply_swaps,
    compute_cluster_costs,
    compute_leaving_factor,
    compute_squared_distance,
    linearize_costs,
    recompute_clusters,
    run_sweep,
)
from sparkkm.core.tolerances import COMPARISON_TOLERANCE, LOOKAHEAD_STEPS

_TILE_ROWS = 32
# A row takes part in a step's sweeps if another cluster costs it at most this many times its own.
_CANDIDATE_SLACK = 1.3
# A tile is skipped if all changed clusters are this much farther than its rows' own, squared.
_FAR_FACTOR = 2
_MAX_SWEEPS_PER_STEP = 6
_MAX_TRIAL_STEPS = 30
# The sweeps of a step end once they gain less than this fraction of what the first did.
_MIN_SWEEP_GAIN = 0.05


class _Tiles(NamedTuple):
    """Consecutive groups of `_TILE_ROWS` rows. The last is padded with copies of its last row.

    Attributes:
        values: Shape (tiles, features, rows).
        weights: Shape (tiles, rows).
        lows: The least value of each feature, of shape (tiles, features).
        highs: The greatest.
    """

    values: Floats
    weights: Floats
    lows: Floats
    highs: Floats


# The rows, their weights and tiles, and a solution's labels, clusters and squared distances.
_Arrays = tuple[Floats, Floats, _Tiles, Ints, Clusters, Floats]
# The `max_steps`, `tolerance` and `goal_cost` of `DescentLimits`.
_Limits = tuple[Any, ...]


class TiledDescent(Descent):
    """Computes every distance in float64, on rows that are in the order of a k-d tree."""

    min_final_tolerance = 0.0

    def __init__(self, rows: Block, curvature: float) -> None:
        rows = rows.take(_sort_spatially(np.ascontiguousarray(rows.values, np.float64)))
        super().__init__(rows, np.asarray(rows.values, np.float64), curvature)
        self._tiles = _Tiles(*_build_tiles(self.values, self.rows.weights))

    def improve_solution(
        self, solution: Solution, is_changed: Bools, limits: DescentLimits
    ) -> None:
        """Run steps that each find the rows near another cluster, and sweep over those."""
        is_touched = is_changed.copy()
        work_counts = np.zeros(4, np.int64)
        _run_steps(
            self._get_arrays(solution), self.curvature, is_touched, tuple(limits[:3]), work_counts
        )
        self._charge_work(work_counts)
        self.recompute_clusters(solution, is_touched)

    def create_trial_limits(self, k: int, tolerance: float, goal_cost: float) -> DescentLimits:
        """Return the limits of many steps, since each reads only the rows near changed clusters."""
        return DescentLimits(_MAX_TRIAL_STEPS, tolerance, goal_cost)

    def screen_swaps(self, solution: Solution, swaps: Ints, limits: DescentLimits) -> int | None:
        """Return the index of the first perturbation whose descent reaches the goal, if any does.

        Most fail, and on a small input they take less time than a call from Python.
        """
        work_counts = np.zeros(4, np.int64)
        index = _find_improving_swaps(
            self._get_arrays(solution), self.curvature, swaps, tuple(limits[:3]), work_counts
        )
        self._charge_work(work_counts)
        return index if index < len(swaps) else None

    def compute_mean_distances(self, means: Matrix, tile: slice) -> Floats:
        """Return the exact squared distances from `means[tile]` to all `means`."""
        self.spent_ns += (tile.stop - tile.start) * len(means) * (4 + means.shape[1] / 4)
        distances = np.zeros((tile.stop - tile.start, len(means)))
        add_reduced_distances(SQUARED, means[tile], np.ascontiguousarray(means.T), distances)
        return distances

    def _get_arrays(self, solution: Solution) -> _Arrays:
        return (
            self.values,
            self.rows.weights,
            self._tiles,
            solution.labels,
            solution.clusters,
            solution.squared_distances,
        )

    def _charge_work(self, work_counts: Ints) -> None:
        box_count, pair_count, distance_count, step_count = work_counts.tolist()
        self.spent_ns += distance_count * self._distance_ns + cost_model.estimate_tile_steps_ns(
            step_count, len(self.rows), box_count, pair_count, self.values.shape[1]
        )


@kernel
def _sort_spatially(rows: Floats) -> Ints:
    """Return the row order from repeatedly splitting the widest feature at its mean."""
    order = np.arange(len(rows))
    upper_rows = np.empty(len(rows), np.int64)
    lows = np.empty(rows.shape[1])
    highs = np.empty(rows.shape[1])
    pending = [(0, len(rows))]
    while pending:
        start, stop = pending.pop()
        if stop - start <= _TILE_ROWS // 2:
            continue
        _fill_bounds(rows, order[start:stop], lows, highs)
        widest = 0
        width = 0.0
        for feature in range(rows.shape[1]):
            # The tolerances keep rounding from deciding ties, which are common among integers.
            if highs[feature] - lows[feature] > width * (1 + COMPARISON_TOLERANCE):
                widest = feature
                width = highs[feature] - lows[feature]
        total = 0.0
        for row in order[start:stop]:
            total += rows[row, widest] - lows[widest]
        threshold = lows[widest] + total / (stop - start) + COMPARISON_TOLERANCE * width
        middle = start
        upper_count = 0
        for position in range(start, stop):
            row = order[position]
            is_lower = rows[row, widest] <= threshold
            order[middle] = row
            upper_rows[upper_count] = row
            middle += is_lower
            upper_count += not is_lower
        for offset in range(upper_count):
            order[middle + offset] = upper_rows[offset]
        if start < middle < stop:
            pending.append((start, middle))
            pending.append((middle, stop))
    return order


@kernel
def _fill_bounds(rows: Floats, row_indices: Ints, lows: Floats, highs: Floats) -> None:
    """Write the least and the greatest value of each feature in `rows[row_indices]`."""
    lows[:] = np.inf
    highs[:] = -np.inf
    for row in row_indices:
        for feature in range(rows.shape[1]):
            lows[feature] = min(lows[feature], rows[row, feature])
            highs[feature] = max(highs[feature], rows[row, feature])


@kernel
def _build_tiles(rows: Floats, row_weights: Floats) -> tuple[Floats, Floats, Floats, Floats]:
    """Return the fields of `_Tiles`."""
    row_count, feature_count = rows.shape
    tile_count = (row_count + _TILE_ROWS - 1) // _TILE_ROWS
    values = np.empty((tile_count, feature_count, _TILE_ROWS))
    weights = np.empty((tile_count, _TILE_ROWS))
    lows = np.empty((tile_count, feature_count))
    highs = np.empty((tile_count, feature_count))
    row_indices = np.empty(_TILE_ROWS, np.int64)
    for tile in range(tile_count):
        for offset in range(_TILE_ROWS):
            row = min(tile * _TILE_ROWS + offset, row_count - 1)
            row_indices[offset] = row
            weights[tile, offset] = row_weights[row]
            for feature in range(feature_count):
                values[tile, feature, offset] = rows[row, feature]
        _fill_bounds(rows, row_indices, lows[tile], highs[tile])
    return values, weights, lows, highs


@kernel
def _find_improving_swaps(
    arrays: _Arrays, curvature: float, swaps: Ints, limits: _Limits, work_counts: Ints
) -> int:
    """Return the index of the first of `swaps` that descends below the goal, or their count."""
    rows, row_weights, tiles, best_labels, best, best_distances = arrays
    for index in range(len(swaps)):
        labels = best_labels.copy()
        distances = best_distances.copy()
        clusters = Clusters(best[0].copy(), best[1].copy(), best[2].copy(), best[3].copy())
        is_changed = np.zeros(len(best.sizes), np.bool_)
        apply_swaps(labels, swaps[index], is_changed)
        recompute_clusters(rows, row_weights, labels, clusters, is_changed, distances)
        for cluster, size in enumerate(clusters.sizes):
            work_counts[2] += 2 * size * is_changed[cluster]
        work_counts[3] += 1
        trial_arrays = (rows, row_weights, tiles, labels, clusters, distances)
        cost = _run_steps(trial_arrays, curvature, is_changed, limits, work_counts)
        if cost < limits[2] * (1 - COMPARISON_TOLERANCE):
            return index
    return len(swaps)


@kernel
def _run_steps(
    arrays: _Arrays, curvature: float, is_touched: Bools, limits: _Limits, work_counts: Ints
) -> float:
    """Descend from the clusters where `is_touched`, mark all that change, and return the cost.

    It adds to `work_counts` the box tests, the pairs in tiles, the single distances and the steps.
    """
    rows, row_weights, tiles, labels, clusters, squared_distances = arrays
    max_steps, tolerance, goal_cost = limits
    k = len(is_touched)
    cost = _add_values(compute_cluster_costs(clusters.errors, clusters.weights, curvature))
    is_changed = is_touched.copy()
    row_indices = np.empty(len(rows), np.int64)
    candidates = np.empty((len(rows), 2), np.int32)
    # What each cluster has gained since it last counted as changed.
    gains = np.zeros(k)
    is_dry_run = max_steps < 0  # a literal False would compile `run_sweep` a second time
    step_count = 0
    while step_count < max_steps:
        step_count += 1
        count = _list_candidates(
            rows,
            tiles,
            labels,
            clusters,
            squared_distances,
            curvature,
            is_changed,
            row_indices,
            candidates,
            work_counts,
        )
        initial_gain = _add_values(gains)
        step_gain = 0.0
        for _ in range(_MAX_SWEEPS_PER_STEP):
            listed = row_indices[:count]
            run_sweep(
                rows,
                row_weights,
                labels,
                clusters,
                listed,
                candidates,
                curvature,
                0.0,
                gains,
                is_dry_run,
            )
            work_counts[2] += 2 * count
            sweep_gain = _add_values(gains) - initial_gain - step_gain
            step_gain += sweep_gain
            if sweep_gain <= _MIN_SWEEP_GAIN * step_gain:
                break
        cost -= step_gain
        for cluster in range(k):
            is_touched[cluster] |= gains[cluster] != 0
            is_changed[cluster] = gains[cluster] > tolerance * cost / k
            if is_changed[cluster]:
                gains[cluster] = 0
        if not step_gain > max(tolerance * cost, (cost - goal_cost) / LOOKAHEAD_STEPS):
            break
    work_counts[3] += step_count
    return float(cost)


@reordering_kernel
def _list_candidates(
    rows: Floats,
    tiles: _Tiles,
    labels: Ints,
    clusters: Clusters,
    squared_distances: Floats,
    curvature: float,
    is_changed: Bools,
    row_indices: Ints,
    candidates: NDArray[np.int32],
    work_counts: Ints,
) -> int:
    """List the rows that might move, each with its own and its best other cluster; return how many.

    It updates the `squared_distances` in changed clusters, and adds to the counts of `_run_steps`.
    """
    means, weights, errors, sizes = clusters
    values, tile_weights, lows, highs = tiles
    k, feature_count = means.shape
    slopes, intercepts = linearize_costs(errors, weights, curvature)
    # The changed clusters come first, since a tile of other clusters' rows needs only those.
    order = np.empty(k, np.uint64)
    transposed_means = np.empty((feature_count, k))
    changed_count = _order_clusters(means, is_changed, order, transposed_means)

    box_distances = np.empty(k)
    near_clusters = np.zeros(k, np.uint64)
    near_means = np.empty((k, feature_count))
    distances = np.empty((k, _TILE_ROWS))
    own_labels = np.zeros(_TILE_ROWS, np.uint64)
    # One more than the position in `near_clusters` of each row's best other cluster, or else 0.
    best_ordinals = np.zeros(_TILE_ROWS)
    best_costs = np.zeros(_TILE_ROWS)
    count = 0
    for tile in range(len(values)):
        first_row = tile * _TILE_ROWS
        row_count = min(_TILE_ROWS, len(rows) - first_row)
        has_changed_row, max_distance = _inspect_rows(
            labels, squared_distances, is_changed, first_row, row_count
        )
        tested_count = k if has_changed_row else changed_count
        work_counts[0] += tested_count
        min_distance = _fill_box_distances(
            lows, highs, tile, transposed_means, tested_count, box_distances
        )
        if not has_changed_row and min_distance > _FAR_FACTOR * max_distance:
            continue

        max_cost = 0.0
        max_weight = 0.0
        for offset in range(row_count):
            row = np.uint64(first_row + offset)
            label = np.uint64(labels[row])
            if is_changed[label]:
                squared_distances[row] = compute_squared_distance(rows, row, means, label)
            row_weight = tile_weights[tile, offset]
            cost = 0.0
            if compute_leaving_factor(row_weight, weights[label], sizes[label], 0.0):
                distance = squared_distances[row] * weights[label] / (weights[label] - row_weight)
                cost = _CANDIDATE_SLACK * (slopes[label] * distance + intercepts[label])
            own_labels[offset] = label
            best_ordinals[offset] = 0
            best_costs[offset] = cost
            max_cost = max(max_cost, cost)
            max_weight = max(max_weight, row_weight)

        near_count = np.int64(0)  # a literal would compile `_fill_tile_distances` a second time
        for position in range(tested_count):
            cluster = order[position]
            weight = weights[cluster]
            max_distance = (max_cost - intercepts[cluster]) * (weight + max_weight)
            near_clusters[np.uint64(near_count)] = cluster
            near_count += slopes[cluster] * box_distances[position] * weight < max_distance
        work_counts[1] += near_count * _TILE_ROWS
        work_counts[2] += row_count

        _fill_tile_distances(values, tile, means, near_clusters, near_count, near_means, distances)
        for position in range(near_count):
            cluster = near_clusters[position]
            weight = weights[cluster]
            factor = slopes[cluster] * weight
            intercept = intercepts[cluster]
            # No branch, so this compiles to SIMD. Selecting an array's old value would compile to
            # a masked store, which is slow on AMD processors.
            for offset in range(_TILE_ROWS):
                total_weight = weight + tile_weights[tile, offset]
                cost = distances[position, offset] * factor / total_weight + intercept
                best_cost = best_costs[offset]
                is_best = (cost < best_cost * (1 - COMPARISON_TOLERANCE)) & (
                    own_labels[offset] != cluster
                )
                best_costs[offset] = min(best_cost, cost if is_best else np.inf)
                ordinal = position + 1.0 if is_best else 0.0
                best_ordinals[offset] = max(best_ordinals[offset], ordinal)
        for offset in range(row_count):
            best_ordinal = int(best_ordinals[offset])
            index = np.uint64(count)
            row_indices[index] = first_row + offset
            candidates[index, 0] = own_labels[offset]
            candidates[index, 1] = near_clusters[np.uint64(max(best_ordinal - 1, 0))]
            count += best_ordinal > 0
    return count


@kernel
def _add_values(values: Floats) -> float:
    """Return the sum of `values`. Loading a kernel with NumPy's reductions imports SciPy's BLAS."""
    total = 0.0
    for value in values:
        total += value
    return total


@kernel
def _order_clusters(
    means: Floats, is_changed: Bools, order: NDArray[np.uint64], transposed_means: Floats
) -> int:
    """Write the clusters and their means with the changed ones first, and return how many are."""
    changed_count = 0
    for cluster in range(len(order)):
        if is_changed[cluster]:
            position = changed_count
            changed_count += 1
        else:
            position = len(order) - 1 - (cluster - changed_count)
        order[position] = cluster
        for feature in range(means.shape[1]):
            transposed_means[feature, position] = means[cluster, feature]
    return changed_count


@kernel
def _inspect_rows(
    labels: Ints, squared_distances: Floats, is_changed: Bools, first_row: int, row_count: int
) -> tuple[bool, float]:
    """Return whether any of these rows is in a changed cluster, and their greatest distance."""
    has_changed_row = False
    max_distance = 0.0
    for offset in range(row_count):
        row = np.uint64(first_row + offset)
        has_changed_row |= is_changed[np.uint64(labels[row])]
        distance = squared_distances[row]
        max_distance = distance if distance > max_distance else max_distance
    return has_changed_row, max_distance


@reordering_kernel
def _fill_box_distances(
    lows: Floats, highs: Floats, tile: int, transposed_means: Floats, count: int, distances: Floats
) -> float:
    """Write the squared distances from the box of `tile` to the first `count` means.

    Returns the least of them.
    """
    for position in range(count):
        distances[position] = 0
    for feature in range(len(transposed_means)):
        low = lows[tile, feature]
        high = highs[tile, feature]
        for position in range(count):
            mean = transposed_means[feature, position]
            excess = max(low - mean, mean - high, 0.0)
            distances[position] += excess * excess
    min_distance = np.inf
    for position in range(count):
        min_distance = min(min_distance, distances[position])
    return min_distance


@reordering_kernel
def _fill_tile_distances(
    values: Floats,
    tile: int,
    means: Floats,
    clusters: NDArray[np.uint64],
    count: int | np.int64,
    selected_means: Floats,
    distances: Floats,
) -> None:
    """Write the squared distances from the first `count` of `clusters` to the rows of `tile`."""
    for position in range(count):
        for feature in range(means.shape[1]):
            selected_means[position, feature] = means[clusters[position], feature]
        for offset in range(_TILE_ROWS):
            distances[position, offset] = 0
    add_reduced_distances(SQUARED, selected_means[:count], values[tile], distances)
