"""The output columns membershipCol and anomalyScoreCol."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cdist

import sparkkm
from sparkkm import BisectingKMeans, InputError, KMeans, KMedoids
from sparkkm.core.data.sampling import SamplingTuning

SAVED_MODELS = Path(__file__).parents[1] / "data" / "models"
CASES = [
    (KMeans, {}),
    (KMeans, {"trim": 0.1}),
    (KMeans, {"balanced": True}),
    *((KMeans, {"distanceMeasure": name}) for name in ("cosine", "haversine", "manhattan")),
    *((KMeans, {"distanceMeasure": name}) for name in ("hamming", "gower")),
    (BisectingKMeans, {}),
    (BisectingKMeans, {"distanceMeasure": "manhattan"}),
    (KMedoids, {"distanceMeasure": "euclidean"}),
    (KMedoids, {"maxDistance": 15}),
    (KMedoids, {"maxSize": 0.3, "idCol": "id"}),
    (KMedoids, {"trim": 0.1}),
]


def make_rows(row_count=300, seed=0):
    rng = np.random.default_rng(seed)
    rows = pd.DataFrame(rng.gamma(2, 6, (row_count, 2)).round(1) + 1, columns=["lat", "lon"])
    return rows.assign(id=range(row_count), weight=rng.integers(1, 5, row_count))


def score_rows(model, rows):
    model = model.copy().setDistanceCol("distance").setOutlierCol("outlier")
    return model.setMembershipCol("membership").setAnomalyScoreCol("anomaly").transform(rows)


def compute_expected_anomaly_scores(scored, training_rows):
    squares = (training_rows.weight * training_rows.distance**2).groupby(training_rows.prediction)
    weights = training_rows.weight.groupby(training_rows.prediction)
    return scored.distance / scored.prediction.map(np.sqrt(squares.sum() / weights.sum()))


@pytest.mark.parametrize("is_sampled", [False, True])
@pytest.mark.parametrize(("estimator", "params"), CASES)
def test_scores_of_saved_model_match_their_definitions(
    estimator, params, is_sampled, set_tuning, tmp_path
):
    if is_sampled:
        set_tuning(SamplingTuning(default_rows=100, rows_per_cluster=10, min_dense_rows=100))
    rows = make_rows(700 if is_sampled else 200)
    model = estimator(k=4, featuresCols=["lat", "lon"], weightCol="weight", effort=0, **params)
    model.fit(rows).save(tmp_path / "model")
    model = sparkkm.load(tmp_path / "model")
    scored = score_rows(model, rows)
    inliers = scored[~scored.outlier] if "trim" in params else scored
    expected_scores = compute_expected_anomaly_scores(scored, inliers)
    np.testing.assert_allclose(scored.anomaly, expected_scores, rtol=1e-9)

    nearest = model.setNearestCol("nearest").setTopN(4).transform(rows).nearest
    distances = np.array([[entry["distance"] for entry in entries] for entries in nearest])
    is_off_center = distances[:, 0] > 0
    totals = (distances[is_off_center] ** -2).sum(axis=1)
    expected_memberships = scored.distance[is_off_center] ** -2 / totals
    np.testing.assert_allclose(scored.membership[is_off_center], expected_memberships, rtol=1e-9)
    assert (scored.membership[scored.distance == 0] == 1).all()


@pytest.mark.parametrize("unit", [1e-80, 1, 1e80])
def test_membership_in_any_unit_matches_scipy_distances(unit):
    points = np.random.default_rng(0).normal(size=(60, 40))
    rows = pd.DataFrame({"features": list(points * unit)})
    model = KMeans(k=5, membershipCol="membership").fit(rows)
    terms = 1 / cdist(points, np.array(model.clusterCenters()) / unit, "sqeuclidean").clip(1e-200)
    np.testing.assert_allclose(model.transform(rows).membership, terms.max(1) / terms.sum(1))


def test_membership_on_coincident_centers_is_shared_equally():
    rows = pd.DataFrame({"x": [0.0, 3, 1]})
    model = KMeans(featuresCols=["x"], initialCenters=[[0], [0], [3]], maxIter=0).fit(rows)
    assert score_rows(model, rows).membership.tolist() == pytest.approx([0.5, 1, 1 / 2.25])


def test_membership_on_center_of_another_cluster_is_zero():
    rows = pd.DataFrame({"x": [0.0, 0, 0, 10], "id": range(4)})
    model = KMedoids(featuresCols=["x"], idCol="id", balanced=True, fixedIds=[0, 3]).fit(rows)
    assert sorted(score_rows(model, rows).membership) == [0, 1, 1, 1]


@pytest.mark.parametrize("estimator", [KMeans, BisectingKMeans])
def test_anomaly_score_of_cluster_without_spread_uses_all_clusters(estimator):
    model = estimator(k=2, featuresCols=["x"]).fit(pd.DataFrame({"x": [0.1] * 3 + [50, 52]}))
    scored = score_rows(model, pd.DataFrame({"x": [0.1, 2.1, 53]}))
    assert scored.anomaly.tolist() == pytest.approx([0, 2 / np.sqrt(2 / 5), 2])


def test_anomaly_score_of_model_without_spread_is_the_distance():
    model = KMeans(featuresCols=["x"]).fit(pd.DataFrame({"x": [0.1] * 3 + [0.7] * 3}))
    scored = score_rows(model, pd.DataFrame({"x": [0.1, 0.7, 2.7]}))
    assert scored.anomaly.tolist() == pytest.approx([0, 0, 2])


@pytest.mark.parametrize("values", [[np.nan, 1, np.nan], [np.nan], []])
def test_scores_of_invalid_rows_are_null(values):
    model = KMeans(featuresCols=["x"], handleInvalid="keep").fit(pd.DataFrame({"x": [0, 2, 9, 11]}))
    scored = score_rows(model, pd.DataFrame({"x": np.array(values, float)}))
    assert scored.membership.isna().tolist() == np.isnan(values).tolist()
    assert scored.anomaly.isna().tolist() == np.isnan(values).tolist()


@pytest.mark.parametrize("distance", ["euclidean", "manhattan"])
def test_anomaly_score_of_cut_tree_uses_the_merged_clusters(distance):
    rows = make_rows().assign(weight=1)
    model = BisectingKMeans(k=6, featuresCols=["lat", "lon"], distanceMeasure=distance).fit(rows)
    scored = score_rows(model.cut(3), rows)
    np.testing.assert_allclose(scored.anomaly, compute_expected_anomaly_scores(scored, scored))


@pytest.mark.parametrize(
    ("distance", "tolerance"), [("euclidean", 1e-9), ("haversine", 1e-3), ("cosine", 0.15)]
)
def test_anomaly_score_after_update_covers_old_and_new_rows(distance, tolerance):
    rng = np.random.default_rng(0)
    centers = np.repeat([[10, 60], [60, 10]], [300, 700], axis=0)
    old_rows, new_rows = (
        pd.DataFrame(centers + rng.normal(0, spread, centers.shape), columns=["lat", "lon"])
        for spread in (2, 3)
    )
    model = KMeans(featuresCols=["lat", "lon"], distanceMeasure=distance).fit(old_rows)
    rows = pd.concat([old_rows.assign(weight=0.5), new_rows.assign(weight=1)], ignore_index=True)
    scored = score_rows(model.update(new_rows, decay=0.5), rows)
    expected = compute_expected_anomaly_scores(scored, scored)
    np.testing.assert_allclose(scored.anomaly, expected, rtol=tolerance)


def test_anomaly_score_of_older_model_without_rms_distances_is_refused():
    [metadata_path] = SAVED_MODELS.glob("2/cosine/**/metadata")
    model = sparkkm.load(metadata_path.parent)
    with pytest.raises(InputError, match=r"anomalyScoreCol needs .* Refit"):
        model.setAnomalyScoreCol("anomaly").toSQL("rows", "duckdb")


def fit_table_model():
    """Return a model whose medoids are 0 and 2, where the origin 4 has a distance to neither."""
    missing = np.nan
    distances = pd.DataFrame({0: [0, 2, 6, missing, missing], 2: [5, 4, 0, 3, missing]})
    rows = pd.DataFrame({"id": range(5)})
    return KMedoids(idCol="id", distanceTable=distances, maxDistance=10).fit(rows), rows


def test_scores_with_distance_table_use_its_distances():
    scored = score_rows(*fit_table_model())
    assert scored.distance.tolist() == [0, 2, 0, 3, np.inf]
    assert scored.outlier.tolist() == [False] * 4 + [True]
    assert scored.membership.tolist() == pytest.approx([1, 0.8, 1, 1, 0])
    assert scored.anomaly.tolist() == pytest.approx([0, np.sqrt(2), 0, np.sqrt(2), np.inf])


def test_export_of_model_with_distance_table_is_refused():
    model, _ = fit_table_model()
    with pytest.raises(InputError, match="distanceTable cannot be exported to SQL"):
        model.toSQL("rows", "duckdb")


def test_cosine_fit_takes_no_more_passes_than_euclidean_fit(set_tuning):
    set_tuning(SamplingTuning(default_rows=100, rows_per_cluster=10, min_dense_rows=100))
    estimator = KMeans(initialCenters=[[1, 9], [9, 1]], maxIter=0, featuresCols=["lat", "lon"])
    rows = make_rows(700)
    expected_passes = estimator.fit(rows).summary.passes
    assert estimator.setDistanceMeasure("cosine").fit(rows).summary.passes == expected_passes
