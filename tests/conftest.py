"""Shared fixtures. All tests use one local Spark session, over Spark Connect with --connect."""

import os
import sys
import tempfile
import time

import pytest
from hypothesis import HealthCheck, settings
from pyspark.sql import SparkSession

from sparkkm.core.data.sampling import SamplingTuning
from sparkkm.core.tuning import Tuning
from sparkkm.errors import SetupError
from sparkkm.etl.launch import check_java
from sparkkm.ml.params import ClusteringParams
from sparkkm.spark.sessions import is_spark_connect

# A JVM that a test kills cannot delete its temporary files, such as its copies of spark.jars.
_JVM_TEMPORARY_DIRECTORY = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)

# For every JVM that the tests start. On so few rows, Java's optimizing compiler and a large young
# generation take more time than they save. Verifying Spark's bytecode also slows each start.
os.environ.setdefault(
    "JAVA_TOOL_OPTIONS",
    "-XX:TieredStopAtLevel=1 -XX:ReservedCodeCacheSize=240m -XX:MaxNewSize=256m "
    "-XX:MetaspaceSize=256m -XX:+UnlockDiagnosticVMOptions -XX:-BytecodeVerificationRemote "
    f"-Djava.io.tmpdir={_JVM_TEMPORARY_DIRECTORY.name}",
)

# Property tests are seeded and have few examples by default. Set EXAMPLES=2000 to fuzz.
settings.register_profile(
    "seeded",
    max_examples=int(os.environ.get("EXAMPLES", "8")),
    derandomize=True,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--connect", action="store_true", help="run over Spark Connect")
    parser.addoption("--remote", metavar="URL", help="run on this Spark Connect server")
    parser.addoption("--worker-python", default=sys.executable, help="the executors' Python")
    parser.addoption("--all-on-spark", action="store_true", help="run no job on the local engine")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """With PYTEST_ONE_CASE set, keep only the last selected case of each parametrized test."""
    if os.environ.get("PYTEST_ONE_CASE"):
        kept = set({item.nodeid.partition("[")[0]: item for item in items}.values())
        config.hook.pytest_deselected(items=[item for item in items if item not in kept])
        items[:] = [item for item in items if item in kept]


@pytest.fixture(scope="session")
def spark(request, tmp_path_factory):
    """A session with two cores, whose servers listen on the loopback interface."""
    if url := request.config.getoption("--remote"):
        session = SparkSession.builder.remote(url).getOrCreate()
        session.conf.set("spark.sql.session.timeZone", "UTC")
    else:
        session = _start_local_session(request.config, tmp_path_factory)
    yield session
    session.stop()


def _start_local_session(config, tmp_path_factory):
    """Start a JVM, and return a session of it that is classic unless --connect is given."""
    try:
        check_java()
    except SetupError as error:
        pytest.exit(str(error))
    os.environ["PYSPARK_PYTHON"] = config.getoption("--worker-python")
    builder = SparkSession.builder.config(
        map={
            "spark.driver.memory": "3g",
            "spark.driver.host": "127.0.0.1",
            "spark.driver.bindAddress": "127.0.0.1",
            "spark.connect.grpc.binding.address": "127.0.0.1",
            "spark.log.level": "OFF",
            "spark.ui.enabled": "false",
            "spark.ui.showConsoleProgress": "false",
            "spark.sql.shuffle.partitions": "2",
            "spark.sql.session.timeZone": "UTC",
            "spark.sql.warehouse.dir": str(tmp_path_factory.mktemp("warehouse")),
        }
    )
    if config.getoption("--connect"):
        return builder.remote("local[2]").getOrCreate()
    return builder.master("local[2]").getOrCreate()


@pytest.fixture
def set_tuning(monkeypatch):
    """Return a function that passes tuning overrides to all estimators until the test ends."""

    def add_overrides(*overrides):
        tuning = Tuning((*ClusteringParams._tuning.overrides, *overrides))
        monkeypatch.setattr(ClusteringParams, "_tuning", tuning)

    return add_overrides


@pytest.fixture
def passes_on_executors(spark, monkeypatch):
    """Run passes on the executors, even for an input that a classic driver would collect."""
    if not is_spark_connect(spark):
        monkeypatch.setattr("sparkkm.spark.rdd_source.RddSource.collect_if_small", lambda *_: None)


@pytest.fixture
def small_sample(set_tuning):
    """Shrink the sample, so that a few thousand rows take the code path of a large input."""
    set_tuning(SamplingTuning(default_rows=600, default_feature_count=1))


@pytest.fixture
def set_machine_time_zone():
    """Return a function that sets this process's time zone until the test ends."""
    with pytest.MonkeyPatch.context() as patch:

        def set_time_zone(name):
            patch.setenv("TZ", name)
            time.tzset()

        yield set_time_zone
    time.tzset()


@pytest.fixture
def set_session_time_zone(spark):
    """Return a function that sets the Spark session's time zone until the test ends."""
    yield lambda name: spark.conf.set("spark.sql.session.timeZone", name)
    spark.conf.set("spark.sql.session.timeZone", "UTC")
