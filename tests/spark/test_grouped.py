"""GroupedClustering gives the same results on Spark as in memory."""

from datetime import datetime, timezone

import numpy as np
import pandas as pd
import pytest
from pyspark.ml import Pipeline, PipelineModel
from pyspark.ml.linalg import Vectors
from pyspark.sql import functions as F

import sparkkm
from sparkkm import FewerClustersWarning, GroupedClustering, KMeans, KMedoids
from sparkkm.core.grouped.fit import GroupingTuning
from sparkkm.core.grouped.shards import ShardingTuning
from sparkkm.core.persistence.store import ArrowStore
from sparkkm.ml.loading import load_any_model
from sparkkm.ml.saving import save_to_store
from sparkkm.spark.store import SparkModelStore
from tests.grouped_cases import ALWAYS_STACK, NEVER_STACK, assert_same_outputs, make_sales
from tests.helpers import get_column, make_spark_frame


def get_plan(frame, capsys):
    frame.explain()
    return capsys.readouterr().out


@pytest.mark.long
@pytest.mark.portable
@pytest.mark.filterwarnings("ignore:1 of 7 groups")
def test_skewed_fit_refit_and_transform_equal_those_in_memory(
    spark, set_tuning, passes_on_executors, capsys
):
    rows = pd.concat([make_sales(6, 20), make_sales(1, 400, seed=1)], ignore_index=True)
    rows["id"] = rows.index
    rows["store"] = (rows["store"] + 2**60).astype("Int64").mask(rows["store"] == 5)
    rows.loc[0, "store"] = 7  # too few rows for k
    rows.loc[rows["store"] == 2**60 + 1, "x"] = np.inf
    estimator = KMeans(k=3, effort=0, featuresCols=["x", "y", "color"], scaling="standard")
    estimator.setParams(handleInvalid="keep", distanceCol="distance")
    grouped = GroupedClustering(estimator=estimator, groupCols=["store"])
    frame = make_spark_frame(spark, files=3, **rows)
    previous = grouped.fit(rows.iloc[:300])
    expected = grouped.refit(rows, previous)
    set_tuning(GroupingTuning(max_group_bytes=5000, min_bucket_count=2, subset_count=1))
    with pytest.warns(FewerClustersWarning, match=r"1 of 7 groups.*store=7: Found 1 clusters"):
        model = grouped.refit(frame, previous)
    pd.testing.assert_frame_equal(model.groupSummary, expected.groupSummary)

    expected_rows = expected.transform(rows).drop(columns="store")
    sharding = ShardingTuning(max_broadcast_bytes=0, shard_bytes=model.state.table.nbytes / 2)
    for tunings in ((ALWAYS_STACK,), (NEVER_STACK, sharding)):
        set_tuning(*tunings)
        scored = model.with_core(model.core).transform(frame)
        assert ("Exchange" in get_plan(scored, capsys)) == (sharding in tunings)
        actual = scored.drop("store").toPandas().sort_values("id", ignore_index=True)
        assert_same_outputs(actual.astype({"prediction": "Int32"}), expected_rows)
    selected = scored.where(F.col("id") >= 500).select("id", "prediction").orderBy("id")
    assert get_column(selected) == get_column(expected_rows[500:])


@pytest.mark.portable
def test_model_saved_through_spark_keeps_time_keys(spark, tmp_path, set_session_time_zone):
    set_session_time_zone("Asia/Tokyo")
    times = [datetime(2027, 1, 1, hour, tzinfo=timezone.utc) for hour in (1, 2)]
    frame = make_spark_frame(spark, time=times * 2, id=[1, 2, 3, 4], x=[0.0, 10.0, 1.0, 11.0])
    estimator = KMedoids(featuresCols=["x"], idCol="id")
    model = GroupedClustering(estimator=estimator, groupCols=["time"]).fit(frame)
    save_to_store(SparkModelStore(spark), str(tmp_path), model, overwrite=True)
    loaded = load_any_model(ArrowStore(), str(tmp_path))
    assert loaded.groupSummary["time"].tolist() == times
    assert loaded.getModel(times[1]).medoidIds == [2, 4]
    assert get_column(loaded.transform(frame)) == [0, 0, 1, 1]
    assert loaded.predict(frame.collect()).tolist() == [0, 0, 1, 1]


@pytest.mark.long
def test_pipeline_with_sparse_vectors_is_saved_and_loaded(spark, tmp_path, set_tuning):
    vectors = [Vectors.sparse(100, {index % 4: 1.0 + index}) for index in range(8)]
    rows = [("ab"[index % 2], vector) for index, vector in enumerate(vectors)]
    frame = spark.createDataFrame(rows, ["store", "features"])
    grouped = GroupedClustering(estimator=KMeans(distanceMeasure="cosine"), groupCols=["store"])
    Pipeline(stages=[grouped]).fit(frame).save(str(tmp_path / "model"))
    model = PipelineModel.load(str(tmp_path / "model"))
    expected = [1, 1, 0, 0] * 2
    assert get_column(model.transform(frame)) == expected
    set_tuning(ShardingTuning(max_broadcast_bytes=0, shard_bytes=0))
    scored = model.stages[0].with_core(model.stages[0].core).transform(frame).collect()
    assert [row.prediction for row in sorted(scored, key=lambda row: row[1].values[0])] == expected


@pytest.mark.long
def test_stream_is_scored_unless_the_models_need_a_shuffle(spark, tmp_path, set_tuning):
    rows = make_sales()
    estimator = KMeans(effort=0, featuresCols=["x", "y"], scaling="standard")
    model = GroupedClustering(estimator=estimator, groupCols=["store"]).fit(rows)
    rows.to_parquet(tmp_path / "rows.parquet")
    stream = spark.readStream.schema(spark.read.parquet(str(tmp_path)).schema).parquet(
        str(tmp_path)
    )
    writer = model.transform(stream).writeStream.format("memory").queryName("grouped_scores")
    writer.trigger(availableNow=True).start().awaitTermination()
    assert get_column(spark.table("grouped_scores").orderBy("id")) == model.predict(rows).tolist()
    set_tuning(ShardingTuning(max_broadcast_bytes=0))
    with pytest.raises(sparkkm.InputError, match="foreachBatch"):
        model.with_core(model.core).transform(stream)


@pytest.mark.long
def test_custom_distance_reaches_the_executors(spark):
    sparkkm.register_distance("last digit", lambda rows, centers: abs(rows % 10 - centers.T % 10))
    frame = make_spark_frame(spark, store=[1, 1, 1, 2, 2], x=[1, 101, 9, 3, 8])
    estimator = KMedoids(featuresCols=["x"], distanceMeasure="last digit")
    model = GroupedClustering(estimator=estimator, groupCols=["store"]).fit(frame)
    assert get_column(model.transform(frame)) == [0, 0, 1, 0, 1]
