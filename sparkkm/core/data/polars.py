"""The table adapters for polars, which is imported only once the user has passed its frames."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import pyarrow as pa

from sparkkm.core.data.arrow import combine_chunks, normalize_array
from sparkkm.core.data.in_memory import InMemoryTable
from sparkkm.core.data.prediction import Predictor
from sparkkm.core.data.table import DataFrameAdapter, FieldInfo, Projection
from sparkkm.core.engine.source import BatchSource
from sparkkm.core.kernels.arrays import Bools, Ints
from sparkkm.errors import InputError

# polars has no column metadata, so that is an attribute of the frame that `transform` returns.
_METADATA_ATTRIBUTE = "_sparkkm_metadata"
# The types for which Arrow has no equivalent.
_UNSUPPORTED_TYPE_NAMES = ("Object", "Int128", "UInt128")


class PolarsTable(InMemoryTable):
    """Reads a polars DataFrame. The columns that are not used are never converted."""

    def __init__(self, frame: Any) -> None:
        super().__init__(frame.columns)
        self._frame = frame

    def get_column_metadata(self, name: str) -> Mapping[str, Any]:
        """Return the metadata that `append_predictions` attached to the column `name`, if any."""
        return _get_metadata(self._frame, name)

    def select_column(self, name: str) -> Any:
        """Return a DataFrame with only the column `name`."""
        return self._frame.get_column(name).to_frame()

    def _convert_column(self, index: int) -> pa.Array:
        series = self._frame.to_series(index)
        if str(series.dtype) in _UNSUPPORTED_TYPE_NAMES:
            raise InputError(
                f"The column '{series.name}' is of type {series.dtype}, which Arrow does not have. "
                "Cast it to Int64, Float64 or String."
            )
        return normalize_array(combine_chunks(series.to_arrow()))

    def _get_ordered_levels(self, name: str) -> tuple[str, ...]:
        import polars

        index = self._find_column_index(name)
        data_type = None if index is None else self._frame.to_series(index).dtype
        return tuple(data_type.categories) if isinstance(data_type, polars.Enum) else ()

    def _append_columns(
        self,
        is_kept: Bools | None,
        arrays: Mapping[str, pa.Array],
        metadata_by_column: Mapping[str, Any],
    ) -> Any:
        """Return the kept rows with `arrays`. The columns of the input are shared, not copied."""
        import polars

        frame = self._frame if is_kept is None else self._frame.filter(is_kept)
        result = frame.hstack([polars.Series(name, values) for name, values in arrays.items()])
        _attach_metadata(self._frame, result, metadata_by_column)
        return result

    def _take_rows(self, indices: Ints) -> Any:
        return self._frame[indices]


class LazyPolarsTable(DataFrameAdapter):
    """Reads a polars LazyFrame. Its query runs once for each operation, on the columns in use."""

    def __init__(self, frame: Any) -> None:
        import polars

        self._frame = frame
        self._empty_table = PolarsTable(polars.DataFrame(schema=frame.collect_schema()))
        self.column_names = self._empty_table.column_names

    def get_field(self, name: str) -> FieldInfo:
        """Return the type of the column or struct field `name`, without running the query."""
        is_null_type = pa.types.is_null(self._empty_table.get_array(name).type)
        return self._empty_table.get_field(name)._replace(is_all_null=is_null_type)

    def get_column_metadata(self, name: str) -> Mapping[str, Any]:
        """Return the metadata that `append_predictions` attached to the column `name`, if any."""
        return _get_metadata(self._frame, name)

    def open_source(
        self, projection: Projection, storage_level: str
    ) -> AbstractContextManager[BatchSource]:
        """Run the query, and return a context with `projection` as batches in memory."""
        return self._collect_columns(projection).open_source(projection, storage_level)

    def read_batch(self, projection: Projection) -> pa.RecordBatch:
        """Run the query, and return the columns of `projection` as one record batch."""
        return self._collect_columns(projection).read_batch(projection)

    def append_predictions(
        self,
        projection: Projection,
        predictor: Predictor,
        output_columns: dict[str, str],
        drop_invalid: bool,
        metadata: dict[str, Any],
    ) -> Any:
        """Return a LazyFrame that adds the `output_columns` to each batch when it is collected."""
        arguments = (projection, predictor, output_columns, drop_invalid, metadata)
        result = self._frame.map_batches(
            lambda frame: PolarsTable(frame).append_predictions(*arguments),
            schema=self._empty_table.append_predictions(*arguments).schema,
            # A later step may refer to the new columns, drop a feature, or count the kept rows.
            predicate_pushdown=False,
            projection_pushdown=False,
            slice_pushdown=not drop_invalid,
            streamable=True,
        )
        _attach_metadata(self._frame, result, {output_columns["cluster"]: metadata})
        return result

    def select_nearest_rows(
        self, cluster_column: str, distance_column: str, count: int, id_column: str | None
    ) -> Any:
        """Run the query, and return each cluster's `count` nearest rows as a LazyFrame."""
        table = PolarsTable(self._frame.collect())
        return table.select_nearest_rows(cluster_column, distance_column, count, id_column).lazy()

    def select_column(self, name: str) -> Any:
        """Return a LazyFrame with only the column `name`."""
        import polars

        return self._frame.select(polars.nth(self.column_names.index(name)))

    def _collect_columns(self, projection: Projection) -> PolarsTable:
        """Collect all columns of `projection` together, since two runs may differ in row order."""
        import polars

        names = [column.name for column in projection.get_columns_by_alias().values()]
        names += [*projection.role_columns.values(), *filter(None, [projection.id_column])]
        indices = sorted(set(map(self._empty_table.find_root_index, names)))
        return PolarsTable(self._frame.select(polars.nth(indices)).collect())


def _get_metadata(frame: Any, name: str) -> Mapping[str, Any]:
    return dict(vars(frame).get(_METADATA_ATTRIBUTE, {}).get(name, {}))


def _attach_metadata(source: Any, result: Any, metadata_by_column: Mapping[str, Any]) -> None:
    """Give the frame `result` the column metadata of `source`, and `metadata_by_column`."""
    inherited = vars(source).get(_METADATA_ATTRIBUTE, {})
    vars(result)[_METADATA_ATTRIBUTE] = {**inherited, **metadata_by_column}
