"""The `TableAdapter` of a Spark DataFrame, and the lookup of its columns by name."""

import secrets
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

from pyspark.errors import AnalysisException
from pyspark.ml.linalg import VectorUDT
from pyspark.mllib.linalg import VectorUDT as RddApiVectorUDT
from pyspark.sql import Column as SparkColumn
from pyspark.sql import DataFrame, Window
from pyspark.sql import functions as F
from pyspark.sql import types as T

from sparkkm.core.data.prediction import Predictor
from sparkkm.core.data.table import (
    DataFrameAdapter,
    FieldInfo,
    Projection,
    create_missing_column_error,
    resolve_column_name,
)
from sparkkm.core.engine.source import BatchSource
from sparkkm.core.preprocessing.columns import CATEGORY, NUMBER, TIME, VECTOR, Column
from sparkkm.errors import InputError
from sparkkm.spark.sources import open_source
from sparkkm.spark.udf import append_prediction_columns

VECTOR_TYPES = (VectorUDT, RddApiVectorUDT)
_SCALAR_TYPES_BY_KIND = {
    NUMBER: (T.NumericType, T.BooleanType, T.DayTimeIntervalType),
    TIME: (T.DateType, T.TimestampType, T.TimestampNTZType),
    CATEGORY: (T.StringType, T.CharType, T.VarcharType),
}
_TIMEZONE_NAIVE_TYPES = (T.DateType, T.TimestampNTZType)


class SparkTableAdapter(DataFrameAdapter):
    """Adapts a DataFrame of a classic or a Spark Connect session."""

    def __init__(self, frame: DataFrame) -> None:
        self._frame = frame
        self.column_names = frame.schema.names

    def get_field(self, name: str) -> FieldInfo:
        """Return the type of the column or struct field `name`, or raise InputError."""
        data_type = _get_data_type(self._frame, name)
        time_zone = None
        if isinstance(data_type, T.TimestampType):
            time_zone = self._frame.sparkSession.conf.get("spark.sql.session.timeZone")
        return FieldInfo(
            _get_feature_kind(data_type),
            data_type.simpleString(),
            is_timezone_naive=isinstance(data_type, _TIMEZONE_NAIVE_TYPES),
            time_zone=time_zone,
        )

    def open_source(
        self, projection: Projection, storage_level: str
    ) -> AbstractContextManager[BatchSource]:
        """Return a context in which the columns of `projection` are cached at `storage_level`."""
        if self._frame.isStreaming:
            raise InputError(
                "The input is a streaming DataFrame, but this operation needs all rows. Use a "
                "batch DataFrame."
            )
        columns = self._project_columns(projection)
        projected = self._frame.select(*(column.alias(alias) for alias, column in columns.items()))
        return open_source(projected, storage_level)

    def append_predictions(
        self,
        projection: Projection,
        predictor: Predictor,
        output_columns: dict[str, str],
        drop_invalid: bool,
        metadata: dict[str, Any],
    ) -> Any:
        """Return the DataFrame with a UDF's column for each field in `output_columns`."""
        inputs = self._project_columns(projection)
        if projection.id_column and self._can_cast_id_to_string(projection.id_column, predictor):
            inputs["id"] = inputs["id"].cast("string")  # every kind of UDF preserves a string
        append_columns: Callable[..., DataFrame] = append_prediction_columns
        if not isinstance(predictor, Predictor):
            from sparkkm.spark import grouped  # only a model of groups needs its modules

            append_columns = grouped.append_grouped_predictions
        scored = append_columns(
            self._frame, inputs, predictor, output_columns, metadata, drop_invalid
        )
        if not drop_invalid:
            return scored
        return scored.where(get_exact_column(output_columns["cluster"]).isNotNull())

    def select_nearest_rows(
        self, cluster_column: str, distance_column: str, count: int, id_column: str | None
    ) -> Any:
        """Return the `count` nearest rows of each cluster, ordered by cluster, distance and id."""
        cluster = get_exact_column(cluster_column)
        sort_keys = [get_exact_column(distance_column)]
        if id_column:
            sort_keys.append(find_column(self._frame, id_column))
        rank_name = f"rank_{secrets.token_hex(4)}"
        rank = F.row_number().over(Window.partitionBy(cluster).orderBy(*sort_keys))
        ranked = self._frame.where(cluster.isNotNull()).withColumn(rank_name, rank)
        return ranked.where(F.col(rank_name) <= count).orderBy(cluster, rank_name).drop(rank_name)

    def get_column_metadata(self, name: str) -> Mapping[str, Any]:
        """Return the schema's metadata of the column `name`, or {} if there is no such column."""
        return self._frame.schema[name].metadata if name in self.column_names else {}

    def _can_cast_id_to_string(self, id_column: str, predictor: Predictor) -> bool:
        """Return False if `predictor` hashes ids that Spark formats otherwise than the fit did."""
        hashes_id = predictor.attribute_reader and predictor.attribute_reader.uses_id
        return not hashes_id or isinstance(_get_data_type(self._frame, id_column), T.IntegralType)

    def _project_columns(self, projection: Projection) -> dict[str, SparkColumn]:
        """Return the expression for each column that a batch of `projection` has, by alias."""
        frame = self._frame
        columns: dict[str, SparkColumn] = {}
        for alias, column in projection.get_columns_by_alias().items():
            columns |= _project_feature(frame, alias, column)
        for role, name in projection.role_columns.items():
            columns[role] = _cast_to_double(find_column(frame, name), _get_data_type(frame, name))
        if projection.id_column:
            columns["id"] = find_column(frame, projection.id_column)
        return columns


class PandasOnSparkTableAdapter(SparkTableAdapter):
    """Adapts a pandas-on-Spark DataFrame. Its index is carried in hidden columns and restored."""

    def __init__(self, frame: Any) -> None:
        self._index_names = frame.index.names
        self._index_columns = [f"index_{secrets.token_hex(4)}" for _ in self._index_names]
        super().__init__(frame.to_spark(index_col=self._index_columns))
        self.column_names = self.column_names[len(self._index_columns) :]

    def append_predictions(self, *arguments: Any, **keywords: Any) -> Any:
        """Return the scored rows as a pandas-on-Spark DataFrame with the original index."""
        return self._restore_index(super().append_predictions(*arguments, **keywords))

    def select_nearest_rows(self, *arguments: Any, **keywords: Any) -> Any:
        """Return the nearest rows as a pandas-on-Spark DataFrame with the original index."""
        return self._restore_index(super().select_nearest_rows(*arguments, **keywords))

    def _restore_index(self, frame: DataFrame) -> Any:
        indexed = frame.pandas_api(self._index_columns)
        indexed.index.names = self._index_names
        return indexed


def get_exact_column(name: str) -> SparkColumn:
    """Return the top-level column `name`, whose dots and backquotes have no special meaning."""
    return F.col(quote_identifier(name))


def quote_identifier(name: str) -> str:
    """Return `name` in backquotes, as one Spark SQL identifier."""
    return "`" + name.replace("`", "``") + "`"


def find_column(frame: DataFrame, name: str) -> SparkColumn:
    """Return the top-level column `name` in any letter case, or else that field of a struct."""
    resolved_name = resolve_column_name(frame.schema.names, name)
    return F.col(name) if resolved_name is None else get_exact_column(resolved_name)


def _project_feature(frame: DataFrame, alias: str, column: Column) -> dict[str, SparkColumn]:
    """Return the expressions that read the feature `column`, by their names in a batch."""
    values = find_column(frame, column.name)
    data_type = _get_data_type(frame, column.name)
    if isinstance(data_type, VECTOR_TYPES):  # as separate fields, so that sparse rows stay sparse
        return {field: F.unwrap_udt(values)[field] for field in ("values", "indices", "size")}
    if isinstance(data_type, T.ArrayType):
        is_float = isinstance(data_type.elementType, T.FloatType | T.DoubleType)
        return {"values": values if is_float else values.cast("array<double>")}
    if column.kind == NUMBER:
        return {alias: _cast_to_double(values, data_type)}
    if column.is_timezone_naive and isinstance(data_type, T.TimestampType):
        return {alias: values.cast("timestamp_ntz")}
    return {alias: values}


def _cast_to_double(values: SparkColumn, data_type: T.DataType) -> SparkColumn:
    """Cast `values` of `data_type` to double. An interval becomes seconds."""
    if isinstance(data_type, T.DoubleType):  # a session's first cast loads Spark's SQL parser
        return values
    if isinstance(data_type, T.DayTimeIntervalType):
        values = values.cast(T.DayTimeIntervalType()).cast("decimal(20, 6)")
    return values.cast("double")


def _get_data_type(frame: DataFrame, name: str) -> T.DataType:
    """Return the type of the column that `find_column` finds, or raise InputError."""
    names = frame.schema.names
    if (resolved_name := resolve_column_name(names, name)) is not None:
        return frame.schema[names.index(resolved_name)].dataType
    try:
        [field] = frame.select(name).schema
    except (AnalysisException, ValueError):
        raise create_missing_column_error(names, name) from None
    return field.dataType


def _get_feature_kind(data_type: T.DataType) -> str | None:
    """Return the kind of feature that `data_type` holds, or None if it cannot be a feature."""
    if isinstance(data_type, VECTOR_TYPES):
        return VECTOR
    if isinstance(data_type, T.ArrayType):
        return VECTOR if isinstance(data_type.elementType, T.NumericType) else None
    kinds = (kind for kind, types in _SCALAR_TYPES_BY_KIND.items() if isinstance(data_type, types))
    return next(kinds, None)
