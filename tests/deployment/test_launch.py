"""Startup and signal handling of the command, each in a new process."""

import json
import os
import signal
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.helpers import make_blobs
from tests.processes import SPARKKM, get_process_tree, start_process

pytestmark = pytest.mark.cluster


@pytest.mark.parametrize("log_prefix", ["read:", "write:"])
def test_fit_on_sigint_prints_one_line_and_leaves_no_output(tmp_path, log_prefix):
    pq.write_table(pa.table({"features": list(make_blobs(300_000, 5))}), tmp_path / "in.parquet")
    arguments = "fit", "in.parquet", "out", "--k", "20", "--engine", "spark"
    job = start_process(*SPARKKM, *arguments, cwd=tmp_path, start_new_session=True)
    next(line for line in job.stdout if log_prefix in line)
    with pytest.raises(subprocess.TimeoutExpired):
        job.wait(0.3)
    os.killpg(job.pid, signal.SIGINT)  # as a terminal does
    error_lines = [line for line in job.stdout if " INFO " not in line]
    assert job.wait() == 1
    assert [line.partition("] ")[2] for line in error_lines] == ["sparkkm: interrupted.\n"]
    assert [path.name for path in tmp_path.iterdir()] == ["in.parquet"]


def test_commit_with_sigterm_to_process_group_finishes(tmp_path):
    """The JVM gets the signal too, as it does from Airflow, systemd and `timeout`."""
    (tmp_path / "in.csv").write_text("0\n1\n9\n")
    script = (
        "import os, signal, sys, time\n"
        "from sparkkm.etl.cli import main\n"
        "from sparkkm.etl.writers.publishing import Publisher\n"
        "swap = Publisher._swap_output\n"
        "def signal_and_swap(*arguments):\n"
        "    os.killpg(0, signal.SIGTERM)\n"
        "    time.sleep(3)\n"
        "    swap(*arguments)\n"
        "Publisher._swap_output = signal_and_swap\n"
        "sys.exit(main(['fit', 'in.csv', 'out', '--k', '2', '--engine', 'spark']))\n"
    )
    job = start_process(sys.executable, "-c", script, cwd=tmp_path, start_new_session=True)
    output_text, _ = job.communicate()
    assert (job.returncode, (tmp_path / "out/_SUCCESS").exists()) == (0, True), output_text
    assert "received SIGTERM" in output_text


def test_submit_with_site_submit_and_job_properties_applies_all(tmp_path):
    (tmp_path / "spark-defaults.conf").write_text("spark.driver.extraJavaOptions -Dsite=here\n")
    (tmp_path / "job.conf").write_text("spark.ui.enabled false\n")
    # Beside a time with a zone, one without is read in the session's zone.
    (tmp_path / "in.csv").write_text("at\n1970-01-02 09:00:00\n1970-01-02T00:00:00Z\n")
    options = "--master", "local[1]", "--properties-file", "job.conf"
    options += "--conf", "spark.sql.session.timeZone=Asia/Tokyo"
    flags = "--k", "1", "--features", "at", "--spark", "spark.driver.memory=777m"
    environment = os.environ | {"SPARK_CONF_DIR": str(tmp_path), "SPARK_LOCAL_IP": "127.0.0.1"}
    job = start_process(
        *SPARKKM,
        "submit",
        *options,
        "--",
        "fit",
        "in.csv",
        "out",
        *flags,
        cwd=tmp_path,
        env=environment,
    )
    next(line for line in job.stdout if "input:" in line)
    java = next(process for process in get_process_tree(job) if process.name() == "java").cmdline()
    output_text, _ = job.communicate()
    assert job.returncode == 0, output_text
    assert {"-Xmx777m", "-Dsite=here"} < set(java)
    assert json.loads((tmp_path / "out/summary.json").read_text())["centers"] == [[86_400]]


def test_fit_on_parquet_files_never_starts_spark_sql(tmp_path):
    pq.write_table(pa.table({"x": [0.0, 1.0, 9.0]}), tmp_path / "in.parquet")
    script = (
        "import sys\n"
        "from pyspark.sql import SparkSession\n"
        "from sparkkm.etl.cli import main\n"
        "SparkSession.__init__ = None\n"
        "flags = '--k', '2', '--features', 'x', '--engine', 'spark'\n"
        "sys.exit(main(['fit', 'in.parquet', 'out', *flags]))\n"
    )
    job = start_process(sys.executable, "-c", script, cwd=tmp_path)
    output_text, _ = job.communicate()
    assert job.returncode == 0, output_text
