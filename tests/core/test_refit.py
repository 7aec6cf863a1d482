"""Refitting from a previous model: warm starts, and outliers that must not decide the result."""

import numpy as np
import pytest

from sparkkm import BisectingKMeans, KMeans, KMedoids, choose_k
from tests.helpers import get_centers, get_column, make_blobs, make_frame, make_vector_frame

ESTIMATORS = [KMeans, BisectingKMeans, KMedoids]
TWO_GROUPS = [*np.linspace(0, 1, 100), *np.linspace(10, 11, 100)]


def make_customers(*extra_rows):
    """Return 1,500 rows in five overlapping, skewed segments, followed by `extra_rows`."""
    rng = np.random.default_rng(0)
    log_means = rng.normal(0, 0.4, (5, 3))[np.arange(1500) % 5]
    rows = np.exp(rng.normal(log_means, 0.2)) * [5e4, 40, 300]
    rows = np.concatenate([rows, np.reshape(extra_rows, (-1, 3))])
    return make_frame(income=rows[:, 0], recency=rows[:, 1], spend=rows[:, 2])


def make_customer_estimator(estimator=KMeans, scaling="standard"):
    return estimator(k=5, featuresCols=["income", "recency", "spend"], scaling=scaling)


def predict_labels(model, df):
    return np.array(get_column(model.transform(df)))


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_refit_equally_good_partitions_keeps_previous_one(estimator):
    """A spherical Gaussian can be divided at any angle for about the same cost."""
    rows = make_blobs(3000, 1)
    previous = estimator(k=3, distanceMeasure="euclidean").fit(make_vector_frame(rows[:1500]))
    df = make_vector_frame(rows[500:])
    model = estimator(k=3, distanceMeasure="euclidean", seed=9).refit(df, previous)
    assert model.clusterIds == [0, 1, 2]
    assert np.mean(predict_labels(model, df) == predict_labels(previous, df)) > 0.8


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_refit_clearly_better_search_replaces_previous_centers(estimator):
    previous = estimator(k=3).fit(make_vector_frame([0, 1, 150]))
    model = estimator(k=3).refit(make_vector_frame([0, 1, 100, 101, 200, 201]), previous)
    assert model.summary.clusterSizes == [2, 2, 2]


def test_refit_previous_tree_with_other_distance_reports_cost_in_new_distance():
    df = make_vector_frame([0, 4, 100, 104])
    previous = BisectingKMeans(k=2, distanceMeasure="manhattan").fit(df)
    assert BisectingKMeans(k=2).refit(df, previous).summary.trainingCost == 16


@pytest.mark.parametrize(
    ("estimator_class", "scaling", "outliers"),
    [
        (KMeans, "standard", [[666_666, 40, 300]]),
        (KMeans, "range", [[1e6, 40, 300]]),
        (KMeans, "standard", [[1e12, 40, 300], [2e6, 40, 300], [5e4, 40, 9e3], [5e4, -999, 300]]),
        (KMeans, "none", [[1e9, 40, 300]] * 5),
        (BisectingKMeans, "standard", [[1e9, 40, 300]]),
        (KMedoids, "standard", [[1e9, 40, 300]]),
    ],
)
def test_refit_few_outliers_keeps_previous_clusters(estimator_class, scaling, outliers):
    estimator = make_customer_estimator(estimator_class, scaling)
    previous = estimator.fit(make_customers())
    df = make_customers(*outliers)
    first_refit = estimator.refit(df, previous)
    second_refit = estimator.refit(df, first_refit)
    for model in (first_refit, second_refit):
        labels = predict_labels(model, df)
        assert model.clusterIds == previous.clusterIds
        assert np.mean(labels != predict_labels(previous, df)) < 0.05
        assert model.summary.clusterSizes == np.bincount(labels).tolist()
        assert model.summary.trainingCost == pytest.approx(model.computeCost(df))


def test_choose_k_with_previous_model_ignores_outlier():
    rows = make_blobs(600, 4)
    previous = KMeans(k=4).fit(make_vector_frame(rows))
    df = make_vector_frame([*rows, [1e6, 0]])
    choice = choose_k(KMeans(), df, range(2, 6), previous=previous)
    assert choice.k == choose_k(KMeans(), make_vector_frame(rows), range(2, 6)).k


def test_refit_new_distant_group_gets_a_cluster():
    previous = make_customer_estimator().fit(make_customers())
    new_group = np.random.default_rng(1).normal([6e5, 40, 300], [1e4, 5, 30], (30, 3))
    model = make_customer_estimator().refit(make_customers(*new_group), previous)
    assert model.clusterIds[-1] == 5
    assert model.summary.clusterSizes[-1] == 30


def test_refit_outlier_in_input_beyond_sample_moves_no_center(small_sample):
    previous = make_customer_estimator().fit(make_customers())
    model = make_customer_estimator().refit(make_customers([1e9, 40, 300]), previous)
    assert max(match.drift for match in model.alignment) < 0.1
    assert sum(model.summary.clusterSizes) == 1501


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_refit_input_beyond_sample_keeps_ids_and_fits_all_rows(small_sample, estimator):
    rows = make_blobs(12_000, 4)
    previous = estimator(k=4, distanceMeasure="euclidean").fit(make_vector_frame(rows[:6000]))
    shifted_rows = rows[3000:] + 0.5
    df = make_vector_frame(shifted_rows)
    model = estimator(k=4, distanceMeasure="euclidean", seed=1).refit(df, previous)
    labels = predict_labels(model, df)
    assert not model.summary.training.sample.is_complete
    assert np.mean(labels == predict_labels(previous, make_vector_frame(rows[3000:]))) > 0.999
    means = [shifted_rows[labels == cluster_id].mean(axis=0) for cluster_id in model.clusterIds]
    tolerance = 0.15 if estimator is KMedoids else 1e-3
    np.testing.assert_allclose(get_centers(model), means, atol=tolerance)


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_refit_same_rows_keeps_small_distant_cluster(estimator):
    df = make_vector_frame([*TWO_GROUPS, 1000, 1010])
    model = estimator(k=3).refit(df, estimator(k=3).fit(df))
    assert model.clusterIds == [0, 1, 2]
    assert model.summary.clusterSizes == [100, 100, 2]


def test_refit_outlier_opposite_to_shift_does_not_cancel_it():
    previous = KMeans().fit(make_vector_frame(TWO_GROUPS))
    rows = [*np.add(TWO_GROUPS[:100], 3), *TWO_GROUPS[100:], -300]
    model = KMeans().refit(make_vector_frame(rows), previous)
    assert get_centers(model).ravel() == pytest.approx([3.5, 10.5])


def test_refit_outlier_in_unscaled_column_passes_variance_check():
    estimator = KMeans(featuresCols=["x", "y"])
    previous = estimator.fit(make_frame(x=TWO_GROUPS, y=TWO_GROUPS))
    model = estimator.refit(make_frame(x=[*TWO_GROUPS, 1e6], y=[*TWO_GROUPS, 0]), previous)
    assert get_centers(model) == pytest.approx(get_centers(previous))


def test_refit_changed_scaling_ignores_outlier_in_scales():
    df = make_customers()
    previous = make_customer_estimator(scaling="range").fit(df)
    clean_model = make_customer_estimator().refit(df, previous)
    outlier_model = make_customer_estimator().refit(make_customers([1e9, 40, 300]), previous)
    assert np.mean(predict_labels(clean_model, df) != predict_labels(outlier_model, df)) < 0.05
