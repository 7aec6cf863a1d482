"""What a job logs and raises: records with its run id and phase, and no secret in either."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from sparkkm.errors import escape_control_characters
from sparkkm.etl.config import JobConfig
from sparkkm.etl.redaction import Redactor
from sparkkm.progress import get_current_progress, track_progress

FIRST_PHASE = "start"

_current_job: ContextVar[JobConfig | None] = ContextVar("job", default=None)


@contextmanager
def open_job_log(job: JobConfig) -> Iterator[None]:
    """Track the phases of `job`, and redact and annotate the records that this thread logs."""
    token = _current_job.set(job)
    try:
        with track_progress(FIRST_PHASE):
            yield
    finally:
        _current_job.reset(token)


def annotate_record(record: logging.LogRecord, job: JobConfig) -> None:
    """Redact and escape the message of `record`, and set its `run_id` and `phase`, only once."""
    if hasattr(record, "run_id"):
        return
    progress = get_current_progress()
    record.msg = escape_control_characters(job.redactor.redact_secrets(record.getMessage()))
    record.args = ()
    record.run_id = job.effective_run_id
    record.phase = progress.phase if progress else FIRST_PHASE


def redact_error(error: BaseException, redactor: Redactor) -> BaseException:
    """Return `error` without its causes if any of them has a secret, and with a redacted message.

    An exception that derives its message from other attributes becomes a RuntimeError.
    """
    texts = [str(cause) for cause in _iterate_error_chain(error)]
    if all(redactor.redact_secrets(text) == text for text in texts):
        return error
    message = redactor.redact_secrets(str(error))
    error.__cause__ = error.__context__ = None
    if isinstance(error, OSError):
        return type(error)(message) if type(error).__module__ == "builtins" else OSError(message)
    error.args = (message,)
    if str(error) == message:
        return error
    return RuntimeError(f"{type(error).__name__}: {message}")


def _iterate_error_chain(error: BaseException | None) -> Iterator[BaseException]:
    """Yield `error` and the exceptions that led to it, including suppressed ones."""
    seen_ids = set()
    while error is not None and id(error) not in seen_ids:
        seen_ids.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _annotate_job_record(record: logging.LogRecord) -> bool:
    if job := _current_job.get():
        annotate_record(record, job)
    return True


# The filter is permanent, since removing one while another thread logs could skip the next.
logging.getLogger("sparkkm").addFilter(_annotate_job_record)
