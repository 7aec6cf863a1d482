"""Writing partitions so that a failed, retried or speculative task never doubles or loses a row."""

import secrets
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial, reduce
from typing import Any

import pyarrow as pa
from pyarrow import fs
from pyspark import RDD, Accumulator
from pyspark.sql import SparkSession

from sparkkm.etl.engines.spark import frames
from sparkkm.etl.engines.spark.file_systems import get_arrow_path
from sparkkm.etl.engines.spark.scans import EncodedRdd
from sparkkm.etl.engines.spark.tasks import (
    collect_results,
    create_partition_accumulator,
    shuffle_in_order,
)
from sparkkm.etl.rows import Batches, Observation, ObservedBatches, Result
from sparkkm.etl.sql_conf import LOSSLESS_PARQUET_CONF, override_sql_conf
from sparkkm.etl.storage.path import StoragePath
from sparkkm.etl.writers.parquet import write_parquet_file

# On an object store, each move is a copy that takes seconds.
_MOVE_THREAD_COUNT = 16
_TEXT_OUTPUT_FORMAT = "org.apache.hadoop.mapreduce.lib.output.TextOutputFormat"
_TEXT_OUTPUT_CONF = {"mapreduce.output.fileoutputformat.compress": "false"}


def write_parquet_with_arrow(
    partitions: EncodedRdd,
    observation: Observation[Result],
    file_system: fs.FileSystem,
    directory: StoragePath,
    attempts_directory: StoragePath,
) -> Result:
    """Write a file for each partition to `directory`, and return the measurements.

    Each attempt of a task writes its own files in `attempts_directory`. Spark reports the result
    of one attempt, and only its files are moved.
    """
    write = partial(_write_attempt, file_system, get_arrow_path(attempts_directory), observation)
    # Without any partition, one empty file still records the schema.
    reports = collect_results(partitions.map_partitions(write)) or write(0, iter(()))
    directory.create_directory()
    write_id = uuid.uuid4()

    def move_file(index: int, name: str) -> None:
        (attempts_directory / name).move_to(directory / f"part-{index:05}-{write_id}.parquet")

    names, results = zip(*reports, strict=True)
    with ThreadPoolExecutor(_MOVE_THREAD_COUNT) as executor:
        list(executor.map(move_file, range(len(names)), names))
    return reduce(observation.merge, results, observation.initial)


def _write_attempt(
    file_system: fs.FileSystem,
    directory: str,
    observation: Observation[Result],
    index: int,
    batches: Batches,
) -> list[tuple[str, Result]]:
    """Write `batches` to a new file in `directory`, and report its name and measurements."""
    name = f"part-{index:05}-{secrets.token_hex(8)}.parquet"
    observed = ObservedBatches(batches, observation)
    write_parquet_file(file_system, f"{directory}/{name}", observation.schema, observed)
    return [(name, observed.result)]


def write_parquet_with_spark(
    spark: SparkSession,
    partitions: EncodedRdd,
    observation: Observation[Result],
    directory: StoragePath,
) -> Result:
    """Write `partitions` to `directory` with Spark's writer, and return the measurements."""
    frames.check_column_types(observation.schema, f"Spark's writer of {directory}")

    def write_rows(packed_rows: "RDD[Any]") -> None:
        with override_sql_conf(spark, LOSSLESS_PARQUET_CONF | frames.ARROW_CONF):
            frames.create_frame(spark, packed_rows, observation.schema).write.parquet(directory.uri)

    encode = partial(frames.pack_partition, observation.schema)
    return _write_observed(partitions, observation, encode, write_rows)


def write_lines(
    partitions: EncodedRdd, observation: Observation[Result], header: str, directory: StoragePath
) -> Result:
    """Write `header` and the lines of `partitions` to one file; return the measurements.

    All tasks compute lines, and a shuffle brings them in order to the task that writes.
    """
    output_directory = directory / "_lines"

    def write_blocks(blocks: "RDD[Any]") -> None:
        header_block = blocks.context.parallelize([((0, -1), header)], 1)
        ordered = shuffle_in_order(header_block.union(blocks), partitions.partition_count + 1, 1)
        ordered.map(lambda record: (None, record[1])).saveAsNewAPIHadoopFile(
            output_directory.uri,
            _TEXT_OUTPUT_FORMAT,
            "org.apache.hadoop.io.NullWritable",
            "org.apache.hadoop.io.Text",
            conf=_TEXT_OUTPUT_CONF,
        )

    result = _write_observed(partitions, observation, _join_lines, write_blocks)
    [file] = (path for path in output_directory.list_children() if path.name.startswith("part-"))
    file.move_to(directory / f"part-00000-{uuid.uuid4()}.csv")
    output_directory.delete()
    return result


def _join_lines(
    index: int, batches: Iterable[pa.RecordBatch]
) -> Iterator[tuple[tuple[int, int], str]]:
    """Yield the lines of each batch as one text, in a record for `shuffle_in_order`."""
    for position, batch in enumerate(filter(len, batches)):
        yield (index, position), "\n".join(batch.column(0).to_pylist())


def _write_observed(
    partitions: EncodedRdd,
    observation: Observation[Result],
    encode: Callable[[int, Iterable[pa.RecordBatch]], Iterable[Any]],
    write: Callable[["RDD[Any]"], None],
) -> Result:
    """Call `write` on what `encode` yields for each partition, and return the measurements."""
    results = create_partition_accumulator(partitions.items.context)
    write(partitions.map_partitions(partial(_encode_observed, observation, encode, results)))
    ordered_results = (results.value[index] for index in sorted(results.value))
    return reduce(observation.merge, ordered_results, observation.initial)


def _encode_observed(
    observation: Observation[Result],
    encode: Callable[[int, Iterable[pa.RecordBatch]], Iterable[Any]],
    results: "Accumulator[dict[int, Any]]",
    index: int,
    batches: Batches,
) -> Iterator[Any]:
    observed = ObservedBatches(batches, observation)
    yield from encode(index, observed)
    results.add({index: observed.result})
