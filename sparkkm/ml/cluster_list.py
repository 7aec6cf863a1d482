"""Per-cluster lists that are indexed by cluster id, even if the ids are not consecutive."""

import operator
import reprlib
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

Value = TypeVar("Value")


class _IndexedByClusterId(list[Any]):
    """A list whose non-negative indices are cluster ids. Slices and negative ones are positions."""

    # By cluster id, in ascending order.
    positions: dict[int, int]

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice) or operator.index(index) < 0:
            return super().__getitem__(index)
        position = self.positions.get(operator.index(index))
        if position is None:
            raise IndexError(
                f"No cluster has the id {index}. This list is indexed by the model's clusterIds, "
                f"{reprlib.repr(list(self.positions))}."
            )
        return super().__getitem__(position)

    def copy(self) -> list[Any]:
        """Return a shallow copy that is also indexed by cluster id."""
        return create_cluster_list(list(self.positions), self)

    def index(self, *arguments: Any) -> int:
        """Return the id of the first cluster that has the value."""
        return list(self.positions)[super().index(*arguments)]


def create_cluster_list(cluster_ids: Sequence[int], values: Iterable[Value]) -> list[Value]:
    """Return `values`, one for each of the ascending `cluster_ids`, as a list indexed by id."""
    if cluster_ids[-1] == len(cluster_ids) - 1:
        return list(values)
    cluster_list = _IndexedByClusterId(values)
    cluster_list.positions = {cluster_id: index for index, cluster_id in enumerate(cluster_ids)}
    return cluster_list
