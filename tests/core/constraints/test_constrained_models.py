"""Inactive constraints, and prediction and refitting with a constrained model."""

import pickle
import re

import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cdist

from sparkkm import InputError, KMeans, KMedoids, evaluate
from tests.core.constraints.helpers import compute_loads, predict_labels
from tests.helpers import get_centers, make_blobs, make_vector_frame


@pytest.mark.parametrize("estimator", [KMeans, KMedoids])
def test_fit_inactive_bounds_keep_unconstrained_centers(estimator):
    df = make_vector_frame(make_blobs(300, 4))
    unconstrained = estimator(k=4).fit(df)
    constrained = estimator(k=4, minSize=2, maxSize=0.9).fit(df)
    assert np.array_equal(get_centers(unconstrained), get_centers(constrained))


def test_fit_inactive_bound_keeps_medoids_outside_sample(small_sample):
    df = make_vector_frame(make_blobs(6000, 4, features=12, spread=3), id=range(6000))
    unconstrained = KMedoids(k=4, idCol="id").fit(df)
    constrained = KMedoids(k=4, idCol="id", maxSize=6000).fit(df)
    assert constrained.medoidIds == unconstrained.medoidIds


def test_fit_max_iter_reached_reports_no_convergence():
    rows = np.random.default_rng(0).random((200, 2))
    model = KMeans(initialCenters=rows[:5], balanced=True, maxIter=2).fit(make_vector_frame(rows))
    assert model.summary.numIter == 2
    assert not model.summary.converged


def test_transform_zero_weight_under_inactive_bound_gets_nearest_center():
    rows = np.random.default_rng(0).random(400)
    df = make_vector_frame(rows, id=range(400), weight=np.arange(400) % 2)
    model = KMeans(k=2, maxSize=0.9, idCol="id", weightCol="weight").fit(df)
    nearest = cdist(rows[:, None], get_centers(model)).argmin(axis=1)
    assert (predict_labels(model, df) == nearest).all()


@pytest.mark.parametrize("seed", range(3))
def test_predict_zero_demand_gets_nearest_center(seed):
    rng = np.random.default_rng(seed)
    rows = rng.normal(np.repeat([[0, 0], [100, 0], [0, 100]], [21, 12, 12], axis=0), 8)
    demands = rng.integers(1, 10, 45) * (np.arange(45) % 5 > 0)
    df = make_vector_frame(rows, demand=demands, id=range(45))
    model = KMeans(k=3, idCol="id", demandCol="demand", capacity=demands.sum() // 2.7).fit(df)
    nearest = cdist(rows, get_centers(model)).argmin(axis=1)
    np.testing.assert_array_equal(model.predict(df)[demands == 0], nearest[demands == 0])


def test_predict_new_rows_follow_prices():
    df = make_vector_frame([0, 1, 2, 3, 4, 20])
    model = KMeans(k=2, balanced=True).fit(df)
    assert get_centers(model).ravel().tolist() == [1, 9]
    assert model.predict([[0.5], [3.5], [4.5]]).tolist() == [0, 1, 1]  # though 4.5 is nearer to 1
    assert pickle.loads(pickle.dumps(model)).predict([2]) == 0
    assert evaluate(model, df)["cost"] == model.summary.trainingCost == 184


def test_transform_without_kd_tree_keeps_sizes_of_fit(monkeypatch):
    rows = np.random.default_rng(0).integers(0, 60, (1200, 1)).astype(float)
    df = make_vector_frame(rows, id=range(1200))
    model = KMeans(initialCenters=rows[:400], maxIter=1, balanced=True, idCol="id").fit(df)
    monkeypatch.setattr("sparkkm.core.constraints.assigner.is_kd_tree_faster", lambda *_: False)
    assert set(compute_loads(pickle.loads(pickle.dumps(model)), df)) == {3}
    assert set(compute_loads(model, df)) == {3}


def test_transform_missing_id_column_raises():
    df = make_vector_frame([1] * 6, id=range(6))
    model = KMeans(k=3, balanced=True, idCol="id").fit(df)
    assert model.predict(df).tolist() == predict_labels(model, df).tolist()
    with pytest.raises(InputError, match="no id column"):
        model.transform(df[["features"]])


@pytest.mark.parametrize(
    "ids",
    [
        np.arange(60),
        np.arange(60) / 2,
        [f"é{index}" for index in range(59)] + [None],
        pd.date_range("2024-01-01", periods=60, freq="h"),
        pd.date_range("2024-01-01", periods=60, freq="h", tz="Asia/Tokyo"),
    ],
    ids=["integer", "float", "string", "naive timestamp", "zoned timestamp"],
)
@pytest.mark.parametrize("params", [{}, {"weightCol": "weight"}])
def test_predict_single_training_row_gets_its_fitted_cluster(ids, params):
    df = pd.DataFrame({"x": np.arange(60) % 2, "ID": ids, "weight": 1 + np.arange(60) % 3})
    model = KMeans(k=5, balanced=True, featuresCols=["x"], idCol="id", **params).fit(df)
    labels = [model.predict(row) for row in df.to_dict("records")]
    assert np.bincount(labels).tolist() == [12] * 5
    assert labels == predict_labels(model, df).tolist()


def test_refit_outlier_counts_toward_sizes_but_moves_no_center():
    rows = make_blobs(299, 3)
    previous = KMeans(k=3, balanced=True).fit(make_vector_frame(rows))
    new_df = make_vector_frame(np.concatenate([rows, [[1e6, 0]]]))
    refitted = KMeans(k=3, balanced=True).refit(new_df, previous)
    assert set(compute_loads(refitted, new_df)) == {100}
    assert get_centers(refitted) == pytest.approx(get_centers(previous), abs=0.5)


def test_refit_fractional_max_size_includes_outliers():
    rows = make_blobs(200, 4)
    estimator = KMeans(k=4, maxSize=0.25)
    previous = estimator.fit(make_vector_frame(rows))
    new_df = make_vector_frame(np.concatenate([rows[1:], [[1e6, 0]]]))
    assert set(compute_loads(estimator.refit(new_df, previous), new_df)) == {50}


@pytest.mark.parametrize("estimator_type", [KMeans, KMedoids])
def test_refit_same_rows_keeps_labels_unless_capacity_shrinks(estimator_type):
    rng = np.random.default_rng(0)
    rows = rng.uniform(0, 100, (200, 2))
    df = make_vector_frame(rows, id=range(200), demand=rng.integers(1, 20, 200))
    total_demand = df.demand.sum()
    estimator = estimator_type(k=12, idCol="id", demandCol="demand", capacity=total_demand / 11.6)
    previous = estimator.fit(df)
    np.testing.assert_array_equal(estimator.refit(df, previous).predict(df), previous.predict(df))
    tightened = estimator.setCapacity(total_demand / 11.8).refit(df, previous)
    assert max(tightened.summary.clusterLoads) <= estimator.getCapacity()


def test_alignment_coincident_centers_keep_their_ids():
    df = make_vector_frame([0] * 40 + [9] * 10, id=range(50))
    estimator = KMeans(k=5, idCol="id", balanced=True)
    model = estimator.fit(df)
    for aligned in (model.alignTo(model), estimator.refit(df, model)):
        np.testing.assert_array_equal(aligned.predict(df), model.predict(df))


@pytest.mark.parametrize("row_count", [120, 3000])
def test_fit_cosine_logs_costs_in_unit_of_training_cost(small_sample, caplog, row_count):
    df = make_vector_frame(make_blobs(row_count, 3, features=3, spread=3))
    with caplog.at_level("INFO", "sparkkm"):
        model = KMeans(k=2, balanced=True, distanceMeasure="cosine").fit(df)
    costs = re.findall(r"constraints[,:] cost ([\d.]+)", caplog.text)
    assert float(costs[0]) == pytest.approx(model.summary.trainingCost, rel=0.3)
    assert float(costs[-1]) == pytest.approx(model.summary.trainingCost, rel=0.01)
