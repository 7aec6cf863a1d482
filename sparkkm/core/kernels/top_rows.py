"""The highest-scoring distinct rows of a stream, in bounded memory."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sparkkm.core.kernels.arrays import (
    Floats,
    Hashes,
    compute_nnz_per_row,
    generate_slices,
    sum_by_label,
)
from sparkkm.core.kernels.block import Block
from sparkkm.core.kernels.hashing import find_unique_hashes

# The number of feature values in one shuffle record: 4 MB.
_RECORD_ELEMENTS = 2**19


class _ScoredRows(NamedTuple):
    """Buffered rows, with the score and the row hash of each."""

    block: Block
    scores: Floats
    row_hashes: Hashes


class TopKRows:
    """Keeps the `max_rows` highest-scoring distinct rows, whatever order they arrive in.

    A score must depend only on the row's content. Duplicates add up their sampling weights.

    Attributes:
        threshold: Every row that scores above it is kept. It rises as rows are discarded.
    """

    def __init__(self, max_rows: int, threshold: float = -np.inf) -> None:
        self.max_rows = max_rows
        self.threshold = threshold
        self._buffer: list[_ScoredRows] = []
        self._buffered_count = 0
        self._is_sorted = False

    def push_rows(self, block: Block, scores: Floats) -> None:
        """Add the rows of `block` whose `scores` may still be among the `max_rows` highest."""
        admitted = (scores >= self.threshold).nonzero()[0]
        if len(admitted) == 0 and self._buffer:
            return
        rows = block.take(admitted)
        row_hashes = rows.take(slice(None)).row_hashes  # on a view, so `rows` does not cache them
        self._buffer.append(_ScoredRows(rows, scores[admitted], row_hashes))
        self._buffered_count += len(admitted)
        self._is_sorted = False
        self.truncate_if_oversized(self.max_rows)

    def merge(self, other: "TopKRows") -> "TopKRows":
        """Return the highest-scoring rows of this and `other` together."""
        return TopKRows.concatenate([self, other])

    @staticmethod
    def concatenate(parts: Sequence["TopKRows"]) -> "TopKRows":
        """Return the highest-scoring rows of all `parts` together. This also reverses `split`."""
        merged = TopKRows(parts[0].max_rows, max(part.threshold for part in parts))
        merged._buffer = [entry for part in parts for entry in part._buffer]
        if merged._buffer:
            merged.truncate_rows(merged.max_rows)
        return merged

    def split(self) -> Iterator["TopKRows"]:
        """Yield disjoint parts of the rows, each small enough for one shuffle record."""
        if sum(entry.block.values.size for entry in self._buffer) <= _RECORD_ELEMENTS:
            yield self
            return
        rows, scores, row_hashes = self._sort_buffer()
        rows_per_part = int(_RECORD_ELEMENTS / compute_nnz_per_row(rows.values))
        for chunk in generate_slices(0, len(rows), rows_per_part):
            part = TopKRows(self.max_rows, self.threshold)
            part._buffer = [_ScoredRows(rows.take(chunk), scores[chunk], row_hashes[chunk])]
            yield part

    def truncate_if_oversized(self, max_rows: int) -> None:
        """Truncate to `max_rows` once twice as many are buffered, which amortizes the sorting."""
        if self._buffered_count > 2 * max_rows:
            self.truncate_rows(max_rows)

    def truncate_rows(self, max_rows: int) -> None:
        """Merge duplicate rows, sort by descending score, and keep at most `max_rows`."""
        rows, scores, row_hashes = self._concatenate_buffer()
        distinct, inverse = find_unique_hashes(row_hashes)
        sampling_weights = sum_by_label(inverse, rows.sampling_weights, len(distinct))

        negated_scores = -scores[distinct]
        score_order = negated_scores.argsort(kind="stable")
        kept_count = int(negated_scores.searchsorted(-self.threshold, "right", score_order))
        if kept_count > max_rows:
            self.threshold = -float(negated_scores[score_order[max_rows]])
        score_order = score_order[: min(kept_count, max_rows)]
        kept = distinct[score_order]
        kept_rows = replace(rows.take(kept), sampling_weights=sampling_weights[score_order])
        self._buffer = [_ScoredRows(kept_rows, scores[kept], row_hashes[kept])]
        self._buffered_count = len(kept)
        self._is_sorted = True

    def get_sorted_rows(self) -> tuple[Block, Floats]:
        """Return the kept rows and their scores, highest first."""
        return self._sort_buffer()[:2]

    def _concatenate_buffer(self) -> _ScoredRows:
        if len(self._buffer) == 1:
            return self._buffer[0]
        blocks, scores, row_hashes = zip(*self._buffer, strict=True)
        return _ScoredRows(
            Block.concatenate(blocks), np.concatenate(scores), np.concatenate(row_hashes)
        )

    def _sort_buffer(self) -> _ScoredRows:
        if not self._is_sorted:
            self.truncate_rows(self.max_rows)
        return self._buffer[0]
