"""Seeded property tests of the distance measures, against brute force."""

import pickle
import tracemalloc

import numpy as np
import pytest
from scipy import sparse
from scipy.spatial.distance import cdist

from sparkkm.core.assigners import NearestCenterAssigner
from sparkkm.core.distances.measures import EUCLIDEAN, PenalizedMeasure
from sparkkm.core.distances.registry import BUILT_IN_MEASURES
from sparkkm.core.kernels.block import Block
from sparkkm.core.kernels.hashing import hash_rows
from sparkkm.core.kernels.nearest_two import find_nearest_two_by_products, is_kd_tree_faster
from sparkkm.core.kernels.pairwise import ReferencePoints
from sparkkm.core.kernels.threads import limit_threads
from sparkkm.core.kmedoids.fasterpam import FasterPam, PerturbationTuning
from sparkkm.core.kmedoids.swap_deltas import (
    accumulate_swap_sums,
    compute_swap_deltas,
    create_swap_sums,
)
from tests.helpers import compute_distances

each_seed = pytest.mark.parametrize("seed", range(8))
# Gower's distance needs fitted feature weights, and has its own tests.
each_measure = pytest.mark.parametrize("name", sorted(BUILT_IN_MEASURES.keys() - {"gower"}))


def make_random_rows(rng, measure_name, row_count, feature_count):
    if measure_name == "haversine":
        return rng.uniform((-90, -180), (90, 180), (row_count, 2))
    if measure_name == "hamming":
        return rng.integers(3, size=(row_count, feature_count)) * 1.0
    return rng.normal(size=(row_count, feature_count))


@each_measure
def test_measure_after_pickling_equals_only_itself(name):
    unpickled = pickle.loads(pickle.dumps(BUILT_IN_MEASURES[name]))
    assert [key for key, measure in BUILT_IN_MEASURES.items() if measure == unpickled] == [name]


def test_penalized_measure_beyond_threshold_adds_penalty():
    measure = PenalizedMeasure(EUCLIDEAN, outlier_threshold=2.0)
    assert measure.to_distances(np.array([4.0, 9.0])).tolist() == [2, 3 + 2 * 2**20]
    assert measure.to_metric_distances(np.array([9.0])).tolist() == [3]
    assert measure != EUCLIDEAN


@each_seed
@each_measure
def test_find_nearest_two_on_random_rows_matches_brute_force(name, seed):
    rng = np.random.default_rng(seed)
    measure = BUILT_IN_MEASURES[name]
    feature_count = rng.integers(2, 40)
    k = rng.integers(2, 60)
    rows = make_random_rows(rng, name, 700, feature_count)
    points = make_random_rows(rng, name, k, feature_count)
    references = ReferencePoints(measure.embed_rows(points))
    nearest = measure.find_nearest_two(measure.embed_rows(rows), references)
    expected = compute_distances(rows, points, name)
    actual = measure.to_distances(
        np.column_stack([nearest.reduced_distances, nearest.second_reduced_distances])
    )
    np.testing.assert_allclose(actual, np.sort(expected)[:, :2], rtol=1e-8, atol=1e-12)
    np.testing.assert_allclose(
        expected[np.arange(700), nearest.labels], actual[:, 0], rtol=1e-8, atol=1e-12
    )


@pytest.mark.parametrize(("offset", "scale"), [(1.7e9, 1), (0, 1e-60), (0, 1e60), (1e12, 1e-2)])
def test_find_nearest_two_beyond_float32_precision_is_exact(offset, scale):
    rng = np.random.default_rng(0)
    rows = offset * rng.integers(2, size=(3000, 1)) + scale * rng.normal(size=(3000, 5))
    rows[-1] = 1e99
    nearest = EUCLIDEAN.find_nearest_two(rows, ReferencePoints(rows[:40]))
    expected = np.sort(cdist(rows, rows[:40], "sqeuclidean"))
    np.testing.assert_allclose(nearest.reduced_distances, expected[:, 0], rtol=1e-12)
    np.testing.assert_allclose(nearest.second_reduced_distances, expected[:, 1], rtol=1e-12)


@each_seed
@pytest.mark.parametrize("name", ["euclidean", "manhattan", "hamming"])
def test_find_nearest_two_with_renumbered_points_breaks_ties_alike(name, seed):
    rng = np.random.default_rng(seed)
    measure = BUILT_IN_MEASURES[name]
    rows = rng.integers(7, size=(500, 2)) * 1.0
    points = np.unique(rows[:12], axis=0)
    shuffled = rng.permutation(points)
    labels = measure.find_nearest_two(rows, ReferencePoints(points)).labels
    shuffled_labels = measure.find_nearest_two(rows, ReferencePoints(shuffled)).labels
    np.testing.assert_array_equal(points[labels], shuffled[shuffled_labels])


def test_find_nearest_two_with_20000_points_allocates_under_40_megabytes():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(10_000, 8))
    references = ReferencePoints(rng.normal(size=(20_000, 8)))
    EUCLIDEAN.find_nearest_two(rows[:5], references)
    tracemalloc.start()
    labels = EUCLIDEAN.find_nearest_two(rows, references).labels
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 40e6
    np.testing.assert_array_equal(labels[:100], cdist(rows[:100], references.points).argmin(axis=1))


def test_find_nearest_two_with_three_threads_matches_one_thread():
    rows = np.random.default_rng(0).normal(size=(30_000, 10))
    expected = EUCLIDEAN.find_nearest_two(rows, ReferencePoints(rows[:50]))
    with limit_threads(3):
        actual = EUCLIDEAN.find_nearest_two(rows, ReferencePoints(rows[:50]))
    np.testing.assert_array_equal(actual, expected)


@each_seed
def test_euclidean_measure_on_sparse_rows_matches_dense_rows(seed):
    rng = np.random.default_rng(seed)
    rows = rng.normal(size=(200, 30)) * (rng.random((200, 30)) < 0.2)
    sparse_rows = sparse.csr_array(rows)
    references = ReferencePoints(rng.normal(size=(7, 30)))
    np.testing.assert_array_equal(hash_rows(sparse_rows), hash_rows(rows))
    expected = EUCLIDEAN.find_nearest_two(rows, references)
    np.testing.assert_allclose(EUCLIDEAN.find_nearest_two(sparse_rows, references), expected)
    paired = EUCLIDEAN.compute_paired_reduced_distances(sparse_rows, references, expected.labels)
    np.testing.assert_allclose(paired, expected.reduced_distances)


@pytest.mark.parametrize("has_ties", [False, True])
def test_find_nearest_two_by_kd_tree_matches_matrix_product(has_ties):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(500, 2))
    points = rng.normal(size=(2000, 2))
    if has_ties:  # a grid, which also repeats points
        rows = rows.round(1)
        points = (2 * points).round(1)
    references = ReferencePoints(points)
    assert is_kd_tree_faster(*points.shape)
    np.testing.assert_array_equal(
        EUCLIDEAN.find_nearest_two(rows, references), find_nearest_two_by_products(rows, references)
    )


@pytest.mark.parametrize("index_count", [1, 2, 7, 8])
def test_find_nearest_two_with_point_indices_ignores_other_points(index_count):
    rng = np.random.default_rng(index_count)
    rows = rng.integers(5, size=(300, 3)) / 2
    points = rng.integers(5, size=(40, 3)) / 2
    point_indices = np.sort(rng.choice(40, index_count, replace=False))
    labels = find_nearest_two_by_products(rows, ReferencePoints(points), point_indices).labels
    matrix = cdist(rows, points, "sqeuclidean")
    assert set(labels) <= set(point_indices)
    expected = matrix[:, point_indices].min(axis=1)
    np.testing.assert_array_equal(matrix[np.arange(300), labels], expected)


@pytest.mark.parametrize("row_count", [1, 2, 301])
@pytest.mark.parametrize(
    ("feature_count", "k"), [(259, 1), (259, 7), (300, 16), (300, 17), (9, 7), (3, 7)]
)
def test_find_nearest_n_with_each_product_function_matches_brute_force(feature_count, k, row_count):
    rng = np.random.default_rng(k)
    rows = rng.normal(size=(row_count, feature_count))
    references = ReferencePoints(rng.normal(size=(k, feature_count)))
    expected = cdist(rows, references.points).argsort(axis=1)[:, :3]
    nearest = EUCLIDEAN.find_nearest_n(rows, references, min(k, 3))
    np.testing.assert_array_equal(nearest.labels, expected)
    np.testing.assert_array_equal(EUCLIDEAN.find_nearest_labels(rows, references), expected[:, 0])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("feature_count", [3, 9, 70])
def test_find_nearest_with_ties_and_far_rows_equals_nearest_of_two(feature_count, dtype):
    rng = np.random.default_rng(feature_count)
    points = rng.integers(4, size=(30, feature_count)).astype(float)
    midpoints = (points[:15] + points[15:]) / 2
    scattered_rows = rng.normal(1.5, 1, (300, feature_count))
    rows = np.concatenate([points, midpoints, scattered_rows, 1e25 * scattered_rows[:5]])
    rows = rows.astype(dtype)
    references = ReferencePoints(points)
    labels, distances = EUCLIDEAN.find_nearest(rows, references)
    np.testing.assert_allclose(
        distances, cdist(rows, points, "sqeuclidean").min(axis=1), rtol=1e-12
    )
    expected = EUCLIDEAN.find_nearest_two(rows, references)
    np.testing.assert_array_equal(labels, expected.labels)
    np.testing.assert_array_equal(distances, expected.reduced_distances)


@pytest.mark.parametrize("feature_count", [3, 17, 100, 385])
def test_find_nearest_two_on_float32_rows_matches_float64_rows(feature_count):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(200, feature_count)).astype(np.float32)
    references = ReferencePoints(rng.normal(size=(9, feature_count)))
    actual = find_nearest_two_by_products(rows, references)
    expected = find_nearest_two_by_products(rows.astype(float), references)
    np.testing.assert_allclose(actual, expected, rtol=1e-14)
    np.testing.assert_array_equal(actual.labels, cdist(rows, references.points).argmin(axis=1))
    np.testing.assert_array_equal(hash_rows(rows), hash_rows(rows.astype(float)))


@each_seed
@pytest.mark.parametrize("name", ["manhattan", "hamming", "euclidean"])
def test_compute_centers_on_weighted_rows_minimizes_cost(name, seed):
    rng = np.random.default_rng(seed)
    rows = rng.integers(9, size=(60, 1)) * 1.0
    weights = rng.random(60)
    labels = np.arange(60) % 3
    block = Block.from_values(rows, weights)
    centers = BUILT_IN_MEASURES[name].compute_centers(block, labels, np.zeros((3, 1)))
    exponent = 2 if name == "euclidean" else 1
    for cluster in range(3):
        is_member = labels == cluster
        candidates = np.concatenate([centers[[cluster]], np.arange(0, 9, 0.25)[:, None]])
        distances = compute_distances(rows[is_member], candidates, name)
        costs = weights[is_member] @ distances**exponent
        assert costs[0] <= costs.min() + 1e-9


@each_seed
@each_measure
def test_compute_swap_deltas_over_two_blocks_matches_brute_force(name, seed):
    rng = np.random.default_rng(seed)
    measure = BUILT_IN_MEASURES[name]
    k = seed % 4 + 1
    rows = make_random_rows(rng, name, 50, 5)
    weights = rng.random(50)
    distances = compute_distances(rows, rows, name)
    embedded = measure.embed_rows(rows)
    assigner = NearestCenterAssigner(measure, embedded[:k])
    candidates = ReferencePoints(embedded[10:30])
    sums = create_swap_sums(assigner, candidates)
    for chunk in (slice(0, 17), slice(17, 50)):
        block = Block.from_values(embedded[chunk], weights[chunk])
        accumulate_swap_sums(sums, block, assigner, candidates)

    def compute_delta(medoid_index, candidate):
        medoids = [*range(medoid_index), candidate, *range(medoid_index + 1, k)]
        return weights @ distances[:, medoids].min(axis=1) - weights @ distances[:, :k].min(axis=1)

    expected = [[compute_delta(index, row) for row in range(10, 30)] for index in range(k)]
    np.testing.assert_allclose(compute_swap_deltas(sums), expected, rtol=1e-7, atol=1e-6)


@each_seed
def test_fasterpam_with_fixed_medoid_keeps_it_and_reaches_local_optimum(seed):
    rng = np.random.default_rng(seed)
    k = seed + 2
    rows = rng.normal(size=(60, 2))
    weights = rng.random(60)
    distances = cdist(rows, rows).astype(np.float32)
    search = FasterPam(distances, weights, np.arange(k), fixed_count=1)
    search.run_iterated_search(rng, 1e7, max_no_improvement=20, tuning=PerturbationTuning())
    medoids = search.medoids.tolist()
    assert medoids[0] == 0
    assert search.cost == pytest.approx(weights @ distances[medoids].min(axis=0))
    swap_costs = [
        weights @ distances[[*medoids[:index], row, *medoids[index + 1 :]]].min(axis=0)
        for index in range(1, k)
        for row in range(60)
    ]
    assert min(swap_costs) >= search.cost * (1 - 1e-7)
