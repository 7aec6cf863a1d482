"""`sparkkm predict`: assigning the rows of INPUT with a saved model, and publishing OUTPUT."""

import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from sparkkm.core.data.table import resolve_column_name
from sparkkm.core.model import FittedModel
from sparkkm.core.preprocessing.columns import NUMBER
from sparkkm.errors import GateError, InputError
from sparkkm.etl.baseline import Baseline
from sparkkm.etl.config import JobConfig
from sparkkm.etl.engines.engine import Engine
from sparkkm.etl.gates import GateChecker, check_scorable
from sparkkm.etl.job_context import JobResult, open_job_context
from sparkkm.etl.readers.columns import resolve_input_column
from sparkkm.etl.readers.input_table import InputTable
from sparkkm.etl.readers.overlap import check_no_overlap
from sparkkm.etl.readers.preparing import parse_input_for_model
from sparkkm.etl.rows_table import RowsTable
from sparkkm.etl.storage.models import AnyModel, check_same_groups, load_model
from sparkkm.etl.writers.assignments import (
    build_assignments_schema,
    get_template_model,
    score_rows,
    select_copied_columns,
)
from sparkkm.etl.writers.metrics import WriteMetrics
from sparkkm.etl.writers.outputs import JobOutputs
from sparkkm.etl.writers.summary import (
    build_predict_summary,
    build_row_summary,
    build_run_summary,
)
from sparkkm.ml.model import ClusteringModel
from sparkkm.params import DEFAULT_DISTANCE_COLUMN
from sparkkm.progress import start_phase

if TYPE_CHECKING:
    from sparkkm.etl.grouped.gates import GroupGateChecker
    from sparkkm.etl.grouped.keys import GroupKeys

log = logging.getLogger("sparkkm")


def run_predict_job(engine: Engine, job: JobConfig, before_commit: Callable[[], None]) -> JobResult:
    """Score INPUT with MODEL, check the gates, and publish the assignments and summary.json.

    `before_commit` is called just before the table or OUTPUT changes. A failed gate writes
    OUTPUT.rejected, and raises GateError.
    """
    start_time = time.monotonic()
    model_directory = engine.resolve_path(job.model)
    check_no_overlap(engine, engine.resolve_path(job.output), [job.model], "MODEL")
    model = load_model(model_directory)
    id_column = job.id or model.getIdCol()
    _configure_model(model, job)
    # The reader needs the effective `--invalid` and `--group-by`, which default to the model's.
    model_job = replace(job, invalid=model.getHandleInvalid(), group_by=_select_groups(model, job))
    with open_job_context(engine, model_job, before_commit) as context:
        outputs = context.outputs
        input_table = context.input_table
        core = model.core
        key_columns = [resolve_input_column(input_table, name) for name in model_job.group_by or ()]
        number_columns = _list_constraint_number_columns(get_template_model(core), input_table)
        kinds = dict.fromkeys(number_columns, NUMBER)
        parsed_input = parse_input_for_model(core, model_directory, input_table, kinds, model_job)
        table = RowsTable(parsed_input.rows, engine.time_zone)
        id_column = _select_id_column(job, table, id_column)
        copied_columns = select_copied_columns(
            table.rows.schema, input_table.columns, job.output_columns, [id_column, *key_columns]
        )
        if outputs.writes_table:
            schema = build_assignments_schema(
                table, copied_columns, model.get_param_values(), has_previous_column=False
            )
            outputs.table_writer.check_schema(schema, table.rows)
        gates, group_keys, check_predictions, build_model_summary = _create_steps(model, job, table)
        metrics = None

        def build_summary() -> dict[str, Any]:
            summary = build_model_summary(metrics) | build_row_summary(metrics)
            summary |= gates.build_summary()
            return summary | build_run_summary(job, engine, parsed_input, start_time)

        try:
            # Counting the duplicates takes a scan, which the model's id alone does not ask for.
            gates.check_input(id_column if job.id or job.max_duplicate_share is not None else None)
            start_phase("write")
            log.info("write: assignments")
            metrics = outputs.write_assignments(score_rows(core, table, copied_columns, group_keys))
            check_scorable(job, metrics)
            check_predictions(metrics)
        except GateError as error:
            error.summary = build_summary()
            _write_rejection(outputs, error.summary)
            raise
        start_phase("publish")
        return JobResult(outputs.publish_results(build_summary()))


class _ModelSteps(NamedTuple):
    """The parts of the job that differ between one model and a model for each group."""

    gates: "GateChecker | GroupGateChecker"
    group_keys: "GroupKeys | None"
    check_predictions: Callable[[WriteMetrics], None]
    # Its argument is None before the write.
    build_summary: Callable[[WriteMetrics | None], dict[str, Any]]


def _create_steps(model: AnyModel, job: JobConfig, table: RowsTable) -> _ModelSteps:
    """Return the gates and the summary for scoring `table` with `model`."""
    if isinstance(model, ClusteringModel):
        gates = GateChecker(job, table, Baseline.from_model(model.state))
        check_predictions = partial(gates.check_predictions, model.core)
        return _ModelSteps(gates, None, check_predictions, partial(build_predict_summary, model))
    from sparkkm.core.grouped.state import GroupedState
    from sparkkm.etl.grouped import summary  # only this job needs that package
    from sparkkm.etl.grouped.gates import GroupGateChecker
    from sparkkm.etl.grouped.keys import GroupKeys
    from sparkkm.etl.grouped.models import GroupModels

    model_keys = GroupedState(model.state.table.select(["key", "key_text", "rows"]))
    keys = GroupKeys(model.state.group_columns, table.time_zone, model_keys)
    models = GroupModels(model.core)
    group_gates = GroupGateChecker(job, table, keys, models)
    build_summary = partial(summary.build_predict_summary, keys, models)
    return _ModelSteps(group_gates, keys, group_gates.check_predictions, build_summary)


def _select_groups(model: AnyModel, job: JobConfig) -> list[str] | None:
    """Return the key's columns of `model`, if any. Raise InputError if `job` contradicts them."""
    if job.group_by is not None:
        check_same_groups(job, model, job.model, "Omit --group-by, which defaults to the model's")
    if not isinstance(model, ClusteringModel):
        return model.state.group_columns
    if job.max_failing_groups is not None:
        raise InputError("--max-failing-groups needs a model that was fitted with --group-by.")
    return None


def _configure_model(model: AnyModel, job: JobConfig) -> None:
    """Give `model` the Params that `job` sets, and a distance column."""
    model.setDistanceCol(model.getDistanceCol() or DEFAULT_DISTANCE_COLUMN)
    model.setParams(**job.estimator_params)
    if job.prices_only:
        model.setIdCol(None)


def _select_id_column(job: JobConfig, table: RowsTable, id_column: str | None) -> str | None:
    """Return `id_column` if `table` has it. If not, raise InputError if a gate needs it."""
    if id_column and table.has_column(id_column):
        return id_column
    if job.max_duplicate_share is not None:
        cause = f"the input has no column '{id_column}'" if id_column else "the model has none"
        raise InputError(
            f"--max-duplicate-share needs the id column, and {cause}. Fit the model with --id, and "
            "give that column in INPUT; or omit the gate."
        )
    return None


def _write_rejection(outputs: JobOutputs, summary: Mapping[str, Any]) -> None:
    from sparkkm.report.templates import render_rejection  # only a rejected run needs Jinja

    outputs.write_rejected(summary, render_rejection(summary))


def _list_constraint_number_columns(model: FittedModel, table: InputTable) -> list[str]:
    """Return the weight and demand columns of `table` that the model's constraints read."""
    constraints = model.state.constraints
    if not (constraints and constraints.reader.uses_weight_and_demand):
        return []
    names = (
        resolve_column_name(table.columns, name)
        for name in model.weight_and_demand_columns.values()
    )
    return [name for name in names if name]
