"""The exceptions and warnings for failures that a user can correct."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

# Control characters, line separators and bidirectional overrides can manipulate a terminal.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def escape_control_characters(text: str) -> str:
    """Return `text` on one line, with each control character replaced by its escape sequence."""
    return _CONTROL_CHARACTERS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


class InputError(ValueError):
    """Invalid data or parameters. The message names the cause and the remedy."""

    def __init__(self, message: str) -> None:
        """Escape `message`, which may quote untrusted values and column names."""
        super().__init__(escape_control_characters(message))


class InfeasibleError(InputError):
    """No assignment of the rows to k clusters satisfies the constraints."""


class SparkRequiredError(InputError):
    """The local engine cannot run a job. `--engine auto` then runs it on Spark."""

    def __init__(self, reason: str) -> None:
        """`reason` is a clause, such as "s3a://data is not a local path"."""
        super().__init__(f"The job needs Spark, because {reason}. Omit --engine local.")
        self.reason = reason


class MissingPackageError(ImportError):
    """An executor's Python lacks a package that sparkkm needs."""


class SetupError(RuntimeError):
    """Spark cannot start on this machine."""


class GateError(RuntimeError):
    """A job's result failed a quality gate, so it was not published.

    Attributes:
        summary: The content of the rejected run's summary.json, with each gate's result.
    """

    summary: dict[str, Any]


class FewerClustersWarning(UserWarning):
    """The fit produced fewer than k non-empty clusters."""


# Spark reports an executor's exception only as the text of its traceback.
_INPUT_ERROR_TYPES = {
    error_type.__name__: error_type for error_type in (InputError, InfeasibleError)
}
_INPUT_ERROR_PATTERN = re.compile(rf"{re.escape(__name__)}\.({'|'.join(_INPUT_ERROR_TYPES)}): (.+)")
# spark/bootstrap.py raises a plain ImportError, since the executor may lack sparkkm itself.
_MISSING_PACKAGE_PATTERN = re.compile(r"ImportError: (The executors' Python .+)")


@contextmanager
def unwrap_executor_errors() -> Iterator[None]:
    """Re-raise an executor's InputError or missing-package error without Spark's stack trace."""
    try:
        yield
    except (InputError, MissingPackageError):
        raise
    except Exception as error:
        stack_trace = str(error)
        if match := _INPUT_ERROR_PATTERN.search(stack_trace):
            raise _INPUT_ERROR_TYPES[match[1]](match[2]) from None
        if match := _MISSING_PACKAGE_PATTERN.search(stack_trace):
            raise MissingPackageError(match[1]) from None
        raise


def is_caused_by_interrupt(error: BaseException | None) -> bool:
    """Return whether `error`, or an exception in its context chain, is a KeyboardInterrupt.

    An interrupt during a call to the JVM can surface as another exception.
    """
    if error is None:
        return False
    return isinstance(error, KeyboardInterrupt) or is_caused_by_interrupt(error.__context__)
