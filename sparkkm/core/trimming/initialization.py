"""The first inliers of a trimmed fit, which are chosen without any centers.

A search that saw the outliers would give them centers, and they would no longer look like outliers.
So a row counts as an inlier if it is close to two of some random reference rows.
"""

from dataclasses import dataclass

import numpy as np

from sparkkm.core.assigners import NearestCenterAssigner
from sparkkm.core.cost_model import estimate_ns_per_distance
from sparkkm.core.fit_context import FitContext
from sparkkm.core.kernels.arrays import Bools, compute_nnz_per_row, to_dense
from sparkkm.core.kernels.block import Block
from sparkkm.core.kernels.hashing import to_unsigned_seed
from sparkkm.core.kernels.random_sampling import sample_indices
from sparkkm.core.trimming.threshold import compute_trim_threshold
from sparkkm.core.trimming.tuning import TrimmingTuning


@dataclass(frozen=True)
class NeighborFilter:
    """Keeps the rows whose second-nearest reference row is within `max_reduced_distance`.

    The nearest one may be the row itself. The reference rows are the centers of `references`.
    """

    references: NearestCenterAssigner
    max_reduced_distance: float

    def __call__(self, block: Block) -> Bools:
        """Return a mask of the rows within `max_reduced_distance` of two reference rows or more."""
        nearest = self.references.find_nearest_two(block.values)
        return nearest.second_reduced_distances <= self.max_reduced_distance


def create_inlier_filters(context: FitContext, trim_fraction: float) -> list[NeighborFilter]:
    """Return two alternative filters, each of which excludes somewhat more than `trim_fraction`.

    The first has many reference rows, and detects scattered outliers. The second has few, and
    detects a dense group of outliers that is far from the other rows.
    """
    tuning = context.tuning.get(TrimmingTuning)
    rows = context.distinct_rows
    distance_ns = estimate_ns_per_distance(compute_nnz_per_row(rows.values))
    affordable_count = tuning.neighbor_budget_ns / len(rows) / distance_ns
    dense_count = max(affordable_count, tuning.min_references_per_cluster * context.k)
    dense_count = min(dense_count, len(rows) // tuning.min_rows_per_reference)
    sparse_count = tuning.expected_outlier_references / trim_fraction
    excluded_fraction = min(
        tuning.overtrim_factor * trim_fraction, (1 + trim_fraction) / tuning.max_exclusion_divisor
    )
    rng = np.random.default_rng(to_unsigned_seed(context.seed))
    filters = []
    for count in (dense_count, sparse_count):
        indices = sample_indices(
            rng, rows.weights, int(np.clip(count, *tuning.reference_row_range))
        )
        references = context.create_assigner(to_dense(rows.values[indices]))
        reduced_distances = references.find_nearest_two(rows.values).second_reduced_distances
        threshold = compute_trim_threshold(reduced_distances, rows.weights, excluded_fraction)
        has_enough_rows = np.count_nonzero(reduced_distances <= threshold) >= context.k
        filters.append(NeighborFilter(references, threshold if has_enough_rows else np.inf))
    return filters
