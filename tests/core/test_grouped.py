"""GroupedClustering in memory. A separate fit of each group's rows gives the expected values."""

import json
import logging
import pickle
import threading
import warnings
from datetime import date, datetime, timedelta, timezone
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sparkkm
from sparkkm import (
    BisectingKMeans,
    FewerClustersWarning,
    GroupedClustering,
    GroupedClusteringModel,
    InputError,
    KMeans,
    KMedoids,
    choose_k,
)
from sparkkm.core.data.pandas import PandasTable
from sparkkm.core.data.prediction import COLUMN_LIST_FIELDS
from sparkkm.core.grouped import diagnostics, keys, passes
from sparkkm.core.grouped.fit import GroupingTuning
from sparkkm.core.persistence.store import ArrowStore
from sparkkm.ml.loading import load_from_store
from tests.grouped_cases import (
    ALWAYS_STACK,
    NEVER_STACK,
    OUTPUT_PARAMS,
    assert_same_outputs,
    make_sales,
)
from tests.helpers import compute_distances, get_centers, get_column, make_frame

NUMBERS = {"featuresCols": ["y", "x"], "scaling": "standard"}
MIXED = {"featuresCols": ["y", "color", "x"], "scaling": "auto"}
ESTIMATORS = {
    "kmeans": lambda: KMeans(**NUMBERS, weightCol="weight"),
    "categories": lambda: KMeans(**MIXED, featureWeights={"x": 2}),
    "cosine": lambda: KMeans(**MIXED, distanceMeasure="cosine"),
    "haversine": lambda: KMeans(featuresCols=["x", "y"], distanceMeasure="haversine"),
    "hamming": lambda: KMeans(featuresCols=["count", "color"], distanceMeasure="hamming"),
    "ties": lambda: KMedoids(featuresCols=["count", "color"], scaling="none"),
    "gower": lambda: KMedoids(featuresCols=["y", "color", "x"], distanceMeasure="gower"),
    "ordinal": lambda: KMedoids(
        featuresCols=["count", "x"], distanceMeasure="gower", categoryOrders={"count": [3, 1, 2]}
    ),
    "trim": lambda: KMeans(**NUMBERS, trim=0.1),
    "bisecting": lambda: BisectingKMeans(**MIXED),
    "medoids": lambda: KMedoids(**NUMBERS, idCol="id", maxDistance=1.0),
    "balanced": lambda: KMeans(**NUMBERS, balanced=True, idCol="id"),
    "vectors": lambda: KMeans(featuresCol="vector"),
}


def fit_by_store(rows, estimator=None, **params):
    estimator = estimator or KMeans(k=3, effort=0, **NUMBERS)
    return GroupedClustering(estimator=estimator, groupCols=["store"], **params).fit(rows)


def assert_same_model(actual, expected):
    assert type(actual) is type(expected)
    assert actual.clusterIds == expected.clusterIds
    assert actual.featureNames == expected.featureNames
    assert actual.get_param_values() == expected.get_param_values()
    np.testing.assert_array_equal(get_centers(actual), get_centers(expected))


@pytest.mark.parametrize("name", ESTIMATORS)
def test_each_group_equals_separate_fit_and_transform(name, set_tuning):
    rows = make_sales()
    rows["vector"] = list(rows[["x", "y"]].to_numpy(np.float32))
    estimator = ESTIMATORS[name]().setParams(k=3, effort=0, handleInvalid="keep", **OUTPUT_PARAMS)
    model = fit_by_store(rows, estimator)
    new_rows = rows.assign(color=np.roll(rows["color"], 1))  # some are unseen in their store
    new_rows.loc[::17, "x"] = np.nan
    expected_parts = []
    for store, store_rows in rows.groupby("store"):
        expected = estimator.fit(store_rows)
        assert_same_model(model.getModel(store), expected)
        summary = [store, 40, len(expected.clusterIds), expected.summary.trainingCost, None]
        assert model.groupSummary.iloc[store].tolist() == pytest.approx(summary)
        expected_parts.append(expected.transform(new_rows[new_rows["store"] == store]))
    for tuning in (NEVER_STACK, ALWAYS_STACK):
        set_tuning(tuning)
        copied = model.with_core(model.core)
        assert (copied.core._stack is not None) == (tuning is ALWAYS_STACK and name != "balanced")
        assert_same_outputs(copied.transform(new_rows), pd.concat(expected_parts).sort_index())


@pytest.mark.parametrize("handle_invalid", ["impute", "keep", "skip"])
@pytest.mark.parametrize("name", ["categories", "gower", "bisecting"])
def test_stacked_models_treat_invalid_values_and_unequal_k_like_separate_models(
    name, handle_invalid, set_tuning
):
    rows = make_sales(6, 20)
    rows = rows[(rows["store"] != 2) | (rows.groupby("store").cumcount() < 2)]
    estimator = ESTIMATORS[name]().setParams(k=4, effort=0, handleInvalid=handle_invalid)
    with pytest.warns(FewerClustersWarning):
        model = fit_by_store(rows, estimator.setParams(**OUTPUT_PARAMS))
    new_rows = make_sales(7, 20, seed=1)
    new_rows["color"] = np.roll(new_rows["color"].str.upper(), 1)
    new_rows.loc[::5, "color"] = None
    new_rows.loc[::7, ["x", "y"]] = np.nan
    new_rows.loc[3, "x"] = np.inf
    fields = {field: field for field in (*COLUMN_LIST_FIELDS, "group")}
    results = []
    for tuning in (NEVER_STACK, ALWAYS_STACK):
        set_tuning(tuning)
        core = model.with_core(model.core).core
        result = core.transform(PandasTable(new_rows), extra_columns=fields)
        # The order within a list of column indices depends on the other rows of its batch.
        results.append(
            result.assign(
                **{name: [str(sorted(row)) for row in result[name]] for name in COLUMN_LIST_FIELDS}
            )
        )
    assert core._stack is not None
    assert_same_outputs(results[1], results[0])


@pytest.mark.parametrize("seed", range(6))
def test_stacked_refit_with_ties_equals_each_groups_model(seed, set_tuning):
    set_tuning(ALWAYS_STACK)
    rng = np.random.default_rng(seed)

    def make_rows():
        rows = make_sales(4, 12, seed=rng.integers(1000))
        rows["x"] = rng.integers(1 + rows["store"]).astype(float)  # constant in store 0
        rows["y"] = rng.integers(-1, 2, len(rows)) * 0.1
        return rows.assign(color=rows["color"].mask(rng.random(len(rows)) < 0.2))

    estimator = [KMeans, BisectingKMeans, KMedoids][seed % 3](
        **MIXED, **OUTPUT_PARAMS, k=3, effort=0, weightCol="count", handleInvalid="impute"
    )
    if seed >= 3:
        estimator.setParams(distanceMeasure="gower", scaling="none")
    grouped = GroupedClustering(estimator=estimator, groupCols=["store"])
    model = grouped.refit(make_rows(), grouped.fit(make_rows()))
    rows = make_rows()
    parts = [model.getModel(store).transform(part) for store, part in rows.groupby("store")]
    assert model.core._stack is not None
    assert_same_outputs(model.transform(rows), pd.concat(parts).sort_index())


def test_large_groups_get_the_same_models_from_passes(set_tuning, small_sample):
    rows = pd.concat([make_sales(7, 30), make_sales(1, 1500, seed=1)])
    expected = fit_by_store(rows)
    set_tuning(GroupingTuning(max_group_bytes=0, subset_count=2))
    model = fit_by_store(rows)
    assert model.groupSummary["rows"].tolist() == [1530] + [30] * 6
    for store in range(7):
        assert_same_model(model.getModel(store), expected.getModel(store))


def test_k_range_chooses_k_for_each_group():
    rng = np.random.default_rng(0)
    stores = np.repeat([2, 4], 60)
    rows = make_frame(store=stores, x=rng.normal(50 * (np.arange(120) % stores)))
    estimator = KMeans(featuresCols=["x"], effort=0)
    model = fit_by_store(rows, estimator, kRange=(2, 5))
    assert model.getKRange() == [2, 3, 4, 5]
    with pytest.raises(TypeError, match="lowest, highest"):
        GroupedClustering(kRange=(5, 2))
    assert model.groupSummary["k"].tolist() == [2, 4]
    assert_same_model(model.getModel(4), choose_k(estimator, rows[60:], range(2, 6)).model)
    by_cost = fit_by_store(rows, estimator, kRange=[2, 5], chooseBy="cost")
    assert by_cost.groupSummary["k"].tolist() == [5, 5]


@pytest.fixture(params=[NEVER_STACK, ALWAYS_STACK], ids=["separate", "stacked"])
def model_with_failed_store(request, set_tuning):
    set_tuning(request.param)
    rows = make_sales()
    rows.loc[rows.index[rows["store"] == 1][0], "x"] = np.nan
    with pytest.warns(UserWarning, match=r"1 of 4 groups could not be fitted.*store=1: Found 1"):
        return fit_by_store(rows)


def test_failed_group_is_listed_and_its_rows_are_invalid(model_with_failed_store):
    model = model_with_failed_store
    summary = model.groupSummary
    assert summary["rows"].tolist() == [40] * 4
    assert get_column(summary, "k") == [3, None, 3, 3]
    assert "'x' is null or NaN" in summary["error"][1]
    rows = make_frame(store=[0, 1, 9, 2], x=[0, 0, 0, np.nan], y=0.0)
    for index, message in enumerate(["its fit failed", "had no rows of it", "'x' is null"], 1):
        for function in (model.transform, model.predict):
            with pytest.raises(InputError, match=message):
                function(rows.iloc[[0, index]])
        with pytest.raises(InputError, match=message):
            model.predict(rows.iloc[index])
    with pytest.raises(InputError, match="store=1 has no model"):
        model.getModel(1)
    expected = [model.getModel(0).predict([0, 0]), None, None, None]
    assert get_column(model.setHandleInvalid("keep").transform(rows)) == expected
    records = rows.to_dict("records")
    assert list(map(model.predict, records)) == expected
    for table in (rows, records, pa.table(rows)):
        assert model.predict(table).tolist() == [expected[0], -1, -1, -1]
    assert get_column(model.setHandleInvalid("skip").transform(rows), "store") == [0]
    assert len(model.transform(rows[:0])) == len(model.transform(rows[1:3])) == 0


def test_fit_raises_if_every_group_fails():
    with pytest.raises(InputError, match=r"None of the 4 groups.*store=0: Found 40 invalid"):
        fit_by_store(make_sales().assign(x=np.inf))


def test_custom_distance_reports_its_exception_and_warnings_by_group(caplog):
    def compute_matrix(rows, centers):
        if rows.max() > 25:
            raise ZeroDivisionError("too far")
        warnings.warn("imprecise", RuntimeWarning, stacklevel=1)
        return compute_distances(rows, centers, "manhattan")

    sparkkm.register_distance("limited", compute_matrix)
    rows = make_frame(store=[0, 0, 0, 1, 1, 2, 3, 3], x=[1, 2, 9, 4, 4, 7, 1, 30])
    filters = list(warnings.filters)
    with (
        pytest.warns(Warning, match="of 4 groups") as caught,
        caplog.at_level(logging.INFO, "sparkkm"),
    ):
        model = fit_by_store(rows, KMedoids(featuresCols=["x"], distanceMeasure="limited"))
    assert get_column(model.groupSummary, "error") == [None] * 3 + ["ZeroDivisionError: too far"]
    messages = {warning.category: str(warning.message) for warning in caught}
    assert len(caught) == 3
    assert messages[RuntimeWarning].startswith("3 of 4 groups had a RuntimeWarning")
    assert (
        "2 of 4 groups had a FewerClustersWarning. The first is store=1"
        in (messages[FewerClustersWarning])
    )
    assert {warning.filename for warning in caught} == {__file__}
    assert caplog.messages == ["read: 8 rows, 4 groups"]
    assert warnings.filters == filters


def test_warning_of_another_thread_keeps_its_filter_during_a_fit():
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("ignore", "ignored")
        with diagnostics.warning_hook, diagnostics.collect_warnings() as messages:
            for text in ("ignored", "shown"):
                thread = threading.Thread(target=warnings.warn, args=[text])
                thread.start()
                thread.join()
    assert ([str(warning.message) for warning in caught], messages) == (["shown"], {})


def test_null_and_nan_keys_form_one_group_and_match_other_types():
    stores = pa.array([7.0, None, float("nan"), -0.0, 0.0, 7.0])
    table = pa.table({"store": stores, "x": [1, 2, 3, 4, 5, 6]})
    model = fit_by_store(table, KMeans(featuresCols=["x"]))
    assert get_column(model.groupSummary, "store") == [0, 7, None]
    assert model.groupSummary["rows"].tolist() == [2, 2, 2]
    for key in (None, np.nan, pd.NA):
        assert get_centers(model.getModel(key)).ravel().tolist() == [2, 3]
    for stores in (pd.array([7, None], "Int64"), ["7", None], [Decimal("7.00"), None]):
        assert get_column(model.transform(make_frame(store=stores, x=[6, 2]))) == [1, 0]


@pytest.mark.parametrize(
    ("fitted_keys", "new_keys"),
    [
        (np.float32([0.1, 0.2]), [0.1, 0.2]),
        ([0.1, 0.2], np.float32([0.1, 0.2])),
        (np.float32([0.1, 0.2]), ["0.1", "0.20"]),
        ([7, 80], ["7.0", "8e1"]),
        ([1e-7, 8.0], ["0.0000001", "8.0"]),
        (["7.0", "8.0"], [7, 8]),
    ],
)
def test_key_matches_same_number_of_another_type(fitted_keys, new_keys):
    rows = make_frame(store=np.repeat(fitted_keys, 2), x=[0, 10, 10, 20])
    grouped = GroupedClustering(estimator=KMeans(featuresCols=["x"]), groupCols=["store"])
    model = grouped.fit(rows)
    assert get_column(model.transform(make_frame(store=new_keys, x=10))) == [1, 0]
    assert [model.predict({"store": key, "x": 10}) for key in new_keys] == [1, 0]
    with pytest.raises(InputError, match="would lose its cluster ids"):
        grouped.refit(rows.assign(store=np.repeat(new_keys, 2)), model)


@pytest.mark.parametrize(
    ("fitted_key", "new_key"),
    [(7, "007"), ("7.0", "7"), (np.float32(0.1), 0.1000000001), (2.0**53, str(2**53 + 1))],
)
def test_key_does_not_match_another_number_or_text(fitted_key, new_key):
    model = fit_by_store(make_frame(store=[fitted_key] * 2, x=[0, 1]), KMeans(featuresCols=["x"]))
    with pytest.raises(InputError, match="has no model"):
        model.transform(make_frame(store=[new_key], x=0))


def test_unknown_text_key_names_key_with_same_number():
    model = fit_by_store(make_frame(store="7", x=[0, 1]), KMeans(featuresCols=["x"]))
    with pytest.raises(InputError, match="It had store=7, but text keys"):
        model.transform(make_frame(store=["7.0"], x=0))


@given(st.lists(st.tuples(*[st.none() | st.text("a|\\N\n", max_size=3)] * 2), min_size=1))
def test_key_texts_identify_their_values(values):
    arrays = [pa.array(column, pa.string()) for column in zip(*values, strict=True)]
    texts = keys.format_keys(arrays)
    assert [tuple(keys.parse_key_text(text)) for text in texts.to_pylist()] == values
    index = keys.KeyIndex(texts)
    assert [values[index.find_key(key)] for key in values] == values


@pytest.mark.parametrize(
    "values",
    [
        [True, False],
        ["a", "A"],
        [2**62, 2**62 + 1],
        [0.1, float(np.float32(0.1))],
        [date(2027, 1, 1), date(2027, 1, 2)],
        [datetime(2027, 1, 1), datetime(2027, 1, 1, 0, 0, 1)],
        [datetime(2027, 1, 1, hour, tzinfo=timezone(timedelta(hours=2))) for hour in (2, 3)],
        [pd.Timestamp(10**9 + 1), pd.Timestamp(10**9 + 1001)],
        [timedelta(1), timedelta(2)],
        [Decimal("1.50"), Decimal("100")],
    ],
    ids=lambda values: type(values[0]).__name__,
)
def test_key_of_several_columns_survives_save_and_load(values, tmp_path):
    rows = make_frame(first=values * 2, k=None, x=[0, 10, 1, 11])
    estimator = KMeans(featuresCols=["x"])
    GroupedClustering(estimator=estimator, groupCols=["FIRST", "k"]).fit(rows).save(tmp_path)
    model = sparkkm.load(tmp_path)
    assert list(model.groupSummary) == ["FIRST", "k_key", "rows", "k", "cost", "error"]
    assert [model.getModel((value, None)).clusterCenters()[0][0] for value in values] == [0, 10]
    assert get_column(model.transform(rows)) == [0, 0, 1, 1]
    for key in model.groupSummary[["FIRST", "k_key"]].itertuples(index=False):
        assert model.getModel(tuple(key)).getK() == 2


def test_saved_and_pickled_models_keep_params_and_errors(model_with_failed_store, tmp_path):
    model = model_with_failed_store.setHandleInvalid("keep").setDistanceCol("distance")
    model.save(tmp_path)
    model.write().overwrite().save(str(tmp_path))
    rows = make_sales()
    for loaded in (GroupedClusteringModel.load(tmp_path), pickle.loads(pickle.dumps(model))):
        assert (loaded.uid, loaded.getGroupCols(), loaded.getK()) == (model.uid, ["store"], 3)
        pd.testing.assert_frame_equal(loaded.groupSummary, model.groupSummary)
        pd.testing.assert_frame_equal(loaded.transform(rows), model.transform(rows))
    stored = pq.read_table(tmp_path / "data")
    assert stored["key"].to_pylist() == [{"store": store} for store in range(4)]
    with pytest.raises(InputError, match="holds a GroupedClusteringModel"):
        load_from_store(ArrowStore(), str(tmp_path))


@pytest.mark.parametrize("damage", [{"nodes": [0, 1, 99]}, {"scales": [1.0]}, {"order": [0, 5]}])
def test_damaged_group_is_reported(damage, tmp_path, set_tuning):
    set_tuning(ALWAYS_STACK)
    fit_by_store(make_sales()).save(tmp_path)
    [path] = (tmp_path / "data").iterdir()
    table = pq.read_table(path)
    texts = table["model"].to_pylist()
    texts[2] = json.dumps(json.loads(texts[2]) | damage)
    pq.write_table(table.drop(["model"]).append_column("model", [texts]), path)
    with pytest.raises(InputError, match="the group store=2 is damaged"):
        sparkkm.load(tmp_path).transform(make_sales())


def test_saved_estimator_fits_the_same_model(tmp_path):
    estimator = KMedoids(k=3, effort=0, **NUMBERS)
    grouped = GroupedClustering(estimator=estimator, groupCols=["store"], kRange=range(2, 4))
    grouped.save(tmp_path)
    rows = make_sales(2, 20)
    loaded = GroupedClustering.load(tmp_path)
    assert loaded.getEstimator().uid == estimator.uid
    pd.testing.assert_frame_equal(loaded.fit(rows).groupSummary, grouped.fit(rows).groupSummary)


def test_params_of_estimator_model_and_copies_are_independent():
    estimator = KMeans(k=3, effort=0, featuresCols="*", scaling="standard")
    grouped = GroupedClustering(estimator=estimator, groupCols=["store"])
    rows = make_sales()[["store", "x", "y"]]
    model = grouped.fit(rows, {estimator.k: 2})
    assert (model.getK(), model.getFeaturesCols(), estimator.getK()) == (2, ["x", "y"], 3)
    assert "other" in model.transform(rows, {estimator.predictionCol: "other"})
    model.copy().setDistanceCol("distance")
    assert list(model.transform(rows)) == ["store", "x", "y", "prediction"]
    assert not hasattr(model, "setK")
    with pytest.raises(AttributeError, match=r"use getModel\(key\).clusterCenters"):
        model.clusterCenters()


@pytest.mark.parametrize(
    "tuning", [GroupingTuning(max_previous_bytes=1), GroupingTuning(max_group_bytes=0)]
)
def test_refit_equals_separate_refits_and_admits_new_groups(tuning, set_tuning):
    estimator = KMeans(k=3, effort=0, **NUMBERS)
    grouped = GroupedClustering(estimator=estimator, groupCols=["store"])
    previous = grouped.fit(make_sales(3))
    rows = make_sales(4, seed=1)
    set_tuning(tuning)
    model = grouped.refit(rows, previous)
    cold_model = grouped.refit(rows, previous, warmStart=False)
    for store in range(3):
        store_rows = rows[rows["store"] == store]
        expected = estimator.refit(store_rows, previous.getModel(store))
        assert_same_model(model.getModel(store), expected)
        assert model.getModel(store).alignment == expected.alignment
        aligned = estimator.fit(store_rows).alignTo(previous.getModel(store))
        assert_same_model(cold_model.getModel(store), aligned)
    assert_same_model(model.getModel(3), estimator.fit(rows[rows["store"] == 3]))


def test_refit_and_predict_scale_read_only_vectors():
    vectors = np.array([[0.0, 0], [1, 0], [9, 5]] * 2)
    rows = make_frame(store=[0, 0, 0, 1, 1, 1], features=list(vectors))
    grouped = GroupedClustering(estimator=KMeans(scaling="standard"), groupCols=["store"])
    model = grouped.refit(rows, grouped.fit(rows))  # the stored centers are read-only
    assert model.predict(rows).tolist() == [0, 0, 1] * 2
    vectors.flags.writeable = False
    assert model.getModel(1).predict(vectors).tolist() == [0, 0, 1] * 2


def test_absent_and_failed_groups_regain_their_ids(tmp_path):
    def make_rows(values):
        return make_frame(store=np.repeat([0, 1, 2], 3), x=values * 3)

    grouped = GroupedClustering(estimator=KMeans(featuresCols=["x"]), groupCols=["store"])
    first = grouped.fit(make_rows([0, 1, 100]))
    with pytest.warns(UserWarning, match="1 of 2 groups"):
        second = grouped.refit(make_frame(store=[1, 2, 2], x=[np.nan, 0, 100]), first)
    second.setHandleInvalid("keep").save(tmp_path)
    second = sparkkm.load(tmp_path)
    assert second.groupSummary["store"].tolist() == [1, 2]
    assert second.predict(make_rows([0, 1, 100])).tolist() == [-1] * 6 + [0, 0, 1]
    rows = make_rows([0, 100, 101])  # a first fit would give the larger cluster the id 0
    assert grouped.refit(rows, second).predict(rows).tolist() == [0, 1, 1] * 3


@pytest.mark.parametrize(
    ("stores", "other_store"),
    [(["007", "7", "a"], 7), ([1.0, 2.0, 2.5], 1), ([1, 2, 3], True), ([1, 2, 3], None)],
)
def test_absent_groups_regain_their_ids_after_a_change_of_key_type(stores, other_store, tmp_path):
    grouped = GroupedClustering(estimator=KMeans(featuresCols=["x"]), groupCols=["store"])
    first = grouped.fit(make_frame(store=stores * 3, x=np.repeat([0, 1, 100], 3)))
    grouped.refit(make_frame(store=[other_store] * 2, x=[0, 100]), first).save(tmp_path)
    rows = make_frame(store=stores * 3, x=np.repeat([0, 100, 101], 3))
    assert grouped.fit(rows).predict(rows).tolist() == [1] * 3 + [0] * 6
    assert grouped.refit(rows, sparkkm.load(tmp_path)).predict(rows).tolist() == [0] * 3 + [1] * 6


@pytest.mark.parametrize(("fit_zone", "zone"), [("Europe/Paris", None), (None, "Europe/Paris")])
def test_time_key_with_a_zone_on_only_one_side_raises_input_error(fit_zone, zone):
    def make_rows(time_zone):
        times = pd.to_datetime(["2027-01-01 01:00", "2027-01-01 02:00"] * 2)
        return pd.DataFrame({"store": times.tz_localize(time_zone), "x": [0, 10, 1, 11]})

    grouped = GroupedClustering(estimator=KMeans(featuresCols=["x"]), groupCols=["store"])
    model = grouped.fit(make_rows(fit_zone))
    rows = make_rows(zone)
    for function in (
        lambda: model.transform(rows),
        lambda: model.predict(rows.iloc[0]),
        lambda: model.getModel(rows["store"][0]),
        lambda: grouped.refit(rows, model),
    ):
        with pytest.raises(InputError, match=r"The key 'store' .* time zone, but the model's"):
            function()
    utc_rows = make_rows(fit_zone or "UTC")
    utc_rows["store"] = utc_rows["store"].dt.tz_convert("UTC")
    assert model.predict(utc_rows).tolist() == [0, 0, 1, 1]


def test_describe_key_distinguishes_null_from_text():
    description = keys.describe_key("abcde", [None, "null", "", "7 ", "7"])
    assert description == "a=null, b='null', c='', d='7 ', e=7"


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"groupCols": None}, "needs the Param groupCols"),
        ({"groupCols": ["store", "STORE"]}, "none twice"),
        ({"groupCols": ["stor"]}, "Did you mean 'store'"),
        ({"groupCols": ["vector"]}, "names 'vector', which is of type"),
        ({"kRange": [0, 2]}, "k must be at least"),
        ({"chooseBy": "size"}, "chooseBy must be one of"),
        ({"estimator": KMeans(featuresCols=["z"])}, "no column 'z'"),
        ({"estimator": KMeans(predictionCol="id", **NUMBERS)}, "already has a column 'id'"),
    ],
)
def test_invalid_params_raise_input_error(params, message):
    rows = make_sales().assign(vector=[[1.0]] * 160)
    grouped = GroupedClustering(estimator=KMeans(**NUMBERS), groupCols=["store"])
    with pytest.raises(InputError, match=message):
        grouped.setParams(**params).fit(rows)


def test_unsupported_input_raises_input_error(monkeypatch):
    rows = make_sales()
    model = fit_by_store(rows)
    by_color = GroupedClustering(estimator=KMeans(**NUMBERS), groupCols=["color"])
    distances = pd.DataFrame([[0, 1], [1, 0]])
    monkeypatch.setattr(passes, "MAX_GROUP_COUNT", 3)
    for function, message in (
        (lambda: fit_by_store(rows), "more than 3 different keys"),
        (lambda: fit_by_store(rows[:0]), "no rows"),
        (
            lambda: fit_by_store(rows, KMedoids(idCol="id", distanceTable=distances)),
            "distanceTable",
        ),
        (lambda: by_color.refit(rows, model), r"the previous model has \['store'\]"),
        (lambda: model.predict([1.0, 2.0]), "by name"),
        (lambda: model.getModel((1, 2)), "one value for each"),
        (lambda: model.transform(rows.assign(store="one")), "text, but was int64.* as in store=0"),
        (lambda: model.toSQL("sales"), "cannot be exported"),
    ):
        with pytest.raises(InputError, match=message):
            function()
