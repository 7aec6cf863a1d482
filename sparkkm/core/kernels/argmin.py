"""The label of each row's nearest point, for the rows where float32 arithmetic proves it.

That is nearly all rows, and it is faster than `nearest_two`, which also ranks a second point.
"""

import numpy as np
from numpy.typing import NDArray

from sparkkm.core.kernels.arrays import Float32Array, Floats, Ints
from sparkkm.core.kernels.compiled import kernel
from sparkkm.core.kernels.pairwise import (
    POINTS_PER_STEP,
    SQUARED,
    ReferencePoints,
    compute_reduced_distance,
)
from sparkkm.core.kernels.products import (
    MAX_SCORE,
    SCORE_ERROR_MARGIN,
    compute_score_error_bound,
    map_product_tiles,
)

AMBIGUOUS_LABEL = -1
# For each row: the lowest score so far, the second lowest, and the label of the lowest.
_Top2State = tuple[Float32Array, Float32Array, NDArray[np.int32]]


def find_unambiguous_labels(
    rows: Floats, references: ReferencePoints, margin: float = 0.0, distances: Floats | None = None
) -> Ints:
    """Return the index of each row's nearest point by Euclidean distance, using only float32.

    A row gets `AMBIGUOUS_LABEL` if rounding could have changed its label, or if the squared
    distance to another point may be within `margin` of the lowest. If `distances` is given, it
    receives the squared distance in float64 from each of the other rows to its point.
    """
    labels = np.empty(len(rows), np.int64)
    feature_count = rows.shape[1]
    origin, scale, points_times_minus_two, point_norms = references.float32_layout
    padded_count = len(references) + -len(references) % POINTS_PER_STEP
    point_norms = point_norms[:padded_count]
    scaled_margin = margin * scale * scale

    def label_tile(tile: slice, products: Float32Array, row_norms: Floats) -> None:
        """Label the rows in `tile` from their float32 products."""
        _fill_labels(products, point_norms, row_norms, feature_count, scaled_margin, labels[tile])
        if distances is not None:  # the rows of the tile are still in the cache
            _fill_distances(rows[tile], references.points, labels[tile], distances[tile])

    map_product_tiles(label_tile, rows, origin, scale, points_times_minus_two[:padded_count])
    return labels


@kernel
def _fill_distances(rows: Floats, points: Floats, labels: Ints, distances: Floats) -> None:
    """Write the squared distance from each row to its point, or if ambiguous to the first one."""
    for row in range(len(rows)):
        distances[row] = compute_reduced_distance(SQUARED, rows, row, points, max(labels[row], 0))


@kernel
def _fill_labels(
    products: Float32Array,
    point_norms: Float32Array,
    row_norms: Floats,
    feature_count: int,
    margin: float,
    labels: Ints,
) -> None:
    """Write each row's lowest-scoring point, or `AMBIGUOUS_LABEL`, to `labels`."""
    lowest_scores, second_scores, best_labels = find_lowest_scores(products, point_norms)
    for row in range(len(labels)):
        row_norm = row_norms[row]
        squared_distance = abs(lowest_scores[row] + row_norm)
        error = compute_score_error_bound(feature_count, row_norm, squared_distance)
        is_separated = second_scores[row] - lowest_scores[row] > SCORE_ERROR_MARGIN * error + margin
        labels[row] = best_labels[row] if is_separated & (row_norm < MAX_SCORE) else AMBIGUOUS_LABEL


@kernel
def find_lowest_scores(products: Float32Array, point_norms: Float32Array) -> _Top2State:
    """Return each row's two lowest scores, and the point that has the lowest.

    `point_norms` must be padded with infinity to a multiple of `POINTS_PER_STEP`.
    """
    row_count = products.shape[1]
    lowest_scores = np.full(row_count, np.inf, np.float32)
    second_scores = np.full(row_count, np.inf, np.float32)
    state = (lowest_scores, second_scores, np.zeros(row_count, np.int32))
    for first_point in range(0, len(point_norms), POINTS_PER_STEP):
        _update_top2(state, products[first_point:], point_norms, first_point)
    return state


@kernel
def _update_top2(
    state: _Top2State, products: Float32Array, point_norms: Float32Array, first_point: int
) -> None:
    """Update `state` with four points from `first_point` on, whose `products` come first."""
    lowest_scores, second_scores, labels = state
    norms = (
        point_norms[first_point],
        point_norms[first_point + 1],
        point_norms[first_point + 2],
        point_norms[first_point + 3],
    )
    for row in range(len(labels)):
        lowest = lowest_scores[row]
        second = second_scores[row]
        label = labels[row]
        for offset in range(POINTS_PER_STEP):
            score = products[offset, row] + norms[offset]
            higher = lowest if score < lowest else score
            second = higher if higher < second else second
            label = np.int32(first_point + offset) if score < lowest else label
            lowest = score if score < lowest else lowest
        lowest_scores[row] = lowest
        second_scores[row] = second
        labels[row] = label
