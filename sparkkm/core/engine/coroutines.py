"""Algorithms as coroutines, and the functions that run and compose them.

An algorithm is a generator that yields requests and receives their results. A request is an
`Aggregator`, for a pass over all rows, or a `TaskBatch`. The algorithm therefore does not depend on
where the rows are or where a task runs, and several algorithms can share their passes.
"""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeAlias

from sparkkm.core.engine.aggregator import Aggregator, FusedAggregator, MappedAggregator, Result
from sparkkm.core.kernels.block import Block
from sparkkm.core.kernels.threads import run_in_threads


@dataclass(frozen=True)
class TaskBatch:
    """Pure functions that carry their own rows, and their estimated CPU time in total."""

    functions: Sequence[Callable[[], Any]]
    estimated_ns: float


Request: TypeAlias = Aggregator[Any, Any] | TaskBatch
Coroutine: TypeAlias = Generator[Request, Any, Result]


class _Runner(Generic[Result]):
    """Advances a coroutine from one request to the next, starting with its first.

    Attributes:
        request: The request that awaits a response, or None if the coroutine has returned.
        result: The return value, once `request` is None.
    """

    request: Request | None
    result: Result

    def __init__(self, coroutine: Coroutine[Result]) -> None:
        self._coroutine = coroutine

    def send_response(self, response: Any) -> None:
        """Resume the coroutine with the result of `request`, or start it with None."""
        try:
            self.request = self._coroutine.send(response)
        except StopIteration as stop:
            self.request = None
            self.result = stop.value


def _start_coroutine(coroutine: Coroutine[Result]) -> _Runner[Result]:
    """Run `coroutine` up to its first request."""
    runner = _Runner(coroutine)
    runner.send_response(None)
    return runner


def submit_tasks(
    functions: Sequence[Callable[[], Result]], estimated_ns_per_task: float
) -> Coroutine[list[Result]]:
    """Request a call of each of `functions`, possibly on executors, and return their results."""
    results: list[Result] = yield TaskBatch(functions, estimated_ns_per_task * len(functions))
    return results


def run_aggregator(aggregator: Aggregator[Any, Result]) -> Coroutine[Result]:
    """Request one pass of `aggregator` over all rows, and return its result."""
    result: Result = yield aggregator
    return result


def run_coroutine(
    coroutine: Coroutine[Result], execute_request: Callable[[Request], Any]
) -> Result:
    """Run `coroutine` to its end, answering each of its requests with `execute_request`."""
    runner = _start_coroutine(coroutine)
    while runner.request is not None:
        runner.send_response(execute_request(runner.request))
    return runner.result


def run_locally(coroutine: Coroutine[Result]) -> Result:
    """Run a coroutine that requests only tasks, and no passes, in this process's threads."""

    def run_tasks(request: Request) -> list[Any]:
        """Return the results of a `TaskBatch`, computed in threads."""
        assert isinstance(request, TaskBatch)
        return run_in_threads(request.functions)

    return run_coroutine(coroutine, run_tasks)


def map_blocks(
    map_block: Callable[[Block], Block], coroutine: Coroutine[Result]
) -> Coroutine[Result]:
    """Wrap `coroutine` so that each of its passes sees the blocks that `map_block` returns."""
    runner = _start_coroutine(coroutine)
    while (request := runner.request) is not None:
        if isinstance(request, Aggregator):
            request = MappedAggregator(request, map_block)
        runner.send_response((yield request))
    return runner.result


def run_concurrently(coroutines: Sequence[Coroutine[Any]]) -> Coroutine[list[Any]]:
    """Interleave `coroutines` so that they share passes and task batches; return their results."""
    runners = [_start_coroutine(coroutine) for coroutine in coroutines]
    while requests := {
        index: runner.request for index, runner in enumerate(runners) if runner.request is not None
    }:
        responses = yield from _request_together(requests)
        for index, response in responses.items():
            runners[index].send_response(response)
    return [runner.result for runner in runners]


def _request_together(requests: dict[int, Request]) -> Coroutine[dict[int, Any]]:
    """Fuse as many of `requests` as possible into one, and return their responses by key."""
    task_batches = {key: batch for key, batch in requests.items() if isinstance(batch, TaskBatch)}
    if task_batches:
        # Passes wait for tasks, after which more coroutines may be ready to share the pass.
        return (yield from _submit_task_batches(task_batches))
    aggregators = {key: inner for key, inner in requests.items() if isinstance(inner, Aggregator)}
    for key, aggregator in aggregators.items():
        if aggregator.shuffle:  # it can fill the reducers' memory on its own
            return {key: (yield aggregator)}
    return (yield from run_aggregator(FusedAggregator(aggregators)))


def _submit_task_batches(batches: dict[int, TaskBatch]) -> Coroutine[dict[int, list[Any]]]:
    """Request `batches` as one batch, and return the results of each by key."""
    functions = [function for batch in batches.values() for function in batch.functions]
    estimated_ns = sum(batch.estimated_ns for batch in batches.values())
    results = iter((yield TaskBatch(functions, estimated_ns)))
    return {key: [next(results) for _ in batch.functions] for key, batch in batches.items()}
