"""When a local search on rows in memory stops."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SearchTuning:
    """Parameters that the searches of several algorithms share."""

    # The fraction of the default budget for each search of `fit_each_k`, which only has to rank
    # the values of k. Plain k-medoids and constrained fits have their own fractions.
    sweep_budget_fraction: float = 0.5
    # The cost tolerance on a sample is this factor times k / rows, and at least the minimum.
    noise_tolerance_factor: float = 0.05
    min_tolerance: float = 2e-4

    def compute_tolerance(self, k: int, row_count: int) -> float:
        """Return the relative cost decrease that counts as progress on a sample of `row_count`.

        A decrease well below k / `row_count` would only fit the sampling noise.
        """
        return max(self.min_tolerance, self.noise_tolerance_factor * k / row_count)


def has_stalled(
    previous_cost: float, cost: float, tolerance: float, goal_cost: float, lookahead_steps: int
) -> bool:
    """Return whether a descent should stop after a step from `previous_cost` to `cost`.

    It should if the step gained at most the fraction `tolerance` of `cost`, or if `lookahead_steps`
    more such steps would not get below `goal_cost`, which is infinite if there is no goal.
    """
    min_gain = max(tolerance * cost, (cost - goal_cost) / lookahead_steps)
    # The negation also covers the NaN gain between two infeasible solutions of infinite cost.
    return not previous_cost - cost > min_gain
