"""`sparkkm.run_job`: the `fit` and `predict` commands as a function."""

import json
import os
from collections.abc import Mapping
from datetime import date
from typing import TYPE_CHECKING, Any

from sparkkm.errors import InputError
from sparkkm.etl.config import JobConfig, check_option_name, load_job_config
from sparkkm.etl.job_log import open_job_log, redact_error
from sparkkm.etl.runner import run_configured_job

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

_COMMANDS = ("fit", "predict")


def run_job(
    command: str,
    config: str | os.PathLike[str] | None = None,
    variables: Mapping[str, Any] | None = None,
    spark: "SparkSession | Mapping[str, Any] | None" = None,
    **options: Any,
) -> dict[str, Any]:
    """Run `sparkkm fit` or `sparkkm predict`, and return the content of its summary.json.

    Any thread may call this, and several at once. It changes no setting of the process or of the
    Spark session, and logs to the logger "sparkkm".

    Args:
        command: "fit" or "predict".
        config: The path of a TOML job file.
        variables: The values of `${NAME}` in that file, which override the environment's.
        spark: The session to run in, by default the running one. Or else, as in a job file, a
            mapping of Spark properties. Without a session, a job that needs Spark starts it in a
            child process, and stops it.
        **options: The keys of a job file, such as `input`, `output` and `k`. They override the
            file. None leaves an option unset.

    Raises:
        InputError: If an option or the input is invalid.
        GateError: If the result fails a quality gate. Nothing is published.
    """
    if isinstance(spark, Mapping):
        options["spark"] = spark
    session = None if isinstance(spark, Mapping) else spark
    job = JobConfig()
    try:
        job = _load_job(command, config, variables or {}, options)
        with open_job_log(job):
            result = run_configured_job(job, session)
        return dict(json.loads(json.dumps(result.summary)))  # JSON has only strings as keys
    except (Exception, KeyboardInterrupt) as error:
        redacted_error = redact_error(error, job.redactor)
    raise redacted_error  # outside the handler, so that the original is not its context


def _load_job(
    command: str,
    config: str | os.PathLike[str] | None,
    variables: Mapping[str, Any],
    options: Mapping[str, Any],
) -> JobConfig:
    """Return the validated configuration that the arguments of `run_job` give."""
    if command not in _COMMANDS:
        raise InputError(f"command must be 'fit' or 'predict', not {command!r}.")
    if not isinstance(config, str | os.PathLike | None):
        raise InputError("config must be the path of a job file. Pass options as keywords.")
    for name in options:
        check_option_name(command, name, "run_job")
    values = {
        key.replace("-", "_"): _convert_value(value)
        for key, value in options.items()
        if value is not None
    }
    texts = {
        name: "" if value is None else str(_convert_value(value))
        for name, value in variables.items()
    }
    return load_job_config(command, values, os.fspath(config) if config else None, texts)


def _convert_value(value: Any) -> Any:
    """Return `value` in the types that a job file has. Paths and dates become strings."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, date):
        return value.isoformat()
    if isinstance(value, Mapping):
        return {str(key): _convert_value(item) for key, item in value.items()}
    return list(value) if isinstance(value, tuple | range) else value
