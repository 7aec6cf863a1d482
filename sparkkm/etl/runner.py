"""Running a configured job on the engine that `--engine` selects, for `run_job` and the command."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import TYPE_CHECKING

from sparkkm.errors import SetupError, SparkRequiredError, unwrap_executor_errors
from sparkkm.etl.config import JobConfig
from sparkkm.etl.engines.selection import (
    find_reason_for_spark,
    find_running_session,
    find_spark_option,
    get_local_time_zone,
    get_remote_url,
)
from sparkkm.etl.options import HISTORY_COMMANDS
from sparkkm.etl.signals import SignalGuard
from sparkkm.etl.tree_process import start_tree_process
from sparkkm.progress import get_current_progress, is_bar_enabled, report_progress, start_phase
from sparkkm.requirements import COMPUTE_REQUIREMENTS, DRIVER_REQUIREMENTS, check_versions

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

    from sparkkm.etl.engines.engine import Engine
    from sparkkm.etl.job_context import JobResult

log = logging.getLogger("sparkkm")


def run_configured_job(
    job: JobConfig, session: "SparkSession | None" = None, signals: SignalGuard | None = None
) -> "JobResult":
    """Run `job` within its `open_job_log`. Spark jobs use `session`, or else the running one.

    `signals` is given only by a process that exists for this job, and so may start a JVM in it.

    Under `--engine auto`, a job that the local engine refuses starts again on Spark. The refusal
    always comes before the commit, so the first attempt has changed nothing.
    """
    check_versions((*COMPUTE_REQUIREMENTS, *DRIVER_REQUIREMENTS))
    reason = None
    if job.engine == "auto":
        reason = find_reason_for_spark(job) if session is None else "a Spark session was given"
    if job.engine != "spark" and reason is None:
        try:
            return _run_locally(job, signals)
        except SparkRequiredError as error:
            if job.engine == "local":
                raise
            reason = error.reason
    start_phase("start")
    log.info("engine: spark%s", f", because {reason}" if reason else "")
    if session is not None and job.remote:
        log.warning("remote is ignored, because a Spark session was given")
    if session is None and not job.remote:
        session = find_running_session()
    if session is None and signals is None:
        from sparkkm.etl.child_process import run_in_child_process

        return run_in_child_process(job)
    return run_on_spark(job, session, signals)


def run_on_spark(
    job: JobConfig, session: "SparkSession | None", signals: SignalGuard | None
) -> "JobResult":
    """Run `job` in a clone of `session`, or else in a new session or context of this process."""
    with (
        _report_job_progress(job),
        _open_spark_engine(job, session) as engine,
        unwrap_executor_errors(),
    ):
        if signals:
            # PySpark has installed a SIGINT handler that calls the JVM, which fails in the middle
            # of another call.
            signals.raise_on_signals()
        return _run_on_engine(engine, job, signals)


def _open_spark_engine(
    job: JobConfig, session: "SparkSession | None"
) -> AbstractContextManager["Engine"]:
    """Return the context of an engine on classic Spark or on Spark Connect."""
    import sparkkm.etl.engines.spark  # noqa: F401  # it must precede PySpark

    # isort: split
    import pyspark

    from sparkkm.spark.sessions import is_spark_connect

    if is_spark_connect(session) or (session is None and get_remote_url(job)):
        from sparkkm.etl.engines.connect.session import open_connect_engine

        return open_connect_engine(job, session)
    if not hasattr(pyspark, "SparkContext"):
        raise SetupError(
            "The job needs Spark, but only the Spark Connect client is installed. Give --remote "
            "sc://HOST:PORT, or install pyspark."
        )
    from sparkkm.etl.engines.spark.session import open_spark_engine

    return open_spark_engine(job, session)


def _run_locally(job: JobConfig, signals: SignalGuard | None) -> "JobResult":
    """Run `job` on the local engine, or raise SparkRequiredError."""
    with _report_job_progress(job), ExitStack() as cleanup:
        start_tree_process(job, cleanup)  # first, so that it overlaps the slow imports below
        from sparkkm.etl.compilation import start_compiling_for_job
        from sparkkm.etl.engines.local import LocalEngine

        engine = LocalEngine(get_local_time_zone(job))
        if reason := find_spark_option(job):
            engine.require_spark(reason)
        log.info("engine: local")
        start_compiling_for_job(job, cleanup)
        return _run_on_engine(engine, job, signals)


def _report_job_progress(job: JobConfig) -> AbstractContextManager[None]:
    """Return a context that logs the progress of `job`, and on a terminal draws it too."""
    progress = get_current_progress()
    assert progress is not None
    has_bar = job.log_format == "text" and is_bar_enabled()
    return report_progress(progress, as_log=True, as_bar=has_bar)


def _run_on_engine(engine: "Engine", job: JobConfig, signals: SignalGuard | None) -> "JobResult":
    """Run `job` on `engine`. Only its own command's modules are imported."""
    before_commit = partial(signals.ignore_signals, engine) if signals else lambda: None
    if job.command in HISTORY_COMMANDS:
        return _run_history_command(engine, job, before_commit)
    if job.command == "fit":
        from sparkkm.etl.fit_job import run_fit_job as run_command
    else:
        from sparkkm.etl.predict_job import run_predict_job as run_command
    start_phase("read")
    return run_command(engine, job, before_commit)


def _run_history_command(
    engine: "Engine", job: JobConfig, before_commit: Callable[[], None]
) -> "JobResult":
    """Run `runs` or `rollback`, neither of which has a summary."""
    from sparkkm.etl.history_commands import format_runs, roll_back_output
    from sparkkm.etl.job_context import JobResult

    if job.command == "runs":
        return JobResult({}, format_runs(engine, job))
    start_phase("publish")
    roll_back_output(engine, job, before_commit)
    return JobResult({})
