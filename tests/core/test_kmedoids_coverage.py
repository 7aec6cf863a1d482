"""Gower k-medoids on rows with many missing values."""

import itertools

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import adjusted_rand_score

from sparkkm import KMedoids
from sparkkm.core.constraints.fit import ConstrainedFitTuning

FEATURES = list("abcdef")
LONG = pytest.mark.long


def make_rows(row_count, sparse_fraction, seed=0):
    """Return three groups. The last `sparse_fraction` of the rows have only one feature."""
    rng = np.random.default_rng(seed)
    groups = np.arange(row_count) % 3
    values = rng.normal(4.0 * groups[:, None], 1, (row_count, 6))
    values[:, 4:] = rng.random((row_count, 2))
    is_sparse = np.arange(row_count) >= row_count * (1 - sparse_fraction)
    values[is_sparse[:, None] & (np.arange(6) != rng.integers(6, size=(row_count, 1)))] = np.nan
    df = pd.DataFrame(values, columns=FEATURES)
    return df.assign(id=range(row_count), group=groups, is_sparse=is_sparse)


def make_estimator(**params):
    """Return Gower k-medoids on FEATURES, with k=3 unless `params` sets it."""
    return KMedoids(**{"k": 3} | params, featuresCols=FEATURES, distanceMeasure="gower", idCol="id")


@pytest.mark.parametrize(
    ("row_count", "sparse_fraction"),
    [(90, 0.7), pytest.param(2000, 0.2, marks=LONG), pytest.param(3000, 0.002, marks=LONG)],
)
@pytest.mark.parametrize(
    "params",
    [{}, {"method": "alternate"}, {"initMode": "random"}, {"maxSize": 0.34}, {"trim": 0.05}],
    ids=str,
)
def test_kmedoids_nearly_empty_rows_are_not_chosen(
    small_sample, set_tuning, row_count, sparse_fraction, params
):
    set_tuning(ConstrainedFitTuning(max_budget_seconds=0.1))
    df = make_rows(row_count, sparse_fraction)
    model = make_estimator(**params).fit(df)
    assert df.is_sparse[model.medoidIds].tolist() == [False] * 3
    assert sorted(df.group[model.medoidIds]) == [0, 1, 2]


def test_kmedoids_nearly_empty_rows_match_brute_force_over_complete_rows():
    df = make_rows(30, 0.4)
    values = df[FEATURES].to_numpy()
    scaled = values / (np.nanmax(values, axis=0) - np.nanmin(values, axis=0))
    distances = np.nanmean(np.abs(scaled[:, None] - scaled[~df.is_sparse]), axis=2)
    choices = itertools.combinations(range(distances.shape[1]), 3)
    expected = min(distances[:, choice].min(axis=1).sum() for choice in choices)
    assert make_estimator().fit(df).summary.trainingCost == pytest.approx(expected)


def test_kmedoids_group_without_some_columns_keeps_its_medoid():
    df = make_rows(300, 0)
    df.loc[df.group == 2, FEATURES[3:]] = np.nan
    model = make_estimator().fit(df)
    assert sorted(df.group[model.medoidIds]) == [0, 1, 2]
    assert adjusted_rand_score(df.group, model.predict(df)) > 0.95


@pytest.mark.parametrize("params", [{}, {"maxSize": 40}], ids=str)
def test_kmedoids_named_sparse_rows_stay_only_if_fixed(params):
    df = make_rows(60, 0.3)
    model = make_estimator(fixedIds=[59], initialIds=[57, 58, 59], **params).fit(df)
    assert [row for row in model.medoidIds if df.is_sparse[row]] == [59]


@pytest.mark.parametrize("params", [{}, pytest.param({"balanced": True}, marks=LONG)], ids=str)
def test_kmedoids_fewer_complete_rows_than_k_still_finds_k(params):
    model = make_estimator(k=5, **params).fit(make_rows(20, 0.9))
    assert len(model.medoidIds) == 5
    assert {0, 1} <= set(model.medoidIds)


def test_kmedoids_capacity_only_in_sparse_rows_is_feasible():
    df = make_rows(30, 0.3).assign(capacity=lambda df: np.where(df.is_sparse, 12, 2))
    assert max(make_estimator(capacityCol="capacity").fit(df).summary.clusterSizes) <= 12


def test_kmedoids_reversed_rows_give_same_model(small_sample):
    df = make_rows(2000, 0.4)
    assert make_estimator().fit(df).medoidIds == make_estimator().fit(df[::-1]).medoidIds
