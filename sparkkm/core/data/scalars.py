"""Conversion of Python scalars to the numbers and codes that `Column.read_values` returns.

For a few rows, building Arrow arrays would take longer than the rest of the prediction.
"""

import math
from collections.abc import Sequence
from datetime import datetime, time, timedelta
from typing import Any

import numpy as np
import pandas as pd

from sparkkm.core.preprocessing.categories import format_category
from sparkkm.core.preprocessing.columns import MISSING, NUMBER, Column
from sparkkm.errors import InputError

_BUILTIN_TYPES = float, int, str


def read_scalar(column: Column, value: Any) -> float:
    """Return one `value` of `column` as its category code, or as a number with NaN for missing."""
    if not isinstance(value, _BUILTIN_TYPES):
        value = _normalize_scalar(column, value)
    is_missing = isinstance(value, float) and math.isnan(value)
    if column.has_codes:
        if is_missing:
            return MISSING
        return column.get_category_code(column.format_category(_convert_to_builtin_time(value)))
    try:
        is_number = column.kind == NUMBER or is_missing
        number = float(value) if is_number else _convert_time_to_seconds(column, value)
    except InputError:
        raise
    except (TypeError, ValueError):
        expected = "a number" if column.kind == NUMBER else "a date or a time"
        raise InputError(f"'{column.name}' must be {expected}, not {value!r}.") from None
    return math.nan if number in column.missing_numbers else number


def read_scalars(column: Column, values: Sequence[Any]) -> Any:
    """Return `read_scalar` of each of `values`, with fast paths for numbers and for categories."""
    types = set(map(type, values)) - {type(None)}
    if column.kind == NUMBER and types <= {float, int, bool}:
        return column.mask_missing(np.array(values, np.float64))
    if types in ({str}, {int}):
        result_by_value = {value: read_scalar(column, value) for value in set(values)}
        return [result_by_value[value] for value in values]
    return [read_scalar(column, value) for value in values]


def format_row_id(value: Any) -> str:
    """Return the text that is hashed for the id `value`, as for the same id in a DataFrame."""
    if pd.isna(value) is True:
        return ""
    return format_category(_convert_to_builtin_time(value))


def _normalize_scalar(column: Column, value: Any) -> Any:
    """Return NaN for any missing value, and a duration as seconds or as a builtin timedelta."""
    if value is None or value is np.ma.masked or pd.isna(value) is True:
        return math.nan
    if not isinstance(value, timedelta | np.timedelta64):
        return value
    duration = pd.Timedelta(value)
    if column.kind == NUMBER:
        return duration / pd.Timedelta(seconds=1)
    return duration.to_pytimedelta()


def _convert_to_builtin_time(value: Any) -> Any:
    """Return a NumPy or pandas time as a builtin date or datetime, and other values unchanged."""
    if isinstance(value, np.datetime64) and value.dtype == "datetime64[D]":
        return value.item()
    if isinstance(value, np.datetime64 | pd.Timestamp):
        return pd.Timestamp(value).to_pydatetime(warn=False)
    return value


def _convert_time_to_seconds(column: Column, value: Any) -> float:
    """Return a date, a time or the start of a period as seconds since 1970."""
    value = _convert_to_builtin_time(value.start_time if isinstance(value, pd.Period) else value)
    if not isinstance(value, datetime):
        value = datetime.combine(value, time())
    return column.convert_datetime(value)
