"""Input for the tests of GroupedClustering."""

import numpy as np
import pandas as pd

from sparkkm.core.grouped.stacking import StackingTuning

ALWAYS_STACK = StackingTuning(group_ns=np.inf)
NEVER_STACK = StackingTuning(group_ns=0)
OUTPUT_PARAMS = {
    "distanceCol": "distance",
    "outlierCol": "outlier",
    "nameCol": "name",
    "nearestCol": "nearest",
    "membershipCol": "membership",
    "anomalyScoreCol": "anomaly",
}


def make_sales(store_count=4, rows_per_store=40, seed=0):
    """Return unsorted rows whose scale and whose categories differ between the stores."""
    rng = np.random.default_rng(seed)
    row_count = store_count * rows_per_store
    stores = rng.permutation(row_count) % store_count
    segments = rng.integers(3, size=row_count)
    colors = np.array(list("abcdefg"))[(stores + rng.integers(2 + stores % 3)) % 7]
    return pd.DataFrame(
        {
            "id": np.arange(row_count),
            "store": stores,
            "y": rng.normal(8 * segments) * (1 + stores),
            "x": rng.normal(10 * stores + 6 * (segments == 1)),
            "color": colors,
            "count": rng.integers(1, 4, row_count),
            "weight": rng.uniform(1, 2, row_count),
        }
    )


def assert_same_outputs(actual, expected):
    """Assert that two pandas results of `transform` are equal, apart from rounding."""
    assert list(actual.columns) == list(expected.columns)
    if "nearest" in expected:
        actual_lists, expected_lists = (
            [list(entries) if np.ndim(entries) else [] for entries in frame["nearest"]]
            for frame in (actual, expected)
        )
        assert list(map(len, actual_lists)) == list(map(len, expected_lists))
        pd.testing.assert_frame_equal(
            pd.DataFrame([entry for entries in actual_lists for entry in entries]),
            pd.DataFrame([entry for entries in expected_lists for entry in entries]),
            atol=1e-6,
        )
    names = [name for name in expected if name != "nearest"]
    pd.testing.assert_frame_equal(actual[names], expected[names], check_dtype=False, atol=1e-6)
