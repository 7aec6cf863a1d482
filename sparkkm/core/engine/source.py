"""The interface that runs passes and tasks. `sparkkm.spark` implements it on Spark."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial, reduce
from itertools import takewhile
from typing import Any, cast

import pyarrow as pa

from sparkkm.core.cost_model import SECOND
from sparkkm.core.engine.accumulators import iterate_nodes, merge_buffers
from sparkkm.core.engine.aggregator import Aggregator, Buffer
from sparkkm.core.engine.coroutines import TaskBatch
from sparkkm.core.engine.shuffle import ShuffledRows, reduce_shuffled_rows
from sparkkm.core.kernels.threads import get_thread_count, run_in_threads
from sparkkm.progress import WorkCounter, count_work, start_pass

# With fewer batches for each thread the load would be uneven, so kernels split each batch instead.
_MIN_BATCHES_PER_PARTITION = 4

BatchFilter = Callable[[pa.RecordBatch], pa.RecordBatch]


@dataclass(frozen=True)
class SchedulingTuning:
    """Decides whether tasks run on the driver or on the executors, and how many there are."""

    # Tasks run on the driver until they have taken this long in one fit.
    driver_budget_ns: float = 0.8 * SECOND
    # A batch up to this size always runs on the driver, since a Spark job takes about as long.
    light_batch_ns: float = 0.15 * SECOND
    # Work on the sample is split into at most this many tasks, since each has to load the sample.
    max_task_count: int = 16


class BatchSource(ABC):
    """Arrow batches of the columns of a `Projection`, which can be scanned repeatedly.

    Attributes:
        min_row_count: A lower bound on the number of rows; 0 if nothing is known.
        pass_count: The number of passes so far.
    """

    min_row_count = 0
    pass_count = 0
    _driver_ns = 0.0

    def run_pass(self, aggregator: Aggregator[Buffer, Any]) -> Buffer:
        """Add all batches to `aggregator`, and return the merged buffer of all partitions."""
        self.pass_count += 1
        start_pass()
        return self._aggregate_batches(aggregator)

    def run_tasks(self, tasks: TaskBatch, tuning: SchedulingTuning) -> list[Any]:
        """Return the result of each of `tasks`, which does not depend on where it runs.

        A single task or a light batch runs on the driver, where it finishes sooner.
        """
        max_driver_ns = max(tuning.light_batch_ns, tuning.driver_budget_ns - self._driver_ns)
        if tasks.estimated_ns > max_driver_ns and len(tasks.functions) > 1:
            return self._distribute_tasks(tasks.functions)
        self._driver_ns += tasks.estimated_ns
        return _run_counted_tasks(tasks.functions)

    def collect_if_small(self, max_row_count: int) -> None:  # noqa: B027
        """Let later passes run on the driver, if the source has at most `max_row_count` rows."""

    def cache_subset(self, filter_batch: BatchFilter) -> AbstractContextManager["BatchSource"]:
        """Return a context with a source of at least the rows that `filter_batch` keeps."""
        return nullcontext(self)

    @abstractmethod
    def _aggregate_batches(self, aggregator: Aggregator[Buffer, Any]) -> Buffer:
        """Return the merged buffer of all batches, with any shuffled rows reduced."""

    def _distribute_tasks(self, functions: Sequence[Callable[[], Any]]) -> list[Any]:
        """Call `functions` on the executors, or in threads if the source has none."""
        return _run_counted_tasks(functions)


def _run_counted_tasks(functions: Sequence[Callable[[], Any]]) -> list[Any]:
    """Call `functions` in threads, and report how many have returned."""
    with count_work(len(functions), "tasks") as counter:
        return run_in_threads([partial(counter.call_task, function) for function in functions])


class InMemorySource(BatchSource):
    """Batches in this process, which form one partition for each thread if there are many."""

    def __init__(self, batches: Sequence[pa.RecordBatch]) -> None:
        self._batches = batches
        self.min_row_count = sum(map(len, batches))

    def cache_subset(self, filter_batch: BatchFilter) -> AbstractContextManager[BatchSource]:
        """Return a context with a copy of the rows that `filter_batch` keeps."""
        return nullcontext(InMemorySource([*filter(len, map(filter_batch, self._batches))]))

    def _aggregate_batches(self, aggregator: Aggregator[Buffer, Any]) -> Buffer:
        """Aggregate the partitions, merge their buffers, and reduce any shuffled rows."""
        buffer = cast(Buffer, reduce(merge_buffers, self._aggregate_partitions(aggregator)))
        if aggregator.shuffle:
            groups = [node for _, node in iterate_nodes(buffer) if isinstance(node, ShuffledRows)]
            reduce_shuffled_rows(aggregator, groups)
        return buffer

    def _aggregate_partitions(self, aggregator: Aggregator[Buffer, Any]) -> list[Any]:
        """Return the buffer of each partition, computed in threads."""
        partition_count = get_thread_count()
        if len(self._batches) < _MIN_BATCHES_PER_PARTITION * partition_count:
            partition_count = 1
        is_cancelled = threading.Event()

        def aggregate_partition(index: int, counter: WorkCounter) -> Buffer:
            # Interleaved batches give similar partitions even if the rows are sorted.
            batches = self._batches[index::partition_count]
            return aggregator.aggregate_blocks(
                takewhile(lambda _: not is_cancelled.is_set(), counter.count_rows(batches))
            )

        try:
            with count_work(self.min_row_count, "rows") as counter:
                indices = range(partition_count)
                return run_in_threads(
                    [partial(aggregate_partition, index, counter) for index in indices]
                )
        finally:
            is_cancelled.set()  # after an error or an interrupt, the other threads stop early
