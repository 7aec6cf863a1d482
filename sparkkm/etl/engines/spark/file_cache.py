"""Caching the batches of splits in Arrow IPC files on the executors' local disks.

A pass then reads them from the page cache, instead of copying them out of the JVM.
"""

import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
from py4j.protocol import Py4JError
from pyspark import RDD, StorageLevel
from pyspark.errors import PySparkException

from sparkkm.errors import is_caused_by_interrupt
from sparkkm.etl.engines.spark.scans import Decoder, EncodedRdd, group_by_partition
from sparkkm.etl.engines.spark.tasks import collect_results, map_items

# In a file, each message follows its size.
_HEADER_BYTES = 8


def cache_in_files(splits: EncodedRdd, cleanup: ExitStack) -> tuple["RDD[Any]", int]:
    """Cache the batches of `splits` until `cleanup` closes.

    Returns:
        An RDD of the batches as Arrow IPC messages, and the number of rows.
    """
    cache = _FileCache(secrets.token_hex(8), splits.decode)
    # Spark prefers to run a task where its items are cached, which is where its files are.
    items = map_items(splits.items, _copy_items).persist(StorageLevel.MEMORY_AND_DISK)

    def release_cache(_type: object, error: BaseException | None, _traceback: object) -> None:
        # Spark deletes any remaining file when its executor exits.
        with suppress(Py4JError, PySparkException):
            if not is_caused_by_interrupt(error):
                map_items(items, cache.delete_files).collect()
            items.unpersist()

    cleanup.push(release_cache)
    row_count = sum(collect_results(map_items(items, cache.write_files)))
    return map_items(items, cache.read_messages), row_count


def _copy_items(_task_index: int, items: Iterator[Any]) -> Iterator[Any]:
    return items


@dataclass(frozen=True)
class _FileCache:
    """The files of one cache. Its methods are functions for `map_items` on `EncodedRdd.items`."""

    cache_id: str
    decode: Decoder

    def write_files(self, _task_index: int, items: Iterator[Any]) -> Iterator[int]:
        """Write the file of each partition, and yield its row count."""
        for index, partition_items in group_by_partition(items):
            yield self._write_file(self._get_path(index), partition_items)

    def read_messages(self, _task_index: int, items: Iterator[Any]) -> Iterator[pa.Buffer]:
        """Yield each cached batch. A file that this executor lacks is first written again."""
        for index, partition_items in group_by_partition(items):
            path = self._get_path(index)
            if not path.exists():
                self._write_file(path, partition_items)
            # A memory map would count toward the container's limit on resident memory.
            with pa.OSFile(str(path)) as file:
                while header := file.read(_HEADER_BYTES):
                    yield file.read_buffer(int.from_bytes(header, "little"))

    def delete_files(self, _task_index: int, items: Iterator[Any]) -> list[None]:
        """Delete all the files of this cache that this executor has."""
        for _ in items:  # PySpark reuses only a worker that has read all of its input
            pass
        for directory in _list_local_directories():
            for path in directory.glob(f"sparkkm-{self.cache_id}-*"):
                path.unlink(missing_ok=True)
        return []

    def _get_path(self, index: int) -> Path:
        directories = _list_local_directories()
        return directories[index % len(directories)] / f"sparkkm-{self.cache_id}-{index}"

    def _write_file(self, path: Path, items: Iterator[Any]) -> int:
        """Write the batches of `items` to `path`, atomically, and return their row count."""
        row_count = 0
        descriptor, temporary_path = tempfile.mkstemp(prefix=f"{path.name}-", dir=path.parent)
        with os.fdopen(descriptor, "wb") as file:
            for batch in self.decode(items):
                message = batch.serialize()
                file.write(message.size.to_bytes(_HEADER_BYTES, "little"))
                file.write(message)
                row_count += len(batch)
        Path(temporary_path).replace(path)
        return row_count


def _list_local_directories() -> list[Path]:
    """Return the directories of this executor's block manager, which Spark deletes at its exit."""
    return [Path(name) for name in os.environ["SPARK_LOCAL_DIRS"].split(",")]
