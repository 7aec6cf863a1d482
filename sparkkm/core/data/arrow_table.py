"""The table adapter for a PyArrow Table or RecordBatch."""

import json
from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from sparkkm.core.arrow_compat import VIEW_REPLACEMENTS
from sparkkm.core.data.arrow import combine_chunks, get_dictionary_levels, normalize_array
from sparkkm.core.data.in_memory import InMemoryTable
from sparkkm.core.kernels.arrays import Bools, Ints

# The key in a cluster column's field metadata, whose value is JSON.
_METADATA_KEY = b"sparkkm"


class ArrowTable(InMemoryTable):
    """Reads a Table or a RecordBatch. Only the columns that are used are converted."""

    def __init__(self, table: pa.Table | pa.RecordBatch) -> None:
        super().__init__(table.schema.names)
        self._table = table

    def list_data_columns(self) -> list[str]:
        """Return the columns that were not the index of a pandas DataFrame."""
        index_columns = (self._table.schema.pandas_metadata or {}).get("index_columns", ())
        return [name for name in super().list_data_columns() if name not in index_columns]

    def select_data_columns(self) -> Any:
        """Return a table with only the columns of `list_data_columns`."""
        return self._table.select(self.list_data_columns())

    def get_column_metadata(self, name: str) -> Mapping[str, Any]:
        """Return the metadata that `append_predictions` attached to the column `name`, if any."""
        index = self._find_column_index(name)
        metadata = None if index is None else self._table.schema.field(index).metadata
        return dict(json.loads((metadata or {}).get(_METADATA_KEY, "{}")))

    def select_column(self, name: str) -> Any:
        """Return a table with only the column `name`."""
        return self._table.select([name])

    def _convert_column(self, index: int) -> pa.Array:
        return normalize_array(combine_chunks(self._table.column(index)))

    def _get_ordered_levels(self, name: str) -> tuple[str, ...]:
        index = self._find_column_index(name)
        return () if index is None else get_dictionary_levels(self._table.column(index))

    def _append_columns(
        self,
        is_kept: Bools | None,
        arrays: Mapping[str, pa.Array],
        metadata_by_column: Mapping[str, Any],
    ) -> Any:
        """Return the kept rows with `arrays`. The metadata is stored in their fields."""
        table = self._table if is_kept is None else self._take_rows(is_kept.nonzero()[0])
        schema = table.schema
        for name, values in arrays.items():
            field = pa.field(name, values.type)
            if name in metadata_by_column:
                field = field.with_metadata({_METADATA_KEY: json.dumps(metadata_by_column[name])})
            schema = schema.append(field)
        return type(table).from_arrays([*table.columns, *arrays.values()], schema=schema)

    def _take_rows(self, indices: Ints) -> Any:
        columns = [_take_values(column, indices) for column in self._table.columns]
        return type(self._table).from_arrays(columns, schema=self._table.schema)


def _take_values(values: pa.Array | pa.ChunkedArray, indices: Ints) -> Any:
    """Return `values` at `indices`. Arrow's `take` does not accept a view type."""
    data_type = _replace_view_types(values.type)
    if data_type == values.type:
        return values.take(indices)
    return values.cast(data_type).take(indices).cast(values.type)


def _replace_view_types(data_type: pa.DataType) -> pa.DataType:
    """Return `data_type` with each view type replaced, in lists and structs too."""
    children = map(data_type.field, range(data_type.num_fields))
    fields = [field.with_type(_replace_view_types(field.type)) for field in children]
    if pa.types.is_struct(data_type):
        return pa.struct(fields)
    if pa.types.is_list(data_type):
        return pa.list_(*fields)
    if pa.types.is_large_list(data_type):
        return pa.large_list(*fields)
    if pa.types.is_fixed_size_list(data_type):
        return pa.list_(*fields, data_type.list_size)
    is_extension = isinstance(data_type, pa.BaseExtensionType)  # which may not be hashable
    return data_type if is_extension else VIEW_REPLACEMENTS.get(data_type, data_type)
