"""`sparkkm runs` and `sparkkm rollback`: listing the runs of an OUTPUT, and restoring one."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

from sparkkm.errors import InputError
from sparkkm.etl.config import JobConfig
from sparkkm.etl.engines.engine import Engine
from sparkkm.etl.history import History
from sparkkm.etl.readers.input_table import InputTable
from sparkkm.etl.run_order import find_later_run, get_partition, has_partition, sort_summaries
from sparkkm.etl.writers.ownership import ASSIGNMENTS_PATH, find_command, get_history_directory
from sparkkm.etl.writers.publishing import TableRequest, open_publisher
from sparkkm.etl.writers.summary import get_setting
from sparkkm.etl.writers.table_writer import AssignmentsTableWriter

_HEADER = ("run_id", "status", "finished_at", "rows", "k")

log = logging.getLogger("sparkkm")


def format_runs(engine: Engine, job: JobConfig) -> str:
    """Return a table of the live run and the kept runs of OUTPUT, from the earliest to the latest.

    It takes no lock, so it needs only permission to read.
    """
    history = History.from_output(engine.resolve_path(job.output).resolve_symlinks())
    summaries = list(history.kept_summaries.values())
    if history.live_run_id:
        summaries.append(history.live_summary)
    if not summaries:
        raise InputError(
            f"{history.output_directory} has no runs. Give the OUTPUT of `sparkkm fit` or `sparkkm "
            "predict`."
        )
    rolled_back_ids = history.list_rolled_back_ids()
    rows: list[tuple[str, ...]] = [_HEADER]
    for summary in sort_summaries(summaries):
        status = "rolled-back" if summary["run_id"] in rolled_back_ids else "kept"
        values = summary | {"status": "live" if summary is history.live_summary else status}
        rows.append(tuple(_escape_text(str(values.get(key, "-"))) for key in _HEADER))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def roll_back_output(engine: Engine, job: JobConfig, before_commit: Callable[[], None]) -> None:
    """Make the kept run `job.run_id` live, and move the live run into the history.

    `before_commit` is called just before the table or OUTPUT changes.
    """
    run_id = job.run_id or ""
    output_directory = engine.resolve_path(job.output).resolve_symlinks()
    history_directory = get_history_directory(output_directory)
    if not history_directory.is_directory():
        raise InputError(
            f"{history_directory} does not exist, so there is no run to roll back to. Only a job "
            "with --history keeps earlier runs."
        )
    empty_input = InputTable(engine, "parquet")  # a rollback reads no INPUT
    job_paths = [job.output, history_directory.uri]
    table_writer = AssignmentsTableWriter(engine, job, empty_input, job_paths)
    with open_publisher(output_directory, None, True, table_writer) as publisher:
        with publisher.hold_lock():
            history = History.from_output(output_directory)
            if run_id == history.live_run_id:
                log.info("done: run '%s' is live already", run_id)
                return
            _check_restorable(history, run_id)
            plan = history.plan_rollback(run_id)
            table_request = _build_table_request(job, history, run_id)
            if table_request:
                table_writer.check_table(table_request["table"], table_request["partition"])
            history.prepare_directory(plan)
            publisher.publish_output(before_commit, table_request, plan)
        log.info("done: run '%s' is live in %s", run_id, output_directory)


def _check_restorable(history: History, run_id: str) -> None:
    """Raise InputError unless `run_id` is kept, and is of the same command as the live run."""
    if run_id not in history.kept_summaries:
        raise InputError(
            f"{history.directory} has no run '{run_id}'. `sparkkm runs {history.output_directory}` "
            "lists the runs that are kept."
        )
    command = find_command(history.get_entry(run_id))
    live_command = find_command(history.output_directory)
    if live_command not in (None, command):
        raise InputError(
            f"Run '{run_id}' is of `sparkkm {command}`, so it cannot replace the output of "
            f"`sparkkm {live_command}` in {history.output_directory}."
        )


def _build_table_request(job: JobConfig, history: History, run_id: str) -> TableRequest | None:
    """Return the request that restores the rows of `run_id` in `--output-table`, if that is set.

    Raises InputError if the option is missing although another run has replaced those rows.
    """
    summary = history.kept_summaries[run_id]
    partition = get_partition(summary)
    is_parquet = get_setting(summary, "assignments_format") in (None, "parquet")
    if job.output_table:
        if not is_parquet:
            raise InputError(
                f"Run '{run_id}' has CSV assignments, which lack the column types of a table. Omit "
                "--output-table, and then rerun that run's job to write the table."
            )
        return {"table": job.output_table, "partition": partition, "rows": ASSIGNMENTS_PATH}
    writer_summary = _find_table_overwriter(history, run_id)
    if not writer_summary:
        return None
    table_name = get_setting(writer_summary, "output_table")
    cause = f"the table {table_name} has the rows of run '{writer_summary['run_id']}'"
    if is_parquet:
        raise InputError(
            f"Nothing was changed: {cause}, and would no longer match OUTPUT. Add --output-table "
            f"{table_name} to roll it back too."
        )
    log.warning("%s. Rerun the job of run '%s' to replace them.", cause, run_id)
    return None


def _find_table_overwriter(history: History, run_id: str) -> Mapping[str, Any] | None:
    """Return the summary of the live run, or of a later one, that wrote `run_id`'s partition."""
    partition = get_partition(history.kept_summaries[run_id])
    rolled_back_ids = history.list_rolled_back_ids()
    later_summaries = [
        summary
        for kept_id, summary in reversed(history.kept_summaries.items())
        if kept_id not in rolled_back_ids and find_later_run(run_id, summary)
    ]
    for summary in (history.live_summary, *later_summaries):
        if get_setting(summary, "output_table") and has_partition(summary, partition):
            return summary
    return None


def _escape_text(text: str) -> str:
    """Return `text`, as a Python literal if it has control characters."""
    return text if text.isprintable() else repr(text)
