"""The positions that centers may take: any point (k-means), or candidate rows (k-medoids).

Trimmed and constrained searches move centers through `CenterDomain`, and so serve both algorithms.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sparkkm.core.distances.center_statistics import CandidateValueStatistic
from sparkkm.core.distances.measures import CentroidMeasure, DistanceMeasure
from sparkkm.core.distances.scales import add_outlier_penalty
from sparkkm.core.kernels.arrays import (
    Floats,
    Ints,
    Matrix,
    generate_slices,
    group_by_label,
    sum_by_label,
    to_dense,
)
from sparkkm.core.kernels.block import Block
from sparkkm.core.kernels.center_updaters import CenterUpdater
from sparkkm.core.kernels.pairwise import ReferencePoints
from sparkkm.core.kernels.sums import CompensatedSum
from sparkkm.core.local_search.relocation import relocate_centers

# The limit on the feature values of the candidate medoids that one pass carries.
MAX_CANDIDATE_ELEMENTS = 2**24
# The limit on the elements of a table of distances from points to candidates.
_MAX_TABLE_ELEMENTS = 2**21
_UNASSIGNED = -1


@dataclass(frozen=True)
class DiscreteCentersTuning:
    """How an update of `DiscreteCenters` shortlists candidates."""

    # The number of candidates near each cluster's centroid whose cost is evaluated.
    shortlist_size: int = 16
    # The number of steps from the mean toward the geometric median, which serves as the centroid.
    median_steps: int = 3


class CenterSet(NamedTuple):
    """Centers of shape (k, features), with their indices among the candidates if they have any."""

    centers: Floats
    candidate_indices: Ints | None = None


class LabeledRows(NamedTuple):
    """Rows in memory with their cluster indices, and under constraints each cluster's price."""

    rows: Block
    labels: Ints
    prices: Floats | None = None


class CenterDomain(ABC):
    """The set of allowed center positions, and the operations that move centers within it."""

    # The first this many centers never move.
    fixed_count: int

    @abstractmethod
    def project_points(self, points: Floats) -> CenterSet:
        """Return one allowed center on or near each of `points`."""

    @abstractmethod
    def relocate_centers(self, center_set: CenterSet, clusters: Ints, points: Floats) -> CenterSet:
        """Return `center_set` with the center of each of `clusters` on or near its point."""

    @abstractmethod
    def create_updater(self, center_set: CenterSet, sample: LabeledRows) -> CenterUpdater:
        """Return an updater that computes new centers from sums over one pass of all rows.

        `sample` supplies the alternatives that the pass evaluates, for medians, modes and medoids.
        """

    @abstractmethod
    def compute_centers_from_sums(
        self, updater: CenterUpdater, sums: CompensatedSum, weights: Floats
    ) -> tuple[CenterSet, float]:
        """Return the new centers and the decrease in cost, from the `sums` of `updater`.

        `weights` is the total weight of each cluster.
        """

    @abstractmethod
    def update_centers(self, center_set: CenterSet, members: LabeledRows) -> CenterSet:
        """Return the best allowed center for each cluster of `members`, which are in memory."""


@dataclass(frozen=True)
class ContinuousCenters(CenterDomain):
    """Centers may be any points."""

    measure: CentroidMeasure
    fixed_count = 0

    def project_points(self, points: Floats) -> CenterSet:
        """Return `points` themselves as the centers."""
        return CenterSet(points)

    def relocate_centers(self, center_set: CenterSet, clusters: Ints, points: Floats) -> CenterSet:
        """Return `center_set` with the centers of `clusters` replaced by `points`."""
        return CenterSet(relocate_centers(center_set.centers, clusters, points))

    def create_updater(self, center_set: CenterSet, sample: LabeledRows) -> CenterUpdater:
        """Return the measure's updater of means, medians or modes."""
        return self.measure.create_center_updater(
            center_set.centers, lambda: (sample.rows, sample.labels)
        )

    def compute_centers_from_sums(
        self, updater: CenterUpdater, sums: CompensatedSum, weights: Floats
    ) -> tuple[CenterSet, float]:
        """Return the centroids that `sums` imply, and the decrease in cost."""
        centers, cost_decrease = updater.compute_centers(sums, weights)
        return CenterSet(centers), cost_decrease

    def update_centers(self, center_set: CenterSet, members: LabeledRows) -> CenterSet:
        """Return the centroid of each cluster of `members`."""
        rows, labels, _ = members
        return CenterSet(self.measure.compute_centers(rows, labels, center_set.centers))


@dataclass(frozen=True)
class DiscreteCenters(CenterDomain):
    """Centers must be different rows of `candidates`, whose first `fixed_count` rows are fixed.

    A row beyond `outlier_threshold` from its center pays the outlier penalty.
    """

    measure: DistanceMeasure
    outlier_threshold: float | None
    candidates: Block
    fixed_count: int
    tuning: DiscreteCentersTuning

    def get_center_set(self, candidate_indices: Ints) -> CenterSet:
        """Return the center set that consists of the candidates at `candidate_indices`."""
        return CenterSet(to_dense(self.candidates.values[candidate_indices]), candidate_indices)

    def project_points(self, points: Floats) -> CenterSet:
        """Return the medoids of fixedIds, then the nearest unused candidate to each later point."""
        clusters = np.arange(len(points))
        indices = np.where(clusters < self.fixed_count, clusters, _UNASSIGNED)
        self._assign_candidates(indices, clusters[self.fixed_count :], points[self.fixed_count :])
        return self.get_center_set(indices)

    def relocate_centers(self, center_set: CenterSet, clusters: Ints, points: Floats) -> CenterSet:
        """Move the center of each of `clusters` to the unused candidate nearest to its point."""
        assert center_set.candidate_indices is not None
        indices = center_set.candidate_indices.copy()
        indices[clusters] = _UNASSIGNED
        self._assign_candidates(indices, clusters, points)
        return self.get_center_set(indices)

    def create_updater(self, center_set: CenterSet, sample: LabeledRows) -> CenterUpdater:
        """Return an updater that replaces each medoid by the cheapest row of a shortlist.

        The shortlist has the medoid itself, and the candidate rows nearest to the centroid of its
        cluster in `sample`. The medoids of fixedIds are never replaced.
        """
        assert center_set.candidate_indices is not None
        max_size = MAX_CANDIDATE_ELEMENTS // center_set.centers.size
        shortlist_size = int(np.clip(max_size, 2, self.tuning.shortlist_size))
        centroids = self._compute_centroids(center_set.centers, sample)
        nearest = self._find_nearest_candidates(centroids, shortlist_size)
        shortlists = np.column_stack([center_set.candidate_indices, nearest])
        opening_costs = self.compute_opening_costs(shortlists, sample)
        opening_costs[: self.fixed_count, 1:] = np.inf
        return _MedoidUpdater(center_set.centers, self, shortlists, opening_costs)

    def compute_opening_costs(self, shortlists: Ints, sample: LabeledRows) -> Floats:
        """Return the cost of choosing each candidate in `shortlists`, besides that of its rows.

        `shortlists` has shape (k, size), and its first column is the current medoid.
        """
        return np.zeros(shortlists.shape)

    def compute_centers_from_sums(
        self, updater: CenterUpdater, sums: CompensatedSum, weights: Floats
    ) -> tuple[CenterSet, float]:
        """Return each cluster's cheapest medoid according to `sums`, and the decrease in cost."""
        assert isinstance(updater, _MedoidUpdater)
        candidate_indices, cost_decrease = updater.choose_candidates(sums)
        return self.get_center_set(candidate_indices), cost_decrease

    def update_centers(self, center_set: CenterSet, members: LabeledRows) -> CenterSet:
        """Return new medoids: for each cluster of `members`, the cheapest row near its centroid."""
        rows, labels, _ = members
        updater = self.create_updater(center_set, members)
        sums = updater.create_sums()
        updater.add_rows(sums, labels, rows.values, rows.weights)
        weights = sum_by_label(labels, rows.weights, len(center_set.centers))
        return self.compute_centers_from_sums(updater, sums, weights)[0]

    def _compute_centroids(self, centers: Floats, members: LabeledRows) -> Floats:
        """Return approximately where the medoids would lie if they could be any points."""
        measure = self.measure
        if not isinstance(measure, CentroidMeasure):
            return centers
        rows, labels, _ = members
        centroids = measure.compute_centers(rows, labels, centers)
        if isinstance(measure.center_statistic, CandidateValueStatistic):  # medians or modes
            return centroids
        for _ in range(self.tuning.median_steps):
            reduced_distances = measure.compute_paired_reduced_distances(
                rows.values, ReferencePoints(centroids), labels
            )
            centroids = measure.move_toward_medians(rows, labels, reduced_distances, centroids)
        return centroids

    def _find_nearest_candidates(self, points: Floats, count: int) -> Ints:
        """Return the sorted indices of the `count` candidates nearest to each of `points`."""
        count = min(count, len(self.candidates))
        nearest = np.empty((len(points), count), np.int64)
        for chunk in generate_slices(0, len(points), _MAX_TABLE_ELEMENTS // len(self.candidates)):
            table = self._compute_reduced_distances(points[chunk])
            nearest[chunk] = np.sort(np.argpartition(table, count - 1, axis=1)[:, :count], axis=1)
        return nearest

    def _assign_candidates(self, indices: Ints, clusters: Ints, points: Floats) -> None:
        """Set `indices` of each of `clusters` to the unused candidate nearest to its point."""
        for chunk in generate_slices(0, len(points), _MAX_TABLE_ELEMENTS // len(self.candidates)):
            table = self._compute_reduced_distances(points[chunk])
            for cluster, reduced_distances in zip(clusters[chunk], table, strict=True):
                reduced_distances[indices[indices != _UNASSIGNED]] = np.inf
                indices[cluster] = reduced_distances.argmin()

    def _compute_reduced_distances(self, points: Floats) -> Floats:
        """Return how near each of `points` is to each candidate, in shape (points, candidates)."""
        measure = self.measure.proximity_measure
        table = measure.compute_reduced_distances(self.candidates.values, ReferencePoints(points))
        return np.ascontiguousarray(table.T)


class _MedoidUpdater(CenterUpdater):
    """Sums each cluster's cost around each of its shortlisted candidates, the current one first."""

    def __init__(
        self, centers: Floats, domain: DiscreteCenters, shortlists: Ints, opening_costs: Floats
    ) -> None:
        super().__init__(centers)
        # The domain itself is not kept, because its candidates would be sent to every task.
        self._measure = domain.measure
        self._outlier_threshold = domain.outlier_threshold
        self._shortlists = shortlists
        self._opening_costs = opening_costs
        self._points = [
            ReferencePoints(domain.get_center_set(shortlist).centers) for shortlist in shortlists
        ]

    def create_sums(self) -> CompensatedSum:
        """Return a zeroed cost for each cluster's possible medoids, shape (k, shortlist size)."""
        return CompensatedSum.zeros(*self._shortlists.shape)

    def add_rows(self, sums: CompensatedSum, labels: Ints, rows: Matrix, weights: Floats) -> None:
        """Add the cost of each row around each candidate of its cluster to `sums`."""
        for cluster, members in group_by_label(labels):
            table = self._measure.compute_reduced_distances(rows[members], self._points[cluster])
            costs = add_outlier_penalty(self._measure.to_distances(table), self._outlier_threshold)
            sums.add_rows(labels[members], costs, weights[members])

    def choose_candidates(self, sums: CompensatedSum) -> tuple[Ints, float]:
        """Return a different candidate index for each cluster, and the decrease in cost."""
        costs = sums.to_array() + self._opening_costs
        chosen = self._shortlists[:, 0].copy()
        gains = costs[:, :1] - costs
        gains[np.isin(self._shortlists, chosen)] = 0
        used = set(chosen.tolist())
        cost_decrease = 0.0
        for cluster in np.flatnonzero(gains.max(axis=1) > 0):
            candidate = int(self._shortlists[cluster, gains[cluster].argmax()])
            if candidate not in used:
                used.add(candidate)
                chosen[cluster] = candidate
                cost_decrease += gains[cluster].max()
        return chosen, float(cost_decrease)

    def compute_centers(self, sums: CompensatedSum, weights: Floats) -> tuple[Floats, float]:
        """Return the features of the chosen candidates, and the decrease in cost."""
        chosen, cost_decrease = self.choose_candidates(sums)
        columns = (self._shortlists == chosen[:, None]).argmax(axis=1)
        centers = [self._points[cluster].points[column] for cluster, column in enumerate(columns)]
        return np.array(centers), cost_decrease
