"""The sample of a constrained search, which has to estimate each cluster's load and its cost."""

from dataclasses import dataclass, replace

from sparkkm.core.cluster_stats import sum_weights_and_costs
from sparkkm.core.constraints.bounds import InputTotals
from sparkkm.core.data.sampling import Sample, SampleSize, Sensitivity, draw_sample
from sparkkm.core.engine.coroutines import Coroutine
from sparkkm.core.fit_context import FitContext
from sparkkm.core.kernels.arrays import Floats
from sparkkm.core.kernels.block import Block
from sparkkm.core.tuning import Tuning


@dataclass(frozen=True)
class DemandSampleTuning:
    """The size of the sample, and the importance of its rows."""

    # The importance of a row's cost, relative to its demand.
    cost_importance: float = 0.25
    # Thousands of clusters need more rows than the default limit allows, since it is much slower to
    # move their centers in passes.
    max_rows: int = 2**19
    # It holds all rows if they are at most this many times its size, which saves all corrections.
    max_complete_ratio: float = 1.5


def draw_demand_sample(
    context: FitContext, points: Floats, max_k: int, totals: InputTotals, cost_is_distance: bool
) -> Coroutine[Sample]:
    """Draw rows by their demand and their cost around `points`, enough for `max_k` clusters."""
    rows = context.distinct_rows
    assigner = context.create_assigner(points)
    labels, costs = assigner.assign_rows(rows.values)
    if cost_is_distance:
        costs = assigner.measure.to_distances(costs)
    cluster_weights, cluster_costs = sum_weights_and_costs(rows, labels, costs, assigner.k)
    total_cost = float(cluster_costs.sum())
    sensitivity = Sensitivity(assigner, cluster_weights, total_cost, cost_is_distance)
    cost_importance = context.tuning.get(DemandSampleTuning).cost_importance
    needs_all_rows = context.measure.metric.has_forbidden_pairs
    row_count = context.dataset.row_count
    return draw_sample(
        _DemandSampleSize(max_k, context.tuning, row_count, needs_all_rows),
        context.seed + 1,
        row_count,
        _DemandImportance(totals.demand, sensitivity, cost_importance),
        context.sample.bucket_duplicate_counts,
    )


class _DemandSampleSize(SampleSize):
    """The size of the sample for a constrained search, if the input has `input_row_count` rows."""

    def __init__(self, k: int, tuning: Tuning, input_row_count: int, needs_all_rows: bool) -> None:
        super().__init__(k, tuning)
        demand_tuning = tuning.get(DemandSampleTuning)
        self.sampling_tuning = replace(self.sampling_tuning, max_rows=demand_tuning.max_rows)
        self._max_complete_ratio = demand_tuning.max_complete_ratio
        self._input_row_count = input_row_count
        self._needs_all_rows = needs_all_rows

    def compute_row_count(self, block: Block) -> int:
        """Return the default size for rows like `block`, or more if that covers the input."""
        if self._needs_all_rows:
            return self._input_row_count + 1
        row_count = super().compute_row_count(block)
        max_row_count = int(self._max_complete_ratio * row_count)
        return max_row_count if self._input_row_count < max_row_count else row_count


@dataclass(frozen=True)
class _DemandImportance:
    """A row's sampling importance: its fraction of the demand, plus its weighted sensitivity."""

    total_demand: float
    sensitivity: Sensitivity
    sensitivity_weight: float

    def __call__(self, block: Block) -> Floats:
        assert block.attributes is not None
        demand_fractions = block.attributes.row_demands / (self.total_demand or 1)
        return demand_fractions + self.sensitivity(block) * self.sensitivity_weight
