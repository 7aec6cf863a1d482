"""The example DAG under the real Airflow, calling the real `sparkkm` command.

`dag.test()` runs the scheduling loop and the tasks in this process, on SQLite, with no server.
"""

import asyncio
import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from datetime import datetime, timedelta
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
DAG_FILE = ROOT / "examples/dags/nightly_segments.py"
GUIDE = ROOT / "docs/guides/airflow.md"
SPARKKM_COMMAND = os.environ["SPARKKM_COMMAND"]
# The state and the try number of each task.
SUCCEEDED = {"fit_segments": ("success", 1), "report_sizes": ("success", 1)}
FAILED_WITHOUT_RETRY = {"fit_segments": ("failed", 1), "report_sizes": ("upstream_failed", 0)}


@pytest.fixture(scope="module", autouse=True)
def airflow_home(tmp_path_factory):
    """Configure Airflow, which reads the environment at its import, and create its database."""
    with pytest.MonkeyPatch.context() as patch:
        # A developer's own settings could name a real database or a metrics collector.
        for name in list(os.environ):
            if name.startswith(("AIRFLOW", "OTEL_")):
                patch.delenv(name)
        patch.setenv("AIRFLOW_HOME", str(tmp_path_factory.mktemp("airflow")))
        patch.setenv("AIRFLOW__CORE__DAGS_FOLDER", str(DAG_FILE.parent))
        patch.setenv("AIRFLOW__CORE__LOAD_EXAMPLES", "false")
        for option in ("METRICS__STATSD", "METRICS__OTEL", "TRACES__OTEL", "SENTRY__SENTRY"):
            patch.setenv(f"AIRFLOW__{option}_ON", "false")
        subprocess.run([sys.executable, "-m", "airflow", "db", "migrate"], check=True)
        from airflow import settings

        yield
        # Airflow's own exit handler closes these connections outside an event loop, which fails.
        asyncio.run(settings.async_engine.dispose())


@pytest.fixture
def data_directory(tmp_path, monkeypatch):
    """A copy of the example data, which the DAG's Variables name."""
    directory = tmp_path / "the shop's data"
    shutil.copytree(ROOT / "examples/customers", directory / "customers")
    monkeypatch.setenv("AIRFLOW_VAR_SPARKKM_COMMAND", SPARKKM_COMMAND)
    monkeypatch.setenv("AIRFLOW_VAR_SEGMENTS_JOB_FILE", str(ROOT / "conf/segments.toml"))
    monkeypatch.setenv("AIRFLOW_VAR_SEGMENTS_DATA_DIRECTORY", str(directory))
    return directory


def run_dag(day):
    """Return the DagRun of the logical date `day`, which may be None."""
    dag = runpy.run_path(str(DAG_FILE))["dag"]
    dag.get_task("fit_segments").retry_delay = timedelta(0)
    return dag.test(logical_date=day and datetime.fromisoformat(f"{day}T03:00:00+00:00"))


def get_task_states(dag_run):
    return {task.task_id: (task.state, task.try_number) for task in dag_run.get_task_instances()}


def get_return_value(dag_run, task_id):
    return dag_run.get_task_instance(task_id).xcom_pull(task_ids=task_id)


def read_summary(run_directory):
    return json.loads((run_directory / "summary.json").read_text())


def test_dag_on_two_nights_and_late_rerun_passes_each_summary_downstream(data_directory):
    for day, run_directory in [
        ("2027-01-01", "segments"),
        ("2027-01-02", "segments"),
        ("2027-01-01", "segments.history/2027-01-01"),
    ]:
        dag_run = run_dag(day)
        assert get_task_states(dag_run) == SUCCEEDED
        summary = read_summary(data_directory / run_directory)
        lines = (data_directory / f"customers/day={day}/customers.csv").read_text().splitlines()
        assert (summary["run_id"], summary["rows"]) == (day, len(lines) - 1)
        assert get_return_value(dag_run, "fit_segments") == summary
        message = get_return_value(dag_run, "report_sizes")
        assert message.startswith(f"Segments of {day}: ")
        assert [int(size) for size in re.findall(r": (\d+)(?:;|$)", message)] == summary["sizes"]
    assert read_summary(data_directory / "segments")["run_id"] == "2027-01-02"


def test_dag_on_doubled_load_fails_without_retry_and_keeps_output(data_directory):
    assert get_task_states(run_dag("2027-01-01")) == SUCCEEDED
    live_summary = read_summary(data_directory / "segments")
    input_directory = data_directory / "customers/day=2027-01-02"
    shutil.copy(input_directory / "customers.csv", input_directory / "copy.csv")

    dag_run = run_dag("2027-01-02")

    assert (dag_run.state, get_task_states(dag_run)) == ("failed", FAILED_WITHOUT_RETRY)
    assert read_summary(data_directory / "segments") == live_summary
    rejected_summary = read_summary(data_directory / "segments.rejected")
    assert rejected_summary["run_id"] == "2027-01-02"
    assert not all(gate["passed"] for gate in rejected_summary["gates"])


@pytest.mark.parametrize("day", ["2027-01-03", None], ids=["no input", "no logical date"])
def test_dag_on_missing_input_or_date_fails_without_retry(data_directory, day):
    assert get_task_states(run_dag(day)) == FAILED_WITHOUT_RETRY
    assert not (data_directory / "segments").exists()


def test_dag_on_exit_code_1_retries(data_directory, tmp_path, monkeypatch):
    marker = shlex.quote(str(tmp_path / "attempted"))
    wrapper = tmp_path / "fail_once.sh"
    wrapper.write_text(
        f"#!/bin/sh\ntest -e {marker} || {{ touch {marker}; exit 1; }}\n"
        f'exec {shlex.quote(SPARKKM_COMMAND)} "$@"\n'
    )
    wrapper.chmod(0o755)
    monkeypatch.setenv("AIRFLOW_VAR_SPARKKM_COMMAND", str(wrapper))
    assert get_task_states(run_dag("2027-01-01")) == SUCCEEDED | {"fit_segments": ("success", 2)}
    assert read_summary(data_directory / "segments")["run_id"] == "2027-01-01"


def test_guide_commands_in_clean_directory_publish_first_night(tmp_path):
    for name in ("conf", "examples"):
        (tmp_path / name).symlink_to(ROOT / name)
    (tmp_path / ".venv").symlink_to(Path(SPARKKM_COMMAND).parents[1])
    (tmp_path / ".venv-airflow").symlink_to(sys.prefix)
    script = "".join(re.findall(r"```sh\n(.*?)```", GUIDE.read_text(), re.DOTALL))
    subprocess.run(["sh", "-ec", script], cwd=tmp_path, check=True)
    assert read_summary(tmp_path / "out/airflow/shop/segments")["run_id"] == "2027-01-01"


def test_guide_python_blocks_are_in_dag_file():
    blocks = re.findall(r"```python\n(.*?)```", GUIDE.read_text(), re.DOTALL)
    assert blocks
    assert [block for block in blocks if block not in DAG_FILE.read_text()] == []
