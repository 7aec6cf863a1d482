"""Makes an assigner reproduce a given assignment: by its prices if possible, or by overrides."""

import numpy as np

from sparkkm.core.constraints.assigner import ConstrainedAssigner
from sparkkm.core.constraints.dual_solution import AssignmentCost
from sparkkm.core.constraints.solvers.problem import TransportationProblem
from sparkkm.core.constraints.solvers.transportation import find_separating_prices
from sparkkm.core.kernels.arrays import Floats, Hashes, Ints

# A score may differ by this fraction of its terms on another processor.
_PORTABILITY_TOLERANCE = 2.0**-40
# A row with a margin of this many tie-break scales does not depend on its tie-breaks.
_SEPARATING_MARGIN = 4


def separate_ties(
    problem: TransportationProblem, arc_indices: Ints, prices: Floats, cost: AssignmentCost
) -> Floats:
    """Return nearby prices at which no row needs an override or a tie-break, or else `prices`."""
    margin = _SEPARATING_MARGIN * cost.tie_break_scale
    separating_prices = find_separating_prices(problem, arc_indices, prices, margin)
    return prices if separating_prices is None else separating_prices


def enforce_labels(
    assigner: ConstrainedAssigner, keys: Hashes, clusters: Ints, unit_costs: Floats, labels: Ints
) -> ConstrainedAssigner:
    """Return `assigner` with an override for each row that does not clearly prefer its label.

    Args:
        assigner: Provides the prices.
        keys: The key of each row.
        clusters: The cluster of each of the rows' arcs, shape (rows, arcs).
        unit_costs: The cost of each arc, shape (rows, arcs).
        labels: The cluster that each row must get.
    """
    prices = assigner.prices[clusters]
    scores = unit_costs + prices
    is_label = clusters == labels[:, None]
    label_scores = np.where(is_label, scores, np.inf).min(axis=1)
    other_scores = np.where(is_label, np.inf, scores).min(axis=1)
    magnitudes = np.where(is_label, np.abs(unit_costs) + np.abs(prices), np.inf).min(axis=1)
    needs_override = ~(label_scores + _PORTABILITY_TOLERANCE * magnitudes < other_scores)
    return assigner.add_overrides(keys[needs_override], labels[needs_override])
