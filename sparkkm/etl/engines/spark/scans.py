"""The RDD behind some partitions, and the tasks that scan it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from operator import itemgetter
from typing import Any

from pyspark import RDD, SparkContext

from sparkkm.etl.engines.spark.tasks import distribute_items, map_items
from sparkkm.etl.rows import Batches, Result, Scan, Split

Decoder = Callable[[Iterator[Any]], Batches]


@dataclass(frozen=True)
class EncodedRdd:
    """Partitions in a form that Spark can cache and shuffle, such as splits or Arrow IPC messages.

    Attributes:
        items: Pairs of a partition's index and an item, in order. A task may have several
            partitions, but each partition is in one task.
        decode: Maps the items of one partition to its batches.
        partition_count: An upper bound on the indices.
    """

    items: "RDD[tuple[int, Any]]"
    decode: Decoder
    partition_count: int

    @staticmethod
    def from_splits(
        context: SparkContext, splits: Sequence[Split], column_names: Sequence[str]
    ) -> "EncodedRdd":
        """Return the columns `column_names` of `splits`, with a partition for each."""
        items = distribute_items(context, list(enumerate(splits)))
        return EncodedRdd(items, partial(_read_splits, column_names), len(splits))

    def add_scan(self, scan: Scan) -> "EncodedRdd":
        """Return these partitions, which have `scan.source_names`, with the columns of `scan`."""
        decode = partial(_decode_and_scan, self.decode, scan)
        return EncodedRdd(self.items, decode, self.partition_count)

    def map_partitions(self, function: Callable[[int, Batches], Iterable[Result]]) -> "RDD[Result]":
        """Return the RDD of what `function` yields for each partition's index and batches."""
        return map_items(self.items, partial(_map_task_partitions, self.decode, function))


def group_by_partition(items: Iterable[tuple[int, Any]]) -> Iterator[tuple[int, Iterator[Any]]]:
    """Yield the index and the items of each partition among a task's `EncodedRdd.items`."""
    for index, pairs in groupby(items, itemgetter(0)):
        yield index, map(itemgetter(1), pairs)


def _read_splits(column_names: Sequence[str], splits: Iterator[Split]) -> Batches:
    for split in splits:
        yield from split.read_batches(column_names)


def _decode_and_scan(decode: Decoder, scan: Scan, items: Iterator[Any]) -> Batches:
    return scan.transform_batches(decode(items))


def _map_task_partitions(
    decode: Decoder,
    function: Callable[[int, Batches], Iterable[Result]],
    _task_index: int,
    items: Iterator[tuple[int, Any]],
) -> Iterator[Result]:
    for index, partition_items in group_by_partition(items):
        yield from function(index, decode(partition_items))
