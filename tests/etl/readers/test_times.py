"""Text is read as the times that Spark reads it as."""

import random
import re
from datetime import datetime, timezone

import pyarrow as pa
import pytest

from sparkkm import InputError
from sparkkm.core.preprocessing.columns import TIME, Column
from sparkkm.core.preprocessing.times import parse_time_zone
from sparkkm.etl.readers.text.planning import TrainingSchema
from sparkkm.etl.readers.text.time_parser import parse_times
from sparkkm.etl.readers.text.times import parse_time_columns
from tests.etl.memory_rows import collect_table, create_rows

# Spark writes the test's texts in these patterns, and both sides read them back.
PATTERNS = [
    "d/M/yyyy[ H:mm[:ss[.SSSSSS]]]",
    "M/d/yyyy h:mm[:ss[.SSSSSS]][ ]a",
    "yyyy.M.d[ H:mm[:ss[.SSSSSS]]]",
    "dd.MM.yy",
    "d-M-y",
    "M/d/yy hh:mma",
    "yyyyMMdd",
    "yyyyMMddHHmmss",
    "yyMMddHHmmS",
    "yyyyMMddHHmmssSSS",
    "dMMyyyy",
    "Mddyy Hmm",
    "ddMMMyyyy:HH:mm:ss",
    "LLLL yyyy",
    "yyyy-DDD",
    "yyyy D[ dd]",
    "yyyy-MM-dd kk:mm",
    "yyyy-MM-dd K:m:s a",
    "yyyy-MM-dd hh:mm",
    "yyyy-MM-dd HH:mm a",
    "yyyy-MM-dd a",
    "MM-dd",
    "HH:mm:ss,SSS",
    "yyyy年M月d日 H 'o''clock'",
    "d MMM ''yy",
    "yyyy-MM-dd'T'HH:mm:ss.SSSSSSSSS'Z'",
    "yyyy-MM-dd HH:mm[XXX]",
    "yyyy-MM-dd HH:mmXXX'['VV']'",
    "VV yyyy-MM-dd HH:mm",
    *(f"yyyy-MM-dd HH:mm:ss {letter * count}" for letter in "XxZ" for count in range(1, 6)),
    *(f"yyyy-MM-dd HH:mm:ss {letters}" for letters in ("O", "OOOO", "VV")),
]
# These are read with another pattern than they were written in, or as ISO 8601.
READ_PATTERN_BY_WRITTEN_PATTERN = {
    **{pattern: pattern for pattern in PATTERNS},
    "MMMM d, yyyy": "[MMMM][MMM] d, yyyy[ H:mm[:ss[.SSSSSS]]]",
    "d-MMM-yyyy H:mm": "d-[MMMM][MMM]-yyyy[ H:mm[:ss[.SSSSSS]]]",
    "dd/MM/yyyy": "[yyyy-MM-dd][dd/MM/yyyy]",
    "MMM d HH:mm:ss z yyyy": "MMM d HH:mm:ss z yyyy",
    "yyyy-M-d": None,
    "yyyy-MM-dd H:mm": None,
    "yyyy-MM-dd HH:mm:ss": None,
    "yyyy-MM-dd'T'HH:mm:ss.SSSSSSSSSXXX": None,
    "yyyy-MM-dd HH:mm:ss.SSS xx": None,
    "yyyy-MM-dd HH:mm:ssO": None,
    "yyyy-MM-dd HH:mm:ss VV": None,
    "yyyy-MM-dd HH:mm:ss z": None,
}
# Daylight saving time begins or ends in New York or Paris on the first four.
DAYS = ["2024-03-10", "2024-11-03", "2024-03-31", "2050-10-30", "2024-02-29", "1999-12-31"]
# Spark reads an offset of over 59 minutes and rare abbreviations, which are unreadable here.
# Before 1900, the rules of CET depend on the release of the time zone database.
KNOWN_DIFFERENCES = re.compile(r"GMT[+-]\d+:[6-9]\d|:\d\d [JS]T \d| CTT$|^(0|1[0-8]).*CET")


def mutate_text(text, generator):
    """Return `text` with one character deleted, inserted or replaced, or in another case."""
    index = generator.randrange(len(text))
    character = generator.choice("00112233456789 -+:./TZ")
    before, after = text[:index], text[index + 1 :]
    edits = [before + after, before + character + text[index:], before + character + after]
    return generator.choice([*edits, *edits, text[: index + 1], text.swapcase(), f" {text}\t"])


def make_texts(spark, set_session_time_zone, generator, time_count):
    """Return pairs of a pattern and a text, of which most are damaged."""
    pairs = []
    for zone in ("UTC", "America/New_York", "Europe/Paris", "Asia/Tokyo", "-03:30"):
        set_session_time_zone(zone)
        starts = [datetime.fromisoformat(f"{day}T00:00+00:00").timestamp() for day in DAYS]
        starts += [generator.randrange(2**32) for _ in DAYS]
        rows = [
            (pattern, int(generator.choice(starts) * 10**6) + generator.randrange(86_400 * 10**6))
            for pattern in READ_PATTERN_BY_WRITTEN_PATTERN
            for _ in range(time_count)
        ]
        frame = spark.createDataFrame(rows, "pattern string, micros long")
        written = frame.selectExpr("pattern", "date_format(timestamp_micros(micros), pattern)")
        for pattern, text in written.collect():
            texts = [text, *(mutate_text(text, generator) for _ in range(4))]
            pairs += [(READ_PATTERN_BY_WRITTEN_PATTERN[pattern], text) for text in texts]
    return [(pattern, text) for pattern, text in pairs if not KNOWN_DIFFERENCES.search(text)]


@pytest.mark.parametrize("time_count", [6, pytest.param(100, marks=pytest.mark.long)])
def test_parse_times_on_random_texts_equals_spark(spark, set_session_time_zone, time_count):
    pairs = make_texts(spark, set_session_time_zone, random.Random(time_count), time_count)
    set_session_time_zone("America/New_York")
    frame = spark.createDataFrame(pairs, "pattern string, text string")
    parsed = "if(pattern IS NULL, try_to_timestamp(text), try_to_timestamp(text, pattern))"
    expected_by_pattern = {}
    for pattern, text, micros in frame.selectExpr("*", f"unix_micros({parsed})").collect():
        expected_by_pattern.setdefault(pattern, {})[text] = micros

    differences = []
    for pattern, expected in expected_by_pattern.items():
        times = parse_times(pa.array(list(expected)), pattern)
        seconds = times.compute_epoch_seconds(parse_time_zone("America/New_York"))
        actual = pa.array(seconds * 10**6 + times.nanoseconds // 1000, mask=~times.is_valid)
        differences += [
            (pattern, text, micros, expected[text])
            for text, micros in zip(expected, actual.to_pylist(), strict=True)
            if micros != expected[text]
        ]
    assert not differences, "\n".join(map(str, differences))
    results = [micros for expected in expected_by_pattern.values() for micros in expected.values()]
    assert 0.25 < results.count(None) / len(results) < 0.75


def test_parse_times_with_long_fraction_keeps_nine_digits():
    times = parse_times(pa.array(["2024-01-01 00:00:00.9876598765", "2024-01-01 00:00:00.5"]), None)
    assert times.nanoseconds.tolist() == [987_659_876, 500_000_000]


def parse_column(engine, texts, pattern=None, model_column=None, time_zone="UTC"):
    """Return the parsed table and the unreadable values. Each text is in its own partition."""
    rows = create_rows(engine, pa.table({"t": pa.array(texts, pa.string())}), len(texts))
    training_schema = TrainingSchema({"t": model_column} if model_column else {})
    rows, unreadable = parse_time_columns(rows, {"t": pattern}, training_schema, time_zone)
    return collect_table(rows), unreadable


@pytest.mark.both_engines
def test_parse_time_columns_with_impossible_dates_keeps_their_text(engine):
    texts = ["31/02/2024", "29/02/2024", None, "29/02/2023"]
    table, unreadable = parse_column(engine, texts, "d/M/yyyy")
    assert table.to_pydict() == {
        "t": [None, datetime(2024, 2, 29), None, None],
        "t_unreadable": ["31/02/2024", None, None, "29/02/2023"],
    }
    assert unreadable == {"t": (2, "29/02/2023", "31/02/2024")}


def test_parse_time_columns_without_zones_keeps_time_in_daylight_saving_gap(engine):
    texts = ["2024-03-10 02:30:00", "2024-13-01 00:00:00Z"]
    table, _ = parse_column(engine, texts, time_zone="America/New_York")
    assert table["t"].to_pylist() == [datetime(2024, 3, 10, 2, 30), None]


def test_parse_time_columns_with_one_zoned_value_reads_others_in_session_zone(engine):
    texts = ["2024-03-10 02:30:00", "2024-11-03 01:30:00", "2024-01-01T07:00:00+02:00"]
    table, _ = parse_column(engine, texts, time_zone="America/New_York")
    assert table.to_pydict() == {
        "t": [
            datetime(2024, 3, 10, 7, 30, tzinfo=timezone.utc),
            datetime(2024, 11, 3, 5, 30, tzinfo=timezone.utc),
            datetime(2024, 1, 1, 5, tzinfo=timezone.utc),
        ]
    }


@pytest.mark.parametrize(("model_zone", "utc_hour"), [("+02:00", 10), (None, 3)])
@pytest.mark.parametrize("pattern", [None, "yyyy-MM-dd HH:mm:ss[X]"])
def test_parse_time_columns_for_zoned_model_reads_zoneless_text_in_its_zone(
    engine, pattern, model_zone, utc_hour
):
    texts = ["2024-01-01 12:00:00", "2024-01-01 07:00:00Z"]
    model_column = Column("t", TIME, time_zone=model_zone)
    table, _ = parse_column(engine, texts, pattern, model_column, "Asia/Tokyo")
    assert [time.hour for time in table["t"].to_pylist()] == [utc_hour, 7]


@pytest.mark.parametrize(
    ("pattern", "token"),
    [("EEE d/M/yyyy", "EEE"), ("d/M/yyyy jj", "jj"), ("ddd/M/y", "ddd"), ("d/M/y]", r"\]")],
)
def test_parse_times_with_unsupported_pattern_names_the_token(pattern, token):
    with pytest.raises(InputError, match=f"--date-format: {token} in"):
        parse_times(pa.array([], pa.string()), pattern)
