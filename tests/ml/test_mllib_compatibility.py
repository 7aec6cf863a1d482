"""The behavior that a program written for MLlib relies on."""

import numpy as np
import pyspark.ml.clustering as mllib
import pytest
from pyspark.ml import Pipeline, PipelineModel
from pyspark.ml.evaluation import ClusteringEvaluator
from pyspark.ml.feature import VectorAssembler
from pyspark.ml.functions import array_to_vector
from pyspark.ml.linalg import Vectors
from pyspark.ml.tuning import CrossValidator, CrossValidatorModel, ParamGridBuilder

import sparkkm
from sparkkm import ClusterEvaluator, InputError, KMeans, KMeansModel, KMedoids, choose_k, evaluate
from tests.helpers import (
    get_centers,
    get_column,
    load_four_groups,
    make_spark_frame,
    make_spark_vector_frame,
    make_vector_frame,
)


@pytest.fixture(scope="module")
def raw_rows(spark):
    """Four clusters of 20 rows, in the columns x and y."""
    points = load_four_groups()
    return make_spark_frame(spark, x=points[:, 0], y=points[:, 1])


@pytest.fixture(scope="module")
def vector_rows(spark):
    """The same rows in one Vector column."""
    arrays = make_spark_vector_frame(spark, load_four_groups())
    return arrays.select(array_to_vector("features").alias("features"))


def list_missing_members(expected, actual):
    """Return the public attributes of `expected` that `actual` does not have."""
    public_names = [name for name in dir(expected) if not name.startswith("_")]
    return [name for name in public_names if not hasattr(actual, name)]


@pytest.mark.parametrize("class_name", ["KMeans", "BisectingKMeans"])
def test_estimator_compared_with_mllib_has_same_members_and_defaults(vector_rows, class_name):
    mllib_estimator = getattr(mllib, class_name)()
    estimator = getattr(sparkkm, class_name)()
    mllib_model = mllib_estimator.fit(vector_rows)
    model = estimator.fit(vector_rows)
    assert list_missing_members(mllib_estimator, estimator) == []
    assert list_missing_members(mllib_model, model) == []
    assert list_missing_members(mllib_model.summary, model.summary) == []
    assert repr(model).startswith(repr(mllib_model).replace(mllib_model.uid, model.uid))
    assert model.summary.numIter >= 1
    differing_defaults = {
        param.name
        for param, value in mllib_estimator.extractParamMap().items()
        if estimator.getOrDefault(param.name) != value
    }
    assert differing_defaults <= {"seed", "initMode"}


def test_summary_after_fit_agrees_with_predict_and_transform(vector_rows):
    estimator = KMeans(k=np.int32(4), weightCol=None).setSeed(1).setPredictionCol("group")
    model = estimator.fit(vector_rows)
    summary = model.summary
    assert (summary.k, summary.predictionCol, summary.featuresCol) == (4, "group", "features")
    assert model.numFeatures == 2
    assert summary.cluster.columns == ["group"]
    assert summary.predictions.schema["group"].metadata["ml_attr"]["num_vals"] == 4
    first_vector = vector_rows.first().features
    expected_cluster = summary.cluster.first().group
    assert model.predict(first_vector) == expected_cluster
    assert model.predict(Vectors.sparse(2, enumerate(first_vector))) == expected_cluster
    assert sum(summary.clusterCosts) == pytest.approx(model.computeCost(vector_rows))
    renamed = model.copy().setFeaturesCol("v").transform(vector_rows.toDF("v"))
    assert get_column(renamed, "group") == get_column(summary.cluster, "group")


def test_constructor_with_unknown_param_suggests_similar_name():
    with pytest.raises(TypeError, match="Did you mean 'maxIter'"):
        KMeans(max_iter=3)


def test_pipeline_after_save_and_load_gives_same_predictions(raw_rows, tmp_path):
    assembler = VectorAssembler(inputCols=["x", "y"], outputCol="features")
    Pipeline(stages=[assembler, KMeans(k=4)]).save(str(tmp_path / "pipeline"))
    model = Pipeline.load(str(tmp_path / "pipeline")).fit(raw_rows)
    model.save(str(tmp_path / "model"))
    labels = get_column(PipelineModel.load(str(tmp_path / "model")).transform(raw_rows))
    assert labels == get_column(model.transform(raw_rows))
    assert np.bincount(labels).tolist() == [20] * 4


@pytest.mark.long
def test_cross_validator_with_mllib_evaluator_selects_k_and_saves(vector_rows, tmp_path):
    estimator = KMeans()
    cross_validator = CrossValidator(
        estimator=estimator,
        estimatorParamMaps=ParamGridBuilder().addGrid(estimator.k, [2, 4]).build(),
        evaluator=ClusteringEvaluator(),
        numFolds=2,
        parallelism=2,
        seed=1,
    )
    cross_validator.fit(vector_rows).save(str(tmp_path / "tuned"))
    best_model = CrossValidatorModel.load(str(tmp_path / "tuned")).bestModel
    assert len(best_model.clusterCenters()) == 4


@pytest.mark.long
def test_cross_validator_with_raw_columns_selects_k(raw_rows, tmp_path):
    estimator = KMedoids(featuresCols=["x", "y"], scaling="range")
    ClusterEvaluator(metricName="davies_bouldin").save(str(tmp_path / "evaluator"))
    cross_validator = CrossValidator(
        estimator=estimator,
        estimatorParamMaps=ParamGridBuilder().addGrid(estimator.k, [1, 2, 4]).build(),
        evaluator=ClusterEvaluator.load(str(tmp_path / "evaluator")),
        numFolds=2,
        seed=1,
    )
    assert cross_validator.fit(raw_rows).bestModel.getK() == 4


def test_cluster_evaluator_without_prediction_column_raises(raw_rows):
    with pytest.raises(InputError, match="does not come from a sparkkm model"):
        ClusterEvaluator().evaluate(raw_rows)


@pytest.mark.parametrize("distance", ["euclidean", "cosine"])
def test_load_mllib_model_gives_same_centers_and_predictions(vector_rows, tmp_path, distance):
    mllib_estimator = mllib.KMeans(k=4, distanceMeasure=distance, predictionCol="group")
    mllib_model = mllib_estimator.fit(vector_rows)
    mllib_model.save(str(tmp_path / "model"))
    model = KMeansModel.load(str(tmp_path / "model"))
    np.testing.assert_array_equal(get_centers(model), get_centers(mllib_model))
    expected = get_column(mllib_model.transform(vector_rows), "group")
    assert get_column(model.transform(vector_rows), "group") == expected


def test_cluster_evaluator_with_copied_model_uses_params_of_each_copy(spark):
    rows = make_spark_vector_frame(spark, [0, 2, 50, 52])
    renamed_rows = make_spark_vector_frame(spark, [4, 51]).toDF("v")
    model = KMeans().fit(rows)
    predictions = model.transform(rows)
    renamed_predictions = model.copy().setFeaturesCol("v").transform(renamed_rows)
    evaluator = ClusterEvaluator(metricName="cost")
    assert evaluator.evaluate(predictions) == 4
    assert evaluator.evaluate(renamed_predictions) == 9


def test_public_functions_with_pipeline_or_wrong_row_length_raise():
    rows = make_vector_frame([0, 2, 50, 52])
    pipeline = Pipeline(stages=[KMeans()])
    pipeline_model = pipeline.fit(rows)
    [model] = pipeline_model.stages
    for call in (
        lambda: evaluate(pipeline_model, rows),
        lambda: choose_k(pipeline, rows, [2]),
        lambda: KMeans().refit(rows, pipeline_model),
        lambda: model.alignTo(pipeline_model),
    ):
        with pytest.raises(TypeError, match="pass the clustering stage"):
            call()
    with pytest.raises(InputError, match="has 1 features, but the row has 2"):
        model.predict([1, 2])


@pytest.mark.parametrize("distance", ["euclidean", "cosine"])
def test_to_mllib_without_scaling_gives_same_predictions(spark, tmp_path, distance):
    rows = spark.createDataFrame([(Vectors.dense(row),) for row in load_four_groups()], ["point"])
    model = KMedoids(k=4, featuresCol="point", distanceMeasure=distance).fit(rows)
    model.toMLlib().save(str(tmp_path / "model"))
    mllib_model = mllib.KMeansModel.load(str(tmp_path / "model"))
    assert get_column(mllib_model.transform(rows)) == get_column(model.transform(rows))


def test_to_mllib_with_scaling_raises():
    with pytest.raises(InputError, match="cannot express scaling"):
        KMeans(scaling="auto").fit(make_vector_frame(load_four_groups())).toMLlib()
