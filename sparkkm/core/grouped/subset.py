"""The rows of one large group as a source of their own, for the ordinary distributed fit."""

from collections.abc import Callable, Sequence
from typing import Any

from sparkkm.core.engine.aggregator import Aggregator, Buffer, MappedAggregator
from sparkkm.core.engine.source import BatchSource


class FilteredSource(BatchSource):
    """The `row_count` rows of `source` that `filter_batch` keeps. Each pass filters them again."""

    def __init__(
        self, source: BatchSource, filter_batch: Callable[[Any], Any], row_count: int
    ) -> None:
        self._source = source
        self._filter_batch = filter_batch
        self.min_row_count = row_count

    def _aggregate_batches(self, aggregator: Aggregator[Buffer, Any]) -> Buffer:
        """Return the merged buffer of the filtered batches."""
        return self._source._aggregate_batches(MappedAggregator(aggregator, self._filter_batch))

    def _distribute_tasks(self, functions: Sequence[Callable[[], Any]]) -> list[Any]:
        """Call `functions` where the unfiltered source would."""
        return self._source._distribute_tasks(functions)
