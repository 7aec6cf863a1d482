"""Undoing splits of a fitted tree."""

from dataclasses import replace

import numpy as np

from sparkkm.core.algorithm import FitResult
from sparkkm.core.kernels.arrays import Bools


def prune_to_k(result: FitResult, k: int) -> FitResult:
    """Return `result` with only the first `k` - 1 splits of its tree, and so at most `k` leaves."""
    assert result.tree is not None
    return prune_splits(result, np.arange(len(result.tree.parents)) < k - 1)


def prune_splits(result: FitResult, is_kept: Bools) -> FitResult:
    """Return `result` without the splits where `is_kept` is false, and without those below them."""
    assert result.tree is not None
    tree, nodes = result.tree.keep_splits(is_kept)
    stats = result.stats.select_clusters(nodes)
    cost_history = result.cost_history
    if not is_kept.all():
        cost_history = [stats.select_clusters(tree.leaves).total_cost]
    return replace(result, centers=tree.centers, stats=stats, cost_history=cost_history, tree=tree)
