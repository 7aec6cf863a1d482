"""Input specifications: which rows a distance measure accepts, and how it embeds them."""

from dataclasses import dataclass

import numpy as np

from sparkkm.core.distances.scales import EARTH_RADIUS_KM
from sparkkm.core.kernels.arrays import Bools, Floats, Matrix, compute_squared_norms, is_sparse
from sparkkm.core.kernels.block import Block
from sparkkm.core.kernels.gower import MAX_MAGNITUDE, MISSING_VALUE

EMPTY_ROW_REASON = "is missing in every feature"


@dataclass(frozen=True)
class InputSpec:
    """Numeric rows that are measured as they are, and the base of the other specifications.

    Attributes:
        supports_sparse: Whether rows may stay sparse.
        supports_float32: Whether float32 rows can be measured without a float64 copy.
        supports_missing: Whether a value may be missing, and needs no imputation.
        is_order_invariant: Whether permuting the features leaves every distance unchanged.
        uses_category_codes: Whether a category column is one feature, its code, and not one-hot.
        is_nominal: Whether values are only tested for equality, so any column types can be mixed.
        is_geographic: Whether the two features are a latitude and a longitude, in degrees.
        is_mean_imputed: Whether the mean is valid to impute. If not, see `compute_impute_values`.
        has_coordinates: False under distanceTable, where the only feature is an index into it.
        undefined_reason: What is wrong with the rows that `find_undefined_rows` reports.
    """

    supports_sparse: bool = False
    supports_float32: bool = False
    supports_missing: bool = False
    is_order_invariant: bool = True
    uses_category_codes: bool = False
    is_nominal: bool = False
    is_geographic: bool = False
    is_mean_imputed: bool = True
    has_coordinates: bool = True
    undefined_reason: str = ""

    def compute_impute_values(self, block: Block, means: Floats) -> Floats:
        """Return the value to impute for each feature. `block` is in original units, with NaN."""
        return means

    def find_undefined_rows(self, rows: Matrix) -> Bools | None:
        """Return a mask of the rows that have no distance, or None if every row has one."""
        return None

    def embed_rows(self, rows: Matrix) -> Matrix:
        """Map scaled rows to the coordinates in which the metric measures them."""
        return rows

    def restore_points(self, points: Floats) -> Floats:
        """Map embedded points back to scaled features, as far as `embed_rows` can be inverted."""
        return points


@dataclass(frozen=True)
class NominalSpec(InputSpec):
    """Values of any type that are only tested for equality."""

    uses_category_codes: bool = True
    is_nominal: bool = True
    is_mean_imputed: bool = False

    def compute_impute_values(self, block: Block, means: Floats) -> Floats:
        """Return the weighted mode of each feature, or its rounded mean if `block` has no value."""
        modes = np.rint(means)
        for feature, column in enumerate(block.values.T):
            is_present = ~np.isnan(column)
            values, inverse = np.unique(column[is_present], return_inverse=True)
            if len(values):
                modes[feature] = values[np.bincount(inverse, block.weights[is_present]).argmax()]
        return modes


@dataclass(frozen=True)
class MixedTypeSpec(InputSpec):
    """Numbers and category codes, any of which may be missing, for Gower's distance."""

    supports_missing: bool = True
    uses_category_codes: bool = True
    undefined_reason: str = EMPTY_ROW_REASON

    def find_undefined_rows(self, rows: Matrix) -> Bools:
        """Return a mask of the rows in which every value is missing."""
        return np.asarray(np.isnan(rows).all(axis=1))

    def embed_rows(self, rows: Matrix) -> Matrix:
        """Replace NaN by the sentinel `MISSING_VALUE`, and clip the other values away from it."""
        return np.where(np.isnan(rows), MISSING_VALUE, np.clip(rows, -MAX_MAGNITUDE, MAX_MAGNITUDE))

    def restore_points(self, points: Floats) -> Floats:
        """Replace the sentinel `MISSING_VALUE` by NaN."""
        return np.where(points == MISSING_VALUE, np.nan, points)


@dataclass(frozen=True)
class DirectionSpec(InputSpec):
    """Nonzero vectors of which only the direction matters."""

    supports_sparse: bool = True
    undefined_reason: str = "is all zeros, which has no direction for the cosine distance"

    def find_undefined_rows(self, rows: Matrix) -> Bools:
        """Return a mask of the rows whose norm is 0."""
        is_zero: Bools = compute_squared_norms(rows) == 0
        return is_zero

    def embed_rows(self, rows: Matrix) -> Matrix:
        """Normalize each row to unit length."""
        norms = np.sqrt(compute_squared_norms(rows))
        if not is_sparse(rows):
            return rows / norms[:, None]
        normalized = rows.copy()
        normalized.data /= np.repeat(norms, np.diff(rows.indptr))
        return normalized


@dataclass(frozen=True)
class GeographicSpec(InputSpec):
    """A latitude and a longitude, in degrees."""

    is_order_invariant: bool = False
    is_geographic: bool = True
    is_mean_imputed: bool = False
    undefined_reason: str = "has a latitude outside -90..90 or a longitude outside -360..360"

    def compute_impute_values(self, block: Block, means: Floats) -> Floats:
        """Return the mean latitude and the circular mean longitude: 180, for 179 and -179."""
        resultant = np.nansum(block.weights * np.exp(1j * np.radians(block.values[:, 1])))
        return np.array([means[0], np.angle(resultant, deg=True)])

    def find_undefined_rows(self, rows: Matrix) -> Bools:
        """Return a mask of the rows whose latitude or longitude is out of range."""
        is_out_of_range: Bools = (np.abs(rows[:, 0]) > 90) | (np.abs(rows[:, 1]) > 360)
        return is_out_of_range

    def embed_rows(self, rows: Matrix) -> Matrix:
        """Convert (latitude, longitude) to Cartesian (x, y, z) on the Earth, in kilometers."""
        latitudes, longitudes = np.radians(np.ascontiguousarray(rows.T))
        axis_distances = EARTH_RADIUS_KM * np.cos(latitudes)
        x = axis_distances * np.cos(longitudes)
        y = axis_distances * np.sin(longitudes)
        z = EARTH_RADIUS_KM * np.sin(latitudes)
        return np.column_stack([x, y, z])

    def restore_points(self, points: Floats) -> Floats:
        """Convert Cartesian (x, y, z) to (latitude, longitude), in degrees."""
        x, y, z = points.T
        radians = np.column_stack([np.arctan2(z, np.hypot(x, y)), np.arctan2(y, x)])
        degrees: Floats = np.degrees(radians)
        return degrees
