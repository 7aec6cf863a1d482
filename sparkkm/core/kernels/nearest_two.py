"""Each row's two nearest points, exactly, in scratch memory that does not grow with the rows.

This is the inner loop of every search. The kernels keep a row's two points in registers, which is
up to twice as fast as `nearest_n` with n = 2.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sparkkm.core.kernels.arrays import Float32Array, Floats, Ints, Matrix
from sparkkm.core.kernels.compiled import kernel
from sparkkm.core.kernels.pairwise import (
    POINTS_PER_STEP,
    SQUARED,
    MatrixFunction,
    ReferencePoints,
    add_reduced_distances,
    compute_reduced_distance,
    map_matrix_tiles,
)
from sparkkm.core.kernels.products import MAX_SCORE, compute_score_error_bound, map_product_tiles
from sparkkm.core.kernels.threads import parallel_for
from sparkkm.core.tolerances import ROUNDING_TOLERANCE

# Reduced distances within this factor of each other are tied. Otherwise the last bits of a sum,
# which differ between processors and SQL engines, would decide a row midway between two centers.
TIE_FACTOR = 1 + ROUNDING_TOLERANCE
# Rows whose running scores are updated together, and stay in cache.
SIMD_CHUNK_ROWS = 512
# Rows that are transposed at a time for `find_nearest_two_by_sums`.
_TRANSPOSED_ROWS = 128
_MAX_DIRECT_POINTS = 16

# One row's three lowest scores so far, and the labels of the first two.
_Top3 = tuple[np.float32, np.float32, np.float32, np.int32, np.int32]
# The same, with an array entry for each row.
_Top3State = tuple[Float32Array, Float32Array, Float32Array, NDArray[np.int32], NDArray[np.int32]]
# One row's entries in `NearestTwo`.
_Top2 = tuple[int, float, int, float]


class NearestTwo(NamedTuple):
    """The index of each row's nearest and second nearest point, and its reduced distance to them.

    With a single point, `second_labels` equals `labels`, and the second distances are infinite.
    """

    labels: Ints
    reduced_distances: Floats
    second_labels: Ints
    second_reduced_distances: Floats

    @staticmethod
    def allocate(row_count: int) -> "NearestTwo":
        """Return a result for `row_count` rows, with labels 0 and infinite distances."""
        labels = np.zeros((2, row_count), np.int64)
        reduced_distances = np.full((2, row_count), np.inf)
        return NearestTwo(labels[0], reduced_distances[0], labels[1], reduced_distances[1])


def find_nearest_two_by_matrix(
    compute_matrix: MatrixFunction, rows: Matrix, references: ReferencePoints
) -> NearestTwo:
    """Find each row's two nearest points under any distance, from tiles of `compute_matrix`."""
    nearest = NearestTwo.allocate(rows.shape[0])

    def select_tile(tile: slice, matrix: Floats) -> None:
        """Store the two nearest points of the rows in `tile`, from their distance matrix."""
        _select_from_matrix(matrix, references.ranks_as_points, tile.start, nearest)

    map_matrix_tiles(select_tile, compute_matrix, rows, references)
    return nearest


def find_nearest_two_by_sums(
    term_kind: int, rows: Floats, references: ReferencePoints
) -> NearestTwo:
    """Find each dense row's two nearest points by summing `term_kind` terms for every pair."""
    nearest = NearestTwo.allocate(len(rows))
    point_order = np.argsort(references.ranks)

    def fill_range(start: int, stop: int) -> None:
        """Store the two nearest points of the rows from `start` to `stop`."""
        view = NearestTwo._make(column[start:stop] for column in nearest)
        _scan_points(term_kind, rows[start:stop], references.points, point_order, view)

    parallel_for(fill_range, len(rows), 4 * len(references) * (rows.size + 8 * len(rows)))
    return nearest


def is_direct_sum_faster(rows: Floats, point_count: int) -> bool:
    """Return whether `find_nearest_two_by_sums` is faster than a product and its verification.

    It must not depend on the number of `rows`, since the two methods round differently.
    """
    return rows.dtype == np.float64 and point_count <= _MAX_DIRECT_POINTS


def is_kd_tree_faster(point_count: int, feature_count: int) -> bool:
    """Return whether a k-d tree finds the nearest points faster than a matrix product.

    Its time hardly grows with `point_count`, but about doubles with each feature.
    """
    return feature_count <= 8 and point_count >= 400 * 2**feature_count


def find_nearest_two_by_products(
    rows: Floats, references: ReferencePoints, point_indices: Ints | None = None
) -> NearestTwo:
    """Find each dense row's two nearest points by squared Euclidean distance.

    A float32 matrix product shortlists the points, and float64 verifies them. If `point_indices`
    is given, only those points are considered.
    """
    nearest = NearestTwo.allocate(len(rows))
    points = references.points
    origin, scale, points_times_minus_two, point_norms = references.float32_layout
    selection: slice | Ints
    if point_indices is None:
        point_indices = np.arange(len(points))
        selection = slice(len(points) + -len(points) % POINTS_PER_STEP)
    else:
        padding = np.full(-len(point_indices) % POINTS_PER_STEP, len(points))
        selection = np.append(point_indices, padding)
    point_norms = point_norms[selection]

    def select_tile(tile: slice, products: Float32Array, row_norms: Floats) -> None:
        """Store the two nearest points of the rows in `tile`, from their float32 products."""
        _select_and_verify(
            products,
            point_norms,
            row_norms,
            scale,
            rows,
            points,
            point_indices,
            tile.start,
            nearest,
        )

    map_product_tiles(select_tile, rows, origin, scale, points_times_minus_two[selection])
    return nearest


@kernel
def is_closer(
    points: Floats, label: int, distance: float, incumbent: int, incumbent_distance: float
) -> bool:
    """Return whether point `label` is nearer to a row than point `incumbent`, given both distances.

    Ties within `TIE_FACTOR` go to the lexicographically smaller point, so that renumbering `points`
    never changes which one a row gets.
    """
    if (
        distance * TIE_FACTOR < incumbent_distance
        or incumbent_distance * TIE_FACTOR < distance
        or distance == np.inf
    ):
        return distance < incumbent_distance
    for feature in range(points.shape[1]):
        if points[label, feature] != points[incumbent, feature]:
            return bool(points[label, feature] < points[incumbent, feature])
    return label < incumbent


@kernel
def select_closer_siblings(
    points: Floats, left_nodes: Ints, left_distances: Floats, right_distances: Floats
) -> Ints:
    """Return for each row i the nearer of the points `left_nodes[i]` and `left_nodes[i] + 1`."""
    nodes = left_nodes.copy()
    for row, left in enumerate(left_nodes):
        nodes[row] += is_closer(points, left + 1, right_distances[row], left, left_distances[row])
    return nodes


@kernel
def find_leaf_nodes(points: Floats, left_children: Ints, distances: Floats) -> Ints:
    """Return the leaf that each row reaches by descending a binary tree to the nearer child.

    `distances` has shape (rows, nodes). `left_children` is -1 for a leaf, and each right child
    directly follows its sibling.
    """
    nodes = np.zeros(len(distances), np.int64)
    for row in range(len(distances)):
        left = left_children[0]
        while left >= 0:
            right = left + 1
            goes_right = is_closer(points, right, distances[row, right], left, distances[row, left])
            nodes[row] = left + goes_right
            left = left_children[nodes[row]]
    return nodes


@kernel
def _insert_into_top2(top2: _Top2, label: int, distance: float, points: Floats) -> _Top2:
    """Return a row's two nearest points, after also considering point `label` at `distance`."""
    first_label, first_distance, second_label, second_distance = top2
    if distance > second_distance * TIE_FACTOR:
        return top2
    if is_closer(points, label, distance, first_label, first_distance):
        return label, distance, first_label if first_distance < np.inf else label, first_distance
    if is_closer(points, label, distance, second_label, second_distance):
        return first_label, first_distance, label, distance
    return top2


@kernel
def _select_from_matrix(
    matrix: Floats, points: Floats, first_row: int, nearest: NearestTwo
) -> None:
    """Fill `nearest`, from `first_row` on, with the two lowest entries in each row of `matrix`."""
    labels, first_distances, second_labels, second_distances = nearest
    for offset in range(len(matrix)):
        top2 = 0, matrix[offset, 0], 0, np.inf
        for point in range(1, matrix.shape[1]):
            if matrix[offset, point] <= top2[3] * TIE_FACTOR:
                top2 = _insert_into_top2(top2, point, matrix[offset, point], points)
        row = first_row + offset
        labels[row], first_distances[row], second_labels[row], second_distances[row] = top2


@kernel
def _scan_points(
    term_kind: int, rows: Floats, points: Floats, point_order: Ints, nearest: NearestTwo
) -> None:
    """Fill `nearest` by measuring chunks of rows against one point after another.

    `point_order` is lexicographic, so keeping the first of tied points agrees with `is_closer`.
    """
    for start in range(0, len(rows), _TRANSPOSED_ROWS):
        chunk = slice(start, start + _TRANSPOSED_ROWS)
        transposed = np.ascontiguousarray(rows[chunk].T)
        labels = nearest.labels[chunk]
        first_distances = nearest.reduced_distances[chunk]
        second_labels = nearest.second_labels[chunk]
        second_distances = nearest.second_reduced_distances[chunk]
        distances = np.zeros((1, len(labels)))
        for point in point_order:
            add_reduced_distances(term_kind, points[point : point + 1], transposed, distances)
            for row in range(len(labels)):  # no branch, so this compiles to SIMD
                distance = distances[0, row]
                first = first_distances[row]
                second = second_distances[row]
                first_label = labels[row]
                second_label = second_labels[row]
                is_first = distance * TIE_FACTOR < first
                is_top2 = distance * TIE_FACTOR < second
                second_labels[row] = first_label if is_first else point if is_top2 else second_label
                second_distances[row] = first if is_first else distance if is_top2 else second
                labels[row] = point if is_first else first_label
                first_distances[row] = distance if is_first else first
                distances[0, row] = 0.0


@kernel
def _insert_into_top3(score: np.float32, label: int, top3: _Top3) -> _Top3:
    """Return a row's three lowest scores after also considering `score`, without branching."""
    first, second, third, first_label, second_label = top3
    is_first = score < first
    is_top2 = score < second
    displaced = second if is_top2 else score
    return (
        score if is_first else first,
        (first if is_first else score) if is_top2 else second,
        displaced if displaced < third else third,
        np.int32(label) if is_first else first_label,
        (first_label if is_first else np.int32(label)) if is_top2 else second_label,
    )


@kernel
def _fill_top3(
    products: Float32Array, point_norms: Float32Array, start: int, row_count: int, state: _Top3State
) -> None:
    """Fill `state` with the lowest scores in `row_count` columns of `products`, from `start` on.

    With flat arrays and no branch, the inner loop compiles to SIMD.
    """
    first, second, third, first_labels, second_labels = state
    for row in range(row_count):
        first[row] = second[row] = third[row] = np.inf
        first_labels[row] = second_labels[row] = 0
    # Four points at a time, since storing the state costs more than updating it.
    for point in range(0, len(point_norms), POINTS_PER_STEP):
        products_0 = products[point, start:]
        products_1 = products[point + 1, start:]
        products_2 = products[point + 2, start:]
        products_3 = products[point + 3, start:]
        norm_0 = point_norms[point]
        norm_1 = point_norms[point + 1]
        norm_2 = point_norms[point + 2]
        norm_3 = point_norms[point + 3]
        for row in range(row_count):
            top3 = first[row], second[row], third[row], first_labels[row], second_labels[row]
            top3 = _insert_into_top3(products_0[row] + norm_0, point, top3)
            top3 = _insert_into_top3(products_1[row] + norm_1, point + 1, top3)
            top3 = _insert_into_top3(products_2[row] + norm_2, point + 2, top3)
            top3 = _insert_into_top3(products_3[row] + norm_3, point + 3, top3)
            first[row], second[row], third[row], first_labels[row], second_labels[row] = top3


@kernel
def _select_and_verify(
    products: Float32Array,
    point_norms: Float32Array,
    row_norms: Floats,
    scale: float,
    rows: Floats,
    points: Floats,
    point_indices: Ints,
    first_row: int,
    nearest: NearestTwo,
) -> None:
    """Fill `nearest` for the tile of `rows` that starts at `first_row`, from its `products`.

    The two lowest float32 scores are accepted if the third is provably farther. Otherwise every
    point within the rounding error is measured in float64.
    """
    labels, first_distances, second_labels, second_distances = nearest
    scores = np.empty((3, SIMD_CHUNK_ROWS), np.float32)
    shortlist = np.empty((2, SIMD_CHUNK_ROWS), np.int32)
    state = scores[0], scores[1], scores[2], shortlist[0], shortlist[1]
    for start in range(0, len(row_norms), SIMD_CHUNK_ROWS):
        row_count = min(SIMD_CHUNK_ROWS, len(row_norms) - start)
        _fill_top3(products, point_norms, start, row_count, state)
        for offset in range(row_count):
            row = first_row + start + offset
            row_norm = row_norms[start + offset]
            label = point_indices[shortlist[0, offset]]
            second_label = point_indices[shortlist[1, offset]]
            first = compute_reduced_distance(SQUARED, rows, row, points, label)
            second = compute_reduced_distance(SQUARED, rows, row, points, second_label)
            # No point as near as these two can score above `max_score`, rounding included.
            bound = max(first, second) * scale * scale if label != second_label else np.inf
            max_score = bound - row_norm + compute_score_error_bound(rows.shape[1], row_norm, bound)
            if not max_score < MAX_SCORE:
                max_score = np.inf
            if first * TIE_FACTOR < second and scores[2, offset] > max_score:
                labels[row] = label
                first_distances[row] = first
                second_labels[row] = second_label
                second_distances[row] = second
                continue
            top2 = point_indices[0], np.inf, point_indices[0], np.inf
            for index, point in enumerate(point_indices):
                if not products[index, start + offset] + point_norms[index] > max_score:
                    distance = compute_reduced_distance(SQUARED, rows, row, points, point)
                    top2 = _insert_into_top2(top2, point, distance, points)
            labels[row], first_distances[row], second_labels[row], second_distances[row] = top2
