"""No task imports a package that docs/deployment.md says only the driver needs."""

import gzip
import json
from datetime import date

import pyarrow as pa
import pyarrow.orc
import pyarrow.parquet as pq
import pytest

from sparkkm.requirements import DRIVER_REQUIREMENTS

pytestmark = pytest.mark.long

TABLE = pa.table(
    {
        "id": range(40),
        "x": [index % 4 * 10.5 for index in range(40)],
        "kind": ["a", "é"] * 20,
        "day": [date(2027, 1, index % 9 + 1) for index in range(40)],
    }
)
CSV_TEXT = TABLE.to_pandas().to_csv(index=False)
# Each line matches the pattern with which the reader selects the lines that a task parses.
JSON_ROWS = [row | {"day": str(row["day"]), "note": "} {"} for row in TABLE.to_pylist()]
WRITERS = {
    "in.parquet": lambda path: pq.write_table(TABLE, path),
    "in.orc": lambda path: pyarrow.orc.write_table(TABLE, path),
    "in.csv": lambda path: path.write_text(CSV_TEXT, "utf-8"),
    "utf16.csv": lambda path: path.write_text(CSV_TEXT, "utf-16"),
    "in.csv.gz": lambda path: path.write_bytes(gzip.compress(CSV_TEXT.encode())),
    "lines.json": lambda path: path.write_text("\n".join(map(json.dumps, JSON_ROWS))),
    "array.json": lambda path: path.write_text(json.dumps(JSON_ROWS, indent=1)),
}
CONDITION = "id >= 10 AND (kind LIKE 'a%' OR kind IN ('é')) AND day > '2026-12-31'"
FLAGS = "--k", "2", "--features", "x,kind,day", "--scaling", "auto", "--id", "id"


def list_driver_modules():
    """Return the module names of the dependencies that executors may lack."""
    names = [requirement.name for requirement in DRIVER_REQUIREMENTS]
    modules = [name.replace("-", "_") for name in (*names, "python-calamine")]
    return ["sklearn" if module == "scikit_learn" else module for module in modules]


@pytest.fixture(scope="module", autouse=True)
def hide_driver_packages(spark, tmp_path_factory):
    """Run this module's tasks in new Python workers, which cannot import the driver's packages."""
    directory = tmp_path_factory.mktemp("modules")
    for name in list_driver_modules():
        (directory / f"{name}.py").write_text(f"raise ModuleNotFoundError('no {name} in a task')")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(spark.sparkContext.environment, "PYTHONPATH", str(directory))
        yield


def test_task_that_imports_driver_package_fails(spark):
    with pytest.raises(Exception, match="no charset_normalizer in a task"):
        spark.sparkContext.parallelize(["charset_normalizer"], 1).foreach(__import__)


@pytest.mark.parametrize("name", WRITERS)
def test_fit_of_each_format_needs_no_driver_package_in_tasks(spark, run_fit, tmp_path, name):
    WRITERS[name](tmp_path / name)
    assert run_fit(tmp_path / name, *FLAGS, "--where", CONDITION).summary["rows"] == 30


@pytest.mark.parametrize("reads_directly", [True, False])
def test_refit_and_predict_need_no_driver_package_in_tasks(
    spark, run_fit, run_cli, tmp_path, monkeypatch, reads_directly
):
    if not reads_directly:  # as on HDFS
        resolver = "sparkkm.etl.engines.spark.file_systems.FileSystemResolver"
        for method in ("find_for_reading", "find_for_writing"):
            monkeypatch.setattr(f"{resolver}.{method}", lambda *_: None)
    flags = *FLAGS, "--previous", tmp_path / "out", "--overwrite", "--report-rows"
    assert run_fit(CSV_TEXT, *flags, "--describe", "id").summary["rows"] == 40
    assert run_fit(CSV_TEXT, *flags, "--assignments-format", "csv").summary["moves"]
    paths = tmp_path / "out", tmp_path / "in.csv", tmp_path / "scored"
    assert run_cli("predict", *paths, output=paths[-1]).summary["rows"] == 40


def test_grouped_fit_needs_no_driver_package_in_tasks(spark, run_fit, tmp_path, monkeypatch):
    monkeypatch.setattr("sparkkm.etl.grouped.clusters._GROUPS_PER_TASK", 1)
    flags = "--k", "2", "--features", "x,day", "--scaling", "auto", "--id", "id"
    flags += "--group-by", "kind", "--previous", tmp_path / "out", "--overwrite", "--min-rows", "1"
    assert run_fit(CSV_TEXT, *flags).summary["group_count"] == 2
    assert run_fit(CSV_TEXT, *flags).summary["returning_rows"] == 40
