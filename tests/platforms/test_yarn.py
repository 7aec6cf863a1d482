"""Three nights of `sparkkm submit` on YARN and HDFS, with conf/spark-yarn.conf.

The jobs run once, in order, and the tests inspect what they left.
"""

import getpass
import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import sparkkm
from tests.helpers import ROOT, make_blobs
from tests.platforms.hadoop_cluster import HadoopCluster, pack_environment, start_hadoop_cluster
from tests.platforms.leaks import contains_secret
from tests.processes import SPARKKM, get_process_tree, kill_process_tree, start_process, wait_until

pytestmark = pytest.mark.platforms

ROW_COUNT = 200_000
OUTPUT = "/shop/segments"
STORED_ARCHIVE = "/apps/environment.tar.gz"
# The node unpacks an environment on HDFS only once, and an uploaded one for each job.
STORED_ARCHIVE_OPTIONS = "--conf", f"spark.yarn.dist.archives=hdfs://{STORED_ARCHIVE}#environment"
SECRET = "Zq7-correct-horse"
SIZE_PROPERTIES = {
    "spark.executor.instances": 1,
    "spark.executor.cores": 2,
    "spark.executor.memory": "1g",
    "spark.executor.memoryOverhead": "2g",
    "spark.driver.cores": 1,
    "spark.driver.memory": "1g",
    "spark.driver.memoryOverhead": "2g",
}
JOB_FILE = """
input = "${ROOT}/input/${DAY}"
output = "${ROOT}/segments"
previous = "${ROOT}/segments"
overwrite = true
run_id = "${DAY}"
id = "id"
k = 6
features = ["a", "b", "c", "d"]
scaling = "standard"
seed = 1
min_rows = 1000
"""
DAYS = ("2027-01-01", "2027-01-02", "2027-01-03")


@dataclass(frozen=True)
class Submission:
    """A finished `sparkkm submit`, with what was observed while it ran."""

    exit_code: int
    console_text: str
    application_id: str
    command_lines: set[str]


@dataclass(frozen=True)
class Site:
    """A cluster, and the `directory` with the job file and environment.tar.gz."""

    cluster: HadoopCluster
    directory: Path

    def submit_job(self, deploy_mode, day, *flags, spark_options=(), on_poll=lambda: None):
        """Run the job of `day`, calling `on_poll` repeatedly until it exits."""
        options = ["--master", "yarn", "--deploy-mode", deploy_mode, "--files", "job.toml"]
        options += ["--properties-file", ROOT / "conf/spark-yarn.conf"]
        options += [f"--conf={key}={value}" for key, value in SIZE_PROPERTIES.items()]
        job = "fit", "--config", "job.toml", "--var", "ROOT=hdfs:///shop", "--var", f"DAY={day}"
        environment = os.environ | self.cluster.client_variables
        for name in ("PYSPARK_PYTHON", "PYTHONPATH"):  # Spark would pass these to the containers
            environment.pop(name, None)
        console_path = self.directory / f"{day}-{deploy_mode}.log"
        command_lines = set()

        def has_exited():
            on_poll()
            for container_process in self.list_container_processes():
                with suppress(psutil.Error):
                    command_lines.add(" ".join(container_process.cmdline()))
            return process.poll() is not None

        with console_path.open("w") as console:
            command = *SPARKKM, "submit", *options, *spark_options, "--", *job, *flags
            process = start_process(*command, cwd=self.directory, env=environment, stdout=console)
            try:
                wait_until(has_exited, f"the job of {day}", poll_seconds=0.3, timeout_seconds=900)
            finally:
                kill_process_tree(process)
        text = console_path.read_text()
        application_id = re.search(r"application_\d+_\d+", text)
        assert application_id, text
        return Submission(process.returncode, text, application_id[0], command_lines)

    def list_container_processes(self):
        return get_process_tree(self.cluster.node_manager)[1:]

    def read_container_logs(self, application_id):
        """Return the content of the files that `yarn logs` shows, by path."""
        files = self.cluster.container_log_directory.glob(f"{application_id}/*/*")
        return {file: file.read_text(errors="replace") for file in files}

    def get_application(self, submission):
        """Return YARN's report of a `submission` once it has ended, and its number of attempts."""
        resource = f"apps/{submission.application_id}"
        wait_until(lambda: self.cluster.query_yarn(resource)["app"]["finishedTime"], "its end")
        attempts = self.cluster.query_yarn(f"{resource}/appattempts")["appAttempts"]["appAttempt"]
        return self.cluster.query_yarn(resource)["app"], len(attempts)

    def run_local_job(self, day):
        """Run the job of `day` on the local engine, and return its summary and assignments."""
        root = self.directory / "local"
        variables = {"ROOT": str(root), "DAY": day}
        sparkkm.run_job("fit", self.directory / "job.toml", variables, engine="local")
        return read_result(root / "segments")


@dataclass(frozen=True)
class Night:
    """A submission, and a local copy of the OUTPUT on HDFS after it."""

    submission: Submission
    output_directory: Path
    expected_result: tuple


def read_result(output_directory):
    summary = json.loads((output_directory / "summary.json").read_text())
    keys = "rows", "ids", "centers", "sizes", "cost", "moves", "earlier_run_ids"
    assignments = pq.read_table(output_directory / "assignments").sort_by("id").to_pydict()
    return {key: summary.get(key) for key in keys}, assignments


def read_files(directory):
    files = filter(Path.is_file, directory.rglob("*"))
    return {file.relative_to(directory): file.read_bytes() for file in files}


def write_input(directory):
    """Write two full days, whose rows drift, and a third that is too short for `min_rows`."""
    rows = make_blobs(ROW_COUNT, 12, features=4, spread=2)
    noise = np.random.default_rng(0).normal(0, 0.5, rows.shape)
    for day, values in zip(DAYS, (rows, rows + noise, rows[:400]), strict=True):
        table = pa.table({"id": np.arange(len(values))} | dict(zip("abcd", values.T, strict=True)))
        (directory / day).mkdir(parents=True)
        for index, batch in enumerate(table.to_batches(len(values) // 4)):
            pq.write_table(pa.table(batch), directory / day / f"{index}.parquet")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    directory = tmp_path_factory.mktemp("yarn")
    (directory / "job.toml").write_text(JOB_FILE)
    write_input(directory / "local/input")
    pack_environment(directory / "environment.tar.gz", compress_level=0)
    with start_hadoop_cluster(tmp_path_factory.mktemp("hadoop")) as cluster:
        cluster.upload_path(directory / "local/input", "/shop/input")
        cluster.upload_path(directory / "environment.tar.gz", STORED_ARCHIVE)
        yield Site(cluster, directory)
    (directory / "environment.tar.gz").unlink()


def finish_night(site, day, submission):
    logs = site.read_container_logs(submission.application_id)
    driver_texts = [text for file, text in logs.items() if file.name == "stdout"]
    assert submission.exit_code == 0, "".join([submission.console_text, *driver_texts])
    output_directory = site.cluster.download_directory(OUTPUT, site.directory / day)
    return Night(submission, output_directory, site.run_local_job(day))


@pytest.fixture(scope="module")
def first_night(site):
    """Client mode."""
    submission = site.submit_job("client", DAYS[0], spark_options=STORED_ARCHIVE_OPTIONS)
    return finish_night(site, DAYS[0], submission)


@pytest.fixture(scope="module")
def second_night(site, first_night):
    """Cluster mode, with secrets and a private OUTPUT. An executor is killed during the fit."""
    site.cluster.call_hdfs("PUT", OUTPUT, "op=SETPERMISSION&permission=750")
    site.cluster.call_hdfs("PUT", OUTPUT, "op=MODIFYACLENTRIES&aclspec=user:analyst:r-x")
    killed_processes = []

    def kill_executor_once():
        driver_logs = site.cluster.container_log_directory.glob("*/*_000001/stdout")
        if killed_processes or not any("iterate:" in file.read_text() for file in driver_logs):
            return
        for process in site.list_container_processes():
            with suppress(psutil.Error):
                if process.name() == "java" and "--executor-id" in process.cmdline():
                    process.kill()
                    killed_processes.append(process)

    flags = "--spark", f"spark.shop.password={SECRET}", "--source-option", f"token={SECRET}"
    submission = site.submit_job("cluster", DAYS[1], *flags, on_poll=kill_executor_once)
    return finish_night(site, DAYS[1], submission)


def test_fit_in_client_mode_equals_local_engine(site, first_night):
    assert read_result(first_night.output_directory) == first_night.expected_result
    report, _ = site.get_application(first_night.submission)
    assert report["finalStatus"] == "SUCCEEDED"


def test_refit_in_cluster_mode_with_killed_container_equals_local_engine(site, second_night):
    summary, assignments = read_result(second_night.output_directory)
    assert (summary, assignments) == second_night.expected_result
    assert summary["earlier_run_ids"] == [DAYS[0]]
    assert None not in assignments["previous_prediction"]
    assert any("--executor-id 2 " in line for line in second_night.submission.command_lines)
    report, attempt_count = site.get_application(second_night.submission)
    assert (report["finalStatus"], attempt_count) == ("SUCCEEDED", 1)


def test_refit_on_hdfs_keeps_mode_and_acl(site, second_night):
    status = json.loads(site.cluster.call_hdfs("GET", OUTPUT, "op=GETACLSTATUS"))["AclStatus"]
    assert status["permission"] == "750"
    assert "user:analyst:r-x" in status["entries"]


def test_secrets_in_cluster_mode_reach_no_log_process_or_output(site, second_night):
    submission = second_night.submission
    logs = site.read_container_logs(submission.application_id)
    assert any(file.name == "launch_container.sh" for file in logs)
    assert any("--hidden-argument" in line for line in submission.command_lines)
    event_logs = list(site.cluster.event_log_directory.glob(f"{submission.application_id}*"))
    assert event_logs
    files = [*event_logs, *site.cluster.directory.glob("*.log")]
    texts = {
        **logs,
        **{file: file.read_text() for file in files},
        **{name: str(data) for name, data in read_files(second_night.output_directory).items()},
        "console": submission.console_text,
        "processes": "\n".join(submission.command_lines),
        "report": json.dumps(site.get_application(submission)),
    }
    assert [name for name, text in texts.items() if contains_secret(text, SECRET)] == []
    staging_directory = f"/user/{getpass.getuser()}/.sparkStaging"
    assert submission.application_id not in site.cluster.list_directory(staging_directory)


def test_containers_with_prepared_kernels_compile_none(site, second_night):
    home_directory = Path(site.cluster.settings["yarn.nodemanager.user-home-dir"])
    logs = site.read_container_logs(second_night.submission.application_id)
    scripts = [text for file, text in logs.items() if file.name == "launch_container.sh"]
    assert {f'export HOME="{home_directory}"' in script for script in scripts} == {True}
    # A process that imports sparkkm from a zip saves what it compiles in its home directory.
    assert list(home_directory.rglob("*.nbc")) == []


def test_driver_in_cluster_mode_logs_no_warning(site, second_night):
    logs = site.read_container_logs(second_night.submission.application_id)
    [driver_text] = [text for file, text in logs.items() if file.match("*_000001/stdout")]
    assert "done:" in driver_text
    assert " WARNING " not in driver_text


@pytest.mark.parametrize("deploy_mode", ["client", "cluster"])
def test_failed_gate_exits_with_3_once_and_keeps_output(site, second_night, deploy_mode):
    submission = site.submit_job(deploy_mode, DAYS[2], spark_options=STORED_ARCHIVE_OPTIONS)
    assert submission.exit_code == 3, submission.console_text
    report, attempt_count = site.get_application(submission)
    assert attempt_count == 1
    # In client mode YARN runs only the executors, and does not know of the driver's failure.
    assert report["finalStatus"] == {"client": "SUCCEEDED", "cluster": "FAILED"}[deploy_mode]
    output_directory = site.cluster.download_directory(OUTPUT, site.directory / deploy_mode)
    assert read_files(output_directory) == read_files(second_night.output_directory)
    assert ".segments.sparkkm" not in site.cluster.list_directory("/shop")
