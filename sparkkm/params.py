"""The definition of every Param, shared by the estimators and the command line.

This module imports neither NumPy nor PySpark, so that `sparkkm --help` starts quickly. Each
`parse_*` function converts a user's value to a JSON-serializable one, or raises TypeError.
"""

import difflib
import math
import numbers
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from sparkkm.errors import InputError
from sparkkm.ids import format_id

# The distances whose centers are means. Only their models can be updated incrementally.
MEAN_BASED_DISTANCES = ("euclidean", "cosine", "haversine")
DISTANCES = (*MEAN_BASED_DISTANCES, "manhattan", "hamming", "gower")
METRIC_IS_LARGER_BETTER = {
    "silhouette": True,
    "calinski_harabasz": True,
    "davies_bouldin": False,
    "cost": False,
}
# The Params that name an output column of `transform`, and the `Predictor` field of each.
OUTPUT_FIELD_BY_PARAM = {
    "predictionCol": "cluster",
    "distanceCol": "distance",
    "outlierCol": "outlier",
    "nameCol": "name",
    "nearestCol": "nearest",
    "membershipCol": "membership",
    "anomalyScoreCol": "anomaly_score",
}
# The value of featuresCols that selects every column that has no other role.
ALL_COLUMNS = "*"
DEFAULT_DISTANCE_COLUMN = "cluster_distance"
SQL_DIALECTS = ("spark", "duckdb", "postgres", "databricks", "bigquery", "snowflake", "trino")
# The min-cost flow solver holds a k x k matrix of edges, which takes 100 MB at this k.
MAX_CONSTRAINED_K = 5000
_MIN_FEATURE_WEIGHT = 1e-9
_MAX_FEATURE_WEIGHT = 1e9
_STORAGE_LEVELS = (
    *("MEMORY_AND_DISK", "MEMORY_AND_DISK_2", "MEMORY_AND_DISK_SER", "MEMORY_AND_DISK_DESER"),
    *("MEMORY_ONLY", "MEMORY_ONLY_2", "MEMORY_ONLY_SER"),
    *("DISK_ONLY", "DISK_ONLY_2", "DISK_ONLY_3", "OFF_HEAP"),
    *("MEMORY_AND_DISK_SER_2", "MEMORY_ONLY_SER_2"),
)


def parse_integer(value: Any) -> int:
    """Return `value` as an int. A float without a fractional part is accepted, a bool is not."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or value % 1 != 0:
        raise TypeError(f"{value!r} is not a whole number")
    return int(value)  # type: ignore[call-overload, no-any-return]


def parse_number(value: Any) -> float:
    """Return `value` as a finite float. A bool is not accepted."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise TypeError(f"{value!r} is not a finite number")
    return float(value)


def parse_boolean(value: Any) -> bool:
    """Return `value`, which must equal True or False, as a bool."""
    if value not in (True, False):
        raise TypeError(f"{value!r} is neither true nor false")
    return bool(value)


def parse_string(value: Any) -> str:
    """Return `value`, which must be a str or a subclass such as `numpy.str_`, as a str."""
    if not isinstance(value, str):
        raise TypeError(f"{value!r} is not a string")
    return str(value)


def parse_column_name(value: Any) -> str:
    """Return a column name as a string. An integer is accepted, since pandas allows such labels."""
    is_integer = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    return str(value) if is_integer else parse_string(value)


def _parse_list(value: Any) -> list[Any]:
    """Return the elements of a Spark Vector, or of an iterable other than a string or mapping."""
    if hasattr(value, "toArray"):
        value = value.toArray()
    if isinstance(value, str | Mapping) or not isinstance(value, Iterable):
        raise TypeError(f"{value!r} is not a list")
    return list(value)


def parse_column_names(value: Any) -> list[str]:
    """Return an iterable of column names as a list of strings."""
    return [parse_column_name(name) for name in _parse_list(value)]


def parse_feature_columns(value: Any) -> list[str] | str:
    """Return `ALL_COLUMNS` as it is, and any other value as a list of column names."""
    if isinstance(value, str) and value == ALL_COLUMNS:
        return ALL_COLUMNS
    return parse_column_names(value)


def parse_ids(value: Any) -> list[str]:
    """Return an iterable of ids of any type as strings. The float 7.0 becomes "7"."""
    return [format_id(element) for element in _parse_list(value)]


def parse_feature_weights(value: Any) -> dict[str, float]:
    """Return a mapping from column names to positive weights as a dict."""
    if not isinstance(value, Mapping):
        raise TypeError(f"{value!r} does not map column names to numbers")
    weights = {parse_column_name(name): parse_number(weight) for name, weight in value.items()}
    for name, weight in weights.items():
        if not _MIN_FEATURE_WEIGHT <= weight <= _MAX_FEATURE_WEIGHT:
            raise TypeError(
                f"'{name}' has {weight:g}. Use a number above 0 (from {_MIN_FEATURE_WEIGHT:g} to "
                f"{_MAX_FEATURE_WEIGHT:g}), or leave the column out"
            )
    return weights


def parse_category_orders(value: Any) -> dict[str, list[str]]:
    """Return a mapping from column names to ordered categories, with the categories as strings."""
    if not isinstance(value, Mapping):
        raise TypeError(f"{value!r} does not map column names to lists of categories")
    orders = {parse_column_name(name): parse_ids(levels) for name, levels in value.items()}
    for name, levels in orders.items():
        if len(levels) < 2 or len(set(levels)) < len(levels):
            raise TypeError(f"'{name}' has {levels}. List two or more categories, none twice")
    return orders


def parse_table(value: Any) -> Any:
    """Return `value` unchanged. `DistanceTable.from_value` validates it, which needs pandas."""
    return value


def parse_points(value: Any) -> list[list[float]]:
    """Return a matrix, or an iterable of vectors, as nested lists of finite floats."""
    return [
        [parse_number(coordinate) for coordinate in _parse_list(point)]
        for point in _parse_list(value)
    ]


@dataclass(frozen=True)
class ParamDefinition:
    """The name, type, default, help text and valid values of a Param, option or argument.

    Attributes:
        parser: Converts a value to the Param's type, or raises TypeError.
        default: None if the Param is unset by default.
        choices: The valid strings. If it is empty, every string is valid.
        min_value: The inclusive lower bound of a number.
        max_value: The inclusive upper bound of a number.
    """

    name: str
    parser: Callable[[Any], Any]
    default: Any
    description: str
    choices: tuple[str, ...] = ()
    min_value: float = -math.inf
    max_value: float = math.inf

    def validate_value(self, value: Any, label: str | None = None) -> Any:
        """Return `value` parsed, or raise an InputError that names `label` (default: `name`)."""
        label = label or self.name
        try:
            value = self.parser(value)
        except TypeError as error:
            raise InputError(f"{label}: {error}.") from None
        if self.choices and value not in self.choices:
            raise InputError(
                f"{label} must be one of {', '.join(self.choices)}, not '{value}'."
                + format_suggestion(value, self.choices)
            )
        is_numeric = self.parser in (parse_integer, parse_number)
        if is_numeric and value < self.min_value:
            raise InputError(f"{label} must be at least {self.min_value:,}, not {value:,}.")
        if is_numeric and value > self.max_value:
            raise InputError(f"{label} must be at most {self.max_value:,}, not {value:,}.")
        return value


def resolve_row_count(size: float, row_count: int) -> float:
    """Return `size` as a number of rows. A `size` below 1 is a fraction of `row_count`."""
    return size if size >= 1 else size * row_count


def format_suggestion(name: str, valid_names: Iterable[str]) -> str:
    """Return " Did you mean 'x'?" for the valid name most similar to `name`, or "" if none is."""
    names_by_lower_case = {valid_name.lower(): valid_name for valid_name in valid_names}
    matches = difflib.get_close_matches(name.lower(), names_by_lower_case, n=1)
    return f" Did you mean '{names_by_lower_case[matches[0]]}'?" if matches else ""


def check_distinct_columns(columns_by_param: Mapping[str, str | None]) -> None:
    """Raise InputError if two Params name the same output column, ignoring letter case."""
    params_by_column: dict[str, str] = {}
    for param, column in columns_by_param.items():
        if not column:
            continue
        first_param = params_by_column.setdefault(column.lower(), param)
        if first_param != param:
            raise InputError(
                f"{first_param} and {param} need different names, but both are '{column}'."
            )


def _define_common_params(
    default_k: int, max_k: int, default_distance: str, distances: tuple[str, ...]
) -> list[ParamDefinition]:
    """Return the definitions of the Params that every algorithm has."""
    return [
        ParamDefinition(
            "k", parse_integer, default_k, "the number of clusters", min_value=1, max_value=max_k
        ),
        ParamDefinition(
            "maxIter",
            parse_integer,
            20,
            "the maximum number of iterations over all rows",
            min_value=0,
        ),
        ParamDefinition(
            "effort",
            parse_number,
            1.0,
            "a factor on the work that the search may spend; 0 is the quickest sound fit",
            min_value=0,
            max_value=100,
        ),
        ParamDefinition(
            "seed", parse_integer, 0, "the random seed; the same rows and seed give the same model"
        ),
        ParamDefinition(
            "featuresCol", parse_column_name, "features", "the Vector or array column of features"
        ),
        ParamDefinition(
            "featuresCols",
            parse_feature_columns,
            None,
            "raw feature columns, instead of featuresCol; '*' selects all that have no other role",
        ),
        ParamDefinition(
            "categoryCols",
            parse_column_names,
            None,
            "feature columns to treat as categorical, whatever their type",
        ),
        ParamDefinition(
            "categoryOrders",
            parse_category_orders,
            None,
            "under the gower distance, an ordinal column's categories from lowest to highest",
        ),
        ParamDefinition(
            "exactCategories",
            parse_boolean,
            False,
            "distinguish categories by case, whitespace, Unicode form and a trailing period",
        ),
        ParamDefinition(
            "weightCol", parse_column_name, None, "the column of non-negative row weights"
        ),
        ParamDefinition(
            "idCol",
            parse_column_name,
            None,
            "the column that identifies rows in error messages and in medoidIds",
        ),
        ParamDefinition(
            "predictionCol", parse_string, "prediction", "the output column of cluster ids"
        ),
        ParamDefinition(
            "distanceCol",
            parse_string,
            None,
            "the output column of distances to the assigned center",
        ),
        ParamDefinition(
            "outlierCol", parse_string, None, "the output column that is true for outliers"
        ),
        ParamDefinition("nameCol", parse_string, None, "the output column of cluster names"),
        ParamDefinition(
            "nearestCol", parse_string, None, "the output column that lists the nearest clusters"
        ),
        ParamDefinition(
            "topN",
            parse_integer,
            3,
            "the number of clusters that nearestCol lists",
            min_value=1,
            max_value=1000,
        ),
        ParamDefinition(
            "membershipCol",
            parse_string,
            None,
            "the output column of each row's fuzzy membership in its own cluster",
        ),
        ParamDefinition(
            "anomalyScoreCol",
            parse_string,
            None,
            "the output column of distances over the cluster's root mean square distance",
        ),
        ParamDefinition(
            "distanceMeasure", parse_string, default_distance, "the distance measure", distances
        ),
        ParamDefinition(
            "scaling",
            parse_string,
            "none",
            "the method of feature scaling",
            ("none", "auto", "standard", "range"),
        ),
        ParamDefinition(
            "featureWeights",
            parse_feature_weights,
            None,
            "a multiplier for each listed column, applied after scaling",
        ),
        ParamDefinition(
            "missingValues", parse_ids, None, "feature values to treat as missing, such as -200"
        ),
        ParamDefinition(
            "handleInvalid",
            parse_string,
            "error",
            "how to handle invalid rows",
            ("error", "skip", "keep", "impute"),
        ),
        ParamDefinition(
            "intermediateStorageLevel",
            parse_string,
            "MEMORY_AND_DISK",
            "the storage level of the rows that a fit caches",
            _STORAGE_LEVELS,
        ),
    ]


_RESTARTS_PARAM = ParamDefinition(
    "restarts",
    parse_integer,
    1,
    "the number of independent fits, of which the best is kept",
    min_value=1,
    max_value=100,
)
_CONSTRAINT_PARAMS = [
    ParamDefinition(
        "minSize",
        parse_number,
        None,
        "the minimum number of rows in a cluster (below 1: a fraction of all rows)",
        min_value=0,
    ),
    ParamDefinition(
        "maxSize",
        parse_number,
        None,
        "the maximum number of rows in a cluster (below 1: a fraction of all rows)",
        min_value=0,
    ),
    ParamDefinition(
        "balanced", parse_boolean, False, "constrain cluster sizes to differ by at most one row"
    ),
    ParamDefinition(
        "capacity", parse_number, None, "the maximum total demand of a cluster", min_value=0
    ),
    ParamDefinition(
        "demandCol",
        parse_column_name,
        None,
        "the column of row demands; by default a row's demand is its weight, or else 1",
    ),
]
_TRIM_PARAM = ParamDefinition(
    "trim",
    parse_number,
    0.0,
    "the fraction of the total weight, farthest from the centers, to exclude as outliers",
    min_value=0,
    max_value=0.5,
)
_KMEANS_PARAMS = [
    ParamDefinition(
        "initMode",
        parse_string,
        "auto",
        "the initialization method",
        ("auto", "k-means||", "k-means++", "random", "bounding-box", "bisecting"),
    ),
    ParamDefinition(
        "initSteps",
        parse_integer,
        2,
        "the number of rounds of k-means||",
        min_value=1,
        max_value=100,
    ),
    ParamDefinition("initialCenters", parse_points, None, "the initial centers, in input units"),
    ParamDefinition(
        "refine",
        parse_boolean,
        True,
        "run the split-and-merge local search; off by default with initialCenters",
    ),
    ParamDefinition(
        "mergeRule",
        parse_string,
        "least-cost",
        "how refine selects the clusters to merge",
        ("least-cost", "nearest"),
    ),
    _RESTARTS_PARAM,
    *_CONSTRAINT_PARAMS,
    _TRIM_PARAM,
    ParamDefinition(
        "tol",
        parse_number,
        1e-4,
        "stop when no center moves farther than this; if unset, relative to the cluster radius",
        min_value=0,
    ),
    ParamDefinition(
        "costTol",
        parse_number,
        3e-4,
        "stop when an iteration lowers the cost by less than this fraction",
        min_value=0,
    ),
    ParamDefinition(
        "solver",
        parse_string,
        "auto",
        "accepted for compatibility with MLlib; it has no effect",
        ("auto", "row", "block"),
    ),
    ParamDefinition(
        "maxBlockSizeInMB",
        parse_number,
        0.0,
        "accepted for compatibility with MLlib; it has no effect",
        min_value=0,
    ),
]
_BISECTING_PARAMS = [
    ParamDefinition(
        "splitRule",
        parse_string,
        "best-gain",
        "how to select the next leaf to split",
        ("best-gain", "largest-cost", "largest-size"),
    ),
    ParamDefinition(
        "minDivisibleClusterSize",
        parse_number,
        1.0,
        "the minimum number of rows in a leaf to split (below 1: a fraction of all rows)",
        min_value=0,
    ),
]
_KMEDOIDS_PARAMS = [
    ParamDefinition(
        "method",
        parse_string,
        "swap",
        "the method that optimizes the medoids",
        ("swap", "alternate"),
    ),
    ParamDefinition(
        "initMode", parse_string, "auto", "the initialization method", ("auto", "random")
    ),
    ParamDefinition("initialIds", parse_ids, None, "the ids of the k initial medoids"),
    ParamDefinition("fixedIds", parse_ids, None, "the ids of rows that must be medoids"),
    _RESTARTS_PARAM,
    *_CONSTRAINT_PARAMS,
    _TRIM_PARAM,
    ParamDefinition(
        "capacityCol", parse_column_name, None, "the column of each row's capacity as a medoid"
    ),
    ParamDefinition(
        "candidateCol",
        parse_column_name,
        None,
        "the boolean column that marks the rows that may be medoids",
    ),
    ParamDefinition(
        "maxDistance",
        parse_number,
        None,
        "the outlier threshold: maximize the weight within this distance of a medoid",
        min_value=0,
    ),
    ParamDefinition(
        "distanceTable",
        parse_table,
        None,
        "a table of distances by idCol: a column for each site, or (origin, site, distance) rows",
    ),
]
# By algorithm, then by Param name. KMedoids lists no distances, since users can register their own.
PARAM_DEFINITIONS: dict[str, dict[str, ParamDefinition]] = {
    algorithm: {definition.name: definition for definition in definitions}
    for algorithm, definitions in {
        "kmeans": _define_common_params(2, 100_000, "euclidean", DISTANCES) + _KMEANS_PARAMS,
        "bisecting": _define_common_params(4, 100_000, "euclidean", DISTANCES) + _BISECTING_PARAMS,
        "kmedoids": _define_common_params(2, 2_000, "manhattan", ()) + _KMEDOIDS_PARAMS,
    }.items()
}
DECAY_PARAM = ParamDefinition(
    "decay",
    parse_number,
    None,
    "the factor by which an update multiplies the weight of earlier rows",
    min_value=0,
    max_value=1,
)
