"""Min-heaps in plain arrays, for Numba kernels.

The binary heap supports decrease-key: `heap[1:]` holds the nodes, `positions[node]` is a node's
index in `heap`, and `keys[node]` is its key. The pairing heaps (Fredman et al., 1986) share one
table, `entries`, whose columns CHILD and SIBLING link the entries. Entry 0 means none.
"""

import numpy as np
from numpy.typing import NDArray

from sparkkm.core.kernels.arrays import Floats, Ints
from sparkkm.core.kernels.compiled import kernel

Int32Array = NDArray[np.int32]

# The columns of `entries` that a pairing heap uses. The lower columns belong to the caller.
CHILD = 3
SIBLING = 4


@kernel
def sift_up(heap: Ints, positions: Ints, keys: Floats, node: int) -> None:
    """Restore the order of a binary heap after the key of `node` has decreased."""
    position = positions[node]
    while position > 1 and keys[heap[position // 2]] > keys[node]:
        parent = heap[position // 2]
        heap[position] = parent
        positions[parent] = position
        position //= 2
    heap[position] = node
    positions[node] = position


@kernel
def pop_minimum(heap: Ints, positions: Ints, keys: Floats, size: int) -> int:
    """Remove and return the node with the smallest key from a binary heap of `size` nodes."""
    minimum = heap[1]
    last = heap[size]
    position = 1
    while 2 * position < size:
        child = 2 * position
        if child + 1 < size and keys[heap[child + 1]] < keys[heap[child]]:
            child += 1
        if keys[heap[child]] >= keys[last]:
            break
        heap[position] = heap[child]
        positions[heap[child]] = position
        position = child
    heap[position] = last
    positions[last] = position
    return int(minimum)


@kernel
def remove_root(entries: Int32Array, keys: Floats, root: np.int64) -> np.int64:
    """Remove `root` from its pairing heap by the two-pass method, and return the new root."""
    child = np.int64(entries[root, CHILD])
    pair_list = np.int64(0)
    while child:
        second_child = np.int64(entries[child, SIBLING])
        next_child = np.int64(entries[second_child, SIBLING] if second_child else 0)
        pair = meld_heaps(entries, keys, child, second_child)
        entries[pair, SIBLING] = pair_list
        pair_list = pair
        child = next_child
    new_root = np.int64(0)
    while pair_list:
        next_pair = np.int64(entries[pair_list, SIBLING])
        new_root = meld_heaps(entries, keys, new_root, pair_list)
        pair_list = next_pair
    return new_root


@kernel
def meld_heaps(entries: Int32Array, keys: Floats, first: np.int64, second: np.int64) -> np.int64:
    """Merge the pairing heaps with the roots `first` and `second`, and return the new root."""
    if first == 0 or second == 0:
        return first + second
    if keys[second] < keys[first]:
        first, second = second, first
    entries[second, SIBLING] = entries[first, CHILD]
    entries[first, CHILD] = second
    return first
