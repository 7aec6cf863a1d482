"""Whole jobs from a cold start. Each is a new process with an empty home directory."""

import compileall
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow.parquet as pq

import sparkkm
from benchmarks import harness
from benchmarks.cluster import SPARK_HOME, WORKER_MEMORY, start_cluster
from benchmarks.harness import (
    INPUT_COLUMNS,
    SEED,
    format_excess,
    print_header,
    print_row,
    report_failure,
)
from benchmarks.job_tables import PLACES, RESAMPLED_PLACES, SCHEDULES, JobTable
from tests.processes import SPARKKM

SCRIPTS = Path(__file__).parent / "scripts"
CLUSTER_COLUMNS = *INPUT_COLUMNS, "Cluster", "MLlib", "`sparkkm submit`", "Cost"
# The same for sparkkm and for MLlib.
_SPARK_OPTIONS = ("--driver-memory", "8g", "--conf", "spark.ui.enabled=false")
_FIT_RUN_COUNT = 3
# Replaced by a path that does not exist yet, in each run of a command.
_OUTPUT = "{output}"


class Measurement(NamedTuple):
    """The wall-clock time of a process, and its clustering's cost."""

    seconds: float
    cost: float | None


def measure_process(command, table: JobTable | None = None, **variables: str) -> Measurement:
    """Run `command` with the environment `variables`. With `table`, also score its assignments."""
    with tempfile.TemporaryDirectory() as directory:
        home = Path(directory, "home")
        home.mkdir()
        output = Path(directory, "output")
        environment = {name: value for name, value in os.environ.items() if "CACHE" not in name}
        environment |= {"HOME": str(home), "SPARK_LOCAL_IP": "127.0.0.1"}
        environment |= {"PYSPARK_PYTHON": sys.executable, "SPARK_HOME": str(SPARK_HOME)}
        arguments = [str(output if argument == _OUTPUT else argument) for argument in command]
        start = time.perf_counter()
        subprocess.run(
            arguments, cwd=directory, env=environment | variables, stdout=sys.stderr, check=True
        )
        seconds = time.perf_counter() - start
        cost = compute_assignment_cost(output / "assignments", table) if table else None
    return Measurement(seconds, cost)


def compute_assignment_cost(assignments: Path, table: JobTable) -> float:
    """Return the sum of squares of the standardized features around their clusters' means."""
    rows = pq.read_table(assignments, columns=["prediction", *table.features])
    assert len(rows) == table.row_count
    labels = rows["prediction"].to_numpy()
    sizes = np.maximum(np.bincount(labels), 1)
    cost = 0.0
    for name in table.features:
        values = rows[name].to_numpy()
        means = np.bincount(labels, values) / sizes
        cost += ((values - means[labels]) ** 2).sum() / values.var()
    return cost


def build_fit_arguments(table: JobTable, input_path, output=_OUTPUT) -> list:
    """Return the arguments of the `sparkkm` job that does what scripts/mllib_job.py does."""
    options = "--k", table.k, "--features", ",".join(table.features), "--scaling", "standard"
    return ["fit", input_path, output, *options, "--seed", SEED]


def _measure_uncompiled(command, table: JobTable) -> Measurement:
    """Run `command` from a copy of the package that has bytecode but no compiled kernels."""
    with tempfile.TemporaryDirectory() as directory:
        source = Path(sparkkm.__file__).parent
        shutil.copytree(source, Path(directory, "sparkkm"), ignore=lambda *_: ["_prepared"])
        compileall.compile_dir(directory, quiet=1)
        return measure_process(command, table, PYTHONPATH=directory, TMPDIR=directory)


def _measure_script(name: str, table: JobTable, spark_options) -> Measurement:
    """Run the file `name` of scripts/ on `table` with spark-submit."""
    arguments = SCRIPTS / name, table.ensure_parquet(), _OUTPUT, table.k, ",".join(table.features)
    return measure_process([SPARK_HOME / "bin/spark-submit", *spark_options, *arguments], table)


def _measure_submit(table: JobTable, spark_options) -> Measurement:
    """Run `sparkkm submit` on `table`."""
    arguments = build_fit_arguments(table, table.ensure_parquet())
    return measure_process([*SPARKKM, "submit", *spark_options, "--", *arguments], table)


def format_comparison(peer: Measurement, *measurements: Measurement) -> tuple:
    """Return the fields for the time of `peer`, those of `measurements`, and their highest cost."""
    times = (f"{seconds:.3g} ({peer.seconds / seconds:.1f}x)" for seconds, _ in measurements)
    max_cost = max(cost for _, cost in measurements)
    return peer.seconds, *times, format_excess(max_cost, peer.cost)


def prepare_cold_start() -> None:
    """Stop the warm session, and compile sparkkm's bytecode as an installation does."""
    harness.stop_spark()
    compileall.compile_dir(Path(sparkkm.__file__).parent, quiet=1)


def run_local_jobs(options):
    """Time whole jobs on the local engine and on local[2], beside MLlib's."""
    prepare_cold_start()
    job_columns = "`sparkkm fit`", "No compiled kernels", "`sparkkm submit`", "Script"
    print_header("whole-jobs", *INPUT_COLUMNS, "MLlib", *job_columns, "Cost")
    spark_options = "--master", "local[2]", *_SPARK_OPTIONS
    for table in (SCHEDULES, PLACES, RESAMPLED_PLACES):
        table = table.scale_rows(options)
        with report_failure(table.name):
            fit_command = [*SPARKKM, *build_fit_arguments(table, table.ensure_parquet())]
            fit_runs = (measure_process(fit_command, table) for _ in range(_FIT_RUN_COUNT))
            fields = format_comparison(
                _measure_script("mllib_job.py", table, spark_options),
                statistics.median_low(fit_runs),
                _measure_uncompiled(fit_command, table),
                _measure_submit(table, spark_options),
                _measure_script("library_job.py", table, spark_options),
            )
            print_row(*table.format_fields(), *fields)


def run_standalone_jobs(options):
    """Time whole jobs on a standalone cluster, beside MLlib's."""
    prepare_cold_start()
    print_header("clusters/standalone", *CLUSTER_COLUMNS)
    with tempfile.TemporaryDirectory() as directory, start_cluster(Path(directory)) as url:
        spark_options = "--master", url, "--executor-memory", WORKER_MEMORY, *_SPARK_OPTIONS
        for table in (SCHEDULES, RESAMPLED_PLACES):
            table = table.scale_rows(options)
            with report_failure(table.name):
                peer = _measure_script("mllib_job.py", table, spark_options)
                fields = format_comparison(peer, _measure_submit(table, spark_options))
                print_row(*table.format_fields(), "standalone", *fields)
