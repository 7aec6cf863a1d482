"""The tuning parameters of bisecting k-means."""

from dataclasses import dataclass


@dataclass(frozen=True)
class BisectingTuning:
    """The effort for each split, for growing the tree, and for its full-data iterations."""

    # 2-means has converged by then, unless the leaf has no two clusters to find.
    max_two_means_steps: int = 25
    # A split is tried from as many initializations as have this many values in total.
    split_elements: int = 2**22
    # Each row counts for this many values besides its features.
    overhead_elements_per_row: int = 8
    # Bounds on that number of initializations.
    min_attempts: int = 2
    max_attempts: int = 16
    # A larger leaf is split on a subsample of this many values, but of at least this many rows.
    subsample_elements: int = 2**20
    min_subsample_rows: int = 2048
    # Such a split then gets this many steps on all rows of the leaf.
    full_leaf_steps: int = 4
    # Each batch of trials may multiply the number of splits by about this factor. More would leave
    # too few tasks, and try many splits that are never used.
    lookahead_factor: int = 15
    # A pass over the tree that gains less than this fraction of the cost is the last.
    cost_tolerance: float = 2e-4
    # The tree is grown again on a better sample at most this often.
    max_regrowths: int = 2
    # A leaf that costs this fraction of the median leaf might be split, given more sampled rows.
    splittable_cost_fraction: float = 0.25
