"""The rows of each group: counted before the model, and as the write counted them."""

import math
from collections import Counter
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

import pyarrow.compute as pc

from sparkkm.etl.grouped.keys import GroupKeys
from sparkkm.etl.rows import Batches, Rows
from sparkkm.etl.writers.metrics import WriteMetrics


class _CountRow(NamedTuple):
    """One row of `GroupCounts.table`."""

    group: str
    cluster_id: int | None
    previous_id: int | None
    row_count: int
    imputed_or_unseen_row_count: int
    weight: float
    distance_sum: float
    max_distance: float


class Distances(NamedTuple):
    """The weighted mean and the greatest distance of some rows from their centers, or NaN."""

    mean: float
    max: float


class WrittenGroups:
    """The counters of a write, by the text of each key in its input."""

    def __init__(self) -> None:
        self._rows_by_group: dict[str, list[_CountRow]] = {}

    def add_metrics(self, metrics: WriteMetrics) -> "WrittenGroups":
        """Add the groups of the write that counted `metrics`, and return this object."""
        if metrics.group_counts:
            table = metrics.group_counts.to_table()
            rows = map(_CountRow, *(column.to_pylist() for column in table.columns))
            groups = groupby(rows, lambda row: row.group)
            self._rows_by_group.update((text, list(group_rows)) for text, group_rows in groups)
        return self

    def __iter__(self) -> Iterator[str]:
        return iter(self._rows_by_group)

    def get_metrics(self, text: str) -> WriteMetrics:
        """Return the row counts, sizes and moves of the group `text`, but no counts by column."""
        sizes: Counter[int] = Counter()
        move_counts: Counter[tuple[int, int]] = Counter()
        invalid_count = imputed_or_unseen_count = 0
        for row in self._rows_by_group.get(text, ()):
            if row.cluster_id is None:
                invalid_count += row.row_count
                continue
            sizes[row.cluster_id] += row.row_count
            imputed_or_unseen_count += row.imputed_or_unseen_row_count
            if row.previous_id is not None:
                move_counts[row.previous_id, row.cluster_id] = row.row_count
        return WriteMetrics(
            valid_row_count=sizes.total(),
            invalid_row_count=invalid_count,
            imputed_or_unseen_row_count=imputed_or_unseen_count,
            sizes_by_cluster_id=sizes,
            move_counts=move_counts,
        )

    def compute_distances(self, text: str, cluster_id: int | None = None) -> Distances:
        """Return the distances in the group `text`: of one cluster, or by default of all."""
        rows = [
            row
            for row in self._rows_by_group.get(text, ())
            if row.cluster_id is not None and cluster_id in (None, row.cluster_id)
        ]
        weight = sum(row.weight for row in rows)
        mean = sum(row.distance_sum for row in rows) / weight if weight else math.nan
        return Distances(mean, max((row.max_distance for row in rows), default=math.nan))


def count_group_rows(rows: Rows, keys: GroupKeys) -> Counter[str]:
    """Return the number of `rows` by the text of their key, from one scan of the key's columns."""
    keyed_rows, name = keys.add_text_column(rows)
    row_counts: Counter[str] = Counter()
    for partition_counts in keyed_rows.map_partitions(_count_texts, [name]):
        row_counts.update(partition_counts)
    return row_counts


def _count_texts(batches: Batches) -> Counter[str]:
    row_counts: Counter[str] = Counter()
    for batch in batches:
        texts, counts = pc.value_counts(batch.column(0)).flatten()
        row_counts.update(dict(zip(texts.to_numpy(False), counts.to_numpy().tolist(), strict=True)))
    return row_counts
