"""Counting the rows whose id repeats that of another row, exactly."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkkm.core.data.arrow import resolve_column_path, select_column
from sparkkm.etl.id_keys import (
    BUCKET_COUNT,
    add_group_prefix,
    build_text_keys,
    compute_buckets,
    get_id_type,
    select_key_kind,
)
from sparkkm.etl.original_text import find_text_columns
from sparkkm.etl.rows import Batches, Rows
from sparkkm.etl.value_text import decode_values, format_exact_values


class IdCounts(NamedTuple):
    """The rows that have an id, and how many of them are not the first with that id."""

    row_count: int
    duplicate_count: int


def count_duplicate_ids(rows: Rows, id_column: str, time_zone: str) -> IdCounts:
    """Count the ids in `id_column` of `rows` by value. A null is no id.

    Only that column is read. Raises SparkRequiredError if the local engine cannot hold it.
    """
    keys = _select_keys(rows, id_column, time_zone, None)
    counts = keys.partitions.map_key_groups(keys, _count_keys)
    return IdCounts(
        sum(count.row_count for count in counts), sum(count.duplicate_count for count in counts)
    )


def count_group_duplicate_ids(
    rows: Rows, id_column: str, time_zone: str, group_column: str
) -> dict[str, IdCounts]:
    """Return what `count_duplicate_ids` does for each text in `group_column` that has an id."""
    keys = _select_keys(rows, id_column, time_zone, group_column)
    row_counts: Counter[str] = Counter()
    distinct_counts: Counter[str] = Counter()
    for table in keys.partitions.map_key_groups(keys, _count_group_keys):
        texts = table["group"].to_pylist()
        for counts, name in ((row_counts, "key_count"), (distinct_counts, "key_count_distinct")):
            counts.update(dict(zip(texts, table[name].to_pylist(), strict=True)))
    return {
        text: IdCounts(count, count - distinct_counts[text]) for text, count in row_counts.items()
    }


def _select_keys(rows: Rows, id_column: str, time_zone: str, group_column: str | None) -> Rows:
    """Return the rows of `_KeySelector` for `id_column`."""
    id_path = resolve_column_path(rows.schema, id_column)
    # The original text has the digits that parsing lost.
    if text_name := find_text_columns(rows.schema).get(id_path[0]):
        id_path = [text_name]
    key_kind = select_key_kind([get_id_type(rows.schema, id_path)])
    return rows.add_stage(_KeySelector(id_path, key_kind, time_zone, group_column))


@dataclass(frozen=True)
class _KeySelector:
    """The `Stage` that returns the "key" of each id at `id_path` that is not null.

    With a `group_column`, each key is unique to its group, which is returned as "group".
    """

    id_path: Sequence[str]
    # The result of `select_key_kind`.
    key_kind: str
    time_zone: str
    group_column: str | None

    @property
    def schema(self) -> pa.Schema:
        """The column "key", and any "group"."""
        if self.group_column:
            return pa.schema({"key": pa.string(), "group": pa.string()})
        return pa.schema({"key": pa.int64() if self.key_kind == "integer" else pa.string()})

    def list_inputs(self, column_names: Sequence[str]) -> list[str]:
        """Return the columns that have the ids and the groups."""
        return [self.id_path[0], *filter(None, [self.group_column])]

    def transform_batches(self, batches: Batches, column_names: Sequence[str]) -> Batches:
        """Yield the columns `column_names` of each batch."""
        for batch in batches:
            ids = select_column(batch, self.id_path)
            if self.key_kind == "integer":
                keys = decode_values(ids).cast(pa.int64())
            else:
                texts = format_exact_values(ids, self.time_zone)
                keys = build_text_keys(texts, self.key_kind, self.time_zone)
            arrays = [keys]
            if self.group_column:
                groups = batch[self.group_column]
                arrays = [add_group_prefix(groups, keys), groups]
            yield pa.record_batch(arrays, schema=self.schema).drop_null().select(column_names)


def _count_group_keys(table: pa.Table) -> pa.Table:
    """Return the "key_count" and the "key_count_distinct" of each "group" of `table`."""
    return table.group_by("group").aggregate([("key", "count"), ("key", "count_distinct")])


def _count_keys(table: pa.Table) -> IdCounts:
    """Return the counts of the column "key" of `table`."""
    keys = table["key"]
    if pa.types.is_integer(keys.type):
        sorted_keys = np.sort(keys.to_numpy())
        return IdCounts(len(keys), int(np.count_nonzero(sorted_keys[1:] == sorted_keys[:-1])))
    buckets = compute_buckets(keys)
    distinct_count = sum(
        pc.count_distinct(pc.filter(keys, buckets == bucket)).as_py()
        for bucket in range(BUCKET_COUNT)
    )
    return IdCounts(len(keys), len(keys) - distinct_count)
