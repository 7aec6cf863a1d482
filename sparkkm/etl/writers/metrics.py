"""The counters that a job collects from the rows while it writes them."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkkm.core.data.arrow import cast_to_float64, normalize_array, select_column
from sparkkm.core.kernels.arrays import Bools, Floats
from sparkkm.core.preprocessing.vectors import to_float_array
from sparkkm.etl.writers.group_counts import GroupCounts

PREVIOUS_COLUMN = "previous_prediction"
# The fields of a `Predictor` that are counted but not written.
FLAG_FIELDS = ("invalid_columns", "imputed_columns", "unseen")


class ClusterMove(NamedTuple):
    """The number of rows that were in one cluster in the previous run, and are in one now."""

    previous_id: int
    current_id: int
    row_count: int

    def to_json(self) -> dict[str, int]:
        """Return this move as an element of `moves` in summary.json."""
        return {"from": self.previous_id, "to": self.current_id, "rows": self.row_count}


def count_moved_rows(moves: Iterable[ClusterMove]) -> tuple[int, int]:
    """Return the number of rows in `moves`, and of those that changed cluster."""
    returning_count = moved_count = 0
    for previous_id, current_id, row_count in moves:
        returning_count += row_count
        moved_count += row_count if previous_id != current_id else 0
    return returning_count, moved_count


@dataclass(frozen=True)
class WriteMetrics:
    """The counters of some scored rows. Those of two sets of rows merge by addition."""

    valid_row_count: int = 0
    invalid_row_count: int = 0
    # By column name: the invalid rows whose first cause is in that column.
    invalid_counts_by_column: Counter[str] = field(default_factory=Counter)
    # The valid rows with an imputed value: in total, and by column name.
    imputed_row_count: int = 0
    imputed_counts_by_column: Counter[str] = field(default_factory=Counter)
    # The rows with a category that the fit never saw: in total, and by column name.
    unseen_row_count: int = 0
    unseen_counts_by_column: Counter[str] = field(default_factory=Counter)
    # Only valid rows count here.
    imputed_or_unseen_row_count: int = 0
    sizes_by_cluster_id: Counter[int] = field(default_factory=Counter)
    # The unweighted sum and the number of the finite distances. A distance table can lack a route.
    distance_sum: float = 0.0
    distance_count: int = 0
    # To compare with the fit: the sum over rows of (cluster id + 1) times the demand.
    demand_checksum: float = 0.0
    # The rows by previous and current cluster id, or None if they have no previous clusters.
    move_counts: Counter[tuple[int, int]] | None = None
    # None without `--group-by`.
    group_counts: GroupCounts | None = None

    @property
    def total_row_count(self) -> int:
        """The number of input rows, valid or not."""
        return self.valid_row_count + self.invalid_row_count

    @property
    def mean_distance(self) -> float | None:
        """The unweighted mean of the finite distances, or None if there are none."""
        return self.distance_sum / self.distance_count if self.distance_count else None

    @property
    def moves(self) -> list[ClusterMove] | None:
        """`move_counts` in order, including the rows that stayed in their cluster."""
        if self.move_counts is None:
            return None
        return sorted(ClusterMove(*ids, count) for ids, count in self.move_counts.items())

    def merge(self, other: "WriteMetrics") -> "WriteMetrics":
        """Return the counters of these rows and those of `other`."""
        pairs = ((getattr(self, item.name), getattr(other, item.name)) for item in fields(self))
        return WriteMetrics(*(left if right is None else left + right for left, right in pairs))


@dataclass(frozen=True)
class RowCounter:
    """Computes the `WriteMetrics` of a batch of scored rows.

    Attributes:
        cluster_column: The cluster ids, which are null for invalid rows.
        distance_column: The distances from the centers.
        flag_columns: The column of each of FLAG_FIELDS, which lists indices in `feature_names`.
        feature_names: The model's input columns.
        demand_path: The column and struct fields of the demand, if it weights the checksum.
        weight_path: Those of the weight, if it weights the distances of each group.
        counts_moves: Whether the rows have a PREVIOUS_COLUMN from the previous run.
        group_column: The text of each row's key, if the rows are counted by group too.
    """

    cluster_column: str
    distance_column: str
    flag_columns: Mapping[str, str]
    feature_names: Sequence[str]
    demand_path: Sequence[str] | None = None
    weight_path: Sequence[str] | None = None
    counts_moves: bool = False
    group_column: str | None = None

    @property
    def input_names(self) -> list[str]:
        """The columns of the job's input that are read."""
        return [path[0] for path in (self.demand_path, self.weight_path) if path]

    @property
    def initial_metrics(self) -> WriteMetrics:
        """The counters of no rows."""
        return WriteMetrics(move_counts=Counter() if self.counts_moves else None)

    def count_batch(self, batch: pa.RecordBatch) -> WriteMetrics:
        """Return the counters of `batch`."""
        cluster_ids = batch.column(self.cluster_column)
        coefficients = cluster_ids.fill_null(-1).to_numpy() + 1
        is_valid = coefficients > 0
        invalid_indices, imputed_indices, unseen_indices = (
            batch.column(self.flag_columns[name]) for name in FLAG_FIELDS
        )
        is_imputed = pc.list_value_length(imputed_indices).to_numpy() > 0
        has_unseen = pc.list_value_length(unseen_indices).to_numpy() > 0
        sizes = np.bincount(coefficients)[1:]
        present_ids = np.flatnonzero(sizes)
        sizes_by_id = dict(zip(present_ids.tolist(), sizes[present_ids].tolist(), strict=True))
        demand_checksum = float(coefficients.sum(dtype=np.int64))
        if self.demand_path:
            demands = _read_numbers(batch, self.demand_path)
            demand_checksum = float(np.nansum((coefficients * demands)[is_valid]))
        distances = to_float_array(batch[self.distance_column])
        is_finite = np.isfinite(distances)
        is_imputed_or_unseen = is_valid & (is_imputed | has_unseen)
        return WriteMetrics(
            valid_row_count=len(batch) - cluster_ids.null_count,
            invalid_row_count=cluster_ids.null_count,
            invalid_counts_by_column=self._count_by_column(invalid_indices),
            imputed_row_count=int(np.count_nonzero(is_imputed)),
            imputed_counts_by_column=self._count_by_column(imputed_indices),
            unseen_row_count=int(np.count_nonzero(has_unseen)),
            unseen_counts_by_column=self._count_by_column(unseen_indices),
            imputed_or_unseen_row_count=int(np.count_nonzero(is_imputed_or_unseen)),
            sizes_by_cluster_id=Counter(sizes_by_id),
            distance_sum=float(distances.sum(where=is_finite)),
            distance_count=int(np.count_nonzero(is_finite)),
            demand_checksum=demand_checksum,
            move_counts=self._count_moves(batch) if self.counts_moves else None,
            group_counts=self._count_groups(batch, is_imputed_or_unseen, distances),
        )

    def _count_groups(
        self, batch: pa.RecordBatch, is_imputed_or_unseen: Bools, distances: Floats
    ) -> GroupCounts | None:
        if self.group_column is None:
            return None
        row_count = len(batch)
        previous_ids = (
            batch[PREVIOUS_COLUMN] if self.counts_moves else pa.nulls(row_count, pa.int32())
        )
        keys = [batch[self.group_column], batch[self.cluster_column], previous_ids]
        weights = _read_numbers(batch, self.weight_path) if self.weight_path else np.ones(row_count)
        return GroupCounts.from_rows(keys, is_imputed_or_unseen, weights, distances)

    def _count_by_column(self, column_indices: pa.Array) -> Counter[str]:
        counts = np.bincount(column_indices.flatten().to_numpy())
        pairs = zip(self.feature_names, counts.tolist(), strict=False)
        return Counter({name: count for name, count in pairs if count})

    def _count_moves(self, batch: pa.RecordBatch) -> Counter[tuple[int, int]]:
        """Count the rows that have both a previous and a current cluster, by that pair."""
        pairs = pa.table({"from": batch[PREVIOUS_COLUMN], "to": batch[self.cluster_column]})
        groups = pairs.drop_null().group_by(["from", "to"], use_threads=False)
        counts: list[Mapping[str, int]] = groups.aggregate([([], "count_all")]).to_pylist()
        return Counter({(count["from"], count["to"]): count["count_all"] for count in counts})


def _read_numbers(batch: pa.RecordBatch, path: Sequence[str]) -> Floats:
    """Return the column or struct field of `batch` at `path` as floats, with NaN for null."""
    return to_float_array(cast_to_float64(normalize_array(select_column(batch, path))))
