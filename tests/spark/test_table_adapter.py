"""Spark's data types, session properties and query plans in `fit` and `transform`."""

import pickle
from datetime import date, datetime, timezone
from decimal import Decimal
from functools import partial

import numpy as np
import pandas as pd
import pytest
from chispa import assert_df_equality
from pyspark.ml.linalg import Vectors
from pyspark.mllib.linalg import Vectors as RddApiVectors
from pyspark.sql import Row
from pyspark.sql import functions as F

from sparkkm import BisectingKMeans, InputError, KMeans, KMeansModel, KMedoids, evaluate
from sparkkm.core.data.values import transform_row
from sparkkm.ml.loading import load_from_store
from sparkkm.ml.saving import save_to_store
from sparkkm.spark.store import SparkModelStore
from tests.helpers import (
    get_centers,
    get_column,
    make_frame,
    make_spark_frame,
    make_spark_vector_frame,
)

NAN = float("nan")
INF = float("inf")


@pytest.fixture(scope="module")
def invalid_dataset(spark):
    """Two valid vectors and five invalid ones, each in its own partition."""
    rows = [[0.0, 0.0], [2.0, 0.0], None, [NAN, 1.0], [1.0, None], [INF, 0.0], [1.0]]
    return make_spark_frame(spark, files=7, features=rows, id=range(7))


@pytest.fixture(scope="module")
def struct_dataset(spark):
    rows = [(x, Row(y=x, w=weight)) for x, weight in ((0.0, 3.0), (4.0, 1.0), (50.0, 1.0))]
    return spark.createDataFrame(rows, ["X", "meta"])


@pytest.fixture(scope="module")
def struct_model(struct_dataset):
    estimator = KMeans(featuresCols=["x", "meta.y"], weightCol="meta.w", handleInvalid="impute")
    return estimator.fit(struct_dataset)


@pytest.mark.usefixtures("passes_on_executors")
def test_fit_with_invalid_rows_reports_column_count_example_and_remedy(invalid_dataset):
    with pytest.raises(InputError) as raised:
        KMeans(k=1, idCol="id").fit(invalid_dataset)
    for phrase in ("5 invalid rows among 7", "'features'", "[inf, 0.0] at id 5", "handleInvalid"):
        assert phrase in str(raised.value)


@pytest.mark.portable
@pytest.mark.parametrize(
    ("handle_invalid", "expected_center", "expected_labels"),
    [
        ("keep", [1, 0], [0, 0, None, None, None, None, None]),
        ("skip", [1, 0], [0, 0]),
        ("impute", [1, 1 / 3], [0, 0, None, 0, 0, None, None]),
    ],
)
def test_fit_with_handle_invalid_keeps_skips_or_imputes_rows(
    invalid_dataset, handle_invalid, expected_center, expected_labels
):
    model = KMeans(k=1, handleInvalid=handle_invalid, distanceCol="distance").fit(invalid_dataset)
    np.testing.assert_allclose(get_centers(model), [expected_center])
    assert get_column(model.transform(invalid_dataset).orderBy("id")) == expected_labels
    assert model.summary.invalidRows == 7 - expected_labels.count(0)


def test_transform_with_invalid_rows_raises_by_default(spark, invalid_dataset):
    model = KMeans(k=1).fit(make_spark_vector_frame(spark, [[0, 0]])).setIdCol("id")
    with pytest.raises(Exception, match=r"invalid rows.*'features'.* at id .*handleInvalid"):
        model.transform(invalid_dataset).collect()


def test_fit_without_rows_raises(spark):
    with pytest.raises(InputError, match="no rows"):
        KMeans().fit(make_spark_vector_frame(spark, [1]).where("false"))


@pytest.mark.portable
@pytest.mark.parametrize("estimator", [KMeans, BisectingKMeans, KMedoids])
def test_fit_with_scalar_columns_of_every_type_encodes_them(spark, estimator):
    noon = datetime(1970, 1, 1, 12, tzinfo=timezone.utc)
    first = (1, Decimal("1.50"), True, date(1970, 1, 2), noon, "red")
    second = (9, Decimal("4.50"), False, date(1970, 1, 3), noon, "blue")
    schema = "n int, price decimal(5,2), flag boolean, day date, at timestamp, color string"
    dataset = spark.createDataFrame([first, first, second], schema)
    model = estimator(k=2, featuresCols=dataset.columns, scaling="standard").fit(dataset)
    assert model.featureNames == ["n", "price", "flag", "day", "at", "color=blue", "color=red"]
    expected_centers = [[1, 1.5, 1, 86400, 43200, 0, 1], [9, 4.5, 0, 172800, 43200, 1, 0]]
    np.testing.assert_allclose(get_centers(model), expected_centers, atol=1e-9)
    assert get_column(model.transform(dataset)) == [0, 0, 1]
    assert [model.predict(row) for row in dataset.collect()] == [0, 0, 1]


@pytest.mark.usefixtures("passes_on_executors")
def test_fit_with_id_as_category_raises(spark):
    dataset = spark.range(5000).select(F.col("id").cast("string").alias("customer"))
    with pytest.raises(InputError, match="'customer' has more than 1,000"):
        KMeans(featuresCols=["customer"]).fit(dataset)


@pytest.mark.portable
def test_fit_with_special_characters_in_column_names_resolves_them(spark):
    names = ["Annual Income (k$)", "a.b", "back`quote", "w.", "i d"]
    dataset = spark.createDataFrame([(0, 0, 0, 1, "p"), (9, 9, 9, 1, "q")], names)
    model = KMedoids(
        featuresCols=["annual income (K$)", *names[1:3]],
        weightCol="w.",
        idCol="i d",
        predictionCol="x.y",
        distanceCol="z`",
        handleInvalid="skip",
    ).fit(dataset)
    scored = model.transform(dataset)
    assert scored.columns == [*names, "x.y", "z`"]
    assert scored.collect() == [(*row, label, 0.0) for label, row in enumerate(dataset.collect())]
    assert model.medoidIds == ["p", "q"]
    assert model.computeCost(dataset) == 0


def test_transform_with_other_columns_leaves_them_unchanged(spark):
    dataset = make_spark_vector_frame(spark, [0, 2, 10], note=["0042", None, "NA"])
    expected = spark.createDataFrame(
        [([0.0], "0042", 0, 1.0), ([2.0], None, 0, 1.0), ([10.0], "NA", 1, 0.0)],
        "features array<double>, note string, prediction int, distance double",
    )
    scored = KMeans(distanceCol="distance").fit(dataset).transform(dataset)
    assert_df_equality(scored, expected, ignore_metadata=True)


@pytest.mark.portable
@pytest.mark.parametrize("ansi_enabled", ["true", "false"])
def test_fit_in_either_ansi_mode_gives_same_result(spark, invalid_dataset, request, ansi_enabled):
    key = "spark.sql.ansi.enabled"
    request.addfinalizer(partial(spark.conf.set, key, spark.conf.get(key)))
    spark.conf.set(key, ansi_enabled)
    model = KMedoids(k=1, handleInvalid="keep", weightCol="id", idCol="id").fit(invalid_dataset)
    assert model.medoidIds == [1]
    assert get_column(model.transform(invalid_dataset)).count(None) == 5


@pytest.mark.portable
def test_streaming_dataset_is_accepted_by_transform_but_not_by_fit(spark, tmp_path):
    input_directory = str(tmp_path / "in")
    output_directory = str(tmp_path / "out")
    dataset = make_spark_vector_frame(spark, [0, 1, 10])
    dataset.write.parquet(input_directory)
    stream = spark.readStream.schema(dataset.schema).parquet(input_directory)
    scored = KMeans().fit(dataset).transform(stream)
    writer = scored.writeStream.option("checkpointLocation", str(tmp_path / "checkpoint"))
    writer.trigger(availableNow=True).start(output_directory, "parquet").awaitTermination()
    assert get_column(spark.read.parquet(output_directory)) == [0, 0, 1]
    with pytest.raises(InputError, match="stream"):
        KMeans().fit(stream)


@pytest.mark.usefixtures("passes_on_executors")
@pytest.mark.parametrize(
    "properties",
    [{}, {"execution.arrow.useLargeVarTypes": "true"}, {"execution.arrow.maxRecordsPerBatch": "0"}],
)
@pytest.mark.long
def test_fit_with_session_properties_reads_same_rows_as_collect(
    spark, tmp_path, request, properties
):
    for key, value in ({"legacy.timeParserPolicy": "LEGACY"} | properties).items():
        spark.conf.set(f"spark.sql.{key}", value)
        request.addfinalizer(partial(spark.conf.unset, f"spark.sql.{key}"))
    csv_path = tmp_path / "days.csv"
    # Only the legacy parser accepts a single digit for "dd".
    csv_path.write_text("".join(f"{day}/01/2024,a\n" for day in (*range(1, 8), 10, 11)))
    dataset = spark.read.csv(str(csv_path), "day date, kind string", dateFormat="dd/MM/yyyy")
    model = KMeans(featuresCols=dataset.columns, scaling="range", handleInvalid="skip").fit(dataset)
    assert sum(model.summary.clusterSizes) == len(model.transform(dataset).collect()) == 9
    store = SparkModelStore(spark)
    save_to_store(store, str(tmp_path / "model"), model, overwrite=False)
    assert load_from_store(store, str(tmp_path / "model")).featureNames == model.featureNames
    assert spark.sparkContext.getLocalProperty("spark.sql.legacy.timeParserPolicy") is None


def test_predict_with_other_case_and_struct_field_resolves_names(struct_dataset, struct_model):
    assert [struct_model.predict(row) for row in struct_dataset.collect()] == [0, 0, 1]
    with pytest.raises(InputError, match="no column 'x'"):
        struct_model.predict({"z": 50, "meta": {"y": 50}})


def test_compute_cost_with_weight_in_struct_field_is_weighted(struct_dataset, struct_model):
    expected = 2 * (3 * 1 + 1 * 9)
    assert struct_model.computeCost(struct_dataset) == expected
    assert struct_model.summary.trainingCost == expected


def test_predict_with_naive_time_ignores_machine_time_zone(spark, tmp_path, set_machine_time_zone):
    times = "(timestamp_ntz'2024-01-01 00:00:00'), (timestamp_ntz'2024-01-01 09:00:00')"
    dataset = spark.sql(f"SELECT * FROM VALUES {times} AS times(at)")
    KMeans(featuresCols=["at"]).fit(dataset).save(str(tmp_path / "model"))
    model = KMeansModel.load(str(tmp_path / "model"))
    set_machine_time_zone("JST-9")
    assert model.predict([datetime(2024, 1, 1, 9)]) == 1


@pytest.mark.portable
@pytest.mark.parametrize("layout", ["unpartitioned", "partitioned", "cached"])
def test_transform_with_vectors_from_parquet_scores_and_keeps_them(spark, tmp_path, layout):
    rows = [(Vectors.dense(0, 1), 0), (Vectors.sparse(2, {1: 2}), 1), (Vectors.dense(9, 9), 9)]
    directory = str(tmp_path / "in")
    writer = spark.createDataFrame(rows, ["features", "x"]).write
    writer.parquet(directory, partitionBy=["x"] if layout == "partitioned" else None)
    dataset = spark.read.parquet(directory)
    if layout == "cached":
        dataset = dataset.cache()
    expected = [(*row, label) for row, label in zip(rows, (0, 0, 1), strict=True)]
    for estimator in (KMeans(), KMeans(featuresCols=["x"])):
        scored = estimator.fit(dataset).transform(dataset).collect()
        assert sorted(scored, key=lambda row: row.x) == expected
    dataset.unpersist()


def test_transform_with_later_filter_prunes_partitions(spark, tmp_path):
    directory = tmp_path / "in"
    writer = make_spark_vector_frame(spark, [0, 9], day=[1, 2]).write
    writer.partitionBy("day").parquet(str(directory))
    dataset = spark.read.parquet(str(directory))
    model = KMeans().fit(dataset)
    for file in (directory / "day=2").glob("*.parquet"):
        file.write_text("not Parquet")
    assert get_column(model.transform(dataset).where("day = 1")) == [0]


@pytest.mark.parametrize("estimator", [KMeans, BisectingKMeans, KMedoids])
def test_model_after_pickling_predicts_in_udf(spark, estimator):
    dataset = make_spark_vector_frame(spark, [0, 1, 10])
    model = estimator(k=2).fit(dataset)
    assert pickle.loads(pickle.dumps(model)).predict([9]) == 1
    udf = F.udf(lambda features: model.predict(features), "int")
    assert get_column(dataset.select(udf("features").alias("prediction"))) == [0, 0, 1]
    assert model.copy().summary.clusterSizes == [2, 1]


def test_fit_with_rdd_api_vectors_reads_them_as_features(spark):
    vectors = [
        RddApiVectors.dense(0, 1),
        RddApiVectors.sparse(2, {1: 2}),
        RddApiVectors.dense(9, 9),
    ]
    dataset = spark.createDataFrame([(vector,) for vector in vectors], ["features"])
    model = KMeans().fit(dataset)
    assert get_column(model.transform(dataset)) == [0, 0, 1]
    assert [model.predict(vector) for vector in vectors] == [0, 0, 1]


@pytest.mark.long
def test_transform_with_pandas_on_spark_frame_keeps_type_and_index(spark):
    import pyspark.pandas as ps

    index = pd.Index(list("pqr"), name="customer")
    rows = make_frame(x=[0.0, 1.0, 10.0], note=list("abc")).set_axis(index)
    model = KMeans(featuresCols=["x"]).fit(ps.from_pandas(rows))
    scored = model.transform(ps.from_pandas(rows))
    assert isinstance(scored, ps.DataFrame)
    pd.testing.assert_frame_equal(scored.to_pandas().sort_index(), model.transform(rows))
    assert evaluate(model, ps.from_pandas(rows)) == evaluate(model, rows)


@pytest.mark.portable
def test_category_of_any_type_matches_in_transform_and_predict(spark):
    expressions = {
        "a": "CAST(1.5 + id AS decimal(5, 2))",
        "b": "CAST(0.1 + id AS float)",
        "c": "CAST(0.0001 * (1 + id) AS double)",
        "d": "timestamp_millis(500 + 1000 * id)",
        "e": "id = 0",
        "f": "date_from_unix_date(CAST(id AS int))",
    }
    names = list(expressions)
    dataset = spark.range(2).selectExpr(*(f"{expressions[name]} AS {name}" for name in names))
    model = KMeans(featuresCols=names, categoryCols=names, distanceCol="distance").fit(dataset)
    assert get_column(model.transform(dataset), "distance") == [0, 0]
    for row in dataset.collect():
        assert transform_row(model.state.pipeline, row, True).values.sum() == len(names)
