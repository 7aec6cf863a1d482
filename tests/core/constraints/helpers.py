"""Reference solvers and inputs for the tests of constraints."""

import numpy as np
from hypothesis import strategies as st
from scipy import sparse
from scipy.optimize import milp

SEEDS = st.integers(0, 2**32 - 1)


def predict_labels(model, df):
    """Return the cluster that `model.transform` gives each row of `df`."""
    return model.transform(df)["prediction"].to_numpy()


def compute_loads(model, df, demands=None):
    """Return the total of `demands`, or the row count, in each cluster of `df`."""
    return np.bincount(predict_labels(model, df), demands, len(model.clusterIds))


def compute_optimal_cost(costs, demands, lower, upper, integral):
    """Return SciPy's minimum cost of an assignment within the load bounds, or None if infeasible.

    `costs` has shape (rows, k). A row may be split among clusters unless `integral`.
    """
    row_count, k = costs.shape
    row_matrix = sparse.kron(sparse.eye(row_count), np.ones((1, k)))
    load_matrix = sparse.kron(np.array([demands], float), sparse.eye(k))
    result = milp(
        costs.ravel(),
        constraints=[(row_matrix, 1, 1), (load_matrix, lower, upper)],
        integrality=int(integral),
        options={"mip_rel_gap": 0},
    )
    return result.fun


def make_exact_fill(seed, k, rows_per_cluster, capacity):
    """Return random points whose integer demands can fill `k` clusters of `capacity` exactly."""
    rng = np.random.default_rng(seed)
    cuts = [rng.choice(capacity - 1, rows_per_cluster - 1, replace=False) + 1 for _ in range(k)]
    demands = np.diff(np.sort(cuts), prepend=0, append=capacity).ravel()
    return rng.uniform(0, 100, (len(demands), 2)), rng.permutation(demands)
