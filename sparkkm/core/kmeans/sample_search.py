"""The k-means search on the sample: the best of several initializations, each of them refined."""

from collections.abc import Callable
from functools import partial

from sparkkm.core.distances.measures import CentroidMeasure
from sparkkm.core.engine.coroutines import Coroutine
from sparkkm.core.fit_context import FitContext, log
from sparkkm.core.kernels.arrays import Floats
from sparkkm.core.kmeans.hartigan.search import HartiganSearch, prefers_shortlists
from sparkkm.core.kmeans.initialization import Initializer
from sparkkm.core.kmeans.search_plan import SearchPlan, SearchPlanTuning
from sparkkm.core.kmeans.split_merge import SplitMergeSearch
from sparkkm.core.local_search.multistart import (
    ScoredCenters,
    count_parallel_initializations,
    run_multistart,
)


def search_sample(
    context: FitContext,
    create_plan: Callable[[int], SearchPlan],
    initializer: Initializer,
    allows_multistart: bool,
) -> Coroutine[Floats]:
    """Return up to k centers: the cheapest result of one or more searches on the sample.

    `create_plan` returns the plan for an initialization's index. There is only one unless
    `allows_multistart` and `effort` is at least 1. A tiny input then gets one longer search.
    A search by shortlists also runs once, since it can use all threads by itself.
    """
    plans = [create_plan(0)]
    if allows_multistart and context.tuning.effort >= 1 and not prefers_shortlists(plans[0]):
        count = count_parallel_initializations(context)
        min_pairs = context.tuning.get(SearchPlanTuning).min_multistart_pairs
        if len(plans[0].dataset.rows) * plans[0].k < min_pairs:
            plans = [plans[0].multiply_trials(count)]
        else:
            plans += map(create_plan, range(1, count))

    def create_task(index: int) -> Callable[[], ScoredCenters]:
        return partial(initialize_and_refine, plans[index], initializer)

    best = yield from run_multistart(
        context, create_task, len(plans), plans[0].estimate_duration_ns()
    )
    cost = best.cost * context.measure.cost_factor
    log.info("search: k=%d, cost %.8g on the sample", plans[0].k, cost)
    return best.centers


def initialize_and_refine(
    plan: SearchPlan, initializer: Initializer, allows_subsample: bool = True
) -> ScoredCenters:
    """Choose initial centers with `initializer`, and improve them by the search of `plan`.

    If `allows_subsample` and there are many rows, the search begins on a subset of them.
    """
    stages = plan.list_stages() if allows_subsample else [plan]
    result = ScoredCenters(float("inf"), initializer(stages[0]))
    for stage in stages:
        result = _refine_centers(stage, result.centers)
    return result


def _refine_centers(plan: SearchPlan, centers: Floats) -> ScoredCenters:
    """Search from `centers` by Hartigan's moves where possible, and otherwise by Lloyd steps."""
    measure = plan.dataset.measure
    if isinstance(measure, CentroidMeasure) and measure.is_squared_euclidean:
        result = HartiganSearch(plan).refine_centers(centers)
        if result.is_precise:
            means = result.centers
            if plan.is_exhaustive:  # with exact means, the first pass already shows convergence
                means = measure.compute_centers(result.rows, result.labels, means)
            return ScoredCenters(float(result.costs.sum()), means)
    state = SplitMergeSearch(plan).refine_centers(centers)
    return ScoredCenters(state.cost, state.centers)
