"""Giving each of the job's rows the text of its group's key."""

import re
import secrets
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from sparkkm.core.data.arrow import resolve_column_path, select_column
from sparkkm.core.data.table import Projection
from sparkkm.core.grouped.keys import (
    add_key_columns,
    describe_key,
    format_keys,
    normalize_number_texts,
    parse_key_text,
)
from sparkkm.core.grouped.state import GroupedState
from sparkkm.errors import InputError
from sparkkm.etl.rows import FilterStage, Rows
from sparkkm.etl.rows_table import RowsTable
from sparkkm.etl.writers.csv import format_csv_values
from sparkkm.report.formatting import truncate_text

_MAX_LABEL_LENGTH = 120
# How pandas writes an integer in a column with nulls, and a boolean.
_ALTERNATIVE_SPELLING = re.compile(r"^(?:(-?\d+)\.0+|(true|false))$", re.IGNORECASE)


@dataclass(frozen=True)
class GroupKeys:
    """The key `columns` of rows that are read in `time_zone`.

    A key that matches a group of `model_keys`, which needs no models, gets that group's text.
    """

    columns: Sequence[str]
    time_zone: str
    model_keys: GroupedState | None = None

    def add_text_column(self, rows: Rows, as_csv: bool = False) -> tuple[Rows, str]:
        """Return `rows` with a column of key texts, and its name. Raise InputError for bad keys.

        With `as_csv`, the texts are those that `add_csv_text_column` gives the keys after a write
        to CSV assignments.
        """
        table = RowsTable(rows, self.time_zone)
        projector = table.create_projector(add_key_columns(Projection(()), table, self.columns))
        format_batch = partial(_format_keys, projector.project_batch, self.model_keys)
        if as_csv:  # a projection would change the unit of a time, and so its digits
            paths = [projector.paths[name] for name in self.columns]
            key_types = projector.schema.types
            format_batch = partial(_format_keys_as_csv, paths, key_types, self.time_zone)
        return _add_group_column(rows, projector.input_schema.names, format_batch)

    def add_csv_text_column(self, rows: Rows, key_types: Sequence[pa.DataType]) -> tuple[Rows, str]:
        """Return what `add_text_column` does, for CSV assignments whose keys had `key_types`."""
        names = [resolve_column_path(rows.schema, name)[0] for name in self.columns]
        return _add_group_column(rows, names, partial(_format_csv_keys, names, key_types))

    def select_group(self, rows: Rows, text: str) -> Rows:
        """Return those of `rows` whose key has `text`."""
        keyed_rows, name = self.add_text_column(rows)
        mask_field = pa.field(name, pa.bool_())
        masked_rows = keyed_rows.add_columns([name], [mask_field], partial(_match_text, text))
        return masked_rows.add_stage(FilterStage(rows.schema, name))

    def check_same_spelling(self, texts: Set[str], previous_texts: Set[str]) -> None:
        """Raise InputError if a new key in `texts` has the value of one that has disappeared.

        A key in a text file keeps its text, so 7.0 would start a new group with new cluster ids.
        """
        absent_texts = {_normalize_spelling(text): text for text in previous_texts - texts}
        for text in sorted(texts - previous_texts) if absent_texts else ():
            if previous_text := absent_texts.get(_normalize_spelling(text)):
                raise InputError(
                    f"Nothing was published: the group {self.format_label(text)} is spelled "
                    f"{self.format_label(previous_text)} in --previous, so it would lose its "
                    "cluster ids. Spell the keys as before, or omit --previous."
                )

    def format_label(self, text: str) -> str:
        """Return the key `text` for a message, as in "store=7, region=null"."""
        return truncate_text(describe_key(self.columns, parse_key_text(text)), _MAX_LABEL_LENGTH)

    def to_json(self, text: str) -> dict[str, str | None]:
        """Return the key `text` for summary.json: the text of each value, by column."""
        return dict(zip(self.columns, parse_key_text(text), strict=True))


def _normalize_spelling(text: str) -> tuple[str | None, ...]:
    """Return the values of the key `text`, with 7.0 as 7 and True as true."""
    return tuple(
        value and _ALTERNATIVE_SPELLING.sub(lambda match: (match[1] or match[2]).lower(), value)
        for value in parse_key_text(text)
    )


def _format_keys(
    project_batch: Callable[[pa.RecordBatch], pa.RecordBatch],
    model_keys: GroupedState | None,
    batch: pa.RecordBatch,
) -> list[pa.Array]:
    """Return the text of each row's key: that of its group in `model_keys`, or else its own."""
    key_arrays = project_batch(batch).columns
    texts = format_keys(key_arrays)
    if model_keys is None or model_keys.keys.schema.types == [key.type for key in key_arrays]:
        return [texts]
    groups = model_keys.find_groups(key_arrays)
    model_texts = model_keys.table["key_text"].take(pa.array(groups, mask=groups < 0))
    return [pc.coalesce(model_texts.combine_chunks(), texts)]


def _format_keys_as_csv(
    paths: Sequence[Sequence[str]],
    key_types: Sequence[pa.DataType],
    time_zone: str,
    batch: pa.RecordBatch,
) -> list[pa.Array]:
    fields = [format_csv_values(select_column(batch, path), time_zone) for path in paths]
    return [_join_csv_fields(fields, key_types)]


def _format_csv_keys(
    names: Sequence[str], key_types: Sequence[pa.DataType], batch: pa.RecordBatch
) -> list[pa.Array]:
    return [_join_csv_fields([batch[name] for name in names], key_types)]


def _join_csv_fields(fields: Sequence[pa.Array], key_types: Sequence[pa.DataType]) -> pa.Array:
    """Return the text of each row's key, in which the double 7.0 equals the integer 7."""
    key_arrays = []
    for texts, key_type in zip(fields, key_types, strict=True):
        has_fraction = pa.types.is_floating(key_type) or pa.types.is_decimal(key_type)
        key_arrays.append(normalize_number_texts(texts) if has_fraction else texts)
    return format_keys(key_arrays)


def _add_group_column(
    rows: Rows, input_names: Sequence[str], format_batch: Callable[[pa.RecordBatch], list[pa.Array]]
) -> tuple[Rows, str]:
    """Return `rows` with the texts of `format_batch` as a new column, and that column's name."""
    field = pa.field(f"group_{secrets.token_hex(4)}", pa.string())
    return rows.add_columns(input_names, [field], format_batch), field.name


def _match_text(text: str, batch: pa.RecordBatch) -> list[pa.Array]:
    return [pc.equal(batch.column(0), text)]
