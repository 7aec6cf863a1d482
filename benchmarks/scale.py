"""Growth of time and memory with the number of rows and of groups."""

import subprocess
import sys
import threading
from contextlib import contextmanager, suppress

import numpy as np
import pandas as pd
import psutil
import pyarrow as pa

from benchmarks import harness
from benchmarks.harness import (
    INPUT_COLUMNS,
    SEED,
    compute_predictions,
    print_header,
    print_row,
    report_failure,
    time_call,
)
from benchmarks.workloads import (
    DATA_DIRECTORY,
    ensure_mixture_parquet,
    get_row_divisor,
    write_parquet_files,
)
from sparkkm import GroupedClustering, KMeans

_HEAP_SIZE = "2g"
_POLL_INTERVAL_SECONDS = 0.1
_MIXTURE_K = 20
_GROUP_K = 4
_GROUP_FEATURES = ["a", "b", "c", "d"]


def _ensure_grouped_parquet(group_count: int, row_count: int, largest_fraction: float = 0) -> str:
    """Write unsorted rows with `_GROUP_K` blobs in each group, once, and return the directory.

    `largest_fraction` of the rows are moved to group 0.
    """
    directory = (DATA_DIRECTORY / f"groups-{group_count}-{row_count}").resolve()
    if not directory.exists():
        rng = np.random.default_rng(0)
        keys = rng.permutation(row_count) % group_count
        keys[rng.random(row_count) < largest_fraction] = 0
        means = rng.normal(0, 3, (group_count, _GROUP_K, len(_GROUP_FEATURES)))
        values = rng.normal(means[keys, rng.integers(_GROUP_K, size=row_count)])
        rows = pd.DataFrame(values, columns=_GROUP_FEATURES).assign(key=keys)
        write_parquet_files(pa.Table.from_pandas(rows, preserve_index=False), directory)
    return str(directory)


def _list_cases(divisor: int) -> list[tuple[str, str, object]]:
    """Return the title, Parquet directory and estimator of each case, by ascending memory use."""
    cases = []
    for row_count in (2_000_000 // divisor, 20_000_000 // divisor):
        title = f"mixture, {row_count:,} x 16, k={_MIXTURE_K}"
        cases.append((title, ensure_mixture_parquet(row_count), KMeans(k=_MIXTURE_K, seed=SEED)))
    kmeans = KMeans(k=_GROUP_K, featuresCols=_GROUP_FEATURES, scaling="none", effort=0, seed=SEED)
    estimator = GroupedClustering(estimator=kmeans, groupCols=["key"])
    for group_count, row_count, largest_fraction in (
        (1000 // divisor, 8_000_000 // divisor, 0.9),
        (10_000 // divisor, 200_000 // divisor, 0),
        (100_000 // divisor, 2_000_000 // divisor, 0),
    ):
        title = f"{group_count:,} groups, {row_count:,} x {len(_GROUP_FEATURES)}, k={_GROUP_K}"
        if largest_fraction:
            title += f", {largest_fraction:.0%} in one group"
        path = _ensure_grouped_parquet(group_count, row_count, largest_fraction)
        cases.append((title, path, estimator))
    return cases


@contextmanager
def _track_peak_memory():
    """Yield a dict that has the peak RSS in bytes of this process and of any Python worker."""
    peak_bytes = {"driver": 0, "worker": 0}
    stop_event = threading.Event()
    driver = psutil.Process()

    def poll_memory() -> None:
        while not stop_event.wait(_POLL_INTERVAL_SECONDS):
            peak_bytes["driver"] = max(peak_bytes["driver"], driver.memory_info().rss)
            for child in driver.children(recursive=True):
                with suppress(psutil.Error):
                    if child.name().startswith("python"):
                        peak_bytes["worker"] = max(peak_bytes["worker"], child.memory_info().rss)

    threading.Thread(target=poll_memory).start()
    try:
        yield peak_bytes
    finally:
        stop_event.set()


def _time_estimator(estimator, df) -> tuple[float, float]:
    """Return the seconds that `estimator` takes to fit `df`, and its model to transform `df`."""
    fit_seconds, model = time_call(lambda: estimator.fit(df))
    transform_seconds, _ = time_call(lambda: compute_predictions(model.transform(df)))
    return fit_seconds, transform_seconds


def _measure_cases(divisor: int) -> None:
    """Print the times and the peak memory of each case."""
    spark = harness.create_session(_HEAP_SIZE)
    cases = _list_cases(divisor)
    _time_estimator(KMeans(k=3), spark.read.parquet(cases[0][1]).sample(0.1, seed=SEED))
    _, path, estimator = cases[-1]
    _time_estimator(estimator, spark.read.parquet(path).where("key < 50"))
    for title, path, estimator in cases:
        with report_failure(title), _track_peak_memory() as peak_bytes:
            seconds = _time_estimator(estimator, spark.read.parquet(path))
            megabytes = (f"{peak // 2**20:,}" for peak in peak_bytes.values())
            print_row(title, "synthetic", "yes", *seconds, *megabytes)


def run_scale(options):
    """Measure time and peak memory for up to 20M rows and 100,000 groups, with a 2 GB heap."""
    harness.stop_spark()
    memory_columns = "Driver's Python, MB", "Largest worker, MB"
    print_header("scale", *INPUT_COLUMNS, "`fit`", "`transform`", *memory_columns)
    divisor = get_row_divisor(options)
    # This process writes the inputs, so that the memory of the measured one excludes them.
    _list_cases(divisor)
    subprocess.run([sys.executable, "-m", "benchmarks.scale", str(divisor)], check=True)


if __name__ == "__main__":
    _measure_cases(int(sys.argv[1]))
    sys.exit(bool(harness.failed_cases))
