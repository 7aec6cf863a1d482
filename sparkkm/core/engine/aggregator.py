"""The interface of one pass over all rows, and the aggregators that wrap others."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, Generic, NamedTuple, TypeVar

from sparkkm.core.engine.accumulators import AggregationBuffer
from sparkkm.core.kernels.block import Block

Buffer = TypeVar("Buffer", bound=AggregationBuffer)
Result = TypeVar("Result")


class ShuffleSize(NamedTuple):
    """The estimated size of a shuffle of rows: its keys, and its feature values in total."""

    key_count: int
    element_count: float


class Aggregator(ABC, Generic[Buffer, Result]):
    """A pure function of all rows, computed in one pass as by Spark's `Aggregator`.

    `create_buffer`, `add_block` and `finish_partition` run on each partition. The source merges
    the buffers, accumulator by accumulator, and `finish_result` runs once on the driver.

    Attributes:
        needs_raw_batch: Whether `add_block` reads `Block.raw_batch`, which sampled rows lack.
        shuffle: Set if the buffer holds rows for `reduce_rows`; see `ShuffleAggregator`.
    """

    needs_raw_batch = False
    shuffle: ShuffleSize | None = None

    @abstractmethod
    def create_buffer(self) -> Buffer:
        """Return the buffer of a partition before any rows are added."""

    @abstractmethod
    def add_block(self, buffer: Buffer, block: Any, /) -> None:
        """Add the rows of a non-empty `Block` to `buffer`.

        Only the outermost aggregator of a pass receives Arrow batches instead.
        """

    def add_invalid_rows(self, buffer: Buffer, batch: Any, /) -> None:
        """Receive an Arrow batch of invalid rows, which no block has. Most passes ignore them."""

    def finish_partition(self, buffer: Buffer, /) -> Buffer:
        """Return `buffer` as it is to be shuffled, after its last block."""
        return buffer

    def reduce_rows(self, key: int, rows: Block, /) -> Any:
        """Return the result for all `rows` that were shuffled to `key`. Needs `shuffle`."""
        raise NotImplementedError(f"{type(self).__name__} shuffles no rows.")

    @abstractmethod
    def finish_result(self, buffer: Buffer, /) -> Result:
        """Return the result of the pass, given the merged `buffer` of all partitions."""

    def filter_rows(self, row_filter: Callable[[Block], Block]) -> "Aggregator[Buffer, Result]":
        """Return this aggregator on the rows that `row_filter` keeps.

        With `needs_raw_batch` it still sees all rows, since a filtered block has no raw batch.
        """
        return self if self.needs_raw_batch else MappedAggregator(self, row_filter)

    def aggregate_blocks(self, blocks: Iterable[Any]) -> Buffer:
        """Return the finished buffer of a partition that consists of `blocks`."""
        buffer = self.create_buffer()
        for block in blocks:
            self.add_block(buffer, block)
        return self.finish_partition(buffer)


class MappedAggregator(Aggregator[Buffer, Result]):
    """Applies `map_block`, which may drop or change rows, to each block before `inner`."""

    def __init__(
        self, inner: Aggregator[Buffer, Result], map_block: Callable[[Block], Block]
    ) -> None:
        if inner.needs_raw_batch:
            raise ValueError(
                f"{type(inner).__name__} has needs_raw_batch=True, but a mapped block has none."
            )
        self._inner = inner
        self._map_block = map_block
        self.shuffle = inner.shuffle

    def create_buffer(self) -> Buffer:
        """Return an empty buffer of the wrapped aggregator."""
        return self._inner.create_buffer()

    def add_block(self, buffer: Buffer, block: Block) -> None:
        """Apply `map_block` to `block`, and give any remaining rows to the wrapped aggregator."""
        mapped_block = self._map_block(block)
        if len(mapped_block):
            self._inner.add_block(buffer, mapped_block)

    def finish_partition(self, buffer: Buffer) -> Buffer:
        """Return `buffer` as the wrapped aggregator prepares it for the shuffle."""
        return self._inner.finish_partition(buffer)

    def reduce_rows(self, key: int, rows: Block) -> Any:
        """Return the wrapped aggregator's result for the `rows` that were shuffled to `key`."""
        return self._inner.reduce_rows(key, rows)

    def finish_result(self, buffer: Buffer) -> Result:
        """Return the result of the inner aggregator."""
        return self._inner.finish_result(buffer)


class FusedAggregator(Aggregator[dict[int, AggregationBuffer], dict[int, Any]]):
    """Runs several aggregators, none of which shuffles rows, in one pass.

    The buffer and the result have the same keys as `aggregators`.
    """

    def __init__(self, aggregators: dict[int, Aggregator[Any, Any]]) -> None:
        self._aggregators = aggregators
        self.needs_raw_batch = any(inner.needs_raw_batch for inner in aggregators.values())

    def filter_rows(
        self, row_filter: Callable[[Block], Block]
    ) -> Aggregator[dict[int, AggregationBuffer], dict[int, Any]]:
        """Apply `row_filter` to each aggregator exactly as if it ran in a pass of its own."""
        if not self.needs_raw_batch:
            return super().filter_rows(row_filter)
        return FusedAggregator(
            {key: inner.filter_rows(row_filter) for key, inner in self._aggregators.items()}
        )

    def create_buffer(self) -> dict[int, AggregationBuffer]:
        """Return an empty buffer for each aggregator that shares the pass, by its key."""
        return {key: inner.create_buffer() for key, inner in self._aggregators.items()}

    def add_block(self, buffer: dict[int, AggregationBuffer], block: Block) -> None:
        """Add `block` to the buffer of each aggregator."""
        for key, inner in self._aggregators.items():
            inner.add_block(buffer[key], block)

    def add_invalid_rows(self, buffer: dict[int, AggregationBuffer], batch: Any) -> None:
        """Give the invalid rows in `batch` to each aggregator."""
        for key, inner in self._aggregators.items():
            inner.add_invalid_rows(buffer[key], batch)

    def finish_partition(
        self, buffer: dict[int, AggregationBuffer]
    ) -> dict[int, AggregationBuffer]:
        """Return each aggregator's buffer as it prepares it for the shuffle, by its key."""
        return {
            key: inner.finish_partition(buffer[key]) for key, inner in self._aggregators.items()
        }

    def finish_result(self, buffer: dict[int, AggregationBuffer]) -> dict[int, Any]:
        """Return the result of each aggregator that shared the pass, by its key."""
        return {key: inner.finish_result(buffer[key]) for key, inner in self._aggregators.items()}
