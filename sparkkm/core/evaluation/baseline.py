"""The baseline silhouette: what the same algorithm and k score on random rows without clusters.

Any rows can be divided, and the silhouette of noise ranges from 0 to 1 with k and the features. A
silhouette is therefore evidence of structure only where it exceeds that baseline.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from sparkkm.core.algorithm import Algorithm
from sparkkm.core.assigners import Assigner
from sparkkm.core.bisecting.fit import BisectingAlgorithm
from sparkkm.core.cluster_stats import ClusterStats
from sparkkm.core.config import FitConfig
from sparkkm.core.cost_model import SECOND, estimate_bootstrap_fit_ns
from sparkkm.core.data.sampling import Sample
from sparkkm.core.distances.measures import CentroidMeasure
from sparkkm.core.engine.coroutines import Coroutine, run_concurrently, run_locally
from sparkkm.core.evaluation.isolation import IsolatedRowFilter, find_isolating_clusters
from sparkkm.core.evaluation.null_distribution import NullDistribution
from sparkkm.core.evaluation.silhouette import SilhouetteTuning, compute_silhouettes
from sparkkm.core.fit_context import FitContext
from sparkkm.core.kernels.arrays import Ints, Matrix, compute_nnz_per_row, is_sparse
from sparkkm.core.kernels.block import Block
from sparkkm.core.kernels.hashing import to_unsigned_seed
from sparkkm.core.kernels.threads import use_driver_threads
from sparkkm.core.preprocessing.pipeline import FeaturePipeline
from sparkkm.core.trimming.threshold import compute_trim_threshold
from sparkkm.core.tuning import Tuning


@dataclass(frozen=True)
class BaselineTuning:
    """Parameters of the comparison with the null distribution."""

    # A replicate has this many rows, and this many for each cluster, but no more than the input.
    replicate_rows: int = 1000
    rows_per_cluster: int = 30
    # The silhouette of a small replicate varies more, so there are enough for this many rows.
    total_rows: int = 3000
    min_replicate_count: int = 2
    max_replicate_count: int = 10
    # This many rows of a replicate are scored, against all of its rows.
    scored_row_count: int = 500
    # The null distribution is estimated from at most this many sampled rows, and dense values.
    max_source_rows: int = 5000
    max_source_elements: int = 2**18
    # A k has no baseline if one fit of a replicate would take longer than this.
    max_fit_ns: float = SECOND
    # A grid of clusters survives shuffling its columns. The modes of independent columns count as
    # chance only up to this silhouette, or this excess over a unimodal one.
    max_shuffled_silhouette: float = 0.25
    max_shuffled_excess: float = 0.02
    # A silhouette must exceed the mean of the replicates by this many standard deviations.
    significant_deviations: float = 3
    # Few replicates can agree by chance, so the excess must also be this over sqrt(their rows).
    chance_excess: float = 0.6
    # The null fits no input exactly, so it must also be this fraction of the mean's distance from
    # the nearer of 0 and 1.
    min_relative_excess: float = 0.1
    # With fewer rows than this, a silhouette within chance does not show that structure is absent.
    min_conclusive_rows: int = 50


class Baseline(NamedTuple):
    """What random rows without clusters score.

    Attributes:
        silhouette: Their mean silhouette.
        threshold: A silhouette above this shows structure.
        has_few_rows: Whether even distinct clusters may stay below `threshold`.
    """

    silhouette: float
    threshold: float
    has_few_rows: bool

    def is_exceeded_by(self, silhouette: float | None) -> bool:
        """Return whether `silhouette` is clearly higher than random rows would score."""
        return silhouette is not None and silhouette > self.threshold


class _Comparison(NamedTuple):
    """The `assigner` of a fit, and the number of clusters that its replicates are divided into."""

    assigner: Assigner
    cluster_count: int


def estimate_fit_baselines(
    algorithm_type: type[Algorithm],
    config: FitConfig,
    pipeline: FeaturePipeline,
    sample: Sample,
    fits: Sequence[tuple[Assigner, ClusterStats]],
) -> dict[int, Baseline]:
    """Return the baselines of `fits`, by k, for the untrimmed rows that `sample` represents.

    This takes no pass. A k is omitted if it has no silhouette, or if its replicates would take too
    long. They ignore weights, constraints and restrictions on the medoids.
    """
    if not isinstance(pipeline.measure, CentroidMeasure):
        return {}  # a user's function or table may be undefined for rows that the input lacks
    fitter = _ReplicateFitter(algorithm_type, _create_quick_config(config), pipeline, sample)
    baselines: dict[int, Baseline] = {}
    with use_driver_threads():
        for indices, comparisons in _group_by_isolated_rows(sample.rows, fits).items():
            rows = sample.rows.take(~np.isin(np.arange(len(sample.rows)), indices))
            baselines |= run_locally(fitter.estimate_baselines(rows, comparisons))
    return baselines


def _group_by_isolated_rows(
    rows: Block, fits: Sequence[tuple[Assigner, ClusterStats]]
) -> dict[tuple[int, ...], list[_Comparison]]:
    """Return the comparisons for `fits`, by the indices of the `rows` that they leave out.

    The null would turn a few distant rows into a heavy tail, whose high silhouette hides the
    structure of the other rows. The clusters that isolate such rows are therefore left out.
    """
    groups: dict[tuple[int, ...], list[_Comparison]] = {}
    for assigner, stats in fits:
        is_isolating = find_isolating_clusters(stats)
        remaining_count = assigner.k - int(is_isolating.sum())
        if 1 < remaining_count < assigner.k:
            indices = np.flatnonzero(~IsolatedRowFilter(assigner, is_isolating)(rows))
            groups.setdefault(tuple(indices), []).append(_Comparison(assigner, remaining_count))
        else:
            groups.setdefault((), []).append(_Comparison(assigner, assigner.k))
    return groups


def _group_by_replicate_size(
    rows: Block, comparisons: list[_Comparison], tuning: BaselineTuning
) -> dict[int, list[_Comparison]]:
    """Return the possible and affordable `comparisons`, by the row count of their replicates."""
    row_count = round(rows.sampling_weights.sum())
    nnz_per_row = compute_nnz_per_row(rows.values) if row_count else 0
    groups: dict[int, list[_Comparison]] = {}
    for comparison in comparisons:
        k = comparison.cluster_count
        size = min(max(tuning.replicate_rows, tuning.rows_per_cluster * k), row_count)
        if 1 < k < size and estimate_bootstrap_fit_ns(size, nnz_per_row, k) <= tuning.max_fit_ns:
            groups.setdefault(size, []).append(comparison)
    return groups


def _select_source_rows(rows: Block, tuning: BaselineTuning) -> Matrix:
    """Return equally weighted rows that represent the weighted `rows`, by systematic sampling."""
    totals = np.cumsum(rows.sampling_weights)
    count = tuning.max_source_rows
    if not is_sparse(rows.values):
        count = min(count, tuning.max_source_elements // rows.values.shape[1])
    count = min(max(count, tuning.replicate_rows), round(totals[-1]))
    positions = (np.arange(count) + 0.5) * totals[-1] / count
    return rows.values[np.searchsorted(totals, positions)]


def _create_quick_config(config: FitConfig) -> FitConfig:
    """Return `config` with effort=0, and without the Params that refer to particular rows."""
    config = config.reset_initialization()
    return replace(
        config,
        restarts=1,
        kmedoids=replace(config.kmedoids, fixed_ids=()),
        bisecting=replace(config.bisecting, min_divisible_cluster_size=1),
        tuning=replace(config.tuning, effort=0),
    )


@dataclass(frozen=True)
class _ReplicateFitter:
    """Clusters and scores replicates: sets of rows that are drawn from the null distribution."""

    algorithm_type: type[Algorithm]
    config: FitConfig
    pipeline: FeaturePipeline
    sample: Sample

    def estimate_baselines(
        self, rows: Block, comparisons: list[_Comparison]
    ) -> Coroutine[dict[int, Baseline]]:
        """Return the baselines of `comparisons`, by k, under the null of the weighted `rows`."""
        tuning = self.config.tuning.get(BaselineTuning)
        groups = _group_by_replicate_size(rows, comparisons, tuning)
        if not groups:
            return {}
        null = NullDistribution.from_rows(self.pipeline, _select_source_rows(rows, tuning))
        baselines: dict[int, Baseline] = {}
        for size, group in groups.items():
            baselines |= yield from self._score_replicates(null, size, group)
        return baselines

    def _score_replicates(
        self, null: NullDistribution, size: int, comparisons: list[_Comparison]
    ) -> Coroutine[dict[int, Baseline]]:
        """Return the baselines of `comparisons`, from replicates of `size` rows that they share."""
        tuning = self.config.tuning.get(BaselineTuning)
        count = tuning.total_rows // size
        count = min(max(count, tuning.min_replicate_count), tuning.max_replicate_count)
        rng = np.random.default_rng(to_unsigned_seed(self.config.seed))
        shuffled_null = null.shuffle_columns()
        scorings = []
        for _ in range(count):
            rows = _create_block(null.draw_rows(size, rng))
            shuffled_rows = _create_block(shuffled_null.draw_rows(size, rng))
            if len(rows) and len(shuffled_rows):
                scorings.append(self._score_replicate(rows, shuffled_rows, comparisons))
        silhouettes_by_replicate = yield from run_concurrently(scorings)
        baselines = {}
        for comparison, *silhouettes in zip(comparisons, *silhouettes_by_replicate, strict=True):
            values = [value for value in silhouettes if value is not None]
            if len(values) > 1:
                baselines[comparison.assigner.k] = _summarize_replicates(values, size, tuning)
        return baselines

    def _score_replicate(
        self, rows: Block, shuffled_rows: Block, comparisons: list[_Comparison]
    ) -> Coroutine[list[float | None]]:
        """Return the silhouette of one replicate for each of `comparisons`.

        It is the highest of three: a new fit of `rows`; the compared fit's own clusters on `rows`,
        since noise has divisions of equal cost and unequal silhouette; and, up to a limit, those
        clusters on `shuffled_rows`, whose columns keep their modes.
        """
        tuning = self.config.tuning.get(BaselineTuning)
        counts = [comparison.cluster_count for comparison in comparisons]
        compared = [comparison.assigner for comparison in comparisons]
        algorithm = self._create_algorithm(rows, max(counts))
        fitted = yield from run_concurrently([_fit_assigner(algorithm, k) for k in counts])
        scores = yield from self._score_assigners(rows, [*fitted, *compared])
        shuffled_scores = yield from self._score_assigners(shuffled_rows, compared)
        silhouettes: list[float | None] = []
        for fitted_score, compared_score, shuffled_score in zip(
            scores[: len(fitted)], scores[len(fitted) :], shuffled_scores, strict=True
        ):
            if fitted_score is None:
                silhouettes.append(None)
                continue
            limit = max(tuning.max_shuffled_silhouette, fitted_score + tuning.max_shuffled_excess)
            limited_score = min(shuffled_score or 0, limit)
            silhouettes.append(max(fitted_score, compared_score or 0, limited_score))
        return silhouettes

    def _create_algorithm(self, rows: Block, max_k: int) -> Algorithm:
        """Return the algorithm, bound to the distinct `rows` as a sample that is its own input."""
        config = self.config
        context = FitContext.from_rows(
            rows, self.sample, self.pipeline, max_k, config.seed, config.tuning
        )
        return self.algorithm_type.from_context(context, config)

    def _score_assigners(
        self, rows: Block, assigners: list[Assigner]
    ) -> Coroutine[list[float | None]]:
        """Return the silhouette of `rows` under each of `assigners`, after any trimming."""
        if not self.config.trim:
            labelings = [assigner.predict_labels(rows.values) for assigner in assigners]
            return (yield from self._score_labelings(rows, labelings))
        # Trimming removes rows from between the clusters, which raises the silhouette of noise.
        scorings = []
        for assigner in assigners:
            labels, reduced_distances = assigner.assign_rows(rows.values)
            threshold = compute_trim_threshold(reduced_distances, rows.weights, self.config.trim)
            is_inlier = reduced_distances <= threshold
            scorings.append(self._score_labelings(rows.take(is_inlier), [labels[is_inlier]]))
        return [silhouette for [silhouette] in (yield from run_concurrently(scorings))]

    def _score_labelings(self, rows: Block, labelings: list[Ints]) -> Coroutine[list[float | None]]:
        """Return an estimate of the silhouette of each of `labelings` of the distinct `rows`."""
        scored_count = self.config.tuning.get(BaselineTuning).scored_row_count
        scoring = SilhouetteTuning(max_exact_rows=scored_count, scored_row_count=scored_count)
        silhouettes = yield from compute_silhouettes(
            rows, rows.sampling_weights, self.pipeline.measure, labelings, Tuning((scoring,))
        )
        return [silhouette.value for silhouette in silhouettes]


def _create_block(values: Matrix) -> Block:
    """Return the distinct rows of `values`, with their counts as sampling weights."""
    return Block.from_values(values).deduplicate_rows()


def _fit_assigner(algorithm: Algorithm, k: int) -> Coroutine[Assigner]:
    """Return the assigner that one search for `k` clusters finds on the sample."""
    if isinstance(algorithm, BisectingAlgorithm):
        return (yield from algorithm.grow_sample_tree(k))
    centers = yield from algorithm.search_centers(k, budget_fraction=1)
    return algorithm.context.create_assigner(centers)


def _summarize_replicates(silhouettes: list[float], size: int, tuning: BaselineTuning) -> Baseline:
    """Return the mean and the threshold of two or more `silhouettes`, each of `size` rows."""
    mean = float(np.mean(silhouettes))
    excess = max(
        tuning.significant_deviations * float(np.std(silhouettes, ddof=1)),
        tuning.min_relative_excess * min(mean, 1 - mean),
        tuning.chance_excess / size**0.5,
    )
    return Baseline(mean, mean + excess, has_few_rows=size < tuning.min_conclusive_rows)
