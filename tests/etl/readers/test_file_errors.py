"""Files that change or fail while a job reads them, and values that readers disagree on."""

import errno
from datetime import timedelta

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from sparkkm import InputError
from sparkkm.etl.engines.local import LocalEngine
from sparkkm.etl.readers.csv import splits
from sparkkm.etl.readers.listing import FileListing


@pytest.fixture
def lines(tmp_path):
    (tmp_path / "in.csv").write_text("x\n1\n2\n")
    engine = LocalEngine()
    listing = FileListing.from_path(engine.resolve_path(str(tmp_path / "in.csv")))
    return splits.read_lines(engine, listing, is_splittable=True)


def test_read_lines_after_file_was_truncated_raises(lines, tmp_path):
    assert lines.count_rows() == 1
    (tmp_path / "in.csv").write_text("x\n1\n")
    with pytest.raises(InputError, match="input changed"):
        lines.count_rows()


def test_read_lines_with_transient_error_raises_error_that_spark_retries(lines, monkeypatch):
    def reset_connection(_):
        raise OSError(errno.ECONNRESET, "Connection reset")

    monkeypatch.setattr(splits._FileRange, "read_chunks", reset_connection)
    with pytest.raises(OSError, match=r"in\.csv failed: .*Connection reset"):
        lines.count_rows()


def test_read_time_with_ambiguous_zone_abbreviation_raises(read_rows):
    with pytest.raises(InputError, match=r"not dates \(for example '2024-07-01 12:00:00 BST'"):
        read_rows(
            "x,y\n2024-07-01 12:00:00Z,1\n2024-07-02 12:00:00Z,1\n2024-07-01 12:00:00 BST,2\n"
        )


def test_fit_on_arrow_duration_is_refused_but_copies_it(run_fit, tmp_path):
    stays = [timedelta(seconds=seconds) for seconds in (1, 2, 9)]
    pq.write_table(pa.table({"x": [1, 2, 9], "stay": stays}), tmp_path / "in.parquet")
    refused = run_fit(tmp_path / "in.parquet", "--k", 2, "--features", "stay")
    assert (refused.exit_code, "Convert it to a number" in refused.console_text) == (2, True)
    assert (
        run_fit(tmp_path / "in.parquet", "--k", 2, "--features", "x").assignments["stay"] == stays
    )


@pytest.mark.long
@pytest.mark.parametrize("name", ["local", "spark"])
def test_fit_on_spark_interval_measures_seconds(spark, run_fit, tmp_path, name):
    frame = spark.range(3).selectExpr("make_dt_interval(0, 0, CAST(id AS int)) AS stay")
    frame.write.parquet(str(tmp_path / "in"))
    run = run_fit(tmp_path / "in", "--k", 1, "--features", "stay", "--engine", name)
    assert run.summary["centers"] == [[60]]


def test_read_directory_with_empty_parquet_file_raises_only_for_zero_bytes(read_rows, tmp_path):
    (tmp_path / "in").mkdir()
    pq.write_table(pa.table({"id": ["a"], "x": [1], "y": [2]}), tmp_path / "in/a.parquet")
    no_rows = pa.table({name: pa.array([], pa.float64()) for name in ("id", "x", "y")})
    pq.write_table(no_rows, tmp_path / "in/b.parquet")
    assert repr(read_rows(None, name="in")) == "[('a', 1, 2)]"
    (tmp_path / "in/b.parquet").write_bytes(b"")
    with pytest.raises(InputError, match=r"b\.parquet has 0 bytes"):
        read_rows(None, name="in")


def test_fit_on_dates_after_year_9999_publishes_their_center(run_fit, tmp_path):
    days = pa.array([0, 1, 2**31 - 1], pa.int32()).cast(pa.date32())
    pq.write_table(pa.table({"day": days}), tmp_path / "in.parquet")
    run = run_fit(tmp_path / "in.parquet", "--k", 2, "--features", "day")
    assert run.summary["sizes"] == [2, 1]
    assert "5881580-07-11" in (run.output_directory / "clusters.csv").read_text()
