"""Conversion between pandas Series and Arrow arrays, with the types that Spark would produce."""

from typing import Any
from uuid import UUID

import numpy as np
import pandas as pd
import pyarrow as pa

from sparkkm.core.data.arrow import normalize_array
from sparkkm.core.preprocessing.categories import encode_categories
from sparkkm.core.preprocessing.columns import Column
from sparkkm.core.preprocessing.vectors import convert_vectors_to_arrow
from sparkkm.errors import InputError

_NULLABLE_DTYPES = {pa.int32(): pd.Int32Dtype(), pa.bool_(): pd.BooleanDtype()}


class _ListDtype(pd.ArrowDtype):  # type: ignore[misc]
    """An ArrowDtype that prints as "object".

    Parquet files record the printed name, and pandas cannot parse that of a list ArrowDtype.
    """

    def __str__(self) -> str:
        return "object"


class _ListExtensionArray(pd.arrays.ArrowExtensionArray):  # type: ignore[misc]
    """A pandas array of Arrow lists, which pandas can save to Parquet and read back."""

    @property
    def dtype(self) -> _ListDtype:
        """The list type, as a `_ListDtype`."""
        return _ListDtype(super().dtype.pyarrow_dtype)


def convert_to_pandas(values: pa.Array) -> Any:
    """Return an output column as a pandas array, with a nullable dtype only if it has nulls."""
    if pa.types.is_list(values.type):  # a Python object for each row would cost more than scoring
        return _ListExtensionArray(values)
    dtypes = _NULLABLE_DTYPES if values.null_count else {}
    return values.to_pandas(types_mapper=dtypes.get).array


def convert_to_arrow(series: pd.Series) -> pa.Array:
    """Return `series` as an Arrow array of a type that Spark has too, so ids can be saved by it."""
    if isinstance(series.dtype, np.dtype) and series.dtype.char in "bhilqfd":
        return convert_numbers_to_arrow(series.values)
    if isinstance(series.dtype, pd.SparseDtype):
        series = series.sparse.to_dense()
    first_value = next(iter(series.dropna()), None) if series.dtype == object else None
    if isinstance(first_value, UUID) or has_periods(series):
        return _convert_to_text(series)
    if hasattr(first_value, "toArray"):
        fields = convert_vectors_to_arrow(series.tolist())
        return pa.StructArray.from_arrays(list(fields.values()), list(fields))
    try:
        values = pa.array(series, from_pandas=True)
    except (pa.ArrowException, TypeError, OverflowError) as error:
        raise InputError(
            f"The column '{series.name}' has values of mixed types ({error}). "
            "Convert it to one type."
        ) from None
    if isinstance(values, pa.ChunkedArray):
        values = values.combine_chunks()
    if pa.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    if isinstance(values.type, pa.BaseExtensionType):  # such as intervals
        return _convert_to_text(series)
    return normalize_array(values)


def convert_numbers_to_arrow(numbers: Any) -> pa.Array:
    """Return a 1-D NumPy array of signed integers or floats as Arrow, with null for NaN."""
    numbers = np.ascontiguousarray(numbers, numbers.dtype.newbyteorder("="))
    if numbers.dtype.kind == "f":
        is_missing = np.isnan(numbers)  # several times faster than Arrow's detection
        if is_missing.any():
            return pa.array(numbers, mask=is_missing)
    return pa.array(numbers)


def _convert_to_text(series: pd.Series) -> pa.Array:
    return pa.array(series.astype(str).where(series.notna(), None), pa.string())


def convert_datetime_objects(series: pd.Series, column: Column) -> pa.Array:
    """Return the datetime objects in `series` as timestamps, each read in its own time zone.

    Arrow would apply the zone of the first value to all. `column` decides how naive ones are read.
    """
    is_missing = series.isna().to_numpy()
    seconds = np.zeros(len(series))
    seconds[~is_missing] = [
        column.convert_datetime(pd.Timestamp(value).to_pydatetime(warn=False))
        for value in series[~is_missing]
    ]
    microseconds = pa.array(np.rint(seconds * 1e6).astype(np.int64), mask=is_missing)
    return microseconds.cast(pa.timestamp("us", None if column.is_timezone_naive else "UTC"))


def has_periods(series: pd.Series) -> bool:
    """Return whether `series` holds `pd.Period` values, directly or as a Categorical."""
    is_categorical = isinstance(series.dtype, pd.CategoricalDtype)
    dtype = series.dtype.categories.dtype if is_categorical else series.dtype
    return isinstance(dtype, pd.PeriodDtype)


def get_ordered_levels(series: pd.Series) -> tuple[str, ...]:
    """Return the categories of an ordered Categorical as text, and () for any other `series`."""
    if not (isinstance(series.dtype, pd.CategoricalDtype) and series.dtype.ordered):
        return ()
    levels, _ = encode_categories(convert_to_arrow(pd.Series(series.dtype.categories)))
    return tuple(levels)
