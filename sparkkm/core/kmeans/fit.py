"""k-means: search for good centers, then run Lloyd's algorithm on all rows."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from sparkkm.core.algorithm import Algorithm, FitResult, log_iteration, select_lowest_cost
from sparkkm.core.assigners import IvfAssigner, TreeAssigner
from sparkkm.core.config import FitConfig
from sparkkm.core.data.sampling import SampleSize
from sparkkm.core.distances.registry import get_distance_measure
from sparkkm.core.engine.coroutines import Coroutine, run_concurrently, submit_tasks
from sparkkm.core.engine.size_limits import check_center_table_size
from sparkkm.core.fit_context import FitContext
from sparkkm.core.kernels.arrays import Floats, pad_centers
from sparkkm.core.kmeans.initialization import (
    FixedInitializer,
    Initializer,
    initialize_centers,
    transform_initial_centers,
)
from sparkkm.core.kmeans.lloyd import AcceleratedLloyd, Lloyd, StoppingCriteria
from sparkkm.core.kmeans.partitioned.search import (
    KMeansSampleSize,
    choose_tolerances,
    compute_max_rounds,
    needs_partitioned_search,
    run_partitioned_search,
)
from sparkkm.core.kmeans.partitioned.tuning import PartitionedSearchTuning
from sparkkm.core.kmeans.sample_search import initialize_and_refine, search_sample
from sparkkm.core.kmeans.search_plan import SearchPlan
from sparkkm.core.kmeans.split_merge import SplitMergeSearch
from sparkkm.core.local_search.stopping import SearchTuning


class KMeansAlgorithm(Algorithm):
    """k-means, and its variants whose centers are medians or modes."""

    def __init__(self, context: FitContext, config: FitConfig) -> None:
        super().__init__(context, config)
        self._check_center_count(context.k * config.restarts)

    @staticmethod
    def get_sample_size(config: FitConfig) -> SampleSize:
        """Return the sample size, which depends on whether the search may be partitioned."""
        if _allows_partitioned_search(config):
            return KMeansSampleSize(config.k, config.tuning)
        return SampleSize(config.k, config.tuning)

    def fit(self, k: int) -> Coroutine[FitResult]:
        """Run all restarts with shared passes, and return the cheapest result."""
        is_partitioned = self._uses_partitioned_search(k)
        fit_restart = self._fit_partitioned if is_partitioned else self._fit_from_sample
        restarts = [fit_restart(k, restart) for restart in range(self.config.restarts)]
        return select_lowest_cost((yield from run_concurrently(restarts)))

    def warm_start(
        self, centers: Floats, tree: TreeAssigner | None, k: int
    ) -> Coroutine[FitResult]:
        """Resize `centers` to `k`, and run Lloyd's algorithm from them. `tree` is ignored."""
        centers = yield from self.adapt_previous_centers(centers, k)
        return (yield from self._create_lloyd(self.context).fit(pad_centers(centers, k)))

    def adapt_previous_centers(self, centers: Floats, k: int) -> Coroutine[Floats]:
        """Return `centers`, after splitting or merging clusters on the sample to reach `k`."""
        yield from ()
        if len(centers) == k:
            return centers
        return SplitMergeSearch(self._create_plan(self.context, k)).resize_centers(centers)

    def search_centers(
        self, k: int, budget_fraction: float, initial_centers: Floats | None = None
    ) -> Coroutine[Floats]:
        """Return up to `k` centers from one search that has `budget_fraction` of its budget."""
        if self._uses_partitioned_search(k):
            if initial_centers is not None:
                return initial_centers
            return (yield from self._search_partitioned(k, budget_fraction))

        plan = self._create_plan(self.context, k, budget_fraction=budget_fraction)
        plan = plan.shorten_final_descent(budget_fraction)
        is_warm_start = initial_centers is not None
        initializer = self._create_initializer(initial_centers)
        if not self.config.kmeans.refine:
            return _initialize_without_search(plan, initializer)
        task = partial(initialize_and_refine, plan, initializer, allows_subsample=not is_warm_start)
        [result] = yield from submit_tasks([task], plan.estimate_duration_ns())
        return result.centers

    def fit_each_k(self, ks: Sequence[int]) -> Coroutine[list[FitResult]]:
        """Fit each of the ascending `ks` with shared passes, and refit any that costs too much."""
        self._check_center_count(sum(ks))
        fits = [self._fit_from_sample(k, 0, concurrent_run_count=len(ks)) for k in ks]
        results = yield from run_concurrently(fits)
        return (yield from self.enforce_monotonic_costs(results, ks))

    def finalize_result(self, result: FitResult) -> Coroutine[FitResult]:
        """Report unmoved `initialCenters` as given. Scaling may clip, round or normalize them."""
        yield from ()
        initial_centers = self.config.kmeans.initial_centers
        if initial_centers is None or not self.config.has_fixed_centers:
            return result
        pipeline = self.context.dataset.pipeline
        if not np.array_equal(result.centers, transform_initial_centers(pipeline, initial_centers)):
            return result
        original_centers = pipeline.schema.select_features(np.array(initial_centers))
        return replace(result, original_centers=original_centers)

    def _fit_from_sample(
        self, k: int, restart: int, concurrent_run_count: int = 1
    ) -> Coroutine[FitResult]:
        """Search on the sample, then iterate on all rows.

        If the first pass finds far rows that the sample missed, the search is repeated on a sample
        that has them. `concurrent_run_count` is the number of values of k that share the passes.
        """
        context = self.context
        search = partial(self._search_sample, k, restart, is_sweep=concurrent_run_count > 1)
        centers = yield from search(context, self._create_initializer())
        lloyd = self._create_lloyd(context, concurrent_run_count)
        first_pass = yield from lloyd.run_first_pass(pad_centers(centers, k))
        assigner, _, _, assignment = first_pass
        may_repeat_search = self.config.kmeans.refine and self.config.max_iter > 0
        total_cost = first_pass.total_reduced_distance
        if not (may_repeat_search and context.has_misestimated_tail_cost(assignment, total_cost)):
            return (yield from lloyd.continue_fit(first_pass))

        log_iteration(k, [first_pass.cost])
        context = yield from context.draw_importance_sample(assigner, assignment.stats)
        centers = yield from search(context, FixedInitializer(assigner.centers))
        result = yield from self._create_lloyd(context, concurrent_run_count).fit(centers)
        return replace(result, cost_history=[first_pass.cost, *result.cost_history])

    def _search_sample(
        self, k: int, restart: int, context: FitContext, initializer: Initializer, is_sweep: bool
    ) -> Coroutine[Floats]:
        """Return the refined centers of `initializer`. A sweep over k gets one shorter search."""
        if not self.config.kmeans.refine:
            return _initialize_without_search(self._create_plan(context, k, restart), initializer)
        sweep_fraction = context.tuning.get(SearchTuning).sweep_budget_fraction
        budget_fraction = sweep_fraction if is_sweep else 1.0

        def create_plan(index: int) -> SearchPlan:
            seed_index = restart + self.config.restarts * index
            return self._create_plan(context, k, seed_index, budget_fraction)

        return (yield from search_sample(context, create_plan, initializer, not is_sweep))

    def _fit_partitioned(self, k: int, restart: int) -> Coroutine[FitResult]:
        """Run the partitioned search, then iterate on all rows."""
        context = self.context
        config = self.config
        round_tolerance, cost_tolerance = choose_tolerances(context, k, config.kmeans)
        lloyd = self._create_lloyd(context)
        lloyd = replace(lloyd, stopping=replace(lloyd.stopping, cost_tol=cost_tolerance))
        max_rounds = compute_max_rounds(context.tuning, config.max_iter)
        assigner, has_used_all_rows = yield from run_partitioned_search(
            context, k, config.kmeans.merge_rule, restart, max_rounds, round_tolerance
        )
        centers = assigner.centers
        iteration_count = min(int(has_used_all_rows), config.max_iter)
        if isinstance(assigner, IvfAssigner) and not has_used_all_rows and config.max_iter > 0:
            centers = yield from lloyd.run_single_step(assigner)
            iteration_count = 1
        return (
            yield from lloyd.fit(pad_centers(centers, k), iteration_count, not has_used_all_rows)
        )

    def _search_partitioned(self, k: int, budget_fraction: float) -> Coroutine[Floats]:
        """Return the centers of a partitioned search with `budget_fraction` of its rounds."""
        tuning = self.context.tuning.get(PartitionedSearchTuning)
        assigner, _ = yield from run_partitioned_search(
            self.context,
            k,
            self.config.kmeans.merge_rule,
            restart=0,
            max_rounds=max(int(tuning.max_rounds * budget_fraction), 1),
            tolerance=tuning.round_tolerance,
        )
        return assigner.centers

    def _uses_partitioned_search(self, k: int) -> bool:
        return _allows_partitioned_search(self.config) and needs_partitioned_search(self.context, k)

    def _create_initializer(self, centers: Floats | None = None) -> Initializer:
        """Return the initializer for `centers`, else for `initialCenters`, else for `initMode`."""
        config = self.config
        if centers is not None:
            return FixedInitializer(centers)
        if (initial_centers := config.kmeans.initial_centers) is not None:
            pipeline = self.context.dataset.pipeline
            return FixedInitializer(transform_initial_centers(pipeline, initial_centers))
        return partial(
            initialize_centers, init_mode=config.init_mode, init_steps=config.kmeans.init_steps
        )

    def _create_plan(
        self, context: FitContext, k: int, seed_index: int = 0, budget_fraction: float = 1
    ) -> SearchPlan:
        merge_rule = self.config.kmeans.merge_rule
        return SearchPlan.from_context(context, k, merge_rule, seed_index, budget_fraction)

    def _create_lloyd(self, context: FitContext, concurrent_run_count: int = 1) -> Lloyd:
        """Return standard Lloyd iterations if `refine` is false, and otherwise accelerated ones."""
        params = self.config.kmeans
        stopping = StoppingCriteria(
            self.config.max_iter, params.tol, params.is_tol_relative, params.cost_tol
        )
        lloyd_type = AcceleratedLloyd if params.refine else Lloyd
        return lloyd_type(context, stopping, concurrent_run_count)

    def _check_center_count(self, center_count: int) -> None:
        """Raise InputError if the sums of `center_count` centers would not fit in a task."""
        sums_per_feature = self.context.centroid_measure.sums_per_feature
        check_center_table_size(center_count, self.context.feature_count, sums_per_feature)


def _initialize_without_search(plan: SearchPlan, initializer: Initializer) -> Floats:
    """Return the centers of `initializer`. If that gives only one, its cluster is split up to k."""
    centers = initializer(plan)
    return SplitMergeSearch(plan).resize_centers(centers) if len(centers) == 1 else centers


def _allows_partitioned_search(config: FitConfig) -> bool:
    """Return whether the Params allow searching for centers in separate partitions of the rows.

    That search chooses its own initial centers, and needs `refine` and centers that are means.
    """
    is_auto_initialized = config.init_mode == "auto" and config.kmeans.initial_centers is None
    if not (config.kmeans.refine and is_auto_initialized):
        return False
    return get_distance_measure(config.features.distance_measure).is_squared_euclidean
