"""Kernels that encode columns as a row-major matrix, permute its features and scale them.

Every job loads them, so they avoid reductions such as `any` and `np.flatnonzero`. Loading a kernel
that calls one makes Numba import `scipy.linalg`, which takes about 0.2 s.
"""

import math
from typing import NamedTuple

import numpy as np

from sparkkm.core.kernels.arrays import Bools, Floats, Ints
from sparkkm.core.kernels.compiled import kernel

# This many output rows stay in cache while every column is written to them.
_ENCODING_CHUNK_ROWS = 128
# The target length of the SIMD loop that scales values.
_SCALING_CHUNK_ELEMENTS = 128


class EncodingLayout(NamedTuple):
    """The lookup tables that map input columns to encoded features.

    Attributes:
        feature_starts: The first encoded feature of each column.
        rank_starts: For each column, the offset of its categories in `category_ranks`, or -1 if
            the column is numeric.
        category_ranks: For each category, its code if `uses_category_codes`, and otherwise the
            offset of its indicator from the column's first feature.
        uses_category_codes: Whether a category is one code instead of one-hot indicators.
    """

    feature_starts: Ints
    rank_starts: Ints
    category_ranks: Ints
    uses_category_codes: bool


@kernel
def encode_columns(
    column_values: Floats,
    feature_starts: Ints,
    rank_starts: Ints,
    category_ranks: Ints,
    uses_category_codes: bool,
    encoded: Floats,
) -> Bools:
    """Write `column_values` to `encoded`, according to the four fields of an `EncodingLayout`.

    `column_values` has shape (columns, rows), and holds numbers or category indices. `encoded` has
    shape (rows, features), and must be zeroed. Negative category indices are skipped.

    Returns:
        A mask of the categorical columns that have a negative index.
    """
    has_negative = np.zeros(len(column_values), np.bool_)
    for start in range(0, len(encoded), _ENCODING_CHUNK_ROWS):
        for column in range(len(column_values)):
            values = column_values[column, start : start + _ENCODING_CHUNK_ROWS]
            chunk = encoded[start : start + _ENCODING_CHUNK_ROWS]
            feature_start = feature_starts[column]
            rank_start = rank_starts[column]
            if rank_start < 0:
                for row in range(len(values)):
                    chunk[row, np.uint64(feature_start)] = values[row]
                continue
            for row, value in enumerate(values):
                if value < 0:
                    has_negative[column] = True
                elif uses_category_codes:
                    chunk[row, feature_start] = category_ranks[rank_start + int(value)]
                else:
                    chunk[row, feature_start + category_ranks[rank_start + int(value)]] = 1
    return has_negative


@kernel
def permute_features(rows: Floats, order: Ints) -> Floats:
    """Return `rows.take(order, axis=1)`, for which NumPy is several times slower."""
    permuted = np.empty((len(rows), len(order)), rows.dtype)
    for row in range(len(rows)):
        for feature in range(len(order)):
            permuted[row, feature] = rows[row, np.uint64(order[feature])]
    return permuted


@kernel
def scale_rows(
    rows: Floats,
    offsets: Floats,
    scales: Floats,
    log_scales: Floats,
    clip_limits: Floats,
    feature_weights: Floats,
) -> Floats:
    """Return a scaled copy of `rows`, of shape (n, features). `Scaler` defines the parameters."""
    row_count, feature_count = rows.shape
    scaled = np.empty((row_count, feature_count))
    is_copy = False
    for feature in range(feature_count):
        if log_scales[feature] == 0:
            continue
        if not is_copy:
            rows = rows.copy()
            is_copy = True
        for row in range(row_count):
            # The logarithm is symmetric, so that negative amounts such as refunds are valid.
            value = rows[row, feature]
            magnitude = math.log1p(abs(value) / log_scales[feature])
            rows[row, feature] = math.copysign(magnitude, value)
    # The parameters are repeated for several rows, since a few features are too short for SIMD.
    chunk_size = feature_count * max(min(row_count, _SCALING_CHUNK_ELEMENTS // feature_count), 1)
    parameters = np.empty((4, chunk_size))
    for index in range(chunk_size):
        feature = index % feature_count
        parameters[0, index] = offsets[feature]
        parameters[1, index] = scales[feature]
        parameters[2, index] = clip_limits[feature]
        parameters[3, index] = feature_weights[feature]
    flat_rows = rows.ravel()
    flat_scaled = scaled.ravel()
    for start in range(0, len(flat_rows), chunk_size):
        stop = start + chunk_size
        _scale_chunk(flat_rows[start:stop], parameters, flat_scaled[start:stop])
    return scaled


@kernel
def _scale_chunk(values: Floats, parameters: Floats, scaled: Floats) -> None:
    """Shift, divide, clip and weight `values` into `scaled`, by the four rows of `parameters`."""
    offsets = parameters[0]
    scales = parameters[1]
    clip_limits = parameters[2]
    feature_weights = parameters[3]
    for index in range(len(values)):
        value = (values[index] - offsets[index]) / scales[index]
        limit = clip_limits[index]
        value = limit if value > limit else value  # min and max would not preserve NaN
        scaled[index] = (-limit if value < -limit else value) * feature_weights[index]
