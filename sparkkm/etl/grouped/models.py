"""A grouped model's facts about each group, found by the text of its key."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from sparkkm.core.grouped.model import GroupedModel
from sparkkm.core.model import FittedModel
from sparkkm.core.model_state import ModelState

# Error messages quote the value or the id of a row after these words.
_EXAMPLE_PREFIX = " (for example "


class GroupInfo(NamedTuple):
    """The outcome of one group's fit. If that failed, it has an `error`, and no `k` or `cost`."""

    # In `GroupedModel.state`.
    group_index: int
    # Valid or not.
    row_count: int
    invalid_row_count: int
    k: int | None
    cost: float | None
    error: str | None

    @property
    def cause(self) -> str:
        """`error` up to its first example of a row, which a report or a summary must not have."""
        cause, example_prefix, _ = (self.error or "").partition(_EXAMPLE_PREFIX)
        return f"{cause}." if example_prefix else cause

    @property
    def valid_row_count(self) -> int:
        """The rows that have a cluster."""
        return self.row_count - self.invalid_row_count


@dataclass(frozen=True)
class GroupModels:
    """The groups of `model`. Only `get_model` and `get_state` decode a group's model."""

    model: GroupedModel

    @cached_property
    def infos(self) -> dict[str, GroupInfo]:
        """By key text, in order of key."""
        state = self.model.state
        names = ("rows", "invalid_rows", "k", "cost", "error")
        rows = zip(*(state.summary[name].to_pylist() for name in names), strict=True)
        infos = (
            GroupInfo(index, row_count, row_count if error else invalid_count, k, cost, error)
            for index, (row_count, invalid_count, k, cost, error) in enumerate(rows)
        )
        return dict(
            zip(state.table["key_text"][: state.group_count].to_pylist(), infos, strict=True)
        )

    @cached_property
    def fitted_texts(self) -> list[str]:
        """The keys of the groups that have a model."""
        return [text for text, info in self.infos.items() if info.k]

    def get_sizes(self, text: str) -> dict[int, int]:
        """Return the rows by cluster id in the group `text`. It is empty without a model."""
        info = self.infos.get(text)
        return self._sizes_by_group.get(info.group_index, {}) if info else {}

    def get_model(self, text: str) -> FittedModel:
        """Return the model of the group `text`, which must have one."""
        model = self.model.get_model(self.infos[text].group_index)
        assert model is not None
        return model

    def get_state(self, text: str) -> ModelState | None:
        """Return the state of the group `text`, or None if it is unknown or has no model."""
        return self.get_model(text).state if self.get_sizes(text) else None

    @cached_property
    def _sizes_by_group(self) -> dict[int, dict[int, int]]:
        clusters = self.model.state.clusters
        columns = (clusters[name].to_numpy().tolist() for name in ("group", "cluster", "size"))
        sizes: dict[int, dict[int, int]] = defaultdict(dict)
        for group_index, cluster_id, size in zip(*columns, strict=True):
            sizes[group_index][cluster_id] = size
        return sizes
