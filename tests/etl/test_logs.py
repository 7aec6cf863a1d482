"""The command's log lines, and the progress reports of jobs and library fits."""

import io
import json
import logging
import re
import sys
from datetime import datetime, timedelta

import pandas as pd
import pytest

import sparkkm
from sparkkm import progress
from sparkkm.core.engine.aggregator import Aggregator
from sparkkm.etl.cli import main
from sparkkm.etl.engines import local
from tests.processes import wait_until

ROWS = "x\n0\n1\n9\n"


class TerminalStream(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def immediate_reports(monkeypatch):
    monkeypatch.setattr(progress, "_LOG_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(progress, "_BAR_DELAY_SECONDS", 0)
    monkeypatch.setattr(progress, "_POLL_SECONDS", 0.01)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.delenv(progress.PROGRESS_BAR_VARIABLE, raising=False)


def list_fit_arguments(directory, *flags):
    (directory / "in.csv").write_text(ROWS)
    paths = f"{directory}/in.csv", f"{directory}/out"
    return ["fit", *paths, "--engine", "local", "--features", "x", *flags]


def test_text_log_without_run_id_has_generated_id_on_each_line(tmp_path, capsys):
    assert main(list_fit_arguments(tmp_path, "--k", "2")) == 0
    summary = json.loads((tmp_path / "out/summary.json").read_text())
    stdout, stderr = capsys.readouterr()
    prefix = rf"\d{{4}}-\d\d-\d\dT[\d:.]{{12}}Z INFO \[{summary['run_id']}\] "
    assert {bool(re.match(prefix, line)) for line in stderr.splitlines()} == {True}
    assert "run_id" not in summary["settings"]
    assert "size" in stdout


@pytest.mark.parametrize(
    ("flags", "exit_code", "message"),
    [
        (["--k", "2", "--min-rows", "4"], 3, "--min-rows failed"),
        (["--k", "2", "--features", "y", "--verbose"], 2, "Traceback"),
        ([], 2, "--k is missing"),
    ],
)
def test_json_log_of_failed_job_ends_with_error_object(tmp_path, capsys, flags, exit_code, message):
    (tmp_path / "job.toml").write_text('log_format = "json"\nrun_id = "${DAY}"')
    flags = [*flags, "--config", str(tmp_path / "job.toml"), "--var", "DAY=monday"]
    assert main(list_fit_arguments(tmp_path, *flags)) == exit_code
    records = [json.loads(line) for line in capsys.readouterr().err.splitlines()]
    for record in records:
        assert list(record) == ["time", "level", "run_id", "phase", "message"]
        assert record["run_id"] == "monday"
        created = datetime.fromisoformat(record["time"].replace("Z", "+00:00"))
        assert created.utcoffset() == timedelta(0)
    assert records[-1]["level"] == "ERROR"
    assert message in records[-1]["message"]


def test_job_during_blocking_call_logs_rows_done(tmp_path, monkeypatch, caplog, immediate_reports):
    write_parquet_file = local.write_parquet_file

    def write_and_block(*arguments):
        write_parquet_file(*arguments)
        expected = r"write: running for \d+ s, 3 (of 3 )?rows"
        wait_until(lambda: re.search(expected, caplog.text), "a progress line")

    monkeypatch.setattr(local, "write_parquet_file", write_and_block)
    assert main(list_fit_arguments(tmp_path, "--k", "2", "--run-id", "monday")) == 0
    assert {record.run_id for record in caplog.records if "running" in record.message} == {"monday"}


def test_library_fit_on_terminal_draws_bar_and_erases_it(monkeypatch, caplog, immediate_reports):
    caplog.set_level(logging.INFO, "sparkkm")
    terminal = TerminalStream()
    monkeypatch.setattr(sys, "stderr", terminal)
    aggregate_blocks = Aggregator.aggregate_blocks

    def aggregate_and_block(*arguments):
        buffer = aggregate_blocks(*arguments)
        wait_until(lambda: "pass 1, 3 of 3 rows (100%) |##" in terminal.getvalue(), "a bar")
        return buffer

    monkeypatch.setattr(Aggregator, "aggregate_blocks", aggregate_and_block)
    sparkkm.KMeans(k=2, featuresCols=["x"]).fit(pd.DataFrame({"x": [0, 1, 9]}))
    assert terminal.getvalue().endswith("\r\x1b[K")
    assert "\n" not in terminal.getvalue()
    assert "running for" in caplog.text


@pytest.mark.parametrize(
    ("stream_type", "variables", "expected"),
    [
        (TerminalStream, {}, True),
        (io.StringIO, {}, False),
        (TerminalStream, {"SPARKKM_PROGRESS_BAR": "0"}, False),
        (TerminalStream, {"TERM": "dumb"}, False),
    ],
)
def test_fit_progress_is_tracked_only_for_enabled_bar(
    monkeypatch, immediate_reports, stream_type, variables, expected
):
    monkeypatch.setattr(sys, "stderr", stream_type())
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with progress.show_fit_progress():
        assert (progress.get_current_progress() is not None) == expected


def test_phase_seconds_of_repeated_phase_add_up(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(progress.time, "monotonic", lambda: clock[0])
    with progress.track_progress("read"):
        for phase, now in [("report", 1.0), ("write", 3.0), ("report", 7.0)]:
            clock[0] = now
            progress.start_phase(phase)
        clock[0] = 15.0
        assert progress.get_phase_seconds() == {"read": 1, "report": 10, "write": 4}
