"""Tables whose rules need care in SQL, for the tests on DuckDB and on Spark."""

from datetime import date, datetime, timedelta
from decimal import Decimal

import numpy as np
import pyarrow as pa

ROW_COUNT = 300
CATEGORIES = ["it's", "IT'S ", "back\\slash", "${env:HOME}", "é\n", "?"]
MODES = {
    "impute": {"scaling": "standard", "handleInvalid": "impute"},
    "keep": {"scaling": "auto", "handleInvalid": "keep"},
    "gower": {"distanceMeasure": "gower", "handleInvalid": "keep"},
}


def make_columns():
    """Return one Arrow array of each kind by name. Each has nulls, and most have other gaps."""
    rng = np.random.default_rng(0)

    def make_array(choices, data_type=None):
        indices = pa.array(rng.integers(0, len(choices), ROW_COUNT))
        return pa.array([*choices, None], data_type).take(
            np.where(rng.random(ROW_COUNT) < 0.1, len(choices), indices)
        )

    times = [datetime(2026, 3, 28) + timedelta(minutes=97 * step) for step in range(30)]
    return {
        "order": make_array([*np.arange(20) / 10, np.nan, -999]),
        'a `b`."c"': make_array(np.arange(20) / 10, pa.float32()),
        "price": make_array([Decimal(cents) / 10 for cents in range(20)], pa.decimal128(5, 2)),
        "flag": make_array([True, False]),
        "day": make_array([date(2026, 1, day) for day in range(1, 29)]),
        "naive": make_array(times),
        "instant": make_array(times, pa.timestamp("us", "Asia/Kolkata")),
        "wait": make_array([timedelta(seconds=1.5 * step) for step in range(20)]),
        "text": make_array(CATEGORIES),
        "code": make_array([10, 20, 30, -999]),
        "rate": make_array([0.1, 0.7, 2.5, np.nan], pa.float32()),
        "size": make_array(["S", "M", "m", "L", "XL", "?"]),
    }


def get_params(names, mode):
    """Return the Params that read the columns `names` in one of the `MODES`."""
    is_ordinal = "size" in names and mode == "gower"
    return MODES[mode] | {
        "featuresCols": list(names),
        "categoryCols": [name for name in names if name in ("code", "rate")] or None,
        "categoryOrders": {"size": ["S", "M", "L", "XL"]} if is_ordinal else None,
        "missingValues": [-999, "?"],
    }
