"""Array type aliases, and operations that work on both dense and sparse matrices."""

from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
import scipy  # it imports `scipy.sparse` on first use, which dense rows seldom need
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float64]
Float32Array: TypeAlias = NDArray[np.float32]
Ints: TypeAlias = NDArray[np.int64]
Bools: TypeAlias = NDArray[np.bool_]
Hashes: TypeAlias = NDArray[np.uint64]
# Shape (rows, features): a C-ordered array, or a scipy.sparse.csr_array with sorted indices.
# Float32 input rows may stay float32, but arithmetic on them is float64, and so are centers.
Matrix: TypeAlias = Any

# `np.lexsort` sorts once for each feature, so more are compared as byte strings.
_MAX_LEXSORT_FEATURES = 16
# The rows from which `estimate_median` selects.
_MAX_MEDIAN_ROWS = 256


def _raise_mmap_threshold() -> None:
    """Make glibc reuse freed allocations of up to 32 MB, by freeing one of nearly that size.

    By default it returns them to the system, and faulting their pages in again can take longer
    than the arithmetic on them.
    """
    np.empty(2**25 - 2**16, np.uint8)


_raise_mmap_threshold()


def is_sparse(rows: Matrix) -> bool:
    """Return whether `rows` is a SciPy sparse array rather than a NumPy array."""
    return not isinstance(rows, np.ndarray)


def to_dense(rows: Matrix) -> Floats:
    """Return `rows` as a dense float64 array, without a copy if it already is one."""
    return np.asarray(rows.toarray() if is_sparse(rows) else rows, np.float64)


def stack_rows(matrices: Sequence[Matrix]) -> Matrix:
    """Concatenate `matrices` vertically. They must be all dense or all sparse."""
    if is_sparse(matrices[0]):
        return scipy.sparse.vstack(matrices, format="csr")
    return np.concatenate(matrices)


def pad_centers(centers: Floats, k: int) -> Floats:
    """Extend `centers` to `k` rows with copies of the first center.

    The copies are placeholders where the sample has too few rows. A later update relocates them.
    """
    return np.concatenate([centers, np.repeat(centers[:1], k - len(centers), axis=0)])


def compute_squared_norms(rows: Matrix) -> Floats:
    """Return the squared Euclidean norm of each row."""
    if is_sparse(rows):
        return np.asarray(rows.multiply(rows).sum(axis=1)).ravel()
    squared_norms: Floats = np.einsum("ij,ij->i", rows, rows, dtype=np.float64)
    return squared_norms


def estimate_median(rows: Floats) -> Floats:
    """Return each feature's lower median in a subset of the dense `rows`.

    It serves as the origin of products. Unlike the mean, it is not displaced by a distant row.
    """
    subset = rows[:: len(rows) // _MAX_MEDIAN_ROWS + 1]
    return np.array(np.sort(subset, axis=0)[(len(subset) - 1) // 2], np.float64)


def compute_nnz_per_row(rows: Matrix) -> float:
    """Return the mean number of stored values in a row: the feature count, if `rows` is dense."""
    return float(rows.nnz / max(rows.shape[0], 1) if is_sparse(rows) else rows.shape[1])


def sum_by_label(labels: Ints, values: Floats, k: int) -> Floats:
    """Return the sum of `values` for each label from 0 to `k - 1`."""
    return np.bincount(labels, values, k).astype(np.float64, copy=False)


def generate_slices(start: int, stop: int, size: int) -> Iterator[slice]:
    """Yield consecutive slices of `size` indices (at least 1) that cover `start` to `stop`."""
    size = max(size, 1)
    return (slice(first, min(first + size, stop)) for first in range(start, stop, size))


def find_run_starts(sorted_values: NDArray[Any]) -> Ints:
    """Return the index at which each run of equal values in `sorted_values` begins."""
    is_start = np.empty(len(sorted_values), bool)
    is_start[:1] = True
    is_start[1:] = sorted_values[1:] != sorted_values[:-1]
    return is_start.nonzero()[0]


def group_by_label(labels: Ints) -> Iterator[tuple[int, Ints]]:
    """Yield each distinct label, in ascending order, with the indices at which it occurs."""
    if len(labels) == 0:
        return
    order = np.argsort(labels, kind="stable")
    for indices in np.split(order, find_run_starts(labels[order])[1:]):
        yield int(labels[indices[0]]), indices


def find_top_per_label(labels: Ints, scores: Floats, max_per_label: int = 1) -> Ints:
    """Return the indices of each label's `max_per_label` highest `scores`, ordered by label."""
    order = np.lexsort((-scores, labels))
    starts = find_run_starts(labels[order])
    ranks = np.arange(len(order)) - np.repeat(starts, np.diff(starts, append=len(order)))
    return order[ranks < max_per_label]


def rank_lexicographically(points: Floats) -> Ints:
    """Return the rank of each point when `points` are sorted by their coordinates."""
    if 0 < points.shape[1] <= _MAX_LEXSORT_FEATURES:
        return np.lexsort(points.T[::-1]).argsort()
    # Adding 0.0 turns -0.0 into 0.0.
    bits = np.add(points, 0.0, dtype=np.float64, order="C").view(np.uint64)
    # With these bits flipped and stored big-endian, rows of floats sort as byte strings do.
    np.bitwise_xor(bits, np.uint64(2**63 - 1), out=bits, where=bits >= np.uint64(2**63))
    bits ^= np.uint64(2**63)
    keys = bits.astype(">u8").view(f"V{8 * points.shape[1]}").ravel()
    return np.argsort(np.argsort(keys, kind="stable"))
