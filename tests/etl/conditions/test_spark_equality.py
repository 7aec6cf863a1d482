"""Seeded random conditions, evaluated on Arrow batches and by Spark."""

import os
import random
from contextlib import suppress
from datetime import date, datetime, timedelta, timezone
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from sparkkm.etl.conditions.compiler import compile_condition, compile_implied_condition
from sparkkm.etl.conditions.expressions import UnsupportedConditionError
from sparkkm.etl.sql_conf import override_sql_conf

pytestmark = pytest.mark.long

ROW_COUNT = 120
CONDITION_COUNT = 25 * int(os.environ.get("EXAMPLES", "8"))
CONDITIONS_PER_QUERY = 100
NAN = float("nan")
FLOATS = [0.0, -0.0, 0.1, 1.0, 1.5, -1.0, 2.0**24, 2.0**53, NAN, -NAN, float("inf"), -float("inf")]
TEXTS = ["", "a", "A", "a ", "ab", "a\nb", "a.b", "é", "\uff5e", "\U0001f600", "a%", "1", "01"]
DATES = [date(2027, 3, 14), date(2027, 3, 15), date(2027, 11, 7), date(1969, 12, 31)]
# New York's clocks skip an hour on the first of these days, and repeat one on the second.
TIMES = [
    datetime(2027, month, day) + timedelta(minutes=minutes)
    for month, day in ((3, 14), (11, 7))
    for minutes in (0, 90, 150, 180, 210, 240, 300, 330, 390, 450)
]
NUMBER_LITERALS = [
    *map(str, (0, 1, -1, 127, 300, 2**24, 2**24 + 1, 2**53, 2**53 + 1, 2**63 - 1, 2**63)),
    *("-0", "007", "0.0", "-0.0", "0.1", "1.0", "1.50", "1e0", "1E-1", "-0e0"),
    *(f"{2**53 + 1}.0", f"{2**53}e0", "'1'", "'01'", "'1.5'", "'0.1'", "'300'", "'1.0'", "'NaN'"),
]
TEXT_LITERALS = [*(f"'{text}'" for text in TEXTS), '"a"', "'it''s'", r"'a\nb'", "1"]
PATTERNS = ["'a%'", "'%b'", "'a_b'", "'_'", "'%'", "''", "'a%b'", "'%.%'", "'A%'", "'_%_'", "'a'"]
TIME_LITERALS = [
    f"{prefix}'{text}'"
    for prefix in ("", "DATE ", "timestamp")
    for text in (
        *map(str, DATES),
        *map(str, TIMES[1:6] + TIMES[11:13]),
        *("2027-03-14T07:30:00Z", "2027-11-07 07:30:00.000+01:00", "2027-3-14", "2027-03-14 04:00"),
    )
]
# By column: its type, its values, and the literals that it is usually compared with.
COLUMNS = {
    "tiny": (pa.int8(), [0, 1, -1, 7, 127], NUMBER_LITERALS),
    "Whole": (pa.int32(), [0, 1, 7, 300, 2**24 + 1], NUMBER_LITERALS),
    "big": (pa.int64(), [0, 1, -1, 2**53, 2**53 + 1, 2**63 - 1], NUMBER_LITERALS),
    "unsigned": (pa.uint64(), [0, 1, 2**53 + 1, 2**63], NUMBER_LITERALS),
    "single": (pa.float32(), FLOATS, NUMBER_LITERALS),
    "x": (pa.float64(), FLOATS, NUMBER_LITERALS),
    "amount": (pa.decimal128(9, 2), list(map(Decimal, ["0", "0.1", "1", "1.5"])), NUMBER_LITERALS),
    "name": (pa.string(), TEXTS, TEXT_LITERALS),
    "a.b c": (pa.dictionary(pa.int32(), pa.string()), TEXTS, TEXT_LITERALS),
    "flag": (pa.bool_(), [True, False], ["true", "FALSE", "1", "'true'"]),
    "day": (pa.date32(), DATES, TIME_LITERALS),
    "day_text": (pa.string(), list(map(str, DATES)), TIME_LITERALS),
    "wall": (pa.timestamp("ms"), TIMES, TIME_LITERALS),
    "instant": (
        pa.timestamp("us", "UTC"),
        [time.replace(tzinfo=timezone.utc) for time in TIMES],
        TIME_LITERALS,
    ),
}
OPERATORS = ["=", "==", "!=", "<>", "<", "<=", ">", ">=", "<=>"]


def create_table(rng):
    arrays = {
        name: pa.array(rng.choices([*values, None], k=ROW_COUNT), data_type)
        for name, (data_type, values, _) in COLUMNS.items()
    }
    is_null = pa.array([rng.random() < 0.2 for _ in range(ROW_COUNT)])
    children = [array.take(rng.sample(range(ROW_COUNT), ROW_COUNT)) for array in arrays.values()]
    return pa.table(
        {**arrays, "nested": pa.StructArray.from_arrays(children, COLUMNS, mask=is_null)}
    )


def draw_reference(rng, name):
    text = rng.choice([name, name.upper()])
    text = text if name.isidentifier() and rng.random() < 0.8 else f"`{text}`"
    return rng.choice(["", "", "Nested."]) + text


def draw_predicate(rng):
    name = rng.choice(list(COLUMNS))
    literals = COLUMNS[name][2]
    column = draw_reference(rng, name)
    other = draw_reference(rng, rng.choice([n for n in COLUMNS if COLUMNS[n][2] is literals]))
    first, second, third = ("NULL" if rng.random() < 0.05 else rng.choice(literals) for _ in "123")
    operator = rng.choice(OPERATORS)
    negation = rng.choice(["", "NOT "])
    members = [first, second, third][: rng.randint(1, 3)]
    return rng.choice(
        [
            f"{column} {operator} {first}",
            f"{first}{operator}{column}",
            f"{column} {operator} {other}",
            f"{column} {negation}IN ({', '.join(members)})",
            f"{column} {negation}in({','.join(members * 11)})",
            f"{column} {negation}BETWEEN {first} and {rng.choice([second, other])}",
            f"{column} {negation}LIKE {rng.choice(PATTERNS)}",
            rng.choice([f"{column} IS {negation}NULL", column]),
        ]
    )


def draw_condition(rng, depth):
    if depth == 0:
        return draw_predicate(rng)
    left, right = (draw_condition(rng, rng.randrange(depth)) for _ in "lr")
    template = rng.choice(
        ["{} AND {}", "{} or {}", "NOT {} AND {}", "not({} OR {})", "({}) OR ({})"]
    )
    return template.format(left, right)


@pytest.mark.parametrize(("time_zone", "is_ansi"), [("America/New_York", True), ("UTC", False)])
def test_compiled_condition_on_random_rows_equals_spark(spark, tmp_path, time_zone, is_ansi):
    rng = random.Random(time_zone)
    table = create_table(rng)
    pq.write_table(table, tmp_path / "rows.parquet")
    [batch] = table.to_batches()
    results = {}
    for _ in range(10 * CONDITION_COUNT):
        condition = draw_condition(rng, rng.choice([0, 0, 0, 1, 3]))
        with suppress(UnsupportedConditionError):
            compiled = compile_condition(condition, table.schema, time_zone)
            results[condition] = compiled.expression.evaluate(batch).to_pylist()
        if len(results) == CONDITION_COUNT:
            break
    assert len(results) == CONDITION_COUNT

    settings = {"spark.sql.session.timeZone": time_zone, "spark.sql.ansi.enabled": str(is_ansi)}
    conditions = list(results)
    expected = {}
    with override_sql_conf(spark, settings):
        frame = spark.read.parquet(str(tmp_path / "rows.parquet"))
        for start in range(0, len(conditions), CONDITIONS_PER_QUERY):
            chunk = conditions[start : start + CONDITIONS_PER_QUERY]
            rows = frame.selectExpr(*(f"({text}) AS result" for text in chunk)).collect()
            expected.update(zip(chunk, map(list, zip(*rows, strict=True)), strict=True))
    assert [text for text in conditions if results[text] != expected[text]] == []

    directories = batch.select(["Whole", "name", "day"])
    for text in conditions:
        implied = compile_implied_condition(text, directories.schema, time_zone)
        selected = implied.evaluate(directories).filter(pa.array(expected[text], pa.bool_()))
        assert all(selected.to_pylist()), text
