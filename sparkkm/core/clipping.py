"""Corrects the reported centers of clusters that lie beyond the clip limit of `scaling="auto"`.

Distances use clipped values, so the center of such a cluster stops at the limit, short of all its
rows. Its center in original units is moved by the rows' mean excess over the limit. Where clipped
rows are a minority, they are outliers of their cluster, and count as lying on the limit.

All values here are scaled, before feature weights, and on the features that have a clip limit.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from sparkkm.core.cluster_stats import Objective
from sparkkm.core.data.dataset import EncodedDataset
from sparkkm.core.distances.measures import COSINE
from sparkkm.core.engine.aggregator import Aggregator
from sparkkm.core.engine.coroutines import run_aggregator
from sparkkm.core.kernels.arrays import Bools, Floats, Ints
from sparkkm.core.kernels.block import Block
from sparkkm.core.kernels.sums import CompensatedSum
from sparkkm.core.model_state import ModelState
from sparkkm.core.preprocessing.pipeline import FeaturePipeline
from sparkkm.core.preprocessing.scaling import Scaler
from sparkkm.errors import InputError

# A center at this fraction of the clip limit may have mostly clipped rows.
_NEAR_LIMIT_FRACTION = 2 / 3
# In an update, fewer clipped rows than this are outliers unless the center is near the limit.
_MIN_CLIPPED_ROWS = 5
# Absolute, in scaled units. A smaller excess is rounding error.
_EXCESS_TOLERANCE = 1e-9


@dataclass(frozen=True)
class _ClippedFeatures:
    """The original features that have a clip limit.

    Attributes:
        indices: Their indices among all original features.
        clip_limits: Their limits.
        scaler: Their scaler, without clip limits and feature weights.
    """

    indices: Ints
    clip_limits: Floats
    scaler: Scaler

    @staticmethod
    def from_pipeline(pipeline: FeaturePipeline) -> "_ClippedFeatures | None":
        """Return the indices, limits and scaler of the features that `pipeline` clips.

        Returns None if no feature is clipped, or if centers are directions and not locations.
        """
        if pipeline.scaler is None or pipeline.measure == COSINE:
            return None
        indices = np.flatnonzero(np.isfinite(pipeline.scaler.clip_limits))
        if not len(indices):
            return None
        scaler = pipeline.scaler.select_features(indices)
        identity = Scaler.create_identity(len(indices))
        unclipped_scaler = replace(
            scaler, clip_limits=identity.clip_limits, feature_weights=identity.feature_weights
        )
        return _ClippedFeatures(indices, scaler.clip_limits, unclipped_scaler)

    def scale_points(self, original_points: Floats) -> Floats:
        """Return the clipped features of `original_points`, scaled but not clipped."""
        return self.scaler.transform(original_points[:, self.indices])

    def is_near_limit(self, scaled_centers: Floats) -> Bools:
        """Return, for each center and feature, whether most of its rows may be clipped."""
        return np.asarray(np.abs(scaled_centers) >= _NEAR_LIMIT_FRACTION * self.clip_limits)

    def add_excess(self, original_points: Floats, excess: Floats) -> Floats:
        """Return a copy of `original_points`, moved by `excess`, which is in scaled units."""
        moved = self.scaler.inverse_transform(self.scale_points(original_points) + excess)
        corrected = original_points.copy()
        corrected[:, self.indices] = np.where(excess != 0, moved, original_points[:, self.indices])
        return corrected


class _ClippingStats(NamedTuple):
    """Sums over each cluster's rows. `weights` has shape (k, 1), and the others (k, features)."""

    weights: Floats
    clipped_weights: Floats
    clipped_row_counts: Floats
    excess_sums: Floats

    @staticmethod
    def from_totals(totals: Floats) -> "_ClippingStats":
        """Create the statistics from `totals`, of shape (k, 1 + 3 * features).

        Its first column is each cluster's weight, followed by the three per-feature sums.
        """
        return _ClippingStats(totals[:, :1], *np.hsplit(totals[:, 1:], 3))

    @property
    def is_mostly_clipped(self) -> Bools:
        """Whether at least half of a cluster's weight is clipped, for each cluster and feature."""
        return np.asarray(2 * self.clipped_weights >= self.weights)


@dataclass(frozen=True)
class _ClippingAggregator(Aggregator[CompensatedSum, Floats]):
    """Sums how far each cluster's untrimmed rows exceed the clip limits of `features`."""

    objective: Objective
    features: _ClippedFeatures

    needs_raw_batch = True

    def create_buffer(self) -> CompensatedSum:
        """Return zeroed sums of each cluster's weight, clipped rows and excess over the limits."""
        return CompensatedSum.zeros(self.objective.assigner.k, 1 + 3 * len(self.features.indices))

    def add_block(self, buffer: CompensatedSum, block: Block) -> None:
        """Add how far the untrimmed rows of `block` exceed the clip limits, by cluster."""
        labels, reduced_distances = self.objective.assigner.assign_block(block)
        is_inlier = self.objective.is_inlier(reduced_distances)
        weights = block.row_weights[:, None]
        values = self.features.scale_points(block.raw_batch.encoded_values)
        excess = values - np.clip(values, -self.features.clip_limits, self.features.clip_limits)
        is_clipped = excess != 0
        terms = np.hstack([weights, weights * is_clipped, is_clipped, weights * excess])
        buffer.add_rows(labels, terms, block.sampling_weights * is_inlier)

    def finish_result(self, buffer: CompensatedSum) -> Floats:
        """Return each cluster's weight and clipping sums, for `_ClippingStats.from_totals`."""
        return buffer.to_array()


def correct_fitted_centers(state: ModelState, dataset: EncodedDataset) -> ModelState:
    """Return `state` with the reported centers of mostly clipped clusters moved to their means.

    This takes a pass over `dataset` only if a center is near a clip limit.
    """
    features = _ClippedFeatures.from_pipeline(state.pipeline)
    if features is None:
        return state
    is_near_limit = features.is_near_limit(features.scale_points(state.node_original_centers))
    if not is_near_limit.any():
        return state
    totals = dataset.run_coroutine(run_aggregator(_ClippingAggregator(state.objective, features)))
    stats = _ClippingStats.from_totals(_sum_by_node(state, totals))
    excess = _divide_by_weights(stats.excess_sums, stats.weights)
    excess *= is_near_limit & stats.is_mostly_clipped
    centers = features.add_excess(state.node_original_centers, excess)
    return replace(state, node_original_centers=centers)


def correct_updated_centers(
    updated: ModelState, previous: ModelState, dataset: EncodedDataset, decay: float
) -> ModelState:
    """Return `updated` with the reported centers of clipped clusters moved to their running means.

    Args:
        updated: The result of updating `previous` incrementally with `dataset`.
        previous: The model before the update, whose reported centers are already corrected.
        dataset: The new rows.
        decay: The factor by which the update multiplied the cluster weights of `previous`.

    Raises:
        InputError: If a center crosses a clip limit, since distances cannot follow it there.
    """
    pipeline = updated.pipeline
    features = _ClippedFeatures.from_pipeline(pipeline)
    if features is None:
        return updated
    previous_centers = features.scale_points(previous.original_centers)
    clipped_centers = features.scale_points(pipeline.inverse_transform_points(previous.centers))
    previous_excess = previous_centers - clipped_centers
    previous_excess[np.abs(previous_excess) < _EXCESS_TOLERANCE] = 0

    centers = features.scale_points(updated.node_original_centers)
    totals = dataset.run_coroutine(run_aggregator(_ClippingAggregator(updated.objective, features)))
    stats = _ClippingStats.from_totals(totals)
    is_group = (stats.clipped_row_counts >= _MIN_CLIPPED_ROWS) | features.is_near_limit(centers)
    is_excess_counted = (previous_excess != 0) | (stats.is_mostly_clipped & is_group)
    previous_weights = decay * previous.stats.weights[:, None]
    total_weights = previous_weights + stats.weights
    excess_sums = previous_weights * previous_excess + is_excess_counted * stats.excess_sums
    excess = np.where(
        total_weights > 0, _divide_by_weights(excess_sums, total_weights), previous_excess
    )

    was_within_limit = np.abs(previous_centers) < features.clip_limits - _EXCESS_TOLERANCE
    is_beyond_limit = np.abs(centers + excess) > features.clip_limits + _EXCESS_TOLERANCE
    crossings = np.argwhere(was_within_limit & is_beyond_limit)
    if len(crossings):
        cluster, feature = crossings[0]
        feature_name = pipeline.schema.get_feature_names()[features.indices[feature]]
        raise InputError(
            f"The update would move cluster {updated.cluster_ids[cluster]} beyond the range of "
            f"'{feature_name}' that scaling='auto' learned in the fit, where all values count as "
            "equal. Use refit (--previous without --update) on all rows, which learns the scale "
            "again."
        )
    corrected_centers = features.add_excess(updated.node_original_centers, excess)
    return replace(updated, node_original_centers=corrected_centers)


def _sum_by_node(state: ModelState, cluster_totals: Floats) -> Floats:
    """Return `cluster_totals` by node. An inner node of a tree gets the sum of its children."""
    totals = np.zeros((len(state.node_original_centers), cluster_totals.shape[1]))
    totals[state.cluster_nodes] = cluster_totals
    if state.parents is not None:
        for split, parent in reversed(list(enumerate(state.parents.tolist()))):
            totals[parent] = totals[2 * split + 1] + totals[2 * split + 2]
    return totals


def _divide_by_weights(sums: Floats, weights: Floats) -> Floats:
    return np.asarray(sums / np.where(weights > 0, weights, 1))
