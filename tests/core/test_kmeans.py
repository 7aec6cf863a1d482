"""k-means: initialization, the search, weights, distance measures and sparse rows."""

import numpy as np
import pandas as pd
import pytest
from pyspark.ml.linalg import Vectors
from sklearn.cluster import KMeans as ScikitKMeans

from sparkkm import FewerClustersWarning, InputError, KMeans
from tests.helpers import (
    compute_distances,
    compute_inertia,
    get_centers,
    get_column,
    load_four_groups,
    load_sixteen_points,
    make_blobs,
    make_frame,
    make_vector_frame,
)

INIT_MODES = ["auto", "k-means||", "k-means++", "random", "bounding-box", "bisecting"]


def compute_training_cost(df, **params):
    """Fit KMeans with `params` to `df`, and return its cost."""
    return KMeans(**params).fit(df).summary.trainingCost


@pytest.mark.parametrize("seed", range(5))
def test_fit_any_seed_reaches_known_optimum(seed):
    summary = KMeans(k=4, seed=seed).fit(make_vector_frame(load_four_groups())).summary
    assert summary.clusterSizes == [20] * 4
    assert summary.trainingCost == pytest.approx(149.9543, abs=1e-4)


def test_fit_sixteen_points_matches_r():
    model = KMeans(k=3).fit(make_vector_frame(load_sixteen_points()))
    assert model.summary.clusterSizes == [8, 5, 3]
    expected_centers = [[21.875, 26], [15.6, 16.8], [32.333, 31.667]]
    np.testing.assert_allclose(get_centers(model), expected_centers, atol=1e-3)
    assert model.summary.trainingCost == pytest.approx(120.2083, abs=1e-4)


@pytest.mark.parametrize("init_mode", INIT_MODES)
def test_init_mode_one_frequent_row_gives_rare_rows_centers(init_mode):
    df = make_vector_frame([0] * 97 + [10, 20, 30])
    costs = [compute_training_cost(df, k=4, initMode=init_mode, seed=seed) for seed in (1, 2)]
    assert costs == [0, 0]


@pytest.mark.parametrize("init_mode", INIT_MODES)
@pytest.mark.parametrize("refine", [True, False])
def test_init_mode_zero_tolerances_converges_to_lloyd_fixed_point(init_mode, refine):
    rows = make_blobs(500, 5)
    estimator = KMeans(k=5, initMode=init_mode, refine=refine, tol=0, costTol=0, maxIter=200)
    model = estimator.fit(make_vector_frame(rows))
    labels = compute_distances(rows, get_centers(model), "euclidean").argmin(axis=1)
    means = [rows[labels == cluster].mean(axis=0) for cluster in range(5)]
    np.testing.assert_allclose(get_centers(model), means)
    assert model.summary.converged


@pytest.mark.parametrize("merge_rule", ["least-cost", "nearest"])
def test_split_merge_from_local_minimum_reaches_optimum(merge_rule):
    df = make_vector_frame([0, 1, 100, 101, 200, 201])
    local_minimum = [[0], [1], [150]]
    assert compute_training_cost(df, initialCenters=local_minimum) == 10_001
    cost = compute_training_cost(
        df, initialCenters=local_minimum, refine=True, mergeRule=merge_rule
    )
    assert cost == 1.5


def test_split_merge_grid_of_blobs_finds_every_blob():
    grid = 12.0 * np.indices((7, 7)).reshape(2, -1).T
    rows = np.random.default_rng(0).normal(np.repeat(grid, 40, axis=0))
    assert KMeans(k=49, seed=5).fit(make_vector_frame(rows)).summary.clusterSizes == [40] * 49


def test_restarts_random_initialization_lowers_cost():
    df = make_vector_frame(make_blobs(600, 12))
    params = {"k": 12, "initMode": "random", "refine": False}
    single_cost = compute_training_cost(df, restarts=1, **params)
    assert compute_training_cost(df, restarts=12, **params) < single_cost


@pytest.mark.parametrize("shape", [(59, 2), (59, 3), (89, 3)])
@pytest.mark.long
def test_multistart_tiny_input_cost_is_near_best_for_every_seed(shape):
    rows = np.random.default_rng(1).lognormal(0, 0.5, shape)
    costs = [compute_training_cost(make_vector_frame(rows), k=10, seed=seed) for seed in range(4)]
    scikit_cost = ScikitKMeans(10, n_init=200, random_state=0).fit(rows).inertia_
    assert max(costs) < 1.003 * min(*costs, scikit_cost)


def test_fit_fewer_distinct_rows_than_k_warns_and_returns_those_rows():
    with pytest.warns(FewerClustersWarning, match="only 2 distinct rows"):
        model = KMeans(k=3).fit(make_vector_frame([1, 1, 1, 5, 5]))
    assert get_centers(model).tolist() == [[1], [5]]


def test_fit_tied_distances_labels_do_not_depend_on_row_order():
    df = make_vector_frame(np.indices((6, 6)).reshape(2, -1).T)
    forward = KMeans(k=5, seed=7).fit(df)
    backward = KMeans(k=5, seed=7).fit(df[::-1])
    assert get_column(forward.transform(df)) == get_column(backward.transform(df))


@pytest.mark.parametrize(("offset", "dtype"), [(1_700_000_000, "float64"), (100_000, "float32")])
def test_fit_large_offset_keeps_precision(offset, dtype):
    df = make_vector_frame(offset + np.array([0, 1, 10, 11]), dtype=dtype)
    model = KMeans(k=2, distanceCol="distance").fit(df)
    assert model.summary.trainingCost == 1
    assert get_column(model.transform(df), "distance") == [0.5] * 4


def test_fit_large_offset_in_sparse_rows_keeps_precision():
    vectors = [Vectors.sparse(100, {3: 1, 50: 1.7e9 + step}) for step in (0, 1, 10, 11)]
    df = make_frame(features=vectors)
    model = KMeans(distanceCol="distance").fit(df)
    assert get_column(model.transform(df), "distance") == [0.5] * 4
    assert KMeans().refit(df, model).summary.trainingCost == 1


def test_weights_zero_weight_row_is_labeled_but_moves_no_center():
    df = make_vector_frame([0, 2, 20, 22, 9000], w=[1, 1, 1, 1, 0])
    model = KMeans(k=2, weightCol="w").fit(df)
    assert get_centers(model).tolist() == [[21], [1]]
    assert model.summary.trainingCost == 4
    assert model.summary.clusterSizes == [3, 2]
    assert get_column(model.transform(df)) == [1, 1, 0, 0, 0]


@pytest.mark.parametrize("scaling", ["none", "standard", "range"])
def test_weights_integers_equal_repeated_rows(scaling):
    rows = make_blobs(80, 6, spread=3)
    weights = np.random.default_rng(1).integers(0, 6, 80)
    weighted = KMeans(k=4, weightCol="w", scaling=scaling).fit(make_vector_frame(rows, w=weights))
    repeated = KMeans(k=4, scaling=scaling).fit(make_vector_frame(np.repeat(rows, weights, axis=0)))
    np.testing.assert_allclose(
        sorted(get_centers(weighted).tolist()), sorted(get_centers(repeated).tolist())
    )
    assert weighted.summary.trainingCost == pytest.approx(repeated.summary.trainingCost)


def test_weights_few_values_with_many_weights_each_value_gets_center(small_sample):
    rows = np.r_[np.arange(9000) % 2, 50]
    weights = np.r_[np.random.default_rng(0).random(9000) + 1, 1e-6]
    model = KMeans(k=3, weightCol="w").fit(make_vector_frame(rows, w=weights))
    assert get_centers(model).tolist() == [[0], [1], [50]]


def test_cosine_rows_of_unequal_norm_center_is_mean_direction():
    model = KMeans(k=1, distanceMeasure="cosine").fit(make_vector_frame([[100, 0], [0, 1]]))
    np.testing.assert_allclose(get_centers(model), [[0.5**0.5] * 2])
    assert model.summary.trainingCost == pytest.approx(2 - 2**0.5)


def test_haversine_rows_across_antimeridian_center_lies_on_it():
    df = make_vector_frame([[0, 179.5], [0, -179.5]])
    model = KMeans(k=1, distanceMeasure="haversine", distanceCol="km").fit(df)
    np.testing.assert_allclose(np.abs(get_centers(model)), [[0, 180]], atol=1e-9)
    assert get_column(model.transform(df), "km") == pytest.approx([55.6, 55.6], abs=0.01)


@pytest.mark.parametrize(("row_count", "tolerance"), [(301, 0.004), (20_000, 0.25 / 300**0.5)])
def test_manhattan_skewed_rows_centers_are_medians(small_sample, row_count, tolerance):
    offsets = 50 * (np.arange(row_count) % 2)[:, None]
    rows = np.random.default_rng(0).exponential(size=(row_count, 3)) + offsets
    model = KMeans(k=2, distanceMeasure="manhattan").fit(make_vector_frame(rows))
    distances = compute_distances(rows, get_centers(model), "manhattan")
    assert model.summary.trainingCost == pytest.approx(distances.min(axis=1).sum())
    for cluster, center in enumerate(get_centers(model)):
        fractions_below = (rows[distances.argmin(axis=1) == cluster] <= center).mean(axis=0)
        np.testing.assert_allclose(fractions_below, 0.5, atol=tolerance)


@pytest.mark.parametrize("row_count", [300, 8000])
def test_hamming_noisy_rows_centers_are_modes(small_sample, row_count):
    rng = np.random.default_rng(0)
    modes = rng.integers(50, size=(3, 10))
    is_noise = rng.random((row_count, 10)) < 0.3
    noise = rng.integers(50, size=(row_count, 10))
    rows = np.where(is_noise, noise, modes[np.arange(row_count) % 3])
    model = KMeans(k=3, distanceMeasure="hamming").fit(make_vector_frame(rows))
    assert sorted(get_centers(model).tolist()) == sorted(modes.tolist())
    assert model.summary.trainingCost == compute_distances(rows, modes, "hamming").min(axis=1).sum()


@pytest.mark.long
def test_resampling_twenty_far_rows_in_two_million_form_a_cluster():
    inliers = make_blobs(2_000_000, 8, spread=30, seed=1)
    rows = np.concatenate([inliers, 5000 + make_blobs(20, 1)])
    model = KMeans(k=9, seed=2).fit(make_vector_frame(rows))
    assert model.summary.clusterSizes[-1] == 20
    assert model.summary.trainingCost == pytest.approx(compute_inertia(rows, get_centers(model)))
    assert model.summary.trainingCost < 2.01 * len(rows)


def test_fit_sparse_rows_with_million_features_gives_exact_model():
    size = 2**20
    entries = [{0: 1}, {0: 3}, {size - 1: 10}, {size - 1: 12}]
    df = make_frame(features=[Vectors.sparse(size, entry) for entry in entries])
    model = KMeans(k=2, distanceCol="distance").fit(pd.concat([df] * 2500))
    assert model.summary.trainingCost == 10_000
    assert get_centers(model)[:, [0, -1]].tolist() == [[0, 11], [2, 0]]
    unseen = make_frame(features=[Vectors.sparse(size, {0: 5, 77: 4})])
    assert model.transform(unseen).iloc[0, 1:].tolist() == [1, 5]


@pytest.mark.parametrize("distance", ["euclidean", "cosine", "manhattan"])
def test_fit_mixed_sparse_and_dense_vectors_equals_dense_fit(small_sample, distance):
    rng = np.random.default_rng(0)
    rows = rng.random((1500, 90))
    rows *= rng.random((1500, 90)) < 0.4
    rows *= np.arange(90) // 30 == np.arange(1500)[:, None] % 3
    vectors = [Vectors.dense(row) for row in rows[:750]]
    vectors += [Vectors.sparse(90, np.flatnonzero(row), row[row > 0]) for row in rows[750:]]
    df = make_frame(features=vectors)
    estimator = KMeans(k=3, distanceMeasure=distance)
    mixed = estimator.fit(df)
    dense = estimator.fit(make_vector_frame(rows))
    np.testing.assert_allclose(get_centers(mixed), get_centers(dense), atol=1e-12)
    assert get_column(mixed.transform(df)) == [dense.predict(vector) for vector in vectors]


def test_fit_beyond_size_limits_raises_input_error():
    with pytest.raises(InputError, match="k must be at most 100,000"):
        KMeans(k=10**6).fit(make_vector_frame([1]))
    with pytest.raises(InputError, match="k x features is 90,000 x 1,200"):
        KMeans(k=90_000).fit(make_vector_frame(np.eye(1200)[:3]))
    high_dimensional = make_frame(features=[Vectors.sparse(2**20, {1: 1})])
    with pytest.raises(InputError, match="limit for dense rows"):
        KMeans(distanceMeasure="manhattan").fit(high_dimensional)
