"""Opening a Spark Connect session for a job, or borrowing the user's without changing it."""

import logging
import os
import re
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from pyspark.errors import PySparkException, PySparkValueError
from pyspark.sql import SparkSession

from sparkkm.errors import InputError, SetupError
from sparkkm.etl.config import JobConfig
from sparkkm.etl.engines.connect.checks import check_job_supported
from sparkkm.etl.engines.connect.engine import ConnectEngine
from sparkkm.etl.engines.selection import DEFAULT_TIME_ZONE, TIME_ZONE_KEY, get_remote_url
from sparkkm.etl.engines.spark.clones import link_catalogs
from sparkkm.etl.options import HISTORY_COMMANDS
from sparkkm.etl.sql_conf import override_sql_conf
from sparkkm.spark.sessions import get_session_property

# PySpark's functions build a Connect expression only if this variable is set.
_CONNECT_MODE_VARIABLE = "SPARK_CONNECT_MODE_ENABLED"
# These take about 20 seconds. By default, PySpark would try a wrong address for over 10 minutes.
_FIRST_REQUEST_RETRY_COUNT = 5

log = logging.getLogger("sparkkm")
# Jobs that cannot clone a session run one at a time, since each changes its properties.
_shared_session_lock = threading.Lock()


@contextmanager
def open_connect_engine(job: JobConfig, session: SparkSession | None) -> Iterator[ConnectEngine]:
    """Yield an engine on the Connect `session`, or else on a new one at the job's URL."""
    check_job_supported(job)
    with ExitStack() as cleanup:
        if session is None:
            spark = _open_session(job, cleanup)
        else:
            spark = _clone_or_lock_session(job, session, cleanup)
        _apply_properties(job, spark, cleanup)
        engine = ConnectEngine(spark, job.output_table, cleanup)
        log.info("engine: Spark Connect session %s", _get_client(spark)._session_id)
        if job.command not in HISTORY_COMMANDS:
            engine.prepare_workers()
        yield engine


def _open_session(job: JobConfig, cleanup: ExitStack) -> SparkSession:
    """Return a session at the job's URL, which `cleanup` closes. Raise SetupError if that fails."""
    url = get_remote_url(job)
    assert url
    if _CONNECT_MODE_VARIABLE not in os.environ:
        os.environ[_CONNECT_MODE_VARIABLE] = "1"
        cleanup.callback(os.environ.pop, _CONNECT_MODE_VARIABLE, None)
    session = _create_session(url)
    cleanup.callback(_get_client(session).close)
    _check_connection(session)
    if re.search(r";session_id=", url):  # the session is another client's
        return _clone_or_lock_session(job, session, cleanup)
    cleanup.callback(_release_session, session)
    return session


def _create_session(url: str) -> SparkSession:
    """Return a client of `url`, which has sent no request yet."""
    try:
        from pyspark.sql.connect.session import SparkSession as ConnectSession
    except ImportError as error:
        raise SetupError(
            f"Spark Connect's client is incomplete: install pyspark[connect]. The cause: {error}"
        ) from None
    with suppress(PySparkValueError, ValueError):  # their messages may quote a part of the token
        session: Any = ConnectSession.builder.remote(url).create()
        return session  # type: ignore[no-any-return]
    raise InputError(
        "--remote or SPARK_REMOTE must have the form sc://HOST:PORT/;KEY=VALUE;KEY=VALUE, in which "
        "each value is percent-encoded."
    )


def _check_connection(session: SparkSession) -> None:
    """Raise SetupError unless the server answers a request."""
    client = _get_client(session)
    with ExitStack() as cleanup:
        if hasattr(client, "set_retry_policies"):  # since Spark 4
            from pyspark.sql.connect.client.retries import DefaultPolicy

            cleanup.callback(client.set_retry_policies, client.get_retry_policies())
            client.set_retry_policies([DefaultPolicy(max_retries=_FIRST_REQUEST_RETRY_COUNT)])
        try:
            version = session.version
        except PySparkException as error:
            details = re.search(r'details = "(.*)"', f"{error}{error.__cause__}")
            cause = details[1] if details else str(error).strip().partition("\n")[0]
            raise SetupError(
                f"Cannot connect to the Spark Connect server {client.host}: {cause}"
            ) from None
    log.info("engine: connected to Spark %s at %s", version, client.host)


def _clone_or_lock_session(job: JobConfig, session: Any, cleanup: ExitStack) -> SparkSession:
    """Return a clone of `session`, or if the server has none, `session` for this job alone."""
    if getattr(session, "is_stopped", False):
        raise InputError("spark must be a running SparkSession, but it has been stopped.")
    clone: SparkSession | None = None
    if hasattr(type(session), "cloneSession"):  # since Spark 4.1
        with suppress(Exception):  # a refusal arrives as gRPC's own error
            clone = session.cloneSession()
    if clone is None:
        cleanup.enter_context(_shared_session_lock)
        return session  # type: ignore[no-any-return]
    # `stop` would also end the server of a session that `remote("local")` started.
    cleanup.callback(_get_client(clone).close)
    cleanup.callback(_release_session, clone)
    link_catalogs(job, session, clone, cleanup)
    return clone


def _release_session(session: SparkSession) -> None:
    """Let the server free the session's artifacts now, and not when it expires."""
    with suppress(Exception):  # Spark 3.5 cannot, and the job's own error must not be masked
        _get_client(session).release_session()


def _apply_properties(job: JobConfig, spark: SparkSession, cleanup: ExitStack) -> None:
    """Set the job's properties, and UTC if the session has no time zone, until `cleanup` closes."""
    properties = dict(job.spark or {})
    defaults = {}
    with suppress(PySparkException):
        if spark.conf.get(TIME_ZONE_KEY, None) is None:
            defaults[TIME_ZONE_KEY] = DEFAULT_TIME_ZONE
    cleanup.enter_context(override_sql_conf(spark, defaults | properties, is_required=False))
    for key, value in properties.items():
        if get_session_property(spark, key) != value:
            log.warning("%s is ignored, because the server does not allow setting it", key)


def _get_client(session: Any) -> Any:
    return session.client
