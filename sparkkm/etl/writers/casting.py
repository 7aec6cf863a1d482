"""Converting a column to the type that a table has for it, without changing any value."""

from pyspark.sql import Column
from pyspark.sql import functions as F
from pyspark.sql import types as T


def align_fields(values: Column, source_type: T.DataType, target_type: T.DataType) -> Column:
    """Reorder the struct fields of `values` by name, at any depth, as `target_type` has them.

    A field that `source_type` lacks is null. One that `target_type` lacks raises KeyError.
    """
    if source_type.simpleString() == target_type.simpleString():
        return values
    if isinstance(source_type, T.StructType) and isinstance(target_type, T.StructType):
        return _align_struct(values, source_type, target_type)
    if isinstance(source_type, T.ArrayType) and isinstance(target_type, T.ArrayType):
        return _align_elements(values, source_type.elementType, target_type.elementType)
    if isinstance(source_type, T.MapType) and isinstance(target_type, T.MapType):
        return F.map_from_arrays(
            _align_elements(F.map_keys(values), source_type.keyType, target_type.keyType),
            _align_elements(F.map_values(values), source_type.valueType, target_type.valueType),
        )
    return values


def is_changed_by_cast(values: Column, source_type: T.DataType, target_type: T.DataType) -> Column:
    """Return a boolean column: whether upcasting `values` rounds an integer or shifts a time.

    Nested fields are compared by position, so `align_fields` has to come first.
    """
    if source_type == target_type:
        return F.lit(False)
    if isinstance(source_type, T.StructType) and isinstance(target_type, T.StructType):
        is_changed = F.lit(False)
        for old, new in zip(source_type, target_type, strict=True):
            is_changed |= is_changed_by_cast(values[old.name], old.dataType, new.dataType)
        return is_changed
    if isinstance(source_type, T.ArrayType) and isinstance(target_type, T.ArrayType):
        element_types = (source_type.elementType, target_type.elementType)
        return F.exists(values, lambda element: is_changed_by_cast(element, *element_types))
    if isinstance(source_type, T.MapType) and isinstance(target_type, T.MapType):
        entries = F.map_entries(values)
        return is_changed_by_cast(
            entries, _get_entries_type(source_type), _get_entries_type(target_type)
        )
    return _is_scalar_changed_by_cast(values, source_type, target_type)


def _align_struct(structs: Column, source_type: T.StructType, target_type: T.StructType) -> Column:
    """Return `structs` with the fields of `target_type`, matched by name and ignoring case."""
    unmatched = {field.name.lower(): field for field in source_type}
    aligned_fields = []
    for field in target_type:
        if source_field := unmatched.pop(field.name.lower(), None):
            value = align_fields(structs[source_field.name], source_field.dataType, field.dataType)
        else:
            value = F.lit(None).cast(field.dataType)
        aligned_fields.append(value.alias(field.name))
    if unmatched:
        raise KeyError(next(iter(unmatched)))
    return F.when(structs.isNotNull(), F.struct(*aligned_fields))


def _align_elements(arrays: Column, source_type: T.DataType, target_type: T.DataType) -> Column:
    """Apply `align_fields` to each element of `arrays`. The types are those of the elements."""
    if source_type.simpleString() == target_type.simpleString():
        return arrays
    return F.transform(arrays, lambda element: align_fields(element, source_type, target_type))


def _get_entries_type(map_type: T.MapType) -> T.ArrayType:
    return T.ArrayType(T.StructType().add("key", map_type.keyType).add("value", map_type.valueType))


def _is_scalar_changed_by_cast(
    values: Column, source_type: T.DataType, target_type: T.DataType
) -> Column:
    """Return `is_changed_by_cast` for two different types that are not nested."""
    if isinstance(source_type, T.IntegralType) and isinstance(
        target_type, T.FloatType | T.DoubleType
    ):
        # A double's string form has too few digits, so the comparison goes through a long.
        rounded = values.cast(target_type)
        return F.when(rounded >= 2.0**63, True).otherwise(rounded.cast("long") != values)
    if isinstance(source_type, T.TimestampNTZType) and isinstance(target_type, T.TimestampType):
        return values.cast(target_type).cast(source_type) != values
    # Any other cast from or to a timestamp drops a zone, or turns a time into a number.
    has_timestamp = T.TimestampType() in (source_type, target_type)
    if has_timestamp and source_type != T.DateType() and target_type != T.StringType():
        return values.isNotNull()
    return F.lit(False)
