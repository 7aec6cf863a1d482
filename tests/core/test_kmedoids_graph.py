"""k-medoids with many medoids of many features: the k-means start, and the swaps in a graph."""

import pickle

import numpy as np
import pytest
from scipy.sparse import csr_array
from scipy.spatial.distance import cdist

from sparkkm import FewerClustersWarning, KMeans, KMedoids
from sparkkm.core.data.sampling import SamplingTuning
from sparkkm.core.distances.measures import EUCLIDEAN
from sparkkm.core.engine.accumulators import merge_buffers
from sparkkm.core.kernels.block import Block
from sparkkm.core.kernels.pairwise import ReferencePoints
from sparkkm.core.kmedoids.distance_graph import DistanceGraphAggregator
from sparkkm.core.kmedoids.graph_iteration import GraphSearchTuning
from sparkkm.core.kmedoids.sparse_pam import DistanceGraph, run_sparse_swaps
from sparkkm.core.kmedoids.tuning import KMedoidsTuning
from tests.helpers import compute_distances, get_centers, make_vector_frame

K = 24
ROWS = np.random.default_rng(0).standard_t(5, (1200, 24))
SMALL_SAMPLE = SamplingTuning(
    default_rows=300, default_feature_count=1, rows_per_cluster=8, min_dense_rows=64
)


@pytest.fixture(autouse=True)
def enable_graph_search(set_tuning):
    set_tuning(KMedoidsTuning(max_matrix_rows=8), GraphSearchTuning(min_medoid_elements=0))


def fit_medoids(df, **params):
    """Fit K Euclidean medoids with a short k-means search, unless `params` say otherwise."""
    return KMedoids(**{"k": K, "distanceMeasure": "euclidean", "effort": 0} | params).fit(df)


def create_aggregator(medoids, candidates, probe_count, sampling_threshold=0.0):
    """Return an aggregator that lists each of `candidates` under its nearest of `medoids`."""
    labels = cdist(candidates, medoids).argmin(axis=1)
    offsets = np.searchsorted(np.sort(labels), np.arange(len(medoids) + 1))
    points = ReferencePoints(medoids), ReferencePoints(candidates[np.argsort(labels)])
    return DistanceGraphAggregator(EUCLIDEAN, *points, offsets, probe_count, sampling_threshold, 0)


@pytest.mark.parametrize("seed", range(5))
def test_sparse_swaps_with_missing_edges_reach_local_minimum_of_graph(seed):
    rng = np.random.default_rng(seed)
    k = 2 + 3 * seed
    rows = rng.normal(size=(80, 2))
    weights = rng.random(80)
    max_distances = rng.uniform(0.5, 3, 80)
    distances = cdist(rows, rows)
    edges = np.nonzero(rng.random(distances.shape) < 0.7)
    graph = DistanceGraph(csr_array((distances[edges], edges), (80, 80)), max_distances, weights)
    known_distances = np.full(distances.shape, np.inf)
    known_distances[edges] = distances[edges]

    def compute_cost(medoids):
        return weights @ np.minimum(known_distances[:, medoids].min(axis=1), max_distances)

    medoids, gain = run_sparse_swaps(graph, k)
    assert len(set(medoids)) == k
    assert gain == pytest.approx(compute_cost(np.arange(k)) - compute_cost(medoids))
    swap_costs = [
        compute_cost([*np.delete(medoids, index), row]) for index in range(k) for row in range(80)
    ]
    assert min(swap_costs) >= compute_cost(medoids) * (1 - 1e-7)


def test_distance_graph_has_probed_medoids_and_their_candidates_below_second_distance():
    rows = ROWS[:200]
    rows = rows[np.argsort(Block.from_values(rows).row_hashes)]
    aggregator = create_aggregator(rows[:10], rows[10:70], probe_count=3)
    stats, graph = aggregator.finish_result(aggregator.aggregate_blocks([Block.from_values(rows)]))
    candidates = aggregator.candidates.points
    distances = cdist(rows, np.concatenate([rows[:10], candidates]))
    nearest, second, third = np.sort(distances[:, :10])[:, :3].T
    is_probed = distances[:, :10] <= third[:, None]
    is_listed = is_probed[:, cdist(candidates, rows[:10]).argmin(axis=1)]
    is_edge = np.hstack([is_probed, is_listed & (distances[:, 10:] < second[:, None])])
    assert graph.distances.nnz == is_edge.sum()
    np.testing.assert_allclose(graph.distances.toarray(), distances * is_edge)
    np.testing.assert_allclose(graph.max_distances, third)
    assert stats.total_cost == pytest.approx(nearest.sum())


def test_distance_graph_sampled_duplicate_rows_is_unbiased_and_independent_of_partitions():
    rng = np.random.default_rng(0)
    block = Block.from_values(ROWS, rng.uniform(1, 2, len(ROWS)))
    block = block.take(rng.integers(len(ROWS), size=2000))
    aggregator = create_aggregator(ROWS[:10], ROWS[10:70], probe_count=3, sampling_threshold=24)
    _, expected = aggregator.finish_result(aggregator.aggregate_blocks([block]))
    buffers = [
        pickle.loads(pickle.dumps(aggregator.aggregate_blocks([block.take(indices)])))
        for indices in np.split(rng.permutation(2000), [1])
    ]
    _, graph = aggregator.finish_result(merge_buffers(*buffers))
    np.testing.assert_array_equal(graph.weights, expected.weights)
    np.testing.assert_array_equal(graph.distances.toarray(), expected.distances.toarray())
    assert len(graph.weights) < 600
    assert graph.weights.sum() == pytest.approx(block.weights.sum(), rel=0.15)


@pytest.mark.parametrize("distance", ["euclidean", "cosine"])
@pytest.mark.parametrize("is_sampled", [False, True])
def test_graph_search_costs_less_than_kmeans_exemplars(set_tuning, distance, is_sampled):
    if is_sampled:
        set_tuning(SMALL_SAMPLE)
    df = make_vector_frame(ROWS, id=range(len(ROWS)))
    model = fit_medoids(df, distanceMeasure=distance, idCol="id")
    distances = compute_distances(ROWS, ROWS[model.medoidIds], distance)
    assert model.summary.trainingCost == pytest.approx(distances.min(axis=1).sum())
    assert model.summary.clusterSizes == np.bincount(distances.argmin(axis=1)).tolist()
    exemplars = KMeans(k=K, distanceMeasure=distance, effort=0).fit(df).exemplars(df, n=1)
    exemplar_cost = compute_distances(ROWS, ROWS[exemplars["id"]], distance).min(axis=1).sum()
    assert model.summary.costHistory[0] == pytest.approx(exemplar_cost, rel=0.01)
    assert model.summary.trainingCost < 0.998 * exemplar_cost


def test_graph_search_sampled_graph_is_independent_of_row_order(set_tuning):
    set_tuning(SMALL_SAMPLE, GraphSearchTuning(min_medoid_elements=0, max_graph_rows=900))
    forward, backward = (fit_medoids(make_vector_frame(rows)) for rows in (ROWS, ROWS[::-1]))
    assert len(forward.summary.costHistory) == 2
    np.testing.assert_array_equal(get_centers(forward), get_centers(backward))


@pytest.mark.parametrize("method", ["swap", "alternate"])
def test_graph_search_rows_without_weight_are_not_medoids(method):
    weights = np.arange(len(ROWS)) % 3
    df = make_vector_frame(ROWS, id=range(len(ROWS)), w=weights)
    model = fit_medoids(df, idCol="id", weightCol="w", method=method, restarts=2)
    assert weights[model.medoidIds].all()
    expected_cost = weights @ cdist(ROWS, ROWS[model.medoidIds]).min(axis=1)
    assert model.summary.trainingCost == pytest.approx(expected_cost)


def test_graph_search_k_from_distinct_row_count_on_gives_zero_cost():
    df = make_vector_frame(ROWS[:K].repeat(2, axis=0))
    assert fit_medoids(df).summary.trainingCost == 0
    with pytest.warns(FewerClustersWarning):
        assert fit_medoids(df, k=K + 1).summary.k == K


def test_graph_search_lower_tolerance_runs_more_iterations_and_lowers_cost(set_tuning):
    df = make_vector_frame(ROWS)
    quick = fit_medoids(df, k=120).summary
    set_tuning(GraphSearchTuning(min_medoid_elements=0, cost_tolerance=0))
    thorough = fit_medoids(df, k=120).summary
    assert len(quick.costHistory) == 2
    assert thorough.costHistory[:2] == quick.costHistory
    assert thorough.trainingCost < quick.trainingCost
