"""Reading Arrow columns as Spark would: their kinds, their types and their projection."""

from collections.abc import Callable, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from sparkkm.core.arrow_compat import (
    STRING_TYPES,
    convert_to_wall_clocks,
    is_uuid_type,
    widen_float16,
)
from sparkkm.core.data.table import Projection, create_missing_column_error, resolve_column_name
from sparkkm.core.preprocessing.categories import encode_categories
from sparkkm.core.preprocessing.columns import CATEGORY, NUMBER, TIME, VECTOR, Column
from sparkkm.core.preprocessing.vectors import to_float_array

_UNITS_PER_SECOND = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}
_VECTOR_FIELDS = ("values", "indices", "size")
# The fields of the struct in which Spark stores a Vector. A pandas column of them has no "type".
_VECTOR_LAYOUTS = (["type", "size", "indices", "values"], list(_VECTOR_FIELDS))
_LIST_PREDICATES = pa.types.is_list, pa.types.is_large_list, pa.types.is_fixed_size_list
_NUMBER_PREDICATES = (
    pa.types.is_integer,
    pa.types.is_floating,
    pa.types.is_decimal,
    pa.types.is_boolean,
    pa.types.is_duration,
)
_COMMON_KINDS = {
    **{data_type.id: NUMBER for data_type in (pa.float64(), pa.float32(), pa.int64(), pa.int32())},
    pa.string().id: CATEGORY,
}
# Looking up the id of a common type is several times faster than Arrow's predicates.
_NORMALIZED_TYPE_IDS = frozenset(_COMMON_KINDS)


def resolve_column_path(schema: pa.Schema, name: str) -> list[str]:
    """Return the column that `name` matches, and then any struct fields that its dots select.

    Letter case is ignored. Raises InputError if there is no such column or field.
    """
    if resolved_name := resolve_column_name(schema.names, name):
        return [resolved_name]
    path = []
    fields = {field.name: field.type for field in schema}
    for part in name.split("."):
        resolved_name = resolve_column_name(list(fields), part.strip("`"))
        if resolved_name is None:
            raise create_missing_column_error(schema.names, name)
        path.append(resolved_name)
        data_type = fields[resolved_name]
        children = data_type if pa.types.is_struct(data_type) else ()
        fields = {field.name: field.type for field in children}
    return path


def select_column(batch: pa.RecordBatch, path: Sequence[str]) -> pa.Array:
    """Return the column or struct field of `batch` at the `path` of `resolve_column_path`."""
    values = batch.column(path[0])
    return pc.struct_field(values, list(path[1:])) if path[1:] else values


def combine_chunks(values: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Return `values` as one array. Unlike Arrow's method, this does not copy a single chunk."""
    if isinstance(values, pa.Array):
        return values
    if values.num_chunks == 1:
        return values.chunk(0)
    if pa.types.is_dictionary(values.type):  # the chunks may have different dictionaries
        chunks = [normalize_array(chunk) for chunk in values.chunks]
        values = pa.chunked_array(chunks, None if chunks else values.type.value_type)
    return values.combine_chunks()


def get_dictionary_levels(values: pa.Array | pa.ChunkedArray) -> tuple[str, ...]:
    """Return the dictionary of `values` as text if their type is an ordered one, or else ()."""
    if not (pa.types.is_dictionary(values.type) and values.type.ordered):
        return ()
    chunks = [values] if isinstance(values, pa.Array) else values.chunks
    level_lists = {
        tuple(encode_categories(normalize_array(chunk.dictionary))[0]) for chunk in chunks
    }
    longest_levels = max(level_lists, key=len, default=())
    # The chunks of a file may each list only their own values, which need not give a total order.
    for levels in level_lists:
        remaining_levels = iter(longest_levels)
        if not all(level in remaining_levels for level in levels):
            return ()
    return longest_levels


def normalize_array(values: pa.Array) -> pa.Array:
    """Return `values` in a type that Spark has too, so that ids can be saved by it."""
    if values.type.id in _NORMALIZED_TYPE_IDS:
        return values
    if pa.types.is_dictionary(values.type):
        values = normalize_array(values.dictionary).take(values.indices)
    if isinstance(values.type, pa.BaseExtensionType):
        is_uuid = is_uuid_type(values.type)
        return _convert_to_strings(values) if is_uuid else normalize_array(values.storage)
    if pa.types.is_timestamp(values.type):
        return values.cast(pa.timestamp("us", values.type.tz), safe=False)
    if pa.types.is_unsigned_integer(values.type):
        return values.cast(pa.decimal128(20) if values.type == pa.uint64() else pa.int64())
    if pa.types.is_float16(values.type):
        return widen_float16(values)
    return values.cast(pa.string()) if get_column_kind(values.type) == CATEGORY else values


def _convert_to_strings(values: pa.Array) -> pa.Array:
    texts = [None if value is None else str(value) for value in values.to_pylist()]
    return pa.array(texts, pa.string())


def get_column_kind(arrow_type: pa.DataType) -> str | None:
    """Return the `Column.kind` for values of `arrow_type`, or None if they cannot be features."""
    if arrow_type.id in _COMMON_KINDS:
        return _COMMON_KINDS[arrow_type.id]
    if pa.types.is_struct(arrow_type):
        return VECTOR if [field.name for field in arrow_type] in _VECTOR_LAYOUTS else None
    if any(is_type(arrow_type) for is_type in _LIST_PREDICATES):
        is_numeric = get_column_kind(arrow_type.value_type) == NUMBER
        return VECTOR if is_numeric and not pa.types.is_duration(arrow_type.value_type) else None
    if any(is_type(arrow_type) for is_type in _NUMBER_PREDICATES):
        return NUMBER
    if pa.types.is_date(arrow_type) or pa.types.is_timestamp(arrow_type):
        return TIME
    return CATEGORY if arrow_type in STRING_TYPES else None


def project_columns(
    projection: Projection,
    read_column: Callable[[str], pa.Array],
    read_scalar_feature: Callable[[Column], pa.Array],
) -> pa.RecordBatch:
    """Return the batch of `projection`.

    `read_column` returns the normalized column of a name. `read_scalar_feature` does so for a
    feature or described column that is not a vector.
    """
    arrays: dict[str, pa.Array] = {}
    for alias, column in projection.get_columns_by_alias().items():
        if column.kind == VECTOR:
            arrays |= _split_vector_column(read_column(column.name))
        else:
            arrays[alias] = _cast_scalar_column(read_scalar_feature(column), column)
    for role, name in projection.role_columns.items():
        arrays[role] = cast_to_float64(read_column(name))
    if projection.id_column:
        row_ids = read_column(projection.id_column)
        has_time_zone = getattr(row_ids.type, "tz", None) is not None
        arrays["id"] = row_ids.cast(pa.timestamp("us", "UTC")) if has_time_zone else row_ids
    return pa.RecordBatch.from_arrays(list(arrays.values()), list(arrays))


def _split_vector_column(vectors: pa.Array) -> dict[str, Any]:
    """Return a column of arrays as `values`, and one of Vectors with `indices` and `size` too."""
    if pa.types.is_struct(vectors.type):
        return {name: pc.struct_field(vectors, name) for name in _VECTOR_FIELDS}
    is_float32 = getattr(vectors.type, "value_type", None) == pa.float32()
    element_type = pa.float32() if is_float32 else pa.float64()
    return {"values": vectors.cast(pa.large_list(element_type), safe=False)}


def _cast_scalar_column(values: pa.Array, column: Column) -> pa.Array:
    """Return `values` in the Arrow type that `Column.read_values` expects for `column`."""
    if pa.types.is_null(values.type):
        null_type = {NUMBER: pa.float64(), TIME: pa.date32()}.get(column.kind, pa.string())
        return pa.nulls(len(values), null_type)
    if column.kind == NUMBER:
        return cast_to_float64(values)
    if column.has_codes:
        return values
    if pa.types.is_date(values.type):
        return values.cast(pa.date32())
    return convert_to_wall_clocks(values) if values.type.tz and column.is_timezone_naive else values


def cast_to_float64(values: pa.Array) -> pa.Array:
    """Return numbers, booleans or durations as float64. Durations become seconds."""
    if isinstance(values, pa.DoubleArray):
        return values
    if pa.types.is_duration(values.type):
        ticks = to_float_array(values.cast(pa.int64()))
        return pa.array(ticks / _UNITS_PER_SECOND[values.type.unit])
    if pa.types.is_decimal(values.type):
        # Arrow's direct cast can miss the nearest float, which Spark returns, by one bit.
        values = values.cast(pa.string())
    return values.cast(pa.float64(), safe=False)
