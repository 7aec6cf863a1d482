"""Aggregation buffers as keyed records of bounded size, which Spark can shuffle and merge."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, fields, is_dataclass
from typing import Any, TypeAlias, cast

from sparkkm.core.engine.accumulators import (
    Accumulator,
    AggregationBuffer,
    SplittableAccumulator,
    get_children,
    iterate_nodes,
)
from sparkkm.core.engine.aggregator import Aggregator, Buffer

Path: TypeAlias = tuple[Hashable, ...]
# The path of a node from the root of its buffer, and the index of a chunk of that node.
RecordKey: TypeAlias = tuple[Path, int]
Record: TypeAlias = tuple[RecordKey, Accumulator]


@dataclass(frozen=True)
class _InnerNode:
    """Stands for a dict or a `CompositeBuffer`, whose children are records of their own."""

    node_type: Any

    def merge(self, other: "_InnerNode") -> "_InnerNode":
        """Return `self`: this marker of a dict or composite buffer is equal in every partition."""
        return self

    def create_empty(self) -> Any:
        """Return an instance of `node_type` that has no keys, or whose fields are all None."""
        node = self.node_type.__new__(self.node_type)
        if is_dataclass(node):
            vars(node).update((field.name, None) for field in fields(node))
        return node


def split_accumulator(accumulator: Accumulator) -> Iterable[Accumulator]:
    """Return the chunks of a `SplittableAccumulator`, or any other accumulator as one chunk."""
    if hasattr(accumulator, "split"):
        return cast(SplittableAccumulator, accumulator).split()
    return [accumulator]


def convert_to_records(buffer: AggregationBuffer) -> Iterator[Record]:
    """Yield a record for each inner node of `buffer`, and for each chunk of each accumulator."""
    for path, node in iterate_nodes(buffer):
        if get_children(node) is not None:
            yield (path, 0), _InnerNode(type(node))
            continue
        for chunk_index, chunk in enumerate(split_accumulator(cast(Accumulator, node))):
            yield (path, chunk_index), chunk


def assemble_buffer(aggregator: Aggregator[Buffer, Any], records: Iterable[Record]) -> Buffer:
    """Invert `convert_to_records`, given the merged `records` of a pass in any order.

    An input without partitions has no records, and gets an empty buffer of `aggregator`.
    """
    chunks_by_path: dict[Path, list[Any]] = defaultdict(list)
    for (path, _), chunk in sorted(records, key=lambda record: record[0][1]):
        chunks_by_path[path].append(chunk)
    nodes = {path: _assemble_node(chunks) for path, chunks in chunks_by_path.items()}
    for path, node in nodes.items():
        if path:
            siblings = get_children(nodes[path[:-1]])
            assert siblings is not None
            siblings[path[-1]] = node
    return cast(Buffer, nodes[()]) if nodes else aggregator.create_buffer()


def _assemble_node(chunks: list[Any]) -> Any:
    """Return the accumulator that was split into `chunks`, or an inner node without children."""
    first = chunks[0]
    if isinstance(first, _InnerNode):
        return first.create_empty()
    return first if len(chunks) == 1 else type(first).concatenate(chunks)
