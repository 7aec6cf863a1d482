"""Fits a feature pipeline to a dataset."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from sparkkm.core.data.dataset import EncodedDataset
from sparkkm.core.data.validation import find_shape_error
from sparkkm.core.engine.coroutines import Coroutine, run_aggregator, run_concurrently
from sparkkm.core.feature_learning.auto_scaling import draw_numeric_sample, fit_auto_scaler
from sparkkm.core.feature_learning.category_weights import (
    CategoryWeightAggregator,
    CategoryWeights,
    add_categories,
    compute_feature_order,
    encode_category_modes,
)
from sparkkm.core.feature_learning.linear_scaling import fit_linear_scaler, resolve_scaling
from sparkkm.core.feature_learning.moments import Moments, MomentsAggregator
from sparkkm.core.feature_learning.numeric_features import PreviousPipeline, get_numeric_features
from sparkkm.core.kernels.block import Block
from sparkkm.core.preprocessing.encoder import Encoder
from sparkkm.core.preprocessing.pipeline import FeaturePipeline, PassthroughPipeline
from sparkkm.core.preprocessing.scaling import Scaler
from sparkkm.core.preprocessing.schema import FeatureSchema
from sparkkm.core.refit_outliers import MAX_REFIT_OUTLIERS
from sparkkm.errors import InputError


def fit_pipeline(
    dataset: EncodedDataset,
    scaling: str,
    feature_weights: Mapping[str, float],
    previous: PreviousPipeline | None = None,
) -> EncodedDataset:
    """Return `dataset` with its pipeline fitted: categories, scaler, imputer and feature order.

    The rows are read only if there are categories, scales or imputation values to learn.

    Args:
        dataset: Rows with the unfitted pipeline of `create_pipeline`.
        scaling: The Param: "none", "standard", "range" or "auto".
        feature_weights: The multiplier of each scaled column, by column name. The default is 1.
        previous: In a refit, the pipeline whose statistics stabilize the new ones.
    """
    pipeline = dataset.pipeline
    scaling = resolve_scaling(scaling, pipeline.measure)
    has_categories = any(column.has_codes for column in pipeline.schema.columns)
    category_weights: CategoryWeights = {}
    if scaling != "none" or pipeline.imputer.is_enabled or has_categories:
        pipeline, category_weights = _learn_statistics(dataset, scaling, previous)
    schema = pipeline.schema
    scaler = _apply_feature_weights(pipeline.scaler, schema, feature_weights)
    feature_order = compute_feature_order(schema, pipeline.measure, category_weights)
    encoder = replace(pipeline.encoder, feature_order=feature_order)
    pipeline = FeaturePipeline(encoder, pipeline.measure, pipeline.imputer, scaler)
    return replace(dataset, pipeline=pipeline)


def _learn_statistics(
    dataset: EncodedDataset, scaling: str, previous: PreviousPipeline | None
) -> tuple[FeaturePipeline, CategoryWeights]:
    """Return a pipeline with categories, a scaler and imputation values, and category weights.

    One pass aggregates the categories together with either the moments of the numeric features
    or, for `scaling="auto"`, a sample of them.
    """
    unfitted = dataset.pipeline
    measure = unfitted.measure
    columns = unfitted.schema.columns
    passthrough = PassthroughPipeline.from_schema(
        unfitted.schema, measure, unfitted.imputer.is_enabled
    )
    # Constraint attributes hash the encoded features, which do not exist yet.
    options = replace(dataset.options, attribute_reader=None)
    raw_dataset = replace(dataset, pipeline=passthrough, options=options)

    is_auto = scaling == "auto" and not all(column.has_codes for column in columns)
    summarize_numbers: Coroutine[Block | Moments]
    if is_auto:
        summarize_numbers = draw_numeric_sample(raw_dataset)
    else:
        extreme_count = MAX_REFIT_OUTLIERS + 1 if previous else 1
        summarize_numbers = run_aggregator(MomentsAggregator(extreme_count))
    sum_categories = run_aggregator(CategoryWeightAggregator.from_columns(columns))
    results, raw_dataset = raw_dataset.run_with_stats(
        run_concurrently([sum_categories, summarize_numbers])
    )
    category_weights, numeric_summary = results

    schema = add_categories(raw_dataset.pipeline.schema, measure, category_weights)
    scaler: Scaler | None
    if is_auto:
        scaler, numeric_values = fit_auto_scaler(schema, numeric_summary, previous)
    else:
        scaler, numeric_values = fit_linear_scaler(
            schema, raw_dataset, numeric_summary, scaling, previous
        )
    impute_values = encode_category_modes(schema, category_weights)
    impute_values[get_numeric_features(schema)] = numeric_values
    encoder = Encoder(schema, unfitted.encoder.prefers_category_codes)
    imputer = replace(unfitted.imputer, values=impute_values)
    pipeline = FeaturePipeline(encoder, measure, imputer, scaler)
    if message := find_shape_error(pipeline):
        raise InputError(message)
    return pipeline, category_weights


def _apply_feature_weights(
    scaler: Scaler | None, schema: FeatureSchema, feature_weights: Mapping[str, float]
) -> Scaler | None:
    """Return `scaler` with `feature_weights`, whose keys are case-insensitive column names."""
    if not feature_weights:
        return scaler
    if schema.is_vector:
        raise InputError(
            "featureWeights (--feature-weight) need raw columns, but "
            f"'{schema.columns[0].name}' is a vector column."
        )
    weights_by_name = {name.lower(): weight for name, weight in feature_weights.items()}
    column_weights = [weights_by_name.get(column.name.lower(), 1.0) for column in schema.columns]
    feature_counts = [features.stop - features.start for features in schema.feature_slices]
    scaler = scaler or Scaler.create_identity(schema.feature_count)
    return replace(scaler, feature_weights=np.repeat(column_weights, feature_counts))
