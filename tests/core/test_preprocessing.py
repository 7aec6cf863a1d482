"""Scaling, imputation and validation of feature columns, through the estimators."""

import numpy as np
import pytest
from sklearn.preprocessing import MinMaxScaler, StandardScaler

from sparkkm import InputError, KMeans
from tests.helpers import (
    compute_inertia,
    get_centers,
    get_column,
    make_blobs,
    make_frame,
    make_vector_frame,
)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"k": 0}, "k must be at least 1"),
        ({"featuresCol": "feature"}, "no column 'feature'. Did you mean 'features'"),
        ({"featuresCol": "w"}, "not a Vector or an array"),
        ({"featuresCols": ["w", "W"]}, r"none twice, but is \['w', 'W'\]"),
        ({"weightCol": "w"}, "'w' is negative, null, NaN or infinite in 1 rows"),
        ({"weightCol": "zero"}, "Every row has a weight of 0"),
        ({"weightCol": "name"}, "Cast it to a number"),
        ({"initMode": "kmeans++"}, "Did you mean 'k-means\\+\\+'"),
        ({"distanceMeasure": "haversine", "scaling": "range"}, "has nothing to scale"),
        ({"distanceMeasure": "haversine"}, "latitude outside -90..90"),
        ({"distanceMeasure": "haversine", "featuresCols": ["w"]}, "needs 2 features"),
        ({"distanceMeasure": "cosine"}, "all zeros"),
        ({"featuresCols": ["w", "name"]}, r"mix categories \('name'\) and numbers \('w'\)"),
        ({"initialCenters": [[1], [2]]}, "have 1 features, but the rows have 2"),
        ({"predictionCol": "W"}, "already has a column 'W'"),
    ],
)
def test_fit_with_invalid_param_or_column_raises_naming_it(params, message):
    df = make_vector_frame([[0, 0], [95, 1]], w=[1, -1], zero=[0, 0], name=["a", "b"])
    with pytest.raises(InputError, match=message):
        KMeans(**params).fit(df)


@pytest.mark.parametrize(
    ("scaling", "scaler_class"), [("standard", StandardScaler), ("range", MinMaxScaler)]
)
def test_fit_with_scaling_matches_scikit_learn_and_unscales_centers(scaling, scaler_class):
    rows = np.column_stack([make_blobs(400, 3) * [1, 1000] + [1.7e9, 0], np.full(400, 0.1)])
    df = make_frame(a=rows[:, 0], b=rows[:, 1], constant=rows[:, 2])
    model = KMeans(k=3, featuresCols=list(df), scaling=scaling).fit(df)
    labels = np.array(get_column(model.transform(df)))
    expected_centers = [rows[labels == cluster].mean(axis=0) for cluster in range(3)]
    np.testing.assert_allclose(get_centers(model), expected_centers)
    scaler = scaler_class().fit(rows)
    expected_cost = compute_inertia(scaler.transform(rows), scaler.transform(get_centers(model)))
    assert model.summary.trainingCost == pytest.approx(expected_cost, rel=1e-5)


def test_fit_with_impute_uses_mean_and_most_frequent_category():
    df = make_frame(x=[0.0, 4.0, 2.0, None, 2.0], kind=["a", "b", "b", "b", None])
    model = KMeans(k=3, featuresCols=list(df), scaling="range", handleInvalid="impute").fit(df)
    assert get_centers(model)[0].tolist() == [2, 0, 1]
    assert model.summary.clusterSizes == [3, 1, 1]
    assert model.summary.trainingCost == 0


@pytest.mark.parametrize("measure", ["euclidean", "hamming", "manhattan"])
def test_transform_with_unseen_category_matches_no_known_category(measure):
    estimator = KMeans(k=2, featuresCols=["kind"], distanceMeasure=measure, distanceCol="distance")
    model = estimator.fit(make_frame(kind=["a", "b"])).setHandleInvalid("keep")
    assert get_column(model.transform(make_frame(kind=["a", "new"])), "distance") == [0, 1]


def test_fit_with_hamming_counts_differing_category_once():
    df = make_frame(kind=["a", "a", "b"], n=[1, 1, 2])
    model = KMeans(k=1, featuresCols=list(df), distanceMeasure="hamming").fit(df)
    assert get_centers(model).tolist() == [[1, 0, 1]]
    assert model.summary.trainingCost == 2


@pytest.mark.parametrize("scaling", ["standard", "range"])
@pytest.mark.parametrize(
    "noisy_values",
    [
        [0.3, 0.1 + 0.2],
        [3e29, 3e29 * (1 + 2e-16)],
        np.float32([0.3, np.nextafter(np.float32(0.3), 1)]),
    ],
    ids=["small", "large", "float32"],
)
def test_scaling_with_only_rounding_noise_treats_column_as_constant(scaling, noisy_values):
    df = make_frame(x=[0, 1, 10, 11], constant=np.tile(noisy_values, 2))
    model = KMeans(featuresCols=list(df), scaling=scaling).fit(df)
    assert sorted(get_centers(model)[:, 0]) == pytest.approx([0.5, 10.5])


@pytest.mark.parametrize("measure", ["euclidean", "manhattan", "cosine"])
def test_fit_with_dominant_column_raises_unless_scaling_is_explicit(measure):
    df = make_frame(
        age=[20, 70, 21, 71], income=[2e4, 3e4, 8e4, 9e4], constant=[0.3, 0.1 + 0.2] * 2
    )
    estimator = KMeans(featuresCols=["age", "income"], distanceMeasure=measure)
    with pytest.raises(InputError, match=r"'income' holds over 99%.*scaling"):
        estimator.fit(df)
    assert estimator.copy().setScaling("none").fit(df).summary.k == 2
    assert estimator.setFeaturesCols(["income", "constant"]).fit(df).summary.k == 2


@pytest.mark.parametrize(
    ("measure", "k", "rows", "imputed_row"),
    [
        ("haversine", 3, [[10, 179.5], [10, -179.5], [10, np.nan]], [10, 180]),
        ("hamming", 2, [[5, 1], [5, 1], [5, 2], [5, np.nan]], [5, 1]),
    ],
)
def test_impute_with_haversine_or_hamming_uses_circular_mean_or_mode(measure, k, rows, imputed_row):
    estimator = KMeans(k=k, distanceMeasure=measure, handleInvalid="impute", distanceCol="distance")
    model = estimator.fit(make_vector_frame(rows))
    scored = model.transform(make_vector_frame([rows[-1], imputed_row]))
    assert get_column(scored, "distance") == pytest.approx([0, 0], abs=1e-6)


@pytest.mark.parametrize("invalid_value", [np.inf, -np.inf, np.nan])
def test_fit_with_float32_rows_keeps_dtype_and_detects_invalid_values(invalid_value):
    df = make_vector_frame([[0, 1], [3e38, 3e38], [invalid_value, 1]], "float32")
    model = KMeans(handleInvalid="keep").fit(df)
    assert model.summary.training.sample.rows.values.dtype == np.float32
    assert get_column(model.transform(df)) == [0, 1, None]
