"""The `Partitions` of the Spark engine: splits, a DataFrame, or the result of a join."""

import math
import secrets
import sys
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import pyarrow as pa
from pyspark import Accumulator, StorageLevel
from pyspark.sql import DataFrame

from sparkkm.core.arrow_compat import is_nested_type
from sparkkm.core.engine.source import BatchSource
from sparkkm.errors import unwrap_executor_errors
from sparkkm.etl.engines.buckets import LookupJoin
from sparkkm.etl.engines.spark import frames, writing
from sparkkm.etl.engines.spark.file_cache import cache_in_files
from sparkkm.etl.engines.spark.join import join_partitions, map_key_buckets
from sparkkm.etl.engines.spark.scans import Decoder, EncodedRdd
from sparkkm.etl.engines.spark.tasks import (
    DYNAMIC_ALLOCATION_KEY,
    collect_results,
    create_partition_accumulator,
    is_property_enabled,
    map_items,
)
from sparkkm.etl.rows import Batches, Lookup, Observation, Partitions, Result, Rows, Scan, Split
from sparkkm.etl.sql_conf import override_sql_conf
from sparkkm.etl.storage.path import StoragePath
from sparkkm.spark import private
from sparkkm.spark.cache import cache_batches
from sparkkm.spark.rdd_source import RddSource
from sparkkm.spark.sessions import get_max_batch_rows
from sparkkm.spark.sources import parse_storage_level

if TYPE_CHECKING:
    from sparkkm.etl.engines.spark.engine import SparkEngine

# The source may collect rows without vectors on the driver, up to this many values.
_MAX_COLLECTED_VALUES = 2**21
# The JVM balances its cache by whole messages.
_MAX_MESSAGE_BYTES = 2**21
_MAX_BATCH_ROWS = 10_000


class SparkPartitions(Partitions):
    """Partitions on which Spark runs the tasks. A subclass says how they reach Python."""

    # Whether every read gives each partition the same rows in the same order.
    is_repeatable = True

    def __init__(self, engine: "SparkEngine", schema: pa.Schema) -> None:
        self.engine = engine
        self.schema = schema

    @abstractmethod
    def encode_columns(self, column_names: Sequence[str]) -> EncodedRdd:
        """Return the partitions with the columns `column_names`."""

    def apply_settings(self, cleanup: ExitStack) -> None:
        """Give this thread's Spark jobs what they need to read the rows, until `cleanup` closes."""

    def encode_scan(self, scan: Scan) -> EncodedRdd:
        """Return the partitions with the columns of `scan`."""
        return self.encode_columns(scan.source_names).add_scan(scan)

    def map_batches(self, scan: Scan, task: Callable[[Batches], Result]) -> list[Result]:
        """Return the result of `task` on each partition's batches, in order."""
        with self._open_scope():
            results = self.encode_scan(scan).map_partitions(partial(_call_task, task))
            return collect_results(results) or [task(iter(()))]

    @contextmanager
    def open_source(self, scan: Scan, storage_level: str) -> Iterator[BatchSource]:
        """Yield a source of the batches of `scan`, which are cached until the context exits."""
        with self._open_scope() as cleanup:
            level = parse_storage_level(storage_level)
            messages, row_count = self._cache_messages(self.encode_scan(scan), level, cleanup)
            is_flat = not any(is_nested_type(field.type) for field in scan.schema)
            is_small = is_flat and row_count * len(scan.schema) <= _MAX_COLLECTED_VALUES
            yield RddSource(messages, scan.schema, row_count, fits_on_driver=is_small)

    def write_parquet(
        self,
        scan: Scan,
        observation: Observation[Result],
        directory: StoragePath,
        scratch_directory: StoragePath,
    ) -> Result:
        """Write with PyArrow if that equals Spark's writer in `directory`, or else with Spark."""
        attempts_directory = scratch_directory / f"attempts-{secrets.token_hex(4)}"
        attempts_directory.create_directory()
        file_system = None
        if not self.engine.has_parquet_writer_settings():
            file_system = self.engine.file_systems.find_for_writing(attempts_directory)
        with self._open_scope():
            partitions = self.encode_scan(scan)
            if file_system is None:
                return writing.write_parquet_with_spark(
                    self.engine.spark, partitions, observation, directory
                )
            return writing.write_parquet_with_arrow(
                partitions, observation, file_system, directory, attempts_directory
            )

    def write_lines(
        self, scan: Scan, observation: Observation[Result], header: str, directory: StoragePath
    ) -> Result:
        """Write the lines of all partitions, in order, to one file."""
        with self._open_scope():
            return writing.write_lines(self.encode_scan(scan), observation, header, directory)

    def join_lookup(self, rows: Rows, lookup_rows: Rows, lookup: Lookup) -> Rows:
        """Return `rows` with `lookup.field`, from a join that no process holds in memory."""
        lookup_partitions = lookup_rows.partitions
        assert isinstance(lookup_partitions, SparkPartitions)
        row_counts = (
            side.partitions.row_count or side.count_rows() for side in (rows, lookup_rows)
        )
        join = LookupJoin(lookup, lookup_rows.schema, sum(row_counts))
        scan = rows.create_scan()
        key_scan = rows.create_scan(lookup.input_names)
        source = self.encode_columns(scan.source_names)
        if self.is_repeatable:
            keys = self.encode_scan(key_scan)
        else:  # Spark releases this cache when the RDD is garbage collected
            source.items.persist(StorageLevel.DISK_ONLY)
            keys = _select_columns(source, key_scan.source_names).add_scan(key_scan)
        joined = join_partitions(
            join,
            source.add_scan(scan),
            keys,
            lookup_partitions.encode_scan(lookup_rows.create_scan()),
        )
        schema = rows.schema.append(lookup.field)
        return Rows(_JoinedPartitions(joined, schema, [self, lookup_partitions]))

    def map_key_groups(self, rows: Rows, task: Callable[[pa.Table], Result]) -> list[Result]:
        """Shuffle `rows` by key, and return the result of `task` on each bucket."""
        row_count = self.row_count or rows.count_rows()
        with self._open_scope():
            keys = self.encode_scan(rows.create_scan())
            return collect_results(map_key_buckets(keys, row_count, task))

    @contextmanager
    def _open_scope(self) -> Iterator[ExitStack]:
        """Yield the cleanup of a context in which Spark jobs can read these partitions."""
        with unwrap_executor_errors(), ExitStack() as cleanup:
            self.apply_settings(cleanup)
            yield cleanup

    def _cache_messages(
        self, partitions: EncodedRdd, level: StorageLevel, cleanup: ExitStack
    ) -> tuple[Any, int]:
        """Cache `partitions` in the JVM. Return an RDD of Arrow IPC messages, and the row count."""
        row_counts = create_partition_accumulator(self.engine.context)
        messages = partitions.map_partitions(partial(_serialize_batches, row_counts))
        batches = private.ArrowBatchRdd.from_python_rdd(messages)
        # The size is unknown, so the cache is on disk if `level` allows that.
        cached, _ = cache_batches(batches, sys.maxsize, level, cleanup)
        return cached.to_python_rdd(), sum(row_counts.value.values())


class SplitPartitions(SparkPartitions):
    """Splits that Python tasks read, without Spark SQL."""

    def __init__(
        self,
        engine: "SparkEngine",
        schema: pa.Schema,
        splits: Sequence[Split],
        row_count: int | None,
    ) -> None:
        super().__init__(engine, schema)
        self.row_count = row_count
        self._splits = splits

    def encode_columns(self, column_names: Sequence[str]) -> EncodedRdd:
        """Return the splits, which read only the columns `column_names`."""
        return EncodedRdd.from_splits(self.engine.context, self._splits, column_names)

    def _cache_messages(
        self, partitions: EncodedRdd, level: StorageLevel, cleanup: ExitStack
    ) -> tuple[Any, int]:
        """Cache `partitions` in files, unless only the JVM's cache can do what is needed.

        Only that can encrypt, replicate, avoid the disk, or spread few splits over many tasks.
        """
        context = self.engine.context
        is_encrypted = is_property_enabled(context, "spark.io.encryption.enabled")
        allows_files = level.useDisk and level.replication == 1 and not is_encrypted
        fills_slots = len(self._splits) >= context.defaultParallelism
        if (
            allows_files
            and fills_slots
            and not is_property_enabled(context, DYNAMIC_ALLOCATION_KEY)
        ):
            return cache_in_files(partitions, cleanup)
        return super()._cache_messages(partitions, level, cleanup)


class FramePartitions(SparkPartitions):
    """The partitions of a DataFrame, which the JVM converts to Arrow."""

    is_repeatable = False

    def __init__(
        self,
        engine: "SparkEngine",
        schema: pa.Schema,
        select_columns: Callable[[Sequence[str]], DataFrame],
    ) -> None:
        """`select_columns` returns the DataFrame with only the given columns of `schema`."""
        super().__init__(engine, schema)
        self._select_columns = select_columns

    def encode_columns(self, column_names: Sequence[str]) -> EncodedRdd:
        """Return the columns `column_names` as Arrow IPC messages."""
        schema = pa.schema(map(self.schema.field, column_names))
        return _encode_frame(self._select_columns(column_names), schema)

    def apply_settings(self, cleanup: ExitStack) -> None:
        """Send the session's SQL properties with each task, until `cleanup` closes."""
        private.apply_sql_settings(self.engine.spark.range(0), cleanup)


class _JoinedPartitions(SparkPartitions):
    """The result of a join of `sources`."""

    def __init__(
        self, joined: EncodedRdd, schema: pa.Schema, sources: Sequence[SparkPartitions]
    ) -> None:
        super().__init__(sources[0].engine, schema)
        self._joined = joined
        self._sources = sources

    def encode_columns(self, column_names: Sequence[str]) -> EncodedRdd:
        """Return the columns `column_names` of the joined rows."""
        return _select_columns(self._joined, column_names)

    def apply_settings(self, cleanup: ExitStack) -> None:
        """Apply the settings of both sides of the join."""
        for source in self._sources:
            source.apply_settings(cleanup)


def _encode_frame(frame: DataFrame, schema: pa.Schema) -> EncodedRdd:
    """Return the partitions of `frame`, whose batches are cast to `schema`."""
    spark = frame.sparkSession
    configured_rows = get_max_batch_rows(spark)
    with override_sql_conf(spark, frames.ARROW_CONF):
        batches = private.ArrowBatchRdd.from_frame(
            frame, configured_rows if configured_rows > 0 else _MAX_BATCH_ROWS
        )
    # With the plain context, its tasks share their Python workers with those of splits.
    messages = replace(batches, context=spark.sparkContext).to_python_rdd()
    decode = partial(_decode_messages, frames.convert_frame_schema(frame.schema), schema)
    return EncodedRdd(map_items(messages, _add_index), decode, batches.partition_count)


def _add_index(index: int, messages: Iterator[bytes]) -> Iterator[tuple[int, bytes]]:
    return ((index, message) for message in messages)


def _decode_messages(
    message_schema: pa.Schema, schema: pa.Schema, messages: Iterator[bytes]
) -> Batches:
    for message in messages:
        batch = pa.ipc.read_record_batch(pa.py_buffer(message), message_schema)
        yield frames.cast_batch(batch, schema)


def _select_columns(partitions: EncodedRdd, column_names: Sequence[str]) -> EncodedRdd:
    return replace(partitions, decode=partial(_decode_columns, partitions.decode, column_names))


def _decode_columns(decode: Decoder, column_names: Sequence[str], items: Iterator[Any]) -> Batches:
    return (batch.select(column_names) for batch in decode(items))


def _call_task(task: Callable[[Batches], Result], _index: int, batches: Batches) -> list[Result]:
    return [task(batches)]


def _serialize_batches(
    row_counts: "Accumulator[dict[int, Any]]", index: int, batches: Batches
) -> Iterator[bytes]:
    row_count = 0
    for batch in batches:
        row_count += len(batch)
        step = math.ceil(len(batch) / max(batch.nbytes / _MAX_MESSAGE_BYTES, 1))
        for start in range(0, len(batch), step):
            yield batch.slice(start, step).serialize().to_pybytes()
    row_counts.add({index: row_count})
