"""Estimates of CPU time, in nanoseconds of one core.

Searches charge these estimates to their budgets and never read a clock, so that a result does not
depend on the machine or its load. The coefficients are empirical. They decide when a search stops,
so changing one can change a fitted model.

`nnz_per_row` is the mean number of stored values in a row: the feature count, for dense rows.
"""

import math

SECOND = 1e9

# The fixed cost of one step through NumPy and Numba, however few its rows.
_CALL_OVERHEAD_NS = 100_000


# Assignment and k-means


def estimate_assignment_ns(
    row_count: float, nnz_per_row: float, k: int, uses_products: bool
) -> float:
    """Estimate the time to assign `row_count` rows to the nearest of `k` centers.

    `uses_products` is true if a float32 matrix product shortlists the centers, as it does for
    dense rows under the squared Euclidean distance.
    """
    ns_per_center = 0.5 + nnz_per_row / 30 if uses_products else 2 + nnz_per_row / 4
    return _CALL_OVERHEAD_NS + row_count * (30 + 2 * nnz_per_row + k * ns_per_center)


def estimate_center_update_ns(center_element_count: int, is_sparse: bool) -> float:
    """Estimate the time of one update step that is spent on the k x features center matrix."""
    return (10 if is_sparse else 5) * center_element_count


def estimate_ten_passes_ns(row_count: int, nnz_per_row: float, k: int) -> float:
    """Estimate the arithmetic of ten assignments of the whole input, without reading it."""
    return row_count * k * nnz_per_row / 5


def estimate_hartigan_call_ns(row_count: int) -> float:
    """Estimate the fixed time of one operation on a solution of Hartigan's method."""
    return 40_000 + 2 * row_count


def estimate_hartigan_distance_ns(nnz_per_row: float, value_bytes: int) -> float:
    """Estimate the time to evaluate the move of one row to one cluster."""
    return 6 + nnz_per_row * value_bytes / 50


def estimate_tile_steps_ns(
    step_count: int, row_count: int, box_count: int, pair_count: int, feature_count: int
) -> float:
    """Estimate the time of steps that compare clusters with the boxes and rows of tiles."""
    box_ns = 1.5 + feature_count / 4
    pair_ns = 1 + feature_count / 8
    return step_count * (3000 + 1.5 * row_count) + box_count * box_ns + pair_count * pair_ns


def estimate_shortlist_ns(row_count: int, feature_count: int, k: int) -> float:
    """Estimate the time to shortlist each row's cheapest of `k` clusters by a matrix product."""
    return _CALL_OVERHEAD_NS + row_count * (40 + feature_count / 4 + k * (1 + feature_count / 30))


def estimate_sparse_sweep_ns(row_count: int, nnz: int, k: int) -> float:
    """Estimate the time to compare each sparse row with `k` clusters, and to move it."""
    return row_count * (30 + 2 * k) + nnz * (3 + k / 4)


def estimate_two_means_step_ns(
    row_count: int, nnz_per_row: float, center_element_count: int
) -> float:
    """Estimate the time of one step in which each row chooses between two sibling centers."""
    return 60_000 + row_count * (20 + 2 * nnz_per_row) + 5 * center_element_count


def estimate_merge_scoring_ns(k: int, feature_count: int) -> float:
    """Estimate the time to score the merge of every pair of `k` clusters."""
    return 150_000 + k * k * (5 + feature_count / 8)


def estimate_boundary_step_ns(
    row_count: int, nnz_per_row: float, k: int, center_element_count: int
) -> float:
    """Estimate the time of one Lloyd step on `row_count` boundary rows."""
    assignment_ns = estimate_assignment_ns(row_count, nnz_per_row, k, uses_products=True)
    return assignment_ns + 25 * center_element_count


def estimate_seeding_ns_per_center(row_count: int, nnz_per_row: float) -> float:
    """Estimate the time that k-means++ takes to add one center."""
    return row_count * (nnz_per_row + 32)


def estimate_split_trials_ns(
    row_count: int, nnz_per_row: float, attempt_count: int, leaf_count: int, lookahead_count: int
) -> float:
    """Estimate the time to bisect `leaf_count` leaves, and `lookahead_count` nodes below them.

    The leaves hold `row_count` rows in total, and each split is tried `attempt_count` times.
    """
    level_count = 1 + math.log2(1 + lookahead_count / leaf_count)
    row_ns = level_count * row_count * attempt_count * (400 + 12 * nnz_per_row)
    return row_ns + 2e6 * (leaf_count + lookahead_count)


# k-medoids


def estimate_swap_pass_ns_per_candidate(row_count: int, nnz_per_row: float) -> float:
    """Estimate the time that each candidate adds to a pass that evaluates medoid swaps."""
    return row_count * (nnz_per_row + 16)


def estimate_distance_matrix_ns(row_count: int, nnz_per_row: float) -> float:
    """Estimate the time to build the `row_count` x `row_count` table of a swap search."""
    return row_count**2 * (10 + nnz_per_row / 2)


def estimate_medoid_perturbation_ns(row_count: int, k: int) -> float:
    """Estimate the time after which an iterated swap search usually stops improving."""
    return 10 * k * (2e5 + row_count**2)


def estimate_swap_ns(row_count: int) -> int:
    """Estimate the time to apply one swap to a table of `row_count` rows."""
    return 15_000 + 10 * row_count


def estimate_swap_evaluation_ns(candidate_count: int, row_count: int, k: int) -> int:
    """Estimate the time to evaluate the swaps of `candidate_count` candidates in a table."""
    # The rows that a candidate would take over cost more, and a smaller k means more of them.
    return candidate_count * (row_count + 12 * row_count // (k + 2) + 2 * k)


# Constraints


def estimate_arc_listing_ns(row_count: int, nnz_per_row: float, k: int) -> float:
    """Estimate the time to list the cheapest clusters of each row under given prices."""
    return row_count * (400 + k * (2 + min(nnz_per_row / 4, 8)))


def estimate_column_generation_round_ns(listing_ns: float, solver_ns: float) -> float:
    """Estimate the time of one round that lists arcs and solves the transportation problem."""
    return listing_ns + solver_ns + 300_000


def estimate_min_cost_flow_ns(row_count: int, arcs_per_row: int, k: int, step_count: int) -> float:
    """Estimate the time to build the residual graph and run `step_count` shortest-path steps."""
    return 35 * row_count * arcs_per_row + 6 * step_count + k * k / 2


def estimate_constrained_update_ns(row_count: int, nnz_per_row: float) -> float:
    """Estimate the time to recompute the centers of a constrained assignment."""
    return _CALL_OVERHEAD_NS + row_count * (10 + 4 * nnz_per_row)


def estimate_candidate_selection_ns(
    row_count: int, nnz_per_row: float, k: int, candidate_count: int
) -> float:
    """Estimate the extra time of a center update if the centers must be candidate rows."""
    return 30_000 * k + (25 * row_count + k * candidate_count) * (8 + nnz_per_row / 4)


def estimate_neighborhood_search_ns(step_count: int, pair_count: int, feature_count: int) -> float:
    """Estimate the time to optimize a neighborhood with `pair_count` row-candidate distances."""
    return 500_000 + 2 * step_count + pair_count * feature_count / 4


def estimate_constrained_search_ns(row_count: int, k: int) -> float:
    """Estimate the time that a constrained search seldom exceeds: trials x time per trial."""
    return (30 + 10 * k) * 3000 * (3000 + row_count * k)


# Trimming and evaluation


def estimate_ns_per_distance(nnz_per_row: float) -> float:
    """Estimate the time of one distance in a nearest-neighbor search among sampled rows."""
    return 1 + nnz_per_row / 8


def estimate_relocation_step_ns(
    row_count: int, nnz_per_row: float, k: int, sort_count: int, has_medoids: bool
) -> float:
    """Estimate the time of one step within a relocation trial of a trimmed clustering.

    Each of `sort_count` extra sorts of all costs takes as long as 32 more centers. A step with
    medoids takes twice as long as one with means.
    """
    center_count = k + 32 * sort_count
    step_ns = 3 * estimate_assignment_ns(row_count, nnz_per_row, center_count, uses_products=False)
    return step_ns * (2 if has_medoids else 1)


def estimate_bootstrap_fit_ns(row_count: int, nnz_per_row: float, k: int) -> float:
    """Estimate the time to cluster one bootstrap resample: 30 assignments, and 2 ms per center."""
    return 30 * estimate_assignment_ns(row_count, nnz_per_row, k, uses_products=True) + 2e6 * k


def estimate_silhouette_ns(pair_count: int, nnz_per_row: float, labeling_count: int) -> float:
    """Estimate the time to score `labeling_count` clusterings on `pair_count` pairs of rows."""
    return pair_count * (nnz_per_row / 4 + 3 + labeling_count / 2)
