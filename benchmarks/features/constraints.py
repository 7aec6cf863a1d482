"""k-means with equal cluster sizes."""

import os
import pickle
import subprocess
import sys

import numpy as np

from benchmarks import datasets
from benchmarks.harness import (
    INPUT_COLUMNS,
    SEED,
    compute_partition_cost,
    format_excess,
    format_peer_time,
    print_header,
    print_row,
    read_dataset,
    report_failure,
    time_call,
)
from benchmarks.workloads import get_row_divisor, to_pandas_frame
from sparkkm import KMeans

_ROWS_PER_CLUSTER = 200
# The peer runs in a subprocess, because it needs other versions of our dependencies.
_PEER_SCRIPT = """
import pickle, sys, time, numpy
from k_means_constrained import KMeansConstrained
rows, k, seed = pickle.load(sys.stdin.buffer)
peer = KMeansConstrained(k, len(rows) // k, -(-len(rows) // k), n_init=1, random_state=seed)
rows = numpy.array(rows)
start = time.perf_counter()
labels = peer.fit_predict(rows).tolist()
pickle.dump((time.perf_counter() - start, labels), sys.stdout.buffer)
"""


def _fit_balanced(rows, k: int):
    """Fit `k` equal clusters in memory, check their sizes, and return the seconds and labels."""
    df = to_pandas_frame(rows)
    seconds, model = time_call(lambda: KMeans(k=k, balanced=True, seed=SEED).fit(df))
    labels = model.transform(df)["prediction"].to_numpy()
    assert np.ptp(np.bincount(labels, minlength=k)) <= 1
    return seconds, labels


def _compare_with_peer(dataset) -> None:
    """Print the time and cost of a fit beside those of one start of k-means-constrained."""
    rows = dataset.load_matrix()
    _fit_balanced(rows[:200], 2)  # loads the kernels
    seconds, labels = _fit_balanced(rows, dataset.k)
    peer_output = subprocess.check_output(
        [sys.executable, "-c", _PEER_SCRIPT],
        input=pickle.dumps((rows.tolist(), dataset.k, SEED)),
        env=os.environ | {"PYTHONPATH": f"{sys.prefix}/constrained"},
    )
    peer_seconds, peer_labels = pickle.loads(peer_output)
    peer_cost = compute_partition_cost(rows, np.array(peer_labels))
    excess = format_excess(compute_partition_cost(rows, labels), peer_cost)
    peer_time = format_peer_time(seconds, peer_seconds)
    print_row(*dataset.format_fields(), seconds, "k-means-constrained", peer_time, excess)


def _compare_with_unconstrained(dataset) -> None:
    """Print the time of a fit on Spark beside that of the same fit without a constraint."""
    df = read_dataset(dataset)
    seconds, _ = time_call(lambda: KMeans(k=dataset.k, seed=SEED, balanced=True).fit(df))
    peer_seconds, _ = time_call(lambda: KMeans(k=dataset.k, seed=SEED).fit(df))
    peer_time = format_peer_time(seconds, peer_seconds)
    print_row(*dataset.format_fields(), seconds, "no constraint, both on Spark", peer_time, "")


def run_constraints(options):
    """Fit equal sizes on 8M rows, beside k-means-constrained, and with thousands of clusters."""
    print_header("features/constraints", *INPUT_COLUMNS, "sparkkm", "Peer", "Its time", "Cost")
    divisor = get_row_divisor(options)
    with report_failure("on Spark"):
        _compare_with_unconstrained(datasets.PLACES.with_stride(divisor, k=150 // divisor))
    with report_failure("k-means-constrained"):
        _compare_with_peer(datasets.FLIGHTS.with_stride(800 * divisor))
    k = 2000 // divisor
    for source in (datasets.FLIGHTS, datasets.WEATHER):
        with report_failure(source.name):
            dataset = source.with_first_rows(_ROWS_PER_CLUSTER * k, k)
            seconds, _ = _fit_balanced(dataset.load_matrix(), k)
            print_row(*dataset.format_fields(), seconds, "", "", "")
