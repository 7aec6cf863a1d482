"""Thread parallelism. Work is split by rows, so results never depend on the thread count."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence, Sized
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache
from itertools import pairwise
from typing import NamedTuple, TypeVar

from threadpoolctl import ThreadpoolController

Result = TypeVar("Result")
# Threads on the driver. Beyond this a search gains little, and a shared machine suffers.
MAX_DRIVER_THREADS = 8
# Below this many multiply-adds, waking another thread costs more than it saves.
_MIN_PARALLEL_OPERATIONS = 8_000_000


class _ThreadPool(NamedTuple):
    """An executor, and the number of threads that it has.

    Attributes:
        unfinished_tasks: Within a function of `run_in_threads`, the indices of the functions of
            that call which have not returned. They divide the threads among them.
    """

    executor: ThreadPoolExecutor
    thread_count: int
    unfinished_tasks: Sized = ()

    @property
    def available_thread_count(self) -> int:
        """The number of threads that the caller may use now, including its own."""
        return max(self.thread_count // max(len(self.unfinished_tasks), 1), 1)


class SharedContext:
    """A reentrant context for a process-wide setting, which concurrent fits share.

    The first to enter opens `create_context()`, and the last to exit closes it.
    """

    def __init__(self, create_context: Callable[[], AbstractContextManager[object]]) -> None:
        self._create_context = create_context
        self._lock = threading.Lock()
        self._reference_count = 0
        self._exit_stack = ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if self._reference_count == 0:
                self._exit_stack.enter_context(self._create_context())
            self._reference_count += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._reference_count -= 1
            if self._reference_count == 0:
                self._exit_stack.close()


_current_pool: ContextVar[_ThreadPool | None] = ContextVar("pool", default=None)
_get_controller = cache(ThreadpoolController)
_single_threaded_blas = SharedContext(lambda: _get_controller().limit(limits=1, user_api="blas"))


@cache
def _get_pool(thread_count: int, process_id: int) -> _ThreadPool:
    """Return a cached pool, since a new thread takes milliseconds to migrate to a free core.

    `process_id` is part of the cache key because a forked process inherits no threads.
    """
    executor = ThreadPoolExecutor(thread_count, initializer=_disable_nested_threads)
    return _ThreadPool(executor, thread_count)


def _disable_nested_threads() -> None:
    """Keep nested calls on the current thread, since waiting for its own pool could deadlock."""
    _current_pool.set(_get_pool(1, os.getpid()))


@contextmanager
def _use_pool(pool: _ThreadPool) -> Iterator[None]:
    """Make `pool` the current one until the context exits."""
    token = _current_pool.set(pool)
    try:
        yield
    finally:
        _current_pool.reset(token)


@contextmanager
def limit_threads(thread_count: int) -> Iterator[None]:
    """Let `parallel_for` and `run_in_threads` use `thread_count` threads, and BLAS only one.

    Outside this context they run on the calling thread.
    """
    with _single_threaded_blas, _use_pool(_get_pool(thread_count, os.getpid())):
        yield


@contextmanager
def use_driver_threads() -> Iterator[None]:
    """Apply `limit_threads` with all usable CPUs, up to `MAX_DRIVER_THREADS`.

    A limit that already applies is kept, as for a fit inside a task.
    """
    if _current_pool.get() is not None:
        yield
        return
    with limit_threads(count_usable_cpus(MAX_DRIVER_THREADS)):
        yield


def get_thread_count() -> int:
    """Return the number of threads that `run_in_threads` would use in the current context."""
    pool = _current_pool.get()
    return 1 if pool is None or pool.unfinished_tasks else pool.thread_count


def parallel_for(
    process_range: Callable[[int, int], None], row_count: int, operation_count: float
) -> None:
    """Call `process_range(start, stop)` on ranges that cover `row_count` rows, one per thread.

    `operation_count` estimates the total multiply-adds. A small job runs on the calling thread.
    """
    pool = _current_pool.get()
    thread_count = pool.available_thread_count if pool else 1
    is_small = thread_count > row_count or operation_count < _MIN_PARALLEL_OPERATIONS
    if pool is None or thread_count == 1 or is_small:
        process_range(0, row_count)
        return
    ranges = list(pairwise(row_count * index // thread_count for index in range(thread_count + 1)))
    futures = [pool.executor.submit(process_range, *bounds) for bounds in ranges[1:]]
    # The pool is busy, so nested calls stay on their own thread.
    with _use_pool(_get_pool(1, os.getpid())):
        process_range(*ranges[0])
        # A thread of the pool must not wait for a range that has not started, since the threads of
        # concurrent fits could all be waiting.
        for future, bounds in zip(futures, ranges[1:], strict=True):
            if future.cancel():
                process_range(*bounds)
            else:
                future.result()


def run_in_threads(functions: Sequence[Callable[[], Result]]) -> list[Result]:
    """Call `functions` concurrently, and return their results in order.

    Once fewer functions remain than there are threads, their `parallel_for` calls use the others.
    A single function runs on the calling thread.
    """
    pool = _current_pool.get()
    if pool is None or get_thread_count() == 1 or len(functions) < 2:
        return [function() for function in functions]
    unfinished_tasks = set(range(len(functions)))

    def run_task(index: int) -> Result:
        with _use_pool(pool._replace(unfinished_tasks=unfinished_tasks)):
            result = functions[index]()
        unfinished_tasks.remove(index)
        return result

    return list(pool.executor.map(run_task, range(len(functions))))


def count_usable_cpus(max_count: int) -> int:
    """Return the number of CPUs that this process may run on, at most `max_count`."""
    has_affinity = hasattr(os, "sched_getaffinity")
    cpu_count = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count()
    return min(cpu_count or 1, max_count)
