"""Which store saves and loads a model while a Spark session is running."""

import pytest

from sparkkm.core.persistence.store import ArrowStore
from sparkkm.ml.saving import create_store
from sparkkm.spark.store import SparkModelStore


@pytest.mark.parametrize(
    ("default_file_system", "path", "expected_store"),
    [
        ("file:///", "/models/a", ArrowStore),
        ("file:///", "models/a", ArrowStore),
        ("file:///", "s3a://bucket/a", SparkModelStore),
        ("hdfs://127.0.0.1", "/models/a", SparkModelStore),
        ("hdfs://127.0.0.1", "file:///models/a", ArrowStore),
    ],
)
def test_create_store_with_session_uses_pyarrow_only_for_local_path(
    spark, default_file_system, path, expected_store
):
    session = spark.newSession()
    session.conf.set("fs.defaultFS", default_file_system)
    assert isinstance(create_store(path, session), expected_store)


def test_create_store_with_relative_path_after_chdir_lets_spark_resolve_it(
    spark, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    assert isinstance(create_store("models/a", spark), SparkModelStore)
