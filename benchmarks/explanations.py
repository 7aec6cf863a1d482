"""Whether names tell clusters apart, and whether rules have their stated precision in SQL.

--data names a directory with tables/, which has Kaggle's marketing_campaign.csv and
Mall_Customers.csv, and UCI's "Wholesale customers data.csv".
"""

from pathlib import Path

import duckdb
import pandas as pd

from benchmarks import datasets
from benchmarks.explanation_checks import measure_rule_errors, score_name
from benchmarks.harness import SEED, print_header, print_row
from benchmarks.quality import CHECK_COLUMNS
from benchmarks.workloads import get_row_divisor
from sparkkm import BisectingKMeans, KMeans, KMedoids

_EXAMPLES = Path(__file__).parent.parent / "examples"
_FLIGHT_COLUMNS = [
    "dep_delay",
    "arr_delay",
    "air_time",
    "distance",
    "time_hour",
    "carrier",
    "origin",
]


def _list_cases(options):
    """Return a table and an estimator for each case."""
    directory = options.data / "tables"
    marketing = pd.read_csv(directory / "marketing_campaign.csv", sep=";").drop(columns="ID")
    marketing["Dt_Customer"] = pd.to_datetime(marketing["Dt_Customer"], dayfirst=True)
    marketing["Response"] = marketing["Response"].astype(bool)
    mall = pd.read_csv(directory / "Mall_Customers.csv").drop(columns="CustomerID")
    wholesale = pd.read_csv(
        directory / "Wholesale customers data.csv", usecols=range(8), encoding="latin-1"
    )
    penguins = pd.read_csv(_EXAMPLES / "penguins.csv")
    flights = datasets.read_nycflights("flights")[_FLIGHT_COLUMNS][:: get_row_divisor(options)]
    flights = flights.assign(time_hour=pd.to_datetime(flights["time_hour"]))
    auto = {"scaling": "auto"}
    cases = [
        (marketing, KMeans(k=4, handleInvalid="impute", **auto)),
        (marketing, KMeans(k=8, handleInvalid="keep", scaling="standard")),
        (marketing, KMedoids(k=5, distanceMeasure="gower")),
        (mall, KMeans(k=6, scaling="standard")),
        (wholesale, KMeans(k=5, categoryCols=["Channel", "Region"], **auto)),
        (wholesale, BisectingKMeans(k=8, categoryCols=["Channel", "Region"], **auto)),
        (penguins, KMeans(k=6, distanceMeasure="gower")),
        (flights, KMeans(k=8, handleInvalid="impute", **auto)),
        (flights, KMeans(k=20, handleInvalid="keep", **auto)),
    ]
    for rows, estimator in cases:
        estimator.setParams(featuresCols=list(rows), seed=SEED)
    return cases


def _check_clusters(rows: pd.DataFrame, estimator):
    """Yield for each cluster whether its name matches it alone, and whether its rule is exact."""
    model = estimator.fit(rows)
    scored = model.transform(rows)
    connection = duckdb.connect()
    connection.register("scored", scored)
    rules = model.explainClusters(rows, "duckdb")
    errors = measure_rule_errors(rules, lambda query: connection.execute(query).fetchall())
    assigned = scored.dropna(subset="prediction")
    for cluster, name in model.clusterNames.items():
        matching_clusters, fractions = score_name(name, assigned, assigned["prediction"], cluster)
        has_highest_fraction = fractions[cluster] > fractions.drop(cluster).max()
        yield matching_clusters == [cluster] and has_highest_fraction, errors[cluster] == 0


def run_explanations(options):
    """Check the names and the rules of the clusters of real mixed tables."""
    print_header("quality/explanations", *CHECK_COLUMNS)
    cases = _list_cases(options)
    checks = [check for case in cases for check in _check_clusters(*case)]
    labels = "a name fits only its cluster", "DuckDB confirms a rule's precision and recall"
    for label, results in zip(labels, zip(*checks, strict=True), strict=True):
        title = f"{len(cases)} fits of mixed tables"
        print_row(title, "real", "yes", label, f"{sum(results)} of {len(results)}", "", "")
