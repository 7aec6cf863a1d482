"""Operations on the tree of a fitted bisecting model."""

from dataclasses import replace

import numpy as np

from sparkkm.core.algorithm import FitResult
from sparkkm.core.cluster_stats import LazyMoments
from sparkkm.core.kernels.arrays import Floats
from sparkkm.core.model_state import ModelState
from sparkkm.errors import InputError


def cut_tree(state: ModelState, k: int) -> tuple[ModelState, float]:
    """Return the model with only its first `k` - 1 splits and new cluster ids, and its cost."""
    assert state.tree is not None
    leaf_count = len(state.cluster_nodes)
    if not 1 <= k <= leaf_count:
        raise InputError(f"This tree can be cut into 1 to {leaf_count} clusters, not k={k}.")
    tree, kept_nodes = state.tree.keep_splits(np.arange(leaf_count - 1) < k - 1)
    node_stats = state.node_stats.select_clusters(kept_nodes)
    leaf_stats = state.stats if k == leaf_count else node_stats.select_clusters(tree.leaves)
    result = FitResult(
        centers=tree.centers,
        stats=node_stats,
        cost_history=[leaf_stats.total_cost],
        iteration_count=0,
        converged=True,
        tree=tree,
        original_centers=state.node_original_centers[kept_nodes],
    )
    cut_state = ModelState.from_fit_result(result, state.pipeline)
    if state.feature_moments is not None:
        moments = state.feature_moments.get_value().select_clusters(kept_nodes)
        cut_state = replace(cut_state, feature_moments=LazyMoments(moments))
    if state.node_rms_distances is not None:
        cut_state = replace(cut_state, node_rms_distances=state.node_rms_distances[kept_nodes])
    return replace(cut_state, run_ids=state.run_ids), result.cost


def compute_linkage(state: ModelState) -> Floats:
    """Return the tree as a SciPy linkage matrix of shape (k - 1, 4).

    The merges undo the splits in reverse order. A merge's height is the total cost after it.
    """
    assert state.parents is not None
    k = len(state.cluster_nodes)
    costs = state.node_stats.costs
    height = state.stats.total_cost
    # By node. SciPy numbers the leaves from 0, and the merged clusters from k.
    linkage_indices = np.zeros(len(costs))
    linkage_indices[state.cluster_nodes] = np.arange(k)
    leaf_counts = np.ones(len(costs))
    linkage = np.empty((k - 1, 4))
    for merge_index, split_index in enumerate(reversed(range(k - 1))):
        parent = state.parents[split_index]
        children = [2 * split_index + 1, 2 * split_index + 2]
        height += max(costs[parent] - costs[children].sum(), 0)
        linkage_indices[parent] = k + merge_index
        leaf_counts[parent] = leaf_counts[children].sum()
        linkage[merge_index] = [*sorted(linkage_indices[children]), height, leaf_counts[parent]]
    return linkage
