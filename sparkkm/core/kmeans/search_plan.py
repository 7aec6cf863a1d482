"""How long a k-means search may run: its budget, tolerances and number of trials."""

import math
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from sparkkm.core.cost_model import SECOND, estimate_assignment_ns, estimate_ten_passes_ns
from sparkkm.core.data.sampling import SamplingTuning
from sparkkm.core.fit_context import FitContext, LocalDataset
from sparkkm.core.kernels.arrays import compute_nnz_per_row, is_sparse
from sparkkm.core.kernels.hashing import to_unsigned_seed
from sparkkm.core.local_search.descent import derive_seed
from sparkkm.core.local_search.stopping import SearchTuning


@dataclass(frozen=True)
class SearchPlanTuning:
    """The budget and the stopping criteria of a k-means search, at `effort=1`."""

    # A small input gets the time of this many assignments, and for each center these further ones
    # and this further time.
    small_input_assignments: int = 10
    small_input_assignments_per_center: float = 3.5
    small_input_ns_per_center: float = 1.2e6
    # Its search ends after this many failed trials in a row, and this many more for each center.
    small_input_max_no_improvement: int = 5
    small_input_max_no_improvement_per_center: float = 1.2
    # Fewer centers than this have few local minima, so each counts as sqrt(k / this) of a center.
    full_effort_k: int = 50
    # Below this many rows x k, starting a search takes as long as its trials, so there is only one.
    min_multistart_pairs: int = 2000
    # Trials of medians and modes are not screened, so they get this time, and this many failures.
    median_assignments: int = 1000
    median_max_no_improvement_per_center: int = 4
    # The limit on the time of a small input, unless ten passes take longer.
    small_input_budget_ns: float = 2 * SECOND
    # The cost tolerance where there is no sampling noise.
    complete_sample_tolerance: float = 1e-5

    # A search on a sample gets enough seconds for a few trials of each center, up to a cap.
    base_seconds: float = 0.3
    seconds_per_center: float = 0.012
    max_base_seconds: float = 1.2
    # The sample does not repay more than this many assignments, and this much further time.
    max_assignments: int = 100
    max_extra_ns: float = 2 * SECOND
    # It ends after this many failed trials in a row.
    max_no_improvement: int = 16
    # A search makes about twice as many trials as may fail, of about ten assignments each.
    assignments_per_allowed_failure: int = 20

    # Trials on sparse rows gain little after this many assignments.
    max_sparse_assignments: int = 24
    # This replaces `max_no_improvement` for sparse rows, whose greedy trials have decreasing gains.
    sparse_max_no_improvement: int = 2

    # A search starts on a subsample of this size, and spends this fraction of its budget there.
    min_subsample_rows: int = 15_000
    subsample_rows_per_cluster: int = 200
    subsample_budget_fraction: float = 0.6
    # The search on the subsample allows this many times as many failed trials.
    subsample_no_improvement_factor: int = 2
    # That needs a sample that is at least this many times larger.
    min_sample_to_subsample_ratio: float = 2.5

    # The steps of the descent after the trials.
    final_steps: int = 50
    # A search with a reduced budget shortens that descent in proportion, down to this.
    min_final_steps: int = 10

    def compute_sample_budget_ns(self, k: int, ten_passes_ns: float, assignment_ns: float) -> float:
        """Return the time budget of a search on a sample: `ten_passes_ns`, clipped to a range.

        The minimum grows with `k`, and the maximum with `assignment_ns`. `assignment_ns` is the
        time to assign the sample once.
        """
        min_seconds = min(self.base_seconds + self.seconds_per_center * k, self.max_base_seconds)
        max_ns = self.max_assignments * assignment_ns + self.max_extra_ns
        return min(max(ten_passes_ns, min_seconds * SECOND), max_ns)

    def compute_small_input_limits(
        self, k: int, ten_passes_ns: float, assignment_ns: float, has_means: bool
    ) -> tuple[float, float]:
        """Return `budget_ns` and `max_no_improvement` for a search on all rows of a small input."""
        if has_means:
            center_count = k * min(math.sqrt(k / self.full_effort_k), 1)
            assignment_count = self.small_input_assignments_per_center * center_count
            assignment_count += self.small_input_assignments
            max_no_improvement = self.small_input_max_no_improvement_per_center * center_count
            max_no_improvement += self.small_input_max_no_improvement
        else:
            center_count = k
            assignment_count = self.median_assignments
            max_no_improvement = self.median_max_no_improvement_per_center * (k + 1)
        budget_ns = assignment_count * assignment_ns + self.small_input_ns_per_center * center_count
        return min(budget_ns, max(ten_passes_ns, self.small_input_budget_ns)), max_no_improvement


@dataclass(frozen=True)
class SearchPlan:
    """The rows, the seed and the limits of one search for `k` centers.

    Attributes:
        merge_rule: The `mergeRule` Param, which ranks the pairs of clusters to merge.
        budget_ns: No trial starts once the estimated time of the trials has reached this.
        tolerance: A smaller relative decrease in cost ends a descent, and counts as a failed trial.
        max_no_improvement: The search ends after this many failed trials in a row.
        final_tolerance: The tolerance of the final descent. 0 means that it runs to convergence.
        final_steps: The maximum number of steps of the final descent.
    """

    dataset: LocalDataset
    k: int
    seed: int
    merge_rule: str
    budget_ns: float
    tolerance: float
    max_no_improvement: int
    final_tolerance: float
    final_steps: int

    @staticmethod
    def from_context(
        context: FitContext, k: int, merge_rule: str, seed_index: int, budget_fraction: float
    ) -> "SearchPlan":
        """Plan a search on the sample, in proportion to the problem and to `effort`.

        Each `seed_index` gives different random choices. `budget_fraction` scales the budget.
        """
        tuning = context.tuning.get(SearchPlanTuning)
        sampling = context.tuning.get(SamplingTuning)
        dataset = context.local_dataset
        row_count = len(dataset.rows)
        is_complete = context.sample.is_complete
        # Where ten passes take much arithmetic, so does a fit by any other implementation.
        nnz_per_row = compute_nnz_per_row(dataset.rows.values)
        ten_passes_ns = estimate_ten_passes_ns(context.dataset.row_count, nnz_per_row, k)
        assignment_ns = _estimate_assignment_ns(dataset, k)

        has_means = dataset.measure.is_squared_euclidean
        if is_complete and row_count <= max(sampling.default_rows, sampling.rows_per_cluster * k):
            budget_ns, max_no_improvement = tuning.compute_small_input_limits(
                k, ten_passes_ns, assignment_ns, has_means
            )
            tolerance = tuning.complete_sample_tolerance
            final_tolerance = 0.0
        else:
            budget_ns = tuning.compute_sample_budget_ns(k, ten_passes_ns, assignment_ns)
            max_no_improvement = tuning.max_no_improvement
            if is_sparse(dataset.rows.values):
                max_no_improvement = tuning.sparse_max_no_improvement
            tolerance = context.tuning.get(SearchTuning).compute_tolerance(k, row_count)
            final_tolerance = tuning.complete_sample_tolerance if is_complete else tolerance
        if is_sparse(dataset.rows.values):
            budget_ns = min(budget_ns, tuning.max_sparse_assignments * assignment_ns)
        factor = budget_fraction * context.tuning.effort
        return SearchPlan(
            dataset,
            k,
            derive_seed(context.seed, seed_index),
            merge_rule,
            factor * budget_ns,
            tolerance,
            max(int(factor * max_no_improvement), 1) if factor else 0,
            final_tolerance,
            tuning.final_steps,
        )

    @property
    def is_exhaustive(self) -> bool:
        """Whether the rows are a whole small input, which is searched to convergence."""
        return self.final_tolerance == 0

    def create_generator(self, stream: int) -> np.random.Generator:
        """Return a random generator that depends only on `seed` and `stream`."""
        return np.random.default_rng(_create_seed_sequence(self.seed, stream))

    def multiply_trials(self, factor: int) -> "SearchPlan":
        """Return this plan with `factor` times its `budget_ns` and `max_no_improvement`."""
        max_no_improvement = factor * self.max_no_improvement
        return replace(
            self, budget_ns=factor * self.budget_ns, max_no_improvement=max_no_improvement
        )

    def shorten_final_descent(self, fraction: float) -> "SearchPlan":
        """Return this plan with `fraction` of the final steps that exceed their minimum."""
        min_steps = self.dataset.tuning.get(SearchPlanTuning).min_final_steps
        return replace(self, final_steps=int(min_steps + (self.final_steps - min_steps) * fraction))

    def estimate_duration_ns(self) -> float:
        """Estimate the time until the budget or the trials run out."""
        tuning = self.dataset.tuning.get(SearchPlanTuning)
        assignment_count = tuning.assignments_per_allowed_failure * self.max_no_improvement
        return min(self.budget_ns, assignment_count * _estimate_assignment_ns(self.dataset, self.k))

    def list_stages(self) -> list["SearchPlan"]:
        """Return this plan, after one on a random subset of the rows if there are many.

        That one gets part of the budget. It can afford many more trials, which find the coarse
        structure. Means of sparse rows would overfit it.
        """
        tuning = self.dataset.tuning.get(SearchPlanTuning)
        rows = self.dataset.rows
        row_count = max(tuning.min_subsample_rows, tuning.subsample_rows_per_cluster * self.k)
        is_large = len(rows) >= tuning.min_sample_to_subsample_ratio * row_count
        if not is_large or self.is_exhaustive or is_sparse(rows.values):
            return [self]
        rng = self.create_generator(SUBSAMPLE_STREAM)
        row_indices = np.sort(rng.choice(len(rows), row_count, replace=False))
        tolerance = self.dataset.tuning.get(SearchTuning).compute_tolerance(self.k, row_count)
        subsample_plan = replace(
            self,
            dataset=replace(self.dataset, rows=rows.take(row_indices)),
            seed=int(rng.integers(2**63)),
            budget_ns=tuning.subsample_budget_fraction * self.budget_ns,
            tolerance=tolerance,
            max_no_improvement=tuning.subsample_no_improvement_factor * self.max_no_improvement,
            final_tolerance=tolerance,
        )
        return [subsample_plan, replace(self, budget_ns=self.budget_ns - subsample_plan.budget_ns)]


# The independent random streams of a plan, besides that of its `LocalSearch`.
HARTIGAN_STREAM = 1
SUBSAMPLE_STREAM = 2


@lru_cache(maxsize=16)
def _create_seed_sequence(seed: int, stream: int) -> np.random.SeedSequence:
    """Return the state of a stream. It is slow to derive, and the same for each group of a fit."""
    return np.random.SeedSequence([to_unsigned_seed(seed), stream])


def _estimate_assignment_ns(dataset: LocalDataset, k: int) -> float:
    """Estimate the time to assign the rows of `dataset` to `k` centers."""
    values = dataset.rows.values
    uses_products = dataset.measure.is_squared_euclidean and not is_sparse(values)
    return estimate_assignment_ns(values.shape[0], compute_nnz_per_row(values), k, uses_products)
