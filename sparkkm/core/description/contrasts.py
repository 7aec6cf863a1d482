"""What distinguishes a cluster: the one decision behind names, report bullets and importances.

A cluster's *neighbors* are the other clusters, nearest first. A feature's *separation* of a cluster
from a neighbor is about the largest difference between their cumulative distributions: 0 if they
are equal, and 1 if they do not overlap. Choosing features is a greedy set cover of the neighbors.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from sparkkm.core.cluster_stats import FeatureMoments
from sparkkm.core.description.effect_sizes import compute_effect_sizes
from sparkkm.core.description.moments import (
    get_cluster_fractions,
    get_feature_moments,
    scale_features,
    subtract_overall_means,
)
from sparkkm.core.kernels.arrays import Bools, Floats, Ints, generate_slices, sum_by_label
from sparkkm.core.model_state import ModelState
from sparkkm.core.preprocessing.columns import CATEGORY
from sparkkm.core.preprocessing.scaling import Scaler
from sparkkm.core.tolerances import MIN_DIVISOR, ROUNDING_TOLERANCE

# In standard deviations of all rows. A mean nearer to the overall mean is neither high nor low.
MIN_EFFECT_SIZE = 0.25
# A typical row is this many of its cluster's deviations from the cluster's mean.
_MIN_MARGIN = 0.25
# A feature separates a neighbor from this fraction of the best feature's separation. For any but
# the nearest neighbor, it also does from this value, at which the means are 1.5 deviations apart.
_MIN_RELATIVE_SEPARATION = 0.75
SUFFICIENT_SEPARATION = 0.55
# Any smaller separation is noise.
_MIN_SEPARATION = 0.05
# tanh(0.4 d) approximates the separation of two normal distributions d deviations apart.
_SEPARATION_SLOPE = 0.4
# A category describes a cluster if it is at least this frequent there, or at most this rare.
_MIN_PRESENT_FREQUENCY = 0.5
_MAX_ABSENT_FREQUENCY = 0.1
# A category that most rows of both clusters have separates them less than its frequencies say.
_SHARED_CATEGORY_FACTOR = 0.4
# Factors on a feature's score where it reads less well: an absent category, a number near the
# overall mean, and a number on whose side of that mean the neighbor lies too.
_ABSENT_CATEGORY_FACTOR = 0.4
_AVERAGE_NUMBER_FACTOR = 0.5
_SAME_SIDE_FACTOR = 0.6
# A feature's score for a neighbor is the square of its separation, plus this.
_COVERAGE_BONUS = 0.25
MAX_FEATURE_COUNT = 4
# Every other cluster is a neighbor while k x neighbors x features stays below this.
_MAX_COMPARISONS = 2**21
_MIN_NEIGHBOR_COUNT = 8
_CHUNK_COMPARISONS = 2**17
# Scores are rounded, so that equal features are chosen by their order and not by their last bits.
_SCORE_DECIMALS = 9


class Selection(NamedTuple):
    """The features that distinguish each cluster. No two are correlated or of the same column.

    Attributes:
        features: Shape (k, MAX_FEATURE_COUNT), in the order of choice, padded with -1.
        required_counts: Shape (k,); how many of them it takes to separate the neighbors.
        is_separated: Shape (k, neighbors, MAX_FEATURE_COUNT); by neighbor and chosen feature.
    """

    features: Ints
    required_counts: Ints
    is_separated: Bools


@dataclass(frozen=True, eq=False)
class ClusterContrasts:
    """Compares clusters feature by feature. Clusters and features are indices.

    Attributes:
        moments: By cluster.
        fractions: Each cluster's fraction of the weight.
        is_category: By feature, whether it is the indicator of a category.
        feature_columns: By feature, the index of its input column.
        neighbors: Shape (k, neighbors), nearest first.
        scaler: What converts input units to the scaled values of `moments`.
    """

    moments: FeatureMoments
    fractions: Floats
    is_category: Bools
    feature_columns: Ints
    neighbors: Ints
    scaler: Scaler | None = None

    @staticmethod
    def from_state(state: ModelState) -> "ClusterContrasts":
        """Return the contrasts of a model that `has_named_features`."""
        schema = state.pipeline.schema
        feature_counts = [features.stop - features.start for features in schema.feature_slices]
        return ClusterContrasts(
            moments=get_feature_moments(state),
            fractions=get_cluster_fractions(state),
            is_category=np.array(schema.get_used_feature_kinds()) == CATEGORY,
            feature_columns=np.repeat(np.arange(len(feature_counts)), feature_counts),
            neighbors=find_neighbors(state, schema.feature_count),
            scaler=state.pipeline.scaler,
        )

    @property
    def has_all_neighbors(self) -> bool:
        """Whether each cluster is compared with every other, and not only with the nearest."""
        return len(self.neighbors[0]) == len(self.neighbors) - 1

    @cached_property
    def effect_sizes(self) -> Floats:
        """Each cluster's mean minus the overall mean, in standard deviations of all rows.

        It is of the scaled values. It is 0 unless the cluster's unscaled mean and its typical row
        lie on that side of the unscaled overall mean too, which a logarithm can prevent.
        """
        deviations = subtract_overall_means(self.moments.means, self.fractions)
        variances = self.fractions @ (deviations**2 + np.nan_to_num(self.moments.variances))
        effect_sizes = compute_effect_sizes(deviations, 0.0, np.sqrt(variances))
        overall_means = self.moments.input_means - self._input_deviations
        scaled_means = self.scaler.transform(overall_means) if self.scaler else overall_means
        margins = self.sides * (self.moments.means - scaled_means)
        is_typical = margins >= _MIN_MARGIN * np.sqrt(self.moments.variances)
        return np.where(is_typical & (np.sign(effect_sizes) == self.sides), effect_sizes, 0)

    @cached_property
    def sides(self) -> Floats:
        """The sign of each cluster's mean minus the overall mean, in input units."""
        return np.sign(self._input_deviations)

    @cached_property
    def _input_deviations(self) -> Floats:
        return subtract_overall_means(self.moments.input_means, self.fractions)

    @cached_property
    def is_present(self) -> Bools:
        """Whether the feature is a category that most of the cluster's rows have."""
        return self.is_category & (self.moments.input_means > _MIN_PRESENT_FREQUENCY)

    @cached_property
    def is_absent(self) -> Bools:
        """Whether the feature is a category that hardly any of the cluster's rows have."""
        return self.is_category & (self.moments.input_means <= _MAX_ABSENT_FREQUENCY)

    def compute_separations(self, clusters: Ints, features: Ints) -> Floats:
        """Return how well `features` separate `clusters` from their neighbors.

        `features` has shape (clusters or 1, n), and the result (clusters, neighbors, n). It is 0
        for a category that is neither present nor absent in the cluster, which no phrase could say.
        """
        cluster_index, neighbor_index = self.create_indices(clusters, features)
        moments = self.moments
        differences = np.abs(moments.means[cluster_index] - moments.means[neighbor_index])
        stds = np.sqrt((moments.variances[cluster_index] + moments.variances[neighbor_index]) / 2)
        # Constant values differ by rounding, where they differ at all.
        stds += ROUNDING_TOLERANCE * np.abs(moments.means[cluster_index]) + MIN_DIVISOR
        with np.errstate(over="ignore"):
            separations = np.tanh(_SEPARATION_SLOPE * differences / stds)
        if self.is_category.any():
            signs = self.is_present[cluster_index].astype(float) - self.is_absent[cluster_index]
            excess = moments.input_means[cluster_index] - moments.input_means[neighbor_index]
            margins = np.maximum(signs * excess, 0)
            is_shared = self.is_present[cluster_index] & self.is_present[neighbor_index]
            margins[is_shared] *= _SHARED_CATEGORY_FACTOR
            separations = np.where(self.is_category[cluster_index[1]], margins, separations)
        return np.asarray(np.nan_to_num(separations))

    def is_opposite_side(self, clusters: Ints, features: Ints) -> Bools:
        """Return whether each neighbor lies on the other side of the overall mean than its cluster.

        The arguments and the shape of the result are those of `compute_separations`.
        """
        cluster_index, neighbor_index = self.create_indices(clusters, features)
        return np.asarray(self.sides[cluster_index] != self.sides[neighbor_index])

    def create_indices(
        self, clusters: Ints, features: Ints
    ) -> tuple[tuple[Ints, Ints], tuple[Ints, Ints]]:
        """Return the indices of `clusters`, and of their neighbors, into a (k, features) array."""
        columns = features[:, None, :]
        return (clusters[:, None, None], columns), (self.neighbors[clusters][:, :, None], columns)

    def find_duplicates(self, features: Ints) -> Bools:
        """Return, for each of `features`, a mask of the features that would repeat it.

        Those are all features of its own column, and of any column with a correlated feature.
        """
        is_duplicate_column = np.zeros((len(features), self.feature_columns.max() + 1), bool)
        rows, correlated = np.nonzero(self.moments.is_correlated[features])
        is_duplicate_column[rows, self.feature_columns[correlated]] = True
        is_duplicate_column[np.arange(len(features)), self.feature_columns[features]] = True
        return is_duplicate_column[:, self.feature_columns]

    def select_features(self) -> Selection:
        """Choose for each cluster the features that separate its neighbors, and then others."""
        clusters = np.arange(len(self.neighbors))
        chunk_size = _CHUNK_COMPARISONS // (self.neighbors.shape[1] * len(self.is_category))
        chunks = generate_slices(0, len(clusters), chunk_size)
        parts = [self._select_for_clusters(clusters[chunk]) for chunk in chunks]
        return Selection(*map(np.concatenate, zip(*parts, strict=True)))

    def _select_for_clusters(self, clusters: Ints) -> Selection:
        """Return the `Selection` of `clusters` alone."""
        all_features = np.arange(len(self.is_category))[None]
        separations = self.compute_separations(clusters, all_features)
        has_min_effect = np.abs(self.effect_sizes[clusters]) >= MIN_EFFECT_SIZE
        scores = (separations**2 + _COVERAGE_BONUS) * self._compute_factors(
            clusters, has_min_effect
        )
        has_min_effect &= ~self.is_category | (self.is_present & (self.sides > 0))[clusters]
        neighbor_weights = 1 / np.arange(1, self.neighbors.shape[1] + 1)

        rows = np.arange(len(clusters))
        features = np.full((len(clusters), MAX_FEATURE_COUNT), -1)
        required_counts = np.zeros(len(clusters), np.int64)
        is_available = np.ones(has_min_effect.shape, bool)
        # By cluster and neighbor: the separation by the best of the required features so far.
        coverage = np.zeros(separations.shape[:2])
        for position in range(MAX_FEATURE_COUNT):
            available = separations * is_available[:, None]
            thresholds = _compute_thresholds(np.maximum(available.max(axis=2), coverage))
            is_new = (available >= thresholds[:, :, None]) & (coverage < thresholds)[:, :, None]
            is_pending = np.asarray(is_new.any(axis=2))
            is_required = np.asarray(is_pending.any(axis=1))
            # The feature must separate the nearest neighbor that remains, if one does.
            separates_nearest = is_new[rows, is_pending.argmax(axis=1)]
            is_eligible = np.where(
                is_required[:, None], separates_nearest, has_min_effect & is_available
            )
            totals = neighbor_weights @ (scores * (is_new | ~is_required[:, None, None]))
            best = np.where(is_eligible, totals.round(_SCORE_DECIMALS), -1).argmax(axis=1)
            features[:, position] = np.where(is_eligible.any(axis=1), best, -1)
            required_counts += is_required
            coverage = np.maximum(coverage, separations[rows, :, best] * is_required[:, None])
            is_available &= ~self.find_duplicates(best) & (features[:, [position]] >= 0)
        selected = np.take_along_axis(separations, features[:, None], axis=2)
        is_separated = selected >= _compute_thresholds(coverage)[:, :, None]
        return Selection(features, required_counts, is_separated & (features[:, None] >= 0))

    def _compute_factors(self, clusters: Ints, has_min_effect: Bools) -> Floats:
        """Return factors of shape (clusters, neighbors, features) that favor plain phrases."""
        is_opposite = self.is_opposite_side(clusters, np.arange(len(self.is_category))[None])
        number_factors = np.where(is_opposite, 1, _SAME_SIDE_FACTOR)
        number_factors = np.where(has_min_effect[:, None], number_factors, _AVERAGE_NUMBER_FACTOR)
        category_factors = np.where(self.is_present[clusters], 1, _ABSENT_CATEGORY_FACTOR)
        return np.where(self.is_category, category_factors[:, None], number_factors)


def find_neighbors(state: ModelState, feature_count: int) -> Ints:
    """Return the indices of each cluster's other clusters, nearest first. k must be above 1.

    If comparing `feature_count` features of all pairs would be slow, only the nearest are listed.
    """
    k = len(state.cluster_ids)
    neighbor_count = min(max(_MAX_COMPARISONS // (k * feature_count), _MIN_NEIGHBOR_COUNT), k - 1)
    return find_nearest_clusters(state, neighbor_count)


def find_nearest_clusters(state: ModelState, count: int) -> Ints:
    """Return the indices of each cluster's `count` nearest other clusters, nearest first."""
    measure = state.pipeline.measure
    nearest = measure.find_nearest_n(state.centers, state.reference_points, count + 1).labels
    # Among equal centers, a cluster need not be its own nearest.
    is_self = nearest == np.arange(len(nearest))[:, None]
    order = np.argsort(is_self, axis=1, kind="stable")[:, :count]
    return np.take_along_axis(nearest, order, axis=1).astype(np.int64)


def compute_feature_importances(state: ModelState) -> Floats:
    """Return each used feature's fraction of the variance between clusters, after scaling.

    All fractions are 0 if the clusters do not differ. Without weights, clusters count equally.
    """
    pipeline = state.pipeline
    schema = pipeline.schema
    if state.feature_moments and (state.has_medoids or not pipeline.measure.is_squared_euclidean):
        means = get_feature_moments(state).means
    else:  # the centers are exact means, or else all that is known
        means = scale_features(pipeline, state.compact_original_centers)
    fractions = get_cluster_fractions(state)
    variances = fractions @ subtract_overall_means(means, fractions) ** 2
    if pipeline.encoder.uses_category_codes:  # a mismatch counts once, but has two indicators
        variances[np.array(schema.get_used_feature_kinds()) == CATEGORY] /= 2
    return np.asarray(variances / max(variances.sum(), MIN_DIVISOR))


def compute_column_importances(state: ModelState) -> Floats:
    """Return `compute_feature_importances` by input column, or by element of a vector."""
    schema = state.pipeline.schema
    importances = compute_feature_importances(state)
    if schema.nonzero_features is not None:
        return sum_by_label(schema.nonzero_features, importances, schema.feature_count)
    if schema.is_vector:
        return importances
    return np.add.reduceat(importances, [span.start for span in schema.feature_slices])


def _compute_thresholds(best_separations: Floats) -> Floats:
    """Return the separation that suffices, given the best one by cluster and neighbor."""
    thresholds = np.maximum(_MIN_RELATIVE_SEPARATION * best_separations, _MIN_SEPARATION)
    thresholds[:, 1:] = np.minimum(thresholds[:, 1:], SUFFICIENT_SEPARATION)
    return thresholds
