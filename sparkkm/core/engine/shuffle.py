"""Passes that send the rows themselves to the reducers, and process them there by key."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, TypeVar

import numpy as np

from sparkkm.core.engine.aggregator import Aggregator, Result
from sparkkm.core.kernels.block import Block
from sparkkm.core.kernels.hashing import find_unique_hashes
from sparkkm.core.kernels.threads import run_in_threads

KeyResult = TypeVar("KeyResult")


@dataclass
class ShuffledRows:
    """The rows of one key on the way to their reducer, which replaces them with `result`."""

    key: int
    blocks: list[Block] = field(default_factory=list)
    result: Any = None

    def merge(self, other: "ShuffledRows") -> "ShuffledRows":
        """Merge two partitions' rows for one shuffle key, without copying them."""
        return ShuffledRows(self.key, self.blocks + other.blocks)

    def pop_rows(self) -> Block:
        """Return the rows as one block, and free the separate ones before the reducer runs."""
        blocks, self.blocks = self.blocks, []
        return Block.concatenate(blocks)


class ShuffleAggregator(Aggregator[dict[int, ShuffledRows], Result], Generic[KeyResult, Result]):
    """Groups rows by an integer key and reduces each group in one task, like `groupByKey`.

    A subclass sets `shuffle`, and implements `group_rows`, `reduce_rows` and `combine_results`.
    """

    @abstractmethod
    def group_rows(self, block: Block, /) -> Iterable[tuple[int, Block]]:
        """Yield each key with the rows of `block` to send to it. Rows may be left out."""

    @abstractmethod
    def reduce_rows(self, key: int, rows: Block, /) -> KeyResult:
        """Return the result for `key`. The order of `rows` depends on the partitioning."""

    @abstractmethod
    def combine_results(self, key_results: list[KeyResult], /) -> Result:
        """Return the result of the pass, given those of the keys with rows, in order of key."""

    def create_buffer(self) -> dict[int, ShuffledRows]:
        """Return an empty dict, which will hold the rows to shuffle to each key."""
        return {}

    def add_block(self, buffer: dict[int, ShuffledRows], block: Block) -> None:
        """Group the rows of `block` by `group_rows`, and buffer each group under its key."""
        for key, rows in self.group_rows(block):
            buffer.setdefault(key, ShuffledRows(key)).blocks.append(rows)

    def finish_partition(self, buffer: dict[int, ShuffledRows]) -> dict[int, ShuffledRows]:
        """Deduplicate the rows of each key, so that fewer are shuffled."""
        return {
            key: ShuffledRows(key, _deduplicate_blocks(rows.blocks)) for key, rows in buffer.items()
        }

    def finish_result(self, buffer: dict[int, ShuffledRows]) -> Result:
        """Return `combine_results` of the `reduce_rows` result of each key, in order of key."""
        return self.combine_results([buffer[key].result for key in sorted(buffer)])


def _deduplicate_blocks(blocks: list[Block]) -> list[Block]:
    """Return the distinct rows of `blocks`. They are copied only if there are duplicates."""
    row_hashes = np.concatenate([block.row_hashes for block in blocks])
    if len(find_unique_hashes(row_hashes)[0]) == len(row_hashes):
        return blocks
    return [Block.concatenate(blocks).deduplicate_rows()]


def reduce_shuffled_rows(aggregator: Aggregator[Any, Any], groups: Sequence[ShuffledRows]) -> None:
    """Replace the rows of each of the fully merged `groups` with their result, in parallel."""

    def reduce_group(group: ShuffledRows) -> None:
        """Store the result of `group`, and free its rows."""
        group.result = aggregator.reduce_rows(group.key, group.pop_rows())

    run_in_threads([partial(reduce_group, group) for group in groups])
