"""Saving and loading of models."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from pyspark.ml.linalg import Vectors

import sparkkm
from sparkkm import BisectingKMeans, BisectingKMeansModel, InputError, KMeans, KMeansModel, KMedoids
from tests.helpers import DATA, get_centers, get_column, make_frame, make_vector_frame

MIXED_ROWS = make_frame(
    x=[0.0, 1.0, None, 10.0, 12.0, 30.0], kind=list("aaabbc"), id=list("uvwxyz")
)
FORMAT_1_DIRECTORY = DATA / "models" / "1"


@pytest.fixture
def cosine_tree_directory(tmp_path):
    """The directory of a saved bisecting model with the cosine distance."""
    estimator = BisectingKMeans(k=2, distanceMeasure="cosine", distanceCol="d")
    estimator.fit(make_vector_frame([[1, 0], [0, 1]])).save(tmp_path / "model")
    return tmp_path / "model"


@pytest.mark.parametrize("estimator_class", [KMeans, BisectingKMeans, KMedoids])
def test_load_after_save_restores_state_and_params(tmp_path, estimator_class):
    estimator = estimator_class(
        k=3,
        featuresCols=["x", "kind"],
        scaling="standard",
        handleInvalid="impute",
        idCol="id",
        distanceCol="d",
    )
    model = estimator.fit(MIXED_ROWS)
    model.save(str(tmp_path / "model"))
    loaded = type(model).load(str(tmp_path / "model"))
    pd.testing.assert_frame_equal(
        loaded.transform(MIXED_ROWS), model.transform(MIXED_ROWS), check_flags=False
    )
    np.testing.assert_array_equal(get_centers(loaded), get_centers(model))
    assert loaded.uid == model.uid
    assert loaded.featureNames == model.featureNames
    assert not loaded.hasSummary
    assert loaded.explainParams() == model.explainParams()
    assert sparkkm.evaluate(loaded, MIXED_ROWS) == sparkkm.evaluate(model, MIXED_ROWS)


@pytest.mark.parametrize("class_name", ["KMeansModel", "BisectingKMeansModel", "KMedoidsModel"])
def test_load_format_1_model_gives_stored_clusters(class_name):
    model = getattr(sparkkm, class_name).load(FORMAT_1_DIRECTORY / class_name)
    assert get_column(model.transform(MIXED_ROWS)) == [0, 0, 0, 1, 1, 2]
    assert get_centers(model)[2].tolist() == pytest.approx([30, 0, 0, 1])


def test_load_format_1_categories_matches_them_exactly(tmp_path):
    KMeansModel.load(FORMAT_1_DIRECTORY / "spellings").save(tmp_path / "resaved")
    rows = make_frame(city=["Lyon", "lyon", "Lyon ", "LYON"], code=["1", "2", "1.0", "2"])
    for directory in (FORMAT_1_DIRECTORY / "spellings", tmp_path / "resaved"):
        predictions = KMeansModel.load(directory).setHandleInvalid("keep").transform(rows)
        assert get_column(predictions) == [0, 1, 2, 1]
        assert get_column(predictions, "d") == [0, 0, 0, 1]


def test_load_format_1_sparse_model_predicts_sparse_vectors():
    model = KMeansModel.load(FORMAT_1_DIRECTORY / "sparse")
    assert [model.predict(Vectors.sparse(1000, {index: 1.0})) for index in (5, 999)] == [0, 1]


def test_load_sparse_model_restores_centers(tmp_path):
    rows = make_frame(features=[Vectors.sparse(10**6, {index: 2.0}) for index in (5, 999_999)])
    KMedoids(distanceMeasure="cosine").fit(rows).save(tmp_path / "model")
    centers = get_centers(sparkkm.KMedoidsModel.load(tmp_path / "model"))
    assert centers[:, [5, -1]].tolist() == [[0, 2], [2, 0]]


def test_load_cosine_tree_restores_distance_and_tree(cosine_tree_directory):
    model = BisectingKMeansModel.load(cosine_tree_directory)
    assert get_column(model.transform(make_vector_frame([[10, 0]])), "d") == [0]
    assert model.linkage().shape == (1, 4)


def test_load_with_other_model_class_raises(cosine_tree_directory):
    message = r"holds a sparkkm\.BisectingKMeansModel, not a sparkkm\.KMeansModel"
    with pytest.raises(InputError, match=message):
        KMeansModel.load(cosine_tree_directory)


def test_load_newer_format_raises(cosine_tree_directory):
    [metadata_file] = cosine_tree_directory.glob("metadata/part-*")
    metadata = json.loads(metadata_file.read_text())
    metadata_file.write_text(json.dumps(metadata | {"formatVersion": 99}))
    with pytest.raises(InputError, match="format version 99"):
        BisectingKMeansModel.load(cosine_tree_directory)


def test_save_to_existing_model_requires_overwrite(tmp_path):
    rows = make_vector_frame([0, 1, 5])
    KMeans(k=2).fit(rows).save(tmp_path)
    new_model = KMeans(k=3).fit(rows)
    with pytest.raises(InputError, match="already exists"):
        new_model.save(tmp_path)
    new_model.write().overwrite().save(str(tmp_path))
    assert KMeansModel.load(tmp_path).clusterIds == [0, 1, 2]


def test_load_with_metadata_of_earlier_save_raises(tmp_path):
    directory = tmp_path / "model"
    rows = make_vector_frame([0, 1, 5])
    KMeans(k=2).fit(rows).save(directory)
    shutil.copytree(directory / "metadata", tmp_path / "old_metadata")
    KMeans(k=3).fit(rows).write().overwrite().save(str(directory))
    shutil.rmtree(directory / "metadata")
    shutil.copytree(tmp_path / "old_metadata", directory / "metadata")
    with pytest.raises(InputError, match="interrupted"):
        KMeansModel.load(directory)
