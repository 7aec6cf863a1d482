"""Resolving the column names in a job's options against its input."""

from sparkkm.core.data.table import create_missing_column_error, resolve_column_name
from sparkkm.errors import InputError
from sparkkm.etl.config import JobConfig
from sparkkm.etl.readers.input_table import InputTable

_MAX_LISTED_COLUMNS = 200


def resolve_input_column(table: InputTable, name: str) -> str:
    """Return the column of `table` that `name` matches, ignoring case, or raise InputError.

    An unknown name with a dot is returned unchanged if it may be a field of a struct column.
    """
    resolved_name = resolve_column_name(table.columns, name)
    may_be_nested = "." in name and not table.text
    if resolved_name is None and not may_be_nested:
        raise create_missing_column_error(table.columns, name)
    return resolved_name or name


def list_weight_and_demand_columns(job: JobConfig) -> list[str]:
    """Return the names that `--weight`, `--demand-col` and `--capacity-col` give."""
    return [name for name in (job.weight, job.demand_col, job.capacity_col) if name]


def select_feature_columns(table: InputTable, job: JobConfig) -> list[str]:
    """Return the columns of `table` that `--features` names for clustering.

    '*' selects all the columns that no other option, such as `--id`, names. The default is a column
    named `features`, or '*' for delimited text without a header. For any other input, a missing
    `--features` is an InputError.
    """
    requested = job.features
    if requested is None and resolve_column_name(table.columns, "features"):
        requested = ["features"]
    if requested is None and (not table.text or table.text.has_header):
        raise InputError(
            "--features is missing. Give the columns to cluster as --features a,b,c, or "
            "--features '*' for all but the id and the weight. The columns are: "
            f"{', '.join(table.columns[:_MAX_LISTED_COLUMNS])}."
        )
    if requested is None or list(requested) == ["*"]:
        return _list_columns_without_role(table, job)
    return [resolve_input_column(table, name) for name in requested]


def _list_columns_without_role(table: InputTable, job: JobConfig) -> list[str]:
    """Return the data columns of `table` that no option other than `--features` names."""
    role_names = [name for name in (job.id, job.label) if name]
    role_names += [*list_weight_and_demand_columns(job), *(job.describe or ())]
    role_names += job.group_by or ()
    reserved = {resolve_input_column(table, name) for name in role_names}
    names = table.text.data_columns if table.text else table.columns
    return [name for name in names if name not in reserved]
