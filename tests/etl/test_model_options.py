"""The command's options for ordinal columns, unseen categories and constrained models."""

import pandas as pd

from tests.helpers import DATA


def test_fit_with_category_order_groups_by_level_and_predict_follows_invalid(
    run_cli, run_fit, tmp_path
):
    sizes = ["01"] * 3 + ["02"] * 2 + ["10", "10", "12"]
    options = ["--k", "2", "--features", "size", "--distance", "gower"]
    order = ["--category-order", "size=01,02,04,08,10,12"]
    run = run_fit("id,size\n" + "".join(f"a,{size}\n" for size in sizes), *options, *order)
    assert run.assignments["prediction"] == [0] * 5 + [1] * 3
    clusters = pd.read_csv(tmp_path / "out" / "clusters.csv", dtype=str)
    assert clusters["feature:size"].tolist() == ["01", "10"]

    (tmp_path / "new.csv").write_text("id,size\na,08\nb,02\nc,99\n")
    scored = tmp_path / "scored"
    arguments = ("predict", tmp_path / "out", tmp_path / "new.csv", scored)
    refused = run_cli(*arguments)
    assert refused.exit_code == 2
    assert "never saw" in refused.console_text
    skipped = run_cli(*arguments, "--invalid", "skip", "--max-invalid-share", "0.4", output=scored)
    assert skipped.assignments["prediction"] == [1, 0]
    assert (skipped.summary["invalid_rows"], skipped.summary["unseen_values"]) == (1, {"size": 1})


def test_predict_without_id_of_constrained_model_needs_prices_only(run_cli, tmp_path):
    (tmp_path / "new.csv").write_text("x,note\n5,a\n")
    scored = tmp_path / "scored"
    arguments = ("predict", DATA / "models/2/size_overrides", tmp_path / "new.csv", scored)
    refused = run_cli(*arguments)
    assert refused.exit_code == 2
    assert "--prices-only" in refused.console_text
    assert run_cli(*arguments, "--prices-only", output=scored).summary["rows"] == 1
