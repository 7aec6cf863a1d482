"""The distance measure of `distanceTable`, which looks distances up instead of computing them.

A row has one feature: the index of its id in the table. A table need not be symmetric, obey the
triangle inequality or have a zero diagonal, and only some of its ids are sites. Searches compare
candidates with each other by `ProximityMetric`, which is defined for every pair.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from sparkkm.core.distances.input_specs import InputSpec
from sparkkm.core.distances.measures import DistanceMeasure
from sparkkm.core.distances.metrics import Metric
from sparkkm.core.distances.scales import OUTLIER_PENALTY_FACTOR, DistanceScale
from sparkkm.core.kernels.arrays import Bools, Floats, Ints, Matrix
from sparkkm.core.kernels.pairwise import ReferencePoints
from sparkkm.core.tolerances import MIN_DIVISOR

TABLE_MEASURE_NAME = "table"
# The index of an id that the table lacks, such as a medoid of a previous model.
ABSENT_INDEX = -1
# The missing pairs of a site's own row differ by up to this fraction, in order of proximity.
_MISSING_PAIR_SPREAD = 1e-6


def get_table_indices(rows: Matrix) -> Ints:
    """Return the index in the table of each of the transformed `rows`."""
    return np.asarray(rows[:, 0], np.int64)


@dataclass(frozen=True, eq=False)
class TableMetric(Metric):
    """The distance from a row's origin to a site. All arrays of ids hold their table indices.

    Attributes:
        distances: Shape (ids, columns), with infinity for a missing pair.
        column_ids: The site of each column, ascending. A model needs only those of its medoids.
        site_ids: All sites of the table, ascending.
        nearest_origins: For each of `site_ids`, the other id with the least distance to it.
        nearest_distances: Those distances.
        max_distance: The greatest finite distance in the table, or 1 if that is 0.
        missing_distance: The finite cost of a missing pair.
        allows_outliers: Whether maxDistance is set, so that a row may take a missing pair.
    """

    distances: Floats
    column_ids: Ints
    site_ids: Ints
    nearest_origins: Ints
    nearest_distances: Floats
    max_distance: float
    missing_distance: float
    allows_outliers: bool

    @staticmethod
    def from_distances(
        distances: Floats, site_ids: Ints, outlier_threshold: float | None
    ) -> "TableMetric":
        """Create the metric of `distances`, which has a column for each of `site_ids`.

        Under an `outlier_threshold`, a missing pair already pays the outlier penalty. Otherwise its
        distance includes such a penalty.
        """
        max_distance = float(distances.max(initial=0, where=distances < np.inf)) or 1.0
        missing_distance = OUTLIER_PENALTY_FACTOR * max_distance
        if outlier_threshold:
            missing_distance = 2 * max(max_distance, outlier_threshold)
        to_sites = distances.T.copy()
        to_sites[np.arange(len(site_ids)), site_ids] = np.inf
        return TableMetric(
            distances=distances,
            column_ids=site_ids,
            site_ids=site_ids,
            nearest_origins=to_sites.argmin(axis=1),
            nearest_distances=to_sites.min(axis=1),
            max_distance=max_distance,
            missing_distance=missing_distance,
            allows_outliers=bool(outlier_threshold),
        )

    @property
    def proximity_metric(self) -> Metric:
        """The symmetric metric by which searches find candidates near a row or a medoid."""
        return ProximityMetric(self)

    @cached_property
    def has_forbidden_pairs(self) -> bool:
        """Whether an origin has missing pairs, and no maxDistance lets it be an outlier."""
        is_incomplete = self.distances.max(axis=1) == np.inf
        # The row of a site that is not an origin has only its distance to itself.
        is_incomplete[self.site_ids] &= np.isfinite(self.distances[self.site_ids]).sum(axis=1) > 1
        return not self.allows_outliers and bool(is_incomplete.any())

    def compute_matrix(self, rows: Matrix, references: ReferencePoints) -> Floats:
        """Return the distance from every row to every point, with a penalty for a missing pair.

        Seeding uses any rows as points. One that is not a site stands for its nearest site.
        """
        origins = get_table_indices(rows)
        points = get_table_indices(references.points)
        columns, is_column = _search_ids(self.column_ids, points)
        columns[~is_column] = self.distances[points[~is_column]].argmin(axis=1)
        matrix = _gather_elements(self.distances, origins, columns)
        if matrix.max(initial=0) < np.inf:
            return matrix
        # A table from customers to sites has no distances between sites, yet the row of a site
        # that is not a medoid needs a cluster.
        is_site = self.find_sites(origins)
        estimates = self.estimate_site_distances(origins[is_site], columns)
        factors = 1 + _MISSING_PAIR_SPREAD * estimates / self.max_distance
        site_rows = np.minimum(matrix[is_site], self.missing_distance * factors)
        np.minimum(matrix, self.missing_distance, out=matrix)
        matrix[is_site] = site_rows
        return matrix

    def find_missing_pairs(self, reduced_distances: Floats) -> Bools:
        """Return a mask of the `reduced_distances` that stand for missing pairs."""
        return reduced_distances >= self.missing_distance

    def find_sites(self, ids: Ints) -> Bools:
        """Return a mask of the `ids` that are sites."""
        return _search_ids(self.site_ids, ids)[1]

    def find_rows_needing_service(self, rows: Matrix, weights: Floats) -> Bools:
        """Return a mask of the `rows` that need a route to a medoid: all but sites of weight 0."""
        return (weights > 0) | ~self.find_sites(get_table_indices(rows))

    def find_connected_ids(self) -> Bools:
        """Return, for every id, whether it has a distance to any of `column_ids`."""
        return np.asarray(self.distances.min(axis=1) < np.inf)

    def select_sites(self, site_ids: Ints) -> "TableMetric":
        """Return the metric of only the columns of `site_ids`, which is smaller to send."""
        column_ids = np.unique(site_ids)
        distances = self.distances.take(np.searchsorted(self.column_ids, column_ids), axis=1)
        return replace(self, distances=distances, column_ids=column_ids)

    def estimate_site_distances(self, site_ids: Ints, columns: Ints) -> Floats:
        """Estimate the distance from each of `site_ids` to each column, via its nearest origin.

        The estimate is twice `max_distance` if that origin has no distance to the column.
        """
        sites = np.searchsorted(self.site_ids, site_ids)
        estimates = _gather_elements(self.distances, self.nearest_origins[sites], columns)
        estimates += self.nearest_distances[sites, None]
        return np.minimum(estimates, 2 * self.max_distance)


@dataclass(frozen=True, eq=False)
class ProximityMetric(Metric):
    """How near two ids of `table` are: the lesser distance of both directions, or an estimate.

    It is symmetric, and 0 only from an id to itself. It guides searches, and is never a cost.
    """

    table: TableMetric

    def compute_matrix(self, rows: Matrix, references: ReferencePoints) -> Floats:
        """Return the proximity of every row to every point."""
        row_ids = get_table_indices(rows)
        point_ids = get_table_indices(references.points)
        matrix = np.minimum(
            self._look_up_distances(row_ids, point_ids),
            self._look_up_distances(point_ids, row_ids).T,
        )
        max_proximity = 2 * self.table.max_distance
        np.clip(matrix, MIN_DIVISOR, max_proximity, out=matrix)
        matrix[row_ids[:, None] == point_ids] = 0
        matrix[row_ids == ABSENT_INDEX] = max_proximity
        matrix[:, point_ids == ABSENT_INDEX] = max_proximity
        return np.ascontiguousarray(matrix)

    def _look_up_distances(self, origins: Ints, destinations: Ints) -> Floats:
        """Return the distances, estimated between sites that have none, and else infinite."""
        table = self.table
        columns, is_column = _search_ids(table.column_ids, destinations)
        matrix = _gather_elements(table.distances, origins, columns)
        is_estimated = table.find_sites(origins) & np.isinf(matrix).any(axis=1)
        known = matrix[is_estimated]
        estimates = table.estimate_site_distances(origins[is_estimated], columns)
        matrix[is_estimated] = np.where(np.isinf(known), estimates, known)
        matrix[:, ~is_column] = np.inf
        return matrix


def create_table_measure(metric: TableMetric) -> DistanceMeasure:
    """Return the distance measure that looks up its distances with `metric`."""
    input_spec = InputSpec(has_coordinates=False)
    return DistanceMeasure(TABLE_MEASURE_NAME, metric, DistanceScale(), input_spec)


def _gather_elements(matrix: Floats, rows: Ints, columns: Ints) -> Floats:
    """Return `matrix[np.ix_(rows, columns)]`. One flat index is several times as fast."""
    elements: Floats = matrix.take(rows[:, None] * matrix.shape[1] + columns)
    return elements


def _search_ids(sorted_ids: Ints, ids: Ints) -> tuple[Ints, Bools]:
    """Return the index of each of `ids` in `sorted_ids`, and a mask of those that were found."""
    indices = np.minimum(np.searchsorted(sorted_ids, ids), len(sorted_ids) - 1)
    return indices, sorted_ids[indices] == ids
