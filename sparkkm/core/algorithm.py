"""The base class of the clustering algorithms, and their result."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace

import pyarrow as pa

from sparkkm.core.assigners import Assigner, TreeAssigner
from sparkkm.core.cluster_stats import (
    ClusterStats,
    ClusterStatsAggregator,
    Objective,
    OutlierStats,
    get_trim_threshold,
)
from sparkkm.core.config import FitConfig
from sparkkm.core.data.sampling import SampleSize
from sparkkm.core.engine.coroutines import Coroutine
from sparkkm.core.fit_context import FitContext, log
from sparkkm.core.fitted_constraints import FittedConstraints
from sparkkm.core.kernels.arrays import Floats, Hashes, Ints


@dataclass(frozen=True)
class FitResult:
    """Cluster centers in transformed features, with their exact statistics over all rows.

    Attributes:
        centers: Shape (k, features). With a `tree`, this and `stats` have an entry for each node.
        stats: The size, weight and cost of each cluster.
        cost_history: The exact total cost after each iteration, starting before the first. Under
            constraints or `maxDistance` it has only the final cost, as it has for a pruned tree.
        iteration_count: The number of center updates on all rows.
        converged: False if `maxIter` ended the iterations.
        tree: The hierarchy of bisecting k-means.
        original_centers: The centers in original features, where those are known exactly.
        medoid_ids: The `idCol` value of each medoid.
        constraints: What a fit under constraints needs to assign rows.
        medoid_keys: Under constraints, each medoid's group key: equal rows may be distinct medoids.
        outliers: The outlier threshold, and the rows beyond it.
    """

    centers: Floats
    stats: ClusterStats
    cost_history: list[float]
    iteration_count: int
    converged: bool
    tree: TreeAssigner | None = None
    original_centers: Floats | None = None
    medoid_ids: pa.Array | None = None
    constraints: FittedConstraints | None = None
    medoid_keys: Hashes | None = None
    outliers: OutlierStats | None = None

    @property
    def cost(self) -> float:
        """The final total cost."""
        return self.cost_history[-1]


def select_lowest_cost(results: Sequence[FitResult]) -> FitResult:
    """Return the first of `results` that has the lowest cost."""
    return min(results, key=lambda result: result.cost)


def log_iteration(k: int, cost_history: list[float]) -> None:
    """Log the last entry of `cost_history` as the cost of a full-data iteration."""
    log.info("iterate: k=%d, pass %d, cost %.8g", k, len(cost_history), cost_history[-1])


class Algorithm(ABC):
    """A clustering algorithm, bound to the rows in `context` and the Params in `config`.

    The methods that return a `Coroutine` request their passes, and `FitContext.run_coroutine` runs
    them. All centers have the shape (clusters, features) and are in transformed features.

    Attributes:
        cost_is_distance: Whether a row costs its distance, as in k-medoids, and not its reduced
            (for example squared) distance.
    """

    cost_is_distance = False

    def __init__(self, context: FitContext, config: FitConfig) -> None:
        self.context = context
        self.config = config

    @classmethod
    def from_context(cls, context: FitContext, config: FitConfig) -> "Algorithm":
        """Create the algorithm. Unlike the constructor, this may run passes over the rows."""
        return cls(context, config)

    @staticmethod
    def get_sample_size(config: FitConfig) -> SampleSize:
        """Return the sample size that `fit` needs. The other methods need the default size."""
        return SampleSize(config.k, config.tuning)

    def with_context(self, context: FitContext) -> "Algorithm":
        """Return the same algorithm and Params, bound to `context`. This may run a pass."""
        return type(self)(context, self.config)

    @abstractmethod
    def fit(self, k: int) -> Coroutine[FitResult]:
        """Cluster all rows into at most `k` clusters."""

    @abstractmethod
    def warm_start(
        self, centers: Floats, tree: TreeAssigner | None, k: int
    ) -> Coroutine[FitResult | None]:
        """Fit from previous `centers` and `tree`. Return None if they do not suit `k`."""

    @abstractmethod
    def fit_each_k(self, ks: Sequence[int]) -> Coroutine[list[FitResult]]:
        """Return a result for each of the ascending `ks`. The fits share their passes."""

    def search_centers(
        self, k: int, budget_fraction: float, initial_centers: Floats | None = None
    ) -> Coroutine[Floats]:
        """Return up to `k` centers from one search, without full-data iterations.

        Constraints and trimming start from these. The search gets `budget_fraction` of its default
        time, and begins at `initial_centers` if given; only a trimmed search ignores them. If the
        Params disable the search, the initialization is returned unchanged. Bisecting and
        constrained algorithms do not implement this.
        """
        raise NotImplementedError

    def adapt_previous_centers(self, centers: Floats, k: int) -> Coroutine[Floats]:
        """Return up to `k` valid centers for these rows, close to a previous model's `centers`."""
        raise NotImplementedError

    def reuse_previous_result(
        self,
        previous_constraints: FittedConstraints | None,
        previous_stats: ClusterStats,
        centers: Floats,
        cluster_nodes: Ints,
    ) -> Coroutine[FitResult | None]:
        """Return a previous model's assignment if a refit should keep it. The default is None.

        Args:
            previous_constraints: The constraints of that model, if it has any.
            previous_stats: The statistics of its clusters.
            centers: Its cluster centers, in the current transformed features.
            cluster_nodes: The index that each of `centers` had in its fit.
        """
        yield from ()
        return None

    def finalize_result(self, result: FitResult) -> Coroutine[FitResult]:
        """Add what only the selected `result` needs, such as medoid ids. The default is nothing."""
        yield from ()
        return result

    def create_objective(self, result: FitResult) -> Objective:
        """Return the objective that assigns rows to the clusters of `result`, and scores them."""
        assigner: Assigner
        if result.constraints:
            measure = self.context.dataset.pipeline.measure
            assigner = result.constraints.create_assigner(measure, result.centers)
        else:
            assigner = result.tree or self.context.create_assigner(result.centers)
        return Objective(assigner, self.cost_is_distance, get_trim_threshold(result.outliers))

    def recompute_stats(self, result: FitResult) -> Coroutine[FitResult]:
        """Return `result` with the same centers, and the statistics and cost of these rows."""
        stats, _ = yield ClusterStatsAggregator(self.create_objective(result))
        return replace(result, stats=stats, cost_history=[*result.cost_history, stats.total_cost])

    def enforce_monotonic_costs(
        self, results: list[FitResult], ks: Sequence[int]
    ) -> Coroutine[list[FitResult]]:
        """Refit each of `results` that costs more than the one for the next smaller of `ks`.

        The refit starts from that smaller result, and replaces the entry if it is cheaper.
        """
        for index in range(1, len(results)):
            previous = results[index - 1]
            if results[index].cost <= previous.cost:
                continue
            refitted = yield from self.warm_start(previous.centers, None, ks[index])
            if refitted is not None:
                results[index] = select_lowest_cost([results[index], refitted])
        return results
