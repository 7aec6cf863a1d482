"""pyspark.ml's MLWriter and MLReader interfaces, implemented by `sparkkm.core.persistence`."""

import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, TypeVar, cast

import pyspark
from pyspark.errors import PySparkException
from pyspark.ml.util import MLReadable, MLReader, MLWritable, MLWriter
from pyspark.sql import SparkSession

from sparkkm.core.persistence.files import (
    MLLIB_MODEL_CLASS,
    StoredInstance,
    read_instance,
    write_instance,
)
from sparkkm.core.persistence.schema import METADATA_SCHEMA, validate_value
from sparkkm.core.persistence.store import ArrowStore, ModelStore
from sparkkm.errors import InputError
from sparkkm.spark.sessions import is_spark_connect
from sparkkm.spark.store import SparkModelStore

Self = TypeVar("Self", bound="Saveable")


# spark-submit and Spark Connect set these for the Python processes that they start.
_SPARK_ENVIRONMENT_VARIABLES = ("PYSPARK_GATEWAY_PORT", "SPARK_REMOTE")
_HEADER_SCHEMA = {
    key: METADATA_SCHEMA[key] for key in ("class", "uid", "paramMap", "defaultParamMap")
}


class Saveable(MLWritable, MLReadable[Any]):
    """Adds pyspark.ml's persistence methods to an estimator, a model or an evaluator."""

    def write(self) -> MLWriter:
        """Return a writer for this instance."""
        return _Writer(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Save under `path`. To replace an earlier save, use `write().overwrite().save(path)`."""
        self.write().save(os.fspath(path))

    @classmethod
    def read(cls: type[Self]) -> MLReader[Self]:
        """Return a reader for this class."""
        return _Reader(cls)

    @classmethod
    def load(cls: type[Self], path: str | os.PathLike[str]) -> Self:
        """Load the instance that `save` wrote under `path`."""
        return cls.read().load(os.fspath(path))

    @staticmethod
    def _decode_state(stored: StoredInstance) -> Any:
        """Return the argument of a model's constructor, or None for another class."""
        return stored.decode_model()

    @staticmethod
    def _decode_params(params: Mapping[str, Any], stored: StoredInstance) -> Mapping[str, Any]:
        """Return the values of the Params that `stored` holds as `params`."""
        return params


def get_stored_class_name(cls: type) -> str:
    """Return the name of `cls` in saved metadata. sparkkm's classes omit their submodule."""
    module = "sparkkm" if cls.__module__.startswith("sparkkm.") else cls.__module__
    return f"{module}.{cls.__name__}"


def create_store(path: str, spark: SparkSession | None) -> ModelStore:
    """Return the store through which to access `path`.

    Spark resolves `path` if a session exists, Spark started this process, or PyArrow does not
    support its scheme. If it is a local path, PyArrow still accesses it, which takes no Spark job.
    """
    if spark is None:
        with suppress(PySparkException):
            spark = SparkSession.active()
    is_spark_process = any(name in os.environ for name in _SPARK_ENVIRONMENT_VARIABLES)
    if spark is None and not is_spark_process and ArrowStore.is_supported_path(path):
        return ArrowStore()
    spark = spark or SparkSession.builder.getOrCreate()
    if is_spark_connect(spark):
        return SparkModelStore(spark)
    from sparkkm.spark import private  # a Connect client cannot import it

    return ArrowStore() if private.is_local_path(spark, path) else SparkModelStore(spark)


def create_missing_model_error(path: str) -> InputError:
    """Return the error for a `path` under which nothing is saved."""
    return InputError(f"{path} holds no saved model: its metadata/ directory is missing.")


def save_to_store(store: ModelStore, path: str, instance: Any, overwrite: bool) -> None:
    """Save the class, uid and Params of `instance`, and a model's state, under `path`."""
    header = _create_header(instance) | {"sparkVersion": pyspark.__version__}
    write_instance(store, path, header, getattr(instance, "state", None), overwrite)


def _create_header(instance: Any) -> dict[str, Any]:
    """Return the class, uid and Params of `instance`. A Param that is saveable becomes a header."""
    return {
        "class": get_stored_class_name(type(instance)),
        "uid": instance.uid,
        "paramMap": {
            name: _create_header(value) if isinstance(value, Saveable) else value
            for name, value in instance.get_explicit_params().items()
        },
        "defaultParamMap": {
            param.name: value for param, value in instance._defaultParamMap.items()
        },
    }


def restore_instance(expected_class: type[Self], stored: StoredInstance) -> Self:
    """Return the model, estimator or evaluator in `stored`, which must be an `expected_class`."""
    metadata = stored.metadata
    stored_name = metadata["class"]
    expected_name = get_stored_class_name(expected_class)
    is_mllib_model = stored_name == MLLIB_MODEL_CLASS and expected_name == "sparkkm.KMeansModel"
    if not is_mllib_model and stored_name != expected_name:
        raise InputError(f"{stored.path} holds a {stored_name}, not a {expected_name}.")
    constructor: Any = expected_class
    state = expected_class._decode_state(stored)
    instance = constructor() if state is None else constructor(state)
    _restore_header(instance, metadata, stored)
    return cast(Self, instance)


def restore_nested(header: Any, classes: Mapping[str, type], stored: StoredInstance) -> Any:
    """Return the value of a Param that `stored` holds as `header`, an instance of `classes`."""
    with stored.translate_schema_errors():
        validate_value(header, _HEADER_SCHEMA, "paramMap")
    if header["class"] not in classes:
        raise stored.create_schema_error(f"the class '{header['class']}' is unknown")
    instance = classes[header["class"]]()
    _restore_header(instance, header, stored)
    return instance


def _restore_header(instance: Any, header: Mapping[str, Any], stored: StoredInstance) -> None:
    """Give the new `instance` the uid and the Params in `header`, which is part of `stored`."""
    instance._resetUid(header["uid"])
    for key, set_params in (("defaultParamMap", instance._setDefault), ("paramMap", instance._set)):
        unknown_names = [name for name in header[key] if not instance.hasParam(name)]
        if unknown_names and header["class"] != MLLIB_MODEL_CLASS:
            raise stored.create_schema_error(f"the key '{key}.{unknown_names[0]}' is unknown")
        params = {name: value for name, value in header[key].items() if instance.hasParam(name)}
        set_params(**instance._decode_params(params, stored))


class _OptionalSessionMixin:
    """Holds the session that the user passes. pyspark.ml's `sparkSession` would start one."""

    _spark: SparkSession | None = None

    def session(self, sparkSession: SparkSession) -> Any:
        """Set the Spark session through which to read or write."""
        self._spark = sparkSession
        return self


class _Writer(_OptionalSessionMixin, MLWriter):
    """The MLWriter of a `Saveable`."""

    def __init__(self, instance: Any) -> None:
        super().__init__()
        self._instance = instance

    def save(self, path: str | os.PathLike[str]) -> None:
        """Save the instance under `path`."""
        path = os.fspath(path)
        store = create_store(path, self._spark)
        save_to_store(store, path, self._instance, self.shouldOverwrite)


class _Reader(_OptionalSessionMixin, MLReader[Self]):
    """The MLReader of a `Saveable` class."""

    def __init__(self, expected_class: type[Self]) -> None:
        super().__init__()
        self._expected_class = expected_class

    def load(self, path: str | os.PathLike[str]) -> Self:
        """Load the instance that is saved under `path`."""
        path = os.fspath(path)
        stored = read_instance(create_store(path, self._spark), path)
        if stored is None:
            raise create_missing_model_error(path)
        return restore_instance(self._expected_class, stored)
