"""Checking the columns of `--describe` before the fit, which the report would reject after it."""

from collections.abc import Sequence
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from sparkkm.core.data.arrow import normalize_array, resolve_column_path, select_column
from sparkkm.core.description.profiles import check_describable_count, resolve_described_columns
from sparkkm.core.preprocessing.categories import MAX_CATEGORY_COUNT
from sparkkm.core.preprocessing.columns import CATEGORY
from sparkkm.etl.rows import Batches
from sparkkm.etl.rows_table import RowsTable


def check_described_columns(
    table: RowsTable, names: Sequence[str], category_names: Sequence[str]
) -> None:
    """Raise InputError if the type or category count of a column in `names` prevents a profile."""
    columns, _ = resolve_described_columns(table, (), names, category_names)
    categorical_columns = [column for column in columns if column.kind == CATEGORY]
    if not categorical_columns:
        return
    paths = [resolve_column_path(table.rows.schema, column.name) for column in categorical_columns]
    input_names = list(dict.fromkeys(path[0] for path in paths))
    partitions = table.rows.map_partitions(partial(_collect_distinct_values, paths), input_names)
    for index, column in enumerate(categorical_columns):
        arrays = [distinct_values[index] for distinct_values in partitions if distinct_values]
        check_describable_count(column, len(_merge_distinct_values(arrays)) if arrays else 0)


def _collect_distinct_values(paths: list[list[str]], batches: Batches) -> list[pa.Array]:
    """Return the distinct values at each of `paths`, or [] if there are no `batches`."""
    distinct_values: list[pa.Array] = []
    for batch in batches:
        arrays = [normalize_array(select_column(batch, path)) for path in paths]
        distinct_values = [
            _merge_distinct_values([*distinct_values[index : index + 1], values])
            for index, values in enumerate(arrays)
        ]
    return distinct_values


def _merge_distinct_values(arrays: list[pa.Array]) -> pa.Array:
    """Return the distinct non-null values of `arrays`, up to one more than can be described."""
    distinct_values = pc.unique(pa.chunked_array(arrays)).drop_null()
    # A slice would keep, and pickle, the whole buffer.
    return pa.concat_arrays([distinct_values[: MAX_CATEGORY_COUNT + 1]])
