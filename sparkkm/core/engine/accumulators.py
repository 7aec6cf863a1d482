"""Accumulators, and the aggregation buffers that are composed of them.

A buffer is a tree. Its leaves are accumulators, and its inner nodes are `CompositeBuffer`
dataclasses and plain dicts. On Spark each leaf is a record of its own, keyed by its path, so no
reducer needs a whole buffer from every partition.
"""

import operator
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeAlias, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

_Self = TypeVar("_Self")
_Key = TypeVar("_Key", bound=Hashable)
_Value = TypeVar("_Value", bound=float | NDArray[Any])


class Accumulator(Protocol):
    """A partial result that can be merged with that of other rows, in any order."""

    def merge(self: _Self, other: _Self, /) -> _Self:
        """Return the result for the rows of both operands, whose storage it may reuse."""


class SplittableAccumulator(Accumulator, Protocol):
    """An accumulator that can be too large for one shuffle record."""

    def split(self: _Self) -> Iterator[_Self]:
        """Yield at least one chunk of bounded size. Chunks with equal indices are merged.

        A merged chunk is split once more for the driver. If that yields several chunks, they
        reach `concatenate` in any order.
        """

    @classmethod
    def concatenate(cls: type[_Self], chunks: Sequence[_Self], /) -> _Self:
        """Reassemble the merged `chunks` of `split`, which are in order of index."""


class CompositeBuffer:
    """Base class for a mutable dataclass whose fields are buffers, and are merged one by one.

    A field may be None, for a buffer that is optional or is created for the first block.
    """

    def __post_init__(self) -> None:
        """Reject a field that cannot be merged, which only a fit on Spark would reveal."""
        for name, child in vars(self).items():
            is_leaf = child is None or hasattr(child, "merge")
            if not is_leaf and not isinstance(child, CompositeBuffer | dict):
                raise TypeError(
                    f"{type(self).__name__}.{name} has the type {type(child).__name__}, which has "
                    "no merge method. Use an accumulator, such as Sum or Maximum."
                )


AggregationBuffer: TypeAlias = Accumulator | CompositeBuffer | Mapping[Any, "AggregationBuffer"]
_Leaf = TypeVar("_Leaf", bound=Accumulator)


@dataclass
class Sum(Generic[_Value]):
    """The sum of numbers, or the element-wise sum of arrays.

    Rounding makes a sum of fractions depend on the partitioning. Use `CompensatedSum` for those
    that influence a model.
    """

    value: _Value

    def add(self, increment: _Value) -> None:
        """Add `increment` to `value`."""
        self.value = operator.add(self.value, increment)

    def merge(self, other: "Sum[_Value]") -> "Sum[_Value]":
        """Return the sum of two partitions' totals, element-wise for arrays."""
        return Sum(operator.add(self.value, other.value))


@dataclass
class Maximum(Generic[_Value]):
    """The maximum of floats, or the element-wise maximum of arrays. NaN is ignored."""

    value: _Value

    def add(self, candidate: _Value) -> None:
        """Raise `value` to `candidate` where that is greater."""
        self.value = cast(_Value, np.fmax(self.value, candidate))

    def merge(self, other: "Maximum[_Value]") -> "Maximum[_Value]":
        """Return the greater of two partitions' maxima, element-wise and ignoring NaN."""
        return Maximum(cast(_Value, np.fmax(self.value, other.value)))


@dataclass
class Minimum(Generic[_Value]):
    """The minimum of floats, or the element-wise minimum of arrays. NaN is ignored."""

    value: _Value

    def add(self, candidate: _Value) -> None:
        """Lower `value` to `candidate` where that is smaller."""
        self.value = cast(_Value, np.fmin(self.value, candidate))

    def merge(self, other: "Minimum[_Value]") -> "Minimum[_Value]":
        """Return the lesser of two partitions' minima, element-wise and ignoring NaN."""
        return Minimum(cast(_Value, np.fmin(self.value, other.value)))


def merge_optional(current: _Leaf | None, other: _Leaf) -> _Leaf:
    """Return `current` merged with `other`, or `other` if `current` is None."""
    return other if current is None else current.merge(other)


def merge_into(accumulators: dict[_Key, _Leaf], key: _Key, other: _Leaf) -> None:
    """Merge `other` into `accumulators[key]`, or insert it if `key` is absent."""
    accumulators[key] = merge_optional(accumulators.get(key), other)


def get_children(buffer: AggregationBuffer) -> dict[Any, Any] | None:
    """Return the children of an inner node by key or field name, or None for an accumulator.

    The dict is the node's own storage, so assigning to it modifies `buffer`.
    """
    if hasattr(buffer, "merge"):
        return None
    if isinstance(buffer, CompositeBuffer):
        return vars(buffer)
    if isinstance(buffer, dict):
        return buffer
    raise TypeError(f"A buffer contains the type {type(buffer).__name__}, which has no merge.")


def merge_buffers(first: AggregationBuffer, second: AggregationBuffer) -> AggregationBuffer:
    """Merge the buffers of two partitions, accumulator by accumulator. It may modify `first`."""
    children = get_children(first)
    if children is None:
        return cast(Accumulator, first).merge(cast(Accumulator, second))
    for key, child in (get_children(second) or {}).items():
        if children.get(key) is None:
            children[key] = child
        elif child is not None:
            children[key] = merge_buffers(children[key], child)
    return first


def iterate_nodes(
    buffer: AggregationBuffer, path: tuple[Hashable, ...] = ()
) -> Iterator[tuple[tuple[Hashable, ...], AggregationBuffer]]:
    """Yield `buffer` and its descendants other than None, each after its path from the root."""
    yield path, buffer
    for key, child in (get_children(buffer) or {}).items():
        if child is not None:
            yield from iterate_nodes(child, (*path, key))
