"""Separate runs share tables through a persistent catalog: an embedded Hive metastore."""

import os
import subprocess
import sys

import pytest

from tests.helpers import ROOT
from tests.processes import SPARKKM

pytestmark = pytest.mark.stores
_READ_TABLES_SCRIPT = """
from pyspark.sql import SparkSession
spark = SparkSession.builder.master("local[1]").config("spark.ui.enabled", "false")
spark = spark.enableHiveSupport().getOrCreate()
print(sorted(table.name for table in spark.catalog.listTables()))
print(sorted(map(tuple, spark.table("history").groupBy("day").count().collect())))
print(sorted(row.id for row in spark.table("latest").collect()))
"""


def test_output_table_with_hive_metastore_persists_between_runs(tmp_path):
    def run_command(*command):
        environment = os.environ | {"SPARK_LOCAL_IP": "127.0.0.1", "PYTHONPATH": str(ROOT)}
        return subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )

    def run_fit(day, row_count, *launcher_arguments):
        (tmp_path / "in.csv").write_text(
            "id,x\n" + "".join(f"{index},{index}\n" for index in range(row_count))
        )
        fit = "fit", "in.csv", "out", "--k", "2", "--features", "x", "--id", "id", "--overwrite"
        flags = "--previous", "out", "--run-id", day, "--output-table", "history"
        return run_command(
            *SPARKKM, *launcher_arguments, *fit, *flags, "--output-partition", f"day={day}"
        )

    submit = "submit", "--master", "local[2]", "--conf", "spark.ui.enabled=false", "--"
    for completed in (run_fit("1", 3), run_fit("2", 9, *submit), run_fit("2", 4)):
        assert completed.returncode == 0, completed.stderr
    predict = (
        *SPARKKM,
        "predict",
        "out",
        "in.csv",
        "scored",
        "--overwrite",
        "--output-table",
        "latest",
    )
    assert run_command(*predict).returncode == 0
    (tmp_path / "in.csv").write_text("id,x\nnew,1\n")
    assert run_command(*predict).returncode == 0
    in_memory = run_command(*predict, "--spark", "spark.sql.catalogImplementation=in-memory")
    assert "would vanish with this job" in in_memory.stderr
    same_table = run_command(
        *SPARKKM, "predict", "out", "table:latest", "x", "--output-table", "latest"
    )
    assert "The job reads the table latest" in same_table.stderr
    assert run_command(sys.executable, "-c", _READ_TABLES_SCRIPT).stdout.splitlines()[-3:] == [
        "['history', 'latest']",
        "[('1', 3), ('2', 4)]",
        "['new']",
    ]
