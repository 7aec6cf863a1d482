"""Lloyd's algorithm on all rows: its steps, stopping criteria and empty clusters."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.cluster import KMeans as ScikitKMeans

from sparkkm import FewerClustersWarning, KMeans
from sparkkm.core.kmeans.boundary import BoundaryTuning
from sparkkm.core.kmeans.fit import KMeansAlgorithm
from sparkkm.core.kmeans.relocation import FinalRelocationTuning
from tests.helpers import get_centers, get_column, make_blobs, make_vector_frame

EXACT_PARAMS = {"refine": False, "tol": 0, "costTol": 0}


def test_lloyd_stopped_by_max_iter_reports_cost_of_returned_centers():
    estimator = KMeans(k=2, initialCenters=[[0], [2]], maxIter=1, refine=False)
    model = estimator.fit(make_vector_frame([0, 2, 3, 10, 11]))
    assert get_centers(model).tolist() == [[0], [6.5]]
    assert model.summary.trainingCost == 45.5
    assert not model.summary.converged
    assert model.summary.numIter == 1


@pytest.mark.parametrize(
    ("row_count", "max_iter"), [(400, 1), (400, 7), (6000, 3), (6000, 25), (150_000, 30)]
)
def test_lloyd_exact_params_matches_scikit_learn(small_sample, set_tuning, row_count, max_iter):
    set_tuning(BoundaryTuning(max_elements=2**19))
    rows = make_blobs(row_count, 9, features=3, spread=2)
    weights = np.random.default_rng(max_iter).random(row_count)
    estimator = KMeans(initialCenters=rows[:4], maxIter=max_iter, weightCol="w", **EXACT_PARAMS)
    model = estimator.fit(make_vector_frame(rows, w=weights))
    expected = ScikitKMeans(4, init=rows[:4], n_init=1, max_iter=max_iter, tol=0)
    expected.fit(rows, sample_weight=weights)
    np.testing.assert_allclose(get_centers(model), expected.cluster_centers_, atol=1e-9)
    assert model.summary.trainingCost == pytest.approx(expected.inertia_)
    if max_iter > 20:  # steps on boundary rows need no pass
        assert len(model.summary.costHistory) < model.summary.numIter


@pytest.mark.parametrize("unit", [1e-30, 1e-6, 1, 1e9])
def test_lloyd_default_tol_does_not_depend_on_unit(unit):
    model = KMeans(initialCenters=[[0], [unit]]).fit(make_vector_frame(np.arange(20) * unit))
    assert get_centers(model).ravel() / unit == pytest.approx([4.5, 14.5])


def test_cluster_sizes_row_on_boundary_match_transform():
    df = make_vector_frame(np.arange(20) * 1e-6)
    model = KMeans(initialCenters=[[4e-6], [14e-6]], maxIter=0).fit(df)
    assert model.summary.clusterSizes == np.bincount(get_column(model.transform(df))).tolist()


@pytest.mark.parametrize(
    ("distance", "far_values", "expected_value"),
    [("manhattan", [1001, 1002, 1003], 1002), ("hamming", [900, 7, 7], 7)],
)
def test_lloyd_cluster_without_sampled_rows_gets_its_median_or_mode(
    small_sample, distance, far_values, expected_value
):
    near_rows = np.column_stack([np.random.default_rng(0).random(30_000), np.zeros(30_000)])
    rows = np.concatenate([near_rows, np.column_stack([far_values, [900] * 3])])
    estimator = KMeans(initialCenters=[[0, 0], [900, 900]], distanceMeasure=distance)
    model = estimator.fit(make_vector_frame(rows))
    assert get_centers(model)[1].tolist() == [expected_value, 900]


def test_relocation_empty_cluster_matches_scikit_learn():
    rows = make_blobs(300, 3)
    initial_centers = np.array([[0, 0], [5, 5], [900, 900.0]])
    estimator = KMeans(initialCenters=initial_centers, maxIter=2, **EXACT_PARAMS)
    model = estimator.fit(make_vector_frame(rows))
    expected = ScikitKMeans(3, init=initial_centers, n_init=1, max_iter=2, tol=0).fit(rows)
    np.testing.assert_allclose(get_centers(model), expected.cluster_centers_)


def test_relocation_rows_differ_from_mean_only_by_rounding_converges():
    with pytest.warns(FewerClustersWarning):
        summary = KMeans(k=3).fit(make_vector_frame([0.1] * 3 + [0.7] * 3)).summary
    assert summary.converged
    assert summary.clusterSizes == [3, 3]


def test_final_relocation_converged_except_empty_clusters_gives_exact_stats(
    small_sample, set_tuning, monkeypatch
):
    rows = make_blobs(3000, 3)
    converged_centers = ScikitKMeans(3, random_state=0).fit(rows).cluster_centers_

    def fit_with_two_empty_clusters(algorithm, k, restart):
        centers = np.concatenate([converged_centers, [[1e4, 0], [0, 1e4]]])
        return algorithm._create_lloyd(algorithm.context).fit(centers, iteration_count=1)

    set_tuning(FinalRelocationTuning(min_k=2))
    monkeypatch.setattr(KMeansAlgorithm, "_fit_from_sample", fit_with_two_empty_clusters)
    model = KMeans(k=5).fit(make_vector_frame(rows))
    costs = cdist(rows, model.clusterCenters(), "sqeuclidean")
    assert len(model.summary.costHistory) == 2
    assert model.summary.clusterSizes == np.bincount(costs.argmin(axis=1)).tolist()
    assert min(model.summary.clusterSizes) > 0
    assert model.summary.trainingCost == pytest.approx(costs.min(axis=1).sum(), rel=1e-12)
