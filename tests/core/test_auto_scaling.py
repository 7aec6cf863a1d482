"""The Params scaling="auto", featureWeights and missingValues."""

from datetime import date

import numpy as np
import pytest
from scipy.spatial.distance import cdist

import sparkkm
from sparkkm import BisectingKMeans, InputError, KMeans, KMedoids
from tests.helpers import get_centers, get_column, make_frame, make_vector_frame


def make_customers(row_count=600):
    """Return a skewed, a normal, a rare boolean, a two-valued and a categorical column."""
    rng = np.random.default_rng(0)
    return make_frame(
        spend=rng.lognormal(4, 1.3, row_count),
        age=rng.normal(45, 12, row_count).round(),
        complained=rng.random(row_count) < 0.005,
        channel=rng.integers(1, 3, row_count),
        town=rng.choice(["a", "b"], row_count),
    )


def test_auto_scaling_with_mixed_columns_chooses_method_for_each():
    df = make_customers()
    model = KMeans(k=3, featuresCols=list(df), scaling="auto").fit(df)
    expected = {"spend": "log", "age": "standard", "complained": "flag", "channel": "flag"}
    assert model.summary.scalings == expected


@pytest.mark.parametrize("estimator_class", [KMeans, BisectingKMeans, KMedoids])
def test_auto_scaling_with_extreme_values_gives_them_no_cluster(estimator_class):
    df = make_customers()
    df.loc[0, "age"] = 1e9
    df.loc[1, "spend"] = 1e15
    df.loc[2, "age"] = -9999
    model = estimator_class(k=8, featuresCols=list(df), scaling="auto").fit(df)
    assert min(model.summary.clusterSizes) >= 12


def test_auto_scaling_after_save_and_load_reports_centers_in_original_units(tmp_path):
    counts = [60, 30, 10]
    df = make_frame(
        spend=np.repeat([10.0, 100.0, 3000.0], counts), age=np.repeat([20, 50, 70], counts)
    )
    KMeans(k=3, featuresCols=list(df), scaling="auto").fit(df).save(tmp_path)
    model = sparkkm.load(tmp_path)
    assert get_centers(model) == pytest.approx(np.array([[10, 20], [100, 50], [3000, 70]]))
    assert model.predict([[12, 21], [1e7, 70]]).tolist() == [0, 2]


def test_auto_scaling_with_reversed_rows_and_columns_gives_same_clusters(small_sample):
    df = make_customers(3000)
    model = KMeans(k=4, featuresCols=list(df), scaling="auto").fit(df)
    reversed_model = KMeans(k=4, featuresCols=list(df)[::-1], scaling="auto").fit(df[::-1])
    assert get_column(model.transform(df)) == get_column(reversed_model.transform(df))


def test_refit_with_less_skewed_column_keeps_log_scaling():
    df = make_customers()
    less_skewed = df.assign(spend=np.sqrt(df.spend).clip(upper=12))
    estimator = KMeans(k=3, featuresCols=["spend", "age"], scaling="auto")
    assert estimator.fit(less_skewed).summary.scalings["spend"] == "standard"
    assert estimator.refit(less_skewed, estimator.fit(df)).summary.scalings["spend"] == "log"


@pytest.mark.parametrize("scaling", ["none", "range"])
def test_feature_weights_with_any_scaling_multiply_scaled_columns(scaling):
    df = make_customers(80)[["age", "town"]]
    model = KMedoids(
        k=3,
        featuresCols=list(df),
        scaling=scaling,
        featureWeights={"AGE": 3, "town": 0.5},
        distanceCol="distance",
    ).fit(df)
    age_scale = np.ptp(df.age) if scaling == "range" else 1
    multipliers = np.array([3 / age_scale, 0.5, 0.5])
    rows = np.column_stack([df.age, df.town == "a", df.town == "b"])
    expected = cdist(rows * multipliers, get_centers(model) * multipliers, "cityblock").min(axis=1)
    assert get_column(model.transform(df), "distance") == pytest.approx(expected)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"featureWeights": {"agee": 2}}, "names 'agee', which is not among"),
        ({"featureWeights": {"age": 0}}, "'age' has 0. Use a number above 0"),
        ({"featureWeights": {"age": 2}, "distanceMeasure": "hamming"}, "gower"),
        ({"featuresCols": ["age", "town"]}, "to 'auto'"),
    ],
)
def test_fit_with_invalid_feature_weights_or_scaling_raises(params, message):
    with pytest.raises((InputError, TypeError), match=message):
        KMeans(**{"featuresCols": ["age"]} | params).fit(make_customers(20))


def test_missing_values_of_any_kind_are_treated_as_nulls(tmp_path):
    days = [date(2020, 1, day) for day in (1, 2, 8)]
    with_sentinels = make_frame(
        x=[1, -200, 8, 9], town=["a", "a", "Unknown", "b"], day=[*days, date(9999, 12, 31)]
    )
    with_nulls = make_frame(x=[1, None, 8, 9], town=["a", "a", None, "b"], day=[*days, None])
    params = {"featuresCols": list(with_nulls), "scaling": "standard", "handleInvalid": "impute"}
    estimator = KMeans(missingValues=[-200, "unknown", "9999-12-31"], **params)
    estimator.fit(with_sentinels).save(tmp_path)
    model = sparkkm.load(tmp_path)
    assert np.array_equal(get_centers(model), get_centers(KMeans(**params).fit(with_nulls)))
    assert get_column(model.transform(with_sentinels)) == get_column(model.transform(with_nulls))
    with pytest.raises(InputError, match="1 invalid rows"):
        KMeans(missingValues=[-200]).fit(make_vector_frame([1, 2, -200]))
