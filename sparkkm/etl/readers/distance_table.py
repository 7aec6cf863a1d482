"""Reading the file of `--distance-table` with the readers of INPUT."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import chain

import pandas as pd
import pyarrow as pa

from sparkkm.core.data.arrow import get_column_kind
from sparkkm.core.data.distance_table import (
    PAIR_COLUMNS,
    find_pair_columns,
    has_distance_text,
    has_pair_names,
    has_pair_values,
)
from sparkkm.core.preprocessing.columns import CATEGORY, NUMBER
from sparkkm.errors import InputError, SparkRequiredError
from sparkkm.etl.config import JobConfig
from sparkkm.etl.engines.engine import Engine
from sparkkm.etl.original_text import find_text_columns
from sparkkm.etl.readers.input_table import InputTable, read_input_table
from sparkkm.etl.readers.read_errors import translate_read_errors
from sparkkm.etl.readers.text.parsing import parse_columns
from sparkkm.etl.readers.text.planning import TrainingSchema


def read_distance_table(engine: Engine, job: JobConfig) -> pa.Table | pd.DataFrame:
    """Return the job's distance table. In delimited text, the ids stay text.

    The file's format is detected on its own, since the options of INPUT need not suit it. Only if
    that fails do `--decimal` and `--header` apply, which the reader's errors ask for.
    """
    assert job.distance_table is not None
    table_job = JobConfig(input=job.distance_table, totals="keep")
    fallback_job = replace(table_job, decimal=job.decimal, header=job.header)
    try:
        if fallback_job != table_job:
            with suppress(InputError):
                return _read_table(engine, table_job, job.id)
        return _read_table(engine, fallback_job, job.id)
    except SparkRequiredError:
        raise
    except InputError as error:
        raise InputError(f"--distance-table: {error}") from None


def _read_table(engine: Engine, job: JobConfig, id_column: str | None) -> pa.Table | pd.DataFrame:
    """Return all rows of the input of `job`, with its distances as numbers."""
    with translate_read_errors(job.input), ExitStack() as cleanup:
        # The first row of a wide table has the sites, whose ids may look like distances.
        table = read_input_table(engine, replace(job, header=True), cleanup)
        if table.text is None:
            return _move_origins_first(_collect_rows(table, job, ()), id_column)
        if not _is_pair_list(table, job):
            return _read_wide_text(table, job)
        if len(table.columns) == len(PAIR_COLUMNS) and has_distance_text(table.columns[-1:]):
            table = read_input_table(engine, job, cleanup)  # which detects a missing header
        names = [table.columns[index] for index in find_pair_columns(table.columns)]
        return _collect_rows(table, job, names[-1:]).select(names).rename_columns(PAIR_COLUMNS)


def _is_pair_list(table: InputTable, job: JobConfig) -> bool:
    """Return whether the text `table` has a row for each pair, and not a column for each site."""
    if has_pair_names(table.columns):
        return True
    if len(table.columns) != len(PAIR_COLUMNS):
        return False
    return has_pair_values(_collect_rows(table, job, ()).to_pandas())


def _read_wide_text(table: InputTable, job: JobConfig) -> pd.DataFrame:
    """Return the distances of the text `table`, by its first column and by its headings.

    The names of its columns are not the sites, since the reader makes them differ ignoring case.
    """
    assert table.text is not None
    origin_name, *site_names = table.columns
    frame = _collect_rows(table, job, site_names).to_pandas().set_index(origin_name)
    headings = dict(zip(table.columns, table.text.parser.dialect.header or (), strict=False))
    # A spreadsheet may save empty columns.
    site_names = [name for name in site_names if headings.get(name) or frame[name].notna().any()]
    return frame[site_names].set_axis([headings.get(name) or None for name in site_names], axis=1)


def _collect_rows(table: InputTable, job: JobConfig, distance_names: Sequence[str]) -> pa.Table:
    """Return all rows of `table`, with the text columns `distance_names` parsed to numbers."""
    kinds = dict.fromkeys(distance_names, NUMBER)
    parsed = parse_columns(table, kinds, job, (), False, TrainingSchema())
    for name, stats in parsed.unreadable.items():
        raise InputError(
            f"'{name}' has {stats.value_count:,} values that are not numbers, such as "
            f"'{stats.min_text}'. For a pair without a route, leave the distance empty."
        )
    schema = parsed.rows.schema
    names = [name for name in schema.names if name not in find_text_columns(schema).values()]
    batches = chain.from_iterable(parsed.rows.map_partitions(list, names))
    tables = [pa.Table.from_batches([batch]) for batch in batches]
    return pa.concat_tables(tables or [schema.empty_table()])


def _move_origins_first(table: pa.Table, id_column: str | None) -> pa.Table:
    """Return `table` with a last column of origins first. That is where pandas writes its index."""
    is_text = [get_column_kind(column.type) == CATEGORY for column in table.schema]
    has_origin_name = table.column_names[-1] in ("origin", id_column, "__index_level_0__")
    is_origin_last = has_origin_name or (is_text[-1] and sum(is_text) == 1)
    if table.num_columns <= len(PAIR_COLUMNS) or not is_origin_last:
        return table
    return table.select([table.num_columns - 1, *range(table.num_columns - 1)])
