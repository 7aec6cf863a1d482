"""Each row's nearest point, exactly, from products of bytes.

The error of such a product is bounded by the norms of the quantization errors (Cauchy-Schwarz).
That gives a lower bound on each distance, and only the points whose bound is low enough are
measured.
"""

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from sparkkm.core.kernels.argmin import AMBIGUOUS_LABEL, find_lowest_scores
from sparkkm.core.kernels.arrays import Float32Array, Floats, Ints, generate_slices
from sparkkm.core.kernels.byte_products import has_byte_instructions
from sparkkm.core.kernels.compiled import kernel
from sparkkm.core.kernels.nearest_n import build_shortlist_bitmask
from sparkkm.core.kernels.nearest_two import TIE_FACTOR
from sparkkm.core.kernels.pairwise import SQUARED, ReferencePoints, compute_reduced_distance
from sparkkm.core.kernels.products import MAX_SCORE, center_and_scale
from sparkkm.core.kernels.quantization import (
    TILE_ROWS,
    QuantizedVectors,
    is_worth_quantizing,
    multiply_quantized,
)
from sparkkm.core.kernels.threads import parallel_for
from sparkkm.core.tolerances import MIN_DIVISOR

# For fewer rows, quantizing the points takes longer than their products save.
_MIN_ROWS = 64
# Float32 products and squared errors this small may have underflowed.
_UNDERFLOW_ERROR = 1e-25
# Measuring a point takes about ten times as long as its part of a float32 product. So a row gets
# `AMBIGUOUS_LABEL` if more than this fraction of the points would have to be measured.
_MAX_MEASURED_FRACTION = 0.08
# After a tile with more than this fraction of ambiguous rows, the rest of its range is skipped.
_MAX_AMBIGUOUS_FRACTION = 0.5
# Floor for the ratio of the points' quantization errors to their norms, which is a divisor.
_MIN_ERROR_RATIO = 2.0**-10


def is_pruning_faster(row_count: int, references: ReferencePoints) -> bool:
    """Return whether `find_nearest_by_pruning` can be faster than a float32 product."""
    is_large = row_count >= _MIN_ROWS and is_worth_quantizing(*references.points.shape)
    return is_large and has_byte_instructions()


def find_nearest_by_pruning(rows: Floats, references: ReferencePoints) -> tuple[Ints, Floats]:
    """Return each dense row's nearest point and its squared distance to it.

    A row gets `AMBIGUOUS_LABEL` and no distance if it is tied, or if its bounds are too loose.
    """
    origin, scale, _, squared_norms = references.float32_layout
    point_count, feature_count = references.points.shape
    points = references.quantized_points
    # With errors e and f, |x.p - (x - e).(p - f)| <= |e||p| + (|x| + |e|)|f|. That is at most one
    # factor for the row times one for the point, given any ratio of |f| to |p|.
    scaled_norms = np.zeros_like(points.errors)
    scaled_norms[:point_count] = 2 * np.sqrt(squared_norms[:point_count])
    error_ratio = float(points.errors.sum()) / max(float(scaled_norms.sum()), MIN_DIVISOR)
    error_ratio = max(error_ratio, _MIN_ERROR_RATIO)
    point_factors = np.maximum(scaled_norms, points.errors / np.float32(error_ratio))
    # The float32 rounding error of a score, relative to the squared norms of its row and point.
    rounding_error = 8 * (feature_count + 8) * 2.0**-24
    offsets = squared_norms[: len(point_factors)] * np.float32(1 - rounding_error)
    labels = np.full(len(rows), AMBIGUOUS_LABEL)
    distances = np.empty(len(rows))

    def prune_tile(tile: slice) -> float:
        """Fill the results for the rows in `tile`, and return the fraction left ambiguous."""
        centered_rows = np.empty(rows[tile].shape, np.float32)
        row_norms = np.empty(len(centered_rows))
        center_and_scale(rows[tile], origin, scale, centered_rows, row_norms)
        quantized_rows = QuantizedVectors.from_values(centered_rows)
        row_factors, row_terms = _compute_row_bounds(
            row_norms, quantized_rows.errors, error_ratio, rounding_error
        )
        products = multiply_quantized(points, quantized_rows, point_factors, row_factors)
        bounds = (products, offsets, row_terms)
        results = (labels[tile], distances[tile])
        ambiguous_count = _measure_unpruned_points(
            bounds, scale, rows[tile], references.points, *results
        )
        return ambiguous_count / len(row_norms)

    def fill_range(start: int, stop: int) -> None:
        """Fill the results from `start` to `stop`, until a tile has too many ambiguous rows."""
        for tile in generate_slices(start, stop, TILE_ROWS):
            if prune_tile(tile) > _MAX_AMBIGUOUS_FRACTION:
                return

    parallel_for(fill_range, len(rows), rows.size * point_count)
    return labels, distances


@kernel
def _compute_row_bounds(
    row_norms: Floats, errors: Float32Array, error_ratio: float, rounding_error: float
) -> tuple[Float32Array, Floats]:
    """Return each row's negated factor of the quantization error, and its term of a distance."""
    row_factors = np.empty(len(row_norms), np.float32)
    row_terms = np.empty(len(row_norms))
    for row, row_norm in enumerate(row_norms):
        row_factors[row] = -errors[row] - error_ratio * (np.sqrt(row_norm) + errors[row])
        row_term = row_norm * (1 - rounding_error) - _UNDERFLOW_ERROR
        row_terms[row] = row_term if row_norm < MAX_SCORE else -np.inf
    return row_factors, row_terms


@kernel
def _measure_unpruned_points(
    bounds: tuple[Float32Array, Float32Array, Floats],
    scale: float,
    rows: Floats,
    points: Floats,
    labels: Ints,
    distances: Floats,
) -> int:
    """Fill `labels` and `distances` with each row's nearest point; return how many are ambiguous.

    `bounds` are `products`, `offsets` and `row_terms`. `products[point, row] + offsets[point] +
    row_terms[row]` is a lower bound on the squared distance times `scale`².
    """
    products, offsets, row_terms = bounds
    _, _, first_labels = find_lowest_scores(products, offsets)
    factor = scale * scale * TIE_FACTOR**2
    max_scores = np.empty(len(rows), np.float32)
    for row in range(len(rows)):
        labels[row] = first_labels[row]
        distances[row] = compute_reduced_distance(SQUARED, rows, row, points, labels[row])
        max_scores[row] = distances[row] * factor - row_terms[row]

    bitmask = build_shortlist_bitmask(products[: len(points)], offsets, max_scores)
    shortlist = np.empty(len(points), np.int64)
    ambiguous_count = 0
    for row in range(len(rows)):
        count = 0
        for word in range(len(bitmask)):
            bits = np.int64(bitmask[word, row])
            while bits:
                shortlist[count] = 32 * word + trailing_zeros(bits)
                count += shortlist[count] != labels[row]
                bits &= bits - 1
        is_measured = count <= _MAX_MEASURED_FRACTION * len(points)
        second_distance = np.inf if is_measured else 0.0
        for point in shortlist[: count * is_measured]:
            if products[point, row] + offsets[point] > distances[row] * factor - row_terms[row]:
                continue
            distance = compute_reduced_distance(SQUARED, rows, row, points, point)
            second_distance = min(second_distance, max(distance, distances[row]))
            if distance < distances[row]:
                labels[row] = point
                distances[row] = distance
        if not distances[row] * TIE_FACTOR**2 < second_distance:
            labels[row] = AMBIGUOUS_LABEL
            ambiguous_count += 1
    return ambiguous_count
