"""An imported model predicts as its source does, and works like any other model."""

import duckdb
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from pyspark import ml
from pyspark.ml import clustering, feature
from sklearn import cluster
from sklearn.compose import ColumnTransformer
from sklearn.decomposition import PCA
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, OneHotEncoder, StandardScaler

import sparkkm
import sparkkm.sklearn
from sparkkm import InputError, import_model

NAMES = ["age", "income", "visits"]
GENERATOR = np.random.default_rng(0)
BLOBS = GENERATOR.normal(size=(120, 3)) + np.repeat([[0, 0, 9], [9, 0, 0], [0, 9, 0]], 40, 0)
ROWS = pd.DataFrame(BLOBS * [1, 1000, 0.1] + [30, 0, 5], columns=NAMES)
# These lie between the clusters and beyond the range of the fit, where a wrong scale shows.
NEW_ROWS = pd.DataFrame(
    GENERATOR.uniform(-3, 12, (500, 3)) * [1, 1000, 0.1] + [30, 0, 5], None, NAMES
)


def create_kmeans():
    return cluster.KMeans(3, n_init=3, random_state=0)


def create_column_transformer(columns):
    steps = [("range", MinMaxScaler(), columns), ("none", StandardScaler(), [])]
    return ColumnTransformer([*steps, ("kept", "passthrough", slice(0, 1))])


def check_imported_model(model, expected, tmp_path):
    """Check that `model` assigns `NEW_ROWS` to `expected`, after saving and in SQL too."""
    model.save(tmp_path)
    model = sparkkm.load(tmp_path)
    assert model.transform(NEW_ROWS.assign(constant=70))["prediction"].tolist() == expected
    connection = duckdb.connect()
    connection.register("rows", NEW_ROWS.assign(constant=70))
    assert connection.sql(model.toSQL("rows", "duckdb")).df()["prediction"].tolist() == expected


@pytest.mark.parametrize(
    "steps",
    [
        [create_kmeans()],
        [StandardScaler(), cluster.MiniBatchKMeans(3, n_init=3, random_state=0)],
        [StandardScaler(with_mean=False), "passthrough", create_kmeans()],
        [StandardScaler(with_std=False), make_pipeline(MinMaxScaler((-2, 5)), create_kmeans())],
        [create_column_transformer(["visits", "income"]), StandardScaler(), create_kmeans()],
        [create_column_transformer([2]), create_kmeans()],
        [MinMaxScaler(), sparkkm.sklearn.KMeans(3)],
    ],
)
def test_import_of_sklearn_pipeline_gives_same_predictions(steps, tmp_path):
    pipeline = make_pipeline(*steps).fit(ROWS)
    check_imported_model(import_model(pipeline), pipeline.predict(NEW_ROWS).tolist(), tmp_path)


@pytest.mark.parametrize("columns", [[2, 1], [2]])
def test_import_of_pipeline_fitted_on_matrix_reads_matrix(columns):
    pipeline = make_pipeline(create_column_transformer(columns), create_kmeans()).fit(ROWS.values)
    model = import_model(pipeline, featuresCols=None if len(columns) == 2 else [0, 2])
    predictions = model.transform(NEW_ROWS.values)[:, -1]
    assert predictions.tolist() == pipeline.predict(NEW_ROWS.values).tolist()


def test_import_of_selection_from_integer_labels_requires_feature_names():
    rows, new_rows = (frame.set_axis([2, 0, 1], axis=1) for frame in (ROWS, NEW_ROWS))
    pipeline = make_pipeline(create_column_transformer([2]), create_kmeans()).fit(rows)
    with pytest.raises(InputError, match=r"featuresCols=\[0, 2\]"):
        import_model(pipeline)
    model = import_model(pipeline, featuresCols=[2, 1])
    assert model.predict(new_rows).tolist() == pipeline.predict(new_rows).tolist()


def test_import_of_scaler_that_only_centers_has_no_scaling():
    pipeline = make_pipeline(StandardScaler(with_std=False), create_kmeans()).fit(ROWS)
    model = import_model(pipeline)
    assert model.getScaling() == "none"
    assert model.computeCost(NEW_ROWS) == pytest.approx(-pipeline.score(NEW_ROWS))


def test_import_with_feature_names_reads_those_columns(tmp_path):
    fitted = create_kmeans().fit(ROWS.values)
    model = import_model(fitted, featuresCols=NAMES)
    np.testing.assert_array_equal(model.clusterCenters(), fitted.cluster_centers_)
    check_imported_model(model, fitted.predict(NEW_ROWS.values).tolist(), tmp_path)
    with pytest.raises(InputError, match="has 3 features"):
        import_model(fitted, featuresCols=NAMES[:2])


@pytest.mark.parametrize("column_count", [50, 2_000, 100_000])
def test_import_of_model_of_sparse_rows_gives_same_predictions(column_count, tmp_path):
    rows = scipy.sparse.csr_matrix(np.abs(BLOBS))
    rows.resize(len(BLOBS), column_count)
    fitted = create_kmeans().fit(rows)
    import_model(fitted, rows).save(tmp_path)
    model = sparkkm.load(tmp_path)
    np.testing.assert_array_equal(model.clusterCenters(), fitted.cluster_centers_)
    new_rows = scipy.sparse.hstack([rows[:, :-1], np.ones((len(BLOBS), 1))], "csr")
    assert model.computeCost(new_rows) == pytest.approx(-fitted.score(new_rows))
    refitted = sparkkm.KMeans(k=3).refit(new_rows, import_model(fitted))
    for result in (model, model.update(new_rows), refitted):
        assert result.predict(new_rows).tolist() == fitted.labels_.tolist()


def test_refit_from_imported_model_keeps_its_ids():
    initial_centers = StandardScaler().fit_transform(ROWS)[[50, 100, 0]]
    kmeans = cluster.KMeans(3, init=initial_centers, n_init=1)
    pipeline = make_pipeline(StandardScaler(), kmeans).fit(ROWS)
    estimator = sparkkm.KMeans(k=3, featuresCols="*", scaling="standard")
    model = estimator.refit(ROWS[10:], import_model(pipeline))
    assert model.predict(ROWS).tolist() == [2] * 40 + [0] * 40 + [1] * 40


@pytest.mark.parametrize("scaler_class", [StandardScaler, MinMaxScaler])
def test_refit_from_imported_model_with_extreme_row_keeps_assignments(scaler_class):
    pipeline = make_pipeline(scaler_class(), create_kmeans()).fit(ROWS)
    previous = import_model(pipeline)
    estimator = sparkkm.KMeans(k=3, featuresCols="*", scaling=previous.getScaling())
    model = estimator.refit(pd.concat([ROWS, ROWS[:1].assign(age=1e6)]), previous)
    assert model.predict(ROWS).tolist() == pipeline.predict(ROWS).tolist()


def test_refit_keeps_imported_scaler_that_does_not_center(tmp_path):
    scaler = StandardScaler(with_mean=False)
    scaled = scaler.fit_transform(ROWS)
    pipeline = make_pipeline(scaler, create_kmeans()).fit(ROWS)
    model = import_model(pipeline)
    estimator = sparkkm.KMeans(
        k=3, featuresCols=NAMES[::-1], scaling="standard", distanceMeasure="cosine"
    )
    directions = scaled / np.linalg.norm(scaled, axis=1, keepdims=True)
    sums = pd.DataFrame(directions).groupby(pipeline.predict(ROWS)).sum()
    expected_cost = len(ROWS) - np.linalg.norm(sums, axis=1).sum()
    for _ in range(2):
        estimator.refit(ROWS, model).write().overwrite().save(tmp_path)
        model = sparkkm.load(tmp_path)
        assert model.computeCost(ROWS) == pytest.approx(expected_cost)


def test_import_with_dataset_has_statistics_of_its_rows():
    fitted = create_kmeans().fit(ROWS)
    with pytest.raises(InputError, match="cannot be updated"):
        import_model(fitted).update(ROWS)
    model = import_model(fitted, ROWS)
    assert model.state.stats.total_cost == pytest.approx(fitted.inertia_)
    assert model.state.stats.sizes.tolist() == np.bincount(fitted.labels_).tolist()
    scored = model.copy().setAnomalyScoreCol("score").transform(ROWS)
    assert (scored["score"] ** 2).groupby(fitted.labels_).mean().tolist() == pytest.approx([1] * 3)
    assert model.featureImportances.idxmax() == "income"
    assert sum(model.update(ROWS).summary.clusterWeights) == 2 * len(ROWS)


@pytest.mark.parametrize("name", ["KMeans", "BisectingKMeans", "KMedoids"])
def test_import_of_sparkkm_estimator_gives_model_of_its_algorithm(name, tmp_path):
    fitted = getattr(sparkkm.sklearn, name)(4, scaling="auto").fit(ROWS, sample_weight=ROWS["age"])
    model = import_model(fitted)
    assert type(model) is getattr(sparkkm, f"{name}Model")
    check_imported_model(model, fitted.predict(NEW_ROWS).tolist(), tmp_path)


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([cluster.BisectingKMeans(3)], "sklearn's BisectingKMeans"),
        ([StandardScaler()], "sklearn's StandardScaler"),
        ([PCA(2), create_kmeans()], "sklearn's PCA"),
        ([MinMaxScaler(clip=True), create_kmeans()], "MinMaxScaler with clip=True"),
        ([ColumnTransformer([("a", OneHotEncoder(), [0])]), create_kmeans()], "OneHotEncoder"),
        ([create_column_transformer([0]), create_kmeans()], "uses an input column twice"),
        (
            [
                ColumnTransformer([("a", "passthrough", [0])], transformer_weights={"a": 2}),
                create_kmeans(),
            ],
            "transformer_weights",
        ),
        ([StandardScaler(), sparkkm.sklearn.KMeans(3, balanced=True)], "with constraints"),
        ([StandardScaler(), sparkkm.sklearn.KMeans(3, scaling="range")], "with scaling"),
        ([MinMaxScaler(), sparkkm.sklearn.KMeans(3, features_cols=np.arange(2))], "a selection"),
        (
            [MinMaxScaler(), sparkkm.sklearn.KMeans(3, category_cols=[0], scaling="none")],
            "with categoryCols",
        ),
    ],
)
def test_import_of_other_sklearn_pipeline_names_unsupported_step(steps, message):
    with pytest.raises(InputError, match=message):
        import_model(make_pipeline(*steps).fit(ROWS))


def test_import_of_unfitted_or_unknown_object_names_it():
    with pytest.raises(InputError, match="KMeans before it is fitted"):
        import_model(create_kmeans())
    with pytest.raises(InputError, match="pandas's DataFrame"):
        import_model(ROWS)


def fit_mllib_pipeline(spark, stages, **params):
    """Fit k-means behind an assembler of `ROWS` with a constant column, and behind `stages`."""
    assembler = feature.VectorAssembler(inputCols=[*NAMES, "constant"], outputCol="raw")
    params = {
        "featuresCol": "scaled",
        "k": 3,
        "maxIter": 2,
        "initMode": "random",
        "seed": 1,
    } | params
    pipeline = ml.Pipeline(stages=[assembler, *stages, clustering.KMeans(**params)])
    return pipeline.fit(spark.createDataFrame(ROWS.assign(constant=7.0)).coalesce(1))


@pytest.mark.long
@pytest.mark.parametrize(
    ("scaler_class", "scaler_params", "distance"),
    [
        (feature.StandardScaler, {}, "euclidean"),
        (feature.StandardScaler, {"withMean": True}, "cosine"),
        (feature.StandardScaler, {"withMean": True, "withStd": False}, "euclidean"),
        (feature.MinMaxScaler, {"min": -1.0, "max": 3.0}, "euclidean"),
    ],
)
def test_import_of_mllib_pipeline_gives_same_predictions(
    spark, scaler_class, scaler_params, distance, tmp_path
):
    scaler = scaler_class(inputCol="raw", outputCol="scaled", **scaler_params)
    pipeline = fit_mllib_pipeline(spark, [scaler], distanceMeasure=distance)
    new_rows = spark.createDataFrame(NEW_ROWS.assign(constant=70.0)).coalesce(1)
    predictions = pipeline.transform(new_rows)
    expected = [row.prediction for row in predictions.select("prediction").collect()]
    model = import_model(pipeline, ROWS.assign(constant=7))
    check_imported_model(model, expected, tmp_path)
    scored = model.copy().setAnomalyScoreCol("score").transform(ROWS.assign(constant=7))
    np.testing.assert_allclose((scored["score"] ** 2).groupby(scored["prediction"]).mean(), 1)
    assert model.clusterCenters()[0][-1] == pytest.approx(7)
    for stages, column in [(pipeline.stages[1:], "raw"), (pipeline.stages[2:], "scaled")]:
        vectors = [row[0].toArray() for row in predictions.select(column).collect()]
        model = import_model(ml.PipelineModel(stages))
        assert model.getFeaturesCol() == column
        assert model.predict(np.array(vectors)).tolist() == expected


@pytest.mark.long
def test_import_of_other_mllib_pipeline_names_unsupported_stage(spark):
    scaler = feature.MinMaxScaler(inputCol="raw", outputCol="scaled")
    assembler, scaler, kmeans = fit_mllib_pipeline(spark, [scaler], distanceMeasure="cosine").stages
    for stages, message in [
        ([clustering.KMeans()], "pyspark's KMeans\\."),
        ([assembler, feature.Normalizer(), kmeans], "Normalizer as stage 1"),
        ([assembler, kmeans], "output 'raw' is not the next stage's input 'scaled'"),
        ([feature.VectorAssembler(inputCols=["a", "b"], outputCol="scaled"), kmeans], "joins"),
        ([assembler, scaler, kmeans], "constant feature 3 under the cosine"),
    ]:
        with pytest.raises(InputError, match=message):
            import_model(ml.PipelineModel(stages) if stages[1:] else stages[0])
