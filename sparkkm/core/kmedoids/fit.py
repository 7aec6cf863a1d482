"""The k-medoids algorithm: a search on the sample, and then iterations on all rows."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa

from sparkkm.core.algorithm import Algorithm, FitResult, select_lowest_cost
from sparkkm.core.assigners import TreeAssigner
from sparkkm.core.config import FitConfig
from sparkkm.core.data.locations import TablePipeline
from sparkkm.core.engine.coroutines import Coroutine, run_aggregator, run_concurrently, submit_tasks
from sparkkm.core.engine.size_limits import check_center_table_size
from sparkkm.core.fit_context import FitContext, log
from sparkkm.core.kernels.arrays import Floats, to_dense
from sparkkm.core.kernels.block import Block
from sparkkm.core.kernels.pairwise import ReferencePoints
from sparkkm.core.kmeans.fit import KMeansAlgorithm
from sparkkm.core.kmedoids.candidate_sampling import create_too_few_candidates_error
from sparkkm.core.kmedoids.candidate_selection import has_exhaustive_candidates, select_candidates
from sparkkm.core.kmedoids.coverage import add_coverage_filter
from sparkkm.core.kmedoids.graph_iteration import (
    GraphOptimizer,
    select_central_rows,
    supports_graph_search,
)
from sparkkm.core.kmedoids.iteration import MedoidOptimizer
from sparkkm.core.kmedoids.medoid_ids import MedoidRowAggregator, find_rows_by_id
from sparkkm.core.kmedoids.search import MedoidSearch
from sparkkm.core.kmedoids.table_input import check_rows_are_connected
from sparkkm.core.kmedoids.tuning import KMedoidsTuning
from sparkkm.core.local_search.descent import derive_seed
from sparkkm.core.local_search.multistart import (
    ScoredCenters,
    count_initializations,
    run_multistart,
)
from sparkkm.errors import InputError

# A pass holds about this many candidate rows for each medoid, which count toward the size limit.
_ROWS_PER_MEDOID = 8
# The cost of all rows may exceed that of the sample by this multiple of the expected error.
_MAX_SAMPLING_ERRORS = 4


class KMedoidsAlgorithm(Algorithm):
    """k-medoids. Create it with `from_context`, which finds the rows that the Params name.

    Attributes:
        fixed_rows: The rows of `fixedIds`. They are the first medoids of every result.
    """

    cost_is_distance = True

    def __init__(self, context: FitContext, config: FitConfig, named_rows: Block) -> None:
        """`named_rows` are the rows of `fixedIds`, followed by the other rows of `initialIds`."""
        super().__init__(add_coverage_filter(context), config)
        self._named_rows = named_rows
        self._fixed_count = len(config.kmedoids.fixed_ids)
        self.fixed_rows = named_rows.take(slice(self._fixed_count))
        self._initial_medoids = self._replace_ineligible_medoids(to_dense(named_rows.values))

    @classmethod
    def from_context(cls, context: FitContext, config: FitConfig) -> "KMedoidsAlgorithm":
        """Create the algorithm, with one pass if `initialIds` or `fixedIds` is set."""
        medoid_count = context.k * config.restarts
        check_center_table_size(medoid_count, context.feature_count, _ROWS_PER_MEDOID)
        ids = _list_named_ids(config)
        if not ids:
            return cls(context, config, context.sample.rows.take(slice(0)))
        named_rows = context.dataset.run_coroutine(find_rows_by_id(ids))
        for index in range(len(config.kmedoids.fixed_ids), len(ids)):
            if named_rows.attributes and not named_rows.attributes.is_candidate[index]:
                raise InputError(
                    f"initialIds names the row {ids[index]!r}, which is no candidate according to "
                    f"candidateCol='{config.input.candidate_col}'."
                )
        return cls(context, config, named_rows)

    def with_context(self, context: FitContext) -> "KMedoidsAlgorithm":
        """Return the same algorithm and rows of fixedIds and initialIds, bound to `context`."""
        return KMedoidsAlgorithm(context, self.config, self._named_rows)

    def fit(self, k: int) -> Coroutine[FitResult]:
        """Run all restarts in shared passes, and return the cheapest result."""
        self._check_candidate_count(k)
        restarts = self.config.restarts
        runs = [self._fit_restart(k, restart, restarts) for restart in range(restarts)]
        results = yield from run_concurrently(runs)
        return select_lowest_cost(results)

    def warm_start(
        self, centers: Floats, tree: TreeAssigner | None, k: int
    ) -> Coroutine[FitResult]:
        """Iterate on all rows, starting from the rows nearest to the previous `centers`."""
        medoids = yield from self.adapt_previous_centers(centers, k)
        optimizer = MedoidOptimizer(self.context, self.config, k, self.config.restarts)
        state = yield from optimizer.measure_proposals([medoids])
        return (yield from optimizer.optimize_medoids(state))

    def adapt_previous_centers(self, centers: Floats, k: int) -> Coroutine[Floats]:
        """Return up to `k` medoids: the fixed ones, then a row near each other previous center.

        The previous medoids themselves may no longer be in the input. Seeding supplies the rest.
        """
        context = self.context
        medoids = self._initial_medoids[: self._fixed_count]
        if self._fixed_count == k:
            return medoids
        restarts = self.config.restarts
        candidates = yield from select_candidates(context, centers, centers, 0, restarts)
        measure = context.measure.proximity_measure
        nearest = measure.find_nearest_two(centers, ReferencePoints(candidates)).labels
        replaced_by_fixed = measure.find_nearest_labels(medoids, ReferencePoints(centers))
        for index in np.delete(nearest, replaced_by_fixed):
            is_used = (medoids == candidates[index]).all(axis=1).any()
            if len(medoids) < k and not is_used:
                medoids = np.concatenate([medoids, candidates[[index]]])
        return self._create_search(context).seed_medoids(medoids, k)

    def search_centers(
        self, k: int, budget_fraction: float, initial_centers: Floats | None = None
    ) -> Coroutine[Floats]:
        """Return up to `k` medoids from one search on the sample."""
        self._check_candidate_count(k)
        search = self._create_search(self.context)
        if self._skips_sample_search(k):
            if initial_centers is not None:
                return initial_centers
            return search.seed_medoids(self._initial_medoids, k, at_random=True)
        medoids = self._initial_medoids if initial_centers is None else initial_centers
        budget_ns = _compute_search_budget_ns(self.context, budget_fraction)
        task = partial(search.find_medoids, medoids, k, budget_ns, self.context.sample.is_complete)
        [solution] = yield from submit_tasks([task], search.estimate_ns(k, budget_ns))
        return solution.centers

    def fit_each_k(self, ks: Sequence[int]) -> Coroutine[list[FitResult]]:
        """Fit each of `ks` in shared passes, omitting those that exceed the candidates."""
        check_center_table_size(sum(ks), self.context.feature_count, _ROWS_PER_MEDOID)
        self._check_candidate_count(ks[0])
        candidate_count = self._count_candidates()
        ks = [k for k in ks if k <= candidate_count]
        budget_fraction = self.context.tuning.get(KMedoidsTuning).sweep_budget_fraction
        runs = [self._fit_restart(k, 0, len(ks), budget_fraction) for k in ks]
        results = yield from run_concurrently(runs)
        return (yield from self.enforce_monotonic_costs(results, ks))

    def finalize_result(self, result: FitResult) -> Coroutine[FitResult]:
        """Add the id and the exact original features of each medoid's row, from one pass."""
        pipeline = self.context.dataset.pipeline
        if isinstance(pipeline, TablePipeline):
            yield from check_rows_are_connected(pipeline, self.create_objective(result).assigner)
        preferred_ids = _list_named_ids(self.config)
        aggregator = MedoidRowAggregator(result.centers, preferred_ids, result.medoid_keys)
        rows = yield from run_aggregator(aggregator)
        encoded_values = np.array([row.encoded_values for row in rows])
        return replace(
            result,
            original_centers=pipeline.encoder.inverse_transform_points(encoded_values),
            medoid_ids=pa.concat_arrays([row.id for row in rows]),
        )

    def _fit_restart(
        self, k: int, restart: int, concurrent_run_count: int, budget_fraction: float = 1
    ) -> Coroutine[FitResult]:
        """Run one restart: search the sample, redraw it if it missed far rows, and iterate."""
        context = self.context
        optimizer = MedoidOptimizer(context, self.config, k, concurrent_run_count)
        if self._skips_sample_search(k):
            search = self._create_search(context, restart)
            medoids = search.seed_medoids(self._initial_medoids, k, at_random=True)
            state = yield from optimizer.measure_proposals([medoids])
            return (yield from optimizer.optimize_medoids(state))
        is_exhaustive = has_exhaustive_candidates(context)
        if supports_graph_search(context, k) and not self._fixed_count and not is_exhaustive:
            return (yield from self._fit_from_kmeans(optimizer, restart))
        solution = yield from self._search_sample(context, k, restart, budget_fraction)
        state = yield from optimizer.measure_proposals([solution.centers])
        if self.config.max_iter and _has_missed_far_rows(context, k, solution.cost, state.cost):
            context = yield from context.draw_importance_sample(
                context.create_assigner(state.medoids), state.stats, cost_is_distance=True
            )
            optimizer = replace(optimizer, context=context)
            solution = yield from self._search_sample(context, k, restart, budget_fraction)
            state = yield from optimizer.measure_proposals([solution.centers])
        return (yield from optimizer.optimize_medoids(state))

    def _fit_from_kmeans(self, optimizer: MedoidOptimizer, restart: int) -> Coroutine[FitResult]:
        """Fit k-means, make each cluster's most central row a medoid, and iterate in a graph.

        `optimizer` iterates instead for `method="alternate"`, or if a cluster has no such row.
        """
        context = self.context
        config = self.config
        if restart:
            context = replace(context, seed=derive_seed(context.seed, restart))
        kmeans = KMeansAlgorithm(context, replace(config, restarts=1))
        kmeans_result = yield from kmeans.fit(optimizer.k)
        medoids, central_rows = yield from select_central_rows(context, kmeans_result.centers)
        if config.kmedoids.method == "alternate" or len(medoids) < optimizer.k:
            state = yield from optimizer.measure_proposals([medoids])
            return (yield from optimizer.optimize_medoids(state))
        graph_optimizer = GraphOptimizer(context, central_rows, optimizer.concurrent_run_count)
        return (yield from graph_optimizer.optimize_medoids(medoids, config.max_iter))

    def _search_sample(
        self, context: FitContext, k: int, restart: int, budget_fraction: float
    ) -> Coroutine[ScoredCenters]:
        """Return the best of several searches on the sample, or of one if the budget is reduced."""
        budget_ns = _compute_search_budget_ns(context, budget_fraction)
        estimated_ns = self._create_search(context).estimate_ns(k, budget_ns)
        has_full_budget = budget_fraction == 1 and context.tuning.effort >= 1
        count = count_initializations(context, estimated_ns) if has_full_budget else 1
        is_thorough = context.sample.is_complete

        def create_task(index: int) -> Callable[[], ScoredCenters]:
            """Return the search of initialization `index`, with its own random stream."""
            search = self._create_search(context, restart + self.config.restarts * index)
            return partial(search.find_medoids, self._initial_medoids, k, budget_ns, is_thorough)

        solution = yield from run_multistart(context, create_task, count, estimated_ns)
        log.info("search: %d medoids on the sample", len(solution.centers))
        return solution

    def _create_search(self, context: FitContext, stream: int = 0) -> MedoidSearch:
        return MedoidSearch.from_context(context, self._fixed_count, stream)

    def _skips_sample_search(self, k: int) -> bool:
        """Return whether the Params determine the initial medoids, or ask for random ones."""
        config = self.config
        is_given = bool(config.kmedoids.initial_ids) or self._fixed_count == k
        return is_given or config.init_mode == "random"

    def _replace_ineligible_medoids(self, medoids: Floats) -> Floats:
        """Replace each row of `initialIds` that lacks too many values by a candidate near it.

        Such a row is close to most rows, so no swap would remove it. Fixed medoids stay.
        """
        candidate_filter = self.context.candidate_filter
        if not candidate_filter or not self.config.max_iter:
            return medoids
        is_kept = candidate_filter.find_eligible(medoids)
        is_kept[: self._fixed_count] = True
        if is_kept.all():
            return medoids
        search = self._create_search(self.context)
        replacements = search.find_nearest_candidates(medoids[is_kept], medoids[~is_kept])
        return np.concatenate([medoids[is_kept], replacements])

    def _count_candidates(self) -> float:
        """Return the number of distinct rows that `candidateCol` and `fixedIds` allow, or inf.

        Under constraints, equal rows can be different candidates, and that package counts them.
        """
        if self.context.candidate_rows is None or self.config.has_constraints:
            return np.inf
        return len(np.union1d(self.context.candidates.value_hashes, self.fixed_rows.value_hashes))

    def _check_candidate_count(self, k: int) -> None:
        """Raise InfeasibleError if fewer than `k` distinct rows may be medoids."""
        candidate_count = self._count_candidates()
        if candidate_count < k:
            raise create_too_few_candidates_error(k, int(candidate_count))


def _list_named_ids(config: FitConfig) -> list[str]:
    """Return `fixedIds`, followed by the other ids of `initialIds`."""
    kmedoids = config.kmedoids
    return list(dict.fromkeys([*kmedoids.fixed_ids, *(kmedoids.initial_ids or ())]))


def _compute_search_budget_ns(context: FitContext, budget_fraction: float) -> float:
    """Return the budget for the perturbation trials of one search on the sample of `context`."""
    tuning = context.tuning.get(KMedoidsTuning)
    divisor = 1 if context.sample.is_complete else tuning.sampled_budget_divisor
    return budget_fraction * context.tuning.effort * tuning.search_budget_ns / divisor


def _has_missed_far_rows(context: FitContext, k: int, sample_cost: float, full_cost: float) -> bool:
    """Return whether `full_cost`, over all rows, is too high to be explained by the sampling.

    `sample_cost` has a random error, and a bias since the `k` medoids are rows of the sample.
    """
    if context.sample.is_complete:
        return False
    row_count = len(context.distinct_rows)
    relative_error = _MAX_SAMPLING_ERRORS * (1 / row_count**0.5 + k / row_count)
    return bool(full_cost > sample_cost * (1 + relative_error))
