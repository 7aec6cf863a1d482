"""Parsing the columns that a job uses: for a new fit, or as an earlier fit parsed them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from sparkkm.core.grouped.model import GroupedModel
from sparkkm.core.model import FittedModel
from sparkkm.core.preprocessing.columns import CATEGORY, NUMBER, Column
from sparkkm.errors import InputError
from sparkkm.etl.config import JobConfig
from sparkkm.etl.readers.columns import list_weight_and_demand_columns, resolve_input_column
from sparkkm.etl.readers.input_table import InputTable
from sparkkm.etl.readers.text.condition_columns import list_condition_columns
from sparkkm.etl.readers.text.parsing import ParsedInput, parse_columns
from sparkkm.etl.readers.text.planning import TrainingSchema
from sparkkm.etl.storage.path import StoragePath
from sparkkm.etl.writers.ownership import MODEL_PATH
from sparkkm.etl.writers.summary import read_summary


def select_column_kinds(
    table: InputTable, features: list[str], job: JobConfig
) -> dict[str, str | None]:
    """Return the columns to parse, each with the kind that `job` requires, or None to infer it."""
    kinds: dict[str, str | None] = dict.fromkeys(features)
    kinds |= {resolve_input_column(table, name): None for name in job.describe or []}
    for name in job.categories or []:
        if resolve_input_column(table, name) not in kinds:
            raise InputError(
                f"--categories names '{name}', which is neither a feature nor described."
            )
        kinds[resolve_input_column(table, name)] = CATEGORY
    kinds |= {resolve_input_column(table, name): CATEGORY for name in job.category_order or {}}
    condition_columns = set(list_condition_columns(job.candidates or "", table.columns))
    numeric_kinds = {
        resolve_input_column(table, name): NUMBER for name in list_weight_and_demand_columns(job)
    }
    kinds = dict.fromkeys(sorted(condition_columns)) | kinds
    for name in filter(None, [job.id, *(job.group_by or ())]):
        if (key_column := resolve_input_column(table, name)) not in features:
            kinds.pop(key_column, None)  # an id and a group's key keep their text
    return kinds | numeric_kinds


def parse_input(
    table: InputTable,
    kinds: Mapping[str, str | None],
    model_columns: list[str],
    job: JobConfig,
    exact_categories: bool,
    training_schema: TrainingSchema,
) -> ParsedInput:
    """Parse the columns in `kinds`. Only a value in `model_columns` can make a row invalid.

    Under `--group-by` such a value becomes null, so that it fails only the group of its row.
    """
    is_strict = job.invalid in (None, "error") and not job.group_by
    strict_columns = model_columns if is_strict else []
    return parse_columns(table, kinds, job, strict_columns, exact_categories, training_schema)


def parse_input_for_model(
    model: FittedModel | GroupedModel,
    model_directory: StoragePath,
    table: InputTable,
    extra_kinds: Mapping[str, str | None],
    job: JobConfig,
) -> ParsedInput:
    """Parse the feature columns of `model` as its fit did, and the columns in `extra_kinds`."""
    columns = {
        resolve_input_column(table, column.name): column
        for column in _list_feature_columns(
            model, is_text=bool(table.text) or table.format == "json"
        )
    }
    stored = read_text_formats(model_directory)
    formats = {
        name: stored[column.name] for name, column in columns.items() if column.name in stored
    }
    kinds = {**extra_kinds, **{name: column.to_nominal().kind for name, column in columns.items()}}
    model_columns = [name for name, kind in kinds.items() if name in columns or kind == NUMBER]
    features = model.config.features
    job = replace(
        job,
        invalid=model.config.input.handle_invalid,
        distance=features.distance_measure,
        missing=features.missing_values,
    )
    training_schema = TrainingSchema(columns, formats)
    return parse_input(table, kinds, model_columns, job, features.exact_categories, training_schema)


def _list_feature_columns(model: FittedModel | GroupedModel, is_text: bool) -> Sequence[Column]:
    """Return the columns that are parsed for `model`. An id for a distance table keeps its text.

    For input that `is_text`, a column has the categories of all groups, since a word such as NA is
    null unless it was a category.
    """
    if isinstance(model, FittedModel):
        return () if model.state.locations else model.state.pipeline.schema.columns
    columns = model.template.state.pipeline.schema.columns
    if not (is_text and any(column.kind == CATEGORY for column in columns)):
        return columns
    categories: list[set[str]] = [set() for _ in columns]
    for group_model in filter(None, map(model.get_model, range(model.state.group_count))):
        for values, column in zip(
            categories, group_model.state.pipeline.schema.columns, strict=True
        ):
            values.update(column.categories)
    return [
        replace(column, categories=tuple(values))
        for column, values in zip(columns, categories, strict=True)
    ]


def read_text_formats(model_directory: StoragePath) -> dict[str, str]:
    """Return the text formats in the fit's summary.json, or {} if the model has no such file."""
    is_inside_output = model_directory.name == MODEL_PATH
    output_directory = model_directory.parent if is_inside_output else model_directory
    return dict(read_summary(output_directory).get("text_formats", {}))
