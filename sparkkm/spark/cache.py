"""A DataFrame's rows as Arrow batches in the JVM's cache, spread evenly over partitions."""

import math
from collections import Counter
from contextlib import ExitStack
from typing import NamedTuple

from pyspark import SparkContext, StorageLevel
from pyspark.sql import DataFrame

from sparkkm.spark import private
from sparkkm.spark.sessions import get_max_batch_rows

# Partitions are merged up to this many batches per task, since each task costs a Python call.
_MAX_BATCHES_PER_TASK = 1000
# A partition of this many batches justifies a task of its own.
_MIN_BATCHES_PER_TASK = 32
# A partition is skewed if it exceeds this multiple of the mean by more than this many batches.
_SKEW_FACTOR = 1.5
_SKEW_MARGIN_BATCHES = 2
# If most partitions are empty, the others may be adjacent. Coalescing then keeps this many times
# more partitions, so that it does not put all rows in one.
_SPARSE_COALESCE_FACTOR = 8
# The JVM's collector can give a byte array up to twice the space that Spark counts for it, and
# files are compressed. The cache must therefore be this many times larger than the input files.
_HEAP_SAFETY_FACTOR = 4
_MAX_BATCH_BYTES = 2**25
_ESTIMATED_BYTES_PER_COLUMN = 16.0
_PROBE_ROW_COUNT = 32
# The driver collects at most this many batches, which if full have at most this many bytes.
_MAX_COLLECTED_BATCHES = 32
_MAX_COLLECTED_BYTES = _MAX_BATCH_BYTES


class CachedBatches(NamedTuple):
    """The cached batches, and what is known about their size without reading them.

    Attributes:
        batches: The batches, in one partition for each task of a pass.
        min_row_count: A lower bound on the number of rows.
        fits_on_driver: Whether the batches are few and small enough to be collected.
    """

    batches: private.ArrowBatchRdd
    min_row_count: int
    fits_on_driver: bool


def cache_frame(frame: DataFrame, level: StorageLevel, cleanup: ExitStack) -> CachedBatches:
    """Cache `frame` as Arrow batches until `cleanup` closes, and balance their partitions."""
    private.apply_sql_settings(frame, cleanup)
    row_bytes = _estimate_row_bytes(frame)
    rows_per_batch = _choose_rows_per_batch(frame, row_bytes)
    batches, batch_counts = cache_batches(
        private.ArrowBatchRdd.from_frame(frame, rows_per_batch),
        private.estimate_input_bytes(frame),
        level,
        cleanup,
    )
    batch_count = batch_counts.total()
    full_batch_count = batch_count - len(batch_counts)  # all but the last of each partition
    max_bytes = min(_MAX_COLLECTED_BYTES, private.get_max_result_size(batches.context) // 2)
    estimated_bytes = batch_count * rows_per_batch * row_bytes
    fits_on_driver = batch_count <= _MAX_COLLECTED_BATCHES and estimated_bytes <= max_bytes
    return CachedBatches(batches, rows_per_batch * full_batch_count, fits_on_driver)


def cache_batches(
    batches: private.ArrowBatchRdd, input_bytes: int, level: StorageLevel, cleanup: ExitStack
) -> tuple[private.ArrowBatchRdd, Counter[int]]:
    """Cache `batches`, which come from files of `input_bytes`, until `cleanup` closes.

    If `level` allows it, an input that might not fit in memory is cached on disk only.

    Returns:
        The batches in balanced partitions, and the batch count of each non-empty input partition.
    """
    context = batches.context
    if level.useDisk and _HEAP_SAFETY_FACTOR * input_bytes > private.get_cache_capacity(context):
        level = StorageLevel(True, False, False, True, level.replication)
    batch_counts = batches.persist_until(level, cleanup).count_by_partition()
    partition_count = batches.partition_count
    batch_count = batch_counts.total()
    task_count = _choose_task_count(context, batch_count)

    # Having too few partitions also counts as skew.
    max_even_count = _SKEW_FACTOR * batch_count / task_count + _SKEW_MARGIN_BATCHES
    is_skewed = max(batch_counts.values(), default=0) > max_even_count
    # Merging fewer partitions than this saves little, and can leave one task with most rows.
    has_many_partitions = partition_count > 2 * task_count
    is_fragmented = has_many_partitions and batch_count < _MIN_BATCHES_PER_TASK * partition_count
    # Spark's coalesce is free, but across hosts its tasks are neither even nor local.
    is_single_host = str(context.master).partition("[")[0] == "local"
    if is_skewed or (is_fragmented and not is_single_host):
        balanced = batches.repartition_round_robin(task_count).persist_until(level, cleanup)
        balanced.count_by_partition()  # fills its cache while its input is still cached
        batches.release_cache()
        batches = balanced
    elif has_many_partitions and is_single_host:
        if len(batch_counts) <= partition_count / 2:
            task_count = min(_SPARSE_COALESCE_FACTOR * task_count, partition_count)
        batches = batches.coalesce_partitions(task_count)
    return batches, batch_counts


def _choose_task_count(context: SparkContext, batch_count: int) -> int:
    """Return a task count that fills the cluster, with neither too few nor too many batches."""
    parallel_count = min(_count_task_slots(context, batch_count), batch_count // 2)
    return max(parallel_count, math.ceil(batch_count / _MAX_BATCHES_PER_TASK), 1)


def _count_task_slots(context: SparkContext, batch_count: int) -> int:
    """Return how many tasks could run at once, including executors that Spark may yet add."""
    properties = dict(context.getConf().getAll())
    if properties.get("spark.dynamicAllocation.enabled", "").lower() != "true":
        return context.defaultParallelism
    if max_executors := properties.get("spark.dynamicAllocation.maxExecutors"):
        executor_cores = float(properties.get("spark.executor.cores", 1))
        slots_per_executor = executor_cores / float(properties.get("spark.task.cpus", 1))
        slot_count = int(int(max_executors) * slots_per_executor)
    else:
        slot_count = batch_count // _MIN_BATCHES_PER_TASK
    return max(context.defaultParallelism, slot_count)


def _estimate_row_bytes(frame: DataFrame) -> float:
    """Return the approximate size of a row of `frame` in an Arrow batch."""
    row_bytes = _ESTIMATED_BYTES_PER_COLUMN * len(frame.columns)
    if "values" not in frame.columns:
        return row_bytes
    # The length of a vector is not in the schema.
    probe = private.ArrowBatchRdd.from_frame(frame, _PROBE_ROW_COUNT)
    return probe.measure_first_batch() / _PROBE_ROW_COUNT or row_bytes


def _choose_rows_per_batch(frame: DataFrame, row_bytes: float) -> int:
    """Return the session's rows per batch, lowered if a batch would exceed `_MAX_BATCH_BYTES`.

    Spark limits these batches by their row count alone.
    """
    configured_rows = get_max_batch_rows(frame.sparkSession)
    max_rows = max(int(_MAX_BATCH_BYTES / row_bytes), 1)
    return min(configured_rows, max_rows) if configured_rows > 0 else max_rows
