"""A null distribution: random rows that resemble a sample, but have no clusters.

As in UNPaC (Helgeson, Vock and Bair, 2021), each numeric feature is made unimodal, and a Gaussian
copula keeps the correlations, so that neither skew nor correlation counts as structure. A feature
with few values keeps their frequencies, and each categorical column is shuffled independently.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from statistics import NormalDist

import numpy as np
import scipy

from sparkkm.core.kernels.arrays import Floats, Ints, Matrix, is_sparse
from sparkkm.core.preprocessing.columns import CATEGORY
from sparkkm.core.preprocessing.pipeline import FeaturePipeline

# A feature is discrete if it has at most this many values, and this many rows for each on average.
_MAX_DISCRETE_VALUES = 12
_MIN_ROWS_PER_DISCRETE_VALUE = 3
# Quantile functions are interpolated between these standard normal scores, which resolve the tails.
_KNOT_SCORES = np.linspace(-4, 4, 81)
_KNOT_PROBABILITIES = np.array([NormalDist().cdf(score) for score in _KNOT_SCORES])
# The mode is the middle of the shortest interval that holds this fraction of the values.
_MODAL_FRACTION = 0.5


@dataclass(frozen=True)
class NullDistribution(ABC):
    """Draws rows without clusters, in the transformed features of `pipeline`."""

    pipeline: FeaturePipeline

    @staticmethod
    def from_rows(pipeline: FeaturePipeline, rows: Matrix) -> "NullDistribution":
        """Estimate the distribution from transformed, equally weighted `rows`."""
        if is_sparse(rows):
            return _SparseNull(pipeline, scipy.sparse.csc_array(rows))
        features = pipeline.measure.restore_points(rows.astype(np.float64))
        if pipeline.measure.input_spec.is_geographic:
            features[:, 1] = _unwrap_longitudes(features[:, 1])
        categorical_columns = _group_categorical_features(pipeline, features.shape[1])
        is_numeric = np.asarray(~np.isnan(features).all(axis=0))
        for feature_indices in categorical_columns:
            is_numeric[feature_indices] = False
        numeric_features = np.flatnonzero(is_numeric)
        scores = np.zeros((len(features), len(numeric_features)))
        marginals = []
        for index, feature in enumerate(numeric_features):
            values = features[:, feature]
            is_present = ~np.isnan(values)
            scores[is_present, index] = _compute_normal_scores(values[is_present])
            marginals.append(_Marginal.from_values(values[is_present]))
        factor = np.asarray(np.linalg.qr(scores, mode="r")) if scores.size else np.empty((0, 0))
        return _DenseNull(
            pipeline, features, categorical_columns, numeric_features, marginals, factor
        )

    def draw_rows(self, row_count: int, rng: np.random.Generator) -> Matrix:
        """Return `row_count` rows, less any for which the distance measure is undefined."""
        features = self._draw_features(row_count, rng)
        is_undefined = self.pipeline.measure.input_spec.find_undefined_rows(features)
        if is_undefined is not None:
            features = features[np.flatnonzero(~is_undefined)]
        return self.pipeline.measure.embed_rows(features)

    def shuffle_columns(self) -> "NullDistribution":
        """Return the distribution whose columns are independent, and keep their observed values."""
        return self

    @abstractmethod
    def _draw_features(self, row_count: int, rng: np.random.Generator) -> Matrix:
        """Return `row_count` rows of scaled features, which are not yet embedded."""


@dataclass(frozen=True)
class _Marginal:
    """The distribution of one numeric feature under the null.

    Attributes:
        sorted_values: The observed values.
        knot_values: The quantiles of a unimodal fit at `_KNOT_SCORES`. None for a discrete feature.
    """

    sorted_values: Floats
    knot_values: Floats | None

    @staticmethod
    def from_values(values: Floats) -> "_Marginal":
        """Estimate the distribution from `values`, none of which is NaN."""
        values = np.sort(values)
        distinct_count = 1 + np.count_nonzero(np.diff(values))
        max_discrete_count = min(_MAX_DISCRETE_VALUES, len(values) / _MIN_ROWS_PER_DISCRETE_VALUE)
        if distinct_count <= max(max_discrete_count, 1):
            return _Marginal(values, None)
        return _Marginal(values, _fit_unimodal_quantiles(values))

    def convert_scores(self, scores: Floats) -> Floats:
        """Return the values whose quantiles are those of the standard normal `scores`."""
        if self.knot_values is None:
            probabilities = np.interp(scores, _KNOT_SCORES, _KNOT_PROBABILITIES)
            ranks: Ints = (probabilities * len(self.sorted_values)).astype(np.int64)
            return self.sorted_values[ranks]
        values = np.interp(scores, _KNOT_SCORES, self.knot_values)
        # Counts and rounded values repeat, which raises a silhouette, so the null repeats them too.
        distinct_values = np.unique(self.sorted_values)
        midpoints = (distinct_values[:-1] + distinct_values[1:]) / 2
        nearest = distinct_values[np.searchsorted(midpoints, values)]
        max_shift = np.median(np.diff(distinct_values)) / 2
        return np.where(np.abs(nearest - values) <= max_shift, nearest, values)


@dataclass(frozen=True)
class _DenseNull(NullDistribution):
    """A Gaussian copula of the numeric features, with independent categories and missing values.

    Attributes:
        features: The observed rows, in scaled features with NaN for a missing value.
        categorical_columns: The feature indices of each categorical column.
        numeric_features: The indices of the features that `marginals` describe.
        marginals: The distribution of each numeric feature.
        correlation_factor: R, where R.T @ R is the correlation matrix of their normal scores.
    """

    features: Floats
    categorical_columns: list[Ints]
    numeric_features: Ints
    marginals: list[_Marginal]
    correlation_factor: Floats

    def shuffle_columns(self) -> "NullDistribution":
        """Return the distribution that treats every numeric feature as a categorical column."""
        return replace(
            self,
            categorical_columns=[*self.categorical_columns, *self.numeric_features[:, None]],
            numeric_features=self.numeric_features[:0],
            marginals=[],
            correlation_factor=np.empty((0, 0)),
        )

    def _draw_features(self, row_count: int, rng: np.random.Generator) -> Floats:
        drawn = np.full((row_count, self.features.shape[1]), np.nan)
        for feature_indices in self.categorical_columns:
            row_indices = rng.integers(len(self.features), size=row_count)
            drawn[:, feature_indices] = self.features[np.ix_(row_indices, feature_indices)]
        noise = rng.standard_normal((len(self.correlation_factor), row_count))
        scores_by_feature = self.correlation_factor.T @ noise
        for feature, marginal, scores in zip(
            self.numeric_features, self.marginals, scores_by_feature, strict=True
        ):
            is_present = rng.random(row_count) < len(marginal.sorted_values) / len(self.features)
            drawn[is_present, feature] = marginal.convert_scores(scores[is_present])
        return drawn


@dataclass(frozen=True)
class _SparseNull(NullDistribution):
    """Sparse rows whose features are independent. `columns` has the observed rows, as CSC."""

    columns: Matrix

    def _draw_features(self, row_count: int, rng: np.random.Generator) -> Matrix:
        # Rotating each column by its own offset separates the features, and causes no collision.
        columns = self.columns
        observed_count, feature_count = columns.shape
        offsets = rng.integers(observed_count, size=feature_count)
        row_indices = rng.permutation(observed_count)[columns.indices]
        row_indices = (row_indices + np.repeat(offsets, np.diff(columns.indptr))) % observed_count
        shuffled = scipy.sparse.csc_array(
            (columns.data, row_indices.astype(columns.indices.dtype), columns.indptr), columns.shape
        )
        return shuffled.tocsr()[np.arange(min(row_count, observed_count))]


def _group_categorical_features(pipeline: FeaturePipeline, feature_count: int) -> list[Ints]:
    """Return the indices of the transformed features of each categorical column."""
    encoder = pipeline.encoder
    if pipeline.measure.input_spec.is_nominal:
        return list(np.arange(feature_count)[:, None])
    if pipeline.schema.is_vector:
        return []
    if encoder.uses_category_codes:
        return list(np.flatnonzero(encoder.is_category_code)[:, None])
    order = np.arange(feature_count) if encoder.feature_order is None else encoder.feature_order
    positions = np.argsort(order)
    columns = zip(pipeline.schema.columns, pipeline.schema.feature_slices, strict=True)
    groups = [positions[features] for column, features in columns if column.kind == CATEGORY]
    return sorted(groups, key=min)  # so that the order of featuresCols does not matter


def _unwrap_longitudes(longitudes: Floats) -> Floats:
    """Return `longitudes` within 180 degrees of their circular mean, so that 179 is near -179."""
    mean = np.angle(np.exp(1j * np.radians(longitudes)).sum(), deg=True)
    return np.asarray(mean + (longitudes - mean + 180) % 360 - 180)


def _compute_normal_scores(values: Floats) -> Floats:
    """Return the normal quantiles of the midranks of `values`, with mean 0 and norm 1 (or 0)."""
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    if len(counts) == 1:
        return np.zeros(len(values))
    midranks = np.cumsum(counts) - counts / 2
    scores = np.interp(midranks / len(values), _KNOT_PROBABILITIES, _KNOT_SCORES)[inverse]
    scores -= scores.mean()
    return np.asarray(scores / np.linalg.norm(scores))


def _fit_unimodal_quantiles(sorted_values: Floats) -> Floats:
    """Return the quantiles at `_KNOT_PROBABILITIES` of a unimodal density (Grenander, 1956).

    The slope of such a quantile function never decreases on the way from the mode to either end.
    """
    count = len(sorted_values)
    quantiles = np.interp(_KNOT_PROBABILITIES, np.linspace(0, 1, count), sorted_values)
    window = max(int(_MODAL_FRACTION * count), 1)
    window_start = np.argmin(sorted_values[window:] - sorted_values[:-window])
    mode = np.searchsorted(_KNOT_PROBABILITIES, (window_start + window / 2) / (count - 1))
    widths = np.diff(_KNOT_PROBABILITIES)
    rises = np.diff(quantiles)
    left_slopes = _fit_increasing_slopes(rises[:mode][::-1], widths[:mode][::-1])[::-1]
    right_slopes = _fit_increasing_slopes(rises[mode:], widths[mode:])
    fitted_rises = np.concatenate([[0], np.concatenate([left_slopes, right_slopes]) * widths])
    return np.asarray(quantiles[0] + np.cumsum(fitted_rises))


def _fit_increasing_slopes(rises: Floats, widths: Floats) -> Floats:
    """Return the isotonic regression of `rises` / `widths`, weighted by `widths`.

    SciPy has one only from version 1.12. This is the max-min formula, which suits few values.
    """
    rise_totals = np.cumsum(rises)
    width_totals = np.cumsum(widths)
    # Entry (i, j) is for the run of elements from i to j.
    run_rises = rise_totals - (rise_totals - rises)[:, None]
    run_widths = width_totals - (width_totals - widths)[:, None]
    is_run = np.triu(np.ones(run_widths.shape, bool))
    slopes = np.divide(run_rises, run_widths, out=np.full(is_run.shape, np.inf), where=is_run)
    min_slopes = np.minimum.accumulate(slopes[:, ::-1], axis=1)[:, ::-1]
    return np.asarray(np.where(is_run, min_slopes, -np.inf).max(axis=0, initial=-np.inf))
