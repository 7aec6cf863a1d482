"""Iterated local search on the trimmed cost itself, for rows in memory.

Concentration steps (Rousseeuw and Van Driessen, 1999) never recover a cluster that is trimmed
whole, or release a center that sits on outliers. So each trial first moves some centers to other
rows, as random swap does (Fränti, 2018), and is kept if its trimmed cost is lower.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sparkkm.core.cluster_stats import Objective
from sparkkm.core.cost_model import estimate_relocation_step_ns
from sparkkm.core.fit_context import LocalDataset
from sparkkm.core.kernels.arrays import Floats, compute_nnz_per_row, to_dense
from sparkkm.core.kernels.pairwise import ReferencePoints
from sparkkm.core.kernels.random_sampling import sample_indices
from sparkkm.core.local_search.center_domains import (
    CenterDomain,
    CenterSet,
    DiscreteCenters,
    LabeledRows,
)
from sparkkm.core.local_search.iterated import run_iterated_local_search
from sparkkm.core.tolerances import COMPARISON_TOLERANCE, LOOKAHEAD_STEPS
from sparkkm.core.trimming.threshold import compute_trim_threshold, count_trimmed
from sparkkm.core.trimming.tuning import TrimmingTuning


class _ScoredCenterSet(NamedTuple):
    """Centers and their trimmed cost."""

    cost: float
    center_set: CenterSet


@dataclass
class RelocationSearch:
    """A search that relocates centers to lower the trimmed cost of `dataset`.

    Attributes:
        dataset: The rows.
        domain: The positions that centers may take.
        trim_fraction: The fraction of the weight that is trimmed.
        cost_is_distance: Whether a row costs its distance, as in k-medoids.
        rng: The source of all random choices.
        remaining_budget_ns: The estimated CPU time that is left.
    """

    dataset: LocalDataset
    domain: CenterDomain
    trim_fraction: float
    cost_is_distance: bool
    rng: np.random.Generator
    remaining_budget_ns: float

    @property
    def _tuning(self) -> TrimmingTuning:
        return self.dataset.tuning.get(TrimmingTuning)

    def improve_centers(self, centers: Floats) -> Floats:
        """Return the best centers found, which are `centers` unless others cost less."""
        center_set = self.domain.project_points(centers)
        assigner = self.dataset.create_assigner(center_set.centers)
        _, reduced_distances = assigner.assign_rows(self.dataset.rows.values)
        initial = _ScoredCenterSet(
            self._sum_kept_costs(center_set.centers, reduced_distances), center_set
        )
        movable_count = len(centers) - self.domain.fixed_count
        trial_count = self._tuning.relocation_trials_per_center * movable_count
        best = run_iterated_local_search(
            initial,
            run_trial=lambda best, _batch_size: self._run_trial(best),
            has_budget=lambda: self.remaining_budget_ns > 0,
            max_no_improvement=math.ceil(self.dataset.tuning.effort * trial_count),
            tolerance=COMPARISON_TOLERANCE,
        )
        return best.center_set.centers

    def _run_trial(self, best: _ScoredCenterSet) -> _ScoredCenterSet:
        """Relocate some centers and concentrate. Return `best` unless the result is cheaper."""
        centers = best.center_set.centers
        clusters = self.rng.permutation(np.arange(self.domain.fixed_count, len(centers)))
        if self.rng.random() < self._tuning.restart_probability:
            points = self._draw_points(int(self.rng.integers(1, len(clusters) + 1)))
        else:
            points = self._choose_replacement(centers, int(clusters[0]))
        relocated = self.domain.relocate_centers(best.center_set, clusters[: len(points)], points)
        trial = self._run_concentration_steps(relocated, best.cost)
        # Accepting a rounding error would make the result depend on the features' unit.
        return trial if trial.cost < best.cost * (1 - COMPARISON_TOLERANCE) else best

    def _draw_points(self, count: int) -> Floats:
        """Return the values of up to `count` random rows, drawn in proportion to their weights."""
        rows = self.dataset.rows
        return to_dense(rows.values[sample_indices(self.rng, rows.weights, count)])

    def _choose_replacement(self, centers: Floats, cluster: int) -> Floats:
        """Return the best of a few random rows as the center of `cluster`, shape (1, features)."""
        rows = self.dataset.rows
        count = min(
            self._tuning.relocation_candidates,
            len(rows) // self._tuning.rows_per_relocation_candidate + 1,
        )
        points = self._draw_points(count)
        table = self.dataset.measure.compute_reduced_distances(rows.values, ReferencePoints(points))
        if len(centers) > 1:
            other_centers = self.dataset.create_assigner(np.delete(centers, cluster, axis=0))
            _, reduced_distances = other_centers.assign_rows(rows.values)
            table = np.minimum(table, reduced_distances[:, None])
        self._deduct_step_time(len(centers), sort_count=len(points))
        costs = [self._sum_kept_costs(centers, column) for column in table.T]
        return points[[int(np.argmin(costs))]]

    def _run_concentration_steps(self, center_set: CenterSet, goal_cost: float) -> _ScoredCenterSet:
        """Trim and update, until a step gains too little for the cost to fall below `goal_cost`."""
        rows = self.dataset.rows
        previous = _ScoredCenterSet(np.inf, center_set)
        while True:
            centers = center_set.centers
            self._deduct_step_time(len(centers))
            labels, reduced_distances = self.dataset.create_assigner(centers).assign_rows(
                rows.values
            )
            current = _ScoredCenterSet(self._sum_kept_costs(centers, reduced_distances), center_set)
            if current.cost >= previous.cost * (1 - COMPARISON_TOLERANCE):
                return previous
            if current.cost - goal_cost > LOOKAHEAD_STEPS * (previous.cost - current.cost):
                return current
            # Ties at the threshold are broken here, so that they cannot stall the descent.
            descending = np.argsort(-reduced_distances, kind="stable")
            kept = descending[count_trimmed(rows.weights[descending], self.trim_fraction) :]
            inliers = LabeledRows(rows.take(kept), labels[kept])
            center_set = self.domain.update_centers(center_set, inliers)
            previous = current

    def _sum_kept_costs(self, centers: Floats, reduced_distances: Floats) -> float:
        """Return the trimmed cost as a fit reports it: all rows tied at the threshold are kept."""
        weights = self.dataset.rows.weights
        objective = Objective(self.dataset.create_assigner(centers), self.cost_is_distance)
        costs = objective.compute_costs(reduced_distances)
        max_cost = compute_trim_threshold(costs, weights, self.trim_fraction)
        is_kept = costs <= max_cost * (1 + COMPARISON_TOLERANCE)
        return float(weights @ np.where(is_kept, costs, 0))

    def _deduct_step_time(self, center_count: int, sort_count: int = 0) -> None:
        """Deduct the time of a step with `center_count` centers and `sort_count` extra sorts."""
        rows = self.dataset.rows
        nnz_per_row = compute_nnz_per_row(rows.values)
        has_medoids = isinstance(self.domain, DiscreteCenters)
        self.remaining_budget_ns -= estimate_relocation_step_ns(
            len(rows), nnz_per_row, center_count, sort_count, has_medoids
        )
