"""`--history`, late runs, rollbacks and OUTPUT.rejected, through whole jobs."""

import json
import re
import shutil
import stat
from urllib.parse import unquote

import numpy as np
import pandas as pd
import pytest

from sparkkm import InputError
from sparkkm.etl.history import encode_run_id
from sparkkm.etl.storage.local_path import LocalPath
from sparkkm.etl.writers.publishing import open_publisher
from sparkkm.etl.writers.rejected import write_rejected_files

on_both_engines = pytest.mark.parametrize(
    "engine_name", ["local", pytest.param("spark", marks=pytest.mark.long)], indirect=True
)


def format_day(day):
    return f"2027-01-{day:02}" if isinstance(day, int) else day


def make_csv_text(centers):
    """Return three rows around each of `centers`."""
    values = [center + offset for center in centers for offset in (-1, 0, 1)]
    return "id,x\n" + "".join(f"{index},{value}\n" for index, value in enumerate(values))


def read_summary(directory):
    return json.loads((directory / "summary.json").read_text())


def read_assignments(directory):
    return pd.read_parquet(directory / "assignments").sort_values("id", ignore_index=True)


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def history(tmp_path):
    return tmp_path / "out.history"


@pytest.fixture
def run_night(run_fit, output):
    """Run a nightly fit whose clusters lie at `centers`, and assert its exit code."""

    def run_command(day, *flags, centers=(0, 100), kept_count=3, exit_code=0):
        result = run_fit(
            make_csv_text(centers),
            *("--features", "x", "--id", "id", "--k", len(centers), "--overwrite"),
            *("--previous", output, "--run-id", format_day(day), "--history", kept_count),
            *flags,
        )
        assert result.exit_code == exit_code, result.console_text
        return result.console_text

    return run_command


@pytest.fixture
def roll_back(run_cli, engine_name, output):
    """Run `sparkkm rollback`, and assert its exit code."""

    def run_command(day, *flags, exit_code=0):
        result = run_cli("rollback", output, format_day(day), "--engine", engine_name, *flags)
        assert result.exit_code == exit_code, result.console_text
        return result.console_text

    return run_command


@pytest.fixture
def list_runs(run_cli, engine_name, output):
    """Return "id:status" for each line of `sparkkm runs`, without the ids' year and month."""

    def run_command():
        text = run_cli("runs", output, "--engine", engine_name).console_text
        rows = re.findall(r"(?m)^(?:2027-01-0)?(\S+) +(live|kept|rolled-back) ", text)
        return " ".join(map(":".join, rows))

    return run_command


@on_both_engines
def test_late_rerun_with_pruned_predecessor_reproduces_its_result(
    run_night, list_runs, output, history
):
    for day in (1, 2, 3):
        run_night(day, centers=(day, 100, 200 + day)[: day + 1], kept_count=1)
    assert list_runs() == "2:kept 3:live"
    entry = history / "2027-01-02"
    expected_rows = read_assignments(entry)
    expected_summary = read_summary(entry)
    live_files = read_files(output)
    (entry / "report.html").write_text("first attempt")
    run_night(2, centers=(2, 100, 202), kept_count=1)
    assert (entry / "report.html").read_text() != "first attempt"
    pd.testing.assert_frame_equal(read_assignments(entry), expected_rows)
    for key in ("ids", "centers", "alignment", "moves", "earlier_run_ids"):
        assert read_summary(entry)[key] == expected_summary[key]
    assert read_files(output) == live_files
    assert "neither it nor the run before it" in run_night(1, kept_count=1, exit_code=2)


@pytest.mark.long
def test_late_rerun_of_unconverged_first_run_reproduces_its_result(run_fit, output, history):
    points = np.random.default_rng(0).normal(size=(500, 2))
    text = pd.DataFrame(points, columns=["x", "y"]).to_csv(index_label="id")
    flags = ["--features", "x,y", "--k", 8, "--max-iter", 1, "--no-refine"]
    flags += ["--previous", output, "--overwrite", "--history", 1]
    run_fit(text, *flags, "--run-id", "first")
    expected_rows = read_assignments(output)
    for run_id in ("second", "first"):
        assert run_fit(text, *flags, "--run-id", run_id).exit_code == 0
    pd.testing.assert_frame_equal(read_assignments(history / "first"), expected_rows)


def test_backfill_starts_from_run_before_it_and_reuses_no_cluster_id(
    run_night, list_runs, output, history
):
    run_night(1)
    run_night(2, centers=(100, 0))
    run_night(4, centers=(0, 100, 500))
    run_night(3, centers=(0, 100, -500))
    assert list_runs() == "1:kept 2:kept 3:kept 4:live"
    backfill = read_assignments(history / "2027-01-03")
    expected_clusters = read_assignments(history / "2027-01-02").prediction
    assert backfill.previous_prediction[:6].tolist() == expected_clusters.tolist()
    assert read_summary(history / "2027-01-03")["earlier_run_ids"] == ["2027-01-01", "2027-01-02"]
    assert (read_summary(output)["ids"], set(backfill.prediction[6:])) == ([0, 1, 2], {3})
    run_night(5, centers=(0, 100, 500, 900))
    assert read_summary(output)["ids"] == [0, 1, 2, 4]
    assert list_runs() == "2:kept 3:kept 4:kept 5:live"


@pytest.mark.long
def test_backfill_with_missing_predecessor_stops(run_night, history):
    for day in (1, 2, 4):
        run_night(day)
    shutil.rmtree(history / "2027-01-02")
    assert "neither it nor the run before it" in run_night(3, exit_code=2)


def test_rollback_keeps_every_run_and_next_night_continues_from_it(
    run_night, roll_back, list_runs, output, history
):
    run_night(1)
    first_files = read_files(output)
    run_night(2, centers=(100, 0, 500))
    roll_back(1)
    assert read_files(output) == first_files
    assert list_runs() == "1:live 2:rolled-back"
    run_night(4, centers=(0, 100, -500))
    assert read_summary(output)["ids"] == [0, 1, 3]
    run_night(3)
    assert list_runs() == "1:kept 2:rolled-back 3:kept 4:live"
    for directory in (output, history / "2027-01-03"):
        rows = read_assignments(directory)[:6]
        assert rows.previous_prediction.tolist() == rows.prediction.tolist()


@pytest.mark.long
def test_rerun_of_rolled_back_runs_goes_live_in_order(run_night, roll_back, list_runs):
    for run_id in "cba":
        run_night(run_id)
    roll_back("c")
    roll_back("c")
    assert "has no run 'z'" in roll_back("z", exit_code=2)
    run_night("b")
    assert list_runs() == "c:kept b:live a:rolled-back"
    run_night("d")
    run_night("a")
    assert list_runs() == "c:kept b:kept a:rolled-back d:live"


@pytest.mark.long
def test_late_update_is_accepted_only_if_kept_and_unchanged(run_night, roll_back, output):
    for day in (1, 2, 4):
        run_night(day, "--update", centers=(day, 100))
    live_files = read_files(output)
    run_night(2, "--update", centers=(2, 100))
    assert "another result" in run_night(2, "--update", centers=(9, 100), exit_code=2)
    assert "2027-01-03-late" in run_night(3, "--update", exit_code=2)
    assert read_files(output) == live_files
    roll_back(2)
    assert "lacks the rows of the rolled-back runs 2027-01-04" in run_night(5, "--update")
    assert read_summary(output)["run_ids"] == ["2027-01-01", "2027-01-02", "2027-01-05"]
    assert read_summary(output)["sizes"] == [9, 9]
    assert "comes before run" in run_night(4, "--update", centers=(4, 100), exit_code=2)


@pytest.mark.long
def test_pruning_keeps_foreign_files_and_needs_history_option(run_night, history, tmp_path):
    for day in (1, 2, 3, 4):
        run_night(day)
    (history / "2027-01-01/assignments/notes.txt").write_text("user data")
    shutil.copytree(history / "2027-01-02", history / "copy")
    (history / "2027-01-03").rename(tmp_path / "moved")
    (history / "2027-01-03").symlink_to(tmp_path / "moved")
    expected_files = read_files(history)
    moved_files = read_files(tmp_path / "moved")
    run_night(5, kept_count=0)
    assert read_files(history) == expected_files
    assert "notes.txt" in run_night(1, exit_code=2)
    assert "was not pruned" in run_night(6, kept_count=1)
    names = sorted(path.name for path in history.iterdir())
    assert names == ["2027-01-01", "2027-01-03", "2027-01-05", "copy"]
    assert (history / "2027-01-01/_SUCCESS").exists()
    assert read_files(tmp_path / "moved") == moved_files


@on_both_engines
def test_history_of_private_output_is_never_less_private(run_night, roll_back, output, history):
    first_id = "../scheduled__2027-01-01T00:00:00+00:00"
    run_night(first_id)
    output.chmod(0o755)
    (output / "assignments").chmod(0o700)
    run_night("second")
    output.chmod(0o750)
    run_night(first_id)
    [entry] = history.iterdir()
    assert [get_mode(path) for path in (history, entry)] == [0o750, 0o755]
    assert get_mode(entry / "assignments") == 0o700
    history.chmod(0o700)
    roll_back(first_id)
    assert read_summary(output)["run_id"] == first_id
    assert [get_mode(path) for path in (history, output)] == [0o700, 0o750]
    assert get_mode(output / "assignments") == 0o700


def test_encode_run_id_of_any_text_is_one_distinct_visible_name():
    run_ids = [".", "..", "a/b", "a%2Fb", "../a", "_a", "a.", "a:b", "a\\b", "day=1", "*", "é\n"]
    assert [unquote(encode_run_id(run_id)) for run_id in run_ids] == run_ids
    names = {encode_run_id(run_id) for run_id in [*run_ids, "é" * 300, "é" * 301]}
    assert len(names) == len(run_ids) + 2
    for name in names:
        assert len(name.encode()) <= 255
        assert not set(name) & set("/\\:=*\n")
        assert not name.startswith((".", "_"))


@pytest.mark.long
def test_predict_with_history_keeps_late_run_out_of_output(
    run_fit, run_cli, list_runs, roll_back, output, history, tmp_path
):
    model = tmp_path / "model"
    run_fit(make_csv_text((0, 100)), "--features", "x", "--k", 2, output=model)
    for day in (1, 3, 2):
        (tmp_path / "in.csv").write_text(make_csv_text([0] * day))
        flags = ["--overwrite", "--history", 2, "--run-id", format_day(day)]
        assert run_cli("predict", model, tmp_path / "in.csv", output, *flags).exit_code == 0
    assert list_runs() == "1:kept 2:kept 3:live"
    roll_back(2)
    assert [len(read_assignments(path)) for path in (output, history / "2027-01-03")] == [6, 9]


@pytest.mark.parametrize("name", ["out.history", "out.rejected"])
def test_fit_with_input_in_sibling_of_output_stops(run_fit, tmp_path, name):
    (tmp_path / name).mkdir()
    result = run_fit(make_csv_text((0, 100)), "--features", "x", "--k", 2, name=f"{name}/in.csv")
    assert result.exit_code == 2
    assert "belongs to OUTPUT" in result.console_text


def test_write_rejected_files_is_private_and_replaces_only_own_files(run_night, output, tmp_path):
    def write_files(files):
        with open_publisher(LocalPath.from_string(str(output)), "fit", True) as publisher:
            write_rejected_files(publisher, files)

    run_night(1)
    output.chmod(0o750)
    (output / "summary.json").chmod(0o600)
    rejected = tmp_path / "out.rejected"
    write_files({"summary.json": "first", "report.html": "first"})
    (rejected / "notes.txt").write_text("user data")
    write_files({"summary.json": "second"})
    texts = {path.name: path.read_text() for path in rejected.glob("[!_]*")}
    assert texts == {"summary.json": "second", "notes.txt": "user data"}
    assert [get_mode(rejected), get_mode(rejected / "summary.json")] == [0o750, 0o600]
    (rejected / "_sparkkm_rejected").unlink()
    with pytest.raises(InputError, match="not written by sparkkm"):
        write_files({"summary.json": "third"})
    assert (rejected / "summary.json").read_text() == "second"


@pytest.mark.long
def test_whole_table_survives_late_run_and_follows_rollback(spark, run_night, roll_back, output):
    def read_table_values():
        return sorted(row.x for row in spark.table("history_whole").collect())

    flags = ["--output-table", "history_whole"]
    try:
        run_night(1, *flags)
        run_night(2, *flags, centers=(5, 100))
        assert "is not written" in run_night(1, *flags)
        assert read_table_values() == [4, 5, 6, 99, 100, 101]
        assert "Add --output-table history_whole" in roll_back(1, exit_code=2)
        roll_back(1, *flags)
        assert read_table_values() == [-1, 0, 1, 99, 100, 101]
        assert read_summary(output)["run_id"] == "2027-01-01"
    finally:
        spark.sql("DROP TABLE IF EXISTS history_whole")


@pytest.mark.long
def test_late_run_replaces_its_partition_unless_later_run_wrote_it(spark, run_night, roll_back):
    def run_partition(day, week, center):
        flags = ["--output-table", "history_weeks", "--output-partition", f"week={week}"]
        run_night(day, *flags, centers=(center, 100))

    try:
        for day, week, center in [(1, "a", 10), (3, "b", 30), (1, "a", 11), (2, "b", 20)]:
            run_partition(day, week, center)
        rows = spark.table("history_weeks").where("id = 1").collect()
        assert {row.week: row.x for row in rows} == {"a": 11, "b": 30}
        run_partition(4, "c", 40)
        assert "has the rows of run '2027-01-03'" in roll_back(2, exit_code=2)
    finally:
        spark.sql("DROP TABLE IF EXISTS history_weeks")
