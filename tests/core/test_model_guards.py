"""Calls that would otherwise give a wrong result without an error."""

import json
import pickle

import numpy as np
import pytest

import sparkkm
from sparkkm import InputError, KMeans, KMedoids
from tests.helpers import get_column, make_frame, make_vector_frame

SHOPS = make_frame(spend=[0, 1, 9, 10], channel=["web", "web", "shop", "shop"], weight=[1, 3, 1, 1])
UNSEEN_ROWS = make_frame(spend=[0, 10], channel=["web", "phone"])


def fit_shops(**params):
    return KMeans(featuresCols=["spend", "channel"], scaling="range", **params).fit(SHOPS)


def test_unseen_category_under_error_raises_on_every_method():
    model = fit_shops()
    for method in (model.transform, model.predict, model.update, model.computeCost, model.describe):
        with pytest.raises(InputError, match=r"'channel' has a category that the fit never saw"):
            method(UNSEEN_ROWS)
    with pytest.raises(InputError, match="never saw"):
        model.predict([10, "phone"])


@pytest.mark.parametrize(("mode", "expected_rows"), [("skip", 1), ("keep", 2), ("impute", 2)])
def test_unseen_category_under_other_modes_is_dropped_or_scored(mode, expected_rows):
    model = fit_shops(handleInvalid=mode)
    expected = get_column(model.transform(SHOPS[["spend", "channel"]][::3]))
    assert get_column(model.transform(UNSEEN_ROWS)) == expected[:expected_rows]
    assert sum(model.update(UNSEEN_ROWS).summary.clusterSizes) == 4 + expected_rows


@pytest.mark.parametrize(
    "params",
    [
        {"featuresCols": ["x", "kind"], "scaling": "auto"},
        {"featuresCols": ["x", "kind"], "distanceMeasure": "gower"},
        {},
    ],
)
def test_impute_with_no_feature_value_leaves_row_invalid(params):
    vectors = [[0, 0], [0, np.nan], [9, 9], [np.nan, np.nan]]
    rows = make_vector_frame(vectors, x=[0, 0, 9, None], kind=["a", None, "b", None])
    model = KMeans(handleInvalid="impute", **params).fit(rows)
    assert (sum(model.summary.clusterSizes), model.summary.invalidRows) == (3, 1)
    assert get_column(model.transform(rows)) == [0, 0, 1, None]


@pytest.mark.parametrize(
    "method",
    [
        lambda model, rows: model.computeCost(rows),
        lambda model, rows: model.describe(rows),
        lambda model, rows: model.update(rows),
        sparkkm.evaluate,
    ],
)
def test_weighted_method_without_weight_column_raises(method):
    model = fit_shops(weightCol="weight")
    with pytest.raises(InputError, match=r"no column 'weight'.*setWeightCol\(None\)"):
        method(model, SHOPS.drop(columns="weight"))


def test_compute_cost_with_weight_col_unset_is_unweighted():
    model = KMeans(featuresCols=["spend"], weightCol="weight").fit(SHOPS)
    assert model.setWeightCol(None).computeCost(SHOPS[["spend"]]) == 0.75**2 + 0.25**2 + 0.5


def test_cluster_lists_with_retired_id_are_indexed_by_id():
    estimator = KMedoids(k=3, featuresCols=["x"], idCol="x", maxSize=3)
    previous = estimator.fit(make_frame(x=[0, 1, 10, 11, 20, 21]))
    model = estimator.refit(make_frame(x=[0, 20, 21, 50, 51, 52]), previous)
    assert model.clusterIds == [0, 2, 3]
    cluster_id = model.predict([51])
    summary = model.summary
    assert model.clusterCenters()[np.int32(cluster_id)].tolist() == [51]
    assert (model.medoidIds[cluster_id], summary.clusterCosts[cluster_id]) == (51, 2)
    for values in (summary.clusterSizes, summary.clusterWeights, summary.clusterLoads):
        assert (values[2], values[3], values[-1], values[1:]) == (2, 3, 3, [2, 3])
        assert values == np.array(values).tolist() == json.loads(json.dumps(values)) == [1, 2, 3]
        assert pickle.loads(pickle.dumps(values))[2] == values.copy()[2] == 2
        assert values.index(max(values)) == 3
        with pytest.raises(IndexError, match="No cluster has the id 1"):
            values[1]


@pytest.mark.parametrize(
    "names",
    [
        ("lon", "lat"),
        ("pickupLongitude", "b"),
        ("a", "LAT_DEG"),
        ("geo.lng", "geo.lat"),
        ("gpslon", "gpslat"),
    ],
)
def test_haversine_with_longitude_first_raises(names):
    rows = make_frame(**dict(zip(names, ([0, 9], [0, 9]), strict=True)))
    with pytest.raises(InputError, match="latitude and then the longitude"):
        KMeans(featuresCols=names, distanceMeasure="haversine").fit(rows)
    model = KMeans(featuresCols=names[::-1], distanceMeasure="haversine").fit(rows)
    with pytest.raises(InputError, match="latitude and then the longitude"):
        model.setFeaturesCols(names).transform(rows)


@pytest.mark.parametrize("names", [("colon", "plate"), ("lat_long_1", "lat_long_2")])
def test_haversine_with_ambiguous_names_fits(names):
    rows = make_frame(**dict(zip(names, ([0, 9], [0, 9]), strict=True)))
    assert KMeans(featuresCols=names, distanceMeasure="haversine").fit(rows).clusterIds == [0, 1]


def make_daily_rows(seed, b_means=(0, 10)):
    """Return two Gaussian clusters: one with a high `a`, and one with a low `a`."""
    values = np.random.default_rng(seed).normal([[10, b_means[0]], [0, b_means[1]]], 1, (200, 2, 2))
    a, b = values.reshape(-1, 2).T
    return make_frame(a=a, b=b)


@pytest.mark.parametrize("uses_update", [False, True])
def test_cluster_names_across_runs_are_kept_while_accurate(uses_update, tmp_path):
    estimator = KMeans(featuresCols=["a", "b"], scaling="standard")
    first_model = estimator.fit(make_daily_rows(0))
    model = first_model
    for seed in range(1, 6):
        rows = make_daily_rows(seed)
        model = model.update(rows, decay=0) if uses_update else estimator.refit(rows, model)
        model.write().overwrite().save(str(tmp_path))
        model = sparkkm.load(tmp_path)
        assert model.clusterNames == first_model.clusterNames
    model = model.update(make_daily_rows(6, b_means=(5, 5)), decay=0)
    assert sorted(model.clusterNames.values()) == ["high a", "low a"]


def test_predict_after_param_change_uses_new_value():
    model = fit_shops()
    with pytest.raises(InputError, match="never saw"):
        model.predict([10, "phone"])
    assert model.setHandleInvalid("skip").predict([10, "phone"]) is None


@pytest.mark.parametrize("params", [{"handleInvalid": "drop"}, {"topN": 0}])
def test_transform_with_invalid_param_set_after_fit_raises(params):
    [name] = params
    with pytest.raises(InputError, match=f"{name} must be"):
        fit_shops().setParams(**params).transform(SHOPS)


def test_fewer_clusters_warning_from_fit_points_at_caller():
    with pytest.warns(sparkkm.FewerClustersWarning) as caught:
        KMeans(k=3).fit(make_vector_frame([0, 0, 1]))
    assert caught[0].filename == __file__


@pytest.mark.parametrize("method", ["fit", "refit", "choose_k"])
def test_fewer_clusters_warning_from_any_fit_points_at_caller(method):
    df = make_vector_frame([0, 0, 1, 1, 5, 5])
    previous = KMeans(k=2).fit(df)
    calls = {
        "fit": lambda: KMeans(k=4).fit(df),
        "refit": lambda: KMeans(k=4).refit(df, previous),
        "choose_k": lambda: sparkkm.choose_k(KMeans(), df, [4, 5]),
    }
    with pytest.warns(sparkkm.FewerClustersWarning) as caught:
        calls[method]()
    assert {warning.filename for warning in caught} == {__file__}


def test_invalid_row_example_with_text_none_quotes_it_unchanged():
    estimator = KMeans(featuresCols=["size"], missingValues=["Nonesuch"])
    with pytest.raises(InputError, match="for example Nonesuch"):
        estimator.fit(make_frame(size=["small", "large", "Nonesuch"]))


def test_invalid_row_example_with_null_element_shows_null():
    with pytest.raises(InputError, match=r"for example \[1.0, null\]"):
        KMeans().fit(make_frame(features=[[0.0, 0.0], [2.0, 2.0], [1.0, None]]))
