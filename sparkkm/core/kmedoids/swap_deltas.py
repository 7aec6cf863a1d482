"""The change in cost of each swap of a medoid for a candidate, summed over blocks of rows.

As in FastPAM1 (Schubert and Rousseeuw, 2021), the change is split into a term for the removed
medoid and a term that all medoids share. A row then adds to two sums per candidate, and not to k.
"""

import numpy as np

from sparkkm.core.assigners import NearestCenterAssigner
from sparkkm.core.kernels.arrays import Floats, Ints, generate_slices
from sparkkm.core.kernels.block import Block
from sparkkm.core.kernels.compiled import kernel
from sparkkm.core.kernels.pairwise import ReferencePoints
from sparkkm.core.kernels.sums import CompensatedSum, add_with_error
from sparkkm.core.kernels.threads import parallel_for

# A chunk has about this many distances, which fit in a CPU cache, and at least this many rows.
_CHUNK_ELEMENTS = 2**16
_MIN_CHUNK_ROWS = 16
# Each further thread needs sums of its own, which only pays below this size.
_MAX_THREADED_SUM_ELEMENTS = 2**21


def create_swap_sums(
    assigner: NearestCenterAssigner, candidates: ReferencePoints
) -> CompensatedSum:
    """Return zero sums of the shape (k + 1, candidates).

    Row i is for the loss from removing medoid i once the candidate is added. The last row is for
    the change from adding the candidate, which is not positive.
    """
    return CompensatedSum.zeros(assigner.k + 1, len(candidates))


def accumulate_swap_sums(
    sums: CompensatedSum, block: Block, assigner: NearestCenterAssigner, candidates: ReferencePoints
) -> None:
    """Add to `sums` what the rows of `block` contribute to the cost change of each swap.

    A swap replaces a medoid of `assigner` by one of `candidates`. `sums` is from
    `create_swap_sums`.
    """
    measure = assigner.measure
    nearest = assigner.find_nearest_two(block.values)
    nearest_distances = measure.to_distances(nearest.reduced_distances)
    second_distances = measure.to_distances(nearest.second_reduced_distances)
    chunk_size = max(_CHUNK_ELEMENTS // len(candidates), _MIN_CHUNK_ROWS)
    other_thread_sums: list[CompensatedSum] = []

    def accumulate_range(start: int, stop: int) -> None:
        """Add the terms of the rows from `start` to `stop` to the sums of this thread."""
        thread_sums = sums if start == 0 else create_swap_sums(assigner, candidates)
        for chunk in generate_slices(start, stop, chunk_size):
            reduced_distances = measure.compute_reduced_distances(block.values[chunk], candidates)
            _add_swap_terms(
                measure.to_distances_below(
                    reduced_distances, nearest.second_reduced_distances[chunk]
                ),
                nearest.labels[chunk],
                nearest_distances[chunk],
                second_distances[chunk],
                block.weights[chunk],
                thread_sums.high,
                thread_sums.low,
            )
        if start > 0:
            other_thread_sums.append(thread_sums)

    is_threaded = sums.high.size < _MAX_THREADED_SUM_ELEMENTS
    operation_count = len(candidates) * block.values.size if is_threaded else 0
    parallel_for(accumulate_range, len(block), operation_count)
    for thread_sums in other_thread_sums:
        sums.merge_in_place(thread_sums)


def compute_swap_deltas(sums: CompensatedSum) -> Floats:
    """Return the change in total cost of each swap, of the shape (medoids, candidates)."""
    table = sums.to_array()
    deltas: Floats = table[:-1] + table[-1]
    return deltas


@kernel
def _add_swap_terms(
    distances: Floats,
    labels: Ints,
    nearest_distances: Floats,
    second_distances: Floats,
    weights: Floats,
    high: Floats,
    low: Floats,
) -> None:
    """Add each row's terms to the sums `high` + `low`. `distances` is (rows, candidates)."""
    shared = np.uint64(len(high) - 1)
    for row in range(len(distances)):
        label = np.uint64(labels[row])
        weight = weights[row]
        nearest = nearest_distances[row]
        second = second_distances[row]
        for candidate in range(distances.shape[1]):
            distance = distances[row, candidate]
            change = weight * (distance - nearest) if distance < nearest else 0.0
            high[shared, candidate], error = add_with_error(high[shared, candidate], change)
            low[shared, candidate] += error
        for candidate in range(distances.shape[1]):
            distance = distances[row, candidate] if distances[row, candidate] < second else second
            loss = weight * (distance - nearest) if distance > nearest else 0.0
            high[label, candidate], error = add_with_error(high[label, candidate], loss)
            low[label, candidate] += error
