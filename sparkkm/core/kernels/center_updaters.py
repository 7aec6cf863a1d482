"""Distributed center updates: sums that merge across partitions, and the centers they give."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np

from sparkkm.core.kernels.arrays import Floats, Ints, Matrix, compute_squared_norms, sum_by_label
from sparkkm.core.kernels.block import Block
from sparkkm.core.kernels.compiled import kernel
from sparkkm.core.kernels.pairwise import compute_feature_term
from sparkkm.core.kernels.sums import CompensatedSum, add_with_error
from sparkkm.core.tolerances import COMPARISON_TOLERANCE

# Values that one pass evaluates for each coordinate of a median or mode, with the current one.
CANDIDATE_VALUE_COUNT = 16
# Candidates for a median span this many standard errors of the sample median on either side.
_MEDIAN_STANDARD_ERRORS = 3


class CenterUpdater(ABC):
    """One update of `centers`: what to sum over each cluster's rows, and the resulting centers."""

    def __init__(self, centers: Floats) -> None:
        self.centers = centers

    @abstractmethod
    def create_sums(self) -> CompensatedSum:
        """Return zeroed sums for `add_rows` to fill, with one row for each center."""

    @abstractmethod
    def add_rows(self, sums: CompensatedSum, labels: Ints, rows: Matrix, weights: Floats) -> None:
        """Add the contribution of each weighted row to the `sums` of its cluster in `labels`."""

    @abstractmethod
    def compute_centers(self, sums: CompensatedSum, weights: Floats) -> tuple[Floats, float]:
        """Return the best centers for the summed rows, and the decrease in total reduced distance.

        `weights` holds each cluster's total weight. A cluster without weight keeps its center.
        """


class MeanUpdater(CenterUpdater):
    """Moves each center to `project(means, centers)`: its weighted mean, or that on a sphere."""

    def __init__(self, centers: Floats, project: Callable[[Floats, Floats], Floats]) -> None:
        super().__init__(centers)
        self._project = project

    def create_sums(self) -> CompensatedSum:
        """Return zeroed sums of each cluster's weighted rows, of shape (k, features)."""
        return CompensatedSum.zeros(*self.centers.shape)

    def add_rows(self, sums: CompensatedSum, labels: Ints, rows: Matrix, weights: Floats) -> None:
        """Add each weighted row to the `sums` of its cluster."""
        sums.add_rows(labels, rows, weights)

    def compute_centers(self, sums: CompensatedSum, weights: Floats) -> tuple[Floats, float]:
        """Return the projected means, and the decrease in total squared distance."""
        means = self.compute_means(sums, weights)
        new_centers = self._project(means, self.centers)
        old_offsets = compute_squared_norms(self.centers - means)
        new_offsets = compute_squared_norms(new_centers - means)
        return new_centers, float(weights @ (old_offsets - new_offsets))

    def compute_means(self, sums: CompensatedSum, weights: Floats) -> Floats:
        """Return the means before their projection. A cluster without weight keeps its center."""
        weights = weights[:, None]
        return np.divide(sums.to_array(), weights, out=self.centers.copy(), where=weights > 0)


class CandidateValueUpdater(CenterUpdater):
    """Sets each coordinate of a center to the lowest-cost one of a few candidate values.

    Medians and modes cannot be computed from sums, but the cost of each candidate can.
    `alternatives` has shape (k, features, candidates), and `term_kind` selects the cost.
    """

    def __init__(self, centers: Floats, term_kind: int, alternatives: Floats) -> None:
        super().__init__(centers)
        self._term_kind = term_kind
        # The current value comes first, so it wins ties and the cost never rises.
        self._candidates = np.concatenate([centers[:, :, None], alternatives], axis=2)

    def create_sums(self) -> CompensatedSum:
        """Return a zeroed cost for each candidate value of each coordinate of each center."""
        return CompensatedSum.zeros(len(self.centers), self._candidates[0].size)

    def add_rows(self, sums: CompensatedSum, labels: Ints, rows: Matrix, weights: Floats) -> None:
        """Add each row's weighted cost under every candidate value of its cluster."""
        high = sums.high.reshape(self._candidates.shape)
        low = sums.low.reshape(self._candidates.shape)
        _add_candidate_costs(self._term_kind, self._candidates, labels, rows, weights, high, low)

    def compute_centers(self, sums: CompensatedSum, weights: Floats) -> tuple[Floats, float]:
        """Return the lowest-cost candidate for each coordinate, and the decrease in cost."""
        costs = sums.to_array().reshape(self._candidates.shape)
        best = costs.argmin(axis=2)[:, :, None]
        new_centers = np.take_along_axis(self._candidates, best, axis=2)[:, :, 0]
        return new_centers, float((costs[:, :, 0] - costs.min(axis=2)).sum())


def compute_median_candidates(block: Block, labels: Ints, centers: Floats, count: int) -> Floats:
    """Return `count` quantiles around the weighted median of each feature in each cluster.

    The result has shape (k, features, count), and is the median itself if `count` is 1. An empty
    cluster gets its values in `centers`.
    """
    k = len(centers)
    standard_errors = 0.5 / np.sqrt(np.maximum(np.bincount(labels, minlength=k), 1))
    z_scores = np.zeros(1)
    if count > 1:
        z_scores = np.linspace(-_MEDIAN_STANDARD_ERRORS, _MEDIAN_STANDARD_ERRORS, count)
    levels = np.clip(0.5 + standard_errors[:, None] * z_scores, 0, 1 - COMPARISON_TOLERANCE)
    thresholds = levels * sum_by_label(labels, block.weights, k)[:, None]
    quantiles = np.repeat(centers[:, :, None], count, axis=2)
    _fill_quantiles(
        block.values, block.sorted_indices, block.weights, labels, thresholds, quantiles
    )
    return quantiles


def compute_mode_candidates(block: Block, labels: Ints, centers: Floats, count: int) -> Floats:
    """Return the `count` most frequent values, by weight, of each feature in each cluster.

    The result has shape (k, features, count), most frequent first. Where a cluster has too few
    distinct values, its value in `centers` fills the rest.
    """
    modes = np.repeat(centers[:, :, None], count, axis=2)
    _fill_modes(block.values, block.sorted_indices, block.weights, labels, modes)
    return modes


@kernel
def _add_candidate_costs(
    term_kind: int,
    candidates: Floats,
    labels: Ints,
    rows: Floats,
    weights: Floats,
    high: Floats,
    low: Floats,
) -> None:
    """Add each row's weighted cost under its cluster's `candidates` to the sums `high + low`."""
    for row in range(len(labels)):
        label = np.uint64(labels[row])
        weight = weights[row]
        for feature in range(rows.shape[1]):
            value = rows[row, feature]
            for index in range(candidates.shape[2]):
                difference = value - candidates[label, feature, index]
                cost = weight * compute_feature_term(term_kind, difference)
                total, error = add_with_error(high[label, feature, index], cost)
                high[label, feature, index] = total
                low[label, feature, index] += error


@kernel
def _fill_quantiles(
    rows: Floats,
    sorted_indices: Ints,
    weights: Floats,
    labels: Ints,
    thresholds: Floats,
    quantiles: Floats,
) -> None:
    """Write to `quantiles` the values at which a cluster's cumulative weight reaches `thresholds`.

    `thresholds` has shape (k, count), ascending in each row.
    """
    k, count = thresholds.shape
    for feature in range(len(sorted_indices)):
        cumulative_weights = np.zeros(k)
        filled_counts = np.zeros(k, np.int64)
        next_thresholds = thresholds[:, 0].copy()
        for position in range(sorted_indices.shape[1]):
            row = np.uint64(sorted_indices[feature, position])
            label = np.uint64(labels[row])
            cumulative_weights[label] += weights[row]
            while cumulative_weights[label] >= next_thresholds[label]:
                quantiles[label, feature, filled_counts[label]] = rows[row, feature]
                filled_counts[label] += 1
                filled = filled_counts[label]
                next_thresholds[label] = thresholds[label, filled] if filled < count else np.inf


@kernel
def _fill_modes(
    rows: Floats, sorted_indices: Ints, weights: Floats, labels: Ints, modes: Floats
) -> None:
    """Write each cluster's highest-weight values of each feature to `modes`, highest first."""
    k, _, count = modes.shape
    for feature in range(len(sorted_indices)):  # noqa: PLR1702
        order = sorted_indices[feature]
        mode_weights = np.zeros((k, count))
        run_weights = np.zeros(k)
        start = 0
        while start < len(rows):
            value = rows[order[start], feature]
            stop = start
            while stop < len(rows) and rows[order[stop], feature] == value:
                run_weights[labels[order[stop]]] += weights[order[stop]]
                stop += 1
            for position in range(start, stop):
                label = labels[order[position]]
                weight = run_weights[label]
                run_weights[label] = 0.0
                entry = value
                for rank in range(count):  # insertion into a short sorted list
                    if weight > mode_weights[label, rank]:
                        mode_weights[label, rank], weight = weight, mode_weights[label, rank]
                        modes[label, feature, rank], entry = entry, modes[label, feature, rank]
            start = stop
