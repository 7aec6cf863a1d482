"""Access by column name to the values of one Python row: a dict, Series, Row or named tuple."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime, timezone
from typing import Any

import numpy as np
import pandas as pd

from sparkkm.core.data.constraint_attributes import AttributeValues, hash_id
from sparkkm.core.data.scalars import format_row_id, read_scalar
from sparkkm.core.data.table import create_missing_column_error, resolve_column_name
from sparkkm.core.preprocessing.columns import NUMBER, TIME, Column
from sparkkm.errors import InputError


def convert_row_to_dict(row: Any) -> dict[str, Any] | None:
    """Return the values of `row` by name, or None if they have no names."""
    if isinstance(row, Mapping | pd.Series):
        return {str(name): value for name, value in row.items()}
    if hasattr(row, "asDict"):  # Spark's Row
        return row.asDict(True) if hasattr(row, "__fields__") else None
    # Named tuples, and the rows of NumPy's structured arrays.
    names = getattr(row, "_fields", None) or getattr(getattr(row, "dtype", None), "names", None)
    return dict(zip(names, row, strict=True)) if names else None


def get_named_values(columns: Sequence[Column], row: Any) -> dict[str, Any] | None:
    """Return the values of `row` by name, or None if the feature `columns` match by position.

    A Series with the default index is positional, unless `columns` are named 0, 1 and so on.
    """
    values = convert_row_to_dict(row)
    has_default_index = isinstance(row, pd.Series) and row.index.equals(pd.RangeIndex(len(row)))
    if values and has_default_index and not all(column.name in values for column in columns):
        return None
    return values


def get_value_by_name(row: Mapping[str, Any], name: str, is_optional: bool = False) -> Any:
    """Return the value of `row` for a case-insensitive `name`, which may be a dotted path.

    An absent `name` gives None if it `is_optional`, and otherwise raises InputError.
    """
    key = name if name in row else resolve_column_name(list(row), name)  # resolving is slow
    if key is not None:
        return row[key]
    struct_name, separator, field_name = name.partition(".")
    if not separator and is_optional:
        return None
    if not separator:
        raise create_missing_column_error(list(row), name)
    struct = get_value_by_name(row, struct_name, is_optional)
    return None if struct is None else get_value_by_name(struct, field_name, is_optional)


def find_optional_names(columns: Sequence[Column], rows: list[Any]) -> set[str]:
    """Return the names of the `columns` that any mapping in `rows` has. Other rows read null."""
    row_types = set(map(type, rows))
    mapping_types = tuple(row_type for row_type in row_types if issubclass(row_type, Mapping))
    distinct_keys = set().union(*(row for row in rows if isinstance(row, mapping_types)))
    keys = {str(key).lower() for key in distinct_keys}
    names = (column.name for column in columns)
    return {name for name in names if {name.lower(), name.lower().partition(".")[0]} & keys}


def extract_feature_values(
    columns: Sequence[Column], row: Any, optional_names: Collection[str]
) -> Sequence[Any]:
    """Return the value of `row` for each of `columns`: by name if it has names, else by position.

    A column in `optional_names` gives None if `row` lacks it.
    """
    if type(row) is dict:
        with suppress(KeyError):  # fast path: every name matches exactly
            return [row[column.name] for column in columns]
    named_values = None if type(row) is list else get_named_values(columns, row)
    if named_values is None:
        values = list(row) if isinstance(row, Iterable) else [row]
    else:
        values = [
            get_value_by_name(named_values, column.name, column.name in optional_names)
            for column in columns
        ]
    if len(values) != len(columns):
        raise InputError(
            f"The model has {len(columns)} feature columns, but the row has {len(values)} values."
        )
    if hasattr(type(row), "asDict"):
        return list(map(_restore_time_zone, columns, values))
    return values


def _restore_time_zone(column: Column, value: Any) -> Any:
    """Return a Spark Row's `value` with a zone. PySpark makes an instant a naive local time."""
    has_time_zone = column.time_zone or (column.kind == TIME and not column.is_timezone_naive)
    return value.astimezone(timezone.utc) if has_time_zone and type(value) is datetime else value


def extract_attribute_values(row: Any, columns_by_role: Mapping[str, str]) -> AttributeValues:
    """Return the id hash, weight and demand of `row` as arrays of length 1, by role.

    A role whose column `row` lacks is omitted.
    """
    values = convert_row_to_dict(row) or {}
    attributes: AttributeValues = {}
    for role, name in columns_by_role.items():
        if not _has_name(values, name):
            continue
        value = get_value_by_name(values, name)
        if role == "id":
            attributes[role] = hash_id(format_row_id(value))
        else:
            attributes[role] = np.array([read_scalar(Column(name, NUMBER), value)])
    return attributes


def _has_name(row: Mapping[str, Any], name: str) -> bool:
    """Return whether `row` has the key `name`, ignoring case, or the struct of that dotted path."""
    if name in row or resolve_column_name(list(row), name):
        return True
    return name.partition(".")[0] in row
