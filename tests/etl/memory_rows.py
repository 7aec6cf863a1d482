"""Conversions between an Arrow table in memory and the `Rows` of either engine."""

from dataclasses import dataclass
from itertools import chain

import pyarrow as pa


def create_rows(engine, table, partition_count=1):
    """Return the rows of `table`, in up to `partition_count` partitions."""

    @dataclass
    class BatchSplit:  # local, so that it is pickled by value for Spark's workers
        batch: pa.RecordBatch

        def read_batches(self, column_names):
            yield self.batch.select(column_names)

    batches = table.to_batches(max(len(table) // partition_count, 1))
    return engine.create_rows([BatchSplit(batch) for batch in batches], table.schema)


def collect_table(rows):
    """Return all of `rows` as a table."""
    batches = list(chain.from_iterable(rows.map_partitions(list)))
    return pa.Table.from_batches(batches) if batches else rows.schema.empty_table()
