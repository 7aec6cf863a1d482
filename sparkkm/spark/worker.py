"""The functions that executors run for passes and tasks, on either kind of source."""

import gc
import pickle
import sys
import zipimport
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from itertools import groupby
from operator import itemgetter
from typing import Any

import pyarrow as pa
from pyspark import TaskContext

from sparkkm.core.arrow_compat import concatenate_batches
from sparkkm.core.engine.accumulators import merge_into
from sparkkm.core.engine.aggregator import Aggregator
from sparkkm.core.engine.batching import group_batches
from sparkkm.core.engine.shuffle import ShuffledRows, reduce_shuffled_rows
from sparkkm.core.kernels.threads import limit_threads
from sparkkm.spark.packing import pack_batches, unpack_batches
from sparkkm.spark.pickling import load_pickle
from sparkkm.spark.records import Record, RecordKey, convert_to_records, split_accumulator

# Of the DataFrames that hold pickled records or task results.
RECORD_SCHEMA = "key string, record binary"
# Smaller batches are concatenated, since each block has a fixed overhead in Python.
_MIN_BATCH_BYTES = 2**20
# A task that shuffles rows emits them after this much input, so that it never holds them all.
_SHUFFLE_FLUSH_BYTES = 2**25


@contextmanager
def use_task_resources() -> Iterator[None]:
    """Limit threads to the CPUs that Spark granted this task, and keep the worker fast to reuse."""
    context = TaskContext.get()
    cpu_count = max(int(context.cpus()), 1) if context else 1
    try:
        with limit_threads(cpu_count):
            yield
    finally:
        _freeze_imported_objects()
        _clear_zip_importers()


@cache
def _freeze_imported_objects() -> None:
    """Exempt what Numba has loaded from the garbage collection that PySpark runs after a task."""
    gc.collect()
    gc.freeze()


def _clear_zip_importers() -> None:
    """Drop the cached importers of zips and jars, which Python recreates on demand.

    Before each task PySpark rereads every archive that has one, which outlasts a small pass.
    """
    for path, importer in list(sys.path_importer_cache.items()):
        if isinstance(importer, zipimport.zipimporter):
            del sys.path_importer_cache[path]


def aggregate_serialized_batches(
    pickled_aggregator: bytes, serialized_schema: bytes, messages: Iterable[bytes]
) -> Iterator[Record]:
    """Aggregate an `RddSource` partition of Arrow IPC `messages`, and yield its records."""
    return _aggregate_partition(pickled_aggregator, _read_messages(serialized_schema, messages))


def aggregate_arrow_batches(
    pickled_aggregator: bytes, is_packed: bool, batches: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    """Aggregate a `DataFrameSource` partition, and yield its records in `RECORD_SCHEMA`."""
    if is_packed:
        batches = unpack_batches(batches)
    records = _aggregate_partition(pickled_aggregator, batches)
    return _convert_to_batches((repr(record[0]), pickle.dumps(record)) for record in records)


def filter_serialized_batches(
    pickled_filter: bytes, serialized_schema: bytes, messages: Iterable[bytes]
) -> Iterator[bytes]:
    """Apply a `BatchFilter` to an `RddSource` partition, and yield the non-empty messages."""
    batches = map(load_pickle(pickled_filter), _read_messages(serialized_schema, messages))
    return (batch.serialize().to_pybytes() for batch in batches if len(batch))


def filter_packed_batches(
    pickled_filter: bytes, batches: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    """Apply a `BatchFilter` to a packed `DataFrameSource` partition, and pack the result."""
    return pack_batches(filter(len, map(load_pickle(pickled_filter), unpack_batches(batches))))


def _read_messages(serialized_schema: bytes, messages: Iterable[bytes]) -> Iterator[pa.RecordBatch]:
    schema = pa.ipc.read_schema(pa.py_buffer(serialized_schema))
    return (pa.ipc.read_record_batch(pa.py_buffer(message), schema) for message in messages)


def _aggregate_partition(
    pickled_aggregator: bytes, batches: Iterable[pa.RecordBatch]
) -> Iterator[Record]:
    """Add `batches` to a buffer and yield its records. A shuffle of rows uses several buffers."""
    with use_task_resources():
        aggregator: Aggregator[Any, Any] = load_pickle(pickled_aggregator)
        groups = group_batches(batches, _SHUFFLE_FLUSH_BYTES) if aggregator.shuffle else [batches]
        for group in groups:
            blocks = map(concatenate_batches, group_batches(group, _MIN_BATCH_BYTES))
            yield from convert_to_records(aggregator.aggregate_blocks(blocks))


def reduce_records(pickled_aggregator: bytes | None, records: Iterable[Record]) -> Iterator[Record]:
    """Merge `records` by key. Given an aggregator, also reduce the shuffled rows of each key."""
    merged: dict[RecordKey, Any] = {}
    with use_task_resources():
        for key, accumulator in records:
            merge_into(merged, key, accumulator)
        aggregator = load_pickle(pickled_aggregator) if pickled_aggregator else None
        while merged:  # so that each record is freed once it is sent
            key, accumulator = merged.popitem()
            if aggregator and isinstance(accumulator, ShuffledRows):
                reduce_shuffled_rows(aggregator, [accumulator])
            yield key, accumulator


def reduce_arrow_records(
    pickled_aggregator: bytes | None, batches: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    """Apply `reduce_records` to `batches` in `RECORD_SCHEMA`, and yield batches in that schema.

    Given an aggregator, the batches must be sorted by key.
    """
    records = (load_pickle(record.as_py()) for batch in batches for record in batch["record"])
    if pickled_aggregator is None:
        merged = reduce_records(None, records)
    else:
        merged = _reduce_sorted_records(pickled_aggregator, records)
    return _convert_to_batches(serialize_records(merged))


def _reduce_sorted_records(
    pickled_aggregator: bytes, records: Iterable[Record]
) -> Iterator[Record]:
    """Apply `reduce_records` to one key at a time. Equal keys must be adjacent in `records`."""
    reduced_keys = set()
    for key, group in groupby(records, itemgetter(0)):
        if key in reduced_keys:
            raise RuntimeError("The server passed rows to mapInArrow out of their sorted order.")
        reduced_keys.add(key)
        yield from reduce_records(pickled_aggregator, group)


def serialize_records(records: Iterable[Record]) -> Iterator[tuple[str, bytes]]:
    """Yield merged `records` for the driver, pickled and each after a unique name.

    A record that merging has made too large is split again.
    """
    for key, accumulator in records:
        for chunk_index, chunk in enumerate(split_accumulator(accumulator)):
            yield repr((key, chunk_index)), pickle.dumps((key, chunk))


def serialize_records_if_small(
    records: Iterable[Record], max_bytes: int
) -> tuple[int, list[bytes]]:
    """Return the pickled size of `records`, and their pickles unless it exceeds `max_bytes`."""
    total_bytes = 0
    pickled_records = []
    for _, pickled in serialize_records(records):
        total_bytes += len(pickled)
        if total_bytes <= max_bytes:
            pickled_records.append(pickled)
    return total_bytes, pickled_records if total_bytes <= max_bytes else []


def run_task(pickled_functions: bytes, index: int) -> bytes:
    """Call the function at `index` of a pickled sequence, and return its pickled result."""
    with use_task_resources():
        function = load_pickle(pickled_functions)[index]
        return pickle.dumps(function())


def run_arrow_tasks(
    pickled_functions: bytes, batches: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    """Call `run_task` for each "id" in `batches`, and yield the results in `RECORD_SCHEMA`."""
    indices = (index for batch in batches for index in batch["id"].to_pylist())
    return _convert_to_batches(
        (str(index), run_task(pickled_functions, index)) for index in indices
    )


def _convert_to_batches(rows: Iterable[tuple[str, bytes]]) -> Iterator[pa.RecordBatch]:
    """Yield a batch in `RECORD_SCHEMA` for each of `rows`."""
    for key, pickled in rows:
        yield pa.record_batch([[key], [pickled]], ["key", "record"])
