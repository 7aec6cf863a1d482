"""k-means in memory, beside the best single-machine peer for each kind of data."""

import contextlib
import io
import os
from dataclasses import replace
from functools import cache
from unittest.mock import patch

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn import datasets as scikit_datasets
from sklearn.cluster import KMeans as ScikitKMeans
from sklearn.preprocessing import normalize
from threadpoolctl import threadpool_info

from benchmarks import datasets
from benchmarks.datasets import Dataset
from benchmarks.harness import (
    INPUT_COLUMNS,
    SEED,
    compute_cost,
    format_excess,
    format_peer_time,
    print_header,
    print_row,
    report_failure,
    time_call,
)
from benchmarks.workloads import get_row_divisor
from sparkkm import KMeans

_SMALL_TABLE_SEEDS = range(SEED, SEED + 9)


@cache
def _import_faiss() -> None:
    """Import faiss with the BLAS kernels that NumPy uses on this processor."""
    # faiss bundles an old OpenBLAS, which selects its slowest code on processors newer than it.
    numpy_pool = next(pool for pool in threadpool_info() if "numpy" in pool["filepath"])
    with patch.dict(os.environ, OPENBLAS_CORETYPE=numpy_pool["architecture"]):
        import faiss  # noqa: F401


def _fit_e_means(rows, k):
    """Train e-means for its default five epochs, assign every row, and return the centers."""
    _import_faiss()
    from faiss.contrib.e_means import NumpyEmeans

    model = NumpyEmeans(rows.shape[1], k, seed=SEED)
    centers, _ = model.train(rows)
    model.assign(rows)
    return centers


def _compare_with_e_means(dataset, runs: int) -> None:
    """Print the median times of `runs` fits of `dataset` by each library, and their costs."""
    rows = np.ascontiguousarray(dataset.load_matrix())
    # Both libraries load their code before they are timed.
    KMeans(k=256).fit(rows[:8000])
    _fit_e_means(rows[:1000], 8)
    timings = []
    for _ in range(runs):  # alternating, since the machine's speed drifts
        seconds, model = time_call(lambda: KMeans(k=dataset.k, seed=SEED).fit(rows))
        predict_seconds, _ = time_call(lambda: model.predict(rows))
        peer_seconds, centers = time_call(lambda: _fit_e_means(rows, dataset.k))
        timings.append((seconds, predict_seconds, peer_seconds))
    seconds, predict_seconds, peer_seconds = np.median(timings, axis=0)
    print_row(
        *dataset.format_fields(),
        seconds,
        predict_seconds,
        format_peer_time(seconds, peer_seconds),
        format_excess(compute_cost(rows, model), compute_cost(rows, centers)),
    )


def run_embeddings(options):
    """Fit token embeddings in memory, beside e-means."""
    print_header("fits/embeddings", *INPUT_COLUMNS, "sparkkm", "`predict`", "e-means", "Cost")
    divisor = get_row_divisor(options)
    for dataset, runs in (
        (datasets.ENGLISH_TOKENS, 3),
        (replace(datasets.ENGLISH_TOKENS, k=100), 3),
        (datasets.T5_TOKENS, 3),
        (datasets.ROBERTA_TOKENS, 3),
        (datasets.MULTILINGUAL_TOKENS, 1),
    ):
        with report_failure(dataset.name):
            _compare_with_e_means(dataset.with_stride(divisor, k=dataset.k // divisor), runs)


def _fit_sparsekmeans(rows, k):
    """Return the centers of the Lloyd variant of sparsekmeans, the faster one for small `k`."""
    from sparsekmeans import LloydKmeans

    model = LloydKmeans(n_clusters=k, random_state=SEED)
    with contextlib.redirect_stdout(io.StringIO()):
        model.fit(sparse.csr_matrix(rows))
    return model.centroids.to_dense(fill_value=0)


def _fit_scikit_learn(rows, k):
    """Return the centers of one run of scikit-learn's k-means."""
    return ScikitKMeans(k, random_state=SEED).fit(rows).cluster_centers_


def _compare_sparse_fits(dataset) -> None:
    """Print a row for each distance with the times and costs of the libraries on `dataset`."""
    rows = dataset.load_matrix()
    peer_runs = []
    for fit_peer in (_fit_scikit_learn, _fit_sparsekmeans):
        fit_peer(rows[:1000], 4)
        peer_runs.append(time_call(lambda: fit_peer(rows, dataset.k)))
    for distance, project_centers in (("euclidean", np.asarray), ("cosine", normalize)):
        estimator = KMeans(k=dataset.k, seed=SEED, distanceMeasure=distance)
        estimator.fit(rows[:1000])
        seconds, model = time_call(lambda: estimator.fit(rows))
        cost = compute_cost(rows, model)
        fields = []
        for peer_seconds, centers in peer_runs:
            fields.append(format_peer_time(seconds, peer_seconds))
            fields.append(format_excess(cost, compute_cost(rows, project_centers(centers))))
        print_row(*dataset.format_fields(), distance, seconds, *fields)


def run_sparse(options):
    """Fit TF-IDF rows in memory, beside scikit-learn and sparsekmeans."""
    peer_columns = "scikit-learn", "Cost", "sparsekmeans", "Cost"
    print_header("fits/sparse", *INPUT_COLUMNS, "Distance", "sparkkm", *peer_columns)
    for dataset in (datasets.DOCSTRINGS, datasets.PLACE_NAMES, datasets.IDENTIFIERS):
        with report_failure(dataset.name):
            _compare_sparse_fits(dataset.with_stride(get_row_divisor(options)))


def _load_tumors():
    return datasets.standardize_columns(scikit_datasets.load_breast_cancer().data)


def _load_airports():
    return datasets.read_nycflights("airports")[["lat", "lon"]].to_numpy()


_SMALL_TABLES = (
    Dataset("diabetes", 4, lambda: scikit_datasets.load_diabetes().data[:220], "real", "yes"),
    Dataset("tumors", 8, _load_tumors, "real", "yes"),
    Dataset("airports", 25, _load_airports, "real", "yes"),
    Dataset("digits", 10, lambda: scikit_datasets.load_digits().data, "real", "yes"),
    Dataset("weather", 12, lambda: datasets.load_weather()[:5000], "resampled", "yes"),
    Dataset("pixels", 16, datasets.load_retina_pixels, "real", "no", stride=1991),
    Dataset("aircraft", 6, lambda: datasets.load_aircraft(3000), "resampled", "no"),
)


def _compare_small_fits(dataset, effort: int, init_count: int) -> tuple:
    """Return the fields for sparkkm's median milliseconds, scikit-learn's, and the mean costs."""
    rows = dataset.load_matrix()
    df = pd.DataFrame(rows).add_prefix("x")
    results = []
    for seed in _SMALL_TABLE_SEEDS:
        estimator = KMeans(k=dataset.k, featuresCols=list(df), scaling="none", effort=effort)
        peer = ScikitKMeans(dataset.k, n_init=init_count, random_state=seed)
        seconds, model = time_call(lambda: estimator.setSeed(seed).fit(df))
        peer_seconds, _ = time_call(lambda: peer.fit(df))
        results.append((seconds, peer_seconds, compute_cost(rows, model), peer.inertia_))
    milliseconds, peer_milliseconds = 1000 * np.median(results, axis=0)[:2]
    excess = format_excess(*np.mean(results, axis=0)[2:])
    return milliseconds, format_peer_time(milliseconds, peer_milliseconds), excess


def run_small(options):
    """Fit tables of 220 to 5,000 rows in memory, beside scikit-learn."""
    columns = "sparkkm, ms", "`n_init=10`", "Cost", "`effort=0`, ms", "`n_init=1`", "Cost"
    print_header("fits/small", *INPUT_COLUMNS, *columns)
    for dataset in _SMALL_TABLES:
        with report_failure(dataset.name):
            print_row(
                *dataset.format_fields(),
                *_compare_small_fits(dataset, effort=1, init_count=10),
                *_compare_small_fits(dataset, effort=0, init_count=1),
            )
