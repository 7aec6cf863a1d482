"""`--group-by`: each group's result is that of a job on its rows alone, whatever the others do."""

import json
from functools import reduce
from operator import add

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scipy.stats import entropy

import sparkkm
from sparkkm.etl.grouped import tables
from sparkkm.etl.grouped.fit import GroupedRun
from sparkkm.etl.grouped.models import GroupInfo
from sparkkm.etl.rows import ColumnStage
from sparkkm.etl.writers import group_counts
from sparkkm.report import groups as groups_report

FLAGS = ("--group-by", "store", "--features", "spend,visits", "--scaling", "none", "--effort", 0)


def make_store(store, sizes=(12, 6), centers=(10.0, 50.0, 90.0, 130.0), first_id=0):
    """Return well-separated clusters of `sizes` customers. Ids start again in each store."""
    spend = np.repeat(centers[: len(sizes)], sizes)
    indices = np.arange(len(spend))
    return pd.DataFrame(
        {
            "store": store,
            "id": first_id + indices,
            "spend": spend + indices % 3,
            "visits": 1.0 + indices % 2,
        }
    )


def concatenate_frames(*frames):
    return pd.concat(frames, ignore_index=True)


def read_csv(run, name):
    assert run.exit_code == 0, run.console_text
    return pd.read_csv(run.output_directory / name, dtype={"store": str})


def read_rejected_gates(run):
    """Return, by gate, the value of each failing store."""
    assert run.exit_code == 3, run.console_text
    directory = run.output_directory.with_name(f"{run.output_directory.name}.rejected")
    assert "failed a quality gate" in (directory / "report.html").read_text()
    return {
        gate["name"]: {group["key"]["store"]: group["value"] for group in gate["failing_groups"]}
        for gate in json.loads((directory / "summary.json").read_text())["gates"]
    }


@pytest.fixture
def run_night(run_fit, tmp_path):
    def run_command(run_id, frame, *flags, k=2):
        schedule = ("--previous", tmp_path / "out", "--overwrite", "--run-id", run_id)
        return run_fit(frame.to_csv(index=False), *FLAGS, "--k", k, "--id", "id", *schedule, *flags)

    return run_command


@pytest.fixture
def run_predict(run_cli, tmp_path):
    def run_command(frame, *flags):
        frame.to_parquet(tmp_path / "new.parquet")
        paths = (tmp_path / "out", tmp_path / "new.parquet", tmp_path / "scored")
        return run_cli("predict", *paths, "--overwrite", *flags, output=paths[2])

    return run_command


@pytest.mark.parametrize(
    "flags",
    [
        (),
        ("--algorithm", "bisecting"),
        ("--algorithm", "kmedoids", "--candidates", "id < 30"),
        ("--capacity", 30, "--demand-col", "weight"),
    ],
)
def test_fit_each_group_equals_job_on_its_rows(run_fit, tmp_path, flags):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"store": rng.integers(2, size=60), "x": rng.normal(size=60)})
    frame["color"] = np.where(frame.x > 0, "red", np.where(frame.store, "blue", "green"))
    frame = frame.assign(weight=rng.integers(1, 4, 60), id=np.arange(60))
    frame.to_parquet(tmp_path / "in.parquet")
    flags += ("--k", 3, "--id", "id", "--weight", "weight", "--scaling", "standard", "--effort", 0)
    run = run_fit(tmp_path / "in.parquet", *flags, "--group-by", "STORE", "--features", "*")
    single_flags = (*flags, "--where", "store = 1", "--features", "x,color")
    single = run_fit(tmp_path / "in.parquet", *single_flags, output=tmp_path / "single")

    assignments = pd.DataFrame(run.assignments)
    assert assignments.id.tolist() == frame.id.tolist()
    expected_assignments = pd.DataFrame(single.assignments)
    actual = assignments[assignments.store == 1].reset_index(drop=True)
    pd.testing.assert_frame_equal(actual, expected_assignments)
    clusters = read_csv(run, "clusters.csv").query("store == '1'").reset_index(drop=True)
    expected = read_csv(single, "clusters.csv")
    pd.testing.assert_frame_equal(clusters[expected.columns], expected, check_dtype=False)
    assert clusters["color=green"].tolist() == [0, 0, 0]
    assert read_csv(run, "groups.csv").cost[1] == pytest.approx(single.summary["cost"])


def test_fit_with_k_range_chooses_k_for_each_group(run_fit):
    frame = concatenate_frames(make_store("a", (9, 9)), make_store("b", (9, 9, 9, 9)))
    run = run_fit(frame.to_csv(index=False), *FLAGS, "--k", "2..5")
    assert read_csv(run, "groups.csv").k.tolist() == [2, 4]
    assert run.summary["k_counts"] == {"2": 1, "4": 1}
    assert sparkkm.load(run.output_directory).getModel("b").clusterIds == [0, 1, 2, 3]


@pytest.mark.parametrize("bad_value", [None, "twelve"])
def test_fit_with_bad_group_publishes_the_others(run_fit, run_predict, bad_value):
    frame = concatenate_frames(make_store("007"), make_store("7"), make_store(None)).astype(
        {"spend": object}
    )
    frame.loc[20, "spend"] = bad_value
    run = run_fit(frame.to_csv(index=False), *FLAGS, "--k", 2, "--output-columns", "id")
    assignments = run.assignments
    assert list(assignments) == ["store", "id", "prediction", "cluster_distance"]
    assert assignments["prediction"] == [0] * 12 + [1] * 6 + [None] * 18 + [0] * 12 + [1] * 6
    assert (run.summary["rows"], run.summary["invalid_rows"]) == (36, 18)
    [failed_group] = run.summary["failed_groups"]
    assert (failed_group["key"], failed_group["rows"]) == ({"store": "7"}, 18)
    groups = read_csv(run, "groups.csv")
    assert groups.store.fillna("null").tolist() == ["007", "7", "null"]
    assert groups.error.str.contains("'spend' is null", na=False).tolist() == [0, 1, 0]
    page = (run.output_directory / "report.html").read_text()
    assert "1 of 3 groups could not be fitted" in page
    texts = (groups.error[1], page, failed_group["error"])
    assert ["for example" in text for text in texts] == [True, False, False]

    scored = run_predict(concatenate_frames(make_store("7", (1,)), make_store(None, (0, 1))))
    assert scored.assignments["prediction"] == [None, 1]


def test_fit_with_most_rows_in_failed_groups_is_rejected_by_default(run_fit, tmp_path):
    frame = concatenate_frames(
        make_store("a", (5, 5)), make_store("b", (10, 10)), make_store("c", (5, 5))
    )
    frame.loc[[0, 10], "spend"] = np.nan
    flags = (*FLAGS, "--k", 2)
    run = run_fit(frame.to_csv(index=False), *flags)
    assert read_rejected_gates(run) == {"max_invalid_share": {"b": 0.5, "a": 0.25}}
    assert not (tmp_path / "out").exists()
    for text in ("30 of 40 rows", "in store=b: Found 1", "--invalid", "--max-invalid-share 1"):
        assert text in run.console_text
    for gate in (("--max-invalid-share", 1), ("--min-rows", 1, "--max-failing-groups", 2)):
        allowed = run_fit(frame.to_csv(index=False), *flags, *gate, "--overwrite")
        assert allowed.summary["failed_group_count"] == 2
    frame.loc[0, "spend"] = 10  # exactly half of the rows remain in a failed group
    assert run_fit(frame.to_csv(index=False), *flags, "--overwrite").summary["rows"] == 20


def test_fit_with_only_bad_groups_publishes_nothing(run_fit, tmp_path):
    run = run_fit("store,spend,visits\na,1,\na,2,3\nb,,3\n", *FLAGS, "--k", 2)
    assert run.exit_code == 2
    assert "None of the 2 groups" in run.console_text
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("assignments_format", ["parquet", "csv"])
def test_previous_keeps_ids_and_counts_moves_within_each_group(run_night, assignments_format):
    flags = ("--assignments-format", assignments_format)
    first = concatenate_frames(make_store("=a"), make_store("b|", (6, 12)), make_store("gone"))
    assert run_night("1", first, *flags).summary["duplicate_ids"] == 0
    # In the first store the other cluster becomes the larger one, so a new fit would swap the ids.
    second = concatenate_frames(
        make_store("=a", (10, 20)), make_store("b|", (6, 12)), make_store("new")
    )
    for _ in range(2):  # a rerun compares with the same run
        run = run_night("2", second, *flags)
        clusters = read_csv(run, "clusters.csv")
        assert clusters["size"].tolist() == [10, 20, 12, 6, 12, 6]
        groups = read_csv(run, "groups.csv")
        assert groups.store.tolist() == ["'=a", "b|", "new"]
        assert groups.is_new.tolist() == [False, False, True]
        assert groups.returning_rows.tolist() == [18, 18, 0]
        assert groups.moved_rows.tolist() == [2, 0, 0]
        summary = run.summary
        assert (summary["returning_rows"], summary["moved_rows"]) == (36, 2)
        assert summary["new_groups"] == [{"store": "new"}]
        assert summary["absent_groups"] == [{"store": "gone"}]
    returned = run_night("3", make_store("gone", (6, 12)), *flags)
    assert read_csv(returned, "clusters.csv")["size"].tolist() == [6, 12]


@pytest.mark.parametrize(("columns", "expected"), [("time,rate,text", 6), ("shop.code", None)])
def test_previous_csv_assignments_match_keys_of_any_type(run_fit, tmp_path, columns, expected):
    keys = {
        "time": pa.array([0, 1000, 2000] * 2, pa.timestamp("ns", "UTC")),
        "rate": [7.0, np.nan, 1e-9] * 2,
        "text": ["", None, "\\N"] * 2,
        "shop": [{"code": code} for code in "abc" * 2],
    }
    pq.write_table(pa.table({"id": range(6), "x": range(6), **keys}), tmp_path / "in.parquet")
    flags = ("--group-by", columns, "--k", 1, "--features", "x", "--id", "id", "--effort", 0)
    flags += ("--previous", tmp_path / "out", "--overwrite", "--assignments-format", "csv")
    assert run_fit(tmp_path / "in.parquet", *flags).summary["group_count"] == 3
    assert run_fit(tmp_path / "in.parquet", *flags).summary.get("returning_rows") == expected


def test_previous_csv_assignments_match_keys_that_change_number_type(run_fit, tmp_path):
    frame = concatenate_frames(make_store(7), make_store(10**8))
    flags = (*FLAGS, "--k", 1, "--id", "id", "--assignments-format", "csv")
    flags += ("--previous", tmp_path / "out", "--overwrite")
    returning_counts = []
    for key_type in (int, float, int):
        frame.astype({"store": key_type}).to_parquet(tmp_path / "in.parquet")
        summary = run_fit(tmp_path / "in.parquet", *flags).summary
        returning_counts.append(summary.get("returning_rows"))
    assert returning_counts == [None, 36, 36]


@pytest.mark.parametrize(("key", "respelled_key"), [("7", "7.0"), ("true", "True")])
def test_previous_with_respelled_key_is_refused(run_night, key, respelled_key):
    assert run_night("1", make_store(key)).exit_code == 0
    run = run_night("2", make_store(respelled_key))
    assert run.exit_code == 2
    assert f"store={respelled_key} is spelled store={key} in --previous" in run.console_text
    both_stores = concatenate_frames(make_store(key), make_store(respelled_key))
    assert run_night("2", both_stores).summary["new_groups"] == [{"store": respelled_key}]


def test_rollback_never_reuses_id_of_rolled_back_cluster(run_night, run_cli, tmp_path):
    run_night("1", make_store("a"), "--history", 3)
    second = run_night("2", make_store("a", (12, 6, 4)), "--history", 3, k=3)
    assert read_csv(second, "clusters.csv").id.tolist() == [0, 1, 2]
    assert run_cli("rollback", tmp_path / "out", "1").exit_code == 0
    assert pd.read_csv(tmp_path / "out" / "groups.csv").k.tolist() == [2]
    third = run_night("3", make_store("a", (12, 6, 0, 4)), "--history", 3, k=3)
    assert read_csv(third, "clusters.csv").id.tolist() == [0, 1, 3]
    assert "rolled-back" in run_cli("runs", tmp_path / "out").console_text


def test_gates_before_fit_name_failing_groups(run_night):
    run_night("1", concatenate_frames(*map(make_store, "abcd")))
    frame = concatenate_frames(
        make_store("a"), make_store("b"), make_store("b"), make_store("c", (8, 1))
    )
    limits = ("--min-rows", 10, "--max-row-change", 0.2, "--max-duplicate-share", 0.1)
    run = run_night("2", concatenate_frames(frame, make_store("new")), *limits)
    assert read_rejected_gates(run) == {
        "min_rows": {"c": 9},
        "max_row_change": {"b": 1, "d": 1, "c": 0.5},
        "max_duplicate_share": {"b": 0.5},
    }
    assert "3 of 5 groups fail: store=b (1), store=d (1), store=c (0.5)" in run.console_text


def test_gates_after_fit_name_failing_groups(run_night):
    run_night("1", concatenate_frames(*map(make_store, "abcd")))
    frame = concatenate_frames(
        make_store("a"),
        make_store("b", (16, 2)),
        make_store("c", centers=(10.0, 70.0)),
        make_store("d").assign(spend=np.nan),
        make_store("new", (6, 12)),
    )
    limits = ("--min-cluster-size", 3, "--max-drift", 0.2, "--max-population-shift", 0.1)
    run = run_night("2", frame, *limits, "--min-rows", 1, "--max-invalid-share", 0.5)
    shift = entropy([12, 6], [16, 2]) + entropy([16, 2], [12, 6])
    assert read_rejected_gates(run) == {
        "min_rows": {"d": 0},
        "max_invalid_share": {"d": 1},
        "min_cluster_size": {"b": 2},
        "max_drift": {"c": pytest.approx(0.5)},
        "max_population_shift": {"b": pytest.approx(shift)},
    }
    assert "the columns that moved most are 'spend' (from 24.33 to 15.44)" in run.console_text


def test_gates_after_write_allow_only_max_failing_groups(run_night):
    run_night("1", concatenate_frames(*map(make_store, "abcd")), "--invalid", "impute")
    frame = concatenate_frames(
        make_store("a"), make_store("b", (9, 9)), make_store("c"), make_store("d")
    )
    frame.loc[36:41, "visits"] = None
    limits = ("--invalid", "impute", "--max-moved-share", 0.1, "--max-invalid-share", 0.1)
    assert read_rejected_gates(run_night("2", frame, *limits, "--max-failing-groups", 0.2)) == {
        "max_invalid_share": {"c": pytest.approx(6 / 18)},
        "max_moved_share": {"b": pytest.approx(3 / 18)},
    }
    for max_count in (0.25, 1):
        gates = run_night("2", frame, *limits, "--max-failing-groups", max_count).summary["gates"]
        assert [(gate["passed"], gate["failing_group_count"]) for gate in gates] == [(True, 1)] * 2


def test_predict_scores_by_group_and_names_unknown_keys(run_night, run_predict):
    run_night("1", concatenate_frames(make_store(1), make_store(2, (6, 12))))
    frame = concatenate_frames(make_store(2, (3, 1)), make_store(1, (2, 1)), make_store(3, (1,)))
    refused = run_predict(frame)
    assert refused.exit_code == 2
    assert "store=3 has no model" in refused.console_text
    run = run_predict(frame, "--invalid", "keep", "--group-by", "store")
    assert run.assignments["prediction"] == [1, 1, 1, 0, 0, 0, 1, None]
    assert run.summary["unscored_groups"] == [{"store": "3"}]
    limits = ("--max-invalid-share", 0, "--max-population-shift", 0.1, "--min-rows", 1)
    shift = entropy([6, 12], [3, 1]) + entropy([3, 1], [6, 12])
    assert read_rejected_gates(run_predict(frame, "--invalid", "skip", *limits)) == {
        "min_rows": {"3": 0},
        "max_invalid_share": {"3": 1},
        "max_population_shift": {"2": pytest.approx(shift)},
    }
    assert "fitted with --group-by store" in run_predict(frame, "--group-by", "id").console_text


def test_predict_checks_gates_of_groups_whose_key_has_another_type(run_night, run_predict):
    run_night("1", make_store("2.0", (6, 12)))
    frame = make_store(2, (3, 1))
    assert run_predict(frame).summary["unscored_groups"] == []
    gates = read_rejected_gates(run_predict(frame, "--max-population-shift", 0.1))
    assert list(gates["max_population_shift"]) == ["2.0"]


def test_predict_on_text_keeps_null_word_that_any_group_had_as_category(run_fit, run_cli, tmp_path):
    text = "store,land,x\na,DE,1\na,FR,9\nb,NA,1\nb,FR,9\n"
    flags = ("--group-by", "store", "--features", "land,x", "--k", 2, "--scaling", "none")
    expected = run_fit(text, *flags, "--invalid", "keep").assignments["prediction"][2]
    (tmp_path / "new.csv").write_text("store,land,x\nb,NA,1\nb,FR,NA\n")
    paths = (tmp_path / "out", tmp_path / "new.csv", tmp_path / "scored")
    run = run_cli("predict", *paths, output=paths[2])
    assert run.assignments["prediction"] == [expected, None]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (("--update", "--previous", "old", "--run-id", "1"), "--update is not supported"),
        (("--name", "0=big"), "--name is not supported"),
        (("--describe", "age"), "--describe is not supported"),
        (("--label", "id"), "--label is not supported"),
        (("--report-rows", "--id", "id"), "--report-rows is not supported"),
        (("--features", "Store,x"), "--features names 'Store'"),
        (("--group-by", "a,A"), "none twice"),
    ],
)
def test_unsupported_option_is_refused_before_input_is_opened(run_fit, tmp_path, flags, expected):
    run = run_fit(tmp_path / "absent.csv", *FLAGS, "--k", 2, *flags)
    assert run.exit_code == 2
    assert expected in run.console_text


def test_previous_with_other_groups_is_refused(run_night, run_fit, run_cli, tmp_path):
    run_night("1", make_store("a"))
    flags = ("--k", 2, "--features", "spend", "--previous", tmp_path / "out", "--overwrite")
    run = run_fit(tmp_path / "in.csv", *flags)
    assert run.exit_code == 2
    assert "fitted with --group-by store, but the job has no --group-by" in run.console_text
    export = run_cli("export", tmp_path / "out", "--sql", "duckdb", "--table", "t")
    assert (export.exit_code, "--group-by" in export.console_text) == (2, True)


def test_fit_on_input_that_changes_publishes_nothing(run_fit, tmp_path, monkeypatch):
    path = tmp_path / "in.parquet"
    frame = concatenate_frames(make_store(1), make_store(2))
    frame.to_parquet(path, compression=None, use_dictionary=False)
    check_model = GroupedRun.check_model

    def swap_rows_and_check(*arguments):
        frame.loc[[0, 35], "store"] = [2, 1]  # each group keeps its number of rows
        frame.to_parquet(path, compression=None, use_dictionary=False)
        check_model(*arguments)

    monkeypatch.setattr(GroupedRun, "check_model", swap_rows_and_check)
    assert "The input changed" in run_fit(path, *FLAGS, "--k", 2).console_text
    assert not (tmp_path / "out").exists()


def test_outputs_with_many_groups_are_bounded_and_escaped(run_fit, monkeypatch):
    monkeypatch.setattr(groups_report, "_MAX_LISTED_GROUPS", 3)
    monkeypatch.setattr(tables, "_MAX_EXTRA_FEATURES", 1)
    stores = [make_store(f"<img src={index}>", (12 + index, 6)) for index in range(8)]
    frame = concatenate_frames(*stores).rename(columns={"store": "size"})
    frame["shelf"] = frame["size"].str[-2] + np.where(frame.spend > 30, "high", "low")
    flags = ("--group-by", "size", "--features", "shelf,spend", "--scaling", "none")
    run = run_fit(frame.to_csv(index=False), *flags, "--k", 2, "--effort", 0)
    header = list(read_csv(run, "clusters.csv"))
    assert header[:4] == ["group:size", "id", "name", "size"]
    assert header[-5:] == ["max_distance", "shelf=0high", "shelf=0low", "shelf=1high", "spend"]
    page = (run.output_directory / "report.html").read_text()
    assert "<img" not in page
    listed_groups = page.partition('id="groups"')[2]
    assert [f"size=&lt;img src={index}&gt;" in listed_groups for index in (4, 5)] == [False, True]


def test_report_counts_name_with_reordered_phrases_as_one():
    names = ["high x, low y", "low y, high x", "low x", "cluster 0", "cluster 0"]
    clusters = pd.DataFrame({"group": list("abbcd"), "id": 0, "name": names, "size": 5})
    expected = {"name": "high x, low y", "group_count": 2, "row_count": 10}
    assert groups_report._count_common_names(clusters) == [expected]
    assert groups_report._count_common_names(clusters[3:]) == []


def test_buffered_stage_gives_each_batch_its_own_values():
    batches = [pa.record_batch([np.arange(start, start + 3)], ["x"]) for start in (0, 3, 6)]
    call_sizes = []

    def double_values(batch):
        call_sizes.append(len(batch))
        return [pa.array(2 * batch["x"].to_numpy())]

    stage = ColumnStage(batches[0].schema, ["x"], [pa.field("y", pa.int64())], double_values, 48)
    results = stage.transform_batches(iter(batches), ["y"])
    assert [batch["y"].to_pylist() for batch in results] == [[0, 2, 4], [6, 8, 10], [12, 14, 16]]
    assert call_sizes == [6, 3]


def test_group_counts_of_any_batches_equal_pandas(monkeypatch):
    monkeypatch.setattr(group_counts, "_MIN_COMPACTED_ROWS", 0)
    rng = np.random.default_rng(0)
    names = ["group", "cluster", "previous"]
    frame = pd.DataFrame(rng.integers(3, size=(300, 3)), columns=names)
    frame = frame.assign(weight=rng.random(300), distance=rng.random(300))
    parts = [
        group_counts.GroupCounts.from_rows(
            [pa.array(part[name]) for name in names],
            np.zeros(len(part), bool),
            part.weight.to_numpy(),
            part.distance.to_numpy(),
        )
        for _, part in frame.groupby(rng.integers(40, size=300))
    ]
    total = reduce(add, parts)
    assert len(total.table) <= 2 * 27
    actual = total.to_table().to_pandas().sort_values(names)
    groups = frame.assign(cost=frame.weight * frame.distance).groupby(names)
    np.testing.assert_array_equal(actual["rows"], groups.size())
    np.testing.assert_allclose(actual.distance_sum, groups.cost.sum())
    np.testing.assert_array_equal(actual.max_distance, groups.distance.max())


@pytest.mark.portable
def test_run_job_on_spark_equals_local_engine(spark, tmp_path, monkeypatch):
    monkeypatch.setattr("sparkkm.etl.grouped.clusters._GROUPS_PER_TASK", 1)
    days = [pd.Timestamp(day).date() for day in ("2024-01-01", "2024-01-02")]
    nights = [
        concatenate_frames(
            make_store("a", sizes).assign(day=days[0]), make_store(None).assign(day=days[1])
        )
        for sizes in ((12, 6), (10, 20))
    ]
    options = {
        **{"k": [2, 3], "features": ["spend", "visits"], "scaling": "none", "effort": 0},
        **{"group_by": ["store", "day"], "id": "id", "max_duplicate_share": 0, "overwrite": True},
    }
    results = {}
    for index, frame in enumerate(nights):
        frame.to_parquet(tmp_path / f"{index}.parquet")
        spark.createDataFrame(frame).createOrReplaceTempView("grouped_sales")
        sources = {"local": str(tmp_path / f"{index}.parquet"), "spark": "table:grouped_sales"}
        for engine, source in sources.items():
            paths = dict.fromkeys(("output", "previous"), str(tmp_path / engine))
            session = spark if engine == "spark" else None
            summary = sparkkm.run_job(
                "fit", spark=session, engine=engine, input=source, **paths, **options
            )
            results[engine] = (summary.get("moved_rows"), summary["gates"], summary["k_counts"])
    assert results["spark"] == results["local"]
    assert results["spark"][0] == 2
    for name in ("groups.csv", "clusters.csv"):
        local_table, spark_table = (pd.read_csv(tmp_path / engine / name) for engine in results)
        pd.testing.assert_frame_equal(spark_table, local_table)
    paths = {"model": str(tmp_path / "local"), "output": str(tmp_path / "scored")}
    sparkkm.run_job("predict", spark=spark, input="table:grouped_sales", **paths)
    scored = pd.read_parquet(tmp_path / "scored" / "assignments")
    assert scored.prediction.tolist() == [0] * 10 + [1] * 20 + [0] * 12 + [1] * 6


@pytest.mark.long
def test_fit_with_output_table_writes_keys_and_clusters(spark, run_fit):
    frame = concatenate_frames(make_store("a"), make_store("b", (6, 12)))
    flags = ("--k", 2, "--output-columns", "id", "--output-table", "grouped_segments")
    try:
        run = run_fit(frame.to_csv(index=False), *FLAGS, *flags)
        assert spark.table("grouped_segments").toPandas().to_dict("list") == run.assignments
        assert run.assignments["prediction"] == [0] * 12 + [1] * 12 + [0] * 12
    finally:
        spark.sql("DROP TABLE IF EXISTS grouped_segments")


def test_group_cause_omits_example_that_resembles_end_of_message():
    error = "Found 1 invalid rows: 'x' is null (for example null at id 'a). Fix secret'). Fix them."
    assert GroupInfo(0, 9, 9, None, None, error).cause == "Found 1 invalid rows: 'x' is null."
