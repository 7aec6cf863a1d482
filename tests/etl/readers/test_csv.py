"""Files as people save them. These go through the reader alone, which is quicker than a job."""

import bz2
import datetime
import gzip

import pytest

from sparkkm import InputError
from sparkkm.etl.readers.csv import blocks, splits, table
from sparkkm.etl.readers.listing import FileListing
from sparkkm.etl.sql_conf import override_sql_conf

CLEAN = "id,place,x,y\n0042,NA,1.5,2\n0043,Zürich,1000.25,-3\n0044,Oslo,2,4\n"
ROWS = [("0042", "NA", 1.5, 2), ("0043", "Zürich", 1000.25, -3), ("0044", "Oslo", 2, 4)]
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")
SAME_TABLE = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "runs of spaces": " " + CLEAN.replace(",", "   "),
    "a space after each comma": CLEAN.replace(",", ", "),
    "decimal commas": EUROPEAN,
    "decimal commas under a title": "Sales\n"
    + EUROPEAN.replace(";2\n", ";2,0\n").replace(";2;4", ";2,0;4,0").replace("-3", "-3,0"),
    "thousands": EUROPEAN.replace("1000,25", "1.000,25"),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "all quoted, with a mark": ('"' + CLEAN.replace(",", '","').replace("\n", '"\n"')[:-1]).encode(
        "utf-8-sig"
    ),
    "Windows": CLEAN.replace("\n", "\r\n").encode("cp1252"),
    "mixed line ends": CLEAN.replace("\n", "\r\n", 2),
    "old Mac line ends": CLEAN.replace("\n", "\r"),
    "UTF-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "a title": "Sales report\nExported on Monday\n\n" + CLEAN,
    "a padded title": "Sales report,,,\n,,,\n" + CLEAN,
    "empty rows": CLEAN.replace("\n0044", "\n\n,,,\n0044") + ",,,\n\n",
    "capitals": CLEAN.replace("x,y", "X,Y"),
    "one or two tabs": CLEAN.replace(",", "\t")
    .replace("\t", "\t\t", 5)
    .replace("\t2\n", "\t\t2\n"),
    "remarks with commas": "# made by a, b, c and d, on Monday\n# in metres\n" + CLEAN,
    "a key and a value above": "Exported,2024-01-31\n" + CLEAN,
    "Excel's delimiter line": "sep=;\n" + EUROPEAN,
    "big-endian UTF-16": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "no last line end": CLEAN.rstrip().encode("utf-16"),
    "joined end to end": "Sales\n" + CLEAN.replace("0044", "\ufeffSales\nid,place,x,y\n0044"),
    "a delimiter after each row": CLEAN.replace("\n", ",\n").replace("y,", "y"),
    "a repeated header": CLEAN.replace("0044", "id,place,x,y\n0044"),
}


@pytest.mark.parametrize("variant", SAME_TABLE)
def test_read_any_dialect_returns_same_rows(read_rows, variant):
    assert read_rows(SAME_TABLE[variant]) == ROWS


def test_read_gzip_returns_same_rows(read_rows):
    assert read_rows(gzip.compress(EUROPEAN.encode()), name="in.csv.gz") == ROWS


@pytest.mark.parametrize("text", ["1.5,2\n3,4\n", "1,5;2\n3;4\n", "1.5 2\n 3  4\n"])
def test_read_without_header_uses_all_columns(read_rows, text):
    assert read_rows(text, features=None) == [(1.5, 2), (3, 4)]


@pytest.mark.parametrize(
    ("text", "flags", "rows"),
    [
        (",spend\n0,1.5\n1,2.5\n", {}, [("0", 1.5), ("1", 2.5)]),
        ("city\nNew York\nSan Jose\n", {}, [("New York",), ("San Jose",)]),
        ("y,n\nn,y\ny,n\n", {}, [("y", "n"), ("n", "y"), ("y", "n")]),
        ("0,1,2\n3,4,5\n0,1,2\n", {"header": True}, [(3, 4, 5), (0, 1, 2)]),
    ],
)
def test_read_header_like_rows_loses_no_row(read_rows, text, flags, rows):
    assert read_rows(text, features="*", **flags) == rows


def test_read_quoted_line_breaks_keeps_one_field(read_rows):
    assert read_rows('note,x,y\n"two\nlines, ""quoted""",1,2\n plain ,3,4\n') == [
        ('two\nlines, "quoted"', 1, 2),
        (" plain ", 3, 4),
    ]


def test_read_all_features_excludes_id_and_unnamed_columns(read_rows):
    assert read_rows("id,x,,\n07,1,,\n08,2,,see note\n", features="*", id="ID") == [
        ("07", 1, None, None),
        ("08", 2, None, "see note"),
    ]


@pytest.mark.parametrize(
    ("fields", "flags"),
    [
        (("2024-02-01", "2024-02-13"), {}),
        (("01/02/2024", "13/02/2024"), {}),
        (("2/1/2024", "2/13/2024"), {}),
        (("1 Feb 2024", "13 Feb 2024"), {}),
        (("1-2-24", "13-2-24"), {"date_format": "d-M-yy"}),
    ],
)
def test_read_date_formats_returns_same_dates(read_rows, fields, flags):
    rows = read_rows("x,y\n" + "".join(f"{field},1\n" for field in fields), **flags)
    assert [row[0].astimezone(datetime.timezone.utc).date().isoformat() for row in rows] == [
        "2024-02-01",
        "2024-02-13",
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "x,y\n1,2\n3,n/a\n5,12 kg\n6,7\n",
            r"'y' has 2 values that are not numbers \(for example '12 kg'\)",
        ),
        ("x,y\n1,$5\n2,€6\n", r"'y' mixes numbers with \$ and with €"),
        ("x,y\n1,5%\n2,0.1\n", "'y' mixes numbers with % and with no symbol"),
        ("x;y\n1,234;2\n5,678;3\n", "'1,234' may be a fraction or a number of thousands"),
        ("x;y\n" + "1;2\n" * 70_000 + "1;1,234\n", "a fraction or a number of thousands"),
        ("x,y\n" + "1,2\n" * 9 + "1,2,,,lost\n", "line 11 has 5 fields"),
        ("x,y\n01/02/2024,1\n03/04/2024,2\n", "more than one date"),
        ("x,y\n" + "1,2\n" * 9 + "1,2,3\n", "line 11 has 3 fields"),
        (b"x,y,z\n" + b"1,2,a\n" * 200_000 + b"1,2,\xe9\n", "--encoding"),
        ("x,z\n1,2\n", "no column 'y'"),
        ('x,y,z\n1,2,"5 inch\n3,4,b\n5,6,c\n', "line 2 has a quote"),
        ("price\n1,5\n2,25\n3,75\n", "title or the name of a single column"),
        ("0,1,2\n1.5,2.5,3.5\n", "column numbers or data"),
        ("z,x,y\na,1,2\nb,3,4\nTotal,4,6\n", "sum of other rows"),
        ("", "no rows"),
    ],
    ids=[
        "word among numbers",
        "two currencies",
        "percent and plain",
        "ambiguous number",
        "late ambiguous number",
        "field after empty ones",
        "ambiguous date",
        "ragged",
        "late accent",
        "no column",
        "open quote",
        "one column",
        "numbered",
        "total",
        "empty",
    ],
)
def test_read_unsafe_input_raises_with_cause(read_rows, text, message):
    with pytest.raises(InputError, match=message):
        read_rows(text)


def test_read_serial_number_among_dates_raises(read_rows):
    with pytest.raises(InputError, match=r"not dates \(for example '46130'"):
        read_rows("x,y\n2026-04-17,1\n46130,2\n2026-04-19,3\n")


def test_read_with_flags_overrides_detection(read_rows):
    assert read_rows("x;y\n1,234;2\n", decimal=",") == [(1.234, 2)]
    assert read_rows("2023|2024\n1|2\n", features="2024", header=True, delimiter="|") == [("1", 2)]
    assert read_rows(
        "a,b,c\nx,y,z\n1,2,Щи\n".encode("cp1251"), encoding="cp1251", skip_rows="1"
    ) == [(1, 2, "Щи")]


def test_read_directory_or_glob_returns_all_files(read_rows, tmp_path):
    (tmp_path / "days").mkdir()
    for name, text in (("a.csv", "x,y\n1,2\n"), ("b.csv", "x,y\n3,4\n"), ("_SUCCESS", "")):
        (tmp_path / "days" / name).write_text(text)
    assert (
        sorted(read_rows(None, name="days"))
        == sorted(read_rows(None, name="days/*.csv"))
        == [(1, 2), (3, 4)]
    )
    assert read_rows("x,y\n1,2\n", name="odd [1].csv") == [(1, 2)]
    (tmp_path / "days" / "c.csv").write_text("y,x\n5,6\n")
    with pytest.raises(InputError, match=r"c\.csv, line 1 has 2 fields and does not match"):
        read_rows(None, name="days")


@pytest.mark.parametrize("kind", ["parquet", "orc", "json", "table", "jdbc"])
@pytest.mark.long
def test_read_other_sources_returns_rows(spark, read_rows, tmp_path, kind):
    df = spark.createDataFrame([(1.0, 2.0)], ["x", "y"])
    if kind == "table":
        df.write.saveAsTable("points")
        assert read_rows(None, input="table:points") == [(1, 2)]
    elif kind == "jdbc":
        spark._jvm.System.setProperty("derby.stream.error.file", str(tmp_path / "derby.log"))
        options = {"url": "jdbc:derby:memory:points;create=true", "dbtable": "points"}
        df.write.format("jdbc").options(**options).save()
        assert read_rows(None, input="-", format="jdbc", source_option=options) == [(1, 2)]
    else:
        df.write.format(kind).save(str(tmp_path / "data"))
        assert read_rows(None, name="data") == [(1, 2)]


def test_read_json_numbers_with_word_raises(spark, read_rows):
    with pytest.raises(InputError, match="'y' has 1 values"):
        read_rows('{"x": 1, "y": 2}\n{"x": 1, "y": "n/a"}\n', name="in.jsonl")


def test_read_uppercase_format_returns_same_rows(read_rows):
    assert read_rows(EUROPEAN, format="CSV") == ROWS


@pytest.mark.parametrize("text", ["x,y\n1,2\n", "x y\n1 2\n"])
def test_read_partition_directories_adds_columns(read_rows, tmp_path, text):
    for directory in ("all/store=007/day=1", "all/store=008/day=2"):
        (tmp_path / directory).mkdir(parents=True)
        (tmp_path / directory / "part.csv").write_text(text)
    assert sorted(read_rows(None, "*", name="all")) == [(1, 2, "007", "1"), (1, 2, "008", "2")]
    assert sorted(read_rows(None, "x,y,day", name="all")) == [(1, 2, "007", 1), (1, 2, "008", 2)]
    assert read_rows(None, name="all/store=007/day=1") == [(1, 2)]


def test_read_with_null_value_returns_null_text(read_rows):
    assert read_rows(CLEAN, "place", source_option={"nullValue": "NA"})[0][1] is None


def make_csv_text(delimiter=",", end="\n", rows=1000, **notes):
    lines = [["id", "x", "y", "note"]]
    lines += [
        [str(index), str(index % 7), str(index % 5), notes.get(f"at{index}", "ok")]
        for index in range(rows)
    ]
    return "".join(delimiter.join(line) + end for line in lines)


@pytest.mark.parametrize(
    "text",
    [
        make_csv_text(end="\r\n", at9='"call back'),
        make_csv_text(", ", at9='"call back'),
        make_csv_text("\t", at9='"call back'),
        make_csv_text(";", "\r", at9='"call back'),
        make_csv_text(" ", at9='"call'),
        make_csv_text(at9='"call back', at500='"a, b"'),
        make_csv_text(at9='"call back', at500='6 inch"'),
        make_csv_text(at9='"', at10='"'),
        make_csv_text(rows=10, at9='"call back'),
        make_csv_text(rows=11, at9='"call back').removesuffix(",ok\n"),
    ],
    ids=range(10),
)
def test_read_unbalanced_quote_raises_with_line_number(read_rows, text):
    with pytest.raises(InputError, match="line 11 has a quote"):
        read_rows(text)


@pytest.mark.parametrize(
    ("field", "note", "options"),
    [
        ('6" nail', '6" nail', {}),
        ('"Big" Joe', '"Big" Joe', {}),
        (r'"say \"hi\", twice"', 'say "hi", twice', {}),
        (r"C:\new", r"C:\new", {}),
        (r'"C:\a, b\"', "C:\\a, b\\", {}),
        ('"a, b\n\nc, d, e, f"', "a, b\n\nc, d, e, f", {}),
        ('"call back', '"call back', {"quote": ""}),
        ('"sizes\n1,2,3,4"', "sizes\n1,2,3,4", {"multiLine": "true"}),
        ("'a, b'", "a, b", {"quote": "'", "multiLine": "false", "header": "true"}),
    ],
)
def test_read_quotes_within_one_row_returns_field(read_rows, field, note, options):
    rows = read_rows(make_csv_text(rows=20, at9=field), source_option=options)
    assert (len(rows), rows[9][3]) == (20, note)


@pytest.fixture
def small_splits(monkeypatch):
    """Read a file of a few kilobytes as a large one is read: in several ranges, and uncached."""
    monkeypatch.setattr(splits, "MAX_SPLIT_BYTES", 2500)
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 1000)
    monkeypatch.setattr(table, "_MAX_CACHED_MEMORY_FRACTION", 0)


@pytest.mark.both_engines
@pytest.mark.parametrize(
    ("encoding", "note"), [("utf-8", "é"), ("utf-16", "Ċ"), ("utf-8", "a\nb\nc")]
)
def test_read_split_file_returns_same_rows(read_rows, small_splits, encoding, note):
    text = make_csv_text(rows=400).replace("ok", f'"{note}"').encode(encoding)
    assert read_rows(text) == [(str(index), index % 7, index % 5, note) for index in range(400)]


def test_read_files_that_only_spark_can_open_returns_same_rows(
    spark, engine, read_rows, tmp_path, monkeypatch
):
    monkeypatch.setattr(engine, "locate_files", lambda files: None)
    (tmp_path / "in" / "day=a b").mkdir(parents=True)
    text = make_csv_text(rows=400).replace("ok", '"a\nb\nc"')
    (tmp_path / "in" / "day=a b" / "1.csv").write_text(text)
    with override_sql_conf(spark, {"spark.sql.files.maxPartitionBytes": "1500"}):
        rows = read_rows(None, name="in")
    assert rows == [(str(index), index % 7, index % 5, "a\nb\nc", "a b") for index in range(400)]


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_read_lines_with_any_split_size_returns_each_line_once(
    engine, tmp_path, monkeypatch, line_end
):
    text = line_end.join(["a", "", "bcd", "e" * 9, "f", "g", ""])
    (tmp_path / "in.csv").write_bytes(text.encode())
    listing = FileListing.from_path(engine.resolve_path(str(tmp_path / "in.csv")))
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 3)
    for split_bytes in range(1, 12):
        monkeypatch.setattr(splits, "MAX_SPLIT_BYTES", split_bytes)
        partitions = splits.read_lines(engine, listing, True).map_partitions(list, ["line"])
        lines = [batch[0][0].as_py() for batches in partitions for batch in batches]
        assert len(partitions) > 1
        assert b"\n".join([*lines, b""]).decode() == text


@pytest.mark.both_engines
def test_read_split_file_with_error_raises_with_line_number(read_rows, small_splits):
    with pytest.raises(InputError, match="line 302 has 21 fields"):
        read_rows(make_csv_text(rows=400, at300="ok" + "," * 17 + "lost"))


def test_read_error_after_quoted_line_breaks_gives_line_number(read_rows):
    text = make_csv_text(rows=20, at3='"a\nb\n\nc"', at9="ok,lost").replace("\n7,", "\n\n7,")
    with pytest.raises(InputError, match="line 15 has 5 fields") as error:
        read_rows(text)
    assert "lost" not in str(error.value)


def test_read_rows_of_several_lengths_keeps_their_order(read_rows):
    text = "x,y,z\n1,2,a\n2,3\n3,4,b\n4\n\n5,6,c\n6,7\n7,8,d\n8,9,e\n"
    rows = read_rows(text, source_option={"mode": "PERMISSIVE"}, invalid="keep")
    assert [row[0] for row in rows] == list(range(1, 9))
    assert [row[2] for row in rows] == ["a", None, "b", None, "c", None, "d", "e"]


@pytest.mark.parametrize(
    ("text", "flags", "note"),
    [
        ('x§y§z\n1§2§"a§b"\n', {"delimiter": "§"}, "a§b"),
        ('x, y, z\n1, 2, "a,  ""b"", c"\n', {}, 'a,  "b", c'),
        ('x,y,z\n# a,"b\n1,2,"a\n#b"\n', {"source_option": {"comment": "#"}}, "a\n#b"),
        ("x,y,z\n1,2,a\0b\n", {"encoding": "utf-8"}, "a\0b"),
    ],
    ids=["non-ASCII delimiter", "padding", "comment", "NUL"],
)
def test_read_syntax_that_pyarrow_lacks_returns_field(read_rows, text, flags, note):
    assert read_rows(text, **flags) == [(1, 2, note)]


def test_read_null_value_in_every_field_keeps_row(read_rows):
    rows = read_rows("x,y\n1,2\nNA,NA\n3,4\n", source_option={"nullValue": "NA"}, invalid="keep")
    assert rows == [(1, 2), (None, None), (3, 4)]


SALES = "".join(f"{index},shop {index},{index % 9 + 1},{index % 4}.5\n" for index in range(300))
SUMS = "1491,600"


@pytest.mark.parametrize(
    "body",
    [
        f"{SALES}Total,,{SUMS}\n",
        f"{SALES},Grand total:,{SUMS}\n",
        f"{SALES},Gesamt,1491,2.0\n",
        f"{SALES},,{SUMS}\n",
        f",All shops together,{SUMS}\n{SALES}",
        f"{SALES},Subtotal,{SUMS}\n{SALES},Subtotal,{SUMS}\n,Total,2982,1200\n",
    ],
    ids=["first field", "second field", "German, with a mean", "no label", "on top", "subtotals"],
)
def test_read_total_row_raises_unless_dropped(read_rows, small_splits, body):
    with pytest.raises(InputError, match=r"sum of other rows.*--totals drop"):
        read_rows("id,name,x,y\n" + body)
    assert len(read_rows(None, totals="drop")) == 300 * body.count(SALES)


def test_read_data_rows_named_total_keeps_them(read_rows):
    assert read_rows("name,x,y\nShell,1,2\nBP,3,4\nTotal,2,5\n")[-1] == ("Total", 2, 5)
    assert (
        len(read_rows("name,x,y\n" + "a,1,2\nb,2,2\nTotal,1,3\n" * 9 + "a,1,1\nTotal,1,1\n")) == 29
    )
    assert len(read_rows("name,x,y\na,1,2\nb,3,4\nTotal,4,6\n", totals="keep")) == 3


@pytest.mark.parametrize(
    ("files", "expected_values"),
    [
        (["x;y\n48.1371;1,250\n"], None),
        (["x;y\n48.1371;1.250\n"], None),
        (["x;y\n1;1.25\n", "x;y\n1;1,250\n"], None),
        (["x,y\n1,1.25\n", 'x,y\n1,"1,250"\n'], None),
        (['x,y\n1,"1,25"\n', "x,y\n1,1.250\n"], None),
        (['x,y\n1.5,"1,250"\n'], [1250]),
        (["x,y\n1,1.250\n"], [1.25]),
        (["x;y\n1,5;1.250\n"], [1250]),
        (["x;y\n1,5;1,250\n"], [1.25]),
        (["x;y\n48.1371;1,25\n"], [1.25]),
        (["x;y\n1;1,250\n" + "1;2\n" * 600 + "1;0,5\n"], [0.5, 1.25, *[2] * 600]),
        (["x;y\n1;+1 250,5\n2;\u22121\u2019000\n"], [-1000, 1250.5]),
    ],
    ids=range(12),
)
def test_read_decimal_mark_infers_or_raises(read_rows, tmp_path, files, expected_values):
    (tmp_path / "in").mkdir()
    for index, text in enumerate(files):
        (tmp_path / "in" / f"{index}.csv").write_text(text, encoding="utf-8")
    if expected_values is None:
        with pytest.raises(InputError, match=r"'y'.*--decimal"):
            read_rows(None, name="in")
    else:
        assert sorted(row[1] for row in read_rows(None, name="in")) == expected_values


def test_read_late_values_determines_column_kind(read_rows):
    ages = "x,age\n" + "1,unknown\n" * 120_000 + "".join(f"2,{20 + index}\n" for index in range(50))
    with pytest.raises(InputError, match="'age' has 120,000 values that are not numbers"):
        read_rows(ages, "x,age")
    assert read_rows("x,y\n" + "1,\n" * 3000 + "2,red\n")[-1] == (2, "red")
    dates = read_rows("x,y\n" + "01/02/2024,1\n" * 3000 + "13/02/2024,2\n")
    assert dates[0][0].astimezone(datetime.timezone.utc).month == 2


@pytest.mark.parametrize("price", ["(12.50)", "12kg", "$1.5M"])
def test_read_amounts_with_units_raises(read_rows, price):
    with pytest.raises(InputError, match="'y' has 2 values that are not numbers"):
        read_rows(f"x,y\n1,{price}\n2,{price}\n")


def test_read_codes_returns_categories(read_rows):
    codes = ["A1", "Zone 2", "18-24", "Q3", "SKU-7", "4WD"]
    assert [
        row[1] for row in read_rows("x,y\n" + "".join(f"1,{code}\n" for code in codes))
    ] == codes


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ("2021,2022,2023\n1.5,2.5,3.5\n", [(1.5, 2.5, 3.5)]),
        ("land,2021,2022\n7,10,20\n8,30,40\n", [(7, 10, 20), (8, 30, 40)]),
        ("2021-01-31,2021-02-28\n1,2\n3,4\n", [(1, 2), (3, 4)]),
        ("2021,2022\n2019,2020\n", [(2021, 2022), (2019, 2020)]),
        ('"x" "y"\n"1" 1.5 2\n"2" 3 4\n', [("1", 1.5, 2), ("2", 3, 4)]),
        ("x\ty\ngene a\t1\t2\ngene b\t3\t4\n", [("gene a", 1, 2), ("gene b", 3, 4)]),
        ("1\t2\n3\t\t4\n5\t6\n", [(1, 2), (3, 4), (5, 6)]),
        ("x\ty\tz\n1\t\t3\n4\t5\t6\n", [(1, None, 3), (4, 5, 6)]),
    ],
    ids=[
        "years",
        "a name and years",
        "dates",
        "years below",
        "R",
        "R's tabs",
        "tabs",
        "empty field",
    ],
)
def test_read_unusual_header_or_delimiter_returns_rows(read_rows, text, rows):
    assert read_rows(text, features="*") == rows


def test_read_integers_above_fractions_raises(read_rows):
    with pytest.raises(InputError, match="--header or --no-header"):
        read_rows("400,450,500\n" + "0.1,0.2,0.3\n" * 5)


def test_read_null_token_of_numbers_applies_to_text(read_rows):
    text = "x,sex,weight\n1,NA,NA\n2,male,3\n3,None,4\n"
    assert [row[1] for row in read_rows(text, "x,sex")] == [None, "male", "None"]
    assert read_rows(text.replace("NA,NA", "NA,2"), "x,sex")[0][1] == "NA"


@pytest.mark.parametrize(
    ("encoding", "word"), [("ms932", "①髙橋"), ("cp949", "똠방"), ("cp950", "碁恒")]
)
def test_read_windows_encoding_returns_extended_characters(read_rows, encoding, word):
    assert read_rows(f"x,y,{word}\n1,2,{word}\n".encode(encoding), encoding=encoding) == [
        (1, 2, word)
    ]


def test_read_many_columns_returns_all(read_rows):
    names, fields = ([f"{prefix}{index}" for index in range(2000)] for prefix in ("c", "0."))
    rows = read_rows("\n".join(map(",".join, [names, fields, fields])), "*")
    assert rows == [tuple(map(float, fields))] * 2


@pytest.mark.parametrize("note", ["Source: the shop", "(2 rows)", "Source: the shop,,"])
def test_read_footnote_with_impute_raises(read_rows, note):
    text = f"id,x,y\n1,2,3\n2,3,4\n{note}\n"
    with pytest.raises(InputError, match="line 4 is a note"):
        read_rows(text, invalid="impute")
    assert read_rows(text, invalid="skip")[-1][1:] == (None, None)


def test_read_without_header_loses_no_column_or_row(read_rows):
    assert (
        read_rows("1\t\t2\n3\t\t4\n", None) == read_rows("1,2,\n3,4,\n", None) == [(1, 2), (3, 4)]
    )
    assert len(read_rows("oops,1.5\n2,2.5\n3,3.5\n", "*", invalid="keep")) == 3
    with pytest.raises(InputError, match="line 601 has 3 fields"):
        read_rows("1,2,\n" * 600 + "1,2,3\n", None)


@pytest.mark.parametrize(
    "text",
    [
        'id;x;y;note\na;27 000,5;1 000;ok\nb;27 000,5;1 000;"call\nc;27 000,5;1 000;pipe 5"\n',
        'x,y,note\n1,2,ok\n1,,"call\n2,,ok\n3,NA,pipe 5"\n',
        'name,x,y,note\nAl,1,2,ok\n"Doe, A",5,6,"call back\nPoe,1,2,pipe 5"\n',
    ],
)
def test_read_rows_joined_by_two_quotes_raises(read_rows, text):
    with pytest.raises(InputError, match="line 3 has a quote"):
        read_rows(text, invalid="keep")


def test_read_multiline_address_returns_one_field(read_rows):
    assert len(read_rows('x,to\n4,Al\n5,"Acme\n12, High Street\nLeeds"\n', "x")) == 2


def test_read_title_with_spaces_detects_tab_delimiter(read_rows):
    assert read_rows('Sales\nby shop\n\nx\ty\tnote\n1\t2\t"a\tb"\n') == [(1, 2, "a\tb")]


def test_read_extra_field_with_empty_last_column_raises(read_rows):
    with pytest.raises(InputError, match="line 5 has 5 fields"):
        read_rows("id,x,y,note\n1,2,3,\n2,3,4,hi\n3,4,5,\n13,1,250,30,\n")


def test_read_skip_rows_with_blank_lines_keeps_data_rows(read_rows):
    assert read_rows("Sales\n\nx,y\n1,2\n3,4\n", "*", skip_rows="2") == [(1, 2), (3, 4)]
    assert read_rows("3,4\nx,y\n1,2\n3,4\n", skip_rows="1") == [(1, 2), (3, 4)]


def test_read_first_row_of_years_detects_header_or_raises(read_rows):
    assert read_rows("2021,2022,2023\n1.5,2.5,3.5\n" * 2, "*") == [(1.5, 2.5, 3.5)] * 2
    with pytest.raises(InputError, match="--header or --no-header"):
        read_rows("1987,2010\n1500,1700\n1600,1800\n", None)


def test_read_different_header_in_body_raises(read_rows):
    with pytest.raises(InputError, match="line 3 has 5 fields and does not match"):
        read_rows("id,x,y,a,b\n1,2,3,4,5\ncustomer,y,x,c,d\n1,3,2,4,5\n2,3,2,4,5\n", invalid="skip")


def test_read_ambiguous_number_beside_list_raises(read_rows):
    with pytest.raises(InputError, match="--decimal"):
        read_rows('x,y,sizes\n1,1.250,"1,2"\n')


@pytest.mark.parametrize(
    ("body", "rows"),
    [
        ("a,5,-7\nb,-4,9\nc,3,-1\nTotal,4,1\n", 3),
        (
            "a,1,2\nb,3,4\nTown total,4,6\nc,5,1\nd,2,2\nTown total,7,3\nRegion total,11,9\n" * 2
            + "Total,22,18\n",
            8,
        ),
        ("a,2,3\n" * 9 + "All Saints,1,1\nb,2,5\n" * 3 + "Total,27,45\n", 15),
    ],
    ids=["both signs", "several levels", "real rows with such names"],
)
def test_read_totals_drop_removes_only_total_rows(read_rows, body, rows):
    assert len(read_rows("name,x,y\n" + body, totals="drop")) == rows


def test_read_average_beside_total_raises(read_rows):
    with pytest.raises(InputError, match=r"data row 4 is a sum.*any like data row 3"):
        read_rows("name,x,y\na,1,2\nb,3,4\nAverage,2,3\nTotal,4,6\n", totals="drop")


def test_read_grand_total_of_files_drops_it(read_rows, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "1.csv").write_text("name,x,y\na,1,2\nb,3,4\n")
    (tmp_path / "in" / "2.csv").write_text("name,x,y\nc,5,6\nGrand total,9,12\n")
    assert len(read_rows(None, name="in", totals="drop")) == 3


@pytest.mark.parametrize("field", ["13/02/2024 3:04 pm", "2024/02/13 15:04:00.123"])
def test_read_time_of_day_returns_time(read_rows, field):
    [(time, _)] = read_rows(f"x,y\n{field},1\n")
    assert f"{time.astimezone(datetime.timezone.utc):%m-%d %H:%M}" == "02-13 15:04"


@pytest.mark.parametrize("pattern", ["dd/mm/yyyy", "%d/%m/%Y", "DD/MM/YYYY"])
def test_read_foreign_date_format_raises(read_rows, pattern):
    with pytest.raises(InputError, match="M the month"):
        read_rows("x,y\n01/02/2024,1\n", date_format=pattern)


@pytest.mark.parametrize("between", ["", " ", ","])
@pytest.mark.long
def test_read_several_json_values_on_line_raises(spark, read_rows, between):
    row = '{"x": 1, "y": 2, "z": [{"a": "}{"}, {"a": "b"}]}'
    assert len(read_rows(f"{row}\n{row}\n", name="in.jsonl")) == 2
    with pytest.raises(InputError, match="several JSON values on one line"):
        read_rows(f"{row}\n{row}{between}{row}\n", name="in.jsonl")


@pytest.mark.parametrize(
    ("first", "late", "text"),
    [
        ("a.json", "_late.json", '{"x": 1, "y": 2}'),
        ("a.txt", "_late.txt", "x,y\n1,2"),
        ("a.csv", "__late/a.csv", "x,y\n1,2"),
    ],
)
def test_read_file_with_leading_underscore_raises(spark, read_rows, tmp_path, first, late, text):
    for name in (first, late):
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "in" / name).write_text(text)
    with pytest.raises(InputError, match=late):
        read_rows(None, name="in")


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        ('{"x": 1, "y": 2}\n{"X": 1, "y": 2}', {"name": "in.json"}, "'x' in 2 ways"),
        # The last byte gives the length of ORC's postscript, and these two fail differently.
        (b"ORC\x01" + b"text" * 100, {"name": "in.orc"}, "damaged"),
        (b"ORC\x01" + b"link" * 100, {"name": "in.orc"}, "damaged"),
    ],
    ids=range(3),
)
def test_read_invalid_json_or_orc_raises_with_cause(spark, read_rows, content, flags, message):
    with pytest.raises(InputError, match=message):
        read_rows(content, **flags)


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        (bz2.compress(make_csv_text().encode())[:-99], {"name": "in.csv.bz2"}, "damaged"),
        # This one ends after the sample.
        (gzip.compress(b"x,y\n" + b"1,2\n" * 600_000)[:-99], {"name": "in.csv.gz"}, "damaged"),
        (None, {"name": "in.csv["}, "does not exist"),
        (CLEAN, {"source_option": {"quote": "''"}}, "one character"),
        ("x,y\n1/2/2020,1\n", {"date_format": "d/M/yyyy jj"}, "cannot use this --date-format"),
    ],
    ids=range(5),
)
def test_read_invalid_file_or_option_raises_with_cause(read_rows, content, flags, message):
    with pytest.raises(InputError, match=message):
        read_rows(content, **flags)
