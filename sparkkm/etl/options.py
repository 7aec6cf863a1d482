"""The options of each command. The flag `--max-iter` is the key `max_iter` in a job file.

Each Param in `sparkkm.params` becomes an option automatically. The others are declared here.
"""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from sparkkm.etl.option_parsers import (
    parse_category_orders,
    parse_cluster_names,
    parse_condition_option,
    parse_date_format,
    parse_delimiter,
    parse_feature_weights,
    parse_k_values,
    parse_key_values,
    parse_repeated_values,
    parse_source_format,
)
from sparkkm.params import (
    DECAY_PARAM,
    METRIC_IS_LARGER_BETTER,
    PARAM_DEFINITIONS,
    SQL_DIALECTS,
    ParamDefinition,
    parse_boolean,
    parse_column_names,
    parse_integer,
    parse_number,
    parse_string,
)

DEFAULT_OUTLIER_COLUMN = "outlier"
POSITIONAL_ARGUMENTS = {
    "fit": ("input", "output"),
    "predict": ("model", "input", "output"),
    "export": ("model",),
    "runs": ("output",),
    "rollback": ("output", "run_id"),
}
# The commands that work on the runs of an existing OUTPUT.
HISTORY_COMMANDS = ("runs", "rollback")

_MODEL = ParamDefinition("model", parse_string, None, "a fit's OUTPUT, or its model/ directory")
_VERBOSE = ParamDefinition("verbose", parse_boolean, False, "show Spark's log and full tracebacks")
_PRICES_ONLY = ParamDefinition(
    "prices_only",
    parse_boolean,
    False,
    "apply a constrained model by its prices alone, as for new rows",
)
# The options that `fit` and `predict` share.
_JOB_OPTIONS = [
    ParamDefinition(
        "input",
        parse_string,
        None,
        "a file, directory or glob; table:NAME; or - for a source with no path",
    ),
    ParamDefinition("output", parse_string, None, "the directory to publish"),
    ParamDefinition(
        "output_table", parse_string, None, "a catalog table that also gets the assignments"
    ),
    ParamDefinition(
        "output_partition", parse_key_values, None, "the partition of that table to replace"
    ),
    ParamDefinition(
        "group_by",
        parse_column_names,
        None,
        "columns whose every key has a model of its own; predict takes them from the model",
    ),
    ParamDefinition("overwrite", parse_boolean, False, "replace an OUTPUT that sparkkm wrote"),
    ParamDefinition(
        "output_columns",
        parse_column_names,
        None,
        "the input columns to copy to the assignments, besides the id; by default all",
    ),
    ParamDefinition(
        "history",
        parse_integer,
        0,
        "the number of earlier outputs to keep in OUTPUT.history",
        min_value=0,
    ),
    ParamDefinition(
        "run_id",
        parse_string,
        None,
        "recorded in summary.json; by default the time and a random suffix",
    ),
    ParamDefinition(
        "assignments_format",
        parse_string,
        "parquet",
        "csv writes one file, for small jobs",
        ("parquet", "csv"),
    ),
    ParamDefinition(
        "format",
        parse_source_format,
        None,
        "csv, parquet, orc, json or any other Spark source; detected by default",
    ),
    ParamDefinition(
        "source_option",
        parse_key_values,
        None,
        "an option for Spark's reader; never logged or stored",
    ),
    ParamDefinition(
        "where",
        parse_condition_option,
        None,
        "a Spark SQL condition that selects the rows of INPUT",
    ),
    ParamDefinition(
        "delimiter",
        parse_delimiter,
        None,
        "of delimited text: a character, 'tab' or 'spaces'; detected by default",
    ),
    ParamDefinition("encoding", parse_string, None, "of delimited text; detected by default"),
    ParamDefinition(
        "header",
        parse_boolean,
        None,
        "whether delimited text has a header row; detected by default",
    ),
    ParamDefinition(
        "skip_rows",
        parse_integer,
        None,
        "title rows above the header; detected by default",
        min_value=0,
    ),
    ParamDefinition(
        "decimal",
        parse_string,
        None,
        "the decimal mark of numbers in text; detected by default",
        (".", ","),
    ),
    ParamDefinition(
        "date_format",
        parse_date_format,
        None,
        "a Spark pattern for dates in text, such as d/M/yyyy",
    ),
    ParamDefinition(
        "totals",
        parse_string,
        "stop",
        "what to do with a row of delimited text that is a sum of others",
        ("stop", "drop", "keep"),
    ),
    ParamDefinition(
        "min_rows", parse_integer, None, "the minimum number of valid rows", min_value=0
    ),
    ParamDefinition(
        "max_invalid_share",
        parse_number,
        None,
        "the maximum fraction of rows that are invalid, imputed or of an unseen category",
        min_value=0,
        max_value=1,
    ),
    ParamDefinition(
        "max_duplicate_share",
        parse_number,
        None,
        "the maximum fraction of rows whose id repeats",
        min_value=0,
        max_value=1,
    ),
    ParamDefinition(
        "max_row_change",
        parse_number,
        None,
        "the maximum relative change in the number of rows since the earlier fit",
        min_value=0,
    ),
    ParamDefinition(
        "max_population_shift",
        parse_number,
        None,
        "the maximum population stability index of the clusters' shares of the rows",
        min_value=0,
    ),
    ParamDefinition(
        "max_failing_groups",
        parse_number,
        None,
        "how many groups (below 1: what fraction) may fail each gate; by default none",
        min_value=0,
    ),
    ParamDefinition(
        "engine",
        parse_string,
        "auto",
        "local runs in this process, without Java; auto does so if the job does not need Spark",
        ("auto", "local", "spark"),
    ),
    ParamDefinition(
        "master", parse_string, None, "a Spark master; by default Spark's own setting, else local"
    ),
    ParamDefinition(
        "remote", parse_string, None, "a Spark Connect server, as sc://HOST:PORT; or SPARK_REMOTE"
    ),
    ParamDefinition("spark", parse_key_values, None, "a Spark property"),
    ParamDefinition(
        "log_format", parse_string, "text", "json writes one object per line", ("text", "json")
    ),
    _VERBOSE,
]
# The cost cannot choose k, because it always decreases as k grows.
_SELECTION_METRICS = tuple(metric for metric in METRIC_IS_LARGER_BETTER if metric != "cost")
_FIT_OPTIONS = [
    ParamDefinition(
        "k", parse_k_values, None, "the number of clusters; 2..12 or 10,20,50 chooses among them"
    ),
    ParamDefinition("algorithm", parse_string, "kmeans", "the algorithm", tuple(PARAM_DEFINITIONS)),
    ParamDefinition(
        "features",
        parse_column_names,
        None,
        "the columns to cluster; '*' is all that have no other role",
    ),
    ParamDefinition(
        "choose_by", parse_string, "silhouette", "the score that chooses k", _SELECTION_METRICS
    ),
    ParamDefinition(
        "previous",
        parse_string,
        None,
        "an earlier OUTPUT whose centers and cluster ids to start from",
    ),
    ParamDefinition(
        "update",
        parse_boolean,
        False,
        "update the model of --previous incrementally with the new rows in INPUT",
    ),
    DECAY_PARAM,
    ParamDefinition(
        "allow_shrink",
        parse_boolean,
        False,
        "let a fit have fewer rows than the update that it follows",
    ),
    ParamDefinition(
        "min_cluster_size",
        parse_number,
        None,
        "the minimum number of rows (below 1: fraction of rows) in a cluster",
        min_value=0,
    ),
    ParamDefinition(
        "max_drift",
        parse_number,
        None,
        "how far a center may move, as a fraction of the distance to its neighbor",
        min_value=0,
    ),
    ParamDefinition(
        "max_moved_share",
        parse_number,
        None,
        "the maximum fraction of returning rows that changed cluster",
        min_value=0,
        max_value=1,
    ),
    ParamDefinition("name", parse_cluster_names, None, "a name for the cluster with this id"),
    ParamDefinition(
        "describe", parse_column_names, None, "further columns to profile in the report"
    ),
    ParamDefinition(
        "label",
        parse_string,
        None,
        "a column whose text identifies a row in the report, and names medoids",
    ),
    ParamDefinition(
        "report_rows",
        parse_boolean,
        False,
        "list each cluster's most typical and distant ids in the report",
    ),
]

# These Params have no option, or one that is declared above.
_EXCLUDED_PARAMS = ("k", "featuresCol", "featuresCols", "solver", "maxBlockSizeInMB")
_OPTION_NAME_OVERRIDES = {
    "idCol": "id",
    "categoryCols": "categories",
    "categoryOrders": "category_order",
    "weightCol": "weight",
    "candidateCol": "candidates",
    "featureWeights": "feature_weight",
    "missingValues": "missing",
    "distanceMeasure": "distance",
    "handleInvalid": "invalid",
}
_PARSER_OVERRIDES: dict[str, Callable[[Any], Any]] = {
    "feature_weight": parse_feature_weights,
    "category_order": parse_category_orders,
    "missing": parse_repeated_values,
    "distance_table": parse_string,
}
_DESCRIPTION_OVERRIDES = {
    "candidates": "a SQL condition, such as 'population >= 50000', for being a medoid",
    "distance_table": "a file of distances by --id: a column for each site, or rows of origin, "
    "site and distance",
    "id": "a column that identifies each row",
    "distance": "the distance measure (default: euclidean, or for kmedoids manhattan)",
    "max_distance": "cover as much weight as possible within this distance (haversine: in km)",
}
# The options for the Params that apply a saved model, in both `predict` and `export`.
_SCORING_OPTION_NAMES = (
    *("invalid", "prediction_col", "distance_col", "outlier_col", "name_col"),
    *("membership_col", "anomaly_score_col"),
)


def _convert_to_snake_case(name: str) -> str:
    return re.sub("[A-Z]", lambda capital: "_" + capital[0].lower(), name)


PARAM_TO_OPTION = {
    param: _OPTION_NAME_OVERRIDES.get(param) or _convert_to_snake_case(param)
    for definitions in PARAM_DEFINITIONS.values()
    for param in definitions
    if param not in _EXCLUDED_PARAMS
}
OPTION_TO_PARAM = {option: param for param, option in PARAM_TO_OPTION.items()}


def _create_param_option(option_name: str) -> ParamDefinition:
    """Derive the definition of an option from that of the estimator Param that it sets.

    The option has no default, so that the estimator's or the saved model's value applies.
    """
    param = OPTION_TO_PARAM[option_name]
    algorithms = [name for name, definitions in PARAM_DEFINITIONS.items() if param in definitions]
    definition = PARAM_DEFINITIONS[algorithms[0]][param]
    prefix = f"{', '.join(algorithms)}: " if len(algorithms) < len(PARAM_DEFINITIONS) else ""
    return replace(
        definition,
        name=option_name,
        parser=_PARSER_OVERRIDES.get(option_name, definition.parser),
        default=None,
        description=prefix + _DESCRIPTION_OVERRIDES.get(option_name, definition.description),
    )


def _index_by_name(*options: ParamDefinition) -> dict[str, ParamDefinition]:
    return {option.name: option for option in options}


def _select_job_options(*names: str) -> list[ParamDefinition]:
    return [option for option in _JOB_OPTIONS if option.name in names]


_HISTORY_OPTIONS = [
    ParamDefinition("output", parse_string, None, "the OUTPUT of a fit or predict job"),
    *_select_job_options("engine", "master", "remote", "spark", "log_format", "verbose"),
]
# The definitions by command, and then by option name.
COMMAND_OPTIONS = {
    "fit": _index_by_name(
        *_FIT_OPTIONS, *map(_create_param_option, OPTION_TO_PARAM), *_JOB_OPTIONS
    ),
    "predict": _index_by_name(
        _MODEL,
        _PRICES_ONLY,
        *map(_create_param_option, (*_SCORING_OPTION_NAMES, "nearest_col", "top_n")),
        *_JOB_OPTIONS,
    ),
    "export": _index_by_name(
        _MODEL,
        ParamDefinition("sql", parse_string, None, "the dialect of the query", SQL_DIALECTS),
        ParamDefinition("table", parse_string, None, "the table whose rows the query scores"),
        _PRICES_ONLY,
        *map(_create_param_option, _SCORING_OPTION_NAMES),
        _VERBOSE,
    ),
    "runs": _index_by_name(*_HISTORY_OPTIONS),
    "rollback": _index_by_name(
        ParamDefinition("run_id", parse_string, None, "the kept run to make live"),
        ParamDefinition("output_table", parse_string, None, "a table to restore from that run"),
        *_HISTORY_OPTIONS,
    ),
}
# The headings of --help, each with its option names in order.
HELP_SECTIONS = {
    heading: option_names.split()
    for heading, option_names in {
        "query": "sql table",
        "features": "features categories id weight scaling feature_weight missing invalid "
        "exact_categories category_order",
        "clustering": "k algorithm group_by distance distance_table choose_by trim seed",
        "constraints": "min_size max_size balanced capacity demand_col capacity_col "
        "candidates max_distance fixed_ids prices_only",
        "output": "overwrite assignments_format output_table output_partition output_columns "
        "prediction_col distance_col outlier_col name_col membership_col anomaly_score_col "
        "nearest_col top_n",
        "report": "name describe label report_rows",
        "scheduled runs": "run_id previous history update decay allow_shrink",
        "quality gates, which stop a bad result from being published": "min_rows "
        "max_invalid_share max_duplicate_share max_row_change min_cluster_size max_drift "
        "max_moved_share max_population_shift max_failing_groups",
        "input": "format source_option where delimiter encoding header skip_rows decimal "
        "date_format totals",
        "search tuning": "effort max_iter restarts init_mode init_steps initial_centers "
        "initial_ids refine merge_rule tol cost_tol split_rule min_divisible_cluster_size method",
        "engine": "engine master remote spark intermediate_storage_level",
        "logging": "log_format verbose",
    }.items()
}


def format_flag(option_name: str) -> str:
    """Return the command-line flag of an option, such as `--max-iter` for `max_iter`."""
    return "--" + option_name.replace("_", "-")


def format_option_help(option: ParamDefinition, command: str) -> str:
    """Return the `--help` text of `option`: its description in terms of flags, and its default."""

    def replace_param_name(match: re.Match[str]) -> str:
        return format_flag(PARAM_TO_OPTION[match[0]]) if match[0] in PARAM_TO_OPTION else match[0]

    description = re.sub(r"\b[a-z]+[A-Z]\w+", replace_param_name, option.description)
    default = _find_common_default(option, command)
    return description if not default or default is True else f"{description} (default: {default})"


def _find_common_default(option: ParamDefinition, command: str) -> Any:
    """Return the default of `option`, or None if it depends on the algorithm or the saved model."""
    param = OPTION_TO_PARAM.get(option.name)
    if command != "fit" or param is None:
        return option.default
    defaults = {
        definitions[param].default
        for definitions in PARAM_DEFINITIONS.values()
        if param in definitions
    }
    return defaults.pop() if len(defaults) == 1 else None
