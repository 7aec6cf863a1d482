"""Resolves featuresCols="*" to the columns of a table."""

from collections.abc import Iterable, Mapping
from typing import Any

from sparkkm.core.data.table import TableAdapter, resolve_column_name
from sparkkm.errors import InputError
from sparkkm.params import OUTPUT_FIELD_BY_PARAM

# The Params that give an input column a role other than that of a feature.
ROLE_PARAMS = ("idCol", "weightCol", "demandCol", "capacityCol", "candidateCol")


def list_wildcard_features(
    table: TableAdapter, params: Mapping[str, Any], reserved_columns: Iterable[str] = ()
) -> list[str]:
    """Return the columns of `table` that have no role and are no output, in the table's order.

    Args:
        table: The rows of a fit.
        params: The value of each Param by name, defaults included.
        reserved_columns: Further columns to omit, such as those that define groups.
    """
    columns = table.list_data_columns()
    names = [params.get(param) for param in (*ROLE_PARAMS, *OUTPUT_FIELD_BY_PARAM)]
    reserved = {resolve_column_name(columns, name) for name in (*names, *reserved_columns) if name}
    features = [name for name in columns if name not in reserved]
    if not features:
        raise InputError(
            f"featuresCols='*' selects no column, since each of the input's columns ({columns}) "
            "has another role. Add the columns to cluster."
        )
    return features
