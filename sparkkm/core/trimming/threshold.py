"""The trim threshold: the least distance that at most a given fraction of the weight exceeds.

A pass tries one threshold, and collects the rows nearest to it. The exact threshold is normally
among those, and otherwise another pass tries a better value.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from sparkkm.core.cluster_stats import ClusterStats, ClusterStatsBuffer, Objective, OutlierStats
from sparkkm.core.engine.accumulators import CompositeBuffer
from sparkkm.core.engine.aggregator import Aggregator
from sparkkm.core.engine.coroutines import Coroutine, run_aggregator
from sparkkm.core.kernels.arrays import Floats, Ints
from sparkkm.core.kernels.block import Block
from sparkkm.core.kernels.center_updaters import CenterUpdater
from sparkkm.core.kernels.nearest_two import TIE_FACTOR
from sparkkm.core.kernels.sums import CompensatedSum
from sparkkm.core.kernels.top_rows import TopKRows
from sparkkm.core.tolerances import MIN_SCALE, ROUNDING_TOLERANCE

# Bisection exhausts the digits of a float before this many passes.
_MAX_THRESHOLD_PASSES = 100
# A Newton step may exceed the current threshold plus the lower bound by at most this factor.
_MAX_STEP_FACTOR = 4


def compute_trim_threshold(distances: Floats, weights: Floats, trim_fraction: float) -> float:
    """Return the smallest of `distances` that at most `trim_fraction` of `weights` exceeds."""
    descending = np.argsort(-distances, kind="stable")
    return float(distances[descending[count_trimmed(weights[descending], trim_fraction)]])


def count_trimmed(weights: Floats, trim_fraction: float) -> int:
    """Return how many leading `weights` fit in `trim_fraction` of their sum, leaving at least 1."""
    max_trimmed_weight = trim_fraction * weights.sum() * (1 + ROUNDING_TOLERANCE)
    count = int(np.searchsorted(np.cumsum(weights), max_trimmed_weight, "right"))
    return min(count, len(weights) - 1)


class TrimStats(NamedTuple):
    """The result of a pass at one threshold.

    Attributes:
        threshold: Rows beyond this distance from their center were trimmed.
        kept: The statistics of the other rows.
        trimmed: The statistics of the trimmed rows, with their full costs.
        center_sums: The sums of the kept rows for a center update, if one was requested.
        near_threshold_entries: The rows near `threshold`, from `_create_near_threshold_entries`.
        near_threshold_radius: Every row whose distance is this close to `threshold` has entries.
    """

    threshold: float
    kept: ClusterStats
    trimmed: ClusterStats
    center_sums: CompensatedSum | None
    near_threshold_entries: Block
    near_threshold_radius: float

    @property
    def cluster_stats(self) -> ClusterStats:
        """The statistics that users see: trimmed rows add to sizes and weights, not to costs."""
        return self.kept + self.trimmed.scale_costs(0)

    @property
    def outliers(self) -> OutlierStats:
        """The threshold, and the number and weight of the trimmed rows."""
        row_count = int(self.trimmed.sizes.sum())
        weight = float(self.trimmed.weights.sum())
        return OutlierStats(self.threshold, row_count, weight, are_trimmed=True)

    def compute_max_trimmed_weight(self, trim_fraction: float) -> float:
        """Return `trim_fraction` of the weight of all rows, plus a tolerance for rounding."""
        total_weight = self.kept.weights.sum() + self.trimmed.weights.sum()
        return float(trim_fraction * total_weight * (1 + ROUNDING_TOLERANCE))

    def correct_threshold(self, trim_fraction: float) -> "TrimStats | None":
        """Move the trim threshold to where it trims `trim_fraction` of the weight.

        Returns the kept and trimmed cluster statistics at that threshold, or None if it is too far
        from the pass's threshold for the rows that the pass collected near it.
        """
        offsets = np.abs(self.near_threshold_entries.values[:, 0] - self.threshold)
        entries = self.near_threshold_entries.take(offsets < self.near_threshold_radius)
        distances, costs, labels, is_weight = entries.values.T
        weights = entries.sampling_weights * is_weight
        was_trimmed = distances > self.threshold
        max_trimmed_weight = self.compute_max_trimmed_weight(trim_fraction)
        far_trimmed_weight = self.trimmed.weights.sum() - weights @ was_trimmed
        if not far_trimmed_weight <= max_trimmed_weight < far_trimmed_weight + weights.sum():
            return None
        near_threshold_fraction = (max_trimmed_weight - far_trimmed_weight) / weights.sum()
        has_weight = weights > 0
        max_kept_distance = compute_trim_threshold(
            distances[has_weight], weights[has_weight], near_threshold_fraction
        )
        # Slightly beyond the last kept row, so that no rounding can make an outlier of it.
        threshold = TIE_FACTOR * max_kept_distance
        # 1 for an entry that is now trimmed, and -1 for one that no longer is.
        directions = 1.0 * (distances > threshold) - was_trimmed
        changes = ClusterStatsBuffer.zeros(len(self.kept.sizes))
        terms = np.column_stack([1 - is_weight, is_weight, is_weight * costs])
        changes.sums.add_rows(labels.astype(np.int64), terms, entries.sampling_weights * directions)
        newly_trimmed = changes.to_stats()
        return self._replace(
            threshold=threshold,
            kept=self.kept + -newly_trimmed,
            trimmed=self.trimmed + newly_trimmed,
        )


def find_exact_threshold(
    objective: Objective, trim_fraction: float, stats: TrimStats, max_near_threshold_entries: int
) -> Coroutine[TrimStats]:
    """Return the statistics at the exact threshold, starting from the `stats` of one pass.

    Each further pass makes a Newton step on the trimmed weight, or bisects if that overshoots.
    """
    lower = 0.0
    upper = np.inf
    for _ in range(_MAX_THRESHOLD_PASSES):
        if exact_stats := stats.correct_threshold(trim_fraction):
            return exact_stats
        excess_weight = stats.trimmed.weights.sum() - stats.compute_max_trimmed_weight(
            trim_fraction
        )
        if excess_weight > 0:
            lower = stats.threshold + stats.near_threshold_radius / 2
        else:
            upper = stats.threshold - stats.near_threshold_radius / 2
        is_weight = stats.near_threshold_entries.values[:, 3]
        near_threshold_weight = (
            stats.near_threshold_entries.sampling_weights @ is_weight or MIN_SCALE
        )
        threshold = (
            stats.threshold
            + 2 * stats.near_threshold_radius * excess_weight / near_threshold_weight
        )
        if not lower < threshold < min(upper, _MAX_STEP_FACTOR * (lower + stats.threshold)):
            threshold = (lower + upper) / 2 if upper < np.inf else 2 * lower
        trial_objective = replace(objective, trim_threshold=threshold)
        stats = yield from run_aggregator(
            TrimAggregator(trial_objective, max_near_threshold_entries)
        )
    raise RuntimeError(
        f"The threshold for trim={trim_fraction:g} was not found in {_MAX_THRESHOLD_PASSES} passes."
    )


@dataclass
class _TrimBuffer(CompositeBuffer):
    """The partial results for the fields of `TrimStats` with the same names."""

    kept: ClusterStatsBuffer
    trimmed: ClusterStatsBuffer
    # Scored by minus the offset of the distance from the threshold.
    near_threshold_entries: TopKRows
    center_sums: CompensatedSum | None


@dataclass(frozen=True)
class TrimAggregator(Aggregator[_TrimBuffer, TrimStats]):
    """Computes the `TrimStats` at `objective.trim_threshold`.

    Attributes:
        objective: The centers, the cost, and the threshold to try.
        max_near_threshold_entries: Limits the size of `TrimStats.near_threshold_entries`.
        max_near_threshold_radius: Rows that are farther from the threshold are not collected.
        updater: If given, the kept rows are summed for it.
    """

    objective: Objective
    max_near_threshold_entries: int
    max_near_threshold_radius: float = np.inf
    updater: CenterUpdater | None = None

    def create_buffer(self) -> _TrimBuffer:
        """Return zeroed cluster statistics for kept and trimmed rows, and any center sums."""
        k = self.objective.assigner.k
        return _TrimBuffer(
            kept=ClusterStatsBuffer.zeros(k),
            trimmed=ClusterStatsBuffer.zeros(k),
            near_threshold_entries=TopKRows(
                self.max_near_threshold_entries, -self.max_near_threshold_radius
            ),
            center_sums=self.updater.create_sums() if self.updater else None,
        )

    def add_block(self, buffer: _TrimBuffer, block: Block) -> None:
        """Assign the rows of `block`, and count each as kept or, beyond the threshold, trimmed.

        The rows nearest to the threshold are also collected, so that it can be corrected.
        """
        assigner = self.objective.assigner
        threshold = self.objective.trim_threshold
        labels, reduced_distances = assigner.assign_block(block)
        distances = assigner.measure.to_distances(reduced_distances)
        costs = replace(self.objective, trim_threshold=np.inf).compute_costs(reduced_distances)
        is_kept = distances <= threshold
        buffer.kept.add_rows(labels, block.row_weights, block.sampling_weights * is_kept, costs)
        trimmed = np.flatnonzero(~is_kept)
        buffer.trimmed.add_rows(
            labels[trimmed],
            block.row_weights[trimmed],
            block.sampling_weights[trimmed],
            costs[trimmed],
        )
        if self.updater and buffer.center_sums is not None:
            self.updater.add_rows(buffer.center_sums, labels, block.values, block.weights * is_kept)
        near = np.flatnonzero(
            -np.abs(distances - threshold) >= buffer.near_threshold_entries.threshold
        )
        entries = _create_near_threshold_entries(block, near, distances, costs, labels)
        buffer.near_threshold_entries.push_rows(entries, -np.abs(entries.values[:, 0] - threshold))

    def finish_result(self, buffer: _TrimBuffer) -> TrimStats:
        """Return the cluster statistics of kept and of trimmed rows, and any center sums.

        The result also has the entries of the rows whose distance is nearest to the threshold.
        """
        near_threshold_entries, _ = buffer.near_threshold_entries.get_sorted_rows()
        return TrimStats(
            threshold=self.objective.trim_threshold,
            kept=buffer.kept.to_stats(),
            trimmed=buffer.trimmed.to_stats(),
            center_sums=buffer.center_sums,
            near_threshold_entries=near_threshold_entries,
            near_threshold_radius=-buffer.near_threshold_entries.threshold,
        )


def _create_near_threshold_entries(
    block: Block, indices: Ints, distances: Floats, costs: Floats, labels: Ints
) -> Block:
    """Return two entries (distance, cost, label, is_weight) for each row of `block` at `indices`.

    The sampling weight of an entry is the row count if is_weight is 0, and the weight if it is 1.
    Equal entries merge by adding those, so any number of tied rows needs only two entries.
    """
    values = np.column_stack([distances[indices], costs[indices], labels[indices]]).repeat(
        2, axis=0
    )
    values = np.column_stack([values, np.arange(len(values)) % 2])
    counts_and_weights = np.column_stack(
        [block.sampling_weights[indices], block.weights[indices]]
    ).ravel()
    return Block(values, np.ones(len(values)), counts_and_weights)
