"""The source that runs passes with only the DataFrame API, as Spark Connect requires."""

import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any

from pyspark import StorageLevel
from pyspark.errors import PySparkException
from pyspark.sql import DataFrame, Row
from pyspark.sql import functions as F

from sparkkm.core.engine.aggregator import Aggregator, Buffer
from sparkkm.core.engine.source import BatchFilter, BatchSource
from sparkkm.errors import unwrap_executor_errors
from sparkkm.spark import worker
from sparkkm.spark.bootstrap import create_executor_proxy
from sparkkm.spark.packing import PACKED_SCHEMA, pack_batches
from sparkkm.spark.pickling import dump_pickle, load_pickle
from sparkkm.spark.records import assemble_buffer

# Spark Connect limits a request to 128 MB.
_MAX_REQUEST_BYTES = 2**26
# In this many parts, the largest supported result fits the default spark.driver.maxResultSize.
_LARGE_RESULT_PART_COUNT = 16


class DataFrameSource(BatchSource):
    """For Spark Connect, which has no RDDs. A pass is `mapInArrow`, a shuffle and `mapInArrow`.

    `frame` has the schema `PACKED_SCHEMA` if `is_packed`, and otherwise the projected columns.
    """

    def __init__(self, frame: DataFrame, is_packed: bool) -> None:
        self._frame = frame
        self._is_packed = is_packed

    @staticmethod
    def from_frame(frame: DataFrame, level: StorageLevel, cleanup: ExitStack) -> "DataFrameSource":
        """Persist `frame` at `level` until `cleanup` closes, if the session allows caching."""
        pack = create_executor_proxy(pack_batches)
        packed = frame.mapInArrow(lambda batches: pack(batches), PACKED_SCHEMA)
        cached = cache_frame_if_allowed(packed, level, cleanup)
        if cached is None:
            return DataFrameSource(frame, is_packed=False)
        return DataFrameSource(cached, is_packed=True)

    @cached_property
    @unwrap_executor_errors()
    def min_row_count(self) -> int:  # type: ignore[override]
        """The number of rows. If it were unknown, every task would send a whole sample."""
        if not self._is_packed:
            return self._frame.count()
        [[row_count]] = self._frame.select(F.sum("row_count")).collect()
        return int(row_count or 0)

    @contextmanager
    def cache_subset(self, filter_batch: BatchFilter) -> Iterator[BatchSource]:
        """Yield the rows that `filter_batch` keeps, cached on disk, or all if that is refused."""
        if not self._is_packed:
            yield self
            return
        filter_batches = create_executor_proxy(worker.filter_packed_batches)
        pickled = dump_pickle(filter_batch)
        subset = self._frame.mapInArrow(lambda part: filter_batches(pickled, part), PACKED_SCHEMA)
        with ExitStack() as cleanup:
            cached = cache_frame_if_allowed(subset, StorageLevel.DISK_ONLY, cleanup)
            yield self if cached is None else DataFrameSource(cached, is_packed=True)

    @unwrap_executor_errors()
    def _aggregate_batches(self, aggregator: Aggregator[Buffer, Any]) -> Buffer:
        """Aggregate each partition, repartition the records by key, and merge them."""
        aggregate = create_executor_proxy(worker.aggregate_arrow_batches)
        reduce = create_executor_proxy(worker.reduce_arrow_records)
        pickled = dump_pickle(aggregator)
        is_packed = self._is_packed
        records = self._frame.mapInArrow(
            lambda batches: aggregate(pickled, is_packed, batches), worker.RECORD_SCHEMA
        )
        if aggregator.shuffle:
            # With an explicit count, Spark does not coalesce partitions that are small but slow.
            shuffled = records.repartition(aggregator.shuffle.key_count, "key")
            # Several keys can hash to one partition. Sorted, they are in memory one at a time.
            shuffled = shuffled.sortWithinPartitions("key")
        else:
            shuffled = records.repartition("key")
        pickled_reducer = pickled if aggregator.shuffle else None
        merged = shuffled.mapInArrow(
            lambda batches: reduce(pickled_reducer, batches), worker.RECORD_SCHEMA
        )
        try:
            rows = merged.collect()
        except PySparkException as error:
            if "maxResultSize" not in str(error):
                raise
            rows = _collect_in_parts(merged)
        return assemble_buffer(aggregator, (load_pickle(row.record) for row in rows))

    @unwrap_executor_errors()
    def _distribute_tasks(self, functions: Sequence[Callable[[], Any]]) -> list[Any]:
        """Call each of `functions` in a Spark task, or here if they are too large to send."""
        pickled = dump_pickle(functions)
        if len(pickled) > _MAX_REQUEST_BYTES:
            return super()._distribute_tasks(functions)
        run_tasks = create_executor_proxy(worker.run_arrow_tasks)
        indices = self._frame.sparkSession.range(len(functions), numPartitions=len(functions))
        results = indices.mapInArrow(
            lambda batches: run_tasks(pickled, batches), worker.RECORD_SCHEMA
        )
        rows = sorted(results.collect(), key=lambda row: int(row.key))
        return [load_pickle(row.record) for row in rows]


def cache_frame_if_allowed(
    frame: DataFrame, level: StorageLevel, cleanup: ExitStack
) -> DataFrame | None:
    """Return `frame` with a further column, persisted at `level` until `cleanup` closes.

    Return None if the server refuses, as serverless compute does.
    """
    # Spark shares one cache among equal plans. With the tag, no other fit can depend on ours.
    tagged = frame.withColumn("tag", F.lit(secrets.randbits(31)))
    try:
        tagged.persist(level)
    except PySparkException:
        return None
    cleanup.callback(tagged.unpersist)
    return tagged


def _collect_in_parts(records: DataFrame) -> list[Row]:
    """Collect `records` in several jobs, since spark.driver.maxResultSize limits each job."""
    part_index = F.pmod(F.hash("key"), F.lit(_LARGE_RESULT_PART_COUNT))
    with ExitStack() as cleanup:
        records = cache_frame_if_allowed(records, StorageLevel.DISK_ONLY, cleanup) or records
        parts = (records.where(part_index == index) for index in range(_LARGE_RESULT_PART_COUNT))
        return [row for part in parts for row in part.collect()]
