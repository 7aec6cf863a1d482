"""Trimmed k-means and k-medoids."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

import sparkkm
from sparkkm import InputError, KMeans, KMedoids, choose_k, evaluate
from sparkkm.core.trimming.tuning import TrimmingTuning
from tests.helpers import get_centers, make_blobs, make_vector_frame

GRID_CENTERS = 12.0 * np.array(list(itertools.product(range(3), range(2))))


def make_noisy_frame(inlier_count, is_noise_dense=False, seed=0):
    """Return rows around GRID_CENTERS, followed by 5% scattered or 4% dense, distant noise."""
    rng = np.random.default_rng(seed)
    if is_noise_dense:
        noise = rng.normal(500, 1, (inlier_count // 25, 2))
    else:
        noise = rng.uniform(-900, 900, (inlier_count // 20, 2))
    inliers = rng.normal(GRID_CENTERS[np.arange(inlier_count) % 6])
    return make_vector_frame(np.concatenate([inliers, noise]))


@pytest.mark.parametrize("is_noise_dense", [False, True], ids=["scattered", "dense"])
@pytest.mark.parametrize("inlier_count", [300, 3000])
@pytest.mark.parametrize("estimator", [KMeans, KMedoids])
def test_trim_distant_noise_gets_no_center(small_sample, estimator, inlier_count, is_noise_dense):
    df = make_noisy_frame(inlier_count, is_noise_dense)
    model = estimator(k=6, trim=0.05, outlierCol="outlier").fit(df)
    assert cdist(GRID_CENTERS, get_centers(model)).min(axis=1).max() < 0.8
    assert model.transform(df)["outlier"][inlier_count:].mean() > 0.95


@pytest.mark.parametrize("max_near_threshold_entries", [16, 2**17])
@pytest.mark.parametrize("has_ties", [False, True], ids=["weighted", "tied"])
def test_trim_weighted_rows_excludes_exactly_the_farthest_fraction(
    small_sample, set_tuning, tmp_path, has_ties, max_near_threshold_entries
):
    set_tuning(TrimmingTuning(max_near_threshold_entries=max_near_threshold_entries))
    rng = np.random.default_rng(0)
    rows = np.rint(make_blobs(4000, 3)) if has_ties else make_blobs(4000, 3)
    weights = rng.integers(0, 400, 4000) // 4 * rng.integers(2, size=4000)
    df = make_vector_frame(rows, weight=weights)
    params = {"trim": 0.1, "weightCol": "weight", "distanceMeasure": "manhattan"}
    trained_model = KMeans(k=3, outlierCol="outlier", **params).fit(df)
    trained_model.save(tmp_path)
    summary = trained_model.summary
    model = sparkkm.load(tmp_path)
    predictions = model.transform(df)
    is_outlier = predictions["outlier"].to_numpy(bool)
    distances = cdist(rows, get_centers(model), "cityblock").min(axis=1)
    max_kept_distance = distances[~is_outlier].max()
    assert distances[is_outlier].min() > max_kept_distance
    outlier_weight = weights[is_outlier].sum()
    assert outlier_weight <= 0.1 * weights.sum() < weights[distances >= max_kept_distance].sum()
    assert summary.outlierRows == is_outlier.sum()
    assert summary.outlierWeight == outlier_weight
    assert summary.trainingCost == pytest.approx(distances[~is_outlier] @ weights[~is_outlier])
    assert model.computeCost(df) == pytest.approx(summary.trainingCost)
    assert summary.clusterSizes == np.bincount(predictions["prediction"]).tolist()


def test_trim_rows_on_a_line_reaches_optimal_cost():
    rows = np.array([-40, 0, 1, 2, 4, 20, 21, 23, 24, 90.0])
    model = KMeans(k=2, trim=0.2).fit(make_vector_frame(rows))
    assert sorted(get_centers(model).ravel()) == [1.75, 22]
    assert model.summary.trainingCost == pytest.approx(4 * (rows[1:5].var() + rows[5:9].var()))


@pytest.mark.parametrize(("repeat_count", "seed"), [(1, 0), (200, 0), (200, 1), (200, 2)])
def test_trim_three_isolated_rows_finds_both_groups(small_sample, repeat_count, seed):
    values = [-29, -1.5, -1, -0.5, 0.5, 1, 1.5, 6, 7, 8, 9, 10, 24, 27]
    noise = np.random.default_rng(0).normal(0, 1e-6, len(values) * repeat_count)
    df = make_vector_frame(np.repeat(values, repeat_count) + noise)
    model = KMeans(k=2, trim=3 / 14, seed=seed).fit(df)
    assert sorted(get_centers(model).ravel()) == pytest.approx([0, 8], abs=0.05)
    assert model.summary.trainingCost == pytest.approx(17 * repeat_count, rel=1e-3)


def make_contaminated_rows(seed):
    """Return 11 rows with 1 or 2 features, k, and how many of the rows are scattered widely."""
    rng = np.random.default_rng(seed)
    k = rng.integers(2, 4)
    outlier_count = rng.integers(1, 4)
    feature_count = rng.integers(1, 3)
    means = rng.normal(0, 6, (k, feature_count))
    inliers = rng.normal(means[np.arange(11 - outlier_count) % k])
    outliers = rng.uniform(-30, 30, (outlier_count, feature_count))
    return np.concatenate([inliers, outliers]), int(k), int(outlier_count)


def compute_optimal_trimmed_cost(rows, k, outlier_count, estimator):
    """Try every choice of k disjoint subsets of `rows`, by dynamic programming over bit masks."""
    masks = np.arange(2 ** len(rows))
    members = masks[:, None] >> np.arange(len(rows)) & 1
    sizes = members.sum(axis=1)
    if estimator is KMeans:
        pair_sums = (members @ cdist(rows, rows, "sqeuclidean") * members).sum(axis=1)
        subset_costs = pair_sums / np.maximum(2 * sizes, 1)
    else:
        subset_costs = (members @ cdist(rows, rows, "cityblock")).min(axis=1)
    best = subset_costs
    for _ in range(k - 1):
        is_subset = masks[:, None] & masks == masks
        best = np.where(is_subset, subset_costs + best[masks[:, None] ^ masks], np.inf).min(axis=1)
    return best[sizes == len(rows) - outlier_count].min()


@pytest.mark.parametrize("estimator", [KMeans, KMedoids])
@given(seed=st.integers(0, 2**32 - 1))
def test_trim_small_table_matches_brute_force(estimator, seed):
    rows, k, outlier_count = make_contaminated_rows(seed)
    model = estimator(k=k, trim=outlier_count / len(rows), seed=seed).fit(make_vector_frame(rows))
    expected = compute_optimal_trimmed_cost(rows, k, outlier_count, estimator)
    assert model.summary.trainingCost == pytest.approx(expected)


def test_trim_in_choose_k_evaluate_and_refit_ignores_outliers():
    df = make_noisy_frame(300)
    estimator = KMeans(trim=0.05)
    choice = choose_k(estimator, df, range(4, 9))
    assert choice.k == 6
    assert choice.notes == []
    assert evaluate(choice.model, df)["silhouette"] > 0.8
    refitted = estimator.setK(6).refit(make_noisy_frame(300, seed=1), choice.model)
    assert max(match.drift for match in refitted.alignment) < 0.1


def test_trim_with_constraints_raises_input_error():
    with pytest.raises(InputError, match="one or the other"):
        KMeans(trim=0.1, balanced=True).fit(make_vector_frame([1, 2, 3]))


@pytest.mark.parametrize(
    ("estimator", "params"),
    [(KMeans, {"refine": False}), (KMedoids, {"method": "alternate"})],
    ids=["means", "medoids"],
)
def test_trim_with_restarts_keeps_cheapest_independent_fit(estimator, params):
    df = make_vector_frame(make_blobs(600, 1, features=6))
    params = params | {"k": 30, "trim": 0.05, "initMode": "random", "maxIter": 1}
    costs = [estimator(restarts=n, **params).fit(df).summary.trainingCost for n in (1, 3, 6)]
    assert costs == sorted(costs, reverse=True)
    assert costs[-1] < costs[0]
