"""Bisecting k-means: grow the tree on the sample, then fit its centers to all rows."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sparkkm.core.algorithm import Algorithm, FitResult, select_lowest_cost
from sparkkm.core.assigners import TreeAssigner
from sparkkm.core.assignment import AssignmentResult
from sparkkm.core.bisecting.growth import grow_tree
from sparkkm.core.bisecting.iteration import fit_tree_centers
from sparkkm.core.bisecting.pruning import prune_splits, prune_to_k
from sparkkm.core.bisecting.splitting import LeafSplitter
from sparkkm.core.bisecting.tuning import BisectingTuning
from sparkkm.core.config import FitConfig
from sparkkm.core.engine.coroutines import Coroutine
from sparkkm.core.engine.size_limits import check_center_table_size
from sparkkm.core.fit_context import FitContext, log
from sparkkm.core.kernels.arrays import Floats
from sparkkm.params import resolve_row_count


class BisectingAlgorithm(Algorithm):
    """Divisive hierarchical k-means. A row's cluster is the leaf that it reaches in the tree."""

    def __init__(self, context: FitContext, config: FitConfig) -> None:
        super().__init__(context, config)
        # A tree has about two nodes for each leaf.
        sums_per_feature = 2 * context.centroid_measure.sums_per_feature
        check_center_table_size(context.k, context.feature_count, sums_per_feature)
        self._min_divisible_size = resolve_row_count(
            config.bisecting.min_divisible_cluster_size, context.dataset.row_count
        )

    def fit(self, k: int) -> Coroutine[FitResult]:
        """Fit a tree of up to `k` leaves. If the sample proves too poor, regrow it on a new one."""
        context = self.context
        results = []
        for _ in range(1 + context.tuning.get(BisectingTuning).max_regrowths):
            tree = yield from self._grow_tree(context, k)
            log.info("search: a tree of %d leaves on the sample", tree.k)
            result, assignment = yield from fit_tree_centers(context, tree, self.config.max_iter)
            results.append(result)
            if not _needs_new_sample(context, tree, assignment):
                break
            fitted_tree = replace(tree, centers=result.centers)
            leaf_stats = assignment.stats.select_clusters(tree.leaves)
            context = yield from context.draw_importance_sample(fitted_tree, leaf_stats)
        # Only best-gain minimizes the cost. The other rules do best on the last, richest sample.
        minimizes_cost = self.config.bisecting.split_rule == "best-gain"
        return self._prune_indivisible(
            select_lowest_cost(results) if minimizes_cost else results[-1]
        )

    def warm_start(
        self, centers: Floats, tree: TreeAssigner | None, k: int
    ) -> Coroutine[FitResult | None]:
        """Refit the first `k` - 1 splits of `tree`, whose nodes are at `centers`.

        Returns None if the tree has fewer than `k` leaves, or if a node gets no rows.
        """
        if tree is None or tree.k < k:
            return None
        full_tree = TreeAssigner(self.context.centroid_measure, centers, tree.parents)
        pruned_tree, _ = full_tree.keep_splits(np.arange(len(tree.parents)) < k - 1)
        result, _ = yield from fit_tree_centers(self.context, pruned_tree, self.config.max_iter)
        return self._prune_indivisible(result) if result.stats.weights.all() else None

    def fit_each_k(self, ks: Sequence[int]) -> Coroutine[list[FitResult]]:
        """Fit one tree for the largest of `ks`, and prune it to each of them."""
        result = yield from self.fit(max(ks))
        return [prune_to_k(result, k) for k in ks]

    def grow_sample_tree(self, k: int) -> Coroutine[TreeAssigner]:
        """Return a tree of up to `k` leaves that is fitted to the sample only."""
        return self._grow_tree(self.context, k)

    def recompute_stats(self, result: FitResult) -> Coroutine[FitResult]:
        """Return `result` with the same tree, and the statistics of these rows for each node."""
        assert result.tree is not None
        rescored, _ = yield from fit_tree_centers(self.context, result.tree, max_iter=0)
        cost_history = [*result.cost_history, rescored.cost]
        return replace(result, stats=rescored.stats, cost_history=cost_history)

    def _grow_tree(self, context: FitContext, k: int) -> Coroutine[TreeAssigner]:
        """Grow a tree of up to `k` leaves on the sample of `context`."""
        splitter = LeafSplitter.from_dataset(
            context.local_dataset, self.config.bisecting.split_rule, self._min_divisible_size
        )
        return grow_tree(splitter, k, context.seed)

    def _prune_indivisible(self, result: FitResult) -> FitResult:
        """Undo the splits of nodes whose exact size is below `minDivisibleClusterSize`."""
        assert result.tree is not None
        parent_sizes = result.stats.sizes[result.tree.parents]
        return prune_splits(result, parent_sizes >= self._min_divisible_size)


def _needs_new_sample(
    context: FitContext, tree: TreeAssigner, assignment: AssignmentResult
) -> bool:
    """Return whether the sample misses far rows, or has too few rows of a node worth splitting."""
    stats = assignment.stats
    total_cost = stats.select_clusters(tree.leaves).total_cost
    if context.has_misestimated_tail_cost(assignment, total_cost):
        return True
    cost_fraction = context.tuning.get(BisectingTuning).splittable_cost_fraction
    is_worth_splitting = stats.costs >= np.median(stats.costs[tree.leaves]) * cost_fraction
    is_worth_splitting[tree.parents] = True
    return bool((context.find_undersampled_clusters(tree, stats.sizes) & is_worth_splitting).any())
