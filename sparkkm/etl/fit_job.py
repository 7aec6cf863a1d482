"""`sparkkm fit`: training a model on INPUT, and publishing it with its assignments and report."""

import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from sparkkm.etl.baseline import Baseline
from sparkkm.etl.config import JobConfig
from sparkkm.etl.described_columns import check_described_columns
from sparkkm.etl.engines.engine import Engine
from sparkkm.etl.fit_run import FitRun
from sparkkm.etl.gates import GateChecker
from sparkkm.etl.job_context import JobContext, JobResult, open_job_context
from sparkkm.etl.previous_run import open_previous_run
from sparkkm.etl.readers.candidates import add_candidate_column
from sparkkm.etl.readers.columns import resolve_input_column
from sparkkm.etl.readers.input_table import InputTable
from sparkkm.etl.rows_table import RowsTable
from sparkkm.etl.storage.models import save_and_verify_model
from sparkkm.etl.storage.path import StoragePath
from sparkkm.etl.training import FullTrainer, Trainer, create_trainer
from sparkkm.etl.writers.cluster_table import format_clusters_csv, format_terminal_table
from sparkkm.etl.writers.metrics import WriteMetrics
from sparkkm.etl.writers.ownership import CLUSTERS_FILE, REPORT_FILE
from sparkkm.etl.writers.row_labels import collect_row_labels
from sparkkm.etl.writers.summary import (
    build_fit_summary,
    build_row_summary,
)
from sparkkm.ml.model import ClusteringModel
from sparkkm.ml.selection import Choice
from sparkkm.progress import start_phase
from sparkkm.report.metrics import ReportMetrics
from sparkkm.report.page import render_page
from sparkkm.report.plot_data import has_map
from sparkkm.report.row_labels import ExtremeRows


def run_fit_job(engine: Engine, job: JobConfig, before_commit: Callable[[], None]) -> JobResult:
    """Train a model on INPUT, check the gates, and publish OUTPUT.

    `before_commit` is called just before the table or OUTPUT changes. A failed gate writes
    OUTPUT.rejected, and raises GateError.
    """
    start_time = time.monotonic()
    with open_job_context(engine, job, before_commit) as context:
        if job.group_by:
            from sparkkm.etl.grouped.fit import GroupedRun  # only this job needs that package

            return GroupedRun.from_context(context, start_time).run_steps()
        return _SingleModelRun.from_context(context, start_time).run_steps()


class _TrainedModel(NamedTuple):
    """A model with its names and run id, the choice of k if any, and what its report shows."""

    model: ClusteringModel
    k_choice: Choice[Any] | None
    report_metrics: ReportMetrics
    extreme_rows: ExtremeRows | None


@dataclass(frozen=True)
class _ReportColumns:
    """The input columns that only the report uses, as the input spells them."""

    label: str | None
    described: list[str]
    # Those of `described` that `--categories` lists.
    described_categories: list[str]

    @staticmethod
    def from_job(job: JobConfig, table: InputTable) -> "_ReportColumns":
        """Return the columns that `--label` and `--describe` name, or raise InputError."""
        label = resolve_input_column(table, job.label) if job.label else None
        described = [resolve_input_column(table, name) for name in job.describe or ()]
        categories = {resolve_input_column(table, name) for name in job.categories or ()}
        return _ReportColumns(label, described, [name for name in described if name in categories])


@dataclass(frozen=True)
class _SingleModelRun(FitRun[ClusteringModel, _TrainedModel]):
    """A fit job that trains one model on all the rows."""

    trainer: Trainer
    report_columns: _ReportColumns
    gates: GateChecker

    @staticmethod
    def from_context(context: JobContext, start_time: float) -> "_SingleModelRun":
        """Open the previous run, parse the input, and resolve the columns that options name."""
        outputs = context.outputs
        job = outputs.job
        previous = open_previous_run(outputs.engine, job, outputs.publisher)
        trainer = create_trainer(context.input_table, job, previous)
        report_columns = _ReportColumns.from_job(job, context.input_table)
        table = RowsTable(trainer.parsed_input.rows, outputs.engine.time_zone)
        gates = GateChecker(job, table, Baseline.from_previous_run(job, previous))
        return _SingleModelRun(
            context, previous, trainer.parsed_input, start_time, trainer, report_columns, gates
        )

    @property
    def is_update(self) -> bool:
        """Whether the run adds its rows to the previous model."""
        return not isinstance(self.trainer, FullTrainer)

    def check_before_training(self) -> None:
        """Raise those errors that would otherwise come only after the expensive training."""
        features = self.trainer.feature_columns
        non_features = [name for name in self.report_columns.described if name not in features]
        check_described_columns(self.table, non_features, self.report_columns.described_categories)
        self.check_outputs(self.trainer.param_values)
        self.gates.check_input(self.job.id)

    def train_model(self) -> _TrainedModel:
        """Fit or update the model, and measure it for the report."""
        columns = self.report_columns
        engine = self.outputs.engine
        with ExitStack() as cache:  # the report's pass reuses the rows that training cached
            rows = add_candidate_column(engine, self.rows, self.job.candidates)
            table = RowsTable(rows, engine.time_zone, cache)
            model, k_choice = self.trainer.train_model(table)
            start_phase("report")
            report_metrics = ReportMetrics.from_model(
                model.core, table, columns.described, columns.described_categories
            )
        model, extreme_rows = self._label_rows(model)
        model = self._name_clusters(model)
        model = model.with_core(model.core.add_run_id(self.job.run_id))
        return _TrainedModel(model, k_choice, report_metrics, extreme_rows)

    def get_input_sizes(self, model: ClusteringModel) -> dict[int, int]:
        """Return the number of input rows in each cluster of `model`, by id."""
        sizes = self.trainer.get_input_sizes(model).tolist()
        return dict(zip(model.clusterIds, sizes, strict=True))

    def check_model(self, trained: _TrainedModel) -> None:
        """Check the gates that the model decides."""
        self.gates.check_model(trained.model.core, self.get_input_sizes(trained.model))

    def write_assignments(self, trained: _TrainedModel) -> WriteMetrics:
        """Stage the rows with their clusters, and return what the write counted.

        Raises InputError if the input changed.
        """
        model = trained.model
        scored = self.score_rows(model.core)
        metrics = self.outputs.write_assignments(scored)
        self.trainer.check_assignments(model, metrics)
        return metrics

    def check_assignments(self, trained: _TrainedModel, metrics: WriteMetrics) -> None:
        """Check the gates that the write decides."""
        self.gates.check_fit_assignments(trained.model.core, metrics)

    def render_rejected_report(self, trained: _TrainedModel, summary: Mapping[str, Any]) -> str:
        """Return the report of a run that failed a gate, which lists no rows."""
        return render_page(trained.model, trained.report_metrics, summary, None)

    def save_model(self, trained: _TrainedModel, directory: StoragePath) -> None:
        """Save the model, and raise OSError unless it loads with the same centers."""
        centers = trained.model.state.centers
        save_and_verify_model(
            trained.model, directory, lambda loaded: np.array_equal(loaded.state.centers, centers)
        )

    def build_results_summary(
        self, trained: _TrainedModel | None, write_metrics: WriteMetrics | None
    ) -> dict[str, Any]:
        """Return the summary.json entries on the model, the rows and the gates."""
        summary = {}
        row_summary = build_row_summary(write_metrics)
        input_row_count = self.gates.input_row_count
        if trained:
            model, k_choice, metrics, _ = trained
            retired_ids = self._list_retired_ids(model)
            summary = build_fit_summary(
                model, retired_ids, k_choice, metrics.stability, metrics.silhouette
            )
            summary["baseline_silhouette"] = metrics.baseline_silhouette
            if write_metrics is None:
                assert model.core.training is not None
                row_summary["rows"] = sum(self.get_input_sizes(model).values())
                row_summary["invalid_rows"] = model.core.training.invalid_row_count
            input_row_count = row_summary["rows"] + row_summary["invalid_rows"]
        summary |= row_summary
        summary |= self.gates.build_summary()
        summary |= self.gates.baseline.build_summary(self.job, input_row_count)
        if write_metrics and write_metrics.moves is not None:
            summary["moves"] = [move.to_json() for move in write_metrics.moves]
        return summary

    def write_reports(self, trained: _TrainedModel, summary: Mapping[str, Any]) -> None:
        """Stage clusters.csv and report.html."""
        model = trained.model
        staging_directory = self.outputs.publisher.staging_directory
        (staging_directory / CLUSTERS_FILE).write_text(
            format_clusters_csv(model.core, trained.report_metrics.description)
        )
        report = render_page(model, trained.report_metrics, summary, trained.extreme_rows)
        (staging_directory / REPORT_FILE).write_text(report)

    def format_terminal_text(self, trained: _TrainedModel) -> str:
        """Return the table of clusters that the command prints."""
        return format_terminal_table(trained.model.core)

    def _label_rows(self, model: ClusteringModel) -> tuple[ClusteringModel, ExtremeRows | None]:
        """Return `model` with the medoid names of `--label`, and any extreme rows to list."""
        label = self.report_columns.label
        label_column = label or (self.job.id if self.job.report_rows else None)
        lists_rows = self.job.report_rows or not has_map(model.state)
        names_medoids = bool(label) and model.state.has_medoids
        if not label_column or not (lists_rows or names_medoids):
            return model, None
        row_labels = collect_row_labels(model.core, self.table, label_column)
        if names_medoids:
            model = model.with_core(row_labels.name_medoids(model.core))
        return model, row_labels.to_extreme_rows(model.state) if lists_rows else None

    def _name_clusters(self, model: ClusteringModel) -> ClusteringModel:
        """Return a copy of `model` with the names of `--name`."""
        # A job file may still name a cluster that an earlier run retired, which is not an error.
        unused_ids = set(range(model.state.next_cluster_id)) - set(model.clusterIds)
        names = self.job.name or {}
        return model.withNames(
            {cluster_id: names[cluster_id] for cluster_id in names if cluster_id not in unused_ids}
        )

    def _list_retired_ids(self, model: ClusteringModel) -> list[int]:
        """Return the cluster ids of the previous model that `model` lacks."""
        previous_ids = self.previous.model.clusterIds if self.previous else []
        return sorted(set(previous_ids) - set(model.clusterIds))
