"""Conversion between Arrow list columns and matrices, without a Python loop over the rows.

In a record batch, an array column is the list column `values`. A Vector column also has `indices`
and `size`, which are null in its dense rows.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import scipy

from sparkkm.core.kernels.arrays import Bools, Floats, Ints, Matrix


class VectorShape(NamedTuple):
    """The length of the vectors in a column, and whether they are stored as a CSR matrix."""

    feature_count: int
    is_sparse: bool


def get_vector_lengths(batch: pa.RecordBatch) -> Ints:
    """Return the number of features of each vector in `batch`, or -1 for a null vector."""
    values = batch["values"]
    vector_lengths: Ints = np.diff(values.offsets.to_numpy()).astype(np.int64)
    if count_sparse_rows(batch):
        sparse_sizes = batch["size"].fill_null(-1).to_numpy()
        vector_lengths = np.where(sparse_sizes >= 0, sparse_sizes, vector_lengths)
    if values.null_count:
        vector_lengths[values.is_null().to_numpy(zero_copy_only=False)] = -1
    return vector_lengths


def count_sparse_rows(batch: pa.RecordBatch) -> int:
    """Return the number of rows in `batch` that are sparse vectors."""
    if "size" not in batch.schema.names:
        return 0
    return int(batch.num_rows - batch["size"].null_count)


def read_vector_matrix(
    batch: pa.RecordBatch, is_readable: Bools, shape: VectorShape, keep_float32: bool = False
) -> Matrix:
    """Return the vectors in `batch` as a dense or CSR matrix, according to `shape`.

    A dense result may share its memory with `batch`, and so with the user's array. It must be
    copied before it is changed.

    Args:
        batch: The vector column.
        is_readable: The rows that are not null and have the length in `shape`. Others become zeros.
        shape: The number of features, and the storage of the result.
        keep_float32: Whether float32 values stay float32. Otherwise the result is float64.
    """
    is_all_readable = bool(is_readable.all())
    readable = batch if is_all_readable else batch.filter(pa.array(is_readable))
    flattened = readable["values"].flatten()
    dtype = np.float32 if keep_float32 and flattened.type == pa.float32() else np.float64
    if is_all_readable and not shape.is_sparse and not count_sparse_rows(batch):
        return _view_as_floats(flattened, dtype).reshape(-1, shape.feature_count)
    values = to_float_array(flattened, dtype)
    value_counts = np.zeros(batch.num_rows, np.int64)
    value_counts[is_readable] = pc.list_value_length(readable["values"]).to_numpy()
    row_starts = np.concatenate([[0], np.cumsum(value_counts)])
    feature_indices = np.arange(len(values)) - np.repeat(row_starts[:-1], value_counts)
    if count_sparse_rows(readable):
        is_sparse_row = readable["size"].is_valid().to_numpy(zero_copy_only=False)
        is_sparse_value = np.repeat(is_sparse_row, value_counts[is_readable])
        feature_indices[is_sparse_value] = readable["indices"].flatten().to_numpy()
    matrix = scipy.sparse.csr_array(
        (values, feature_indices, row_starts), (batch.num_rows, shape.feature_count)
    )
    if not shape.is_sparse:
        return matrix.toarray()
    matrix.eliminate_zeros()
    return matrix


def to_float_array(values: pa.Array, dtype: type = np.float64) -> Floats:
    """Return a writable NumPy copy of the Arrow array `values`, with NaN for null."""
    return np.array(values.to_numpy(zero_copy_only=False), dtype=dtype)


def _view_as_floats(values: pa.Array, dtype: type) -> Floats:
    """Return `to_float_array(values, dtype)`, without a copy if `values` already has that layout.

    A view of an immutable buffer would be read-only, for which Numba compiles each kernel again.
    """
    has_layout = values.type == pa.from_numpy_dtype(dtype) and not values.null_count
    if not (has_layout and len(values) and values.buffers()[1].is_mutable):
        return to_float_array(values, dtype)
    return np.frombuffer(values.buffers()[1], dtype, values.offset + len(values))[values.offset :]


def select_sparse_features(rows: Matrix, features: Ints) -> Matrix:
    """Return the sorted `features` of the CSR matrix `rows`, plus the norm of all other features.

    The result has shape (n, len(features) + 1). Centers are zero in the last feature, so Euclidean
    distances to them, and the norms of the rows, are preserved.
    """
    row_count = rows.shape[0]
    selected_count = len(features)
    if rows.shape[1] <= rows.nnz:  # one search for each feature is then cheaper
        positions = np.searchsorted(features, np.arange(rows.shape[1]))[rows.indices]
    else:
        positions = np.searchsorted(features, rows.indices)
    is_selected = np.append(features, -1)[positions] == rows.indices
    if is_selected.all():
        return scipy.sparse.csr_array(
            (rows.data, positions, rows.indptr), (row_count, selected_count + 1)
        )
    row_indices = np.repeat(np.arange(row_count), np.diff(rows.indptr))
    residual_norms = np.sqrt(
        np.bincount(row_indices[~is_selected], rows.data[~is_selected] ** 2, row_count)
    )
    selected = scipy.sparse.csr_array(
        (rows.data[is_selected], (row_indices[is_selected], positions[is_selected])),
        (row_count, selected_count),
    )
    return scipy.sparse.hstack(
        [selected, scipy.sparse.csr_array(residual_norms[:, None])], format="csr"
    )


def convert_vectors_to_arrow(vectors: Sequence[Any]) -> dict[str, pa.Array]:
    """Return Spark Vectors, arrays, lists or None as the columns `values`, `indices`, `size`."""
    sparse_vectors = [vector if hasattr(vector, "indices") else None for vector in vectors]
    values = [getattr(vector, "values", vector) for vector in vectors]
    indices = [getattr(vector, "indices", None) for vector in sparse_vectors]
    sizes = [getattr(vector, "size", None) for vector in sparse_vectors]
    return {
        "values": pa.array(values, pa.list_(pa.float64()), from_pandas=True),
        "indices": pa.array(indices, pa.list_(pa.int32())),
        "size": pa.array(sizes, pa.int32()),
    }


def to_list_array(matrix: Floats) -> pa.Array:
    """Return the dense `matrix` as an Arrow array with one list for each row."""
    row_starts = np.arange(len(matrix) + 1, dtype=np.int64) * matrix.shape[1]
    return pa.LargeListArray.from_arrays(row_starts, matrix.ravel())
