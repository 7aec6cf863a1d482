"""The scikit-learn estimators pass its checks, and give the results of the library."""

import inspect
import pickle
import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse
from scipy.spatial.distance import cdist
from sklearn.cluster import KMeans as ReferenceKMeans
from sklearn.metrics import adjusted_rand_score, make_scorer
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import estimator_checks

import sparkkm
from sparkkm import InputError
from sparkkm.params import OUTPUT_FIELD_BY_PARAM, PARAM_DEFINITIONS
from sparkkm.sklearn import BisectingKMeans, KMeans, KMedoids
from tests.helpers import ROOT

LABELS = np.repeat([0, 1, 2], [40, 30, 20])
POINTS = np.random.default_rng(0).normal(size=(90, 3)) + np.eye(3)[LABELS] * 9
FRAME = pd.DataFrame(POINTS, columns=["x", "y", "prediction"])
each_estimator = pytest.mark.parametrize("estimator_class", [KMeans, BisectingKMeans, KMedoids])


@each_estimator
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_estimator_passes_every_check_of_scikit_learn(estimator_class):
    estimator_checks.check_estimator(estimator_class())
    name = estimator_class.__name__
    estimator_checks.check_dataframe_column_names_consistency(name, estimator_class())
    estimator_checks.check_transformer_get_feature_names_out_pandas(name, estimator_class())
    estimator_checks.check_set_output_transform_pandas(name, estimator_class())


def test_import_and_fit_do_not_import_pyspark():
    code = (
        "import sys, sparkkm; sparkkm.sklearn.KMeans(2).fit([[0], [1], [5]]);"
        "sys.exit('pyspark' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT, timeout=600)


@each_estimator
def test_constructor_has_each_param_in_snake_case_with_its_default(estimator_class):
    omitted = {"k", "seed", "featuresCol", "weightCol", "topN", "distanceTable"}
    omitted |= {"intermediateStorageLevel", "solver", "maxBlockSizeInMB", *OUTPUT_FIELD_BY_PARAM}
    expected = {"n_clusters": 8, "random_state": 0}
    for name, definition in PARAM_DEFINITIONS[estimator_class._algorithm].items():
        if name not in omitted:
            is_unset = name in ("scaling", "refine", "tol", "costTol")
            snake_case = re.sub("([A-Z])", r"_\1", name).lower()
            expected[snake_case] = None if is_unset else definition.default
    parameters = inspect.signature(estimator_class).parameters
    assert {name: parameter.default for name, parameter in parameters.items()} == expected


@each_estimator
def test_fit_on_matrix_or_dataframe_gives_model_of_library(estimator_class):
    expected = getattr(sparkkm, estimator_class.__name__)(k=5, seed=3).fit(POINTS)
    for rows in (POINTS, FRAME, pd.DataFrame(POINTS)):
        fitted = estimator_class(5, random_state=3).fit(rows)
        np.testing.assert_allclose(fitted.cluster_centers_, expected.clusterCenters())
        assert fitted.labels_.tolist() == expected.predict(POINTS).tolist()
        assert fitted.inertia_ == pytest.approx(expected.summary.trainingCost)
        assert pickle.loads(pickle.dumps(fitted)).predict(rows).tolist() == fitted.labels_.tolist()


@pytest.mark.parametrize("convert", [np.asarray, scipy.sparse.csr_matrix])
def test_weighted_fit_from_same_centers_equals_that_of_scikit_learn(convert):
    rows = convert(POINTS)
    weights = np.arange(90) % 4
    centers = POINTS[[80, 1, 50]]
    fitted = KMeans(3, initial_centers=centers).fit(rows, sample_weight=weights)
    expected = ReferenceKMeans(3, init=centers, n_init=1).fit(rows, sample_weight=weights)
    assert fitted.labels_.tolist() == expected.labels_.tolist()
    assert fitted.inertia_ == pytest.approx(expected.inertia_)
    np.testing.assert_allclose(fitted.cluster_centers_, expected.cluster_centers_)
    np.testing.assert_allclose(fitted.transform(rows), expected.transform(rows))
    assert fitted.score(rows) == pytest.approx(expected.score(rows))
    assert fitted.score(rows, sample_weight=weights) == pytest.approx(-expected.inertia_)


def test_medoids_are_rows_at_medoid_indices_and_include_fixed_ones():
    fitted = KMedoids(3, fixed_ids=[7]).fit(POINTS)
    assert 7 in fitted.medoid_indices_
    np.testing.assert_array_equal(POINTS[fitted.medoid_indices_], fitted.cluster_centers_)
    expected = cdist(POINTS, fitted.cluster_centers_, "cityblock")
    np.testing.assert_allclose(fitted.transform(POINTS), expected)
    named = KMedoids(3, id_col="name", fixed_ids=["row 7"])
    named.fit(FRAME.assign(name=[f"row {index}" for index in range(90)]))
    assert named.medoid_indices_.tolist() == fitted.medoid_indices_.tolist()


def test_grid_search_over_pipeline_on_dataframe_finds_number_of_clusters():
    pipeline = make_pipeline(StandardScaler().set_output(transform="pandas"), KMeans())
    grid = {"kmeans__n_clusters": [2, 3, 6], "kmeans__distance_measure": ["euclidean", "manhattan"]}
    folds = KFold(2, shuffle=True, random_state=0)
    search = GridSearchCV(pipeline, grid, scoring=make_scorer(adjusted_rand_score), cv=folds)
    search.fit(FRAME, LABELS)
    assert search.best_params_["kmeans__n_clusters"] == 3
    assert search.predict(FRAME).tolist() == LABELS.tolist()
    unsupervised = GridSearchCV(KMedoids(), {"n_clusters": [1, 3]}, cv=folds).fit(FRAME)
    assert unsupervised.best_params_ == {"n_clusters": 3}


def test_fit_on_mixed_columns_needs_scaling_and_reads_array_by_position():
    frame = pd.DataFrame({"spend": [20, 22, None, 90, 95], "channel": list("wwwss")})
    with pytest.raises(InputError, match="features mix"):
        KMeans(2, handle_invalid="impute").fit(frame)
    fitted = KMeans(2, scaling="standard", handle_invalid="impute").fit(frame)
    assert fitted.cluster_centers_[1].tolist() == pytest.approx([92.5, 1, 0])
    with pytest.warns(UserWarning, match="does not have valid feature names"):
        assert fitted.predict(frame.to_numpy()).tolist() == [0, 0, 0, 1, 1]
    gower = KMedoids(2, distance_measure="gower").fit(frame.to_numpy())
    assert gower.labels_.tolist() == [0, 0, 0, 1, 1]


def test_column_types_are_kept_without_column_names():
    sizes = pd.Categorical(["small", "large", "medium"], ["small", "medium", "large"], ordered=True)
    frame = pd.DataFrame({7: sizes, 3: [0, 4, 1]})
    gower = KMedoids(1, distance_measure="gower").fit(frame)
    assert gower.transform(frame).ravel().tolist() == pytest.approx([0.375, 0.625, 0])
    assert KMeans(1, scaling="none").fit(frame).cluster_centers_[0, -1] == pytest.approx(5 / 3)
    rows = [[20, "web"], [22, "web"], [90, "shop"]]
    assert KMedoids(2, distance_measure="gower").fit_predict(rows).tolist() == [0, 0, 1]


def test_fit_on_arrow_table_omits_stored_pandas_index():
    table = pa.Table.from_pandas(FRAME.sample(frac=1, random_state=0))
    assert KMeans(3).fit(table).cluster_centers_.shape == (3, 3)


def test_masked_value_is_missing():
    rows = np.ma.masked_equal([[0], [1], [-999], [9]], -999)
    assert KMeans(2, handle_invalid="skip").fit_predict(rows).tolist() == [0, 0, -1, 1]


def test_fit_predict_and_fit_transform_take_sample_weight_by_position():
    assert KMeans(2).fit_predict([[0], [1], [9]], None, [1, 1, 5]).tolist() == [1, 1, 0]
    assert KMeans(1).fit_transform([[0], [4]], None, [3, 1]).tolist() == [[1], [3]]


def test_medoid_indices_with_repeated_ids_are_rows_of_medoids():
    fitted = KMedoids(3, id_col="region").fit(FRAME.assign(region=np.arange(90) // 70))
    np.testing.assert_array_equal(POINTS[fitted.medoid_indices_], fitted.cluster_centers_)


def test_fit_on_numbers_of_unequal_scale_is_accepted_as_by_scikit_learn():
    frame = pd.DataFrame({"income": [0, 1000, 90_000], "age": [1, 2, 3]})
    assert KMeans(2).fit_predict(frame).tolist() == [0, 0, 1]


def test_invalid_row_that_is_skipped_keeps_its_position():
    rows = [[0], [1], [np.nan], [9]]
    fitted = KMeans(2, handle_invalid="skip").fit(rows)
    assert fitted.labels_.tolist() == [0, 0, -1, 1]
    np.testing.assert_array_equal(fitted.transform(rows)[:, 1], [9, 8, np.nan, 0])


@pytest.mark.parametrize("estimator_class", [KMeans, KMedoids])
def test_constraints_hold_for_labels_and_for_predict(estimator_class):
    fitted = estimator_class(3, balanced=True).fit(POINTS)
    assert np.bincount(fitted.labels_).tolist() == [30, 30, 30]
    assert fitted.predict(POINTS).tolist() == fitted.labels_.tolist()
    weights = np.arange(90) % 2 + 1
    fitted.fit(POINTS, sample_weight=weights)
    assert np.bincount(fitted.labels_).tolist() == [30, 30, 30]
    assert np.mean(fitted.predict(POINTS) == fitted.labels_) > 0.8
    fitted = estimator_class(3, capacity=47).fit(POINTS, sample_weight=weights)
    assert np.bincount(fitted.labels_, weights).max() <= 47


@pytest.mark.parametrize(
    ("params", "weights", "message"),
    [
        ({"n_clusters": 91}, None, "n_samples=90 must be at least n_clusters=91"),
        ({"max_iter": -1}, None, "max_iter must be at least 0"),
        ({"distance_measure": "cosin"}, None, "distance_measure .* Did you mean 'cosine'"),
        ({}, [1, 2], r"shape \(90,\)"),
        ({}, np.arange(90) - 1, "sample_weight.* is negative"),
    ],
)
def test_fit_with_invalid_argument_names_it(params, weights, message):
    with pytest.raises(InputError, match=message):
        KMeans(**params).fit(POINTS, sample_weight=weights)
