"""The UDF that appends predictions to a DataFrame. Only the features pass through Python."""

import secrets
from collections.abc import Callable, Iterator
from typing import Any

import pyarrow as pa
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T
from pyspark.sql.functions import pandas_udf  # type: ignore[attr-defined]

from sparkkm.core.data.prediction import Predictor
from sparkkm.spark.bootstrap import create_executor_proxy
from sparkkm.spark.pickling import dump_pickle
from sparkkm.spark.schemas import convert_to_arrow_schema
from sparkkm.spark.udf_worker import predict_arrays, predict_series

# Spark converts these structs faster if it knows that they hold no null.
_CLUSTER_AND_DISTANCE = (
    T.StructType().add("cluster", T.IntegerType(), False).add("distance", T.DoubleType(), False)
)
# The type of each field that a `Predictor` returns. "unseen" lists column indices.
_FIELD_TYPES = {
    "cluster": T.IntegerType(),
    "distance": T.DoubleType(),
    "outlier": T.BooleanType(),
    "name": T.StringType(),
    "nearest": T.ArrayType(_CLUSTER_AND_DISTANCE, containsNull=False),
    "membership": T.DoubleType(),
    "anomaly_score": T.DoubleType(),
    "unseen": T.ArrayType(T.IntegerType()),
}
# Fewer doubles than this are passed faster as separate arguments than as an array.
_MIN_PACKED_COLUMNS = 3


def append_prediction_columns(
    frame: DataFrame,
    inputs: dict[str, Column],
    predictor: Predictor,
    output_columns: dict[str, str],
    metadata: dict[str, Any],
    will_be_filtered: bool,
) -> DataFrame:
    """Return `frame` with a column for each requested field of `predictor`.

    Args:
        frame: The rows to score.
        inputs: The expressions on `frame` that `predictor` reads, by their names in its batches.
        predictor: Scores each Arrow batch on the executors.
        output_columns: The column name for each requested field. The first field is "cluster".
        metadata: The metadata of the cluster column.
        will_be_filtered: Whether the caller filters the result by the cluster column.
    """
    fields = list(output_columns)
    # Spark has Arrow UDFs from version 4.1.
    create_udf = _create_arrow_udf if hasattr(F, "arrow_udf") else _create_pandas_udf
    udf, arguments = create_udf(frame, inputs, dump_pickle(predictor), fields)
    if will_be_filtered:  # otherwise Spark copies the UDF into the filter, and scores rows twice
        udf = udf.asNondeterministic()
    temporary_name = f"scored_{secrets.token_hex(4)}"
    scores = F.col(temporary_name)
    cluster = scores["cluster"] if len(fields) > 1 else scores
    outputs = [
        cluster.alias(output_columns["cluster"], metadata=metadata),
        *(scores[field].alias(output_columns[field]) for field in fields[1:]),
    ]
    scored = _force_row_input(frame).withColumn(temporary_name, udf(*arguments))
    return scored.select("*", *outputs).drop(temporary_name)


def _force_row_input(frame: DataFrame) -> DataFrame:
    """Return `frame` behind a filter that is always true but that Spark cannot optimize away.

    Without it Spark 4.3 passes a file's column batches directly to the UDF, on a path that is
    slower and fails if they hold a Vector. The filter names no column, so nothing is computed
    twice, and later filters are still pushed down to the source.
    """
    return frame.where(F.forall(F.array(F.lit(True)), lambda element: element))


def _create_arrow_udf(
    frame: DataFrame, inputs: dict[str, Column], pickled_predictor: bytes, fields: list[str]
) -> tuple[Any, list[Column]]:
    """Return an Arrow UDF that computes `fields`, and the arguments that pass `inputs` to it.

    Spark has a cost for each argument of each row, so several doubles are passed as one array.
    """
    schema = _get_input_schema(frame, inputs)
    packed_names = [field.name for field in schema if isinstance(field.dataType, T.DoubleType)]
    if len(packed_names) < _MIN_PACKED_COLUMNS:
        packed_names = []
    names = list(inputs)
    arguments = [inputs[name] for name in names if name not in packed_names]
    if packed_names:
        arguments.append(F.array(*(inputs[name] for name in packed_names)))
    predict = create_executor_proxy(predict_arrays)
    function = _create_iterator_function(
        lambda batches: predict(pickled_predictor, names, packed_names, fields, batches),
        input_type=pa.Array,
        output_type=pa.Array,
    )
    arrow_udf: Any = F.arrow_udf  # type: ignore[attr-defined, unused-ignore]
    return arrow_udf(function, _get_return_type(fields)), arguments


def _create_pandas_udf(
    frame: DataFrame, inputs: dict[str, Column], pickled_predictor: bytes, fields: list[str]
) -> tuple[Any, list[Column]]:
    """Return a pandas UDF that computes `fields`, and the arguments that pass `inputs` to it."""
    import pandas as pd

    schema = _get_input_schema(frame, inputs)
    arrow_schema = convert_to_arrow_schema(frame.sparkSession, schema)
    serialized_schema = arrow_schema.serialize().to_pybytes()
    predict = create_executor_proxy(predict_series)
    function = _create_iterator_function(
        lambda batches: predict(pickled_predictor, serialized_schema, fields, batches),
        input_type=pd.Series,
        output_type=pd.DataFrame if len(fields) > 1 else pd.Series,
    )
    arguments = [_convert_instant_to_utc(inputs[field.name], field.dataType) for field in schema]
    return pandas_udf(function, _get_return_type(fields)), arguments


def _get_input_schema(frame: DataFrame, inputs: dict[str, Column]) -> T.StructType:
    return frame.select(*inputs.values()).toDF(*inputs).schema


def _get_return_type(fields: list[str]) -> T.DataType:
    """Return a struct of `fields`, or the type of the cluster if that is the only field."""
    if len(fields) == 1:
        return _FIELD_TYPES["cluster"]
    return T.StructType([T.StructField(field, _FIELD_TYPES[field]) for field in fields])


def _convert_instant_to_utc(column: Column, data_type: T.DataType) -> Column:
    """Return a `column` of TimestampType as a zoneless time in UTC, and any other unchanged.

    A pandas UDF would otherwise receive it as a zoneless time in the session's time zone.
    """
    if not isinstance(data_type, T.TimestampType):
        return column
    epoch = F.expr("TIMESTAMP_NTZ '1970-01-01 00:00:00'")
    microsecond = F.expr("INTERVAL '0.000001' SECOND")
    return epoch + microsecond * F.unix_micros(column)


def _create_iterator_function(
    predict: Callable[[Any], Any], input_type: Any, output_type: Any
) -> Any:
    """Return `predict` with the annotations from which Spark infers an iterator UDF."""

    def sparkkm_clusters(batches: Any) -> Any:
        """Score an iterator of batches on an executor. Query plans show this function's name."""
        return predict(batches)

    sparkkm_clusters.__annotations__ = {
        "batches": Iterator[input_type],
        "return": Iterator[output_type],
    }
    return sparkkm_clusters
