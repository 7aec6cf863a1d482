"""Cluster names, moves, missing values and trimming, over consecutive runs."""

import pandas as pd
import pytest

FLAGS = "--k", 2, "--features", "x", "--id", "id"


def make_csv_text(*values):
    return "id,x\n" + "".join(f"@{row},{x}\n" for row, x in enumerate(values))


@pytest.mark.parametrize("file_format", ["parquet", "csv"])
def test_fit_rerun_with_same_run_id_counts_same_moves(run_fit, tmp_path, file_format):
    flags = (
        *FLAGS,
        "--previous",
        tmp_path / "out",
        "--overwrite",
        "--assignments-format",
        file_format,
    )
    first = run_fit(
        make_csv_text(0, 1, 2, 50, 51), *flags, "--run-id", "monday", "--name", "1=Big spenders"
    )
    assert "moves" not in first.summary
    tuesday = make_csv_text(0, 1, 52, 50, 51, 49)
    blocked = run_fit(tuesday, *flags, "--run-id", "tuesday", "--max-moved-share", 0.1)
    assert blocked.exit_code == 3
    assert "1 of 5 returning rows (20.0%)" in blocked.console_text
    for _ in range(2):
        run = run_fit(tuesday, *flags, "--run-id", "tuesday", "--name-col", "segment")
        assert [tuple(move.values()) for move in run.summary["moves"]] == [
            (0, 0, 2),
            (0, 1, 1),
            (1, 1, 2),
        ]
    read_file = pd.read_csv if file_format == "csv" else pd.read_parquet
    rows = pd.concat(map(read_file, run.output_directory.glob("assignments/part-*"))).sort_values(
        "id"
    )
    assert rows.previous_prediction.fillna(-1).tolist() == [0, 0, 0, 1, 1, -1]
    assert rows.segment.tolist() == ["low x"] * 2 + ["Big spenders"] * 4
    assert "1 of the 5 rows that were also in" in (run.output_directory / "report.html").read_text()


def test_predict_after_fit_with_missing_option_uses_same_missing_values(run_cli, run_fit, tmp_path):
    text = "x,y,town\n1,1,a\n-200,2,a\n2,unknown,NA\n9,NA,b\n8,9,b\n9,8,unknown\n"
    flags = (
        "--distance",
        "gower",
        "--missing",
        -200,
        "--missing",
        "unknown",
        "--feature-weight",
        "town=2",
    )
    run = run_fit(text, "--k", 2, "--features", "*", *flags)
    assert sorted(run.summary["centers"]) == [[2, 2, 1, 0], [9, 8, 0, 1]]
    second_run = run_cli(
        "predict",
        run.output_directory,
        tmp_path / "in.csv",
        tmp_path / "new",
        output=tmp_path / "new",
    )
    assert second_run.assignments == run.assignments
    assert run.assignments["x"][1] == -200


def test_fit_with_trim_marks_outliers(run_fit):
    run = run_fit(make_csv_text(0, 1, 2, 3, 50, 51, 52, 53, 54, 9000), *FLAGS, "--trim", 0.1)
    assert run.assignments["outlier"] == [False] * 9 + [True]
    assert run.summary["outliers"] == {"rows": 1, "weight": 1}


def test_fit_with_label_names_medoids_for_that_run_only(run_fit, tmp_path):
    text = "id,x,who\n1,0,Ann\n2,50,Bob\n"
    flags = (*FLAGS, "--algorithm", "kmedoids", "--overwrite")
    assert run_fit(text, *flags, "--label", "who", "--name", "1=Far").summary["names"] == [
        "Ann",
        "Far",
    ]
    assert run_fit(text, *flags, "--previous", tmp_path / "out").summary["names"] == [
        "low x",
        "Far",
    ]
