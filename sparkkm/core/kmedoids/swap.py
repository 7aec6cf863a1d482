"""PAM's SWAP on all rows: one pass evaluates the swap of every medoid for every candidate."""

from dataclasses import dataclass

import numpy as np

from sparkkm.core.assigners import NearestCenterAssigner
from sparkkm.core.engine.aggregator import Aggregator
from sparkkm.core.engine.coroutines import Coroutine, run_aggregator
from sparkkm.core.kernels.arrays import Floats
from sparkkm.core.kernels.block import Block
from sparkkm.core.kernels.pairwise import ReferencePoints
from sparkkm.core.kernels.sums import CompensatedSum
from sparkkm.core.kmedoids.swap_deltas import (
    accumulate_swap_sums,
    compute_swap_deltas,
    create_swap_sums,
)
from sparkkm.core.local_search.relocation import relocate_centers


def propose_swaps(
    assigner: NearestCenterAssigner, candidates: Floats, fixed_count: int, min_gain: float
) -> Coroutine[list[Floats]]:
    """Return new sets of medoids, or none if the swaps promise a gain of at most `min_gain`.

    One pass finds the best swap with `candidates` for each medoid of `assigner` but the first
    `fixed_count`. Swaps can interfere with each other, so the proposals make all of the improving
    swaps, the best half, the best eighth, and only the best one.
    """
    deltas = yield from run_aggregator(SwapDeltaAggregator(assigner, ReferencePoints(candidates)))
    deltas[:fixed_count] = np.inf
    best_candidates = deltas.argmin(axis=1)
    gains = -deltas.min(axis=1)
    swapped = np.argsort(-gains, kind="stable")[: np.count_nonzero(gains > 0)]
    # A candidate replaces only the medoid for which it gains most.
    _, first_uses = np.unique(best_candidates[swapped], return_index=True)
    swapped = swapped[np.sort(first_uses)]
    if gains[swapped].sum() <= min_gain:
        return []
    swap_counts = {len(swapped), len(swapped) // 2, len(swapped) // 8, 1} - {0}
    replacements = candidates[best_candidates[swapped]]
    return [
        relocate_centers(assigner.centers, swapped, replacements[:count])
        for count in sorted(swap_counts, reverse=True)
    ]


@dataclass(frozen=True)
class SwapDeltaAggregator(Aggregator[CompensatedSum, Floats]):
    """Computes the change in total cost if each medoid were swapped for each candidate."""

    assigner: NearestCenterAssigner
    candidates: ReferencePoints

    def create_buffer(self) -> CompensatedSum:
        """Return zeroed sums for the cost changes of all swaps, of shape (k + 1, candidates)."""
        return create_swap_sums(self.assigner, self.candidates)

    def add_block(self, buffer: CompensatedSum, block: Block) -> None:
        """Add what the rows of `block` contribute to the cost of each medoid-candidate swap."""
        accumulate_swap_sums(buffer, block, self.assigner, self.candidates)

    def finish_result(self, buffer: CompensatedSum) -> Floats:
        """Return the change in total cost of each swap, of shape (medoids, candidates)."""
        return compute_swap_deltas(buffer)
