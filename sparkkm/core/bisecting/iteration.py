"""Full-data iterations on a tree of fixed shape. All its nodes share each pass."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from sparkkm.core.algorithm import FitResult
from sparkkm.core.assigners import TreeAssigner
from sparkkm.core.assignment import AssignmentBuffer, AssignmentResult
from sparkkm.core.bisecting.tuning import BisectingTuning
from sparkkm.core.cluster_stats import ClusterStats, ClusterStatsBuffer
from sparkkm.core.engine.aggregator import Aggregator
from sparkkm.core.engine.coroutines import Coroutine, run_aggregator
from sparkkm.core.fit_context import FitContext
from sparkkm.core.kernels.arrays import Floats, Ints
from sparkkm.core.kernels.block import Block
from sparkkm.core.kernels.center_updaters import CenterUpdater
from sparkkm.core.local_search.full_data import FullDataOptimizer, IterationProgress
from sparkkm.core.tolerances import ROUNDING_TOLERANCE


def fit_tree_centers(
    context: FitContext, tree: TreeAssigner, max_iter: int
) -> Coroutine[tuple[FitResult, AssignmentResult]]:
    """Move each node of `tree` to the center of the rows that reach it, up to `max_iter` times.

    Returns the result, and the assignment of all rows to its centers.
    """
    state = yield from _assign_rows(context, tree, may_resample=max_iter > 0)
    state, progress = yield from _TreeOptimizer().run_iterations(state, max_iter)
    result = FitResult(
        state.tree.centers,
        state.stats,
        progress.cost_history,
        progress.iteration_count,
        progress.converged,
        state.tree,
    )
    return result, state.assignment


@dataclass(frozen=True)
class _TreeState:
    """A tree and the pass that assigned all rows by it. `context` has the latest sample."""

    context: FitContext
    tree: TreeAssigner
    updater: CenterUpdater
    assignment: AssignmentResult

    @property
    def k(self) -> int:
        """The number of leaves."""
        return self.tree.k

    @property
    def stats(self) -> ClusterStats:
        """The statistics of each node, with the costs that a model reports."""
        return self.assignment.stats.scale_costs(self.tree.measure.cost_factor)

    @property
    def cost(self) -> float:
        """The total cost of the leaves."""
        return self.stats.select_clusters(self.tree.leaves).total_cost


class _TreeOptimizer(FullDataOptimizer[_TreeState, Floats]):
    """Updates the centers of all nodes, for as long as that lowers the cost of the leaves."""

    def propose_update(
        self, state: _TreeState, progress: IterationProgress
    ) -> Coroutine[Floats | None]:
        """Return the new node centers, or None if they are unchanged or the last gain was small."""
        yield from ()
        tolerance = state.context.tuning.get(BisectingTuning).cost_tolerance
        history = progress.cost_history
        if len(history) > 1 and history[-2] - history[-1] < tolerance * history[-1]:
            return None
        assignment = state.assignment
        centers, _ = state.updater.compute_centers(assignment.sums, assignment.stats.weights)
        return None if np.array_equal(centers, state.tree.centers) else centers

    def apply_update(
        self, state: _TreeState, update: Floats, progress: IterationProgress
    ) -> Coroutine[_TreeState | None]:
        """Assign all rows by the centers `update`. Reject a higher cost or an empty node."""
        tree = replace(state.tree, centers=update)
        new_state = yield from _assign_rows(state.context, tree, may_resample=True)
        # Moving a node reroutes the rows below it, so unlike a Lloyd step this can raise the cost.
        is_costlier = new_state.cost > state.cost * (1 + ROUNDING_TOLERANCE)
        return None if is_costlier or not new_state.stats.weights.all() else new_state


def _assign_rows(
    context: FitContext, tree: TreeAssigner, may_resample: bool
) -> Coroutine[_TreeState]:
    """Run a pass over `tree`. If `may_resample`, repeat it while a median lacks sampled rows."""
    while True:
        get_sample = partial(_label_sample_by_node, context, tree)
        updater = context.centroid_measure.create_center_updater(tree.centers, get_sample)
        assignment = yield from run_aggregator(TreeAggregator(tree, updater))
        if not (may_resample and context.is_undersampled(updater, tree, assignment.stats)):
            return _TreeState(context, tree, updater, assignment)
        leaf_stats = assignment.stats.select_clusters(tree.leaves)
        context = yield from context.draw_importance_sample(tree, leaf_stats)


def _label_sample_by_node(context: FitContext, tree: TreeAssigner) -> tuple[Block, Ints]:
    """Return each sampled row once for every node that it passes through, and those nodes."""
    rows = context.distinct_rows
    row_indices, nodes, _ = zip(*tree.iterate_levels(rows.values), strict=True)
    return rows.take(np.concatenate(row_indices)), np.concatenate(nodes)


class TreeAggregator(Aggregator[AssignmentBuffer, AssignmentResult]):
    """Computes statistics and center sums by node. A row counts in every node on its path."""

    def __init__(self, tree: TreeAssigner, updater: CenterUpdater) -> None:
        self._tree = tree
        self._updater = updater

    def create_buffer(self) -> AssignmentBuffer:
        """Return zeroed statistics and center sums for each node of the tree."""
        stats = ClusterStatsBuffer.zeros(len(self._tree.centers))
        return AssignmentBuffer(stats, self._updater.create_sums())

    def add_block(self, buffer: AssignmentBuffer, block: Block) -> None:
        """Route the rows of `block` down the tree, and add them to each node that they visit."""
        leaf_reduced_distances = np.empty(len(block))
        for row_indices, nodes, reduced_distances in self._tree.iterate_levels(block.values):
            rows = block if len(row_indices) == len(block) else block.take(row_indices)
            buffer.stats.add_block(rows, nodes, reduced_distances)
            self._updater.add_rows(buffer.sums, nodes, rows.values, rows.weights)
            leaf_reduced_distances[row_indices] = reduced_distances
        # Empty nodes are never relocated, so no rows are kept for them.
        buffer.push_farthest_rows(block, leaf_reduced_distances, k=0)

    def finish_result(self, buffer: AssignmentBuffer) -> AssignmentResult:
        """Return each tree node's size, weight, cost and center sums, and the farthest rows."""
        return buffer.to_result()
