"""Every stored key of the current format version, with its JSON type.

The keys are independent of Python names. To add or change one, raise `FORMAT_VERSION`, add a
migration, and write fixtures with tests/data/write_fixtures.py.
"""

import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

FORMAT_VERSION = 3


class SchemaError(Exception):
    """Stored data does not match the schema. The message names the key."""


@dataclass(frozen=True)
class Nullable:
    """A value of `schema`, or null."""

    schema: Any


# A schema is a Python type, [element] for an array, a tuple for an array of fixed length, a dict
# for an object with exactly those keys, or a `Nullable`.
METADATA_SCHEMA = {
    "class": str,
    "uid": str,
    "paramMap": dict,
    "defaultParamMap": dict,
    "timestamp": int,
    "sparkVersion": str,
    "sparkkmVersion": str,
    "formatVersion": int,
    "stamp": str,
}
_CONSTRAINTS_SCHEMA = {
    # `AssignmentCost`: cost_is_distance, outlier_threshold, mean_weight_per_demand,
    # uses_row_weight_per_demand and tie_break_scale.
    "tariff": {
        "by_length": bool,
        "reach": Nullable(float),
        "usual_rate": float,
        "own_rates": bool,
        "jitter": float,
    },
    "reader": {"by_id": bool, "by_amounts": bool, "demand_is_weight": bool},
    # By node. A null capacity is infinite.
    "prices": [float],
    "tieBreakSeeds": [int],
    "loads": [float],
    "capacities": [Nullable(float)],
    # Assignment overrides: base64 of little-endian uint64 row hashes, and the node of each.
    "pinnedKeys": str,
    "pinnedNodes": [int],
    # The training rows that an override or a tie-break assigned.
    "unpricedRows": int,
}
MODEL_SCHEMA = {
    # The name, kind and categories of each column.
    "columns": [(str, str, [str])],
    # The names of the columns that are timezone-naive, not normalized, and in categoryCols.
    "wallClocks": [str],
    "exactColumns": [str],
    "declaredColumns": [str],
    # By column name.
    "timeZones": [(str, str)],
    "levels": [(str, [str])],
    "missing": [str],
    # Of a model whose columns are indices into a matrix: the number of its columns.
    "matrixWidth": Nullable(int),
    "distance": str,
    # Of a vector column: its length, whether it is sparse, and then its nonzero features.
    "shape": Nullable((int, bool)),
    "active": Nullable([int]),
    # By feature: imputation values, the feature order, and the scaler's offsets, scales, log
    # scales, clip limits and feature weights. A null clip limit is infinite.
    "fills": Nullable([float]),
    "order": Nullable([int]),
    "offsets": Nullable([float]),
    "scales": Nullable([float]),
    "knees": Nullable([float]),
    "clips": Nullable([Nullable(float)]),
    "factors": Nullable([float]),
    "isScalerImported": bool,
    # By cluster.
    "nodes": [int],
    "ids": [int],
    "nextId": int,
    # The node that each split of a tree divides.
    "parents": Nullable([int]),
    # By node: the root mean square distance, unless the cost gives it.
    "rmsDistances": Nullable([float]),
    "rowIdType": Nullable(str),
    # By cluster id: custom names, medoid names, and the phrases of earlier generated names.
    "names": [(int, str)],
    "labels": [(int, str)],
    # The phrases are null for a model of version 1 or 2, whose centers determine them.
    "inheritedPhrases": Nullable([(int, [str])]),
    # Base64 of the little-endian float64 means, variances and unscaled means by node and feature,
    # and of a bit for each pair of features.
    "featureMoments": Nullable({"values": str, "correlated": str}),
    "runs": [str],
    # Of a model with distanceTable: the features of its map, and the maxDistance of its fit.
    "locations": Nullable(
        {"features": [str], "isGeographic": bool, "maxDistance": Nullable(float)}
    ),
    "limits": Nullable(_CONSTRAINTS_SCHEMA),
    "outliers": Nullable({"reach": float, "rows": int, "weight": float, "are_trimmed": bool}),
}
NODE_COLUMNS = ("node", "center", "input_center", "size", "weight", "cost", "medoid_id", "stamp")
# Of distanceTable, by id. "distances" has one for each row with "is_site", in order of id hash.
DISTANCE_COLUMNS = ("id", "is_site", "distances", "coordinates", "stamp")


def validate_value(value: Any, schema: Any, key: str) -> None:
    """Raise SchemaError unless `value`, which is stored under `key`, matches `schema`."""
    if isinstance(schema, Nullable):
        if value is not None:
            validate_value(value, schema.schema, key)
    elif isinstance(schema, dict):
        validate_value(value, dict, key)
        validate_keys(value, schema, key)
        for name, member_schema in schema.items():
            validate_value(value[name], member_schema, f"{key}.{name}")
    elif isinstance(schema, list | tuple):
        validate_value(value, list, key)
        element_schemas = schema if isinstance(schema, tuple) else schema * len(value)
        validate_length(value, len(element_schemas), key)
        for element, element_schema in zip(value, element_schemas, strict=True):
            validate_value(element, element_schema, key)
    elif type(value) is not schema and (type(value), schema) != (int, float):
        raise SchemaError(f"'{key}' has {reprlib.repr(value)} in place of a {schema.__name__}")


def validate_keys(actual: Mapping[str, Any], expected: Mapping[str, Any], key: str) -> None:
    """Raise SchemaError if the object under `key` lacks an `expected` key or has another."""
    problems = [f"the key '{key}.{name}' is missing" for name in expected if name not in actual]
    problems += [f"the key '{key}.{name}' is unknown" for name in actual if name not in expected]
    if problems:
        raise SchemaError(", and ".join(problems))


def validate_length(values: Any, expected_length: int, key: str) -> None:
    """Raise SchemaError if `values` is neither null nor of `expected_length`."""
    if values is not None and len(values) != expected_length:
        raise SchemaError(f"'{key}' has {len(values)} entries in place of {expected_length}")


def validate_indices(indices: list[int] | None, stop: int, key: str) -> None:
    """Raise SchemaError if `indices`, stored under `key`, has a value outside [0, `stop`)."""
    if indices and not 0 <= min(indices) <= max(indices) < stop:
        raise SchemaError(f"'{key}' has an index outside 0..{stop - 1}")
