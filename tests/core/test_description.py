"""`describe`, `exemplars`, stability and cluster names. Statistics are compared with pandas."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sparkkm
from sparkkm import BisectingKMeans, InputError, KMeans, KMedoids
from sparkkm.core.assigners import NearestCenterAssigner
from sparkkm.core.data.validation import RawBatch
from sparkkm.core.description.effect_sizes import compute_effect_sizes
from sparkkm.core.description.medians import Histogram
from sparkkm.core.description.profiles import describe_clusters
from sparkkm.core.distances.measures import EUCLIDEAN
from sparkkm.core.engine.coroutines import run_coroutine
from sparkkm.core.kernels.block import Block
from sparkkm.core.preprocessing.columns import NUMBER, Column
from sparkkm.core.stability import StabilityTuning
from tests.helpers import make_blobs, make_frame, make_vector_frame


@pytest.fixture
def short_bootstrap(set_tuning):
    """Make the stability column of `describe` cheap."""
    set_tuning(StabilityTuning(resample_count=2))


@given(seed=st.integers(0, 2**32 - 1))
def test_describe_mixed_columns_matches_pandas_groupby(short_bootstrap, seed):
    rng = np.random.default_rng(seed)
    row_count = int(rng.choice([12, 3000]))
    seconds = rng.integers(10**7, size=row_count)
    df = make_frame(
        x=make_blobs(row_count, 3, 1, seed=seed)[:, 0],
        spend=rng.lognormal(0, 4, row_count) * rng.choice([-1, 1]),
        year=rng.integers(1940, 2000, row_count),
        town=rng.choice(["a", "A ", "b", None], row_count),
        seen=pd.Timestamp("2024-01-01") + pd.to_timedelta(seconds, "s"),
    )
    df.loc[rng.random(row_count) < 0.1, "spend"] = np.nan
    model = KMeans(k=3, featuresCols=["x"], refine=False, distanceCol="distance").fit(df)
    description = model.describe(df, list(df))
    groups = model.transform(df).groupby("prediction")

    def assert_column_equals(name, expected, **tolerance):
        expected_values = pytest.approx(expected.tolist(), nan_ok=True, **tolerance)
        assert description[name].tolist() == expected_values

    assert_column_equals("rows", groups.size())
    assert_column_equals("mean_distance", groups.distance.mean())
    assert_column_equals("max_distance", groups.distance.max())
    assert_column_equals("spend_mean", groups.spend.mean())
    assert_column_equals("spend_median", groups.spend.median(), rel=0.002)
    assert_column_equals("year_median", groups.year.median(), abs=0)
    if "town=b" in description:
        frequencies = groups.town.agg(lambda towns: (towns.dropna() == "b").mean())
        assert_column_equals("town=b", frequencies)
    assert len([name for name in description if name.startswith("town=")]) <= 2
    time_errors = (description.seen_median - groups.seen.median()).abs()
    assert time_errors.max() < pd.Timedelta(seconds=10**7 / 500)


def test_describe_weights_act_as_repeated_rows(short_bootstrap):
    df = make_frame(x=[0, 1, 5, 50, 51, 59], weight=[1, 1, 3, 2, 0, 2])
    description = KMeans(featuresCols=["x"], weightCol="weight").fit(df).describe(df)
    statistics = description[["rows", "weight", "x_mean", "x_median"]].to_numpy().tolist()
    assert statistics == [[3, 5, 3.2, 5], [3, 4, 54.5, 54.5]]


def test_histogram_merged_chunk_by_chunk_gives_medians_of_all_values():
    k = 600
    labels = np.arange(k)
    histograms = [Histogram.create_empty(k) for _ in range(2)]
    histograms[0].add_values(labels, 1.0 + labels, np.full(k, 2.0))
    histograms[1].add_values(labels, np.full(k, -1.0), np.ones(k))
    chunks = list(map(Histogram.merge, histograms[0].split(), histograms[1].split()))
    assert len(chunks) > 1
    medians = Histogram.concatenate(chunks).locate_medians().estimates
    np.testing.assert_array_equal(medians, 1 + labels)


def test_effect_sizes_missing_mean_or_constant_feature_is_zero():
    cluster_means = np.array([[14, 5, 1e6 + 1e-9], [np.nan, 5, 1e6]])
    effect_sizes = compute_effect_sizes(
        cluster_means, np.array([10, 5, 1e6]), np.array([2, 0, 1e-9])
    )
    assert effect_sizes.tolist() == [[2, 0, 0], [0, 0, 0]]


@pytest.mark.parametrize(
    "estimator", [KMeans(), BisectingKMeans(), KMedoids(), KMeans(minSize=0.1), KMeans(trim=0.02)]
)
def test_stability_separate_group_is_high_and_parts_of_one_gaussian_are_low(estimator):
    gaussian = np.random.default_rng(0).normal(size=(150, 5))
    df = make_vector_frame(np.concatenate([gaussian, gaussian[:40] / 10 + 50]))
    model = estimator.copy().setK(4).fit(df)
    stability = model.describe(df).stability
    separate_id = model.predict([50] * 5)
    assert stability[separate_id] > 0.95
    assert stability.drop(separate_id).max() < 0.8


def test_exemplars_reversed_input_returns_nearest_rows_with_all_columns():
    df = make_frame(x=[0, 2, 3, 4, 11, 50, None], note=list("abcdefg"))
    model = KMeans(featuresCols=["x"], idCol="note", handleInvalid="keep").fit(df)
    exemplars = model.exemplars(df[::-1], 2)[["note", "prediction", "cluster_distance"]]
    assert exemplars.to_numpy().tolist() == [["d", 0, 0], ["c", 0, 1], ["f", 1, 0]]


def test_cluster_names_after_save_and_refit_follow_their_ids(tmp_path):
    df = make_frame(spend=[1, 2, 3, 90, 95], town=["a", "a", "a", "b", "b"], constant=1)
    estimator = KMeans(featuresCols=list(df), scaling="auto", nameCol="segment")
    model = estimator.fit(df)
    assert model.clusterNames == {0: "low spend", 1: "high spend"}  # town would repeat spend
    model.withNames({1: "Big"}).save(tmp_path)
    next_df = pd.concat([df, df[3:]])  # cluster 1 is now the larger one
    refitted = estimator.refit(next_df, sparkkm.load(tmp_path))
    assert refitted.transform(df).segment.tolist() == ["low spend"] * 3 + ["Big"] * 2
    with pytest.raises(InputError, match="No cluster has the id 7"):
        model.withNames({7: "Lost"})


def test_cluster_names_similar_clusters_are_distinct():
    model = KMeans(k=8, featuresCols=["x"]).fit(make_frame(x=np.arange(60.0)))
    assert len(set(model.clusterNames.values())) == 8


def test_describe_clusters_column_with_large_mean_has_exact_std_and_effect_sizes():
    rng = np.random.default_rng(0)
    labels = np.arange(400) % 2
    offsets = rng.normal(8 * labels, 5)
    weights = rng.random(400)
    batch = pa.RecordBatch.from_pydict({"time": 1.7e9 + offsets})
    block = Block.from_values(labels[:, None] * 1.0, weights, RawBatch(batch, None))
    assigner = NearestCenterAssigner(EUCLIDEAN, np.array([[0.0], [1.0]]))
    description = run_coroutine(
        describe_clusters(assigner, {"time": Column("time", NUMBER)}, with_medians=False),
        lambda aggregator: aggregator.finish_result(aggregator.aggregate_blocks([block])),
    )
    [profile] = description.profiles
    std = np.cov(offsets, aweights=weights, ddof=0) ** 0.5
    means = np.bincount(labels, weights * offsets) / np.bincount(labels, weights)
    expected_effect_sizes = (means - np.average(offsets, weights=weights)) / std
    assert profile.overall_std == pytest.approx(std)
    assert profile.effect_sizes == pytest.approx(expected_effect_sizes)


def test_describe_with_column_that_differs_from_feature_in_case_profiles_that_column():
    df = pd.DataFrame({"x": [0.0, 1.0, 2.0], "X": [10.0, 20.0, 60.0]})
    model = KMeans(k=1, featuresCols=["x"]).fit(df)
    assert model.describe(df, ["X"])["X_mean"].tolist() == pytest.approx([30])
    assert model.describe(df[["x"]], ["X"])["x_mean"].tolist() == pytest.approx([1])
