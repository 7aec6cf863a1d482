"""A logged model is loaded and served by new processes that have neither Java nor sparkkm."""

import json
import os
import subprocess
import sys
import urllib.error
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyspark
import pytest
from packaging.requirements import Requirement

import sparkkm
from sparkkm import KMeans, KMedoids
from tests.helpers import ROOT, get_column, make_spark_frame, make_vector_frame
from tests.processes import (
    create_virtualenv,
    find_free_port,
    is_listening,
    kill_process_tree,
    start_process,
    wait_until,
)
from tests.time_cases import make_time_case

pytestmark = pytest.mark.long

_SCORE_SCRIPT = """
import sys, mlflow, pandas as pd
scored = mlflow.pyfunc.load_model(sys.argv[1]).predict(pd.read_parquet(sys.argv[2]))
assert sys.modules["sparkkm"].__file__.startswith(sys.argv[1])
scored.to_parquet(sys.argv[2])
"""


@pytest.fixture
def mlflow(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    import mlflow

    mlflow.set_tracking_uri((tmp_path / "runs").as_uri())
    with mlflow.start_run():
        yield mlflow


@pytest.fixture
def penguins():
    rows = pd.read_csv(ROOT / "examples/penguins.csv")
    days = pd.to_timedelta(np.arange(len(rows)) % 40, "D")
    return rows.assign(day=pd.Timestamp("2024-01-01") + days, seen=pd.Timestamp(0, tz="UTC") + days)


@contextmanager
def serve_model(python, model_directory, environment):
    """Start the server of `mlflow models serve`, and yield a function that posts one request."""
    port = find_free_port()
    app = "mlflow.pyfunc.scoring_server.app:app"
    command = python, "-m", "uvicorn", "--host", "127.0.0.1", "--port", port, app
    environment = environment | {"__pyfunc_model_path__": model_directory}
    server = start_process(*command, cwd=Path(model_directory).parent, env=environment)

    def send_request(body, content_type="application/json"):
        url = f"http://127.0.0.1:{port}/invocations"
        request = urllib.request.Request(url, body.encode(), {"Content-Type": content_type})
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
            # NaN is not valid JSON.
            return json.load(response, parse_constant=pytest.fail)["predictions"]

    try:
        wait_until(lambda: is_listening(port) or server.poll() is not None, "the server")
        yield send_request
    finally:
        kill_process_tree(server)


def test_logged_model_without_java_loads_and_serves(mlflow, penguins, tmp_path):
    features = ["bill_length_mm", "year", "sex", "day", "seen"]
    added = {"distanceCol": "distance", "nameCol": "name", "nearestCol": "near"}
    estimator = KMeans(k=4, featuresCols=features, scaling="auto", handleInvalid="skip", **added)
    model = estimator.fit(penguins)
    logged = sparkkm.mlflow.log_model(model, "penguins")
    expected = model.setHandleInvalid("keep").transform(penguins)
    assert expected["prediction"].isna().any()

    recorded = mlflow.get_logged_model(logged.model_id)
    metrics = {metric.key: metric.value for metric in recorded.metrics}
    assert (recorded.params["k"], metrics) == ("4", sparkkm.evaluate(model, penguins))
    assert logged.signature.inputs.input_names() == features
    directory = mlflow.artifacts.download_artifacts(
        logged.model_uri, dst_path=str(tmp_path / "model")
    )
    assert f"numpy=={np.__version__}" in (tmp_path / "model/requirements.txt").read_text()

    python = create_virtualenv(tmp_path / "bare")
    no_java = os.environ | {"JAVA_HOME": "/nowhere", "PATH": str(python.parent)}
    penguins.to_parquet(tmp_path / "rows")
    command = python, "-c", _SCORE_SCRIPT, directory, tmp_path / "rows"
    completed = subprocess.run(command, cwd=tmp_path, env=no_java, capture_output=True, text=True)
    assert completed.returncode == 0, completed.stderr
    scored = pd.read_parquet(tmp_path / "rows")
    assert list(scored) == ["prediction", *added.values()]
    for name in ("prediction", "distance", "name"):
        assert get_column(scored, name) == get_column(expected, name)

    with serve_model(python, directory, no_java) as send_request:
        records = penguins[features].to_json(orient="records", date_format="iso")
        served = send_request(f'{{"dataframe_records": {records}}}')
    assert [row["prediction"] for row in served] == get_column(expected)
    assert served[0]["near"] == expected["near"][0]


def test_served_model_with_integers_and_floats_predicts(mlflow, tmp_path):
    KMedoids().fit(make_vector_frame([[0, 0], [9, 9]])).save(tmp_path / "saved")
    logged = sparkkm.mlflow.log_model(sparkkm.load(tmp_path / "saved"), "vectors")
    served = mlflow.pyfunc.load_model(logged.model_uri)
    assert get_column(served.predict(pd.DataFrame({"features": [[1, 1], [4.6, 4.6]]}))) == [0, 1]


def test_served_model_with_constraints_receives_id_column(mlflow):
    rows = pd.DataFrame({"x": [0] * 8 + [9] * 2, "id": range(10)})
    model = KMeans(featuresCols=["x"], idCol="id", balanced=True).fit(rows)
    served = mlflow.pyfunc.load_model(sparkkm.mlflow.log_model(model, "teams").model_uri)
    assert np.bincount(get_column(served.predict(rows))).tolist() == [5, 5]


def test_log_model_with_nested_feature_and_requirements_file_includes_both(mlflow, tmp_path):
    rows = pd.DataFrame({"location": [{"x": 0.0}, {"x": 9.0}]})
    (tmp_path / "extra.txt").write_text("psutil\n")
    model = KMeans(featuresCols=["location.x"]).fit(rows)
    requirements = str(tmp_path / "extra.txt")
    logged = sparkkm.mlflow.log_model(model, "nested", extra_pip_requirements=requirements)
    assert get_column(mlflow.pyfunc.load_model(logged.model_uri).predict(rows)) == [0, 1]
    assert "psutil" in Path(mlflow.pyfunc.get_model_dependencies(logged.model_uri)).read_text()


@pytest.mark.parametrize("is_zoned", [False, True])
def test_served_model_in_any_time_zone_gives_same_clusters(mlflow, spark, is_zoned):
    case = make_time_case(1, is_zoned)
    model = case.estimator.fit(case.training_rows)
    expected = case.compute_expected_clusters(model)
    uri = sparkkm.mlflow.log_model(model, "visits").model_uri
    served = mlflow.pyfunc.load_model(uri)
    for rows in case.equivalent_tables:
        assert get_column(served.predict(rows)) == expected
        as_text = rows.assign(seen=[time.isoformat() for time in rows["seen"]])
        assert get_column(served.predict(as_text)) == expected
    rows = case.training_rows
    dataset = make_spark_frame(spark, **{name: pa.array(rows[name]) for name in rows})
    try:
        for zone in (case.zone, case.other_zone):
            spark.conf.set("spark.sql.session.timeZone", zone)
            score = mlflow.pyfunc.spark_udf(spark, uri, "int")
            assert get_column(dataset.select(score(*rows.columns).alias("prediction"))) == expected
    finally:
        spark.conf.set("spark.sql.session.timeZone", "UTC")


@pytest.fixture
def orders():
    """Rows in which the text 01234 and the text 1234 belong to different clusters."""
    return pd.DataFrame(
        {
            "zip": ["01234", "1234", "99999"] * 2,
            "spend": [1.0, 2, 3, 2, 3, 4],
            "floor": [1, 2, 3] * 2,
            "day": pd.to_datetime(["2026-07-01", "2026-07-02", "2026-07-03"] * 2),
        }
    )


def fit_orders(orders, **params):
    params = {"categoryCols": ["zip", "floor"], "distanceCol": "distance", **params}
    return KMeans(k=3, featuresCols=list(orders), scaling="range", **params).fit(orders)


def assert_same_scores(actual, expected):
    assert get_column(actual) == get_column(expected)
    assert get_column(actual, "distance") == pytest.approx(get_column(expected, "distance"))


def test_scoring_server_with_csv_and_partial_json_equals_transform(mlflow, orders, tmp_path):
    model = fit_orders(orders, handleInvalid="impute")
    uri = sparkkm.mlflow.log_model(model, "orders").model_uri
    directory = mlflow.artifacts.download_artifacts(uri, dst_path=str(tmp_path / "model"))
    with serve_model(sys.executable, directory, os.environ) as send_request:

        def send_records(rows, date_format="iso"):
            records = rows.to_json(orient="records", date_format=date_format)
            return pd.DataFrame(send_request(f'{{"dataframe_records": {records}}}'))

        # In the last row, every value is missing.
        for rows in (orders, orders[:1], orders.reindex(range(7))):
            served = send_request(rows.to_csv(index=False), "text/csv")
            assert_same_scores(pd.DataFrame(served), model.transform(rows))
        for name in orders:
            expected = model.transform(orders.assign(**{name: None}))
            assert_same_scores(send_records(orders.drop(columns=name)), expected)
        assert_same_scores(send_records(orders.astype({"spend": int})), model.transform(orders))
        with pytest.raises(urllib.error.HTTPError, match="400"):
            send_records(orders, date_format="epoch")


@pytest.mark.parametrize("is_loaded", [False, True])
def test_signature_with_forced_categories_declares_only_text_as_string(
    mlflow, orders, tmp_path, is_loaded
):
    model = fit_orders(orders)
    model.save(tmp_path / "saved")
    logged = sparkkm.mlflow.log_model(sparkkm.load(tmp_path / "saved") if is_loaded else model, "m")
    types = {spec["name"]: spec["type"] for spec in logged.signature.inputs.to_dict()}
    assert types == {"zip": "string", "spend": "any", "floor": "any", "day": "any"}
    served = mlflow.pyfunc.load_model(logged.model_uri)
    for dtype in ("int64", "Int64", "float32"):
        assert_same_scores(served.predict(orders.astype({"spend": dtype})), model.transform(orders))


def test_signature_with_text_id_declares_string(mlflow):
    rows = pd.DataFrame({"x": [0] * 8 + [9] * 2, "id": [f"{index:03}" for index in range(10)]})
    model = KMeans(featuresCols=["x"], idCol="id", balanced=True).fit(rows)
    inputs = sparkkm.mlflow.log_model(model, "teams").signature.inputs.to_dict()
    assert inputs[1] == {"name": "id", "type": "string", "required": False}


def test_served_model_loaded_with_optional_nested_feature_reads_struct(mlflow, tmp_path):
    rows = pd.DataFrame({"location": [{"x": 0.0}, {"x": 9.0}], "y": [1, 1]})
    estimator = KMeans(featuresCols=["location.x", "y"], scaling="none", handleInvalid="impute")
    estimator.fit(rows).save(tmp_path / "saved")
    logged = sparkkm.mlflow.log_model(sparkkm.load(tmp_path / "saved"), "nested")
    served = mlflow.pyfunc.load_model(logged.model_uri)
    assert get_column(served.predict(rows)) == [0, 1]
    with pytest.raises(ValueError, match="none of the model's features"):
        served.predict(pd.DataFrame({"other": [1]}))


def test_scoring_server_with_category_that_csv_reads_as_null_never_imputes_it(mlflow, tmp_path):
    rows = pd.DataFrame({"country": ["FR", "FR", "NA", None], "x": 1})
    model = KMeans(featuresCols=list(rows), scaling="none", handleInvalid="impute").fit(rows)
    expected = get_column(model.transform(rows))
    assert expected == [0, 0, 1, 0]
    with pytest.warns(UserWarning, match="'NA' of 'country' as null in a CSV request"):
        uri = sparkkm.mlflow.log_model(model, "countries").model_uri
    assert get_column(mlflow.pyfunc.load_model(uri).predict(rows.fillna(np.nan))) == expected
    directory = mlflow.artifacts.download_artifacts(uri, dst_path=str(tmp_path / "model"))
    with serve_model(sys.executable, directory, os.environ) as send_request:
        served = send_request(f'{{"dataframe_records": {rows.to_json(orient="records")}}}')
        assert get_column(pd.DataFrame(served)) == expected
        assert send_request("country,x\nFR,1\n", "text/csv") == [{"prediction": 0}]
        with pytest.raises(urllib.error.HTTPError, match="400") as error:
            send_request("country,x\nNA,1\n", "text/csv")
        assert "either missing or the category 'NA'" in error.value.read().decode()


def test_spark_udf_with_invalid_row_equals_transform(mlflow, spark):
    dataset = spark.sql("VALUES (0L, 'a'), (1, 'a'), (NULL, 'a'), (9, 'b'), (8, NULL) AS t(x, c)")
    dataset = dataset.coalesce(1)
    estimator = KMeans(featuresCols=["x", "c"], scaling="none", handleInvalid="keep")
    model = estimator.fit(dataset.toPandas())
    expected = get_column(model.transform(dataset))
    assert expected.count(None) == 2
    uri = sparkkm.mlflow.log_model(model, "clusters").model_uri
    for result_type in (None, "long", "double"):
        score = mlflow.pyfunc.spark_udf(spark, uri, result_type)
        assert get_column(dataset.select(score("x", "c").alias("prediction"))) == expected

    model.setDistanceCol("distance").setOutlierCol("far").setNameCol("name").setNearestCol("near")
    model.setMembershipCol("membership").setAnomalyScoreCol("anomaly")
    score = mlflow.pyfunc.spark_udf(spark, sparkkm.mlflow.log_model(model, "all").model_uri)
    scored = dataset.select(score("x", "c").alias("scores")).select("scores.*")
    transformed = model.transform(dataset)
    for name in ("prediction", "distance", "far", "name", "membership", "anomaly"):
        assert get_column(scored, name) == get_column(transformed, name)
    assert get_column(scored, "near") == [near or [] for near in get_column(transformed, "near")]


@pytest.mark.parametrize(
    ("version", "expected"),
    [
        ("4.0.1", "4.0.1"),
        ("4.4.0.dev0", "4.3.0"),
        ("3.5.1-amzn-0", "3.5.1"),
        ("4.0.1+databricks.connect.17.0", "4.0.1"),
        ("3.5.1.5.4.20240407", "3.5.1"),
    ],
)
def test_log_model_with_vendor_spark_requires_public_release(
    mlflow, monkeypatch, version, expected
):
    model = KMeans().fit(make_vector_frame([0, 1]))
    monkeypatch.setattr(pyspark, "__version__", version)
    uri = sparkkm.mlflow.log_model(model, "vendor").model_uri
    lines = Path(mlflow.pyfunc.get_model_dependencies(uri)).read_text().splitlines()
    [requirement] = [Requirement(line) for line in lines if line.startswith("pyspark")]
    assert max(requirement.specifier.filter(["3.5.1", "4.0.1", "4.3.0"])) == expected
