"""The defaults and the zip with which a job starts Spark."""

import subprocess
import sys
import zipfile

from sparkkm.etl.config import JobConfig
from sparkkm.etl.engines.spark.defaults import select_startup_properties
from sparkkm.etl.submit import write_package_zip

DRIVER_OPTIONS_KEY = "spark.driver.extraJavaOptions"
EXECUTOR_OPTIONS_KEY = "spark.executor.extraJavaOptions"


def test_startup_properties_on_cluster_change_only_unset_java_options(tmp_path):
    (tmp_path / "0.parquet").write_bytes(b"PAR1")
    configured = {DRIVER_OPTIONS_KEY: "-Dsite=here"}
    properties = select_startup_properties(JobConfig(input=str(tmp_path)), "yarn", configured)
    assert list(properties) == [EXECUTOR_OPTIONS_KEY]


def test_startup_properties_for_large_input_that_spark_reads_keep_optimizing_compiler(tmp_path):
    (tmp_path / "0.json").write_bytes(bytes(2**20))
    properties = select_startup_properties(JobConfig(input=str(tmp_path)), "local[2]", {})
    assert DRIVER_OPTIONS_KEY not in properties
    assert properties["spark.driver.bindAddress"] == "127.0.0.1"


def test_package_zip_is_imported_from_bytecode_and_keeps_source(tmp_path):
    archive = tmp_path / "sparkkm.zip"
    write_package_zip(archive)
    script = (
        f"import sys; sys.path.insert(0, {str(archive)!r}); import sparkkm.errors; "
        "print(sparkkm.errors.__file__)"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed.strip() == str(archive / "sparkkm/errors.pyc")
    assert "sparkkm/errors.py" in zipfile.ZipFile(archive).namelist()
