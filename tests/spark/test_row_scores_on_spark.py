"""Per-row scores and the details of `choose_k` are the same on Spark as in memory."""

import numpy as np
import pandas as pd
import pytest

from sparkkm import KMedoids, choose_k
from tests.helpers import get_column, make_blobs, make_spark_frame

pytestmark = pytest.mark.portable


def test_choose_k_and_row_scores_on_spark_equal_those_in_memory(spark, passes_on_executors):
    x, y = make_blobs(120, 3).T
    columns = {"id": np.arange(120), "x": np.append(x[1:], np.nan), "y": y}
    rows = pd.DataFrame(columns)
    dataset = make_spark_frame(spark, 2, **columns)
    outputs = {"membershipCol": "membership", "anomalyScoreCol": "anomaly"}
    estimator = KMedoids(featuresCols=["x", "y"], handleInvalid="keep", effort=0, **outputs)
    choice = choose_k(estimator, dataset, [2, 3])
    expected_choice = choose_k(estimator, rows, [2, 3])
    assert choice.table == [pytest.approx(row) for row in expected_choice.table]
    scored = choice.models[2].transform(dataset).orderBy("id")
    expected = expected_choice.models[2].transform(rows)
    for name in outputs.values():
        values = get_column(scored, name)
        assert values[-1] is None
        assert values[:-1] == pytest.approx(get_column(expected, name)[:-1])
