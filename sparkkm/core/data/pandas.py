"""The table adapter for a pandas DataFrame."""

from collections.abc import Mapping
from typing import Any

import pandas as pd
import pyarrow as pa

from sparkkm.core.data.in_memory import InMemoryTable
from sparkkm.core.data.pandas_arrow import (
    convert_datetime_objects,
    convert_to_arrow,
    convert_to_pandas,
    get_ordered_levels,
    has_periods,
)
from sparkkm.core.data.table import FieldInfo
from sparkkm.core.kernels.arrays import Bools, Ints
from sparkkm.core.preprocessing.columns import CATEGORY, TIME, Column

# The key in `DataFrame.attrs` that holds the metadata of each cluster column.
_METADATA_KEY = "sparkkm"


class PandasTable(InMemoryTable):
    """Reads a pandas DataFrame. Results keep its index."""

    def __init__(self, frame: pd.DataFrame) -> None:
        self._labels = frame.columns.tolist()
        super().__init__([str(label) for label in self._labels])
        self._frame = frame
        self._series: dict[int, pd.Series] = {}

    def get_column_metadata(self, name: str) -> Mapping[str, Any]:
        """Return the metadata that `append_predictions` attached to the column `name`, if any."""
        return dict(self._frame.attrs.get(_METADATA_KEY, {}).get(name, {}))

    def select_column(self, name: str) -> Any:
        """Return a DataFrame with only the column `name`."""
        return self._frame[[name]]

    def _convert_column(self, index: int) -> pa.Array:
        return convert_to_arrow(self._get_series(index))

    def _append_columns(
        self,
        is_kept: Bools | None,
        arrays: Mapping[str, pa.Array],
        metadata_by_column: Mapping[str, Any],
    ) -> Any:
        """Return a copy of the kept rows with `arrays`, and with the metadata in `attrs`."""
        result = (self._frame if is_kept is None else self._frame[is_kept]).copy()
        for name, values in arrays.items():
            result[name] = convert_to_pandas(values)
        result.attrs[_METADATA_KEY] = {**result.attrs.get(_METADATA_KEY, {}), **metadata_by_column}
        return result

    def _take_rows(self, indices: Ints) -> Any:
        return self._frame.take(indices)

    def _get_ordered_levels(self, name: str) -> tuple[str, ...]:
        series = self._find_series(name)
        return () if series is None else get_ordered_levels(series)

    def _infer_field(self, name: str) -> FieldInfo:
        """Return the type of the column `name`. Periods are times, although Arrow gets text."""
        field = super()._infer_field(name)
        series = self._find_series(name) if field.kind == CATEGORY else None
        if series is not None and has_periods(series):
            return field._replace(kind=TIME, type_name="period", is_timezone_naive=True)
        return field

    def _read_scalar_column(self, column: Column) -> pa.Array:
        """Return the values of `column`. Periods and datetime objects become timestamps."""
        values = super()._read_scalar_column(column)
        series = self._find_series(column.name) if column.kind == TIME else None
        if series is None or pa.types.is_null(values.type):
            return values
        if has_periods(series):
            return convert_to_arrow(pd.Series(pd.PeriodIndex(series).to_timestamp()))
        if series.dtype == object and pa.types.is_timestamp(values.type):
            return convert_datetime_objects(series, column)
        return values

    def _find_series(self, name: str) -> pd.Series | None:
        """Return the top-level column `name`, or None if there is none."""
        index = self._find_column_index(name)
        return None if index is None else self._get_series(index)

    def _get_series(self, index: int) -> pd.Series:
        """Return the column at `index`. Access by label takes a third of the time of `iloc`."""
        if index not in self._series:
            label = self._labels[index]
            is_text = type(label) is str  # then it is unique, or `_find_column_index` had failed
            self._series[index] = self._frame[label] if is_text else self._frame.iloc[:, index]
        return self._series[index]
