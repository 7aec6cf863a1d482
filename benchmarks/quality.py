"""The quality of the clusters, on public data with published answers.

--data names a directory with these files:

- labelled/NAME.csv.gz, with features and a `label`;
- optima/kmeans.csv (dataset, k, cost) and kmedoids.csv (also metric), beside NAME.csv.gz;
- limits/balanced.csv (instance, k, cost) and capacitated.csv (also capacity and distance), each
  beside a directory of its name with NAME.csv.gz.

sparkkm fits through pandas, which gives the same model as Spark. Each core solves its own cases.
"""

import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from scipy.spatial.distance import cdist
from sklearn.cluster import KMeans as ScikitKMeans

from benchmarks.harness import (
    INPUT_COLUMNS,
    SEED,
    compute_cost,
    compute_partition_cost,
    print_header,
    print_row,
    report_failure,
)
from benchmarks.workloads import get_row_divisor, to_pandas_frame
from sparkkm import KMeans, KMedoids, register_distance

_KMEANS_LIBRARIES = "sparkkm", "bkmeans", "scikit-learn"
CHECK_COLUMNS = *INPUT_COLUMNS, "Check", *_KMEANS_LIBRARIES


def _read_points(path: Path):
    """Return the feature matrix of the CSV at `path`, and its `label` column or None."""
    table = pd.read_csv(path)
    labels = table.pop("label").to_numpy() if "label" in table else None
    return np.ascontiguousarray(table.to_numpy(np.float64)), labels


def _fit_centers(library: str, rows, k: int):
    """Return the k-means centers that `library` finds for `rows`."""
    if library == "sparkkm":
        return KMeans(k=k, seed=SEED).fit(to_pandas_frame(rows)).clusterCenters()
    if library == "bkmeans":
        from bkmeans import BKMeans

        return BKMeans(n_clusters=k, random_state=SEED).fit(rows).cluster_centers_
    return ScikitKMeans(k, n_init=10, random_state=SEED).fit(rows).cluster_centers_


def _is_fit_correct(library: str, path: Path) -> bool:
    """Return whether each true cluster gets one center: centroid index 0 (Fränti et al., 2014)."""
    rows, labels = _read_points(path)
    true_centers = pd.DataFrame(rows).groupby(labels).mean()
    k = len(true_centers)
    distances = cdist(_fit_centers(library, rows, k), true_centers)
    return all(len(set(distances.argmin(axis=axis))) == k for axis in (0, 1))


def run_labelled(options):
    """Count the labelled sets on which every true cluster gets exactly one center."""
    print_header("quality/labelled", *CHECK_COLUMNS)
    paths = sorted(options.data.glob("labelled/*.csv.gz"))[:: get_row_divisor(options)]
    correct_counts = [
        sum(Parallel(n_jobs=-1)(delayed(_is_fit_correct)(library, path) for path in paths))
        for library in _KMEANS_LIBRARIES
    ]
    fields = (f"{count} of {len(paths)}" for count in correct_counts)
    print_row("labelled sets", "published", "yes", "each true cluster has one center", *fields)


def _compute_floored_distances(rows, points):
    """Return Euclidean distances rounded down, as some published problems define them."""
    return np.floor(cdist(rows, points))


_METRICS = {"euclidean": cdist, "euclidean_floor": _compute_floored_distances}


def _solve_kmeans(library: str, directory: Path, case) -> float:
    """Return the cost of the k-means centers that `library` finds for `case`."""
    rows, _ = _read_points(directory / f"{case.dataset}.csv.gz")
    return compute_cost(rows, _fit_centers(library, rows, case.k))


def _solve_kmedoids(library: str, directory: Path, case) -> float:
    """Return the cost of the medoids that `library` finds for `case`."""
    from kmedoids import fasterpam

    rows, _ = _read_points(directory / f"{case.dataset}.csv.gz")
    metric = _METRICS[case.metric]
    if library == "sparkkm":
        estimator = KMedoids(k=case.k, seed=SEED, distanceMeasure=case.metric)
        medoids = estimator.fit(to_pandas_frame(rows)).clusterCenters()
    else:
        medoids = rows[fasterpam(metric(rows, rows), case.k, random_state=SEED, n_cpu=1).medoids]
    return metric(rows, medoids).min(axis=1).sum()


def _solve_balanced(library: str, directory: Path, case) -> float:
    """Fit `case.k` equal clusters, check their sizes, and return the cost."""
    table = pd.read_csv(directory / f"balanced/{case.instance}.csv.gz")
    estimator = KMeans(k=case.k, balanced=True, featuresCols=list(table), scaling="none", seed=SEED)
    labels = estimator.fit(table).transform(table)["prediction"].to_numpy()
    assert np.ptp(np.bincount(labels, minlength=case.k)) <= 1
    return compute_partition_cost(table.to_numpy(float), labels)


def _solve_capacitated(library: str, directory: Path, case) -> float:
    """Solve the capacitated p-median problem `case`, check the loads, and return the cost."""
    table = pd.read_csv(directory / f"capacitated/{case.instance}.csv.gz")
    model = KMedoids(
        k=case.k, capacity=case.capacity, demandCol="demand", featuresCols=["x", "y"],
        scaling="none", distanceMeasure=case.distance, seed=SEED,
    ).fit(table)  # fmt: skip
    labels = model.transform(table)["prediction"].to_numpy()
    assert np.bincount(labels, table["demand"]).max() <= case.capacity
    distances = _METRICS[case.distance](table[["x", "y"]], model.clusterCenters())
    return distances[np.arange(len(table)), labels].sum()


# The name, case list, solver and libraries of each problem, and its stride without --all-cases.
_PROBLEMS = (
    ("k-means", "optima/kmeans.csv", _solve_kmeans, _KMEANS_LIBRARIES, 1),
    ("k-medoids", "optima/kmedoids.csv", _solve_kmedoids, ("sparkkm", "FasterPAM"), 4),
    ("equal sizes", "limits/balanced.csv", _solve_balanced, ("sparkkm",), 1),
    ("capacities", "limits/capacitated.csv", _solve_capacitated, ("sparkkm",), 4),
)


def _measure_case(solve_case, library: str, directory: Path, case) -> tuple[float, float]:
    """Return the relative excess of `library` over the published cost, and its CPU seconds."""
    register_distance("euclidean_floor", _compute_floored_distances)
    start = time.process_time()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cost = solve_case(library, directory, case)
    return cost / case.cost - 1, time.process_time() - start


def run_optima(options):
    """Measure the excess over the best published costs."""
    columns = "Library", "Mean excess", "Worst", "CPU seconds"
    print_header("quality/optima", *INPUT_COLUMNS, *columns)
    for name, list_path, solve_case, libraries, stride in _PROBLEMS:
        path = options.data / list_path
        all_cases = [case for _, case in pd.read_csv(path).iterrows()]
        cases = all_cases[:: (1 if options.all_cases else stride) * get_row_divisor(options)]
        title = f"{name}, {len(cases)} of {len(all_cases)} cases"
        for library in libraries:
            with report_failure(f"{name}, {library}"):
                results = Parallel(n_jobs=-1)(
                    delayed(_measure_case)(solve_case, library, path.parent, case) for case in cases
                )
                excesses, seconds = np.array(results).T
                excess_fields = f"{excesses.mean():+.2%}", f"{excesses.max():+.2%}"
                print_row(title, "published", "yes", library, *excess_fields, seconds.sum())
