"""The typed configuration, and the independence of the core model from PySpark."""

import subprocess
import sys

import pytest

from sparkkm import InputError
from sparkkm.core.config import create_fit_config


def test_create_fit_config_without_params_uses_defaults_of_algorithm():
    config = create_fit_config("kmedoids", {"seed": None})
    assert (config.k, config.seed, config.features.distance_measure) == (2, 0, "manhattan")
    assert config.is_search_enabled
    assert not config.has_constraints
    assert config.get_cost_tol(default=0.5) == 0.5


def test_create_fit_config_with_default_value_set_marks_it_explicit():
    config = create_fit_config("kmeans", {"scaling": "none", "tol": 1e-4})
    assert config.features.is_scaling_explicit
    assert not config.kmeans.is_tol_relative
    assert not config.kmeans.is_cost_tol_explicit


def test_create_fit_config_with_initial_centers_derives_k_and_disables_search():
    config = create_fit_config("kmeans", {"initialCenters": [[0], [1], [2]], "maxIter": 0})
    assert config.k == 3
    assert config.has_fixed_centers
    assert not config.is_search_enabled
    assert config.reset_initialization().is_search_enabled


@pytest.mark.parametrize(
    ("algorithm", "params", "message"),
    [
        ("kmeans", {"initialCenters": []}, "number of initialCenters must be at least 1"),
        ("kmeans", {"initialCenters": [[0], [1, 2]]}, r"lengths \[1, 2\]"),
        ("kmeans", {"initialCenters": [[0]], "restarts": 2}, "restarts=2 .* initialCenters"),
        ("kmeans", {"maxSize": 2.5}, "maxSize must be a whole number"),
        ("kmeans", {"balanced": True, "k": 5001}, "at most 5,000, not 5,001"),
        ("kmedoids", {"idCol": "id", "fixedIds": [1, 1.0]}, "2 ids, 1 of them distinct"),
    ],
)
def test_create_fit_config_with_conflicting_params_names_values(algorithm, params, message):
    with pytest.raises(InputError, match=message):
        create_fit_config(algorithm, params)


def test_core_model_without_pyspark_fits_and_predicts():
    program = """
import sys
sys.modules["pyspark"] = None
import pandas as pd
from sparkkm.core.config import create_fit_config
from sparkkm.core.data.pandas import PandasTable
from sparkkm.core.model import FittedModel
from sparkkm.core.training import train_model
table = PandasTable(pd.DataFrame({"x": [0, 1, 10]}))
config = create_fit_config("kmeans", {"featuresCols": ["x"]})
state, training = train_model(table, config)
model = FittedModel(state, config, training).update(table)
assert model.transform(table)["prediction"].tolist() == [0, 0, 1]
assert model.predict([9]) == 1
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_create_fit_config_with_unknown_param_names_it():
    with pytest.raises(InputError, match="maxIters=3 is not a Param of the algorithm 'kmeans'"):
        create_fit_config("kmeans", {"maxIters": 3})
