"""Scales convert a metric's reduced distances to the distances that users see."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from sparkkm.core.kernels.arrays import Floats

# The mean radius of the WGS 84 ellipsoid.
EARTH_RADIUS_KM = 6371.0088
# Under `maxDistance`, an outlier costs this many times that distance, so that coverage comes first.
OUTLIER_PENALTY_FACTOR = 2.0**20


@dataclass(frozen=True)
class DistanceScale:
    """The identity scale, and the base of the others. Every scale is nondecreasing.

    Attributes:
        cost_factor: The cost that k-means reports for a reduced distance of 1.
    """

    cost_factor: ClassVar[float] = 1.0

    def to_distances(self, reduced_distances: Floats) -> Floats:
        """Convert reduced distances, such as squared ones, to the distances that users see."""
        return reduced_distances

    def to_distances_below(self, reduced_distances: Floats, cutoffs: Floats) -> Floats:
        """Convert a (rows, points) matrix. Entries from a row's cutoff on may become infinite."""
        return self.to_distances(reduced_distances)


class SquareRootScale(DistanceScale):
    """From a squared Euclidean distance to the Euclidean distance."""

    def to_distances(self, reduced_distances: Floats) -> Floats:
        """Return the Euclidean distances, given their squares."""
        return np.sqrt(reduced_distances)


class CosineScale(DistanceScale):
    """From the squared distance between unit vectors to 1 - cosine, which is half of it."""

    cost_factor = 0.5

    def to_distances(self, reduced_distances: Floats) -> Floats:
        """Convert squared distances between unit vectors to cosine distances, 1 - cosine."""
        return reduced_distances * self.cost_factor


class GreatCircleScale(DistanceScale):
    """From a squared chord through the Earth to the great-circle distance, in kilometers."""

    def to_distances(self, reduced_distances: Floats) -> Floats:
        """Convert squared chord lengths to great-circle distances in km. Infinity is kept."""
        diameter = 2 * EARTH_RADIUS_KM
        arcs: Floats = diameter * np.arcsin(np.minimum(np.sqrt(reduced_distances) / diameter, 1))
        return np.where(np.isinf(reduced_distances), np.inf, arcs)

    def to_distances_below(self, reduced_distances: Floats, cutoffs: Floats) -> Floats:
        """Convert only the entries below their row's cutoff, since an arcsine is expensive."""
        distances = np.full(reduced_distances.shape, np.inf)
        indices = np.flatnonzero(reduced_distances < cutoffs[:, None])
        distances.ravel()[indices] = self.to_distances(reduced_distances.ravel()[indices])
        return distances


@dataclass(frozen=True)
class PenalizedScale(DistanceScale):
    """The scale `base`, plus a large penalty for each distance above `outlier_threshold`."""

    base: DistanceScale
    outlier_threshold: float

    def to_distances(self, reduced_distances: Floats) -> Floats:
        """Return the distances of `base`, plus a constant penalty beyond `outlier_threshold`.

        The threshold is a distance. The penalty makes a fit cover rows before it lowers distances.
        """
        distances = self.base.to_distances(reduced_distances)
        return add_outlier_penalty(distances, self.outlier_threshold)

    def to_distances_below(self, reduced_distances: Floats, cutoffs: Floats) -> Floats:
        """Convert a (rows, points) matrix to distances, plus a penalty above the threshold.

        Entries at or above their row's value in `cutoffs` may become infinite.
        """
        distances = self.base.to_distances_below(reduced_distances, cutoffs)
        return add_outlier_penalty(distances, self.outlier_threshold)


def add_outlier_penalty(distances: Floats, outlier_threshold: float | None) -> Floats:
    """Add a large constant to the `distances` above `outlier_threshold`, if there is one."""
    if outlier_threshold is None:
        return distances
    penalty = OUTLIER_PENALTY_FACTOR * outlier_threshold
    return distances + (distances > outlier_threshold) * penalty
