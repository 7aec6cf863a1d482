"""Selects the adapter for a table that Spark does not hold."""

import sys
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
import scipy

from sparkkm.core.data.arrow_table import ArrowTable
from sparkkm.core.data.in_memory import InMemoryTable
from sparkkm.core.data.matrix import MatrixTable, StructuredArrayTable
from sparkkm.core.data.pandas import PandasTable
from sparkkm.core.data.polars import LazyPolarsTable, PolarsTable
from sparkkm.core.data.table import is_pandas_on_spark, is_spark_dataframe

LocalTable: TypeAlias = InMemoryTable | LazyPolarsTable


def create_local_table(dataset: Any, output_names: Sequence[str] = ()) -> LocalTable:
    """Wrap a pandas, polars or Arrow table, or a matrix. An adapter is returned as it is.

    `output_names` name the last columns of a matrix that `transform` returned.
    """
    if (table := find_named_table(dataset)) is not None:
        return table
    if isinstance(dataset, np.ndarray) or scipy.sparse.issparse(dataset):
        return MatrixTable(dataset, output_names)
    raise TypeError(
        "The rows must be a Spark, pandas, polars or Arrow table, or a NumPy or SciPy matrix, not "
        f"a {type(dataset).__module__}.{type(dataset).__name__}. Convert it, for example by "
        "pandas.DataFrame, pyarrow.table or numpy.array."
    )


def find_named_table(dataset: Any) -> LocalTable | None:
    """Return the adapter for `dataset` if it is a local table with column names, or else None.

    Any other table with the Arrow stream protocol, such as DuckDB's, is read as an Arrow table.
    """
    if isinstance(dataset, pd.DataFrame):
        return PandasTable(dataset)
    if isinstance(dataset, pa.Table | pa.RecordBatch):
        return ArrowTable(dataset)
    if isinstance(dataset, np.ndarray):
        is_structured = dataset.dtype.names and dataset.ndim == 1
        return StructuredArrayTable(dataset) if is_structured else None
    if isinstance(dataset, LocalTable):
        return dataset
    if polars := sys.modules.get("polars"):
        if isinstance(dataset, polars.DataFrame):
            return PolarsTable(dataset)
        if isinstance(dataset, polars.LazyFrame):
            return LazyPolarsTable(dataset)
    is_stream = has_column_names(dataset) and hasattr(dataset, "__arrow_c_stream__")
    is_distributed = is_spark_dataframe(dataset) or is_pandas_on_spark(dataset)
    return ArrowTable(pa.table(dataset)) if is_stream and not is_distributed else None


def has_column_names(value: Any) -> bool:
    """Return whether `value` is a table of any library, by the attributes of its class."""
    return hasattr(type(value), "columns") or hasattr(type(value), "column_names")
