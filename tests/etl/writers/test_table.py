"""--output-table, on the shared session's catalog. tests/deployment has a persistent one."""

import secrets

import pytest
from pyspark.sql import DataFrameWriter
from pyspark.sql import functions as F

from sparkkm.etl.catalog import CatalogTable, TableDefinition

pytestmark = pytest.mark.long

ROWS = "id,x\n1,0\n2,1\n3,9\n"
FLAGS = "--k", "2", "--features", "x", "--id", "id", "--overwrite"


@pytest.fixture
def table_name(spark):
    database = f"shop_{secrets.token_hex(3)}"
    spark.sql(f"CREATE DATABASE {database}")
    yield f"{database}.segments"
    spark.sql(f"DROP DATABASE {database} CASCADE")


def read_table_rows(spark, table_name, *columns):
    return sorted(map(tuple, spark.table(table_name).select(*columns).collect()), key=str)


def list_database_tables(spark, table_name):
    return [
        table.name
        for table in spark.catalog.listTables(table_name.split(".")[0])
        if not table.isTemporary
    ]


def test_output_table_without_partition_is_replaced_only_on_success(
    spark, run_fit, run_cli, table_name, tmp_path
):
    flags = *FLAGS, "--output-table", table_name
    assert run_fit(ROWS, *flags, "--assignments-format", "csv").exit_code == 0
    expected = [("1", 0.0, 0), ("2", 1.0, 0), ("3", 9.0, 1)]
    assert read_table_rows(spark, table_name, "id", "x", "prediction") == expected
    assert run_fit(ROWS + "4,8\n", *flags, "--min-rows", "9").exit_code == 3
    assert read_table_rows(spark, table_name, "id", "x", "prediction") == expected

    (tmp_path / "new.csv").write_text("id,x\n7,8\n")
    predict_arguments = "predict", tmp_path / "out", tmp_path / "new.csv", tmp_path / "scored"
    assert run_cli(*predict_arguments, "--output-table", table_name).exit_code == 0
    assert read_table_rows(spark, table_name, "id", "prediction") == [("7", 1)]
    assert list_database_tables(spark, table_name) == ["segments"]


def test_output_partition_on_rerun_replaces_only_that_partition(
    spark, run_fit, table_name, tmp_path
):
    def run_day(day, rows):
        flags = "--output-table", table_name, "--output-partition", f"day={day}", "--run-id", day
        run = run_fit(rows, *FLAGS, *flags, "--previous", tmp_path / "out")
        assert run.exit_code == 0, run.console_text

    run_day("it's 1/2", ROWS)
    run_day("2", ROWS + "4,8\n")
    run_day("2", "id,x\n1,0\n3,9\n")
    assert read_table_rows(spark, table_name, "day", "id", "previous_prediction") == [
        *(("it's 1/2", row_id, None) for row_id in "123"),
        ("2", "1", 0),
        ("2", "3", 1),
    ]


@pytest.mark.parametrize("partition", [(), ("--output-partition", "day=1")])
def test_table_write_failing_midway_keeps_table_and_output(
    spark, run_fit, table_name, monkeypatch, partition
):
    flags = *FLAGS, "--output-table", table_name, *partition
    first_summary = run_fit(ROWS, *flags).summary
    insert_into = DataFrameWriter.insertInto

    def insert_with_failing_row(writer, *arguments, **options):
        broken = writer._df.where(F.assert_true(F.col("id") != "4").isNull())
        insert_into(broken.write, *arguments, **options)

    monkeypatch.setattr(DataFrameWriter, "insertInto", insert_with_failing_row)
    failed = run_fit(ROWS + "4,8\n", *flags)
    assert failed.exit_code == 1
    assert read_table_rows(spark, table_name, "id") == [("1",), ("2",), ("3",)]
    assert first_summary["run_id"] in (failed.output_directory / "summary.json").read_text()
    assert list_database_tables(spark, table_name) == ["segments"]


def test_output_table_after_interrupted_rename_is_restored(spark, run_fit, table_name):
    run_fit(ROWS, *FLAGS, "--output-table", table_name)
    table = CatalogTable.from_name(spark, table_name)
    table.with_name_suffix("_sparkkm_new_1000000000abcd").create_empty(
        table.read_rows(), TableDefinition()
    )
    table.rename_to(table.with_name_suffix("_sparkkm_old"))
    assert run_fit("id,x\n", *FLAGS, "--output-table", table_name).exit_code == 2
    assert spark.table(table_name).count() == 3
    assert list_database_tables(spark, table_name) == ["segments"]


def test_output_table_created_by_user_keeps_its_columns_and_types(spark, run_fit, table_name):
    columns = "prediction bigint, note string, cluster_distance double, X double, id string"
    spark.sql(f"CREATE TABLE {table_name} ({columns}) USING parquet PARTITIONED BY (day date)")
    flags = *FLAGS, "--output-table", table_name, "--output-partition"
    assert run_fit(ROWS, *flags, "DAY=2027-01-02").exit_code == 0
    assert read_table_rows(spark, table_name, "id", "prediction", "note", F.dayofmonth("day"))[
        2
    ] == (
        "3",
        1,
        None,
        2,
    )
    for day in ("soon", "2027-01"):
        assert "a complete value of type date" in run_fit(ROWS, *flags, f"day={day}").console_text
    assert (
        "lacks the columns more"
        in run_fit("id,x,more\n1,0,a\n2,1,b\n", *flags, "day=2027-01-02").console_text
    )
    assert (
        "has other values"
        in run_fit("id,x,day\n1,0,a\n2,1,b\n", *flags, "day=2027-01-02").console_text
    )
    assert spark.table(table_name).count() == 3


PARTITIONED_DEFINITION = (
    "USING parquet PARTITIONED BY (day) AS SELECT '1' AS id, 1.0D AS x, '1' AS day"
)


@pytest.mark.parametrize(
    ("definition", "is_partitioned", "message"),
    [
        ("USING parquet AS SELECT 1 AS x", False, "sparkkm did not create it"),
        ("USING parquet AS SELECT 1 AS x", True, "partitioned by nothing"),
        (PARTITIONED_DEFINITION, False, "Give --output-partition day=VALUE"),
        (PARTITIONED_DEFINITION.replace("(day)", "(day, id)"), True, "partitioned by day, id"),
        (
            PARTITIONED_DEFINITION.replace(
                "parquet", "parquet OPTIONS (partitionOverwriteMode 'static')"
            ),
            True,
            "other partitions",
        ),
        (
            PARTITIONED_DEFINITION.replace(
                "1.0D AS x", "1 AS x, 1 AS prediction, 1D AS cluster_distance"
            ),
            True,
            "which the int of the table",
        ),
    ],
)
def test_output_table_that_would_lose_data_is_rejected(
    spark, run_fit, table_name, definition, is_partitioned, message
):
    spark.sql(f"CREATE TABLE {table_name} {definition}")
    run = run_fit(
        ROWS,
        *FLAGS,
        "--output-table",
        table_name,
        *("--output-partition", "day=1") * is_partitioned,
    )
    assert run.exit_code == 2
    assert spark.table(table_name).count() == 1
    assert not run.output_directory.exists()
    assert message in run.console_text


def test_output_table_that_job_reads_is_rejected(spark, run_cli, table_name, tmp_path):
    spark.sql(f"CREATE TABLE {table_name} {PARTITIONED_DEFINITION}")
    spark.sql(
        f"CREATE VIEW {table_name}_view AS "
        f"SELECT * FROM range(3) WHERE id IN (SELECT x FROM {table_name})"
    )
    location = CatalogTable.from_name(spark, table_name).describe_table()["Location"]
    for source in (
        f"table:{table_name.upper()}",
        f"table:{table_name}_view",
        location,
        f"{location}/day=1",
    ):
        flags = "--output-table", table_name, "--output-partition", "day=2"
        run = run_cli("fit", source, tmp_path / "out", *FLAGS, *flags)
        assert run.exit_code == 2, run.console_text
        assert "Choose another --output-table" in run.console_text, run.console_text


@pytest.mark.parametrize(
    ("output", "flags", "message"),
    [
        ("table:shop.segments", (), "add --output-table shop.segments"),
        (None, ("--output-table", "t; DROP TABLE t"), "is not a valid table name"),
        (None, ("--output-table", "nowhere.t"), "SCHEMA_NOT_FOUND"),
        (None, ("--output-partition", "day=1"), "needs --output-table"),
        (None, ("--output-table", "t", "--output-partition", "day="), "needs a key and a value"),
    ],
)
@pytest.mark.usefixtures("spark")
def test_output_table_with_invalid_options_exits_2_before_fit(run_fit, output, flags, message):
    run = run_fit(ROWS, *FLAGS, *flags, output=output)
    assert run.exit_code == 2
    assert message in run.console_text
    assert "search:" not in run.console_text
