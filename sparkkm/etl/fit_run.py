"""The steps of `sparkkm fit`, which are the same for one model and for one in each group."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from sparkkm.core.grouped.model import GroupedModel
from sparkkm.core.model import FittedModel
from sparkkm.errors import GateError
from sparkkm.etl.config import JobConfig
from sparkkm.etl.job_context import JobContext, JobResult
from sparkkm.etl.moves import PreviousClusters
from sparkkm.etl.previous_run import PreviousRun
from sparkkm.etl.readers.text.parsing import ParsedInput
from sparkkm.etl.rows import Rows
from sparkkm.etl.rows_table import RowsTable
from sparkkm.etl.storage.models import ModelT
from sparkkm.etl.storage.path import StoragePath
from sparkkm.etl.update_checks import check_keeps_accumulated_rows, count_accumulated_rows
from sparkkm.etl.writers.assignments import (
    ScoredRows,
    build_assignments_schema,
    score_rows,
    select_copied_columns,
)
from sparkkm.etl.writers.metrics import WriteMetrics
from sparkkm.etl.writers.outputs import JobOutputs
from sparkkm.etl.writers.ownership import MODEL_PATH
from sparkkm.etl.writers.summary import build_run_summary
from sparkkm.progress import start_phase
from sparkkm.report.templates import render_rejection

if TYPE_CHECKING:
    from sparkkm.etl.grouped.keys import GroupKeys

# A model with whatever else the training measured.
TrainedT = TypeVar("TrainedT")

log = logging.getLogger("sparkkm")


@dataclass(frozen=True)
class FitRun(ABC, Generic[ModelT, TrainedT]):
    """A fit job. A subclass supplies the steps that depend on the kind of model."""

    context: JobContext
    previous: PreviousRun[ModelT] | None
    parsed_input: ParsedInput
    # The `time.monotonic()` at which the job started.
    start_time: float

    def run_steps(self) -> JobResult:
        """Train, check the gates and publish. A failed gate writes OUTPUT.rejected and raises."""
        trained = metrics = None
        try:
            self.check_before_training()
            trained = self.train_model()
            self.check_model(trained)
            start_phase("write")
            log.info("write: assignments, model and report")
            metrics = self.write_assignments(trained)
            self._check_supersedes_updates(metrics.valid_row_count)
            self.check_assignments(trained, metrics)
        except GateError as error:
            error.summary = self._build_summary(trained, metrics)
            self._write_rejection(trained, error.summary)
            raise
        publisher = self.outputs.publisher
        self.save_model(trained, publisher.staging_directory / MODEL_PATH)
        if self.previous and self.job.run_id:
            self.previous.save_for_rerun(publisher)
        start_phase("report")
        summary = self._build_summary(trained, metrics)
        self.write_reports(trained, summary)
        start_phase("publish")
        summary |= self._build_run_summary()  # its times include the report
        summary = self._publish_output(summary, metrics.valid_row_count)
        return JobResult(summary, self.format_terminal_text(trained))

    @property
    @abstractmethod
    def is_update(self) -> bool:
        """Whether the run adds its rows to the previous model."""

    @abstractmethod
    def check_before_training(self) -> None:
        """Call `check_outputs`, and check the gates that need no model."""

    @abstractmethod
    def train_model(self) -> TrainedT:
        """Fit or update the model."""

    @abstractmethod
    def check_model(self, trained: TrainedT) -> None:
        """Check the gates that the model decides."""

    @abstractmethod
    def write_assignments(self, trained: TrainedT) -> WriteMetrics:
        """Stage the rows with their clusters. Raise InputError if the input changed."""

    @abstractmethod
    def check_assignments(self, trained: TrainedT, metrics: WriteMetrics) -> None:
        """Check the gates that the write decides."""

    @abstractmethod
    def render_rejected_report(self, trained: TrainedT, summary: Mapping[str, Any]) -> str:
        """Return the report of a run that failed a gate after the training."""

    @abstractmethod
    def save_model(self, trained: TrainedT, directory: StoragePath) -> None:
        """Save the model in `directory`, and raise OSError unless it loads again."""

    @abstractmethod
    def build_results_summary(
        self, trained: TrainedT | None, write_metrics: WriteMetrics | None
    ) -> dict[str, Any]:
        """Return the summary.json entries on the model, the rows and the gates.

        An argument is None if a gate failed before its step.
        """

    @abstractmethod
    def write_reports(self, trained: TrainedT, summary: Mapping[str, Any]) -> None:
        """Stage the CSV files that describe the model, and report.html."""

    @abstractmethod
    def format_terminal_text(self, trained: TrainedT) -> str:
        """Return what the command prints."""

    @property
    def outputs(self) -> JobOutputs:
        """The job's destinations."""
        return self.context.outputs

    @property
    def job(self) -> JobConfig:
        """The job's options."""
        return self.outputs.job

    @property
    def rows(self) -> Rows:
        """The parsed input rows."""
        return self.parsed_input.rows

    @cached_property
    def table(self) -> RowsTable:
        """The parsed input rows, as the core reads them."""
        return RowsTable(self.rows, self.outputs.engine.time_zone)

    @property
    def previous_clusters(self) -> PreviousClusters | None:
        """The cluster of each id in the previous run, if it is known."""
        return self.previous.clusters if self.previous else None

    @cached_property
    def copied_columns(self) -> list[str] | None:
        """The input columns that the assignments get, or None for all."""
        job = self.job
        input_names = self.context.input_table.columns
        key_columns = [job.id, *(job.group_by or ())]
        return select_copied_columns(self.rows.schema, input_names, job.output_columns, key_columns)

    def score_rows(
        self, model: FittedModel | GroupedModel, group_keys: "GroupKeys | None" = None
    ) -> ScoredRows:
        """Return the rows as they are written, with the outputs of the newly trained `model`."""
        job = self.job
        has_demand = model.config.has_capacity_constraints
        return score_rows(
            model,
            self.table,
            self.copied_columns,
            group_keys,
            demand_column=(job.demand_col or job.weight) if has_demand else None,
            weight_column=job.weight if group_keys else None,
            previous_clusters=self.previous_clusters,
            id_column=job.id,
        )

    def check_outputs(self, param_values: Mapping[str, Any]) -> None:
        """Raise InputError unless a model with these Params, by name, could be published."""
        has_previous_column = self.previous_clusters is not None
        schema = build_assignments_schema(
            self.table, self.copied_columns, param_values, has_previous_column
        )
        if self.outputs.writes_table:
            self.outputs.table_writer.check_schema(schema, self.rows)
        if self._list_superseded_updates():
            # This counts the invalid rows too, so it is checked again after the write.
            self._check_supersedes_updates(self.rows.count_rows())

    def _build_summary(
        self, trained: TrainedT | None, metrics: WriteMetrics | None
    ) -> dict[str, Any]:
        """Return the content of summary.json, except for `earlier_run_ids`."""
        return self.build_results_summary(trained, metrics) | self._build_run_summary()

    def _build_run_summary(self) -> dict[str, Any]:
        return build_run_summary(self.job, self.outputs.engine, self.parsed_input, self.start_time)

    def _write_rejection(self, trained: TrainedT | None, summary: Mapping[str, Any]) -> None:
        """Write OUTPUT.rejected. Its report is short if a gate failed before the training."""
        if trained is None:
            report = render_rejection(summary)
        else:
            report = self.render_rejected_report(trained, summary)
        self.outputs.write_rejected(summary, report)

    def _publish_output(self, summary: Mapping[str, Any], row_count: int) -> dict[str, Any]:
        """Commit the staged files, and return the summary. `row_count` counts the valid rows."""

        def check_replaced(replaced_summary: Mapping[str, Any]) -> None:
            if not self.is_update:
                directory = self.outputs.destination
                check_keeps_accumulated_rows(self.job, row_count, replaced_summary, directory)

        return self.outputs.publish_results(
            summary, self.previous.summary if self.previous else None, check_replaced
        )

    def _list_superseded_updates(self) -> list[tuple[StoragePath, Mapping[str, Any]]]:
        """Return the directory and summary of each update that a full fit replaces or follows."""
        if self.is_update:
            return []
        runs = [(self.outputs.destination, self.outputs.initial_summary)]
        if self.previous:
            runs.append((self.previous.directory, self.previous.summary))
        return [
            (path, summary) for path, summary in runs if count_accumulated_rows(self.job, summary)
        ]

    def _check_supersedes_updates(self, row_count: int) -> None:
        """Raise InputError if a fit of `row_count` rows is too small to replace an `--update`."""
        for directory, summary in self._list_superseded_updates():
            check_keeps_accumulated_rows(self.job, row_count, summary, directory)
