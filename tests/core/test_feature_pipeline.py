"""The inverse transforms and the stored form of `FeaturePipeline`, and the weighted moments."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from sparkkm import KMeans
from sparkkm.core.data.pandas import PandasTable
from sparkkm.core.data.table import Projection
from sparkkm.core.data.validation import RawBatch
from sparkkm.core.feature_learning.moments import VarianceAggregator
from sparkkm.core.kernels.block import Block
from sparkkm.core.kernels.moments import (
    ClusterMoments,
    compute_mean_and_variance,
    find_feature_minimums,
)
from sparkkm.core.preprocessing.pipeline import FeaturePipeline
from tests.helpers import make_frame

# The columns are not in alphabetical order, nor the categories in order of frequency.
ROWS = make_frame(town=list("abbccc"), spend=[1.0, 5, 2, 8, 9, 4], plan=list("xyyxyy"))
ORIGINAL_FEATURES = np.column_stack(
    [pd.get_dummies(ROWS["town"]), ROWS["spend"], pd.get_dummies(ROWS["plan"])]
)
PARAMS = [
    {"scaling": "standard", "featureWeights": {"town": 2}},
    {"distanceMeasure": "hamming"},
    {"distanceMeasure": "gower", "featureWeights": {"plan": 3}},
]
PARAM_IDS = ["one-hot", "hamming", "gower"]


def fit_pipeline(params):
    return KMeans(featuresCols=list(ROWS), **params).fit(ROWS).state.pipeline


def transform_rows(pipeline):
    batch = PandasTable(ROWS).read_batch(Projection(pipeline.schema.columns))
    return pipeline.transform_batch(batch).values


@pytest.mark.parametrize("params", PARAMS, ids=PARAM_IDS)
def test_pipeline_with_any_encoding_converts_between_original_and_transformed_features(params):
    pipeline = fit_pipeline(params)
    transformed = transform_rows(pipeline)
    np.testing.assert_array_equal(pipeline.transform_points(ORIGINAL_FEATURES), transformed)
    np.testing.assert_allclose(pipeline.inverse_transform_points(transformed), ORIGINAL_FEATURES)


@pytest.mark.parametrize("params", PARAMS, ids=PARAM_IDS)
def test_pipeline_after_json_round_trip_transforms_identically(params):
    pipeline = fit_pipeline(params)
    stored = json.dumps(pipeline.to_dict(), allow_nan=False)
    loaded = FeaturePipeline.from_dict(json.loads(stored))
    assert json.dumps(loaded.to_dict()) == stored
    np.testing.assert_array_equal(transform_rows(loaded), transform_rows(pipeline))


def make_weighted_values():
    """Return values of shape (50, 3), their weights, and NumPy's weighted means and variances."""
    rng = np.random.default_rng(0)
    values = np.sort(rng.normal([0, 5, -3], [1, 2, 3], (50, 3)), axis=0)
    weights = rng.uniform(0, 4, 50)
    means = np.average(values, axis=0, weights=weights)
    variances = np.diag(np.cov(values.T, aweights=weights, bias=True))
    return values, weights, means, variances


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_mean_and_variance_of_dense_or_sparse_values_match_numpy(convert):
    values, weights, *expected = make_weighted_values()
    actual = compute_mean_and_variance(convert(values), weights / weights.sum())
    np.testing.assert_allclose(actual, expected)


def test_cluster_moments_with_nan_row_ignore_it():
    values, weights, means, variances = make_weighted_values()
    moments = ClusterMoments.zeros(k=2, feature_count=3)
    rows = np.vstack([values, np.full(3, np.nan)])
    moments.add_rows(np.arange(len(rows)) % 2, rows, np.append(weights, 7))
    np.testing.assert_allclose(moments.compute_overall_moments(), (means, np.sqrt(variances)))


@pytest.mark.parametrize("feature_count", [1, 7, 600])
def test_cluster_moments_over_several_chunks_match_numpy_by_cluster(feature_count):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(1100, feature_count))
    values[rng.random(values.shape) < 0.2] = np.nan
    weights = rng.random(len(values))
    labels = rng.integers(3, size=len(values))
    moments = ClusterMoments.zeros(3, feature_count)
    moments.add_rows(labels, values, weights)
    memberships = (labels == np.arange(3)[:, None]) * weights
    expected_weights = memberships @ ~np.isnan(values)
    expected_means = memberships @ np.nan_to_num(values) / expected_weights
    np.testing.assert_allclose(moments.compute_cluster_weights(), expected_weights)
    np.testing.assert_allclose(moments.compute_cluster_means(), expected_means)


def test_find_feature_minimums_with_nan_ignores_it_unless_all_are_nan():
    rows = np.array([[np.nan, 2, np.nan], [3, np.nan, np.nan], [4, -1, np.nan]])
    np.testing.assert_array_equal(find_feature_minimums(rows), [3, -1, np.nan])


def test_cluster_moments_with_large_mean_do_not_depend_on_partitioning():
    rng = np.random.default_rng(0)
    values = rng.normal(1.7e9, 5, (1000, 1))
    weights = rng.random(1000)
    results = set()
    for partition_count in (1, 3, 40):
        merged = ClusterMoments.zeros(k=3, feature_count=1)
        for rows in np.array_split(rng.permutation(1000), partition_count):
            partition = ClusterMoments.zeros(k=3, feature_count=1)
            partition.add_rows(rows % 3, values[rows], weights[rows])
            merged = merged.merge(partition)
        [mean], [std] = merged.compute_overall_moments()
        results.add((mean, std))
    assert len(results) == 1
    assert std == pytest.approx(np.cov(values[:, 0] - 1.7e9, aweights=weights, ddof=0) ** 0.5)


def test_variance_aggregator_over_shifted_blocks_matches_numpy():
    values, weights, _, expected = make_weighted_values()
    blocks = [
        Block.from_values(values[rows], weights[rows], RawBatch(None, values[rows] + 1e6))
        for rows in (slice(0, 7), slice(7, 30), slice(30, 50))
    ]
    aggregator = VarianceAggregator()
    variances = aggregator.finish_result(aggregator.aggregate_blocks(blocks))
    np.testing.assert_allclose(variances, expected)
