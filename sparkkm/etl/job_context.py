"""The resources that the `fit` and `predict` jobs share."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from sparkkm.etl.config import JobConfig
from sparkkm.etl.engines.engine import Engine
from sparkkm.etl.readers.input_table import InputTable, read_input_table
from sparkkm.etl.readers.read_errors import translate_read_errors
from sparkkm.etl.writers.outputs import JobOutputs, open_outputs


class JobResult(NamedTuple):
    """The content of a published run's summary.json, and the text that the command prints."""

    summary: dict[str, Any]
    terminal_text: str = ""


@dataclass(frozen=True)
class JobContext:
    """The open input and outputs of a running job."""

    input_table: InputTable
    outputs: JobOutputs


@contextmanager
def open_job_context(
    engine: Engine, job: JobConfig, before_commit: Callable[[], None]
) -> Iterator[JobContext]:
    """Open the job's input and outputs, and remove its staged files on exit.

    `before_commit` is called just before the table or OUTPUT changes. Within the context, an
    unreadable input file raises InputError, and an interrupt cancels the running tasks.
    """
    with translate_read_errors(job.input), ExitStack() as cleanup:
        input_table = read_input_table(engine, job, cleanup)
        outputs = cleanup.enter_context(open_outputs(engine, job, input_table, before_commit))
        with engine.cancel_tasks_on_interrupt():
            yield JobContext(input_table, outputs)
