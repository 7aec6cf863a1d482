"""The base class of the adapters whose rows are in this process, and are read as Arrow arrays."""

from abc import abstractmethod
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkkm.core.data.arrow import get_column_kind, normalize_array, project_columns
from sparkkm.core.data.prediction import Predictor
from sparkkm.core.data.table import (
    DataFrameAdapter,
    FieldInfo,
    Projection,
    create_missing_column_error,
    resolve_column_name,
)
from sparkkm.core.engine.source import BatchSource, InMemorySource
from sparkkm.core.kernels.arrays import Bools, Ints, generate_slices
from sparkkm.core.preprocessing.columns import TIME, Column

_BATCH_ROWS = 32_768


class InMemoryTable(DataFrameAdapter):
    """Reads a table as Spark would. Each column is converted to Arrow at most once.

    The table must not change while the adapter is in use. Results are of the table's own type.
    """

    def __init__(self, column_names: list[str]) -> None:
        self.column_names = column_names
        self._arrays: dict[str, pa.Array] = {}
        self._fields: dict[str, FieldInfo] = {}

    def get_field(self, name: str) -> FieldInfo:
        """Return the type of the column or struct field `name`. Raises InputError if absent."""
        if name not in self._fields:
            self._fields[name] = self._infer_field(name)
        return self._fields[name]

    def get_array(self, name: str) -> pa.Array:
        """Return the column or struct field `name`, in a type that Spark has too."""
        if name not in self._arrays:
            index = self._find_column_index(name)
            if index is None:
                self._arrays[name] = self._read_struct_field(name)
            else:
                self._arrays[name] = self._convert_column(index)
        return self._arrays[name]

    def add_array(self, name: str, values: pa.Array) -> None:
        """Let a projection read `values` as the column `name`. Results do not include it."""
        self._arrays[name] = values

    def open_source(
        self, projection: Projection, storage_level: str
    ) -> AbstractContextManager[BatchSource]:
        """Return a context with `projection` as batches in memory. `storage_level` is ignored."""
        batch = self.read_batch(projection)
        if 0 < len(batch) <= _BATCH_ROWS:
            return nullcontext(InMemorySource([batch]))
        chunks = generate_slices(0, len(batch), _BATCH_ROWS)
        return nullcontext(InMemorySource([batch[chunk] for chunk in chunks]))

    def read_batch(self, projection: Projection) -> pa.RecordBatch:
        """Return the columns of `projection`, for all rows, as one record batch."""
        return project_columns(projection, self.get_array, self._read_scalar_column)

    def append_predictions(
        self,
        projection: Projection,
        predictor: Predictor,
        output_columns: dict[str, str],
        drop_invalid: bool,
        metadata: dict[str, Any],
    ) -> Any:
        """Return a table of the same type with the `output_columns`. The input does not change."""
        outputs = predictor.predict_in_threads(self.read_batch(projection), list(output_columns))
        is_kept = None
        if drop_invalid and outputs[0].null_count:
            is_valid = outputs[0].is_valid()
            outputs = [pc.filter(values, is_valid) for values in outputs]
            is_kept = is_valid.to_numpy(zero_copy_only=False)
        arrays = dict(zip(output_columns.values(), outputs, strict=True))
        return self._append_columns(is_kept, arrays, {output_columns["cluster"]: metadata})

    def select_nearest_rows(
        self, cluster_column: str, distance_column: str, count: int, id_column: str | None
    ) -> Any:
        """Return each cluster's `count` nearest rows, ordered by cluster, distance and id."""
        clusters = self.get_array(cluster_column)
        sort_keys = {"cluster": clusters, "distance": self.get_array(distance_column)}
        if id_column:
            sort_keys["id"] = self.get_array(id_column)
        order = pc.sort_indices(pa.table(sort_keys), [(key, "ascending") for key in sort_keys])
        assigned_count = len(clusters) - clusters.null_count  # nulls are sorted last
        order = order[:assigned_count]
        sorted_clusters = clusters.take(order).to_numpy(zero_copy_only=False)
        ranks = np.arange(assigned_count) - np.searchsorted(sorted_clusters, sorted_clusters)
        return self._take_rows(order.to_numpy().astype(np.int64)[ranks < count])

    def find_root_index(self, name: str) -> int:
        """Return the index of the top-level column that is `name`, or that has it as a field."""
        self.get_field(name)  # raises InputError if there is none
        while (index := self._find_column_index(name)) is None:
            name = name.rpartition(".")[0]
        return index

    @abstractmethod
    def select_column(self, name: str) -> Any:
        """Return a table of the same type with only the top-level column `name`."""

    @abstractmethod
    def _convert_column(self, index: int) -> pa.Array:
        """Return the top-level column at `index`, in a type that Spark has too."""

    @abstractmethod
    def _append_columns(
        self,
        is_kept: Bools | None,
        arrays: Mapping[str, pa.Array],
        metadata_by_column: Mapping[str, Any],
    ) -> Any:
        """Return the rows in the mask `is_kept` (None: all), with `arrays` as further columns."""

    @abstractmethod
    def _take_rows(self, indices: Ints) -> Any:
        """Return the rows at `indices`."""

    def _get_ordered_levels(self, name: str) -> tuple[str, ...]:
        """Return the categories of the column `name` if its type orders them, or else ()."""
        return ()

    def _find_column_index(self, name: str) -> int | None:
        """Return the index of the top-level column `name`, or None if there is none."""
        resolved_name = resolve_column_name(self.column_names, name)
        return None if resolved_name is None else self.column_names.index(resolved_name)

    def _infer_field(self, name: str) -> FieldInfo:
        values = self.get_array(name)
        data_type = values.type
        kind = get_column_kind(data_type)
        time_zone = getattr(data_type, "tz", None)
        return FieldInfo(
            kind,
            str(data_type),
            is_timezone_naive=kind == TIME and time_zone is None,
            is_all_null=values.null_count == len(values),
            time_zone=time_zone,
            levels=self._get_ordered_levels(name),
        )

    def _read_scalar_column(self, column: Column) -> pa.Array:
        """Return the values of `column`. If all are null, their arbitrary type is dropped."""
        values = self.get_array(column.name)
        return pa.nulls(len(values)) if values.null_count == len(values) else values

    def _read_struct_field(self, path: str) -> pa.Array:
        """Return the struct field with the dotted `path`, or raise InputError."""
        struct_name, _, field_name = path.rpartition(".")
        if struct_name and self.has_column(struct_name):
            struct = self.get_array(struct_name)
            fields = struct.type if pa.types.is_struct(struct.type) else ()
            if resolved_name := resolve_column_name([field.name for field in fields], field_name):
                return normalize_array(pc.struct_field(struct, [resolved_name]))
        raise create_missing_column_error(self.column_names, path)
