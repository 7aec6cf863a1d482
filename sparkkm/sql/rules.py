"""Each cluster's rule as a SQL condition that matches exactly the rows that were counted.

A rule is for people to read, so it mentions only the spellings and missing values that the rows
have, and quotes a name only where that is needed. Most rules are then valid in both dialects.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd

from sparkkm.core.data.table import FieldInfo, TableAdapter, resolve_column_name
from sparkkm.core.description.rule_counts import CountedRule, ObservedValues
from sparkkm.core.description.rules import Condition, RangeCondition, convert_to_instant
from sparkkm.core.model import FittedModel
from sparkkm.core.preprocessing.columns import CATEGORY, NUMBER, TIME, UNSEEN, VECTOR, Column
from sparkkm.core.preprocessing.times import parse_time_zone
from sparkkm.errors import InputError

_DIALECTS = ("spark", "duckdb")
_PLAIN_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_PLAIN_TEXT = re.compile(r"[\w .,:;/&()<>=+%#@-]*")
# The words that DuckDB or Spark does not read as the name of a column.
_RESERVED_WORDS = frozenset(
    """all analyse analyze and anti any array as asc asof asymmetric at authorization
    between binary both by case cast check collate collation column columns concurrently
    constraint create cross current_catalog current_database current_date current_path
    current_schema current_time current_timestamp current_user default deferrable desc
    describe distinct do else end except exists false fetch for foreign freeze from full
    generated glob group having ilike in initially inner intersect interval into is
    isnull join lambda lateral leading left like limit map natural not notnull null
    offset on only or order outer overlaps pivot pivot_longer pivot_wider placing
    positional primary qualify references returning right select semi session_user show
    similar some struct summarize symmetric table tablesample then to trailing true
    try_cast tuple union unique unpack unpivot user using values variadic verbose when
    where window with""".split()  # noqa: SIM905
)
# Patterns of `FieldInfo.type_name`, in the spellings of Spark, Arrow and pandas.
_BOOLEAN_TYPE = re.compile(r"bool", re.IGNORECASE)
_DURATION_TYPE = re.compile(r"interval|duration|timedelta", re.IGNORECASE)
_SHORT_FLOAT_TYPE = re.compile(r"float(?!64)", re.IGNORECASE)
_DATE_TYPE = re.compile(r"date(?!time)", re.IGNORECASE)


def create_rule_table(model: FittedModel, table: TableAdapter, dialect: str) -> pd.DataFrame:
    """Return each cluster's `rule` in `dialect`, `precision` and `recall` on `table`, by id."""
    if dialect not in _DIALECTS:
        raise InputError(f"dialect must be one of {', '.join(_DIALECTS)}, not {dialect!r}.")
    rules = model.explain_clusters(table)
    columns = {
        "rule": format_rules(rules, table, dialect),
        "precision": [rule.precision for rule in rules],
        "recall": [rule.recall for rule in rules],
    }
    return pd.DataFrame(columns, pd.Index(model.state.cluster_ids, name="cluster"))


def format_rules(
    rules: Sequence[CountedRule], table: TableAdapter, dialect: str = "spark"
) -> list[str]:
    """Return the text of each of `rules`, which were counted together on `table`."""
    if not rules:
        return []
    used_indices = {condition.column_index for rule in rules for condition in rule.conditions or ()}
    formatters = {
        index: _ColumnFormatter.from_rule(rules[0], index, table, dialect) for index in used_indices
    }
    texts = []
    for rule in rules:
        terms = ["FALSE"] if rule.conditions is None else []
        for condition in rule.conditions or ():
            terms += formatters[condition.column_index].format_condition(condition)
        texts.append(" AND ".join(terms) or "TRUE")
    return texts


@dataclass(frozen=True)
class _ColumnFormatter:
    """Writes the conditions on one column, to which the SQL text `name` refers."""

    name: str
    column: Column
    field: FieldInfo
    observed: ObservedValues
    dialect: str

    @staticmethod
    def from_rule(
        rule: CountedRule, index: int, table: TableAdapter, dialect: str
    ) -> "_ColumnFormatter":
        """Return the formatter of the column or vector element `index` of `rule`."""
        is_vector = rule.columns[0].kind == VECTOR
        column = rule.columns[0 if is_vector else index]
        path = [resolve_column_name(table.column_names, column.name)]
        if path[0] is None:  # a field of a struct
            path = [part.strip("`") for part in column.name.split(".")]
        name = ".".join(_quote_name(str(part), dialect) for part in path)
        if is_vector:
            name += f"[{index + (dialect == 'duckdb')}]"
        field = _get_field(table, column.name)
        observed = rule.observed_values[index]
        if observed.has_nan and _DURATION_TYPE.search(field.type_name):  # null was read as NaN
            observed = replace(observed, has_null=True, has_nan=False)
        return _ColumnFormatter(name, column, field, observed, dialect)

    def format_condition(self, condition: Condition) -> list[str]:
        """Return the terms whose conjunction is `condition`."""
        observed = self.observed
        placeholders = [value for value, code in observed.column_values.items() if math.isnan(code)]
        if self.column.has_codes:
            terms = self._format_categories(condition)
            placeholders = []
        else:
            assert isinstance(condition, RangeCondition)
            terms = self._format_range(condition)
        if not condition.includes_missing:
            terms += self._format_list(placeholders, is_negated=True) if placeholders else []
            terms += [f"NOT isnan({self.name})"] if observed.has_nan else []
            return terms or ([f"{self.name} IS NOT NULL"] if observed.has_null else [])
        alternatives = self._format_list(placeholders, is_negated=False) if placeholders else []
        alternatives += [f"{self.name} IS NULL"] if observed.has_null else []
        alternatives += [f"isnan({self.name})"] if observed.has_nan else []
        if not (terms and alternatives):
            return terms
        conjunction = terms[0] if len(terms) == 1 else f"({' AND '.join(terms)})"
        return [f"({' OR '.join([conjunction, *alternatives])})"]

    def _format_categories(self, condition: Condition) -> list[str]:
        """Return the shorter list of the spellings that `condition` includes or excludes."""
        spellings = self.observed.column_values
        is_included = condition.match_values(np.array(list(spellings.values())))
        included = [value for value, flag in zip(spellings, is_included, strict=True) if flag]
        excluded = [value for value, flag in zip(spellings, is_included, strict=True) if not flag]
        # A column that only has to be present may have been observed in the invalid rows alone.
        accepts_any_value = condition == RangeCondition(condition.column_index)
        is_negated = accepts_any_value or len(excluded) < len(included)
        if self.observed.has_unseen:
            unseen_value = UNSEEN if self.column.kind == CATEGORY else np.nan
            is_negated = bool(condition.match_values(np.array([unseen_value], float))[0])
        return self._format_list(excluded if is_negated else included, is_negated)

    def _format_list(self, values: Sequence[Any], is_negated: bool) -> list[str]:
        """Return the terms for a column that has one of `values`, or if `is_negated`, none."""
        literals = [self._format_literal(value) for value in sorted(values)]
        if not literals:
            return [] if is_negated else ["FALSE"]
        if len(literals) == 1:
            return [f"{self.name} {'<>' if is_negated else '='} {literals[0]}"]
        return [f"{self.name} {'NOT IN' if is_negated else 'IN'} ({', '.join(literals)})"]

    def _format_range(self, condition: RangeCondition) -> list[str]:
        """Return a comparison for each finite bound of `condition`."""
        if self._has_type(_BOOLEAN_TYPE):
            values = [value for value in (0, 1) if condition.lower <= value < condition.upper]
            return self._format_list(values, is_negated=False) if len(values) < 2 else []
        terms = []
        for operator, bound in ((">=", condition.lower), ("<", condition.upper)):
            if math.isfinite(bound):
                value = self._convert_to_time(bound) if self.column.kind == TIME else bound
                terms.append(f"{self.name} {operator} {self._format_literal(value)}")
        return terms

    def _convert_to_time(self, seconds: float) -> date | datetime:
        """Return the bound `seconds` as a value that compares with the table's column."""
        instant = convert_to_instant(seconds)
        if self.column.is_timezone_naive and not self.field.is_timezone_naive:
            return instant.replace(tzinfo=parse_time_zone(self.field.time_zone))
        if not self.field.is_timezone_naive:
            return instant
        if not self.column.is_timezone_naive:
            instant = instant.astimezone(parse_time_zone(self.column.time_zone))
        is_midnight = instant.time() == time()
        if is_midnight or self._has_type(_DATE_TYPE):
            return instant.date() + timedelta(days=0 if is_midnight else 1)
        return instant.replace(tzinfo=None)

    def _format_literal(self, value: Any) -> str:
        """Return `value` as a literal of the column's type."""
        if isinstance(value, str):
            return _escape_literal(value, self.dialect)
        if self._has_type(_BOOLEAN_TYPE) or isinstance(value, bool):
            return "TRUE" if value else "FALSE"
        if isinstance(value, datetime):  # as text, it takes the column's type, with or without zone
            return f"'{value.isoformat(' ')}'"
        if isinstance(value, date):
            return f"DATE '{value.isoformat()}'"
        if self._has_type(_DURATION_TYPE):
            seconds = value.total_seconds() if isinstance(value, timedelta) else value
            return f"INTERVAL '{np.format_float_positional(seconds, 6, trim='-')} seconds'"
        if isinstance(value, int | Decimal):
            return f"{Decimal(value):f}"
        text = repr(value + 0.0).removesuffix(".0")
        # DuckDB would round a decimal literal to float32, where the count compared doubles.
        is_inexact = self._has_type(_SHORT_FLOAT_TYPE) and float(np.float32(value)) != value
        if not math.isfinite(value) or ("e" not in text and (is_inexact or len(text) > 15)):
            return _escape_literal(value, self.dialect)
        return text

    def _has_type(self, pattern: re.Pattern[str]) -> bool:
        """Return whether the column is not text, and the name of its type matches `pattern`."""
        is_typed = self.field.kind in (NUMBER, TIME, VECTOR)
        return is_typed and pattern.search(self.field.type_name) is not None


def _get_field(table: TableAdapter, name: str) -> FieldInfo:
    """Return the type of the column `name`. A matrix has numbers, and its columns no names."""
    return table.get_field(name) if table.has_column(name) else FieldInfo(NUMBER, "double")


def _quote_name(name: str, dialect: str) -> str:
    """Return the identifier `name`, in quotes unless it is a plain word that is not reserved."""
    if _PLAIN_NAME.fullmatch(name) and name.lower() not in _RESERVED_WORDS:
        return name
    quote = "`" if dialect == "spark" else '"'
    quoted = quote + name.replace(quote, 2 * quote) + quote
    if dialect == "spark" and "${" in name:  # Spark substitutes variables even within quotes
        return f"IDENTIFIER({_escape_literal(quoted, dialect)})"
    return quoted


def _escape_literal(value: str | float, dialect: str) -> str:
    """Return a literal for any text or double. Plain ones need no sqlglot, which imports slowly."""
    if isinstance(value, str) and _PLAIN_TEXT.fullmatch(value):
        return f"'{value}'"
    from sparkkm.sql.expressions import to_operand

    return str(to_operand(value).sql(dialect))
