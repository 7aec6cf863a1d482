"""k-means and bisecting k-means on Spark, beside MLlib and scikit-learn."""

import numpy as np
from pyspark.ml import clustering as mllib
from pyspark.ml.functions import vector_to_array
from sklearn.cluster import KMeans as ScikitKMeans
from sklearn.preprocessing import normalize

from benchmarks import datasets
from benchmarks.harness import (
    INPUT_COLUMNS,
    SEED,
    compute_cost,
    format_excess,
    format_peer_time,
    print_header,
    print_row,
    read_dataset,
    report_failure,
    time_call,
    to_vectors,
)
from benchmarks.workloads import get_row_divisor, to_matrix
from sparkkm import BisectingKMeans, KMeans


def _time_spark_fits(dataset, estimator_type, peer_type, **params):
    """Return the seconds and the model of `estimator_type`, and those of MLlib's `peer_type`."""
    dataset.ensure_parquet()
    params |= {"k": dataset.k, "seed": SEED}

    def fit_peer():
        df = read_dataset(dataset)
        return peer_type(**params).fit(df if dataset.is_sparse else to_vectors(df))

    run = time_call(lambda: estimator_type(**params).fit(read_dataset(dataset)), runs=3)
    return run, time_call(fit_peer)


def _compare_kmeans(dataset, distance: str = "euclidean") -> None:
    """Print the times and costs of k-means. peers.py has scikit-learn's on the sparse rows."""
    (seconds, model), (peer_seconds, peer_model) = _time_spark_fits(
        dataset, KMeans, mllib.KMeans, distanceMeasure=distance
    )
    rows = dataset.load_matrix()
    cost = compute_cost(rows, model)
    peer_centers = peer_model.clusterCenters()
    # Between unit vectors, the squared Euclidean distance is twice the cosine distance.
    peer_cost = compute_cost(
        rows, normalize(peer_centers) if distance == "cosine" else peer_centers
    )
    scikit_fields = "", ""
    if not dataset.is_sparse:
        scikit_estimator = ScikitKMeans(dataset.k, random_state=SEED)
        scikit_seconds, _ = time_call(lambda: scikit_estimator.fit(rows))
        scikit_excess = format_excess(cost, compute_cost(rows, scikit_estimator.cluster_centers_))
        scikit_fields = format_peer_time(seconds, scikit_seconds), scikit_excess
    print_row(
        *dataset.format_fields(),
        "k-means, cosine" if distance == "cosine" else "k-means",
        seconds,
        format_peer_time(seconds, peer_seconds),
        format_excess(cost, peer_cost),
        *scikit_fields,
    )


def _compute_assigned_cost(model, df, features) -> float:
    """Return the squared error to the centers that `model` assigns, which may not be the nearest.

    `features` is an expression that gives the rows of `df` as arrays.
    """
    table = model.transform(df).select("prediction", features).toArrow()
    centers = np.array(model.clusterCenters())[table["prediction"].to_numpy()]
    return float(((to_matrix(table.column(1)) - centers) ** 2).sum())


def _compare_bisecting(dataset) -> None:
    """Print the times and costs of bisecting k-means."""
    (seconds, model), (peer_seconds, peer_model) = _time_spark_fits(
        dataset, BisectingKMeans, mllib.BisectingKMeans
    )
    df = read_dataset(dataset)
    cost = _compute_assigned_cost(model, df, "features")
    peer_cost = _compute_assigned_cost(peer_model, to_vectors(df), vector_to_array("features"))
    peer_fields = format_peer_time(seconds, peer_seconds), format_excess(cost, peer_cost)
    print_row(*dataset.format_fields(), "bisecting", seconds, *peer_fields, "", "")


def run_mllib(options):
    """Fit tall tables and sparse text on Spark, beside MLlib and scikit-learn."""
    peer_columns = "MLlib", "Cost", "scikit-learn", "Cost"
    print_header("fits/mllib", *INPUT_COLUMNS, "Fit", "sparkkm", *peer_columns)
    divisor = get_row_divisor(options)
    for dataset, distance in (
        (datasets.FLIGHTS, "euclidean"),
        (datasets.WEATHER, "euclidean"),
        (datasets.SKEWED_COUNTS, "euclidean"),
        (datasets.UNIFORM_NOISE, "euclidean"),
        (datasets.FLIGHTS.with_stride(8000, k=20), "euclidean"),
        (datasets.DOCSTRINGS, "euclidean"),
        (datasets.DOCSTRINGS, "cosine"),
        (datasets.IDENTIFIERS, "euclidean"),
    ):
        with report_failure(dataset.name):
            _compare_kmeans(dataset.with_stride(divisor), distance)
    with report_failure("bisecting"):
        _compare_bisecting(datasets.FLIGHTS.with_stride(16 * divisor))
