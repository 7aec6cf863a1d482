"""An OUTPUT of format 2 serves as MODEL and as --previous."""

import json
import shutil

import pandas as pd
import pytest

import sparkkm
from tests.helpers import DATA

OUTPUTS = DATA / "outputs" / "2"
FLAGS_BY_JOB_NAME = {
    "refit": ["--features", "spend,channel,seen", "--scaling", "auto"],
    "update": ["--features", "lat,lon", "--update"],
}


def test_load_output_with_labels_gives_stored_assignments_and_names():
    model = sparkkm.load(OUTPUTS / "medoids")
    expected = pd.read_csv(next(OUTPUTS.glob("medoids/assignments/*.csv")))
    summary = json.loads((OUTPUTS / "medoids" / "summary.json").read_text())
    assert model.predict(expected).tolist() == expected["prediction"].tolist()
    assert list(model.clusterNames.values()) == summary["names"]


@pytest.mark.long
@pytest.mark.parametrize("job_name", FLAGS_BY_JOB_NAME)
def test_released_output_as_model_and_previous_gives_stored_assignments(
    run_cli, run_fit, tmp_path, job_name
):
    output_directory = shutil.copytree(OUTPUTS / job_name, tmp_path / "out")
    expected = pd.read_parquet(OUTPUTS / job_name / "assignments").sort_values("id")
    scored = tmp_path / "scored"
    predicted = run_cli("predict", output_directory, OUTPUTS / "day2.csv", scored, output=scored)
    options = ["--k", "3", "--id", "id", "--previous", output_directory, "--overwrite"]
    rerun = run_fit(
        OUTPUTS / "day2.csv", *options, "--run-id", "2027-01-02", *FLAGS_BY_JOB_NAME[job_name]
    )
    for run in (predicted, rerun):
        actual = pd.DataFrame(run.assignments).sort_values("id")
        assert actual["prediction"].tolist() == expected["prediction"].tolist()
        assert actual["cluster_distance"].tolist() == pytest.approx(
            expected["cluster_distance"].tolist()
        )
    assert (
        rerun.summary["moves"]
        == json.loads((OUTPUTS / job_name / "summary.json").read_text())["moves"]
    )
