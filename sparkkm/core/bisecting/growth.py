"""Growing the tree on the sample.

The driver makes one best split after another. Leaves are independent, so tasks compute their trial
splits ahead of it. The tree is the same as if each leaf were tried when it is created.
"""

import math
from functools import partial
from typing import TypeAlias

import numpy as np

from sparkkm.core.assigners import TreeAssigner
from sparkkm.core.bisecting.splitting import Leaf, LeafSplitter, Split, select_best_splits
from sparkkm.core.bisecting.tuning import BisectingTuning
from sparkkm.core.cost_model import estimate_split_trials_ns
from sparkkm.core.distances.measures import CentroidMeasure
from sparkkm.core.engine.coroutines import Coroutine, submit_tasks
from sparkkm.core.engine.source import SchedulingTuning
from sparkkm.core.kernels.arrays import compute_nnz_per_row

# Trial splits by the seed of their leaf. None means that the leaf cannot be split.
_TrialSplits: TypeAlias = dict[int, Split | None]


def grow_tree(splitter: LeafSplitter, k: int, seed: int) -> Coroutine[TreeAssigner]:
    """Split leaves until there are `k` of them, or none can be split, and return the tree."""
    lookahead_factor = splitter.dataset.tuning.get(BisectingTuning).lookahead_factor
    root = splitter.create_root(seed)
    trials: _TrialSplits = {}
    while True:
        untried_leaves: list[Leaf] = []
        splits = select_best_splits(root, k - 1, partial(_look_up_trial, trials, untried_leaves))
        if not untried_leaves:
            break
        lookahead_count = min(k - 1 - len(splits), lookahead_factor * len(splits))
        trials |= yield from _submit_trials(splitter, untried_leaves, lookahead_count)
    centers = [root.center, *(child.center for _, split in splits for child in split.children)]
    parents = np.array([node for node, _ in splits], np.int64)
    measure = splitter.dataset.measure
    assert isinstance(measure, CentroidMeasure)
    return TreeAssigner(measure, np.array(centers), parents)


def _look_up_trial(trials: _TrialSplits, untried_leaves: list[Leaf], leaf: Leaf) -> Split | None:
    """Return the trial split of `leaf`. If it has not been tried, add it to `untried_leaves`."""
    if leaf.seed not in trials:
        untried_leaves.append(leaf)
    return trials.get(leaf.seed)


def _submit_trials(
    splitter: LeafSplitter, leaves: list[Leaf], lookahead_count: int
) -> Coroutine[_TrialSplits]:
    """Try to split `leaves` in tasks, and about `lookahead_count` of their descendants."""
    leaves = sorted(leaves, key=lambda leaf: -len(leaf.row_indices))
    row_count = sum(len(leaf.row_indices) for leaf in leaves)
    task_count = min(len(leaves), splitter.dataset.tuning.get(SchedulingTuning).max_task_count)
    tasks = []
    for task_index in range(task_count):
        task_leaves = leaves[task_index::task_count]
        row_indices = np.sort(np.concatenate([leaf.row_indices for leaf in task_leaves]))
        task_splitter = splitter.select_rows(row_indices)
        tasks.append(partial(_run_trials, task_splitter, task_leaves, lookahead_count / row_count))
    nnz_per_row = compute_nnz_per_row(splitter.dataset.rows.values)
    total_ns = estimate_split_trials_ns(
        row_count, nnz_per_row, splitter.attempt_count, len(leaves), lookahead_count
    )
    task_results = yield from submit_tasks(tasks, total_ns / task_count)
    return {seed: split for trials in task_results for seed, split in trials.items()}


def _run_trials(splitter: LeafSplitter, leaves: list[Leaf], splits_per_row: float) -> _TrialSplits:
    """Grow a subtree from each of `leaves`, in proportion to its rows, and return all trials."""
    trials: _TrialSplits = {}

    def record_trial(leaf: Leaf) -> Split | None:
        return trials.setdefault(leaf.seed, splitter.try_split(leaf))

    for leaf in leaves:
        split_count = max(math.ceil(splits_per_row * len(leaf.row_indices)), 1)
        select_best_splits(leaf, split_count, record_trial)
    return trials
