"""Each row's n nearest points, exactly, in scratch memory that does not grow with the rows."""

from typing import NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros
from numpy.typing import NDArray

from sparkkm.core.kernels.arrays import Float32Array, Floats, Ints, Matrix, generate_slices
from sparkkm.core.kernels.compiled import kernel
from sparkkm.core.kernels.nearest_two import TIE_FACTOR, NearestTwo, is_closer
from sparkkm.core.kernels.pairwise import (
    SQUARED,
    MatrixFunction,
    ReferencePoints,
    compute_reduced_distance,
    map_matrix_tiles,
)
from sparkkm.core.kernels.products import (
    CACHE_TILE_ELEMENTS,
    MAX_SCORE,
    SCORE_ERROR_MARGIN,
    compute_score_error_bound,
    map_product_tiles,
)
from sparkkm.core.kernels.threads import parallel_for

# Shortlists up to this length are sorted by counting, which takes quadratic time.
_MAX_COUNTING_SORT_LENGTH = 24


class NearestN(NamedTuple):
    """Point indices and reduced distances, each of shape (rows, n), nearest first."""

    labels: Ints
    reduced_distances: Floats

    @staticmethod
    def allocate(row_count: int, n: int) -> "NearestN":
        """Return a result for `row_count` rows, with labels 0 and infinite distances."""
        return NearestN(np.zeros((row_count, n), np.int64), np.full((row_count, n), np.inf))

    def slice_rows(self, tile: slice) -> "NearestN":
        """Return a writable view of the rows in `tile`."""
        return NearestN(self.labels[tile], self.reduced_distances[tile])

    def to_nearest_two(self) -> NearestTwo:
        """Return the first two columns as separate contiguous arrays."""
        labels = self.labels.T.copy()
        reduced_distances = self.reduced_distances.T.copy()
        return NearestTwo(labels[0], reduced_distances[0], labels[1], reduced_distances[1])


def find_nearest_n_by_matrix(
    compute_matrix: MatrixFunction, rows: Matrix, references: ReferencePoints, n: int
) -> NearestN:
    """Find each row's `n` nearest points under any distance, from tiles of `compute_matrix`."""
    nearest = NearestN.allocate(rows.shape[0], n)

    def select_tile(tile: slice, matrix: Floats) -> None:
        """Store the nearest points of the rows in `tile`, from their distance matrix."""
        _select_from_matrix(matrix, references.ranks_as_points, nearest.slice_rows(tile))

    map_matrix_tiles(select_tile, compute_matrix, rows, references)
    return nearest


def find_nearest_n_by_products(rows: Floats, references: ReferencePoints, n: int) -> NearestN:
    """Find each dense row's `n` nearest points by squared Euclidean distance.

    A float32 matrix product shortlists the points, and float64 orders them.
    """
    nearest = NearestN.allocate(len(rows), n)
    origin, scale, points_times_minus_two, point_norms = references.float32_layout

    def select_tile(tile: slice, products: Float32Array, row_norms: Floats) -> None:
        """Store the nearest points of the rows in `tile`, from their float32 products."""
        max_scores = _compute_max_scores(products, point_norms, row_norms, rows.shape[1], n)
        bitmask = build_shortlist_bitmask(products, point_norms, max_scores)
        _select_from_bitmask(bitmask, rows[tile], references.points, nearest.slice_rows(tile))

    map_product_tiles(select_tile, rows, origin, scale, points_times_minus_two[: len(references)])
    return nearest


def find_nearest_n_by_kd_tree(rows: Floats, references: ReferencePoints, n: int) -> NearestN:
    """Find each dense row's `n` nearest points by squared Euclidean distance, with a k-d tree.

    The tree is asked for `n + 1` points, to reveal a tie at the last rank, so it must have as many.
    """
    nearest = NearestN.allocate(len(rows), n)
    kd_tree = references.kd_tree

    def fill_range(start: int, stop: int) -> None:
        """Store the nearest points of the rows from `start` to `stop`."""
        for tile in generate_slices(start, stop, CACHE_TILE_ELEMENTS // n):
            distances, neighbors = kd_tree.query(rows[tile], n + 1)
            _select_from_neighbors(
                neighbors, distances, rows[tile], references.points, nearest.slice_rows(tile)
            )

    parallel_for(fill_range, len(rows), 4000 * n * len(rows))
    return nearest


@kernel
def _insert_sorted(
    labels: Ints, distances: Floats, row: int, label: int, distance: float, points: Floats
) -> None:
    """Insert point `label` into the sorted `labels[row]` and `distances[row]`, if it is near."""
    n = labels.shape[1]
    rank = n
    while rank and is_closer(
        points, label, distance, labels[row, rank - 1], distances[row, rank - 1]
    ):
        if rank < n:
            labels[row, rank] = labels[row, rank - 1]
            distances[row, rank] = distances[row, rank - 1]
        rank -= 1
    if rank < n:
        labels[row, rank] = label
        distances[row, rank] = distance


@kernel
def _select_from_matrix(matrix: Floats, points: Floats, nearest: NearestN) -> None:
    """Fill `nearest` with the lowest entries in each row of `matrix`. `points` break ties."""
    labels, distances = nearest
    for row in range(len(matrix)):
        cutoff = np.inf
        for point in range(matrix.shape[1]):
            if matrix[row, point] <= cutoff:
                _insert_sorted(labels, distances, row, point, matrix[row, point], points)
                cutoff = distances[row, -1] * TIE_FACTOR


@kernel
def _select_from_neighbors(
    neighbors: Ints, neighbor_distances: Floats, rows: Floats, points: Floats, nearest: NearestN
) -> None:
    """Fill `nearest` from a k-d tree's n + 1 `neighbors`, or from all points if the last two tie.

    The distances are recomputed, so that they round as in the other kernels.
    """
    labels, distances = nearest
    all_points = np.arange(len(points))
    for row in range(len(rows)):
        is_tied = neighbor_distances[row, -1] <= neighbor_distances[row, -2] * TIE_FACTOR
        for point in all_points if is_tied else neighbors[row, :-1]:
            distance = compute_reduced_distance(SQUARED, rows, row, points, point)
            _insert_sorted(labels, distances, row, point, distance, points)


@kernel
def _compute_max_scores(
    products: Float32Array, point_norms: Float32Array, row_norms: Floats, feature_count: int, n: int
) -> Float32Array:
    """Return for each row a float32 score that none of its `n` nearest points exceeds.

    Only the minimum of each of 2n groups of points is ranked. That is faster, and admits few
    additional points.
    """
    row_count = len(row_norms)
    group_count = min(len(products), 2 * n)
    lowest_scores = np.full((n, row_count), np.inf, np.float32)
    group_minima = np.empty(row_count, np.float32)
    for group in range(group_count):
        group_minima[:] = np.inf
        for point in range(group, len(products), group_count):
            point_norm = point_norms[point]
            point_products = products[point]
            for row in range(row_count):
                # A comparison in place of fmin compiles to masked stores, slow with AVX2 on AMD.
                group_minima[row] = np.fmin(group_minima[row], point_products[row] + point_norm)
        for rank in range(n):  # a branchless insertion sort, for all rows at once
            rank_scores = lowest_scores[rank]
            for row in range(row_count):
                old_score = rank_scores[row]
                new_score = group_minima[row]
                rank_scores[row] = np.fmin(old_score, new_score)
                group_minima[row] = np.fmax(old_score, new_score)
    max_scores = lowest_scores[-1]
    for row, row_norm in enumerate(row_norms):
        error = compute_score_error_bound(feature_count, row_norm, abs(max_scores[row] + row_norm))
        max_score = max_scores[row] + SCORE_ERROR_MARGIN * error
        max_scores[row] = max_score if row_norm < MAX_SCORE else np.inf
    return max_scores  # type: ignore[no-any-return]


@kernel
def build_shortlist_bitmask(
    products: Float32Array, point_norms: Float32Array, max_scores: Float32Array
) -> NDArray[np.uint32]:
    """Return a bit for each point and row, set unless the score exceeds the row's `max_scores`.

    The result has shape (points / 32, rows).
    """
    bitmask = np.zeros(((len(products) + 31) // 32, len(max_scores)), np.uint32)
    for point in range(len(products)):
        point_norm = point_norms[point]
        point_products = products[point]
        words = bitmask[point // 32]
        bit = np.uint32(1 << point % 32)
        for row in range(len(max_scores)):
            is_excluded = point_products[row] + point_norm > max_scores[row]
            words[row] |= np.uint32(0) if is_excluded else bit
    return bitmask


@kernel
def shortlist_lowest_scores(
    products: Float32Array, point_norms: Float32Array, n: int, shortlists: NDArray[np.int32]
) -> None:
    """Fill each row of `shortlists` with the points of its `n` lowest scores, or a few more.

    The lowest comes first, and unused entries are -1. The scores are trusted, and never verified.
    """
    row_count, max_length = shortlists.shape
    max_scores = _compute_max_scores(products, point_norms, np.zeros(row_count), 0, n)
    bitmask = build_shortlist_bitmask(products, point_norms, max_scores)
    scores = np.empty(max_length, np.float32)
    for row in range(row_count):
        count = 0
        for word in range(len(bitmask)):
            bits = np.int64(bitmask[word, row])
            while bits:
                point = 32 * word + trailing_zeros(bits)
                bits &= bits - 1
                score = products[point, row] + point_norms[point]
                position = count if count < max_length else _find_highest(scores)
                if count == max_length and not score < scores[position]:
                    continue
                count += count < max_length
                if position and score < scores[0]:
                    scores[position] = scores[0]
                    shortlists[row, position] = shortlists[row, 0]
                    position = 0
                scores[position] = score
                shortlists[row, position] = point
        for position in range(count, max_length):
            shortlists[row, position] = -1


@kernel
def _find_highest(scores: Float32Array) -> int:
    """Return the last index of the highest of `scores`."""
    highest = 0
    for index in range(1, len(scores)):
        highest = index if scores[index] >= scores[highest] else highest
    return highest


@kernel
def _select_from_bitmask(
    bitmask: NDArray[np.uint32], rows: Floats, points: Floats, nearest: NearestN
) -> None:
    """Fill `nearest` by measuring, in float64, the points that `bitmask` marks for each row."""
    labels, distances = nearest
    shortlist = np.empty(len(points), np.int64)
    shortlist_distances = np.empty(len(points))
    order = np.empty(_MAX_COUNTING_SORT_LENGTH, np.uint64)
    for row in range(len(rows)):
        count = np.int64(0)  # a literal would compile `_try_argsort` a second time
        for word in range(len(bitmask)):
            bits = np.int64(bitmask[word, row])
            while bits:
                shortlist[count] = 32 * word + trailing_zeros(bits)
                shortlist_distances[count] = compute_reduced_distance(
                    SQUARED, rows, row, points, shortlist[count]
                )
                count += 1
                bits &= bits - 1
        if count <= _MAX_COUNTING_SORT_LENGTH and _try_argsort(shortlist_distances, count, order):
            for rank in range(labels.shape[1]):
                labels[row, rank] = shortlist[order[rank]]
                distances[row, rank] = shortlist_distances[order[rank]]
            continue
        for index in range(count):
            distance = shortlist_distances[index]
            _insert_sorted(labels, distances, row, shortlist[index], distance, points)


@kernel
def _try_argsort(distances: Floats, count: int | np.int64, order: NDArray[np.uint64]) -> bool:
    """Write the argsort of `distances[:count]` to `order`, or return False if any two are tied.

    An entry's rank is the number of smaller entries, which needs no branch that could be
    mispredicted. Tied entries count each other, so the ranks then have too large a sum.
    """
    rank_sum = 0
    for index in range(count):
        rank = -1
        cutoff = distances[index] * TIE_FACTOR
        for other in range(count):
            rank += distances[other] <= cutoff
        order[np.uint64(rank)] = index
        rank_sum += rank
    return 2 * rank_sum == count * (count - 1)
