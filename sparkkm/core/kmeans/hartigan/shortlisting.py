"""Listing the lowest-scoring clusters of dense rows by an approximate matrix product.

A product of bytes serves most rows. Those that are much nearer to several means than to the origin
need more precision, and get a product in float32.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sparkkm.core.kernels.arrays import (
    Bools,
    Float32Array,
    Floats,
    Ints,
    compute_squared_norms,
    generate_slices,
)
from sparkkm.core.kernels.compiled import kernel
from sparkkm.core.kernels.nearest_n import shortlist_lowest_scores
from sparkkm.core.kernels.quantization import (
    TILE_ROWS,
    QuantizedVectors,
    is_worth_quantizing,
    multiply_quantized,
)
from sparkkm.core.kernels.threads import parallel_for

# The rows of one float32 product. If this followed from the thread count, so would the rounding.
_FLOAT32_TILE_ROWS = 256
_MAX_SHORTLIST_LENGTH = 6
# The standard error of a product of bytes may be this fraction of a row's second lowest score.
_MAX_RELATIVE_ERROR = 0.02
# Bytes are no longer used once this fraction of a chunk has needed float32 as well.
_MAX_IMPRECISE_FRACTION = 0.5


class _ScoreTerms(NamedTuple):
    """A score is `coefficients @ row + slopes * |row|² + offsets`, for each cluster."""

    coefficients: Float32Array
    slopes: Float32Array
    offsets: Float32Array


def _choose_shortlist_length(k: int) -> int:
    """Return the least number of clusters to shortlist for each row, out of `k`."""
    return min(max(round(math.sqrt(k) / 3), 2), _MAX_SHORTLIST_LENGTH, k)


class Shortlister:
    """Holds the centered `rows` of a search for at most `k` clusters, and their `squared_norms`."""

    def __init__(self, rows: Float32Array, squared_norms: Floats, k: int) -> None:
        self._rows = rows
        with np.errstate(over="ignore"):
            self._squared_norms = squared_norms.astype(np.float32)
        is_quantized = is_worth_quantizing(k, rows.shape[1])
        self._quantized_rows = QuantizedVectors.from_values(rows) if is_quantized else None

    def list_clusters(
        self, chunk: slice, means: Float32Array, slopes: Floats, intercepts: Floats
    ) -> NDArray[np.int32]:
        """Return the indices of `means` with the least slope x distance² + intercept.

        The result has a row for each row of `chunk`, in which the least comes first. Unused entries
        are -1.
        """
        k = len(means)
        column_count = min(2 * _choose_shortlist_length(k), k)
        shortlists = np.empty((chunk.stop - chunk.start, column_count), np.int32)
        with np.errstate(all="ignore"):
            terms = _ScoreTerms(
                means * (-2 * slopes[:, None]).astype(np.float32),
                slopes.astype(np.float32),
                (slopes * compute_squared_norms(means) + intercepts).astype(np.float32),
            )
        row_indices = np.arange(len(shortlists))
        if self._quantized_rows and is_worth_quantizing(*means.shape):
            quantized_rows = self._quantized_rows.slice_rows(chunk)
            row_indices = _fill_by_bytes(
                quantized_rows, self._squared_norms[chunk], terms, shortlists
            )
            if len(row_indices) > _MAX_IMPRECISE_FRACTION * len(shortlists):
                self._quantized_rows = None
        _fill_by_float32(
            self._rows[chunk], self._squared_norms[chunk], row_indices, terms, shortlists
        )
        return shortlists


def _fill_by_bytes(
    rows: QuantizedVectors,
    squared_norms: Float32Array,
    terms: _ScoreTerms,
    shortlists: NDArray[np.int32],
) -> Ints:
    """Fill `shortlists`, and return the indices of the rows whose scores are too imprecise."""
    k, feature_count = terms.coefficients.shape
    length = _choose_shortlist_length(k)
    points = QuantizedVectors.from_values(terms.coefficients)
    # The errors of a row and of a point are independent, and are spread over all features.
    error_factor = math.sqrt(2 / feature_count) / _MAX_RELATIVE_ERROR
    min_scores_per_norm = points.errors * np.float32(error_factor)
    is_precise = np.empty(len(shortlists), bool)

    def fill_range(start: int, stop: int) -> None:
        for tile in generate_slices(start, stop, TILE_ROWS):
            row_norms = squared_norms[tile]
            scores = multiply_quantized(points, rows.slice_rows(tile), terms.slopes, row_norms)
            shortlist_lowest_scores(scores, terms.offsets, length, shortlists[tile])
            _mark_precise_rows(
                scores,
                terms.offsets,
                shortlists[tile],
                min_scores_per_norm,
                row_norms,
                is_precise[tile],
            )

    parallel_for(fill_range, len(shortlists), len(shortlists) * terms.coefficients.size)
    return np.flatnonzero(~is_precise)


def _fill_by_float32(
    rows: Float32Array,
    squared_norms: Float32Array,
    row_indices: Ints,
    terms: _ScoreTerms,
    shortlists: NDArray[np.int32],
) -> None:
    """Fill `shortlists[row_indices]`. `row_indices` must be ascending."""
    length = _choose_shortlist_length(len(terms.slopes))
    tiles = list(generate_slices(0, len(row_indices), _FLOAT32_TILE_ROWS))
    has_all_rows = len(row_indices) == len(rows)

    def fill_tiles(start: int, stop: int) -> None:
        for tile in tiles[start:stop]:
            selection = tile if has_all_rows else row_indices[tile]
            with np.errstate(all="ignore"):
                scores = terms.coefficients @ rows[selection].T
            _add_row_norms(scores, terms.slopes, squared_norms[selection])
            tile_shortlists = np.empty((scores.shape[1], shortlists.shape[1]), np.int32)
            shortlist_lowest_scores(scores, terms.offsets, length, tile_shortlists)
            shortlists[selection] = tile_shortlists

    parallel_for(fill_tiles, len(tiles), len(row_indices) * terms.coefficients.size)


@kernel
def _mark_precise_rows(
    scores: Float32Array,
    offsets: Float32Array,
    shortlists: NDArray[np.int32],
    min_scores_per_norm: Float32Array,
    squared_norms: Float32Array,
    is_precise: Bools,
) -> None:
    """Write whether a row's listed scores but the first exceed `min_scores_per_norm` x its norm."""
    for row in range(len(shortlists)):
        norm = np.sqrt(squared_norms[row])
        is_precise[row] = shortlists[row, 1] >= 0
        for position in range(1, shortlists.shape[1]):
            cluster = shortlists[row, position]
            if cluster >= 0:
                score = scores[cluster, row] + offsets[cluster]
                is_precise[row] &= score > min_scores_per_norm[cluster] * norm


@kernel
def _add_row_norms(scores: Float32Array, slopes: Float32Array, row_norms: Float32Array) -> None:
    """Add `slopes[i] * row_norms[j]` to each `scores[i, j]`."""
    for cluster, slope in enumerate(slopes):
        for row in range(len(row_norms)):
            scores[cluster, row] += slope * row_norms[row]
