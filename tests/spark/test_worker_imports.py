"""What an executor's Python worker has to import."""

import subprocess
import sys


def test_worker_modules_on_import_do_not_load_mllib():
    code = (
        "import sys, sparkkm.spark.worker, sparkkm.spark.udf_worker;"
        "print([name for name in ('pyspark.ml', 'pyspark.mllib') if name in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
