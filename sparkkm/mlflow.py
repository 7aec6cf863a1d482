"""Logging of a model to MLflow, as a pyfunc model that can be served without Java.

This needs the extra `sparkkm[mlflow]`.
"""

import io
import os
import re
import tempfile
import warnings
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime, tzinfo
from importlib import import_module
from numbers import Number
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from dateutil import tz
from pyspark import TaskContext

from sparkkm.core.data.table import TableAdapter, resolve_column_name
from sparkkm.core.distances.measures import CentroidMeasure
from sparkkm.core.model import FittedModel
from sparkkm.core.persistence.store import ArrowStore
from sparkkm.core.preprocessing.columns import CATEGORY, TIME, VECTOR, Column
from sparkkm.core.preprocessing.times import parse_time_zone
from sparkkm.errors import InputError
from sparkkm.ml.export import check_exportable
from sparkkm.ml.loading import load_from_store
from sparkkm.ml.model import ClusteringModel
from sparkkm.ml.params import require_type
from sparkkm.ml.saving import save_to_store
from sparkkm.ml.tables import AnyDataFrame, create_table_adapter

try:
    import mlflow
    from mlflow.exceptions import MlflowException
    from mlflow.models import ModelSignature
    from mlflow.models.model import ModelInfo
    from mlflow.types import ColSpec, Schema
    from mlflow.types.schema import AnyType, Array, DataType, Object, Property
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("sparkkm.mlflow needs MLflow: pip install mlflow") from error

# The packages that scoring imports. pyspark supplies the base classes, and starts no JVM.
_REQUIRED_PACKAGES = ("numpy", "scipy", "numba", "pyarrow", "pandas", "threadpoolctl", "pyspark")
_OUTPUT_TYPES: dict[str, Any] = {
    "cluster": DataType.integer,
    "distance": DataType.double,
    "outlier": DataType.boolean,
    "name": DataType.string,
    "nearest": Array(
        Object([Property("cluster", DataType.integer), Property("distance", DataType.double)])
    ),
    "membership": DataType.double,
    "anomaly_score": DataType.double,
}
# What `format_category` returns for a number, a boolean, a date or a time.
_NON_TEXT_CATEGORY = re.compile(
    r"-?(0|[1-9]\d*)(\.\d*[1-9])?|-?inf|true|false|\d{4}-\d\d-\d\d( \d\d:\d\d:\d\d(\.\d+)?)?"
)
# MLflow's limit on the length of a parameter value.
_MAX_PARAM_LENGTH = 6000
# This environment variable is set in the process of MLflow's scoring server.
_SERVER_VARIABLE = "__pyfunc_model_path__"


def log_model(
    model: ClusteringModel, name: str, dataset: "AnyDataFrame | None" = None, **options: Any
) -> ModelInfo:
    """Log `model` as an MLflow pyfunc model, with its signature, requirements, Params and scores.

    Text is declared as a string, so "01234" keeps its zero in a CSV request. MLflow reads "NA" in
    CSV as null, so a model with such a category causes a warning, and its server rejects a request
    in which it could be imputed. Under constraints, a request without the fit's id is assigned by
    the prices alone.

    Args:
        model: A sparkkm model with a built-in distance measure.
        name: The name of the logged model.
        dataset: The rows that `evaluate` scores (default: the training rows). A loaded model has
            no training rows, so without `dataset` only its cost is logged.
        **options: Passed to `mlflow.pyfunc.log_model`, for example `registered_model_name`.
    """
    require_type(model, ClusteringModel, "log_model takes a sparkkm model")
    check_exportable(model.core, "MLflow")
    measure = model.state.pipeline.measure
    if not isinstance(measure, CentroidMeasure):
        raise InputError(
            f"The distance '{measure.name}' exists only in this process, so the model could not "
            "be served. Use a built-in distance."
        )
    core = model.core
    core.create_predictor()  # an output column that is unavailable fails now, not in a request
    _warn_about_csv_nulls(core)
    table = _find_training_table(model) if dataset is None else create_table_adapter(dataset)
    scores = {"cost": core.state.stats.total_cost} if table is None else core.compute_scores(table)
    default_options: dict[str, Any] = {
        "signature": _create_signature(core, table),
        "params": {
            param.name: str(value)[:_MAX_PARAM_LENGTH]
            for param, value in model.extractParamMap().items()
        },
    }
    if not options.get("conda_env"):
        extra_requirements = options.pop("extra_pip_requirements", None)
        default_options["pip_requirements"] = _list_requirements(extra_requirements)
    # sparkkm's source is logged with the model, so that serving needs no package index for it.
    code_paths = [str(Path(__file__).parent), *(options.pop("code_paths", None) or ())]
    with tempfile.TemporaryDirectory() as directory, warnings.catch_warnings():
        # An input example would copy a user's row into the registry.
        warnings.filterwarnings("ignore", ".*An input example was not provided")
        model_path = f"{directory}/model"
        save_to_store(ArrowStore(), model_path, model, overwrite=False)
        model_info: ModelInfo = mlflow.pyfunc.log_model(
            name=name,
            loader_module=__name__,
            data_path=model_path,
            code_paths=code_paths,
            **default_options | options,
        )
    metrics = {metric: value for metric, value in scores.items() if value is not None}
    mlflow.log_metrics(metrics, run_id=model_info.run_id, model_id=model_info.model_id)
    return model_info


def _find_training_table(model: ClusteringModel) -> TableAdapter | None:
    """Return the training rows, or None if the model has none or its features were renamed."""
    if model.training_dataset is None:
        return None
    table = create_table_adapter(model.training_dataset)
    has_features = all(
        table.has_column(column.name) for column in model.core.pipeline.schema.columns
    )
    return table if has_features else None


def _list_requirements(extra_requirements: str | Iterable[str] | None) -> list[str]:
    """Return pinned pip requirements, and `extra_requirements`: a list, or a file's path."""
    requirements = list(map(_format_requirement, _REQUIRED_PACKAGES))
    if extra_requirements and isinstance(extra_requirements, str):
        return [*requirements, f"-r {extra_requirements}"]
    return [*requirements, *(extra_requirements or ())]


def _format_requirement(package: str) -> str:
    """Return a pip requirement for the version of the imported `package`.

    No index has a vendor's build, such as 4.4.0.dev0 or 3.5.1-amzn-0, and its base version may be
    unreleased. That version is then an upper bound, so pip selects the nearest public release.
    """
    version = str(import_module(package).__version__)
    base_version = re.split(r"[^0-9]+", version)[:3]
    is_public = version == ".".join(base_version)
    return f"{package}{'==' if is_public else '<='}{'.'.join(base_version)}"


def _create_signature(model: FittedModel, table: TableAdapter | None) -> ModelSignature:
    """Return the model's input and output schemas. `table`, if given, refines the input types."""
    is_output_nullable = model.config.input.handle_invalid != "error"
    is_input_nullable = is_output_nullable or model.pipeline.measure.input_spec.supports_missing
    input_types: dict[str, Any] = {}
    for column in model.pipeline.schema.columns:
        is_struct_field = table and not resolve_column_name(table.column_names, column.name)
        if is_struct_field:
            input_types[column.name.partition(".")[0]] = AnyType()
        else:
            input_types[column.name] = _select_input_type(column, table)
    inputs = [
        ColSpec(input_type, name, required=not is_input_nullable)
        for name, input_type in input_types.items()
    ]
    optional_types = {
        name: DataType.string if table and _is_text(table, name) else AnyType()
        for name in model.input.constraint_columns.values()
    }
    if table is None and is_input_nullable:
        # A dotted name may be a struct's field, and MLflow would drop the undeclared struct.
        optional_types |= {name.partition(".")[0]: AnyType() for name in input_types}
    inputs += [
        ColSpec(input_type, name, required=False)
        for name, input_type in optional_types.items()
        if name not in input_types
    ]
    outputs = [
        ColSpec(_OUTPUT_TYPES[field], name, required=not is_output_nullable)
        for field, name in model.output_columns.items()
    ]
    return ModelSignature(Schema(list(inputs)), Schema(list(outputs)))


def _select_input_type(column: Column, table: TableAdapter | None) -> Any:
    """Return the MLflow type of a feature column, or AnyType if a specific one is unsafe.

    MLflow rejects integers for a double, truncates fractions for a long, and rejects
    timezone-aware values for a datetime. Text must be declared, or 01234 in CSV becomes 1234.
    """
    if column.kind == VECTOR:
        return Array(AnyType())
    if not column.has_codes:
        return AnyType()
    if not column.is_forced_category:
        return DataType.string
    if table is not None:
        return DataType.string if _is_text(table, column.name) else AnyType()
    categories = column.categories or column.levels
    return AnyType() if all(map(_NON_TEXT_CATEGORY.fullmatch, categories)) else DataType.string


def _is_text(table: TableAdapter, name: str) -> bool:
    """Return whether `table` has a text column `name`."""
    return table.has_column(name) and table.get_field(name).kind == CATEGORY


def _find_csv_null_categories(model: FittedModel) -> dict[str, str]:
    """Return, by column name, a category such as NA that MLflow's CSV parser reads as missing."""
    null_categories = {}
    for column in model.pipeline.schema.columns:
        categories = [category for category in column.categories or column.levels if category]
        csv_text = pd.DataFrame({"category": categories}).to_csv()
        is_null = pd.read_csv(io.StringIO(csv_text), dtype=str)["category"].isna()
        if is_null.any():
            null_categories[column.name] = categories[is_null.argmax()]
    return null_categories


def _warn_about_csv_nulls(model: FittedModel) -> None:
    """Warn of each column with a category that MLflow's CSV parser replaces with a null."""
    for name, category in _find_csv_null_categories(model).items():
        warnings.warn(
            f"MLflow reads the category '{category}' of '{name}' as null in a CSV request. Send "
            "requests to this model as JSON.",
            stacklevel=3,
        )


def _check_nulls_are_unambiguous(request: pd.DataFrame, categories: Mapping[str, str]) -> None:
    """Raise MlflowException if a NaN in `request` may be its column's entry in `categories`.

    The CSV parser gives NaN for such a category and for an empty field. A JSON null is None.
    """
    for name, category in categories.items():
        if name in request and any(pd.isna(value) and value is not None for value in request[name]):
            # The server hides the message of any other type of exception from the client.
            raise MlflowException.invalid_parameter_value(
                f"The request has a value of '{name}' that is either missing or the category "
                f"'{category}', which MLflow reads as missing in CSV. Send the request as JSON, "
                "with null for each missing value."
            )


class _NullPreservingArray(pd.arrays.ArrowExtensionArray):  # type: ignore[misc]
    """A pandas array whose nulls survive the cast to a NumPy dtype that `spark_udf` applies.

    With any other array, that cast fails for integers, and makes False or "None" of a null.
    """

    def astype(self, dtype: Any, copy: bool = True) -> Any:
        """Return the values in the Arrow type that corresponds to a NumPy `dtype`."""
        if not isinstance(dtype, np.dtype) or dtype.kind == "O":
            return super().astype(dtype, copy)
        return type(self)(pa.array(self).cast(pa.from_numpy_dtype(dtype)))


class _PyfuncModel:
    """The pyfunc interface of a sparkkm model."""

    def __init__(self, model: ClusteringModel) -> None:
        self._model = model
        # A model that accepts missing values would give such a category a wrong cluster.
        may_impute = _SERVER_VARIABLE in os.environ and not model.core.pipeline.rejects_missing
        self._csv_null_categories = _find_csv_null_categories(model.core) if may_impute else {}

    def predict(self, model_input: pd.DataFrame, params: Any = None) -> pd.DataFrame:
        """Return the model's output columns, with one row for each row of `model_input`."""
        _check_nulls_are_unambiguous(model_input, self._csv_null_categories)
        core = self._model.core
        table = create_table_adapter(_prepare_request(model_input, core.pipeline.schema.columns))
        # A request without the id, weight or demand has new rows, which the prices alone assign.
        if not all(table.has_column(name) for name in core.input.constraint_columns.values()):
            core = self._model.copy().setIdCol(None).core
        # The caller matches results to its rows by position, so no row may be dropped.
        predictions = core.transform(table, keep_skipped=True)
        return pd.DataFrame(
            {name: _convert_nulls(predictions[name]) for name in core.output_columns.values()}
        )

    def get_raw_model(self) -> ClusteringModel:
        """Return the wrapped sparkkm model."""
        return self._model


def _prepare_request(request: pd.DataFrame, columns: Sequence[Column]) -> pd.DataFrame:
    """Return `request` with its times parsed, and nulls for the feature `columns` that it omits."""
    table = create_table_adapter(request)
    omitted_names = [column.name for column in columns if not table.has_column(column.name)]
    if len(omitted_names) == len(columns):
        raise InputError(f"The request has none of the model's features: {omitted_names}.")
    request = request.copy(deep=False)
    for column in columns:
        if column.name in omitted_names:
            request[column.name] = None
        elif column.kind == TIME and column.name in request:
            request[column.name] = _parse_times(request[column.name], column)
    return request


def _convert_nulls(values: pd.Series) -> pd.Series:
    """Return the output column `values` in a type whose nulls MLflow passes on to the caller."""
    if not values.hasnans:
        return values
    if TaskContext.get() is None:  # NaN is not valid JSON
        return values.astype("Float64") if values.dtype == float else values
    array = pa.array(values)
    if pa.types.is_list(array.type):  # `spark_udf` iterates over each list of structs
        array = array.fill_null(pa.scalar([], array.type))
    return pd.Series(_NullPreservingArray(array), values.index)


def _parse_times(values: pd.Series, column: Column) -> pd.Series:
    """Convert a request's time column, which may hold ISO 8601 strings, to datetimes."""
    session_zone = None if column.is_timezone_naive else _get_session_time_zone()
    if pd.api.types.is_datetime64_any_dtype(values) and session_zone is None:
        return values

    def parse_value(value: Any) -> datetime | None:
        """Return `value` as a datetime. A naive one that is not a string gets `session_zone`."""
        if pd.isna(value):
            return None
        if isinstance(value, Number):
            raise InputError(
                f"The column '{column.name}' has the number {value}, but the model was fitted on "
                "times there. Send ISO 8601 text, such as 2026-07-01T12:00:00."
            )
        is_string = isinstance(value, str)
        timestamp = pd.to_datetime(value, format="ISO8601") if is_string else pd.Timestamp(value)
        time: datetime = timestamp.to_pydatetime(warn=False)
        return time if is_string or time.tzinfo else time.replace(tzinfo=session_zone)

    return pd.Series([parse_value(value) for value in values], values.index, dtype=object)


def _get_session_time_zone() -> tzinfo | None:
    """Return the time zone of the naive timestamps in `spark_udf`, or None outside a task."""
    task = TaskContext.get()
    if task is None:
        return None
    name = task.getLocalProperty("spark.sql.session.timeZone")
    return parse_time_zone(name) if name else tz.tzlocal()


def _load_pyfunc(path: str) -> _PyfuncModel:
    """Load the pyfunc model that is saved under `path`. MLflow looks this up by name."""
    return _PyfuncModel(load_from_store(ArrowStore(), path))
