"""Center statistics: the point that minimizes a cluster's total reduced distance.

Each statistic computes centers from rows in memory, and creates the `CenterUpdater` that does so
in a distributed pass.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, TypeAlias

import numpy as np

from sparkkm.core.distances.scales import DistanceScale
from sparkkm.core.kernels.arrays import Bools, Floats, Ints, compute_squared_norms, sum_by_label
from sparkkm.core.kernels.block import Block
from sparkkm.core.kernels.center_updaters import (
    CANDIDATE_VALUE_COUNT,
    CandidateValueUpdater,
    CenterUpdater,
    MeanUpdater,
    compute_median_candidates,
    compute_mode_candidates,
)
from sparkkm.core.kernels.gower import MISSING_VALUE, GowerTerms, GowerUpdater, compute_term_weights
from sparkkm.core.kernels.pairwise import ABSOLUTE, MISMATCH
from sparkkm.core.tolerances import MIN_DIVISOR, MIN_SCALE, ROUNDING_TOLERANCE

# Returns sampled rows and their labels. It is lazy, since a mean does not need them.
LabeledSampleGetter: TypeAlias = Callable[[], tuple[Block, Ints]]

# In a Weiszfeld step, squared distances are at least this fraction of their mean. Otherwise a row
# that coincides with its center would get infinite weight, and the center could never move.
_WEISZFELD_FLOOR_FRACTION = 1e-3


class CenterStatistic(ABC):
    """How the center of a cluster is computed from its rows.

    Attributes:
        sums_per_feature: The totals that a distributed update keeps for each center coordinate.
    """

    sums_per_feature: ClassVar[int]

    @abstractmethod
    def compute_centers(self, block: Block, labels: Ints, old_centers: Floats) -> Floats:
        """Return the exact center of each cluster. An empty cluster keeps its old center."""

    @abstractmethod
    def create_updater(self, centers: Floats, get_sample: LabeledSampleGetter) -> CenterUpdater:
        """Return the distributed update of `centers`."""

    @abstractmethod
    def estimate_merge_costs(
        self, reduced_distances: Floats, weights: Floats, other_weights: Floats
    ) -> Floats:
        """Estimate the cost of merging two clusters, from their weights and center distance."""

    def compute_median_step_weights(
        self, weights: Floats, reduced_distances: Floats, scale: DistanceScale
    ) -> Floats | None:
        """Return row weights under which the centers move toward the least total distance.

        None means that `compute_centers` already minimizes the total distance.
        """
        return None

    def project_means(self, means: Floats, old_centers: Floats) -> Floats:
        """Return the valid center nearest to each mean, or the old center if none is unique."""
        return means


@dataclass(frozen=True)
class MeanStatistic(CenterStatistic):
    """The weighted mean, which minimizes the total squared Euclidean distance."""

    sums_per_feature = 1

    def compute_centers(self, block: Block, labels: Ints, old_centers: Floats) -> Floats:
        """Return the weighted mean of each cluster, passed through `project_means`."""
        updater = MeanUpdater(old_centers, self.project_means)
        sums = updater.create_sums()
        updater.add_rows(sums, labels, block.values, block.weights)
        cluster_weights = sum_by_label(labels, block.weights, len(old_centers))
        return self.project_means(updater.compute_means(sums, cluster_weights), old_centers)

    def create_updater(self, centers: Floats, get_sample: LabeledSampleGetter) -> CenterUpdater:
        """Return an updater that sums each cluster's rows, and moves its center to their mean."""
        return MeanUpdater(centers, self.project_means)

    def estimate_merge_costs(
        self, reduced_distances: Floats, weights: Floats, other_weights: Floats
    ) -> Floats:
        """Return the exact increase in squared distance from merging two clusters (Ward, 1963)."""
        total_weights = np.maximum(weights + other_weights, MIN_DIVISOR)
        return reduced_distances * (weights / total_weights * other_weights)

    def compute_median_step_weights(
        self, weights: Floats, reduced_distances: Floats, scale: DistanceScale
    ) -> Floats:
        """Return the row weights of one step toward the geometric median (Weiszfeld, 1937)."""
        floor = _WEISZFELD_FLOOR_FRACTION * reduced_distances.mean() + MIN_SCALE
        reduced_distances = np.maximum(reduced_distances, floor)
        return np.asarray(weights * (scale.to_distances(reduced_distances) / reduced_distances))


@dataclass(frozen=True)
class SphericalMeanStatistic(MeanStatistic):
    """The weighted mean of rows on a sphere of `radius`, projected back onto that sphere."""

    radius: float

    def project_means(self, means: Floats, old_centers: Floats) -> Floats:
        """Scale each mean to the sphere's radius. A mean at the origin keeps its old center."""
        # Rows that cancel out have no mean direction, and every center costs them the same.
        norms = np.sqrt(compute_squared_norms(means))[:, None] / self.radius
        has_moved = (norms > ROUNDING_TOLERANCE) & (means != old_centers).any(axis=1, keepdims=True)
        return np.where(has_moved, means / np.maximum(norms, ROUNDING_TOLERANCE), old_centers)


class CandidateValueStatistic(CenterStatistic):
    """A statistic that sums cannot give, so a pass evaluates candidate values from a sample."""

    sums_per_feature = CANDIDATE_VALUE_COUNT
    term_kind: ClassVar[int]

    @abstractmethod
    def compute_candidates(self, block: Block, labels: Ints, centers: Floats, count: int) -> Floats:
        """Return likely values of each center coordinate, of shape (k, features, count).

        If `count` is 1, they are the exact statistic of `block`.
        """

    def compute_centers(self, block: Block, labels: Ints, old_centers: Floats) -> Floats:
        """Return the statistic of each feature in each cluster."""
        return np.ascontiguousarray(self.compute_candidates(block, labels, old_centers, 1)[:, :, 0])

    def create_updater(self, centers: Floats, get_sample: LabeledSampleGetter) -> CenterUpdater:
        """Return an updater that sets each center coordinate to the cheapest of a few values.

        Those are its current value, and likely medians or modes from the rows of `get_sample`.
        """
        alternatives = self.compute_candidates(*get_sample(), centers, CANDIDATE_VALUE_COUNT - 1)
        return CandidateValueUpdater(centers, self.term_kind, alternatives)

    def estimate_merge_costs(
        self, reduced_distances: Floats, weights: Floats, other_weights: Floats
    ) -> Floats:
        """Return the cost of moving the lighter cluster's weight to the other's center."""
        return reduced_distances * np.minimum(weights, other_weights)


@dataclass(frozen=True)
class MedianStatistic(CandidateValueStatistic):
    """The weighted median of each feature, which minimizes the total Manhattan distance."""

    term_kind = ABSOLUTE

    def compute_candidates(self, block: Block, labels: Ints, centers: Floats, count: int) -> Floats:
        """Return `count` quantiles around each median."""
        return compute_median_candidates(block, labels, centers, count)


@dataclass(frozen=True)
class ModeStatistic(CandidateValueStatistic):
    """The weighted mode of each feature, which minimizes the total Hamming distance."""

    term_kind = MISMATCH

    def compute_candidates(self, block: Block, labels: Ints, centers: Floats, count: int) -> Floats:
        """Return the `count` most frequent values of each feature."""
        return compute_mode_candidates(block, labels, centers, count)


@dataclass(frozen=True, eq=False)
class MedianOrModeStatistic(CandidateValueStatistic):
    """Under Gower's distance, the mode of each category column and the median of each other."""

    terms: GowerTerms
    is_category: Bools

    def compute_candidates(self, block: Block, labels: Ints, centers: Floats, count: int) -> Floats:
        """Return `count` frequent codes for each category, and quantiles for each number."""
        weights = compute_term_weights(self.terms, block.values, block.weights)
        candidates = []
        for feature, is_category in enumerate(self.is_category):
            is_present = block.values[:, feature] != MISSING_VALUE
            column = block.select_feature(feature, weights * is_present)
            compute = compute_mode_candidates if is_category else compute_median_candidates
            candidates.append(compute(column, labels, centers[:, [feature]], count))
        return np.concatenate(candidates, axis=1)

    def create_updater(self, centers: Floats, get_sample: LabeledSampleGetter) -> CenterUpdater:
        """Return an updater that sets each center coordinate to the cheapest of a few values.

        They are likely medians or modes from `get_sample`, and the cost is Gower's distance.
        """
        alternatives = self.compute_candidates(*get_sample(), centers, CANDIDATE_VALUE_COUNT - 1)
        return GowerUpdater(centers, self.terms, alternatives)
