"""Parsing the text columns of an input table into typed ones."""

import logging
import secrets
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

import pyarrow as pa

from sparkkm.errors import InputError
from sparkkm.etl.conditions.evaluation import filter_rows
from sparkkm.etl.config import JobConfig
from sparkkm.etl.readers.csv.profiling import profile_table
from sparkkm.etl.readers.csv.splits import create_memory_rows
from sparkkm.etl.readers.input_table import InputTable
from sparkkm.etl.readers.text.condition_columns import select_condition_kinds
from sparkkm.etl.readers.text.conversion import ColumnConverter, format_columns
from sparkkm.etl.readers.text.planning import ParserPlanner, TrainingSchema
from sparkkm.etl.readers.text.profiles import (
    MAX_EXAMPLE_LENGTH,
    ColumnProfiles,
    PatternStats,
    merge_profiles,
    profile_partition,
)
from sparkkm.etl.readers.text.times import parse_time_columns
from sparkkm.etl.rows import Rows

log = logging.getLogger("sparkkm")

_MAX_REPORTED_COLUMNS = 10
_TEXT_TYPES = (pa.string(), pa.large_string())


@dataclass(frozen=True)
class ParsedInput:
    """The input rows with typed columns, and what parsing found."""

    rows: Rows
    # For each column that has any, the values that did not parse.
    unreadable: dict[str, PatternStats] = field(default_factory=dict)
    # For each parsed column, its date pattern, or its decimal mark followed by any symbol.
    formats: dict[str, str] = field(default_factory=dict)


def parse_columns(
    table: InputTable,
    kinds: Mapping[str, str | None],
    job: JobConfig,
    strict_columns: Collection[str],
    exact_categories: bool,
    training_schema: TrainingSchema,
) -> ParsedInput:
    """Parse each text column of `table` that is in `kinds`, inferring its kind if that is None.

    A value that does not parse raises InputError in `strict_columns`, and is null in the others.
    With `exact_categories`, categories are not trimmed. Delimited text is first filtered by
    `--where`.
    """
    time_zone = table.engine.time_zone
    if text := table.text:
        rows, profiles = profile_table(table.engine, text, job.totals)
        job = replace(job, decimal=job.decimal or text.decimal_mark)
    else:
        assert table.rows is not None
        rows = table.rows
    text_names = [column.name for column in rows.schema if column.type in _TEXT_TYPES]
    if not text:
        if table.format != "json" or kinds.keys().isdisjoint(text_names):
            return ParsedInput(_cast_categories_to_text(rows, training_schema, time_zone))
        # JSON has no dates, and Spark reads a column of numbers with one word in it as text.
        profiles = [_profile_rows(rows, text_names)]

    parser = _TextParser(table, job, profiles, exact_categories, training_schema)
    if text and job.where:
        rows = parser.filter_rows(rows, job.where, kinds)
        parser = replace(parser, selected_profiles=_profile_rows(rows, text_names))
    text_kinds = {name: kind for name, kind in kinds.items() if name in text_names}
    parsed = parser.parse_rows(rows, text_kinds, strict_columns)
    if text and text.is_cached:
        partitions = parsed.rows.map_partitions(list)
        return replace(
            parsed, rows=create_memory_rows(table.engine, partitions, parsed.rows.schema)
        )
    return parsed


@dataclass(frozen=True)
class _TextParser:
    """Parses the text columns of `table`, or of those of its rows that `--where` selects."""

    table: InputTable
    job: JobConfig
    # Of all the rows.
    file_profiles: list[ColumnProfiles]
    exact_categories: bool
    training_schema: TrainingSchema
    # Of the rows that `--where` selects, once they are known.
    selected_profiles: ColumnProfiles | None = None

    def parse_rows(
        self, rows: Rows, kinds: Mapping[str, str | None], strict_columns: Collection[str]
    ) -> ParsedInput:
        """Parse the text columns `kinds` of `rows`. See `parse_columns`."""
        text = self.table.text
        time_zone = self.table.engine.time_zone
        planner = ParserPlanner(
            self.file_profiles,
            self.job,
            # A word such as NA is valid under a distance that accepts missing values.
            () if self.job.distance == "gower" else strict_columns,
            text.parser.dialect.delimiter if text else ",",
            self.training_schema,
            self.selected_profiles,
        )
        parsers = {
            name: planner.create_parser(name, kind, self.exact_categories)
            for name, kind in kinds.items()
        }
        _report_unreadable(planner.unreadable, "numbers", strict_columns)
        rows = rows.add_stage(ColumnConverter.from_parsers(rows.schema, parsers))
        rows = _cast_categories_to_text(rows, self.training_schema, time_zone)
        rows, unreadable_times = parse_time_columns(
            rows, planner.date_patterns, self.training_schema, time_zone
        )
        _report_unreadable(unreadable_times, "dates", strict_columns)
        patterns = {name: pattern for name, pattern in planner.date_patterns.items() if pattern}
        return ParsedInput(
            rows, planner.unreadable | unreadable_times, planner.number_formats | patterns
        )

    def filter_rows(self, rows: Rows, condition: str, kinds: Mapping[str, str | None]) -> Rows:
        """Return those unparsed `rows` whose parsed values satisfy `condition`."""
        profiles = merge_profiles(self.file_profiles)
        condition_kinds = select_condition_kinds(condition, rows.schema.names, profiles, kinds)
        copy_names = {name: f"text_{secrets.token_hex(8)}" for name in condition_kinds}
        same_names = {name: name for name in rows.schema.names}
        original_names = {copy_name: name for name, copy_name in copy_names.items()}
        rows = _project_text_columns(rows, same_names | original_names)
        rows = self.parse_rows(rows, condition_kinds, ()).rows
        rows = filter_rows(self.table.engine, rows, condition, self.table.cleanup)
        return _project_text_columns(rows, same_names | copy_names)


def _profile_rows(rows: Rows, text_names: list[str]) -> ColumnProfiles:
    return merge_profiles(rows.map_partitions(profile_partition, text_names))


def _project_text_columns(rows: Rows, source_by_name: Mapping[str, str]) -> Rows:
    """Return a column for each key of `source_by_name`, with the text of that column of `rows`."""
    schema = pa.schema(dict.fromkeys(source_by_name, pa.string()))
    sources = {name: (source, None) for name, source in source_by_name.items()}
    return rows.add_stage(ColumnConverter(schema, sources))


def _cast_categories_to_text(rows: Rows, training_schema: TrainingSchema, time_zone: str) -> Rows:
    """Cast the columns that held text categories in the fit, and now hold numbers, to string."""
    category_names = {
        name
        for name, column in training_schema.columns.items()
        if column.categories and not column.is_forced_category
    }
    for column in rows.schema:
        if column.name in category_names and column.type not in _TEXT_TYPES:
            fields = [pa.field(column.name, pa.string())]
            rows = rows.add_columns([column.name], fields, partial(format_columns, time_zone))
    return rows


def _report_unreadable(
    unreadable: dict[str, PatternStats], expected_kind: str, strict_columns: Collection[str]
) -> None:
    """Raise InputError if any of `strict_columns` has `unreadable` values, or else log warnings."""
    messages = {
        name: f"'{name}' has {stats.value_count:,} values that are not {expected_kind} (for "
        f"example '{stats.min_text[:MAX_EXAMPLE_LENGTH]}')"
        for name, stats in unreadable.items()
    }
    if errors := [message for name, message in messages.items() if name in strict_columns]:
        raise InputError(
            f"Found invalid rows: {'; '.join(errors[:_MAX_REPORTED_COLUMNS])}. Fix them, set "
            "--invalid to 'skip', 'keep' or 'impute', or list the column in --categories if its "
            "values are labels."
        )
    for message in messages.values():
        log.warning("%s; they count as missing", message)
