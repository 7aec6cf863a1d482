"""Parsing the subset of Spark SQL whose meaning is the same in every supported release.

sqlglot accepts text that Spark rejects or reads differently, such as `x BETWEEN 1 2` or 'it''s'.
So a regular expression first checks that the text is a plain condition.
"""

import re

import sqlglot
from sqlglot import exp

from sparkkm.etl.conditions.expressions import UnsupportedConditionError

# A sqlglot expression.
Node = exp.Expr

_KEYWORD = r"(?:and|or|not|in|is|between|like|null|true|false)\b"
_IDENTIFIER = rf"(?:(?!{_KEYWORD})[a-z_]\w*\b|`[^`]+`)"
_STRING = r"""(?:'[^']*'|"[^"]*")"""
_NUMBER = r"-?\d+(?:\.\d+)?(?:e[+-]?\d+)?(?![\w.])"
_OPERAND = (
    rf"(?:{_NUMBER}|(?:(?:date|timestamp)\s*)?{_STRING}|(?:null|true|false)\b"
    rf"|cast\({_STRING}\s+as\s+(?:date|timestamp)\)|{_IDENTIFIER}(?:\.{_IDENTIFIER})*)"
)
_NEGATABLE_SUFFIX = (
    rf"in\s*\(\s*{_OPERAND}(?:\s*,\s*{_OPERAND})*\s*\)"
    rf"|between\b\s*{_OPERAND}\s*and\b\s*{_OPERAND}|like\s*{_STRING}"
)
_PREDICATE = (
    rf"{_OPERAND}(?:\s*(?:(?:<=>|<>|[<>!=]?=|[<>])\s*{_OPERAND}|is\s+(?:not\s+)?null\b"
    rf"|(?:not\s+)?(?:{_NEGATABLE_SUFFIX})))?"
)
_TERM = rf"(?:\s*(?:not\b|\())*\s*{_PREDICATE}(?:\s*\))*"
_CONDITION = re.compile(rf"{_TERM}(?:\s*(?:and|or)\b{_TERM})*\s*", re.IGNORECASE | re.ASCII)
# Escapes, variables and comments.
_AMBIGUOUS_TEXT = re.compile(r"""\\|\$\{|/\*|(?<![\s(,=<>])(?:''|"")|'''|\"\"\"""")


def parse_condition(condition: str) -> Node:
    """Return the syntax tree of `condition`, which may be outside the subset.

    Raises UnsupportedConditionError if sqlglot fails, or might read a literal differently.
    """
    if _AMBIGUOUS_TEXT.search(condition):
        raise UnsupportedConditionError
    try:
        return sqlglot.parse_one(condition, read="spark")
    except (sqlglot.errors.SqlglotError, RecursionError):
        raise UnsupportedConditionError from None


def parse_plain_condition(condition: str) -> Node:
    """Return the syntax tree of `condition`. Raise UnsupportedConditionError outside the subset."""
    if not _CONDITION.fullmatch(condition):
        raise UnsupportedConditionError
    return parse_condition(condition)
