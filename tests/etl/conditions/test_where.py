"""--where and --candidates in whole jobs, and the conditions that are left to Spark."""

from datetime import datetime

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from sparkkm.etl.conditions.compiler import compile_condition
from sparkkm.etl.conditions.expressions import UnsupportedConditionError

FLAGS = "--k", 2, "--features", "x", "--id", "id", "--overwrite"
ORDERS = (
    "id,x,region,day,size\n"
    "1,0,north,01/02/2027,9\n"
    "2,1,north,02/02/2027,10\n"
    "3,9,north,01/03/2027,11\n"
    "4,unknown,south,25/01/2027,\n"
)


@pytest.fixture
def partitioned_directory(tmp_path):
    for day in (1, 2, 3):
        directory = tmp_path / "in" / f"day=2027-01-0{day}"
        directory.mkdir(parents=True)
        rows = {"id": [10 * day + index for index in range(3)], "x": [0.0, 1.0, 9.0]}
        pq.write_table(pa.table(rows), directory / "part.parquet")
    return tmp_path / "in"


@pytest.mark.parametrize(
    "condition",
    [
        "x BETWEEN 1 2",
        "x IN (1,)",
        "(x > 1",
        "x > 1; x",
        "x > 1 y",
        "x = 1 IS NULL",
        "x > 1L",
        "x",
        "missing > 1",
        "name = 'it''s'",
        "name = 'a' 'b'",
        "name = '${env:HOME}'",
        r"name LIKE 'a\%'",
        "name > 1",
        "lower(name) = 'a'",
        "(" * 2000 + "x > 1" + ")" * 2000,
    ],
    ids=lambda condition: condition[:30],
)
def test_compile_condition_outside_subset_raises(condition):
    schema = pa.schema({"x": pa.int32(), "name": pa.string()})
    with pytest.raises(UnsupportedConditionError):
        compile_condition(condition, schema, "UTC")


@pytest.mark.parametrize(
    ("condition", "expected_ids"),
    [
        ("Region = 'north'", "123"),
        ("x != 'unknown'", "123"),
        ("size >= 10", "23"),
        ("id < 3", "12"),
        ("day >= '2027-02-02'", "23"),
        ("day BETWEEN DATE '2027-02-01' AND DATE '2027-02-28'", "12"),
    ],
)
def test_where_on_text_excludes_unreadable_row_and_copies_text(run_fit, condition, expected_ids):
    run = run_fit(ORDERS, *FLAGS, "--where", condition)
    expected = pd.read_csv(run.output_directory.parent / "in.csv", dtype=str)
    expected = expected[expected.id.isin(list(expected_ids))].astype({"x": int})
    assert {name: run.assignments[name] for name in expected} == expected.to_dict("list")
    assert list(run.assignments) == [*expected, "prediction", "cluster_distance"]


def test_where_on_text_with_selected_unreadable_value_exits_2(run_fit):
    run = run_fit(ORDERS, *FLAGS, "--where", "id > 1")
    assert run.exit_code == 2
    assert "'x' has 1 values that are not numbers" in run.console_text


def test_where_on_text_infers_notation_from_excluded_rows(read_rows):
    content = "x|y|keep\n1.250|01.02.2027|1\n2,5|01.25.2027|0\n"
    assert read_rows(content, where="keep = 1") == [(1250, datetime(2027, 1, 2), "1")]


@pytest.mark.parametrize(
    ("condition", "expected_values"),
    [
        ("code < '10'", [1, 2]),
        ("'2027-01-31' = day", [1]),
        ("DATE '2027-01-30' < day", [1, 3]),
        ("code = '007' OR code IS NULL", [2, 3]),
        ("'007' = code", [2]),
        ("code IS NOT NULL AND code > 6", [1, 2]),
    ],
)
def test_where_on_text_parses_column_as_its_comparison_needs(read_rows, condition, expected_values):
    text = "x,day,code\n1,31/01/2027,7\n2,30/01/2027,007\n3,01/02/2027,\n"
    assert [row[0] for row in read_rows(text, "x", where=condition)] == expected_values


@pytest.mark.long
@pytest.mark.parametrize(
    "condition", ["day NOT IN ('2027-01-31', '2027-01-30')", "day >= '2027-2-1'"]
)
def test_where_with_date_that_only_spark_casts_compares_dates(spark, read_rows, condition):
    text = "x,day\n1,31/01/2027\n2,30/01/2027\n3,01/02/2027\n"
    assert [row[0] for row in read_rows(text, "x", where=condition)] == [3]


def test_where_with_empty_string_beside_dates_requires_spark(run_fit):
    condition = "day >= '2027-01-01' AND day != ''"
    flags = "--k", 1, "--features", "x", "--where", condition, "--engine", "local"
    assert "The job needs Spark" in run_fit("x,day\n1,31/01/2027\n", *flags).console_text


def test_where_in_predict_selects_rows(run_fit, run_cli, tmp_path):
    model = run_fit(ORDERS, *FLAGS, "--where", "region = 'north'").output_directory
    output = tmp_path / "scored"
    run = run_cli("predict", model, tmp_path / "in.csv", output, "--where", "x > 0", output=output)
    assert run.assignments["id"] == ["2", "3"]


@pytest.mark.parametrize("condition", ["day > '2027-01-03'", "x > 9"])
def test_where_selecting_no_rows_exits_2(run_fit, partitioned_directory, condition):
    run = run_fit(partitioned_directory, *FLAGS, "--where", condition)
    assert run.exit_code == 2
    assert f"--where leaves no rows: {condition}" in run.console_text


def test_where_on_parquet_does_not_open_excluded_directories(run_fit, partitioned_directory):
    (partitioned_directory / "day=2027-01-01" / "part.parquet").write_text("still being written")
    condition = "day = '2027-01-02' AND x > 0 OR DAY > DATE '2027-01-02' AND x < 1"
    run = run_fit(partitioned_directory, *FLAGS, "--where", condition)
    assert run.assignments["id"] == [21, 22, 30]
    assert run.summary["rows"] == 3


def test_where_on_nanosecond_timestamps_compares_exactly(read_rows, tmp_path):
    times = pd.Timestamp("2027-01-02") + pd.to_timedelta([-1, 0, 1], "ns")
    pd.DataFrame({"x": [1, 2, 3], "time": times}).to_parquet(tmp_path / "in.parquet")
    rows = read_rows(None, "x", "in.parquet", where="time > '2027-01-02'")
    assert [row[0] for row in rows] == [3]


@pytest.mark.parametrize("condition", ["abs(x) > 0", "day > DATE '2027-01-01'"])
def test_where_in_doubt_on_local_engine_requires_spark(run_fit, tmp_path, condition):
    rows = {"id": [1, 2], "x": [1, 2], "day": ["2027-01-02", "2027-1-3"]}
    pq.write_table(pa.table(rows), tmp_path / "in.parquet")
    run = run_fit(tmp_path / "in.parquet", *FLAGS, "--where", condition, "--engine", "local")
    assert run.exit_code == 2
    assert "--where is a condition that only Spark SQL can evaluate" in run.console_text


def test_candidates_condition_on_local_engine_limits_medoids(run_fit):
    rows = "id,x\n1,0\n2,1\n3,2\n4,10\n5,11\n6,12\n"
    run = run_fit(rows, *FLAGS, "--algorithm", "kmedoids", "--candidates", "x IN (0, 12)")
    assert sorted(run.summary["centers"]) == [[0], [12]]


@pytest.mark.long
@pytest.mark.usefixtures("spark")
@pytest.mark.parametrize("condition", ["size >= 10", "size + 1 >= 11"])
def test_where_on_spark_filters_text(run_fit, condition):
    assignments = run_fit(ORDERS, *FLAGS, "--where", condition).assignments
    assert (assignments["id"], assignments["size"]) == (["2", "3"], ["10", "11"])


@pytest.mark.long
@pytest.mark.usefixtures("spark")
def test_where_with_function_still_skips_directories(run_fit, partitioned_directory):
    (partitioned_directory / "day=2027-01-01" / "part.parquet").write_text("still being written")
    run = run_fit(partitioned_directory, *FLAGS, "--where", "day > '2027-01-01' AND id % 11 = 10")
    assert run.assignments["id"] == [21, 32]


@pytest.mark.long
def test_where_on_table_is_evaluated_by_spark(spark, run_cli, tmp_path):
    spark.sql("CREATE OR REPLACE TEMP VIEW orders AS SELECT id, id x, 'a' name FROM range(200)")
    output = tmp_path / "out"

    def run_condition(condition):
        return run_cli("fit", "table:orders", output, *FLAGS, "--where", condition, output=output)

    assert run_condition("x % 100 = 7").assignments["id"] == [7, 107]
    assert len(run_condition("hash(id, now()) > 0").assignments["id"]) < 200
    for condition, message in {
        "x < 0": "--where leaves no rows",
        "x >": "--where: [PARSE_SYNTAX_ERROR",
        "y > 1": "--where: [UNRESOLVED_COLUMN",
        "x": "--where must be true or false",
        "max(x) > 1": "--where: [",
    }.items():
        run = run_condition(condition)
        assert run.exit_code == 2
        assert message in run.console_text
