"""Iterated local search (Lourenço, Martin and Stützle, 2003), for any kind of solution."""

from collections.abc import Callable
from typing import Protocol, TypeVar


class HasCost(Protocol):
    """A solution of a minimization problem."""

    @property
    def cost(self) -> float:
        """The value of the objective, which is not negative."""


Solution = TypeVar("Solution", bound=HasCost)


def run_iterated_local_search(
    initial: Solution,
    run_trial: Callable[[Solution, int], Solution],
    has_budget: Callable[[], bool],
    *,
    max_no_improvement: int,
    tolerance: float,
    batch_size: int = 0,
) -> Solution:
    """Repeatedly perturb and reoptimize the best solution, and return the cheapest one seen.

    Args:
        initial: A local minimum to start from.
        run_trial: Perturbs the best solution and descends to a local minimum. Its second argument
            is the current batch size: the number of greedy moves to make, or 0 for random moves.
        has_budget: Returns whether there is time left for another trial.
        max_no_improvement: The search ends after this many consecutive failed trials. Trials with
            a batch size above 1 are not counted.
        tolerance: A trial fails unless it lowers the cost by more than this fraction.
        batch_size: The initial batch size. Each failed trial halves it, as in breathing k-means
            (Fritzke, 2020).
    """
    best = initial
    failure_count = 0
    while best.cost > 0 and failure_count < max_no_improvement and has_budget():
        trial = run_trial(best, batch_size)
        if trial.cost < best.cost * (1 - tolerance):
            failure_count = 0
        else:
            failure_count += batch_size <= 1
            batch_size //= 2
        if trial.cost < best.cost:
            best = trial
    return best
