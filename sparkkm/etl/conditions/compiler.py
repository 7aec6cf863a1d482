"""Compiling the syntax tree of a condition to an expression on Arrow batches."""

from dataclasses import dataclass, field
from decimal import Decimal

import pyarrow as pa
from sqlglot import exp

from sparkkm.etl.conditions import coercion, expressions
from sparkkm.etl.conditions.expressions import (
    Call,
    ColumnReference,
    Constant,
    Expression,
    UnsupportedConditionError,
)
from sparkkm.etl.conditions.syntax import Node, parse_condition, parse_plain_condition
from sparkkm.etl.spark_schema import has_spark_type

_CONNECTIVES = {exp.And: expressions.combine_and, exp.Or: expressions.combine_or}
_COMPARISON_FUNCTION_NAMES: dict[type[Node], str] = {
    exp.EQ: "equal",
    exp.NEQ: "not_equal",
    exp.LT: "less",
    exp.LTE: "less_equal",
    exp.GT: "greater",
    exp.GTE: "greater_equal",
}
# Spark looks up a longer IN list in a set, in which -0.0 may differ from 0.0.
_MAX_COMPARED_MEMBERS = 10


@dataclass(frozen=True)
class CompiledCondition:
    """A boolean `expression` of the columns `column_names`."""

    expression: Expression
    column_names: list[str]
    # Whether `expression` raises UnsupportedConditionError for some values.
    depends_on_values: bool


def compile_condition(condition: str, schema: pa.Schema, time_zone: str) -> CompiledCondition:
    """Compile the SQL `condition` on `schema`, or raise UnsupportedConditionError."""
    compiler = _Compiler(schema, time_zone)
    expression = compiler.compile_predicate(parse_plain_condition(condition))
    return CompiledCondition(expression, compiler.column_names, compiler.depends_on_values)


def compile_implied_condition(condition: str, schema: pa.Schema, time_zone: str) -> Expression:
    """Return an expression on `schema` that is true wherever `condition` may be.

    `condition` may name other columns too, and need not be in the supported subset.
    """
    always_true = Constant(pa.scalar(True))

    def relax_node(node: Node) -> Expression:
        node = node.unnest()
        if isinstance(node, exp.And | exp.Or):
            return Call(_CONNECTIVES[type(node)], tuple(map(relax_node, node.flatten())))
        try:
            compiled = compile_condition(node.sql("spark"), schema, time_zone)
        except UnsupportedConditionError:
            return always_true
        return always_true if compiled.depends_on_values else compiled.expression

    try:
        return relax_node(parse_condition(condition))
    except UnsupportedConditionError:
        return always_true


@dataclass
class _Compiler:
    """Compiles nodes, and records what they read. Its methods raise UnsupportedConditionError."""

    schema: pa.Schema
    time_zone: str
    column_names: list[str] = field(default_factory=list)
    depends_on_values: bool = False

    def compile_predicate(self, node: Node) -> Expression:
        """Return the boolean expression of `node`."""
        node = node.unnest()
        if isinstance(node, exp.And | exp.Or):
            operands = tuple(map(self.compile_predicate, node.flatten()))
            return Call(_CONNECTIVES[type(node)], operands)
        if isinstance(node, exp.Not):
            return Call(expressions.negate_mask, (self.compile_predicate(node.this),))
        predicate = self._compile_test(node)
        return Call(expressions.negate_mask, (predicate,)) if node.args.get("negate") else predicate

    def _compile_test(self, node: Node) -> Expression:
        """Return the boolean expression of `node`, which is not AND, OR or NOT."""
        if type(node) in _COMPARISON_FUNCTION_NAMES:
            function_name = _COMPARISON_FUNCTION_NAMES[type(node)]
            return self._compile_comparison(node.this, node.expression, function_name)
        if isinstance(node, exp.NullSafeEQ):
            operands = self._compile_operands(node.this, node.expression)
            return Call(expressions.compare_null_safe, operands)
        if isinstance(node, exp.Between):
            lower_test = self._compile_comparison(node.this, node.args["low"], "greater_equal")
            upper_test = self._compile_comparison(node.this, node.args["high"], "less_equal")
            return Call(expressions.combine_and, (lower_test, upper_test))
        if isinstance(node, exp.In):
            return self._compile_membership(node)
        if isinstance(node, exp.Is) and isinstance(node.expression, exp.Null):
            return Call(expressions.find_nulls, (self._resolve_column(node.this),))
        if isinstance(node, exp.Like):
            return self._compile_like(node)
        if isinstance(node, exp.Boolean):
            return Constant(pa.scalar(node.this))
        column = self._resolve_column(node)
        if column.data_type != pa.bool_():
            raise UnsupportedConditionError
        return column

    def _compile_comparison(self, left: Node, right: Node, function_name: str) -> Expression:
        operands = self._compile_operands(left, right)
        return Call(expressions.compare_values, operands, (function_name,))

    def _compile_operands(self, left: Node, right: Node) -> tuple[Expression, Expression]:
        """Return both sides of a comparison in one type. At least one must be a column."""
        if isinstance(left, exp.Column) and isinstance(right, exp.Column):
            return coercion.coerce_columns(self._resolve_column(left), self._resolve_column(right))
        if isinstance(right, exp.Column):
            column, constant = self._compile_operands(right, left)
            return constant, column
        operands = self._coerce_literals(left, [right], is_list=False)
        return operands.column, Constant(operands.literals[0])

    def _compile_membership(self, node: exp.In) -> Expression:
        operands = self._coerce_literals(node.this, node.expressions, is_list=True)
        members = operands.literals
        is_long_list = len(members) > _MAX_COMPARED_MEMBERS
        if is_long_list and pa.types.is_floating(members.type) and 0 in members.to_pylist():
            raise UnsupportedConditionError
        return Call(expressions.find_members, (operands.column,), (members,))

    def _compile_like(self, node: exp.Like) -> Expression:
        column = self._resolve_column(node.this)
        if not coercion.is_text_type(column.data_type):
            raise UnsupportedConditionError
        texts = coercion.cast_column(column, pa.large_string())
        return Call(expressions.match_pattern, (texts,), (_read_literal(node.expression),))

    def _coerce_literals(
        self, node: Node, literal_nodes: list[Node], is_list: bool
    ) -> coercion.CoercedOperands:
        """Return the column `node` and the literals that it is compared with, in one type."""
        column = self._resolve_column(node)
        values = list(map(_read_literal, literal_nodes))
        operands = coercion.coerce_literals(column, values, self.time_zone, is_list)
        if coercion.is_text_type(column.data_type) and operands.literals.type == pa.date32():
            self.depends_on_values = True
        return operands

    def _resolve_column(self, node: Node) -> ColumnReference:
        """Return the column or struct field that `node` names, in any letter case."""
        if not isinstance(node, exp.Column):
            raise UnsupportedConditionError
        path = []
        data_type = pa.struct(self.schema)
        for part in node.parts:
            children = data_type if pa.types.is_struct(data_type) else ()
            matches = [child for child in children if child.name.lower() == part.name.lower()]
            if len(matches) != 1 or has_spark_type(matches[0]):
                raise UnsupportedConditionError
            path.append(matches[0].name)
            data_type = matches[0].type
        if path[0] not in self.column_names:
            self.column_names.append(path[0])
        if pa.types.is_dictionary(data_type):
            data_type = data_type.value_type
        return ColumnReference(path[0], tuple(path[1:]), data_type)


def _read_literal(node: Node) -> coercion.LiteralValue:
    """Return the value of the literal `node`, or raise UnsupportedConditionError."""
    if isinstance(node, exp.Null):
        return None
    if isinstance(node, exp.Boolean):
        return bool(node.this)
    if node.is_string:
        return node.name
    if isinstance(node, exp.Literal):
        return _parse_number(node.name)
    if isinstance(node, exp.Neg) and isinstance(node.this, exp.Literal):
        return _parse_number(f"-{node.this.name}")
    if isinstance(node, exp.Cast) and node.this.is_string:
        parse_text = coercion.parse_date if node.to.is_type("date") else coercion.parse_timestamp
        return parse_text(node.this.name)
    raise UnsupportedConditionError


def _parse_number(text: str) -> int | Decimal | float:
    """Return a numeric literal as Spark types it: 1 is an integer, 1.0 a decimal, 1e0 a double."""
    if "e" not in text.lower():
        return Decimal(text) if "." in text else int(text)
    if abs(float(text)) == float("inf"):
        raise UnsupportedConditionError
    return float(text)
