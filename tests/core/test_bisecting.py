"""Bisecting k-means: split rules, the tree and its pruning."""

import numpy as np
import pytest
from scipy.cluster import hierarchy

from sparkkm import BisectingKMeans, FewerClustersWarning, InputError
from sparkkm.core.bisecting.growth import grow_tree
from sparkkm.core.bisecting.splitting import LeafSplitter, select_best_splits
from sparkkm.core.distances.measures import EUCLIDEAN
from sparkkm.core.engine.coroutines import run_locally
from sparkkm.core.fit_context import LocalDataset
from sparkkm.core.kernels.block import Block
from sparkkm.core.tuning import Tuning
from tests.helpers import (
    compute_distances,
    get_centers,
    get_column,
    load_four_groups,
    make_blobs,
    make_vector_frame,
)

EARTH_DIAMETER_KM = 12742.0176


def convert_to_costs(distances, measure_name):
    """Return what k-means pays for `distances`. Under haversine that is the squared chord."""
    if measure_name == "haversine":
        return (EARTH_DIAMETER_KM * np.sin(distances / EARTH_DIAMETER_KM)) ** 2
    return distances**2 if measure_name == "euclidean" else distances


@pytest.mark.parametrize("seed", range(5))
def test_fit_any_seed_reaches_known_optimum(seed):
    summary = BisectingKMeans(k=4, seed=seed).fit(make_vector_frame(load_four_groups())).summary
    assert summary.clusterSizes == [20] * 4
    assert summary.trainingCost == pytest.approx(149.9543, abs=1e-4)


@pytest.mark.parametrize(
    ("split_rule", "expected_cost"),
    [("best-gain", 770), ("largest-cost", 832.5), ("largest-size", 832.5)],
)
def test_split_rule_two_candidate_leaves_splits_expected_leaf(split_rule, expected_cost):
    df = make_vector_frame([*range(21), *[1000] * 5, *[1016] * 5])
    model = BisectingKMeans(k=3, splitRule=split_rule).fit(df)
    assert model.summary.trainingCost == pytest.approx(expected_cost)


def test_fit_leaf_of_equal_rows_is_not_split():
    df = make_vector_frame([[2, 2]] * 6 + [[50, 0], [50, 1], [60, 0]])
    model_k4 = BisectingKMeans(k=4).fit(df)
    with pytest.warns(FewerClustersWarning, match="only 4 distinct rows"):
        model_k5 = BisectingKMeans(k=5).fit(df)
    for model in (model_k4, model_k5):
        assert model.summary.trainingCost == 0
        assert get_centers(model).tolist() == [[2, 2], [50, 0], [50, 1], [60, 0]]


def test_cut_full_tree_agrees_with_scipy_linkage():
    df = make_vector_frame([0, 1, 10, 12, 100, 104])
    model = BisectingKMeans(k=6).fit(df)
    linkage = model.linkage()
    assert linkage.shape == (5, 4)
    assert hierarchy.is_valid_linkage(linkage)
    assert linkage[:3, 2].tolist() == [0.5, 2.5, 10.5]
    assert hierarchy.cut_tree(linkage, 3).ravel().tolist() == [0, 0, 1, 1, 2, 2]
    assert get_column(model.cut(3).transform(df)) == [0, 0, 1, 1, 2, 2]
    assert model.cut(3).summary.trainingCost == 10.5
    assert len(model.clusterIds) == 6
    with pytest.raises(InputError, match="1 to 6 clusters"):
        model.cut(7)


@pytest.mark.parametrize("min_size", [4, 0.6])
def test_min_divisible_cluster_size_smaller_leaves_are_not_split(min_size):
    df = make_vector_frame([0, 1, 10, 12, 100, 104])
    with pytest.warns(FewerClustersWarning):
        model = BisectingKMeans(k=6, minDivisibleClusterSize=min_size).fit(df)
    assert get_centers(model).tolist() == [[0.5], [11], [102]]


@pytest.mark.parametrize("distance", ["euclidean", "cosine", "haversine", "manhattan", "hamming"])
def test_cut_input_larger_than_sample_has_exact_sizes_and_costs(small_sample, distance):
    rows = np.round(make_blobs(6000, 8, spread=10), 1) + 0.05
    df = make_vector_frame(rows)
    full_model = BisectingKMeans(k=6, distanceMeasure=distance, maxIter=3).fit(df)
    for model in (full_model, full_model.cut(3)):
        labels = np.array(get_column(model.transform(df)))
        distances = compute_distances(rows, get_centers(model), distance)
        costs = convert_to_costs(distances[np.arange(len(rows)), labels], distance)
        assert model.summary.clusterSizes == np.bincount(labels).tolist()
        expected_costs = np.bincount(labels, costs)
        np.testing.assert_allclose(model.summary.clusterCosts, expected_costs, rtol=1e-6)
        assert [model.predict(row) for row in rows[:50]] == labels[:50].tolist()


def test_fit_undersampled_leaf_is_split_after_resampling(small_sample):
    far_means = np.repeat([[9000, 0], [9000, 500], [9000, 1000]], 10, axis=0)
    rows = np.random.default_rng(0).normal(np.concatenate([np.zeros((60_000, 2)), far_means]))
    model = BisectingKMeans(k=4).fit(make_vector_frame(rows))
    assert model.summary.clusterSizes == [60_000, 10, 10, 10]


@pytest.mark.long
def test_fit_many_leaves_needs_few_passes():
    df = make_vector_frame(make_blobs(80_000, 150, features=8))
    summary = BisectingKMeans(k=150).fit(df).summary
    assert summary.k == 150
    assert summary.passes < summary.k / 5


@pytest.mark.parametrize("split_rule", ["best-gain", "largest-cost", "largest-size"])
def test_grow_tree_with_lookahead_equals_sequential_splitting(split_rule):
    rows = Block.from_values(np.random.default_rng(0).lognormal(size=(400, 2)))
    splitter = LeafSplitter.from_dataset(LocalDataset(rows, EUCLIDEAN, Tuning()), split_rule, 0)
    tree = run_locally(grow_tree(splitter, k=60, seed=7))
    splits = select_best_splits(splitter.create_root(7), 59, splitter.try_split)
    assert tree.parents.tolist() == [node for node, _ in splits]
    child_centers = [child.center for _, split in splits for child in split.children]
    np.testing.assert_array_equal(tree.centers[1:], child_centers)
