"""Gower's distance, against R's daisy and brute force."""

import io
import itertools

import numpy as np
import pandas as pd
import pytest

import sparkkm
from sparkkm import BisectingKMeans, InputError, KMeans, KMedoids, evaluate
from tests.helpers import get_centers, get_column, make_frame

DAISY_TABLE = pd.read_csv(io.StringIO("""\
id,age,income,town,plan,flat
0,23,1200,a,x,5
1,,5400.5,b,x,5
2,61,,a,,5
3,35,800,,y,5
4,47,3000,c,y,
5,,,b,z,5
"""))  # fmt: skip
DAISY_FEATURES = list(DAISY_TABLE)[1:]
# as.vector(daisy(table, metric = "gower", weights = ...)), by R 4.2.2 with cluster 2.1.4.
DAISY_DISTANCES = {
    (1, 1, 1, 1, 1): [
        0.4782632323, 0.3333333333, 0.3506841362, 0.7557101917, 0.6666666667, 0.5, 0.6666666667,
        0.8405970366, 0.3333333333, 0.3421052632, 0.6842105263, 0.5, 0.2646661213, 0.5, 1,
    ],
    (3, 0.5, 2, 1, 1): [
        0.5458947699, 0.5, 0.3619712648, 0.7831335003, 0.75, 0.6666666667, 0.6, 0.9316844442,
        0.25, 0.5131578947, 0.6210526316, 0.6666666667, 0.2636606369, 0.5, 1,
    ],
}  # fmt: skip


@pytest.mark.parametrize("weights", DAISY_DISTANCES)
def test_gower_distance_with_feature_weights_matches_daisy(weights):
    estimator = KMedoids(
        k=1,
        idCol="id",
        distanceMeasure="gower",
        distanceCol="distance",
        featuresCols=DAISY_FEATURES,
        featureWeights=dict(zip(DAISY_FEATURES, weights, strict=True)),
    )
    models = [estimator.setFixedIds([row]).fit(DAISY_TABLE) for row in range(6)]
    matrix = np.array([get_column(model.transform(DAISY_TABLE), "distance") for model in models])
    assert matrix[np.triu_indices(6, 1)] == pytest.approx(DAISY_DISTANCES[weights], abs=1e-9)


def make_mixed_frame(row_count):
    """Return two numeric and two category columns, with missing values in all but `y`."""
    rng = np.random.default_rng(0)
    groups = rng.integers(3, size=row_count)
    df = make_frame(
        x=rng.normal(5 * groups),
        y=rng.random(row_count),
        town=np.array(list("abc"))[groups],
        plan=rng.choice(list("pq"), row_count, p=[0.9, 0.1]),
    )
    return df.mask(rng.random(df.shape) < [0.2, 0, 0.2, 0.2])


def encode_one_hot(df, column, categories):
    return np.where(df[[column]].isna(), np.nan, df[[column]].to_numpy() == list(categories))


def compute_gower_distances(df, points):
    """Return the (rows, points) distances. `points` have x, y, and one-hot town and plan."""
    terms = [
        np.abs(df[["x"]].to_numpy() - points[:, 0]) / (df.x.max() - df.x.min()),
        np.abs(df[["y"]].to_numpy() - points[:, 1]) / np.ptp(df.y),
        1 - encode_one_hot(df, "town", "abc") @ points[:, 2:5].T,
        1 - encode_one_hot(df, "plan", "pq") @ points[:, 5:7].T,
    ]
    return np.nanmean(terms, axis=0)


@pytest.mark.parametrize("row_count", [200, 3000])
@pytest.mark.parametrize("estimator_class", [KMeans, BisectingKMeans, KMedoids])
def test_gower_fit_with_missing_values_reports_exact_distances(
    small_sample, tmp_path, estimator_class, row_count
):
    df = make_mixed_frame(row_count)
    params = {"k": 3, "featuresCols": list(df), "distanceMeasure": "gower"}
    model = estimator_class(distanceCol="distance", **params).fit(df)
    model.save(tmp_path)
    loaded = sparkkm.load(tmp_path)
    predictions = loaded.transform(df)
    centers = get_centers(loaded)
    expected = compute_gower_distances(df, centers)[np.arange(row_count), predictions.prediction]
    assert predictions.distance.to_numpy() == pytest.approx(expected)
    assert model.summary.trainingCost == pytest.approx(expected.sum())
    assert evaluate(loaded, df)["silhouette"] > 0.2
    if estimator_class is not KMedoids:  # a medoid's own town may be missing
        assert sorted(centers[:, 2:5].argmax(axis=1)) == [0, 1, 2]
    assert estimator_class(**params).refit(df, loaded).clusterIds == [0, 1, 2]


def test_gower_kmedoids_with_complete_candidates_matches_brute_force():
    df = make_mixed_frame(25)
    towns = encode_one_hot(df, "town", "abc")
    plans = encode_one_hot(df, "plan", "pq")
    distances = compute_gower_distances(df, np.column_stack([df.x, df.y, towns, plans]))
    medoid_sets = itertools.combinations(df.dropna().index, 3)
    optimal_cost = min(distances[:, medoids].min(axis=1).sum() for medoids in medoid_sets)
    estimator = KMedoids(
        k=3, featuresCols=list(df), distanceMeasure="gower", candidateCol="is_complete"
    )
    model = estimator.fit(df.assign(is_complete=df.notna().all(axis=1)))
    assert model.summary.trainingCost == pytest.approx(optimal_cost)


def test_gower_center_with_missing_values_is_median_and_mode_of_present_values():
    df = make_frame(x=[1, 2, 9, None, None], town=["a", "b", "b", "b", None], z=[0, 0, 0, 0, 1])
    model = KMeans(k=1, featuresCols=list(df), distanceMeasure="gower").fit(df)
    assert get_centers(model).tolist() == [[2, 0, 1, 0]]
    assert model.copy().setHandleInvalid("keep").predict({"x": None, "town": "new", "z": 0}) == 0
    with pytest.raises(InputError, match="missing in every feature"):
        model.predict({"x": None, "town": None, "z": None})
