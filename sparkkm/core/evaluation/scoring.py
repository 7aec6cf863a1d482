"""All scores of a fitted model on a dataset."""

from typing import NamedTuple

import numpy as np

from sparkkm.core.cluster_stats import ClusterStats, ClusterStatsAggregator, Objective
from sparkkm.core.data.dataset import EncodedDataset
from sparkkm.core.data.sampling import Sample, SampleSize, draw_sample
from sparkkm.core.engine.aggregator import Result
from sparkkm.core.engine.coroutines import Coroutine, map_blocks, run_aggregator, run_concurrently
from sparkkm.core.engine.size_limits import check_center_table_size
from sparkkm.core.evaluation.indices import ExactScores, compute_exact_scores
from sparkkm.core.evaluation.silhouette import Silhouette, estimate_silhouettes
from sparkkm.core.fit_context import RowFilter
from sparkkm.core.model_state import ModelState


class Scores(NamedTuple):
    """The scores of a clustering, None where undefined. Users see the field names as keys."""

    cost: float
    davies_bouldin: float | None
    calinski_harabasz: float | None
    silhouette: float | None
    silhouette_error: float | None

    @staticmethod
    def from_parts(exact: ExactScores, silhouette: Silhouette) -> "Scores":
        """Combine the cost and the two indices in `exact` with the estimated `silhouette`."""
        return Scores(
            cost=exact.stats.total_cost,
            davies_bouldin=exact.davies_bouldin,
            calinski_harabasz=exact.calinski_harabasz,
            silhouette=silhouette.value,
            silhouette_error=silhouette.standard_error,
        )


class SampledModel(NamedTuple):
    """A model, a dataset and a sample of it, all on the same features."""

    state: ModelState
    dataset: EncodedDataset
    sample: Sample

    @property
    def inlier_sample(self) -> Sample:
        """The sampled rows that the model does not trim."""
        objective = self.state.objective
        if objective.trim_threshold == np.inf:
            return self.sample
        return self.sample.select_rows(objective.find_inliers(self.sample.rows))

    def estimate_silhouette(self, seed: int, stats: ClusterStats) -> Silhouette:
        """Return the silhouette of the untrimmed rows, given `stats` with their cluster sizes."""
        if not stats.sizes.any():
            return Silhouette(None, None)
        objective = self.state.objective
        estimation = estimate_silhouettes(
            self.inlier_sample, [objective.assigner], [stats], seed, self.dataset.tuning
        )
        inlier_filter = _create_inlier_filter(objective)
        [silhouette] = self.dataset.run_coroutine(map_blocks(inlier_filter, estimation))
        return silhouette

    def count_inliers(self, all_row_stats: ClusterStats) -> ClusterStats:
        """Return statistics of the untrimmed rows, which takes a pass if the model trims any."""
        objective = self.state.objective
        if objective.trim_threshold == np.inf:
            return all_row_stats
        counting = run_aggregator(ClusterStatsAggregator(objective))
        inlier_filter = _create_inlier_filter(objective)
        return self.dataset.run_coroutine(map_blocks(inlier_filter, counting))[0]


def draw_model_sample(state: ModelState, dataset: EncodedDataset, seed: int) -> SampledModel:
    """Sample `dataset` in one pass, and return the model, dataset and sample on the same features.

    Sparse rows may use features that the fit never saw. The returned model has those too.
    """
    sampling = _draw_sample(state, dataset, seed)
    sample, validated_dataset = dataset.select_features(None).run_with_stats(sampling)
    if dataset.pipeline.schema.nonzero_features is None:
        return SampledModel(state, validated_dataset, sample)
    state = state.extend_nonzero_features(sample.nonzero_features)
    features = state.pipeline.schema.nonzero_features
    assert features is not None
    check_center_table_size(*state.node_centers.shape)
    dataset = validated_dataset.select_features(features)
    return SampledModel(state, dataset, sample.select_features(features))


def run_with_model_sample(
    state: ModelState, dataset: EncodedDataset, seed: int, coroutine: Coroutine[Result]
) -> tuple[Result, SampledModel]:
    """Return the result of `coroutine` and that of `draw_model_sample`, in shared passes."""
    if dataset.pipeline.schema.nonzero_features is not None:  # the sample has other features
        return dataset.run_coroutine(coroutine), draw_model_sample(state, dataset, seed)
    shared_passes = run_concurrently([coroutine, _draw_sample(state, dataset, seed)])
    (result, sample), dataset = dataset.run_with_stats(shared_passes)
    return result, SampledModel(state, dataset, sample)


def compute_scores(state: ModelState, dataset: EncodedDataset, seed: int) -> Scores:
    """Score the model `state` on the rows of `dataset` that it does not trim."""
    if dataset.pipeline.schema.nonzero_features is None:
        scoring = _score_inliers(state, dataset)
        exact, sampled = run_with_model_sample(state, dataset, seed, scoring)
    else:  # the sample determines the features that are scored
        sampled = draw_model_sample(state, dataset, seed)
        exact = sampled.dataset.run_coroutine(_score_inliers(sampled.state, sampled.dataset))
    return Scores.from_parts(exact, sampled.estimate_silhouette(seed, exact.stats))


def _score_inliers(state: ModelState, dataset: EncodedDataset) -> Coroutine[ExactScores]:
    """Compute the exact scores of the rows that `state` does not trim."""
    scoring = compute_exact_scores(state.objective, dataset.pipeline)
    return map_blocks(_create_inlier_filter(state.objective), scoring)


def _create_inlier_filter(objective: Objective) -> RowFilter:
    """Return the filter of the rows that `objective` does not trim."""
    return RowFilter((objective.find_inliers,) if objective.trim_threshold < np.inf else ())


def _draw_sample(state: ModelState, dataset: EncodedDataset, seed: int) -> Coroutine[Sample]:
    """Draw a weighted sample of `dataset`, of the size that suits the model's k."""
    size = SampleSize(len(state.cluster_ids), dataset.tuning)
    return draw_sample(size, seed, dataset.source.min_row_count)
