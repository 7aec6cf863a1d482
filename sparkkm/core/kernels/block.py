"""A block of weighted rows in memory: the unit of data that every algorithm works on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from sparkkm.core.kernels.arrays import (
    Bools,
    Floats,
    Hashes,
    Ints,
    Matrix,
    is_sparse,
    stack_rows,
    sum_by_label,
)
from sparkkm.core.kernels.hashing import (
    combine_hashes,
    combine_with_weights,
    find_unique_hashes,
    hash_rows,
)

# Rows that are tested before a whole matrix is converted, since most matrices fail at once.
_FLOAT32_PROBE_ROWS = 8


class ConstraintAttributes(NamedTuple):
    """What constraints need to know about each row, besides its values and its weight.

    Attributes:
        group_keys: Rows with equal keys form a must-link group, and get the same cluster.
        row_demands: The load that each row adds to its cluster.
        capacities: The capacity that the row would have as a medoid, or NaN if it has none.
        is_candidate: Whether the row may become a medoid.
    """

    group_keys: Hashes
    row_demands: Floats
    capacities: Floats
    is_candidate: Bools


@dataclass(frozen=True)
class Block:
    """Valid rows with transformed features.

    Attributes:
        values: The feature matrix, of shape (rows, features).
        row_weights: The weight of one input row, from `weightCol`.
        sampling_weights: The number of input rows that each row represents: its duplicates, times
            the inverse of its sampling probability.
        raw_batch: The Arrow batch behind a freshly read block, for passes that need ids or raw
            values. Derived blocks have none.
        attributes: Present only in rows that are read for a constrained model or `candidateCol`.
    """

    values: Matrix
    row_weights: Floats
    sampling_weights: Floats
    raw_batch: Any = None
    attributes: ConstraintAttributes | None = None

    @staticmethod
    def from_values(
        values: Matrix, weights: Floats | None = None, raw_batch: Any = None
    ) -> "Block":
        """Create a block in which each row represents only itself. `weights` defaults to 1."""
        ones = np.ones(values.shape[0])
        return Block(values, ones if weights is None else weights, ones, raw_batch)

    @staticmethod
    def concatenate(blocks: Sequence["Block"]) -> "Block":
        """Return the rows of all `blocks`, with attributes only if every block has them."""
        if len(blocks) == 1:
            return blocks[0].take(slice(None))
        attributes = [block.attributes for block in blocks if block.attributes]
        columns = map(np.concatenate, zip(*attributes, strict=True))
        has_attributes = len(attributes) == len(blocks)
        result = Block(
            stack_rows([block.values for block in blocks]),
            np.concatenate([block.row_weights for block in blocks]),
            np.concatenate([block.sampling_weights for block in blocks]),
            attributes=ConstraintAttributes._make(columns) if has_attributes else None,
        )
        if all("value_hashes" in vars(block) for block in blocks):
            vars(result)["value_hashes"] = np.concatenate([block.value_hashes for block in blocks])
        return result

    def __len__(self) -> int:
        return len(self.sampling_weights)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle without `raw_batch`, and with `values` as float32 if that loses nothing."""
        return _unpickle_block, (
            _downcast_if_lossless(self.values),
            self.values.dtype,
            self.row_weights,
            self.sampling_weights,
            self.attributes,
        )

    @cached_property
    def weights(self) -> Floats:
        """The total weight of the input rows that each row represents."""
        return self.row_weights * self.sampling_weights

    @cached_property
    def value_hashes(self) -> Hashes:
        """A hash of each row's feature values."""
        return hash_rows(self.values)

    @cached_property
    def row_hashes(self) -> Hashes:
        """A hash of each row's feature values, weight and constraint attributes."""
        hashes = combine_with_weights(self.value_hashes, self.row_weights)
        if self.attributes is None:
            return hashes
        attribute_hashes = hash_rows(np.column_stack(self.attributes[1:]))
        return combine_hashes(hashes, self.group_keys, attribute_hashes)

    @property
    def group_keys(self) -> Hashes:
        """A hash for each row. Rows with equal keys (a must-link group) get the same cluster."""
        assert self.attributes is not None
        return self.attributes.group_keys

    @cached_property
    def demands(self) -> Floats:
        """The total demand, which counts against capacities, of the input rows behind each row."""
        assert self.attributes is not None
        return self.attributes.row_demands * self.sampling_weights

    @cached_property
    def sorted_indices(self) -> Ints:
        """The row indices in ascending order of each feature, of shape (features, rows)."""
        return np.argsort(np.ascontiguousarray(self.values.T), axis=1)

    def take(self, selection: Ints | Bools | slice) -> "Block":
        """Return the rows that `selection` indexes."""
        if isinstance(selection, np.ndarray) and selection.dtype == bool:
            selection = np.flatnonzero(selection)  # the mask is scanned once, not for each array
        attributes = self.attributes
        if attributes is not None:
            attributes = ConstraintAttributes._make(column[selection] for column in attributes)
        result = Block(
            _take_rows(self.values, selection),
            self.row_weights[selection],
            self.sampling_weights[selection],
            attributes=attributes,
        )
        if "value_hashes" in vars(self):
            vars(result)["value_hashes"] = self.value_hashes[selection]
        return result

    def select_feature(self, feature: int, weights: Floats) -> "Block":
        """Return the single column `feature` with new `weights`, reusing its sort order."""
        block = Block.from_values(self.values[:, [feature]], weights)
        vars(block)["sorted_indices"] = self.sorted_indices[[feature]]
        return block

    def deduplicate_rows(self) -> "Block":
        """Merge rows with equal `row_hashes` into one, adding up their sampling weights."""
        indices, sampling_weights = self._find_unique_rows()
        if len(indices) == len(self):
            return self
        return replace(self.take(indices), sampling_weights=sampling_weights)

    def merge_equal_values(self) -> "Block":
        """Merge rows with equal feature values, whatever their weights, and drop weightless rows.

        The result has no attributes, and its order depends only on the rows' content.
        """
        # In order of row hash, the weights add up to the same bits on any partitioning.
        indices, sampling_weights = self._find_unique_rows()
        weights = self.row_weights[indices] * sampling_weights
        if not weights.all():
            has_weight = weights > 0
            indices = indices[has_weight]
            sampling_weights = sampling_weights[has_weight]
            weights = weights[has_weight]
        first, inverse = find_unique_hashes(self.value_hashes[indices])
        weights = sum_by_label(inverse, weights, len(first))
        sampling_weights = sum_by_label(inverse, sampling_weights, len(first))
        values = _take_rows(self.values, indices[first])
        return Block(values, weights / sampling_weights, sampling_weights)

    def merge_must_link_groups(self) -> "Block":
        """Return one row for each group key, in key order, with the group's weight and demand.

        A group is a medoid candidate if any of its rows is, with the largest capacity among those.
        """
        indices, sampling_weights = self._find_unique_rows()
        rows = replace(self.take(indices), sampling_weights=sampling_weights)
        assert rows.attributes is not None
        keys, first, group_indices = np.unique(
            rows.group_keys, return_index=True, return_inverse=True
        )
        sizes = sum_by_label(group_indices, sampling_weights, len(keys))
        weights = sum_by_label(group_indices, rows.weights, len(keys))
        demands = sum_by_label(group_indices, rows.demands, len(keys))

        is_candidate = np.zeros(len(keys), bool)
        np.logical_or.at(is_candidate, group_indices, rows.attributes.is_candidate)
        capacities = np.full(len(keys), np.nan)
        row_capacities = np.where(rows.attributes.is_candidate, rows.attributes.capacities, np.nan)
        np.fmax.at(capacities, group_indices, row_capacities)
        attributes = ConstraintAttributes(keys, demands / sizes, capacities, is_candidate)
        return Block(rows.values[first], weights / sizes, sizes, attributes=attributes)

    def _find_unique_rows(self) -> tuple[Ints, Floats]:
        """Return the first index and the total sampling weight of each distinct row hash."""
        first, inverse = find_unique_hashes(self.row_hashes)
        return first, sum_by_label(inverse, self.sampling_weights, len(first))


def _take_rows(values: Matrix, selection: Any) -> Matrix:
    """Return `values[selection]`. For short dense rows, `take` is about three times as fast."""
    if is_sparse(values) or isinstance(selection, slice):
        return values[selection]
    return values.take(selection, axis=0)


def _downcast_if_lossless(values: Matrix) -> Matrix:
    """Return dense float64 `values` as float32 if that is exact, as it is for counts."""
    if is_sparse(values) or values.itemsize != 8:
        return values
    probe = values[:_FLOAT32_PROBE_ROWS]
    with np.errstate(over="ignore"):
        if not np.array_equal(probe.astype(np.float32), probe):
            return values
        downcast = values.astype(np.float32)
    return downcast if np.array_equal(downcast, values) else values


def _unpickle_block(
    values: Matrix,
    dtype: Any,
    row_weights: Floats,
    sampling_weights: Floats,
    attributes: ConstraintAttributes | None,
) -> Block:
    """Rebuild a pickled block, with `values` cast back to their original `dtype`."""
    values = values.astype(dtype, copy=False)
    return Block(values, row_weights, sampling_weights, attributes=attributes)
