"""Detection of clusters that only isolate a few rows.

Every score rewards a cluster of a few distant rows, and those rows then dominate the score. The
choice of k must depend on how the other rows are divided.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sparkkm.core.assigners import Assigner
from sparkkm.core.cluster_stats import ClusterStats
from sparkkm.core.kernels.arrays import Bools
from sparkkm.core.kernels.block import Block

# An isolating cluster has at most this fraction of the size of the average row's cluster.
_MAX_RELATIVE_SIZE = 0.25


def find_isolating_clusters(stats: ClusterStats) -> Bools:
    """Return a mask of the clusters that have at most sqrt(n) / 2 of the n rows, and little weight.

    If those have more than sqrt(n) rows in total, small clusters are typical, and none is marked.
    """
    row_count = stats.sizes.sum()
    sizes = np.maximum(stats.sizes, row_count * stats.weights / (stats.weights.sum() or 1))
    mean_size = sizes @ sizes / sizes.sum()
    max_size = min(np.sqrt(row_count) / 2, _MAX_RELATIVE_SIZE * mean_size)
    is_isolating: Bools = (stats.sizes > 0) & (sizes <= max_size)
    return is_isolating & bool(sizes[is_isolating].sum() <= np.sqrt(row_count))


def find_isolating_fits(stats_by_fit: Sequence[ClusterStats]) -> list[bool]:
    """Return whether each fit adds only isolating clusters to the earlier fits, or to one cluster.

    `stats_by_fit` must be in increasing order of k.
    """
    is_isolating_fit = []
    max_regular_count = 1
    for stats in stats_by_fit:
        is_isolating = find_isolating_clusters(stats)
        regular_count = int(np.count_nonzero(stats.sizes[~is_isolating]))
        is_isolating_fit.append(bool(is_isolating.any()) and regular_count <= max_regular_count)
        max_regular_count = max(max_regular_count, regular_count)
    return is_isolating_fit


@dataclass(frozen=True)
class IsolatedRowFilter:
    """Keeps the rows that `assigner` assigns to none of the clusters in the mask `is_isolating`."""

    assigner: Assigner
    is_isolating: Bools

    def __call__(self, block: Block) -> Bools:
        """Return a mask of the rows of `block` outside the tiny clusters in `is_isolating`."""
        labels, _ = self.assigner.assign_block(block)
        return ~self.is_isolating[labels]
