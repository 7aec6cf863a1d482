"""Distance measures: the one interface through which algorithms measure rows and find centers.

Rows are first embedded, and a metric then computes reduced distances between them. k-means
minimizes the total reduced distance. k-medoids minimizes the total distance, which users see.
"""

from dataclasses import dataclass

import numpy as np

from sparkkm.core.distances.center_statistics import (
    CenterStatistic,
    LabeledSampleGetter,
    MeanStatistic,
    MedianOrModeStatistic,
    MedianStatistic,
    ModeStatistic,
    SphericalMeanStatistic,
)
from sparkkm.core.distances.input_specs import (
    DirectionSpec,
    GeographicSpec,
    InputSpec,
    MixedTypeSpec,
    NominalSpec,
)
from sparkkm.core.distances.metrics import (
    AdditiveMetric,
    FeaturewiseMetric,
    GowerMetric,
    Metric,
    SquaredEuclideanMetric,
)
from sparkkm.core.distances.scales import (
    EARTH_RADIUS_KM,
    CosineScale,
    DistanceScale,
    GreatCircleScale,
    PenalizedScale,
    SquareRootScale,
)
from sparkkm.core.kernels.arrays import Bools, Floats, Ints, Matrix
from sparkkm.core.kernels.block import Block
from sparkkm.core.kernels.center_updaters import CenterUpdater
from sparkkm.core.kernels.gower import GowerTerms
from sparkkm.core.kernels.nearest_n import NearestN
from sparkkm.core.kernels.nearest_two import NearestTwo, select_closer_siblings
from sparkkm.core.kernels.pairwise import ABSOLUTE, MISMATCH, ReferencePoints


@dataclass(frozen=True)
class DistanceMeasure:
    """A distance between rows, which is all that k-medoids needs.

    Compare measures with `==`, since a pickled measure is a new object. The exception is
    `GowerMeasure`, which equals no copy of itself: test for its type.

    Attributes:
        name: The value of `distanceMeasure` that selects it.
        metric: Computes reduced distances between embedded rows.
        scale: Converts reduced distances to distances.
        input_spec: Says which input is accepted, and embeds it.
    """

    name: str
    metric: Metric
    scale: DistanceScale
    input_spec: InputSpec

    @property
    def cost_factor(self) -> float:
        """The cost that k-means reports for a reduced distance of 1."""
        return self.scale.cost_factor

    @property
    def is_squared_euclidean(self) -> bool:
        """Whether reduced distances are squared Euclidean distances, and centers are means."""
        return False

    @property
    def proximity_measure(self) -> "DistanceMeasure":
        """The measure by which to compare centers and candidates, which is 0 from a row to itself.

        It is this measure, except for a distance table, whose costs have no such properties.
        """
        metric = self.metric.proximity_metric
        if metric is self.metric:
            return self
        return DistanceMeasure(self.name, metric, DistanceScale(), self.input_spec)

    def embed_rows(self, rows: Matrix) -> Matrix:
        """Map scaled rows to the coordinates in which the metric measures them."""
        return self.input_spec.embed_rows(rows)

    def restore_points(self, points: Floats) -> Floats:
        """Map embedded points back to scaled features."""
        return self.input_spec.restore_points(points)

    def compute_reduced_distances(self, rows: Matrix, references: ReferencePoints) -> Floats:
        """Return the reduced distance from every row to every point, of shape (rows, points)."""
        return self.metric.compute_matrix(rows, references)

    def find_nearest(self, rows: Matrix, references: ReferencePoints) -> tuple[Ints, Floats]:
        """Return the index of each row's nearest point, and its reduced distance to it."""
        return self.metric.find_nearest(rows, references)

    def find_nearest_labels(self, rows: Matrix, references: ReferencePoints) -> Ints:
        """Return the index of each row's nearest point."""
        return self.metric.find_nearest_labels(rows, references)

    def find_nearest_two(self, rows: Matrix, references: ReferencePoints) -> NearestTwo:
        """Return each row's two nearest points, with its reduced distances to them."""
        return self.metric.find_nearest_two(rows, references)

    def find_nearest_n(self, rows: Matrix, references: ReferencePoints, n: int) -> NearestN:
        """Return each row's `n` nearest points, nearest first. There must be at least `n`."""
        return self.metric.find_nearest_n(rows, references, n)

    def to_metric_distances(self, reduced_distances: Floats) -> Floats:
        """Convert reduced distances to distances that obey the triangle inequality."""
        return self.metric.to_metric_distances(reduced_distances)

    def to_distances(self, reduced_distances: Floats) -> Floats:
        """Convert reduced distances to the distances that users see."""
        return self.scale.to_distances(reduced_distances)

    def to_reported_distances(self, reduced_distances: Floats) -> Floats:
        """Return `to_distances`, but with infinity for the pairs that a distance table lacks."""
        distances = self.to_distances(reduced_distances)
        is_missing = self.metric.find_missing_pairs(reduced_distances)
        return distances if is_missing is None else np.where(is_missing, np.inf, distances)

    def to_distances_below(self, reduced_distances: Floats, cutoffs: Floats) -> Floats:
        """Convert a (rows, points) matrix of reduced distances to distances.

        To save time, an entry at or above its row's value in `cutoffs` may become infinite.
        """
        return self.scale.to_distances_below(reduced_distances, cutoffs)


@dataclass(frozen=True)
class CentroidMeasure(DistanceMeasure):
    """A distance measure under which the best center of a cluster can be computed, as in k-means.

    Attributes:
        center_statistic: Computes and updates the centers.
    """

    metric: FeaturewiseMetric
    center_statistic: CenterStatistic

    @property
    def is_squared_euclidean(self) -> bool:
        """Whether reduced distances are squared Euclidean distances, and centers are means."""
        return isinstance(self.metric, SquaredEuclideanMetric)

    @property
    def term_kind(self) -> int:
        """The term that each feature adds to a reduced distance: see `kernels.pairwise`."""
        return self.metric.term_kind

    @property
    def sums_per_feature(self) -> int:
        """The number of totals that a distributed update keeps for each center coordinate."""
        return self.center_statistic.sums_per_feature

    def compute_paired_reduced_distances(
        self,
        rows: Matrix,
        references: ReferencePoints,
        labels: Ints,
        row_indices: Ints | None = None,
    ) -> Floats:
        """Return the reduced distance from row i (or `row_indices[i]`) to point `labels[i]`."""
        if row_indices is None:
            row_indices = np.arange(len(labels))
        return self.metric.compute_pairs(rows, row_indices, references, labels)

    def find_closer_sibling(
        self,
        rows: Matrix,
        references: ReferencePoints,
        left_nodes: Ints,
        row_indices: Ints | None = None,
    ) -> tuple[Ints, Floats]:
        """Choose for each row between the points `left_nodes[i]` and `left_nodes[i] + 1`.

        Return the nearer point and the reduced distance to it. `row_indices` selects the rows.
        """
        left = self.compute_paired_reduced_distances(rows, references, left_nodes, row_indices)
        right = self.compute_paired_reduced_distances(rows, references, left_nodes + 1, row_indices)
        nodes = select_closer_siblings(references.points, left_nodes, left, right)
        return nodes, np.minimum(left, right)

    def compute_centers(self, block: Block, labels: Ints, old_centers: Floats) -> Floats:
        """Return the exact center of each cluster. An empty cluster keeps its old center."""
        return self.center_statistic.compute_centers(block, labels, old_centers)

    def move_toward_medians(
        self, block: Block, labels: Ints, reduced_distances: Floats, old_centers: Floats
    ) -> Floats:
        """Move each center one step toward the point with the least total distance to its rows.

        `reduced_distances` are from each row to its center in `old_centers`.
        """
        weights = self.center_statistic.compute_median_step_weights(
            block.weights, reduced_distances, self.scale
        )
        if weights is not None:
            block = Block.from_values(block.values, weights)
        return self.compute_centers(block, labels, old_centers)

    def create_center_updater(
        self, centers: Floats, get_sample: LabeledSampleGetter
    ) -> CenterUpdater:
        """Return the distributed update of `centers`. `get_sample` returns rows and labels."""
        return self.center_statistic.create_updater(centers, get_sample)

    def estimate_merge_costs(
        self, reduced_distances: Floats, weights: Floats, other_weights: Floats
    ) -> Floats:
        """Estimate the cost of merging two clusters whose centers are `reduced_distances` apart."""
        return self.center_statistic.estimate_merge_costs(reduced_distances, weights, other_weights)

    def project_means(self, means: Floats, old_centers: Floats) -> Floats:
        """Project `means` onto the sphere that centers lie on, if this measure has one."""
        return self.center_statistic.project_means(means, old_centers)


class GowerMeasure(CentroidMeasure):
    """Gower's distance for features with the given `weights`, of which some are category codes."""

    metric: GowerMetric

    def __init__(self, weights: Floats, is_category: Bools) -> None:
        # Without the caps, a number outside the training range would score more than 1.
        terms = GowerTerms(weights, caps=weights)
        statistic = MedianOrModeStatistic(terms, is_category)
        super().__init__("gower", GowerMetric(terms), DistanceScale(), MixedTypeSpec(), statistic)

    @property
    def terms(self) -> GowerTerms:
        """Each feature's weight in Gower's distance, and the upper bound of its difference."""
        return self.metric.terms


class PenalizedMeasure(DistanceMeasure):
    """`measure`, plus a large penalty for each distance above `outlier_threshold`.

    k-medoids minimizes it under `maxDistance`.
    """

    def __init__(self, measure: DistanceMeasure, outlier_threshold: float) -> None:
        scale = PenalizedScale(measure.scale, outlier_threshold)
        super().__init__(measure.name, measure.metric, scale, measure.input_spec)


EUCLIDEAN = CentroidMeasure(
    "euclidean",
    SquaredEuclideanMetric(),
    SquareRootScale(),
    InputSpec(supports_sparse=True, supports_float32=True),
    MeanStatistic(),
)
COSINE = CentroidMeasure(
    "cosine",
    SquaredEuclideanMetric(),
    CosineScale(),
    DirectionSpec(),
    SphericalMeanStatistic(radius=1.0),
)
HAVERSINE = CentroidMeasure(
    "haversine",
    SquaredEuclideanMetric(),
    GreatCircleScale(),
    GeographicSpec(),
    SphericalMeanStatistic(EARTH_RADIUS_KM),
)
MANHATTAN = CentroidMeasure(
    "manhattan", AdditiveMetric(ABSOLUTE), DistanceScale(), InputSpec(), MedianStatistic()
)
HAMMING = CentroidMeasure(
    "hamming", AdditiveMetric(MISMATCH), DistanceScale(), NominalSpec(), ModeStatistic()
)
