"""Conversion of an id column to text, in which ids of any type are compared or hashed."""

from collections.abc import Callable
from typing import Any

import pyarrow as pa

from sparkkm.ids import format_id


def format_ids(ids: pa.Array, format_value: Callable[[Any], str] = format_id) -> pa.Array:
    """Return `ids` as a large_string array. Null ids stay null.

    Integers and strings are cast by Arrow, which is faster. `format_value` converts other types.
    """
    if pa.types.is_integer(ids.type) or ids.type in (pa.string(), pa.large_string()):
        return ids.cast(pa.large_string())
    texts = [None if row_id is None else format_value(row_id) for row_id in ids.to_pylist()]
    return pa.array(texts, pa.large_string())
