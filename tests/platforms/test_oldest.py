"""The oldest declared release of every dependency, which dependencies/oldest.txt installs."""

import sys

import numpy as np
import pytest

from sparkkm.spark.pickling import dump_pickle
from tests.platforms.connect_servers import ROOT, run_in_client, run_pytest

pytestmark = pytest.mark.platforms

OLDEST_PYTHON = ROOT / ".platforms/oldest/bin/python"
WORKFLOW = "tests/platforms/workflow_cases.py"


def test_library_and_job_work_on_oldest_releases():
    # These use much of PyArrow and pandas, and few kernels, which this Numba has to compile.
    paths = [
        "tests/core/test_input_routes.py",
        "tests/core/test_quantization.py",
        "tests/etl/readers/test_parquet_types.py",
        "tests/etl/readers/test_times.py",
        "tests/etl/readers/test_workbooks.py",
        "tests/etl/writers/test_csv_assignments.py",
        "tests/report/test_page.py",
    ]
    # The INT96 test needs a writer that handles the year 1, which that of PyArrow 14 does not.
    run_pytest(OLDEST_PYTHON, WORKFLOW, *paths, "-k", "not spark and not int96")


def test_library_works_with_newest_driver_and_oldest_executors():
    run_pytest(sys.executable, f"--worker-python={OLDEST_PYTHON}", WORKFLOW, "-k", "saves")


def test_load_pickle_in_oldest_numpy_continues_random_generator(tmp_path):
    rng = np.random.default_rng(1)
    (tmp_path / "pickle").write_bytes(dump_pickle((rng, rng.random(3))))
    code = (
        "from sparkkm.spark.pickling import load_pickle;"
        f"rng, drawn = load_pickle(open({str(tmp_path / 'pickle')!r}, 'rb').read());"
        "print([*drawn.tolist(), rng.random()])"
    )
    process = run_in_client("-c", code, python=OLDEST_PYTHON)
    expected = np.random.default_rng(1).random(4).tolist()
    assert process.stdout.strip() == str(expected), process.stderr
