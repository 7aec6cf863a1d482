"""The rules of explainClusters, run in DuckDB."""

import sys

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.explanation_checks import measure_rule_errors
from sparkkm import BisectingKMeans, InputError, KMeans, KMedoids
from sparkkm.core.data.sampling import SamplingTuning
from sparkkm.core.description import trees
from sparkkm.etl.launch import build_python_command
from sparkkm.sql.rules import _quote_name
from tests.helpers import DATA, make_frame
from tests.sql.rule_cases import MODES, get_params, make_columns

COLUMNS = make_columns()


def explain_and_check(model, table):
    """Return the rules of `model` on `table`, after asserting that DuckDB counts as they state."""
    rules = model.explainClusters(table, "duckdb")
    connection = duckdb.connect()
    connection.register("scored", model.transform(table))
    errors = measure_rule_errors(rules, lambda query: connection.execute(query).fetchall())
    assert not errors.any(), rules[errors > 0].to_dict()
    return rules


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", COLUMNS)
def test_rules_on_each_column_type_are_exact_and_have_the_stated_counts(name, mode):
    table = pa.table({name: COLUMNS[name], "other": np.ones(len(COLUMNS[name]))})
    k = 2 if name == "flag" else 3
    model = KMeans(k=k, **get_params(table.column_names, mode)).fit(table)
    rules = explain_and_check(model, table)
    assert (rules[["precision", "recall"]] == 1).all(axis=None), rules.to_dict()


@given(
    st.lists(st.sampled_from(list(COLUMNS)), min_size=2, max_size=5, unique=True),
    st.sampled_from(list(MODES)),
    st.sampled_from([KMeans, KMedoids, BisectingKMeans]),
)
def test_rules_on_mixed_columns_have_the_stated_counts(names, mode, estimator_class):
    table = pa.table(COLUMNS)
    model = estimator_class(k=4, effort=0, **get_params(names, mode)).fit(table)
    explain_and_check(model, table)


@pytest.mark.parametrize("handle_invalid", ["impute", "keep"])
def test_rules_on_new_rows_with_unseen_categories_have_the_stated_counts(handle_invalid):
    rows = make_frame(town=list("aaabbbbcc"), x=[0, 0, 0, 1, 1, 1, 1, 2, 2])
    model = KMeans(
        k=3, featuresCols=["town", "x"], scaling="none", handleInvalid=handle_invalid
    ).fit(rows)
    new_rows = make_frame(town=["a", "A", "z", "y", "b", None], x=[0, np.inf, 0, 1, None, 1])
    rules = explain_and_check(model, new_rows)
    assert rules["rule"][2] == "FALSE"
    assert rules.loc[2, ["precision", "recall"]].isna().all()


@pytest.mark.parametrize(
    ("missing", "expected"), [(None, "town IS NOT NULL"), ("unknown", "town <> 'unknown'")]
)
def test_rules_with_missing_category_that_no_rule_reads_require_a_value(missing, expected):
    rows = make_frame(town=[*"abababab", missing], x=[0, 0, 0, 0, 100, 100, 100, 100, 0])
    estimator = KMeans(k=2, featuresCols=["town", "x"], scaling="none", handleInvalid="keep")
    model = estimator.setMissingValues(["unknown"]).fit(rows)
    rules = explain_and_check(model, rows)
    assert rules["rule"].str.endswith(f" AND {expected}").sum() == 1


@pytest.mark.parametrize(("fitted", "explained"), [("naive", "instant"), ("instant", "naive")])
def test_rules_on_times_that_gained_or_lost_their_zone_have_the_stated_counts(fitted, explained):
    model = KMeans(k=3, **get_params(["t"], "impute")).fit(pa.table({"t": COLUMNS[fitted]}))
    assert explain_and_check(model, pa.table({"t": COLUMNS[explained]}))["precision"].min() == 1


@pytest.mark.parametrize("unit", [1e-30, 1e60])
def test_rules_on_values_beyond_float32_are_exact(unit):
    rows = make_frame(x=np.array([1, 2, 3, 8, 9]) * unit)
    rules = explain_and_check(KMeans(k=2, featuresCols=["x"]).fit(rows), rows)
    assert (rules[["precision", "recall"]] == 1).all(axis=None)


def test_rules_of_a_grid_have_round_thresholds_and_plain_names():
    rng = np.random.default_rng(0)
    rows = make_frame(
        spend=rng.normal(np.repeat([20, 20, 90], [50, 40, 30]), 3),
        town=np.repeat(["Lyon", "Nice", "Lyon"], [50, 40, 30]),
    )
    model = KMeans(k=3, featuresCols=list(rows), scaling="standard").fit(rows)
    rules = model.explainClusters(rows)
    assert rules.index.name == "cluster"
    assert rules.to_dict("list") == {
        "rule": ["town = 'Lyon' AND spend < 50", "town = 'Nice'", "spend >= 50"],
        "precision": [1, 1, 1],
        "recall": [1, 1, 1],
    }


def test_rules_from_a_small_sample_count_all_rows_without_weights(set_tuning):
    set_tuning(SamplingTuning(default_rows=100, rows_per_cluster=1, min_dense_rows=100))
    rows = pd.read_csv(DATA.parents[1] / "examples/penguins.csv")
    estimator = KMeans(k=4, featuresCols=list(rows), scaling="auto", handleInvalid="skip")
    rows["weight"] = np.arange(len(rows)) % 3
    rules = explain_and_check(estimator.setWeightCol("weight").fit(rows), rows)
    assert rules["precision"].min() > 0.7


@pytest.mark.parametrize("distance", ["euclidean", "cosine"])
def test_rules_of_vectors_compare_elements_in_input_units(distance):
    noise = np.random.default_rng(0).normal(size=(60, 2))
    table = pa.table({"features": (np.repeat([[900, 100], [100, 900]], 30, 0) + noise).tolist()})
    rules = explain_and_check(KMeans(k=2, distanceMeasure=distance).fit(table), table)
    assert rules["rule"].str.fullmatch(r"features\[[12]\] (<|>=) 500").all()


def test_rules_of_a_matrix_use_the_names_of_the_fit():
    rows = make_frame(a=[0, 1, 9.0], b=0.0)
    model = KMeans(k=2, featuresCols=["a", "b"]).fit(rows)
    assert model.explainClusters(rows.to_numpy())["rule"].tolist() == ["a < 5", "a >= 5"]


def test_rule_of_a_single_cluster_is_true():
    rows = make_frame(x=[1, 2])
    rules = explain_and_check(KMeans(k=1, featuresCols=["x"]).fit(rows), rows)
    assert rules.to_numpy().tolist() == [["TRUE", 1, 1]]


def test_explain_clusters_with_sparse_model_or_unknown_dialect_raises():
    matrix = scipy.sparse.eye(50, 1000, format="csr")
    model = KMeans(k=2).fit(matrix)
    with pytest.raises(InputError, match="sparse vectors"):
        model.explainClusters(matrix)
    with pytest.raises(InputError, match="dialect must be one of spark, duckdb"):
        model.explainClusters(matrix, "oracle")


def test_quote_name_for_every_duckdb_keyword_refers_to_the_column():
    connection = duckdb.connect()
    words = [word for word, *_ in connection.execute("FROM duckdb_keywords()").fetchall()]
    connection.register("scored", pa.table({word: [7] for word in words}))
    terms = [f"({_quote_name(word, 'duckdb')} >= 7 AND TRUE)" for word in words]
    assert all(connection.execute(f"SELECT {', '.join(terms)} FROM scored").fetchall()[0])


@pytest.mark.long
@pytest.mark.parametrize("is_working", [True, False])
def test_fit_tree_in_a_subprocess_equals_the_result_in_this_process(is_working, monkeypatch):
    matrix = np.random.default_rng(0).random((200, 3), np.float32)
    arguments = matrix, matrix.sum(axis=1) > 1.5, np.ones(200)
    expected = trees.fit_tree(*arguments)
    command = [sys.executable, "-c", ""]
    if is_working:
        command = build_python_command(trees.__name__, [])
        monkeypatch.setitem(sys.modules, "sklearn.tree", None)
    with trees.open_tree_process(command):
        assert trees.fit_tree(*arguments) == expected
