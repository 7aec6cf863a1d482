"""Write the models and outputs of the imported sparkkm's format version, with their results.

Run this once for each release that raises the format version, from a checkout of that release:
`python tests/data/write_fixtures.py tests/data`. The files are never written again.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd

import sparkkm
from sparkkm import BisectingKMeans, KMeans, KMedoids
from sparkkm.core.persistence.schema import FORMAT_VERSION

OUTPUT_PARAMS = {"distanceCol": "distance", "outlierCol": "outlier", "nameCol": "name"}


def make_customers(row_count, seed):
    """Return synthetic rows with a column of every supported kind."""
    rng = np.random.default_rng(seed)
    group = rng.integers(3, size=row_count)
    seconds = pd.to_timedelta(rng.integers(86_400 * 20, size=row_count), "s")
    seen = pd.Timestamp("2026-01-01") + pd.to_timedelta(60 * group, "D") + seconds
    return pd.DataFrame(
        {
            "id": np.arange(row_count) + 1000 * seed,
            "spend": np.exp(rng.normal(2 + 1.5 * group, 0.6)).round(2),
            "age": np.where(rng.random(row_count) < 0.1, -200, rng.normal(25 + 15 * group, 4)),
            "member": rng.random(row_count) < 0.2 + 0.3 * group,
            "channel": np.array(["web", "Shop", "shop ", "phone"])[
                (group + rng.integers(2, size=row_count)) % 4
            ],
            "region": 10 * (group + 1),
            "seen": seen,
            "paid": seen.tz_localize("UTC"),
            "lat": rng.normal(40 + 3 * group, 0.7),
            "lon": rng.normal(10 - 4 * group, 0.7),
            "weight": rng.integers(1, 4, size=row_count).astype(float),
            "pallets": rng.integers(1, 6, size=row_count).astype(float),
            "is_site": rng.random(row_count) < 0.4,
        }
    )


def fit_models():
    """Yield (name, model, rows). Together the models use every stored key."""
    rows = make_customers(90, seed=1)
    coordinates = {"featuresCols": ["lat", "lon"]}
    auto = KMeans(
        k=3,
        featuresCols=["spend", "seen", "channel", "age", "member", "paid", "region"],
        categoryCols=["region"],
        scaling="auto",
        featureWeights={"spend": 2},
        missingValues=[-200],
        handleInvalid="impute",
    )
    yield "auto_scaling", auto.fit(rows).withNames({1: "Regulars"}), rows

    exact = KMeans(k=3, featuresCols=["channel", "lat"], scaling="range", exactCategories=True)
    yield "exact_categories", exact.fit(rows), rows

    ties = pd.DataFrame({"id": range(90), "x": [0, 1, 4] * 30})
    yield "size_overrides", KMeans(k=5, featuresCols=["x"], idCol="id", maxSize=20).fit(ties), ties

    depots = KMedoids(
        k=4,
        **coordinates,
        distanceMeasure="haversine",
        idCol="id",
        weightCol="weight",
        demandCol="pallets",
        capacity=float(np.ceil(rows["pallets"].sum() / 4 * 1.05)),
        candidateCol="is_site",
        maxDistance=120,
    )
    yield "depots", depots.fit(rows), rows

    demand = KMeans(k=3, **coordinates, weightCol="weight", capacity=rows["weight"].sum() / 3 + 3)
    yield "weight_as_demand", demand.fit(rows), rows
    yield "trimming", KMeans(k=3, **coordinates, trim=0.1).fit(rows), rows

    gower = {"featuresCols": ["spend", "channel", "age"], "distanceMeasure": "gower"}
    gower |= {"missingValues": [-200], "featureWeights": {"channel": 0.5}}
    yield "gower", KMedoids(k=3, idCol="paid", **gower).fit(rows), rows

    hamming = KMeans(k=3, featuresCols=["channel", "region"], distanceMeasure="hamming")
    yield "hamming", hamming.fit(rows), rows

    tree = BisectingKMeans(k=5, **coordinates, scaling="standard").fit(rows)
    yield "tree", tree, rows
    yield "tree_cut", tree.cut(3), rows

    updated = KMeans(k=3, **coordinates).fit(rows).update(make_customers(30, 2), 0.9, "monday")
    yield "run_ids", updated.update(make_customers(30, 3), runId=7), rows

    estimator = KMeans(k=3, featuresCols=["x"])
    previous = estimator.fit(pd.DataFrame({"x": [0, 1, 10, 11, 20, 21]}))
    moved = pd.DataFrame({"x": [0, 1, 20, 21, 50, 51]})
    yield "retired_id", estimator.refit(moved, previous), moved

    vectors = pd.DataFrame({"features": list(rows[["lat", "lon", "spend"]].to_numpy())})
    yield "cosine", KMeans(k=3, distanceMeasure="cosine").fit(vectors), vectors


def fit_sparse_model():
    """Return (name, model, rows) for sparse vectors. The rows are dense, to fit in Parquet."""
    from pyspark.ml.linalg import Vectors

    indices = [[5, 6], [5, 7], [900, 999], [901, 999]]
    vectors = [Vectors.sparse(1000, dict.fromkeys(pair, 1.0)) for pair in indices]
    dense = pd.DataFrame({"features": [vector.toArray() for vector in vectors]})
    return "sparse", KMeans().fit(pd.DataFrame({"features": vectors})), dense


def write_model(directory, model, rows):
    """Save `model`, its results on `rows` and its attributes as they were before saving."""
    model = model.copy().setParams(**OUTPUT_PARAMS)
    model.save(directory)
    scored = model.transform(rows)
    scored.attrs.clear()
    scored.to_parquet(directory / "expected.parquet", coerce_timestamps="us")
    attributes = {
        "clusterIds": model.clusterIds,
        "clusterNames": list(model.clusterNames.values()),
        "centers": np.array(list(model.clusterCenters())).tolist(),
        "featureNames": model.featureNames[:50],
        "runIds": model.runIds,
        "medoidIds": list(map(str, getattr(model, "medoidIds", []))),
        "cost": model.computeCost(rows),
    }
    (directory / "expected.json").write_text(json.dumps(attributes) + "\n")


def write_outputs(directory):
    """Publish two runs of a refitting job, two of an updating job, and one of k-medoids."""
    directory.mkdir(parents=True)
    for day in (1, 2):
        rows = make_customers(60, seed=day).assign(id=range(60))
        rows[["id", "spend", "channel", "seen", "lat", "lon"]].to_csv(
            directory / f"day{day}.csv", index=False
        )
    jobs = {
        "refit": "--features spend,channel,seen --scaling auto --name 0=Regulars",
        "update": "--features lat,lon --update",
    }
    commands = [
        f"fit day{day}.csv {name} --k 3 --id id --previous {name} --overwrite "
        f"--run-id 2027-01-0{day} {options}"
        for name, options in jobs.items()
        for day in (1, 2)
    ]
    commands.append(
        "fit day1.csv medoids --k 3 --id id --algorithm kmedoids --features lat,lon "
        "--label channel --assignments-format csv"
    )
    for command in commands:
        subprocess.run(
            [sys.executable, "-m", "sparkkm", *command.split()], cwd=directory, check=True
        )
    for checksum in directory.rglob(".*.crc"):
        checksum.unlink()
    for staging_directory in directory.glob(".*.sparkkm"):
        shutil.rmtree(staging_directory)


def main(data_directory):
    """Write all fixtures under `data_directory`."""
    print(f"Writing format {FORMAT_VERSION} with sparkkm {sparkkm.__version__}")
    for name, model, rows in [*fit_models(), fit_sparse_model()]:
        write_model(data_directory / "models" / str(FORMAT_VERSION) / name, model, rows)
    write_outputs(data_directory / "outputs" / str(FORMAT_VERSION))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
