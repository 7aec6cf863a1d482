"""Settings of Spark and Hadoop that still apply, although Python writes the output."""

import stat
import zlib
from contextlib import contextmanager

import pyarrow.parquet as pq
import pytest

from sparkkm.etl.sql_conf import override_sql_conf

ROWS = "id,x\nprivate-a,1\nprivate-b,2\nprivate-c,9\n"
FLAGS = "--k", 2, "--features", "x"
pytestmark = pytest.mark.long


@contextmanager
def override_hadoop_setting(spark, key, value):
    configuration = spark.sparkContext._jsc.hadoopConfiguration()
    previous_value = configuration.get(key)
    configuration.set(key, value)
    try:
        yield
    finally:
        configuration.set(key, previous_value)


def test_fit_with_parquet_encryption_that_cannot_work_publishes_no_plain_rows(spark, run_fit):
    with override_sql_conf(spark, {"parquet.crypto.factory.class": "example.MissingFactory"}):
        run = run_fit(ROWS, *FLAGS, "--verbose")
    assert run.exit_code == 1
    assert "example.MissingFactory" in run.console_text
    assert not run.output_directory.exists()


def test_fit_with_parquet_codec_uses_it(spark, run_fit):
    with override_sql_conf(spark, {"spark.sql.parquet.compression.codec": "gzip"}):
        run = run_fit(ROWS, *FLAGS)
    assert run.summary["rows"] == 3
    [file] = run.output_directory.glob("assignments/*.parquet")
    assert pq.read_metadata(file).row_group(0).column(0).compression == "GZIP"


def test_fit_with_hadoop_umask_publishes_private_output(spark, run_fit):
    with override_hadoop_setting(spark, "fs.permissions.umask-mode", "077"):
        run = run_fit(ROWS, *FLAGS)
    assert run.summary["rows"] == 3
    assert stat.S_IMODE(run.output_directory.stat().st_mode) == 0o700


@pytest.mark.parametrize(
    ("name", "text"), [("in.csv", "x\n1\n2\n9\n"), ("in.json", '{"x": 1}\n{"x": 2}\n{"x": 9}\n')]
)
def test_fit_on_local_file_in_hadoop_codec_reads_it(spark, run_fit, name, text):
    run = run_fit(zlib.compress(text.encode()), *FLAGS, name=f"{name}.deflate")
    assert run.assignments["x"] == [1, 2, 9]
