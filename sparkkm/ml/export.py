"""Export of a model to MLlib and to SQL."""

import warnings

import numpy as np
from pyspark.ml import clustering
from pyspark.sql import SparkSession

from sparkkm.core.model import FittedModel
from sparkkm.errors import InputError
from sparkkm.params import SQL_DIALECTS, ParamDefinition, parse_string
from sparkkm.spark.sessions import is_spark_connect

_SQL_DIALECT = ParamDefinition("dialect", parse_string, None, "the SQL dialect", SQL_DIALECTS)
_SQL_TABLE = ParamDefinition("table", parse_string, None, "the table to select from")


def check_exportable(model: FittedModel, target: str) -> None:
    """Raise InputError if `model` has a distanceTable, which the format `target` cannot hold."""
    if model.state.locations is not None:
        raise InputError(
            f"A model with distanceTable cannot be exported to {target}, since it has distances "
            "only for the ids of that table. Use transform, or `sparkkm predict`."
        )


def convert_to_mllib(model: FittedModel, uid: str) -> clustering.KMeansModel:
    """Return an MLlib KMeansModel named `uid` that has the same predictions as `model`."""
    check_exportable(model, "MLlib")
    _check_mllib_support(model)
    distance_name = model.state.pipeline.measure.name
    centers = model.state.original_centers
    if distance_name == "cosine":  # MLlib expects unit vectors, and a medoid has its row's norm
        centers = centers / np.linalg.norm(centers, axis=1, keepdims=True)
    spark = SparkSession.builder.getOrCreate()
    if is_spark_connect(spark):
        raise InputError("toMLlib needs a classic Spark session, and not Spark Connect.")
    from sparkkm.spark import private  # a Connect client cannot import it

    java_model = private.create_mllib_kmeans_model(spark, uid, centers, distance_name)
    mllib_model = clustering.KMeansModel(java_model)
    mllib_model._resetUid(uid)
    # MLlib's Param k must be at least 2.
    mllib_model._set(k=max(len(centers), 2), distanceMeasure=distance_name)
    mllib_model.setFeaturesCol(model.pipeline.schema.columns[0].name)
    mllib_model.setPredictionCol(model.config.output.columns_by_param["predictionCol"] or "")
    mllib_model._transfer_params_to_java()
    return mllib_model


def _check_mllib_support(model: FittedModel) -> None:
    """Raise InputError if `model` uses a feature that MLlib's KMeansModel does not have."""
    state = model.state
    pipeline = state.pipeline
    distance_name = pipeline.measure.name
    imputes = model.config.input.handle_invalid == "impute"
    has_consecutive_ids = np.array_equal(state.cluster_ids, np.arange(len(state.cluster_ids)))
    unsupported_features = {
        "the tree of a bisecting model": state.tree is not None,
        f"the {distance_name} distance": distance_name not in ("euclidean", "cosine"),
        "raw columns (assemble them into a vector, and fit on that)": not pipeline.schema.is_vector,
        "scaling (scale the vector in an earlier Pipeline stage)": pipeline.scaler is not None,
        "missing values": imputes or bool(pipeline.schema.columns[0].missing_values),
        "size or capacity constraints": state.constraints is not None,
        "non-consecutive cluster ids, which a refit can produce": not has_consecutive_ids,
    }
    for feature, is_used in unsupported_features.items():
        if is_used:
            raise InputError(f"MLlib's KMeansModel cannot express {feature}.")


def convert_to_sql(model: FittedModel, table: str, dialect: str, prices_only: bool) -> str:
    """Return a SELECT statement in `dialect` that appends the model's output columns to `table`.

    Raises:
        InputError: If the model has assignment overrides, unless `prices_only` ignores them.
    """
    from sparkkm.sql.statement import build_select_statement  # defers the import of sqlglot

    check_exportable(model, "SQL")
    dialect = _SQL_DIALECT.validate_value(dialect)
    table = _SQL_TABLE.validate_value(table)
    constraints = model.state.constraints
    if constraints and constraints.overridden_row_count and not prices_only:
        raise InputError(
            "SQL cannot express this model exactly: to satisfy the constraints, the fit assigned "
            f"{constraints.overridden_row_count:,} rows by a hash of their values, and not by the "
            "prices. Take those rows' clusters from transform. To score new rows, set pricesOnly "
            "(--prices-only)."
        )
    output_columns = model.output_columns
    if output_columns.pop("nearest", None):
        warnings.warn("SQL has no nearestCol, so the query omits it.", stacklevel=3)
    weight_and_demand_columns = model.weight_and_demand_columns
    predictor = model.create_predictor(has_weight_and_demand=bool(weight_and_demand_columns))
    drop_invalid = model.config.input.handle_invalid == "skip"
    return build_select_statement(
        predictor, table, dialect, output_columns, weight_and_demand_columns, drop_invalid
    )
