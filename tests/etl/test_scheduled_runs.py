"""End-to-end jobs that are late, overlap, shrink or are interrupted."""

import json
import os
import secrets
import shutil
import signal

import pandas as pd
import pytest

from sparkkm.etl import fit_job
from sparkkm.etl.writers.publishing import Publisher
from sparkkm.etl.writers.table import TableOutput
from tests.helpers import DATA

FLAGS = "--k", 2, "--features", "x", "--id", "id", "--overwrite"
ROWS = "id,x\n1,0\n2,1\n3,9\n"


@pytest.fixture
def run_refit(run_fit, tmp_path):
    """Run a fit that has its own OUTPUT, tmp_path/out, as `--previous`."""

    def run_job(run_id, rows, *flags):
        return run_fit(rows, *FLAGS, "--previous", tmp_path / "out", "--run-id", run_id, *flags)

    return run_job


@pytest.fixture
def table_name(spark):
    name = f"segments_{secrets.token_hex(3)}"
    yield name
    spark.sql(f"DROP TABLE IF EXISTS {name}")


def read_run_id(output_directory):
    return json.loads((output_directory / "summary.json").read_text())["run_id"]


def run_before_next_write(monkeypatch, action):
    """Call `action` between the next job's fit and its writing of assignments."""
    write_assignments = fit_job._SingleModelRun.write_assignments

    def write_after_action(*arguments):
        monkeypatch.setattr(fit_job._SingleModelRun, "write_assignments", write_assignments)
        action()
        return write_assignments(*arguments)

    monkeypatch.setattr(fit_job._SingleModelRun, "write_assignments", write_after_action)


def test_fit_with_late_run_id_stops_and_remedies_work(run_refit, run_fit, tmp_path):
    run_refit("2027-01-03", ROWS)
    assert run_refit("2027-01-04", ROWS).summary["earlier_run_ids"] == ["2027-01-03"]
    backfill = "--run-id", "2027-01-03", "--previous"
    for late_run in (
        run_refit("2027-01-03", ROWS),
        run_refit("2027-01-02", ROWS, "--update"),
        run_fit(ROWS, *FLAGS, "--run-id", "2027-01-03"),
        run_fit(ROWS, *FLAGS, *backfill, tmp_path / "out", output=tmp_path / "backfill"),
    ):
        assert late_run.exit_code == 2
        assert "comes before run '2027-01-04'" in late_run.console_text
        assert "search:" not in late_run.console_text
    assert read_run_id(tmp_path / "out") == "2027-01-04"
    run = run_fit(ROWS, *FLAGS, *backfill, tmp_path / "out/model", output=tmp_path / "backfill")
    assert "previous_prediction" not in run.assignments
    summary = run_refit("2027-01-03-again", ROWS).summary
    assert summary["earlier_run_ids"] == ["2027-01-03", "2027-01-04"]


def test_predict_with_late_run_id_stops(run_cli, tmp_path):
    arguments = "predict", DATA / "outputs/2/medoids", DATA / "outputs/2/day2.csv", tmp_path / "out"
    codes = [
        run_cli(*arguments, "--overwrite", "--run-id", day).exit_code for day in ("mo", "tu", "mo")
    ]
    assert (codes, read_run_id(tmp_path / "out")) == ([0, 0, 2], "tu")


def test_fit_of_fewer_rows_after_update_stops_until_allowed(run_fit, tmp_path):
    output = shutil.copytree(DATA / "outputs/2/update", tmp_path / "out")
    flags = "--k", 3, "--features", "lat,lon", "--overwrite", "--run-id", "2027-01-03"
    source = DATA / "outputs/2/day2.csv"
    for run in (
        run_fit(source, *flags, "--previous", output),
        run_fit(source, *flags),
        run_fit(source, *flags, "--previous", output, output=tmp_path / "other"),
    ):
        assert run.exit_code == 2
        assert "has accumulated 120 rows" in run.console_text
        assert "search:" not in run.console_text
    summary = run_fit(source, *flags, "--previous", output, "--allow-shrink").summary
    assert (sum(summary["sizes"]), summary["run_ids"]) == (60, ["2027-01-03"])
    assert summary["earlier_run_ids"] == ["2027-01-01", "2027-01-02"]
    assert (
        "out/model/earlier."
        in run_fit(source, *flags, "--previous", output, "--update").console_text
    )
    summary = run_fit(source, *flags, "--previous", output / "model/earlier", "--update").summary
    assert (sum(summary["sizes"]), len(summary["run_ids"])) == (180, 3)


def test_fit_overtaken_by_another_run_publishes_nothing(run_refit, run_fit, tmp_path, monkeypatch):
    run_before_next_write(monkeypatch, lambda: run_refit("2027-01-02", ROWS))
    older = run_fit(ROWS, *FLAGS, "--run-id", "2027-01-01")
    assert older.exit_code == 2
    assert "comes before run '2027-01-02'" in older.console_text
    run_before_next_write(monkeypatch, lambda: run_refit("2027-01-03", ROWS))
    slower = run_refit("2027-01-04", ROWS)
    assert slower.exit_code == 1
    assert "another run changed" in slower.console_text
    assert read_run_id(tmp_path / "out") == "2027-01-03"


def test_moved_share_gate_with_retyped_or_unknown_ids_fails(run_refit, tmp_path):
    def run_with_ids(run_id, ids, values):
        pd.DataFrame({"id": ids, "x": values}).to_parquet(tmp_path / "in.parquet")
        return run_refit(run_id, tmp_path / "in.parquet", "--max-moved-share", 0.1)

    assert run_with_ids("1", [1, 2, 3, 4], [0, 0, 9, 9]).exit_code == 0
    moved = run_with_ids("2", [1.0, 2.0, 3.0, 4.0], [9, 9, 0, 0])
    assert moved.exit_code == 3
    assert "4 of 4 returning rows" in moved.console_text
    unknown = run_with_ids("2", ["a", "b", "c", "d"], [9, 9, 0, 0])
    assert unknown.exit_code == 3
    assert "cannot be checked" in unknown.console_text


def test_rerun_with_rows_that_first_attempt_lacked_gives_their_previous_clusters(run_refit):
    run_refit("1", ROWS)
    run_refit("2", "id,x\n1,0\n4,9\n")
    rows = pd.DataFrame(run_refit("2", ROWS + "4,9\n").assignments).sort_values("id")
    assert rows["previous_prediction"].fillna(-1).tolist() == [0, 0, 1, -1]


@pytest.mark.long
def test_commit_with_sigterm_after_table_write_finishes(run_refit, table_name, monkeypatch):
    write_rows = TableOutput.write_rows
    handler = signal.getsignal(signal.SIGTERM)

    def write_and_signal(*arguments):
        write_rows(*arguments)
        os.kill(os.getpid(), signal.SIGTERM)

    monkeypatch.setattr(TableOutput, "write_rows", write_and_signal)
    run = run_refit("1", ROWS, "--output-table", table_name)
    assert run.summary["run_id"] == "1"
    assert "received SIGTERM" in run.console_text
    assert signal.getsignal(signal.SIGTERM) == handler


@pytest.mark.long
def test_commit_killed_around_table_write_is_finished_by_next_run(
    spark, run_refit, table_name, tmp_path, monkeypatch
):
    class SimulatedKill(BaseException):
        pass

    def raise_killed(*_):
        raise SimulatedKill

    def get_flags(day):
        partition = "--output-partition", f"day={day}"
        return "--output-table", table_name, *partition, "--assignments-format", "csv"

    with monkeypatch.context() as patch, pytest.raises(SimulatedKill):  # noqa: PT012
        patch.setattr(TableOutput, "write_rows", raise_killed)
        run_refit("1", ROWS, *get_flags(1))
    without_table = run_refit("2", ROWS)
    assert without_table.exit_code == 2
    assert "was killed while" in without_table.console_text
    with monkeypatch.context() as patch:
        swap_output = Publisher._swap_output
        steps = iter(
            [swap_output, lambda *_: 1 / 0]
        )  # the repair succeeds, and this run's swap fails
        patch.setattr(Publisher, "_swap_output", lambda *arguments: next(steps)(*arguments))
        failed = run_refit("2", ROWS + "4,9\n", *get_flags(2))
    assert failed.exit_code == 1
    assert "The table has this run's rows" in failed.console_text
    assert read_run_id(tmp_path / "out") == "1"
    assert run_refit("3", "id,x\n").exit_code == 2
    assert read_run_id(tmp_path / "out") == "2"
    assert dict(spark.table(table_name).groupBy("day").count().collect()) == {"1": 3, "2": 4}
