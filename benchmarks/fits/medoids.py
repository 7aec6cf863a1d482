"""k-medoids in memory, beside FasterPAM and beside the exemplars of k-means."""

import numpy as np
from sklearn.metrics import pairwise_distances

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
from benchmarks.workloads import get_row_divisor, make_mixture, to_pandas_frame
from sparkkm import KMeans, KMedoids

_MIXTURE = Dataset(
    "mixture", 20, lambda: make_mixture(20_000).astype("float32"), "synthetic", "yes"
)
_AIRCRAFT = Dataset("aircraft", 20, lambda: datasets.load_aircraft(10_000), "resampled", "no")


def _fit_fasterpam(rows, frame, k: int, distance: str):
    """Return FasterPAM's medoids of `rows`. This includes computing the distance matrix."""
    from kmedoids import fasterpam

    distances = pairwise_distances(rows, metric=distance, n_jobs=2)
    return rows[fasterpam(distances, k, random_state=SEED).medoids]


def _fit_exemplars(rows, frame, k: int, distance: str):
    """Fit KMeans to `frame`, and return the row nearest to each center."""
    model = KMeans(k=k, seed=SEED, distanceMeasure=distance).fit(frame)
    return np.stack(model.exemplars(frame, n=1)["features"])


# The function and the run count of each peer.
_PEERS = {"FasterPAM": (_fit_fasterpam, 1), "exemplars": (_fit_exemplars, 3)}


def _compare_medoids(dataset, distance: str, peer_name: str) -> None:
    """Print the times and costs of KMedoids and of the peer `peer_name` on `dataset`."""
    fit_peer, runs = _PEERS[peer_name]
    rows = dataset.load_matrix()
    frame = to_pandas_frame(rows)
    # Both libraries load their code before they are timed.
    KMedoids(k=2, distanceMeasure=distance).fit(frame[:100])
    fit_peer(rows[:100], frame[:100], 2, distance)
    estimator = KMedoids(k=dataset.k, seed=SEED, distanceMeasure=distance)
    seconds, model = time_call(lambda: estimator.fit(frame), runs)
    peer_seconds, medoids = time_call(lambda: fit_peer(rows, frame, dataset.k, distance), runs)
    cost = compute_cost(rows, model, distance, power=1)
    excess = format_excess(cost, compute_cost(rows, medoids, distance, power=1))
    peer_time = format_peer_time(seconds, peer_seconds)
    print_row(*dataset.format_fields(), distance, seconds, peer_name, peer_time, excess)


def run_medoids(options):
    """Fit k-medoids beside FasterPAM, and on embeddings beside KMeans with exemplars(n=1)."""
    print_header("fits/medoids", *INPUT_COLUMNS, "Distance", "sparkkm", "Peer", "Its time", "Cost")
    divisor = get_row_divisor(options)
    for dataset, distance, peer_name in (
        (_MIXTURE, "cosine", "FasterPAM"),
        (_AIRCRAFT, "manhattan", "FasterPAM"),
        (datasets.ENGLISH_TOKENS.with_first_rows(21_000, k=500), "cosine", "exemplars"),
        (datasets.T5_TOKENS.with_first_rows(21_000, k=500), "euclidean", "exemplars"),
    ):
        with report_failure(dataset.name):
            k = max(dataset.k // divisor, 2)
            _compare_medoids(dataset.with_stride(divisor, k=k), distance, peer_name)
