"""The source that runs passes over a DataFrame of classic Spark, with RDDs."""

import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import pyarrow as pa
from pyspark import RDD, StorageLevel
from pyspark.sql import DataFrame

from sparkkm.core.engine.aggregator import Aggregator, Buffer, ShuffleSize
from sparkkm.core.engine.source import BatchFilter, BatchSource, InMemorySource
from sparkkm.errors import unwrap_executor_errors
from sparkkm.progress import get_current_progress
from sparkkm.spark import private, worker
from sparkkm.spark.bootstrap import create_executor_proxy
from sparkkm.spark.cache import cache_frame
from sparkkm.spark.job_tags import tag_spark_jobs
from sparkkm.spark.pickling import dump_pickle, load_pickle
from sparkkm.spark.records import Record, assemble_buffer
from sparkkm.spark.schemas import convert_to_arrow_schema

# Buffers are small, so several tasks share a reducer.
_TASKS_PER_REDUCER = 8
# Reducing shuffled rows is slow and uneven, so it gets more tasks than the pass has.
_SHUFFLE_REDUCERS_PER_TASK = 8
# The feature values of shuffled rows that a reducer holds at once.
_MAX_REDUCER_ELEMENTS = 2**25
# For a job's broadcast and for its result, which pass through the driver's heap.
_MAX_JOB_BYTES = 2**28
# Each half of a split task batch must have at least two tasks, or nothing would run in parallel.
_MIN_TASKS_TO_SPLIT = 4


class RddSource(BatchSource):
    """Arrow batches cached in the JVM. A pass is `mapPartitions` and then `reduceByKey`.

    The functions given to Spark are closures and executor proxies, which it pickles by value.
    """

    def __init__(
        self,
        batches: "RDD[bytes]",
        schema: pa.Schema,
        min_row_count: int,
        fits_on_driver: bool = False,
    ) -> None:
        """Wrap `batches` from `RecordBatch.serialize`, with one partition for each task."""
        self._batches = batches
        self._task_count = max(batches.getNumPartitions(), 1)
        self._fits_on_driver = fits_on_driver
        self._schema = schema
        max_result_size = private.get_max_result_size(batches.context)
        self._max_job_bytes = min(max_result_size // 2, _MAX_JOB_BYTES)
        self._collected: InMemorySource | None = None
        self.min_row_count = min_row_count

    @staticmethod
    def from_frame(frame: DataFrame, level: StorageLevel, cleanup: ExitStack) -> "RddSource":
        """Read `frame` into a cache at `level`, which is released when `cleanup` closes."""
        if get_current_progress():
            cleanup.enter_context(tag_spark_jobs(frame.sparkSession.sparkContext))
        schema = convert_to_arrow_schema(frame.sparkSession, frame.schema)
        batches, min_row_count, fits_on_driver = cache_frame(frame, level, cleanup)
        return RddSource(batches.to_python_rdd(), schema, min_row_count, fits_on_driver)

    def collect_if_small(self, max_row_count: int) -> None:
        """Run later passes on the driver if there are at most `max_row_count` rows.

        That takes one job and no Python worker. Tasks and shuffles still use the executors.
        """
        if not self._fits_on_driver or self.min_row_count > max_row_count:
            return
        messages = map(pa.py_buffer, self._batches.collect())
        batches = [pa.ipc.read_record_batch(message, self._schema) for message in messages]
        if sum(map(len, batches)) <= max_row_count:
            self._collected = InMemorySource(batches)

    @contextmanager
    def cache_subset(self, filter_batch: BatchFilter) -> Iterator[BatchSource]:
        """Yield the rows that `filter_batch` keeps, cached on disk so that they evict nothing."""
        filter_messages = create_executor_proxy(worker.filter_serialized_batches)
        pickled = dump_pickle(filter_batch)
        schema = self._schema.serialize().to_pybytes()
        subset = self._batches.mapPartitions(lambda part: filter_messages(pickled, schema, part))
        subset.persist(StorageLevel.DISK_ONLY)
        try:
            yield RddSource(subset, self._schema, min_row_count=0)
        finally:
            subset.unpersist()

    @unwrap_executor_errors()
    def _aggregate_batches(self, aggregator: Aggregator[Buffer, Any]) -> Buffer:
        """Broadcast `aggregator`, aggregate each partition, and merge the records by key."""
        if self._collected and not aggregator.shuffle:
            return self._collected._aggregate_batches(aggregator)
        aggregate = create_executor_proxy(worker.aggregate_serialized_batches)
        reduce = create_executor_proxy(worker.reduce_records)
        schema = self._schema.serialize().to_pybytes()
        broadcast = self._batches.context.broadcast(dump_pickle(aggregator))
        try:
            records = self._batches.mapPartitions(
                lambda batches: aggregate(broadcast.value, schema, batches)
            )
            if aggregator.shuffle:  # merging rows before the shuffle would not shrink them
                reducer_count = _count_shuffle_reducers(aggregator.shuffle, self._task_count)
                shuffled = records.partitionBy(reducer_count, _create_round_robin_partitioner())
                merged = shuffled.mapPartitions(lambda part: reduce(broadcast.value, part))
            else:
                merged = records.reduceByKey(
                    lambda left, right: left.merge(right),
                    math.ceil(self._task_count / _TASKS_PER_REDUCER),
                    _create_hash_partitioner(),
                )
            return assemble_buffer(aggregator, map(load_pickle, self._fetch_records(merged)))
        finally:
            broadcast.destroy()

    @unwrap_executor_errors()
    def _distribute_tasks(self, functions: Sequence[Callable[[], Any]]) -> list[Any]:
        """Broadcast `functions`, and call each in a Spark task of its own."""
        task_count = len(functions)
        pickled = dump_pickle(functions)
        # Each task loads the rows of all functions, so a large batch is split in two jobs.
        if len(pickled) > _MAX_JOB_BYTES and task_count >= _MIN_TASKS_TO_SPLIT:
            del pickled
            first_results = self._distribute_tasks(functions[: task_count // 2])
            return first_results + self._distribute_tasks(functions[task_count // 2 :])
        run_task = create_executor_proxy(worker.run_task)
        context = self._batches.context
        broadcast = context.broadcast(pickled)
        try:
            indices = context.parallelize(range(task_count), task_count)
            results = indices.map(lambda index: run_task(broadcast.value, index)).collect()
            return list(map(load_pickle, results))
        finally:
            broadcast.destroy()

    def _fetch_records(self, records: "RDD[Record]") -> Iterable[bytes]:
        """Return the pickled `records`, from one job or, if they are too large, from several."""
        serialize_if_small = create_executor_proxy(worker.serialize_records_if_small)
        max_bytes = self._max_job_bytes // records.getNumPartitions()
        partitions = records.mapPartitions(
            lambda part: [serialize_if_small(part, max_bytes)]
        ).collect()
        total_bytes = sum(byte_count for byte_count, _ in partitions)
        if all(byte_count <= max_bytes for byte_count, _ in partitions):
            return [record for _, pickled in partitions for record in pickled]
        # Hash partitions are uneven, so each is meant to be half as large as a job's limit.
        job_count = math.ceil(2 * total_bytes / self._max_job_bytes)
        serialize = create_executor_proxy(worker.serialize_records)
        serialized = records.mapPartitions(lambda part: serialize(part))
        repartitioned = serialized.partitionBy(job_count, _create_hash_partitioner())
        return repartitioned.values().toLocalIterator()


def _create_hash_partitioner() -> Callable[[Any], int]:
    """Return a hash function that, unlike Python's hash of a string, is equal on all executors."""
    return lambda key: zlib.crc32(repr(key).encode())


def _create_round_robin_partitioner() -> Callable[[Any], int]:
    """Return a function from a record's key to its shuffle key, which is more even than a hash."""

    def get_shuffle_key(record_key: Any) -> int:
        """Return the last element of the path of `ShuffledRows`; any value suits other records."""
        path, _ = record_key
        return path[-1] if path and isinstance(path[-1], int) else 0

    return get_shuffle_key


def _count_shuffle_reducers(shuffle: ShuffleSize, task_count: int) -> int:
    """Return enough reducers for parallelism and for memory, but at most one for each key."""
    required_count = math.ceil(shuffle.element_count / _MAX_REDUCER_ELEMENTS)
    return min(shuffle.key_count, max(_SHUFFLE_REDUCERS_PER_TASK * task_count, required_count))
