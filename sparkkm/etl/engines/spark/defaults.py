"""The Spark properties that shorten a job's start. This module does not import pyspark."""

from collections.abc import Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path

from sparkkm.etl.config import JobConfig

_MAX_INSPECTED_FILES = 100
# Compressed, even this size can be a few hundred thousand rows.
_SMALL_INPUT_BYTES = 2**19
_SPLIT_EXTENSIONS = (".parquet", ".csv", ".tsv")
_JAVA_OPTIONS_KEYS = ("spark.driver.extraJavaOptions", "spark.executor.extraJavaOptions")
# Only the C1 JIT compiler, with enough memory for Spark's code and classes. Where the JVM does
# little work, the optimizing compiler takes more processor time than it saves.
_QUICK_START_JAVA_OPTIONS = (
    "-XX:TieredStopAtLevel=1 -XX:ReservedCodeCacheSize=240m -XX:MetaspaceSize=256m"
)
# On a small input, compiling fast code takes longer than running slow code.
_SMALL_INPUT_PROPERTIES = {
    "spark.sql.codegen.wholeStage": "false",
    "spark.sql.codegen.factoryMode": "NO_CODEGEN",
    "spark.sql.constraintPropagation.enabled": "false",
    "spark.sql.adaptive.enabled": "false",
    "spark.sql.shuffle.partitions": "1",
}
_LOCAL_MODE_PROPERTIES = {
    "spark.driver.host": "127.0.0.1",
    "spark.driver.bindAddress": "127.0.0.1",
    "spark.ui.enabled": "false",
}


def select_startup_properties(
    job: JobConfig, master: str, configured: Mapping[str, str]
) -> dict[str, str]:
    """Return the defaults for a JVM that runs `job` on `master`, except those in `configured`."""
    is_local_mode = master.partition("[")[0] == "local"
    sizes_by_name = _list_input_files(Path(job.input)) if job.input else {}
    is_small = is_local_mode and 0 < sum(sizes_by_name.values()) < _SMALL_INPUT_BYTES
    properties = dict(_LOCAL_MODE_PROPERTIES) if is_local_mode else {}
    if is_small and len(sizes_by_name) < _MAX_INSPECTED_FILES:
        properties |= _SMALL_INPUT_PROPERTIES
    is_read_in_python = sizes_by_name and all(
        name.endswith(_SPLIT_EXTENSIONS) for name in sizes_by_name
    )
    if is_small or (is_read_in_python and not job.output_table):
        properties |= dict.fromkeys(_JAVA_OPTIONS_KEYS, _QUICK_START_JAVA_OPTIONS)
    return {key: value for key, value in properties.items() if key not in configured}


def _list_input_files(path: Path) -> dict[str, int]:
    """Return the sizes by name of some data files, if `path` is a local file or has only files."""
    with suppress(OSError, ValueError):
        entries = path.iterdir() if path.is_dir() else [path]
        visible = (entry for entry in entries if not entry.name.startswith(("_", ".")))
        files = list(islice(visible, _MAX_INSPECTED_FILES))
        if all(file.is_file() for file in files):
            return {file.name: file.stat().st_size for file in files}
    return {}
