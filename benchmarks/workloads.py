"""The directory of generated inputs, a synthetic Gaussian mixture, and table conversions."""

from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

DATA_DIRECTORY = Path("out/bench/data")
FILE_COUNT = 4
ROW_GROUP_SIZE = 250_000
# --quick divides row counts by this.
QUICK_DIVISOR = 20
# The number of components, and of features.
_MIXTURE_SHAPE = 40, 16
_MIXTURE_ROWS_PER_FILE = 1_000_000


def make_mixture(row_count: int, seed: int = 0) -> np.ndarray:
    """Return rows that are each one of 40 fixed means from N(0, 1), plus N(0, 1) noise."""
    means = np.random.default_rng(0).normal(size=_MIXTURE_SHAPE)
    rng = np.random.default_rng([1, seed])
    return rng.normal(means[rng.integers(len(means), size=row_count)])


def ensure_mixture_parquet(row_count: int) -> str:
    """Write `row_count` rows of the mixture unless that was done before. Return the directory."""
    directory = DATA_DIRECTORY / f"mixture-{row_count}"
    if not (directory / "_SUCCESS").exists():
        directory.mkdir(parents=True, exist_ok=True)
        for start in range(0, row_count, _MIXTURE_ROWS_PER_FILE):
            rows = make_mixture(min(_MIXTURE_ROWS_PER_FILE, row_count - start), seed=start)
            path = directory / f"part-{start}.parquet"
            pq.write_table(to_arrow_table(rows), path, ROW_GROUP_SIZE, use_dictionary=False)
        (directory / "_SUCCESS").touch()
    return str(directory.resolve())


def write_parquet_files(table: pa.Table, directory: Path) -> None:
    """Write `table` to `directory` as `FILE_COUNT` files of equal row counts."""
    directory.mkdir(parents=True, exist_ok=True)
    bounds = np.linspace(0, len(table), FILE_COUNT + 1).astype(int)
    for index in range(FILE_COUNT):
        part = table[bounds[index] : bounds[index + 1]]
        pq.write_table(part, directory / f"part-{index}.parquet", ROW_GROUP_SIZE)


def to_arrow_table(rows: np.ndarray) -> pa.Table:
    """Return the matrix `rows` as a table with the list column `features`."""
    offsets = np.arange(0, rows.size + 1, rows.shape[1], dtype=np.int32)
    return pa.table({"features": pa.ListArray.from_arrays(offsets, rows.ravel())})


def to_matrix(column: pa.ChunkedArray) -> np.ndarray:
    """Return a `column` of equally long lists as a matrix with one row for each list."""
    return column.combine_chunks().flatten().to_numpy().reshape(len(column), -1)


def to_pandas_frame(rows: np.ndarray) -> pd.DataFrame:
    """Return the matrix `rows` as a DataFrame with the array column `features`."""
    return pd.DataFrame({"features": list(rows)})


def get_row_divisor(options) -> int:
    """Return the factor by which the command-line `options` reduce row counts."""
    return QUICK_DIVISOR if options.quick else 1
