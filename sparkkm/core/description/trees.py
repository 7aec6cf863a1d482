"""Decision trees from scikit-learn, fitted in this process or in a subprocess.

Importing scikit-learn holds the interpreter lock for a second, which is half of a small job. So a
job runs `main` in a subprocess, which imports it while the job starts and reads its input.
"""

import pickle
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, NamedTuple

_MAX_LEAF_COUNT = 12
_current_process: ContextVar["subprocess.Popen[bytes] | None"] = ContextVar(
    "tree_process", default=None
)


class TreeNode(NamedTuple):
    """A node of a binary tree. Its index is higher than its parent's.

    Attributes:
        left: The index of the child with the rows whose `feature` is at most `threshold`, or -1.
        right: The index of the other child, or -1.
        feature: The column that the node splits.
        threshold: The value at which it does.
        weight: The total weight of its rows.
        member_weight: That of its rows whose label is true.
    """

    left: int
    right: int
    feature: int
    threshold: float
    weight: float
    member_weight: float


def fit_tree(matrix: Any, is_member: Any, weights: Any) -> list[TreeNode]:
    """Fit a small tree that predicts `is_member` from the finite float32 `matrix`."""
    arguments = matrix, is_member, weights
    if process := _current_process.get():
        assert process.stdin
        assert process.stdout
        # If the subprocess has failed, this process gets the same result or a proper error.
        with suppress(OSError, EOFError, pickle.UnpicklingError):
            pickle.dump(arguments, process.stdin)
            process.stdin.flush()
            return list(map(TreeNode._make, pickle.load(process.stdout)))
        _current_process.set(None)
    return list(map(TreeNode._make, _compute_nodes(*arguments)))


@contextmanager
def open_tree_process(command: Sequence[str]) -> Iterator[None]:
    """Start `command`, which calls `main`, and let it answer this context's `fit_tree`."""
    pipe = subprocess.PIPE
    process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)
    token = _current_process.set(process)
    try:
        yield
    finally:
        _current_process.reset(token)
        with suppress(OSError), process:
            process.kill()


def _compute_nodes(matrix: Any, is_member: Any, weights: Any) -> list[tuple[Any, ...]]:
    """Return the fields of each `TreeNode`. `is_member` must have both values."""
    from sklearn.tree import DecisionTreeClassifier  # slow, and absent on executors

    classifier = DecisionTreeClassifier(max_leaf_nodes=_MAX_LEAF_COUNT, random_state=0)
    tree = classifier.fit(matrix, is_member, weights, check_input=False).tree_
    node_weights = tree.weighted_n_node_samples
    member_weights = node_weights * tree.value[:, 0, 1] / tree.value[:, 0].sum(axis=1)
    fields = tree.children_left, tree.children_right, tree.feature, tree.threshold
    return list(zip(*(f.tolist() for f in (*fields, node_weights, member_weights)), strict=True))


def main(_arguments: Sequence[str]) -> None:
    """Answer each pickled request on standard input, until the job closes it or exits."""
    import sklearn.tree  # noqa: F401

    with suppress(EOFError):
        while True:
            pickle.dump(_compute_nodes(*pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
            sys.stdout.buffer.flush()
