"""Fits the scaler and the imputation values for `scaling` "none", "standard" and "range"."""

from dataclasses import replace

import numpy as np

from sparkkm.core.data.dataset import EncodedDataset
from sparkkm.core.data.sampling import SampleSize, draw_sample
from sparkkm.core.distances.measures import DistanceMeasure, GowerMeasure
from sparkkm.core.engine.coroutines import run_aggregator
from sparkkm.core.feature_learning.moments import Moments, MomentsAggregator
from sparkkm.core.feature_learning.numeric_features import (
    PreviousPipeline,
    get_numeric_features,
    get_numeric_keys,
    index_numeric_features,
)
from sparkkm.core.feature_learning.validation import create_empty_column_error
from sparkkm.core.kernels.arrays import Floats
from sparkkm.core.preprocessing.scaling import Scaler
from sparkkm.core.preprocessing.schema import FeatureSchema
from sparkkm.core.refit_outliers import compute_max_outliers


def resolve_scaling(scaling: str, measure: DistanceMeasure) -> str:
    """Return the scaling that is applied. Gower's distance is defined on range-scaled numbers."""
    return "range" if isinstance(measure, GowerMeasure) else scaling


def fit_linear_scaler(
    schema: FeatureSchema,
    raw_dataset: EncodedDataset,
    moments: Moments,
    scaling: str,
    previous: PreviousPipeline | None,
) -> tuple[Scaler | None, Floats]:
    """Return the scaler (None for "none"), and the imputation value of each numeric feature.

    Args:
        schema: The schema, with its categories.
        raw_dataset: The unscaled numeric features. A refit reads them again, and so does a
            measure that does not impute the mean.
        moments: The moments of `raw_dataset`.
        scaling: The result of `resolve_scaling`.
        previous: In a refit, the pipeline whose statistics stabilize the new ones.
    """
    numeric_features = get_numeric_features(schema)
    if not moments.weights.all():
        empty_feature = numeric_features[moments.weights.argmin()]
        raise create_empty_column_error(schema.get_feature_names()[empty_feature])
    statistics = _select_statistics(moments, scaling)
    if previous is not None:
        statistics = _stabilize_statistics(schema, raw_dataset, moments, scaling, previous)
    means, offsets, spreads = statistics

    impute_values = means
    input_spec = raw_dataset.pipeline.measure.input_spec
    if len(numeric_features) and not input_spec.is_mean_imputed:
        sampling = draw_sample(
            SampleSize(1, raw_dataset.tuning), 0, raw_dataset.source.min_row_count
        )
        sample = raw_dataset.run_coroutine(sampling)
        impute_values = input_spec.compute_impute_values(sample.rows, means)
    if scaling == "none":
        return None, impute_values
    if previous and (imported_scaler := _find_imported_scaler(schema, scaling, previous)):
        return imported_scaler, impute_values

    all_offsets = np.zeros(schema.feature_count)
    all_offsets[numeric_features] = offsets
    # A constant is divided by its own magnitude, which keeps its rounding noise negligible.
    constant_scales = np.where(moments.maximums > moments.minimums, np.abs(moments.maximums), 1)
    all_scales = np.ones(schema.feature_count)
    all_scales[numeric_features] = np.where(
        moments.is_varying & (spreads > 0), spreads, constant_scales
    )
    identity = Scaler.create_identity(schema.feature_count)
    return replace(identity, offsets=all_offsets, scales=all_scales), impute_values


def _find_imported_scaler(
    schema: FeatureSchema, scaling: str, previous: PreviousPipeline
) -> Scaler | None:
    """Return the scaler of `previous` if it was imported, and `scaling` and the features match.

    No `scaling` reproduces a scaler that does not center, or that omits some columns.
    """
    scaler = previous.pipeline.scaler
    if scaler is None or not scaler.is_imported or scaling != previous.scaling:
        return None
    old_features_by_key = index_numeric_features(previous.pipeline.schema)
    keys = get_numeric_keys(schema)
    if set(old_features_by_key) != set(keys) or len(keys) != schema.feature_count:
        return None
    scaler = scaler.select_features(np.array([old_features_by_key[key] for key in keys]))
    return replace(scaler, feature_weights=np.ones(len(keys)))


def _select_statistics(moments: Moments, scaling: str) -> Floats:
    """Return the mean, offset and spread of each feature, with shape (3, features)."""
    if scaling == "standard":
        return np.array([moments.means, moments.means, moments.standard_deviations])
    return np.array([moments.means, moments.minimums, moments.maximums - moments.minimums])


def _stabilize_statistics(
    schema: FeatureSchema,
    raw_dataset: EncodedDataset,
    moments: Moments,
    scaling: str,
    previous: PreviousPipeline,
) -> Floats:
    """Return the statistics of `_select_statistics`, without changes that a few outliers cause.

    Each statistic of `previous` is clipped to the interval between its new value on all rows and
    its new value on winsorized rows. That takes one pass.
    """
    statistics = _select_statistics(moments, scaling)
    old_pipeline = previous.pipeline
    old_features_by_key = index_numeric_features(old_pipeline.schema)
    keys = get_numeric_keys(schema)
    has_same_features = bool(keys) and set(old_features_by_key) == set(keys)
    max_outliers = compute_max_outliers(raw_dataset.row_count, previous.k)
    old_means = old_pipeline.imputer.values  # an imported model has a scaler without them
    has_statistics = old_means is not None or old_pipeline.scaler is not None
    if not (max_outliers and has_statistics and has_same_features):
        return statistics
    aggregator = MomentsAggregator(bounds=moments.get_trimmed_range(max_outliers))
    winsorized = _select_statistics(raw_dataset.run_coroutine(run_aggregator(aggregator)), scaling)
    old_features = [old_features_by_key[key] for key in keys]
    old_statistics = winsorized.copy()
    if old_means is not None:
        old_statistics[0] = old_means[old_features]
    if old_pipeline.scaler and scaling == resolve_scaling(previous.scaling, old_pipeline.measure):
        old_statistics[1] = old_pipeline.scaler.offsets[old_features]
        old_statistics[2] = old_pipeline.scaler.scales[old_features]
    return np.clip(
        old_statistics, np.minimum(winsorized, statistics), np.maximum(winsorized, statistics)
    )
