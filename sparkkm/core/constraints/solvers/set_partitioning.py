"""Set partitioning: the cheapest choice of columns that covers every constraint exactly once.

This is a depth-first search that branches on the constraint with the fewest columns (Knuth's
Algorithm X, 2000). It is bounded by the reduced costs of the linear relaxation, since a solution
costs the relaxed optimum plus the reduced costs of its columns.
"""

from bisect import bisect_left
from dataclasses import dataclass

import numpy as np
import scipy

from sparkkm.core.kernels.arrays import Bools, Floats, Ints


@dataclass(frozen=True)
class SetPartitioningTuning:
    """The limit of the search."""

    # Search nodes x constraints: about a second of CPU time.
    max_node_constraints: int = 6_000_000


def solve_set_partitioning(
    incidence: Bools, costs: Floats, tuning: SetPartitioningTuning
) -> Ints | None:
    """Return the cheapest columns that cover each constraint once, or None if none were found.

    `incidence` has shape (constraints, columns), and `costs` has shape (columns,). The search
    starts on the columns of lowest reduced cost. It doubles their number until no other column can
    be in a better solution, or it reaches its node limit.
    """
    from scipy.optimize import linprog  # slow to import, and seldom needed

    constraint_count = len(incidence)
    matrix = scipy.sparse.csc_array(incidence).astype(np.float64)
    relaxation = linprog(costs, A_eq=matrix, b_eq=np.ones(constraint_count))
    if not relaxation.success:
        return None
    order = np.argsort(relaxation.lower.marginals, kind="stable")
    reduced_costs = np.maximum(relaxation.lower.marginals[order], 0)
    max_nodes = tuning.max_node_constraints // constraint_count
    search = _CoverSearch(incidence[:, order], reduced_costs, max_nodes)
    column_count = 2 * constraint_count
    while search.remaining_nodes > 0:
        available = (1 << min(column_count, len(order))) - 1
        search.extend_cover([], available, list(range(constraint_count)), 0)
        if column_count >= bisect_left(search.costs, search.best_cost):
            break
        column_count *= 2
    return None if search.best_columns is None else order[search.best_columns]


class _CoverSearch:
    """Branch and bound over columns in increasing order of cost. A column set is a bit mask."""

    def __init__(self, incidence: Bools, costs: Floats, max_nodes: int) -> None:
        self.costs: list[float] = costs.tolist()
        self.best_cost = np.inf
        self.best_columns: list[int] | None = None
        self.remaining_nodes = max_nodes
        self._columns_by_constraint = [
            int.from_bytes(np.packbits(row, bitorder="little").tobytes(), "little")
            for row in incidence
        ]
        self._constraints_by_column = [
            set(np.flatnonzero(column).tolist()) for column in incidence.T
        ]

    def extend_cover(
        self, chosen: list[int], available: int, uncovered: list[int], cost: float
    ) -> None:
        """Cover the `uncovered` constraints by adding `available` columns to those `chosen`.

        `cost` is that of `chosen`. A complete cover that is cheaper than the best replaces it.
        """
        if not uncovered:
            self.best_cost = cost
            self.best_columns = chosen
            return
        self.remaining_nodes -= 1
        available &= (1 << bisect_left(self.costs, self.best_cost - cost)) - 1
        branches = min(
            (self._columns_by_constraint[index] & available for index in uncovered),
            key=int.bit_count,
        )
        while branches and self.remaining_nodes > 0:
            column = (branches & -branches).bit_length() - 1
            branches ^= 1 << column
            if cost + self.costs[column] >= self.best_cost:
                return
            covered = self._constraints_by_column[column]
            conflicts = 0
            for index in covered:
                conflicts |= self._columns_by_constraint[index]
            self.extend_cover(
                [*chosen, column],
                available & ~conflicts,
                [index for index in uncovered if index not in covered],
                cost + self.costs[column],
            )
