"""The interface between the job and the engine that runs it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import TYPE_CHECKING, NamedTuple

import pyarrow as pa
from pyarrow import fs

from sparkkm.etl.rows import Result, Rows, Split
from sparkkm.etl.storage.local_path import HADOOP_CODEC_EXTENSIONS
from sparkkm.etl.storage.path import StoragePath

if TYPE_CHECKING:
    from sparkkm.etl.engines.spark.sql_engine import SqlEngine


class ArrowFile(NamedTuple):
    """A file that any task of the engine can open with PyArrow."""

    file_system: fs.FileSystem
    # Within `file_system`.
    path: str
    # As messages show it.
    name: str
    # In bytes.
    size: int


class Engine(ABC):
    """Resolves paths, and creates `Rows` whose tasks it runs.

    Attributes:
        name: The value of `--engine` that selects it.
        time_zone: The value of spark.sql.session.timeZone.
        task_slot_count: The number of tasks that can run at once.
        runs_tasks_in_processes: Whether `run_tasks` runs Python code in parallel.
        application_id: The id of the Spark application, or None without Spark.
    """

    name: str
    time_zone: str
    task_slot_count: int
    runs_tasks_in_processes = False
    application_id: str | None = None

    @abstractmethod
    def resolve_path(self, text: str) -> StoragePath:
        """Return the path of a URI, or of a path on the default file system."""

    @abstractmethod
    def locate_files(self, files: Sequence[tuple[StoragePath, int]]) -> list[ArrowFile] | None:
        """Return `files`, given with their sizes, for PyArrow; None if tasks cannot open them."""

    @abstractmethod
    def run_tasks(self, functions: Sequence[Callable[[], Result]]) -> list[Result]:
        """Call `functions` in parallel, and return their results in order."""

    @abstractmethod
    def create_rows(
        self, splits: Sequence[Split], schema: pa.Schema, row_count: int | None = None
    ) -> Rows:
        """Return the rows of `splits`, with a partition for each."""

    @abstractmethod
    def require_spark(self, reason: str) -> "SqlEngine":
        """Return this engine if it is Spark. Otherwise raise SparkRequiredError with `reason`."""

    def read_prefix(self, path: StoragePath, max_bytes: int) -> bytes:
        """Return up to `max_bytes` from the start of the file, decompressed by its extension."""
        if path.name.endswith(HADOOP_CODEC_EXTENSIONS):
            spark = self.require_spark(f"{path} is compressed with a Hadoop codec").spark
            from sparkkm.etl.storage.hadoop_path import HadoopPath

            path = HadoopPath.from_string(spark, path.uri)
        return path.read_prefix(max_bytes)

    def cancel_tasks_on_interrupt(self) -> AbstractContextManager[None]:
        """Return a context that stops the running tasks if an interrupt ends it."""
        return nullcontext()

    def ignore_signals(self, cleanup: ExitStack) -> None:  # noqa: B027
        """Make the engine's other processes ignore SIGTERM and SIGINT until `cleanup` closes."""
