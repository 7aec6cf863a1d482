"""The `Engine` on Spark. A job whose input is splits never starts Spark SQL."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import cached_property, partial
from typing import TYPE_CHECKING
from urllib.parse import unquote

import pyarrow as pa
from py4j.protocol import Py4JError
from pyspark import SparkContext
from pyspark.sql import DataFrame, SparkSession

from sparkkm.errors import is_caused_by_interrupt
from sparkkm.etl.engines.engine import ArrowFile
from sparkkm.etl.engines.selection import PARQUET_CODEC_KEY, TIME_ZONE_KEY
from sparkkm.etl.engines.spark import frames
from sparkkm.etl.engines.spark.file_systems import FileSystemResolver, get_arrow_path
from sparkkm.etl.engines.spark.partitions import FramePartitions, SparkPartitions, SplitPartitions
from sparkkm.etl.engines.spark.sql_engine import ColumnSelector, SqlEngine
from sparkkm.etl.engines.spark.tasks import call_in_tasks
from sparkkm.etl.rows import Result, Rows, Split
from sparkkm.etl.storage.hadoop_path import HadoopPath
from sparkkm.etl.storage.local_path import LocalPath, is_local_path
from sparkkm.etl.storage.path import StoragePath, strip_file_scheme
from sparkkm.etl.storage.umask import override_umask
from sparkkm.spark import private
from sparkkm.spark.job_tags import list_running_jobs, tag_spark_jobs
from sparkkm.spark.sessions import LITERAL_PATH_OPTIONS

if TYPE_CHECKING:
    from sparkkm.etl.readers.listing import FileListing

# Canceled tasks do not stop at once, so Spark has to be idle for this long.
_CANCEL_IDLE_SECONDS = 1.5
# A scheduler that sent SIGTERM will not wait long.
_CANCEL_TIMEOUT_SECONDS = 10
_CANCEL_POLL_SECONDS = 0.1
_DEFAULT_FILE_SYSTEM_KEY = "fs.defaultFS"
_DEFAULT_HADOOP_UMASK = 0o022
_PARQUET_CRYPTO_KEY = "parquet.crypto.factory.class"


class SparkEngine(SqlEngine):
    """Runs tasks on Spark's executors, and reads what only Spark or Hadoop can read."""

    runs_tasks_in_processes = True

    def __init__(self, spark: SparkSession | SparkContext) -> None:
        """Given only a SparkContext, a session starts when one is needed, as that takes seconds."""
        self.session = None if isinstance(spark, SparkContext) else spark
        self.context = spark if isinstance(spark, SparkContext) else spark.sparkContext
        self.time_zone = self.get_setting(TIME_ZONE_KEY) or str(self.spark.conf.get(TIME_ZONE_KEY))
        self.application_id = self.context.applicationId
        self.file_systems = FileSystemResolver(self)

    @property
    def spark(self) -> SparkSession:
        """The Spark session, which this starts if there is none."""
        self.session = self.session or SparkSession.builder.getOrCreate()
        return self.session

    @property
    def task_slot_count(self) -> int:  # type: ignore[override]
        """The number of tasks that can run at once, which grows while executors start."""
        return self.context.defaultParallelism

    def get_setting(self, key: str) -> str | None:
        """Return the value of the Spark property `key`, or None if it has its default."""
        if self.session:
            return self.session.conf.get(key, None)
        return private.get_context_property(self.context, key)

    def has_parquet_writer_settings(self) -> bool:
        """Whether a codec or encryption is configured, which only Spark's writer would apply."""
        codec = self.get_setting(PARQUET_CODEC_KEY) or "snappy"
        return codec.lower() != "snappy" or bool(self._get_hadoop_setting(_PARQUET_CRYPTO_KEY))

    def resolve_path(self, text: str) -> StoragePath:
        """Return a LocalPath if Hadoop resolves `text` to `file:`, and otherwise a HadoopPath."""
        if text.startswith("file:/") or (is_local_path(text) and self._is_default_local):
            return LocalPath.from_string(text)
        return HadoopPath.from_string(self.spark, text)

    def locate_files(self, files: Sequence[tuple[StoragePath, int]]) -> list[ArrowFile] | None:
        """Return `files`, given with their sizes, for PyArrow; None if tasks cannot open them."""
        located = []
        for path, size in files:
            file_system = self.file_systems.find_for_reading(path, size)
            if file_system is None:
                return None
            located.append(ArrowFile(file_system, get_arrow_path(path), str(path), size))
        return located

    def run_tasks(self, functions: Sequence[Callable[[], Result]]) -> list[Result]:
        """Call `functions` on the executors, and return their results in order."""
        return call_in_tasks(self.context, list(functions))

    def create_rows(
        self, splits: Sequence[Split], schema: pa.Schema, row_count: int | None = None
    ) -> Rows:
        """Return the rows of `splits`, with a partition for each."""
        return Rows(SplitPartitions(self, schema, splits, row_count))

    def create_frame_partitions(
        self, schema: pa.Schema, select_columns: ColumnSelector
    ) -> FramePartitions:
        """Return the partitions of the DataFrames that `select_columns` returns."""
        return FramePartitions(self, schema, select_columns)

    def create_frame(self, rows: Rows, column_names: Sequence[str], flag: str) -> DataFrame:
        """Return the columns `column_names` of `rows` as a DataFrame, which `flag` needs."""
        assert isinstance(rows.partitions, SparkPartitions)
        scan = rows.create_scan(column_names)
        frames.check_column_types(scan.schema, flag)
        return frames.create_frame(
            self.spark,
            rows.partitions.encode_scan(scan).map_partitions(
                partial(frames.pack_partition, scan.schema)
            ),
            scan.schema,
        )

    def read_parquet_frame(self, directory: StoragePath) -> DataFrame:
        """Return the DataFrame of the Parquet files that sparkkm wrote in `directory`."""
        reader = self.spark.read.options(**LITERAL_PATH_OPTIONS | frames.STRICT_FILE_OPTIONS)
        return reader.parquet(directory.uri)

    def read_text_lines(self, listing: "FileListing", is_splittable: bool) -> Rows:
        """Return the lines of the files of `listing`, split at the byte 0x0A and not decoded.

        The columns are the `file` as messages show it, the `start` offset of the line's
        split, and the `line`. Unless `is_splittable`, each file is one split.
        """
        options = LITERAL_PATH_OPTIONS | frames.STRICT_FILE_OPTIONS
        spark = self.spark
        if not is_splittable:  # the size of a split is a property of the session
            spark = private.clone_session(spark)
            for key in ("maxPartitionBytes", "openCostInBytes"):
                spark.conf.set(f"spark.sql.files.{key}", str(listing.largest_file.size))
        reader = spark.read.options(**options, encoding="UTF-8")
        text = reader.text([file.path.uri for file in listing.files], lineSep="\n")
        listing.check_all_files_read(text)
        lines = self.create_frame_rows(
            text.selectExpr(
                "_metadata.file_path AS file",
                "_metadata.file_block_start AS start",
                "CAST(value AS binary) AS line",
            )
        )
        return lines.add_columns(["file"], [pa.field("file", pa.string())], _format_file_names)

    @contextmanager
    def cancel_tasks_on_interrupt(self) -> Iterator[None]:
        """Cancel the Spark jobs that this thread starts, if the context exits by an interrupt.

        An interrupt stops only Python. Spark would keep writing to the deleted staging directory.
        """
        with tag_spark_jobs(self.context) as tag:
            try:
                yield
            except BaseException as error:
                if is_caused_by_interrupt(error):
                    with suppress(Py4JError):
                        self._cancel_jobs_until_idle(tag)
                raise

    def apply_hadoop_umask(self) -> AbstractContextManager[None]:
        """Return a context that applies a umask configured for Hadoop to the job's local files."""
        umask = private.get_hadoop_umask(self.context)
        return override_umask(None if umask == _DEFAULT_HADOOP_UMASK else umask)

    def ignore_signals(self, cleanup: ExitStack) -> None:
        """Make the driver's JVM ignore SIGTERM and SIGINT until `cleanup` closes."""
        private.ignore_jvm_signals(self.context, ("TERM", "INT"), cleanup)

    @cached_property
    def _is_default_local(self) -> bool:
        """Whether a path without a scheme is on the local file system."""
        return str(self._get_hadoop_setting(_DEFAULT_FILE_SYSTEM_KEY)).startswith("file:")

    def _get_hadoop_setting(self, key: str) -> str | None:
        """Return the Hadoop setting `key` of the session, or else of the context."""
        return self.get_setting(key) or private.get_context_hadoop_setting(self.context, key)

    def _cancel_jobs_until_idle(self, tag: str) -> None:
        """Cancel the jobs with `tag` repeatedly, until none is running or the timeout expires."""
        last_busy_time = time.monotonic()
        deadline = last_busy_time + _CANCEL_TIMEOUT_SECONDS
        while time.monotonic() < min(last_busy_time + _CANCEL_IDLE_SECONDS, deadline):
            self.context.cancelJobsWithTag(tag)
            time.sleep(_CANCEL_POLL_SECONDS)
            has_running_query = self.session and private.has_running_query(self.session)
            if has_running_query or list_running_jobs(self.context, tag):
                last_busy_time = time.monotonic()


def _format_file_names(batch: pa.RecordBatch) -> list[pa.Array]:
    """Return the percent-encoded URIs of the column "file" as messages show them."""
    uris = batch["file"].dictionary_encode()
    names = [strip_file_scheme(unquote(uri)) for uri in uris.dictionary.to_pylist()]
    return [pa.array(names, pa.string()).take(uris.indices)]
