"""Refit outliers: a few rows far from every previous center, which must not decide a refit."""

import math
from dataclasses import dataclass

import numpy as np

from sparkkm.core.assigners import Assigner
from sparkkm.core.engine.aggregator import Aggregator
from sparkkm.core.kernels.arrays import Floats
from sparkkm.core.kernels.block import Block
from sparkkm.core.kernels.top_rows import TopKRows

MAX_REFIT_OUTLIERS = 100


def compute_max_outliers(row_count: int, k: int) -> int:
    """Return how many of `row_count` rows may be refit outliers. More are a cluster of their own.

    The limit is a third of the square root of `row_count`, and a tenth of an average cluster.
    """
    return min(math.isqrt(row_count) // 3, row_count // (10 * k), MAX_REFIT_OUTLIERS)


@dataclass(frozen=True)
class FarthestRowsAggregator(Aggregator[TopKRows, tuple[Block, Floats]]):
    """Finds up to `max_rows` distinct rows of positive weight that are farthest from a center."""

    assigner: Assigner
    max_rows: int

    def create_buffer(self) -> TopKRows:
        """Return an empty collection for the `max_rows` rows farthest from their centers."""
        return TopKRows(self.max_rows, threshold=0.0)

    def add_block(self, buffer: TopKRows, block: Block) -> None:
        """Keep those weighted rows of `block` that are among the farthest from their centers."""
        _, reduced_distances = self.assigner.assign_block(block)
        buffer.push_rows(block, np.where(block.row_weights > 0, reduced_distances, -1))

    def finish_result(self, buffer: TopKRows) -> tuple[Block, Floats]:
        """Return the rows farthest from their centers and their reduced distances, descending."""
        return buffer.get_sorted_rows()
