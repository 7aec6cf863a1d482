"""Exact weighted means of the original features by cluster, for the plots of a model."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sparkkm.core.assigners import Assigner
from sparkkm.core.data.table import Projection
from sparkkm.core.description.profiles import describe_clusters
from sparkkm.core.engine.aggregator import Aggregator
from sparkkm.core.engine.coroutines import Coroutine, run_aggregator
from sparkkm.core.kernels.arrays import Floats, Ints, to_dense
from sparkkm.core.kernels.block import Block
from sparkkm.core.kernels.moments import ClusterMoments
from sparkkm.core.preprocessing.pipeline import FeaturePipeline


class FeatureAverages(NamedTuple):
    """Weighted statistics that exclude missing values. The mean of no values is NaN.

    Attributes:
        cluster_means: Shape (k, features).
        overall_means: Shape (features,), over all rows.
        overall_stds: Shape (features,), the standard deviations over all rows.
    """

    cluster_means: Floats
    overall_means: Floats
    overall_stds: Floats


def compute_averages(
    assigner: Assigner, pipeline: FeaturePipeline, feature_indices: Ints
) -> Coroutine[FeatureAverages]:
    """Compute the means of some features by cluster and over all rows, in one pass.

    `feature_indices` refer to the used features of `pipeline.schema`.
    """
    schema = pipeline.schema
    if schema.is_vector:
        return (yield from run_aggregator(_VectorAverageAggregator(assigner, feature_indices)))
    columns = Projection(schema.columns).get_columns_by_alias()
    description = yield from describe_clusters(assigner, columns, with_medians=False)
    profiles_by_name = {profile.name: profile for profile in description.profiles}
    feature_names = schema.get_feature_names()
    count = len(feature_indices)
    averages = FeatureAverages(np.zeros((assigner.k, count)), np.zeros(count), np.zeros(count))
    for index, feature_index in enumerate(feature_indices):
        # A category that no row has gets no profile, and keeps the frequency 0.
        if profile := profiles_by_name.get(feature_names[feature_index]):
            averages.cluster_means[:, index] = profile.cluster_means
            averages.overall_means[index] = profile.overall_mean
            averages.overall_stds[index] = profile.overall_std
    return averages


@dataclass(frozen=True)
class _VectorAverageAggregator(Aggregator[ClusterMoments, FeatureAverages]):
    """Computes `FeatureAverages` for the elements `feature_indices` of a vector column."""

    assigner: Assigner
    feature_indices: Ints

    needs_raw_batch = True

    def create_buffer(self) -> ClusterMoments:
        """Return the moments of each cluster before any rows are added."""
        return ClusterMoments.zeros(self.assigner.k, len(self.feature_indices))

    def add_block(self, buffer: ClusterMoments, block: Block) -> None:
        """Add the unscaled feature values of `block` to the sums of their clusters."""
        values = to_dense(block.raw_batch.encoded_values[:, self.feature_indices])
        labels = self.assigner.predict_block_labels(block)
        buffer.add_rows(labels, values.astype(np.float64), block.weights)

    def finish_result(self, buffer: ClusterMoments) -> FeatureAverages:
        """Return each feature's mean by cluster, and its overall mean and standard deviation."""
        return FeatureAverages(buffer.compute_cluster_means(), *buffer.compute_overall_moments())
