"""Chooses and fits each numeric feature's scaling for `scaling="auto"`, from a sample."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from sparkkm.core.data.dataset import EncodedDataset
from sparkkm.core.data.sampling import SampleSize, draw_sample
from sparkkm.core.engine.coroutines import Coroutine, map_blocks
from sparkkm.core.feature_learning.moments import FLOAT64_NOISE_TOLERANCE
from sparkkm.core.feature_learning.numeric_features import (
    FeatureKey,
    PreviousPipeline,
    get_numeric_keys,
    index_numeric_features,
)
from sparkkm.core.feature_learning.validation import create_empty_column_error
from sparkkm.core.kernels.arrays import Floats, Ints
from sparkkm.core.kernels.block import Block
from sparkkm.core.kernels.moments import compute_mean_and_variance
from sparkkm.core.preprocessing.columns import TIME
from sparkkm.core.preprocessing.scaling import FLAG_CLIP_LIMIT, Scaler
from sparkkm.core.preprocessing.schema import FeatureSchema

# Standardized values are clipped at this many standard deviations.
_MAX_STANDARD_SCORE = 3.0
# The fraction of the weight that is winsorized at each end before statistics are computed.
_TAIL_FRACTION = 0.005
# In a small table the tail grows to this many rows, up to a fraction, to cover a single outlier.
_MIN_TAIL_ROWS = 1.5
_MAX_TAIL_FRACTION = 0.2
# A logarithm is taken above this skewness, if it leaves less than this fraction of the skewness.
_MIN_LOG_SKEWNESS = 1.0
_MAX_REMAINING_SKEWNESS = 0.8
# The logarithm is nearly linear below this quantile of the nonzero magnitudes.
_LOG_SCALE_QUANTILE = 0.1
# Relative. A value this close to the constant of a nearly constant feature is not an exception.
_CONSTANT_TOLERANCE = 1e-7


class _FeatureScaling(NamedTuple):
    """One feature's first four parameters of `Scaler`. The defaults are those of a flag."""

    offset: float
    scale: float
    log_scale: float = 0
    clip_limit: float = FLAG_CLIP_LIMIT


def draw_numeric_sample(raw_dataset: EncodedDataset) -> Coroutine[Block]:
    """Draw a sample of the unscaled numeric features that does not depend on the column order."""
    sampling = draw_sample(SampleSize(1, raw_dataset.tuning), 0, raw_dataset.source.min_row_count)
    schema = raw_dataset.pipeline.schema
    if schema.is_vector:
        sample = yield from sampling
        return sample.rows
    # Rows are sampled by their hashes, so they are hashed with the columns sorted by name.
    order = np.argsort(get_numeric_keys(schema))
    sample = yield from map_blocks(partial(_permute_block_features, order), sampling)
    return _permute_block_features(np.argsort(order), sample.rows)


def _permute_block_features(order: Ints, block: Block) -> Block:
    return replace(block, values=block.values.take(order, axis=1))


def fit_auto_scaler(
    schema: FeatureSchema, sample: Block, previous: PreviousPipeline | None
) -> tuple[Scaler, Floats]:
    """Return the scaler, and each numeric feature's imputation value: its scaled mean, unscaled.

    `sample` comes from `draw_numeric_sample`. A refit keeps the log scales of `previous`, since
    changing one would move every row.
    """
    previous_log_scales = _get_previous_log_scales(previous)
    parameters = Scaler.create_identity(schema.feature_count).to_matrix()
    kinds = schema.get_used_feature_kinds()
    features_by_key = index_numeric_features(schema)
    impute_values = []
    for (key, feature), all_values in zip(features_by_key.items(), sample.values.T, strict=True):
        is_present = ~np.isnan(all_values) & (sample.weights > 0)
        if not is_present.any():
            raise create_empty_column_error(schema.get_feature_names()[feature])
        values = all_values[is_present]
        weights = sample.weights[is_present]
        scaling = _choose_scaling(
            values,
            weights,
            row_count=sample.sampling_weights[is_present].sum(),
            log_scale=previous_log_scales.get(key, 0.0 if kinds[feature] == TIME else None),
        )
        parameters[: len(scaling), feature] = scaling
        feature_scaler = Scaler(*parameters[:, [feature]])
        scaled_mean = np.average(feature_scaler.transform(values[:, None]), 0, weights)
        impute_values.append(feature_scaler.inverse_transform(scaled_mean[None])[0, 0])
    return Scaler(*parameters), np.array(impute_values)


def _get_previous_log_scales(previous: PreviousPipeline | None) -> dict[FeatureKey, float]:
    """Return the log scale of each numeric feature of `previous`, if it used `scaling="auto"`."""
    if previous is None or previous.scaling != "auto" or previous.pipeline.scaler is None:
        return {}
    log_scales = previous.pipeline.scaler.log_scales
    features_by_key = index_numeric_features(previous.pipeline.schema)
    return {key: log_scales[feature] for key, feature in features_by_key.items()}


def _choose_scaling(
    values: Floats, weights: Floats, row_count: float, log_scale: float | None
) -> _FeatureScaling:
    """Scale one feature as a flag if it is binary or nearly constant, and else standardize it.

    Args:
        values: The sampled values, without NaN.
        weights: Their positive weights.
        row_count: The number of input rows that the sample represents.
        log_scale: The log scale to use, 0 for no logarithm, or None to decide by skewness.
    """
    order = np.argsort(values)
    values = values[order]
    weight_fractions = weights[order] / weights.sum()
    if np.isin(values, (0, 1)).all():
        return _FeatureScaling(offset=0, scale=1)
    if values[0] < values[-1] and np.isin(values, values[[0, -1]]).all():  # such as 1 and 2
        return _FeatureScaling(offset=values[0], scale=values[-1] - values[0])
    tail_fraction = max(_TAIL_FRACTION, min(_MIN_TAIL_ROWS / row_count, _MAX_TAIL_FRACTION))
    bound_indices = np.searchsorted(np.cumsum(weight_fractions), [tail_fraction, 1 - tail_fraction])
    low, high = values[bound_indices.clip(max=len(values) - 1)]
    if low == high:  # the exceptions of a nearly constant feature are like a rare flag
        differences = np.abs(values - low)
        differences = differences[differences > _CONSTANT_TOLERANCE * abs(low)]
        scale = float(np.median(differences)) if len(differences) else abs(low) or 1
        return _FeatureScaling(offset=low, scale=scale)
    winsorized = np.clip(values, low, high)
    if log_scale is None:
        log_scale = _choose_log_scale(winsorized, weight_fractions)
    if log_scale:
        winsorized = _apply_log(winsorized, log_scale)
    mean, deviation = _compute_mean_and_deviation(winsorized, weight_fractions)
    is_noise = high - low <= FLOAT64_NOISE_TOLERANCE * max(abs(low), abs(high))
    scale = abs(high) if is_noise else deviation
    return _FeatureScaling(mean, scale, log_scale, _MAX_STANDARD_SCORE)


def _choose_log_scale(values: Floats, weight_fractions: Floats) -> float:
    """Return the s of log1p(x / s) if that shortens a long upper tail of `values`, and else 0."""
    skewness = _compute_skewness(values, weight_fractions)
    if not skewness > _MIN_LOG_SKEWNESS:
        return 0.0
    log_scale = float(np.quantile(np.abs(values[values != 0]), _LOG_SCALE_QUANTILE))
    log_skewness = _compute_skewness(_apply_log(values, log_scale), weight_fractions)
    return log_scale if abs(log_skewness) < _MAX_REMAINING_SKEWNESS * skewness else 0.0


def _apply_log(values: Floats, log_scale: float) -> Floats:
    """Return sign(x) * log1p(|x| / `log_scale`) for each of `values`, as `Scaler` rounds it."""
    scaler = replace(Scaler.create_identity(1), log_scales=np.array([log_scale]))
    return scaler.transform(values[:, None])[:, 0]


def _compute_mean_and_deviation(values: Floats, weight_fractions: Floats) -> tuple[float, float]:
    """Return the weighted mean and standard deviation. A deviation of 0 is replaced by 1."""
    mean, variance = compute_mean_and_variance(values, weight_fractions)
    return float(mean), float(np.sqrt(variance)) or 1.0


def _compute_skewness(values: Floats, weight_fractions: Floats) -> float:
    mean, deviation = _compute_mean_and_deviation(values, weight_fractions)
    return float(weight_fractions @ ((values - mean) / deviation) ** 3)
