"""The rows of a model with `distanceTable`, whose only feature is the table index of their id."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from sparkkm.core.data.constraint_attributes import hash_id, hash_ids
from sparkkm.core.distances.table import (
    ABSENT_INDEX,
    TableMetric,
    create_table_measure,
    get_table_indices,
)
from sparkkm.core.kernels.arrays import Bools, Floats, Hashes, Ints, Matrix
from sparkkm.core.preprocessing.columns import MISSING, ORDINAL, UNSEEN, Column
from sparkkm.core.preprocessing.encoder import Encoder
from sparkkm.core.preprocessing.imputer import ImputationFlags
from sparkkm.core.preprocessing.invalid_rows import NULL_REASON, InvalidRows
from sparkkm.core.preprocessing.pipeline import FeaturePipeline, TransformedRows
from sparkkm.core.preprocessing.schema import FeatureSchema

if TYPE_CHECKING:  # it imports pandas, which executors do not need
    from sparkkm.core.data.distance_table import DistanceTable

_UNKNOWN_ID_REASON = "is not an origin or a site in distanceTable"


@dataclass(frozen=True, eq=False)
class Locations:
    """The distance table of a model, and the features that place its ids on a map.

    Attributes:
        table: The ids and their distances.
        feature_names: The featuresCols of the fit, if any.
        is_geographic: Whether those are a latitude and a longitude.
        coordinates: Shape (ids, features). NaN for a null, and for an id that the fit did not have.
        outlier_threshold: The maxDistance of the fit.
    """

    table: "DistanceTable"
    feature_names: tuple[str, ...]
    is_geographic: bool
    coordinates: Floats
    outlier_threshold: float | None

    def get_coordinates(self, rows: Matrix) -> Floats:
        """Return the features of the transformed `rows` or centers, in input units."""
        return self.coordinates[get_table_indices(rows)]


@dataclass(frozen=True)
class IdColumn(Column):
    """The idCol as a feature. Its code is the index of the id's hash in the sorted `id_hashes`."""

    id_hashes: Hashes = field(kw_only=True, compare=False, repr=False)

    def read_codes(self, values: pa.Array) -> Ints:
        """Return the table index of each of `values`, or else `UNSEEN` or `MISSING`."""
        is_null = values.is_null(nan_is_null=True).to_numpy(zero_copy_only=False)
        return np.where(is_null, MISSING, self.find_indices(hash_ids(values)))

    def get_category_code(self, text: str) -> int:
        """Return the table index of the id `text`, or `UNSEEN`."""
        return int(self.find_indices(hash_id(text))[0])

    def find_indices(self, hashes: Hashes) -> Ints:
        """Return the table index of the id with each of `hashes`, or `UNSEEN`."""
        indices = np.minimum(np.searchsorted(self.id_hashes, hashes), len(self.id_hashes) - 1)
        return np.where(self.id_hashes[indices] == hashes, indices, UNSEEN)


@dataclass(frozen=True)
class TablePipeline(FeaturePipeline):
    """Transforms each row to the table index of its id. Create it with `from_locations`.

    Attributes:
        locations: The table and the map. It is None in a pickled copy, as on the executors.
        is_connected: By table index, whether a row is valid. None under maxDistance, where a row
            without any distance is an outlier instead.
        disconnected_reason: Why the other rows are invalid.
    """

    locations: Locations | None = field(default=None, compare=False)
    is_connected: Bools | None = field(default=None, compare=False)
    disconnected_reason: str = "has no distance to any site in distanceTable"

    def __getstate__(self) -> dict[str, Any]:
        """Omit `locations`. Passes need only the measure, and `ModelState` holds them itself."""
        return vars(self) | {"locations": None}

    @staticmethod
    def from_locations(locations: Locations, column: Column) -> "TablePipeline":
        """Return the pipeline that looks up the id `column` in the table of `locations`."""
        table = locations.table
        threshold = locations.outlier_threshold
        metric = TableMetric.from_distances(table.distances, table.site_ids, threshold)
        id_column = IdColumn(
            column.name,
            ORDINAL,
            is_timezone_naive=column.is_timezone_naive,
            is_forced_category=True,
            time_zone=column.time_zone,
            id_hashes=table.id_hashes,
        )
        return TablePipeline(
            Encoder(FeatureSchema((id_column,))),
            create_table_measure(metric),
            locations=locations,
            is_connected=None if threshold else metric.find_connected_ids(),
        )

    @property
    def metric(self) -> TableMetric:
        """The metric of `measure`."""
        assert isinstance(self.measure.metric, TableMetric)
        return self.measure.metric

    @property
    def id_column(self) -> IdColumn:
        """The only column of the schema."""
        [column] = self.schema.columns
        assert isinstance(column, IdColumn)
        return column

    def select_medoids(self, medoids: Floats) -> "TablePipeline":
        """Return the pipeline for prediction, which has only the distances to `medoids`.

        A row with no distance to any of them is invalid, unless it is a site.
        """
        metric = self.metric.select_sites(get_table_indices(medoids))
        is_connected = None
        if self.is_connected is not None:
            is_connected = metric.find_connected_ids()
            is_connected[metric.site_ids] = True
        return replace(
            self,
            measure=create_table_measure(metric),
            is_connected=is_connected,
            disconnected_reason="has no distance to any medoid in distanceTable",
        )

    def convert_points(self, points: Floats, source: "TablePipeline") -> Floats:
        """Return the transformed `points` of `source` as points with the same ids in this table."""
        indices = self.id_column.find_indices(source.id_column.id_hashes[get_table_indices(points)])
        return np.where(indices == UNSEEN, ABSENT_INDEX, indices).astype(np.float64)[:, None]

    def transform_columns(self, column_values: Floats) -> TransformedRows:
        """Validate the codes of the id column, which `column_values` has in shape (1, rows)."""
        codes = column_values[0].astype(np.int64)
        invalid_rows = [
            InvalidRows((0,), NULL_REASON, codes == MISSING),
            InvalidRows((0,), _UNKNOWN_ID_REASON, codes == UNSEEN),
        ]
        if self.is_connected is not None:
            is_disconnected = ~self.is_connected[np.maximum(codes, 0)]
            invalid_rows.append(InvalidRows((0,), self.disconnected_reason, is_disconnected))
        encoded = column_values.reshape(-1, 1)
        return self._transform_encoded(encoded, invalid_rows, ImputationFlags({}, {}))
