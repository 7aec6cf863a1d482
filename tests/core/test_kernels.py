"""Tests of the order-independent accumulators, the row hashes and the kernel cache's digest."""

import ast
import importlib
import inspect
import math
import pkgutil

import numpy as np
import pytest
from numba.extending import is_jitted

import sparkkm.core
from sparkkm.core.kernels import cache_directories, pairwise
from sparkkm.core.kernels.arrays import rank_lexicographically
from sparkkm.core.kernels.block import Block, ConstraintAttributes
from sparkkm.core.kernels.hashing import compute_checksum, hash_rows, hash_strings, hash_to_uniforms
from sparkkm.core.kernels.sums import CompensatedSum
from sparkkm.core.kernels.top_rows import TopKRows

each_seed = pytest.mark.parametrize("seed", range(8))


@each_seed
def test_compensated_sum_in_any_order_is_correctly_rounded(seed):
    rng = np.random.default_rng(seed)
    values = rng.normal(size=(3000, 1)) * 10.0 ** rng.integers(-4, 9, (3000, 1))
    total = CompensatedSum.zeros(1, 1)
    for chunk in np.array_split(rng.permutation(values), rng.integers(1, 9)):
        chunk_sum = CompensatedSum.zeros(1, 1)
        chunk_sum.add_rows(np.zeros(len(chunk), np.int64), chunk, np.ones(len(chunk)))
        total = total.merge(chunk_sum)
    assert total.to_array()[0, 0] == math.fsum(values[:, 0])


@each_seed
def test_top_k_rows_after_merge_has_best_distinct_rows_with_counts(seed):
    rng = np.random.default_rng(seed)
    values = rng.integers(300, size=(2000, 1)) * 1.0
    accumulators = [TopKRows(20), TopKRows(20)]
    for chunk in np.array_split(values, 30):
        accumulators[rng.integers(2)].push_rows(Block.from_values(chunk), chunk[:, 0])
    rows, _ = accumulators[0].merge(accumulators[1]).get_sorted_rows()
    distinct_values, counts = np.unique(values, return_counts=True)
    np.testing.assert_array_equal(rows.values[:, 0], distinct_values[::-1][:20])
    np.testing.assert_array_equal(rows.sampling_weights, counts[::-1][:20])


def test_rank_lexicographically_with_negative_values_matches_sorted():
    points = np.random.default_rng(0).integers(-3, 3, (200, 3)) / 2
    ranked = points[np.argsort(rank_lexicographically(points))]
    assert ranked.tolist() == sorted(points.tolist())


def test_checksum_of_one_hot_rows_depends_on_features_and_not_row_order():
    rows = np.eye(3)[[0, 1, 1, 2]]
    assert compute_checksum(rows) == compute_checksum(rows[::-1].copy())
    assert compute_checksum(rows) != compute_checksum(np.eye(3)[[0, 1, 2, 2]])


def test_hashes_of_known_rows_equal_the_values_that_saved_models_rely_on():
    rows = np.array([[1.5, 0, -2], [0, 0, 0]])
    hashes = hash_rows(rows)
    assert hashes.tolist() == [10615711251003019968, 0]
    assert hash_to_uniforms(hashes, 7).tolist() == [0.6565268473395057, 0.4558970808054452]
    string_hashes = hash_strings(np.array(list(b"abc"), np.uint8), np.array([0, 1, 3]))
    assert string_hashes.tolist() == [15789665419729455745, 6844343622086560612]
    is_candidate = np.array([True, False])
    attributes = ConstraintAttributes(hashes, np.ones(2), np.array([5, np.nan]), is_candidate)
    block = Block(rows, np.array([2.0, 1]), np.ones(2), attributes=attributes)
    assert block.row_hashes.tolist() == [17568925259773864548, 1299012149001206817]


def find_kernel_dependencies(module):
    """Return `module` if it defines kernels, and the sparkkm modules whose names those use."""
    functions = [value.py_func for value in vars(module).values() if is_jitted(value)]
    functions = [function for function in functions if function.__module__ == module.__name__]
    if not functions:
        return set()
    used_names = {
        node.id
        for function in functions
        for statement in ast.parse(inspect.getsource(function)).body[0].body
        for node in ast.walk(statement)
        if isinstance(node, ast.Name)
    }
    dependencies = {module.__name__}
    for node in ast.parse(inspect.getsource(module)).body:
        if isinstance(node, ast.ImportFrom):
            for name in used_names & {alias.asname or alias.name for alias in node.names}:
                value = getattr(module, name)
                dependencies.add(value.__name__ if inspect.ismodule(value) else node.module)
    return {name for name in dependencies if name.startswith("sparkkm")}


def test_kernel_sources_include_every_module_that_a_kernel_depends_on():
    dependencies = set()
    for module_info in pkgutil.walk_packages(sparkkm.core.__path__, "sparkkm.core."):
        dependencies |= find_kernel_dependencies(importlib.import_module(module_info.name))
    assert pairwise.__name__ in dependencies
    assert dependencies - cache_directories.read_kernel_sources().keys() == set()


def test_source_digest_after_kernel_edit_changes(monkeypatch):
    digest = cache_directories.compute_source_digest()
    sources = cache_directories.read_kernel_sources()
    sources[pairwise.__name__] += b"\n"
    monkeypatch.setattr(cache_directories, "read_kernel_sources", lambda: sources)
    assert cache_directories.compute_source_digest() != digest
