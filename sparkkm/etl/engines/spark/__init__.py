"""The engine that runs a job on Spark."""

import sys
from pathlib import Path

# spark-submit puts SPARK_HOME/python/lib/pyspark.zip first on the path, and each import from that
# compiles the source anew. If pip installed SPARK_HOME, the same code is there with its bytecode.
if "pyspark" not in sys.modules:
    _zip_paths = {Path(entry, "pyspark/python/lib/pyspark.zip") for entry in sys.path}
    sys.path[:] = [entry for entry in sys.path if Path(entry) not in _zip_paths]
