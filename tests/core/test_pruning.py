"""Exact assignment by lower bounds from products of bytes, against SciPy and float32 products."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from sparkkm.core.distances.measures import EUCLIDEAN
from sparkkm.core.kernels.argmin import AMBIGUOUS_LABEL
from sparkkm.core.kernels.nearest_two import find_nearest_two_by_products
from sparkkm.core.kernels.pairwise import ReferencePoints
from sparkkm.core.kernels.pruning import find_nearest_by_pruning

FEATURE_COUNT = 259


def make_rows(rng, row_count, noise=0.5):
    """Return rows near an 8-dimensional subspace."""
    basis = np.random.default_rng(0).normal(size=(8, FEATURE_COUNT))
    return rng.normal(rng.normal(size=(row_count, 8)) @ basis, noise)


def assert_equals_scipy(rows, points):
    labels, distances = EUCLIDEAN.find_nearest(rows, ReferencePoints(points))
    expected = cdist(rows, points, "sqeuclidean")
    np.testing.assert_array_equal(labels, expected.argmin(axis=1))
    np.testing.assert_allclose(distances, expected.min(axis=1), rtol=1e-12)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1e-12, 0), (1e15, 0), (1, 1e5)])
@pytest.mark.parametrize("noise", [0.05, 30], ids=["tight bounds", "loose bounds"])
def test_find_nearest_any_scale_or_noise_equals_scipy(dtype, scale, offset, noise):
    rng = np.random.default_rng(1)
    points = make_rows(rng, 201) * scale + offset
    assert_equals_scipy((make_rows(rng, 500, noise) * scale + offset).astype(dtype), points)


def test_pruning_ordinary_rows_leaves_none_ambiguous():
    rng = np.random.default_rng(0)
    labels, _ = find_nearest_by_pruning(make_rows(rng, 500), ReferencePoints(make_rows(rng, 200)))
    assert AMBIGUOUS_LABEL not in labels


def test_pruning_with_errors_that_favor_second_point_finds_nearest():
    """One large feature makes the codes so coarse that the others are all rounded to zero."""
    points = np.zeros((300, FEATURE_COUNT))
    points[2:, 1:] = np.random.default_rng(0).normal(0, 0.1, (298, FEATURE_COUNT - 1))
    points[:2, 0] = 10
    points[0, 1:] = 0.05
    rows = np.full((64, FEATURE_COUNT), 0.0)
    rows[:, 0] = 10
    rows[:, 1:] = np.linspace(0, 0.05, 64)[:, None]
    labels, _ = find_nearest_by_pruning(rows, ReferencePoints(points))
    assert labels.tolist() == [1] * 32 + [0] * 32


@pytest.mark.parametrize("seed", range(3))
def test_find_nearest_ties_and_overflowing_rows_equal_plain_products(seed):
    rng = np.random.default_rng(seed)
    points = np.rint(make_rows(rng, 150))
    points = np.concatenate([points, points[:20], points[20:60] + np.eye(FEATURE_COUNT)[:40]])
    midpoints = (points[20:60] + points[170:]) / 2
    near_midpoints = midpoints + 1e-9 * rng.normal(size=midpoints.shape)
    far_rows = points[:6] * np.array([1e6, 1e12, 1e18, 1e25, 1e40, 1e90])[:, None]
    rows = np.concatenate([far_rows, points, midpoints, near_midpoints])
    references = ReferencePoints(points)
    labels, distances = EUCLIDEAN.find_nearest(rows, references)
    expected = find_nearest_two_by_products(rows, references)
    np.testing.assert_array_equal(labels, expected.labels)
    np.testing.assert_array_equal(distances, expected.reduced_distances)


@pytest.mark.parametrize("distance", [1e3, 1e10, 1e15, 1e22, 1e30, 1e90])
def test_find_nearest_one_distant_point_equals_scipy(distance):
    rng = np.random.default_rng(0)
    points = np.concatenate([make_rows(rng, 150), np.full((1, FEATURE_COUNT), distance)])
    assert_equals_scipy(make_rows(rng, 300), points)


@pytest.mark.parametrize("seed", range(8))
def test_find_nearest_random_scales_and_groups_equals_scipy(seed):
    rng = np.random.default_rng(seed)
    feature_count = rng.integers(256, 600)
    group_centers = rng.normal(0, rng.choice([0, 1, 5, 1000]), (rng.integers(1, 40), feature_count))
    values = rng.standard_t(rng.choice([2, 30]), (600, feature_count))
    values *= rng.lognormal(size=(600, 1))
    values += rng.choice(group_centers, 600)
    values *= rng.lognormal(0, rng.choice([0, 2]), feature_count)
    assert_equals_scipy(values[:300], values[rng.integers(250, 400) :])
