"""Group keys: the columns that hold them, and the text by which they are compared.

The text does not depend on a value's type, since pandas reads integers with nulls as floats and
dates as timestamps. Null and NaN have the same text.
"""

import re
from collections.abc import Iterable, Sequence
from datetime import datetime, time, timedelta, timezone
from decimal import Decimal
from itertools import product, repeat
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from sparkkm.core.data.table import Projection, TableAdapter, format_extra_alias
from sparkkm.core.kernels.arrays import Ints
from sparkkm.core.preprocessing.columns import CATEGORY, NUMBER, TIME, Column
from sparkkm.errors import InputError

UNKNOWN_GROUP = -1
_SEPARATOR = "|"
_UTC_NAMES = ("UTC", "Etc/UTC", "GMT", "Z", "+00:00")
_NULL_TEXT = r"\N"
# With these replacements, no string can imitate a null or a key of several columns.
_ESCAPES = (("\\", "\\\\"), (_SEPARATOR, "\\" + _SEPARATOR))
_ESCAPED_CHARACTER = re.compile(r"\\(.)")
_COLUMN_TEXT = re.compile(r"((?:\\.|[^|])*)\|", re.DOTALL)
# Without leading zeros, which mark a code such as "007".
_NUMBER_TEXT = re.compile(r"-?(0|[1-9][0-9]{0,39})(\.[0-9]+)?([eE][-+]?[0-9]{1,2})?")


class EncodedKeys(NamedTuple):
    """The keys of some rows: row i has the key `texts[codes[i]]`. A text may occur twice."""

    texts: pa.Array
    codes: Ints


class KeyIndex:
    """Maps keys to their position in `texts`.

    Given the `key_types` that `texts` were formatted from, a key that has no exact match also
    matches the same number in those types, such as the float32 0.1 or the text "7.0".
    """

    def __init__(self, texts: pa.Array, key_types: Sequence[pa.DataType] = ()) -> None:
        self._key_types = key_types
        self._index_by_text = {text: index for index, text in enumerate(_to_objects(texts))}

    def find_keys(self, key_arrays: Sequence[pa.Array]) -> Ints:
        """Return the index of each row's key, or `UNKNOWN_GROUP`. There is an array per column."""
        texts, codes = encode_keys(key_arrays)
        indices = map(self._index_by_text.get, _to_objects(texts), repeat(UNKNOWN_GROUP))
        key_indices = np.fromiter(indices, np.int64, len(texts))
        if self._key_types and list(self._key_types) != [values.type for values in key_arrays]:
            rows = np.flatnonzero(key_indices[codes] == UNKNOWN_GROUP)
            unknown_codes, first_indices = np.unique(codes[rows], return_index=True)
            columns = [
                _list_typed_values(values.take(rows[first_indices])) for values in key_arrays
            ]
            key_indices[unknown_codes] = list(map(self.find_key, zip(*columns, strict=True)))
        return key_indices[codes]

    def find_key(self, values: Iterable[Any]) -> int:
        """Return the index of the key with these Python `values`, or `UNKNOWN_GROUP`."""
        values = list(values)
        index = self._index_by_text.get(_SEPARATOR.join(map(_format_value, values)))
        if index is not None:
            return index
        candidates = product(*map(_list_equivalent_texts, values, self._key_types))
        indices = map(self._index_by_text.get, map(_SEPARATOR.join, filter(None, candidates)))
        return next((index for index in indices if index is not None), UNKNOWN_GROUP)


def add_key_columns(
    projection: Projection, table: TableAdapter, group_columns: Sequence[str]
) -> Projection:
    """Return `projection` with `group_columns` as its extra columns, after checking their types."""
    for name in group_columns:
        field = table.get_field(name)
        if field.kind not in (NUMBER, TIME, CATEGORY) and not field.is_all_null:
            raise InputError(
                f"groupCols (--group-by) names '{name}', which is of type {field.type_name}. Keys "
                "are numbers, booleans, dates, timestamps or text, so cast it."
            )
    # Every adapter reads a forced category unconverted.
    columns = tuple(Column(name, CATEGORY, is_forced_category=True) for name in group_columns)
    return projection._replace(extra_columns=columns)


def check_time_zones(table: TableAdapter, key_schema: pa.Schema) -> None:
    """Raise InputError if a time key of `table` would match the wrong one of a model's keys.

    That happens if only one of them has a time zone, unless `table` has UTC.
    """
    for key_field in key_schema:
        field = table.get_field(key_field.name)
        if field.kind != TIME or field.is_all_null:
            continue
        if _has_time_zone(key_field.type):
            if field.is_timezone_naive:
                raise _create_time_zone_error(key_field)
        elif _is_time(key_field.type) and field.time_zone not in (None, *_UTC_NAMES):
            raise _create_time_zone_error(key_field)


def resolve_time_zone(value: Any, key_field: pa.Field) -> Any:
    """Return the Python `value` of a key, after the check of `check_time_zones`.

    A naive `datetime` of a column with a time zone is local time, which a Spark Row holds.
    """
    if not isinstance(value, datetime) or value is pd.NaT:
        return value
    if _has_time_zone(key_field.type):
        if type(value) is datetime:
            return value.astimezone(timezone.utc)
        if value.tzinfo is None:
            raise _create_time_zone_error(key_field)
    elif _is_time(key_field.type) and value.utcoffset():
        raise _create_time_zone_error(key_field)
    return value


def list_key_aliases(key_count: int) -> list[str]:
    """Return the names that the columns of `add_key_columns` have in a batch."""
    return list(map(format_extra_alias, range(key_count)))


def normalize_key_values(values: pa.Array) -> pa.Array:
    """Return `values` with one representation for each key, and instants in UTC."""
    if pa.types.is_floating(values.type):
        unsigned_zeros = pc.add(values, pa.scalar(0, values.type))
        return pc.if_else(pc.is_nan(values), None, unsigned_zeros)
    if pa.types.is_timestamp(values.type):
        return values.cast(pa.timestamp("us", values.type.tz and "UTC"), safe=False)
    if pa.types.is_duration(values.type):
        return values.cast(pa.duration("us"), safe=False)
    return values.cast(pa.string()) if pa.types.is_large_string(values.type) else values


def encode_keys(key_arrays: Sequence[pa.Array]) -> EncodedKeys:
    """Return the key of each row, given an array for each key column."""
    columns = [_encode_column(values) for values in key_arrays]
    if len(columns) == 1:
        return columns[0]
    row_texts = [texts.take(codes) for texts, codes in columns]
    encoded = pc.binary_join_element_wise(*row_texts, _SEPARATOR).dictionary_encode()
    return EncodedKeys(encoded.dictionary, encoded.indices.to_numpy())


def format_keys(key_arrays: Sequence[pa.Array]) -> pa.Array:
    """Return the text of each row's key."""
    texts, codes = encode_keys(key_arrays)
    return texts.take(codes)


def parse_key_text(text: str) -> list[str | None]:
    """Return the text of each column's value in the `text` of a key, with None for null."""
    parts = _COLUMN_TEXT.findall(text + _SEPARATOR)
    return [None if part == _NULL_TEXT else _ESCAPED_CHARACTER.sub(r"\1", part) for part in parts]


def parse_number_text(value: Any) -> Any:
    """Return `value` as a Decimal if it is the text of a number, or else unchanged."""
    return Decimal(value) if isinstance(value, str) and _NUMBER_TEXT.fullmatch(value) else value


def normalize_number_texts(texts: pa.Array) -> pa.Array:
    """Return `texts` with one spelling for each number, so that "7.0" and "7E0" become "7"."""
    encoded = texts.dictionary_encode()
    values = map(parse_number_text, _to_objects(encoded.dictionary))
    return pa.array(map(_format_value, values), pa.string()).take(encoded.indices)


def describe_key(group_columns: Sequence[str], values: Iterable[Any]) -> str:
    """Return a key for a message, as in "store=7, region=null"."""
    pairs = zip(group_columns, values, strict=True)
    return ", ".join(f"{name}={_describe_value(value)}" for name, value in pairs)


def _describe_value(value: Any) -> str:
    """Return one value of a key for a message. Text has quotes where it could be misread."""
    if isinstance(value, str):
        return repr(value) if value in ("", "null") or value != value.strip() else value
    text = _format_value(value)
    return "null" if text == _NULL_TEXT else text


def _is_time(data_type: pa.DataType) -> bool:
    return bool(pa.types.is_timestamp(data_type) or pa.types.is_date(data_type))


def _has_time_zone(data_type: pa.DataType) -> bool:
    return getattr(data_type, "tz", None) is not None


def _create_time_zone_error(key_field: pa.Field) -> InputError:
    """Return the error that only one of the input and a model's `key_field` has a time zone."""
    if _has_time_zone(key_field.type):
        difference = "has no time zone, but the model's keys have one. Add the zone"
    else:
        difference = "has a time zone, but the model's keys have none. Remove the zone"
    return InputError(
        f"The key '{key_field.name}' of groupCols (--group-by) {difference}, with tz_localize in "
        "pandas or a cast in Spark."
    )


def _encode_column(values: pa.Array | pa.ChunkedArray) -> EncodedKeys:
    """Return the keys of one column. Only its distinct values are converted to text."""
    if isinstance(values, pa.ChunkedArray):
        values = values.combine_chunks()
    encoded = normalize_key_values(values).dictionary_encode()
    distinct_values = encoded.dictionary
    if pa.types.is_integer(distinct_values.type):
        texts = distinct_values.cast(pa.string())
    elif pa.types.is_string(distinct_values.type):
        texts = distinct_values
        for pattern, replacement in _ESCAPES:
            texts = pc.replace_substring(texts, pattern, replacement)
    else:
        texts = pa.array(map(_format_value, distinct_values.to_pylist()), pa.string())
    if not encoded.null_count:
        return EncodedKeys(texts, encoded.indices.to_numpy())
    codes = encoded.indices.fill_null(len(texts)).to_numpy()
    return EncodedKeys(pa.concat_arrays([texts, pa.array([_NULL_TEXT])]), codes)


def _format_value(value: Any) -> str:
    """Return the text of the Python `value` of one key column."""
    if isinstance(value, str):
        for pattern, replacement in _ESCAPES:
            value = value.replace(pattern, replacement)
        return str(value)
    if pd.isna(value) is True:
        return _NULL_TEXT
    if isinstance(value, np.datetime64):
        value = value.astype("datetime64[us]")
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, datetime):
        return _format_time(value)
    if isinstance(value, timedelta):  # pandas' subclass has another text
        return str(timedelta(value.days, value.seconds, value.microseconds))
    return _format_number(value) if isinstance(value, int | float | Decimal) else str(value)


def _list_typed_values(values: pa.Array) -> list[Any]:
    """Return `values` as Python objects, except that a float32 keeps its type."""
    if pa.types.is_float32(values.type):
        return list(values.to_numpy(zero_copy_only=False))
    return list(values.to_pylist())


def _list_equivalent_texts(value: Any, key_type: pa.DataType) -> list[str]:
    """Return the text of `value`, and then any others that its number has as a `key_type`."""
    text = _format_value(value)
    if not _NUMBER_TEXT.fullmatch(text):
        return [text]
    number = Decimal(text)
    if isinstance(value, np.float32) and not value.is_integer():
        number = Decimal(str(value))  # the shortest decimal that rounds to it
    decimal_text = _format_number(number)
    if pa.types.is_string(key_type):
        # A CSV writer gives the float 7 as "7.0".
        return [text] if isinstance(value, str) else [text, decimal_text, f"{decimal_text}.0"]
    if not pa.types.is_floating(key_type):
        return [text, decimal_text]
    with np.errstate(over="ignore"):
        rounded = key_type.to_pandas_dtype()(number)
    return [text, _format_value(rounded)] if Decimal(str(rounded)) == number else [text]


def _format_number(value: int | float | Decimal) -> str:
    """Return `value` as text that is equal for 7, 7.0 and Decimal("7.00")."""
    if isinstance(value, Decimal):
        text = f"{value:f}"
        return text.rstrip("0").rstrip(".") if "." in text else text
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(value).lower()


def _format_time(value: datetime) -> str:
    """Return `value` as text, in UTC if it has a time zone. Midnight is written as its date."""
    if isinstance(value, pd.Timestamp):  # whose text would have nanoseconds
        value = value.to_pydatetime(warn=False)
    if value.tzinfo:
        value = value.astimezone(timezone.utc).replace(tzinfo=None)
    return str(value.date() if value.time() == time.min else value)


def _to_objects(texts: pa.Array) -> list[str]:
    """Return `texts` as a list, several times faster than `to_pylist`."""
    return list(texts.to_numpy(zero_copy_only=False))
