"""The table adapters for a NumPy or SciPy matrix, and for a structured NumPy array."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import scipy

from sparkkm.core.data.in_memory import InMemoryTable
from sparkkm.core.data.pandas_arrow import convert_to_arrow
from sparkkm.core.data.table import FieldInfo, Projection
from sparkkm.core.kernels.arrays import Bools, Floats, Ints
from sparkkm.core.preprocessing.columns import VECTOR
from sparkkm.core.preprocessing.vectors import to_float_array, to_list_array
from sparkkm.errors import InputError

# The name of the whole matrix as one vector column. It is the default of featuresCol.
MATRIX_COLUMN = "features"
# float64 holds every integer up to this absolute value.
_MAX_EXACT_INTEGER = 2**53


class MatrixTable(InMemoryTable):
    """Reads a dense or sparse matrix as one vector column, or as the columns "0", "1" and so on.

    A model that was fitted on named columns reads them by position. Outputs become further
    columns of a matrix, in which NaN stands for null.
    """

    def __init__(self, matrix: Any, output_names: Sequence[str] = ()) -> None:
        """`output_names` are the names of the last columns, if `matrix` came from `transform`."""
        if matrix.ndim != 2 or not matrix.shape[1]:
            raise InputError(
                f"A matrix must have 2 dimensions and a column, but its shape is {matrix.shape}. "
                "For a single feature, use reshape(-1, 1)."
            )
        if matrix.dtype.kind == "c":
            raise InputError(f"The matrix is of type {matrix.dtype}. Convert it to real numbers.")
        super().__init__([MATRIX_COLUMN])
        # The name here of each feature that a model knows by another name.
        self._names_by_feature: dict[str, str] = {}
        self._input = matrix
        self._is_sparse = scipy.sparse.issparse(matrix)
        self._matrix = matrix if self._is_sparse else convert_to_ndarray(matrix)
        self._column_count = matrix.shape[1] - len(output_names)
        self._output_indices = {
            name: index for index, name in enumerate(output_names, self._column_count)
        }

    def list_data_columns(self) -> list[str]:
        """Return the index of each column, or for a sparse matrix the one vector column."""
        return [MATRIX_COLUMN] if self._is_sparse else list(map(str, range(self._column_count)))

    def get_array(self, name: str) -> pa.Array:
        """Return the whole matrix for `MATRIX_COLUMN`, or else the column with the index `name`."""
        name = self._names_by_feature.get(name, name)
        return self._vectors if name == MATRIX_COLUMN else super().get_array(name)

    def check_projection(self, projection: Projection) -> None:
        """Raise InputError unless the matrix has the columns of `projection`."""
        self._bind_features(projection)
        super().check_projection(projection)

    def get_column_metadata(self, name: str) -> Mapping[str, Any]:
        """Return {}, since a matrix has no metadata."""
        return {}

    def select_column(self, name: str) -> Any:
        """Return a matrix with only the column `name`."""
        return self._restore_type(self._indexable_matrix[:, [self._find_column_index(name)]])

    @cached_property
    def _indexable_matrix(self) -> Any:
        return scipy.sparse.csc_array(self._matrix) if self._is_sparse else self._matrix

    @cached_property
    def _vectors(self) -> pa.Array:
        """The rows of the matrix. A contiguous float32 or float64 matrix is not copied."""
        if self._is_sparse:
            fields = convert_sparse_to_arrow(self._matrix)
            return pa.StructArray.from_arrays(list(fields.values()), list(fields))
        return to_list_array(convert_to_floats(self._matrix))

    def _bind_features(self, projection: Projection) -> None:
        """Give the matrix the names of the features of `projection`, if they are all of it."""
        names = [column.name for column in projection.columns]
        is_vector = bool(names) and projection.columns[0].kind == VECTOR
        if not is_vector and len(names) != self._column_count:
            self._check_width(projection)
            return
        new_names = [MATRIX_COLUMN] if is_vector else list(map(str, range(len(names))))
        if not is_vector and names == new_names:
            return
        if not is_vector and set(names) == set(new_names):  # `predict` would read them by position
            raise InputError(
                f"featuresCols lists all columns of the matrix in another order ({names}). "
                "Reorder the matrix instead, and set featuresCols='*'."
            )
        for role, name in (*projection.role_columns.items(), ("id", projection.id_column)):
            if name is not None and name.isdecimal():
                raise InputError(
                    f"All columns of the matrix are features, so column {name} cannot be the "
                    f"{role}. Pass a dense matrix that has both, and fit with featuresCols='*'."
                )
        self._names_by_feature = dict(zip(names, new_names, strict=True))
        self._fields.clear()

    def _check_width(self, projection: Projection) -> None:
        """Raise InputError if the columns of `projection` index a matrix of another width."""
        for column in projection.columns:
            if column.matrix_width not in (None, self._column_count):
                raise InputError(
                    f"The model was fitted on a matrix of {column.matrix_width:,} columns, which "
                    f"it reads by index, but this one has {self._column_count:,}. Pass the same "
                    "columns in the same order."
                )

    def _infer_field(self, name: str) -> FieldInfo:
        field = super()._infer_field(name)
        return field._replace(matrix_width=self._column_count) if name.isdecimal() else field

    def _find_column_index(self, name: str) -> int | None:
        if name in self._output_indices:
            return self._output_indices[name]
        if name.isascii() and name.isdecimal() and int(name) < self._column_count:
            return int(name)
        raise InputError(
            f"The matrix has no column '{name}'. Its {self._column_count:,} columns are named by "
            f"their index, from 0, and '{MATRIX_COLUMN}' is all of them as a vector."
        )

    def _convert_column(self, index: int) -> pa.Array:
        matrix = self._indexable_matrix
        values = matrix[:, [index]].toarray()[:, 0] if self._is_sparse else matrix[:, index]
        return convert_to_arrow(pd.Series(values, name=index))

    def _append_columns(
        self,
        is_kept: Bools | None,
        arrays: Mapping[str, pa.Array],
        metadata_by_column: Mapping[str, Any],
    ) -> Any:
        """Return the kept rows with `arrays` as floats, in a type that also holds the input."""
        for name, values in arrays.items():
            if not pa.types.is_primitive(values.type):
                raise InputError(
                    f"A matrix cannot hold the output column '{name}', of type {values.type}. "
                    "Unset nameCol and nearestCol, or pass a DataFrame."
                )
        matrix = self._matrix if is_kept is None else self._indexable_matrix[is_kept.nonzero()[0]]
        dtype = np.float32 if matrix.dtype == np.float32 else np.float64
        outputs = np.column_stack([to_float_array(values, dtype) for values in arrays.values()])
        if not self._is_sparse:
            inputs = matrix if _is_exact_as_floats(matrix) else _convert_to_objects(matrix)
            return self._restore_type(np.hstack([inputs, outputs]))
        inputs = scipy.sparse.csr_array(matrix)
        if not _is_exact_as_floats(inputs.data):
            raise InputError(
                "The sparse matrix has integers above 2**53, which a result of floats would round. "
                "Use predict, or convert the matrix to float64."
            )
        blocks = [inputs, scipy.sparse.csr_array(outputs)]
        return self._restore_type(scipy.sparse.hstack(blocks, format="csr"))

    def _take_rows(self, indices: Ints) -> Any:
        return self._restore_type(self._indexable_matrix[indices])

    def _restore_type(self, result: Any) -> Any:
        """Return `result` in the sparse format of the input, or masked if the input is."""
        if self._is_sparse:
            return type(self._input)(result)
        return np.ma.masked_where(pd.isna(result), result) if np.ma.isMA(self._input) else result


class StructuredArrayTable(InMemoryTable):
    """Reads a 1-D NumPy array with named fields. An output with nulls is of floats or objects."""

    def __init__(self, array: Any) -> None:
        super().__init__(list(array.dtype.names))
        self._array = array

    def get_column_metadata(self, name: str) -> Mapping[str, Any]:
        """Return {}, since an array has no metadata."""
        return {}

    def select_column(self, name: str) -> Any:
        """Return an array with only the field `name`."""
        return self._array[[name]]

    def _convert_column(self, index: int) -> pa.Array:
        name = self.column_names[index]
        values = self._array[name]
        if values.ndim == 2:
            return MatrixTable(values).get_array(MATRIX_COLUMN)
        return convert_to_arrow(pd.Series(values, name=name))

    def _append_columns(
        self,
        is_kept: Bools | None,
        arrays: Mapping[str, pa.Array],
        metadata_by_column: Mapping[str, Any],
    ) -> Any:
        """Return the kept rows with `arrays` as further fields."""
        rows = self._array if is_kept is None else self._array[is_kept]
        fields = {name: rows[name] for name in self.column_names}
        fields |= {name: values.to_numpy(zero_copy_only=False) for name, values in arrays.items()}
        dtype = [(name, values.dtype, values.shape[1:]) for name, values in fields.items()]
        result = (np.ma.empty if np.ma.isMA(rows) else np.empty)(len(rows), dtype)
        for name, values in fields.items():
            result[name] = values
        return result.view(np.recarray) if isinstance(rows, np.recarray) else result

    def _take_rows(self, indices: Ints) -> Any:
        return self._array[indices]


def convert_to_ndarray(matrix: Any) -> Any:
    """Return the dense `matrix` as a plain array, with NaN for any masked values."""
    array = np.asarray(matrix)
    if not (np.ma.isMA(matrix) and np.ma.is_masked(matrix)):
        return array
    is_exact = _is_exact_as_floats(matrix.compressed())
    values = array.astype(np.float64) if is_exact else _convert_to_objects(array)
    values[matrix.mask] = np.nan
    return values


def convert_to_floats(vectors: Any) -> Floats:
    """Return one vector or several as float64, with NaN for missing values. float32 is kept."""
    if isinstance(vectors, list) and np.ma.MaskedArray in map(type, vectors):
        vectors = np.ma.array(vectors)
    array: Floats = convert_to_ndarray(vectors)
    if array.dtype == object:
        array = np.where(pd.isna(array), np.nan, array)
    if array.dtype.kind not in "cmM":  # a cast would drop the imaginary part or the unit of time
        with suppress(TypeError, ValueError):
            return array if array.dtype == np.float32 else array.astype(np.float64, copy=False)
    raise InputError(
        f"The values, of type {array.dtype}, are not numbers. Convert them to real numbers or, to "
        "read each column by its own type, fit with featuresCols='*'."
    )


def _is_exact_as_floats(array: Any) -> bool:
    """Return whether `array` has only numbers that convert to floats without rounding."""
    if array.dtype.kind not in "iu":
        return array.dtype.kind in "bf"
    return max(-int(array.min(initial=0)), int(array.max(initial=0))) <= _MAX_EXACT_INTEGER


def _convert_to_objects(array: Any) -> Any:
    """Return a copy of `array` as objects. NumPy's cast turns nanosecond times into integers."""
    objects = pd.Series(array.ravel()).astype(object).to_numpy(copy=True)
    return objects.reshape(array.shape)


def convert_sparse_to_arrow(rows: Any) -> dict[str, pa.Array]:
    """Return the sparse matrix `rows` as the columns `values`, `indices` and `size`."""
    matrix = scipy.sparse.csr_array(rows, dtype=np.float64, copy=True)
    matrix.sum_duplicates()  # also sorts the indices
    return {
        "values": pa.LargeListArray.from_arrays(matrix.indptr, matrix.data),
        "indices": pa.LargeListArray.from_arrays(matrix.indptr, matrix.indices),
        "size": pa.array(np.full(matrix.shape[0], matrix.shape[1])),
    }
