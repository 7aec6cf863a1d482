"""The descent for many features, where a matrix product shortlists each row's clusters.

A product compares every row with every cluster, and costs as much as many sweeps over shortlists.
So each one is followed by several sweeps, which anneal the solution.
"""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from sparkkm.core import cost_model
from sparkkm.core.kernels.arrays import (
    Bools,
    Floats,
    Ints,
    Matrix,
    estimate_median,
    generate_slices,
)
from sparkkm.core.kernels.block import Block
from sparkkm.core.kernels.compiled import kernel
from sparkkm.core.kernels.products import center_and_scale
from sparkkm.core.kernels.threads import parallel_for
from sparkkm.core.kmeans.hartigan.descent import Descent, DescentLimits, Solution
from sparkkm.core.kmeans.hartigan.moves import NO_CANDIDATE, Clusters, linearize_costs, run_sweep
from sparkkm.core.kmeans.hartigan.shortlisting import Shortlister
from sparkkm.core.tolerances import MIN_SCALE

# The rows that determine the scale of the float32 copy.
_CALIBRATION_ROWS = 65
# Beyond this, a row's squared norm would overflow the float32 products.
_MAX_SQUARED_NORM = 1e30
# The relative error of a float32 product, and the quantile of the squared norms that it applies to.
_FLOAT32_ERROR = 1e-6
_ERROR_QUANTILE = 0.99
# The rows that choose their destinations before any of them moves.
_CHUNK_ROWS = 2048
# Reading a value from memory takes as long as this many multiply-adds of a product.
_OPERATIONS_PER_VALUE = 16
# The initial annealing penalty of a trial.
_TRIAL_PENALTY = 4.0
# It falls to zero in about this many sweeps, or half as many from `_SLOW_SWEEP_FEATURES` on.
_TRIAL_SWEEPS = 8
_SLOW_SWEEP_FEATURES = 256


class ShortlistDescent(Descent):
    """Works on a centered and scaled float32 copy of the rows, for at most `k` clusters."""

    is_annealed = True
    min_final_tolerance = 5e-5

    def __init__(self, rows: Block, curvature: float, k: int) -> None:
        calibration_rows = np.asarray(rows.values[:: len(rows) // _CALIBRATION_ROWS + 1], float)
        self._origin = estimate_median(rows.values)
        self._scale = 1 / max(float(np.abs(calibration_rows - self._origin).max()), MIN_SCALE)
        values = np.empty(rows.values.shape, np.float32)
        self._squared_norms = np.empty(len(rows))

        def convert_range(start: int, stop: int) -> None:
            outputs = (values[start:stop], self._squared_norms[start:stop])
            center_and_scale(rows.values[start:stop], self._origin, self._scale, *outputs)

        parallel_for(convert_range, len(rows), _OPERATIONS_PER_VALUE * values.size)
        super().__init__(rows, values, curvature / self._scale**2)
        self._shortlister = Shortlister(values, self._squared_norms, k)
        is_sweep_slow = values.shape[1] >= _SLOW_SWEEP_FEATURES
        self._trial_sweep_count = _TRIAL_SWEEPS // 2 if is_sweep_slow else _TRIAL_SWEEPS
        # The shortlists from `assign_rows`, until a descent has used them.
        self._initial_candidates: NDArray[np.int32] | None = None

    @property
    def is_representable(self) -> bool:
        """Whether the products of all rows are finite in float32."""
        return bool(self._squared_norms.max() < _MAX_SQUARED_NORM)

    def create_trial_limits(self, k: int, tolerance: float, goal_cost: float) -> DescentLimits:
        """Return the limits of a descent that anneals."""
        step_count = round(self._trial_sweep_count / self._count_sweeps(k))
        return DescentLimits(step_count, tolerance, goal_cost, _TRIAL_PENALTY)

    def assign_rows(self, centers: Floats) -> Ints:
        """Return each row's approximately nearest center, and keep its shortlist for a descent."""
        with np.errstate(over="ignore"):
            means = np.float32((centers - self._origin) * self._scale)
        k = len(centers)
        candidates = self._list_candidates(slice(0, len(self.rows)), means, np.ones(k), np.zeros(k))
        self._initial_candidates = candidates
        return np.maximum(candidates[:, 0], 0).astype(np.int64)

    def improve_solution(
        self, solution: Solution, is_changed: Bools, limits: DescentLimits
    ) -> None:
        """Run steps of one product and several sweeps, with a penalty that falls to zero.

        A chunk is multiplied just before its first sweep, so that it is compared with means which
        the earlier chunks have improved, as in mini-batch k-means.
        """
        chunks = list(generate_slices(0, len(self.rows), _CHUNK_ROWS))
        cost = solution.cost
        for step_penalties in limits.list_penalties(self._count_sweeps(solution.k)):
            gains = np.zeros(solution.k)
            chunk_candidates = []
            for chunk in chunks:
                chunk_candidates.append(self._find_candidates(solution, chunk, is_changed))
                self._sweep_chunk(solution, chunk, chunk_candidates[-1], step_penalties[0], gains)
            self._initial_candidates = None
            for penalty in step_penalties[1:]:
                for chunk, candidates in zip(chunks, chunk_candidates, strict=True):
                    self._sweep_chunk(solution, chunk, candidates, penalty, gains)
            cost -= gains.sum()
            if limits.is_last_step(cost, gains.sum()):
                break
        self.recompute_clusters(solution, np.ones(solution.k, bool))

    def restore_means(self, solution: Solution) -> Floats:
        """Return the means of the non-empty clusters, in the units of `rows`."""
        return np.asarray(
            super().restore_means(solution).astype(float) / self._scale + self._origin
        )

    def restore_costs(self, costs: Floats) -> Floats:
        """Return costs of a solution in the units of `rows`."""
        return costs / self._scale**2

    @property
    def rounding_error(self) -> float:
        """The error of a squared distance from a float32 product, for all but a few rows."""
        return _FLOAT32_ERROR * float(np.quantile(self._squared_norms, _ERROR_QUANTILE))

    def _count_sweeps(self, k: int) -> int:
        """Return how many sweeps follow each product with `k` clusters."""
        return min(max(round(math.log2(k)) - 2, 1), self._trial_sweep_count)

    def _recompute_statistics(self, solution: Solution, is_changed: Bools) -> None:
        recompute = super()._recompute_statistics
        sizes = np.bincount(solution.labels, minlength=solution.k) * is_changed
        self._map_cluster_groups(lambda mask: recompute(solution, is_changed & mask), sizes)

    def _sweep_siblings(self, labels: Ints, halves: Clusters, row_indices: Ints) -> None:
        sweep = super()._sweep_siblings
        parents = labels[row_indices] // 2
        self._map_cluster_groups(
            lambda mask: sweep(labels, halves, row_indices[mask[parents]]), halves.sizes[::2]
        )

    def _map_cluster_groups(self, process_group: Callable[[Bools], None], sizes: Ints) -> None:
        """Call `process_group` in parallel on masks that divide the clusters evenly by `sizes`."""
        midpoints = np.cumsum(sizes) - sizes // 2
        row_count = int(sizes.sum())
        parallel_for(
            lambda start, stop: process_group((start <= midpoints) & (midpoints < stop)),
            row_count + 1,
            _OPERATIONS_PER_VALUE * row_count * self.values.shape[1],
        )

    def _sweep_chunk(
        self,
        solution: Solution,
        chunk: slice,
        candidates: NDArray[np.int32],
        penalty: float,
        gains: Floats,
    ) -> None:
        """Choose destinations for the rows of `chunk` in parallel, then verify each move."""
        row_indices = np.arange(chunk.start, chunk.stop)
        sources = solution.labels[chunk].copy()
        arrays = (self.values, self.rows.weights, solution.labels, solution.clusters)

        def propose_range(start: int, stop: int) -> None:
            proposals = (row_indices[start:stop], candidates[start:stop])
            run_sweep(*arrays, *proposals, self.curvature, penalty, gains, is_dry_run=True)

        parallel_for(propose_range, len(sources), 2 * candidates.size * self.values.shape[1])
        self.spent_ns += np.count_nonzero(candidates != NO_CANDIDATE) * self._distance_ns
        moved_rows = row_indices[solution.labels[chunk] != sources]
        destinations = solution.labels[moved_rows].astype(np.int32).reshape(-1, 1)
        solution.labels[chunk] = sources
        run_sweep(
            *arrays, moved_rows, destinations, self.curvature, penalty, gains, is_dry_run=False
        )

    def _find_candidates(
        self, solution: Solution, chunk: slice, is_changed: Bools
    ) -> NDArray[np.int32]:
        """Return the shortlists of the rows of `chunk`.

        After `assign_rows`, only the clusters where `is_changed` are compared again.
        """
        initial_candidates = self._initial_candidates
        means, weights, errors, sizes = solution.clusters
        is_listed = (sizes > 0) & (is_changed | (initial_candidates is None))
        clusters = np.flatnonzero(is_listed)
        if initial_candidates is not None and len(clusters) == 0:
            return initial_candidates[chunk]
        slopes, intercepts = linearize_costs(errors[clusters], weights[clusters], self.curvature)
        slopes *= weights[clusters] / (weights[clusters] + weights.sum() / len(self.rows))
        positions = self._list_candidates(chunk, means[clusters], slopes, intercepts)
        candidates = np.append(clusters, NO_CANDIDATE).astype(np.int32)[positions]
        if initial_candidates is None:
            return candidates
        return _replace_candidates(initial_candidates[chunk], is_listed, candidates)

    def _list_candidates(
        self, chunk: slice, means: Matrix, slopes: Floats, intercepts: Floats
    ) -> NDArray[np.int32]:
        """Return `Shortlister.list_clusters`, and add its time to `spent_ns`."""
        k, feature_count = means.shape
        self.spent_ns += cost_model.estimate_shortlist_ns(
            chunk.stop - chunk.start, feature_count, k
        )
        return self._shortlister.list_clusters(chunk, means, slopes, intercepts)


@kernel
def _replace_candidates(
    candidates: NDArray[np.int32], is_replaced: Bools, replacements: NDArray[np.int32]
) -> NDArray[np.int32]:
    """Return each row's `candidates` without those where `is_replaced`, then its `replacements`."""
    column_count = candidates.shape[1] + replacements.shape[1]
    result = np.full((len(candidates), column_count), NO_CANDIDATE, np.int32)
    for row in range(len(candidates)):
        count = 0
        for cluster in candidates[row]:
            if cluster != NO_CANDIDATE and not is_replaced[cluster]:
                result[row, count] = cluster
                count += 1
        for position in range(replacements.shape[1]):
            result[row, count + position] = replacements[row, position]
    return result
