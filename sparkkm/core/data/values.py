"""Reads the Python arguments of `predict`: one row, a list of rows, a matrix or a table."""

import reprlib
from collections.abc import Collection, Iterable, Mapping, Set, Sized
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import scipy

from sparkkm.core.data.adapters import (
    LocalTable,
    create_local_table,
    find_named_table,
    has_column_names,
)
from sparkkm.core.data.matrix import convert_sparse_to_arrow, convert_to_floats, convert_to_ndarray
from sparkkm.core.data.named_rows import (
    convert_row_to_dict,
    extract_feature_values,
    get_named_values,
    get_value_by_name,
)
from sparkkm.core.data.scalars import read_scalar, read_scalars
from sparkkm.core.data.table import Projection, create_missing_column_error, resolve_column_name
from sparkkm.core.kernels.arrays import Floats
from sparkkm.core.preprocessing.columns import NUMBER, Column
from sparkkm.core.preprocessing.pipeline import FeaturePipeline, TransformedRows
from sparkkm.core.preprocessing.schema import FeatureSchema
from sparkkm.core.preprocessing.vectors import (
    convert_vectors_to_arrow,
    to_float_array,
    to_list_array,
)
from sparkkm.errors import InputError


def to_row_collection(value: Any) -> Any:
    """Return `value` as a list of rows, a 2-D matrix or a table, or None if it is one row.

    A table of another library than pandas is returned in its adapter.
    """
    if type(value) is dict:
        return None
    if isinstance(value, np.ndarray):
        return _convert_numpy_array(value)
    if isinstance(value, pd.DataFrame):
        return value
    if has_column_names(value):
        return _wrap_table(value)
    if isinstance(value, str | bytes | Set) or not isinstance(value, Sized | Iterable):
        raise InputError(f"predict takes a row or a matrix of them, not {reprlib.repr(value)}.")
    if not isinstance(value, list) or not value:
        return value if len(getattr(value, "shape", ())) == 2 else None
    first = value[0]
    is_row = isinstance(first, list | tuple) or convert_row_to_dict(first) is not None
    return value if is_row or np.ndim(first) == 1 else None


def _convert_numpy_array(array: Any) -> Any:
    """Return a structured `array` as a table, a 2-D one with masked values as NaN, or None."""
    return convert_to_ndarray(array) if array.ndim == 2 else find_named_table(array)


def _wrap_table(table: Any) -> LocalTable:
    """Return the adapter for `table`, or raise InputError if it is not a local one."""
    adapter = find_named_table(table)
    if adapter is None:
        raise InputError(
            f"predict cannot read a {type(table).__module__}.{type(table).__name__} by column "
            "name. Convert it to pandas or Arrow, or use transform for a Spark DataFrame."
        )
    return adapter


def convert_unnamed_table(pipeline: FeaturePipeline, rows: Any) -> Any:
    """Return `rows` as a matrix if they are an adapter that is read by position, or else as is."""
    if not isinstance(rows, LocalTable) or is_read_by_name(pipeline, rows):
        return rows
    projection = Projection(tuple(Column(name, NUMBER) for name in rows.list_data_columns()))
    rows.check_projection(projection)
    return np.column_stack(list(map(to_float_array, rows.read_batch(projection).columns)))


def convert_named_vectors(rows: list[Any]) -> Any:
    """Return `rows` for a vector model as a DataFrame if their values have names, else as is."""
    if convert_row_to_dict(rows[0]) is None:
        return rows
    return pd.DataFrame([convert_row_to_dict(row) or {} for row in rows], dtype=object)


def is_read_by_name(pipeline: FeaturePipeline, rows: Any) -> bool:
    """Return whether `rows` is a table whose columns are matched by name, not by position.

    For a vector model, that requires the table to have the vector column.
    """
    if not isinstance(rows, pd.DataFrame | LocalTable):
        return False
    schema = pipeline.schema
    return not schema.is_vector or create_local_table(rows).has_column(schema.columns[0].name)


def convert_to_dense_matrix(pipeline: FeaturePipeline, rows: Any) -> Floats | None:
    """Return `rows` as a float array if they and the model's input are dense vectors, else None."""
    if not _has_dense_vectors(pipeline.schema):
        return None
    if scipy.sparse.issparse(rows) or is_read_by_name(pipeline, rows):
        return None
    _check_row_lengths(pipeline.schema, rows)
    return convert_to_floats(rows)


def convert_to_batch(pipeline: FeaturePipeline, rows: Any) -> pa.RecordBatch:
    """Return a table, or a matrix in the model's column order, as input for `pipeline`."""
    schema = pipeline.schema
    if is_read_by_name(pipeline, rows):
        table = create_local_table(rows)
        projection = Projection(schema.columns)
        table.check_projection(projection)
        return table.read_batch(projection)
    _check_row_lengths(schema, rows)
    if not schema.is_vector:
        values = rows.toarray() if scipy.sparse.issparse(rows) else rows
        names = [column.name for column in schema.columns]
        return convert_to_batch(pipeline, pd.DataFrame(values, columns=names))
    if not scipy.sparse.issparse(rows):
        return pa.RecordBatch.from_pydict({"values": to_list_array(convert_to_floats(rows))})
    return pa.RecordBatch.from_pydict(convert_sparse_to_arrow(rows))


def transform_row(
    pipeline: FeaturePipeline,
    row: Any,
    raise_on_invalid: bool,
    optional_names: Collection[str] = (),
) -> TransformedRows:
    """Transform one Python `row`. Only sparse or malformed vectors take the slower Arrow path.

    Args:
        pipeline: The model's pipeline.
        row: A sequence in the model's column order, a row with named values, or a vector.
        raise_on_invalid: Whether a vector of the wrong length raises InputError.
        optional_names: The columns that are null if `row` lacks them.
    """
    schema = pipeline.schema
    if hasattr(row, "tocsr"):  # a 1-D sparse array
        return pipeline.transform_batch(convert_to_batch(pipeline, row.reshape(1, -1)))
    if not schema.is_vector:
        return transform_scalar_rows(pipeline, [row], optional_names)
    name = schema.columns[0].name
    named_values = get_named_values(schema.columns, row)
    vector = row
    if named_values is not None and resolve_column_name(list(named_values), name):
        vector = get_value_by_name(named_values, name)
    elif isinstance(row, Mapping):
        raise create_missing_column_error(list(named_values or ()), name)
    if raise_on_invalid and isinstance(vector, Sized) and len(vector) != schema.feature_count:
        raise InputError(
            f"The model has {schema.feature_count} features, but the row has {len(vector)}."
        )
    return _transform_vector(pipeline, vector)


def transform_scalar_rows(
    pipeline: FeaturePipeline, rows: list[Any], optional_names: Collection[str]
) -> TransformedRows:
    """Transform Python `rows` of scalar columns. Those in `optional_names` may be absent.

    No common type is inferred for a column, so one value never changes how another is read.
    """
    columns = pipeline.schema.columns
    row_values = [extract_feature_values(columns, row, optional_names) for row in rows]
    if len(rows) == 1:
        numbers = list(map(read_scalar, columns, row_values[0]))
        return pipeline.transform_columns(np.array(numbers, np.float64)[:, None])
    column_values = list(map(read_scalars, columns, zip(*row_values, strict=True)))
    return pipeline.transform_columns(np.array(column_values, np.float64))


def _transform_vector(pipeline: FeaturePipeline, vector: Any) -> TransformedRows:
    """Transform one `vector`: a sequence, a NumPy array, or a Vector of pyspark.ml or mllib."""
    is_dense_model = _has_dense_vectors(pipeline.schema)
    if hasattr(vector, "indices") and not is_dense_model:
        return pipeline.transform_batch(
            pa.RecordBatch.from_pydict(convert_vectors_to_arrow([vector]))
        )
    if hasattr(vector, "toArray"):
        vector = vector.toArray()
    matrix = convert_to_floats(vector).astype(np.float64, copy=False).reshape(1, -1)
    if is_dense_model and matrix.size == pipeline.schema.feature_count:
        return pipeline.transform_vectors(matrix)
    return pipeline.transform_batch(pa.RecordBatch.from_pydict({"values": to_list_array(matrix)}))


def _has_dense_vectors(schema: FeatureSchema) -> bool:
    return schema.shape is not None and not schema.shape.is_sparse


def _check_row_lengths(schema: FeatureSchema, rows: Any) -> None:
    """Raise InputError unless each of `rows` has one value for each column or vector element."""
    expected_length = schema.feature_count if schema.is_vector else len(schema.columns)
    if isinstance(rows, list):
        row_lengths = {len(row) if isinstance(row, Sized) else 0 for row in rows}
    else:
        row_lengths = {rows.shape[1]}
    for row_length in row_lengths:
        if row_length != expected_length:
            raise InputError(
                f"The model has {expected_length} features, but the rows have {row_length}."
            )
