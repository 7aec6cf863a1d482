"""The exact size, weight and cost of each cluster, and the pass that computes them."""

import base64
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from sparkkm.core.assigners import Assigner
from sparkkm.core.engine.accumulators import CompositeBuffer
from sparkkm.core.engine.aggregator import Aggregator
from sparkkm.core.kernels.arrays import Bools, Floats, Ints, sum_by_label
from sparkkm.core.kernels.block import Block
from sparkkm.core.kernels.sums import CompensatedSum
from sparkkm.core.preprocessing.pipeline import FeaturePipeline


@dataclass(frozen=True)
class ClusterStats:
    """The row count, total weight and total weighted cost of each cluster, each of shape (k,).

    The unit of `costs` depends on the producer. A k-means pass sums reduced distances, and its
    result and model have those times `DistanceMeasure.cost_factor`. k-medoids and cluster
    descriptions sum distances. A k-means pass whose costs are not squared distances also gives
    their weighted sums in `squared_distances`, which only `scale_costs` keeps.
    """

    sizes: Ints
    weights: Floats
    costs: Floats
    squared_distances: Floats | None = None

    @staticmethod
    def concatenate(parts: Sequence["ClusterStats"]) -> "ClusterStats":
        """Return the statistics of the clusters of all `parts`, in order."""
        return ClusterStats(
            np.concatenate([part.sizes for part in parts]),
            np.concatenate([part.weights for part in parts]),
            np.concatenate([part.costs for part in parts]),
        )

    @property
    def total_cost(self) -> float:
        """The cost of all clusters."""
        return float(self.costs.sum())

    def __add__(self, other: "ClusterStats") -> "ClusterStats":
        """Return the element-wise sum."""
        return ClusterStats(
            self.sizes + other.sizes, self.weights + other.weights, self.costs + other.costs
        )

    def __neg__(self) -> "ClusterStats":
        """Return the element-wise negation."""
        return ClusterStats(-self.sizes, -self.weights, -self.costs)

    def scale_costs(self, factor: float) -> "ClusterStats":
        """Return the statistics with `costs` multiplied by `factor`."""
        return replace(self, costs=self.costs * factor)

    def select_clusters(self, indices: Ints) -> "ClusterStats":
        """Return the statistics of the clusters at `indices`, in that order."""
        return ClusterStats(self.sizes[indices], self.weights[indices], self.costs[indices])


@dataclass
class ClusterStatsBuffer(CompositeBuffer):
    """Accumulates `ClusterStats`, independently of the order of the rows."""

    # Shape (k, 3): size, weight and cost.
    sums: CompensatedSum

    @staticmethod
    def zeros(k: int) -> "ClusterStatsBuffer":
        """Return the buffer of `k` empty clusters."""
        return ClusterStatsBuffer(CompensatedSum.zeros(k, 3))

    def add_rows(
        self, labels: Ints, row_weights: Floats, sampling_weights: Floats, costs: Floats
    ) -> None:
        """Add each row to the cluster in `labels`, `sampling_weights` times.

        `costs` are unweighted. A negative sampling weight removes the row.
        """
        terms = np.empty((len(labels), 3))
        terms[:, 0] = 1
        terms[:, 1] = row_weights
        terms[:, 2] = row_weights * costs
        self.sums.add_rows(labels, terms, sampling_weights)

    def add_block(self, block: Block, labels: Ints, costs: Floats) -> None:
        """Add the rows of `block`, with their unweighted `costs`, to the clusters in `labels`."""
        self.add_rows(labels, block.row_weights, block.sampling_weights, costs)

    def to_stats(self) -> ClusterStats:
        """Return the statistics of the rows so far."""
        sizes, weights, costs = np.ascontiguousarray(self.sums.to_array().T)
        return ClusterStats(np.rint(sizes).astype(np.int64), weights, costs)


@dataclass(frozen=True, eq=False)
class FeatureMoments:
    """The distribution of each one-hot encoded feature in each cluster, from which names are made.

    Attributes:
        means: Shape (clusters, features), of the scaled values. NaN where all are missing.
        variances: Of the same values, and with the same shape.
        input_means: The means in input units. For a category, its frequency.
        is_correlated: Shape (features, features); whether two features are near duplicates.
    """

    means: Floats
    variances: Floats
    input_means: Floats
    is_correlated: Bools

    def select_clusters(self, indices: Ints) -> "FeatureMoments":
        """Return the moments of the clusters at `indices`, in that order."""
        return FeatureMoments(
            self.means[indices],
            self.variances[indices],
            self.input_means[indices],
            self.is_correlated,
        )

    def to_dict(self) -> dict[str, str]:
        """Return the arrays as base64 text, for a saved model."""
        values = np.array([self.means, self.variances, self.input_means], "<f8")
        return {
            "values": base64.b64encode(values.tobytes()).decode(),
            "correlated": base64.b64encode(np.packbits(self.is_correlated).tobytes()).decode(),
        }

    @staticmethod
    def from_dict(stored: Mapping[str, str], shape: tuple[int, int]) -> "FeatureMoments":
        """Return what `to_dict` stored. Raise ValueError unless its `means` have `shape`."""
        values = np.frombuffer(base64.b64decode(stored["values"]), "<f8")
        means, variances, input_means = values.reshape(3, *shape)
        bits = np.unpackbits(np.frombuffer(base64.b64decode(stored["correlated"]), np.uint8))
        feature_count = shape[1]
        is_correlated = bits[: feature_count**2].reshape(feature_count, feature_count)
        return FeatureMoments(means, variances, input_means, is_correlated.astype(bool))


class LazyMoments:
    """`FeatureMoments` that are measured when first needed, since most fits never use them."""

    def __init__(self, source: FeatureMoments | Callable[[], FeatureMoments]) -> None:
        self._source = source

    def get_value(self) -> FeatureMoments:
        """Return the moments. The first call measures them, and releases the rows behind them."""
        source = self._source
        self._source = moments = source if isinstance(source, FeatureMoments) else source()
        return moments

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the moments, so that a pickled model holds no rows."""
        return LazyMoments, (self.get_value(),)


class OutlierStats(NamedTuple):
    """The outliers of a fit.

    Attributes:
        threshold: The distance to its center beyond which a row is an outlier.
        row_count: The number of outliers.
        weight: Their total weight.
        are_trimmed: Whether they are excluded from the cost.
    """

    threshold: float
    row_count: int
    weight: float
    are_trimmed: bool = False


def get_trim_threshold(outliers: OutlierStats | None) -> float:
    """Return the distance beyond which rows are trimmed, which is infinite without trimming."""
    return outliers.threshold if outliers and outliers.are_trimmed else np.inf


def sum_weights_and_costs(
    rows: Block, labels: Ints, costs: Floats, k: int
) -> tuple[Floats, Floats]:
    """Return the total weight and the total weighted cost of `rows` in each of `k` clusters."""
    return sum_by_label(labels, rows.weights, k), sum_by_label(labels, rows.weights * costs, k)


@dataclass(frozen=True)
class Objective:
    """How a clustering assigns rows, and what each row then costs.

    Attributes:
        assigner: Assigns rows to clusters.
        cost_is_distance: True for k-medoids. The cost of k-means is proportional to the reduced
            distance, which may be the square.
        trim_threshold: Rows beyond this distance from their center are trimmed, and cost 0.
    """

    assigner: Assigner
    cost_is_distance: bool
    trim_threshold: float = np.inf

    def compute_costs(self, reduced_distances: Floats) -> Floats:
        """Return the unweighted costs of rows at `reduced_distances` from their centers."""
        measure = self.assigner.measure
        if self.cost_is_distance:
            costs = measure.to_distances(reduced_distances)
        else:
            costs = reduced_distances * measure.cost_factor
        if self.trim_threshold == np.inf:
            return costs
        return costs * self.is_inlier(reduced_distances)

    def is_inlier(self, reduced_distances: Floats) -> Bools:
        """Return a mask of the `reduced_distances` to centers at which a row is not trimmed."""
        return self.assigner.measure.to_distances(reduced_distances) <= self.trim_threshold

    def find_inliers(self, block: Block) -> Bools:
        """Return a mask of the rows of `block` that are not trimmed."""
        _, reduced_distances = self.assigner.assign_block(block)
        return self.is_inlier(reduced_distances)


@dataclass
class _StatsAndSums(CompositeBuffer):
    """Cluster statistics, and optionally each cluster's unweighted sum of Euclidean features."""

    stats: ClusterStatsBuffer
    feature_sums: CompensatedSum | None = None


@dataclass(frozen=True)
class ClusterStatsAggregator(Aggregator[_StatsAndSums, tuple[ClusterStats, Floats]]):
    """Computes the `ClusterStats` of `objective`, and each cluster's unweighted mean.

    The means are of the features that `pipeline.convert_to_euclidean` returns. Without a
    `pipeline` they have the shape (k, 0).
    """

    objective: Objective
    pipeline: FeaturePipeline | None = None

    def create_buffer(self) -> _StatsAndSums:
        """Return zeroed cluster statistics. The feature sums are created by the first block."""
        return _StatsAndSums(ClusterStatsBuffer.zeros(self.objective.assigner.k))

    def add_block(self, buffer: _StatsAndSums, block: Block) -> None:
        """Assign the rows of `block`, and add them to their clusters' statistics and sums."""
        labels, reduced_distances = self.objective.assigner.assign_block(block)
        buffer.stats.add_block(block, labels, self.objective.compute_costs(reduced_distances))
        if self.pipeline is None:
            return
        features = self.pipeline.convert_to_euclidean(block.values)
        if buffer.feature_sums is None:
            buffer.feature_sums = CompensatedSum.zeros(self.objective.assigner.k, features.shape[1])
        buffer.feature_sums.add_rows(labels, features, block.sampling_weights)

    def finish_result(self, buffer: _StatsAndSums) -> tuple[ClusterStats, Floats]:
        """Return each cluster's size, weight and cost, and its unweighted mean of the features.

        The means have shape (k, features), or (k, 0) without a `pipeline`.
        """
        stats = buffer.stats.to_stats()
        if buffer.feature_sums is None:
            return stats, np.zeros((len(stats.sizes), 0))
        return stats, buffer.feature_sums.to_array() / np.maximum(stats.sizes, 1)[:, None]
