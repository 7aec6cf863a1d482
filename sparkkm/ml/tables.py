"""The types of table that the estimators and models accept, and their adapters."""

from collections.abc import Sequence
from typing import Any, TypeAlias, TypeVar

from sparkkm.core.data.adapters import create_local_table
from sparkkm.core.data.table import (
    DataFrameAdapter,
    TableAdapter,
    is_pandas_on_spark,
    is_spark_dataframe,
)
from sparkkm.spark.table_adapter import PandasOnSparkTableAdapter, SparkTableAdapter

# A Spark, pandas, pandas-on-Spark, polars or Arrow table, or a NumPy or SciPy matrix. It is not a
# union, since several of those packages are optional or have no type annotations.
AnyDataFrame: TypeAlias = Any
# `transform` returns the same type of table that it receives.
DataFrameT = TypeVar("DataFrameT")


def create_table_adapter(dataset: Any) -> TableAdapter:
    """Wrap a table as `create_dataframe_adapter` does. An adapter is returned as it is."""
    return dataset if isinstance(dataset, TableAdapter) else create_dataframe_adapter(dataset)


def create_dataframe_adapter(dataset: Any, output_names: Sequence[str] = ()) -> DataFrameAdapter:
    """Wrap any table or matrix. `output_names` name the columns that `transform` gave a matrix."""
    if is_pandas_on_spark(dataset):
        return PandasOnSparkTableAdapter(dataset)
    if is_spark_dataframe(dataset):
        return SparkTableAdapter(dataset)
    return create_local_table(dataset, output_names)
