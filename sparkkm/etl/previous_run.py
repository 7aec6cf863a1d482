"""Loading the run that `--previous` names: its summary, its model, and its rows' clusters."""

import logging
from dataclasses import dataclass, replace
from typing import Any, Generic

import pyarrow as pa

from sparkkm.errors import InputError
from sparkkm.etl.config import JobConfig
from sparkkm.etl.engines.engine import Engine
from sparkkm.etl.gates import has_moved_share_gate
from sparkkm.etl.history import History, get_next_cluster_id
from sparkkm.etl.moves import PreviousClusters
from sparkkm.etl.rows_table import RowsTable
from sparkkm.etl.run_order import check_follows_previous, find_later_run, is_same_run
from sparkkm.etl.storage.models import (
    ModelT,
    check_same_groups,
    get_key_schema,
    load_model,
    save_model,
)
from sparkkm.etl.storage.path import StoragePath
from sparkkm.etl.update_checks import check_run_id
from sparkkm.etl.writers.assignments import read_assignments
from sparkkm.etl.writers.metrics import PREVIOUS_COLUMN
from sparkkm.etl.writers.ownership import (
    ASSIGNMENTS_PATH,
    EARLIER_CLUSTERS_PATH,
    EARLIER_MODEL_PATH,
    MODEL_PATH,
    SUMMARY_FILE,
)
from sparkkm.etl.writers.publishing import Publisher
from sparkkm.etl.writers.summary import get_setting, read_summary

# A directory with any of these holds a run.
_RUN_ENTRIES = (SUMMARY_FILE, MODEL_PATH)

log = logging.getLogger("sparkkm")


@dataclass(frozen=True)
class PreviousRun(Generic[ModelT]):
    """The state that a fit with `--previous` starts from."""

    directory: StoragePath
    # Empty if `directory` holds only a saved model.
    summary: dict[str, Any]
    model: ModelT
    # False if `model` is from an earlier attempt of this run, which had no predecessor.
    is_earlier_run: bool = True
    # None without `--id`, or if `directory` has no assignments with that column.
    clusters: PreviousClusters | None = None

    def save_for_rerun(self, publisher: Publisher) -> None:
        """Save the previous model and clusters in the staged output, for a rerun to start from.

        The model is omitted if it is from an earlier attempt of this same run.
        """
        if self.is_earlier_run:
            save_model(self.model, publisher.staging_directory / EARLIER_MODEL_PATH)
        if self.clusters:
            directory = publisher.staging_directory / EARLIER_CLUSTERS_PATH
            self.clusters.write_parquet(directory, publisher.scratch_directory)


def open_previous_run(
    engine: Engine, job: JobConfig, publisher: Publisher
) -> PreviousRun[Any] | None:
    """Load the run in `--previous`, or raise InputError if the job may not continue from it.

    Return None if the option is not set, or if it names an OUTPUT that does not exist yet. The
    model is a GroupedClusteringModel if and only if the job has `--group-by`.
    """
    if not job.previous:
        return None
    directory = engine.resolve_path(job.previous).resolve_symlinks()
    with publisher.hold_lock():
        history = History.from_output(publisher.output_directory)
        is_output = directory.uri == publisher.output_directory.uri
        if is_output and job.run_id and history.is_late(job.run_id):
            directory = history.find_start_directory(job.run_id)
            if job.run_id not in history.kept_summaries:
                log.info("previous: this run is late, so it continues from %s", directory)
        elif is_output and not any((directory / name).exists() for name in _RUN_ENTRIES):
            log.info("previous: OUTPUT does not exist yet, so this is the first run")
            return None
        previous = _load_previous_run(engine, job, directory, is_output)
    if job.update and not is_output:
        _check_includes_published_runs(job, previous, history.get_replaced_summary(job.run_id))
    if job.update:
        _warn_of_skipped_updates(job, previous, history)
    if not history.kept_summaries:
        return previous
    reserve_ids = _reserve_group_cluster_ids if job.group_by else _reserve_cluster_ids
    return reserve_ids(job, previous, history)


def _check_includes_published_runs(
    job: JobConfig, previous: PreviousRun[Any], replaced_summary: dict[str, Any]
) -> None:
    """Raise InputError if updating `previous` would discard the rows of a run that OUTPUT has."""
    kept_ids = {*previous.model.runIds, job.run_id}
    for run_id in replaced_summary.get("run_ids", []):
        if run_id not in kept_ids:
            raise InputError(
                f"OUTPUT includes the run '{run_id}', which the model in {previous.directory} "
                "lacks. Give OUTPUT as --previous; or to go back on purpose, choose another OUTPUT."
            )


def _warn_of_skipped_updates(job: JobConfig, previous: PreviousRun[Any], history: History) -> None:
    """Log the rolled-back runs that this update is the first to skip."""
    skipped_ids = [
        run_id
        for run_id, summary in history.kept_summaries.items()
        if find_later_run(previous.summary.get("run_id"), summary)
        and not find_later_run(job.run_id, summary)
        and run_id not in (job.run_id, *previous.model.runIds)
    ]
    if skipped_ids:
        log.warning("the model lacks the rows of the rolled-back runs %s", ", ".join(skipped_ids))


def _reserve_cluster_ids(
    job: JobConfig, previous: PreviousRun[Any], history: History
) -> PreviousRun[Any]:
    """Return `previous` with a model that gives no new cluster an id that a kept run has used.

    A rerun whose first attempt added clusters is unchanged, so that they get the same ids again.
    """
    state = previous.model.state
    is_rerun = is_same_run(job.run_id, previous.summary)
    has_added_clusters = is_rerun and get_next_cluster_id(previous.summary) > state.next_cluster_id
    if has_added_clusters or history.next_cluster_id <= state.next_cluster_id:
        return previous
    state = replace(state, next_cluster_id=history.next_cluster_id)
    core = replace(previous.model.core, state=state)
    return replace(previous, model=previous.model.with_core(core))


def _reserve_group_cluster_ids(
    job: JobConfig, previous: PreviousRun[Any], history: History
) -> PreviousRun[Any]:
    """Return what `_reserve_cluster_ids` does, for a model of groups.

    A summary has only the highest id of all its groups, so every group continues from that, but
    only if a run after `previous` is kept.
    """
    summaries = (history.live_summary, *history.kept_summaries.values())
    has_later_run = any(find_later_run(previous.summary.get("run_id"), run) for run in summaries)
    if is_same_run(job.run_id, previous.summary) or not has_later_run:
        return previous
    core = previous.model.core.reserve_cluster_ids(history.next_cluster_id)
    return replace(previous, model=previous.model.with_core(core))


def _load_previous_run(
    engine: Engine, job: JobConfig, directory: StoragePath, is_output: bool
) -> PreviousRun[Any]:
    """Load the run in `directory`; or if it has the job's run id, the state it started from."""
    model = load_model(directory)
    check_same_groups(job, model, str(directory), "Use the same setting, or omit --previous")
    summary = read_summary(directory)
    check_run_id(job, model, summary, directory)
    # A backfill that takes only the centers and cluster ids may take them from a later run.
    if is_output or job.id or job.update:
        check_follows_previous(job, summary, str(directory))
    id_column = model.getIdCol() or job.id
    key_schema = get_key_schema(model)
    cluster_column: str | None = model.getPredictionCol()
    if is_same_run(job.run_id, summary):
        log.info("previous: it has this run's id, so this run starts from where that one did")
        if not (directory / EARLIER_MODEL_PATH).exists():
            return PreviousRun(directory, summary, model, is_earlier_run=False)
        model = load_model(directory / EARLIER_MODEL_PATH)
        if job.id and (directory / EARLIER_CLUSTERS_PATH).exists():
            saved_clusters = PreviousClusters.from_directory(
                engine, directory / EARLIER_CLUSTERS_PATH
            )
            return PreviousRun(directory, summary, model, clusters=saved_clusters)
        # An OUTPUT of format 2 has the earlier clusters only for the rows of its own run.
        cluster_column = PREVIOUS_COLUMN if "moves" in summary else None
    if not (job.id and id_column):
        return PreviousRun(directory, summary, model)
    clusters = _read_clusters(engine, directory, summary, id_column, cluster_column, key_schema)
    if clusters is None:
        _report_missing_clusters(
            job, f"{directory} has no earlier clusters by the column '{id_column}'"
        )
    return PreviousRun(directory, summary, model, clusters=clusters)


def _read_clusters(
    engine: Engine,
    directory: StoragePath,
    summary: dict[str, Any],
    id_column: str,
    cluster_column: str | None,
    key_schema: pa.Schema,
) -> PreviousClusters | None:
    """Return the ids and clusters of the assignments in `directory`, or None if it lacks them.

    `key_schema` has the `--group-by` columns of that run, if any.
    """
    if not (cluster_column and summary and (directory / ASSIGNMENTS_PATH).exists()):
        return None
    file_format = get_setting(summary, "assignments_format") or "parquet"
    rows = read_assignments(engine, directory / ASSIGNMENTS_PATH, file_format)
    # CSV has no struct fields, so it lacks a nested id or key.
    if not all(map(RowsTable(rows, engine.time_zone).has_column, [id_column, *key_schema.names])):
        return None
    is_from_csv = file_format == "csv"
    group_column = None
    if key_schema.names:
        from sparkkm.etl.grouped.keys import GroupKeys

        keys = GroupKeys(key_schema.names, engine.time_zone)
        if is_from_csv:
            rows, group_column = keys.add_csv_text_column(rows, key_schema.types)
        else:
            rows, group_column = keys.add_text_column(rows)
    return PreviousClusters.from_assignments(
        rows, id_column, cluster_column, is_from_csv, group_column
    )


def _report_missing_clusters(job: JobConfig, cause: str) -> None:
    """Log that no moves can be counted, or raise InputError if `--max-moved-share` needs them."""
    if has_moved_share_gate(job):
        raise InputError(
            f"--max-moved-share has nothing to compare with, because {cause}. Give the OUTPUT of a "
            "fit with --id as --previous, or pass --max-moved-share 1 for this run."
        )
    log.info("previous: %s, so no moves are counted", cause)
