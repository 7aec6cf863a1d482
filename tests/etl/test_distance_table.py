"""`--distance-table`: each layout and format gives the medoids of an exhaustive search."""

from itertools import combinations

import numpy as np
import pandas as pd
import pytest

IDS = ["007", "7", "NA", "12", "30", "41"]
DISTANCES = np.random.default_rng(0).integers(2, 99, (6, 6)) / 2 * (1 - np.eye(6))
TOWNS = "town,x\n" + "".join(f"{town},{index}\n" for index, town in enumerate(IDS))
FLAGS = ("--algorithm", "kmedoids", "--k", 2, "--id", "town", "--distance-table")


def write_table(path):
    """Write DISTANCES to `path`, in the layout and the format that its name says."""
    wide = pd.DataFrame(DISTANCES, pd.Index(IDS, name="origin"), pd.Index(IDS, name="site"))
    pairs = wide.stack().rename("distance").reset_index()
    writers = {
        "wide.csv": wide.rename_axis(index=None).to_csv,
        "wide.parquet": wide.to_parquet,
        "pairs.csv": lambda path: pairs.iloc[:, ::-1].to_csv(
            path, sep=";", decimal=",", index=False
        ),
        "indexed.csv": pairs.assign(note="by road").to_csv,
        "headless.csv": lambda path: pairs.to_csv(path, header=False, index=False),
    }
    writers[path.name](path)
    return path


@pytest.mark.parametrize(
    "name", ["wide.csv", "wide.parquet", "pairs.csv", "indexed.csv", "headless.csv"]
)
def test_fit_with_distance_table_finds_optimum(run_fit, tmp_path, name):
    run = run_fit(TOWNS, *FLAGS, write_table(tmp_path / name))
    best = min(combinations(range(6), 2), key=lambda sites: DISTANCES[:, sites].min(axis=1).sum())
    assert run.assignments["cluster_distance"] == DISTANCES[:, best].min(axis=1).tolist()
    clusters = pd.read_csv(run.output_directory / "clusters.csv", dtype=str, keep_default_na=False)
    assert set(clusters.medoid_id) == {IDS[index] for index in best}
    assert clusters.columns[-1] == "medoid_id"
    assert run.summary["features"] == []
    assert run.summary["params"]["distanceMeasure"] == "table"


@pytest.mark.parametrize(
    ("ids", "table", "flags", "expected"),
    [
        ("a A b", "id,a,A,b,,\na,0,1,9,,\nA,9,0,9,,\nb,9,2,0,,\n", (), [1, 0, 2]),
        ("1 2 3", "0,1,2,3\n1,0,1,9\n2,9,0,9\n3,9,2,0\n", (), [1, 0, 2]),
        ("1 2 3", ";2;3\n1;1,5;9\n2;0;9\n3;2,5;0\n", (), [1.5, 0, 2.5]),
        ("a b", "id;a;b\na;0;1.500\nb;2.500;0\n", ("--decimal", ","), [1500, 0]),
    ],
    ids=["sites that differ in case", "number in the corner", "two sites", "thousands separator"],
)
def test_fit_with_spreadsheet_table_reads_sites(run_fit, tmp_path, ids, table, flags, expected):
    (tmp_path / "wide.csv").write_text(table)
    rows = "town,x\n" + "".join(f"{town},1\n" for town in ids.split())
    run = run_fit(rows, *FLAGS, tmp_path / "wide.csv", "--k", 1, *flags)
    assert run.assignments["cluster_distance"] == expected


def test_later_runs_use_saved_distance_table(run_fit, run_cli, tmp_path):
    flags = ("--features", "x", "--previous", tmp_path / "out", "--overwrite")
    first = run_fit(TOWNS, *flags, *FLAGS, write_table(tmp_path / "wide.csv"))
    expected = first.assignments
    centers = first.summary["centers"]
    assert [expected["cluster_distance"][int(x)] for [x] in centers] == [0, 0]
    gates = ("--max-drift", 0, "--max-moved-share", 0, "--max-population-shift", 0)
    assert run_fit(TOWNS, *flags, *gates, *FLAGS[:-1]).summary["centers"] == centers

    (tmp_path / "new.csv").write_text("name,town\na,007\nb,NA\n")
    paths = (tmp_path / "out", tmp_path / "new.csv", tmp_path / "scored")
    run = run_cli("predict", *paths, "--overwrite", output=paths[2])
    assert run.assignments["cluster_distance"] == expected["cluster_distance"][0:3:2]
    (tmp_path / "new.csv").write_text("name,town\na,007\n")
    rejected = run_cli("predict", *paths, "--overwrite", "--max-population-shift", 0)
    assert rejected.exit_code == 3, rejected.console_text
    assert "'town'" not in rejected.console_text  # an id has no mean


def test_distance_table_with_text_distance_is_refused(run_fit, tmp_path):
    (tmp_path / "pairs.csv").write_text("origin,site,distance\n7,12,1\n12,7,far\n7,7,0\n")
    run = run_fit(TOWNS, *FLAGS, tmp_path / "pairs.csv")
    assert run.exit_code == 2
    assert "--distance-table: 'distance' has 1 values that are not numbers" in run.console_text


def test_predict_mean_distance_omits_site_without_route(run_fit, run_cli, tmp_path):
    (tmp_path / "wide.csv").write_text("town,near,far,other\na,1,9,8\nb,5,9,8\n")
    rows = "town,demand\na,1\nb,1\nnear,0\nfar,0\nother,0\n"
    fit = run_fit(rows, *FLAGS, tmp_path / "wide.csv", "--k", 1, "--weight", "demand")
    assert fit.assignments["cluster_distance"] == [1, 5, 0, np.inf, np.inf]
    paths = (tmp_path / "out", tmp_path / "in.csv", tmp_path / "scored")
    assert run_cli("predict", *paths, output=paths[2]).summary["mean_distance"] == 2
