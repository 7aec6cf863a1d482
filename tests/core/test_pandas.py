"""Fitting and transforming pandas DataFrames, without Spark."""

import subprocess
import sys
import uuid
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

from sparkkm import InputError, KMeans, KMedoids
from tests.helpers import DATA, ROOT, get_centers, get_column, make_frame

ROWS = pd.DataFrame({"x": [0, 1, None, 10], "note": list("abcd")}, index=list("pqrr"))


@pytest.mark.parametrize(
    ("handle_invalid", "expected_index", "expected_labels"),
    [
        ("keep", "pqrr", [0, 0, None, 1]),
        ("skip", "pqr", [0, 0, 1]),
        ("impute", "pqrr", [0, 0, None, 1]),
    ],
)
def test_transform_with_invalid_row_preserves_index_and_input(
    handle_invalid, expected_index, expected_labels
):
    model = KMeans(featuresCols=["x"], handleInvalid=handle_invalid).fit(ROWS)
    scored = model.transform(ROWS)
    assert list(scored.index) == list(expected_index)
    assert get_column(scored) == expected_labels
    assert list(ROWS) == ["x", "note"]
    assert ROWS.attrs == {}
    assert get_column(model.summary.cluster) == expected_labels
    assert list(model.transform(ROWS[:0])) == ["x", "note", "prediction"]


def test_fit_and_transform_with_invalid_or_no_rows_raise_eagerly():
    estimator = KMeans(featuresCols=["x"], idCol="note")
    for method in (estimator.fit, estimator.fit(ROWS.dropna()).transform):
        with pytest.raises(InputError, match=r"'x' is null or NaN.*at id 'c'"):
            method(ROWS)
    with pytest.raises(InputError, match="no rows"):
        estimator.fit(ROWS[:0])


@pytest.mark.parametrize(
    "values",
    [
        pd.array([0, 1, 10], "Int64"),
        pd.array([0, 1, 10], "uint64"),
        pd.array([0, 1, 10], "float32[pyarrow]"),
        pd.Categorical([0, 1, 10]),
        [Decimal(0), Decimal("1.0"), Decimal(10)],
    ],
    ids=["nullable", "unsigned", "Arrow", "categorical", "decimal"],
)
def test_fit_with_any_numeric_dtype_gives_same_centers(values):
    model = KMeans(featuresCols=["0"]).fit(pd.DataFrame({0: values}))
    assert get_centers(model).tolist() == [[0.5], [10]]


@pytest.mark.parametrize("dtype", [object, "string", "category", "string[pyarrow]"])
def test_fit_with_any_text_dtype_gives_same_clusters(dtype):
    df = make_frame(kind=pd.Series(["a", "a", "b", np.nan], dtype=dtype))
    model = KMeans(featuresCols=["kind"], handleInvalid="keep").fit(df)
    assert get_column(model.transform(df)) == [0, 0, 1, None]
    assert get_column(model.transform(make_frame(kind=[np.nan]))) == [None]


@pytest.mark.parametrize(
    ("values", "expected_centers"),
    [
        (pd.period_range("1970-01-01", periods=11, freq="D")[[0, 1, 10]], [43_200, 864_000]),
        (
            pd.Categorical(pd.PeriodIndex(["1970-01", "1970-02", "1971-01"], freq="M")),
            [1_339_200, 31_536_000],
        ),
        (pd.to_timedelta([0, 1, 10], "min"), [30, 600]),
        (np.array([0, 1000, 10_000], "timedelta64[ms]"), [0.5, 10]),
        (pd.arrays.SparseArray([0, 1, 10]), [0.5, 10]),
        (pd.get_dummies(["a", "a", "b"], sparse=True)["b"], [0, 1]),
    ],
    ids=["period", "categorical period", "timedelta", "milliseconds", "sparse", "sparse dummy"],
)
def test_fit_with_pandas_dtype_reads_numbers_or_times(values, expected_centers):
    df = make_frame(x=values)
    model = KMeans(featuresCols=["x"]).fit(df)
    assert get_centers(model).ravel().tolist() == expected_centers
    assert get_column(model.transform(df)) == [0, 0, 1]
    assert model.predict(df.to_dict("records")).tolist() == [0, 0, 1]
    assert [model.predict([value]) for value in df["x"].to_numpy()] == [0, 0, 1]


def test_fit_with_integer_column_labels_accepts_them_in_every_param():
    df = pd.DataFrame([[3, 0, 0, 7], [1, 4, 0, 8], [1, 20, 1, 9]])
    estimator = KMedoids(featuresCols=df.columns[1:3], weightCol=0, idCol=3, featureWeights={2: 2})
    model = estimator.fit(df)
    assert model.medoidIds == [7, 9]
    assert model.summary.clusterWeights == [4, 1]
    assert model.predict({1: 19, 2: 1}) == 1


@pytest.mark.parametrize(
    ("dataset", "error_type", "message"),
    [
        (make_frame(x=[1, "two"]), InputError, "'x' has values of mixed types"),
        (make_frame(x=[b"a", b"b"]), InputError, "'x' is of type binary"),
        (pd.DataFrame([[1, 2]], columns=["x", "x"]), InputError, "more than one column named 'x'"),
        ({"x": [0, 1]}, TypeError, "must be a Spark, pandas"),
    ],
)
def test_fit_with_unsupported_input_raises_naming_it(dataset, error_type, message):
    with pytest.raises(error_type, match=message):
        KMeans(featuresCols=["x"]).fit(dataset)


def test_model_without_java_fits_saves_loads_and_predicts(tmp_path):
    script = f"""
import pandas as pd, sparkkm
rows = pd.DataFrame({{"x": [0, 1, 10, 11, 20, 21]}})
model = sparkkm.choose_k(sparkkm.KMedoids(featuresCols=["x"]), rows, [2, 3]).model
model.save("model")
loaded = sparkkm.load("model")
print(loaded.transform(rows).prediction.tolist(), sparkkm.evaluate(loaded, rows)["cost"])
print(sparkkm.load({str(DATA / "outputs/1")!r}).predict([47, 217, "Biscoe"]))
"""
    result = subprocess.run(
        [sys.executable, "-c", script],
        cwd=tmp_path,
        env={"PATH": str(tmp_path), "PYTHONPATH": str(ROOT)},
        text=True,
        capture_output=True,
    )
    assert result.stdout == "[0, 0, 1, 1, 2, 2] 3.0\n1\n", result.stderr


@pytest.mark.parametrize(
    "row_ids",
    [
        [uuid.UUID(int=number) for number in range(3)],
        pd.period_range("2024-01", periods=3, freq="M"),
    ],
    ids=["uuid", "period"],
)
def test_medoid_ids_of_type_that_spark_lacks_become_text(row_ids):
    df = make_frame(x=[0, 1, 5], id=row_ids)
    model = KMedoids(k=1, featuresCols=["x"], idCol="id").fit(df)
    assert model.medoidIds == [str(row_ids[1])]
