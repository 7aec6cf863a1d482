"""The moments of each feature by cluster, which a fit measures on its sample and a model stores.

Centers alone cannot show how much two clusters overlap, or which columns are correlated.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from sparkkm.core.cluster_stats import FeatureMoments, LazyMoments
from sparkkm.core.data.sampling import Sample
from sparkkm.core.kernels.arrays import Bools, Floats, Ints, sum_by_label
from sparkkm.core.kernels.moments import fill_label_moments
from sparkkm.core.model_state import ModelState
from sparkkm.core.preprocessing.pipeline import FeaturePipeline
from sparkkm.core.tolerances import MIN_DIVISOR

# Two features are near duplicates from this absolute Pearson correlation, scaled or unscaled.
_MIN_CORRELATION = 0.78
# Means of equal values can differ by this fraction.
_CONSTANT_TOLERANCE = 1e-14
# A subsample has about this many values, within these limits on the rows of each cluster.
_SUBSAMPLE_ELEMENTS = 2**18
_MIN_ROWS_PER_CLUSTER = 50
_MAX_ROWS_PER_CLUSTER = 2000
# A larger model stores no moments, which would take more than 16 MB.
_MAX_STORED_ELEMENTS = 2**19
_MAX_STORED_FEATURES = 2048


def has_named_features(state: ModelState) -> bool:
    """Return whether columns can tell the clusters apart: k > 1, and no vectors or coordinates."""
    pipeline = state.pipeline
    input_spec = pipeline.measure.input_spec
    is_location = input_spec.is_geographic or not input_spec.has_coordinates
    return len(state.cluster_ids) > 1 and not (is_location or pipeline.schema.is_vector)


def add_feature_moments(state: ModelState, sample: Sample) -> ModelState:
    """Return `state` with the `feature_moments` of the rows of `sample`, if it can use them."""
    feature_count = state.pipeline.schema.feature_count
    element_count = len(state.node_centers) * feature_count
    is_too_large = feature_count > _MAX_STORED_FEATURES or element_count > _MAX_STORED_ELEMENTS
    if is_too_large or not has_named_features(state):
        return state
    moments = LazyMoments(partial(_measure_node_moments, state, sample))
    return replace(state, feature_moments=moments)


def update_feature_moments(
    state: ModelState, previous: ModelState, sample: Sample, decay: float
) -> ModelState:
    """Return `state`, an update of `previous` by the rows of `sample`, with moments of all rows."""
    state = add_feature_moments(replace(state, feature_moments=None), sample)
    if state.feature_moments is None:
        return state
    moments = get_feature_moments(previous)
    if not sample.rows.weights.any():
        return replace(state, feature_moments=LazyMoments(moments))
    new_moments = get_feature_moments(state)
    old_weights = decay * previous.stats.weights
    old_fractions = np.minimum(old_weights / np.maximum(state.stats.weights, MIN_DIVISOR), 1)
    moments = _pool_moments(moments, new_moments, old_fractions)
    if 2 * old_weights.sum() < state.stats.weights.sum():
        moments = replace(moments, is_correlated=new_moments.is_correlated)
    return replace(state, feature_moments=LazyMoments(moments))


def get_feature_moments(state: ModelState) -> FeatureMoments:
    """Return the moments by cluster: those stored, or else an estimate from the centers."""
    if state.feature_moments is not None:
        return state.feature_moments.get_value().select_clusters(state.cluster_nodes)
    centers = state.original_centers
    means = scale_features(state.pipeline, centers)
    deviations = subtract_overall_means(means, get_cluster_fractions(state))
    # The mean variance between clusters stands in for the unknown one within them.
    variance = (get_cluster_fractions(state) @ deviations**2).mean()
    feature_count = means.shape[1]
    is_correlated = np.broadcast_to(False, (feature_count, feature_count))
    return FeatureMoments(means, np.full(means.shape, variance), centers, is_correlated)


def get_cluster_fractions(state: ModelState) -> Floats:
    """Return each cluster's fraction of the weight. They are equal for a model without weights."""
    weights = state.stats.weights if state.stats.weights.any() else np.ones(len(state.cluster_ids))
    return np.asarray(weights / weights.sum())


def scale_features(pipeline: FeaturePipeline, values: Floats) -> Floats:
    """Return `values`, in input units with one-hot categories, as `pipeline` scales them."""
    return pipeline.scaler.transform(values) if pipeline.scaler else values


def subtract_overall_means(values: Floats, weights: Floats) -> Floats:
    """Return `values` minus the weighted mean of each column, with 0 for NaN."""
    # The shift makes the result exactly 0 for a column that is constant but for rounding.
    maxima = np.fmax.reduce(values)
    shifted = values - maxima
    shifted[np.abs(shifted) <= _CONSTANT_TOLERANCE * np.abs(maxima)] = 0
    is_missing = np.isnan(shifted)
    shifted[is_missing] = 0
    shifted -= weights @ shifted / np.maximum(weights @ ~is_missing, MIN_DIVISOR)
    shifted[is_missing] = 0
    return np.asarray(shifted)


def find_correlated_features(deviations: Floats, weights: Floats, variances: Floats) -> Bools:
    """Return which pairs of columns of the centered `deviations` are near duplicates.

    `weights` sum to 1, and `variances` are the columns' total variances.
    """
    standardized = deviations / np.sqrt(np.maximum(variances, MIN_DIVISOR))
    standardized *= np.sqrt(weights)[:, None]
    return np.asarray(np.abs(standardized.T @ standardized) >= _MIN_CORRELATION)


def draw_stratified_sample(
    labels: Ints, weights: Floats, rows_per_label: int
) -> tuple[Ints, Floats]:
    """Draw about `rows_per_label` rows of each label, with probabilities proportional to `weights`.

    Returns:
        Their indices in order of label, and their weights as inverse-probability estimates.
    """
    counts = np.bincount(labels)
    probabilities = (weights > 0).astype(float)
    indices = probabilities.nonzero()[0]
    if counts.max() > rows_per_label:
        totals = np.maximum(sum_by_label(labels, weights, len(counts)), MIN_DIVISOR)
        proportional = np.minimum(rows_per_label * weights / totals[labels], 1)
        probabilities = np.where(counts[labels] > rows_per_label, proportional, probabilities)
        indices = np.flatnonzero(np.random.default_rng(0).random(len(labels)) < probabilities)
    indices = indices[labels[indices].argsort(kind="stable")]
    return indices, weights[indices] / probabilities[indices]


def _measure_moments(state: ModelState, sample: Sample) -> FeatureMoments:
    """Return the moments of each cluster's untrimmed rows, or if none is sampled, its center."""
    pipeline = state.pipeline
    labels = state.assigner.predict_block_labels(sample.rows)
    rows_per_cluster = _SUBSAMPLE_ELEMENTS // (state.assigner.k * pipeline.schema.feature_count)
    rows_per_cluster = min(max(rows_per_cluster, _MIN_ROWS_PER_CLUSTER), _MAX_ROWS_PER_CLUSTER)
    weights = sample.rows.weights
    if state.objective.trim_threshold < np.inf:
        weights = weights * state.objective.find_inliers(sample.rows)
    indices, weights = draw_stratified_sample(labels, weights, rows_per_cluster)
    labels = labels[indices]
    weights /= weights.sum()
    input_values = pipeline.inverse_transform_points(sample.rows.values[indices])
    values = scale_features(pipeline, input_values)

    centers = state.original_centers
    means = scale_features(pipeline, centers).copy()
    variances = np.zeros(means.shape)
    fill_label_moments(values, weights, labels, means, variances)
    is_correlated = _correlate_rows(input_values, weights)
    if pipeline.scaler is None:
        return FeatureMoments(means, variances, means.copy(), is_correlated)
    if pipeline.scaler.log_scales.any():
        is_correlated |= _correlate_rows(values, weights)
    input_means = centers.copy()
    fill_label_moments(input_values, weights, labels, input_means, np.empty(means.shape))
    return FeatureMoments(means, variances, input_means, is_correlated)


def _correlate_rows(values: Floats, weights: Floats) -> Bools:
    """Return which pairs of columns of `values` are near duplicates. `weights` sum to 1."""
    deviations = subtract_overall_means(values, weights)
    return find_correlated_features(deviations, weights, weights @ deviations**2)


def _measure_node_moments(state: ModelState, sample: Sample) -> FeatureMoments:
    """Return the moments by node, so that a bisecting model keeps them when its tree is cut."""
    clusters = np.zeros(len(state.node_centers), np.int64)
    clusters[state.cluster_nodes] = np.arange(len(state.cluster_nodes))
    moments = _measure_moments(state, sample).select_clusters(clusters)
    if state.parents is not None:
        _fill_inner_nodes(moments, state.parents, state.node_stats.weights)
    return moments


def _fill_inner_nodes(moments: FeatureMoments, parents: Ints, weights: Floats) -> None:
    """Set the moments of each inner node of a tree, in place, from those of its two children."""
    for split, parent in reversed(list(enumerate(parents.tolist()))):
        left = np.array([2 * split + 1])
        left_fraction = weights[left] / np.maximum(weights[left] + weights[left + 1], MIN_DIVISOR)
        pooled = _pool_moments(
            moments.select_clusters(left), moments.select_clusters(left + 1), left_fraction
        )
        moments.means[parent] = pooled.means
        moments.variances[parent] = pooled.variances
        moments.input_means[parent] = pooled.input_means


def _pool_moments(
    first: FeatureMoments, second: FeatureMoments, first_fractions: Floats
) -> FeatureMoments:
    """Return the moments of both operands' rows, with the correlations of `first`.

    `first_fractions` is the fraction of each cluster's weight that belongs to `first`.
    """
    fractions = np.where(np.isnan(second.means), 1, first_fractions[:, None])
    fractions[np.isnan(first.means)] = 0

    def average_pair(first_values: Floats, second_values: Floats) -> Floats:
        """Return the weighted mean of two arrays, ignoring one that is NaN."""
        first_terms = np.where(fractions > 0, fractions * first_values, 0)
        return first_terms + np.where(fractions < 1, (1 - fractions) * second_values, 0)

    means = average_pair(first.means, second.means)
    variances = average_pair(
        first.variances + (first.means - means) ** 2, second.variances + (second.means - means) ** 2
    )
    input_means = average_pair(first.input_means, second.input_means)
    return FeatureMoments(means, variances, input_means, first.is_correlated)
