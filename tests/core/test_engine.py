"""Accumulators, shuffles, and the composition of coroutines."""

import threading
from dataclasses import dataclass

import numpy as np
import pytest

from sparkkm.core.engine.accumulators import (
    CompositeBuffer,
    Maximum,
    Minimum,
    Sum,
    merge_buffers,
    merge_into,
)
from sparkkm.core.engine.aggregator import Aggregator, FusedAggregator, ShuffleSize
from sparkkm.core.engine.coroutines import (
    TaskBatch,
    map_blocks,
    run_aggregator,
    run_concurrently,
    run_coroutine,
    run_locally,
    submit_tasks,
)
from sparkkm.core.engine.shuffle import ShuffleAggregator
from sparkkm.core.engine.source import InMemorySource, SchedulingTuning
from sparkkm.core.kernels.block import Block
from sparkkm.core.kernels.threads import limit_threads


class RowCountAggregator(Aggregator):
    def create_buffer(self):
        return Sum(0)

    def add_block(self, buffer, block):
        buffer.add(len(block))

    def finish_result(self, buffer):
        return buffer.value


class SumByParityAggregator(ShuffleAggregator):
    shuffle = ShuffleSize(key_count=2, element_count=6)

    def group_rows(self, block):
        return [(parity, block.take(block.values[:, 0] % 2 == parity)) for parity in (1, 0)]

    def reduce_rows(self, key, rows):
        return float(rows.weights @ rows.values[:, 0])

    def combine_results(self, key_results):
        return key_results


def run_on_blocks(coroutine):
    """Run `coroutine` on two blocks of three rows. Return its result and the number of passes."""
    blocks = [Block.from_values(np.array([values]).T) for values in ([1.0, 2, 3], [3.0, 4, 6])]
    source = InMemorySource(blocks)

    def execute_request(request):
        if isinstance(request, TaskBatch):
            return source.run_tasks(request, SchedulingTuning())
        return request.finish_result(source.run_pass(request))

    return run_coroutine(coroutine, execute_request), source.pass_count


def count_rows_repeatedly(pass_count):
    counts = []
    for _ in range(pass_count):
        counts.append((yield from run_aggregator(RowCountAggregator())))
    return counts


def count_rows_after_task():
    [offset] = yield from submit_tasks([lambda: 100], 0)
    return offset + (yield from run_aggregator(RowCountAggregator()))


@pytest.mark.parametrize(
    ("accumulator_type", "expected"),
    [(Sum, [np.nan, 7]), (Maximum, [3, 4]), (Minimum, [1, 1])],
)
def test_accumulator_after_add_and_merge_is_elementwise(accumulator_type, expected):
    accumulator = accumulator_type(np.array([np.nan, 1]))
    accumulator.add(np.array([3.0, 2]))
    merged = accumulator.merge(accumulator_type(np.array([1.0, 4])))
    np.testing.assert_array_equal(merged.value, expected)


def test_composite_buffer_with_plain_number_raises():
    @dataclass
    class CountBuffer(CompositeBuffer):
        row_count: int

    with pytest.raises(TypeError, match=r"CountBuffer\.row_count has the type int"):
        CountBuffer(0)


def test_run_concurrently_with_different_pass_counts_shares_passes():
    coroutines = [count_rows_repeatedly(pass_count) for pass_count in (2, 0, 3)]
    assert run_on_blocks(run_concurrently(coroutines)) == ([[6, 6], [], [6, 6, 6]], 3)


def test_run_concurrently_with_pending_task_delays_pass():
    coroutines = [count_rows_repeatedly(1), count_rows_after_task()]
    assert run_on_blocks(run_concurrently(coroutines)) == ([[6], 106], 1)


def test_run_concurrently_with_shuffle_gives_it_its_own_pass():
    coroutines = [count_rows_repeatedly(1), run_aggregator(SumByParityAggregator())]
    assert run_on_blocks(run_concurrently(coroutines)) == ([[6], [12, 7]], 2)


def test_map_blocks_with_row_filter_applies_to_passes_and_shuffles():
    def keep_large_rows(block):
        return block.take(block.values[:, 0] > 3)

    coroutines = [count_rows_after_task(), run_aggregator(SumByParityAggregator())]
    results, _ = run_on_blocks(map_blocks(keep_large_rows, run_concurrently(coroutines)))
    assert results == [102, [10, 0]]


def test_run_locally_with_concurrent_tasks_returns_results_in_order():
    coroutines = [submit_tasks([lambda: 1, lambda: 2], 0), submit_tasks([lambda: 3], 0)]
    assert run_locally(run_concurrently(coroutines)) == [[1, 2], [3]]


class RawRowCountAggregator(RowCountAggregator):
    needs_raw_batch = True


def test_filter_rows_of_fused_aggregator_skips_only_members_that_need_raw_batch():
    fused = FusedAggregator({0: RowCountAggregator(), 1: RawRowCountAggregator()})
    filtered = fused.filter_rows(lambda block: block.take(block.values[:, 0] > 3))
    assert filtered.needs_raw_batch
    assert run_on_blocks(run_aggregator(filtered)) == ({0: 2, 1: 6}, 1)


def test_map_blocks_with_aggregator_that_needs_raw_batch_raises():
    with pytest.raises(ValueError, match="RawRowCountAggregator has needs_raw_batch=True"):
        run_on_blocks(map_blocks(lambda block: block, run_aggregator(RawRowCountAggregator())))


class ThreadRecordingAggregator(Aggregator):
    """Counts the rows that each thread adds. Two threads must add their blocks simultaneously."""

    def __init__(self):
        self.barrier = threading.Barrier(2, timeout=60)

    def create_buffer(self):
        return {}

    def add_block(self, buffer, block):
        self.barrier.wait()
        merge_into(buffer, threading.get_ident(), Sum(len(block)))

    def finish_result(self, buffer):
        return sorted(row_count.value for row_count in buffer.values())


def run_pass_in_two_threads(aggregator):
    """Return the result of `aggregator` on eight blocks that hold the numbers from 0 to 23."""
    blocks = [Block.from_values(values) for values in np.arange(24.0).reshape(8, 3, 1)]
    with limit_threads(2):
        return aggregator.finish_result(InMemorySource(blocks).run_pass(aggregator))


def test_in_memory_source_with_many_batches_divides_them_among_threads():
    assert run_pass_in_two_threads(ThreadRecordingAggregator()) == [12, 12]


def test_in_memory_source_in_threads_reduces_shuffled_rows_of_all_partitions():
    assert run_pass_in_two_threads(SumByParityAggregator()) == [132, 144]


def test_merge_buffers_with_missing_children_keeps_those_of_both():
    first = {"both": {"sum": Sum(1)}, "first": Sum(2), "second": None}
    second = {"both": {"sum": Sum(4)}, "first": None, "second": Sum(8), "new": Maximum(3.0)}
    expected = {"both": {"sum": Sum(5)}, "first": Sum(2), "second": Sum(8), "new": Maximum(3.0)}
    assert merge_buffers(first, second) == expected
