"""Converts the constraint Params to bounds on each cluster's load, and checks their feasibility."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sparkkm.core.config import FitConfig
from sparkkm.core.constraints.solvers.problem import ClusterBounds
from sparkkm.core.engine.accumulators import CompositeBuffer, Maximum
from sparkkm.core.engine.aggregator import Aggregator
from sparkkm.core.kernels.arrays import Floats
from sparkkm.core.kernels.block import Block
from sparkkm.core.kernels.sums import CompensatedSum
from sparkkm.core.tolerances import ROUNDING_TOLERANCE
from sparkkm.errors import InfeasibleError
from sparkkm.params import resolve_row_count

_RELAX_REMEDY = "Change k or relax the constraint."


class InputTotals(NamedTuple):
    """The number of rows, their total weight and demand, and the largest demand of one row."""

    row_count: int
    weight: float
    demand: float
    max_demand: float


@dataclass
class _TotalsBuffer(CompositeBuffer):
    """The sums of 1, the weight and the demand, and the maximum demand."""

    sums: CompensatedSum
    max_demand: Maximum[float]


class TotalsAggregator(Aggregator[_TotalsBuffer, InputTotals]):
    """Computes the `InputTotals` of rows that have constraint attributes."""

    def create_buffer(self) -> _TotalsBuffer:
        """Return zeroed sums of the row count, weight and demand, and a maximum demand of 0."""
        return _TotalsBuffer(CompensatedSum.zeros(1, 3), Maximum(0.0))

    def add_block(self, buffer: _TotalsBuffer, block: Block) -> None:
        """Add the row count, weight and demand of `block`, and update the maximum demand."""
        assert block.attributes is not None
        demands = block.attributes.row_demands
        terms = np.column_stack([np.ones(len(block)), block.row_weights, demands])
        buffer.sums.add_rows(np.zeros(len(block), np.int64), terms, block.sampling_weights)
        buffer.max_demand.add(float(demands.max()))

    def finish_result(self, buffer: _TotalsBuffer) -> InputTotals:
        """Return the row count, the total weight and demand, and the largest demand of one row."""
        [[row_count, weight, demand]] = buffer.sums.to_array().tolist()
        return InputTotals(round(row_count), weight, demand, float(buffer.max_demand.value))


class Bound(NamedTuple):
    """A bound on every cluster's load, and the Param and value that set it, for messages."""

    load: float
    description: str = ""


@dataclass(frozen=True)
class LoadBounds:
    """The load bounds that all `k` clusters share.

    Where a method takes `capacities`, they are the clusters' individual capacities from
    capacityCol, with shape (k,) and NaN for a cluster that has none.

    Attributes:
        k: The number of clusters.
        lower: The minimum load.
        upper: The maximum load.
        totals: The totals of the rows to cluster.
        is_row_count: Whether each row has a demand of 1, so that loads are integers.
        has_ids: Whether idCol is set. This selects the remedy in error messages.
    """

    k: int
    lower: Bound
    upper: Bound
    totals: InputTotals
    is_row_count: bool
    has_ids: bool

    @staticmethod
    def from_config(config: FitConfig, totals: InputTotals, k: int) -> "LoadBounds":
        """Return the tightest bounds that minSize, maxSize, balanced and capacity imply."""
        constraints = config.constraints
        row_count = totals.row_count
        has_demand_column = bool(config.input.demand_col or config.input.weight_col)
        is_row_count = not (config.has_capacity_constraints and has_demand_column)
        lower_bounds = [Bound(0)]
        upper_bounds = [Bound(math.inf)]
        if size := constraints.min_size:
            load = math.ceil(resolve_row_count(size, row_count) * (1 - ROUNDING_TOLERANCE))
            lower_bounds.append(_create_bound("minSize", size, load))
        if (size := constraints.max_size) is not None:
            load = math.floor(resolve_row_count(size, row_count) * (1 + ROUNDING_TOLERANCE))
            upper_bounds.append(_create_bound("maxSize", size, load))
        if constraints.balanced:
            lower_bounds.append(Bound(row_count // k, "balanced=True"))
            upper_bounds.append(Bound(-(-row_count // k), "balanced=True"))
        if (capacity := constraints.capacity) is not None:
            max_load = math.floor(capacity) if is_row_count else capacity
            upper_bounds.append(_create_bound("capacity", capacity, max_load))
        has_ids = bool(config.input.id_col)
        return LoadBounds(k, max(lower_bounds), min(upper_bounds), totals, is_row_count, has_ids)

    def get_cluster_bounds(self, capacities: Floats) -> ClusterBounds:
        """Combine the shared bounds with individual `capacities`."""
        if self.is_row_count:
            capacities = np.floor(capacities)
        lower = np.full(len(capacities), self.lower.load or -np.inf)
        return ClusterBounds(lower, np.fmin(capacities, self.upper.load))

    def is_satisfied(self, loads: Floats, capacities: Floats) -> bool:
        """Return whether all `loads` are within their bounds, up to rounding of demands."""
        lower, upper = self.get_cluster_bounds(capacities)
        tolerance = 0 if self.is_row_count else ROUNDING_TOLERANCE
        return bool(((lower <= loads) & (loads <= upper * (1 + tolerance))).all())

    def has_sufficient_capacity(self, capacities: Floats) -> bool:
        """Return whether the clusters can hold the total demand, and one can hold the largest."""
        upper = self.get_cluster_bounds(capacities).upper
        return self._can_hold_total_demand(upper) and bool(upper.max() >= self.totals.max_demand)

    def check_feasibility(self, max_capacities: Floats) -> None:
        """Raise InfeasibleError if the totals rule out k clusters with `max_capacities`."""
        totals = self.totals
        required_rows = self.k * self.lower.load
        if required_rows > totals.row_count:
            raise InfeasibleError(
                f"k={self.k} with {self.lower.description} requires "
                f"{_format_number(required_rows)} rows, but the input has {totals.row_count:,}. "
                + _RELAX_REMEDY
            )
        upper = self.get_cluster_bounds(max_capacities).upper
        if not self._can_hold_total_demand(upper):
            raise self._create_total_capacity_error(upper)
        if totals.max_demand > upper.max():
            raise InfeasibleError(
                f"One row has a demand of {_format_number(totals.max_demand)}, but the largest "
                f"cluster capacity is {_format_number(upper.max())}. Increase the capacity, or "
                "split that row."
            )

    def check_must_link_groups(
        self, groups: Block, max_capacities: Floats, is_complete: bool
    ) -> None:
        """Raise InfeasibleError if a must-link group fits in no cluster, or there are too few.

        `groups` has one row per key, with its true demand. It has all keys if `is_complete`.
        """
        largest = int(groups.demands.argmax())
        max_load = self.get_cluster_bounds(max_capacities).upper.max()
        if groups.demands[largest] > max_load * (1 + ROUNDING_TOLERANCE):
            rows = f"{_format_number(groups.sampling_weights[largest])} equal rows"
            if not self.is_row_count:
                rows += f" with a demand of {_format_number(groups.demands[largest])}"
            raise InfeasibleError(
                f"{rows} must stay together, but the largest cluster capacity is "
                f"{_format_number(max_load)}. {self._equal_rows_remedy}"
            )
        if is_complete and self.lower.load and len(groups) < self.k:
            raise InfeasibleError(
                f"{self.lower.description} requires rows in each of k={self.k} clusters, but only "
                f"{len(groups):,} distinct rows exist. {self._equal_rows_remedy}"
            )

    def create_no_assignment_error(self) -> InfeasibleError:
        """Return the error for a search that failed although the totals allow the bounds."""
        descriptions = [
            bound.description for bound in (self.lower, self.upper) if 0 < bound.load < math.inf
        ]
        constraints = " and ".join(dict.fromkeys(descriptions)) or "capacityCol"
        failure = f"Found no assignment to k={self.k} clusters that satisfies {constraints}"
        if self.is_row_count:
            return InfeasibleError(
                f"{failure}, because equal rows must stay together. {self._equal_rows_remedy}"
            )
        return InfeasibleError(
            f"{failure} without splitting a row: the total demand is "
            f"{_format_number(self.totals.demand)}, and the largest row demand is "
            f"{_format_number(self.totals.max_demand)}. {_RELAX_REMEDY}"
        )

    def _can_hold_total_demand(self, upper: Floats) -> bool:
        return bool(upper.sum() * (1 + ROUNDING_TOLERANCE) >= self.totals.demand)

    def _create_total_capacity_error(self, upper: Floats) -> InfeasibleError:
        """Return the error for clusters whose `upper` bounds sum to less than the total demand."""
        clusters = f"k={self.k} clusters with {self.upper.description}"
        if (upper < self.upper.load).any():
            clusters = f"The k={self.k} medoids with the largest capacities"
        requirement = f"the total demand is {_format_number(self.totals.demand)}"
        if self.is_row_count:
            requirement = f"the input has {self.totals.row_count:,} rows"
        return InfeasibleError(
            f"{clusters} hold {_format_number(upper.sum())}, but {requirement}. {_RELAX_REMEDY}"
        )

    @property
    def _equal_rows_remedy(self) -> str:
        if self.has_ids:
            return "Give them different ids, or relax the constraint."
        return "Set idCol (--id) to a column that distinguishes them, or relax the constraint."


def _create_bound(param: str, value: float, load: float) -> Bound:
    """Return a bound of `load` on each cluster, described as `param=value` for error messages."""
    description = f"{param}={_format_number(value)}"
    if load != value:
        description += f" (a size of {_format_number(load)})"
    return Bound(load, description)


def _format_number(value: float) -> str:
    return f"{value:,.12g}"
