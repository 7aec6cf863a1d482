"""Writing the input rows with their clusters to assignments/, and reading them back."""

import secrets
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, cast

import pyarrow as pa

from sparkkm.core.data.arrow import resolve_column_path
from sparkkm.core.data.table import create_missing_column_error, resolve_column_name
from sparkkm.errors import InputError
from sparkkm.etl.engines.engine import Engine
from sparkkm.etl.moves import PreviousClusters, check_no_previous_column
from sparkkm.etl.original_text import find_text_columns
from sparkkm.etl.readers.parquet.reading import read_parquet_directory
from sparkkm.etl.readers.text.times import name_unreadable_column
from sparkkm.etl.rows import Batches, Observation, Rows
from sparkkm.etl.rows_table import FIELD_TYPES, RowsTable
from sparkkm.etl.storage.path import StoragePath
from sparkkm.etl.writers.csv import CsvEncoder, read_csv_assignments
from sparkkm.etl.writers.metrics import FLAG_FIELDS, PREVIOUS_COLUMN, RowCounter, WriteMetrics
from sparkkm.params import OUTPUT_FIELD_BY_PARAM

if TYPE_CHECKING:  # executors import this module, and need no training code
    from sparkkm.core.grouped.model import GroupedModel
    from sparkkm.core.model import FittedModel
    from sparkkm.etl.grouped.keys import GroupKeys


@dataclass(frozen=True)
class ScoredRows:
    """The input rows with a model's output columns, and the flags that `counter` reads."""

    rows: Rows
    counter: RowCounter
    # The columns of `rows` that `counter` reads, but that are not written.
    counted_columns: Collection[str]
    # Whether invalid rows are counted but not written.
    skips_invalid_rows: bool
    time_zone: str


def select_copied_columns(
    schema: pa.Schema,
    input_names: list[str],
    requested_names: Sequence[str] | None,
    key_columns: Sequence[str | None],
) -> list[str] | None:
    """Return the columns of the parsed `schema` that `--output-columns` copies, or None for all.

    They are `requested_names`, the `key_columns` of the id and the group, and the unreadable values
    of those. Raises InputError if a name is not among the `input_names`.
    """
    if requested_names is None:
        return None
    names = [resolve_column_path(schema, name)[0] for name in key_columns if name]
    for requested_name in requested_names:
        name = resolve_column_name(input_names, requested_name)
        if name is None:
            cause = create_missing_column_error(input_names, requested_name)
            raise InputError(f"--output-columns: {cause}")
        names.append(name)
    names += [name_unreadable_column(name, input_names) for name in names]
    return [name for name in schema.names if name in names]


def build_assignments_schema(
    table: RowsTable,
    copied_columns: Collection[str] | None,
    param_values: Mapping[str, Any],
    has_previous_column: bool,
) -> pa.Schema:
    """Return the names and types that a model with the Params `param_values` will write.

    `table` has the parsed rows, of which `copied_columns` are written. Raises InputError if it
    already has an added column.
    """
    names_by_param = {param: param_values.get(param) for param in OUTPUT_FIELD_BY_PARAM}
    table.check_output_columns(names_by_param)
    input_schema = table.rows.schema
    omitted_columns = _find_omitted_columns(input_schema, copied_columns)
    fields = list(_build_written_schema(input_schema, omitted_columns))
    for param, output_field in OUTPUT_FIELD_BY_PARAM.items():
        if name := names_by_param[param]:
            fields.append(pa.field(name, FIELD_TYPES[output_field]))
    if has_previous_column:
        check_no_previous_column([field.name for field in fields])
        fields.append(pa.field(PREVIOUS_COLUMN, FIELD_TYPES["cluster"]))
    return pa.schema(fields)


def get_template_model(model: "FittedModel | GroupedModel") -> "FittedModel":
    """Return `model`, or the model of one of its groups, which all read the same columns."""
    return cast("FittedModel", getattr(model, "template", model))


def score_rows(
    model: "FittedModel | GroupedModel",
    table: RowsTable,
    copied_columns: Collection[str] | None,
    group_keys: "GroupKeys | None",
    demand_column: str | None = None,
    weight_column: str | None = None,
    previous_clusters: PreviousClusters | None = None,
    id_column: str | None = None,
) -> ScoredRows:
    """Return the rows of `table` with the output columns of `model`.

    Of the input columns, only `copied_columns` are written; None stands for all. With `group_keys`
    the rows are also counted by group, with distances weighted by `weight_column`. `demand_column`
    weights the demand checksum. With `previous_clusters`, each row also gets the previous cluster
    of its `id_column`.
    """
    flag_columns = {field: f"{field}_{secrets.token_hex(4)}" for field in FLAG_FIELDS}
    rows = model.transform(table, keep_skipped=True, extra_columns=flag_columns)
    counter = RowCounter(
        model.output_columns["cluster"],
        model.output_columns["distance"],
        flag_columns,
        [column.name for column in get_template_model(model).state.pipeline.schema.columns],
        resolve_column_path(rows.schema, demand_column) if demand_column else None,
        resolve_column_path(rows.schema, weight_column) if weight_column else None,
    )
    omitted_columns = _find_omitted_columns(table.rows.schema, copied_columns)
    if omitted_columns:  # before the join, which reads every column that it is given
        unread_columns = omitted_columns.difference(counter.input_names)
        rows = rows.add_stage(_ColumnSelector(_drop_fields(rows.schema, unread_columns)))
        omitted_columns -= unread_columns
    counted_columns = {*omitted_columns, *flag_columns.values()}
    if previous_clusters and id_column:
        group_column = None
        if group_keys:
            rows, group_column = group_keys.add_text_column(rows, previous_clusters.is_from_csv)
            counted_columns.add(group_column)
        rows = previous_clusters.add_previous_column(rows, id_column, table.time_zone, group_column)
        counter = replace(counter, counts_moves=True)
    if group_keys:
        rows, group_column = group_keys.add_text_column(rows)
        counted_columns.add(group_column)
        counter = replace(counter, group_column=group_column)
    skips_invalid_rows = model.config.input.handle_invalid == "skip"
    return ScoredRows(rows, counter, counted_columns, skips_invalid_rows, table.time_zone)


def write_assignments(
    engine: Engine,
    scored: ScoredRows,
    directory: StoragePath,
    scratch_directory: StoragePath,
    file_format: str,
) -> WriteMetrics:
    """Write `scored` to `directory` as "parquet" or "csv", and return its counters.

    Raises OSError if `directory` then has another row count than was written.
    """
    scan = scored.rows.create_scan()
    partitions = scored.rows.partitions
    finisher = _BatchFinisher(
        scan.schema, scored.counter, scored.counted_columns, scored.skips_invalid_rows
    )
    observation = Observation(
        finisher.schema, finisher.finish_batch, WriteMetrics.merge, scored.counter.initial_metrics
    )
    if file_format == "parquet":
        metrics = partitions.write_parquet(scan, observation, directory, scratch_directory)
    else:
        encoder = CsvEncoder(finisher.schema, scored.time_zone)
        function = partial(_encode_lines, encoder, finisher.finish_batch)
        observation = replace(observation, schema=encoder.schema, function=function)
        metrics = partitions.write_lines(scan, observation, encoder.header, directory)

    stored_count = read_assignments(engine, directory, file_format).count_rows()
    expected_count = metrics.total_row_count
    if scored.skips_invalid_rows:
        expected_count = metrics.valid_row_count
    if stored_count != expected_count:
        raise OSError(
            f"Nothing was published: {directory} has {stored_count:,} of {expected_count:,} rows."
        )
    return metrics


def read_assignments(engine: Engine, directory: StoragePath, file_format: str) -> Rows:
    """Read the "parquet" or "csv" assignments in `directory`. CSV columns are all strings."""
    if file_format == "parquet":
        return read_parquet_directory(engine, directory)
    return read_csv_assignments(engine, directory)


def _find_omitted_columns(schema: pa.Schema, copied_columns: Collection[str] | None) -> set[str]:
    """Return the columns of `schema` that are neither `copied_columns` nor their original text."""
    if copied_columns is None:
        return set()
    text_columns = find_text_columns(schema)
    copied_texts = [text_columns[name] for name in copied_columns if name in text_columns]
    return set(schema.names).difference(copied_columns, copied_texts)


def _drop_fields(schema: pa.Schema, names: Collection[str]) -> pa.Schema:
    return pa.schema((field for field in schema if field.name not in names), schema.metadata)


def _build_written_schema(schema: pa.Schema, omitted_columns: Collection[str]) -> pa.Schema:
    """Return `schema` without `omitted_columns`. A column with its original text is a string."""
    text_columns = find_text_columns(schema)
    return pa.schema(
        pa.field(field.name, pa.string()) if field.name in text_columns else field
        for field in _drop_fields(schema, {*omitted_columns, *text_columns.values()})
    )


@dataclass(frozen=True)
class _ColumnSelector:
    """The `Stage` that hides all columns but those of `schema`, so that no scan returns them."""

    schema: pa.Schema

    def list_inputs(self, column_names: Sequence[str]) -> list[str]:
        """Return `column_names`."""
        return list(column_names)

    def transform_batches(self, batches: Batches, column_names: Sequence[str]) -> Batches:
        """Return `batches` unchanged."""
        return batches


@dataclass(frozen=True)
class _BatchFinisher:
    """Counts a batch of `input_schema`, and removes the rows and columns that are not written."""

    input_schema: pa.Schema
    counter: RowCounter
    counted_columns: Collection[str]
    skips_invalid_rows: bool

    @cached_property
    def _source_by_name(self) -> dict[str, str]:
        """For each written column, the column of `input_schema` that has its values."""
        text_columns = find_text_columns(self.input_schema)
        return {name: text_columns.get(name, name) for name in self.schema.names}

    @cached_property
    def schema(self) -> pa.Schema:
        """The written columns."""
        return _build_written_schema(self.input_schema, self.counted_columns)

    def finish_batch(self, batch: pa.RecordBatch) -> tuple[pa.RecordBatch, WriteMetrics]:
        """Return `batch` as it is written, and its counters."""
        metrics = self.counter.count_batch(batch)
        written = batch.select(list(self._source_by_name.values()))
        written = pa.record_batch(written.columns, schema=self.schema)
        if self.skips_invalid_rows and metrics.invalid_row_count:
            written = written.filter(batch.column(self.counter.cluster_column).is_valid())
        return written, metrics


def _encode_lines(
    encoder: CsvEncoder,
    finish_batch: Callable[[pa.RecordBatch], tuple[pa.RecordBatch, WriteMetrics]],
    batch: pa.RecordBatch,
) -> tuple[pa.RecordBatch, WriteMetrics]:
    written, metrics = finish_batch(batch)
    return encoder.encode_batch(written), metrics
