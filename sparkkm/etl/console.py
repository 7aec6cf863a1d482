"""How the command prints a job's log records and warnings to stderr, as text or as JSON lines."""

import json
import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import datetime, timezone

from sparkkm.errors import escape_control_characters
from sparkkm.etl.config import JobConfig
from sparkkm.etl.job_log import annotate_record, open_job_log

log = logging.getLogger("sparkkm")


@contextmanager
def print_job_log(job: JobConfig) -> Iterator[None]:
    """Open the log of `job`, and print its records and Python's warnings to stderr."""
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_LineFormatter(job))
    if job.command == "runs" and not job.verbose:  # a listing is not a run
        handler.setLevel(logging.WARNING)
    with ExitStack() as cleanup:
        cleanup.enter_context(attach_log_handler(handler, job))
        cleanup.enter_context(warnings.catch_warnings())
        # In cluster mode on YARN, PySpark looks for the zip that it already has on its path.
        warnings.filterwarnings("ignore", r"Failed to add file \[.*/sparkkm\.zip\]")
        warnings.showwarning = lambda message, *_: log.warning("%s", message)
        cleanup.enter_context(open_job_log(job))
        yield


@contextmanager
def attach_log_handler(handler: logging.Handler, job: JobConfig) -> Iterator[None]:
    """Send sparkkm's records from INFO up to `handler`, in a process that runs only `job`."""
    with ExitStack() as cleanup:
        cleanup.callback(log.setLevel, log.level)
        log.setLevel(logging.INFO)
        cleanup.callback(log.removeHandler, handler)
        log.addHandler(handler)
        if not job.verbose:  # Py4J logs a traceback to the root logger when it is interrupted
            null_handler = logging.NullHandler()
            cleanup.callback(logging.getLogger().removeHandler, null_handler)
            logging.getLogger().addHandler(null_handler)
        yield


class _LineFormatter(logging.Formatter):
    """Formats a record as one line in the `--log-format` of a job."""

    def __init__(self, job: JobConfig) -> None:
        super().__init__()
        self._job = job

    def format(self, record: logging.LogRecord) -> str:
        """Return the time in UTC, the level, the run id and the message; in JSON, the phase too."""
        annotate_record(record, self._job)  # a pool's thread does not inherit the job's context
        created = datetime.fromtimestamp(record.created, timezone.utc)
        fields = {
            "time": created.isoformat(timespec="milliseconds").replace("+00:00", "Z"),
            "level": record.levelname,
            "run_id": vars(record)["run_id"],
            "phase": vars(record)["phase"],
            "message": record.getMessage(),
        }
        if self._job.log_format == "json":
            return json.dumps(fields)
        return escape_control_characters("{time} {level} [{run_id}] {message}".format(**fields))
