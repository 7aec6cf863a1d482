"""The fuzzy membership of a row in its cluster, as in fuzzy c-means with m=2 (Bezdek, 1981)."""

import numpy as np

from sparkkm.core.distances.measures import DistanceMeasure
from sparkkm.core.kernels.arrays import Floats, Ints, Matrix
from sparkkm.core.kernels.pairwise import ReferencePoints, map_matrix_tiles


def compute_memberships(
    measure: DistanceMeasure, rows: Matrix, centers: ReferencePoints, labels: Ints
) -> Floats:
    """Return each row's 1/d^2 to its center in `labels`, over the sum of 1/d^2 to all `centers`.

    A row at a distance of 0 belongs equally to the centers at that distance, and to no other. A
    pair that a distance table lacks has a membership of 0.
    """
    memberships = np.empty(len(labels))

    def fill_tile(tile: slice, reduced_distances: Floats) -> None:
        """Compute the memberships of the rows in `tile`."""
        distances = measure.to_reported_distances(reduced_distances)
        memberships[tile] = convert_to_memberships(distances, labels[tile])

    map_matrix_tiles(fill_tile, measure.compute_reduced_distances, rows, centers)
    return memberships


def convert_to_memberships(distances: Floats, labels: Ints) -> Floats:
    """Return what `compute_memberships` does, given the `distances` of shape (rows, centers)."""
    # Relative to the nearest center, no term can overflow, and the sum is at least 1.
    min_distances = distances.min(axis=1, keepdims=True)
    with np.errstate(invalid="ignore"):
        terms = min_distances / distances
    np.fmin(terms, 1, out=terms)  # replaces the NaN of 0 / 0 and of inf / inf
    terms *= terms
    assigned = (np.arange(len(terms)), labels)
    has_distance = distances[assigned] < np.inf
    memberships: Floats = has_distance * terms[assigned] / terms.sum(axis=1)
    return memberships
