"""`sparkkm.run_job`: its result, its errors, and what it leaves unchanged."""

import gc
import json
import logging
import os
import signal
import sys
import textwrap
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor
from datetime import date

import pandas as pd
import psutil
import pytest
from pyspark.sql import SparkSession

import sparkkm
from sparkkm.etl.job_log import redact_error
from sparkkm.etl.redaction import Redactor
from sparkkm.etl.storage import models
from sparkkm.spark.job_tags import measure_running_stages, tag_spark_jobs
from tests.processes import start_process, wait_until

TIME_ZONE_KEY = "spark.sql.session.timeZone"


@pytest.fixture
def options(tmp_path, engine_name):
    (tmp_path / "in.csv").write_text("id,x\n1,0\n2,1\n3,9\n")
    paths = {"input": tmp_path / "in.csv", "output": tmp_path / "out"}
    return paths | {"k": 2, "features": ("x",), "engine": engine_name}


def capture_process_state():
    loggers = [logging.getLogger(), logging.getLogger("sparkkm")]
    umask = os.umask(0o022)
    os.umask(umask)
    return {
        "environment": dict(os.environ),
        "umask": umask,
        "warnings": (list(warnings.filters), warnings.showwarning),
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "logging": [(logger.level, [*logger.handlers, *logger.filters]) for logger in loggers],
        "stderr": (sys.stderr, os.fstat(2).st_ino),
        "gc": (gc.isenabled(), gc.get_threshold(), gc.get_freeze_count()),
        "path": list(sys.path),
    }


def is_process_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_run_job_returns_published_summary_and_prints_nothing(options, tmp_path, capfd):
    summary = sparkkm.run_job("fit", **options, run_id=date(2027, 1, 2), name={0: "low"}, id=None)
    assert summary == json.loads((tmp_path / "out/summary.json").read_text())
    assert (sorted(summary["sizes"]), summary["run_id"]) == ([1, 2], "2027-01-02")
    assert summary["names"][0] == "low"
    assert {"start", "read", "fit", "write"} <= set(summary["phase_seconds"])
    assert summary["application_id"] is None or options["engine"] == "spark"
    scored = sparkkm.run_job(
        "predict",
        model=tmp_path / "out",
        input=options["input"],
        output=tmp_path / "scored",
        engine=options["engine"],
    )
    assert scored["rows"] == 3
    assert capfd.readouterr() == ("", "")


def test_run_job_in_two_threads_keeps_logs_apart_and_process_unchanged(options, tmp_path, caplog):
    def run_fit(run_id):
        return sparkkm.run_job("fit", **options | {"output": tmp_path / run_id}, run_id=run_id)

    run_fit("imports")  # a library may add a warning filter as it is imported
    caplog.set_level(logging.INFO, "sparkkm")
    gc.unfreeze()  # tests that call a worker in this process freeze objects, which may be freed
    state = capture_process_state()
    with ThreadPoolExecutor(2) as pool:
        summaries = list(pool.map(run_fit, ["first", "second"]))
    assert [summary["run_id"] for summary in summaries] == ["first", "second"]
    assert capture_process_state() == state
    final_records = [record for record in caplog.records if record.message.startswith("done:")]
    assert sorted((record.run_id, record.message.split("/")[-1]) for record in final_records) == [
        ("first", "first"),
        ("second", "second"),
    ]


def test_run_job_with_failed_gate_raises_gate_error(options):
    with pytest.raises(sparkkm.GateError, match="--min-rows failed"):
        sparkkm.run_job("fit", **options, min_rows=4)
    assert not options["output"].exists()


@pytest.mark.parametrize(
    ("command", "arguments", "message"),
    [
        ("export", {}, "command must be 'fit' or 'predict'"),
        ("fit", {"maxIter": 3}, "no option 'maxIter'. Did you mean 'max_iter'"),
        ("fit", {"config": {"k": 2}}, "config must be the path"),
        ("fit", {"history": -1}, "--history must be at least 0"),
        ("fit", {"where": " "}, "must be a SQL condition"),
        ("fit", {"max_duplicate_share": 0}, "--max-duplicate-share needs --id"),
        ("fit", {"max_row_change": 0.1}, "--max-row-change needs --previous"),
        ("fit", {"max_population_shift": 0.1}, "--max-population-shift needs --previous"),
    ],
)
def test_run_job_with_invalid_argument_raises_input_error(options, command, arguments, message):
    with pytest.raises(sparkkm.InputError, match=message):
        sparkkm.run_job(command, **options | arguments)


def test_run_job_with_private_variable_hides_it_in_log_and_traceback(options, tmp_path, caplog):
    caplog.set_level(logging.INFO, "sparkkm")
    (tmp_path / "job.toml").write_text('output = "${ROOT}/out"')
    secret = "hunter2-tenant"
    arguments = "fit", tmp_path / "job.toml", {"ROOT": tmp_path / secret}
    del options["output"]
    sparkkm.run_job(*arguments, **options)
    with pytest.raises(sparkkm.InputError, match=r"\$\{ROOT\}/out") as raised:
        sparkkm.run_job(*arguments, **options)
    assert "${ROOT}/out" in caplog.text
    assert secret not in caplog.text + "".join(traceback.format_exception(raised.value))
    assert raised.value.__context__ is None


@pytest.mark.parametrize(
    ("error", "expected_type"),
    [
        (PermissionError(13, "Permission denied", "s3a://user:hunter2@bucket"), PermissionError),
        (KeyError("s3a://user:hunter2@bucket"), RuntimeError),
        (ValueError("s3a://user:hunter2@bucket"), ValueError),
    ],
)
def test_redact_error_with_url_credentials_removes_them(error, expected_type):
    redacted = redact_error(error, Redactor())
    assert type(redacted) is expected_type
    assert "s3a://[hidden]@bucket" in str(redacted)


@pytest.mark.long
def test_run_job_in_thread_never_changes_running_session(spark, options, monkeypatch):
    spark.createDataFrame([(0.0,), (1.0,), (9.0,)], "x double").createOrReplaceTempView("points")
    settings = spark.sql("SET").collect()
    settings_during_job = []
    save_model = models.save_model

    def record_settings(*arguments):
        settings_during_job.append(spark.sql("SET").collect())
        save_model(*arguments)

    monkeypatch.setattr(models, "save_model", record_settings)
    options |= {"input": "table:points", "engine": "auto", "spark": {TIME_ZONE_KEY: "Asia/Tokyo"}}
    with ThreadPoolExecutor(1) as pool:
        summary = pool.submit(sparkkm.run_job, "fit", **options).result()
    assert (summary["rows"], summary["application_id"]) == (3, spark.sparkContext.applicationId)
    assert [*settings_during_job, spark.sql("SET").collect()] == [settings, settings]
    assert spark.sparkContext.parallelize([(1,)]).toDF("x int").sparkSession is spark


@pytest.mark.long
def test_run_job_with_output_table_shows_new_rows_to_given_session(spark, options):
    options |= {"spark": spark, "output_table": "run_job_rows", "overwrite": True}
    options["where"] = "abs(hash(x)) >= 0"  # only Spark SQL evaluates this
    try:
        for ids in ([1, 2, 3], [4, 5, 6, 7]):
            pd.DataFrame({"id": ids, "x": ids}).to_csv(options["input"], index=False)
            sparkkm.run_job("fit", **options)
            assert sorted(int(row.id) for row in spark.table("run_job_rows").collect()) == ids
    finally:
        spark.sql("DROP TABLE IF EXISTS run_job_rows")
    assert not spark.sparkContext.getJobTags()
    assert SparkSession.getActiveSession() is spark


@pytest.mark.long
def test_interrupt_cancels_only_own_spark_jobs(spark, engine):
    context = spark.sparkContext

    def run_slow_query(tag):
        context.addJobTag(tag)
        rows = spark.range(600, numPartitions=1)
        return rows.selectExpr("reflect('java.lang.Thread', 'sleep', 100L)").collect()

    def interrupt_running_query(pool, queries):
        with engine.cancel_tasks_on_interrupt():
            [tag] = context.getJobTags()
            queries.append(pool.submit(run_slow_query, tag))
            wait_until(lambda: measure_running_stages(context, tag), "the job's query")
            raise KeyboardInterrupt

    with ThreadPoolExecutor(2) as pool:
        queries = [pool.submit(run_slow_query, "other")]
        try:
            wait_until(lambda: measure_running_stages(context, "other"), "the other query")
            with pytest.raises(KeyboardInterrupt):
                interrupt_running_query(pool, queries)
            assert "cancelled" in str(queries[1].exception())
            assert measure_running_stages(context, "other") == (0, 1, "tasks")
        finally:
            context.cancelAllJobs()


@pytest.mark.long
def test_tag_spark_jobs_keeps_job_group_of_caller(spark):
    def get_properties():
        spark.sparkContext.setJobGroup("nightly", "the caller's jobs")
        with tag_spark_jobs(spark.sparkContext):
            group = spark.sparkContext.getLocalProperty("spark.jobGroup.id")
        return group, list(spark.sparkContext.getJobTags())

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(get_properties).result() == ("nightly", [])


@pytest.mark.cluster
def test_run_job_without_session_starts_and_stops_spark_twice(tmp_path):
    (tmp_path / "in.csv").write_text("x\n0\n0\n9\n")
    script = """
        import logging, os, signal, sys, warnings
        import pytest, sparkkm
        from pyspark import SparkContext

        logging.basicConfig(level=logging.INFO, format="%(run_id)s %(phase)s %(message)s")
        state = dict(os.environ), list(sys.path), signal.getsignal(signal.SIGINT)
        options = dict(input="in.csv", output="out", master="local[1]", features="x")
        with pytest.warns(sparkkm.FewerClustersWarning):
            summary = sparkkm.run_job("fit", k=3, run_id="one", **options)
        assert sorted(summary["sizes"]) == [1, 2]
        assert summary["application_id"].startswith("local-")
        with pytest.raises(sparkkm.GateError, match="--min-rows failed"):
            sparkkm.run_job("fit", k=2, min_rows=4, overwrite=True, **options)
        assert state == (dict(os.environ), sys.path, signal.getsignal(signal.SIGINT))
        assert SparkContext._gateway is None
    """
    process = start_process(sys.executable, "-c", textwrap.dedent(script), cwd=tmp_path)
    output_text, _ = process.communicate()
    assert process.returncode == 0, output_text
    assert "one publish done: 3 rows" in output_text


@pytest.mark.cluster
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_run_job_when_caller_is_stopped_ends_spark_and_publishes_nothing(tmp_path, signal_number):
    (tmp_path / "in.csv").write_text("x\n0\n1\n9\n")
    script = """
        import logging, sparkkm
        logging.basicConfig(level=logging.INFO)
        sparkkm.run_job("fit", input="in.csv", output="out", k=2, features="x", master="local[1]")
    """
    process = start_process(sys.executable, "-c", textwrap.dedent(script), cwd=tmp_path)
    next(line for line in process.stdout if "input:" in line)
    descendants = psutil.Process(process.pid).children(recursive=True)
    assert "java" in [descendant.name() for descendant in descendants]
    process.send_signal(signal_number)
    process.communicate()
    assert process.returncode == -signal_number
    wait_until(lambda: not any(map(is_process_running, descendants)), "the end of Spark")
    assert [path.name for path in tmp_path.iterdir()] == ["in.csv"]
