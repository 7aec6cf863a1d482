"""sparkkm as it is deployed: from the zip on a standalone cluster, and from a wheel.

The cluster listens on 127.0.0.1 only. Its Python sees every dependency, but not sparkkm.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pyspark
import pytest

from sparkkm.etl.submit import write_package_zip
from tests.helpers import DATA, ROOT, make_blobs
from tests.processes import (
    SPARKKM,
    create_virtualenv,
    find_free_port,
    kill_process_tree,
    wait_until,
)

pytestmark = pytest.mark.cluster
SPARK_HOME = Path(pyspark.__file__).parent


@dataclass
class Cluster:
    """A running standalone cluster, whose executors use `python`."""

    url: str
    workers: list
    python: Path
    directory: Path

    def submit_job(self, *job, python=None, more_properties=()):
        properties = {
            "spark.pyspark.python": python or self.python,
            "spark.pyspark.driver.python": sys.executable,
            "spark.executor.memory": "1g",
            "spark.ui.enabled": "false",
            "spark.scheduler.minRegisteredResourcesRatio": "1",
            "spark.cores.max": "2",
            **dict(more_properties),
        }
        options = [
            argument
            for key, value in properties.items()
            for argument in ("--conf", f"{key}={value}")
        ]
        command = [
            *SPARKKM,
            "submit",
            "--master",
            self.url,
            "--properties-file",
            ROOT / "conf/spark-standalone.conf",
            *options,
            "--",
            *job,
        ]
        environment = os.environ | {"SPARK_LOCAL_IP": "127.0.0.1"}
        environment.pop("PYSPARK_PYTHON", None)
        return subprocess.Popen(
            command,
            cwd=self.directory,
            env=environment,
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )

    def list_executors(self):
        children = [
            child for worker in self.workers for child in psutil.Process(worker.pid).children()
        ]
        return [
            child
            for child in children
            if child.status() != psutil.STATUS_ZOMBIE and child.name() == "java"
        ]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cluster")
    python = create_virtualenv(directory / "python")
    assert (
        subprocess.run(
            [python, "-c", "import sparkkm"], cwd=directory, capture_output=True
        ).returncode
        == 1
    )
    port = find_free_port()
    url = f"spark://127.0.0.1:{port}"
    environment = os.environ | {
        "SPARK_HOME": str(SPARK_HOME),
        "SPARK_LOCAL_IP": "127.0.0.1",
        "SPARK_DAEMON_MEMORY": "512m",
        "SPARK_MASTER_OPTS": "-Dspark.master.rest.enabled=false",
        "XDG_CACHE_HOME": str(directory / "cache"),
    }
    with ExitStack() as cleanup:

        def start_daemon(name, role, *arguments):
            command = [
                SPARK_HOME / "bin/spark-class",
                f"org.apache.spark.deploy.{role}",
                "--host",
                "127.0.0.1",
                "--webui-port",
                "0",
                *arguments,
            ]
            log = cleanup.enter_context((directory / f"{name}.log").open("w"))
            process = subprocess.Popen(
                command, cwd=directory, env=environment, stdout=log, stderr=log
            )
            cleanup.callback(kill_process_tree, process)
            return process

        start_daemon("master", "master.Master", "--port", str(port))
        workers = [
            start_daemon(
                name,
                "worker.Worker",
                "--cores",
                "1",
                "--memory",
                "1g",
                "--work-dir",
                directory / name,
                url,
            )
            for name in "ab"
        ]
        wait_until(
            lambda: (directory / "master.log").read_text().count("Registering worker") >= 2,
            "the workers",
        )
        yield Cluster(url, workers, python, directory)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    directory = tmp_path_factory.mktemp("input")
    rows = make_blobs(200_000, 12, features=4, spread=2)
    for part in range(4):
        pq.write_table(pa.table({"features": list(rows[part::4])}), directory / f"{part}.parquet")
    return directory


def read_result(output):
    summary = json.loads((output / "summary.json").read_text())
    return {key: summary[key] for key in ("centers", "sizes", "cost")}


def fit_locally(spark, output, source, *flags):
    from sparkkm.etl.cli import main

    assert main(["fit", str(source), str(output), *flags]) == 0
    return read_result(output)


@pytest.mark.parametrize("algorithm", ["bisecting", "kmedoids"])
def test_fit_on_cluster_equals_local_mode(spark, cluster, source, tmp_path, algorithm):
    flags = ("--k", "6", "--algorithm", algorithm)
    job = cluster.submit_job("fit", source, tmp_path / "cluster", *flags)
    output_text, _ = job.communicate()
    assert job.returncode == 0, output_text
    assert read_result(tmp_path / "cluster") == fit_locally(
        spark, tmp_path / "local", source, *flags
    )


def test_kmeans_with_killed_executor_equals_local_mode(spark, cluster, source, tmp_path):
    flags = ("--k", "6", "--tol", "0", "--cost-tol", "0", "--no-refine", "--max-iter", "8")
    job = cluster.submit_job("fit", source, tmp_path / "cluster", *flags)
    output_text = []
    killed = []
    for line in job.stdout:
        output_text.append(line)
        if "pass 1," in line:
            killed = cluster.list_executors()[:1]
            killed[0].kill()
    assert (job.wait(), len(killed)) == (0, 1), "".join(output_text)
    assert any("pass 3," in line for line in output_text)
    assert read_result(tmp_path / "cluster") == fit_locally(
        spark, tmp_path / "local", source, *flags
    )


def test_dynamic_allocation_with_one_input_partition_adds_executor(spark, cluster, tmp_path):
    """The many features and large k also run the partitioned search on the executors."""
    source = tmp_path / "one.parquet"
    events = tmp_path / "events"
    pq.write_table(
        pa.table({"features": list(make_blobs(40_000, 300, 200, spread=1).astype("f4"))}), source
    )
    events.mkdir()
    properties = {
        "spark.dynamicAllocation.enabled": "true",
        "spark.dynamicAllocation.shuffleTracking.enabled": "true",
        "spark.dynamicAllocation.minExecutors": "0",
        "spark.dynamicAllocation.initialExecutors": "1",
        "spark.dynamicAllocation.maxExecutors": "8",
        "spark.executor.cores": "1",
        "spark.scheduler.minRegisteredResourcesRatio": "0",
        "spark.eventLog.enabled": "true",
        "spark.eventLog.dir": events,
        "spark.eventLog.compress": "false",
        "spark.eventLog.rolling.enabled": "false",
    }
    flags = ("--k", "300", "--max-iter", "1")
    job = cluster.submit_job(
        "fit", source, tmp_path / "cluster", *flags, more_properties=properties
    )
    output_text, _ = job.communicate()
    assert (job.returncode, "partitions, cost" in output_text) == (0, True), output_text
    assert read_result(tmp_path / "cluster") == fit_locally(
        spark, tmp_path / "local", source, *flags
    )

    logged_events = [
        json.loads(line) for file in events.glob("app-*") for line in file.read_text().splitlines()
    ]
    tasks = [event for event in logged_events if event["Event"] == "SparkListenerTaskEnd"]
    by_stage = defaultdict(list)
    for task in tasks:
        by_stage[task["Stage ID"]].append(task["Task Metrics"]["Input Metrics"]["Records Read"])
    # In a pass, 8 tasks share the cached batches evenly.
    pass_counts = [counts for counts in by_stage.values() if len(counts) == 8 and any(counts)]
    assert {max(counts) - min(counts) for counts in pass_counts} in ({0}, {1})
    assert len({task["Task Info"]["Executor ID"] for task in tasks}) == 2


def test_executor_without_dependencies_reports_one_error(cluster, source, tmp_path):
    python = create_virtualenv(tmp_path / "python", with_dependencies=False)
    job = cluster.submit_job("fit", source, tmp_path / "out", "--k", "6", python=python)
    output_text, _ = job.communicate()
    assert job.returncode == 1
    message = f"The executors' Python ({python}) lacks numpy, scipy, pyarrow, pandas, numba"
    assert output_text.count(message) == 1, output_text
    assert "Traceback" not in output_text


def test_spark_submit_from_zip_with_read_only_home_succeeds():
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        directory.chmod(0o777)
        (directory / "home").mkdir(0o555)
        write_package_zip(directory / "sparkkm.zip")
        for file in (ROOT / "jobs/fit.py", DATA / "four_groups.txt"):
            shutil.copy(file, directory)
        python = create_virtualenv(directory / "python")
        environment = {
            "PATH": os.environ["PATH"],
            "HOME": str(directory / "home"),
            "PYSPARK_PYTHON": str(python),
            "SPARK_HOME": str(SPARK_HOME),
            "SPARK_LOCAL_IP": "127.0.0.1",
        }
        command = [
            SPARK_HOME / "bin/spark-submit",
            "--master",
            "local[1]",
            "--py-files",
            "sparkkm.zip",
            "fit.py",
            "four_groups.txt",
            "out",
            "--k",
            "4",
        ]
        if os.geteuid() == 0:
            # Read access remains, because the interpreter may be in root's home directory.
            read_capabilities = ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
            command = [
                "setpriv",
                "--reuid=65534",
                "--regid=65534",
                "--clear-groups",
                *read_capabilities,
                *command,
            ]
        completed = subprocess.run(
            command, cwd=directory, env=environment, text=True, capture_output=True
        )
        assert completed.returncode == 0, completed.stdout + completed.stderr
        assert read_result(directory / "out")["sizes"] == [20] * 4
        assert (directory / "out").stat().st_uid != 0
        assert list((directory / "home").iterdir()) == []


def test_wheel_in_inactive_environment_runs_fit(tmp_path):
    python = create_virtualenv(tmp_path / "python")
    subprocess.run(
        [python, "-m", "pip", "install", "--quiet", "--no-deps", "--ignore-installed", ROOT],
        check=True,
        cwd=tmp_path,
    )
    command = [python.with_name("sparkkm"), "fit", DATA / "four_groups.txt", "out", "--k", "4"]
    command += ["--engine", "spark"]
    environment = {
        "PATH": f"{Path(shutil.which('java')).parent}:/usr/bin:/bin",
        "HOME": str(tmp_path),
    }
    completed = subprocess.run(
        command, cwd=tmp_path, env=environment, text=True, capture_output=True
    )
    assert completed.returncode == 0, completed.stderr
    assert read_result(tmp_path / "out")["sizes"] == [20] * 4
    assert [line for line in completed.stderr.splitlines() if " INFO " not in line] == []
