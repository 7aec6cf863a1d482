"""The parameters of a constrained assignment: cost model, cluster prices and row overrides."""

from dataclasses import dataclass, field

import numpy as np

from sparkkm.core.distances.measures import DistanceMeasure
from sparkkm.core.distances.scales import add_outlier_penalty
from sparkkm.core.kernels.arrays import Floats, Hashes, Ints
from sparkkm.core.kernels.block import Block

# A row's weight per unit of demand is clipped to within this factor of the mean, so that it is
# positive and finite even if its weight or its demand is 0.
WEIGHT_PER_DEMAND_RANGE = 1e6
# Tie-breaks are this fraction of a typical unit cost, which is below the accuracy of any fit.
RELATIVE_TIE_BREAK_SCALE = 2.0**-23
# No relevant unit cost is far above this multiple of the typical one.
_MAX_RELATIVE_UNIT_COST = 2.0**13


@dataclass(frozen=True)
class AssignmentCost:
    """Defines the *unit cost* of a row in a cluster: its cost per unit of demand, without price.

    The unit cost is the row's weight per demand, times its unweighted cost, plus a tie-break.

    Attributes:
        cost_is_distance: True for k-medoids. For k-means, the cost is the reduced distance.
        outlier_threshold: The distance beyond which a row pays the outlier penalty.
        mean_weight_per_demand: The total weight divided by the total demand.
        uses_row_weight_per_demand: Whether each row uses its own ratio instead of the mean.
        tie_break_scale: The magnitude of the pseudorandom term of each row and cluster, which lets
            prices separate tied rows.
    """

    cost_is_distance: bool
    outlier_threshold: float | None
    mean_weight_per_demand: float
    uses_row_weight_per_demand: bool
    tie_break_scale: float

    @property
    def cost_scale(self) -> float:
        """A value that no relevant unit cost exceeds by much."""
        return _MAX_RELATIVE_UNIT_COST / RELATIVE_TIE_BREAK_SCALE * self.tie_break_scale

    def compute_costs(self, measure: DistanceMeasure, reduced_distances: Floats) -> Floats:
        """Return the unweighted costs of rows at `reduced_distances` from their centers."""
        if not self.cost_is_distance:
            return reduced_distances
        return add_outlier_penalty(measure.to_distances(reduced_distances), self.outlier_threshold)

    def compute_weights_per_demand(self, block: Block) -> Floats:
        """Return each row's weight / demand, which converts its cost to one per unit of demand.

        The weight scales a row's cost, and the demand counts against a capacity. The ratio is
        clipped around the input's mean ratio, which is used if the row's own does not apply.
        """
        means = np.full(len(block), self.mean_weight_per_demand)
        if not self.uses_row_weight_per_demand or block.attributes is None:
            return means
        with np.errstate(all="ignore"):
            ratios = block.row_weights / block.attributes.row_demands
        ratios = np.clip(ratios, means / WEIGHT_PER_DEMAND_RANGE, means * WEIGHT_PER_DEMAND_RANGE)
        return np.where(np.isnan(ratios), means, ratios)


@dataclass(frozen=True)
class AssignmentOverrides:
    """The `labels` of the rows that prices alone would misassign, by their sorted `keys`."""

    keys: Hashes = field(default_factory=lambda: np.zeros(0, np.uint64))
    labels: Ints = field(default_factory=lambda: np.zeros(0, np.int64))

    def add_entries(self, keys: Hashes, labels: Ints) -> "AssignmentOverrides":
        """Return a copy in which `keys` map to `labels`, replacing any earlier entries."""
        merged_keys, first_indices = np.unique(np.concatenate([keys, self.keys]), return_index=True)
        merged_labels = np.concatenate([labels, self.labels])[first_indices]
        return AssignmentOverrides(merged_keys, merged_labels)

    def look_up_keys(self, keys: Hashes) -> tuple[Ints, Ints]:
        """Return the indices of those `keys` that have an override, and their labels."""
        if not len(self.keys):
            return self.labels, self.labels
        entries = np.minimum(self.keys.searchsorted(keys), len(self.keys) - 1)
        indices = (self.keys[entries] == keys).nonzero()[0]
        return indices, self.labels[entries[indices]]


@dataclass(frozen=True)
class DualSolution:
    """Everything besides the centers that determines a row's cluster under constraints.

    Attributes:
        assignment_cost: The definition of the unit costs.
        prices: The dual variable of each cluster's load bounds, shape (k,).
        tie_break_seeds: The seed of each cluster's tie-breaks, shape (k,). It stays with its
            cluster, so that renumbering the clusters moves no row.
        overrides: The rows that are assigned by key.
    """

    assignment_cost: AssignmentCost
    prices: Floats
    tie_break_seeds: Ints
    overrides: AssignmentOverrides = field(default_factory=AssignmentOverrides)

    def select_clusters(self, clusters: Ints) -> "DualSolution":
        """Return the prices and overrides of `clusters`, renumbered in that order.

        `clusters` must include every cluster that an override forces a row into.
        """
        new_labels = np.zeros(len(self.prices), np.int64)
        new_labels[clusters] = np.arange(len(clusters))
        overrides = AssignmentOverrides(self.overrides.keys, new_labels[self.overrides.labels])
        return DualSolution(
            self.assignment_cost, self.prices[clusters], self.tie_break_seeds[clusters], overrides
        )
