"""`sparkkm fit --group-by`: the steps of `FitRun` for a model of groups."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow.compute as pc

from sparkkm.core.kernels.arrays import Floats
from sparkkm.errors import InputError
from sparkkm.etl.fit_run import FitRun
from sparkkm.etl.grouped.counts import WrittenGroups
from sparkkm.etl.grouped.gates import GroupGateChecker
from sparkkm.etl.grouped.keys import GroupKeys
from sparkkm.etl.grouped.models import GroupModels
from sparkkm.etl.grouped.summary import build_fit_summary
from sparkkm.etl.grouped.tables import GroupTables
from sparkkm.etl.job_context import JobContext
from sparkkm.etl.previous_run import open_previous_run
from sparkkm.etl.readers.candidates import add_candidate_column
from sparkkm.etl.readers.columns import resolve_input_column
from sparkkm.etl.rows import INPUT_CHANGED_MESSAGE
from sparkkm.etl.rows_table import RowsTable
from sparkkm.etl.storage.models import save_and_verify_model
from sparkkm.etl.storage.path import StoragePath
from sparkkm.etl.training import check_demand_checksum, prepare_fit
from sparkkm.etl.writers.metrics import WriteMetrics, count_moved_rows
from sparkkm.etl.writers.ownership import CLUSTERS_FILE, GROUPS_FILE, REPORT_FILE
from sparkkm.etl.writers.summary import build_row_summary, collect_param_values
from sparkkm.ml.grouped import GroupedClustering, GroupedClusteringModel
from sparkkm.report.groups import render_groups_report


@dataclass(frozen=True)
class _TrainedGroups:
    """The model of all groups, and the tables that describe it."""

    model: GroupedClusteringModel
    tables: GroupTables


@dataclass(frozen=True)
class GroupedRun(FitRun[GroupedClusteringModel, _TrainedGroups]):
    """A fit job that trains a model for each key of `--group-by`."""

    estimator: GroupedClustering
    gates: GroupGateChecker

    @staticmethod
    def from_context(context: JobContext, start_time: float) -> "GroupedRun":
        """Open the previous run, parse the input, and create the estimator."""
        outputs = context.outputs
        job = outputs.job
        time_zone = outputs.engine.time_zone
        columns = [resolve_input_column(context.input_table, name) for name in job.group_by or ()]
        previous = open_previous_run(outputs.engine, job, outputs.publisher)
        _, group_estimator, parsed_input = prepare_fit(context.input_table, job)
        estimator = GroupedClustering(estimator=group_estimator, groupCols=columns)
        assert job.k
        if len(job.k) > 1:
            estimator.setKRange(list(job.k)).setChooseBy(job.choose_by)
        else:
            group_estimator.setK(job.k[0])
        baseline = None
        if previous and previous.is_earlier_run:
            baseline = GroupModels(previous.model.core)
        table = RowsTable(parsed_input.rows, time_zone)
        gates = GroupGateChecker(job, table, GroupKeys(columns, time_zone), baseline)
        return GroupedRun(context, previous, parsed_input, start_time, estimator, gates)

    @property
    def is_update(self) -> bool:
        """False, since `--update` is refused."""
        return False

    def check_before_training(self) -> None:
        """Raise those errors that would otherwise come only after the expensive training."""
        self.check_outputs(self.estimator.getEstimator().get_param_values())
        self.gates.check_input(self.job.id)

    def train_model(self) -> _TrainedGroups:
        """Fit every group. A rerun of a first run repeats that fit, and takes only the ids."""
        engine = self.outputs.engine
        rows = add_candidate_column(engine, self.rows, self.job.candidates)
        table = RowsTable(rows, engine.time_zone)
        if self.previous:
            model = self.estimator.refit(table, self.previous.model, self.previous.is_earlier_run)
        else:
            model = self.estimator.fit(table)
        model = model.with_core(model.core.add_run_id(self.job.run_id))
        gates = self.gates
        models = GroupModels(model.core)
        if gates.baseline:
            gates.keys.check_same_spelling(models.infos.keys(), gates.baseline.infos.keys())
        tables = GroupTables(
            engine, gates.keys, models, gates.baseline, WrittenGroups(), gates.population_shifts
        )
        return _TrainedGroups(model, tables)

    def check_model(self, trained: _TrainedGroups) -> None:
        """Check the gates that the models decide."""
        self.gates.check_model(trained.tables.models)

    def write_assignments(self, trained: _TrainedGroups) -> WriteMetrics:
        """Stage the rows with their clusters. Raise InputError if the input changed."""
        core = trained.model.core
        metrics = self.outputs.write_assignments(self.score_rows(core, self.gates.keys))
        models = trained.tables.models
        written = trained.tables.written
        written.add_metrics(metrics)
        for text in models.infos.keys() | written:
            # A Counter ignores the clusters without rows.
            sizes = Counter(models.get_sizes(text))
            if text not in models.infos or written.get_metrics(text).sizes_by_cluster_id != sizes:
                raise InputError(INPUT_CHANGED_MESSAGE)
        if core.config.has_capacity_constraints:
            states = (models.get_model(text).state for text in models.fitted_texts)
            check_demand_checksum(metrics, states)
        return metrics

    def check_assignments(self, trained: _TrainedGroups, metrics: WriteMetrics) -> None:
        """Check the gates that the write decides."""
        self.gates.check_fit_assignments(trained.tables.models, metrics, trained.tables.written)

    def render_rejected_report(self, trained: _TrainedGroups, summary: Mapping[str, Any]) -> str:
        """Return the usual report, which shows the gates at its top."""
        return self._render_report(trained.tables, summary)

    def save_model(self, trained: _TrainedGroups, directory: StoragePath) -> None:
        """Save the model, and raise OSError unless it loads with the same centers."""
        centers = _read_centers(trained.model)
        save_and_verify_model(
            trained.model,
            directory,
            lambda loaded: np.array_equal(_read_centers(loaded), centers, equal_nan=True),
        )

    def build_results_summary(
        self, trained: _TrainedGroups | None, write_metrics: WriteMetrics | None
    ) -> dict[str, Any]:
        """Return the summary.json entries on the models, the rows and the gates."""
        gates = self.gates
        summary: dict[str, Any] = {"group_by": list(gates.keys.columns)}
        row_summary = build_row_summary(write_metrics)
        if trained:
            models = trained.tables.models
            summary |= build_fit_summary(gates.keys, models, gates.baseline)
            summary["params"] = collect_param_values(self.estimator.getEstimator())
            if self.estimator.getKRange():
                del summary["params"]["k"]
            row_summary["rows"] = sum(info.valid_row_count for info in models.infos.values())
            row_summary["invalid_rows"] = sum(
                info.invalid_row_count for info in models.infos.values()
            )
        if write_metrics and write_metrics.moves is not None:
            returning_count, moved_count = count_moved_rows(write_metrics.moves)
            summary |= {"returning_rows": returning_count, "moved_rows": moved_count}
        return summary | row_summary | gates.build_summary()

    def write_reports(self, trained: _TrainedGroups, summary: Mapping[str, Any]) -> None:
        """Stage groups.csv, clusters.csv and report.html."""
        tables = trained.tables
        directory = self.outputs.publisher.staging_directory
        (directory / GROUPS_FILE).write_text(tables.format_groups_csv())
        (directory / CLUSTERS_FILE).write_text(tables.format_clusters_csv())
        (directory / REPORT_FILE).write_text(self._render_report(tables, summary))

    def format_terminal_text(self, trained: _TrainedGroups) -> str:
        """Return the table of groups that the command prints."""
        return trained.tables.format_terminal_table()

    def _render_report(self, tables: GroupTables, summary: Mapping[str, Any]) -> str:
        params = self.estimator.getEstimator().get_explicit_params()
        causes = [info.cause or None for info in tables.models.infos.values()]
        return render_groups_report(
            summary,
            tables.groups.assign(error=causes),
            tables.create_cluster_frame(),
            tables.keys.format_label,
            params,
        )


def _read_centers(model: GroupedClusteringModel) -> Floats:
    """Return the coordinates of all groups' centers as one vector."""
    return np.asarray(pc.list_flatten(model.state.nodes["center"]))
