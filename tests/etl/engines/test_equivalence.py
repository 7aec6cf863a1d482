"""Both engines give the same model, assignments, summary and errors, and the library's model."""

import json

import numpy as np
import pandas as pd
import pytest

from sparkkm import KMeans
from tests.helpers import make_blobs

ENGINES = ("local", "spark")
FEATURES = ["x", "y", "kind", "seen"]
FIT_FLAGS = "--k", 4, "--features", ",".join(FEATURES), "--scaling", "standard", "--id", "id"
FIT_FLAGS += "--invalid", "impute", "--seed", 1


def make_rows(row_count, seed):
    rng = np.random.default_rng(seed)
    rows = pd.DataFrame(make_blobs(row_count, 4).round(3), columns=["x", "y"])
    rows["id"] = rng.permutation(row_count) + 100 * seed
    rows["kind"] = rng.choice(["web", "shop", None], row_count)
    rows["seen"] = pd.Timestamp("2026-01-01") + pd.to_timedelta(rng.permutation(row_count), "h")
    rows["note"] = [f"note, {index}" for index in range(row_count)]
    rows.loc[::50, "x"] = np.nan
    return rows.astype({"seen": "datetime64[us]"})


def write_parts(rows, directory, file_format):
    directory.mkdir()
    for index in range(3):
        write = getattr(rows[index::3], f"to_{file_format}")
        write(directory / f"{index}.{file_format}", index=False)


def read_output(directory):
    """Return what an output holds, without what identifies the run or its engine."""
    summary = json.loads((directory / "summary.json").read_text())
    for key in ("engine", "application_id", "seconds", "phase_seconds", "finished_at", "settings"):
        del summary[key]
    files = sorted((directory / "assignments").glob("part-*"))
    read = pd.read_csv if files[0].suffix == ".csv" else pd.read_parquet
    assignments = pd.concat(map(read, files)).sort_values("id").to_csv(index=False)
    return summary, assignments, [file.read_text() for file in directory.glob("clusters.csv")]


@pytest.mark.parametrize("file_format", ["parquet", "csv"])
def test_nightly_fits_and_predict_give_equal_outputs(
    spark, run_cli, small_sample, tmp_path, file_format
):
    outputs = {name: [] for name in ENGINES}
    for night in (1, 2):
        write_parts(make_rows(3000, night), tmp_path / str(night), file_format)
    for name in ENGINES:
        output = tmp_path / name
        flags = "--engine", name, "--assignments-format", file_format, "--overwrite"
        for night in ("1", "2"):
            night_flags = *flags, "--run-id", night, "--previous", output
            run = run_cli("fit", tmp_path / night, output, *FIT_FLAGS, *night_flags, output=output)
            assert run.summary["engine"] == name
            outputs[name].append(read_output(output))
        scored = tmp_path / f"{name}-scored"
        run = run_cli("predict", output, tmp_path / "1", scored, *flags, "--run-id", "3")
        assert run.exit_code == 0, run.console_text
        outputs[name].append(read_output(scored))
    assert outputs["local"] == outputs["spark"]
    first_night, second_night, _ = (summary for summary, *_ in outputs["local"])
    assert sum(move["rows"] for move in second_night["moves"]) == 2900
    estimator = KMeans(k=4, featuresCols=FEATURES, scaling="standard", seed=1, idCol="id")
    model = estimator.setHandleInvalid("impute").fit(make_rows(3000, 1))
    assert first_night["centers"] == np.array(model.clusterCenters()).tolist()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--features", "x,y", "--scaling", "none"), "'x' is null or NaN"),
        (("--features", "z"), "no column 'z'"),
        (("--features", "y", "--weight", "note"), "Cast it to a number"),
        (("--features", "y", "--describe", "note"), "too many to describe"),
    ],
)
def test_fit_with_bad_input_gives_equal_errors(spark, run_fit, tmp_path, flags, message):
    write_parts(make_rows(3000, 1), tmp_path / "in", "parquet")
    runs = [run_fit(tmp_path / "in", "--k", 2, *flags, "--engine", name) for name in ENGINES]
    local_error, spark_error = (run.console_text.rpartition("] sparkkm: ")[2] for run in runs)
    assert [run.exit_code for run in runs] == [2, 2]
    assert local_error == spark_error
    assert message in local_error
