"""Models saved by earlier releases give the results that were recorded with them."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest

import sparkkm
from sparkkm import InputError
from tests.helpers import DATA

MODEL_DIRECTORIES = sorted(path.parent for path in DATA.glob("models/*/*/expected.json"))
OUTPUT_COLUMNS = ["prediction", "distance", "outlier", "name"]


def assert_stored_results(model, directory):
    """Assert that `model` has the predictions and attributes recorded in `directory`."""
    expected = pd.read_parquet(directory / "expected.parquet")
    rows = expected.drop(columns=OUTPUT_COLUMNS)
    pd.testing.assert_frame_equal(model.transform(rows), expected, rtol=1e-9, atol=1e-9)
    attributes = json.loads((directory / "expected.json").read_text())
    assert model.clusterIds == attributes["clusterIds"]
    assert list(model.clusterNames.values()) == attributes["clusterNames"]
    assert model.featureNames[:50] == attributes["featureNames"]
    assert model.runIds == attributes["runIds"]
    assert list(map(str, getattr(model, "medoidIds", []))) == attributes["medoidIds"]
    np.testing.assert_array_equal(list(model.clusterCenters()), attributes["centers"])
    assert model.computeCost(rows) == pytest.approx(attributes["cost"], rel=1e-9)


@pytest.mark.parametrize(
    "directory", MODEL_DIRECTORIES, ids=lambda path: f"{path.parent.name}-{path.name}"
)
def test_load_released_model_gives_stored_results_also_after_saving(directory, tmp_path):
    model = sparkkm.load(directory)
    assert_stored_results(model, directory)
    model.save(tmp_path / "model")
    assert_stored_results(sparkkm.load(tmp_path / "model"), directory)


def test_fixtures_of_format_2_are_all_present():
    assert sum(path.parent.name == "2" for path in MODEL_DIRECTORIES) == 14


def copy_with_metadata(source_directory, target_directory):
    """Return the copy's metadata file, and its parsed content."""
    shutil.copytree(source_directory, target_directory)
    [file] = target_directory.glob("metadata/part-*")
    return file, json.loads(file.read_text())


def generate_keys(parent):
    """Yield (object, key) for each key of `parent` and of the objects nested in it."""
    for key, value in list(parent.items()):
        yield parent, key
        if isinstance(value, dict) and not key.lower().endswith("parammap"):
            yield from generate_keys(value)


@pytest.mark.parametrize("name", ["1/KMeansModel", "2/auto_scaling", "2/depots", "current"])
def test_load_with_any_key_missing_or_renamed_raises(name, tmp_path):
    source_directory = DATA / "models" / name
    if name == "current":
        source_directory = tmp_path / "current"
        sparkkm.load(DATA / "models/2/depots").save(source_directory)
    file, metadata = copy_with_metadata(source_directory, tmp_path / "model")
    for parent, key in generate_keys(metadata):
        value = parent.pop(key)
        for added in ({}, {f"{key}2": value}, {key: value, "extra": 1}):
            parent.update(added)
            file.write_text(json.dumps(metadata))
            with pytest.raises(InputError, match=key if len(added) < 2 else "extra"):
                sparkkm.load(tmp_path / "model")
            for added_key in added:
                del parent[added_key]
        parent[key] = value


@pytest.mark.parametrize(
    ("section", "key", "value"),
    [
        ("model", "knees", [0.0]),
        ("model", "knees", None),
        ("model", "scales", "1"),
        ("model", "nodes", [0, 1, 7]),
        ("model", "ids", [0, 1]),
        ("paramMap", "handleInvalids", "skip"),
    ],
)
def test_load_with_inconsistent_value_raises(section, key, value, tmp_path):
    file, metadata = copy_with_metadata(DATA / "models/2/auto_scaling", tmp_path / "model")
    metadata[section][key] = value
    file.write_text(json.dumps(metadata))
    with pytest.raises(InputError, match=f"damaged: .*{key}"):
        sparkkm.load(tmp_path / "model")
