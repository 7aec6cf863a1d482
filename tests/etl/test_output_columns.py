"""`--output-columns`: which input columns the assignments get, and which are never read."""

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from sparkkm.etl.rows import Rows
from sparkkm.etl.training import FullTrainer
from sparkkm.etl.writers.assignments import build_assignments_schema

FLAGS = ("--k", 2, "--features", "x", "--id", "id")
ADDED_COLUMNS = ["prediction", "cluster_distance"]
INPUT_TABLE = pa.table(
    {"note": list("abcd"), "id": [1, 2, 3, 4], "x": [0, 0, 0, 9], "unused": [5, 6, 7, 8]}
)


def check_only_listed_columns_are_read(run_fit, run_cli, tmp_path, monkeypatch):
    source = tmp_path / "in.parquet"
    pq.write_table(INPUT_TABLE, source)
    read_columns = set()
    create_scan = Rows.create_scan

    def record_scan(rows, *arguments):
        scan = create_scan(rows, *arguments)
        read_columns.update(scan.source_names)
        return scan

    monkeypatch.setattr(Rows, "create_scan", record_scan)
    flags = (*FLAGS, "--output-columns", "NOTE", "--previous", tmp_path / "out", "--overwrite")
    assert list(run_fit(source, *flags).assignments) == ["note", "id", *ADDED_COLUMNS]
    assert run_fit(source, *flags).assignments == {
        "note": list("abcd"),
        "id": [1, 2, 3, 4],
        "prediction": [0, 0, 0, 1],
        "cluster_distance": [0, 0, 0, 0],
        "previous_prediction": [0, 0, 0, 1],
    }
    paths = (tmp_path / "out", source, tmp_path / "scored")
    scored = run_cli("predict", *paths, "--output-columns", "x", output=paths[2])
    assert list(scored.assignments) == ["id", "x", *ADDED_COLUMNS]
    assert {"note", "id", "x", "unused"} - read_columns == {"unused"}


def test_output_columns_on_local_engine_reads_no_other_column(
    run_fit, run_cli, tmp_path, monkeypatch
):
    check_only_listed_columns_are_read(run_fit, run_cli, tmp_path, monkeypatch)


@pytest.mark.long
def test_output_columns_on_spark_reads_no_other_column(
    spark, run_fit, run_cli, tmp_path, monkeypatch
):
    check_only_listed_columns_are_read(run_fit, run_cli, tmp_path, monkeypatch)


@pytest.mark.long
def test_output_columns_keeps_text_of_listed_columns_only(run_fit):
    text = "id,x,y,w\n1,007,01,1\n2,008,02,1\n3,oops,bad,1\n4,020,09,1\n5,021,09,1\n"
    flags = ("--k", 2, "--features", "x,y", "--scaling", "none", "--invalid", "keep")
    flags += ("--weight", "w", "--capacity", 2, "--assignments-format", "csv")
    expected = run_fit(text, *flags)
    [path] = expected.output_directory.glob("assignments/*.csv")
    all_columns = pd.read_csv(path, dtype=str)
    run = run_fit(text, *flags, "--output-columns", "x", "--overwrite")
    assert run.exit_code == 0, run.console_text
    [path] = run.output_directory.glob("assignments/*.csv")
    expected_columns = all_columns.drop(columns=["id", "y", "y_unreadable", "w"])
    pd.testing.assert_frame_equal(pd.read_csv(path, dtype=str), expected_columns)


@pytest.mark.long
def test_build_assignments_schema_before_training_equals_written_schema(
    run_fit, tmp_path, monkeypatch
):
    schemas = []

    def record_schema(*arguments):
        schemas.append(build_assignments_schema(*arguments))
        return schemas[-1]

    monkeypatch.setattr("sparkkm.etl.fit_run.build_assignments_schema", record_schema)
    flags = (*FLAGS, "--name-col", "name", "--outlier-col", "outlier", "--output-columns", "x")
    flags += ("--previous", tmp_path / "out", "--overwrite")
    for _ in range(2):
        assert run_fit("id,x,note\n1,007,a\n2,009,b\n", *flags).exit_code == 0
        assert pq.read_table(tmp_path / "out/assignments").schema == schemas[-1]


def test_output_columns_with_unknown_name_stops_before_training(run_fit, monkeypatch):
    monkeypatch.delattr(FullTrainer, "train_model")
    run = run_fit("id,x\n1,0\n2,9\n", *FLAGS, "--output-columns", "x,nope")
    assert run.exit_code == 2
    assert "--output-columns: " in run.console_text
    assert "'nope'" in run.console_text


@pytest.mark.long
def test_output_columns_without_partition_key_still_checks_its_values(spark, run_fit):
    flags = "--k", 2, "--features", "x", "--output-columns", "x", "--output-table", "one_day"
    run = run_fit("x,day\n1,mon\n2,mon\n9,tue\n", *flags, "--output-partition", "day=mon")
    assert run.exit_code == 2
    assert "'day' has other values than --output-partition day=mon" in run.console_text
    assert not spark.catalog.tableExists("one_day")


def test_fit_on_earlier_assignments_succeeds_with_the_options_that_errors_name(run_fit, tmp_path):
    flags = (*FLAGS, "--previous", tmp_path / "out", "--overwrite")
    for _ in range(2):
        run_fit("id,x\n1,0\n2,0\n3,9\n", *flags)
    for flag, value in [
        ("--prediction-col", "segment"),
        ("--distance-col", "distance"),
        ("--output-columns", "prediction"),
    ]:
        run = run_fit(tmp_path / "out/assignments", *flags, output=tmp_path / "again")
        assert run.exit_code == 2
        assert flag in run.console_text
        flags += (flag, value)
    run = run_fit(tmp_path / "out/assignments", *flags, output=tmp_path / "again")
    assert run.assignments["segment"] == run.assignments["prediction"] == [0, 0, 1]
