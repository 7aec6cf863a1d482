"""A job's destinations: OUTPUT, and optionally a table. Neither changes before the commit."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from sparkkm.errors import InputError
from sparkkm.etl.config import JobConfig
from sparkkm.etl.engines.engine import Engine
from sparkkm.etl.history import History, get_next_cluster_id
from sparkkm.etl.readers.input_table import InputTable
from sparkkm.etl.readers.overlap import check_no_overlap, find_overlapping_path, list_source_paths
from sparkkm.etl.run_order import check_follows_output
from sparkkm.etl.storage.path import StoragePath
from sparkkm.etl.update_checks import check_reproduces_update
from sparkkm.etl.writers.assignments import ScoredRows, write_assignments
from sparkkm.etl.writers.metrics import WriteMetrics
from sparkkm.etl.writers.ownership import (
    ASSIGNMENTS_PATH,
    REPORT_FILE,
    SUMMARY_FILE,
    get_history_directory,
    get_rejected_directory,
)
from sparkkm.etl.writers.publishing import Publisher, TableRequest, open_publisher
from sparkkm.etl.writers.rejected import write_rejected_files
from sparkkm.etl.writers.summary import format_summary, write_summary
from sparkkm.etl.writers.swap import SwapPlan
from sparkkm.etl.writers.table_writer import AssignmentsTableWriter

# The row counts in summary.json that cause a warning, and what those rows have.
_WARNING_BY_SUMMARY_KEY = {"imputed_rows": "imputed values", "unseen_rows": "an unseen category"}

log = logging.getLogger("sparkkm")


@dataclass(frozen=True)
class JobOutputs:
    """Stages a job's results, and commits them to OUTPUT and the table. See `open_outputs`."""

    engine: Engine
    job: JobConfig
    publisher: Publisher
    table_writer: AssignmentsTableWriter
    # The live and kept runs when this run started.
    initial_history: History
    # Called once no check remains, and the table or OUTPUT is about to change.
    before_commit: Callable[[], None]

    @property
    def destination(self) -> StoragePath:
        """The directory that the run replaces: OUTPUT, or for a late run its history entry."""
        return self.initial_history.get_destination(self.job.run_id)

    @property
    def initial_summary(self) -> dict[str, Any]:
        """The summary.json in `destination` when this run started. Empty if there was none."""
        return self.initial_history.get_replaced_summary(self.job.run_id)

    @property
    def writes_table(self) -> bool:
        """Whether the run writes `--output-table`. A late run never replaces a later one's rows."""
        return _is_table_written(self.job, self.initial_history)

    def write_assignments(self, scored: ScoredRows) -> WriteMetrics:
        """Stage the `scored` rows. Raise OSError unless all that were written are read back."""
        scratch_directory = self.publisher.scratch_directory
        file_format = self.job.assignments_format
        if self.job.output_table and file_format != "parquet":  # a table needs the column types
            scored = replace(scored, rows=scored.rows.materialize_rows())
            write_assignments(
                self.engine, scored, self._parquet_directory, scratch_directory, "parquet"
            )
        return write_assignments(
            self.engine, scored, self._assignments_directory, scratch_directory, file_format
        )

    def publish_results(
        self,
        summary: Mapping[str, Any],
        previous_summary: Mapping[str, Any] | None = None,
        check_replaced: Callable[[Mapping[str, Any]], None] = lambda _: None,
    ) -> dict[str, Any]:
        """Commit the run, and return its summary.json: `summary` with the ids of earlier runs.

        `previous_summary` is that of `--previous`. `check_replaced` gets the summary of the output
        that is replaced, which another run may have published since this one started.
        """
        job = self.job
        with self.publisher.hold_lock():
            history = History.from_output(self.publisher.output_directory)
            self.check_no_conflict(history, get_next_cluster_id(summary))
            plan = _plan_swap(job, history)
            replaced_summary = history.get_replaced_summary(job.run_id)
            check_replaced(replaced_summary)
            if plan.destination_entry and job.update:
                check_reproduces_update(summary, replaced_summary, history.live_summary)
            order_entries = history.build_order_entries(summary["run_id"], previous_summary or {})
            published_summary = {**summary, **order_entries}
            write_summary(self.publisher.staging_directory, published_summary)
            history.prepare_directory(plan)
            table_request = self._build_table_request(history)
            self.publisher.publish_output(self.before_commit, table_request, plan)
        for key, description in _WARNING_BY_SUMMARY_KEY.items():
            if summary[key]:
                log.warning("%s rows have %s", f"{summary[key]:,}", description)
        row_counts = f"{summary['rows']:,} rows ({summary['invalid_rows']:,} invalid)"
        log.info("done: %s in %s", row_counts, history.get_destination(job.run_id))
        return published_summary

    def write_rejected(self, summary: Mapping[str, Any], report: str) -> None:
        """Write the `summary` and the HTML `report` of a run that failed a gate to OUTPUT.rejected.

        On failure it only logs a warning, so that the gate's error is the one that is raised.
        """
        files = {SUMMARY_FILE: format_summary(summary), REPORT_FILE: report}
        try:
            write_rejected_files(self.publisher, files)
        except (InputError, OSError) as error:
            log.warning("the rejected run's files were not written: %s", error)

    def check_no_conflict(self, history: History, next_cluster_id: int = 0) -> None:
        """Raise OSError if the job has `--previous`, and `history` has a conflicting newer run.

        This is optimistic concurrency control: publishing would discard the other run's rows, or
        reuse one of its new cluster ids. `next_cluster_id` is that of this run's model.
        """
        is_replaced = history.get_replaced_summary(self.job.run_id) != self.initial_summary
        is_moved = history.get_destination(self.job.run_id).uri != self.destination.uri
        first_new_id = self.initial_history.next_cluster_id
        shares_new_id = min(next_cluster_id, history.next_cluster_id) > first_new_id
        if self.job.previous and (is_replaced or is_moved or shares_new_id):
            raise OSError(
                "Nothing was published: another run changed OUTPUT "
                f"({self.publisher.output_directory}) after this one started. Run this job again."
            )

    @property
    def _assignments_directory(self) -> StoragePath:
        return self.publisher.staging_directory / ASSIGNMENTS_PATH

    @property
    def _parquet_directory(self) -> StoragePath:
        """The assignments in Parquet, from which the table is written."""
        if self.job.assignments_format == "parquet":
            return self._assignments_directory
        return self.publisher.scratch_directory / ASSIGNMENTS_PATH

    def _build_table_request(self, history: History) -> TableRequest | None:
        """Return the table name, partition and path of the rows to write; None to write none."""
        if not _is_table_written(self.job, history):
            if self.job.output_table:
                log.warning(
                    "the table %s is not written, because this run would replace the "
                    "rows of a later one",
                    self.job.output_table,
                )
            return None
        directory = self._parquet_directory
        return {
            "table": self.job.output_table,
            "partition": self.job.output_partition or {},
            "rows": f"{directory.parent.name}/{directory.name}",
        }


@contextmanager
def open_outputs(
    engine: Engine, job: JobConfig, input_table: InputTable, before_commit: Callable[[], None]
) -> Iterator[JobOutputs]:
    """Yield the job's outputs. Raise InputError at once if it may not replace OUTPUT or the table.

    `before_commit` is called just before the table or OUTPUT changes.
    """
    output_directory = engine.resolve_path(job.output)
    source_paths = list_source_paths(input_table, job)
    check_no_overlap(engine, output_directory, source_paths)
    real_directory = output_directory.resolve_symlinks()
    siblings = [get_history_directory(real_directory), get_rejected_directory(real_directory)]
    _check_siblings_not_read(engine, siblings, source_paths)
    job_paths = [
        *source_paths,
        *filter(None, (job.output, job.model, job.previous)),
        *(sibling.uri for sibling in siblings),
    ]
    table_writer = AssignmentsTableWriter(engine, job, input_table, job_paths)
    with open_publisher(output_directory, job.command, job.overwrite, table_writer) as publisher:
        with publisher.hold_lock():
            history = History.from_output(publisher.output_directory)
            if _plan_swap(job, history).destination_entry:
                log.info(
                    "history: this run comes before the live run '%s', so it is published in %s",
                    history.live_run_id,
                    history.get_destination(job.run_id),
                )
            if job.output_table:
                table_writer.check_input_types()
                table_writer.check_table(job.output_table, job.output_partition or {})
        outputs = JobOutputs(engine, job, publisher, table_writer, history, before_commit)
        try:
            yield outputs
        except Exception:
            # The previous assignments are read lazily, which fails if they have been replaced.
            if job.previous and not publisher.has_begun_commit:
                outputs.check_no_conflict(History.from_output(publisher.output_directory))
            raise


def _check_siblings_not_read(
    engine: Engine, siblings: Sequence[StoragePath], source_paths: Sequence[str]
) -> None:
    """Raise InputError if INPUT overlaps `siblings`, the directories written beside OUTPUT."""
    for directory in siblings:
        if path := find_overlapping_path(engine, directory, source_paths):
            raise InputError(
                f"{directory}, which belongs to OUTPUT, is the same as, inside or above INPUT "
                f"({path}). Choose another OUTPUT."
            )


def _plan_swap(job: JobConfig, history: History) -> SwapPlan:
    """Return the swap that publishes `job`, or raise InputError if it may not be late."""
    # The rows of a late update that the live model lacks would never reach it.
    is_applied = job.run_id in history.live_summary.get("run_ids", [])
    is_repeated_update = is_applied and job.run_id in history.kept_summaries
    may_be_late = job.history and (not job.update or is_repeated_update)
    if not may_be_late:
        check_follows_output(job, history.live_summary, str(history.output_directory))
    return history.plan_publication(job.run_id, job.command, job.history)


def _is_table_written(job: JobConfig, history: History) -> bool:
    """Whether `job` has `--output-table`, and no later run has written the same rows of it."""
    if not (job.run_id and history.is_late(job.run_id)):
        return bool(job.output_table)
    partition = job.output_partition or {}
    return bool(job.output_table) and not history.is_partition_superseded(job.run_id, partition)
