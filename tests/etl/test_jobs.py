"""End-to-end `fit` and `predict` jobs, through the command line."""

import csv
import datetime
import shutil

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

from sparkkm.etl.storage.local_path import LocalPath
from sparkkm.etl.writers import assignments
from tests.helpers import DATA, ROOT, make_blobs

XY_CSV = "id,x,y\n01,0,0\n02,0,2\n03,1,10\n04,1,12\n05,1,11\n"
FORMAT_1_OUTPUT = DATA / "outputs" / "1"
PENGUIN_HEADER = "bill_length_mm,flipper_length_mm,island\n"
CLUSTER_ATTRIBUTES = ["id", "name", "size", "cost", "weight", "mean_distance", "max_distance"]
XY_FLAGS = ("--k", "2", "--features", "x,y", "--scaling", "none")


def read_csv_rows(path):
    with path.open(newline="") as file:
        return list(csv.reader(file))


def snapshot_files(directory):
    """Return the content of every file below `directory`, by path."""
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("algorithm", "expected_cost"),
    [("kmeans", 149.9543), ("bisecting", 149.9543), ("kmedoids", 120.440348)],
)
def test_fit_on_textbook_file_publishes_expected_cost_and_entries(
    run_fit, algorithm, expected_cost
):
    run = run_fit(DATA / "four_groups.txt", "--k", "4", "--algorithm", algorithm, "--run-id", "r1")
    summary = run.summary
    assert summary["cost"] == pytest.approx(expected_cost, abs=1e-4)
    assert summary["rows"] == 80
    assert summary["run_id"] == "r1"
    assert {
        "algorithm",
        "k",
        "rows",
        "invalid_rows",
        "features",
        "centers",
        "converged",
        "passes",
        "seconds",
        "seed",
        "settings",
    } <= set(summary)
    assert {"_SUCCESS", "assignments", "clusters.csv", "model", "report.html"} <= {
        path.name for path in run.output_directory.iterdir()
    }
    assert list(run.assignments) == ["column1", "column2", "prediction", "cluster_distance"]
    header, first_cluster, *_ = read_csv_rows(run.output_directory / "clusters.csv")
    assert header == [*CLUSTER_ATTRIBUTES, "column1", "column2"]
    assert [float(value) for value in first_cluster[-2:]] == summary["centers"][0]
    assert "iterate: k=4, pass 1" in run.console_text


def test_predict_on_new_rows_scores_them_and_follows_invalid_option(run_cli, run_fit, tmp_path):
    fit_run = run_fit(XY_CSV, *XY_FLAGS)
    (tmp_path / "new.csv").write_text("Y;X;note\n1,0;0;0042\n11;oops;NA\n")
    arguments = (
        "predict",
        fit_run.output_directory / "model",
        tmp_path / "new.csv",
        tmp_path / "scored",
    )
    assert "'X' has 1 values that are not numbers" in run_cli(*arguments).console_text
    run = run_cli(*arguments, "--invalid", "keep", output=tmp_path / "scored")
    assert (run.assignments["prediction"], run.assignments["note"]) == ([1, None], ["0042", "NA"])
    assert (run.summary["rows"], run.summary["invalid_rows"]) == (1, 1)
    assert run.assignments["X_unreadable"] == [None, "oops"]
    assert (
        run_cli(
            *arguments, "--invalid", "skip", "--overwrite", "--max-invalid-share", "0.1"
        ).exit_code
        == 3
    )
    assert (
        run_cli(
            "predict",
            fit_run.output_directory,
            tmp_path / "new.csv",
            fit_run.output_directory,
            "--overwrite",
        ).exit_code
        == 2
    )


@pytest.mark.both_engines
def test_predict_failing_on_last_row_keeps_old_output(run_cli, run_fit, tmp_path):
    model = run_fit(XY_CSV, *XY_FLAGS).output_directory
    for name, last_value in (("good", 1.0), ("bad", None)):
        pq.write_table(
            pa.table({"x": [0.0] * 30_000 + [last_value], "y": [0.0] * 30_001}),
            tmp_path / f"{name}.parquet",
        )
    assert run_cli("predict", model, tmp_path / "good.parquet", tmp_path / "scored").exit_code == 0
    snapshot = snapshot_files(tmp_path)
    run = run_cli("predict", model, tmp_path / "bad.parquet", tmp_path / "scored", "--overwrite")
    assert (run.exit_code, snapshot_files(tmp_path)) == (2, snapshot)
    assert "'x' is null or NaN" in run.console_text
    assert "Traceback" not in run.console_text


def test_fit_with_previous_keeps_ids_and_failed_gates_block_publishing(run_fit, tmp_path):
    refit_flags = (
        "--features",
        "x,y",
        "--scaling",
        "none",
        "--previous",
        tmp_path / "out",
        "--overwrite",
    )
    assert run_fit("x,y\n0,0\n0,0\n1,10\n", "--k", "2", *refit_flags).summary["centers"] == [
        [0, 0],
        [1, 10],
    ]
    new_text = "x,y\n2,0\n1,10\n1,10\n30,30\n30,30\n30,30\n"
    snapshot = snapshot_files(tmp_path / "out")
    blocked = run_fit(
        new_text,
        "--k",
        "3",
        *refit_flags,
        "--min-cluster-size",
        "0.2",
        "--max-drift",
        "0.5",
    )
    assert (blocked.exit_code, snapshot_files(tmp_path / "out")) == (3, snapshot)
    assert all(gate in blocked.console_text for gate in ("--min-cluster-size", "--max-drift"))
    summary = run_fit(new_text, "--k", "3", *refit_flags).summary
    assert summary["centers"] == [[2, 0], [1, 10], [30, 30]]
    assert [(match["distance"], match["is_new"]) for match in summary["alignment"][:2]] == [
        (2, False),
        (0, False),
    ]


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        (XY_CSV, ("--k", "2"), "The columns are: id, x, y"),
        (XY_CSV.replace("id", "prediction"), XY_FLAGS, "--prediction-col"),
        (XY_CSV, (*XY_FLAGS, "--previous", "/no/such/directory"), "holds no saved model"),
        ("x,y\n", XY_FLAGS, "no rows"),
    ],
)
def test_fit_with_bad_input_exits_2_and_writes_nothing(run_fit, tmp_path, text, flags, message):
    run = run_fit(text, *flags)
    assert (run.exit_code, [path.name for path in tmp_path.iterdir()]) == (2, ["in.csv"])
    assert message in run.console_text


def test_fit_with_output_inside_input_table_directory_exits_2(run_cli, spark, tmp_path):
    spark.range(3).write.option("path", str(tmp_path / "table")).saveAsTable("guarded")
    run = run_cli(
        "fit", "table:guarded", tmp_path / "table" / "out", "--k", "2", "--features", "id"
    )
    assert run.exit_code == 2
    assert "inside or above" in run.console_text


def test_fit_with_hamming_on_one_column_clusters_by_category(run_fit):
    run = run_fit(
        "color\nred\nred\nblue\ngreen\n",
        "--k",
        "3",
        "--features",
        "color",
        "--distance",
        "hamming",
    )
    assert run.summary["sizes"] == [2, 1, 1]


def test_fit_with_formulas_and_html_in_input_escapes_them(run_fit):
    text = "id,=1+1,<script>,private\n@a,1,=cmd(),-5\n@b,2,<img src=x>,-5\n@c,30,$x^$,secret\n"
    flags = (
        "--features",
        "=1+1,<script>",
        "--scaling",
        "range",
        "--id",
        "id",
        "--assignments-format",
        "csv",
    )
    run = run_fit(text, "--k", "3", "--algorithm", "kmedoids", *flags)
    assert run.summary["k"] == 3
    header, first_cluster, *_ = read_csv_rows(run.output_directory / "clusters.csv")
    assert header[len(CLUSTER_ATTRIBUTES) :][:2] == ["medoid_id", "'=1+1"]
    assert first_cluster[header.index("medoid_id")] == "'@a"
    assert read_csv_rows(next(run.output_directory.glob("assignments/*.csv")))[:2] == [
        ["id", "'=1+1", "<script>", "private", "prediction", "cluster_distance"],
        ["'@a", "1", "'=cmd()", "-5", "0", "0.0"],
    ]
    report = (run.output_directory / "report.html").read_text()
    assert "&lt;script&gt;" in report
    assert report.count("<script") == 1  # the page's own
    assert [text for text in ("<img src=x", "@a", "private", "secret") if text in report] == []


@pytest.mark.long
def test_fit_with_secret_source_options_logs_and_stores_none(spark, run_cli, run_fit, tmp_path):
    run = run_fit(XY_CSV, *XY_FLAGS, "--source-option", "token=hunter2")
    assert run.summary["settings"]["source_option"] == {"token": "[hidden]"}
    failed = run_cli(
        "fit",
        "-",
        tmp_path / "o",
        *XY_FLAGS,
        "--format",
        "jdbc",
        "--source-option",
        "url=jdbc:none:db;password=hunter2",
        "--source-option",
        "dbtable=t",
        "--verbose",
    )
    assert failed.exit_code == 1
    assert "hunter2" not in run.console_text + failed.console_text
    assert not any(
        b"hunter2" in content for content in snapshot_files(run.output_directory).values()
    )


def test_fit_with_segments_job_file_finds_four_segments(run_cli, tmp_path):
    rng = np.random.default_rng(0)
    groups = np.arange(800) % 4
    customers = pa.table(
        {
            "customer_id": np.arange(800),
            "spend": pa.array(rng.normal(100 * groups, 5), mask=np.arange(800) == 5),
            "orders": groups + 1,
            "last_order": [datetime.date(2026, 1 + 3 * int(group), 1) for group in groups],
            "channel": np.array(["web", "shop"])[groups % 2],
        }
    )
    (tmp_path / "customers" / "day=mon").mkdir(parents=True)
    pq.write_table(customers, tmp_path / "customers" / "day=mon" / "part.parquet")
    run = run_cli(
        "fit",
        "--config",
        ROOT / "conf/segments.toml",
        "--var",
        f"DATA={tmp_path}",
        "--var",
        "DAY=mon",
        output=tmp_path / "segments",
    )
    assert run.summary["sizes"] == [200] * 4
    assert (
        pd.read_csv(run.output_directory / "clusters.csv")["last_order"][0] == "2026-01-01 00:00:00"
    )


@pytest.mark.long
def test_fit_with_depots_job_file_meets_constraints(spark, run_cli, tmp_path):
    coordinates = [52, 5] + make_blobs(150, 12) / 40
    addresses = {
        "address_id": [f"{row:04}" for row in range(150)],
        "lat": coordinates[:, 0],
        "lon": coordinates[:, 1],
        "parcels": np.arange(150) % 5 * 180,
        "town": [f"=Town {row}" for row in range(150)],
        "plot_m2": np.arange(150) % 3 * 1000.25,
    }
    pyarrow.csv.write_csv(pa.table(addresses), tmp_path / "addresses.csv")
    run = run_cli(
        "fit",
        "--config",
        ROOT / "conf/depots.toml",
        "--var",
        f"DATA={tmp_path}",
        output=tmp_path / "depots",
    )
    header, *clusters = read_csv_rows(run.output_directory / "clusters.csv")
    depots = [row[header.index("medoid_id")] for row in clusters]
    assert {depot for depot in depots if int(depot) % 3 != 2} == {"0001"}
    assert [row[header.index("name")] for row in clusters] == [
        f"'=Town {int(depot)}" for depot in depots
    ]
    assert (run.output_directory / "report.html").read_text().count(">fixed<") == 1
    assignments = pd.read_csv(next((run.output_directory / "assignments").glob("*.csv")))
    assert list(assignments) == [*addresses, "prediction", "cluster_distance", "outlier"]
    assert assignments.groupby("prediction").parcels.sum().tolist() == run.summary["loads"]
    assert max(run.summary["loads"]) <= 5000
    assert (
        assignments.parcels[assignments.cluster_distance > 150].sum()
        == run.summary["outliers"]["weight"]
    )
    assert run.summary["centers"] == coordinates[[int(depot) for depot in depots]].tolist()


@pytest.mark.long
def test_predict_with_id_and_demand_constraints_repeats_fit_assignments(
    spark, run_cli, run_fit, tmp_path
):
    lines = "".join(f"{row:03};{row % 3};{row % 7},5;{row % 2:02}\n" for row in range(60))
    flags = "--k", 4, "--features", "x", "--id", "id", "--demand-col", "kg", "--capacity", 53
    run = run_fit(
        "id;x;kg;zone\n" + lines, *flags, "--algorithm", "kmedoids", "--candidates", "zone = '01'"
    )
    assert pd.DataFrame(run.assignments).groupby("prediction").kg.sum().max() <= 53
    assert set(run.assignments["zone"]) == {"00", "01"}
    second_run = run_cli(
        "predict",
        run.output_directory,
        tmp_path / "in.csv",
        tmp_path / "new",
        output=tmp_path / "new",
    )
    assert second_run.assignments == run.assignments


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--max-size", 1], "k=2 clusters with maxSize=1 hold 2, but the input has 3 rows"),
        (["--candidates", "size > 1"], "--candidates: [UNRESOLVED_COLUMN"),
        (["--candidates", "x >"], "--candidates: [PARSE_SYNTAX_ERROR"),
        (["--candidates", "x + 1"], "must be true or false"),
    ],
)
def test_fit_with_infeasible_or_invalid_constraints_publishes_nothing(
    spark, run_fit, flags, message
):
    run = run_fit("x\n1\n2\n3\n", "--k", 2, "--features", "x", "--algorithm", "kmedoids", *flags)
    assert run.exit_code == 2
    assert message in run.console_text
    assert not run.output_directory.exists()


@pytest.mark.long
def test_fit_with_embeddings_job_file_chooses_k_and_lists_titles(run_cli, tmp_path):
    (tmp_path / "embeddings").mkdir()
    documents = {
        "document_id": [f"doc{row}" for row in range(400)],
        "title": [f"<b>title{row}." for row in range(400)],
        "embedding": list(make_blobs(400, 10, features=32).astype("float32")),
    }
    pq.write_table(pa.table(documents), tmp_path / "embeddings" / "part.parquet")
    run = run_cli(
        "fit",
        "--config",
        ROOT / "conf/embeddings.toml",
        "--var",
        f"DATA={tmp_path}",
        output=tmp_path / "topics",
    )
    assert (run.summary["k"], len(run.summary["k_sweep"])) == (10, 4)
    nearest = int(np.argmin(run.assignments["cluster_distance"]))
    report = (run.output_directory / "report.html").read_text()
    assert f"&lt;b&gt;title{nearest}." in report
    assert "embedding[" not in report


@pytest.mark.parametrize(
    "columns",
    [
        {"x": [0.0, None, 9.0, float("nan")], "y": [0, 1, 9, 9]},
        {"features": [[0.0, 0.0], [None, 1.0], [9.0, 9.0], [float("nan"), 9.0]]},
    ],
    ids=["raw", "array"],
)
def test_fit_with_imputed_rows_counts_and_gates_them(run_fit, tmp_path, columns):
    pq.write_table(pa.table(columns), tmp_path / "in.parquet")
    arguments = (tmp_path / "in.parquet", "--k", "2", "--features", "*", "--invalid", "impute")
    assert run_fit(*arguments, "--max-invalid-share", "0.4").exit_code == 3
    summary = run_fit(*arguments, "--max-invalid-share", "0.5").summary
    assert (summary["rows"], summary["invalid_rows"], summary["imputed_rows"]) == (4, 0, 2)


def test_predict_without_column_options_uses_model_column_names(run_cli, run_fit, tmp_path):
    model = run_fit(
        XY_CSV, *XY_FLAGS, "--distance-col", "d", "--prediction-col", "p"
    ).output_directory
    run = run_cli("predict", model, tmp_path / "in.csv", tmp_path / "new", output=tmp_path / "new")
    assert list(run.assignments)[-2:] == ["p", "d"]


@pytest.mark.both_engines
def test_jobs_with_colons_and_glob_characters_in_output_succeed(run_cli, run_fit, tmp_path):
    model = run_fit(XY_CSV, *XY_FLAGS, output=tmp_path / "2027-01-02T03:00 [a]").output_directory
    scored = tmp_path / "at 3:00"
    run = run_cli(
        "predict", model, tmp_path / "in.csv", scored, "--assignments-format", "csv", output=scored
    )
    assert run.summary["rows"] == 5
    assert [row[0] for row in read_csv_rows(next(scored.glob("assignments/*.csv")))] == [
        "id",
        "01",
        "02",
        "03",
        "04",
        "05",
    ]


@pytest.mark.parametrize("file_format", ["parquet", "csv"])
def test_predict_with_no_valid_rows_keeps_old_output(run_cli, tmp_path, file_format):
    arguments = ("predict", FORMAT_1_OUTPUT, tmp_path / "in.csv", tmp_path / "out", "--overwrite")
    arguments += ("--assignments-format", file_format, "--invalid", "skip")
    (tmp_path / "in.csv").write_text(PENGUIN_HEADER + "40,190,Dream\n")
    assert run_cli(*arguments).exit_code == 0
    snapshot = snapshot_files(tmp_path / "out")
    for rows, message in (("", "no rows"), ("NA,190,Dream\n", "All 1 rows are invalid")):
        (tmp_path / "in.csv").write_text(PENGUIN_HEADER + rows)
        run = run_cli(*arguments)
        assert (run.exit_code, snapshot_files(tmp_path / "out")) == (2, snapshot)
        assert message in run.console_text


def test_predict_with_unseen_categories_counts_gates_and_rejects_majority(run_cli, tmp_path):
    arguments = ("predict", FORMAT_1_OUTPUT, tmp_path / "in.csv", tmp_path / "out", "--overwrite")
    (tmp_path / "in.csv").write_text(PENGUIN_HEADER + "40,190,Dream\n" * 3 + "40,190,Anvers\n")
    summary = run_cli(*arguments, output=tmp_path / "out").summary
    assert (summary["unseen_rows"], summary["unseen_values"]) == (1, {"island": 1})
    assert run_cli(*arguments, "--max-invalid-share", "0.2").exit_code == 3
    (tmp_path / "in.csv").write_text(PENGUIN_HEADER + "40,190,Dream\n" + "40,190,Anvers\n" * 2)
    run = run_cli(*arguments)
    assert run.exit_code == 2
    assert "'island' has a category that the model never saw in 2 of 3 rows" in run.console_text


def test_format_1_output_as_model_and_previous_gives_stored_assignments(run_cli, run_fit, tmp_path):
    penguins = ROOT / "examples/penguins.csv"
    output_directory = shutil.copytree(FORMAT_1_OUTPUT, tmp_path / "out")
    expected = pq.read_table(FORMAT_1_OUTPUT / "assignments").to_pydict()
    scored = run_cli(
        "predict", output_directory, penguins, tmp_path / "scored", output=tmp_path / "scored"
    )
    # The last bit of a distance depends on the order in which its terms are added.
    distances = [
        value and pytest.approx(value, rel=1e-14) for value in expected["cluster_distance"]
    ]
    assert scored.assignments == expected | {"cluster_distance": distances}
    flags = ("--features", PENGUIN_HEADER.strip(), "--scaling", "standard", "--invalid", "keep")
    second_run = run_fit(
        penguins,
        "--k",
        "3",
        *flags,
        "--previous",
        output_directory,
        "--overwrite",
        "--max-drift",
        "0.01",
    )
    assert second_run.assignments["prediction"] == expected["prediction"]


def test_fit_on_penguins_reads_missing_sex_as_null(run_fit):
    flags = ("--features", "body_mass_g,sex", "--scaling", "standard", "--invalid", "impute")
    summary = run_fit(ROOT / "examples/penguins.csv", "--k", "2", *flags).summary
    assert summary["features"] == ["body_mass_g", "sex=female", "sex=male"]
    assert (summary["imputed_rows"], summary["invalid_rows"]) == (9, 2)


def test_max_drift_gate_with_retired_cluster_fails(run_fit, tmp_path):
    refit_flags = ("--previous", tmp_path / "out", "--overwrite", "--max-drift", "0.5")
    assert run_fit("0\n0\n10\n10\n20\n", "--k", "3", *refit_flags).exit_code == 0
    run = run_fit("0\n0\n10\n10\n", "--k", "2", *refit_flags)
    assert run.exit_code == 3
    assert "cluster 2 no longer exists" in run.console_text


@pytest.mark.parametrize("lost_entry", ["model", "assignments"])
def test_fit_with_lost_staged_rows_publishes_nothing(run_fit, tmp_path, monkeypatch, lost_entry):
    write_bytes = LocalPath.write_bytes
    read_assignments = assignments.read_assignments

    def write_unless_parquet(path, content):
        if not path.name.endswith(".parquet"):
            write_bytes(path, content)

    def drop_row_and_read(engine, directory, file_format):
        for file in directory.local_path.glob("*.parquet"):
            pq.write_table(pq.read_table(file)[1:], file)
        return read_assignments(engine, directory, file_format)

    if lost_entry == "model":
        monkeypatch.setattr(LocalPath, "write_bytes", write_unless_parquet)
    else:
        monkeypatch.setattr(assignments, "read_assignments", drop_row_and_read)
    run = run_fit(XY_CSV, *XY_FLAGS)
    assert (run.exit_code, [path.name for path in tmp_path.iterdir()]) == (1, ["in.csv"])
    assert "Nothing was published" in run.console_text


def test_fit_with_control_characters_prints_them_escaped(run_fit):
    text = "x,\x1b[2Jy\n1,1\n2,5\n3,\x1b]0;title\x07\x9b\n"
    for flags in ((), ("--invalid", "skip"), ("--id", "nothing"), ("--verbose",)):
        console_text = run_fit(
            text, "--k", "2", "--features", "*", "--overwrite", *flags
        ).console_text
        assert r"\x1b[2Jy" in console_text
        assert not set("\x1b\x07\x9b") & set(console_text)


def test_fit_with_internal_looking_column_names_copies_them(run_fit):
    run = run_fit(
        "_overflow,x,value,x_unreadable\na,1,b,c\nd,?!,e,f\ng,2,h,i\n",
        "--k",
        "2",
        "--features",
        "x",
        "--invalid",
        "keep",
    )
    assert run.assignments["_overflow"] == ["a", "d", "g"]
    assert run.assignments["x_unreadable_unreadable"] == [None, "?!", None]


@pytest.mark.parametrize(
    ("training_text", "new_text", "flag"),
    [
        ("x\ty\n1,5\t1\n2.000\t2\n", "x\ty\n1.250\t1\n", "--decimal"),
        ("x,y\n01.13.2024,1\n02.14.2024,2\n", "x,y\n01.02.2024,1\n", "--date-format"),
    ],
)
def test_predict_with_ambiguous_text_unlike_fit_format_exits_2(
    run_fit, run_cli, tmp_path, training_text, new_text, flag
):
    model = run_fit(training_text, "--k", "2", "--features", "x").output_directory
    (tmp_path / "in.csv").write_text(new_text)
    run = run_cli("predict", model, tmp_path / "in.csv", tmp_path / "scored")
    assert run.exit_code == 2
    assert flag in run.console_text


def test_predict_with_category_named_na_keeps_it_as_category(run_fit, run_cli, tmp_path):
    model = run_fit(
        "region,n\nEU,1\nEU,2\nNA,3\n", "--k", "2", "--features", "region"
    ).output_directory
    (tmp_path / "in.csv").write_text("region,n\nNA,NA\nEU,2\n")
    run = run_cli(
        "predict", model, tmp_path / "in.csv", tmp_path / "scored", output=tmp_path / "scored"
    )
    assert run.assignments["prediction"] == [1, 0]
