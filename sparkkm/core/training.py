"""The steps of a fit: learn the feature pipeline, draw the sample, and run an algorithm."""

import inspect
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from sparkkm.core.algorithm import Algorithm, FitResult
from sparkkm.core.bisecting.fit import BisectingAlgorithm
from sparkkm.core.clipping import correct_fitted_centers
from sparkkm.core.config import FitConfig
from sparkkm.core.constraints.api import ConstrainedAlgorithm, create_attribute_reader
from sparkkm.core.data.dataset import EncodedDataset, ReadOptions, open_dataset
from sparkkm.core.data.sampling import Sample, SampleSize, draw_sample
from sparkkm.core.data.table import TableAdapter
from sparkkm.core.description.moments import add_feature_moments
from sparkkm.core.engine.coroutines import Coroutine, run_aggregator, run_concurrently
from sparkkm.core.evaluation.spread import measure_rms_distances
from sparkkm.core.feature_learning.learning import fit_pipeline
from sparkkm.core.feature_learning.moments import VarianceAggregator
from sparkkm.core.feature_learning.numeric_features import PreviousPipeline
from sparkkm.core.feature_learning.validation import (
    check_variance_balance,
    create_pipeline,
    needs_variance_check,
)
from sparkkm.core.fit_context import FitContext, log
from sparkkm.core.kmeans.fit import KMeansAlgorithm
from sparkkm.core.kmedoids.candidate_sampling import CandidateSampleAggregator
from sparkkm.core.kmedoids.fit import KMedoidsAlgorithm
from sparkkm.core.kmedoids.table_input import create_table_pipeline, list_map_columns, locate_rows
from sparkkm.core.local_search.importance_sampling import resample_if_heavy_tailed
from sparkkm.core.model_state import ModelState
from sparkkm.core.outliers import count_outliers
from sparkkm.core.preprocessing.pipeline import FeaturePipeline
from sparkkm.core.refit.warm_start import Refit
from sparkkm.core.trimming.fit import TrimmedAlgorithm
from sparkkm.errors import FewerClustersWarning, InputError
from sparkkm.progress import start_phase

ALGORITHMS: dict[str, type[Algorithm]] = {
    "kmeans": KMeansAlgorithm,
    "bisecting": BisectingAlgorithm,
    "kmedoids": KMedoidsAlgorithm,
}
# A warning points at the first stack frame outside these packages.
_LIBRARY_PACKAGES = ("sparkkm", "pyspark", "contextlib")


class PreviousModel(NamedTuple):
    """The model that a refit starts from, and the Param `scaling` that it was fitted with."""

    state: ModelState
    scaling: str


@dataclass(frozen=True)
class TrainingInfo:
    """Statistics of a fit or an update. They are not saved with the model.

    Attributes:
        sample: The rows that the driver held.
        cost_history: The total cost after each iteration over all rows.
        iteration_count: The number of center updates computed from all rows.
        converged: Whether the iterations stopped before maxIter.
        pass_count: The number of passes over the input.
        invalid_row_count: The number of rows that were excluded as invalid.
        invalid_reasons: Why those rows are invalid, without any of their values.
    """

    sample: Sample
    cost_history: list[float]
    iteration_count: int
    converged: bool
    pass_count: int
    invalid_row_count: int
    invalid_reasons: str

    @staticmethod
    def from_dataset(
        dataset: EncodedDataset,
        sample: Sample,
        cost_history: list[float],
        iteration_count: int,
        converged: bool,
    ) -> "TrainingInfo":
        """Combine the arguments with the counts of passes and invalid rows of `dataset`."""
        input_stats = dataset.input_stats
        assert input_stats is not None
        return TrainingInfo(
            sample=sample,
            cost_history=cost_history,
            iteration_count=iteration_count,
            converged=converged,
            pass_count=dataset.source.pass_count,
            invalid_row_count=input_stats.invalid_row_count,
            invalid_reasons=input_stats.describe_invalid_rows(with_examples=False),
        )


def train_model(
    table: TableAdapter,
    config: FitConfig,
    previous: PreviousModel | None = None,
    pipeline: FeaturePipeline | None = None,
) -> tuple[ModelState, TrainingInfo]:
    """Fit `config.k` clusters to `table`, with a warm start from `previous` if it is given.

    `pipeline` is as for `open_fit_context`.
    """
    if previous or config.has_constraints:
        sample_size = SampleSize(config.k, config.tuning)
    else:
        sample_size = ALGORITHMS[config.algorithm].get_sample_size(config)
    with open_fit_context(table, config, sample_size, previous, pipeline) as context:
        algorithm = create_algorithm(context, config)
        if previous is None:
            result = context.run_coroutine(algorithm.fit(context.k))
        else:
            result = Refit.from_previous(algorithm, previous.state).fit(context.k)
        return finalize_fit(algorithm, result, context.k)


def create_algorithm(context: FitContext, config: FitConfig) -> Algorithm:
    """Return the configured algorithm, wrapped for trimming or constraints if they are set."""
    algorithm = ALGORITHMS[config.algorithm].from_context(context, config)
    if config.trim:
        return TrimmedAlgorithm(algorithm)
    if config.has_constraints:
        return ConstrainedAlgorithm.from_unconstrained(algorithm)
    return algorithm


@contextmanager
def open_fit_context(
    table: TableAdapter,
    config: FitConfig,
    sample_size: SampleSize,
    previous: PreviousModel | None,
    pipeline: FeaturePipeline | None = None,
) -> Iterator[FitContext]:
    """Validate the columns of `table`, cache its rows, fit the pipeline and draw the sample.

    The rows stay cached until the context exits. Fits of many tables with the same columns can
    share the `pipeline` that `create_pipeline` returned for one, which skips those checks.
    """
    if pipeline is None:
        has_table = config.kmedoids.distance_table is not None
        pipeline = (create_table_pipeline if has_table else create_pipeline)(table, config)
        table.check_output_columns(config.output.columns_by_param)
    options = _create_read_options(pipeline, config)
    with open_dataset(
        table, pipeline, options, config.input.id_col, config.input.storage_level
    ) as dataset:
        dataset = _fit_pipeline(dataset, config, previous)
        context = _create_context(dataset, config, sample_size, is_refit=previous is not None)
        if len(context.distinct_rows) == 0:
            raise InputError("Every row has a weight of 0, so there is nothing to cluster.")
        row_count = context.dataset.row_count
        feature_count = context.dataset.pipeline.schema.feature_count
        log.info("read: %s rows, %s features", f"{row_count:,}", f"{feature_count:,}")
        start_phase("fit")
        context = _apply_medoid_params(context, config)
        # With balanced sizes or trimming, a few distant rows never get a center of their own, so
        # the sample need not represent them.
        if config.is_search_enabled and not (config.constraints.balanced or config.trim):
            context = context.run_coroutine(resample_if_heavy_tailed(context))
        yield context


def _create_read_options(pipeline: FeaturePipeline, config: FitConfig) -> ReadOptions:
    """Return how a fit reads its rows. Scaling and imputation make sparse vectors dense."""
    is_unmodified = config.features.scaling == "none" and not pipeline.imputer.is_enabled
    return ReadOptions(
        handle_invalid=config.input.handle_invalid,
        numeric_columns=config.input.numeric_columns,
        allow_sparse=pipeline.measure.input_spec.supports_sparse and is_unmodified,
        attribute_reader=create_attribute_reader(config),
        extra_columns=list_map_columns(config),
        tuning=config.tuning,
    )


def _fit_pipeline(
    dataset: EncodedDataset, config: FitConfig, previous: PreviousModel | None
) -> EncodedDataset:
    """Return `dataset` with a pipeline whose categories and scales were learned from it."""
    if not dataset.pipeline.measure.input_spec.has_coordinates:
        return locate_rows(dataset, config)
    previous_pipeline = None
    if previous is not None:
        previous_k = len(previous.state.cluster_ids)
        previous_pipeline = PreviousPipeline(previous.state.pipeline, previous.scaling, previous_k)
    features = config.features
    return fit_pipeline(dataset, features.scaling, features.feature_weights, previous_pipeline)


def _create_context(
    dataset: EncodedDataset, config: FitConfig, sample_size: SampleSize, is_refit: bool
) -> FitContext:
    """Draw the sample, and check in the same pass that unscaled features have similar variances.

    A refit skips the check, since a single outlier could change its result.
    """
    sampling = draw_sample(sample_size, config.seed, dataset.source.min_row_count)
    is_scaling_chosen = config.features.is_scaling_explicit or config.features.feature_weights
    if is_refit or is_scaling_chosen or not needs_variance_check(dataset.pipeline):
        sample, dataset = dataset.run_with_stats(sampling)
    else:
        shared_pass = run_concurrently([sampling, run_aggregator(VarianceAggregator())])
        (sample, variances), dataset = dataset.run_with_stats(shared_pass)
        check_variance_balance(dataset.pipeline.schema.columns, variances)
    if (features := sample.nonzero_features) is not None:
        if not sample.is_complete and (size := sample_size.enlarge_for_sparse_rows(sample.rows)):
            duplicates = sample.bucket_duplicate_counts
            sampling = draw_sample(size, config.seed, dataset.row_count, None, duplicates)
            sample = dataset.run_coroutine(sampling)
        if config.has_fixed_centers:  # they may be nonzero in features where all rows are zero
            initial_centers = np.asarray(config.kmeans.initial_centers)
            features = np.union1d(features, np.nonzero(initial_centers)[1])
        dataset = dataset.select_features(features)
        sample = sample.select_features(features)
    return FitContext(dataset, sample, config.k, config.seed, config.tuning)


def _apply_medoid_params(context: FitContext, config: FitConfig) -> FitContext:
    """Return `context` with the outlier threshold and the candidate rows, where they are set."""
    if config.kmedoids.max_distance is not None:
        context = replace(context, outlier_threshold=config.kmedoids.max_distance)
        log.info("search: the costs below include a large penalty for rows beyond maxDistance")
    if not config.has_restricted_candidates:
        return context
    aggregator = CandidateSampleAggregator.from_pipeline(context.dataset.pipeline, config)
    candidate_rows = context.run_coroutine(run_aggregator(aggregator))
    return replace(context, candidate_rows=candidate_rows)


def create_model_state(algorithm: Algorithm, result: FitResult) -> ModelState:
    """Assign cluster ids to `result`: in the order of initialCenters if set, or else by size."""
    keep_order = algorithm.config.kmeans.initial_centers is not None
    return ModelState.from_fit_result(result, algorithm.context.dataset.pipeline, keep_order)


def finalize_fit(
    algorithm: Algorithm, result: FitResult, k: int
) -> tuple[ModelState, TrainingInfo]:
    """Run the passes that only the selected `result` needs, and convert it to a model.

    A FewerClustersWarning is issued if it has fewer than `k` non-empty clusters.
    """
    [fit] = finalize_fits(algorithm, [result], k)
    return fit


def finalize_fits(
    algorithm: Algorithm, results: Sequence[FitResult], k: int
) -> list[tuple[ModelState, TrainingInfo]]:
    """Do what `finalize_fit` does for all `results`, in shared passes. `k` is that of the first."""
    context = algorithm.context
    finalizations = [_finalize_result(algorithm, result) for result in results]
    fits = []
    for result, state in context.run_coroutine(run_concurrently(finalizations)):
        if result.original_centers is None:
            state = correct_fitted_centers(state, context.dataset)
        training = TrainingInfo.from_dataset(
            context.dataset,
            context.sample,
            result.cost_history,
            result.iteration_count,
            result.converged,
        )
        fits.append((add_feature_moments(state, context.sample), training))
    if not algorithm.config.has_fixed_centers:
        _warn_if_fewer_clusters(fits[0][0], context, k)
    return fits


def _finalize_result(
    algorithm: Algorithm, result: FitResult
) -> Coroutine[tuple[FitResult, ModelState]]:
    """Return `result` with its medoid ids and outliers, and its model with the RMS distances."""
    state = create_model_state(algorithm, result)
    measurement = measure_rms_distances(state, algorithm.cost_is_distance)
    final_result, rms_distances = yield from run_concurrently(
        [algorithm.finalize_result(result), measurement]
    )
    if (threshold := algorithm.context.outlier_threshold) is not None:
        final_result = yield from count_outliers(algorithm, final_result, threshold)
    if final_result is not result:
        state = create_model_state(algorithm, final_result)
    return final_result, replace(state, node_rms_distances=rms_distances)


def _warn_if_fewer_clusters(state: ModelState, context: FitContext, k: int) -> None:
    """Issue a FewerClustersWarning if `state` has fewer than `k` non-empty clusters."""
    cluster_count = int((state.stats.sizes > 0).sum())
    if cluster_count >= k:
        return
    reason = "no cluster could be divided further"
    if context.sample.is_complete and len(context.distinct_rows) < k:
        reason = f"only {len(context.distinct_rows)} distinct rows exist"
    message = f"Found {cluster_count} clusters, not k={k}: {reason}."
    warnings.warn(message, FewerClustersWarning, stacklevel=find_user_stack_level())


def find_user_stack_level() -> int:
    """Return the caller's `stacklevel` for the first frame outside `_LIBRARY_PACKAGES`."""
    frame = inspect.currentframe()
    level = 0
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARY_PACKAGES:
        frame = frame.f_back
        level += 1
    return level
