"""The counters that a job with `--group-by` collects for each group while it writes the rows."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from sparkkm.core.kernels.arrays import Bools, Floats

# The rows are counted by these. The last two are null for a row without such a cluster.
_KEY_NAMES = ["group", "cluster", "previous"]
# "distance_sum" is weighted by the rows' "weight".
_FUNCTION_BY_COUNTER = {
    "rows": "sum",
    "imputed_or_unseen_rows": "sum",
    "weight": "sum",
    "distance_sum": "sum",
    "max_distance": "max",
}
_MIN_COMPACTED_ROWS = 2**16


@dataclass(frozen=True)
class GroupCounts:
    """Counters by group, cluster and previous cluster. Those of two sets of rows add up.

    Attributes:
        table: `_KEY_NAMES`, which may repeat, and the counters of `_FUNCTION_BY_COUNTER`.
        compacted_row_count: The length of `table` when its keys were last distinct.
    """

    table: pa.Table
    compacted_row_count: int

    @staticmethod
    def from_rows(
        keys: list[pa.Array], is_imputed_or_unseen: Bools, weights: Floats, distances: Floats
    ) -> "GroupCounts":
        """Count rows, given an array for each of `_KEY_NAMES`. An invalid row's distance is NaN."""
        counters = [
            np.ones(len(weights), np.int64),
            is_imputed_or_unseen.astype(np.int64),
            weights,
            weights * distances,
            distances,
        ]
        return _compact_table(pa.table([*keys, *counters], [*_KEY_NAMES, *_FUNCTION_BY_COUNTER]))

    def __add__(self, other: "GroupCounts") -> "GroupCounts":
        """Return the counters of both. They are compacted as they double, for linear total time."""
        table = pa.concat_tables([self.table, other.table])
        if len(table) > max(2 * self.compacted_row_count, _MIN_COMPACTED_ROWS):
            return _compact_table(table)
        return GroupCounts(table, self.compacted_row_count)

    def __radd__(self, other: None) -> "GroupCounts":
        """Return these counters, since None stands for those of no rows."""
        return self

    def to_table(self) -> pa.Table:
        """Return `table` with distinct keys, in order of group."""
        return _compact_table(self.table).table.sort_by("group")


def _compact_table(table: pa.Table) -> GroupCounts:
    """Return the counters of `table`, with one row for each distinct key."""
    groups = table.group_by(_KEY_NAMES, use_threads=False)
    totals = groups.aggregate(list(_FUNCTION_BY_COUNTER.items()))
    counter_names = [f"{name}_{function}" for name, function in _FUNCTION_BY_COUNTER.items()]
    totals = totals.select([*_KEY_NAMES, *counter_names]).rename_columns(table.column_names)
    return GroupCounts(totals, len(totals))
