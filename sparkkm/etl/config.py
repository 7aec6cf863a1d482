"""A job's configuration: a TOML file, overridden by flags, and validated before Spark starts."""

import os
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from datetime import datetime, timezone
from typing import Any

from sparkkm.core.config import create_fit_config
from sparkkm.errors import InputError
from sparkkm.etl.job_file import read_job_file, substitute_variables
from sparkkm.etl.option_parsers import KEY_VALUE_PARSERS, parse_option_value
from sparkkm.etl.options import (
    COMMAND_OPTIONS,
    DEFAULT_OUTLIER_COLUMN,
    HISTORY_COMMANDS,
    OPTION_TO_PARAM,
    PARAM_TO_OPTION,
    POSITIONAL_ARGUMENTS,
    format_flag,
)
from sparkkm.etl.redaction import Redactor, select_private_variables
from sparkkm.params import (
    DEFAULT_DISTANCE_COLUMN,
    MEAN_BASED_DISTANCES,
    PARAM_DEFINITIONS,
    format_suggestion,
)

# An INPUT with this prefix is a catalog table.
TABLE_PREFIX = "table:"
# The options of Spark's CSV reader that mean the same as one of sparkkm's.
_CSV_OPTION_ALIASES = {
    "sep": "delimiter",
    "delimiter": "delimiter",
    "encoding": "encoding",
    "charset": "encoding",
    "header": "header",
}
# Each pair is an option and another one that it requires, in a command that has both.
_OPTION_DEPENDENCIES = (
    ("max_drift", "previous"),
    ("max_moved_share", "previous"),
    ("max_moved_share", "id"),
    ("max_duplicate_share", "id"),
    ("max_row_change", "previous"),
    ("max_population_shift", "previous"),
    ("report_rows", "id"),
    ("update", "previous"),
    ("update", "run_id"),
    ("decay", "update"),
    ("output_partition", "output_table"),
)
# The options of `fit` that cannot be combined with `--group-by`, and what to do instead.
_UNGROUPED_OPTIONS = {
    "update": "Give all the rows: --previous alone makes a refit",
    "name": "An id means another cluster in each group, so omit it",
    "describe": "The report profiles no single group. For one, use --where instead of --group-by",
    "label": "The report lists no rows, and --id identifies each medoid in clusters.csv",
    "report_rows": "The report lists no rows. For one group, use --where instead of --group-by",
    "distance_table": "Run a job for each group, with --where",
}


def _generate_run_id() -> str:
    """Return the current time in UTC with a random suffix."""
    return f"{datetime.now(timezone.utc):%Y%m%dT%H%M%SZ}-{os.urandom(3).hex()}"


# The generated repr would show passwords.
@dataclass(frozen=True, kw_only=True, repr=False)
class JobConfig:
    """The options of one command.

    A field has the name of its option, which options.py describes. None means that it is not set.
    A field that `command` has no option for keeps its default.
    """

    command: str = "fit"

    # The positional arguments.
    input: str = ""
    output: str = ""
    model: str = ""

    # Reading the input.
    format: str | None = None
    source_option: Mapping[str, str] | None = None
    where: str | None = None
    delimiter: str | None = None
    encoding: str | None = None
    header: bool | None = None
    skip_rows: int | None = None
    decimal: str | None = None
    date_format: str | None = None
    totals: str = "stop"
    missing: Sequence[str] | None = None
    invalid: str | None = None

    # The roles of the input columns.
    features: Sequence[str] | None = None
    categories: Sequence[str] | None = None
    category_order: Mapping[str, Sequence[str]] | None = None
    id: str | None = None
    weight: str | None = None
    demand_col: str | None = None
    capacity_col: str | None = None
    candidates: str | None = None

    # The model.
    k: Sequence[int] | None = None
    algorithm: str = "kmeans"
    group_by: Sequence[str] | None = None
    distance: str | None = None
    distance_table: str | None = None
    choose_by: str = "silhouette"
    prices_only: bool = False
    # By option name: the options that set a Param and that only the estimator or the model reads.
    estimator_options: Mapping[str, Any] = field(default_factory=dict)

    # Scheduled runs.
    run_id: str | None = None
    # Identifies a run that has no `run_id`, in its log and its summary.
    generated_run_id: str = field(default_factory=_generate_run_id, compare=False)
    previous: str | None = None
    history: int = 0
    update: bool = False
    decay: float | None = None
    allow_shrink: bool = False

    # Quality gates.
    min_rows: int | None = None
    max_invalid_share: float | None = None
    max_duplicate_share: float | None = None
    max_row_change: float | None = None
    min_cluster_size: float | None = None
    max_drift: float | None = None
    max_moved_share: float | None = None
    max_population_shift: float | None = None
    max_failing_groups: float | None = None

    # The output and the report.
    overwrite: bool = False
    assignments_format: str = "parquet"
    output_table: str | None = None
    output_partition: Mapping[str, str] | None = None
    output_columns: Sequence[str] | None = None
    name: Mapping[int, str] | None = None
    describe: Sequence[str] | None = None
    label: str | None = None
    report_rows: bool = False

    # The query of `export`.
    sql: str = ""
    table: str = ""

    # The engine and logging.
    engine: str = "auto"
    master: str | None = None
    remote: str | None = None
    spark: Mapping[str, str] | None = None
    log_format: str = "text"
    verbose: bool = False
    # By name: the job file's variables whose values must not be printed or stored.
    private_variables: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def from_options(cls, command: str, values: Mapping[str, Any]) -> "JobConfig":
        """Create the configuration of `command` from parsed option `values`, keyed by name."""
        field_names = {job_field.name for job_field in fields(cls)}
        return cls(
            command=command,
            estimator_options={name: values[name] for name in values if name not in field_names},
            **{name: values[name] for name in values if name in field_names},
        )

    def to_options(self) -> dict[str, Any]:
        """Return the options of `command` that have a value, by name, in their declared order."""
        values = {**vars(self), **self.estimator_options}
        names = COMMAND_OPTIONS[self.command]
        return {name: values[name] for name in names if values.get(name) is not None}

    @property
    def estimator_params(self) -> dict[str, Any]:
        """The values of the estimator or model Params that the job sets, by Param name."""
        options = self.to_options()
        return {OPTION_TO_PARAM[name]: options[name] for name in options if name in OPTION_TO_PARAM}

    @property
    def effective_run_id(self) -> str:
        """The id in the log and in summary.json: `run_id` if it is set, else the generated one."""
        return self.run_id or self.generated_run_id

    @property
    def redactor(self) -> Redactor:
        """The Redactor that hides this job's secrets."""
        return Redactor(self.to_options(), self.private_variables)


def load_job_config(
    command: str, flags: Mapping[str, Any], path: str | None, variables: Mapping[str, str]
) -> JobConfig:
    """Return the validated configuration of `command`, or raise InputError.

    `flags` has the unparsed command-line values by option name. They override the TOML job file at
    `path`, if any. `variables` and then the environment give the values of `${NAME}` in that file.
    """
    variables = {**os.environ, **variables}
    values: dict[str, Any] = {}
    used_variables: dict[str, set[str]] = {}
    if path:
        values, used_variables = _load_file_options(command, path, flags, variables)
    for name, raw_value in flags.items():
        value = parse_option_value(COMMAND_OPTIONS[command][name], raw_value, format_flag(name))
        values[name] = values.get(name, {}) | value if isinstance(value, dict) else value
    private_variables = select_private_variables(variables, used_variables, values.get("run_id"))
    try:
        values |= _derive_csv_options(command, values, flags)
        if command == "fit":
            values |= _derive_output_columns(values)
        job = JobConfig.from_options(command, values)
        _validate_job(job)
    except InputError as error:
        message = Redactor(values, private_variables).redact_secrets(str(error))
        raise type(error)(message) from None
    return replace(job, private_variables=private_variables)


def load_log_options(
    command: str, flags: Mapping[str, Any], path: str | None, variables: Mapping[str, str]
) -> JobConfig:
    """Return a configuration with only the options that logging needs, as far as they are valid.

    It serves to log why `load_job_config` rejected the same arguments.
    """
    values: dict[str, Any] = {}
    for name in ("log_format", "run_id"):
        with suppress(InputError):
            value = flags.get(name)
            if value is None and path:
                entries = {key.replace("-", "_"): item for key, item in read_job_file(path).items()}
                value, _ = substitute_variables(
                    entries.get(name), {**os.environ, **variables}, name
                )
            if value is not None and name in COMMAND_OPTIONS[command]:
                values[name] = parse_option_value(COMMAND_OPTIONS[command][name], value, name)
    return JobConfig.from_options(command, values)


def check_option_name(command: str, key: str, origin: str) -> None:
    """Raise InputError, which starts with `origin`, unless `command` has the option `key`."""
    options = COMMAND_OPTIONS[command]
    name = key.replace("-", "_")
    if name not in options:
        is_param_name = PARAM_TO_OPTION.get(key) in options
        hint = format_suggestion(PARAM_TO_OPTION[key] if is_param_name else name, options)
        raise InputError(f"{origin}: `sparkkm {command}` has no option '{key}'.{hint}")


def _load_file_options(
    command: str, path: str, flag_names: Collection[str], variables: Mapping[str, str]
) -> tuple[dict[str, Any], dict[str, set[str]]]:
    """Parse the options in the job file at `path`, except those that `flag_names` replace.

    Return the value of each option, and the names of the variables that each one uses.
    """
    options = COMMAND_OPTIONS[command]
    values: dict[str, Any] = {}
    used_variables: dict[str, set[str]] = {}
    for key, raw_value in read_job_file(path).items():
        name = key.replace("-", "_")
        if command in HISTORY_COMMANDS and _is_only_for_job(command, name):
            continue
        check_option_name(command, key, path)
        if name not in flag_names or options[name].parser in KEY_VALUE_PARSERS:
            label = f"{path}: {key}"
            value, used_variables[name] = substitute_variables(raw_value, variables, label)
            values[name] = parse_option_value(options[name], value, label)
    return values, used_variables


def _is_only_for_job(command: str, name: str) -> bool:
    """Whether the history `command` skips the key `name`, so that it can use a job's own file."""
    is_job_option = name in COMMAND_OPTIONS["fit"] or name in COMMAND_OPTIONS["predict"]
    return is_job_option and name not in COMMAND_OPTIONS[command].keys() - {
        "run_id",
        "output_table",
    }


def _derive_csv_options(
    command: str, values: Mapping[str, Any], flag_names: Collection[str]
) -> dict[str, Any]:
    """Return the CSV options that `--source-option` sets under Spark's names, and no flag sets."""
    if values.get("format") not in (None, "csv"):
        return {}
    derived: dict[str, Any] = {}
    for key, value in values.get("source_option", {}).items():
        name = _CSV_OPTION_ALIASES.get(key.lower())
        if name and name not in flag_names:
            option = COMMAND_OPTIONS[command][name]
            derived[name] = parse_option_value(option, value, f"--source-option {key}")
    return derived


def _derive_output_columns(values: Mapping[str, Any]) -> dict[str, str]:
    """Return the names of a fit's distance column and, if it can have outliers, outlier column."""
    columns = {"distance_col": values.get("distance_col") or DEFAULT_DISTANCE_COLUMN}
    if values.get("max_distance") or values.get("trim"):
        columns["outlier_col"] = values.get("outlier_col") or DEFAULT_OUTLIER_COLUMN
    return columns


def _validate_job(job: JobConfig) -> None:
    """Raise InputError if `job` lacks a required option, or has an invalid combination."""
    values = job.to_options()
    for name in POSITIONAL_ARGUMENTS[job.command]:
        if not values.get(name):
            alternative = "" if name == "run_id" else f", or as '{name}' in --config"
            raise InputError(f"{name.upper()} is missing. Give it as an argument{alternative}.")
    for name, required_name in _OPTION_DEPENDENCIES:
        is_set = values.get(name, False) is not False  # 0 is a value
        has_option = required_name in COMMAND_OPTIONS[job.command]
        if is_set and has_option and not values.get(required_name):
            raise InputError(f"{format_flag(name)} needs {format_flag(required_name)}.")
    if job.command == "export":
        _validate_export_options(job)
    else:
        _validate_output_options(job)
    if job.command == "fit":
        _validate_fit_options(job)
        _validate_group_options(job)


def _validate_export_options(job: JobConfig) -> None:
    for name, value in (("sql", job.sql), ("table", job.table)):
        if not value:
            description = COMMAND_OPTIONS["export"][name].description
            raise InputError(f"{format_flag(name)} is missing: {description}.")


def _validate_output_options(job: JobConfig) -> None:
    """Raise InputError if OUTPUT names a table, or `--output-partition` has an empty part."""
    if job.output.startswith(TABLE_PREFIX):
        raise InputError(
            "OUTPUT must be a directory. To write the assignments to a table as well, give a "
            f"directory and add --output-table {job.output.removeprefix(TABLE_PREFIX)}."
        )
    for key, value in (job.output_partition or {}).items():
        if not key or not value:
            raise InputError(f"--output-partition needs a key and a value, not '{key}={value}'.")


def _validate_group_options(job: JobConfig) -> None:
    """Raise InputError if `--group-by` is invalid, or conflicts with another option of `fit`."""
    if job.group_by is None:
        if job.max_failing_groups is not None:
            raise InputError("--max-failing-groups needs --group-by.")
        return
    names = [name.lower() for name in job.group_by]
    if not names or len(set(names)) < len(names):
        raise InputError("--group-by must name at least one column, and none twice.")
    for name, remedy in _UNGROUPED_OPTIONS.items():
        if getattr(job, name):
            raise InputError(f"{format_flag(name)} is not supported with --group-by. {remedy}.")
    for name in job.features or ():
        if name.lower() in names:
            raise InputError(
                f"--features names '{name}', which is constant within each group of --group-by. "
                "Remove it from one of them."
            )


def _validate_fit_options(job: JobConfig) -> None:
    """Raise InputError if the Params are invalid for the algorithm, for k or for `--update`."""
    if not job.k and not job.update:
        raise InputError(
            "--k is missing. Give the number of clusters, or a range such as 2..12 to choose from."
        )
    params = job.estimator_params
    for param in params:
        if param not in PARAM_DEFINITIONS[job.algorithm]:
            flag = format_flag(PARAM_TO_OPTION[param])
            raise InputError(f"{flag} does not apply to --algorithm {job.algorithm}.")
    k_values = job.k or [1]
    for k in (min(k_values), max(k_values)):
        config = create_fit_config(job.algorithm, params | {"k": k})
    has_means = (
        job.algorithm == "kmeans" and config.features.distance_measure in MEAN_BASED_DISTANCES
    )
    if job.update and (not has_means or config.has_constraints or config.trim):
        raise InputError(
            f"--update needs k-means with one of the distances {', '.join(MEAN_BASED_DISTANCES)}, "
            "no constraints and no --trim. Omit --update, and give all the rows: --previous alone "
            "makes a refit."
        )
