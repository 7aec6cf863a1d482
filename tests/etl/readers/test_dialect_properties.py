"""However a table is saved or corrupted, it reads as the clean table does, or the job stops."""

import csv
import io

from hypothesis import event, given
from hypothesis import strategies as st

from sparkkm import InputError

NOTES = st.text("ab é,;|\t\"'\n1.\\#", max_size=8).map("n{}n".format)
CENTS = st.integers(-(10**9), 10**9) | st.integers(0, 300).map(lambda units: units * 100)
ROWS = st.lists(st.tuples(CENTS, CENTS, NOTES), min_size=1, max_size=25)
DIALECTS = st.fixed_dictionaries(
    {
        "delimiter": st.sampled_from(",;\t|"),
        "lineterminator": st.sampled_from(["\n", "\r\n"]),
        "quoting": st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    }
)
STYLES = st.fixed_dictionaries(
    {
        "encoding": st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
        "marks": st.sampled_from([",.", ".,", " ,", "'."]),
        "number": st.sampled_from(["{:.2f}", "{:,.2f}", "{:.3f}", "{:,.10g}"]),
        "title": st.sampled_from(["", "Sales\n", "Sales\nby shop\n\n"]),
        "order": st.permutations(range(4)),
        "ending": st.sampled_from(["", "\n", "\n\n"]),
    }
)


def format_file(rows, dialect, style):
    def format_number(cents):
        return style["number"].format(cents / 100).translate(str.maketrans(",.", style["marks"]))

    fields = [
        [f"r{row_index}", format_number(x), format_number(y), note]
        for row_index, (x, y, note) in enumerate(rows)
    ]
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(
        [row[index] for index in style["order"]] for row in [["id", "x", "y", "note"], *fields]
    )
    return style["title"] + text.getvalue().rstrip("\r\n") + style["ending"]


def read_unless_refused(read_rows, text, style):
    try:
        actual = read_rows(text.encode(style["encoding"]))
    except InputError as error:
        event("stopped: " + " ".join(str(error).split()[-4:]))
        return None
    return [tuple(row[style["order"].index(index)] for index in range(4)) for row in actual]


def assert_unambiguous_file_is_read(read_rows, rows, dialect, style):
    """Two decimals determine the mark, and eight rows are too few for an unlabeled total."""
    rows = [(x, y, "note") for x, y, _ in rows[:8]]
    style = style | {"number": "{:.2f}"}
    expected = [
        (f"r{row_index}", x / 100, y / 100, note) for row_index, (x, y, note) in enumerate(rows)
    ]
    assert read_unless_refused(read_rows, format_file(rows, dialect, style), style) == expected


@given(ROWS, DIALECTS, STYLES)
def test_read_any_dialect_returns_clean_rows_or_raises(read_rows, rows, dialect, style):
    expected = [
        (f"r{row_index}", x / 100, y / 100, note) for row_index, (x, y, note) in enumerate(rows)
    ]
    actual = read_unless_refused(read_rows, format_file(rows, dialect, style), style)
    # With no decimals anywhere in a file, 1.250 is by convention a fraction.
    if not (style["marks"] == ".," and style["number"] == "{:,.10g}"):
        assert actual in (expected, None)
    assert actual is None or len(actual) == len(rows)
    assert_unambiguous_file_is_read(read_rows, rows, dialect, style)


@given(ROWS, DIALECTS, STYLES, st.lists(st.floats(0, 1), min_size=1, max_size=2))
def test_read_with_inserted_quotes_loses_no_row(read_rows, rows, dialect, style, fractions):
    text = format_file([(x, y, "note") for x, y, _ in rows], dialect, style)
    for index in (int(fraction * len(text)) for fraction in fractions):
        text = f'{text[:index]}"{text[index:]}'
    actual = read_unless_refused(read_rows, text, style)
    assert actual is None or len(actual) >= len(rows)
    assert_unambiguous_file_is_read(read_rows, rows, dialect, style)
