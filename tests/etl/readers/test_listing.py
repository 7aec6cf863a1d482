"""Every data file under INPUT is read, or an error names it."""

import gzip
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from sparkkm import InputError


def make_parquet_bytes(**columns):
    sink = io.BytesIO()
    pq.write_table(pa.table(columns), sink)
    return sink.getvalue()


FIRST_FILE = make_parquet_bytes(x=[1], y=[2])
SECOND_FILE = make_parquet_bytes(x=[3], y=[4])
BOTH_ROWS = [(1, 2), (3, 4)]
RECORDS = [{"x": 1, "y": 2}, {"x": 3, "y": 4}]
LARGE_CSV = b"x,y\n" + b"".join(b"%d,%d\n" % (n, n * n) for n in range(200_000))


@pytest.fixture
def read_directory(read_rows, tmp_path):
    """Write `files` (content by relative path) to tmp_path/in, and return the sorted rows."""

    def write_and_read(files, name="in", **flags):
        for path, content in files.items():
            (tmp_path / "in" / path).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "in" / path).write_bytes(
                content.encode() if isinstance(content, str) else content
            )
        return sorted(read_rows(None, name=name, **flags))

    return write_and_read


@pytest.mark.parametrize(
    ("files", "expected_rows"),
    [
        ({"a.parquet": FIRST_FILE, "late/b.parquet": SECOND_FILE}, BOTH_ROWS),
        ({"a b/100%.parquet": FIRST_FILE, "é+/b.parquet": SECOND_FILE}, BOTH_ROWS),
        (
            {
                "part-0": FIRST_FILE,
                "part-1": SECOND_FILE,
                "_SUCCESS": "{}",
                "_temporary/0/c.parquet": FIRST_FILE,
            },
            BOTH_ROWS,
        ),
        (
            {"a.parquet": FIRST_FILE, "b.parquet": make_parquet_bytes(x=[3], y=[4], z=[5])},
            [(1, 2, None), (3, 4, 5)],
        ),
        ({"day=1/a.csv": "x,y\n1,2\n", "extra.csv": "x,y\n3,4\n"}, [(1, 2, "1"), (3, 4, None)]),
        ({"at=3%3A00/late/a.csv": "x,y\n1,2\n"}, [(1, 2, "3:00")]),
        (
            {"a.csv": "x,y\n", "b.csv": "X, Y\n1,2\n", "c.csv.gz": gzip.compress(b"x,y\n3,4")},
            BOTH_ROWS,
        ),
        ({"a.csv": "Monday\nx,y\n1,2\n", "b.csv": "Tuesday\nx,y\n3,4\n", "c.csv": ""}, BOTH_ROWS),
        ({"03:00.parquet": FIRST_FILE, "04:00.parquet": SECOND_FILE}, BOTH_ROWS),
        ({"a.csv.zst": pa.compress(b"x,y\n1,2\n3,4\n", "zstd", asbytes=True)}, BOTH_ROWS),
    ],
    ids=range(10),
)
def test_read_directory_with_supported_layout_returns_rows_of_every_file(
    read_directory, files, expected_rows
):
    assert read_directory(files) == expected_rows


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (
            {"day=1/a.parquet": FIRST_FILE, "extra.parquet": SECOND_FILE},
            "would not read .*extra.parquet",
        ),
        ({"a.csv": "x,y\n1,2\n", "_late.csv": "x,y\n3,4\n"}, "would not read .*_late.csv"),
        ({"a.parquet": FIRST_FILE, "_late/b.parquet": SECOND_FILE}, "would not read .*b.parquet"),
        ({"a.parquet": FIRST_FILE, "b.csv": "x,y\n3,4\n"}, "mixes formats.*b.csv"),
        ({"a.csv": "x,y\n1,2\n", "b.xlsx": "PK"}, "b.xlsx"),
        (
            {"a.csv": "id,x,y\n1,2,3\n4,5,6\n7,8,9\n", "b.csv": "customer,y,x\n7,8,9\n"},
            "b.csv, line 1",
        ),
        ({"a.csv": "x,y\n1,2\n3,4\ny,x\n5,6\n"}, "a.csv, line 4"),
        ({"a.csv": "1,2\n3,4\n5,6\n", "b.csv": "y,x\n7,8\n"}, "b.csv, line 1"),
        (
            {"day=1/a.parquet": FIRST_FILE, "day=2/late/b.parquet": SECOND_FILE},
            "would not read .*b.parquet",
        ),
        ({"a.parquet": FIRST_FILE, "b.parquet._COPYING_": SECOND_FILE}, "would not read .*b.parq"),
        (
            {"a.csv": b"x,y,z\n1,2,Z\xfcrich\n3,4,Bern\n", "b.csv": "x,y,z\n1,2,Zürich\n"},
            "b.csv is not cp1252",
        ),
        ({"a.parquet": FIRST_FILE, "b.parquet": SECOND_FILE[:-20]}, "b.parquet is damaged"),
        ({"a.parquet": FIRST_FILE[:4] + b"\xff" * 60 + FIRST_FILE[64:]}, "a.parquet is damaged"),
        (
            {"a.parquet": FIRST_FILE, "b.parquet": make_parquet_bytes(x=["3"], y=[4])},
            "different types",
        ),
        ({"a.csv.gz": gzip.compress(LARGE_CSV)[:-1000]}, "a.csv.gz is damaged"),
        ({"a.csv.gz": gzip.compress(LARGE_CSV)[:1000]}, "a.csv.gz is damaged"),
        ({"a.arff": "% Iris\n@RELATION iris\n@ATTRIBUTE x REAL\n@DATA\n1\n"}, "ARFF"),
        ({"t/a.parquet": FIRST_FILE, "t/.hoodie/hoodie.properties": "a"}, "hudi table"),
        ({"t/data/a.parquet": FIRST_FILE, "t/metadata/v1.metadata.json": "{}"}, "iceberg table"),
    ],
    ids=range(19),
)
def test_read_directory_with_unreadable_file_raises_and_names_it(read_directory, files, message):
    with pytest.raises(InputError, match=message):
        read_directory(files, invalid="skip", features="*")


@pytest.mark.parametrize(
    "files",
    [
        {"a.json": json.dumps(RECORDS, indent=2)},
        {"a.json": json.dumps(RECORDS[:1], indent=2), "b.json": json.dumps(RECORDS[1:])},
    ],
    ids=range(2),
)
def test_read_json_arrays_returns_rows_of_every_file(spark, read_directory, files):
    assert read_directory(files) == BOTH_ROWS


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"03:00.json": json.dumps(RECORDS)}, "no colon"),
        (
            {"a.json": "\n".join(json.dumps(record, indent=2) for record in RECORDS)},
            "neither JSON Lines",
        ),
        ({"a.json": '{"x": 1, "y": 2}\n{"x": 3, "y'}, "is damaged"),
        ({"a.parquet": FIRST_FILE, "_delta_log/0.json": "{}"}, "lacks the package .* as delta"),
    ],
    ids=range(4),
)
def test_read_directory_that_spark_cannot_read_raises(spark, read_directory, files, message):
    with pytest.raises(InputError, match=message):
        read_directory(files, invalid="skip", features="*")


@pytest.mark.parametrize(
    "log_path", ["_delta_log/0.json", ".hoodie/x", "metadata/v1.metadata.json"]
)
def test_read_part_of_table_with_transaction_log_raises(read_directory, log_path):
    for part in ("in/day=1", "in/day=*/*.parquet", "in/day=1/a.parquet"):
        with pytest.raises(InputError, match="only its log says which rows are live"):
            read_directory({log_path: "{}", "day=1/a.parquet": FIRST_FILE}, part)


def test_read_directory_with_path_glob_filter_skips_other_files(spark, read_directory):
    files = {"a.csv": "x,y\n1,2\n", "notes.json": "{}" * 100}
    assert read_directory(files, source_option={"pathGlobFilter": "*.csv"}) == [(1, 2)]


def test_read_corrupt_file_with_ignore_corrupt_files_set_raises(spark, read_directory):
    spark.conf.set("spark.sql.files.ignoreCorruptFiles", "true")
    try:
        files = {"a.parquet": FIRST_FILE, "b.parquet": SECOND_FILE[:-20]}
        with pytest.raises(InputError, match="damaged"):
            read_directory(files, source_option={"mergeSchema": "false"})  # Spark's own reader
    finally:
        spark.conf.unset("spark.sql.files.ignoreCorruptFiles")
