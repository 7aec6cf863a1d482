"""Scalar quantization of float32 vectors to bytes, and approximate products of those.

Each vector has its own scale, the finest at which `byte_products` cannot overflow. The error is
then about 2% of its norm. Products of codes are exact, with or without AVX2.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sparkkm.core.kernels.arrays import Float32Array
from sparkkm.core.kernels.byte_products import (
    BLOCK_POINTS,
    BLOCK_ROWS,
    MAX_CODE,
    STEP_FEATURES,
    add_block_products,
    has_byte_instructions,
    pack_rows,
)
from sparkkm.core.kernels.compiled import kernel, reordering_kernel
from sparkkm.core.kernels.threads import parallel_for

# The rows of one product. Their codes and scores then stay in cache.
TILE_ROWS = 128
# Longer chunks would need coarser codes, and shorter ones more additions in 32 bits.
_MAX_CHUNK_FEATURES = 256
# The norm of the values in one accumulator. Rounding 128 of them adds at most 5.7, and by the
# Cauchy-Schwarz inequality the product of two such vectors is below 181² < 2**15.
_MAX_ACCUMULATOR_NORM = 175
# The squares of smaller values underflow in float32.
_MIN_SCALE = 1e-15
# With fewer features, points, or values in all points, quantizing the rows takes longer than their
# products save.
_MIN_FEATURES = 64
_MIN_POINTS = 128
_MIN_POINT_ELEMENTS = 2**15
# Quantizing a value takes as long as this many multiply-adds of a product.
_OPERATIONS_PER_VALUE = 32


class QuantizedVectors(NamedTuple):
    """Vectors as `scales` times `codes`.

    Attributes:
        codes: Shape (vectors, chunks, features of a chunk), padded with zeros in the last chunk.
            Zero vectors also pad its length, and that of `corrections`, to whole blocks of points.
        corrections: As for `add_block_products`.
        errors: The norm of each vector's quantization error. It is infinite if the squared
            norm of a chunk is not finite.
    """

    codes: NDArray[np.int8]
    corrections: NDArray[np.int16]
    scales: Float32Array
    errors: Float32Array

    @staticmethod
    def from_values(values: Float32Array) -> "QuantizedVectors":
        """Quantize each row of the C-contiguous `values`."""
        vector_count, feature_count = values.shape
        padded_count = vector_count + -vector_count % BLOCK_POINTS
        chunk_count = math.ceil(feature_count / _MAX_CHUNK_FEATURES)
        step_count = math.ceil(feature_count / (STEP_FEATURES * chunk_count))
        vectors = QuantizedVectors(
            np.zeros((padded_count, chunk_count, STEP_FEATURES * step_count), np.int8),
            np.zeros((padded_count, chunk_count, 2), np.int16),
            np.zeros(vector_count, np.float32),
            np.zeros(vector_count, np.float32),
        )

        def fill_range(start: int, stop: int) -> None:
            _fill_codes(values[start:stop], vectors.slice_rows(slice(start, stop)))

        parallel_for(fill_range, vector_count, _OPERATIONS_PER_VALUE * values.size)
        return vectors

    def slice_rows(self, tile: slice) -> "QuantizedVectors":
        """Return a writable view of the vectors in `tile`. It can serve as rows, not as points."""
        return QuantizedVectors._make(array[tile] for array in self)


def is_worth_quantizing(point_count: int, feature_count: int) -> bool:
    """Return whether `multiply_quantized` can be faster than a float32 product of this shape."""
    is_large = point_count * feature_count >= _MIN_POINT_ELEMENTS
    return is_large and point_count >= _MIN_POINTS and feature_count >= _MIN_FEATURES


def multiply_quantized(
    points: QuantizedVectors,
    rows: QuantizedVectors,
    point_terms: Float32Array,
    row_terms: Float32Array,
) -> Float32Array:
    """Return `points @ rows.T + outer(point_terms, row_terms)`, of shape (points, rows)."""
    scores = np.empty((len(point_terms), len(row_terms)), np.float32)
    factors = (points.scales, rows.scales, point_terms, row_terms)
    if has_byte_instructions():
        _fill_scores(points, pack_rows(rows.codes), factors, scores)
        return scores
    # These sums of integers are also exact, up to 2**24.
    point_codes = points.codes.reshape(len(points.codes), -1).astype(np.float32)
    row_codes = rows.codes.reshape(len(rows.codes), -1).astype(np.float32)
    _scale_products(point_codes @ row_codes.T, 0, factors, scores)
    return scores


@reordering_kernel
def _fill_codes(values: Float32Array, vectors: QuantizedVectors) -> None:
    """Quantize each row of the C-contiguous `values` into the zero `vectors`."""
    codes, corrections, scales, errors = vectors
    chunk_features = codes.shape[2]
    for row in range(len(values)):
        scale = _choose_scale(values[row], chunk_features)
        if not scale < np.inf:
            errors[row] = np.inf
            continue
        inverse_scale = np.float32(1) / scale
        squared_error = np.float32(0)
        for chunk in range(codes.shape[1]):
            chunk_values = values[row, chunk * chunk_features : (chunk + 1) * chunk_features]
            total = np.float32(0)
            second_total = np.float32(0)
            for feature in range(len(chunk_values)):
                code = np.rint(chunk_values[feature] * inverse_scale)
                codes[row, chunk, feature] = np.int32(code)
                difference = chunk_values[feature] - code * scale
                squared_error += difference * difference
                total += code
                second_total += code * np.float32(np.int32(feature) & 2)
            corrections[row, chunk, 0] = -MAX_CODE * int(total - second_total / 2)
            corrections[row, chunk, 1] = -MAX_CODE * int(second_total / 2)
        scales[row] = scale
        errors[row] = np.sqrt(squared_error)


@reordering_kernel
def _choose_scale(vector: Float32Array, chunk_features: int) -> np.float32:
    """Return the least scale within `MAX_CODE` and `_MAX_ACCUMULATOR_NORM`, or else infinity."""
    # The bits of magnitudes are ordered as integers, whose maximum compiles to SIMD.
    max_bits = np.int32(0)
    bits = vector.view(np.int32)
    for feature in range(len(bits)):
        max_bits = max(max_bits, np.int32(bits[feature] & 0x7FFFFFFF))
    scale = max(float(np.int32(max_bits).view(np.float32)) / MAX_CODE, _MIN_SCALE)
    for start in range(0, len(vector), chunk_features):
        chunk_values = vector[start : start + chunk_features]
        total = np.float32(0)
        second_total = np.float32(0)
        for feature in range(len(chunk_values)):
            square = chunk_values[feature] * chunk_values[feature]
            total += square
            second_total += square if np.int32(feature) & 2 else np.float32(0)
        if not total < np.inf:
            return np.float32(np.inf)
        squared_norm = max(second_total, total - second_total)
        scale = max(scale, np.sqrt(squared_norm) / _MAX_ACCUMULATOR_NORM)
    return np.float32(scale)


@kernel
def _fill_scores(
    points: QuantizedVectors,
    packed_rows: NDArray[np.uint32],
    factors: tuple[Float32Array, ...],
    scores: Float32Array,
) -> None:
    """Write the result of `multiply_quantized` to `scores`, a block of points at a time."""
    products = np.empty((BLOCK_POINTS, BLOCK_ROWS * len(packed_rows)), np.int32)
    for first_point in range(0, len(scores), BLOCK_POINTS):
        products[:] = 0
        add_block_products(packed_rows, points.codes, points.corrections, first_point, products)
        _scale_products(products, first_point, factors, scores)


@kernel
def _scale_products(
    products: NDArray[np.int32] | Float32Array,
    first_point: int,
    factors: tuple[Float32Array, ...],
    scores: Float32Array,
) -> None:
    """Write the `scores` of the points from `first_point` on, given the `products` of codes."""
    point_scales, row_scales, point_terms, row_terms = factors
    for offset in range(min(len(products), len(scores) - first_point)):
        point = np.uint64(first_point + offset)
        scale = point_scales[point]
        term = point_terms[point]
        for row in range(len(row_terms)):
            product = np.float32(products[offset, row]) * row_scales[row]
            scores[point, row] = product * scale + term * row_terms[row]
