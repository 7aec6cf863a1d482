"""Float32 products of rows and reference points, from which the nearest points are shortlisted.

Rows and points are centered and scaled as in `Float32Layout`. A point's *score* for a row is their
product plus the point's squared norm: the squared distance, less the row's squared norm.
"""

from collections.abc import Callable

import numpy as np

from sparkkm.core.kernels.arrays import Float32Array, Floats, generate_slices
from sparkkm.core.kernels.compiled import kernel, reordering_kernel
from sparkkm.core.kernels.threads import parallel_for

# The size of a tile that stays in cache, and the largest size of any tile.
CACHE_TILE_ELEMENTS = 2**17
MAX_TILE_ELEMENTS = 2**21
# Scores and squared norms from here on may have overflowed float32, and are not trusted.
MAX_SCORE = 1e30
# Two scores are provably ordered if they differ by this many error bounds: one each, and a reserve.
SCORE_ERROR_MARGIN = 2.5

# The fixed costs of a row, as a number of additional points and of additional features.
_OVERHEAD_POINTS = 40
_OVERHEAD_FEATURES = 20
# BLAS needs this many rows in a tile to run at full speed.
_MIN_TILE_ROWS = 512
# Up to this many features, BLAS spends longer on packing the rows than on multiplying them.
# `_multiply_low_dimensional` has one term for each.
_MAX_UNROLLED_FEATURES = 4
# From this many features for each point on, the product is computed as rows x points and then
# transposed. With AVX-512 that is 1.5 to 2.5 times as fast, and with AVX2 at most 15% slower.
_TRANSPOSE_FEATURES_PER_POINT = 8
# With at most this many points and at least this many features, packing again dominates. For up
# to four points, BLAS takes 1.2 to 1.8 times as long as `_multiply_few_points`.
_MAX_FEW_POINTS = 16
_MIN_FEW_POINTS_FEATURES = 256

_DotProducts = tuple[np.float32, ...]


def map_product_tiles(
    process_tile: Callable[[slice, Float32Array, Floats], None],
    rows: Floats,
    origin: Floats,
    scale: float,
    points_times_minus_two: Float32Array,
) -> None:
    """Call `process_tile(tile, products, row_norms)` for each tile of `rows`, in parallel.

    `products` has shape (points, rows in the tile). It and the squared norms `row_norms` are those
    of `(rows[tile] - origin) * scale`.
    """
    point_count, feature_count = points_times_minus_two.shape
    # With few points a tile stays in cache. With many, it has enough rows for BLAS.
    blas_rows = min(
        max(_MIN_TILE_ROWS, feature_count), MAX_TILE_ELEMENTS // max(point_count, feature_count)
    )
    tile_rows = max(CACHE_TILE_ELEMENTS // (point_count + feature_count), blas_rows)
    multiply = _choose_product_function(point_count, feature_count)

    def process_range(start: int, stop: int) -> None:
        """Multiply and process the rows from `start` to `stop`, one tile at a time."""
        for tile in generate_slices(start, stop, tile_rows):
            row_norms = np.empty(tile.stop - tile.start)
            products = multiply(rows[tile], origin, scale, points_times_minus_two, row_norms)
            process_tile(tile, products, row_norms)

    parallel_for(
        process_range, len(rows), estimate_product_operations(len(rows), point_count, feature_count)
    )


def estimate_product_operations(row_count: int, point_count: int, feature_count: int) -> int:
    """Estimate the multiply-adds that finding the nearest points takes, with fixed costs."""
    return row_count * (point_count + _OVERHEAD_POINTS) * (feature_count + _OVERHEAD_FEATURES)


@kernel
def compute_score_error_bound(
    feature_count: int, row_norm: float, squared_distance: float
) -> float:
    """Return an upper bound on the rounding error of a float32 score.

    `row_norm` is the row's squared norm. It and `squared_distance` are in scaled coordinates.
    """
    return (feature_count + 8) * 2.0**-24 * (8 * row_norm + 2 * squared_distance) + 1e-30


@reordering_kernel
def center_and_scale(
    rows: Floats, origin: Floats, scale: float, centered_rows: Float32Array, row_norms: Floats
) -> None:
    """Write `(rows - origin) * scale` to `centered_rows`, and its squared norms to `row_norms`."""
    for row in range(len(rows)):
        row_norm = 0.0
        for feature in range(rows.shape[1]):
            value = (rows[row, feature] - origin[feature]) * scale
            centered_rows[row, feature] = value
            row_norm += value * value
        row_norms[row] = row_norm


def _choose_product_function(point_count: int, feature_count: int) -> Callable[..., Float32Array]:
    """Return the `_multiply_*` function that is fastest for this shape."""
    if feature_count <= _MAX_UNROLLED_FEATURES:
        return _multiply_low_dimensional
    if point_count <= _MAX_FEW_POINTS and feature_count >= _MIN_FEW_POINTS_FEATURES:
        return _multiply_few_points
    return _multiply_with_blas


def _multiply_with_blas(
    rows: Floats,
    origin: Floats,
    scale: float,
    points_times_minus_two: Float32Array,
    row_norms: Floats,
) -> Float32Array:
    """Return `points_times_minus_two @ ((rows - origin) * scale).T` in float32, by a BLAS call.

    The squared norms of the shifted and scaled rows are written to `row_norms`.
    """
    centered_rows = np.empty(rows.shape, np.float32)
    center_and_scale(rows, origin, scale, centered_rows, row_norms)
    with np.errstate(all="ignore"):  # rows that overflow are measured in float64 later
        if len(points_times_minus_two) * _TRANSPOSE_FEATURES_PER_POINT > rows.shape[1]:
            return points_times_minus_two @ centered_rows.T
        return np.ascontiguousarray((centered_rows @ points_times_minus_two.T).T)


@reordering_kernel
def _multiply_low_dimensional(
    rows: Floats,
    origin: Floats,
    scale: float,
    points_times_minus_two: Float32Array,
    row_norms: Floats,
) -> Float32Array:
    """Return `points_times_minus_two @ ((rows - origin) * scale).T`, for at most four features.

    The squared norms of the shifted and scaled rows are written to `row_norms`. Each inner loop
    runs over many rows with no branch, and so compiles to SIMD.
    """
    row_count, feature_count = rows.shape
    transposed = np.zeros((_MAX_UNROLLED_FEATURES, row_count), np.float32)
    row_norms[:] = 0
    for feature in range(feature_count):
        shift = origin[feature]
        for row in range(row_count):
            value = (rows[row, feature] - shift) * scale
            transposed[feature, row] = value
            row_norms[row] += value * value
    padded_points = np.zeros((len(points_times_minus_two), _MAX_UNROLLED_FEATURES), np.float32)
    padded_points[:, :feature_count] = points_times_minus_two
    products = np.empty((len(points_times_minus_two), row_count), np.float32)
    for point in range(len(points_times_minus_two)):
        x_0, x_1, x_2, x_3 = padded_points[point]
        for row in range(row_count):
            partial_sum = x_0 * transposed[0, row] + x_1 * transposed[1, row]
            products[point, row] = partial_sum + x_2 * transposed[2, row] + x_3 * transposed[3, row]
    return products


@reordering_kernel
def _multiply_few_points(
    rows: Floats,
    origin: Floats,
    scale: float,
    points_times_minus_two: Float32Array,
    row_norms: Floats,
) -> Float32Array:
    """Return `points_times_minus_two @ ((rows - origin) * scale).T`, for few points.

    The squared norms of the shifted and scaled rows are written to `row_norms`. It multiplies two
    rows by four points at a time, so that each loaded value serves several sums. Where fewer rows
    or points remain, the last one is repeated.
    """
    products = np.empty((len(points_times_minus_two), len(rows)), np.float32)
    centered = np.empty((2, rows.shape[1]), np.float32)
    last = len(points_times_minus_two) - 1
    for row in range(0, len(rows), 2):
        center_and_scale(rows[row : row + 2], origin, scale, centered, row_norms[row:])
        next_row = min(row + 1, len(rows) - 1)
        for first in range(0, len(points_times_minus_two), 4):
            indices = first, min(first + 1, last), min(first + 2, last), min(first + 3, last)
            row_products, next_products = _compute_dot_products(
                centered[0], centered[next_row - row], points_times_minus_two, indices
            )
            for offset in range(4):
                products[indices[offset], row] = row_products[offset]
                products[indices[offset], next_row] = next_products[offset]
    return products


@reordering_kernel
def _compute_dot_products(
    x: Float32Array, y: Float32Array, points: Float32Array, indices: tuple[int, ...]
) -> tuple[_DotProducts, _DotProducts]:
    """Return the dot products of `x`, and of `y`, with the four `points` at `indices`."""
    a = points[indices[0]]
    b = points[indices[1]]
    c = points[indices[2]]
    d = points[indices[3]]
    ax = bx = cx = dx = ay = by = cy = dy = np.float32(0)
    for feature in range(len(x)):
        ax += a[feature] * x[feature]
        ay += a[feature] * y[feature]
        bx += b[feature] * x[feature]
        by += b[feature] * y[feature]
        cx += c[feature] * x[feature]
        cy += c[feature] * y[feature]
        dx += d[feature] * x[feature]
        dy += d[feature] * y[feature]
    return (ax, bx, cx, dx), (ay, by, cy, dy)
