"""One model for each group, beside applyInPandas with scikit-learn."""

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy.spatial.distance import cdist

from benchmarks.datasets import read_nycflights, standardize_columns
from benchmarks.harness import (
    INPUT_COLUMNS,
    SEED,
    format_excess,
    format_peer_time,
    get_warm_session,
    print_header,
    print_row,
    report_failure,
    time_call,
)
from benchmarks.workloads import DATA_DIRECTORY, get_row_divisor, write_parquet_files
from sparkkm import GroupedClustering, KMeans

K = 4
FLIGHT_FEATURES = ["dep_delay", "arr_delay", "air_time", "distance"]
# scikit-learn refuses a group with fewer than k rows. This also leaves out the rarest planes.
_MIN_FLIGHTS = 20


def _load_flights_by_plane(divisor: int) -> pd.DataFrame:
    """Return the standardized flights of every `divisor`-th plane, in their order of departure."""
    flights = read_nycflights("flights")[["tailnum", *FLIGHT_FEATURES]].dropna()
    flights[FLIGHT_FEATURES] = standardize_columns(flights[FLIGHT_FEATURES].to_numpy())
    counts = flights["tailnum"].value_counts().sort_index()
    return flights[flights["tailnum"].isin(counts.index[counts >= _MIN_FLIGHTS][::divisor])]


def _fit_scikit_learn(frame, init_count: int) -> dict[str, np.ndarray]:
    """Return each plane's centers from scikit-learn, with one thread in each Spark task."""
    features = FLIGHT_FEATURES
    params = {"n_clusters": K, "n_init": init_count, "random_state": SEED}

    def fit_plane(flights):
        from sklearn.cluster import KMeans

        centers = KMeans(**params).fit(flights[features].to_numpy()).cluster_centers_
        return pd.DataFrame({"tailnum": flights["tailnum"].iloc[:1], "centers": [centers.ravel()]})

    # Spark would otherwise coalesce this small shuffle, and could leave a core idle.
    partitioned = frame.repartition(frame.sparkSession.sparkContext.defaultParallelism, "tailnum")
    schema = "tailnum string, centers array<double>"
    rows = partitioned.groupBy("tailnum").applyInPandas(fit_plane, schema).collect()
    return {row.tailnum: np.reshape(row.centers, (K, -1)) for row in rows}


def _fit_groups(frame, effort: float):
    estimator = KMeans(k=K, featuresCols=FLIGHT_FEATURES, scaling="none", effort=effort, seed=SEED)
    return GroupedClustering(estimator=estimator, groupCols=["tailnum"]).fit(frame)


def _compute_total_cost(flights: pd.DataFrame, get_centers) -> float:
    """Return the cost of all planes, given a function from a plane to its centers."""
    return sum(
        cdist(rows, get_centers(plane), "sqeuclidean").min(axis=1).sum()
        for plane, rows in flights[FLIGHT_FEATURES].groupby(flights["tailnum"])
    )


def run_groups(options):
    """Fit the flights of each plane, beside applyInPandas with scikit-learn."""
    columns = "`effort`", "sparkkm", "`n_init`", "scikit-learn", "Cost"
    print_header("features/groups", *INPUT_COLUMNS, *columns)
    flights = _load_flights_by_plane(get_row_divisor(options))
    directory = (DATA_DIRECTORY / f"flights-by-plane-{len(flights)}").resolve()
    write_parquet_files(pa.Table.from_pandas(flights, preserve_index=False), directory)
    frame = get_warm_session().read.parquet(str(directory))
    warm_up = frame.where(frame["tailnum"] < "N12")
    _fit_groups(warm_up, effort=0)
    _fit_scikit_learn(warm_up, init_count=1)
    title = f"{len(flights):,} flights of {flights['tailnum'].nunique():,} planes, k={K}"
    for effort, init_count, runs in ((0, 1, 3), (1, 10, 1)):
        with report_failure(f"effort={effort}"):
            seconds, model = time_call(lambda: _fit_groups(frame, effort), runs)
            peer_seconds, centers = time_call(lambda: _fit_scikit_learn(frame, init_count), runs)
            peer_time = format_peer_time(seconds, peer_seconds)
            cost = _compute_total_cost(flights, lambda key: model.getModel(key).clusterCenters())
            excess = format_excess(cost, _compute_total_cost(flights, centers.get))
            print_row(title, "real", "yes", effort, seconds, init_count, peer_time, excess)
