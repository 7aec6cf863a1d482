"""Tuning parameters of trimmed clustering."""

from dataclasses import dataclass

from sparkkm.core.cost_model import SECOND


@dataclass(frozen=True)
class TrimmingTuning:
    """Parameters of the search on the sample, and of the passes over all rows."""

    # The first inliers exclude this multiple of `trim`, since one outlier may attract a center.
    overtrim_factor: float = 1.5
    # The excluded fraction is at most (1 + trim) divided by this, so that most rows remain.
    max_exclusion_divisor: float = 2.5
    # For finding the neighbors of each sampled row among random reference rows.
    neighbor_budget_ns: float = 0.1 * SECOND
    # The number of those reference rows is clipped to this range.
    reference_row_range: tuple[int, int] = (2, 2000)
    # The dense reference set has at least this many rows for each cluster.
    min_references_per_cluster: int = 4
    # It has at most one in this many sampled rows, which takes priority.
    min_rows_per_reference: int = 5
    # The expected number of outliers in the sparse reference set. It must rarely contain two.
    expected_outlier_references: float = 0.2
    # The fraction of the search budget for each set of first inliers, and for each later search.
    initial_budget_fraction: float = 0.7
    repeat_budget_fraction: float = 0.25
    # The number of later searches if the sample holds all rows. Otherwise there is one.
    complete_sample_repeat_count: int = 2
    # Each search is followed by this many concentration steps.
    concentration_steps: int = 4

    # The relocation search uses at most this many rows.
    relocation_rows: int = 1000
    # Its budget, if those are all rows.
    relocation_budget_ns: float = 0.5 * SECOND
    # Otherwise it only has to find misplaced centers, and gets this fraction of the budget.
    sampled_relocation_fraction: float = 0.2
    # It ends after this many consecutive failed trials for each center.
    relocation_trials_per_center: int = 40
    # A trial moves one center to the best of this many random rows.
    relocation_candidates: int = 16
    # There is at most one such row for each this many rows, so that trials differ.
    rows_per_relocation_candidate: int = 4
    # With this probability, a trial instead moves a random number of centers to random rows.
    restart_probability: float = 0.4

    # A pass returns this many entries near the threshold: two of 60 bytes for each distinct row.
    max_near_threshold_entries: int = 2**18
