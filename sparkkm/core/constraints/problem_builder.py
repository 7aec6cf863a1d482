"""Builds the `ConstrainedProblem` of a fit from its Params and its rows."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sparkkm.core.algorithm import Algorithm
from sparkkm.core.config import FitConfig
from sparkkm.core.constraints.bounds import Bound, InputTotals, LoadBounds, TotalsAggregator
from sparkkm.core.constraints.capacitated_centers import CapacitatedCenters
from sparkkm.core.constraints.dual_solution import RELATIVE_TIE_BREAK_SCALE, AssignmentCost
from sparkkm.core.constraints.problem import ConstrainedProblem, ConstraintSet
from sparkkm.core.data.constraint_attributes import AttributeReader
from sparkkm.core.engine.coroutines import Coroutine, run_aggregator, run_concurrently
from sparkkm.core.fit_context import FitContext
from sparkkm.core.kernels.arrays import Floats
from sparkkm.core.kernels.block import Block
from sparkkm.core.kmedoids.candidate_sampling import (
    CandidateSampleAggregator,
    create_too_few_candidates_error,
    require_default_capacity,
)
from sparkkm.core.kmedoids.fit import KMedoidsAlgorithm
from sparkkm.core.local_search.center_domains import (
    CenterDomain,
    ContinuousCenters,
    DiscreteCentersTuning,
)

# A typical cost includes this fraction of the cost around a single center, so that it is positive
# even if every row lies on a center.
_SINGLE_CENTER_COST_FRACTION = 1e-6


def create_attribute_reader(config: FitConfig) -> AttributeReader | None:
    """Return the reader of the constraint attributes that a fit needs, or None if it needs none."""
    columns = config.input
    if not config.has_constraints:
        return AttributeReader() if config.has_restricted_candidates else None
    demand_is_weight = (
        bool(columns.weight_col)
        and config.has_capacity_constraints
        and columns.demand_col in (None, columns.weight_col)
    )
    has_varying_ratio = bool(columns.weight_col or columns.demand_col) and not demand_is_weight
    uses_id = bool(columns.id_col)
    # Without ids, rows with equal features must stay together, whatever their weights.
    return AttributeReader(uses_id, uses_id and has_varying_ratio, demand_is_weight)


@dataclass(frozen=True)
class MedoidCandidates:
    """The rows of fixedIds, and a sample of the rows that may become medoids."""

    fixed_rows: Block
    sampled_rows: Block


@dataclass(frozen=True)
class ProblemBuilder:
    """What the problems of one input have in common, for any k.

    Attributes:
        context: The rows.
        config: The Params.
        reader: The reader of the rows' constraint attributes.
        totals: The totals of the rows that pass the context's row filter.
        candidates: Set for k-medoids, and None for k-means.
    """

    context: FitContext
    config: FitConfig
    reader: AttributeReader
    totals: InputTotals
    candidates: MedoidCandidates | None

    @staticmethod
    def from_algorithm(algorithm: Algorithm) -> "ProblemBuilder":
        """Measure the totals of the rows of `algorithm`, and sample candidates, in one pass."""
        context = algorithm.context
        config = algorithm.config
        reader = context.dataset.options.attribute_reader
        assert reader is not None
        totals_pass = run_aggregator(TotalsAggregator())
        if not isinstance(algorithm, KMedoidsAlgorithm):
            totals = context.run_coroutine(totals_pass)
            return ProblemBuilder(context, config, reader, totals, candidates=None)
        if (candidate_rows := context.candidate_rows) is None:
            aggregator = CandidateSampleAggregator.from_pipeline(context.dataset.pipeline, config)
            passes: list[Coroutine[Any]] = [totals_pass, run_aggregator(aggregator)]
            totals, candidate_rows = context.run_coroutine(run_concurrently(passes))
        else:
            totals = context.run_coroutine(totals_pass)
        candidates = MedoidCandidates(algorithm.fixed_rows, candidate_rows)
        return ProblemBuilder(context, config, reader, totals, candidates)

    def create_constraints(self, k: int) -> ConstraintSet:
        """Return the constraints on `k` clusters.

        Raises:
            InfeasibleError: If no choice of centers can satisfy them.
        """
        bounds = self._create_bounds(k)
        domain: CenterDomain
        if self.candidates is None:
            domain = ContinuousCenters(self.context.centroid_measure)
            max_capacities = np.full(k, np.nan)
        else:
            domain = self._create_medoid_domain(self.candidates, bounds)
            max_capacities = domain.max_capacities
        bounds.check_feasibility(max_capacities)
        sample = self.context.sample
        rows = replace(sample.rows, sampling_weights=sample.duplicate_counts)
        bounds.check_must_link_groups(
            rows.merge_must_link_groups(), max_capacities, sample.is_complete
        )
        return ConstraintSet(bounds, domain)

    def create_problem(self, constraints: ConstraintSet, centers: Floats) -> ConstrainedProblem:
        """Return the costs and constraints of a fit. `centers` set the scale of the tie-breaks."""
        context = self.context
        totals = self.totals
        weight_per_demand = totals.weight / totals.demand if totals.demand else 1.0
        cost = AssignmentCost(
            cost_is_distance=self.candidates is not None,
            outlier_threshold=None,
            mean_weight_per_demand=weight_per_demand,
            uses_row_weight_per_demand=self.reader.uses_weight_and_demand,
            tie_break_scale=0.0,
        )
        min_cost = _SINGLE_CENTER_COST_FRACTION * self._compute_mean_cost(cost, centers[:1])
        typical_cost = self._compute_mean_cost(cost, centers) + min_cost or 1
        # It is rounded to a power of two, so that the order of the rows cannot change it.
        typical_unit_cost = 2 ** np.round(np.log2(weight_per_demand * typical_cost))
        cost = replace(
            cost,
            outlier_threshold=context.outlier_threshold,
            tie_break_scale=float(RELATIVE_TIE_BREAK_SCALE * typical_unit_cost),
        )
        measure = context.dataset.pipeline.measure
        return ConstrainedProblem(measure, cost, constraints, context.tuning)

    def _compute_mean_cost(self, cost: AssignmentCost, centers: Floats) -> float:
        """Return the weighted mean cost of the sampled rows at their nearest of `centers`."""
        rows = self.context.distinct_rows
        _, reduced_distances = self.context.create_assigner(centers).assign_rows(rows.values)
        measure = self.context.dataset.pipeline.measure
        costs = cost.compute_costs(measure, reduced_distances)
        if (is_missing := measure.metric.find_missing_pairs(reduced_distances)) is not None:
            costs = np.where(is_missing, 0, costs)  # their penalty is not a typical cost
        return float(np.average(costs, weights=rows.weights))

    def _create_bounds(self, k: int) -> LoadBounds:
        """Return the bounds on the size or total demand of each of `k` clusters.

        A fractional size refers to all input rows, even if a refit has excluded its outliers.
        """
        all_totals = self.totals._replace(row_count=self.context.dataset.row_count)
        bounds = LoadBounds.from_config(self.config, all_totals, k)
        if not self.context.row_filter:
            return bounds
        # The filtered rows may be too few for the lower bound, which is later checked on all rows.
        max_lower_bound = Bound(self.totals.row_count // k, bounds.lower.description)
        return replace(bounds, totals=self.totals, lower=min(bounds.lower, max_lower_bound))

    def _create_medoid_domain(
        self, candidates: MedoidCandidates, bounds: LoadBounds
    ) -> CapacitatedCenters:
        """Return the rows that may be medoids: those of fixedIds, then the sampled candidates.

        Candidates with too many missing values are dropped, but those with the largest capacities
        stay if the demand would not fit otherwise. Raises InfeasibleError if there are fewer than k
        rows.
        """
        context = self.context
        fixed_rows = candidates.fixed_rows
        is_fixed = np.isin(candidates.sampled_rows.group_keys, fixed_rows.group_keys)
        other_rows = candidates.sampled_rows.take(~is_fixed)
        if (candidate_count := len(fixed_rows) + len(other_rows)) < bounds.k:
            raise create_too_few_candidates_error(bounds.k, candidate_count)
        assert fixed_rows.attributes is not None
        if self.config.input.capacity_col and np.isnan(fixed_rows.attributes.capacities).any():
            require_default_capacity(self.config, "some of fixedIds")
        rows = Block.concatenate([fixed_rows, other_rows])
        domain = CapacitatedCenters(
            measure=context.dataset.pipeline.measure,
            outlier_threshold=context.outlier_threshold,
            candidates=rows,
            fixed_count=len(fixed_rows),
            tuning=context.tuning.get(DiscreteCentersTuning),
            bounds=bounds,
        )
        if context.candidate_filter is None:
            return domain
        is_eligible = context.candidate_filter.find_eligible(rows.values, bounds.k)
        is_eligible[: len(fixed_rows)] = True
        eligible_domain = replace(domain, candidates=rows.take(is_eligible))
        if bounds.has_sufficient_capacity(eligible_domain.max_capacities):
            return eligible_domain
        is_eligible[domain.find_largest_candidates()] = True  # feasibility takes precedence
        return replace(domain, candidates=rows.take(is_eligible))
