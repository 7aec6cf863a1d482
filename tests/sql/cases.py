"""Random mixed tables with fitted models, and the assertion that SQL scores like `transform`."""

import warnings
from datetime import date, datetime, timedelta, timezone
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa

from sparkkm import BisectingKMeans, KMeans, KMedoids
from tests.helpers import get_column

ROW_COUNT = 120
OUTPUT_COLUMNS = {
    "distanceCol": "how far",
    "outlierCol": "Far",
    "nameCol": "seg'ment",
    "membershipCol": "membership",
    "anomalyScoreCol": "anomaly",
}
COLUMN_NAMES = [
    *("a", "Amount", "it's", 'say "x"', "b`t", "select", "größe", "x; --", "a\\b", "50%", "p.q")
]
CATEGORIES = [
    *("Lyon", "O'Hara", 'a "b"', "back\\slash\\", "'; DROP TABLE t; --", "${env:HOME}", "", "%_"),
    *("Straße", "Évry", "İzmir", "ΟΔΟΣ", "서울", "two\nlines", "tab\there\f", "U.S.", "7", "😀"),
]
# Values that only the scored half of a table has. Most normalize to one of `CATEGORIES`.
CATEGORY_VARIANTS = [
    *(" LYON ", "lyon.", "\uff2cyon\u00a0", "o'hara", "STRASSE", "E\u0301VRY\t", "évry", "οδος"),
    *("\u1109\u1165울", "TWO\nLINES\n", "u.s", "7.0", "7,00", "7.000", " ", "Elsewhere"),
    *("N/A", "n/a", "\x85Lyon\x85", "\x1c\u2028Évry\u3000"),
]
_NAIVE_START = datetime(2024, 3, 30, 12)
_ZONED_START = _NAIVE_START.replace(tzinfo=timezone.utc)
_COLUMN_GENERATORS = {
    "double": lambda rng, n: rng.lognormal(0, 2, n) * rng.choice([1, 1, 1, -1], n),
    "float": lambda rng, n: rng.integers(30, size=n).astype("float32") / 10,
    "integer": lambda rng, n: rng.choice([-200, 0, 1, 2, 3, 4, 6], n),
    "decimal": lambda rng, n: [Decimal(int(quarters)) / 4 for quarters in rng.integers(9, size=n)],
    "boolean": lambda rng, n: rng.random(n) < 0.4,
    "date": lambda rng, n: [date(2024, 3, int(day)) for day in rng.integers(25, 32, n)],
    "time": lambda rng, n: [_NAIVE_START + timedelta(days) for days in rng.random(n)],
    "instant": lambda rng, n: [_ZONED_START + timedelta(days) for days in rng.random(n)],
}
_DISCRETE_TYPES = ("float", "integer", "decimal", "boolean", "date")
_ESTIMATORS = (KMeans, BisectingKMeans, KMedoids)
_SCALED_MEASURES = ("euclidean", "manhattan", "cosine")
_MEASURES = (*_SCALED_MEASURES, "gower", "hamming", "haversine")


def make_random_case(seed):
    """Return a model and an Arrow table to score. The model is fitted on the first half."""
    rng = np.random.default_rng(seed)
    estimator = _ESTIMATORS[seed % 3]
    measure = _MEASURES[seed // 3 % 6]
    params = {"k": int(rng.integers(1, 7)), "distanceMeasure": measure, **OUTPUT_COLUMNS}
    params["handleInvalid"] = str(rng.choice(["keep", "skip", "impute"]))
    if measure == "haversine":
        columns = {"lat": rng.uniform(-95, 95, ROW_COUNT), "lon": rng.uniform(-180, 180, ROW_COUNT)}
    elif rng.random() < 0.15:
        sizes = rng.choice([3] * 9 + [2], ROW_COUNT)
        columns = {"v": [rng.choice([0, 1, 2, 3, 5, 8, None], size).tolist() for size in sizes]}
    else:
        columns, column_params = _make_mixed_columns(rng, measure)
        params |= column_params
    if measure in _SCALED_MEASURES:
        params["scaling"] = str(rng.choice(["auto", "standard", "range"]))
    if estimator is not BisectingKMeans and rng.random() < 0.2:
        params["trim"] = 0.1
    features = {name: _insert_invalid(rng, pa.array(values)) for name, values in columns.items()}
    table = pa.table({"row": np.arange(ROW_COUNT), **features})
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        training_rows = convert_to_pandas(table[: ROW_COUNT // 2])
        model = estimator(featuresCols=list(columns), **params).fit(training_rows)
    return model.withNames({model.clusterIds[0]: "Big 'spenders' \\ ${x}"}), table


def _make_mixed_columns(rng, measure):
    """Return 2 to 6 columns of random types by name, and the Params that describe them."""
    half_count = ROW_COUNT // 2
    columns = {}
    params = {"categoryCols": []}
    for name in rng.choice(COLUMN_NAMES, rng.integers(2, 6), replace=False).tolist():
        type_name = str(rng.choice([*_COLUMN_GENERATORS, "text", "text", "text", "text"]))
        if type_name == "text":
            categories = rng.choice(CATEGORIES, 6, replace=False)
            scored = rng.choice([*categories, *categories, *CATEGORY_VARIANTS], half_count)
            columns[name] = [*rng.choice(categories, half_count).tolist(), *scored.tolist()]
            continue
        columns[name] = _COLUMN_GENERATORS[type_name](rng, ROW_COUNT)
        if type_name in _DISCRETE_TYPES and rng.random() < 0.4:
            params["categoryCols"].append(name)
    params["exactCategories"] = bool(rng.random() < 0.25)
    params["missingValues"] = [-200, "N/A"] if rng.random() < 0.5 else None
    if measure == "gower" and rng.random() < 0.6:
        levels = ["none", "Low", "mid", "0", "high"]
        scored = rng.choice([*levels, "LOW", "other"], half_count)
        columns["level"] = [*rng.choice(levels, half_count).tolist(), *scored.tolist()]
        params["categoryOrders"] = {"level": levels}
    if measure != "hamming":
        params["featureWeights"] = {next(iter(columns)): float(rng.choice([0.3, 1, 2]))}
    return columns, params


def _insert_invalid(rng, array):
    """Return `array` with some nulls and, in the second half of floats, NaN and infinity."""
    values = array.to_pylist()
    invalid_values = [None, np.nan, np.inf] if pa.types.is_floating(array.type) else [None]
    for index in rng.choice(len(values), len(values) // 12):
        choice_count = len(invalid_values) if index >= len(values) // 2 else 1
        values[index] = invalid_values[rng.integers(choice_count)]
    return pa.array(values, array.type)


def convert_to_pandas(table):
    return table.to_pandas(types_mapper=pd.ArrowDtype)


def assert_equals_transform(model, table, sql_rows):
    """Assert that `sql_rows`, an engine's result as dicts, equal `model.transform(table)`."""
    expected_frame = model.transform(convert_to_pandas(table))
    sql_rows = sorted(sql_rows, key=lambda row: row["row"])
    assert list(sql_rows[0]) == list(expected_frame.columns)
    for name in ("row", *expected_frame.columns[table.num_columns :]):
        actual = [row[name] for row in sql_rows]
        expected = get_column(expected_frame, name)
        if name in (model.getDistanceCol(), model.getMembershipCol(), model.getAnomalyScoreCol()):
            np.testing.assert_allclose(*np.array([actual, expected], float), rtol=1e-9, atol=1e-7)
        else:
            assert actual == expected
