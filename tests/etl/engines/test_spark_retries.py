"""Tasks that crash or raise after doing part of their work, in a session that retries them."""

import json
import os
import subprocess
import sys

import pytest

from tests.etl.engines import retry_cases

pytestmark = pytest.mark.long
ROW_COUNT = retry_cases.SPLIT_COUNT * retry_cases.SPLIT_ROWS


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """The cases run in a new process, since the shared session never retries a task."""
    directory = tmp_path_factory.mktemp("retries")
    completed = subprocess.run(
        [sys.executable, retry_cases.__file__, directory],
        env=os.environ | {"PYSPARK_PYTHON": sys.executable},
        text=True,
        capture_output=True,
    )
    assert completed.returncode == 0, completed.stderr[-5000:]
    return json.loads((directory / "outcomes.json").read_text())


@pytest.mark.parametrize("case", ["write_parquet", "write_parquet_with_spark", "write_lines"])
def test_write_with_retried_tasks_stores_and_counts_each_row_once(outcomes, case):
    assert outcomes[case] == {"failure_count": 2, "count": ROW_COUNT, "ids": list(range(ROW_COUNT))}


def test_fit_with_retried_tasks_counts_each_row_once(outcomes):
    expected = {"failure_count": 2, "count": ROW_COUNT, "center": (ROW_COUNT - 1) / 2}
    assert outcomes["fit_model"] == expected
