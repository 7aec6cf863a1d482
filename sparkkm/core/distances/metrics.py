"""Metrics compute reduced distances between embedded rows and points, and find the nearest points.

A reduced distance orders pairs as the true distance does: it is the squared distance for the
Euclidean metric, and the distance itself for the others.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from sparkkm.core.kernels import gower
from sparkkm.core.kernels.argmin import AMBIGUOUS_LABEL, find_unambiguous_labels
from sparkkm.core.kernels.arrays import Bools, Floats, Ints, Matrix, is_sparse
from sparkkm.core.kernels.nearest_n import (
    NearestN,
    find_nearest_n_by_kd_tree,
    find_nearest_n_by_matrix,
    find_nearest_n_by_products,
)
from sparkkm.core.kernels.nearest_two import (
    NearestTwo,
    find_nearest_two_by_matrix,
    find_nearest_two_by_products,
    find_nearest_two_by_sums,
    is_direct_sum_faster,
    is_kd_tree_faster,
)
from sparkkm.core.kernels.pairwise import (
    ABSOLUTE,
    SQUARED,
    ReferencePoints,
    compute_reduced_matrix,
    compute_reduced_pairs,
)
from sparkkm.core.kernels.pruning import find_nearest_by_pruning, is_pruning_faster
from sparkkm.core.kernels.threads import parallel_for
from sparkkm.errors import InputError


class Metric(ABC):
    """A reduced distance. Only `compute_matrix` is required; the searches default to using it."""

    @abstractmethod
    def compute_matrix(self, rows: Matrix, references: ReferencePoints) -> Floats:
        """Return the reduced distance from every row to every point, of shape (rows, points)."""

    def find_nearest_n(self, rows: Matrix, references: ReferencePoints, n: int) -> NearestN:
        """Return each row's `n` nearest points, nearest first."""
        return find_nearest_n_by_matrix(self.compute_matrix, rows, references, n)

    def find_nearest_two(self, rows: Matrix, references: ReferencePoints) -> NearestTwo:
        """Return each row's two nearest points."""
        return find_nearest_two_by_matrix(self.compute_matrix, rows, references)

    def find_nearest(self, rows: Matrix, references: ReferencePoints) -> tuple[Ints, Floats]:
        """Return the index of each row's nearest point, and its reduced distance to it."""
        return self.find_nearest_two(rows, references)[:2]

    def find_nearest_labels(self, rows: Matrix, references: ReferencePoints) -> Ints:
        """Return the index of each row's nearest point."""
        return self.find_nearest(rows, references)[0]

    def to_metric_distances(self, reduced_distances: Floats) -> Floats:
        """Convert reduced distances to distances that obey the triangle inequality."""
        return reduced_distances

    @property
    def proximity_metric(self) -> "Metric":
        """The metric between centers or candidates. It differs only for a distance table."""
        return self

    @property
    def has_forbidden_pairs(self) -> bool:
        """Whether some rows must not be assigned to some centers, which a sample cannot ensure."""
        return False

    def find_missing_pairs(self, reduced_distances: Floats) -> Bools | None:
        """Return a mask of the values that stand for no distance, or None if none can."""
        return None


class FeaturewiseMetric(Metric):
    """A metric with one term for each feature, so that a center can be found feature by feature."""

    term_kind: int

    @abstractmethod
    def compute_pairs(
        self, rows: Matrix, row_indices: Ints, references: ReferencePoints, labels: Ints
    ) -> Floats:
        """Return the reduced distance from each row `row_indices[i]` to point `labels[i]`."""


@dataclass(frozen=True)
class AdditiveMetric(FeaturewiseMetric):
    """The sum over all features of the term that `term_kind` selects."""

    term_kind: int

    def compute_matrix(self, rows: Matrix, references: ReferencePoints) -> Floats:
        """Return the sum of terms for every row and point."""
        return compute_reduced_matrix(self.term_kind, rows, references)

    def compute_pairs(
        self, rows: Matrix, row_indices: Ints, references: ReferencePoints, labels: Ints
    ) -> Floats:
        """Return the sum of terms for each row `row_indices[i]` and point `labels[i]`."""
        return compute_reduced_pairs(self.term_kind, rows, row_indices, references, labels)

    def find_nearest_two(self, rows: Matrix, references: ReferencePoints) -> NearestTwo:
        """Return each row's two nearest points, without a distance matrix if `rows` is dense."""
        if is_sparse(rows):
            return super().find_nearest_two(rows, references)
        return find_nearest_two_by_sums(self.term_kind, rows, references)


@dataclass(frozen=True)
class SquaredEuclideanMetric(AdditiveMetric):
    """The squared Euclidean distance. Dense rows are searched by matrix product or k-d tree."""

    term_kind: int = SQUARED

    def find_nearest_n(self, rows: Matrix, references: ReferencePoints, n: int) -> NearestN:
        """Return each row's `n` nearest points, by the fastest method for their shape."""
        if is_sparse(rows):
            return super().find_nearest_n(rows, references, n)
        if is_kd_tree_faster(*references.points.shape) and n < len(references):
            return find_nearest_n_by_kd_tree(rows, references, n)
        return find_nearest_n_by_products(rows, references, n)

    def find_nearest_two(self, rows: Matrix, references: ReferencePoints) -> NearestTwo:
        """Return each row's two nearest points, by the fastest method for their shape."""
        if is_sparse(rows) or is_direct_sum_faster(rows, len(references)):
            return super().find_nearest_two(rows, references)
        if is_kd_tree_faster(*references.points.shape):
            return find_nearest_n_by_kd_tree(rows, references, 2).to_nearest_two()
        return find_nearest_two_by_products(rows, references)

    def find_nearest(self, rows: Matrix, references: ReferencePoints) -> tuple[Ints, Floats]:
        """Return each row's nearest point and squared distance, with pruning if that is faster."""
        if not _uses_products(rows, references) or is_direct_sum_faster(rows, len(references)):
            return super().find_nearest(rows, references)
        if not is_pruning_faster(len(rows), references):
            return self._find_nearest_by_products(rows, references)
        labels, distances = find_nearest_by_pruning(rows, references)
        ambiguous = (labels == AMBIGUOUS_LABEL).nonzero()[0]
        if 2 * len(ambiguous) > len(rows):  # copying them would take longer than repeating the rest
            return self._find_nearest_by_products(rows, references)
        if len(ambiguous):
            nearest = self._find_nearest_by_products(rows[ambiguous], references)
            labels[ambiguous], distances[ambiguous] = nearest
        return labels, distances

    def find_nearest_labels(self, rows: Matrix, references: ReferencePoints) -> Ints:
        """Return each row's nearest point, using float64 only where float32 is ambiguous."""
        if not _uses_products(rows, references) or is_pruning_faster(len(rows), references):
            return super().find_nearest_labels(rows, references)
        return self._find_labels_by_products(rows, references, None)

    def to_metric_distances(self, reduced_distances: Floats) -> Floats:
        """Return the Euclidean distances, given their squares."""
        return np.sqrt(reduced_distances)

    def _find_nearest_by_products(
        self, rows: Floats, references: ReferencePoints
    ) -> tuple[Ints, Floats]:
        """Return each row's nearest point in `references` and squared distance, without pruning."""
        distances = np.empty(len(rows))
        return self._find_labels_by_products(rows, references, distances), distances

    def _find_labels_by_products(
        self, rows: Floats, references: ReferencePoints, distances: Floats | None
    ) -> Ints:
        """Return each row's nearest point. `distances`, unless None, gets the squared distance."""
        labels = find_unambiguous_labels(rows, references, distances=distances)
        ambiguous = (labels == AMBIGUOUS_LABEL).nonzero()[0]
        if len(ambiguous):
            nearest = self.find_nearest_two(rows[ambiguous], references)
            labels[ambiguous] = nearest.labels
            if distances is not None:
                distances[ambiguous] = nearest.reduced_distances
        return labels


def _uses_products(rows: Matrix, references: ReferencePoints) -> bool:
    """Return whether `rows` are dense, and a k-d tree of `references` would not be faster."""
    return not (is_sparse(rows) or is_kd_tree_faster(*references.points.shape))


@dataclass(frozen=True, eq=False)
class GowerMetric(FeaturewiseMetric):
    """The weighted mean of capped absolute differences, over the features that are not missing."""

    terms: gower.GowerTerms
    term_kind: int = ABSOLUTE

    def compute_matrix(self, rows: Matrix, references: ReferencePoints) -> Floats:
        """Return Gower's distance from every row to every point."""
        matrix = np.empty((len(rows), len(references)))
        transposed = references.transposed

        def fill_range(start: int, stop: int) -> None:
            """Compute the matrix rows from `start` to `stop`."""
            gower.fill_matrix(self.terms, rows[start:stop], transposed, matrix[start:stop])

        parallel_for(fill_range, len(rows), 4 * matrix.size * rows.shape[1])
        return matrix

    def compute_pairs(
        self, rows: Matrix, row_indices: Ints, references: ReferencePoints, labels: Ints
    ) -> Floats:
        """Return Gower's distance from each row `row_indices[i]` to point `labels[i]`."""
        distances = np.empty(len(labels))
        gower.fill_pairs(self.terms, rows, row_indices, references.points, labels, distances)
        return distances


@dataclass(frozen=True)
class CallableMetric(Metric):
    """A user's `function(rows, centers)`, which returns their matrix of distances."""

    name: str
    function: Callable[[Floats, Floats], Any]

    def compute_matrix(self, rows: Matrix, references: ReferencePoints) -> Floats:
        """Call the user's function, and raise InputError if its result is not a distance matrix."""
        matrix = np.array(self.function(rows, references.points), dtype=np.float64, order="C")
        expected_shape = (len(rows), len(references))
        if matrix.shape != expected_shape:
            raise InputError(
                f"The function of distanceMeasure='{self.name}' returned shape {matrix.shape} for "
                f"{len(rows)} rows and {len(references)} centers. It must return one distance for "
                f"each pair, in shape {expected_shape}."
            )
        is_valid = (matrix >= 0) & (matrix < np.inf)
        if not is_valid.all():
            raise InputError(
                f"The function of distanceMeasure='{self.name}' returned a negative, infinite or "
                f"NaN value ({matrix[~is_valid][0]}). Use a large finite number for pairs that "
                "must not be in one cluster."
            )
        return matrix
