"""Incremental updates with `--update`, and the `export` command."""

import shutil

import duckdb
import pandas as pd
import pytest

import sparkkm
from sparkkm.etl import fit_job

FLAGS = "--k", "2", "--features", "x", "--update", "--overwrite"


@pytest.fixture
def run_update(run_fit, tmp_path):
    """Run an update of tmp_path/out with one feature, whose rows are `values`."""

    def run_job(run_id, values, *flags):
        rows = "".join(f"{value}\n" for value in ["x", *values])
        return run_fit(rows, *FLAGS, "--previous", tmp_path / "out", "--run-id", run_id, *flags)

    return run_job


def test_update_with_repeated_run_id_adds_its_rows_once(run_update, tmp_path):
    assert run_update("1", [0, 0, 90]).summary["sizes"] == [2, 1]
    assert run_update("1", [0, 2, 100]).summary["sizes"] == [2, 1]
    assert run_update("2", [4, 70, 70]).summary["centers"] == [[2], [80]]
    rerun = run_update("2", [7, 110], "--decay", "0.5")
    assert rerun.summary["centers"] == [[4], [pytest.approx(320 / 3)]]
    assert (rerun.summary["sizes"], rerun.summary["run_ids"]) == ([3, 2], ["1", "2"])
    assert rerun.assignments["prediction"] == [0, 1]

    stale_rerun = run_update("1", [0, 2, 100])
    assert stale_rerun.exit_code == 2
    assert "Only the latest update can be run again" in stale_rerun.console_text
    assert run_update("3", [45] * 9, "--max-drift", "0.1").exit_code == 3
    assert "other values for --scaling" in run_update("3", [5], "--scaling", "auto").console_text
    assert sparkkm.load(tmp_path / "out").runIds == ["1", "2"]


def test_update_after_full_fit_inherits_settings_and_rejects_its_run_id(run_fit, tmp_path):
    history = "x,town,w\n0,Lyon,1\n0,Lyon,1\n9,Nice,1\n"
    model_flags = "--features", "x,town", "--scaling", "range", "--weight", "w", "--name", "1=Far"
    run_fit(history, "--k", "2", *model_flags, "--run-id", "1", output=tmp_path / "first")
    flags = "--previous", tmp_path / "first", "--update", "--run-id"
    assert "already" in run_fit("w,town,x\n3,NICE,13\n", *flags, "1").console_text
    summary = run_fit("w,town,x\n3,NICE,13\n", *flags, "2").summary
    assert (summary["centers"][1], summary["names"][1]) == ([pytest.approx(12), 0, 1], "Far")


def test_update_overtaken_by_concurrent_update_publishes_nothing(run_update, monkeypatch):
    run_update("1", [0, 100])
    save_model = fit_job.save_and_verify_model

    def save_after_concurrent_run(*arguments):
        monkeypatch.setattr(fit_job, "save_and_verify_model", save_model)
        assert run_update("2", [1]).exit_code == 0
        save_model(*arguments)

    monkeypatch.setattr(fit_job, "save_and_verify_model", save_after_concurrent_run)
    assert "another run changed" in run_update("3", [2]).console_text
    assert run_update("3", [2]).summary["run_ids"] == ["1", "2", "3"]


@pytest.mark.parametrize(
    "flags", [("--algorithm", "kmedoids"), ("--distance", "manhattan"), ("--balanced",)]
)
def test_update_of_unsupported_model_suggests_refit(run_update, flags):
    assert "--previous alone makes a refit" in run_update("1", [0, 1], *flags).console_text


def test_export_of_fit_output_prints_query_with_same_assignments(run_fit, run_cli):
    rows = pd.DataFrame({"x": [0, 1, 9], "town": ["L'Aigle", "L'Aigle", "Évry"]})
    run = run_fit(rows.to_csv(index=False), "--k", "2", "--features", "*", "--scaling", "auto")
    query = run_cli(
        "export", run.output_directory, "--sql", "duckdb", "--table", "rows"
    ).console_text
    scored = duckdb.sql(query).df()
    assert scored["prediction"].tolist() == run.assignments["prediction"]
    assert scored["cluster_distance"].tolist() == pytest.approx(run.assignments["cluster_distance"])
    assert (
        "--table is missing"
        in run_cli("export", run.output_directory, "--sql", "duckdb").console_text
    )


def test_report_of_update_distinguishes_new_rows_from_all_rows(run_update):
    run_update("1", [0, 2, 4, 100])
    run = run_update("2", [90], "--decay", "0.5")
    page = (run.output_directory / "report.html").read_text()
    assert all(text in page for text in ("in 5 rows", "added 1 new row,", "by 0.5", ">60%<"))
    assert "silhouette" not in page
    assert (
        pd.read_csv(run.output_directory / "clusters.csv")["weight"].tolist()
        == run.summary["weights"]
    )


def test_update_that_would_drop_earlier_rows_is_rejected(run_update, run_fit, tmp_path):
    shutil.copytree(run_update("1", [0, 100]).output_directory, tmp_path / "stale")
    run_update("2", [1])
    assert (
        "includes the run '2'"
        in run_update("3", [2], "--previous", tmp_path / "stale").console_text
    )
    assert "was an update" in run_update("2", [1, 5], "--no-update").console_text


def test_update_on_text_keeps_fit_formats_and_rejects_unseen_categories(run_fit, tmp_path):
    flags = "--previous", tmp_path / "out", "--overwrite", "--update", "--run-id"
    first = "--k", "2", "--features", "*", "--scaling", "range"
    run_fit("x;town\n1.400,5;Lyon\n2,5;Nice\n", *flags, "1", *first)
    assert run_fit("x\ttown\n3\tNice\n", *flags, "2").summary["text_formats"] == {"x": ","}
    assert "never saw" in run_fit("x\ttown\n3\tRome\n", *flags, "3").console_text
