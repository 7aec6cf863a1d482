"""Whole jobs in cluster mode on the YARN and HDFS of the platform tests, which have one node."""

import secrets
import tempfile
from dataclasses import dataclass
from pathlib import Path

from benchmarks.cluster import SPARK_HOME, WORKER_MEMORY
from benchmarks.harness import print_header, print_row
from benchmarks.job_tables import SCHEDULES, JobTable
from benchmarks.whole_jobs import (
    CLUSTER_COLUMNS,
    SCRIPTS,
    Measurement,
    build_fit_arguments,
    compute_assignment_cost,
    format_comparison,
    measure_process,
    prepare_cold_start,
)
from tests.helpers import ROOT
from tests.platforms.hadoop_cluster import HadoopCluster, pack_environment, start_hadoop_cluster
from tests.processes import SPARKKM

# The same for sparkkm and for MLlib.
_SIZE_PROPERTIES = {
    "spark.executor.instances": 2,
    "spark.executor.cores": 1,
    "spark.executor.memory": WORKER_MEMORY,
    "spark.executor.memoryOverhead": "2g",
    "spark.driver.cores": 1,
}
_STORED_ARCHIVE_PATH = "/apps/environment.tar.gz"
_INPUT_PATH = "/input"
_INPUT_URI = f"hdfs://{_INPUT_PATH}"
_VENV_PACK_DEFAULT_COMPRESS_LEVEL = 4


@dataclass(frozen=True)
class _YarnJobs:
    """The jobs that cluster `table`, which is at `_INPUT_PATH` on `cluster`."""

    cluster: HadoopCluster
    table: JobTable

    def measure_mllib(self) -> Measurement:
        """Run scripts/mllib_job.py."""
        output = _create_output_path()
        # Without this option, --properties-file would replace the site's spark-defaults.conf.
        command = [SPARK_HOME / "bin/spark-submit", "--load-spark-defaults"]
        command += [*_build_spark_options(), SCRIPTS / "mllib_job.py"]
        command += [_INPUT_URI, output, self.table.k, ",".join(self.table.features)]
        return self._measure_command(command, output)

    def measure_sparkkm(self) -> Measurement:
        """Run `sparkkm submit`."""
        output = _create_output_path()
        command = [*SPARKKM, "submit", *_build_spark_options(), "--"]
        command += build_fit_arguments(self.table, _INPUT_URI, output)
        return self._measure_command(command, output)

    def _measure_command(self, command: list, output: str) -> Measurement:
        measurement = measure_process(command, **self.cluster.client_variables)
        with tempfile.TemporaryDirectory() as directory:
            assignments = Path(directory, "assignments")
            self.cluster.download_directory(f"{output}/assignments", assignments)
            return measurement._replace(cost=compute_assignment_cost(assignments, self.table))


def _create_output_path() -> str:
    return f"/output/{secrets.token_hex(4)}"


def _build_spark_options() -> list:
    archive_uri = f"hdfs://{_STORED_ARCHIVE_PATH}#environment"
    properties = _SIZE_PROPERTIES | {"spark.yarn.dist.archives": archive_uri}
    return [
        *("--master", "yarn", "--deploy-mode", "cluster"),
        *("--properties-file", ROOT / "conf/spark-yarn.conf"),
        *(f"--conf={key}={value}" for key, value in properties.items()),
    ]


def run_yarn(options):
    """Time a whole job on YARN and HDFS, beside MLlib's."""
    prepare_cold_start()
    print_header("clusters/yarn", *CLUSTER_COLUMNS)
    table = SCHEDULES.scale_rows(options)
    with tempfile.TemporaryDirectory() as directory:
        archive = Path(directory, "environment.tar.gz")
        pack_environment(archive, _VENV_PACK_DEFAULT_COMPRESS_LEVEL)
        with start_hadoop_cluster(Path(directory)) as cluster:
            cluster.upload_path(archive, _STORED_ARCHIVE_PATH)
            cluster.upload_path(table.ensure_parquet(), _INPUT_PATH)
            jobs = _YarnJobs(cluster, table)
            # The node unpacks the archive for the first job, and keeps it for the later ones.
            first_job = jobs.measure_sparkkm()
            print_row(*table.format_fields(), "YARN, its first job", "", first_job.seconds, "")
            fields = format_comparison(jobs.measure_mllib(), jobs.measure_sparkkm())
            print_row(*table.format_fields(), "YARN", *fields)
