"""The bounds hold exactly on difficult inputs, and infeasible bounds raise a helpful error."""

import numpy as np
import pandas as pd
import pytest
from pyspark.ml.linalg import Vectors
from scipy.spatial.distance import cdist

import sparkkm
from sparkkm import InputError, KMeans, KMedoids, choose_k, register_distance
from tests.core.constraints.helpers import compute_loads, predict_labels
from tests.helpers import get_centers, make_blobs, make_frame, make_vector_frame


def make_degenerate_rows(kind):
    """Return 3,000 rows with many ties, or with far apart groups."""
    rng = np.random.default_rng(1)
    if kind == "constant":
        return np.ones((3000, 2))
    if kind == "few values":
        return rng.integers(1, 4, (3000, 3)).astype(float)
    if kind == "grid":
        return rng.integers(1, 40, (3000, 2)).astype(float)
    if kind == "separated":
        return rng.normal(1e3 * rng.integers(1, 6, (3000, 1)) ** 2, 1, (3000, 2))
    return np.where(rng.random((3000, 1)) < 0.6, 1.0, rng.lognormal(0, 2, (3000, 2)))


@pytest.mark.parametrize("kind", ["constant", "few values", "grid", "separated", "mostly 1"])
@pytest.mark.parametrize(
    ("estimator", "measure"), [(KMeans, "euclidean"), (KMeans, "hamming"), (KMedoids, "manhattan")]
)
@pytest.mark.long
def test_balanced_degenerate_rows_with_ids_have_equal_sizes(
    either_sample_size, tmp_path, kind, estimator, measure
):
    rows = make_degenerate_rows(kind)
    df = make_vector_frame(rows, id=[f"row {index}" for index in range(len(rows))])
    model = estimator(k=11, balanced=True, idCol="id", distanceMeasure=measure).fit(df)
    labels = predict_labels(model, df)
    assert set(np.bincount(labels)) == {272, 273}
    assert np.bincount(labels).tolist() == model.summary.clusterSizes
    model.save(tmp_path)
    assert (predict_labels(sparkkm.load(tmp_path), df[::-1])[::-1] == labels).all()
    assert model.computeCost(df) == pytest.approx(model.summary.trainingCost)


def test_capacity_equal_rows_without_ids_stay_together(either_sample_size):
    rng = np.random.default_rng(0)
    point_indices = rng.integers(1500, size=4000)
    demands = rng.lognormal(0, 1.5, 4000)
    rows = make_blobs(1500, 3)[point_indices]
    df = make_vector_frame(rows, demand=demands, weight=rng.integers(0, 4, 4000))
    capacity = 1.01 * demands.sum() / 8
    model = KMeans(k=8, capacity=capacity, demandCol="demand", weightCol="weight").fit(df)
    labels = predict_labels(model, df)
    assert compute_loads(model, df, demands).max() <= capacity
    assert pd.Series(labels).groupby(point_indices).nunique().max() == 1
    assert (predict_labels(model, df[["features"]]) == labels).all()


@pytest.mark.parametrize("extra_duplicates", [0, 400])
def test_balanced_duplicates_without_ids_have_equal_sizes(partial_samples, extra_duplicates):
    points = make_blobs(3000, 4)
    duplicated = points.repeat(np.random.default_rng(2).geometric(0.6, 3000), axis=0)
    df = make_vector_frame(np.concatenate([duplicated, points[:3].repeat(extra_duplicates, 0)]))
    assert np.ptp(compute_loads(KMeans(k=9, balanced=True).fit(df), df)) <= 1


@pytest.mark.parametrize("seed", [1, 22, 30])
def test_balanced_tied_rows_with_zero_weight_have_equal_sizes(partial_samples, seed):
    rng = np.random.default_rng(seed)
    rows = np.column_stack([rng.integers(1, 3, 1721), rng.integers(1, 3, 1721)])
    df = make_vector_frame(rows, id=range(1721), weight=rng.choice([0, 1, 2, 5.5], 1721))
    model = KMeans(k=5, balanced=True, idCol="id", weightCol="weight").fit(df)
    assert np.ptp(compute_loads(model, df)) == 1


@pytest.mark.parametrize(
    ("estimator", "seed"), [(KMeans, 0), (KMeans, 1), (KMeans, 7), (KMedoids, 9)]
)
def test_balanced_row_on_boundary_survives_renumbering(small_sample, estimator, seed):
    df = make_vector_frame(np.random.default_rng(seed).lognormal(size=(1540, 2)))
    assert compute_loads(estimator(k=2, balanced=True).fit(df), df).tolist() == [770, 770]


@pytest.mark.parametrize("params", [{}, {"featuresCols": ["x", "town"], "scaling": "range"}])
def test_balanced_sparse_or_categorical_features_have_equal_sizes(params):
    rng = np.random.default_rng(0)
    vectors = [Vectors.sparse(900, {3 * rng.integers(8) + 50: 1.0}) for _ in range(60)]
    df = make_frame(
        features=vectors, id=range(60), town=rng.choice(["a", "b"], 60), x=rng.random(60)
    )
    model = KMeans(k=5, balanced=True, idCol="id", **params).fit(df)
    assert set(compute_loads(model, df)) == {12}
    assert set(compute_loads(model, df.astype({"id": str}))) == {12}


def test_balanced_registered_distance_has_equal_sizes():
    register_distance("rounded", lambda rows, points: np.floor(cdist(rows, points)))
    df = make_vector_frame(make_blobs(90, 2))
    model = KMedoids(k=6, balanced=True, distanceMeasure="rounded").fit(df)
    assert set(compute_loads(model, df)) == {15}


def test_min_size_reversed_rows_give_same_model(partial_samples):
    df = make_vector_frame(make_blobs(3000, 5))
    model = KMeans(k=7, minSize=0.13).fit(df)
    reversed_model = KMeans(k=7, minSize=0.13).fit(df[::-1])
    assert np.array_equal(get_centers(model), get_centers(reversed_model))
    assert (predict_labels(model, df) == predict_labels(reversed_model, df)).all()
    assert min(model.summary.clusterSizes) == 390


def test_choose_k_size_bounds_omit_infeasible_k():
    df = make_vector_frame(make_blobs(120, 4))
    choice = choose_k(KMeans(minSize=20, maxSize=50), df, range(2, 9))
    assert [row["k"] for row in choice.table] == [3, 4, 5, 6]
    with pytest.raises(InputError, match="k=8 with minSize=20 requires 160 rows"):
        choose_k(KMeans(minSize=20), df, [7, 8])


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"capacity": 5, "demandCol": "d"}, "capacity=5 hold 15, but the total demand is 21"),
        ({"capacity": 6, "weightCol": "d"}, "capacity=6 hold 18, but the total demand is 21"),
        ({"capacity": 2}, "k=3 clusters with capacity=2 hold 6, but the input has 7 rows"),
        ({"maxSize": 0.2}, r"maxSize=0.2 \(a size of 1\) hold 3, but the input has 7 rows"),
        ({"minSize": 3}, "k=3 with minSize=3 requires 9 rows, but the input has 7"),
        ({"capacity": 7.5, "demandCol": "large"}, "One row has a demand of 8"),
        ({"maxSize": 2, "k": 4}, "3 equal rows must stay together.*Set idCol"),
        ({"minSize": 1, "k": 6}, "only 5 distinct rows"),
        ({"capacity": 11, "demandCol": "d", "k": 2}, "Found no assignment .* capacity=11"),
        ({"capacityCol": "d", "demandCol": "d"}, "largest capacities hold 9"),
        ({"capacityCol": "nulls"}, "'nulls' is null in 6 rows that may become medoids"),
        ({"candidateCol": "nulls"}, "only 1 distinct rows may be one"),
        ({"capacity": 9, "demandCol": "nulls"}, "demand column 'nulls' is negative, null"),
        ({"capacity": 9, "demandCol": "text"}, "demand column 'text' is of type string"),
        ({"demandCol": "d"}, "no effect without a capacity"),
        ({"minSize": 1.5}, "whole number, or a fraction"),
        ({"minSize": 1, "capacity": 9, "demandCol": "d"}, "only one of the two"),
        ({"outlierCol": "Prediction"}, "need different names"),
    ],
)
def test_fit_infeasible_or_invalid_params_raise_with_values(params, message):
    df = make_vector_frame(
        [0, 0, 0, 1, 2, 3, 4], d=3, large=[0] * 6 + [8], nulls=[None] * 6 + [9.0], text="a"
    )
    with pytest.raises(InputError, match=message):
        KMedoids(**{"k": 3} | params).fit(df)
