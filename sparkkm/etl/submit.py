"""`sparkkm submit`: running a job through spark-submit, with this copy of sparkkm shipped along."""

import marshal
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Mapping
from importlib.machinery import SourceFileLoader
from importlib.util import MAGIC_NUMBER
from pathlib import Path

from sparkkm.errors import InputError
from sparkkm.etl.config import JobConfig
from sparkkm.etl.driver_status import DriverStatus
from sparkkm.etl.engines.spark.defaults import select_startup_properties
from sparkkm.etl.hidden_arguments import (
    HIDDEN_ARGUMENTS_PROPERTY,
    HIDDEN_ARGUMENTS_VARIABLE,
    hide_arguments,
)
from sparkkm.etl.launch import (
    check_java,
    find_spark_home,
    get_job_properties,
    get_last_option_value,
    read_site_properties,
    write_properties_file,
)

_MASTER_KEY = "spark.master"
_DEPLOY_MODE_KEY = "spark.submit.deployMode"
_PYTHON_KEY = "spark.pyspark.python"
_DRIVER_PYTHON_KEY = "spark.pyspark.driver.python"
_KUBERNETES_WAIT_KEY = "spark.kubernetes.submission.waitAppCompletion"
_PACKAGE_DIRECTORY = Path(__file__).parents[1]
# The header of a .pyc file that is not compared with its source (PEP 552).
_UNCHECKED_PYC_FLAGS = (1).to_bytes(4, "little")
_PYC_HASH_BYTES = 8


def write_package_zip(path: Path) -> None:
    """Write the sparkkm package to `path` as a zip for `--py-files`, with any prepared kernels.

    It has bytecode too, since Python caches none for a zip. Another Python version ignores that.
    """
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for file in sorted(_PACKAGE_DIRECTORY.rglob("*")):
            name = file.relative_to(_PACKAGE_DIRECTORY.parent).as_posix()
            is_prepared_kernel = file.match("kernels/_prepared/sparkkm-*/*.nbc")
            if is_prepared_kernel or file.suffix in (".py", ".html", ".js"):
                archive.write(file, name)
            if file.suffix == ".py":
                archive.writestr(f"{name}c", _read_bytecode(file))


def _read_bytecode(source_file: Path) -> bytes:
    """Return the content of an unchecked .pyc file for `source_file`, from its cache if valid."""
    code = SourceFileLoader(source_file.stem, str(source_file)).get_code(source_file.stem)
    assert code is not None
    return MAGIC_NUMBER + _UNCHECKED_PYC_FLAGS + bytes(_PYC_HASH_BYTES) + marshal.dumps(code)


def split_arguments(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Return the spark-submit options before `--` in `arguments`, and the job's arguments after."""
    separator_index = arguments.index("--") if "--" in arguments else len(arguments)
    job_arguments = arguments[separator_index + 1 :]
    if job_arguments[:1] not in (["fit"], ["predict"], ["runs"], ["rollback"]):
        raise InputError(
            "Usage: sparkkm submit [spark-submit options] -- fit|predict|runs|rollback ..."
        )
    return arguments[:separator_index], job_arguments


def submit_job(spark_options: list[str], job_arguments: list[str], job: JobConfig | None) -> int:
    """Run spark-submit with no secret on its command line, and return the job's exit code.

    `job` is the configuration that `job_arguments` give, or None if the job file exists only where
    the driver will run.
    """
    check_java()
    # The JVM needs the jars and the memory at startup, before the driver reads the job file.
    properties = get_job_properties(job) if job else {}
    spark_options, conf_properties = _extract_conf_properties(spark_options)
    properties |= conf_properties
    configured = _merge_configured_properties(spark_options, properties)
    is_cluster_mode = configured.get(_DEPLOY_MODE_KEY) == "cluster"
    if job and not is_cluster_mode:  # otherwise INPUT is elsewhere
        properties |= select_startup_properties(job, configured.get(_MASTER_KEY, ""), configured)
    environment = {
        **select_python_interpreters(spark_options, properties),
        **os.environ,
        "SPARK_HOME": find_spark_home(),
    }
    if not is_cluster_mode and _lacks_driver_python(configured):
        properties[_DRIVER_PYTHON_KEY] = environment["PYSPARK_DRIVER_PYTHON"]
    visible_arguments, hidden_arguments = hide_arguments(job_arguments)
    if hidden_arguments and is_cluster_mode:
        properties[HIDDEN_ARGUMENTS_PROPERTY] = hidden_arguments
    elif hidden_arguments:
        environment[HIDDEN_ARGUMENTS_VARIABLE] = hidden_arguments
    status = DriverStatus() if is_cluster_mode else None
    with tempfile.TemporaryDirectory() as directory:
        command = _prepare_submit_command(directory, spark_options, properties)
        exit_code = _run_forwarding_signals([*command, *visible_arguments], environment, status)
    has_waited = configured.get(_KUBERNETES_WAIT_KEY, "true").lower() != "false"
    return status.select_exit_code(exit_code, has_waited) if status else exit_code


def find_local_job_file(spark_options: list[str], driver_path: str) -> str | None:
    """Return the local path of the job file that the driver will open as `driver_path`, or None.

    It may be a file that `--files` ships, under its base name or as `PATH#ALIAS`.
    """
    shipped_files = (get_last_option_value(spark_options, "--files") or "").split(",")
    candidates = [
        path
        for path, _, alias in (entry.partition("#") for entry in shipped_files)
        if (alias or Path(path).name) == driver_path
    ]
    return next((path for path in (*candidates, driver_path) if Path(path).is_file()), None)


def select_python_interpreters(
    spark_options: list[str], job_properties: Mapping[str, str]
) -> dict[str, str]:
    """Return environment variables that give this Python to Spark's processes on this machine."""
    configured = _merge_configured_properties(spark_options, job_properties)
    interpreters = {}
    if configured.get(_DEPLOY_MODE_KEY) != "cluster":
        interpreters["PYSPARK_DRIVER_PYTHON"] = sys.executable
    if configured.get(_MASTER_KEY, "local").startswith("local"):
        interpreters["PYSPARK_PYTHON"] = sys.executable
    return interpreters


def _lacks_driver_python(configured: Mapping[str, str]) -> bool:
    """Whether Spark would start the driver with an interpreter that only the containers have.

    spark.pyspark.python overrides PYSPARK_DRIVER_PYTHON, and may be a path in a shipped archive.
    """
    python = configured.get(_PYTHON_KEY)
    return bool(python and _DRIVER_PYTHON_KEY not in configured and not shutil.which(python))


def _merge_configured_properties(
    spark_options: list[str], job_properties: Mapping[str, str]
) -> dict[str, str]:
    """Return the properties of the site, the job and `spark_options`, in increasing precedence."""
    properties = read_site_properties(get_last_option_value(spark_options, "--properties-file"))
    properties |= job_properties
    properties |= _extract_conf_properties(spark_options)[1]
    for option, key in (("--master", _MASTER_KEY), ("--deploy-mode", _DEPLOY_MODE_KEY)):
        if value := get_last_option_value(spark_options, option):
            properties[key] = value
    return properties


def _extract_conf_properties(spark_options: list[str]) -> tuple[list[str], dict[str, str]]:
    """Return `spark_options` without `--conf KEY=VALUE`, which may be secret, and those pairs."""
    other_options: list[str] = []
    properties: dict[str, str] = {}
    remaining = iter(spark_options)
    for option in remaining:
        if option in ("--conf", "-c") or option.startswith("--conf="):
            pair = option.partition("=")[2] or next(remaining, "")
            key, separator, value = pair.partition("=")
            if not separator:
                raise InputError("--conf needs the form KEY=VALUE.")
            properties[key] = value
        else:
            other_options.append(option)
    return other_options, properties


def _prepare_submit_command(
    directory: str, spark_options: list[str], properties: Mapping[str, str]
) -> list[str]:
    """Write the package zip, the driver script and the properties file to `directory`.

    Return the spark-submit command that uses them, without the job's arguments.
    """
    package_zip = Path(directory, "sparkkm.zip")
    write_package_zip(package_zip)
    script = shutil.copy(_PACKAGE_DIRECTORY / "__main__.py", Path(directory, "sparkkm_job.py"))
    # spark-submit keeps only the last value of an option, so the user's values are merged in.
    user_file = get_last_option_value(spark_options, "--properties-file")
    user_py_files = get_last_option_value(spark_options, "--py-files")
    return [
        str(Path(find_spark_home(), "bin", "spark-submit")),
        *spark_options,
        *("--properties-file", write_properties_file(directory, properties, user_file)),
        *("--py-files", ",".join(filter(None, [str(package_zip), user_py_files]))),
        str(script),
    ]


def _run_forwarding_signals(
    command: list[str], environment: Mapping[str, str], status: DriverStatus | None
) -> int:
    """Run `command`, send it SIGTERM on SIGTERM or SIGINT, and return its exit code.

    This waits for the process even after a signal, since it may be finishing its commit. If it
    then fails, KeyboardInterrupt is raised. `status`, if given, parses each line of its stderr.
    """
    was_signaled = False

    def forward_signal(*_: object) -> None:
        nonlocal was_signaled
        was_signaled = True
        process.terminate()

    stderr = subprocess.PIPE if status else None
    with subprocess.Popen(
        command, env=environment, stderr=stderr, text=True, errors="replace"
    ) as process:
        for signal_number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(signal_number, forward_signal)
        if status and process.stderr:
            for line in process.stderr:
                print(line, end="", file=sys.stderr, flush=True)
                status.parse_line(line)
        if process.wait() and was_signaled:
            raise KeyboardInterrupt
        return process.returncode


if __name__ == "__main__":
    write_package_zip(Path(sys.argv[1]))
