"""`sparkkm compile`, and the kernel cache of a package that runs from a zip."""

import os
import subprocess
import sys
import zipfile

import numpy as np
import pandas as pd
import pytest

from sparkkm.etl.submit import write_package_zip
from tests.helpers import ROOT, make_blobs
from tests.processes import SPARKKM, create_virtualenv

pytestmark = pytest.mark.cluster

# It runs jobs on Spark, and then fits and serves models in memory.
_JOBS_SCRIPT = """
import shlex, sys
import numpy as np, pandas as pd, sparkkm
from pyspark.sql import SparkSession
from sparkkm.etl.cli import main

assert ".zip" in sparkkm.__file__
builder = SparkSession.builder.master("local[2]").config("spark.ui.enabled", "false")
spark = builder.config("spark.driver.host", "127.0.0.1").getOrCreate()
for job in sys.argv[1:]:
    assert main(shlex.split(job)) == 0, job
spark.stop()

rows = np.random.default_rng(1).normal(size=(3000, 20))
for estimator in (sparkkm.KMeans, sparkkm.BisectingKMeans, sparkkm.KMedoids):
    for matrix in (rows, rows.astype("float32"), np.asfortranarray(rows), rows[::2, :3]):
        estimator(k=3).fit(pd.DataFrame({"features": list(matrix[:500])})).predict(matrix)
"""


def copy_package_zip(path, edit_source=None):
    """Write the package to the zip `path` without kernels or bytecode, after `edit_source`."""
    original_path = path.with_name("original.zip")
    write_package_zip(original_path)
    with zipfile.ZipFile(original_path) as original, zipfile.ZipFile(path, "w") as copy:
        for name in original.namelist():
            if not name.endswith((".nbc", ".pyc")):
                text = original.read(name).decode()
                copy.writestr(name, edit_source(name, text) if edit_source else text)


def test_jobs_from_prepared_zip_compile_nothing(tmp_path):
    subprocess.run([*SPARKKM, "compile"], check=True)
    write_package_zip(tmp_path / "sparkkm.zip")
    rows = pd.DataFrame(np.exp(make_blobs(150_000, 9, 5, spread=1)), columns=list("abcde"))
    rows.assign(kind=np.resize(["x", "y"], len(rows))).to_parquet(tmp_path / "large.parquet")
    examples = ROOT / "examples"
    jobs = [
        "fit large.parquet scaled --k 2..5 --features * --scaling auto",
        "predict scaled large.parquet scored --nearest-col nearest",
        "fit large.parquet tree --k 6 --features a,b,c --scaling standard --algorithm bisecting",
        "fit large.parquet balanced --k 4 --features a,b --scaling range --balanced",
        f"fit {examples}/words.parquet words --k 40 --features embedding --distance cosine",
        f"fit {examples}/penguins.csv birds --k 3 --features * --distance gower "
        "--algorithm kmedoids",
        f"fit {examples}/towns.csv depots --k 3 --features lat,lon --distance haversine "
        "--algorithm kmedoids --weight population --id town_id --capacity 12000000",
    ]
    python = create_virtualenv(tmp_path / "python")
    environment = os.environ | {
        "PYTHONPATH": str(tmp_path / "sparkkm.zip"),
        "PYSPARK_PYTHON": str(python),
        "SPARK_LOCAL_IP": "127.0.0.1",
        "NUMBA_CACHE_DIR": str(tmp_path / "cache"),
        "XDG_CACHE_HOME": str(tmp_path / "cache"),
    }
    command = [python, "-c", _JOBS_SCRIPT, *jobs]
    completed = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True)
    assert completed.returncode == 0, completed.stderr.decode()[-3000:]
    assert sorted(file.name for file in tmp_path.glob("cache/**/*.nbc")) == []


def test_compile_from_zip_is_refused_with_remedy(tmp_path):
    copy_package_zip(tmp_path / "sparkkm.zip")
    completed = subprocess.run(
        [sys.executable, "-m", "sparkkm", "compile"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(tmp_path / "sparkkm.zip")},
        capture_output=True,
        text=True,
    )
    assert completed.returncode == 1
    assert "in an installed copy" in completed.stderr


def test_kernel_cache_for_zips_depends_on_content_and_not_on_path(tmp_path):
    """`add_with_error` is compiled into a kernel of another file, which itself does not change."""
    python = create_virtualenv(tmp_path / "python")
    script = (
        "import numpy as np; from sparkkm.core.kernels.pairwise import ReferencePoints; "
        "print(ReferencePoints(np.array([[3.0, 4.0]])).squared_norms.sum())"
    )

    def break_addition(name, text):
        is_target = name.endswith("/sums.py")
        return text.replace("first + second", "first + second + np.nan") if is_target else text

    def run_from_zip(name, edit_source=None):
        copy_package_zip(tmp_path / name, edit_source)
        environment = {"PYTHONPATH": str(tmp_path / name), "HOME": str(tmp_path)}
        return float(subprocess.check_output([python, "-c", script], cwd=tmp_path, env=environment))

    assert run_from_zip("first.zip") == run_from_zip("second.zip") == 25
    [directory] = (tmp_path / ".cache/numba").iterdir()
    assert list(directory.glob("*.nbc"))
    assert run_from_zip("upgraded.zip", break_addition) != 25
