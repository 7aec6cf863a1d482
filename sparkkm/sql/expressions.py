"""Builders of sqlglot expressions that are valid in every dialect.

A user's text only ever becomes a leaf of the expression tree, so it cannot be parsed as SQL.
"""

import math
import re
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from sqlglot import exp

# A sqlglot expression.
Sql: TypeAlias = Any
# An expression; or a float, int or str, which becomes a literal.
Value: TypeAlias = Any

# Engines escape control characters differently, and Spark substitutes ${...} even within quotes.
_UNPORTABLE_CHARACTER = re.compile(r"([\x00-\x1f\x7f-\x9f]|\$(?=\{))")
# Parsers recurse once for each term of a chain of additions.
_MAX_CHAINED_TERMS = 16


def to_operand(value: Value) -> Sql:
    """Return `value` as an expression that is safe in any position, parenthesized if needed."""
    if isinstance(value, str):
        return _build_string(value)
    if isinstance(value, float):
        return _build_double(value)
    if isinstance(value, int):
        return exp.Literal.number(value)
    if value.parent or isinstance(value, exp.Column):  # a node can have only one parent
        value = value.copy()
    is_compound = isinstance(value, exp.Binary | exp.Unary | exp.Predicate)
    return exp.Paren(this=value) if is_compound and not isinstance(value, exp.Paren) else value


def build_case(
    branches: Iterable[tuple[Value, Value]], default: Value = None, subject: Value = None
) -> Sql:
    """Return CASE [`subject`] WHEN ... THEN ... [ELSE `default`] END from (when, then) pairs."""
    conditionals = [
        exp.If(this=_to_bare_operand(when), true=_to_bare_operand(then)) for when, then in branches
    ]
    if not conditionals:
        return exp.Null() if default is None else to_operand(default)
    return exp.Case(
        this=None if subject is None else _to_bare_operand(subject),
        ifs=conditionals,
        default=None if default is None else _to_bare_operand(default),
    )


def build_in_list(value: Sql, options: Iterable[Value]) -> Sql:
    """Return `value` IN (`options`)."""
    return exp.In(this=to_operand(value), expressions=list(map(to_operand, options)))


def build_sum(terms: Sequence[Value]) -> Sql:
    """Return the sum of `terms`, parenthesized in groups so that parsers do not recurse deeply."""
    if len(terms) > _MAX_CHAINED_TERMS:
        group_size = math.ceil(len(terms) / _MAX_CHAINED_TERMS)
        starts = range(0, len(terms), group_size)
        terms = [build_sum(terms[start : start + group_size]) for start in starts]
    total = to_operand(terms[0] if terms else 0.0)
    for term in terms[1:]:
        total = exp.Add(this=total, expression=to_operand(term))
    return total


def _to_bare_operand(value: Value) -> Sql:
    """Return `value` without outer parentheses, unless it is a concatenated string literal."""
    return to_operand(value) if isinstance(value, str) else to_operand(value).unnest()


def _build_double(number: float) -> Sql:
    """Return a literal that engines read as exactly the double `number`."""
    if math.isnan(number):
        return exp.cast(exp.Literal.string("NaN"), "double")
    if math.isinf(number):
        return exp.cast(exp.Literal.string("Infinity" if number > 0 else "-Infinity"), "double")
    digits = repr(float(abs(number)))
    # Without an exponent, the literal would be a decimal.
    literal = exp.Literal(this=digits if "e" in digits else f"{digits}e0", is_string=False)
    return exp.Neg(this=literal) if number < 0 else literal


def _build_string(text: str) -> Sql:
    """Return a literal for `text`, with each unportable character concatenated as CHR(code)."""
    if not text:
        return exp.Literal.string(text)
    # With a capturing group, `split` returns the matched characters at the odd indices.
    parts = [
        exp.Chr(expressions=[exp.Literal.number(ord(part))])
        if index % 2
        else exp.Literal.string(part)
        for index, part in enumerate(_UNPORTABLE_CHARACTER.split(text))
        if part
    ]
    concatenation: Sql = parts[0]
    for part in parts[1:]:
        concatenation = exp.DPipe(this=concatenation, expression=part)
    return exp.Paren(this=concatenation) if len(parts) > 1 else concatenation
