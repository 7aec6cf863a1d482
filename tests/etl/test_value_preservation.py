"""Values reach the output unchanged, or the job stops."""

from datetime import datetime, timezone

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from sparkkm import InputError
from sparkkm.etl.catalog import CatalogTable
from sparkkm.etl.writers.table import TableOutput


@pytest.mark.long
def test_table_partition_with_other_types_keeps_values_or_stops(spark, engine):
    table = CatalogTable.from_name(spark, "exact_values")

    def write_day(day, fields, identifier):
        rows = spark.sql(f"SELECT array(named_struct({fields})) AS geo, {identifier} AS id")
        TableOutput(engine, table, {"day": day}).write_rows(rows)

    write_day("a", "'lat', 1, 'lon', 2", "1D")
    write_day("b", "'lon', 2, 'lat', 1", "1L")
    with pytest.raises(InputError, match="'id' is of type bigint"):
        write_day("c", "'lat', 1, 'lon', 2", "9007199254740993L")
    assert [row.geo[0].asDict() for row in table.read_rows().collect()] == [
        {"lat": 1, "lon": 2}
    ] * 2
    table.drop_if_exists()


@pytest.mark.both_engines
def test_fit_with_distant_timestamp_keeps_value_and_type(run_fit, tmp_path):
    expiry = datetime(9999, 12, 31, 0, 0, 0, 123456, timezone.utc)
    source = tmp_path / "in.parquet"
    pq.write_table(pa.table({"expiry": [expiry] * 3, "x": [1, 2, 9]}), source)
    flags = ["--features", "x", "--k", "2"]
    assert run_fit(source, *flags).assignments["expiry"] == [expiry] * 3
    run_fit(source, *flags, "--assignments-format", "csv", output=tmp_path / "csv")
    [file] = (tmp_path / "csv" / "assignments").glob("*.csv")
    first_fields = [line.partition(",")[0] for line in file.read_text().splitlines()]
    assert first_fields == ["expiry", *["9999-12-31T00:00:00.123456Z"] * 3]


def test_read_partition_values_with_leading_zeros_stay_distinct(read_rows, tmp_path):
    for code in ("00123", "123"):
        directory = tmp_path / "in" / f"zip={code}" / "day=1"
        directory.mkdir(parents=True)
        pq.write_table(pa.table({"x": [1], "y": [2]}), directory / "part.parquet")
    assert sorted(read_rows(None, name="in")) == [(1, 2, "00123", 1), (1, 2, "123", 1)]


def test_read_short_row_stops_unless_permissive(read_rows):
    with pytest.raises(InputError, match=r"line 4 has 2 fields.*mode=PERMISSIVE") as caught:
        read_rows("x,y,channel\n2,2500,web\n3,3500,web\n4,45")
    assert "4,45" not in str(caught.value)
    assert read_rows(None, source_option={"mode": "PERMISSIVE"})[-1] == (4, 45, None)


def test_read_three_decimals_beside_integers_stops(read_rows):
    with pytest.raises(InputError, match="--decimal"):
        read_rows("x\ty\n1\t950\n2\t1.250\n3\t12.500\n4\t800\n")


def test_read_zoneless_time_in_daylight_saving_gap_is_unchanged(engine, read_rows, monkeypatch):
    monkeypatch.setattr(engine, "time_zone", "America/New_York")
    [(zoneless, zoned)] = read_rows("x,y\n2024-03-10 02:30:00,2024-03-10T02:30:00+02:00\n")
    assert zoneless == datetime(2024, 3, 10, 2, 30)
    assert zoned == datetime(2024, 3, 10, 0, 30, tzinfo=timezone.utc)
