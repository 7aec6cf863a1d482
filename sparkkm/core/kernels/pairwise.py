"""Reduced distances between rows and reference points.

A reduced distance orders pairs as the true distance does, but is cheaper to compute. Here it is a
sum with one term for each feature. `term_kind` selects the term: the squared difference, the
absolute difference, or 1 for a mismatch. Sparse rows support only the squared difference.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from sparkkm.core.kernels.arrays import (
    Float32Array,
    Floats,
    Ints,
    Matrix,
    compute_squared_norms,
    estimate_median,
    generate_slices,
    is_sparse,
    rank_lexicographically,
)
from sparkkm.core.kernels.compiled import kernel, reordering_kernel
from sparkkm.core.kernels.quantization import QuantizedVectors
from sparkkm.core.kernels.sums import add_with_error
from sparkkm.core.kernels.threads import parallel_for
from sparkkm.core.tolerances import MIN_SCALE

# The values of `term_kind`.
MISMATCH = 0
ABSOLUTE = 1
SQUARED = 2
# The float32 selection kernels are unrolled for this many points.
POINTS_PER_STEP = 4
# The size of one tile of a distance matrix: 4 MB.
_MATRIX_TILE_ELEMENTS = 2**19
# A squared distance below this fraction of the row's squared norm has lost digits to cancellation.
_CANCELLATION_FRACTION = 1e-4

# The data, indices and indptr of a CSR matrix.
_CsrArrays = tuple[Floats, Ints, Ints]


class Float32Layout(NamedTuple):
    """Reference points as the operand of a float32 matrix product.

    With p = (point - origin) * scale, and x a row that is transformed likewise, the score
    |p|^2 - 2 p.x orders the points by their distance from x. Both arrays are padded to a multiple
    of `POINTS_PER_STEP`, with at least one point whose squared norm is infinite.
    """

    origin: Floats
    scale: float
    points_times_minus_two: Float32Array
    squared_norms: Float32Array


class ReferencePoints:
    """Centers or candidates to measure rows against, with the layouts that kernels need cached."""

    def __init__(self, points: Floats) -> None:
        self.points = np.ascontiguousarray(points, np.float64)

    def __len__(self) -> int:
        return len(self.points)

    def __reduce__(self) -> tuple[type, tuple[Floats]]:
        return ReferencePoints, (self.points,)

    @cached_property
    def transposed(self) -> Floats:
        """The points as a contiguous array of shape (features, points)."""
        return np.ascontiguousarray(self.points.T)

    @cached_property
    def squared_norms(self) -> Floats:
        """Each point's squared norm and the rounding error of that sum, of shape (points, 2)."""
        squared_norms = np.zeros((len(self), 2))
        _fill_compensated_norms(self.points, squared_norms)
        return squared_norms

    @cached_property
    def ranks(self) -> Ints:
        """The rank of each point in lexicographic order, which breaks ties in distance."""
        return rank_lexicographically(self.points)

    @cached_property
    def ranks_as_points(self) -> Floats:
        """`ranks` as one-dimensional points, which break a tie in a single comparison.

        Sparse rows tie very often.
        """
        return self.ranks[:, None].astype(np.float64)

    @cached_property
    def kd_tree(self) -> Any:
        """A SciPy k-d tree of the points."""
        from scipy.spatial import KDTree  # slow to import, and seldom needed

        return KDTree(self.points)

    @cached_property
    def quantized_points(self) -> QuantizedVectors:
        """The `points_times_minus_two` of `float32_layout` as bytes, with its padding."""
        padded_count = len(self) + -len(self) % POINTS_PER_STEP
        points = self.float32_layout.points_times_minus_two
        return QuantizedVectors.from_values(points[:padded_count])

    @cached_property
    def float32_layout(self) -> Float32Layout:
        """The points, centered and scaled for a float32 matrix product."""
        origin = estimate_median(self.points)
        centered = self.points - origin
        scale = 1 / max(float(np.abs(centered).max()), MIN_SCALE)
        centered *= scale
        padded_count = len(self) + POINTS_PER_STEP - len(self) % POINTS_PER_STEP
        points_times_minus_two = np.zeros((padded_count, centered.shape[1]), np.float32)
        points_times_minus_two[: len(self)] = -2 * centered
        squared_norms = np.full(padded_count, np.inf, np.float32)
        squared_norms[: len(self)] = compute_squared_norms(centered)
        return Float32Layout(origin, scale, points_times_minus_two, squared_norms)


# Returns the reduced distance from every row to every point.
MatrixFunction = Callable[[Matrix, ReferencePoints], Floats]


def compute_reduced_matrix(term_kind: int, rows: Matrix, references: ReferencePoints) -> Floats:
    """Return the reduced distance from every row to every point, of shape (rows, points)."""
    if is_sparse(rows):
        return _compute_sparse_matrix(rows, references)
    matrix = np.zeros((len(rows), len(references)))
    transposed = references.transposed

    def fill_range(start: int, stop: int) -> None:
        """Compute the matrix rows from `start` to `stop`."""
        chunk = np.ascontiguousarray(rows[start:stop])
        add_reduced_distances(term_kind, chunk, transposed, matrix[start:stop])

    parallel_for(fill_range, len(rows), 4 * matrix.size * rows.shape[1])
    return matrix


def map_matrix_tiles(
    process_tile: Callable[[slice, Floats], None],
    compute_matrix: MatrixFunction,
    rows: Matrix,
    references: ReferencePoints,
) -> None:
    """Call `process_tile(tile, compute_matrix(rows[tile], references))` on tiles, in parallel."""
    row_count = rows.shape[0]

    def process_range(start: int, stop: int) -> None:
        """Process the rows from `start` to `stop`, one tile at a time."""
        for tile in generate_slices(start, stop, _MATRIX_TILE_ELEMENTS // len(references)):
            process_tile(tile, compute_matrix(rows[tile], references))

    parallel_for(process_range, row_count, 4 * len(references) * (rows.size + 8 * row_count))


def _compute_sparse_matrix(rows: Matrix, references: ReferencePoints) -> Floats:
    """Return all squared distances by dot products, recomputing those that lost precision."""
    matrix = np.empty((rows.shape[0], len(references)))
    thresholds = np.zeros(rows.shape[0])
    csr = (rows.data, rows.indices, rows.indptr)
    point_norms = references.squared_norms[:, 0].copy()
    _fill_sparse_matrix(csr, references.transposed, point_norms, matrix, thresholds)
    imprecise_rows = np.flatnonzero(thresholds)
    if len(imprecise_rows):
        positions, labels = np.nonzero(matrix[imprecise_rows] < thresholds[imprecise_rows, None])
        row_indices = imprecise_rows[positions]
        matrix[row_indices, labels] = compute_reduced_pairs(
            SQUARED, rows, row_indices, references, np.ascontiguousarray(labels)
        )
    return matrix


def compute_reduced_pairs(
    term_kind: int, rows: Matrix, row_indices: Ints, references: ReferencePoints, labels: Ints
) -> Floats:
    """Return the reduced distance from row `row_indices[i]` to point `labels[i]`, for each i."""
    result = np.empty(len(row_indices))
    points = references.points
    if is_sparse(rows):
        csr = (rows.data, rows.indices, rows.indptr)
        _fill_sparse_pairs(csr, row_indices, points, references.squared_norms, labels, result)
        return result

    def fill_range(start: int, stop: int) -> None:
        """Compute the reduced distances of the pairs from `start` to `stop`."""
        pairs = slice(start, stop)
        _fill_dense_pairs(term_kind, rows, row_indices[pairs], points, labels[pairs], result[pairs])

    parallel_for(fill_range, len(row_indices), 8 * len(row_indices) * rows.shape[1])
    return result


@kernel
def compute_feature_term(term_kind: int, difference: float) -> float:
    """Return what a `difference` in one feature adds to a reduced distance."""
    if term_kind == SQUARED:
        return difference * difference
    if term_kind == ABSOLUTE:
        return abs(difference)
    return 1.0 if difference != 0 else 0.0


@reordering_kernel
def compute_reduced_distance(
    term_kind: int, rows: Floats, row: int, points: Floats, point: int | np.int64
) -> float:
    """Return the reduced distance between `rows[row]` and `points[point]`."""
    total = 0.0
    for feature in range(rows.shape[1]):
        difference = rows[np.uint64(row), feature] - points[np.uint64(point), feature]
        total += compute_feature_term(term_kind, difference)
    return total


@kernel
def _fill_dense_pairs(
    term_kind: int, rows: Floats, row_indices: Ints, points: Floats, labels: Ints, result: Floats
) -> None:
    """Write the reduced distance from row `row_indices[i]` to point `labels[i]` to `result[i]`."""
    for pair in range(len(row_indices)):
        row = row_indices[pair]
        result[pair] = compute_reduced_distance(term_kind, rows, row, points, labels[pair])


@kernel
def _fill_sparse_pairs(
    csr: _CsrArrays,
    row_indices: Ints,
    points: Floats,
    point_norms: Floats,
    labels: Ints,
    result: Floats,
) -> None:
    """Write the squared distance from row `row_indices[i]` to point `labels[i]` to `result[i]`.

    A row's stored features are compared directly. The others contribute the point's squared norm,
    less its part in the stored features.
    """
    data, indices, indptr = csr
    for pair in range(len(row_indices)):
        row = row_indices[pair]
        label = labels[pair]
        stored_total = 0.0
        remainder = point_norms[label, 0]
        remainder_error = point_norms[label, 1]
        for entry in range(indptr[row], indptr[row + 1]):
            coordinate = points[label, indices[entry]]
            stored_total += (data[entry] - coordinate) ** 2
            remainder, error = add_with_error(remainder, -coordinate * coordinate)
            remainder_error += error
        result[pair] = stored_total + max(remainder + remainder_error, 0.0)


@kernel
def _fill_compensated_norms(points: Floats, squared_norms: Floats) -> None:
    """Add each point's squared norm to column 0, and its rounding error to column 1."""
    for point in range(len(points)):
        for value in points[point]:
            if value != 0:
                total, error = add_with_error(squared_norms[point, 0], value * value)
                squared_norms[point, 0] = total
                squared_norms[point, 1] += error


@kernel
def _fill_sparse_matrix(
    csr: _CsrArrays, transposed: Floats, point_norms: Floats, matrix: Floats, thresholds: Floats
) -> None:
    """Write the squared distances of sparse rows to `matrix`, as |x|^2 + |p|^2 - 2 x.p.

    A row's entries below its value in `thresholds` are imprecise. That is 0 if it has none.
    """
    data, indices, indptr = csr
    for row in range(len(matrix)):
        row_norm = 0.0
        for entry in range(indptr[row], indptr[row + 1]):
            row_norm += data[entry] * data[entry]
        for point in range(len(point_norms)):
            matrix[row, point] = row_norm + point_norms[point]
        for entry in range(indptr[row], indptr[row + 1]):
            feature = np.uint64(indices[entry])
            twice_value = 2 * data[entry]
            for point in range(len(point_norms)):
                matrix[row, point] -= twice_value * transposed[feature, point]
        threshold = _CANCELLATION_FRACTION * row_norm
        is_imprecise = False
        for point in range(len(point_norms)):
            is_imprecise |= matrix[row, point] < threshold
        thresholds[row] = threshold if is_imprecise else 0.0


@kernel
def add_reduced_distances(term_kind: int, rows: Floats, transposed: Floats, matrix: Floats) -> None:
    """Add to `matrix[i, j]` the reduced distance from `rows[i]` to column j of `transposed`."""
    feature_count, column_count = transposed.shape
    unrolled_count = feature_count - feature_count % 4
    for row in range(len(rows)):
        # Four features at a time, since storing each sum costs more than the arithmetic.
        for first in range(0, unrolled_count, 4):
            value_0 = rows[row, first]
            value_1 = rows[row, first + 1]
            value_2 = rows[row, first + 2]
            value_3 = rows[row, first + 3]
            for column in range(column_count):
                term_0 = compute_feature_term(term_kind, value_0 - transposed[first, column])
                term_1 = compute_feature_term(term_kind, value_1 - transposed[first + 1, column])
                term_2 = compute_feature_term(term_kind, value_2 - transposed[first + 2, column])
                term_3 = compute_feature_term(term_kind, value_3 - transposed[first + 3, column])
                matrix[row, column] += (term_0 + term_1) + (term_2 + term_3)
        for feature in range(unrolled_count, feature_count):
            value = rows[row, feature]
            for column in range(column_count):
                difference = value - transposed[feature, column]
                matrix[row, column] += compute_feature_term(term_kind, difference)
