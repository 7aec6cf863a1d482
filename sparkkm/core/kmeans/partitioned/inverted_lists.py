"""Approximate assignment by an inverted file: each coarse cluster lists the centers to compare."""

import numpy as np

from sparkkm.core.assigners import IvfAssigner, NearestCenterAssigner
from sparkkm.core.cost_model import estimate_assignment_ns
from sparkkm.core.fit_context import FitContext, LocalDataset
from sparkkm.core.kernels.arrays import compute_squared_norms, generate_slices
from sparkkm.core.kernels.nearest_two import is_kd_tree_faster
from sparkkm.core.kernels.quantization import is_worth_quantizing
from sparkkm.core.kmeans.partitioned.aggregator import PartitionResult
from sparkkm.core.kmeans.partitioned.tuning import InvertedListTuning

# The size of one tile of the table of distances from centers to coarse centers.
_TILE_ELEMENTS = 2**20


def needs_inverted_lists(context: FitContext, k: int) -> bool:
    """Return whether exact passes with `k` centers are so slow that early ones should use an index.

    In that inverted-file index, a row is compared only with its coarse cluster's list of centers.
    """
    tuning = context.tuning.get(InvertedListTuning)
    is_quantized = is_worth_quantizing(k, context.feature_count)
    min_k = tuning.min_quantized_k if is_quantized else tuning.min_k
    if k < min_k or is_kd_tree_faster(k, context.feature_count):
        return False
    pass_ns = estimate_assignment_ns(
        context.dataset.row_count, context.feature_count, k, uses_products=True
    )
    return pass_ns > tuning.min_pass_ns


def select_ivf_assigner(
    result: PartitionResult, coarse_assigner: NearestCenterAssigner, sample: LocalDataset
) -> NearestCenterAssigner:
    """Return an assigner to the centers of `result`, with short lists if they suffice on `sample`.

    They do not where the first partitions cut through well-separated clusters. A round with long
    lists then shows which coarse clusters hold the parts. An exact assigner is returned
    instead if `is_worth_quantizing`, since with AVX2 it is then about as fast.
    """
    tuning = sample.tuning.get(InvertedListTuning)
    long_count = max(int(tuning.long_list_fraction * coarse_assigner.k), tuning.lists_per_center)
    short_assigner = _build_ivf_assigner(result, coarse_assigner, tuning.lists_per_center)
    long_assigner = _build_ivf_assigner(result, coarse_assigner, long_count)
    rows = sample.rows.take(slice(tuning.validation_rows))
    short_cost = short_assigner.assign_rows(rows.values)[1] @ rows.weights
    long_cost = long_assigner.assign_rows(rows.values)[1] @ rows.weights
    is_short_sufficient = short_cost <= long_cost * (1 + tuning.max_cost_increase)
    if is_short_sufficient:
        return short_assigner
    if is_worth_quantizing(*result.centers.shape):
        return sample.create_assigner(result.centers)
    return long_assigner


def _build_ivf_assigner(
    result: PartitionResult, coarse_assigner: NearestCenterAssigner, lists_per_center: int
) -> IvfAssigner:
    """List each center of `result` in its `lists_per_center` nearest coarse clusters.

    It is also listed wherever its rows lie, so that no row costs more than in the last round.
    """
    is_listed = np.zeros((coarse_assigner.k, len(result.centers)), bool)
    is_listed[tuple(result.overlaps)] = True
    count = min(lists_per_center, coarse_assigner.k)
    # Centering keeps a large offset from cancelling digits in the products.
    origin = coarse_assigner.centers[0]
    coarse_centers = coarse_assigner.centers - origin
    squared_norms = compute_squared_norms(coarse_centers)
    for tile in generate_slices(0, len(result.centers), _TILE_ELEMENTS // coarse_assigner.k):
        scores = squared_norms - 2 * (result.centers[tile] - origin) @ coarse_centers.T
        nearest = np.argpartition(scores, count - 1, axis=1)[:, :count]
        is_listed[nearest.T, np.arange(tile.start, tile.stop)] = True
    is_listed[~is_listed.any(axis=1)] = True  # no list may be empty
    inverted_lists = [np.flatnonzero(row) for row in is_listed]
    return IvfAssigner(coarse_assigner.measure, result.centers, coarse_assigner, inverted_lists)
