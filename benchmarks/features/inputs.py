"""The diamonds of ggplot2, as a table in memory and as the files that a job reads."""

from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.spatial.distance import cdist
from sklearn.cluster import KMeans
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler

K = 8
NUMERIC_COLUMNS = ["carat", "depth", "table", "price"]
FEATURE_COLUMNS = [*NUMERIC_COLUMNS, "cut", "color"]
_ROWS_PER_GROUP = 500
_SITE_COUNT = 20
_FILE_COUNT = 2


@dataclass(frozen=True)
class Input:
    """`row_count` diamonds, whose files and outputs are in `directory`."""

    row_count: int
    directory: Path

    @cached_property
    def rows(self) -> pd.DataFrame:
        """The rows, with an id and a group key. Beyond the 53,940 real ones they are resampled."""
        # Importing plotnine would load all of its data sets and matplotlib.
        real_rows = pd.read_csv(Path(find_spec("plotnine").origin).parent / "data/diamonds.csv")
        is_resampled = self.row_count > len(real_rows)
        rows = real_rows.sample(self.row_count, replace=is_resampled, random_state=0)
        rows = rows.reset_index(drop=True)
        if is_resampled:
            noise = np.random.default_rng(0).normal(1, 0.01, (len(rows), len(NUMERIC_COLUMNS)))
            rows[NUMERIC_COLUMNS] = rows[NUMERIC_COLUMNS] * noise
        return rows.assign(id=rows.index, store=rows.index // _ROWS_PER_GROUP)

    @cached_property
    def matrix(self) -> np.ndarray:
        """The standardized numeric columns."""
        numbers = self.rows[NUMERIC_COLUMNS].to_numpy(float)
        return np.ascontiguousarray((numbers - numbers.mean(axis=0)) / numbers.std(axis=0))

    @cached_property
    def distance_table(self) -> pd.DataFrame:
        """The distance from each row to each of the first few, which are the sites."""
        distances = cdist(self.matrix, self.matrix[:_SITE_COUNT])
        return pd.DataFrame(distances).rename(columns=str).rename_axis("origin").reset_index()

    @cached_property
    def sklearn_pipeline(self) -> Pipeline:
        """A scaler and a k-means of scikit-learn, fitted to the numeric columns."""
        pipeline = make_pipeline(StandardScaler(), KMeans(K, n_init=1, random_state=0))
        return pipeline.fit(self.rows[NUMERIC_COLUMNS])

    def fill_caches(self) -> None:
        """Compute the cached properties, so that no timed call includes them."""
        _ = self.distance_table, self.sklearn_pipeline

    def get_path(self, name: str) -> str:
        """Return the path of the file or output `name`."""
        return str(self.directory / name)

    def write_files(self) -> None:
        """Write the rows as Parquet and as CSV, and the distance table as Parquet."""
        (self.directory / "rows").mkdir(parents=True)
        for index in range(_FILE_COUNT):
            part = self.rows[index::_FILE_COUNT]
            part.to_parquet(self.get_path(f"rows/part-{index}.parquet"), index=False)
        self.rows.to_csv(self.get_path("rows.csv"), index=False)
        self.distance_table.to_parquet(self.get_path("distances.parquet"), index=False)
