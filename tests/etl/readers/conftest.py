"""Fixtures that call the Parquet reader directly."""

from itertools import chain

import pyarrow as pa
import pytest

from sparkkm.etl.readers.listing import FileListing
from sparkkm.etl.readers.parquet.reading import read_parquet_files


@pytest.fixture
def open_parquet(engine):
    """Return the Rows of the Parquet files at a path, or why they need Spark's reader."""

    def open_files(path, **source_options):
        listing = FileListing.from_path(engine.resolve_path(str(path)))
        return read_parquet_files(engine, listing, source_options)

    return open_files


@pytest.fixture
def read_parquet(open_parquet):
    """Return the Parquet files at a path as a table."""

    def read_table(path, **source_options):
        rows = open_parquet(path, **source_options)
        return pa.Table.from_batches(chain.from_iterable(rows.map_partitions(list)), rows.schema)

    return read_table
