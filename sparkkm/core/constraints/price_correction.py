"""Turns a search result into an assigner under which the bounds hold exactly on all rows."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sparkkm.core.constraints.arcs import FlowSupport
from sparkkm.core.constraints.assigner import ConstrainedAssigner
from sparkkm.core.constraints.boundary_solver import BoundarySolver, PassResult
from sparkkm.core.constraints.column_generation import ColumnGenerationTuning
from sparkkm.core.constraints.load_aggregator import (
    STRATA_PER_CLUSTER,
    LoadAggregator,
    StratifiedSampleRequest,
    compute_sampling_probabilities,
    compute_strata,
)
from sparkkm.core.constraints.overrides import enforce_labels, separate_ties
from sparkkm.core.constraints.problem import ConstrainedProblem
from sparkkm.core.constraints.search_run import SearchResult
from sparkkm.core.data.sampling import Sample
from sparkkm.core.engine.coroutines import Coroutine, run_aggregator
from sparkkm.core.fit_context import log
from sparkkm.core.kernels.arrays import Floats, sum_by_label
from sparkkm.core.kernels.block import Block
from sparkkm.core.local_search.center_domains import CenterSet, LabeledRows


@dataclass(frozen=True)
class PriceCorrectionTuning:
    """The size of the boundary sample, and when the passes stop."""

    # The rows near boundaries that a pass returns to the driver, at 130 bytes each: at least this
    # many in total, and this many per cluster.
    min_boundary_rows: int = 2**17
    boundary_rows_per_cluster: int = 256
    # Centers may move once the misassigned demand is at most this fraction of the total.
    max_misassigned_fraction: float = 0.004
    # That allowance grows by this fraction of the largest row's demand for each cluster.
    max_misassigned_rows_per_cluster: float = 0.25
    # Centers may also move after this many price corrections.
    max_corrections_per_update: int = 2
    # The limit on the final corrections. Each cuts the misassigned demand about tenfold, so after
    # this many no feasible assignment is likely to exist.
    max_final_corrections: int = 24
    # After this many passes that fail to halve the misassigned demand, any feasible assignment is
    # accepted. A pass that was expected to be feasible reaches this limit at once.
    max_failures: int = 2


class FeasibleSolution(NamedTuple):
    """The last pass of a fit, which satisfies the bounds, and how its center updates ended."""

    last_pass: PassResult
    iteration_count: int
    converged: bool


def finalize_complete_search(
    problem: ConstrainedProblem,
    search_problem: ConstrainedProblem,
    groups: Block,
    result: SearchResult,
) -> Coroutine[FeasibleSolution]:
    """Build the assigner that reproduces the labels of a search on all rows, and verify it.

    Args:
        problem: The problem whose assignment costs the model will use.
        search_problem: The problem that the search solved.
        groups: All must-link groups, as the search saw them.
        result: The result of the search.

    Raises:
        InfeasibleError: If the search found no feasible assignment.
    """
    if result.cost == np.inf:
        raise problem.bounds.create_no_assignment_error()
    center_set = result.center_set
    transportation, _, plan, _ = search_problem.solve_relaxation(
        groups, center_set, result.prices, FlowSupport.from_labels(result.labels), exact=True
    )
    prices = result.prices
    if not plan.violation:
        prices = separate_ties(
            transportation, plan.arc_indices, plan.prices, problem.assignment_cost
        )
    assigner = problem.create_assigner(center_set, prices)
    clusters, unit_costs, _ = assigner.find_cheapest_arcs(groups, 2)
    assigner = enforce_labels(assigner, groups.group_keys, clusters, unit_costs, result.labels)
    load_stats = yield from run_aggregator(LoadAggregator(assigner))
    if not problem.constraints.is_satisfied(load_stats.loads, center_set):
        raise problem.bounds.create_no_assignment_error()
    last_pass = PassResult(center_set, assigner, load_stats)
    return FeasibleSolution(last_pass, result.step_count, result.converged)


@dataclass(frozen=True)
class PriceCorrection:
    """Corrects the prices of a search on a sample, in passes over all rows.

    Each pass measures the loads and samples boundary rows, from which the driver computes better
    prices. Whenever the loads are nearly right the centers are updated, until that gains little.

    Attributes:
        problem: The objective and the constraints.
        sample: The sample of the search.
        groups: The must-link groups of `sample`, scaled to the total demand.
        max_updates: The limit on center updates.
        cost_tolerance: The relative gain below which the centers have converged.
        seed: Seeds the boundary samples.
        uses_id: Whether the keys of the rows include their ids.
    """

    problem: ConstrainedProblem
    sample: Sample
    groups: Block
    max_updates: int
    cost_tolerance: float
    seed: int
    uses_id: bool

    @property
    def _tuning(self) -> PriceCorrectionTuning:
        return self.problem.tuning.get(PriceCorrectionTuning)

    def run_passes(self, center_set: CenterSet, prices: Floats) -> Coroutine[FeasibleSolution]:
        """Improve `center_set` and `prices`, and then make the bounds hold exactly.

        Raises:
            InfeasibleError: If the corrections do not reach a feasible assignment.
        """
        assigner = self.problem.create_assigner(center_set, prices)
        current = yield from self._run_pass(center_set, assigner, None, self.max_updates > 0)
        previous_cost = np.inf
        iteration_count = 0
        converged = False
        while iteration_count < self.max_updates:
            current = yield from self._correct_approximately(current)
            stats, _, _, updater, center_sums, _ = current.load_stats
            assert updater is not None
            assert center_sums is not None
            center_set, gain = self.problem.domain.compute_centers_from_sums(
                updater, center_sums, stats.weights
            )
            # The Lagrangian is comparable between passes whose loads are slightly off.
            cost = stats.total_cost - float(
                current.assigner.prices @ self._compute_deficits(current)
            )
            converged = min(gain, previous_cost - cost) <= self.cost_tolerance * cost
            if converged:
                break
            assigner = self._create_solver(current).create_assigner_for(center_set)
            previous_cost = cost
            iteration_count += 1
            may_update = iteration_count < self.max_updates
            current = yield from self._run_pass(center_set, assigner, None, may_update)
        current = yield from self._correct_exactly(current)
        return FeasibleSolution(current, iteration_count, converged)

    def _correct_approximately(self, current: PassResult) -> Coroutine[PassResult]:
        """Correct the prices until the loads are accurate enough for a center update."""
        tuning = self._tuning
        bounds = self.problem.bounds
        max_misassigned = (
            tuning.max_misassigned_fraction * bounds.totals.demand
            + bounds.k * bounds.totals.max_demand * tuning.max_misassigned_rows_per_cluster
        )
        for _ in range(tuning.max_corrections_per_update):
            if self._compute_misassigned_demand(current) <= max_misassigned:
                break
            prices, _ = self._create_solver(current).estimate_prices_and_loads()
            assigner = current.assigner.with_prices(prices)
            current = yield from self._run_pass(current.center_set, assigner, current, True)
        return current

    def _correct_exactly(self, current: PassResult) -> Coroutine[PassResult]:
        """Correct the prices and add overrides until a pass satisfies the bounds."""
        max_failures = self._tuning.max_failures
        min_misassigned = np.inf
        failure_count = 0
        for _ in range(self._tuning.max_final_corrections):
            solver = self._create_solver(current)
            misassigned = self._compute_misassigned_demand(current)
            failure_count += misassigned > min_misassigned / 2
            min_misassigned = min(misassigned, min_misassigned)
            is_stalled = failure_count >= max_failures
            loads = current.load_stats.loads
            is_feasible = self.problem.constraints.is_satisfied(loads, current.center_set)
            if is_feasible and (is_stalled or not misassigned):
                return current._replace(assigner=solver.override_ties())
            assigner, is_expected_feasible = solver.correct_assigner(prefer_overrides=is_stalled)
            if is_expected_feasible:
                failure_count = max_failures
            current = yield from self._run_pass(current.center_set, assigner, current, False)
        raise self.problem.bounds.create_no_assignment_error()

    def _run_pass(
        self,
        center_set: CenterSet,
        assigner: ConstrainedAssigner,
        previous: PassResult | None,
        collect_center_sums: bool,
    ) -> Coroutine[PassResult]:
        """Run one pass. `previous` is the last pass if it had the same centers."""
        updater = None
        if collect_center_sums:
            labels, _ = assigner.assign_block(self.groups)
            members = LabeledRows(self.groups, labels, assigner.prices)
            updater = self.problem.domain.create_updater(center_set, members)
        if previous and previous.load_stats.boundary:
            stratum_sizes = previous.load_stats.boundary.stratum_sizes
        else:
            stratum_sizes = self._estimate_stratum_sizes(assigner)
        aggregator = LoadAggregator(assigner, updater, self._create_request(stratum_sizes))
        load_stats = yield from run_aggregator(aggregator)
        result = PassResult(center_set, assigner, load_stats)
        log.info(
            "constraints: cost %.8g, misassigned demand %.6g",
            load_stats.stats.total_cost * self.problem.cost_factor,
            self._compute_misassigned_demand(result),
        )
        return result

    def _estimate_stratum_sizes(self, assigner: ConstrainedAssigner) -> Floats:
        """Estimate the number of distinct rows in each stratum (cluster and range of margins).

        The estimate comes from the search's sample.
        """
        labels, _, margins = assigner.assign_with_margins(self.sample.rows)
        strata = compute_strata(assigner, labels, margins)
        sizes = sum_by_label(strata, self._distinct_row_weights, assigner.k * STRATA_PER_CLUSTER)
        sizes = sizes.reshape(assigner.k, STRATA_PER_CLUSTER)
        sizes[:, 0] = 0  # the prices were chosen so that sampled rows lie there
        # Narrow strata have too few rows to appear in the sample, so extrapolate from wider ones.
        for stratum in reversed(range(STRATA_PER_CLUSTER - 1)):
            sizes[:, stratum] = np.maximum(sizes[:, stratum], sizes[:, stratum + 1] / 4)
        return sizes.ravel()

    @property
    def _distinct_row_weights(self) -> Floats:
        """The number of distinct input rows that each sampled row represents."""
        return self.sample.rows.sampling_weights / self.sample.duplicate_counts

    def _create_request(self, stratum_sizes: Floats) -> StratifiedSampleRequest:
        """Return the request for a stratified sample of the rows near cluster boundaries.

        `stratum_sizes` estimates the distinct rows of each cluster and range of margins.
        """
        tuning = self._tuning
        bounds = self.problem.bounds
        sample_size = max(tuning.min_boundary_rows, tuning.boundary_rows_per_cluster * bounds.k)
        return StratifiedSampleRequest(
            sample_size=sample_size,
            probabilities=compute_sampling_probabilities(stratum_sizes, sample_size),
            mean_demand=bounds.totals.demand / self._distinct_row_weights.sum() or 1,
            bucket_duplicate_counts=self.sample.bucket_duplicate_counts,
            seed=self.seed,
            is_demand_fixed_per_key=self.uses_id or bounds.is_row_count,
            arcs_per_row=self.problem.tuning.get(ColumnGenerationTuning).initial_arcs,
        )

    def _create_solver(self, result: PassResult) -> BoundarySolver:
        return BoundarySolver(self.problem, self.groups, result)

    def _compute_deficits(self, result: PassResult) -> Floats:
        """Return how far each load is below the one that its bounds and its price call for."""
        loads = result.load_stats.loads
        bounds = self.problem.constraints.get_cluster_bounds(result.center_set)
        target_loads = bounds.compute_target_loads(result.assigner.prices, loads)
        return np.where(np.isfinite(target_loads), target_loads - loads, 0)

    def _compute_misassigned_demand(self, result: PassResult) -> float:
        return float(np.abs(self._compute_deficits(result)).sum() / 2)
