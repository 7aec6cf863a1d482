"""Choosing the text columns to parse for the SQL condition of `--candidates` or `--where`."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from sparkkm.core.data.table import resolve_column_name
from sparkkm.core.preprocessing.columns import CATEGORY, NUMBER, TIME
from sparkkm.etl.readers.text.inference import infer_kind
from sparkkm.etl.readers.text.profiles import ColumnProfiles

# A string literal, which has no group; a quoted identifier (group 1); or a bare word (group 2).
_SQL_TOKEN = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|`((?:[^`]|``)+)`|(\w+)""")
_STRING = r"""(?P<quote>['"])(?P<text>.*?)(?P=quote)"""
# An order, unlike an equality, depends on whether a column holds text, numbers or dates.
_EQUALITY = "(?:==?|!=|<>|<=>)"
_STRING_AFTER = re.compile(
    rf"\s*(not\s+)?({_EQUALITY}|(?P<like>[ri]?like)|in\s*\()\s*{_STRING}", re.IGNORECASE | re.DOTALL
)
_OPERATOR = re.compile(rf"\s*{_EQUALITY}\s*")
_NULL_TEST = re.compile(r"\s+is\s+(not\s+)?null\b", re.IGNORECASE)
_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_NUMBER = re.compile(r"-?\d+(\.\d+)?")


class _Reference(NamedTuple):
    """One occurrence of the column `name` in a condition."""

    name: str
    # The string that it is tested to equal, which is empty for a LIKE pattern, or None.
    string: str | None
    is_null_test: bool


def list_condition_columns(condition: str, column_names: list[str]) -> list[str]:
    """Return those `column_names` that the SQL `condition` needs parsed from text.

    A column that it tests for equality with a string, as in `code = '007'`, stays text and is
    omitted, even if it also tests that column for null.
    """
    references = list(_iterate_references(condition, column_names))
    text_names = {reference.name for reference in references if reference.string is not None}
    return [
        name
        for name, string, is_null_test in references
        if string is None and not (is_null_test and name in text_names)
    ]


def select_condition_kinds(
    condition: str,
    column_names: list[str],
    profiles: ColumnProfiles,
    job_kinds: Mapping[str, str | None],
) -> dict[str, str]:
    """Return the kind of each column to parse for `--where condition`.

    Apart from those of `list_condition_columns`, a column is parsed if the string that it is
    compared with is of its kind: a date for any column, or a number or category for one that the
    job parses as `job_kinds` says. So `x != 'unknown'` sees the text of the numeric feature x.
    """
    parsed_names = list_condition_columns(condition, column_names)
    kinds = {}
    for name, string, _ in _iterate_references(condition, column_names):
        kind = job_kinds.get(name) or infer_kind(profiles[name])
        is_date = kind == TIME and _DATE.match(string or "")
        is_number = kind == NUMBER and _NUMBER.fullmatch(string or "")
        is_job_value = name in job_kinds and (is_number or kind == CATEGORY)
        if name in parsed_names or is_date or is_job_value:
            kinds[name] = kind
    return kinds


def _iterate_references(condition: str, column_names: list[str]) -> Iterator[_Reference]:
    """Yield each occurrence of one of `column_names` in `condition`."""
    tokens = list(_SQL_TOKEN.finditer(condition))
    for index, token in enumerate(tokens):
        identifier = (token[1] or token[2] or "").replace("``", "`")
        if identifier and (name := resolve_column_name(column_names, identifier)):
            string = _find_string_before(condition, tokens[max(index - 2, 0) : index], token)
            if match := _STRING_AFTER.match(condition, token.end()):
                string = "" if match["like"] else match["text"]
            yield _Reference(name, string, bool(_NULL_TEST.match(condition, token.end())))


def _find_string_before(
    condition: str, earlier_tokens: list[re.Match[str]], token: re.Match[str]
) -> str | None:
    """Return the string in a comparison such as `'007' = token`, but not of a typed literal."""
    if not earlier_tokens or earlier_tokens[-1].lastindex:
        return None
    literal = earlier_tokens[-1]
    is_typed = earlier_tokens[0][0].lower() in ("date", "timestamp")
    is_compared = _OPERATOR.fullmatch(condition, literal.end(), token.start())
    return literal[0][1:-1] if is_compared and not is_typed else None
