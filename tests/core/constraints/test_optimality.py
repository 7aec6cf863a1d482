"""The cost of constrained fits, compared with SciPy's exact solvers and with brute force."""

from unittest.mock import Mock

import numpy as np
import pytest
from hypothesis import given
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from sparkkm import KMeans, KMedoids
from sparkkm.core.constraints.solvers import generalized_assignment
from sparkkm.core.constraints.solvers.patterns import PatternTuning
from tests.core.constraints.helpers import (
    SEEDS,
    compute_loads,
    compute_optimal_cost,
    make_exact_fill,
    predict_labels,
)
from tests.helpers import compute_distances, get_centers, make_blobs, make_vector_frame

EARTH_DIAMETER_KM = 2 * 6371.0088


def compute_kmeans_costs(rows, centers, measure):
    """Return the k-means cost of each row at each center. For haversine it is the squared chord."""
    distances = compute_distances(rows, centers, measure)
    if measure == "haversine":
        return (EARTH_DIAMETER_KM * np.sin(distances / EARTH_DIAMETER_KM)) ** 2
    return distances**2 if measure == "euclidean" else distances


@pytest.mark.parametrize("measure", ["euclidean", "cosine", "haversine", "manhattan", "hamming"])
@given(seed=SEEDS)
def test_size_bounds_fixed_centers_match_linear_program(measure, seed):
    rng = np.random.default_rng(seed)
    row_count = rng.integers(20, 150)
    k = rng.integers(2, 15)
    max_value = rng.choice([4, 80])  # many duplicates and ties, or few
    rows = rng.integers(1, max_value, (row_count, 2)).astype(float)
    centers = rng.integers(1, 80, (k, 2)).astype(float)
    weights = rng.choice([0.5, 1, 7], row_count)
    min_size = rng.integers(row_count // k + 1)
    max_size = rng.integers(-(-row_count // k), 2 * row_count // k + 2)
    df = make_vector_frame(rows, id=range(row_count), weight=weights)
    model = KMeans(
        initialCenters=centers,
        maxIter=0,
        distanceMeasure=measure,
        idCol="id",
        weightCol="weight",
        minSize=min_size,
        maxSize=max_size,
    ).fit(df)
    costs = compute_kmeans_costs(rows, centers, measure) * weights[:, None]
    labels = predict_labels(model, df)
    optimum = compute_optimal_cost(costs, np.ones(row_count), min_size, max_size, integral=False)
    expected = pytest.approx(optimum, rel=1e-6, abs=1e-9)
    assert costs[np.arange(row_count), labels].sum() == expected
    assert model.summary.trainingCost == expected
    sizes = np.bincount(labels, minlength=k)
    assert min_size <= sizes.min() <= sizes.max() <= max_size
    assert sizes.tolist() == model.summary.clusterSizes


@pytest.mark.parametrize(("k", "feature_count"), [(3, 2), (12, 2), (24, 30)])
@pytest.mark.long
def test_balanced_partial_sample_matches_linear_assignment(partial_samples, k, feature_count):
    rows = make_blobs(2400, 7, feature_count, seed=k)
    df = make_vector_frame(rows)
    model = KMeans(initialCenters=rows[:k], maxIter=0, balanced=True).fit(df)
    costs = cdist(rows, rows[:k], "sqeuclidean").repeat(2400 // k, axis=1)
    assert model.summary.trainingCost == pytest.approx(costs[linear_sum_assignment(costs)].sum())
    assert set(compute_loads(model, df)) == {2400 // k}


@given(seed=SEEDS)
def test_capacity_small_input_matches_integer_program(seed):
    rng = np.random.default_rng(seed)
    rows = rng.normal(size=(24, 2))
    demands = rng.integers(1, 20, 24)
    capacity = np.ceil(demands.sum() / 4 * rng.uniform(1, 1.2))
    df = make_vector_frame(rows, demand=demands)
    estimator = KMeans(initialCenters=rows[:4], maxIter=0, capacity=capacity, demandCol="demand")
    model = estimator.fit(df)
    costs = cdist(rows, rows[:4], "sqeuclidean")
    expected = compute_optimal_cost(costs, demands, 0, capacity, integral=True)
    assert model.summary.trainingCost == pytest.approx(expected, rel=1e-5)
    assert compute_loads(model, df, demands).tolist() == model.summary.clusterLoads
    assert max(model.summary.clusterLoads) <= capacity


@pytest.mark.parametrize("estimator", [KMeans, KMedoids])
def test_capacity_heavy_tailed_demand_is_near_linear_bound(partial_samples, estimator):
    rows = make_blobs(2500, 5)
    demands = np.minimum(np.random.default_rng(3).pareto(1.1, 2500), 60)
    df = make_vector_frame(rows, demand=demands, id=range(2500))
    capacity = 1.05 * demands.sum() / 7
    params = {"capacity": capacity, "demandCol": "demand", "distanceMeasure": "manhattan"}
    model = estimator(k=7, idCol="id", **params).fit(df)
    assert compute_loads(model, df, demands).max() <= capacity
    costs = cdist(rows, get_centers(model), "cityblock")
    lower_bound = compute_optimal_cost(costs, demands, 0, capacity, integral=False)
    assert model.summary.trainingCost <= 1.02 * lower_bound  # integrality alone costs about 0.8%


def test_balanced_two_far_rows_get_no_center_of_their_own():
    """The unconstrained optimum has such a center, so repairing that optimum is not enough."""
    rows = np.concatenate([np.linspace(0, 1, 49), np.linspace(10, 11, 49), [200, 200.5]])
    model = KMeans(k=4, balanced=True).fit(make_vector_frame(rows))
    expected = 25 * np.sort(rows).reshape(4, 25).var(axis=1).sum()
    assert model.summary.trainingCost == pytest.approx(expected)


@pytest.mark.parametrize(("min_size", "max_size"), [(10, 10), (4, 13), (0, 12)])
def test_size_bounds_many_clusters_match_linear_program(min_size, max_size):
    rows = np.random.default_rng(0).lognormal(size=(400, 3))
    estimator = KMeans(initialCenters=rows[:40], maxIter=0, minSize=min_size, maxSize=max_size)
    model = estimator.fit(make_vector_frame(rows))
    costs = cdist(rows, rows[:40], "sqeuclidean")
    expected = compute_optimal_cost(costs, np.ones(400), min_size, max_size, integral=False)
    assert model.summary.trainingCost == pytest.approx(expected)


@pytest.mark.parametrize(
    ("estimator", "unit"), [(KMeans, 1), pytest.param(KMedoids, 0.37, marks=pytest.mark.long)]
)
def test_capacity_exact_fill_is_met_without_branching_on_rows(monkeypatch, estimator, unit):
    row_branching = Mock(return_value=None)
    monkeypatch.setattr(generalized_assignment, "_solve_by_milp", row_branching)
    rows, demands = make_exact_fill(0, 10, 4, 100)
    df = make_vector_frame(rows, demand=demands * unit)
    model = estimator(k=10, capacity=100 * unit, demandCol="demand").fit(df)
    assert compute_loads(model, df, demands).tolist() == [100] * 10
    assert not row_branching.called


@pytest.mark.parametrize(("seed", "slack"), [(0, 0), (1, 0), (2, 1)])
def test_patterns_tight_capacity_matches_integer_program(monkeypatch, set_tuning, seed, slack):
    set_tuning(PatternTuning(max_row_branching_arcs=0))
    for other_method in ("_solve_by_milp", "_round_relaxation"):
        monkeypatch.setattr(generalized_assignment, other_method, Mock(return_value=None))
    rows, demands = make_exact_fill(seed, 5, 3, 40)
    rows = np.vstack([rows, [50, 50]])
    demands = np.append(demands, 0)
    estimator = KMeans(initialCenters=rows[:5], maxIter=0, capacity=40 + slack, demandCol="demand")
    model = estimator.fit(make_vector_frame(rows, demand=demands))
    costs = cdist(rows, rows[:5], "sqeuclidean")
    expected = compute_optimal_cost(costs, demands, 0, 40 + slack, integral=True)
    assert model.summary.trainingCost == pytest.approx(expected)
