"""Passes read a float matrix without copying it, so they must neither change nor keep it."""

import numpy as np
import pytest

from sparkkm import BisectingKMeans, KMeans, KMedoids
from tests.helpers import get_centers, make_blobs


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("estimator", "invalid_value"),
    [
        (KMeans(), None),
        (KMeans(distanceMeasure="cosine"), None),
        (KMeans(scaling="standard"), None),
        (KMeans(scaling="auto"), None),
        (KMeans(handleInvalid="skip"), np.inf),
        (KMeans(handleInvalid="impute"), np.nan),
        (KMeans(handleInvalid="impute", missingValues=["-1"]), -1),
        (BisectingKMeans(), None),
        (KMedoids(effort=0), None),
    ],
)
def test_fit_and_transform_leave_matrix_unchanged(small_sample, estimator, invalid_value, dtype):
    rows = make_blobs(1000, 3, 12).astype(dtype)
    if invalid_value is not None:
        rows[::50, 1] = invalid_value
    expected = rows.copy()
    model = estimator.fit(rows)
    model.transform(rows)
    model.describe(rows)
    np.testing.assert_array_equal(rows, expected)

    centers = get_centers(model).copy()
    rows[:] = 0
    np.testing.assert_array_equal(get_centers(model), centers)
