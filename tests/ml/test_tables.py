"""Every kind of table gives the results of pandas, and comes back as the same kind."""

import gc
from datetime import date, datetime, timedelta, timezone
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse
from sklearn.metrics import pairwise_distances_argmin_min, silhouette_score

import sparkkm
from sparkkm import ClusterEvaluator, InputError, KMeans, KMedoids, choose_k, evaluate

pl = pytest.importorskip("polars")

POINTS = np.random.default_rng(0).normal(size=(90, 3)) + np.repeat(np.eye(3) * 8, [40, 30, 20], 0)
CUSTOMERS = pd.DataFrame(
    {
        "id": np.arange(90),
        "spend": np.where(np.arange(90) == 5, np.nan, POINTS[:, 0]),
        "visits": POINTS[:, 1].round().astype(np.int32),
        "channel": np.repeat(["web", "shop", "phone"], 30),
        "weight": np.arange(90) % 3 + 1.0,
    }
)
PARAMS = {"k": 3, "featuresCols": "*", "idCol": "id", "weightCol": "weight", "scaling": "standard"}


def convert_to_chunked_table(frame):
    """Return `frame` as an Arrow table whose chunks have different dictionaries."""
    parts = [part.astype({"channel": "category"}) for part in (frame[:35], frame[35:])]
    return pa.concat_tables([pa.Table.from_pandas(part, preserve_index=False) for part in parts])


def convert_to_pandas(table):
    if isinstance(table, np.ndarray):
        return pd.DataFrame(table)
    return (table.collect() if isinstance(table, pl.LazyFrame) else table).to_pandas()


TABLE_CONVERTERS = {
    "arrow": convert_to_chunked_table,
    "batch": pa.RecordBatch.from_pandas,
    "polars": pl.from_pandas,
    "lazy": lambda frame: pl.from_pandas(frame).lazy(),
    "records": lambda frame: frame.to_records(index=False),
}
MATRIX_CONVERTERS = [
    np.asarray,
    np.asfortranarray,
    np.ma.masked_invalid,
    scipy.sparse.csr_array,
    scipy.sparse.coo_matrix,
]


def convert_to_dense(matrix):
    return matrix.toarray() if scipy.sparse.issparse(matrix) else np.asarray(matrix)


@pytest.mark.parametrize("kind", TABLE_CONVERTERS)
@pytest.mark.parametrize("handle_invalid", ["skip", "keep"])
def test_model_on_table_gives_results_of_pandas_in_same_type(kind, handle_invalid):
    table = TABLE_CONVERTERS[kind](CUSTOMERS)
    estimator = KMeans(**PARAMS, handleInvalid=handle_invalid, distanceCol="d", nameCol="name")
    expected = estimator.fit(CUSTOMERS)
    model = estimator.fit(table)
    np.testing.assert_array_equal(model.clusterCenters(), expected.clusterCenters())
    np.testing.assert_array_equal(model.predict(table), expected.predict(CUSTOMERS))
    assert evaluate(model, table) == evaluate(expected, CUSTOMERS)
    for result, expected_result in [
        (model.transform(table), expected.transform(CUSTOMERS)),
        (model.exemplars(table, 2), expected.exemplars(CUSTOMERS, 2)),
        (model.summary.cluster, expected.summary.cluster),
    ]:
        assert type(result) is type(table)
        frame = convert_to_pandas(result)
        assert list(frame) == list(expected_result)
        for name in {"id", "prediction", "d"} & set(frame):
            np.testing.assert_array_equal(frame[name], expected_result[name].astype(float))
    assert list(convert_to_pandas(table)) == list(CUSTOMERS)


@pytest.mark.parametrize("kind", ["arrow", "lazy"])
def test_describe_and_choose_k_on_table_give_results_of_pandas(kind):
    table = TABLE_CONVERTERS[kind](CUSTOMERS)
    estimator = KMeans(**PARAMS, handleInvalid="impute")
    model = estimator.fit(table)
    columns = ["channel", "weight"]
    pd.testing.assert_frame_equal(
        model.describe(table, columns), model.describe(CUSTOMERS, columns)
    )
    choice = choose_k(estimator, table, [2, 3])
    assert choice.table == choose_k(estimator, CUSTOMERS, [2, 3]).table
    assert choice.model.getFeaturesCols() == ["spend", "visits", "channel"]


@pytest.mark.parametrize("kind", ["arrow", "polars", "lazy"])
def test_evaluator_on_table_finds_model_that_only_predictions_refer_to(kind):
    table = TABLE_CONVERTERS[kind](CUSTOMERS.dropna())
    model = KMeans(**PARAMS).fit(table)
    cost = model.summary.trainingCost
    predictions = model.transform(table)
    del model
    gc.collect()
    assert ClusterEvaluator(metricName="cost").evaluate(predictions) == pytest.approx(cost)


def test_fit_on_polars_types_gives_centers_in_documented_units():
    instant = datetime(1970, 1, 1, 0, 1, tzinfo=timezone.utc)
    frame = pl.DataFrame(
        {
            "day": [date(1970, 1, 2)],
            "instant": [instant],
            "duration": [timedelta(minutes=2)],
            "amount": [Decimal("1.25")],
            "flag": [True],
            "count": pl.Series([7], dtype=pl.UInt8),
            "kind": pl.Series(["a"], dtype=pl.Categorical),
            "address": [{"Floor": 3}],
        }
    )
    names = [*frame.columns[:-1], "address.floor"]
    for table in (frame, frame.lazy(), frame.to_arrow()):
        model = KMeans(k=1, featuresCols=names, scaling="none").fit(table)
        assert model.clusterCenters()[0].tolist() == [86_400, 60, 120, 1.25, 1, 7, 1, 3]


def test_fit_on_polars_array_column_equals_fit_on_matrix():
    frame = pl.DataFrame({"features": POINTS})
    expected = KMeans(k=3).fit(POINTS).clusterCenters()
    np.testing.assert_array_equal(KMeans(k=3).fit(frame).clusterCenters(), expected)


def test_gower_on_enum_and_ordered_dictionary_reads_levels_in_order():
    levels = ["low", "medium", "high"]
    frame = pd.DataFrame({"size": pd.Categorical(["high", "low"], levels, ordered=True)})
    enum = pl.DataFrame({"size": pl.Series(["high", "low"], dtype=pl.Enum(levels))})
    for table in (pa.Table.from_pandas(frame), enum, enum.lazy()):
        model = KMedoids(featuresCols="*", distanceMeasure="gower").fit(table)
        assert np.ravel(model.clusterCenters()).tolist() == [0, 2]


def test_transform_with_column_that_arrow_lacks_keeps_it_unless_it_is_feature():
    frame = pl.DataFrame({"x": [0, 1, 9], "raw": pl.Series([object()] * 3, dtype=pl.Object)})
    assert KMeans(featuresCols=["x"]).fit(frame).transform(frame).schema["raw"] == pl.Object
    with pytest.raises(InputError, match="'raw' is of type Object"):
        KMeans(featuresCols="*").fit(frame)


def test_lazy_frame_runs_once_for_fit_and_not_until_transform_is_collected():
    batch_sizes = []

    def record_batch(frame):
        batch_sizes.append(len(frame))
        return frame

    frame = pl.DataFrame({"x": [None, 0, 1, 9], "y": [0, 0, 1, 9]})
    lazy = frame.lazy().map_batches(record_batch, streamable=False)
    model = KMeans(featuresCols="*", handleInvalid="skip").fit(lazy)
    predictions = model.transform(lazy)
    assert batch_sizes == [4]
    assert predictions.select("prediction").head(3).collect()["prediction"].to_list() == [0, 0, 1]
    assert predictions.filter(pl.col("prediction") == 1).collect().rows() == [(9, 9, 1)]


@pytest.mark.parametrize("convert", MATRIX_CONVERTERS)
def test_model_on_matrix_appends_nearest_center_and_distance_in_same_type(convert):
    matrix = convert(POINTS)
    model = KMeans(k=3, distanceCol="distance").fit(matrix)
    labels, distances = pairwise_distances_argmin_min(POINTS, np.array(model.clusterCenters()))
    assert np.bincount(labels).tolist() == [40, 30, 20]
    expected = np.column_stack([POINTS, labels, distances])
    nearest = [np.where(labels == label, distances, np.inf).argmin() for label in range(3)]
    for result, expected_result in [
        (model.transform(matrix), expected),
        (model.exemplars(matrix, 1), expected[nearest]),
        (model.summary.cluster, labels[:, None]),
    ]:
        assert type(result) is type(matrix)
        np.testing.assert_allclose(convert_to_dense(result), expected_result)
    assert evaluate(model, matrix)["silhouette"] == pytest.approx(silhouette_score(POINTS, labels))
    assert model.describe(matrix)["rows"].tolist() == [40, 30, 20]


def test_transform_on_matrix_with_invalid_row_gives_nan_or_drops_it():
    matrix = np.array([[0], [1], [np.nan], [9]], np.float32)
    model = KMeans(handleInvalid="keep").fit(matrix)
    assert model.transform(matrix).dtype == np.float32
    np.testing.assert_array_equal(model.transform(matrix)[:, 1], [0, 0, np.nan, 1])
    assert model.setHandleInvalid("skip").transform(matrix).tolist() == [[0, 0], [1, 0], [9, 1]]


@pytest.mark.parametrize("mask", [None, [[0, 0], [0, 1], [0, 0]]])
def test_transform_on_matrix_keeps_integers_that_floats_would_round(mask):
    ids = [2**60 + 1, 2**60 + 2, 2**60 + 3]
    matrix = np.column_stack([ids, [0, 1, 9]])
    rows = np.ma.array(matrix, mask=mask) if mask else matrix
    model = KMedoids(featuresCols="*", idCol=0, handleInvalid="keep").fit(rows)
    assert model.medoidIds[1] == ids[2]
    assert model.transform(rows)[:, 0].tolist() == ids
    with pytest.raises(InputError, match="would round"):
        model.transform(scipy.sparse.csr_array(matrix))


def test_transform_on_matrix_of_times_keeps_them():
    times = np.array([["2020-01-01"], ["2020-01-02"], ["2024-01-01"]], "datetime64[ns]")
    result = KMeans(featuresCols="*").fit(times).transform(times)
    assert result[2].tolist() == [datetime(2024, 1, 1), 1]


def test_masked_value_is_missing_in_list_of_rows_and_in_structured_array():
    matrix = np.ma.masked_equal([[0], [1], [-999], [9]], -999)
    for rows in (matrix, scipy.sparse.csr_array([[0], [1], [9]])):
        model = KMeans(handleInvalid="keep").fit(rows)
        assert model.predict(list(matrix)).tolist() == [0, 0, -1, 1]
    records = np.ma.array([("a",), ("a",), ("a",), ("b",)], [("x", "U1")], mask=[0, 0, 1, 0])
    model = KMeans(featuresCols="*", handleInvalid="keep").fit(records)
    result = model.transform(records)
    assert result["x"].tolist() == ["a", "a", None, "b"]
    np.testing.assert_array_equal(result["prediction"], [0, 0, np.nan, 1])
    assert model.predict(records[2]) is None


@pytest.mark.parametrize("features", [None, [0, 1, 2]])
def test_predict_on_one_dimensional_sparse_array_gives_one_id(features):
    row = scipy.sparse.coo_array(POINTS[89])
    if row.ndim != 1:
        pytest.skip("SciPy has 1-D sparse arrays from release 1.13.")
    for rows in (POINTS, scipy.sparse.csr_array(POINTS)):
        assert KMeans(k=3, featuresCols=features).fit(rows).predict(row) == 2


@pytest.mark.parametrize("dtype", ["complex128", "datetime64[ns]"])
def test_predict_on_vectors_that_are_not_real_numbers_is_refused(dtype):
    model = KMeans().fit(POINTS)
    for values in (np.zeros(3, dtype), np.zeros((2, 3), dtype)):
        with pytest.raises(InputError, match="Convert them to real numbers"):
            model.predict(values)


def test_pandas_na_in_vectors_is_missing():
    frame = pd.DataFrame({"x": pd.array([0, 1, None, 9], "Int64"), "y": 0.0})
    model = KMeans(handleInvalid="keep").fit(frame.to_numpy())
    assert model.predict(frame).tolist() == [0, 0, -1, 1]


def test_fit_on_arrays_of_durations_is_refused():
    with pytest.raises(InputError, match="not a Vector or an array of numbers"):
        KMeans().fit(pa.table({"features": [[timedelta(1)], [timedelta(2)]]}))


@pytest.mark.skipif(not hasattr(pa, "string_view"), reason="PyArrow has views from release 16.")
def test_transform_that_skips_rows_keeps_nested_view_types():
    data_type = pa.struct({"tags": pa.large_list(pa.string_view())})
    details = pa.array([{"tags": [tag]} for tag in "abc"], data_type)
    table = pa.table({"x": [0, None, 9], "details": details})
    result = KMeans(featuresCols=["x"], handleInvalid="skip").fit(table).transform(table)
    assert result["details"].to_pylist() == [{"tags": ["a"]}, {"tags": ["c"]}]
    assert result["details"].type == data_type


def test_fit_on_matrix_with_column_indices_equals_fit_on_pandas():
    matrix = CUSTOMERS.dropna().to_numpy()
    model = KMeans(**PARAMS | {"idCol": 0, "weightCol": 4}).fit(matrix)
    expected = KMeans(**PARAMS).fit(CUSTOMERS.dropna())
    assert model.getFeaturesCols() == ["1", "2", "3"]
    np.testing.assert_array_equal(model.clusterCenters(), expected.clusterCenters())
    assert model.transform(matrix)[:, -1].tolist() == expected.predict(matrix[:, 1:4]).tolist()


@pytest.mark.parametrize("features", ["*", [0, 1]])
def test_model_of_column_indices_refuses_matrix_of_another_width(features, tmp_path):
    KMeans(k=3, featuresCols=features).fit(POINTS).save(tmp_path)
    model = sparkkm.load(tmp_path)
    wider = np.column_stack([np.zeros(90), POINTS])
    for method in (model.transform, model.computeCost, model.update, model.describe):
        with pytest.raises(InputError, match=r"matrix of 3 columns.*has 4"):
            method(wider)
    expected = model.transform(POINTS)[:, -1].tolist()
    model.setFeaturesCols([int(name) + 1 for name in model.getFeaturesCols()])
    assert model.transform(wider)[:, -1].tolist() == expected


def test_model_of_named_columns_on_matrix_reads_it_by_position():
    frame = pd.DataFrame(POINTS, columns=list("zyx"))
    model = KMeans(k=3, featuresCols="*").fit(frame)
    assert model.transform(POINTS)[:, -1].tolist() == model.predict(frame).tolist()
    pd.testing.assert_frame_equal(model.describe(POINTS), model.describe(frame))
    pd.testing.assert_frame_equal(model.explainClusters(POINTS), model.explainClusters(frame))
    with pytest.raises(InputError, match=r"no column 'z'\. Its 2 columns"):
        model.transform(POINTS[:, :2])


def test_fit_on_sparse_matrix_with_billion_columns_stays_sparse():
    matrix = scipy.sparse.csr_array(([1.0, 1.1, 5], [7, 7, 10**9 - 1], range(4)), (3, 10**9))
    model = KMeans(featuresCols="*").fit(matrix)
    assert model.transform(matrix).data.tolist() == [1, 1.1, 5, 1]


@pytest.mark.parametrize(
    ("params", "matrix", "message"),
    [
        ({}, POINTS[:, 0], r"shape is \(90,\).*reshape"),
        ({}, POINTS[:, :0], r"shape is \(90, 0\)"),
        ({}, POINTS * 1j, "complex128"),
        ({}, np.array([["a"], ["b"]]), r"not numbers.*featuresCols='\*'"),
        ({}, POINTS[:0], "no rows"),
        ({"weightCol": 2}, POINTS, "column 2 cannot be the weight"),
        ({"featuresCols": [2, 1, 0]}, POINTS, "another order"),
        ({"featuresCols": [0, 3]}, POINTS, "no column '3'"),
        ({"nameCol": "name"}, POINTS, "cannot hold the output column 'name'"),
    ],
)
def test_matrix_with_unsuitable_shape_type_or_params_is_refused(params, matrix, message):
    with pytest.raises(InputError, match=message):
        KMeans(**params).fit(matrix).transform(matrix)


def test_fit_on_list_names_accepted_types():
    with pytest.raises(TypeError, match=r"polars or Arrow table.* not a builtins\.list"):
        KMeans().fit([[0], [1]])


def test_wildcard_omits_every_role_and_saved_model_has_names(tmp_path):
    frame = pd.DataFrame({"x": [0, 1, 8, 9], "ID": list("abcd"), "y": [1, 0, 9, 8]})
    frame = frame.assign(w=1, demand=1, capacity=2, site=True)
    roles = {"weightCol": "W", "demandCol": "demand", "capacityCol": "capacity"}
    estimator = KMedoids(featuresCols="*", idCol="id", candidateCol="site", **roles)
    estimator.fit(frame).save(tmp_path)
    model = sparkkm.load(tmp_path)
    assert model.getFeaturesCols() == ["x", "y"]
    assert estimator.getFeaturesCols() == "*"
    assert estimator.refit(frame, model).getFeaturesCols() == ["x", "y"]
    wider = frame.assign(z=100)
    result = model.transform(wider, {model.featuresCols: "*"})
    assert result["prediction"].tolist() == model.predict(frame).tolist()


def test_wildcard_omits_stored_pandas_index():
    frame = pd.DataFrame({"x": [0, 1, 9]}, index=[500, 3, 40])
    unnamed = pa.Table.from_pandas(frame)
    for table in (unnamed, pa.Table.from_pandas(frame.rename_axis("id")), pl.from_arrow(unnamed)):
        assert KMeans(featuresCols="*").fit(table).featureNames == ["x"]
        assert KMeans().fit(frame.to_numpy()).predict(table).tolist() == [0, 0, 1]


def test_transform_names_every_conflicting_output_column():
    frame = pd.DataFrame({"x": [0, 1]})
    model = KMeans(featuresCols=["x"], anomalyScoreCol="score").fit(frame)
    with pytest.raises(InputError, match=r"'prediction'.*'score'.*--anomaly-score-col"):
        model.transform(frame.assign(prediction=0, score=0))


def test_wildcard_with_output_column_or_no_other_column_is_refused():
    with pytest.raises(InputError, match="already has a column 'prediction'"):
        KMeans(featuresCols="*").fit(pd.DataFrame({"x": [0, 1], "prediction": ["a", "b"]}))
    with pytest.raises(InputError, match="selects no column"):
        KMeans(featuresCols="*", idCol="x").fit(pd.DataFrame({"x": [0, 1]}))


@pytest.mark.portable
def test_wildcard_on_spark_selects_same_columns_as_on_pandas(spark):
    frame = CUSTOMERS.dropna()
    model = KMeans(**PARAMS).fit(spark.createDataFrame(frame))
    assert model.featureNames == KMeans(**PARAMS).fit(frame).featureNames


def test_repr_shows_params_that_are_set_and_result_of_fit():
    estimator = KMeans(featuresCols="*", initialCenters=[[0], [9]])
    assert repr(estimator) == "KMeans(featuresCols='*', initialCenters=<2 x 1>)"
    assert repr(estimator.fit(pd.DataFrame({"x": [0, 1, 9]}))) == (
        f"KMeansModel: uid={estimator.uid}, k=2, distanceMeasure=euclidean, numFeatures=1, "
        "featuresCols=['x'], clusterSizes=[2, 1], cost=0.5"
    )
    assert len(repr(KMeans(featuresCols=[f"x{index}" for index in range(1000)]))) < 100
