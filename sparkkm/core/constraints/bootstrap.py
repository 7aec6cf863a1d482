"""Clusters a bootstrap resample under the constraints of a fitted model."""

from dataclasses import dataclass

import numpy as np

from sparkkm.core.cluster_stats import ClusterStats
from sparkkm.core.config import FitConfig
from sparkkm.core.constraints.bounds import InputTotals, LoadBounds
from sparkkm.core.constraints.problem import ConstrainedProblem, ConstraintSet
from sparkkm.core.constraints.search import ConstrainedSearch
from sparkkm.core.constraints.state import ConstraintState
from sparkkm.core.fit_context import FitContext
from sparkkm.core.fitted_constraints import FittedConstraints
from sparkkm.core.kernels.arrays import Floats, Ints
from sparkkm.core.local_search.center_domains import CenterSet, ContinuousCenters


@dataclass(frozen=True)
class ConstrainedBootstrapTuning:
    """When the descent on a resample stops."""

    # The limit on center updates.
    max_steps: int = 20
    # The relative improvement below which it has converged.
    tolerance: float = 1e-4


def cluster_bootstrap_sample(
    constraints: FittedConstraints,
    stats: ClusterStats,
    config: FitConfig,
    context: FitContext,
    initial_centers: Floats,
    budget_ns: float,
) -> Ints:
    """Run constrained k-means on `context.sample`, and return the label of each of its rows.

    Args:
        constraints: The constraints of the fitted model.
        stats: The model's cluster statistics. The resample is scaled to their totals.
        config: The model's Params.
        context: Holds the resample, whose rows have constraint attributes.
        initial_centers: Shape (k, features).
        budget_ns: The limit on the estimated CPU time.
    """
    assert isinstance(constraints, ConstraintState)
    totals = InputTotals(
        int(stats.sizes.sum()), stats.weights.sum(), constraints.loads.sum(), max_demand=0
    )
    bounds = LoadBounds.from_config(config, totals, context.k)
    problem = ConstrainedProblem(
        context.measure,
        constraints.dual_solution.assignment_cost,
        ConstraintSet(bounds, ContinuousCenters(context.centroid_measure)),
        context.tuning,
    )
    rows = problem.scale_to_total_demand(context.sample.rows)
    tuning = context.tuning.get(ConstrainedBootstrapTuning)
    search = ConstrainedSearch(problem, rows, np.random.default_rng(0), budget_ns, tuning.tolerance)
    solution = search.assign_rows(CenterSet(initial_centers), np.zeros(context.k))
    return search.run_descent(solution, tuning.max_steps, tuning.tolerance).solution.labels
