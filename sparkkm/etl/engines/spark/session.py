"""Starting and configuring Spark for a job."""

import importlib
import logging
import os
import shlex
import sys
import tempfile
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from threading import Thread
from typing import IO, TYPE_CHECKING

from pyspark import SparkConf, SparkContext
from pyspark.errors import AnalysisException
from pyspark.sql import SparkSession

from sparkkm.errors import InputError, SetupError
from sparkkm.etl.config import TABLE_PREFIX, JobConfig
from sparkkm.etl.engines.memory import get_total_memory
from sparkkm.etl.engines.selection import DEFAULT_TIME_ZONE, TIME_ZONE_KEY
from sparkkm.etl.engines.spark.clones import link_catalogs
from sparkkm.etl.engines.spark.defaults import select_startup_properties
from sparkkm.etl.launch import (
    check_java,
    get_job_properties,
    get_last_option_value,
    is_submitted,
    read_site_properties,
    write_properties_file,
)
from sparkkm.etl.options import HISTORY_COMMANDS
from sparkkm.etl.redaction import Redactor
from sparkkm.etl.tree_process import may_need_trees
from sparkkm.spark import private
from sparkkm.spark.job_tags import tag_spark_jobs

if TYPE_CHECKING:
    from sparkkm.etl.engines.spark.engine import SparkEngine

# Only a context that is starting passes these properties to Hadoop.
_HADOOP_PREFIX = "spark.hadoop."
_MIN_HEAP_MB = 512
_MAX_HEAP_MB = 31 * 1024
_MAX_STARTUP_ERROR_LENGTH = 1000
# What every task imports.
_WORKER_MODULES = ("sparkkm.etl.engines.spark.scans", "sparkkm.etl.rows_table")

log = logging.getLogger("sparkkm")


@contextmanager
def open_spark_engine(job: JobConfig, session: SparkSession | None) -> Iterator["SparkEngine"]:
    """Yield an engine on a clone of `session`, or else on a new context that is stopped on exit."""
    with ExitStack() as cleanup:
        if session is None:
            engine = _start_engine(job, cleanup)
        else:
            engine = _attach_engine(job, session, cleanup)
        log.info("engine: Spark application %s", engine.application_id)
        cleanup.enter_context(engine.apply_hadoop_umask())
        cleanup.enter_context(tag_spark_jobs(engine.context))
        yield engine


def _attach_engine(job: JobConfig, session: SparkSession, cleanup: ExitStack) -> "SparkEngine":
    """Return an engine on a clone of `session`, so that no other user of it sees a change."""
    from sparkkm.etl.engines.spark.engine import SparkEngine

    if not private.is_usable_session(session):
        raise InputError(
            "spark must be a running SparkSession, or else a mapping of Spark properties."
        )
    clone = private.clone_session(session)
    private.activate_session(clone, cleanup)
    if clone.conf.get(TIME_ZONE_KEY, None) is None:
        clone.conf.set(TIME_ZONE_KEY, DEFAULT_TIME_ZONE)
    for key, value in get_job_properties(job).items():
        if not key.startswith(_HADOOP_PREFIX):
            with suppress(AnalysisException):  # a static property
                clone.conf.set(key, value)
        if clone.conf.get(key, None) != value:
            log.warning("%s is ignored, because Spark is already running", key)
    link_catalogs(job, session, clone, cleanup)
    return SparkEngine(clone)


def _start_engine(job: JobConfig, cleanup: ExitStack) -> "SparkEngine":
    """Return an engine on a new context, which `cleanup` stops."""
    context = _start_context(job, cleanup)
    cleanup.callback(context.stop)
    # This slow import has run in the background while the JVM started.
    from sparkkm.etl.engines.spark.engine import SparkEngine

    engine = SparkEngine(context)
    cleanup.callback(_stop_session, engine)
    for key, value in get_job_properties(job).items():
        if not key.startswith("spark."):  # Spark ignores these in a properties file
            engine.spark.conf.set(key, value)
    if job.output_table:
        from sparkkm.etl.catalog import check_persistent_catalog  # a slow import

        check_persistent_catalog(engine.spark, job.output_table)
    return engine


def _stop_session(engine: "SparkEngine") -> None:
    if engine.session:
        engine.session.stop()


def _start_context(job: JobConfig, cleanup: ExitStack) -> SparkContext:
    """Start a context for `job`: in the JVM of spark-submit if there is one, else in a new JVM.

    `cleanup` stops any process that compiles kernels meanwhile.
    """
    properties = {
        "spark.ui.showConsoleProgress": "false",
        # Otherwise a DataFrame's Python workers would be a second pool, with its own imports.
        "spark.sql.execution.pyspark.udf.simplifiedTraceback.enabled": "false",
    }
    if not job.verbose:
        properties["spark.log.level"] = "OFF"
        properties["spark.python.sql.dataFrameDebugging.enabled"] = "false"
    # Python is idle while the JVM starts, so the slow imports run meanwhile.
    with ThreadPoolExecutor(1) as background:
        background.submit(importlib.import_module, "sparkkm.etl.engines.spark.engine")
        if job.command not in HISTORY_COMMANDS:
            background.submit(importlib.import_module, f"sparkkm.etl.{job.command}_job")
        background.submit(_start_compiling, job, cleanup)
        if may_need_trees(job):
            background.submit(importlib.import_module, "sklearn.tree")
        if is_submitted():
            properties |= _select_default_properties(job, private.get_submitted_properties())
            properties |= get_job_properties(job)
            context = SparkContext.getOrCreate(SparkConf().setAll(list(properties.items())))
        else:
            context = _start_jvm(job, {"spark.app.name": "sparkkm"} | properties)
        if job.command not in HISTORY_COMMANDS:
            Thread(target=_start_workers, args=[context], daemon=True).start()
        return context


def _start_workers(context: SparkContext) -> None:
    """Run a job that starts the Python workers, while the driver opens the input and output."""
    module_names = _WORKER_MODULES

    def import_modules(_index: int) -> None:  # a closure, since an executor may lack sparkkm
        with suppress(ImportError):  # the first real task reports what is missing
            for name in module_names:
                importlib.import_module(name)

    with suppress(Exception):  # the job may end first, and stop Spark
        task_count = context.defaultParallelism
        context.parallelize(range(task_count), task_count).foreach(import_modules)


def _start_compiling(job: JobConfig, cleanup: ExitStack) -> None:
    """Call `start_compiling_for_job`. Its import is slow, and so belongs in the same thread."""
    from sparkkm.etl.compilation import start_compiling_for_job

    start_compiling_for_job(job, cleanup)


def _start_jvm(job: JobConfig, base_properties: dict[str, str]) -> SparkContext:
    """Launch a JVM with the site's, the base and the job's properties, and return its context."""
    check_java()
    os.environ.setdefault("PYSPARK_DRIVER_PYTHON", sys.executable)
    submit_arguments = shlex.split(os.environ.get("PYSPARK_SUBMIT_ARGS", "pyspark-shell"))
    user_file = get_last_option_value(submit_arguments, "--properties-file")
    configured = read_site_properties(user_file) | get_job_properties(job)
    properties = base_properties | _select_default_properties(job, configured)
    master = configured.get("spark.master", "local")
    properties |= select_startup_properties(job, master, configured)
    if master.startswith("local"):
        # A virtual environment that was never activated is not on the PATH that Spark searches.
        os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
        if "spark.driver.memory" not in configured:
            properties["spark.driver.memory"] = _choose_heap_size()
    with tempfile.TemporaryDirectory() as directory:
        path = write_properties_file(directory, properties | get_job_properties(job), user_file)
        submit_arguments[-1:-1] = ["--properties-file", path]
        os.environ["PYSPARK_SUBMIT_ARGS"] = shlex.join(submit_arguments)
        with nullcontext() if job.verbose else _capture_jvm_stderr(job.redactor) as stderr:
            private.start_gateway(stderr)
            return SparkContext.getOrCreate()


def _select_default_properties(job: JobConfig, configured: Mapping[str, str]) -> dict[str, str]:
    """Return the defaults for the time zone and the catalog, unless those are `configured`.

    A job that uses a table gets the Hive metastore, as Spark's shells do, because the default
    catalog is empty and ends with the session.
    """
    uses_table = job.output_table or job.input.startswith(TABLE_PREFIX)
    keys = {*configured, *get_job_properties(job)}
    has_catalog = any(key.startswith("spark.sql.catalog") for key in keys)
    properties = {} if TIME_ZONE_KEY in keys else {TIME_ZONE_KEY: DEFAULT_TIME_ZONE}
    if uses_table and not has_catalog:
        properties["spark.sql.catalogImplementation"] = "hive"
    return properties


def _choose_heap_size() -> str:
    """Return spark.driver.memory for local mode. The Python workers need half of the memory."""
    heap_mb = get_total_memory() // 2**20 // 2
    return f"{min(max(heap_mb, _MIN_HEAP_MB), _MAX_HEAP_MB)}m"


@contextmanager
def _capture_jvm_stderr(redactor: Redactor) -> Iterator[IO[bytes]]:
    """Yield an anonymous file for the stderr of a JVM that starts in this context.

    An exception in the context becomes a SetupError that quotes the end of that file.
    """
    with tempfile.TemporaryFile() as capture_file:
        try:
            yield capture_file
        except Exception as error:
            capture_file.seek(0)
            text = redactor.redact_secrets(
                capture_file.read().decode(errors="replace") + str(error)
            )
            lines = [line for line in text.splitlines() if not line.startswith(("\t", "WARNING"))]
            cause = " ".join(lines)[-_MAX_STARTUP_ERROR_LENGTH:]
            raise SetupError(f"Spark did not start (it needs Java 17 or later): {cause}") from None
