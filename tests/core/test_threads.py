"""How `run_in_threads` and `parallel_for` share the threads of one pool."""

import os
import threading

from sparkkm.core.kernels import threads
from sparkkm.core.kernels.threads import limit_threads, parallel_for, run_in_threads
from tests.processes import wait_until


def list_ranges():
    """Return the ranges into which `parallel_for` divides a large job of 10 rows."""
    ranges = []
    parallel_for(lambda *bounds: ranges.append(bounds), 10, 1e12)
    return sorted(ranges)


def list_ranges_as_last_task():
    wait_until(lambda: len(list_ranges()) > 1, "an idle thread", poll_seconds=0.01)
    return list_ranges()


def test_parallel_for_in_concurrent_tasks_uses_one_thread():
    barrier = threading.Barrier(2, timeout=60)

    def run_task():
        ranges = list_ranges()
        barrier.wait()
        return ranges

    with limit_threads(2):
        assert run_in_threads([run_task, run_task]) == [[(0, 10)]] * 2


def test_parallel_for_in_last_task_uses_idle_threads():
    with limit_threads(2):
        assert run_in_threads([list_ranges_as_last_task, list])[0] == [(0, 5), (5, 10)]


def test_parallel_for_with_other_threads_blocked_processes_all_ranges():
    """The pool's other thread is taken, as by a concurrent fit."""
    executor = threads._get_pool(2, os.getpid()).executor
    is_finished = threading.Event()
    blocker = executor.submit(is_finished.wait, 60)
    with limit_threads(2):
        _, ranges = run_in_threads([list, list_ranges_as_last_task])
    is_finished.set()
    assert blocker.result(), "parallel_for waited for the blocked thread"
    assert ranges == [(0, 5), (5, 10)]
