"""Validates `X` and `sample_weight` as scikit-learn does, and presents them as a table."""

import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import scipy
from sklearn.utils import check_array, validation

from sparkkm.core.data.adapters import find_named_table, has_column_names
from sparkkm.core.data.arrow_table import ArrowTable
from sparkkm.core.data.in_memory import InMemoryTable
from sparkkm.core.data.matrix import MatrixTable, convert_to_ndarray
from sparkkm.core.data.pandas import PandasTable
from sparkkm.core.data.polars import LazyPolarsTable
from sparkkm.core.data.wildcard import ROLE_PARAMS, list_wildcard_features
from sparkkm.core.preprocessing.columns import NUMBER
from sparkkm.errors import InputError
from sparkkm.params import ALL_COLUMNS

# The columns under which the core reads `sample_weight`, and the index of each row.
WEIGHT_COLUMN = "<sample_weight>"
ROW_INDEX_COLUMN = "<row index>"
# With any of these, a matrix is read as separate columns instead of as vectors.
_COLUMN_PARAMS = ("featuresCols", "categoryCols", "categoryOrders", "featureWeights", *ROLE_PARAMS)
_CATEGORICAL_DISTANCES = ("hamming", "gower")
# scikit-learn 1.6 renamed this parameter. The core checks the values, by handle_invalid.
_IS_RENAMED = "ensure_all_finite" in inspect.signature(check_array).parameters
_SKIP_FINITE_CHECK = {"ensure_all_finite" if _IS_RENAMED else "force_all_finite": False}


class InputRows(NamedTuple):
    """The rows that a method of an estimator was given. `matrix` is that of a `MatrixTable`."""

    table: InMemoryTable
    row_count: int
    matrix: Any = None

    def attach_weights(self, sample_weight: Any) -> None:
        """Add `sample_weight`, one number or one for each row, as `WEIGHT_COLUMN`."""
        weights = np.asarray(sample_weight, np.float64)
        if weights.shape not in ((), (self.row_count,)):
            raise InputError(
                f"sample_weight must have the shape ({self.row_count},), not {weights.shape}."
            )
        if not weights.any():
            raise InputError("sample_weight is zero in every row. Give some rows a weight.")
        self.table.add_array(WEIGHT_COLUMN, pa.array(np.full(self.row_count, weights)))


def read_rows(estimator: Any, X: Any, params: Mapping[str, Any], is_fit: bool) -> InputRows:
    """Return the rows of `X`. A fit records its columns in `estimator`, and other calls check them.

    Columns are read by name if both `X` and the fit's input have names, and otherwise by position.
    """
    table = find_named_table(X) if has_column_names(X) else None
    if isinstance(table, LazyPolarsTable):  # scikit-learn cannot validate it
        return read_rows(estimator, X.collect(), params, is_fit)
    if isinstance(table, ArrowTable):
        X = table.select_data_columns()
        table = ArrowTable(X)
    is_table = table is not None
    data = X if is_table else _convert_to_matrix(estimator, X, params)
    _check_columns(estimator, data, is_fit)
    names = getattr(estimator, "feature_names_in_", None)
    matrix = None
    if isinstance(X, pd.DataFrame) and _needs_column_types(X, params, is_fit):
        table = PandasTable(X.set_axis(range(X.shape[1]) if names is None else names, axis=1))
    elif table is None or names is None or table.column_names != names.tolist():
        matrix = _convert_to_matrix(estimator, X, params) if is_table else data
        table = MatrixTable(matrix) if names is None else _name_columns(matrix, names)
    row_count = data.shape[0]
    if params.get("idCol") == ROW_INDEX_COLUMN:
        table.add_array(ROW_INDEX_COLUMN, pa.array(np.arange(row_count)))
    return InputRows(table, row_count, matrix if isinstance(table, MatrixTable) else None)


def resolve_features(table: InMemoryTable, params: dict[str, Any]) -> dict[str, Any]:
    """Return `params` with the names of the feature columns, unless a matrix is read as vectors."""
    if isinstance(table, MatrixTable) and not _needs_separate_columns(params):
        return params
    names = params.get("featuresCols", ALL_COLUMNS)
    if names == ALL_COLUMNS:
        names = list_wildcard_features(table, params)
    params = params | {"featuresCols": names}
    if "categoryCols" in params or any(table.get_field(name).kind != NUMBER for name in names):
        return params
    # As in scikit-learn, a table of numbers is clustered like their matrix, whatever their units.
    return {"scaling": "none"} | params


def _needs_separate_columns(params: Mapping[str, Any]) -> bool:
    """Return whether `params` name columns, or select a distance that also compares text."""
    has_column_params = any(
        params.get(name) not in (None, ROW_INDEX_COLUMN) for name in _COLUMN_PARAMS
    )
    return has_column_params or params.get("distanceMeasure") in _CATEGORICAL_DISTANCES


def _needs_column_types(frame: pd.DataFrame, params: Mapping[str, Any], is_fit: bool) -> bool:
    """Return whether `frame` has to be read by column, even if its labels are not names."""
    if _needs_separate_columns(params):
        return True
    return is_fit and not all(map(pd.api.types.is_numeric_dtype, frame.dtypes))


def _convert_to_matrix(estimator: Any, X: Any, params: Mapping[str, Any]) -> Any:
    """Return `X` as a 2-D array or a CSR matrix: of floats, unless its columns may have text."""
    dtype = None if _needs_separate_columns(params) else [np.float64, np.float32]
    if np.ma.isMA(X):
        X = convert_to_ndarray(X)
    elif dtype is None and isinstance(X, list | tuple):
        X = np.array(X, object)  # NumPy would convert the numbers beside any text to text
    return check_array(
        X, "csr", dtype=dtype, estimator=estimator, input_name="X", **_SKIP_FINITE_CHECK
    )


def _name_columns(matrix: Any, names: Any) -> PandasTable:
    dense = matrix.toarray() if scipy.sparse.issparse(matrix) else matrix
    return PandasTable(pd.DataFrame(dense, columns=names))


def _check_columns(estimator: Any, data: Any, is_fit: bool) -> None:
    """Set `n_features_in_` and `feature_names_in_`, or check `data` against them."""
    if hasattr(validation, "validate_data"):  # scikit-learn 1.6
        validation.validate_data(estimator, data, reset=is_fit, skip_check_array=True)
    else:
        estimator._validate_data(data, reset=is_fit, cast_to_ndarray=False)
