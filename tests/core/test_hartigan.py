"""The three descents of the k-means search against brute force, and the search around them."""

import numpy as np
import pytest
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.cluster import KMeans as ScikitKMeans
from sklearn.datasets import load_digits
from sklearn.preprocessing import normalize

from sparkkm import KMeans
from sparkkm.core.distances.measures import EUCLIDEAN
from sparkkm.core.fit_context import LocalDataset
from sparkkm.core.kernels.block import Block
from sparkkm.core.kernels.threads import limit_threads
from sparkkm.core.kmeans.hartigan.descent import DescentLimits
from sparkkm.core.kmeans.hartigan.relocation import Relocator
from sparkkm.core.kmeans.hartigan.search import HartiganSearch, HartiganTuning
from sparkkm.core.kmeans.hartigan.shortlists import ShortlistDescent
from sparkkm.core.kmeans.hartigan.sparse import SparseDescent
from sparkkm.core.kmeans.hartigan.tiles import TiledDescent
from sparkkm.core.kmeans.search_plan import SearchPlan
from sparkkm.core.tuning import Tuning
from tests.helpers import compute_inertia, get_centers, make_blobs, make_vector_frame

DESCENT_TYPES = [TiledDescent, ShortlistDescent, SparseDescent]
ALWAYS_SHORTLISTS = HartiganTuning(min_shortlist_operations=0)


def create_descent(descent_type, rows, weights, is_spherical=False):
    values = sparse.csr_array(rows) if descent_type is SparseDescent else rows
    max_k = [len(rows)] if descent_type is ShortlistDescent else []
    return descent_type(Block.from_values(values, weights), float(is_spherical), *max_k)


def compute_partition_cost(descent, labels):
    """Return the weighted squared distances to each cluster's mean, or to its direction."""
    rows = descent.rows.values
    rows = rows.toarray() if sparse.issparse(rows) else rows
    cost = 0.0
    for label in np.unique(labels):
        members = rows[labels == label]
        weights = descent.rows.weights[labels == label]
        center = np.average(members, axis=0, weights=weights)
        center /= np.linalg.norm(center) if descent.curvature else 1
        cost += weights @ ((members - center) ** 2).sum(axis=1)
    return cost


def run_search(rows, k, tuning):
    dataset = LocalDataset(Block.from_values(rows), EUCLIDEAN, Tuning((tuning,)))
    plan = SearchPlan(dataset, k, 0, "least-cost", np.inf, 1e-3, 1, 1e-3, 1)
    return HartiganSearch(plan).refine_centers(rows[:1])


@pytest.mark.parametrize("descent_type", DESCENT_TYPES)
@pytest.mark.parametrize("is_spherical", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_descent_converged_solution_has_exact_cost_and_no_better_single_move(
    descent_type, is_spherical, seed
):
    rng = np.random.default_rng(seed)
    rows = rng.exponential(size=(70, 6)) * (rng.random((70, 6)) < 0.5) + [0.1, 0, 0, 0, 0, 0]
    rows = normalize(rows) if is_spherical else rows
    descent = create_descent(descent_type, rows, rng.uniform(0.5, 2, 70), is_spherical)
    solution = descent.create_solution(np.arange(70) % 3, 3)
    descent.improve_solution(solution, np.ones(3, bool), DescentLimits(100, 0.0))

    cost = compute_partition_cost(descent, solution.labels)
    assert descent.restore_costs(solution.cost) == pytest.approx(cost, rel=1e-5)
    for row in range(70):
        for label in range(3):
            moved = np.where(np.arange(70) == row, label, solution.labels)
            # On a sphere, a row's best other cluster is chosen by a linear approximation.
            assert compute_partition_cost(descent, moved) > cost * (1 - 1e-3 * is_spherical - 1e-6)


@pytest.mark.parametrize("descent_type", DESCENT_TYPES)
@pytest.mark.parametrize("is_spherical", [False, True])
@pytest.mark.parametrize("k", [2, 9])
def test_trials_in_sequence_keep_exact_costs_and_means(descent_type, is_spherical, k):
    rng = np.random.default_rng(k)
    rows = rng.exponential(size=(300, 11)) * (rng.random((300, 11)) < 0.5) + np.eye(11)[0]
    rows = normalize(rows) if is_spherical else rows
    descent = create_descent(descent_type, rows, rng.uniform(0.5, 2, 300), is_spherical)
    solution = descent.create_solution(np.arange(300) % k, k)
    for _ in range(5):
        relocator = Relocator(descent, solution, "least-cost", rng)
        solution, is_changed = relocator.relocate_greedily(1, 2, max_cost_ratio=1.5)
        descent.improve_solution(solution, is_changed, descent.create_trial_limits(k, 1e-4, 0.0))
        expected_cost = compute_partition_cost(descent, solution.labels)
        assert descent.restore_costs(solution.cost) == pytest.approx(expected_cost, rel=1e-5)

    weights = (solution.labels == np.arange(k)[:, None]) * descent.rows.weights
    expected_means = weights @ descent.rows.values / weights.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(descent.restore_means(solution), expected_means, atol=1e-5)


@pytest.mark.parametrize("descent_type", DESCENT_TYPES)
def test_bisect_clusters_gains_equal_decrease_in_cost(descent_type):
    rng = np.random.default_rng(0)
    descent = create_descent(descent_type, make_blobs(200, 8, 5), rng.uniform(0.5, 2, 200))
    solution = descent.create_solution(np.arange(200) % 4, 4)
    half_labels, gains = Relocator(descent, solution, "least-cost", rng).bisect_clusters()
    assert np.array_equal(half_labels // 2, solution.labels)
    split_cost = compute_partition_cost(descent, half_labels)
    expected = compute_partition_cost(descent, solution.labels) - split_cost
    assert descent.restore_costs(gains.sum()) == pytest.approx(expected, rel=1e-4)
    assert (gains > 0).all()


def test_relocate_greedily_singleton_cluster_does_not_absorb_large_clusters():
    """Merging any one cluster with the singleton is cheap, but merging several with it is not."""
    rows = np.random.default_rng(0).normal(size=(801, 40))
    labels = np.append(np.repeat(np.arange(8), 100), 8)
    rows[np.arange(801), labels] += 4
    descent = SparseDescent(Block.from_values(sparse.csr_array(rows)), 0.0)
    solution = descent.create_solution(labels, 9)
    relocator = Relocator(descent, solution, "least-cost", np.random.default_rng(0))
    relocated, _ = relocator.relocate_greedily(0, 9, max_cost_ratio=1)
    assert relocated.cost <= solution.cost


@pytest.mark.parametrize("feature_count", [128, 256], ids=["float32", "bytes"])
def test_search_shortlists_result_does_not_depend_on_thread_count(feature_count):
    rows = make_blobs(6000, 50, feature_count, spread=0.5)
    results = []
    for thread_count in (1, 3, 8):
        with limit_threads(thread_count):
            results.append(run_search(rows, 160, ALWAYS_SHORTLISTS))
    for result in results[1:]:
        np.testing.assert_array_equal(result.centers, results[0].centers)


@pytest.mark.parametrize("seed", range(3))
def test_shortlists_in_threads_recompute_every_cluster_of_any_size(seed):
    """The first and the last cluster are empty, and their neighbors have one row."""
    rng = np.random.default_rng(seed)
    rows = rng.normal(size=(5000, 128))
    labels = np.append(2 + rng.choice(8, 4998, p=rng.dirichlet(np.ones(8))), [1, 10])
    with limit_threads(3):
        descent = create_descent(ShortlistDescent, rows, rng.uniform(0.5, 2, 5000))
        solution = descent.create_solution(labels, 12)
    assert solution.clusters.sizes.tolist() == np.bincount(labels, minlength=12).tolist()
    expected_cost = compute_partition_cost(descent, labels)
    assert descent.restore_costs(solution.cost) == pytest.approx(expected_cost, rel=1e-5)


def test_search_from_coarse_centers_finds_clusters_that_the_first_rows_lack():
    rng = np.random.default_rng(0)
    labels = np.append(rng.integers(60, size=3000), np.repeat(np.arange(60, 80), 3))
    rows = 20 * rng.normal(size=(80, 40))[labels] + rng.normal(size=(len(labels), 40))
    true_centers = [rows[labels == label].mean(axis=0) for label in range(80)]
    cost = run_search(rows, 80, ALWAYS_SHORTLISTS).costs.sum()
    assert cost == pytest.approx(compute_inertia(rows, true_centers), rel=1e-4)


@pytest.mark.parametrize("offset", [1e9, 1e25])
def test_search_distant_regions_beyond_float32_finds_every_cluster(offset):
    rows = make_blobs(600, 6, 32, spread=5)
    labels = ScikitKMeans(6, n_init=5, random_state=0).fit_predict(rows)
    expected = compute_inertia(rows, [rows[labels == label].mean(axis=0) for label in range(6)])
    rows = np.column_stack([rows, offset * (labels < 2)])
    assert run_search(rows, 6, ALWAYS_SHORTLISTS).costs.sum() == pytest.approx(expected)


@pytest.mark.parametrize("distance", ["euclidean", "cosine"])
def test_fit_digits_with_shortlists_costs_less_than_scikit_learn(set_tuning, distance):
    set_tuning(ALWAYS_SHORTLISTS)
    rows = normalize(load_digits().data)
    peer_centers = ScikitKMeans(40, n_init=3, random_state=0).fit(rows).cluster_centers_
    if distance == "cosine":
        peer_centers = normalize(peer_centers)
    centers = get_centers(KMeans(k=40, distanceMeasure=distance).fit(make_vector_frame(rows)))
    assert compute_inertia(rows, centers) < compute_inertia(rows, peer_centers)


@pytest.mark.parametrize("fraction", [0.2, 1])
@pytest.mark.parametrize("offset", [0, 10, 100])
def test_assign_rows_with_large_quantization_error_finds_nearest_centers(offset, fraction):
    """A `fraction` of the centers lie in two groups, each at `offset` from the others."""
    rng = np.random.default_rng(0)
    signs = rng.choice([-1, 1], (200, 1)) * (rng.random((200, 1)) < fraction)
    centers = rng.normal(size=(200, 256)) + offset * signs * rng.normal(size=256)
    expected_labels = rng.integers(200, size=1000)
    rows = rng.normal(centers[expected_labels])
    labels = ShortlistDescent(Block.from_values(rows), 0.0, 200).assign_rows(centers)
    np.testing.assert_array_equal(labels, expected_labels)


def test_assign_rows_with_one_distant_center_finds_nearest_centers():
    rows = make_blobs(4000, 128, 64, spread=2)
    centers = np.concatenate([rows[:127], np.full((1, 64), 1000)])
    labels = ShortlistDescent(Block.from_values(rows), 0.0, len(centers)).assign_rows(centers)
    assert (labels == cdist(rows, centers).argmin(axis=1)).mean() > 0.99


@pytest.mark.parametrize("descent_type", DESCENT_TYPES)
@pytest.mark.parametrize("unit", [1e-170, 1e100])
def test_descent_extreme_unit_of_weight_gives_same_labels(descent_type, unit):
    rows = make_blobs(100, 4, 5)
    labels = []
    for weight in (1, unit):
        descent = create_descent(descent_type, rows, np.full(100, float(weight)))
        solution = descent.create_solution(np.arange(100) % 4, 4)
        descent.improve_solution(solution, np.ones(4, bool), DescentLimits(20, 0.0))
        labels.append(solution.labels)
    np.testing.assert_array_equal(*labels)
