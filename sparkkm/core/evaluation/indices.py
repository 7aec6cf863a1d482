"""The scores that are exact on all rows: the cost, and two Euclidean validity indices.

The indices are those of Davies and Bouldin (1979) and of Calinski and Harabasz (1974), as
scikit-learn computes them. They ignore row weights.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sparkkm.core.assigners import Assigner
from sparkkm.core.cluster_stats import ClusterStats, ClusterStatsAggregator, Objective
from sparkkm.core.distances.measures import EUCLIDEAN
from sparkkm.core.engine.aggregator import Aggregator
from sparkkm.core.engine.coroutines import Coroutine, run_aggregator
from sparkkm.core.kernels.arrays import Floats, Ints, compute_squared_norms, generate_slices
from sparkkm.core.kernels.block import Block
from sparkkm.core.kernels.pairwise import ReferencePoints
from sparkkm.core.kernels.sums import CompensatedSum
from sparkkm.core.preprocessing.pipeline import FeaturePipeline

# The distances between cluster means that are held at one time (4 MB).
_MAX_CHUNK_ELEMENTS = 2**19


class ExactScores(NamedTuple):
    """The cluster statistics, which include the cost, and the two indices.

    An index is None if there is only one cluster, or one for each row, or a distance table.
    """

    stats: ClusterStats
    davies_bouldin: float | None
    calinski_harabasz: float | None


def compute_exact_scores(objective: Objective, pipeline: FeaturePipeline) -> Coroutine[ExactScores]:
    """Compute the `ExactScores` of the clustering `objective`, in two passes over all rows."""
    if not pipeline.measure.input_spec.has_coordinates:
        stats, _ = yield from run_aggregator(ClusterStatsAggregator(objective))
        return ExactScores(stats, None, None)
    stats, means = yield from run_aggregator(ClusterStatsAggregator(objective, pipeline))
    is_nonempty = stats.sizes > 0
    if not 1 < is_nonempty.sum() < stats.sizes.sum():
        return ExactScores(stats, None, None)
    aggregator = _DispersionAggregator(objective.assigner, ReferencePoints(means), pipeline)
    dispersions = yield from run_aggregator(aggregator)
    sizes = stats.sizes[is_nonempty]
    means = means[is_nonempty]
    distance_sums, squared_distance_sums = dispersions[is_nonempty].T
    return ExactScores(
        stats,
        davies_bouldin=_compute_davies_bouldin(means, distance_sums / sizes),
        calinski_harabasz=_compute_calinski_harabasz(means, sizes, squared_distance_sums.sum()),
    )


def _compute_davies_bouldin(means: Floats, radii: Floats) -> float:
    """Return the Davies-Bouldin index. `radii` are the mean distances of rows from `means`."""
    max_ratios = np.empty(len(means))
    reference_points = ReferencePoints(means)
    for chunk in generate_slices(0, len(means), _MAX_CHUNK_ELEMENTS // len(means)):
        separations = np.sqrt(EUCLIDEAN.compute_reduced_distances(means[chunk], reference_points))
        separations[separations == 0] = np.inf
        max_ratios[chunk] = ((radii[chunk, None] + radii) / separations).max(axis=1)
    return float(max_ratios.mean())


def _compute_calinski_harabasz(means: Floats, sizes: Ints, within_sum_of_squares: float) -> float:
    """Return the Calinski-Harabasz index of clusters with these `means` and `sizes`."""
    if not within_sum_of_squares:
        return 1.0
    k = len(sizes)
    row_count = int(sizes.sum())
    between_sum_of_squares = sizes @ compute_squared_norms(means - sizes @ means / row_count)
    return float(between_sum_of_squares * (row_count - k) / (within_sum_of_squares * (k - 1)))


@dataclass(frozen=True)
class _DispersionAggregator(Aggregator[CompensatedSum, Floats]):
    """Sums the Euclidean distances of each cluster's rows from its mean, and their squares.

    The result has the shape (k, 2). `means` are in the features of `convert_to_euclidean`.
    """

    assigner: Assigner
    means: ReferencePoints
    pipeline: FeaturePipeline

    def create_buffer(self) -> CompensatedSum:
        """Return zeroed sums of distances and of squared distances, for each cluster."""
        return CompensatedSum.zeros(len(self.means), 2)

    def add_block(self, buffer: CompensatedSum, block: Block) -> None:
        """Add each row's distance and squared distance to the sums of its cluster."""
        labels, _ = self.assigner.assign_block(block)
        values = self.pipeline.convert_to_euclidean(block.values)
        squared_distances = EUCLIDEAN.compute_paired_reduced_distances(values, self.means, labels)
        terms = np.column_stack([np.sqrt(squared_distances), squared_distances])
        buffer.add_rows(labels, terms, block.sampling_weights)

    def finish_result(self, buffer: CompensatedSum) -> Floats:
        """Return each cluster's total distance and squared distance to its mean, shape (k, 2)."""
        return buffer.to_array()
