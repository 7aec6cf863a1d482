"""The loop of full-data iterations: assign all rows in a pass, update the centers, and repeat."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

from sparkkm.core.algorithm import log_iteration
from sparkkm.core.engine.coroutines import Coroutine


class IterationState(Protocol):
    """Centers, together with the result of assigning all rows to them."""

    @property
    def k(self) -> int:
        """The number of clusters."""

    @property
    def cost(self) -> float:
        """The cost over all rows."""


State = TypeVar("State", bound=IterationState)
Update = TypeVar("Update")


@dataclass
class IterationProgress:
    """The course of the iterations so far.

    Attributes:
        max_iter: The maximum number of center updates.
        iteration_count: The number of center updates that were applied.
        cost_history: The cost of each accepted state, including the first and the current one.
        converged: Whether the iterations ended for a reason other than `max_iter`.
    """

    max_iter: int
    iteration_count: int = 0
    cost_history: list[float] = field(default_factory=list)
    converged: bool = False

    @property
    def remaining_count(self) -> int:
        """The number of center updates that may still be applied."""
        return max(self.max_iter - self.iteration_count, 0)


class FullDataOptimizer(ABC, Generic[State, Update]):
    """Alternates center updates and passes. A subclass defines both, and when they converge."""

    @abstractmethod
    def propose_update(self, state: State, progress: IterationProgress) -> Coroutine[Update | None]:
        """Return the next centers, or None if `state` has converged.

        This is also called if `progress.remaining_count` is 0, only to test for convergence.
        """

    @abstractmethod
    def apply_update(
        self, state: State, update: Update, progress: IterationProgress
    ) -> Coroutine[State | None]:
        """Assign all rows to the centers of `update`, and return the new state.

        Returning None rejects the update, and ends the iterations as converged at `state`.
        """

    def count_iterations(self, update: Update) -> int:
        """Return the number of iterations that `update` counts for."""
        return 1

    def run_iterations(
        self, state: State, max_iter: int, iteration_count: int = 0
    ) -> Coroutine[tuple[State, IterationProgress]]:
        """Iterate from `state` until convergence or `max_iter` updates, and log each cost.

        `iteration_count` is the number of updates that led to `state`. Returns the last accepted
        state and the final progress.
        """
        progress = IterationProgress(max_iter, iteration_count)
        while True:
            progress.cost_history.append(state.cost)
            log_iteration(state.k, progress.cost_history)
            update = yield from self.propose_update(state, progress)
            if update is None:
                break
            if progress.remaining_count == 0:
                return state, progress
            next_state = yield from self.apply_update(state, update, progress)
            if next_state is None:
                break
            state = next_state
            progress.iteration_count += self.count_iterations(update)
        progress.converged = True
        return state, progress
