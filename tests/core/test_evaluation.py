"""`evaluate`, against published values and scikit-learn."""

import numpy as np
import pytest
from pyspark.ml.linalg import Vectors
from sklearn import metrics

from sparkkm import BisectingKMeans, KMeans, KMedoids, choose_k, evaluate
from sparkkm.core.data.sampling import SamplingTuning
from tests.helpers import compute_distances, get_column, make_blobs, make_frame, make_vector_frame


def assert_indices_match_sklearn(scores, rows, labels):
    assert scores["davies_bouldin"] == pytest.approx(metrics.davies_bouldin_score(rows, labels))
    expected = metrics.calinski_harabasz_score(rows, labels)
    assert scores["calinski_harabasz"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("rows", "k", "expected"),
    [([0, 1, 4, 5], 2, 0.7460), ([0, 2, 12], 2, 0.5444), ([0, 2, 12], 1, None)],
)
def test_silhouette_small_examples_match_published_values(rows, k, expected):
    df = make_vector_frame(rows)
    assert evaluate(KMeans(k=k).fit(df), df)["silhouette"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("estimator", "distance"),
    [
        (KMeans, "euclidean"),
        (BisectingKMeans, "euclidean"),
        (KMedoids, "manhattan"),
        (KMeans, "cosine"),
        (KMedoids, "haversine"),
        (KMeans, "hamming"),
    ],
)
def test_evaluate_duplicate_rows_matches_sklearn(estimator, distance):
    rows = np.round(make_blobs(500, 4, spread=3)) + 0.5
    df = make_vector_frame(rows)
    model = estimator(k=4, distanceMeasure=distance).fit(df)
    scores = evaluate(model, df)
    labels = get_column(model.transform(df))
    distances = compute_distances(rows, rows, distance)
    np.fill_diagonal(distances, 0)
    expected = metrics.silhouette_score(distances, labels, metric="precomputed")
    assert scores["silhouette"] == pytest.approx(expected)
    assert scores["silhouette_error"] == 0
    assert scores["cost"] == pytest.approx(model.summary.trainingCost)
    if distance not in ("cosine", "haversine"):
        assert_indices_match_sklearn(scores, rows, labels)


def test_silhouette_high_dimensional_rows_far_from_origin_matches_sklearn():
    rows = np.tile(make_blobs(150, 4, features=80, spread=3), (2, 1)).round()
    df = make_vector_frame(rows + 1e9)
    model = KMeans(k=4).fit(df)
    expected = metrics.silhouette_score(rows, get_column(model.transform(df)))
    assert evaluate(model, df)["silhouette"] == pytest.approx(expected, rel=1e-9)


@pytest.mark.long
def test_silhouette_input_beyond_sample_is_within_a_hundredth(set_tuning):
    set_tuning(SamplingTuning(default_rows=12_000))
    rows = make_blobs(22_000, 6, features=4, spread=2)
    df = make_vector_frame(rows)
    model = KMeans(k=5).fit(df)
    scores = evaluate(model, df)
    labels = get_column(model.transform(df))
    assert scores["silhouette"] == pytest.approx(metrics.silhouette_score(rows, labels), abs=0.01)
    assert 0 < scores["silhouette_error"] < 0.005
    assert_indices_match_sklearn(scores, rows, labels)


@pytest.mark.parametrize("estimator", [KMeans, BisectingKMeans, KMedoids])
def test_evaluate_sparse_features_unseen_in_fit_are_scored(estimator):
    def make_sparse_frame(*rows):
        return make_frame(features=[Vectors.sparse(100, row) for row in rows])

    model = estimator(k=2, distanceMeasure="euclidean").fit(make_sparse_frame({0: 1}, {1: 1}))
    df = make_sparse_frame({0: 1, 50: 5}, {0: 1, 51: 5}, {1: 1, 52: 5}, {1: 1, 53: 5})
    rows = [vector.toArray() for vector in df.features]
    labels = [0, 0, 1, 1]
    scores = evaluate(model, df)
    assert scores["silhouette"] == pytest.approx(metrics.silhouette_score(rows, labels))
    assert_indices_match_sklearn(scores, rows, labels)
    assert scores["cost"] == pytest.approx(model.computeCost(df))


def test_evaluate_hamming_distance_computes_indices_on_one_hot_features():
    codes = np.random.default_rng(0).integers(0, 4, (200, 3))
    categories = np.array(list("wxyz"))[codes]
    df = make_frame(**dict(zip("cab", categories.T, strict=True)))
    model = KMeans(k=3, featuresCols=df.columns, distanceMeasure="hamming").fit(df)
    one_hot = np.eye(4)[codes].reshape(200, -1)
    assert_indices_match_sklearn(evaluate(model, df), one_hot, get_column(model.transform(df)))


@pytest.mark.parametrize("row_count", [30_000, 200_000], ids=["within the sample", "beyond it"])
@pytest.mark.long
def test_silhouette_estimate_includes_tiny_cluster(row_count):
    rows = make_blobs(row_count, 3)
    rows[:2] = 1e6
    df = make_vector_frame(rows)
    choice = choose_k(KMeans(), df, [2, 3])
    assert choice.table[0]["silhouette"] == pytest.approx(1, abs=1e-3)
    assert evaluate(KMeans().fit(df), df)["silhouette"] == pytest.approx(1, abs=1e-3)
