"""The Spark session, timers, Markdown output, and costs computed without sparkkm."""

import os
import platform
import statistics
import subprocess
import sys
import time
import traceback
import warnings
from contextlib import contextmanager
from functools import cache

import numpy as np
import pyspark
from pyspark import SparkContext
from pyspark.ml import clustering as mllib
from pyspark.ml.functions import array_to_vector
from pyspark.sql import SparkSession
from sklearn.metrics import pairwise_distances_argmin_min

import sparkkm
from benchmarks.workloads import ensure_mixture_parquet

SEED = 2027
HEAP_SIZE = "8g"
# The input, whether it is real, resampled or synthetic, and whether it was used in tuning.
INPUT_COLUMNS = "Input", "Data", "Tuned"
# The label of each case that `report_failure` has reported.
failed_cases: list[str] = []


def create_session(heap_size: str = HEAP_SIZE, connect: bool = False) -> SparkSession:
    """Start a local[2] session, over Spark Connect if `connect` is true."""
    os.environ["PYSPARK_PYTHON"] = sys.executable
    properties = {
        "spark.driver.memory": heap_size,
        # Page faults would otherwise slow down whichever library runs first.
        "spark.driver.extraJavaOptions": f"-Xms{heap_size} -XX:+AlwaysPreTouch",
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.log.level": "OFF",
    }
    builder = SparkSession.builder.config(map=properties)
    return (builder.remote("local[2]") if connect else builder.master("local[2]")).getOrCreate()


@cache
def get_warm_session() -> SparkSession:
    """Return a session in which both sparkkm and MLlib have already run fits."""
    spark = create_session()
    df = spark.read.parquet(ensure_mixture_parquet(400_000))
    for estimator_type in (sparkkm.KMeans, sparkkm.BisectingKMeans, sparkkm.KMedoids):
        model = estimator_type(k=3, maxIter=2).fit(df)
    compute_predictions(model.transform(df))
    for estimator in (mllib.KMeans(k=20, maxIter=3), mllib.BisectingKMeans(k=2, maxIter=2)):
        estimator.fit(to_vectors(df))
    return spark


def stop_spark() -> None:
    """Stop the warm session and its JVM, which frees the heap."""
    if get_warm_session.cache_info().currsize:
        get_warm_session().stop()
        get_warm_session.cache_clear()
        gateway = SparkContext._gateway
        gateway.shutdown()
        gateway.proc.kill()
        gateway.proc.wait()
        SparkContext._gateway = SparkContext._jvm = None


def read_dataset(dataset):
    """Return a Dataset as a Spark DataFrame that reads its Parquet files."""
    return get_warm_session().read.parquet(dataset.ensure_parquet())


def to_vectors(df):
    """Convert the array column `features` to Vectors. MLlib rejects nullable array elements."""
    return df.withColumn("features", array_to_vector("features"))


def compute_predictions(df) -> None:
    """Make Spark evaluate the column `prediction` of `df`, and discard the result."""
    df.select("prediction").write.format("noop").mode("overwrite").save()


def time_call(function, runs: int = 1):
    """Call `function` `runs` times. Return the median wall-clock seconds and the last result."""
    seconds = []
    for _ in range(runs):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            start = time.perf_counter()
            result = function()
            seconds.append(time.perf_counter() - start)
    return statistics.median(seconds), result


def time_process(command) -> float:
    """Return the wall-clock seconds of the subprocess `command`, which must exit with 0."""
    environment = os.environ | {"PYSPARK_PYTHON": sys.executable}
    seconds, completed = time_call(
        lambda: subprocess.run(command, capture_output=True, env=environment)
    )
    assert completed.returncode == 0, completed.stderr
    return seconds


def compute_cost(rows, centers, metric: str = "euclidean", power: int = 2) -> float:
    """Return the sum of each row's distance to its nearest center, raised to `power`.

    `centers` is a matrix or a fitted model. scikit-learn computes the distances in float64.
    """
    if hasattr(centers, "clusterCenters"):
        centers = centers.clusterCenters()
    _, distances = pairwise_distances_argmin_min(
        rows.astype(np.float64), np.array(centers, np.float64), metric=metric
    )
    return float((distances**power).sum())


def compute_partition_cost(rows, labels) -> float:
    """Return the sum of squared distances from `rows` to the mean of their cluster in `labels`."""
    clusters = (rows[labels == label] for label in np.unique(labels))
    return sum(cluster.var(axis=0).sum() * len(cluster) for cluster in clusters)


def format_excess(cost: float, reference_cost: float) -> str:
    """Return the signed percentage by which `cost` exceeds `reference_cost`."""
    return f"{100 * (cost / reference_cost - 1):+.2f}%"


def format_peer_time(seconds: float, peer_seconds: float) -> str:
    """Return `peer_seconds` followed by its ratio to `seconds`, such as "38.1 (6.7x)"."""
    return f"{peer_seconds:.3g} ({peer_seconds / seconds:.1f}x)"


@contextmanager
def report_failure(label: str):
    """Print an exception of the case `label` as a row and suppress it, so that other cases run."""
    try:
        yield
    except Exception as error:
        traceback.print_exc()
        failed_cases.append(label)
        print_row(label, f"FAILED with {type(error).__name__}")


def print_header(table_name: str, *columns: str) -> None:
    """Print `table_name`, and the header of a Markdown table with `columns`."""
    print(f"\nTable {table_name}\n")
    print_row(*columns)
    print("|---" * len(columns) + "|", flush=True)


def print_row(*values) -> None:
    """Print a Markdown table row, with floats to three significant digits."""
    fields = (f"{value:.3g}" if isinstance(value, float) else str(value) for value in values)
    print(f"| {' | '.join(fields)} |", flush=True)


def describe_machine() -> str:
    """Return the core count, the architecture, and the Python and PySpark versions."""
    versions = f"Python {platform.python_version()}, PySpark {pyspark.__version__}"
    return f"{os.cpu_count()} cores, {platform.machine()}, {versions}"
