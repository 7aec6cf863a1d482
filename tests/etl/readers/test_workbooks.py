"""Reading .xlsx workbooks, which these tests write as XML so that they control each cell."""

import datetime
import io
import sys
import zipfile

import pytest

from sparkkm import InputError

NAMESPACE = "http://schemas.openxmlformats.org"
RELATIONSHIPS = f"{NAMESPACE}/officeDocument/2006/relationships"
STYLES = '<styleSheet><cellXfs><xf numFmtId="0"/><xf numFmtId="22"/></cellXfs></styleSheet>'
TABLE = [["x", "y"], [1, 2], [3, 4]]


def format_cell(reference, value):
    if value is None:
        return ""
    if isinstance(value, datetime.datetime):
        serial = (value - datetime.datetime(1899, 12, 30)) / datetime.timedelta(days=1)
        return f'<c r="{reference}" s="1"><v>{serial!r}</v></c>'
    if isinstance(value, bool):
        return f'<c r="{reference}" t="b"><v>{value:d}</v></c>'
    if value == "#DIV/0!":
        return f'<c r="{reference}" t="e"><v>{value}</v></c>'
    if isinstance(value, str):
        return f'<c r="{reference}" t="inlineStr"><is><t>{value}</t></is></c>'
    return f'<c r="{reference}"><v>{value!r}</v></c>'


def format_sheet(rows):
    cells = [
        "".join(format_cell(f"{chr(65 + index)}{number}", value) for index, value in enumerate(row))
        for number, row in enumerate(rows, 1)
    ]
    body = "".join(f'<row r="{number}">{text}</row>' for number, text in enumerate(cells, 1))
    return f"<worksheet><sheetData>{body}</sheetData></worksheet>"


def format_relationships(kind, targets):
    entries = "".join(
        f'<Relationship Id="{name}" Type="{RELATIONSHIPS}/{kind}" Target="{target}"/>'
        for name, target in targets.items()
    )
    return f"<Relationships>{entries}</Relationships>"


def create_workbook(**sheets):
    entries = "".join(f'<sheet name="{name}" r:id="{name}"/>' for name in sheets)
    targets = {name: f"worksheets/{name}.xml" for name in sheets}
    workbook = f'<workbook xmlns:r="{RELATIONSHIPS}"><sheets>{entries}</sheets></workbook>'
    parts = {
        "_rels/.rels": format_relationships("officeDocument", {"main": "xl/workbook.xml"}),
        "xl/workbook.xml": workbook,
        "xl/_rels/workbook.xml.rels": format_relationships("worksheet", targets),
        "xl/styles.xml": STYLES,
        **{f"xl/{targets[name]}": format_sheet(rows) for name, rows in sheets.items()},
    }
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, text in parts.items():
            archive.writestr(name, text)
    return content.getvalue()


@pytest.mark.both_engines
def test_read_workbook_changes_no_digit_or_date(read_rows):
    rows = [
        ("0042", 1.234, 0.1 + 0.2, 123456789012345, datetime.datetime(2024, 2, 1), True, 1.5),
        ('a\\", b', 950, 1e-7, -3, datetime.datetime(2024, 2, 13, 15, 4, 5, 250000), False, 7),
    ]
    header = ["id", "x", "y", "count", "time", "flag", "copied"]
    content = create_workbook(Empty=[], Sales=[["Sales report"], [], header, *rows])
    actual = read_rows(content, "x,y,count,time,flag", name="in.xlsx")
    assert actual == [(*rows[0][:-1], "1.5"), (*rows[1][:-1], "7")]


def test_read_workbook_with_options_returns_selected_rows(read_rows):
    content = create_workbook(
        First=TABLE, Second=[["name", "x", "y"], ["a", 1.25, 2], ["b", 3, 4], ["Total", 4.25, 6]]
    )
    rows = read_rows(content, name="in.xlsx", source_option={"sheet": "Second"}, totals="drop")
    assert rows == [("a", 1.25, 2), ("b", 3, 4)]


def test_read_workbook_with_decimal_comma_applies_it_to_text_cells_only(read_rows):
    content = create_workbook(Sales=[["x", "y"], [1.234, "1,250"], ["1.234", 2]])
    assert read_rows(content, name="in.xlsx", decimal=",") == [(1.234, 1.25), (1234, 2)]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (create_workbook(A=TABLE, B=TABLE), {}, "are: A, B. Choose .* sheet=NAME"),
        (create_workbook(A=TABLE), {"sheet": "B"}, "are: A. Choose"),
        (create_workbook(A=[]), {}, "no rows"),
        (create_workbook(A=[*TABLE, [5, "1,250"]]), {}, "row 4 .* --decimal"),
        (create_workbook(A=[*TABLE, [5, "#DIV/0!"]]), {}, "not numbers .*#DIV/0!"),
        (create_workbook(A=[[], [], *TABLE, ["Source: shop"]]), {}, "line 6 is a note"),
        (create_workbook(A=TABLE)[:-99], {}, "damaged"),
    ],
    ids=["two sheets", "unknown sheet", "empty", "ambiguous", "error cell", "note", "truncated"],
)
def test_read_invalid_workbook_raises_with_cause(read_rows, content, options, message):
    with pytest.raises(InputError, match=message):
        read_rows(content, name="in.xlsx", source_option=options)


def test_read_workbook_without_extra_raises_with_remedy(read_rows, monkeypatch):
    monkeypatch.setitem(sys.modules, "python_calamine", None)
    with pytest.raises(InputError, match=r"sparkkm\[xlsx\]"):
        read_rows(create_workbook(A=TABLE), name="in.xlsx")
